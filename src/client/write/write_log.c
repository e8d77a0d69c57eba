/*
 * write_log.c
 *		Retains all writes until COMMIT, and mirrors them in a MongoDB transaction.
 *
 * The log is authoritative.  The MongoDB transaction contains a prefix of it, and can
 * be aborted and replayed at any time.  This provides savepoints, which MongoDB lacks,
 * and recovers from a lost connection and from MongoDB's one-minute transaction limit.
 * Replaying a write is safe because its filter contains the values that it depends on.
 *
 * If the writes cannot run in a MongoDB transaction, they are deferred: write_commit.c
 * sends them at COMMIT.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/spool.h"
#include "client/read/cursor.h"
#include "client/write/remote_transaction.h"
#include "client/write/write_log_internal.h"

/*
 * About half of what a cache of 1 GB can hold in one transaction.  A larger one is
 * attempted only if the transaction reads its writes.
 */
#define MAX_TRANSACTION_BYTES (INT64CONST(40) * 1024 * 1024)
#define BYTES_PER_ROW 100

/* MongoDB aborts a transaction after a minute. */
#define MAX_TRANSACTION_AGE_MS 45000

#define TRANSACTION_TOO_LARGE 257
#define TRANSACTION_LIFETIME_EXCEEDED 290
#define TEMPORARILY_UNAVAILABLE 365
#define TRANSACTION_TOO_LARGE_FOR_CACHE 388

McdcWriteLog *
mcdc_write_log_create(McdcConnection *connection)
{
	McdcWriteLog *log = palloc0(sizeof(McdcWriteLog));

	mcdc_retain_connection(connection);
	log->context = CurrentMemoryContext;
	log->send_context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB writes",
											  ALLOCSET_DEFAULT_SIZES);
	log->connection = connection;
	log->spool = mcdc_spool_create();
	log->state.level = 1;
	log->pending_undo_offset = -1;
	return log;
}

McdcConnection *
mcdc_write_log_get_connection(const McdcWriteLog *log)
{
	return log->connection;
}

int64
mcdc_write_log_count_writes(const McdcWriteLog *log)
{
	return log->state.write_count;
}

const McdcWriteTarget *
mcdc_write_log_register_target(McdcWriteLog *log, const McdcWriteTarget *target)
{
	MemoryContext old_context;
	LoggedTarget *entry;
	ListCell *cell;

	foreach(cell, log->entries)
	{
		entry = lfirst(cell);
		if (entry->target.table_id == target->table_id &&
			mcdc_is_same_collection(&entry->target, target))
		{
			entry->target = *target;
			return &entry->target;
		}
	}
	old_context = MemoryContextSwitchTo(log->context);
	entry = palloc(sizeof(LoggedTarget));
	*entry = (LoggedTarget){.target = *target, .first_offset = -1};
	log->entries = lappend(log->entries, entry);
	MemoryContextSwitchTo(old_context);
	return &entry->target;
}

void
mcdc_write_log_append(McdcWriteLog *log, const McdcWriteOp *write, CommandId command_id)
{
	LogState *state = &log->state;
	LoggedTarget *entry = get_target_entry(write->target);
	int level = GetCurrentTransactionNestLevel();

	Assert(list_member_ptr(log->entries, entry));
	if (level > state->level)
	{
		MemoryContext old_context = MemoryContextSwitchTo(log->context);

		log->savepoints = lappend(
			log->savepoints, memcpy(palloc(sizeof(LogState)), state, sizeof(LogState)));
		state->level = level;
		MemoryContextSwitchTo(old_context);
	}
	if (entry->first_offset < 0)
		entry->first_offset = state->size;
	if (entry->first_offset == state->size || command_id < entry->first_command)
		entry->first_command = command_id;

	mcdc_spool_append(log->spool, &(LogRecord){*write, command_id}, sizeof(LogRecord));
	mcdc_spool_append(log->spool, write->body, (int) mcdc_doc_size(write->body));
	state->size = mcdc_spool_size(log->spool);
	state->write_count++;
	log->connection->has_writes = true;
	state->row_count += write->row_count;
	/* Most of the body of an update or delete is not stored. */
	state->cache_bytes +=
		(int64) write->row_count * BYTES_PER_ROW +
		(write->modified_bytes > 0 && (write->flags & MCDC_WRITE_HAS_PRECONDITION) ?
			 write->modified_bytes :
			 Max(write->modified_bytes, mcdc_doc_size(write->body)));
}

