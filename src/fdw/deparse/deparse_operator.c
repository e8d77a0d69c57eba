/*
 * deparse_operator.c
 *		Deparses equality and NULL tests, and dispatches the other operators by type
 *		category.
 *
 * MongoDB applies an operator to each element of an array, so a negated operator can
 * wrongly exclude arrays. If the column accepts arrays, they get their own $or branch.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/float.h"
#include "utils/uuid.h"

#include "fdw/deparse/deparse_internal.h"
#include "fdw/deparse/deparse_monotonic.h"
#include "fdw/deparse/query_normalizer.h"

#define TYPE(name) MCDC_TYPE_BIT(MCDC_BSON_##name)

const char *
mcdc_get_query_operator_name(McdcQualOperator op)
{
	static const char *const names[] = {"$lt", "$lte", "$gte", "$gt", "$eq", "$ne"};

	Assert(op < lengthof(names));
	return names[op];
}

McdcDoc
mcdc_mark_not_pushable(McdcColumnComparison *comparison)
{
	comparison->lossy = true;
	return NULL;
}

bool
mcdc_request_simple_collation(McdcColumnComparison *comparison)
{
	return comparison->simple_collation =
			   mcdc_can_use_simple_collation(comparison->reader);
}

void
mcdc_add_candidate(McdcCandidateValues *candidates, bson_value_t value, bool exact)
{
	if (!candidates->collects_exact)
		mcdc_value_array_append(&candidates->values, value);
	else if (exact)
		mcdc_value_array_append(&candidates->exact, value);
}

void
mcdc_add_candidate_query(McdcCandidateValues *candidates, McdcDoc query)
{
	candidates->queries = lappend(candidates->queries, unconstify(uint8 *, query));
}

static bson_value_t
make_binary_value(const void *bytes, int length, bson_subtype_t subtype)
{
	return (bson_value_t){.value_type = BSON_TYPE_BINARY,
						  .value.v_binary = {.data = unconstify(void *, bytes),
											 .data_len = length,
											 .subtype = subtype}};
}

/* Returns a binary value that consists of "length" copies of "byte". */
static bson_value_t
make_filled_binary_value(uint8 byte, int length, bson_subtype_t subtype)
{
	return make_binary_value(memset(palloc(length), byte, length), length, subtype);
}

/* MongoDB sorts binary values by length, then by subtype, then by their bytes. */
static void
add_binary_candidates(McdcColumnComparison *comparison, Datum value,
					  McdcCandidateValues *candidates)
{
	const char *field = comparison->column_info->field;
	const bytea *bytes = DatumGetByteaPP(value);
	int length = (int) VARSIZE_ANY_EXHDR(bytes);
	bson_value_t object_id = {.value_type = BSON_TYPE_OID};

	if (length > MCDC_MAX_QUERY_SIZE)
	{
		candidates->types |= TYPE(BINARY);
		return;
	}
	for (int subtype = BSON_SUBTYPE_BINARY; subtype <= BSON_SUBTYPE_MD5; subtype++)
		mcdc_add_candidate(
			candidates, make_binary_value(VARDATA_ANY(bytes), length, subtype), true);
	if (length == sizeof(bson_oid_t))
	{
		memcpy(&object_id.value.v_oid, VARDATA_ANY(bytes), length);
		mcdc_add_candidate(candidates, object_id, true);
	}

	/* One range for each length covers the 250 other subtypes. */
	if (bms_is_member(length, candidates->binary_lengths))
		return;
	candidates->binary_lengths = bms_add_member(candidates->binary_lengths, length);
	if (list_length(candidates->queries) >= MCDC_MAX_RANGE_BRANCHES)
		candidates->types |= TYPE(BINARY);
	else
		mcdc_add_candidate_query(
			candidates,
			mcdc_query_field(
				field,
				mcdc_make_two_field_value(
					"$gt", make_filled_binary_value(0xFF, length, BSON_SUBTYPE_MD5),
					"$lt",
					make_filled_binary_value(0, length + 1, BSON_SUBTYPE_BINARY))));
}

