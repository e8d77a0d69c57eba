/*
 * outbound_startup.c
 *		Prepares a run of an outbound sync.
 *
 * The sync acquires its replication slot, waits until its leases are available, updates
 * its publication, acquires the leases, and copies the tables that have a pending
 * resync.  The function of each step returns false if the definition of the sync has
 * changed.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "catalog/pg_extension_d.h"
#include "commands/extension.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "outbound/initial_copy.h"
#include "outbound/lease_acquisition.h"
#include "outbound/loop_detection.h"
#include "outbound/outbound_internal.h"
#include "outbound/wal/publication.h"
#include "outbound/wal/replication_slot.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/checkpoints.h"
#include "sync/catalog/sync_tables.h"
#include "sync/spi/spi_util.h"
#include "sync/worker_transaction.h"

#define LEASE_POLL_INTERVAL_MS 200

bool
mcdc_begin_outbound_transaction(OutboundState *state)
{
	if (!mcdc_begin_sync_transaction(state->sync))
		return false;
	mcdc_set_conversion_settings();
	MemoryContextSwitchTo(CurTransactionContext);
	return true;
}

/*
 * Like mcdc_begin_outbound_transaction(), but without lock_timeout, because startup has
 * to wait for the end of users' transactions.
 */
static bool
begin_startup_transaction(OutboundState *state)
{
	if (!mcdc_begin_outbound_transaction(state))
		return false;

	/*
	 * DROP EXTENSION locks the extension and then its tables, in any order.  Wait for
	 * it while lock_timeout still applies, so that it cannot be chosen as a deadlock
	 * victim.
	 */
	LockDatabaseObject(ExtensionRelationId, get_extension_oid("mongo_cdc_fdw", false),
					   0, AccessShareLock);
	mcdc_set_local_guc("lock_timeout", "0");
	return true;
}

void
mcdc_commit_outbound_transaction(OutboundState *state)
{
	MemoryContextSwitchTo(state->context);
	mcdc_commit_sync_transaction();
}

/* This commits separately, so that the slot's LSN is recorded even if startup fails. */
static bool
acquire_slot(OutboundState *state)
{
	if (!begin_startup_transaction(state))
		return false;
	state->slot_is_lost = !mcdc_acquire_replication_slot(state->sync);
	mcdc_commit_outbound_transaction(state);
	return true;
}

/*
 * Waits for the expiry of other owners' leases.  This precedes all changes, so a copy
 * of the cluster creates no slot and schedules no resync.
 */
static bool
wait_for_leases(OutboundState *state)
{
	while (begin_startup_transaction(state))
	{
		McdcLeaseAvailability availability;

		mcdc_check_replication_prerequisites(false);
		if (state->leases == NULL)
		{
			MemoryContextSwitchTo(state->context);
			state->leases = mcdc_create_lease_set(state->sync);
			MemoryContextSwitchTo(CurTransactionContext);
		}
		availability = mcdc_check_leases(state->leases, state->slot_is_lost);
		mcdc_commit_outbound_transaction(state);
		if (availability == MCDC_LEASE_AVAILABLE)
			return true;
		if (availability == MCDC_LEASE_DENIED)
			mcdc_report_denied_lease(state->leases);
		mcdc_sleep_ms(LEASE_POLL_INTERVAL_MS);
	}
	return false;
}

/* Loads the tables of the sync, and creates their writer. */
static void
open_tables(OutboundState *state)
{
	const McdcSync *sync = state->sync;
	MemoryContext old_context = MemoryContextSwitchTo(state->context);
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_tables(sync->id, true))
	{
		const McdcSyncTableRow *row = lfirst(cell);
		McdcPublishedTable *table = mcdc_load_published_table(row->id);
		McdcTableApplyState *apply_state = &table->apply_state;

		mcdc_check_mapping_privileges(apply_state->mapping);
		apply_state->lease = mcdc_get_lease(state->leases, row->id);
		apply_state->partitions_loaded_lsn = GetXLogInsertRecPtr();
		if (sync->recovery_mode == MCDC_RECOVERY_REFETCH_ROWS)
			apply_state->refetch_before_lsn = GetFlushRecPtr(NULL);
		state->tables = lappend(state->tables, table);
		state->apply_states = lappend(state->apply_states, apply_state);
	}
	if (state->tables != NIL)
		state->writer = mcdc_writer_create(state->leases, state->apply_states);
	state->flush_interval_ms = state->flush_max_rows = INT_MAX;
	foreach(cell, state->apply_states)
	{
		const McdcWriteTarget *target =
			mcdc_sink_get_write_target(((McdcTableApplyState *) lfirst(cell))->sink);

		state->flush_interval_ms = Min(state->flush_interval_ms, target->interval_ms);
		state->flush_max_rows = Min(state->flush_max_rows, target->max_rows);
	}
	MemoryContextSwitchTo(old_context);
}

