/*
 * worker.c
 *		The background worker that runs one sync, and retries it after each error.
 *
 * It connects as the bootstrap superuser, as autovacuum does, and switches to the role
 * of the sync's owner in each transaction.
 */
#include "postgres.h"

#include "access/xact.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "base/retry.h"
#include "control/target_protection.h"
#include "sync/catalog/syncs.h"
#include "sync/direction.h"
#include "sync/launcher.h"
#include "sync/shmem.h"
#include "sync/spi/spi_util.h"
#include "sync/version.h"
#include "sync/worker_transaction.h"

#define MIN_RETRY_DELAY_MS 100
#define MAX_RETRY_DELAY_MS 10000

typedef struct WorkerState
{
	int32 sync_id;
	char name[NAMEDATALEN];
	McdcWorkerSlot slot; /* a copy from the start of the run */
	McdcRetryState retry;
	ErrorData *error; /* the last error, until it is stored in the catalog */
	bool finished;
} WorkerState;

/*
 * Set by SIGINT.  The SQLSTATE does not identify a cancel request, because MongoDB's
 * time limits and user triggers raise query_canceled too.
 */
static volatile sig_atomic_t cancel_signaled;

extern PGDLLEXPORT void mcdc_worker_main(Datum arg);

static void
handle_cancel(SIGNAL_ARGS)
{
	cancel_signaled = true;
	StatementCancelHandler(postgres_signal_arg);
}

/*
 * The work of a discovery worker: requests a worker for each active sync, and protects
 * the targets of the paused ones too.
 */
static void
discover_syncs(void)
{
	List *sync_ids = NIL;
	McdcWorkerSlot slot;
	ListCell *cell;

	(void) mcdc_read_worker_slot(MCDC_DISCOVERY_SYNC_ID, &slot);
	mcdc_begin_transaction();
	if (OidIsValid(mcdc_get_syncs_relid()))
		sync_ids = mcdc_catalog_list_active_sync_ids();
	mcdc_commit_transaction();
	foreach(cell, sync_ids)
		mcdc_wake_worker(MyDatabaseId, lfirst_int(cell));
	(void) mcdc_release_worker_slot(MyDatabaseId, MCDC_DISCOVERY_SYNC_ID,
									slot.wakeup_id);

	/* This is last, so that an error does not prevent the discovery. */
	mcdc_begin_transaction();
	if (OidIsValid(mcdc_get_syncs_relid()))
		mcdc_protect_all_targets();
	mcdc_commit_transaction();
}

/*
 * Stores worker->error in the catalog.  A permanent error also fails the wait requests
 * that were posted before the run.
 */
static void
record_error(WorkerState *worker)
{
	const ErrorData *error = worker->error;
	McdcSync *sync;

	mcdc_begin_transaction();
	sync = mcdc_load_sync_of_any_version(worker->sync_id);
	if (sync != NULL && sync->error_state == MCDC_SYNC_NO_ERROR)
		worker->retry.retries = 0;
	if (sync != NULL)
		mcdc_catalog_set_sync_error(worker->sync_id,
									mcdc_is_transient_error(error) ?
										MCDC_SYNC_TRANSIENT_ERROR :
										MCDC_SYNC_PERMANENT_ERROR,
									error);
	mcdc_commit_transaction();
	if (!mcdc_is_transient_error(error))
		mcdc_respond_to_wait_request(worker->sync_id, worker->slot.last_request_id,
									 true);
}

/*
 * Sleeps for the backoff delay.  A wait request or a changed definition ends it early.
 */
static void
wait_before_retry(WorkerState *worker)
{
	TimestampTz retry_time = TimestampTzPlusMilliseconds(
		GetCurrentTimestamp(), mcdc_schedule_retry(&worker->retry));
	McdcWorkerSlot slot;
	long remaining_ms;

	while ((remaining_ms = TimestampDifferenceMilliseconds(GetCurrentTimestamp(),
														   retry_time)) > 0 &&
		   mcdc_read_worker_slot(worker->sync_id, &slot) &&
		   slot.wakeup_id == worker->slot.wakeup_id)
		mcdc_wait_latch(remaining_ms);
}

