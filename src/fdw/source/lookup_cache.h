/*
 * lookup_cache.h
 *		The session's lookup cache: a map of byte strings with size limits and expiry.
 */
#ifndef MCDC_LOOKUP_CACHE_H
#define MCDC_LOOKUP_CACHE_H

#include "lib/stringinfo.h"

#include "schema/foreign_table.h"

/* GUC mongo_cdc.lookup_cache_size, in kilobytes */
extern int mcdc_lookup_cache_size_kb;

/* The entries of one table and user mapping. It exists until the session ends. */
typedef struct McdcLookupCache McdcLookupCache;

/* Returns the cache of "table" for the user mapping of "connection". */
extern McdcLookupCache *mcdc_cache_open(const McdcForeignTable *table,
										const McdcConnection *connection);

/*
 * If "cache" has an unexpired entry for "key", appends its value to "value" and returns
 * true.
 */
extern bool mcdc_cache_get(McdcLookupCache *cache, const StringInfoData *key,
						   StringInfo value);

/*
 * Obtained before a read, so that its result is not cached if the cache was invalidated
 * during the read.
 */
typedef struct McdcCacheVersion
{
	uint64 generation;
	int64 read_at;
} McdcCacheVersion;

/* Returns the current version of "cache". */
extern McdcCacheVersion mcdc_cache_get_version(const McdcLookupCache *cache);

/* Returns true if a value of "rows" rows and "bytes" bytes is within the limits. */
extern bool mcdc_cache_can_store(const McdcLookupCache *cache, int64 rows, int64 bytes);

/*
 * Stores "value", which has "rows" rows, under "key". Does nothing if "cache" was
 * invalidated after "cache_version", or if the value exceeds a limit.
 */
extern void mcdc_cache_put(McdcLookupCache *cache, McdcCacheVersion cache_version,
						   const StringInfoData *key, const StringInfoData *value,
						   int rows);

/*
 * Deletes the entries that may come from "database"."collection" on any server. If both
 * are NULL, deletes all entries.
 */
extern void mcdc_cache_invalidate(const char *database, const char *collection);

/*
 * Records that the table of "cache" reads a view, so that a write to any collection
 * invalidates it.
 */
extern void mcdc_cache_mark_derived(McdcLookupCache *cache);

/* Invalidates the collection of "table" now, and again at commit or rollback. */
extern void mcdc_cache_track_write(const McdcForeignTable *table);

#endif /* MCDC_LOOKUP_CACHE_H */
