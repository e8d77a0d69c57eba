/*
 * change_stream.c
 *		Reads a change stream across replies, errors and parallel cursors.
 *
 * The events of a transaction share one cluster time and have no end marker.  The
 * transaction is complete when a later event or token arrives, or an empty reply.  A
 * write outside a transaction needs no such confirmation, which saves a round trip.
 *
 * A backlog can be split into ranges of cluster time, each read by its own cursor.
 * Events are returned only from the first cursor, whose range ends where that of the
 * second begins.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "client/stream/change_stream.h"
#include "client/stream/cluster_time.h"
#include "document/query_builder.h"
#include "document/update_diff.h"

#define REPLIES_PER_RANGE 3

/* Well below any reasonable socketTimeoutMS. */
#define MAX_AWAIT_MS 30000
#define SHORT_AWAIT_MS 5
#define ADVANCE_SHARDS_INTERVAL_MS 50

struct McdcChangeStream
{
	MemoryContext context;
	List *connections;
	McdcStreamOptions options;
	int batch_size;
	int await_ms;
	bool sharded;
	bool logs_diffs; /* from MongoDB 5.0, which also allows dots in updated names */

	List *cursors;
	int next_event_index; /* in the first cursor's oldest reply */
	bool resume_by_time;  /* the server rejected the token */
	bool may_resume;
	bool history_lost;

	McdcResumePosition position;
	StringInfoData token;
	bool at_boundary;
	McdcClusterTime target_time;
	McdcClusterTime end_time; /* see mcdc_stream_disable_read_ahead(); otherwise 0 */
	bool in_long_await;
	TimestampTz shards_advanced_at;

	/* The time of a start token that may be ahead of the server; otherwise 0. */
	McdcClusterTime future_token_time;

	/* See mcdc_stream_pause_at_backlog(). */
	bool pauses_at_backlog;
	int64 events_before_pause;
	McdcClusterTime backlog_time;

	McdcEvent event;
	StringInfoData fragments;
	StringInfoData converted_diff;
	McdcStreamStats stats;
};

void
mcdc_stream_close_cursors(McdcChangeStream *stream)
{
	ListCell *cell;

	foreach(cell, stream->cursors)
		mcdc_stream_cursor_close(lfirst(cell));
	list_free(stream->cursors);
	stream->cursors = NIL;
}

static void
reopen_stream(McdcChangeStream *stream)
{
	MemoryContext old_context = MemoryContextSwitchTo(stream->context);

	mcdc_stream_close_cursors(stream);
	stream->cursors = list_make1(
		mcdc_stream_cursor_open(linitial(stream->connections), &stream->options,
								stream->resume_by_time ? NULL : stream->position.token,
								stream->position.time, stream->batch_size));
	stream->next_event_index = 0;
	stream->may_resume = stream->in_long_await = false;
	MemoryContextSwitchTo(old_context);
}

static void
set_token(McdcChangeStream *stream, McdcDoc token)
{
	resetStringInfo(&stream->token);
	appendBinaryStringInfo(&stream->token, (const char *) token,
						   (int) mcdc_doc_size(token));
	stream->position.token = (McdcDoc) stream->token.data;
}

static bool
is_after_position(const McdcChangeStream *stream, McdcDoc token)
{
	return stream->position.token == NULL ||
		   strcmp(mcdc_get_token_data(token),
				  mcdc_get_token_data(stream->position.token)) > 0;
}

void
mcdc_stream_reopen_at(McdcChangeStream *stream, const McdcResumePosition *position)
{
	McdcClusterTime token_time = mcdc_get_token_time(position->token);

	stream->position = *position;
	if (position->token != NULL)
		set_token(stream, position->token);
	stream->future_token_time = token_time > position->time ? token_time : 0;
	stream->resume_by_time = false;
	stream->at_boundary = stream->stats.connected = true;
	reopen_stream(stream);
}

McdcChangeStream *
mcdc_stream_open(List *connections, const McdcStreamOptions *options,
				 const McdcResumePosition *start, int batch_size, int await_ms)
{
	McdcChangeStream *stream = palloc0(sizeof(McdcChangeStream));

	stream->context = CurrentMemoryContext;
	stream->connections = connections;
	stream->options = *options;
	stream->batch_size = batch_size;
	stream->await_ms = Min(await_ms, MAX_AWAIT_MS);
	stream->sharded = mcdc_get_topology(linitial(connections))->sharded;
	stream->logs_diffs =
		mcdc_get_topology(linitial(connections))->wire_version >= MCDC_WIRE_5_0;
	stream->options.show_raw_updates = options->needs_diff && stream->logs_diffs;
	initStringInfo(&stream->token);
	initStringInfo(&stream->fragments);
	initStringInfo(&stream->converted_diff);
	mcdc_stream_reopen_at(
		stream, &(McdcResumePosition){start->token, start->time, start->time - 1});
	return stream;
}

