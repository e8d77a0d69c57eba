/*
 * staging.c
 *		Lets documents exchange the values of a unique index.
 *
 * MongoDB checks a unique index after each write, even in a transaction, so no order of
 * updates can swap two values.  While staging is on, a document whose indexed values
 * change is deleted, and its last version is inserted when staging ends.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "sink/sink_internal.h"

typedef struct StagedDocument
{
	McdcKeyDigest hash;
	McdcDoc doc; /* NULL if it has been deleted */
} StagedDocument;

typedef struct StagingState
{
	MemoryContext context;
	HTAB *documents;
	List *indexed_fields;	/* McdcKeyFields, at the top level to include arrays */
	bool has_partial_index; /* any change can add a document to the index */
	bool skips_other_rows;
} StagingState;

static bool
index_has_only_key_fields(const McdcSink *sink, const McdcIndex *index)
{
	ListCell *cell;

	foreach(cell, index->fields)
	{
		if (!mcdc_key_has_field(sink->key, lfirst(cell)))
			return false;
	}
	return true;
}

static bool
is_capped(const McdcWriteTarget *target)
{
	const McdcCollection *collection = mcdc_find_collection(
		target->connection, NameStr(target->database), target->collection);

	return collection != NULL && mcdc_doc_get_bool(collection->info, "options.capped");
}

bool
mcdc_sink_begin_staging(McdcSink *sink, bool skips_other_rows)
{
	MemoryContext context = AllocSetContextCreate(
		sink->context, "MongoDB staged documents", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	StagingState *state = palloc0(sizeof(StagingState));
	List *names = NIL;
	ListCell *cell;
	ListCell *field_cell;

	Assert(sink->staging_state == NULL);
	foreach(cell, mcdc_fetch_unique_indexes(&sink->target, false))
	{
		const McdcIndex *index = lfirst(cell);

		if (index_has_only_key_fields(sink, index))
			continue;
		state->has_partial_index |= index->partial;
		foreach(field_cell, index->fields)
			names = lappend(
				names, pnstrdup(lfirst(field_cell), strcspn(lfirst(field_cell), ".")));
	}
	state->context = context;
	state->documents = mcdc_create_key_hash_table(sizeof(StagedDocument));
	state->indexed_fields = mcdc_make_key_fields(names, NULL, 0);
	state->skips_other_rows = skips_other_rows;
	MemoryContextSwitchTo(old_context);
	if (names == NIL || is_capped(&sink->target))
		MemoryContextDelete(context);
	else
		sink->staging_state = state;
	return sink->staging_state != NULL;
}

McdcDoc
mcdc_get_staged_document(const McdcSink *sink, McdcKeyDigest hash, McdcDoc stored_doc)
{
	const StagedDocument *entry =
		hash_search(sink->staging_state->documents, &hash, HASH_FIND, NULL);

	return entry ? entry->doc : stored_doc;
}

void
mcdc_set_staged_document(McdcSink *sink, McdcKeyDigest hash, McdcDoc doc)
{
	StagingState *state = sink->staging_state;
	MemoryContext old_context = MemoryContextSwitchTo(state->context);
	bool found;
	StagedDocument *entry = hash_search(state->documents, &hash, HASH_ENTER, &found);

	if (found && entry->doc != NULL)
		pfree(unconstify(uint8 *, entry->doc));
	entry->doc = doc ? mcdc_doc_copy(doc) : NULL;
	MemoryContextSwitchTo(old_context);
}

static bool
indexed_values_differ(const StagingState *state, McdcDoc old_doc, McdcDoc new_doc)
{
	if (!state->has_partial_index)
		return !mcdc_document_keys_equal(state->indexed_fields, old_doc, new_doc);
	return mcdc_doc_size(old_doc) != mcdc_doc_size(new_doc) ||
		   memcmp(old_doc, new_doc, mcdc_doc_size(old_doc)) != 0;
}

bool
mcdc_stage_document(McdcSink *sink, McdcKeyDigest hash, McdcDoc old_doc,
					McdcDoc new_doc)
{
	StagingState *state = sink->staging_state;

	if (mcdc_get_staged_document(sink, hash, NULL) == NULL)
	{
		if (old_doc ? !indexed_values_differ(state, old_doc, new_doc) :
					  state->skips_other_rows)
			return state->skips_other_rows;

		/* For a new document, this only adds its size to that of the transaction. */
		mcdc_sink_delete_document(sink, old_doc ? old_doc : new_doc);
	}
	mcdc_set_staged_document(sink, hash, new_doc);
	return true;
}

void
mcdc_delete_staged_documents(McdcSink *sink)
{
	HASH_SEQ_STATUS scan;
	const StagedDocument *entry;

	hash_seq_init(&scan, sink->staging_state->documents);
	while ((entry = hash_seq_search(&scan)) != NULL)
		mcdc_set_staged_document(sink, entry->hash, NULL);
}

void
mcdc_sink_end_staging(McdcSink *sink)
{
	StagingState *state = sink->staging_state;
	HASH_SEQ_STATUS scan;
	const StagedDocument *entry;

	if (state == NULL)
		return;
	mcdc_sink_flush(sink);
	sink->staging_state = NULL;
	hash_seq_init(&scan, state->documents);
	while ((entry = hash_seq_search(&scan)) != NULL)
	{
		CHECK_FOR_INTERRUPTS();
		if (entry->doc != NULL)
			mcdc_dispatch_insert(sink, entry->doc, 0);
	}
	MemoryContextDelete(state->context);
}
