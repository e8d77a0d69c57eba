/*
 * key_set.c
 *		An exact set of key hashes that spills to a temporary file.
 *
 * Recently added keys are in a hash table, which is written out as a sorted run when it
 * is full.  Each run has a Bloom filter in memory, so that a lookup of an absent key
 * seldom reads the file.
 *
 * The filters are not those of lib/bloomfilter.h.  Those take at least 1 MB each, which
 * with a small work_mem is more than the keys of a run, and would hash the key again
 * and test several words for each run.  Here a lookup tests one word for each run,
 * chosen by the bits of the key.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/spool.h"
#include "sink/key_set.h"

/*
 * Run length, by work_mem.  Longer runs mean fewer filters to test; a key in the hash
 * table takes about 50 bytes.
 */
#define RUN_KEYS_PER_KB 128
#define MAX_RUN_KEYS 400000

/* Bloom filter parameters, for a false positive rate of about 0.5%. */
#define KEYS_PER_WORD 4
#define BITS_PER_KEY 4

struct McdcKeySet
{
	MemoryContext context;
	HTAB *recent_keys;
	int keys_per_run;
	McdcSpool *runs;
	List *filters; /* the Bloom filter of each run, as an array of uint64 */
};

McdcKeySet *
mcdc_key_set_create(void)
{
	McdcKeySet *set = palloc0(sizeof(McdcKeySet));

	set->context = CurrentMemoryContext;
	set->recent_keys = mcdc_create_key_hash_table(sizeof(McdcKeyDigest));
	set->keys_per_run = (int) Min((int64) work_mem * RUN_KEYS_PER_KB, MAX_RUN_KEYS);
	set->runs = mcdc_spool_create();
	return set;
}

static int
get_filter_word_index(const McdcKeySet *set, McdcKeyDigest key)
{
	return (int) (key.words[0] % (set->keys_per_run / KEYS_PER_WORD));
}

static uint64
get_filter_mask(McdcKeyDigest key)
{
	uint64 mask = 0;

	for (int i = 0; i < BITS_PER_KEY; i++)
		mask |= UINT64CONST(1) << ((key.words[1] >> (8 * i)) % 64);
	return mask;
}

static int
compare_keys(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(McdcKeyDigest));
}

/* Moves the keys of the full hash table to a new sorted run. */
static void
write_run(McdcKeySet *set)
{
	MemoryContext old_context = MemoryContextSwitchTo(set->context);
	McdcKeyDigest *keys = palloc(sizeof(McdcKeyDigest) * set->keys_per_run);
	uint64 *filter = palloc0(sizeof(uint64) * (set->keys_per_run / KEYS_PER_WORD));
	HASH_SEQ_STATUS status;
	const McdcKeyDigest *key;
	int count = 0;

	hash_seq_init(&status, set->recent_keys);
	while ((key = hash_seq_search(&status)) != NULL)
	{
		keys[count++] = *key;
		filter[get_filter_word_index(set, *key)] |= get_filter_mask(*key);
	}
	Assert(count == set->keys_per_run);
	hash_destroy(set->recent_keys);
	set->recent_keys = mcdc_create_key_hash_table(sizeof(McdcKeyDigest));

	qsort(keys, count, sizeof(McdcKeyDigest), compare_keys);
	for (int i = 0; i < count; i++)
		mcdc_spool_append(set->runs, &keys[i], sizeof(McdcKeyDigest));
	set->filters = lappend(set->filters, filter);
	pfree(keys);
	MemoryContextSwitchTo(old_context);
}

void
mcdc_key_set_add(McdcKeySet *set, McdcKeyDigest key)
{
	(void) hash_search(set->recent_keys, &key, HASH_ENTER, NULL);
	if (hash_get_num_entries(set->recent_keys) == set->keys_per_run)
		write_run(set);
}

/* Searches the run with index "run" for "key", by binary search. */
static bool
run_contains(const McdcKeySet *set, int run, McdcKeyDigest key)
{
	int64 low = (int64) run * set->keys_per_run;
	int64 high = low + set->keys_per_run;

	while (low < high)
	{
		int64 middle = low + (high - low) / 2;
		int64 offset = middle * (int64) sizeof(key);
		int comparison =
			compare_keys(&key, mcdc_spool_read(set->runs, &offset, sizeof(key)));

		if (comparison == 0)
			return true;
		if (comparison < 0)
			high = middle;
		else
			low = middle + 1;
	}
	return false;
}

bool
mcdc_key_set_contains(const McdcKeySet *set, McdcKeyDigest key)
{
	int word_index = get_filter_word_index(set, key);
	uint64 mask = get_filter_mask(key);
	ListCell *cell;

	if (hash_search(set->recent_keys, &key, HASH_FIND, NULL) != NULL)
		return true;
	foreach(cell, set->filters)
	{
		const uint64 *filter = lfirst(cell);

		if ((filter[word_index] & mask) == mask &&
			run_contains(set, foreach_current_index(cell), key))
			return true;
	}
	return false;
}
