/*
 * field_mask.h
 *		Removes and hashes the fields that must not reach PostgreSQL.
 *
 * A hashed value becomes a string: the hex HMAC-SHA-256 of the bytes of a string, or of
 * the key text (document_id.h) of any other value.  The elements of an array are hashed
 * separately.  Null and undefined are unchanged.
 */
#ifndef MCDC_FIELD_MASK_H
#define MCDC_FIELD_MASK_H

#include "document/field_path.h"

typedef struct McdcFieldMask
{
	List *excluded_paths; /* McdcPaths */
	List *hashed_paths;
	const char *hash_key; /* a secret; NULL if there are no hashed paths */
} McdcFieldMask;

/* Returns true if "mask" changes no document. */
static inline bool
mcdc_field_mask_is_empty(const McdcFieldMask *mask)
{
	return mask->excluded_paths == NIL && mask->hashed_paths == NIL;
}

/* Returns a copy of "doc" with "mask" applied, or "doc" itself if "mask" is empty. */
extern McdcDoc mcdc_apply_field_mask(const McdcFieldMask *mask, McdcDoc doc);

/*
 * Like mcdc_apply_field_mask(), for a document that is decoded later.  Its hashes are
 * marked, so that neither function hashes them again.
 */
extern McdcDoc mcdc_mask_for_storage(const McdcFieldMask *mask, McdcDoc doc);

/*
 * Returns true if "path" is at or below one of "hashed_paths", possibly through array
 * indexes.
 */
extern bool mcdc_path_is_hashed(const McdcPath *path, List *hashed_paths);

/*
 * Raises an error unless the hashed fields of "masked", a masked document that a user
 * has modified, are the hashes of those in "clear", the document that would be written.
 */
extern void mcdc_check_hashes_unchanged(const McdcFieldMask *mask, McdcDoc masked,
										McdcDoc clear);

/* Returns a string that identifies the key of "mask", but does not reveal it. */
extern char *mcdc_compute_hash_key_fingerprint(const McdcFieldMask *mask);

#endif /* MCDC_FIELD_MASK_H */
