/*
 * oplog_divergence.h
 *		Detects that MongoDB's oplog is not the one that a sync's rows came from.
 */
#ifndef MCDC_OPLOG_DIVERGENCE_H
#define MCDC_OPLOG_DIVERGENCE_H

#include "inbound/stream/capture_context.h"

/*
 * Identifies events that must still be in the oplog unless it has diverged.  The other
 * such events are the anchors, which are stored in the catalog: each is the last event
 * before a snapshot or a chunk was read.
 */
typedef struct McdcHistoryEvidence
{
	/* The last applied change, and the ID of its captured collection. */
	McdcClusterTime last_change_time;
	int32 last_collection_id;

	McdcClusterTime anchored_time; /* reads up to this time can be verified */
	TimestampTz next_refresh_at;   /* earliest time of an optional anchor search */
} McdcHistoryEvidence;

/*
 * Returns true if the source of "capture" contradicts "evidence" or a stored anchor.
 * Call it whenever the stream has connected, before any of its events is applied.
 */
extern bool mcdc_detect_oplog_divergence(McdcCaptureContext *capture,
										 const McdcHistoryEvidence *evidence);

/*
 * Ensures that the checkpoint has an anchor for every snapshot of "capture" that is
 * about to start, and records that in "evidence".  Call it in each iteration, after
 * mcdc_detect_oplog_divergence() and before any chunk is read.
 */
extern void mcdc_update_history_anchor(McdcCaptureContext *capture,
									   McdcHistoryEvidence *evidence);

/*
 * Replaces the last change in "evidence" and the anchors by new anchors at the position
 * of capture->source.  The caller must save the checkpoint in the same transaction.
 */
extern void mcdc_reset_history_evidence(McdcCaptureContext *capture,
										McdcHistoryEvidence *evidence);

/*
 * Stores the current UUIDs of the collections of "capture".  With "only_without_uuid",
 * skips those that already have one.
 */
extern void mcdc_record_collection_uuids(McdcCaptureContext *capture,
										 bool only_without_uuid);

#endif /* MCDC_OPLOG_DIVERGENCE_H */
