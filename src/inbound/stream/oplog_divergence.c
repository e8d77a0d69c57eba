/*
 * oplog_divergence.c
 *		Detects another deployment, or one that was restored from a backup.
 *
 * MongoDB resumes a stream at a position that was never in its oplog, the role "read"
 * cannot get a deployment's ID, and a restore looks like a restart.  Only the oplog
 * itself can show a restore: a backup has all the changes that the rows reflect if and
 * only if it has the last of them.  So whenever the stream connects, these events must
 * still exist:
 *
 * - The last change that was applied from the stream.
 * - The anchors: each shard's last event before the latest snapshot (oplog_anchors.c).
 * - The anchors of chunks that were read ahead of the checkpoint (see snapshot.c).
 *
 * Unless an event or the shard set identifies the deployment, each collection must also
 * have the UUID that it had, or else have been dropped, replaced or resharded since the
 * checkpoint.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "client/stream/cluster_time.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/stream/oplog_anchors.h"
#include "inbound/stream/oplog_divergence.h"
#include "inbound/stream/shard_tracker.h"
#include "inbound/stream/stream_scope.h"
#include "inbound/target/validate_source.h"
#include "sync/catalog/history_anchors.h"

/* For more collections than this, whole databases are listed. */
#define MAX_COLLECTIONS_LISTED_BY_NAME 4

/* Searches that no snapshot requires take at most 4% of the time. */
#define REFRESH_DELAY_FACTOR 25
#define MIN_REFRESH_DELAY_MS 1000

/* Refetches that read further ahead of the stream than this get an anchor. */
#define MAX_UNANCHORED_READ_AHEAD (2 * MCDC_CLUSTER_TIME_SECOND)

static const char *const uuid_changing_operations[] = {"drop", "rename", "invalidate",
													   "reshardCollection", NULL};

/* Returns the collections that read the stream and are not dropped. */
static List *
list_streamed_collections(const McdcCaptureContext *capture, bool only_without_uuid)
{
	List *collections = NIL;
	ListCell *target_cell;
	ListCell *cell;

	foreach(target_cell, capture->targets)
	{
		foreach(cell, ((McdcTarget *) lfirst(target_cell))->collections)
		{
			McdcCapturedCollection *captured = lfirst(cell);

			if (captured->target->config.reads_stream &&
				captured->state != MCDC_COLLECTION_DROPPED &&
				(!only_without_uuid || captured->uuid_hash == 0))
				collections = lappend(collections, captured);
		}
	}
	return collections;
}

static int
compare_databases(const ListCell *a, const ListCell *b)
{
	return strcmp(((McdcCapturedCollection *) lfirst(a))->database,
				  ((McdcCapturedCollection *) lfirst(b))->database);
}

static int
compare_name_with_collection(const void *name, const void *cell)
{
	return strcmp(name, ((McdcCollection *) lfirst((const ListCell *) cell))->name);
}

/* Stores the current UUIDs of "collections".  Returns those dropped or replaced. */
static List *
update_uuids(McdcCaptureContext *capture, List *collections)
{
	bool list_by_name = list_length(collections) <= MAX_COLLECTIONS_LISTED_BY_NAME;
	McdcSelector selector = {.database = {""}};
	List *listing = NIL;
	List *replaced = NIL;
	ListCell *cell;

	list_sort(collections, compare_databases);
	foreach(cell, collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);
		const ListCell *found = NULL;
		uint64 uuid_hash;

		if (list_by_name || strcmp(selector.database.text, captured->database) != 0)
		{
			selector.database.text = captured->database;
			selector.collection = list_by_name ?
									  (McdcNameFilter){captured->collection} :
									  (McdcNameFilter){".*", .is_pattern = true};
			listing = mcdc_list_collections(capture->connection, &selector);
		}
		if (listing != NIL)
			found =
				bsearch(captured->collection, list_head(listing), list_length(listing),
						sizeof(ListCell), compare_name_with_collection);
		if (found != NULL)
			mcdc_validate_capped_collection(captured, capture->connection,
											lfirst(found));
		uuid_hash = mcdc_hash_collection_uuid(found ? lfirst(found) : NULL);
		if (uuid_hash == captured->uuid_hash)
			continue;
		if (mcdc_collection_was_dropped(found ? lfirst(found) : NULL,
										captured->uuid_hash))
			replaced = lappend(replaced, captured);
		mcdc_set_captured_collection_uuid(captured, uuid_hash);
	}
	return replaced;
}

void
mcdc_record_collection_uuids(McdcCaptureContext *capture, bool only_without_uuid)
{
	(void) update_uuids(capture, list_streamed_collections(capture, only_without_uuid));
}

/* Removes the collections that the DDL "event" refers to from the List at "arg". */
static void
remove_collections_with_ddl_event(const McdcEvent *event, void *arg)
{
	List **collections = arg;
	ListCell *cell;

	foreach(cell, *collections)
		if (mcdc_collection_has_name(lfirst(cell), event->database,
									 event->collection) ||
			mcdc_collection_has_name(lfirst(cell), event->new_database,
									 event->new_collection))
			*collections = foreach_delete_current(*collections, cell);
}

