/*
 * batched_lookup.c
 *		Fetches many keys with one $in query, and groups the documents by key.
 *
 * A document is assigned to every key that has the same hash. The scan's recheck
 * removes the false matches. The documents are stored in a spool, in one chain for each
 * key, so that memory use is bounded for any number of documents.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "base/spool.h"
#include "fdw/scan/batched_lookup.h"
#include "fdw/scan/cached_lookup.h"

/* A key takes up to three times its size in the query. */
#define MAX_KEY_BYTES (2 * 1024 * 1024)

#define END_OF_CHAIN (-1)

/* In the spool, this header precedes "size" bytes of serialized documents. */
typedef struct ChainHeader
{
	int64 previous;
	int size;
} ChainHeader;

typedef struct LookupKey
{
	uint32 hash;
	int next;  /* index of the next key in the hash bucket */
	int start; /* offset of the key's values in "key_bytes" */
	int length;
	bool cached;
	int64 row_count;
	int64 bytes;
	int64 chain_head;
} LookupKey;

typedef struct KeyColumn
{
	const McdcRemoteQual *qual;
	int16 type_length;
	bool by_value;
	FmgrInfo value_hash;
	FmgrInfo column_hash;
	FmgrInfo column_cast;
	Datum *uncached_values; /* this column's value in each uncached key */
} KeyColumn;

struct McdcLookupBatch
{
	McdcScanState *scan;
	McdcTableReader *reader; /* set when the query is sent */
	McdcRowDecoder *key_decoder;
	MemoryContext context;
	McdcRemoteFilter filter;
	KeyColumn *columns;
	int ncolumns;

	LookupKey *keys;
	int key_count;
	int uncached_count;
	int *buckets;
	uint32 bucket_mask;
	StringInfoData key_bytes;
	McdcSpool *spool;
	StringInfoData scratch;

	McdcLookupCache *cache;
	McdcCacheVersion cache_version;
	StringInfoData cache_key;
	int cache_key_prefix_length;

	/* The position of fetch_from_batch() */
	int64 next_offset;
	const char *position;
	const char *end;
};

static void
init_key_column(KeyColumn *column, const McdcRemoteQual *qual, int capacity)
{
	column->qual = qual;
	get_typlenbyval(qual->type, &column->type_length, &column->by_value);
	fmgr_info(qual->value_hash, &column->value_hash);
	fmgr_info(qual->column_hash, &column->column_hash);
	if (OidIsValid(qual->column_cast))
		fmgr_info(qual->column_cast, &column->column_cast);
	column->uncached_values = palloc(sizeof(Datum) * capacity);
}

McdcLookupBatch *
mcdc_lookup_batch_create(McdcScanState *scan, McdcRowDecoder *key_decoder, int capacity)
{
	McdcLookupBatch *batch = palloc0(sizeof(McdcLookupBatch));
	uint32 bucket_count = pg_nextpower2_32(capacity * 2);

	batch->scan = scan;
	batch->key_decoder = key_decoder;
	batch->context = CurrentMemoryContext;
	mcdc_filter_add_quals(&batch->filter, &scan->deparse_context,
						  scan->plan->remote_quals);
	batch->ncolumns = list_length(scan->plan->keys);
	batch->columns = palloc(sizeof(KeyColumn) * batch->ncolumns);
	for (int i = 0; i < batch->ncolumns; i++)
		init_key_column(&batch->columns[i], list_nth(scan->plan->keys, i), capacity);

	batch->keys = palloc(sizeof(LookupKey) * capacity);
	batch->buckets = memset(palloc(sizeof(int) * bucket_count), MCDC_NO_KEY_INDEX,
							sizeof(int) * bucket_count);
	batch->bucket_mask = bucket_count - 1;
	initStringInfo(&batch->key_bytes);
	initStringInfo(&batch->scratch);
	batch->spool = mcdc_spool_create();

	batch->cache = mcdc_scan_open_cache(scan);
	initStringInfo(&batch->cache_key);
	mcdc_append_cache_key_prefix(&batch->cache_key, scan, &batch->filter);
	batch->cache_key_prefix_length = batch->cache_key.len;
	return batch;
}

