/*
 * widening_steps.c
 *		The state machine that changes the type of a column without a table rewrite.
 *
 * A rewrite would make all rows invisible to older snapshots, and block access to the
 * table.  A widening (an online type change) instead has these phases, which its
 * catalog row records:
 *
 * 1. "replacing".  Add a replacement column, and fill it in batches.  Wait until no
 *    snapshot can see a row version from before the fill.  Build its indexes in a
 *    background worker.  Then swap the columns, which changes only the catalog.
 * 2. "searching".  Queue a refetch of the numbers that the old type stored inexactly.
 * 3. "finishing".  Apply the queued changes, and wait until schema evolution has moved
 *    the remaining values out of the extra column.
 *
 * The progress within a phase is kept only in memory, because block numbers and
 * transaction IDs are invalid after a restore.  A restarted sync repeats the pass over
 * the table, but writes only the rows that are not yet filled.
 *
 * An error in a step is stored as the blocker of that widening, and does not stop the
 * sync.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/subtransaction.h"
#include "inbound/ddl/replacement_column.h"
#include "inbound/ddl/transaction_wait.h"
#include "inbound/ddl/widening.h"
#include "inbound/snapshot/snapshot_workers.h"
#include "inbound/widening_queue.h"
#include "inbound/widening_steps.h"
#include "inbound/widening_worker.h"
#include "sync/shmem.h"
#include "sync/worker_transaction.h"

/* No change events are applied during a step, so its duration is limited. */
#define STEP_DURATION_MS 15
#define STEP_LOCK_TIMEOUT_MS "10"

/* Longer, since each batch of change events adds to the queue of a changelog. */
#define DEFERRED_APPLY_DURATION_MS 60

#define POLL_INTERVAL_MS 40
#define TRANSIENT_RETRY_MS 250
#define PERMANENT_RETRY_MS 10000 /* or at the next wait request */

/* The in-memory state of one widening. */
typedef struct Progress
{
	int32 widening_id;
	McdcTarget *target;
	MemoryContext context; /* holds this struct */
	TimestampTz next_step_time;
	McdcWideningPhase phase; /* at the start of the last step */

	McdcFillCursor fill_cursor;
	McdcSnapshotWait snapshot_wait;
	McdcTransactionSet lock_holders;

	bool has_started_task; /* the task's result has not been read yet */
	bool task_is_blocked;
} Progress;

struct McdcWideningScheduler
{
	McdcCaptureContext *capture;
	McdcWideningWorker *worker;
	List *progress_list;
	uint64 request_id; /* the last wait request that was seen */
	TimestampTz start_time;
};

typedef enum StepResult
{
	STEP_ADVANCED,	 /* the next step can follow immediately */
	STEP_WAITING,	 /* for another transaction or for schema evolution */
	STEP_NEEDS_TASK, /* see widening_worker.h */
	STEP_SWAPPED,	 /* the column has its new type */
	STEP_SUPERSEDED, /* see is_superseded() */
	STEP_FAILED,	 /* with a transient error */
	STEP_BLOCKED,	 /* by an error that a user must fix */
	STEP_FINISHED	 /* the catalog row has been deleted */
} StepResult;

/* The argument and result of replace_column(). */
typedef struct Step
{
	const McdcWideningRow *widening;
	Progress *progress;
	StepResult result;
} Step;

McdcWideningScheduler *
mcdc_widening_scheduler_create(McdcCaptureContext *capture)
{
	McdcWideningScheduler *scheduler = palloc(sizeof(McdcWideningScheduler));

	*scheduler = (McdcWideningScheduler){.capture = capture,
										 .worker = mcdc_widening_worker_create(),
										 .start_time = GetCurrentTimestamp()};
	return scheduler;
}

