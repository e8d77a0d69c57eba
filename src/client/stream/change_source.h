/*
 * change_source.h
 *		Returns the change events of a sync, from the change stream or from the oplog.
 *
 * Both yield the same events and resume positions, except that an event from the oplog
 * has neither "token" nor "description", and its "document" is the oplog entry.
 */
#ifndef MCDC_CHANGE_SOURCE_H
#define MCDC_CHANGE_SOURCE_H

#include "client/stream/change_stream.h"

typedef struct McdcChangeSource McdcChangeSource;

/*
 * Returns a source that lives in the current memory context.  With "may_read_oplog", it
 * reads backlogs from the oplog where it can.  The other parameters are as for
 * mcdc_stream_open().
 */
extern McdcChangeSource *mcdc_source_open(List *connections,
										  const McdcStreamOptions *options,
										  const McdcResumePosition *start,
										  int batch_size, int await_ms,
										  bool may_read_oplog);

/* Like mcdc_stream_next_event(), for "source". */
extern const McdcEvent *mcdc_source_next_event(McdcChangeSource *source,
											   bool stop_at_boundary);

/* Like mcdc_stream_poll(), for "source". */
extern bool mcdc_source_poll(McdcChangeSource *source);

/* Like mcdc_stream_advance_high_water_mark(), for "source". */
extern void mcdc_source_advance_high_water_mark(McdcChangeSource *source,
												McdcClusterTime target_time,
												McdcConnection *spare_connection);

/* Returns the position of "source", which is valid until it is read or advanced. */
extern const McdcResumePosition *mcdc_source_get_position(
	const McdcChangeSource *source);

/* Returns the statistics of "source", which are updated in place. */
extern McdcStreamStats *mcdc_source_get_stats(McdcChangeSource *source);

/* Like mcdc_stream_is_history_lost(), for "source". */
extern bool mcdc_source_is_history_lost(const McdcChangeSource *source);

/*
 * Returns the origin of the last event of "source": "oplog" or "change_stream".
 * Returns NULL before the first event.
 */
extern const char *mcdc_source_get_capture_method(const McdcChangeSource *source);

#endif /* MCDC_CHANGE_SOURCE_H */
