/*
 * child_rows.c
 *		Merges the elements of a document with its rows in a child table.
 *
 * Both are in the order of their array indexes.  A row is written only if its element
 * differs, even if the table has columns for the time or the kind of the event.
 *
 * A partial update is merged in the same way, but only with the rows that it changes.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "convert/decode/patch_elements.h"
#include "inbound/apply/child_rows_internal.h"

typedef struct StoredElement
{
	int32 indexes[MCDC_MAX_UNWIND_DEPTH]; /* 0 for unused levels */
	const McdcStoredRow *stored;
} StoredElement;

typedef struct ElementMerge
{
	const McdcChildWriter *child;
	const McdcColumnMapping *mapping;
	McdcRowMetadata row_metadata;
	StoredElement *next; /* the first that has been neither matched nor deleted */
	StoredElement *end;
} ElementMerge;

/* An McdcElementChange, and the stored rows that it covers. */
typedef struct PlannedChange
{
	const McdcElementChange *change;
	StoredElement *first;
	StoredElement *end;
	McdcPatchedRow patched; /* for MCDC_ELEMENTS_PATCH */
} PlannedChange;

/* Compares two arrays of indexes, or the StoredElements that start with them. */
static int
compare_indexes(const void *left, const void *right)
{
	const int32 *a = left;
	const int32 *b = right;

	for (int level = 0; level < MCDC_MAX_UNWIND_DEPTH; level++)
		if (a[level] != b[level])
			return a[level] < b[level] ? -1 : 1;
	return 0;
}

/* Reads the rows of the document "id" into "merge", and sorts them. */
static void
load_stored_elements(ElementMerge *merge, const bson_value_t *id)
{
	const McdcChildWriter *child = merge->child;
	const McdcColumnMapping *mapping = merge->mapping;
	Datum key[MCDC_MAX_KEY_COLUMNS];
	List *rows = NIL;
	ListCell *cell;

	if (!child->request->insert_only &&
		mcdc_build_row_key(child->request->captured, mapping, id, key))
		rows = mcdc_writer_find(child->writer, key);
	merge->next = merge->end = palloc0(list_length(rows) * sizeof(StoredElement));
	foreach(cell, rows)
	{
		const McdcStoredRow *stored = merge->end->stored = lfirst(cell);

		for (int level = 0; level < mapping->index_count; level++)
			merge->end->indexes[level] =
				mcdc_get_array_index(mapping->index_columns[level],
									 mapping->index_lengths[level], stored->row);
		merge->end++;
	}
	qsort(merge->next, list_length(rows), sizeof(StoredElement), compare_indexes);
}

/* Returns true if two stored rows have the same indexes, as those of two shards can. */
static bool
has_duplicate_indexes(const ElementMerge *merge)
{
	for (ptrdiff_t i = 1; i < merge->end - merge->next; i++)
		if (compare_indexes(&merge->next[i - 1], &merge->next[i]) == 0)
			return true;
	return false;
}

/* Returns the next stored row, and subtracts it from the mismatch counters. */
static const McdcStoredRow *
take_stored_row(ElementMerge *merge)
{
	const McdcStoredRow *stored = merge->next++->stored;

	mcdc_record_removed_row(merge->child->recorder, stored);
	return stored;
}

static void
delete_remaining_rows(ElementMerge *merge)
{
	while (merge->next < merge->end)
	{
		MemoryContextSwitchTo(mcdc_writer_begin_key(merge->child->writer));
		mcdc_writer_delete(merge->child->writer, take_stored_row(merge));
	}
}

