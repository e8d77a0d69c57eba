/*
 * plan_scan.c
 *		Plans plain, parameterized and parallel scans, including the pushdown of LIMIT.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "optimizer/planmain.h"
#include "optimizer/restrictinfo.h"

#include "base/compat.h"
#include "document/query_builder.h"
#include "fdw/plan/cost.h"
#include "fdw/plan/parallel_safety.h"
#include "fdw/plan/plan_scan.h"
#include "fdw/plan/sort_keys.h"
#include "fdw/scan/scan.h"

/* MongoDB's cost per document in an "_id" range, relative to a collection scan. */
#define RANGE_SCAN_COST_FACTOR 6.5

/*
 * Round trips to split the collection, and for a worker to connect and open its ranges.
 */
#define PARALLEL_ROUND_TRIPS 30

/*
 * Favors batched lookups, which are as fast for one key and stay fast if the row
 * estimate is far too low.
 */
#define UNBATCHED_COST_FACTOR 1.2

/* The average number of collection scans of a sorted scan that reads all its rows. */
#define UNINDEXED_SORT_PASSES 10

/* The first member of a path's fdw_private, which is NIL for PATH_PLAIN. */
typedef enum PathKind
{
	PATH_PLAIN,
	PATH_BATCHED, /* followed by the RestrictInfos of the lookup keys */
	PATH_OFFSET,
	PATH_SORTED /* followed by the McdcSortKeys */
} PathKind;

static Path *
make_path(PlannerInfo *root, RelOptInfo *rel, double rows, Cost startup, Cost run_cost,
		  Relids outer)
{
	Path *path = (Path *) create_foreignscan_path(root, rel, NULL, rows, 0, startup,
												  startup + run_cost, NIL, outer, NULL,
												  NIL, NIL);

	path->parallel_safe = false;
	return path;
}

static bool
is_in_equivalence_class(PlannerInfo *root, RelOptInfo *rel, EquivalenceClass *class,
						EquivalenceMember *member, void *target_class)
{
	return class == target_class;
}

static List *
find_join_clauses(PlannerInfo *root, RelOptInfo *rel)
{
	List *clauses = list_copy(rel->joininfo);
	int member = -1;

	while (rel->has_eclass_joins &&
		   (member = bms_next_member(rel->eclass_indexes, member)) >= 0)
		clauses = list_concat(clauses, generate_implied_equalities_for_column(
										   root, rel, is_in_equivalence_class,
										   list_nth(root->eq_classes, member),
										   rel->lateral_referencers));
	return clauses;
}

/*
 * Adds one path for each set of outer relations that a pushable join clause refers to,
 * and one for their union.
 */
static void
add_parameterized_paths(PlannerInfo *root, RelOptInfo *rel)
{
	McdcQualAnalysis analysis = mcdc_begin_qual_analysis(root, rel);
	List *param_infos = NIL;
	Relids all_outer_relids = NULL;
	ListCell *cell;

	foreach(cell, find_join_clauses(root, rel))
	{
		RestrictInfo *clause = lfirst(cell);
		Relids outer = bms_difference(
			bms_union(clause->clause_relids, rel->lateral_relids), rel->relids);

		if (bms_is_empty(outer) || !join_clause_is_movable_to(clause, rel) ||
			mcdc_analyze_clause(&analysis, clause) == NULL)
			continue;
		all_outer_relids = bms_union(all_outer_relids, outer);
		param_infos = list_append_unique_ptr(
			param_infos, get_baserel_parampathinfo(root, rel, outer));
	}
	if (param_infos != NIL)
		param_infos = list_append_unique_ptr(
			param_infos, get_baserel_parampathinfo(root, rel, all_outer_relids));

	foreach(cell, param_infos)
	{
		ParamPathInfo *param_info = lfirst(cell);
		McdcReadCost cost = mcdc_estimate_read_cost(root, rel, param_info->ppi_clauses);

		add_path(rel,
				 make_path(root, rel, param_info->ppi_rows,
						   cost.startup * UNBATCHED_COST_FACTOR,
						   cost.search + cost.transfer, param_info->ppi_req_outer));
	}
}

