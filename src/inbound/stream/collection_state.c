/*
 * collection_state.c
 *		Drops, starts and resyncs captured collections.
 *
 * snapshot.c and inbound_loop.c make the transitions from MCDC_COLLECTION_PENDING to
 * MCDC_COLLECTION_STREAMING.  All others are made here.
 */
#include "postgres.h"

#include "client/stream/cluster_time.h"
#include "client/stream/event_search.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/snapshot/orphan_rows.h"
#include "inbound/stream/collection_state.h"
#include "inbound/stream/event_batch.h"
#include "inbound/stream/shard_tracker.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/rejects.h"
#include "sync/catalog/snapshot_state.h"
#include "sync/catalog/sync_widenings.h"

#define CREATION_SEARCH_TIMEOUT_MS 5000

/* Cancels any snapshot of "captured", and discards its cached UUID and collation. */
static void
reset_collection(McdcCaptureContext *capture, McdcSnapshotScheduler *scheduler,
				 McdcCapturedCollection *captured)
{
	if (captured->state == MCDC_COLLECTION_COPYING)
		mcdc_stop_snapshot_workers(scheduler);

	/* In an append-only table, no later state supersedes the changes in the backlog. */
	if (captured->target->config.mode->append_only)
		while (mcdc_apply_backlog_batch(capture, captured))
			continue;
	mcdc_catalog_delete_snapshot_state(captured->id);
	mcdc_set_captured_collection_uuid(captured, 0);
	if (captured->collation != NULL)
		pfree(unconstify(uint8 *, captured->collation));
	captured->collation = NULL;
}

/* Deletes the rejected and deferred changes of a mirror whose rows are replaced. */
static void
delete_obsolete_changes(const McdcCapturedCollection *captured)
{
	const McdcTarget *target = captured->target;

	if (target->config.mode->append_only)
		return;
	mcdc_catalog_delete_rejects(captured->id);
	if (target->deferring_widening_id != 0 && !target->config.mode->ignores_deletes)
		mcdc_catalog_delete_deferred_keys(target->id, NULL, 0);
}

bool
mcdc_drop_empties_target(const McdcTarget *target)
{
	return !target->config.mode->ignores_deletes &&
		   mcdc_option_equals(target->config.options, MCDC_OPT_ON_DROP, "empty");
}

void
mcdc_mark_collection_dropped(McdcCaptureContext *capture,
							 McdcSnapshotScheduler *scheduler,
							 McdcCapturedCollection *captured)
{
	McdcTarget *target = captured->target;
	bool ignores_deletes = target->config.mode->ignores_deletes;
	bool empties_table = mcdc_drop_empties_target(target);

	if (empties_table)
		mcdc_catalog_set_collection_incomplete(captured->id, false);
	else if (captured->state < MCDC_COLLECTION_STREAMING)
		mcdc_catalog_set_collection_incomplete(captured->id, true);
	reset_collection(capture, scheduler, captured);
	captured->state = MCDC_COLLECTION_DROPPED;
	captured->first_snapshot = false;
	mcdc_save_captured_collection(captured);

	/* A soft delete loses no data, so it does not depend on the option on_drop. */
	if (empties_table || ignores_deletes)
	{
		delete_obsolete_changes(captured);
		mcdc_delete_orphan_rows(target, list_make1(captured));
	}
	ereport(LOG, errmsg("collection \"%s.%s\" of sync \"%s\" has been dropped",
						captured->database, captured->collection, capture->sync->name));
}

/*
 * Starts applying the events of "captured" without a snapshot.  If "has_old_rows" is
 * true, first deletes the rows of the collection that had the same name.
 */
static void
start_from_stream(McdcCapturedCollection *captured, bool has_old_rows)
{
	McdcTarget *target = captured->target;
	bool was_dropped = captured->state == MCDC_COLLECTION_DROPPED;

	/* Until its first snapshot is complete, a table has no index to find rows by. */
	bool needs_snapshot =
		target->state.primary_key_pending && mcdc_target_has_pending_snapshot(target);

	captured->state =
		needs_snapshot ? MCDC_COLLECTION_PENDING : MCDC_COLLECTION_STREAMING;
	captured->replacing = was_dropped;
	mcdc_save_captured_collection(captured);

	if (has_old_rows)
		delete_obsolete_changes(captured);
	if (needs_snapshot)
		return;
	mcdc_build_key_index(target);
	if (has_old_rows)
		mcdc_delete_orphan_rows(target, list_make1(captured));
}

/*
 * Returns true if the collection of "captured" was created after its start time, and
 * was not written to before the stream's position.  The stream then has all its
 * documents.
 */
static bool
is_creation_in_stream(const McdcCaptureContext *capture,
					  const McdcCapturedCollection *captured)
{
	McdcClusterTime time = mcdc_source_get_position(capture->source)->time;
	McdcSearchScope scope = {.connection = capture->connection,
							 .database = captured->database,
							 .collection = captured->collection,
							 .match =
								 bson_get_data(MCDC_BSON("operationType", "create")),
							 .max_batch_size = capture->batch_size};
	McdcSearchResult creation = mcdc_find_last_event(&scope, captured->start_time, time,
													 CREATION_SEARCH_TIMEOUT_MS);
	McdcSearchResult write;

	if (creation.event_time == 0)
		return false;

	/* The stream omits what a replica set wrote before it became a shard. */
	scope.match = bson_get_data(MCDC_BSON("operationType", "insert"));
	write = mcdc_find_last_event(&scope, creation.event_time - 1, time - 1,
								 CREATION_SEARCH_TIMEOUT_MS);
	return write.event_time == 0 && write.unsearched_time == 0;
}

