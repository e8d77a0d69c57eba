/*
 * deparse_number.c
 *		Deparses comparisons of numbers.
 *
 * MongoDB compares numbers by their exact values, whereas a column decodes the double
 * 0.1 and the decimal 0.1 to the same value. So a comparison value can have an
 * "alternate" of the other BSON type: the only number for which MongoDB and PostgreSQL
 * may disagree.
 */
#include "postgres.h"

#include <float.h>
#include <math.h>

#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "utils/builtins.h"
#include "utils/float.h"

#include "document/number.h"
#include "fdw/deparse/deparse_internal.h"

typedef struct ComparisonNumber
{
	bson_value_t value;
	bool has_alternate;
	bson_value_t alternate;
	int alternate_order; /* the decoded alternate compared with the value */
} ComparisonNumber;

static ComparisonNumber
convert_double(const McdcColumnInfo *column_info, double value)
{
	ComparisonNumber number = {.value = mcdc_make_double_value(value)};
	McdcNumber digits;

	number.has_alternate =
		(column_info->type == FLOAT8OID || column_info->type == FLOAT4OID) &&
		mcdc_number_from_value(&number.value, &digits) &&
		mcdc_number_to_decimal(&digits, &number.alternate) &&
		mcdc_compare_numbers(&number.value, &number.alternate) != 0;
	return number;
}

/*
 * Converts the numeric "value" to "*number". Returns false if BSON cannot represent it.
 */
static bool
convert_numeric(const McdcColumnInfo *column_info, Datum value,
				ComparisonNumber *number)
{
	McdcNumber digits;
	McdcNumber printed;
	int64 integer;

	if (!mcdc_number_parse(DatumGetCString(DirectFunctionCall1(numeric_out, value)),
						   &digits) ||
		!mcdc_number_to_decimal(&digits, &number->value))
		return false;
	if (mcdc_number_to_int64(&digits, &integer))
		number->value = mcdc_make_int64_value(integer);
	if (column_info->type != NUMERICOID)
		return true;

	number->alternate.value_type = BSON_TYPE_DOUBLE;
	(void) mcdc_number_to_double(&digits, &number->alternate.value.v_double);
	(void) mcdc_number_from_value(&number->alternate, &printed);
	number->alternate_order = mcdc_number_compare(&printed, &digits);
	number->has_alternate =
		number->alternate_order != 0 ||
		mcdc_compare_numbers(&number->value, &number->alternate) != 0;
	return true;
}

/*
 * Converts "value", of type comparison->type, to "*number". Returns false if BSON
 * cannot represent it.
 */
static bool
convert_number(const McdcColumnComparison *comparison, Datum value,
			   ComparisonNumber *number)
{
	*number = (ComparisonNumber){0};
	if (comparison->type == NUMERICOID)
		return convert_numeric(comparison->column_info, value, number);
	if (comparison->type == FLOAT4OID)
		*number = convert_double(comparison->column_info, DatumGetFloat4(value));
	else if (comparison->type == FLOAT8OID)
		*number = convert_double(comparison->column_info, DatumGetFloat8(value));
	else
		number->value =
			mcdc_make_int64_value(comparison->type == INT2OID ? DatumGetInt16(value) :
								  comparison->type == INT4OID ? DatumGetInt32(value) :
																DatumGetInt64(value));
	return true;
}

static void
add_candidates(McdcColumnComparison *comparison, const ComparisonNumber *number,
			   McdcCandidateValues *candidates)
{
	/*
	 * The alternate can equal the value in MongoDB and still decode to a different
	 * number.
	 */
	bool exact =
		number->alternate_order == 0 && comparison->column_info->type != FLOAT4OID;

	mcdc_add_candidate(candidates, number->value, exact);
	if (number->has_alternate && number->alternate_order == 0)
		mcdc_add_candidate(candidates, number->alternate, false);

	/* A conforming decimal may equal an alternate that is a double. */
	if (comparison->op == MCDC_QUAL_NE ?
			!exact :
			number->has_alternate && number->alternate.value_type == BSON_TYPE_DOUBLE)
		comparison->lossy = true;
}

void
mcdc_add_number_candidates(McdcColumnComparison *comparison, Datum value,
						   McdcCandidateValues *candidates)
{
	char printed[FLOAT_SHORTEST_DECIMAL_LEN];
	ComparisonNumber number;

	if (!convert_number(comparison, value, &number))
	{
		/*
		 * An "_id" of type double is decoded with all its digits, which can exceed
		 * Decimal128's precision.
		 */
		if (comparison->column_info->is_key)
			candidates->types |= MCDC_TYPE_BIT(MCDC_BSON_DOUBLE);
		return;
	}
	add_candidates(comparison, &number, candidates);

	/* A real column also accepts the number that is its shortest decimal form. */
	if (comparison->column_info->type == FLOAT4OID)
	{
		float_to_shortest_decimal_buf((float) number.value.value.v_double, printed);
		number = convert_double(comparison->column_info, strtod(printed, NULL));
		add_candidates(comparison, &number, candidates);
	}
}

