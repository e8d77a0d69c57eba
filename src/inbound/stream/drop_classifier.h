/*
 * drop_classifier.h
 *		Determines whether a collection still exists after a drop or rename event.
 */
#ifndef MCDC_DROP_CLASSIFIER_H
#define MCDC_DROP_CLASSIFIER_H

#include "inbound/stream/capture_context.h"

typedef enum McdcDropOutcome
{
	MCDC_DROP_CONFIRMED, /* the collection's documents were removed */
	MCDC_DROP_SPURIOUS,	 /* one shard dropped its copy; the collection still exists */
	MCDC_DROP_AMBIGUOUS	 /* undetermined; requires a new snapshot */
} McdcDropOutcome;

/*
 * Classifies an event at "drop_time" that dropped or renamed the collection of
 * "captured", by querying the source of "capture".  On a replica set the result is
 * always MCDC_DROP_CONFIRMED.
 */
extern McdcDropOutcome mcdc_classify_drop(McdcCaptureContext *capture,
										  const McdcCapturedCollection *captured,
										  McdcClusterTime drop_time);

#endif /* MCDC_DROP_CLASSIFIER_H */
