/*
 * chunk_splitter.h
 *		Splits a collection into ranges of _id, for parallel scans and snapshots.
 */
#ifndef MCDC_CHUNK_SPLITTER_H
#define MCDC_CHUNK_SPLITTER_H

#include "client/transport/connection.h"

typedef struct McdcCollectionSize
{
	int64 documents;
	int64 bytes;
} McdcCollectionSize;

/*
 * Returns the estimated size of "collection" in "database" on the primary of
 * "connection".  It is zero for a view or a missing collection.
 */
extern McdcCollectionSize mcdc_fetch_collection_size(McdcConnection *connection,
													 const char *database,
													 const char *collection);

/*
 * Like mcdc_fetch_collection_size(), but uses the server's readPreference, which is
 * sufficient for planner estimates.
 */
extern McdcCollectionSize mcdc_fetch_collection_size_stale_ok(
	McdcConnection *connection, const char *database, const char *collection);

/*
 * Returns the bounds that split "collection" in "database" into about "range_count"
 * ranges, from "samples_per_range" keys each, sampled through "connection".  The bounds
 * are distinct McdcDocs of the form {_id: value}, in index order.  With NULL before the
 * first and after the last, the ranges contain every document once.  NIL means one
 * range.
 */
extern List *mcdc_split_collection(McdcConnection *connection, const char *database,
								   const char *collection, int range_count,
								   int samples_per_range);

/*
 * Restricts "find_command" to "filter" and to the range from "lower_bound", inclusive,
 * to "upper_bound", exclusive.  Each may be NULL.  The command must have no collation,
 * since the bounds are ordered by the collection's default collation.
 */
extern void mcdc_append_id_range(bson_t *find_command, McdcDoc filter,
								 McdcDoc lower_bound, McdcDoc upper_bound);

#endif /* MCDC_CHUNK_SPLITTER_H */
