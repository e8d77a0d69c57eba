/*
 * deparse_quals.c
 *		Evaluates the comparison values of McdcRemoteQuals and combines their queries.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "fdw/deparse/deparse_json.h"
#include "fdw/deparse/deparse_monotonic.h"
#include "fdw/deparse/deparse_quals.h"
#include "fdw/deparse/query_normalizer.h"

/* The maximum number of an array's values that get a separate condition each. */
#define MAX_SEPARATE_VALUES 16

/* The number of documents that are searched for mismatches if no index finds them. */
#define MISMATCH_SAMPLE_SIZE 20

McdcPlanNodeType mcdc_index_summary_type = MCDC_PLAN_NODE_TYPE(
	McdcIndexSummary, MCDC_NODE_FIELD(McdcIndexSummary, compound_indexes),
	MCDC_NODE_FIELD(McdcIndexSummary, exact_match_fields));

static McdcDoc deparse_qual(McdcRemoteFilter *filter,
							McdcDeparseContext *deparse_context,
							const McdcRemoteQual *qual);

McdcDeparseContext
mcdc_make_deparse_context(McdcTableReader *reader, const McdcIndexSummary *indexes,
						  PlanState *node, List *exprs)
{
	return (McdcDeparseContext){.reader = reader,
								.indexes = indexes,
								.node = node,
								.exprs = exprs,
								.expr_states =
									palloc0(sizeof(ExprState *) * list_length(exprs))};
}

/*
 * Expression walker: returns true if "node" has a Param that has no value in "estate".
 */
static bool
needs_execution(Node *node, void *estate)
{
	if (node != NULL && IsA(node, Param))
		return ((Param *) node)->paramkind != PARAM_EXTERN ||
			   ((EState *) estate)->es_param_list_info == NULL;
	return expression_tree_walker(node, needs_execution, estate);
}

bool
mcdc_can_evaluate_expr(const McdcDeparseContext *deparse_context, int expr_index)
{
	Node *expr = list_nth(deparse_context->exprs, expr_index);

	/* auto_explain can run with no snapshot, which a function may need. */
	return !deparse_context->for_explain || IsA(expr, Const) ||
		   (ActiveSnapshotSet() &&
			!needs_execution(expr, deparse_context->node->state));
}

static ExprState *
get_expr_state(McdcDeparseContext *deparse_context, int expr_index)
{
	if (deparse_context->expr_states[expr_index] == NULL)
	{
		MemoryContext old_context =
			MemoryContextSwitchTo(deparse_context->node->state->es_query_cxt);

		deparse_context->expr_states[expr_index] = ExecInitExpr(
			list_nth(deparse_context->exprs, expr_index), deparse_context->node);
		MemoryContextSwitchTo(old_context);
	}
	return deparse_context->expr_states[expr_index];
}

Datum
mcdc_evaluate_expr(McdcDeparseContext *deparse_context, int expr_index, bool *isnull)
{
	return ExecEvalExpr(get_expr_state(deparse_context, expr_index),
						deparse_context->node->ps_ExprContext, isnull);
}

static const McdcColumnInfo *
get_operand_info(const McdcDeparseContext *deparse_context, const McdcRemoteQual *qual)
{
	if (qual->source == MCDC_SOURCE_COLUMN)
		return mcdc_get_column_info(deparse_context->reader->descriptor, qual->attnum);
	return mcdc_make_qual_operand_info(deparse_context->reader->table, qual);
}

static McdcMonotonicFunction *
make_monotonic_function(McdcDeparseContext *deparse_context, const McdcRemoteQual *qual)
{
	McdcMonotonicFunction *function = palloc0(sizeof(McdcMonotonicFunction));
	ListCell *cell;

	function->expr = get_expr_state(deparse_context, qual->function_index);
	function->context = deparse_context->node->ps_ExprContext;
	foreach(cell, qual->zone_indexes)
	{
		bool isnull = true;
		Datum zone = (Datum) 0;

		if (lfirst_int(cell) != MCDC_SESSION_ZONE)
			zone = mcdc_evaluate_expr(deparse_context, lfirst_int(cell), &isnull);
		function->zones =
			lappend(function->zones, isnull ? NULL : DatumGetPointer(zone));
	}
	return function;
}

/*
 * Returns the query for the type mismatches that "comparison" must match, unless it is
 * deferred to filter->deferred_mismatches.
 */
