/*
 * event_triggers.c
 *		Event triggers that propagate or reject DDL on objects that a sync uses.
 *
 * They change no rows of a target.  The next run of the sync finds that the target's
 * mapping signature has changed, and resyncs it.  No DDL is rejected for a sync that is
 * paused or being restored; resume() validates it instead.
 */
#include "postgres.h"

#include "access/reloptions.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "commands/event_trigger.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/option_notices.h"
#include "control/exclusions.h"
#include "control/hash_key_change.h"
#include "control/inferred_columns.h"
#include "control/sync_commands.h"
#include "control/target_protection.h"
#include "inbound/ddl/create_target.h"
#include "inbound/ddl/widening.h"
#include "inbound/target/shared_options.h"
#include "inbound/target/validate_target.h"
#include "outbound/loop_detection.h"
#include "outbound/wal/publication.h"
#include "outbound/replica_identity.h"
#include "schema/foreign_table.h"
#include "schema/list_check.h"
#include "sync/catalog/ddl_dependencies.h"
#include "sync/catalog/sync_columns.h"
#include "sync/catalog/sync_rules.h"
#include "sync/catalog/sync_tables.h"
#include "sync/catalog/syncs.h"
#include "sync/direction.h"
#include "sync/spi/spi_util.h"

PG_FUNCTION_INFO_V1(mcdc_before_index);
PG_FUNCTION_INFO_V1(mcdc_after_alter);
PG_FUNCTION_INFO_V1(mcdc_before_drop);
PG_FUNCTION_INFO_V1(mcdc_after_drop);

/*
 * A row of "sync_tables" whose source or target the statement has altered or dropped.
 */
typedef struct AffectedTable
{
	McdcSync *sync;
	int32 id;
	Oid source;
	Oid target;
	bool created;
	bool source_affected;
} AffectedTable;

static AffectedTable
lock_affected_table(const McdcDependentRow *row)
{
	return (AffectedTable){mcdc_begin_sync_change(row->sync_id),
						   row->id,
						   row->source,
						   row->target,
						   row->created,
						   row->source_affected};
}

static void
add_error_context(void *sync)
{
	errcontext("applying DDL to sync \"%s\"", ((McdcSync *) sync)->name);
}

static Node *
get_trigger_statement(FunctionCallInfo fcinfo)
{
	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not fired as an event trigger");
	return ((EventTriggerData *) fcinfo->context)->parsetree;
}

static bool
has_column(Oid relid, const char *name)
{
	return get_attnum(relid, name) != InvalidAttrNumber;
}

/*
 * Forces a resync of "table" if it syncs the column "name".  The signature alone would
 * miss DDL that changes the values of a column but restores its name and type.
 */
static void
invalidate_column(const AffectedTable *table, const char *name)
{
	if (!OidIsValid(table->source) || has_column(table->source, name))
		mcdc_catalog_invalidate_mapping_signature(table->id, name);
}

static const char *
get_column_name(const AlterTableCmd *command)
{
	return command->subtype == AT_AddColumn ?
			   castNode(ColumnDef, command->def)->colname :
			   command->name;
}

static void
handle_column_rename(const AffectedTable *table, const RenameStmt *rename)
{
	const char *old_name = rename->subname;

	if (!table->source_affected && !table->sync->outbound)
		invalidate_column(table, rename->newname);

	/* Even if the column is renamed back, the WAL in between has the new name. */
	if (table->source_affected && table->sync->outbound)
		mcdc_catalog_invalidate_outbound_column(table->id, old_name);

	if (!OidIsValid(table->source))
		mcdc_catalog_rename_column(table->id, old_name, rename->newname);
	else if (table->source_affected && !table->sync->outbound &&
			 has_column(table->target, old_name) &&
			 !has_column(table->target, rename->newname))
		mcdc_execute_sql("ALTER TABLE %s RENAME %s TO %s",
						 mcdc_get_qualified_name(table->target),
						 quote_identifier(old_name), quote_identifier(rename->newname));
	else if (table->sync->active &&
			 has_column(table->source_affected ? table->target : table->source,
						old_name))
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("column \"%s\" is matched by name with that of %s", old_name,
				   mcdc_get_qualified_name(table->source_affected ? table->target :
																	table->source)),
			errhint("Pause the sync, rename the column in both tables, and resume."));
}

