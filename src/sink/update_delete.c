/*
 * update_delete.c
 *		UPDATE and DELETE of documents that a scan has read.
 *
 * No lock is held between the read and the write, so concurrency control is optimistic:
 * the filter of each write repeats, as a precondition, every value that the statement
 * has read.  A write that matches no document is a serialization failure.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/large_document.h"
#include "convert/decode/document_id.h"
#include "document/value_compare.h"
#include "sink/key_set.h"
#include "sink/sink_internal.h"

/*
 * Maximum size of an update statement.  MongoDB allows a command to exceed the document
 * size limit by 16 kB; half of that is left for the other fields of the command.
 */
#define MAX_STATEMENT_SIZE (MCDC_MAX_DOCUMENT_SIZE + 8 * 1024)

/* A lock sets and removes this field, since a write that changes nothing locks nothing.
 */
#define LOCK_FIELD "_mongo_cdc_lock"

typedef struct ModifyState
{
	List *fields_read;		   /* names of top-level fields, as String nodes */
	bool reads_whole_document; /* the statement depends on all fields */
	bool applies_deletes;
	bool keeps_old_key;
	McdcKeySet *modified_keys; /* document keys; NULL unless may_have_duplicates */

	bool indexes_fetched;
	bool has_unique_index;

	/* Deletes that are buffered to be sent together, allocated in buffer_context. */
	MemoryContext buffer_context;
	List *pending_deletes; /* McdcDocs: {_id} for DELETE, filters for UPDATE */
	List *moved_id_hashes; /* for UPDATE: hashes of the old "_id" values */
	int64 pending_bytes;   /* total size of the documents to delete */
} ModifyState;

/* Adds top-level field "name" to the precondition, unless it is in the document key. */
static void
record_field_read(const McdcSink *sink, ModifyState *state, const char *name)
{
	if (!mcdc_is_addressable_name(name))
		state->reads_whole_document = true;
	else if (!mcdc_key_has_field(sink->document_key, name))
		state->fields_read =
			list_append_unique(state->fields_read, makeString(pstrdup(name)));
}

/*
 * Records the fields that "filter" reads.  "is_array" is true for the operand of $and,
 * $or or $nor.  Any other top-level operator, such as $expr or $text, counts as a read
 * of the whole document.
 */
static void
record_filter_reads(const McdcSink *sink, ModifyState *state, McdcDoc filter,
					bool is_array)
{
	McdcBsonIter iter = mcdc_iterate_fields(filter ? filter : mcdc_empty_doc);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		if (is_array || strcmp(field.name, "$and") == 0 ||
			strcmp(field.name, "$or") == 0 || strcmp(field.name, "$nor") == 0)
			record_filter_reads(sink, state, mcdc_value_get_document(&field.value),
								!is_array);
		else
			record_field_read(sink, state,
							  pnstrdup(field.name, strcspn(field.name, ".")));
	}
}

static void
record_column_read(const McdcSink *sink, ModifyState *state, const McdcColumn *column)
{
	const McdcPath *path = mcdc_get_column_path(column);

	if (path == NULL)
		state->reads_whole_document |= column->metadata == MCDC_META_DOCUMENT ||
									   column->metadata == MCDC_META_EXTRA;
	else
		record_field_read(sink, state, path->components[0]);
}

