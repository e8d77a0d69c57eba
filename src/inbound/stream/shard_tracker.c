/*
 * shard_tracker.c
 *		Tracks the shards whose events the change stream has to include.
 *
 * mongos opens a change stream on the shards that exist at that moment.  Most MongoDB
 * versions resume at a position that precedes the removal of a shard without an error,
 * and omit that shard's events.  A cursor that was open during the removal continues to
 * read the shard.  So history is lost if a cursor is opened while the checkpoint
 * precedes a removal.
 *
 * The role "read" may not run listShards.  It can see the shard names in the explain
 * output of a change stream and, from MongoDB 5.0, the cluster time of the last
 * addShard or removeShard in the reply to collStats.  That time also reveals a shard
 * that was added and removed between two observations, unless another shard was added
 * too.  Before MongoDB 8.3, only config.changelog then records the removal, if the user
 * may read it.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "inbound/stream/shard_tracker.h"
#include "sync/catalog/checkpoints.h"

#define POLL_INTERVAL_MS 10000

/* A longer gap between two polls can hide the addition and removal of a shard. */
#define MAX_OBSERVATION_GAP_MS 60000

struct McdcShardTracker
{
	McdcCaptureContext *capture;
	List *shard_names;			   /* sorted; NIL until known */
	McdcClusterTime topology_time; /* 0 if MongoDB does not report it */
	TimestampTz polled_at;
	bool is_dirty; /* the checkpoint has another shard set */

	/* Upper bounds for the times of the last addShard and removeShard, or 0. */
	McdcClusterTime addition_time;
	McdcClusterTime removal_time;

	McdcShardLoss loss;
	bool is_unchanged; /* the last poll returned the checkpoint's topology_time */
	bool supports_shard_streams;
};

static int
compare_names(const ListCell *a, const ListCell *b)
{
	return strcmp(lfirst(a), lfirst(b));
}

/*
 * Explains a change stream in the sync's scope on "shard", or on all shards if that is
 * NULL.  Returns NULL and sets "*error" if MongoDB rejects it.
 */
static McdcDoc
explain_change_stream(const McdcCaptureContext *capture, const char *shard,
					  McdcRemoteError **error)
{
	McdcStreamOptions options = {.database = capture->stream_options.database,
								 .collection = capture->stream_options.collection,
								 .shard = shard};
	McdcDoc reply = mcdc_explain_change_stream(capture->connection, &options, 0, error);

	if (reply != NULL || (*error)->code != MCDC_COMMAND_NOT_SUPPORTED_ON_VIEW)
		return reply;
	options.collection = NULL;
	return mcdc_explain_change_stream(capture->connection, &options, 0, error);
}

/* Returns the sorted shard names, and sets "fetch_time" to the reply's cluster time. */
static List *
fetch_shard_names(const McdcCaptureContext *capture, McdcClusterTime *fetch_time)
{
	McdcRemoteError *error;
	McdcDoc reply = explain_change_stream(capture, NULL, &error);
	McdcDoc shards = mcdc_doc_get_document(reply, "shards");
	List *names = NIL;
	bson_iter_t iter;

	if (reply == NULL)
		mcdc_raise_remote_error(error, NameStr(capture->connection->server_name));
	mcdc_doc_iter_init(shards ? shards : mcdc_empty_doc, &iter);
	while (bson_iter_next(&iter))
		names = lappend(names, pstrdup(bson_iter_key(&iter)));
	if (names == NIL)
		ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("could not determine the shards of MongoDB server \"%s\"",
					   NameStr(capture->connection->server_name)),
				errdetail(
					"The explain output of a change stream has no field \"shards\"."));
	list_sort(names, compare_names);
	*fetch_time = mcdc_doc_get_cluster_time(reply, "$clusterTime.clusterTime");
	return names;
}

/* Returns a database that the sync reads, or NULL if it has none yet. */
static const char *
get_source_database(const McdcCaptureContext *capture)
{
	ListCell *cell;

	if (capture->stream_options.database != NULL)
		return capture->stream_options.database;
	foreach(cell, capture->targets)
	{
		const McdcTarget *target = lfirst(cell);

		if (target->collections != NIL)
			return ((McdcCapturedCollection *) linitial(target->collections))->database;
	}
	return NULL;
}

