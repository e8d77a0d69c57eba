/*
 * apply_row.c
 *		Converts the change of one row to writes on a sink.
 *
 * Inserts and updates become upserts, and deletes become deletes by key.  All are
 * idempotent, so a transaction that was applied in part can be applied again.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "storage/lmgr.h"
#include "storage/procarray.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "outbound/apply_internal.h"
#include "sync/spi/spi_util.h"

static Datum
parse_value(McdcMappedAttribute *column, const LogicalRepTupleData *tuple,
			int tuple_index)
{
	if (tuple->colstatus[tuple_index] == LOGICALREP_COLUMN_NULL)
		return (Datum) 0;
	return InputFunctionCall(&column->input_function,
							 tuple->colvalues[tuple_index].data, column->input_io_param,
							 -1);
}

/*
 * Returns the tuple that has the value of "column", or NULL if none has.  An unchanged
 * key that is stored out of line is logged only in the old tuple, "key_tuple".
 */
static const LogicalRepTupleData *
choose_value_source(const McdcMappedAttribute *column, int tuple_index,
					const LogicalRepTupleData *tuple,
					const LogicalRepTupleData *key_tuple)
{
	if (tuple_has_value(tuple, tuple_index))
		return tuple;
	if (column->is_key && !tuple_has_value(key_tuple, tuple_index))
		elog(ERROR, "key column \"%s\" is not in the WAL", column->target->name);
	return column->is_key ? key_tuple : NULL;
}

/*
 * Stores the values of "tuple" in mapping->row, or only the key if "key_only" is true,
 * and marks the other columns as skipped.  Returns whether it skipped a column.
 */
static bool
store_tuple(const RelationMap *map, const LogicalRepTupleData *tuple,
			const LogicalRepTupleData *key_tuple, bool key_only)
{
	McdcAttributeMapping *mapping = map->apply_state->mapping;
	bool has_skipped_columns = false;
	ListCell *cell;

	foreach(cell, mapping->attributes)
	{
		McdcMappedAttribute *column = lfirst(cell);
		int tuple_index = map->tuple_indexes[foreach_current_index(cell)];
		const LogicalRepTupleData *value_source =
			choose_value_source(column, tuple_index, tuple, key_tuple);

		if (value_source != NULL && (column->is_key || !key_only))
			mcdc_store_source_value(
				mapping, column, parse_value(column, value_source, tuple_index),
				value_source->colstatus[tuple_index] == LOGICALREP_COLUMN_NULL);
		else
		{
			mapping->write_modes[column->target->attnum - 1] = MCDC_COLUMN_SKIPPED;
			has_skipped_columns = true;
		}
	}
	return has_skipped_columns;
}

/* Returns a plan that selects the source row whose key is in its parameters. */
static SPIPlanPtr
prepare_fetch_plan(const McdcAttributeMapping *mapping)
{
	Oid types[INDEX_MAX_KEYS];
	StringInfoData query;
	SPIPlanPtr plan;
	int key_count = 0;
	ListCell *cell;

	initStringInfo(&query);
	appendStringInfoString(&query,
						   mcdc_build_source_query(mapping, mapping->source_relid));
	foreach(cell, mapping->attributes)
	{
		const McdcMappedAttribute *column = lfirst(cell);
		Oid type = column->source_type;

		if (!column->is_key || key_count == INDEX_MAX_KEYS)
			continue;
		types[key_count++] = type;
		appendStringInfoString(&query, " AND ");
		generate_operator_clause(
			&query, quote_identifier(column->target->name),
			get_atttype(mapping->source_relid,
						get_attnum(mapping->source_relid, column->target->name)),
			lookup_type_cache(type, TYPECACHE_EQ_OPR)->eq_opr,
			psprintf("$%d", key_count), type);
	}
	plan = SPI_prepare(query.data, key_count, types);
	if (plan == NULL)
		elog(ERROR, "could not prepare \"%s\"", query.data);
	return plan;
}

/*
 * Fills the skipped columns of mapping->row from the current source row with the key of
 * "tuple".  Returns false if there is no such row.  If the row has been updated or
 * deleted since, a later message corrects the document.
 */
