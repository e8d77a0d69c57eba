/*
 * deferred_commit.c
 *		Sends deferred writes in batches, and undoes them if the commit fails.
 *
 * The deletion of the undo log is the commit point.  The batches are sent in sessions
 * whose ids are in the log.  An undo first invalidates those sessions, so that a batch
 * whose reply was lost cannot be applied after it.
 */
#include "postgres.h"

#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "client/write/bulk_writer.h"
#include "client/write/deferred_commit.h"
#include "client/write/logical_session.h"
#include "client/write/undo_apply.h"

/* Each step of an undo may take statement_timeout, or this time if it is longer. */
#define MIN_UNDO_STEP_TIMEOUT_MS 3000

struct McdcDeferredCommit
{
	McdcConnection *connection;
	McdcUndoLog *log; /* NULL after the commit point */
	MemoryContext writer_context;
	McdcBulkWriter *writer;
	bool may_have_writes_in_flight;
	const McdcWriteTarget *irreversible_target;
};

/*
 * Returns a connection with an explicit session id.  It is cached, because every
 * transaction of several writes to a standalone server needs one.  One that has child
 * sessions is replaced, since each undo log would have to list them.
 */
static McdcConnection *
get_batch_connection(McdcConnection *connection)
{
	if (connection->batch_connection == NULL ||
		connection->batch_connection->session.child_count > 0)
	{
		McdcConnection *clone = mcdc_clone_connection(connection);

		clone->topology = *mcdc_get_topology(connection);
		mcdc_assign_session_id(clone, NULL);
		mcdc_set_batch_connection(connection, clone);
	}
	return connection->batch_connection;
}

McdcDeferredCommit *
mcdc_deferred_commit_begin(McdcConnection *connection, List *targets, int parallelism)
{
	McdcDeferredCommit *commit = palloc0(sizeof(McdcDeferredCommit));
	MemoryContext old_context = CurrentMemoryContext;
	McdcConnection *batch_connection;

	commit->connection = connection;
	commit->writer_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB deferred writes", ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(commit->writer_context);
	batch_connection = get_batch_connection(connection);
	commit->writer =
		mcdc_bulk_create(batch_connection, MCDC_BULK_AT_COMMIT, parallelism);
	MemoryContextSwitchTo(old_context);
	commit->log = mcdc_undo_log_create_durable(
		connection, mcdc_list_session_ids(batch_connection), targets);
	mcdc_bulk_set_undo_log(commit->writer, commit->log);
	return commit;
}

static void
raise_write_error(McdcDeferredCommit *commit)
{
	McdcWriteError error;

	(void) mcdc_bulk_finish(commit->writer);
	error = *mcdc_bulk_get_error(commit->writer);
	commit->may_have_writes_in_flight = error.unknown_rows > 0;

	/* The undo determines the outcome. */
	if (commit->irreversible_target == NULL)
		error.unknown_rows = 0;
	mcdc_raise_write_error(&error);
}

void
mcdc_deferred_commit_add(McdcDeferredCommit *commit, const McdcWriteOp *write)
{
	commit->may_have_writes_in_flight = true;
	if (write->target->traits.is_irreversible)
		commit->irreversible_target = write->target;
	if (!mcdc_bulk_add(commit->writer, write))
		raise_write_error(commit);
}

void
mcdc_deferred_commit_flush(McdcDeferredCommit *commit)
{
	if (!mcdc_bulk_finish(commit->writer))
		raise_write_error(commit);
	commit->may_have_writes_in_flight = false;
}

void
mcdc_deferred_commit_confirm(McdcDeferredCommit *commit)
{
	mcdc_undo_log_delete(commit->log);
	commit->log = NULL;
}

/* Invalidates the sessions of "log" on every shard that its "entries" may write. */
static void
invalidate_sessions(McdcUndoLog *log, List *entries, McdcConnection *connection)
{
	MemoryContext record_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB undo record", ALLOCSET_DEFAULT_SIZES);
	int count = mcdc_get_topology(connection)->sharded ? list_length(entries) :
														 Min(list_length(entries), 1);
	McdcWriteTarget previous = {0};

	for (int i = 0; i < count; i++)
	{
		MemoryContext old_context = MemoryContextSwitchTo(record_context);
		McdcUndoRecord record = mcdc_undo_log_read_record(
			log, &(int64){((McdcUndoEntry *) list_nth(entries, i))->offset});
		McdcWriteTarget target = mcdc_make_undo_target(&record, connection);

		/* This reads a collection in a transaction, which may be a missing one. */
		if (record.traits.is_time_series || record.traits.is_capped)
			strcpy(target.collection, "_mongo_cdc_none");
		if (!mcdc_is_same_collection(&target, &previous))
			mcdc_invalidate_sessions(&target, mcdc_undo_log_get_info(log)->session_ids);
		previous = target;
		MemoryContextSwitchTo(old_context);
		MemoryContextReset(record_context);
	}
}

