/*
 * shmem.c
 *		Worker slots: the shared memory of each sync that has or needs a worker.
 *
 * Any process may allocate a slot for a sync.  Only its worker releases it, or the
 * launcher if the database has been dropped.  One LWLock protects all slots.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/condition_variable.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/compat.h"
#include "sync/shmem.h"

/* Slots beyond max_worker_processes, for syncs that are waiting for a worker. */
#define SPARE_SLOTS 256
#define SAMPLE_INTERVAL_MS 5000

typedef struct SharedState
{
	LWLock *lock;
	ConditionVariable worker_responded;
	Latch *launcher_latch;
	uint64 last_id; /* the last wakeup or request ID that was assigned */
	McdcWorkerSlot slots[FLEXIBLE_ARRAY_MEMBER];
} SharedState;

static SharedState *shared;
static shmem_request_hook_type prev_request_hook;
static shmem_startup_hook_type prev_startup_hook;

int
mcdc_get_worker_slot_count(void)
{
	return max_worker_processes + SPARE_SLOTS;
}

static Size
get_shared_size(void)
{
	return offsetof(SharedState, slots) +
		   mcdc_get_worker_slot_count() * sizeof(McdcWorkerSlot);
}

static void
request_shared_memory(void)
{
	if (prev_request_hook)
		prev_request_hook();
	RequestAddinShmemSpace(get_shared_size());
	RequestNamedLWLockTranche("mongo_cdc_fdw", 1);
}

static void
init_shared_memory(void)
{
	bool found;

	if (prev_startup_hook)
		prev_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	shared = ShmemInitStruct("mongo_cdc_fdw", get_shared_size(), &found);
	if (!found)
	{
		memset(shared, 0, get_shared_size());
		shared->lock = &GetNamedLWLockTranche("mongo_cdc_fdw")->lock;
		ConditionVariableInit(&shared->worker_responded);
	}
	LWLockRelease(AddinShmemInitLock);
}

void
mcdc_install_shmem_hooks(void)
{
	prev_request_hook = shmem_request_hook;
	shmem_request_hook = request_shared_memory;
	prev_startup_hook = shmem_startup_hook;
	shmem_startup_hook = init_shared_memory;
}

bool
mcdc_has_shared_memory(void)
{
	return shared != NULL;
}

static McdcWorkerSlot *
find_slot(Oid database, int32 sync_id)
{
	for (int i = 0; i < mcdc_get_worker_slot_count(); i++)
		if (shared->slots[i].database == database &&
			shared->slots[i].sync_id == sync_id)
			return &shared->slots[i];
	return NULL;
}

/*
 * Returns the slot of "sync_id" in "database" with the LWLock held in "mode", or NULL
 * with the lock released.
 */
static McdcWorkerSlot *
lock_slot(Oid database, int32 sync_id, LWLockMode mode)
{
	McdcWorkerSlot *slot;

	if (shared == NULL)
		return NULL;
	LWLockAcquire(shared->lock, mode);
	slot = find_slot(database, sync_id);
	if (slot == NULL)
		LWLockRelease(shared->lock);
	return slot;
}

bool
mcdc_read_worker_slot(int32 sync_id, McdcWorkerSlot *copy)
{
	McdcWorkerSlot *slot = lock_slot(MyDatabaseId, sync_id, LW_SHARED);

	*copy = slot ? *slot : (McdcWorkerSlot){0};
	if (slot != NULL)
		LWLockRelease(shared->lock);
	return slot != NULL;
}

/*
 * Allocates the slot of "sync_id" in "database" if necessary, and sets the latch of its
 * worker, or else of the launcher.  Returns the new wakeup ID, which is also the
 * request ID if "is_wait_request", or 0 if no slot is available.
 */
static uint64
wake_worker(Oid database, int32 sync_id, bool is_wait_request)
{
	McdcWorkerSlot *slot;
	uint64 request_id = 0;

	if (shared == NULL)
		return 0;
	LWLockAcquire(shared->lock, LW_EXCLUSIVE);
	slot = find_slot(database, sync_id);
	if (slot == NULL && (slot = find_slot(InvalidOid, 0)) != NULL)
	{
		*slot = (McdcWorkerSlot){.database = database, .sync_id = sync_id};
		slot->sampled_at[0] = slot->sampled_at[1] = GetCurrentTimestamp();
	}
	if (slot != NULL)
	{
		request_id = slot->wakeup_id = ++shared->last_id;
		if (is_wait_request)
			slot->last_request_id = request_id;
		if (slot->latch != NULL || shared->launcher_latch != NULL)
			SetLatch(slot->latch ? slot->latch : shared->launcher_latch);
	}
	LWLockRelease(shared->lock);
	return request_id;
}

void
mcdc_wake_worker(Oid database, int32 sync_id)
{
	if (wake_worker(database, sync_id, false) == 0 && shared != NULL)
		ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				errmsg("too many syncs are waiting for a worker"),
				errhint("Raise max_worker_processes, or add tables to one sync."));
}

