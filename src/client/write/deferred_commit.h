/*
 * deferred_commit.h
 *		Makes writes atomic without a MongoDB transaction, by means of an undo log.
 */
#ifndef MCDC_DEFERRED_COMMIT_H
#define MCDC_DEFERRED_COMMIT_H

#include "client/write/undo_log.h"

typedef struct McdcDeferredCommit McdcDeferredCommit;

/*
 * Starts writing to the McdcWriteTargets "targets" on the server of "connection" over
 * "parallelism" connections, and creates the undo log.  The result is allocated in the
 * current memory context, and must be passed to mcdc_deferred_commit_confirm() or
 * mcdc_deferred_commit_undo().
 */
extern McdcDeferredCommit *mcdc_deferred_commit_begin(McdcConnection *connection,
													  List *targets, int parallelism);

/*
 * Adds "write" to "commit".  The traits of its target must have been fetched.  This and
 * the next function raise any write error.
 */
extern void mcdc_deferred_commit_add(McdcDeferredCommit *commit,
									 const McdcWriteOp *write);

/* Sends the partial batches of "commit", and waits until all are acknowledged. */
extern void mcdc_deferred_commit_flush(McdcDeferredCommit *commit);

/* Makes the flushed writes of "commit" permanent, by deleting its undo log. */
extern void mcdc_deferred_commit_confirm(McdcDeferredCommit *commit);

/*
 * Undoes the writes of "commit", unless it is confirmed.  "error" is the error that
 * interrupted it.  If the undo fails too, this emits a warning, keeps the undo log, and
 * changes the hint of "error".
 */
extern void mcdc_deferred_commit_undo(McdcDeferredCommit *commit, ErrorData *error);

/*
 * Undoes the abandoned "log" on "connection" and deletes it, or raises an error.
 */
extern void mcdc_recover_undo_log(McdcUndoLog *log, McdcConnection *connection);

#endif /* MCDC_DEFERRED_COMMIT_H */
