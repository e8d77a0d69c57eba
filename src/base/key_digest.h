/*
 * key_digest.h
 *		A 128-bit hash that represents a key in sorts, hash tables and the catalog.
 *
 * Keys with equal digests are treated as equal.  The catalog table "sync_seen" stores
 * digests, so neither the seeds nor the hash function may change.
 */
#ifndef MCDC_KEY_DIGEST_H
#define MCDC_KEY_DIGEST_H

#include "common/hashfn.h"
#include "utils/hsearch.h"

typedef struct McdcKeyDigest
{
	uint64 words[2];
} McdcKeyDigest;

/* The digest of a key with no parts. */
#define MCDC_INITIAL_KEY_DIGEST ((McdcKeyDigest) {{1, 2}})

/* Returns "digest" extended with one more part of the key: "size" bytes at "bytes". */
static inline McdcKeyDigest
mcdc_extend_key_digest(McdcKeyDigest digest, const void *bytes, int size)
{
	return (McdcKeyDigest) {{hash_bytes_extended(bytes, size, digest.words[0]),
							 hash_bytes_extended(bytes, size, digest.words[1])}};
}

/* Returns true if the digests "a" and "b" are equal. */
static inline bool
mcdc_key_digests_equal(McdcKeyDigest a, McdcKeyDigest b)
{
	return a.words[0] == b.words[0] && a.words[1] == b.words[1];
}

/*
 * Returns a hash table in the current memory context.  Each entry has "entry_size"
 * bytes and starts with its McdcKeyDigest.
 */
static inline HTAB *
mcdc_create_key_hash_table(Size entry_size)
{
	return hash_create("MongoDB keys", 16,
					   &(HASHCTL) {.keysize = sizeof(McdcKeyDigest),
								   .entrysize = entry_size,
								   .hcxt = CurrentMemoryContext},
					   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

#endif /* MCDC_KEY_DIGEST_H */
