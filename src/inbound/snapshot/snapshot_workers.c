/*
 * snapshot_workers.c
 *		Runs long snapshot tasks in workers, so that the leader can read the stream.
 *
 * The leader is the process that runs the sync.  A worker shares only the catalog with
 * it, so the library need not be preloaded.
 *
 * Workers do not record their errors.  If none can be started, or they exit with work
 * remaining, the leader performs the next task itself, and so raises the same error.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "storage/procarray.h"
#include "utils/memutils.h"

#include "base/retry.h"
#include "inbound/snapshot/snapshot.h"
#include "inbound/snapshot/snapshot_workers.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/snapshot_state.h"
#include "sync/launcher.h"
#include "sync/worker_transaction.h"

/* Below these sizes, starting a worker takes longer than the task. */
#define MIN_WORKER_COPY_CHUNKS 3
#define MIN_WORKER_COPY_BYTES (2 * 1024 * 1024)
#define MIN_WORKER_INDEX_BYTES (INT64CONST(1024) * 1024 * 1024)

#define EXIT_POLL_INTERVAL_MS 20

struct McdcSnapshotScheduler
{
	McdcSync *sync;
	List *worker_handles;
	McdcTarget *completing_target; /* whose snapshot a worker was started to complete */
	bool last_task_delegated;	   /* if so, the leader performs the next one */
	bool
		is_recovering; /* the previous run failed, so the leader copies a chunk first */
	MemoryContextCallback reset_callback;
};

/* A process is the leader of at most one sync at a time. */
static McdcSnapshotScheduler *active_scheduler;

/* The entry point of a snapshot worker.  Its McdcWorkerArgs are not in "arg". */
extern PGDLLEXPORT void mcdc_snapshot_worker_main(Datum arg);

static void
terminate_workers(McdcSnapshotScheduler *scheduler)
{
	ListCell *cell;

	foreach(cell, scheduler->worker_handles)
		TerminateBackgroundWorker(lfirst(cell));
}

static void
terminate_workers_at_reset(void *scheduler)
{
	terminate_workers(scheduler);
	active_scheduler = NULL;
}

static void
terminate_workers_at_exit(int code, Datum arg)
{
	if (active_scheduler != NULL)
		terminate_workers(active_scheduler);
}

McdcSnapshotScheduler *
mcdc_snapshot_scheduler_create(McdcSync *sync)
{
	static bool exit_callback_registered = false;
	McdcSnapshotScheduler *scheduler = palloc(sizeof(McdcSnapshotScheduler));
	LOCKTAG tag = mcdc_make_sync_lock_tag(sync->id, MCDC_LOCK_SNAPSHOT_WORKERS);

	mcdc_acquire_session_lock(&tag, ExclusiveLock);
	LockRelease(&tag, ExclusiveLock, true);

	if (!exit_callback_registered)
		before_shmem_exit(terminate_workers_at_exit, (Datum) 0);
	exit_callback_registered = true;
	*scheduler = (McdcSnapshotScheduler){
		.sync = sync,
		.is_recovering = sync->recovery_mode != MCDC_RECOVERY_NONE,
		.reset_callback = {terminate_workers_at_reset, scheduler}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext,
									   &scheduler->reset_callback);
	active_scheduler = scheduler;
	return scheduler;
}

/* Also frees the handles of the workers that have exited. */
static bool
has_running_workers(McdcSnapshotScheduler *scheduler)
{
	ListCell *cell;
	pid_t pid;

	foreach(cell, scheduler->worker_handles)
	{
		if (GetBackgroundWorkerPid(lfirst(cell), &pid) != BGWH_STOPPED)
			continue;
		pfree(lfirst(cell));
		scheduler->worker_handles =
			foreach_delete_current(scheduler->worker_handles, cell);
	}
	return scheduler->worker_handles != NIL;
}

void
mcdc_stop_snapshot_workers(McdcSnapshotScheduler *scheduler)
{
	terminate_workers(scheduler);
	while (has_running_workers(scheduler))
		mcdc_wait_latch(EXIT_POLL_INTERVAL_MS);
}