bool
mcdc_write_log_modifies_collection(const McdcWriteLog *log, const char *database,
								   const char *collection, CommandId command_id)
{
	ListCell *cell;

	foreach(cell, log->entries)
	{
		const LoggedTarget *entry = lfirst(cell);

		if (entry->first_offset >= 0 && entry->first_command < command_id &&
			mcdc_write_target_matches(&entry->target, database, collection))
			return true;
	}
	return false;
}

List *
mcdc_write_log_list_targets(const McdcWriteLog *log)
{
	List *targets = NIL;
	ListCell *cell;

	foreach(cell, log->entries)
	{
		LoggedTarget *entry = lfirst(cell);

		if (entry->first_offset >= 0)
			targets = lappend(targets, &entry->target);
	}
	return targets;
}

void
mcdc_write_log_abort(McdcWriteLog *log)
{
	McdcSession *session = &log->connection->session;
	ListCell *cell;

	foreach(cell, log->entries)
		((LoggedTarget *) lfirst(cell))->last_sent_command = FirstCommandId;
	log->last_sent_command = FirstCommandId;
	MemoryContextReset(log->send_context);
	if (session->in_transaction && session->transaction_started)
		mcdc_abort_remote_transaction(log->connection, session->txn_number);
	session->in_transaction = false;
	log->sent_offset = 0;
	log->is_sending = false;
	mcdc_reset_rewind_points(log);
}

void
mcdc_write_log_restart(McdcWriteLog *log)
{
	mcdc_materialize_cursors(NULL, NULL);
	mcdc_write_log_abort(log);
}

void
mcdc_write_log_hide_later_writes(McdcWriteLog *log, const char *database,
								 const char *collection, CommandId command_id)
{
	ListCell *cell;

	foreach(cell, log->entries)
	{
		const LoggedTarget *entry = lfirst(cell);

		if (entry->last_sent_command >= command_id &&
			mcdc_write_target_matches(&entry->target, database, collection) &&
			!mcdc_try_rewind(log, log->sent_offset, command_id))
			mcdc_write_log_restart(log);
	}
}

static void
drop_last_savepoint(McdcWriteLog *log)
{
	pfree(llast(log->savepoints));
	log->savepoints = list_delete_last(log->savepoints);
}

void
mcdc_write_log_release_savepoint(McdcWriteLog *log, int level)
{
	if (log->state.level < level)
		return;
	log->state.level = level - 1;
	if (((LogState *) llast(log->savepoints))->level == level - 1)
		drop_last_savepoint(log);
}

void
mcdc_write_log_roll_back(McdcWriteLog *log, int level)
{
	ListCell *cell;

	if (level > 1 && log->state.level >= level)
	{
		log->state = *(LogState *) llast(log->savepoints);
		drop_last_savepoint(log);
		mcdc_spool_truncate(log->spool, log->state.size);
		foreach(cell, log->entries)
		{
			LoggedTarget *entry = lfirst(cell);

			if (entry->first_offset >= log->state.size)
				entry->first_offset = -1;
		}
	}
	log->connection->has_writes = level > 1 && log->state.write_count > 0;
	log->boundary_offset = Min(log->boundary_offset, log->state.size);
	if (level == 1 || ((log->is_sending || log->sent_offset > log->state.size) &&
					   !mcdc_try_rewind(log, log->state.size, InvalidCommandId)))
		mcdc_write_log_abort(log);
}

