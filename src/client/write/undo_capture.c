/*
 * undo_capture.c
 *		Reads the documents that a batch is about to modify, and logs them.
 *
 * The documents that the statement scanned cannot serve as before-images: another
 * client may have changed their other fields since, and an undo would discard that.
 *
 * An insert is logged as its "_id" and a checksum.  Its before-image is an existing
 * document with that "_id", which an undo must not mistake for the inserted one.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "port/pg_crc32c.h"

#include "client/write/undo_capture.h"
#include "document/query_builder.h"
#include "document/value_compare.h"

uint64
mcdc_hash_unordered_value(const bson_value_t *value)
{
	McdcDoc doc = mcdc_value_get_document(value);
	uint64 hash = value->value_type;
	McdcBsonIter iter;
	McdcField field;

	if (doc == NULL)
	{
		StringInfoData bytes = mcdc_make_small_buffer();

		mcdc_append_equality_key(&bytes, value);
		hash = hash_bytes_extended((const uint8 *) bytes.data, bytes.len, 0);
		pfree(bytes.data);
		return hash;
	}
	check_stack_depth();
	for (iter = mcdc_iterate_fields(doc); mcdc_next_field(&iter, &field);)
		hash +=
			hash_bytes_extended((const uint8 *) field.name, (int) strlen(field.name),
								mcdc_hash_unordered_value(&field.value));
	return hash;
}

uint64
mcdc_checksum_document(McdcDoc doc, bool is_time_series)
{
	bson_value_t value = mcdc_make_doc_value(doc);
	pg_crc32c checksum;

	if (is_time_series)
		return mcdc_hash_unordered_value(&value);
	INIT_CRC32C(checksum);
	COMP_CRC32C(checksum, doc, mcdc_doc_size(doc));
	return (uint64) mcdc_doc_size(doc) << 32 | checksum;
}

/* Returns the array of {_id, checksum} for the array "documents". */
static McdcDoc
summarize_inserts(McdcDoc documents, bool is_time_series)
{
	StringInfoData summaries = mcdc_open_doc();
	McdcBsonIter iter = mcdc_iterate_fields(documents);
	McdcField element;

	while (mcdc_next_field(&iter, &element))
	{
		McdcDoc doc = mcdc_value_get_document(&element.value);
		bson_value_t value;
		int start;

		mcdc_append_field_header(&summaries, BSON_TYPE_DOCUMENT, element.name);
		start = mcdc_begin_doc(&summaries);
		if (mcdc_find_field(doc, "_id", &value))
			mcdc_append_field(&summaries, "_id", &value);
		value =
			mcdc_make_int64_value((int64) mcdc_checksum_document(doc, is_time_series));
		mcdc_append_field(&summaries, "checksum", &value);
		mcdc_end_doc(&summaries, start);
	}
	return mcdc_close_doc(&summaries);
}

/*
 * Returns a filter for the "_id" values of the array "summaries", or NULL if none of
 * them exists.  Loads usually have ascending keys, and one index probe then shows that
 * their whole range is unused.
 */
static McdcDoc
build_insert_filter(McdcConnection *connection, const McdcWriteTarget *target,
					McdcDoc summaries)
{
	McdcBsonIter iter = mcdc_iterate_fields(summaries);
	McdcValueArray ids = {0};
	bson_value_t min_id = {0};
	bson_value_t max_id = {0};
	bool has_range = true;
	McdcField element;

	while (mcdc_next_field(&iter, &element))
	{
		bson_value_t id;

		if (!mcdc_find_field(mcdc_value_get_document(&element.value), "_id", &id) ||
			!mcdc_is_valid_in_operand(&id))
			continue;
		mcdc_value_array_append(&ids, id);
		has_range &=
			id.value_type == ids.first.value_type &&
			(id.value_type == BSON_TYPE_OID || id.value_type == BSON_TYPE_INT32 ||
			 id.value_type == BSON_TYPE_INT64);
		if (has_range && (ids.count == 1 || mcdc_compare_values(&id, &max_id) > 0))
			max_id = id;
		if (has_range && (ids.count == 1 || mcdc_compare_values(&id, &min_id) < 0))
			min_id = id;
	}
	if (ids.count > 1 && has_range)
	{
		McdcCursor *cursor = mcdc_find_in_target(
			connection, target,
			mcdc_query_field("_id",
							 mcdc_make_two_field_value("$gte", min_id, "$lte", max_id)),
			1);

		if (mcdc_cursor_wait_for_first_reply(cursor) == NULL &&
			mcdc_cursor_next(cursor) == NULL)
			return NULL;
	}
	return ids.count > 0 ? mcdc_query_in("_id", &ids) : NULL;
}

