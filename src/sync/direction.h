/*
 * direction.h
 *		The callbacks in which inbound and outbound syncs differ.
 *
 * Both directions share the catalog table "sync_tables", the launcher, the worker with
 * its retries and transactions, the status views, wait() and the control functions.
 */
#ifndef MCDC_DIRECTION_H
#define MCDC_DIRECTION_H

#include "sync/row_diff.h"
#include "sync/sync.h"

typedef struct McdcDirectionRoutine
{
	/*
	 * Performs one run of "sync" (see worker_transaction.h), which includes completing
	 * wait requests and pending resyncs.  Returns true if the sync needs no further
	 * run: it takes only snapshots and has finished them, or it is outbound and has no
	 * tables left.
	 */
	bool (*run)(McdcSync *sync);

	/* Raises an error if "table_id" cannot be synced with its current definition. */
	void (*validate_table)(McdcSync *sync, int32 table_id);

	/*
	 * Adds the source and target rows of "table_id" to "diff".  Returns false if they
	 * cannot be compared.
	 */
	bool (*verify_table)(McdcSync *sync, int32 table_id, McdcRowDiff *diff);

	/*
	 * Cleans up before "table_id" is removed from the catalog.  Its source and target
	 * may already have been dropped.
	 */
	void (*remove_table)(McdcSync *sync, int32 table_id);
} McdcDirectionRoutine;

extern const McdcDirectionRoutine mcdc_inbound_routine;
extern const McdcDirectionRoutine mcdc_outbound_routine;

/* Returns the callbacks for the direction of "sync". */
static inline const McdcDirectionRoutine *
mcdc_get_direction_routine(const McdcSync *sync)
{
	return sync->outbound ? &mcdc_outbound_routine : &mcdc_inbound_routine;
}

#endif /* MCDC_DIRECTION_H */
