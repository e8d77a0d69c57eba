/*
 * document.h
 *		The BSON document type, accessors for server replies, and libbson builders.
 *
 * Some libbson builds require bson_t and bson_iter_t to be aligned to 128 bytes, which
 * palloc() does not guarantee.  These two types are therefore allocated only on the
 * stack or by mcdc_bson_new(); data structures hold an McdcDoc or a bson_value_t
 * instead.
 */
#ifndef MCDC_DOCUMENT_H
#define MCDC_DOCUMENT_H

#include <bson/bson.h>

#include "miscadmin.h"

#include "base/spool.h"

/* MongoDB's maximum size of a stored document, in bytes. */
#define MCDC_MAX_DOCUMENT_SIZE (16 * 1024 * 1024)

/* Maximum nesting depth in conversions.  MongoDB stores at most 200 levels.  */
#define MCDC_MAX_DEPTH 256

/* A serialized BSON document or array.  Its first four bytes are its size.  */
typedef const uint8 *McdcDoc;

extern const uint8 mcdc_empty_doc[5];

/* Returns the size of "doc" in bytes. */
static inline uint32
mcdc_doc_size(McdcDoc doc)
{
	uint32 size;

	memcpy(&size, doc, sizeof(size));
	return BSON_UINT32_FROM_LE(size);
}

/* Raises the error for a structurally invalid BSON document. */
[[noreturn]] extern void mcdc_report_malformed_bson(void);

/* Raises the error for nesting beyond MCDC_MAX_DEPTH. */
[[noreturn]] extern void mcdc_report_too_deep(void);

/* Raises an error if "depth" exceeds MCDC_MAX_DEPTH or the stack is exhausted. */
static inline void
mcdc_check_depth(int depth)
{
	if (unlikely(depth > MCDC_MAX_DEPTH))
		mcdc_report_too_deep();
	if (depth > 1)
		check_stack_depth();
}

/* Returns a copy of "doc" in the current memory context. */
extern McdcDoc mcdc_doc_copy(McdcDoc doc);

/* Positions "iter" before the first element of "doc". */
extern void mcdc_doc_iter_init(McdcDoc doc, bson_iter_t *iter);

/* Returns the document or array at "iter", or NULL for any other type. */
extern McdcDoc mcdc_iter_get_document(const bson_iter_t *iter);

/*
 * Positions "iter" at the field of "doc" whose dotted path is "path".  Returns false
 * if "doc" is NULL or has no such field.
 */
extern bool mcdc_doc_find(McdcDoc doc, const char *path, bson_iter_t *iter);

/*
 * Each returns the field of "doc" at the dotted path "path".  The result is NULL, zero
 * or false if "doc" is NULL, the field is missing, or libbson cannot convert its type.
 * Pointer results point into "doc".
 */
extern McdcDoc mcdc_doc_get_document(McdcDoc doc, const char *path);
extern const char *mcdc_doc_get_string(McdcDoc doc, const char *path);
extern int64 mcdc_doc_get_int64(McdcDoc doc, const char *path);
extern bool mcdc_doc_get_bool(McdcDoc doc, const char *path);

/*
 * Returns an empty builder that is destroyed when the current memory context is reset,
 * so that an error cannot leak it.  Never call bson_destroy() on it; bson_reinit() is
 * allowed.  bson_get_data() returns its McdcDoc.
 */
extern bson_t *mcdc_bson_new(void);

/* Like mcdc_bson_new(), with BCON contents: MCDC_BSON("ping", BCON_INT32(1)). */
#define MCDC_BSON(...) mcdc_bson_adopt(BCON_NEW(__VA_ARGS__))

/* Makes the current memory context the owner of "bson", and returns "bson". */
extern bson_t *mcdc_bson_adopt(bson_t *bson);

/* Appends "doc" to "parent" as a subdocument named "key". */
extern void mcdc_bson_append_doc(bson_t *parent, const char *key, McdcDoc doc);

/* Appends "array" to "parent" as an array named "key". */
extern void mcdc_bson_append_array(bson_t *parent, const char *key, McdcDoc array);

/* Returns the key of array element "index".  Valid until the next call.  */
extern const char *mcdc_format_array_key(uint32 index);

/*
 * A BSON timestamp, with the seconds in the high 32 bits and the increment in the
 * low 32, so that integer order is MongoDB's order. 0 means unset.
 */
typedef uint64 McdcClusterTime;

/* Returns the timestamp of "doc" at the dotted path "path", or 0 if there is none. */
extern McdcClusterTime mcdc_doc_get_cluster_time(McdcDoc doc, const char *path);

/* Appends "cluster_time" to "parent" as a timestamp named "key". */
extern void mcdc_bson_append_cluster_time(bson_t *parent, const char *key,
										  McdcClusterTime cluster_time);

/*
 * Returns the document at *offset in "spool", and advances *offset past it.  The
 * result is valid until the next operation on "spool".
 */
extern McdcDoc mcdc_spool_read_doc(McdcSpool *spool, int64 *offset);

#endif /* MCDC_DOCUMENT_H */
