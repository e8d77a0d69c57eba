/*
 * sync_tables.h
 *		Access to the catalog table "sync_tables".
 *
 * The columns "since" and "signature" have different meanings for inbound and outbound
 * syncs, so each direction has its own row struct.
 */
#ifndef MCDC_CATALOG_SYNC_TABLES_H
#define MCDC_CATALOG_SYNC_TABLES_H

#include "access/xlogdefs.h"
#include "nodes/pg_list.h"
#include "utils/jsonb.h"

#include "document/document.h"

/* The columns that have the same meaning in both directions. */
typedef struct McdcSyncTableRow
{
	int32 id;
	int32 sync_id;
	Oid target; /* InvalidOid if removed; the row keeps its rule from adding it again */
	Oid source; /* InvalidOid if the columns were inferred by a rule */
	int32 rule_id;			/* 0 if the user declared the table */
	const char *database;	/* NULL for a declared inbound table */
	const char *collection; /* NULL if "database" is */
	Jsonb *options;
	bool created; /* the sync created the target */
} McdcSyncTableRow;

/*
 * A mapping_signature that no column mapping has, and that therefore forces a resync.
 */
#define MCDC_INVALID_MAPPING_SIGNATURE ""

/* The columns that the worker of an inbound sync maintains. */
typedef struct McdcInboundTableState
{
	McdcClusterTime start_time; /* column "since": events up to this time are skipped */
	const char *key_type; /* the bson_type of its keys; NULL until one has been read */
	const char *mapping_signature; /* column "signature": a hash */
	bool redefined; /* some rows may have been written with an earlier mapping */
	bool primary_key_pending;
	bool evolution_pending;
	bool resync_pending;
} McdcInboundTableState;

typedef struct McdcInboundTableRow
{
	McdcSyncTableRow table;
	McdcInboundTableState state;
	const char *unwind_paths; /* NULL unless it is an inferred child table */
	bool has_rejects;		  /* the table "rejects" has a row for it */
	bool has_mismatches;	  /* a column has a nonzero counter in "sync_misfits" */
	bool has_row_counter;	  /* "sync_misfits" has a counter of all its rows */
} McdcInboundTableRow;

typedef struct McdcOutboundTableRow
{
	McdcSyncTableRow table;
	XLogRecPtr copy_lsn;   /* column "since": the WAL position of the last copy */
	const char *signature; /* the table definition at its last copy, as JSON */
	bool resync_pending;
} McdcOutboundTableRow;

/*
 * Returns the McdcSyncTableRows of sync "sync_id", ordered by ID. Those without a
 * target are included only if "include_removed".
 */
extern List *mcdc_catalog_list_tables(int32 sync_id, bool include_removed);

/* Returns the McdcSyncTableRows of sync "sync_id" that have no rule, ordered by ID. */
extern List *mcdc_catalog_list_declared_tables(int32 sync_id);

/* Returns the row whose target is the relation "relid", or NULL. */
extern McdcSyncTableRow *mcdc_catalog_get_table_by_target(Oid relid);

/* Returns true if "relid" is the target of a sync that does not read the change stream.
 */
extern bool mcdc_catalog_is_one_time_snapshot_target(Oid relid);

/* Returns true if sync "sync_id" has a target whose qualified name is "name". */
extern bool mcdc_catalog_sync_has_target_named(int32 sync_id, const char *name);

/* Replaces the options of table "table_id" with "options". */
extern void mcdc_catalog_set_table_options(int32 table_id, Jsonb *options);

/*
 * Records a call of resync() for table "table_id" of sync "sync_id" and its inferred
 * child tables, or for all its tables and rules if "table_id" is 0.
 */
extern void mcdc_catalog_request_resync(int32 sync_id, int32 table_id);

/*
 * Removes table "table_id" from its sync. The row of a declared table is deleted. That
 * of an inferred table only loses its target, so that its rule does not add the
 * collection again.
 */
extern void mcdc_catalog_remove_table(int32 table_id);

/* Deletes the row of table "table_id", even if it has a rule. */
extern void mcdc_catalog_delete_table(int32 table_id);

/*
 * Returns the McdcInboundTableRows of sync "sync_id" that have a target, ordered by ID.
 */
extern List *mcdc_catalog_list_inbound_tables(int32 sync_id);

/* Returns the inbound table "table_id", or NULL if it has been removed. */
extern McdcInboundTableRow *mcdc_catalog_get_inbound_table(int32 table_id);

/* Returns the ID of any table of sync "sync_id" that reads the change stream, or 0. */
extern int32 mcdc_catalog_find_streaming_table(int32 sync_id);

/*
 * Returns the target of an inbound sync that is a partition or an ancestor of the
 * relation "relid", or InvalidOid.
 */
extern Oid mcdc_catalog_find_overlapping_target(Oid relid);

/*
 * Returns the unwind_paths, as C strings, of the child tables that have been inferred
 * for the collection of the inferred table "table_id", including removed ones.
 */
extern List *mcdc_catalog_list_child_paths(int32 table_id);

/*
 * Inserts the inbound table "table" with "start_time" and "unwind_paths", which may be
 * NULL.  Returns its new ID.
 */
extern int32 mcdc_catalog_insert_inbound_table(const McdcSyncTableRow *table,
											   McdcClusterTime start_time,
											   const char *unwind_paths);

/* Stores "state" for the inbound table "table_id". */
extern void mcdc_catalog_update_inbound_table(int32 table_id,
											  const McdcInboundTableState *state);

/*
 * Stores MCDC_INVALID_MAPPING_SIGNATURE for the inbound table "table_id", unless it is
 * inferred and "column_name" is not one of its inferred columns.
 */
extern void mcdc_catalog_invalidate_mapping_signature(int32 table_id,
													  const char *column_name);

/*
 * Sets evolution_pending for the inbound table "table_id" if it is inferred or has type
 * mismatches, so that its rows are scanned.
 */
extern void mcdc_catalog_request_table_scan(int32 table_id);

/* Returns the outbound table "table_id", which must exist. */
extern McdcOutboundTableRow mcdc_catalog_get_outbound_table(int32 table_id);

/*
 * Returns true if an outbound sync writes to "database"."collection" on the foreign
 * server "server_name".
 */
extern bool mcdc_catalog_is_outbound_target(const char *server_name,
											const char *database,
											const char *collection);

/*
 * Inserts the outbound table "table" with "signature" and a pending copy, and the
 * row of sync_feeds that holds its progress.
 */
extern void mcdc_catalog_insert_outbound_table(const McdcSyncTableRow *table,
											   const char *signature);

/*
 * Stores "signature" and "copy_lsn" for the outbound table "table_id", and clears
 * its pending resync.
 */
extern void mcdc_catalog_update_outbound_table(int32 table_id, const char *signature,
											   XLogRecPtr copy_lsn);

/*
 * Makes a resync of the outbound table "table_id" pending if "needed", and returns true
 * if one is pending now. Sets "*requested_by_user" if the table's latest resync was
 * requested by resync().
 */
extern bool mcdc_catalog_schedule_outbound_resync(int32 table_id, bool needed,
												  bool *requested_by_user);

/*
 * Clears the entry of "column_name" in the signature of the outbound table
 * "table_id", so that the definition compares as changed.
 */
extern void mcdc_catalog_invalidate_outbound_column(int32 table_id,
													const char *column_name);

#endif /* MCDC_CATALOG_SYNC_TABLES_H */
