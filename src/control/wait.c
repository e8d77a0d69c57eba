/*
 * wait.c
 *		mongo_cdc.wait() and mongo_cdc.catch_up().
 *
 * A waiting backend only posts a request.  The worker then reads the source's current
 * position, which is at or after its position at the call, and responds when it has
 * applied all changes up to there.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "storage/condition_variable.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "base/function_args.h"
#include "base/retry.h"
#include "control/stale_snapshots.h"
#include "inbound/ddl/transaction_wait.h"
#include "inbound/ddl/widening.h"
#include "sync/catalog/syncs.h"
#include "sync/direction.h"
#include "sync/launcher.h"
#include "sync/shmem.h"
#include "sync/spi/spi_util.h"
#include "sync/worker_transaction.h"

#define CHECK_INTERVAL_MS 250
#define NOTICE_INTERVAL_MS 5000

[[noreturn]] static void
raise_wait_error(const McdcSync *sync, const char *reason, const char *hint)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot wait for sync \"%s\": %s", sync->name, reason),
			errhint("%s", hint));
}

static void
check_worker_can_respond(const McdcSync *sync)
{
	LOCKTAG definition_lock = mcdc_make_sync_lock_tag(sync->id, MCDC_LOCK_DEFINITION);

	if (RecoveryInProgress())
		raise_wait_error(sync, "this server is a standby", "Wait on the primary.");
	if (!mcdc_has_shared_memory())
		raise_wait_error(
			sync, "mongo_cdc_fdw is not preloaded",
			psprintf(
				"Add mongo_cdc_fdw to shared_preload_libraries and restart, or run CALL mongo_cdc.catch_up(%s).",
				quote_literal_cstr(sync->name)));
	if (!mcdc_start_workers)
		raise_wait_error(sync, "mongo_cdc.start_workers is off",
						 "Turn it on, or use mongo_cdc.catch_up().");
	if (LockHeldByMe(&definition_lock, ExclusiveLock, false))
		raise_wait_error(sync, "its creation or last change is not committed",
						 "COMMIT, and call wait() in a statement of its own.");
	if (IsolationUsesXactSnapshot())
		raise_wait_error(sync,
						 "this transaction's snapshot would not show the new rows",
						 "Call wait() before BEGIN, or use READ COMMITTED.");
}

/* Raises the last error of "sync" with its original SQLSTATE, detail and hint. */
[[noreturn]] static void
raise_last_error(const McdcSync *sync)
{
	const McdcSyncRow *row = mcdc_catalog_get_sync(sync->id);
	const char *error = row->last_error;
	int message_length = (int) strcspn(error, "\n");

	ereport(ERROR, errcode(row->last_sqlerrcode),
			errmsg("sync \"%s\" has stopped on an error: %.*s", sync->name,
				   message_length, error),
			error[message_length] ?
				errdetail_internal("%s", error + message_length + 1) :
				0,
			row->last_error_hint ? errhint("%s", row->last_error_hint) : 0);
}

/*
 * Returns true if the sync "name" takes only snapshots and has finished them.  Raises
 * an error if it has been dropped or paused, or has had a permanent error since
 * "request_id" was posted.
 */
static bool
sync_is_done(const char *name, const McdcWorkerSlot *slot, uint64 request_id)
{
	McdcSync *sync = mcdc_load_owned_sync(name);

	mcdc_check_sync_is_active(sync);
	if (slot->failed_request_id >= request_id &&
		sync->error_state == MCDC_SYNC_PERMANENT_ERROR)
		raise_last_error(sync);
	return mcdc_catalog_sync_is_done(sync->id);
}

/*
 * Raises an error if the worker waits for a lock of this transaction.  The deadlock
 * detector cannot see that cycle, because this backend waits on a condition variable.
 */
