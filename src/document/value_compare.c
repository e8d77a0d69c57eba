/*
 * value_compare.c
 *		Equality and ordering of BSON values.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "document/bson_type.h"
#include "document/number.h"
#include "document/value_compare.h"

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* MongoDB's sort order of types.  Types of equal rank are compared by value.  */
static const uint8 type_ranks[MCDC_BSON_TYPE_COUNT] = {
	[MCDC_BSON_MIN_KEY] = 1,
	[MCDC_BSON_UNDEFINED] = 2,
	[MCDC_BSON_NULL] = 3,
	[MCDC_BSON_INT] = 4,
	[MCDC_BSON_LONG] = 4,
	[MCDC_BSON_DOUBLE] = 4,
	[MCDC_BSON_DECIMAL] = 4,
	[MCDC_BSON_STRING] = 5,
	[MCDC_BSON_SYMBOL] = 5,
	[MCDC_BSON_OBJECT] = 6,
	[MCDC_BSON_ARRAY] = 7,
	[MCDC_BSON_BINARY] = 8,
	[MCDC_BSON_UUID] = 8,
	[MCDC_BSON_OBJECT_ID] = 9,
	[MCDC_BSON_BOOL] = 10,
	[MCDC_BSON_DATE] = 11,
	[MCDC_BSON_TIMESTAMP] = 12,
	[MCDC_BSON_REGEX] = 13,
	[MCDC_BSON_DB_POINTER] = 14,
	[MCDC_BSON_JAVASCRIPT] = 15,
	[MCDC_BSON_JAVASCRIPT_WITH_SCOPE] = 16,
	[MCDC_BSON_MAX_KEY] = 17,
};

static int
compare_type_ranks(const bson_value_t *a, const bson_value_t *b)
{
	return type_ranks[mcdc_get_bson_type(a)] - type_ranks[mcdc_get_bson_type(b)];
}

static int
compare_strings(const char *a, uint32 length_a, const char *b, uint32 length_b)
{
	int order = memcmp(a, b, Min(length_a, length_b));

	return order != 0 ? order : COMPARE(length_a, length_b);
}

static int
compare_docs(McdcDoc a, McdcDoc b)
{
	McdcBsonIter iter_a = mcdc_iterate_fields(a);
	McdcBsonIter iter_b = mcdc_iterate_fields(b);
	int order = 0;

	check_stack_depth();
	while (order == 0)
	{
		McdcField field_a;
		McdcField field_b;
		bool has_field_a = mcdc_next_field(&iter_a, &field_a);
		bool has_field_b = mcdc_next_field(&iter_b, &field_b);

		if (!has_field_a || !has_field_b)
			return has_field_a - has_field_b;
		order = compare_type_ranks(&field_a.value, &field_b.value);
		if (order == 0)
			order = strcmp(field_a.name, field_b.name);
		if (order == 0)
			order = mcdc_compare_values(&field_a.value, &field_b.value);
	}
	return order;
}

static int
compare_binaries(const bson_value_t *a, const bson_value_t *b)
{
	/* The stored length of the deprecated subtype 2 includes a second length word. */
	uint32 length_a =
		a->value.v_binary.data_len +
		(a->value.v_binary.subtype == BSON_SUBTYPE_BINARY_DEPRECATED ? 4 : 0);
	uint32 length_b =
		b->value.v_binary.data_len +
		(b->value.v_binary.subtype == BSON_SUBTYPE_BINARY_DEPRECATED ? 4 : 0);

	if (length_a != length_b)
		return COMPARE(length_a, length_b);
	if (a->value.v_binary.subtype != b->value.v_binary.subtype)
		return COMPARE(a->value.v_binary.subtype, b->value.v_binary.subtype);
	return memcmp(a->value.v_binary.data, b->value.v_binary.data,
				  a->value.v_binary.data_len);
}

static int
compare_db_pointers(const bson_value_t *a, const bson_value_t *b)
{
	int order = COMPARE(a->value.v_dbpointer.collection_len,
						b->value.v_dbpointer.collection_len);

	if (order == 0)
		order = memcmp(a->value.v_dbpointer.collection, b->value.v_dbpointer.collection,
					   a->value.v_dbpointer.collection_len);
	if (order == 0)
		order = bson_oid_compare(&a->value.v_dbpointer.oid, &b->value.v_dbpointer.oid);
	return order;
}

