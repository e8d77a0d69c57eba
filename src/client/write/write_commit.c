/*
 * write_commit.c
 *		Commits the write logs of a PostgreSQL transaction.
 *
 * Deferred writes are sent first, and their undo logs are kept until every MongoDB
 * transaction has committed.  A failure can therefore leave writes behind only if
 * another server has already committed its MongoDB transaction.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "client/write/deferred_commit.h"
#include "client/write/logical_session.h"
#include "client/write/remote_transaction.h"
#include "client/write/write_log_internal.h"
#include "document/query_builder.h"

/* The number of connections for oversized writes, unless sink_parallelism is set. */
#define DEFAULT_PARALLELISM 2

/* The size of the documents that one write of a deferred TRUNCATE deletes. */
#define TRUNCATE_BATCH_BYTES (2 * 1024 * 1024)

typedef struct CommitState
{
	int64 total_rows;
	int64 written_rows; /* that cannot be undone */
	int64 unknown_rows;
	List *deferred_commits;
	const McdcWriteTarget *single_write_target; /* while such a write is in flight */
	MemoryContext single_write_context;
} CommitState;

/* Returns the target of the first write, whose retry options apply to the commit. */
static const McdcWriteTarget *
get_first_target(const McdcWriteLog *log)
{
	ListCell *cell;

	foreach(cell, log->entries)
	{
		const LoggedTarget *entry = lfirst(cell);

		if (entry->first_offset == 0)
			return &entry->target;
	}
	elog(ERROR, "write log is empty");
}

/* Returns NULL, or an error after which the transaction certainly did not commit. */
static McdcRemoteError *
try_commit(McdcWriteLog *log, McdcRetryState *retry, CommitState *state)
{
	McdcConnection *connection = log->connection;
	McdcRemoteCommit commit = {connection, mcdc_async_create(connection),
							   connection->session.txn_number};
	McdcRemoteError *error;

	state->unknown_rows = log->state.row_count;
	mcdc_send_remote_commit(&commit);
	error = mcdc_wait_for_remote_commit(&commit, retry);
	if (commit.in_doubt)
		ereport(
			ERROR, errcode(ERRCODE_TRANSACTION_RESOLUTION_UNKNOWN),
			errmsg("the outcome of the commit on MongoDB server \"%s\" is unknown",
				   NameStr(connection->server_name)),
			errdetail_internal("%s", error->message),
			errhint(
				"Either all of its writes were applied, or none. Check the collections before you retry them."));
	state->unknown_rows = 0;
	return error;
}

/* Returns false, having committed nothing, if the writes must be deferred. */
static bool
commit_transaction(McdcWriteLog *log, CommitState *state)
{
	McdcRetryState retry = get_first_target(log)->retry;
	McdcRetryState conflict_retry = INITIAL_CONFLICT_RETRY;

	/* Change streams would show the writes that were undone. */
	if (log->rewound_bytes > 0)
		mcdc_write_log_restart(log);
	while (mcdc_write_log_send(log, InvalidCommandId, false) == NULL)
	{
		McdcRemoteError *error = try_commit(log, &retry, state);
		int delay_ms;

		if (error == NULL)
		{
			log->connection->session.in_transaction = false;
			state->written_rows += log->state.row_count;
			return true;
		}
		delay_ms = mcdc_choose_replay_delay(
			log, &(McdcWriteError){.cause = error, .target = get_first_target(log)},
			&retry, &conflict_retry);
		if (delay_ms < 0)
			mcdc_raise_remote_error(error, NameStr(log->connection->server_name));
		mcdc_write_log_abort(log);
		mcdc_sleep_ms(delay_ms);
	}
	return false;
}

/* MongoDB runs a connection's commands on one core, so large writes use several. */
static int
prepare_deferred_targets(const McdcWriteLog *log)
{
	bool is_large =
		log->state.too_large || log->state.cache_bytes > SMALL_TRANSACTION_BYTES;
	int max_parallelism = 1;
	ListCell *cell;

	foreach(cell, mcdc_write_log_list_targets(log))
	{
		McdcWriteTarget *target = lfirst(cell);
		LoggedTarget *entry = get_target_entry(target);

		target->traits = mcdc_fetch_collection_traits(target);
		entry->order_matters = mcdc_write_order_matters(target);
		if (!target->parallelism_is_set && is_large && !entry->order_matters)
			target->parallelism = DEFAULT_PARALLELISM;
		max_parallelism = Max(max_parallelism, target->parallelism);
	}
	return max_parallelism;
}

