/*
 * to_jsonb.c
 *		Converts BSON to jsonb.
 *
 * This file writes the on-disk format described in utils/jsonb.h directly, byte for
 * byte as PostgreSQL would.  pushJsonbValue() allocates memory for every node and is
 * several times slower.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "base/compat.h"
#include "convert/json/extended_json.h"
#include "convert/json/jsonb_writer.h"
#include "convert/json/plain_scalar.h"
#include "convert/json/to_jsonb.h"
#include "document/string_escape.h"

/* Objects with up to this many fields use stack arrays and insertion sort. */
#define MAX_STACK_FIELDS 16

/* Each "out" in this file is the buffer of one of these. */
typedef struct JsonbOutput
{
	StringInfoData buffer; /* must be first */
	bool is_plain;
} JsonbOutput;

static pg_attribute_always_inline JEntry write_value(StringInfo out,
													 const bson_value_t *value,
													 int depth);

/* Keeps duplicate names in document order, which is their order in memory. */
static int
compare_fields(const void *a, const void *b)
{
	const McdcField *field_a = *(const McdcField *const *) a;
	const McdcField *field_b = *(const McdcField *const *) b;
	int order = mcdc_compare_field_names(field_a, field_b);

	return order != 0 ? order : (field_a > field_b) - (field_a < field_b);
}

static inline void
sort_fields(McdcField **sorted, McdcField *fields, int count)
{
	for (int i = 0; i < count; i++)
	{
		int insert_index = i;

		while (count <= MAX_STACK_FIELDS && insert_index > 0 &&
			   mcdc_compare_field_names(sorted[insert_index - 1], &fields[i]) > 0)
		{
			sorted[insert_index] = sorted[insert_index - 1];
			insert_index--;
		}
		sorted[insert_index] = &fields[i];
	}
	if (count > MAX_STACK_FIELDS)
		qsort(sorted, count, sizeof(McdcField *), compare_fields);
}

/*
 * Adds a suffix to each duplicate name in "sorted", because jsonb keys are unique.
 * Returns true if any field was renamed.
 */
static inline bool
rename_duplicates(McdcField **sorted, int count)
{
	bool renamed = false;

	for (int first = 0, i = 1; i < count; i++)
	{
		if (likely(mcdc_compare_field_names(sorted[first], sorted[i]) != 0))
		{
			first = i;
			continue;
		}
		sorted[i]->name =
			psprintf("%s" MCDC_ESCAPE_CHARACTER "00%d", sorted[i]->name, i - first + 1);
		sorted[i]->name_length = strlen(sorted[i]->name);
		renamed = true;
	}
	return renamed;
}

static JEntry
write_object(StringInfo out, McdcField *fields, int count, int depth)
{
	McdcField *stack_fields[MAX_STACK_FIELDS];
	McdcField **sorted =
		count <= MAX_STACK_FIELDS ? stack_fields : palloc(sizeof(McdcField *) * count);
	McdcJsonbWriter object =
		mcdc_jsonb_begin_container(out, JB_FOBJECT | count, count * 2);

	sort_fields(sorted, fields, count);
	if (rename_duplicates(sorted, count))
		qsort(sorted, count, sizeof(McdcField *), compare_fields);

	for (int i = 0; i < count; i++)
		mcdc_jsonb_add_entry(
			out, &object,
			mcdc_jsonb_write_bytes(out, sorted[i]->name, sorted[i]->name_length));
	for (int i = 0; i < count; i++)
		mcdc_jsonb_add_entry(out, &object, write_value(out, &sorted[i]->value, depth));
	if (sorted != stack_fields)
		pfree(sorted);
	return JENTRY_ISCONTAINER;
}

static JEntry
write_document(StringInfo out, McdcDoc doc, int depth)
{
	McdcField stack_fields[MAX_STACK_FIELDS + 1];
	McdcField *fields = stack_fields;
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	int count = 0;

	mcdc_check_depth(depth);
	while (mcdc_next_field(&iter, &fields[count]))
	{
		McdcField *field = &fields[count++];

		if (field->name[0] == '$' ||
			!mcdc_is_plain_ascii(field->name, field->name_length))
			mcdc_escape_field_name(field);
		if (count == MAX_STACK_FIELDS + 1)
			fields = memcpy(palloc(sizeof(McdcField) * (mcdc_count_fields(doc) + 1)),
							stack_fields, sizeof(stack_fields));
	}
	write_object(out, fields, count, depth);
	if (fields != stack_fields)
		pfree(fields);
	return JENTRY_ISCONTAINER;
}

static JEntry
write_array(StringInfo out, McdcDoc doc, int depth)
{
	int count = mcdc_count_fields(doc);
	McdcJsonbWriter array = mcdc_jsonb_begin_container(out, JB_FARRAY | count, count);
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	mcdc_check_depth(depth);
	while (mcdc_next_field(&iter, &field))
		mcdc_jsonb_add_entry(out, &array, write_value(out, &field.value, depth));
	return JENTRY_ISCONTAINER;
}

