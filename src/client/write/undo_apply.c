/*
 * undo_apply.c
 *		Compares the current documents with an undo record, and restores them.
 *
 * After a crash it is unknown which writes of a batch were applied, and other clients
 * may have written since.  A document is therefore restored only if its current state
 * is one that the batch produces, and the restoring write has that state as its
 * precondition.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/key_digest.h"
#include "client/read/namespace.h"
#include "client/write/bulk_writer.h"
#include "client/write/undo_apply.h"
#include "client/write/undo_capture.h"
#include "client/write/update_effects.h"
#include "document/field_path.h"
#include "document/query_builder.h"
#include "document/value_compare.h"

/* Limits on the before-images that are restored together. */
#define MAX_GROUP_BYTES (4 * 1024 * 1024)
#define MAX_GROUP_DOCUMENTS 5000

#define MAX_ATTEMPTS 3

typedef struct Restorer
{
	McdcUndoLog *log;
	McdcUndoRecord record;
	int applied_count;
	int64 documents_offset;
	McdcWriteTarget target;
	List *shard_key;
	McdcUpdateEffects *effects;
	McdcBulkMode mode;

	/* The state of one attempt */
	MemoryContext write_context; /* reset after each write */
	McdcBulkWriter *writer;		 /* NULL to send each write separately */
	MemoryContext error_context;
	McdcUndoResult result;
} Restorer;

typedef struct BeforeImage
{
	McdcDoc doc;
	struct BeforeImage
		*next;			 /* "_id" is not unique across shards or in a time series */
	bool is_present;	 /* the collection has an identical document */
	bool is_superseded;	 /* another client has written a document with its "_id" */
	McdcDoc updated_doc; /* the result of the batch's updates, if it is present */
	int update_index;
} BeforeImage;

typedef struct HashEntry
{
	McdcKeyDigest digest;
	BeforeImage *images;
	int before_count;
	int inserted_count;
} HashEntry;

static char *
format_key(const bson_value_t *key)
{
	bson_value_t wrapper = mcdc_make_single_field_value("value", *key);
	bson_t doc;
	char *json;
	char *result;

	bson_init_static(&doc, wrapper.value.v_doc.data, wrapper.value.v_doc.data_len);
	json = bson_as_relaxed_extended_json(&doc, NULL);
	result = json ? pnstrdup(json + strlen("{ \"value\" : "),
							 strlen(json) - strlen("{ \"value\" :  }")) :
					pstrdup("?");
	bson_free(json);
	return result;
}

McdcWriteTarget
mcdc_make_undo_target(const McdcUndoRecord *record, McdcConnection *connection)
{
	McdcWriteTarget target = {.connection = connection,
							  .max_rows = MAX_GROUP_DOCUMENTS,
							  .parallelism = 1,
							  .retry = {.max_retries = 3, .interval_ms = 500},
							  .has_hashed_fields = record->has_hashed_fields,
							  .format_key = format_key,
							  .traits = record->traits};

	strlcpy(NameStr(target.database), record->database, NAMEDATALEN);
	strlcpy(target.collection, record->collection, sizeof(target.collection));
	return target;
}

static bson_value_t
get_id(McdcDoc doc)
{
	bson_value_t id;

	return mcdc_find_field(doc, "_id", &id) ?
			   id :
			   (bson_value_t){.value_type = BSON_TYPE_NULL};
}

/* Finds or creates the entry for the "_id" of "doc" and "checksum", which may be 0. */
static HashEntry *
get_entry(HTAB *table, McdcDoc doc, uint64 checksum)
{
	bson_value_t id = get_id(doc);
	StringInfoData bytes = mcdc_make_small_buffer();
	McdcKeyDigest digest;
	HashEntry *entry;
	bool found;

	mcdc_append_equality_key(&bytes, &id);
	appendBinaryStringInfo(&bytes, (const char *) &checksum, sizeof(checksum));
	digest = mcdc_extend_key_digest(MCDC_INITIAL_KEY_DIGEST, bytes.data, bytes.len);
	pfree(bytes.data);
	entry = hash_search(table, &digest, HASH_ENTER, &found);
	if (!found)
		*entry = (HashEntry){.digest = digest};
	return entry;
}

static uint64
checksum_document(const Restorer *restorer, McdcDoc doc)
{
	return mcdc_checksum_document(doc, restorer->record.traits.is_time_series);
}

static McdcCursor *
find_by_ids(const Restorer *restorer, const McdcValueArray *ids)
{
	return mcdc_find_in_target(restorer->target.connection, &restorer->target,
							   mcdc_query_in("_id", ids), 0);
}

