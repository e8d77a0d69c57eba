/*
 * unwind.h
 *		Splits a document into one document for each element of an array.
 *
 * The option "unwind_paths" lists one array for each level, and each array is inside
 * the elements of the one before it.  An unwound document has an element in place of
 * each of these arrays, as after MongoDB's $unwind.
 */
#ifndef MCDC_UNWIND_H
#define MCDC_UNWIND_H

#include "convert/column.h"
#include "convert/field_trie.h"

/* The maximum number of levels, and of the option "max_unwind_depth". */
#define MCDC_MAX_UNWIND_DEPTH 8

/* The index of a value that should be an array but is not, and of the levels below. */
#define MCDC_NON_ARRAY_INDEX (-1)

typedef struct McdcUnwoundDoc
{
	McdcDoc doc;
	int32 indexes[MCDC_MAX_UNWIND_DEPTH]; /* by level; 0 for unused levels */

	/* A value that is not an array, which "doc" omits.  The path is empty if none. */
	McdcPath non_array_path;
	bson_value_t non_array_value;
} McdcUnwoundDoc;

typedef struct McdcUnwinder McdcUnwinder;

/*
 * Returns the McdcPaths in "text", a value of the option "unwind_paths"; NIL if "text"
 * is NULL.  Raises an error unless each path is inside the one before it.
 */
extern List *mcdc_parse_unwind_paths(const char *text);

/* Returns "text", a value of "unwind_paths" or NULL, with "path" as another level. */
extern char *mcdc_append_unwind_path(const char *text, const McdcPath *path);

/*
 * Returns the position in "unwind_paths" of the array whose index "column" holds.
 * Raises an error if there is none, or if the column's type is not an integer.
 */
extern int mcdc_get_index_level(List *unwind_paths, const McdcColumn *column);

/* Raises an error if one of the "column_count" "columns" does not suit "unwind_paths".
 */
extern void mcdc_validate_unwound_columns(List *unwind_paths, const McdcColumn *columns,
										  int column_count);

/* Returns true if the value at "path" can differ between the rows of one document. */
extern bool mcdc_path_is_unwound(List *unwind_paths, const McdcPath *path);

/*
 * Returns an unwinder for "unwind_paths", in the current memory context.  Outside the
 * innermost element, its documents have only "_id" and the needed fields of the trie
 * "fields", which may be NULL.  The work for an element therefore does not depend on
 * the size of its document.
 */
extern McdcUnwinder *mcdc_unwinder_create(List *unwind_paths,
										  const McdcTrieNode *fields);

/* Positions "unwinder" before the first element of "doc", which it does not copy. */
extern void mcdc_unwinder_start(McdcUnwinder *unwinder, McdcDoc doc);

/*
 * Returns the next unwound document of "unwinder", in the order of the indexes, or NULL
 * at the end.  It is valid until the next call.  A missing, null or empty array has
 * none, and any other value has one.
 */
extern const McdcUnwoundDoc *mcdc_unwinder_next(McdcUnwinder *unwinder);

#endif /* MCDC_UNWIND_H */
