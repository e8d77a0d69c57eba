/*
 * operand_analysis.c
 *		Reduces an operand to a column, a path within it, and a function of that field.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "fdw/deparse/qual_analysis_internal.h"

#define NO_ZONE (-2)

/* See deparse_monotonic.h. */
typedef struct FunctionEntry
{
	Oid function;
	int argument; /* the index of the date or timestamp */
	int zone;	  /* the index of the time zone, MCDC_SESSION_ZONE or NO_ZONE */
} FunctionEntry;

static const FunctionEntry monotonic_functions[] = {
	{F_DATE_TIMESTAMP, 0, NO_ZONE},
	{F_DATE_TIMESTAMPTZ, 0, MCDC_SESSION_ZONE},
	{F_TIMESTAMP_DATE, 0, NO_ZONE},
	{F_TIMESTAMP_TIMESTAMPTZ, 0, MCDC_SESSION_ZONE},
	{F_TIMESTAMPTZ_DATE, 0, MCDC_SESSION_ZONE},
	{F_TIMESTAMPTZ_TIMESTAMP, 0, MCDC_SESSION_ZONE},
	{F_DATE_TRUNC_TEXT_TIMESTAMP, 1, NO_ZONE},
	{F_DATE_TRUNC_TEXT_TIMESTAMPTZ, 1, MCDC_SESSION_ZONE},
	{F_DATE_TRUNC_TEXT_TIMESTAMPTZ_TEXT, 1, 2},
	{F_TIMEZONE_TEXT_TIMESTAMP, 1, 0},
	{F_TIMEZONE_TEXT_TIMESTAMPTZ, 1, 0},
};

bool
mcdc_is_row_independent(const McdcQualAnalysis *analysis, Expr *expr)
{
	return !bms_is_member((int) analysis->rel->relid,
						  pull_varnos(analysis->root, (Node *) expr)) &&
		   !contain_volatile_functions((Node *) expr) &&
		   !contain_subplans((Node *) expr);
}

int
mcdc_add_qual_value(McdcQualAnalysis *analysis, Expr *expr)
{
	analysis->values = lappend(analysis->values, expr);
	return list_length(analysis->values) - 1;
}

static Expr *
strip_relabel(Expr *expr)
{
	while (IsA(expr, RelabelType))
		expr = ((RelabelType *) expr)->arg;
	return expr;
}

/* Returns the column of analysis->rel that "expr" is, or InvalidAttrNumber. */
static AttrNumber
find_attnum(const McdcQualAnalysis *analysis, Expr *expr)
{
	Var *var = (Var *) strip_relabel(expr);

	if (!IsA(var, Var) || var->varno != analysis->rel->relid || var->varlevelsup != 0)
		return InvalidAttrNumber;
	return var->varattno;
}

McdcColumnInfo *
mcdc_find_column_info(const McdcQualAnalysis *analysis, Expr *expr)
{
	return mcdc_make_column_info(analysis->table, find_attnum(analysis, expr));
}

/* Returns the function that "expr" calls and sets "*args", or returns InvalidOid. */
static Oid
get_called_function(Expr *expr, List **args)
{
	if (IsA(expr, FuncExpr))
	{
		*args = ((FuncExpr *) expr)->args;
		return ((FuncExpr *) expr)->funcid;
	}
	if (!IsA(expr, OpExpr))
		return InvalidOid;
	*args = ((OpExpr *) expr)->args;
	return get_opcode(((OpExpr *) expr)->opno);
}

/*
 * Appends "key", which selects a member or an element, to qual->json_path. Returns
 * false if jsonb reads it as an index and MongoDB does not, as with "-1" and "01".
 */
static bool
append_key_or_index(McdcRemoteQual *qual, char *key)
{
	char *end;

	(void) strtol(key, &end, 10);
	qual->json_path = lappend(qual->json_path, makeString(key));
	return *end != '\0' || (mcdc_is_array_index(key) && (key[0] != '0' || !key[1]));
}

/* Appends the path components in "expr" to qual->json_path, if they are constant. */
static bool
append_path_components(McdcRemoteQual *qual, Expr *expr)
{
	const Const *constant = (Const *) expr;
	Datum *keys;
	bool *nulls;
	int count;

	if (!IsA(expr, Const) || constant->constisnull)
		return false;
	if (constant->consttype == INT4OID)
		return append_key_or_index(qual,
								   psprintf("%d", DatumGetInt32(constant->constvalue)));
	if (constant->consttype == TEXTOID)
		return append_key_or_index(qual, TextDatumGetCString(constant->constvalue));
	if (constant->consttype != TEXTARRAYOID)
		return false;

	deconstruct_array(DatumGetArrayTypeP(constant->constvalue), TEXTOID, -1, false,
					  TYPALIGN_INT, &keys, &nulls, &count);
	for (int i = 0; i < count; i++)
		if (nulls[i] || !append_key_or_index(qual, TextDatumGetCString(keys[i])))
			return false;
	return true;
}

