/*
 * batch_executor.c
 *		Sends a batch of writes and retries it until its outcome is known.
 *
 * A replica set recognizes a resent command by its txnNumber.  A standalone server does
 * not, so a retry there relies on the writes themselves: an insert has its "_id", and a
 * write with a precondition no longer matches once it has been applied.
 *
 * MongoDB applies a large batch of updates over twice as fast in a transaction, where
 * it writes one oplog entry instead of one per write.  Such a batch is therefore first
 * sent in a transaction of its own.  If that fails for any reason, the batch is sent
 * directly, which also identifies the failing write.
 *
 * With an undo log, the before-images of a batch are read in that transaction too.
 * They are then exact, and a failed precondition leaves no part of the batch applied.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "client/read/cursor.h"
#include "client/write/batch_executor.h"
#include "client/write/logical_session.h"
#include "client/write/undo_capture.h"

#define MIN_WRITES_FOR_TRANSACTION 50
#define BATCHES_AFTER_FAILED_TRANSACTION 8

static const struct
{
	const char *command;
	const char *array_field;
} write_commands[] = {[MCDC_WRITE_INSERT] = {"insert", "documents"},
					  [MCDC_WRITE_UPDATE] = {"update", "updates"},
					  [MCDC_WRITE_DELETE] = {"delete", "deletes"}};

void
mcdc_batch_executor_init(McdcBatchExecutor *executor, McdcConnection *connection,
						 bool use_new_connection, McdcBulkMode mode)
{
	McdcTopology topology = *mcdc_get_topology(connection);
	McdcConnection *parent = connection;

	if (use_new_connection)
		connection = mcdc_clone_connection(parent);
	if (use_new_connection && parent->session.id.is_set)
		mcdc_assign_session_id(connection, parent);
	*executor = (McdcBatchExecutor){.context = CurrentMemoryContext,
									.mode = mode,
									.topology = topology,
									.connection = connection,
									.command_handle = mcdc_async_create(connection)};
}

/*
 * Inserts are unordered through mongos, which sends ordered inserts to one shard at a
 * time, and in a retry without a txnNumber, which must continue after duplicates.
 */
static bool
is_ordered(const McdcBatchExecutor *executor)
{
	const McdcWriteBatch *batch = executor->in_flight_batch;

	return batch->first_write.kind != MCDC_WRITE_INSERT ||
		   !(executor->topology.sharded || (batch->in_doubt && batch->txn_number == 0));
}

static void
send_write_command(McdcBatchExecutor *executor)
{
	const McdcWriteBatch *batch = executor->in_flight_batch;
	const McdcWriteTarget *target = batch->first_write.target;
	bson_t *command = BCON_NEW(write_commands[batch->first_write.kind].command,
							   BCON_UTF8(target->collection), "ordered",
							   BCON_BOOL(is_ordered(executor)));
	McdcSessionId session = {0};
	bool in_transaction =
		executor->mode == MCDC_BULK_IN_TRANSACTION || batch->in_own_transaction;

	if (!in_transaction)
	{
		mcdc_append_majority_write_concern(command);
		if (batch->txn_number != 0)
			BSON_APPEND_INT64(command, "txnNumber", batch->txn_number);
		else
			session = mcdc_get_nonretryable_session(executor->connection);
	}
	else if (batch->in_own_transaction && executor->undo_log == NULL)
		BCON_APPEND(command, "txnNumber", BCON_INT64(batch->txn_number),
					"startTransaction", BCON_BOOL(true), "autocommit",
					BCON_BOOL(false));
	if (batch->first_write.flags & MCDC_WRITE_BYPASS_VALIDATION)
		BSON_APPEND_BOOL(command, "bypassDocumentValidation", true);
	BSON_APPEND_ARRAY(command, write_commands[batch->first_write.kind].array_field,
					  batch->bodies);
	mcdc_async_send(executor->command_handle,
					&(McdcCommandRequest){.database = NameStr(target->database),
										  .command = bson_get_data(command),
										  .to_primary = true,
										  .session = session,
										  .in_transaction = in_transaction});
	bson_destroy(command);
}

