/*
 * validate_target.c
 *		Checks that the table of a target meets the requirements of its apply mode.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/catalog.h"
#include "catalog/pg_inherits.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "client/transport/command.h"
#include "convert/json/json.h"
#include "document/raw_bson.h"
#include "inbound/target/child_table.h"
#include "inbound/target/distributed_table.h"
#include "inbound/target/validate_source.h"
#include "inbound/target/validate_target.h"
#include "schema/foreign_table.h"
#include "sync/catalog/sync_tables.h"
#include "sync/spi/spi_util.h"

void
mcdc_validate_target_relkind(Relation relation)
{
	Form_pg_class form = relation->rd_rel;

	if ((form->relkind != RELKIND_RELATION &&
		 form->relkind != RELKIND_PARTITIONED_TABLE) ||
		IsSystemRelation(relation) ||
		form->relnamespace == get_rel_namespace(mcdc_get_syncs_relid()))
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("%s cannot be the target of a sync",
				   mcdc_get_qualified_name(RelationGetRelid(relation))),
			errhint(
				"Name an ordinary or partitioned table of your own, or a new one."));
	if (!RelationIsPermanent(relation))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("%s is not a permanent table",
					   mcdc_get_qualified_name(RelationGetRelid(relation))),
				errdetail("A crash would empty it, while the sync kept its position."),
				errhint("Use a table that is neither temporary nor unlogged."));
	mcdc_reject_distributed_table(RelationGetRelid(relation));
}

void
mcdc_report_missing_key_index(Relation relation, const McdcColumnMapping *mapping)
{
	const char *name = mcdc_get_qualified_name(RelationGetRelid(relation));

	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("table %s has no index on its key columns", name),
			relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE ||
					OidIsValid(get_primary_key_index(relation)) ?
				errhint("Run CREATE INDEX ON %s (%s).", name,
						mcdc_format_row_key_columns(mapping)) :
				errhint("Run ALTER TABLE %s ADD PRIMARY KEY (%s).", name,
						mcdc_format_row_key_columns(mapping)));
}

/* The trigger that checks a deferrable constraint does not fire for a sync. */
static void
reject_deferrable_indexes(Relation relation)
{
	ListCell *cell;

	foreach(cell, RelationGetIndexList(relation))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (!index->rd_index->indimmediate)
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg(
					"a sync cannot write a table with the deferrable constraint \"%s\"",
					RelationGetRelationName(index)),
				errhint("Create the constraint as NOT DEFERRABLE."));
		index_close(index, AccessShareLock);
	}
}

/*
 * Validates the partitions of "target".  A partition that cannot be locked is skipped,
 * because the statement that is altering it is validated by an event trigger.
 */
static void
validate_partitions(McdcTarget *target)
{
	ListCell *cell;

	for_each_from(cell, find_all_inheritors(target->relid, NoLock, NULL), 1)
	{
		Relation partition;

		if (!ConditionalLockRelationOid(lfirst_oid(cell), AccessShareLock))
			continue;
		if ((partition = try_table_open(lfirst_oid(cell), NoLock)) != NULL)
		{
			/* Old rows of a changelog may be archived in a foreign partition. */
			if (!target->config.mode->append_only ||
				partition->rd_rel->relkind != RELKIND_FOREIGN_TABLE)
				mcdc_validate_target_relkind(partition);
			reject_deferrable_indexes(partition);
			table_close(partition, NoLock);
		}
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
	}
}

/*
 * Raises an error if an ancestor or a partition of "target" is also a target.  A resync
 * of either would delete the other's rows as orphans.
 */
static void
reject_overlapping_target(const McdcTarget *target)
{
	Oid other_relid = mcdc_catalog_find_overlapping_target(target->relid);

	if (OidIsValid(other_relid))
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
				errmsg("%s and %s share rows, so they cannot both be targets of syncs",
					   mcdc_get_qualified_name(target->relid),
					   mcdc_get_qualified_name(other_relid)),
				errhint("Sync into the partitioned table, or into its partitions. "
						"mongo_cdc.remove_table() removes a table from its sync."));
}

void
mcdc_validate_target_definition(McdcTarget *target)
{
	Relation relation = table_open(target->relid, AccessShareLock);
	const McdcColumnMapping *mapping;
	bool is_unique;

	if (mcdc_parse_pipeline_option(target->config.options, MCDC_OPT_PIPELINE) != NULL)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot sync table %s because a pipeline has no change stream",
				   mcdc_get_qualified_name(target->relid)),
			errhint(
				"Sync the collection itself, with \"filter\" if necessary, and put a view on the target."));
	mcdc_validate_filter(target);
	mcdc_validate_target_relkind(relation);
	if (mcdc_target_is_inferred(target))
		mcdc_validate_unwind_depth(target->config.options);
	if (mcdc_target_is_child(target))
		mcdc_validate_child_table(target, relation);
	mapping = mcdc_get_column_mapping(target);
	if (!target->config.mode->append_only && !target->state.primary_key_pending &&
		!OidIsValid(mcdc_find_key_index(relation, mapping, &is_unique)))
		mcdc_report_missing_key_index(relation, mapping);
	reject_deferrable_indexes(relation);
	if (relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
		validate_partitions(target);
	if (relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE ||
		relation->rd_rel->relispartition)
		reject_overlapping_target(target);
	if (target->config.mode->has_changelog_columns &&
		(get_attnum(target->relid, "_seq") == InvalidAttrNumber ||
		 get_attnum(target->relid, "_op_ts") == InvalidAttrNumber))
		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
			errmsg("changelog %s needs the columns _seq and _op_ts",
				   mcdc_get_qualified_name(target->relid)),
			errhint(
				"Define them as _seq bigint GENERATED BY DEFAULT AS IDENTITY, _op_ts timestamptz."));
	table_close(relation, AccessShareLock);
}

int
mcdc_errhint_enable_images(const char *database, const char *collection)
{
	bson_value_t names[] = {
		mcdc_make_string_value(database, (int) strlen(database)),
		mcdc_make_string_value(collection, (int) strlen(collection))};

	return errhint(
		"In MongoDB, run db.getSiblingDB(%s).runCommand({collMod: %s, changeStreamPreAndPostImages: {enabled: true}}).",
		mcdc_value_to_json(&names[0]), mcdc_value_to_json(&names[1]));
}

void
mcdc_validate_collection_images(const McdcTarget *target, McdcConnection *connection,
								const McdcCollection *collection)
{
	McdcDoc options = mcdc_doc_get_document(collection->info, "options");

	if (!target->config.reads_stream ||
		(!target->config.mode->uses_images && !target->config.full_changelog))
		return;
	if (mcdc_get_topology(connection)->wire_version < MCDC_WIRE_6_0)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("%s needs MongoDB 6.0 or later", target->config.mode->uses_images ?
														"mode 'changelog'" :
														"scan_full_changelog"),
			errdetail("Earlier versions do not record images of changed documents."));
	if (options != NULL &&
		!mcdc_doc_get_bool(options, "changeStreamPreAndPostImages.enabled"))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("collection \"%s.%s\" does not record pre- and post-images",
					   collection->database, collection->name),
				mcdc_errhint_enable_images(collection->database, collection->name));
}