/*
 * Returns the earliest start time of any table or rule, which a resync advances.
 * Events before that time may be from an oplog that a restore has already replaced.
 */
static McdcClusterTime
get_oldest_start_time(const McdcCaptureContext *capture)
{
	return mcdc_get_earliest_start_time(
		mcdc_list_stream_subscribers(capture->targets, capture->rules));
}

/*
 * Returns the collection of the last applied change, or NULL if that change is too old
 * to be verified or its collection is no longer captured.
 */
static const McdcCapturedCollection *
get_last_changed_collection(const McdcCaptureContext *capture,
							const McdcHistoryEvidence *evidence)
{
	ListCell *cell;

	if (evidence->last_change_time > get_oldest_start_time(capture))
		foreach(cell, list_streamed_collections(capture, false))
			if (((McdcCapturedCollection *) lfirst(cell))->id ==
				evidence->last_collection_id)
				return lfirst(cell);
	return NULL;
}

/* For "outer" and "inner", NULL means any name. */
static bool
name_includes(const char *outer, const char *inner)
{
	return outer == NULL || (inner != NULL && strcmp(outer, inner) == 0);
}

/*
 * Returns the stored anchors that are recent enough and within the stream's scope.  The
 * MongoDB user may have lost its privileges on a scope that is wider than the stream's.
 */
static List *
load_anchors(const McdcCaptureContext *capture)
{
	List *anchors = mcdc_catalog_get_history_anchors(capture->sync->name);
	McdcClusterTime oldest_start_time = get_oldest_start_time(capture);
	ListCell *cell;

	foreach(cell, anchors)
	{
		const McdcHistoryAnchorRow *anchor = lfirst(cell);

		if (anchor->search_time < oldest_start_time ||
			!name_includes(capture->stream_options.database, anchor->database) ||
			!name_includes(capture->stream_options.collection, anchor->collection))
			anchors = foreach_delete_current(anchors, cell);
	}
	return anchors;
}

/*
 * Returns the latest cluster time of a snapshot, drop or rename that the rows reflect.
 */
static McdcClusterTime
get_latest_snapshot_time(const McdcCaptureContext *capture)
{
	McdcClusterTime latest_time = 0;
	ListCell *target_cell;
	ListCell *cell;

	foreach(cell, capture->rules)
	{
		const McdcDatabaseRule *rule = lfirst(cell);

		if (mcdc_get_option_keyword(rule->options, MCDC_OPT_STARTUP_MODE) ==
			MCDC_START_INITIAL)
			latest_time = Max(latest_time, rule->start_time);
	}
	foreach(target_cell, capture->targets)
	{
		const McdcTarget *target = lfirst(target_cell);

		foreach(cell, target->config.reads_stream ? target->collections : NIL)
		{
			const McdcCapturedCollection *captured = lfirst(cell);

			/* A drop or a rename advances the collection's start time too. */
			if (target->config.takes_snapshot || captured->replacing ||
				captured->start_time > target->state.start_time)
				latest_time = Max(latest_time, captured->start_time);
		}
	}
	return latest_time;
}

/*
 * Returns a time that the anchors should cover because the last applied change does
 * not, or 0: that of refetches which read ahead, or that of changes from several
 * shards.
 */
static McdcClusterTime
get_refresh_time(const McdcCaptureContext *capture, const McdcHistoryEvidence *evidence)
{
	const McdcResumePosition *position = mcdc_source_get_position(capture->source);

	if (capture->newest_read_time >
		Max(position->time, evidence->anchored_time) + MAX_UNANCHORED_READ_AHEAD)
		return capture->newest_read_time;
	if (mcdc_get_addressable_shards(capture->shard_tracker) != NIL &&
		Min(evidence->last_change_time, position->high_water_mark) >
			evidence->anchored_time)
		return position->high_water_mark;
	return 0;
}

/* Ensures that anchors or the last applied change cover all changes up to "until". */
static void
advance_anchors(McdcCaptureContext *capture, McdcHistoryEvidence *evidence,
				McdcClusterTime until)
{
	List *anchors = load_anchors(capture);
	McdcClusterTime covered_time =
		anchors ? ((McdcHistoryAnchorRow *) linitial(anchors))->search_time : 0;

	if (mcdc_get_addressable_shards(capture->shard_tracker) == NIL &&
		get_last_changed_collection(capture, evidence) != NULL)
		covered_time = Max(covered_time, evidence->last_change_time);
	if (until > covered_time)
		mcdc_catalog_set_history_anchors(capture->sync->name,
										 mcdc_search_anchors(capture, anchors, until));
	evidence->anchored_time = until;
}

