/*
 * deparse_aggregate.c
 *		Builds a $group stage that also reports whether all input values were
 *		conforming.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/numeric.h"

#include "convert/decode/document_id.h"
#include "document/number.h"
#include "document/query_builder.h"
#include "fdw/deparse/deparse_aggregate.h"

/* The precision of Decimal128. A sum with fewer digits has not been rounded. */
#define DECIMAL128_DIGITS 34

typedef struct McdcOutputDecoder
{
	McdcOutputKind kind;
	const McdcColumnInfo *column_info; /* NULL for count(*) */
	McdcDecoder *decoder;
	McdcIdDecoder *id_decoder;

	/* The names of this output's fields in a result document */
	const char *value_field;
	const char *count_field;
	const char *magnitude_field; /* the sum of the absolute values */
} McdcOutputDecoder;

McdcPlanNodeType mcdc_aggregate_output_type = MCDC_PLAN_NODE_TYPE(
	McdcAggregateOutput, MCDC_SCALAR_FIELD(McdcAggregateOutput, kind),
	MCDC_SCALAR_FIELD(McdcAggregateOutput, attnum));

/* Builds the expression {name: [arguments]}. */
#define OPERATOR_EXPR(name, ...)                                                       \
	make_operator_expr(name, (bson_value_t[]){__VA_ARGS__},                            \
					   lengthof(((bson_value_t[]){__VA_ARGS__})))

static bson_value_t
make_operator_expr(const char *name, const bson_value_t *arguments, int count)
{
	McdcValueArray array = {0};

	for (int i = 0; i < count; i++)
		mcdc_value_array_append(&array, arguments[i]);
	return mcdc_make_single_field_value(name, mcdc_value_array_finish(&array));
}

static bson_value_t
make_field_reference(const McdcColumnInfo *column_info)
{
	return mcdc_make_cstring_value(psprintf("$%s", column_info->field));
}

/* Returns an expression that is true if the field of "column_info" is conforming. */
static bson_value_t
make_conformance_expr(const McdcColumnInfo *column_info)
{
	bson_value_t field = make_field_reference(column_info);
	bson_value_t type = mcdc_make_single_field_value("$type", field);
	bson_value_t within_bounds = mcdc_make_bool_value(true);
	McdcValueArray null_types = {0};

	if (column_info->min_value.value_type != BSON_TYPE_EOD)
		within_bounds =
			OPERATOR_EXPR("$and", OPERATOR_EXPR("$gte", field, column_info->min_value),
						  OPERATOR_EXPR("$lte", field, column_info->max_value));
	if (!column_info->is_key)
	{
		mcdc_value_array_append(&null_types, mcdc_make_cstring_value("null"));
		mcdc_value_array_append(&null_types, mcdc_make_cstring_value("missing"));
	}
	return OPERATOR_EXPR(
		"$cond",
		OPERATOR_EXPR("$in", type,
					  mcdc_make_type_name_array(column_info->expected_types)),
		within_bounds,
		OPERATOR_EXPR("$in", type, mcdc_value_array_finish(&null_types)));
}

static void
add_accumulator(StringInfo group, const char *name, const char *accumulator,
				bson_value_t argument)
{
	bson_value_t value = mcdc_make_single_field_value(accumulator, argument);

	mcdc_append_field(group, name, &value);
}

static void
add_count(StringInfo group, const McdcOutputDecoder *output)
{
	bson_value_t term = mcdc_make_int64_value(1);

	if (output->column_info != NULL)
		term = OPERATOR_EXPR("$cond",
							 OPERATOR_EXPR("$gt",
										   make_field_reference(output->column_info),
										   MCDC_NULL_VALUE),
							 term, mcdc_make_int64_value(0));
	add_accumulator(group, output->count_field, "$sum", term);
}

