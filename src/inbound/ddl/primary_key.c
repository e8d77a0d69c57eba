/*
 * primary_key.c
 *		Adds the key index and the primary key to a table that the sync created.
 *
 * Building the index after the snapshot is about twice as fast as maintaining it during
 * the snapshot.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/pg_publication.h"
#include "catalog/pg_type_d.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "inbound/ddl/alter_columns.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/target/shared_options.h"
#include "schema/field_stats.h"
#include "schema/foreign_table.h"
#include "schema/type_inference.h"

/* Rows are loaded almost in key order, so more sort memory is no faster. */
#define INDEX_SORT_KB (16 * 1024)
#define PARALLEL_INDEX_PAGES 2000

#define NARROWING_LOCK_TIMEOUT_MS 20

/*
 * The lock timeout for dropping the unique index.  A duplicate _id cannot be written
 * until that has succeeded.
 */
#define UNIQUENESS_LOCK_TIMEOUT_MS 2000

static Oid
find_target_key_index(McdcTarget *target, bool *is_unique)
{
	Relation relation = table_open(target->relid, AccessShareLock);
	Oid index =
		mcdc_find_key_index(relation, mcdc_get_column_mapping(target), is_unique);

	table_close(relation, NoLock);
	return index;
}

/*
 * Sets the SQL and BSON types of the _id column of the empty, inferred "target" for
 * values of "id_types".  Text can represent every _id, so it is narrowed only if that
 * needs no long lock wait and no dependent object prevents it.  Any other type was
 * chosen by a user.
 */
static void
set_inferred_key_type(McdcTarget *target, McdcBsonTypeSet id_types)
{
	McdcColumn key = *mcdc_get_mapped_id_column(mcdc_get_column_mapping(target));
	McdcColumn inferred = key;

	mcdc_infer_key_type(id_types, target->config.options, &inferred);
	if (key.type == TEXTOID && inferred.type != TEXTOID &&
		mcdc_try_exclusive_lock(target->relid, NARROWING_LOCK_TIMEOUT_MS, false) &&
		mcdc_find_column_dependent(target->relid, &key) == NULL)
	{
		McdcSavedRole saved_role = mcdc_switch_to_table_owner(target);
		const char *name = quote_identifier(key.name);
		const char *type_name = format_type_be(inferred.type);

		mcdc_execute_sql("ALTER TABLE %s ALTER %s TYPE %s USING %s::%s",
						 mcdc_get_qualified_name(target->relid), name, type_name, name,
						 type_name);
		mcdc_restore_role(saved_role);
		key.type = inferred.type;
	}
	mcdc_save_column_bson_type(target, key.attnum,
							   mcdc_choose_id_bson_type(id_types, key.type));
}

void
mcdc_set_key_type(McdcTarget *target, McdcBsonTypeSet id_types)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	const McdcColumn *key = mcdc_get_mapped_id_column(mapping);

	Assert(target->state.key_type == NULL);
	if (mcdc_target_is_inferred(target))
	{
		set_inferred_key_type(target, id_types);
		return;
	}
	target->state.key_type = mcdc_get_bson_type_name(
		key->bson_type ? mcdc_parse_bson_type(key->bson_type) :
						 mcdc_choose_id_bson_type(id_types, key->type));
	mcdc_save_mapping_signature(target);
}

void
mcdc_drop_key_uniqueness(McdcTarget *target)
{
	const char *table_name = mcdc_get_qualified_name(target->relid);
	McdcSavedRole saved_role;
	bool is_unique;
	Oid index = find_target_key_index(target, &is_unique);

	if (!is_unique)
		return;
	(void) mcdc_try_exclusive_lock(target->relid, UNIQUENESS_LOCK_TIMEOUT_MS, true);
	saved_role = mcdc_switch_to_table_owner(target);
	if (OidIsValid(get_index_constraint(index)))
		mcdc_execute_sql("ALTER TABLE %s DROP CONSTRAINT %s", table_name,
						 quote_identifier(get_rel_name(index)));
	else
		mcdc_execute_sql("DROP INDEX %s", mcdc_get_qualified_name(index));
	mcdc_execute_sql(
		"CREATE INDEX ON %s (%s); ALTER TABLE %s REPLICA IDENTITY FULL", table_name,
		mcdc_format_row_key_columns(mcdc_get_column_mapping(target)), table_name);
	mcdc_restore_role(saved_role);
	target->state.primary_key_pending = false;
	mcdc_save_target_state(target);
}

/*
 * If option primary_key lists _id and other columns, such as a shard key, returns the
 * quoted names of the others, each preceded by a comma.  Otherwise returns "".
 */