static McdcConnection *
get_next_connection(const McdcChangeStream *stream)
{
	const McdcStreamCursor *last_cursor = llast(stream->cursors);
	int connection_count = list_length(stream->connections);

	/* Cursors are assigned connections round-robin. */
	for (int i = 0; i < connection_count; i++)
		if (list_nth(stream->connections, i) == last_cursor->connection)
			return list_nth(stream->connections, (i + 1) % connection_count);
	pg_unreachable();
}

/*
 * Opens cursors on later time ranges if "reply" shows that the backlog extends there.
 */
static void
split_backlog(McdcChangeStream *stream, const McdcStreamReply *reply)
{
	MemoryContext old_context = MemoryContextSwitchTo(stream->context);
	uint64 reply_seconds = mcdc_get_token_time(reply->token) >> 32;
	uint64 seconds_per_reply =
		reply_seconds - Min(stream->position.time >> 32, reply_seconds);

	while (list_length(stream->cursors) < list_length(stream->connections))
	{
		uint64 last_start_seconds =
			Max(((McdcStreamCursor *) llast(stream->cursors))->start_time >> 32,
				reply_seconds);
		McdcClusterTime start_time =
			(last_start_seconds + Max(seconds_per_reply * REPLIES_PER_RANGE, 1)) << 32;

		if (start_time >= reply->operation_time)
			break;
		stream->cursors = lappend(
			stream->cursors,
			mcdc_stream_cursor_open(get_next_connection(stream), &stream->options, NULL,
									start_time, stream->batch_size));
	}
	MemoryContextSwitchTo(old_context);
}

static McdcClusterTime
get_range_end(const McdcChangeStream *stream, int index)
{
	if (index + 1 == list_length(stream->cursors))
		return PG_UINT64_MAX;
	return ((McdcStreamCursor *) list_nth(stream->cursors, index + 1))->start_time;
}

static void
start_next_range(McdcChangeStream *stream)
{
	Assert(list_length(stream->cursors) > 1);
	mcdc_stream_cursor_close(linitial(stream->cursors));
	stream->cursors = list_delete_first(stream->cursors);
	stream->next_event_index = 0;
	stream->at_boundary = true;
}

void
mcdc_stream_disable_read_ahead(McdcChangeStream *stream, McdcClusterTime end_time)
{
	stream->end_time = end_time;
}

void
mcdc_stream_pause_at_backlog(McdcChangeStream *stream, int min_event_count)
{
	stream->pauses_at_backlog = true;
	stream->events_before_pause = min_event_count;
}

McdcClusterTime
mcdc_stream_take_backlog_time(McdcChangeStream *stream)
{
	McdcClusterTime backlog_time = stream->backlog_time;

	stream->backlog_time = 0;
	return backlog_time;
}

/* Returns whether "stream" should pause near the end of the newest reply of "cursor".
 */
static inline bool
is_pause_pending(const McdcChangeStream *stream, const McdcStreamCursor *cursor)
{
	return stream->pauses_at_backlog && stream->events_before_pause < 0 &&
		   !cursor->drained && cursor->pending_reply == NULL;
}

/*
 * Returns whether "stream" should pause before its current event.  That must begin the
 * last cluster time in the buffered replies, so that few events are read twice.
 */
static inline bool
is_pause_due(const McdcChangeStream *stream, const McdcStreamCursor *cursor)
{
	McdcClusterTime time = stream->event.time;

	return time >= cursor->latest_time && is_pause_pending(stream, cursor) &&
		   time > stream->position.time && stream->fragments.len == 0 &&
		   mcdc_event_is_write(&stream->event) &&
		   time > mcdc_get_token_time(stream->position.token);
}

/* Returns whether "cursor" should request no further reply for now. */
static bool
is_read_ahead_sufficient(const McdcChangeStream *stream, const McdcStreamCursor *cursor)
{
	if (stream->end_time != 0)
		return cursor->replies != NIL ||
			   (stream->at_boundary &&
				stream->position.high_water_mark >= stream->end_time);
	return mcdc_stream_cursor_is_buffer_full(cursor) ||
		   (cursor->replies != NIL && is_pause_pending(stream, cursor));
}

