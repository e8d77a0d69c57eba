/*
 * table_reader.c
 *		Turns a McdcReadRequest into one find or aggregate command for each collection.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/memutils.h"

#include "client/read/chunk_splitter.h"
#include "client/write/write_dispatcher.h"
#include "convert/json/json.h"
#include "document/query_builder.h"
#include "fdw/source/collection_stats.h"
#include "fdw/source/table_reader.h"

/* Number of whole documents with which the column names are compared. */
#define NAME_CHECK_SAMPLE_SIZE 20

McdcTableReader *
mcdc_table_reader_create(Oid relid, Oid user_id, List *needed_columns,
						 CommandId command_id)
{
	McdcTableReader *reader = palloc0(sizeof(McdcTableReader));

	if (!OidIsValid(user_id))
		user_id = GetUserId();
	reader->descriptor = mcdc_acquire_scan_descriptor(relid, user_id, needed_columns);
	reader->table = reader->descriptor->table;
	reader->connection = mcdc_get_connection(reader->table->server_id, user_id);
	reader->row_metadata.database = reader->table->selector.database.text;
	reader->row_metadata.collection = reader->table->selector.collection.text;

	/*
	 * The user may be reading through a view that hides the row, so errors must not
	 * show its values.
	 */
	reader->row_metadata.confidential =
		pg_class_aclcheck(relid, GetUserId(), ACL_SELECT) != ACLCHECK_OK;
	reader->root = reader;
	reader->context = CurrentMemoryContext;
	reader->command_id = command_id;
	return reader;
}

void
mcdc_table_reader_end(McdcTableReader *reader)
{
	mcdc_table_reader_stop(reader);
	mcdc_release_scan_descriptor(reader->descriptor);
}

bool
mcdc_can_use_simple_collation(McdcTableReader *reader)
{
	const McdcForeignTable *table = reader->table;
	const McdcCollectionStats *stats =
		mcdc_get_collection_stats(table, reader->connection);
	ListCell *cell;

	if (!stats->known || stats->has_default_collation)
		return false;
	if (reader->collation_confirmed ||
		(table->filter == NULL && table->pipeline == NULL))
		return true;

	/*
	 * Do not rely on cached statistics here: overriding a default collation would
	 * change the meaning of the filter or pipeline option.
	 */
	foreach(cell, mcdc_list_collections_stale_ok(reader->connection, &table->selector))
		if (mcdc_may_have_default_collation(lfirst(cell)))
			return false;
	return reader->collation_confirmed = true;
}

bool
mcdc_table_reader_is_derived(const McdcTableReader *reader)
{
	const McdcCollectionStats *stats =
		mcdc_get_collection_stats(reader->table, reader->connection);

	return reader->table->pipeline != NULL || stats->has_view || !stats->known;
}

/* Returns the batchSize for "request", or 0 for MongoDB's default. */
static int
get_first_batch_size(const McdcTableReader *reader, const McdcReadRequest *request)
{
	int max_size = reader->descriptor->query.batch_size;
	int requested_size =
		(int) Min(Max(request->expected_count, request->limit), PG_INT32_MAX);

	return max_size > 0 && (requested_size == 0 || requested_size > max_size) ?
			   max_size :
			   requested_size;
}

/*
 * Returns true if the cursor must be read to the end at once. A pipeline or a view does
 * not accept noCursorTimeout, so its cursor must never be idle.
 */
static bool
must_drain_cursor(const McdcTableReader *reader)
{
	return reader->descriptor->no_timeout && mcdc_table_reader_is_derived(reader);
}

static void
append_find(bson_t *command, const McdcTableReader *reader,
			const McdcReadRequest *request)
{
	mcdc_append_id_range(command,
						 mcdc_query_and(reader->table->filter, request->filter),
						 request->from, request->to);
	if (request->projection != NULL)
		mcdc_bson_append_doc(command, "projection", request->projection);
	if (request->skip > 0)
		BSON_APPEND_INT64(command, "skip", request->skip);
	if (request->limit > 0)
		BSON_APPEND_INT64(command, "limit", request->limit);
	if (get_first_batch_size(reader, request) > 0)
		BSON_APPEND_INT32(command, "batchSize", get_first_batch_size(reader, request));
	if (reader->descriptor->no_timeout && !must_drain_cursor(reader))
		BSON_APPEND_BOOL(command, "noCursorTimeout", true);
}