/* Appends the serialized documents in batch->scratch to the chain of "key". */
static void
append_to_chain(McdcLookupBatch *batch, LookupKey *key)
{
	ChainHeader header = {.previous = key->chain_head, .size = batch->scratch.len};

	if (header.size == 0)
		return;
	key->chain_head = mcdc_spool_size(batch->spool);
	key->row_count++;
	key->bytes += header.size;
	mcdc_spool_append(batch->spool, &header, sizeof(header));
	mcdc_spool_append(batch->spool, batch->scratch.data, header.size);
}

/*
 * Returns the documents of the chain entry at "*offset" and sets "*size" to their
 * length in bytes. Sets "*offset" to the previous entry.
 */
static const char *
read_chain_entry(McdcLookupBatch *batch, int64 *offset, int *size)
{
	int64 position = *offset;
	ChainHeader header;

	memcpy(&header, mcdc_spool_read(batch->spool, &position, sizeof(header)),
		   sizeof(header));
	*offset = header.previous;
	*size = header.size;
	return mcdc_spool_read(batch->spool, &position, header.size);
}

static const StringInfoData *
build_cache_key(McdcLookupBatch *batch, const LookupKey *key)
{
	batch->cache_key.len = batch->cache_key_prefix_length;
	appendBinaryStringInfo(&batch->cache_key, batch->key_bytes.data + key->start,
						   key->length);
	return &batch->cache_key;
}

/*
 * Takes the documents of the new "key" from the cache, or else queues its "values" for
 * the query.
 */
static void
resolve_key(McdcLookupBatch *batch, LookupKey *key, const Datum *values)
{
	MemoryContext old_context = MemoryContextSwitchTo(batch->context);

	resetStringInfo(&batch->scratch);
	key->cached = batch->cache != NULL &&
				  mcdc_scan_cache_get(batch->scan, batch->cache,
									  build_cache_key(batch, key), &batch->scratch);
	append_to_chain(batch, key);
	for (int i = 0; i < batch->ncolumns && !key->cached; i++)
	{
		KeyColumn *column = &batch->columns[i];

		column->uncached_values[batch->uncached_count] =
			datumCopy(values[i], column->by_value, column->type_length);
	}
	batch->uncached_count += !key->cached;
	MemoryContextSwitchTo(old_context);
}

static uint32
combine_hash(uint32 hash, FmgrInfo *function, const KeyColumn *column, Datum value)
{
	return hash_combine(hash, DatumGetUInt32(FunctionCall1Coll(
								  function, column->qual->collation, value)));
}

int
mcdc_lookup_batch_add_key(McdcLookupBatch *batch, const Datum *values)
{
	StringInfo bytes = &batch->key_bytes;
	LookupKey key = {.start = bytes->len, .chain_head = END_OF_CHAIN};
	int *bucket;

	for (int i = 0; i < batch->ncolumns; i++)
	{
		KeyColumn *column = &batch->columns[i];

		key.hash = combine_hash(key.hash, &column->value_hash, column, values[i]);
		mcdc_append_cache_key_value(bytes, values[i], column->type_length,
									column->by_value);
	}
	key.length = bytes->len - key.start;

	bucket = &batch->buckets[key.hash & batch->bucket_mask];
	for (int i = *bucket; i != MCDC_NO_KEY_INDEX; i = batch->keys[i].next)
	{
		const LookupKey *other = &batch->keys[i];

		if (other->hash == key.hash && other->length == key.length &&
			memcmp(bytes->data + other->start, bytes->data + key.start, key.length) ==
				0)
		{
			bytes->len = key.start;
			return i;
		}
	}
	key.next = *bucket;
	resolve_key(batch, &key, values);
	batch->keys[batch->key_count] = key;
	return *bucket = batch->key_count++;
}

bool
mcdc_lookup_batch_is_full(const McdcLookupBatch *batch)
{
	return batch->key_bytes.len >= MAX_KEY_BYTES;
}

void
mcdc_lookup_batch_send(McdcLookupBatch *batch)
{
	McdcScanState *scan = batch->scan;
	MemoryContext old_context;
	McdcReadRequest request;

	if (batch->uncached_count == 0)
		return;
	old_context = MemoryContextSwitchTo(batch->context);
	if (batch->cache != NULL)
		batch->cache_version = mcdc_prepare_caching(scan, batch->cache);
	for (int i = 0; i < batch->ncolumns; i++)
		mcdc_filter_add_query(
			&batch->filter, mcdc_deparse_values(&batch->filter, &scan->deparse_context,
												batch->columns[i].qual,
												batch->columns[i].uncached_values,
												batch->uncached_count));
	request = mcdc_make_read_request(scan, &batch->filter);
	request.expected_count = (int64) batch->uncached_count * 2 + 100;
	batch->reader = mcdc_table_reader_clone(scan->reader);
	mcdc_table_reader_start(batch->reader, &request);
	MemoryContextSwitchTo(old_context);
}

