/*
 * qual_analysis.c
 *		Reduces clauses to McdcRemoteQuals.
 *
 * The planner has already pushed NOT down to the leaves, so only AND and OR remain.
 * Under these, an argument may match too many rows, but never too few.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "access/transam.h"
#include "catalog/pg_operator_d.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/restrictinfo.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "fdw/deparse/qual_analysis_internal.h"

/* Well below MongoDB's limit on the nesting depth of a command. */
#define MAX_DEPTH 20

McdcPlanNodeType mcdc_remote_qual_type = MCDC_PLAN_NODE_TYPE(
	McdcRemoteQual, MCDC_SCALAR_FIELD(McdcRemoteQual, op),
	MCDC_NODE_FIELD(McdcRemoteQual, args), MCDC_SCALAR_FIELD(McdcRemoteQual, attnum),
	MCDC_SCALAR_FIELD(McdcRemoteQual, source),
	MCDC_NODE_FIELD(McdcRemoteQual, json_path),
	MCDC_SCALAR_FIELD(McdcRemoteQual, operand_type),
	MCDC_SCALAR_FIELD(McdcRemoteQual, has_function),
	MCDC_SCALAR_FIELD(McdcRemoteQual, function_index),
	MCDC_NODE_FIELD(McdcRemoteQual, zone_indexes),
	MCDC_SCALAR_FIELD(McdcRemoteQual, requires_all),
	MCDC_SCALAR_FIELD(McdcRemoteQual, value_index),
	MCDC_SCALAR_FIELD(McdcRemoteQual, type),
	MCDC_SCALAR_FIELD(McdcRemoteQual, is_array),
	MCDC_SCALAR_FIELD(McdcRemoteQual, collation),
	MCDC_SCALAR_FIELD(McdcRemoteQual, column_cast),
	MCDC_SCALAR_FIELD(McdcRemoteQual, column_hash),
	MCDC_SCALAR_FIELD(McdcRemoteQual, value_hash));

static McdcRemoteQual *analyze_expr(McdcQualAnalysis *analysis, Expr *expr, int depth);

/*
 * Returns a copy of "qual" as a plan node. Records "column_info" and "value", which may
 * be NULL, in "analysis".
 */
static McdcRemoteQual *
make_qual(McdcQualAnalysis *analysis, McdcRemoteQual qual, McdcColumnInfo *column_info,
		  Expr *value)
{
	McdcRemoteQual *result = mcdc_make_plan_node(&mcdc_remote_qual_type);

	if (column_info != NULL)
		analysis->column_infos = lappend(analysis->column_infos, column_info);
	if (value != NULL)
		qual.value_index = mcdc_add_qual_value(analysis, value);
	analysis->incomplete |= qual.source != MCDC_SOURCE_COLUMN;
	qual.node = result->node;
	*result = qual;
	return result;
}

bool
mcdc_classify_operator(Oid opno, McdcQualOperator *op)
{
	static const char *const names[] = {"<",  "<=", ">=",  ">", "=", "<>",
										"~~", "^@", "~~*", "~", "~*"};
	const char *name = opno < FirstGenbkiObjectId ? get_opname(opno) : NULL;

	for (*op = 0; name != NULL && *op < lengthof(names); (*op)++)
		if (strcmp(name, names[*op]) == 0)
			return true;
	return false;
}

static bool
has_bytewise_equality(Oid collation)
{
	return !OidIsValid(collation) || get_collation_isdeterministic(collation);
}

/*
 * Completes "qual", a comparison of the operand "column_info", which may be NULL, with
 * "value". "input_type" is the type as which the operator receives the operand.
 */
static McdcRemoteQual *
make_comparison(McdcQualAnalysis *analysis, McdcRemoteQual qual,
				McdcColumnInfo *column_info, Oid input_type, Expr *value)
{
	if (column_info == NULL || column_info->category == MCDC_CATEGORY_NONE ||
		mcdc_get_type_category(input_type) != column_info->category ||
		mcdc_get_type_category(qual.type) != column_info->category ||
		!has_bytewise_equality(qual.collation) ||
		(qual.op < MCDC_QUAL_EQ &&
		 !mcdc_sort_order_matches(column_info, qual.collation)) ||
		(qual.op > MCDC_QUAL_NE && column_info->category != MCDC_CATEGORY_TEXT) ||
		!mcdc_is_row_independent(analysis, value))
		return NULL;
	return make_qual(analysis, qual, column_info, value);
}