static char *
format_additional_key_columns(const McdcTarget *target,
							  const McdcColumnMapping *mapping)
{
	List *declared =
		mcdc_target_is_inferred(target) ?
			NIL :
			mcdc_get_primary_key_columns(target->config.options, mapping->columns,
										 mapping->ncolumns);
	char *list = "";
	ListCell *cell;

	if (!list_member_ptr(declared, mcdc_get_mapped_id_column(mapping)))
		return list;
	for (int i = 0; i < mapping->key_count; i++)
		declared = list_delete_ptr(declared,
								   unconstify(McdcColumn *, mapping->key_columns[i]));
	for (int i = 0; i < mapping->index_count; i++)
		declared = list_delete_ptr(declared,
								   unconstify(McdcColumn *, mapping->index_columns[i]));
	foreach(cell, declared)
		list = psprintf("%s, %s", list,
						quote_identifier(((McdcColumn *) lfirst(cell))->name));
	return list;
}

/*
 * Returns the parallel_workers setting for the index build, or 0 to leave it unchanged.
 * Without that setting, PostgreSQL requires 32 MB of maintenance_work_mem for each
 * worker.
 */
static int
choose_index_worker_count(const McdcTarget *target)
{
	Relation relation = table_open(target->relid, AccessShareLock);
	bool use_workers = RelationGetParallelWorkers(relation, -1) < 0 &&
					   RelationGetNumberOfBlocks(relation) >= PARALLEL_INDEX_PAGES;

	table_close(relation, NoLock);
	if (!use_workers)
		return 0;
	return (int) mcdc_get_option_int(mcdc_resolve_shared_options(target->sync),
									 MCDC_OPT_SNAPSHOT_MAX_THREADS) -
		   1;
}

void
mcdc_build_key_index(McdcTarget *target)
{
	const McdcColumnMapping *mapping;
	McdcSavedRole saved_role;
	const char *table_name;
	const char *columns;
	int worker_count;
	bool is_unique;

	if (!target->state.primary_key_pending ||
		OidIsValid(find_target_key_index(target, &is_unique)))
		return;
	saved_role = mcdc_switch_to_table_owner(target);
	mapping = mcdc_get_column_mapping(target);
	table_name = mcdc_get_qualified_name(target->relid);
	columns = psprintf("%s%s", mcdc_format_row_key_columns(mapping),
					   format_additional_key_columns(target, mapping));

	/* Autovacuum is canceled only after a lock wait of deadlock_timeout. */
	mcdc_set_local_guc("lock_timeout", psprintf("%d", Min(DeadlockTimeout, 60000) * 3));
	mcdc_set_local_guc("maintenance_work_mem",
					   psprintf("%d", Min(maintenance_work_mem, INDEX_SORT_KB)));
	if ((worker_count = choose_index_worker_count(target)) > 0)
		mcdc_execute_sql("ALTER TABLE %s SET (parallel_workers = %d)", table_name,
						 worker_count);

	/*
	 * With a higher fillfactor, the first updates would trigger repeated index tuple
	 * deletion passes that free little space.
	 */
	mcdc_execute_sql(
		"CREATE UNIQUE INDEX %s ON %s (%s) WITH (fillfactor = 70)",
		quote_identifier(ChooseRelationName(get_rel_name(target->relid), NULL, "pkey",
											get_rel_namespace(target->relid), true)),
		table_name, columns);
	if (worker_count > 0)
		mcdc_execute_sql("ALTER TABLE %s RESET (parallel_workers)", table_name);
	mcdc_restore_role(saved_role);
}

void
mcdc_try_add_primary_key(McdcTarget *target)
{
	const char *table_name = mcdc_get_qualified_name(target->relid);
	McdcSavedRole saved_role;
	Relation relation;
	bool has_primary_key;
	bool is_unique;
	Oid index;

	mcdc_build_key_index(target);
	if (!mcdc_try_exclusive_lock(target->relid, 0, false))
		return;
	index = find_target_key_index(target, &is_unique);
	relation = table_open(target->relid, NoLock);
	has_primary_key = OidIsValid(get_primary_key_index(relation));
	table_close(relation, NoLock);

	/* A shard key may be missing from a document, so it cannot be NOT NULL. */
	saved_role = mcdc_switch_to_table_owner(target);
	if (!has_primary_key && is_unique && !OidIsValid(get_index_constraint(index)))
		mcdc_execute_sql("ALTER TABLE %s ADD PRIMARY KEY USING INDEX %s", table_name,
						 quote_identifier(get_rel_name(index)));
	else if (!has_primary_key)
		mcdc_execute_sql("ALTER TABLE %s REPLICA IDENTITY FULL", table_name);
	mcdc_restore_role(saved_role);
	target->state.primary_key_pending = false;
	mcdc_save_target_state(target);
}

bool
mcdc_publication_needs_key(const McdcTarget *target)
{
	PublicationDesc publications;
	Relation relation;

	if (!target->state.primary_key_pending)
		return false;
	relation = table_open(target->relid, AccessShareLock);
	RelationBuildPublicationDesc(relation, &publications);
	table_close(relation, AccessShareLock);
	return publications.pubactions.pubupdate || publications.pubactions.pubdelete;
}
