/*
 * widening_worker.c
 *		Builds the indexes of a replacement column, and searches for inexact numbers.
 *
 * Either task takes time in proportion to the table.  The worker shares only the
 * catalog with the process that started it, and can be terminated at any point.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "base/subtransaction.h"
#include "client/stream/cluster_time.h"
#include "document/number.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/ddl/replacement_column.h"
#include "inbound/ddl/widening.h"
#include "inbound/snapshot/collection_reader.h"
#include "inbound/widening_worker.h"
#include "sync/launcher.h"
#include "sync/worker_transaction.h"

/* The size of the largest table whose task is short enough to interrupt the stream. */
#define MAX_INLINE_TASK_BYTES (2 * 1024 * 1024)

struct McdcWideningWorker
{
	BackgroundWorkerHandle *handle; /* NULL unless it is running */
	int32 widening_id;
	MemoryContextCallback reset_callback;
};

/* The argument of defer_refetches(). */
typedef struct NumberSearchState
{
	int32 widening_id;
	McdcCapturedCollection *captured;
} NumberSearchState;

/* The argument of check_preparation(). */
typedef struct SwapPreparation
{
	McdcColumnSwap swap;
	McdcSwapResult result;
} SwapPreparation;

/* A process runs one sync at a time, so it has at most one widening worker. */
static McdcWideningWorker *current_worker;

extern PGDLLEXPORT void mcdc_widening_worker_main(Datum arg);

void
mcdc_terminate_widening_worker(McdcWideningWorker *worker)
{
	if (worker != NULL && worker->handle != NULL)
		TerminateBackgroundWorker(worker->handle);
}

static void
terminate_at_reset(void *worker)
{
	mcdc_terminate_widening_worker(worker);
	current_worker = NULL;
}

static void
terminate_at_exit(int code, Datum arg)
{
	mcdc_terminate_widening_worker(current_worker);
}

McdcWideningWorker *
mcdc_widening_worker_create(void)
{
	static bool has_exit_callback = false;
	McdcWideningWorker *worker = palloc(sizeof(McdcWideningWorker));

	if (!has_exit_callback)
		before_shmem_exit(terminate_at_exit, (Datum) 0);
	has_exit_callback = true;
	*worker = (McdcWideningWorker){.reset_callback = {terminate_at_reset, worker}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &worker->reset_callback);
	return current_worker = worker;
}

int32
mcdc_poll_widening_worker(McdcWideningWorker *worker, pid_t *pid)
{
	*pid = 0;
	if (worker->handle != NULL &&
		GetBackgroundWorkerPid(worker->handle, pid) == BGWH_STOPPED)
	{
		pfree(worker->handle);
		worker->handle = NULL;
	}
	return worker->handle ? worker->widening_id : 0;
}

static void
defer_refetches(List *changes, int64 bytes, void *arg)
{
	const NumberSearchState *search = arg;
	ListCell *cell;

	foreach(cell, changes)
		((McdcChange *) lfirst(cell))->doc = NULL;
	mcdc_defer_changes(search->widening_id, search->captured, changes);
}

/*
 * Queues a refetch of each document whose number the old type of "widening" stored in
 * another form than numeric does.  The decimal 1.50 lost its trailing zero, and a large
 * double and the long that equals it have different digits.
 */
static void
search_inexact_numbers(McdcSync *sync, const McdcWideningRow *widening)
{
	McdcTarget *target = mcdc_load_target(sync, widening->table_id);
	NumberSearchState search = {widening->id, linitial(target->collections)};
	McdcConnection *connection = mcdc_open_connection(sync->server_id, sync->owner);
	const char *path = mcdc_path_to_dot_notation(mcdc_parse_path(widening->field));
	bson_t *find = MCDC_BSON("find", BCON_UTF8(search.captured->collection),
							 "projection", "{", "_id", BCON_INT32(1), "}");
	McdcCursor *cursor;

	/* If dot notation cannot express the field's path, every document is refetched. */
	if (path != NULL)
		BCON_APPEND(find, "filter", "{", "$or", "[", "{", path, "{", "$type", "decimal",
					"}", "}", "{", path, "{", "$gt", BCON_INT64(MCDC_MAX_SAFE_INTEGER),
					"}", "}", "{", path, "{", "$lt", BCON_INT64(-MCDC_MAX_SAFE_INTEGER),
					"}", "}", "]", "}");
	cursor = mcdc_open_collection_cursor(
		search.captured, connection, find,
		(McdcReadConcern){.time = mcdc_fetch_cluster_time(connection, NULL)});
	(void) mcdc_read_document_batches(cursor, false, defer_refetches, &search);
	mcdc_cursor_close(cursor);
	mcdc_catalog_set_widening_phase(widening->id, MCDC_WIDENING_FINISHING);
	mcdc_record_widening_wait(widening, NULL, NULL);
}

static void
check_preparation(void *arg)
{
	const SwapPreparation *preparation = arg;

	(void) mcdc_check_swap_result(&preparation->swap, preparation->result);
}

