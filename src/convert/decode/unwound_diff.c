/*
 * unwound_diff.c
 *		Decides whether an update can change the rows of an unwound document.
 *
 * The diff, the field trie and the unwound path are traversed together.  The answer is
 * true for anything that is not understood.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "convert/decode/decode_row_internal.h"

/* A position in a document, as mcdc_diff_affects_rows() descends it. */
typedef struct DiffPosition
{
	const McdcTrieNode *node; /* NULL if no column reads a part of the value */
	int depth;				  /* in the innermost unwound path; -1 if outside of it */
	int level;				  /* the next level of "unwind_paths" */
} DiffPosition;

static bool value_diff_affects_rows(const McdcRowDecoder *decoder,
									DiffPosition position, McdcDoc diff);

/* Moves *position to its field "name".  Returns false if no row depends on that field.
 */
static bool
descend_to_field(const McdcRowDecoder *decoder, DiffPosition *position,
				 const char *name)
{
	const McdcPath *path = llast(decoder->unwind_paths);

	if (position->node != NULL)
		position->node = mcdc_trie_find_child(position->node, name, (int) strlen(name));
	if (position->depth >= 0 && position->depth < path->component_count &&
		strcmp(path->components[position->depth], name) == 0)
		position->depth++;
	else
		position->depth = -1;
	return position->node != NULL || position->depth >= 0;
}

static bool
object_diff_affects_rows(const McdcRowDecoder *decoder, DiffPosition position,
						 McdcDoc diff)
{
	McdcBsonIter sections = mcdc_iterate_fields(diff);
	McdcField section;
	McdcField field;

	while (mcdc_next_field(&sections, &section))
	{
		McdcDoc contents = mcdc_value_get_document(&section.value);
		DiffPosition child = position;

		/* The diff of an array that is not unwound starts with a Boolean. */
		if (contents == NULL)
			return true;
		if (section.name[0] == 's')
		{
			if (descend_to_field(decoder, &child, section.name + 1) &&
				value_diff_affects_rows(decoder, child, contents))
				return true;
			continue;
		}
		for (McdcBsonIter iter = mcdc_iterate_fields(contents);
			 mcdc_next_field(&iter, &field); child = position)
			if (descend_to_field(decoder, &child, field.name))
				return true;
	}
	return false;
}

static bool
value_diff_affects_rows(const McdcRowDecoder *decoder, DiffPosition position,
						McdcDoc diff)
{
	const McdcPath *innermost = llast(decoder->unwind_paths);
	McdcBsonIter iter = mcdc_iterate_fields(diff);
	McdcField field;

	check_stack_depth();

	if (position.node != NULL && position.node->columns != NIL)
		return true;

	/* "extra" can hold any part of an element, or of a value that a column rejects. */
	if (decoder->has_extra &&
		(position.depth < 0 || position.depth == innermost->component_count))
		return true;
	if (position.level == list_length(decoder->unwind_paths) ||
		position.depth != ((McdcPath *) list_nth(decoder->unwind_paths, position.level))
							  ->component_count)
		return object_diff_affects_rows(decoder, position, diff);

	if (!mcdc_next_field(&iter, &field) || strcmp(field.name, "a") != 0)
		return true;
	position.level++;
	while (mcdc_next_field(&iter, &field))
	{
		McdcDoc element_diff = mcdc_value_get_document(&field.value);

		if (field.name[0] != 's' || element_diff == NULL ||
			object_diff_affects_rows(decoder, position, element_diff))
			return true;
	}
	return false;
}

bool
mcdc_diff_affects_rows(const McdcRowDecoder *decoder, McdcDoc diff)
{
	Assert(decoder->unwind_paths != NIL);
	return object_diff_affects_rows(decoder, (DiffPosition){&decoder->root}, diff);
}
