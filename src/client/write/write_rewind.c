/*
 * write_rewind.c
 *		Removes the latest writes from a MongoDB transaction, without aborting it.
 *
 * ROLLBACK TO SAVEPOINT, and a scan that must not see later writes, normally abort the
 * MongoDB transaction and replay the log.  In a loop, that takes quadratic time.  After
 * the first such replay, each send therefore starts a rewind point and keeps undo
 * records, and the transaction is rewound by undoing those.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "client/write/undo_apply.h"
#include "client/write/write_log_internal.h"

/* Replaying fewer writes is cheaper than keeping undo records. */
#define MIN_WRITES_FOR_REWIND 8

/* The transaction is replayed once it has undone this multiple of what it retains. */
#define MAX_REWOUND_RATIO 2

/* The state of a write log before a send. */
typedef struct RewindPoint
{
	int64 sent_offset;
	int64 undo_offset;
	CommandId last_sent_command;
} RewindPoint;

McdcUndoLog *
mcdc_add_rewind_point(McdcWriteLog *log)
{
	MemoryContext old_context;
	RewindPoint *point;

	Assert(log->pending_undo_offset < 0);
	if (!log->expects_rewinds || log->sent_offset == 0)
		return NULL;
	old_context = MemoryContextSwitchTo(log->context);
	if (log->undo_log == NULL)
		log->undo_log = mcdc_undo_log_create_temporary();
	point = palloc(sizeof(RewindPoint));
	*point = (RewindPoint){log->sent_offset, mcdc_undo_log_get_size(log->undo_log),
						   log->last_sent_command};
	log->rewind_points = lappend(log->rewind_points, point);
	MemoryContextSwitchTo(old_context);
	return log->undo_log;
}

static void
rewind_to_last_point(McdcWriteLog *log)
{
	RewindPoint *point = llast(log->rewind_points);
	ListCell *cell;

	log->rewound_bytes += Max(log->sent_offset - point->sent_offset, 1);
	log->sent_offset = point->sent_offset;
	log->pending_undo_offset = point->undo_offset;
	log->last_sent_command = point->last_sent_command;
	foreach(cell, log->entries)
	{
		LoggedTarget *entry = lfirst(cell);

		entry->last_sent_command =
			Min(entry->last_sent_command, log->last_sent_command);
	}
	log->rewind_points = list_delete_last(log->rewind_points);
	pfree(point);
}

bool
mcdc_try_rewind(McdcWriteLog *log, int64 offset, CommandId command_id)
{
	log->expects_rewinds |= log->state.write_count >= MIN_WRITES_FOR_REWIND;
	log->boundary_offset = log->state.size;
	if (log->is_sending)
		return false;
	while (log->sent_offset > offset || log->last_sent_command >= command_id)
	{
		if (log->rewind_points == NIL)
			return false;
		rewind_to_last_point(log);
	}
	return log->rewound_bytes <= log->sent_offset * MAX_REWOUND_RATIO;
}

void
mcdc_rewind_failed_send(McdcWriteLog *log)
{
	rewind_to_last_point(log);
	log->is_sending = false;
}

void
mcdc_apply_pending_rewind(McdcWriteLog *log)
{
	McdcUndoResult result = {0};
	MemoryContext old_context;
	List *entries;
	bool succeeded = true;

	if (log->pending_undo_offset < 0)
		return;
	mcdc_materialize_cursors(NULL, NULL);
	MemoryContextReset(log->send_context);
	old_context = MemoryContextSwitchTo(log->send_context);
	log->is_sending = true;
	entries = mcdc_undo_log_list_entries(log->undo_log, log->pending_undo_offset);
	for (int i = list_length(entries) - 1; succeeded && i >= 0; i--)
	{
		mcdc_apply_undo_record(log->undo_log, list_nth(entries, i), log->connection,
							   &result);
		succeeded = result.error.cause == NULL && result.changed_count == 0;
	}
	MemoryContextSwitchTo(old_context);
	mcdc_undo_log_truncate(log->undo_log, log->pending_undo_offset);
	log->pending_undo_offset = -1;
	log->is_sending = false;
	if (!succeeded)
		mcdc_write_log_abort(log);
}

void
mcdc_reset_rewind_points(McdcWriteLog *log)
{
	list_free_deep(log->rewind_points);
	log->rewind_points = NIL;
	log->pending_undo_offset = -1;
	log->rewound_bytes = 0;
	if (log->undo_log != NULL)
		mcdc_undo_log_truncate(log->undo_log, 0);
}
