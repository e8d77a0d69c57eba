/*
 * sync_leases.c
 *		Access to the catalog table "sync_leases".
 */
#include "postgres.h"

#include "sync/catalog/sync_leases.h"
#include "sync/spi/spi_util.h"

McdcSyncLeaseRow
mcdc_catalog_get_lease(int32 table_id)
{
	enum
	{
		COL_CHECKSUM,
		COL_TAKEOVER_IDENTITY,
		COL_WAS_IN_USE,
		COL_SESSIONS
	};
	const McdcSpiRow *row =
		mcdc_spi_query_row("SELECT checksum, takeover_identity, was_in_use, sessions"
						   " FROM mongo_cdc.sync_leases WHERE target = $1",
						   table_id);

	if (row == NULL)
		return (McdcSyncLeaseRow){0};
	return (McdcSyncLeaseRow){
		.checksum = mcdc_spi_get_uint64(row, COL_CHECKSUM),
		.takeover_identity = mcdc_spi_get_uint64(row, COL_TAKEOVER_IDENTITY),
		.was_in_use = mcdc_spi_get_bool(row, COL_WAS_IN_USE),
		.session_ids =
			row->nulls[COL_SESSIONS] ? NULL : mcdc_spi_get_document(row, COL_SESSIONS)};
}

void
mcdc_catalog_set_lease_acquired(int32 table_id, uint64 checksum, McdcDoc session_ids)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_leases (target, checksum, sessions) VALUES ($1, $2, $3)"
		" ON CONFLICT (target) DO UPDATE"
		" SET checksum = $2, sessions = $3, takeover_identity = NULL, was_in_use = false",
		table_id, checksum, session_ids);
}

void
mcdc_catalog_set_lease_checksum(int32 table_id, uint64 checksum)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_leases SET checksum = $2"
				   " WHERE target = $1 AND checksum <> $2",
				   table_id, checksum);
}

void
mcdc_catalog_set_lease_denied(int32 table_id, bool is_in_use)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_leases AS l (target, was_in_use) VALUES ($1, $2)"
		" ON CONFLICT (target) DO UPDATE SET sessions = NULL, was_in_use = l.was_in_use OR $2",
		table_id, is_in_use);
}

void
mcdc_catalog_allow_lease_takeover(int32 sync_id, int32 table_id, uint64 identity)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_leases (target, takeover_identity)"
		" SELECT id, $3 FROM mongo_cdc.sync_tables WHERE sync = $1 AND $2 IN (id, 0)"
		" ON CONFLICT (target) DO UPDATE SET takeover_identity = $3",
		sync_id, table_id, identity);
}

McdcDoc
mcdc_catalog_delete_lease(int32 table_id)
{
	const McdcSpiRow *row = mcdc_spi_query_row(
		"DELETE FROM mongo_cdc.sync_leases WHERE target = $1 RETURNING sessions",
		table_id);

	return row && !row->nulls[0] ? mcdc_spi_get_document(row, 0) : NULL;
}
