/*
 * lookup_batch_node.c
 *		Returns a nested loop's outer rows after looking up their keys in batches.
 *
 * The node buffers a batch of outer rows and fetches the documents for all their keys.
 * Whenever it returns a row, it positions the inner scan on that row's documents.
 * PostgreSQL still executes the join, so all nested loop join types work and the outer
 * order is preserved. The next batch is sent before the current one is received, so
 * that MongoDB is not idle.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "fdw/scan/batched_lookup.h"
#include "fdw/scan/lookup_batch_node.h"

#define BATCH_GROWTH_FACTOR 4

typedef struct OuterRow
{
	MinimalTuple tuple;
	int key_index;
} OuterRow;

typedef struct OuterBatch
{
	MemoryContext context;
	McdcLookupBatch *batch;
	OuterRow *rows;
	int count;
} OuterBatch;

typedef struct BatchNodeState
{
	CustomScanState state;
	const McdcLookupBatchPlan *plan;
	PlanState *child;
	List *key_states;
	Datum *key_values;
	TupleTableSlot *stored_slot;
	McdcScanState *scan; /* NULL until the first row */
	McdcScanDescriptor *key_descriptor;

	int capacity; /* of the next batch; 0 before the first */
	bool child_ended;
	OuterBatch current;
	OuterBatch next;
	int position;
} BatchNodeState;

McdcPlanNodeType mcdc_lookup_batch_plan_type = MCDC_PLAN_NODE_TYPE(
	McdcLookupBatchPlan, MCDC_SCALAR_FIELD(McdcLookupBatchPlan, batch_param_id),
	MCDC_SCALAR_FIELD(McdcLookupBatchPlan, first_batch_size),
	MCDC_SCALAR_FIELD(McdcLookupBatchPlan, max_batch_size),
	MCDC_SCALAR_FIELD(McdcLookupBatchPlan, may_end_early));

