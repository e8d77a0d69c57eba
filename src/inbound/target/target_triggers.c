/*
 * target_triggers.c
 *		Inspects the triggers of a target and its partitions.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "commands/trigger.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "inbound/target/target_triggers.h"
#include "sync/spi/spi_util.h"

List *
mcdc_list_partition_tree(Oid relid)
{
	/* A sync does not write the inheritance children of an ordinary table. */
	return get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE ?
			   find_all_inheritors(relid, NoLock, NULL) :
			   list_make1_oid(relid);
}

List *
mcdc_list_internal_triggers(Oid relid)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	List *triggers = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, NULL, 1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		if (((Form_pg_trigger) GETSTRUCT(tuple))->tgisinternal)
			triggers = lappend(triggers, GETSTRUCT(heap_copytuple(tuple)));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return triggers;
}

static bool
is_replica_row_trigger(const Trigger *trigger)
{
	return TRIGGER_FOR_ROW(trigger->tgtype) &&
		   (trigger->tgenabled == TRIGGER_FIRES_ON_REPLICA ||
			trigger->tgenabled == TRIGGER_FIRES_ALWAYS);
}

bool
mcdc_has_replica_row_trigger(Relation relation)
{
	for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
		if (is_replica_row_trigger(&relation->trigdesc->triggers[i]))
			return true;
	return false;
}

bool
mcdc_has_user_new_row_trigger(Relation relation)
{
	for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &relation->trigdesc->triggers[i];

		if (is_replica_row_trigger(trigger) &&
			(TRIGGER_FOR_INSERT(trigger->tgtype) ||
			 TRIGGER_FOR_UPDATE(trigger->tgtype)) &&
			get_func_namespace(trigger->tgfoid) !=
				get_rel_namespace(mcdc_get_syncs_relid()))
			return true;
	}
	return false;
}
