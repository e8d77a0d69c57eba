/*
 * cluster_time.h
 *		Fetches a deployment's current cluster time and its oplog window.
 */
#ifndef MCDC_CLUSTER_TIME_H
#define MCDC_CLUSTER_TIME_H

#include "client/stream/stream_cursor.h"

/*
 * Returns a cluster time at or after every acknowledged write, or 0 on a standalone
 * server.  "options" describe a stream that the user of "connection" may open.  If it
 * is NULL, writes through another mongos may be later than the result.
 */
extern McdcClusterTime mcdc_fetch_cluster_time(McdcConnection *connection,
											   const McdcStreamOptions *options);

/*
 * If "connection" is a direct connection to a secondary, mcdc_fetch_cluster_time()
 * covers only the writes that it has replicated.  This then returns the start of the
 * next second by the secondary's clock, which the primary's oplog passes with its next
 * write or periodic no-op.  Otherwise returns 0.
 */
extern McdcClusterTime mcdc_fetch_primary_time_bound(McdcConnection *connection);

/*
 * Makes idle shards write a no-op now, instead of within ten seconds.  On a sharded
 * cluster, a stream passes a cluster time only when every shard has written something
 * later.  "connection" and "options" are as for mcdc_fetch_cluster_time().
 */
extern void mcdc_advance_idle_shards(McdcConnection *connection,
									 const McdcStreamOptions *options);

/* Raises the error that opening a stream with "options" on "connection" would raise. */
extern void mcdc_validate_change_stream(McdcConnection *connection,
										const McdcStreamOptions *options);

/* Returns the seconds of history in the oplog, or -1 if "connection" cannot read it. */
extern int64 mcdc_fetch_oplog_window(McdcConnection *connection);

#endif /* MCDC_CLUSTER_TIME_H */
