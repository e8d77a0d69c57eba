/*
 * target_triggers.h
 *		Inspects the triggers of a target and its partitions.
 */
#ifndef MCDC_TARGET_TRIGGERS_H
#define MCDC_TARGET_TRIGGERS_H

#include "catalog/pg_trigger.h"
#include "utils/rel.h"

/* Returns the OIDs of "relid" and all its partitions, without locking them. */
extern List *mcdc_list_partition_tree(Oid relid);

/*
 * Returns the fixed-length part of each internal trigger of "relid", as a List of
 * Form_pg_trigger.  The relation need not be locked or exist.
 */
extern List *mcdc_list_internal_triggers(Oid relid);

/* Returns true if "relation" has a row trigger that fires for the writes of a sync. */
extern bool mcdc_has_replica_row_trigger(Relation relation);

/*
 * Returns true if "relation" has a user-defined INSERT or UPDATE row trigger that fires
 * for the writes of a sync.  The extension's own triggers are ignored.
 */
extern bool mcdc_has_user_new_row_trigger(Relation relation);

#endif /* MCDC_TARGET_TRIGGERS_H */
