/*
 * undo_log.h
 *		Stores what is needed to undo batches of writes.
 *
 * A log has one record for each batch, written before the batch is sent.  A durable log
 * is a file that survives a crash.  A temporary log undoes writes within a MongoDB
 * transaction.
 */
#ifndef MCDC_UNDO_LOG_H
#define MCDC_UNDO_LOG_H

#include "datatype/timestamp.h"

#include "client/write/write_op.h"

typedef struct McdcUndoLog McdcUndoLog;

/* Describes a durable log. */
typedef struct McdcUndoLogInfo
{
	const char *path; /* relative to the data directory */
	Oid server_id;
	const char *server_name; /* when the log was created */
	Oid user_id;			 /* whose user mapping made the writes */
	TimestampTz created_at;
	McdcDoc session_ids; /* the MongoDB sessions that made the writes */
	McdcDoc namespaces;	 /* an array: "database.collection" for each write target */
} McdcUndoLogInfo;

/* Describes a batch.  In the log, it precedes the batch's before-images. */
typedef struct McdcUndoRecord
{
	const char *database;
	const char *collection;
	McdcCollectionTraits traits; /* "meta_field" and "is_irreversible" are not stored */
	McdcWriteKind kind;
	bool matches_many;
	bool has_hashed_fields;

	/* An array: {_id, checksum} for each insert, or the body of each update. */
	McdcDoc writes;
} McdcUndoRecord;

/* The position of a record that has not been undone. */
typedef struct McdcUndoEntry
{
	int64 offset;
	int applied_count; /* later writes of its batch were certainly not applied */
} McdcUndoEntry;

/* Returns an empty temporary log, which is freed with the current memory context. */
extern McdcUndoLog *mcdc_undo_log_create_temporary(void);

/*
 * Returns an empty durable log for the writes of the array "session_ids" to the server
 * of "connection", whose McdcWriteTargets are "targets".  Other processes ignore it
 * until the current transaction ends.
 */
extern McdcUndoLog *mcdc_undo_log_create_durable(const McdcConnection *connection,
												 McdcDoc session_ids, List *targets);

/*
 * Returns the McdcUndoLogInfos of the current database's durable logs whose
 * transactions have ended, newest first.  Omits files that are copies.
 */
extern List *mcdc_list_abandoned_undo_logs(void);

/*
 * Raises an error if an abandoned log covers the collection of "target".  An undo could
 * not distinguish a repetition of the transaction from the interrupted writes.
 */
extern void mcdc_check_no_abandoned_undo_log(const McdcWriteTarget *target);

/*
 * Records that the MongoDB user lacks the privileges to undo "log", which must not be
 * used afterwards.  Such a log does not block writes, since it may never be undone.
 */
extern void mcdc_undo_log_mark_unauthorized(McdcUndoLog *log);

/*
 * Opens the abandoned log "info" and locks it until the transaction ends.  Returns NULL
 * if another process has deleted it.
 */
extern McdcUndoLog *mcdc_undo_log_open(const McdcUndoLogInfo *info);

/*
 * Makes a durable "log" encrypt and decrypt its records with "key" from now on.  Does
 * nothing if "log" has a key already.
 */
extern void mcdc_undo_log_set_key(McdcUndoLog *log, const McdcEncryptionKey *key);

/* Returns the description of "log", or NULL if it is temporary. */
extern const McdcUndoLogInfo *mcdc_undo_log_get_info(const McdcUndoLog *log);

/* Durably deletes the file of "log". */
extern void mcdc_undo_log_delete(McdcUndoLog *log);

/* Returns the offset of the next record of "log". */
extern int64 mcdc_undo_log_get_size(const McdcUndoLog *log);

/* Discards the records of "log" from "offset" on.  Safe during abort. */
extern void mcdc_undo_log_truncate(McdcUndoLog *log, int64 offset);

/* Starts "record" in "log". */
extern void mcdc_undo_log_begin_record(McdcUndoLog *log, const McdcUndoRecord *record);

/* Adds the before-image "doc" to the record that "log" has started. */
extern void mcdc_undo_log_add_document(McdcUndoLog *log, McdcDoc doc);

/* Completes the record at "offset" of "log", and flushes a durable log to disk. */
extern void mcdc_undo_log_end_record(McdcUndoLog *log, int64 offset);

/*
 * Records in "log" that at most the first "applied_count" writes of the record at
 * "offset" are in effect.
 */
extern void mcdc_undo_log_set_applied_count(McdcUndoLog *log, int64 offset,
											int applied_count);

/*
 * Returns the McdcUndoEntries of the complete records of "log" from "offset" on, oldest
 * first.  Truncates "log" at any damage that a crash has left at its end.
 */
extern List *mcdc_undo_log_list_entries(McdcUndoLog *log, int64 offset);

/*
 * Returns a copy of the record at "*offset" of "log", and advances "*offset" to its
 * first before-image.
 */
extern McdcUndoRecord mcdc_undo_log_read_record(McdcUndoLog *log, int64 *offset);

/*
 * Returns the before-image at "*offset" of "log" and advances "*offset", or returns
 * NULL at the end of the record.  The result is valid until "log" is next used.
 */
extern McdcDoc mcdc_undo_log_read_document(McdcUndoLog *log, int64 *offset);

#endif /* MCDC_UNDO_LOG_H */
