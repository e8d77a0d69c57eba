/*
 * cached_lookup.h
 *		Looks up one key through the lookup cache.
 */
#ifndef MCDC_CACHED_LOOKUP_H
#define MCDC_CACHED_LOOKUP_H

#include "fdw/scan/scan_state.h"
#include "fdw/source/lookup_cache.h"

/*
 * Returns the lookup cache of "scan". Returns NULL if the table has none, or if the
 * scan must read current data.
 */
extern McdcLookupCache *mcdc_scan_open_cache(McdcScanState *scan);

/*
 * Returns the version to pass to mcdc_cache_put(). Call it before "scan" sends the
 * query whose result goes to "cache".
 */
extern McdcCacheVersion mcdc_prepare_caching(McdcScanState *scan,
											 McdcLookupCache *cache);

/*
 * Appends the first part of a cache key to "key": the projection and the key columns of
 * "scan", and "filter", which comes from its other quals. The key values follow.
 */
extern void mcdc_append_cache_key_prefix(StringInfo key, const McdcScanState *scan,
										 const McdcRemoteFilter *filter);

/*
 * Appends "value" to cache key "key". "type_length" and "by_value" describe its type.
 */
extern void mcdc_append_cache_key_value(StringInfo key, Datum value, int16 type_length,
										bool by_value);

/*
 * Returns the result of mcdc_cache_get() for "cache", "key" and "value", and counts the
 * hit or miss in "scan" for EXPLAIN.
 */
extern bool mcdc_scan_cache_get(McdcScanState *scan, McdcLookupCache *cache,
								const StringInfoData *key, StringInfo value);

/*
 * Begins an iteration of "scan" that looks up its keys in the cache, or on a miss in
 * MongoDB. "filter" comes from the other quals. Returns the fetch callback.
 */
extern McdcFetchDocumentFn mcdc_begin_cached_lookup(McdcScanState *scan,
													McdcRemoteFilter *filter);

#endif /* MCDC_CACHED_LOOKUP_H */