static inline JEntry
write_number(StringInfo out, const bson_value_t *value)
{
	int min_scale = value->value_type == BSON_TYPE_DOUBLE ? 1 : 0;
	int start;

	mcdc_jsonb_pad_to_int(out);
	start = mcdc_jsonb_reserve_bytes(out, MCDC_MAX_NUMERIC_SIZE);
	out->len = start + mcdc_value_to_numeric(value, min_scale, out->data + start);
	return JENTRY_ISNUMERIC;
}

static inline JEntry
write_string(StringInfo out, const char *string, int length)
{
	if (!mcdc_is_plain_ascii(string, length))
		string = mcdc_escape_string(string, &length);
	return mcdc_jsonb_write_bytes(out, string, length);
}

static JEntry
write_plain_scalar(StringInfo out, const JsonbValue *plain)
{
	if (plain->type == jbvNull)
		return JENTRY_ISNULL;
	if (plain->type == jbvString)
		return mcdc_jsonb_write_bytes(out, plain->val.string.val,
									  plain->val.string.len);
	mcdc_jsonb_pad_to_int(out);
	(void) mcdc_jsonb_write_bytes(out, (const char *) plain->val.numeric,
								  (int) VARSIZE(plain->val.numeric));
	return JENTRY_ISNUMERIC;
}

static pg_noinline JEntry
write_type_wrapper(StringInfo out, const bson_value_t *value, int depth)
{
	McdcTypeWrapper wrapper;
	JsonbValue plain;

	if (((JsonbOutput *) out)->is_plain)
	{
		if (value->value_type == MCDC_TYPE_WRAPPED_LONG)
			return write_number(out, &(bson_value_t){.value_type = BSON_TYPE_INT64,
													 .value = value->value});
		if (mcdc_convert_to_plain(value, &plain))
			return write_plain_scalar(out, &plain);
	}
	mcdc_to_extended_json(value, &wrapper);
	Assert(wrapper.field_count <= lengthof(wrapper.fields));
	return write_object(out, wrapper.fields, wrapper.field_count, depth);
}

/* Writes "value" at nesting level "depth", and returns its JEntry type bits. */
static pg_attribute_always_inline JEntry
write_value(StringInfo out, const bson_value_t *value, int depth)
{
	switch (value->value_type)
	{
		case BSON_TYPE_UTF8:
			return write_string(out, value->value.v_utf8.str, value->value.v_utf8.len);
		case BSON_TYPE_DOUBLE:
			if (!isfinite(value->value.v_double))
				return write_type_wrapper(out, value, depth);
			return write_number(out, value);
		case BSON_TYPE_INT32:
		case BSON_TYPE_INT64:
			return write_number(out, value);
		case BSON_TYPE_BOOL:
			return value->value.v_bool ? JENTRY_ISBOOL_TRUE : JENTRY_ISBOOL_FALSE;
		case BSON_TYPE_NULL:
			return JENTRY_ISNULL;
		case BSON_TYPE_DOCUMENT:
			return write_document(out, value->value.v_doc.data, depth + 1);
		case BSON_TYPE_ARRAY:
			return write_array(out, value->value.v_doc.data, depth + 1);
		default:
			return write_type_wrapper(out, value, depth);
	}
}

static bool
is_json_scalar(const bson_value_t *value)
{
	switch (value->value_type)
	{
		case BSON_TYPE_UTF8:
		case BSON_TYPE_INT32:
		case BSON_TYPE_INT64:
		case BSON_TYPE_BOOL:
		case BSON_TYPE_NULL:
			return true;
		default:
			return value->value_type == BSON_TYPE_DOUBLE &&
				   isfinite(value->value.v_double);
	}
}

static Jsonb *
build_jsonb(const bson_value_t *value, bool is_plain)
{
	uint32 bson_size = mcdc_value_get_document(value) ? value->value.v_doc.data_len : 0;
	JsonbOutput output = {{.len = VARHDRSZ, .maxlen = bson_size + bson_size / 2 + 64},
						  is_plain};
	StringInfo out = &output.buffer;

	out->data = palloc(out->maxlen);
	if (is_json_scalar(value))
	{
		McdcJsonbWriter array =
			mcdc_jsonb_begin_container(out, JB_FARRAY | JB_FSCALAR | 1, 1);

		mcdc_jsonb_add_entry(out, &array, write_value(out, value, 0));
	}
	else
		write_value(out, value, 0);

	if (out->len > JENTRY_OFFLENMASK)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("BSON value is too large for jsonb"));
	SET_VARSIZE(out->data, out->len);
	return (Jsonb *) out->data;
}

Jsonb *
mcdc_value_to_jsonb(const bson_value_t *value)
{
	return build_jsonb(value, false);
}

Jsonb *
mcdc_value_to_plain_jsonb(const bson_value_t *value)
{
	JsonbValue plain;

	if (mcdc_value_get_document(value) == NULL && !is_json_scalar(value) &&
		mcdc_convert_to_plain(value, &plain))
		return JsonbValueToJsonb(&plain);
	return build_jsonb(value, true);
}

Jsonb *
mcdc_doc_to_jsonb(McdcDoc doc)
{
	bson_value_t value = mcdc_make_doc_value(doc);

	return mcdc_value_to_jsonb(&value);
}
