/*
 * three_way_merge.c
 *		Three-way merge of BSON values.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "base/compat.h"
#include "convert/encode/three_way_merge.h"
#include "convert/json/to_jsonb.h"
#include "document/number.h"
#include "document/value_compare.h"

/* A document's fields, sorted by name. */
typedef struct SortedFields
{
	int count;
	McdcField *sorted;
} SortedFields;

static int
compare_names(const void *a, const void *b)
{
	return strcmp(((const McdcField *) a)->name, ((const McdcField *) b)->name);
}

static SortedFields
sort_fields(McdcDoc doc)
{
	SortedFields fields = {.count = mcdc_count_fields(doc)};
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	int filled_count = 0;

	fields.sorted = palloc(sizeof(McdcField) * fields.count);
	while (filled_count < fields.count &&
		   mcdc_next_field(&iter, &fields.sorted[filled_count]))
		filled_count++;
	qsort(fields.sorted, fields.count, sizeof(McdcField), compare_names);
	return fields;
}

static bson_value_t *
find_value(const SortedFields *fields, const McdcField *field)
{
	McdcField *found =
		bsearch(field, fields->sorted, fields->count, sizeof(McdcField), compare_names);

	return found ? &found->value : NULL;
}

static bool
is_document(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_DOCUMENT;
}

/*
 * For a field that the writer removed, sets *remainder to the part of "stored" that is
 * not in "base".  Returns false if no such part exists.
 */
static bool
get_hidden_remainder(const bson_value_t *stored, const bson_value_t *base,
					 bson_value_t *remainder)
{
	if (base == NULL)
	{
		*remainder = *stored;
		return true;
	}
	if (!is_document(stored) || !is_document(base))
		return false;
	*remainder = mcdc_make_doc_value(mcdc_merge_doc(mcdc_value_get_document(stored),
													mcdc_value_get_document(base),
													mcdc_empty_doc));
	return remainder->value.v_doc.data_len > sizeof(mcdc_empty_doc);
}

McdcDoc
mcdc_merge_doc(McdcDoc stored, McdcDoc base, McdcDoc modified)
{
	SortedFields base_fields = sort_fields(base ? base : mcdc_empty_doc);
	SortedFields modified_fields = sort_fields(modified);
	SortedFields stored_fields = sort_fields(stored);
	StringInfoData out = mcdc_make_small_buffer();
	McdcBsonIter iter = mcdc_iterate_fields(stored);
	McdcField field;

	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	mcdc_begin_doc(&out);
	while (mcdc_next_field(&iter, &field))
	{
		const bson_value_t *base_value = find_value(&base_fields, &field);
		const bson_value_t *modified_value = find_value(&modified_fields, &field);
		bson_value_t merged;

		if (modified_value != NULL)
			merged = mcdc_merge_value(&field.value, base_value, modified_value);
		else if (!get_hidden_remainder(&field.value, base_value, &merged))
			continue;
		mcdc_append_field(&out, field.name, &merged);
	}
	iter = mcdc_iterate_fields(modified);
	while (mcdc_next_field(&iter, &field))
	{
		if (find_value(&stored_fields, &field) == NULL)
			mcdc_append_field(&out, field.name, &field.value);
	}
	return mcdc_close_doc(&out);
}

/* An array element, and the form in which a jsonb column shows it. */
typedef struct ArrayElement
{
	bson_value_t value;
	const Jsonb *jsonb;
} ArrayElement;

static int
compare_jsonb_images(const void *a, const void *b)
{
	const Jsonb *left = ((const ArrayElement *) a)->jsonb;
	const Jsonb *right = ((const ArrayElement *) b)->jsonb;

	if (VARSIZE(left) != VARSIZE(right))
		return VARSIZE(left) < VARSIZE(right) ? -1 : 1;
	return memcmp(left, right, VARSIZE(left));
}

/*
 * Merges the array "modified" with "stored", all of which was visible.  An element that
 * has only moved keeps its BSON types and field order.  Any other element is merged
 * with the one at its index or, as in an array column, with the last one.
 */
