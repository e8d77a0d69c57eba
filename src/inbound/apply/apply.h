/*
 * apply.h
 *		Applies changes to a target.  All documents are written by this module.
 */
#ifndef MCDC_APPLY_H
#define MCDC_APPLY_H

#include "inbound/apply/change.h"
#include "inbound/apply/target_writer.h"

typedef struct McdcApplyRequest
{
	McdcCapturedCollection *captured;
	bool insert_only; /* do not search for existing rows of the keys */
	bool in_snapshot;
	BulkInsertState bulk_insert_state; /* NULL to keep new pages in shared buffers */
} McdcApplyRequest;

/*
 * Applies the McdcChanges "changes" to the target of "request".  In a mirror their keys
 * must be distinct; in a changelog they are appended in order.  An MCDC_CHANGE_REFETCH
 * is skipped.  A partial update that cannot be applied is changed into one, and so is
 * an upsert whose precondition fails.
 */
extern void mcdc_apply_changes(const McdcApplyRequest *request, List *changes);

/*
 * Deletes the row "stored" of the mirror "target" through "writer", or marks it as
 * deleted if the target ignores deletes.  "event_millis" is the time of the delete
 * event, or 0 if there is none.
 */
extern void mcdc_apply_row_delete(const McdcTarget *target, McdcTargetWriter *writer,
								  const McdcStoredRow *stored, int64 event_millis);

/* Returns true if "value", with "isnull", of the row_kind column "column" is "-D". */
extern bool mcdc_row_kind_is_delete(const McdcColumn *column, Datum value, bool isnull);

/* Returns true if "column" describes the change event instead of the document. */
static inline bool
mcdc_column_is_event_metadata(const McdcColumn *column)
{
	return column->metadata == MCDC_META_OP_TS || column->metadata == MCDC_META_TS_MS ||
		   column->metadata == MCDC_META_ROW_KIND;
}

#endif /* MCDC_APPLY_H */
