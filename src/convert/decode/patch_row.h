/*
 * patch_row.h
 *		Computes the row of an updated document from its previous row.
 */
#ifndef MCDC_PATCH_ROW_H
#define MCDC_PATCH_ROW_H

#include "convert/decode/decode_row.h"
#include "convert/row_values.h"

/* A row that is being updated. */
typedef struct McdcPatchedRow
{
	McdcRowValues row;
	bool *affected; /* by McdcRowSpec.columns index: the value may have changed */
	bool extra_is_affected;
} McdcPatchedRow;

/*
 * Applies "diffs", a List of diffs (update_diff.h), to patched->row, which "decoder"
 * has produced.  The result equals that of mcdc_decode_row() for the updated document
 * and "row_metadata".  "key" is a document with its _id, for error messages.
 * patched->affected must be all false, and "decoder" must decode all of its columns.
 *
 * Returns false, and leaves *patched undefined, if that equality cannot be proved.
 */
extern bool mcdc_patch_row(McdcRowDecoder *decoder, McdcDoc key, List *diffs,
						   const McdcRowMetadata *row_metadata,
						   McdcPatchedRow *patched);

#endif /* MCDC_PATCH_ROW_H */