static Progress *
get_progress(McdcWideningScheduler *scheduler, McdcTarget *target, int32 widening_id)
{
	MemoryContext old_context;
	MemoryContext context;
	Progress *progress;
	ListCell *cell;

	foreach(cell, scheduler->progress_list)
		if (((Progress *) lfirst(cell))->widening_id == widening_id)
			return lfirst(cell);
	old_context = MemoryContextSwitchTo(GetMemoryChunkContext(scheduler));
	context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB widening",
									ALLOCSET_SMALL_SIZES);
	progress = MemoryContextAlloc(context, sizeof(Progress));
	*progress =
		(Progress){.widening_id = widening_id, .target = target, .context = context};
	scheduler->progress_list = lappend(scheduler->progress_list, progress);
	MemoryContextSwitchTo(old_context);
	return progress;
}

static void
lock_table(const McdcWideningRow *widening, Progress *progress)
{
	mcdc_lock_table_with_timeout(widening->relid, &progress->lock_holders,
								 progress->context);
}

/*
 * Returns true, and records that as a blocker, if an older snapshot prevents the swap.
 */
static bool
must_wait_for_snapshot(const McdcWideningRow *widening, Progress *progress)
{
	int pid = mcdc_find_older_snapshot(&progress->snapshot_wait, progress->context);

	if (pid == 0 && (pid = mcdc_find_running_dump()) == 0)
		return false;
	mcdc_record_widening_wait(
		widening, psprintf("waiting for the snapshot of process %d", pid),
		"The widening continues when that transaction or pg_dump ends.");
	return true;
}

static StepResult
swap_columns(const McdcWideningRow *widening, Progress *progress)
{
	McdcColumnSwap swap = mcdc_make_column_swap(widening);
	McdcSwapResult result;

	/* An index build would wait for the same snapshots, and hold a lock meanwhile. */
	if (must_wait_for_snapshot(widening, progress))
		return STEP_WAITING;
	if (!mcdc_check_swap_result(&swap, mcdc_check_column_swap(&swap)))
		return STEP_NEEDS_TASK;

	/* The swap polls for its locks, so continuous queries can starve it. */
	if ((result = mcdc_swap_columns(&swap)).status == MCDC_SWAP_LOCK_TIMEOUT)
	{
		lock_table(widening, progress);
		result = mcdc_swap_columns(&swap);
	}
	if (!mcdc_check_swap_result(&swap, result))
		return STEP_NEEDS_TASK;
	mcdc_drop_replacement_trigger(widening);

	/* Roll back if a dump has started meanwhile. */
	if (mcdc_find_running_dump() != 0)
		mcdc_raise_table_in_use(widening->relid);
	return STEP_SWAPPED;
}

static bool
is_collection_dropped(const McdcTarget *target)
{
	return ((McdcCapturedCollection *) linitial(target->collections))->state ==
		   MCDC_COLLECTION_DROPPED;
}

/*
 * Returns true if a user has dropped "column" (which is then NULL), changed its type,
 * or disabled the schema evolution of "target" since "widening" started.  Also returns
 * true if the resync that "widening" needs has become impossible.
 */
static bool
is_superseded(const McdcWideningRow *widening, const McdcTarget *target,
			  const McdcColumn *column)
{
	if (column == NULL || column->type != widening->old_type)
		return true;
	if (widening->needs_resync)
		return is_collection_dropped(target);
	return !mcdc_column_is_id(column) &&
		   mcdc_option_equals(target->config.options,
							  MCDC_OPT_SCHEMA_INFERENCE_STRATEGY, "static");
}

static StepResult
choose_and_run_step(const McdcWideningRow *widening, Progress *progress)
{
	const McdcColumn *column = mcdc_find_widening_column(progress->target, widening);

	if (is_superseded(widening, progress->target, column))
	{
		lock_table(widening, progress);
		mcdc_drop_replacement_column(widening);
		return STEP_SUPERSEDED;
	}
	if (!mcdc_has_replacement_column(widening))
	{
		McdcColumnSwap swap = mcdc_make_column_swap(widening);

		lock_table(widening, progress);
		mcdc_add_replacement_column(widening, column);
		progress->fill_cursor = (McdcFillCursor){};

		/* If the swap is impossible, roll back and leave the table as it was. */
		(void) mcdc_check_swap_result(&swap, mcdc_check_column_swap(&swap));
		return STEP_ADVANCED;
	}
	if (mcdc_fill_replacement_columns(widening->relid, &progress->fill_cursor,
									  progress->context, STEP_DURATION_MS))
	{
		progress->snapshot_wait = (McdcSnapshotWait){};
		return STEP_ADVANCED;
	}
	return swap_columns(widening, progress);
}