static bool
fetch_skipped_columns(McdcApplyContext *context, const RelationMap *map,
					  const LogicalRepTupleData *tuple,
					  const LogicalRepTupleData *key_tuple)
{
	McdcTableApplyState *apply_state = map->apply_state;
	McdcAttributeMapping *mapping = apply_state->mapping;
	MemoryContext old_context = CurrentMemoryContext;
	Datum key[INDEX_MAX_KEYS];
	int key_count = 0;
	bool found;
	ListCell *cell;

	foreach(cell, mapping->attributes)
	{
		McdcMappedAttribute *column = lfirst(cell);
		int tuple_index = map->tuple_indexes[foreach_current_index(cell)];

		if (column->is_key && key_count < INDEX_MAX_KEYS)
			key[key_count++] = parse_value(
				column, choose_value_source(column, tuple_index, tuple, key_tuple),
				tuple_index);
	}

	/* A commit record is flushed shortly before the transaction becomes visible. */
	if (TransactionIdIsInProgress(context->xid))
		XactLockTableWait(context->xid, NULL, NULL, XLTW_None);
	if (apply_state->fetch_plan == NULL)
		apply_state->fetch_plan = prepare_fetch_plan(mapping);
	if (SPI_execute_plan(apply_state->fetch_plan, key, NULL, false, 1) != SPI_OK_SELECT)
		elog(ERROR, "could not read table \"%s\"", get_rel_name(mapping->source_relid));
	found = SPI_processed > 0;
	context->stats.has_read_table = true;
	MemoryContextSwitchTo(old_context);

	foreach(cell, mapping->attributes)
	{
		const McdcMappedAttribute *column = lfirst(cell);
		Form_pg_attribute attribute =
			TupleDescAttr(SPI_tuptable->tupdesc, foreach_current_index(cell));
		bool isnull;
		Datum value;

		if (!found ||
			mapping->write_modes[column->target->attnum - 1] != MCDC_COLUMN_SKIPPED)
			continue;
		value = SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc,
							  foreach_current_index(cell) + 1, &isnull);
		mcdc_store_source_value(
			mapping, column,
			isnull ? value : datumCopy(value, attribute->attbyval, attribute->attlen),
			isnull);
	}
	SPI_freetuptable(SPI_tuptable);
	return found;
}

static bool
key_was_updated(const RelationMap *map, const LogicalRepTupleData *new_tuple,
				const LogicalRepTupleData *old_tuple)
{
	ListCell *cell;

	foreach(cell, map->apply_state->mapping->attributes)
	{
		int tuple_index = map->tuple_indexes[foreach_current_index(cell)];

		if (((McdcMappedAttribute *) lfirst(cell))->is_key &&
			tuple_has_value(new_tuple, tuple_index) &&
			tuple_has_value(old_tuple, tuple_index) &&
			strcmp(new_tuple->colvalues[tuple_index].data,
				   old_tuple->colvalues[tuple_index].data) != 0)
			return true;
	}
	return false;
}

/* Returns whether pgoutput omits a mapped column, such as a generated one. */
static bool
has_unpublished_column(const RelationMap *map)
{
	for (int i = 0; i < list_length(map->apply_state->mapping->attributes); i++)
	{
		if (map->tuple_indexes[i] < 0)
			return true;
	}
	return false;
}

/*
 * Fills mapping->row with the key of "tuple" and the current source row that has this
 * key.  Returns false if there is no such row.
 */
static bool
fetch_current_row(McdcApplyContext *context, const RelationMap *map,
				  const LogicalRepTupleData *tuple,
				  const LogicalRepTupleData *key_tuple)
{
	(void) store_tuple(map, tuple, key_tuple, true);
	return fetch_skipped_columns(context, map, tuple, key_tuple);
}

static void
upsert_current_row(McdcApplyContext *context, const RelationMap *map,
				   const LogicalRepTupleData *tuple,
				   const LogicalRepTupleData *key_tuple)
{
	if (fetch_current_row(context, map, tuple, key_tuple))
		(void) mcdc_sink_upsert(map->apply_state->sink, &map->apply_state->mapping->row,
								false);
}

/*
 * Stores the unchanged TOAST values that REPLICA IDENTITY FULL logs in "old_tuple".
 * Returns whether a column is still skipped.
 */
