/*
 * inferred_columns.h
 *		Applies a user's column DDL and option changes to inferred targets.
 *
 * These functions run in the user's transaction, after mcdc_begin_sync_change().  They
 * change no rows: the next run of the sync resyncs or backfills the table.
 */
#ifndef MCDC_INFERRED_COLUMNS_H
#define MCDC_INFERRED_COLUMNS_H

#include "inbound/target/target.h"

/*
 * Maps the new column "column_name" of the inferred "target" to the field of that name,
 * if the field was excluded because its column had been dropped.
 */
extern void mcdc_handle_added_column(const McdcTarget *target, const char *column_name);

/* Adapts the bson_type of "column_name" of the inferred "target" to its new type. */
extern void mcdc_handle_retyped_column(const McdcTarget *target,
									   const char *column_name);

/*
 * Gives the inferred "target" the columns that its options require, if an inference
 * option differs from its value in "old_options".  Returns true in that case.
 */
extern bool mcdc_apply_inference_options(McdcTarget *target,
										 const McdcOptions *old_options);

/* Returns true if a resync would restore the values of every row of "target". */
extern bool mcdc_can_resync_all_rows(const McdcTarget *target);

#endif /* MCDC_INFERRED_COLUMNS_H */
