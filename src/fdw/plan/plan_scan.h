/*
 * plan_scan.h
 *		Paths and plans for scans of one foreign table.
 */
#ifndef MCDC_PLAN_SCAN_H
#define MCDC_PLAN_SCAN_H

#include "foreign/fdwapi.h"

/* GetForeignPaths: adds the plain, parallel and parameterized paths of "rel". */
extern void mcdc_add_scan_paths(PlannerInfo *root, RelOptInfo *rel, Oid relid);

/*
 * GetForeignPlan: returns the plan for "path", which evaluates all "clauses" locally
 * too.
 */
extern ForeignScan *mcdc_plan_scan(PlannerInfo *root, RelOptInfo *rel,
								   ForeignPath *path, List *tlist, List *clauses);

/*
 * Returns a copy of the parameterized "path" that receives its documents from
 * lookup_batch_node.c. "key_clauses" are the RestrictInfos of its lookup keys.
 */
extern Path *mcdc_make_batched_scan_path(const Path *path, List *key_clauses);

/*
 * Adds a scan of "rel" that applies the query's OFFSET and LIMIT to "final_rel", if
 * possible.
 */
extern void mcdc_add_offset_path(PlannerInfo *root, RelOptInfo *rel,
								 RelOptInfo *final_rel,
								 const FinalPathExtraData *extra);

#endif /* MCDC_PLAN_SCAN_H */
