/*
 * refetch.c
 *		Reads many documents with one $in query, at the change stream's cluster time.
 *
 * That costs MongoDB far less than a lookup per event, and returns the state that the
 * source had at that time.  If that time can no longer be read, the current versions
 * are read, and the sync is not consistent until the stream has reached their time.
 */
#include "postgres.h"

#include "client/stream/cluster_time.h"
#include "document/query_builder.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/snapshot/collection_reader.h"
#include "inbound/stream/refetch.h"
#include "inbound/target/child_table.h"
#include "sync/shmem.h"

#define KEYS_PER_WRITE 1024
#define LOW_LATENCY_KEYS_PER_QUERY 1024
#define HIGH_LATENCY_KEYS_PER_QUERY 4096
#define MAX_KEY_BYTES_PER_QUERY (4 * 1024 * 1024)

typedef struct RefetchState
{
	McdcCaptureContext *capture;
	McdcCapturedCollection *captured;
	McdcReadConcern read_concern; /* of the next query */
	bool omit_index_hint;		  /* a time series collection may now have the name */
	int keys_per_query;
	McdcChangeMap *requested_changes;

	/* The collections whose buffered refetches the same queries serve, and their
	 * states. */
	List *relatives;
	List *relative_states;
} RefetchState;

/* A query in flight, for the changes from start_index to before end_index of a List. */
typedef struct RefetchQuery
{
	int start_index;
	int end_index;
	bool at_exact_time;
	McdcCursor *cursor;
} RefetchQuery;

/*
 * Sends a query for as many of "refetches" from "start_index" as fit in one.  With
 * "ids_only" it returns the _id of each that exists, ignoring the target's filter.
 */
static RefetchQuery
send_query(RefetchState *state, List *refetches, int start_index, bool ids_only)
{
	McdcCapturedCollection *captured = state->captured;
	RefetchQuery query = {.start_index = start_index,
						  .end_index = start_index,
						  .at_exact_time = state->read_concern.at_exact_time};
	bson_t *find = mcdc_build_ordered_find(captured, 1);
	McdcValueArray ids = {};
	McdcDoc filter;

	Assert(start_index < list_length(refetches));
	while (query.end_index < list_length(refetches) &&
		   ids.count < state->keys_per_query && ids.array.len < MAX_KEY_BYTES_PER_QUERY)
	{
		const McdcChange *change = list_nth(refetches, query.end_index++);

		mcdc_value_array_append(&ids, change->id);
	}
	filter = mcdc_query_operator("_id", "$in", mcdc_value_array_finish(&ids));
	mcdc_bson_append_doc(
		find, "filter",
		ids_only ? filter : mcdc_query_and(filter, captured->target->config.filter));
	if (ids_only)
		BCON_APPEND(find, "projection", "{", "_id", BCON_INT32(1), "}");
	else
		mcdc_append_shared_projection(find, captured, state->relatives);
	if (!state->omit_index_hint)
		BCON_APPEND(find, "hint", "{", "_id", BCON_INT32(1), "}");

	/* A batch size above the number of keys closes the cursor with its first reply. */
	BSON_APPEND_INT32(find, "batchSize", state->keys_per_query + 1);
	query.cursor = mcdc_open_collection_cursor(captured, state->capture->connection,
											   find, state->read_concern);
	return query;
}

static void
resend_query(RefetchState *state, List *refetches, RefetchQuery *query)
{
	mcdc_cursor_close(query->cursor);
	*query = send_query(state, refetches, query->start_index, false);
}

static void
record_read_time(McdcCaptureContext *capture, McdcClusterTime read_time)
{
	capture->newest_read_time = Max(capture->newest_read_time, read_time);
}

