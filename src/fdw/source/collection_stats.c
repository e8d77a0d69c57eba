/*
 * collection_stats.c
 *		Caches the size, indexes and collation of collections for a short time.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "client/read/chunk_splitter.h"
#include "fdw/source/collection_stats.h"
#include "schema/projection_cost.h"

#define STATS_TTL_MS 30000

/* For small or missing collections and after a failure: these states change quickly. */
#define SHORT_STATS_TTL_MS 1000
#define SMALL_COLLECTION_DOCUMENTS 1000

/* The minimum size that justifies a round trip to evaluate a projection. */
#define LARGE_COLLECTION_DOCUMENTS 10000

/* The size of a pattern's collections is extrapolated from at most this many. */
#define MAX_MEASURED_COLLECTIONS 8

#define DEFAULT_DOCUMENT_COUNT 10000
#define DEFAULT_DOCUMENT_BYTES 500

typedef struct StatsCacheKey
{
	Oid relid;
	Oid user_id;
} StatsCacheKey;

typedef struct StatsCacheEntry
{
	StatsCacheKey key;
	MemoryContext context;
	TimestampTz expires_at;
	bool names_checked;
	bool projection_evaluated;
	bool use_projection;
	McdcCollectionStats stats;
} StatsCacheEntry;

static HTAB *stats_cache;

static void
invalidate_table_callback(Datum arg, Oid relid)
{
	HASH_SEQ_STATUS status;
	StatsCacheEntry *entry;

	hash_seq_init(&status, stats_cache);
	while ((entry = hash_seq_search(&status)) != NULL)
	{
		if (OidIsValid(relid) && entry->key.relid != relid)
			continue;
		entry->expires_at = 0;
		entry->names_checked = false;
	}
}

static void
invalidate_all_callback(Datum arg, int cache_id, uint32 hash_value)
{
	invalidate_table_callback(arg, InvalidOid);
}

static StatsCacheEntry *
get_cache_entry(const McdcForeignTable *table, const McdcConnection *connection)
{
	StatsCacheKey key = {table->relid, connection->user_id};
	StatsCacheEntry *entry;
	bool found;

	if (stats_cache == NULL)
	{
		stats_cache = hash_create("MongoDB collection statistics", 16,
								  &(HASHCTL){.keysize = sizeof(StatsCacheKey),
											 .entrysize = sizeof(StatsCacheEntry)},
								  HASH_ELEM | HASH_BLOBS);
		CacheRegisterRelcacheCallback(invalidate_table_callback, (Datum) 0);
		CacheRegisterSyscacheCallback(FOREIGNSERVEROID, invalidate_all_callback,
									  (Datum) 0);
		CacheRegisterSyscacheCallback(USERMAPPINGOID, invalidate_all_callback,
									  (Datum) 0);
	}
	entry = hash_search(stats_cache, &key, HASH_ENTER, &found);
	if (!found)
		*entry = (StatsCacheEntry){.key = key};
	return entry;
}

/* Sets the indexes of "collection" in "stats", allocated in "context". */
static void
fetch_indexes(McdcCollectionStats *stats, McdcConnection *connection,
			  const McdcCollection *collection, MemoryContext context)
{
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcIndex *index = palloc(sizeof(McdcIndex));
	McdcRemoteError *ignored_error;
	ListCell *cell;

	/* This index exists even if the user may not list it. */
	*index = (McdcIndex){
		.fields = list_make1("_id"), .is_id = true, .unique = true, .ordered = true};
	stats->indexes = list_make1(index);
	foreach(cell, mcdc_list_indexes(connection, collection->database, collection->name,
									true, &ignored_error))
	{
		index = lfirst(cell);
		if (index->is_id || index->hidden || index->special)
			continue;
		if (index->partial)
			stats->partial_indexes = lappend(stats->partial_indexes, index);
		else
			stats->indexes = lappend(stats->indexes, index);
		stats->exact_match_fields =
			list_concat(stats->exact_match_fields,
						index->ordered ? index->filter_fields : index->fields);
	}
	MemoryContextSwitchTo(old_context);
}

/*
 * Returns false instead of raising a connection error: planning must not fail on an
 * error that execution would retry.
 */
static bool
is_reachable(McdcConnection *connection)
{
	McdcRemoteError *error = NULL;

	return mcdc_run_command(connection, "admin", MCDC_BSON("ping", BCON_INT32(1)),
							&error) != NULL;
}

bool
mcdc_may_have_default_collation(const McdcCollection *collection)
{
	McdcDoc options = mcdc_doc_get_document(collection->info, "options");

	return options == NULL || mcdc_doc_get_document(options, "collation") != NULL;
}