static void
check_worker_is_not_blocked(const McdcSync *sync, const McdcWorkerSlot *slot,
							uint64 request_id)
{
	McdcWorkerSlot current_slot;
	bool blocks_ddl =
		slot->blocked_request_id >= request_id &&
		mcdc_spi_query_has_rows(
			"SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND relation = $1",
			slot->blocked_relid);

	if ((blocks_ddl ||
		 (TransactionIdIsValid(GetTopTransactionIdIfAny()) &&
		  mcdc_spi_query_has_rows(
			  "SELECT WHERE pg_backend_pid() = ANY (pg_blocking_pids($1))",
			  slot->pid))) &&
		mcdc_read_worker_slot(sync->id, &current_slot) &&
		current_slot.completed_request_id < request_id)
		raise_wait_error(sync, "it is waiting for this transaction",
						 "COMMIT, and call wait() in a statement of its own.");
}

/*
 * Returns the progress of "sync", and the table lock that delays "request_id", if any.
 */
static const char *
describe_wait_state(const McdcSync *sync, const McdcWorkerSlot *slot, uint64 request_id)
{
	const char *progress = mcdc_catalog_describe_sync_progress(sync->name);
	List *widenings = mcdc_catalog_list_sync_widenings(sync->id);
	ListCell *cell;

	foreach(cell, widenings)
		progress = psprintf("%s; %s", progress, mcdc_describe_widening(lfirst(cell)));
	if (widenings != NIL || slot->blocked_request_id < request_id ||
		get_rel_name(slot->blocked_relid) == NULL)
		return progress;
	return psprintf("%s; a schema change needs a lock on table %s", progress,
					mcdc_get_qualified_name(slot->blocked_relid));
}

/* Waits until the worker of "sync" has caught up, or raises an error at "deadline". */
static void
poll_worker(const McdcSync *sync, TimestampTz deadline)
{
	MemoryContext temp_context =
		AllocSetContextCreate(CurrentMemoryContext, "wait", ALLOCSET_SMALL_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(temp_context);
	TimestampTz start_time = GetCurrentTimestamp();
	TimestampTz last_notice_time = start_time;
	uint64 request_id = mcdc_post_wait_request(sync->id);

	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();
		McdcWorkerSlot slot;

		(void) mcdc_read_worker_slot(sync->id, &slot);
		if (request_id == 0)
			raise_wait_error(sync, "too many syncs are waiting for a worker",
							 "Raise max_worker_processes.");
		if (slot.completed_request_id >= request_id ||
			sync_is_done(sync->name, &slot, request_id))
			break;
		check_worker_is_not_blocked(sync, &slot, request_id);
		mcdc_check_widening_blockers(sync->id, start_time);
		if (now >= deadline)
			ereport(ERROR, errcode(ERRCODE_QUERY_CANCELED),
					errmsg("timed out waiting for sync \"%s\"", sync->name),
					errdetail("Its state is: %s.",
							  describe_wait_state(sync, &slot, request_id)));
		if (TimestampDifferenceExceeds(last_notice_time, now, NOTICE_INTERVAL_MS))
		{
			ereport(NOTICE, errmsg("waiting for sync \"%s\": %s", sync->name,
								   describe_wait_state(sync, &slot, request_id)));
			last_notice_time = now;
		}

		/* Post the request again if the slot has been released since. */
		if (slot.last_request_id < request_id)
			request_id = mcdc_post_wait_request(sync->id);
		mcdc_wait_for_worker_response(
			Min(CHECK_INTERVAL_MS, (deadline - now) / 1000 + 1));
		MemoryContextReset(temp_context);
	}
	ConditionVariableCancelSleep();
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(temp_context);
}

/* Calls poll_worker().  A widening must not wait for the snapshot of this statement. */
static void
wait_for_worker(const McdcSync *sync, TimestampTz deadline)
{
	mcdc_ignore_own_snapshots(true);
	PG_TRY();
	{
		poll_worker(sync, deadline);
	}
	PG_FINALLY();
	{
		mcdc_ignore_own_snapshots(false);
		mcdc_reject_stale_snapshots();
	}
	PG_END_TRY();
}

