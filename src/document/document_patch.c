/*
 * document_patch.c
 *		Merges diffs into a patch, and applies a patch to BSON.
 *
 * Diffs are merged one level at a time.  Their operations are sorted by field name, and
 * those of each field are then reduced to one entry.
 */
#include "postgres.h"

#include "document/document_patch.h"

#define INITIAL_ENTRY_CAPACITY 4
#define MAX_INSERTION_SORT_ENTRIES 16
#define MAX_INDEX_DIGITS 9

/* A patch whose entries are still the single operations of its diffs. */
typedef struct PatchBuilder
{
	McdcPatch *patch;
	int capacity;
	int64 next_sequence_number;
} PatchBuilder;

static McdcPatch *merge_diffs(List *diffs, int depth);
static bool append_patched_value(StringInfo out, const bson_value_t *value,
								 const McdcPatch *patch);

static McdcPatchEntry *
add_operation(PatchBuilder *builder, const McdcField *field, McdcPatchAction action)
{
	McdcPatch *patch = builder->patch;
	McdcPatchEntry *entry;

	if (patch->entry_count == builder->capacity)
	{
		builder->capacity *= 2;
		patch->entries =
			repalloc_huge(patch->entries, builder->capacity * sizeof(McdcPatchEntry));
	}
	entry = &patch->entries[patch->entry_count++];
	*entry = (McdcPatchEntry){.field = *field,
							  .action = action,
							  .sequence_number = builder->next_sequence_number++};
	return entry;
}

/* Removes the first character from the name of "field", and returns it. */
static char
take_name_prefix(McdcField *field)
{
	if (field->name_length == 0)
		return '\0';
	field->name_length--;
	return *field->name++;
}

/* Adds the remaining fields of the object diff "iter".  Returns false if malformed. */
static bool
parse_object_diff(PatchBuilder *builder, McdcBsonIter iter)
{
	McdcField section;

	while (mcdc_next_field(&iter, &section))
	{
		char prefix = take_name_prefix(&section);
		McdcField field;

		if (section.value.value_type != BSON_TYPE_DOCUMENT)
			return false;
		if (prefix == 's')
		{
			(void) add_operation(builder, &section, MCDC_PATCH_DESCEND);
			continue;
		}
		if (section.name_length > 0 ||
			(prefix != 'u' && prefix != 'i' && prefix != 'd' && prefix != 'v'))
			return false;
		builder->patch->field_order_is_unknown |= prefix == 'v';
		for (McdcBsonIter fields = mcdc_iterate_fields(section.value.value.v_doc.data);
			 mcdc_next_field(&fields, &field);)
			add_operation(builder, &field,
						  prefix == 'd' ? MCDC_PATCH_REMOVE : MCDC_PATCH_SET)
				->moves_to_end = prefix == 'i';
	}
	return true;
}

/* Returns the array index that is the name of "field", or -1 if it is not canonical. */
static int
parse_index(const McdcField *field)
{
	int index = 0;

	if (field->name_length == 0 || field->name_length > MAX_INDEX_DIGITS ||
		(field->name[0] == '0' && field->name_length > 1))
		return -1;
	for (int i = 0; i < field->name_length; i++)
	{
		if (field->name[i] < '0' || field->name[i] > '9')
			return -1;
		index = index * 10 + (field->name[i] - '0');
	}
	return index;
}

/*
 * Like parse_object_diff(), for an array.  The later diffs must have been parsed, so
 * that operations on elements that they truncate are omitted.
 */