static McdcCollectionStats
fetch_collection_stats(const McdcForeignTable *table, McdcConnection *connection,
					   MemoryContext context)
{
	McdcCollectionStats stats = {.known = is_reachable(connection)};
	List *collections =
		stats.known ? mcdc_list_collections_stale_ok(connection, &table->selector) :
					  NIL;
	int measured_count = 0;
	ListCell *cell;

	stats.exists = collections != NIL;
	stats.collection_count = list_length(collections);
	foreach(cell, collections)
	{
		const McdcCollection *collection = lfirst(cell);
		bool ordinary = strcmp(collection->type, "collection") == 0;
		McdcCollectionSize size;

		stats.has_view |= !ordinary;
		stats.has_default_collation |= mcdc_may_have_default_collation(collection);
		if (!ordinary || measured_count == MAX_MEASURED_COLLECTIONS)
			continue;
		if (measured_count++ == 0)
			fetch_indexes(&stats, connection, collection, context);
		size = mcdc_fetch_collection_size_stale_ok(connection, collection->database,
												   collection->name);
		stats.document_count += (double) size.documents;
		stats.bytes += (double) size.bytes;
	}

	if (measured_count > 0)
	{
		stats.document_count *= (double) stats.collection_count / measured_count;
		stats.bytes *= (double) stats.collection_count / measured_count;
	}
	else if (stats.exists || !stats.known)
	{
		stats.document_count = DEFAULT_DOCUMENT_COUNT;
		stats.bytes = stats.document_count * DEFAULT_DOCUMENT_BYTES;
	}
	return stats;
}

const McdcCollectionStats *
mcdc_get_collection_stats(const McdcForeignTable *table, McdcConnection *connection)
{
	StatsCacheEntry *entry = get_cache_entry(table, connection);
	MemoryContext temp_context;
	MemoryContext old_context;

	if (GetCurrentTimestamp() < entry->expires_at)
		return &entry->stats;

	if (entry->context == NULL)
		entry->context = AllocSetContextCreate(
			CacheMemoryContext, "MongoDB collection statistics", ALLOCSET_SMALL_SIZES);
	MemoryContextReset(entry->context);
	temp_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB statistics query", ALLOCSET_SMALL_SIZES);
	old_context = MemoryContextSwitchTo(temp_context);

	/* The primary may have changed, so let these commands measure the latency again. */
	connection->round_trip_ms = 0;
	entry->stats = fetch_collection_stats(table, connection, entry->context);
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(temp_context);

	entry->projection_evaluated = false;
	entry->expires_at = TimestampTzPlusMilliseconds(
		GetCurrentTimestamp(),
		entry->stats.exists &&
				(entry->stats.document_count >= SMALL_COLLECTION_DOCUMENTS ||
				 mcdc_table_has_lookup_cache(table)) ?
			STATS_TTL_MS :
			SHORT_STATS_TTL_MS);
	return &entry->stats;
}

McdcDoc
mcdc_get_bulk_scan_projection(const McdcScanDescriptor *descriptor,
							  McdcConnection *connection)
{
	const McdcForeignTable *table = descriptor->table;
	StatsCacheEntry *entry = get_cache_entry(table, connection);
	const McdcCollectionStats *stats;

	/*
	 * Check this first: fetching statistics can add round trips to a prepared
	 * statement.
	 */
	if (!descriptor->needs_all_columns || table->pipeline != NULL ||
		mcdc_selector_is_pattern(&table->selector))
		return descriptor->projection;
	stats = mcdc_get_collection_stats(table, connection);
	if (!stats->exists || stats->has_view ||
		stats->document_count < LARGE_COLLECTION_DOCUMENTS)
		return descriptor->projection;
	if (!entry->projection_evaluated)
		entry->use_projection = mcdc_should_use_projection(
			connection, table->selector.database.text, table->selector.collection.text,
			table->options, descriptor->projection,
			stats->bytes / stats->document_count);
	entry->projection_evaluated = true;
	return entry->use_projection ? descriptor->projection : NULL;
}

bool
mcdc_may_be_view(const McdcForeignTable *table, const McdcConnection *connection)
{
	const McdcCollectionStats *stats = &get_cache_entry(table, connection)->stats;

	return stats->has_view || !stats->exists;
}

void
mcdc_invalidate_collection_stats(void)
{
	if (stats_cache != NULL)
		invalidate_table_callback((Datum) 0, InvalidOid);
}

bool
mcdc_column_names_are_checked(const McdcForeignTable *table,
							  const McdcConnection *connection)
{
	return get_cache_entry(table, connection)->names_checked;
}

void
mcdc_mark_column_names_checked(const McdcForeignTable *table,
							   const McdcConnection *connection)
{
	get_cache_entry(table, connection)->names_checked = true;
}
