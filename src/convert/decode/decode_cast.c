/*
 * decode_cast.c
 *		Converts strings and epoch numbers for the column option "cast_from".
 *
 * A cast adds to the values that a column accepts, because a field often has both
 * forms. The result depends neither on the session's settings nor on the current time,
 * so a sync, a resync and a verification agree.  As without a cast, rounding is a type
 * mismatch.  The exception is a fraction of a microsecond, which is MCDC_DECODE_LOSSY.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type_d.h"
#include "common/int.h"
#include "parser/parse_coerce.h"
#include "utils/date.h"
#include "utils/fmgrprotos.h"
#include "utils/guc.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "base/options.h"
#include "convert/decode/decode_value_internal.h"
#include "document/number.h"
#include "document/raw_bson.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"

#define DIGITS "0123456789"

static const char rounding_detail[] = "The value would be rounded.";

/* Converts "timestamp", which was cast from "value" with "result", to *datum. */
static McdcDecodeResult
store_timestamp(McdcDecoder *decoder, const bson_value_t *value, Timestamp timestamp,
				McdcDecodeResult result, Datum *datum)
{
	static const int64 micros_per_unit[] = {1000000, 100000, 10000, 1000, 100, 10};

	if (TIMESTAMP_NOT_FINITE(timestamp))
		*datum = decoder->type == DATEOID ?
					 DirectFunctionCall1(timestamp_date, TimestampGetDatum(timestamp)) :
					 TimestampGetDatum(timestamp);
	else if (decoder->type == DATEOID)
	{
		*datum = DateADTGetDatum((DateADT) mcdc_floor_divide(timestamp, USECS_PER_DAY));
		return timestamp % USECS_PER_DAY == 0 ? result : MCDC_DECODE_LOSSY;
	}
	else if (decoder->typmod >= 0 && decoder->typmod < lengthof(micros_per_unit) &&
			 timestamp % micros_per_unit[decoder->typmod] != 0)
		return mcdc_record_mismatch(decoder, value, rounding_detail);
	else
		*datum = TimestampGetDatum(timestamp);
	return result;
}

static McdcDecodeResult
decode_epoch(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	McdcDecodeResult result = MCDC_DECODE_EXACT;
	McdcNumber number;
	Timestamp timestamp;
	int64 micros;

	if (!mcdc_number_from_value(value, &number))
		return decoder->decode_without_cast(decoder, value, datum);
	mcdc_number_strip_zeros(&number);
	number.exponent += mcdc_get_epoch_unit_scale(decoder->transforms.cast_from);
	if (number.kind == MCDC_NUMBER_FINITE && number.ndigits > 0 && number.exponent < 0)
	{
		number.ndigits = Max(number.ndigits + number.exponent, 0);
		number.exponent = 0;
		result = MCDC_DECODE_LOSSY;
	}
	if (!mcdc_number_to_int64(&number, &micros) ||
		pg_sub_s64_overflow(micros, MCDC_POSTGRES_EPOCH_MILLIS * 1000, &timestamp) ||
		!IS_VALID_TIMESTAMP(timestamp))
		return mcdc_record_mismatch(decoder, value,
									"The value is out of range for the type.");
	return store_timestamp(decoder, value, timestamp, result, datum);
}

/* Returns true if "text" has a word whose meaning depends on the current time. */
static bool
refers_to_current_time(const char *text)
{
	static const char *const words[] = {"now", "today", "tomorrow", "yesterday"};

	for (const char *c = text; *c != '\0'; c++)
	{
		if (c > text && isalpha((uint8) c[-1]))
			continue;
		for (int i = 0; i < lengthof(words); i++)
			if (pg_strncasecmp(c, words[i], strlen(words[i])) == 0 &&
				!isalpha((uint8) c[strlen(words[i])]))
				return true;
	}
	return false;
}

static bool
has_fraction_of_microsecond(const char *text)
{
	for (const char *dot = strchr(text, '.'); dot != NULL; dot = strchr(dot + 1, '.'))
	{
		size_t digit_count = strspn(dot + 1, DIGITS);

		if (digit_count > MAX_TIMESTAMP_PRECISION &&
			strspn(dot + 1 + MAX_TIMESTAMP_PRECISION, "0") <
				digit_count - MAX_TIMESTAMP_PRECISION)
			return true;
	}
	return false;
}

/*
 * Returns a copy of "text" with at most six digits in each fraction of a second, since
 * an input function would round 23:59:59.9999999 to the next day.  Unless "is_datetime"
 * is true, only a fraction after a time such as 00:00:00 is one of a second.
 */
static char *
truncate_to_microseconds(const char *text, bool is_datetime)
{
	char *result = palloc(strlen(text) + 1);
	char *out = result;

	for (const char *c = text; *c != '\0';)
	{
		bool is_fraction =
			*c == '.' && (is_datetime || (c - text >= 3 && c[-3] == ':'));
		size_t digit_count = is_fraction ? strspn(c + 1, DIGITS) : 0;
		size_t size = 1 + Min(digit_count, MAX_TIMESTAMP_PRECISION);

		memcpy(out, c, size);
		out += size;
		c += 1 + digit_count;
	}
	*out = '\0';
	return result;
}

