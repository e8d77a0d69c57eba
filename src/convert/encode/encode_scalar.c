/*
 * encode_scalar.c
 *		Converts Datums that are neither arrays nor composites to BSON values.
 *
 * A Datum is first converted to the default BSON type of its PostgreSQL type.  It is
 * then coerced, if that is exact, to the field's current or declared type.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/float.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/uuid.h"

#include "base/compat.h"
#include "convert/decode/document_id.h"
#include "convert/encode/encode_value_internal.h"
#include "convert/encode/three_way_merge.h"
#include "convert/json/json.h"
#include "convert/uuid_encoding.h"
#include "document/number.h"
#include "document/scalar_text.h"

#define MILLIS_PER_DAY INT64CONST(86400000)
#define UNIX_DAYS_AT_POSTGRES_EPOCH (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE)

/* Length of the "#" and hex SHA-256 that end a truncated "_id" text form. */
#define ID_DIGEST_SUFFIX_LENGTH 65

bson_value_t
mcdc_encode_real(float4 real)
{
	char text[FLOAT_SHORTEST_DECIMAL_LEN];

	float_to_shortest_decimal_buf(real, text);
	return mcdc_make_double_value(strtod(text, NULL));
}

static bson_value_t
encode_numeric(Datum datum)
{
	const char *text = DatumGetCString(DirectFunctionCall1(numeric_out, datum));
	McdcNumber number;
	bson_value_t value;

	if (!mcdc_number_parse(text, &number) || !mcdc_number_to_decimal(&number, &value))
		ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
				errmsg("BSON cannot represent the number %.50s%s", text,
					   strlen(text) > 50 ? "..." : ""),
				errdetail("A decimal has at most 34 significant digits."),
				errhint("Round the value, or declare the column as text."));
	return value;
}

static int64
micros_to_millis(const McdcEncoder *encoder, int64 micros)
{
	if (encoder->is_key && micros % 1000 != 0)
		ereport(
			ERROR, errcode(ERRCODE_DATETIME_FIELD_OVERFLOW),
			errmsg("a key cannot have a fraction of a millisecond"),
			errdetail("A BSON date has millisecond precision, so two rows could map "
					  "to the same document."),
			errhint("Round the value, or declare the column as text."));
	return mcdc_floor_divide(micros, 1000);
}

static void
reject_infinite_date(bool is_infinite)
{
	if (is_infinite)
		ereport(ERROR, errcode(ERRCODE_DATETIME_VALUE_OUT_OF_RANGE),
				errmsg("BSON cannot represent an infinite date"),
				errhint("Write NULL or a finite date, or declare the column as text."));
}

/*
 * Returns the time of day "micros" as a date.  If "type_template" is a date, its date
 * part is preserved.
 */
static bson_value_t
encode_time(const McdcEncoder *encoder, int64 micros, const bson_value_t *type_template)
{
	int64 millis = micros_to_millis(encoder, micros);
	Timestamp timestamp;

	millis -= mcdc_floor_divide(millis, MILLIS_PER_DAY) * MILLIS_PER_DAY;
	if (type_template != NULL && type_template->value_type == BSON_TYPE_DATE_TIME &&
		mcdc_millis_to_timestamp(type_template->value.v_datetime, &timestamp))
		millis += mcdc_floor_divide(type_template->value.v_datetime, MILLIS_PER_DAY) *
				  MILLIS_PER_DAY;
	return mcdc_make_date_value(millis);
}

bson_value_t
mcdc_encode_by_output_function(McdcEncoder *encoder, Datum datum)
{
	int nest_level = 0;
	char *text;

	if (encoder->category == TYPCATEGORY_NUMERIC &&
		encoder->transforms.cast_from == MCDC_CAST_NONE)
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("type %s cannot be converted to BSON",
					   format_type_be(encoder->type)),
				errhint("Declare the column as numeric or bigint."));
	if (!OidIsValid(encoder->output.fn_oid))
	{
		Oid function;
		bool is_varlena;

		getTypeOutputInfo(encoder->type, &function, &is_varlena);
		fmgr_info_cxt(function, &encoder->output, encoder->context);
	}
	if (DateStyle != USE_ISO_DATES || IntervalStyle != INTSTYLE_POSTGRES ||
		extra_float_digits < 1)
		nest_level = mcdc_set_portable_formats();
	text = OutputFunctionCall(&encoder->output, datum);
	if (nest_level > 0)
		AtEOXact_GUC(true, nest_level);
	return mcdc_make_string_value(text, (int) strlen(text));
}

