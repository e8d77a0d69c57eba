/*
 * bulk_writer.h
 *		Sends inserts, updates and deletes in batches.  All writes go through it.
 *
 * Updates of one key are applied in order, and so are a collection's writes that differ
 * in kind, flags or table.  Outside a transaction, each batch waits for a majority and
 * is retried after a transient error, in a way that cannot apply a write twice.
 */
#ifndef MCDC_BULK_WRITER_H
#define MCDC_BULK_WRITER_H

#include "client/write/undo_log.h"

typedef struct McdcBulkWriter McdcBulkWriter;

/*
 * Returns a writer for "mode" in the current memory context.  It uses "connection" and
 * clones of it, "parallelism" in all.
 */
extern McdcBulkWriter *mcdc_bulk_create(McdcConnection *connection, McdcBulkMode mode,
										int parallelism);

/* Makes "writer" add a record to "undo_log" before it sends each batch. */
extern void mcdc_bulk_set_undo_log(McdcBulkWriter *writer, McdcUndoLog *undo_log);

/*
 * Copies "write", whose target must outlive "writer", into a batch, and sends the batch
 * if it is full.  This and the next two functions return false once any write has
 * failed.
 */
extern bool mcdc_bulk_add(McdcBulkWriter *writer, const McdcWriteOp *write);

/*
 * Sends the batches of "writer" that are not full, without waiting for the last ones.
 */
extern bool mcdc_bulk_send(McdcBulkWriter *writer);

/* Sends all batches of "writer" and waits until they are acknowledged. */
extern bool mcdc_bulk_finish(McdcBulkWriter *writer);

/* Returns the first error of "writer", or NULL. */
extern const McdcWriteError *mcdc_bulk_get_error(const McdcBulkWriter *writer);

/* Returns the number of rows of "writer" that MongoDB has acknowledged. */
extern int64 mcdc_bulk_count_written_rows(const McdcBulkWriter *writer);

/* Returns the number of rows that "writer" has sent and whose outcome is unknown. */
extern int64 mcdc_bulk_count_unacknowledged_rows(const McdcBulkWriter *writer);

/* Raises "error" as an ERROR. */
[[noreturn]] extern void mcdc_raise_write_error(const McdcWriteError *error);

#endif /* MCDC_BULK_WRITER_H */
