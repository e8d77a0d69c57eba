/*
 * plain_scalar.c
 *		The plain JSON form of the BSON types that JSON lacks.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "utils/builtins.h"
#include "utils/json.h"

#include "convert/json/plain_scalar.h"
#include "convert/json/to_json.h"
#include "document/bson_type.h"
#include "document/number.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"

#define MILLIS_AT_YEAR_1 INT64CONST(-62135596800000)

static bool
set_string(JsonbValue *plain, const char *string, int length)
{
	plain->type = jbvString;
	plain->val.string.val = (char *) mcdc_escape_string(string, &length);
	plain->val.string.len = length;
	return true;
}

static bool
set_date(JsonbValue *plain, int64 millis)
{
	char *text = palloc(MCDC_SCALAR_TEXT_SIZE);
	Timestamp timestamp;
	const int utc = 0;

	if (!mcdc_millis_to_timestamp(millis, &timestamp))
		return false;
	if (millis < MILLIS_AT_YEAR_1 || mcdc_format_iso_date(millis, text) == 0)
		text = JsonEncodeDateTime(NULL, Int64GetDatum(timestamp), TIMESTAMPTZOID, &utc);
	return set_string(plain, text, strlen(text));
}

static bool
set_hex_string(JsonbValue *plain, const uint8 *bytes, uint32 length)
{
	char *text = palloc((Size) length * 2 + 2);

	text[0] = '\\';
	text[1] = 'x';
	return set_string(plain, text,
					  hex_encode((const char *) bytes, length, text + 2) + 2);
}

bool
mcdc_convert_to_plain(const bson_value_t *value, JsonbValue *plain)
{
	McdcNumber number;
	const char *text;
	int length;

	if (mcdc_number_from_value(value, &number) && number.kind == MCDC_NUMBER_FINITE)
	{
		plain->type = jbvNumeric;
		plain->val.numeric = palloc(MCDC_MAX_NUMERIC_SIZE);
		mcdc_number_to_numeric(&number, 0, plain->val.numeric);
		return true;
	}
	switch (mcdc_get_bson_type(value))
	{
		case MCDC_BSON_DATE:
			return set_date(plain, value->value.v_datetime);
		case MCDC_BSON_TIMESTAMP:
			return set_date(plain,
							value->value.v_timestamp.timestamp * INT64CONST(1000));
		case MCDC_BSON_BINARY:
			return set_hex_string(plain, value->value.v_binary.data,
								  value->value.v_binary.data_len);
		case MCDC_BSON_UNDEFINED:
			plain->type = jbvNull;
			return true;
		case MCDC_BSON_DB_POINTER:
		case MCDC_BSON_JAVASCRIPT_WITH_SCOPE:
		case MCDC_BSON_MIN_KEY:
		case MCDC_BSON_MAX_KEY:
			return false;
		default:
			text = mcdc_value_to_text(value, &length);
			return set_string(plain, text, length);
	}
}
