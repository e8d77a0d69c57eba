/*
 * target.h
 *		The target table of an inbound sync, and the collections that it captures.
 */
#ifndef MCDC_TARGET_H
#define MCDC_TARGET_H

#include "utils/rel.h"

#include "client/read/namespace.h"
#include "client/stream/stream_cursor.h"
#include "inbound/target/apply_mode.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/sync_tables.h"
#include "sync/spi/spi_util.h"
#include "sync/sync.h"

/* The resolved options of a target.  They do not change once it is loaded. */
typedef struct McdcTargetConfig
{
	McdcOptions *options; /* precedence: the sync, the foreign table, the server */
	McdcSelector selector;
	McdcDoc filter;		/* NULL if there is none */
	List *unwind_paths; /* NIL unless it is a child table (child_table.h) */
	const McdcApplyMode *mode;
	bool takes_snapshot;	  /* the sync begins with a snapshot */
	bool reads_stream;		  /* false for a one-time snapshot */
	bool full_changelog;	  /* option scan_full_changelog */
	bool dead_letter_enabled; /* option on_error is 'park' */
	bool allows_local_writes; /* option target_writes is 'allow' */
} McdcTargetConfig;

/* Data that is built on first use, in the target's memory context. */
typedef struct McdcTargetCache
{
	struct McdcColumnMapping *mapping;			/* private to column_mapping.c */
	struct McdcEvolutionState *evolution;		/* private to schema_evolution.c */
	struct McdcDeleteMonitor *delete_monitor;	/* private to mismatch_counts.c */
	struct McdcCheckedColumns *checked_columns; /* private to widening_check.c */
	struct McdcTableScan *scan;					/* private to table_scan.c */
} McdcTargetCache;

typedef struct McdcTarget
{
	McdcSync *sync;

	/* The constant columns of its row in "sync_tables". */
	int32 id;
	Oid relid;
	Oid source_relid; /* the foreign table that declares it; InvalidOid if inferred */
	bool created;	  /* the sync created the table */

	/* The columns that the worker maintains; see mcdc_save_target_state(). */
	McdcInboundTableState state;

	List *collections; /* McdcCapturedCollections */
	bool has_rejects;  /* the dead-letter table may have a row for it */

	bool has_new_widenings; /* widening_steps.c must load new type changes */
	int32 key_widening_id;	/* the type change of _id (widening.h), or 0 */

	/*
	 * A widening that has deferred changes (deferred_changes.h), or 0 if there is none.
	 * In a changelog, its queue receives all changes.
	 */
	int32 deferring_widening_id;

	/* See mismatch_counts.h */
	bool has_mismatches;  /* a row may have a type mismatch */
	bool recount_pending; /* the counters need a table scan */

	McdcTargetConfig config;
	McdcTargetCache cache;
} McdcTarget;

/* One collection that is replicated to one target. */
typedef struct McdcCapturedCollection
{
	McdcTarget *target;

	/* Its row in "sync_feeds"; McdcCapturedCollectionRow describes the fields. */
	int32 id;
	const char *database;
	const char *collection;
	McdcCollectionState state;
	McdcClusterTime start_time;
	McdcClusterTime snapshot_end_time;
	bool replacing;
	bool first_snapshot;
	uint64 uuid_hash;

	McdcDoc collation; /* private to changelog.c; NULL until it has been fetched */
	List *changes;	   /* see change_buffer.h */

	/* Private to collection_reader.c */
	bool projection_chosen;
	bool skip_projection;
} McdcCapturedCollection;

/*
 * Returns the McdcTargets of "sync" with their captured collections.  They are
 * allocated in the current memory context, which later also holds their caches.
 */
extern List *mcdc_load_targets(McdcSync *sync);

/*
 * Like mcdc_load_targets(), but returns only the target "table_id".  Raises an error if
 * it has been removed.
 */
extern McdcTarget *mcdc_load_target(McdcSync *sync, int32 table_id);

/* Writes target->state to the catalog. */
extern void mcdc_save_target_state(const McdcTarget *target);

