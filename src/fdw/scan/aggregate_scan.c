/*
 * aggregate_scan.c
 *		Runs an aggregation in MongoDB, or its local fallback plan.
 *
 * All groups are checked before the first one is returned, so the fallback is never
 * needed after rows have been returned.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "fdw/modify/modify.h"
#include "fdw/scan/aggregate_scan.h"

typedef struct AggregateScanState
{
	McdcTableReader *reader;
	McdcDeparseContext deparse_context;
	List *remote_quals;
	McdcGroupStage *group_stage;
	MemoryContext iteration_context;
	Tuplestorestate *groups;
	TupleTableSlot *stored_slot;
	bool started;
	bool use_fallback;
	int64 fallback_count;
} AggregateScanState;

McdcPlanNodeType mcdc_aggregate_plan_type =
	MCDC_PLAN_NODE_TYPE(McdcAggregatePlan, MCDC_SCALAR_FIELD(McdcAggregatePlan, relid),
						MCDC_SCALAR_FIELD(McdcAggregatePlan, user_id),
						MCDC_NODE_FIELD(McdcAggregatePlan, checked_columns),
						MCDC_NODE_FIELD(McdcAggregatePlan, remote_quals),
						MCDC_NODE_FIELD(McdcAggregatePlan, outputs),
						MCDC_NODE_FIELD(McdcAggregatePlan, indexes));

void
mcdc_begin_aggregate(ForeignScanState *node, int flags)
{
	ForeignScan *plan = (ForeignScan *) node->ss.ps.plan;
	EState *estate = node->ss.ps.state;
	const McdcAggregatePlan *plan_data = linitial(plan->fdw_private);
	AggregateScanState *state = palloc0(sizeof(AggregateScanState));

	node->fdw_state = state;
	state->reader = mcdc_table_reader_create(plan_data->relid, plan_data->user_id, NIL,
											 estate->es_snapshot->curcid);
	mcdc_flush_outer_writes(state->reader);
	state->deparse_context = mcdc_make_deparse_context(
		state->reader, plan_data->indexes, &node->ss.ps, plan->fdw_exprs);
	state->remote_quals = plan_data->remote_quals;
	state->group_stage = mcdc_deparse_group_stage(
		state->reader->descriptor, plan_data->checked_columns, plan_data->outputs);
	state->iteration_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB aggregation", ALLOCSET_DEFAULT_SIZES);
	state->groups = tuplestore_begin_heap(false, false, work_mem);
	state->stored_slot = ExecInitExtraTupleSlot(
		estate, node->ss.ss_ScanTupleSlot->tts_tupleDescriptor, &TTSOpsMinimalTuple);
}

/*
 * Builds "*request". Returns false if MongoDB cannot compute the exact result with the
 * current parameter values.
 */
static bool
make_read_request(AggregateScanState *state, McdcReadRequest *request)
{
	McdcRemoteFilter filter = {0};
	bool needs_simple_collation = state->group_stage->needs_simple_collation;

	mcdc_filter_add_quals(&filter, &state->deparse_context, state->remote_quals);
	*request = mcdc_make_filter_request(&filter, &state->deparse_context);
	request->stages = state->group_stage->stages;
	request->simple_collation |= needs_simple_collation;
	if (!filter.lossy &&
		(!needs_simple_collation || mcdc_can_use_simple_collation(state->reader)))
		return true;
	request->filter = mcdc_query_match_none;
	return false;
}

/* Decodes "group" into the tuplestore. Returns false if the fallback is required. */
static bool
store_group(ForeignScanState *node, McdcDoc group)
{
	AggregateScanState *state = node->fdw_state;
	TupleTableSlot *slot = ExecClearTuple(node->ss.ss_ScanTupleSlot);

	CHECK_FOR_INTERRUPTS();
	ResetExprContext(node->ss.ps.ps_ExprContext);
	if (!mcdc_decode_group(state->group_stage, group, slot->tts_values,
						   slot->tts_isnull))
		return false;
	tuplestore_putvalues(state->groups, slot->tts_tupleDescriptor, slot->tts_values,
						 slot->tts_isnull);
	return true;
}

/* Stores all groups from MongoDB. Returns false if the fallback is required. */
static bool
fetch_groups(ForeignScanState *node)
{
	AggregateScanState *state = node->fdw_state;
	MemoryContext old_context = MemoryContextSwitchTo(state->iteration_context);
	McdcReadRequest request;
	bool exact = make_read_request(state, &request);
	bool defers_mismatches = request.if_empty != NULL;
	McdcDoc group;

	request.if_empty = NULL;
	if (exact)
		mcdc_table_reader_start(state->reader, &request);
	MemoryContextSwitchTo(old_context);
	while (exact && (group = mcdc_table_reader_next(state->reader)) != NULL)
		exact = store_group(node, group);
	mcdc_table_reader_stop(state->reader);

	/* Only a plain scan can report the mismatches that caused an empty result. */
	if (defers_mismatches && tuplestore_tuple_count(state->groups) == 0)
		return false;
	if (exact && !state->group_stage->has_grouping_keys &&
		tuplestore_tuple_count(state->groups) == 0)
		return store_group(node, NULL);
	return exact;
}

static TupleTableSlot *
fetch_next_group(ForeignScanState *node)
{
	AggregateScanState *state = node->fdw_state;
	MemoryContext old_context = MemoryContextSwitchTo(node->ss.ps.state->es_query_cxt);
	TupleTableSlot *slot = state->stored_slot;

	if (state->use_fallback)
		slot = ExecProcNode(outerPlanState(node));
	else
		(void) tuplestore_gettupleslot(state->groups, true, false, slot);
	MemoryContextSwitchTo(old_context);
	return slot;
}

TupleTableSlot *
mcdc_iterate_aggregate(ForeignScanState *node)
{
	AggregateScanState *state = node->fdw_state;
	TupleTableSlot *group;

	if (!state->started)
	{
		state->started = true;
		state->use_fallback = !fetch_groups(node);
		state->fallback_count += state->use_fallback;
	}
	group = fetch_next_group(node);
	if (TupIsNull(group))
		return ExecClearTuple(node->ss.ss_ScanTupleSlot);
	return ExecCopySlot(node->ss.ss_ScanTupleSlot, group);
}

void
mcdc_rescan_aggregate(ForeignScanState *node)
{
	AggregateScanState *state = node->fdw_state;

	ExecClearTuple(state->stored_slot);
	tuplestore_clear(state->groups);
	MemoryContextReset(state->iteration_context);
	state->started = false;
}

void
mcdc_end_aggregate(ForeignScanState *node)
{
	AggregateScanState *state = node->fdw_state;

	ExecClearTuple(state->stored_slot);
	tuplestore_end(state->groups);
	mcdc_table_reader_end(state->reader);
}

void
mcdc_explain_aggregate(ForeignScanState *node, ExplainState *es)
{
	AggregateScanState *state = node->fdw_state;
	McdcReadRequest request;

	state->deparse_context.for_explain = true;
	(void) make_read_request(state, &request);
	mcdc_explain_read_request(state->reader, &request, es);
	if (es->analyze)
		ExplainPropertyInteger("Fallbacks", NULL, state->fallback_count, es);
}