static void
add_sum(StringInfo group, const McdcOutputDecoder *output)
{
	bson_value_t term = make_field_reference(output->column_info);

	/* If the sum of the absolute values is not rounded, no partial sum is. */
	if (output->column_info->type == NUMERICOID)
	{
		/*
		 * The inner $sum turns a non-numeric value into 0, where $toDecimal would fail.
		 */
		bson_value_t decimal = mcdc_make_single_field_value(
			"$toDecimal", mcdc_make_single_field_value("$sum", term));

		add_accumulator(group, output->magnitude_field, "$sum",
						mcdc_make_single_field_value("$abs", decimal));
	}
	add_accumulator(group, output->value_field, "$sum", term);
	add_count(group, output);
}

/* Appends the accumulators of "output" to "group", or its grouping key to "keys". */
static void
add_output(StringInfo group, StringInfo keys, const McdcOutputDecoder *output)
{
	bson_value_t key;

	Assert(output->column_info != NULL || output->kind == MCDC_OUTPUT_COUNT);
	switch (output->kind)
	{
		case MCDC_OUTPUT_GROUP:
			key = OPERATOR_EXPR("$ifNull", make_field_reference(output->column_info),
								MCDC_NULL_VALUE);
			mcdc_append_field(keys, output->value_field, &key);
			break;
		case MCDC_OUTPUT_COUNT:
			add_count(group, output);
			break;
		case MCDC_OUTPUT_SUM:
		case MCDC_OUTPUT_AVG:
			add_sum(group, output);
			break;
		case MCDC_OUTPUT_MIN:
		case MCDC_OUTPUT_MAX:
			add_accumulator(group, output->value_field,
							output->kind == MCDC_OUTPUT_MIN ? "$min" : "$max",
							make_field_reference(output->column_info));
			break;
	}
}

static McdcOutputDecoder
make_output_decoder(McdcScanDescriptor *descriptor, const McdcAggregateOutput *item,
					int index)
{
	McdcOutputDecoder output = {.kind = item->kind,
								.value_field = psprintf("v%d", index),
								.count_field = psprintf("n%d", index),
								.magnitude_field = psprintf("m%d", index)};
	bool is_sum = mcdc_output_is_sum(output.kind);

	if (item->attnum == InvalidAttrNumber)
		return output;
	output.column_info = mcdc_get_column_info(descriptor, item->attnum);
	if (output.column_info->is_key && !is_sum)
		output.id_decoder = mcdc_id_decoder_create(output.column_info->column);
	else
		output.decoder = mcdc_decoder_create(
			is_sum ? NUMERICOID : output.column_info->type, -1, MCDC_BSON_NONE);
	return output;
}

/*
 * Appends an accumulator that is false if any of "columns" has a nonconforming value.
 */
static void
add_conformance_check(StringInfo group, McdcGroupStage *group_stage,
					  McdcScanDescriptor *descriptor, List *columns)
{
	McdcValueArray checks = {0};
	ListCell *cell;

	foreach(cell, columns)
	{
		const McdcColumnInfo *column_info =
			mcdc_get_column_info(descriptor, (AttrNumber) lfirst_int(cell));

		mcdc_value_array_append(&checks, make_conformance_expr(column_info));
		group_stage->needs_simple_collation |= mcdc_column_expects_strings(column_info);
	}
	if (checks.count > 0)
		add_accumulator(
			group, "conforming", "$min",
			mcdc_make_single_field_value("$and", mcdc_value_array_finish(&checks)));
}

McdcGroupStage *
mcdc_deparse_group_stage(McdcScanDescriptor *descriptor, List *columns, List *outputs)
{
	McdcGroupStage *group_stage = palloc0(sizeof(McdcGroupStage));
	StringInfoData group = mcdc_make_small_buffer();
	StringInfoData keys = mcdc_make_small_buffer();
	McdcValueArray stages = {0};
	bson_value_t id;

	mcdc_begin_doc(&group);
	mcdc_begin_doc(&keys);
	group_stage->output_count = list_length(outputs);
	group_stage->outputs =
		palloc(sizeof(McdcOutputDecoder) * group_stage->output_count);
	for (int i = 0; i < group_stage->output_count; i++)
	{
		group_stage->outputs[i] =
			make_output_decoder(descriptor, list_nth(outputs, i), i);
		group_stage->has_grouping_keys |=
			group_stage->outputs[i].kind == MCDC_OUTPUT_GROUP;
		add_output(&group, &keys, &group_stage->outputs[i]);
	}
	add_conformance_check(&group, group_stage, descriptor, columns);
	mcdc_end_doc(&keys, 0);
	id = group_stage->has_grouping_keys ? mcdc_make_doc_value((McdcDoc) keys.data) :
										  MCDC_NULL_VALUE;
	mcdc_append_field(&group, "_id", &id);
	mcdc_end_doc(&group, 0);

	mcdc_value_array_append(&stages,
							mcdc_make_single_field_value(
								"$group", mcdc_make_doc_value((McdcDoc) group.data)));
	group_stage->stages = mcdc_value_array_finish(&stages).value.v_doc.data;
	return group_stage;
}

