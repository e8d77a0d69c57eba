/*
 * encode_value.h
 *		Converts one Datum to one BSON value.
 *
 * A value gets the BSON type of the value that it replaces, if that conversion is
 * lossless.  Otherwise it gets the column's "bson_type", which must be lossless (an int
 * may widen to a long). Without that option it gets the default type:
 *
 *	smallint, integer			int
 *	bigint						long
 *	real, double precision		double
 *	numeric						decimal
 *	boolean						bool
 *	timestamptz, timestamp		date, rounded down to a millisecond
 *	date						date, at midnight
 *	time, timetz				date, on 1 January 1970
 *	bytea						binData of subtype 0
 *	uuid						binData of subtype 4, or 3 with a legacy UUID type
 *	json, jsonb					as described in json.h
 *	an array type				array
 *	a composite type			object, with NULL attributes omitted
 *	geometry, geography			object, as GeoJSON
 *	vector						array of doubles
 *	other types					string, from the type's output function
 */
#ifndef MCDC_ENCODE_VALUE_H
#define MCDC_ENCODE_VALUE_H

#include "convert/decode/decode_value.h"
#include "document/bson_type.h"

typedef struct McdcEncoder McdcEncoder;

/*
 * Returns an encoder for "type" and "typmod", allocated in the current memory context.
 * "declared_type" is the column's "bson_type" option.  With "is_key", losing
 * sub-millisecond precision is an error, because two rows could then map to one
 * document.
 */
extern McdcEncoder *mcdc_encoder_create(Oid type, int32 typmod,
										McdcBsonType declared_type, bool is_key);

/* Like mcdc_encoder_create(), with the type and all options of "column". */
extern McdcEncoder *mcdc_column_encoder_create(const McdcColumn *column, bool is_key);

/*
 * Returns "datum" as a BSON value.  "old" is the value being replaced, or NULL; if it
 * decodes to "datum", it is returned unchanged.  The result may point into "datum",
 * "old" or the current memory context.
 */
extern bson_value_t mcdc_encode_value(McdcEncoder *encoder, Datum datum,
									  const bson_value_t *old);

/*
 * Returns "datum" as an "_id", parsing the text form described in document_id.h.
 * Raises an error for a value that MongoDB does not allow as an "_id".
 */
extern bson_value_t mcdc_encode_id(McdcEncoder *encoder, Datum datum);

/*
 * Returns true if "value", or a missing field if it is NULL, decodes to "datum" and
 * "isnull" in the column of "encoder".
 */
extern bool mcdc_value_decodes_to(McdcEncoder *encoder, const bson_value_t *value,
								  Datum datum, bool isnull);

/*
 * Sets *id to a new ObjectId or UUID that the column of "encoder" can represent.
 * Returns false if it can represent neither.
 */
extern bool mcdc_try_generate_id(const McdcEncoder *encoder, bson_value_t *id);

/* Returns a new ObjectId. */
extern bson_value_t mcdc_generate_object_id(void);

#endif /* MCDC_ENCODE_VALUE_H */