/* Returns the time of the last addShard or removeShard, or 0 if it is not available. */
static McdcClusterTime
fetch_topology_time(const McdcCaptureContext *capture)
{
	const char *database = get_source_database(capture);
	McdcRemoteError *error;
	McdcDoc reply;
	McdcDoc shards;
	bson_iter_t iter;

	if (database == NULL)
		return 0;
	reply = mcdc_run_command_on_primary(
		capture->connection, database,
		MCDC_BSON("collStats", MCDC_NONEXISTENT_COLLECTION), &error);
	if (reply == NULL && error->transient)
		mcdc_raise_remote_error(error, NameStr(capture->connection->server_name));
	shards = mcdc_doc_get_document(reply, "shards");
	mcdc_doc_iter_init(shards ? shards : mcdc_empty_doc, &iter);
	return bson_iter_next(&iter) ? mcdc_doc_get_cluster_time(
									   mcdc_iter_get_document(&iter), "$topologyTime") :
								   0;
}

/*
 * Looks in config.changelog for a removeShard after the checkpoint.  Returns
 * MCDC_SHARD_LOSS_POSSIBLE if the user may not read it, or if it has rolled over since.
 */
static McdcShardLoss
search_config_changelog(const McdcCaptureContext *capture)
{
	/* Within one second, the checkpoint can advance past a removal not yet logged. */
	int64 start_millis =
		mcdc_time_to_millis(capture->checkpoint_time + MCDC_CLUSTER_TIME_SECOND);
	McdcRemoteError *error;
	McdcDoc reply = mcdc_run_command_on_primary(
		capture->connection, "config",
		MCDC_BSON("find", "changelog", "filter", "{", "$or", "[", "{", "what",
				  "removeShard", "}", "{", "time", "{", "$lt",
				  BCON_DATE_TIME(start_millis), "}", "}", "]", "}", "sort", "{",
				  "$natural", BCON_INT32(-1), "}", "limit", BCON_INT32(1),
				  "singleBatch", BCON_BOOL(true)),
		&error);
	bson_iter_t iter;

	if (reply == NULL && error->transient)
		mcdc_raise_remote_error(error, NameStr(capture->connection->server_name));
	if (!mcdc_doc_find(reply, "cursor.firstBatch.0.time", &iter))
		return MCDC_SHARD_LOSS_POSSIBLE;
	return bson_iter_date_time(&iter) >= start_millis ? MCDC_SHARD_LOSS_CERTAIN :
														MCDC_SHARD_LOSS_NONE;
}

/*
 * Returns whether a shard was added and removed since the checkpoint, given that every
 * shard known then still exists.  "topology_time" is the current one.
 */
static McdcShardLoss
detect_unobserved_shard(const McdcShardTracker *tracker, McdcClusterTime topology_time)
{
	const McdcCaptureContext *capture = tracker->capture;
	McdcShardLoss loss;

	/* From MongoDB 8.3, the change stream itself fails. */
	if (mcdc_get_topology(capture->connection)->wire_version >= MCDC_WIRE_8_3 ||
		(topology_time != 0 &&
		 topology_time <= Max(tracker->topology_time, capture->checkpoint_time)))
		return MCDC_SHARD_LOSS_NONE;
	loss = search_config_changelog(capture);

	/*
	 * Without a topology time, reporting a possible loss would resync at every start.
	 */
	if (loss == MCDC_SHARD_LOSS_POSSIBLE && topology_time == 0)
		return MCDC_SHARD_LOSS_NONE;
	return loss;
}

/* Returns true if "names" has an element that the sorted list "other_names" lacks. */
static bool
has_extra_name(List *names, List *other_names)
{
	int index = 0;
	ListCell *cell;

	foreach(cell, names)
	{
		int order = 1;

		while (index < list_length(other_names) && order > 0)
			order = strcmp(lfirst(cell), list_nth(other_names, index++));
		if (order != 0)
			return true;
	}
	return false;
}

static void
set_shard_names(McdcShardTracker *tracker, List *names)
{
	MemoryContext old_context = MemoryContextSwitchTo(tracker->capture->memory_context);
	ListCell *cell;

	list_free_deep(tracker->shard_names);
	tracker->shard_names = NIL;
	foreach(cell, names)
		tracker->shard_names = lappend(tracker->shard_names, pstrdup(lfirst(cell)));
	MemoryContextSwitchTo(old_context);
}

McdcShardTracker *
mcdc_shard_tracker_create(McdcCaptureContext *capture, bool resumes_checkpoint)
{
	McdcShardTracker *tracker;
	McdcRemoteError *error;

	if (!capture->is_sharded)
		return NULL;
	tracker = MemoryContextAllocZero(capture->memory_context, sizeof(McdcShardTracker));
	tracker->capture = capture;
	if (resumes_checkpoint)
		set_shard_names(tracker, mcdc_catalog_get_checkpoint_shards(
									 capture->sync->name, &tracker->topology_time));
	mcdc_poll_shard_set(tracker, true);
	tracker->supports_shard_streams =
		mcdc_get_topology(capture->connection)->wire_version >= MCDC_WIRE_6_0 &&
		explain_change_stream(capture, linitial(tracker->shard_names), &error) != NULL;
	return tracker;
}

