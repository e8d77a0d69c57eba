/*
 * patch_row.c
 *		Traverses a patch, the field trie and the stored "extra" together.
 *
 * A field that the patch sets is converted by the row decoder, like any other.  A field
 * that changes internally is patched in each of its columns, and the traversal then
 * continues with the columns below it.  The changes of "extra" are collected as a
 * second patch.
 *
 * A function that returns bool returns false if it cannot prove its result.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/htup_details.h"
#include "utils/jsonb.h"

#include "convert/decode/decode_row_internal.h"
#include "convert/decode/decode_value_internal.h"
#include "convert/decode/patch_row.h"
#include "convert/decode/patch_value.h"
#include "convert/json/patch_jsonb.h"

typedef struct RowPatcher
{
	McdcRowDecoder *decoder;
	McdcPatchedRow *patched;
	StringInfoData fields; /* the buffer of replace_fields() */
} RowPatcher;

/* The part of "extra" that belongs to one object of the document. */
typedef struct ExtraObject
{
	JsonbContainer *stored; /* NULL if there is none */
	McdcPatch patch;
	int field_count; /* after "patch" */
} ExtraObject;

static bool patch_fields(RowPatcher *patcher, McdcTrieNode *node,
						 const McdcPatch *patch, bool parent_has_column,
						 ExtraObject *extra);

static ExtraObject
make_extra_object(JsonbContainer *stored)
{
	return (ExtraObject){.stored = stored,
						 .field_count = stored ? (int) JsonContainerSize(stored) : 0};
}

static inline void
mark_affected(RowPatcher *patcher, const McdcDecoderColumn *column)
{
	patcher->patched->affected[column - patcher->decoder->columns] = true;
}

static void
set_column_null(RowPatcher *patcher, const McdcDecoderColumn *column)
{
	patcher->decoder->values[column->column.attnum - 1] = (Datum) 0;
	patcher->decoder->nulls[column->column.attnum - 1] = true;
	mark_affected(patcher, column);
}

/* Sets the columns at and below "node" to NULL. */
static void
clear_subtree(RowPatcher *patcher, const McdcTrieNode *node)
{
	ListCell *cell;

	foreach(cell, node->columns)
		set_column_null(patcher, lfirst(cell));
	foreach(cell, node->children)
		clear_subtree(patcher, lfirst(cell));
}

/* Returns true if a column at or below "node" is not NULL. */
static bool
subtree_has_value(const McdcRowDecoder *decoder, const McdcTrieNode *node)
{
	ListCell *cell;

	foreach(cell, node->columns)
		if (!decoder->nulls[((McdcDecoderColumn *) lfirst(cell))->column.attnum - 1])
			return true;
	foreach(cell, node->children)
		if (subtree_has_value(decoder, lfirst(cell)))
			return true;
	return false;
}

static bool
patch_column(RowPatcher *patcher, const McdcDecoderColumn *column,
			 const McdcPatch *patch)
{
	McdcRowDecoder *decoder = patcher->decoder;
	int index = column->column.attnum - 1;
	McdcDecodeResult result;

	if (decoder->nulls[index] || column->id_decoder != NULL)
		return false;
	mark_affected(patcher, column);
	result = mcdc_patch_value(column->decoder, patch, &decoder->values[index]);

	/* After a lossy conversion, "extra" would need the complete value. */
	return result == MCDC_DECODE_EXACT ||
		   (result == MCDC_DECODE_LOSSY && !decoder->builds_extra);
}

/* Clears the columns below "node" for the elements that "patch" truncates. */
static bool
truncate_element_columns(RowPatcher *patcher, const McdcTrieNode *node,
						 const McdcPatch *patch)
{
	ListCell *cell;

	foreach(cell, node->children)
	{
		const McdcTrieNode *child = lfirst(cell);

		/* Whether such a path is a type mismatch depends on every element. */
		if (!mcdc_is_array_index(child->name))
			return false;
		if (strtol(child->name, NULL, 10) >= patch->truncated_length)
			clear_subtree(patcher, child);
	}
	return true;
}

