/*
 * transaction_writer.c
 *		Sends the writes of all tables of an outbound sync, under its leases.
 *
 * An atomic group ends with an update of the lease of each collection that it has
 * written, so its position commits with its data, and only while the lease is held.  A
 * group that is not atomic records its position before its first write.
 *
 * No write is kept for a retry, because the caller can read the WAL again.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "client/write/logical_session.h"
#include "client/write/remote_transaction.h"
#include "outbound/transaction_writer.h"

#define BYTES_PER_WRITE 100
#define LARGE_WRITE_BYTES (4 * 1024 * 1024)

/* MongoDB aborts a transaction after a minute. */
#define MAX_TRANSACTION_AGE_MS 45000

/* About half of what MongoDB's smallest cache can hold in one transaction. */
#define SMALL_TRANSACTION_BYTES (INT64CONST(10) * 1024 * 1024)

/* The number of conflicts after which a larger transaction counts as too large. */
#define MAX_LARGE_CONFLICTS 3

/* The same for consecutive expiries, which a low transactionLifetimeLimitSeconds
 * causes. */
#define MAX_EXPIRIES 3

#define ILLEGAL_OPERATION 20
#define WRITE_CONFLICT 112
#define MAJORITY_READS_DISABLED 148
#define TRANSACTION_TOO_LARGE 257
#define EXCEEDED_TIME_LIMIT 262
#define TRANSACTION_EXCEEDED_LIFETIME 290
#define TRANSACTION_TOO_LARGE_FOR_CACHE 388

typedef struct TableHandler
{
	McdcWriteHandler handler; /* must be first */
	McdcTransactionWriter *writer;
	McdcTableApplyState *apply_state;

	/* In the current group */
	bool has_writes;
	bool is_staging;
	McdcLeaseProgress new_progress;
} TableHandler;

struct McdcTransactionWriter
{
	McdcConnection *connection;
	McdcLeaseSet *leases;
	List *tables; /* TableHandlers */
	McdcBulkWriter *direct_writer;
	int64 large_conflict_count;
	int expiry_count; /* since the last committed group */

	/* The current group */
	MemoryContext group_context;
	McdcBulkWriter *atomic_writer; /* NULL unless the group is atomic */
	bool may_overflow;
	int64 cache_bytes; /* estimated size in MongoDB's cache */
	TimestampTz start_time;
	McdcWriteOp large_write; /* unless its body is NULL; see add_write() */
	McdcGroupFailure failure;
	McdcWriteError error;
};

static McdcBulkWriter *
get_bulk_writer(const McdcTransactionWriter *writer)
{
	return writer->atomic_writer ? writer->atomic_writer : writer->direct_writer;
}

static McdcGroupFailure
classify_error(McdcTransactionWriter *writer, const McdcRemoteError *cause)
{
	switch (cause->code)
	{
		case TRANSACTION_TOO_LARGE:
		case TRANSACTION_TOO_LARGE_FOR_CACHE:
			return MCDC_GROUP_TOO_LARGE;
		case ILLEGAL_OPERATION:
		case MAJORITY_READS_DISABLED:
		case MCDC_NOT_SUPPORTED_IN_TRANSACTION:
			return MCDC_GROUP_UNSUPPORTED;
		case MCDC_DUPLICATE_KEY:
			return MCDC_GROUP_DUPLICATE_KEY;
		case EXCEEDED_TIME_LIMIT:
		case TRANSACTION_EXCEEDED_LIFETIME:
			/* A group of the same size would expire again; a conflict splits it. */
			return ++writer->expiry_count >= MAX_EXPIRIES ? MCDC_GROUP_TOO_LARGE :
															MCDC_GROUP_CONFLICT;
		case WRITE_CONFLICT:
			/* Older versions report a full cache as a conflict. */
			if (writer->cache_bytes > SMALL_TRANSACTION_BYTES &&
				writer->connection->topology.wire_version < MCDC_WIRE_7_0 &&
				++writer->large_conflict_count % MAX_LARGE_CONFLICTS == 0)
				return MCDC_GROUP_TOO_LARGE;
			break;
		default:
			break;
	}
	if (cause->sqlstate == ERRCODE_T_R_SERIALIZATION_FAILURE)
		return MCDC_GROUP_CONFLICT;
	return cause->transient || mcdc_reply_has_error_label(cause->reply,
														  "TransientTransactionError") ?
			   MCDC_GROUP_TRANSIENT_ERROR :
			   MCDC_GROUP_REJECTED;
}

