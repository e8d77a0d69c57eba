/*
 * event_search.c
 *		Searches the oplog backward with change streams, which only read forward.
 *
 * The search widens a time window until it contains an event or exceeds the oplog, and
 * then bisects.  Each probe stops after a few events, so the cost after a bulk load is
 * logarithmic in its size.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "client/stream/change_stream.h"
#include "client/stream/event_search.h"

#define EVENTS_PER_PROBE 64
#define PROBE_AWAIT_MS 1
#define POLL_INTERVAL_MS 5

/* Increments use few of their 32 bits, so bisection takes at most this step. */
#define MAX_INCREMENT_STEP 65536

#define WINDOW_GROWTH 16
#define MAX_COUNT_ATTEMPTS 8

/* A longer window probably spans the whole oplog, which should be scanned only once. */
#define MAX_WINDOW (5000 * MCDC_CLUSTER_TIME_SECOND)

typedef struct ProbeResult
{
	McdcSearchOutcome outcome;
	McdcClusterTime last_event_time;
	bool complete; /* the range has no later event */
} ProbeResult;

static McdcStreamOptions
make_stream_options(const McdcSearchScope *scope)
{
	/* With expanded events, a collection that was never written still has "create". */
	return (McdcStreamOptions){.database = scope->database,
							   .collection = scope->collection,
							   .shard = scope->shard,
							   .match = scope->match,
							   .show_expanded_events =
								   mcdc_get_topology(scope->connection)->wire_version >=
								   MCDC_WIRE_6_0};
}

/* Reads up to "max_events" events with times from "from" through "until". */
static ProbeResult
probe_range(const McdcSearchScope *scope, McdcClusterTime from, McdcClusterTime until,
			int max_events, TimestampTz deadline)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB event search", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcStreamOptions options = make_stream_options(scope);
	McdcChangeStream *stream = mcdc_stream_open(
		list_make1(scope->connection), &options, &(McdcResumePosition){.time = from},
		Min(scope->max_batch_size, max_events), PROBE_AWAIT_MS);
	ProbeResult probe = {.outcome = MCDC_SEARCH_NOT_FOUND};
	int event_count = 0;

	mcdc_stream_disable_read_ahead(stream, until);
	while (!probe.complete && event_count < max_events)
	{
		const McdcEvent *event = mcdc_stream_next_event(stream, false);

		CHECK_FOR_INTERRUPTS();
		if (event != NULL && event->time <= until)
		{
			probe.outcome = MCDC_SEARCH_FOUND;
			probe.last_event_time = event->time;
			event_count++;
		}
		else if (event != NULL ||
				 mcdc_stream_get_position(stream)->high_water_mark >= until)
			probe.complete = true;
		else if (mcdc_stream_is_history_lost(stream) ||
				 GetCurrentTimestamp() >= deadline)
		{
			if (event_count == 0)
				probe.outcome = mcdc_stream_is_history_lost(stream) ?
									MCDC_SEARCH_HISTORY_LOST :
									MCDC_SEARCH_INCONCLUSIVE;
			break;
		}
		else if (!mcdc_stream_poll(stream))
		{
			/* At the end of the oplog, idle shards delay the stream. */
			if (mcdc_stream_get_stats(stream)->drained_at != 0)
				mcdc_stream_advance_high_water_mark(stream, until, scope->connection);
			if (!mcdc_stream_poll(stream))
				mcdc_wait_for_io(POLL_INTERVAL_MS);
		}
	}
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
	return probe;
}

McdcSearchOutcome
mcdc_find_event_at(const McdcSearchScope *scope, McdcClusterTime time)
{
	return probe_range(scope, time, time, 1, DT_NOEND).outcome;
}

/* Returns a time later than "low" and not later than "high", about halfway. */
static McdcClusterTime
choose_midpoint(McdcClusterTime low, McdcClusterTime high)
{
	uint64 low_seconds = low / MCDC_CLUSTER_TIME_SECOND;
	uint64 high_seconds = high / MCDC_CLUSTER_TIME_SECOND;

	if (low_seconds < high_seconds)
		return (low_seconds + high_seconds + 1) / 2 * MCDC_CLUSTER_TIME_SECOND;
	if (high - low <= EVENTS_PER_PROBE)
		return low + 1;
	return low + Min((high - low) / 2, MAX_INCREMENT_STEP);
}

