/*
 * collection_reader.h
 *		Reads the documents of a captured collection.
 */
#ifndef MCDC_COLLECTION_READER_H
#define MCDC_COLLECTION_READER_H

#include "client/read/cursor.h"
#include "inbound/target/target.h"

typedef struct McdcReadConcern
{
	bool is_snapshot;	  /* level "snapshot" instead of "majority" */
	bool at_exact_time;	  /* "time" is atClusterTime instead of afterClusterTime */
	McdcClusterTime time; /* 0 to omit it */
} McdcReadConcern;

/* Receives a batch of McdcChanges whose approximate size is "size_bytes". */
typedef void (*McdcDocumentBatchCallback)(List *changes, int64 size_bytes, void *arg);

/*
 * Returns a find command on "captured" without a filter, sorted by _id in ascending
 * ("direction" 1) or descending (-1) order.
 */
extern bson_t *mcdc_build_ordered_find(const McdcCapturedCollection *captured,
									   int direction);

/*
 * Decides, once, whether later reads of "captured" are faster without a projection.
 * This can sample the collection through "connection", so call it only before a large
 * read.
 */
extern void mcdc_choose_read_projection(McdcCapturedCollection *captured,
										McdcConnection *connection);

/*
 * Sends "command", a find or aggregate on "captured", through "connection" with
 * "read_concern", and returns its cursor.  A find without a projection or batch size
 * gets the target's projection or batch size.
 */
extern McdcCursor *mcdc_open_collection_cursor(McdcCapturedCollection *captured,
											   McdcConnection *connection,
											   bson_t *command,
											   McdcReadConcern read_concern);

/*
 * Calls "callback" with "arg" for each batch of the documents of "cursor", and returns
 * the number of documents.  With "group_duplicates", consecutive documents with the
 * same _id become one McdcChange.
 */
extern int64 mcdc_read_document_batches(McdcCursor *cursor, bool group_duplicates,
										McdcDocumentBatchCallback callback, void *arg);

#endif /* MCDC_COLLECTION_READER_H */
