/*
 * shard_tracker.h
 *		Detects that a shard was removed before the sync had read all of its events.
 *
 * Every function accepts a NULL "tracker", and then does nothing.
 */
#ifndef MCDC_SHARD_TRACKER_H
#define MCDC_SHARD_TRACKER_H

#include "inbound/stream/capture_context.h"

/* Whether the change stream lacks the events of a removed shard. */
typedef enum McdcShardLoss
{
	MCDC_SHARD_LOSS_NONE,
	MCDC_SHARD_LOSS_POSSIBLE, /* the shard set changed while it was not observed */
	MCDC_SHARD_LOSS_CERTAIN
} McdcShardLoss;

typedef struct McdcShardTracker McdcShardTracker;

/*
 * Returns a tracker in capture->memory_context, or NULL if the source is not sharded.
 * If "resumes_checkpoint" is false, the stream starts after the checkpoint, and the
 * stored shard set is ignored.  Call it in the transaction that opens capture->source.
 */
extern McdcShardTracker *mcdc_shard_tracker_create(McdcCaptureContext *capture,
												   bool resumes_checkpoint);

/*
 * Fetches the shard set and compares it with the previous one in "tracker".  Unless
 * "force" is true, does so only if that is older than the polling interval.
 */
extern void mcdc_poll_shard_set(McdcShardTracker *tracker, bool force);

/*
 * Returns whether the stream of "tracker" lacks events of a removed shard.
 * "cursor_opened" is true if a cursor has returned its first reply since the last call.
 */
extern McdcShardLoss mcdc_detect_lost_shard(McdcShardTracker *tracker,
											bool cursor_opened);

/*
 * Stores the shard set of "tracker" if it has changed and the stream has read all
 * events of the removed shards.  Returns true if it did, and sets "*has_removal" if a
 * shard has left the set.  The caller must then save the checkpoint in the same
 * transaction.
 */
extern bool mcdc_checkpoint_shard_set(McdcShardTracker *tracker, bool *has_removal);

/*
 * Returns the shard names of "tracker" if a change stream can be opened on a single
 * shard, and otherwise NIL.  The list is valid until the next poll.
 */
extern List *mcdc_get_addressable_shards(const McdcShardTracker *tracker);

/*
 * Returns true if the last addShard or removeShard that "tracker" has seen has the
 * cluster time that is stored in the checkpoint, which identifies the cluster.
 */
extern bool mcdc_is_shard_set_unchanged(const McdcShardTracker *tracker);

/* Polls "tracker", and returns false if no shard has been added after "time". */
extern bool mcdc_may_have_added_shard(McdcShardTracker *tracker, McdcClusterTime time);

#endif /* MCDC_SHARD_TRACKER_H */
