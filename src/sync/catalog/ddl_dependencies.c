/*
 * ddl_dependencies.c
 *		Finds the catalog rows that the current DDL command affects.
 */
#include "postgres.h"

#include "sync/catalog/ddl_dependencies.h"
#include "sync/spi/spi_util.h"

/* Each query below returns the first two of these columns, or more. */
enum
{
	COL_SYNC,
	COL_ID,
	COL_DROPPED_OBJECT,
	COL_SOURCE,
	COL_TARGET,
	COL_CREATED,
	COL_SOURCE_AFFECTED
};

/* Converts "rows" to McdcDependentRows, in place. */
static List *
read_dependents(List *rows)
{
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcDependentRow *dependent = palloc0(sizeof(McdcDependentRow));

		dependent->sync_id = mcdc_spi_get_int32(row, COL_SYNC);
		dependent->id = mcdc_spi_get_int32(row, COL_ID);
		if (row->column_count > COL_DROPPED_OBJECT)
			dependent->dropped_object = mcdc_spi_get_text(row, COL_DROPPED_OBJECT);
		if (row->column_count > COL_SOURCE)
		{
			dependent->source = mcdc_spi_get_oid(row, COL_SOURCE);
			dependent->target = mcdc_spi_get_oid(row, COL_TARGET);
			dependent->created = mcdc_spi_get_bool(row, COL_CREATED);
			dependent->source_affected = mcdc_spi_get_bool(row, COL_SOURCE_AFFECTED);
		}
		lfirst(cell) = dependent;
	}
	return rows;
}

List *
mcdc_catalog_list_tables_containing(Oid relid)
{
	return read_dependents(
		mcdc_spi_query("SELECT sync, id FROM mongo_cdc.sync_tables WHERE target IN ("
					   " SELECT $1::regclass UNION SELECT pg_partition_ancestors($1))",
					   relid));
}

List *
mcdc_catalog_list_altered_tables(bool recurse)
{
	/*
	 * The join with "syncs" skips tables whose sync does not exist yet, because a
	 * parallel restore may load "sync_tables" first.
	 */
	return read_dependents(mcdc_spi_query(
		"WITH RECURSIVE altered (id, by_index) AS ("
		"  SELECT coalesce(indrelid, objid), indrelid IS NOT NULL"
		"  FROM pg_event_trigger_ddl_commands()"
		"  LEFT JOIN pg_index ON indexrelid = objid AND indisunique"
		"  WHERE classid = 'pg_class'::regclass"
		" UNION SELECT inhrelid, by_index FROM altered JOIN pg_inherits ON inhparent = id AND $1)"
		" SELECT DISTINCT t.sync, t.id, NULL::text, t.source, t.target, t.created,"
		"  t.source = a.id FROM altered a"
		" JOIN mongo_cdc.sync_tables t ON a.id = t.target OR a.id = t.source AND NOT by_index"
		" JOIN mongo_cdc.syncs s ON s.id = t.sync ORDER BY 1, 2",
		recurse));
}

List *
mcdc_catalog_list_targets_related_to_ddl(void)
{
	return read_dependents(mcdc_spi_query(
		"WITH RECURSIVE altered (id) AS ("
		"  SELECT coalesce(indrelid, objid) FROM pg_event_trigger_ddl_commands()"
		"  LEFT JOIN pg_index ON indexrelid = objid WHERE classid = 'pg_class'::regclass),"
		" related (id) AS (TABLE altered"
		"  UNION SELECT confrelid FROM altered JOIN pg_constraint ON conrelid = id"
		"   WHERE contype = 'f'"
		"  UNION SELECT inhrelid FROM related JOIN pg_inherits ON inhparent = id)"
		" SELECT sync, id, NULL::text, source, target, created, false"
		" FROM mongo_cdc.sync_tables WHERE target IN (SELECT id::regclass FROM related"
		"  UNION SELECT pg_partition_ancestors(id) FROM related) ORDER BY 1, 2"));
}

