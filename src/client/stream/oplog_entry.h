/*
 * oplog_entry.h
 *		Selects oplog entries, and decodes them into the events of a change stream.
 */
#ifndef MCDC_OPLOG_ENTRY_H
#define MCDC_OPLOG_ENTRY_H

#include "client/stream/change_event.h"
#include "client/stream/stream_cursor.h"

typedef struct McdcOplogDecoder McdcOplogDecoder;

/*
 * Returns a query for the oplog entries from "start_time" through "end_time" from which
 * a stream with "options" can generate an event.  It also matches some other entries.
 */
extern McdcDoc mcdc_build_oplog_filter(const McdcStreamOptions *options,
									   McdcClusterTime start_time,
									   McdcClusterTime end_time);

/* Returns a decoder for the namespaces of "options", in the current memory context. */
extern McdcOplogDecoder *mcdc_oplog_decoder_create(const McdcStreamOptions *options);

/*
 * Makes "entry" the current entry of "decoder" and returns its cluster time.  Returns 0
 * if any part of it is not supported, in which case it yields no event.
 */
extern McdcClusterTime mcdc_decode_oplog_entry(McdcOplogDecoder *decoder,
											   McdcDoc entry);

/*
 * Returns the next event of the current entry of "decoder", or NULL after the last.  It
 * is valid until the next call, points into the entry, and has no "token".
 */
extern const McdcEvent *mcdc_next_oplog_event(McdcOplogDecoder *decoder);

#endif /* MCDC_OPLOG_ENTRY_H */
