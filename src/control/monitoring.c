/*
 * monitoring.c
 *		mongo_cdc.metrics(), which reads shared memory for the view "status".
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_authid.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/timestamp.h"

#include "sync/shmem.h"
#include "sync/sync.h"

/* The index of "pid" among the result columns of mongo_cdc.metrics(). */
#define FIRST_NULLABLE_COLUMN 6

/*
 * Returns the increase per second from "sampled_count" at "sampled_at" to "count" now.
 */
static double
compute_rate(int64 count, int64 sampled_count, TimestampTz sampled_at)
{
	return (double) (count - sampled_count) * USECS_PER_SEC /
		   (double) Max(GetCurrentTimestamp() - sampled_at, USECS_PER_SEC);
}

static Datum
form_metrics(const McdcWorkerSlot *slot, TupleDesc descriptor)
{
	const McdcSyncCounters *counters = &slot->counters;
	Datum values[] = {
		BoolGetDatum(slot->no_free_worker), Int64GetDatum(counters->bytes),
		Float8GetDatum(
			compute_rate(counters->bytes, slot->samples[0].bytes, slot->sampled_at[0])),
		Int64GetDatum(counters->records),
		Float8GetDatum(compute_rate(counters->records, slot->samples[0].records,
									slot->sampled_at[0])),
		Int64GetDatum(counters->errors),

		/* In the remaining columns, zero is returned as NULL. */
		Int32GetDatum(slot->pid), TimestampTzGetDatum(slot->last_record_at),
		TimestampTzGetDatum(slot->lags.event_at),
		TimestampTzGetDatum(slot->lags.fetched_at),
		TimestampTzGetDatum(slot->lags.applied_at),
		TimestampTzGetDatum(slot->lags.caught_up_at)};
	bool nulls[lengthof(values)] = {0};

	for (int i = FIRST_NULLABLE_COLUMN; i < lengthof(values); i++)
		nulls[i] = values[i] == (Datum) 0;
	return HeapTupleGetDatum(heap_form_tuple(descriptor, values, nulls));
}

PG_FUNCTION_INFO_V1(mcdc_metrics);

Datum
mcdc_metrics(PG_FUNCTION_ARGS)
{
	const McdcSync *sync = mcdc_load_sync_of_any_version(PG_GETARG_INT32(0));
	TupleDesc descriptor;
	McdcWorkerSlot slot;

	if (sync == NULL ||
		!(has_privs_of_role(GetUserId(), sync->owner) ||
		  has_privs_of_role(GetUserId(), ROLE_PG_MONITOR)) ||
		!mcdc_read_worker_slot(sync->id, &slot))
		PG_RETURN_NULL();
	if (get_call_result_type(fcinfo, NULL, &descriptor) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	PG_RETURN_DATUM(form_metrics(&slot, descriptor));
}
