/*
 * snapshot.c
 *		Plans, copies and completes a snapshot.
 *
 * The first snapshot of a mirror only inserts.  A later one compares each document with
 * its row, records the keys that it has read, and finally deletes the rows with other
 * keys.  Readers therefore never see an empty table, and unchanged rows are not
 * written.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "client/read/chunk_splitter.h"
#include "client/stream/cluster_time.h"
#include "client/stream/event_search.h"
#include "convert/json/to_json.h"
#include "document/query_builder.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/apply/widening_check.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/snapshot/collection_reader.h"
#include "inbound/snapshot/orphan_rows.h"
#include "inbound/snapshot/snapshot.h"
#include "inbound/snapshot/unique_conflicts.h"
#include "inbound/target/child_table.h"
#include "inbound/target/column_mapping.h"
#include "schema/field_stats.h"
#include "schema/foreign_table.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/history_anchors.h"
#include "sync/catalog/snapshot_state.h"
#include "sync/shmem.h"

#define MAX_CHUNKS 100000

/* Several chunks per worker balance the load, subject to a minimum chunk size. */
#define CHUNKS_PER_WORKER 8
#define MIN_CHUNK_MB 3
#define HIGH_LATENCY_MIN_CHUNK_MB 23

#define CHUNK_ANCHOR_TIMEOUT_MS 1000

/* The parts of a snapshot that depend on the apply mode. */
typedef struct SnapshotRoutine
{
	/* Chunks may be written concurrently. */
	bool parallel_safe;

	/* Returns true if "captured" may have several chunks.  NULL means always. */
	bool (*can_split)(const McdcCapturedCollection *captured,
					  McdcConnection *connection);

	/*
	 * Called before the chunks of "captured" are planned, if the target has rows from
	 * an earlier snapshot.
	 */
	void (*begin_replacement)(McdcCapturedCollection *captured);

	/* Called for each batch of "changes".  Returns those to be written now. */
	List *(*prepare_batch)(McdcCapturedCollection *captured, List *changes);

	/* Called after the last chunk of "target" has been copied.  May be NULL. */
	void (*end_replacement)(McdcTarget *target, McdcConnection *connection);
} SnapshotRoutine;

/* Returns the user's pipeline, which applies only to the first snapshot, or NULL. */
static McdcDoc
get_snapshot_pipeline(const McdcCapturedCollection *captured)
{
	if (!captured->first_snapshot)
		return NULL;
	return mcdc_parse_pipeline_option(captured->target->config.options,
									  MCDC_OPT_SNAPSHOT_PIPELINE);
}

/* Existing rows are looked up by key. */
static void
begin_mirror_replacement(McdcCapturedCollection *captured)
{
	mcdc_build_key_index(captured->target);
}

/*
 * Only the leader may alter the table, and not while chunks are being written.  Changes
 * that could require DDL are therefore moved to the backlog.
 */
static List *
prepare_mirror_batch(McdcCapturedCollection *captured, List *changes)
{
	McdcTarget *target = captured->target;
	McdcWideningCheck check;
	List *writable = NIL;
	List *deferred = NIL;
	ListCell *cell;

	if (captured->replacing)
		mcdc_record_snapshot_keys(captured, changes);

	check = mcdc_begin_widening_check(target);
	foreach(cell, changes)
	{
		McdcChange *change = lfirst(cell);

		if (change->duplicates != NIL && get_snapshot_pipeline(captured) != NULL)
			ereport(
				ERROR, errcode(ERRCODE_CARDINALITY_VIOLATION),
				errmsg(
					"initial_snapshotting_pipeline returned more than one document with _id %s for collection \"%s.%s\"",
					mcdc_format_value_for_message(&change->id), captured->database,
					captured->collection),
				errhint(
					"Change the pipeline so that each document has a distinct _id."));
		if (target->state.key_type == NULL || change->duplicates != NIL ||
			mcdc_change_needs_widening(&check, change))
			deferred = lappend(deferred, change);
		else
			writable = lappend(writable, change);
	}
	mcdc_add_to_backlog(captured, deferred);
	return writable;
}

static void
end_mirror_replacement(McdcTarget *target, McdcConnection *connection)
{
	List *replaced = NIL;
	ListCell *cell;

	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		/* A collection that was dropped during the snapshot was read as empty. */
		if (captured->state == MCDC_COLLECTION_COPYING && captured->replacing &&
			!mcdc_source_collection_is_missing(captured, connection))
			replaced = lappend(replaced, captured);
	}
	if (replaced != NIL)
		mcdc_delete_orphan_rows(target, replaced);
}