/*
 * Sends "truncate" as deletes by "_id".  It would otherwise also delete the documents
 * that are inserted while its before-images are read, and an undo would lose those.
 */
static void
send_truncate(McdcDeferredCommit *commit, const McdcWriteOp *truncate)
{
	const McdcWriteTarget *target = truncate->target;
	McdcDoc filter = mcdc_doc_copy(mcdc_doc_get_document(truncate->body, "q"));
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB truncate", ALLOCSET_DEFAULT_SIZES);
	McdcCursor *cursor;
	McdcDoc doc;

	mcdc_deferred_commit_flush(commit);
	cursor = mcdc_find_in_target(target->connection, target, filter, 0);
	do
	{
		MemoryContext old_context = MemoryContextSwitchTo(context);
		McdcWriteOp write = {
			.target = target, .kind = MCDC_WRITE_DELETE, .flags = MCDC_WRITE_MANY};
		McdcValueArray ids = {0};
		bson_value_t id;

		while ((doc = mcdc_cursor_next(cursor)) != NULL)
		{
			if (mcdc_find_field(doc, "_id", &id))
				mcdc_value_array_append(&ids, id);
			write.modified_bytes += mcdc_doc_size(doc);
			if (++write.row_count >= target->max_rows ||
				write.modified_bytes >= TRUNCATE_BATCH_BYTES)
				break;
		}
		write.body = mcdc_build_delete_statement(
			mcdc_query_and(
				mcdc_query_operator("_id", "$in", mcdc_value_array_finish(&ids)),
				filter),
			true);
		if (ids.count > 0)
			mcdc_deferred_commit_add(commit, &write);
		MemoryContextSwitchTo(old_context);
		MemoryContextReset(context);
	} while (doc != NULL);
	mcdc_cursor_close(cursor);
}

static void
send_deferred_writes(McdcWriteLog *log, CommitState *state)
{
	McdcDeferredCommit *commit =
		mcdc_deferred_commit_begin(log->connection, mcdc_write_log_list_targets(log),
								   prepare_deferred_targets(log));

	state->deferred_commits = lcons(commit, state->deferred_commits);
	for (int64 offset = 0; offset < log->state.size;)
	{
		LogRecord record = read_record(log, &offset);
		McdcWriteOp *write = &record.write;
		LoggedTarget *entry = get_target_entry(write->target);

		/*
		 * An undo skips the intermediate versions within a batch, but a unique index
		 * may require them, as when three statements exchange two values.
		 */
		CHECK_FOR_INTERRUPTS();
		if (entry->order_matters && write->kind == MCDC_WRITE_UPDATE &&
			record.command_id != entry->last_sent_command)
			mcdc_deferred_commit_flush(commit);
		entry->last_sent_command = record.command_id;

		write->body = mcdc_spool_read_doc(log->spool, &offset);
		if ((write->flags & MCDC_WRITE_TRUNCATE) &&
			!write->target->traits.is_time_series)
			send_truncate(commit, write);
		else
			mcdc_deferred_commit_add(commit, write);
	}
	mcdc_deferred_commit_flush(commit);
}

/* A write to one document is atomic without a transaction, which saves a round trip. */
static bool
is_single_atomic_write(McdcWriteLog *log)
{
	return log->state.write_count == 1 && log->sent_offset == 0 &&
		   !(read_record(log, &(int64){0}).write.flags & MCDC_WRITE_MANY);
}

static void
send_single_write(McdcWriteLog *log, CommitState *state)
{
	MemoryContext old_context = MemoryContextSwitchTo(log->send_context);
	McdcBulkWriter *writer = mcdc_bulk_create(log->connection, MCDC_BULK_AT_COMMIT, 1);
	int64 offset = 0;
	McdcWriteOp write = read_record(log, &offset).write;
	const McdcWriteError *error;

	write.body = mcdc_spool_read_doc(log->spool, &offset);
	state->unknown_rows = log->state.row_count;
	state->single_write_target = write.target;
	state->single_write_context = log->send_context;
	(void) (mcdc_bulk_add(writer, &write) && mcdc_bulk_finish(writer));
	error = mcdc_bulk_get_error(writer);
	if (error == NULL || error->unknown_rows == 0)
	{
		state->unknown_rows = 0;
		state->single_write_target = NULL;
	}
	if (error != NULL)
		mcdc_raise_write_error(error);
	MemoryContextSwitchTo(old_context);
}