/* Returns false if the candidates are too large for a query. */
static bool
collect_candidates(McdcColumnComparison *comparison, McdcCandidateValues *candidates)
{
	for (int i = 0; i < comparison->count; i++)
	{
		Datum value = comparison->values[i];

		CHECK_FOR_INTERRUPTS();
		switch (comparison->column_info->category)
		{
			case MCDC_CATEGORY_NUMBER:
				mcdc_add_number_candidates(comparison, value, candidates);
				break;
			case MCDC_CATEGORY_DATETIME:
				mcdc_add_datetime_candidates(comparison, value, candidates);
				break;
			case MCDC_CATEGORY_BOOLEAN:
				mcdc_add_candidate(candidates,
								   mcdc_make_bool_value(DatumGetBool(value)), true);
				break;
			case MCDC_CATEGORY_UUID:
				mcdc_add_uuid_candidates(comparison, value, candidates);
				break;
			case MCDC_CATEGORY_BINARY:
				add_binary_candidates(comparison, value, candidates);
				break;
			default:
				mcdc_add_text_candidates(comparison, value, candidates);
				break;
		}
		if (candidates->values.array.len + candidates->exact.array.len >
			MCDC_MAX_QUERY_SIZE)
			return false;
	}
	return true;
}

McdcDoc
mcdc_deparse_equal(McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	McdcCandidateValues candidates = {0};
	McdcDoc *queries;
	int count = 0;
	ListCell *cell;

	if (!collect_candidates(comparison, &candidates))
		return mcdc_mark_not_pushable(comparison);
	if (comparison->allows_subset && candidates.values.count > 0)
		return mcdc_query_in(column_info->field, &candidates.values);
	if (candidates.types & column_info->expected_types)
		comparison->lossy = true;
	queries = palloc(sizeof(McdcDoc) * (list_length(candidates.queries) + 2));
	queries[count++] = mcdc_query_in(column_info->field, &candidates.values);
	queries[count++] = mcdc_query_types(column_info->field, candidates.types);
	foreach(cell, candidates.queries)
		queries[count++] = lfirst(cell);
	return mcdc_query_combine(true, queries, count);
}

/*
 * Matches the values that a MongoDB comparison with null can match, although the column
 * does not decode them to NULL.
 */
static McdcDoc
deparse_non_null_matching_null(const McdcColumnInfo *column_info)
{
	if (column_info->category != MCDC_CATEGORY_NONE &&
		column_info->category != MCDC_CATEGORY_TEXT)
		return mcdc_query_match_none;
	return mcdc_query_types(column_info->field, TYPE(ARRAY) | TYPE(UNDEFINED));
}

static McdcDoc
deparse_is_not_null(const McdcColumnInfo *column_info)
{
	if (column_info->is_key || column_info->has_array_index ||
		mcdc_has_json_source(column_info))
		return mcdc_query_operator(column_info->field, "$exists",
								   mcdc_make_bool_value(true));
	return mcdc_query_or(
		mcdc_query_operator(column_info->field, "$ne", MCDC_NULL_VALUE),
		deparse_non_null_matching_null(column_info));
}

static McdcDoc
deparse_not_equal(McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	McdcCandidateValues candidates = {.collects_exact = true};

	if (comparison->count == 0)
		return NULL;
	if (mcdc_has_json_source(column_info))
		return deparse_is_not_null(column_info);
	if (column_info->has_array_index || ((column_info->category == MCDC_CATEGORY_ENUM ||
										  mcdc_column_expects_strings(column_info)) &&
										 !mcdc_request_simple_collation(comparison)))
		return mcdc_mark_not_pushable(comparison);

	if (!collect_candidates(comparison, &candidates))
		return mcdc_mark_not_pushable(comparison);
	if (candidates.queries != NIL || (candidates.types & column_info->expected_types))
		comparison->lossy = true;
	if (!column_info->is_key)
		mcdc_value_array_append(&candidates.exact, MCDC_NULL_VALUE);
	return mcdc_query_or(
		mcdc_query_operator(column_info->field, "$nin",
							mcdc_value_array_finish(&candidates.exact)),
		deparse_non_null_matching_null(column_info));
}

/* Matches null, a missing field and every value that may be a type mismatch. */
static McdcDoc
deparse_null_or_mismatch(const McdcColumnInfo *column_info)
{
	StringInfoData conformance_test = mcdc_make_small_buffer();
	bson_value_t types = mcdc_make_type_name_array(column_info->expected_types);

	mcdc_begin_doc(&conformance_test);
	mcdc_append_field(&conformance_test, "$type", &types);
	if (column_info->min_value.value_type != BSON_TYPE_EOD)
	{
		mcdc_append_field(&conformance_test, "$gte", &column_info->min_value);
		mcdc_append_field(&conformance_test, "$lte", &column_info->max_value);
	}
	mcdc_end_doc(&conformance_test, 0);
	return mcdc_query_or(
		mcdc_query_operator(column_info->field, "$not",
							mcdc_make_doc_value((McdcDoc) conformance_test.data)),
		mcdc_query_types(column_info->field, TYPE(ARRAY)));
}