/* changelog.c finds the chunk of a key by comparisons that ignore collations. */
static bool
can_split_for_changelog(const McdcCapturedCollection *captured,
						McdcConnection *connection)
{
	const McdcCollection *collection =
		mcdc_find_collection(connection, captured->database, captured->collection);

	return collection != NULL &&
		   !mcdc_doc_get_document(collection->info, "options.collation");
}

/* All earlier documents are logged as deleted, and the snapshot inserts them again. */
static void
begin_changelog_replacement(McdcCapturedCollection *captured)
{
	mcdc_delete_orphan_rows(captured->target, list_make1(captured));
}

static const SnapshotRoutine mirror_routine = {
	.parallel_safe = true,
	.begin_replacement = begin_mirror_replacement,
	.prepare_batch = prepare_mirror_batch,
	.end_replacement = end_mirror_replacement,
};

/* The rows of a changelog have sequence numbers, so only the leader writes them. */
static const SnapshotRoutine changelog_routine = {
	.parallel_safe = false,
	.can_split = can_split_for_changelog,
	.begin_replacement = begin_changelog_replacement,
	.prepare_batch = mcdc_defer_unwritable_changes,
};

static const SnapshotRoutine *
get_snapshot_routine(const McdcTarget *target)
{
	static const SnapshotRoutine *const routines[MCDC_APPLY_MODE_COUNT] = {
		[MCDC_MODE_MIRROR] = &mirror_routine,
		[MCDC_MODE_MIRROR_IGNORE_DELETES] = &mirror_routine,
		[MCDC_MODE_CHANGELOG] = &changelog_routine,
		[MCDC_MODE_CHANGELOG_IGNORE_DELETES] = &changelog_routine,
	};

	return routines[target->config.mode->id];
}

bool
mcdc_can_copy_in_parallel(const McdcTarget *target)
{
	return get_snapshot_routine(target)->parallel_safe;
}

/* Returns the types of the minimum and the maximum _id, which bound all the others. */
static McdcBsonTypeSet
sample_id_types(McdcCapturedCollection *captured, McdcConnection *connection)
{
	McdcBsonTypeSet id_types = 0;

	for (int direction = -1; direction <= 1; direction += 2)
	{
		bson_t *find = mcdc_build_ordered_find(captured, direction);
		McdcCursor *cursor;
		McdcDoc document;

		BSON_APPEND_INT32(find, "limit", 1);
		cursor = mcdc_open_collection_cursor(
			captured, connection, find,
			(McdcReadConcern){.time = captured->start_time});
		if ((document = mcdc_cursor_next(cursor)) != NULL)
		{
			bson_value_t id = mcdc_require_document_id(document);

			id_types |= mcdc_get_id_types(
				&id,
				mcdc_get_mapped_id_column(mcdc_get_column_mapping(captured->target))
					->transforms.legacy_uuid_type);
		}
		mcdc_cursor_close(cursor);
	}
	return id_types;
}

static bool
can_split_collection(const McdcCapturedCollection *captured, McdcConnection *connection)
{
	const SnapshotRoutine *routine = get_snapshot_routine(captured->target);

	return mcdc_get_option_bool(captured->target->config.options,
								MCDC_OPT_INCREMENTAL_SNAPSHOT) &&
		   get_snapshot_pipeline(captured) == NULL &&
		   (routine->can_split == NULL || routine->can_split(captured, connection));
}

static int
choose_chunk_count(const McdcTarget *target, McdcCollectionSize size,
				   int64 worker_count, const McdcConnection *connection)
{
	int64 max_chunk_bytes =
		mcdc_get_option_int(target->config.options, MCDC_OPT_CHUNK_SIZE_MB) << 20;
	int64 min_chunk_mb = (int64) mcdc_scale_by_latency(
		connection, MIN_CHUNK_MB, HIGH_LATENCY_MIN_CHUNK_MB, DBL_MAX);
	int64 cost_bytes = Max(size.bytes, size.documents * MCDC_MIN_DOCUMENT_COST_BYTES);
	int64 chunk_count = size.bytes / max_chunk_bytes + 1;

	if (worker_count > 1 && mcdc_can_copy_in_parallel(target))
		chunk_count = Max(chunk_count, Min(worker_count * CHUNKS_PER_WORKER,
										   cost_bytes / (min_chunk_mb << 20)));
	return (int) Min(chunk_count, MAX_CHUNKS);
}