static McdcDoc
deparse_mismatches(McdcRemoteFilter *filter, const McdcDeparseContext *deparse_context,
				   const McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	McdcDoc query;

	/* The other operators already match values of other types. */
	if (comparison->op > MCDC_QUAL_EQ || comparison->count == 0 ||
		filter->allows_subset ||
		(query = mcdc_deparse_type_mismatches(column_info)) == mcdc_query_match_none)
		return mcdc_query_match_none;

	/* MongoDB has a much faster path for a query of a single "_id". */
	if (!column_info->is_key || comparison->op != MCDC_QUAL_EQ || comparison->count > 1)
	{
		if (!list_member(deparse_context->indexes->exact_match_fields,
						 makeString(unconstify(char *, column_info->field))))
			return query;
		filter->defers_unindexed_mismatches |= !column_info->is_key;
	}
	filter->deferred_mismatches =
		lappend(filter->deferred_mismatches, unconstify(uint8 *, query));
	return mcdc_query_match_none;
}

McdcDoc
mcdc_deparse_values(McdcRemoteFilter *filter, McdcDeparseContext *deparse_context,
					const McdcRemoteQual *qual, const Datum *values, int count)
{
	McdcColumnComparison comparison = {
		.reader = deparse_context->reader,
		.column_info = get_operand_info(deparse_context, qual),
		.op = qual->op,
		.type = qual->type,
		.collation = qual->collation,
		.values = values,
		.count = count,
		.function =
			qual->has_function ? make_monotonic_function(deparse_context, qual) : NULL,
		.allows_subset = filter->allows_subset};
	McdcDoc query;

	/* The planner found the operand, and a change of the table invalidates the plan. */
	Assert(comparison.column_info != NULL);
	query = mcdc_deparse_comparison(&comparison);
	filter->lossy |= comparison.lossy;
	filter->simple_collation |= comparison.simple_collation;
	if (qual->source == MCDC_SOURCE_ELEMENT)
		filter->element_fields =
			lappend(filter->element_fields,
					makeString(unconstify(char *, comparison.column_info->field)));
	return mcdc_query_or(query,
						 deparse_mismatches(filter, deparse_context, &comparison));
}

static bool
is_json_operator(McdcQualOperator op)
{
	return op == MCDC_QUAL_JSON_CONTAINS || op == MCDC_QUAL_JSON_HAS_KEY;
}

/* Deparses "qual" with the non-NULL "value". */
static McdcDoc
deparse_single_value(McdcRemoteFilter *filter, McdcDeparseContext *deparse_context,
					 const McdcRemoteQual *qual, Datum value)
{
	McdcJsonOperand operand = {.reader = deparse_context->reader,
							   .attnum = qual->attnum,
							   .path = qual->json_path};
	McdcDoc query;

	if (!is_json_operator(qual->op))
		return mcdc_deparse_values(filter, deparse_context, qual, &value, 1);
	query = qual->op == MCDC_QUAL_JSON_CONTAINS ?
				mcdc_deparse_json_contains(&operand, DatumGetJsonbP(value)) :
				mcdc_deparse_json_has_key(&operand, TextDatumGetCString(value));
	filter->lossy = true;
	filter->element_fields =
		list_concat(filter->element_fields, operand.element_fields);
	return query;
}

/* Deparses "qual" with the comparison values in "array". */
static McdcDoc
deparse_array_comparison(McdcRemoteFilter *filter, McdcDeparseContext *deparse_context,
						 const McdcRemoteQual *qual, ArrayType *array)
{
	McdcDoc queries[MAX_SEPARATE_VALUES];
	Datum *values;
	bool *nulls;
	int count;
	int non_null_count = 0;
	int16 length;
	bool by_value;
	char align;

	get_typlenbyvalalign(ARR_ELEMTYPE(array), &length, &by_value, &align);
	deconstruct_array(array, ARR_ELEMTYPE(array), length, by_value, align, &values,
					  &nulls, &count);
	for (int i = 0; i < count; i++)
		if (!nulls[i])
			values[non_null_count++] = values[i];

	/* With a NULL element, "<> ALL" is never true. */
	if (non_null_count < count && qual->op == MCDC_QUAL_NE)
		return mcdc_query_match_none;
	if (!qual->requires_all && !is_json_operator(qual->op))
		return mcdc_deparse_values(filter, deparse_context, qual, values,
								   non_null_count);

	filter->lossy = true;
	if (non_null_count > MAX_SEPARATE_VALUES && !qual->requires_all)
		return NULL;
	count = Min(non_null_count, MAX_SEPARATE_VALUES);
	for (int i = 0; i < count; i++)
		queries[i] = deparse_single_value(filter, deparse_context, qual, values[i]);
	return mcdc_query_combine(!qual->requires_all, queries, count);
}

McdcDoc
mcdc_deparse_placeholder(McdcDeparseContext *deparse_context,
						 const McdcRemoteQual *qual)
{
	const char *op = qual->op > MCDC_QUAL_NE  ? "$gte" :
					 !qual->is_array		  ? mcdc_get_query_operator_name(qual->op) :
					 qual->requires_all		  ? "$all" :
					 qual->op == MCDC_QUAL_EQ ? "$in" :
												"$nin";

	if (qual->op == MCDC_QUAL_PSEUDOCONSTANT || is_json_operator(qual->op))
		return mcdc_query_field("$expr", mcdc_make_cstring_value("?"));
	return mcdc_query_operator(get_operand_info(deparse_context, qual)->field, op,
							   mcdc_make_cstring_value("?"));
}

