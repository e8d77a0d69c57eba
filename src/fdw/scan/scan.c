/*
 * scan.c
 *		Chooses a fetch callback for each iteration of a scan, and decodes its
 *		documents.
 */
#include "postgres.h"

#include "common/int.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/large_document.h"
#include "client/read/cursor.h"
#include "fdw/modify/modify.h"
#include "fdw/modify/row_identity.h"
#include "fdw/modify/row_lock.h"
#include "fdw/scan/batched_lookup.h"
#include "fdw/scan/cached_lookup.h"
#include "fdw/scan/parallel_scan.h"
#include "fdw/scan/scan.h"
#include "fdw/scan/sorted_scan.h"
#include "fdw/source/collection_stats.h"

#define BULK_SCAN_MIN_ROWS 5000

McdcPlanNodeType mcdc_scan_plan_type = MCDC_PLAN_NODE_TYPE(
	McdcScanPlan, MCDC_SCALAR_FIELD(McdcScanPlan, user_id),
	MCDC_SCALAR_FIELD(McdcScanPlan, forbids_parallel_mode),
	MCDC_NODE_FIELD(McdcScanPlan, needed_columns),
	MCDC_NODE_FIELD(McdcScanPlan, remote_quals), MCDC_NODE_FIELD(McdcScanPlan, keys),
	MCDC_SCALAR_FIELD(McdcScanPlan, batch_param_id),
	MCDC_SCALAR_FIELD(McdcScanPlan, limit_mode),
	MCDC_SCALAR_FIELD(McdcScanPlan, limit_index),
	MCDC_SCALAR_FIELD(McdcScanPlan, offset_index),
	MCDC_NODE_FIELD(McdcScanPlan, indexes), MCDC_NODE_FIELD(McdcScanPlan, sort_keys),
	MCDC_SCALAR_FIELD(McdcScanPlan, ends_after_ties),
	MCDC_SCALAR_FIELD(McdcScanPlan, ends_at_limit));

static McdcDoc
choose_projection(const McdcScanState *scan)
{
	const McdcTableReader *reader = scan->reader;
	bool is_bulk_scan = scan->plan->batch_param_id >= 0 ||
						scan->node->ss.ps.plan->plan_rows >= BULK_SCAN_MIN_ROWS;

	if (scan->has_row_identity || scan->row_locker != NULL)
		return NULL;

	/* The projection is part of the cache key, so it must not vary. */
	if (is_bulk_scan && !reader->descriptor->has_cache)
		return mcdc_get_bulk_scan_projection(reader->descriptor, reader->connection);
	return reader->descriptor->projection;
}

void
mcdc_begin_scan(ForeignScanState *node, int flags)
{
	ForeignScan *plan = (ForeignScan *) node->ss.ps.plan;
	EState *estate = node->ss.ps.state;
	McdcScanState *scan = palloc0(sizeof(McdcScanState));

	node->fdw_state = scan;
	scan->node = node;
	scan->plan = linitial(plan->fdw_private);
	scan->reader = mcdc_table_reader_create(
		RelationGetRelid(node->ss.ss_currentRelation), scan->plan->user_id,
		scan->plan->needed_columns, estate->es_snapshot->curcid);
	mcdc_flush_outer_writes(scan->reader);
	if (scan->plan->forbids_parallel_mode)
		mcdc_request_serial_execution();
	scan->deparse_context = mcdc_make_deparse_context(scan->reader, scan->plan->indexes,
													  &node->ss.ps, plan->fdw_exprs);
	scan->has_row_identity = mcdc_row_identity_begin_scan(node);
	scan->row_locker = mcdc_row_locker_create(node, scan->reader);
	scan->reader->to_primary = scan->has_row_identity || scan->row_locker != NULL;
	scan->projection = choose_projection(scan);
	scan->iteration_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB scan", ALLOCSET_DEFAULT_SIZES);
	if (scan->plan->batch_param_id >= 0)
		estate->es_param_exec_vals[scan->plan->batch_param_id].value =
			PointerGetDatum(scan);
}