/*
 * Returns the bounds between the chunks of "captured".  They are those of a parent or a
 * child table if there is one, so that each chunk can be read once for both.
 */
static List *
choose_chunk_bounds(const McdcCapturedCollection *captured, McdcConnection *connection,
					int chunk_count)
{
	List *relatives = mcdc_load_copying_relatives(captured);
	List *bounds = NIL;
	ListCell *cell;

	if ((relatives == NIL && chunk_count == 1) ||
		!can_split_collection(captured, connection))
		return NIL;
	if (relatives == NIL)
		return mcdc_split_collection(
			connection, captured->database, captured->collection, chunk_count,
			(int) mcdc_get_option_int(captured->target->config.options,
									  MCDC_OPT_CHUNK_SAMPLES));
	for_each_from(
		cell,
		mcdc_catalog_list_chunks(((McdcCapturedCollection *) linitial(relatives))->id),
		1)
		bounds = lappend(bounds,
						 unconstify(uint8 *, ((McdcChunkRow *) lfirst(cell))->lower));
	return bounds;
}

void
mcdc_plan_snapshot(McdcCapturedCollection *captured, McdcConnection *connection,
				   int worker_count)
{
	McdcTarget *target = captured->target;
	McdcCollectionSize size = mcdc_fetch_collection_size(connection, captured->database,
														 captured->collection);
	int chunk_count = choose_chunk_count(target, size, worker_count, connection);
	List *bounds;
	McdcBsonTypeSet id_types;

	Assert(captured->state == MCDC_COLLECTION_PENDING);

	/* restart_snapshot_if_replaced() compares this UUID. */
	if (!target->config.reads_stream)
		mcdc_set_captured_collection_uuid(
			captured, mcdc_hash_collection_uuid(mcdc_find_collection(
						  connection, captured->database, captured->collection)));
	if (target->state.key_type == NULL &&
		(id_types = sample_id_types(captured, connection)) != 0)
		mcdc_set_key_type(target, id_types);
	if (captured->replacing)
		get_snapshot_routine(target)->begin_replacement(captured);

	bounds = choose_chunk_bounds(captured, connection, chunk_count);
	for (int i = 0; i <= list_length(bounds); i++)
		mcdc_catalog_insert_chunk(captured->id, i + 1,
								  i > 0 ? list_nth(bounds, i - 1) : NULL,
								  i < list_length(bounds) ? list_nth(bounds, i) : NULL);

	captured->state = MCDC_COLLECTION_COPYING;
	mcdc_save_captured_collection(captured);
	mcdc_catalog_set_collection_size(captured->id, size.documents, size.bytes);
}

static bson_t *
build_pipeline_command(const McdcCapturedCollection *captured, McdcDoc pipeline)
{
	const McdcTargetConfig *config = &captured->target->config;
	bson_t *stages = mcdc_bson_new();
	bson_t *cursor_options = mcdc_bson_new();
	int batch_size = (int) mcdc_get_option_int(config->options, MCDC_OPT_BATCH_SIZE);

	mcdc_append_named_stage(stages, "$match", config->filter);
	mcdc_append_stages(stages, pipeline);
	mcdc_append_stage(stages, MCDC_BSON("$sort", "{", "_id", BCON_INT32(1), "}"));
	if (batch_size > 0)
		BSON_APPEND_INT32(cursor_options, "batchSize", batch_size);
	return MCDC_BSON("aggregate", BCON_UTF8(captured->collection), "pipeline",
					 BCON_ARRAY(stages), "allowDiskUse", BCON_BOOL(true), "cursor",
					 BCON_DOCUMENT(cursor_options));
}

static bson_t *
build_range_command(const McdcCapturedCollection *captured, const McdcChunkRow *chunk)
{
	bson_t *find = mcdc_build_ordered_find(captured, 1);

	mcdc_append_id_range(find, captured->target->config.filter, chunk->lower,
						 chunk->upper);
	if (!bson_has_field(find, "hint"))
		BCON_APPEND(find, "hint", "{", "_id", BCON_INT32(1), "}");
	return find;
}

/*
 * The cursor is ordered by _id.  So it returns no document twice, and documents with
 * the same _id on different shards are adjacent.
 */
