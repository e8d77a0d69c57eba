/*
 * outbound_loop.c
 *		The main loop of an outbound sync.
 *
 * After startup the sync decodes WAL, in one transaction per iteration.  It applies the
 * decoded range when that is full or due, so no write is pending between iterations.
 *
 * The slot advances only to an LSN up to which MongoDB has acknowledged the writes of
 * all tables, so the loop can exit at any point without losing a change.  The loop
 * exits when a table needs a new copy, and the caller restarts it.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "storage/ipc.h"
#include "utils/timestamp.h"

#include "outbound/lease_acquisition.h"
#include "outbound/outbound_internal.h"
#include "outbound/transaction_groups.h"
#include "outbound/verify_outbound.h"
#include "outbound/wal/publication.h"
#include "outbound/wal/replication_slot.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/checkpoints.h"
#include "sync/catalog/sync_tables.h"
#include "sync/direction.h"
#include "sync/worker_transaction.h"

/* Only walsenders are woken when WAL is flushed, so the loop has to poll. */
#define MIN_POLL_INTERVAL_MS 10
#define MAX_POLL_INTERVAL_MS 100

/* The periodic check of all collections takes at most one part in this many of the
 * time. */
#define COLLECTION_CHECK_TIME_RATIO 20

static const OutboundState *current_run;

/* Repeats the checks of startup after a change of the system catalogs. */
static void
revalidate_sync(OutboundState *state)
{
	ListCell *cell;

	mcdc_check_replication_prerequisites(false);
	foreach(cell, state->tables)
		mcdc_revalidate_table(state, lfirst(cell));
	state->sync->restart_requested |= !mcdc_publication_is_current(state->sync);
}

/*
 * Requests a restart, which copies the table, if a collection has been dropped.  With
 * "changed_only", checks only the tables that have changes in the decoded range.
 */
static void
check_collections(OutboundState *state, bool changed_only)
{
	ListCell *cell;

	foreach(cell, state->tables)
	{
		const McdcPublishedTable *table = lfirst(cell);

		if (!changed_only ||
			mcdc_wal_reader_has_changes_of(state->reader,
										   table->apply_state.mapping->tree_relids))
			state->sync->restart_requested |= mcdc_table_lost_collection(table);
	}
}

/* Renews the leases and checks all collections, if that is due or "force" is true. */
static void
check_target(OutboundState *state, bool force)
{
	TimestampTz start_time;

	if (!mcdc_renew_leases(state->leases, force))
		return;
	start_time = GetCurrentTimestamp();
	if (!force && start_time < state->next_collection_check_time)
		return;
	check_collections(state, false);
	state->next_collection_check_time =
		start_time + (GetCurrentTimestamp() - start_time) * COLLECTION_CHECK_TIME_RATIO;
}

/*
 * Writes the decoded range to MongoDB, and updates the checkpoint and "lag".  Requests
 * a restart if a table needs a copy.
 */
static void
apply_decoded_range(OutboundState *state, McdcLagTimestamps *lag)
{
	TimestampTz start_time = GetCurrentTimestamp();
	McdcPgoutputStats stats;
	ListCell *cell;

	/* An upsert would create the collection again. */
	check_collections(state, true);
	if (state->sync->restart_requested)
		return;
	stats = mcdc_apply_transaction_groups(state->writer, state->reader,
										  state->apply_states, state->flush_max_rows);
	mcdc_wal_reader_clear(state->reader);
	mcdc_add_to_counters(state->sync->id,
						 (McdcSyncCounters){.records = stats.change_count,
											.bytes = stats.message_bytes});
	foreach(cell, state->tables)
	{
		McdcPublishedTable *table = lfirst(cell);

		if (table->apply_state.needs_copy)
		{
			mcdc_update_resync_pending(table, true);
			state->sync->restart_requested = true;
		}
	}
	if (state->sync->restart_requested || stats.change_count == 0)
		return;
	mcdc_catalog_set_checkpoint_lsn(state->sync->name,
									mcdc_wal_reader_get_lsn(state->reader),
									stats.last_commit_time);
	mcdc_clear_error_state(state->sync);
	state->last_flush_time = GetCurrentTimestamp();
	*lag = (McdcLagTimestamps){.event_at = stats.last_commit_time,
							   .fetched_at = start_time,
							   .applied_at = state->last_flush_time};
}

static bool
reaches_wait_request(const OutboundState *state, XLogRecPtr lsn)
{
	return state->request_id != 0 && lsn >= state->request_lsn;
}

/*
 * Decodes more WAL, and applies the decoded range if it is full, if the flush interval
 * has elapsed, or if a wait request can be completed.  Returns whether decoding reached
 * the end of the WAL that was flushed at the call.
 */
