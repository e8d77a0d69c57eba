/*
 * remote_transaction.h
 *		Commits or aborts a MongoDB transaction, and determines the outcome.
 */
#ifndef MCDC_REMOTE_TRANSACTION_H
#define MCDC_REMOTE_TRANSACTION_H

#include "base/retry.h"
#include "client/transport/command.h"

typedef struct McdcRemoteCommit
{
	McdcConnection *connection;
	McdcAsyncCommand *command;
	int64 txn_number;
	bool in_doubt; /* after an error: it may have committed anyway */
} McdcRemoteCommit;

/* Appends the write concern of all durable writes, {w: "majority"}, to "command". */
extern void mcdc_append_majority_write_concern(bson_t *command);

/*
 * Sends "commit" without waiting.  On a sharded cluster, it must be for the session's
 * current transaction.
 */
extern void mcdc_send_remote_commit(McdcRemoteCommit *commit);

/*
 * Waits for "commit", and resends it as "retry" allows while its outcome is unknown.
 * Returns NULL once a majority has acknowledged it, and otherwise the error.
 */
extern McdcRemoteError *mcdc_wait_for_remote_commit(McdcRemoteCommit *commit,
													McdcRetryState *retry);

/*
 * Aborts transaction "txn_number" of "connection" without waiting.  Safe during abort.
 */
extern void mcdc_abort_remote_transaction(McdcConnection *connection, int64 txn_number);

#endif /* MCDC_REMOTE_TRANSACTION_H */