static void
append_aggregate(bson_t *command, const McdcTableReader *reader,
				 const McdcReadRequest *request)
{
	const McdcForeignTable *table = reader->table;
	bson_t *pipeline = mcdc_bson_new();
	bson_t *cursor = mcdc_bson_new();

	mcdc_append_named_stage(pipeline, "$match", table->filter);
	mcdc_append_stages(pipeline, table->pipeline);
	mcdc_append_named_stage(pipeline, "$match", request->filter);
	mcdc_append_named_stage(pipeline, "$sort", request->sort);
	if (request->skip > 0)
		mcdc_append_stage(pipeline, MCDC_BSON("$skip", BCON_INT64(request->skip)));
	if (request->limit > 0)
		mcdc_append_stage(pipeline, MCDC_BSON("$limit", BCON_INT64(request->limit)));
	mcdc_append_named_stage(pipeline, "$project", request->projection);
	mcdc_append_stages(pipeline, request->stages);

	if (get_first_batch_size(reader, request) > 0)
		BSON_APPEND_INT32(cursor, "batchSize", get_first_batch_size(reader, request));
	mcdc_bson_append_array(command, "pipeline", bson_get_data(pipeline));
	BCON_APPEND(command, "cursor", BCON_DOCUMENT(cursor), "allowDiskUse",
				BCON_BOOL(true));
}

static McdcDoc
build_command(const McdcTableReader *reader, const McdcReadRequest *request,
			  const char *collection)
{
	bson_t *command = mcdc_bson_new();

	/* Before MongoDB 4.4, only an aggregation can sort on disk. */
	bool use_aggregate = reader->table->pipeline || request->stages || request->sort;

	BSON_APPEND_UTF8(command, use_aggregate ? "aggregate" : "find", collection);
	if (use_aggregate)
		append_aggregate(command, reader, request);
	else
		append_find(command, reader, request);
	if (request->simple_collation)
		BCON_APPEND(command, "collation", "{", "locale", "simple", "}");
	return bson_get_data(command);
}

/* Closes the current cursor and opens one on the next collection, if there is one. */
static void
open_next_collection(McdcTableReader *reader)
{
	McdcQuery query = reader->descriptor->query;
	bool reads_other_collections = reader->command_id > FirstCommandId &&
								   mcdc_transaction_has_writes() &&
								   mcdc_table_reader_is_derived(reader);
	const McdcCollection *collection;
	MemoryContext old_context;

	reader->cursor = NULL;
	MemoryContextReset(reader->read_context);
	if (reader->next_collection >= list_length(reader->request_collections))
		return;
	old_context = MemoryContextSwitchTo(reader->read_context);
	reader->collection = collection =
		list_nth(reader->request_collections, reader->next_collection++);
	query.database = collection->database;
	query.to_primary = reader->to_primary;
	query.in_transaction = mcdc_prepare_scan(
		reader->connection, collection->database,
		reads_other_collections ? NULL : collection->name, reader->command_id);
	query.may_be_view = mcdc_may_be_view(reader->table, reader->connection);
	query.command = build_command(reader, &reader->request, collection->name);
	query.stats = &reader->root->stats;
	reader->cursor = mcdc_cursor_open(reader->connection, &query);
	if (must_drain_cursor(reader))
		mcdc_cursor_materialize(reader->cursor);
	MemoryContextSwitchTo(old_context);
}

/*
 * Warns once if the collection does not exist. MongoDB returns an empty result for it,
 * not an error.
 */
static void
warn_if_missing(McdcTableReader *reader)
{
	const McdcForeignTable *table = reader->table;
	McdcConnection *connection = reader->connection;
	const McdcSelector *selector = &table->selector;

	/* A collection that the open transaction has created is not visible outside it. */
	if (reader->root->warned_missing || connection->session.in_transaction)
		return;
	reader->root->warned_missing = true;
	if (mcdc_selector_is_pattern(selector))
	{
		if (reader->collections == NIL)
			ereport(WARNING, errcode(ERRCODE_UNDEFINED_TABLE),
					errmsg("no collection matches \"%s.%s\" on MongoDB server \"%s\"",
						   selector->database.text, selector->collection.text,
						   NameStr(connection->server_name)),
					errhint("A pattern must match the whole name."));
	}
	else if ((reader->request.filter == NULL ||
			  !mcdc_get_collection_stats(table, connection)->exists) &&
			 mcdc_list_collections_stale_ok(connection, selector) == NIL)
		mcdc_report_missing_collection(WARNING, connection, selector->database.text,
									   selector->collection.text);
}