static bool
apply_next_wal_range(OutboundState *state)
{
	McdcSync *sync = state->sync;
	TimestampTz start_time = GetCurrentTimestamp();
	XLogRecPtr flushed_lsn = GetFlushRecPtr(NULL);
	McdcLagTimestamps lag = {};
	XLogRecPtr decoded_lsn;
	bool caught_up;

	if (mcdc_wal_reader_decode(state->reader))
		revalidate_sync(state);
	decoded_lsn = mcdc_wal_reader_get_lsn(state->reader);
	caught_up = decoded_lsn >= flushed_lsn;
	if (!sync->restart_requested)
		check_target(state, reaches_wait_request(state, decoded_lsn));
	if (!sync->restart_requested && !mcdc_wal_reader_is_empty(state->reader))
	{
		if (!reaches_wait_request(state, decoded_lsn) &&
			!mcdc_wal_reader_is_full(state->reader, state->flush_max_rows) &&
			!TimestampDifferenceExceeds(state->last_flush_time, start_time,
										state->flush_interval_ms))
			return caught_up;
		apply_decoded_range(state, &lag);
	}
	if (sync->restart_requested)
		return false;
	Assert(decoded_lsn >= state->applied_lsn);
	state->applied_lsn = decoded_lsn;
	if (caught_up)
	{
		mcdc_clear_error_state(sync);
		lag.caught_up_at = start_time;
	}
	mcdc_report_lag_timestamps(sync->id, lag);
	return caught_up;
}

/* Applies WAL until the sync must restart. */
static void
stream_changes(OutboundState *state)
{
	McdcSync *sync = state->sync;
	int poll_interval_ms =
		Max(Min(state->flush_interval_ms, MAX_POLL_INTERVAL_MS), MIN_POLL_INTERVAL_MS);

	while (mcdc_begin_outbound_transaction(state))
	{
		bool caught_up;

		if (state->request_id == 0 &&
			(state->request_id = mcdc_get_pending_wait_request(sync)) != 0)
			state->request_lsn = mcdc_flush_wal();
		caught_up = apply_next_wal_range(state);
		mcdc_commit_outbound_transaction(state);

		mcdc_advance_replication_slot(sync, state->applied_lsn);
		if (!sync->restart_requested && reaches_wait_request(state, state->applied_lsn))
		{
			mcdc_complete_wait_request(sync, state->request_id);
			state->request_id = 0;
		}
		else if (caught_up && mcdc_get_pending_wait_request(sync) == 0)
			mcdc_wait_latch(poll_interval_ms);
	}
}

static void
run_error_callback(void *arg)
{
	const OutboundState *state = arg;

	if (state->writer != NULL)
		mcdc_writer_add_error_context(state->writer);
	if (geterrcode() == ERRCODE_UNIQUE_VIOLATION)
		errhint("Correct the row, or drop the index.");
}

/*
 * Ends a run, also after an error and at process exit.  An open MongoDB transaction
 * would block other writers for a minute.
 */
static void
release_remote_resources(int code, Datum arg)
{
	const OutboundState *state = current_run;

	current_run = NULL;
	if (state == NULL)
		return;
	if (state->writer != NULL)
		mcdc_writer_abort_transaction(state->writer);
	if (state->leases != NULL)
		mcdc_release_leases(state->leases);
}

static bool
run_outbound_sync(McdcSync *sync)
{
	static bool has_exit_callback = false;
	OutboundState *state = palloc(sizeof(OutboundState));
	ErrorContextCallback callback = {error_context_stack, run_error_callback, state};
	bool is_done;

	*state = (OutboundState){.sync = sync, .context = CurrentMemoryContext};
	if (!has_exit_callback)
		before_shmem_exit(release_remote_resources, (Datum) 0);
	has_exit_callback = true;
	current_run = state;
	PG_TRY();
	{
		bool has_started;

		error_context_stack = &callback;
		has_started = mcdc_start_outbound_run(state);
		is_done = has_started && state->tables == NIL;
		if (has_started && !is_done)
			stream_changes(state);
		mcdc_record_replication_slot_lsn(sync);
	}
	PG_FINALLY();
	{
		release_remote_resources(0, (Datum) 0);
		mcdc_release_replication_slot();
	}
	PG_END_TRY();
	return is_done;
}

/*
 * Privileges are not checked, because a sync must not prevent the owner of a table from
 * revoking them.
 */
static void
validate_table(McdcSync *sync, int32 table_id)
{
	(void) mcdc_load_published_table(table_id);
}

static void
remove_table(McdcSync *sync, int32 table_id)
{
	mcdc_catalog_delete_outbound_collection(table_id);
	mcdc_abandon_lease(sync, table_id);
	if (list_length(mcdc_catalog_list_tables(sync->id, true)) > 1)
		mcdc_remove_from_publication(sync, table_id);
	else
	{
		mcdc_drop_publication(sync);
		mcdc_drop_replication_slot_at_commit(sync);
	}
}

const McdcDirectionRoutine mcdc_outbound_routine = {
	.run = run_outbound_sync,
	.validate_table = validate_table,
	.verify_table = mcdc_verify_outbound_table,
	.remove_table = remove_table,
};
