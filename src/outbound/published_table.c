/*
 * published_table.c
 *		Adds a table to an outbound sync, and detects changes of its definition.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "convert/json/json.h"
#include "outbound/lease_acquisition.h"
#include "outbound/loop_detection.h"
#include "outbound/published_table.h"
#include "outbound/wal/replication_slot.h"
#include "schema/transform_options.h"
#include "sync/catalog/sync_tables.h"
#include "sync/spi/spi_util.h"

/*
 * Returns the enum labels and the composite attribute names of all types that the
 * mapped columns contain, in either table.
 */
static Jsonb *
build_type_signature(const McdcAttributeMapping *mapping)
{
	return mcdc_spi_get_jsonb(
		mcdc_spi_query_row(
			"WITH RECURSIVE used (id) AS ("
			"  SELECT unnest(ARRAY[s.atttypid, t.atttypid])"
			"  FROM pg_attribute s JOIN pg_attribute t USING (attname)"
			"  WHERE s.attrelid = $1 AND t.attrelid = $2 AND t.attnum > 0"
			" UNION SELECT part FROM used JOIN pg_type ON oid = id, LATERAL ("
			"  VALUES (typelem), (typbasetype)"
			"  UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid"
			"  UNION ALL SELECT rngsubtype FROM pg_range WHERE id IN (rngtypid, rngmultitypid)"
			" ) p (part))"
			" SELECT coalesce(jsonb_object_agg(id::text, form), '{}') FROM ("
			"  SELECT e.oid, enumlabel::text FROM used JOIN pg_enum e ON enumtypid = id"
			"  UNION ALL SELECT id, string_agg(quote_ident(attname), ' ' ORDER BY attnum)"
			"  FROM used JOIN pg_type ON oid = id JOIN pg_attribute ON attrelid = typrelid"
			"  GROUP BY id) f (id, form)",
			mapping->source_relid, mapping->target->relid),
		0);
}

/* Returns the transforms, own or inherited, of each column that has any. */
static Jsonb *
build_transform_signature(const McdcForeignTable *table)
{
	StringInfoData transforms = mcdc_open_doc();

	for (int i = 0; i < table->ncolumns; i++)
	{
		bson_value_t text = mcdc_make_cstring_value(
			mcdc_describe_column_transforms(&table->columns[i]));

		if (text.value.v_utf8.len > 0)
			mcdc_append_field(&transforms, table->columns[i].name, &text);
	}
	return mcdc_doc_to_jsonb(mcdc_close_doc(&transforms));
}

/*
 * Returns the signature of "mapping": a JSON object with the parts of both table
 * definitions that determine the documents.  It is stored in sync_tables, so changing
 * its format would cause a copy of every table.
 *
 * ALTER COLUMN TYPE ... USING and ATTACH PARTITION change rows without logging them,
 * but each updates a catalog row, whose xmin is in "versions" or "partitions".  SET
 * DEFAULT and GRANT also update a column's row, so a new xmin requires a copy only if
 * the table was also rewritten, which "files" shows.
 */
static char *
build_signature(const McdcAttributeMapping *mapping)
{
	StringInfoData key;
	ListCell *cell;

	initStringInfo(&key);
	foreach(cell, mapping->key)
		appendStringInfo(&key, "%s ",
						 quote_identifier(((McdcColumn *) lfirst(cell))->name));
	return mcdc_spi_get_text(
		mcdc_spi_query_row(
			"SELECT jsonb_build_object('key', $3, 'types', $4, 'columns', ("
			"  SELECT jsonb_object_agg(attname,"
			"   concat_ws(' ', t.atttypid, t.atttypmod, t.attfdwoptions,"
			"    s.attnum, s.atttypid, s.atttypmod, $5 ->> attname::text))"
			"  FROM pg_attribute s JOIN pg_attribute t USING (attname)"
			"  WHERE s.attrelid = $1 AND t.attrelid = $2 AND t.attnum > 0"
			"   AND NOT t.attisdropped"
			" ), 'versions', ("
			"  SELECT jsonb_object_agg(attname, s.xmin::text)"
			"  FROM pg_attribute s JOIN pg_attribute t USING (attname)"
			"  WHERE s.attrelid = $1 AND t.attrelid = $2 AND t.attnum > 0"
			" ), 'files', ("
			"  SELECT jsonb_object_agg(oid::text, relfilenode) FROM pg_class"
			"  WHERE oid IN (SELECT $1 UNION SELECT relid::oid FROM pg_partition_tree($1))"
			" ), 'partitions', ("
			"  SELECT coalesce(jsonb_object_agg(inhrelid::text, i.xmin::text), '{}')"
			"  FROM pg_partition_tree($1) JOIN pg_inherits i ON inhrelid = relid"
			"  WHERE level > 0))::text",
			mapping->source_relid, mapping->target->relid, key.data,
			build_type_signature(mapping), build_transform_signature(mapping->target)),
		0);
}

