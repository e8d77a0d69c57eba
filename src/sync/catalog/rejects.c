/*
 * rejects.c
 *		Access to the catalog table "rejects", the dead-letter table.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"

#include "sync/catalog/rejects.h"
#include "sync/spi/spi_util.h"

void
mcdc_catalog_insert_reject(const McdcRejectRow *reject)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.rejects (name, target, namespace, _id, document, sqlstate,"
		" error, feed, key, change)"
		" VALUES ($1, $2, $3 || '.' || $4, $5, $6, $7, concat_ws(E'\\n', $8, $9), $10, $11, $12)",
		reject->sync_name, reject->target, reject->database, reject->collection,
		reject->document_id, reject->document,
		unpack_sql_state(reject->error->sqlerrcode), reject->error->message,
		reject->error->detail, reject->collection_id, reject->key_digest,
		reject->change);
}

List *
mcdc_catalog_list_rejected_changes(int32 collection_id)
{
	List *rows = mcdc_spi_query("SELECT change FROM mongo_cdc.rejects WHERE feed = $1",
								collection_id);
	ListCell *cell;

	foreach(cell, rows)
		lfirst(cell) = (void *) mcdc_spi_get_document(lfirst(cell), 0);
	return rows;
}

void
mcdc_catalog_delete_rejects(int32 collection_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.rejects WHERE feed = $1", collection_id);
}

void
mcdc_catalog_delete_backfill_rejects(int32 table_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.rejects r USING mongo_cdc.sync_feeds f"
				   " WHERE f.target = $1 AND r.feed = f.id AND change = $2",
				   table_id, (McdcDoc) mcdc_empty_doc);
}

void
mcdc_catalog_delete_rejects_by_key(int32 collection_id, Datum *key_digests, int count)
{
	ArrayType *array =
		construct_array(key_digests, count, BYTEAOID, -1, false, TYPALIGN_INT);

	mcdc_spi_query("DELETE FROM mongo_cdc.rejects WHERE feed = $1 AND key = ANY ($2)",
				   collection_id, mcdc_spi_pointer_param(BYTEAARRAYOID, array));
}

int64
mcdc_catalog_requeue_rejects(const char *sync_name)
{
	return mcdc_spi_get_int64(
		mcdc_spi_query_row(
			"WITH moved AS (DELETE FROM mongo_cdc.rejects r USING mongo_cdc.sync_feeds f"
			"  WHERE r.name = $1 AND f.id = r.feed AND f.state <> 'dropped'"
			"  RETURNING feed, change, parked_at),"
			" queued AS (INSERT INTO mongo_cdc.sync_backlog (feed, changes)"
			"  SELECT feed, change FROM moved ORDER BY parked_at),"
			" scans AS (UPDATE mongo_cdc.sync_tables SET evolve_due = true WHERE id IN ("
			"  SELECT target FROM moved JOIN mongo_cdc.sync_feeds ON id = feed WHERE change = $2)),"
			" collections AS (UPDATE mongo_cdc.sync_feeds SET state = 'catching up'"
			"  WHERE id IN (SELECT feed FROM moved) AND state IN ('streaming', 'done'))"
			" SELECT count(*) FROM moved",
			sync_name, (McdcDoc) mcdc_empty_doc),
		0);
}