static void
run_widening_task(McdcSync *sync, int32 widening_id, bool in_worker)
{
	const McdcWideningRow *widening;
	SwapPreparation preparation;

	if (!mcdc_begin_sync_transaction(sync))
		return;
	widening = mcdc_catalog_get_widening(widening_id);
	if (widening != NULL && widening->phase == MCDC_WIDENING_SEARCHING)
		search_inexact_numbers(sync, widening);
	mcdc_commit_sync_transaction();
	if (widening == NULL || widening->phase != MCDC_WIDENING_REPLACING)
		return;

	preparation.swap = mcdc_make_column_swap(widening);
	preparation.result = mcdc_prepare_column_swap(&preparation.swap, in_worker);
	if (!mcdc_begin_sync_transaction(sync))
		return;
	if ((widening = mcdc_catalog_get_widening(widening_id)) != NULL)
	{
		ErrorData *error = mcdc_run_in_subtransaction(check_preparation, &preparation);

		if (error != NULL)
			(void) mcdc_record_widening_error(widening, error, GetCurrentTimestamp());
		else
			mcdc_record_widening_wait(widening, NULL, NULL);
	}
	mcdc_commit_sync_transaction();
}

/*
 * Returns true, and records that as a blocker, if the task of "widening_id" would stall
 * the other tables of "sync" when run in its own worker.
 */
static bool
must_wait_for_worker(McdcSync *sync, int32 widening_id)
{
	const McdcWideningRow *widening;
	bool is_large;

	/* catch_up() has no latency to preserve, and must work without any workers. */
	if (MyBgworkerEntry == NULL)
		return false;
	if (!mcdc_begin_sync_transaction(sync))
		return true;
	widening = mcdc_catalog_get_widening(widening_id);
	is_large =
		widening != NULL &&
		mcdc_spi_query_has_rows(
			"SELECT FROM (SELECT $1 UNION SELECT relid FROM pg_partition_tree($1)) t (id)"
			" HAVING sum(pg_relation_size(id)) > $2",
			widening->relid, (int64) MAX_INLINE_TASK_BYTES);
	if (is_large)
		mcdc_record_widening_wait(widening, "waiting for a free background worker",
								  "Raise max_worker_processes.");
	mcdc_commit_sync_transaction();
	return is_large;
}

void
mcdc_start_widening_task(McdcWideningWorker *worker, McdcSync *sync, int32 widening_id)
{
	MemoryContext old_context = MemoryContextSwitchTo(GetMemoryChunkContext(worker));

	Assert(worker->handle == NULL);
	worker->widening_id = widening_id;
	if (mcdc_start_workers)
		worker->handle =
			mcdc_start_background_worker("mcdc_widening_worker_main", "helper",
										 (McdcWorkerArgs){.database = MyDatabaseId,
														  .sync_id = sync->id,
														  .widening_id = widening_id});
	MemoryContextSwitchTo(old_context);
	if (worker->handle == NULL && !must_wait_for_worker(sync, widening_id))
		run_widening_task(sync, widening_id, false);
}

/* Aborts after the current error, and stores it as the blocker of "widening_id". */
static void
record_current_error(int32 widening_id)
{
	const McdcWideningRow *widening;
	ErrorData *error;

	HOLD_INTERRUPTS();
	disable_all_timeouts(false);
	MemoryContextSwitchTo(TopMemoryContext);
	error = CopyErrorData();
	FlushErrorState();
	AbortOutOfAnyTransaction();
	MemoryContextSwitchTo(TopMemoryContext);
	RESUME_INTERRUPTS();

	mcdc_begin_transaction();
	if ((widening = mcdc_catalog_get_widening(widening_id)) != NULL)
		(void) mcdc_record_widening_error(widening, error, GetCurrentTimestamp());
	mcdc_commit_transaction();
}

void
mcdc_widening_worker_main(Datum arg)
{
	McdcWorkerArgs args = mcdc_init_background_worker();
	LOCKTAG definition_lock;
	McdcSync *sync;

	BackgroundWorkerInitializeConnectionByOid(args.database, InvalidOid, 0);
	MemoryContextSwitchTo(TopMemoryContext);
	mcdc_init_worker_session();

	/*
	 * An index build must be able to wait for long transactions.  In a deadlock with a
	 * user's statement, this process detects the cycle first and is the one aborted.
	 */
	SetConfigOption("lock_timeout", "0", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("deadlock_timeout", "10", PGC_SUSET, PGC_S_OVERRIDE);

	/*
	 * A backend that waits for this lock to alter the sync cancels the sync's worker,
	 * which terminates this process.
	 */
	definition_lock = mcdc_make_sync_lock_tag(args.sync_id, MCDC_LOCK_DEFINITION);
	mcdc_acquire_session_lock(&definition_lock, ShareLock);

	mcdc_begin_transaction();
	sync = mcdc_load_sync(args.sync_id);
	mcdc_commit_transaction();
	if (sync == NULL)
		return;
	pgstat_report_appname(sync->name);
	PG_TRY();
	{
		run_widening_task(sync, args.widening_id, true);
	}
	PG_CATCH();
	{
		record_current_error(args.widening_id);
	}
	PG_END_TRY();
}