/*
 * Applies the ADD COLUMN or ALTER COLUMN TYPE "command" on the source of "table" to its
 * target, if the sync created the target.
 */
static void
propagate_source_column(const AffectedTable *table, const AlterTableCmd *command)
{
	const char *target = mcdc_get_qualified_name(table->target);
	const char *name = get_column_name(command);
	const char *quoted_name = quote_identifier(name);
	Oid collation;
	Oid type;
	Oid old_type;
	int32 typmod;
	int32 old_typmod;
	bool has_cast;

	if (!has_column(table->source, name))
		return;
	get_atttypetypmodcoll(table->source, get_attnum(table->source, name), &type,
						  &typmod, &collation);
	if (!has_column(table->target, name))
	{
		if (table->created)
			mcdc_execute_sql("ALTER TABLE %s ADD %s %s", target, quoted_name,
							 format_type_with_typemod(type, typmod));
		return;
	}
	get_atttypetypmodcoll(table->target, get_attnum(table->target, name), &old_type,
						  &old_typmod, &collation);
	if ((type == old_type && typmod == old_typmod) || command->missing_ok)
		return;

	/* Without a cast, the column is set to NULL and the resync refills it. */
	has_cast = can_coerce_type(1, &old_type, &type, COERCION_ASSIGNMENT);
	if (table->created && (has_cast || mcdc_can_resync_all_rows(
										   mcdc_load_target(table->sync, table->id))))
	{
		mcdc_execute_sql("ALTER TABLE %s ALTER %s TYPE %s%s", target, quoted_name,
						 format_type_with_typemod(type, typmod),
						 has_cast ? "" : " USING NULL");
		invalidate_column(table, name);
	}
	else
		ereport(NOTICE, errmsg("column \"%s\" of %s keeps its type", name, target),
				errdetail("Values are converted to the type of the target column."));
}

static void
report_immutable_options(const McdcSync *sync, List *defelems)
{
	ListCell *cell;

	foreach(cell, defelems)
	{
		McdcOption option =
			mcdc_find_option(lfirst_node(DefElem, cell)->defname, MCDC_ON_TABLE);

		if (mcdc_option_is_immutable(option))
			ereport(NOTICE,
					errmsg("option \"%s\" has no effect on existing sync \"%s\"",
						   mcdc_get_option_name(option), sync->name),
					errhint("To apply it there, drop the sync and create it again."));
	}
}

/*
 * Checks the field lists that "defelems", an OPTIONS clause of ALTER in "context", sets
 * or drops, for the table "table_id" of sync "sync_id" or, if that is 0, all its
 * tables.
 */
static void
check_altered_field_lists(int32 sync_id, int32 table_id, List *defelems,
						  McdcOptionContext context)
{
	ListCell *cell;

	foreach(cell, defelems)
	{
		DefElem *element = lfirst_node(DefElem, cell);
		McdcOption option = mcdc_find_option(element->defname, context);
		McdcSync *sync =
			mcdc_is_field_list_option(option) ? mcdc_load_sync(sync_id) : NULL;

		if (sync != NULL && !sync->outbound)
			mcdc_check_changed_field_list(
				sync, table_id, option,
				mcdc_options_from_list(NULL, list_make1(element), context)
					->values[option]);
	}
}

/*
 * Returns the options that the server "name" had before the current statement, whose
 * snapshot does not show its own changes.
 */
static McdcOptions *
get_old_server_options(const char *name)
{
	const McdcSpiRow *row = mcdc_spi_first_row(mcdc_spi_query_in_active_snapshot(
		"SELECT srvoptions FROM pg_foreign_server WHERE srvname = $1", name));

	return mcdc_options_from_list(
		NULL, row ? untransformRelOptions(row->values[0]) : NIL, MCDC_ON_SERVER);
}

