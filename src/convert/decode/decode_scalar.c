/*
 * decode_scalar.c
 *		Converts BSON values to types that are neither arrays nor composites.
 *
 * decode_value.h lists the values that each type accepts.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_enum.h"
#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "mb/pg_wchar.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"
#include "utils/uuid.h"

#include "base/compat.h"
#include "base/subtransaction.h"
#include "convert/decode/decode_value_internal.h"
#include "convert/json/json.h"
#include "convert/uuid_encoding.h"
#include "document/number.h"
#include "document/raw_bson.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"

static const char out_of_range_detail[] = "The value is out of range for the type.";
static const char rounding_detail[] = "The value would be rounded.";
static const char too_long_detail[] = "The value is too long for the type.";

/* Records a mismatch, with "reason" as its detail only if "value" is a number. */
static McdcDecodeResult
record_number_mismatch(McdcDecoder *decoder, const bson_value_t *value,
					   const char *reason)
{
	bool is_number = mcdc_bson_type_is_number(mcdc_get_bson_type(value));

	return mcdc_record_mismatch(decoder, value, is_number ? reason : NULL);
}

static McdcDecodeResult
decode_integer(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	int64 integer;

	if (value->value_type == BSON_TYPE_INT32)
		integer = value->value.v_int32;
	else if (!mcdc_value_to_int64(value, &integer))
		return record_number_mismatch(
			decoder, value, "The value is not an integer in the type's range.");

	if (decoder->type == INT8OID)
		*datum = Int64GetDatum(integer);
	else if (decoder->type == INT4OID && integer == (int32) integer)
		*datum = Int32GetDatum((int32) integer);
	else if (decoder->type == INT2OID && integer == (int16) integer)
		*datum = Int16GetDatum((int16) integer);
	else
		return mcdc_record_mismatch(decoder, value, out_of_range_detail);
	return MCDC_DECODE_EXACT;
}

/* Sets *result from "value".  Returns false for a non-number or a rounded result.  */
static bool
convert_to_double(const bson_value_t *value, double *result)
{
	McdcNumber number;
	bson_value_t nearest = {.value_type = BSON_TYPE_DOUBLE};

	if (value->value_type == BSON_TYPE_DOUBLE)
		*result = value->value.v_double;
	else if (value->value_type == BSON_TYPE_INT32)
		*result = value->value.v_int32;
	else if (value->value_type == BSON_TYPE_INT64 &&
			 value->value.v_int64 >= -MCDC_MAX_SAFE_INTEGER &&
			 value->value.v_int64 <= MCDC_MAX_SAFE_INTEGER)
		*result = (double) value->value.v_int64;
	else if (!mcdc_number_from_value(value, &number) ||
			 !mcdc_number_to_double(&number, result))
		return false;
	else if (value->value_type == BSON_TYPE_INT64)
	{
		nearest.value.v_double = *result;
		return mcdc_compare_numbers(&nearest, value) == 0;
	}
	return true;
}

static McdcDecodeResult
decode_double(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	double result;

	if (!convert_to_double(value, &result))
		return record_number_mismatch(decoder, value, rounding_detail);
	*datum = Float8GetDatum(result);
	return MCDC_DECODE_EXACT;
}

/* A double also fits if it equals the shortest decimal form of the nearest real. */
static bool
double_fits_real(double value)
{
	char shortest_text[FLOAT_SHORTEST_DECIMAL_LEN];

	if ((float) value == value || isnan(value))
		return true;
	float_to_shortest_decimal_buf((float) value, shortest_text);
	return strtod(shortest_text, NULL) == value;
}

bool
mcdc_value_fits_real(const bson_value_t *value)
{
	double as_double;

	return convert_to_double(value, &as_double) && double_fits_real(as_double);
}

