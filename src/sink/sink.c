/*
 * sink.c
 *		Sink creation, flushing, and the writes that need no prior read.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/large_document.h"
#include "client/read/chunk_splitter.h"
#include "convert/decode/document_id.h"
#include "convert/json/json.h"
#include "sink/sink_internal.h"

/* Estimated use of MongoDB's cache by one delete, in addition to the document. */
#define DELETE_OVERHEAD_BYTES 100

/*
 * Memory limit for the buffered rows of one sink.  Each partition has its own sink, so
 * the limit is reduced once all sinks together exceed TOTAL_BUFFER_BYTES.
 */
#define MAX_BUFFER_BYTES (INT64CONST(4) * 1024 * 1024)
#define REDUCED_BUFFER_BYTES (INT64CONST(128) * 1024)
#define TOTAL_BUFFER_BYTES (INT64CONST(32) * 1024 * 1024)

static int64 total_buffered_bytes;

const char *
mcdc_get_read_only_reason(const McdcForeignTable *table)
{
	if (!mcdc_get_option_bool(table->options, MCDC_OPT_UPDATABLE))
		return "Its option \"updatable\" is false.";
	if (table->pipeline != NULL)
		return "It has the option \"pipeline\".";
	if (table->unwind_paths != NIL)
		return "It has the option \"unwind_paths\".";
	if (mcdc_selector_is_pattern(&table->selector))
		return "Its database or collection name is a pattern.";
	return NULL;
}

void
mcdc_require_writable(const McdcForeignTable *table)
{
	const char *reason = mcdc_get_read_only_reason(table);

	if (reason != NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("foreign table \"%s\" is read-only", get_rel_name(table->relid)),
				errdetail_internal("%s", reason));
}

bool
mcdc_strategy_applies_deletes(const McdcOptions *options)
{
	return mcdc_option_equals(options, MCDC_OPT_SINK_DELETE_STRATEGY,
							  "changelog_standard") ||
		   mcdc_option_equals(options, MCDC_OPT_SINK_DELETE_STRATEGY, "partial_update");
}

bool
mcdc_strategy_uses_partial_updates(const McdcOptions *options)
{
	return mcdc_option_equals(options, MCDC_OPT_SINK_DELETE_STRATEGY,
							  "partial_update") ||
		   mcdc_option_equals(options, MCDC_OPT_SINK_DELETE_STRATEGY, "ignore_all");
}

/*
 * Returns the dotted field names of the key "columns".  Columns that are all inside
 * "_id" are matched as the whole "_id", which is indexed.
 */
static List *
get_key_field_names(List *columns)
{
	List *names = NIL;
	bool within_id = true;
	ListCell *cell;

	foreach(cell, columns)
	{
		const McdcColumn *column = lfirst(cell);
		const McdcPath *path = mcdc_get_column_path(column);
		char *dotted_name = path ? mcdc_path_to_dot_notation(path) : NULL;

		if (dotted_name == NULL)
			ereport(
				ERROR, errcode(ERRCODE_INVALID_COLUMN_REFERENCE),
				errmsg("column \"%s\" cannot be part of a primary key", column->name),
				errdetail(
					"A key column must map to a field that can be addressed with dot notation."));
		within_id &= strcmp(path->components[0], "_id") == 0;
		names = lappend(names, dotted_name);
	}
	return names != NIL && within_id ? list_make1("_id") : names;
}

static void
set_buffered_bytes(McdcSink *sink, int64 bytes)
{
	total_buffered_bytes += bytes - sink->buffered_bytes;
	sink->buffered_bytes = bytes;
}

static void
reset_buffered_bytes(void *sink)
{
	set_buffered_bytes(sink, 0);
}

bool
mcdc_sink_buffer_is_full(McdcSink *sink, MemoryContext buffer_context)
{
	set_buffered_bytes(sink, (int64) MemoryContextMemAllocated(buffer_context, true));
	return sink->buffered_bytes > (total_buffered_bytes > TOTAL_BUFFER_BYTES ?
									   REDUCED_BUFFER_BYTES :
									   MAX_BUFFER_BYTES);
}

