/*
 * history_anchors.c
 *		Access to the anchor columns of the catalog tables "checkpoints" and
 * "sync_chunks".
 */
#include "postgres.h"

#include "sync/catalog/history_anchors.h"
#include "sync/spi/spi_util.h"

List *
mcdc_catalog_get_history_anchors(const char *sync_name)
{
	enum
	{
		COL_DATABASE,
		COL_COLLECTION,
		COL_SHARD,
		COL_SEARCH_TIME,
		COL_EVENT_TIME,
		COL_QUIET_TIME
	};
	List *rows = mcdc_spi_query(
		"SELECT a.* FROM mongo_cdc.checkpoints, jsonb_to_recordset(anchors) a(database text,"
		" collection text, shard text, search_time bigint, event_time bigint, quiet_time bigint)"
		" WHERE name = $1",
		sync_name);
	List *anchors = NIL;
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcHistoryAnchorRow *anchor = palloc(sizeof(McdcHistoryAnchorRow));

		*anchor = (McdcHistoryAnchorRow){
			.database = mcdc_spi_get_text(row, COL_DATABASE),
			.collection = mcdc_spi_get_text(row, COL_COLLECTION),
			.shard = mcdc_spi_get_text(row, COL_SHARD),
			.search_time = mcdc_spi_get_uint64(row, COL_SEARCH_TIME),
			.event_time = mcdc_spi_get_uint64(row, COL_EVENT_TIME),
			.quiet_time = mcdc_spi_get_uint64(row, COL_QUIET_TIME)};
		anchors = lappend(anchors, anchor);
	}
	return anchors;
}

void
mcdc_catalog_set_history_anchors(const char *sync_name, const List *anchors)
{
	ListCell *cell;

	mcdc_spi_query("UPDATE mongo_cdc.checkpoints SET anchors = DEFAULT WHERE name = $1",
				   sync_name);
	foreach(cell, anchors)
	{
		const McdcHistoryAnchorRow *anchor = lfirst(cell);

		mcdc_spi_query(
			"UPDATE mongo_cdc.checkpoints SET anchors = anchors || jsonb_build_object("
			" 'database', $2, 'collection', $3, 'shard', $4, 'search_time', $5,"
			" 'event_time', $6, 'quiet_time', $7) WHERE name = $1",
			sync_name, anchor->database, anchor->collection, anchor->shard,
			anchor->search_time, anchor->event_time, anchor->quiet_time);
	}
}

McdcClusterTime
mcdc_catalog_get_anchored_time(const char *sync_name, int32 collection_id,
							   int32 chunk_number)
{
	return mcdc_spi_get_uint64(
		mcdc_spi_query_row(
			"SELECT greatest((SELECT position FROM mongo_cdc.checkpoints WHERE name = $1),"
			" (SELECT read_at FROM mongo_cdc.sync_chunks WHERE feed = $2 AND number < $3"
			"  AND read_at IS NOT NULL ORDER BY number DESC LIMIT 1))",
			sync_name, collection_id, chunk_number),
		0);
}

void
mcdc_catalog_set_chunk_anchor(int32 collection_id, int32 chunk_number,
							  McdcClusterTime event_time)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_chunks SET anchor_event_time = $3"
				   " WHERE feed = $1 AND number = $2",
				   collection_id, chunk_number, event_time);
}

McdcClusterTime
mcdc_catalog_get_next_chunk_anchor(int32 collection_id, McdcClusterTime after)
{
	return mcdc_spi_get_uint64(
		mcdc_spi_query_row(
			"SELECT coalesce(min(anchor_event_time), 0) FROM mongo_cdc.sync_chunks"
			" WHERE feed = $1 AND anchor_event_time > $2",
			collection_id, after),
		0);
}
