/*
 * sorted_scan.c
 *		Reads consecutive ranges of the sort keys, and sorts each range locally.
 *
 * MongoDB sorts by BSON type first, so its order can differ from PostgreSQL's. A sorted
 * probe query therefore only chooses the bound of the next range, and no result depends
 * on that choice. A second query reads the rows before the bound, including those with
 * nonconforming values. If more rows are requested, a third query reads those that
 * equal the bound, which need no sort however many they are. Then the next probe
 * follows.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/float.h"
#include "utils/memutils.h"
#include "utils/sortsupport.h"
#include "utils/tuplesort.h"

#include "fdw/scan/sorted_scan.h"

/* Each range is this many times larger than the one before, up to MAX_RANGE_ROWS. */
#define GROWTH_FACTOR 4
#define MAX_RANGE_ROWS 100000

/* A probe is repeated with a larger limit if too many rows fail the scan's clauses. */
#define MAX_PROBE_ATTEMPTS 3

typedef enum Phase
{
	PHASE_LOAD,	  /* reading a range into the sort */
	PHASE_SORTED, /* returning the sorted range */
	PHASE_TIES	  /* returning the rows that equal the bound */
} Phase;

typedef struct SortColumn
{
	const McdcSortKey *key;
	const McdcColumnInfo *column_info;
	SortSupportData order;
} SortColumn;

typedef struct SortedScanState
{
	McdcScanState *scan;
	McdcRemoteFilter filter; /* without bounds */
	SortColumn *columns;
	int ncolumns;
	int64 row_count;

	Phase phase;
	int64 returned_count;
	int64 range_rows;	/* the number of rows to request for the next range, or 0 */
	Datum *lower_bound; /* exclusive, or NULL. A bound has no NULL key. */
	Datum *upper_bound; /* exclusive, or NULL */

	/* A tuple of the sort has the keys, then the serialized document. */
	TupleTableSlot *input_slot;
	TupleTableSlot *output_slot;
} SortedScanState;

McdcPlanNodeType mcdc_sort_key_type =
	MCDC_PLAN_NODE_TYPE(McdcSortKey, MCDC_SCALAR_FIELD(McdcSortKey, attnum),
						MCDC_SCALAR_FIELD(McdcSortKey, sort_operator),
						MCDC_SCALAR_FIELD(McdcSortKey, collation),
						MCDC_SCALAR_FIELD(McdcSortKey, nulls_first));

static SortedScanState *
make_state(McdcScanState *scan, const McdcRemoteFilter *filter, int64 row_count)
{
	SortedScanState *state = palloc0(sizeof(SortedScanState));

	state->scan = scan;
	state->filter = *filter;
	state->row_count = row_count;

	/* An incremental sort reads one row more than the limit. */
	state->range_rows =
		row_count > 0 && row_count <= MAX_RANGE_ROWS ? row_count + 1 : 0;
	state->ncolumns = list_length(scan->plan->sort_keys);
	state->columns = palloc0(sizeof(SortColumn) * state->ncolumns);
	for (int i = 0; i < state->ncolumns; i++)
	{
		SortColumn *column = &state->columns[i];

		column->key = list_nth(scan->plan->sort_keys, i);
		column->column_info =
			mcdc_get_column_info(scan->reader->descriptor, column->key->attnum);
		column->order.ssup_cxt = CurrentMemoryContext;
		column->order.ssup_collation = column->key->collation;
		column->order.ssup_nulls_first = column->key->nulls_first;
		PrepareSortSupportFromOrderingOp(column->key->sort_operator, &column->order);
		if (mcdc_column_expects_strings(column->column_info) &&
			!mcdc_can_use_simple_collation(scan->reader))
			state->range_rows = 0;
	}
	return state;
}

/* Returns the query for "column op *value". A NULL "value" is shown as a placeholder.
 */
static McdcDoc
deparse_key(SortedScanState *state, McdcRemoteFilter *filter, const SortColumn *column,
			McdcQualOperator op, const Datum *value)
{
	McdcDeparseContext *deparse_context = &state->scan->deparse_context;
	McdcRemoteQual qual = {.op = op,
						   .attnum = column->key->attnum,
						   .type = column->column_info->type,
						   .collation = column->key->collation};

	if (value == NULL && op != MCDC_QUAL_IS_NULL)
		return mcdc_deparse_placeholder(deparse_context, &qual);
	return mcdc_deparse_values(filter, deparse_context, &qual, value, value != NULL);
}