/* Returns the state of "sink", and creates it on the first call. */
static ModifyState *
get_modify_state(McdcSink *sink)
{
	const McdcForeignTable *table = sink->spec.table;
	MemoryContext old_context;
	ModifyState *state;

	if (likely(sink->modify_state != NULL))
		return sink->modify_state;
	old_context = MemoryContextSwitchTo(sink->context);
	state = palloc0(sizeof(ModifyState));
	for (int i = 0; i < table->ncolumns; i++)
	{
		if (bms_is_member(0, sink->spec.columns_read) ||
			bms_is_member(table->columns[i].attnum, sink->spec.columns_read))
			record_column_read(sink, state, &table->columns[i]);
	}
	record_filter_reads(sink, state, table->filter, false);
	state->applies_deletes = mcdc_strategy_applies_deletes(table->options);
	state->keeps_old_key = mcdc_strategy_uses_partial_updates(table->options);
	if (sink->spec.may_have_duplicates)
		state->modified_keys = mcdc_key_set_create();
	if (sink->spec.may_be_time_series)
		mcdc_prepare_series_updates(sink);
	state->buffer_context =
		AllocSetContextCreate(sink->context, "MongoDB deletes", ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(old_context);
	return sink->modify_state = state;
}

static uint32
hash_id(const McdcSink *sink, McdcDoc doc)
{
	return (uint32) mcdc_hash_key(sink->id_key, doc).words[0];
}

/*
 * Returns whether the statement has already modified "old_doc", and records that it now
 * has.  As for a local table, only the first of several joined rows is applied.
 */
static bool
check_already_modified(const McdcSink *sink, McdcDoc old_doc)
{
	const ModifyState *state = sink->modify_state;
	McdcKeyDigest hash;

	if (state->modified_keys == NULL)
		return false;
	hash = mcdc_hash_key(sink->document_key, old_doc);
	if (mcdc_key_set_contains(state->modified_keys, hash))
		return true;
	mcdc_key_set_add(state->modified_keys, hash);
	return false;
}

/* Appends the condition that field "name" is as in "old_doc", or still missing. */
static void
append_field_precondition(StringInfo filter, McdcDoc old_doc, const char *name)
{
	bson_value_t value;

	if (mcdc_find_field(old_doc, name, &value))
		mcdc_append_query_equality(filter, name, &value);
	else
	{
		value = mcdc_make_bool_value(false);
		mcdc_append_query_operator(filter, name, "$exists", &value);
	}
}

/* Returns whether field "name" of "doc" is a subdocument or an array. */
static bool
field_is_container(McdcDoc doc, const char *name)
{
	bson_value_t value;

	return mcdc_find_field(doc, name, &value) &&
		   mcdc_value_get_document(&value) != NULL;
}

/*
 * Returns a filter that matches "old_doc" while the fields that the write depends on
 * are unchanged; if "whole_document" is true, those are all fields.  "diff" and
 * "new_doc" describe an update, and are NULL for a delete.
 */
static McdcDoc
build_precondition_filter(const McdcSink *sink, McdcDoc old_doc, bool whole_document,
						  const McdcDocumentDiff *diff, McdcDoc new_doc)
{
	const ModifyState *state = sink->modify_state;
	StringInfoData filter = mcdc_open_doc();
	ListCell *cell;

	mcdc_append_key_filter(&filter, sink->document_key, old_doc);
	if (whole_document || state->reads_whole_document)
	{
		mcdc_append_document_precondition(&filter, old_doc);
		return mcdc_close_doc(&filter);
	}
	foreach(cell, state->fields_read)
		append_field_precondition(&filter, old_doc, strVal(lfirst(cell)));

	/* The new value of a subdocument or array can include parts of the old value. */
	foreach(cell, diff ? diff->fields : NIL)
	{
		if ((field_is_container(old_doc, lfirst(cell)) ||
			 field_is_container(new_doc, lfirst(cell))) &&
			!list_member(state->fields_read, makeString(lfirst(cell))))
			append_field_precondition(&filter, old_doc, lfirst(cell));
	}
	return mcdc_close_doc(&filter);
}

static void
dispatch_delete(McdcSink *sink, McdcDoc filter, int flags, int row_count,
				int64 document_bytes)
{
	mcdc_dispatcher_add_write(
		sink->dispatcher, &(McdcWriteOp){.kind = MCDC_WRITE_DELETE,
										 .flags = MCDC_WRITE_HAS_PRECONDITION | flags,
										 .row_count = row_count,
										 .modified_bytes = document_bytes,
										 .body = mcdc_build_delete_statement(
											 filter, flags & MCDC_WRITE_MANY)});
}

void
mcdc_flush_pending_deletes(McdcSink *sink)
{
	ModifyState *state = sink->modify_state;
	MemoryContext old_context;
	int count;
	McdcDoc *pending_deletes;

	if (state == NULL || state->pending_deletes == NIL)
		return;
	old_context = MemoryContextSwitchTo(state->buffer_context);
	count = list_length(state->pending_deletes);
	pending_deletes = palloc(sizeof(McdcDoc) * count);
	for (int i = 0; i < count; i++)
		pending_deletes[i] = list_nth(state->pending_deletes, i);

	for (int i = 0; i < list_length(state->moved_id_hashes); i++)
		dispatch_delete(sink, pending_deletes[i], 0, 1, 0);
	if (state->moved_id_hashes == NIL)
		dispatch_delete(
			sink,
			count > 1 ?
				mcdc_build_key_list_filter(sink->id_key, pending_deletes, count) :
				build_precondition_filter(sink, pending_deletes[0], false, NULL, NULL),
			count > 1 ? MCDC_WRITE_MANY : 0, count, state->pending_bytes);
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(state->buffer_context);
	state->pending_deletes = state->moved_id_hashes = NIL;
	state->pending_bytes = 0;
}

/*
 * Buffers a delete.  For DELETE, "doc" is {_id} and "moved_id_hash" is NULL.  For an
 * UPDATE of "_id", "doc" is the filter and *moved_id_hash the hash of the old "_id".
 */
static void
buffer_delete(McdcSink *sink, McdcDoc doc, const uint32 *moved_id_hash)
{
	ModifyState *state = sink->modify_state;
	MemoryContext old_context = MemoryContextSwitchTo(state->buffer_context);

	state->pending_deletes =
		lappend(state->pending_deletes, unconstify(uint8 *, mcdc_doc_copy(doc)));
	if (moved_id_hash != NULL)
		state->moved_id_hashes =
			lappend_int(state->moved_id_hashes, (int) *moved_id_hash);
	MemoryContextSwitchTo(old_context);
	if (!sink->spec.may_buffer ||
		list_length(state->pending_deletes) >= sink->target.max_rows ||
		mcdc_sink_buffer_is_full(sink, state->buffer_context))
		mcdc_flush_pending_deletes(sink);
}

bool
mcdc_sink_delete(McdcSink *sink, McdcDoc old_doc)
{
	ModifyState *state = get_modify_state(sink);

	if (!state->applies_deletes || check_already_modified(sink, old_doc))
		return false;
	if (state->fields_read == NIL && !state->reads_whole_document &&
		!mcdc_get_topology(sink->spec.connection)->sharded)
	{
		/* Existence is the only precondition, so deletes can be combined in an $in. */
		StringInfoData key = mcdc_open_doc();
		bson_value_t id;

		if (mcdc_find_field(old_doc, "_id", &id))
			mcdc_append_field(&key, "_id", &id);
		state->pending_bytes += mcdc_doc_size(old_doc);
		buffer_delete(sink, mcdc_close_doc(&key), NULL);
	}
	else
		dispatch_delete(sink,
						build_precondition_filter(sink, old_doc, false, NULL, NULL), 0,
						1, mcdc_doc_size(old_doc));
	mcdc_sink_check_flush_interval(sink);
	return true;
}

/*
 * Replaces "old_doc" by "new_doc", which has another "_id"; MongoDB cannot update that
 * field.  The insert comes first, so that no failure loses the document, unless a
 * unique index could reject having both documents at once.
 */
static void
move_document(McdcSink *sink, McdcDoc old_doc, McdcDoc new_doc)
{
	ModifyState *state = sink->modify_state;
	McdcDoc filter = build_precondition_filter(sink, old_doc, true, NULL, NULL);
	uint32 old_id_hash = hash_id(sink, old_doc);
	uint32 new_id_hash = hash_id(sink, new_doc);

	if (!state->indexes_fetched)
		state->has_unique_index =
			mcdc_fetch_unique_indexes(&sink->target, false) != NIL;
	state->indexes_fetched = true;

	if (state->has_unique_index)
		dispatch_delete(sink, filter, MCDC_WRITE_NEEDS_TRANSACTION, 0, 0);
	else if (list_member_int(state->moved_id_hashes, (int) new_id_hash))
		mcdc_flush_pending_deletes(sink);
	mcdc_dispatch_insert(sink, new_doc, 0);
	if (!state->has_unique_index)
		buffer_delete(sink, filter, &old_id_hash);
}

/*
 * Updates "old_doc" to "new_doc", which has the same "_id".  Replaces the whole
 * document if a changed field cannot be addressed with dot notation.
 */
static void
update_in_place(McdcSink *sink, McdcDoc old_doc, McdcDoc new_doc)
{
	McdcDocumentDiff diff;
	bool is_addressable =
		mcdc_diff_documents(sink->encoder, old_doc, new_doc, true, &diff);
	McdcDoc update = is_addressable ?
						 mcdc_move_into_update_operators(&diff, new_doc, false) :
						 new_doc;
	uint32 update_size = mcdc_doc_size(update);
	bool rebuilds_update = is_addressable && update_size > MCDC_LARGE_DOCUMENT_BYTES;
	McdcWriteOp write = {.kind = MCDC_WRITE_UPDATE,
						 .flags = MCDC_WRITE_HAS_PRECONDITION,
						 .key_hash = hash_id(sink, old_doc)};
	McdcDoc filter;

	/* The filter can be large too, so do not keep both in memory. */
	if (unlikely(rebuilds_update))
		pfree(unconstify(uint8 *, update));
	filter = build_precondition_filter(sink, old_doc, !is_addressable, &diff, new_doc);

	if (sink->shard_key != NIL &&
		!mcdc_document_keys_equal(sink->shard_key, old_doc, new_doc))
		write.flags |= MCDC_WRITE_SEPARATE_COMMAND;

	/*
	 * The filter and the update do not fit in one command: check the precondition with
	 * a no-op update, and then update by document key.
	 */
	if (mcdc_doc_size(filter) + update_size > MAX_STATEMENT_SIZE)
	{
		StringInfoData key = mcdc_open_doc();

		write.body = mcdc_move_into_update_statement(
			filter, mcdc_build_update_operators(&(McdcDocumentDiff){0}, new_doc, true),
			false);
		mcdc_dispatcher_add_write(sink->dispatcher, &write);
		pfree(unconstify(uint8 *, write.body));
		mcdc_append_key_filter(&key, sink->document_key, old_doc);
		filter = mcdc_close_doc(&key);
	}
	if (unlikely(rebuilds_update))
	{
		(void) mcdc_diff_documents(sink->encoder, old_doc, new_doc, true, &diff);
		update = mcdc_move_into_update_operators(&diff, new_doc, false);
	}
	write.row_count = 1;
	write.modified_bytes = Max(mcdc_doc_size(old_doc), mcdc_doc_size(new_doc));
	write.body = is_addressable ?
					 mcdc_move_into_update_statement(filter, update, false) :
					 mcdc_build_update_statement(filter, new_doc, false);
	mcdc_dispatcher_add_write(sink->dispatcher, &write);
}

McdcDoc
mcdc_sink_update(McdcSink *sink, McdcDoc old_doc, const McdcTuple *row)
{
	ModifyState *state = get_modify_state(sink);
	bson_value_t old_id;
	bson_value_t id;
	McdcDoc new_doc;

	if (check_already_modified(sink, old_doc))
		return NULL;
	if (!mcdc_find_field(old_doc, "_id", &old_id))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot update a document without \"_id\" in collection \"%s.%s\"",
				   NameStr(sink->target.database), sink->target.collection));
	new_doc = mcdc_encode_row(sink->encoder, row, old_doc, MCDC_ENCODE_UPDATE);

	if (sink->series_state != NULL)
		mcdc_update_measurement(sink, old_doc, new_doc);
	else if (mcdc_find_field(new_doc, "_id", &id) &&
			 mcdc_compare_values(&id, &old_id) != 0)
	{
		new_doc = mcdc_finish_document(sink->encoder, new_doc, &id);
		if (state->keeps_old_key)
			mcdc_dispatch_insert(sink, new_doc, 0);
		else
			move_document(sink, old_doc, new_doc);
	}
	else if (state->keeps_old_key && sink->key != NIL && !mcdc_sink_key_is_id(sink) &&
			 !mcdc_document_keys_equal(sink->key, old_doc, new_doc))
	{
		id = mcdc_generate_row_id(sink->encoder);
		new_doc = mcdc_finish_document(sink->encoder, new_doc, &id);
		mcdc_dispatch_insert(sink, new_doc, 0);
	}
	else
	{
		new_doc = mcdc_finish_document(sink->encoder, new_doc, &old_id);
		update_in_place(sink, old_doc, new_doc);
	}
	mcdc_sink_check_flush_interval(sink);
	return new_doc;
}

