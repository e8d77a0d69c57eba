/*
 * change_buffer.h
 *		The changes that an event batch has collected and not yet written.
 */
#ifndef MCDC_CHANGE_BUFFER_H
#define MCDC_CHANGE_BUFFER_H

#include "inbound/apply/change.h"
#include "inbound/stream/capture_context.h"

/* The changes themselves are in the field "changes" of each captured collection. */
typedef struct McdcChangeBuffer
{
	const McdcCaptureContext *capture;
	List *collections;			   /* the McdcCapturedCollections that have changes */
	McdcChangeMap *changes_by_key; /* for mirrors; NULL until it is needed */
	int64 size_bytes;			   /* an estimate */
} McdcChangeBuffer;

/* Appends "change" to the changes that "buffer" has for "captured". */
static inline void
mcdc_change_buffer_append(McdcChangeBuffer *buffer, McdcCapturedCollection *captured,
						  McdcChange *change)
{
	if (captured->changes == NIL)
		buffer->collections = lappend(buffer->collections, captured);
	captured->changes = lappend(captured->changes, change);
}

#endif /* MCDC_CHANGE_BUFFER_H */
