/*
 * collection_stats.h
 *		A per-backend cache of statistics about the collections of a foreign table.
 */
#ifndef MCDC_COLLECTION_STATS_H
#define MCDC_COLLECTION_STATS_H

#include "client/read/index.h"
#include "fdw/source/scan_descriptor.h"

/*
 * These values may be stale. They guide planning, and no query result depends on them.
 */
typedef struct McdcCollectionStats
{
	bool known;	   /* MongoDB responded; otherwise the sizes are defaults */
	bool exists;   /* at least one collection matches */
	bool has_view; /* some match is not an ordinary collection */
	bool has_default_collation; /* some collection has a default collation */
	int collection_count;		/* number of matching collections */
	double document_count;
	double bytes;
	List *indexes; /* McdcIndexes that serve every equality condition */
	List *partial_indexes;

	/*
	 * The fields of hashed indexes and of the filters of partial indexes. MongoDB
	 * cannot use these indexes for a query that also searches such a field by type.
	 */
	List *exact_match_fields;
} McdcCollectionStats;

/*
 * Returns the statistics of "table", and fetches them through "connection" if they have
 * expired. The result is valid until the next call. An unreachable server is not an
 * error: "known" is false.
 */
extern const McdcCollectionStats *mcdc_get_collection_stats(
	const McdcForeignTable *table, McdcConnection *connection);

/*
 * Returns the projection of "descriptor" for a scan of many documents, or NULL if
 * fetching whole documents is faster.
 */
extern McdcDoc mcdc_get_bulk_scan_projection(const McdcScanDescriptor *descriptor,
											 McdcConnection *connection);

/*
 * Returns true if "table" may read a view. Uses the cached statistics even if they have
 * expired, and sends no command.
 */
extern bool mcdc_may_be_view(const McdcForeignTable *table,
							 const McdcConnection *connection);

/* Expires the statistics of all tables. */
extern void mcdc_invalidate_collection_stats(void);

/*
 * Returns true if "collection" has a default collation, or if the user lacks the
 * privilege to see its options.
 */
extern bool mcdc_may_have_default_collation(const McdcCollection *collection);

/*
 * Returns true if the column names of "table" have been compared with sampled documents
 * for the user of "connection".
 */
extern bool mcdc_column_names_are_checked(const McdcForeignTable *table,
										  const McdcConnection *connection);

/*
 * Makes mcdc_column_names_are_checked() return true for "table" and "connection", until
 * the definition of "table" changes.
 */
extern void mcdc_mark_column_names_checked(const McdcForeignTable *table,
										   const McdcConnection *connection);

#endif /* MCDC_COLLECTION_STATS_H */
