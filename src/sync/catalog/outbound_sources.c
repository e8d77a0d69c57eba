/*
 * outbound_sources.c
 *		Joins of "sync_tables" with the system catalogs, for outbound syncs.
 */
#include "postgres.h"

#include "sync/catalog/outbound_sources.h"
#include "sync/spi/spi_util.h"

List *
mcdc_catalog_list_replication_edges(void)
{
	enum
	{
		COL_OUTBOUND,
		COL_LOCAL_ROOT,
		COL_ADDRESS,
		COL_DATABASE,
		COL_COLLECTION,
		COL_SOURCE
	};
	List *rows = mcdc_spi_query(
		"SELECT outbound, coalesce(pg_partition_root(local_relid), local_relid),"
		" coalesce(("
		"  SELECT lower(substring(option_value FROM '^(?:.*://)?([^/?]*)'))"
		"  FROM pg_foreign_server, pg_options_to_table(srvoptions)"
		"  WHERE srvname = server AND lower(option_name) IN ('uri', 'hosts') LIMIT 1"
		" ), server), database, collection, source"
		" FROM mongo_cdc.sync_tables t JOIN mongo_cdc.syncs s ON s.id = t.sync,"
		"  LATERAL (SELECT CASE WHEN outbound THEN source ELSE target END) l (local_relid)"
		" WHERE local_relid IS NOT NULL"
		" AND EXISTS (SELECT FROM mongo_cdc.syncs WHERE outbound)");
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcReplicationEdgeRow *edge = palloc(sizeof(McdcReplicationEdgeRow));

		*edge = (McdcReplicationEdgeRow){
			.outbound = mcdc_spi_get_bool(row, COL_OUTBOUND),
			.local_root = mcdc_spi_get_oid(row, COL_LOCAL_ROOT),
			.server_address = mcdc_spi_get_text(row, COL_ADDRESS),
			.database = mcdc_spi_get_text(row, COL_DATABASE),
			.collection = mcdc_spi_get_text(row, COL_COLLECTION),
			.source = mcdc_spi_get_oid(row, COL_SOURCE)};
		lfirst(cell) = edge;
	}
	return rows;
}

List *
mcdc_catalog_list_wrongly_published_tables(int32 sync_id, Oid publication)
{
	return mcdc_spi_oid_list(mcdc_spi_query(
		"SELECT prrelid FROM pg_publication_rel WHERE prpubid = $2"
		" AND (prqual IS NOT NULL OR prattrs IS NOT NULL OR prrelid NOT IN"
		"  (SELECT source FROM mongo_cdc.sync_tables WHERE sync = $1))",
		sync_id, publication));
}

List *
mcdc_catalog_resync_unpublished_sources(int32 sync_id, Oid publication)
{
	return mcdc_spi_oid_list(
		mcdc_spi_query("WITH unpublished AS ("
					   "  UPDATE mongo_cdc.sync_tables SET resync_due = true"
					   "  WHERE sync = $1 AND source NOT IN"
					   "   (SELECT prrelid FROM pg_publication_rel WHERE prpubid = $2)"
					   "  RETURNING source"
					   ") SELECT DISTINCT source FROM unpublished",
					   sync_id, publication));
}

bool
mcdc_catalog_sources_are_published(int32 sync_id, const char *publication_name)
{
	return !mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_tables WHERE sync = $1 AND source NOT IN ("
		" SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid"
		" WHERE pubname = $2 AND prqual IS NULL AND prattrs IS NULL)",
		sync_id, publication_name);
}

Oid
mcdc_catalog_find_unshared_publication_rel(int32 table_id, const char *publication_name)
{
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid"
		" JOIN mongo_cdc.sync_tables t ON t.source = prrelid"
		" WHERE pubname = $1 AND t.id = $2 AND NOT EXISTS (SELECT FROM mongo_cdc.sync_tables"
		"  WHERE sync = t.sync AND source = t.source AND id <> t.id)",
		publication_name, table_id);

	return row ? mcdc_spi_get_oid(row, 0) : InvalidOid;
}

List *
mcdc_catalog_list_sync_publications(void)
{
	return mcdc_spi_oid_list(mcdc_spi_query(
		"SELECT p.oid FROM mongo_cdc.syncs JOIN pg_publication p ON pubname = 'mongo_cdc_' || id"
		" JOIN pg_roles r ON r.oid = pubowner WHERE outbound AND rolsuper"));
}
