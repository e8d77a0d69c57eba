/*
 * mirror.h
 *		The event callbacks of mode 'mirror'; see EventRoutine in event_batch.c.
 */
#ifndef MCDC_MIRROR_H
#define MCDC_MIRROR_H

#include "inbound/stream/change_buffer.h"

/*
 * Merges "event" of "captured" into the change for its key in "buffer".  Returns true.
 */
extern bool mcdc_buffer_mirror_event(McdcChangeBuffer *buffer,
									 McdcCapturedCollection *captured,
									 const McdcEvent *event);

/*
 * Like mcdc_buffer_mirror_event(), but for a target that ignores deletes, whose rows
 * must keep the last version of their documents.  Returns false for a delete whose key
 * already has a change.
 */
extern bool mcdc_buffer_soft_delete_mirror_event(McdcChangeBuffer *buffer,
												 McdcCapturedCollection *captured,
												 const McdcEvent *event);

/*
 * Writes the buffered "changes" of "captured", refetching documents through "capture"
 * as of "stream_time".  During a snapshot, adds them to the backlog instead.
 */
extern void mcdc_flush_mirror(McdcCaptureContext *capture,
							  McdcCapturedCollection *captured, List *changes,
							  McdcClusterTime stream_time);

/*
 * Refetches and writes the keys of "changes", from the backlog of "captured".  The
 * documents are read through "capture".
 */
extern void mcdc_apply_mirror_backlog(McdcCaptureContext *capture,
									  McdcCapturedCollection *captured, List *changes);

#endif /* MCDC_MIRROR_H */