/* Raises an error if a column in "stored_signature" is now only in the target. */
static void
check_no_mapped_column_removed(const McdcPublishedTable *table,
							   const char *stored_signature)
{
	const McdcAttributeMapping *mapping = table->apply_state.mapping;
	McdcSpiRow *removed_column = mcdc_spi_query_row(
		"SELECT attname::text FROM pg_attribute WHERE attrelid = $1"
		" AND $2::jsonb -> 'columns' ? attname AND NOT $3::jsonb -> 'columns' ? attname",
		mapping->target->relid, stored_signature, table->signature);

	if (removed_column != NULL)
		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
			errmsg("column \"%s\" of table %s is synced to MongoDB",
				   mcdc_spi_get_text(removed_column, 0),
				   mcdc_get_qualified_name(mapping->source_relid)),
			errhint(
				"Drop it in foreign table %s first. To rename it, pause the sync and rename both.",
				mcdc_get_qualified_name(mapping->target->relid)));
}

/* Sets signature_is_stored, redefined and new_partitions of "table". */
static void
compare_signatures(McdcPublishedTable *table, const char *stored_signature)
{
	ListCell *cell;

	table->signature_is_stored = strcmp(stored_signature, table->signature) == 0;
	if (table->signature_is_stored)
		return;
	check_no_mapped_column_removed(table, stored_signature);
	table->redefined = !mcdc_spi_get_bool(
		mcdc_spi_query_row(
			"SELECT $1::jsonb @> ($2::jsonb - '{partitions,types,versions,files}'::text[])"
			" AND ($1::jsonb -> 'versions' @> ($2::jsonb -> 'versions')"
			"  OR $2::jsonb -> 'files' @> ($1::jsonb -> 'files'))"
			" AND $2::jsonb -> 'types' @> ($1::jsonb -> 'types')"
			" AND $2::jsonb -> 'partitions' @> ($1::jsonb -> 'partitions')",
			stored_signature, table->signature),
		0);
	foreach(cell,
			mcdc_spi_query(
				"SELECT k::oid FROM jsonb_object_keys($2::jsonb -> 'partitions') k"
				" WHERE NOT $1::jsonb -> 'partitions' ? k",
				stored_signature, table->signature))
		table->new_partitions = lappend_oid(
			table->new_partitions, mcdc_spi_get_oid((McdcSpiRow *) lfirst(cell), 0));
}

static bool
options_equal(const McdcOptions *a, const McdcOptions *b)
{
	for (int i = 0; i < MCDC_NUM_OPTIONS; i++)
	{
		if (a->values[i] && b->values[i] ? strcmp(a->values[i], b->values[i]) != 0 :
										   a->values[i] != b->values[i])
			return false;
	}
	return true;
}

bool
mcdc_table_definitions_equal(const McdcPublishedTable *a, const McdcPublishedTable *b)
{
	return options_equal(a->apply_state.mapping->target->options,
						 b->apply_state.mapping->target->options) &&
		   mcdc_spi_get_bool(
			   mcdc_spi_query_row("SELECT $1::jsonb - 'files' = $2::jsonb - 'files'",
								  a->signature, b->signature),
			   0);
}

/*
 * Raises an error unless "target" still names "collection" in "database".  A copy into
 * another collection would delete its documents.
 */
static void
check_collection_name_unchanged(const McdcForeignTable *target, const char *database,
								const char *collection)
{
	if (strcmp(target->selector.database.text, database) != 0 ||
		strcmp(target->selector.collection.text, collection) != 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"cannot change the collection of foreign table %s while it is synced to \"%s.%s\"",
				mcdc_get_qualified_name(target->relid), database, collection),
			errhint(
				"Remove it from the sync with mongo_cdc.remove_table(), and add it again."));
}