/* Analyzes "operand opno value", or with "is_array", "operand opno ANY/ALL (value)". */
static McdcRemoteQual *
analyze_comparison(McdcQualAnalysis *analysis, Oid opno, Oid collation, Expr *operand,
				   Expr *value, bool is_array)
{
	McdcRemoteQual qual = {.collation = collation, .is_array = is_array};
	McdcColumnInfo *column_info;
	Oid input_type;

	if (!mcdc_classify_operator(opno, &qual.op) ||
		!mcdc_is_row_independent(analysis, value))
		return NULL;
	op_input_types(opno, &input_type, &qual.type);
	column_info = mcdc_analyze_compared_operand(analysis, operand, &qual);
	if (qual.op == MCDC_QUAL_EQ && !is_array && qual.source == MCDC_SOURCE_COLUMN &&
		!qual.has_function &&
		!get_op_hash_functions(opno, &qual.column_hash, &qual.value_hash))
		qual.column_hash = qual.value_hash = InvalidOid;
	return make_comparison(analysis, qual, column_info, input_type, value);
}

/* Analyzes "value opno ANY (column)". */
static McdcRemoteQual *
analyze_element_equality(McdcQualAnalysis *analysis, Oid opno, Oid collation,
						 Expr *column, Expr *value)
{
	McdcRemoteQual qual = {.op = MCDC_QUAL_EQ, .collation = collation};
	McdcColumnInfo *column_info;
	Oid input_type;

	/* Such an operator converts the elements to the session's time zone. */
	op_input_types(opno, &qual.type, &input_type);
	if (qual.type == TIMESTAMPTZOID && input_type != TIMESTAMPTZOID)
		return NULL;
	column_info = mcdc_analyze_element_operand(analysis, column, &qual);
	return make_comparison(analysis, qual, column_info, input_type, value);
}

/* Analyzes "column @> value" or, without "requires_all", "column && value". */
static McdcRemoteQual *
analyze_array_operator(McdcQualAnalysis *analysis, Oid collation, Expr *column,
					   Expr *value, bool requires_all)
{
	McdcRemoteQual qual = {
		.op = MCDC_QUAL_EQ,
		.is_array = true,
		.requires_all = requires_all,
		.type = getBaseType(get_base_element_type(exprType((Node *) value))),
		.collation = collation};
	McdcColumnInfo *column_info = mcdc_analyze_element_operand(analysis, column, &qual);

	return make_comparison(analysis, qual, column_info, qual.type, value);
}

/* Analyzes a jsonb operator, which "qual" describes. */
static McdcRemoteQual *
analyze_json_operator(McdcQualAnalysis *analysis, McdcRemoteQual qual, Expr *operand,
					  Expr *value)
{
	if (!mcdc_is_row_independent(analysis, value) ||
		!mcdc_analyze_json_operand(analysis, operand, &qual))
		return NULL;
	return make_qual(analysis, qual, NULL, value);
}

/* Analyzes "operand opno value". */
static McdcRemoteQual *
analyze_operator(McdcQualAnalysis *analysis, Oid opno, Oid collation, Expr *operand,
				 Expr *value)
{
	Oid function = get_opcode(opno);

	switch (function)
	{
		case F_ARRAYCONTAINS:
		case F_ARRAYOVERLAP:
			return analyze_array_operator(analysis, collation, operand, value,
										  function == F_ARRAYCONTAINS);
		case F_JSONB_EQ: /* implies containment */
		case F_JSONB_CONTAINS:
			return analyze_json_operator(
				analysis, (McdcRemoteQual){.op = MCDC_QUAL_JSON_CONTAINS}, operand,
				value);
		case F_JSONB_EXISTS:
		case F_JSONB_EXISTS_ANY:
		case F_JSONB_EXISTS_ALL:
			return analyze_json_operator(
				analysis,
				(McdcRemoteQual){.op = MCDC_QUAL_JSON_HAS_KEY,
								 .is_array = function != F_JSONB_EXISTS,
								 .requires_all = function == F_JSONB_EXISTS_ALL},
				operand, value);
		default:
			return analyze_comparison(analysis, opno, collation, operand, value, false);
	}
}