/* Performs one step of the phase "replacing", in a subtransaction. */
static void
replace_column(void *arg)
{
	Step *step = arg;
	int guc_level = NewGUCNestLevel();
	McdcSavedRole saved_role;

	mcdc_set_local_guc("lock_timeout", STEP_LOCK_TIMEOUT_MS);
	saved_role = mcdc_switch_to_table_owner(step->progress->target);
	step->result = choose_and_run_step(step->widening, step->progress);
	mcdc_restore_role(saved_role);
	AtEOXact_GUC(false, guc_level);
}

/* Returns true if reading a document again gives the row that "target" should have. */
static bool
can_refetch_rows(const McdcTarget *target)
{
	return mcdc_target_can_resync(target) && !is_collection_dropped(target) &&
		   !mcdc_option_is_set(target->config.options, MCDC_OPT_SNAPSHOT_PIPELINE);
}

/*
 * Returns true if a widening of "target" is in the phase "replacing", and its
 * needs_resync equals "needs_resync".
 */
static bool
has_replacing_widening(const McdcTarget *target, bool needs_resync)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_table_widenings(target->id))
	{
		const McdcWideningRow *widening = lfirst(cell);

		if (widening->needs_resync == needs_resync &&
			widening->phase == MCDC_WIDENING_REPLACING)
			return true;
	}
	return false;
}

static StepResult
run_replacing_step(const McdcWideningRow *widening, Progress *progress)
{
	McdcTarget *target = progress->target;
	TimestampTz start_time = GetCurrentTimestamp();
	Step step = {widening, progress};
	ErrorData *error = mcdc_run_in_subtransaction(replace_column, &step);
	bool is_key = widening->id == target->key_widening_id;

	if (error != NULL)
		return mcdc_record_widening_error(widening, error, start_time) ? STEP_BLOCKED :
																		 STEP_FAILED;
	if (step.result == STEP_WAITING || step.result == STEP_NEEDS_TASK)
		return step.result;
	mcdc_record_widening_wait(widening, NULL, NULL);
	if (step.result == STEP_ADVANCED)
		return step.result;

	mcdc_catalog_set_widening_phase(
		widening->id, step.result == STEP_SWAPPED && !is_key &&
							  !widening->needs_resync && can_refetch_rows(target) ?
						  MCDC_WIDENING_SEARCHING :
						  MCDC_WIDENING_FINISHING);
	if (step.result == STEP_SWAPPED)
	{
		target->state.evolution_pending |= !is_key;
		mcdc_save_column_bson_type(target,
								   mcdc_find_widening_column(target, widening)->attnum,
								   mcdc_parse_bson_type(widening->bson_type));
	}

	/* One resync after the last swap serves all columns. */
	if (widening->needs_resync && !has_replacing_widening(target, true))
	{
		target->state.resync_pending = true;
		mcdc_save_target_state(target);
		target->sync->restart_requested = true;
	}
	return STEP_ADVANCED;
}

static StepResult
run_finishing_step(const McdcWideningRow *widening, McdcTarget *target)
{
	ListCell *cell;

	/* The queue of a changelog can wait for the widening of another column. */
	if (widening->has_deferred_changes)
		return has_replacing_widening(target, false) &&
					   target->config.mode->append_only ?
				   STEP_WAITING :
				   STEP_ADVANCED;
	if (widening->id == target->key_widening_id)
		target->key_widening_id = 0;
	else if (target->state.evolution_pending)
		return STEP_WAITING;
	mcdc_catalog_delete_widening(widening->id);
	target->deferring_widening_id = 0;
	foreach(cell, mcdc_catalog_list_table_widenings(target->id))
		if (((McdcWideningRow *) lfirst(cell))->has_deferred_changes)
			target->deferring_widening_id = ((McdcWideningRow *) lfirst(cell))->id;
	return STEP_FINISHED;
}

