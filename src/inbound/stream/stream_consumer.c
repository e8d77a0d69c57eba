/*
 * stream_consumer.c
 *		Applies each change event exactly once: rows and checkpoint commit together.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "client/stream/cluster_time.h"
#include "convert/json/json.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/stream/event_batch.h"
#include "inbound/stream/oplog_divergence.h"
#include "inbound/stream/resume_position.h"
#include "inbound/stream/shard_tracker.h"
#include "inbound/stream/stream_consumer.h"
#include "inbound/stream/stream_scope.h"
#include "schema/transform_options.h"
#include "sync/catalog/checkpoints.h"
#include "sync/shmem.h"

#define OPLOG_WINDOW_INTERVAL_MS 60000

struct McdcStreamConsumer
{
	McdcCaptureContext *capture;
	McdcEventRouter *router;
	McdcHistoryEvidence evidence;

	int heartbeat_interval_ms;
	bool checkpoint_is_consistent;
	TimestampTz checkpoint_saved_at;
	TimestampTz oplog_window_measured_at;

	/* For mcdc_report_stream_metrics(). */
	int64 unreported_change_count;
	int64 last_event_millis;
};

typedef enum HistoryLoss
{
	LOSS_OPLOG_ROLLOVER,
	LOSS_OPLOG_DIVERGENCE,
	LOSS_SHARD_REMOVED,
	LOSS_SHARD_SET_CHANGED
} HistoryLoss;

static void
open_change_source(McdcCaptureContext *capture, const McdcOptions *options,
				   List *subscribers, McdcResumePosition start)
{
	int64 connection_count = mcdc_get_option_int(options, MCDC_OPT_READING_PARALLELISM);
	List *connections = NIL;

	for (int i = 0; i < connection_count; i++)
		connections =
			lappend(connections, mcdc_open_connection(capture->sync->server_id,
													  capture->sync->owner));
	capture->stream_options = mcdc_build_stream_options(subscribers);
	capture->batch_size =
		(int) mcdc_get_option_int(options, MCDC_OPT_POLL_MAX_BATCH_SIZE);
	capture->source = mcdc_source_open(
		connections, &capture->stream_options, &start, capture->batch_size,
		mcdc_get_option_millis(options, MCDC_OPT_POLL_AWAIT_TIME),
		mcdc_option_equals(options, MCDC_OPT_CAPTURE_METHOD, "auto"));
}

McdcStreamConsumer *
mcdc_stream_consumer_create(McdcCaptureContext *capture, McdcEventRouter *router,
							const McdcOptions *options)
{
	const McdcSync *sync = capture->sync;
	List *subscribers = mcdc_list_stream_subscribers(capture->targets, capture->rules);
	McdcClusterTime earliest_time = mcdc_get_earliest_start_time(subscribers);
	const McdcInboundCheckpointRow *checkpoint =
		mcdc_catalog_get_inbound_checkpoint(sync->name);
	McdcStreamConsumer *consumer;
	McdcResumePosition start;
	bool resumes_checkpoint;

	Assert(CurrentMemoryContext == capture->memory_context);
	if (checkpoint == NULL)
		ereport(
			ERROR, errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("sync \"%s\" has no checkpoint", sync->name),
			errhint(
				"Drop the sync, and create it again with existing_rows 'overwrite'."));
	start = mcdc_get_checkpoint_position(checkpoint);
	capture->checkpoint_time = start.time;
	capture->newest_read_time = checkpoint->newest_read_time;
	if (subscribers == NIL)
		return NULL;

	/* In a new sync, and after a resync of all tables, no earlier event is needed. */
	resumes_checkpoint = start.time >= earliest_time;
	if (!resumes_checkpoint)
		start = (McdcResumePosition){.time = earliest_time};
	open_change_source(capture, options, subscribers, start);

	consumer = palloc(sizeof(McdcStreamConsumer));
	*consumer = (McdcStreamConsumer){
		.capture = capture,
		.router = router,
		.evidence = {.last_change_time = checkpoint->last_change_time,
					 .last_collection_id = checkpoint->last_collection_id},
		.heartbeat_interval_ms =
			mcdc_get_option_millis(options, MCDC_OPT_HEARTBEAT_INTERVAL),
		.checkpoint_is_consistent = checkpoint->consistent};
	capture->shard_tracker = mcdc_shard_tracker_create(capture, resumes_checkpoint);
	if (sync->recovery_mode >= MCDC_RECOVERY_REVALIDATE)
		capture->refetch_until =
			mcdc_fetch_cluster_time(capture->connection, &capture->stream_options);
	return consumer;
}