uint64
mcdc_post_wait_request(int32 sync_id)
{
	Assert(shared != NULL);
	ConditionVariablePrepareToSleep(&shared->worker_responded);
	return wake_worker(MyDatabaseId, sync_id, true);
}

void
mcdc_wait_for_worker_response(long timeout_ms)
{
	(void) ConditionVariableTimedSleep(&shared->worker_responded, timeout_ms,
									   mcdc_get_wait_event("MongoCdcSyncProgress"));
}

/* Removes the PID and the latch of the exiting process from shared memory. */
static void
detach_process(int code, Datum arg)
{
	LWLockReleaseAll();
	LWLockAcquire(shared->lock, LW_EXCLUSIVE);
	if (shared->launcher_latch == MyLatch)
		shared->launcher_latch = NULL;
	for (int i = 0; i < mcdc_get_worker_slot_count(); i++)
	{
		if (shared->slots[i].pid == MyProcPid)
		{
			shared->slots[i].pid = 0;
			shared->slots[i].latch = NULL;
		}
	}
	LWLockRelease(shared->lock);
}

bool
mcdc_attach_worker_slot(Oid database, int32 sync_id)
{
	McdcWorkerSlot *slot = lock_slot(database, sync_id, LW_EXCLUSIVE);
	bool attached = slot != NULL && slot->pid == 0;

	if (attached)
	{
		slot->pid = MyProcPid;
		slot->latch = MyLatch;
		before_shmem_exit(detach_process, (Datum) 0);
	}
	if (slot != NULL)
		LWLockRelease(shared->lock);
	return attached;
}

void
mcdc_attach_launcher(void)
{
	before_shmem_exit(detach_process, (Datum) 0);
	LWLockAcquire(shared->lock, LW_EXCLUSIVE);
	shared->launcher_latch = MyLatch;
	LWLockRelease(shared->lock);
}

void
mcdc_respond_to_wait_request(int32 sync_id, uint64 request_id, bool failed)
{
	McdcWorkerSlot *slot = lock_slot(MyDatabaseId, sync_id, LW_EXCLUSIVE);

	if (slot == NULL)
		return;
	*(failed ? &slot->failed_request_id : &slot->completed_request_id) = request_id;
	LWLockRelease(shared->lock);
	ConditionVariableBroadcast(&shared->worker_responded);
}

void
mcdc_report_blocked_wait_request(int32 sync_id, Oid relid)
{
	McdcWorkerSlot *slot = lock_slot(MyDatabaseId, sync_id, LW_EXCLUSIVE);

	if (slot == NULL)
		return;
	slot->blocked_request_id = slot->last_request_id;
	slot->blocked_relid = relid;
	LWLockRelease(shared->lock);
}

bool
mcdc_release_worker_slot(Oid database, int32 sync_id, uint64 wakeup_id)
{
	McdcWorkerSlot *slot = lock_slot(database, sync_id, LW_EXCLUSIVE);
	bool released;

	if (slot == NULL)
		return true;
	released = slot->wakeup_id == wakeup_id;
	if (released)
		*slot = (McdcWorkerSlot){0};
	LWLockRelease(shared->lock);
	ConditionVariableBroadcast(&shared->worker_responded);
	return released;
}

void
mcdc_add_to_counters(int32 sync_id, McdcSyncCounters counters)
{
	TimestampTz now = GetCurrentTimestamp();
	McdcWorkerSlot *slot = lock_slot(MyDatabaseId, sync_id, LW_EXCLUSIVE);

	if (slot == NULL)
		return;
	if (TimestampDifferenceExceeds(slot->sampled_at[1], now, SAMPLE_INTERVAL_MS))
	{
		slot->samples[0] = slot->samples[1];
		slot->sampled_at[0] = slot->sampled_at[1];
		slot->samples[1] = slot->counters;
		slot->sampled_at[1] = now;
	}
	slot->counters.bytes += counters.bytes;
	slot->counters.records += counters.records;
	slot->counters.errors += counters.errors;
	if (counters.records > 0)
		slot->last_record_at = now;
	LWLockRelease(shared->lock);
}

void
mcdc_report_lag_timestamps(int32 sync_id, McdcLagTimestamps lags)
{
	McdcWorkerSlot *slot = lock_slot(MyDatabaseId, sync_id, LW_EXCLUSIVE);

	if (slot == NULL)
		return;
	lags.caught_up_at = Max(lags.caught_up_at, slot->lags.caught_up_at);
	if (lags.event_at != 0)
		slot->lags = lags;
	slot->lags.caught_up_at = lags.caught_up_at;
	LWLockRelease(shared->lock);
}

McdcWorkerSlot
mcdc_read_worker_slot_by_index(int index)
{
	McdcWorkerSlot copy;

	Assert(index >= 0 && index < mcdc_get_worker_slot_count());
	LWLockAcquire(shared->lock, LW_SHARED);
	copy = shared->slots[index];
	LWLockRelease(shared->lock);
	return copy;
}

void
mcdc_set_no_free_worker(int index, bool no_free_worker)
{
	LWLockAcquire(shared->lock, LW_EXCLUSIVE);
	shared->slots[index].no_free_worker = no_free_worker;
	LWLockRelease(shared->lock);
}
