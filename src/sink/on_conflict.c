/*
 * on_conflict.c
 *		INSERT ... ON CONFLICT DO NOTHING.
 *
 * A duplicate key error would abort the MongoDB transaction, or be raised only at
 * COMMIT, which is too late for RETURNING.  Each batch therefore first queries which of
 * its keys already exist.
 */
#include "postgres.h"

#include "sink/key_set.h"
#include "sink/sink_internal.h"

typedef struct UniqueKey
{
	List *fields;
	bool sparse;
	McdcKeySet *existing_keys; /* in the collection, or inserted by this statement */
} UniqueKey;

typedef struct ConflictState
{
	List *keys;				  /* UniqueKeys */
	bool all_indexes_checked; /* no unique index is partial or has a collation */
} ConflictState;

static void
add_unique_key(ConflictState *state, List *fields, bool sparse)
{
	UniqueKey *key = palloc(sizeof(UniqueKey));

	*key = (UniqueKey){fields, sparse, mcdc_key_set_create()};
	state->keys = lappend(state->keys, key);
}

/* Returns the state of "sink", and reads the unique indexes on the first call. */
static ConflictState *
get_conflict_state(McdcSink *sink)
{
	const McdcForeignTable *table = sink->spec.table;
	MemoryContext old_context;
	ConflictState *state;
	ListCell *cell;

	if (sink->conflict_state != NULL)
		return sink->conflict_state;
	old_context = MemoryContextSwitchTo(sink->context);
	state = palloc0(sizeof(ConflictState));
	state->all_indexes_checked = true;
	add_unique_key(
		state, mcdc_make_key_fields(list_make1("_id"), table->columns, table->ncolumns),
		false);
	if (sink->key != NIL && !mcdc_sink_key_is_id(sink))
		add_unique_key(state, sink->key, false);
	foreach(cell, mcdc_fetch_unique_indexes(&sink->target, true))
	{
		const McdcIndex *index = lfirst(cell);
		bool can_check = !index->partial && !index->collated;

		if (can_check)
			add_unique_key(state, mcdc_make_key_fields(index->fields, NULL, 0),
						   index->sparse);
		state->all_indexes_checked &= can_check;
	}
	MemoryContextSwitchTo(old_context);
	return sink->conflict_state = state;
}

/*
 * The entries that a document has in an index: none if the index is sparse and the
 * document lacks its fields, several if a field is an array.
 */
typedef enum IndexEntryKind
{
	INDEX_ENTRY_NONE,
	INDEX_ENTRY_SINGLE,
	INDEX_ENTRY_MULTIKEY
} IndexEntryKind;

static IndexEntryKind
get_index_entry_kind(const UniqueKey *key, McdcDoc doc)
{
	IndexEntryKind kind = key->sparse ? INDEX_ENTRY_NONE : INDEX_ENTRY_SINGLE;
	ListCell *cell;

	foreach(cell, key->fields)
	{
		McdcPath prefix = *((McdcKeyField *) lfirst(cell))->path;
		int component_count = prefix.component_count;
		bson_value_t value;

		for (prefix.component_count = 1; prefix.component_count <= component_count &&
										 mcdc_path_find(doc, &prefix, &value);
			 prefix.component_count++)
		{
			if (value.value_type == BSON_TYPE_ARRAY)
				return INDEX_ENTRY_MULTIKEY;
			if (prefix.component_count == component_count)
				kind = INDEX_ENTRY_SINGLE;
		}
	}
	return kind;
}

static bool
key_exists(const UniqueKey *key, McdcDoc doc)
{
	return get_index_entry_kind(key, doc) == INDEX_ENTRY_SINGLE &&
		   mcdc_key_set_contains(key->existing_keys, mcdc_hash_key(key->fields, doc));
}

static void
record_key(const UniqueKey *key, McdcDoc doc)
{
	if (get_index_entry_kind(key, doc) == INDEX_ENTRY_SINGLE)
		mcdc_key_set_add(key->existing_keys, mcdc_hash_key(key->fields, doc));
}

/* Queries the collection for the "key" values of "docs", and records those found. */
static void
fetch_existing_keys(McdcSink *sink, const UniqueKey *key, const McdcDoc *docs,
					int count)
{
	McdcDoc *indexed_docs = palloc(sizeof(McdcDoc) * count);
	int indexed_count = 0;
	McdcCursor *cursor;
	McdcDoc doc;

	for (int i = 0; i < count; i++)
	{
		if (get_index_entry_kind(key, docs[i]) == INDEX_ENTRY_SINGLE)
			indexed_docs[indexed_count++] = docs[i];
	}
	if (indexed_count == 0)
		return;
	cursor = mcdc_sink_find(
		sink, mcdc_build_key_list_filter(key->fields, indexed_docs, indexed_count),
		mcdc_build_key_projection(key->fields), indexed_count, true);
	while ((doc = mcdc_cursor_next(cursor)) != NULL)
		record_key(key, doc);
	mcdc_cursor_close(cursor);
}

/* Inserts "doc" and returns true, unless one of its unique keys already exists. */
static bool
insert_unless_conflicting(McdcSink *sink, McdcDoc doc)
{
	const ConflictState *state = sink->conflict_state;
	bool all_indexes_checked = state->all_indexes_checked;
	ListCell *cell;

	foreach(cell, state->keys)
	{
		if (key_exists(lfirst(cell), doc))
			return false;
		all_indexes_checked &=
			get_index_entry_kind(lfirst(cell), doc) != INDEX_ENTRY_MULTIKEY;
	}
	foreach(cell, state->keys)
		record_key(lfirst(cell), doc);

	/*
	 * A duplicate key error is a serialization failure only if every unique index was
	 * checked.
	 */
	mcdc_dispatch_insert(sink, doc,
						 all_indexes_checked ? MCDC_WRITE_HAS_PRECONDITION : 0);
	return true;
}

void
mcdc_sink_insert_if_absent(McdcSink *sink, const McdcTuple *rows, int count,
						   McdcDoc *results)
{
	const ConflictState *state = get_conflict_state(sink);
	ListCell *cell;

	for (int i = 0; i < count; i++)
		results[i] = mcdc_finish_document(
			sink->encoder,
			mcdc_encode_row(sink->encoder, &rows[i], NULL, MCDC_ENCODE_INSERT), NULL);
	foreach(cell, state->keys)
		fetch_existing_keys(sink, lfirst(cell), results, count);
	for (int i = 0; i < count; i++)
	{
		if (!insert_unless_conflicting(sink, results[i]))
			results[i] = NULL;
	}
	mcdc_sink_check_flush_interval(sink);
}