/* Restricts "filter" to the rows before, at or after "bound", for a "side" of -1, 0, 1.
 */
static void
add_bound(SortedScanState *state, McdcRemoteFilter *filter, const Datum *bound,
		  int side)
{
	McdcDoc query = side == 0 ? NULL : mcdc_query_match_none;

	for (int i = state->ncolumns - 1; i >= 0; i--)
	{
		const SortColumn *column = &state->columns[i];
		const Datum *value = bound ? &bound[i] : NULL;
		McdcQualOperator op =
			(side > 0) != column->order.ssup_reverse ? MCDC_QUAL_GT : MCDC_QUAL_LT;

		if (query != mcdc_query_match_none)
			query = mcdc_query_and(
				deparse_key(state, filter, column, MCDC_QUAL_EQ, value), query);
		if (side == 0)
			continue;
		query = mcdc_query_or(deparse_key(state, filter, column, op, value), query);
		if ((side < 0) == column->key->nulls_first && !filter->allows_subset &&
			!mcdc_quals_reject_null(state->scan->plan->remote_quals,
									column->key->attnum))
			query = mcdc_query_or(
				query, deparse_key(state, filter, column, MCDC_QUAL_IS_NULL, NULL));
	}
	mcdc_filter_add_query(filter, query);
}

/* Returns a copy of the scan's filter, to which bounds can be added. */
static McdcRemoteFilter
copy_filter(const SortedScanState *state)
{
	McdcRemoteFilter filter = state->filter;

	filter.element_fields = list_copy(filter.element_fields);
	filter.deferred_mismatches = list_copy(filter.deferred_mismatches);
	return filter;
}

/* Matches the values of "column_info" that MongoDB and PostgreSQL sort alike. */
static McdcDoc
deparse_sortable_values(const McdcColumnInfo *column_info)
{
	/* The range excludes NaN, which MongoDB sorts first and PostgreSQL last. */
	if (column_info->category == MCDC_CATEGORY_NUMBER)
		return mcdc_query_operator(column_info->field, "$gte",
								   mcdc_make_double_value(-get_float8_infinity()));
	return mcdc_query_types(column_info->field, column_info->expected_types);
}

/* Matches nulls, which cannot be in a bound, and arrays, two of which fail a sort. */
static McdcDoc
deparse_unusable_keys(const McdcColumnInfo *column_info)
{
	const char *field = column_info->field;
	McdcDoc query =
		mcdc_query_or(mcdc_query_types(field, MCDC_TYPE_BIT(MCDC_BSON_ARRAY)),
					  mcdc_deparse_array_ancestors(field));

	if (column_info->is_key)
		return query;
	return mcdc_query_or(query, mcdc_query_operator(field, "$eq", MCDC_NULL_VALUE));
}

static McdcReadRequest
make_probe_request(SortedScanState *state)
{
	McdcScanState *scan = state->scan;
	McdcRemoteFilter filter = {.allows_subset = true};
	StringInfoData sort = mcdc_open_doc();
	McdcValueArray excluded = {0};
	McdcReadRequest probe;

	mcdc_filter_add_quals(&filter, &scan->deparse_context, scan->plan->remote_quals);
	if (state->lower_bound != NULL)
		add_bound(state, &filter, state->lower_bound, 1);
	for (int i = 0; i < state->ncolumns; i++)
	{
		const McdcColumnInfo *column_info = state->columns[i].column_info;
		bson_value_t direction =
			mcdc_make_int32_value(state->columns[i].order.ssup_reverse ? -1 : 1);

		mcdc_append_field(&sort, column_info->field, &direction);
		mcdc_value_array_append(
			&excluded, mcdc_make_doc_value(deparse_unusable_keys(column_info)));
	}
	mcdc_filter_add_query(&filter,
						  deparse_sortable_values(state->columns[0].column_info));

	/* Unlike a range, this cannot make MongoDB choose the index of a later key. */
	if (state->ncolumns > 1)
		mcdc_filter_add_query(
			&filter, mcdc_query_field("$nor", mcdc_value_array_finish(&excluded)));
	probe = mcdc_make_read_request(scan, &filter);
	probe.sort = mcdc_close_doc(&sort);
	probe.limit = state->range_rows + 1;
	return probe;
}

