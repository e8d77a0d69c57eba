/*
 * worker_transaction.c
 *		Begins and commits a sync's transactions.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_foreign_server.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/proc.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "base/invalidation.h"
#include "client/transport/connection.h"
#include "sync/catalog/syncs.h"
#include "sync/launcher.h"
#include "sync/shmem.h"
#include "sync/spi/spi_util.h"
#include "sync/worker_transaction.h"

static bool is_background_worker;
static bool local_request_pending;
static McdcSavedRole saved_role;

void
mcdc_init_worker_session(void)
{
	/*
	 * Commits can be asynchronous: one that is lost in a crash loses its checkpoint
	 * too, so its changes are applied again.
	 */
	const char *const settings[][2] = {
		{"synchronous_commit", "off"},
		{"session_replication_role", "replica"},
		{"search_path", "pg_catalog, pg_temp"},
		{"default_transaction_isolation", "read committed"},
		{"default_transaction_read_only", "off"},
		{"statement_timeout", "0"},
		{"transaction_timeout", "0"},

		/* Time out before the deadlock detector could abort a user's statement. */
		{"lock_timeout", psprintf("%d", Max(DeadlockTimeout / 2, 1))}};

	for (int i = 0; i < lengthof(settings); i++)
		if (GetConfigOption(settings[i][0], true, false) != NULL)
			SetConfigOption(settings[i][0], settings[i][1], PGC_SUSET, PGC_S_OVERRIDE);
	is_background_worker = true;
}

static void
start_transaction(void)
{
	MemoryContext old_context = CurrentMemoryContext;

	if (!is_background_worker)
	{
		/* SPI_commit() has started a transaction, which has no snapshot yet. */
		if (XactIsoLevel != XACT_READ_COMMITTED)
			(void) set_config_option("transaction_isolation", "read committed",
									 PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true,
									 0, false);
		return;
	}
	if (ConfigReloadPending)
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	pgstat_report_activity(STATE_RUNNING, NULL);
	MemoryContextSwitchTo(old_context);
}

void
mcdc_begin_transaction(void)
{
	start_transaction();
	PushActiveSnapshot(GetTransactionSnapshot());
}

/*
 * Acquires lock "tag" with lock_timeout disabled, so that the sync does not fail while
 * it waits for a user's open transaction or catch_up().  The caller must be in a
 * transaction, whose abort restores lock_timeout.
 */
static void
acquire_lock_without_timeout(const LOCKTAG *tag, LOCKMODE mode, bool session_lock)
{
	int guc_level;

	Assert(IsTransactionState());
	if (LockAcquire(tag, mode, session_lock, true) != LOCKACQUIRE_NOT_AVAIL)
		return;
	guc_level = NewGUCNestLevel();
	mcdc_set_local_guc("lock_timeout", "0");
	(void) LockAcquire(tag, mode, session_lock, false);
	AtEOXact_GUC(false, guc_level);
}

void
mcdc_acquire_session_lock(const LOCKTAG *tag, LOCKMODE mode)
{
	MemoryContext old_context = CurrentMemoryContext;

	if (IsTransactionState())
	{
		acquire_lock_without_timeout(tag, mode, true);
		return;
	}

	/* This transaction takes no snapshot, so a long wait does not hold back VACUUM. */
	StartTransactionCommand();
	acquire_lock_without_timeout(tag, mode, true);
	CommitTransactionCommand();
	MemoryContextSwitchTo(old_context);
}

void
mcdc_begin_locked_transaction(int32 sync_id)
{
	LOCKTAG tag = mcdc_make_sync_lock_tag(sync_id, MCDC_LOCK_DEFINITION);

	start_transaction();
	acquire_lock_without_timeout(&tag, ShareLock, false);
	AcceptInvalidationMessages();
	PushActiveSnapshot(GetTransactionSnapshot());
}

