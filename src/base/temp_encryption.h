/*
 * temp_encryption.h
 *		Encrypts documents that may be written to temporary files.
 *
 * A write to MongoDB needs the clear values of hashed fields, to preserve them.  Those
 * values must not reach the disk, so a process that hashes fields encrypts whatever raw
 * documents it spills.  The key exists only in the memory of that process.  An undo log
 * outlives its process, so its key is derived from the option "hash_key".
 */
#ifndef MCDC_TEMP_ENCRYPTION_H
#define MCDC_TEMP_ENCRYPTION_H

typedef struct McdcEncryptionKey
{
	uint8 bytes[32];
} McdcEncryptionKey;

/* Enables encryption for the remaining lifetime of this process. */
extern void mcdc_enable_temp_encryption(void);

/* Returns a new nonce for mcdc_apply_keystream(), or 0 if encryption is not enabled. */
extern uint64 mcdc_generate_temp_nonce(void);

/*
 * Encrypts or decrypts in place the "size" bytes at "data", which are at "offset" in
 * the stream that "nonce" identifies.
 */
extern void mcdc_apply_keystream(uint64 nonce, int64 offset, char *data, int64 size);

/* Returns the key that is derived from "secret".  This also enables encryption. */
extern McdcEncryptionKey mcdc_derive_encryption_key(const char *secret);

/* Like mcdc_apply_keystream(), but with "key" instead of this process's key. */
extern void mcdc_apply_keystream_with_key(const McdcEncryptionKey *key, uint64 nonce,
										  int64 offset, char *data, int64 size);

#endif /* MCDC_TEMP_ENCRYPTION_H */
