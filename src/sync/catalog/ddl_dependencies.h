/*
 * ddl_dependencies.h
 *		Finds the catalog rows that the current DDL command affects.
 *
 * Event triggers run these queries before the version check, so they must work on the
 * catalog of release 1.0. Results that lead to locking syncs are ordered by sync ID,
 * which avoids deadlocks.
 */
#ifndef MCDC_CATALOG_DDL_DEPENDENCIES_H
#define MCDC_CATALOG_DDL_DEPENDENCIES_H

#include "nodes/pg_list.h"

/* A sync, or one of its tables or rules, that depends on an object. */
typedef struct McdcDependentRow
{
	int32 sync_id;
	int32 id;					/* of the row of syncs, sync_tables or sync_rules */
	const char *dropped_object; /* the object's identity if it was dropped, else NULL */

	/* Set only for altered, related and dropped tables. */
	Oid source;
	Oid target;
	bool created;		  /* the sync created the target */
	bool source_affected; /* the command affects the source rather than the target */
} McdcDependentRow;

/*
 * Returns a McdcDependentRow for each table whose target is the relation "relid" or one
 * of its partition ancestors.
 */
extern List *mcdc_catalog_list_tables_containing(Oid relid);

/*
 * In a ddl_command_end trigger, returns a McdcDependentRow for each table whose source
 * or target was altered, or whose target has a new or altered unique index. With
 * "recurse", the inheritance children of an altered relation count as altered.
 */
extern List *mcdc_catalog_list_altered_tables(bool recurse);

/*
 * In a ddl_command_end trigger, returns a McdcDependentRow for each table whose target
 * is a relation that was created, altered or indexed, one that such a relation
 * references by a foreign key, an inheritance descendant of either, or a partition
 * ancestor of any of these.
 */
extern List *mcdc_catalog_list_targets_related_to_ddl(void);

/*
 * In a ddl_command_end trigger for ALTER TYPE, returns the IDs of the syncs with a
 * source or target that contains the type, at any depth of any column.
 */
extern List *mcdc_catalog_list_sync_ids_of_altered_type(void);

/*
 * In a ddl_command_end trigger, returns the OIDs of the new leaf partitions of outbound
 * sources whose primary key, if any, does not cover the key of the sync.
 */
extern List *mcdc_catalog_list_new_partitions_without_key(void);

/*
 * In an sql_drop trigger, returns a McdcDependentRow for each sync of a dropped server.
 */
extern List *mcdc_catalog_list_syncs_of_dropped_servers(void);

/*
 * In an sql_drop trigger, returns a McdcDependentRow for each table whose source or
 * target was dropped or has lost a column. In the latter case dropped_object is NULL.
 */
extern List *mcdc_catalog_list_dropped_tables(void);

/*
 * In an sql_drop trigger, returns a McdcDependentRow for each rule of a dropped schema.
 */
extern List *mcdc_catalog_list_rules_of_dropped_schemas(void);

/* Returns the OIDs of the targets on which this backend holds AccessExclusiveLock. */
extern List *mcdc_catalog_list_locked_targets(void);

/*
 * Returns a McdcDependentRow for each outbound table on whose source, or on a partition
 * of whose source, this backend holds AccessExclusiveLock.
 */
extern List *mcdc_catalog_list_locked_outbound_tables(void);

/* Returns the OIDs of the targets of all inbound syncs. */
extern List *mcdc_catalog_list_target_relids(void);

#endif /* MCDC_CATALOG_DDL_DEPENDENCIES_H */