/* Reports each table that needs a copy only because the slot is lost. */
static void
report_lost_slot(const OutboundState *state)
{
	ListCell *cell;

	foreach(cell, state->tables)
	{
		const McdcPublishedTable *table = lfirst(cell);
		const McdcAttributeMapping *mapping = table->apply_state.mapping;
		bool must_stop = mcdc_option_equals(mapping->target->options,
											MCDC_OPT_ON_HISTORY_LOST, "stop");

		if (table->resync_pending)
			continue;
		ereport(
			must_stop ? ERROR : WARNING,
			errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"sync \"%s\" has lost its replication slot, so table %s must be copied again",
				state->sync->name, mcdc_get_qualified_name(mapping->source_relid)),
			errdetail(
				"The slot is missing, was invalidated, or was advanced by another process."),
			must_stop ? errhint("Run SELECT mongo_cdc.resync(%s).",
								quote_literal_cstr(state->sync->name)) :
						0);
	}
}

static McdcCollection *
find_collection(const McdcWriteTarget *target)
{
	return mcdc_find_collection(target->connection, NameStr(target->database),
								target->collection);
}

/*
 * Creates the collection of "table" if it is missing, and stores its UUID.  Returns
 * true if it is not the collection that the sync last wrote to, because that was
 * dropped or the foreign server now names another deployment.
 */
static bool
check_collection_was_replaced(const OutboundState *state, McdcPublishedTable *table)
{
	const McdcWriteTarget *target = mcdc_sink_get_write_target(table->apply_state.sink);
	const McdcOptions *options = table->apply_state.mapping->target->options;
	const McdcCollection *collection = find_collection(target);
	uint64 uuid_hash = mcdc_hash_collection_uuid(collection);
	const McdcCapturedCollectionRow *row =
		mcdc_catalog_get_outbound_collection(table->id);
	bool was_replaced = mcdc_collection_was_dropped(collection, row->uuid_hash);

	/* A copy would delete documents that may belong to another application. */
	if (was_replaced && !table->resync_pending &&
		(mcdc_option_equals(options, MCDC_OPT_ON_HISTORY_LOST, "stop") ||
		 (mcdc_option_equals(options, MCDC_OPT_EXISTING_ROWS, "refuse") &&
		  !mcdc_write_target_is_empty(target))))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("collection \"%s.%s\" is not the one that sync \"%s\" wrote to",
				   NameStr(target->database), target->collection, state->sync->name),
			errhint(
				"Restore the options of the foreign server, or run SELECT mongo_cdc.resync(%s), "
				"which deletes the documents that have no row in the table.",
				quote_literal_cstr(state->sync->name)));
	if (collection == NULL)
	{
		(void) mcdc_create_collection_if_missing(target);
		uuid_hash = mcdc_hash_collection_uuid(find_collection(target));
	}
	if (uuid_hash != row->uuid_hash && uuid_hash != MCDC_UUID_UNKNOWN)
		mcdc_catalog_set_collection_uuid(row->id, uuid_hash);
	table->uuid_hash = uuid_hash;
	return was_replaced;
}

bool
mcdc_table_lost_collection(const McdcPublishedTable *table)
{
	return mcdc_collection_was_dropped(
		find_collection(mcdc_sink_get_write_target(table->apply_state.sink)),
		table->uuid_hash);
}

void
mcdc_update_resync_pending(McdcPublishedTable *table, bool needs_copy)
{
	bool requested_by_user;

	table->resync_pending = mcdc_catalog_schedule_outbound_resync(table->id, needs_copy,
																  &requested_by_user);

	/* resync() is also how a user skips a change that cannot be written. */
	table->apply_state.replays_missing_rows =
		!table->apply_state.mapping->applies_deletes && !requested_by_user;
}

