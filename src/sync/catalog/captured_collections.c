/*
 * captured_collections.c
 *		Access to the catalog table "sync_feeds".
 */
#include "postgres.h"

#include "sync/catalog/captured_collections.h"
#include "sync/spi/spi_util.h"

#define COLUMNS                                                                        \
	"id, target, database, collection, state, since, ready_at, replacing, first_load," \
	" uuid, expected, bytes"

enum
{
	COL_ID,
	COL_TABLE,
	COL_DATABASE,
	COL_COLLECTION,
	COL_STATE,
	COL_START_TIME,
	COL_SNAPSHOT_END_TIME,
	COL_REPLACING,
	COL_FIRST_SNAPSHOT,
	COL_UUID_HASH,
	COL_DOCUMENT_COUNT,
	COL_SIZE_BYTES
};

/* Indexed by McdcCollectionState. */
static const char *const state_names[] = {"pending",   "copying", "catching up",
										  "streaming", "dropped", "done"};

static McdcCollectionState
parse_state(const char *name)
{
	for (int i = 0; i < lengthof(state_names); i++)
		if (strcmp(name, state_names[i]) == 0)
			return (McdcCollectionState) i;
	elog(ERROR, "unrecognized collection state \"%s\"", name);
}

static McdcCapturedCollectionRow *
read_collection(const McdcSpiRow *row)
{
	McdcCapturedCollectionRow *captured = palloc(sizeof(McdcCapturedCollectionRow));

	*captured = (McdcCapturedCollectionRow){
		.id = mcdc_spi_get_int32(row, COL_ID),
		.table_id = mcdc_spi_get_int32(row, COL_TABLE),
		.database = mcdc_spi_get_text(row, COL_DATABASE),
		.collection = mcdc_spi_get_text(row, COL_COLLECTION),
		.state = parse_state(mcdc_spi_get_text(row, COL_STATE)),
		.start_time = mcdc_spi_get_uint64(row, COL_START_TIME),
		.snapshot_end_time = mcdc_spi_get_uint64(row, COL_SNAPSHOT_END_TIME),
		.replacing = mcdc_spi_get_bool(row, COL_REPLACING),
		.first_snapshot = mcdc_spi_get_bool(row, COL_FIRST_SNAPSHOT),
		.uuid_hash = mcdc_spi_get_uint64(row, COL_UUID_HASH),
		.document_count = mcdc_spi_get_int64(row, COL_DOCUMENT_COUNT),
		.size_bytes = mcdc_spi_get_int64(row, COL_SIZE_BYTES)};
	return captured;
}

List *
mcdc_catalog_list_collections(int32 table_id)
{
	List *rows = mcdc_spi_query(
		"SELECT " COLUMNS " FROM mongo_cdc.sync_feeds WHERE target = $1 ORDER BY id",
		table_id);
	ListCell *cell;

	foreach(cell, rows)
		lfirst(cell) = read_collection(lfirst(cell));
	return rows;
}

McdcCapturedCollectionRow *
mcdc_catalog_get_collection(int32 collection_id)
{
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT " COLUMNS " FROM mongo_cdc.sync_feeds WHERE id = $1", collection_id);

	if (row == NULL)
		elog(ERROR, "could not find row %d of sync_feeds", collection_id);
	return read_collection(row);
}

McdcCapturedCollectionRow *
mcdc_catalog_insert_collection(const McdcCapturedCollectionRow *captured)
{
	return read_collection(mcdc_spi_query_row(
		"INSERT INTO mongo_cdc.sync_feeds (target, database, collection, state, since,"
		" replacing, first_load) VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING " COLUMNS,
		captured->table_id, captured->database, captured->collection,
		state_names[captured->state], captured->start_time, captured->replacing,
		captured->first_snapshot));
}

void
mcdc_catalog_update_collection(const McdcCapturedCollectionRow *captured)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_feeds SET state = $2, since = $3, ready_at = $4,"
		" replacing = $5, first_load = $6 WHERE id = $1",
		captured->id, state_names[captured->state], captured->start_time,
		captured->snapshot_end_time, captured->replacing, captured->first_snapshot);
}

void
mcdc_catalog_delete_collection(int32 collection_id)
{
	mcdc_spi_query("WITH rejects AS (DELETE FROM mongo_cdc.rejects WHERE feed = $1)"
				   " DELETE FROM mongo_cdc.sync_feeds WHERE id = $1",
				   collection_id);
}

void
mcdc_catalog_set_collection_uuid(int32 collection_id, uint64 uuid_hash)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_feeds SET uuid = $2 WHERE id = $1",
				   collection_id, uuid_hash);
}

void
mcdc_catalog_set_collection_incomplete(int32 collection_id, bool is_incomplete)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_feeds SET incomplete = $2"
				   " WHERE id = $1 AND incomplete <> $2",
				   collection_id, is_incomplete);
}

void
mcdc_catalog_set_collection_size(int32 collection_id, int64 document_count,
								 int64 size_bytes)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_feeds SET expected = $2, bytes = $3, copied = 0 WHERE id = $1",
		collection_id, document_count, size_bytes);
}

int64
mcdc_catalog_get_copying_bytes(int32 table_id)
{
	return mcdc_spi_get_int64(
		mcdc_spi_query_row("SELECT sum(bytes)::bigint FROM mongo_cdc.sync_feeds"
						   " WHERE target = $1 AND state = 'copying'",
						   table_id),
		0);
}

List *
mcdc_catalog_list_copying_table_ids(int32 sync_id)
{
	return mcdc_spi_int32_list(
		mcdc_spi_query("SELECT DISTINCT t.id FROM mongo_cdc.sync_tables t"
					   " JOIN mongo_cdc.sync_feeds f ON f.target = t.id"
					   " WHERE t.sync = $1 AND f.state = 'copying' ORDER BY 1",
					   sync_id));
}

McdcCapturedCollectionRow *
mcdc_catalog_get_outbound_collection(int32 table_id)
{
	List *collections = mcdc_catalog_list_collections(table_id);

	if (collections == NIL)
		elog(ERROR, "could not find a row of sync_feeds for table %d", table_id);
	return linitial(collections);
}

void
mcdc_catalog_set_outbound_copy_count(int32 table_id, int64 row_count)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_feeds SET copied = $2, expected = $2 WHERE target = $1",
		table_id, row_count);
}

void
mcdc_catalog_delete_outbound_collection(int32 table_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_feeds WHERE target = $1", table_id);
}

List *
mcdc_catalog_list_other_copying_table_ids(int32 sync_id, int32 table_id,
										  const char *database, const char *collection)
{
	/* A declared table has no namespace of its own. */
	return mcdc_spi_int32_list(mcdc_spi_query(
		"SELECT t.id FROM mongo_cdc.sync_tables t WHERE t.id <> $2"
		" AND ((t.sync, t.database, t.collection) = ($1, $3, $4)"
		"  OR t.sync = $1 AND t.database IS NULL)"
		" AND (SELECT state FROM mongo_cdc.sync_feeds f WHERE f.target = t.id"
		"  AND f.database = $3 AND f.collection = $4) = 'copying' ORDER BY 1",
		sync_id, table_id, database, collection));
}
