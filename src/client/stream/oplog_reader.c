/*
 * oplog_reader.c
 *		Reads a backlog of change events directly from local.oplog.rs.
 *
 * A reader scans one time range on one member of a replica set:
 *
 * - The range ends at that member's majority commit point, so no entry in it can be
 *   rolled back.
 * - The first entry must be that of the event at which the change stream paused, which
 *   proves that nothing later had been truncated.  If truncation overtakes the scan,
 *   MongoDB fails it with CappedPositionLost.
 *
 * An error only finishes the reader.  The change stream then continues, and either
 * recovers or reports the problem.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "client/stream/oplog_entry.h"
#include "client/stream/oplog_reader.h"
#include "client/stream/resume_token.h"

#define OPLOG_DATABASE "local"
#define OPLOG_COLLECTION "oplog.rs"

/* One entry can contain hundreds of documents. */
#define FIRST_BATCH_SIZE 8

#define ENTRIES_PER_POLL 256

/* A scan that skips many entries takes long, and must not delay the caller's commit. */
#define REPLY_TIMEOUT_MS 250

struct McdcOplogReader
{
	MemoryContext context;
	McdcStreamCursor *cursor;
	McdcOplogDecoder *decoder;
	McdcStreamStats *stats;

	McdcClusterTime start_time;
	McdcClusterTime end_time; /* 0 if the scan may end before the commit point */
	bool has_read_start;
	bool is_finished;

	int next_entry_index; /* in the cursor's oldest reply */
	bool at_boundary;	  /* the events of the last entry have all been returned */
	TimestampTz reply_deadline; /* for the next reply; 0 until the wait begins */
	McdcResumePosition position;
	uint8 token[MCDC_TIME_TOKEN_SIZE];
};

/* These are the versions on which test_oplog_reader.py has been run. */
static bool
is_version_supported(int64 wire_version)
{
	return wire_version == MCDC_WIRE_6_0 || wire_version == MCDC_WIRE_7_0 ||
		   wire_version == MCDC_WIRE_8_0 || wire_version == MCDC_WIRE_8_3;
}

bool
mcdc_oplog_reader_is_supported(McdcConnection *connection,
							   const McdcStreamOptions *options)
{
	const McdcTopology *topology = mcdc_get_topology(connection);

	return !topology->sharded && is_version_supported(topology->wire_version) &&
		   options->full_document == NULL && !options->pre_images &&
		   !options->show_expanded_events;
}

static void
log_remote_error(const McdcRemoteError *error)
{
	ereport(DEBUG1,
			errmsg_internal("could not read MongoDB's oplog: %s", error->message));
}

/*
 * Runs "command" on request->server, or on any server if that is zero, and stores the
 * server there.  The reply is valid until "handle" is reused.  After an error, returns
 * NULL and sets *is_permanent unless the error is transient.
 */
static McdcDoc
run_pinned_command(McdcAsyncCommand *handle, McdcCommandRequest *request,
				   const bson_t *command, bool *is_permanent)
{
	McdcRemoteError *error;
	McdcDoc reply;

	request->command = bson_get_data(command);
	mcdc_async_send(handle, request);
	if ((reply = mcdc_async_wait(handle, &error)) == NULL)
	{
		log_remote_error(error);
		*is_permanent = !error->transient;
		return NULL;
	}
	request->server = mcdc_async_get_server(handle);
	return reply;
}

/* Returns a command that finds the first entry at or after "time". */
static bson_t *
build_entry_probe(McdcClusterTime time)
{
	bson_t *condition = mcdc_bson_new();

	mcdc_bson_append_cluster_time(condition, "$gte", time);
	return MCDC_BSON("find", OPLOG_COLLECTION, "filter", "{", "ts",
					 BCON_DOCUMENT(condition), "}", "projection", "{", "ts",
					 BCON_INT32(1), "}", "limit", BCON_INT32(1), "singleBatch",
					 BCON_BOOL(true));
}

/* Opens reader->cursor.  Returns false as for mcdc_oplog_reader_open(). */
static bool
open_cursor(McdcOplogReader *reader, McdcConnection *connection,
			const McdcStreamOptions *options, int batch_size, bool *is_permanent)
{
	McdcAsyncCommand *handle = mcdc_async_create(connection);
	McdcCommandRequest request = {.database = OPLOG_DATABASE,
								  .await_ms = MCDC_NO_AWAIT_MS};
	int first_batch_size = Min(batch_size, FIRST_BATCH_SIZE);
	McdcClusterTime commit_time;
	McdcDoc reply;
	bson_t *find;

	reply = run_pinned_command(handle, &request, MCDC_BSON("isMaster", BCON_INT32(1)),
							   is_permanent);
	commit_time = mcdc_doc_get_cluster_time(reply, "lastWrite.majorityOpTime.ts");
	if (commit_time < reader->start_time ||
		!is_version_supported(mcdc_doc_get_int64(reply, "maxWireVersion")))
		return false;

	/* A scan ends at the last visible entry, which can lag behind the commit point. */
	reply = run_pinned_command(handle, &request, build_entry_probe(commit_time),
							   is_permanent);
	if (reply == NULL)
		return false;
	if (mcdc_doc_get_cluster_time(reply, "cursor.firstBatch.0.ts") >= commit_time)
		reader->end_time = commit_time;

	find =
		MCDC_BSON("find", OPLOG_COLLECTION, "batchSize", BCON_INT32(first_batch_size));
	mcdc_bson_append_doc(
		find, "filter",
		mcdc_build_oplog_filter(options, reader->start_time, commit_time));
	request.command = bson_get_data(find);
	reader->cursor = mcdc_stream_cursor_open_query(connection, &request,
												   first_batch_size, batch_size);
	return true;
}