McdcSearchResult
mcdc_find_last_event(const McdcSearchScope *scope, McdcClusterTime after,
					 McdcClusterTime until, int timeout_ms)
{
	TimestampTz deadline =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms);
	McdcClusterTime event_time = 0;
	uint64 window = MCDC_CLUSTER_TIME_SECOND;

	/* Only the times later than "low" and up to "high" remain to be searched. */
	McdcClusterTime low = after;
	McdcClusterTime high = until;

	while (low < high)
	{
		McdcClusterTime from = low + 1;
		ProbeResult probe;

		if (event_time != 0)
			from = choose_midpoint(low, high);
		else if (window <= MAX_WINDOW && high - low > window)
		{
			from = high - window;
			window *= WINDOW_GROWTH;
		}

		probe = probe_range(scope, from, high, EVENTS_PER_PROBE, deadline);
		if (probe.outcome == MCDC_SEARCH_FOUND)
		{
			event_time = probe.last_event_time;
			low = probe.complete ? high : event_time;
		}
		else if (probe.outcome == MCDC_SEARCH_NOT_FOUND)
			high = from - 1;
		else
			return (McdcSearchResult){event_time, high};
	}
	return (McdcSearchResult){event_time};
}

/*
 * Adds the number of oplog entries that "plan", one server's explain output, has read
 * to "entry_count".  Returns false if "plan" has no such number.
 */
static bool
add_examined_count(McdcDoc plan, int64 *entry_count)
{
	bson_iter_t iter;

	if (!mcdc_doc_find(plan, "stages.0.$cursor.executionStats.totalDocsExamined",
					   &iter))
		return false;
	*entry_count += bson_iter_as_int64(&iter);
	return true;
}

/*
 * Sets "entry_count" to the number of oplog entries at or after "time", plus a number
 * that does not depend on "time".
 */
static McdcSearchOutcome
count_oplog_entries(const McdcSearchScope *scope, McdcClusterTime time,
					int64 *entry_count)
{
	/* A drop of the stream's collection or database would end the count early. */
	McdcStreamOptions options = {
		.database = scope->database,
		.collection = scope->database ? MCDC_NONEXISTENT_COLLECTION : NULL,
		.shard = scope->shard,
		.match = bson_get_data(MCDC_BSON("operationType", "invalidate"))};
	McdcRemoteError *error;
	McdcDoc reply;
	McdcDoc shards;
	bson_iter_t iter;
	bool has_count;

	/*
	 * Entries have increments from 1 to PG_INT32_MAX.  For a larger one, the server
	 * reads the whole oplog.
	 */
	if ((uint32) time > PG_INT32_MAX)
		time += MCDC_CLUSTER_TIME_SECOND - (uint32) time;

	/* Older servers read one entry more than there are after the stream's start time.
	 */
	if (mcdc_get_topology(scope->connection)->wire_version < MCDC_WIRE_8_0 &&
		(uint32) time > 0)
		time--;
	reply = mcdc_explain_change_stream(scope->connection, &options, time, &error);
	if (reply == NULL && error->code == MCDC_UNAUTHORIZED)
	{
		options.collection = scope->collection;
		reply = mcdc_explain_change_stream(scope->connection, &options, time, &error);
	}
	if (reply == NULL)
		return error->code == MCDC_CHANGE_STREAM_HISTORY_LOST ?
				   MCDC_SEARCH_HISTORY_LOST :
				   MCDC_SEARCH_INCONCLUSIVE;

	*entry_count = 0;
	has_count = add_examined_count(reply, entry_count);
	shards = mcdc_doc_get_document(reply, "shards");
	mcdc_doc_iter_init(shards ? shards : mcdc_empty_doc, &iter);
	while (bson_iter_next(&iter))
		has_count |= add_examined_count(mcdc_iter_get_document(&iter), entry_count);
	return has_count ? MCDC_SEARCH_FOUND : MCDC_SEARCH_INCONCLUSIVE;
}

/*
 * Compares the number of entries from "from" on with the number after "until".  Both
 * grow with concurrent writes, so a comparison is conclusive only if the count that
 * should be the larger one was taken first.
 */
McdcSearchOutcome
mcdc_find_oplog_entry(const McdcSearchScope *scope, McdcClusterTime from,
					  McdcClusterTime until)
{
	int64 later_count = -1;

	for (int i = 0; i < MAX_COUNT_ATTEMPTS; i++)
	{
		int64 total_count;
		McdcSearchOutcome outcome = count_oplog_entries(scope, from, &total_count);

		if (outcome != MCDC_SEARCH_FOUND)
			return outcome;
		if (total_count <= later_count)
			break;
		outcome = count_oplog_entries(scope, until + 1, &later_count);
		if (outcome != MCDC_SEARCH_FOUND || total_count > later_count)
			return outcome;
	}
	return MCDC_SEARCH_NOT_FOUND;
}
