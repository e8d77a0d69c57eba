/*
 * snapshot_state.c
 *		Access to the catalog tables "sync_chunks", "sync_seen" and "sync_backlog".
 */
#include "postgres.h"

#include "sync/catalog/snapshot_state.h"
#include "sync/spi/spi_util.h"

#define SELECT_CHUNKS                                                                  \
	"SELECT (SELECT target FROM mongo_cdc.sync_feeds WHERE id = feed),"                \
	" feed, number, lower, upper, read_at FROM mongo_cdc.sync_chunks"

static McdcChunkRow
read_chunk(const McdcSpiRow *row)
{
	enum
	{
		COL_TABLE,
		COL_COLLECTION,
		COL_NUMBER,
		COL_LOWER,
		COL_UPPER,
		COL_READ_TIME
	};

	return (McdcChunkRow){.table_id = mcdc_spi_get_int32(row, COL_TABLE),
						  .collection_id = mcdc_spi_get_int32(row, COL_COLLECTION),
						  .number = mcdc_spi_get_int32(row, COL_NUMBER),
						  .lower = mcdc_spi_get_document(row, COL_LOWER),
						  .upper = mcdc_spi_get_document(row, COL_UPPER),
						  .read_time = mcdc_spi_get_uint64(row, COL_READ_TIME)};
}

void
mcdc_catalog_insert_chunk(int32 collection_id, int32 number, McdcDoc lower,
						  McdcDoc upper)
{
	mcdc_spi_query("INSERT INTO mongo_cdc.sync_chunks VALUES ($1, $2, $3, $4)",
				   collection_id, number, lower, upper);
}

List *
mcdc_catalog_list_chunks(int32 collection_id)
{
	List *rows =
		mcdc_spi_query(SELECT_CHUNKS " WHERE feed = $1 ORDER BY number", collection_id);
	ListCell *cell;

	foreach(cell, rows)
	{
		McdcChunkRow *chunk = palloc(sizeof(McdcChunkRow));

		*chunk = read_chunk(lfirst(cell));
		lfirst(cell) = chunk;
	}
	return rows;
}

bool
mcdc_catalog_claim_chunk(const List *table_ids, McdcChunkRow *chunk)
{
	const ListCell *cell;

	foreach(cell, table_ids)
	{
		const McdcSpiRow *row = mcdc_spi_query_row(
			SELECT_CHUNKS
			" WHERE feed IN (SELECT id FROM mongo_cdc.sync_feeds WHERE target = $1)"
			" AND copied IS NULL ORDER BY feed, number LIMIT 1 FOR UPDATE SKIP LOCKED",
			lfirst_int(cell));

		if (row != NULL)
		{
			*chunk = read_chunk(row);
			return true;
		}
	}
	return false;
}

bool
mcdc_catalog_claim_equal_chunk(int32 collection_id, const McdcChunkRow *chunk)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_chunks WHERE feed = $1 AND number = $2"
		" AND lower IS NOT DISTINCT FROM $3 AND upper IS NOT DISTINCT FROM $4"
		" AND copied IS NULL FOR UPDATE SKIP LOCKED",
		collection_id, chunk->number, chunk->lower, chunk->upper);
}

void
mcdc_catalog_complete_chunk(const McdcChunkRow *chunk, int64 document_count,
							McdcClusterTime read_time)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_chunks SET copied = $3, read_at = $4"
				   " WHERE feed = $1 AND number = $2",
				   chunk->collection_id, chunk->number, document_count, read_time);
}

int64
mcdc_catalog_count_pending_chunks(int32 table_id)
{
	return mcdc_spi_get_int64(
		mcdc_spi_query_row("SELECT count(*) FROM mongo_cdc.sync_feeds f"
						   " JOIN mongo_cdc.sync_chunks c ON c.feed = f.id"
						   " WHERE f.target = $1 AND c.copied IS NULL",
						   table_id),
		0);
}

void
mcdc_catalog_complete_snapshot(int32 collection_id)
{
	mcdc_spi_query("WITH keys AS (DELETE FROM mongo_cdc.sync_seen WHERE feed = $1)"
				   " UPDATE mongo_cdc.sync_feeds SET copied = ("
				   "  SELECT sum(copied) FROM mongo_cdc.sync_chunks WHERE feed = $1)"
				   " WHERE id = $1",
				   collection_id);
}

void
mcdc_catalog_delete_snapshot_state(int32 collection_id)
{
	mcdc_spi_query("WITH chunks AS (DELETE FROM mongo_cdc.sync_chunks WHERE feed = $1),"
				   " keys AS (DELETE FROM mongo_cdc.sync_seen WHERE feed = $1)"
				   " DELETE FROM mongo_cdc.sync_backlog WHERE feed = $1",
				   collection_id);
}

void
mcdc_catalog_append_snapshot_keys(int32 collection_id, const bytea *digests)
{
	mcdc_spi_query("INSERT INTO mongo_cdc.sync_seen (feed, digests) VALUES ($1, $2)",
				   collection_id, digests);
}

bytea *
mcdc_catalog_read_snapshot_keys(int32 collection_id, int64 *page_number)
{
	enum
	{
		COL_NUMBER,
		COL_DIGESTS
	};
	const McdcSpiRow *row =
		mcdc_spi_query_row("SELECT number, digests FROM mongo_cdc.sync_seen"
						   " WHERE feed = $1 AND number > $2 ORDER BY number LIMIT 1",
						   collection_id, *page_number);

	if (row == NULL)
		return NULL;
	*page_number = mcdc_spi_get_int64(row, COL_NUMBER);
	return mcdc_spi_get_bytea(row, COL_DIGESTS);
}

void
mcdc_catalog_delete_snapshot_keys(int32 collection_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_seen WHERE feed = $1", collection_id);
}

void
mcdc_catalog_append_backlog_page(int32 collection_id, McdcDoc changes)
{
	mcdc_spi_query("INSERT INTO mongo_cdc.sync_backlog (feed, changes) VALUES ($1, $2)",
				   collection_id, changes);
}

McdcDoc
mcdc_catalog_take_backlog_page(int32 collection_id, int64 *page_number)
{
	enum
	{
		COL_NUMBER,
		COL_CHANGES
	};
	const McdcSpiRow *row = mcdc_spi_query_row(
		"DELETE FROM mongo_cdc.sync_backlog WHERE feed = $1 AND number = ("
		" SELECT min(number) FROM mongo_cdc.sync_backlog WHERE feed = $1 AND number > $2)"
		" RETURNING number, changes",
		collection_id, *page_number);

	if (row == NULL)
		return NULL;
	*page_number = mcdc_spi_get_int64(row, COL_NUMBER);
	return mcdc_spi_get_document(row, COL_CHANGES);
}

bool
mcdc_catalog_has_oversized_backlog(int32 sync_id)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_tables t JOIN mongo_cdc.sync_feeds f ON f.target = t.id"
		" WHERE t.sync = $1 AND coalesce(f.bytes, 0) < ("
		"  SELECT sum(length(changes)) FROM mongo_cdc.sync_backlog WHERE feed = f.id)",
		sync_id);
}
