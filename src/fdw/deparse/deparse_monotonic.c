/*
 * deparse_monotonic.c
 *		Inverts a monotonic function by binary search.
 *
 * The search calls PostgreSQL's own functions, so it needs no knowledge of calendars or
 * units. Near a change of a UTC offset, the function can pass the comparison value more
 * than once. The range is then widened so that it includes every such point.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "document/scalar_text.h"
#include "fdw/deparse/deparse_internal.h"
#include "fdw/deparse/deparse_monotonic.h"

/* No function overflows between these, even if it truncates to a millennium. */
#define MIN_ARGUMENT (MIN_TIMESTAMP + 366 * USECS_PER_DAY * 1100)
#define MAX_ARGUMENT (END_TIMESTAMP - 366 * USECS_PER_DAY)

/* Upper bounds on a change of a UTC offset, and on the difference of two offsets. */
#define MAX_OFFSET_CHANGE_HOURS 26
#define MAX_OFFSET_DIFFERENCE_HOURS 32

/* Sets "*result" to the function's value at "time". Returns false if it is NULL. */
static bool
call_function(const McdcColumnComparison *comparison, Timestamp time, Datum *result)
{
	ExprContext *context = comparison->function->context;
	bool isnull;

	context->caseValue_isNull = false;
	context->caseValue_datum =
		comparison->column_info->type == DATEOID ?
			DateADTGetDatum((DateADT) mcdc_floor_divide(time, USECS_PER_DAY)) :
			TimestampGetDatum(time);
	*result = ExecEvalExpr(comparison->function->expr, context, &isnull);
	return !isnull;
}

/*
 * Sets "*threshold" to an argument at which the function reaches "value" or, with
 * "exceeds", passes it. Returns false if there is none.
 */
static bool
find_threshold(const McdcColumnComparison *comparison, Datum value, bool exceeds,
			   Timestamp *threshold)
{
	Oid family = lookup_type_cache(TIMESTAMPOID, TYPECACHE_BTREE_OPFAMILY)->btree_opf;
	Oid result_type = exprType((Node *) comparison->function->expr->expr);
	Timestamp low = MIN_ARGUMENT;
	Timestamp high = MAX_ARGUMENT;
	FmgrInfo compare;
	Datum result;

	fmgr_info(get_opfamily_proc(family, getBaseType(result_type), comparison->type,
								BTORDER_PROC),
			  &compare);
	while (low + 1 < high)
	{
		Timestamp middle = low + (int64) (((uint64) high - (uint64) low) / 2);

		if (!call_function(comparison, middle, &result))
			return false;
		if (DatumGetInt32(FunctionCall2(&compare, result, value)) >= (int) exceeds)
			high = middle;
		else
			low = middle;
	}
	*threshold = high;
	return low != MIN_ARGUMENT && high != MAX_ARGUMENT;
}

/* Returns by how much the UTC offset of "zone" varies within "hours" of "time". */
static int64
measure_offset_change(const text *zone, Timestamp time, int64 hours)
{
	int64 min_offset = PG_INT64_MAX;
	int64 max_offset = PG_INT64_MIN;

	for (int64 hour = -hours; hour <= hours; hour++)
	{
		TimestampTz instant = time + hour * USECS_PER_HOUR;
		Datum argument = TimestampTzGetDatum(instant);
		Timestamp local_time = DatumGetTimestamp(
			zone ?
				DirectFunctionCall2(timestamptz_zone, PointerGetDatum(zone), argument) :
				DirectFunctionCall1(timestamptz_timestamp, argument));

		min_offset = Min(min_offset, local_time - instant);
		max_offset = Max(max_offset, local_time - instant);
	}
	return max_offset - min_offset;
}

/* Returns the maximum distance between "threshold" and any other for its value. */
static int64
compute_margin(const McdcColumnComparison *comparison, Timestamp threshold)
{
	List *zones = comparison->function->zones;
	int64 margin = 0;
	int64 slack_hours = 0;
	ListCell *cell;

	/* Except in this case, a conversion applies to a time that is already shifted. */
	if (comparison->column_info->type != TIMESTAMPTZOID || list_length(zones) > 1)
		slack_hours = (int64) MAX_OFFSET_DIFFERENCE_HOURS * list_length(zones);
	foreach(cell, zones)
	{
		int64 change = measure_offset_change(lfirst(cell), threshold,
											 MAX_OFFSET_CHANGE_HOURS + slack_hours);

		/* The additional hour covers the truncation of a local time to hours. */
		if (change > 0 &&
			measure_offset_change(lfirst(cell), threshold,
								  change / USECS_PER_HOUR + 2 + slack_hours) > 0)
			margin += change + USECS_PER_HOUR;
	}
	return margin;
}

/* Returns the query for "function op value", where "op" is <, <=, >= or >. */
static McdcDoc
deparse_bound(McdcColumnComparison *comparison, McdcQualOperator op, Datum value)
{
	bool is_lower_bound = mcdc_is_lower_bound(op);
	bool has_time_zone = comparison->column_info->type == TIMESTAMPTZOID;
	Timestamp threshold;
	int64 margin;
	Datum bound;

	if (!find_threshold(comparison, value, op == MCDC_QUAL_GT || op == MCDC_QUAL_LE,
						&threshold))
		return mcdc_mark_not_pushable(comparison);
	margin = compute_margin(comparison, threshold);
	comparison->lossy |= margin > 0;
	bound = TimestampGetDatum(is_lower_bound ? threshold - margin : threshold + margin);
	return mcdc_deparse_datetime_range(
		&(McdcColumnComparison){.column_info = comparison->column_info,
								.op = is_lower_bound ? MCDC_QUAL_GE : MCDC_QUAL_LT,
								.type = has_time_zone ? TIMESTAMPTZOID : TIMESTAMPOID,
								.values = &bound,
								.count = 1});
}

McdcDoc
mcdc_deparse_monotonic(McdcColumnComparison *comparison)
{
	McdcDoc *ranges;

	if (comparison->op < MCDC_QUAL_EQ)
		return deparse_bound(comparison, comparison->op, comparison->values[0]);
	if (comparison->op != MCDC_QUAL_EQ || comparison->count > MCDC_MAX_RANGE_BRANCHES)
		return mcdc_mark_not_pushable(comparison);

	ranges = palloc(sizeof(McdcDoc) * comparison->count);
	for (int i = 0; i < comparison->count; i++)
		ranges[i] = mcdc_query_and(
			deparse_bound(comparison, MCDC_QUAL_GE, comparison->values[i]),
			deparse_bound(comparison, MCDC_QUAL_LE, comparison->values[i]));
	return mcdc_query_combine(true, ranges, comparison->count);
}