/* Like mcdc_analyze_json_operand(), but also accepts an extraction as text. */
static bool
analyze_json_path(const McdcQualAnalysis *analysis, Expr *expr, McdcRemoteQual *qual)
{
	List *args = NIL;
	ListCell *cell;

	expr = strip_relabel(expr);
	switch (get_called_function(expr, &args))
	{
		case F_JSONB_OBJECT_FIELD:
		case F_JSONB_OBJECT_FIELD_TEXT:
		case F_JSONB_ARRAY_ELEMENT:
		case F_JSONB_ARRAY_ELEMENT_TEXT:
		case F_JSONB_EXTRACT_PATH:
		case F_JSONB_EXTRACT_PATH_TEXT:
			break;
		default:
			if (IsA(expr, SubscriptingRef) &&
				((SubscriptingRef *) expr)->refcontainertype == JSONBOID &&
				((SubscriptingRef *) expr)->refassgnexpr == NULL)
			{
				args = lcons(((SubscriptingRef *) expr)->refexpr,
							 list_copy(((SubscriptingRef *) expr)->refupperindexpr));
				break;
			}
			qual->attnum = find_attnum(analysis, expr);
			return qual->attnum > 0 && getBaseType(exprType((Node *) expr)) == JSONBOID;
	}
	if (!analyze_json_path(analysis, linitial(args), qual))
		return false;
	for_each_from(cell, args, 1)
		if (!append_path_components(qual, lfirst(cell)))
			return false;
	return true;
}

/* Returns true if "expr" ends with "-> 0" or "->> 0", which returns a scalar itself. */
static bool
selects_first_element(Expr *expr, const McdcRemoteQual *qual)
{
	List *args;
	Oid function = get_called_function(strip_relabel(expr), &args);

	if (function == F_JSONB_ARRAY_ELEMENT || function == F_JSONB_ARRAY_ELEMENT_TEXT)
		return strcmp(strVal(llast(qual->json_path)), "0") == 0;

	/* An empty path returns its argument. */
	return (function == F_JSONB_EXTRACT_PATH ||
			function == F_JSONB_EXTRACT_PATH_TEXT) &&
		   ARR_NDIM(DatumGetArrayTypeP(lsecond_node(Const, args)->constvalue)) == 0 &&
		   selects_first_element(linitial(args), qual);
}

bool
mcdc_analyze_json_operand(const McdcQualAnalysis *analysis, Expr *expr,
						  McdcRemoteQual *qual)
{
	qual->operand_type = exprType((Node *) strip_relabel(expr));
	qual->source =
		qual->operand_type == TEXTOID ? MCDC_SOURCE_JSON_TEXT : MCDC_SOURCE_JSON;
	qual->json_path = NIL;
	if (!analyze_json_path(analysis, expr, qual) || selects_first_element(expr, qual))
		return false;
	if (qual->source == MCDC_SOURCE_JSON_TEXT && qual->json_path != NIL &&
		mcdc_is_text_wrapper_key(strVal(llast(qual->json_path))))
	{
		qual->source = MCDC_SOURCE_JSON_WRAPPER;
		qual->json_path = list_delete_last(qual->json_path);
	}
	return true;
}

/* Returns true if "expr" extracts the member "key" of a jsonb value. */
static bool
selects_member(const McdcQualAnalysis *analysis, Expr *expr, const char *key)
{
	McdcRemoteQual qual = {0};

	return analyze_json_path(analysis, expr, &qual) && qual.json_path != NIL &&
		   strcmp(strVal(llast(qual.json_path)), key) == 0;
}

/* Analyzes a cast of a jsonb value or of its text form. */
static bool
analyze_json_cast(const McdcQualAnalysis *analysis, Expr *expr, McdcRemoteQual *qual)
{
	Oid type = exprType((Node *) expr);
	McdcTypeCategory category = mcdc_get_type_category(type);
	List *args = NIL;

	switch (get_called_function(expr, &args))
	{
		case F_BOOL_JSONB:
		case F_INT2_JSONB:
		case F_INT4_JSONB:
		case F_INT8_JSONB:
		case F_FLOAT4_JSONB:
		case F_FLOAT8_JSONB:
		case F_NUMERIC_JSONB:
			if (!mcdc_analyze_json_operand(analysis, linitial(args), qual))
				return false;
			break;
		default:
			if (!IsA(expr, CoerceViaIO) ||
				!mcdc_analyze_json_operand(analysis, ((CoerceViaIO *) expr)->arg,
										   qual) ||
				qual->source == MCDC_SOURCE_JSON)
				return false;
	}
	qual->operand_type = type;

	/* The query compares the wrapped value, so the cast must keep its type category. */
	if (qual->source == MCDC_SOURCE_JSON_WRAPPER)
		return (category == MCDC_CATEGORY_NUMBER ||
				category == MCDC_CATEGORY_DATETIME) &&
			   selects_member(analysis, castNode(CoerceViaIO, expr)->arg,
							  category == MCDC_CATEGORY_NUMBER ? "$numberDecimal" :
																 "$date");

	/* No range of strings contains all the text forms of a timestamp. */
	return category == MCDC_CATEGORY_NUMBER || category == MCDC_CATEGORY_BOOLEAN;
}