/*
 * Returns the value of expression "expr_index", or -1 if it is absent, NULL or unknown
 * during EXPLAIN. A negative value raises error "sqlstate" for "clause".
 */
static int64
evaluate_limit(McdcScanState *scan, int expr_index, int sqlstate, const char *clause)
{
	bool isnull = true;
	int64 value = -1;

	if (expr_index >= 0 && mcdc_can_evaluate_expr(&scan->deparse_context, expr_index))
		value = DatumGetInt64(
			mcdc_evaluate_expr(&scan->deparse_context, expr_index, &isnull));
	if (!isnull && value < 0 && !scan->deparse_context.for_explain)
		ereport(ERROR, errcode(sqlstate), errmsg("%s must not be negative", clause));
	return isnull ? -1 : value;
}

/*
 * Applies LIMIT and OFFSET to "request". Returns the number of rows that the query
 * needs, or 0 if it may need all.
 */
static int64
apply_limit(McdcScanState *scan, McdcReadRequest *request)
{
	const McdcScanPlan *plan = scan->plan;
	int64 count;
	int64 offset;
	int64 row_count;

	if (plan->limit_mode == MCDC_LIMIT_NONE)
		return 0;
	offset =
		evaluate_limit(scan, plan->offset_index,
					   ERRCODE_INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE, "OFFSET");
	count = evaluate_limit(scan, plan->limit_index,
						   ERRCODE_INVALID_ROW_COUNT_IN_LIMIT_CLAUSE, "LIMIT");
	if (count < 0 || pg_add_s64_overflow(count, Max(offset, 0), &row_count))
		row_count = 0;

	if (plan->limit_mode == MCDC_LIMIT_PUSHED_DOWN)
	{
		request->skip = Min(offset, PG_INT64_MAX / 2);
		request->limit = Min(count, PG_INT64_MAX / 2);
		if (count == 0)
			request->filter = mcdc_query_match_none;
	}
	else if (plan->limit_mode == MCDC_LIMIT_UPPER_BOUND)
		request->limit = Min(row_count, PG_INT64_MAX / 2);
	else
		request->expected_count = row_count;
	return row_count;
}

/* Starts reading with the current parameter values, and returns the fetch callback. */
static McdcFetchDocumentFn
begin_iteration(McdcScanState *scan)
{
	McdcRemoteFilter filter = {0};
	McdcReadRequest request;

	if (scan->batch != NULL)
		return mcdc_begin_batched_lookup(scan);
	mcdc_filter_add_quals(&filter, &scan->deparse_context, scan->plan->remote_quals);
	if (scan->plan->sort_keys != NIL)
		return mcdc_begin_sorted_scan(scan, &filter,
									  apply_limit(scan, &(McdcReadRequest){0}));
	if (scan->plan->keys != NIL && mcdc_scan_open_cache(scan) != NULL)
		return mcdc_begin_cached_lookup(scan, &filter);
	mcdc_filter_add_quals(&filter, &scan->deparse_context, scan->plan->keys);

	request = mcdc_make_read_request(scan, &filter);
	if (scan->ranges != NULL)
		return mcdc_begin_parallel_scan(scan, &request);
	(void) apply_limit(scan, &request);
	mcdc_table_reader_start(scan->reader, &request);
	return mcdc_fetch_from_reader;
}

/* Stores the next row of a table with unwind_paths in "slot", and returns "slot". */
static TupleTableSlot *
fetch_unwound_row(McdcScanState *scan, TupleTableSlot *slot)
{
	McdcTableReader *reader = scan->reader;

	while (!scan->is_unwinding || !mcdc_table_reader_store_next_row(reader, slot))
	{
		McdcDoc doc;

		/* Any number of documents may have no row. */
		CHECK_FOR_INTERRUPTS();
		ResetExprContext(scan->node->ss.ps.ps_ExprContext);
		doc = scan->fetch_document(scan);
		scan->is_unwinding = doc != NULL;
		if (doc == NULL)
			return ExecClearTuple(slot);
		mcdc_begin_document_rows(reader->descriptor->row_decoder, doc,
								 &reader->row_metadata);
	}
	return slot;
}

