/*
 * schema_evolution.h
 *		Adds and widens the columns of inferred targets.
 *
 * A write never waits for a schema change: a field that has no column, or a type
 * mismatch, is stored in the extra column first.  Only the sync's main process calls
 * these functions, in a sync transaction, and never while a snapshot worker writes the
 * table.  After changing columns, they save the columns and the target's state.
 */
#ifndef MCDC_SCHEMA_EVOLUTION_H
#define MCDC_SCHEMA_EVOLUTION_H

#include "inbound/ddl/backfill.h"
#include "inbound/target/column_mapping.h"

/*
 * Returns true if the extra fields of the rows of "target" can change its columns, and
 * must therefore be recorded.  "mapping" is its current column mapping.
 */
extern bool mcdc_target_tracks_extra_fields(McdcTarget *target,
											const McdcColumnMapping *mapping);

/*
 * Adds to the statistics of "target" the extra fields in "row_info", which describes a
 * row that was written for a change event.
 */
extern void mcdc_record_extra_fields(McdcTarget *target,
									 const McdcDecodedRowInfo *row_info);

/*
 * Called after each batch.  Sets and saves evolution_pending of "target" if its
 * statistics now require different columns.
 */
extern void mcdc_schedule_schema_evolution(McdcTarget *target);

/*
 * Called when a snapshot of "target" has ended.  Sets and saves evolution_pending if
 * the rows may have mismatches or new fields.
 */
extern void mcdc_schedule_scan_after_snapshot(McdcTarget *target);

/*
 * Called when the sync's worker starts.  Sets and saves evolution_pending if "target"
 * resumes a snapshot: chunks that release 1.0 copied have not reported their extra
 * fields.
 */
extern void mcdc_schedule_scan_of_resumed_snapshot(McdcTarget *target);

/* Returns true if mcdc_advance_schema_evolution() has work to do for "target". */
static inline bool
mcdc_schema_evolution_is_due(const McdcTarget *target)
{
	return target->state.evolution_pending || target->recount_pending;
}

/*
 * Scans one batch of rows of "target", or alters it, in a transaction of its own.
 * Clears evolution_pending and recount_pending when no work remains.  Returns true if
 * there is more work that needs no delay.  "on_error" is as for
 * mcdc_backfill_next_batch().
 */
extern bool mcdc_advance_schema_evolution(McdcTarget *target,
										  McdcBackfillErrorCallback on_error);

/* Returns true if "target" needs an ALTER TABLE, whose lock was not available. */
extern bool mcdc_schema_evolution_is_blocked(const McdcTarget *target);

#endif /* MCDC_SCHEMA_EVOLUTION_H */
