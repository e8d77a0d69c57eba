/*
 * upsert.c
 *		Upserts and deletes by primary key.
 *
 * An upsert preserves the BSON type of each stored field, and writes NULL only to a
 * document that already exists.  Update operators cannot express that and an update
 * pipeline is slow, so each batch first fetches its stored documents with one query.
 * They determine only the form of the writes: every write sets every column, so it is
 * correct even if the document has changed since the fetch.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "convert/encode/encode_value.h"
#include "document/query_builder.h"
#include "sink/sink_internal.h"

/* A batch is split if its stored documents exceed this size. */
#define MAX_FETCHED_BYTES (16 * 1024 * 1024)

/* The state of one key within a batch.  The indexes refer to buffered_rows. */
typedef struct KeyState
{
	McdcKeyDigest hash;
	int deleted_before; /* rows below this index are deleted; -1 if no delete */
	int last_row_index; /* of the last row with this key */
	McdcDoc stored_doc; /* as fetched or last written; NULL if there is none */
} KeyState;

typedef struct BufferedRow
{
	McdcTuple row;
	McdcDoc key; /* a document with only the key fields */
	KeyState *key_state;
} BufferedRow;

typedef struct UpsertState
{
	/* The arrays have natts elements, and are indexed by attnum - 1. */
	int natts;
	int16 *type_lengths;
	bool *type_by_value;
	uint8 *key_write_modes;
	uint8 *key_and_document_write_modes;
	bson_value_t id_seed; /* see derive_id_from_key() */

	MemoryContext batch_context;
	MemoryContext fetch_context; /* stored documents */
	MemoryContext row_context;
	bool is_flushing; /* prevents reentry from a query in a domain constraint */
	HTAB *key_states;
	List *buffered_rows;
	List *deleted_keys; /* sent first, since a delete violates no unique index */
} UpsertState;

/* OIDs of the foreign tables whose key index this session has checked. */
static List *index_checked_tables;

void
mcdc_sink_ensure_key_index(McdcSink *sink)
{
	List *names = NIL;
	bool has_id = false;
	MemoryContext old_context;
	ListCell *cell;

	foreach(cell, sink->key)
	{
		const char *name = ((McdcKeyField *) lfirst(cell))->dotted_name;

		has_id |= strcmp(name, "_id") == 0;
		names = lappend(names, unconstify(char *, name));
	}
	if (!has_id)
		mcdc_ensure_key_index(&sink->target, names);
	old_context = MemoryContextSwitchTo(TopMemoryContext);
	index_checked_tables =
		list_append_unique_oid(index_checked_tables, sink->spec.table->relid);
	MemoryContextSwitchTo(old_context);
}

static void
init_column_info(UpsertState *state, const McdcSink *sink)
{
	const McdcForeignTable *table = sink->spec.table;
	int natts = state->natts = table->columns[table->ncolumns - 1].attnum;

	state->type_lengths = palloc0(sizeof(int16) * natts);
	state->type_by_value = palloc0(sizeof(bool) * natts);
	state->key_write_modes = memset(palloc(natts), MCDC_COLUMN_SKIPPED, natts);
	state->key_and_document_write_modes =
		memset(palloc(natts), MCDC_COLUMN_SKIPPED, natts);
	for (int i = 0; i < table->ncolumns; i++)
	{
		const McdcColumn *column = &table->columns[i];
		int index = column->attnum - 1;
		bool in_key = list_member_ptr(sink->spec.key, column);

		get_typlenbyval(column->type, &state->type_lengths[index],
						&state->type_by_value[index]);
		if (in_key)
			state->key_write_modes[index] = MCDC_COLUMN_ASSIGNED;
		if (in_key || column->metadata == MCDC_META_DOCUMENT)
			state->key_and_document_write_modes[index] = MCDC_COLUMN_ASSIGNED;
	}
}

