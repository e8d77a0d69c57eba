/*
 * sync.c
 *		Loads, creates and locks syncs, and notifies their workers of changes.
 *
 * A change takes the definition lock in exclusive mode, so it happens between two
 * transactions of a worker.  It also sends an invalidation message, which makes the
 * next transaction of the worker compare the version of the sync.
 */
#include "postgres.h"

#include <signal.h>

#include "access/xact.h"
#include "catalog/pg_foreign_data_wrapper.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/timeout.h"

#include "base/closest_match.h"
#include "sync/catalog/sync_tables.h"
#include "sync/shmem.h"
#include "sync/spi/spi_util.h"
#include "sync/sync.h"
#include "sync/version.h"

#define MAX_NAME_BYTES 255

/* The syncs that this transaction has changed, whose workers are woken at commit. */
static List *changed_sync_ids;

static volatile pid_t blocking_worker_pid;

/* Returns true if "sqlerrcode" concerns credentials, privileges or a prerequisite. */
static bool
is_configuration_error(int sqlerrcode)
{
	int category = ERRCODE_TO_CATEGORY(sqlerrcode);

	return category == ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION ||
		   category == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE ||
		   sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE ||
		   sqlerrcode == ERRCODE_UNDEFINED_OBJECT;
}

static McdcRecoveryMode
choose_recovery_mode(const McdcSyncRow *row)
{
	if (row->error_state == MCDC_SYNC_NO_ERROR)
		return MCDC_RECOVERY_NONE;
	if (row->error_state == MCDC_SYNC_TRANSIENT_ERROR)
		return MCDC_RECOVERY_RETRY;

	/* A failed catch_up() cannot record its error, so the stored one may be older. */
	if (!row->in_catch_up && is_configuration_error(row->last_sqlerrcode))
		return MCDC_RECOVERY_REVALIDATE;
	return MCDC_RECOVERY_REFETCH_ROWS;
}

static McdcSync *
make_sync(const McdcSyncRow *row)
{
	McdcSync *sync;

	if (row == NULL)
		return NULL;
	sync = palloc(sizeof(McdcSync));
	*sync = (McdcSync){.id = row->id,
					   .name = row->name,
					   .owner = row->owner,
					   .server_name = row->server_name,
					   .outbound = row->outbound,
					   .paused = row->paused,
					   .version = row->version,
					   .options = row->options,
					   .error_state = row->error_state,
					   .recovery_mode = choose_recovery_mode(row),
					   .active = row->active};
	return sync;
}

McdcSync *
mcdc_load_sync_of_any_version(int32 sync_id)
{
	if (!OidIsValid(mcdc_get_syncs_relid()))
		return NULL;
	return make_sync(mcdc_catalog_get_sync(sync_id));
}

McdcSync *
mcdc_load_sync(int32 sync_id)
{
	mcdc_check_catalog_version();
	return mcdc_load_sync_of_any_version(sync_id);
}

McdcSync *
mcdc_load_sync_by_name(const char *name)
{
	mcdc_check_catalog_version();
	return make_sync(mcdc_catalog_get_sync_by_name(name));
}

/*
 * Returns the sync that the current user probably meant by "name": one with a target of
 * that name, or else the one with the most similar name.  Returns NULL if the user has
 * no sync.
 */
static const char *
suggest_sync_name(const char *name)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_syncs_of_role(GetUserId()))
	{
		const McdcSyncRow *row = lfirst(cell);

		if (mcdc_catalog_sync_has_target_named(row->id, name))
			return row->name;
		names = lappend(names, pstrdup(row->name));
	}
	return mcdc_find_closest_match(name, names);
}

McdcSync *
mcdc_load_owned_sync(const char *name)
{
	McdcSync *sync = mcdc_load_sync_by_name(name);

	if (sync == NULL)
	{
		const char *suggestion = suggest_sync_name(name);

		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
			errmsg("sync \"%s\" does not exist", name),
			suggestion ?
				errhint("Perhaps you meant \"%s\".", suggestion) :
				errhint(
					"You have no sync in this database. Create one with mongo_cdc.sync_database() or mongo_cdc.sync_table()."));
	}
	if (!has_privs_of_role(GetUserId(), sync->owner))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("must be owner of sync \"%s\"", name));
	return sync;
}

LOCKTAG
mcdc_make_sync_lock_tag(int32 sync_id, McdcSyncLock lock)
{
	LOCKTAG tag;

	/*
	 * Users can take advisory locks, but not this one: a foreign-data wrapper has no
	 * subobjects, so PostgreSQL never uses a tag with a nonzero objsubid.
	 */
	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, ForeignDataWrapperRelationId, sync_id, lock);
	return tag;
}