/* Returns true if the three-way comparison result "order" satisfies "op". */
static bool
satisfies_operator(McdcQualOperator op, int order)
{
	if (order == 0)
		return op == MCDC_QUAL_LE || op == MCDC_QUAL_GE;
	return (order > 0) == mcdc_is_lower_bound(op);
}

McdcDoc
mcdc_deparse_number_range(McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	bool is_lower_bound = mcdc_is_lower_bound(comparison->op);
	bson_value_t nan = mcdc_make_double_value(get_float8_nan());
	ComparisonNumber number;
	McdcDoc query;

	if (!convert_number(comparison, comparison->values[0], &number) ||
		mcdc_compare_numbers(&number.value, &nan) == 0)
		return mcdc_mark_not_pushable(comparison);

	/* A real can be decoded from any number between its two adjacent reals. */
	if (column_info->type == FLOAT4OID)
	{
		float bound = nextafterf((float) number.value.value.v_double,
								 is_lower_bound ? -INFINITY : INFINITY);

		query =
			mcdc_query_operator(column_info->field, is_lower_bound ? "$gte" : "$lte",
								mcdc_make_double_value(bound));
	}
	else
		query = mcdc_query_operator(column_info->field,
									mcdc_get_query_operator_name(comparison->op),
									number.value);

	if (number.has_alternate &&
		satisfies_operator(comparison->op, number.alternate_order))
	{
		bson_value_t type = mcdc_make_type_name_array(
			MCDC_TYPE_BIT(mcdc_get_bson_type(&number.alternate)));

		query = mcdc_query_or(
			query, mcdc_query_field(column_info->field,
									mcdc_make_two_field_value("$eq", number.alternate,
															  "$type", type)));
	}
	if (is_lower_bound && column_info->expected_types != MCDC_INTEGER_TYPES)
		query =
			mcdc_query_or(query, mcdc_query_operator(column_info->field, "$eq", nan));
	return query;
}

static double
convert_to_nearest_double(Oid type, Datum value)
{
	switch (type)
	{
		case INT2OID:
			return DatumGetInt16(value);
		case INT4OID:
			return DatumGetInt32(value);
		case INT8OID:
			return (double) DatumGetInt64(value);
		case FLOAT4OID:
			return DatumGetFloat4(value);
		case FLOAT8OID:
			return DatumGetFloat8(value);
		default:
			return DatumGetFloat8(
				DirectFunctionCall1(numeric_float8_no_overflow, value));
	}
}

/* Matches the numbers whose rounded value can satisfy "op value", for a range "op". */
static McdcDoc
deparse_rounded_bound(const McdcColumnComparison *comparison, McdcQualOperator op,
					  Datum value)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	bool is_lower_bound = mcdc_is_lower_bound(op);
	double bound = convert_to_nearest_double(comparison->type, value);
	double epsilon = column_info->type == FLOAT4OID ? FLT_EPSILON : DBL_EPSILON;
	double margin = fabs(bound) * epsilon * 4 + FLT_MIN;

	if (!isfinite(bound))
		return NULL;
	if (column_info->expected_types == MCDC_INTEGER_TYPES)
	{
		bool excludes_integer =
			(op == MCDC_QUAL_LT || op == MCDC_QUAL_GT) &&
			(comparison->type == INT2OID || comparison->type == INT4OID ||
			 comparison->type == INT8OID);

		margin += excludes_integer ? -0.5 : 0.5;
	}
	if (!is_lower_bound)
		return mcdc_query_operator(column_info->field, "$lte",
								   mcdc_make_double_value(bound + margin));
	return mcdc_query_or(mcdc_query_operator(column_info->field, "$gte",
											 mcdc_make_double_value(bound - margin)),
						 mcdc_query_operator(column_info->field, "$eq",
											 mcdc_make_double_value(get_float8_nan())));
}

McdcDoc
mcdc_deparse_rounded_number(McdcColumnComparison *comparison)
{
	McdcDoc *ranges;

	comparison->lossy = true;
	if (comparison->op != MCDC_QUAL_EQ)
		return deparse_rounded_bound(comparison, comparison->op, comparison->values[0]);
	if (comparison->count > MCDC_MAX_RANGE_BRANCHES)
		return NULL;

	ranges = palloc(sizeof(McdcDoc) * comparison->count);
	for (int i = 0; i < comparison->count; i++)
		ranges[i] = mcdc_query_and(
			deparse_rounded_bound(comparison, MCDC_QUAL_GE, comparison->values[i]),
			deparse_rounded_bound(comparison, MCDC_QUAL_LE, comparison->values[i]));
	return mcdc_query_combine(true, ranges, comparison->count);
}