/* Returns true if the object of "node" provably has a field after "patch". */
static bool
is_object_nonempty(const McdcRowDecoder *decoder, const McdcTrieNode *node,
				   const McdcPatch *patch)
{
	for (int i = 0; i < patch->entry_count; i++)
		if (patch->entries[i].action != MCDC_PATCH_REMOVE)
			return true;
	return subtree_has_value(decoder, node);
}

/*
 * Applies entry->child to the columns at and below "node", and then turns "entry" into
 * the change of that field in "extra".  "stored" is its value there, or NULL.
 */
static bool
patch_subtree(RowPatcher *patcher, McdcTrieNode *node, bool parent_has_column,
			  const JsonbValue *stored, McdcPatchEntry *entry)
{
	const McdcPatch *patch = entry->child;
	bool has_column = parent_has_column || node->columns != NIL;
	bool has_remainder = patcher->decoder->builds_extra && !has_column;
	ExtraObject extra;
	McdcDoc remainder;
	ListCell *cell;

	entry->action = MCDC_PATCH_REMOVE;
	foreach(cell, node->columns)
		if (!patch_column(patcher, lfirst(cell), patch))
			return false;
	if (node->children == NIL)
		return true;

	/* "extra" has an array either completely or not at all. */
	if (patch->is_array &&
		(has_remainder || !truncate_element_columns(patcher, node, patch)))
		return false;
	if (stored != NULL &&
		(stored->type != jbvBinary || !JsonContainerIsObject(stored->val.binary.data)))
		return false;
	extra = make_extra_object(stored ? stored->val.binary.data : NULL);
	if (!patch_fields(patcher, node, patch, has_column, &extra))
		return false;
	if (!has_remainder)
		return extra.field_count == 0;

	/* An empty object belongs in "extra", and one whose fields are all null does not.
	 */
	if (extra.field_count == 0)
		return is_object_nonempty(patcher->decoder, node, patch);
	if (stored != NULL)
	{
		entry->action = MCDC_PATCH_DESCEND;
		entry->child =
			memcpy(palloc(sizeof(McdcPatch)), &extra.patch, sizeof(McdcPatch));
		return true;
	}
	if ((remainder = mcdc_patch_document(mcdc_empty_doc, &extra.patch)) == NULL)
		return false;
	entry->action = MCDC_PATCH_SET;
	entry->field.value = mcdc_make_doc_value(remainder);
	return true;
}

/*
 * Converts the fields that "patch" sets or removes in the object or array of "node".
 * Returns the parts of them that belong in "extra", in the order of the entries.
 */
static McdcDoc
replace_fields(RowPatcher *patcher, McdcTrieNode *node, const McdcPatch *patch,
			   bool parent_has_column)
{
	McdcRowDecoder *decoder = patcher->decoder;
	StringInfo fields = &patcher->fields;

	resetStringInfo(fields);
	(void) mcdc_begin_doc(fields);
	for (int i = 0; i < patch->entry_count; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];
		const McdcTrieNode *child;

		if (entry->action == MCDC_PATCH_DESCEND)
			continue;
		child = mcdc_trie_find_child(node, entry->field.name, entry->field.name_length);
		if (child != NULL)
			clear_subtree(patcher, child);
		if (entry->action == MCDC_PATCH_SET)
			mcdc_append_field(fields, entry->field.name, &entry->field.value);
	}
	mcdc_decode_subdocument(decoder, node, mcdc_close_doc(fields), parent_has_column);
	return decoder->row_info.extra ? mcdc_doc_copy(decoder->row_info.extra) :
									 mcdc_empty_doc;
}

/* Adds "entry" to the patch of "extra", unless it has no effect. */
static void
add_extra_entry(ExtraObject *extra, const McdcPatchEntry *entry, bool is_stored,
				int max_entry_count)
{
	if (is_stored ? entry->action == MCDC_PATCH_DESCEND && !entry->child->is_array &&
						entry->child->entry_count == 0 :
					entry->action == MCDC_PATCH_REMOVE)
		return;
	if (extra->patch.entries == NULL)
		extra->patch.entries = palloc(max_entry_count * sizeof(McdcPatchEntry));
	extra->patch.entries[extra->patch.entry_count++] = *entry;
	extra->field_count += (entry->action != MCDC_PATCH_REMOVE) - is_stored;
}

