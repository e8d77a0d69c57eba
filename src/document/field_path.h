/*
 * field_path.h
 *		Field paths, as in the "field" and "exclude_fields" options.
 *
 * Dots separate the components.  "\." is a literal dot, "\," a comma and "\\" a
 * backslash; any other backslash is literal.  The component "\e" is the empty field
 * name, and "\xNN" is one byte of a name that is not valid UTF-8.  A component of
 * digits selects an array element, or a field of that name.
 */
#ifndef MCDC_FIELD_PATH_H
#define MCDC_FIELD_PATH_H

#include "nodes/pg_list.h"

#include "document/document.h"
#include "document/raw_bson.h"

typedef struct McdcPath
{
	int component_count;
	const char **components; /* field names, unescaped */
} McdcPath;

/* Returns the path that "text" denotes.  Raises an error if it is malformed.  */
extern McdcPath *mcdc_parse_path(const char *text);

/*
 * Returns the List of McdcPaths in "text", a comma-separated value of the
 * "exclude_fields" or "hash_fields" option; NIL if "text" is NULL.  Raises an error if
 * a path is malformed or starts with "_id".
 */
extern List *mcdc_parse_excluded_paths(const char *text);

/* Returns the text form of "path"; the inverse of mcdc_parse_path(). */
extern char *mcdc_format_path(const McdcPath *path);

/*
 * Returns "path" in MongoDB's dot notation, or NULL if one of its components fails
 * mcdc_is_addressable_name().
 */
extern char *mcdc_path_to_dot_notation(const McdcPath *path);

/*
 * Returns true if dot notation can address a field called "name": it is non-empty,
 * valid UTF-8, contains no dot and does not start with "$".
 */
extern bool mcdc_is_addressable_name(const char *name);

/* Returns true if "prefix" equals "path" or is an ancestor of it. */
extern bool mcdc_path_starts_with(const McdcPath *path, const McdcPath *prefix);

/* Returns true if "component" is all digits, and so can select an array element. */
extern bool mcdc_is_array_index(const char *component);

/*
 * Sets *value to the field of "doc" at "path"; it points into "doc".  Returns false if
 * "doc" is NULL or has no such field.
 */
extern bool mcdc_path_find(McdcDoc doc, const McdcPath *path, bson_value_t *value);

/*
 * Returns a copy of "doc" without the fields at "paths", a List of McdcPaths, or "doc"
 * itself if "paths" is NIL.  As in MongoDB projections, a path applies to every
 * element of an array that it traverses.  An element that is removed by its index
 * becomes null.
 */
extern McdcDoc mcdc_doc_remove_paths(McdcDoc doc, List *paths);

/* Appends to "out" the field that takes the place of "field". */
typedef void (*McdcReplaceFieldFn)(StringInfo out, const McdcField *field, void *arg);

/*
 * Like mcdc_doc_remove_paths(), but calls "replace", unless it is NULL, with "arg" for
 * each field at "paths".
 */
extern McdcDoc mcdc_doc_replace_paths(McdcDoc doc, List *paths,
									  McdcReplaceFieldFn replace, void *arg);

/*
 * Returns a copy of "doc", which may be NULL, with "value" inserted at "path" as the
 * first field of its parent.  An existing field of that name is kept after it.
 */
extern McdcDoc mcdc_doc_insert_path(McdcDoc doc, const McdcPath *path,
									const bson_value_t *value);

#endif /* MCDC_FIELD_PATH_H */
