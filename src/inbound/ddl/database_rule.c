/*
 * database_rule.c
 *		Names, infers and creates the tables of sync_database().
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "inbound/ddl/create_target.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/shared_options.h"
#include "schema/identifiers.h"
#include "schema/sample.h"
#include "sync/catalog/sync_columns.h"
#include "sync/catalog/sync_rules.h"
#include "sync/catalog/sync_tables.h"
#include "sync/spi/spi_util.h"

List *
mcdc_load_rules(McdcSync *sync)
{
	List *rules = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_rules(sync->id))
	{
		const McdcSyncRuleRow *row = lfirst(cell);
		McdcDatabaseRule *rule = palloc(sizeof(McdcDatabaseRule));

		*rule = (McdcDatabaseRule){
			.sync = sync,
			.id = row->id,
			.selector = mcdc_parse_selector(row->database, row->collections),
			.schema_name = row->schema,
			.user_options = row->options,
			.start_time = row->start_time,
			.resync_pending = row->resync_pending};
		rule->options = mcdc_options_from_jsonb(mcdc_get_sync_server_options(sync),
												rule->user_options, MCDC_ON_INBOUND);
		rules = lappend(rules, rule);
	}
	return rules;
}

void
mcdc_save_rule_state(const McdcDatabaseRule *rule)
{
	mcdc_catalog_set_rule_state(rule->id, rule->start_time, rule->resync_pending);
}

bool
mcdc_rule_needs_target(const McdcDatabaseRule *rule, const char *database,
					   const char *collection)
{
	/* Another rule of the sync may already fill the same schema. */
	return mcdc_selector_matches(&rule->selector, database, collection) &&
		   !mcdc_collection_is_excluded(rule->options, database, collection) &&
		   !mcdc_catalog_rule_has_collection(rule->sync->id, rule->id,
											 rule->schema_name, database, collection);
}

const char *
mcdc_ensure_rule_schema(const McdcDatabaseRule *rule, const char *database)
{
	const char *schema =
		rule->schema_name ? rule->schema_name : mcdc_choose_schema_name(database);

	if (!OidIsValid(get_namespace_oid(schema, true)))
		mcdc_execute_sql("CREATE SCHEMA %s", quote_identifier(schema));
	return schema;
}

static bool
is_target_of_rule(Oid relid, int32 rule_id)
{
	const McdcSyncTableRow *table = mcdc_catalog_get_table_by_target(relid);

	return table != NULL && table->rule_id == rule_id;
}

/*
 * Returns a table name like "preferred" that is unused in "schema".  With "may_adopt",
 * it can be the name of an existing table that is not yet a target of "rule_id".
 */
static const char *
choose_target_name(int32 rule_id, Oid schema, const char *preferred, bool may_adopt)
{
	List *used_names = NIL;

	for (;;)
	{
		char *name = mcdc_choose_table_name(preferred, used_names);
		Oid relid = get_relname_relid(name, schema);
		Oid type = GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum(name),
								   ObjectIdGetDatum(schema));

		/* PostgreSQL renames a conflicting array type automatically. */
		if (!OidIsValid(relid) && (!OidIsValid(type) || type_is_array(type)))
			return name;
		if (may_adopt && OidIsValid(get_rel_type_id(relid)) &&
			!is_target_of_rule(relid, rule_id))
			return name;
		used_names = lappend(used_names, name);
	}
}

static bool
columns_conflict(const McdcColumn *a, const McdcColumn *b)
{
	return strcmp(a->name, b->name) == 0 ||
		   (a->field && b->field && strcmp(a->field, b->field) == 0);
}

/*
 * Adds to "schema" the columns that an earlier sync inferred for "relid", since the new
 * sample may lack their fields.  They replace conflicting columns.
 */
static void
keep_former_columns(Oid relid, McdcSchema *schema)
{
	int former_count;
	McdcColumn *former = mcdc_take_former_columns(relid, &former_count);
	McdcColumn *columns =
		palloc((schema->ncolumns + former_count) * sizeof(McdcColumn));
	int kept_count;
	int column_count = 0;

	columns[column_count++] = schema->columns[0];
	for (int i = 0; i < former_count; i++)
		if (!mcdc_column_is_id(&former[i]) && former[i].metadata != MCDC_META_EXTRA)
			columns[column_count++] = former[i];
	kept_count = column_count;
	for (int i = 1; i < schema->ncolumns; i++)
	{
		int j = 0;

		while (j < kept_count && !columns_conflict(&columns[j], &schema->columns[i]))
			j++;
		if (j == kept_count)
			columns[column_count++] = schema->columns[i];
	}
	*schema = (McdcSchema){columns, column_count};
}