static bson_value_t
encode_varlena(const McdcEncoder *encoder, Datum datum)
{
	bytea *bytes = DatumGetByteaPP(datum);
	char *data = VARDATA_ANY(bytes);
	int length = VARSIZE_ANY_EXHDR(bytes);

	if (encoder->type == BYTEAOID)
		return mcdc_make_binary_value(data, length, BSON_SUBTYPE_BINARY);
	if (encoder->type == BPCHAROID)
		length = bpchartruelen(data, length);
	return mcdc_make_string_value(data, length);
}

static bson_value_t
encode_as_default_type(McdcEncoder *encoder, Datum datum,
					   const bson_value_t *type_template)
{
	switch (encoder->type)
	{
		case INT2OID:
			return mcdc_make_int32_value(DatumGetInt16(datum));
		case INT4OID:
			return mcdc_make_int32_value(DatumGetInt32(datum));
		case INT8OID:
			return mcdc_make_int64_value(DatumGetInt64(datum));
		case FLOAT4OID:
			return mcdc_encode_real(DatumGetFloat4(datum));
		case FLOAT8OID:
			return mcdc_make_double_value(DatumGetFloat8(datum));
		case NUMERICOID:
			return encode_numeric(datum);
		case BOOLOID:
			return mcdc_make_bool_value(DatumGetBool(datum));
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			reject_infinite_date(TIMESTAMP_NOT_FINITE(DatumGetTimestamp(datum)));
			return mcdc_make_date_value(
				micros_to_millis(encoder, DatumGetTimestamp(datum)) +
				UNIX_DAYS_AT_POSTGRES_EPOCH * MILLIS_PER_DAY);
		case DATEOID:
			reject_infinite_date(DATE_NOT_FINITE(DatumGetDateADT(datum)));
			return mcdc_make_date_value(
				((int64) DatumGetDateADT(datum) + UNIX_DAYS_AT_POSTGRES_EPOCH) *
				MILLIS_PER_DAY);
		case TIMEOID:
			return encode_time(encoder, DatumGetTimeADT(datum), type_template);
		case TIMETZOID:
			return encode_time(encoder,
							   DatumGetTimeTzADTP(datum)->time +
								   DatumGetTimeTzADTP(datum)->zone * USECS_PER_SEC,
							   type_template);
		case UUIDOID:
			return mcdc_make_binary_value(DatumGetUUIDP(datum)->data, UUID_LEN,
										  BSON_SUBTYPE_UUID);
		case BYTEAOID:
		case TEXTOID:
		case VARCHAROID:
		case BPCHAROID:
			return encode_varlena(encoder, datum);
		default:
			return mcdc_encode_by_output_function(encoder, datum);
	}
}

/*
 * Converts "number" to "type" in *result, widening an int to a long if necessary.
 * Returns false if that is not exact.
 */
static bool
convert_number(const McdcNumber *number, McdcBsonType type, bson_value_t *result)
{
	int64 integer;

	if (type == MCDC_BSON_NUMBER)
		return convert_number(number, MCDC_BSON_INT, result) ||
			   convert_number(number, MCDC_BSON_DOUBLE, result) ||
			   convert_number(number, MCDC_BSON_DECIMAL, result);
	if (type == MCDC_BSON_DECIMAL)
		return mcdc_number_to_decimal(number, result);
	if (type == MCDC_BSON_DOUBLE)
	{
		result->value_type = BSON_TYPE_DOUBLE;
		return mcdc_number_to_double(number, &result->value.v_double);
	}
	if (!mcdc_number_to_int64(number, &integer))
		return false;
	*result = type == MCDC_BSON_INT && integer == (int32) integer ?
				  mcdc_make_int32_value((int32) integer) :
				  mcdc_make_int64_value(integer);
	return true;
}

static bool
coerce_number(const bson_value_t *value, McdcBsonType type, bson_value_t *result)
{
	McdcNumber number;

	if (type == MCDC_BSON_NUMBER && value->value_type != BSON_TYPE_DECIMAL128)
	{
		*result = *value;
		return true;
	}
	if (!mcdc_bson_type_is_number(type) || !mcdc_number_from_value(value, &number) ||
		!convert_number(&number, type, result))
		return false;

	/* Above 2^53, a long and a double with the same digits can be unequal. */
	return type == MCDC_BSON_DECIMAL || value->value_type == BSON_TYPE_DECIMAL128 ||
		   mcdc_compare_numbers(value, result) == 0;
}

