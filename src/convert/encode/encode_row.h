/*
 * encode_row.h
 *		Converts one row to a document, or to an update of an existing document.
 *
 * A "document" column supplies the entire document and an "extra" column some of its
 * fields; ordinary columns override both.  Other metadata columns are not written.
 */
#ifndef MCDC_ENCODE_ROW_H
#define MCDC_ENCODE_ROW_H

#include "convert/decode/decode_row.h"
#include "convert/row_values.h"

typedef enum McdcColumnWriteMode
{
	MCDC_COLUMN_ASSIGNED,
	MCDC_COLUMN_IF_CHANGED, /* written only if the old field decodes differently */
	MCDC_COLUMN_SKIPPED
} McdcColumnWriteMode;

/* A row to encode.  The arrays are indexed by attnum - 1.  */
typedef struct McdcTuple
{
	McdcRowValues data;
	const uint8 *write_modes; /* McdcColumnWriteMode; NULL: all assigned */
	bool replaces_document;	  /* remove fields that the row does not supply */
	List *unknown_attnums;	  /* skipped columns whose fields must be preserved */
} McdcTuple;

typedef enum McdcEncodeMode
{
	/* UPDATE: the row was decoded from the old document. */
	MCDC_ENCODE_UPDATE,

	/*
	 * INSERT: a NULL column may be merely unlisted, so it does not override a field
	 * that "extra" or a column of a parent field supplies.
	 */
	MCDC_ENCODE_INSERT
} McdcEncodeMode;

typedef struct McdcRowEncoder McdcRowEncoder;

/*
 * Returns an error detail if "column" cannot be written, because it shows a value in a
 * form that cannot be converted back.  Otherwise returns NULL.  "hashed_paths" has the
 * McdcPaths of the table's option hash_fields.
 */
extern const char *mcdc_get_column_read_only_reason(const McdcColumn *column,
													List *hashed_paths);

/*
 * Returns an encoder for "spec", allocated in the current memory context.
 * "key_columns" lists the McdcColumns of "spec" that identify a row in addition to
 * "_id".  With "skip_nulls", NULL never overwrites a value.
 */
extern McdcRowEncoder *mcdc_row_encoder_create(const McdcRowSpec *spec,
											   List *key_columns, bool skip_nulls);

/*
 * Returns the document "old" with "row" written over it according to "mode".  If "old"
 * is NULL, returns a new document, which may lack "_id".  This and the following
 * functions allocate their results in the current memory context.
 */
extern McdcDoc mcdc_encode_row(McdcRowEncoder *encoder, const McdcTuple *row,
							   McdcDoc old, McdcEncodeMode mode);

/*
 * Returns "doc" with "id" as its first field.  If "id" is NULL, uses the "_id" of
 * "doc" or generates one.  Raises an error if the result exceeds MongoDB's limits on
 * size or nesting.
 */
extern McdcDoc mcdc_finish_document(const McdcRowEncoder *encoder, McdcDoc doc,
									const bson_value_t *id);

/*
 * Returns a new "_id" that the "_id" column of "encoder" can represent.  Raises an
 * error if the column's type can represent no generated value.
 */
extern bson_value_t mcdc_generate_row_id(const McdcRowEncoder *encoder);

/* Returns true if the last row of "encoder" supplied an entire document. */
extern bool mcdc_row_had_document_value(const McdcRowEncoder *encoder);

/*
 * Returns the McdcPaths of the NULL columns in the last row of "encoder" that were
 * not written because the field did not exist.
 */
extern List *mcdc_get_omitted_null_paths(const McdcRowEncoder *encoder);

typedef struct McdcDocumentDiff
{
	McdcDoc set; /* the arguments of $set and $unset; NULL if empty */
	McdcDoc unset;
	List *fields; /* names of the affected top-level fields */
} McdcDocumentDiff;

/*
 * Sets *diff to the update that turns "old" into "new", the last result of "encoder",
 * ignoring "_id".  With "include_unchanged", it sets every field that the row wrote,
 * even to the same value.  Returns false if dot notation cannot address a changed
 * field.
 */
extern bool mcdc_diff_documents(const McdcRowEncoder *encoder, McdcDoc old, McdcDoc new,
								bool include_unchanged, McdcDocumentDiff *diff);

#endif /* MCDC_ENCODE_ROW_H */
