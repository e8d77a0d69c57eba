/*
 * index.h
 *		The indexes of a collection, as listIndexes describes them.
 */
#ifndef MCDC_INDEX_H
#define MCDC_INDEX_H

#include "nodes/bitmapset.h"

#include "client/transport/command.h"

typedef struct McdcIndex
{
	const char *name;
	List *fields; /* dotted paths, in index order */
	Bitmapset
		*descending;	 /* the indexes in "fields" that are sorted in that direction */
	List *filter_fields; /* dotted paths in the filter of a partial index */
	bool is_id;			 /* the index on "_id", or the clustered index */
	bool unique;
	bool ordered; /* neither hashed nor special */
	bool special; /* a text or geospatial index */
	bool sparse;
	bool partial;
	bool collated;
	bool hidden;
} McdcIndex;

/*
 * Returns the McdcIndexes of "collection" in "database", as listed by the primary, or
 * with "stale_ok" by the server that readPreference selects on "connection".  If the
 * command fails, returns NIL and sets "*error", which is otherwise set to NULL.
 */
extern List *mcdc_list_indexes(McdcConnection *connection, const char *database,
							   const char *collection, bool stale_ok,
							   McdcRemoteError **error);

#endif /* MCDC_INDEX_H */