static McdcDoc
fetch_next_document(McdcTableReader *reader)
{
	while (reader->cursor != NULL)
	{
		McdcDoc doc = mcdc_cursor_next(reader->cursor);

		if (likely(doc != NULL))
		{
			reader->root->found_any = true;
			reader->request.if_empty = NULL;
			reader->row_metadata.database = reader->collection->database;
			reader->row_metadata.collection = reader->collection->name;
			return doc;
		}
		open_next_collection(reader);
	}
	return NULL;
}

static void
begin_read(McdcTableReader *reader, const McdcReadRequest *request)
{
	reader->request = *request;
	reader->request_collections = reader->collections;
	reader->next_collection = 0;
	if (request->filter == mcdc_query_match_none)
		reader->request_collections = NIL;
	else if (request->collection != NULL)
		reader->request_collections =
			list_make1(unconstify(McdcCollection *, request->collection));
	open_next_collection(reader);
}

McdcDoc
mcdc_table_reader_next(McdcTableReader *reader)
{
	McdcDoc doc = fetch_next_document(reader);

	if (likely(doc != NULL))
		return doc;
	if (!reader->root->found_any)
		warn_if_missing(reader);
	if (reader->request.if_empty == NULL || reader->root->sent_if_empty)
		return NULL;
	reader->root->sent_if_empty = true;
	begin_read(reader, reader->request.if_empty);
	return fetch_next_document(reader);
}

void
mcdc_table_reader_stop(McdcTableReader *reader)
{
	reader->cursor = NULL;
	if (reader->read_context != NULL)
		MemoryContextReset(reader->read_context);
}

/*
 * Returns false if the request in progress failed as unauthorized. A role that only
 * inserts does not need the find privilege.
 */
static bool
has_read_privilege(McdcTableReader *reader)
{
	McdcRemoteError *error =
		reader->cursor ? mcdc_cursor_wait_for_first_reply(reader->cursor) : NULL;

	if (error != NULL && error->code != MCDC_UNAUTHORIZED)
		mcdc_raise_remote_error(error, NameStr(reader->connection->server_name));
	return error == NULL;
}

/*
 * Compares the column names with a sample of whole documents. A projection or a filter
 * would hide a field whose name differs only in case.
 */
static void
check_column_names(McdcTableReader *reader)
{
	McdcCursorStats stats = reader->stats;
	List *docs = NIL;
	McdcDoc doc;

	begin_read(reader, &(McdcReadRequest){.limit = NAME_CHECK_SAMPLE_SIZE});
	if (!has_read_privilege(reader))
	{
		mcdc_mark_column_names_checked(reader->table, reader->connection);
		return;
	}
	while (list_length(docs) < NAME_CHECK_SAMPLE_SIZE &&
		   (doc = fetch_next_document(reader)) != NULL)
		docs = lappend(docs, unconstify(uint8 *, mcdc_doc_copy(doc)));
	if (docs != NIL)
	{
		mcdc_check_case_folded_names(reader->descriptor->row_decoder, docs,
									 &reader->row_metadata);
		mcdc_mark_column_names_checked(reader->table, reader->connection);
	}
	list_free_deep(docs);

	/* Exclude the sample from the round trips and bytes that EXPLAIN shows. */
	stats.retries = reader->stats.retries;
	reader->stats = stats;
}

/*
 * Resolves the table's collections and checks its column names, before the first read.
 */
static void
prepare_reader(McdcTableReader *reader)
{
	MemoryContext old_context = MemoryContextSwitchTo(reader->context);
	const McdcSelector *selector = &reader->table->selector;

	reader->read_context =
		AllocSetContextCreate(reader->context, "MongoDB read", ALLOCSET_SMALL_SIZES);
	if (mcdc_selector_is_pattern(selector))
		reader->collections =
			mcdc_list_visible_collections(reader->connection, selector);
	else
	{
		McdcCollection *collection = palloc0(sizeof(McdcCollection));

		collection->database = selector->database.text;
		collection->name = selector->collection.text;
		reader->collections = list_make1(collection);
	}
	if (mcdc_may_have_case_folded_names(reader->descriptor->row_decoder) &&
		!mcdc_column_names_are_checked(reader->table, reader->connection))
		check_column_names(reader);
	reader->prepared = true;
	MemoryContextSwitchTo(old_context);
}