static bool
parse_regex(char *text, bson_value_t *result)
{
	char *end = strrchr(text, '/');

	if (text[0] != '/' || end == text || end[1 + strspn(end + 1, "ilmsux")] != '\0')
		return false;
	*end = '\0';
	result->value.v_regex.regex = text + 1;
	result->value.v_regex.options = end + 1;
	return true;
}

/* The inverse of mcdc_value_to_text(): parses "string" as a value of "type". */
static bool
parse_text_form(const bson_value_t *string, McdcBsonType type, bson_value_t *result)
{
	int length = (int) string->value.v_utf8.len;
	char *text = pnstrdup(string->value.v_utf8.str, length);
	McdcNumber number;

	/* Text such as "007" or "+7" stays a string: no number has that text form. */
	if (mcdc_bson_type_is_number(type))
		return text[0] != '+' && !(text[0] == '0' && isdigit((uint8) text[1])) &&
			   mcdc_number_parse(text, &number) &&
			   convert_number(&number, type, result);

	*result = *string;
	result->value_type = (bson_type_t) type;
	switch (type)
	{
		case MCDC_BSON_SYMBOL:
		case MCDC_BSON_JAVASCRIPT:
			return true;
		case MCDC_BSON_OBJECT_ID:
			return mcdc_parse_object_id(text, length, &result->value.v_oid);
		case MCDC_BSON_UUID:
			return mcdc_parse_uuid(text, length, result);
		case MCDC_BSON_DATE:
			if (mcdc_parse_iso_date(text, &result->value.v_datetime))
				return true;
			break;
		case MCDC_BSON_BINARY:
			if (length != 2 * UUID_LEN || !mcdc_parse_uuid(text, length, result))
				break;
			result->value.v_binary.subtype = BSON_SUBTYPE_MD5;
			return true;
		case MCDC_BSON_REGEX:
			return parse_regex(text, result);
		default:
			break;
	}
	return mcdc_try_json_to_value(text, result) == NULL &&
		   mcdc_get_bson_type(result) == type;
}

static bool
coerce_binary(const McdcEncoder *encoder, const bson_value_t *value, McdcBsonType type,
			  bson_value_t *result)
{
	const uint8 *bytes = value->value.v_binary.data;
	int length = (int) value->value.v_binary.data_len;

	if (encoder->type == UUIDOID && type != MCDC_BSON_STRING)
		return (type != MCDC_BSON_OBJECT_ID || type == encoder->declared_type) &&
			   mcdc_encode_uuid_as((const pg_uuid_t *) bytes, type, result);
	if (encoder->type == UUIDOID)
	{
		char *text = palloc(MCDC_SCALAR_TEXT_SIZE);

		mcdc_format_uuid(bytes, text);
		*result = mcdc_make_string_value(text, MCDC_UUID_TEXT_LENGTH);
		return true;
	}
	if (type == MCDC_BSON_OBJECT_ID && length == sizeof(bson_oid_t))
	{
		result->value_type = BSON_TYPE_OID;
		bson_oid_init_from_data(&result->value.v_oid, bytes);
		return true;
	}
	*result = mcdc_make_binary_value(bytes, length, BSON_SUBTYPE_UUID);
	return type == MCDC_BSON_UUID && length == UUID_LEN;
}

static bool
coerce_date(int64 millis, McdcBsonType type, bson_value_t *result)
{
	*result = (bson_value_t){.value_type = BSON_TYPE_TIMESTAMP,
							 .value.v_timestamp.timestamp = (uint32) (millis / 1000)};

	/* MongoDB replaces a zero timestamp with the current time. */
	return type == MCDC_BSON_TIMESTAMP && millis > 0 &&
		   result->value.v_timestamp.timestamp * INT64CONST(1000) == millis;
}

/*
 * Coerces *value to "type" and returns true, if that is exact and the column can
 * decode the result.  Otherwise leaves *value unchanged.
 */
