/*
 * lookup_cache.c
 *		An LRU cache, limited in rows for each table and in bytes for the session.
 *
 * Lookups copy the value, so an entry can be evicted at any time.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "funcapi.h"
#include "lib/ilist.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "fdw/source/lookup_cache.h"

/* One entry may use at most 1/MAX_ENTRY_SIZE_DIVISOR of the cache. */
#define MAX_ENTRY_SIZE_DIVISOR 4

/*
 * With this block size, each entry gets a dedicated block, which is freed with the
 * entry. In a shared block, the space would be reserved for another entry of the same
 * size. It is also the context's minimum size; otherwise a recycled context with larger
 * blocks could be used.
 */
#define BLOCK_BYTES 1024

int mcdc_lookup_cache_size_kb;

typedef struct CacheKey
{
	McdcLookupCache *cache;
	const char *bytes;
	int length;
} CacheKey;

typedef struct CacheEntry
{
	CacheKey key;
	dlist_node session_lru_node; /* both lists have the most recently used first */
	dlist_node table_lru_node;
	int64 read_at;
	int64 used_at;
	int rows;
	int value_length;
	char bytes[FLEXIBLE_ARRAY_MEMBER]; /* the key, then the value */
} CacheEntry;

struct McdcLookupCache
{
	Oid relid;
	Oid mapping_id;
	Oid user_id;

	/* Copied from the table's definition; valid while "configured" is true. */
	bool configured;
	char *database; /* both NULL if a write to any collection invalidates */
	char *collection;
	int64 max_rows;
	int64 expire_after_access;
	int64 expire_after_write;
	bool cache_missing_keys;

	dlist_head entries;
	uint64 generation; /* incremented by each invalidation */
	int64 keys;
	int64 rows; /* a key with no rows counts as one row */
	int64 bytes;
	int64 hits;
	int64 misses;
};

typedef struct HashSlot
{
	CacheEntry *entry;
	uint32 hash;
	char status;
} HashSlot;

static inline uint32
hash_key(const CacheKey *key)
{
	return hash_combine(key->cache->relid,
						hash_bytes((const unsigned char *) key->bytes, key->length));
}

static inline bool
keys_equal(const CacheKey *a, const CacheKey *b)
{
	return a->cache == b->cache && a->length == b->length &&
		   memcmp(a->bytes, b->bytes, a->length) == 0;
}

#define SH_PREFIX slots
#define SH_ELEMENT_TYPE HashSlot
#define SH_KEY_TYPE CacheEntry *
#define SH_KEY entry
#define SH_HASH_KEY(table, entry) hash_key(&(entry)->key)
#define SH_EQUAL(table, a, b) keys_equal(&(a)->key, &(b)->key)
#define SH_STORE_HASH
#define SH_GET_HASH(table, slot) (slot)->hash
#define SH_SCOPE [[maybe_unused]] static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

static MemoryContext cache_context;
static slots_hash *slots;
static List *caches;
static dlist_head session_entries = DLIST_STATIC_INIT(session_entries);
static int64 session_bytes;

static int64
get_monotonic_ms(void)
{
	return bson_get_monotonic_time() / 1000;
}

/* Adds "entry" to the size counters if "sign" is 1, or subtracts it if "sign" is -1. */
static void
account_for_entry(CacheEntry *entry, int sign)
{
	McdcLookupCache *cache = entry->key.cache;
	int64 bytes = (int64) (GetMemoryChunkSpace(entry) + 2 * sizeof(HashSlot));

	cache->keys += sign;
	cache->rows += (int64) sign * Max(entry->rows, 1);
	cache->bytes += sign * bytes;
	session_bytes += sign * bytes;
}

static void
remove_entry(CacheEntry *entry)
{
	account_for_entry(entry, -1);
	slots_delete(slots, entry);
	dlist_delete(&entry->session_lru_node);
	dlist_delete(&entry->table_lru_node);
	pfree(entry);
}

static void
clear_cache(McdcLookupCache *cache)
{
	cache->generation++;
	while (!dlist_is_empty(&cache->entries))
		remove_entry(dlist_head_element(CacheEntry, table_lru_node, &cache->entries));
}

static void
invalidate_table_callback(Datum arg, Oid relid)
{
	ListCell *cell;

	foreach(cell, caches)
	{
		McdcLookupCache *cache = lfirst(cell);

		if (!OidIsValid(relid) || cache->relid == relid)
		{
			clear_cache(cache);
			cache->configured = false;
		}
	}
}

static void
invalidate_all_callback(Datum arg, int cache_id, uint32 hash_value)
{
	invalidate_table_callback(arg, InvalidOid);
}

/*
 * Returns the cache of "relid" and the user mapping of "connection", creating it if
 * necessary.
 */
