/*
 * aggregate_scan.h
 *		Executes GROUP BY and aggregates in MongoDB.
 *
 * The plan is a foreign scan whose child is PostgreSQL's own aggregation. The child is
 * a fallback: it runs only if MongoDB's result could differ from PostgreSQL's.
 */
#ifndef MCDC_AGGREGATE_SCAN_H
#define MCDC_AGGREGATE_SCAN_H

#include "foreign/fdwapi.h"

#include "fdw/deparse/deparse_aggregate.h"
#include "fdw/deparse/deparse_quals.h"

/* The only member of the ForeignScan's fdw_private. */
typedef struct McdcAggregatePlan
{
	ExtensibleNode node;
	Oid relid;
	Oid user_id;		   /* selects the user mapping; invalid for the current user */
	List *checked_columns; /* attnums that must be conforming; see column_info.h */
	List *remote_quals;	   /* McdcRemoteQuals */
	List *outputs;		   /* McdcAggregateOutputs */
	McdcIndexSummary *indexes;
} McdcAggregatePlan;

extern McdcPlanNodeType mcdc_aggregate_plan_type;

/* BeginForeignScan: creates the state of aggregation "node". */
extern void mcdc_begin_aggregate(ForeignScanState *node, int flags);

/* IterateForeignScan: returns the next group of "node", or an empty slot. */
extern TupleTableSlot *mcdc_iterate_aggregate(ForeignScanState *node);

/* ReScanForeignScan: discards the groups that "node" has stored. */
extern void mcdc_rescan_aggregate(ForeignScanState *node);

/* EndForeignScan: releases the resources of "node". */
extern void mcdc_end_aggregate(ForeignScanState *node);

/* ExplainForeignScan: adds the command and the counters of "node" to "es". */
extern void mcdc_explain_aggregate(ForeignScanState *node, ExplainState *es);

#endif /* MCDC_AGGREGATE_SCAN_H */