/* Records the process that the running task of "widening", with "pid", waits for. */
static void
monitor_task(McdcWideningScheduler *scheduler, const McdcWideningRow *widening,
			 Progress *progress, pid_t pid)
{
	bool is_ignored = false;
	int blocking_pid = pid != 0 ? mcdc_find_blocking_process(pid, &is_ignored) : 0;

	if (blocking_pid == MyProcPid)
		return;

	/*
	 * Terminate the index build if it waits for a backend that has since begun to wait
	 * for the sync.  Also terminate it if, while waiting, it blocks a user's DDL and
	 * thus the queries that are queued behind that DDL.
	 */
	if (is_ignored || (blocking_pid != 0 && mcdc_blocks_other_process(pid)))
		mcdc_terminate_widening_worker(scheduler->worker);
	else if (blocking_pid != 0)
		mcdc_record_widening_wait(
			widening,
			psprintf("waiting for the transaction of process %d", blocking_pid),
			"The widening continues when that transaction ends.");
	else if (progress->task_is_blocked)
		mcdc_record_widening_wait(widening, NULL, NULL);
	progress->task_is_blocked = blocking_pid != 0;
}

static StepResult
run_step(McdcWideningScheduler *scheduler, const McdcWideningRow *widening,
		 Progress *progress, int32 running_id, pid_t pid)
{
	bool has_started_task = progress->has_started_task;

	progress->phase = widening->phase;
	if (running_id == widening->id)
	{
		monitor_task(scheduler, widening, progress, pid);
		return STEP_WAITING;
	}
	progress->has_started_task = false;
	if (has_started_task && widening->blocker.message != NULL)
		return widening->blocker.permanent ? STEP_BLOCKED : STEP_FAILED;

	switch (widening->phase)
	{
		case MCDC_WIDENING_REPLACING:
			return run_replacing_step(widening, progress);
		case MCDC_WIDENING_SEARCHING:
			return STEP_NEEDS_TASK;
		case MCDC_WIDENING_FINISHING:
			return run_finishing_step(widening, progress->target);
	}
	pg_unreachable();
}

static int
get_step_delay_ms(StepResult result)
{
	switch (result)
	{
		case STEP_WAITING:
		case STEP_NEEDS_TASK:
			return POLL_INTERVAL_MS;
		case STEP_FAILED:
			return TRANSIENT_RETRY_MS;
		case STEP_BLOCKED:
			return PERMANENT_RETRY_MS;
		default:
			return 0;
	}
}

/*
 * Performs one step of "progress" in a transaction, and schedules the next.  Frees
 * "progress" if the widening has ended.
 */
static void
advance_widening(McdcWideningScheduler *scheduler, Progress *progress)
{
	McdcSync *sync = scheduler->capture->sync;
	pid_t pid;

	/* This precedes the catalog read, which must see all that the worker committed. */
	int32 running_id = mcdc_poll_widening_worker(scheduler->worker, &pid);
	const McdcWideningRow *widening;
	StepResult result;

	if (!mcdc_begin_sync_transaction(sync))
		return;
	widening = mcdc_catalog_get_widening(progress->widening_id);
	result = widening ? run_step(scheduler, widening, progress, running_id, pid) :
						STEP_FINISHED;
	mcdc_commit_sync_transaction();

	if (result == STEP_FINISHED)
	{
		scheduler->progress_list = list_delete_ptr(scheduler->progress_list, progress);
		MemoryContextDelete(progress->context);
		return;
	}
	if (result == STEP_NEEDS_TASK && running_id == 0)
	{
		progress->has_started_task = true;
		mcdc_start_widening_task(scheduler->worker, sync, progress->widening_id);
	}
	progress->next_step_time =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), get_step_delay_ms(result));
}