static bool
parse_array_diff(PatchBuilder *builder, McdcBsonIter iter)
{
	McdcPatch *patch = builder->patch;
	int later_truncated_length = patch->truncated_length;
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		char prefix = take_name_prefix(&field);
		int index = parse_index(&field);

		if (prefix == 'l' && field.name_length == 0 &&
			field.value.value_type == BSON_TYPE_INT32 && field.value.value.v_int32 >= 0)
		{
			if (later_truncated_length == PG_INT32_MAX)
				patch->min_length = field.value.value.v_int32;
			patch->truncated_length =
				Min(later_truncated_length, field.value.value.v_int32);
		}
		else if (index < 0 ||
				 (prefix != 'u' &&
				  (prefix != 's' || field.value.value_type != BSON_TYPE_DOCUMENT)))
			return false;
		else if (index < later_truncated_length)
			add_operation(builder, &field,
						  prefix == 'u' ? MCDC_PATCH_SET : MCDC_PATCH_DESCEND)
				->index = index;
	}
	return true;
}

/* Returns true, and advances "iter", if it is at the start of an array diff. */
static bool
skip_array_marker(McdcBsonIter *iter)
{
	static const uint8 marker[] = {BSON_TYPE_BOOL, 'a', '\0', true};

	if (iter->end - iter->next < sizeof(marker) ||
		memcmp(iter->next, marker, sizeof(marker)) != 0)
		return false;
	iter->next += sizeof(marker);
	return true;
}

static int
compare_sequence_numbers(const void *a, const void *b)
{
	int64 number_a = ((const McdcPatchEntry *) a)->sequence_number;
	int64 number_b = ((const McdcPatchEntry *) b)->sequence_number;

	return (number_a > number_b) - (number_a < number_b);
}

static int
compare_entry_names(const void *a, const void *b)
{
	return mcdc_compare_field_names(&((const McdcPatchEntry *) a)->field,
									&((const McdcPatchEntry *) b)->field);
}

static int
compare_operations(const void *a, const void *b)
{
	int order = compare_entry_names(a, b);

	return order != 0 ? order : compare_sequence_numbers(a, b);
}

static void
sort_operations(McdcPatchEntry *operations, int count)
{
	if (count > MAX_INSERTION_SORT_ENTRIES)
	{
		qsort(operations, count, sizeof(McdcPatchEntry), compare_operations);
		return;
	}
	for (int i = 1; i < count; i++)
	{
		McdcPatchEntry operation = operations[i];
		int j = i;

		for (; j > 0 && compare_operations(&operations[j - 1], &operation) > 0; j--)
			operations[j] = operations[j - 1];
		operations[j] = operation;
	}
}

/* Replaces *value with a patched copy.  Returns false if "patch" cannot be applied. */
static bool
patch_value(bson_value_t *value, const McdcPatch *patch)
{
	StringInfoData out = {.maxlen = 256};

	if (mcdc_value_get_document(value) != NULL)
		out.maxlen += (int) value->value.v_doc.data_len;
	out.data = palloc(out.maxlen);
	if (!append_patched_value(&out, value, patch))
		return false;
	value->value.v_doc.data = (uint8 *) out.data;
	value->value.v_doc.data_len = out.len;
	return true;
}

/*
 * Sets *entry to the effect of "operations", the "count" operations on one field from
 * oldest to newest.  Returns false if they cannot be merged.
 */
static bool
merge_operations(const McdcPatchEntry *operations, int count, int depth,
				 McdcPatchEntry *entry)
{
	McdcPatchEntry result = operations[0];
	List *nested_diffs = NIL;

	for (int i = 0; i < count; i++)
	{
		const McdcPatchEntry *operation = &operations[i];

		if (operation->action == MCDC_PATCH_DESCEND)
		{
			nested_diffs =
				lappend(nested_diffs, operation->field.value.value.v_doc.data);
			continue;
		}
		if (operation->moves_to_end || result.action == MCDC_PATCH_REMOVE)
		{
			result.moves_to_end = true;
			result.sequence_number = operation->sequence_number;
		}
		result.action = operation->action;
		result.field.value = operation->field.value;
		nested_diffs = NIL;
	}
	if (nested_diffs != NIL)
	{
		result.child = merge_diffs(nested_diffs, depth + 1);
		if (result.child == NULL || result.action == MCDC_PATCH_REMOVE ||
			(result.action == MCDC_PATCH_SET &&
			 !patch_value(&result.field.value, result.child)))
			return false;
	}
	*entry = result;
	return true;
}