/* Keeps the first error of "writer" in the result. */
static void
record_error(Restorer *restorer, const McdcBulkWriter *writer)
{
	const McdcWriteError *error = mcdc_bulk_get_error(writer);
	MemoryContext old_context;
	McdcRemoteError *cause;

	if (error == NULL || restorer->result.error.cause != NULL)
		return;
	old_context = MemoryContextSwitchTo(restorer->error_context);
	cause = memcpy(palloc(sizeof(McdcRemoteError)), error->cause, sizeof(*cause));
	cause->message = pstrdup(cause->message);
	cause->reply = NULL;
	restorer->result.error =
		(McdcWriteError){.cause = cause,
						 .target = memcpy(palloc(sizeof(McdcWriteTarget)),
										  error->target, sizeof(McdcWriteTarget)),
						 .key = error->key ? pstrdup(error->key) : NULL,
						 .precondition_failed = error->precondition_failed};
	MemoryContextSwitchTo(old_context);
}

/* The fields of a measurement have no fixed order, so they are compared separately. */
static void
append_measurement_precondition(StringInfo filter, McdcDoc measurement)
{
	McdcBsonIter iter = mcdc_iterate_fields(measurement);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		if (strcmp(field.name, "_id") != 0 && mcdc_is_addressable_name(field.name))
			mcdc_append_query_equality(filter, field.name, &field.value);
	}
}

/*
 * Builds the write that changes "current" to "before".  One of them may be NULL, for a
 * document that does not exist.
 */
static McdcWriteOp
build_write(const Restorer *restorer, McdcDoc current, McdcDoc before)
{
	McdcWriteOp write = {.target = &restorer->target,
						 .kind = MCDC_WRITE_INSERT,
						 .row_count = 1,
						 .body = before};
	StringInfoData filter;
	bson_value_t id;
	ListCell *cell;

	if (current == NULL)
		return write;
	filter = mcdc_open_doc();
	id = get_id(current);
	mcdc_append_query_equality(&filter, "_id", &id);
	write.flags = MCDC_WRITE_HAS_PRECONDITION;
	foreach(cell, restorer->shard_key)
	{
		bson_value_t value = {.value_type = BSON_TYPE_NULL};
		bson_iter_t iter;

		if (mcdc_doc_find(current, lfirst(cell), &iter))
			value = *bson_iter_value(&iter);
		if (strcmp(lfirst(cell), "_id") != 0)
			mcdc_append_query_equality(&filter, lfirst(cell), &value);
		if (before != NULL && !(mcdc_doc_find(before, lfirst(cell), &iter) &&
								mcdc_values_identical(bson_iter_value(&iter), &value)))
			write.flags |= MCDC_WRITE_SEPARATE_COMMAND;
	}

	/* If two documents do not fit in a command, rely on the read that has just ended.
	 */
	if (restorer->record.traits.is_time_series)
		append_measurement_precondition(&filter, current);
	else if (before == NULL ||
			 mcdc_doc_size(current) + mcdc_doc_size(before) <= MCDC_MAX_DOCUMENT_SIZE)
		mcdc_append_document_precondition(&filter, current);
	write.kind = before ? MCDC_WRITE_UPDATE : MCDC_WRITE_DELETE;
	write.body =
		before ? mcdc_build_update_statement(mcdc_close_doc(&filter), before, false) :
				 mcdc_build_delete_statement(mcdc_close_doc(&filter), false);
	pfree(filter.data);
	return write;
}

/* Sends "write" in a batch of its own, and returns the writer, which has any error. */
static const McdcBulkWriter *
send_separately(const Restorer *restorer, const McdcWriteOp *write)
{
	McdcBulkWriter *writer =
		mcdc_bulk_create(restorer->target.connection, restorer->mode, 1);

	(void) (mcdc_bulk_add(writer, write) && mcdc_bulk_finish(writer));
	return writer;
}

static void
restore_separately(Restorer *restorer, McdcWriteOp write)
{
	const McdcBulkWriter *writer = send_separately(restorer, &write);
	const McdcWriteError *error = mcdc_bulk_get_error(writer);

	/* A before-image can be older than the validator. */
	if (error != NULL && error->cause->sqlstate == ERRCODE_CHECK_VIOLATION)
	{
		write.flags |= MCDC_WRITE_BYPASS_VALIDATION;
		if (mcdc_bulk_get_error(send_separately(restorer, &write)) == NULL)
			return;
	}
	record_error(restorer, writer);
}

static void
restore_document(Restorer *restorer, McdcDoc current, McdcDoc before)
{
	MemoryContext old_context = MemoryContextSwitchTo(restorer->write_context);
	McdcWriteOp write = build_write(restorer, current, before);

	CHECK_FOR_INTERRUPTS();
	if (restorer->writer == NULL)
		restore_separately(restorer, write);
	else if (!mcdc_bulk_add(restorer->writer, &write))
		record_error(restorer, restorer->writer);
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(restorer->write_context);
}

