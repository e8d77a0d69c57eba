/*
 * sync_slots.c
 *		Access to the catalog table "sync_slots".
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "utils/lsyscache.h"

#include "sync/catalog/sync_slots.h"
#include "sync/spi/spi_util.h"

McdcSyncSlotRow *
mcdc_catalog_get_valid_slot(int32 sync_id)
{
	enum
	{
		COL_SLOT_NAME,
		COL_CONFIRMED_LSN
	};
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT slot_name::text, s.confirmed_lsn"
		" FROM mongo_cdc.sync_slots s JOIN pg_replication_slots USING (slot_name)"
		" WHERE sync = $1 AND database = current_database() AND plugin = 'pgoutput'"
		" AND wal_status <> 'lost' AND confirmed_flush_lsn IS NOT NULL",
		sync_id);
	McdcSyncSlotRow *slot;

	if (row == NULL)
		return NULL;
	slot = palloc(sizeof(McdcSyncSlotRow));
	slot->slot_name = mcdc_spi_get_text(row, COL_SLOT_NAME);
	slot->confirmed_lsn = mcdc_spi_get_uint64(row, COL_CONFIRMED_LSN);
	return slot;
}

bool
mcdc_catalog_assign_slot(int32 sync_id, const char *slot_name)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_slots WHERE sync = $1", sync_id);
	return mcdc_spi_query_has_rows("INSERT INTO mongo_cdc.sync_slots VALUES ($1, $2)"
								   " ON CONFLICT (slot_name) DO NOTHING RETURNING true",
								   sync_id, slot_name);
}

void
mcdc_catalog_set_slot_lsn(int32 sync_id, XLogRecPtr lsn)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_slots SET confirmed_lsn = $2 WHERE sync = $1",
				   sync_id, lsn);
}

void
mcdc_catalog_unassign_slot(const char *publication_name)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_slots WHERE 'mongo_cdc_' || sync = $1",
				   publication_name);
}

bool
mcdc_catalog_slot_is_assigned(const char *slot_name)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_slots WHERE slot_name = $1", slot_name);
}

bool
mcdc_catalog_has_sync_slots(void)
{
	return OidIsValid(mcdc_get_syncs_relid()) &&
		   OidIsValid(
			   get_relname_relid("sync_slots", get_namespace_oid("mongo_cdc", false)));
}
