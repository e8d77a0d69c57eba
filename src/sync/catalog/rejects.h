/*
 * rejects.h
 *		Access to the catalog table "rejects", the dead-letter table.
 */
#ifndef MCDC_CATALOG_REJECTS_H
#define MCDC_CATALOG_REJECTS_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

#include "document/document.h"

typedef struct McdcRejectRow
{
	const char *sync_name;
	Oid target;
	int32 collection_id;
	const char *database;
	const char *collection;
	const char *document_id; /* the text form of _id */
	const bytea *key_digest; /* of _id, which itself may be too long for an index */
	Jsonb *document;		 /* NULL if the change has none */
	McdcDoc change;			 /* serialized like a backlog page */
	const ErrorData *error;
} McdcRejectRow;

/* Inserts "reject". */
extern void mcdc_catalog_insert_reject(const McdcRejectRow *reject);

/* Returns the serialized change (a McdcDoc) of each reject of "collection_id". */
extern List *mcdc_catalog_list_rejected_changes(int32 collection_id);

/* Deletes all rejects of "collection_id". */
extern void mcdc_catalog_delete_rejects(int32 collection_id);

/*
 * Deletes the rejects of "collection_id" whose key_digest is one of the "count" bytea
 * values in "key_digests".
 */
extern void mcdc_catalog_delete_rejects_by_key(int32 collection_id, Datum *key_digests,
											   int count);

/*
 * Moves the rejects of sync "sync_name" to the backlogs of their collections, so that
 * they are applied again, and returns their number. Those of dropped collections stay.
 */
extern int64 mcdc_catalog_requeue_rejects(const char *sync_name);

/* Deletes the rejects of table "table_id" with no change, which a backfill stores. */
extern void mcdc_catalog_delete_backfill_rejects(int32 table_id);

#endif /* MCDC_CATALOG_REJECTS_H */
