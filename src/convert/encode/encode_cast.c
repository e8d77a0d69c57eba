/*
 * encode_cast.c
 *		Converts Datums back to the strings and epoch numbers of the option "cast_from".
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "common/int.h"
#include "utils/date.h"
#include "utils/fmgrprotos.h"
#include "utils/json.h"
#include "utils/timestamp.h"

#include "convert/encode/encode_value_internal.h"
#include "document/number.h"
#include "document/raw_bson.h"
#include "document/scalar_text.h"

bool
mcdc_is_cast_source(const McdcEncoder *encoder, const bson_value_t *value)
{
	if (encoder->transforms.cast_from == MCDC_CAST_STRING)
		return mcdc_value_is_string(value);
	return mcdc_bson_type_is_number(mcdc_get_bson_type(value));
}

/* Returns a long if that is exact, else a double if that is, else a decimal. */
static bson_value_t
encode_epoch(const McdcEncoder *encoder, Datum datum)
{
	Timestamp timestamp = DatumGetTimestamp(
		encoder->type == DATEOID ? DirectFunctionCall1(date_timestamp, datum) : datum);
	bson_value_t value = {.value_type = BSON_TYPE_INT64};
	McdcNumber number;

	if (TIMESTAMP_NOT_FINITE(timestamp) ||
		pg_add_s64_overflow(timestamp, MCDC_POSTGRES_EPOCH_MILLIS * 1000,
							&value.value.v_int64))
		ereport(ERROR, errcode(ERRCODE_DATETIME_VALUE_OUT_OF_RANGE),
				errmsg("date is out of range for a time since the Unix epoch"),
				errhint("Write NULL or a finite date."));
	(void) mcdc_number_from_value(&value, &number);
	number.exponent -= mcdc_get_epoch_unit_scale(encoder->transforms.cast_from);
	mcdc_number_strip_zeros(&number);

	if (mcdc_number_to_int64(&number, &value.value.v_int64))
		return value;
	value.value_type = BSON_TYPE_DOUBLE;
	if (!mcdc_number_to_double(&number, &value.value.v_double))
		(void) mcdc_number_to_decimal(&number, &value);
	return value;
}

/*
 * Returns "timestamp" in the format of JavaScript's toISOString(), with three more
 * digits if it has microseconds.
 */
static const char *
format_timestamp(Timestamp timestamp)
{
	const int utc_offset = 0;
	struct pg_tm fields;
	fsec_t micros;

	if (TIMESTAMP_NOT_FINITE(timestamp) ||
		timestamp2tm(timestamp, NULL, &fields, &micros, NULL, NULL) != 0 ||
		fields.tm_year < 1)
		return JsonEncodeDateTime(NULL, TimestampGetDatum(timestamp), TIMESTAMPTZOID,
								  &utc_offset);
	return psprintf("%04d-%02d-%02dT%02d:%02d:%02d.%0*dZ", fields.tm_year,
					fields.tm_mon, fields.tm_mday, fields.tm_hour, fields.tm_min,
					fields.tm_sec, micros % 1000 == 0 ? 3 : 6,
					micros % 1000 == 0 ? micros / 1000 : micros);
}

bson_value_t
mcdc_encode_cast(McdcEncoder *encoder, Datum datum)
{
	Assert(encoder->transforms.cast_from != MCDC_CAST_NONE);
	if (encoder->transforms.cast_from != MCDC_CAST_STRING)
		return encode_epoch(encoder, datum);
	if (encoder->type == TIMESTAMPTZOID || encoder->type == TIMESTAMPOID)
		return mcdc_make_cstring_value(format_timestamp(DatumGetTimestamp(datum)));
	if (encoder->type == BOOLOID)
		return mcdc_make_cstring_value(DatumGetBool(datum) ? "true" : "false");
	return mcdc_encode_by_output_function(encoder, datum);
}
