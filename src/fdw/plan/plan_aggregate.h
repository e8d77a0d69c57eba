/*
 * plan_aggregate.h
 *		Paths and plans for aggregation in MongoDB.
 */
#ifndef MCDC_PLAN_AGGREGATE_H
#define MCDC_PLAN_AGGREGATE_H

#include "foreign/fdwapi.h"

/*
 * Adds a path to "grouped_rel" that aggregates foreign table "rel" in MongoDB, if
 * MongoDB can compute the same result.
 */
extern void mcdc_add_aggregate_path(PlannerInfo *root, RelOptInfo *rel,
									RelOptInfo *grouped_rel, GroupPathExtraData *extra);

/*
 * Returns the plan for "path" with target list "tlist". "fallback" is the plan of the
 * equivalent local aggregation.
 */
extern ForeignScan *mcdc_plan_aggregate(ForeignPath *path, List *tlist, Plan *fallback);

#endif /* MCDC_PLAN_AGGREGATE_H */
