/*
 * scan.h
 *		Executes a scan of one foreign table.
 *
 * Pushdown only reduces the number of documents: the executor rechecks every clause.
 */
#ifndef MCDC_SCAN_H
#define MCDC_SCAN_H

#include "fdw/scan/scan_state.h"

extern McdcPlanNodeType mcdc_scan_plan_type;

/* BeginForeignScan: creates the McdcScanState of "node". */
extern void mcdc_begin_scan(ForeignScanState *node, int flags);

/* IterateForeignScan: returns the next row of "node", or an empty slot. */
extern TupleTableSlot *mcdc_iterate_scan(ForeignScanState *node);

/* ReScanForeignScan: ends the current iteration of "node". */
extern void mcdc_rescan(ForeignScanState *node);

/* EndForeignScan: releases the resources of "node". */
extern void mcdc_end_scan(ForeignScanState *node);

/* ExplainForeignScan: adds the commands and the counters of "node" to "es". */
extern void mcdc_explain_scan(ForeignScanState *node, ExplainState *es);

#endif /* MCDC_SCAN_H */