void
mcdc_poll_source_topology(McdcStreamConsumer *consumer, bool force)
{
	mcdc_poll_shard_set(consumer->capture->shard_tracker, force);
}

/* Returns why a target with "options" must not be resynced automatically, or NULL. */
static const char *
get_resync_restriction(const McdcOptions *options)
{
	if (mcdc_get_apply_mode(options)->append_only)
		return "A changelog would lack the changes in between.";
	if (mcdc_get_option_keyword(options, MCDC_OPT_STARTUP_MODE) != MCDC_START_INITIAL)
		return "The sync was started without a snapshot.";
	if (mcdc_option_equals(options, MCDC_OPT_ON_HISTORY_LOST, "stop"))
		return "The option on_history_lost is 'stop'.";
	return NULL;
}

static const char *
describe_history_loss(HistoryLoss loss, const char *sync_name)
{
	switch (loss)
	{
		case LOSS_OPLOG_ROLLOVER:
			return psprintf(
				"the position of sync \"%s\" is no longer in MongoDB's oplog",
				sync_name);
		case LOSS_OPLOG_DIVERGENCE:
			return psprintf(
				"MongoDB's history has diverged from the checkpoint of sync \"%s\": the deployment was restored or replaced",
				sync_name);
		case LOSS_SHARD_REMOVED:
			return psprintf(
				"a MongoDB shard was removed before sync \"%s\" had read all of its change history",
				sync_name);
		case LOSS_SHARD_SET_CHANGED:
			return psprintf(
				"MongoDB's shards changed while sync \"%s\" was not running, so it may have missed the changes of a removed shard",
				sync_name);
	}
	pg_unreachable();
}

/* Returns a sentence on how to avoid "loss", with a leading space, or an empty string.
 */
static const char *
describe_prevention(HistoryLoss loss)
{
	if (loss == LOSS_OPLOG_ROLLOVER)
		return " A larger oplog prevents this error.";
	if (loss == LOSS_SHARD_SET_CHANGED)
		return " If no shard was removed, grant the MongoDB user the role \"read\" on the database \"config\" and resume the sync instead.";
	return "";
}

/*
 * Requests a resync of the targets and rules that needed the lost events, and a restart
 * of the sync.  Raises an error instead if one of them must not be resynced.
 */
static void
recover_from_lost_history(McdcCaptureContext *capture, HistoryLoss loss)
{
	McdcSync *sync = capture->sync;
	McdcClusterTime lost_time = loss == LOSS_OPLOG_ROLLOVER ?
									mcdc_source_get_position(capture->source)->time :
									PG_UINT64_MAX;
	const char *message = describe_history_loss(loss, sync->name);
	ListCell *cell;

	foreach(cell, mcdc_list_stream_subscribers(capture->targets, capture->rules))
	{
		const McdcStreamSubscriber *subscriber = lfirst(cell);
		const char *restriction = get_resync_restriction(subscriber->options);

		if (subscriber->start_time <= lost_time && restriction != NULL)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg_internal("%s", message), errdetail_internal("%s", restriction),
				errhint(
					"SELECT mongo_cdc.resync(%s) restarts the sync from a new snapshot.%s",
					quote_literal_cstr(sync->name), describe_prevention(loss)));
	}
	ereport(WARNING, errmsg_internal("%s", message),
			errdetail("Its tables are being repaired from a new snapshot."));
	foreach(cell, capture->targets)
	{
		McdcTarget *target = lfirst(cell);

		target->state.resync_pending =
			target->config.reads_stream && target->state.start_time <= lost_time;
		mcdc_save_target_state(target);
	}
	foreach(cell, capture->rules)
	{
		McdcDatabaseRule *rule = lfirst(cell);

		rule->resync_pending =
			mcdc_rule_reads_stream(rule) && rule->start_time <= lost_time;
		mcdc_save_rule_state(rule);
	}
	sync->restart_requested = true;
}

