/*
 * foreign_keys.c
 *		Marks the foreign keys that a sync can violate as NOT VALID.
 *
 * A sync does not check foreign keys: MongoDB does not enforce them, and tables are
 * copied one after another.  A key that stayed marked as valid would make VALIDATE
 * CONSTRAINT skip its check, and a dump with an orphan row fail to restore.  PostgreSQL
 * still enforces a NOT VALID key for local writes.
 *
 * The foreign keys are marked when the sync starts, before it writes a row, and again
 * after any DDL that adds or validates one, so there is no cost per change.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/indexing.h"
#include "catalog/pg_constraint.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "inbound/target/foreign_keys.h"
#include "inbound/target/target_triggers.h"

PG_FUNCTION_INFO_V1(mcdc_invalidate_upgraded_foreign_keys);

/*
 * Returns a copy of the constraint that the user declared: "oid", or the one that it
 * was derived from for a partition.  Returns NULL if it has been dropped.
 */
static Form_pg_constraint
get_declared_constraint(Oid oid)
{
	HeapTuple tuple;

	while (
		HeapTupleIsValid(tuple = SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(oid))))
	{
		oid = ((Form_pg_constraint) GETSTRUCT(tuple))->conparentid;
		if (!OidIsValid(oid))
			return (Form_pg_constraint) GETSTRUCT(tuple);
	}
	return NULL;
}

/*
 * Clears convalidated of constraint "oid" and of all that are derived from it, which
 * VALIDATE CONSTRAINT would otherwise skip.  "catalog" is pg_constraint.
 */
static void
clear_validated_flags(Relation catalog, Oid oid)
{
	HeapTuple tuple = SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(oid));
	ScanKeyData key;
	SysScanDesc scan;

	check_stack_depth();
	if (HeapTupleIsValid(tuple) &&
		((Form_pg_constraint) GETSTRUCT(tuple))->convalidated)
	{
		((Form_pg_constraint) GETSTRUCT(tuple))->convalidated = false;
		CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	}
	ScanKeyInit(&key, Anum_pg_constraint_conparentid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(oid));
	scan = systable_beginscan(catalog, ConstraintParentIndexId, true, NULL, 1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		clear_validated_flags(catalog, ((Form_pg_constraint) GETSTRUCT(tuple))->oid);
	systable_endscan(scan);
}

/* Marks "key" as NOT VALID, because a sync writes the table "target_relid". */
static void
invalidate_foreign_key(Form_pg_constraint key, Oid target_relid)
{
	Relation catalog = table_open(ConstraintRelationId, RowExclusiveLock);
	const char *table_name = mcdc_get_qualified_name(key->conrelid);

	if (key->convalidated)
		ereport(
			NOTICE,
			errmsg("marking foreign key \"%s\" of table %s as NOT VALID",
				   NameStr(key->conname), table_name),
			errdetail("The sync that writes table %s does not check foreign keys.",
					  mcdc_get_qualified_name(target_relid)),
			errhint(
				"When the sync has ended, run ALTER TABLE %s VALIDATE CONSTRAINT %s.",
				table_name, quote_identifier(NameStr(key->conname))));
	clear_validated_flags(catalog, key->oid);
	table_close(catalog, RowExclusiveLock);
	CommandCounterIncrement();
}

/*
 * Marks the foreign keys from "relid" and its partitions, and those to them if
 * "include_referencing" is set.  Returns a foreign key that cannot be marked, or NULL.
 */
static Form_pg_constraint
invalidate_table_foreign_keys(Oid relid, bool include_referencing)
{
	Form_pg_constraint unsupported = NULL;
	List *visited_keys = NIL;
	ListCell *member;
	ListCell *cell;

	/* Unlike pg_constraint, pg_trigger has an index that finds both sides of a key. */
	foreach(member, mcdc_list_partition_tree(relid))
	{
		foreach(cell, mcdc_list_internal_triggers(lfirst_oid(member)))
		{
			Form_pg_trigger trigger = lfirst(cell);
			int side = RI_FKey_trigger_type(trigger->tgfoid);
			Form_pg_constraint key;

			if (side == RI_TRIGGER_NONE ||
				(side == RI_TRIGGER_PK && !include_referencing))
				continue;
			key = get_declared_constraint(trigger->tgconstraint);
			if (key == NULL || list_member_oid(visited_keys, key->oid))
				continue;
			visited_keys = lappend_oid(visited_keys, key->oid);
			if (NOT_VALID_FOREIGN_KEYS_ON_PARTITIONED_TABLES ||
				get_rel_relkind(key->conrelid) != RELKIND_PARTITIONED_TABLE)
				invalidate_foreign_key(key, relid);
			else
				unsupported = key;
		}
	}
	return unsupported;
}

/* Returns true if "target" is a one-time snapshot that has written its last row. */
static bool
snapshot_only_target_is_done(const McdcTarget *target)
{
	ListCell *cell;

	foreach(cell, target->collections)
		if (((McdcCapturedCollection *) lfirst(cell))->state <=
			MCDC_COLLECTION_CATCHING_UP)
			return false;
	return !target->config.reads_stream && !target->state.resync_pending &&
		   target->collections != NIL;
}

void
mcdc_invalidate_foreign_keys(const McdcTarget *target)
{
	Form_pg_constraint unsupported;

	if (snapshot_only_target_is_done(target))
		return;

	/* An insert cannot violate a key that references the table. */
	unsupported =
		invalidate_table_foreign_keys(target->relid, !target->config.mode->append_only);
	if (unsupported != NULL)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("the sync of table %s could violate foreign key \"%s\" of table %s",
				   mcdc_get_qualified_name(target->relid),
				   NameStr(unsupported->conname),
				   mcdc_get_qualified_name(unsupported->conrelid)),
			errdetail(
				"Before PostgreSQL 18, a foreign key of a partitioned table cannot be marked as NOT VALID."),
			errhint("Define the foreign key on each partition instead."));
}

/*
 * Called by the upgrade script for each target of release 1.0, which left keys marked
 * as valid.  A key that cannot be marked is reported when its sync next starts.
 */
Datum
mcdc_invalidate_upgraded_foreign_keys(PG_FUNCTION_ARGS)
{
	(void) invalidate_table_foreign_keys(PG_GETARG_OID(0), PG_GETARG_BOOL(1));
	PG_RETURN_VOID();
}
