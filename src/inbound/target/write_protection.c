/*
 * write_protection.c
 *		The triggers that reject local writes to a target.
 *
 * They are row triggers on each relation that stores rows, so they fire for every
 * statement that writes it, and they load the library on demand.  The sync writes with
 * session_replication_role = replica, where they do not fire.  The trigger function
 * reads the catalog once per statement, so no change of options or columns needs DDL.
 *
 * The triggers are internal.  pg_dump therefore omits them, and a dump of a target
 * restores into a database without the extension.  A restore of "sync_tables" creates
 * them again.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_proc.h"
#include "commands/trigger.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/target_triggers.h"
#include "inbound/target/write_protection.h"
#include "sync/catalog/ddl_dependencies.h"

PG_FUNCTION_INFO_V1(mcdc_reject_local_write);
PG_FUNCTION_INFO_V1(mcdc_protect_restored_target);
PG_FUNCTION_INFO_V1(mcdc_protect_upgraded_target);

/* An update is checked after the user's BEFORE triggers, which may change any column.
 */
static const struct
{
	int16 timing;
	int16 events;
	bool for_each_row;
} protection_triggers[] = {
	{TRIGGER_TYPE_BEFORE, TRIGGER_TYPE_INSERT | TRIGGER_TYPE_DELETE, true},
	{TRIGGER_TYPE_AFTER, TRIGGER_TYPE_UPDATE, true},
	{TRIGGER_TYPE_BEFORE, TRIGGER_TYPE_TRUNCATE, false}};

/* The trigger function's cached state for one statement and relation. */
typedef struct WritePolicy
{
	McdcTarget *target;		   /* NULL if all writes are allowed */
	Bitmapset *synced_columns; /* attribute numbers; set only for the UPDATE trigger */
} WritePolicy;

static Oid
get_trigger_function(void)
{
	return GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid,
						   CStringGetDatum("reject_local_write"),
						   PointerGetDatum(buildoidvector(NULL, 0)),
						   ObjectIdGetDatum(get_rel_namespace(mcdc_get_syncs_relid())));
}

bool
mcdc_write_protection_is_available(void)
{
	return OidIsValid(get_trigger_function());
}

/* Returns the OIDs of the triggers on "relid" that call "function". */
static List *
list_protection_triggers(Oid relid, Oid function)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, mcdc_list_internal_triggers(relid))
		if (((Form_pg_trigger) lfirst(cell))->tgfoid == function)
			oids = lappend_oid(oids, ((Form_pg_trigger) lfirst(cell))->oid);
	return oids;
}

static bool
lacks_protection(Oid relid, Oid function)
{
	return get_rel_relkind(relid) == RELKIND_RELATION &&
		   list_protection_triggers(relid, function) == NIL;
}

static void
create_protection_triggers(Oid relid, Oid function)
{
	for (int i = 0; i < lengthof(protection_triggers); i++)
	{
		CreateTrigStmt *statement = makeNode(CreateTrigStmt);
		ObjectAddress function_address;
		ObjectAddress trigger;

		/* PostgreSQL appends the OID to the name of an internal trigger. */
		statement->trigname = "mongo_cdc_protection";
		statement->timing = protection_triggers[i].timing;
		statement->events = protection_triggers[i].events;
		statement->row = protection_triggers[i].for_each_row;
		trigger = CreateTrigger(statement, NULL, relid, InvalidOid, InvalidOid,
								InvalidOid, function, InvalidOid, NULL, true, false);

		/* With this dependency, DROP EXTENSION needs no CASCADE. */
		ObjectAddressSet(function_address, ProcedureRelationId, function);
		recordDependencyOn(&trigger, &function_address, DEPENDENCY_AUTO);
		CommandCounterIncrement();
	}
}

void
mcdc_add_write_protection(Oid relid, bool wait)
{
	Oid function = get_trigger_function();
	ListCell *cell;

	if (mcdc_catalog_is_one_time_snapshot_target(relid))
		return;
	foreach(cell, mcdc_list_partition_tree(relid))
	{
		Oid member = lfirst_oid(cell);

		if (!lacks_protection(member, function))
			continue;
		if (wait)
			LockRelationOid(member, ShareRowExclusiveLock);
		else if (!ConditionalLockRelationOid(member, ShareRowExclusiveLock))
			continue;
		if (lacks_protection(member, function))
			create_protection_triggers(member, function);
	}
}

