/*
 * backfill.c
 *		Backfills columns from the extra column, and counts mismatches, in a table scan.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "base/subtransaction.h"
#include "inbound/ddl/backfill.h"
#include "inbound/target/mismatch_counts.h"
#include "inbound/target/stored_id.h"
#include "inbound/target/table_scan.h"

/* The amount of memory for pending updates at which they are executed. */
#define MAX_PENDING_BYTES (8 * 1024 * 1024)

/*
 * A scanned row has the columns of the mapping, then tableoid and ctid, then the
 * columns of "empty_columns".
 */
typedef struct BackfillBatch
{
	McdcTarget *target;
	const McdcColumnMapping *mapping;
	McdcMismatchCounter counter;
	McdcSchemaStats *stats;
	List *empty_columns; /* an element becomes NULL when a row has a value for it */
	McdcRowValues row;	 /* the current row, indexed by attnum - 1 */
	SPIPlanPtr update;	 /* NULL until the first row needs it */

	/*
	 * With on_error 'park', RowUpdates are collected, so that many share one
	 * subtransaction.
	 */
	McdcBackfillErrorCallback on_error;
	MemoryContext pending_context;
	List *pending_updates;

	/* For the error context of an update. */
	const char *table_name;
	McdcIdFormatter id_formatter;
} BackfillBatch;

/* The parameters of batch->update for one row. */
typedef struct RowUpdate
{
	BackfillBatch *batch;
	Datum *values;
	char *nulls;
} RowUpdate;

/* Prepares an UPDATE whose parameters are the leading values of a scanned row. */
static SPIPlanPtr
prepare_update(Oid relid, const McdcColumnMapping *mapping)
{
	int column_count = mapping->ncolumns;
	Oid *types = palloc(sizeof(Oid) * (column_count + 2));
	const char *separator = "";
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(&sql, "UPDATE %s SET ", mcdc_format_from_item(relid));
	for (int i = 0; i < column_count; i++)
	{
		const McdcColumn *column = &mapping->columns[i];

		types[i] = column->type;
		if (mcdc_column_is_id(column))
			continue;
		appendStringInfo(&sql, "%s%s = $%d", separator, quote_identifier(column->name),
						 i + 1);
		separator = ", ";
	}
	types[column_count] = OIDOID;
	types[column_count + 1] = TIDOID;
	appendStringInfo(&sql, " WHERE tableoid = $%d AND ctid = $%d", column_count + 1,
					 column_count + 2);
	return SPI_prepare_cursor(sql.data, column_count + 2, types,
							  CURSOR_OPT_GENERIC_PLAN);
}

/*
 * Advances *tid to the latest version of its row in "table", since users may update
 * unmapped columns concurrently.  Returns false if there is no later version.
 */
static bool
move_to_latest_version(Datum table, Datum *tid)
{
	Datum old_tid = *tid;

	*tid = DirectFunctionCall2(
		currtid_byrelname,
		CStringGetTextDatum(mcdc_get_qualified_name(DatumGetObjectId(table))), old_tid);
	return !DatumGetBool(DirectFunctionCall2(tideq, old_tid, *tid));
}

static int
get_id_index(const McdcColumnMapping *mapping)
{
	return (int) (mcdc_get_mapped_id_column(mapping) - mapping->columns);
}

/* Adds the row of the RowUpdate "arg" to the error context. */
static void
add_error_context(void *arg)
{
	const RowUpdate *update = arg;
	int index = get_id_index(update->batch->mapping);

	errcontext(
		"moving values out of the extra column of table %s, for the row with _id %s",
		update->batch->table_name,
		mcdc_format_stored_id(&update->batch->id_formatter, update->values[index],
							  update->nulls[index] == 'n'));
}

static void
execute_update(RowUpdate *update)
{
	int column_count = update->batch->mapping->ncolumns;
	ErrorContextCallback context = {error_context_stack, add_error_context, update};

	error_context_stack = &context;
	do
	{
		if (SPI_execute_plan(update->batch->update, update->values, update->nulls,
							 false, 0) != SPI_OK_UPDATE)
			elog(ERROR, "could not update a row of an inferred table");
	} while (SPI_processed == 0 &&
			 move_to_latest_version(update->values[column_count],
									&update->values[column_count + 1]));
	error_context_stack = context.previous;
}

static void
execute_updates(void *updates)
{
	ListCell *cell;

	foreach(cell, (List *) updates)
		execute_update(lfirst(cell));
}

/* Executes the RowUpdates "updates", and reports each one that also fails alone. */
static void
execute_with_bisection(BackfillBatch *batch, List *updates)
{
	ErrorData *error = mcdc_run_in_subtransaction(execute_updates, updates);
	int half = list_length(updates) / 2;

	if (error == NULL)
		return;
	if (half == 0)
	{
		const RowUpdate *update = linitial(updates);
		int index = get_id_index(batch->mapping);

		/* A row without an _id is a user's own. */
		if (update->nulls[index] == 'n')
			ReThrowError(error);
		batch->on_error(batch->target, update->values[index], error);
		return;
	}
	if (ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_OPERATOR_INTERVENTION)
		ReThrowError(error);
	execute_with_bisection(batch, list_truncate(list_copy(updates), half));
	execute_with_bisection(batch, list_copy_tail(updates, half));
}

static void
flush_pending_updates(BackfillBatch *batch)
{
	MemoryContext old_context = MemoryContextSwitchTo(batch->pending_context);

	if (batch->pending_updates != NIL)
		execute_with_bisection(batch, batch->pending_updates);
	batch->pending_updates = NIL;
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(batch->pending_context);
}