/* Like mcdc_source_next_event(), but requests a restart if events have been lost. */
static const McdcEvent *
read_next_event(McdcStreamConsumer *consumer, bool stop_at_boundary)
{
	McdcCaptureContext *capture = consumer->capture;
	const McdcEvent *event = mcdc_source_next_event(capture->source, stop_at_boundary);
	McdcStreamStats *stats = mcdc_source_get_stats(capture->source);
	bool is_history_lost = mcdc_source_is_history_lost(capture->source);
	McdcShardLoss shard_loss = MCDC_SHARD_LOSS_NONE;

	/* MongoDB 8.3 reports a removed shard as it does an oplog rollover. */
	if (stats->cursor_opened || event == NULL)
		shard_loss = mcdc_detect_lost_shard(capture->shard_tracker,
											stats->cursor_opened || is_history_lost);
	if (shard_loss == MCDC_SHARD_LOSS_CERTAIN)
		recover_from_lost_history(capture, LOSS_SHARD_REMOVED);
	else if (shard_loss == MCDC_SHARD_LOSS_POSSIBLE)
		recover_from_lost_history(capture, LOSS_SHARD_SET_CHANGED);
	else if (is_history_lost)
		recover_from_lost_history(capture, LOSS_OPLOG_ROLLOVER);
	else if (stats->connected &&
			 mcdc_detect_oplog_divergence(capture, &consumer->evidence))
		recover_from_lost_history(capture, LOSS_OPLOG_DIVERGENCE);
	stats->connected = stats->cursor_opened = false;
	return capture->sync->restart_requested ? NULL : event;
}

static void
buffer_write_event(McdcStreamConsumer *consumer, McdcEventBatch *batch,
				   const McdcEvent *event)
{
	ListCell *cell;

	foreach(cell, mcdc_route_namespace(consumer->router, event->database,
									   event->collection, event->time))
	{
		McdcCapturedCollection *captured = lfirst(cell);

		mcdc_reject_hashed_shard_key(captured->target->config.options,
									 &captured->target->config.selector, event->key);
		if (event->time <= captured->start_time)
			continue;
		mcdc_event_batch_add(batch, captured, event);
		consumer->unreported_change_count++;
		consumer->last_event_millis = event->millis;
		consumer->evidence.last_change_time = event->time;
		consumer->evidence.last_collection_id = captured->id;
	}
}

int64
mcdc_consume_change_events(McdcStreamConsumer *consumer)
{
	McdcCaptureContext *capture = consumer->capture;
	McdcEventBatch *batch = mcdc_event_batch_create(capture);
	int64 event_count = 0;

	for (;; event_count++)
	{
		bool is_batch_full = event_count >= capture->batch_size ||
							 mcdc_event_batch_has_overflowed(batch);
		const McdcEvent *event = read_next_event(consumer, is_batch_full);

		if (event == NULL)
			break;
		CHECK_FOR_INTERRUPTS();
		if (mcdc_event_is_write(event))
			buffer_write_event(consumer, batch, event);
		else
		{
			mcdc_event_batch_flush(batch);
			mcdc_handle_ddl_event(consumer->router, event);
		}
	}
	mcdc_event_batch_flush(batch);

	if (!capture->sync->restart_requested)
	{
		mcdc_capture_discovered_collections(consumer->router);
		mcdc_record_collection_uuids(capture, true);
		mcdc_update_history_anchor(capture, &consumer->evidence);
	}
	return event_count;
}

/* Returns true if the targets show the state that MongoDB had at the stream's time. */
static bool
targets_are_consistent(const McdcCaptureContext *capture)
{
	ListCell *target_cell;
	ListCell *cell;

	foreach(target_cell, capture->targets)
	{
		foreach(cell, ((McdcTarget *) lfirst(target_cell))->collections)
		{
			const McdcCapturedCollection *captured = lfirst(cell);

			if (captured->state != MCDC_COLLECTION_STREAMING &&
				captured->state != MCDC_COLLECTION_DROPPED)
				return false;
		}
	}
	return capture->supports_point_in_time_reads &&
		   mcdc_source_get_position(capture->source)->time >= capture->newest_read_time;
}

