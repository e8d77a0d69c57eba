/*
 * patch_elements.h
 *		Splits the update of a document into changes of its unwound rows.
 */
#ifndef MCDC_PATCH_ELEMENTS_H
#define MCDC_PATCH_ELEMENTS_H

#include "convert/decode/patch_row.h"
#include "document/document_patch.h"

typedef enum McdcElementChangeKind
{
	MCDC_ELEMENTS_REPLACE, /* the rows become those of "doc", or none if it is NULL */
	MCDC_ELEMENTS_PATCH,   /* there must be one row, to which "patch" applies */
	MCDC_ELEMENTS_RESIZE   /* "patch" must suit an array with as many elements */
} McdcElementChangeKind;

/* A change of the rows whose array indexes are between "first" and "last", inclusive.
 */
typedef struct McdcElementChange
{
	McdcElementChangeKind kind;
	int32 first[MCDC_MAX_UNWIND_DEPTH];
	int32 last[MCDC_MAX_UNWIND_DEPTH];
	int level_count; /* the leading levels of "first" that are indexes of elements */
	McdcDoc doc;	 /* its arrays at those levels have only the changed element */
	const McdcPatch *patch;
} McdcElementChange;

/*
 * Sets *changes to the McdcElementChanges that "diffs", a List of diffs
 * (update_diff.h), make to the rows of "decoder" for the document "id".  They are in
 * the order of their "first", and only an MCDC_ELEMENTS_RESIZE overlaps others. Returns
 * false if the rows cannot be computed without the complete document.
 */
extern bool mcdc_split_update_by_element(McdcRowDecoder *decoder,
										 const bson_value_t *id, List *diffs,
										 List **changes);

/* Like mcdc_begin_document_rows(), for the document of the replacement "change". */
extern void mcdc_begin_replacement_rows(McdcRowDecoder *decoder,
										const McdcElementChange *change,
										const McdcRowMetadata *row_metadata);

/* Like mcdc_patch_row(), for "change", which is an MCDC_ELEMENTS_PATCH. */
extern bool mcdc_patch_element_row(McdcRowDecoder *decoder, McdcDoc key,
								   const McdcElementChange *change,
								   const McdcRowMetadata *row_metadata,
								   McdcPatchedRow *patched);

#endif /* MCDC_PATCH_ELEMENTS_H */
