/*
 * stream_cursor.c
 *		Reads a change stream with aggregate and getMore commands.
 *
 * The driver's change stream API is not used.  It hides the boundaries between replies,
 * which show that a transaction is complete, and it resumes in a loop of its own.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "client/stream/change_event.h"
#include "client/stream/resume_token.h"
#include "client/stream/stream_cursor.h"

#define READ_AHEAD_BYTES (8 * 1024 * 1024)
#define LOW_LATENCY_REPLY_BYTES (2 * 1024 * 1024)
#define HIGH_LATENCY_REPLY_BYTES (6 * 1024 * 1024)

/* The batch size until the size of events is known. */
#define FIRST_BATCH_SIZE 128

bson_t *
mcdc_build_change_stream_command(const McdcStreamOptions *options, McdcDoc token,
								 McdcClusterTime time, int batch_size)
{
	bson_t *stage_options = mcdc_bson_new();
	bson_t *stages = mcdc_bson_new();
	bson_t *command = mcdc_bson_new();
	uint32 stage_count = 0;

	if (options->database == NULL)
		BSON_APPEND_BOOL(stage_options, "allChangesForCluster", true);
	if (options->full_document != NULL)
		BSON_APPEND_UTF8(stage_options, "fullDocument", options->full_document);
	if (options->pre_images)
		BSON_APPEND_UTF8(stage_options, "fullDocumentBeforeChange", "whenAvailable");
	if (options->show_expanded_events)
		BSON_APPEND_BOOL(stage_options, "showExpandedEvents", true);
	if (options->show_raw_updates)
		BSON_APPEND_BOOL(stage_options, "showRawUpdateDescription", true);

	/* Amazon DocumentDB rejects "startAfter", which only an invalidate token needs. */
	if (token != NULL)
		mcdc_bson_append_doc(
			stage_options,
			mcdc_is_invalidate_token(token) ? "startAfter" : "resumeAfter", token);
	else if (time != 0)
		mcdc_bson_append_cluster_time(stage_options, "startAtOperationTime", time);

	BCON_APPEND(stages, mcdc_format_array_key(stage_count++), "{", "$changeStream",
				BCON_DOCUMENT(stage_options), "}");
	if (options->match != NULL)
	{
		bson_t *stage = mcdc_bson_new();

		mcdc_bson_append_doc(stage, "$match", options->match);
		mcdc_bson_append_doc(stages, mcdc_format_array_key(stage_count++),
							 bson_get_data(stage));
	}
	if (options->expect_oversized_event)
	{
		bson_t *projection = MCDC_BSON("updateDescription", BCON_INT32(0),
									   "rawUpdateDescription", BCON_INT32(0));

		if (options->full_document == NULL)
			BSON_APPEND_INT32(projection, "fullDocument", 0);
		BCON_APPEND(stages, mcdc_format_array_key(stage_count++), "{", "$project",
					BCON_DOCUMENT(projection), "}");
		if (options->pre_images)
			BCON_APPEND(stages, mcdc_format_array_key(stage_count), "{",
						"$changeStreamSplitLargeEvent", "{", "}", "}");
	}

	if (options->collection != NULL)
		BSON_APPEND_UTF8(command, "aggregate", options->collection);
	else
		BSON_APPEND_INT32(command, "aggregate", 1);
	BCON_APPEND(command, "pipeline", BCON_ARRAY(stages), "cursor", "{", "batchSize",
				BCON_INT32(batch_size), "}");
	if (options->shard != NULL)
		BCON_APPEND(command, "$_passthroughToShard", "{", "shard",
					BCON_UTF8(options->shard), "}");
	return command;
}

