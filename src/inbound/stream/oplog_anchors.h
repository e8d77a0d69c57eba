/*
 * oplog_anchors.h
 *		Finds and verifies anchors: oplog entries whose absence indicates a restore.
 */
#ifndef MCDC_OPLOG_ANCHORS_H
#define MCDC_OPLOG_ANCHORS_H

#include "client/stream/event_search.h"
#include "inbound/stream/capture_context.h"
#include "sync/catalog/history_anchors.h"

/*
 * Returns McdcHistoryAnchorRows for the changes in the scope of capture->source up to
 * "until": one for each shard, or a single one.  A time range that an element of
 * "previous_anchors" with the same scope covers is not searched again.
 */
extern List *mcdc_search_anchors(McdcCaptureContext *capture,
								 const List *previous_anchors, McdcClusterTime until);

/*
 * Checks "anchor" against the oplog of the source of "capture"; "now" is the
 * deployment's cluster time.  Returns MCDC_SEARCH_NOT_FOUND if the oplog contradicts
 * it, and MCDC_SEARCH_FOUND if the oplog has its event.
 */
extern McdcSearchOutcome mcdc_verify_anchor(const McdcCaptureContext *capture,
											const McdcHistoryAnchorRow *anchor,
											McdcClusterTime now);

#endif /* MCDC_OPLOG_ANCHORS_H */
