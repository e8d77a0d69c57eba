/*
 * snapshot_state.h
 *		Access to the catalog tables "sync_chunks", "sync_seen" and "sync_backlog".
 *
 * For a captured collection whose snapshot is in progress, these hold its _id ranges,
 * digests of the keys that a resync has read, and the changes that arrived meanwhile.
 */
#ifndef MCDC_CATALOG_SNAPSHOT_STATE_H
#define MCDC_CATALOG_SNAPSHOT_STATE_H

#include "nodes/pg_list.h"

#include "document/document.h"

/* A row of sync_chunks. */
typedef struct McdcChunkRow
{
	int32 table_id;
	int32 collection_id;
	int32 number;  /* counts from 1 within the collection */
	McdcDoc lower; /* the bounds of its _id range; NULL if unbounded */
	McdcDoc upper;
	McdcClusterTime read_time; /* 0 until it has been copied */
} McdcChunkRow;

/*
 * Inserts chunk "number" of collection "collection_id", with bounds "lower" and
 * "upper".
 */
extern void mcdc_catalog_insert_chunk(int32 collection_id, int32 number, McdcDoc lower,
									  McdcDoc upper);

/* Returns the McdcChunkRows of collection "collection_id", ordered by number. */
extern List *mcdc_catalog_list_chunks(int32 collection_id);

/*
 * Finds a chunk of one of the tables "table_ids" that is neither copied nor locked by
 * another process, locks it until the end of the transaction, and stores it in
 * "*chunk". Returns false if there is none.
 */
extern bool mcdc_catalog_claim_chunk(const List *table_ids, McdcChunkRow *chunk);

/*
 * Locks the chunk of "collection_id" with the number and the bounds of "chunk". Returns
 * false if there is none, or if it has been copied or claimed.
 */
extern bool mcdc_catalog_claim_equal_chunk(int32 collection_id,
										   const McdcChunkRow *chunk);

/*
 * Records that "chunk" had "document_count" documents, which were read at "read_time".
 */
extern void mcdc_catalog_complete_chunk(const McdcChunkRow *chunk, int64 document_count,
										McdcClusterTime read_time);

/* Returns the number of chunks of table "table_id" that have not been copied. */
extern int64 mcdc_catalog_count_pending_chunks(int32 table_id);

/*
 * Stores the total document count of the chunks of "collection_id" in its row of
 * sync_feeds, and deletes its snapshot keys.
 */
extern void mcdc_catalog_complete_snapshot(int32 collection_id);

/* Deletes the chunks, the snapshot keys and the backlog of "collection_id". */
extern void mcdc_catalog_delete_snapshot_state(int32 collection_id);

/* Appends a page of key "digests" that the snapshot of "collection_id" has read. */
extern void mcdc_catalog_append_snapshot_keys(int32 collection_id,
											  const bytea *digests);

/*
 * Returns the first page of key digests of "collection_id" after "*page_number", which
 * starts at 0 and is advanced. Returns NULL after the last page.
 */
extern bytea *mcdc_catalog_read_snapshot_keys(int32 collection_id, int64 *page_number);

/* Deletes all key digests of "collection_id". */
extern void mcdc_catalog_delete_snapshot_keys(int32 collection_id);

/* Appends a page of serialized "changes" to the backlog of "collection_id". */
extern void mcdc_catalog_append_backlog_page(int32 collection_id, McdcDoc changes);

/*
 * Deletes and returns the first backlog page of "collection_id" after "*page_number",
 * which starts at 0 and is advanced. Returns NULL if there is none.
 */
extern McdcDoc mcdc_catalog_take_backlog_page(int32 collection_id, int64 *page_number);

/* Returns true if a collection of sync "sync_id" has a backlog larger than itself. */
extern bool mcdc_catalog_has_oversized_backlog(int32 sync_id);

#endif /* MCDC_CATALOG_SNAPSHOT_STATE_H */
