/*
 * replica_identity.c
 *		Keeps the replica identities of outbound sources valid across DDL.
 *
 * PostgreSQL rejects UPDATE and DELETE on a published table that has no replica
 * identity, so DDL that removes one would break the application, not only the sync.
 */
#include "postgres.h"

#include "outbound/published_table.h"
#include "outbound/replica_identity.h"
#include "sync/catalog/ddl_dependencies.h"
#include "sync/catalog/sync_tables.h"
#include "sync/catalog/syncs.h"
#include "sync/spi/spi_util.h"

/*
 * Sets REPLICA IDENTITY FULL on each new partition whose primary key does not include
 * the sync's key.  A partition does not inherit a replica identity, and CREATE TABLE
 * cannot specify one.
 */
static void
set_identity_of_new_partitions(void)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_new_partitions_without_key())
	{
		const char *name = mcdc_get_qualified_name(lfirst_oid(cell));

		ereport(
			NOTICE, errmsg("setting REPLICA IDENTITY FULL on partition %s", name),
			errdetail(
				"It has no primary key that includes the key by which it is synced to MongoDB."));
		mcdc_execute_sql("ALTER TABLE %s REPLICA IDENTITY FULL", name);
	}
}

/*
 * Returns whether "statement" has SET UNLOGGED.  While the sync is paused that is
 * allowed for a partition, whose changes until SET LOGGED are then missing from the
 * WAL.
 */
static bool
sets_unlogged(const Node *statement)
{
	ListCell *cell;

	if (!IsA(statement, AlterTableStmt))
		return false;
	foreach(cell, ((const AlterTableStmt *) statement)->cmds)
	{
		if (lfirst_node(AlterTableCmd, cell)->subtype == AT_SetUnLogged)
			return true;
	}
	return false;
}

/*
 * The sources are found by their locks, because a statement can change a table without
 * naming it: it can drop an index, cascade from a type, or recurse from a parent.
 */
void
mcdc_validate_locked_sources(const Node *statement)
{
	ListCell *cell;

	if (!mcdc_catalog_has_outbound_sync())
		return;
	if (IsA(statement, CreateStmt))
		set_identity_of_new_partitions();
	foreach(cell, mcdc_catalog_list_locked_outbound_tables())
	{
		const McdcDependentRow *row = lfirst(cell);
		McdcSync *sync = mcdc_begin_sync_change(row->sync_id);

		if (sync->active)
			(void) mcdc_load_published_table(row->id);
		else if (sets_unlogged(statement))
			(void) mcdc_catalog_schedule_outbound_resync(row->id, true, &(bool){false});
	}
}
