/*
 * launcher.c
 *		The launcher process, which starts a worker for each worker slot in use.
 *
 * The launcher connects to no database, so it blocks no DROP DATABASE.  At startup it
 * runs a short-lived discovery worker in each database in turn, which allocates a
 * worker slot for each active sync.  After that, the backend that creates or changes a
 * sync allocates its slot.
 */
#include "postgres.h"

#include <signal.h>

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "optimizer/cost.h"
#include "postmaster/interrupt.h"
#include "replication/logicallauncher.h"
#include "replication/slot.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "base/large_document.h"
#include "base/retry.h"
#include "sync/catalog/syncs.h"
#include "sync/launcher.h"
#include "sync/shmem.h"

/*
 * The minimum time between two worker starts for one slot.  The delay also gives DROP
 * DATABASE time to lock the database.
 */
#define RESTART_INTERVAL_MS 1000
#define IDLE_TIMEOUT_MS 60000

#define SLOT_RELEASE_TIMEOUT_MS 5000
#define SLOT_POLL_MS 10

/* The launcher's most recent attempt to start a worker for one slot. */
typedef struct LaunchState
{
	Oid database;
	int32 sync_id;
	BackgroundWorkerHandle *handle;
	uint64 wakeup_id;
	TimestampTz next_start_time;
} LaunchState;

bool mcdc_start_workers = true;

static ProcessUtility_hook_type prev_utility_hook;

extern PGDLLEXPORT void mcdc_launcher_main(Datum arg);

static BackgroundWorker
make_worker_definition(const char *function_name, const char *type)
{
	BackgroundWorker worker = {.bgw_flags = BGWORKER_SHMEM_ACCESS |
											BGWORKER_BACKEND_DATABASE_CONNECTION,
							   .bgw_start_time = BgWorkerStart_RecoveryFinished,
							   .bgw_restart_time = BGW_NEVER_RESTART,
							   .bgw_library_name = "mongo_cdc_fdw"};

	strlcpy(worker.bgw_function_name, function_name, BGW_MAXLEN);
	snprintf(worker.bgw_type, BGW_MAXLEN, "mongo_cdc %s", type);
	strlcpy(worker.bgw_name, worker.bgw_type, BGW_MAXLEN);
	return worker;
}

BackgroundWorkerHandle *
mcdc_start_background_worker(const char *function_name, const char *type,
							 McdcWorkerArgs args)
{
	BackgroundWorker worker = make_worker_definition(function_name, type);
	BackgroundWorkerHandle *handle;

	memcpy(worker.bgw_extra, &args, sizeof(args));
	worker.bgw_notify_pid = MyProcPid;
	return RegisterDynamicBackgroundWorker(&worker, &handle) ? handle : NULL;
}

/*
 * Releases the sync's session locks at exit.  PostgreSQL would release them only when
 * it aborts a transaction, and none may be open.
 */
static void
release_locks(int code, Datum arg)
{
	LockReleaseAll(DEFAULT_LOCKMETHOD, true);
}

McdcWorkerArgs
mcdc_init_background_worker(void)
{
	McdcWorkerArgs args;

	memcpy(&args, MyBgworkerEntry->bgw_extra, sizeof(args));
	mcdc_set_malloc_thresholds();
	before_shmem_exit(release_locks, (Datum) 0);
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	return args;
}

/*
 * Returns the OIDs of all valid databases that are not templates.  With
 * "connectable_only", omits those that do not allow connections.
 */
static List *
list_databases(bool connectable_only)
{
	MemoryContext old_context = CurrentMemoryContext;
	List *databases = NIL;
	Relation relation;
	TableScanDesc scan;
	HeapTuple tuple;

	StartTransactionCommand();
	relation = table_open(DatabaseRelationId, AccessShareLock);
	scan = table_beginscan_catalog(relation, 0, NULL);
	MemoryContextSwitchTo(old_context);
	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_database database = (Form_pg_database) GETSTRUCT(tuple);

		if ((database->datallowconn || !connectable_only) && !database->datistemplate &&
			!database_is_invalid_form(database))
			databases = lappend_oid(databases, database->oid);
	}
	table_endscan(scan);
	table_close(relation, AccessShareLock);
	CommitTransactionCommand();
	MemoryContextSwitchTo(old_context);
	return databases;
}

static bool
database_exists(Oid database, bool connectable_only)
{
	List *databases = list_databases(connectable_only);
	bool exists = list_member_oid(databases, database);

	list_free(databases);
	return exists;
}

/*
 * Requests a discovery worker for the first of "pending_databases" that allows
 * connections, and returns the list without it.
 */
