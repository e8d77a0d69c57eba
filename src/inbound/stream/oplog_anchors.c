/*
 * oplog_anchors.c
 *		Finds and verifies anchors: oplog entries whose absence indicates a restore.
 *
 * The oplog of a restored server has a gap from the backup to the restart.  The backup
 * has every change up to a time T if either of these holds:
 *
 * - The oplog has the last event before T.  A backward search finds that event.
 * - The oplog has any entry, such as a periodic no-op, in a range that ends at T and
 * has no events.  This covers a source whose last event is too old to search for.
 *
 * An anchor records that event or that range.  An anchor that has expired from the
 * oplog does not indicate a restore, since the oplog of an older backup would start
 * before it.
 *
 * Shards can be restored separately, so each has its own anchor if mongos can open a
 * change stream on a single shard.
 */
#include "postgres.h"

#include "client/stream/cluster_time.h"
#include "inbound/stream/oplog_anchors.h"
#include "inbound/stream/shard_tracker.h"

/*
 * These limit the delay and the load that an idle collection on a deployment with many
 * writes causes.
 */
#define MAX_SEARCH_DEPTH (256 * MCDC_CLUSTER_TIME_SECOND)
#define SEARCH_TIMEOUT_MS 5000
#define MIN_SHARD_TIMEOUT_MS 1000
#define LOW_LATENCY_TIMEOUT_MS 50
#define HIGH_LATENCY_TIMEOUT_MS 1000

/* Unless the server was down, a range of this length has several periodic no-ops. */
#define SHORT_RANGE (60 * MCDC_CLUSTER_TIME_SECOND)

static McdcSearchScope
get_search_scope(const McdcCaptureContext *capture, const McdcHistoryAnchorRow *anchor)
{
	return (McdcSearchScope){.connection = capture->connection,
							 .database = anchor->database,
							 .collection = anchor->collection,
							 .shard = anchor->shard,
							 .max_batch_size = capture->batch_size};
}

/*
 * Returns the end of the range that is searched for an anchor that covers
 * "search_time". The gap of a restored oplog would include the checkpoint too, so the
 * range extends to it.  A server that is restored within the checkpoint's second uses
 * the cluster times of that second again, so a replica set's range ends before it.  An
 * idle shard may have its only entry there.
 */
static McdcClusterTime
get_idle_range_end(const McdcCaptureContext *capture, McdcClusterTime search_time)
{
	McdcClusterTime end = capture->checkpoint_time;

	if (!capture->is_sharded && end > search_time)
		end -= end % MCDC_CLUSTER_TIME_SECOND + 1;
	return Max(search_time, end);
}

/*
 * Searches the scope of "anchor" for any oplog entry from "quiet_time", the start of a
 * range without change events that includes "search_time".
 */
static McdcSearchOutcome
find_entry_in_idle_range(const McdcCaptureContext *capture,
						 const McdcHistoryAnchorRow *anchor, McdcClusterTime quiet_time,
						 McdcClusterTime search_time)
{
	McdcSearchScope scope = get_search_scope(capture, anchor);
	McdcClusterTime until = get_idle_range_end(capture, search_time);

	/* The cost depends on the start of the range, so try its last part first. */
	if (until > quiet_time + SHORT_RANGE &&
		mcdc_find_oplog_entry(&scope, until - SHORT_RANGE, until) == MCDC_SEARCH_FOUND)
		return MCDC_SEARCH_FOUND;
	return mcdc_find_oplog_entry(&scope, quiet_time, until);
}

static bool
names_are_equal(const char *a, const char *b)
{
	return a == NULL || b == NULL ? a == b : strcmp(a, b) == 0;
}

/* Returns a copy of the anchor of "shard" in "anchors", or else an empty anchor. */
static McdcHistoryAnchorRow *
copy_shard_anchor(const McdcCaptureContext *capture, const List *anchors,
				  const char *shard)
{
	McdcHistoryAnchorRow *copy = palloc(sizeof(McdcHistoryAnchorRow));
	ListCell *cell;

	*copy = (McdcHistoryAnchorRow){capture->stream_options.database,
								   capture->stream_options.collection, shard};
	foreach(cell, anchors)
	{
		const McdcHistoryAnchorRow *anchor = lfirst(cell);

		if (names_are_equal(anchor->database, copy->database) &&
			names_are_equal(anchor->collection, copy->collection) &&
			names_are_equal(anchor->shard, shard))
			*copy = *anchor;
	}
	return copy;
}