McdcDoc
mcdc_explain_change_stream(McdcConnection *connection, const McdcStreamOptions *options,
						   McdcClusterTime time, McdcRemoteError **error)
{
	bson_t *aggregate = mcdc_build_change_stream_command(options, NULL, time, 0);
	McdcDoc reply = mcdc_run_command_on_primary(
		connection, mcdc_get_stream_database(options),
		MCDC_BSON("explain", BCON_DOCUMENT(aggregate), "verbosity",
				  BCON_UTF8(time != 0 ? "executionStats" : "queryPlanner")),
		error);

	if (reply == NULL && (*error)->transient)
		mcdc_raise_remote_error(*error, NameStr(connection->server_name));
	return reply;
}

static McdcAsyncCommand *
start_pending_reply(McdcStreamCursor *cursor)
{
	Assert(cursor->pending_reply == NULL);
	if (cursor->free_replies != NIL)
	{
		cursor->pending_reply = llast(cursor->free_replies);
		cursor->free_replies = list_delete_last(cursor->free_replies);
	}
	else
	{
		cursor->pending_reply = palloc0(sizeof(McdcStreamReply));
		cursor->pending_reply->command_handle = mcdc_async_create(cursor->connection);
	}
	cursor->pending_reply->requested_count = cursor->batch_size;
	return cursor->pending_reply->command_handle;
}

static McdcStreamCursor *
create_cursor(McdcConnection *connection, int first_batch_size, int batch_size)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB change stream", ALLOCSET_SMALL_SIZES);
	McdcStreamCursor *cursor = MemoryContextAlloc(context, sizeof(McdcStreamCursor));

	*cursor = (McdcStreamCursor){.connection = connection,
								 .context = context,
								 .max_batch_size = batch_size,
								 .batch_size = first_batch_size};
	return cursor;
}

static void
send_first_request(McdcStreamCursor *cursor, const McdcCommandRequest *request)
{
	MemoryContext old_context = MemoryContextSwitchTo(cursor->context);

	mcdc_remote_cursor_init(&cursor->server_cursor, cursor->connection);
	mcdc_async_send(start_pending_reply(cursor), request);
	MemoryContextSwitchTo(old_context);
}

McdcStreamCursor *
mcdc_stream_cursor_open(McdcConnection *connection, const McdcStreamOptions *options,
						McdcDoc token, McdcClusterTime time, int batch_size)
{
	McdcStreamCursor *cursor =
		create_cursor(connection, Min(batch_size, FIRST_BATCH_SIZE), batch_size);
	MemoryContext old_context = MemoryContextSwitchTo(cursor->context);
	bson_t *command =
		mcdc_build_change_stream_command(options, token, time, cursor->batch_size);

	MemoryContextSwitchTo(old_context);
	cursor->is_change_stream = true;
	cursor->start_time = time;
	send_first_request(
		cursor, &(McdcCommandRequest){.database = mcdc_get_stream_database(options),
									  .command = bson_get_data(command)});
	return cursor;
}

McdcStreamCursor *
mcdc_stream_cursor_open_query(McdcConnection *connection,
							  const McdcCommandRequest *request, int first_batch_size,
							  int batch_size)
{
	McdcStreamCursor *cursor = create_cursor(connection, first_batch_size, batch_size);

	send_first_request(cursor, request);
	return cursor;
}

void
mcdc_stream_cursor_close(McdcStreamCursor *cursor)
{
	MemoryContextDelete(cursor->context);
}

static void
collect_events(McdcStreamReply *reply, McdcDoc array)
{
	bson_iter_t iter;

	if (reply->events == NULL)
	{
		reply->event_capacity = FIRST_BATCH_SIZE;
		reply->events = palloc(reply->event_capacity * sizeof(McdcDoc));
	}
	mcdc_doc_iter_init(array, &iter);
	while (bson_iter_next(&iter))
	{
		if (!BSON_ITER_HOLDS_DOCUMENT(&iter))
			ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
					errmsg("MongoDB sent a malformed change event"));
		if (reply->event_count == reply->event_capacity)
		{
			reply->event_capacity *= 2;
			reply->events =
				repalloc(reply->events, reply->event_capacity * sizeof(McdcDoc));
		}
		reply->events[reply->event_count++] = mcdc_iter_get_document(&iter);
	}
	reply->size = (int) mcdc_doc_size(array);
}

