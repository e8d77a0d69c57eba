/*
 * plan_lookup_join.h
 *		Paths for nested loop joins that look up their keys in batches.
 */
#ifndef MCDC_PLAN_LOOKUP_JOIN_H
#define MCDC_PLAN_LOOKUP_JOIN_H

#include "nodes/pathnodes.h"

/*
 * For set_join_pathlist_hook. Adds batched lookup paths to join relation "rel" if
 * "inner" is a MongoDB foreign table and join type "type" allows a nested loop over
 * "outer".
 */
extern void mcdc_add_lookup_join_paths(PlannerInfo *root, RelOptInfo *rel,
									   RelOptInfo *outer, RelOptInfo *inner,
									   JoinType type, JoinPathExtraData *extra);

#endif /* MCDC_PLAN_LOOKUP_JOIN_H */
