/*
 * syncs.h
 *		Access to the catalog tables "syncs" and "sync_activations".
 */
#ifndef MCDC_CATALOG_SYNCS_H
#define MCDC_CATALOG_SYNCS_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

/* The values of column "trouble". */
typedef enum McdcSyncErrorState
{
	MCDC_SYNC_NO_ERROR,		   /* no error, or the sync has recovered from it */
	MCDC_SYNC_TRANSIENT_ERROR, /* 'retrying' */
	MCDC_SYNC_PERMANENT_ERROR  /* 'error' */
} McdcSyncErrorState;

typedef struct McdcSyncRow
{
	int32 id;
	const char *name;
	Oid owner;
	const char *server_name;
	bool outbound;
	bool paused;
	bool active;   /* sync_activations has a row for it and the current database */
	int64 version; /* incremented by each change of the definition */
	Jsonb *options;
	bool in_catch_up; /* a call of catch_up() is running, or has failed */

	/* The last error, which is kept when error_state is cleared. */
	McdcSyncErrorState error_state;
	int last_sqlerrcode;
	const char *last_error; /* message, detail and context, separated by newlines */
	const char *last_error_hint;
} McdcSyncRow;

/* Returns the sync with the ID "sync_id", or NULL. */
extern McdcSyncRow *mcdc_catalog_get_sync(int32 sync_id);

/* Returns the sync called "name", or NULL. */
extern McdcSyncRow *mcdc_catalog_get_sync_by_name(const char *name);

/* Returns the McdcSyncRows of the syncs that "role" may control, ordered by ID. */
extern List *mcdc_catalog_list_syncs_of_role(Oid role);

/* Returns the IDs of the syncs that are activated in the current database. */
extern List *mcdc_catalog_list_active_sync_ids(void);

/* Returns the IDs of the syncs that use foreign server "server_name", in order. */
extern List *mcdc_catalog_list_sync_ids_of_server(const char *server_name);

/* Returns true if the current database has an outbound sync. */
extern bool mcdc_catalog_has_outbound_sync(void);

/*
 * Inserts the active sync "name" of role "owner" on the foreign server "server_name",
 * with an empty checkpoint, and returns its ID.  "outbound" is its direction.
 */
extern int32 mcdc_catalog_insert_sync(const char *name, Oid owner,
									  const char *server_name, bool outbound);

/*
 * Deletes the sync with the ID "sync_id" and the name "name", with its activation,
 * checkpoint, rules and remaining rows of sync_tables.
 */
extern void mcdc_catalog_delete_sync(int32 sync_id, const char *name);

/* Increments the version of sync "sync_id". */
extern void mcdc_catalog_increment_sync_version(int32 sync_id);

/* Replaces the options of sync "sync_id" with "options". */
extern void mcdc_catalog_set_sync_options(int32 sync_id, Jsonb *options);

/* Merges "options" into those of sync "sync_id", and returns the result. */
extern Jsonb *mcdc_catalog_merge_sync_options(int32 sync_id, Jsonb *options);

/* Marks sync "sync_id" as paused, and deletes its activation. */
extern void mcdc_catalog_pause_sync(int32 sync_id);

/* Activates sync "sync_id" in the current database. */
extern void mcdc_catalog_resume_sync(int32 sync_id);

/* Replaces the server name "old_name" with "new_name" in all syncs. */
extern void mcdc_catalog_rename_server(const char *old_name, const char *new_name);

/* Sets the flag in_catch_up of sync "sync_id". Returns false if it had that value. */
extern bool mcdc_catalog_set_in_catch_up(int32 sync_id, bool in_catch_up);

/*
 * Stores "error" as the last error of sync "sync_id", and "state" as its error state.
 */
extern void mcdc_catalog_set_sync_error(int32 sync_id, McdcSyncErrorState state,
										const ErrorData *error);

/* Resets the error state of sync "sync_id" to MCDC_SYNC_NO_ERROR. */
extern void mcdc_catalog_clear_sync_error(int32 sync_id);

/* Returns true if sync "sync_id" has no table or rule, not even a removed table. */
extern bool mcdc_catalog_sync_is_empty(int32 sync_id);

/* Returns true if sync "sync_id" takes only snapshots and has finished them all. */
extern bool mcdc_catalog_sync_is_done(int32 sync_id);

/*
 * Returns one line with the state of the sync called "name", followed by its last
 * error, its snapshot progress or its lag.
 */
extern char *mcdc_catalog_describe_sync_progress(const char *name);

/* Returns the number of active syncs in this database that are not done. */
extern int mcdc_catalog_count_running_syncs(void);

#endif /* MCDC_CATALOG_SYNCS_H */
