/*
 * sync_tables.c
 *		Access to the catalog table "sync_tables".
 */
#include "postgres.h"

#include "sync/catalog/sync_tables.h"
#include "sync/spi/spi_util.h"

#define COMMON_COLUMNS                                                                 \
	"id, sync, target, source, rule, database, collection, options, created"

enum
{
	COL_ID,
	COL_SYNC,
	COL_TARGET,
	COL_SOURCE,
	COL_RULE,
	COL_DATABASE,
	COL_COLLECTION,
	COL_OPTIONS,
	COL_CREATED,
	COMMON_COLUMN_COUNT
};

#define SELECT_TABLES "SELECT " COMMON_COLUMNS " FROM mongo_cdc.sync_tables"

#define SELECT_INBOUND_TABLES                                                          \
	"SELECT " COMMON_COLUMNS ", since, key_type, signature, redefined, key_due,"       \
	" evolve_due, resync_due, EXISTS (SELECT FROM mongo_cdc.sync_feeds f"              \
	"  JOIN mongo_cdc.rejects r ON r.feed = f.id WHERE f.target = t.id),"              \
	" EXISTS (SELECT FROM mongo_cdc.sync_misfits m"                                    \
	"  WHERE m.target = t.id AND name <> '' AND writer >= 0 AND count <> 0),"          \
	" EXISTS (SELECT FROM mongo_cdc.sync_misfits m"                                    \
	"  WHERE m.target = t.id AND name = '' AND writer = 0), unwind_paths"              \
	" FROM mongo_cdc.sync_tables t WHERE target IS NOT NULL"

static McdcSyncTableRow
read_common_columns(const McdcSpiRow *row)
{
	return (McdcSyncTableRow){.id = mcdc_spi_get_int32(row, COL_ID),
							  .sync_id = mcdc_spi_get_int32(row, COL_SYNC),
							  .target = mcdc_spi_get_oid(row, COL_TARGET),
							  .source = mcdc_spi_get_oid(row, COL_SOURCE),
							  .rule_id = mcdc_spi_get_int32(row, COL_RULE),
							  .database = mcdc_spi_get_text(row, COL_DATABASE),
							  .collection = mcdc_spi_get_text(row, COL_COLLECTION),
							  .options = mcdc_spi_get_jsonb(row, COL_OPTIONS),
							  .created = mcdc_spi_get_bool(row, COL_CREATED)};
}

/* Converts the result of SELECT_TABLES to McdcSyncTableRows, in place. */
static List *
read_tables(List *rows)
{
	ListCell *cell;

	foreach(cell, rows)
	{
		McdcSyncTableRow *table = palloc(sizeof(McdcSyncTableRow));

		*table = read_common_columns(lfirst(cell));
		lfirst(cell) = table;
	}
	return rows;
}

/* Converts the result of SELECT_INBOUND_TABLES to McdcInboundTableRows, in place. */
static List *
read_inbound_tables(List *rows)
{
	enum
	{
		COL_START_TIME = COMMON_COLUMN_COUNT,
		COL_KEY_TYPE,
		COL_SIGNATURE,
		COL_REDEFINED,
		COL_PRIMARY_KEY_PENDING,
		COL_EVOLUTION_PENDING,
		COL_RESYNC_PENDING,
		COL_HAS_REJECTS,
		COL_HAS_MISMATCHES,
		COL_HAS_ROW_COUNTER,
		COL_UNWIND_PATHS
	};
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcInboundTableRow *inbound = palloc(sizeof(McdcInboundTableRow));

		inbound->table = read_common_columns(row);
		inbound->state = (McdcInboundTableState){
			.start_time = mcdc_spi_get_uint64(row, COL_START_TIME),
			.key_type = mcdc_spi_get_text(row, COL_KEY_TYPE),
			.mapping_signature = mcdc_spi_get_text(row, COL_SIGNATURE),
			.redefined = mcdc_spi_get_bool(row, COL_REDEFINED),
			.primary_key_pending = mcdc_spi_get_bool(row, COL_PRIMARY_KEY_PENDING),
			.evolution_pending = mcdc_spi_get_bool(row, COL_EVOLUTION_PENDING),
			.resync_pending = mcdc_spi_get_bool(row, COL_RESYNC_PENDING)};
		inbound->unwind_paths = mcdc_spi_get_text(row, COL_UNWIND_PATHS);
		inbound->has_rejects = mcdc_spi_get_bool(row, COL_HAS_REJECTS);
		inbound->has_mismatches = mcdc_spi_get_bool(row, COL_HAS_MISMATCHES);
		inbound->has_row_counter = mcdc_spi_get_bool(row, COL_HAS_ROW_COUNTER);
		lfirst(cell) = inbound;
	}
	return rows;
}

