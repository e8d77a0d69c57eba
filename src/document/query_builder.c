/*
 * query_builder.c
 *		Builds MongoDB query filters and aggregation pipelines.
 *
 * A value that MongoDB could interpret as an operator or a pattern is always placed
 * under an explicit operator, so that data cannot change a query's meaning.
 */
#include "postgres.h"

#include "document/query_builder.h"

/* {"_id": {"$in": []}} */
const uint8 mcdc_query_match_none[] =
	"\x19\0\0\0\x03_id\0\x0F\0\0\0\x04$in\0\x05\0\0\0\0\0";

void
mcdc_value_array_append(McdcValueArray *values, bson_value_t value)
{
	if (values->count == 0)
	{
		values->array = mcdc_make_small_buffer();
		values->first = value;
		mcdc_begin_doc(&values->array);
	}
	mcdc_append_field(&values->array, mcdc_format_array_key(values->count++), &value);
}

bson_value_t
mcdc_value_array_finish(const McdcValueArray *values)
{
	StringInfoData array = values->count > 0 ? values->array : mcdc_make_small_buffer();

	if (values->count == 0)
		mcdc_begin_doc(&array);
	return mcdc_close_array(&array);
}

bson_value_t
mcdc_make_type_name_array(McdcBsonTypeSet types)
{
	McdcValueArray names = {0};

	for (McdcBsonType type = MCDC_BSON_DOUBLE; type <= MCDC_BSON_MAX_KEY; type++)
		if (types & MCDC_TYPE_BIT(type))
			mcdc_value_array_append(
				&names, mcdc_make_cstring_value(mcdc_get_bson_type_name(type)));
	return mcdc_value_array_finish(&names);
}

bool
mcdc_is_valid_in_operand(const bson_value_t *value)
{
	return value->value_type != BSON_TYPE_REGEX &&
		   value->value_type != BSON_TYPE_UNDEFINED &&
		   (value->value_type != BSON_TYPE_DOCUMENT ||
			value->value.v_doc.data_len == 5 || value->value.v_doc.data[5] != '$');
}

void
mcdc_append_query_operator(StringInfo filter, const char *name,
						   const char *operator_name, const bson_value_t *operand)
{
	int start;

	mcdc_append_field_header(filter, BSON_TYPE_DOCUMENT, name);
	start = mcdc_begin_doc(filter);
	mcdc_append_field(filter, operator_name, operand);
	mcdc_end_doc(filter, start);
}

void
mcdc_append_query_equality(StringInfo filter, const char *name,
						   const bson_value_t *value)
{
	/*
	 * MongoDB has a faster path for {name: value} than for $eq, and rejects
	 * undefined in both forms.
	 */
	if (value->value_type == BSON_TYPE_UNDEFINED)
		mcdc_append_query_operator(
			filter, name, "$type",
			&(bson_value_t){.value_type = BSON_TYPE_INT32,
							.value.v_int32 = BSON_TYPE_UNDEFINED});
	else if (value->value_type == BSON_TYPE_DOCUMENT ||
			 value->value_type == BSON_TYPE_REGEX)
		mcdc_append_query_operator(filter, name, "$eq", value);
	else
		mcdc_append_field(filter, name, value);
}

McdcDoc
mcdc_query_field(const char *field, bson_value_t condition)
{
	return mcdc_make_single_field_value(field, condition).value.v_doc.data;
}

McdcDoc
mcdc_query_operator(const char *field, const char *operator_name, bson_value_t value)
{
	StringInfoData query = mcdc_make_small_buffer();

	mcdc_begin_doc(&query);
	mcdc_append_query_operator(&query, field, operator_name, &value);
	return mcdc_close_doc(&query);
}

McdcDoc
mcdc_query_range(const char *field, bson_value_t low, bson_value_t high)
{
	return mcdc_query_field(field, mcdc_make_two_field_value("$gte", low, "$lt", high));
}

McdcDoc
mcdc_query_in(const char *field, const McdcValueArray *values)
{
	StringInfoData query;

	if (values->count == 0)
		return mcdc_query_match_none;
	if (values->count > 1)
		return mcdc_query_operator(field, "$in", mcdc_value_array_finish(values));
	query = mcdc_make_small_buffer();
	mcdc_begin_doc(&query);
	mcdc_append_query_equality(&query, field, &values->first);
	return mcdc_close_doc(&query);
}