void
mcdc_commit_transaction(void)
{
	MemoryContext old_context = CurrentMemoryContext;

	PopActiveSnapshot();
	if (is_background_worker)
	{
		/* Keep the allocations of the commit out of the caller's memory context. */
		MemoryContextSwitchTo(TopTransactionContext);
		CommitTransactionCommand();
		(void) pgstat_report_stat(false);
		pgstat_report_activity(STATE_IDLE, NULL);
	}
	else
		SPI_commit();
	MemoryContextSwitchTo(old_context);
}

/*
 * Returns a string that changes whenever "sync" must reconnect, and sets its server_id.
 * Raises an error if its owner no longer exists or may not use the server.
 */
static char *
compute_connection_fingerprint(McdcSync *sync)
{
	ForeignServer *server;

	if (!SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(sync->owner)))
		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
			errmsg("the role that created sync \"%s\" no longer exists", sync->name),
			errhint(
				"Drop the sync, and create it again with existing_rows 'overwrite'."));
	server = mcdc_lookup_server(sync->server_name);
	sync->server_id = server->serverid;
	return psprintf("%u %d %s %s", mcdc_get_syncs_relid(), superuser(),
					nodeToString(server->options),
					nodeToString(mcdc_get_user_mapping(server, sync->owner)->options));
}

/*
 * Returns true if the run of "sync" can continue, and otherwise sets restart_requested.
 * The catalog is read only after an invalidation message.
 */
static bool
definition_is_current(McdcSync *sync)
{
	MemoryContext old_context = MemoryContextSwitchTo(CurTransactionContext);
	uint64 invalidation_count = mcdc_get_invalidation_count();

	sync->restart_requested |= is_background_worker && !mcdc_start_workers;
	if (!sync->restart_requested && sync->invalidation_count != invalidation_count)
	{
		McdcSync *current = mcdc_load_sync(sync->id);

		sync->restart_requested =
			current == NULL || !current->active || current->version != sync->version;
		if (!sync->restart_requested)
		{
			char *fingerprint = compute_connection_fingerprint(sync);

			if (sync->connection_fingerprint == NULL)
				sync->connection_fingerprint =
					MemoryContextStrdup(GetMemoryChunkContext(sync), fingerprint);
			sync->restart_requested =
				strcmp(fingerprint, sync->connection_fingerprint) != 0;
		}
		sync->invalidation_count = invalidation_count;
	}
	MemoryContextSwitchTo(old_context);
	return !sync->restart_requested;
}

bool
mcdc_begin_sync_transaction(McdcSync *sync)
{
	CHECK_FOR_INTERRUPTS();
	mcdc_begin_locked_transaction(sync->id);
	saved_role = mcdc_switch_role(sync->owner);
	if (!is_background_worker)
		mcdc_set_local_guc("session_replication_role", "replica");

	if (definition_is_current(sync))
		return true;
	mcdc_commit_sync_transaction();
	return false;
}

void
mcdc_commit_sync_transaction(void)
{
	mcdc_restore_role(saved_role);
	mcdc_commit_transaction();
}

void
mcdc_clear_error_state(McdcSync *sync)
{
	if (sync->error_state == MCDC_SYNC_NO_ERROR)
		return;
	mcdc_catalog_clear_sync_error(sync->id);
	sync->error_state = MCDC_SYNC_NO_ERROR;
}

uint64
mcdc_get_pending_wait_request(const McdcSync *sync)
{
	McdcWorkerSlot slot;

	if (!is_background_worker)
		return local_request_pending ? 1 : 0;
	return mcdc_read_worker_slot(sync->id, &slot) &&
				   slot.last_request_id > slot.completed_request_id ?
			   slot.last_request_id :
			   0;
}

void
mcdc_complete_wait_request(McdcSync *sync, uint64 request_id)
{
	Assert(request_id != 0);
	if (is_background_worker)
		mcdc_respond_to_wait_request(sync->id, request_id, false);
	else
	{
		local_request_pending = false;
		sync->restart_requested = true;
	}
}

void
mcdc_post_local_wait_request(void)
{
	local_request_pending = true;
}

bool
mcdc_has_local_wait_request(void)
{
	return local_request_pending;
}
