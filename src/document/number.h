/*
 * number.h
 *		Exact conversions between BSON's four numeric types, JSON numbers and
 *		PostgreSQL's numeric, through a common decimal representation.
 */
#ifndef MCDC_NUMBER_H
#define MCDC_NUMBER_H

#include "document/document.h"

/* A double represents every integer up to this magnitude exactly. */
#define MCDC_MAX_SAFE_INTEGER (INT64CONST(1) << 53)

/* Capacity of McdcNumber.digits; more than any BSON number has. */
#define MCDC_MAX_DIGITS 40

/* Maximum size in bytes of a numeric with MCDC_MAX_DIGITS digits. */
#define MCDC_MAX_NUMERIC_SIZE 32

/* Buffer size for the text form of any BSON number. */
#define MCDC_NUMBER_TEXT_SIZE 64

typedef enum McdcNumberKind
{
	MCDC_NUMBER_NAN,
	MCDC_NUMBER_FINITE,
	MCDC_NUMBER_INFINITE
} McdcNumberKind;

/*
 * A finite number is digits * 10^exponent.  The digits are ASCII, with no leading zero
 * and no terminator; zero has ndigits = 0.
 */
typedef struct McdcNumber
{
	McdcNumberKind kind;
	bool negative;
	int exponent;
	int ndigits;
	char digits[MCDC_MAX_DIGITS];
} McdcNumber;

/*
 * Converts "value" to *number, using the shortest round-trip digits of a double.
 * Returns false if "value" is not a number.
 */
extern bool mcdc_number_from_value(const bson_value_t *value, McdcNumber *number);

/*
 * Parses "text" into *number.  Returns false unless it is a number of at most
 * MCDC_MAX_DIGITS significant digits.
 */
extern bool mcdc_number_parse(const char *text, McdcNumber *number);

/* Removes the trailing zeros of "number", adjusting its exponent. */
extern void mcdc_number_strip_zeros(McdcNumber *number);

/*
 * Returns a negative, zero or positive value as "a" is less than, equal to or greater
 * than "b".  As in MongoDB, NaN equals itself and sorts first.
 */
extern int mcdc_number_compare(const McdcNumber *a, const McdcNumber *b);

/* Converts "number" to *result.  Returns false if that is not exact.  */
extern bool mcdc_number_to_int64(const McdcNumber *number, int64 *result);

/*
 * Converts "number" to a decimal128 in *result.  Returns false if that is not exact.
 */
extern bool mcdc_number_to_decimal(const McdcNumber *number, bson_value_t *result);

/*
 * Sets *result to the double nearest to "number".  Returns true if the shortest
 * round-trip digits of that double equal "number".
 */
extern bool mcdc_number_to_double(const McdcNumber *number, double *result);

/*
 * Writes "number" to "image" as a numeric with a display scale of at least
 * "min_scale", and returns its size.  "image" must be int-aligned and have
 * MCDC_MAX_NUMERIC_SIZE bytes.
 */
extern int mcdc_number_to_numeric(const McdcNumber *number, int min_scale, void *image);

/*
 * Like mcdc_number_to_numeric(), for the BSON value "value".  Returns 0 if it is not a
 * number.
 */
extern int mcdc_value_to_numeric(const bson_value_t *value, int min_scale, void *image);

/*
 * Converts "value" to *result.  Returns false if it is not a number or the conversion
 * is not exact.  This and the next three functions use the exact binary value of a
 * double, not its shortest digits.
 */
extern bool mcdc_value_to_int64(const bson_value_t *value, int64 *result);

/*
 * Converts the number "value" to a decimal128 in *result.  Returns false if the
 * conversion is not exact.
 */
extern bool mcdc_value_to_decimal(const bson_value_t *value, bson_value_t *result);

/* Like mcdc_number_compare(), for the BSON numbers "a" and "b". */
extern int mcdc_compare_numbers(const bson_value_t *a, const bson_value_t *b);

/*
 * Returns the canonical form of the number "value", which is identical for all equal
 * numbers: a long if that is exact, else a double, else a decimal.
 */
extern bson_value_t mcdc_normalize_number(const bson_value_t *value);

/*
 * Writes the number "value" to "text" in the format of mcdc_value_to_text(), and
 * returns the length.
 */
extern int mcdc_format_number(const bson_value_t *value,
							  char text[MCDC_NUMBER_TEXT_SIZE]);

#endif /* MCDC_NUMBER_H */