static List *
discover_next_database(List *pending_databases)
{
	List *connectable = list_databases(true);
	ListCell *cell;

	foreach(cell, pending_databases)
	{
		if (!list_member_oid(connectable, lfirst_oid(cell)))
			continue;
		mcdc_wake_worker(lfirst_oid(cell), MCDC_DISCOVERY_SYNC_ID);
		pending_databases = list_delete_cell(pending_databases, cell);
		break;
	}
	list_free(connectable);
	return pending_databases;
}

static bool
worker_is_running(LaunchState *launch)
{
	pid_t pid;

	if (launch->handle != NULL &&
		GetBackgroundWorkerPid(launch->handle, &pid) == BGWH_STOPPED)
	{
		pfree(launch->handle);
		launch->handle = NULL;
	}
	return launch->handle != NULL;
}

/*
 * Starts a worker for "slot", a copy of slot number "index", unless one is starting or
 * was started too recently.  Releases the slot if its database has been dropped.
 * Returns true if the slot is still waiting for a worker to attach.
 */
static bool
start_worker_for_slot(int index, const McdcWorkerSlot *slot, LaunchState *launch)
{
	TimestampTz now = GetCurrentTimestamp();

	if (slot->pid != 0)
		return false;
	if (launch->database == slot->database && launch->sync_id == slot->sync_id &&
		(worker_is_running(launch) ||
		 (launch->wakeup_id == slot->wakeup_id && now < launch->next_start_time)))
		return true;

	if (!database_exists(slot->database, true))
		return database_exists(slot->database, false) ||
			   !mcdc_release_worker_slot(slot->database, slot->sync_id,
										 slot->wakeup_id);

	if (launch->handle != NULL)
		pfree(launch->handle);
	*launch = (LaunchState){
		.database = slot->database,
		.sync_id = slot->sync_id,
		.wakeup_id = slot->wakeup_id,
		.next_start_time = TimestampTzPlusMilliseconds(now, RESTART_INTERVAL_MS),
		.handle = mcdc_start_background_worker(
			"mcdc_worker_main",
			slot->sync_id == MCDC_DISCOVERY_SYNC_ID ? "probe" : "worker",
			(McdcWorkerArgs){.database = slot->database, .sync_id = slot->sync_id})};
	if (launch->handle == NULL && !slot->no_free_worker)
		ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				errmsg("no background worker is free for a MongoDB sync"),
				errhint("Raise max_worker_processes."));
	mcdc_set_no_free_worker(index, launch->handle == NULL);
	return true;
}

void
mcdc_launcher_main(Datum arg)
{
	LaunchState *launches = palloc0(mcdc_get_worker_slot_count() * sizeof(LaunchState));
	List *pending_databases;

	(void) mcdc_init_background_worker();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	mcdc_attach_launcher();
	MemoryContextSwitchTo(TopMemoryContext);
	pending_databases = list_databases(false);

	for (;;)
	{
		bool worker_missing = false;
		bool defer_discovery = false;

		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
		for (int i = 0; mcdc_start_workers && i < mcdc_get_worker_slot_count(); i++)
		{
			McdcWorkerSlot slot = mcdc_read_worker_slot_by_index(i);

			if (!OidIsValid(slot.database))
				continue;
			worker_missing |= start_worker_for_slot(i, &slot, &launches[i]);
			defer_discovery |=
				slot.no_free_worker || (slot.sync_id == MCDC_DISCOVERY_SYNC_ID &&
										worker_is_running(&launches[i]));
		}
		if (mcdc_start_workers && pending_databases != NIL && !defer_discovery)
			pending_databases = discover_next_database(pending_databases);
		mcdc_wait_latch(worker_missing ? RESTART_INTERVAL_MS / 4 : IDLE_TIMEOUT_MS);
	}
}

void
mcdc_check_worker_capacity(const char *sync_name)
{
	/* Both this extension and logical replication have a launcher. */
	int worker_count = 1 + (max_logical_replication_workers > 0);
	int free_count;

	if (!mcdc_has_shared_memory())
		return;
	worker_count += mcdc_catalog_count_running_syncs();
	for (int i = 0; i < mcdc_get_worker_slot_count(); i++)
	{
		McdcWorkerSlot slot = mcdc_read_worker_slot_by_index(i);

		worker_count += OidIsValid(slot.database) && slot.database != MyDatabaseId &&
						slot.sync_id != MCDC_DISCOVERY_SYNC_ID;
	}
	free_count = max_worker_processes - worker_count;
	if (free_count >= max_parallel_workers_per_gather)
		return;
	ereport(
		WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
		free_count < 0 ?
			errmsg("sync \"%s\" cannot start, because no background worker is free",
				   sync_name) :
			errmsg("sync \"%s\" leaves too few background workers for parallel queries",
				   sync_name),
		errdetail(
			"Syncs and launchers need %d background workers, and max_worker_processes is %d.",
			worker_count, max_worker_processes),
		errhint(
			"Raise max_worker_processes to at least %d and restart the server, or put several tables in one sync by passing the same name.",
			worker_count + max_parallel_workers_per_gather));
}

