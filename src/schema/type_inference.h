/*
 * type_inference.h
 *		Chooses column types, both for initial inference and for schema evolution.
 */
#ifndef MCDC_TYPE_INFERENCE_H
#define MCDC_TYPE_INFERENCE_H

#include "schema/field_stats.h"

/*
 * Sets the type and the bson_type of "column" to suit the values of "field".  Returns
 * false if the field has had only nulls and empty arrays.
 */
extern bool mcdc_infer_column_type(const McdcSchemaStats *stats,
								   const McdcFieldStats *field, McdcColumn *column);

/*
 * Changes "column" from bigint or double precision, or an array of those, to numeric if
 * "field" has a number that requires it.  "field" must describe only values that the
 * column could not store.
 */
extern void mcdc_widen_column_type(const McdcFieldStats *field, McdcColumn *column);

/*
 * Returns the bson_type, or NULL, for a column whose "type" a user has chosen, and for
 * whose field "inferred_bson_type" was inferred.  With the result, a string column also
 * stores values of other BSON types in "_extra".
 */
extern const char *mcdc_choose_bson_type_for_column(Oid type,
													const char *inferred_bson_type);

/* Sets the type and the bson_type of the "_id" column for values of "id_types". */
extern void mcdc_infer_key_type(McdcBsonTypeSet id_types, const McdcOptions *options,
								McdcColumn *column);

/* Widens the "_id" column so that it can also store values of "id_types". */
extern void mcdc_widen_key_type(McdcBsonTypeSet id_types, McdcColumn *column);

/* Returns whether at least 90% of the non-null values of "field" are subdocuments. */
extern bool mcdc_field_is_subdocument(const McdcSchemaStats *stats,
									  const McdcFieldStats *field);

#endif /* MCDC_TYPE_INFERENCE_H */
