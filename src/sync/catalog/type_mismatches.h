/*
 * type_mismatches.h
 *		Access to the catalog table "sync_misfits", which counts type mismatches.
 *
 * A count is the sum of one counter for each writer.  A process that copies snapshot
 * chunks uses its PID as the writer, so that none waits for a row lock of another.
 */
#ifndef MCDC_CATALOG_TYPE_MISMATCHES_H
#define MCDC_CATALOG_TYPE_MISMATCHES_H

#define MCDC_STREAM_WRITER 0

/* The partial result of a table scan, which is not part of the sum. */
#define MCDC_SCAN_WRITER (-1)

/* The column name under which the table's total row count is stored. */
#define MCDC_ROW_COUNTER_NAME ""

/* Adds "count" to the counter of "writer" for "column_name" of table "table_id". */
extern void mcdc_catalog_add_type_mismatches(int32 table_id, const char *column_name,
											 int32 writer, int64 count);

/* Returns true if table "table_id" has any counter. */
extern bool mcdc_catalog_has_mismatch_counters(int32 table_id);

/* Deletes the total row count of MCDC_STREAM_WRITER for table "table_id". */
extern void mcdc_catalog_delete_row_counter(int32 table_id);

/* Deletes the counters of MCDC_SCAN_WRITER for table "table_id". */
extern void mcdc_catalog_delete_scan_counters(int32 table_id);

/*
 * Replaces all counters of table "table_id" with those of MCDC_SCAN_WRITER.  If those
 * show no mismatch, leaves no counter and returns false.
 */
extern bool mcdc_catalog_publish_scan_counters(int32 table_id);

/* Deletes all counters of table "table_id". */
extern void mcdc_catalog_delete_type_mismatches(int32 table_id);

#endif /* MCDC_CATALOG_TYPE_MISMATCHES_H */