/* Describes write number "index" by its "_id" or else its filter, or returns NULL. */
static const char *
format_key_at(const McdcWriteBatch *batch, int index)
{
	McdcDoc doc = mcdc_doc_get_document(bson_get_data(batch->bodies),
										mcdc_format_array_key(index));
	bson_iter_t iter;

	if (doc == NULL || (batch->first_write.flags & MCDC_WRITE_MANY))
		return NULL;
	if (batch->first_write.kind == MCDC_WRITE_INSERT ?
			mcdc_doc_find(doc, "_id", &iter) :
			mcdc_doc_find(doc, "q._id.$eq", &iter) ||
				mcdc_doc_find(doc, "q._id", &iter))
		return psprintf("_id %s",
						batch->first_write.target->format_key(bson_iter_value(&iter)));
	return !batch->first_write.target->has_hashed_fields &&
				   mcdc_doc_find(doc, "q", &iter) ?
			   psprintf("key %s",
						batch->first_write.target->format_key(bson_iter_value(&iter))) :
			   NULL;
}

static int
compare_hashes(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(uint64));
}

static uint64
hash_doc(McdcDoc doc)
{
	return hash_bytes_extended(doc, (int) mcdc_doc_size(doc), 0);
}

/* Returns how many documents of the insert batch are stored with identical bytes. */
static int
count_stored_inserts(const McdcBatchExecutor *executor)
{
	const McdcWriteBatch *batch = executor->in_flight_batch;
	uint64 *hashes = palloc(sizeof(uint64) * list_length(batch->row_offsets));
	bson_t *ids = mcdc_bson_new();
	McdcCursor *cursor;
	McdcDoc doc;
	bson_iter_t iter;
	bson_iter_t id;
	int document_count = 0;
	int stored_count = 0;

	for (bson_iter_init(&iter, batch->bodies); bson_iter_next(&iter); document_count++)
	{
		hashes[document_count] = hash_doc(mcdc_iter_get_document(&iter));
		if (mcdc_doc_find(mcdc_iter_get_document(&iter), "_id", &id))
			bson_append_iter(ids, bson_iter_key(&iter), -1, &id);
	}
	qsort(hashes, document_count, sizeof(uint64), compare_hashes);

	cursor = mcdc_cursor_run(
		executor->connection, NameStr(batch->first_write.target->database),
		MCDC_BSON("find", BCON_UTF8(batch->first_write.target->collection), "filter",
				  "{", "_id", "{", "$in", BCON_ARRAY(ids), "}", "}"));
	while ((doc = mcdc_cursor_next(cursor)) != NULL)
		stored_count += bsearch(&(uint64){hash_doc(doc)}, hashes, document_count,
								sizeof(uint64), compare_hashes) != NULL;
	mcdc_cursor_close(cursor);
	return stored_count;
}

static McdcRemoteError *
make_conflict_error(void)
{
	McdcRemoteError *error = palloc0(sizeof(McdcRemoteError));

	error->sqlstate = ERRCODE_T_R_SERIALIZATION_FAILURE;
	error->message = "A document was changed or deleted after it had been read.";
	return error;
}