void
mcdc_update_history_anchor(McdcCaptureContext *capture, McdcHistoryEvidence *evidence)
{
	McdcClusterTime snapshot_time = get_latest_snapshot_time(capture);
	McdcClusterTime refresh_time = get_refresh_time(capture, evidence);

	/* The last applied change needs an anchor once its table has left the sync. */
	if (snapshot_time > evidence->anchored_time)
		advance_anchors(capture, evidence,
						Max(snapshot_time, evidence->last_change_time));
	else if (refresh_time != 0 && GetCurrentTimestamp() >= evidence->next_refresh_at)
	{
		TimestampTz started_at = GetCurrentTimestamp();
		int64 elapsed_ms;

		advance_anchors(capture, evidence, refresh_time);
		elapsed_ms = TimestampDifferenceMilliseconds(started_at, GetCurrentTimestamp());
		evidence->next_refresh_at = TimestampTzPlusMilliseconds(
			started_at, Max(elapsed_ms * REFRESH_DELAY_FACTOR, MIN_REFRESH_DELAY_MS));
	}
}

void
mcdc_reset_history_evidence(McdcCaptureContext *capture, McdcHistoryEvidence *evidence)
{
	McdcClusterTime until =
		Max(mcdc_source_get_position(capture->source)->time, evidence->anchored_time);

	mcdc_catalog_set_history_anchors(capture->sync->name,
									 mcdc_search_anchors(capture, NIL, until));
	evidence->last_change_time = evidence->last_collection_id = 0;
}

/* Returns whether "captured" has an event at "time"; "now" is the cluster time. */
static McdcSearchOutcome
find_event(const McdcCaptureContext *capture, const McdcCapturedCollection *captured,
		   McdcClusterTime time, McdcClusterTime now)
{
	McdcHistoryAnchorRow anchor = {.database = captured->database,
								   .collection = captured->collection,
								   .event_time = time};

	return mcdc_verify_anchor(capture, &anchor, now);
}

/* Checks every anchor, since a snapshot worker may have added some after a restore. */
static bool
is_chunk_anchor_missing(const McdcCaptureContext *capture,
						const McdcCapturedCollection *captured, McdcClusterTime now)
{
	McdcClusterTime time = capture->checkpoint_time;

	if (captured->state != MCDC_COLLECTION_COPYING &&
		captured->state != MCDC_COLLECTION_CATCHING_UP)
		return false;
	while ((time = mcdc_catalog_get_next_chunk_anchor(captured->id, time)) != 0)
		if (find_event(capture, captured, time, now) == MCDC_SEARCH_NOT_FOUND)
			return true;
	return false;
}

bool
mcdc_detect_oplog_divergence(McdcCaptureContext *capture,
							 const McdcHistoryEvidence *evidence)
{
	List *collections = list_streamed_collections(capture, false);
	const McdcCapturedCollection *last_changed =
		get_last_changed_collection(capture, evidence);
	List *replaced = update_uuids(capture, collections);
	bool is_same_cluster = mcdc_is_shard_set_unchanged(capture->shard_tracker);
	McdcClusterTime now =
		mcdc_fetch_cluster_time(capture->connection, &capture->stream_options);
	McdcStreamOptions ddl_options = {capture->stream_options.database,
									 capture->stream_options.collection};
	McdcClusterTime start_time = PG_UINT64_MAX;
	ListCell *cell;

	foreach(cell, collections)
		if (is_chunk_anchor_missing(capture, lfirst(cell), now))
			return true;
	foreach(cell, load_anchors(capture))
	{
		const McdcHistoryAnchorRow *anchor = lfirst(cell);
		McdcSearchOutcome outcome;

		if (anchor->shard == NULL && last_changed != NULL &&
			anchor->search_time <= evidence->last_change_time)
			continue;
		outcome = mcdc_verify_anchor(capture, anchor, now);
		if (outcome == MCDC_SEARCH_NOT_FOUND)
			return true;
		is_same_cluster |= capture->is_sharded && outcome == MCDC_SEARCH_FOUND;
	}
	if (last_changed != NULL)
	{
		McdcSearchOutcome outcome =
			find_event(capture, last_changed, evidence->last_change_time, now);

		if (outcome != MCDC_SEARCH_HISTORY_LOST)
			return outcome == MCDC_SEARCH_NOT_FOUND;
	}

	/* From MongoDB 8.0, movePrimary changes UUIDs without an event. */
	if (is_same_cluster)
		return false;

	foreach(cell, replaced)
		start_time =
			Min(start_time, ((McdcCapturedCollection *) lfirst(cell))->start_time);
	ddl_options.match = mcdc_query_operation_types(uuid_changing_operations);
	ddl_options.show_expanded_events =
		capture->is_sharded &&
		mcdc_get_topology(capture->connection)->wire_version >= MCDC_WIRE_6_0;
	return replaced != NIL &&
		   mcdc_read_events(
			   capture->connection, &ddl_options,
			   &(McdcResumePosition){.time = Max(capture->checkpoint_time, start_time)},
			   0, capture->batch_size, remove_collections_with_ddl_event, &replaced) &&
		   replaced != NIL;
}
