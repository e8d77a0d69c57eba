/*
 * write_log_internal.h
 *		The state that write_log.c, write_rewind.c and write_commit.c share.
 */
#ifndef MCDC_WRITE_LOG_INTERNAL_H
#define MCDC_WRITE_LOG_INTERNAL_H

#include "client/write/write_log.h"

/* About half of what MongoDB's smallest cache can hold in one transaction. */
#define SMALL_TRANSACTION_BYTES (INT64CONST(10) * 1024 * 1024)

/* MongoDB reports a conflict where PostgreSQL would wait for a lock, so retry briefly.
 */
#define INITIAL_CONFLICT_RETRY                                                         \
	{.max_retries = 8, .interval_ms = 2, .max_interval_ms = 250}

typedef struct LogRecord
{
	McdcWriteOp write; /* its body follows in the spool */
	CommandId command_id;
} LogRecord;

typedef struct LoggedTarget
{
	McdcWriteTarget target;
	int64 first_offset; /* of its first write, or -1 */
	CommandId first_command;
	CommandId last_sent_command;
	const char *deferral_reason;
	bool order_matters; /* set when deferred writes are sent */
} LoggedTarget;

/* The part of a log that ROLLBACK TO SAVEPOINT restores. */
typedef struct LogState
{
	int level; /* of the last subtransaction that wrote */
	int64 size;
	int64 write_count;
	int64 row_count;
	int64 cache_bytes; /* estimated size in MongoDB's cache */
	bool too_large;	   /* MongoDB has rejected the transaction for its size */
} LogState;

struct McdcWriteLog
{
	MemoryContext context;
	MemoryContext send_context;
	McdcConnection *connection;
	McdcSpool *spool;
	List *entries;
	LogState state;
	List *savepoints; /* the LogState before each level's first write */
	bool is_read;	  /* a read has needed to see the writes */

	int64 sent_offset; /* the MongoDB transaction has the spool up to here */
	bool is_sending;   /* it may also have later writes */
	CommandId last_sent_command;
	bool session_pinned;
	TimestampTz started_at;

	/* Maintained by write_rewind.c */
	bool expects_rewinds;
	int64 boundary_offset; /* a send stops here, so that a rewind point follows */
	McdcUndoLog *undo_log;
	List *rewind_points;
	int64 pending_undo_offset; /* records from here on must be undone; or -1 */
	int64 rewound_bytes;	   /* of the spool, in the current MongoDB transaction */
};

/* Returns the entry of "target", which is from mcdc_write_log_register_target(). */
static inline LoggedTarget *
get_target_entry(const McdcWriteTarget *target)
{
	return (LoggedTarget *) unconstify(McdcWriteTarget *, target);
}

/* Returns the record at "*offset" of "log", and advances "*offset" to its body. */
static inline LogRecord
read_record(McdcWriteLog *log, int64 *offset)
{
	LogRecord record;

	memcpy(&record, mcdc_spool_read(log->spool, offset, sizeof(LogRecord)),
		   sizeof(LogRecord));
	return record;
}

/* Aborts the MongoDB transaction of "log".  Safe during abort. */
extern void mcdc_write_log_abort(McdcWriteLog *log);

/* Like mcdc_write_log_abort(), but first materializes the scans in the transaction. */
extern void mcdc_write_log_restart(McdcWriteLog *log);

/*
 * Returns the delay in milliseconds before "log" is replayed after "write_error", or -1
 * if the error must be raised.  Counts the retry in "transient_retry" or
 * "conflict_retry".
 */
extern int mcdc_choose_replay_delay(McdcWriteLog *log,
									const McdcWriteError *write_error,
									McdcRetryState *transient_retry,
									McdcRetryState *conflict_retry);

/*
 * Must precede each send of "log".  Returns the undo log for its writes, or NULL if
 * they need no undo records.
 */
extern McdcUndoLog *mcdc_add_rewind_point(McdcWriteLog *log);

/*
 * Schedules the removal from the MongoDB transaction of "log" of the writes from
 * "offset" on, and those of "command_id" and later commands.  Returns false if the
 * caller must abort the transaction instead.  Safe during abort.
 */
extern bool mcdc_try_rewind(McdcWriteLog *log, int64 offset, CommandId command_id);

/* Schedules the removal of the writes of a send of "log" that has failed. */
extern void mcdc_rewind_failed_send(McdcWriteLog *log);

/* Performs a scheduled removal, or else aborts the MongoDB transaction of "log". */
extern void mcdc_apply_pending_rewind(McdcWriteLog *log);

/* Discards the rewind points of "log", whose MongoDB transaction has ended. */
extern void mcdc_reset_rewind_points(McdcWriteLog *log);

#endif /* MCDC_WRITE_LOG_INTERNAL_H */