void
mcdc_end_error_recovery(McdcSnapshotScheduler *scheduler)
{
	mcdc_clear_error_state(scheduler->sync);
	scheduler->is_recovering = false;
}

/*
 * Starts up to "worker_count" workers that complete the snapshot of "table_id", or copy
 * chunks if that is 0.  Returns false if the leader has to perform the task.
 */
static bool
delegate_task(McdcSnapshotScheduler *scheduler, int worker_count, int32 table_id)
{
	McdcWorkerArgs args = {MyDatabaseId, scheduler->sync->id, MyProcPid, table_id};
	MemoryContext old_context;

	Assert(scheduler->worker_handles == NIL);
	if (scheduler->last_task_delegated)
	{
		scheduler->last_task_delegated = false;
		return false;
	}

	old_context = MemoryContextSwitchTo(GetMemoryChunkContext(scheduler));
	for (int i = 0; i < worker_count; i++)
	{
		BackgroundWorkerHandle *handle =
			mcdc_start_background_worker("mcdc_snapshot_worker_main", "helper", args);

		if (handle == NULL)
			break;
		scheduler->worker_handles = lappend(scheduler->worker_handles, handle);
	}
	MemoryContextSwitchTo(old_context);
	scheduler->last_task_delegated = scheduler->worker_handles != NIL;
	return scheduler->last_task_delegated;
}

static McdcCapturedCollection *
find_collection_in_state(const McdcTarget *target, McdcCollectionState state)
{
	ListCell *cell;

	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (captured->state == state)
			return captured;
	}
	return NULL;
}

bool
mcdc_target_has_pending_snapshot(const McdcTarget *target)
{
	return find_collection_in_state(target, MCDC_COLLECTION_PENDING) != NULL ||
		   find_collection_in_state(target, MCDC_COLLECTION_COPYING) != NULL;
}

/*
 * Returns the collection of the next task, or NULL.  Planning comes first, because it
 * may alter a table and adds chunks that must be copied before a snapshot is completed.
 */
static McdcCapturedCollection *
find_next_collection(List *targets)
{
	McdcCapturedCollection *captured = NULL;

	for (int i = 0; captured == NULL && i < list_length(targets); i++)
		captured =
			find_collection_in_state(list_nth(targets, i), MCDC_COLLECTION_PENDING);
	for (int i = 0; captured == NULL && i < list_length(targets); i++)
		captured =
			find_collection_in_state(list_nth(targets, i), MCDC_COLLECTION_COPYING);
	return captured;
}

static void
schedule_copy(McdcSnapshotScheduler *scheduler, McdcTarget *target,
			  McdcConnection *connection, int64 chunk_count, int max_workers)
{
	McdcChunkRow chunk;

	if (mcdc_can_copy_in_parallel(target) && !scheduler->is_recovering &&
		(chunk_count >= MIN_WORKER_COPY_CHUNKS ||
		 mcdc_catalog_get_copying_bytes(target->id) >= MIN_WORKER_COPY_BYTES) &&
		delegate_task(scheduler, max_workers, 0))
		return;
	if (mcdc_catalog_claim_chunk(list_make1_int(target->id), &chunk))
		mcdc_copy_chunk(target, &chunk, connection);
	mcdc_end_error_recovery(scheduler);
}

static void
schedule_completion(McdcSnapshotScheduler *scheduler, McdcTarget *target,
					McdcConnection *connection)
{
	mcdc_reload_has_rejects(target);
	if (scheduler->completing_target != target)
		scheduler->last_task_delegated = false;
	if (mcdc_catalog_get_copying_bytes(target->id) >= MIN_WORKER_INDEX_BYTES &&
		delegate_task(scheduler, 1, target->id))
		scheduler->completing_target = target;
	else
	{
		mcdc_complete_snapshot(target, connection);
		mcdc_end_error_recovery(scheduler);
		scheduler->completing_target = NULL;
	}
}