McdcDoc
mcdc_deparse_array_ancestors(const char *field)
{
	McdcDoc query = mcdc_query_match_none;

	for (const char *dot = strchr(field, '.'); dot != NULL; dot = strchr(dot + 1, '.'))
		query = mcdc_query_or(
			query, mcdc_query_types(pnstrdup(field, dot - field), TYPE(ARRAY)));
	return query;
}

static McdcDoc
deparse_is_null(McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	McdcDoc query;

	if (column_info->is_key)
		return mcdc_query_operator(column_info->field, "$exists",
								   mcdc_make_bool_value(false));

	/* These operands are also NULL for some fields that have a value. */
	if (column_info->source == MCDC_SOURCE_JSON_WRAPPER ||
		(mcdc_has_json_source(column_info) && column_info->has_array_index))
		return mcdc_mark_not_pushable(comparison);
	if (!column_info->has_extra_column || column_info->accepts_any_value)
		query = mcdc_query_or(
			mcdc_query_operator(column_info->field, "$eq", MCDC_NULL_VALUE),
			mcdc_query_types(column_info->field, TYPE(UNDEFINED)));
	else if (column_info->has_conforming_values)
		query = deparse_null_or_mismatch(column_info);
	else
		return mcdc_mark_not_pushable(comparison);
	return mcdc_query_or(query, mcdc_deparse_array_ancestors(column_info->field));
}

static McdcDoc
deparse_range(McdcColumnComparison *comparison)
{
	switch (comparison->column_info->category)
	{
		case MCDC_CATEGORY_NUMBER:
			return mcdc_deparse_number_range(comparison);
		case MCDC_CATEGORY_DATETIME:
			return mcdc_deparse_datetime_range(comparison);
		case MCDC_CATEGORY_TEXT:
			return mcdc_deparse_text_range(comparison);
		default:
			return mcdc_query_operator(
				comparison->column_info->field,
				mcdc_get_query_operator_name(comparison->op),
				mcdc_make_bool_value(DatumGetBool(comparison->values[0])));
	}
}

/* Returns the types that the operand can convert, in addition to null and undefined. */
static McdcBsonTypeSet
get_convertible_types(const McdcColumnInfo *column_info)
{
	switch (column_info->category)
	{
		case MCDC_CATEGORY_NUMBER:
			return MCDC_NUMBER_TYPES;
		case MCDC_CATEGORY_BOOLEAN:
			return TYPE(BOOL);
		case MCDC_CATEGORY_DATETIME:
			return TYPE(DATE) | TYPE(TIMESTAMP);
		case MCDC_CATEGORY_UUID:
			return TYPE(BINARY) | MCDC_STRING_TYPES |
				   (column_info->bson_type == MCDC_BSON_OBJECT_ID ? TYPE(OBJECT_ID) :
																	0);
		case MCDC_CATEGORY_BINARY:
			return TYPE(BINARY) | TYPE(OBJECT_ID);
		case MCDC_CATEGORY_ENUM:
			return MCDC_STRING_TYPES;
		default:
			return MCDC_ALL_TYPES;
	}
}

McdcDoc
mcdc_deparse_type_mismatches(const McdcColumnInfo *column_info)
{
	const char *field = column_info->field;
	McdcBsonTypeSet types = MCDC_ALL_TYPES & ~get_convertible_types(column_info) &
							~(TYPE(ARRAY) | TYPE(NULL) | TYPE(UNDEFINED));
	bson_subtype_t min_uuid_subtype =
		column_info->transforms.legacy_uuid_type == MCDC_BSON_NONE ?
			BSON_SUBTYPE_UUID :
			BSON_SUBTYPE_UUID_DEPRECATED;

	/* An "extra" column turns a mismatch into NULL, which satisfies no comparison. */
	if (column_info->source == MCDC_SOURCE_JSON_WRAPPER ||
		(column_info->has_extra_column && !column_info->is_key &&
		 !mcdc_has_json_source(column_info)))
		return mcdc_query_match_none;
	if (column_info->category != MCDC_CATEGORY_UUID)
		return mcdc_query_types(field, types);
	return mcdc_query_combine(
		true,
		(McdcDoc[]){
			mcdc_query_types(field, types),
			mcdc_query_operator(
				field, "$lt", make_filled_binary_value(0, UUID_LEN, min_uuid_subtype)),
			mcdc_query_operator(
				field, "$gt",
				make_filled_binary_value(0xFF, UUID_LEN, BSON_SUBTYPE_UUID))},
		3);
}

