/*
 * oplog_entry.c
 *		Selects oplog entries, and decodes them into the events of a change stream.
 *
 * The format of the oplog is not documented, so only these entries are supported:
 *
 * - An insert, a delete, a replacement, or an update with a diff.
 * - An applyOps command that contains only such operations and is complete in itself:
 *   a transaction of up to 16 MB, or a batched write.
 *
 * An entry with an unknown field is not supported.  A larger or a prepared transaction
 * is a chain of entries, whose events all have the time of the last.  The filter omits
 * the earlier entries, and the last is not supported.
 */
#include "postgres.h"

#include <ctype.h>

#include "client/stream/oplog_entry.h"
#include "document/query_builder.h"
#include "document/update_diff.h"

#define OPLOG_VERSION 2

/* The "multiOpType" of an applyOps entry that is independent of the previous one. */
#define APPLIED_SEPARATELY 1

/* MongoDB rejects a regular expression of more than 16 kB. */
#define MAX_PATTERN_BYTES 12000

#define COMMAND_COLLECTION "$cmd"

/* The fields of an entry, or of an operation in an applyOps entry. */
typedef struct EntryFields
{
	char operation;		   /* "op" */
	const char *namespace; /* "ns" */
	McdcDoc object;		   /* "o" */
	McdcDoc key;		   /* "o2" */
	McdcClusterTime time;
	int64 millis;
	McdcDoc previous_optime;
	bool is_applied_separately;
	bool has_unknown_field;
} EntryFields;

typedef struct Operation
{
	McdcEventKind kind;
	const char *namespace;
	McdcDoc key;
	McdcDoc payload; /* the document, or the diff of an update */
} Operation;

struct McdcOplogDecoder
{
	const McdcStreamOptions *options;

	/* The operations of the current entry that are in scope. */
	Operation *operations;
	int operation_count;
	int operation_capacity;
	int next_operation_index;

	/* The result of the last select_namespace(). */
	StringInfoData namespace;
	StringInfoData database;
	bool is_in_scope;

	McdcEvent event;
};

static void
append_regex_literal(StringInfo pattern, const char *text)
{
	for (; *text != '\0'; text++)
	{
		if (!IS_HIGHBIT_SET(*text) && !isalnum((unsigned char) *text))
			appendStringInfoChar(pattern, '\\');
		appendStringInfoChar(pattern, *text);
	}
}

/* Returns a regular expression for at least the namespaces that is_in_scope() accepts.
 */
static const char *
build_namespace_pattern(const McdcStreamOptions *options)
{
	StringInfoData pattern;
	StringInfoData names;
	ListCell *cell;

	initStringInfo(&names);
	foreach(cell, options->collection_names)
	{
		append_regex_literal(&names, lfirst(cell));
		appendStringInfoChar(&names, '|');
	}

	initStringInfo(&pattern);
	appendStringInfoChar(&pattern, '^');
	if (options->database != NULL)
		append_regex_literal(&pattern, options->database);
	else
		appendStringInfoString(&pattern, "(?!(?:admin|config|local)\\.)[^.]+");
	if (names.len > 0 && names.len <= MAX_PATTERN_BYTES)
		appendStringInfo(&pattern, "\\.(?:%s\\" COMMAND_COLLECTION ")$", names.data);
	else
		appendStringInfoString(&pattern, "\\.(?!system\\.)");
	return pattern.data;
}

McdcDoc
mcdc_build_oplog_filter(const McdcStreamOptions *options, McdcClusterTime start_time,
						McdcClusterTime end_time)
{
	const char *pattern = build_namespace_pattern(options);
	bson_t *time_range = mcdc_bson_new();
	bson_t *in_namespace =
		MCDC_BSON("ns", BCON_REGEX(pattern, ""), "op", "{", "$ne", "n", "}");
	bson_t *contains_namespace = MCDC_BSON("o.applyOps.ns", BCON_REGEX(pattern, ""));
	bson_t *continues_chain =
		MCDC_BSON("prevOpTime.ts", "{", "$gt", BCON_TIMESTAMP(0, 0), "}", "multiOpType",
				  "{", "$ne", BCON_INT32(APPLIED_SEPARATELY), "}");
	bson_t *commits_writes = MCDC_BSON(
		"op", "c", "o.partialTxn", "{", "$ne", BCON_BOOL(true), "}", "o.prepare", "{",
		"$ne", BCON_BOOL(true), "}", "$or", "[", BCON_DOCUMENT(contains_namespace),
		BCON_DOCUMENT(continues_chain), "]");

	mcdc_bson_append_cluster_time(time_range, "$gte", start_time);
	mcdc_bson_append_cluster_time(time_range, "$lte", end_time);
	return bson_get_data(MCDC_BSON("ts", BCON_DOCUMENT(time_range), "$or", "[",
								   BCON_DOCUMENT(in_namespace),
								   BCON_DOCUMENT(commits_writes), "]"));
}

