/*
 * inbound_loop.c
 *		The main loop of a sync from MongoDB.
 *
 * Each iteration applies the received change events and a batch of each backlog, in one
 * transaction with the checkpoint.  It then performs a snapshot task and any pending
 * DDL, in separate transactions, and completes the wait request if the sync has caught
 * up.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/plancache.h"
#include "utils/timestamp.h"

#include "base/invalidation.h"
#include "client/stream/cluster_time.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/ddl/schema_evolution.h"
#include "inbound/ddl/widening.h"
#include "inbound/snapshot/snapshot_workers.h"
#include "inbound/snapshot/unique_conflicts.h"
#include "inbound/stream/event_batch.h"
#include "inbound/stream/event_router.h"
#include "inbound/stream/stream_consumer.h"
#include "inbound/target/distributed_table.h"
#include "inbound/target/foreign_keys.h"
#include "inbound/target/mismatch_counts.h"
#include "inbound/target/shared_options.h"
#include "inbound/target/table_scan.h"
#include "inbound/target/validate_target.h"
#include "inbound/target/write_protection.h"
#include "inbound/verify_inbound.h"
#include "inbound/widening_steps.h"
#include "sync/catalog/checkpoints.h"
#include "sync/catalog/snapshot_state.h"
#include "sync/direction.h"
#include "sync/shmem.h"
#include "sync/worker_transaction.h"

#define IDLE_WAIT_MS 1000
#define POLL_WAIT_MS 20
#define DISCOVERY_INTERVAL_MS 10000

/*
 * How long a wait request is delayed for a recount of mismatches, or for a primary key
 * that a reader blocks.  The rows are correct without them, and the reader may be the
 * waiting transaction itself.
 */
#define OPTIONAL_WORK_TIMEOUT_MS 1000

/*
 * Change events delay snapshot tasks by at most MAX_SNAPSHOT_DELAY_MS.  The tasks then
 * run for SNAPSHOT_TIME_SLICE_MS.
 */
#define MAX_SNAPSHOT_DELAY_MS 1000
#define SNAPSHOT_TIME_SLICE_MS 100

/* How long table scans may continue before the stream is read again. */
#define SCAN_TIME_SLICE_MS 20

typedef struct InboundLoop
{
	McdcCaptureContext capture;
	McdcSnapshotScheduler *scheduler;
	McdcWideningScheduler *widenings;
	McdcEventRouter *router;
	McdcStreamConsumer *consumer; /* NULL if the sync takes only snapshots */
	int max_snapshot_workers;

	uint64 request_id; /* the wait request that is being served, or 0 */

	/* The time that the stream must reach for that request, or to end a snapshot. */
	McdcClusterTime target_time;

	bool snapshots_are_complete; /* no collection is being copied or catching up */

	/*
	 * After a permanent error, table scans wait until the stream has caught up.  If a
	 * backfill violated a constraint, the change that corrects the row must come first.
	 */
	bool postpones_scans;

	TimestampTz last_discovery_at;
	TimestampTz last_snapshot_task_at;
	TimestampTz ddl_blocked_since; /* 0 if no DDL is pending */
	uint64 validated_invalidation_count;
} InboundLoop;

/*
 * pg_upgrade drops the write protection, and a resync can violate a validated foreign
 * key.
 */
static void
protect_targets(const McdcCaptureContext *capture)
{
	ListCell *cell;

	foreach(cell, capture->targets)
	{
		const McdcTarget *target = lfirst(cell);

		mcdc_add_write_protection(target->relid, false);
		mcdc_invalidate_foreign_keys(target);
	}
}

/* Must follow the last write of a transaction, and precede its checkpoint. */
static void
resolve_unique_conflicts(McdcCaptureContext *capture)
{
	ListCell *cell;

	foreach(cell, capture->targets)
	{
		McdcClusterTime read_time =
			mcdc_resolve_unique_conflicts(lfirst(cell), capture->connection);

		capture->newest_read_time = Max(capture->newest_read_time, read_time);
	}
}