static McdcRemoteQual *
analyze_op_expr(McdcQualAnalysis *analysis, const OpExpr *call)
{
	Oid commutator = get_commutator(call->opno);

	if (list_length(call->args) != 2)
		return NULL;
	if (!mcdc_is_row_independent(analysis, linitial(call->args)))
		return analyze_operator(analysis, call->opno, call->inputcollid,
								linitial(call->args), lsecond(call->args));
	if (!OidIsValid(commutator))
		return NULL;
	return analyze_operator(analysis, commutator, call->inputcollid,
							lsecond(call->args), linitial(call->args));
}

static McdcRemoteQual *
analyze_scalar_array_op(McdcQualAnalysis *analysis, const ScalarArrayOpExpr *call)
{
	McdcQualOperator op;

	if (!mcdc_classify_operator(call->opno, &op) ||
		op != (call->useOr ? MCDC_QUAL_EQ : MCDC_QUAL_NE))
		return NULL;
	if (call->useOr && mcdc_is_row_independent(analysis, linitial(call->args)))
		return analyze_element_equality(analysis, call->opno, call->inputcollid,
										lsecond(call->args), linitial(call->args));
	return analyze_comparison(analysis, call->opno, call->inputcollid,
							  linitial(call->args), lsecond(call->args), true);
}

static McdcRemoteQual *
analyze_null_test(McdcQualAnalysis *analysis, Expr *operand, bool is_null)
{
	McdcRemoteQual qual = {.op = is_null ? MCDC_QUAL_IS_NULL : MCDC_QUAL_IS_NOT_NULL};
	McdcColumnInfo *column_info = mcdc_analyze_operand(analysis, operand, &qual);

	/* IS NULL on a composite value tests all of its fields. */
	if (column_info == NULL || type_is_rowtype(column_info->type))
		return NULL;
	return make_qual(analysis, qual, column_info, NULL);
}

/* Analyzes "operand = truth", for a boolean operand that is used as a condition. */
static McdcRemoteQual *
analyze_boolean_operand(McdcQualAnalysis *analysis, Expr *operand, bool truth)
{
	McdcRemoteQual qual = {.op = MCDC_QUAL_EQ, .type = BOOLOID};
	McdcColumnInfo *column_info = mcdc_analyze_operand(analysis, operand, &qual);

	if (column_info == NULL)
		return NULL;
	return make_qual(analysis, qual, column_info, (Expr *) makeBoolConst(truth, false));
}

static Expr *
make_null_test(Expr *operand, NullTestType type)
{
	NullTest *test = makeNode(NullTest);

	test->arg = operand;
	test->nulltesttype = type;
	test->location = -1;
	return (Expr *) test;
}

static Expr *
make_operator_call(Oid opno, Oid collation, Expr *left, Expr *right)
{
	return make_opclause(opno, BOOLOID, false, left, right, InvalidOid, collation);
}

/* Rewrites IS DISTINCT FROM, or its negation, with AND, OR and NULL tests. */
static Expr *
expand_distinct_expr(const DistinctExpr *expr, bool is_distinct)
{
	Expr *left = linitial(expr->args);
	Expr *right = lsecond(expr->args);
	Expr *left_is_null = make_null_test(left, IS_NULL);
	Expr *right_is_null = make_null_test(right, IS_NULL);

	if (!is_distinct)
		return make_orclause(
			list_make2(make_operator_call(expr->opno, expr->inputcollid, left, right),
					   make_andclause(list_make2(right_is_null, left_is_null))));
	return make_orclause(list_make3(
		make_operator_call(get_negator(expr->opno), expr->inputcollid, left, right),
		make_andclause(list_make2(make_null_test(right, IS_NOT_NULL), left_is_null)),
		make_andclause(list_make2(right_is_null, make_null_test(left, IS_NOT_NULL)))));
}