/*
 * Applies "patch" to the columns below "node", and collects its effect on "extra".
 * "parent_has_column" means that a column stores the whole object or array of "node".
 */
static bool
patch_fields(RowPatcher *patcher, McdcTrieNode *node, const McdcPatch *patch,
			 bool parent_has_column, ExtraObject *extra)
{
	McdcBsonIter remainders =
		mcdc_iterate_fields(replace_fields(patcher, node, patch, parent_has_column));
	McdcField remainder;
	bool has_remainder = mcdc_next_field(&remainders, &remainder);

	for (int i = 0; i < patch->entry_count; i++)
	{
		McdcPatchEntry entry = patch->entries[i];
		McdcTrieNode *child =
			mcdc_trie_find_child(node, entry.field.name, entry.field.name_length);
		JsonbValue stored_buffer;
		const JsonbValue *stored = NULL;

		if (extra->stored != NULL)
		{
			if (!mcdc_is_literal_jsonb_key(entry.field.name, entry.field.name_length))
				return false;
			stored =
				getKeyJsonValueFromContainer(extra->stored, entry.field.name,
											 entry.field.name_length, &stored_buffer);
		}

		/* The stored value may be either a type mismatch or a duplicate field. */
		if (stored != NULL && child != NULL && child->columns != NIL)
			return false;

		if (entry.action == MCDC_PATCH_DESCEND && child != NULL)
		{
			if (!patch_subtree(patcher, child, parent_has_column, stored, &entry))
				return false;
		}
		else if (entry.action == MCDC_PATCH_DESCEND)
		{
			if (parent_has_column || !patcher->decoder->builds_extra)
				continue;
		}
		else if (has_remainder &&
				 mcdc_compare_field_names(&remainder, &entry.field) == 0)
		{
			entry.field.value = remainder.value;
			has_remainder = mcdc_next_field(&remainders, &remainder);
		}
		else
			entry.action = MCDC_PATCH_REMOVE;
		add_extra_entry(extra, &entry, stored != NULL, patch->entry_count);
	}
	return true;
}

/* Sets extra->stored to the contents of the row's "extra" column, unless it is NULL. */
static bool
load_stored_extra(const McdcRowDecoder *decoder, ExtraObject *extra)
{
	ListCell *cell;

	foreach(cell, decoder->metadata_columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);
		int index = column->column.attnum - 1;

		if (column->column.metadata != MCDC_META_EXTRA || decoder->nulls[index])
			continue;

		/* In a wide row, "extra" may have values that did not fit the page before. */
		if (!mcdc_is_default_jsonb_decoder(column->decoder) ||
			decoder->may_overflow_page)
			return false;
		*extra = make_extra_object(&DatumGetJsonbP(decoder->values[index])->root);
		return JsonContainerIsObject(extra->stored);
	}
	return true;
}

static bool
patch_extra_column(RowPatcher *patcher, const McdcDecoderColumn *column,
				   const ExtraObject *extra)
{
	McdcRowDecoder *decoder = patcher->decoder;

	if (extra->patch.entry_count == 0)
		return true;
	if (!mcdc_is_default_jsonb_decoder(column->decoder))
		return false;
	patcher->patched->extra_is_affected = true;
	if (extra->field_count == 0)
	{
		set_column_null(patcher, column);
		return true;
	}
	if (extra->stored != NULL)
		return patch_column(patcher, column, &extra->patch);
	decoder->row_info.extra = mcdc_patch_document(mcdc_empty_doc, &extra->patch);
	mark_affected(patcher, column);
	mcdc_fill_metadata_column(decoder, column);
	return decoder->row_info.extra != NULL;
}

