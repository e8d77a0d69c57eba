/*
 * oplog_reader.h
 *		Reads a backlog of change events directly from local.oplog.rs.
 */
#ifndef MCDC_OPLOG_READER_H
#define MCDC_OPLOG_READER_H

#include "client/stream/change_stream.h"

typedef struct McdcOplogReader McdcOplogReader;

/* Returns whether the reader supports the server of "connection" and "options". */
extern bool mcdc_oplog_reader_is_supported(McdcConnection *connection,
										   const McdcStreamOptions *options);

/*
 * Returns a reader, in a child of the current memory context, for the events that a
 * stream with "options" would return from "start_time" to the current majority commit
 * point.  The stream must have an event at "start_time".  A reply has at most
 * "batch_size" entries, and is counted in "stats".
 *
 * Returns NULL if the oplog cannot be read on "connection", and sets *is_permanent if a
 * later call would fail too.
 */
extern McdcOplogReader *mcdc_oplog_reader_open(McdcConnection *connection,
											   const McdcStreamOptions *options,
											   McdcClusterTime start_time,
											   int batch_size, McdcStreamStats *stats,
											   bool *is_permanent);

/* Frees "reader", and kills its cursor on the server. */
extern void mcdc_oplog_reader_close(McdcOplogReader *reader);

/* Like mcdc_stream_next_event(), for "reader". */
extern const McdcEvent *mcdc_oplog_reader_next_event(McdcOplogReader *reader,
													 bool stop_at_boundary);

/* Like mcdc_stream_poll(), for "reader". */
extern bool mcdc_oplog_reader_poll(McdcOplogReader *reader);

/* Like mcdc_stream_get_position(), for "reader". */
extern const McdcResumePosition *mcdc_oplog_reader_get_position(
	const McdcOplogReader *reader);

/*
 * Returns whether "reader" will return no more events: it has reached its end, an
 * unsupported entry or an error.  A change stream must continue from its position.
 */
extern bool mcdc_oplog_reader_is_finished(const McdcOplogReader *reader);

#endif /* MCDC_OPLOG_READER_H */