static McdcDoc
deparse_qual_list(McdcRemoteFilter *filter, McdcDeparseContext *deparse_context,
				  List *remote_quals, bool is_or)
{
	McdcDoc *queries = palloc(sizeof(McdcDoc) * list_length(remote_quals));
	int count = 0;
	ListCell *cell;

	/* Short-circuit as PostgreSQL does: evaluating a later value may raise an error. */
	foreach(cell, remote_quals)
	{
		queries[count] = deparse_qual(filter, deparse_context, lfirst(cell));
		if (queries[count++] == (is_or ? NULL : mcdc_query_match_none))
			break;
	}
	return mcdc_query_combine(is_or, queries, count);
}

static McdcDoc
deparse_qual(McdcRemoteFilter *filter, McdcDeparseContext *deparse_context,
			 const McdcRemoteQual *qual)
{
	McdcQualOperator op = qual->op;
	Datum value;
	bool isnull;

	CHECK_FOR_INTERRUPTS();
	if (op == MCDC_QUAL_AND || op == MCDC_QUAL_OR)
		return deparse_qual_list(filter, deparse_context, qual->args,
								 op == MCDC_QUAL_OR);
	if (op == MCDC_QUAL_IS_NULL || op == MCDC_QUAL_IS_NOT_NULL)
		return mcdc_deparse_values(filter, deparse_context, qual, NULL, 0);
	if (!mcdc_can_evaluate_expr(deparse_context, qual->value_index) ||
		(qual->has_function &&
		 !mcdc_can_evaluate_expr(deparse_context, qual->function_index)))
		return mcdc_deparse_placeholder(deparse_context, qual);

	value = mcdc_evaluate_expr(deparse_context, qual->value_index, &isnull);
	if (isnull)
		return mcdc_query_match_none;
	if (op == MCDC_QUAL_PSEUDOCONSTANT)
		return DatumGetBool(value) ? NULL : mcdc_query_match_none;
	if (qual->is_array)
		return deparse_array_comparison(filter, deparse_context, qual,
										DatumGetArrayTypeP(value));
	return deparse_single_value(filter, deparse_context, qual, value);
}

void
mcdc_filter_add_query(McdcRemoteFilter *filter, McdcDoc query)
{
	query = mcdc_query_and(filter->query, query);
	if (query != NULL && mcdc_doc_size(query) > MCDC_MAX_QUERY_SIZE)
		filter->lossy = true;
	else
		filter->query = query;
}

void
mcdc_filter_add_quals(McdcRemoteFilter *filter, McdcDeparseContext *deparse_context,
					  List *remote_quals)
{
	if (remote_quals != NIL)
		mcdc_filter_add_query(
			filter, deparse_qual_list(filter, deparse_context, remote_quals, false));
}

/* Returns a request that finds one of the deferred mismatches of "filter", or NULL. */
static McdcReadRequest *
make_mismatch_request(const McdcRemoteFilter *filter, const McdcTableReader *reader)
{
	McdcReadRequest *request = palloc0(sizeof(McdcReadRequest));
	McdcDoc *queries =
		palloc(sizeof(McdcDoc) * list_length(filter->deferred_mismatches));
	McdcValueArray stages = {0};
	McdcDoc query;
	ListCell *cell;

	foreach(cell, filter->deferred_mismatches)
		queries[foreach_current_index(cell)] = lfirst(cell);
	query = mcdc_normalize_query(
		mcdc_query_combine(true, queries, list_length(filter->deferred_mismatches)),
		NIL, NIL);
	if (!filter->defers_unindexed_mismatches)
	{
		*request = (McdcReadRequest){.filter = query, .limit = 1};
		return request;
	}
	if (!mcdc_is_valid_match_stage(reader->table->filter, true))
		return NULL;
	mcdc_value_array_append(
		&stages, mcdc_make_single_field_value("$match", mcdc_make_doc_value(query)));
	request->limit = MISMATCH_SAMPLE_SIZE;
	request->stages = mcdc_value_array_finish(&stages).value.v_doc.data;
	return request;
}

McdcReadRequest
mcdc_make_filter_request(const McdcRemoteFilter *filter,
						 const McdcDeparseContext *deparse_context)
{
	McdcReadRequest request = {
		.filter = mcdc_normalize_query(filter->query,
									   deparse_context->indexes->compound_indexes,
									   filter->element_fields),
		.simple_collation = filter->simple_collation};

	if (filter->deferred_mismatches != NIL)
		request.if_empty = make_mismatch_request(filter, deparse_context->reader);
	return request;
}