int
mcdc_compare_values(const bson_value_t *a, const bson_value_t *b)
{
	int order = compare_type_ranks(a, b);

	if (order != 0)
		return order;
	switch (a->value_type)
	{
		case BSON_TYPE_INT32:
		case BSON_TYPE_INT64:
		case BSON_TYPE_DOUBLE:
		case BSON_TYPE_DECIMAL128:
			return mcdc_compare_numbers(a, b);
		case BSON_TYPE_UTF8:
		case BSON_TYPE_SYMBOL:
		case BSON_TYPE_CODE:
			return compare_strings(a->value.v_utf8.str, a->value.v_utf8.len,
								   b->value.v_utf8.str, b->value.v_utf8.len);
		case BSON_TYPE_DOCUMENT:
		case BSON_TYPE_ARRAY:
			return compare_docs(a->value.v_doc.data, b->value.v_doc.data);
		case BSON_TYPE_BINARY:
			return compare_binaries(a, b);
		case BSON_TYPE_OID:
			return bson_oid_compare(&a->value.v_oid, &b->value.v_oid);
		case BSON_TYPE_BOOL:
			return a->value.v_bool - b->value.v_bool;
		case BSON_TYPE_DATE_TIME:
			return COMPARE(a->value.v_datetime, b->value.v_datetime);
		case BSON_TYPE_TIMESTAMP:
			order =
				COMPARE(a->value.v_timestamp.timestamp, b->value.v_timestamp.timestamp);
			return order != 0 ? order :
								COMPARE(a->value.v_timestamp.increment,
										b->value.v_timestamp.increment);
		case BSON_TYPE_REGEX:
			order = strcmp(a->value.v_regex.regex, b->value.v_regex.regex);
			return order != 0 ?
					   order :
					   strcmp(a->value.v_regex.options, b->value.v_regex.options);
		case BSON_TYPE_DBPOINTER:
			return compare_db_pointers(a, b);
		case BSON_TYPE_CODEWSCOPE:
			order = compare_strings(
				a->value.v_codewscope.code, a->value.v_codewscope.code_len,
				b->value.v_codewscope.code, b->value.v_codewscope.code_len);
			return order != 0 ? order :
								compare_docs(a->value.v_codewscope.scope_data,
											 b->value.v_codewscope.scope_data);
		default:
			return 0;
	}
}

static void
append_doc_equality_key(StringInfo out, McdcDoc doc)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	check_stack_depth();
	while (mcdc_next_field(&iter, &field))
	{
		mcdc_append_equality_key(out, &field.value);
		appendBinaryStringInfo(out, field.name, field.name_length + 1);
	}
	appendStringInfoChar(out, BSON_TYPE_EOD);
}

void
mcdc_append_equality_key(StringInfo out, const bson_value_t *value)
{
	bson_value_t normalized = *value;

	if (mcdc_bson_type_is_number(mcdc_get_bson_type(value)))
		normalized = mcdc_normalize_number(value);
	else if (value->value_type == BSON_TYPE_SYMBOL)
		normalized.value_type = BSON_TYPE_UTF8;
	appendStringInfoChar(out, (char) normalized.value_type);

	if (mcdc_value_get_document(value) != NULL)
		append_doc_equality_key(out, value->value.v_doc.data);
	else if (value->value_type == BSON_TYPE_CODEWSCOPE)
	{
		normalized = mcdc_make_string_value(value->value.v_codewscope.code,
											value->value.v_codewscope.code_len);
		mcdc_append_field_payload(out, &normalized);
		append_doc_equality_key(out, value->value.v_codewscope.scope_data);
	}
	else
		mcdc_append_field_payload(out, &normalized);
}

bool
mcdc_values_identical(const bson_value_t *a, const bson_value_t *b)
{
	StringInfoData payloads;
	int a_length;

	if (a->value_type != b->value_type)
		return false;
	if (mcdc_value_get_document(a) != NULL)
		return a->value.v_doc.data_len == b->value.v_doc.data_len &&
			   memcmp(a->value.v_doc.data, b->value.v_doc.data,
					  a->value.v_doc.data_len) == 0;
	if (mcdc_value_is_string(a))
		return a->value.v_utf8.len == b->value.v_utf8.len &&
			   memcmp(a->value.v_utf8.str, b->value.v_utf8.str, a->value.v_utf8.len) ==
				   0;

	payloads = mcdc_make_small_buffer();
	mcdc_append_field_payload(&payloads, a);
	a_length = payloads.len;
	mcdc_append_field_payload(&payloads, b);
	return payloads.len == 2 * a_length &&
		   memcmp(payloads.data, payloads.data + a_length, a_length) == 0;
}