List *
mcdc_catalog_list_sync_ids_of_altered_type(void)
{
	return mcdc_spi_int32_list(mcdc_spi_query(
		"WITH RECURSIVE containers (catalog, id) AS ("
		"  SELECT classid, objid FROM pg_event_trigger_ddl_commands()"
		" UNION SELECT classid, objid FROM containers JOIN pg_depend"
		"  ON refclassid = 'pg_type'::regclass AND refobjid = CASE catalog"
		"   WHEN 'pg_type'::regclass THEN id"
		"   WHEN 'pg_class'::regclass THEN (SELECT reltype FROM pg_class WHERE oid = id) END)"
		" SELECT DISTINCT t.sync FROM containers c JOIN mongo_cdc.sync_tables t"
		"  ON c.catalog = 'pg_class'::regclass AND c.id IN (t.source, t.target) ORDER BY 1"));
}

List *
mcdc_catalog_list_new_partitions_without_key(void)
{
	return mcdc_spi_oid_list(mcdc_spi_query(
		"SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands()"
		" JOIN pg_class c ON c.oid = objid AND classid = 'pg_class'::regclass"
		" JOIN mongo_cdc.sync_tables t ON source IN (SELECT pg_partition_ancestors(objid))"
		" JOIN mongo_cdc.syncs s ON s.id = t.sync"
		" WHERE relkind = 'r' AND CASE WHEN outbound THEN"
		"  string_to_array(rtrim(signature::jsonb ->> 'key'), ' ') <@ ("
		"   SELECT string_to_array(string_agg(quote_ident(attname), ' '), ' ')"
		"   FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid"
		"   WHERE conrelid = objid AND contype = 'p' AND NOT condeferrable"
		"    AND attnum = ANY (conkey)) IS NOT TRUE END"));
}

List *
mcdc_catalog_list_syncs_of_dropped_servers(void)
{
	return read_dependents(mcdc_spi_query(
		"SELECT s.id, s.id, d.object_identity FROM pg_event_trigger_dropped_objects() d"
		" JOIN mongo_cdc.syncs s ON s.server = d.object_name"
		" WHERE d.object_type = 'server' ORDER BY 1"));
}

List *
mcdc_catalog_list_dropped_tables(void)
{
	return read_dependents(mcdc_spi_query(
		"SELECT t.sync, t.id, min(d.object_identity) FILTER (WHERE d.objsubid = 0),"
		"  t.source, t.target, t.created, bool_and(d.objid IS DISTINCT FROM t.target)"
		" FROM pg_event_trigger_dropped_objects() d"
		" JOIN mongo_cdc.sync_tables t ON d.objid IN (t.source, t.target)"
		" WHERE d.classid = 'pg_class'::regclass GROUP BY t.id ORDER BY 1, 2"));
}

List *
mcdc_catalog_list_rules_of_dropped_schemas(void)
{
	return read_dependents(mcdc_spi_query(
		"SELECT r.sync, r.id, d.object_identity FROM pg_event_trigger_dropped_objects() d"
		" JOIN mongo_cdc.sync_rules r ON r.schema = d.object_name"
		" WHERE d.object_type = 'schema' ORDER BY 1"));
}

List *
mcdc_catalog_list_locked_targets(void)
{
	return mcdc_spi_oid_list(mcdc_spi_query(
		"SELECT relation FROM pg_locks JOIN mongo_cdc.sync_tables ON target = relation"
		" WHERE pid = pg_backend_pid() AND locktype = 'relation'"
		" AND mode = 'AccessExclusiveLock'"));
}

List *
mcdc_catalog_list_locked_outbound_tables(void)
{
	return read_dependents(mcdc_spi_query(
		"SELECT DISTINCT t.sync, t.id FROM pg_locks l,"
		" LATERAL (SELECT l.relation::regclass"
		"  UNION SELECT pg_partition_ancestors(l.relation)) a (relid)"
		" JOIN mongo_cdc.sync_tables t ON t.source = a.relid"
		" JOIN mongo_cdc.syncs s ON s.id = t.sync"
		" WHERE outbound AND l.pid = pg_backend_pid() AND l.locktype = 'relation'"
		"  AND l.mode = 'AccessExclusiveLock' ORDER BY 1, 2"));
}

List *
mcdc_catalog_list_target_relids(void)
{
	return mcdc_spi_oid_list(mcdc_spi_query(
		"SELECT t.target FROM mongo_cdc.sync_tables t JOIN mongo_cdc.syncs s ON s.id = t.sync"
		" WHERE NOT s.outbound AND t.target IS NOT NULL"));
}
