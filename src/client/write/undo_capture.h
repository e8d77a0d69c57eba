/*
 * undo_capture.h
 *		Writes the undo record of a batch.
 */
#ifndef MCDC_UNDO_CAPTURE_H
#define MCDC_UNDO_CAPTURE_H

#include "client/write/undo_log.h"

/*
 * Appends to "log" the record of a batch that is about to be sent on "connection".  The
 * array "bodies" has its writes, which share the target, kind and flags of
 * "first_write".  The before-images are read in the session's transaction, if any.
 *
 * If that read fails, returns the error, and the batch must not be sent.  So does a
 * temporary log if an inserted "_id" exists, because the insert would abort the
 * transaction.
 */
extern McdcWriteError mcdc_capture_undo_record(McdcUndoLog *log,
											   McdcConnection *connection,
											   const McdcWriteOp *first_write,
											   McdcDoc bodies);

/*
 * Returns a checksum of "doc" that storing it does not change.  A time series, which
 * "is_time_series" specifies, does not preserve the order of fields.
 */
extern uint64 mcdc_checksum_document(McdcDoc doc, bool is_time_series);

/* Returns a hash of "value" that ignores the order of fields in its documents. */
extern uint64 mcdc_hash_unordered_value(const bson_value_t *value);

#endif /* MCDC_UNDO_CAPTURE_H */
