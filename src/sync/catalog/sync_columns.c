/*
 * sync_columns.c
 *		Access to the catalog tables "sync_columns", "dropped_columns" and
 *		"former_columns".
 */
#include "postgres.h"

#include "sync/catalog/sync_columns.h"
#include "sync/spi/spi_util.h"

#define COLUMNS "name, field, bson_type, metadata"

enum
{
	COL_NAME,
	COL_FIELD,
	COL_BSON_TYPE,
	COL_METADATA
};

/* Converts rows of COLUMNS to McdcSyncColumnRows, in place. */
static List *
read_columns(List *rows)
{
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcSyncColumnRow *column = palloc(sizeof(McdcSyncColumnRow));

		*column =
			(McdcSyncColumnRow){.name = mcdc_spi_get_text(row, COL_NAME),
								.field = mcdc_spi_get_text(row, COL_FIELD),
								.bson_type = mcdc_spi_get_text(row, COL_BSON_TYPE),
								.metadata = mcdc_spi_get_text(row, COL_METADATA)};
		lfirst(cell) = column;
	}
	return rows;
}

List *
mcdc_catalog_list_columns(int32 table_id)
{
	return read_columns(mcdc_spi_query("SELECT " COLUMNS " FROM mongo_cdc.sync_columns"
									   " WHERE target = $1 ORDER BY position",
									   table_id));
}

void
mcdc_catalog_insert_column(int32 table_id, int32 position,
						   const McdcSyncColumnRow *column)
{
	mcdc_spi_query("INSERT INTO mongo_cdc.sync_columns (target, position, " COLUMNS ")"
				   " VALUES ($1, $2, $3, $4, $5, $6)",
				   table_id, position, column->name, column->field, column->bson_type,
				   column->metadata);
}

void
mcdc_catalog_delete_columns(int32 table_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_columns WHERE target = $1", table_id);
}

void
mcdc_catalog_rename_column(int32 table_id, const char *old_name, const char *new_name)
{
	/* A dropped column may have left a row with the new name. */
	mcdc_spi_query(
		"WITH dropped AS (DELETE FROM mongo_cdc.sync_columns WHERE target = $1 AND name = $3)"
		" UPDATE mongo_cdc.sync_columns SET name = $3 WHERE target = $1 AND name = $2",
		table_id, old_name, new_name);
}

void
mcdc_catalog_set_column_bson_type(int32 table_id, const char *name,
								  const char *bson_type)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_columns SET bson_type = $3 WHERE target = $1 AND name = $2",
		table_id, name, bson_type);
}

void
mcdc_catalog_record_dropped_columns(int32 table_id)
{
	mcdc_spi_query(
		"WITH c AS (DELETE FROM mongo_cdc.sync_columns c"
		"  USING mongo_cdc.sync_tables t, pg_event_trigger_dropped_objects() d"
		"  WHERE c.target = $1 AND c.field <> '_id' AND t.id = $1"
		"  AND c.metadata IS NULL"
		"  AND d.classid = 'pg_class'::regclass AND d.objid = t.target"
		"  AND d.address_names[3] = c.name RETURNING c.*)"
		" INSERT INTO mongo_cdc.dropped_columns (target, name, field, bson_type)"
		" SELECT target, name, field, bson_type FROM c",
		table_id);
}

List *
mcdc_catalog_list_dropped_columns(int32 table_id)
{
	return read_columns(mcdc_spi_query(
		"SELECT name, field, bson_type, NULL::text FROM mongo_cdc.dropped_columns"
		" WHERE target = $1 ORDER BY field COLLATE \"C\"",
		table_id));
}

