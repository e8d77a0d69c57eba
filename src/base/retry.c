/*
 * retry.c
 *		Interruptible backoff.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/compat.h"
#include "base/retry.h"

int
mcdc_schedule_retry(McdcRetryState *retry)
{
	int64 delay_ms = (int64) retry->interval_ms << Min(retry->retries, 20);

	if (retry->retries == retry->max_retries)
		return -1;
	retry->retries++;
	return (int) Min(delay_ms, Max(retry->interval_ms, retry->max_interval_ms));
}

bool
mcdc_wait_before_retry(McdcRetryState *retry)
{
	int delay_ms = mcdc_schedule_retry(retry);

	if (delay_ms > 0)
		mcdc_sleep_ms(delay_ms);
	return delay_ms >= 0;
}

void
mcdc_wait_latch(long timeout_ms)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 timeout_ms, mcdc_get_wait_event("MongoCdcSleep"));
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

void
mcdc_sleep_ms(int duration_ms)
{
	TimestampTz end_time =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), duration_ms);
	long remaining_ms;

	while ((remaining_ms =
				TimestampDifferenceMilliseconds(GetCurrentTimestamp(), end_time)) > 0)
		mcdc_wait_latch(remaining_ms);
}

bool
mcdc_is_transient_error(const ErrorData *error)
{
	switch (ERRCODE_TO_CATEGORY(error->sqlerrcode))
	{
		case ERRCODE_CONNECTION_EXCEPTION:
		case ERRCODE_TRANSACTION_ROLLBACK:
		case ERRCODE_INSUFFICIENT_RESOURCES:
		case ERRCODE_OPERATOR_INTERVENTION:
			return true;
		default:
			return error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
				   error->sqlerrcode == ERRCODE_OBJECT_IN_USE;
	}
}