static void
initialize_loop(InboundLoop *loop)
{
	McdcCaptureContext *capture = &loop->capture;
	McdcSync *sync = capture->sync;
	const McdcOptions *options;
	const McdcTopology *topology;
	ListCell *cell;

	/* After a user's ALTER COLUMN TYPE, the plans of PL/pgSQL triggers have the old
	 * type. */
	ResetPlanCache();

	capture->targets = mcdc_load_targets(sync);
	foreach(cell, capture->targets)
		mcdc_schedule_scan_of_resumed_snapshot(lfirst(cell));
	capture->rules = mcdc_load_rules(sync);
	options = mcdc_resolve_shared_options(sync);
	loop->max_snapshot_workers =
		(int) mcdc_get_option_int(options, MCDC_OPT_SNAPSHOT_MAX_THREADS);

	capture->connection = mcdc_open_connection(sync->server_id, sync->owner);
	topology = mcdc_get_topology(capture->connection);
	capture->is_sharded = topology->sharded;

	/* Shards omit these events from 5.3, but 6.0 can run with the features of 5.0. */
	capture->may_report_orphans =
		topology->sharded && topology->wire_version < MCDC_WIRE_7_0;
	capture->supports_point_in_time_reads = !topology->sharded &&
											!topology->standalone &&
											topology->wire_version >= MCDC_WIRE_5_0;

	mcdc_catalog_reset_unused_checkpoint(sync->id, sync->name);
	loop->widenings = mcdc_widening_scheduler_create(capture);
	loop->router = mcdc_event_router_create(capture, loop->scheduler);
	loop->consumer = mcdc_stream_consumer_create(capture, loop->router, options);
	protect_targets(capture);
}

/*
 * Returns true if the stream has returned all events up to "time", or if the sync has
 * no stream.
 */
static bool
stream_has_reached(const InboundLoop *loop, McdcClusterTime time)
{
	const McdcChangeSource *source = loop->capture.source;

	return source == NULL || mcdc_source_get_position(source)->high_water_mark >= time;
}

/* Returns the time that the stream must reach before the sync has caught up. */
static McdcClusterTime
get_catch_up_time(const InboundLoop *loop)
{
	if (!loop->capture.supports_point_in_time_reads)
		return loop->target_time;
	return Max(loop->target_time, loop->capture.newest_read_time);
}

static bool
has_caught_up(const InboundLoop *loop)
{
	return loop->snapshots_are_complete &&
		   stream_has_reached(loop, get_catch_up_time(loop));
}

/* Accepts a new wait request, and polls the source for shards and new collections. */
static void
poll_requests_and_source(InboundLoop *loop)
{
	const McdcSync *sync = loop->capture.sync;
	TimestampTz now = GetCurrentTimestamp();
	bool is_new_request = loop->request_id == 0 &&
						  (loop->request_id = mcdc_get_pending_wait_request(sync)) != 0;

	if (loop->consumer == NULL)
		return;
	mcdc_poll_source_topology(loop->consumer, is_new_request);

	/* A recorded error is cleared on catching up, which also needs a target time. */
	if (is_new_request ||
		(sync->recovery_mode != MCDC_RECOVERY_NONE && loop->target_time == 0))
	{
		McdcClusterTime primary_time =
			mcdc_fetch_primary_time_bound(loop->capture.connection);
		McdcClusterTime source_time = mcdc_discover_collections(loop->router);

		loop->target_time = Max(loop->target_time, Max(source_time, primary_time));
	}
	else if (loop->request_id == 0 && !mcdc_has_discovered_collections(loop->router) &&
			 TimestampDifferenceExceeds(loop->last_discovery_at, now,
										DISCOVERY_INTERVAL_MS))
		(void) mcdc_discover_collections(loop->router);
	else
		return;
	loop->last_discovery_at = now;
}

static void
finish_catch_up(McdcCapturedCollection *captured)
{
	McdcTarget *target = captured->target;

	Assert(captured->state == MCDC_COLLECTION_CATCHING_UP);
	captured->state =
		target->config.reads_stream ? MCDC_COLLECTION_STREAMING : MCDC_COLLECTION_DONE;
	mcdc_save_captured_collection(captured);
	mcdc_catalog_delete_snapshot_state(captured->id);
	mcdc_schedule_scan_after_snapshot(target);
}

/*
 * Applies a backlog batch of each of the collections that are catching up.  Returns
 * true if it wrote.
 */