bool
mcdc_stream_poll(McdcChangeStream *stream)
{
	ListCell *cell;

	foreach(cell, stream->cursors)
	{
		McdcStreamCursor *cursor = lfirst(cell);
		int index = foreach_current_index(cell);
		int await_ms = stream->await_ms;
		bool was_opening = cursor->latest_time == 0;

		stream->events_before_pause -= mcdc_stream_cursor_receive_reply(cursor);
		stream->stats.cursor_opened |= was_opening && cursor->latest_time != 0;
		if (cursor->pending_reply != NULL || (index > 0 && cursor->drained) ||
			cursor->latest_time >= get_range_end(stream, index) ||
			is_read_ahead_sufficient(stream, cursor))
			continue;
		if (!cursor->drained || cursor->in_transaction)
			await_ms = 1;
		else if (stream->position.high_water_mark < stream->target_time)
			await_ms = SHORT_AWAIT_MS;
		if (index == 0)
			stream->in_long_await = await_ms > SHORT_AWAIT_MS;
		mcdc_stream_cursor_send_get_more(cursor, await_ms);
	}
	return !stream->history_lost &&
		   ((McdcStreamCursor *) linitial(stream->cursors))->replies != NIL;
}

/* MongoDB reports errors in decoding a token with the codes 508xx. */
#define KEY_STRING_ERROR_PREFIX 508

/* A view or time series now has the collection's name, so open a database stream. */
static void
widen_to_database(McdcChangeStream *stream)
{
	MemoryContext old_context = MemoryContextSwitchTo(stream->context);
	McdcStreamOptions *options = &stream->options;
	bson_t *name_filter =
		MCDC_BSON("$or", "[", "{", "ns.coll", BCON_UTF8(options->collection), "}", "{",
				  "to.coll", BCON_UTF8(options->collection), "}", "{", "operationType",
				  "invalidate", "}", "]");

	options->match = mcdc_query_and(bson_get_data(name_filter), options->match);
	options->collection = NULL;
	MemoryContextSwitchTo(old_context);
}

static void
handle_stream_error(McdcChangeStream *stream, const McdcRemoteError *error)
{
	bool token_not_found = error->code == MCDC_CHANGE_STREAM_FATAL_ERROR;

	/*
	 * A user may omit "_typeBits", which MongoDB needs after a decimal key.  A
	 * collection's stream also rejects the token of a database-level event.
	 */
	bool token_invalid = error->code / 100 == KEY_STRING_ERROR_PREFIX ||
						 error->code == MCDC_INVALID_RESUME_TOKEN;

	/* MongoDB rejects a token whose event the stream's filter no longer matches. */
	if ((token_not_found || token_invalid) && !stream->resume_by_time &&
		stream->position.token != NULL)
		stream->resume_by_time = true;
	else if (token_not_found || error->code == MCDC_CHANGE_STREAM_HISTORY_LOST)
	{
		stream->history_lost = true;
		return;
	}
	else if (error->code == MCDC_OBJECT_TOO_LARGE &&
			 !stream->options.expect_oversized_event)
		stream->options.expect_oversized_event = true;
	else if (error->code == MCDC_COMMAND_NOT_SUPPORTED_ON_VIEW &&
			 stream->options.collection != NULL)
		widen_to_database(stream);
	else if (!error->transient && !stream->may_resume &&
			 stream->options.show_raw_updates)
	{
		/* The option is internal, so a server or proxy can reject it with any code. */
		stream->options.show_raw_updates = false;
	}
	else if (!error->transient || !stream->may_resume)
		mcdc_raise_remote_error(
			error,
			NameStr(((McdcConnection *) linitial(stream->connections))->server_name));
	stream->stats.connected |= error->transient;
	reopen_stream(stream);
}

/* Advances the position to the token of a reply whose events have all been returned. */
static void
advance_to_token(McdcChangeStream *stream, McdcDoc token,
				 McdcClusterTime operation_time, bool is_empty_reply)
{
	McdcResumePosition *position = &stream->position;
	McdcClusterTime time = mcdc_get_token_time(token);
	McdcClusterTime high_water_mark;

	if (time == 0)
		return;

	/* MongoDB repeats a start token even if its scan ended before that time. */
	if (time == stream->future_token_time)
	{
		is_empty_reply = false;
		if (operation_time >= time)
			stream->future_token_time = 0;
	}

	/* Only an empty reply from a replica set proves the token's own time complete. */
	high_water_mark =
		Min(is_empty_reply && !stream->sharded ? time : time - 1, operation_time);
	if (is_after_position(stream, token) && high_water_mark >= position->time)
	{
		set_token(stream, token);
		stream->resume_by_time = false;
	}
	position->high_water_mark = Max(position->high_water_mark, high_water_mark);
	position->time = Max(position->time, high_water_mark);
}

