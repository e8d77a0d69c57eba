/*
 * launcher.h
 *		Starts background workers.
 */
#ifndef MCDC_LAUNCHER_H
#define MCDC_LAUNCHER_H

#include "postmaster/bgworker.h"

/* mongo_cdc.start_workers */
extern bool mcdc_start_workers;

/*
 * Defines mongo_cdc.start_workers and, if the library is being preloaded, registers the
 * launcher, its shared memory and its utility hook.
 */
extern void mcdc_init_launcher(void);

/* The arguments of a background worker, which are passed in bgw_extra. */
typedef struct McdcWorkerArgs
{
	Oid database;
	int32 sync_id;

	/* Only for snapshot workers. */
	pid_t leader_pid;
	int32 table_id; /* the table whose snapshot to complete; 0 to copy chunks */

	int32 widening_id; /* only for a widening worker */
} McdcWorkerArgs;

/*
 * Registers a background worker that runs "function_name" with "args", and whose
 * backend_type is "type" prefixed with "mongo_cdc".  Returns its palloc'd handle, or
 * NULL if max_worker_processes has been reached.
 */
extern BackgroundWorkerHandle *mcdc_start_background_worker(const char *function_name,
															const char *type,
															McdcWorkerArgs args);

/*
 * Installs the signal and exit handlers of a background worker, and returns its
 * arguments.  Must be the first call of its main function.
 */
extern McdcWorkerArgs mcdc_init_background_worker(void);

/*
 * Warns if max_worker_processes is too low for the active syncs, which include the
 * just created or resumed "sync_name".
 */
extern void mcdc_check_worker_capacity(const char *sync_name);

#endif /* MCDC_LAUNCHER_H */