/* Writes "changes" in groups, between which the stream can request its next reply. */
static void
write_changes(RefetchState *state, List *changes)
{
	McdcApplyRequest request = {.captured = state->captured};
	List *group = NIL;
	ListCell *cell;

	changes = mcdc_defer_unwritable_changes(state->captured, changes);
	foreach(cell, changes)
	{
		group = lappend(group, lfirst(cell));
		if (list_length(group) < KEYS_PER_WRITE && lnext(changes, cell) != NULL)
			continue;
		mcdc_apply_or_reject(&request, group);
		group = NIL;
		if (state->capture->source != NULL)
			(void) mcdc_source_poll(state->capture->source);
	}
}

/* Returns true for a refetch, and for a partial update, which can become one. */
static inline bool
may_need_document(const McdcChange *change)
{
	return change->kind == MCDC_CHANGE_REFETCH ||
		   change->kind == MCDC_CHANGE_PARTIAL_UPDATE;
}

/* Writes the members of "found" that "state" has requested. */
static void
write_requested_documents(RefetchState *state, List *found)
{
	List *changes = NIL;
	ListCell *cell;

	foreach(cell, found)
	{
		McdcChange *change = lfirst(cell);
		McdcChange *requested = mcdc_change_map_find(state->requested_changes,
													 state->captured, &change->id);

		/* Under a collation, $in can match another key, which has its own events. */
		if (requested == NULL || !may_need_document(requested))
			continue;
		requested->kind = MCDC_CHANGE_UPSERT;
		change->cluster_time = requested->cluster_time;
		change->event_millis = requested->event_millis;
		change->row_kind = requested->row_kind == MCDC_ROW_DELETED ?
							   MCDC_ROW_UPDATED :
							   requested->row_kind;
		changes = lappend(changes, change);
	}
	write_changes(state, changes);
}

static void
write_found_documents(List *found, int64 size_bytes, void *arg)
{
	RefetchState *state = arg;
	ListCell *cell;

	mcdc_add_to_counters(state->capture->sync->id,
						 (McdcSyncCounters){.bytes = size_bytes});
	write_requested_documents(state, found);
	foreach(cell, state->relative_states)
		write_requested_documents(lfirst(cell), found);
}

/*
 * Sets may_be_deleted in those of "missing" whose document exists, and thus no longer
 * matches the filter.  The others may be in a dropped collection, whose rows are kept.
 */
static void
mark_filtered_out_documents(RefetchState *state, List *missing)
{
	McdcCursor *cursor = send_query(state, missing, 0, true).cursor;
	McdcDoc document;

	record_read_time(state->capture, mcdc_cursor_get_read_time(cursor));
	while ((document = mcdc_cursor_next(cursor)) != NULL)
	{
		bson_value_t id = mcdc_require_document_id(document);
		McdcChange *change =
			mcdc_change_map_find(state->requested_changes, state->captured, &id);

		if (change != NULL)
			change->may_be_deleted = true;
	}
	mcdc_cursor_close(cursor);
}

/*
 * Writes the refetches "missing", for which a query returned no document.  One that is
 * not known to be deleted is skipped: a later event will show whether it was a delete
 * or a drop.
 */
static void
write_missing_documents(RefetchState *state, List *missing, bool at_exact_time)
{
	const McdcTargetConfig *config = &state->captured->target->config;
	McdcChangeKind fallback_kind =
		config->mode->ignores_deletes ? MCDC_CHANGE_DELETE : MCDC_CHANGE_UPSERT;
	List *changes = NIL;
	ListCell *cell;

	if (config->filter != NULL && !at_exact_time && missing != NIL)
		mark_filtered_out_documents(state, missing);
	foreach(cell, missing)
	{
		McdcChange *change = lfirst(cell);

		if (change->may_be_deleted || (config->filter != NULL && at_exact_time))
			change->kind = MCDC_CHANGE_DELETE;
		else if (change->doc != NULL)
			change->kind = fallback_kind;
		else
			continue;
		change->precondition = MCDC_EXPECT_ANY_ROWS;
		changes = lappend(changes, change);
	}
	write_changes(state, changes);
}