/*
 * Opens and publishes the tables, and schedules the copies that they need.  This
 * commits before a new slot is created, which would hide that the old one was lost.
 */
static bool
prepare_tables(OutboundState *state)
{
	McdcSync *sync = state->sync;
	ListCell *cell;

	if (!begin_startup_transaction(state))
		return false;
	open_tables(state);
	mcdc_check_replication_loop();
	if (state->slot_is_lost)
	{
		report_lost_slot(state);
		mcdc_catalog_reset_checkpoint_lsn(sync->name);
	}
	if (state->tables == NIL)
		mcdc_clear_error_state(sync);
	else
	{
		mcdc_update_publication(sync);
		if (state->slot_is_lost)
			state->new_slot_name = MemoryContextStrdup(
				state->context, mcdc_assign_replication_slot_name(sync));
	}
	foreach(cell, state->tables)
	{
		McdcPublishedTable *table = lfirst(cell);
		bool was_replaced = check_collection_was_replaced(state, table);

		mcdc_update_resync_pending(table, was_replaced || state->slot_is_lost ||
											  table->redefined);
	}
	mcdc_commit_outbound_transaction(state);
	return true;
}

/*
 * Also creates the key indexes, which would wait for the sync's own MongoDB transaction
 * if a write created them.  A copy does so itself.
 */
static bool
acquire_leases(OutboundState *state)
{
	ListCell *cell;

	if (!begin_startup_transaction(state))
		return false;
	mcdc_acquire_leases(state->leases, mcdc_writer_list_sessions(state->writer),
						state->slot_is_lost);
	foreach(cell, state->tables)
	{
		const McdcPublishedTable *table = lfirst(cell);

		if (!table->resync_pending)
			mcdc_sink_ensure_key_index(table->apply_state.sink);
	}
	mcdc_commit_outbound_transaction(state);

	/* After a crash, drop_sync() needs the session ids. */
	XLogFlush(XactLastCommitEnd);
	return true;
}

/* Creates the replication slot if it was lost, and opens the WAL reader. */
static bool
start_decoding(OutboundState *state)
{
	const McdcSync *sync = state->sync;
	XLogRecPtr start_lsn;

	if (!begin_startup_transaction(state))
		return false;
	if (state->slot_is_lost)
		mcdc_create_replication_slot(sync, state->new_slot_name);

	/*
	 * After a crash the slot can be behind the checkpoint, because it is not written to
	 * disk on each advance.
	 */
	start_lsn = mcdc_catalog_get_checkpoint_lsn(sync->name);
	MemoryContextSwitchTo(state->context);
	state->reader = mcdc_wal_reader_open(mcdc_get_publication_name(sync), start_lsn);
	mcdc_commit_outbound_transaction(state);
	return true;
}

void
mcdc_revalidate_table(OutboundState *state, const McdcPublishedTable *table)
{
	const McdcPublishedTable *current = mcdc_load_published_table(table->id);

	mcdc_check_mapping_privileges(current->apply_state.mapping);
	state->sync->restart_requested |= !mcdc_table_definitions_equal(current, table);
}

/*
 * Copies each table that has a pending resync or new partitions, in one transaction per
 * table.
 */
static bool
copy_tables(OutboundState *state)
{
	ListCell *cell;

	foreach(cell, state->tables)
	{
		McdcPublishedTable *table = lfirst(cell);

		if (!table->resync_pending && table->signature_is_stored)
			continue;
		if (!begin_startup_transaction(state))
			return false;
		mcdc_revalidate_table(state, table);
		if (!state->sync->restart_requested)
		{
			if (table->resync_pending)
				mcdc_copy_published_table(state->writer, state->leases, table);
			else
				mcdc_copy_new_partitions(state->writer, state->leases, table);
		}
		mcdc_commit_outbound_transaction(state);
	}
	return true;
}

bool
mcdc_start_outbound_run(OutboundState *state)
{
	return acquire_slot(state) && wait_for_leases(state) && prepare_tables(state) &&
		   (state->tables == NIL ||
			(acquire_leases(state) && start_decoding(state) && copy_tables(state)));
}
