/*
 * collection_reader.c
 *		Reads documents for snapshots, refetches and verify().
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "document/raw_bson.h"
#include "document/value_compare.h"
#include "inbound/apply/change.h"
#include "inbound/snapshot/collection_reader.h"
#include "inbound/target/column_mapping.h"
#include "schema/projection_cost.h"
#include "sync/catalog/captured_collections.h"

#define DOCUMENT_BATCH_BYTES (512 * 1024)
#define FIRST_REPLY_DOCUMENTS 256

bson_t *
mcdc_build_ordered_find(const McdcCapturedCollection *captured, int direction)
{
	Assert(direction == 1 || direction == -1);
	return MCDC_BSON("find", BCON_UTF8(captured->collection), "sort", "{", "_id",
					 BCON_INT32(direction), "}");
}

void
mcdc_choose_read_projection(McdcCapturedCollection *captured,
							McdcConnection *connection)
{
	McdcTarget *target = captured->target;
	const McdcCapturedCollectionRow *row;

	if (captured->projection_chosen)
		return;
	row = mcdc_catalog_get_collection(captured->id);
	captured->skip_projection = !mcdc_should_use_projection(
		connection, captured->database, captured->collection, target->config.options,
		mcdc_build_row_projection(mcdc_get_column_mapping(target)->row_decoder),
		(double) row->size_bytes / (double) Max(row->document_count, 1));
	captured->projection_chosen = true;
}

static void
append_find_options(bson_t *find, const McdcCapturedCollection *captured,
					int batch_size)
{
	McdcTarget *target = captured->target;
	const McdcRowDecoder *decoder = mcdc_get_column_mapping(target)->row_decoder;
	McdcDoc projection =
		captured->skip_projection ? NULL : mcdc_build_row_projection(decoder);

	/*
	 * The sync may have stopped because a column's name differs from its field's in
	 * case.  A projection would omit that field, and the error would not recur.
	 */
	if (target->sync->recovery_mode >= MCDC_RECOVERY_REVALIDATE &&
		mcdc_may_have_case_folded_names(decoder))
		projection = NULL;
	if (projection != NULL && !bson_has_field(find, "projection"))
		mcdc_bson_append_doc(find, "projection", projection);
	if (!bson_has_field(find, "batchSize"))
		BSON_APPEND_INT32(find, "batchSize",
						  batch_size ? batch_size : FIRST_REPLY_DOCUMENTS);
	if (mcdc_get_option_bool(target->config.options, MCDC_OPT_CURSOR_NO_TIMEOUT))
		BSON_APPEND_BOOL(find, "noCursorTimeout", true);
}

static void
append_read_concern(bson_t *command, McdcReadConcern read_concern)
{
	bson_t *document = MCDC_BSON(
		"level", BCON_UTF8(read_concern.is_snapshot ? "snapshot" : "majority"));

	Assert(read_concern.is_snapshot || !read_concern.at_exact_time);
	if (read_concern.time != 0)
		mcdc_bson_append_cluster_time(
			document, read_concern.at_exact_time ? "atClusterTime" : "afterClusterTime",
			read_concern.time);
	BSON_APPEND_DOCUMENT(command, "readConcern", document);
}

McdcCursor *
mcdc_open_collection_cursor(McdcCapturedCollection *captured,
							McdcConnection *connection, bson_t *command,
							McdcReadConcern read_concern)
{
	int batch_size = (int) mcdc_get_option_int(captured->target->config.options,
											   MCDC_OPT_BATCH_SIZE);

	if (bson_has_field(command, "find"))
		append_find_options(command, captured, batch_size);
	if (!mcdc_get_topology(connection)->standalone)
		append_read_concern(command, read_concern);
	return mcdc_cursor_open(connection, &(McdcQuery){.database = captured->database,
													 .command = bson_get_data(command),
													 .batch_size = batch_size,
													 .retry = {.max_retries = 1}});
}

static bool
document_has_id(McdcDoc document, const bson_value_t *expected_id)
{
	bson_value_t id = mcdc_require_document_id(document);

	return mcdc_compare_values(&id, expected_id) == 0;
}

int64
mcdc_read_document_batches(McdcCursor *cursor, bool group_duplicates,
						   McdcDocumentBatchCallback callback, void *arg)
{
	/* A reset keeps the first block, so later batches cause no page faults. */
	MemoryContext batch_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB documents", 2 * DOCUMENT_BATCH_BYTES,
		ALLOCSET_DEFAULT_INITSIZE, ALLOCSET_DEFAULT_MAXSIZE);
	MemoryContext old_context = MemoryContextSwitchTo(batch_context);
	List *changes = NIL;
	int64 size_bytes = 0;
	int64 document_count = 0;
	McdcDoc document;

	for (; (document = mcdc_cursor_next(cursor)) != NULL; document_count++)
	{
		McdcChange *change = changes ? llast(changes) : NULL;

		if (group_duplicates && change != NULL &&
			document_has_id(document, &change->id))
		{
			change->duplicates = lappend(change->duplicates,
										 unconstify(uint8 *, mcdc_doc_copy(document)));
			continue;
		}
		if (size_bytes >= DOCUMENT_BATCH_BYTES)
		{
			callback(changes, size_bytes, arg);
			MemoryContextReset(batch_context);
			changes = NIL;
			size_bytes = 0;
		}
		document = mcdc_doc_copy(document);
		change = palloc(sizeof(McdcChange));
		*change = (McdcChange){.kind = MCDC_CHANGE_UPSERT,
							   .id = mcdc_require_document_id(document),
							   .doc = document};
		changes = lappend(changes, change);
		size_bytes += mcdc_doc_size(document) + sizeof(McdcChange);
	}
	if (changes != NIL)
		callback(changes, size_bytes, arg);
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(batch_context);
	return document_count;
}