/*
 * Returns the document with the "_id" that "write", an element of the record's writes,
 * may have inserted.  Returns NULL if it inserts none.
 */
static McdcDoc
get_inserted_key(const Restorer *restorer, McdcDoc write)
{
	McdcDoc update = mcdc_doc_get_document(write, "u");
	const McdcDoc candidates[] = {update, mcdc_doc_get_document(update, "$setOnInsert"),
								  mcdc_doc_get_document(update, "$set")};
	bson_value_t condition;
	bson_value_t id;

	if (restorer->record.kind == MCDC_WRITE_INSERT)
		return write;
	if (!mcdc_doc_get_bool(write, "upsert"))
		return NULL;
	if (mcdc_find_field(mcdc_doc_get_document(write, "q"), "_id", &condition) &&
		mcdc_get_equality_operand(&condition, &id))
		return mcdc_query_field("_id", id);
	for (int i = 0; i < lengthof(candidates); i++)
	{
		if (candidates[i] != NULL && mcdc_find_field(candidates[i], "_id", &id))
			return candidates[i];
	}
	return NULL;
}

/* Deletes the documents that the batch has inserted. */
static void
delete_inserted_documents(Restorer *restorer)
{
	bool is_insert = restorer->record.kind == MCDC_WRITE_INSERT;
	HTAB *table = mcdc_create_key_hash_table(sizeof(HashEntry));
	McdcBsonIter iter = mcdc_iterate_fields(restorer->record.writes);
	int64 offset = restorer->documents_offset;
	McdcValueArray ids = {0};
	McdcField element;
	McdcCursor *cursor;
	McdcDoc doc;

	for (int i = 0; i < restorer->applied_count && mcdc_next_field(&iter, &element);
		 i++)
	{
		doc = get_inserted_key(restorer, mcdc_value_get_document(&element.value));
		if (doc != NULL)
			mcdc_value_array_append(&ids, get_id(doc));
		if (is_insert)
			get_entry(table, doc, (uint64) mcdc_doc_get_int64(doc, "checksum"))
				->inserted_count++;
	}
	if (ids.count == 0)
		return;
	while ((doc = mcdc_undo_log_read_document(restorer->log, &offset)) != NULL)
	{
		get_entry(table, doc, 0)->before_count++;
		get_entry(table, doc, checksum_document(restorer, doc))->before_count++;
	}

	cursor = find_by_ids(restorer, &ids);
	while ((doc = mcdc_cursor_next(cursor)) != NULL)
	{
		HashEntry *entry = get_entry(table, doc, checksum_document(restorer, doc));
		bool id_existed = get_entry(table, doc, 0)->before_count > 0;

		if (entry->before_count > 0)
			entry->before_count--;
		else if (is_insert ? entry->inserted_count-- > 0 :
							 !id_existed && mcdc_find_explaining_update(
												restorer->effects, NULL, doc) >= 0)
			restore_document(restorer, doc, NULL);
		else if (!id_existed)
			restorer->result.changed_count++;
	}
	mcdc_cursor_close(cursor);
}

/* Relates "current" to one of "images", the before-images that have its "_id". */
static void
classify_document(Restorer *restorer, BeforeImage *images, McdcDoc current)
{
	for (BeforeImage *image = images; image != NULL; image = image->next)
	{
		if (!image->is_present && checksum_document(restorer, image->doc) ==
									  checksum_document(restorer, current))
		{
			image->is_present = true;
			return;
		}
	}
	for (BeforeImage *image = images; restorer->effects && image; image = image->next)
	{
		if (image->updated_doc != NULL)
			continue;
		image->update_index =
			mcdc_find_explaining_update(restorer->effects, image->doc, current);
		if (image->update_index >= 0)
		{
			image->updated_doc = mcdc_doc_copy(current);
			return;
		}
	}
	for (BeforeImage *image = images; image != NULL; image = image->next)
		image->is_superseded = true;
}

/* In the reverse order of the updates, no restored value violates a unique index. */
static int
compare_last_update_first(const ListCell *a, const ListCell *b)
{
	return ((BeforeImage *) lfirst(b))->update_index -
		   ((BeforeImage *) lfirst(a))->update_index;
}

static void
restore_image(Restorer *restorer, const BeforeImage *image)
{
	if (image->updated_doc != NULL && restorer->record.traits.is_time_series)
	{
		/* A measurement cannot be replaced.  Inserting first cannot lose it. */
		if (!image->is_present)
			restore_document(restorer, NULL, image->doc);
		if (restorer->result.error.cause == NULL)
			restore_document(restorer, image->updated_doc, NULL);
	}
	else if (image->is_present)
		return;
	else if (image->updated_doc != NULL ||
			 (restorer->record.kind == MCDC_WRITE_DELETE && !image->is_superseded))
		restore_document(restorer, image->updated_doc, image->doc);
	else
		restorer->result.changed_count++;
}

