/*
 * batch_executor.h
 *		Executes one batch of writes at a time on one connection.
 *
 * Only bulk_writer.c uses this.
 */
#ifndef MCDC_BATCH_EXECUTOR_H
#define MCDC_BATCH_EXECUTOR_H

#include "client/write/remote_transaction.h"
#include "client/write/undo_log.h"

typedef struct McdcWriteBatch
{
	MemoryContext context;
	McdcWriteOp first_write; /* all writes share its target, kind and flags */
	bson_t *bodies;
	List *row_offsets; /* for each write, the number of rows before it */
	int row_count;
	int64 modified_bytes;

	/* Private to batch_executor.c */
	int64 txn_number; /* 0 if it has none */
	McdcRetryState retry;
	bool in_doubt;			 /* an earlier attempt may have been applied */
	bool in_own_transaction; /* that transaction is open or committing */
	McdcRemoteCommit commit;
	int64 undo_offset;		   /* of its undo record, or -1 */
	McdcWriteError undo_error; /* if it has a cause, the batch was not sent */
	MemoryContextCallback reset_callback;
} McdcWriteBatch;

typedef struct McdcBatchExecutor
{
	MemoryContext context;
	McdcBulkMode mode;
	McdcTopology topology;
	McdcConnection *connection;
	McdcWriteBatch *in_flight_batch;
	McdcUndoLog *undo_log; /* NULL if writes are never undone */

	/* Private to batch_executor.c */
	McdcAsyncCommand *command_handle;
	int batches_until_transaction; /* counts down after a transaction has failed */
} McdcBatchExecutor;

/*
 * Initializes "executor" for "mode" in the current memory context.  It uses
 * "connection", or with "use_new_connection" a clone of it.
 */
extern void mcdc_batch_executor_init(McdcBatchExecutor *executor,
									 McdcConnection *connection,
									 bool use_new_connection, McdcBulkMode mode);

/* Sends "batch" without waiting.  "executor" must have no batch in flight. */
extern void mcdc_batch_executor_send(McdcBatchExecutor *executor,
									 McdcWriteBatch *batch);

/*
 * Waits for the batch in flight of "executor", retrying it as allowed, and adds the
 * number of applied rows to "*written_rows".  Returns the error, whose "cause" is NULL
 * on success and otherwise is allocated in the batch's memory context.
 */
extern McdcWriteError mcdc_batch_executor_wait(McdcBatchExecutor *executor,
											   int64 *written_rows);

#endif /* MCDC_BATCH_EXECUTOR_H */
