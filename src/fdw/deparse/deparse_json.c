/*
 * deparse_json.c
 *		Reduces jsonb containment to one equality for each scalar in the contained
 * value.
 *
 * A dotted path in a MongoDB query descends into arrays as containment does, so an
 * array adds nothing to the path. Whatever has no such equality is left to the recheck.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "fdw/deparse/deparse_internal.h"
#include "fdw/deparse/deparse_json.h"

#define MAX_CONDITIONS 16
#define MAX_PATH_LENGTH 16

static McdcDoc deparse_value(McdcJsonOperand *operand, List *path,
							 const JsonbValue *value);

/* Describes the field at "path", or returns NULL if it gets no condition. */
static McdcColumnInfo *
add_field(McdcJsonOperand *operand, List *path, Oid type)
{
	McdcColumnInfo *column_info = mcdc_make_operand_info(
		operand->reader->table, operand->attnum, MCDC_SOURCE_JSON, path, type);

	if (column_info == NULL || !mcdc_query_matches_elements(column_info))
		return NULL;
	operand->element_fields = lappend(
		operand->element_fields, makeString(unconstify(char *, column_info->field)));
	return column_info;
}

/* Matches at least the values whose JSON form is the scalar "value". */
static McdcDoc
deparse_scalar(McdcJsonOperand *operand, List *path, const JsonbValue *value)
{
	McdcColumnComparison comparison = {
		.reader = operand->reader, .op = MCDC_QUAL_EQ, .type = TEXTOID, .count = 1};
	Datum datum = (Datum) 0;

	if (value->type == jbvString)
		datum = PointerGetDatum(
			cstring_to_text_with_len(value->val.string.val, value->val.string.len));
	else if (value->type == jbvNumeric)
	{
		comparison.type = NUMERICOID;
		datum = NumericGetDatum(value->val.numeric);
	}
	else if (value->type == jbvBool)
	{
		comparison.type = BOOLOID;
		datum = BoolGetDatum(value->val.boolean);
	}
	comparison.values = &datum;
	comparison.column_info = add_field(operand, path, comparison.type);
	if (comparison.column_info == NULL)
		return NULL;
	if (value->type == jbvNull)
		return mcdc_query_types(comparison.column_info->field,
								MCDC_TYPE_BIT(MCDC_BSON_NULL));
	return mcdc_deparse_equal(&comparison);
}

static McdcDoc
deparse_member(McdcJsonOperand *operand, List *path, const JsonbValue *key,
			   const JsonbValue *value)
{
	char *name = pnstrdup(key->val.string.val, key->val.string.len);

	if (mcdc_is_text_wrapper_key(name) && value->type == jbvString)
		return deparse_scalar(operand, path, value);

	/* Below an array, MongoDB reads a number as an index. */
	if (mcdc_is_array_index(name) || list_length(path) >= MAX_PATH_LENGTH)
		return NULL;
	return deparse_value(operand, lappend(list_copy(path), makeString(name)), value);
}

static McdcDoc
deparse_container(McdcJsonOperand *operand, List *path, JsonbContainer *container)
{
	JsonbIterator *iterator = JsonbIteratorInit(container);
	JsonbIteratorToken token;
	JsonbValue key = {0};
	JsonbValue value;
	McdcDoc query = NULL;

	while (list_length(operand->element_fields) < MAX_CONDITIONS &&
		   (token = JsonbIteratorNext(&iterator, &value, true)) != WJB_DONE)
	{
		CHECK_FOR_INTERRUPTS();
		if (token == WJB_KEY)
			key = value;
		else if (token == WJB_VALUE)
			query = mcdc_query_and(query, deparse_member(operand, path, &key, &value));

		/* MongoDB does not descend into an array that is an element of an array. */
		else if (token == WJB_ELEM && (value.type != jbvBinary ||
									   JsonContainerIsObject(value.val.binary.data)))
			query = mcdc_query_and(query, deparse_value(operand, path, &value));
	}
	return query;
}

static McdcDoc
deparse_value(McdcJsonOperand *operand, List *path, const JsonbValue *value)
{
	if (value->type == jbvBinary)
		return deparse_container(operand, path, value->val.binary.data);
	return deparse_scalar(operand, path, value);
}

McdcDoc
mcdc_deparse_json_contains(McdcJsonOperand *operand, Jsonb *value)
{
	return deparse_container(operand, operand->path, &value->root);
}

McdcDoc
mcdc_deparse_json_has_key(McdcJsonOperand *operand, char *key)
{
	JsonbValue string = {.type = jbvString,
						 .val.string = {.len = (int) strlen(key), .val = key}};
	const McdcColumnInfo *member = add_field(
		operand, lappend(list_copy(operand->path), makeString(key)), JSONBOID);
	McdcDoc query;

	if (member == NULL)
		return NULL;
	query = mcdc_query_operator(member->field, "$exists", mcdc_make_bool_value(true));

	/* The operator also finds a string, and a string in an array. */
	if (member->path->component_count == 1)
		return query;
	return mcdc_query_or(query, deparse_scalar(operand, operand->path, &string));
}