/* Returns any error in "reply", and sets "*row_count" to the number of applied rows. */
static McdcWriteError
check_reply(const McdcBatchExecutor *executor, McdcDoc reply, int *row_count)
{
	const McdcWriteBatch *batch = executor->in_flight_batch;
	McdcDoc first_error = mcdc_doc_get_document(reply, "writeErrors.0");
	McdcDoc concern_error = mcdc_doc_get_document(reply, "writeConcernError");
	int index = (int) mcdc_doc_get_int64(first_error, "index");
	int matched_count = (int) mcdc_doc_get_int64(reply, "n");
	bool is_conditional = batch->first_write.flags & MCDC_WRITE_HAS_PRECONDITION;
	bool is_resent_without_txn_number = batch->in_doubt && batch->txn_number == 0;
	McdcWriteError write_error = {0};

	*row_count = batch->row_count;
	if (concern_error != NULL)
		return (McdcWriteError){.cause = mcdc_make_server_error(concern_error),
								.unknown_rows = batch->row_count};
	if (first_error != NULL && index >= 0 && index < list_length(batch->row_offsets))
	{
		write_error.cause = mcdc_make_server_error(first_error);
		write_error.key = format_key_at(batch, index);
		*row_count = list_nth_int(batch->row_offsets, index);
		if (write_error.cause->transient || write_error.cause->outcome_unknown)
			write_error.unknown_rows = batch->row_count;
		else if (!is_ordered(executor))
			*row_count = is_resent_without_txn_number ? count_stored_inserts(executor) :
														matched_count;
		if (*row_count == batch->row_count && is_resent_without_txn_number &&
			!is_ordered(executor))
			write_error.cause = NULL;
		else if (is_conditional && write_error.cause->code == MCDC_DUPLICATE_KEY &&
				 batch->first_write.kind == MCDC_WRITE_INSERT)
			write_error.cause->sqlstate = ERRCODE_T_R_SERIALIZATION_FAILURE;
	}
	else if (first_error != NULL)
		write_error = (McdcWriteError){.cause = mcdc_make_server_error(first_error),
									   .unknown_rows = batch->row_count};
	else if (is_conditional &&
			 matched_count < Max(batch->row_count, list_length(batch->row_offsets)) &&
			 !(is_resent_without_txn_number &&
			   (batch->first_write.flags & MCDC_WRITE_MANY)))
	{
		write_error.cause = make_conflict_error();
		write_error.precondition_failed = true;
		if (list_length(batch->row_offsets) == 1)
			write_error.key = format_key_at(batch, 0);
		*row_count = Min(matched_count, batch->row_count);

		/* An applied earlier attempt is indistinguishable from a concurrent change. */
		if (is_resent_without_txn_number)
		{
			write_error.cause->message =
				"The connection was lost during an earlier attempt.";
			write_error.unknown_rows = batch->row_count;
		}
	}
	return write_error;
}

static bool
has_precondition(const McdcWriteBatch *batch)
{
	return batch->first_write.flags & MCDC_WRITE_HAS_PRECONDITION;
}

static bool
session_has_txn_numbers(const McdcBatchExecutor *executor)
{
	return executor->mode != MCDC_BULK_IN_TRANSACTION &&
		   !executor->topology.standalone &&
		   executor->connection->settings.retry_writes;
}

/* MongoDB cannot recognize a repeated update or delete in a time series. */
static bool
can_use_txn_number(const McdcBatchExecutor *executor, const McdcWriteBatch *batch)
{
	return session_has_txn_numbers(executor) &&
		   !(batch->first_write.flags & MCDC_WRITE_MANY) &&
		   (!batch->first_write.target->traits.is_time_series ||
			batch->first_write.kind == MCDC_WRITE_INSERT);
}

/*
 * An open transaction blocks other writers.  In streaming mode the reply may be read
 * much later, so the commit must not depend on it.  And if the process is killed, its
 * successor must know the session id to abort a transaction that would stay open for a
 * minute.
 */
static bool
transaction_ends_promptly(const McdcBatchExecutor *executor,
						  const McdcWriteBatch *batch)
{
	return executor->mode == MCDC_BULK_AT_COMMIT ||
		   (!has_precondition(batch) && executor->connection->session.id.is_set);
}

static bool
should_use_transaction(McdcBatchExecutor *executor, const McdcWriteBatch *batch)
{
	const McdcCollectionTraits *traits = &batch->first_write.target->traits;

	if (!session_has_txn_numbers(executor) ||
		!transaction_ends_promptly(executor, batch) || executor->topology.sharded ||
		batch->first_write.kind == MCDC_WRITE_INSERT || traits->is_capped ||
		traits->is_time_series)
		return false;
	if (executor->undo_log == NULL &&
		(!can_use_txn_number(executor, batch) ||
		 list_length(batch->row_offsets) < MIN_WRITES_FOR_TRANSACTION))
		return false;
	if (executor->batches_until_transaction == 0)
		return true;
	executor->batches_until_transaction--;
	return false;
}

static void
abort_batch_transaction(void *arg)
{
	McdcWriteBatch *batch = arg;

	if (batch->in_own_transaction)
		mcdc_abort_remote_transaction(batch->commit.connection, batch->txn_number);
	batch->in_own_transaction = false;
}

/* Sends the batch, after its undo record if it needs one.  Returns false on an error.
 */
static bool
send_with_undo_record(McdcBatchExecutor *executor)
{
	McdcWriteBatch *batch = executor->in_flight_batch;

	batch->undo_offset = -1;
	if (executor->undo_log != NULL &&
		!batch->first_write.target->traits.is_irreversible)
	{
		MemoryContext old_context = MemoryContextSwitchTo(batch->context);
		int64 offset = mcdc_undo_log_get_size(executor->undo_log);

		batch->undo_error =
			mcdc_capture_undo_record(executor->undo_log, executor->connection,
									 &batch->first_write, bson_get_data(batch->bodies));
		MemoryContextSwitchTo(old_context);
		if (batch->undo_error.cause != NULL)
			return false;
		batch->undo_offset = offset;
	}
	send_write_command(executor);
	return true;
}

