/*
 * target_protection.c
 *		Keeps the write protection, the foreign keys and the temporary columns of
 *		targets consistent with DDL.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "commands/event_trigger.h"

#include "control/target_protection.h"
#include "inbound/ddl/widening.h"
#include "inbound/target/foreign_keys.h"
#include "inbound/target/write_protection.h"
#include "sync/catalog/ddl_dependencies.h"

PG_FUNCTION_INFO_V1(mcdc_before_alter);

static Oid
get_partition_relid(const AlterTableCmd *command)
{
	return RangeVarGetRelid(castNode(PartitionCmd, command->def)->name, NoLock, true);
}

/* ATTACH PARTITION requires all columns of the parent, including temporary ones. */
Datum
mcdc_before_alter(PG_FUNCTION_ARGS)
{
	const AlterTableStmt *statement;
	const AlterTableCmd *command;
	Oid relid;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not fired as an event trigger");
	statement = (AlterTableStmt *) ((EventTriggerData *) fcinfo->context)->parsetree;
	if (!IsA(statement, AlterTableStmt))
		PG_RETURN_VOID();
	command = linitial(statement->cmds);
	if (command->subtype == AT_AttachPartition &&
		OidIsValid(relid = get_partition_relid(command)))
		mcdc_add_replacements_to_partition(
			RangeVarGetRelid(statement->relation, NoLock, true), relid);
	PG_RETURN_VOID();
}

/*
 * If "statement" has detached a partition from a target, drops the triggers and the
 * temporary columns that the sync has added to it.
 */
static void
clean_up_detached_partition(const AlterTableStmt *statement)
{
	const AlterTableCmd *command = linitial(statement->cmds);
	const McdcDependentRow *table;
	Oid parent_relid;

	if (command->subtype != AT_DetachPartition &&
		command->subtype != AT_DetachPartitionFinalize)
		return;
	parent_relid = RangeVarGetRelid(statement->relation, NoLock, true);
	table = mcdc_spi_first_row(mcdc_catalog_list_tables_containing(parent_relid));
	if (table == NULL)
		return;
	mcdc_remove_write_protection(get_partition_relid(command));

	/* If the partition is attached again, the sync must not take it for filled. */
	if (mcdc_drop_replacements_from_partition(parent_relid,
											  get_partition_relid(command)))
		(void) mcdc_begin_sync_change(table->sync_id);
}

void
mcdc_protect_all_targets(void)
{
	ListCell *cell;

	if (!mcdc_write_protection_is_available())
		return;
	foreach(cell, mcdc_catalog_list_target_relids())
		mcdc_add_write_protection(lfirst_oid(cell), false);
}

void
mcdc_protect_targets_after_ddl(const Node *statement)
{
	ListCell *cell;

	if (!mcdc_write_protection_is_available())
		return;
	if (IsA(statement, AlterTableStmt))
		clean_up_detached_partition((AlterTableStmt *) statement);
	mcdc_serialize_with_catalog_restore();
	foreach(cell, mcdc_catalog_list_targets_related_to_ddl())
	{
		const McdcDependentRow *row = lfirst(cell);
		McdcSync *sync = mcdc_load_sync(row->sync_id);

		/* The statement holds the lock on a partition that it has added. */
		mcdc_add_write_protection(row->target, false);
		if (sync != NULL && sync->active && !sync->outbound)
			mcdc_invalidate_foreign_keys(mcdc_load_target(sync, row->id));
	}
}
