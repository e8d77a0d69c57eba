/*
 * cost.h
 *		Size and cost estimates for foreign tables.
 */
#ifndef MCDC_COST_H
#define MCDC_COST_H

#include "nodes/pathnodes.h"
#include "utils/selfuncs.h"

#include "fdw/deparse/deparse_quals.h"

/* GUC mongo_cdc.pushdown */
extern bool mcdc_pushdown_enabled;

/* The fdw_private of a foreign table's RelOptInfo. */
typedef struct McdcRelInfo
{
	McdcForeignTable *table;
	bool is_one_collection; /* one ordinary collection, with no pipeline option */
	int collection_count;
	Cost latency_cost; /* of the measured round-trip time */
	List *indexes;	   /* McdcIndexes */
	List *partial_indexes;
	McdcIndexSummary *index_summary;
	double *distinct_estimates; /* by attnum; NaN until it is computed */
	int batch_param_id;			/* executor parameter of batched lookups, or -1 */
} McdcRelInfo;

/* In planner cost units, in which a row of a local table costs 0.01. */
#define MCDC_ROUND_TRIP_COST 25.0
#define MCDC_SEQUENTIAL_COST 0.02 /* per document of a collection scan */
#define MCDC_INDEXED_COST 0.25	  /* per document of an index scan */
#define MCDC_TRANSFER_COST 0.05	  /* to send a document over loopback and decode it */

typedef struct McdcReadCost
{
	bool indexed;
	double fetched_count; /* number of documents that MongoDB returns */
	Cost startup;
	Cost search;   /* of finding the documents in MongoDB */
	Cost transfer; /* of transferring them and evaluating the local clauses */
} McdcReadCost;

/* Returns the McdcRelInfo of "rel", or NULL if it is not a table of this wrapper. */
extern McdcRelInfo *mcdc_get_rel_info(const RelOptInfo *rel);

/* Returns an empty analysis for the clauses of foreign table "rel". */
extern McdcQualAnalysis mcdc_begin_qual_analysis(PlannerInfo *root, RelOptInfo *rel);

/* Returns true if a scan of "rel" with only its restrictions uses the lookup cache. */
extern bool mcdc_is_cached_lookup(PlannerInfo *root, RelOptInfo *rel);

/* GetForeignRelSize: sets the size estimates and the McdcRelInfo of "rel". */
extern void mcdc_estimate_rel_size(PlannerInfo *root, RelOptInfo *rel, Oid relid);

/*
 * Returns the cost of fetching one document of "rel" whose values take "width" bytes,
 * at the measured latency.
 */
extern Cost mcdc_estimate_transfer_cost(const RelOptInfo *rel, int width);

/* Returns the cost of scanning "rel" with its restrictions and "join_clauses". */
extern McdcReadCost mcdc_estimate_read_cost(PlannerInfo *root, RelOptInfo *rel,
											List *join_clauses);

/*
 * For get_relation_stats_hook. If column "attnum" of foreign table "entry" is indexed
 * and has not been analyzed, sets an estimate of its distinct values in "variable" and
 * returns true.
 */
extern bool mcdc_estimate_column_statistics(RangeTblEntry *entry, AttrNumber attnum,
											VariableStatData *variable);

#endif /* MCDC_COST_H */
