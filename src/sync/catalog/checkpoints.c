/*
 * checkpoints.c
 *		Access to the catalog table "checkpoints".
 */
#include "postgres.h"

#include "utils/array.h"
#include "utils/builtins.h"

#include "sync/catalog/checkpoints.h"
#include "sync/spi/spi_util.h"

#define SELECT_INBOUND_CHECKPOINT                                                      \
	"SELECT resume_token, position, newest_read, consistent, last_change, last_feed"   \
	" FROM mongo_cdc.checkpoints WHERE name = $1"

enum
{
	COL_RESUME_TOKEN,
	COL_POSITION,
	COL_NEWEST_READ,
	COL_CONSISTENT,
	COL_LAST_CHANGE,
	COL_LAST_COLLECTION
};

static McdcInboundCheckpointRow *
read_inbound_checkpoint(const McdcSpiRow *row)
{
	McdcInboundCheckpointRow *checkpoint;

	if (row == NULL)
		return NULL;
	checkpoint = palloc(sizeof(McdcInboundCheckpointRow));
	*checkpoint = (McdcInboundCheckpointRow){
		.resume_token = mcdc_spi_get_text(row, COL_RESUME_TOKEN),
		.resume_time = mcdc_spi_get_uint64(row, COL_POSITION),
		.newest_read_time = mcdc_spi_get_uint64(row, COL_NEWEST_READ),
		.consistent = mcdc_spi_get_bool(row, COL_CONSISTENT),
		.last_change_time = mcdc_spi_get_uint64(row, COL_LAST_CHANGE),
		.last_collection_id = mcdc_spi_get_int32(row, COL_LAST_COLLECTION)};
	return checkpoint;
}

McdcInboundCheckpointRow *
mcdc_catalog_get_inbound_checkpoint(const char *sync_name)
{
	return read_inbound_checkpoint(
		mcdc_spi_query_row(SELECT_INBOUND_CHECKPOINT, sync_name));
}

McdcInboundCheckpointRow *
mcdc_catalog_get_visible_checkpoint(const char *sync_name, int32 table_id)
{
	return read_inbound_checkpoint(mcdc_spi_first_row(mcdc_spi_query_in_active_snapshot(
		SELECT_INBOUND_CHECKPOINT
		" AND EXISTS (SELECT FROM mongo_cdc.sync_tables WHERE id = $2 AND NOT resync_due)"
		" AND NOT EXISTS (SELECT FROM mongo_cdc.sync_feeds"
		"  WHERE target = $2 AND state IN ('pending', 'copying', 'catching up'))",
		sync_name, table_id)));
}

bool
mcdc_catalog_update_inbound_checkpoint(const char *sync_name,
									   McdcClusterTime expected_time,
									   const McdcInboundCheckpointRow *checkpoint,
									   TimestampTz resume_timestamp,
									   int64 oplog_window_seconds)
{
	return mcdc_spi_query_has_rows(
		"UPDATE mongo_cdc.checkpoints SET resume_token = $3, position = $4,"
		" cluster_time = $5, newest_read = $6, consistent = $7,"
		" oplog_window = coalesce(nullif($8, -1) * interval '1 s', oplog_window),"
		" last_change = $9, last_feed = $10,"
		" capture_method = coalesce($11, capture_method, 'change_stream')"
		" WHERE name = $1 AND position = $2 RETURNING true",
		sync_name, expected_time, checkpoint->resume_token, checkpoint->resume_time,
		mcdc_spi_timestamptz_param(resume_timestamp), checkpoint->newest_read_time,
		checkpoint->consistent, oplog_window_seconds, checkpoint->last_change_time,
		checkpoint->last_collection_id, checkpoint->capture_method);
}

List *
mcdc_catalog_get_checkpoint_shards(const char *sync_name,
								   McdcClusterTime *topology_time)
{
	List *rows = mcdc_spi_query("SELECT unnest(shards), topology_time"
								" FROM mongo_cdc.checkpoints WHERE name = $1",
								sync_name);
	List *shard_names = NIL;
	ListCell *cell;

	*topology_time = 0;
	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);

		shard_names = lappend(shard_names, mcdc_spi_get_text(row, 0));
		*topology_time = mcdc_spi_get_uint64(row, 1);
	}
	return shard_names;
}

void
mcdc_catalog_set_checkpoint_shards(const char *sync_name, List *shard_names,
								   McdcClusterTime topology_time)
{
	Datum *elements = palloc(list_length(shard_names) * sizeof(Datum));
	ArrayType *array;
	ListCell *cell;

	foreach(cell, shard_names)
		elements[foreach_current_index(cell)] = CStringGetTextDatum(lfirst(cell));
	array = construct_array(elements, list_length(shard_names), TEXTOID, -1, false,
							TYPALIGN_INT);
	mcdc_spi_query("UPDATE mongo_cdc.checkpoints SET shards = $2, topology_time = $3"
				   " WHERE name = $1",
				   sync_name, mcdc_spi_pointer_param(TEXTARRAYOID, array),
				   topology_time);
}

void
mcdc_catalog_reset_unused_checkpoint(int32 sync_id, const char *sync_name)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.checkpoints SET resume_token = NULL, position = 0, newest_read = 0,"
		" last_change = 0, anchors = DEFAULT"
		" WHERE name = $1 AND (SELECT bool_and(resync_due) FROM ("
		"  SELECT resync_due, options FROM mongo_cdc.sync_rules WHERE sync = $2 UNION ALL"
		"  SELECT resync_due, options FROM mongo_cdc.sync_tables"
		"   WHERE sync = $2 AND target IS NOT NULL) f"
		"  WHERE options->>'scan_startup_mode' <> 'snapshot')",
		sync_name, sync_id);
}

XLogRecPtr
mcdc_catalog_get_checkpoint_lsn(const char *sync_name)
{
	return mcdc_spi_get_uint64(
		mcdc_spi_query_row("SELECT position FROM mongo_cdc.checkpoints WHERE name = $1",
						   sync_name),
		0);
}

void
mcdc_catalog_set_checkpoint_lsn(const char *sync_name, XLogRecPtr lsn,
								TimestampTz commit_time)
{
	mcdc_spi_query("UPDATE mongo_cdc.checkpoints SET position = $2, cluster_time = $3"
				   " WHERE name = $1",
				   sync_name, lsn, mcdc_spi_timestamptz_param(commit_time));
}

void
mcdc_catalog_reset_checkpoint_lsn(const char *sync_name)
{
	mcdc_spi_query("UPDATE mongo_cdc.checkpoints SET position = 0 WHERE name = $1",
				   sync_name);
}