static bool
is_read_time_unavailable(const McdcRemoteError *error)
{
	return error != NULL && (error->code == MCDC_SNAPSHOT_TOO_OLD ||
							 error->code == MCDC_SNAPSHOT_UNAVAILABLE ||
							 error->code == MCDC_STALE_CHUNK_HISTORY ||
							 error->code == MCDC_MIGRATION_CONFLICT);
}

/*
 * Waits for the first reply to "query", and resends it with weaker options if needed.
 */
static void
await_query_with_fallback(RefetchState *state, List *refetches, RefetchQuery *query)
{
	const McdcRemoteError *error;

	if (query->at_exact_time &&
		is_read_time_unavailable(mcdc_cursor_wait_for_first_reply(query->cursor)))
	{
		state->read_concern.at_exact_time = false;
		resend_query(state, refetches, query);
	}

	/* Before MongoDB 8.0, a capped collection rejects the read concern "snapshot". */
	error = mcdc_cursor_wait_for_first_reply(query->cursor);
	if (error != NULL && error->code == MCDC_SNAPSHOT_UNAVAILABLE)
	{
		state->read_concern.at_exact_time = state->read_concern.is_snapshot = false;
		resend_query(state, refetches, query);
	}

	error = mcdc_cursor_wait_for_first_reply(query->cursor);
	if (error != NULL && !error->transient &&
		mcdc_source_collection_is_missing(state->captured, state->capture->connection))
	{
		state->omit_index_hint = true;
		resend_query(state, refetches, query);
	}
}

/* Before MongoDB 7.0, a dropped collection is empty even at times before the drop. */
static bool
drop_hides_earlier_versions(const RefetchState *state)
{
	McdcConnection *connection = state->capture->connection;

	return mcdc_get_topology(connection)->wire_version < MCDC_WIRE_7_0 &&
		   mcdc_source_collection_is_missing(state->captured, connection);
}

static void
apply_query_result(RefetchState *state, List *refetches, RefetchQuery query)
{
	McdcCaptureContext *capture = state->capture;
	List *missing = NIL;
	int64 found_count;

	await_query_with_fallback(state, refetches, &query);
	if (!query.at_exact_time)
		record_read_time(capture, mcdc_cursor_get_read_time(query.cursor));
	found_count = mcdc_read_document_batches(query.cursor, capture->is_sharded,
											 write_found_documents, state);
	mcdc_cursor_close(query.cursor);
	if (query.at_exact_time && found_count == 0 && drop_hides_earlier_versions(state))
	{
		state->read_concern.at_exact_time = query.at_exact_time = false;
		record_read_time(capture, mcdc_fetch_cluster_time(capture->connection, NULL));
	}

	for (int i = query.start_index; i < query.end_index; i++)
	{
		McdcChange *change = list_nth(refetches, i);

		if (change->kind == MCDC_CHANGE_REFETCH)
			missing = lappend(missing, change);
	}
	write_missing_documents(state, missing, query.at_exact_time);

	/* A majority read can move to a later snapshot than its first reply reports. */
	if (capture->supports_point_in_time_reads && !state->read_concern.is_snapshot)
		record_read_time(capture, mcdc_fetch_cluster_time(capture->connection, NULL));
}

/* Returns the refetches among "changes", or all the others if "is_refetch" is false. */
static List *
select_changes(List *changes, bool is_refetch)
{
	List *selected = NIL;
	ListCell *cell;

	foreach(cell, changes)
		if ((((McdcChange *) lfirst(cell))->kind == MCDC_CHANGE_REFETCH) == is_refetch)
			selected = lappend(selected, lfirst(cell));
	return selected;
}

static void
index_requested_changes(RefetchState *state, List *refetches)
{
	ListCell *cell;

	state->requested_changes = mcdc_change_map_create(list_length(refetches));
	foreach(cell, refetches)
	{
		McdcChange *change = lfirst(cell);

		*mcdc_change_map_enter(state->requested_changes, state->captured, &change->id) =
			change;
	}
}