static bool
store_unchanged_values(const RelationMap *map, const LogicalRepTupleData *new_tuple,
					   const LogicalRepTupleData *old_tuple)
{
	McdcAttributeMapping *mapping = map->apply_state->mapping;
	bool has_skipped_columns = false;
	ListCell *cell;

	foreach(cell, mapping->attributes)
	{
		McdcMappedAttribute *column = lfirst(cell);
		int tuple_index = map->tuple_indexes[foreach_current_index(cell)];

		if (tuple_has_value(new_tuple, tuple_index))
			continue;
		if (tuple_has_value(old_tuple, tuple_index) &&
			old_tuple->colstatus[tuple_index] != LOGICALREP_COLUMN_NULL)
			mcdc_store_source_value(mapping, column,
									parse_value(column, old_tuple, tuple_index), false);
		else
			has_skipped_columns = true;
	}
	return has_skipped_columns;
}

static void
report_missing_toast_value(const McdcAttributeMapping *mapping,
						   const McdcMappedAttribute *column, McdcSink *sink)
{
	const char *table = mcdc_get_qualified_name(mapping->source_relid);

	/* The hint needs the old key's document, which may still be buffered. */
	mcdc_sink_finish(sink);
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg(
			"could not replicate key update on table %s: unchanged TOAST value of column \"%s\" is not in the WAL",
			table, column->target->name),
		errdetail(
			"The row with the new key %s no longer exists, so the value cannot be read from the table.",
			mcdc_sink_format_key(sink, mcdc_sink_encode(sink, &mapping->row, true))),
		errhint(
			"Insert a row with the new key and the value from the old key's document, or skip the pending changes with mongo_cdc.resync(). "
			"ALTER TABLE %s REPLICA IDENTITY FULL prevents this error.",
			table));
}

/*
 * Returns the row to upsert for an insert or an update.  An unchanged TOAST value is
 * normally skipped, which leaves the stored field as it is.  If the document is written
 * whole or under a new key, the value is taken from "old_tuple" or from the table.
 */
static McdcTuple
build_new_row(McdcApplyContext *context, const RelationMap *map,
			  const LogicalRepTupleData *new_tuple,
			  const LogicalRepTupleData *old_tuple, bool key_updated)
{
	McdcAttributeMapping *mapping = map->apply_state->mapping;
	McdcTuple row = mapping->row;
	ListCell *cell;

	if (!store_tuple(map, new_tuple, old_tuple, false) ||
		!(key_updated || mapping->maps_whole_document || has_unpublished_column(map)) ||
		!store_unchanged_values(map, new_tuple, old_tuple) ||
		fetch_skipped_columns(context, map, new_tuple, old_tuple))
		return row;
	foreach(cell, mapping->attributes)
	{
		const McdcMappedAttribute *column = lfirst(cell);

		if (row.write_modes[column->target->attnum - 1] != MCDC_COLUMN_SKIPPED)
			continue;
		if (key_updated && !mapping->applies_deletes &&
			map->tuple_indexes[foreach_current_index(cell)] >= 0)
		{
			if (!context->is_atomic)
				report_missing_toast_value(mapping, column, map->apply_state->sink);
			context->stats.lacks_toast_value = true;
		}
		row.unknown_attnums = lappend_int(row.unknown_attnums, column->target->attnum);
	}
	return row;
}

/* Replaces the arrays of "row" by copies, so that mapping->row can be reused. */
static void
copy_row_arrays(const McdcForeignTable *table, McdcTuple *row)
{
	int natts = table->columns[table->ncolumns - 1].attnum;

	row->data.values =
		memcpy(palloc(sizeof(Datum) * natts), row->data.values, sizeof(Datum) * natts);
	row->data.nulls = memcpy(palloc(natts), row->data.nulls, natts);
	row->write_modes = memcpy(palloc(natts), row->write_modes, natts);
}

static McdcDoc
encode_key(const RelationMap *map, const LogicalRepTupleData *tuple,
		   const LogicalRepTupleData *key_tuple)
{
	(void) store_tuple(map, tuple, key_tuple, true);
	return mcdc_sink_encode(map->apply_state->sink, &map->apply_state->mapping->row,
							true);
}

/*
 * If a key update or a delete leaves a row with the same "_id", gives the document the
 * new key, which preserves its unmapped fields.  Returns whether it did.
 */
