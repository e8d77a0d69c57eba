/*
 * deparse_datetime.c
 *		Deparses comparisons of timestamps and dates.
 *
 * The instants that a column decodes to a given value form a range of milliseconds. The
 * range is empty if the value lies between two milliseconds. MongoDB never compares a
 * BSON date with a BSON timestamp, so each type has its own $or branch.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/timestamp.h"

#include "document/scalar_text.h"
#include "fdw/deparse/deparse_internal.h"

typedef struct MillisRange
{
	int64 start; /* milliseconds since 1970 */
	int64 end;	 /* exclusive */
} MillisRange;

/*
 * Converts "value" to a timestamp with or without time zone, to match the column, as
 * the cross-type operators do. An operator that converts the column instead is a
 * function of the column (see deparse_monotonic.h).
 */
static Timestamp
convert_to_column_type(const McdcColumnComparison *comparison, Datum value)
{
	bool column_has_time_zone = comparison->column_info->type == TIMESTAMPTZOID;
	int overflow;

	if (comparison->type == DATEOID)
		return column_has_time_zone ?
				   date2timestamptz_opt_overflow(DatumGetDateADT(value), &overflow) :
				   date2timestamp_opt_overflow(DatumGetDateADT(value), &overflow);
	if (column_has_time_zone == (comparison->type == TIMESTAMPTZOID))
		return DatumGetTimestamp(value);
	Assert(column_has_time_zone);
	return timestamp2timestamptz_opt_overflow(DatumGetTimestamp(value), &overflow);
}

/* Returns the range of instants that the column decodes to "value". */
static MillisRange
get_matching_range(const McdcColumnComparison *comparison, Datum value)
{
	int64 unit = comparison->column_info->type == DATEOID ? USECS_PER_DAY : 1000;
	Timestamp time = convert_to_column_type(comparison, value);

	time = Min(Max(time, MIN_TIMESTAMP - 1), END_TIMESTAMP);
	return (MillisRange){.start = -mcdc_floor_divide(-time, unit) * (unit / 1000) +
								  MCDC_POSTGRES_EPOCH_MILLIS,
						 .end = (mcdc_floor_divide(time, unit) + 1) * (unit / 1000) +
								MCDC_POSTGRES_EPOCH_MILLIS};
}

/*
 * Returns the first BSON timestamp at or after "millis", or the maximum one if there is
 * none.
 */
static bson_value_t
ceil_bson_timestamp(int64 millis)
{
	int64 seconds = Max(-mcdc_floor_divide(-millis, 1000), 0);

	return (bson_value_t){
		.value_type = BSON_TYPE_TIMESTAMP,
		.value.v_timestamp = {.timestamp = (uint32) Min(seconds, PG_UINT32_MAX),
							  .increment =
								  seconds > PG_UINT32_MAX ? PG_UINT32_MAX : 0}};
}

void
mcdc_add_datetime_candidates(McdcColumnComparison *comparison, Datum value,
							 McdcCandidateValues *candidates)
{
	MillisRange range = get_matching_range(comparison, value);

	if (range.start == range.end)
		return;
	if (range.end - range.start > 1 || range.start % 1000 == 0)
		candidates->types |= MCDC_TYPE_BIT(MCDC_BSON_TIMESTAMP);

	if (range.end - range.start == 1)
		mcdc_add_candidate(candidates, mcdc_make_date_value(range.start), true);
	else if (comparison->count > MCDC_MAX_RANGE_BRANCHES)
		candidates->types |= MCDC_TYPE_BIT(MCDC_BSON_DATE);
	else
		mcdc_add_candidate_query(candidates,
								 mcdc_query_range(comparison->column_info->field,
												  mcdc_make_date_value(range.start),
												  mcdc_make_date_value(range.end)));
}

McdcDoc
mcdc_deparse_datetime_range(McdcColumnComparison *comparison)
{
	const char *field = comparison->column_info->field;
	McdcQualOperator op = comparison->op;
	MillisRange range = get_matching_range(comparison, comparison->values[0]);
	bool inclusive = op == MCDC_QUAL_GE || op == MCDC_QUAL_LE;
	bool is_lower_bound = mcdc_is_lower_bound(op);
	int64 bound = is_lower_bound == inclusive ? range.start : range.end;

	return mcdc_query_or(mcdc_query_operator(field, is_lower_bound ? "$gte" : "$lt",
											 mcdc_make_date_value(bound)),
						 mcdc_query_operator(field, is_lower_bound ? "$gte" : "$lte",
											 ceil_bson_timestamp(bound)));
}
