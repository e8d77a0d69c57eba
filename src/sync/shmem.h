/*
 * shmem.h
 *		Shared memory for syncs: worker slots, wait requests and metrics.
 *
 * It exists only if the library is preloaded, and is reset by a server restart.
 * Functions without a "database" parameter refer to the current database.
 */
#ifndef MCDC_SHMEM_H
#define MCDC_SHMEM_H

#include "datatype/timestamp.h"
#include "storage/latch.h"

/* The sync ID of a discovery worker, which only looks up a database's active syncs. */
#define MCDC_DISCOVERY_SYNC_ID 0

typedef struct McdcSyncCounters
{
	int64 bytes;
	int64 records;
	int64 errors;
} McdcSyncCounters;

/* The timestamps from which lag is computed.  Each is 0 until it is known. */
typedef struct McdcLagTimestamps
{
	TimestampTz event_at;	  /* when the last applied change happened at the source */
	TimestampTz fetched_at;	  /* when that change was received */
	TimestampTz applied_at;	  /* when it was applied */
	TimestampTz caught_up_at; /* all changes up to this time have been applied */
} McdcLagTimestamps;

typedef struct McdcWorkerSlot
{
	Oid database; /* InvalidOid if the slot is free */
	int32 sync_id;
	pid_t pid; /* of the attached worker, or 0 */
	Latch *latch;
	bool no_free_worker; /* the last start failed on max_worker_processes */

	/* IDs from one increasing counter. */
	uint64 wakeup_id;		/* of the last wakeup; the definition may have changed */
	uint64 last_request_id; /* of the last wait request */
	uint64 completed_request_id; /* the sync has caught up with this request */
	uint64 failed_request_id;	 /* a permanent error followed this request */

	/* Requests up to this ID need an exclusive lock that the worker could not get. */
	uint64 blocked_request_id;
	Oid blocked_relid;

	McdcSyncCounters counters;
	McdcSyncCounters samples[2]; /* older first; rates are measured from the older */
	TimestampTz sampled_at[2];
	TimestampTz last_record_at;
	McdcLagTimestamps lags;
} McdcWorkerSlot;

/* Installs the hooks that allocate and initialize the shared memory. */
extern void mcdc_install_shmem_hooks(void);

/* Returns true if the library was preloaded, so that the shared memory exists. */
extern bool mcdc_has_shared_memory(void);

/*
 * Copies the slot of "sync_id" to "*copy".  If the sync has no slot, zeroes "*copy" and
 * returns false.
 */
extern bool mcdc_read_worker_slot(int32 sync_id, McdcWorkerSlot *copy);

/*
 * Makes the worker of "sync_id" in "database" recheck its definition, or makes the
 * launcher start one.  Raises no error, so it can be called after commit.
 */
extern void mcdc_wake_worker(Oid database, int32 sync_id);

/*
 * Like mcdc_wake_worker(), and also asks the worker to respond when it has caught up.
 * Returns the request ID, or 0 if no slot is free.  The caller must call
 * ConditionVariableCancelSleep() when it stops waiting.
 */
extern uint64 mcdc_post_wait_request(int32 sync_id);

/* Waits up to "timeout_ms" until any worker responds or any slot is released. */
extern void mcdc_wait_for_worker_response(long timeout_ms);

/*
 * Registers this process as the worker of "sync_id" in "database" until it exits.
 * Returns false if the slot does not exist or already has a worker.
 */
extern bool mcdc_attach_worker_slot(Oid database, int32 sync_id);

/*
 * Marks all requests for "sync_id" up to "request_id" as completed, or as "failed", and
 * wakes the waiting backends.
 */
extern void mcdc_respond_to_wait_request(int32 sync_id, uint64 request_id, bool failed);

/*
 * Records that the pending requests for "sync_id" cannot complete until the worker gets
 * an exclusive lock on "relid".  The worker polls for it, so pg_locks does not show
 * that.
 */
extern void mcdc_report_blocked_wait_request(int32 sync_id, Oid relid);

/*
 * Releases the slot of "sync_id" in "database" and returns true.  Returns false instead
 * if the slot has been woken since the caller read "wakeup_id" from it.
 */
extern bool mcdc_release_worker_slot(Oid database, int32 sync_id, uint64 wakeup_id);

/* Adds "counters" to those of "sync_id".  Any process of the sync may call this. */
extern void mcdc_add_to_counters(int32 sync_id, McdcSyncCounters counters);

/*
 * Stores "lags" for "sync_id".  caught_up_at never decreases, and the other timestamps
 * are stored only if event_at is not 0.
 */
extern void mcdc_report_lag_timestamps(int32 sync_id, McdcLagTimestamps lags);

/* Returns the number of slots, including the free ones. */
extern int mcdc_get_worker_slot_count(void);

/* Returns a copy of slot number "index", which may be free. */
extern McdcWorkerSlot mcdc_read_worker_slot_by_index(int index);

/* Sets the flag "no_free_worker" of slot number "index". */
extern void mcdc_set_no_free_worker(int index, bool no_free_worker);

/* Registers this process as the launcher until it exits. */
extern void mcdc_attach_launcher(void);

#endif /* MCDC_SHMEM_H */