void
mcdc_poll_shard_set(McdcShardTracker *tracker, bool force)
{
	McdcClusterTime topology_time;
	McdcClusterTime previous_time;
	McdcClusterTime reported_time;
	McdcClusterTime change_time;
	List *names;
	bool has_new_time;
	bool has_addition;
	bool has_removal;
	bool has_observation_gap;

	if (tracker == NULL ||
		(!force && !TimestampDifferenceExceeds(
					   tracker->polled_at, GetCurrentTimestamp(), POLL_INTERVAL_MS)))
		return;

	/* Repeat until the names and the time describe the same topology. */
	topology_time = tracker->topology_time;
	do
	{
		previous_time = topology_time;
		names = fetch_shard_names(tracker->capture, &change_time);
		reported_time = fetch_topology_time(tracker->capture);
		topology_time = Max(reported_time, previous_time);
	} while (topology_time != previous_time);
	has_observation_gap =
		tracker->shard_names != NIL &&
		TimestampDifferenceExceeds(tracker->polled_at, GetCurrentTimestamp(),
								   MAX_OBSERVATION_GAP_MS);
	tracker->polled_at = GetCurrentTimestamp();

	/* A cluster that predates topology times reports the same small constant. */
	tracker->is_unchanged = !tracker->is_dirty &&
							reported_time == tracker->topology_time &&
							reported_time > MCDC_CLUSTER_TIME_SECOND;

	has_new_time =
		tracker->topology_time != 0 && topology_time > tracker->topology_time;
	has_addition = has_extra_name(names, tracker->shard_names);
	has_removal =
		has_extra_name(tracker->shard_names, names) || (has_new_time && !has_addition);
	if (has_observation_gap && !has_removal && tracker->removal_time == 0 &&
		tracker->loss == MCDC_SHARD_LOSS_NONE)
		tracker->loss = detect_unobserved_shard(tracker, topology_time);
	if (!has_addition && !has_removal && topology_time == tracker->topology_time)
		return;

	if (has_new_time)
		change_time = topology_time;
	if (has_removal)
	{
		/*
		 * An open cursor includes a new shard only after reading past the addShard
		 * time.
		 */
		if (mcdc_source_get_position(tracker->capture->source)->high_water_mark <
			tracker->addition_time)
			tracker->loss = MCDC_SHARD_LOSS_CERTAIN;
		tracker->removal_time = change_time;
	}
	if (has_addition)
		tracker->addition_time = change_time;
	set_shard_names(tracker, names);
	tracker->topology_time = topology_time;
	tracker->is_dirty = true;
}

McdcShardLoss
mcdc_detect_lost_shard(McdcShardTracker *tracker, bool cursor_opened)
{
	if (tracker == NULL)
		return MCDC_SHARD_LOSS_NONE;
	if (cursor_opened)
	{
		mcdc_poll_shard_set(tracker, true);

		/* The stream's own position may already come from the new cursor. */
		if (tracker->capture->checkpoint_time < tracker->removal_time)
			tracker->loss = MCDC_SHARD_LOSS_CERTAIN;
	}
	return tracker->loss;
}

bool
mcdc_checkpoint_shard_set(McdcShardTracker *tracker, bool *has_removal)
{
	if (tracker == NULL || !tracker->is_dirty ||
		tracker->loss != MCDC_SHARD_LOSS_NONE ||
		mcdc_source_get_position(tracker->capture->source)->high_water_mark <
			tracker->removal_time)
		return false;

	*has_removal = tracker->removal_time != 0;
	mcdc_catalog_set_checkpoint_shards(tracker->capture->sync->name,
									   tracker->shard_names, tracker->topology_time);
	tracker->removal_time = 0;
	tracker->is_dirty = false;
	return true;
}

List *
mcdc_get_addressable_shards(const McdcShardTracker *tracker)
{
	return tracker != NULL && tracker->supports_shard_streams ? tracker->shard_names :
																NIL;
}

bool
mcdc_is_shard_set_unchanged(const McdcShardTracker *tracker)
{
	return tracker != NULL && tracker->is_unchanged;
}

bool
mcdc_may_have_added_shard(McdcShardTracker *tracker, McdcClusterTime time)
{
	mcdc_poll_shard_set(tracker, true);
	return tracker != NULL &&
		   (tracker->topology_time == 0 || tracker->topology_time > time);
}