McdcPublishedTable *
mcdc_load_published_table(int32 table_id)
{
	McdcPublishedTable *table = palloc0(sizeof(McdcPublishedTable));
	McdcOutboundTableRow row = mcdc_catalog_get_outbound_table(table_id);
	McdcAttributeMapping *mapping = mcdc_build_attribute_mapping(
		row.table.source, row.table.target, row.table.options);

	check_collection_name_unchanged(mapping->target, row.table.database,
									row.table.collection);
	table->id = table_id;
	table->apply_state.mapping = mapping;
	table->apply_state.copy_snapshot.start_lsn = row.copy_lsn;
	table->resync_pending = row.resync_pending;
	table->signature = build_signature(mapping);
	compare_signatures(table, row.signature);
	return table;
}

void
mcdc_record_completed_copy(McdcPublishedTable *table)
{
	mcdc_catalog_update_outbound_table(table->id, table->signature,
									   table->apply_state.copy_snapshot.start_lsn);
	table->signature_is_stored = true;
	table->resync_pending = table->redefined = false;
	table->new_partitions = NIL;
}

void
mcdc_set_conversion_settings(void)
{
	static const char *const settings[][2] = {
		{"client_encoding", "UTF8"}, {"timezone", "UTC"},
		{"datestyle", "ISO"},		 {"intervalstyle", "postgres"},
		{"extra_float_digits", "1"}, {"bytea_output", "hex"}};

	for (int i = 0; i < lengthof(settings); i++)
		mcdc_set_local_guc(settings[i][0], settings[i][1]);
}

/* Raises an error if the collection has documents and existing_rows is "refuse". */
static void
check_existing_documents(const McdcAttributeMapping *mapping)
{
	const McdcForeignTable *target = mapping->target;
	McdcSink *sink = mcdc_create_mapping_sink(
		mapping, mcdc_get_connection(target->server_id, GetUserId()), NULL);

	if (mcdc_option_equals(target->options, MCDC_OPT_EXISTING_ROWS, "refuse") &&
		!mcdc_write_target_is_empty(mcdc_sink_get_write_target(sink)))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("collection \"%s.%s\" already has documents",
				   target->selector.database.text, target->selector.collection.text),
			errhint(
				"Empty it, or pass options => '{\"existing_rows\": \"overwrite\"}', "
				"which deletes the documents that have no row in the table."));
}

static void
check_collection_is_not_synced(const McdcForeignTable *target, const char *server_name)
{
	if (mcdc_catalog_is_outbound_target(server_name, target->selector.database.text,
										target->selector.collection.text))
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
				errmsg("collection \"%s.%s\" is already the target of a sync",
					   target->selector.database.text,
					   target->selector.collection.text),
				errhint("The view mongo_cdc.targets lists the tables of each sync."));
}

static void
report_unmapped_columns(const McdcAttributeMapping *mapping)
{
	char *names = mcdc_spi_get_text(
		mcdc_spi_query_row(
			"SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute"
			" WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped"
			" AND attname NOT IN (SELECT attname FROM pg_attribute WHERE attrelid = $2)",
			mapping->source_relid, mapping->target->relid),
		0);

	if (names != NULL)
		ereport(NOTICE,
				errmsg("columns missing from foreign table %s are not synced: %s",
					   mcdc_get_qualified_name(mapping->target->relid), names));
}

McdcSync *
mcdc_add_outbound_table(Oid source_relid, Oid target_relid, const char *sync_name,
						const McdcOptions *options)
{
	Jsonb *options_json = mcdc_options_to_jsonb(options);
	const char *server_name =
		GetForeignServer(GetForeignTable(target_relid)->serverid)->servername;
	McdcAttributeMapping *mapping;
	McdcSync *sync;

	mcdc_check_replication_prerequisites(sync_name == NULL ||
										 mcdc_load_sync_by_name(sync_name) == NULL);
	(void) mcdc_lookup_server(server_name);
	mapping = mcdc_build_attribute_mapping(source_relid, target_relid, options_json);
	mcdc_check_mapping_privileges(mapping);
	check_collection_is_not_synced(mapping->target, server_name);

	sync = mcdc_create_or_extend_sync(sync_name, get_rel_name(target_relid),
									  mapping->target->server_id, true, options_json);
	mcdc_catalog_insert_outbound_table(
		&(McdcSyncTableRow){.sync_id = sync->id,
							.source = source_relid,
							.target = target_relid,
							.database = mapping->target->selector.database.text,
							.collection = mapping->target->selector.collection.text,
							.options = options_json},
		build_signature(mapping));
	mcdc_allow_lease_takeover(sync, mcdc_catalog_get_table_by_target(target_relid)->id);
	mcdc_check_replication_loop();
	check_existing_documents(mapping);
	report_unmapped_columns(mapping);
	return sync;
}
