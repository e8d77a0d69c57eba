/*
 * widening_queue.h
 *		Applies the changes that have waited for a widening (see deferred_changes.h).
 */
#ifndef MCDC_WIDENING_QUEUE_H
#define MCDC_WIDENING_QUEUE_H

#include "inbound/stream/capture_context.h"

/*
 * Applies one batch of the pages after *page_number in the queue of "widening_id" to
 * "target" of "capture", and advances that number.  Returns false if no page can be
 * applied yet.
 */
extern bool mcdc_apply_deferred_pages(McdcCaptureContext *capture, McdcTarget *target,
									  int32 widening_id, int64 *page_number);

#endif /* MCDC_WIDENING_QUEUE_H */
