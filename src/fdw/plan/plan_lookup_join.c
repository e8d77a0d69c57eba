/*
 * plan_lookup_join.c
 *		Plans a nested loop whose outer side is the node of lookup_batch_node.c.
 *
 * The inner side is a parameterized scan whose cost includes no round trip. The two
 * paths are created together, and no other path can contain one without the other.
 */
#include "postgres.h"

#include <math.h>

#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/paths.h"

#include "base/compat.h"
#include "fdw/plan/cost.h"
#include "fdw/plan/plan_lookup_join.h"
#include "fdw/plan/plan_scan.h"
#include "fdw/scan/lookup_batch_node.h"

/* Batch sizes in rows. Without an index, each batch scans the whole collection. */
#define FIRST_BATCH_SIZE 100
#define INDEXED_BATCH_SIZE 4000
#define UNINDEXED_BATCH_SIZE 50000

/* The cost of buffering an outer row and sending its key. */
#define KEY_COST 0.05

typedef struct JoinContext
{
	PlannerInfo *root;
	RelOptInfo *rel;
	JoinType type;
	JoinPathExtraData *extra;
} JoinContext;

/*
 * PlanCustomPath. The path's custom_private holds a McdcLookupBatchPlan, followed by
 * the key expressions.
 */
static Plan *
plan_batch_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist,
				List *clauses, List *children)
{
	CustomScan *plan = makeNode(CustomScan);

	plan->scan.plan.targetlist = tlist;
	plan->custom_plans = children;
	plan->custom_scan_tlist = copyObject(((Plan *) linitial(children))->targetlist);
	plan->custom_private = list_make1(linitial(path->custom_private));
	plan->custom_exprs = copyObject(list_copy_tail(path->custom_private, 1));
	plan->methods = &mcdc_lookup_batch_node_methods;
	return &plan->scan.plan;
}

/*
 * Returns true if "values" can be computed from the target list of "outer", and a
 * custom scan can pass that target list through.
 */
static bool
outer_supplies_keys(const Path *outer, List *values)
{
	ListCell *cell;

	foreach(cell, pull_var_clause((Node *) values, PVC_INCLUDE_PLACEHOLDERS))
		if (!list_member(outer->pathtarget->exprs, lfirst(cell)))
			return false;
	foreach(cell, outer->pathtarget->exprs)
		if (IsA(lfirst(cell), Var) && ((Var *) lfirst(cell))->varno == ROWID_VAR)
			return false;
	return outer->param_info == NULL;
}

/*
 * Returns the executor parameter through which the batch node finds the scan of
 * "inner".
 */
static int
get_batch_param_id(PlannerInfo *root, RelOptInfo *inner)
{
	McdcRelInfo *info = mcdc_get_rel_info(inner);

	/* GEQO evaluates each join order in a memory context that it then deletes. */
	MemoryContext old_context = MemoryContextSwitchTo(root->planner_cxt);

	if (info->batch_param_id < 0)
		info->batch_param_id = assign_special_exec_param(root);
	MemoryContextSwitchTo(old_context);
	return info->batch_param_id;
}

