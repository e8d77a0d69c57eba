/*
 * sync.h
 *		Loads, creates and locks syncs of either direction.
 */
#ifndef MCDC_SYNC_H
#define MCDC_SYNC_H

#include "storage/lock.h"

#include "base/options.h"
#include "sync/catalog/syncs.h"

/*
 * The precautions that a run takes because the previous run failed.  Each mode includes
 * those of the modes before it.
 */
typedef enum McdcRecoveryMode
{
	MCDC_RECOVERY_NONE,

	/* After a transient error: finish snapshots before their backlogs grow further. */
	MCDC_RECOVERY_RETRY,

	/*
	 * After a permanent error: an inbound sync rechecks the keys and columns of its
	 * targets, and refetches documents instead of applying the payload of old events.
	 */
	MCDC_RECOVERY_REVALIDATE,

	/*
	 * After a permanent error that a row may have caused: an outbound sync writes the
	 * current version of changed rows.  That loses the order of the changes, which a
	 * unique index may need, so it is not done after a configuration error.
	 */
	MCDC_RECOVERY_REFETCH_ROWS
} McdcRecoveryMode;

typedef struct McdcSync
{
	int32 id;
	const char *name;
	Oid owner;
	const char *server_name;
	bool outbound;
	bool active; /* neither paused nor a restored copy */
	bool paused;
	int64 version;	/* incremented by each change of the definition */
	Jsonb *options; /* merged from all calls; later calls take precedence */
	McdcSyncErrorState error_state; /* until mcdc_clear_error_state() */
	McdcRecoveryMode recovery_mode; /* constant during a run */

	/* Used only by processes that run the sync; see worker_transaction.h. */
	Oid server_id;
	const char *connection_fingerprint; /* server and user mapping at the start */
	uint64 invalidation_count;			/* when the definition was last checked */
	bool restart_requested;				/* end this run and start a new one */
} McdcSync;

/*
 * Return the sync with "sync_id" or "name" in the current memory context, or NULL.  All
 * work on a sync starts here, so they also check the catalog's version.
 */
extern McdcSync *mcdc_load_sync(int32 sync_id);
extern McdcSync *mcdc_load_sync_by_name(const char *name);

/*
 * Like mcdc_load_sync(), without the version check, for reporting the error that the
 * check raises.  It reads only columns that every released catalog has.
 */
extern McdcSync *mcdc_load_sync_of_any_version(int32 sync_id);

/*
 * Returns the sync called "name".  Raises an error if it does not exist, or if the
 * current user does not have the privileges of its owner.
 */
extern McdcSync *mcdc_load_owned_sync(const char *name);

/*
 * Must be called before changing the definition of "sync_id".  Blocks its workers until
 * the end of the transaction, and makes them reload the definition after commit.
 * Returns the sync as it is once locked.
 */
extern McdcSync *mcdc_begin_sync_change(int32 sync_id);

/*
 * Returns the sync to which a new table or rule is added, after calling
 * mcdc_begin_sync_change() and merging "options" into its own.  "name" is the argument
 * of the call, or NULL for "default_name".  The sync is created if it does not
 * exist; otherwise its owner, "server_id" and "outbound" must match.
 */
extern McdcSync *mcdc_create_or_extend_sync(const char *name, const char *default_name,
											Oid server_id, bool outbound,
											Jsonb *options);

/* Raises an error if "sync" is paused, or is a restored copy that was not resumed. */
extern void mcdc_check_sync_is_active(const McdcSync *sync);

typedef enum McdcSyncLock
{
	/* Shared in each transaction of the sync, and exclusive for a change of it. */
	MCDC_LOCK_DEFINITION = 1,

	/* Held by the one process that runs the sync. */
	MCDC_LOCK_LEADER,

	/* Shared by the snapshot workers of the sync. */
	MCDC_LOCK_SNAPSHOT_WORKERS
} McdcSyncLock;

/* Returns the tag of the heavyweight lock "lock" of "sync_id". */
extern LOCKTAG mcdc_make_sync_lock_tag(int32 sync_id, McdcSyncLock lock);

#endif /* MCDC_SYNC_H */