static bool
coerce_value(const McdcEncoder *encoder, bson_value_t *value, McdcBsonType type)
{
	McdcBsonType default_type = mcdc_get_bson_type(value);
	bson_value_t result;
	bool exact = false;

	if (default_type == type)
		return true;
	if (mcdc_bson_type_is_number(default_type))
		exact = coerce_number(value, type, &result);
	else if (default_type == MCDC_BSON_STRING)
		exact = (encoder->category == TYPCATEGORY_STRING || type == MCDC_BSON_SYMBOL ||
				 ((type == MCDC_BSON_OBJECT || type == MCDC_BSON_ARRAY) &&
				  encoder->type >= FirstNormalObjectId)) &&
				parse_text_form(value, type, &result);
	else if (value->value_type == BSON_TYPE_BINARY)
		exact = coerce_binary(encoder, value, type, &result);
	else if (default_type == MCDC_BSON_DATE)
		exact = coerce_date(value->value.v_datetime, type, &result);
	if (exact)
		*value = result;
	return exact;
}

/*
 * Coerces *value to the type, and if possible the binary subtype, of "type_template".
 * Text that replaces a number may become any numeric type.  Returns false on failure.
 */
static bool
coerce_to_template(const McdcEncoder *encoder, bson_value_t *value,
				   const bson_value_t *type_template)
{
	McdcBsonType type =
		mcdc_classify_value(type_template, encoder->transforms.legacy_uuid_type);

	if (type == MCDC_BSON_NULL || type == MCDC_BSON_UNDEFINED)
		return false;
	if (!coerce_value(encoder, value, type))
		return mcdc_bson_type_is_number(type) && mcdc_value_is_string(value) &&
			   coerce_value(encoder, value, MCDC_BSON_NUMBER);

	if (encoder->type == BYTEAOID && type == MCDC_BSON_BINARY &&
		(type_template->value.v_binary.subtype >= BSON_SUBTYPE_USER ||
		 type_template->value.v_binary.subtype <= BSON_SUBTYPE_BINARY_DEPRECATED ||
		 type_template->value.v_binary.data_len == value->value.v_binary.data_len))
		value->value.v_binary.subtype = type_template->value.v_binary.subtype;
	return true;
}

/* Coerces *value to the column's bson_type, if it has one, or raises an error. */
static void
coerce_to_declared_type(const McdcEncoder *encoder, bson_value_t *value)
{
	if (encoder->declared_type != MCDC_BSON_NONE &&
		!coerce_value(encoder, value, encoder->declared_type))
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("cannot write %s value %s as BSON %s",
					   format_type_be(encoder->type),
					   mcdc_format_value_for_message(value),
					   mcdc_get_bson_type_name(encoder->declared_type)),
				errhint("Correct the value, or change or drop the column's option "
						"\"bson_type\"."));
}

/* JSON specifies the BSON type of every value except a number. */
static bson_value_t
encode_json(const McdcEncoder *encoder, Datum datum, const bson_value_t *type_template)
{
	bson_value_t value;

	if (encoder->type == JSONBOID)
		mcdc_jsonb_to_value(DatumGetJsonbP(datum), &value);
	else
		mcdc_json_to_value(TextDatumGetCString(datum), &value);
	if (type_template != NULL)
		value = mcdc_merge_value(type_template, type_template, &value);
	if (mcdc_bson_type_is_number(encoder->declared_type) &&
		mcdc_bson_type_is_number(mcdc_get_bson_type(&value)) &&
		(type_template == NULL || type_template->value_type != value.value_type))
		coerce_to_declared_type(encoder, &value);
	return value;
}

bson_value_t
mcdc_encode_scalar(McdcEncoder *encoder, Datum datum, const bson_value_t *type_template)
{
	bool has_cast = encoder->transforms.cast_from != MCDC_CAST_NONE;
	bson_value_t value;

	/* A field that did not need the cast keeps its type, if possible. */
	if (!has_cast ||
		(type_template != NULL && type_template->value_type != BSON_TYPE_NULL &&
		 !mcdc_is_cast_source(encoder, type_template)))
	{
		if (encoder->type == JSONBOID || encoder->type == JSONOID)
			return encode_json(encoder, datum, type_template);
		value = encode_as_default_type(encoder, datum, type_template);
		if (type_template != NULL && coerce_to_template(encoder, &value, type_template))
			return value;
	}
	if (has_cast)
	{
		value = mcdc_encode_cast(encoder, datum);
		if (type_template != NULL && mcdc_is_cast_source(encoder, type_template) &&
			coerce_to_template(encoder, &value, type_template))
			return value;
	}
	coerce_to_declared_type(encoder, &value);
	return value;
}