/* Handles the result "succeeded" of a call of the current bulk writer, and returns it.
 */
static bool
check_bulk_result(McdcTransactionWriter *writer, bool succeeded)
{
	if (likely(succeeded))
		return true;
	writer->error = *mcdc_bulk_get_error(get_bulk_writer(writer));
	if (writer->atomic_writer == NULL)
		mcdc_writer_raise_failure(writer);

	/* Only the update of a lease has a precondition. */
	if (writer->error.precondition_failed)
		mcdc_report_lost_lease(writer->leases);
	writer->error.unknown_rows = 0;
	writer->failure = classify_error(writer, writer->error.cause);
	return false;
}

static void
send_large_write(McdcTransactionWriter *writer)
{
	if (likely(writer->large_write.body == NULL))
		return;
	if (writer->failure == MCDC_GROUP_NOT_FAILED)
		(void) check_bulk_result(
			writer, mcdc_bulk_add(get_bulk_writer(writer), &writer->large_write));
	pfree(unconstify(uint8 *, writer->large_write.body));
	writer->large_write.body = NULL;
	if (writer->failure == MCDC_GROUP_NOT_FAILED)
		(void) check_bulk_result(writer, mcdc_bulk_finish(get_bulk_writer(writer)));
}

/*
 * Sets the new progress of each table that has writes, and returns the updates of the
 * leases that change.  Sets "*count" to their number.
 */
static McdcWriteOp *
build_lease_updates(McdcTransactionWriter *writer, XLogRecPtr wal_lsn,
					XLogRecPtr applied_lsn, int *count)
{
	McdcWriteOp *updates = palloc(sizeof(McdcWriteOp) * list_length(writer->tables));
	McdcWalPosition position = {0};
	ListCell *cell;

	*count = 0;
	foreach(cell, writer->tables)
	{
		TableHandler *table = lfirst(cell);
		const McdcLease *lease = table->apply_state->lease;

		if (!table->has_writes)
			continue;
		table->new_progress = lease->progress;
		table->new_progress.applied_lsn = Max(lease->progress.applied_lsn, applied_lsn);
		if (wal_lsn > lease->progress.position.lsn)
		{
			if (position.lsn != wal_lsn)
				position = mcdc_get_wal_position(wal_lsn);
			table->new_progress.position = position;
		}
		updates[(*count)++] = mcdc_build_lease_update(writer->leases, lease, NULL, NULL,
													  &table->new_progress);
	}
	return updates;
}

static void
confirm_progress(const McdcTransactionWriter *writer)
{
	ListCell *cell;

	foreach(cell, writer->tables)
	{
		TableHandler *table = lfirst(cell);

		if (table->has_writes)
			mcdc_confirm_lease_progress(table->apply_state->lease, table->new_progress);
		table->has_writes = false;
	}
}

/* Returns false if the transaction certainly did not commit. */
static bool
send_commit(McdcTransactionWriter *writer)
{
	McdcConnection *connection = writer->connection;
	const TableHandler *first_table = linitial(writer->tables);
	const McdcWriteTarget *target =
		mcdc_sink_get_write_target(first_table->apply_state->sink);
	McdcRetryState retry = target->retry;
	McdcRemoteCommit commit = {connection, mcdc_async_create(connection),
							   connection->session.txn_number};
	McdcRemoteError *cause;

	mcdc_send_remote_commit(&commit);
	cause = mcdc_wait_for_remote_commit(&commit, &retry);
	if (cause == NULL)
		return true;

	/* After a restart, the leases show the outcome. */
	writer->error = (McdcWriteError){
		.cause = cause, .target = target, .unknown_rows = commit.in_doubt};
	if (commit.in_doubt)
		mcdc_writer_raise_failure(writer);
	writer->failure = classify_error(writer, cause);
	return false;
}