/* Applies the server's inference options, formerly "old_options", to sync "sync_id". */
static void
apply_server_inference_options(int32 sync_id, const McdcOptions *old_options)
{
	McdcSync *sync = NULL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_tables(sync_id, false))
	{
		const McdcSyncTableRow *table = lfirst(cell);

		if (OidIsValid(table->source))
			continue;
		if (sync == NULL)
			sync = mcdc_begin_sync_change(sync_id);
		if (mcdc_apply_inference_options(
				mcdc_load_target(sync, table->id),
				mcdc_options_from_jsonb(old_options, table->options, MCDC_ON_INBOUND)))
			mcdc_get_direction_routine(sync)->validate_table(sync, table->id);
	}
}

static bool
has_inference_option(List *defelems)
{
	ListCell *cell;

	foreach(cell, defelems)
	{
		McdcOption option =
			mcdc_find_option(lfirst_node(DefElem, cell)->defname, MCDC_ON_SERVER);

		if (mcdc_is_field_list_option(option) ||
			option == MCDC_OPT_UUID_REPRESENTATION ||
			strcmp(mcdc_get_option_scope(option), "inference") == 0)
			return true;
	}
	return false;
}

static void
handle_altered_server(const AlterForeignServerStmt *statement)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_sync_ids_of_server(statement->servername))
	{
		check_altered_field_lists(lfirst_int(cell), 0, statement->options,
								  MCDC_ON_SERVER);
		if (has_inference_option(statement->options))
			apply_server_inference_options(
				lfirst_int(cell), get_old_server_options(statement->servername));
	}
}

static void
handle_source_alter(const AffectedTable *table, const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_GenericOptions)
		{
			report_immutable_options(table->sync, (List *) command->def);
			check_altered_field_lists(table->sync->id, table->id, (List *) command->def,
									  MCDC_ON_TABLE);
		}
		else if (command->subtype == AT_DropColumn &&
				 has_column(table->target, command->name))
			ereport(NOTICE,
					errmsg("column \"%s\" of %s is no longer synced", command->name,
						   mcdc_get_qualified_name(table->target)));
		else if (command->subtype == AT_AddColumn ||
				 command->subtype == AT_AlterColumnType)
			propagate_source_column(table, command);
	}
}

static bool
has_command(const Node *statement, AlterTableType type)
{
	ListCell *cell;

	foreach(cell,
			IsA(statement, AlterTableStmt) ? ((AlterTableStmt *) statement)->cmds : NIL)
		if (((AlterTableCmd *) lfirst(cell))->subtype == type)
			return true;
	return false;
}

/* Returns true if "statement" adds, drops, retypes or renames a column. */
static bool
changes_columns(const Node *statement)
{
	if (IsA(statement, RenameStmt))
		return ((RenameStmt *) statement)->renameType == OBJECT_COLUMN;
	return has_command(statement, AT_AddColumn) ||
		   has_command(statement, AT_DropColumn) ||
		   has_command(statement, AT_AlterColumnType);
}

/*
 * Returns true if "statement" also affects inheritance children.  PostgreSQL reports
 * only the parent to event triggers.
 */
static bool
recurses_to_children(const Node *statement)
{
	return IsA(statement, IndexStmt) || changes_columns(statement) ||
		   has_command(statement, AT_AddConstraint) ||
		   has_command(statement, AT_DropConstraint);
}

static void
handle_target_alter(const AffectedTable *table, const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		if (command->subtype != AT_DropColumn &&
			command->subtype != AT_AlterColumnType && command->subtype != AT_AddColumn)
			continue;
		if (!OidIsValid(table->source) && command->subtype == AT_AddColumn)
			mcdc_handle_added_column(mcdc_load_target(table->sync, table->id),
									 get_column_name(command));
		if (!OidIsValid(table->source) && command->subtype == AT_AlterColumnType)
			mcdc_handle_retyped_column(mcdc_load_target(table->sync, table->id),
									   command->name);
		if (command->subtype != AT_AddColumn || !command->missing_ok)
			invalidate_column(table, get_column_name(command));
	}
}

