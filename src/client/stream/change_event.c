/*
 * change_event.c
 *		Parses a change event in a single pass.
 */
#include "postgres.h"

#include "client/stream/change_event.h"
#include "document/raw_bson.h"
#include "document/update_diff.h"

/*
 * A token starts with its length, this BSON type and field name, and the string's
 * length.
 */
#define TOKEN_FIELD "\x02_data"
#define TOKEN_DATA_OFFSET (sizeof(int32) + sizeof(TOKEN_FIELD) + sizeof(int32))

/* The string starts with this tag, followed by the big-endian cluster time. */
#define TOKEN_TAG "82"
#define TOKEN_TIME_DIGITS 16

static McdcEventKind
parse_operation_type(const char *name)
{
	static const char *const names[] = {"insert",		"update",	 "replace",
										"delete",		"drop",		 "rename",
										"dropDatabase", "invalidate"};

	for (int i = 0; i < lengthof(names); i++)
		if (strcmp(name, names[i]) == 0)
			return (McdcEventKind) i;
	return MCDC_EVENT_OTHER;
}

/* With a literal "name", this compiles to a few integer comparisons. */
static pg_attribute_always_inline bool
has_name(const McdcField *field, const char *name)
{
	return field->name_length == strlen(name) &&
		   memcmp(field->name, name, strlen(name)) == 0;
}

/* Sets *database and *collection to the names in "namespace", or NULL if absent. */
static void
parse_namespace(McdcDoc namespace, const char **database, const char **collection)
{
	McdcBsonIter iter = mcdc_iterate_fields(namespace);
	McdcField field;

	*database = *collection = NULL;
	while (mcdc_next_field(&iter, &field))
	{
		if (field.value.value_type != BSON_TYPE_UTF8)
			continue;
		if (has_name(&field, "db"))
			*database = field.value.value.v_utf8.str;
		else if (has_name(&field, "coll"))
			*collection = field.value.value.v_utf8.str;
	}
}

static void
parse_subdocument(const McdcField *field, McdcEvent *event)
{
	McdcDoc subdocument = field->value.value.v_doc.data;

	if (has_name(field, "_id"))
		event->token = subdocument;
	else if (has_name(field, "ns"))
		parse_namespace(subdocument, &event->database, &event->collection);
	else if (has_name(field, "documentKey"))
		event->key = subdocument;
	else if (has_name(field, "fullDocument"))
		event->after = subdocument;
	else if (has_name(field, "updateDescription"))
		event->description = subdocument;
	else if (has_name(field, "rawUpdateDescription"))
		event->diff = mcdc_get_oplog_update_diff(subdocument);
	else if (has_name(field, "fullDocumentBeforeChange"))
		event->before = subdocument;
	else if (has_name(field, "lsid"))
		event->in_transaction = true;
	else if (has_name(field, "to"))
	{
		parse_namespace(subdocument, &event->new_database, &event->new_collection);
		if (event->new_database == NULL || event->new_collection == NULL)
			event->new_database = event->new_collection = NULL;
	}
	else if (has_name(field, "splitEvent"))
		event->fragment = subdocument;
}

void
mcdc_parse_event(McdcDoc doc, McdcEvent *event)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	*event = (McdcEvent){.document = doc, .kind = MCDC_EVENT_OTHER};
	while (mcdc_next_field(&iter, &field))
	{
		bson_type_t type = field.value.value_type;

		if (type == BSON_TYPE_DOCUMENT)
			parse_subdocument(&field, event);
		else if (type == BSON_TYPE_UTF8 && has_name(&field, "operationType"))
			event->kind = parse_operation_type(field.value.value.v_utf8.str);
		else if (type == BSON_TYPE_DATE_TIME && has_name(&field, "wallTime"))
			event->millis = field.value.value.v_datetime;
	}

	event->time = mcdc_get_token_time(event->token);
	if (event->millis == 0)
		event->millis = mcdc_time_to_millis(event->time);
	if (event->time == 0 ||
		(event->fragment == NULL && event->kind < MCDC_EVENT_INVALIDATE &&
		 (event->database == NULL ||
		  (event->collection == NULL && event->kind != MCDC_EVENT_DROP_DATABASE))))
		ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("MongoDB sent a malformed change event"));
}

const char *
mcdc_get_token_data(McdcDoc token)
{
	return (const char *) token + TOKEN_DATA_OFFSET;
}

McdcClusterTime
mcdc_get_token_time(McdcDoc token)
{
	McdcClusterTime time = 0;
	const char *digits;

	if (token == NULL ||
		mcdc_doc_size(token) <=
			TOKEN_DATA_OFFSET + strlen(TOKEN_TAG) + TOKEN_TIME_DIGITS ||
		memcmp(token + sizeof(int32), TOKEN_FIELD, sizeof(TOKEN_FIELD)) != 0 ||
		strncmp(mcdc_get_token_data(token), TOKEN_TAG, strlen(TOKEN_TAG)) != 0)
		return 0;
	digits = mcdc_get_token_data(token) + strlen(TOKEN_TAG);
	for (int i = 0; i < TOKEN_TIME_DIGITS; i++)
	{
		if (digits[i] >= '0' && digits[i] <= '9')
			time = time << 4 | (digits[i] - '0');
		else if (digits[i] >= 'A' && digits[i] <= 'F')
			time = time << 4 | (digits[i] - 'A' + 10);
		else
			return 0;
	}
	return time;
}

McdcClusterTime
mcdc_time_from_millis(int64 millis)
{
	return (McdcClusterTime) Min(Max(millis / 1000, 1), PG_UINT32_MAX) << 32;
}
