/*
 * checkpoints.h
 *		Access to the catalog table "checkpoints".
 *
 * Column "position" holds a cluster time for an inbound sync and an LSN for an outbound
 * sync, so each direction has its own functions.
 */
#ifndef MCDC_CATALOG_CHECKPOINTS_H
#define MCDC_CATALOG_CHECKPOINTS_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"
#include "nodes/pg_list.h"

#include "document/document.h"

/* The checkpoint of an inbound sync. */
typedef struct McdcInboundCheckpointRow
{
	const char *resume_token;		  /* as Extended JSON, or NULL */
	McdcClusterTime resume_time;	  /* column "position" */
	McdcClusterTime newest_read_time; /* the latest time at which a document was read */
	bool consistent;
	McdcClusterTime last_change_time; /* of the last change event that was applied */
	int32 last_collection_id;		  /* the captured collection of that event */
	const char
		*capture_method; /* its origin; not loaded, and NULL keeps the stored one */
} McdcInboundCheckpointRow;

/* Returns the checkpoint of the inbound sync "sync_name", or NULL if it has none. */
extern McdcInboundCheckpointRow *mcdc_catalog_get_inbound_checkpoint(
	const char *sync_name);

/*
 * Returns the checkpoint of "sync_name" that the active snapshot sees, which therefore
 * matches the rows that it sees in table "table_id". Returns NULL if the initial copy
 * or a resync of that table is incomplete in that snapshot.
 */
extern McdcInboundCheckpointRow *mcdc_catalog_get_visible_checkpoint(
	const char *sync_name, int32 table_id);

/*
 * Stores "checkpoint" for the inbound sync "sync_name". "resume_timestamp" is its
 * resume_time as a timestamp. An "oplog_window_seconds" of -1 keeps the stored value.
 * Returns false, and changes nothing, unless the stored resume_time equals
 * "expected_time".
 */
extern bool mcdc_catalog_update_inbound_checkpoint(
	const char *sync_name, McdcClusterTime expected_time,
	const McdcInboundCheckpointRow *checkpoint, TimestampTz resume_timestamp,
	int64 oplog_window_seconds);

/*
 * Returns the shard names in the checkpoint of "sync_name", in their stored order, and
 * sets "topology_time". The result is NIL and 0 if the checkpoint has no shard set.
 */
extern List *mcdc_catalog_get_checkpoint_shards(const char *sync_name,
												McdcClusterTime *topology_time);

/* Stores the C strings "shard_names" and "topology_time" for the sync "sync_name". */
extern void mcdc_catalog_set_checkpoint_shards(const char *sync_name, List *shard_names,
											   McdcClusterTime topology_time);

/*
 * Clears the resume position of the inbound sync with the ID "sync_id" and the name
 * "sync_name" if all of its tables and rules that read the change stream have a resync
 * pending, so that none needs the earlier events.
 */
extern void mcdc_catalog_reset_unused_checkpoint(int32 sync_id, const char *sync_name);

/*
 * Returns the LSN up to which the outbound sync "sync_name" has applied the WAL, or
 * InvalidXLogRecPtr.
 */
extern XLogRecPtr mcdc_catalog_get_checkpoint_lsn(const char *sync_name);

/*
 * Records that the outbound sync "sync_name" has applied the WAL up to "lsn", which
 * corresponds to the time "commit_time".
 */
extern void mcdc_catalog_set_checkpoint_lsn(const char *sync_name, XLogRecPtr lsn,
											TimestampTz commit_time);

/* Resets the LSN of the outbound sync "sync_name" to InvalidXLogRecPtr. */
extern void mcdc_catalog_reset_checkpoint_lsn(const char *sync_name);

#endif /* MCDC_CATALOG_CHECKPOINTS_H */