McdcSink *
mcdc_sink_create(const McdcSinkSpec *spec)
{
	McdcSink *sink = palloc0(sizeof(McdcSink));
	const McdcForeignTable *table = spec->table;
	McdcRowSpec row_spec = mcdc_make_table_row_spec(table, spec->connection->user_id);

	mcdc_require_writable(table);
	sink->spec = *spec;
	sink->context = CurrentMemoryContext;
	sink->reset_callback =
		(MemoryContextCallback){.func = reset_buffered_bytes, .arg = sink};
	MemoryContextRegisterResetCallback(sink->context, &sink->reset_callback);
	sink->target =
		mcdc_make_write_target(spec->connection, table->selector.database.text,
							   table->selector.collection.text, table->options);
	sink->target.table_id = table->relid;
	sink->target.format_key = mcdc_format_value_for_message;
	sink->target.has_hashed_fields = row_spec.mask.hashed_paths != NIL;
	if (sink->target.has_hashed_fields)
		sink->target.undo_log_key = mcdc_derive_encryption_key(row_spec.mask.hash_key);
	sink->encoder = mcdc_row_encoder_create(
		&row_spec, spec->key, mcdc_strategy_uses_partial_updates(table->options));
	sink->id_key = mcdc_make_key_fields(list_make1("_id"), NULL, 0);
	sink->key = mcdc_make_key_fields(get_key_field_names(spec->key), table->columns,
									 table->ncolumns);
	sink->shard_key =
		mcdc_make_key_fields(mcdc_fetch_shard_key(&sink->target), NULL, 0);
	sink->document_key = list_concat_copy(sink->id_key, sink->shard_key);
	sink->dispatcher =
		spec->write_handler ?
			mcdc_dispatcher_create_for_handler(&sink->target, spec->write_handler) :
			mcdc_dispatcher_create(&sink->target, spec->transactional, spec->command);
	sink->last_flush_time = GetCurrentStatementStartTimestamp();
	return sink;
}

const McdcWriteTarget *
mcdc_sink_get_write_target(const McdcSink *sink)
{
	return &sink->target;
}

bool
mcdc_sink_is_encoding_argument(const McdcSink *sink)
{
	return sink->is_encoding_argument;
}

McdcDoc
mcdc_sink_get_current_key(const McdcSink *sink)
{
	return sink->current_key;
}

bool
mcdc_sink_key_is_id(const McdcSink *sink)
{
	return list_length(sink->key) == 1 &&
		   strcmp(((McdcKeyField *) linitial(sink->key))->dotted_name, "_id") == 0;
}

/* Appends "doc" to "out" as field "name", unless "doc" is NULL. */
static void
append_optional_doc(StringInfo out, const char *name, McdcDoc doc)
{
	bson_value_t value;

	if (doc == NULL)
		return;
	value = mcdc_make_doc_value(doc);
	mcdc_append_field(out, name, &value);
}

McdcDoc
mcdc_build_update_operators(const McdcDocumentDiff *diff, McdcDoc new_doc, bool with_id)
{
	StringInfoData update = mcdc_open_doc();
	bson_value_t id;

	append_optional_doc(&update, "$set", diff->set);
	append_optional_doc(&update, "$unset", diff->unset);
	if ((with_id || (!diff->set && !diff->unset)) &&
		mcdc_find_field(new_doc, "_id", &id))
		mcdc_append_query_operator(&update, "$setOnInsert", "_id", &id);
	return mcdc_close_doc(&update);
}

static bool
is_large_document(McdcDoc doc)
{
	return doc != NULL && mcdc_doc_size(doc) > MCDC_LARGE_DOCUMENT_BYTES;
}

/*
 * Returns "outer" with "inner" in place of the empty document in its top-level field
 * "name".  The result is built in the memory of "inner", and "outer" is freed.
 */
