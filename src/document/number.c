/*
 * number.c
 *		Exact numeric conversions through a decimal representation.
 */
#include "postgres.h"

#include <float.h>
#include <math.h>

#include "common/int.h"
#include "common/shortest_dec.h"
#include "utils/builtins.h"
#include "utils/float.h"

#include "base/compat.h"
#include "document/number.h"

#define DECIMAL128_DIGITS 34
#define DECIMAL128_BIAS 6176

/* Larger than any BSON number's exponent, and far from overflowing an int. */
#define MAX_EXPONENT 1000000

/*
 * The on-disk format of numeric.  These constants are private to numeric.c, but
 * pg_upgrade compatibility keeps them stable.
 */
#define NUMERIC_NEGATIVE 0x4000
#define NUMERIC_SHORT 0x8000
#define NUMERIC_SHORT_NEGATIVE 0x2000
#define NUMERIC_SHORT_SCALE_SHIFT 7
#define NUMERIC_SHORT_WEIGHT_BITS 0x7F
#define NUMERIC_SHORT_LIMIT 63
#define NUMERIC_NAN 0xC000
#define NUMERIC_PLUS_INFINITY 0xD000
#define NUMERIC_MINUS_INFINITY 0xF000

static void
set_digits(McdcNumber *number, bool negative, uint64 magnitude, int exponent)
{
	number->kind = MCDC_NUMBER_FINITE;
	number->negative = negative;
	number->exponent = exponent;
	number->ndigits = magnitude == 0 ? 0 : pg_ulltoa_n(magnitude, number->digits);
}

/* Fast path: a number whose coefficient fits in 64 bits, as nearly all do. */
typedef struct CompactNumber
{
	bool negative;
	int exponent;
	uint64 magnitude;
} CompactNumber;

static inline bool
integer_to_compact(int64 integer, CompactNumber *compact)
{
	*compact =
		(CompactNumber){integer < 0, 0, integer < 0 ? -(uint64) integer : integer};
	return true;
}

/* Returns false if "decimal" is not finite or its coefficient exceeds 64 bits. */
static inline bool
decimal_to_compact(const bson_decimal128_t *decimal, CompactNumber *compact)
{
	*compact = (CompactNumber){decimal->high >> 63,
							   (int) (decimal->high >> 49 & 0x3FFF) - DECIMAL128_BIAS,
							   decimal->low};
	return (decimal->high >> 61 & 3) != 3 && decimal->high << 15 == 0;
}

/*
 * Handles doubles below 1e9 with at most six decimal places, such as prices, and
 * returns false for others.  Distinct decimals of up to 15 digits map to distinct
 * doubles, so a decimal that converts back to "value" is its shortest form.
 */
static inline bool
double_to_compact(double value, CompactNumber *compact)
{
	if (!(fabs(value) < 1e9))
		return false;
	for (int exponent = -2, unit = 100; exponent >= -6; exponent -= 2, unit *= 100)
	{
		int64 digits = (int64) (fabs(value) * unit + 0.5);

		if ((double) digits / unit != fabs(value))
			continue;
		for (; exponent < 0 && digits % 10 == 0; exponent++)
			digits /= 10;
		*compact = (CompactNumber){signbit(value) != 0, exponent, digits};
		return true;
	}
	return false;
}

static pg_attribute_always_inline bool
value_to_compact(const bson_value_t *value, CompactNumber *compact)
{
	switch (value->value_type)
	{
		case BSON_TYPE_INT32:
			return integer_to_compact(value->value.v_int32, compact);
		case BSON_TYPE_INT64:
			return integer_to_compact(value->value.v_int64, compact);
		case BSON_TYPE_DOUBLE:
			return double_to_compact(value->value.v_double, compact);
		case BSON_TYPE_DECIMAL128:
			return decimal_to_compact(&value->value.v_decimal128, compact);
		default:
			return false;
	}
}

bool
mcdc_number_from_value(const bson_value_t *value, McdcNumber *number)
{
	char text[MCDC_NUMBER_TEXT_SIZE];
	CompactNumber compact;

	if (value_to_compact(value, &compact))
	{
		set_digits(number, compact.negative, compact.magnitude, compact.exponent);
		return true;
	}
	if (value->value_type == BSON_TYPE_DOUBLE)
		double_to_shortest_decimal_buf(value->value.v_double, text);
	else if (value->value_type == BSON_TYPE_DECIMAL128)
		bson_decimal128_to_string(&value->value.v_decimal128, text);
	else
		text[0] = '\0';
	return mcdc_number_parse(text, number);
}