/* Commits the MongoDB transaction, after which the group is no longer atomic. */
static bool
commit_transaction(McdcTransactionWriter *writer, XLogRecPtr wal_lsn,
				   XLogRecPtr applied_lsn)
{
	McdcSession *session = &writer->connection->session;
	MemoryContext old_context = MemoryContextSwitchTo(writer->group_context);
	int count;
	McdcWriteOp *updates = build_lease_updates(writer, wal_lsn, applied_lsn, &count);
	bool succeeded;

	for (int i = 0; i < count; i++)
		(void) mcdc_bulk_add(writer->atomic_writer, &updates[i]);
	succeeded = check_bulk_result(writer, mcdc_bulk_finish(writer->atomic_writer)) &&
				(!session->transaction_started || send_commit(writer));
	if (succeeded)
	{
		session->in_transaction = false;
		writer->atomic_writer = NULL;
		confirm_progress(writer);
	}
	MemoryContextSwitchTo(old_context);
	return succeeded;
}

/*
 * Returns an LSN at or after the end of flushed WAL.  The end of a switched segment is
 * avoided, because it is padded with zeros in every history.
 */
static XLogRecPtr
get_flushed_lsn(void)
{
	XLogRecPtr lsn = GetFlushRecPtr(NULL);

	return XLogSegmentOffset(lsn, wal_segment_size) == 0 ? mcdc_flush_wal() : lsn;
}

/* Makes the lease of "table" cover all WAL from which a write can have come. */
static void
record_position_before_write(McdcTransactionWriter *writer, const TableHandler *table)
{
	McdcLease *lease = table->apply_state->lease;
	McdcLeaseProgress progress = {mcdc_get_wal_position(get_flushed_lsn()),
								  lease->progress.applied_lsn};
	McdcWriteOp update =
		mcdc_build_lease_update(writer->leases, lease, NULL, NULL, &progress);

	mcdc_apply_lease_updates(writer->leases, &update, 1);
	mcdc_confirm_lease_progress(lease, progress);
}

/* Ends or fails an atomic group that has outgrown a MongoDB transaction. */
static void
check_overflow(McdcTransactionWriter *writer)
{
	if (writer->atomic_writer == NULL || writer->failure != MCDC_GROUP_NOT_FAILED ||
		(writer->cache_bytes <= MCDC_MAX_ATOMIC_BYTES &&
		 !TimestampDifferenceExceeds(writer->start_time, GetCurrentTimestamp(),
									 MAX_TRANSACTION_AGE_MS)))
		return;
	if (writer->may_overflow)
		(void) commit_transaction(writer, get_flushed_lsn(), InvalidXLogRecPtr);
	else
		writer->failure = MCDC_GROUP_TOO_LARGE;
}

static void
add_write(McdcWriteHandler *handler, const McdcWriteOp *write)
{
	TableHandler *table = (TableHandler *) handler;
	McdcTransactionWriter *writer = table->writer;
	uint32 size = mcdc_doc_size(write->body);

	send_large_write(writer);
	writer->cache_bytes += size + write->modified_bytes + BYTES_PER_WRITE;
	check_overflow(writer);
	if (writer->failure != MCDC_GROUP_NOT_FAILED)
		return;
	if (writer->atomic_writer == NULL)
	{
		if (!table->has_writes)
			record_position_before_write(writer, table);
		(void) mcdc_renew_leases(writer->leases, false);
	}
	table->has_writes = true;
	if (likely(size < LARGE_WRITE_BYTES))
	{
		(void) check_bulk_result(writer, mcdc_bulk_add(get_bulk_writer(writer), write));
		return;
	}

	/* Sending makes several copies, so it waits until the sink has freed its own. */
	writer->large_write = *write;
	writer->large_write.body =
		memcpy(MemoryContextAlloc(writer->group_context, size), write->body, size);
}