void
mcdc_start_capture(McdcCaptureContext *capture, McdcSnapshotScheduler *scheduler,
				   McdcCapturedCollection *captured)
{
	const McdcTargetConfig *config = &captured->target->config;
	bool was_dropped = captured->state == MCDC_COLLECTION_DROPPED;
	bool is_drop_unconfirmed = false;

	/*
	 * On a sharded cluster, documents can enter a namespace without insert events,
	 * through addShard or movePrimary.  A snapshot omits the changes that precede it,
	 * so a changelog relies on mcdc_classify_drop() for movePrimary.
	 */
	if (capture->is_sharded &&
		(!config->mode->append_only ||
		 (mcdc_may_have_added_shard(capture->shard_tracker, captured->start_time) &&
		  !is_creation_in_stream(capture, captured))))
	{
		McdcClusterTime now =
			mcdc_fetch_cluster_time(capture->connection, &capture->stream_options);

		if (mcdc_source_collection_is_missing(captured, capture->connection))
			is_drop_unconfirmed = was_dropped && !config->mode->append_only;
		else if (config->takes_snapshot)
		{
			mcdc_schedule_snapshot(capture, scheduler, captured, now);
			captured->replacing = was_dropped;
			return;
		}
	}
	if (was_dropped)
		mcdc_catalog_set_collection_incomplete(captured->id, is_drop_unconfirmed);
	start_from_stream(captured, was_dropped && !is_drop_unconfirmed);
}

void
mcdc_schedule_snapshot(McdcCaptureContext *capture, McdcSnapshotScheduler *scheduler,
					   McdcCapturedCollection *captured, McdcClusterTime start_time)
{
	mcdc_catalog_set_collection_incomplete(captured->id, false);
	reset_collection(capture, scheduler, captured);
	delete_obsolete_changes(captured);
	captured->state = MCDC_COLLECTION_PENDING;
	captured->start_time = start_time;
	captured->replacing = true;
	mcdc_save_captured_collection(captured);
}

/*
 * Removes the collections that the selector no longer matches.  Returns true if there
 * were any.
 */
static bool
remove_unmatched_collections(McdcTarget *target)
{
	List *collections = list_copy(target->collections);
	ListCell *cell;

	foreach(cell, collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (!mcdc_selector_matches(&target->config.selector, captured->database,
								   captured->collection))
			mcdc_remove_captured_collection(captured);
	}
	return list_length(target->collections) < list_length(collections);
}

void
mcdc_restart_target(McdcCaptureContext *capture, McdcSnapshotScheduler *scheduler,
					McdcTarget *target, bool resync)
{
	const McdcSelector *selector = &target->config.selector;
	McdcStreamOptions scope = mcdc_get_selector_stream_options(selector);
	McdcClusterTime now = mcdc_fetch_cluster_time(
		capture->connection, target->config.reads_stream ? &scope : NULL);
	bool has_removed_collections = remove_unmatched_collections(target);
	List *missing_collections = list_copy(target->collections);
	ListCell *cell;

	foreach(cell, mcdc_list_collections(capture->connection, selector))
	{
		const McdcCollection *collection = lfirst(cell);
		McdcCapturedCollection *captured = mcdc_find_captured_collection(
			target, collection->database, collection->name);

		if (strcmp(collection->type, "collection") != 0)
			continue;
		if (captured == NULL)
			captured = mcdc_add_captured_collection(
				target, collection->database, collection->name,
				MCDC_COLLECTION_STREAMING, resync ? now : target->state.start_time,
				false);
		missing_collections = list_delete_ptr(missing_collections, captured);
		if (resync)
			mcdc_schedule_snapshot(capture, scheduler, captured, now);
	}
	if (target->collections == NIL && !mcdc_selector_is_pattern(selector))
		(void) mcdc_add_captured_collection(target, scope.database, scope.collection,
											MCDC_COLLECTION_DROPPED, now, false);

	if (resync)
	{
		foreach(cell, missing_collections)
		{
			McdcCapturedCollection *captured = lfirst(cell);

			mcdc_confirm_collection_missing(captured, capture->connection);

			/* The events between the checkpoint and the drop are skipped. */
			if (captured->state != MCDC_COLLECTION_DROPPED)
				mcdc_catalog_set_collection_incomplete(captured->id, true);
			captured->start_time = now;
			mcdc_mark_collection_dropped(capture, scheduler, captured);
		}
		if (has_removed_collections)
			mcdc_delete_orphan_rows(target, NIL);
		target->state.start_time = now;
	}
	target->state.resync_pending = false;
	target->state.redefined = !resync;
	mcdc_save_mapping_signature(target);
}