/*
 * The statement may have exceeded its timeout already.  An undo then continues for as
 * long as it makes progress.
 */
static void
restart_statement_timeout(void)
{
	if (StatementTimeout > 0)
		enable_timeout_after(STATEMENT_TIMEOUT,
							 Max(StatementTimeout, MIN_UNDO_STEP_TIMEOUT_MS));
}

/* "commit" is the failed commit that wrote "log", or NULL if "log" is abandoned. */
static void
undo_and_delete_log(McdcUndoLog *log, McdcConnection *connection,
					const McdcDeferredCommit *commit)
{
	List *entries = mcdc_undo_log_list_entries(log, 0);
	McdcUndoResult result = {0};

	if (commit != NULL)
		restart_statement_timeout();
	if (entries != NIL && (commit == NULL || commit->may_have_writes_in_flight))
		invalidate_sessions(log, entries, connection);
	for (int i = list_length(entries) - 1; i >= 0; i--)
	{
		const McdcUndoEntry *entry = list_nth(entries, i);

		if (commit != NULL)
			restart_statement_timeout();
		mcdc_apply_undo_record(log, entry, connection, &result);

		/* After an error, older records must be repeated with the failed one. */
		if (result.error.cause == NULL && i > 0)
			mcdc_undo_log_set_applied_count(log, entry->offset, 0);
	}
	if (result.changed_count > 0)
		ereport(WARNING,
				errmsg("some writes to MongoDB server \"%s\" were not undone",
					   NameStr(connection->server_name)),
				errdetail("Another client has since changed their documents, or "
						  "dropped their collection."));
	if (result.error.cause != NULL)
		mcdc_raise_write_error(&result.error);
	mcdc_undo_log_delete(log);
}

static void
report_undo_context(void *arg)
{
	errcontext("undoing the writes in file \"%s\"", mcdc_undo_log_get_info(arg)->path);
}

void
mcdc_recover_undo_log(McdcUndoLog *log, McdcConnection *connection)
{
	ErrorContextCallback context = {error_context_stack, report_undo_context, log};

	error_context_stack = &context;
	undo_and_delete_log(log, connection, NULL);
	error_context_stack = context.previous;
}

/*
 * Undoes "commit", and returns NULL or the error.  No subtransaction is needed to catch
 * that, because an undo holds no resources other than those of its memory context.
 */
static const ErrorData *
try_undo(const McdcDeferredCommit *commit)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB undo",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	const ErrorData *volatile error = NULL;

	PG_TRY();
	{
		undo_and_delete_log(commit->log, mcdc_clone_connection(commit->connection),
							commit);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(old_context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
	return error;
}

void
mcdc_deferred_commit_undo(McdcDeferredCommit *commit, ErrorData *error)
{
	const char *server_name = NameStr(commit->connection->server_name);
	const McdcWriteTarget *irreversible = commit->irreversible_target;
	TimestampTz start_time = GetCurrentTimestamp();
	const ErrorData *undo_error;

	if (commit->log == NULL)
		return;
	MemoryContextDelete(commit->writer_context);
	mcdc_set_batch_connection(commit->connection, NULL);
	if (irreversible != NULL)
		ereport(WARNING,
				errmsg("writes to collection \"%s.%s\" cannot be undone",
					   NameStr(irreversible->database), irreversible->collection),
				errdetail("This version of MongoDB cannot delete single documents from "
						  "a collection of its kind."));
	undo_error = try_undo(commit);

	/* PostgreSQL signals one cancel request twice, to the process and to its group. */
	if (undo_error != NULL && undo_error->sqlerrcode == ERRCODE_QUERY_CANCELED &&
		!TimestampDifferenceExceeds(start_time, GetCurrentTimestamp(),
									MIN_UNDO_STEP_TIMEOUT_MS))
		undo_error = try_undo(commit);
	if (undo_error == NULL)
		return;
	if (undo_error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE)
		mcdc_undo_log_mark_unauthorized(commit->log);
	ereport(WARNING, errcode(undo_error->sqlerrcode),
			errmsg("could not undo the writes to MongoDB server \"%s\": %s",
				   server_name, undo_error->message),
			undo_error->detail ? errdetail_internal("%s", undo_error->detail) : 0);
	error->hint = psprintf(_("Some writes of the transaction may remain in MongoDB. "
							 "Undo them with CALL mongo_cdc.rollback_writes(%s)."),
						   quote_literal_cstr(server_name));
}
