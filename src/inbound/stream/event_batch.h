/*
 * event_batch.h
 *		Buffers change events, and writes them as each target's apply mode requires.
 */
#ifndef MCDC_EVENT_BATCH_H
#define MCDC_EVENT_BATCH_H

#include "inbound/stream/capture_context.h"

typedef struct McdcEventBatch McdcEventBatch;

/*
 * Returns an empty batch for the targets of "capture", in the current memory context.
 * It must be flushed before the transaction commits.
 */
extern McdcEventBatch *mcdc_event_batch_create(McdcCaptureContext *capture);

/*
 * Adds the insert, update, replace or delete "event" of "captured" to "batch".  May
 * flush the batch.
 */
extern void mcdc_event_batch_add(McdcEventBatch *batch,
								 McdcCapturedCollection *captured,
								 const McdcEvent *event);

/* Writes the changes in "batch" to their targets or backlogs, and empties it. */
extern void mcdc_event_batch_flush(McdcEventBatch *batch);

/* Returns true if "batch" has ever been flushed because it exceeded its size limit. */
extern bool mcdc_event_batch_has_overflowed(const McdcEventBatch *batch);

/*
 * Applies the oldest changes in the backlog of "captured", a collection of "capture".
 * Returns false if the backlog was empty.
 */
extern bool mcdc_apply_backlog_batch(McdcCaptureContext *capture,
									 McdcCapturedCollection *captured);

#endif /* MCDC_EVENT_BATCH_H */