static void
add_parallel_path(PlannerInfo *root, RelOptInfo *rel, const McdcReadCost *cost)
{
	const McdcRelInfo *info = mcdc_get_rel_info(rel);
	int workers =
		compute_parallel_worker(rel, rel->pages, -1, max_parallel_workers_per_gather);
	double processes = workers + parallel_leader_participation * 0.5;
	Path *path;

	/*
	 * A scan by "_id" ranges would replace a better index, which the filter option may
	 * even require.
	 */
	if (!rel->consider_parallel || !bms_is_empty(rel->lateral_relids) || workers <= 0 ||
		cost->indexed || info->table->filter != NULL || !info->is_one_collection ||
		!mcdc_decoding_is_parallel_safe(info->table))
		return;
	path = make_path(
		root, rel, clamp_row_est(rel->rows / processes),
		cost->startup + PARALLEL_ROUND_TRIPS * info->latency_cost,
		(cost->search * RANGE_SCAN_COST_FACTOR + cost->transfer) / processes, NULL);
	path->parallel_aware = path->parallel_safe = true;
	path->parallel_workers = workers;
	add_partial_path(rel, path);
}

static bool
is_repeatable(Node *expr)
{
	return !contain_volatile_functions(expr) && !contain_subplans(expr);
}

/* Returns true if the query's LIMIT and OFFSET count the rows of its FROM clause. */
static bool
limit_applies_to_join(PlannerInfo *root)
{
	const Query *query = root->parse;

	return mcdc_pushdown_enabled && (query->limitCount || query->limitOffset) &&
		   !query->hasAggs && !query->groupClause && !query->groupingSets &&
		   !root->hasHavingQual && !query->hasWindowFuncs && !query->distinctClause &&
		   !query->hasTargetSRFs && !root->rowMarks &&
		   is_repeatable(query->limitCount) && is_repeatable(query->limitOffset);
}

/* Returns true if "rel" is not part of a larger table, and has a row per document. */
static bool
is_plain_table(const RelOptInfo *rel)
{
	return rel->reloptkind == RELOPT_BASEREL &&
		   mcdc_get_rel_info(rel)->table->unwind_paths == NIL;
}

/* Returns true if the query's LIMIT and OFFSET count the documents of "rel". */
static bool
limit_applies_to_scan(PlannerInfo *root, RelOptInfo *rel)
{
	return limit_applies_to_join(root) && is_plain_table(rel) &&
		   bms_equal(root->all_baserels, rel->relids);
}

/*
 * Adds a path that returns the rows in the order of the query's first sort keys, if the
 * query has a LIMIT. PostgreSQL also plans min() and max() as such a query. "cost" is
 * that of a plain scan.
 */
static void
add_sorted_path(PlannerInfo *root, RelOptInfo *rel, const McdcReadCost *cost)
{
	double row_count = Min(Max(root->limit_tuples, 1), cost->fetched_count);
	Cost probe_cost = cost->search;
	Cost run_cost = cost->search * UNINDEXED_SORT_PASSES;
	McdcSortOrder order;
	Path *path;

	if (root->parse->limitCount == NULL || !limit_applies_to_join(root) ||
		!is_plain_table(rel) || !bms_is_empty(rel->lateral_relids) ||
		!mcdc_is_valid_match_stage(mcdc_get_rel_info(rel)->table->filter, true) ||
		!is_repeatable((Node *) extract_actual_clauses(rel->baserestrictinfo, false)) ||
		mcdc_is_cached_lookup(root, rel) ||
		(order = mcdc_choose_sort_order(root, rel)).keys == NIL)
		return;
	if (order.indexed)
	{
		Cost index_cost =
			(cost->indexed ? cost->fetched_count : rel->tuples) * MCDC_INDEXED_COST;

		probe_cost = Min(probe_cost, index_cost * row_count / cost->fetched_count);
		run_cost = 2 * index_cost;
	}

	/*
	 * Each row is read twice: by a probe and by the query that follows it. That is not
	 * charged after an equality, whose row estimate is often far too low.
	 */
	if (order.follows_equality)
		path = make_path(root, rel, rel->rows, cost->startup,
						 cost->search + cost->transfer, NULL);
	else
		path = make_path(root, rel, rel->rows, 2 * (cost->startup + probe_cost),
						 run_cost + 2 * cost->transfer, NULL);
	path->pathkeys = order.pathkeys;
	((ForeignPath *) path)->fdw_private = lcons(makeInteger(PATH_SORTED), order.keys);
	add_path(rel, path);
}