/*
 * Deletes the catalog rows that depend on the target "table_id", and archives its
 * inferred columns.  Its row in "sync_tables" remains.
 */
extern void mcdc_delete_target_metadata(int32 table_id);

/* Returns true if the columns of "target" are inferred instead of declared. */
static inline bool
mcdc_target_is_inferred(const McdcTarget *target)
{
	return !OidIsValid(target->source_relid);
}

/*
 * Returns true if a new snapshot reproduces the rows of "target", so that a change of
 * its definition may trigger a resync.  A changelog or a table that started without a
 * snapshot would gain rows that the user did not ask for.
 */
static inline bool
mcdc_target_can_resync(const McdcTarget *target)
{
	return target->config.takes_snapshot && !target->config.mode->append_only;
}

/* Returns true if the snapshot of "captured" has not started or is being copied. */
static inline bool
mcdc_collection_snapshot_is_pending(const McdcCapturedCollection *captured)
{
	return captured->state <= MCDC_COLLECTION_COPYING;
}

/* Returns the narrowest change stream scope that includes all of "selector". */
extern McdcStreamOptions mcdc_get_selector_stream_options(const McdcSelector *selector);

/* Returns the entry of "target" for "database"."collection", or NULL. */
extern McdcCapturedCollection *mcdc_find_captured_collection(const McdcTarget *target,
															 const char *database,
															 const char *collection);

/*
 * Adds "database"."collection" to "target" and to the catalog, with the initial values
 * "state", "start_time" and "replacing".  Returns the new entry.
 */
extern McdcCapturedCollection *mcdc_add_captured_collection(
	McdcTarget *target, const char *database, const char *collection,
	McdcCollectionState state, McdcClusterTime start_time, bool replacing);

/* Writes the state, the times and the flags of "captured" to the catalog. */
extern void mcdc_save_captured_collection(const McdcCapturedCollection *captured);

/* Reloads the catalog row of "captured", which a snapshot worker may have changed. */
extern void mcdc_reload_captured_collection(McdcCapturedCollection *captured);

/* Reloads target->has_rejects, since a snapshot worker may have rejected a document. */
extern void mcdc_reload_has_rejects(McdcTarget *target);

/*
 * Returns true if the server of "connection" has no collection with the name of
 * "captured".  A view or a time series collection does not count.
 */
extern bool mcdc_source_collection_is_missing(const McdcCapturedCollection *captured,
											  McdcConnection *connection);

/*
 * Must be called when listCollections on "connection" omits "captured".  That command
 * also omits what the MongoDB user may not read, in which case this raises the
 * privilege error.
 */
extern void mcdc_confirm_collection_missing(const McdcCapturedCollection *captured,
											McdcConnection *connection);

/* Stores "uuid_hash" in "captured" and in the catalog. */
extern void mcdc_set_captured_collection_uuid(McdcCapturedCollection *captured,
											  uint64 uuid_hash);

/*
 * Removes "captured" from its target and from the catalog.  No snapshot worker may be
 * copying it.
 */
extern void mcdc_remove_captured_collection(McdcCapturedCollection *captured);

/*
 * Raises an error unless the sync's owner can act as the owner of "relation", the table
 * of "target", and both roles have the privileges that the sync needs.  Rows are
 * written below the level at which PostgreSQL checks privileges and row security, so
 * this is called for every write.
 */
extern void mcdc_validate_target_privileges(const McdcTarget *target,
											Relation relation);

/*
 * Validates the privileges of "target" and switches to the owner of its table.  Returns
 * the previous role, which the caller passes to mcdc_restore_role().
 */
extern McdcSavedRole mcdc_switch_to_table_owner(const McdcTarget *target);

/*
 * Acquires AccessExclusiveLock on "relid" by polling, so that no reader is queued
 * behind the request.  After "timeout_ms", raises an error if "error_on_timeout" is
 * set, and otherwise returns false.
 */
extern bool mcdc_try_exclusive_lock(Oid relid, int timeout_ms, bool error_on_timeout);

#endif /* MCDC_TARGET_H */