static bool
change_document_key(McdcApplyContext *context, const RelationMap *map,
					const LogicalRepTupleData *new_tuple,
					const LogicalRepTupleData *old_tuple)
{
	McdcDoc new_key = new_tuple ? encode_key(map, new_tuple, old_tuple) : NULL;
	McdcDoc old_key;
	ListCell *cell;

	foreach(cell, context->relation_maps)
	{
		const RelationMap *new_map = lfirst(cell);

		if (new_tuple == NULL && new_map->relid == context->next_insert_relid &&
			new_map->apply_state == map->apply_state && !new_map->lacks_key)
			new_key = encode_key(new_map, &context->next_insert_tuple, NULL);
	}
	if (new_key == NULL)
		return false;
	old_key = encode_key(map, old_tuple, NULL);
	if (!mcdc_document_keys_equal(mcdc_make_key_fields(list_make1("_id"), NULL, 0),
								  old_key, new_key))
		return false;
	mcdc_sink_change_key(map->apply_state->sink, old_key, new_key);
	return true;
}

void
mcdc_write_change(McdcApplyContext *context, const RelationMap *map,
				  const LogicalRepTupleData *new_tuple,
				  const LogicalRepTupleData *old_tuple)
{
	McdcTableApplyState *apply_state = map->apply_state;
	McdcAttributeMapping *mapping = apply_state->mapping;
	bool key_updated = new_tuple != NULL && key_was_updated(map, new_tuple, old_tuple);
	bool refetch = context->commit_lsn < apply_state->refetch_before_lsn &&
				   mapping->applies_deletes && !mapping->uses_partial_updates;
	McdcTuple row = mapping->row;
	bool keeps_document;

	/*
	 * Build the row first: if that fails for a missing TOAST value, the old key's
	 * document, which has the value, must not be deleted.
	 */
	if (new_tuple != NULL && !refetch)
		row = build_new_row(context, map, new_tuple, old_tuple, key_updated);
	if (context->stats.lacks_toast_value)
		return;
	if (key_updated)
		copy_row_arrays(mapping->target, &row);

	keeps_document = mapping->key_extends_id && (new_tuple == NULL || key_updated) &&
					 change_document_key(context, map, new_tuple, old_tuple);
	if (!keeps_document &&
		(new_tuple == NULL ? mapping->applies_deletes :
							 key_updated && !mapping->uses_partial_updates))
	{
		(void) store_tuple(map, old_tuple, NULL, true);
		mcdc_sink_delete_by_key(apply_state->sink, &mapping->row);
	}

	/*
	 * A row that left the default partition may have moved to a partition that was
	 * attached later and has already been copied.
	 */
	if ((new_tuple == NULL || key_updated) && map->in_default_partition &&
		context->commit_lsn < apply_state->partitions_loaded_lsn)
		upsert_current_row(context, map, old_tuple, NULL);
	if (new_tuple == NULL)
		return;

	if (refetch)
		upsert_current_row(context, map, new_tuple, old_tuple);
	else
		(void) mcdc_sink_upsert(apply_state->sink, &row, false);
}

void
mcdc_replay_if_row_missing(McdcApplyContext *context, const RelationMap *map,
						   const LogicalRepTupleData *new_tuple,
						   const LogicalRepTupleData *old_tuple)
{
	McdcTableApplyState *apply_state = map->apply_state;
	bool key_updated = key_was_updated(map, new_tuple, old_tuple);

	if (!fetch_current_row(context, map, new_tuple, old_tuple))
	{
		McdcTuple row = build_new_row(context, map, new_tuple, old_tuple, key_updated);

		if (context->stats.lacks_toast_value)
			return;
		(void) mcdc_sink_upsert(apply_state->sink, &row, false);
	}
	if (key_updated && !apply_state->mapping->uses_partial_updates &&
		!fetch_current_row(context, map, old_tuple, NULL))
		mcdc_sink_delete_by_key(apply_state->sink, &apply_state->mapping->row);
}

void
mcdc_visit_key(const RelationMap *map, const LogicalRepTupleData *tuple,
			   const LogicalRepTupleData *key_tuple)
{
	if (tuple == NULL)
		return;
	(void) store_tuple(map, tuple, key_tuple, true);
	map->apply_state->visit_key(map->apply_state);
}
