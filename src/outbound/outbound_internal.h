/*
 * outbound_internal.h
 *		The state of one run of an outbound sync.
 */
#ifndef MCDC_OUTBOUND_INTERNAL_H
#define MCDC_OUTBOUND_INTERNAL_H

#include "outbound/published_table.h"
#include "outbound/transaction_writer.h"
#include "sync/shmem.h"

typedef struct OutboundState
{
	McdcSync *sync;
	MemoryContext context; /* lasts until the loop exits */
	List *tables;		   /* McdcPublishedTables */
	List *apply_states;	   /* the McdcTableApplyState of each */
	McdcLeaseSet *leases;
	McdcTransactionWriter *writer;

	/* The minimum sink_buffer_flush_interval and sink_buffer_flush_max_rows */
	int flush_interval_ms;
	int flush_max_rows;

	bool slot_is_lost;
	const char *new_slot_name; /* if slot_is_lost */
	McdcWalReader *reader;
	XLogRecPtr applied_lsn; /* MongoDB has acknowledged all changes before this */

	TimestampTz last_flush_time;
	TimestampTz next_collection_check_time;

	/* The wait request in progress, or 0, and the LSN that completes it */
	uint64 request_id;
	XLogRecPtr request_lsn;
} OutboundState;

/*
 * Begins a transaction of the sync and switches to its memory context.  Returns false,
 * with no transaction, if the sync must restart.
 */
extern bool mcdc_begin_outbound_transaction(OutboundState *state);

/* Commits that transaction, and switches to the memory context of "state". */
extern void mcdc_commit_outbound_transaction(OutboundState *state);

/* Locks "table", and requests a restart if it has been altered since it was loaded. */
extern void mcdc_revalidate_table(OutboundState *state,
								  const McdcPublishedTable *table);

/* Returns whether the collection of "table" was dropped since the run started. */
extern bool mcdc_table_lost_collection(const McdcPublishedTable *table);

/*
 * Schedules a resync of "table" if "needs_copy" is true.  In any case, reads whether
 * one is pending, which may have changed since the table was loaded.
 */
extern void mcdc_update_resync_pending(McdcPublishedTable *table, bool needs_copy);

/*
 * Fills in "state" and performs the pending copies.  Returns false if the sync must
 * restart.  If the sync has no tables, state->reader is NULL.
 */
extern bool mcdc_start_outbound_run(OutboundState *state);

#endif /* MCDC_OUTBOUND_INTERNAL_H */