static void
handle_transaction_event(XactEvent event, void *arg)
{
	ListCell *cell;

	if (changed_sync_ids == NIL || event == XACT_EVENT_PRE_COMMIT)
		return;
	if (event == XACT_EVENT_PRE_PREPARE)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot PREPARE a transaction that has changed a sync"));
	foreach(cell, changed_sync_ids)
		if (event == XACT_EVENT_COMMIT)
			mcdc_wake_worker(MyDatabaseId, lfirst_int(cell));
	changed_sync_ids = NIL;
}

static void
cancel_blocking_worker(void)
{
	(void) kill(blocking_worker_pid, SIGINT);
}

/*
 * Takes the definition lock of "sync_id" in exclusive mode.  If the worker holds it for
 * a quarter of deadlock_timeout, as in an index build, its transaction is canceled.
 * The worker repeats that work later.
 */
static void
lock_definition(int32 sync_id)
{
	static TimeoutId timeout = MAX_TIMEOUTS;
	LOCKTAG tag = mcdc_make_sync_lock_tag(sync_id, MCDC_LOCK_DEFINITION);
	McdcWorkerSlot slot;

	if (timeout == MAX_TIMEOUTS)
	{
		timeout = RegisterTimeout(USER_TIMEOUT, cancel_blocking_worker);
		RegisterXactCallback(handle_transaction_event, NULL);
	}
	if (mcdc_read_worker_slot(sync_id, &slot) && slot.pid != 0 && slot.pid != MyProcPid)
	{
		blocking_worker_pid = slot.pid;
		enable_timeout_after(timeout, Max(DeadlockTimeout / 4, 1));
	}
	PG_TRY();
	{
		(void) LockAcquire(&tag, ExclusiveLock, false, false);
	}
	PG_FINALLY();
	{
		disable_timeout(timeout, false);
	}
	PG_END_TRY();
	AcceptInvalidationMessages();
}

McdcSync *
mcdc_begin_sync_change(int32 sync_id)
{
	MemoryContext old_context;
	McdcSync *sync;

	lock_definition(sync_id);
	mcdc_catalog_increment_sync_version(sync_id);
	sync = mcdc_load_sync(sync_id);
	if (sync == NULL)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("sync with ID %d was dropped concurrently", sync_id));
	CacheInvalidateRelcacheByRelid(mcdc_get_syncs_relid());

	old_context = MemoryContextSwitchTo(TopTransactionContext);
	changed_sync_ids = list_append_unique_int(changed_sync_ids, sync_id);
	MemoryContextSwitchTo(old_context);
	return sync;
}

static int32
insert_sync(const char *name, const char *server_name, bool outbound)
{
	if (*name == '\0' || strlen(name) > MAX_NAME_BYTES)
		ereport(ERROR, errcode(ERRCODE_INVALID_NAME),
				errmsg("invalid sync name \"%s\"", name),
				errdetail("The name must have 1 to %d bytes.", MAX_NAME_BYTES));
	return mcdc_catalog_insert_sync(name, GetUserId(), server_name, outbound);
}

McdcSync *
mcdc_create_or_extend_sync(const char *name, const char *default_name, Oid server_id,
						   bool outbound, Jsonb *options)
{
	const char *server_name = GetForeignServer(server_id)->servername;
	McdcSync *sync = mcdc_load_sync_by_name(name ? name : default_name);

	if (sync != NULL && name == NULL &&
		(sync->owner != GetUserId() || !mcdc_catalog_sync_is_empty(sync->id)))
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
				errmsg("sync \"%s\" already exists", sync->name),
				errhint("Pass name => %s to add to it, or another name for a new sync.",
						quote_literal_cstr(sync->name)));
	if (sync != NULL && sync->owner != GetUserId())
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("sync \"%s\" belongs to another role", sync->name),
			errhint(
				"A sync runs with the privileges of its owner, so only that role can add tables to it."));
	if (sync != NULL &&
		(strcmp(sync->server_name, server_name) != 0 || sync->outbound != outbound))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("sync \"%s\" runs %s server \"%s\"", sync->name,
				   sync->outbound ? "to" : "from", sync->server_name),
			errhint("One sync has one server and one direction. Use another name."));

	sync = mcdc_begin_sync_change(
		sync ? sync->id :
			   insert_sync(name ? name : default_name, server_name, outbound));
	sync->options = mcdc_catalog_merge_sync_options(sync->id, options);
	sync->server_id = server_id;
	return sync;
}

void
mcdc_check_sync_is_active(const McdcSync *sync)
{
	if (!sync->active)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("sync \"%s\" is paused", sync->name),
			sync->paused ?
				0 :
				errdetail("A restored or copied sync is not started automatically."),
			errhint("Run SELECT mongo_cdc.resume(%s).",
					quote_literal_cstr(sync->name)));
}
