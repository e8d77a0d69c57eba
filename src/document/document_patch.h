/*
 * document_patch.h
 *		The combined effect of consecutive updates of one document.
 *
 * A patch is a tree with one entry for each changed field.  Applying it takes one pass
 * over the changed objects and arrays, however many updates it combines.
 *
 * Applying a patch fails where the value lacks the object or array that the patch
 * changes, and where MongoDB would fill a gap in an array with nulls.
 */
#ifndef MCDC_DOCUMENT_PATCH_H
#define MCDC_DOCUMENT_PATCH_H

#include "nodes/pg_list.h"

#include "document/raw_bson.h"

typedef enum McdcPatchAction
{
	MCDC_PATCH_SET,	   /* to field.value */
	MCDC_PATCH_REMOVE, /* only in an object, which may already lack the field */
	MCDC_PATCH_DESCEND /* apply "child" to the existing value */
} McdcPatchAction;

typedef struct McdcPatchEntry
{
	McdcField field; /* the name of an array element is its index */
	McdcPatchAction action;
	int index; /* of an array element */
	struct McdcPatch *child;

	/* Private to document_patch.c */
	int64 sequence_number;
	bool moves_to_end;
} McdcPatchEntry;

/* The changes of one object or array. */
typedef struct McdcPatch
{
	bool is_array;
	bool field_order_is_unknown;
	int entry_count;
	McdcPatchEntry *entries; /* in the order of mcdc_compare_field_names() */
	int truncated_length;	 /* the elements from this index on are removed first */
	int min_length;			 /* of the resulting array */
} McdcPatch;

/*
 * Returns the patch for "diffs", a List of diffs (update_diff.h) from oldest to newest.
 * It points into them.  Returns NULL if one has an unknown form, or cannot be applied
 * to a value that an earlier one sets.
 */
extern McdcPatch *mcdc_merge_diffs(List *diffs);

/*
 * Returns the length of an array of "length" elements after "patch", or -1 if "patch"
 * cannot be applied to it.  Each element that is not retained then has an entry with
 * MCDC_PATCH_SET.
 */
extern int mcdc_get_patched_length(const McdcPatch *patch, int length);

/* Returns a copy of "doc" with "patch" applied, or NULL if it cannot be applied. */
extern McdcDoc mcdc_patch_document(McdcDoc doc, const McdcPatch *patch);

/*
 * Returns a document that has each value that "patch" sets, at its path.  Its arrays
 * are sparse: only their keys tell the indexes of their elements.
 */
extern McdcDoc mcdc_get_patch_values(const McdcPatch *patch);

/*
 * Makes "patch" set the contents of "values", a result of mcdc_get_patch_values() in
 * which fields have been removed or replaced.  Returns false if a replacement depends
 * on parts of the document that "patch" lacks.
 */
extern bool mcdc_replace_patch_values(McdcPatch *patch, McdcDoc values);

#endif /* MCDC_DOCUMENT_PATCH_H */
