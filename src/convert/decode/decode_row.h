/*
 * decode_row.h
 *		Converts a document to one row, or to one row for each element of an array.
 *
 * A type mismatch raises an error, unless the table has an "extra" column.  In that
 * case the mismatched column is NULL (or has U+FFFD in an invalid string), and the
 * value is stored in "extra" at its original path, along with the fields that have no
 * column.  A value that converts with MCDC_DECODE_LOSSY is stored there too, so a
 * field can be in both its column and "extra".  An empty "extra" is NULL.  A mismatch
 * in "_id" is always an error.
 *
 * A path that traverses a scalar, or an index past the end of an array, denotes a
 * missing field.  A path that names a field of an array's elements without an index is
 * a type mismatch.
 *
 * With "unwind_paths", each row is decoded from an unwound document (unwind.h).  Its
 * "extra" omits the unmapped fields outside the element.  A value that is not an array
 * is a type mismatch, which gives one row with the index MCDC_NON_ARRAY_INDEX.
 */
#ifndef MCDC_DECODE_ROW_H
#define MCDC_DECODE_ROW_H

#include "nodes/bitmapset.h"
#include "nodes/pg_list.h"

#include "convert/column.h"
#include "convert/decode/field_mask.h"
#include "convert/row_values.h"
#include "convert/unwind.h"
#include "document/document.h"

/* The source of a document, for metadata columns and error messages. */
typedef struct McdcRowMetadata
{
	const char *database;
	const char *collection;
	int64 op_millis;	  /* since the Unix epoch; 0 unless from a change event */
	const char *row_kind; /* NULL means "+I" */
	bool confidential;	  /* errors must not reveal document contents */
} McdcRowMetadata;

/* A callback that asks MongoDB whether any document of a collection has "field". */
typedef struct McdcFieldLookup
{
	bool (*find)(Oid server_id, Oid user_id, const McdcRowMetadata *row_metadata,
				 const char *field);
	Oid server_id;
	Oid user_id;
} McdcFieldLookup;

/* The columns and options of a row decoder or encoder. */
typedef struct McdcRowSpec
{
	const McdcColumn *columns; /* all columns of the table; copied */
	int ncolumns;
	McdcFieldMask mask; /* its contents are not copied */

	List *unwind_paths; /* from mcdc_parse_unwind_paths(); not copied */

	/* If "only_needed" is set, only the columns with these attnums are decoded. */
	bool only_needed;
	const Bitmapset *needed;

	/* For rows that are stored: move values to "extra" until a row fits a page. */
	bool fit_heap_page;

	/*
	 * Optional.  Distinguishes a rare field "Name" in a collection that also has
	 * "name" from a column whose name was case-folded by mistake.
	 */
	McdcFieldLookup field_lookup;
} McdcRowSpec;

/* Details of the last decoded row; valid until the next one is decoded. */
typedef struct McdcDecodedRowInfo
{
	McdcDoc extra; /* BSON contents of "extra", or NULL if empty */
	int mismatch_count;
	const int *mismatched_columns;		  /* indexes into McdcRowSpec.columns */
	int32 indexes[MCDC_MAX_UNWIND_DEPTH]; /* of the element; 0 for unused levels */
} McdcDecodedRowInfo;

typedef struct McdcRowDecoder McdcRowDecoder;

/* Returns a decoder for "spec", allocated in the current memory context. */
extern McdcRowDecoder *mcdc_row_decoder_create(const McdcRowSpec *spec);

/*
 * Converts "doc", whose source is "row_metadata", and returns details of the
 * conversion.  Sets values[attnum - 1] and nulls[attnum - 1] for every column of the
 * spec (possibly to NULL if it is not needed), and leaves other entries unchanged.
 * The Datums are allocated in the current memory context, which the caller resets, and
 * never point into "doc".  This function does not unwind arrays.
 */
extern const McdcDecodedRowInfo *mcdc_decode_row(McdcRowDecoder *decoder, McdcDoc doc,
												 const McdcRowMetadata *row_metadata,
												 Datum *values, bool *nulls);

/*
 * Positions "decoder" before the first row of "doc".  "row_metadata" must remain valid
 * until the last row has been decoded.  So must "doc", unless "decoder" unwinds it.
 */
extern void mcdc_begin_document_rows(McdcRowDecoder *decoder, McdcDoc doc,
									 const McdcRowMetadata *row_metadata);

/*
 * Like mcdc_decode_row(), for the next row of the current document of "decoder".
 * Returns NULL if there is none.
 */
extern const McdcDecodedRowInfo *mcdc_decode_next_row(McdcRowDecoder *decoder,
													  Datum *values, bool *nulls);

/*
 * Returns the value in "row" of the index column "column", whose type has
 * "type_length" bytes.  Returns PG_INT32_MIN if it is NULL or out of range.
 */
extern int32 mcdc_get_array_index(const McdcColumn *column, int16 type_length,
								  McdcRowValues row);

/*
 * Returns true if the update "diff" (update_diff.h) can change a row of "decoder",
 * which must unwind an array.
 */
extern bool mcdc_diff_affects_rows(const McdcRowDecoder *decoder, McdcDoc diff);

/*
 * Fills the NULL columns of the stored row in "values" and "nulls" from *extra, the
 * contents of its "extra" column, and leaves the remaining fields in that column and
 * in *extra.  Returns false if no field moved or the result would not fit a page; the
 * caller must then discard "values" and "nulls".
 */
extern bool mcdc_backfill_row_from_extra(McdcRowDecoder *decoder, McdcDoc *extra,
										 Datum *values, bool *nulls);

/*
 * Returns the type mismatches of the stored "row", given "extra", the contents of its
 * "extra" column or NULL.
 */
extern const McdcDecodedRowInfo *mcdc_find_stored_mismatches(McdcRowDecoder *decoder,
															 McdcDoc extra,
															 McdcRowValues row);

/*
 * Returns a projection of all fields that "decoder" needs, always including "_id".  It
 * lists either top-level fields or exclusions.  NULL means entire documents.
 */
extern McdcDoc mcdc_build_row_projection(const McdcRowDecoder *decoder);

/*
 * Returns true if a column of "decoder", needed or not, may have been case-folded by
 * mistake.
 *
 * A column "createdat" with no "field" option is an error if the documents have
 * "createdAt" instead.  mcdc_decode_row() detects this, unless a projection or a
 * filter hides the field.  If this function returns true, a scan should therefore
 * fetch a few entire documents, once per table, for mcdc_check_case_folded_names().
 */
extern bool mcdc_may_have_case_folded_names(const McdcRowDecoder *decoder);

/*
 * Raises an error if "docs", a List of McdcDocs from the collection in
 * "row_metadata", shows that a column name of "decoder" was case-folded by mistake.
 */
extern void mcdc_check_case_folded_names(McdcRowDecoder *decoder, List *docs,
										 const McdcRowMetadata *row_metadata);

#endif /* MCDC_DECODE_ROW_H */
