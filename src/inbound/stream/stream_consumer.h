/*
 * stream_consumer.h
 *		Consumes the change stream of a sync, and maintains its checkpoint.
 */
#ifndef MCDC_STREAM_CONSUMER_H
#define MCDC_STREAM_CONSUMER_H

#include "inbound/stream/event_router.h"

typedef struct McdcStreamConsumer McdcStreamConsumer;

/*
 * Opens capture->source at the sync's checkpoint, with the sync-wide "options".
 * Returns a consumer that passes its events to "router", or NULL if no target or rule
 * reads the stream.  Call it in the first transaction after the sync starts, in
 * capture->memory_context.
 */
extern McdcStreamConsumer *mcdc_stream_consumer_create(McdcCaptureContext *capture,
													   McdcEventRouter *router,
													   const McdcOptions *options);

/*
 * Applies the events that "consumer" has received, ending at a MongoDB transaction
 * boundary, and returns their number.  The caller must call mcdc_save_checkpoint() in
 * the same transaction.
 */
extern int64 mcdc_consume_change_events(McdcStreamConsumer *consumer);

/*
 * Saves the position of "consumer".  Unless "force" is true, does so only if a
 * heartbeat is due, or if the consistency or the shard set has changed.  "is_idle" is
 * true if the transaction has applied nothing; otherwise "force" is implied.
 */
extern void mcdc_save_checkpoint(McdcStreamConsumer *consumer, bool is_idle,
								 bool force);

/* Publishes the counters and lag of "consumer".  Call it after each commit. */
extern void mcdc_report_stream_metrics(McdcStreamConsumer *consumer);

/* Calls mcdc_poll_shard_set() with "force" for the source of "consumer". */
extern void mcdc_poll_source_topology(McdcStreamConsumer *consumer, bool force);

#endif /* MCDC_STREAM_CONSUMER_H */