static McdcDoc
move_into_field(McdcDoc outer, const char *name, McdcDoc inner)
{
	McdcDoc placeholder = mcdc_doc_get_document(outer, name);
	Size prefix_size = placeholder - outer;
	Size suffix_size = mcdc_doc_size(outer) - prefix_size - sizeof(mcdc_empty_doc);
	Size inner_size = mcdc_doc_size(inner);
	Size total_size = prefix_size + inner_size + suffix_size;
	uint32 size_field = BSON_UINT32_TO_LE((uint32) total_size);
	uint8 *result = repalloc(unconstify(uint8 *, inner), total_size);

	Assert(mcdc_doc_size(placeholder) == sizeof(mcdc_empty_doc));
	memmove(result + prefix_size, result, inner_size);
	memcpy(result, outer, prefix_size);
	memcpy(result + prefix_size + inner_size, placeholder + sizeof(mcdc_empty_doc),
		   suffix_size);
	memcpy(result, &size_field, sizeof(size_field));
	pfree(unconstify(uint8 *, outer));
	return result;
}

McdcDoc
mcdc_move_into_update_operators(const McdcDocumentDiff *diff, McdcDoc new_doc,
								bool with_id)
{
	if (likely(!is_large_document(diff->set)))
		return mcdc_build_update_operators(diff, new_doc, with_id);
	return move_into_field(
		mcdc_build_update_operators(
			&(McdcDocumentDiff){.set = mcdc_empty_doc, .unset = diff->unset}, new_doc,
			with_id),
		"$set", diff->set);
}

McdcDoc
mcdc_move_into_update_statement(McdcDoc filter, McdcDoc update, bool upsert)
{
	if (unlikely(is_large_document(update)))
		return move_into_field(
			mcdc_build_update_statement(filter, mcdc_empty_doc, upsert), "u", update);
	if (unlikely(is_large_document(filter)))
		return move_into_field(
			mcdc_build_update_statement(mcdc_empty_doc, update, upsert), "q", filter);
	return mcdc_build_update_statement(filter, update, upsert);
}

void
mcdc_dispatch_insert(McdcSink *sink, McdcDoc doc, int flags)
{
	mcdc_dispatcher_add_write(
		sink->dispatcher,
		&(McdcWriteOp){
			.kind = MCDC_WRITE_INSERT, .flags = flags, .row_count = 1, .body = doc});
}

McdcDoc
mcdc_sink_insert(McdcSink *sink, const McdcTuple *row)
{
	McdcWriteOp write = {.kind = MCDC_WRITE_INSERT, .row_count = 1};
	McdcDoc fields;
	McdcDoc doc;

	sink->is_encoding_argument = true;
	fields = mcdc_encode_row(sink->encoder, row, NULL, MCDC_ENCODE_INSERT);
	write.body = doc = mcdc_finish_document(sink->encoder, fields, NULL);
	sink->is_encoding_argument = false;
	write.has_generated_id =
		doc != fields && !mcdc_find_field(fields, "_id", &(bson_value_t){0});
	mcdc_dispatcher_add_write(sink->dispatcher, &write);
	mcdc_sink_check_flush_interval(sink);
	return doc;
}

McdcCursor *
mcdc_sink_find(McdcSink *sink, McdcDoc filter, McdcDoc projection, int expected_count,
			   bool needs_own_writes)
{
	const McdcWriteTarget *target = &sink->target;
	const char *database = NameStr(target->database);
	bson_t *command = MCDC_BSON("find", BCON_UTF8(target->collection), "batchSize",
								BCON_INT32(expected_count + 1));
	McdcWriteHandler *handler = sink->spec.write_handler;
	bool in_transaction =
		handler ?
			handler->prepare_read(handler) :
			(needs_own_writes ? mcdc_prepare_read : mcdc_prepare_best_effort_read)(
				target->connection, database, target->collection,
				sink->spec.command + (needs_own_writes && sink->spec.sees_own_command));

	mcdc_bson_append_doc(command, "filter", filter);
	if (projection != NULL)
		mcdc_bson_append_doc(command, "projection", projection);
	return mcdc_cursor_open(target->connection,
							&(McdcQuery){.database = database,
										 .command = bson_get_data(command),
										 .to_primary = true,
										 .in_transaction = in_transaction,
										 .may_stop_early = true,
										 .retry = target->retry});
}

McdcKeyDigest
mcdc_sink_hash_key(const McdcSink *sink, McdcDoc doc)
{
	return mcdc_hash_key(sink->key, doc);
}