static bool
patch_metadata_column(RowPatcher *patcher, const McdcDecoderColumn *column,
					  const McdcPatch *patch, const ExtraObject *extra)
{
	if (column->column.metadata == MCDC_META_EXTRA)
		return patch_extra_column(patcher, column, extra);
	if (column->column.metadata == MCDC_META_DOCUMENT)
		return patch_column(patcher, column, patch);
	mark_affected(patcher, column);
	mcdc_fill_metadata_column(patcher->decoder, column);
	return true;
}

/* Returns true if "patch" has a field that may show a column to be case-folded. */
static bool
needs_case_check(const McdcRowDecoder *decoder, const McdcPatch *patch)
{
	for (int i = 0; decoder->case_check_nodes != NIL && i < patch->entry_count; i++)
	{
		const McdcField *field = &patch->entries[i].field;
		const char *folded_name = mcdc_case_fold_name(field->name);

		if (folded_name != NULL &&
			mcdc_trie_find_child(&decoder->root, field->name, field->name_length) ==
				NULL &&
			list_member_ptr(
				decoder->case_check_nodes,
				mcdc_trie_find_child(&decoder->root, folded_name, field->name_length)))
			return true;
	}
	return false;
}

/* Returns true if an affected column is NULL, which its domain may not allow. */
static bool
has_unchecked_domain(const RowPatcher *patcher)
{
	const McdcRowDecoder *decoder = patcher->decoder;
	ListCell *cell;

	foreach(cell, decoder->domain_columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);

		if (patcher->patched->affected[column - decoder->columns] &&
			decoder->nulls[column->column.attnum - 1])
			return true;
	}
	return false;
}

/* Returns true if the row decoder would not move a value to "extra" for lack of space.
 */
static bool
row_fits_page(const McdcRowDecoder *decoder)
{
	Size max_size = 0;

	for (int i = 0; i < decoder->ncolumns; i++)
	{
		const McdcDecoderColumn *column = &decoder->columns[i];
		int index = column->column.attnum - 1;
		Size size = column->typlen;

		if (decoder->nulls[index])
			continue;
		if (column->typlen < 0)
		{
			size = toast_raw_datum_size(decoder->values[index]);
			size = Min(size, MCDC_MAX_INLINE_SIZE);
		}
		max_size += column->alignment - 1 + size;
	}
	return max_size <= MCDC_MAX_ROW_DATA_SIZE;
}

const McdcPatch *
mcdc_build_masked_patch(const McdcRowDecoder *decoder, List *diffs)
{
	McdcPatch *patch = mcdc_merge_diffs(diffs);

	if (patch != NULL && !mcdc_field_mask_is_empty(&decoder->mask) &&
		!mcdc_replace_patch_values(
			patch, mcdc_apply_field_mask(&decoder->mask, mcdc_get_patch_values(patch))))
		return NULL;
	return patch;
}

bool
mcdc_patch_row(McdcRowDecoder *decoder, McdcDoc key, List *diffs,
			   const McdcRowMetadata *row_metadata, McdcPatchedRow *patched)
{
	const McdcPatch *patch = mcdc_build_masked_patch(decoder, diffs);

	return patch != NULL &&
		   mcdc_apply_masked_patch(decoder, key, patch, row_metadata, patched);
}

bool
mcdc_apply_masked_patch(McdcRowDecoder *decoder, McdcDoc key, const McdcPatch *patch,
						const McdcRowMetadata *row_metadata, McdcPatchedRow *patched)
{
	RowPatcher patcher = {decoder, patched, {.data = palloc(256), .maxlen = 256}};
	ExtraObject extra = {};
	ListCell *cell;

	decoder->doc = mcdc_apply_field_mask(&decoder->mask, key);
	decoder->row_metadata = row_metadata;
	decoder->values = patched->row.values;
	decoder->nulls = patched->row.nulls;

	if (needs_case_check(decoder, patch) || !load_stored_extra(decoder, &extra) ||
		!patch_fields(&patcher, &decoder->root, patch, false, &extra))
		return false;
	foreach(cell, decoder->metadata_columns)
		if (!patch_metadata_column(&patcher, lfirst(cell), patch, &extra))
			return false;
	return !has_unchecked_domain(&patcher) &&
		   (!decoder->may_overflow_page || row_fits_page(decoder));
}
