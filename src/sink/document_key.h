/*
 * document_key.h
 *		Hashes document keys, and builds the filters that match them.
 *
 * A key is a List of McdcKeyFields.  A missing field is treated as null.
 */
#ifndef MCDC_DOCUMENT_KEY_H
#define MCDC_DOCUMENT_KEY_H

#include "base/key_digest.h"
#include "convert/column.h"
#include "document/field_path.h"
#include "document/query_builder.h"
#include "document/raw_bson.h"

typedef struct McdcKeyField
{
	const char *dotted_name;
	McdcPath *path;

	/*
	 * The field maps to a text column with no bson_type, so values with the same text
	 * form, such as an ObjectId and its hex string, are the same key.
	 */
	bool compares_as_text;
} McdcKeyField;

/*
 * Returns the key made of the fields "dotted_names".  "columns" is the array of the
 * "ncolumns" columns of the foreign table, or NULL to compare BSON values only.
 */
extern List *mcdc_make_key_fields(List *dotted_names, const McdcColumn *columns,
								  int ncolumns);

/* Returns whether "key" contains the field "dotted_name". */
extern bool mcdc_key_has_field(List *key, const char *dotted_name);

/* Returns the value of "field" in "doc", or BSON null if it is missing. */
extern bson_value_t mcdc_get_key_field_value(const McdcKeyField *field, McdcDoc doc);

/* Returns the hash of the values that "doc" has in the fields of "key". */
extern McdcKeyDigest mcdc_hash_key(List *key, McdcDoc doc);

/* Returns whether documents "a" and "b" have equal values in the fields of "key". */
extern bool mcdc_document_keys_equal(List *key, McdcDoc a, McdcDoc b);

/* Appends to "filter" an equality condition for each "key" value of "doc". */
extern void mcdc_append_key_filter(StringInfo filter, List *key, McdcDoc doc);

/*
 * Like mcdc_append_key_filter(), but a field with compares_as_text matches every BSON
 * value that has the same text form.
 */
extern void mcdc_append_equivalent_key_filter(StringInfo filter, List *key,
											  McdcDoc doc);

/*
 * Returns a filter for the documents whose "key" is equivalent to that of any of the
 * "count" "docs", as defined by mcdc_append_equivalent_key_filter().
 */
extern McdcDoc mcdc_build_key_list_filter(List *key, const McdcDoc *docs, int count);

/* Returns a projection of the top-level fields that contain the fields of "key". */
extern McdcDoc mcdc_build_key_projection(List *key);

#endif /* MCDC_DOCUMENT_KEY_H */