static bool
parse_non_finite(const char *text, McdcNumber *number)
{
	if (pg_strcasecmp(text, "NaN") == 0)
		number->kind = MCDC_NUMBER_NAN;
	else if (pg_strcasecmp(text, "Infinity") == 0 || pg_strcasecmp(text, "Inf") == 0)
		number->kind = MCDC_NUMBER_INFINITE;
	return number->kind != MCDC_NUMBER_FINITE;
}

/* Adds the signed integer in "text" to *exponent.  Returns false on a syntax error.  */
static bool
parse_exponent(const char *text, int64 *exponent)
{
	const char *digits = text + (*text == '-' || *text == '+');
	int64 magnitude = 0;

	if (*digits == '\0')
		return false;
	for (; *digits != '\0'; digits++)
	{
		if (*digits < '0' || *digits > '9')
			return false;
		magnitude = Min(magnitude * 10 + (*digits - '0'), PG_UINT32_MAX);
	}
	*exponent += *text == '-' ? -magnitude : magnitude;
	return true;
}

bool
mcdc_number_parse(const char *text, McdcNumber *number)
{
	bool in_fraction = false;
	bool has_digit = false;
	int64 exponent = 0;
	const char *cursor = text + (*text == '-' || *text == '+');

	set_digits(number, *text == '-', 0, 0);
	if (*cursor > '9')
		return parse_non_finite(cursor, number);

	for (;; cursor++)
	{
		if (*cursor == '.' && !in_fraction)
		{
			in_fraction = true;
			continue;
		}
		if (*cursor < '0' || *cursor > '9')
			break;
		has_digit = true;
		exponent -= in_fraction;
		if (number->ndigits == MCDC_MAX_DIGITS)
		{
			if (*cursor != '0')
				return false;
			exponent++;
		}
		else if (number->ndigits > 0 || *cursor != '0')
			number->digits[number->ndigits++] = *cursor;
	}
	if (*cursor != '\0' &&
		!((*cursor == 'e' || *cursor == 'E') && parse_exponent(cursor + 1, &exponent)))
		return false;
	number->exponent = Max(Min(exponent, MAX_EXPONENT), -MAX_EXPONENT);
	return has_digit;
}

void
mcdc_number_strip_zeros(McdcNumber *number)
{
	while (number->ndigits > 0 && number->digits[number->ndigits - 1] == '0')
	{
		number->ndigits--;
		number->exponent++;
	}
	if (number->ndigits == 0)
		number->exponent = 0;
}

static int
get_digit(const McdcNumber *number, int index)
{
	return index >= 0 && index < number->ndigits ? number->digits[index] - '0' : 0;
}

/* Returns -3 for NaN, -2 or 2 for an infinity, 0 for zero, and otherwise the sign. */
static int
get_sign_rank(const McdcNumber *number)
{
	int rank = number->kind == MCDC_NUMBER_INFINITE ? 2 : number->ndigits > 0;

	if (number->kind == MCDC_NUMBER_NAN)
		return -3;
	return number->negative ? -rank : rank;
}

int
mcdc_number_compare(const McdcNumber *a, const McdcNumber *b)
{
	int rank = get_sign_rank(a);
	int order;

	if (rank != get_sign_rank(b) || abs(rank) != 1)
		return rank - get_sign_rank(b);
	order = (a->ndigits + a->exponent) - (b->ndigits + b->exponent);
	for (int i = 0; order == 0 && i < Max(a->ndigits, b->ndigits); i++)
		order = get_digit(a, i) - get_digit(b, i);
	return order * rank;
}

bool
mcdc_number_to_int64(const McdcNumber *number, int64 *result)
{
	McdcNumber stripped = *number;

	mcdc_number_strip_zeros(&stripped);
	if (stripped.kind != MCDC_NUMBER_FINITE || stripped.exponent < 0)
		return false;
	*result = 0;
	for (int i = 0; i < stripped.ndigits + stripped.exponent; i++)
	{
		int digit = get_digit(&stripped, i);

		if (pg_mul_s64_overflow(*result, 10, result) ||
			pg_add_s64_overflow(*result, stripped.negative ? -digit : digit, result))
			return false;
	}
	return true;
}

static void
format_scientific(const McdcNumber *number, char text[MCDC_NUMBER_TEXT_SIZE])
{
	const char *sign = number->negative ? "-" : "";

	if (number->kind == MCDC_NUMBER_NAN)
		strlcpy(text, "NaN", MCDC_NUMBER_TEXT_SIZE);
	else if (number->kind == MCDC_NUMBER_INFINITE)
		snprintf(text, MCDC_NUMBER_TEXT_SIZE, "%sInfinity", sign);
	else
		snprintf(text, MCDC_NUMBER_TEXT_SIZE, "%s%.*se%d", sign,
				 Max(number->ndigits, 1), number->ndigits > 0 ? number->digits : "0",
				 number->exponent);
}

