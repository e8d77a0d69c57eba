/*
 * lookup_batch_node.h
 *		The custom scan "MongoDB Lookup Keys", which batches a nested loop's lookups.
 *
 * Its only child is the outer side of the loop. Its custom_exprs has one expression for
 * each lookup key of the inner scan.
 */
#ifndef MCDC_LOOKUP_BATCH_NODE_H
#define MCDC_LOOKUP_BATCH_NODE_H

#include "fdw/source/plan_node.h"

#define MCDC_LOOKUP_BATCH_NODE_NAME "MongoDB Lookup Keys"

/* The only member of the CustomScan's custom_private. */
typedef struct McdcLookupBatchPlan
{
	ExtensibleNode node;
	int batch_param_id;	  /* the executor parameter that points to the inner scan */
	int first_batch_size; /* in outer rows */
	int max_batch_size;
	bool may_end_early; /* the first batch probably has all the rows that are needed */
} McdcLookupBatchPlan;

extern McdcPlanNodeType mcdc_lookup_batch_plan_type;
extern const CustomScanMethods mcdc_lookup_batch_node_methods;

#endif /* MCDC_LOOKUP_BATCH_NODE_H */