static void
update_if_changed(const ElementMerge *merge, const McdcStoredRow *stored,
				  McdcRowValues row)
{
	McdcTargetWriter *writer = merge->child->writer;
	const McdcColumnMapping *mapping = merge->mapping;
	const McdcColumn *kind = mapping->row_kind_column;
	bool *changed = mcdc_writer_make_column_flags(writer);
	bool has_difference =
		kind != NULL &&
		mcdc_row_kind_is_delete(kind, stored->row.values[kind->attnum - 1],
								stored->row.nulls[kind->attnum - 1]);

	for (int i = 0; i < mapping->ncolumns; i++)
	{
		const McdcColumn *column = &mapping->columns[i];

		if (mcdc_writer_values_equal(writer, column->attnum, stored->row, row))
			continue;
		changed[column->attnum - 1] = true;
		has_difference |= !mcdc_column_is_event_metadata(column);
	}
	if (has_difference)
		mcdc_writer_update(writer, stored, row, changed);
}

/* Writes the next element of the current document.  Returns false if there is none. */
static bool
merge_next_element(ElementMerge *merge)
{
	const McdcChildWriter *child = merge->child;
	const McdcDecodedRowInfo *row_info;
	McdcRowValues row;
	int order = 1;

	/* This frees the values of earlier rows, which bounds the memory for a long array.
	 */
	MemoryContextSwitchTo(mcdc_writer_begin_key(child->writer));
	row = mcdc_writer_make_null_row(child->writer);
	row_info = mcdc_decode_next_row(merge->mapping->row_decoder, row.values, row.nulls);
	if (row_info == NULL)
		return false;
	mcdc_record_new_row(child->recorder, row, row_info);

	while (merge->next < merge->end &&
		   (order = compare_indexes(merge->next, row_info->indexes)) < 0)
		mcdc_writer_delete(child->writer, take_stored_row(merge));
	if (order == 0)
		update_if_changed(merge, take_stored_row(merge), row);
	else
		mcdc_writer_insert(child->writer, row);
	return true;
}

static void
merge_document(ElementMerge *merge, McdcDoc doc)
{
	mcdc_begin_document_rows(merge->mapping->row_decoder, doc, &merge->row_metadata);
	while (merge_next_element(merge))
		continue;
}

static ElementMerge
make_element_merge(const McdcChildWriter *child, const McdcChange *change,
				   McdcRowKind row_kind)
{
	const McdcCapturedCollection *captured = child->request->captured;

	return (ElementMerge){.child = child,
						  .mapping = mcdc_writer_get_mapping(child->writer),
						  .row_metadata = {captured->database, captured->collection,
										   change->event_millis,
										   mcdc_row_kind_names[row_kind]}};
}

/* Returns a sibling of the writer's current context, which is reset between elements.
 */
static MemoryContext
create_document_context(void)
{
	return AllocSetContextCreate(MemoryContextGetParent(CurrentMemoryContext),
								 "MongoDB child rows", ALLOCSET_DEFAULT_SIZES);
}

void
mcdc_replace_child_rows(const McdcChildWriter *child, const McdcChange *change,
						McdcRowKind row_kind)
{
	ElementMerge merge = make_element_merge(child, change, row_kind);
	MemoryContext document_context = create_document_context();
	MemoryContext old_context = MemoryContextSwitchTo(document_context);
	ListCell *cell;

	load_stored_elements(&merge, &change->id);

	/* Nothing identifies the shard of a row, so all rows of such a key are replaced. */
	if (change->duplicates != NIL || has_duplicate_indexes(&merge))
		delete_remaining_rows(&merge);
	merge_document(&merge, change->doc);
	foreach(cell, change->duplicates)
		merge_document(&merge, lfirst(cell));
	delete_remaining_rows(&merge);

	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(document_context);
}

/*
 * Returns true if the stored rows of "merge" are provably the elements of a document.
 * A key without rows may never have been copied.
 */
static bool
can_patch_stored_elements(const ElementMerge *merge)
{
	for (const StoredElement *element = merge->next; element < merge->end; element++)
	{
		if (mcdc_writer_has_new_row_triggers(merge->child->writer, element->stored))
			return false;
		for (int level = 0; level < MCDC_MAX_UNWIND_DEPTH; level++)
			if (element->indexes[level] < 0)
				return false;
	}
	return merge->next < merge->end && !has_duplicate_indexes(merge);
}

