/*
 * row_diff.h
 *		Matches two sets of rows by key, in bounded memory.
 */
#ifndef MCDC_ROW_DIFF_H
#define MCDC_ROW_DIFF_H

#include "access/tupdesc.h"

#include "base/key_digest.h"
#include "convert/column.h"

/*
 * Returns the digest of "key", which has a non-null value for each of the
 * "column_count" "columns".
 */
extern McdcKeyDigest mcdc_compute_key_digest(const McdcColumn *const *columns,
											 int column_count, const Datum *key);

/* The origin of an entry.  The entries of one key are sorted in this order. */
typedef enum McdcDiffSide
{
	MCDC_SIDE_IN_FLIGHT, /* the key is being changed, so it is not reported */
	MCDC_SIDE_SOURCE,
	MCDC_SIDE_TARGET
} McdcDiffSide;

typedef enum McdcRowDifference
{
	MCDC_ROW_MISSING,
	MCDC_ROW_EXTRA,
	MCDC_ROW_DIFFERENT
} McdcRowDifference;

typedef struct McdcRowDiff McdcRowDiff;

/*
 * Returns an empty diff.  The current memory context and (sub)transaction must last
 * until mcdc_row_diff_end().
 */
extern McdcRowDiff *mcdc_row_diff_create(void);

/* Releases the sort memory and temporary files of "diff". */
extern void mcdc_row_diff_end(McdcRowDiff *diff);

/* Makes "diff" not report rows that only the target has. */
extern void mcdc_row_diff_ignore_extra_rows(McdcRowDiff *diff);

/*
 * Adds a row of "side", with "key" and "row_hash", to "diff".  "label" is "label_size"
 * arbitrary bytes that identify the row to the report callback.
 */
extern void mcdc_row_diff_add(McdcRowDiff *diff, McdcDiffSide side, McdcKeyDigest key,
							  uint64 row_hash, const void *label, int label_size);

/*
 * Calls "report" with "arg" once for each target row that exceeds the number of source
 * rows with its key, and once for each other key whose rows differ.  No rows can be
 * added to "diff" afterwards.
 */
extern void mcdc_row_diff_report(McdcRowDiff *diff,
								 void (*report)(McdcRowDifference difference,
												const char *label, int label_size,
												void *arg),
								 void *arg);

/* Hashes rows so that equal values have equal hashes. */
typedef struct McdcRowHasher McdcRowHasher;

/* Returns a hasher for rows that consist of the "column_count" "columns". */
extern McdcRowHasher *mcdc_row_hasher_create(const McdcColumn *const *columns,
											 int column_count);

/* Returns the hash of the row whose column i is in values[i] and nulls[i]. */
extern uint64 mcdc_hash_row(McdcRowHasher *hasher, const Datum *values,
							const bool *nulls);

#endif /* MCDC_ROW_DIFF_H */