static void
commit_logs(List *logs, CommitState *state)
{
	List *transactional_logs = NIL;
	ListCell *cell;

	if (list_length(logs) == 1 && is_single_atomic_write(linitial(logs)))
	{
		send_single_write(linitial(logs), state);
		return;
	}
	foreach(cell, logs)
	{
		if (list_length(logs) == 1 ||
			mcdc_write_log_send(lfirst(cell), InvalidCommandId, false) == NULL)
			transactional_logs = lappend(transactional_logs, lfirst(cell));
	}
	foreach(cell, list_difference_ptr(logs, transactional_logs))
		send_deferred_writes(lfirst(cell), state);
	foreach(cell, transactional_logs)
	{
		if (!commit_transaction(lfirst(cell), state))
			send_deferred_writes(lfirst(cell), state);
	}

	/* A cancel must not take effect between the commit points. */
	HOLD_INTERRUPTS();
	foreach(cell, state->deferred_commits)
		mcdc_deferred_commit_confirm(lfirst(cell));
	RESUME_INTERRUPTS();
}

static void
report_commit_context(void *arg)
{
	const CommitState *state = arg;

	if (state->unknown_rows > 0)
		errcontext(
			"COMMIT: %lld of %lld rows were written to MongoDB, and the outcome of "
			"%lld more is unknown",
			(long long) state->written_rows, (long long) state->total_rows,
			(long long) state->unknown_rows);
	else if (state->written_rows > 0)
		errcontext("COMMIT: %lld of %lld rows were written to MongoDB",
				   (long long) state->written_rows, (long long) state->total_rows);
}

/*
 * PostgreSQL stops the timer of statement_timeout before it commits.  Restarts it for
 * the remaining time, and returns whether it did.
 */
static bool
resume_statement_timeout(void)
{
	TimestampTz start_time;

	if (StatementTimeout <= 0 || MyBackendType != B_BACKEND ||
		get_timeout_active(STATEMENT_TIMEOUT))
		return false;
	start_time = Max(get_timeout_start_time(STATEMENT_TIMEOUT),
					 GetCurrentStatementStartTimestamp());
	enable_timeout_at(STATEMENT_TIMEOUT,
					  TimestampTzPlusMilliseconds(start_time, StatementTimeout));
	return true;
}

/* Undoes what the failed commit "state" has written, and raises its error again. */
[[noreturn]] static void
handle_failed_commit(List *logs, const CommitState *state)
{
	ErrorData *error = CopyErrorData();
	ListCell *cell;

	FlushErrorState();
	foreach(cell, logs)
		mcdc_spool_free_read_buffer(((McdcWriteLog *) lfirst(cell))->spool);
	if (state->single_write_target != NULL)
	{
		MemoryContextReset(state->single_write_context);
		mcdc_cancel_abandoned_write(state->single_write_target);
	}
	foreach(cell, state->deferred_commits)
		mcdc_deferred_commit_undo(lfirst(cell), error);
	ReThrowError(error);
}

void
mcdc_commit_write_logs(List *logs)
{
	MemoryContext old_context = MemoryContextSwitchTo(TopTransactionContext);
	CommitState *state = palloc0(sizeof(CommitState));
	ErrorContextCallback context = {error_context_stack, report_commit_context, state};
	bool resumed_timeout = resume_statement_timeout();
	ListCell *cell;

	foreach(cell, logs)
		state->total_rows += ((McdcWriteLog *) lfirst(cell))->state.row_count;
	PG_TRY();
	{
		error_context_stack = &context;
		commit_logs(logs, state);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(TopTransactionContext);
		handle_failed_commit(logs, state);
	}
	PG_END_TRY();

	/* MongoDB has committed, so a timeout must no longer abort the transaction. */
	if (resumed_timeout)
	{
		disable_timeout(STATEMENT_TIMEOUT, true);
		if (get_timeout_indicator(STATEMENT_TIMEOUT, true))
			QueryCancelPending = false;
	}
	MemoryContextSwitchTo(old_context);
}
