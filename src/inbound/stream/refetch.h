/*
 * refetch.h
 *		Applies the changes of a mirror, and refetches documents where necessary.
 */
#ifndef MCDC_REFETCH_H
#define MCDC_REFETCH_H

#include "inbound/stream/capture_context.h"

/*
 * Applies the McdcChanges "changes", which have distinct keys and cover the events of
 * "captured" up to "stream_time".  Refetches are read through "capture", as of that
 * time if possible.  A change whose document could not be found, and that is not known
 * to be deleted, has the kind MCDC_CHANGE_REFETCH on return.
 */
extern void mcdc_apply_with_refetch(McdcCaptureContext *capture,
									McdcCapturedCollection *captured, List *changes,
									McdcClusterTime stream_time);

#endif /* MCDC_REFETCH_H */