/*
 * Returns the next document whose row satisfies the scan's clauses, or NULL. Its row is
 * in the scan slot.
 */
static McdcDoc
fetch_qualifying_document(McdcScanState *scan, int64 *read_count)
{
	ScanState *state = &scan->node->ss;
	ExprContext *context = state->ps.ps_ExprContext;
	MemoryContext old_context = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);
	TupleTableSlot *slot = state->ss_ScanTupleSlot;
	McdcDoc doc;

	while ((doc = mcdc_table_reader_next(scan->reader)) != NULL)
	{
		CHECK_FOR_INTERRUPTS();
		ResetExprContext(context);
		(*read_count)++;
		mcdc_table_reader_store_row(scan->reader, doc, slot);
		slot->tts_tableOid = RelationGetRelid(state->ss_currentRelation);
		context->ecxt_scantuple = slot;
		if (ExecQual(state->ps.qual, context))
			break;
	}
	MemoryContextSwitchTo(old_context);
	return doc;
}

static Datum
get_key(const SortedScanState *state, int index, bool *isnull)
{
	return slot_getattr(state->scan->node->ss.ss_ScanTupleSlot,
						state->columns[index].key->attnum, isnull);
}

/* Returns a negative, zero or positive value as the current row sorts to "bound". */
static int
compare_with_bound(SortedScanState *state, const Datum *bound)
{
	ExprContext *context = state->scan->node->ss.ps.ps_ExprContext;
	MemoryContext old_context = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);
	int order = 0;

	for (int i = 0; i < state->ncolumns && order == 0; i++)
	{
		bool isnull;
		Datum key = get_key(state, i, &isnull);

		order =
			ApplySortComparator(key, isnull, bound[i], false, &state->columns[i].order);
	}
	MemoryContextSwitchTo(old_context);
	return order;
}

/* Returns true if the current row is after the lower bound and before "upper_bound". */
static bool
is_in_range(SortedScanState *state, const Datum *upper_bound)
{
	return (state->lower_bound == NULL ||
			compare_with_bound(state, state->lower_bound) > 0) &&
		   (upper_bound == NULL || compare_with_bound(state, upper_bound) < 0);
}

static bool
has_null_key(const SortedScanState *state)
{
	bool isnull = false;

	for (int i = 0; i < state->ncolumns && !isnull; i++)
		(void) get_key(state, i, &isnull);
	return isnull;
}

/* Sets "bound" to a copy of the current row's keys, and frees its previous values. */
static void
replace_bound(const SortedScanState *state, Datum *bound)
{
	for (int i = 0; i < state->ncolumns; i++)
	{
		Form_pg_attribute attribute =
			TupleDescAttr(state->input_slot->tts_tupleDescriptor, i);
		bool isnull;

		if (!attribute->attbyval && DatumGetPointer(bound[i]) != NULL)
			pfree(DatumGetPointer(bound[i]));
		bound[i] = datumCopy(get_key(state, i, &isnull), attribute->attbyval,
							 attribute->attlen);
	}
}

/* Returns the bound of the next range, or NULL if that range has all remaining rows. */
static Datum *
find_bound(SortedScanState *state)
{
	McdcScanState *scan = state->scan;
	McdcReadRequest probe = make_probe_request(state);
	Datum *bound = palloc0(sizeof(Datum) * state->ncolumns);

	for (int attempt = 1;; attempt++)
	{
		int64 found_count = 0;
		int64 read_count = 0;

		mcdc_table_reader_start(scan->reader, &probe);
		while (found_count <= state->range_rows &&
			   fetch_qualifying_document(scan, &read_count) != NULL)
			if (!has_null_key(state) && is_in_range(state, NULL) &&
				(found_count++ == 0 || compare_with_bound(state, bound) > 0))
				replace_bound(state, bound);
		if (found_count > state->range_rows)
			return bound;
		if (read_count < probe.limit || attempt == MAX_PROBE_ATTEMPTS)
			return NULL;
		probe.limit *= GROWTH_FACTOR;
	}
}