List *
mcdc_table_reader_get_collections(McdcTableReader *reader)
{
	if (!reader->prepared)
		prepare_reader(reader);
	return reader->collections;
}

void
mcdc_check_column_names(const McdcForeignTable *table, McdcConnection *connection)
{
	McdcTableReader *reader;

	if (mcdc_column_names_are_checked(table, connection))
		return;

	/* The sample need not see this transaction's writes, which may be deferred. */
	reader = mcdc_table_reader_create(table->relid, connection->user_id, NIL,
									  FirstCommandId);
	prepare_reader(reader);
	mcdc_table_reader_end(reader);
}

McdcTableReader *
mcdc_table_reader_clone(McdcTableReader *reader)
{
	McdcTableReader *clone = palloc(sizeof(McdcTableReader));

	(void) mcdc_table_reader_get_collections(reader);
	*clone = *reader;
	clone->read_context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB read",
												ALLOCSET_SMALL_SIZES);
	return clone;
}

void
mcdc_table_reader_start(McdcTableReader *reader, const McdcReadRequest *request)
{
	(void) mcdc_table_reader_get_collections(reader);
	begin_read(reader, request);
}

/* The decoder does not set the entries of dropped columns. */
static inline void
clear_slot(const McdcTableReader *reader, TupleTableSlot *slot)
{
	ExecClearTuple(slot);
	if (reader->table->ncolumns < slot->tts_tupleDescriptor->natts)
		memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts);
}

bool
mcdc_table_reader_store_next_row(McdcTableReader *reader, TupleTableSlot *slot)
{
	clear_slot(reader, slot);
	if (mcdc_decode_next_row(reader->descriptor->row_decoder, slot->tts_values,
							 slot->tts_isnull) == NULL)
		return false;
	ExecStoreVirtualTuple(slot);
	return true;
}

void
mcdc_table_reader_store_row(McdcTableReader *reader, McdcDoc doc, TupleTableSlot *slot)
{
	Assert(reader->table->unwind_paths == NIL);
	clear_slot(reader, slot);
	mcdc_decode_row(reader->descriptor->row_decoder, doc, &reader->row_metadata,
					slot->tts_values, slot->tts_isnull);
	ExecStoreVirtualTuple(slot);
}

void
mcdc_table_reader_serialize(const McdcTableReader *reader, McdcDoc doc, StringInfo out)
{
	appendBinaryStringInfo(out, (const char *) doc, (int) mcdc_doc_size(doc));
	if (mcdc_selector_is_pattern(&reader->table->selector))
		appendStringInfo(out, "%s%c%s%c", reader->row_metadata.database, '\0',
						 reader->row_metadata.collection, '\0');
}

McdcDoc
mcdc_table_reader_deserialize(McdcTableReader *reader, const char **position)
{
	McdcDoc doc = (McdcDoc) *position;

	*position += mcdc_doc_size(doc);
	if (mcdc_selector_is_pattern(&reader->table->selector))
	{
		reader->row_metadata.database = *position;
		reader->row_metadata.collection = *position + strlen(*position) + 1;
		*position = reader->row_metadata.collection +
					strlen(reader->row_metadata.collection) + 1;
	}
	return doc;
}

void
mcdc_explain_command(const char *label, const McdcTableReader *reader,
					 const McdcReadRequest *request, ExplainState *es)
{
	ExplainPropertyText(
		label,
		request->filter == mcdc_query_match_none ?
			"none" :
			mcdc_doc_to_json(build_command(reader, request,
										   reader->table->selector.collection.text)),
		es);
}

void
mcdc_explain_read_request(const McdcTableReader *reader, const McdcReadRequest *request,
						  ExplainState *es)
{
	ExplainPropertyText("MongoDB Database", reader->table->selector.database.text, es);
	mcdc_explain_command("MongoDB Command", reader, request, es);
	if (!es->analyze)
		return;
	ExplainPropertyInteger("Round Trips", NULL, reader->stats.round_trips, es);
	ExplainPropertyInteger("Retries", NULL, reader->stats.retries, es);
	if (es->verbose)
		ExplainPropertyInteger("Received", "bytes", reader->stats.bytes, es);
}