static McdcPatch *
merge_diffs(List *diffs, int depth)
{
	McdcPatch *patch = palloc(sizeof(McdcPatch));
	PatchBuilder builder = {patch, INITIAL_ENTRY_CAPACITY};
	int operation_count;

	mcdc_check_depth(depth);
	*patch = (McdcPatch){.entries = palloc(builder.capacity * sizeof(McdcPatchEntry)),
						 .truncated_length = PG_INT32_MAX};
	for (int i = list_length(diffs) - 1; i >= 0; i--)
	{
		McdcBsonIter iter = mcdc_iterate_fields(list_nth(diffs, i));
		bool is_array = skip_array_marker(&iter);

		if (i < list_length(diffs) - 1 && is_array != patch->is_array)
			return NULL;
		patch->is_array = is_array;
		builder.next_sequence_number = (int64) i << 32;
		if (!(is_array ? parse_array_diff : parse_object_diff)(&builder, iter))
			return NULL;
	}

	operation_count = patch->entry_count;
	sort_operations(patch->entries, operation_count);
	patch->entry_count = 0;
	for (int start = 0, end = 1; start < operation_count; start = end++)
	{
		while (end < operation_count &&
			   compare_entry_names(&patch->entries[start], &patch->entries[end]) == 0)
			end++;
		if (!merge_operations(&patch->entries[start], end - start, depth,
							  &patch->entries[patch->entry_count++]))
			return NULL;
	}
	return patch;
}

McdcPatch *
mcdc_merge_diffs(List *diffs)
{
	McdcPatch *patch = merge_diffs(diffs, 0);

	return patch != NULL && !patch->is_array ? patch : NULL;
}

int
mcdc_get_patched_length(const McdcPatch *patch, int length)
{
	if (!patch->is_array)
		return -1;
	length = Min(length, patch->truncated_length);
	for (int i = 0; i < patch->entry_count; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];

		if (entry->index == length && entry->action == MCDC_PATCH_SET)
			length++;
		else if (entry->index >= length)
			return -1;
	}
	return length >= patch->min_length ? length : -1;
}

/*
 * Appends the field "original" as changed by "entry", which may be NULL.  Returns false
 * if "entry" cannot be applied.
 */
static bool
append_patched_field(StringInfo out, const McdcField *original,
					 const McdcPatchEntry *entry)
{
	if (entry != NULL && entry->action == MCDC_PATCH_DESCEND)
	{
		mcdc_append_field_header(out, original->value.value_type, original->name);
		return append_patched_value(out, &original->value, entry->child);
	}
	mcdc_append_field(out, original->name,
					  entry ? &entry->field.value : &original->value);
	return true;
}

static bool
append_patched_elements(StringInfo out, McdcDoc array, const McdcPatch *patch)
{
	int length = mcdc_get_patched_length(patch, mcdc_count_fields(array));
	McdcBsonIter iter = mcdc_iterate_fields(array);
	int entry_index = 0;

	for (int i = 0; i < length; i++)
	{
		const McdcPatchEntry *entry = NULL;
		McdcField element = {};

		if (entry_index < patch->entry_count && patch->entries[entry_index].index == i)
			entry = &patch->entries[entry_index++];
		(void) mcdc_next_field(&iter, &element);
		element.name = mcdc_format_array_key(i);
		if (!append_patched_field(out, &element, entry))
			return false;
	}
	return length >= 0;
}

