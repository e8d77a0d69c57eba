/*
 * namespace.h
 *		Names and patterns of databases and collections, and what they match.
 */
#ifndef MCDC_NAMESPACE_H
#define MCDC_NAMESPACE_H

#include "client/transport/connection.h"

/* A literal name, or a regular expression that must match a whole name. */
typedef struct McdcNameFilter
{
	const char *text;
	bool is_pattern;
} McdcNameFilter;

/* Selects a set of namespaces by database and collection name. */
typedef struct McdcSelector
{
	McdcNameFilter database;
	McdcNameFilter collection;
} McdcSelector;

typedef struct McdcCollection
{
	const char *database;
	const char *name;
	const char *type; /* "collection", "view" or "timeseries" */
	McdcDoc info;	  /* its entry in listCollections; may lack "options" */
} McdcCollection;

#define MCDC_UUID_UNKNOWN 1

/*
 * Returns "input" parsed as a database name or pattern.  Raises an error if it is
 * invalid.
 */
extern McdcNameFilter mcdc_parse_database(const char *input);

/*
 * Returns "input" parsed as a collection name or pattern.  Raises an error if it is
 * invalid.
 */
extern McdcNameFilter mcdc_parse_collection(const char *input);

/*
 * Returns a selector for "database" and "collection".  "collection" may start with the
 * database name and a dot.
 */
extern McdcSelector mcdc_parse_selector(const char *database, const char *collection);

/* Returns "name" escaped so that mcdc_parse_selector() parses it as a literal name. */
extern char *mcdc_escape_name(const char *name);

/* Returns whether either part of "selector" is a pattern. */
static inline bool
mcdc_selector_is_pattern(const McdcSelector *selector)
{
	return selector->database.is_pattern || selector->collection.is_pattern;
}

/* Returns whether "database" is one of MongoDB's own: admin, local or config. */
extern bool mcdc_is_internal_database(const char *database);

/* Returns whether "collection" is a system, temporary or this extension's collection.
 */
extern bool mcdc_is_internal_collection(const char *collection);

/* Returns whether "candidate" matches the literal name or pattern "name". */
extern bool mcdc_name_matches(McdcNameFilter name, const char *candidate);

/*
 * Returns whether "selector" matches "collection" in "database".  A pattern never
 * matches an internal database or collection.
 */
extern bool mcdc_selector_matches(const McdcSelector *selector, const char *database,
								  const char *collection);

/*
 * Returns whether exclude_collections in "options" matches "collection" in "database".
 */
extern bool mcdc_collection_is_excluded(const McdcOptions *options,
										const char *database, const char *collection);

/*
 * Returns the McdcCollections that match "selector", ordered by database and name. They
 * are listed on the primary, since listCollections accepts no afterClusterTime.
 */
extern List *mcdc_list_collections(McdcConnection *connection,
								   const McdcSelector *selector);

/* Like mcdc_list_collections(), but follows readPreference.  For queries. */
extern List *mcdc_list_collections_stale_ok(McdcConnection *connection,
											const McdcSelector *selector);

/* Returns collection "name" in "database" on the primary of "connection", or NULL. */
extern McdcCollection *mcdc_find_collection(McdcConnection *connection,
											const char *database, const char *name);

/*
 * Returns a hash of the UUID of "collection", or MCDC_UUID_UNKNOWN if "collection" is
 * NULL or the user may see only its name.
 */
extern uint64 mcdc_hash_collection_uuid(const McdcCollection *collection);

/*
 * Returns whether the collection with the UUID hash "uuid_hash" certainly no longer
 * has its name.  "current" is the collection that has the name now, or NULL.
 */
extern bool mcdc_collection_was_dropped(const McdcCollection *current,
										uint64 uuid_hash);

/* Returns the database listed on "connection" that most resembles "name", or NULL. */
extern const char *mcdc_find_closest_database(McdcConnection *connection,
											  const char *name);

/*
 * Reports at "level" that collection "name" in "database" does not exist on
 * "connection", with the closest existing name as a hint.
 */
extern void mcdc_report_missing_collection(int level, McdcConnection *connection,
										   const char *database, const char *name);

#endif /* MCDC_NAMESPACE_H */