/*
 * Records that only the first "applied_count" writes of the batch can have been
 * applied. An undo could not tell the others from identical writes of another client.
 */
static void
limit_undo_record(const McdcBatchExecutor *executor, int applied_count)
{
	int64 offset = executor->in_flight_batch->undo_offset;

	if (offset >= 0)
		mcdc_undo_log_set_applied_count(executor->undo_log, offset, applied_count);
}

static void
send_batch_directly(McdcBatchExecutor *executor)
{
	McdcWriteBatch *batch = executor->in_flight_batch;

	batch->txn_number = can_use_txn_number(executor, batch) ?
							++executor->connection->session.txn_number :
							0;
	(void) send_with_undo_record(executor);
}

/*
 * If the write command starts the transaction, the commit fails whenever that command
 * does.  Otherwise a command that is lost would leave an empty transaction to commit.
 */
static bool
commit_needs_reply(const McdcBatchExecutor *executor)
{
	return has_precondition(executor->in_flight_batch) || executor->undo_log != NULL;
}

static void
send_batch_in_transaction(McdcBatchExecutor *executor)
{
	McdcWriteBatch *batch = executor->in_flight_batch;
	McdcSession *session = &executor->connection->session;
	MemoryContext old_context = MemoryContextSwitchTo(batch->context);
	bool is_sent;

	Assert(!session->in_transaction);
	batch->txn_number = ++executor->connection->session.txn_number;
	batch->commit =
		(McdcRemoteCommit){executor->connection,
						   mcdc_async_create(executor->connection), batch->txn_number};
	batch->in_own_transaction = true;
	batch->reset_callback =
		(MemoryContextCallback){.func = abort_batch_transaction, .arg = batch};
	MemoryContextRegisterResetCallback(batch->context, &batch->reset_callback);
	MemoryContextSwitchTo(old_context);

	/* With an undo log, the read of the before-images starts the transaction. */
	session->in_transaction = executor->undo_log != NULL;
	session->transaction_started = false;
	is_sent = send_with_undo_record(executor);
	session->in_transaction = false;

	if (is_sent && !commit_needs_reply(executor))
		mcdc_send_remote_commit(&batch->commit);
}

/* Switches to a new connection if a new txnNumber would abort an open transaction. */
static void
avoid_open_transaction(McdcBatchExecutor *executor)
{
	MemoryContext old_context = MemoryContextSwitchTo(executor->context);
	McdcWriteBatch *batch = executor->in_flight_batch;

	if (executor->mode != MCDC_BULK_IN_TRANSACTION &&
		executor->connection->session.in_transaction)
		mcdc_batch_executor_init(executor, executor->connection, true, executor->mode);
	executor->in_flight_batch = batch;
	MemoryContextSwitchTo(old_context);
}

void
mcdc_batch_executor_send(McdcBatchExecutor *executor, McdcWriteBatch *batch)
{
	Assert(executor->in_flight_batch == NULL);
	avoid_open_transaction(executor);
	executor->in_flight_batch = batch;
	batch->retry = batch->first_write.target->retry;
	if (should_use_transaction(executor, batch))
		send_batch_in_transaction(executor);
	else
		send_batch_directly(executor);
}

/* Returns false if the transaction certainly wrote nothing. */
static bool
wait_for_batch_transaction(McdcBatchExecutor *executor, McdcWriteError *write_error)
{
	McdcWriteBatch *batch = executor->in_flight_batch;
	McdcDoc reply;

	if (batch->undo_error.cause != NULL)
		return false;
	reply = mcdc_async_wait(executor->command_handle, &(McdcRemoteError *){NULL});
	if (commit_needs_reply(executor))
	{
		if (reply == NULL)
			return false;
		*write_error = check_reply(executor, reply, &(int){0});
		if (write_error->cause != NULL)
			return false;
		mcdc_send_remote_commit(&batch->commit);
	}
	write_error->cause = mcdc_wait_for_remote_commit(&batch->commit, &batch->retry);
	if (write_error->cause != NULL && !batch->commit.in_doubt)
		return false;
	write_error->unknown_rows = write_error->cause ? batch->row_count : 0;
	batch->in_own_transaction = false;
	return true;
}