bool
mcdc_number_to_decimal(const McdcNumber *number, bson_value_t *result)
{
	McdcNumber adjusted = *number;
	char text[MCDC_NUMBER_TEXT_SIZE];

	/* Remove only those trailing zeros that decimal128 cannot hold. */
	while (
		adjusted.ndigits > 0 && adjusted.digits[adjusted.ndigits - 1] == '0' &&
		(adjusted.ndigits > DECIMAL128_DIGITS || adjusted.exponent < -DECIMAL128_BIAS))
	{
		adjusted.ndigits--;
		adjusted.exponent++;
	}
	format_scientific(&adjusted, text);
	result->value_type = BSON_TYPE_DECIMAL128;
	if (adjusted.ndigits > DECIMAL128_DIGITS ||
		!bson_decimal128_from_string(text, &result->value.v_decimal128))
		return false;

	/* Some releases of libbson round rather than fail. */
	mcdc_number_from_value(result, &adjusted);
	return mcdc_number_compare(&adjusted, number) == 0;
}

static double
round_to_double(const McdcNumber *number)
{
	char text[MCDC_NUMBER_TEXT_SIZE];

	format_scientific(number, text);
	return strtod(text, NULL);
}

bool
mcdc_number_to_double(const McdcNumber *number, double *result)
{
	bson_value_t nearest = {.value_type = BSON_TYPE_DOUBLE};
	McdcNumber round_trip;

	*result = nearest.value.v_double = round_to_double(number);
	mcdc_number_from_value(&nearest, &round_trip);
	return mcdc_number_compare(&round_trip, number) == 0;
}

/*
 * Writes the header of a finite numeric to "image", and returns the address of its
 * first base-10000 digit.  "weight" is that digit's power of 10000.
 */
static inline uint16 *
begin_numeric(void *image, bool negative, int scale, int weight)
{
	uint16 *word = (uint16 *) VARDATA(image);

	if (scale <= NUMERIC_SHORT_LIMIT && weight <= NUMERIC_SHORT_LIMIT)
		*word++ = NUMERIC_SHORT | (negative ? NUMERIC_SHORT_NEGATIVE : 0) |
				  scale << NUMERIC_SHORT_SCALE_SHIFT |
				  (weight & NUMERIC_SHORT_WEIGHT_BITS);
	else
	{
		*word++ = (negative ? NUMERIC_NEGATIVE : 0) | scale;
		*word++ = (uint16) weight;
	}
	return word;
}

static inline int
end_numeric(void *image, const uint16 *end)
{
	int size = (const char *) end - (char *) image;

	SET_VARSIZE(image, size);
	return size;
}

int
mcdc_number_to_numeric(const McdcNumber *number, int min_scale, void *image)
{
	uint16 *word = (uint16 *) VARDATA(image);
	int ndigits = number->ndigits;
	int first_power = ndigits > 0 ? ndigits + number->exponent - 1 : 0;
	int leading_power = first_power & 3;

	Assert((uintptr_t) image == INTALIGN(image));

	if (number->kind == MCDC_NUMBER_NAN)
		*word++ = NUMERIC_NAN;
	else if (number->kind == MCDC_NUMBER_INFINITE)
		*word++ = number->negative ? NUMERIC_MINUS_INFINITY : NUMERIC_PLUS_INFINITY;
	else
		word = begin_numeric(image, number->negative && ndigits > 0,
							 Max(min_scale, -number->exponent),
							 (first_power - leading_power) / 4);

	while (ndigits > 0 && number->digits[ndigits - 1] == '0')
		ndigits--;
	for (int i = leading_power - 3; ndigits > 0 && i < ndigits; i += 4)
		*word++ = get_digit(number, i) * 1000 + get_digit(number, i + 1) * 100 +
				  get_digit(number, i + 2) * 10 + get_digit(number, i + 3);
	return end_numeric(image, word);
}

static pg_noinline int
value_to_numeric_slow(const bson_value_t *value, int min_scale, void *image)
{
	McdcNumber number;

	return mcdc_number_from_value(value, &number) ?
			   mcdc_number_to_numeric(&number, min_scale, image) :
			   0;
}

int
mcdc_value_to_numeric(const bson_value_t *value, int min_scale, void *image)
{
	static const uint16 powers[] = {1, 10, 100, 1000};
	CompactNumber compact;
	uint64 scaled;
	uint16 *words;
	int weight;
	int word_count = 0;

	if (!value_to_compact(value, &compact) ||
		pg_mul_u64_overflow(compact.magnitude, powers[compact.exponent & 3], &scaled))
		return value_to_numeric_slow(value, min_scale, image);

	for (weight = compact.exponent >> 2; scaled != 0 && scaled % 10000 == 0; weight++)
		scaled /= 10000;
	for (uint64 quotient = scaled; quotient != 0; quotient /= 10000)
		word_count++;
	words = begin_numeric(image, compact.negative && word_count > 0,
						  Max(min_scale, -compact.exponent),
						  word_count > 0 ? weight + word_count - 1 : 0);
	for (int i = word_count - 1; i >= 0; i--, scaled /= 10000)
		words[i] = scaled % 10000;
	return end_numeric(image, words + word_count);
}

