/*
 * apply.c
 *		Makes the rows of each key equal to its documents.
 *
 * Only the columns that differ are written, and a row with no difference is not
 * updated.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "convert/decode/patch_row.h"
#include "convert/json/json.h"
#include "document/raw_bson.h"
#include "inbound/apply/apply.h"
#include "inbound/apply/child_rows_internal.h"
#include "inbound/apply/row_recorder.h"
#include "inbound/apply/widening_check.h"
#include "sync/spi/spi_util.h"

typedef struct ApplyBatchState
{
	const McdcApplyRequest *request;
	McdcTarget *target;
	McdcTargetWriter *writer;
	const McdcColumnMapping *mapping;
	const McdcChange *change; /* in progress; NULL disables the error context */
	McdcRowRecorder recorder;
	McdcWideningCheck widening_check; /* for partial updates */
	McdcChildWriter child;			  /* used if the target is a child table */
	List *changes;
} ApplyBatchState;

static void
add_error_context(void *arg)
{
	const ApplyBatchState *state = arg;
	const McdcCapturedCollection *captured = state->request->captured;

	if (state->change != NULL)
		errcontext("syncing _id %s of %s.%s",
				   mcdc_format_value_for_message(&state->change->id),
				   captured->database, captured->collection);
}

static inline McdcRowMetadata
make_row_metadata(const ApplyBatchState *state, McdcRowKind kind)
{
	const McdcCapturedCollection *captured = state->request->captured;

	return (McdcRowMetadata){captured->database, captured->collection,
							 state->change->event_millis, mcdc_row_kind_names[kind]};
}

/* Returns the row for "doc", and records it. */
static McdcRowValues
decode_new_row(ApplyBatchState *state, McdcDoc doc, McdcRowKind kind)
{
	const McdcChange *change = state->change;
	McdcRowMetadata row_metadata = make_row_metadata(state, kind);
	McdcRowValues row = mcdc_writer_make_null_row(state->writer);
	const McdcDecodedRowInfo *row_info;

	/* The decoder adds its own error context, which names the document. */
	state->change = NULL;
	row_info = mcdc_decode_row(state->mapping->row_decoder, doc, &row_metadata,
							   row.values, row.nulls);
	state->change = change;
	mcdc_record_new_row(&state->recorder, row, row_info);
	return row;
}

bool
mcdc_row_kind_is_delete(const McdcColumn *column, Datum value, bool isnull)
{
	Oid output_function;
	bool is_varlena;

	if (isnull)
		return false;
	getTypeOutputInfo(column->type, &output_function, &is_varlena);
	return strcmp(OidOutputFunctionCall(output_function, value),
				  mcdc_row_kind_names[MCDC_ROW_DELETED]) == 0;
}

static bool
is_marked_deleted(const McdcColumnMapping *mapping, McdcRowValues row)
{
	const McdcColumn *column = mapping->row_kind_column;

	return column != NULL &&
		   mcdc_row_kind_is_delete(column, row.values[column->attnum - 1],
								   row.nulls[column->attnum - 1]);
}

/*
 * Returns a flag for each attribute that differs between "stored" and "row", or NULL if
 * no update is needed.  "affected", unless NULL, flags the columns of the mapping that
 * are compared.
 */
static bool *
find_changed_columns(const ApplyBatchState *state, McdcRowValues stored,
					 McdcRowValues row, const bool *affected)
{
	const McdcColumnMapping *mapping = state->mapping;
	bool *changed = mcdc_writer_make_column_flags(state->writer);
	bool has_difference = state->target->config.mode->ignores_deletes &&
						  is_marked_deleted(mapping, stored);

	for (int i = 0; i < mapping->ncolumns; i++)
	{
		const McdcColumn *column = &mapping->columns[i];

		if ((affected == NULL || affected[i]) &&
			!mcdc_writer_values_equal(state->writer, column->attnum, stored, row))
		{
			changed[column->attnum - 1] = true;

			/*
			 * A snapshot has no event metadata, so a difference in it causes no update.
			 */
			has_difference |= !mcdc_column_is_event_metadata(column) ||
							  state->change->cluster_time != 0;
		}
	}
	return has_difference ? changed : NULL;
}

static void
update_row(ApplyBatchState *state, const McdcStoredRow *stored, McdcRowValues row,
		   const bool *affected)
{
	bool *changed = find_changed_columns(state, stored->row, row, affected);

	if (changed != NULL)
		mcdc_writer_update(state->writer, stored, row, changed);
}

/* Returns the McdcStoredRows that have the key of the current change. */
static List *
find_rows(ApplyBatchState *state)
{
	Datum key[MCDC_MAX_KEY_COLUMNS];

	if (state->request->insert_only ||
		!mcdc_build_row_key(state->request->captured, state->mapping,
							&state->change->id, key))
		return NIL;
	return mcdc_writer_find(state->writer, key);
}