McdcOplogDecoder *
mcdc_oplog_decoder_create(const McdcStreamOptions *options)
{
	McdcOplogDecoder *decoder = palloc0(sizeof(McdcOplogDecoder));

	decoder->options = options;
	decoder->operation_capacity = 16;
	decoder->operations = palloc(decoder->operation_capacity * sizeof(Operation));
	initStringInfo(&decoder->namespace);
	initStringInfo(&decoder->database);
	return decoder;
}

/*
 * Returns whether a stream with "options" reports the writes or commands of
 * "collection" in "database".
 */
static bool
is_in_scope(const McdcStreamOptions *options, const char *database,
			const char *collection)
{
	ListCell *cell;

	if (options->database != NULL ?
			strcmp(database, options->database) != 0 :
			strcmp(database, "admin") == 0 || strcmp(database, "config") == 0 ||
				strcmp(database, "local") == 0)
		return false;
	if (strcmp(collection, COMMAND_COLLECTION) == 0)
		return true;
	if (collection[0] == '$' || strncmp(collection, "system.", strlen("system.")) == 0)
		return false;
	foreach(cell, options->collection_names)
		if (strcmp(collection, lfirst(cell)) == 0)
			return true;
	return options->collection_names == NIL;
}

/* Splits "namespace" into the names of decoder->event.  Returns whether it is in scope.
 */
static inline bool
select_namespace(McdcOplogDecoder *decoder, const char *namespace)
{
	if (strcmp(namespace, decoder->namespace.data) != 0)
	{
		int database_length = (int) strcspn(namespace, ".");

		resetStringInfo(&decoder->namespace);
		appendStringInfoString(&decoder->namespace, namespace);
		resetStringInfo(&decoder->database);
		appendBinaryStringInfo(&decoder->database, namespace, database_length);
		decoder->event.database = decoder->database.data;
		decoder->event.collection = decoder->namespace.data + database_length + 1;
		decoder->is_in_scope = namespace[database_length] == '.' &&
							   is_in_scope(decoder->options, decoder->event.database,
										   decoder->event.collection);
	}
	return decoder->is_in_scope;
}

static pg_attribute_always_inline bool
field_has_name(const McdcField *field, const char *name)
{
	return (size_t) field->name_length == strlen(name) &&
		   memcmp(field->name, name, strlen(name)) == 0;
}

/* Returns whether "field" is known to have no effect on the events of its entry. */
static inline bool
is_irrelevant_field(const McdcField *field)
{
	return field_has_name(field, "ui") || field_has_name(field, "t") ||
		   field_has_name(field, "stmtId") || field_has_name(field, "lsid") ||
		   field_has_name(field, "txnNumber") ||
		   field_has_name(field, "needsRetryImage") ||
		   field_has_name(field, "preImageOpTime") ||
		   field_has_name(field, "postImageOpTime") ||
		   (field_has_name(field, "v") && field->value.value_type == BSON_TYPE_INT64 &&
			field->value.value.v_int64 == OPLOG_VERSION);
}

static void
parse_fields(McdcDoc entry, EntryFields *fields)
{
	McdcBsonIter iter = mcdc_iterate_fields(entry);
	McdcField field;

	*fields = (EntryFields){};
	while (mcdc_next_field(&iter, &field))
	{
		const bson_value_t *value = &field.value;
		bson_type_t type = value->value_type;

		if (type == BSON_TYPE_UTF8 && field_has_name(&field, "op") &&
			value->value.v_utf8.len == 1)
			fields->operation = value->value.v_utf8.str[0];
		else if (type == BSON_TYPE_UTF8 && field_has_name(&field, "ns") &&
				 value->value.v_utf8.str[value->value.v_utf8.len] == '\0')
			fields->namespace = value->value.v_utf8.str;
		else if (type == BSON_TYPE_DOCUMENT && field_has_name(&field, "o"))
			fields->object = value->value.v_doc.data;
		else if (type == BSON_TYPE_DOCUMENT && field_has_name(&field, "o2"))
			fields->key = value->value.v_doc.data;
		else if (type == BSON_TYPE_TIMESTAMP && field_has_name(&field, "ts"))
			fields->time = (McdcClusterTime) value->value.v_timestamp.timestamp << 32 |
						   value->value.v_timestamp.increment;
		else if (type == BSON_TYPE_DATE_TIME && field_has_name(&field, "wall"))
			fields->millis = value->value.v_datetime;
		else if (type == BSON_TYPE_DOCUMENT && field_has_name(&field, "prevOpTime"))
			fields->previous_optime = value->value.v_doc.data;
		else if (type == BSON_TYPE_INT32 && field_has_name(&field, "multiOpType") &&
				 value->value.v_int32 == APPLIED_SEPARATELY)
			fields->is_applied_separately = true;
		else if (!is_irrelevant_field(&field))
			fields->has_unknown_field = true;
	}
}