static McdcCursor *
open_chunk_cursor(McdcCapturedCollection *captured, List *relatives,
				  const McdcChunkRow *chunk, McdcConnection *connection)
{
	const McdcTargetConfig *config = &captured->target->config;
	McdcDoc pipeline = get_snapshot_pipeline(captured);
	bson_t *command = pipeline ? build_pipeline_command(captured, pipeline) :
								 build_range_command(captured, chunk);
	McdcReadConcern read_concern = {.is_snapshot =
										config->mode->needs_point_in_time_snapshot &&
										config->reads_stream,
									.time = captured->start_time};
	ListCell *cell;

	if (chunk->upper != NULL)
		mcdc_choose_read_projection(captured, connection);
	foreach(cell, relatives)
		read_concern.time = Max(read_concern.time,
								((McdcCapturedCollection *) lfirst(cell))->start_time);
	mcdc_append_shared_projection(command, captured, relatives);
	return mcdc_open_collection_cursor(captured, connection, command, read_concern);
}

/* "arg" is a List of McdcApplyRequests, one for each target that the chunk is read for.
 */
static void
write_document_batch(List *changes, int64 size_bytes, void *arg)
{
	List *requests = arg;
	ListCell *cell;

	foreach(cell, requests)
	{
		const McdcApplyRequest *request = lfirst(cell);
		McdcTarget *target = request->captured->target;

		if (foreach_current_index(cell) == 0)
			mcdc_add_to_counters(target->sync->id,
								 (McdcSyncCounters){size_bytes, list_length(changes)});
		mcdc_apply_or_reject(request, get_snapshot_routine(target)->prepare_batch(
										  request->captured, changes));
	}
}

/*
 * A chunk can reflect changes that are later than the checkpoint.  Records the time of
 * the last of them as the chunk's anchor, so that oplog_divergence.c detects a restore
 * that undoes it.  This is skipped on a sharded cluster, where each search would wait
 * for all shards.
 */
static void
record_chunk_anchor(const McdcCapturedCollection *captured, const McdcChunkRow *chunk,
					McdcConnection *connection)
{
	/* The last range without events that this process found, to search it only once. */
	static struct
	{
		int32 collection_id;
		McdcClusterTime after;
		McdcClusterTime until;
	} idle_range;
	const McdcTarget *target = captured->target;
	McdcSearchScope scope = {connection, captured->database, captured->collection};
	McdcClusterTime anchored_time;
	McdcClusterTime after;
	McdcClusterTime now;
	McdcSearchResult result;

	if (!target->config.reads_stream || mcdc_get_topology(connection)->sharded)
		return;
	anchored_time =
		mcdc_catalog_get_anchored_time(target->sync->name, captured->id, chunk->number);
	anchored_time = Max(anchored_time, captured->start_time);
	after =
		idle_range.collection_id == captured->id && idle_range.after == anchored_time ?
			idle_range.until :
			anchored_time;
	now = mcdc_fetch_cluster_time(connection, NULL);
	scope.max_batch_size =
		(int) mcdc_get_option_int(target->config.options, MCDC_OPT_POLL_MAX_BATCH_SIZE);
	result = mcdc_find_last_event(&scope, after, now, CHUNK_ANCHOR_TIMEOUT_MS);
	if (result.event_time != 0)
		mcdc_catalog_set_chunk_anchor(captured->id, chunk->number, result.event_time);
	else if (result.unsearched_time == 0)
		idle_range = (typeof(idle_range)){captured->id, anchored_time, now};
}

static McdcCapturedCollection *
get_chunk_collection(const McdcTarget *target, const McdcChunkRow *chunk)
{
	ListCell *cell;

	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (captured->id == chunk->collection_id)
			return captured;
	}
	elog(ERROR, "chunk %d belongs to unknown captured collection %d", chunk->number,
		 chunk->collection_id);
}

static McdcApplyRequest *
make_copy_request(McdcCapturedCollection *captured)
{
	const McdcTarget *target = captured->target;
	McdcApplyRequest *request = palloc(sizeof(McdcApplyRequest));

	*request = (McdcApplyRequest){.captured = captured,
								  .insert_only = target->config.mode->append_only ||
												 !captured->replacing,
								  .in_snapshot = true};

	/*
	 * A table that fits in shared buffers stays there, which speeds up its index build.
	 * A larger one is written through a buffer ring, except with a dead-letter table:
	 * the ring's buffer pin would have to survive the rollback of a subtransaction.
	 */
	if (request->insert_only && !target->config.dead_letter_enabled &&
		mcdc_catalog_get_copying_bytes(target->id) / BLCKSZ > NBuffers / 2)
		request->bulk_insert_state = GetBulkInsertState();
	return request;
}