/* Sets "*hash" from the key columns of a row. Returns false if one of them is NULL. */
static bool
hash_row(McdcLookupBatch *batch, const Datum *values, const bool *nulls, uint32 *hash)
{
	*hash = 0;
	for (int i = 0; i < batch->ncolumns; i++)
	{
		KeyColumn *column = &batch->columns[i];
		Datum value = values[column->qual->attnum - 1];

		if (nulls[column->qual->attnum - 1])
			return false;
		if (OidIsValid(column->qual->column_cast))
			value = FunctionCall1(&column->column_cast, value);
		*hash = combine_hash(*hash, &column->column_hash, column, value);
	}
	return true;
}

static void
assign_document_to_keys(McdcLookupBatch *batch, McdcDoc doc, uint32 hash)
{
	resetStringInfo(&batch->scratch);
	mcdc_table_reader_serialize(batch->reader, doc, &batch->scratch);
	for (int i = batch->buckets[hash & batch->bucket_mask]; i != MCDC_NO_KEY_INDEX;
		 i = batch->keys[i].next)
		if (batch->keys[i].hash == hash && !batch->keys[i].cached)
			append_to_chain(batch, &batch->keys[i]);
}

static void
cache_documents(McdcLookupBatch *batch, const LookupKey *key)
{
	int64 offset = key->chain_head;
	int size;

	if (key->cached || !mcdc_cache_can_store(batch->cache, key->row_count, key->bytes))
		return;
	resetStringInfo(&batch->scratch);
	while (offset != END_OF_CHAIN)
	{
		const char *docs = read_chain_entry(batch, &offset, &size);

		appendBinaryStringInfo(&batch->scratch, docs, size);
	}
	mcdc_cache_put(batch->cache, batch->cache_version, build_cache_key(batch, key),
				   &batch->scratch, (int) key->row_count);
}

void
mcdc_lookup_batch_receive(McdcLookupBatch *batch)
{
	McdcTableReader *reader = batch->reader;
	int natts = RelationGetNumberOfAttributes(batch->scan->node->ss.ss_currentRelation);
	Datum *values = MemoryContextAlloc(batch->context, sizeof(Datum) * natts);
	bool *nulls = MemoryContextAlloc(batch->context, sizeof(bool) * natts);
	MemoryContext row_context;
	MemoryContext old_context;
	McdcDoc doc;
	uint32 hash;

	if (batch->uncached_count == 0)
		return;
	row_context =
		AllocSetContextCreate(batch->context, "MongoDB key", ALLOCSET_SMALL_SIZES);
	old_context = MemoryContextSwitchTo(row_context);
	while ((doc = mcdc_table_reader_next(reader)) != NULL)
	{
		CHECK_FOR_INTERRUPTS();
		mcdc_decode_row(batch->key_decoder, doc, &reader->row_metadata, values, nulls);
		if (hash_row(batch, values, nulls, &hash))
			assign_document_to_keys(batch, doc, hash);
		MemoryContextReset(row_context);
	}
	for (int i = 0; i < batch->key_count && batch->cache != NULL; i++)
		cache_documents(batch, &batch->keys[i]);
	MemoryContextSwitchTo(old_context);
}

static McdcDoc
fetch_from_batch(McdcScanState *scan)
{
	McdcLookupBatch *batch = scan->batch;
	int size;

	if (batch->position == batch->end)
	{
		if (batch->next_offset == END_OF_CHAIN)
			return NULL;
		batch->position = read_chain_entry(batch, &batch->next_offset, &size);
		batch->end = batch->position + size;
	}
	return mcdc_table_reader_deserialize(scan->reader, &batch->position);
}

McdcFetchDocumentFn
mcdc_begin_batched_lookup(McdcScanState *scan)
{
	McdcLookupBatch *batch = scan->batch;

	batch->position = batch->end = NULL;
	batch->next_offset = scan->batch_key_index == MCDC_NO_KEY_INDEX ?
							 END_OF_CHAIN :
							 batch->keys[scan->batch_key_index].chain_head;
	return fetch_from_batch;
}