static void
flush_writes(McdcWriteHandler *handler, bool wait)
{
	McdcTransactionWriter *writer = ((TableHandler *) handler)->writer;

	send_large_write(writer);
	if (writer->failure == MCDC_GROUP_NOT_FAILED)
		(void) check_bulk_result(writer, (wait ? mcdc_bulk_finish : mcdc_bulk_send)(
											 get_bulk_writer(writer)));
}

/* A staged document is written whole, so a concurrent update of it must conflict. */
static bool
prepare_read(McdcWriteHandler *handler)
{
	const TableHandler *table = (TableHandler *) handler;
	McdcTransactionWriter *writer = table->writer;

	send_large_write(writer);
	check_overflow(writer);
	if (!table->has_writes && !table->is_staging)
		return false;
	flush_writes(handler, writer->atomic_writer != NULL);
	return writer->atomic_writer != NULL && writer->failure == MCDC_GROUP_NOT_FAILED;
}

McdcTransactionWriter *
mcdc_writer_create(McdcLeaseSet *leases, List *apply_states)
{
	McdcTransactionWriter *writer = palloc0(sizeof(McdcTransactionWriter));
	int parallelism = 1;
	ListCell *cell;

	writer->connection =
		mcdc_open_connection(leases->sync->server_id, leases->sync->owner);
	mcdc_assign_session_id(writer->connection, NULL);
	writer->leases = leases;
	writer->group_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB write group", ALLOCSET_DEFAULT_SIZES);
	foreach(cell, apply_states)
	{
		McdcTableApplyState *apply_state = lfirst(cell);
		TableHandler *table = palloc(sizeof(TableHandler));

		*table = (TableHandler){.handler = {add_write, flush_writes, prepare_read},
								.writer = writer,
								.apply_state = apply_state};
		apply_state->sink = mcdc_create_mapping_sink(
			apply_state->mapping, writer->connection, &table->handler);
		parallelism = Max(parallelism,
						  mcdc_sink_get_write_target(apply_state->sink)->parallelism);
		writer->tables = lappend(writer->tables, table);
	}
	writer->direct_writer =
		mcdc_bulk_create(writer->connection, MCDC_BULK_STREAMING, parallelism);
	return writer;
}

McdcDoc
mcdc_writer_list_sessions(const McdcTransactionWriter *writer)
{
	return mcdc_list_session_ids(writer->connection);
}

bool
mcdc_writer_begin(McdcTransactionWriter *writer, bool atomic)
{
	McdcSession *session = &writer->connection->session;
	MemoryContext old_context;

	Assert(writer->atomic_writer == NULL && !session->in_transaction);
	(void) mcdc_renew_leases(writer->leases, false);
	if (!atomic || mcdc_get_topology(writer->connection)->standalone)
		return false;
	old_context = MemoryContextSwitchTo(writer->group_context);
	writer->atomic_writer =
		mcdc_bulk_create(writer->connection, MCDC_BULK_IN_TRANSACTION, 1);
	MemoryContextSwitchTo(old_context);
	session->txn_number++;
	session->in_transaction = true;
	session->transaction_started = session->transaction_failed = false;
	writer->may_overflow = false;
	writer->cache_bytes = 0;
	writer->start_time = GetCurrentTimestamp();
	return true;
}

void
mcdc_writer_allow_overflow(McdcTransactionWriter *writer, bool allowed)
{
	writer->may_overflow = allowed;
}

bool
mcdc_writer_is_atomic(const McdcTransactionWriter *writer)
{
	return writer->atomic_writer != NULL;
}

