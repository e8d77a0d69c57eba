/*
 * patch_elements.c
 *		Traverses a patch, the field trie and the innermost unwound path together.
 *
 * A value that is set on that path determines all rows below it, so it is unwound as a
 * document of its own.  A change inside an element is a patch of one unwound document.
 *
 * A function that returns bool returns false if it cannot prove its result.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "convert/decode/decode_row_internal.h"
#include "convert/decode/patch_elements.h"

typedef struct PatchSplitter
{
	const McdcRowDecoder *decoder;
	const McdcPath *path; /* of the innermost array */
	const bson_value_t *id;
	int32 indexes[MCDC_MAX_UNWIND_DEPTH]; /* of the elements being traversed */
	List *changes;
} PatchSplitter;

/* A value on the unwound path. */
typedef struct PathPosition
{
	const McdcTrieNode *node; /* NULL if no column reads a part of the value */
	int depth;				  /* the number of path components that lead to it */
	int level;				  /* the number of arrays that enclose it */
	bool has_outer_columns;	  /* a column other than "_id" reads outside of it */
} PathPosition;

static bool split_entry(PatchSplitter *splitter, PathPosition position,
						const McdcPatchEntry *entry);

/* Returns true if the value at "depth", inside "level" arrays, is an unwound array. */
static bool
is_unwound_array(const PatchSplitter *splitter, int depth, int level)
{
	List *paths = splitter->decoder->unwind_paths;

	return level < list_length(paths) &&
		   ((McdcPath *) list_nth(paths, level))->component_count == depth;
}

/* Adds a change of the rows that have the first "level_count" current indexes. */
static McdcElementChange *
add_change(PatchSplitter *splitter, McdcElementChangeKind kind, int level_count)
{
	McdcElementChange *change = palloc(sizeof(McdcElementChange));

	*change = (McdcElementChange){.kind = kind, .level_count = level_count};
	for (int i = 0; i < MCDC_MAX_UNWIND_DEPTH; i++)
	{
		change->first[i] = i < level_count ? splitter->indexes[i] : PG_INT32_MIN;
		change->last[i] = i < level_count ? splitter->indexes[i] : PG_INT32_MAX;
	}
	splitter->changes = lappend(splitter->changes, change);
	return change;
}

/* Removes the elements from "first_index" to "last_index" of the array at "level". */
static void
add_removal(PatchSplitter *splitter, int level, int first_index, int last_index)
{
	McdcElementChange *change = add_change(splitter, MCDC_ELEMENTS_REPLACE, level);

	change->first[level] = first_index;
	change->last[level] = last_index;
}

/* Returns a document that has only "_id", and "value" at "position". */
static McdcDoc
wrap_value(const PatchSplitter *splitter, PathPosition position, bson_value_t value)
{
	const char **names = splitter->path->components;

	for (int depth = position.depth, level = position.level;; depth--)
	{
		if (level > 0 && is_unwound_array(splitter, depth, level - 1))
		{
			value = mcdc_make_single_field_value("0", value);
			value.value_type = BSON_TYPE_ARRAY;
			level--;
		}
		if (depth == 1)
			break;
		value = mcdc_make_single_field_value(names[depth - 1], value);
	}
	return mcdc_make_two_field_value("_id", *splitter->id, names[0], value)
		.value.v_doc.data;
}

/* Returns the patch of an unwound document whose element has "patch". */
static const McdcPatch *
wrap_patch(const McdcPath *path, McdcPatch *patch)
{
	for (int i = path->component_count - 1; i >= 0; i--)
	{
		McdcPatchEntry *entry = palloc(sizeof(McdcPatchEntry));

		*entry = (McdcPatchEntry){
			.field = {.name = path->components[i],
					  .name_length = (int) strlen(path->components[i])},
			.action = MCDC_PATCH_DESCEND,
			.child = patch};
		patch = palloc(sizeof(McdcPatch));
		*patch = (McdcPatch){
			.entry_count = 1, .entries = entry, .truncated_length = PG_INT32_MAX};
	}
	return patch;
}

