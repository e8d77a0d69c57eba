/*
 * mismatch_counts.h
 *		Counts the rows of a target that have a type mismatch, for each column.
 *
 * The counters commit with the rows.  A table that has mismatches also has a counter of
 * all its rows, so that the view "alerts" needs no scan.  Applying change events
 * maintains that counter, and a table scan (table_scan.h) initializes it.  If it is
 * missing, all the counters of the table are approximate until the next scan has
 * replaced them.
 */
#ifndef MCDC_MISMATCH_COUNTS_H
#define MCDC_MISMATCH_COUNTS_H

#include "convert/row_values.h"
#include "inbound/target/column_mapping.h"

typedef enum McdcCountSource
{
	MCDC_COUNT_STREAM,
	MCDC_COUNT_SNAPSHOT,
	MCDC_COUNT_SCAN
} McdcCountSource;

/* The changes that one batch of rows makes to the counters. */
typedef struct McdcMismatchCounter
{
	bool counts_all_rows; /* if false, rows with no extra fields may be omitted */

	/* Private to mismatch_counts.c */
	McdcTarget *target;
	const McdcColumnMapping *mapping;
	McdcCountSource source;
	bool has_extra_fields;
	int64 *deltas;		/* indexed like mapping->columns; the last is the row count */
	int64 *scan_deltas; /* the same for a table scan in progress, or NULL */
} McdcMismatchCounter;

/* Returns a counter for a batch that "source" writes to "target" with "mapping". */
extern McdcMismatchCounter mcdc_begin_mismatch_count(McdcTarget *target,
													 const McdcColumnMapping *mapping,
													 McdcCountSource source);

/* Adds to "counter" the new "row", for which the decoder returned "row_info". */
extern void mcdc_count_added_row(McdcMismatchCounter *counter, McdcRowValues row,
								 const McdcDecodedRowInfo *row_info);

/*
 * Subtracts from "counter" the stored "row", which is being replaced or deleted. Needed
 * only if counts_all_rows is set.  Overwrites the decoder's last McdcDecodedRowInfo.
 */
extern void mcdc_count_removed_row(McdcMismatchCounter *counter, McdcRowValues row);

/* Adds the changes in "counter" to the catalog. */
extern void mcdc_save_mismatch_count(McdcMismatchCounter *counter);

/*
 * Called after rows of "target" have changed without being counted.  Ends any scan, and
 * sets recount_pending if the table has mismatches.
 */
extern void mcdc_invalidate_mismatch_counts(McdcTarget *target);

/*
 * Invalidates the counters of "target" if it is a changelog or ignores deletes, and a
 * user has deleted rows from it.  Called in each transaction that applies change
 * events.
 */
extern void mcdc_detect_local_deletes(McdcTarget *target);

#endif /* MCDC_MISMATCH_COUNTS_H */
