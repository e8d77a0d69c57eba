/*
 * list_option.h
 *		Alternative notations in options that list field paths or collections.
 *
 * The documented notation is a comma-separated list.  An entry in any other
 * notation would match nothing, and the data that it names would be copied.  So
 * the unambiguous alternatives are accepted as well:
 *
 * - quotes around the value, an entry or a path component;
 * - brackets or braces around the value, as in an array literal;
 * - semicolons and line breaks as separators;
 * - in a field path, "[]", "[*]", "$[]", "$" and "*" for all the elements of an
 *	 array, "[N]" for one element, and the prefixes "$." and "database.collection.".
 *
 * A field can have any name, so the normalized entries are added to the literal
 * ones and never replace them.  Ambiguous entries, such as one in the wrong letter
 * case, are left to list_check.h.
 */
#ifndef MCDC_LIST_OPTION_H
#define MCDC_LIST_OPTION_H

#include "base/options.h"
#include "client/read/namespace.h"

typedef struct McdcFieldListEntry
{
	const char *text; /* as specified, without quotes */
	const char *path; /* in the notation of field_path.h, but possibly invalid */

	/* "path" with its "*" components kept, or NULL if none was removed. */
	const char *wildcard_path;
} McdcFieldListEntry;

/*
 * Returns the McdcFieldListEntries of "value", a list of field paths or NULL.  If
 * "selector" is not NULL and names one collection, the prefix "database.collection."
 * of that collection is removed from the paths.
 */
extern List *mcdc_normalize_field_list(const char *value, const McdcSelector *selector);

/*
 * Returns the value of "option", a list of field paths, as input for
 * mcdc_parse_excluded_paths(), or NULL if it is not set.  "selector" is as for
 * mcdc_normalize_field_list(). A value in the documented notation is returned
 * unchanged, which matters because the signature of a synced table includes this text.
 */
extern const char *mcdc_get_field_list(const McdcOptions *options, McdcOption option,
									   const McdcSelector *selector);

/* Returns the normalized entries of "value", a list of collections, as C strings. */
extern List *mcdc_normalize_collection_list(const char *value);

/*
 * Returns the list "value" of "option", followed by those C strings of "entries"
 * that it lacks.
 */
extern const char *mcdc_append_list_entries(McdcOption option, const char *value,
											List *entries);

/*
 * Returns the union of two values of "option", which is exclude_collections or a list
 * of field paths.  Either may be NULL.  If "second" adds nothing to "first", the
 * result equals "first".
 */
extern const char *mcdc_merge_list_values(McdcOption option, const char *first,
										  const char *second);

#endif /* MCDC_LIST_OPTION_H */
