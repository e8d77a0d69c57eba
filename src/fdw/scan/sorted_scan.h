/*
 * sorted_scan.h
 *		Returns rows in PostgreSQL's sort order, and reads only as many as are
 * requested.
 */
#ifndef MCDC_SORTED_SCAN_H
#define MCDC_SORTED_SCAN_H

#include "fdw/scan/scan_state.h"

extern McdcPlanNodeType mcdc_sort_key_type;

/*
 * Begins an iteration of "scan" over the rows that match "filter", in the order of its
 * sort keys. "row_count" is the number of rows that the query is expected to need, or 0
 * for all. Returns the fetch callback.
 */
extern McdcFetchDocumentFn mcdc_begin_sorted_scan(McdcScanState *scan,
												  const McdcRemoteFilter *filter,
												  int64 row_count);

/* Releases the sort of "scan", if it has one. */
extern void mcdc_end_sorted_scan(McdcScanState *scan);

/*
 * Adds the sort keys and the first probe of that iteration to "es". Returns the request
 * that follows the probe, with a placeholder for its bound.
 */
extern McdcReadRequest mcdc_explain_sorted_scan(McdcScanState *scan,
												const McdcRemoteFilter *filter,
												int64 row_count, ExplainState *es);

#endif /* MCDC_SORTED_SCAN_H */
