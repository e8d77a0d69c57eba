/*
 * table_scan.h
 *		Reads the rows of a target in batches, each in its own transaction.
 *
 * The rows are read in key order, and those of a changelog in the order of "_seq".
 * Unlike a row's TID, its key survives updates, so each row is read exactly once.
 */
#ifndef MCDC_TABLE_SCAN_H
#define MCDC_TABLE_SCAN_H

#include "convert/row_values.h"
#include "inbound/target/column_mapping.h"

/* Receives "values", the select list for one row, in a short-lived memory context. */
typedef void (*McdcScanRowCallback)(McdcRowValues values, void *arg);

/*
 * Returns true if a scan of "target" is in progress, and began with a column mapping
 * that equals "mapping".
 */
extern bool mcdc_table_scan_is_valid(const McdcTarget *target,
									 const McdcColumnMapping *mapping);

/* Starts a scan of "target", which the caller has locked, and ends any earlier scan. */
extern void mcdc_begin_table_scan(McdcTarget *target);

/* Ends the scan of "target", if there is one. */
extern void mcdc_end_table_scan(McdcTarget *target);

/*
 * Evaluates "select_list" for the next batch of rows of "target", and calls "callback"
 * with "arg" for each.  Returns false if that was the last batch.  The caller must have
 * connected to SPI and switched to the table's owner.
 */
extern bool mcdc_scan_next_batch(McdcTarget *target, const char *select_list,
								 McdcScanRowCallback callback, void *arg);

/*
 * Returns true if the scan of "target" has read up to or beyond the key of "row", which
 * the sync is writing or deleting.  mcdc_table_scan_is_valid() must be true.
 */
extern bool mcdc_table_scan_has_read(const McdcTarget *target, McdcRowValues row);

#endif /* MCDC_TABLE_SCAN_H */