McdcColumnInfo *
mcdc_make_qual_operand_info(const McdcForeignTable *table, const McdcRemoteQual *qual)
{
	return mcdc_make_operand_info(table, qual->attnum, qual->source, qual->json_path,
								  qual->operand_type);
}

McdcColumnInfo *
mcdc_analyze_operand(const McdcQualAnalysis *analysis, Expr *expr, McdcRemoteQual *qual)
{
	expr = strip_relabel(expr);
	qual->attnum = find_attnum(analysis, expr);
	if (qual->attnum == InvalidAttrNumber &&
		!mcdc_analyze_json_operand(analysis, expr, qual) &&
		!analyze_json_cast(analysis, expr, qual))
		return NULL;
	return mcdc_make_qual_operand_info(analysis->table, qual);
}

McdcColumnInfo *
mcdc_analyze_element_operand(const McdcQualAnalysis *analysis, Expr *expr,
							 McdcRemoteQual *qual)
{
	McdcColumnInfo *column_info;

	/* For example, the cast of varchar[] to text[] */
	if (IsA(expr, ArrayCoerceExpr) &&
		IsA(strip_relabel(((ArrayCoerceExpr *) expr)->elemexpr), CaseTestExpr))
		expr = ((ArrayCoerceExpr *) expr)->arg;
	qual->attnum = find_attnum(analysis, expr);
	qual->source = MCDC_SOURCE_ELEMENT;
	qual->operand_type = get_base_element_type(exprType((Node *) strip_relabel(expr)));
	column_info = mcdc_make_qual_operand_info(analysis->table, qual);
	return column_info && mcdc_query_matches_elements(column_info) ? column_info : NULL;
}

/*
 * If "expr" is a cast that preserves every value, returns its argument and sets "*cast"
 * to its function. Otherwise returns "expr".
 */
static Expr *
strip_exact_cast(Expr *expr, Oid *cast)
{
	List *args;
	Oid function = get_called_function(expr, &args);

	switch (function)
	{
		case F_INT4_INT2:
		case F_INT8_INT2:
		case F_INT8_INT4:
		case F_NUMERIC_INT2:
		case F_NUMERIC_INT4:
		case F_NUMERIC_INT8:
		case F_FLOAT8_INT2:
		case F_FLOAT8_INT4:
			*cast = function;
			return linitial(args);
		default:
			return expr;
	}
}

static const FunctionEntry *
find_monotonic_function(const McdcQualAnalysis *analysis, Expr *expr)
{
	const FuncExpr *call = (FuncExpr *) expr;

	for (int i = 0; i < lengthof(monotonic_functions) && IsA(expr, FuncExpr); i++)
	{
		const FunctionEntry *function = &monotonic_functions[i];

		if (function->function == call->funcid &&
			mcdc_is_row_independent(analysis,
									(Expr *) list_delete_nth_cell(list_copy(call->args),
																  function->argument)))
			return function;
	}
	return NULL;
}

/*
 * Returns a copy of "expr", a nest of monotonic functions, in which a CaseTestExpr
 * replaces the innermost argument "*operand". Appends their time zones to "qual".
 */
static Expr *
extract_monotonic_function(McdcQualAnalysis *analysis, Expr *expr, McdcRemoteQual *qual,
						   Expr **operand)
{
	const FunctionEntry *function = find_monotonic_function(analysis, expr);
	FuncExpr *call;
	ListCell *argument;

	if (function == NULL)
	{
		CaseTestExpr *placeholder = makeNode(CaseTestExpr);

		placeholder->typeId = exprType((Node *) expr);
		placeholder->typeMod = -1;
		*operand = expr;
		return (Expr *) placeholder;
	}
	call = copyObject((FuncExpr *) expr);
	if (function->zone != NO_ZONE)
		qual->zone_indexes = lappend_int(
			qual->zone_indexes,
			function->zone == MCDC_SESSION_ZONE ?
				MCDC_SESSION_ZONE :
				mcdc_add_qual_value(analysis, list_nth(call->args, function->zone)));
	argument = list_nth_cell(call->args, function->argument);
	lfirst(argument) =
		extract_monotonic_function(analysis, lfirst(argument), qual, operand);
	return (Expr *) call;
}

McdcColumnInfo *
mcdc_analyze_compared_operand(McdcQualAnalysis *analysis, Expr *expr,
							  McdcRemoteQual *qual)
{
	Expr *operand = strip_exact_cast(expr, &qual->column_cast);

	if (mcdc_get_type_category(qual->type) == MCDC_CATEGORY_DATETIME)
	{
		Expr *function = extract_monotonic_function(analysis, expr, qual, &operand);

		/* Such an operator converts its left operand, which makes it a function too. */
		if (qual->type == TIMESTAMPTZOID &&
			getBaseType(exprType((Node *) expr)) != TIMESTAMPTZOID)
			qual->zone_indexes = lappend_int(qual->zone_indexes, MCDC_SESSION_ZONE);
		qual->has_function = operand != expr || qual->zone_indexes != NIL;
		if (qual->has_function)
			qual->function_index = mcdc_add_qual_value(analysis, function);
	}
	return mcdc_analyze_operand(analysis, operand, qual);
}