static DefElem *
find_option(List *options, const char *name)
{
	ListCell *cell;

	foreach(cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		if (strcmp(option->defname, name) == 0 && option->arg != NULL)
			return option;
	}
	return NULL;
}

/* Returns the database in which "statement" allows no other connection, or NULL. */
static const char *
get_exclusive_database(Node *statement)
{
	DefElem *template;

	if (IsA(statement, DropdbStmt))
		return castNode(DropdbStmt, statement)->dbname;
	if (IsA(statement, RenameStmt) &&
		castNode(RenameStmt, statement)->renameType == OBJECT_DATABASE)
		return castNode(RenameStmt, statement)->subname;
	if (IsA(statement, AlterDatabaseStmt) &&
		find_option(castNode(AlterDatabaseStmt, statement)->options, "tablespace"))
		return castNode(AlterDatabaseStmt, statement)->dbname;
	if (!IsA(statement, CreatedbStmt))
		return NULL;
	template = find_option(castNode(CreatedbStmt, statement)->options, "template");
	return template ? defGetString(template) : NULL;
}

/*
 * Waits a bounded time until no replication slot of "database" is active.  DROP
 * DATABASE waits for exiting processes, but fails at once if one of them still holds a
 * slot.
 */
static void
wait_for_replication_slots(Oid database)
{
	for (int waited_ms = 0; waited_ms < SLOT_RELEASE_TIMEOUT_MS;
		 waited_ms += SLOT_POLL_MS)
	{
		int slot_count;
		int active_count;

		if (!ReplicationSlotsCountDBSlots(database, &slot_count, &active_count) ||
			active_count == 0)
			return;
		mcdc_sleep_ms(SLOT_POLL_MS);
	}
}

/*
 * Terminates the workers of database "name" if the current user owns it.  The launcher
 * restarts them if the database still exists afterwards.
 */
static void
terminate_database_workers(const char *name)
{
	Oid database = get_database_oid(name, true);
	HeapTuple tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(database));
	bool is_owner;
	bool terminated = false;

	if (!HeapTupleIsValid(tuple))
		return;
	is_owner =
		has_privs_of_role(GetUserId(), ((Form_pg_database) GETSTRUCT(tuple))->datdba);
	ReleaseSysCache(tuple);
	if (!is_owner)
		return;

	/* This lock keeps a new worker from connecting until the statement has ended. */
	LockSharedObject(DatabaseRelationId, database, 0, ShareLock);
	for (int i = 0; i < mcdc_get_worker_slot_count(); i++)
	{
		McdcWorkerSlot slot = mcdc_read_worker_slot_by_index(i);

		if (slot.database == database && slot.pid != 0)
			terminated |= kill(slot.pid, SIGTERM) == 0;
	}
	if (terminated)
		wait_for_replication_slots(database);
}

static void
process_utility(PlannedStmt *plan, const char *query, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo parameters,
				QueryEnvironment *environment, DestReceiver *destination,
				QueryCompletion *completion)
{
	const char *database = get_exclusive_database(plan->utilityStmt);

	if (database != NULL && !RecoveryInProgress())
		terminate_database_workers(database);
	(prev_utility_hook ? prev_utility_hook : standard_ProcessUtility)(
		plan, query, read_only_tree, context, parameters, environment, destination,
		completion);
}

void
mcdc_init_launcher(void)
{
	BackgroundWorker launcher =
		make_worker_definition("mcdc_launcher_main", "launcher");

	DefineCustomBoolVariable(
		"mongo_cdc.start_workers", "Runs syncs in the background.",
		"Turn it off in a physical copy of the server that must not run its syncs.",
		&mcdc_start_workers, true, PGC_SIGHUP, 0, NULL, NULL, NULL);
	if (!process_shared_preload_libraries_in_progress || IsBinaryUpgrade)
		return;

	mcdc_install_shmem_hooks();
	prev_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	launcher.bgw_restart_time = 1;
	RegisterBackgroundWorker(&launcher);
}
