/*
 * create_target.h
 *		The steps that add a declared or inferred target to a sync.
 */
#ifndef MCDC_CREATE_TARGET_H
#define MCDC_CREATE_TARGET_H

#include "convert/column.h"
#include "inbound/target/target.h"

/*
 * Creates the table "name" in the schema "namespace_id", and returns its OID.  It has
 * the "column_count" entries of "columns" and the metadata columns that "selector" and
 * "options" need.  A mirror gets its key index later; see primary_key.h.
 */
extern Oid mcdc_create_target_table(Oid namespace_id, const char *name,
									const McdcSelector *selector,
									const McdcOptions *options,
									const McdcColumn *columns, int column_count);

/* The initial values of a row of "sync_tables"; see McdcSyncTableRow. */
typedef struct McdcTargetDefinition
{
	Oid relid;
	Oid source_relid;
	int32 rule_id;
	const char *database;
	const char *collection;
	const char *unwind_paths;
	Jsonb *user_options;
	bool created;
	McdcClusterTime start_time;
} McdcTargetDefinition;

/*
 * Adds "definition" to "sync" in the catalog, and returns the target, allocated in
 * "context".  Raises an error if the table is already the target of a sync.
 */
extern McdcTarget *mcdc_register_target(McdcSync *sync,
										const McdcTargetDefinition *definition,
										MemoryContext context);

/* Raises an error if a sync cannot write "target", and otherwise saves its state. */
extern void mcdc_validate_new_target(McdcTarget *target);

/* Emits a NOTICE for each source column that "target" has no writable column for. */
extern void mcdc_report_unmatched_columns(McdcTarget *target);

/*
 * Adds the McdcCollections "collections", which exist when the sync is created, to
 * "target", and validates them through "connection".  Each gets a snapshot if the
 * target's startup mode includes one.
 */
extern void mcdc_add_initial_collections(McdcTarget *target, McdcConnection *connection,
										 List *collections);

#endif /* MCDC_CREATE_TARGET_H */
