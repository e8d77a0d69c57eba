/*
 * event_batch.c
 *		Bounds the memory of buffered events, and dispatches them by apply mode.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "inbound/stream/changelog.h"
#include "inbound/stream/event_batch.h"
#include "inbound/stream/mirror.h"
#include "inbound/target/child_table.h"

#define MAX_BATCH_BYTES (8 * 1024 * 1024)
#define CHANGE_OVERHEAD_BYTES 256

struct McdcEventBatch
{
	McdcCaptureContext *capture;
	MemoryContext buffer_context;
	McdcChangeBuffer buffer;
	McdcClusterTime last_event_time;
	bool has_overflowed;
};

/* The event callbacks of one apply mode.  They run in a short-lived memory context. */
typedef struct EventRoutine
{
	/* Adds "event" to "buffer", or returns false if "buffer" must be flushed first. */
	bool (*buffer_event)(McdcChangeBuffer *buffer, McdcCapturedCollection *captured,
						 const McdcEvent *event);

	/* Writes the buffered "changes", which cover all events up to "stream_time". */
	void (*flush)(McdcCaptureContext *capture, McdcCapturedCollection *captured,
				  List *changes, McdcClusterTime stream_time);

	/* Writes "changes", which were taken from the backlog. */
	void (*apply_backlog)(McdcCaptureContext *capture, McdcCapturedCollection *captured,
						  List *changes);
} EventRoutine;

static const EventRoutine event_routines[MCDC_APPLY_MODE_COUNT] = {
	[MCDC_MODE_MIRROR] =
		{
			.buffer_event = mcdc_buffer_mirror_event,
			.flush = mcdc_flush_mirror,
			.apply_backlog = mcdc_apply_mirror_backlog,
		},
	[MCDC_MODE_MIRROR_IGNORE_DELETES] =
		{
			.buffer_event = mcdc_buffer_soft_delete_mirror_event,
			.flush = mcdc_flush_mirror,
			.apply_backlog = mcdc_apply_mirror_backlog,
		},
	[MCDC_MODE_CHANGELOG] =
		{
			.buffer_event = mcdc_buffer_changelog_event,
			.flush = mcdc_flush_changelog,
			.apply_backlog = mcdc_apply_changelog_backlog,
		},
	[MCDC_MODE_CHANGELOG_IGNORE_DELETES] =
		{
			.buffer_event = mcdc_buffer_changelog_event,
			.flush = mcdc_flush_changelog_without_deletes,
			.apply_backlog = mcdc_apply_changelog_backlog,
		},
};

static inline const EventRoutine *
get_event_routine(const McdcCapturedCollection *captured)
{
	return &event_routines[captured->target->config.mode->id];
}

McdcEventBatch *
mcdc_event_batch_create(McdcCaptureContext *capture)
{
	McdcEventBatch *batch = palloc(sizeof(McdcEventBatch));

	*batch = (McdcEventBatch){.capture = capture, .buffer = {.capture = capture}};
	batch->buffer_context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB batch",
												  ALLOCSET_DEFAULT_SIZES);
	return batch;
}

static void
flush_collection(McdcEventBatch *batch, McdcCapturedCollection *captured)
{
	List *changes = captured->changes;

	captured->changes = NIL;
	if (changes != NIL)
		get_event_routine(captured)->flush(batch->capture, captured, changes,
										   batch->last_event_time);
}

void
mcdc_event_batch_flush(McdcEventBatch *batch)
{
	MemoryContext old_context = MemoryContextSwitchTo(batch->buffer_context);
	ListCell *cell;

	/* Child tables come last, because each refetch of a parent can also serve them. */
	foreach(cell, batch->buffer.collections)
		if (!mcdc_target_is_child(((McdcCapturedCollection *) lfirst(cell))->target))
			flush_collection(batch, lfirst(cell));
	foreach(cell, batch->buffer.collections)
		flush_collection(batch, lfirst(cell));
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(batch->buffer_context);
	batch->buffer = (McdcChangeBuffer){.capture = batch->capture};
}

void
mcdc_event_batch_add(McdcEventBatch *batch, McdcCapturedCollection *captured,
					 const McdcEvent *event)
{
	MemoryContext old_context;

	Assert(mcdc_event_is_write(event));
	if (mcdc_target_is_child(captured->target) &&
		event->time > batch->capture->refetch_until &&
		mcdc_child_can_skip_event(captured->target, event))
		return;
	old_context = MemoryContextSwitchTo(batch->buffer_context);
	while (!get_event_routine(captured)->buffer_event(&batch->buffer, captured, event))
	{
		Assert(batch->buffer.collections != NIL);
		mcdc_event_batch_flush(batch);
	}
	MemoryContextSwitchTo(old_context);

	batch->last_event_time = event->time;
	batch->buffer.size_bytes += CHANGE_OVERHEAD_BYTES + 2 * mcdc_doc_size(event->key);
	if (batch->buffer.size_bytes >= MAX_BATCH_BYTES)
	{
		mcdc_event_batch_flush(batch);
		batch->has_overflowed = true;
	}
}

bool
mcdc_event_batch_has_overflowed(const McdcEventBatch *batch)
{
	return batch->has_overflowed;
}

bool
mcdc_apply_backlog_batch(McdcCaptureContext *capture, McdcCapturedCollection *captured)
{
	MemoryContext backlog_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB backlog", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(backlog_context);
	List *changes = mcdc_take_from_backlog(captured);
	bool has_changes = changes != NIL;

	if (has_changes)
		get_event_routine(captured)->apply_backlog(capture, captured, changes);
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(backlog_context);
	return has_changes;
}
