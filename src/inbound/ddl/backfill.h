/*
 * backfill.h
 *		Moves values from the extra column to their columns, and counts type mismatches.
 */
#ifndef MCDC_BACKFILL_H
#define MCDC_BACKFILL_H

#include "inbound/target/target.h"
#include "schema/field_stats.h"

/* Handles the "error" that the update of the row of "target" with "id" has raised. */
typedef void (*McdcBackfillErrorCallback)(McdcTarget *target, Datum id,
										  ErrorData *error);

/*
 * Processes the next batch of the table scan of "target", and returns false if it was
 * the last.  The mismatches of the rows are added to the scan's counters.
 *
 * If the target is inferred, values first move from the extra column to the columns
 * that can represent them.  The remaining fields are added to "stats".  *empty_columns
 * is a List of column names, from which those that have a value are removed.
 *
 * With on_error 'park', a row that cannot be updated is passed to "on_error".
 */
extern bool mcdc_backfill_next_batch(McdcTarget *target, McdcSchemaStats *stats,
									 List **empty_columns,
									 McdcBackfillErrorCallback on_error);

#endif /* MCDC_BACKFILL_H */
