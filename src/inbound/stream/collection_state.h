/*
 * collection_state.h
 *		The state transitions of a collection that is dropped, created or replaced.
 *
 * Each function must be called in a transaction, after the earlier changes of the
 * collection have been written.  "capture" is the context that owns the collection.
 * The workers of "scheduler" are stopped if they may be copying the collection.
 */
#ifndef MCDC_COLLECTION_STATE_H
#define MCDC_COLLECTION_STATE_H

#include "inbound/snapshot/snapshot_workers.h"
#include "inbound/stream/capture_context.h"

/* Returns true if the drop of a collection deletes its rows from "target". */
extern bool mcdc_drop_empties_target(const McdcTarget *target);

/* Sets "captured" to MCDC_COLLECTION_DROPPED, and applies the option on_drop. */
extern void mcdc_mark_collection_dropped(McdcCaptureContext *capture,
										 McdcSnapshotScheduler *scheduler,
										 McdcCapturedCollection *captured);

/*
 * Starts capturing "captured", which is new or was dropped, because the collection now
 * exists in MongoDB.  Takes a snapshot unless the stream has all of the collection's
 * documents, and may then advance captured->start_time past the current event.
 */
extern void mcdc_start_capture(McdcCaptureContext *capture,
							   McdcSnapshotScheduler *scheduler,
							   McdcCapturedCollection *captured);

/*
 * Schedules a new snapshot of "captured", read at or after cluster time "start_time".
 * Documents that the snapshot does not return are then treated as deleted.
 */
extern void mcdc_schedule_snapshot(McdcCaptureContext *capture,
								   McdcSnapshotScheduler *scheduler,
								   McdcCapturedCollection *captured,
								   McdcClusterTime start_time);

/*
 * Makes "target" capture the collections that its selector matches now.  If "resync" is
 * true, also schedules a new snapshot of each.
 */
extern void mcdc_restart_target(McdcCaptureContext *capture,
								McdcSnapshotScheduler *scheduler, McdcTarget *target,
								bool resync);

#endif /* MCDC_COLLECTION_STATE_H */
