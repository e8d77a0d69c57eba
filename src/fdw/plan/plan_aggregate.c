/*
 * plan_aggregate.c
 *		Decides whether a query's aggregation can be pushed down to MongoDB.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/planmain.h"
#include "optimizer/prep.h"
#include "optimizer/tlist.h"
#include "utils/lsyscache.h"
#include "utils/selfuncs.h"

#include "document/query_builder.h"
#include "fdw/plan/cost.h"
#include "fdw/plan/plan_aggregate.h"
#include "fdw/scan/aggregate_scan.h"

/*
 * MongoDB's costs per document. Checking and aggregating even one field takes longer
 * than sending that field over a low-latency connection.
 */
#define GROUPING_COST 0.015
#define FIELD_COST 0.06
#define DECIMAL_SUM_COST 0.08

typedef struct AggregateAnalysis
{
	McdcQualAnalysis analysis;
	List *exprs; /* the GROUP BY columns, then the aggregates */
	List *outputs;
	int decimal_sum_count;
} AggregateAnalysis;

static void
add_output(AggregateAnalysis *aggregation, Expr *expr, McdcOutputKind kind,
		   McdcColumnInfo *column_info)
{
	McdcAggregateOutput *output = mcdc_make_plan_node(&mcdc_aggregate_output_type);

	output->kind = kind;
	output->attnum = column_info ? column_info->column->attnum : InvalidAttrNumber;
	aggregation->exprs = lappend(aggregation->exprs, expr);
	aggregation->outputs = lappend(aggregation->outputs, output);
	if (column_info != NULL)
		aggregation->analysis.column_infos =
			lappend(aggregation->analysis.column_infos, column_info);
}

static bool
add_group_column(AggregateAnalysis *aggregation, Expr *expr)
{
	McdcColumnInfo *column_info = mcdc_find_column_info(&aggregation->analysis, expr);
	Oid collation = exprCollation((Node *) expr);

	/* Many distinct BSON dates decode to the same date. */
	if (!IsA(expr, Var) || column_info == NULL || column_info->type == DATEOID ||
		(OidIsValid(collation) && !get_collation_isdeterministic(collation)))
		return false;
	add_output(aggregation, expr, MCDC_OUTPUT_GROUP, column_info);
	return true;
}

/*
 * Returns true if MongoDB computes "aggref" as PostgreSQL does for conforming values.
 */
static bool
is_exact_aggregate(McdcOutputKind kind, const McdcColumnInfo *column_info,
				   const Aggref *aggref)
{
	Oid argument_type = linitial_oid(aggref->aggargtypes);

	if (kind == MCDC_OUTPUT_COUNT)
		return true;
	if (mcdc_get_type_category(argument_type) != column_info->category)
		return false;

	/* The rounding of a floating-point sum depends on the implementation. */
	if (mcdc_output_is_sum(kind))
		return column_info->expected_types == MCDC_INTEGER_TYPES ||
			   column_info->type == NUMERICOID;
	if (mcdc_column_expects_strings(column_info) && column_info->has_extra_column)
		return false;
	return mcdc_sort_order_matches(column_info, aggref->inputcollid);
}

static bool
add_aggregate(AggregateAnalysis *aggregation, Aggref *aggref)
{
	static const char *const names[] = {"", "count", "sum", "avg", "min", "max"};
	McdcOutputKind kind = MCDC_OUTPUT_MAX;
	McdcColumnInfo *column_info = NULL;

	if (!IsA(aggref, Aggref) || aggref->aggfnoid >= FirstGenbkiObjectId ||
		aggref->aggdistinct || aggref->aggorder || aggref->aggfilter)
		return false;
	while (strcmp(get_func_name(aggref->aggfnoid), names[kind]) != 0)
		if (--kind == MCDC_OUTPUT_GROUP)
			return false;
	if (!aggref->aggstar)
	{
		column_info = mcdc_find_column_info(
			&aggregation->analysis, linitial_node(TargetEntry, aggref->args)->expr);
		if (column_info == NULL || !is_exact_aggregate(kind, column_info, aggref))
			return false;
		if (mcdc_output_is_sum(kind) && column_info->type == NUMERICOID)
			aggregation->decimal_sum_count++;
	}
	add_output(aggregation, (Expr *) aggref, kind, column_info);
	return true;
}

/*
 * Adds "group_exprs" and the aggregates in "results" to "aggregation". Returns false if
 * one of them cannot be pushed down.
 */
static bool
collect_outputs(AggregateAnalysis *aggregation, List *group_exprs, List *results)
{
	ListCell *cell;

	foreach(cell, group_exprs)
		if (!add_group_column(aggregation, lfirst(cell)))
			return false;
	foreach(cell, pull_var_clause((Node *) results,
								  PVC_INCLUDE_AGGREGATES | PVC_INCLUDE_PLACEHOLDERS))
		if (!list_member(aggregation->exprs, lfirst(cell)) &&
			!add_aggregate(aggregation, lfirst(cell)))
			return false;
	foreach(cell, aggregation->analysis.column_infos)
		if (!((McdcColumnInfo *) lfirst(cell))->has_conforming_values)
			return false;
	return aggregation->exprs != NIL;
}

