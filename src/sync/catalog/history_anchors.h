/*
 * history_anchors.h
 *		Access to the anchor columns of the catalog tables "checkpoints" and
 * "sync_chunks".
 *
 * An anchor records the last change event that the rows reflect.  See oplog_anchors.c.
 */
#ifndef MCDC_CATALOG_HISTORY_ANCHORS_H
#define MCDC_CATALOG_HISTORY_ANCHORS_H

#include "nodes/pg_list.h"

#include "document/document.h"

typedef struct McdcHistoryAnchorRow
{
	/* The scope that was searched.  NULL stands for all. */
	const char *database;
	const char *collection;
	const char *shard;

	McdcClusterTime search_time; /* the end of the searched range */
	McdcClusterTime event_time;	 /* of the latest event that was found, or 0 */

	/*
	 * 0 if event_time is that of the last event in the range.  Otherwise, a time after
	 * which the range has no events.
	 */
	McdcClusterTime quiet_time;
} McdcHistoryAnchorRow;

/* Returns the McdcHistoryAnchorRows in the checkpoint of "sync_name". */
extern List *mcdc_catalog_get_history_anchors(const char *sync_name);

/* Replaces the anchors in the checkpoint of "sync_name" with "anchors". */
extern void mcdc_catalog_set_history_anchors(const char *sync_name,
											 const List *anchors);

/*
 * Returns a time up to which the changes of the captured collection "collection_id"
 * need no anchor in its chunk "chunk_number", because the checkpoint of "sync_name" or
 * an earlier chunk covers them.
 */
extern McdcClusterTime mcdc_catalog_get_anchored_time(const char *sync_name,
													  int32 collection_id,
													  int32 chunk_number);

/* Stores "event_time" as the anchor of chunk "chunk_number" of "collection_id". */
extern void mcdc_catalog_set_chunk_anchor(int32 collection_id, int32 chunk_number,
										  McdcClusterTime event_time);

/* Returns the earliest chunk anchor of "collection_id" that is later than "after", or
 * 0. */
extern McdcClusterTime mcdc_catalog_get_next_chunk_anchor(int32 collection_id,
														  McdcClusterTime after);

#endif /* MCDC_CATALOG_HISTORY_ANCHORS_H */
