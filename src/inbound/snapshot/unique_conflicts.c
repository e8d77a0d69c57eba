/*
 * unique_conflicts.c
 *		Distinguishes duplicates in MongoDB from those caused by outdated rows.
 *
 * The rows of a mirror can be from different times: chunks are read one after another,
 * a resync has not reached every row yet, and a refetch may read a document's current
 * version.  A value that has moved between documents is then in two rows at the end of
 * a transaction.  Both documents are read again, which can move the conflict to a third
 * row, and so on.  A conflict that remains among documents that were read together is a
 * duplicate in MongoDB.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/subtransaction.h"
#include "client/stream/cluster_time.h"
#include "document/query_builder.h"
#include "document/raw_bson.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/apply/deferred_unique.h"
#include "inbound/apply/widening_check.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/snapshot/collection_reader.h"
#include "inbound/snapshot/unique_conflicts.h"
#include "inbound/target/stored_id.h"

#define KEYS_PER_READ 1024

/*
 * A document that has been read this many times is included in every later read.
 * Otherwise values that keep moving could cause new conflicts indefinitely.
 */
#define ALWAYS_REFETCH_THRESHOLD 3

/* A read is not atomic, so a single read does not prove a duplicate. */
#define DUPLICATE_THRESHOLD (ALWAYS_REFETCH_THRESHOLD + 2)

/* The document of a row that has had a conflict. */
typedef struct Document
{
	McdcChange change; /* must be first; "doc" is set only for the dead-letter table */
	McdcCapturedCollection *captured;
	int read_count;
	bool is_scheduled; /* it is a member of Resolver.scheduled */
	bool was_found;	   /* by the current read */
} Document;

typedef struct Resolver
{
	McdcTarget *target;
	McdcConnection *connection;
	MemoryContext context; /* of the Documents and "scheduled" */
	McdcChangeMap *documents;
	List *scheduled;				  /* the Documents for the next read */
	bool has_unconfirmed_conflict;	  /* another read may resolve it */
	McdcCapturedCollection *captured; /* the collection that is being read */
} Resolver;

/* Returns the Document of the row with "key", or NULL if it cannot be identified. */
static Document *
get_document(Resolver *resolver, const Datum *key)
{
	bson_value_t id;
	McdcCapturedCollection *captured =
		mcdc_identify_document(resolver->target, key, &id);
	MemoryContext old_context;
	McdcChange **entry;

	if (captured == NULL)
		return NULL;
	old_context = MemoryContextSwitchTo(resolver->context);
	entry = mcdc_change_map_enter(resolver->documents, captured, &id);
	if (*entry == NULL)
	{
		Document *document = palloc(sizeof(Document));
		StringInfoData id_copy = mcdc_open_doc();

		mcdc_append_field(&id_copy, "_id", &id);
		*document = (Document){.change = {.kind = MCDC_CHANGE_DELETE,
										  .row_kind = MCDC_ROW_UPDATED,
										  .id = mcdc_require_document_id(
											  mcdc_doc_copy(mcdc_close_doc(&id_copy)))},
							   .captured = captured};
		pfree(id_copy.data);
		*entry = &document->change;
	}
	MemoryContextSwitchTo(old_context);
	return (Document *) *entry;
}

/* An McdcConflictCallback that schedules a read of both documents of "conflict". */
static void
schedule_documents(const McdcUniqueConflict *conflict, void *arg)
{
	Resolver *resolver = arg;

	for (int i = 0; i < lengthof(conflict->keys) && !conflict->has_null_key; i++)
	{
		Document *document = get_document(resolver, conflict->keys[i]);
		MemoryContext old_context;

		if (document == NULL)
			continue;
		resolver->has_unconfirmed_conflict |=
			document->read_count < DUPLICATE_THRESHOLD;
		if (document->is_scheduled)
			continue;
		old_context = MemoryContextSwitchTo(resolver->context);
		resolver->scheduled = lappend(resolver->scheduled, document);
		document->is_scheduled = true;
		MemoryContextSwitchTo(old_context);
	}
}

/* The callback of mcdc_read_document_batches(). */
static void
apply_found_documents(List *found, int64 bytes, void *arg)
{
	Resolver *resolver = arg;
	McdcWideningCheck check = mcdc_begin_widening_check(resolver->target);
	List *changes = NIL;
	ListCell *cell;

	foreach(cell, found)
	{
		McdcChange *change = lfirst(cell);
		Document *document = (Document *) mcdc_change_map_find(
			resolver->documents, resolver->captured, &change->id);

		/* A collation can match an _id that was not requested. */
		if (document == NULL)
			continue;

		/* The outdated row is deleted.  The deferred change of its event restores it.
		 */
		if (resolver->target->config.reads_stream &&
			mcdc_change_needs_widening(&check, change))
			continue;
		document->was_found = true;
		if (resolver->target->config.dead_letter_enabled &&
			document->read_count == DUPLICATE_THRESHOLD)
		{
			MemoryContext old_context = MemoryContextSwitchTo(resolver->context);

			document->change.doc = mcdc_doc_copy(change->doc);
			MemoryContextSwitchTo(old_context);
		}
		change->row_kind = MCDC_ROW_UPDATED;
		changes = lappend(changes, change);
	}
	mcdc_apply_or_reject(&(McdcApplyRequest){.captured = resolver->captured}, changes);
}

/*
 * Makes the rows of "documents", all of resolver->captured, equal to the current
 * documents.
 */