void
mcdc_catalog_restore_dropped_column(int32 table_id, const McdcSyncColumnRow *column)
{
	mcdc_spi_query(
		"WITH d AS (DELETE FROM mongo_cdc.dropped_columns WHERE target = $1 AND field = $3)"
		" INSERT INTO mongo_cdc.sync_columns (target, position, name, field, bson_type)"
		" SELECT $1, max(position) + 1, $2, $3, $4 FROM mongo_cdc.sync_columns WHERE target = $1",
		table_id, column->name, column->field, column->bson_type);
}

void
mcdc_catalog_archive_columns(int32 table_id)
{
	mcdc_spi_query(
		"WITH d AS (DELETE FROM mongo_cdc.dropped_columns WHERE target = $1 RETURNING *)"
		" INSERT INTO mongo_cdc.dropped_columns"
		" SELECT 0, d.name, d.field, d.bson_type, t.target FROM d"
		" JOIN mongo_cdc.sync_tables t ON t.id = $1 JOIN pg_class c ON c.oid = t.target",
		table_id);
	mcdc_spi_query(
		"WITH c AS (DELETE FROM mongo_cdc.sync_columns WHERE target = $1 RETURNING *)"
		" INSERT INTO mongo_cdc.former_columns"
		" SELECT t.target, c.name, c.field, c.bson_type, c.metadata FROM c"
		" JOIN mongo_cdc.sync_tables t ON t.id = $1"
		" JOIN pg_attribute a ON a.attrelid = t.target AND a.attname = c.name",
		table_id);
}

List *
mcdc_catalog_take_former_columns(Oid relid)
{
	return read_columns(
		mcdc_spi_query("DELETE FROM mongo_cdc.former_columns WHERE target = $1"
					   " RETURNING " COLUMNS,
					   relid));
}

List *
mcdc_catalog_list_former_dropped_columns(Oid relid)
{
	/* A column that a user has added again receives its field. */
	return read_columns(mcdc_spi_query(
		"SELECT name, field, bson_type, NULL::text FROM mongo_cdc.dropped_columns"
		" WHERE former_target = $1"
		" AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1 AND attname = name)",
		relid));
}

void
mcdc_catalog_adopt_dropped_columns(Oid relid, int32 table_id)
{
	mcdc_spi_query(
		"WITH d AS (DELETE FROM mongo_cdc.dropped_columns WHERE former_target = $1 RETURNING *)"
		" INSERT INTO mongo_cdc.dropped_columns SELECT $2, name, field, bson_type FROM d"
		" WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1 AND attname = name)",
		relid, table_id);
}

void
mcdc_catalog_rename_former_column(const char *old_name, const char *new_name)
{
	mcdc_spi_query("UPDATE mongo_cdc.former_columns SET name = $2 WHERE name = $1"
				   " AND target IN (SELECT objid FROM pg_event_trigger_ddl_commands())",
				   old_name, new_name);
}

void
mcdc_catalog_delete_dropped_former_columns(void)
{
	/* The catalog of release 1.0 lacks this table. */
	if (mcdc_spi_query_has_rows(
			"SELECT WHERE to_regclass('mongo_cdc.dropped_columns') IS NOT NULL"))
		mcdc_spi_query(
			"WITH d AS (SELECT * FROM pg_event_trigger_dropped_objects()"
			"  WHERE classid = 'pg_class'::regclass),"
			" tables AS (DELETE FROM mongo_cdc.dropped_columns USING d"
			"  WHERE objid = former_target AND objsubid = 0)"
			" INSERT INTO mongo_cdc.dropped_columns"
			" SELECT 0, f.name, f.field, f.bson_type, f.target FROM mongo_cdc.former_columns f"
			" JOIN d ON objid = f.target AND objsubid <> 0 AND address_names[3] = f.name"
			" WHERE f.field <> '_id'");
	mcdc_spi_query(
		"DELETE FROM mongo_cdc.former_columns f USING pg_event_trigger_dropped_objects() d"
		" WHERE d.classid = 'pg_class'::regclass AND d.objid = f.target"
		" AND (d.objsubid = 0 OR d.address_names[3] = f.name)");
}