static bool
apply_backlogs(InboundLoop *loop)
{
	McdcCaptureContext *capture = &loop->capture;
	bool did_write = false;
	ListCell *target_cell;
	ListCell *cell;

	loop->snapshots_are_complete = true;
	foreach(target_cell, capture->targets)
	{
		foreach(cell, ((McdcTarget *) lfirst(target_cell))->collections)
		{
			McdcCapturedCollection *captured = lfirst(cell);

			/* A snapshot can write rows that the table scan has already read. */
			if (mcdc_collection_snapshot_is_pending(captured))
				mcdc_end_table_scan(captured->target);
			if (captured->state == MCDC_COLLECTION_CATCHING_UP)
			{
				loop->target_time = Max(loop->target_time, captured->snapshot_end_time);
				did_write |= mcdc_apply_backlog_batch(capture, captured);

				/*
				 * Under continuous writes, a changelog's backlog grows in every
				 * iteration, so only a second call can find it empty.
				 */
				if (stream_has_reached(loop, captured->snapshot_end_time) &&
					!mcdc_apply_backlog_batch(capture, captured))
				{
					finish_catch_up(captured);
					did_write = true;
				}
			}
			loop->snapshots_are_complete &=
				captured->state > MCDC_COLLECTION_CATCHING_UP;
		}
	}
	return did_write;
}

/* Detects that an idle target was converted to a Citus table or a hypertable. */
static void
reject_converted_targets(InboundLoop *loop)
{
	uint64 invalidation_count = mcdc_get_invalidation_count();
	ListCell *cell;

	if (invalidation_count == loop->validated_invalidation_count)
		return;
	foreach(cell, loop->capture.targets)
		mcdc_reject_distributed_table(((McdcTarget *) lfirst(cell))->relid);
	loop->validated_invalidation_count = invalidation_count;
}

/*
 * Applies events and backlogs, saves the checkpoint, and commits the current
 * transaction.  Returns true if there was anything to apply.
 */
static bool
apply_changes_and_commit(InboundLoop *loop)
{
	McdcCaptureContext *capture = &loop->capture;
	bool did_apply =
		loop->consumer != NULL && mcdc_consume_change_events(loop->consumer) > 0;
	ListCell *cell;

	if (!capture->sync->restart_requested)
	{
		did_apply |= apply_backlogs(loop);
		did_apply |= mcdc_apply_deferred_changes(loop->widenings);
	}
	resolve_unique_conflicts(capture);
	reject_converted_targets(loop);
	foreach(cell, capture->targets)
		mcdc_detect_local_deletes(lfirst(cell));
	if (loop->consumer != NULL)
	{
		bool completes_request = loop->request_id != 0 && has_caught_up(loop) &&
								 capture->checkpoint_time < loop->target_time;

		mcdc_save_checkpoint(loop->consumer, !did_apply, completes_request);
	}
	mcdc_commit_sync_transaction();
	if (loop->consumer != NULL)
		mcdc_report_stream_metrics(loop->consumer);
	return did_apply;
}

static bool
run_snapshot_task(InboundLoop *loop)
{
	return mcdc_advance_snapshots(loop->scheduler, loop->capture.targets,
								  loop->capture.connection, loop->max_snapshot_workers);
}

/*
 * Returns true if a snapshot task was performed.  Received change events take
 * precedence, so that the resume token stays inside the oplog window.
 */
static bool
run_snapshot_tasks(InboundLoop *loop, TimestampTz now)
{
	const McdcCaptureContext *capture = &loop->capture;
	bool is_overdue = TimestampDifferenceExceeds(loop->last_snapshot_task_at, now,
												 MAX_SNAPSHOT_DELAY_MS);
	bool did_run_any = false;
	bool did_run;

	if (loop->snapshots_are_complete ||
		(capture->source != NULL && mcdc_source_poll(capture->source) && !is_overdue))
		return false;

	/*
	 * One task per MAX_SNAPSHOT_DELAY_MS would be too slow for many small collections.
	 */
	do
	{
		did_run = run_snapshot_task(loop);
		did_run_any |= did_run;
		loop->last_snapshot_task_at = GetCurrentTimestamp();
	} while (did_run && is_overdue && !capture->sync->restart_requested &&
			 !TimestampDifferenceExceeds(now, loop->last_snapshot_task_at,
										 SNAPSHOT_TIME_SLICE_MS));
	return did_run_any;
}

static bool
has_runnable_ddl(const McdcTarget *target)
{
	return (target->state.primary_key_pending ||
			mcdc_schema_evolution_is_due(target)) &&
		   !mcdc_target_has_pending_snapshot(target);
}