static const char *
get_deferral_reason(McdcWriteLog *log)
{
	ListCell *cell;

	if (mcdc_get_topology(log->connection)->standalone)
		return "A standalone MongoDB has no transactions.";
	if (log->state.too_large ||
		(log->state.cache_bytes > MAX_TRANSACTION_BYTES && !log->is_read))
		return "The writes are too large for a MongoDB transaction.";
	foreach(cell, log->entries)
	{
		const LoggedTarget *entry = lfirst(cell);

		if (entry->first_offset >= 0 && entry->deferral_reason != NULL)
			return entry->deferral_reason;
	}
	return NULL;
}

/*
 * Passes the writes of commands before "command_id" to "writer", starting at "*offset",
 * and advances that, at most to "end_offset".  Returns false if a write fails.
 */
static bool
replay_writes(McdcWriteLog *log, McdcBulkWriter *writer, int64 *offset,
			  int64 end_offset, CommandId command_id)
{
	while (*offset < end_offset)
	{
		int64 next_offset = *offset;
		LogRecord record = read_record(log, &next_offset);
		LoggedTarget *entry = get_target_entry(record.write.target);

		CHECK_FOR_INTERRUPTS();
		if (record.command_id >= command_id)
			break;
		entry->last_sent_command = Max(entry->last_sent_command, record.command_id);
		log->last_sent_command = Max(log->last_sent_command, record.command_id);
		record.write.body = mcdc_spool_read_doc(log->spool, &next_offset);
		if (!mcdc_bulk_add(writer, &record.write))
			break;
		*offset = next_offset;
	}
	return mcdc_bulk_finish(writer);
}

static bool
has_unsent_writes(McdcWriteLog *log, CommandId command_id)
{
	return log->sent_offset < log->state.size &&
		   read_record(log, &(int64){log->sent_offset}).command_id < command_id;
}

static void
materialize_open_scans(const McdcWriteLog *log)
{
	ListCell *cell;

	foreach(cell, log->entries)
	{
		const LoggedTarget *entry = lfirst(cell);

		if (entry->first_offset >= 0)
			mcdc_materialize_cursors(NameStr(entry->target.database),
									 entry->target.collection);
	}
}

/* Makes one attempt.  Returns NULL, or an error that is allocated in send_context. */
static const McdcWriteError *
try_send_writes(McdcWriteLog *log, CommandId command_id)
{
	McdcSession *session = &log->connection->session;
	MemoryContext old_context = MemoryContextSwitchTo(log->send_context);
	McdcBulkWriter *writer =
		mcdc_bulk_create(log->connection, MCDC_BULK_IN_TRANSACTION, 1);
	int64 offset = log->sent_offset;

	if (!session->in_transaction)
	{
		*session = (McdcSession){.txn_number = session->txn_number + 1,
								 .in_transaction = true};
		log->started_at = GetCurrentTimestamp();
	}
	Assert(log->sent_offset <= log->state.size);
	log->is_sending = true;
	mcdc_bulk_set_undo_log(writer, mcdc_add_rewind_point(log));
	if (replay_writes(log, writer, &offset,
					  offset < log->boundary_offset ? log->boundary_offset :
													  log->state.size,
					  command_id))
	{
		log->sent_offset = offset;
		log->is_sending = false;
		MemoryContextSwitchTo(log->context);
		if (!log->session_pinned)
			mcdc_pin_session(log->connection);
		log->session_pinned = true;
	}
	MemoryContextSwitchTo(old_context);
	return mcdc_bulk_get_error(writer);
}

static bool
is_write_conflict(const McdcWriteError *error)
{
	return error->cause->sqlstate == ERRCODE_T_R_SERIALIZATION_FAILURE &&
		   error->cause->code != MCDC_DUPLICATE_KEY && !error->precondition_failed;
}

