/*
 * widening_worker.h
 *		The long-running tasks of a widening, and the background worker that runs them.
 *
 * A sync has at most one such worker.  widening.h defines a widening.
 */
#ifndef MCDC_WIDENING_WORKER_H
#define MCDC_WIDENING_WORKER_H

#include "sync/sync.h"

typedef struct McdcWideningWorker McdcWideningWorker;

/*
 * Returns the handle of a worker that is not running.  Resetting the current memory
 * context, or the exit of this process, terminates the worker.
 */
extern McdcWideningWorker *mcdc_widening_worker_create(void);

/*
 * Starts "worker" on the task for the current phase of "widening_id" of "sync".  It
 * stores any error as the blocker of the widening.  If no background worker can be
 * started, this process runs the task of a small table or of catch_up(), and otherwise
 * records a transient blocker.  No transaction may be open.
 */
extern void mcdc_start_widening_task(McdcWideningWorker *worker, McdcSync *sync,
									 int32 widening_id);

/*
 * Returns the ID of the widening on which "worker" is working, or 0 if it has exited.
 * Sets *pid to its PID, or to 0 if it has none.
 */
extern int32 mcdc_poll_widening_worker(McdcWideningWorker *worker, pid_t *pid);

/* Terminates "worker" if it is running, without waiting for its exit. */
extern void mcdc_terminate_widening_worker(McdcWideningWorker *worker);

#endif /* MCDC_WIDENING_WORKER_H */
