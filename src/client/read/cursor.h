/*
 * cursor.h
 *		Reads the documents of any command that returns a cursor.
 */
#ifndef MCDC_CURSOR_H
#define MCDC_CURSOR_H

#include "base/retry.h"
#include "client/transport/command.h"

/* MongoDB takes at least as long to read a document as to read this many bytes. */
#define MCDC_MIN_DOCUMENT_COST_BYTES 400

/* Counters for EXPLAIN and metrics.  Several cursors may share them. */
typedef struct McdcCursorStats
{
	int64 round_trips;
	int64 retries;
	int64 bytes;
} McdcCursorStats;

typedef struct McdcQuery
{
	const char *database;

	/*
	 * A find, aggregate, listCollections or listIndexes command.  It sets the size of
	 * its own first reply, and must have no readConcern if it may join a transaction.
	 */
	McdcDoc command;

	int batch_size;		  /* of each getMore; 0 targets replies of a few MB */
	bool in_transaction;  /* join the session's transaction, if it has one */
	bool to_primary;	  /* otherwise the URI's readPreference selects the server */
	bool may_stop_early;  /* do not read ahead until the first reply is consumed */
	bool may_be_view;	  /* writes to other collections may affect the result */
	McdcRetryState retry; /* for the first reply, outside a transaction */
	McdcCursorStats *stats;
} McdcQuery;

typedef struct McdcCursor McdcCursor;

/*
 * Sends "query" on "connection" without waiting, and returns a cursor in a child of the
 * current memory context.  Resetting that context also kills the cursor on the server.
 */
extern McdcCursor *mcdc_cursor_open(McdcConnection *connection, const McdcQuery *query);

/*
 * Opens and returns a cursor for the internal "command" in "database", on the primary
 * of "connection", outside any transaction and with one retry.  A lagging secondary
 * omits recent documents, collections and indexes, so a result that decides what is
 * written, deleted or skipped must come from the primary.
 */
extern McdcCursor *mcdc_cursor_run(McdcConnection *connection, const char *database,
								   const bson_t *command);

/* Like mcdc_cursor_run(), but follows readPreference.  For samples and estimates. */
extern McdcCursor *mcdc_cursor_run_stale_ok(McdcConnection *connection,
											const char *database,
											const bson_t *command);

/* Points to mcdc_cursor_run() or mcdc_cursor_run_stale_ok(). */
typedef McdcCursor *(*McdcRunCursorFn)(McdcConnection *connection, const char *database,
									   const bson_t *command);

/*
 * Waits for the first reply of "cursor", and returns its error or NULL.  Callers need
 * this only to handle an error, which mcdc_cursor_next() would raise.
 */
extern McdcRemoteError *mcdc_cursor_wait_for_first_reply(McdcCursor *cursor);

/*
 * Returns the next document of "cursor", which is valid until the next call, or NULL at
 * the end.  Raises any error.
 */
extern McdcDoc mcdc_cursor_next(McdcCursor *cursor);

/*
 * Frees the current reply of "cursor" if all of its documents have been returned.  This
 * invalidates the last document returned.
 */
extern void mcdc_cursor_free_consumed_reply(McdcCursor *cursor);

/* Waits for the first reply of "cursor", and returns the cluster time of its read. */
extern McdcClusterTime mcdc_cursor_get_read_time(McdcCursor *cursor);

/* Frees "cursor" and kills it on the server. */
extern void mcdc_cursor_close(McdcCursor *cursor);

/*
 * Reads the remaining documents of "cursor" into a spool, which invalidates the last
 * document returned.  mcdc_cursor_next() raises any error later.
 */
extern void mcdc_cursor_materialize(McdcCursor *cursor);

/*
 * Materializes the open cursors that may read "collection" in "database", so that they
 * do not see writes that are about to be sent.  If both are NULL, materializes the
 * cursors that run in a transaction.
 */
extern void mcdc_materialize_cursors(const char *database, const char *collection);

/* The state of a server-side cursor.  stream_cursor.c also uses this. */
typedef struct McdcRemoteCursor
{
	McdcConnection *connection;
	int64 id; /* 0 if there is none */
	McdcServerHandle server;
	char *namespace;
	MemoryContextCallback reset_callback;
} McdcRemoteCursor;

/*
 * Initializes "remote" for a cursor on "connection".  The server's cursor is killed
 * when the current memory context is reset.
 */
extern void mcdc_remote_cursor_init(McdcRemoteCursor *remote,
									McdcConnection *connection);

/*
 * Updates "remote" from "reply", which "command_handle" received, and returns the array
 * of its documents.
 */
extern McdcDoc mcdc_remote_cursor_parse_reply(McdcRemoteCursor *remote,
											  McdcAsyncCommand *command_handle,
											  McdcDoc reply);

/*
 * Sends a getMore for "batch_size" documents of "remote" through "command_handle", with
 * the flags of "request".  "await_ms" is 0 unless the cursor is tailable.
 */
extern void mcdc_remote_cursor_send_get_more(const McdcRemoteCursor *remote,
											 McdcAsyncCommand *command_handle,
											 McdcCommandRequest request, int batch_size,
											 int await_ms);

#endif /* MCDC_CURSOR_H */
