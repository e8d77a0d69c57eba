/*
 * handler.c
 *		The wrapper's FdwRoutine, GUCs and hooks.
 *
 * A ForeignScan that has no scan relation is an aggregation.
 */
#include "postgres.h"

#include "optimizer/paths.h"
#include "utils/guc.h"
#include "utils/plancache.h"

#include "fdw/analyze.h"
#include "fdw/handler.h"
#include "fdw/modify/modify.h"
#include "fdw/modify/row_identity.h"
#include "fdw/plan/cost.h"
#include "fdw/plan/plan_aggregate.h"
#include "fdw/plan/plan_lookup_join.h"
#include "fdw/plan/plan_modify.h"
#include "fdw/plan/plan_scan.h"
#include "fdw/scan/aggregate_scan.h"
#include "fdw/scan/lookup_batch_node.h"
#include "fdw/scan/parallel_scan.h"
#include "fdw/scan/scan.h"
#include "fdw/scan/sorted_scan.h"
#include "fdw/source/lookup_cache.h"
#include "schema/import.h"

static ExecutorStart_hook_type prev_executor_start_hook;
static get_relation_stats_hook_type prev_get_relation_stats_hook;
static set_join_pathlist_hook_type prev_set_join_pathlist_hook;

static void
add_upper_paths(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input,
				RelOptInfo *output, void *extra)
{
	if (!mcdc_pushdown_enabled || mcdc_get_rel_info(input) == NULL)
		return;
	if (stage == UPPERREL_GROUP_AGG)
		mcdc_add_aggregate_path(root, input, output, extra);
	else if (stage == UPPERREL_FINAL)
		mcdc_add_offset_path(root, input, output, extra);
}

static ForeignScan *
make_plan(PlannerInfo *root, RelOptInfo *rel, Oid relid, ForeignPath *path, List *tlist,
		  List *clauses, Plan *child)
{
	return IS_UPPER_REL(rel) ? mcdc_plan_aggregate(path, tlist, child) :
							   mcdc_plan_scan(root, rel, path, tlist, clauses);
}

#define SELECT_CALLBACK(node, scan, aggregate)                                         \
	((node)->ss.ss_currentRelation != NULL ? (scan) : (aggregate))

static void
begin_node(ForeignScanState *node, int flags)
{
	SELECT_CALLBACK(node, mcdc_begin_scan, mcdc_begin_aggregate)(node, flags);
}

static TupleTableSlot *
iterate_node(ForeignScanState *node)
{
	return SELECT_CALLBACK(node, mcdc_iterate_scan, mcdc_iterate_aggregate)(node);
}

static void
rescan_node(ForeignScanState *node)
{
	SELECT_CALLBACK(node, mcdc_rescan, mcdc_rescan_aggregate)(node);
}

static void
end_node(ForeignScanState *node)
{
	SELECT_CALLBACK(node, mcdc_end_scan, mcdc_end_aggregate)(node);
}

static void
explain_node(ForeignScanState *node, ExplainState *es)
{
	SELECT_CALLBACK(node, mcdc_explain_scan, mcdc_explain_aggregate)(node, es);
}

/*
 * During EvalPlanQual, PostgreSQL releases before November 2025 treat an aggregation in
 * a subquery as a pushed-down join, and fetch its rows only through this callback.
 */
