/*
 * retry.h
 *		Retry counting, exponential backoff and interruptible waits.
 */
#ifndef MCDC_RETRY_H
#define MCDC_RETRY_H

#define MCDC_RETRY_FOREVER (-1)

typedef struct McdcRetryState
{
	int max_retries;	 /* or MCDC_RETRY_FOREVER */
	int interval_ms;	 /* delay before the first retry */
	int max_interval_ms; /* if larger, the delay doubles up to this limit */
	int retries;		 /* number of retries so far */
} McdcRetryState;

/*
 * Counts a retry in "retry" and returns the delay before it in milliseconds, or -1 if
 * max_retries has been reached.
 */
extern int mcdc_schedule_retry(McdcRetryState *retry);

/*
 * Counts a retry in "retry" and sleeps for its delay.  Returns false, without sleeping,
 * if max_retries has been reached.
 */
extern bool mcdc_wait_before_retry(McdcRetryState *retry);

/* Returns true if a retry after "error" can succeed without any action by the user. */
extern bool mcdc_is_transient_error(const ErrorData *error);

/* Waits up to "timeout_ms" for the process latch, then checks for interrupts. */
extern void mcdc_wait_latch(long timeout_ms);

/* Sleeps for "duration_ms" even if the latch is set, but checks for interrupts. */
extern void mcdc_sleep_ms(int duration_ms);

#endif /* MCDC_RETRY_H */