bool
mcdc_writer_stage_table(McdcTransactionWriter *writer,
						const McdcTableApplyState *apply_state, bool skips_other_rows)
{
	ListCell *cell;

	Assert(writer->atomic_writer != NULL && !writer->may_overflow);
	foreach(cell, writer->tables)
	{
		TableHandler *table = lfirst(cell);

		if (table->apply_state == apply_state)
			return table->is_staging =
					   mcdc_sink_begin_staging(apply_state->sink, skips_other_rows);
	}
	pg_unreachable();
}

static void
finish_sinks(const McdcTransactionWriter *writer)
{
	ListCell *cell;

	foreach(cell, writer->tables)
	{
		TableHandler *table = lfirst(cell);

		mcdc_sink_end_staging(table->apply_state->sink);
		mcdc_sink_finish(table->apply_state->sink);
		table->is_staging = false;
	}
}

bool
mcdc_writer_commit(McdcTransactionWriter *writer, XLogRecPtr wal_lsn,
				   XLogRecPtr applied_lsn)
{
	finish_sinks(writer);
	if (writer->failure != MCDC_GROUP_NOT_FAILED)
		return false;
	if (writer->atomic_writer == NULL)
	{
		int count;
		McdcWriteOp *updates =
			build_lease_updates(writer, wal_lsn, applied_lsn, &count);

		mcdc_apply_lease_updates(writer->leases, updates, count);
		confirm_progress(writer);
	}
	else if (!commit_transaction(writer, wal_lsn, applied_lsn))
		return false;
	writer->expiry_count = 0;
	MemoryContextReset(writer->group_context);
	return true;
}

void
mcdc_writer_abort_transaction(McdcTransactionWriter *writer)
{
	McdcSession *session = &writer->connection->session;

	if (session->in_transaction && session->transaction_started)
		mcdc_abort_remote_transaction(writer->connection, session->txn_number);
	session->in_transaction = false;
}

void
mcdc_writer_roll_back(McdcTransactionWriter *writer)
{
	ListCell *cell;

	/* A sink can be emptied only by encoding its rows, whose writes are discarded. */
	if (writer->atomic_writer != NULL)
		writer->failure = MCDC_GROUP_REJECTED;
	writer->error = (McdcWriteError){0};
	mcdc_writer_abort_transaction(writer);
	finish_sinks(writer);
	foreach(cell, writer->tables)
		((TableHandler *) lfirst(cell))->has_writes = false;
	writer->atomic_writer = NULL;
	writer->failure = MCDC_GROUP_NOT_FAILED;
	MemoryContextReset(writer->group_context);
}

McdcGroupFailure
mcdc_writer_get_failure(const McdcTransactionWriter *writer)
{
	return writer->failure;
}

McdcTableApplyState *
mcdc_writer_get_failed_table(const McdcTransactionWriter *writer)
{
	ListCell *cell;

	foreach(cell, writer->tables)
	{
		McdcTableApplyState *apply_state = ((TableHandler *) lfirst(cell))->apply_state;

		if (mcdc_sink_get_write_target(apply_state->sink) == writer->error.target)
			return apply_state;
	}
	return NULL;
}

void
mcdc_writer_raise_failure(const McdcTransactionWriter *writer)
{
	mcdc_raise_write_error(&writer->error);
}

void
mcdc_writer_add_error_context(const McdcTransactionWriter *writer)
{
	const McdcTableApplyState *failed_table = mcdc_writer_get_failed_table(writer);
	ListCell *cell;

	if (failed_table != NULL)
	{
		errcontext("replicating table %s", failed_table->mapping->source_name);
		return;
	}
	foreach(cell, writer->tables)
	{
		const McdcTableApplyState *apply_state =
			((TableHandler *) lfirst(cell))->apply_state;
		McdcDoc key = mcdc_sink_get_current_key(apply_state->sink);

		if (key != NULL)
			errcontext("replicating the row with key (%s) of table %s",
					   mcdc_sink_format_key(apply_state->sink, key),
					   apply_state->mapping->source_name);
	}
}
