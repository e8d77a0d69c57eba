/*
 * changelog.c
 *		Converts each change event to changelog rows, exactly once.
 *
 * Each chunk of a snapshot is read at one cluster time.  A change is omitted if and
 * only if it is not later than the read time of the chunk that contains its key.
 */
#include "postgres.h"

#include "client/read/cursor.h"
#include "convert/json/json.h"
#include "document/query_builder.h"
#include "document/raw_bson.h"
#include "document/value_compare.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/stream/changelog.h"
#include "inbound/target/validate_target.h"
#include "sync/catalog/snapshot_state.h"

#define MAX_IMAGE_BYTES_PER_QUERY (4 * 1024 * 1024)

/*
 * The field that identifies a pre-image or post-image in the query that evaluates the
 * filter.
 */
#define IMAGE_INDEX_FIELD "mongo_cdc_image"

/* Returns a copy of "image", which is from "event".  Raises an error if it is NULL. */
static McdcDoc
require_image(const McdcCapturedCollection *captured, const McdcEvent *event,
			  McdcDoc image)
{
	if (image == NULL)
	{
		bson_value_t id = mcdc_require_document_id(event->key);

		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("MongoDB has no image of a change to _id %s in collection \"%s.%s\"",
				   mcdc_format_value_for_message(&id), captured->database,
				   captured->collection),
			errdetail(
				"Pre- and post-images were disabled at the time of the change, or have expired. Once they are enabled, mongo_cdc.resync() restarts the sync from a new snapshot."),
			mcdc_errhint_enable_images(captured->database, captured->collection));
	}
	return mcdc_doc_copy(image);
}

bool
mcdc_buffer_changelog_event(McdcChangeBuffer *buffer, McdcCapturedCollection *captured,
							const McdcEvent *event)
{
	const McdcTargetConfig *config = &captured->target->config;
	McdcChange *change = palloc(sizeof(McdcChange));

	*change = (McdcChange){.kind = MCDC_CHANGE_UPSERT,
						   .row_kind = mcdc_get_event_row_kind(event),
						   .cluster_time = event->time,
						   .event_millis = event->millis};
	change->doc = event->kind == MCDC_EVENT_DELETE ?
					  mcdc_doc_copy(event->key) :
					  require_image(captured, event, event->after);
	change->id = mcdc_require_document_id(change->doc);
	if (event->kind != MCDC_EVENT_INSERT &&
		(config->full_changelog || config->filter != NULL))
		change->pre_image = require_image(captured, event, event->before);
	mcdc_change_buffer_append(buffer, captured, change);
	buffer->size_bytes += mcdc_doc_size(change->doc) +
						  (change->pre_image ? mcdc_doc_size(change->pre_image) : 0);
	return true;
}

/* Returns the default collation of "captured", which a query on it uses implicitly. */
static McdcDoc
get_default_collation(McdcCaptureContext *capture, McdcCapturedCollection *captured)
{
	if (captured->collation == NULL)
	{
		const McdcCollection *collection = mcdc_find_collection(
			capture->connection, captured->database, captured->collection);
		McdcDoc collation =
			collection ? mcdc_doc_get_document(collection->info, "options.collation") :
						 NULL;

		if (collation == NULL)
			collation = bson_get_data(MCDC_BSON("locale", "simple"));
		captured->collation = memcpy(
			MemoryContextAlloc(capture->memory_context, mcdc_doc_size(collation)),
			collation, mcdc_doc_size(collation));
	}
	return captured->collation;
}

/*
 * Evaluates the target's filter in MongoDB on "images", an unterminated BSON array.
 * Adds the indexes of the matching images to "matches", and returns that set.
 */
static Bitmapset *
evaluate_filter(McdcCaptureContext *capture, McdcCapturedCollection *captured,
				StringInfo images, Bitmapset *matches)
{
	bson_t *stages = mcdc_bson_new();
	bson_t *command;
	McdcCursor *cursor;
	McdcDoc document;

	mcdc_append_named_stage(stages, "$documents",
							mcdc_query_field("$literal", mcdc_close_array(images)));
	mcdc_append_named_stage(stages, "$match", captured->target->config.filter);
	mcdc_append_stage(stages, MCDC_BSON("$project", "{", "_id", BCON_INT32(0),
										IMAGE_INDEX_FIELD, BCON_INT32(1), "}"));
	command = MCDC_BSON("aggregate", BCON_INT32(1), "pipeline", BCON_ARRAY(stages),
						"cursor", "{", "batchSize", BCON_INT32(PG_INT32_MAX), "}");
	mcdc_bson_append_doc(command, "collation",
						 get_default_collation(capture, captured));
	cursor = mcdc_cursor_run(capture->connection, captured->database, command);
	while ((document = mcdc_cursor_next(cursor)) != NULL)
		matches = bms_add_member(matches,
								 (int) mcdc_doc_get_int64(document, IMAGE_INDEX_FIELD));
	mcdc_cursor_close(cursor);
	return matches;
}

/*
 * Returns the indexes of the images of "changes" that match the target's filter.  The
 * pre-image of change n has the index 2n, and its post-image 2n + 1.
 */
