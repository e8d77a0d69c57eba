/*
 * mirror.c
 *		Merges the events of each key into one change of a mirror.
 *
 * An insert or replace event contains its document and becomes an upsert, into which
 * later updates are merged.  Other updates become a partial update of the stored row.
 * A document is refetched if the events do not determine its row, or if MongoDB must
 * decide whether it matches a filter.
 *
 * A row that was read after an event is correct again once all events up to the time of
 * that read have been applied.  A diff has only absolute values, so wherever it differs
 * from such a row, a later event overwrites that part again.
 *
 * On a sharded cluster, several documents can have one _id, and the insert and delete
 * that move a document arrive in either order.  A delete is therefore always a refetch,
 * which corrects any earlier event that was applied to another document's row.  So is
 * an insert of a key that has a row, and an update of a key that has not exactly one.
 */
#include "postgres.h"

#include "convert/decode/document_id.h"
#include "document/document_patch.h"
#include "document/value_compare.h"
#include "inbound/stream/mirror.h"
#include "inbound/stream/refetch.h"
#include "inbound/target/child_table.h"
#include "sync/catalog/captured_collections.h"

/*
 * The buffered change of one key.  Its "diffs" are the updates that follow "document".
 * A refetch keeps both, in case the collection is dropped before the document is read.
 */
typedef struct MirrorChange
{
	McdcChange change;
	McdcDoc key;
	McdcDoc document;  /* from the last insert or replace event, or NULL */
	bool lacks_events; /* later events are in neither "document" nor "diffs" */
} MirrorChange;

/*
 * Returns true if each row of "target" has the last version of its document that the
 * stream has returned, which a partial update requires.  The rows of a child table do
 * not show whether several shards have a document with their key.
 */
static bool
rows_are_current(const McdcCaptureContext *capture, const McdcTarget *target)
{
	return !(capture->is_sharded && mcdc_target_is_child(target)) &&
		   !target->config.dead_letter_enabled && !target->has_rejects &&
		   !target->state.redefined &&
		   !mcdc_option_is_set(target->config.options, MCDC_OPT_SNAPSHOT_PIPELINE) &&
		   (target->config.takes_snapshot || target->created);
}

/* Returns true if the document or diff in "event" may be written to "target". */
static inline bool
is_payload_usable(const McdcCaptureContext *capture, const McdcTarget *target,
				  const McdcEvent *event)
{
	return target->config.filter == NULL && event->time > capture->refetch_until;
}

/* Returns true if the rows of each key of the sharded "target" show its document count.
 */
static inline bool
rows_match_sharded_documents(const McdcCaptureContext *capture,
							 const McdcTarget *target)
{
	return !capture->may_report_orphans && target->config.takes_snapshot &&
		   !target->config.allows_local_writes && rows_are_current(capture, target);
}

/* Returns the kind of "change", which "is_new" or not, once "event" is merged into it.
 */
static inline McdcChangeKind
choose_change_kind(const McdcCaptureContext *capture,
				   const McdcCapturedCollection *captured, const McdcChange *change,
				   bool is_new, const McdcEvent *event)
{
	const McdcTarget *target = captured->target;

	if (capture->is_sharded && (event->kind == MCDC_EVENT_DELETE ||
								!rows_match_sharded_documents(capture, target) ||
								(!is_new && (event->kind == MCDC_EVENT_INSERT ||
											 change->kind == MCDC_CHANGE_REFETCH))))
		return MCDC_CHANGE_REFETCH;
	if (event->kind == MCDC_EVENT_DELETE)
		return MCDC_CHANGE_DELETE;
	if (!is_payload_usable(capture, target, event) ||
		mcdc_collection_snapshot_is_pending(captured))
		return MCDC_CHANGE_REFETCH;
	if (event->after != NULL)
		return MCDC_CHANGE_UPSERT;
	if (event->diff == NULL)
		return MCDC_CHANGE_REFETCH;
	if (is_new)
		return rows_are_current(capture, target) ? MCDC_CHANGE_PARTIAL_UPDATE :
												   MCDC_CHANGE_REFETCH;
	return change->kind == MCDC_CHANGE_DELETE ? MCDC_CHANGE_REFETCH : change->kind;
}

static inline McdcDoc
copy_to_buffer(McdcChangeBuffer *buffer, McdcDoc doc)
{
	buffer->size_bytes += mcdc_doc_size(doc);
	return mcdc_doc_copy(doc);
}

/* Adds the document or diff in "event" to "entry", provided that it "is_usable". */
static inline void
record_payload(McdcChangeBuffer *buffer, MirrorChange *entry, const McdcEvent *event,
			   bool is_usable)
{
	if (event->after != NULL || event->kind == MCDC_EVENT_DELETE)
	{
		entry->document =
			is_usable && event->after ? copy_to_buffer(buffer, event->after) : NULL;
		entry->change.diffs = NIL;
		entry->lacks_events = entry->document == NULL;
	}
	else if (is_usable && event->diff != NULL && !entry->lacks_events)
		entry->change.diffs =
			lappend(entry->change.diffs, (void *) copy_to_buffer(buffer, event->diff));
	else
		entry->lacks_events = true;
}

