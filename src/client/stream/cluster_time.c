/*
 * cluster_time.c
 *		Fetches cluster times with no more privileges than the "read" role.
 */
#include "postgres.h"

#include "client/stream/change_event.h"
#include "client/stream/cluster_time.h"

static McdcDoc
ping_primary(McdcConnection *connection)
{
	return mcdc_run_command_on_primary(connection, "admin",
									   MCDC_BSON("ping", BCON_INT32(1)), NULL);
}

/*
 * Opens a change stream and closes it again, waiting for "after_time" unless that is 0.
 * Returns the latest cluster time that the server then knows.
 */
static McdcClusterTime
probe_change_stream(McdcConnection *connection, const McdcStreamOptions *options,
					McdcClusterTime after_time)
{
	bson_t *command = mcdc_build_change_stream_command(options, NULL, 0, 0);
	const McdcRemoteError *error;
	McdcCursor *cursor;

	if (after_time != 0)
	{
		bson_t *read_concern = MCDC_BSON("level", "majority");

		mcdc_bson_append_cluster_time(read_concern, "afterClusterTime", after_time);
		BSON_APPEND_DOCUMENT(command, "readConcern", read_concern);
	}
	cursor = mcdc_cursor_open(
		connection, &(McdcQuery){.database = mcdc_get_stream_database(options),
								 .command = bson_get_data(command),
								 .may_stop_early = true,
								 .retry = {.max_retries = 1}});
	error = mcdc_cursor_wait_for_first_reply(cursor);
	if (error != NULL && error->code == MCDC_COMMAND_NOT_SUPPORTED_ON_VIEW &&
		options->collection != NULL)
	{
		mcdc_cursor_close(cursor);
		return probe_change_stream(connection, &(McdcStreamOptions){options->database},
								   after_time);
	}
	(void) mcdc_cursor_get_read_time(cursor);
	mcdc_cursor_close(cursor);
	return mcdc_doc_get_cluster_time(ping_primary(connection),
									 "$clusterTime.clusterTime");
}

McdcClusterTime
mcdc_fetch_cluster_time(McdcConnection *connection, const McdcStreamOptions *options)
{
	/*
	 * A mongos learns about writes through other routers only by contacting every
	 * shard.
	 */
	if (mcdc_get_topology(connection)->sharded && options != NULL)
		return probe_change_stream(connection, options, 0);
	return mcdc_doc_get_cluster_time(ping_primary(connection), "operationTime");
}

McdcClusterTime
mcdc_fetch_primary_time_bound(McdcConnection *connection)
{
	McdcDoc reply;
	bson_iter_t iter;

	if (mcdc_get_topology(connection)->sharded)
		return 0;
	reply = mcdc_run_command_on_primary(connection, "admin",
										MCDC_BSON("isMaster", BCON_INT32(1)), NULL);
	if (!mcdc_doc_get_bool(reply, "secondary") ||
		!mcdc_doc_find(reply, "localTime", &iter))
		return 0;

	/*
	 * Heartbeats gossip the cluster time, which covers a primary whose clock is ahead.
	 */
	return Max(mcdc_time_from_millis(bson_iter_date_time(&iter)) +
				   MCDC_CLUSTER_TIME_SECOND,
			   mcdc_doc_get_cluster_time(reply, "$clusterTime.clusterTime"));
}

void
mcdc_advance_idle_shards(McdcConnection *connection, const McdcStreamOptions *options)
{
	McdcStreamOptions all_shards = *options;

	all_shards.shard = NULL;
	(void) probe_change_stream(connection, &all_shards,
							   mcdc_doc_get_cluster_time(ping_primary(connection),
														 "$clusterTime.clusterTime"));
}

void
mcdc_validate_change_stream(McdcConnection *connection,
							const McdcStreamOptions *options)
{
	if (mcdc_get_topology(connection)->standalone)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("MongoDB server \"%s\" is not a replica set",
				   NameStr(connection->server_name)),
			errdetail("A standalone mongod has no change streams."),
			errhint(
				"Start mongod with --replSet rs0 and run rs.initiate(); one member is enough. For a single copy, use scan_startup_mode 'snapshot'."));
	(void) probe_change_stream(connection, options, 0);
}

int64
mcdc_fetch_oplog_window(McdcConnection *connection)
{
	McdcRemoteError *error;
	McdcDoc reply;
	McdcClusterTime oldest_time;

	if (mcdc_get_topology(connection)->sharded)
		return -1;
	reply = mcdc_run_command(connection, "local",
							 MCDC_BSON("find", "oplog.rs", "projection", "{", "ts",
									   BCON_INT32(1), "}", "limit", BCON_INT32(1),
									   "singleBatch", BCON_BOOL(true)),
							 &error);
	oldest_time = mcdc_doc_get_cluster_time(reply, "cursor.firstBatch.0.ts");
	if (oldest_time == 0)
		return -1;
	return (int64) (mcdc_doc_get_cluster_time(reply, "operationTime") >> 32) -
		   (int64) (oldest_time >> 32);
}