static void
refetch_documents(Resolver *resolver, List *documents)
{
	McdcCapturedCollection *captured = resolver->captured;
	McdcConnection *connection = resolver->connection;
	bson_t *find = mcdc_build_ordered_find(captured, 1);
	McdcValueArray ids = {};
	List *missing = NIL;
	McdcCursor *cursor;
	ListCell *cell;

	foreach(cell, documents)
		mcdc_value_array_append(&ids, ((Document *) lfirst(cell))->change.id);
	mcdc_bson_append_doc(
		find, "filter",
		mcdc_query_and(mcdc_query_in("_id", &ids), resolver->target->config.filter));
	cursor = mcdc_open_collection_cursor(
		captured, connection, find,
		(McdcReadConcern){.time = mcdc_fetch_cluster_time(connection, NULL)});
	(void) mcdc_read_document_batches(cursor, mcdc_get_topology(connection)->sharded,
									  apply_found_documents, resolver);
	mcdc_cursor_close(cursor);

	foreach(cell, documents)
		if (!((Document *) lfirst(cell))->was_found)
			missing = lappend(missing, &((Document *) lfirst(cell))->change);

	/* The rows of a dropped collection are handled by the option on_drop. */
	if (missing != NIL && !mcdc_source_collection_is_missing(captured, connection))
		mcdc_apply_or_reject(&(McdcApplyRequest){.captured = captured}, missing);
}

static int
compare_collections(const ListCell *a, const ListCell *b)
{
	return ((Document *) lfirst(a))->captured->id -
		   ((Document *) lfirst(b))->captured->id;
}

static void
refetch_scheduled_documents(Resolver *resolver)
{
	List *batch = NIL;
	int kept_count = 0;
	ListCell *cell;

	/* During a first snapshot, rows cannot be found by their key yet. */
	mcdc_build_key_index(resolver->target);
	list_sort(resolver->scheduled, compare_collections);
	foreach(cell, resolver->scheduled)
	{
		Document *document = lfirst(cell);
		const ListCell *next = lnext(resolver->scheduled, cell);

		document->read_count++;
		document->was_found = false;
		batch = lappend(batch, document);
		if (next != NULL && compare_collections(cell, next) == 0 &&
			list_length(batch) < KEYS_PER_READ)
			continue;
		resolver->captured = document->captured;
		refetch_documents(resolver, batch);
		batch = NIL;
	}
	foreach(cell, resolver->scheduled)
	{
		Document *document = lfirst(cell);

		document->is_scheduled = document->read_count >= ALWAYS_REFETCH_THRESHOLD;
		if (document->is_scheduled)
			lfirst(list_nth_cell(resolver->scheduled, kept_count++)) = document;
	}
	resolver->scheduled = list_truncate(resolver->scheduled, kept_count);
}

static void
raise_conflict(void *conflict)
{
	mcdc_report_unique_conflict(conflict);
}

static void
delete_conflicting_rows(McdcTargetWriter *writer, void *arg)
{
	const McdcUniqueConflict *conflict = arg;
	McdcStoredRow stored = {conflict->check.relid, conflict->check.tid};
	ListCell *cell;

	MemoryContextSwitchTo(mcdc_writer_begin_key(writer));

	/* A child table must not keep a part of an array. */
	foreach(cell, mcdc_writer_get_mapping(writer)->index_count > 0 ?
					  mcdc_writer_find(writer, conflict->keys[0]) :
					  list_make1(&stored))
		mcdc_writer_delete(writer, lfirst(cell));
}

/*
 * An McdcConflictCallback for a duplicate that exists in MongoDB.  Raises its error, or
 * moves the document whose write has caused it from the table to the dead-letter table.
 */
static void
reject_duplicate(const McdcUniqueConflict *conflict, void *arg)
{
	Resolver *resolver = arg;
	McdcUniqueConflict copy = *conflict;
	Document *document =
		conflict->has_null_key ? NULL : get_document(resolver, conflict->keys[0]);

	if (document == NULL || document->change.doc == NULL)
		mcdc_report_unique_conflict(conflict);
	mcdc_reject_change(document->captured, &document->change,
					   mcdc_run_in_subtransaction(raise_conflict, &copy));
	mcdc_run_with_target_writer(resolver->target, NULL, delete_conflicting_rows, &copy);
}

McdcClusterTime
mcdc_resolve_unique_conflicts(McdcTarget *target, McdcConnection *connection)
{
	Resolver resolver = {.target = target, .connection = connection};
	MemoryContext old_context;
	MemoryContext iteration_context;
	bool has_refetched = false;

	if (!mcdc_has_deferred_unique_checks(target->relid))
		return 0;
	resolver.context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB unique conflicts", ALLOCSET_DEFAULT_SIZES);
	iteration_context = AllocSetContextCreate(
		resolver.context, "MongoDB conflict round", ALLOCSET_DEFAULT_SIZES);
	old_context = MemoryContextSwitchTo(resolver.context);
	resolver.documents = mcdc_change_map_create(16);
	MemoryContextSwitchTo(iteration_context);
	for (;;)
	{
		resolver.has_unconfirmed_conflict = false;
		mcdc_run_deferred_unique_checks(target->relid, schedule_documents, &resolver);
		if (!resolver.has_unconfirmed_conflict)
			break;
		refetch_scheduled_documents(&resolver);
		has_refetched = true;
		MemoryContextReset(iteration_context);
	}
	mcdc_run_deferred_unique_checks(target->relid, reject_duplicate, &resolver);
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(resolver.context);
	return has_refetched ? mcdc_fetch_cluster_time(connection, NULL) : 0;
}