/* Reloads the collection states of completing_target after its worker has exited. */
static void
reload_completing_target(McdcSnapshotScheduler *scheduler)
{
	McdcTarget *target = scheduler->completing_target;
	ListCell *cell;

	foreach(cell, target->collections)
		mcdc_reload_captured_collection(lfirst(cell));
	if (find_collection_in_state(target, MCDC_COLLECTION_COPYING) == NULL)
	{
		scheduler->completing_target = NULL;
		scheduler->last_task_delegated = false;
	}
}

bool
mcdc_advance_snapshots(McdcSnapshotScheduler *scheduler, List *targets,
					   McdcConnection *connection, int max_workers)
{
	McdcCapturedCollection *captured;

	if (has_running_workers(scheduler) || find_next_collection(targets) == NULL)
		return false;
	if (!mcdc_begin_sync_transaction(scheduler->sync))
		return true;

	if (scheduler->completing_target != NULL)
		reload_completing_target(scheduler);
	captured = find_next_collection(targets);
	if (captured != NULL && captured->state == MCDC_COLLECTION_PENDING)
		mcdc_plan_snapshot(captured, connection, max_workers);
	else if (captured != NULL)
	{
		int64 chunk_count = mcdc_catalog_count_pending_chunks(captured->target->id);

		if (chunk_count > 0)
			schedule_copy(scheduler, captured->target, connection, chunk_count,
						  max_workers);
		else
			schedule_completion(scheduler, captured->target, connection);
	}
	mcdc_commit_sync_transaction();
	return true;
}

/* Returns the IDs of the tables of "sync" whose chunks a worker may copy. */
static List *
list_parallel_table_ids(McdcSync *sync)
{
	List *table_ids = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_copying_table_ids(sync->id))
	{
		int32 table_id = lfirst_int(cell);

		if (mcdc_can_copy_in_parallel(mcdc_load_target(sync, table_id)))
			table_ids = lappend_int(table_ids, table_id);
	}
	return table_ids;
}

/* Called in a transaction, which it commits.  Each chunk gets its own transaction. */
static void
copy_unclaimed_chunks(McdcSync *sync, McdcConnection *connection)
{
	List *table_ids = list_parallel_table_ids(sync);
	MemoryContext chunk_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB chunk", ALLOCSET_DEFAULT_SIZES);
	McdcChunkRow chunk;

	MemoryContextSwitchTo(chunk_context);
	while (mcdc_catalog_claim_chunk(table_ids, &chunk))
	{
		/* Chunks are claimed in table order, so the earlier tables have none left. */
		while (linitial_int(table_ids) != chunk.table_id)
			table_ids = list_delete_first(table_ids);
		mcdc_copy_chunk(mcdc_load_target(sync, chunk.table_id), &chunk, connection);
		mcdc_commit_sync_transaction();
		MemoryContextReset(chunk_context);
		if (!mcdc_begin_sync_transaction(sync))
			return;
	}
	mcdc_commit_sync_transaction();
}

void
mcdc_snapshot_worker_main(Datum arg)
{
	McdcWorkerArgs args = mcdc_init_background_worker();
	McdcConnection *connection;
	McdcSync *sync;
	LOCKTAG tag;

	BackgroundWorkerInitializeConnectionByOid(args.database, InvalidOid, 0);
	MemoryContextSwitchTo(TopMemoryContext);
	mcdc_init_worker_session();

	/*
	 * Either a new leader waits for this lock, or the next check finds that this
	 * worker's leader has exited.
	 */
	tag = mcdc_make_sync_lock_tag(args.sync_id, MCDC_LOCK_SNAPSHOT_WORKERS);
	(void) LockAcquire(&tag, ShareLock, true, false);
	if (BackendPidGetProc(args.leader_pid) == NULL)
		return;

	mcdc_begin_transaction();
	sync = mcdc_load_sync(args.sync_id);
	mcdc_commit_transaction();
	if (sync == NULL || !mcdc_begin_sync_transaction(sync))
		return;
	pgstat_report_appname(sync->name);
	connection = mcdc_open_connection(sync->server_id, sync->owner);
	if (args.table_id == 0)
		copy_unclaimed_chunks(sync, connection);
	else
	{
		mcdc_complete_snapshot(mcdc_load_target(sync, args.table_id), connection);
		mcdc_commit_sync_transaction();
	}
}