void
mcdc_remove_write_protection(Oid relid)
{
	Oid function = get_trigger_function();
	ListCell *member;
	ListCell *cell;

	foreach(member, mcdc_list_partition_tree(relid))
	{
		if (!ConditionalLockRelationOid(lfirst_oid(member), AccessExclusiveLock))
			continue;
		foreach(cell, list_protection_triggers(lfirst_oid(member), function))
		{
			ObjectAddress trigger;

			ObjectAddressSet(trigger, TriggerRelationId, lfirst_oid(cell));
			performDeletion(&trigger, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
			CommandCounterIncrement();
		}
	}
}

/* PostgreSQL itself recognizes the restore of a dump by check_function_bodies = off. */
static bool
is_restoring_dump(void)
{
	return !check_function_bodies;
}

/* ShareLock and RowExclusiveLock conflict with each other, but not with themselves. */
static void
lock_for_restore(LOCKMODE mode)
{
	LockDatabaseObject(ProcedureRelationId, get_trigger_function(), 0, mode);
}

void
mcdc_serialize_with_catalog_restore(void)
{
	if (is_restoring_dump())
		lock_for_restore(ShareLock);
}

/*
 * The AFTER INSERT trigger of "sync_tables".  Waiting for a table lock could deadlock a
 * parallel restore.  A target that is skipped is being loaded or indexed, and is
 * protected at the end of its next DDL command, or else by resume().
 */
Datum
mcdc_protect_restored_target(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;
	bool isnull;
	Datum target;

	if (!CALLED_AS_TRIGGER(fcinfo))
		elog(ERROR, "not fired as a trigger");
	target =
		slot_getattr(trigger->tg_trigslot,
					 attnameAttNum(trigger->tg_relation, "target", false), &isnull);
	if (is_restoring_dump() && !isnull)
	{
		lock_for_restore(RowExclusiveLock);
		mcdc_add_write_protection(DatumGetObjectId(target), false);
	}
	return PointerGetDatum(NULL);
}

/* Called by the upgrade script for each target of release 1.0. */
Datum
mcdc_protect_upgraded_target(PG_FUNCTION_ARGS)
{
	mcdc_add_write_protection(PG_GETARG_OID(0), true);
	PG_RETURN_VOID();
}

/* Returns the target that stores rows in "relid" if it rejects writes, or else NULL. */
static McdcTarget *
load_protected_target(Oid relid)
{
	const McdcDependentRow *row =
		mcdc_spi_first_row(mcdc_catalog_list_tables_containing(relid));
	McdcSync *sync = row ? mcdc_load_sync(row->sync_id) : NULL;
	McdcTarget *target;

	if (sync == NULL || (!sync->active && is_restoring_dump()))
		return NULL;
	target = mcdc_load_target(sync, row->id);
	return target->config.reads_stream && !target->config.allows_local_writes ? target :
																				NULL;
}

static const WritePolicy *
get_write_policy(FmgrInfo *function, const TriggerData *trigger)
{
	Oid relid = RelationGetRelid(trigger->tg_relation);
	MemoryContext old_context;
	WritePolicy *policy;

	if (function->fn_extra != NULL)
		return function->fn_extra;
	old_context = MemoryContextSwitchTo(function->fn_mcxt);
	policy = palloc0(sizeof(WritePolicy));
	policy->target = load_protected_target(relid);
	if (policy->target != NULL && TRIGGER_FIRED_BY_UPDATE(trigger->tg_event))
	{
		const McdcColumnMapping *mapping = mcdc_get_column_mapping(policy->target);

		for (int i = 0; i < mapping->ncolumns; i++)
			policy->synced_columns = bms_add_member(
				policy->synced_columns, get_attnum(relid, mapping->columns[i].name));
	}
	MemoryContextSwitchTo(old_context);
	return function->fn_extra = policy;
}

/* Returns the name of a synced column whose value the update changes, or NULL. */
static const char *
find_changed_column(const WritePolicy *policy, const TriggerData *trigger)
{
	int attnum = -1;

	while ((attnum = bms_next_member(policy->synced_columns, attnum)) >= 0)
	{
		Form_pg_attribute attribute =
			TupleDescAttr(RelationGetDescr(trigger->tg_relation), attnum - 1);
		bool old_isnull;
		bool new_isnull;
		Datum old_value = slot_getattr(trigger->tg_trigslot, attnum, &old_isnull);
		Datum new_value = slot_getattr(trigger->tg_newslot, attnum, &new_isnull);

		/* datumIsEqual() compares TOAST pointers without fetching their values. */
		if (old_isnull != new_isnull ||
			(!old_isnull &&
			 !datumIsEqual(old_value, new_value, attribute->attbyval,
						   attribute->attlen) &&
			 !datum_image_eq(old_value, new_value, attribute->attbyval,
							 attribute->attlen)))
			return NameStr(attribute->attname);
	}
	return NULL;
}

/* Returns the error message if "policy" rejects the write of "trigger", or else NULL.
 */
static const char *
describe_rejected_write(const WritePolicy *policy, const TriggerData *trigger)
{
	const McdcApplyMode *mode = policy->target->config.mode;
	Oid relid = policy->target->relid;
	const char *column;

	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		return psprintf("cannot insert into table %s", mcdc_get_qualified_name(relid));
	if (TRIGGER_FIRED_BY_UPDATE(trigger->tg_event))
		return (column = find_changed_column(policy, trigger)) ?
				   psprintf("cannot update column \"%s\" of table %s", column,
							mcdc_get_qualified_name(relid)) :
				   NULL;
	if (mode->append_only || mode->ignores_deletes)
		return NULL;
	return psprintf(TRIGGER_FIRED_BY_DELETE(trigger->tg_event) ?
						"cannot delete from table %s" :
						"cannot truncate table %s",
					mcdc_get_qualified_name(relid));
}

Datum
mcdc_reject_local_write(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;
	const WritePolicy *policy;
	const char *message;

	if (!CALLED_AS_TRIGGER(fcinfo))
		elog(ERROR, "not fired as a trigger");
	policy = get_write_policy(fcinfo->flinfo, trigger);
	if (policy->target != NULL &&
		(message = describe_rejected_write(policy, trigger)) != NULL)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg_internal("%s", message),
			errdetail("The table is a target of sync \"%s\".",
					  policy->target->sync->name),
			errhint(
				"Make the change in MongoDB. To allow local writes, run SELECT mongo_cdc.alter_sync(%s, '{\"target_writes\": \"allow\"}').",
				quote_literal_cstr(policy->target->sync->name)));
	return PointerGetDatum(trigger->tg_trigtuple);
}
