/*
 * type_mismatches.c
 *		Access to the catalog table "sync_misfits", which counts type mismatches.
 */
#include "postgres.h"

#include "sync/catalog/type_mismatches.h"
#include "sync/spi/spi_util.h"

void
mcdc_catalog_add_type_mismatches(int32 table_id, const char *column_name, int32 writer,
								 int64 count)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_misfits AS m VALUES ($1, $2, $3, $4)"
		" ON CONFLICT (target, name, writer) DO UPDATE SET count = m.count + $4",
		table_id, column_name, writer, count);
}

bool
mcdc_catalog_has_mismatch_counters(int32 table_id)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_misfits WHERE target = $1 LIMIT 1", table_id);
}

void
mcdc_catalog_delete_row_counter(int32 table_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_misfits"
				   " WHERE target = $1 AND name = $2 AND writer = $3",
				   table_id, MCDC_ROW_COUNTER_NAME, MCDC_STREAM_WRITER);
}

void
mcdc_catalog_delete_scan_counters(int32 table_id)
{
	mcdc_spi_query(
		"DELETE FROM mongo_cdc.sync_misfits WHERE target = $1 AND writer = $2",
		table_id, MCDC_SCAN_WRITER);
}

bool
mcdc_catalog_publish_scan_counters(int32 table_id)
{
	bool has_mismatches = mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_misfits"
		" WHERE target = $1 AND name <> $2 AND writer = $3 AND count > 0",
		table_id, MCDC_ROW_COUNTER_NAME, MCDC_SCAN_WRITER);

	mcdc_spi_query("DELETE FROM mongo_cdc.sync_misfits"
				   " WHERE target = $1 AND NOT ($2 AND writer = $3)",
				   table_id, has_mismatches, MCDC_SCAN_WRITER);
	mcdc_spi_query("UPDATE mongo_cdc.sync_misfits SET writer = $2 WHERE target = $1",
				   table_id, MCDC_STREAM_WRITER);
	return has_mismatches;
}

void
mcdc_catalog_delete_type_mismatches(int32 table_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_misfits WHERE target = $1", table_id);
}