/*
 * Adds pending primary keys and evolves schemas.  Sets *is_busy if a table scan has
 * used up its time slice.  Returns false if some DDL remains.
 */
static bool
run_pending_ddl(const InboundLoop *loop, bool *is_busy)
{
	const McdcCaptureContext *capture = &loop->capture;
	TimestampTz deadline =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), SCAN_TIME_SLICE_MS);
	bool is_complete = true;
	ListCell *cell;

	foreach(cell, capture->targets)
	{
		McdcTarget *target = lfirst(cell);

		if (!has_runnable_ddl(target))
			continue;
		if (!mcdc_begin_sync_transaction(capture->sync))
			return false;
		if (target->state.primary_key_pending)
			mcdc_try_add_primary_key(target);
		while (!loop->postpones_scans && mcdc_schema_evolution_is_due(target) &&
			   mcdc_advance_schema_evolution(target, mcdc_reject_backfill))
		{
			if (GetCurrentTimestamp() >= deadline)
			{
				*is_busy = true;
				break;
			}
			mcdc_commit_sync_transaction();
			if (!mcdc_begin_sync_transaction(capture->sync))
				return false;
		}
		mcdc_commit_sync_transaction();
		is_complete &= !has_runnable_ddl(target);
	}
	return is_complete;
}

/*
 * A published table rejects updates until it has a primary key.  That error may have
 * ended the previous run before it reached run_pending_ddl().
 */
static void
add_keys_to_published_targets(const McdcCaptureContext *capture)
{
	ListCell *cell;

	foreach(cell, capture->targets)
	{
		McdcTarget *target = lfirst(cell);

		if (!target->state.primary_key_pending ||
			!mcdc_begin_sync_transaction(capture->sync))
			continue;
		if (mcdc_publication_needs_key(target))
			mcdc_try_add_primary_key(target);
		mcdc_commit_sync_transaction();
	}
}

/*
 * An error is resolved once an iteration has applied changes or caught up without it.
 */
static void
clear_resolved_error(InboundLoop *loop, bool did_apply)
{
	McdcSync *sync = loop->capture.sync;

	if (sync->error_state != MCDC_SYNC_NO_ERROR && loop->snapshots_are_complete &&
		(did_apply || has_caught_up(loop)) && mcdc_begin_sync_transaction(sync))
	{
		mcdc_end_error_recovery(loop->scheduler);
		mcdc_commit_sync_transaction();
	}
}

/*
 * Completes the wait request, for which all changes have been applied, and returns
 * true.  Returns false if it must wait for DDL: until a schema has evolved, some values
 * are in _extra instead of in their columns.
 */
static bool
try_complete_wait_request(InboundLoop *loop, TimestampTz now)
{
	McdcSync *sync = loop->capture.sync;
	bool is_evolving = false;
	ListCell *cell;

	if (mcdc_report_pending_widening(loop->widenings))
		return false;
	foreach(cell, loop->capture.targets)
	{
		const McdcTarget *target = lfirst(cell);

		if (mcdc_schema_evolution_is_blocked(target))
			mcdc_report_blocked_wait_request(sync->id, target->relid);
		is_evolving |= target->state.evolution_pending;
	}
	if (is_evolving)
		return false;
	if (loop->ddl_blocked_since != 0 &&
		!TimestampDifferenceExceeds(loop->ddl_blocked_since, now,
									OPTIONAL_WORK_TIMEOUT_MS))
		return false;
	mcdc_complete_wait_request(sync, loop->request_id);
	loop->request_id = 0;
	return true;
}

static bool
has_pending_ddl(const InboundLoop *loop)
{
	return loop->ddl_blocked_since != 0 || mcdc_has_widenings(loop->widenings);
}

static void
wait_for_work(InboundLoop *loop)
{
	McdcCaptureContext *capture = &loop->capture;
	McdcClusterTime catch_up_time = get_catch_up_time(loop);
	bool is_behind = !stream_has_reached(loop, catch_up_time);

	if (is_behind)
		mcdc_source_advance_high_water_mark(capture->source, catch_up_time,
											capture->connection);
	if ((is_behind && stream_has_reached(loop, catch_up_time)) ||
		(capture->source != NULL && mcdc_source_poll(capture->source)) ||
		(loop->request_id == 0 && mcdc_get_pending_wait_request(capture->sync) != 0))
		return;
	mcdc_wait_for_io(is_behind || has_pending_ddl(loop) ? POLL_WAIT_MS : IDLE_WAIT_MS);
}