static bool
is_replacement(McdcDoc object)
{
	bson_value_t unused;

	return !mcdc_find_field(object, "$v", &unused) &&
		   mcdc_find_field(object, "_id", &unused);
}

/* Appends the write in "fields" if it is in scope.  Returns false if it is unsupported.
 */
static bool
append_operation(McdcOplogDecoder *decoder, const EntryFields *fields)
{
	Operation operation = {
		.namespace = fields->namespace, .key = fields->key, .payload = fields->object};

	if (fields->namespace == NULL || fields->object == NULL)
		return false;
	if (!select_namespace(decoder, fields->namespace))
		return true;

	if (fields->operation == 'i')
		operation.kind = MCDC_EVENT_INSERT;
	else if (fields->operation == 'd')
		operation = (Operation){MCDC_EVENT_DELETE, fields->namespace, fields->object};
	else if (fields->operation == 'u' &&
			 (operation.payload = mcdc_get_oplog_update_diff(fields->object)) != NULL)
		operation.kind = MCDC_EVENT_UPDATE;
	else if (fields->operation == 'u' && is_replacement(fields->object))
	{
		operation.kind = MCDC_EVENT_REPLACE;
		operation.payload = fields->object;
	}
	else
		return false;
	if (operation.key == NULL || fields->has_unknown_field)
		return false;

	if (decoder->operation_count == decoder->operation_capacity)
	{
		decoder->operation_capacity *= 2;
		decoder->operations = repalloc(decoder->operations,
									   decoder->operation_capacity * sizeof(Operation));
	}
	decoder->operations[decoder->operation_count++] = operation;
	return true;
}

/* Like append_operation(), for all writes of the entry "command". */
static bool
append_command_operations(McdcOplogDecoder *decoder, const EntryFields *command)
{
	McdcBsonIter iter;
	McdcField field;

	if (command->object == NULL || command->has_unknown_field ||
		(mcdc_doc_get_cluster_time(command->previous_optime, "ts") != 0 &&
		 !command->is_applied_separately))
		return false;
	iter = mcdc_iterate_fields(command->object);
	if (!mcdc_next_field(&iter, &field) || !field_has_name(&field, "applyOps") ||
		field.value.value_type != BSON_TYPE_ARRAY || iter.next != iter.end)
		return false;

	iter = mcdc_iterate_fields(field.value.value.v_doc.data);
	while (mcdc_next_field(&iter, &field))
	{
		EntryFields fields;

		if (field.value.value_type != BSON_TYPE_DOCUMENT)
			return false;
		parse_fields(field.value.value.v_doc.data, &fields);
		if (!append_operation(decoder, &fields))
			return false;
	}
	return true;
}

McdcClusterTime
mcdc_decode_oplog_entry(McdcOplogDecoder *decoder, McdcDoc entry)
{
	EntryFields fields;

	parse_fields(entry, &fields);
	decoder->operation_count = decoder->next_operation_index = 0;
	if (fields.time == 0 || fields.millis == 0 ||
		!(fields.operation == 'c' ? append_command_operations(decoder, &fields) :
									append_operation(decoder, &fields)))
	{
		decoder->operation_count = 0;
		return 0;
	}
	decoder->event.document = entry;
	decoder->event.time = fields.time;
	decoder->event.millis = fields.millis;
	return fields.time;
}

const McdcEvent *
mcdc_next_oplog_event(McdcOplogDecoder *decoder)
{
	McdcEvent *event = &decoder->event;
	const Operation *operation;

	if (decoder->next_operation_index == decoder->operation_count)
		return NULL;
	operation = &decoder->operations[decoder->next_operation_index++];
	(void) select_namespace(decoder, operation->namespace);
	event->kind = operation->kind;
	event->key = operation->key;
	event->after = operation->kind == MCDC_EVENT_UPDATE ? NULL : operation->payload;
	event->diff = operation->kind == MCDC_EVENT_UPDATE ? operation->payload : NULL;
	return event;
}
