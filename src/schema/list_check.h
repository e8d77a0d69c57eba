/*
 * list_check.h
 *		Checks that the entries of list options match fields or collections.
 *
 * An entry that matches nothing but resembles an existing name is probably a typing
 * mistake that would expose data, so it raises an error.  Any other entry without a
 * match gets a notice, because its field or collection may appear later.  These checks
 * query MongoDB and run only in a user's session, never in a sync's worker.
 */
#ifndef MCDC_LIST_CHECK_H
#define MCDC_LIST_CHECK_H

#include "base/options.h"
#include "client/read/namespace.h"

/* A check of all the options that list field paths, over any number of collections. */
typedef struct McdcFieldListCheck McdcFieldListCheck;

/* Returns whether "option" lists field paths. */
extern bool mcdc_is_field_list_option(McdcOption option);

/*
 * Returns a new check, in the current memory context.  The entries in "options", which
 * may be NULL, are reported even if no collection is sampled.
 */
extern McdcFieldListCheck *mcdc_begin_field_list_check(const McdcOptions *options);

/*
 * Compares the entries in "options" with a sample of "collection".  "selector" is
 * that of the table that reads the collection, or NULL if the collection gets a table
 * of its own.  Reads nothing if all the entries have matched already.
 */
extern void mcdc_check_field_lists(McdcFieldListCheck *check,
								   McdcConnection *connection,
								   const McdcCollection *collection,
								   const McdcSelector *selector,
								   const McdcOptions *options);

/* Reports the entries that matched no sampled field, and frees "check". */
extern void mcdc_end_field_list_check(McdcFieldListCheck *check);

/* Runs a whole check of "options" for one table over the collections of "selector". */
extern void mcdc_check_selector_field_lists(McdcConnection *connection,
											const McdcSelector *selector,
											const McdcOptions *options);

/*
 * Checks exclude_collections in "options" against the databases of "selectors", a List
 * of McdcSelectors.  Returns the value to use and to store, which includes the
 * normalized entries, or NULL if the option is not set.
 */
extern const char *mcdc_resolve_excluded_collections(McdcConnection *connection,
													 List *selectors,
													 const McdcOptions *options);

#endif /* MCDC_LIST_CHECK_H */