/* Records that all events up to "time" have been returned. */
static inline void
advance_position(McdcOplogReader *reader, McdcClusterTime time)
{
	reader->position =
		(McdcResumePosition){mcdc_make_time_token(time + 1, reader->token), time, time};
	reader->at_boundary = true;
}

McdcOplogReader *
mcdc_oplog_reader_open(McdcConnection *connection, const McdcStreamOptions *options,
					   McdcClusterTime start_time, int batch_size,
					   McdcStreamStats *stats, bool *is_permanent)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB oplog reader", ALLOCSET_SMALL_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcOplogReader *reader = palloc(sizeof(McdcOplogReader));
	bool is_open;

	*reader = (McdcOplogReader){.context = context,
								.decoder = mcdc_oplog_decoder_create(options),
								.stats = stats,
								.start_time = start_time};
	advance_position(reader, start_time - 1);
	*is_permanent = false;
	is_open = open_cursor(reader, connection, options, batch_size, is_permanent);
	MemoryContextSwitchTo(old_context);
	if (is_open)
		return reader;
	mcdc_oplog_reader_close(reader);
	return NULL;
}

void
mcdc_oplog_reader_close(McdcOplogReader *reader)
{
	MemoryContextDelete(reader->context);
}

bool
mcdc_oplog_reader_poll(McdcOplogReader *reader)
{
	(void) mcdc_stream_cursor_receive_reply(reader->cursor);
	if (!mcdc_stream_cursor_is_buffer_full(reader->cursor))
		mcdc_stream_cursor_send_get_more(reader->cursor, 0);
	return reader->cursor->replies != NIL;
}

/*
 * Returns whether "reader" has a reply.  More events are known to exist, so a short
 * wait for them saves the caller from committing a small batch.
 */
static bool
wait_for_reply(McdcOplogReader *reader)
{
	while (!mcdc_oplog_reader_poll(reader))
	{
		TimestampTz now = GetCurrentTimestamp();

		if (reader->reply_deadline == 0)
			reader->reply_deadline = TimestampTzPlusMilliseconds(now, REPLY_TIMEOUT_MS);
		if (now >= reader->reply_deadline)
			return false;
		mcdc_wait_for_io(TimestampDifferenceMilliseconds(now, reader->reply_deadline));
	}
	reader->reply_deadline = 0;
	return true;
}

/* Makes "entry" the decoder's current entry.  Returns false if the reader must finish.
 */
static bool
start_entry(McdcOplogReader *reader, McdcDoc entry)
{
	McdcClusterTime time = mcdc_decode_oplog_entry(reader->decoder, entry);

	if (time <= reader->position.time)
		return false;
	if (!reader->has_read_start)
	{
		if (time != reader->start_time)
			return false;

		/* The server may have been replaced since the stream's last reply. */
		reader->has_read_start = reader->stats->connected = true;
	}
	reader->position.time = time;
	reader->at_boundary = false;
	return true;
}

/* Consumes the next entry of "reply", or else "reply" itself. */
static void
consume_reply(McdcOplogReader *reader, const McdcStreamReply *reply)
{
	if (reply->error != NULL)
	{
		log_remote_error(reply->error);
		reader->is_finished = true;
	}
	else if (reader->next_entry_index < reply->event_count)
	{
		if (reader->next_entry_index == 0)
		{
			reader->stats->received_at = GetCurrentTimestamp();
			reader->stats->bytes += reply->size;
		}
		reader->is_finished =
			!start_entry(reader, reply->events[reader->next_entry_index++]);
	}
	else
	{
		reader->is_finished = reply->is_last;
		if (reply->is_last && reader->has_read_start &&
			reader->end_time > reader->position.time)
			advance_position(reader, reader->end_time);
		reader->next_entry_index = 0;
		mcdc_stream_cursor_pop_reply(reader->cursor);
	}
}

const McdcEvent *
mcdc_oplog_reader_next_event(McdcOplogReader *reader, bool stop_at_boundary)
{
	while (!reader->is_finished)
	{
		if (!reader->at_boundary)
		{
			const McdcEvent *event = mcdc_next_oplog_event(reader->decoder);

			if (event != NULL)
				return event;
			advance_position(reader, reader->position.time);
		}
		if (stop_at_boundary || (reader->next_entry_index % ENTRIES_PER_POLL == 0 &&
								 !wait_for_reply(reader)))
			break;
		consume_reply(reader, linitial(reader->cursor->replies));
	}
	return NULL;
}

const McdcResumePosition *
mcdc_oplog_reader_get_position(const McdcOplogReader *reader)
{
	return &reader->position;
}

bool
mcdc_oplog_reader_is_finished(const McdcOplogReader *reader)
{
	return reader->is_finished;
}