static McdcRemoteQual *
analyze_distinct_expr(McdcQualAnalysis *analysis, const DistinctExpr *expr,
					  bool is_distinct, int depth)
{
	McdcQualOperator op;

	if (!mcdc_classify_operator(expr->opno, &op) ||
		!OidIsValid(get_negator(expr->opno)))
		return NULL;
	return analyze_expr(analysis, expand_distinct_expr(expr, is_distinct), depth);
}

/*
 * Rewrites the columns of "expr" from "index" onward: (a, b) >= (x, y) becomes
 * a > x OR (a = x AND b >= y). Returns NULL if an operator is missing.
 */
static Expr *
expand_row_comparison(const RowCompareExpr *expr, int index)
{
	Oid opno = list_nth_oid(expr->opnos, index);
	Oid family = list_nth_oid(expr->opfamilies, index);
	Oid collation = list_nth_oid(expr->inputcollids, index);
	Expr *left = list_nth(expr->largs, index);
	Expr *right = list_nth(expr->rargs, index);
	Oid types[2];
	int strategy;
	Oid strict_opno;
	Oid equality_opno;
	Expr *rest;

	if (index == list_length(expr->opnos) - 1)
		return make_operator_call(opno, collation, left, right);
	get_op_opfamily_properties(opno, family, false, &strategy, &types[0], &types[1]);
	strict_opno =
		get_opfamily_member(family, types[0], types[1],
							strategy < BTEqualStrategyNumber ? BTLessStrategyNumber :
															   BTGreaterStrategyNumber);
	equality_opno =
		get_opfamily_member(family, types[0], types[1], BTEqualStrategyNumber);
	if (!OidIsValid(strict_opno) || !OidIsValid(equality_opno) ||
		(rest = expand_row_comparison(expr, index + 1)) == NULL)
		return NULL;
	return make_orclause(list_make2(
		make_operator_call(strict_opno, collation, left, right),
		make_andclause(list_make2(
			make_operator_call(equality_opno, collation, left, right), rest))));
}

static McdcRemoteQual *
make_bool_qual(McdcQualAnalysis *analysis, McdcQualOperator op, List *args)
{
	if (list_length(args) <= 1)
		return args ? linitial(args) : NULL;
	return make_qual(analysis, (McdcRemoteQual){.op = op, .args = args}, NULL, NULL);
}

static McdcRemoteQual *
analyze_boolean_test(McdcQualAnalysis *analysis, const BooleanTest *expr)
{
	BoolTestType type = expr->booltesttype;
	McdcRemoteQual *truth;

	if (type == IS_UNKNOWN || type == IS_NOT_UNKNOWN)
		return analyze_null_test(analysis, expr->arg, type == IS_UNKNOWN);
	truth = analyze_boolean_operand(analysis, expr->arg,
									type == IS_TRUE || type == IS_NOT_FALSE);
	if (truth == NULL || type == IS_TRUE || type == IS_FALSE)
		return truth;
	return make_bool_qual(
		analysis, MCDC_QUAL_OR,
		list_make2(truth, analyze_null_test(analysis, expr->arg, true)));
}

static McdcRemoteQual *
analyze_bool_expr(McdcQualAnalysis *analysis, const BoolExpr *expr, int depth)
{
	List *args = NIL;
	ListCell *cell;

	if (expr->boolop == NOT_EXPR && IsA(linitial(expr->args), DistinctExpr))
		return analyze_distinct_expr(analysis, linitial(expr->args), false, depth);
	if (expr->boolop == NOT_EXPR)
		return analyze_boolean_operand(analysis, linitial(expr->args), false);
	foreach(cell, expr->args)
	{
		McdcRemoteQual *arg = analyze_expr(analysis, lfirst(cell), depth + 1);

		if (arg != NULL)
			args = lappend(args, arg);
		else if (expr->boolop == OR_EXPR)
			return NULL;
	}
	return make_bool_qual(analysis,
						  expr->boolop == OR_EXPR ? MCDC_QUAL_OR : MCDC_QUAL_AND, args);
}