static void
handle_table_alter(AffectedTable table, Node *statement)
{
	McdcSync *sync = table.sync;
	ErrorContextCallback context = {error_context_stack, add_error_context, sync};

	error_context_stack = &context;
	if (IsA(statement, RenameStmt) &&
		((RenameStmt *) statement)->renameType == OBJECT_COLUMN)
		handle_column_rename(&table, (RenameStmt *) statement);
	else if (IsA(statement, AlterTableStmt) && table.source_affected && !sync->outbound)
		handle_source_alter(&table, (AlterTableStmt *) statement);
	else if (IsA(statement, AlterTableStmt) && !sync->outbound)
		handle_target_alter(&table, (AlterTableStmt *) statement);
	if (!sync->outbound && changes_columns(statement))
		mcdc_catalog_request_table_scan(table.id);
	if (sync->active)
		mcdc_get_direction_routine(sync)->validate_table(sync, table.id);
	if (sync->active && has_command(statement, AT_GenericOptions))
		mcdc_check_replication_loop();
	error_context_stack = context.previous;

	if (sync->outbound || !OidIsValid(table.source))
		return;
	if (sync->active &&
		(has_command(statement, AT_AddColumn) || has_command(statement, AT_DropColumn)))
		mcdc_report_unmatched_columns(mcdc_load_target(sync, table.id));
	if (has_command(statement, AT_GenericOptions))
		mcdc_report_sync_option_notices(sync);
}

static void
begin_sync_changes(List *sync_ids)
{
	ListCell *cell;

	foreach(cell, sync_ids)
		(void) mcdc_begin_sync_change(lfirst_int(cell));
}

static void
handle_rename(const RenameStmt *rename)
{
	if (rename->renameType == OBJECT_FOREIGN_SERVER)
	{
		begin_sync_changes(
			mcdc_catalog_list_sync_ids_of_server(strVal(rename->object)));
		mcdc_catalog_rename_server(strVal(rename->object), rename->newname);
	}
	else if (rename->renameType == OBJECT_SCHEMA)
	{
		begin_sync_changes(mcdc_catalog_list_sync_ids_of_schema(rename->subname));
		mcdc_catalog_rename_rule_schema(rename->subname, rename->newname);
	}
	else if (rename->renameType == OBJECT_COLUMN)
		mcdc_catalog_rename_former_column(rename->subname, rename->newname);
}

/*
 * Reports options of the foreign table "name" that have no effect.  The validator
 * cannot, because it is not passed the server's options.
 */
static void
report_ineffective_options(const RangeVar *name)
{
	Oid relid = RangeVarGetRelid(name, NoLock, true);
	const ForeignTable *table;

	if (!mcdc_is_mongo_foreign_table(relid))
		return;
	table = GetForeignTable(relid);
	mcdc_report_ineffective_table_options(
		mcdc_options_from_list(NULL, table->options, MCDC_ON_TABLE),
		mcdc_options_from_list(
			mcdc_get_server_options(GetForeignServer(table->serverid)), table->options,
			MCDC_ON_TABLE));
}

/* The validator cannot check column options, because it is not passed the types. */
static void
validate_foreign_columns(const Node *statement)
{
	Oid relid = InvalidOid;
	Relation relation;

	if (IsA(statement, CreateForeignTableStmt))
		relid = RangeVarGetRelid(((CreateStmt *) statement)->relation, NoLock, true);
	else if (IsA(statement, AlterTableStmt))
		relid =
			RangeVarGetRelid(((AlterTableStmt *) statement)->relation, NoLock, true);
	if (!mcdc_is_mongo_foreign_table(relid))
		return;
	relation = table_open(relid, AccessShareLock);
	mcdc_validate_foreign_table_columns(relation);
	table_close(relation, AccessShareLock);
}

/*
 * Returns the McdcTargets of active inbound syncs that are the relation "relid" or have
 * it as a partition.
 */
static List *
load_containing_targets(Oid relid)
{
	List *targets = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_tables_containing(relid))
	{
		const McdcDependentRow *row = lfirst(cell);
		McdcSync *sync = mcdc_load_sync(row->sync_id);

		if (sync != NULL && sync->active && !sync->outbound)
			targets = lappend(targets, mcdc_load_target(sync, row->id));
	}
	return targets;
}