/*
 * Returns whether "error" shows that the transaction is too large for MongoDB.  Older
 * versions report a full cache as a write conflict, and all abort a slow transaction.
 */
static bool
exceeds_server_limit(const McdcWriteLog *log, const McdcWriteError *error,
					 const McdcRetryState *conflict_retry)
{
	int code = error->cause->code;

	if (code == TRANSACTION_TOO_LARGE || code == TRANSACTION_TOO_LARGE_FOR_CACHE)
		return true;
	return log->state.cache_bytes > SMALL_TRANSACTION_BYTES &&
		   (code == TRANSACTION_LIFETIME_EXCEEDED || code == TEMPORARILY_UNAVAILABLE ||
			(is_write_conflict(error) && conflict_retry->retries > 0));
}

int
mcdc_choose_replay_delay(McdcWriteLog *log, const McdcWriteError *write_error,
						 McdcRetryState *transient_retry,
						 McdcRetryState *conflict_retry)
{
	const McdcRemoteError *cause = write_error->cause;

	if (exceeds_server_limit(log, write_error, conflict_retry))
	{
		/* Undone writes also take up space, until the transaction is replayed. */
		log->state.too_large = log->rewound_bytes == 0;
		return 0;
	}
	if (cause->code == MCDC_NOT_SUPPORTED_IN_TRANSACTION)
	{
		if (!mcdc_create_collection_if_missing(write_error->target))
			get_target_entry(write_error->target)->deferral_reason =
				"MongoDB cannot write a collection of this kind in a transaction.";
		return 0;
	}

	/* The scan may have read a later state than the transaction's snapshot. */
	if (write_error->precondition_failed)
		return log->sent_offset > 0 ? 0 : -1;
	if (is_write_conflict(write_error))
		return mcdc_schedule_retry(conflict_retry);
	if (!cause->transient &&
		!mcdc_reply_has_error_label(cause->reply, "TransientTransactionError"))
		return -1;
	transient_retry->max_retries = write_error->target->retry.max_retries;
	transient_retry->interval_ms = write_error->target->retry.interval_ms;
	return transient_retry->retries < transient_retry->max_retries ?
			   mcdc_schedule_retry(transient_retry) :
			   -1;
}

const char *
mcdc_write_log_send(McdcWriteLog *log, CommandId command_id, bool for_read)
{
	McdcRetryState transient_retry = {0};
	McdcRetryState conflict_retry = INITIAL_CONFLICT_RETRY;
	const char *deferral_reason;

	log->is_read |= for_read;
	deferral_reason = get_deferral_reason(log);
	if (log->sent_offset > 0 &&
		(deferral_reason || log->connection->session.transaction_failed ||
		 TimestampDifferenceExceeds(log->started_at, GetCurrentTimestamp(),
									MAX_TRANSACTION_AGE_MS)))
		mcdc_write_log_restart(log);
	mcdc_apply_pending_rewind(log);
	while (deferral_reason == NULL && has_unsent_writes(log, command_id))
	{
		const McdcWriteError *write_error;
		int delay_ms;

		materialize_open_scans(log);
		write_error = try_send_writes(log, command_id);
		if (write_error == NULL)
		{
			MemoryContextReset(log->send_context);
			continue;
		}
		delay_ms = mcdc_choose_replay_delay(log, write_error, &transient_retry,
											&conflict_retry);
		if (delay_ms < 0)
		{
			/* No outcome is unknown, since the transaction will be aborted. */
			McdcWriteError definite_error = *write_error;

			definite_error.unknown_rows = 0;
			if (definite_error.transaction_is_intact)
				mcdc_rewind_failed_send(log);
			mcdc_raise_write_error(&definite_error);
		}
		mcdc_write_log_abort(log);
		mcdc_sleep_ms(delay_ms);
		deferral_reason = get_deferral_reason(log);
	}
	return deferral_reason;
}