List *
mcdc_catalog_list_tables(int32 sync_id, bool include_removed)
{
	return read_tables(mcdc_spi_query(
		SELECT_TABLES " WHERE sync = $1 AND ($2 OR target IS NOT NULL) ORDER BY id",
		sync_id, include_removed));
}

List *
mcdc_catalog_list_declared_tables(int32 sync_id)
{
	return read_tables(mcdc_spi_query(
		SELECT_TABLES " WHERE sync = $1 AND rule IS NULL ORDER BY id", sync_id));
}

McdcSyncTableRow *
mcdc_catalog_get_table_by_target(Oid relid)
{
	return mcdc_spi_first_row(
		read_tables(mcdc_spi_query(SELECT_TABLES " WHERE target = $1", relid)));
}

bool
mcdc_catalog_is_one_time_snapshot_target(Oid relid)
{
	return mcdc_spi_query_has_rows("SELECT FROM mongo_cdc.sync_tables WHERE target = $1"
								   " AND options->>'scan_startup_mode' = 'snapshot'",
								   relid);
}

bool
mcdc_catalog_sync_has_target_named(int32 sync_id, const char *name)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_tables WHERE sync = $1 AND target::text = $2",
		sync_id, name);
}

void
mcdc_catalog_set_table_options(int32 table_id, Jsonb *options)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_tables SET options = $2 WHERE id = $1",
				   table_id, options);
}

void
mcdc_catalog_request_resync(int32 sync_id, int32 table_id)
{
	mcdc_spi_query(
		"WITH rules AS (UPDATE mongo_cdc.sync_rules SET resync_due = true"
		"  WHERE sync = $1 AND $2 = 0)"
		" UPDATE mongo_cdc.sync_tables t SET resync_due = true, resync_asked = true"
		" WHERE sync = $1 AND target IS NOT NULL AND ($2 IN (id, 0) OR EXISTS ("
		"  SELECT FROM mongo_cdc.sync_tables p WHERE p.id = $2"
		"  AND (p.rule, p.database, p.collection) = (t.rule, t.database, t.collection)"
		"  AND starts_with(t.unwind_paths, coalesce(p.unwind_paths || ',', ''))))",
		sync_id, table_id);
}

void
mcdc_catalog_remove_table(int32 table_id)
{
	mcdc_spi_query(
		"WITH declared AS (DELETE FROM mongo_cdc.sync_tables WHERE id = $1 AND rule IS NULL)"
		" UPDATE mongo_cdc.sync_tables SET target = NULL WHERE id = $1 AND rule IS NOT NULL",
		table_id);
}

void
mcdc_catalog_delete_table(int32 table_id)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_tables WHERE id = $1", table_id);
}

List *
mcdc_catalog_list_inbound_tables(int32 sync_id)
{
	return read_inbound_tables(
		mcdc_spi_query(SELECT_INBOUND_TABLES " AND sync = $1 ORDER BY id", sync_id));
}

McdcInboundTableRow *
mcdc_catalog_get_inbound_table(int32 table_id)
{
	return mcdc_spi_first_row(read_inbound_tables(
		mcdc_spi_query(SELECT_INBOUND_TABLES " AND id = $1", table_id)));
}

int32
mcdc_catalog_find_streaming_table(int32 sync_id)
{
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT id FROM mongo_cdc.sync_tables WHERE sync = $1 AND target IS NOT NULL"
		" AND options->>'scan_startup_mode' <> 'snapshot' LIMIT 1",
		sync_id);

	return row ? mcdc_spi_get_int32(row, 0) : 0;
}

Oid
mcdc_catalog_find_overlapping_target(Oid relid)
{
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT target FROM mongo_cdc.sync_tables t JOIN mongo_cdc.syncs s ON s.id = t.sync"
		" WHERE NOT outbound AND target <> $1 AND (target IN (SELECT pg_partition_ancestors($1))"
		"  OR $1 IN (SELECT pg_partition_ancestors(target)))",
		relid);

	return row ? mcdc_spi_get_oid(row, 0) : InvalidOid;
}

List *
mcdc_catalog_list_child_paths(int32 table_id)
{
	List *rows = mcdc_spi_query(
		"SELECT c.unwind_paths FROM mongo_cdc.sync_tables t"
		" JOIN mongo_cdc.sync_tables c USING (sync, rule, database, collection)"
		" WHERE t.id = $1 AND c.unwind_paths IS NOT NULL",
		table_id);
	ListCell *cell;

	foreach(cell, rows)
		lfirst(cell) = (void *) mcdc_spi_get_text(lfirst(cell), 0);
	return rows;
}

