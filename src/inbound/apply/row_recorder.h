/*
 * row_recorder.h
 *		Reports written rows to the mismatch counters and to schema evolution.
 */
#ifndef MCDC_ROW_RECORDER_H
#define MCDC_ROW_RECORDER_H

#include "convert/decode/patch_row.h"
#include "inbound/apply/relation_writer.h"
#include "inbound/ddl/schema_evolution.h"
#include "inbound/target/mismatch_counts.h"

/* Valid for one batch of changes. */
typedef struct McdcRowRecorder
{
	McdcTarget *target;
	const McdcColumnMapping *mapping;
	McdcMismatchCounter counter;
	bool records_extra_fields; /* for schema evolution */
} McdcRowRecorder;

/* Records the type mismatches and extra fields in "row_info" of the new "row". */
static inline void
mcdc_record_new_row(McdcRowRecorder *recorder, McdcRowValues row,
					const McdcDecodedRowInfo *row_info)
{
	if (row_info->extra != NULL || recorder->counter.counts_all_rows)
		mcdc_count_added_row(&recorder->counter, row, row_info);
	if (row_info->extra != NULL && recorder->records_extra_fields)
		mcdc_record_extra_fields(recorder->target, row_info);
}

/* Records in "recorder" that "stored" is replaced or deleted. */
static inline void
mcdc_record_removed_row(McdcRowRecorder *recorder, const McdcStoredRow *stored)
{
	if (recorder->counter.counts_all_rows)
		mcdc_count_removed_row(&recorder->counter, stored->row);
}

/* Records in "recorder" that "stored" becomes "patched". */
static inline void
mcdc_record_patched_row(McdcRowRecorder *recorder, const McdcStoredRow *stored,
						const McdcPatchedRow *patched)
{
	const McdcColumnMapping *mapping = recorder->mapping;

	if (!patched->extra_is_affected)
		return;
	mcdc_record_removed_row(recorder, stored);
	mcdc_record_new_row(recorder, patched->row,
						mcdc_find_stored_mismatches(
							mapping->row_decoder,
							mcdc_get_row_extra(mapping, patched->row), patched->row));
}

#endif /* MCDC_ROW_RECORDER_H */
