/*
 * decode_value.h
 *		Converts one BSON value to one Datum.
 *
 * The list below gives the values that each column type accepts.  Any other value is
 * a type mismatch: a string is never coerced to a number, a date or a boolean, nor a
 * scalar to an array.  Missing, null and undefined become NULL (except that json and
 * jsonb represent undefined).  Except where the list says so, "bson_type" affects
 * neither what is accepted nor the Datum.  decode_cast.c describes what "cast_from"
 * adds.  "_id" follows the rules in document_id.h.
 *
 * smallint, integer, bigint
 *		int, long, double and decimal, if integral and in range.
 * numeric
 *		int, long, decimal; double by its shortest round-trip digits, so the double
 *		0.1 and the decimal 0.1 give the same Datum, although they are unequal in
 *		MongoDB.  NaN and the infinities too.  Rounding by the typmod is a mismatch.
 * double precision
 *		double, int; a long that a double represents and prints exactly; a decimal
 *		if the nearest double prints as the same number (as 19.99 does).
 * real
 *		any number that the nearest real equals or prints as.
 * boolean
 *		bool.
 * timestamptz, timestamp
 *		date within PostgreSQL's range; the seconds of a timestamp.  Rounding by
 *		the typmod is a mismatch.
 * date, time, timetz
 *		the date part or time part, in UTC, of a date or timestamp.
 * bytea
 *		binData of any subtype; the 12 bytes of an objectId.
 * uuid
 *		binData of subtype 4; a string of 32 hex digits in either case, with no
 *		hyphens or the standard four; binData of subtype 3, if it has a legacy UUID
 *		type; objectId, if that is the "bson_type".
 * text, varchar, char, name, other types of the string category
 *		any value, formatted by mcdc_value_to_text(), within the length limit.
 * json, jsonb
 *		any value, as described in json.h.
 * an enum
 *		string and symbol, if equal to one of its labels.
 * a composite type
 *		object, by attribute name; dbPointer, as "$ref" and "$id".
 * an array type
 *		array, if the element type accepts every element.  Rectangular nested
 *		arrays become dimensions, except in json[] and jsonb[].
 * real[], vector
 *		binData of subtype 9 too.
 * geometry, geography
 *		object, if it is a GeoJSON geometry; string, through the input function.
 * a domain
 *		values that its base type accepts and its constraints allow.
 * any other non-numeric type (inet, interval, xml, vector, ...)
 *		string and symbol, through the type's input function; for an extension's
 *		base type, also object and array as JSON text.
 */
#ifndef MCDC_DECODE_VALUE_H
#define MCDC_DECODE_VALUE_H

#include "convert/column.h"
#include "document/bson_type.h"

/* The result of a conversion, ordered from best to worst. */
typedef enum McdcDecodeResult
{
	MCDC_DECODE_EXACT,

	/*
	 * The Datum is valid but omits information: a timestamp's increment, a binary's
	 * subtype, a date's time of day, fields that a composite type lacks, or the fact
	 * that a value converted to text does not have the declared "bson_type".
	 */
	MCDC_DECODE_LOSSY,

	/* The Datum has U+FFFD in place of NUL or invalid UTF-8. */
	MCDC_DECODE_SANITIZED,

	/* The value cannot be converted, and no Datum is returned. */
	MCDC_DECODE_MISMATCH
} McdcDecodeResult;

/* Describes the innermost value that caused a result worse than MCDC_DECODE_LOSSY. */
typedef struct McdcTypeMismatch
{
	const char *subpath; /* "", or a path within the value, like ".2.qty" */
	McdcBsonType actual_type;
	Oid type;
	int32 typmod;
	const char *reason;	 /* error detail, or NULL if the types simply differ */
	bool is_legacy_uuid; /* the value is 16 bytes of binary subtype 3 */
} McdcTypeMismatch;

typedef struct McdcDecoder McdcDecoder;

/*
 * Returns a decoder for "type" and "typmod", allocated in the current memory context.
 * "declared_type" is the column's "bson_type" option.
 */
extern McdcDecoder *mcdc_decoder_create(Oid type, int32 typmod,
										McdcBsonType declared_type);

/* Like mcdc_decoder_create(), with the type and all options of "column". */
extern McdcDecoder *mcdc_column_decoder_create(const McdcColumn *column);

/*
 * Converts "value", or a missing field if it is NULL, to *datum and *isnull, and
 * returns how exact the conversion was.  The Datum is allocated in the current memory
 * context and never points into "value".
 */
extern McdcDecodeResult mcdc_decode_value(McdcDecoder *decoder,
										  const bson_value_t *value, Datum *datum,
										  bool *isnull);

/* Returns the most recent type mismatch of "decoder". */
extern const McdcTypeMismatch *mcdc_decoder_get_mismatch(const McdcDecoder *decoder);

/* Returns "name" folded like an unquoted identifier, or NULL if that is no change. */
extern char *mcdc_case_fold_name(const char *name);

/*
 * Returns a hint that names the option with which "column" would accept the value of
 * "mismatch", or NULL if there is none.
 */
extern const char *mcdc_suggest_column_option(const McdcColumn *column,
											  const McdcTypeMismatch *mismatch);

#endif /* MCDC_DECODE_VALUE_H */