/* Calls mcdc_change_map_enter() on the map of "buffer", which it creates if needed. */
static inline McdcChange **
enter_change_key(McdcChangeBuffer *buffer, const McdcCapturedCollection *captured,
				 const bson_value_t *id)
{
	if (buffer->changes_by_key == NULL)
		buffer->changes_by_key = mcdc_change_map_create(16);
	return mcdc_change_map_enter(buffer->changes_by_key, captured, id);
}

/*
 * Merges "event" into *map_entry, which is created if it is NULL, and returns that
 * change.  If it is a refetch, its "doc" is NULL.
 */
static MirrorChange *
merge_event(McdcChangeBuffer *buffer, McdcCapturedCollection *captured,
			McdcChange **map_entry, const McdcEvent *event)
{
	const McdcCaptureContext *capture = buffer->capture;
	MirrorChange *entry = (MirrorChange *) *map_entry;
	bool is_new = entry == NULL;
	McdcChange *change;

	if (is_new)
	{
		entry = palloc(sizeof(MirrorChange));
		*entry = (MirrorChange){.key = mcdc_doc_copy(event->key)};
		entry->change.id = mcdc_require_document_id(entry->key);
		if (capture->is_sharded)
			entry->change.precondition = event->kind == MCDC_EVENT_INSERT ?
											 MCDC_EXPECT_NO_ROW :
											 MCDC_EXPECT_ONE_ROW;
		*map_entry = &entry->change;
		mcdc_change_buffer_append(buffer, captured, &entry->change);
	}
	record_payload(buffer, entry, event,
				   is_payload_usable(capture, captured->target, event));

	change = &entry->change;
	change->kind = choose_change_kind(capture, captured, change, is_new, event);
	change->row_kind = mcdc_get_event_row_kind(event);
	change->cluster_time = event->time;
	change->event_millis = event->millis;
	change->may_be_deleted = event->kind == MCDC_EVENT_DELETE;
	if (change->kind == MCDC_CHANGE_PARTIAL_UPDATE)
		change->doc = entry->key;
	else
		change->doc = change->kind == MCDC_CHANGE_UPSERT ? entry->document : NULL;
	return entry;
}

bool
mcdc_buffer_mirror_event(McdcChangeBuffer *buffer, McdcCapturedCollection *captured,
						 const McdcEvent *event)
{
	bson_value_t id = mcdc_require_document_id(event->key);
	MirrorChange *entry =
		merge_event(buffer, captured, enter_change_key(buffer, captured, &id), event);

	/* On a sharded cluster an insert can be a refetch, and a drop can precede that. */
	if (buffer->capture->is_sharded && event->after != NULL)
		entry->change.doc = entry->document;
	return true;
}

bool
mcdc_buffer_soft_delete_mirror_event(McdcChangeBuffer *buffer,
									 McdcCapturedCollection *captured,
									 const McdcEvent *event)
{
	bson_value_t id = mcdc_require_document_id(event->key);
	McdcChange **map_entry = enter_change_key(buffer, captured, &id);
	McdcChange *change = *map_entry;
	McdcDoc last_version = NULL;
	MirrorChange *entry;

	if (change != NULL && event->kind == MCDC_EVENT_DELETE)
		return false;
	if (change != NULL && change->kind != MCDC_CHANGE_PARTIAL_UPDATE)
		last_version = change->doc;
	entry = merge_event(buffer, captured, map_entry, event);
	if (entry->change.kind != MCDC_CHANGE_REFETCH ||
		captured->target->config.filter != NULL)
		return true;

	/* This version is written if the refetch finds no document. */
	if (event->after == NULL)
		entry->change.doc = last_version;
	else
		entry->change.doc =
			entry->document ? entry->document : copy_to_buffer(buffer, event->after);
	return true;
}

/* Returns entry->document with the diffs of "entry" applied, or NULL on failure. */
static McdcDoc
build_latest_document(const MirrorChange *entry)
{
	const McdcPatch *patch;

	if (entry->change.diffs == NIL)
		return entry->document;
	patch = mcdc_merge_diffs(entry->change.diffs);
	return patch ? mcdc_patch_document(entry->document, patch) : NULL;
}

/* Applies the diffs of each upsert in "changes" to its document. */
static void
patch_upserts(const McdcTarget *target, List *changes)
{
	ListCell *cell;

	foreach(cell, changes)
	{
		McdcChange *change = lfirst(cell);
		McdcDoc document;

		if (change->kind != MCDC_CHANGE_UPSERT || change->diffs == NIL)
			continue;
		if ((document = build_latest_document(lfirst(cell))) == NULL)
			change->kind = MCDC_CHANGE_REFETCH;
		if (document != NULL || !target->config.mode->ignores_deletes)
			change->doc = document;
	}
}

/*
 * Returns the members of "changes", which have been written, whose refetch found
 * nothing because the collection of "captured" no longer exists.
 */
