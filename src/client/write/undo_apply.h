/*
 * undo_apply.h
 *		Undoes the batches of an undo log.
 */
#ifndef MCDC_UNDO_APPLY_H
#define MCDC_UNDO_APPLY_H

#include "client/write/undo_log.h"

typedef struct McdcUndoResult
{
	int64 changed_count;  /* writes that were kept because of later changes by others */
	McdcWriteError error; /* the first write that MongoDB rejected, if it has a cause */
} McdcUndoResult;

/*
 * Undoes the record "entry" of "log" on "connection", in the session's transaction if
 * it has one, and updates "result".  Outside a transaction, this continues after a
 * rejected write.  Undoing a record twice has no further effect.
 */
extern void mcdc_apply_undo_record(McdcUndoLog *log, const McdcUndoEntry *entry,
								   McdcConnection *connection, McdcUndoResult *result);

/* Returns a target on "connection" for the collection of "record". */
extern McdcWriteTarget mcdc_make_undo_target(const McdcUndoRecord *record,
											 McdcConnection *connection);

#endif /* MCDC_UNDO_APPLY_H */
