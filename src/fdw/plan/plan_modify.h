/*
 * plan_modify.h
 *		Plans INSERT, UPDATE and DELETE on foreign tables.
 */
#ifndef MCDC_PLAN_MODIFY_H
#define MCDC_PLAN_MODIFY_H

#include "foreign/fdwapi.h"

/* IsForeignRelUpdatable: returns a bit mask of the CmdTypes that "relation" allows. */
extern int mcdc_get_updatable_commands(Relation relation);

/*
 * PlanForeignModify: returns the fdw_private for result relation "rtindex" of "plan".
 * Raises an error if the table is read-only.
 */
extern List *mcdc_plan_modify(PlannerInfo *root, ModifyTable *plan, Index rtindex,
							  int subplan_index);

#endif /* MCDC_PLAN_MODIFY_H */