static McdcRemoteQual *
analyze_node(McdcQualAnalysis *analysis, Expr *expr, int depth)
{
	const FuncExpr *call = (FuncExpr *) expr;

	switch (nodeTag(expr))
	{
		case T_BoolExpr:
			return analyze_bool_expr(analysis, (BoolExpr *) expr, depth);
		case T_OpExpr:
			return analyze_op_expr(analysis, (OpExpr *) expr);
		case T_ScalarArrayOpExpr:
			return analyze_scalar_array_op(analysis, (ScalarArrayOpExpr *) expr);
		case T_DistinctExpr:
			return analyze_distinct_expr(analysis, (DistinctExpr *) expr, true, depth);
		case T_RowCompareExpr:
			expr = expand_row_comparison((RowCompareExpr *) expr, 0);
			return expr ? analyze_expr(analysis, expr, depth) : NULL;
		case T_NullTest:
			return analyze_null_test(analysis, ((NullTest *) expr)->arg,
									 ((NullTest *) expr)->nulltesttype == IS_NULL);
		case T_BooleanTest:
			return analyze_boolean_test(analysis, (BooleanTest *) expr);
		case T_FuncExpr:
			if (call->funcid != F_STARTS_WITH)
				return analyze_boolean_operand(analysis, expr, true);
			return analyze_operator(analysis, TextPrefixOperator, call->inputcollid,
									linitial(call->args), lsecond(call->args));
		default:
			return analyze_boolean_operand(analysis, expr, true);
	}
}

/* Returns the pushable part of "expr", or NULL. "depth" is its nesting level. */
static McdcRemoteQual *
analyze_expr(McdcQualAnalysis *analysis, Expr *expr, int depth)
{
	int saved_value_count = list_length(analysis->values);
	McdcRemoteQual *qual = NULL;

	CHECK_FOR_INTERRUPTS();
	if (mcdc_is_row_independent(analysis, expr))
		return make_qual(analysis, (McdcRemoteQual){.op = MCDC_QUAL_PSEUDOCONSTANT},
						 NULL, expr);
	if (depth < MAX_DEPTH)
		qual = analyze_node(analysis, expr, depth);
	if (qual == NULL)
	{
		analysis->values = list_truncate(analysis->values, saved_value_count);
		analysis->incomplete = true;
	}
	return qual;
}

McdcRemoteQual *
mcdc_analyze_clause(McdcQualAnalysis *analysis, RestrictInfo *clause)
{
	/* As for index quals: a leaky clause must not run before a security barrier's. */
	if (restriction_is_securely_promotable(clause, analysis->rel))
		return analyze_expr(analysis, clause->clause, 0);
	analysis->incomplete = true;
	return NULL;
}

List *
mcdc_analyze_clauses(McdcQualAnalysis *analysis, List *clauses)
{
	List *remote_quals = NIL;
	ListCell *cell;

	foreach(cell, clauses)
	{
		McdcRemoteQual *qual = mcdc_analyze_clause(analysis, lfirst(cell));

		if (qual != NULL)
			remote_quals = lappend(remote_quals, qual);
	}
	return remote_quals;
}

static bool
rejects_null(const McdcRemoteQual *qual, AttrNumber attnum)
{
	ListCell *cell;

	if (qual->op == MCDC_QUAL_AND)
		return mcdc_quals_reject_null(qual->args, attnum);
	foreach(cell, qual->args)
		if (!rejects_null(lfirst(cell), attnum))
			return false;

	/* "NULL <> ALL" of an empty array is true. */
	return qual->op == MCDC_QUAL_OR ||
		   (qual->attnum == attnum && qual->op != MCDC_QUAL_IS_NULL &&
			!(qual->op == MCDC_QUAL_NE && qual->is_array));
}

bool
mcdc_quals_reject_null(List *quals, AttrNumber attnum)
{
	ListCell *cell;

	foreach(cell, quals)
		if (rejects_null(lfirst(cell), attnum))
			return true;
	return false;
}
