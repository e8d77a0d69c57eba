/*
 * changelog.h
 *		The event callbacks of mode 'changelog'; see EventRoutine in event_batch.c.
 */
#ifndef MCDC_CHANGELOG_H
#define MCDC_CHANGELOG_H

#include "inbound/stream/change_buffer.h"

/*
 * Appends "event" of "captured" to "buffer", and returns true.  Raises an error if the
 * event lacks a pre-image or post-image that the target needs.
 */
extern bool mcdc_buffer_changelog_event(McdcChangeBuffer *buffer,
										McdcCapturedCollection *captured,
										const McdcEvent *event);

/*
 * Writes the rows for the buffered "changes" of "captured", or adds them to the backlog
 * if that is in use.  The filter is evaluated through "capture".  "stream_time" is
 * unused.
 */
extern void mcdc_flush_changelog(McdcCaptureContext *capture,
								 McdcCapturedCollection *captured, List *changes,
								 McdcClusterTime stream_time);

/* Like mcdc_flush_changelog(), with the same parameters, but omits the "-D" rows. */
extern void mcdc_flush_changelog_without_deletes(McdcCaptureContext *capture,
												 McdcCapturedCollection *captured,
												 List *changes,
												 McdcClusterTime stream_time);

/*
 * Writes the "rows" from the backlog of "captured" that its snapshot does not include.
 * "capture" is unused.
 */
extern void mcdc_apply_changelog_backlog(McdcCaptureContext *capture,
										 McdcCapturedCollection *captured, List *rows);

#endif /* MCDC_CHANGELOG_H */