static McdcLookupCache *
find_cache(Oid relid, const McdcConnection *connection)
{
	McdcLookupCache *cache;
	MemoryContext old_context;
	ListCell *cell;

	foreach(cell, caches)
	{
		cache = lfirst(cell);
		if (cache->relid == relid && cache->mapping_id == connection->mapping_id &&
			cache->user_id == connection->user_id)
			return cache;
	}
	if (cache_context == NULL)
	{
		cache_context = AllocSetContextCreate(TopMemoryContext, "MongoDB lookup cache",
											  BLOCK_BYTES, BLOCK_BYTES, BLOCK_BYTES);
		slots = slots_create(cache_context, 256, NULL);
		CacheRegisterRelcacheCallback(invalidate_table_callback, (Datum) 0);
		CacheRegisterSyscacheCallback(FOREIGNSERVEROID, invalidate_all_callback,
									  (Datum) 0);
		CacheRegisterSyscacheCallback(USERMAPPINGOID, invalidate_all_callback,
									  (Datum) 0);
	}
	old_context = MemoryContextSwitchTo(cache_context);
	cache = palloc0(sizeof(McdcLookupCache));
	cache->relid = relid;
	cache->mapping_id = connection->mapping_id;
	cache->user_id = connection->user_id;
	dlist_init(&cache->entries);
	caches = lappend(caches, cache);
	MemoryContextSwitchTo(old_context);
	return cache;
}

void
mcdc_cache_mark_derived(McdcLookupCache *cache)
{
	if (cache->database == NULL)
		return;
	pfree(cache->database);
	pfree(cache->collection);
	cache->database = cache->collection = NULL;
}

/* Returns the value of "option", or PG_INT64_MAX if it is not set. */
static int64
get_limit_option(const McdcOptions *options, McdcOption option)
{
	if (mcdc_get_option_text(options, option) == NULL)
		return PG_INT64_MAX;
	return mcdc_get_option_number(options, option);
}

McdcLookupCache *
mcdc_cache_open(const McdcForeignTable *table, const McdcConnection *connection)
{
	McdcLookupCache *cache = find_cache(table->relid, connection);
	const McdcOptions *options = table->options;

	if (cache->configured)
		return cache;
	mcdc_cache_mark_derived(cache);
	if (table->pipeline == NULL && !mcdc_selector_is_pattern(&table->selector))
	{
		cache->collection =
			MemoryContextStrdup(cache_context, table->selector.collection.text);
		cache->database =
			MemoryContextStrdup(cache_context, table->selector.database.text);
	}
	cache->max_rows = get_limit_option(options, MCDC_OPT_CACHE_MAX_ROWS);
	cache->expire_after_access =
		get_limit_option(options, MCDC_OPT_CACHE_EXPIRE_AFTER_ACCESS);
	cache->expire_after_write =
		get_limit_option(options, MCDC_OPT_CACHE_EXPIRE_AFTER_WRITE);
	cache->cache_missing_keys =
		mcdc_get_option_bool(options, MCDC_OPT_CACHE_MISSING_KEY);
	cache->configured = true;
	return cache;
}

static CacheEntry *
find_entry(McdcLookupCache *cache, const StringInfoData *key)
{
	CacheEntry search_entry = {.key = {cache, key->data, key->len}};
	HashSlot *slot = slots_lookup(slots, &search_entry);

	return slot ? slot->entry : NULL;
}

static bool
has_expired(const CacheEntry *entry, int64 now_ms)
{
	const McdcLookupCache *cache = entry->key.cache;

	return now_ms - entry->read_at >= cache->expire_after_write ||
		   now_ms - entry->used_at >= cache->expire_after_access;
}

bool
mcdc_cache_get(McdcLookupCache *cache, const StringInfoData *key, StringInfo value)
{
	CacheEntry *entry = find_entry(cache, key);
	int64 now_ms = get_monotonic_ms();

	if (entry == NULL || has_expired(entry, now_ms))
	{
		if (entry != NULL)
			remove_entry(entry);
		cache->misses++;
		return false;
	}
	cache->hits++;
	entry->used_at = now_ms;
	dlist_move_head(&session_entries, &entry->session_lru_node);
	dlist_move_head(&cache->entries, &entry->table_lru_node);
	appendBinaryStringInfo(value, entry->bytes + key->len, entry->value_length);
	return true;
}

McdcCacheVersion
mcdc_cache_get_version(const McdcLookupCache *cache)
{
	return (McdcCacheVersion){.generation = cache->generation,
							  .read_at = get_monotonic_ms()};
}

static int64
get_max_bytes(void)
{
	return (int64) mcdc_lookup_cache_size_kb * 1024;
}

bool
mcdc_cache_can_store(const McdcLookupCache *cache, int64 rows, int64 bytes)
{
	return rows <= cache->max_rows && bytes <= get_max_bytes() / MAX_ENTRY_SIZE_DIVISOR;
}