static void
finish_reply(McdcChangeStream *stream, McdcStreamCursor *cursor,
			 const McdcStreamReply *reply)
{
	bool must_reopen =
		reply->is_last || (stream->options.expect_oversized_event &&
						   reply->event_count > 0 && !stream->options.pre_images);

	if (mcdc_get_token_time(reply->token) >= get_range_end(stream, 0))
	{
		start_next_range(stream);
		return;
	}
	if (stream->fragments.len == 0)
	{
		advance_to_token(stream, reply->token, reply->operation_time,
						 reply->event_count == 0);
		if (reply->drained && !reply->in_transaction)
		{
			stream->stats.drained_at = GetCurrentTimestamp();
			stream->at_boundary = true;
		}
		else if (stream->position.high_water_mark >= stream->position.time)
			stream->at_boundary = true;
	}
	/* If it resumed at the same time, the stream would end at this event again. */
	if (reply->is_last && reply->event_count > 0 && stream->resume_by_time)
		stream->position.time++;
	stream->stats.bytes += reply->size;
	stream->may_resume = true;
	stream->next_event_index = 0;
	mcdc_stream_cursor_pop_reply(cursor);
	if (must_reopen)
	{
		stream->options.expect_oversized_event = false;
		reopen_stream(stream);
	}
}

/* Buffers the current event, a fragment.  Returns true once the event is complete. */
static bool
append_fragment(McdcChangeStream *stream)
{
	StringInfo buffer = &stream->fragments;
	McdcEvent *event = &stream->event;
	int64 fragment_number = mcdc_doc_get_int64(event->fragment, "fragment");
	uint32 size;

	if (fragment_number == 1)
	{
		resetStringInfo(buffer);
		appendStringInfoSpaces(buffer, sizeof(size));
	}
	else if (buffer->len == 0)
		ereport(
			ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
			errmsg(
				"MongoDB sent a fragment of a change event without the first fragment"));

	/* For repeated fields, such as the token, the parser keeps the last value. */
	appendBinaryStringInfo(buffer, (const char *) event->document + sizeof(size),
						   (int) (mcdc_doc_size(event->document) - sizeof(size) - 1));
	if (fragment_number < mcdc_doc_get_int64(event->fragment, "of"))
		return false;
	size = BSON_UINT32_TO_LE(buffer->len + 1);
	memcpy(buffer->data, &size, sizeof(size));
	mcdc_parse_event((McdcDoc) buffer->data, event);
	buffer->len = 0;
	return true;
}

/*
 * Advances past the current event.  Returns false for a duplicate or a partial event.
 */
static bool
accept_event(McdcChangeStream *stream)
{
	const McdcEvent *event = &stream->event;

	stream->next_event_index++;
	if (!is_after_position(stream, event->token))
		return false;
	stream->at_boundary = false;
	if (event->fragment != NULL && !append_fragment(stream))
		return false;
	if (event->description != NULL && stream->options.needs_diff)
		stream->event.diff = mcdc_convert_update_description(
			event->description, stream->logs_diffs, &stream->converted_diff);
	set_token(stream, event->token);
	stream->resume_by_time = false;
	stream->position.time = Max(stream->position.time, event->time);
	stream->position.high_water_mark =
		Max(stream->position.high_water_mark, event->time - 1);
	return true;
}

const McdcEvent *
mcdc_stream_next_event(McdcChangeStream *stream, bool stop_at_boundary)
{
	while (!stream->history_lost)
	{
		McdcStreamCursor *cursor = linitial(stream->cursors);
		const McdcStreamReply *reply;

		if (stop_at_boundary && stream->at_boundary)
			break;
		if ((stream->next_event_index % 256 == 0) && !mcdc_stream_poll(stream))
		{
			if (stream->at_boundary)
				break;
			mcdc_wait_for_io(-1);
			continue;
		}

		reply = linitial(cursor->replies);
		if (reply->error != NULL)
		{
			handle_stream_error(stream, reply->error);
			continue;
		}
		if (stream->next_event_index == reply->event_count)
		{
			finish_reply(stream, cursor, reply);
			continue;
		}
		if (stream->next_event_index == 0)
		{
			stream->stats.received_at = GetCurrentTimestamp();
			if (!reply->drained && !stream->options.expect_oversized_event &&
				!is_pause_pending(stream, cursor))
				split_backlog(stream, reply);
		}

		mcdc_parse_event(reply->events[stream->next_event_index], &stream->event);
		if (stream->event.time >= get_range_end(stream, 0))
			start_next_range(stream);
		else if (is_pause_due(stream, cursor))
		{
			stream->position.high_water_mark = stream->position.time;
			stream->at_boundary = true;
			stream->backlog_time = stream->event.time;
			stream->pauses_at_backlog = false;
			break;
		}
		else if (stop_at_boundary && stream->event.time > stream->position.time &&
				 stream->fragments.len == 0)
		{
			stream->position.high_water_mark = stream->position.time;
			stream->at_boundary = true;
		}
		else if (accept_event(stream))
			return &stream->event;
	}
	return NULL;
}

