/*
 * change_stream.h
 *		Returns change events in order and exactly once, and tracks the resume position.
 */
#ifndef MCDC_CHANGE_STREAM_H
#define MCDC_CHANGE_STREAM_H

#include "client/stream/change_event.h"
#include "client/stream/stream_cursor.h"

typedef struct McdcResumePosition
{
	/* Where to resume.  Without a token, the stream resumes at "time", inclusive. */
	McdcDoc token;

	/* A read at this time reflects the events returned so far, and no later ones. */
	McdcClusterTime time;

	/* All events up to this time have been returned. */
	McdcClusterTime high_water_mark;
} McdcResumePosition;

typedef struct McdcStreamStats
{
	int64 bytes;
	TimestampTz received_at; /* of the reply that contained the last event */
	TimestampTz drained_at;	 /* when MongoDB last had no more events to send */

	/* The stream sets these flags, and the caller clears them. */
	bool connected;		/* at the start and after each reconnection */
	bool cursor_opened; /* on the first reply of each cursor */
} McdcStreamStats;

typedef struct McdcChangeStream McdcChangeStream;

/*
 * Returns a stream with "options" that begins at "start" and lives in the current
 * memory context.  It has exclusive use of "connections", and with more than one it
 * reads past events in parallel.  A getMore returns at most "batch_size" events, and
 * waits up to "await_ms" for the first.
 */
extern McdcChangeStream *mcdc_stream_open(List *connections,
										  const McdcStreamOptions *options,
										  const McdcResumePosition *start,
										  int batch_size, int await_ms);

/*
 * Returns the next event of "stream", which is valid until the next call.  Returns NULL
 * only at a transaction boundary: when no event has arrived, or with "stop_at_boundary"
 * at the first boundary.  It thus waits only for the rest of a transaction.
 */
extern const McdcEvent *mcdc_stream_next_event(McdcChangeStream *stream,
											   bool stop_at_boundary);

/*
 * Makes "stream" request a reply only when it has consumed the previous one, and none
 * once it has reached "end_time".  A needless getMore can scan the rest of the oplog.
 */
extern void mcdc_stream_disable_read_ahead(McdcChangeStream *stream,
										   McdcClusterTime end_time);

/*
 * Makes "stream" pause once, at a transaction boundary, when it has received more than
 * "min_event_count" further events and MongoDB has more than one reply can hold.
 * mcdc_stream_next_event() then returns NULL.
 */
extern void mcdc_stream_pause_at_backlog(McdcChangeStream *stream, int min_event_count);

/*
 * If "stream" has paused, returns the time of its next event, and lets it continue.
 * Otherwise returns 0.
 */
extern McdcClusterTime mcdc_stream_take_backlog_time(McdcChangeStream *stream);

/* Closes the cursors of "stream", which cannot be read until it is reopened. */
extern void mcdc_stream_close_cursors(McdcChangeStream *stream);

/* Makes "stream" continue at "position", a transaction boundary with a token. */
extern void mcdc_stream_reopen_at(McdcChangeStream *stream,
								  const McdcResumePosition *position);

/*
 * Sends any read-ahead requests of "stream", and returns whether a reply is buffered.
 */
extern bool mcdc_stream_poll(McdcChangeStream *stream);

/*
 * Makes the high-water mark of "stream" reach "target_time" promptly even if no event
 * arrives.  The caller repeats this, with short waits, until that time is reached.
 * "spare_connection" is used for the commands that check for new events, which would
 * otherwise queue behind a waiting getMore.
 */
extern void mcdc_stream_advance_high_water_mark(McdcChangeStream *stream,
												McdcClusterTime target_time,
												McdcConnection *spare_connection);

/*
 * Returns the position of "stream", which is updated in place as the stream advances.
 */
extern const McdcResumePosition *mcdc_stream_get_position(
	const McdcChangeStream *stream);

/* Returns the statistics of "stream", which are updated in place. */
extern McdcStreamStats *mcdc_stream_get_stats(McdcChangeStream *stream);

/* Returns whether the position of "stream" is no longer in the oplog, which ends it. */
extern bool mcdc_stream_is_history_lost(const McdcChangeStream *stream);

/*
 * Calls "consume" with "arg" for each event from "start" to at least "target_time", and
 * advances "start" past them.  A time of 0 means the current time.  "connection",
 * "options" and "batch_size" are as for mcdc_stream_open().  Returns false if "start"
 * is no longer in the oplog.
 */
extern bool mcdc_read_events(McdcConnection *connection,
							 const McdcStreamOptions *options,
							 McdcResumePosition *start, McdcClusterTime target_time,
							 int batch_size,
							 void (*consume)(const McdcEvent *event, void *arg),
							 void *arg);

#endif /* MCDC_CHANGE_STREAM_H */