/* Extends "anchor" to the changes up to "until". */
static void
advance_anchor(const McdcCaptureContext *capture, McdcHistoryAnchorRow *anchor,
			   McdcClusterTime until, int timeout_ms)
{
	McdcSearchScope scope = get_search_scope(capture, anchor);
	McdcClusterTime after =
		Max(anchor->search_time + MAX_SEARCH_DEPTH, until) - MAX_SEARCH_DEPTH;
	McdcSearchResult result = mcdc_find_last_event(&scope, after, until, timeout_ms);
	McdcClusterTime quiet_time = result.unsearched_time;

	if (result.event_time != 0)
	{
		anchor->event_time = result.event_time;
		anchor->quiet_time = 0;
	}
	else if (quiet_time == 0 && after > anchor->search_time)
		quiet_time = after;

	/* A range that cannot be verified now would later be reported as a restore. */
	if (quiet_time != 0)
	{
		McdcSearchOutcome outcome =
			find_entry_in_idle_range(capture, anchor, quiet_time, until);

		if (outcome == MCDC_SEARCH_FOUND || outcome == MCDC_SEARCH_HISTORY_LOST)
			anchor->quiet_time = quiet_time;
		else
		{
			ereport(
				LOG,
				errmsg(
					"sync \"%s\" found no evidence in the oplog by which to detect a restore",
					capture->sync->name),
				errhint(
					"If MongoDB is restored from a backup before the sync has applied another change, call mongo_cdc.resync()."));
		}
	}
	anchor->search_time = until;
}

/*
 * Returns the timeout of the search on each of "shard_count" shards.  Each probe scans
 * to the end of the oplog, so a search after many writes is slow.  A replica set can
 * give up early: every cluster time that it reports is the time of an oplog entry, so
 * the range that was searched always serves as an anchor.
 */
static int
get_search_timeout_ms(const McdcCaptureContext *capture, int shard_count)
{
	if (capture->is_sharded)
		return Max(SEARCH_TIMEOUT_MS / shard_count, MIN_SHARD_TIMEOUT_MS);
	return (int) mcdc_scale_by_latency(capture->connection, LOW_LATENCY_TIMEOUT_MS,
									   HIGH_LATENCY_TIMEOUT_MS, SEARCH_TIMEOUT_MS);
}

List *
mcdc_search_anchors(McdcCaptureContext *capture, const List *previous_anchors,
					McdcClusterTime until)
{
	McdcClusterTime now =
		mcdc_fetch_cluster_time(capture->connection, &capture->stream_options);
	List *anchors = NIL;
	List *shards;
	ListCell *cell;

	/* A change stream on a shard that has just been removed would fail. */
	mcdc_poll_shard_set(capture->shard_tracker, true);
	shards = mcdc_get_addressable_shards(capture->shard_tracker);
	if (shards == NIL)
		shards = list_make1(NULL);

	/* Otherwise the wait for idle shards would count against the first search. */
	if (capture->is_sharded &&
		mcdc_source_get_position(capture->source)->high_water_mark < until)
		mcdc_advance_idle_shards(capture->connection, &capture->stream_options);

	foreach(cell, shards)
	{
		McdcHistoryAnchorRow *anchor =
			copy_shard_anchor(capture, previous_anchors, lfirst(cell));

		if (anchor->search_time < Min(until, now))
			advance_anchor(capture, anchor, Min(until, now),
						   get_search_timeout_ms(capture, list_length(shards)));
		anchor->search_time = Max(anchor->search_time, until);
		anchors = lappend(anchors, anchor);
	}
	return anchors;
}

static bool
is_shard_addressable(const McdcCaptureContext *capture, const char *shard)
{
	ListCell *cell;

	foreach(cell, mcdc_get_addressable_shards(capture->shard_tracker))
		if (strcmp(lfirst(cell), shard) == 0)
			return true;
	return false;
}

McdcSearchOutcome
mcdc_verify_anchor(const McdcCaptureContext *capture,
				   const McdcHistoryAnchorRow *anchor, McdcClusterTime now)
{
	McdcSearchScope scope = get_search_scope(capture, anchor);

	if (anchor->shard != NULL && !is_shard_addressable(capture, anchor->shard))
		return MCDC_SEARCH_INCONCLUSIVE;

	if (anchor->quiet_time != 0 &&
		find_entry_in_idle_range(capture, anchor, anchor->quiet_time,
								 anchor->search_time) == MCDC_SEARCH_NOT_FOUND)
		return MCDC_SEARCH_NOT_FOUND;
	if (anchor->event_time == 0)
		return MCDC_SEARCH_INCONCLUSIVE;

	/* A change stream would wait for a time in the future. */
	return anchor->event_time > now ? MCDC_SEARCH_NOT_FOUND :
									  mcdc_find_event_at(&scope, anchor->event_time);
}