void
mcdc_sink_lock(McdcSink *sink, McdcDoc doc)
{
	bson_value_t field =
		mcdc_make_single_field_value(LOCK_FIELD, mcdc_make_bool_value(true));
	McdcWriteOp write = {.kind = MCDC_WRITE_UPDATE,
						 .flags = MCDC_WRITE_HAS_PRECONDITION,
						 .key_hash = hash_id(sink, doc),
						 .modified_bytes = mcdc_doc_size(doc)};
	StringInfoData key = mcdc_open_doc();
	const char *deferral_reason;

	(void) get_modify_state(sink);
	write.body = mcdc_build_update_statement(
		build_precondition_filter(sink, doc, true, NULL, NULL),
		mcdc_query_field("$set", field), false);
	mcdc_dispatcher_add_write(sink->dispatcher, &write);
	mcdc_append_key_filter(&key, sink->document_key, doc);
	write.body = mcdc_build_update_statement(mcdc_close_doc(&key),
											 mcdc_query_field("$unset", field), false);
	mcdc_dispatcher_add_write(sink->dispatcher, &write);

	deferral_reason = mcdc_dispatcher_send_in_transaction(sink->dispatcher);
	if (deferral_reason != NULL)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"cannot lock rows in collection \"%s.%s\" without a MongoDB transaction",
				NameStr(sink->target.database), sink->target.collection),
			errdetail_internal("%s", deferral_reason),
			errhint(
				"Repeat the values that you read in the WHERE clause of the UPDATE, "
				"or lock only local tables, with FOR UPDATE OF."));
}