void
mcdc_copy_chunk(McdcTarget *target, const McdcChunkRow *chunk,
				McdcConnection *connection)
{
	McdcCapturedCollection *captured = get_chunk_collection(target, chunk);
	List *requests = list_make1(make_copy_request(captured));
	List *relatives = NIL;
	bool group_duplicates =
		!target->config.mode->append_only && (mcdc_get_topology(connection)->sharded ||
											  get_snapshot_pipeline(captured) != NULL);
	McdcCursor *cursor;
	McdcClusterTime read_time;
	int64 document_count;
	ListCell *cell;

	foreach(cell, mcdc_load_copying_relatives(captured))
	{
		McdcCapturedCollection *relative = lfirst(cell);

		if (!mcdc_catalog_claim_equal_chunk(relative->id, chunk))
			continue;
		relatives = lappend(relatives, relative);
		requests = lappend(requests, make_copy_request(relative));
	}
	cursor = open_chunk_cursor(captured, relatives, chunk, connection);
	document_count = mcdc_read_document_batches(cursor, group_duplicates,
												write_document_batch, requests);
	read_time = mcdc_cursor_get_read_time(cursor);
	mcdc_cursor_close(cursor);

	foreach(cell, requests)
	{
		const McdcApplyRequest *request = lfirst(cell);
		McdcChunkRow copied = *chunk;

		copied.collection_id = request->captured->id;
		copied.table_id = request->captured->target->id;
		mcdc_catalog_complete_chunk(&copied, document_count, read_time);
		(void) mcdc_resolve_unique_conflicts(request->captured->target, connection);
		record_chunk_anchor(request->captured, &copied, connection);
		if (request->bulk_insert_state != NULL)
			FreeBulkInsertState(request->bulk_insert_state);
	}
}

/*
 * A collection that was dropped or replaced during its snapshot was read as empty, or
 * as a mix of two collections.  This detects that for a target without a change stream.
 */
static void
restart_snapshot_if_replaced(McdcCapturedCollection *captured,
							 McdcConnection *connection)
{
	const McdcTarget *target = captured->target;
	const McdcCollection *collection =
		mcdc_find_collection(connection, captured->database, captured->collection);

	if (collection == NULL || strcmp(collection->type, "collection") != 0)
		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
			errmsg("collection \"%s.%s\" was dropped before its snapshot was complete",
				   captured->database, captured->collection),
			errhint(
				"SELECT mongo_cdc.resync(%s, %s) copies the collections that exist now.",
				quote_literal_cstr(target->sync->name),
				quote_literal_cstr(mcdc_get_qualified_name(target->relid))));
	if (!mcdc_collection_was_dropped(collection, captured->uuid_hash))
		return;
	mcdc_catalog_delete_snapshot_state(captured->id);
	captured->state = MCDC_COLLECTION_PENDING;
	captured->start_time = mcdc_fetch_cluster_time(connection, NULL);
	captured->replacing = true;
	mcdc_save_captured_collection(captured);
}

void
mcdc_complete_snapshot(McdcTarget *target, McdcConnection *connection)
{
	const SnapshotRoutine *routine = get_snapshot_routine(target);
	McdcStreamOptions stream_options =
		mcdc_get_selector_stream_options(&target->config.selector);
	McdcClusterTime end_time =
		target->config.reads_stream ?
			mcdc_fetch_cluster_time(connection, &stream_options) :
			0;
	ListCell *cell;

	mcdc_build_key_index(target);
	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (captured->state == MCDC_COLLECTION_COPYING && !target->config.reads_stream)
			restart_snapshot_if_replaced(captured, connection);
	}
	if (routine->end_replacement != NULL)
		routine->end_replacement(target, connection);

	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (captured->state != MCDC_COLLECTION_COPYING)
			continue;
		captured->state = MCDC_COLLECTION_CATCHING_UP;
		captured->snapshot_end_time = end_time;
		captured->first_snapshot = false;
		mcdc_save_captured_collection(captured);
		mcdc_catalog_complete_snapshot(captured->id);
	}
}