/*
 * Validates the targets that contain any of "relids", for statements that affect a
 * target without naming it.
 */
static void
validate_containing_targets(List *relids)
{
	ListCell *relid_cell;
	ListCell *cell;

	foreach(relid_cell, relids)
		foreach(cell, load_containing_targets(lfirst_oid(relid_cell)))
			mcdc_validate_target_definition(lfirst(cell));
}

/*
 * Warns if "statement" attaches a nonempty partition to a target.  The rows may be an
 * archive that a resync would delete, so the user must decide whether to resync.
 */
static void
warn_about_attached_rows(const AlterTableStmt *statement)
{
	const PartitionCmd *command =
		castNode(PartitionCmd, linitial_node(AlterTableCmd, statement->cmds)->def);
	Oid relid = RangeVarGetRelid(command->name, NoLock, true);
	ListCell *cell;

	foreach(cell, load_containing_targets(relid))
	{
		const McdcTarget *target = lfirst(cell);

		if (mcdc_target_can_resync(target) &&
			mcdc_spi_query_has_rows(
				"SELECT FROM pg_partition_tree($1) WHERE pg_relation_size(relid) > 0",
				relid))
			ereport(
				WARNING,
				errmsg("sync \"%s\" does not check the existing rows of %s",
					   target->sync->name, mcdc_get_qualified_name(relid)),
				errdetail(
					"The rows lack all changes made in MongoDB while they were not in %s.",
					mcdc_get_qualified_name(target->relid)),
				errhint(
					"mongo_cdc.verify() lists the differences, and mongo_cdc.resync() makes the table equal again."));
	}
}

/* The script of release 1.0 needs this symbol.  The upgrade drops its event trigger. */
Datum
mcdc_before_index(PG_FUNCTION_ARGS)
{
	PG_RETURN_VOID();
}

Datum
mcdc_after_alter(PG_FUNCTION_ARGS)
{
	Node *statement = get_trigger_statement(fcinfo);
	ListCell *cell;

	if (mcdc_in_internal_sql() || !OidIsValid(mcdc_get_syncs_relid()))
		PG_RETURN_VOID();
	if (mcdc_handle_user_mapping_change(statement))
		PG_RETURN_VOID();
	validate_foreign_columns(statement);
	if (IsA(statement, CreateForeignTableStmt))
	{
		report_ineffective_options(((CreateStmt *) statement)->relation);
		PG_RETURN_VOID();
	}
	if (has_command(statement, AT_GenericOptions))
		report_ineffective_options(((AlterTableStmt *) statement)->relation);
	mcdc_protect_targets_after_ddl(statement);
	if (has_command(statement, AT_AttachPartition))
		warn_about_attached_rows((AlterTableStmt *) statement);
	if (IsA(statement, CreateStmt) && ((CreateStmt *) statement)->partbound == NULL)
		PG_RETURN_VOID();
	if (IsA(statement, RenameStmt))
		handle_rename((RenameStmt *) statement);
	if (IsA(statement, AlterForeignServerStmt))
		handle_altered_server((AlterForeignServerStmt *) statement);

	/* The type may be nested at any depth in a column of a source or a target. */
	if (((EventTriggerData *) fcinfo->context)->tag == CMDTAG_ALTER_TYPE)
		begin_sync_changes(mcdc_catalog_list_sync_ids_of_altered_type());
	foreach(cell, mcdc_catalog_list_altered_tables(recurses_to_children(statement)))
		handle_table_alter(lock_affected_table(lfirst(cell)), statement);
	validate_containing_targets(mcdc_spi_oid_list(mcdc_spi_query(
		"SELECT DISTINCT r.oid FROM pg_event_trigger_ddl_commands() c"
		" JOIN pg_class r ON r.oid = c.objid"
		" WHERE c.classid = 'pg_class'::regclass AND r.relispartition")));
	mcdc_validate_locked_sources(statement);
	PG_RETURN_VOID();
}

static bool
drops_this_extension(const Node *statement)
{
	return IsA(statement, DropStmt) &&
		   ((DropStmt *) statement)->removeType == OBJECT_EXTENSION &&
		   list_member(((DropStmt *) statement)->objects, makeString("mongo_cdc_fdw"));
}