/*
 * Applies an upsert when the key has several documents or several rows in "stored".
 * Nothing identifies the row of each document, so rows that equal a document are kept,
 * and the others are replaced.
 */
static void
upsert_duplicates(ApplyBatchState *state, List *stored)
{
	const McdcChange *change = state->change;
	List *new_rows = NIL;
	ListCell *cell;

	if (mcdc_writer_key_is_unique(state->writer))
		ereport(
			ERROR, errcode(ERRCODE_CARDINALITY_VIOLATION),
			errmsg(
				"several shards have a document with this _id, but %s can hold only one",
				mcdc_get_qualified_name(state->target->relid)),
			errhint(
				"Add the shard key's columns to the table's primary key, after the column for _id."));
	foreach(cell,
			lcons(unconstify(uint8 *, change->doc), list_copy(change->duplicates)))
	{
		McdcRowValues *row = palloc(sizeof(McdcRowValues));
		ListCell *candidate;

		*row = decode_new_row(state, lfirst(cell), change->row_kind);
		foreach(candidate, stored)
			if (!find_changed_columns(state, ((McdcStoredRow *) lfirst(candidate))->row,
									  *row, NULL))
				break;
		if (candidate != NULL)
			stored = list_delete_cell(stored, candidate);
		else
			new_rows = lappend(new_rows, row);
	}
	foreach(cell, stored)
		mcdc_writer_delete(state->writer, lfirst(cell));
	foreach(cell, new_rows)
		mcdc_writer_insert(state->writer, *(McdcRowValues *) lfirst(cell));
}

/* Subtracts the McdcStoredRows "stored" from the mismatch counters. */
static inline void
count_removed_rows(ApplyBatchState *state, List *stored)
{
	ListCell *cell;

	foreach(cell, stored)
		mcdc_record_removed_row(&state->recorder, lfirst(cell));
}

/* Applies the current upsert, or returns false if its precondition fails. */
static bool
apply_upsert(ApplyBatchState *state)
{
	const McdcChange *change = state->change;
	List *stored = find_rows(state);

	if (change->precondition != MCDC_EXPECT_ANY_ROWS &&
		list_length(stored) != (change->precondition == MCDC_EXPECT_ONE_ROW ? 1 : 0))
		return false;
	count_removed_rows(state, stored);
	if (change->duplicates != NIL || list_length(stored) > 1)
		upsert_duplicates(state, stored);
	else if (stored != NIL)
		update_row(state, linitial(stored),
				   decode_new_row(state, change->doc, change->row_kind), NULL);
	else
		mcdc_writer_insert(state->writer,
						   decode_new_row(state, change->doc, change->row_kind));
	return true;
}

/*
 * Applies the current partial update, or returns false if the document must be
 * refetched.  The stored row is usable only if nothing but the sync has written it.
 */
static bool
apply_partial_update(ApplyBatchState *state)
{
	const McdcColumnMapping *mapping = state->mapping;
	List *rows = state->target->config.allows_local_writes ? NIL : find_rows(state);
	const McdcStoredRow *stored = list_length(rows) == 1 ? linitial(rows) : NULL;
	McdcRowMetadata row_metadata = make_row_metadata(state, MCDC_ROW_UPDATED);
	McdcPatchedRow patched;

	if (stored == NULL || mcdc_writer_has_new_row_triggers(state->writer, stored))
		return false;
	patched = (McdcPatchedRow){mcdc_writer_copy_row(state->writer, stored->row),
							   palloc0(mapping->ncolumns * sizeof(bool))};
	if (!mcdc_patch_row(mapping->row_decoder, state->change->doc, state->change->diffs,
						&row_metadata, &patched) ||
		mcdc_patch_may_need_widening(&state->widening_check, state->change, &patched))
		return false;
	mcdc_record_patched_row(&state->recorder, stored, &patched);
	update_row(state, stored, patched.row, patched.affected);
	return true;
}

static void
delete_row(McdcTargetWriter *writer, const McdcStoredRow *stored, int64 event_millis)
{
	mcdc_writer_delete(writer, stored);
}

/*
 * Sets the row_kind columns of "stored" to "-D", and its event time columns to
 * "event_millis" unless that is 0.  Without a row_kind column the row is left as it is.
 */
static void
mark_row_deleted(McdcTargetWriter *writer, const McdcStoredRow *stored,
				 int64 event_millis)
{
	const McdcColumnMapping *mapping = mcdc_writer_get_mapping(writer);
	McdcRowValues row;
	bool *changed;

	if (mapping->row_kind_column == NULL)
		return;

	row = mcdc_writer_make_null_row(writer);
	changed = mcdc_writer_make_column_flags(writer);
	for (int i = 0; i < mapping->ncolumns; i++)
	{
		const McdcColumn *column = &mapping->columns[i];
		int index = column->attnum - 1;
		bson_value_t value = mcdc_make_int64_value(event_millis);

		if (column->metadata == MCDC_META_ROW_KIND)
			value = mcdc_make_string_value(mcdc_row_kind_names[MCDC_ROW_DELETED], 2);
		else if (!mcdc_column_is_event_metadata(column) || event_millis == 0)
			continue;
		else if (TypeCategory(column->type) != TYPCATEGORY_NUMERIC)
			value.value_type = BSON_TYPE_DATE_TIME;
		changed[index] =
			mcdc_decode_value(
				mcdc_decoder_create(column->type, column->typmod, MCDC_BSON_NONE),
				&value, &row.values[index], &row.nulls[index]) != MCDC_DECODE_MISMATCH;
	}
	mcdc_writer_update(writer, stored, row, changed);
}