/* Appends a copy of "update" to the pending updates of its batch. */
static void
add_pending_update(const RowUpdate *update)
{
	BackfillBatch *batch = update->batch;
	int parameter_count = SPI_getargcount(batch->update);
	MemoryContext old_context = MemoryContextSwitchTo(batch->pending_context);
	RowUpdate *copy = palloc(sizeof(RowUpdate));

	*copy = (RowUpdate){batch, palloc0(parameter_count * sizeof(Datum)),
						pnstrdup(update->nulls, parameter_count)};
	for (int i = 0; i < parameter_count; i++)
	{
		int16 length;
		bool is_by_value;

		get_typlenbyval(SPI_getargtypeid(batch->update, i), &length, &is_by_value);
		if (update->nulls[i] != 'n')
			copy->values[i] = datumCopy(update->values[i], is_by_value, length);
	}
	batch->pending_updates = lappend(batch->pending_updates, copy);
	MemoryContextSwitchTo(old_context);
	if (MemoryContextMemAllocated(batch->pending_context, false) >= MAX_PENDING_BYTES)
		flush_pending_updates(batch);
}

/* Stores batch->row in place of the row "scanned", whose values are overwritten. */
static void
update_row(BackfillBatch *batch, McdcRowValues scanned)
{
	int column_count = batch->mapping->ncolumns;
	RowUpdate update = {batch, scanned.values,
						memset(palloc(column_count + 2), ' ', column_count + 2)};

	for (int i = 0; i < column_count; i++)
	{
		int index = batch->mapping->columns[i].attnum - 1;

		update.values[i] = batch->row.values[index];
		if (batch->row.nulls[index])
			update.nulls[i] = 'n';
	}
	if (batch->update == NULL)
		batch->update = prepare_update(batch->target->relid, batch->mapping);
	if (batch->target->config.dead_letter_enabled)
		add_pending_update(&update);
	else
		execute_update(&update);
}

/* Copies the columns of the mapping from the row "scanned" to batch->row. */
static void
load_row(BackfillBatch *batch, McdcRowValues scanned)
{
	for (int i = 0; i < batch->mapping->ncolumns; i++)
	{
		int index = batch->mapping->columns[i].attnum - 1;

		batch->row.values[index] = scanned.values[i];
		batch->row.nulls[index] = scanned.nulls[i];
	}
}

static void
process_row(McdcRowValues scanned, void *arg)
{
	BackfillBatch *batch = arg;
	McdcRowDecoder *decoder = batch->mapping->row_decoder;
	McdcDoc extra;
	ListCell *cell;

	foreach(cell, batch->empty_columns)
		if (!scanned.nulls[batch->mapping->ncolumns + 2 + foreach_current_index(cell)])
			lfirst(cell) = NULL;

	load_row(batch, scanned);
	extra = mcdc_get_row_extra(batch->mapping, batch->row);
	if (extra != NULL && mcdc_target_is_inferred(batch->target))
	{
		if (mcdc_backfill_row_from_extra(decoder, &extra, batch->row.values,
										 batch->row.nulls))
		{
			/* The decoder reuses the buffer of its result. */
			extra = extra ? mcdc_doc_copy(extra) : NULL;
			update_row(batch, scanned);
		}
		else
			load_row(batch, scanned);

		/* A row that no resync rewrites can have fields that were excluded later. */
		if (extra != NULL)
			mcdc_add_document_stats(
				batch->stats,
				mcdc_doc_remove_paths(extra, batch->mapping->mask.excluded_paths));
	}
	mcdc_count_added_row(&batch->counter, batch->row,
						 mcdc_find_stored_mismatches(decoder, extra, batch->row));
}

bool
mcdc_backfill_next_batch(McdcTarget *target, McdcSchemaStats *stats,
						 List **empty_columns, McdcBackfillErrorCallback on_error)
{
	McdcSavedRole saved_role = mcdc_switch_to_table_owner(target);
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	BackfillBatch batch = {
		.target = target,
		.mapping = mapping,
		.counter = mcdc_begin_mismatch_count(target, mapping, MCDC_COUNT_SCAN),
		.stats = stats,
		.empty_columns = *empty_columns,
		.row = mcdc_make_null_row(MaxHeapAttributeNumber),
		.on_error = on_error,
		.table_name = mcdc_get_qualified_name(target->relid)};
	StringInfoData select_list;
	bool has_more_rows;
	ListCell *cell;

	mcdc_init_id_formatter(&batch.id_formatter, mapping);
	initStringInfo(&select_list);
	for (int i = 0; i < mapping->ncolumns; i++)
		appendStringInfo(&select_list, "%s, ",
						 quote_identifier(mapping->columns[i].name));
	appendStringInfoString(&select_list, "tableoid, ctid");
	foreach(cell, *empty_columns)
		appendStringInfo(&select_list, ", %s", quote_identifier(lfirst(cell)));

	SPI_connect();
	batch.pending_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB backfill", ALLOCSET_DEFAULT_SIZES);
	has_more_rows = mcdc_scan_next_batch(target, select_list.data, process_row, &batch);
	flush_pending_updates(&batch);
	SPI_finish();
	mcdc_restore_role(saved_role);

	mcdc_save_mismatch_count(&batch.counter);
	foreach(cell, *empty_columns)
		if (lfirst(cell) == NULL)
			*empty_columns = foreach_delete_current(*empty_columns, cell);
	return has_more_rows;
}