/*
 * Returns whether the batch can be resent now.  The server orders a retry after the
 * earlier attempt only if it has a txnNumber; otherwise that attempt must be killed
 * first.
 */
static bool
prepare_resend(McdcBatchExecutor *executor)
{
	McdcWriteBatch *batch = executor->in_flight_batch;
	const McdcSession *session = &executor->connection->session;

	/* The server would reject the txnNumber after another batch's higher one. */
	if (session->id.is_set && batch->txn_number != session->txn_number)
		batch->txn_number = 0;
	return !batch->in_doubt || batch->txn_number != 0 ||
		   mcdc_kill_nonretryable_session(executor->connection) == NULL;
}

/* Returns how many leading writes the "reply" to a failed batch may have applied. */
static int
count_applied_prefix(const McdcBatchExecutor *executor, McdcDoc reply)
{
	McdcDoc first_error = mcdc_doc_get_document(reply, "writeErrors.0");

	if (first_error != NULL &&
		(executor->in_flight_batch->first_write.flags & MCDC_WRITE_MANY))
		return PG_INT32_MAX;
	if (mcdc_doc_get_int64(reply, "n") == 0)
		return 0;
	return first_error && is_ordered(executor) ?
			   (int) mcdc_doc_get_int64(first_error, "index") :
			   PG_INT32_MAX;
}

static McdcWriteError
wait_for_direct_batch(McdcBatchExecutor *executor, int *row_count)
{
	McdcWriteBatch *batch = executor->in_flight_batch;

	*row_count = 0;
	if (batch->undo_error.cause != NULL)
		return batch->undo_error;

	for (;;)
	{
		McdcWriteError write_error = {0};
		McdcDoc reply = mcdc_async_wait(executor->command_handle, &write_error.cause);
		bool may_be_applied = reply != NULL || write_error.cause->outcome_unknown;

		*row_count = 0;
		if (reply != NULL)
		{
			write_error = check_reply(executor, reply, row_count);
			if (write_error.cause != NULL && write_error.unknown_rows == 0 &&
				!batch->in_doubt)
				limit_undo_record(executor, count_applied_prefix(executor, reply));
		}
		else if (batch->in_doubt || may_be_applied)
			write_error.unknown_rows = batch->row_count;
		if (write_error.cause == NULL || !write_error.cause->transient ||
			executor->mode == MCDC_BULK_IN_TRANSACTION)
			return write_error;

		/* Pin only now: a pinned session is slow to report a server that is down. */
		if (!batch->in_doubt && may_be_applied && batch->txn_number != 0)
			mcdc_pin_session(executor->connection);
		batch->in_doubt |= may_be_applied;
		do
		{
			if (!mcdc_async_prepare_retry(executor->command_handle, write_error.cause,
										  &batch->retry))
				return write_error;
		} while (!prepare_resend(executor));
		send_write_command(executor);
	}
}

McdcWriteError
mcdc_batch_executor_wait(McdcBatchExecutor *executor, int64 *written_rows)
{
	McdcWriteBatch *batch = executor->in_flight_batch;
	MemoryContext old_context = MemoryContextSwitchTo(batch->context);
	McdcWriteError write_error = {0};
	int row_count = batch->row_count;
	bool is_finished =
		batch->in_own_transaction && wait_for_batch_transaction(executor, &write_error);

	if (batch->in_own_transaction)
	{
		abort_batch_transaction(batch);
		limit_undo_record(executor, 0);
		row_count = 0;
		is_finished = executor->undo_log != NULL && write_error.precondition_failed;
		if (!is_finished)
		{
			avoid_open_transaction(executor);
			executor->batches_until_transaction = BATCHES_AFTER_FAILED_TRANSACTION;
			send_batch_directly(executor);
		}
	}
	if (!is_finished)
		write_error = wait_for_direct_batch(executor, &row_count);
	MemoryContextSwitchTo(old_context);

	executor->in_flight_batch = NULL;
	if (write_error.unknown_rows == 0)
		*written_rows += row_count;
	write_error.target = batch->first_write.target;
	return write_error;
}