/*
 * Advances the position without waiting for the pending getMore, if a new cursor on
 * "spare_connection" returns no event.
 */
static void
probe_high_water_mark(McdcChangeStream *stream, McdcConnection *spare_connection)
{
	McdcStreamCursor *cursor =
		mcdc_stream_cursor_open(spare_connection, &stream->options,
								stream->resume_by_time ? NULL : stream->position.token,
								stream->position.time, 1);
	const McdcStreamReply *reply;

	for (mcdc_stream_cursor_receive_reply(cursor); cursor->replies == NIL;
		 mcdc_stream_cursor_receive_reply(cursor))
		mcdc_wait_for_io(-1);
	reply = linitial(cursor->replies);
	if (reply->error == NULL && reply->event_count == 0)
		advance_to_token(stream, reply->token, reply->operation_time, true);
	mcdc_stream_cursor_close(cursor);
}

void
mcdc_stream_advance_high_water_mark(McdcChangeStream *stream,
									McdcClusterTime target_time,
									McdcConnection *spare_connection)
{
	stream->target_time = Max(stream->target_time, target_time);
	if (stream->position.high_water_mark >= target_time || mcdc_stream_poll(stream) ||
		stream->history_lost)
		return;
	if (!stream->sharded && stream->in_long_await)
		probe_high_water_mark(stream, spare_connection);
	else if (stream->sharded && TimestampDifferenceExceeds(stream->shards_advanced_at,
														   GetCurrentTimestamp(),
														   ADVANCE_SHARDS_INTERVAL_MS))
	{
		mcdc_advance_idle_shards(spare_connection, &stream->options);
		stream->shards_advanced_at = GetCurrentTimestamp();
	}
}

const McdcResumePosition *
mcdc_stream_get_position(const McdcChangeStream *stream)
{
	return &stream->position;
}

McdcStreamStats *
mcdc_stream_get_stats(McdcChangeStream *stream)
{
	return &stream->stats;
}

bool
mcdc_stream_is_history_lost(const McdcChangeStream *stream)
{
	return stream->history_lost;
}

bool
mcdc_read_events(McdcConnection *connection, const McdcStreamOptions *options,
				 McdcResumePosition *start, McdcClusterTime target_time, int batch_size,
				 void (*consume)(const McdcEvent *event, void *arg), void *arg)
{
	MemoryContext old_context = CurrentMemoryContext;
	MemoryContext context =
		AllocSetContextCreate(old_context, "MongoDB events", ALLOCSET_SMALL_SIZES);
	MemoryContext event_context =
		AllocSetContextCreate(context, "MongoDB event", ALLOCSET_DEFAULT_SIZES);
	McdcChangeStream *stream;
	bool from_now;
	bool history_lost;

	MemoryContextSwitchTo(context);
	if (target_time == 0)
		target_time = mcdc_fetch_cluster_time(connection, options);
	from_now = start->time == 0 || (start->token == NULL && start->time > target_time);
	if (from_now)
		start->time = target_time;
	stream = mcdc_stream_open(list_make1(connection), options, start, batch_size,
							  SHORT_AWAIT_MS);

	/* Save a round trip.  An overestimated high-water mark does not advance the token.
	 */
	stream->future_token_time = 0;

	MemoryContextSwitchTo(event_context);
	while (!stream->history_lost && (stream->position.high_water_mark < target_time ||
									 !stream->at_boundary || stream->token.len == 0))
	{
		const McdcEvent *event = mcdc_stream_next_event(
			stream, stream->position.time > target_time && stream->token.len > 0);

		if (event != NULL && (!from_now || event->time > target_time))
			consume(event, arg);
		else if (event == NULL && stream->position.high_water_mark < target_time)
		{
			mcdc_stream_advance_high_water_mark(stream, target_time, connection);
			if (!mcdc_stream_poll(stream))
				mcdc_wait_for_io(SHORT_AWAIT_MS);
		}
		MemoryContextReset(event_context);
		CHECK_FOR_INTERRUPTS();
	}

	MemoryContextSwitchTo(old_context);
	history_lost = stream->history_lost;
	*start = stream->position;
	start->token = history_lost ? NULL : mcdc_doc_copy(start->token);
	MemoryContextDelete(context);
	return !history_lost;
}