McdcDoc
mcdc_query_types(const char *field, McdcBsonTypeSet types)
{
	return types ?
			   mcdc_query_operator(field, "$type", mcdc_make_type_name_array(types)) :
			   mcdc_query_match_none;
}

/*
 * Appends "query" to "clauses".  If its only field is "logical_operator", appends that
 * operator's operands instead.  An empty operand list in a user's filter is left for
 * MongoDB to reject.
 */
static void
append_flattened_clause(McdcValueArray *clauses, const char *logical_operator,
						McdcDoc query)
{
	McdcBsonIter iter = mcdc_iterate_fields(query);
	McdcField field;

	if (!mcdc_next_field(&iter, &field) || field.value.value_type != BSON_TYPE_ARRAY ||
		strcmp(field.name, logical_operator) != 0 || iter.next != iter.end ||
		field.value.value.v_doc.data_len == sizeof(mcdc_empty_doc))
	{
		mcdc_value_array_append(clauses, mcdc_make_doc_value(query));
		return;
	}
	iter = mcdc_iterate_fields(field.value.value.v_doc.data);
	while (mcdc_next_field(&iter, &field))
		mcdc_value_array_append(clauses, field.value);
}

McdcDoc
mcdc_query_combine(bool is_or, const McdcDoc *queries, int count)
{
	const char *logical_operator = is_or ? "$or" : "$and";
	McdcDoc absorbing = is_or ? NULL : mcdc_query_match_none;
	McdcDoc identity = is_or ? mcdc_query_match_none : NULL;
	McdcDoc last_clause = identity;
	McdcValueArray clauses = {0};
	int clause_count = 0;

	for (int i = 0; i < count; i++)
	{
		if (queries[i] == absorbing)
			return absorbing;
		if (queries[i] != identity)
		{
			last_clause = queries[i];
			clause_count++;
		}
	}
	if (clause_count <= 1)
		return last_clause;
	for (int i = 0; i < count; i++)
		if (queries[i] != identity)
			append_flattened_clause(&clauses, logical_operator, queries[i]);
	return mcdc_query_field(logical_operator, mcdc_value_array_finish(&clauses));
}

void
mcdc_append_stage(bson_t *pipeline, const bson_t *stage)
{
	mcdc_bson_append_doc(pipeline, mcdc_format_array_key(bson_count_keys(pipeline)),
						 bson_get_data(stage));
}

void
mcdc_append_named_stage(bson_t *pipeline, const char *name, McdcDoc argument)
{
	bson_t *stage;

	if (argument == NULL)
		return;
	stage = mcdc_bson_new();
	mcdc_bson_append_doc(stage, name, argument);
	mcdc_append_stage(pipeline, stage);
}

void
mcdc_append_stages(bson_t *pipeline, McdcDoc stages)
{
	bson_iter_t iter;

	mcdc_doc_iter_init(stages ? stages : mcdc_empty_doc, &iter);
	while (bson_iter_next(&iter))
		mcdc_bson_append_doc(pipeline, mcdc_format_array_key(bson_count_keys(pipeline)),
							 mcdc_iter_get_document(&iter));
}

static bool
is_allowed_in_match(const char *name, bool is_first_stage)
{
	static const char *const find_only_operators[] = {"$where", "$near", "$nearSphere",
													  "$geoNear"};

	for (int i = 0; i < lengthof(find_only_operators); i++)
		if (strcmp(name, find_only_operators[i]) == 0)
			return false;
	return is_first_stage || strcmp(name, "$text") != 0;
}

bool
mcdc_is_valid_match_stage(McdcDoc query, bool is_first_stage)
{
	bson_iter_t iter;

	mcdc_doc_iter_init(query ? query : mcdc_empty_doc, &iter);
	while (bson_iter_next(&iter))
		if (!is_allowed_in_match(bson_iter_key(&iter), is_first_stage) ||
			!mcdc_is_valid_match_stage(mcdc_iter_get_document(&iter), is_first_stage))
			return false;
	return true;
}