/* Returns the state of "sink", and creates it on the first call. */
static UpsertState *
get_upsert_state(McdcSink *sink)
{
	MemoryContext old_context;
	UpsertState *state;

	if (likely(sink->upsert_state != NULL))
		return sink->upsert_state;
	old_context = MemoryContextSwitchTo(sink->context);
	state = palloc0(sizeof(UpsertState));
	init_column_info(state, sink);
	state->id_seed = mcdc_generate_object_id();
	state->batch_context = AllocSetContextCreate(sink->context, "MongoDB upsert batch",
												 ALLOCSET_DEFAULT_SIZES);
	state->fetch_context = AllocSetContextCreate(
		sink->context, "MongoDB stored documents", ALLOCSET_DEFAULT_SIZES);
	state->row_context = AllocSetContextCreate(sink->context, "MongoDB upsert row",
											   ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(old_context);
	return sink->upsert_state = state;
}

/*
 * Returns a document with the primary key of "row", or NULL if the key is a null "_id",
 * which is generated on insert.  A null in any other key column is an error.
 */
static McdcDoc
encode_key(McdcSink *sink, const McdcTuple *row)
{
	McdcTuple key_columns = {row->data, sink->upsert_state->key_write_modes};
	McdcDoc key;
	ListCell *cell;

	foreach(cell, sink->spec.key)
	{
		if (row->data.nulls[((McdcColumn *) lfirst(cell))->attnum - 1])
			key_columns.write_modes = sink->upsert_state->key_and_document_write_modes;
	}
	sink->is_encoding_argument = true;
	key = mcdc_encode_row(sink->encoder, &key_columns, NULL, MCDC_ENCODE_INSERT);
	sink->is_encoding_argument = false;
	foreach(cell, sink->spec.key)
	{
		const McdcColumn *column = lfirst(cell);
		bson_value_t value;

		if (!row->data.nulls[column->attnum - 1] ||
			mcdc_path_find(key, mcdc_get_column_path(column), &value))
			continue;
		if (mcdc_column_is_id(column))
			return NULL;
		ereport(
			ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
			errmsg(
				"null value in column \"%s\", which is in the primary key of foreign table \"%s\"",
				column->name, get_rel_name(sink->spec.table->relid)));
	}
	return key;
}

McdcDoc
mcdc_sink_encode(McdcSink *sink, const McdcTuple *row, bool key_only)
{
	(void) get_upsert_state(sink);
	return key_only ? encode_key(sink, row) :
					  mcdc_encode_row(sink->encoder, row, NULL, MCDC_ENCODE_INSERT);
}

/*
 * Returns an "_id" for a new document.  An ObjectId is derived from the key hash, so
 * that a later row of the statement with the same key gets the same one.
 */
static bson_value_t
derive_id_from_key(const McdcSink *sink, const KeyState *key_state)
{
	bson_value_t id = mcdc_generate_row_id(sink->encoder);

	if (id.value_type != BSON_TYPE_OID)
		return id;
	id = sink->upsert_state->id_seed;
	for (int i = 0; i < sizeof(uint64); i++)
		id.value.v_oid.bytes[4 + i] ^= (uint8) (key_state->hash.words[0] >> (8 * i));
	return id;
}

/*
 * Appends "table_filter" to "filter", inside two $nor so that an upsert does not copy
 * its equality conditions into the new document.
 */
static void
append_table_filter(StringInfo filter, McdcDoc table_filter)
{
	StringInfoData inner = mcdc_open_doc();
	StringInfoData outer = mcdc_open_doc();
	bson_value_t value = mcdc_make_doc_value(table_filter);

	mcdc_append_field(&inner, "0", &value);
	value = mcdc_close_array(&inner);
	mcdc_append_query_operator(&outer, "0", "$nor", &value);
	value = mcdc_close_array(&outer);
	mcdc_append_field(filter, "$nor", &value);
}

/*
 * Returns a filter for the primary key and the shard key of "doc".  Unless
 * "required_path" is NULL, that field must also exist.
 */
static McdcDoc
build_upsert_filter(const McdcSink *sink, McdcDoc doc, const char *required_path)
{
	StringInfoData filter = mcdc_open_doc();
	bson_value_t true_value = mcdc_make_bool_value(true);
	ListCell *cell;

	mcdc_append_key_filter(&filter, sink->key, doc);
	foreach(cell, sink->shard_key)
	{
		if (!mcdc_key_has_field(sink->key,
								((McdcKeyField *) lfirst(cell))->dotted_name))
			mcdc_append_key_filter(&filter, list_make1(lfirst(cell)), doc);
	}
	if (sink->spec.table->filter != NULL)
		append_table_filter(&filter, sink->spec.table->filter);
	if (required_path != NULL)
		mcdc_append_query_operator(&filter, required_path, "$exists", &true_value);
	return mcdc_close_doc(&filter);
}

/* Sets the fields in "nulls", an open document, if "doc" exists in the collection. */
static void
dispatch_null_update(McdcSink *sink, McdcWriteOp write, McdcDoc doc, StringInfo nulls,
					 const char *required_path)
{
	McdcDocumentDiff diff = {.set = mcdc_close_doc(nulls)};

	write.body = mcdc_build_update_statement(
		build_upsert_filter(sink, doc, required_path),
		mcdc_build_update_operators(&diff, doc, false), false);
	mcdc_dispatcher_add_write(sink->dispatcher, &write);
}

/*
 * Writes the NULLs that the encoder omitted because the fetched document lacked their
 * fields, in case those fields have been added since.
 */
static void
dispatch_omitted_nulls(McdcSink *sink, McdcWriteOp write, McdcDoc doc)
{
	StringInfoData top_level_nulls = mcdc_make_small_buffer();
	ListCell *cell;

	mcdc_begin_doc(&top_level_nulls);
	foreach(cell, mcdc_get_omitted_null_paths(sink->encoder))
	{
		const McdcPath *path = lfirst(cell);
		const char *dotted_name = mcdc_path_to_dot_notation(path);
		StringInfoData nested_null;

		if (dotted_name == NULL || mcdc_key_has_field(sink->shard_key, dotted_name))
			continue;
		if (path->component_count == 1)
		{
			mcdc_append_field_header(&top_level_nulls, BSON_TYPE_NULL, dotted_name);
			continue;
		}
		nested_null = mcdc_open_doc();
		mcdc_append_field_header(&nested_null, BSON_TYPE_NULL, dotted_name);
		dispatch_null_update(sink, write, doc, &nested_null, dotted_name);
	}
	if (top_level_nulls.len > sizeof(int32))
		dispatch_null_update(sink, write, doc, &top_level_nulls, NULL);
}

/*
 * Returns the upsert that applies "diff", or that replaces the document if "diff" is
 * NULL.  Invalidates diff->set.
 */
static McdcDoc
build_upsert_statement(const McdcSink *sink, McdcDoc old_doc, McdcDoc new_doc,
					   const McdcDocumentDiff *diff)
{
	McdcDoc filter = build_upsert_filter(sink, old_doc ? old_doc : new_doc, NULL);

	if (diff == NULL)
		return mcdc_build_update_statement(filter, new_doc, true);
	return mcdc_move_into_update_statement(
		filter,
		mcdc_move_into_update_operators(diff, new_doc, !mcdc_sink_key_is_id(sink)),
		true);
}

/* Dispatches the upsert of "buffered_row", and returns the resulting document. */
static McdcDoc
dispatch_upsert(McdcSink *sink, BufferedRow *buffered_row, bool needs_result)
{
	const KeyState *key_state = buffered_row->key_state;
	McdcDoc old_doc =
		unlikely(sink->staging_state != NULL) ?
			mcdc_get_staged_document(sink, key_state->hash, key_state->stored_doc) :
			key_state->stored_doc;
	McdcDoc new_doc =
		mcdc_encode_row(sink->encoder, &buffered_row->row, old_doc, MCDC_ENCODE_INSERT);
	McdcWriteOp write = {.kind = MCDC_WRITE_UPDATE,
						 .key_hash = (uint32) buffered_row->key_state->hash.words[0]};
	McdcDocumentDiff diff;
	bool is_replacement =
		mcdc_row_had_document_value(sink->encoder) ||
		!mcdc_diff_documents(sink->encoder, old_doc ? old_doc : mcdc_empty_doc, new_doc,
							 true, &diff);
	bson_value_t id;

	/* A stored document keeps its "_id", even if the row has a different one. */
	if (!(old_doc && mcdc_find_field(old_doc, "_id", &id)) &&
		!mcdc_find_field(new_doc, "_id", &id))
		id = is_replacement || needs_result ?
				 derive_id_from_key(sink, buffered_row->key_state) :
				 mcdc_generate_row_id(sink->encoder);
	new_doc = mcdc_finish_document(sink->encoder, new_doc, &id);
	if (unlikely(sink->staging_state != NULL) &&
		mcdc_stage_document(sink, key_state->hash, old_doc, new_doc))
		return new_doc;

	if (!is_replacement)
		dispatch_omitted_nulls(sink, write, old_doc ? old_doc : new_doc);
	if (old_doc && sink->shard_key != NIL &&
		!mcdc_document_keys_equal(sink->shard_key, old_doc, new_doc))
		write.flags = MCDC_WRITE_SEPARATE_COMMAND;
	write.row_count = 1;
	write.modified_bytes = old_doc ? mcdc_doc_size(old_doc) : 0;
	write.body =
		build_upsert_statement(sink, old_doc, new_doc, is_replacement ? NULL : &diff);
	mcdc_dispatcher_add_write(sink->dispatcher, &write);
	return new_doc;
}

/*
 * Fetches the stored documents for "count" buffered rows from "first_index" on.
 * Returns false if they exceed MAX_FETCHED_BYTES, and the range must be split.
 */
static bool
fetch_stored_docs(McdcSink *sink, int first_index, int count, bool needs_own_writes)
{
	UpsertState *state = sink->upsert_state;
	McdcDoc *keys = palloc(sizeof(McdcDoc) * count);
	McdcCursor *cursor;
	McdcDoc doc;
	int64 fetched_bytes = 0;

	for (int i = 0; i < count; i++)
	{
		BufferedRow *buffered_row = list_nth(state->buffered_rows, first_index + i);

		keys[i] = buffered_row->key;
		buffered_row->key_state->stored_doc = NULL;
	}

	/* Wait for earlier writes: a stale shard key would target the wrong shard. */
	if (sink->shard_key != NIL && !sink->spec.transactional)
		mcdc_dispatcher_finish(sink->dispatcher);
	cursor = mcdc_sink_find(
		sink,
		mcdc_query_and(mcdc_build_key_list_filter(sink->key, keys, count),
					   sink->spec.table->filter),
		NULL, count, needs_own_writes);
	while ((doc = mcdc_cursor_next(cursor)) != NULL)
	{
		McdcKeyDigest hash = mcdc_hash_key(sink->key, doc);
		KeyState *key_state = hash_search(state->key_states, &hash, HASH_FIND, NULL);

		if (key_state == NULL || key_state->stored_doc != NULL ||
			key_state->deleted_before >= 0)
			continue;
		fetched_bytes += mcdc_doc_size(doc);
		if (fetched_bytes > MAX_FETCHED_BYTES && count > 1)
			return false;
		key_state->stored_doc = mcdc_doc_copy(doc);
	}
	mcdc_cursor_close(cursor);
	return true;
}

static void
dispatch_deletes(McdcSink *sink)
{
	/* Older versions of mongos reject a single delete that lacks the shard key. */
	bool many = mcdc_get_topology(sink->spec.connection)->sharded;
	ListCell *cell;

	foreach(cell, sink->upsert_state->deleted_keys)
	{
		StringInfoData filter = mcdc_open_doc();

		if (unlikely(sink->staging_state != NULL))
			mcdc_set_staged_document(sink, mcdc_hash_key(sink->key, lfirst(cell)),
									 NULL);
		mcdc_append_equivalent_key_filter(&filter, sink->key, lfirst(cell));
		mcdc_dispatcher_add_write(sink->dispatcher,
								  &(McdcWriteOp){.kind = MCDC_WRITE_DELETE,
												 .flags = many ? MCDC_WRITE_MANY : 0,
												 .row_count = 1,
												 .body = mcdc_build_delete_statement(
													 mcdc_close_doc(&filter), many)});
	}
}

/*
 * Sets the stored document of "key_state" to a copy of "doc", which may be NULL.  The
 * old one is freed at once, because a key can occur many times in a batch.
 */
static void
replace_stored_doc(KeyState *key_state, McdcDoc doc)
{
	McdcDoc old_doc = key_state->stored_doc;

	key_state->stored_doc = doc ? mcdc_doc_copy(doc) : NULL;
	if (old_doc != NULL)
		pfree(unconstify(uint8 *, old_doc));
}

/*
 * Dispatches "count" buffered rows from "first_index" on.  If "result" is not NULL,
 * there is one row, and *result is set to its document, copied into "result_context".
 */
static void
dispatch_rows(McdcSink *sink, int first_index, int count, MemoryContext result_context,
			  McdcDoc *result)
{
	UpsertState *state = sink->upsert_state;

	Assert(result == NULL || count == 1);
	MemoryContextReset(state->fetch_context);
	MemoryContextSwitchTo(state->fetch_context);
	if (!fetch_stored_docs(sink, first_index, count,
						   result && !mcdc_sink_key_is_id(sink)))
	{
		dispatch_rows(sink, first_index, count / 2, result_context, NULL);
		dispatch_rows(sink, first_index + count / 2, count - count / 2, result_context,
					  NULL);
		return;
	}
	for (int i = first_index; i < first_index + count; i++)
	{
		BufferedRow *buffered_row = list_nth(state->buffered_rows, i);
		McdcDoc new_doc;

		if (i < buffered_row->key_state->deleted_before)
			continue;
		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(state->row_context);
		MemoryContextSwitchTo(state->row_context);
		sink->current_key = buffered_row->key;
		new_doc = dispatch_upsert(sink, buffered_row, result != NULL);
		sink->current_key = NULL;
		MemoryContextSwitchTo(result ? result_context : state->fetch_context);
		if (result != NULL)
			*result = mcdc_doc_copy(new_doc);
		else
			replace_stored_doc(buffered_row->key_state,
							   buffered_row->key_state->last_row_index > i ? new_doc :
																			 NULL);
	}
}

/* Dispatches all buffered deletes and rows.  "result" is as for dispatch_rows(). */
static void
dispatch_batch(McdcSink *sink, McdcDoc *result)
{
	UpsertState *state = sink->upsert_state;
	MemoryContext old_context;

	if (state == NULL || state->key_states == NULL || state->is_flushing)
		return;
	state->is_flushing = true;
	old_context = MemoryContextSwitchTo(state->batch_context);
	dispatch_deletes(sink);
	if (state->buffered_rows != NIL)
		dispatch_rows(sink, 0, list_length(state->buffered_rows), old_context, result);
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(state->row_context);
	MemoryContextReset(state->fetch_context);
	MemoryContextReset(state->batch_context);
	state->is_flushing = false;
	state->key_states = NULL;
	state->buffered_rows = state->deleted_keys = NIL;
}

void
mcdc_flush_upserts(McdcSink *sink)
{
	dispatch_batch(sink, NULL);
}

/* Finds or creates the KeyState for "hash".  Must be called in batch_context. */
static KeyState *
get_key_state(UpsertState *state, McdcKeyDigest hash)
{
	KeyState *key_state;
	bool found;

	if (state->key_states == NULL)
		state->key_states = mcdc_create_key_hash_table(sizeof(KeyState));
	key_state = hash_search(state->key_states, &hash, HASH_ENTER, &found);
	if (!found)
		*key_state = (KeyState){.hash = hash, .deleted_before = -1};
	return key_state;
}

/* Returns a deep copy of "row" in the current memory context. */
static McdcTuple
copy_row(const UpsertState *state, const McdcTuple *row)
{
	int natts = state->natts;
	Datum *values = palloc((sizeof(Datum) + 2) * natts);
	bool *nulls = memcpy(values + natts, row->data.nulls, natts);

	for (int i = 0; i < natts; i++)
	{
		if (nulls[i] || state->type_lengths[i] == 0 ||
			(row->write_modes && row->write_modes[i] == MCDC_COLUMN_SKIPPED))
			continue;

		/* Detoast, because a TOAST pointer may be invalid by the time of the flush. */
		values[i] = state->type_lengths[i] == -1 ?
						PointerGetDatum(PG_DETOAST_DATUM_COPY(row->data.values[i])) :
						datumCopy(row->data.values[i], state->type_by_value[i],
								  state->type_lengths[i]);
	}
	return (McdcTuple){
		{values, nulls},
		row->write_modes ? memcpy(nulls + natts, row->write_modes, natts) : NULL,
		row->replaces_document,
		list_copy(row->unknown_attnums)};
}

static void
flush_if_full(McdcSink *sink)
{
	const UpsertState *state = sink->upsert_state;

	if (sink->flush_is_suspended)
		return;
	if (!sink->spec.may_buffer ||
		list_length(state->buffered_rows) + list_length(state->deleted_keys) >=
			sink->target.max_rows ||
		mcdc_sink_buffer_is_full(sink, state->batch_context))
	{
		dispatch_batch(sink, NULL);
		if (sink->spec.may_buffer && sink->target.parallelism == 1)
			mcdc_dispatcher_flush(sink->dispatcher);
	}
	mcdc_sink_check_flush_interval(sink);
}

void
mcdc_sink_suspend_flush(McdcSink *sink, bool suspend)
{
	sink->flush_is_suspended = suspend;
	if (sink->upsert_state != NULL)
		flush_if_full(sink);
}

McdcDoc
mcdc_sink_upsert(McdcSink *sink, const McdcTuple *row, bool needs_result)
{
	UpsertState *state = get_upsert_state(sink);
	McdcDoc key = encode_key(sink, row);
	McdcDoc result = NULL;
	McdcKeyDigest hash;
	MemoryContext old_context;
	BufferedRow *buffered_row;

	if (key == NULL)
		return mcdc_sink_insert(sink, row);

	/* An index build would block on our own open MongoDB transaction. */
	if (state->key_states == NULL &&
		!list_member_oid(index_checked_tables, sink->spec.table->relid) &&
		!mcdc_transaction_wrote_collection(&sink->target))
		mcdc_sink_ensure_key_index(sink);
	hash = mcdc_hash_key(sink->key, key);
	old_context = MemoryContextSwitchTo(state->batch_context);
	buffered_row = palloc(sizeof(BufferedRow));
	*buffered_row = (BufferedRow){copy_row(state, row), mcdc_doc_copy(key),
								  get_key_state(state, hash)};
	buffered_row->key_state->last_row_index = list_length(state->buffered_rows);
	state->buffered_rows = lappend(state->buffered_rows, buffered_row);
	MemoryContextSwitchTo(old_context);

	if (needs_result)
		dispatch_batch(sink, &result);
	flush_if_full(sink);
	return result;
}

void
mcdc_sink_delete_by_key(McdcSink *sink, const McdcTuple *row)
{
	UpsertState *state = get_upsert_state(sink);
	McdcDoc key = encode_key(sink, row);
	McdcKeyDigest hash;
	MemoryContext old_context;

	if (key == NULL)
		return;
	hash = mcdc_hash_key(sink->key, key);
	old_context = MemoryContextSwitchTo(state->batch_context);
	get_key_state(state, hash)->deleted_before = list_length(state->buffered_rows);
	state->deleted_keys =
		lappend(state->deleted_keys, unconstify(uint8 *, mcdc_doc_copy(key)));
	MemoryContextSwitchTo(old_context);
	flush_if_full(sink);
}

static bool
is_key_buffered(const UpsertState *state, McdcKeyDigest hash)
{
	return state->key_states != NULL &&
		   hash_search(state->key_states, &hash, HASH_FIND, NULL) != NULL;
}

void
mcdc_sink_change_key(McdcSink *sink, McdcDoc old_key, McdcDoc new_key)
{
	const UpsertState *state = get_upsert_state(sink);
	McdcKeyDigest old_hash = mcdc_hash_key(sink->key, old_key);
	McdcKeyDigest new_hash = mcdc_hash_key(sink->key, new_key);
	StringInfoData filter = mcdc_open_doc();
	StringInfoData new_values = mcdc_open_doc();
	McdcDoc staged_doc;
	ListCell *cell;

	/* The write can precede the buffered rows of all other keys. */
	if (is_key_buffered(state, old_hash) || is_key_buffered(state, new_hash))
		dispatch_batch(sink, NULL);
	if (sink->staging_state != NULL &&
		(staged_doc = mcdc_get_staged_document(sink, old_hash, NULL)) != NULL)
	{
		staged_doc = mcdc_doc_copy(staged_doc);
		mcdc_set_staged_document(sink, old_hash, NULL);
		mcdc_set_staged_document(sink, new_hash, staged_doc);
		return;
	}
	mcdc_append_equivalent_key_filter(&filter, sink->key, old_key);
	foreach(cell, sink->key)
	{
		const McdcKeyField *field = lfirst(cell);
		bson_value_t value = mcdc_get_key_field_value(field, new_key);

		if (strcmp(field->path->components[0], "_id") != 0)
			mcdc_append_field(&new_values, field->dotted_name, &value);
	}
	mcdc_dispatcher_add_write(
		sink->dispatcher,
		&(McdcWriteOp){.kind = MCDC_WRITE_UPDATE,
					   .flags =
						   MCDC_WRITE_CHANGES_KEY |
						   (sink->shard_key != NIL ? MCDC_WRITE_SEPARATE_COMMAND : 0),
					   .row_count = 1,
					   .body = mcdc_build_update_statement(
						   mcdc_close_doc(&filter),
						   mcdc_build_update_operators(
							   &(McdcDocumentDiff){.set = mcdc_close_doc(&new_values)},
							   new_key, false),
						   false)});
}