static Path *
make_batch_node_path(const JoinContext *join, Path *outer, RelOptInfo *inner,
					 List *values, const McdcReadCost *read_cost)
{
	static const CustomPathMethods methods = {.CustomName = MCDC_LOOKUP_BATCH_NODE_NAME,
											  .PlanCustomPath = plan_batch_node};
	CustomPath *path = makeNode(CustomPath);
	McdcLookupBatchPlan *plan_data = mcdc_make_plan_node(&mcdc_lookup_batch_plan_type);
	int max_batch_size = read_cost->indexed ? INDEXED_BATCH_SIZE : UNINDEXED_BATCH_SIZE;
	bool may_end_early = outer->pathkeys != NIL && join->root->limit_tuples > 0 &&
						 join->root->limit_tuples < max_batch_size;
	int first_batch_size = read_cost->indexed && join->root->tuple_fraction > 0 ?
							   FIRST_BATCH_SIZE :
							   max_batch_size;
	double batch_count = ceil(outer->rows / max_batch_size);
	Cost search = read_cost->indexed ?
					  outer->rows * Max(read_cost->search, MCDC_INDEXED_COST) :
					  batch_count * read_cost->search;
	Cost run_cost = outer->total_cost - outer->startup_cost + outer->rows * KEY_COST +
					Min(search, batch_count * inner->tuples * MCDC_INDEXED_COST);

	/* An incremental sort reads one row more than the limit. */
	if (may_end_early)
		first_batch_size = (int) join->root->limit_tuples + 1;

	path->path.pathtype = T_CustomScan;
	path->path.parent = outer->parent;
	path->path.pathtarget = outer->pathtarget;
	path->path.rows = outer->rows;
	path->path.pathkeys = outer->pathkeys;
	set_disabled_nodes(&path->path, get_disabled_nodes(outer));
	path->path.startup_cost = outer->startup_cost + read_cost->startup +
							  run_cost * Min(first_batch_size / outer->rows, 1);
	path->path.total_cost =
		outer->startup_cost + read_cost->startup * batch_count + run_cost;
	path->custom_paths = list_make1(outer);

	/* Avoid allocating large arrays if few rows are expected. */
	plan_data->first_batch_size =
		(int) Min(first_batch_size, Max(outer->rows * 2, FIRST_BATCH_SIZE));
	plan_data->may_end_early = may_end_early;
	plan_data->max_batch_size = max_batch_size;
	plan_data->batch_param_id = get_batch_param_id(join->root, inner);
	path->custom_private = lcons(plan_data, list_copy(values));
	path->methods = &methods;
	return &path->path;
}

/*
 * Adds a batched join of "outer" and the parameterized path "scan", if "scan" has
 * lookup keys.
 */
static void
try_lookup_join_path(const JoinContext *join, Path *outer, const Path *scan)
{
	PlannerInfo *root = join->root;
	McdcQualAnalysis analysis = mcdc_begin_qual_analysis(root, scan->parent);
	JoinCostWorkspace workspace;
	List *keys = NIL;
	List *values = NIL;
	McdcReadCost read_cost;
	Path *inner;
	ListCell *cell;

	foreach(cell, scan->param_info->ppi_clauses)
	{
		const McdcRemoteQual *qual = mcdc_analyze_clause(&analysis, lfirst(cell));

		if (!mcdc_is_lookup_key(qual))
			continue;
		keys = lappend(keys, lfirst(cell));
		values = lappend(values, list_nth(analysis.values, qual->value_index));
	}
	if (keys == NIL || !outer_supplies_keys(outer, values))
		return;

	read_cost = mcdc_estimate_read_cost(root, scan->parent, keys);
	inner = mcdc_make_batched_scan_path(scan, keys);
	inner->startup_cost = 0;
	inner->total_cost = read_cost.transfer;
	outer = make_batch_node_path(join, outer, scan->parent, values, &read_cost);

	initial_cost_nestloop(root, &workspace, join->type, outer, inner, join->extra);
	add_path(join->rel,
			 (Path *) create_nestloop_path(
				 root, join->rel, join->type, &workspace, join->extra, outer, inner,
				 join->extra->restrictlist,
				 build_join_pathkeys(root, join->rel, join->type, outer->pathkeys),
				 NULL));
}

void
mcdc_add_lookup_join_paths(PlannerInfo *root, RelOptInfo *rel, RelOptInfo *outer,
						   RelOptInfo *inner, JoinType type, JoinPathExtraData *extra)
{
	JoinContext join = {root, rel, type, extra};
	List *outer_paths = outer->pathlist;
	ListCell *inner_cell;
	ListCell *outer_cell;

	if (inner->reloptkind != RELOPT_BASEREL || mcdc_get_rel_info(inner) == NULL ||
		!bms_is_empty(rel->lateral_relids) || !bms_is_empty(inner->lateral_relids))
		return;
	if (type == JOIN_UNIQUE_OUTER)
	{
		join.type = JOIN_INNER;
		outer_paths = list_make1(
			create_unique_path(root, outer, outer->cheapest_total_path, extra->sjinfo));
	}
	else if (type != JOIN_INNER && type != JOIN_LEFT && type != JOIN_SEMI &&
			 type != JOIN_ANTI)
		return;

	foreach(inner_cell, inner->pathlist)
	{
		const Path *scan = lfirst(inner_cell);

		if (!IsA(scan, ForeignPath) || scan->param_info == NULL ||
			!bms_is_subset(PATH_REQ_OUTER(scan), outer->relids))
			continue;
		foreach(outer_cell, outer_paths)
			try_lookup_join_path(&join, lfirst(outer_cell), scan);
	}
}