static void
begin_sort(SortedScanState *state)
{
	AttrNumber *attnums = palloc(sizeof(AttrNumber) * state->ncolumns);
	Oid *operators = palloc(sizeof(Oid) * state->ncolumns);
	Oid *collations = palloc(sizeof(Oid) * state->ncolumns);
	bool *nulls_first = palloc(sizeof(bool) * state->ncolumns);
	bool is_bounded = state->scan->plan->ends_at_limit && state->row_count > 0;

	for (int i = 0; i < state->ncolumns; i++)
	{
		attnums[i] = (AttrNumber) (i + 1);
		operators[i] = state->columns[i].key->sort_operator;
		collations[i] = state->columns[i].key->collation;
		nulls_first[i] = state->columns[i].key->nulls_first;
	}
	mcdc_end_sorted_scan(state->scan);
	state->scan->sort = tuplesort_begin_heap(
		state->input_slot->tts_tupleDescriptor, state->ncolumns, attnums, operators,
		collations, nulls_first, work_mem, NULL,
		is_bounded ? TUPLESORT_ALLOWBOUNDED : TUPLESORT_NONE);
	if (is_bounded)
		tuplesort_set_bound(state->scan->sort, state->row_count);
}

/* Chooses the range after the previous bound, and starts to read it. */
static void
begin_range(SortedScanState *state)
{
	McdcScanState *scan = state->scan;
	MemoryContext old_context = MemoryContextSwitchTo(scan->iteration_context);
	McdcRemoteFilter filter = copy_filter(state);
	McdcReadRequest request;

	state->lower_bound = state->upper_bound;
	state->upper_bound = state->range_rows > 0 ? find_bound(state) : NULL;
	if (state->lower_bound != NULL)
		add_bound(state, &filter, state->lower_bound, 1);
	if (state->upper_bound != NULL)
		add_bound(state, &filter, state->upper_bound, -1);
	request = mcdc_make_read_request(scan, &filter);
	request.expected_count = state->upper_bound ? state->range_rows * GROWTH_FACTOR : 0;
	mcdc_table_reader_start(scan->reader, &request);
	begin_sort(state);
	state->phase = PHASE_LOAD;
	MemoryContextSwitchTo(old_context);
}

/* Starts to read the rows that equal the upper bound. */
static void
begin_ties(SortedScanState *state)
{
	McdcScanState *scan = state->scan;
	MemoryContext old_context = MemoryContextSwitchTo(scan->iteration_context);
	McdcRemoteFilter filter = copy_filter(state);
	McdcReadRequest request;

	add_bound(state, &filter, state->upper_bound, 0);
	request = mcdc_make_read_request(scan, &filter);
	request.expected_count = state->range_rows;
	mcdc_table_reader_start(scan->reader, &request);
	state->range_rows *= GROWTH_FACTOR;
	if (state->range_rows > MAX_RANGE_ROWS)
		state->range_rows = 0;
	state->phase = PHASE_TIES;
	MemoryContextSwitchTo(old_context);
}

/* Adds "doc", whose row is the current one, to the sort. */
static void
add_to_sort(SortedScanState *state, McdcDoc doc)
{
	TupleTableSlot *slot = ExecClearTuple(state->input_slot);
	StringInfoData bytes = mcdc_make_small_buffer();

	for (int i = 0; i < state->ncolumns; i++)
		slot->tts_values[i] = get_key(state, i, &slot->tts_isnull[i]);
	bytes.len = VARHDRSZ;
	mcdc_table_reader_serialize(state->scan->reader, doc, &bytes);
	SET_VARSIZE(bytes.data, bytes.len);
	slot->tts_values[state->ncolumns] = PointerGetDatum(bytes.data);
	slot->tts_isnull[state->ncolumns] = false;
	tuplesort_puttupleslot(state->scan->sort, ExecStoreVirtualTuple(slot));
}

/*
 * Reads the range into the sort, and returns NULL at its end. Returns a document at
 * once if no other can precede it.
 */