static McdcDecodeResult
decode_real(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	double as_double;
	float as_float;

	if (!convert_to_double(value, &as_double))
		return record_number_mismatch(decoder, value, rounding_detail);
	as_float = (float) as_double;
	if (!double_fits_real(as_double))
		return mcdc_record_mismatch(
			decoder, value, isinf(as_float) ? out_of_range_detail : rounding_detail);
	*datum = Float4GetDatum(as_float);
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_numeric(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	*datum = PointerGetDatum(palloc(MCDC_MAX_NUMERIC_SIZE));
	if (mcdc_value_to_numeric(value, 0, DatumGetPointer(*datum)) == 0)
		return mcdc_record_mismatch(decoder, value, NULL);
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_numeric_with_typmod(McdcDecoder *decoder, const bson_value_t *value,
						   Datum *datum)
{
	/*
	 * The precision is in the high 16 bits, and the signed scale in the low 11; see
	 * numeric.c.
	 */
	int precision = (decoder->typmod - VARHDRSZ) >> 16;
	int scale = (((decoder->typmod - VARHDRSZ) & 0x7FF) ^ 0x400) - 0x400;
	McdcNumber number;

	if (!mcdc_number_from_value(value, &number))
		return mcdc_record_mismatch(decoder, value, NULL);
	mcdc_number_strip_zeros(&number);
	if (number.kind == MCDC_NUMBER_INFINITE ||
		(number.ndigits > 0 && number.ndigits + number.exponent > precision - scale))
		return mcdc_record_mismatch(decoder, value, out_of_range_detail);
	if (number.ndigits > 0 && number.exponent < -scale)
		return mcdc_record_mismatch(decoder, value, rounding_detail);
	*datum = PointerGetDatum(palloc(MCDC_MAX_NUMERIC_SIZE));
	mcdc_number_to_numeric(&number, Max(scale, 0), DatumGetPointer(*datum));
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_boolean(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	if (value->value_type != BSON_TYPE_BOOL)
		return mcdc_record_mismatch(decoder, value, NULL);
	*datum = BoolGetDatum(value->value.v_bool);
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_timestamp(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	static const int millis_per_unit[] = {1000, 100, 10};
	McdcDecodeResult result = MCDC_DECODE_EXACT;
	Timestamp timestamp;
	int64 millis;

	if (value->value_type == BSON_TYPE_DATE_TIME)
		millis = value->value.v_datetime;
	else if (value->value_type == BSON_TYPE_TIMESTAMP)
	{
		millis = value->value.v_timestamp.timestamp * INT64CONST(1000);
		if (value->value.v_timestamp.increment != 0)
			result = MCDC_DECODE_LOSSY;
	}
	else
		return mcdc_record_mismatch(decoder, value, NULL);

	if (!mcdc_millis_to_timestamp(millis, &timestamp))
		return mcdc_record_mismatch(decoder, value, out_of_range_detail);
	if (decoder->typmod >= 0 && decoder->typmod < lengthof(millis_per_unit) &&
		millis % millis_per_unit[decoder->typmod] != 0)
		return mcdc_record_mismatch(decoder, value, rounding_detail);
	*datum = TimestampGetDatum(timestamp);
	return result;
}

/* date, time and timetz: the date part or the time part of a timestamp in UTC. */
static McdcDecodeResult
decode_date_or_time(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	McdcDecodeResult result = decode_timestamp(decoder, value, datum);
	int64 time;
	int64 day;

	if (result == MCDC_DECODE_MISMATCH)
		return result;
	time = (DatumGetTimestamp(*datum) % USECS_PER_DAY + USECS_PER_DAY) % USECS_PER_DAY;
	day = (DatumGetTimestamp(*datum) - time) / USECS_PER_DAY;
	if (decoder->type == DATEOID)
	{
		*datum = DateADTGetDatum(day);
		return time == 0 ? result : MCDC_DECODE_LOSSY;
	}

	*datum = TimeADTGetDatum(time);
	if (decoder->type == TIMETZOID)
	{
		TimeTzADT *utc_time = palloc0(sizeof(TimeTzADT));

		utc_time->time = time;
		*datum = TimeTzADTPGetDatum(utc_time);
	}
	return day == UNIX_EPOCH_JDATE - POSTGRES_EPOCH_JDATE ? result : MCDC_DECODE_LOSSY;
}

static inline Datum
make_varlena(const void *bytes, int length)
{
	bytea *result = palloc(VARHDRSZ + length);

	SET_VARSIZE(result, VARHDRSZ + length);
	mcdc_copy_bytes(VARDATA(result), bytes, length);
	return PointerGetDatum(result);
}

static McdcDecodeResult
decode_bytea(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	McdcBsonType type = mcdc_get_bson_type(value);

	if (type == MCDC_BSON_OBJECT_ID)
		*datum = make_varlena(value->value.v_oid.bytes, sizeof(bson_oid_t));
	else if (value->value_type == BSON_TYPE_BINARY)
		*datum =
			make_varlena(value->value.v_binary.data, value->value.v_binary.data_len);
	else
		return mcdc_record_mismatch(decoder, value, NULL);

	if (type == MCDC_BSON_BINARY ?
			value->value.v_binary.subtype == BSON_SUBTYPE_BINARY :
			type == decoder->declared_type)
		return MCDC_DECODE_EXACT;
	return MCDC_DECODE_LOSSY;
}

/*
 * For a Datum that does not reveal its BSON type: returns MCDC_DECODE_LOSSY if
 * "value" does not have the column's declared type, else MCDC_DECODE_EXACT.
 */
static inline McdcDecodeResult
check_declared_type(const McdcDecoder *decoder, const bson_value_t *value)
{
	McdcBsonType type =
		mcdc_classify_value(value, decoder->transforms.legacy_uuid_type);

	if (type == decoder->declared_type || decoder->declared_type == MCDC_BSON_NONE ||
		(mcdc_bson_type_is_number(type) &&
		 mcdc_bson_type_is_number(decoder->declared_type)))
		return MCDC_DECODE_EXACT;
	return MCDC_DECODE_LOSSY;
}

static McdcDecodeResult
decode_uuid(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	McdcBsonType type =
		mcdc_classify_value(value, decoder->transforms.legacy_uuid_type);
	bson_value_t uuid = *value;

	if (mcdc_bson_type_is_legacy_uuid(type) ||
		(type == MCDC_BSON_OBJECT_ID && type == decoder->declared_type))
	{
		*datum = UUIDPGetDatum(mcdc_decode_uuid_as(value, type));
		return check_declared_type(decoder, value);
	}
	if (value->value_type == BSON_TYPE_UTF8)
	{
		if (!mcdc_parse_uuid(value->value.v_utf8.str, value->value.v_utf8.len, &uuid))
			return mcdc_record_mismatch(decoder, value, "The string is not a UUID.");
	}
	else if (type != MCDC_BSON_UUID)
		return mcdc_record_mismatch(
			decoder, value,
			value->value_type == BSON_TYPE_BINARY ?
				"Only binary subtype 4 has a known byte order." :
				NULL);
	*datum =
		PointerGetDatum(memcpy(palloc(UUID_LEN), uuid.value.v_binary.data, UUID_LEN));
	return check_declared_type(decoder, value);
}

/* Sets *text and *length to "value" as valid UTF-8, not always NUL-terminated. */
static inline McdcDecodeResult
get_valid_text(McdcDecoder *decoder, const bson_value_t *value, const char **text,
			   int *length)
{
	if (value->value_type == BSON_TYPE_UTF8)
	{
		*text = value->value.v_utf8.str;
		*length = value->value.v_utf8.len;
	}
	else
		*text = mcdc_value_to_text(value, length);

	if (likely(mcdc_is_valid_text(*text, *length)))
		return check_declared_type(decoder, value);
	mcdc_record_mismatch(
		decoder, value,
		"The string has a NUL or invalid UTF-8, which text cannot hold.");
	*text = mcdc_replace_invalid_utf8(*text, length);
	return MCDC_DECODE_SANITIZED;
}

static McdcDecodeResult
decode_text(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	const char *text;
	int length;
	McdcDecodeResult result = get_valid_text(decoder, value, &text, &length);

	*datum = make_varlena(text, length);
	return result;
}

/* varchar(n) and char(n).  Unlike a cast, this never truncates trailing spaces.  */
static McdcDecodeResult
decode_text_with_typmod(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	const char *text;
	int length;
	McdcDecodeResult result = get_valid_text(decoder, value, &text, &length);
	int unused_length = decoder->typmod - VARHDRSZ - pg_mbstrlen_with_len(text, length);

	if (unused_length < 0)
		return mcdc_record_mismatch(decoder, value, too_long_detail);
	*datum = make_varlena(text, length);
	if (decoder->type == BPCHAROID)
		*datum = DirectFunctionCall3(bpchar, *datum, Int32GetDatum(decoder->typmod),
									 BoolGetDatum(false));
	return result;
}

/* name and "char", whose input functions truncate silently. */
static McdcDecodeResult
decode_name_or_char(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	const char *text;
	int length;
	McdcDecodeResult result = get_valid_text(decoder, value, &text, &length);

	if (length > (decoder->type == NAMEOID ? NAMEDATALEN - 1 : 1))
		return mcdc_record_mismatch(decoder, value, too_long_detail);
	if (decoder->type == NAMEOID)
		*datum = PointerGetDatum(memcpy(palloc0(NAMEDATALEN), text, length));
	else
		*datum = CharGetDatum(length > 0 ? text[0] : '\0');
	return result;
}

static McdcDecodeResult
decode_json(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	*datum = CStringGetTextDatum(mcdc_value_to_json(value));
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_jsonb(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	*datum = PointerGetDatum(mcdc_value_to_jsonb(value));
	return MCDC_DECODE_EXACT;
}

bool
mcdc_is_default_jsonb_decoder(const McdcDecoder *decoder)
{
	return decoder->decode == decode_jsonb && decoder->domain == NULL;
}

static McdcDecodeResult
decode_plain_jsonb(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	*datum = PointerGetDatum(mcdc_value_to_plain_jsonb(value));
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_enum(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	Oid label = InvalidOid;

	if (!mcdc_value_is_string(value))
		return mcdc_record_mismatch(decoder, value, NULL);
	if (value->value.v_utf8.len < NAMEDATALEN &&
		mcdc_is_valid_text(value->value.v_utf8.str, value->value.v_utf8.len))
		label = GetSysCacheOid2(ENUMTYPOIDNAME, Anum_pg_enum_oid,
								ObjectIdGetDatum(decoder->type),
								CStringGetDatum(pnstrdup(value->value.v_utf8.str,
														 value->value.v_utf8.len)));
	if (!OidIsValid(label))
		return mcdc_record_mismatch(decoder, value,
									"The string is not one of the enum's labels.");
	*datum = ObjectIdGetDatum(label);
	return MCDC_DECODE_EXACT;
}

typedef struct InputCall
{
	McdcDecoder *decoder;
	char *text;
	int32 typmod;
	Datum *datum;
} InputCall;

static void
call_input_function(void *arg)
{
	const InputCall *call = arg;
	McdcDecoder *decoder = call->decoder;

	*call->datum = InputFunctionCall(&decoder->input, call->text, decoder->typioparam,
									 call->typmod);
}

/*
 * Not every type and PostgreSQL version supports soft errors, so this uses a
 * subtransaction.  Before PostgreSQL 17, parallel mode forbids subtransactions; scans
 * that need one avoid parallel mode, unless a function runs them in it.
 */
const char *
mcdc_try_input_function(McdcDecoder *decoder, char *text, int32 typmod, Datum *datum)
{
	InputCall call = {decoder, text, typmod, datum};
	ErrorData *error = NULL;

	if (!SUBTRANSACTIONS_IN_PARALLEL_MODE && IsInParallelMode())
		call_input_function(&call);
	else
		error = mcdc_run_in_subtransaction(call_input_function, &call);
	if (error == NULL)
		return NULL;

	/* PostGIS gives its parse errors no SQLSTATE. */
	if (ERRCODE_TO_CATEGORY(error->sqlerrcode) != ERRCODE_DATA_EXCEPTION &&
		error->sqlerrcode != ERRCODE_SYNTAX_ERROR &&
		(error->sqlerrcode != ERRCODE_INTERNAL_ERROR ||
		 decoder->extension_type == MCDC_EXTENSION_TYPE_NONE))
		ReThrowError(error);
	return psprintf("The type's input function rejected the value: %s.",
					error->message);
}

static McdcDecodeResult
decode_any_by_input_function(McdcDecoder *decoder, const bson_value_t *value,
							 Datum *datum)
{
	const char *text;
	int length;
	McdcDecodeResult result = get_valid_text(decoder, value, &text, &length);
	const char *error_detail = mcdc_try_input_function(decoder, pnstrdup(text, length),
													   decoder->typmod, datum);

	return error_detail ? mcdc_record_mismatch(decoder, value, error_detail) : result;
}

McdcDecodeResult
mcdc_decode_by_input_function(McdcDecoder *decoder, const bson_value_t *value,
							  Datum *datum)
{
	if (mcdc_value_is_string(value) || (mcdc_value_get_document(value) != NULL &&
										decoder->type >= FirstNormalObjectId))
		return decode_any_by_input_function(decoder, value, datum);
	return mcdc_record_mismatch(decoder, value, NULL);
}

static McdcDecodeResult
decode_unsupported(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	return mcdc_record_mismatch(decoder, value, "No BSON value converts to this type.");
}

static McdcDecodeFn
get_builtin_decode_fn(const McdcDecoder *decoder)
{
	int32 typmod = decoder->typmod;

	switch (decoder->type)
	{
		case INT2OID:
		case INT4OID:
		case INT8OID:
			return decode_integer;
		case FLOAT4OID:
			return decode_real;
		case FLOAT8OID:
			return decode_double;
		case NUMERICOID:
			return typmod < VARHDRSZ ? decode_numeric : decode_numeric_with_typmod;
		case BOOLOID:
			return decode_boolean;
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return decode_timestamp;
		case DATEOID:
		case TIMEOID:
		case TIMETZOID:
			return decode_date_or_time;
		case BYTEAOID:
			return decode_bytea;
		case UUIDOID:
			return decode_uuid;
		case TEXTOID:
		case VARCHAROID:
		case BPCHAROID:
			return typmod < VARHDRSZ ? decode_text : decode_text_with_typmod;
		case NAMEOID:
		case CHAROID:
			return decode_name_or_char;
		case JSONOID:
			return decode_json;
		case JSONBOID:
			return decoder->transforms.plain_json ? decode_plain_jsonb : decode_jsonb;
		default:
			return NULL;
	}
}

void
mcdc_init_input_function(McdcDecoder *decoder, Oid type)
{
	Oid input_function;

	getTypeInputInfo(type, &input_function, &decoder->typioparam);
	fmgr_info(input_function, &decoder->input);
}

static McdcDecodeFn
get_category_decode_fn(Oid type)
{
	switch (TypeCategory(type))
	{
		case TYPCATEGORY_ENUM:
			return decode_enum;
		case TYPCATEGORY_STRING:
			return decode_any_by_input_function;
		case TYPCATEGORY_NUMERIC:
			return decode_unsupported;
		default:
			return mcdc_decode_by_input_function;
	}
}

void
mcdc_init_scalar_decoder(McdcDecoder *decoder)
{
	decoder->decode = get_builtin_decode_fn(decoder);
	if (decoder->decode == NULL)
	{
		decoder->decode = get_category_decode_fn(decoder->type);
		mcdc_init_input_function(decoder, decoder->type);
		mcdc_init_extension_decoder(decoder);
	}
	if (decoder->transforms.cast_from != MCDC_CAST_NONE)
		mcdc_init_cast_decoder(decoder);
}
