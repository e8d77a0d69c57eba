/*
 * plan_modify.c
 *		Plans INSERT, UPDATE and DELETE.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "parser/parsetree.h"
#include "utils/lsyscache.h"

#include "fdw/modify/modify.h"
#include "fdw/plan/plan_modify.h"
#include "sink/sink.h"

/*
 * information_schema calls this for every table, so an invalid definition must not
 * raise an error.
 */
int
mcdc_get_updatable_commands(Relation relation)
{
	return mcdc_get_read_only_reason(mcdc_load_foreign_table_options(relation)) ?
			   0 :
			   (1 << CMD_INSERT) | (1 << CMD_UPDATE) | (1 << CMD_DELETE);
}

/*
 * Translates "attnum" from the statement's target table, which may be a parent, to
 * table "relid".
 */
static AttrNumber
translate_attnum(PlannerInfo *root, Oid relid, AttrNumber attnum)
{
	Oid named_relid = planner_rt_fetch(root->parse->resultRelation, root)->relid;

	if (named_relid == relid || attnum == 0)
		return attnum;
	return get_attnum(relid, get_attname(named_relid, attnum, false));
}

/* Returns the attnums of table "relid" that the statement reads; 0 means all. */
static List *
collect_read_columns(PlannerInfo *root, Oid relid)
{
	Query *query = root->parse;
	Index target = query->resultRelation;
	Bitmapset *used = NULL;
	List *attnums = NIL;
	int member = -1;
	ListCell *cell;

	pull_varattnos((Node *) query->jointree, target, &used);

	/* An IN subquery may have been converted to a lateral relation. */
	for (int i = 1; i < root->simple_rel_array_size; i++)
	{
		if (root->simple_rel_array[i] != NULL)
			pull_varattnos((Node *) root->simple_rel_array[i]->lateral_vars, target,
						   &used);
	}

	/* All rows have the same ctid, so a condition on it would modify every row. */
	if (bms_is_member(
			SelfItemPointerAttributeNumber - FirstLowInvalidHeapAttributeNumber, used))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"cannot select rows of foreign table \"%s\" by ctid for modification",
				get_rel_name(relid)),
			errdetail("A MongoDB document has no ctid."),
			errhint("Use a column that maps to the field \"_id\"."));

	foreach(cell, query->targetList)
	{
		TargetEntry *entry = lfirst(cell);

		/*
		 * Skip the junk whole-row Var, which the planner adds only to pass the row on.
		 */
		if (!entry->resjunk || !IsA(entry->expr, Var))
			pull_varattnos((Node *) entry->expr, target, &used);
	}
	pull_varattnos((Node *) query->returningList, target, &used);
	pull_varattnos((Node *) query->withCheckOptions, target, &used);
	pull_varattnos((Node *) planner_rt_fetch(target, root)->securityQuals, target,
				   &used);
	while ((member = bms_next_member(used, member)) >= 0)
	{
		int attnum = member + FirstLowInvalidHeapAttributeNumber;

		if (attnum >= 0)
			attnums = lappend_int(attnums,
								  translate_attnum(root, relid, (AttrNumber) attnum));
	}
	return attnums;
}

List *
mcdc_plan_modify(PlannerInfo *root, ModifyTable *plan, Index rtindex, int subplan_index)
{
	Oid relid = planner_rt_fetch(rtindex, root)->relid;
	Relation relation = table_open(relid, NoLock);
	McdcModifyPlan *plan_data;
	ListCell *cell;

	/* The executor would also reject a read-only table, but without the reason. */
	mcdc_require_writable(mcdc_load_foreign_table(relation));
	table_close(relation, NoLock);
	if (plan->operation == CMD_INSERT)
		return NIL;

	plan_data = mcdc_make_plan_node(&mcdc_modify_plan_type);
	foreach(cell, root->update_colnos)
		plan_data->assigned_columns =
			lappend_int(plan_data->assigned_columns,
						translate_attnum(root, relid, lfirst_int(cell)));
	plan_data->read_columns = collect_read_columns(root, relid);
	plan_data->has_join = bms_membership(root->all_baserels) == BMS_MULTIPLE;
	return list_make1(plan_data);
}