/*
 * Like mcdc_number_from_value(), but with the exact decimal expansion of a double.
 * If that is too long, a final 1 replaces the nonzero remainder, which preserves
 * comparison results.
 */
static void
get_exact_number(const bson_value_t *value, McdcNumber *number)
{
	char text[400];
	char *exponent;
	char *last_digit;

	if (value->value_type != BSON_TYPE_DOUBLE || !isfinite(value->value.v_double))
	{
		mcdc_number_from_value(value, number);
		return;
	}
	snprintf(text, sizeof(text), "%+.340e", value->value.v_double);
	exponent = strchr(text, 'e');
	last_digit = text + MCDC_MAX_DIGITS;
	*last_digit = last_digit + strspn(last_digit, "0") == exponent ? '0' : '1';
	memmove(last_digit + 1, exponent, strlen(exponent) + 1);
	mcdc_number_parse(text, number);
}

bool
mcdc_value_to_int64(const bson_value_t *value, int64 *result)
{
	McdcNumber number;

	switch (value->value_type)
	{
		case BSON_TYPE_INT32:
			*result = value->value.v_int32;
			return true;
		case BSON_TYPE_INT64:
			*result = value->value.v_int64;
			return true;
		case BSON_TYPE_DOUBLE:
			if (!FLOAT8_FITS_IN_INT64(value->value.v_double))
				return false;
			*result = (int64) value->value.v_double;
			return (double) *result == value->value.v_double;
		default:
			return mcdc_number_from_value(value, &number) &&
				   mcdc_number_to_int64(&number, result);
	}
}

bool
mcdc_value_to_decimal(const bson_value_t *value, bson_value_t *result)
{
	McdcNumber number;

	get_exact_number(value, &number);
	mcdc_number_strip_zeros(&number);
	return mcdc_number_to_decimal(&number, result);
}

int
mcdc_compare_numbers(const bson_value_t *a, const bson_value_t *b)
{
	int64 integer_a;
	int64 integer_b;
	McdcNumber exact_a;
	McdcNumber exact_b;

	if (mcdc_value_to_int64(a, &integer_a) && mcdc_value_to_int64(b, &integer_b))
		return (integer_a > integer_b) - (integer_a < integer_b);
	if (a->value_type == BSON_TYPE_DOUBLE && b->value_type == BSON_TYPE_DOUBLE &&
		!isnan(a->value.v_double) && !isnan(b->value.v_double))
		return float8_cmp_internal(a->value.v_double, b->value.v_double);
	get_exact_number(a, &exact_a);
	get_exact_number(b, &exact_b);
	return mcdc_number_compare(&exact_a, &exact_b);
}

bson_value_t
mcdc_normalize_number(const bson_value_t *value)
{
	bson_value_t normalized = {.value_type = BSON_TYPE_INT64};
	McdcNumber number;

	if (mcdc_value_to_int64(value, &normalized.value.v_int64))
		return normalized;

	normalized.value_type = BSON_TYPE_DOUBLE;
	if (value->value_type == BSON_TYPE_DOUBLE)
		normalized.value.v_double = value->value.v_double;
	else
	{
		mcdc_number_from_value(value, &number);
		normalized.value.v_double = round_to_double(&number);
		if (mcdc_compare_numbers(&normalized, value) != 0)
		{
			mcdc_value_to_decimal(value, &normalized);
			return normalized;
		}
	}
	if (isnan(normalized.value.v_double))
		normalized.value.v_double = get_float8_nan();
	return normalized;
}

int
mcdc_format_number(const bson_value_t *value, char text[MCDC_NUMBER_TEXT_SIZE])
{
	switch (value->value_type)
	{
		case BSON_TYPE_INT32:
			return pg_ltoa(value->value.v_int32, text);
		case BSON_TYPE_INT64:
			return pg_lltoa(value->value.v_int64, text);
		case BSON_TYPE_DOUBLE:
			double_to_shortest_decimal_buf(value->value.v_double, text);
			if (strpbrk(text, ".eNI") == NULL)
				strlcat(text, ".0", MCDC_NUMBER_TEXT_SIZE);
			return strlen(text);
		default:
			Assert(value->value_type == BSON_TYPE_DECIMAL128);
			bson_decimal128_to_string(&value->value.v_decimal128, text);
			return strlen(text);
	}
}