void
mcdc_add_scan_paths(PlannerInfo *root, RelOptInfo *rel, Oid relid)
{
	McdcReadCost cost = mcdc_estimate_read_cost(root, rel, NIL);

	add_path(rel, make_path(root, rel, rel->rows, cost.startup,
							cost.search + cost.transfer, rel->lateral_relids));
	add_sorted_path(root, rel, &cost);
	add_parallel_path(root, rel, &cost);
	if (mcdc_pushdown_enabled)
		add_parameterized_paths(root, rel);
}

Path *
mcdc_make_batched_scan_path(const Path *path, List *key_clauses)
{
	ForeignPath *copy = makeNode(ForeignPath);

	*copy = *(const ForeignPath *) path;
	copy->fdw_private = lcons(makeInteger(PATH_BATCHED), list_copy(key_clauses));
	return &copy->path;
}

void
mcdc_add_offset_path(PlannerInfo *root, RelOptInfo *rel, RelOptInfo *final_rel,
					 const FinalPathExtraData *extra)
{
	PathTarget *target = root->upper_targets[UPPERREL_FINAL];
	double rows = Max(rel->rows - (double) Max(extra->offset_est, 0), 1);
	Path *path;

	/*
	 * A Limit node evaluates the target list for skipped rows too, including any side
	 * effects.
	 */
	if (!limit_applies_to_scan(root, rel) || extra->offset_est == 0 ||
		root->parse->sortClause != NIL || rel->baserestrictinfo != NIL ||
		mcdc_selector_is_pattern(&mcdc_get_rel_info(rel)->table->selector) ||
		contain_volatile_functions((Node *) target->exprs))
		return;
	if (extra->count_est > 0)
		rows = Min(rows, (double) extra->count_est);

	/* A startup cost of 0, because this path is never slower than a Limit node. */
	path = make_path(root, rel, rows, 0, rows * MCDC_TRANSFER_COST, NULL);
	path->pathtarget = target;
	((ForeignPath *) path)->fdw_private = list_make1(makeInteger(PATH_OFFSET));
	add_path(final_rel, path);
}

static List *
collect_needed_columns(RelOptInfo *rel, List *quals)
{
	Bitmapset *used = NULL;
	List *needed_columns = NIL;
	int member = -1;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &used);
	pull_varattnos((Node *) quals, rel->relid, &used);
	while ((member = bms_next_member(used, member)) >= 0)
		if (member + FirstLowInvalidHeapAttributeNumber >= 0)
			needed_columns = lappend_int(needed_columns,
										 member + FirstLowInvalidHeapAttributeNumber);
	return needed_columns;
}

/* Appends "expr" to analysis->values and returns its index, or returns -1 for NULL. */
static int
add_value(McdcQualAnalysis *analysis, Node *expr)
{
	if (expr == NULL)
		return -1;
	analysis->values = lappend(analysis->values, copyObject(expr));
	return list_length(analysis->values) - 1;
}

