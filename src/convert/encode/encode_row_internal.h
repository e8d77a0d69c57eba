/*
 * encode_row_internal.h
 *		Row encoder state, shared by encode_row.c and document_diff.c.
 */
#ifndef MCDC_ENCODE_ROW_INTERNAL_H
#define MCDC_ENCODE_ROW_INTERNAL_H

#include "convert/decode/document_id.h"
#include "convert/encode/encode_row.h"
#include "convert/encode/encode_value.h"
#include "convert/field_trie.h"

typedef struct McdcEncoderColumn
{
	const char *name;
	int index; /* index into the arrays of an McdcTuple */
	McdcPath *path;
	McdcEncoder *encoder;
	bool is_id;
	const char *read_only_reason; /* an error detail, or NULL */
	McdcIdDecoder *id_decoder;	  /* for an "_id" column of a varlena type */
	uint64 last_written_row;	  /* row_number of its last write */
} McdcEncoderColumn;

struct McdcRowEncoder
{
	McdcTrieNode root;
	List *columns;
	McdcEncoderColumn *id;
	McdcEncoderColumn *document;
	McdcEncoderColumn *extra;
	McdcFieldMask mask;
	bool skip_nulls;
	McdcRowDecoder *row_decoder; /* computes the old value of "extra" */
	int natts;

	/* State of the current row. */
	uint64 row_number;
	const McdcTuple *row;
	McdcEncodeMode mode;
	McdcDoc visible_doc; /* the masked old document, or NULL */
	McdcDoc extra_value;
	bool has_document_value;
	List *omitted_null_paths;
	const McdcEncoderColumn *current_column; /* for the error context */
	bson_value_t row_id;
};

#endif /* MCDC_ENCODE_ROW_INTERNAL_H */
