/*
 * apply_pgoutput.h
 *		Converts pgoutput messages to writes on sinks.
 */
#ifndef MCDC_APPLY_PGOUTPUT_H
#define MCDC_APPLY_PGOUTPUT_H

#include "datatype/timestamp.h"
#include "utils/snapshot.h"

#include "outbound/attribute_mapping.h"
#include "outbound/lease.h"
#include "outbound/wal/wal_reader.h"

/* Identifies the transactions that the last copy of a table has seen. */
typedef struct McdcCopySnapshot
{
	XLogRecPtr start_lsn; /* it saw all that committed before this LSN */
	XLogRecPtr end_lsn;	  /* it saw none that committed after this LSN */

	/*
	 * For commits between the two LSNs.  NULL after a restart, when those are applied
	 * again.
	 */
	Snapshot snapshot;
} McdcCopySnapshot;

/* The state for applying the changes of one table. */
typedef struct McdcTableApplyState
{
	McdcAttributeMapping *mapping;
	McdcSink *sink;
	McdcLease
		*lease; /* if set, the transactions that it shows as applied are skipped */
	McdcCopySnapshot copy_snapshot; /* the changes that it has seen are skipped */

	/*
	 * Deletes are ignored, so a change that the copy has seen is still applied if its
	 * row no longer exists.
	 */
	bool replays_missing_rows;

	/*
	 * For changes that committed before this LSN, the current row is written instead of
	 * the values in the WAL, so that correcting a rejected row resumes the sync.
	 */
	XLogRecPtr refetch_before_lsn;

	/* All partitions in mapping->tree_relids were attached before this LSN. */
	XLogRecPtr partitions_loaded_lsn;

	bool needs_copy; /* output: the WAL does not identify the changed rows */

	/* If set, called with each changed key in mapping->row instead of writing. */
	void (*visit_key)(struct McdcTableApplyState *apply_state);
	void *visit_key_arg;

	struct _SPI_plan *fetch_plan; /* private to apply_row.c */
} McdcTableApplyState;

typedef struct McdcPgoutputStats
{
	int64 change_count;
	int64 message_bytes;
	TimestampTz last_commit_time; /* 0 if there was no transaction */
	XLogRecPtr end_lsn;			  /* of the last complete transaction */
	bool has_read_table;		  /* some values are not from the WAL */
	bool needs_copy;			  /* set in at least one McdcTableApplyState */

	/*
	 * A change was not applied because a TOAST value is missing.  Its error tells the
	 * user to read that value from a document, so the earlier writes must commit.
	 */
	bool lacks_toast_value;
} McdcPgoutputStats;

typedef struct McdcApplyContext McdcApplyContext;

/*
 * Begins to apply the decoded range of "reader" to "apply_states", a List of
 * McdcTableApplyStates.  Connects to SPI until mcdc_end_apply().
 */
extern McdcApplyContext *mcdc_begin_apply(McdcWalReader *reader, List *apply_states);

/*
 * Applies the next message, which must exist.  Returns false if it was a commit. Unless
 * "is_atomic" is true, raises an error instead of setting lacks_toast_value.
 */
extern bool mcdc_apply_next_message(McdcApplyContext *context, bool is_atomic);

/* Returns the statistics of "context", which later calls keep up to date. */
extern const McdcPgoutputStats *mcdc_get_apply_stats(const McdcApplyContext *context);

/* Records the next message of "context", which must begin a transaction. */
extern void mcdc_set_apply_savepoint(McdcApplyContext *context);

/* Makes the recorded message the next one again.  This does not affect the sinks. */
extern void mcdc_roll_back_to_apply_savepoint(McdcApplyContext *context);

/* Frees "context", and returns its statistics. */
extern McdcPgoutputStats mcdc_end_apply(McdcApplyContext *context);

#endif /* MCDC_APPLY_PGOUTPUT_H */