static List *
get_failed_refetches(McdcCaptureContext *capture,
					 const McdcCapturedCollection *captured, List *changes)
{
	bool ignores_deletes = captured->target->config.mode->ignores_deletes;
	List *failed = NIL;
	ListCell *cell;

	foreach(cell, changes)
	{
		McdcChange *change = lfirst(cell);

		/* With ignored deletes, the row keeps its version from before the update. */
		if (change->kind == MCDC_CHANGE_REFETCH ||
			(ignores_deletes && change->kind == MCDC_CHANGE_DELETE &&
			 !change->may_be_deleted && change->row_kind == MCDC_ROW_UPDATED))
			failed = lappend(failed, change);
	}
	if (failed == NIL ||
		!mcdc_source_collection_is_missing(captured, capture->connection))
		return NIL;
	return failed;
}

static McdcChange *
derive_change(const McdcChange *original, McdcChangeKind kind, McdcDoc document)
{
	McdcChange *change = palloc(sizeof(McdcChange));

	*change = *original;
	change->kind = kind;
	change->doc = document;
	change->precondition = MCDC_EXPECT_ANY_ROWS;
	return change;
}

/*
 * Writes the keys among "changes" that could not be refetched from a dropped
 * collection, using their events alone.  Marks "captured" as incomplete if the events
 * do not determine every row.
 */
static void
recover_failed_refetches(McdcCaptureContext *capture, McdcCapturedCollection *captured,
						 List *changes, McdcClusterTime stream_time)
{
	const McdcTarget *target = captured->target;
	List *failed = get_failed_refetches(capture, captured, changes);
	List *recovered = NIL;
	bool is_complete = true;
	ListCell *cell;

	foreach(cell, failed)
	{
		const MirrorChange *entry = lfirst(cell);
		const McdcChange *change = &entry->change;
		McdcChange *derived = NULL;

		if (change->kind == MCDC_CHANGE_REFETCH && entry->document != NULL)
		{
			McdcDoc document = build_latest_document(entry);

			derived = derive_change(change, MCDC_CHANGE_UPSERT,
									document ? document : entry->document);
			is_complete &= document != NULL;
		}
		else if (change->kind == MCDC_CHANGE_REFETCH && change->diffs != NIL &&
				 rows_are_current(capture, target))
			derived = derive_change(change, MCDC_CHANGE_PARTIAL_UPDATE, entry->key);
		if (derived != NULL)
			recovered = lappend(recovered, derived);
		is_complete &= derived != NULL && !entry->lacks_events;
	}
	if (recovered != NIL)
		mcdc_apply_with_refetch(capture, captured, recovered, stream_time);

	/* A partial update that could not be applied has become a refetch again. */
	foreach(cell, recovered)
		is_complete &= ((McdcChange *) lfirst(cell))->kind != MCDC_CHANGE_REFETCH;
	if (!is_complete)
		mcdc_catalog_set_collection_incomplete(captured->id, true);
}

static int
compare_change_ids(const ListCell *a, const ListCell *b)
{
	return mcdc_compare_values(&((McdcChange *) lfirst(a))->id,
							   &((McdcChange *) lfirst(b))->id);
}

void
mcdc_flush_mirror(McdcCaptureContext *capture, McdcCapturedCollection *captured,
				  List *changes, McdcClusterTime stream_time)
{
	/* In key order, most index pages of each lookup are already in the CPU cache. */
	list_sort(changes, compare_change_ids);
	patch_upserts(captured->target, changes);
	if (mcdc_collection_snapshot_is_pending(captured))
		mcdc_add_to_backlog(captured, changes);
	else
	{
		mcdc_apply_with_refetch(capture, captured, changes, stream_time);
		recover_failed_refetches(capture, captured, changes, stream_time);
	}
}

/* Returns the last of "changes" for each key, with the last document that any has. */
static List *
deduplicate_changes(const McdcCapturedCollection *captured, List *changes)
{
	McdcChangeMap *map = mcdc_change_map_create(list_length(changes));
	List *distinct = NIL;
	ListCell *cell;

	foreach(cell, changes)
	{
		McdcChange *change = lfirst(cell);
		McdcChange **map_entry = mcdc_change_map_enter(map, captured, &change->id);
		McdcChange *earlier = *map_entry;

		if (earlier == NULL)
		{
			*map_entry = change;
			distinct = lappend(distinct, change);
			continue;
		}
		if (change->doc == NULL)
			change->doc = earlier->doc;
		change->may_be_deleted |= earlier->may_be_deleted;
		*earlier = *change;
	}
	return distinct;
}

void
mcdc_apply_mirror_backlog(McdcCaptureContext *capture, McdcCapturedCollection *captured,
						  List *changes)
{
	McdcClusterTime read_time = 0;

	if (captured->target->config.reads_stream)
		read_time =
			Max(mcdc_source_get_position(capture->source)->time, captured->start_time);
	changes = deduplicate_changes(captured, changes);
	mcdc_apply_with_refetch(capture, captured, changes, read_time);
	if (get_failed_refetches(capture, captured, changes) != NIL)
		mcdc_catalog_set_collection_incomplete(captured->id, true);
}