/*
 * Finds the rows of planned->change, a part of "update", from merge->next on, and
 * computes a patched row.  Returns false if the document must be refetched.
 */
static bool
plan_change(ElementMerge *merge, const McdcChange *update, PlannedChange *planned)
{
	const McdcChildWriter *child = merge->child;
	const McdcElementChange *change = planned->change;
	int row_count;

	while (merge->next < merge->end && compare_indexes(merge->next, change->first) < 0)
		merge->next++;
	planned->first = planned->end = merge->next;
	while (planned->end < merge->end &&
		   compare_indexes(planned->end, change->last) <= 0)
		planned->end++;
	row_count = (int) (planned->end - planned->first);

	if (change->kind == MCDC_ELEMENTS_RESIZE)
		return mcdc_get_patched_length(change->patch, row_count) >= 0;
	if (change->kind == MCDC_ELEMENTS_REPLACE)
		return change->doc == NULL ||
			   !mcdc_widening_check_has_columns(child->widening_check);
	if (row_count != 1)
		return false;
	planned->patched = (McdcPatchedRow){
		mcdc_writer_copy_row(child->writer, planned->first->stored->row),
		palloc0(merge->mapping->ncolumns * sizeof(bool))};
	return mcdc_patch_element_row(merge->mapping->row_decoder, update->doc, change,
								  &merge->row_metadata, &planned->patched) &&
		   !mcdc_patch_may_need_widening(child->widening_check, update,
										 &planned->patched);
}

static void
write_patched_row(const ElementMerge *merge, const PlannedChange *planned)
{
	const McdcStoredRow *stored = planned->first->stored;

	mcdc_record_patched_row(merge->child->recorder, stored, &planned->patched);
	update_if_changed(merge, stored, planned->patched.row);
}

static void
write_replacement(ElementMerge *merge, const PlannedChange *planned)
{
	merge->next = planned->first;
	merge->end = planned->end;
	if (planned->change->doc != NULL)
	{
		mcdc_begin_replacement_rows(merge->mapping->row_decoder, planned->change,
									&merge->row_metadata);
		while (merge_next_element(merge))
			continue;
	}
	delete_remaining_rows(merge);
}

/* The body of mcdc_patch_child_rows().  "row_context" is the writer's context. */
static bool
patch_stored_elements(ElementMerge *merge, const McdcChange *update,
					  MemoryContext row_context)
{
	PlannedChange *plan;
	List *changes;
	int count;

	if (!mcdc_split_update_by_element(merge->mapping->row_decoder, &update->id,
									  update->diffs, &changes))
		return false;
	load_stored_elements(merge, &update->id);
	if (!can_patch_stored_elements(merge))
		return false;
	count = list_length(changes);
	plan = palloc_extended(count * sizeof(PlannedChange), MCXT_ALLOC_HUGE);

	/*
	 * A row that moves to another partition is buffered, so the patched values belong
	 * in "row_context".  They are written first, because a replacement can reset it.
	 */
	MemoryContextSwitchTo(row_context);
	for (int i = 0; i < count; i++)
	{
		plan[i].change = list_nth(changes, i);
		if (!plan_change(merge, update, &plan[i]))
			return false;
	}
	for (int i = 0; i < count; i++)
		if (plan[i].change->kind == MCDC_ELEMENTS_PATCH)
			write_patched_row(merge, &plan[i]);
	for (int i = 0; i < count; i++)
		if (plan[i].change->kind == MCDC_ELEMENTS_REPLACE)
			write_replacement(merge, &plan[i]);
	return true;
}

bool
mcdc_patch_child_rows(const McdcChildWriter *child, const McdcChange *change)
{
	ElementMerge merge = make_element_merge(child, change, MCDC_ROW_UPDATED);
	MemoryContext document_context = create_document_context();
	MemoryContext old_context = MemoryContextSwitchTo(document_context);
	bool is_applied = !child->request->captured->target->config.allows_local_writes &&
					  patch_stored_elements(&merge, change, old_context);

	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(document_context);
	return is_applied;
}