/* Fills the limit and sort fields of "plan_data" for "path". */
static void
plan_limit(McdcQualAnalysis *analysis, const ForeignPath *path, PathKind kind,
		   bool has_quals, McdcScanPlan *plan_data)
{
	PlannerInfo *root = analysis->root;
	const Query *query = root->parse;
	bool applies_to_scan = limit_applies_to_scan(root, analysis->rel);

	if (kind == PATH_SORTED)
	{
		plan_data->limit_mode = MCDC_LIMIT_HINT;
		plan_data->sort_keys = list_copy_tail(path->fdw_private, 1);
		plan_data->ends_after_ties = applies_to_scan;
		plan_data->ends_at_limit =
			applies_to_scan && query->limitOption != LIMIT_OPTION_WITH_TIES &&
			pathkeys_contained_in(root->sort_pathkeys, path->path.pathkeys);
	}
	else if (!applies_to_scan || root->sort_pathkeys != NIL ||
			 query->limitOption == LIMIT_OPTION_WITH_TIES)
		return;
	else if (kind == PATH_OFFSET)
		plan_data->limit_mode = MCDC_LIMIT_PUSHED_DOWN;
	else
		plan_data->limit_mode = has_quals ? MCDC_LIMIT_HINT : MCDC_LIMIT_UPPER_BOUND;
	plan_data->limit_index = add_value(analysis, query->limitCount);
	plan_data->offset_index = add_value(analysis, query->limitOffset);
}

/*
 * Divides the pushable parts of "clauses" into lookup "*keys" and other
 * "*remote_quals".
 */
static void
analyze_scan(McdcQualAnalysis *analysis, const ForeignPath *path, PathKind kind,
			 List *clauses, List **remote_quals, List **keys)
{
	bool cached =
		mcdc_table_has_lookup_cache(analysis->table) && !path->path.parallel_aware;
	ListCell *cell;

	/*
	 * Apart from its keys, a batch can use only the quals that do not depend on the
	 * outer row.
	 */
	if (kind == PATH_BATCHED)
	{
		*keys = mcdc_analyze_clauses(analysis, list_copy_tail(path->fdw_private, 1));
		*remote_quals = mcdc_analyze_clauses(analysis, analysis->rel->baserestrictinfo);
		return;
	}
	foreach(cell, mcdc_analyze_clauses(analysis, clauses))
	{
		List **list = cached && mcdc_is_lookup_key(lfirst(cell)) ? keys : remote_quals;

		*list = lappend(*list, lfirst(cell));
	}
}

ForeignScan *
mcdc_plan_scan(PlannerInfo *root, RelOptInfo *rel, ForeignPath *path, List *tlist,
			   List *clauses)
{
	PathKind kind =
		path->fdw_private ? intVal(linitial(path->fdw_private)) : PATH_PLAIN;
	McdcQualAnalysis analysis = mcdc_begin_qual_analysis(root, rel);
	List *quals = extract_actual_clauses(clauses, false);
	McdcScanPlan *plan_data = mcdc_make_plan_node(&mcdc_scan_plan_type);

	plan_data->user_id = rel->userid;
	plan_data->forbids_parallel_mode = mcdc_table_forbids_parallel_mode(analysis.table);
	plan_data->needed_columns = collect_needed_columns(rel, quals);
	plan_data->batch_param_id =
		kind == PATH_BATCHED ? mcdc_get_rel_info(rel)->batch_param_id : -1;
	plan_data->indexes = mcdc_get_rel_info(rel)->index_summary;
	plan_data->limit_index = plan_data->offset_index = -1;
	if (mcdc_pushdown_enabled)
		analyze_scan(&analysis, path, kind, clauses, &plan_data->remote_quals,
					 &plan_data->keys);
	if (plan_data->keys == NIL && !path->path.parallel_aware)
		plan_limit(&analysis, path, kind, quals != NIL, plan_data);
	return make_foreignscan(tlist, quals, rel->relid, analysis.values,
							list_make1(plan_data), NIL, NIL, NULL);
}