static void
cancel_all_widenings(void)
{
	ListCell *sync_cell;
	ListCell *cell;

	foreach(sync_cell, mcdc_catalog_list_widening_sync_ids())
	{
		(void) mcdc_begin_sync_change(lfirst_int(sync_cell));
		foreach(cell, mcdc_catalog_list_sync_widenings(lfirst_int(sync_cell)))
			mcdc_cancel_widenings(((McdcWideningRow *) lfirst(cell))->table_id);
	}
}

/*
 * Runs before the commands that can drop a publication or the extension.  Calling it
 * loads the library, and so installs the hook that drops replication slots.
 */
Datum
mcdc_before_drop(PG_FUNCTION_ARGS)
{
	Node *statement = get_trigger_statement(fcinfo);

	if (!OidIsValid(mcdc_get_syncs_relid()))
		PG_RETURN_VOID();
	mcdc_ensure_publication_dependencies();

	/*
	 * DROP EXTENSION would not drop the replacement columns.  It has not checked
	 * privileges yet, and other roles must not be able to lock the targets.
	 */
	if (drops_this_extension(statement) && superuser())
		cancel_all_widenings();
	PG_RETURN_VOID();
}

static void
reject_restricted_drop(const McdcSync *sync, const Node *statement, const char *object)
{
	if (sync->active && IsA(statement, DropStmt) &&
		((DropStmt *) statement)->behavior == DROP_RESTRICT)
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot drop %s because sync \"%s\" depends on it", object,
				   sync->name),
			errhint(
				"Use DROP ... CASCADE, or first mongo_cdc.remove_table() or mongo_cdc.drop_sync()."));
}

Datum
mcdc_after_drop(PG_FUNCTION_ARGS)
{
	Node *statement = get_trigger_statement(fcinfo);
	ListCell *cell;

	if (mcdc_in_internal_sql() || !OidIsValid(mcdc_get_syncs_relid()))
		PG_RETURN_VOID();

	/* Return early for temporary objects, which are frequent and which no sync uses. */
	if (!mcdc_spi_query_has_rows("SELECT FROM pg_event_trigger_dropped_objects()"
								 " WHERE NOT is_temporary LIMIT 1"))
		PG_RETURN_VOID();

	foreach(cell, mcdc_catalog_list_syncs_of_dropped_servers())
	{
		const McdcDependentRow *row = lfirst(cell);
		McdcSync *sync = mcdc_begin_sync_change(row->sync_id);

		reject_restricted_drop(sync, statement,
							   psprintf("server %s", row->dropped_object));
		ereport(NOTICE, errmsg("drop cascades to sync \"%s\"", sync->name));
		mcdc_delete_sync(sync);
	}

	foreach(cell, mcdc_catalog_list_dropped_tables())
	{
		const McdcDependentRow *row = lfirst(cell);
		AffectedTable table = lock_affected_table(row);
		const char *dropped = row->dropped_object;

		if (dropped == NULL)
		{
			mcdc_catalog_record_dropped_columns(table.id);
			continue;
		}
		if (table.source_affected)
			reject_restricted_drop(table.sync, statement, dropped);
		ereport(NOTICE,
				errmsg("removing %s from sync \"%s\"", dropped, table.sync->name));
		mcdc_remove_table_from_sync(table.sync, table.id);
	}

	foreach(cell, mcdc_catalog_list_rules_of_dropped_schemas())
	{
		const McdcDependentRow *rule = lfirst(cell);

		(void) mcdc_begin_sync_change(rule->sync_id);
		mcdc_catalog_delete_rule(rule->id);
	}
	mcdc_catalog_delete_dropped_former_columns();
	if (IsA(statement, DropStmt) &&
		((DropStmt *) statement)->removeType == OBJECT_INDEX)
		validate_containing_targets(mcdc_catalog_list_locked_targets());
	if (!IsA(statement, AlterTableStmt))
		mcdc_validate_locked_sources(statement);
	PG_RETURN_VOID();
}
