/*
 * wal_reader.h
 *		Decodes a logical replication slot into pgoutput messages.
 */
#ifndef MCDC_WAL_READER_H
#define MCDC_WAL_READER_H

#include "access/xlogdefs.h"
#include "lib/stringinfo.h"

typedef struct McdcWalReader McdcWalReader;

/*
 * Returns a reader for the changes of "publication_name" that committed at or after
 * "start_lsn" and that the slot has not confirmed.  The reader is allocated in the
 * current memory context and can be used across transactions.
 *
 * The caller must have acquired the slot, and must hold it until the reader's last use.
 * The spill files of open transactions are in the slot's directory, and any other
 * process that starts to decode the slot deletes them.
 */
extern McdcWalReader *mcdc_wal_reader_open(const char *publication_name,
										   XLogRecPtr start_lsn);

/*
 * Advances "reader" toward the end of flushed WAL, and adds the messages to its decoded
 * range.  Stops between transactions once that range has a few megabytes.  Returns
 * whether a new transaction changed a system catalog.  Must be called in a transaction
 * that has no XID.
 */
extern bool mcdc_wal_reader_decode(McdcWalReader *reader);

/* Discards the decoded range of "reader". */
extern void mcdc_wal_reader_clear(McdcWalReader *reader);

/* Returns whether the decoded range has no message and no change of a publication. */
extern bool mcdc_wal_reader_is_empty(const McdcWalReader *reader);

/* Returns whether the decoded range has reached its size limit or "max_rows" changes.
 */
extern bool mcdc_wal_reader_is_full(const McdcWalReader *reader, int max_rows);

/* Returns whether the decoded range may have a change of one of the tables "relids". */
extern bool mcdc_wal_reader_has_changes_of(const McdcWalReader *reader, List *relids);

/* Returns the LSN up to which "reader" has decoded. */
extern XLogRecPtr mcdc_wal_reader_get_lsn(const McdcWalReader *reader);

/* Returns whether the decoded range has a message that has not been read. */
extern bool mcdc_wal_reader_has_next_message(const McdcWalReader *reader);

/* Points "message" at the next message, which must exist.  Valid until the next call.
 */
extern void mcdc_wal_reader_next_message(McdcWalReader *reader, StringInfo message);

/* Frees the memory of the last message, which is otherwise reused. */
extern void mcdc_wal_reader_free_message(McdcWalReader *reader);

/* Get and set the offset of the next message in the decoded range. */
extern int64 mcdc_wal_reader_tell(const McdcWalReader *reader);
extern void mcdc_wal_reader_seek(McdcWalReader *reader, int64 offset);

/*
 * If the next message begins a transaction that by itself exceeds the size limit of a
 * range, returns the size of its messages in bytes.  Otherwise returns 0.
 */
extern int64 mcdc_wal_reader_get_large_transaction_size(const McdcWalReader *reader);

/*
 * Returns whether a transaction in the decoded range, committed at or after
 * "start_lsn", altered the publication or its entry for table "relid".  If so, pgoutput
 * may have omitted changes, even if the publication has been restored since.
 */
extern bool mcdc_wal_reader_publication_changed(const McdcWalReader *reader, Oid relid,
												XLogRecPtr start_lsn);

/* Flushes all commits so far, asynchronous ones too, and returns an LSN after them. */
extern XLogRecPtr mcdc_flush_wal(void);

#endif /* MCDC_WAL_READER_H */