static Bitmapset *
find_matching_images(McdcCaptureContext *capture, McdcCapturedCollection *captured,
					 List *changes)
{
	Bitmapset *matches = NULL;
	StringInfoData images;
	uint32 image_count = 0;

	initStringInfo(&images);
	for (int i = 0; i < 2 * list_length(changes); i++)
	{
		const McdcChange *change = list_nth(changes, i / 2);
		McdcDoc image = i % 2 == 0 ? change->pre_image : change->doc;
		bson_value_t index = mcdc_make_int64_value(i);
		int start;

		if (image == NULL || (i % 2 == 1 && change->row_kind == MCDC_ROW_DELETED))
			continue;
		if (image_count > 0 &&
			images.len + mcdc_doc_size(image) > MAX_IMAGE_BYTES_PER_QUERY)
		{
			matches = evaluate_filter(capture, captured, &images, matches);
			resetStringInfo(&images);
			image_count = 0;
		}
		if (image_count == 0)
			(void) mcdc_begin_doc(&images);
		mcdc_append_field_header(&images, BSON_TYPE_DOCUMENT,
								 mcdc_format_array_key(image_count++));
		start = mcdc_begin_doc(&images);
		mcdc_append_field(&images, IMAGE_INDEX_FIELD, &index);

		/* Copy the image's fields, without its length prefix and terminator. */
		appendBinaryStringInfo(&images, (const char *) image + sizeof(int32),
							   (int) (mcdc_doc_size(image) - sizeof(mcdc_empty_doc)));
		mcdc_end_doc(&images, start);
	}
	return image_count > 0 ? evaluate_filter(capture, captured, &images, matches) :
							 matches;
}

static List *
append_row(List *rows, const McdcChange *change, McdcRowKind row_kind, McdcDoc document)
{
	McdcChange *row = palloc(sizeof(McdcChange));

	*row = *change;
	row->row_kind = row_kind;
	row->doc = document;
	return lappend(rows, row);
}

/* Returns the document for the "-D" row of "change", a delete or a filtered update. */
static McdcDoc
get_deleted_document(const McdcTargetConfig *config, const McdcChange *change)
{
	if (config->full_changelog)
		return change->pre_image;
	return change->row_kind == MCDC_ROW_DELETED ?
			   change->doc :
			   mcdc_make_single_field_value("_id", change->id).value.v_doc.data;
}

/*
 * Returns the rows for "changes", as McdcChanges.  A document that starts or stops
 * matching the filter is logged as inserted or deleted.
 */
static List *
build_rows(McdcCaptureContext *capture, McdcCapturedCollection *captured, List *changes,
		   bool include_deletes)
{
	const McdcTargetConfig *config = &captured->target->config;
	Bitmapset *matches =
		config->filter ? find_matching_images(capture, captured, changes) : NULL;
	List *rows = NIL;

	for (int i = 0; i < list_length(changes); i++)
	{
		const McdcChange *change = list_nth(changes, i);
		bool old_matches = config->filter ? bms_is_member(2 * i, matches) :
											change->row_kind != MCDC_ROW_INSERTED;
		bool new_matches = config->filter ? bms_is_member(2 * i + 1, matches) :
											change->row_kind != MCDC_ROW_DELETED;

		if (old_matches && new_matches && config->full_changelog)
			rows = append_row(rows, change, MCDC_ROW_BEFORE_UPDATE, change->pre_image);
		if (new_matches)
			rows = append_row(rows, change,
							  old_matches ? MCDC_ROW_UPDATED : MCDC_ROW_INSERTED,
							  change->doc);
		else if (old_matches && include_deletes)
			rows = append_row(rows, change, MCDC_ROW_DELETED,
							  get_deleted_document(config, change));
	}
	return rows;
}

static void
write_rows(McdcCapturedCollection *captured, List *rows)
{
	rows = mcdc_defer_unwritable_changes(captured, rows);
	mcdc_apply_or_reject(&(McdcApplyRequest){.captured = captured, .insert_only = true},
						 rows);
}

/* To preserve their order, new rows go to the backlog until that has been emptied. */
static void
write_rows_or_add_to_backlog(McdcCapturedCollection *captured, List *rows)
{
	if (captured->state <= MCDC_COLLECTION_CATCHING_UP)
		mcdc_add_to_backlog(captured, rows);
	else
		write_rows(captured, rows);
}

void
mcdc_flush_changelog(McdcCaptureContext *capture, McdcCapturedCollection *captured,
					 List *changes, McdcClusterTime stream_time)
{
	write_rows_or_add_to_backlog(captured,
								 build_rows(capture, captured, changes, true));
}

void
mcdc_flush_changelog_without_deletes(McdcCaptureContext *capture,
									 McdcCapturedCollection *captured, List *changes,
									 McdcClusterTime stream_time)
{
	write_rows_or_add_to_backlog(captured,
								 build_rows(capture, captured, changes, false));
}

/* Returns the read time of the chunk that contains "id".  "chunks" is in key order. */
static McdcClusterTime
get_chunk_read_time(List *chunks, const bson_value_t *id)
{
	int low = 0;
	int high = list_length(chunks);

	while (high - low > 1)
	{
		int middle = (low + high) / 2;
		const McdcChunkRow *chunk = list_nth(chunks, middle);
		bson_value_t lower_bound = mcdc_require_document_id(chunk->lower);

		if (mcdc_compare_values(id, &lower_bound) < 0)
			high = middle;
		else
			low = middle;
	}
	return ((McdcChunkRow *) list_nth(chunks, low))->read_time;
}

void
mcdc_apply_changelog_backlog(McdcCaptureContext *capture,
							 McdcCapturedCollection *captured, List *rows)
{
	List *chunks = mcdc_catalog_list_chunks(captured->id);
	List *later_rows = NIL;
	ListCell *cell;

	foreach(cell, rows)
	{
		McdcChange *row = lfirst(cell);

		/*
		 * A row with cluster_time 0 is a rejected snapshot row that is being retried.
		 */
		if (chunks == NIL || row->cluster_time == 0 ||
			row->cluster_time > get_chunk_read_time(chunks, &row->id))
			later_rows = lappend(later_rows, row);
	}
	write_rows(captured, later_rows);
}