static bson_value_t
get_field_or_null(McdcDoc doc, const char *name)
{
	bson_value_t value;

	return doc != NULL && mcdc_find_field(doc, name, &value) ? value : MCDC_NULL_VALUE;
}

static bool
decode_value(const McdcOutputDecoder *output, bson_value_t value, Datum *datum,
			 bool *isnull)
{
	if ((*isnull = value.value_type == BSON_TYPE_NULL))
		return true;
	if (output->id_decoder != NULL)
		return mcdc_try_decode_id(output->id_decoder, &value, datum);
	return mcdc_decode_value(output->decoder, &value, datum, isnull) <=
		   MCDC_DECODE_LOSSY;
}

/* Returns true if MongoDB computed "sum" without rounding. */
static bool
is_exact_sum(const McdcOutputDecoder *output, McdcDoc group, const bson_value_t *sum)
{
	bson_value_t magnitude = get_field_or_null(group, output->magnitude_field);
	McdcNumber number;

	/* A sum of integers that overflows becomes a double. */
	if (sum->value_type != BSON_TYPE_DECIMAL128)
		return sum->value_type != BSON_TYPE_DOUBLE;
	return mcdc_number_from_value(&magnitude, &number) &&
		   number.kind == MCDC_NUMBER_FINITE && number.ndigits < DECIMAL128_DIGITS;
}

static bool
decode_sum(const McdcOutputDecoder *output, McdcDoc group, Datum *datum, bool *isnull)
{
	bson_value_t sum = get_field_or_null(group, output->value_field);
	int64 count = mcdc_doc_get_int64(group, output->count_field);

	if ((*isnull = count == 0))
		return true;
	if (!is_exact_sum(output, group, &sum) || !decode_value(output, sum, datum, isnull))
		return false;
	if (output->kind == MCDC_OUTPUT_AVG)
		*datum = DirectFunctionCall2(numeric_div, *datum,
									 NumericGetDatum(int64_to_numeric(count)));
	else if (output->column_info->type == INT2OID ||
			 output->column_info->type == INT4OID)
		*datum = DirectFunctionCall1(numeric_int8, *datum);
	return true;
}

static bool
decode_output(const McdcOutputDecoder *output, McdcDoc group, Datum *datum,
			  bool *isnull)
{
	switch (output->kind)
	{
		case MCDC_OUTPUT_GROUP:
			return decode_value(output,
								get_field_or_null(mcdc_doc_get_document(group, "_id"),
												  output->value_field),
								datum, isnull);
		case MCDC_OUTPUT_COUNT:
			*datum = Int64GetDatum(mcdc_doc_get_int64(group, output->count_field));
			*isnull = false;
			return true;
		case MCDC_OUTPUT_SUM:
		case MCDC_OUTPUT_AVG:
			return decode_sum(output, group, datum, isnull);
		default:
			return decode_value(output, get_field_or_null(group, output->value_field),
								datum, isnull);
	}
}

bool
mcdc_decode_group(const McdcGroupStage *group_stage, McdcDoc group, Datum *values,
				  bool *nulls)
{
	bson_value_t conforming = get_field_or_null(group, "conforming");

	if (conforming.value_type == BSON_TYPE_BOOL && !conforming.value.v_bool)
		return false;
	for (int i = 0; i < group_stage->output_count; i++)
		if (!decode_output(&group_stage->outputs[i], group, &values[i], &nulls[i]))
			return false;
	return true;
}