static bool
split_array_patch(PatchSplitter *splitter, PathPosition position,
				  const McdcPatch *patch)
{
	int level = position.level++;
	int first_removed_index = patch->truncated_length;

	if (!patch->is_array)
		return false;

	/* The nulls that fill a gap have rows only in the innermost array. */
	if (position.depth == splitter->path->component_count)
		add_change(splitter, MCDC_ELEMENTS_RESIZE, level)->patch = patch;
	for (int i = 0; i < patch->entry_count; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];

		if (entry->index >= patch->truncated_length)
		{
			if (entry->action != MCDC_PATCH_SET)
				return false;
			if (entry->index > first_removed_index)
				add_removal(splitter, level, first_removed_index, entry->index - 1);
			first_removed_index = entry->index + 1;
		}
		splitter->indexes[level] = entry->index;
		if (!split_entry(splitter, position, entry))
			return false;
	}
	if (first_removed_index != PG_INT32_MAX)
		add_removal(splitter, level, first_removed_index, PG_INT32_MAX);
	return true;
}

static const McdcTrieNode *
find_child_node(const McdcTrieNode *node, const char *name)
{
	return node ? mcdc_trie_find_child(node, name, (int) strlen(name)) : NULL;
}

/* Splits "patch" of an object that encloses an unwound array. */
static bool
split_object_patch(PatchSplitter *splitter, PathPosition position,
				   const McdcPatch *patch)
{
	const McdcTrieNode *node = position.node;
	const char *name = splitter->path->components[position.depth++];

	if (patch->is_array || (node != NULL && node->columns != NIL))
		return false;
	position.node = find_child_node(node, name);

	/* The root always has a node for "_id". */
	position.has_outer_columns |=
		node != NULL &&
		list_length(node->children) > (position.node != NULL) + (position.depth == 1);
	for (int i = 0; i < patch->entry_count; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];

		if (strcmp(entry->field.name, name) == 0 ?
				!split_entry(splitter, position, entry) :
				find_child_node(node, entry->field.name) != NULL)
			return false;
	}
	return true;
}

/* Splits "entry", the change of the value at "position". */
static bool
split_entry(PatchSplitter *splitter, PathPosition position, const McdcPatchEntry *entry)
{
	CHECK_FOR_INTERRUPTS();
	if (entry->action == MCDC_PATCH_REMOVE)
		(void) add_change(splitter, MCDC_ELEMENTS_REPLACE, position.level);
	else if (entry->action == MCDC_PATCH_SET)
	{
		if (position.has_outer_columns)
			return false;
		add_change(splitter, MCDC_ELEMENTS_REPLACE, position.level)->doc =
			wrap_value(splitter, position, entry->field.value);
	}
	else if (is_unwound_array(splitter, position.depth, position.level))
		return split_array_patch(splitter, position, entry->child);
	else if (position.depth < splitter->path->component_count)
		return split_object_patch(splitter, position, entry->child);
	else
		add_change(splitter, MCDC_ELEMENTS_PATCH, position.level)->patch =
			wrap_patch(splitter->path, entry->child);
	return true;
}

bool
mcdc_split_update_by_element(McdcRowDecoder *decoder, const bson_value_t *id,
							 List *diffs, List **changes)
{
	PatchSplitter splitter = {decoder, llast(decoder->unwind_paths), id};
	const McdcPatch *patch = mcdc_build_masked_patch(decoder, diffs);

	if (patch == NULL ||
		!split_object_patch(&splitter, (PathPosition){&decoder->root}, patch))
		return false;
	*changes = splitter.changes;
	return true;
}

void
mcdc_begin_replacement_rows(McdcRowDecoder *decoder, const McdcElementChange *change,
							const McdcRowMetadata *row_metadata)
{
	Assert(change->kind == MCDC_ELEMENTS_REPLACE && change->doc != NULL);
	decoder->source_metadata = row_metadata;
	decoder->fixed_level_count = change->level_count;
	memcpy(decoder->row_info.indexes, change->first, sizeof(change->first));
	mcdc_unwinder_start(decoder->unwinder, change->doc);
}

bool
mcdc_patch_element_row(McdcRowDecoder *decoder, McdcDoc key,
					   const McdcElementChange *change,
					   const McdcRowMetadata *row_metadata, McdcPatchedRow *patched)
{
	Assert(change->kind == MCDC_ELEMENTS_PATCH);
	memcpy(decoder->row_info.indexes, change->first,
		   change->level_count * sizeof(int32));
	return mcdc_apply_masked_patch(decoder, key, change->patch, row_metadata, patched);
}
