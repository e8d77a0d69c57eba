/*
 * stream_cursor.h
 *		A cursor on a change stream or the oplog, and the replies that were read ahead.
 */
#ifndef MCDC_STREAM_CURSOR_H
#define MCDC_STREAM_CURSOR_H

#include "client/read/cursor.h"

/* A collection name for commands whose cost or result must not depend on any data. */
#define MCDC_NONEXISTENT_COLLECTION "_mongo_cdc_probe"

/* The "await_ms" of a request that does not wait, but needs the inactivity timeout. */
#define MCDC_NO_AWAIT_MS 1

/* Selects the events of a change stream and their contents. */
typedef struct McdcStreamOptions
{
	const char *database;	   /* NULL for the whole deployment */
	const char *collection;	   /* NULL for the whole database */
	McdcDoc match;			   /* a query on events, or NULL */
	const char *full_document; /* NULL, "updateLookup" or "whenAvailable" */
	bool pre_images;
	bool show_expanded_events;	 /* include the DDL events of MongoDB 6.0 */
	bool expect_oversized_event; /* split or trim an event over 16 MB */

	/* Set McdcEvent.diff; "description" may then be absent. */
	bool needs_diff;
	bool show_raw_updates; /* private to change_stream.c */

	/*
	 * For the oplog reader, the collections that "collection" or "match" selects; NIL
	 * for all.
	 */
	List *collection_names;

	/* From MongoDB 6.0, the only shard that mongos should read; NULL for all. */
	const char *shard;
} McdcStreamOptions;

/*
 * Returns the aggregate command that opens a stream with "options" and returns at most
 * "batch_size" events.  The stream starts after "token", or if that is NULL at "time",
 * or if that is 0 at the current time.
 */
extern bson_t *mcdc_build_change_stream_command(const McdcStreamOptions *options,
												McdcDoc token, McdcClusterTime time,
												int batch_size);

/*
 * Returns the explain output, from the primary of "connection", for a stream with
 * "options".  Unless "time" is 0, the server also runs the stream from "time" to the
 * end of the oplog and reports statistics.  Raises a transient error; stores any other
 * in "*error" and returns NULL.
 */
extern McdcDoc mcdc_explain_change_stream(McdcConnection *connection,
										  const McdcStreamOptions *options,
										  McdcClusterTime time,
										  McdcRemoteError **error);

/* Returns the database in which to open a stream with "options". */
static inline const char *
mcdc_get_stream_database(const McdcStreamOptions *options)
{
	return options->database ? options->database : "admin";
}

typedef struct McdcStreamReply
{
	McdcRemoteError *error; /* if set, the other fields are not */
	McdcDoc *events;
	int event_count;
	int size;
	McdcDoc token;					/* all events up to this token have been returned */
	McdcClusterTime operation_time; /* the server's cluster time when it replied */
	bool drained;					/* the reply was not truncated by a batch limit */
	bool in_transaction;			/* more events of the last transaction may follow */
	bool is_last;					/* the server has closed the cursor */

	/* Private to stream_cursor.c */
	McdcAsyncCommand *command_handle;
	int requested_count;
	int event_capacity;
} McdcStreamReply;

typedef struct McdcStreamCursor
{
	McdcConnection *connection;
	McdcClusterTime start_time;
	McdcClusterTime latest_time; /* of the newest reply's token */
	List *replies;				 /* received McdcStreamReplies, oldest first */
	int64 buffered_bytes;		 /* the total size of "replies" */
	bool drained;				 /* this and "in_transaction" are the newest reply's */
	bool in_transaction;

	/* Private to stream_cursor.c */
	MemoryContext context;
	bool is_change_stream;
	McdcRemoteCursor server_cursor;
	McdcStreamReply *pending_reply;
	List *free_replies;
	int max_batch_size;
	int batch_size;
} McdcStreamCursor;

/*
 * Sends the command of mcdc_build_change_stream_command() on "connection" without
 * waiting, and returns a cursor in a child of the current memory context.  "batch_size"
 * is the limit for every reply.
 */
extern McdcStreamCursor *mcdc_stream_cursor_open(McdcConnection *connection,
												 const McdcStreamOptions *options,
												 McdcDoc token, McdcClusterTime time,
												 int batch_size);

/*
 * Like mcdc_stream_cursor_open(), for the query in "request", whose first reply has at
 * most "first_batch_size" documents.  They are the "events" of its replies.
 */
extern McdcStreamCursor *mcdc_stream_cursor_open_query(
	McdcConnection *connection, const McdcCommandRequest *request, int first_batch_size,
	int batch_size);

/* Frees "cursor" and its replies, and kills it on the server. */
extern void mcdc_stream_cursor_close(McdcStreamCursor *cursor);

/*
 * Appends the pending reply of "cursor" to its "replies", if it has arrived.  Returns
 * the number of events that were received.
 */
extern int mcdc_stream_cursor_receive_reply(McdcStreamCursor *cursor);

/* Returns whether "cursor" has read far enough ahead. */
extern bool mcdc_stream_cursor_is_buffer_full(const McdcStreamCursor *cursor);

/*
 * Requests another reply, for which the server waits up to "await_ms", which is 0 for
 * a query.  Does nothing if "cursor" already has a pending reply, is exhausted or has
 * failed.
 */
extern void mcdc_stream_cursor_send_get_more(McdcStreamCursor *cursor, int await_ms);

/* Discards the oldest reply of "cursor". */
extern void mcdc_stream_cursor_pop_reply(McdcStreamCursor *cursor);

#endif /* MCDC_STREAM_CURSOR_H */