/* Makes the queries of "state" also serve the changes that "other" has buffered. */
static void
add_relative(RefetchState *state, McdcCapturedCollection *other)
{
	List *refetches = NIL;
	RefetchState *relative;
	ListCell *cell;

	foreach(cell, other->changes)
		if (may_need_document(lfirst(cell)))
			refetches = lappend(refetches, lfirst(cell));
	if (refetches == NIL)
		return;
	relative = palloc(sizeof(RefetchState));
	*relative = (RefetchState){.capture = state->capture, .captured = other};
	index_requested_changes(relative, refetches);
	state->relatives = lappend(state->relatives, other);
	state->relative_states = lappend(state->relative_states, relative);
}

static void
find_relatives(RefetchState *state)
{
	bool is_child = mcdc_target_is_child(state->captured->target);
	ListCell *target_cell;
	ListCell *cell;

	state->relatives = state->relative_states = NIL;
	foreach(target_cell, state->capture->targets)
	{
		const McdcTarget *target = lfirst(target_cell);

		foreach(cell,
				is_child || mcdc_target_is_child(target) ? target->collections : NIL)
		{
			McdcCapturedCollection *other = lfirst(cell);

			if (other->changes != NIL && !mcdc_collection_snapshot_is_pending(other) &&
				mcdc_collections_share_reads(state->captured, other))
				add_relative(state, other);
		}
	}
}

/* Removes the refetches that have been written from the buffered changes of "relative".
 */
static void
remove_served_changes(RefetchState *relative)
{
	McdcCapturedCollection *captured = relative->captured;
	List *remaining = NIL;
	ListCell *cell;

	foreach(cell, captured->changes)
	{
		McdcChange *change = lfirst(cell);

		if (change->kind != MCDC_CHANGE_UPSERT ||
			mcdc_change_map_find(relative->requested_changes, captured, &change->id) !=
				change)
			remaining = lappend(remaining, change);
	}
	captured->changes = remaining;
}

/*
 * Writes "other_changes" and then the documents of "refetches".  Each write overlaps
 * with MongoDB's execution of the next query.
 */
static void
refetch_and_write(RefetchState *state, List *refetches, List *other_changes)
{
	RefetchQuery next_query = {};
	ListCell *cell;

	if (refetches != NIL)
	{
		find_relatives(state);
		next_query = send_query(state, refetches, 0, false);
	}

	write_changes(state, other_changes);
	if (refetches == NIL)
		return;
	index_requested_changes(state, refetches);
	while (next_query.cursor != NULL)
	{
		RefetchQuery query = next_query;

		next_query = query.end_index < list_length(refetches) ?
						 send_query(state, refetches, query.end_index, false) :
						 (RefetchQuery){};
		apply_query_result(state, refetches, query);
	}
	foreach(cell, state->relative_states)
		remove_served_changes(lfirst(cell));
}

void
mcdc_apply_with_refetch(McdcCaptureContext *capture, McdcCapturedCollection *captured,
						List *changes, McdcClusterTime stream_time)
{
	RefetchState state = {.capture = capture, .captured = captured};
	List *refetches = select_changes(changes, true);
	List *other_changes = select_changes(changes, false);

	state.read_concern =
		(McdcReadConcern){.is_snapshot = capture->supports_point_in_time_reads,
						  .at_exact_time = capture->supports_point_in_time_reads &&
										   stream_time > capture->refetch_until,
						  .time = Max(stream_time, captured->start_time)};
	state.keys_per_query = (int) mcdc_scale_by_latency(
		capture->connection, LOW_LATENCY_KEYS_PER_QUERY, HIGH_LATENCY_KEYS_PER_QUERY,
		HIGH_LATENCY_KEYS_PER_QUERY);
	if (list_length(refetches) >= LOW_LATENCY_KEYS_PER_QUERY)
		mcdc_choose_read_projection(captured, capture->connection);
	refetch_and_write(&state, refetches, other_changes);

	/* Changes that could not be applied have become refetches. */
	if ((refetches = select_changes(other_changes, true)) != NIL)
		refetch_and_write(&state, refetches, NIL);
}
