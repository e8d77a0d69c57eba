/*
 * transaction_writer.h
 *		Sends the writes of all tables of an outbound sync, under its leases.
 *
 * The writes between mcdc_writer_begin() and mcdc_writer_commit() form a group.  If an
 * atomic group fails, the writer discards its further writes, and the caller must roll
 * it back.  A group that is not atomic raises its errors.
 */
#ifndef MCDC_TRANSACTION_WRITER_H
#define MCDC_TRANSACTION_WRITER_H

#include "outbound/apply_pgoutput.h"

/* The size of an atomic group in MongoDB's cache, unless the server allows less. */
#define MCDC_MAX_ATOMIC_BYTES (INT64CONST(64) * 1024 * 1024)

typedef struct McdcTransactionWriter McdcTransactionWriter;

/* Why an atomic group has failed. */
typedef enum McdcGroupFailure
{
	MCDC_GROUP_NOT_FAILED,
	MCDC_GROUP_TOO_LARGE,
	MCDC_GROUP_UNSUPPORTED, /* a collection or the server allows no transaction */
	MCDC_GROUP_CONFLICT,	/* with another transaction */
	MCDC_GROUP_TRANSIENT_ERROR,
	MCDC_GROUP_DUPLICATE_KEY,
	MCDC_GROUP_REJECTED /* for any other reason */
} McdcGroupFailure;

/*
 * Returns a writer on a new connection, in the current memory context, and creates the
 * sink of each of "apply_states", whose leases are in "leases".
 */
extern McdcTransactionWriter *mcdc_writer_create(McdcLeaseSet *leases,
												 List *apply_states);

/* Returns a BSON array of the ids of the MongoDB sessions of "writer". */
extern McdcDoc mcdc_writer_list_sessions(const McdcTransactionWriter *writer);

/*
 * Begins a group.  If "atomic" is true and MongoDB has transactions, it is one MongoDB
 * transaction.  Returns whether it is.
 */
extern bool mcdc_writer_begin(McdcTransactionWriter *writer, bool atomic);

/*
 * Sets what happens when the atomic group outgrows a MongoDB transaction.  If "allowed"
 * is true, its writes so far are committed, and it continues as a group that is not
 * atomic.  Otherwise, which is the default, it fails.
 */
extern void mcdc_writer_allow_overflow(McdcTransactionWriter *writer, bool allowed);

/* Returns whether the current group of "writer" is atomic. */
extern bool mcdc_writer_is_atomic(const McdcTransactionWriter *writer);

/*
 * Calls mcdc_sink_begin_staging() for "apply_state" until the end of the group, which
 * must be atomic and must not overflow.  Returns its result.
 */
extern bool mcdc_writer_stage_table(McdcTransactionWriter *writer,
									const McdcTableApplyState *apply_state,
									bool skips_other_rows);

/*
 * Sends the rows of all sinks, and waits until MongoDB has acknowledged the group.  Its
 * data is from the WAL before "wal_lsn", and it completes the transactions that
 * committed before "applied_lsn".  Returns false if the group has failed.
 */
extern bool mcdc_writer_commit(McdcTransactionWriter *writer, XLogRecPtr wal_lsn,
							   XLogRecPtr applied_lsn);

/* Ends the group, and empties all sinks.  An atomic group has then written nothing. */
extern void mcdc_writer_roll_back(McdcTransactionWriter *writer);

/* Aborts the MongoDB transaction, if any, without waiting.  Safe during abort. */
extern void mcdc_writer_abort_transaction(McdcTransactionWriter *writer);

/*
 * These three describe the failure of the current group.  The table is NULL if the
 * failure concerns none.  The third raises the failure, which MongoDB must have
 * reported.
 */
extern McdcGroupFailure mcdc_writer_get_failure(const McdcTransactionWriter *writer);
extern McdcTableApplyState *mcdc_writer_get_failed_table(
	const McdcTransactionWriter *writer);
[[noreturn]] extern void mcdc_writer_raise_failure(const McdcTransactionWriter *writer);

/* Adds the table and the row of "writer" that an error concerns to its context. */
extern void mcdc_writer_add_error_context(const McdcTransactionWriter *writer);

#endif /* MCDC_TRANSACTION_WRITER_H */