/* Appends to the open document "conditions" that a value is not at least "minimum". */
static void
exclude_type_bracket(StringInfo conditions, bson_value_t minimum)
{
	mcdc_append_query_operator(conditions, "$not", "$gte", &minimum);
}

/*
 * Matches the arrays of arrays, whose innermost values are the elements of an array
 * column. A test for that type would scan the whole index, so this excludes the element
 * types that are common in the column. Other types only cause additional matches.
 */
static McdcDoc
deparse_nested_arrays(const McdcColumnInfo *column_info)
{
	McdcBsonTypeSet types = get_convertible_types(column_info);
	StringInfoData conditions = mcdc_open_doc();

	if (types & TYPE(STRING))
		exclude_type_bracket(&conditions, mcdc_make_cstring_value(""));
	if (types & TYPE(DOUBLE))
		exclude_type_bracket(&conditions,
							 mcdc_make_double_value(-get_float8_infinity()));
	if (types & TYPE(OBJECT_ID))
		exclude_type_bracket(&conditions, (bson_value_t){.value_type = BSON_TYPE_OID});
	if (types & TYPE(BINARY))
		exclude_type_bracket(&conditions,
							 make_binary_value("", 0, BSON_SUBTYPE_BINARY));
	if (types == TYPE(BOOL))
		exclude_type_bracket(&conditions, mcdc_make_bool_value(false));
	if (column_info->category == MCDC_CATEGORY_DATETIME)
		exclude_type_bracket(&conditions, mcdc_make_date_value(PG_INT64_MIN));

	/* This is the index key of a missing field. */
	mcdc_append_field(&conditions, "$ne", &MCDC_NULL_VALUE);
	return mcdc_query_operator(column_info->field, "$elemMatch",
							   mcdc_make_doc_value(mcdc_close_doc(&conditions)));
}

/* Matches the values that can satisfy any comparison because of the operand's source.
 */
static McdcDoc
deparse_indirect_values(const McdcColumnInfo *column_info)
{
	/* A real[] column also accepts binary vectors. */
	if (column_info->source == MCDC_SOURCE_ELEMENT)
		return mcdc_query_or(
			deparse_nested_arrays(column_info),
			mcdc_query_types(column_info->field,
							 column_info->type == FLOAT4OID ? TYPE(BINARY) : 0));

	/* A cast of the text form parses strings, and reads 0 and 1 as booleans. */
	if (column_info->source != MCDC_SOURCE_JSON_TEXT ||
		column_info->category == MCDC_CATEGORY_TEXT)
		return mcdc_query_match_none;
	return mcdc_query_types(column_info->field,
							TYPE(STRING) |
								(column_info->type == BOOLOID ? MCDC_NUMBER_TYPES : 0));
}

/* Returns true if the operand is a cast that rounds numbers. */
static bool
rounds_numbers(const McdcColumnInfo *column_info)
{
	if (column_info->type == FLOAT4OID || column_info->type == FLOAT8OID)
		return mcdc_has_json_source(column_info);
	return column_info->source == MCDC_SOURCE_JSON &&
		   column_info->expected_types == MCDC_INTEGER_TYPES;
}

static McdcDoc
deparse_direct_values(McdcColumnComparison *comparison)
{
	if (comparison->function != NULL)
		return mcdc_deparse_monotonic(comparison);
	if (comparison->op == MCDC_QUAL_NE)
		return deparse_not_equal(comparison);
	if (comparison->op > MCDC_QUAL_NE)
		return mcdc_deparse_pattern(comparison);
	if (rounds_numbers(comparison->column_info))
		return mcdc_deparse_rounded_number(comparison);
	return comparison->op == MCDC_QUAL_EQ ? mcdc_deparse_equal(comparison) :
											deparse_range(comparison);
}

McdcDoc
mcdc_deparse_comparison(McdcColumnComparison *comparison)
{
	McdcDoc query;

	if (comparison->op == MCDC_QUAL_IS_NULL)
		return deparse_is_null(comparison);
	if (comparison->op == MCDC_QUAL_IS_NOT_NULL)
		return deparse_is_not_null(comparison->column_info);
	query = deparse_direct_values(comparison);
	if (comparison->allows_subset || comparison->count == 0 ||
		comparison->op == MCDC_QUAL_NE)
		return query;
	return mcdc_query_or(query, deparse_indirect_values(comparison->column_info));
}