static bool
append_patched_fields(StringInfo out, McdcDoc doc, const McdcPatch *patch)
{
	bool *exists = palloc0(patch->entry_count * sizeof(bool));
	McdcPatchEntry *appended = palloc(patch->entry_count * sizeof(McdcPatchEntry));
	int appended_count = 0;
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcPatchEntry original;

	if (patch->is_array || patch->field_order_is_unknown)
		return false;
	while (mcdc_next_field(&iter, &original.field))
	{
		const McdcPatchEntry *entry =
			bsearch(&original, patch->entries, patch->entry_count,
					sizeof(McdcPatchEntry), compare_entry_names);

		if (entry != NULL)
		{
			/* A diff does not say which of two fields with one name has changed. */
			if (exists[entry - patch->entries])
				return false;
			exists[entry - patch->entries] = true;
			if (entry->action == MCDC_PATCH_REMOVE || entry->moves_to_end)
				continue;
		}
		if (!append_patched_field(out, &original.field, entry))
			return false;
	}

	for (int i = 0; i < patch->entry_count; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];

		if (entry->action == MCDC_PATCH_DESCEND && !exists[i])
			return false;
		if (entry->action == MCDC_PATCH_SET && (entry->moves_to_end || !exists[i]))
			appended[appended_count++] = *entry;
	}
	qsort(appended, appended_count, sizeof(McdcPatchEntry), compare_sequence_numbers);
	for (int i = 0; i < appended_count; i++)
		mcdc_append_field(out, appended[i].field.name, &appended[i].field.value);
	return true;
}

/* Appends the payload of "value" with "patch" applied.  Returns false if that fails. */
static bool
append_patched_value(StringInfo out, const bson_value_t *value, const McdcPatch *patch)
{
	McdcDoc doc = mcdc_value_get_document(value);
	int start = mcdc_begin_doc(out);

	if (doc == NULL || !(value->value_type == BSON_TYPE_ARRAY ?
							 append_patched_elements :
							 append_patched_fields)(out, doc, patch))
		return false;
	mcdc_end_doc(out, start);
	return true;
}

McdcDoc
mcdc_patch_document(McdcDoc doc, const McdcPatch *patch)
{
	bson_value_t value = mcdc_make_doc_value(doc);

	return patch_value(&value, patch) ? value.value.v_doc.data : NULL;
}

static bson_type_t
get_container_type(const McdcPatch *patch)
{
	return patch->is_array ? BSON_TYPE_ARRAY : BSON_TYPE_DOCUMENT;
}

static void
append_patch_values(StringInfo out, const McdcPatch *patch)
{
	int start = mcdc_begin_doc(out);

	for (int i = 0; i < patch->entry_count; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];

		if (entry->action == MCDC_PATCH_SET)
			mcdc_append_field(out, entry->field.name, &entry->field.value);
		else if (entry->action == MCDC_PATCH_DESCEND)
		{
			mcdc_append_field_header(out, get_container_type(entry->child),
									 entry->field.name);
			append_patch_values(out, entry->child);
		}
	}
	mcdc_end_doc(out, start);
}

McdcDoc
mcdc_get_patch_values(const McdcPatch *patch)
{
	StringInfoData out;

	initStringInfo(&out);
	append_patch_values(&out, patch);
	return (McdcDoc) out.data;
}

bool
mcdc_replace_patch_values(McdcPatch *patch, McdcDoc values)
{
	McdcBsonIter iter = mcdc_iterate_fields(values);
	McdcField field;
	bool has_field = mcdc_next_field(&iter, &field);
	int entry_count = 0;

	for (int i = 0; i < patch->entry_count; i++)
	{
		McdcPatchEntry entry = patch->entries[i];

		if (entry.action != MCDC_PATCH_REMOVE)
		{
			if (!has_field || mcdc_compare_field_names(&field, &entry.field) != 0)
				continue;
			entry.field.value = field.value;

			/* A removed array element is null, whatever its contents were. */
			if (field.value.value_type == BSON_TYPE_NULL)
				entry.action = MCDC_PATCH_SET;
			if (entry.action == MCDC_PATCH_DESCEND &&
				(field.value.value_type != get_container_type(entry.child) ||
				 !mcdc_replace_patch_values(entry.child, field.value.value.v_doc.data)))
				return false;
			has_field = mcdc_next_field(&iter, &field);
		}
		patch->entries[entry_count++] = entry;
	}
	patch->entry_count = entry_count;
	return !has_field;
}