int32
mcdc_catalog_insert_inbound_table(const McdcSyncTableRow *table,
								  McdcClusterTime start_time, const char *unwind_paths)
{
	return mcdc_spi_get_int32(
		mcdc_spi_query_row(
			"INSERT INTO mongo_cdc.sync_tables (sync, target, source, rule,"
			" database, collection, options, created, since, unwind_paths)"
			" VALUES ($1, $2, $3, nullif($4, 0), $5, $6, $7, $8, $9, $10) RETURNING id",
			table->sync_id, table->target, table->source, table->rule_id,
			table->database, table->collection, table->options, table->created,
			start_time, unwind_paths),
		0);
}

void
mcdc_catalog_update_inbound_table(int32 table_id, const McdcInboundTableState *state)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_tables SET since = $2, key_type = $3,"
				   " signature = $4, key_due = $5, evolve_due = $6, resync_due = $7,"
				   " redefined = $8 WHERE id = $1",
				   table_id, state->start_time, state->key_type,
				   state->mapping_signature, state->primary_key_pending,
				   state->evolution_pending, state->resync_pending, state->redefined);
}

void
mcdc_catalog_invalidate_mapping_signature(int32 table_id, const char *column_name)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_tables SET signature = $3 WHERE id = $1"
				   " AND (source IS NOT NULL OR $2 IN ("
				   "  SELECT name FROM mongo_cdc.sync_columns WHERE target = $1))",
				   table_id, column_name, MCDC_INVALID_MAPPING_SIGNATURE);
}

void
mcdc_catalog_request_table_scan(int32 table_id)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_tables SET evolve_due = true WHERE id = $1"
		" AND (source IS NULL OR id IN (SELECT target FROM mongo_cdc.sync_misfits))",
		table_id);
}

McdcOutboundTableRow
mcdc_catalog_get_outbound_table(int32 table_id)
{
	enum
	{
		COL_COPY_LSN = COMMON_COLUMN_COUNT,
		COL_SIGNATURE,
		COL_RESYNC_PENDING
	};
	const McdcSpiRow *row =
		mcdc_spi_query_row("SELECT " COMMON_COLUMNS ", since, signature, resync_due"
						   " FROM mongo_cdc.sync_tables WHERE id = $1",
						   table_id);

	if (row == NULL)
		elog(ERROR, "could not find row %d of sync_tables", table_id);
	return (McdcOutboundTableRow){.table = read_common_columns(row),
								  .copy_lsn = mcdc_spi_get_uint64(row, COL_COPY_LSN),
								  .signature = mcdc_spi_get_text(row, COL_SIGNATURE),
								  .resync_pending =
									  mcdc_spi_get_bool(row, COL_RESYNC_PENDING)};
}

bool
mcdc_catalog_is_outbound_target(const char *server_name, const char *database,
								const char *collection)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_tables t JOIN mongo_cdc.syncs s ON s.id = t.sync"
		" WHERE outbound AND server = $1 AND database = $2 AND collection = $3",
		server_name, database, collection);
}

void
mcdc_catalog_insert_outbound_table(const McdcSyncTableRow *table, const char *signature)
{
	mcdc_spi_query(
		"WITH t AS (INSERT INTO mongo_cdc.sync_tables"
		" (sync, source, target, database, collection, options, signature, resync_due)"
		" VALUES ($1, $2, $3, $4, $5, $6, $7, true) RETURNING id)"
		" INSERT INTO mongo_cdc.sync_feeds (target, database, collection, state, since, replacing)"
		" SELECT id, $4, $5, 'streaming', 0, false FROM t",
		table->sync_id, table->source, table->target, table->database,
		table->collection, table->options, signature);
}

void
mcdc_catalog_update_outbound_table(int32 table_id, const char *signature,
								   XLogRecPtr copy_lsn)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_tables SET signature = $2, since = $3,"
				   " resync_due = false WHERE id = $1",
				   table_id, signature, copy_lsn);
}

bool
mcdc_catalog_schedule_outbound_resync(int32 table_id, bool needed,
									  bool *requested_by_user)
{
	enum
	{
		COL_RESYNC_PENDING,
		COL_REQUESTED_BY_USER
	};
	const McdcSpiRow *row = mcdc_spi_query_row(
		"UPDATE mongo_cdc.sync_tables SET resync_due = resync_due OR $2,"
		" resync_asked = resync_asked AND (resync_due OR NOT $2)"
		" WHERE id = $1 RETURNING resync_due, resync_asked",
		table_id, needed);

	*requested_by_user = mcdc_spi_get_bool(row, COL_REQUESTED_BY_USER);
	return mcdc_spi_get_bool(row, COL_RESYNC_PENDING);
}

void
mcdc_catalog_invalidate_outbound_column(int32 table_id, const char *column_name)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_tables SET signature = jsonb_set("
		" signature::jsonb, ARRAY['columns', $2], 'null', false) WHERE id = $1",
		table_id, column_name);
}