/* Performs one run, and sets worker->finished if the sync needs no further one. */
static void
run_sync(WorkerState *worker)
{
	LOCKTAG leader_lock = mcdc_make_sync_lock_tag(worker->sync_id, MCDC_LOCK_LEADER);
	McdcSync *sync;

	(void) mcdc_read_worker_slot(worker->sync_id, &worker->slot);
	mcdc_acquire_session_lock(&leader_lock, ExclusiveLock);

	mcdc_begin_locked_transaction(worker->sync_id);
	sync = mcdc_load_sync_of_any_version(worker->sync_id);
	if (sync != NULL)
	{
		strlcpy(worker->name, sync->name,
				pg_mbcliplen(sync->name, (int) strlen(sync->name), NAMEDATALEN - 1) +
					1);
		pgstat_report_appname(worker->name);
		mcdc_check_catalog_version();
	}
	mcdc_commit_transaction();

	if (sync == NULL || !sync->active || mcdc_get_direction_routine(sync)->run(sync))
		worker->finished = mcdc_release_worker_slot(MyDatabaseId, worker->sync_id,
													worker->slot.wakeup_id);
	LockRelease(&leader_lock, ExclusiveLock, true);
}

/*
 * Copies the current error into a memory context of its own, because FreeErrorData()
 * does not free all strings of a copy.
 */
static ErrorData *
copy_error(void)
{
	MemoryContextSwitchTo(AllocSetContextCreate(TopMemoryContext, "MongoDB sync error",
												ALLOCSET_SMALL_SIZES));
	return CopyErrorData();
}

static void
free_error(ErrorData *error)
{
	MemoryContextDelete(error->assoc_context);
}

/*
 * Cleans up after an error as PostgresMain() does, logs it, and saves it in
 * worker->error.
 */
static void
recover_from_error(WorkerState *worker)
{
	bool signaled = cancel_signaled;
	ErrorData *error;

	HOLD_INTERRUPTS();
	disable_all_timeouts(false);
	QueryCancelPending = cancel_signaled = false;
	error = copy_error();
	FlushErrorState();
	AbortOutOfAnyTransaction();
	LockReleaseAll(DEFAULT_LOCKMETHOD, true);
	MemoryContextSwitchTo(TopMemoryContext);
	RESUME_INTERRUPTS();

	/*
	 * A cancel request comes from a backend that is changing the sync; it is no error.
	 */
	if (signaled && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
	{
		free_error(error);
		return;
	}
	ereport(mcdc_is_transient_error(error) ? LOG : WARNING, errcode(error->sqlerrcode),
			errmsg("sync \"%s\" will try again after an error: %s", worker->name,
				   error->message),
			error->detail ? errdetail_internal("%s", error->detail) : 0,
			error->hint ? errhint("%s", error->hint) : 0,
			error->context ? errcontext("%s", error->context) : 0);
	mcdc_add_to_counters(worker->sync_id,
						 (McdcSyncCounters){.errors = !mcdc_is_transient_error(error)});
	if (worker->error != NULL)
		free_error(worker->error);
	worker->error = error;
}

/* Records the error of the previous run, if any, and performs the next run. */
static void
attempt_sync(WorkerState *worker)
{
	if (worker->error != NULL)
	{
		record_error(worker);
		free_error(worker->error);
		worker->error = NULL;
		wait_before_retry(worker);
	}
	run_sync(worker);
}

void
mcdc_worker_main(Datum arg)
{
	McdcWorkerArgs args = mcdc_init_background_worker();
	WorkerState *worker = MemoryContextAllocZero(TopMemoryContext, sizeof(WorkerState));
	MemoryContext context =
		AllocSetContextCreate(TopMemoryContext, "MongoDB sync", ALLOCSET_DEFAULT_SIZES);

	pqsignal(SIGINT, handle_cancel);
	if (!mcdc_attach_worker_slot(args.database, args.sync_id))
		return;
	BackgroundWorkerInitializeConnectionByOid(args.database, InvalidOid, 0);
	MemoryContextSwitchTo(TopMemoryContext);
	mcdc_init_worker_session();
	if (args.sync_id == MCDC_DISCOVERY_SYNC_ID)
	{
		discover_syncs();
		return;
	}

	worker->sync_id = args.sync_id;
	worker->retry = (McdcRetryState){.max_retries = MCDC_RETRY_FOREVER,
									 .interval_ms = MIN_RETRY_DELAY_MS,
									 .max_interval_ms = MAX_RETRY_DELAY_MS};
	while (!worker->finished && mcdc_start_workers)
	{
		MemoryContextSwitchTo(context);
		PG_TRY();
		{
			attempt_sync(worker);
		}
		PG_CATCH();
		{
			recover_from_error(worker);
		}
		PG_END_TRY();
		MemoryContextReset(context);
	}
}