typedef void (*DeleteRowCallback)(McdcTargetWriter *writer, const McdcStoredRow *stored,
								  int64 event_millis);

/* The append-only modes have no entry, since they never search for a stored row. */
static const DeleteRowCallback delete_row_callbacks[MCDC_APPLY_MODE_COUNT] = {
	[MCDC_MODE_MIRROR] = delete_row,
	[MCDC_MODE_MIRROR_IGNORE_DELETES] = mark_row_deleted,
};

void
mcdc_apply_row_delete(const McdcTarget *target, McdcTargetWriter *writer,
					  const McdcStoredRow *stored, int64 event_millis)
{
	const McdcApplyMode *mode = target->config.mode;

	Assert(!mode->append_only);
	delete_row_callbacks[mode->id](writer, stored, event_millis);
}

/*
 * Applies the current delete.  If deletes are ignored and the row was never written,
 * the document's last version is inserted.
 */
static void
apply_delete(ApplyBatchState *state)
{
	const McdcChange *change = state->change;
	List *stored = find_rows(state);
	ListCell *cell;

	if (stored == NIL && change->doc != NULL &&
		state->target->config.mode->ignores_deletes)
	{
		if (state->mapping->index_count > 0)
			mcdc_replace_child_rows(&state->child, change, MCDC_ROW_DELETED);
		else
			mcdc_writer_insert(state->writer,
							   decode_new_row(state, change->doc, MCDC_ROW_DELETED));
	}
	if (!state->target->config.mode->ignores_deletes)
		count_removed_rows(state, stored);
	foreach(cell, stored)
		mcdc_apply_row_delete(state->target, state->writer, lfirst(cell),
							  change->event_millis);
}

/* The McdcTargetWriterCallback of mcdc_apply_changes(). */
static void
apply_with_writer(McdcTargetWriter *writer, void *arg)
{
	ApplyBatchState *state = arg;
	ErrorContextCallback context = {error_context_stack, add_error_context, state};
	ListCell *cell;

	state->writer = writer;
	state->mapping = mcdc_writer_get_mapping(writer);
	state->recorder = (McdcRowRecorder){state->target, state->mapping};
	state->recorder.counter = mcdc_begin_mismatch_count(
		state->target, state->mapping,
		state->request->in_snapshot ? MCDC_COUNT_SNAPSHOT : MCDC_COUNT_STREAM);
	state->recorder.records_extra_fields =
		!state->request->in_snapshot &&
		mcdc_target_tracks_extra_fields(state->target, state->mapping);
	state->child = (McdcChildWriter){state->request, writer, &state->recorder,
									 &state->widening_check};

	error_context_stack = &context;
	foreach(cell, state->changes)
	{
		McdcChange *change = lfirst(cell);

		state->change = NULL;
		MemoryContextSwitchTo(mcdc_writer_begin_key(writer));
		state->change = change;
		if (change->kind == MCDC_CHANGE_UPSERT && state->mapping->index_count > 0)
			mcdc_replace_child_rows(&state->child, change, change->row_kind);
		else if (change->kind == MCDC_CHANGE_UPSERT && !apply_upsert(state))
			change->kind = MCDC_CHANGE_REFETCH;
		else if (change->kind == MCDC_CHANGE_DELETE)
			apply_delete(state);
		else if (change->kind == MCDC_CHANGE_PARTIAL_UPDATE &&
				 !(state->mapping->index_count > 0 ?
					   mcdc_patch_child_rows(&state->child, change) :
					   apply_partial_update(state)))
		{
			change->kind = MCDC_CHANGE_REFETCH;
			change->doc = NULL;
		}
	}
	error_context_stack = context.previous;
	mcdc_save_mismatch_count(&state->recorder.counter);
}

void
mcdc_apply_changes(const McdcApplyRequest *request, List *changes)
{
	McdcTarget *target = request->captured->target;
	ApplyBatchState state = {.request = request, .target = target, .changes = changes};

	if (!request->insert_only && !request->in_snapshot)
		state.widening_check = mcdc_begin_widening_check(target);
	mcdc_run_with_target_writer(target, request->bulk_insert_state, apply_with_writer,
								&state);
	if (state.recorder.records_extra_fields)
		mcdc_schedule_schema_evolution(target);
}