/* Converts "text", the contents of "value", with decoder->input and "typmod". */
static McdcDecodeResult
parse_with_input_function(McdcDecoder *decoder, const bson_value_t *value, char *text,
						  int32 typmod, Datum *datum)
{
	char category = TypeCategory(decoder->type);
	bool has_time = category == TYPCATEGORY_DATETIME || category == TYPCATEGORY_RANGE;
	bool is_lossy =
		(category == TYPCATEGORY_DATETIME || category == TYPCATEGORY_TIMESPAN ||
		 (category == TYPCATEGORY_RANGE && strchr(text, ':') != NULL)) &&
		has_fraction_of_microsecond(text);
	const char *error_detail;
	int nest_level;

	if (has_time && refers_to_current_time(text))
		return mcdc_record_mismatch(decoder, value,
									"The string depends on the current time.");
	if (is_lossy)
		text = truncate_to_microseconds(text, category == TYPCATEGORY_DATETIME);
	nest_level = mcdc_set_portable_formats();
	error_detail = mcdc_try_input_function(decoder, text, typmod, datum);
	AtEOXact_GUC(true, nest_level);

	if (error_detail != NULL)
		return mcdc_record_mismatch(decoder, value, error_detail);
	return is_lossy ? MCDC_DECODE_LOSSY : MCDC_DECODE_EXACT;
}

/* Like parse_with_input_function(), but the type modifier must not change the value. */
static McdcDecodeResult
parse_without_rounding(McdcDecoder *decoder, const bson_value_t *value, char *text,
					   Datum *datum)
{
	McdcDecodeResult result =
		parse_with_input_function(decoder, value, text, decoder->typmod, datum);
	FmgrInfo *equality;
	Datum unrounded = 0;

	if (result == MCDC_DECODE_MISMATCH || decoder->typmod < 0 ||
		decoder->type >= FirstNormalObjectId)
		return result;
	equality = &lookup_type_cache(decoder->type, TYPECACHE_EQ_OPR_FINFO)->eq_opr_finfo;
	if (parse_with_input_function(decoder, value, text, -1, &unrounded) ==
			MCDC_DECODE_MISMATCH ||
		!DatumGetBool(FunctionCall2(equality, *datum, unrounded)))
		return mcdc_record_mismatch(decoder, value, rounding_detail);
	return result;
}

/* date and timestamp are parsed as timestamptz, whose input function applies an offset.
 */
static McdcDecodeResult
parse_timestamp(McdcDecoder *decoder, const bson_value_t *value, char *text,
				Datum *datum)
{
	McdcDecodeResult result;
	Timestamp timestamp;
	int64 millis;

	if (mcdc_parse_iso_date(text, &millis) &&
		mcdc_millis_to_timestamp(millis, &timestamp))
		return store_timestamp(decoder, value, timestamp, MCDC_DECODE_EXACT, datum);
	result = parse_with_input_function(decoder, value, text, -1, datum);
	if (result == MCDC_DECODE_MISMATCH)
		return result;
	return store_timestamp(decoder, value, DatumGetTimestamp(*datum), result, datum);
}

/* The usual syntax is converted as a BSON decimal, which needs no subtransaction. */
static McdcDecodeResult
parse_number(McdcDecoder *decoder, const bson_value_t *value, char *text, Datum *datum)
{
	bool is_float = decoder->type == FLOAT4OID || decoder->type == FLOAT8OID;
	McdcDecodeResult result;
	bson_value_t decimal;
	McdcNumber number;

	text = mcdc_trim_whitespace(text, strlen(text));
	if ((is_float || decoder->type == NUMERICOID ||
		 text[strspn(text, "-" DIGITS)] == '\0') &&
		mcdc_number_parse(text, &number) && mcdc_number_to_decimal(&number, &decimal))
	{
		result = decoder->decode_without_cast(decoder, &decimal, datum);
		return result == MCDC_DECODE_MISMATCH ?
				   mcdc_record_mismatch(decoder, value, decoder->mismatch->reason) :
				   result;
	}

	/* A float that is valid, but too long for a decimal, has been rounded. */
	result = parse_without_rounding(decoder, value, text, datum);
	if (result != MCDC_DECODE_MISMATCH && is_float && strpbrk(text, DIGITS) != NULL)
		return mcdc_record_mismatch(decoder, value, rounding_detail);
	return result;
}

static McdcDecodeResult
decode_string(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	char *text;

	if (!mcdc_value_is_string(value))
		return decoder->decode_without_cast(decoder, value, datum);
	if (!mcdc_is_valid_text(value->value.v_utf8.str, (int) value->value.v_utf8.len))
		return mcdc_record_mismatch(decoder, value,
									"The string has a NUL or invalid UTF-8.");

	text = pnstrdup(value->value.v_utf8.str, value->value.v_utf8.len);
	switch (decoder->type)
	{
		case DATEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return parse_timestamp(decoder, value, text, datum);
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case FLOAT4OID:
		case FLOAT8OID:
		case NUMERICOID:
			return parse_number(decoder, value, text, datum);
		default:
			return parse_without_rounding(decoder, value, text, datum);
	}
}

void
mcdc_init_cast_decoder(McdcDecoder *decoder)
{
	bool is_timestamp = decoder->type == DATEOID || decoder->type == TIMESTAMPOID;

	decoder->decode_without_cast = decoder->decode;
	decoder->decode = decoder->transforms.cast_from == MCDC_CAST_STRING ?
						  decode_string :
						  decode_epoch;
	mcdc_init_input_function(decoder, is_timestamp ? TIMESTAMPTZOID : decoder->type);
}