void
mcdc_save_checkpoint(McdcStreamConsumer *consumer, bool is_idle, bool force)
{
	McdcCaptureContext *capture = consumer->capture;
	const McdcSync *sync = capture->sync;
	const McdcResumePosition *position = mcdc_source_get_position(capture->source);
	TimestampTz now = GetCurrentTimestamp();
	bool is_consistent = targets_are_consistent(capture);
	bool needs_heartbeat =
		consumer->heartbeat_interval_ms > 0 &&
		position->time > capture->checkpoint_time &&
		TimestampDifferenceExceeds(consumer->checkpoint_saved_at, now,
								   consumer->heartbeat_interval_ms);
	bool needs_oplog_window = TimestampDifferenceExceeds(
		consumer->oplog_window_measured_at, now, OPLOG_WINDOW_INTERVAL_MS);
	bool has_shard_removal = false;
	int64 oplog_window = -1;
	McdcInboundCheckpointRow checkpoint;

	if (!sync->restart_requested &&
		mcdc_checkpoint_shard_set(capture->shard_tracker, &has_shard_removal))
		force = true;

	/* Divergence detection cannot find an event if its shard was removed. */
	if (has_shard_removal)
		mcdc_reset_history_evidence(capture, &consumer->evidence);
	if (is_idle && !force && !needs_heartbeat &&
		is_consistent == consumer->checkpoint_is_consistent)
		return;

	/* A collection that has moved between shards has a new UUID. */
	if ((is_idle || needs_oplog_window) && capture->is_sharded &&
		!sync->restart_requested)
		mcdc_record_collection_uuids(capture, false);
	if (needs_oplog_window)
	{
		oplog_window = mcdc_fetch_oplog_window(capture->connection);
		consumer->oplog_window_measured_at = now;
	}
	checkpoint = (McdcInboundCheckpointRow){
		.resume_token = position->token ? mcdc_doc_to_json(position->token) : NULL,
		.resume_time = position->time,
		.newest_read_time = capture->newest_read_time,
		.consistent = is_consistent,
		.capture_method = mcdc_source_get_capture_method(capture->source),
		.last_change_time = consumer->evidence.last_change_time,
		.last_collection_id = consumer->evidence.last_collection_id};
	if (!mcdc_catalog_update_inbound_checkpoint(
			sync->name, capture->checkpoint_time, &checkpoint,
			mcdc_unix_millis_to_timestamp(mcdc_time_to_millis(position->time)),
			oplog_window))
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("the checkpoint of sync \"%s\" was changed by another process",
					   sync->name));
	capture->checkpoint_time = position->time;
	consumer->checkpoint_is_consistent = is_consistent;
	consumer->checkpoint_saved_at = now;
}

void
mcdc_report_stream_metrics(McdcStreamConsumer *consumer)
{
	const McdcCaptureContext *capture = consumer->capture;
	McdcStreamStats *stats = mcdc_source_get_stats(capture->source);
	TimestampTz position_at = mcdc_unix_millis_to_timestamp(
		mcdc_time_to_millis(mcdc_source_get_position(capture->source)->time));
	McdcLagTimestamps lags = {.caught_up_at =
								  capture->is_sharded ? 0 : stats->drained_at};

	if (consumer->unreported_change_count > 0)
	{
		lags.event_at = mcdc_unix_millis_to_timestamp(consumer->last_event_millis);
		lags.fetched_at = stats->received_at;
		lags.applied_at = GetCurrentTimestamp();
	}
	lags.caught_up_at = Max(Max(lags.caught_up_at, lags.event_at), position_at);
	mcdc_report_lag_timestamps(capture->sync->id, lags);
	mcdc_add_to_counters(
		capture->sync->id,
		(McdcSyncCounters){stats->bytes, consumer->unreported_change_count});
	stats->bytes = consumer->unreported_change_count = 0;
}