/* Creates the Progress of each widening that has been started since the last call. */
static void
register_new_widenings(McdcWideningScheduler *scheduler)
{
	ListCell *target_cell;
	ListCell *cell;

	foreach(target_cell, scheduler->capture->targets)
	{
		McdcTarget *target = lfirst(target_cell);

		if (!target->has_new_widenings ||
			!mcdc_begin_sync_transaction(scheduler->capture->sync))
			continue;
		foreach(cell, mcdc_catalog_list_table_widenings(target->id))
			(void) get_progress(scheduler, target,
								((McdcWideningRow *) lfirst(cell))->id);
		target->has_new_widenings = false;
		mcdc_commit_sync_transaction();
	}
}

bool
mcdc_advance_widenings(McdcWideningScheduler *scheduler)
{
	TimestampTz start_time = GetCurrentTimestamp();
	uint64 request_id;
	bool is_new_request;
	bool has_work = false;
	ListCell *cell;

	register_new_widenings(scheduler);
	if (scheduler->progress_list == NIL)
		return false;
	request_id = mcdc_get_pending_wait_request(scheduler->capture->sync);
	is_new_request = request_id != 0 && request_id != scheduler->request_id;
	scheduler->request_id = request_id;

	foreach(cell, list_copy(scheduler->progress_list))
	{
		Progress *progress = lfirst(cell);

		/* The user may have removed the blocker that the last task reported. */
		if (is_new_request)
		{
			progress->next_step_time = 0;
			progress->has_started_task = false;
		}

		/* A snapshot in progress depends on the types of the columns. */
		if (mcdc_target_has_pending_snapshot(progress->target) ||
			progress->next_step_time > start_time)
			continue;
		has_work = true;
		if (!TimestampDifferenceExceeds(start_time, GetCurrentTimestamp(),
										STEP_DURATION_MS))
		{
			/* Move "progress" to the end of the list, for round-robin scheduling. */
			MemoryContext old_context =
				MemoryContextSwitchTo(GetMemoryChunkContext(scheduler));

			scheduler->progress_list =
				lappend(list_delete_ptr(scheduler->progress_list, progress), progress);
			MemoryContextSwitchTo(old_context);
			advance_widening(scheduler, progress);
		}
	}
	return has_work;
}

bool
mcdc_apply_deferred_changes(McdcWideningScheduler *scheduler)
{
	bool has_applied = false;
	ListCell *cell;

	foreach(cell, scheduler->progress_list)
	{
		const Progress *progress = lfirst(cell);
		TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
														   DEFERRED_APPLY_DURATION_MS);
		int64 page_number = 0;

		if (progress->phase != MCDC_WIDENING_FINISHING ||
			mcdc_target_has_pending_snapshot(progress->target))
			continue;

		while (GetCurrentTimestamp() < deadline &&
			   mcdc_apply_deferred_pages(scheduler->capture, progress->target,
										 progress->widening_id, &page_number))
			has_applied = true;
	}
	return has_applied;
}

bool
mcdc_has_widenings(const McdcWideningScheduler *scheduler)
{
	ListCell *cell;

	foreach(cell, scheduler->capture->targets)
		if (((McdcTarget *) lfirst(cell))->has_new_widenings)
			return true;
	return scheduler->progress_list != NIL;
}

bool
mcdc_report_pending_widening(McdcWideningScheduler *scheduler)
{
	McdcSync *sync = scheduler->capture->sync;
	ListCell *cell;

	if (!mcdc_has_widenings(scheduler))
		return false;
	foreach(cell, scheduler->progress_list)
	{
		const Progress *progress = lfirst(cell);

		if (progress->phase == MCDC_WIDENING_REPLACING)
			mcdc_report_blocked_wait_request(sync->id, progress->target->relid);
	}
	if (mcdc_has_local_wait_request() && mcdc_begin_sync_transaction(sync))
	{
		mcdc_check_widening_blockers(sync->id, scheduler->start_time);
		mcdc_commit_sync_transaction();
	}
	return true;
}