void
mcdc_cache_put(McdcLookupCache *cache, McdcCacheVersion cache_version,
			   const StringInfoData *key, const StringInfoData *value, int rows)
{
	CacheEntry *entry;
	bool found;

	if (!cache->configured || cache_version.generation != cache->generation ||
		(rows == 0 && !cache->cache_missing_keys) ||
		!mcdc_cache_can_store(cache, rows, (int64) key->len + value->len))
		return;
	if ((entry = find_entry(cache, key)) != NULL)
		remove_entry(entry);

	entry = MemoryContextAlloc(cache_context,
							   offsetof(CacheEntry, bytes) + key->len + value->len);
	entry->key = (CacheKey){cache, entry->bytes, key->len};
	entry->read_at = cache_version.read_at;
	entry->used_at = get_monotonic_ms();
	entry->rows = rows;
	entry->value_length = value->len;
	memcpy(entry->bytes, key->data, key->len);
	memcpy(entry->bytes + key->len, value->data, value->len);
	slots_insert(slots, entry, &found);
	dlist_push_head(&session_entries, &entry->session_lru_node);
	dlist_push_head(&cache->entries, &entry->table_lru_node);
	account_for_entry(entry, 1);

	while (cache->rows > cache->max_rows)
		remove_entry(dlist_tail_element(CacheEntry, table_lru_node, &cache->entries));
	while (session_bytes > get_max_bytes())
		remove_entry(
			dlist_tail_element(CacheEntry, session_lru_node, &session_entries));
}

void
mcdc_cache_invalidate(const char *database, const char *collection)
{
	ListCell *cell;

	foreach(cell, caches)
	{
		McdcLookupCache *cache = lfirst(cell);

		if (database == NULL || cache->database == NULL ||
			(strcmp(cache->database, database) == 0 &&
			 strcmp(cache->collection, collection) == 0))
			clear_cache(cache);
	}
}

static void
remove_expired_entries(McdcLookupCache *cache)
{
	int64 now_ms = get_monotonic_ms();
	dlist_mutable_iter iter;

	dlist_foreach_modify(iter, &cache->entries)
	{
		CacheEntry *entry = dlist_container(CacheEntry, table_lru_node, iter.cur);

		if (has_expired(entry, now_ms))
			remove_entry(entry);
	}
}

PG_FUNCTION_INFO_V1(mcdc_lookup_cache);

/*
 * Returns the rows of the view mongo_cdc.lookup_cache: one for each cache whose role's
 * privileges the current user has.
 */
Datum
mcdc_lookup_cache(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	foreach(cell, caches)
	{
		McdcLookupCache *cache = lfirst(cell);

		remove_expired_entries(cache);
		if (has_privs_of_role(GetUserId(), cache->user_id) &&
			SearchSysCacheExists1(RELOID, ObjectIdGetDatum(cache->relid)))
		{
			Datum values[] = {
				ObjectIdGetDatum(cache->relid), ObjectIdGetDatum(cache->user_id),
				Int64GetDatum(cache->keys),		Int64GetDatum(cache->rows),
				Int64GetDatum(cache->bytes),	Int64GetDatum(cache->hits),
				Int64GetDatum(cache->misses)};
			bool nulls[lengthof(values)] = {0};

			tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
		}
	}
	PG_RETURN_VOID();
}

PG_FUNCTION_INFO_V1(mcdc_clear_lookup_cache);

/* mongo_cdc.clear_lookup_cache(): clears the given table's caches, or all for NULL. */
Datum
mcdc_clear_lookup_cache(PG_FUNCTION_ARGS)
{
	invalidate_table_callback((Datum) 0,
							  PG_ARGISNULL(0) ? InvalidOid : PG_GETARG_OID(0));
	PG_RETURN_VOID();
}

/*
 * A collection that the current transaction has written. The cache may be filled with
 * rows that precede a deferred write, or that come from a write that is later rolled
 * back. So the collection is invalidated again at commit or rollback.
 */
typedef struct ModifiedCollection
{
	char *database;
	char *collection;
} ModifiedCollection;

/* ModifiedCollections, allocated in TopTransactionContext. */
static List *modified_collections;

static void
invalidate_modified_collections(void)
{
	ListCell *cell;

	foreach(cell, modified_collections)
	{
		const ModifiedCollection *entry = lfirst(cell);

		mcdc_cache_invalidate(entry->database, entry->collection);
	}
}

static void
cache_xact_callback(XactEvent event, void *arg)
{
	invalidate_modified_collections();
	if (event != XACT_EVENT_PRE_COMMIT)
		modified_collections = NIL;
}

static void
cache_subxact_callback(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
					   void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		invalidate_modified_collections();
}

void
mcdc_cache_track_write(const McdcForeignTable *table)
{
	static bool registered = false;
	const char *database = table->selector.database.text;
	const char *collection = table->selector.collection.text;
	MemoryContext old_context;
	ModifiedCollection *entry;
	ListCell *cell;

	mcdc_cache_invalidate(database, collection);
	foreach(cell, modified_collections)
	{
		entry = lfirst(cell);
		if (strcmp(entry->database, database) == 0 &&
			strcmp(entry->collection, collection) == 0)
			return;
	}
	if (!registered)
	{
		RegisterXactCallback(cache_xact_callback, NULL);
		RegisterSubXactCallback(cache_subxact_callback, NULL);
		registered = true;
	}
	old_context = MemoryContextSwitchTo(TopTransactionContext);
	entry = palloc(sizeof(ModifiedCollection));
	*entry = (ModifiedCollection){pstrdup(database), pstrdup(collection)};
	modified_collections = lappend(modified_collections, entry);
	MemoryContextSwitchTo(old_context);
}