/*
 * Called in a transaction, which it commits.  Returns true if the sync takes only
 * snapshots and has finished them.
 */
static bool
run_iteration(InboundLoop *loop)
{
	bool did_apply = apply_changes_and_commit(loop);
	TimestampTz now = GetCurrentTimestamp();
	bool is_busy = run_snapshot_tasks(loop, now) || did_apply;
	bool can_complete_request = loop->request_id != 0 && has_caught_up(loop);

	if (loop->postpones_scans && stream_has_reached(loop, loop->target_time))
		loop->postpones_scans = false;
	if (run_pending_ddl(loop, &is_busy))
		loop->ddl_blocked_since = 0;
	else if (loop->ddl_blocked_since == 0)
		loop->ddl_blocked_since = now;
	is_busy |= mcdc_advance_widenings(loop->widenings);
	clear_resolved_error(loop, did_apply);
	if (loop->capture.sync->restart_requested)
		return false;

	if (can_complete_request)
		is_busy |= try_complete_wait_request(loop, now);
	if (loop->consumer == NULL && loop->snapshots_are_complete &&
		!has_pending_ddl(loop))
		return true;
	if (!is_busy)
		wait_for_work(loop);
	return false;
}

static bool
run_inbound_sync(McdcSync *sync)
{
	InboundLoop loop = {
		.capture = {.sync = sync, .memory_context = CurrentMemoryContext},
		.scheduler = mcdc_snapshot_scheduler_create(sync),
		.postpones_scans = sync->recovery_mode >= MCDC_RECOVERY_REVALIDATE,
		.last_discovery_at = GetCurrentTimestamp()};
	MemoryContext iteration_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB sync iteration", ALLOCSET_DEFAULT_SIZES);
	bool is_finished = false;
	bool prioritize_snapshot;

	if (!mcdc_begin_sync_transaction(sync))
		return false;
	initialize_loop(&loop);

	/* Otherwise each retry of a failing snapshot would add to its backlog. */
	prioritize_snapshot = sync->recovery_mode >= MCDC_RECOVERY_RETRY &&
						  mcdc_catalog_has_oversized_backlog(sync->id);
	mcdc_commit_sync_transaction();

	MemoryContextSwitchTo(iteration_context);
	if (sync->recovery_mode >= MCDC_RECOVERY_REVALIDATE)
		add_keys_to_published_targets(&loop.capture);
	if (prioritize_snapshot)
		(void) run_snapshot_task(&loop);
	while (!is_finished && !sync->restart_requested)
	{
		poll_requests_and_source(&loop);
		is_finished = mcdc_begin_sync_transaction(sync) && run_iteration(&loop);
		MemoryContextReset(iteration_context);
	}
	MemoryContextSwitchTo(loop.capture.memory_context);
	return is_finished;
}

static void
validate_inbound_table(McdcSync *sync, int32 table_id)
{
	McdcTarget *target = mcdc_load_target(sync, table_id);

	mcdc_validate_target_definition(target);

	/*
	 * The worker would detect this at its next start, but the view "status" must show
	 * it now.
	 */
	if (mcdc_target_can_resync(target) &&
		strcmp(mcdc_get_column_mapping(target)->signature,
			   target->state.mapping_signature) != 0)
	{
		target->state.resync_pending = true;
		mcdc_save_target_state(target);
	}
	mcdc_add_write_protection(target->relid, true);
	mcdc_invalidate_foreign_keys(target);
}

static void
remove_inbound_table(McdcSync *sync, int32 table_id)
{
	const McdcInboundTableRow *row = mcdc_catalog_get_inbound_table(table_id);

	if (row != NULL)
		mcdc_remove_write_protection(row->table.target);
	mcdc_cancel_widenings(table_id);
	mcdc_delete_target_metadata(table_id);
}

const McdcDirectionRoutine mcdc_inbound_routine = {
	.run = run_inbound_sync,
	.validate_table = validate_inbound_table,
	.verify_table = mcdc_verify_inbound_table,
	.remove_table = remove_inbound_table,
};
