/*
 * decode_row_internal.h
 *		Row decoder state, shared by the files that set up, decode and patch rows.
 */
#ifndef MCDC_DECODE_ROW_INTERNAL_H
#define MCDC_DECODE_ROW_INTERNAL_H

#include "convert/decode/decode_row.h"
#include "convert/decode/document_id.h"
#include "convert/decode/patch_row.h"
#include "convert/field_trie.h"
#include "document/document_patch.h"

typedef struct McdcDecoderColumn
{
	McdcColumn column;
	McdcPath *path; /* NULL for a metadata column */
	bool needed;
	bool is_domain; /* its constraints apply to NULL too */
	bool is_number;
	int16 typlen;
	int alignment;
	int index_level; /* for an index column only */
	McdcDecoder *decoder;
	McdcIdDecoder *id_decoder; /* for "_id" only */
	uint64 skipped_row;		   /* the row_number in which the column is skipped */
} McdcDecoderColumn;

struct McdcRowDecoder
{
	McdcDecoderColumn *columns;
	int ncolumns;
	McdcTrieNode root;
	McdcFieldMask mask;
	List *metadata_columns; /* the needed metadata columns */
	List *domain_columns;	/* the needed ordinary columns of domain types */

	/*
	 * The trie nodes of the columns whose names may be case-folded forms of their
	 * fields' names.  A node is removed when a document has a field with exactly its
	 * name.
	 */
	List *case_check_nodes;

	McdcFieldLookup field_lookup;
	bool has_extra;	   /* the table has an "extra" column */
	bool builds_extra; /* the extra column is requested */
	bool needs_whole_doc;
	bool may_overflow_page;

	/* See decode_unwound.c; "unwinder" is NULL if "unwind_paths" is NIL. */
	List *unwind_paths;
	List *index_columns; /* the needed ones */
	McdcUnwinder *unwinder;
	MemoryContext source_context; /* holds the document that is being unwound */
	const McdcRowMetadata *source_metadata; /* of that document */
	int fixed_level_count; /* the leading row_info.indexes that "unwinder" lacks */
	McdcDoc undecoded_doc; /* the next row, if there is no "unwinder" */

	/* State of the current row. */
	uint64 row_number; /* incremented for each pass over a document */
	McdcDoc doc;
	const McdcRowMetadata *row_metadata;
	Datum *values;
	bool *nulls;
	bool saw_unmapped_field;
	bool in_error_context;
	StringInfoData extra;
	int *mismatched_columns;
	McdcDecodedRowInfo row_info;
};

/* Maximum data size of a row, allowing for its header and user-added columns. */
#define MCDC_MAX_ROW_DATA_SIZE ((int) MaxHeapTupleSize - 512)

/* TOAST can move any longer value out of line. */
#define MCDC_MAX_INLINE_SIZE 24

/*
 * Fills the columns below "node" from "doc", the object or array at its path, and sets
 * decoder->row_info for that part of the current document.  "parent_has_column" means
 * that a column stores all of "doc".
 */
extern void mcdc_decode_subdocument(McdcRowDecoder *decoder, McdcTrieNode *node,
									McdcDoc doc, bool parent_has_column);

/* Creates the unwinder of "decoder", whose trie must be complete. */
extern void mcdc_init_unwinding(McdcRowDecoder *decoder);

/* Like mcdc_decode_row(), for a "doc" whose excluded fields have been removed. */
extern void mcdc_decode_visible_doc(McdcRowDecoder *decoder, McdcDoc doc, Datum *values,
									bool *nulls);

/* Fills the metadata "column" of the current row of "decoder". */
extern void mcdc_fill_metadata_column(McdcRowDecoder *decoder,
									  const McdcDecoderColumn *column);

/* Returns a phrase that identifies the current document of "decoder" in a message. */
extern char *mcdc_describe_decoded_document(const McdcRowDecoder *decoder);

/* Stores in decoder->row_info the mismatched fields in "extra" of a row with "nulls".
 */
extern void mcdc_find_field_mismatches(McdcRowDecoder *decoder, McdcDoc extra,
									   const bool *nulls);

/* Returns the patch for "diffs" under the field mask of "decoder", or NULL if none. */
extern const McdcPatch *mcdc_build_masked_patch(const McdcRowDecoder *decoder,
												List *diffs);

/* Like mcdc_patch_row(), for a "patch" to which the field mask has been applied. */
extern bool mcdc_apply_masked_patch(McdcRowDecoder *decoder, McdcDoc key,
									const McdcPatch *patch,
									const McdcRowMetadata *row_metadata,
									McdcPatchedRow *patched);

/* Returns the first level at which "row" has MCDC_NON_ARRAY_INDEX, or -1. */
extern int mcdc_find_non_array_level(const McdcRowDecoder *decoder, McdcRowValues row);

#endif /* MCDC_DECODE_ROW_INTERNAL_H */
