/*
 * dead_letter.h
 *		Stores the documents that cannot be written in the table "rejects".
 */
#ifndef MCDC_DEAD_LETTER_H
#define MCDC_DEAD_LETTER_H

#include "inbound/apply/apply.h"

/*
 * Calls mcdc_apply_changes() with "request" and "changes".  With on_error 'park', a
 * change that fails goes to the dead-letter table instead of raising an error.  In a
 * mirror, earlier rejects of the same keys are deleted.
 */
extern void mcdc_apply_or_reject(const McdcApplyRequest *request, List *changes);

/* Stores "change" of "captured" and its "error" in the dead-letter table. */
extern void mcdc_reject_change(McdcCapturedCollection *captured, McdcChange *change,
							   const ErrorData *error);

/*
 * The McdcBackfillErrorCallback for on_error 'park'.  Stores the "error" of the row of
 * "target" with "id" in the dead-letter table, with no change: a retry scans the table
 * again.  Rethrows an error that the row cannot have caused.
 */
extern void mcdc_reject_backfill(McdcTarget *target, Datum id, ErrorData *error);

#endif /* MCDC_DEAD_LETTER_H */
