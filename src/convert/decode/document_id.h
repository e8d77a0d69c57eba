/*
 * document_id.h
 *		Conversion between "_id" values and their key column.
 *
 * In a text column, the text form of an "_id" depends only on its value and on the
 * column's bson_type.  If bson_type is set, distinct values have distinct text forms.
 * "Unwrapped" means written without JSON quotes or an Extended JSON type wrapper.
 *
 *	objectId	unwrapped hex, unless bson_type is string
 *	number		unwrapped if bson_type is numeric; 1.0 is "1".  A non-integer is
 *				unwrapped if it is a decimal under bson_type decimal, or a double
 *				under any other numeric bson_type.
 *	uuid		unwrapped if bson_type is uuid
 *	string		unwrapped, unless it equals another value's text form or is not
 *				valid text; then quoted as in JSON
 *	other types	Extended JSON in field order, with numbers normalized: null,
 *				true, {"$numberLong": "1"}, {"a": 1}, {"$date": "..."}
 *
 * Without a bson_type, ObjectIds, numbers, UUIDs and the strings that resemble them
 * are all unwrapped.  With one, a text form longer than MCDC_MAX_ID_TEXT_LENGTH bytes
 * is truncated to that length and followed by its SHA-256.
 *
 * A column of another type converts an "_id" as described in decode_value.h, except
 * that only json and jsonb accept null and undefined.  With a bson_type, it also
 * rejects any value whose Datum another "_id" could produce: timestamptz accepts only
 * dates; uuid accepts the values of its bson_type, and strings only if they are in
 * lower case with hyphens; bytea accepts subtype 0 or (bson_type objectId) ObjectIds.
 */
#ifndef MCDC_DOCUMENT_ID_H
#define MCDC_DOCUMENT_ID_H

#include "lib/stringinfo.h"

#include "convert/column.h"
#include "convert/decode/decode_value.h"

/* Leaves space for a namespace beside the "_id" in one B-tree index entry. */
#define MCDC_MAX_ID_TEXT_LENGTH 2000

typedef struct McdcIdDecoder McdcIdDecoder;

/* Returns a decoder for the "_id" column "column", in the current memory context. */
extern McdcIdDecoder *mcdc_id_decoder_create(const McdcColumn *column);

/* Converts "id" to *datum with "decoder".  Returns false on a type mismatch.  */
extern bool mcdc_try_decode_id(McdcIdDecoder *decoder, const bson_value_t *id,
							   Datum *datum);

/*
 * Converts "id" to *datum, and returns how exact the conversion was.  With
 * MCDC_DECODE_LOSSY, the "extra" column also stores the value.
 */
extern McdcDecodeResult mcdc_decode_id(McdcIdDecoder *id_decoder,
									   const bson_value_t *id, Datum *datum);

/* Returns the most recent type mismatch of "decoder". */
extern const McdcTypeMismatch *mcdc_id_decoder_get_mismatch(
	const McdcIdDecoder *decoder);

/* Returns true if an "_id" column of "type" stores the text form described above. */
extern bool mcdc_id_type_is_text(Oid type);

/* Returns the text form of "id" in a column whose option is "bson_type". */
extern char *mcdc_format_document_id(const bson_value_t *id, McdcBsonType bson_type);

#define MCDC_MAX_ID_CANDIDATES 3

/*
 * Stores in "candidates" every "_id" whose text form under "bson_type" is "id_text".
 * Returns their number, or -1 if "id_text" was truncated and cannot be parsed.  Only
 * MCDC_BSON_NONE can give several; then an ObjectId precedes the string, and the
 * string precedes a number or a UUID.
 */
extern int mcdc_parse_document_id(const char *id_text, McdcBsonType bson_type,
								  bson_value_t candidates[MCDC_MAX_ID_CANDIDATES]);

/*
 * Returns true if a column of "type" with a bson_type maps distinct "_id" values to
 * distinct Datums: text, varchar, the integer types, numeric, double precision,
 * uuid, bytea, timestamptz, timestamp, boolean, and domains over them.
 */
extern bool mcdc_id_type_is_injective(Oid type);

/* Returns the BSON type of "id" after normalization; for example, long for 1.0. */
extern McdcBsonType mcdc_get_normalized_id_type(const bson_value_t *id);

/*
 * Sets the *type and *bson_type of a key column for "_id" values of "observed_types",
 * which may be empty.  *bson_type is never MCDC_BSON_NONE.
 */
extern void mcdc_choose_id_column_type(McdcBsonTypeSet observed_types, Oid *type,
									   McdcBsonType *bson_type);

/*
 * Returns the bson_type for a key column of the user-specified "type" and "_id" values
 * of "observed_types".  The result is never MCDC_BSON_NONE.
 */
extern McdcBsonType mcdc_choose_id_bson_type(McdcBsonTypeSet observed_types, Oid type);

#endif /* MCDC_DOCUMENT_ID_H */