static void
begin_batch_node(CustomScanState *node, EState *estate, int flags)
{
	BatchNodeState *batch_node = (BatchNodeState *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;

	batch_node->plan = linitial(plan->custom_private);
	batch_node->child = ExecInitNode(linitial(plan->custom_plans), estate, flags);
	node->custom_ps = list_make1(batch_node->child);
	batch_node->key_states = ExecInitExprList(plan->custom_exprs, &node->ss.ps);
	batch_node->key_values = palloc(sizeof(Datum) * list_length(plan->custom_exprs));
	batch_node->stored_slot = ExecInitExtraTupleSlot(
		estate, ExecGetResultType(batch_node->child), &TTSOpsMinimalTuple);
	batch_node->current.context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB lookup batch", ALLOCSET_DEFAULT_SIZES);
	batch_node->next.context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB lookup batch", ALLOCSET_DEFAULT_SIZES);
}

/*
 * Finds the inner scan. This cannot be done in begin_batch_node(), because the executor
 * initializes the inner side of a join after the outer side.
 */
static void
find_inner_scan(BatchNodeState *batch_node)
{
	EState *estate = batch_node->state.ss.ps.state;
	MemoryContext old_context = MemoryContextSwitchTo(estate->es_query_cxt);
	int param_id = batch_node->plan->batch_param_id;
	McdcScanState *scan =
		(McdcScanState *) DatumGetPointer(estate->es_param_exec_vals[param_id].value);
	List *columns = NIL;
	ListCell *cell;

	Assert(scan != NULL);
	foreach(cell, scan->plan->keys)
		columns = lappend_int(columns, ((McdcRemoteQual *) lfirst(cell))->attnum);
	batch_node->scan = scan;
	batch_node->key_descriptor = mcdc_acquire_scan_descriptor(
		scan->reader->table->relid, scan->reader->connection->user_id, columns);
	MemoryContextSwitchTo(old_context);
}

/* Makes "row" the scan tuple for the node's expressions, and returns the scan slot. */
static TupleTableSlot *
set_scan_tuple(BatchNodeState *batch_node, TupleTableSlot *row)
{
	ScanState *state = &batch_node->state.ss;
	TupleTableSlot *slot = ExecClearTuple(state->ss_ScanTupleSlot);
	int natts = slot->tts_tupleDescriptor->natts;

	slot_getallattrs(row);
	memcpy(slot->tts_values, row->tts_values, sizeof(Datum) * natts);
	memcpy(slot->tts_isnull, row->tts_isnull, sizeof(bool) * natts);
	ResetExprContext(state->ps.ps_ExprContext);
	return state->ps.ps_ExprContext->ecxt_scantuple = ExecStoreVirtualTuple(slot);
}

/* Adds the key of the scan tuple to "batch" and returns its index. */
static int
add_key(BatchNodeState *batch_node, McdcLookupBatch *batch)
{
	ExprContext *context = batch_node->state.ss.ps.ps_ExprContext;
	bool isnull;
	ListCell *cell;

	foreach(cell, batch_node->key_states)
	{
		batch_node->key_values[foreach_current_index(cell)] =
			ExecEvalExpr(lfirst(cell), context, &isnull);
		if (isnull)
			return MCDC_NO_KEY_INDEX;
	}
	return mcdc_lookup_batch_add_key(batch, batch_node->key_values);
}

/* Adds the outer row in "slot" to "rows", and returns its size in bytes. */
static Size
add_row(BatchNodeState *batch_node, OuterBatch *rows, TupleTableSlot *slot)
{
	MemoryContext old_context = MemoryContextSwitchTo(rows->context);
	OuterRow *row;

	if (rows->count == 0)
	{
		rows->rows = palloc(sizeof(OuterRow) * batch_node->capacity);
		rows->batch = mcdc_lookup_batch_create(batch_node->scan,
											   batch_node->key_descriptor->row_decoder,
											   batch_node->capacity);
	}
	row = &rows->rows[rows->count++];
	row->tuple = ExecCopySlotMinimalTuple(slot);
	set_scan_tuple(batch_node, slot);
	MemoryContextSwitchTo(
		batch_node->state.ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
	row->key_index = add_key(batch_node, rows->batch);
	MemoryContextSwitchTo(old_context);
	return row->tuple->t_len;
}

/* Fills batch_node->next with outer rows and sends its query. */
static void
prefetch_next_batch(BatchNodeState *batch_node)
{
	OuterBatch *rows = &batch_node->next;
	Size bytes = 0;

	MemoryContextReset(rows->context);
	rows->count = 0;
	while (!batch_node->child_ended && rows->count < batch_node->capacity &&
		   bytes < (Size) work_mem * 1024 &&
		   (rows->count == 0 || !mcdc_lookup_batch_is_full(rows->batch)))
	{
		TupleTableSlot *slot = ExecProcNode(batch_node->child);

		batch_node->child_ended = TupIsNull(slot);
		if (!batch_node->child_ended)
			bytes += add_row(batch_node, rows, slot);
	}
	if (rows->count > 0)
		mcdc_lookup_batch_send(rows->batch);
	batch_node->capacity = Min(batch_node->capacity * BATCH_GROWTH_FACTOR,
							   batch_node->plan->max_batch_size);
}

/*
 * Makes the next batch current and receives its documents. Returns false if there are
 * no more outer rows.
 */
static bool
advance_batch(BatchNodeState *batch_node)
{
	OuterBatch finished = batch_node->current;
	bool is_first_batch = batch_node->capacity == 0;

	if (batch_node->scan == NULL)
		find_inner_scan(batch_node);
	if (is_first_batch)
		batch_node->capacity = batch_node->plan->first_batch_size;
	if (is_first_batch || batch_node->plan->may_end_early)
		prefetch_next_batch(batch_node);
	if (batch_node->next.count == 0)
		return false;
	batch_node->current = batch_node->next;
	batch_node->next = finished;
	batch_node->position = 0;
	batch_node->scan->batch = batch_node->current.batch;
	if (!batch_node->plan->may_end_early)
		prefetch_next_batch(batch_node);
	mcdc_lookup_batch_receive(batch_node->current.batch);
	return true;
}

static TupleTableSlot *
fetch_next_row(BatchNodeState *batch_node)
{
	const OuterRow *row;

	/* During EvalPlanQual, the inner scan only returns its recheck tuple. */
	if (batch_node->state.ss.ps.state->es_epq_active != NULL)
		return ExecProcNode(batch_node->child);
	if (batch_node->position == batch_node->current.count && !advance_batch(batch_node))
		return NULL;
	row = &batch_node->current.rows[batch_node->position++];
	batch_node->scan->batch_key_index = row->key_index;
	return ExecStoreMinimalTuple(row->tuple, batch_node->stored_slot, false);
}

static TupleTableSlot *
exec_batch_node(CustomScanState *node)
{
	TupleTableSlot *slot = fetch_next_row((BatchNodeState *) node);

	if (TupIsNull(slot))
		return NULL;
	slot = set_scan_tuple((BatchNodeState *) node, slot);
	return node->ss.ps.ps_ProjInfo ? ExecProject(node->ss.ps.ps_ProjInfo) : slot;
}

static void
rescan_batch_node(CustomScanState *node)
{
	BatchNodeState *batch_node = (BatchNodeState *) node;

	MemoryContextReset(batch_node->next.context);
	batch_node->capacity = batch_node->position = batch_node->current.count = 0;
	batch_node->child_ended = false;
	if (node->ss.ps.chgParam != NULL)
		UpdateChangedParamSet(batch_node->child, node->ss.ps.chgParam);
	if (batch_node->child->chgParam == NULL)
		ExecReScan(batch_node->child);
}

static void
end_batch_node(CustomScanState *node)
{
	BatchNodeState *batch_node = (BatchNodeState *) node;

	if (batch_node->key_descriptor != NULL)
		mcdc_release_scan_descriptor(batch_node->key_descriptor);
	ExecEndNode(batch_node->child);
}

static Node *
create_batch_node_state(CustomScan *plan)
{
	static const CustomExecMethods methods = {.CustomName = MCDC_LOOKUP_BATCH_NODE_NAME,
											  .BeginCustomScan = begin_batch_node,
											  .ExecCustomScan = exec_batch_node,
											  .EndCustomScan = end_batch_node,
											  .ReScanCustomScan = rescan_batch_node};
	BatchNodeState *batch_node =
		(BatchNodeState *) newNode(sizeof(BatchNodeState), T_CustomScanState);

	batch_node->state.methods = &methods;
	return (Node *) batch_node;
}

const CustomScanMethods mcdc_lookup_batch_node_methods = {MCDC_LOOKUP_BATCH_NODE_NAME,
														  create_batch_node_state};