static McdcDoc
load_range(SortedScanState *state)
{
	bool nulls_are_minimal = state->ncolumns == 1 && state->columns[0].key->nulls_first;
	int64 read_count = 0;
	McdcDoc doc;

	while ((doc = fetch_qualifying_document(state->scan, &read_count)) != NULL)
	{
		if (!is_in_range(state, state->upper_bound))
			continue;
		if (nulls_are_minimal && has_null_key(state))
			return doc;
		add_to_sort(state, doc);
	}
	tuplesort_performsort(state->scan->sort);
	state->phase = PHASE_SORTED;
	return NULL;
}

static McdcDoc
fetch_from_sort(SortedScanState *state)
{
	const char *position;
	bool isnull;

	if (!tuplesort_gettupleslot(state->scan->sort, true, false, state->output_slot,
								NULL))
		return NULL;
	position = VARDATA_ANY(DatumGetPointer(
		slot_getattr(state->output_slot, state->ncolumns + 1, &isnull)));
	return mcdc_table_reader_deserialize(state->scan->reader, &position);
}

static McdcDoc
fetch_tie(SortedScanState *state)
{
	int64 read_count = 0;
	McdcDoc doc;

	do
		doc = fetch_qualifying_document(state->scan, &read_count);
	while (doc != NULL && compare_with_bound(state, state->upper_bound) != 0);
	return doc;
}

/* Starts the phase after one that is exhausted. Returns false at the end of the scan.
 */
static bool
begin_next_phase(SortedScanState *state)
{
	if (state->upper_bound == NULL || (state->scan->plan->ends_after_ties &&
									   state->returned_count >= state->row_count))
		return false;
	if (state->phase == PHASE_SORTED)
		begin_ties(state);
	else
		begin_range(state);
	return true;
}

static McdcDoc
fetch_sorted_document(McdcScanState *scan)
{
	SortedScanState *state = scan->fetch_state;
	McdcDoc doc;

	do
	{
		doc = state->phase == PHASE_LOAD ? load_range(state) : NULL;
		if (doc == NULL)
			doc =
				state->phase == PHASE_TIES ? fetch_tie(state) : fetch_from_sort(state);
	} while (doc == NULL && begin_next_phase(state));
	state->returned_count += doc != NULL;
	return doc;
}

McdcFetchDocumentFn
mcdc_begin_sorted_scan(McdcScanState *scan, const McdcRemoteFilter *filter,
					   int64 row_count)
{
	SortedScanState *state = make_state(scan, filter, row_count);
	TupleDesc table_desc = scan->node->ss.ss_ScanTupleSlot->tts_tupleDescriptor;
	TupleDesc desc = CreateTemplateTupleDesc(state->ncolumns + 1);

	for (int i = 0; i < state->ncolumns; i++)
		TupleDescCopyEntry(desc, (AttrNumber) (i + 1), table_desc,
						   state->columns[i].key->attnum);
	TupleDescInitEntry(desc, (AttrNumber) desc->natts, NULL, BYTEAOID, -1, 0);
	state->input_slot = MakeSingleTupleTableSlot(desc, &TTSOpsVirtual);
	state->output_slot = MakeSingleTupleTableSlot(desc, &TTSOpsMinimalTuple);
	begin_range(state);
	scan->fetch_state = state;
	return fetch_sorted_document;
}

void
mcdc_end_sorted_scan(McdcScanState *scan)
{
	if (scan->sort != NULL)
		tuplesort_end(scan->sort);
	scan->sort = NULL;
}

McdcReadRequest
mcdc_explain_sorted_scan(McdcScanState *scan, const McdcRemoteFilter *filter,
						 int64 row_count, ExplainState *es)
{
	SortedScanState *state = make_state(scan, filter, row_count);
	List *names = NIL;
	McdcReadRequest request;

	for (int i = 0; i < state->ncolumns; i++)
		names = lappend(
			names,
			psprintf("%s%s",
					 quote_identifier(state->columns[i].column_info->column->name),
					 state->columns[i].order.ssup_reverse ? " DESC" : ""));
	ExplainPropertyList("Sort Key", names, es);
	if (state->range_rows > 0)
	{
		request = make_probe_request(state);
		mcdc_explain_command("MongoDB Probe", scan->reader, &request, es);
		add_bound(state, &state->filter, NULL, -1);
	}
	request = mcdc_make_read_request(scan, &state->filter);
	request.expected_count = state->range_rows * GROWTH_FACTOR;
	return request;
}
