/*
 * temp_encryption.c
 *		A stream cipher: SHA-512 of a key, a nonce and a block counter.
 *
 * PostgreSQL exports hash functions, but no cipher.
 */
#include "postgres.h"

#include "common/cryptohash.h"
#include "common/sha2.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "base/temp_encryption.h"

#define BLOCK_SIZE PG_SHA512_DIGEST_LENGTH

typedef struct BlockInput
{
	McdcEncryptionKey key;
	uint64 nonce;
	uint64 counter;
} BlockInput;

static McdcEncryptionKey process_key;
static pg_cryptohash_ctx *hash_context;
static uint64 last_nonce;

void
mcdc_enable_temp_encryption(void)
{
	ResourceOwner old_owner = CurrentResourceOwner;
	MemoryContext old_context;

	if (hash_context != NULL)
		return;
	if (!pg_strong_random(&process_key, sizeof(process_key)))
		ereport(ERROR, errcode(ERRCODE_INTERNAL_ERROR),
				errmsg("could not generate a random encryption key"));

	/* Spools outlive transactions, so this resource owner is never released. */
	CurrentResourceOwner =
		ResourceOwnerCreate(NULL, "MongoDB temporary file encryption");
	old_context = MemoryContextSwitchTo(TopMemoryContext);
	hash_context = pg_cryptohash_create(PG_SHA512);
	MemoryContextSwitchTo(old_context);
	CurrentResourceOwner = old_owner;
}

uint64
mcdc_generate_temp_nonce(void)
{
	return hash_context != NULL ? ++last_nonce : 0;
}

static void
compute_sha512(const void *bytes, Size size, uint8 *digest)
{
	Assert(hash_context != NULL);
	if (pg_cryptohash_init(hash_context) < 0 ||
		pg_cryptohash_update(hash_context, bytes, size) < 0 ||
		pg_cryptohash_final(hash_context, digest, BLOCK_SIZE) < 0)
		elog(ERROR, "could not compute SHA-512: %s", pg_cryptohash_error(hash_context));
}

McdcEncryptionKey
mcdc_derive_encryption_key(const char *secret)
{
	uint8 digest[BLOCK_SIZE];
	McdcEncryptionKey key;

	mcdc_enable_temp_encryption();
	compute_sha512(secret, strlen(secret), digest);
	memcpy(key.bytes, digest, sizeof(key.bytes));
	return key;
}

void
mcdc_apply_keystream_with_key(const McdcEncryptionKey *key, uint64 nonce, int64 offset,
							  char *data, int64 size)
{
	const char *end = data + size;
	int block_offset = (int) (offset % BLOCK_SIZE);

	Assert(nonce != 0);
	for (BlockInput input = {*key, nonce, offset / BLOCK_SIZE}; data < end;
		 input.counter++)
	{
		uint8 block[BLOCK_SIZE];

		compute_sha512(&input, sizeof(input), block);
		for (; block_offset < BLOCK_SIZE && data < end; block_offset++, data++)
			*data = (char) (*data ^ block[block_offset]);
		block_offset = 0;
	}
}

void
mcdc_apply_keystream(uint64 nonce, int64 offset, char *data, int64 size)
{
	mcdc_apply_keystream_with_key(&process_key, nonce, offset, data, size);
}
