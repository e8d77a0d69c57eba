/*
 * cached_lookup.c
 *		Serves one key from the lookup cache, or reads it and caches the result.
 *
 * The cache holds documents, not rows, so cached results are decoded and rechecked like
 * any others.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"

#include "client/write/write_dispatcher.h"
#include "fdw/scan/cached_lookup.h"

typedef struct LookupResult
{
	StringInfoData docs; /* serialized */
	const char *position;
	bool complete; /* if false, the reader has further documents */
} LookupResult;

McdcLookupCache *
mcdc_scan_open_cache(McdcScanState *scan)
{
	McdcTableReader *reader = scan->reader;

	if (!reader->descriptor->has_cache || scan->has_row_identity || scan->row_locker ||
		mcdc_transaction_has_writes())
		return NULL;
	return mcdc_cache_open(reader->table, reader->connection);
}

McdcCacheVersion
mcdc_prepare_caching(McdcScanState *scan, McdcLookupCache *cache)
{
	if (mcdc_table_reader_is_derived(scan->reader))
		mcdc_cache_mark_derived(cache);
	return mcdc_cache_get_version(cache);
}

static void
append_doc(StringInfo key, McdcDoc doc)
{
	appendStringInfoCharMacro(key, doc != NULL);
	if (doc != NULL)
		appendBinaryStringInfo(key, (const char *) doc, (int) mcdc_doc_size(doc));
}

void
mcdc_append_cache_key_prefix(StringInfo key, const McdcScanState *scan,
							 const McdcRemoteFilter *filter)
{
	ListCell *cell;

	append_doc(key, scan->projection);
	append_doc(key, filter->query);
	foreach(cell, scan->plan->keys)
	{
		const McdcRemoteQual *qual = lfirst(cell);
		Oid fields[] = {list_length(scan->plan->keys), qual->attnum, qual->type};

		appendBinaryStringInfo(key, (const char *) fields, sizeof(fields));
	}
}

void
mcdc_append_cache_key_value(StringInfo key, Datum value, int16 type_length,
							bool by_value)
{
	const char *bytes = by_value ? (const char *) &value : DatumGetPointer(value);
	int32 length = by_value ? (int32) sizeof(value) : type_length;

	if (type_length == -1)
	{
		struct varlena *detoasted = PG_DETOAST_DATUM_PACKED(value);

		bytes = VARDATA_ANY(detoasted);
		length = (int32) VARSIZE_ANY_EXHDR(detoasted);
		appendBinaryStringInfo(key, (const char *) &length, sizeof(length));
	}
	appendBinaryStringInfo(key, bytes, length);
}

bool
mcdc_scan_cache_get(McdcScanState *scan, McdcLookupCache *cache,
					const StringInfoData *key, StringInfo value)
{
	bool hit = mcdc_cache_get(cache, key, value);

	scan->cache_hits += hit;
	scan->cache_misses += !hit;
	return hit;
}

/*
 * Appends the current key values of "scan" to "key". Returns false if one is NULL,
 * which matches nothing.
 */
static bool
append_key_values(StringInfo key, McdcScanState *scan)
{
	ListCell *cell;

	foreach(cell, scan->plan->keys)
	{
		const McdcRemoteQual *qual = lfirst(cell);
		bool isnull;
		Datum value =
			mcdc_evaluate_expr(&scan->deparse_context, qual->value_index, &isnull);
		int16 type_length;
		bool by_value;

		if (isnull)
			return false;
		get_typlenbyval(qual->type, &type_length, &by_value);
		mcdc_append_cache_key_value(key, value, type_length, by_value);
	}
	return true;
}

/*
 * Reads all documents of "key" into "result" and caches them, even if the query needs
 * only one row. Stops early if they exceed the cache's limits.
 */
static void
read_for_cache(McdcScanState *scan, McdcLookupCache *cache, const StringInfoData *key,
			   McdcRemoteFilter *filter, LookupResult *result)
{
	McdcCacheVersion cache_version = mcdc_prepare_caching(scan, cache);
	McdcReadRequest request;
	McdcDoc doc;
	int row_count = 0;

	mcdc_filter_add_quals(filter, &scan->deparse_context, scan->plan->keys);
	request = mcdc_make_read_request(scan, filter);
	mcdc_table_reader_start(scan->reader, &request);
	while (result->complete && (doc = mcdc_table_reader_next(scan->reader)) != NULL)
	{
		mcdc_table_reader_serialize(scan->reader, doc, &result->docs);
		result->complete = mcdc_cache_can_store(cache, ++row_count, result->docs.len);
	}
	if (result->complete)
		mcdc_cache_put(cache, cache_version, key, &result->docs, row_count);
}

static McdcDoc
fetch_from_result(McdcScanState *scan)
{
	LookupResult *result = scan->fetch_state;

	if (result->position < result->docs.data + result->docs.len)
		return mcdc_table_reader_deserialize(scan->reader, &result->position);
	return result->complete ? NULL : mcdc_table_reader_next(scan->reader);
}

McdcFetchDocumentFn
mcdc_begin_cached_lookup(McdcScanState *scan, McdcRemoteFilter *filter)
{
	McdcLookupCache *cache = mcdc_scan_open_cache(scan);
	LookupResult *result = palloc(sizeof(LookupResult));
	StringInfoData key;

	initStringInfo(&key);
	initStringInfo(&result->docs);
	result->complete = true;
	mcdc_append_cache_key_prefix(&key, scan, filter);
	if (filter->query != mcdc_query_match_none && append_key_values(&key, scan) &&
		!mcdc_scan_cache_get(scan, cache, &key, &result->docs))
		read_for_cache(scan, cache, &key, filter, result);
	result->position = result->docs.data;
	scan->fetch_state = result;
	return fetch_from_result;
}
