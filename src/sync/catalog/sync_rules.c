/*
 * sync_rules.c
 *		Access to the catalog table "sync_rules": one row per call of sync_database().
 */
#include "postgres.h"

#include "sync/catalog/sync_rules.h"
#include "sync/spi/spi_util.h"

List *
mcdc_catalog_list_rules(int32 sync_id)
{
	enum
	{
		COL_ID,
		COL_DATABASE,
		COL_COLLECTIONS,
		COL_SCHEMA,
		COL_OPTIONS,
		COL_START_TIME,
		COL_RESYNC_PENDING
	};
	List *rows = mcdc_spi_query(
		"SELECT id, database, collections, schema, options, since, resync_due"
		" FROM mongo_cdc.sync_rules WHERE sync = $1 ORDER BY id",
		sync_id);
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcSyncRuleRow *rule = palloc(sizeof(McdcSyncRuleRow));

		*rule = (McdcSyncRuleRow){
			.id = mcdc_spi_get_int32(row, COL_ID),
			.sync_id = sync_id,
			.database = mcdc_spi_get_text(row, COL_DATABASE),
			.collections = mcdc_spi_get_text(row, COL_COLLECTIONS),
			.schema = mcdc_spi_get_text(row, COL_SCHEMA),
			.options = mcdc_spi_get_jsonb(row, COL_OPTIONS),
			.start_time = mcdc_spi_get_uint64(row, COL_START_TIME),
			.resync_pending = mcdc_spi_get_bool(row, COL_RESYNC_PENDING)};
		lfirst(cell) = rule;
	}
	return rows;
}

List *
mcdc_catalog_list_sync_ids_of_schema(const char *schema)
{
	return mcdc_spi_int32_list(mcdc_spi_query(
		"SELECT sync FROM mongo_cdc.sync_rules WHERE schema = $1 ORDER BY 1", schema));
}

void
mcdc_catalog_insert_rule(const McdcSyncRuleRow *rule)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_rules (sync, database, collections, schema,"
		" options, since, resync_due) VALUES ($1, $2, $3, $4, $5, $6, $7)",
		rule->sync_id, rule->database, rule->collections, rule->schema, rule->options,
		rule->start_time, rule->resync_pending);
}

void
mcdc_catalog_delete_rule(int32 rule_id)
{
	mcdc_spi_query("WITH removed AS (DELETE FROM mongo_cdc.sync_tables"
				   "  WHERE rule = $1 AND target IS NULL)"
				   " DELETE FROM mongo_cdc.sync_rules WHERE id = $1",
				   rule_id);
}

void
mcdc_catalog_set_rule_state(int32 rule_id, McdcClusterTime start_time,
							bool resync_pending)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.sync_rules SET since = $2, resync_due = $3 WHERE id = $1",
		rule_id, start_time, resync_pending);
}

void
mcdc_catalog_set_rule_options(int32 rule_id, Jsonb *options)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_rules SET options = $2 WHERE id = $1",
				   rule_id, options);
}

void
mcdc_catalog_request_rule_resync(int32 sync_id)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_rules SET resync_due = true WHERE sync = $1",
				   sync_id);
}

void
mcdc_catalog_rename_rule_schema(const char *old_name, const char *new_name)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_rules SET schema = $2 WHERE schema = $1",
				   old_name, new_name);
}

bool
mcdc_catalog_rule_has_collection(int32 sync_id, int32 rule_id, const char *schema,
								 const char *database, const char *collection)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_tables t"
		" JOIN mongo_cdc.sync_rules r ON r.id = t.rule"
		" WHERE t.sync = $1 AND t.database = $2 AND t.collection = $3"
		" AND (r.id = $4 OR (t.target IS NOT NULL OR r.id > $4)"
		"  AND coalesce(r.schema, $2) = coalesce($5, $2))",
		sync_id, database, collection, rule_id, schema);
}
