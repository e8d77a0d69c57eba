/*
 * child_rows_internal.h
 *		The part of apply.c that writes the rows of a child table.
 */
#ifndef MCDC_CHILD_ROWS_INTERNAL_H
#define MCDC_CHILD_ROWS_INTERNAL_H

#include "inbound/apply/apply.h"
#include "inbound/apply/row_recorder.h"
#include "inbound/apply/widening_check.h"

typedef struct McdcChildWriter
{
	const McdcApplyRequest *request;
	McdcTargetWriter *writer;
	McdcRowRecorder *recorder;
	const McdcWideningCheck *widening_check;
} McdcChildWriter;

/*
 * Makes the rows of the key of "change" equal to the elements of its documents, through
 * "child".  Rows that are written get "row_kind".
 */
extern void mcdc_replace_child_rows(const McdcChildWriter *child,
									const McdcChange *change, McdcRowKind row_kind);

/*
 * Applies the partial update "change" to the rows of its key, through "child".  Returns
 * false, having written nothing, if the document must be refetched.
 */
extern bool mcdc_patch_child_rows(const McdcChildWriter *child,
								  const McdcChange *change);

#endif /* MCDC_CHILD_ROWS_INTERNAL_H */
