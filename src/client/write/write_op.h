/*
 * write_op.h
 *		One insert, update or delete, how it is sent, and how it can fail.
 */
#ifndef MCDC_WRITE_OP_H
#define MCDC_WRITE_OP_H

#include "lib/stringinfo.h"

#include "client/transport/command.h"
#include "client/write/write_target.h"

typedef enum McdcWriteKind
{
	MCDC_WRITE_INSERT,
	MCDC_WRITE_UPDATE,
	MCDC_WRITE_DELETE
} McdcWriteKind;

typedef enum McdcWriteFlag
{
	/*
	 * The write depends on an earlier read: no match, or a duplicate key, is a
	 * conflict.
	 */
	MCDC_WRITE_HAS_PRECONDITION = 1 << 0,

	/* The write changes a shard key, which MongoDB accepts only in a batch of one. */
	MCDC_WRITE_SEPARATE_COMMAND = 1 << 1,

	/* The write deletes all matching documents, so it cannot be a retryable write. */
	MCDC_WRITE_MANY = 1 << 2,

	/* The write would lose data if the next write failed and it was not undone. */
	MCDC_WRITE_NEEDS_TRANSACTION = 1 << 3,

	/* The write has two keys, so it must not overlap writes that lack this flag. */
	MCDC_WRITE_CHANGES_KEY = 1 << 4,

	/* The write is a TRUNCATE, so it can match any number of documents. */
	MCDC_WRITE_TRUNCATE = 1 << 5,

	/* The write is exempt from the collection's validator, which needs a privilege. */
	MCDC_WRITE_BYPASS_VALIDATION = 1 << 6
} McdcWriteFlag;

typedef struct McdcWriteOp
{
	const McdcWriteTarget *target;
	McdcWriteKind kind;
	int flags;
	int row_count;		   /* the rows it represents; a precondition must match all */
	uint32 key_hash;	   /* of an update; selects its connection */
	bool has_generated_id; /* of an insert: no stored document has its "_id" */

	/* The size of the stored documents that it modifies, in addition to "body". */
	int64 modified_bytes;

	/*
	 * An element of the command's "documents", "updates" or "deletes" array.  A
	 * document starts with its "_id", and a filter with its key.
	 */
	McdcDoc body;
} McdcWriteOp;

/* The error that stopped a bulk writer. */
typedef struct McdcWriteError
{
	McdcRemoteError *cause;
	const McdcWriteTarget *target;
	const char *key;			/* describes the failing document, or is NULL */
	bool precondition_failed;	/* the document has changed since it was read */
	int64 unknown_rows;			/* that may or may not have been applied */
	bool transaction_is_intact; /* the write was rejected before it was sent */
} McdcWriteError;

typedef enum McdcBulkMode
{
	MCDC_BULK_IN_TRANSACTION, /* in the session's transaction; no retries */
	MCDC_BULK_AT_COMMIT,	  /* deferred writes, all sent at COMMIT */
	MCDC_BULK_STREAMING		  /* non-transactional writes, sent as batches fill */
} McdcBulkMode;

/* Returns {q: filter, u: update, upsert}, an element of the array "updates". */
extern McdcDoc mcdc_build_update_statement(McdcDoc filter, McdcDoc update, bool upsert);

/*
 * Returns an element of the array "deletes" that deletes one document that matches
 * "filter", or all of them if "many" is true.
 */
extern McdcDoc mcdc_build_delete_statement(McdcDoc filter, bool many);

/* Appends to the open "filter" the condition that the whole document equals "doc". */
extern void mcdc_append_document_precondition(StringInfo filter, McdcDoc doc);

/*
 * Returns the conditions on the key in the filter of "statement", an update or delete
 * of one document.
 */
extern McdcDoc mcdc_get_statement_key(McdcDoc statement);

/* Returns whether "condition" is an equality, and if so sets "*operand". */
extern bool mcdc_get_equality_operand(const bson_value_t *condition,
									  bson_value_t *operand);

#endif /* MCDC_WRITE_OP_H */
