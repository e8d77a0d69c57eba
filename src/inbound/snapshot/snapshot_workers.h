/*
 * snapshot_workers.h
 *		Schedules the snapshots of a sync on its leader and on snapshot workers.
 */
#ifndef MCDC_SNAPSHOT_WORKERS_H
#define MCDC_SNAPSHOT_WORKERS_H

#include "inbound/target/target.h"

typedef struct McdcSnapshotScheduler McdcSnapshotScheduler;

/*
 * Waits until the snapshot workers of earlier runs of "sync" have exited, and returns a
 * scheduler in the current memory context.  Resetting that context terminates the
 * scheduler's workers.
 */
extern McdcSnapshotScheduler *mcdc_snapshot_scheduler_create(McdcSync *sync);

/*
 * Performs the next snapshot task of the McdcTargets "targets" in its own transaction,
 * either through "connection" or by starting up to "max_workers" workers.  Returns
 * false if there is no task, or if workers of "scheduler" are still running.
 */
extern bool mcdc_advance_snapshots(McdcSnapshotScheduler *scheduler, List *targets,
								   McdcConnection *connection, int max_workers);

/* Terminates the workers of "scheduler", and waits until they have exited. */
extern void mcdc_stop_snapshot_workers(McdcSnapshotScheduler *scheduler);

/*
 * Calls mcdc_clear_error_state() for the sync of "scheduler", and allows workers to
 * copy chunks again.
 */
extern void mcdc_end_error_recovery(McdcSnapshotScheduler *scheduler);

/*
 * Returns true if a collection of "target" is waiting for a snapshot or being copied.
 */
extern bool mcdc_target_has_pending_snapshot(const McdcTarget *target);

#endif /* MCDC_SNAPSHOT_WORKERS_H */