static bool
recheck_node(ForeignScanState *node, TupleTableSlot *slot)
{
	MemoryContext old_context;

	if (node->ss.ss_currentRelation != NULL)
		return true;
	old_context =
		MemoryContextSwitchTo(node->ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
	slot = mcdc_iterate_aggregate(node);
	MemoryContextSwitchTo(old_context);
	return !TupIsNull(slot);
}

/*
 * plan_scan.c marks only parallel-aware paths as parallel safe, because only they can
 * prevent workers from starting after the transaction has written to MongoDB.
 */
static bool
is_scan_parallel_safe(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *entry)
{
	return true;
}

PG_FUNCTION_INFO_V1(mcdc_handler);

/* The wrapper's handler function. Returns its FdwRoutine. */
Datum
mcdc_handler(PG_FUNCTION_ARGS)
{
	FdwRoutine *routine = makeNode(FdwRoutine);

	routine->GetForeignRelSize = mcdc_estimate_rel_size;
	routine->GetForeignPaths = mcdc_add_scan_paths;
	routine->GetForeignUpperPaths = add_upper_paths;
	routine->GetForeignPlan = make_plan;

	routine->BeginForeignScan = begin_node;
	routine->IterateForeignScan = iterate_node;
	routine->ReScanForeignScan = rescan_node;
	routine->RecheckForeignScan = recheck_node;
	routine->EndForeignScan = end_node;
	routine->ExplainForeignScan = explain_node;

	routine->IsForeignScanParallelSafe = is_scan_parallel_safe;
	routine->EstimateDSMForeignScan = mcdc_estimate_dsm;
	routine->InitializeDSMForeignScan = mcdc_initialize_dsm;
	routine->ReInitializeDSMForeignScan = mcdc_reinitialize_dsm;
	routine->InitializeWorkerForeignScan = mcdc_initialize_worker;

	routine->IsForeignRelUpdatable = mcdc_get_updatable_commands;
	routine->AddForeignUpdateTargets = mcdc_add_row_identity;
	routine->PlanForeignModify = mcdc_plan_modify;
	routine->BeginForeignModify = mcdc_begin_modify;
	routine->BeginForeignInsert = mcdc_begin_insert;
	routine->ExecForeignInsert = mcdc_exec_insert;
	routine->GetForeignModifyBatchSize = mcdc_get_insert_batch_size;
	routine->ExecForeignBatchInsert = mcdc_exec_batch_insert;
	routine->ExecForeignUpdate = mcdc_exec_update;
	routine->ExecForeignDelete = mcdc_exec_delete;
	routine->EndForeignModify = mcdc_end_modify;
	routine->EndForeignInsert = mcdc_end_modify;
	routine->ExplainForeignModify = mcdc_explain_modify;
	routine->ExecForeignTruncate = mcdc_exec_truncate;

	routine->AnalyzeForeignTable = mcdc_analyze_table;
	routine->ImportForeignSchema = mcdc_import_foreign_schema;
	PG_RETURN_POINTER(routine);
}

static void
start_executor(QueryDesc *query_desc, int flags)
{
	mcdc_start_executor(prev_executor_start_hook ? prev_executor_start_hook :
												   standard_ExecutorStart,
						query_desc, flags);
}

static bool
get_relation_stats(PlannerInfo *root, RangeTblEntry *entry, AttrNumber attnum,
				   VariableStatData *variable)
{
	if (prev_get_relation_stats_hook != NULL &&
		prev_get_relation_stats_hook(root, entry, attnum, variable))
		return true;
	return mcdc_estimate_column_statistics(entry, attnum, variable);
}

static void
add_join_paths(PlannerInfo *root, RelOptInfo *rel, RelOptInfo *outer, RelOptInfo *inner,
			   JoinType type, JoinPathExtraData *extra)
{
	if (prev_set_join_pathlist_hook != NULL)
		prev_set_join_pathlist_hook(root, rel, outer, inner, type, extra);
	mcdc_add_lookup_join_paths(root, rel, outer, inner, type, extra);
}

/* Invalidates cached plans, so that a new value also applies to prepared statements. */
static void
assign_pushdown(bool value, void *extra)
{
	if (value != mcdc_pushdown_enabled)
		ResetPlanCache();
}

void
mcdc_init_fdw(void)
{
	DefineCustomBoolVariable("mongo_cdc.pushdown",
							 "Lets MongoDB filter, limit, aggregate and look up rows.",
							 NULL, &mcdc_pushdown_enabled, true, PGC_USERSET,
							 GUC_EXPLAIN, NULL, assign_pushdown, NULL);
	DefineCustomIntVariable("mongo_cdc.lookup_cache_size",
							"Sets the maximum memory used by a session's lookup cache.",
							NULL, &mcdc_lookup_cache_size_kb, 32 * 1024, 64,
							1024 * 1024, PGC_USERSET, GUC_UNIT_KB, NULL, NULL, NULL);

	mcdc_register_plan_node_type(&mcdc_remote_qual_type);
	mcdc_register_plan_node_type(&mcdc_index_summary_type);
	mcdc_register_plan_node_type(&mcdc_sort_key_type);
	mcdc_register_plan_node_type(&mcdc_scan_plan_type);
	mcdc_register_plan_node_type(&mcdc_aggregate_output_type);
	mcdc_register_plan_node_type(&mcdc_aggregate_plan_type);
	mcdc_register_plan_node_type(&mcdc_lookup_batch_plan_type);
	mcdc_register_plan_node_type(&mcdc_modify_plan_type);
	RegisterCustomScanMethods(&mcdc_lookup_batch_node_methods);

	if (!SUBTRANSACTIONS_IN_PARALLEL_MODE)
	{
		prev_executor_start_hook = ExecutorStart_hook;
		ExecutorStart_hook = start_executor;
	}
	prev_get_relation_stats_hook = get_relation_stats_hook;
	get_relation_stats_hook = get_relation_stats;
	prev_set_join_pathlist_hook = set_join_pathlist_hook;
	set_join_pathlist_hook = add_join_paths;
}