/* Restores a group of before-images from "*offset" on.  Returns false at their end. */
static bool
restore_image_group(Restorer *restorer, int64 *offset)
{
	HTAB *table = mcdc_create_key_hash_table(sizeof(HashEntry));
	int64 end_offset = *offset + MAX_GROUP_BYTES;
	McdcValueArray ids = {0};
	List *images = NIL;
	McdcCursor *cursor;
	McdcDoc doc;
	ListCell *cell;

	while (*offset < end_offset && ids.count < MAX_GROUP_DOCUMENTS &&
		   (doc = mcdc_undo_log_read_document(restorer->log, offset)) != NULL)
	{
		HashEntry *entry = get_entry(table, doc, 0);
		BeforeImage *image = palloc(sizeof(BeforeImage));

		*image = (BeforeImage){.doc = mcdc_doc_copy(doc), .next = entry->images};
		entry->images = image;
		images = lappend(images, image);
		mcdc_value_array_append(&ids, get_id(image->doc));
	}
	if (images == NIL)
		return false;
	cursor = find_by_ids(restorer, &ids);
	while ((doc = mcdc_cursor_next(cursor)) != NULL)
		classify_document(restorer, get_entry(table, doc, 0)->images, doc);
	mcdc_cursor_close(cursor);
	list_sort(images, compare_last_update_first);
	foreach(cell, images)
		restore_image(restorer, lfirst(cell));
	return true;
}

/* Makes one attempt, which with "is_batched" stops at the first error. */
static void
try_restore(Restorer *restorer, bool is_batched)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB undo attempt", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	MemoryContext group_context =
		AllocSetContextCreate(context, "MongoDB before-images", ALLOCSET_DEFAULT_SIZES);
	int64 offset = restorer->documents_offset;

	restorer->result = (McdcUndoResult){0};
	restorer->write_context =
		AllocSetContextCreate(context, "MongoDB undo write", ALLOCSET_DEFAULT_SIZES);
	restorer->writer =
		is_batched ? mcdc_bulk_create(restorer->target.connection, restorer->mode, 1) :
					 NULL;
	delete_inserted_documents(restorer);
	MemoryContextSwitchTo(group_context);
	while (restorer->record.kind != MCDC_WRITE_INSERT &&
		   !(is_batched && restorer->result.error.cause) &&
		   restore_image_group(restorer, &offset))
		MemoryContextReset(group_context);
	if (is_batched && !mcdc_bulk_finish(restorer->writer))
		record_error(restorer, restorer->writer);
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
}

void
mcdc_apply_undo_record(McdcUndoLog *log, const McdcUndoEntry *entry,
					   McdcConnection *connection, McdcUndoResult *result)
{
	bool in_transaction = connection->session.in_transaction;
	Restorer restorer = {.log = log,
						 .applied_count = entry->applied_count,
						 .documents_offset = entry->offset,
						 .mode = in_transaction ? MCDC_BULK_IN_TRANSACTION :
												  MCDC_BULK_AT_COMMIT,
						 .error_context = CurrentMemoryContext};
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB undo record", ALLOCSET_DEFAULT_SIZES);
	const McdcUndoRecord *record = &restorer.record;
	const McdcWriteError *error = &restorer.result.error;

	MemoryContextSwitchTo(context);
	restorer.record = mcdc_undo_log_read_record(log, &restorer.documents_offset);
	restorer.target = mcdc_make_undo_target(record, connection);
	restorer.shard_key = mcdc_fetch_shard_key(&restorer.target);
	if (record->kind == MCDC_WRITE_UPDATE)
		restorer.effects = mcdc_collect_update_effects(record, entry->applied_count);

	if (!in_transaction &&
		mcdc_collection_was_dropped(
			mcdc_find_collection(connection, record->database, record->collection),
			record->traits.uuid_hash))
		restorer.result.changed_count = 1;
	else
		try_restore(&restorer, true);

	/* A new attempt sees the concurrent change that failed a precondition. */
	for (int i = 1; !in_transaction && error->cause != NULL && i < MAX_ATTEMPTS; i++)
	{
		if (error->cause->transient || error->cause->code == MCDC_UNAUTHORIZED)
			mcdc_raise_write_error(error);
		try_restore(&restorer, i < MAX_ATTEMPTS - 1);
	}
	MemoryContextSwitchTo(restorer.error_context);
	MemoryContextDelete(context);
	result->changed_count += restorer.result.changed_count;
	if (result->error.cause == NULL)
		result->error = *error;
}