static bson_value_t
merge_visible_array(McdcDoc stored, McdcDoc modified)
{
	int count = mcdc_count_fields(stored);
	ArrayElement *elements = palloc(sizeof(ArrayElement) * count * 2);
	ArrayElement *sorted = elements + count;
	McdcBsonIter iter = mcdc_iterate_fields(stored);
	StringInfoData out = mcdc_open_doc();
	McdcField field;

	Assert(count > 0);
	check_stack_depth();
	for (int i = 0; i < count && mcdc_next_field(&iter, &field); i++)
		sorted[i] = elements[i] =
			(ArrayElement){field.value, mcdc_value_to_jsonb(&field.value)};
	qsort(sorted, count, sizeof(ArrayElement), compare_jsonb_images);

	iter = mcdc_iterate_fields(modified);
	for (int i = 0; mcdc_next_field(&iter, &field); i++)
	{
		ArrayElement element = {field.value, mcdc_value_to_jsonb(&field.value)};
		const ArrayElement *old = &elements[Min(i, count - 1)];
		const ArrayElement *moved = NULL;

		CHECK_FOR_INTERRUPTS();
		if (compare_jsonb_images(&element, old) != 0)
			moved = bsearch(&element, sorted, count, sizeof(ArrayElement),
							compare_jsonb_images);
		if (moved != NULL)
			old = moved;
		field.value = mcdc_merge_value(&old->value, &old->value, &field.value);
		mcdc_append_field(&out, field.name, &field.value);
	}
	return mcdc_close_array(&out);
}

static bson_value_t
merge_arrays(const bson_value_t *stored, const bson_value_t *base,
			 const bson_value_t *modified)
{
	bson_value_t merged;

	if (mcdc_values_identical(stored, base))
		return stored->value.v_doc.data_len == sizeof(mcdc_empty_doc) ?
				   *modified :
				   merge_visible_array(stored->value.v_doc.data,
									   modified->value.v_doc.data);

	/* Elements are matched by index, which is invalid once the length changes. */
	if (mcdc_count_fields(mcdc_value_get_document(modified)) !=
		mcdc_count_fields(mcdc_value_get_document(base)))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot change the length of an array that has excluded fields"),
				errhint("Write it through a table without the options "
						"\"exclude_fields\" and \"hash_fields\"."));
	merged = mcdc_make_doc_value(mcdc_merge_doc(mcdc_value_get_document(stored),
												mcdc_value_get_document(base),
												mcdc_value_get_document(modified)));
	merged.value_type = BSON_TYPE_ARRAY;
	return merged;
}

/*
 * Returns "modified" with the type of "stored", if both are numbers, JSON has no
 * notation for the type of "modified", and the conversion is exact.
 */
static bson_value_t
merge_scalars(const bson_value_t *stored, const bson_value_t *modified)
{
	bool is_double = modified->value_type == BSON_TYPE_DOUBLE;
	bson_value_t result = {.value_type = stored->value_type};
	McdcNumber number;

	if (is_double && stored->value_type == BSON_TYPE_DOUBLE)
	{
		/* jsonb has no negative zero, and only one NaN. */
		bool is_same =
			stored->value.v_double == modified->value.v_double ||
			(isnan(stored->value.v_double) && isnan(modified->value.v_double));

		return is_same ? *stored : *modified;
	}
	if (modified->value_type == BSON_TYPE_DECIMAL128 ||
		!mcdc_number_from_value(modified, &number) || number.kind != MCDC_NUMBER_FINITE)
		return *modified;

	if (stored->value_type == BSON_TYPE_INT64 &&
		modified->value_type == BSON_TYPE_INT32)
		return mcdc_make_int64_value(modified->value.v_int32);
	if (stored->value_type == BSON_TYPE_DOUBLE &&
		mcdc_number_to_double(&number, &result.value.v_double) &&
		mcdc_compare_numbers(&result, modified) == 0)
		return result;
	if (stored->value_type == BSON_TYPE_DECIMAL128 &&
		mcdc_number_to_decimal(&number, &result))
		return result;
	return *modified;
}

bson_value_t
mcdc_merge_value(const bson_value_t *stored, const bson_value_t *base,
				 const bson_value_t *modified)
{
	if (base != NULL && mcdc_values_identical(base, modified))
		return *stored;
	if (is_document(stored) && is_document(modified))
		return mcdc_make_doc_value(
			mcdc_merge_doc(mcdc_value_get_document(stored),
						   base ? mcdc_value_get_document(base) : NULL,
						   mcdc_value_get_document(modified)));
	if (base != NULL && base->value_type == BSON_TYPE_ARRAY &&
		stored->value_type == BSON_TYPE_ARRAY &&
		modified->value_type == BSON_TYPE_ARRAY)
		return merge_arrays(stored, base, modified);

	return merge_scalars(stored, modified);
}