/* Returns a path that computes "exprs" by aggregating the rows of "rel" locally. */
static Path *
make_fallback_path(PlannerInfo *root, RelOptInfo *rel, RelOptInfo *grouped_rel,
				   List *exprs, double group_count)
{
	PathTarget *target = create_empty_pathtarget();
	AggClauseCosts costs = {0};
	ListCell *cell;

	foreach(cell, exprs)
		add_column_to_pathtarget(target, lfirst(cell), 0);
	get_agg_clause_costs(root, AGGSPLIT_SIMPLE, &costs);
	return (Path *) create_agg_path(root, grouped_rel, rel->cheapest_total_path,
									set_pathtarget_cost_width(root, target),
									get_group_clause(root)	 ? AGG_HASHED :
									root->parse->groupClause ? AGG_SORTED :
															   AGG_PLAIN,
									AGGSPLIT_SIMPLE, get_group_clause(root), NIL,
									&costs, group_count);
}

static McdcAggregatePlan *
make_plan_data(const AggregateAnalysis *aggregation, List *remote_quals)
{
	const McdcQualAnalysis *analysis = &aggregation->analysis;
	McdcAggregatePlan *plan_data = mcdc_make_plan_node(&mcdc_aggregate_plan_type);
	ListCell *cell;

	plan_data->relid = analysis->table->relid;
	plan_data->user_id = analysis->rel->userid;
	foreach(cell, analysis->column_infos)
		plan_data->checked_columns =
			list_append_unique_int(plan_data->checked_columns,
								   ((McdcColumnInfo *) lfirst(cell))->column->attnum);
	plan_data->remote_quals = remote_quals;
	plan_data->indexes = mcdc_get_rel_info(analysis->rel)->index_summary;
	plan_data->outputs = aggregation->outputs;
	return plan_data;
}

void
mcdc_add_aggregate_path(PlannerInfo *root, RelOptInfo *rel, RelOptInfo *grouped_rel,
						GroupPathExtraData *extra)
{
	AggregateAnalysis aggregation = {mcdc_begin_qual_analysis(root, rel)};
	const McdcForeignTable *table = aggregation.analysis.table;
	List *remote_quals =
		mcdc_analyze_clauses(&aggregation.analysis, rel->baserestrictinfo);
	List *group_exprs =
		get_sortgrouplist_exprs(root->parse->groupClause, extra->targetList);
	List *having = (List *) extra->havingQual;
	McdcAggregatePlan *plan_data;
	McdcReadCost read_cost;
	double group_count;
	Cost per_document;
	Cost startup;
	ForeignPath *path;

	if (aggregation.analysis.incomplete || root->parse->groupingSets != NIL ||
		rel->reloptkind != RELOPT_BASEREL ||
		mcdc_selector_is_pattern(&table->selector) || table->unwind_paths != NIL ||
		!mcdc_is_valid_match_stage(table->filter, true) ||
		mcdc_is_cached_lookup(root, rel) ||
		!collect_outputs(&aggregation, group_exprs,
						 list_concat_copy(grouped_rel->reltarget->exprs, having)))
		return;

	plan_data = make_plan_data(&aggregation, remote_quals);
	read_cost = mcdc_estimate_read_cost(root, rel, NIL);
	group_count = estimate_num_groups(root, group_exprs, rel->rows, NULL, NULL);
	per_document = GROUPING_COST + DECIMAL_SUM_COST * aggregation.decimal_sum_count +
				   FIELD_COST * list_length(plan_data->checked_columns);
	startup =
		read_cost.startup + read_cost.search + read_cost.fetched_count * per_document +
		group_count * mcdc_estimate_transfer_cost(rel, grouped_rel->reltarget->width);
	path = create_foreign_upper_path(
		root, grouped_rel, grouped_rel->reltarget,
		clamp_row_est(group_count *
					  clauselist_selectivity(root, having, 0, JOIN_INNER, NULL)),
		0, startup, startup + group_count * cpu_tuple_cost, NIL,
		make_fallback_path(root, rel, grouped_rel, aggregation.exprs, group_count), NIL,
		list_make1(make_foreignscan(NIL, having, 0, aggregation.analysis.values,
									list_make1(plan_data), NIL, NIL, NULL)));
	path->path.parallel_safe = false;
	add_path(grouped_rel, &path->path);
}

/* The path's fdw_private holds the plan, except for its target lists and its child. */
ForeignScan *
mcdc_plan_aggregate(ForeignPath *path, List *tlist, Plan *fallback)
{
	const ForeignScan *partial = linitial_node(ForeignScan, path->fdw_private);

	return make_foreignscan(tlist, partial->scan.plan.qual, 0, partial->fdw_exprs,
							partial->fdw_private, copyObject(fallback->targetlist), NIL,
							fallback);
}
