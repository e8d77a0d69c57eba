/*
 * snapshot.h
 *		Copies collections to their targets in chunks.
 *
 * The planning, each chunk and the completion take one transaction each.  Chunks and
 * the change stream never write the rows of one collection concurrently: until its
 * snapshot is complete, the collection's changes are stored in the backlog.
 */
#ifndef MCDC_SNAPSHOT_H
#define MCDC_SNAPSHOT_H

#include "inbound/target/target.h"
#include "sync/catalog/snapshot_state.h"

/* Returns true if several processes may copy chunks to "target" concurrently. */
extern bool mcdc_can_copy_in_parallel(const McdcTarget *target);

/*
 * Splits the pending collection "captured" into chunks for "worker_count" processes,
 * using "connection", and sets its state to MCDC_COLLECTION_COPYING.
 */
extern void mcdc_plan_snapshot(McdcCapturedCollection *captured,
							   McdcConnection *connection, int worker_count);

/* Reads "chunk" through "connection", writes it to "target" and marks it as copied. */
extern void mcdc_copy_chunk(McdcTarget *target, const McdcChunkRow *chunk,
							McdcConnection *connection);

/*
 * Must be called when all chunks of "target" are copied.  Builds its key index, deletes
 * orphan rows, and sets the copied collections to MCDC_COLLECTION_CATCHING_UP, with the
 * current cluster time of "connection" as their snapshot_end_time.
 */
extern void mcdc_complete_snapshot(McdcTarget *target, McdcConnection *connection);

#endif /* MCDC_SNAPSHOT_H */
