/*
 * captured_collections.h
 *		Access to the catalog table "sync_feeds".
 *
 * An inbound table has one row for each collection that it captures. An outbound table
 * has one row, which holds the UUID of its target collection and the row count of its
 * last copy.
 */
#ifndef MCDC_CATALOG_CAPTURED_COLLECTIONS_H
#define MCDC_CATALOG_CAPTURED_COLLECTIONS_H

#include "nodes/pg_list.h"

#include "document/document.h"

typedef enum McdcCollectionState
{
	MCDC_COLLECTION_PENDING,	 /* the snapshot has not been split into chunks yet */
	MCDC_COLLECTION_COPYING,	 /* copying chunks; events go to the backlog */
	MCDC_COLLECTION_CATCHING_UP, /* the backlog is being applied */
	MCDC_COLLECTION_STREAMING,
	MCDC_COLLECTION_DROPPED,
	MCDC_COLLECTION_DONE /* copied, and the table does not read the change stream */
} McdcCollectionState;

typedef struct McdcCapturedCollectionRow
{
	int32 id;
	int32 table_id;
	const char *database;
	const char *collection;
	McdcCollectionState state;
	McdcClusterTime start_time; /* the snapshot includes all events up to this time */
	McdcClusterTime snapshot_end_time; /* the snapshot includes no later event */
	bool replacing; /* the table may have older rows of this collection */
	bool first_snapshot;
	uint64 uuid_hash; /* of the collection's UUID; 0 if not recorded */

	/* Estimates from the start of the snapshot; 0 if there are none. */
	int64 document_count;
	int64 size_bytes;
} McdcCapturedCollectionRow;

/* Returns the McdcCapturedCollectionRows of table "table_id", ordered by ID. */
extern List *mcdc_catalog_list_collections(int32 table_id);

/* Returns the captured collection "collection_id", which must exist. */
extern McdcCapturedCollectionRow *mcdc_catalog_get_collection(int32 collection_id);

/*
 * Inserts a row with the table_id, database, collection, state, start_time, replacing
 * and first_snapshot of "captured". Returns the complete row, with its new ID.
 */
extern McdcCapturedCollectionRow *mcdc_catalog_insert_collection(
	const McdcCapturedCollectionRow *captured);

/*
 * Stores the state, start_time, snapshot_end_time, replacing and first_snapshot of
 * "captured" in the row with its ID.
 */
extern void mcdc_catalog_update_collection(const McdcCapturedCollectionRow *captured);

/* Deletes the captured collection "collection_id" and its rejects. */
extern void mcdc_catalog_delete_collection(int32 collection_id);

/* Stores "uuid_hash" for the captured collection "collection_id". */
extern void mcdc_catalog_set_collection_uuid(int32 collection_id, uint64 uuid_hash);

/*
 * Records whether the captured collection "collection_id" was dropped before its last
 * changes could be read, which the view "targets" reports.
 */
extern void mcdc_catalog_set_collection_incomplete(int32 collection_id,
												   bool is_incomplete);

/*
 * Stores the estimates "document_count" and "size_bytes" for a new snapshot of
 * "collection_id", and resets its count of copied documents.
 */
extern void mcdc_catalog_set_collection_size(int32 collection_id, int64 document_count,
											 int64 size_bytes);

/* Returns the total size_bytes of the collections being copied to table "table_id". */
extern int64 mcdc_catalog_get_copying_bytes(int32 table_id);

/*
 * Returns, in order, the IDs of the tables of sync "sync_id" to which a collection is
 * being copied.
 */
extern List *mcdc_catalog_list_copying_table_ids(int32 sync_id);

/* Returns the row for the target collection of the outbound table "table_id". */
extern McdcCapturedCollectionRow *mcdc_catalog_get_outbound_collection(int32 table_id);

/* Records that the copy of the outbound table "table_id" wrote "row_count" rows. */
extern void mcdc_catalog_set_outbound_copy_count(int32 table_id, int64 row_count);

/* Deletes the row for the target collection of the outbound table "table_id". */
extern void mcdc_catalog_delete_outbound_collection(int32 table_id);

/*
 * Returns the IDs of the tables of sync "sync_id", other than "table_id", to which
 * "database"."collection" is being copied.
 */
extern List *mcdc_catalog_list_other_copying_table_ids(int32 sync_id, int32 table_id,
													   const char *database,
													   const char *collection);

#endif /* MCDC_CATALOG_CAPTURED_COLLECTIONS_H */