PG_FUNCTION_INFO_V1(mcdc_wait);

Datum
mcdc_wait(PG_FUNCTION_ARGS)
{
	McdcSync *sync =
		mcdc_load_owned_sync(mcdc_get_required_text_arg(fcinfo, 0, "name"));
	TimestampTz deadline = DT_NOEND;

	if (!PG_ARGISNULL(1))
		deadline = DatumGetTimestampTz(DirectFunctionCall2(
			timestamptz_pl_interval, TimestampTzGetDatum(GetCurrentTimestamp()),
			PG_GETARG_DATUM(1)));
	mcdc_check_sync_is_active(sync);
	if (IsolationUsesXactSnapshot() || !mcdc_catalog_sync_is_done(sync->id))
	{
		check_worker_can_respond(sync);
		wait_for_worker(sync, deadline);
	}
	PG_RETURN_VOID();
}

/*
 * Performs one run of the sync "name" in this backend, or waits for the process that is
 * running it.  Returns true if the sync has caught up.
 */
static bool
try_to_catch_up(const char *name)
{
	McdcSync *sync;
	LOCKTAG leader_lock;
	McdcWorkerSlot slot;
	bool is_leader;
	bool finished = false;

	mcdc_begin_transaction();
	sync = mcdc_load_owned_sync(name);
	mcdc_check_sync_is_active(sync);
	leader_lock = mcdc_make_sync_lock_tag(sync->id, MCDC_LOCK_LEADER);

	/* Do not queue for this lock: a worker that gets it first may never release it. */
	is_leader =
		LockAcquire(&leader_lock, ExclusiveLock, true, true) != LOCKACQUIRE_NOT_AVAIL;
	if (is_leader)
	{
		/*
		 * A backend cannot record its error, because its transaction is aborted.  If
		 * in_catch_up is still set, the previous call has failed.
		 */
		if (!mcdc_catalog_set_in_catch_up(sync->id, true))
			sync->recovery_mode = MCDC_RECOVERY_REFETCH_ROWS;
	}
	else if (mcdc_read_worker_slot(sync->id, &slot) && slot.pid != 0)
	{
		wait_for_worker(sync, DT_NOEND);
		finished = true;
	}
	mcdc_commit_transaction();

	if (is_leader)
	{
		/* On error, the abort releases the leader lock. */
		mcdc_post_local_wait_request();
		finished = mcdc_get_direction_routine(sync)->run(sync) ||
				   !mcdc_has_local_wait_request();
		mcdc_begin_transaction();
		if (OidIsValid(mcdc_get_syncs_relid()))
			(void) mcdc_catalog_set_in_catch_up(sync->id, false);
		mcdc_commit_transaction();
		LockRelease(&leader_lock, ExclusiveLock, true);
	}
	else if (!finished)
		mcdc_wait_latch(CHECK_INTERVAL_MS);
	return finished;
}

PG_FUNCTION_INFO_V1(mcdc_catch_up);

Datum
mcdc_catch_up(PG_FUNCTION_ARGS)
{
	const char *name = mcdc_get_required_text_arg(fcinfo, 0, "name");
	MemoryContext context;

	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		castNode(CallContext, fcinfo->context)->atomic || IsSubTransaction())
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("catch_up() cannot run inside a transaction block"),
				errdetail("The procedure commits after each batch."),
				errhint("COMMIT, and send the CALL as a statement of its own."));
	PreventCommandIfReadOnly("catch_up()");
	PreventCommandDuringRecovery("catch_up()");

	SPI_connect_ext(SPI_OPT_NONATOMIC);
	name = pstrdup(name);
	context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB sync",
									ALLOCSET_DEFAULT_SIZES);
	SPI_commit();
	MemoryContextSwitchTo(context);
	while (!try_to_catch_up(name))
		MemoryContextReset(context);
	SPI_finish();
	PG_RETURN_VOID();
}