static void
parse_reply(McdcStreamCursor *cursor, McdcStreamReply *reply, McdcDoc doc)
{
	collect_events(reply, mcdc_remote_cursor_parse_reply(&cursor->server_cursor,
														 reply->command_handle, doc));
	reply->token = mcdc_doc_get_document(doc, "cursor.postBatchResumeToken");
	reply->operation_time = mcdc_doc_get_cluster_time(doc, "operationTime");
	reply->is_last = cursor->server_cursor.id == 0;
	reply->drained = reply->event_count < reply->requested_count &&
					 reply->size < MCDC_MAX_DOCUMENT_SIZE / 2;
	reply->in_transaction = false;
	if (reply->event_count > 0 && cursor->is_change_stream)
	{
		McdcEvent event;

		mcdc_parse_event(reply->events[reply->event_count - 1], &event);
		reply->in_transaction = event.in_transaction || event.fragment != NULL;
	}
	if (reply->event_count > 0)
	{
		int64 target_bytes = (int64) mcdc_scale_by_latency(
			cursor->connection, LOW_LATENCY_REPLY_BYTES, HIGH_LATENCY_REPLY_BYTES,
			HIGH_LATENCY_REPLY_BYTES);

		cursor->batch_size =
			(int) Min(Max(reply->event_count * target_bytes / reply->size, 2),
					  cursor->max_batch_size);
	}
	cursor->latest_time = mcdc_get_token_time(reply->token);
	cursor->drained = reply->drained;
	cursor->in_transaction = reply->in_transaction;
}

int
mcdc_stream_cursor_receive_reply(McdcStreamCursor *cursor)
{
	McdcStreamReply *reply = cursor->pending_reply;
	MemoryContext old_context;
	McdcDoc doc;

	if (reply == NULL || !mcdc_async_is_done(reply->command_handle))
		return 0;
	old_context = MemoryContextSwitchTo(cursor->context);
	reply->event_count = reply->size = 0;
	doc = mcdc_async_wait(reply->command_handle, &reply->error);
	if (doc != NULL)
		parse_reply(cursor, reply, doc);
	cursor->pending_reply = NULL;
	cursor->replies = lappend(cursor->replies, reply);
	cursor->buffered_bytes += reply->size;
	MemoryContextSwitchTo(old_context);
	return reply->event_count;
}

bool
mcdc_stream_cursor_is_buffer_full(const McdcStreamCursor *cursor)
{
	return cursor->buffered_bytes >= READ_AHEAD_BYTES &&
		   list_length(cursor->replies) > 1;
}

void
mcdc_stream_cursor_send_get_more(McdcStreamCursor *cursor, int await_ms)
{
	MemoryContext old_context;

	if (cursor->pending_reply != NULL || cursor->server_cursor.id == 0 ||
		(cursor->replies != NIL && ((McdcStreamReply *) llast(cursor->replies))->error))
		return;
	old_context = MemoryContextSwitchTo(cursor->context);
	mcdc_remote_cursor_send_get_more(&cursor->server_cursor,
									 start_pending_reply(cursor),
									 (McdcCommandRequest){.await_ms = MCDC_NO_AWAIT_MS},
									 cursor->batch_size, await_ms);
	MemoryContextSwitchTo(old_context);
}

void
mcdc_stream_cursor_pop_reply(McdcStreamCursor *cursor)
{
	McdcStreamReply *reply = linitial(cursor->replies);
	MemoryContext old_context = MemoryContextSwitchTo(cursor->context);

	mcdc_async_reset(reply->command_handle);
	cursor->buffered_bytes -= reply->size;
	cursor->replies = list_delete_first(cursor->replies);
	cursor->free_replies = lappend(cursor->free_replies, reply);
	MemoryContextSwitchTo(old_context);
}