/* Removes from "schema" the fields whose columns a user has dropped from "relid". */
static void
omit_dropped_fields(Oid relid, McdcSchema *schema)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_former_dropped_columns(relid))
	{
		const McdcPath *dropped =
			mcdc_parse_path(((McdcSyncColumnRow *) lfirst(cell))->field);
		int kept_count = 0;

		for (int i = 0; i < schema->ncolumns; i++)
		{
			const McdcPath *path = mcdc_get_column_path(&schema->columns[i]);

			if (path == NULL || !mcdc_path_starts_with(path, dropped))
				schema->columns[kept_count++] = schema->columns[i];
		}
		schema->ncolumns = kept_count;
	}
}

/* Emits a NOTICE for each column of "target" that is unmapped and has no default. */
static void
report_unsynced_columns(McdcTarget *target)
{
	Relation relation = table_open(target->relid, AccessShareLock);
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	Bitmapset *synced = NULL;

	for (int i = 0; i < mapping->ncolumns; i++)
		synced = bms_add_member(synced, mapping->columns[i].attnum);
	for (int i = 0; i < RelationGetNumberOfAttributes(relation); i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(relation), i);

		if (!attribute->attisdropped && !attribute->atthasdef &&
			!attribute->attidentity && !bms_is_member(i + 1, synced))
			ereport(
				NOTICE,
				errmsg(
					"column \"%s\" of %s is not synced, and keeps its current values",
					NameStr(attribute->attname),
					mcdc_get_qualified_name(target->relid)),
				errhint("Drop it, unless it is your own."));
	}
	table_close(relation, AccessShareLock);
}

/*
 * Prepares "relid", a table that an earlier sync created, to become a target.  Adjusts
 * "schema" to it and to the sampled "id_types", and adds the missing columns.
 */
static void
adopt_table(Oid relid, McdcSchema *schema, McdcBsonTypeSet id_types)
{
	const char *name = mcdc_get_qualified_name(relid);
	McdcColumn *key = &schema->columns[0];

	if (get_attnum(relid, key->name) <= 0 ||
		get_attnum(relid, schema->columns[schema->ncolumns - 1].name) <= 0)
		ereport(
			ERROR, errcode(ERRCODE_DUPLICATE_TABLE),
			errmsg("%s already exists, and was not created by a sync", name),
			errhint(
				"Choose another target_schema, or leave the collection out with exclude_collections."));
	key->bson_type = mcdc_get_bson_type_name(mcdc_choose_id_bson_type(
		id_types, get_atttype(relid, get_attnum(relid, key->name))));
	omit_dropped_fields(relid, schema);
	keep_former_columns(relid, schema);
	for (int i = 0; i < schema->ncolumns; i++)
		if (get_attnum(relid, schema->columns[i].name) == InvalidAttrNumber)
			mcdc_execute_sql(
				"ALTER TABLE %s ADD %s", name,
				mcdc_format_column_definitions(&schema->columns[i], 1, false));
}

McdcTarget *
mcdc_create_inferred_table(McdcSync *sync, McdcInferredTable table, bool may_adopt,
						   MemoryContext context)
{
	McdcTargetDefinition *definition = &table.definition;
	McdcSchema *schema = table.schema;
	const char *name = choose_target_name(definition->rule_id, table.namespace_id,
										  table.preferred_name, may_adopt);
	McdcTarget *target;

	definition->relid = get_relname_relid(name, table.namespace_id);
	definition->created = !OidIsValid(definition->relid);
	if (definition->created)
		definition->relid =
			mcdc_create_target_table(table.namespace_id, name, &(McdcSelector){0},
									 table.options, schema->columns, schema->ncolumns);
	else
		adopt_table(definition->relid, schema, table.id_types);
	target = mcdc_register_target(sync, definition, context);
	if (!definition->created)
		mcdc_catalog_adopt_dropped_columns(target->relid, target->id);
	if (table.has_key_type || !definition->created)
		target->state.key_type =
			MemoryContextStrdup(context, schema->columns[0].bson_type);
	mcdc_save_inferred_columns(target, schema->columns, schema->ncolumns);
	mcdc_validate_new_target(target);
	if (!definition->created)
		report_unsynced_columns(target);
	return target;
}

McdcTarget *
mcdc_create_inferred_target(McdcDatabaseRule *rule, McdcConnection *connection,
							const McdcCollection *collection, bool may_adopt,
							MemoryContext context)
{
	const char *schema_name = mcdc_ensure_rule_schema(rule, collection->database);
	McdcSchemaStats *stats = mcdc_create_schema_stats(rule->options);

	mcdc_sample_collection(stats, connection, collection, rule->options);
	return mcdc_create_inferred_table(
		rule->sync,
		(McdcInferredTable){.definition = {.rule_id = rule->id,
										   .database = collection->database,
										   .collection = collection->name,
										   .user_options = rule->user_options,
										   .start_time = rule->start_time},
							.namespace_id = get_namespace_oid(schema_name, false),
							.preferred_name = collection->name,
							.options = rule->options,
							.schema = mcdc_infer_schema(stats, rule->options),
							.id_types = stats->id_types,
							.has_key_type = stats->root->document_count > 0},
		may_adopt, context);
}
