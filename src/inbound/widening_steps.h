/*
 * widening_steps.h
 *		Advances online column type changes (widening.h) between event batches.
 */
#ifndef MCDC_WIDENING_STEPS_H
#define MCDC_WIDENING_STEPS_H

#include "inbound/stream/capture_context.h"

typedef struct McdcWideningScheduler McdcWideningScheduler;

/* Returns a scheduler for the targets of "capture", in the current memory context. */
extern McdcWideningScheduler *mcdc_widening_scheduler_create(
	McdcCaptureContext *capture);

/*
 * Performs one step of each widening of "scheduler" that is due, in transactions of its
 * own.  Returns true if another step can follow immediately.
 */
extern bool mcdc_advance_widenings(McdcWideningScheduler *scheduler);

/*
 * Applies, for a limited time, the deferred changes of the widenings of "scheduler"
 * that have replaced their column, in the transaction that saves the checkpoint.
 * Returns true if there were any.
 */
extern bool mcdc_apply_deferred_changes(McdcWideningScheduler *scheduler);

/* Returns true if a target of "scheduler" has a widening. */
extern bool mcdc_has_widenings(const McdcWideningScheduler *scheduler);

/*
 * Returns true if "scheduler" has a widening in progress, and then reports the table
 * that it must lock to the waiting backends.  A wait request may be completed only
 * after this has returned false.  In catch_up(), raises an error for a permanent
 * blocker.
 */
extern bool mcdc_report_pending_widening(McdcWideningScheduler *scheduler);

#endif /* MCDC_WIDENING_STEPS_H */