char *
mcdc_sink_format_key(const McdcSink *sink, McdcDoc doc)
{
	StringInfoData key = mcdc_open_doc();
	bson_value_t value;
	ListCell *cell;

	foreach(cell, sink->key)
	{
		const McdcKeyField *field = lfirst(cell);

		value = mcdc_get_key_field_value(field, doc);
		mcdc_append_field(&key, field->dotted_name, &value);
	}
	if (list_length(sink->key) != 1)
		value = mcdc_make_doc_value(mcdc_close_doc(&key));
	return mcdc_format_document_id(&value, MCDC_BSON_NONE);
}

void
mcdc_sink_scan_documents(McdcSink *sink, bool keys_only,
						 void (*callback)(McdcDoc doc, void *arg), void *arg)
{
	List *fields = list_concat_copy(sink->document_key, sink->key);
	McdcCursor *cursor = mcdc_sink_find(
		sink, mcdc_empty_doc, keys_only ? mcdc_build_key_projection(fields) : NULL,
		sink->target.max_rows, true);
	MemoryContext document_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB document", ALLOCSET_DEFAULT_SIZES);
	McdcDoc doc;

	while ((doc = mcdc_cursor_next(cursor)) != NULL)
	{
		MemoryContext old_context = MemoryContextSwitchTo(document_context);

		CHECK_FOR_INTERRUPTS();
		callback(doc, arg);
		MemoryContextSwitchTo(old_context);
		MemoryContextReset(document_context);
	}
	MemoryContextDelete(document_context);
	mcdc_cursor_close(cursor);
}

void
mcdc_sink_delete_document(McdcSink *sink, McdcDoc doc)
{
	StringInfoData filter = mcdc_open_doc();

	mcdc_append_key_filter(&filter, sink->document_key, doc);
	mcdc_dispatcher_add_write(sink->dispatcher,
							  &(McdcWriteOp){.kind = MCDC_WRITE_DELETE,
											 .row_count = 1,
											 .modified_bytes = mcdc_doc_size(doc),
											 .body = mcdc_build_delete_statement(
												 mcdc_close_doc(&filter), false)});
}

static void
flush_buffers(McdcSink *sink)
{
	mcdc_flush_upserts(sink);
	mcdc_flush_pending_deletes(sink);
	reset_buffered_bytes(sink);
}

void
mcdc_sink_flush(McdcSink *sink)
{
	flush_buffers(sink);
	if (!sink->spec.transactional)
		mcdc_dispatcher_finish(sink->dispatcher);
}

bool
mcdc_sink_has_buffered_rows(const McdcSink *sink)
{
	return sink->buffered_bytes > 0;
}

void
mcdc_sink_stop_buffering(McdcSink *sink)
{
	sink->spec.may_buffer = false;
	flush_buffers(sink);
}

void
mcdc_sink_truncate(McdcSink *sink)
{
	const McdcWriteTarget *target = &sink->target;
	McdcDoc filter = sink->spec.table->filter;
	McdcCollectionSize size = mcdc_fetch_collection_size(
		target->connection, NameStr(target->database), target->collection);

	flush_buffers(sink);
	if (sink->staging_state != NULL)
		mcdc_delete_staged_documents(sink);
	mcdc_dispatcher_add_write(
		sink->dispatcher,
		&(McdcWriteOp){
			.kind = MCDC_WRITE_DELETE,
			.flags = MCDC_WRITE_MANY | MCDC_WRITE_TRUNCATE,
			.row_count = 1,
			.modified_bytes = size.bytes + size.documents * DELETE_OVERHEAD_BYTES,
			.body =
				mcdc_build_delete_statement(filter ? filter : mcdc_empty_doc, true)});
}

void
mcdc_sink_check_flush_interval(McdcSink *sink)
{
	TimestampTz now;

	if (sink->spec.transactional)
		return;
	now = GetCurrentTimestamp();
	if (TimestampDifferenceExceeds(sink->last_flush_time, now,
								   sink->target.interval_ms))
	{
		flush_buffers(sink);
		mcdc_dispatcher_flush(sink->dispatcher);
		sink->last_flush_time = now;
	}
}

void
mcdc_sink_finish(McdcSink *sink)
{
	flush_buffers(sink);
	mcdc_flush_series_updates(sink);
	mcdc_dispatcher_finish(sink->dispatcher);
	sink->last_flush_time = GetCurrentTimestamp();
}