/* MongoDB rejects an array, regex, undefined or operator document as an "_id". */
static bool
is_valid_id(const bson_value_t *value)
{
	McdcBsonIter iter;
	McdcField field;

	if (value->value_type != BSON_TYPE_DOCUMENT)
		return value->value_type != BSON_TYPE_ARRAY &&
			   value->value_type != BSON_TYPE_REGEX &&
			   value->value_type != BSON_TYPE_UNDEFINED;
	iter = mcdc_iterate_fields(value->value.v_doc.data);
	return !mcdc_next_field(&iter, &field) || field.name[0] != '$' ||
		   strcmp(field.name, "$ref") == 0;
}

/* Parses "datum" as an "_id" text form.  Any other text becomes a string "_id".  */
static bson_value_t
encode_text_id(McdcEncoder *encoder, Datum datum)
{
	bson_value_t string = encode_as_default_type(encoder, datum, NULL);
	int length = (int) string.value.v_utf8.len;
	char *text = pnstrdup(string.value.v_utf8.str, length);
	bson_value_t candidates[MCDC_MAX_ID_CANDIDATES];
	int count;

	if (encoder->declared_type != MCDC_BSON_STRING &&
		length == MCDC_OBJECT_ID_TEXT_LENGTH &&
		strspn(text, "0123456789abcdef") == MCDC_OBJECT_ID_TEXT_LENGTH)
	{
		(void) coerce_value(encoder, &string, MCDC_BSON_OBJECT_ID);
		return string;
	}
	count = mcdc_parse_document_id(text, encoder->declared_type, candidates);
	if (count < 0 && length <= MCDC_MAX_ID_TEXT_LENGTH + ID_DIGEST_SUFFIX_LENGTH &&
		text[length - ID_DIGEST_SUFFIX_LENGTH] == '#')
		ereport(
			ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg("cannot write truncated \"_id\" value %s",
				   mcdc_format_value_for_message(&string)),
			errdetail("An \"_id\" longer than %d bytes is truncated when it is read.",
					  MCDC_MAX_ID_TEXT_LENGTH),
			errhint("Write it through a column with no option \"bson_type\"."));
	if (count <= 0 || !is_valid_id(&candidates[0]))
		return string;
	if (mcdc_bson_type_is_number(mcdc_get_bson_type(&candidates[0])))
		(void) coerce_value(encoder, &candidates[0], encoder->declared_type);
	return candidates[0];
}

bson_value_t
mcdc_encode_id(McdcEncoder *encoder, Datum datum)
{
	bson_value_t id = encoder->category == TYPCATEGORY_STRING ?
						  encode_text_id(encoder, datum) :
						  mcdc_encode_value(encoder, datum, NULL);

	if (!is_valid_id(&id))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("%s cannot be an \"_id\"", mcdc_format_value_for_message(&id)),
			errdetail(
				"MongoDB does not allow an array, a regular expression, undefined or an operator document as an \"_id\"."));
	return id;
}

bson_value_t
mcdc_generate_object_id(void)
{
	bson_value_t id = {.value_type = BSON_TYPE_OID};

	bson_oid_init(&id.value.v_oid, NULL);
	return id;
}

bool
mcdc_try_generate_id(const McdcEncoder *encoder, bson_value_t *id)
{
	bool is_text = encoder->category == TYPCATEGORY_STRING;

	if ((encoder->type == UUIDOID && encoder->declared_type != MCDC_BSON_OBJECT_ID) ||
		encoder->declared_type == MCDC_BSON_UUID)
	{
		LOCAL_FCINFO(call, 0);

		InitFunctionCallInfoData(*call, NULL, 0, InvalidOid, NULL, NULL);
		*id = mcdc_make_binary_value(DatumGetUUIDP(gen_random_uuid(call))->data,
									 UUID_LEN, BSON_SUBTYPE_UUID);
		return encoder->declared_type == MCDC_BSON_NONE ||
			   coerce_value(encoder, id, encoder->declared_type);
	}
	*id = mcdc_generate_object_id();
	if (is_text && encoder->declared_type == MCDC_BSON_STRING)
		*id = mcdc_make_string_value(mcdc_format_document_id(id, MCDC_BSON_NONE),
									 MCDC_OBJECT_ID_TEXT_LENGTH);
	return is_text || encoder->type == UUIDOID || encoder->type == JSONBOID ||
		   encoder->type == JSONOID ||
		   (encoder->type == BYTEAOID && encoder->declared_type != MCDC_BSON_BINARY);
}
