/*
 * value_converter.h
 *		Converts a stored value to the new type of its column.
 */
#ifndef MCDC_VALUE_CONVERTER_H
#define MCDC_VALUE_CONVERTER_H

#include "document/bson_type.h"

typedef struct McdcValueConverter McdcValueConverter;

/*
 * Returns the converter from "old_type" to "new_type", or NULL if a sync makes no such
 * change.  "key_bson_type" is MCDC_BSON_NONE unless the column holds _id.  It is then
 * the bson_type of the old column if that is text, and otherwise of the new one.
 * The result is valid for the life of the process.
 */
extern const McdcValueConverter *mcdc_get_value_converter(Oid old_type, Oid new_type,
														  McdcBsonType key_bson_type);

/*
 * Converts the non-NULL "datum" to *result with "converter".  Returns false if the new
 * type cannot represent it, which is impossible for a wider type.
 */
extern bool mcdc_try_convert_value(const McdcValueConverter *converter, Datum datum,
								   Datum *result);

#endif /* MCDC_VALUE_CONVERTER_H */