/* Appends the values that "condition" matches.  Returns false if $in cannot do that. */
static bool
append_matched_values(McdcValueArray *values, const bson_value_t *condition)
{
	McdcDoc candidates;
	McdcBsonIter iter;
	McdcField element;

	if (mcdc_get_equality_operand(condition, &element.value))
	{
		mcdc_value_array_append(values, element.value);
		return mcdc_is_valid_in_operand(&element.value);
	}
	candidates = mcdc_doc_get_document(mcdc_value_get_document(condition), "$in");
	if (candidates == NULL)
		return false;
	for (iter = mcdc_iterate_fields(candidates); mcdc_next_field(&iter, &element);)
		mcdc_value_array_append(values, element.value);
	return true;
}

/* Returns a filter for all documents that the array "statements" can modify. */
static McdcDoc
build_statement_filter(McdcDoc statements, bool matches_many)
{
	McdcBsonIter iter = mcdc_iterate_fields(statements);
	McdcValueArray filters = {0};
	McdcValueArray values = {0};
	const char *key_name = NULL;
	bool can_use_in = !matches_many;
	McdcField element;

	while (mcdc_next_field(&iter, &element))
	{
		McdcDoc statement = mcdc_value_get_document(&element.value);
		McdcDoc filter = matches_many ? mcdc_doc_get_document(statement, "q") :
										mcdc_get_statement_key(statement);
		McdcBsonIter key_iter = mcdc_iterate_fields(filter);
		McdcField field;

		mcdc_value_array_append(&filters, mcdc_make_doc_value(filter));
		can_use_in = can_use_in && mcdc_next_field(&key_iter, &field) &&
					 (key_name == NULL || strcmp(field.name, key_name) == 0) &&
					 append_matched_values(&values, &field.value);
		if (can_use_in)
			key_name = field.name;
		can_use_in = can_use_in && !mcdc_next_field(&key_iter, &field);
	}
	if (filters.count == 1)
		return mcdc_value_get_document(&filters.first);
	return can_use_in ? mcdc_query_in(key_name, &values) :
						mcdc_query_field("$or", mcdc_value_array_finish(&filters));
}

static McdcWriteError
make_duplicate_key_error(const McdcWriteTarget *target, McdcDoc existing_doc)
{
	bson_t *reply = MCDC_BSON(
		"code", BCON_INT32(MCDC_DUPLICATE_KEY), "errmsg",
		BCON_UTF8(psprintf("E11000 duplicate key error collection: %s.%s index: _id_",
						   NameStr(target->database), target->collection)));
	bson_value_t id;

	return (McdcWriteError){.cause = mcdc_make_server_error(bson_get_data(reply)),
							.key = mcdc_find_field(existing_doc, "_id", &id) ?
									   psprintf("_id %s", target->format_key(&id)) :
									   NULL,
							.transaction_is_intact = true};
}

McdcWriteError
mcdc_capture_undo_record(McdcUndoLog *log, McdcConnection *connection,
						 const McdcWriteOp *first_write, McdcDoc bodies)
{
	const McdcWriteTarget *target = first_write->target;
	int64 offset = mcdc_undo_log_get_size(log);
	McdcUndoRecord record = {.database = NameStr(target->database),
							 .collection = target->collection,
							 .traits = target->traits,
							 .kind = first_write->kind,
							 .matches_many = first_write->flags & MCDC_WRITE_MANY,
							 .has_hashed_fields = target->has_hashed_fields,
							 .writes = mcdc_empty_doc};
	bool is_insert = record.kind == MCDC_WRITE_INSERT;
	bool rejects_duplicates = is_insert && mcdc_undo_log_get_info(log) == NULL &&
							  !(first_write->flags & MCDC_WRITE_HAS_PRECONDITION) &&
							  !mcdc_get_topology(connection)->sharded;
	McdcCursor *cursor = NULL;
	McdcRemoteError *error = NULL;
	McdcDoc filter = NULL;
	McdcDoc doc;

	if (record.kind == MCDC_WRITE_UPDATE)
		record.writes = bodies;
	else if (is_insert)
		record.writes = summarize_inserts(bodies, target->traits.is_time_series);
	if (!is_insert)
		filter = build_statement_filter(bodies, record.matches_many);
	else if (!first_write->has_generated_id)
		filter = build_insert_filter(connection, target, record.writes);
	if (filter != NULL)
	{
		cursor = mcdc_find_in_target(connection, target, filter, 0);
		error = mcdc_cursor_wait_for_first_reply(cursor);
	}

	/* A role that only inserts does not need the find privilege. */
	if (error != NULL && !(is_insert && error->code == MCDC_UNAUTHORIZED))
		return (McdcWriteError){.cause = error};

	if (target->has_hashed_fields)
		mcdc_undo_log_set_key(log, &target->undo_log_key);
	mcdc_undo_log_begin_record(log, &record);
	while (cursor != NULL && error == NULL && (doc = mcdc_cursor_next(cursor)) != NULL)
	{
		if (rejects_duplicates)
			return make_duplicate_key_error(target, doc);
		mcdc_undo_log_add_document(log, doc);
	}
	if (cursor != NULL)
		mcdc_cursor_close(cursor);
	mcdc_undo_log_end_record(log, offset);
	return (McdcWriteError){0};
}