static TupleTableSlot *
fetch_locked_row(McdcScanState *scan)
{
	TupleTableSlot *slot = scan->node->ss.ss_ScanTupleSlot;
	McdcDoc doc;

	while ((doc = scan->fetch_document(scan)) != NULL)
	{
		if (mcdc_store_and_lock_row(scan->row_locker, doc))
			return slot;
		CHECK_FOR_INTERRUPTS();
	}
	return ExecClearTuple(slot);
}

TupleTableSlot *
mcdc_iterate_scan(ForeignScanState *node)
{
	McdcScanState *scan = node->fdw_state;
	TupleTableSlot *slot = node->ss.ss_ScanTupleSlot;
	McdcDoc doc;

	if (unlikely(scan->fetch_document == NULL))
	{
		MemoryContext old_context = MemoryContextSwitchTo(scan->iteration_context);

		scan->fetch_document = begin_iteration(scan);
		MemoryContextSwitchTo(old_context);
	}
	if (unlikely(scan->reader->table->unwind_paths != NIL))
		return fetch_unwound_row(scan, slot);
	if (unlikely(scan->row_locker != NULL))
		return fetch_locked_row(scan);
	if ((doc = scan->fetch_document(scan)) == NULL)
		return ExecClearTuple(slot);
	mcdc_table_reader_store_row(scan->reader, doc, slot);
	if (scan->has_row_identity)
	{
		mcdc_row_identity_store(node, doc);

		/* The slot and the identity are copies.  Other callbacks may retain "doc". */
		if (unlikely(mcdc_doc_size(doc) > MCDC_LARGE_DOCUMENT_BYTES) &&
			scan->fetch_document == mcdc_fetch_from_reader)
			mcdc_cursor_free_consumed_reply(scan->reader->cursor);
	}
	return slot;
}

void
mcdc_rescan(ForeignScanState *node)
{
	McdcScanState *scan = node->fdw_state;

	mcdc_table_reader_stop(scan->reader);
	mcdc_end_sorted_scan(scan);
	MemoryContextReset(scan->iteration_context);
	scan->fetch_document = NULL;
	scan->is_unwinding = false;
}

void
mcdc_end_scan(ForeignScanState *node)
{
	McdcScanState *scan = node->fdw_state;

	mcdc_end_sorted_scan(scan);
	mcdc_table_reader_end(scan->reader);
}

void
mcdc_explain_scan(ForeignScanState *node, ExplainState *es)
{
	McdcScanState *scan = node->fdw_state;
	bool batched = scan->plan->batch_param_id >= 0;
	McdcRemoteFilter filter = {0};
	McdcReadRequest request;
	int64 row_count;
	ListCell *cell;

	scan->deparse_context.for_explain = true;
	mcdc_filter_add_quals(&filter, &scan->deparse_context, scan->plan->remote_quals);
	foreach(cell, scan->plan->keys)
	{
		McdcRemoteQual key = *(McdcRemoteQual *) lfirst(cell);

		key.is_array = batched;
		mcdc_filter_add_quals(&filter, &scan->deparse_context, list_make1(&key));
	}
	request = mcdc_make_read_request(scan, &filter);
	row_count = scan->plan->keys == NIL ? apply_limit(scan, &request) : 0;
	if (scan->plan->sort_keys != NIL)
		request = mcdc_explain_sorted_scan(scan, &filter, row_count, es);
	mcdc_explain_read_request(scan->reader, &request, es);
	if (es->analyze && scan->plan->keys != NIL && scan->reader->descriptor->has_cache)
	{
		ExplainPropertyInteger("Cache Hits", NULL, scan->cache_hits, es);
		ExplainPropertyInteger("Cache Misses", NULL, scan->cache_misses, es);
	}
}
