/*
 * modify.c
 *		Executes INSERT, COPY, UPDATE, DELETE and TRUNCATE through a McdcSink.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "fdw/modify/insert_batch.h"
#include "fdw/modify/modify.h"
#include "fdw/modify/row_identity.h"
#include "fdw/source/collection_stats.h"
#include "fdw/source/lookup_cache.h"
#include "sink/sink.h"

typedef struct ModifyState
{
	MemoryContext context;
	MemoryContext row_context;
	McdcSinkSpec spec;
	McdcSink *sink; /* created for the first row */
	McdcRowDecoder *row_decoder;
	uint8 *insert_modes;
	uint8 *update_modes;
	AttrNumber identity_attno; /* of the row identity in the subplan's rows */
	McdcInsertBatch insert_batch;
	bool skips_conflicts;
	bool checks_partition;

	ModifyTableState *node;
	int nest_level;
	List *upstream_modifies; /* see register_modify() */
	dlist_node list_node;
	MemoryContextCallback reset_callback;
} ModifyState;

McdcPlanNodeType mcdc_modify_plan_type = MCDC_PLAN_NODE_TYPE(
	McdcModifyPlan, MCDC_NODE_FIELD(McdcModifyPlan, assigned_columns),
	MCDC_NODE_FIELD(McdcModifyPlan, read_columns),
	MCDC_SCALAR_FIELD(McdcModifyPlan, has_join));

/* The ModifyStates of all statements in progress, including enclosing ones. */
static dlist_head active_modifies = DLIST_STATIC_INIT(active_modifies);

/*
 * Returns true if "table" may show the collection that "modify" writes. If "derived" is
 * true, the table may depend on any collection of its database.
 */
static bool
may_overlap(const McdcForeignTable *table, bool derived, const ModifyState *modify)
{
	const McdcSelector *target_selector = &modify->spec.table->selector;

	return derived ?
			   mcdc_name_matches(table->selector.database,
								 target_selector->database.text) :
			   mcdc_selector_matches(&table->selector, target_selector->database.text,
									 target_selector->collection.text);
}

/*
 * Flushes and disables the buffering of every statement that began before "command" and
 * writes a collection of "table".
 */
static void
stop_buffering(const McdcForeignTable *table, bool derived, CommandId command)
{
	dlist_iter iter;

	dlist_foreach(iter, &active_modifies)
	{
		ModifyState *outer = dlist_container(ModifyState, list_node, iter.cur);

		if (!outer->spec.may_buffer || outer->spec.command >= command ||
			!may_overlap(table, derived, outer))
			continue;

		/*
		 * The executor's batch cannot be flushed from here. The sink's can, but not in
		 * a subtransaction, whose rollback would undo the outer statement's rows.
		 */
		if (mcdc_insert_batch_has_rows(&outer->insert_batch) ||
			(outer->sink != NULL && mcdc_sink_has_buffered_rows(outer->sink) &&
			 GetCurrentTransactionNestLevel() > outer->nest_level))
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg(
					"cannot use foreign table \"%s\" while the calling statement has rows for it in a batch",
					get_rel_name(table->relid)),
				errhint(
					"Set sink_buffer_flush_max_rows to 1 on the table that the statement writes."));
		outer->spec.may_buffer = false;
		mcdc_insert_batch_disable(&outer->insert_batch);
		mcdc_cache_track_write(outer->spec.table);
		if (outer->sink != NULL)
			mcdc_sink_stop_buffering(outer->sink);
	}
}

void
mcdc_flush_outer_writes(const McdcTableReader *reader)
{
	if (!dlist_is_empty(&active_modifies))
		stop_buffering(reader->table,
					   reader->table->pipeline != NULL ||
						   mcdc_may_be_view(reader->table, reader->connection),
					   reader->command_id);
}

/* Removes ModifyState "arg" from active_modifies. Idempotent. */
static void
unregister_modify(void *arg)
{
	dlist_node *list_node = &((ModifyState *) arg)->list_node;

	dlist_delete(list_node);
	list_node->prev = list_node->next = list_node;
}

/*
 * Unregisters the statements of an aborted subtransaction. The reset callback is not
 * enough: the memory of a statement that failed in an SQL function can be freed much
 * later.
 */
static void
unregister_aborted_modifies(SubXactEvent event, SubTransactionId id,
							SubTransactionId parent, void *arg)
{
	dlist_mutable_iter iter;

	dlist_foreach_modify(iter, &active_modifies)
	{
		ModifyState *modify = dlist_container(ModifyState, list_node, iter.cur);

		if (event == SUBXACT_EVENT_ABORT_SUB &&
			modify->nest_level >= GetCurrentTransactionNestLevel())
			unregister_modify(modify);
	}
}

/*
 * Adds "modify" to active_modifies and finds its upstream_modifies: the ModifyStates on
 * the same collection whose RETURNING output it may read. Those are already registered,
 * because the executor initializes a query's CTEs before the nodes that read them.
 */
static void
register_modify(ModifyState *modify)
{
	static bool registered = false;
	dlist_iter iter;

	if (!registered)
		RegisterSubXactCallback(unregister_aborted_modifies, NULL);
	registered = true;
	dlist_foreach(iter, &active_modifies)
	{
		ModifyState *other = dlist_container(ModifyState, list_node, iter.cur);
		const PlanState *state = &other->node->ps;

		if (other->node != modify->node && state->state == modify->node->ps.state &&
			((ModifyTable *) state->plan)->returningLists != NIL &&
			may_overlap(modify->spec.table, false, other))
			modify->upstream_modifies = lappend(modify->upstream_modifies, other);
	}
	modify->spec.sees_own_command = modify->upstream_modifies != NIL;
	modify->reset_callback =
		(MemoryContextCallback){.func = unregister_modify, .arg = modify};
	MemoryContextRegisterResetCallback(modify->context, &modify->reset_callback);
	dlist_push_head(&active_modifies, &modify->list_node);
}

static McdcSinkSpec
make_sink_spec(Relation relation, Oid user_id)
{
	McdcForeignTable *table = mcdc_load_foreign_table(relation);

	return (McdcSinkSpec){.table = table,
						  .connection = mcdc_get_connection(table->server_id, user_id),
						  .key = mcdc_get_primary_key_columns(
							  table->options, table->columns, table->ncolumns),
						  .transactional = !mcdc_option_equals(
							  table->options, MCDC_OPT_SINK_DELIVERY_GUARANTEE, "none"),
						  .command = GetCurrentCommandId(true)};
}

static uint8 *
make_column_modes(TupleDesc tuple_desc, McdcColumnWriteMode cell)
{
	uint8 *cells = palloc(tuple_desc->natts);

	for (int i = 0; i < tuple_desc->natts; i++)
	{
		char generated = TupleDescAttr(tuple_desc, i)->attgenerated;

		if (generated == ATTRIBUTE_GENERATED_VIRTUAL)
			cells[i] = MCDC_COLUMN_SKIPPED;
		else
			cells[i] = generated && cell == MCDC_COLUMN_SKIPPED ?
						   MCDC_COLUMN_IF_CHANGED :
						   cell;
	}
	return cells;
}

static bool
has_triggers(const ResultRelInfo *info)
{
	return info->ri_TrigDesc != NULL ||
		   (info->ri_RootResultRelInfo && info->ri_RootResultRelInfo->ri_TrigDesc);
}

static ModifyState *
create_modify_state(ModifyTableState *state, ResultRelInfo *info)
{
	EState *estate = state->ps.state;
	const ModifyTable *plan = (ModifyTable *) state->ps.plan;
	ModifyState *modify = palloc0(sizeof(ModifyState));

	modify->context = CurrentMemoryContext;
	modify->row_context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB row",
												ALLOCSET_DEFAULT_SIZES);
	modify->spec = make_sink_spec(info->ri_RelationDesc,
								  ExecGetResultRelCheckAsUser(info, estate));
	if (plan != NULL)
		modify->spec.command = estate->es_output_cid;
	modify->spec.may_buffer = !has_triggers(info);
	modify->insert_modes = make_column_modes(RelationGetDescr(info->ri_RelationDesc),
											 MCDC_COLUMN_ASSIGNED);
	modify->skips_conflicts = plan && plan->onConflictAction == ONCONFLICT_NOTHING;
	modify->checks_partition = info->ri_RelationDesc->rd_rel->relispartition;
	modify->node = state;
	modify->insert_batch.info = info;
	modify->nest_level = GetCurrentTransactionNestLevel();
	stop_buffering(modify->spec.table, false, modify->spec.command);
	register_modify(modify);
	return modify;
}

/*
 * Returns true if the attnums in "assigned" include a metadata column. Such an update
 * replaces part of the document, and so depends on all of it.
 */
static bool
assigns_metadata(const McdcForeignTable *table, List *assigned)
{
	for (int i = 0; i < table->ncolumns; i++)
	{
		if (table->columns[i].metadata != MCDC_META_NONE &&
			list_member_int(assigned, table->columns[i].attnum))
			return true;
	}
	return false;
}

static void
prepare_update_or_delete(ModifyState *modify, ModifyTableState *state,
						 ResultRelInfo *info, const McdcModifyPlan *plan_data)
{
	const TriggerDesc *triggers = info->ri_TrigDesc;
	TupleDesc tuple_desc = RelationGetDescr(info->ri_RelationDesc);
	List *assigned = plan_data->assigned_columns;
	bool is_update = state->operation == CMD_UPDATE;
	Bitmapset *read_columns = NULL;
	ListCell *cell;

	modify->identity_attno = mcdc_row_identity_find(state);
	modify->update_modes =
		make_column_modes(tuple_desc, triggers && triggers->trig_update_before_row ?
										  MCDC_COLUMN_IF_CHANGED :
										  MCDC_COLUMN_SKIPPED);
	foreach(cell, assigned)
		modify->update_modes[lfirst_int(cell) - 1] = MCDC_COLUMN_ASSIGNED;

	foreach(cell, plan_data->read_columns)
		read_columns = bms_add_member(read_columns, lfirst_int(cell));
	if (assigns_metadata(modify->spec.table, assigned) ||
		(is_update && tuple_desc->constr && tuple_desc->constr->has_generated_stored) ||
		(triggers &&
		 (is_update ?
			  triggers->trig_update_before_row || triggers->trig_update_after_row :
			  triggers->trig_delete_before_row || triggers->trig_delete_after_row)))
		read_columns = bms_add_member(read_columns, 0);
	modify->spec.columns_read = read_columns;
	modify->spec.may_have_duplicates = plan_data->has_join;
}

void
mcdc_begin_modify(ModifyTableState *state, ResultRelInfo *info, List *fdw_private,
				  int subplan_index, int flags)
{
	if (flags & EXEC_FLAG_EXPLAIN_ONLY)
		return;
	info->ri_FdwState = create_modify_state(state, info);
	if (fdw_private != NIL)
		prepare_update_or_delete(info->ri_FdwState, state, info, linitial(fdw_private));
}

void
mcdc_begin_insert(ModifyTableState *state, ResultRelInfo *info)
{
	const ModifyState *update_state = info->ri_FdwState;

	if (update_state == NULL)
		info->ri_FdwState = create_modify_state(state, info);
	else if (!update_state->spec.transactional)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot move a row into foreign table \"%s\" while updating it",
					   RelationGetRelationName(info->ri_RelationDesc)),
				errdetail("With sink_delivery_guarantee 'none', the statement could "
						  "update the row again."));
}

/*
 * Prepares to write a row. Switches to modify->row_context, and returns the previous
 * memory context.
 */
static MemoryContext
begin_row(ModifyState *modify)
{
	MemoryContext old_context = MemoryContextSwitchTo(modify->context);
	ListCell *cell;

	if (modify->sink == NULL)
	{
		mcdc_cache_track_write(modify->spec.table);
		modify->spec.may_be_time_series =
			modify->node->operation == CMD_UPDATE &&
			mcdc_may_be_view(modify->spec.table, modify->spec.connection);
		modify->sink = mcdc_sink_create(&modify->spec);
		mcdc_check_column_names(modify->spec.table, modify->spec.connection);
	}
	if (!modify->spec.may_buffer)
		mcdc_cache_track_write(modify->spec.table);
	MemoryContextReset(modify->row_context);
	MemoryContextSwitchTo(modify->row_context);
	foreach(cell, modify->upstream_modifies)
	{
		const ModifyState *upstream = lfirst(cell);

		if (upstream->sink != NULL)
			mcdc_sink_flush(upstream->sink);
	}
	return old_context;
}

static McdcTuple
make_sink_row(EState *estate, ResultRelInfo *info, TupleTableSlot *slot,
			  const uint8 *cells)
{
	/*
	 * PostgreSQL does not check the constraint of a foreign partition, but partition
	 * pruning would hide a row that violates it.
	 */
	if (((ModifyState *) info->ri_FdwState)->checks_partition)
		(void) ExecPartitionCheck(info, slot, estate, true);
	slot_getallattrs(slot);
	return (McdcTuple){{slot->tts_values, slot->tts_isnull}, cells};
}

/* Returns true if the executor uses the row that a write to "info" returns. */
static bool
needs_result(const ResultRelInfo *info)
{
	const TriggerDesc *triggers = info->ri_TrigDesc;

	return info->ri_projectReturning || info->ri_WithCheckOptions ||
		   (triggers &&
			(triggers->trig_insert_after_row || triggers->trig_update_after_row ||
			 triggers->trig_delete_after_row));
}

/*
 * Restores "old_context" and returns "slot". If the executor needs the result, first
 * decodes the stored document "doc" into "slot", as a scan would.  Otherwise frees the
 * memory of the row, before the executor produces the next one.
 */
static TupleTableSlot *
end_row(ResultRelInfo *info, TupleTableSlot *slot, McdcDoc doc,
		MemoryContext old_context)
{
	ModifyState *modify = info->ri_FdwState;
	const McdcForeignTable *table = modify->spec.table;

	if (doc != NULL && needs_result(info))
	{
		if (modify->row_decoder == NULL)
		{
			McdcRowSpec spec;

			MemoryContextSwitchTo(modify->context);
			spec = mcdc_make_table_row_spec(table, modify->spec.connection->user_id);
			modify->row_decoder = mcdc_row_decoder_create(&spec);
			MemoryContextSwitchTo(modify->row_context);
		}
		ExecClearTuple(slot);
		memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts);
		mcdc_decode_row(
			modify->row_decoder, doc,
			&(McdcRowMetadata){.database = table->selector.database.text,
							   .collection = table->selector.collection.text},
			slot->tts_values, slot->tts_isnull);
		ExecStoreVirtualTuple(slot);
	}
	else
		MemoryContextReset(modify->row_context);
	MemoryContextSwitchTo(old_context);
	return slot;
}

TupleTableSlot *
mcdc_exec_insert(EState *estate, ResultRelInfo *info, TupleTableSlot *slot,
				 TupleTableSlot *plan_slot)
{
	ModifyState *modify = info->ri_FdwState;
	McdcTuple row = make_sink_row(estate, info, slot, modify->insert_modes);
	MemoryContext old_context = begin_row(modify);
	McdcDoc doc;

	if (modify->skips_conflicts)
		mcdc_sink_insert_if_absent(modify->sink, &row, 1, &doc);
	else if (modify->spec.key != NIL)
		doc = mcdc_sink_upsert(modify->sink, &row, needs_result(info));
	else
		doc = mcdc_sink_insert(modify->sink, &row);
	end_row(info, slot, doc, old_context);
	return doc == NULL && modify->skips_conflicts ? NULL : slot;
}

/*
 * The sink buffers rows itself. Executor batches are needed only for ON CONFLICT, where
 * the executor must be told which rows were inserted.
 */
int
mcdc_get_insert_batch_size(ResultRelInfo *info)
{
	ModifyState *modify = info->ri_FdwState;

	if (modify == NULL || !modify->skips_conflicts || has_triggers(info) ||
		needs_result(info))
		return 1;
	return mcdc_insert_batch_enable(
		&modify->insert_batch,
		(int) mcdc_get_option_int(modify->spec.table->options,
								  MCDC_OPT_SINK_FLUSH_MAX_ROWS),
		modify->context);
}

TupleTableSlot **
mcdc_exec_batch_insert(EState *estate, ResultRelInfo *info, TupleTableSlot **slots,
					   TupleTableSlot **plan_slots, int *count)
{
	ModifyState *modify = info->ri_FdwState;
	MemoryContext old_context = begin_row(modify);
	McdcTuple *rows = palloc(sizeof(McdcTuple) * *count);
	McdcDoc *docs = palloc(sizeof(McdcDoc) * *count);
	TupleTableSlot **inserted = palloc(sizeof(TupleTableSlot *) * *count);
	int row_count = *count;

	for (int i = 0; i < row_count; i++)
		rows[i] = make_sink_row(estate, info, slots[i], modify->insert_modes);
	mcdc_sink_insert_if_absent(modify->sink, rows, row_count, docs);
	mcdc_insert_batch_resize(
		&modify->insert_batch, row_count,
		(int64) MemoryContextMemAllocated(modify->row_context, true));
	*count = 0;
	for (int i = 0; i < row_count; i++)
	{
		if (docs[i] != NULL)
			inserted[(*count)++] = slots[i];
	}
	MemoryContextSwitchTo(old_context);
	return inserted;
}

TupleTableSlot *
mcdc_exec_update(EState *estate, ResultRelInfo *info, TupleTableSlot *slot,
				 TupleTableSlot *plan_slot)
{
	ModifyState *modify = info->ri_FdwState;
	McdcTuple row = make_sink_row(estate, info, slot, modify->update_modes);
	MemoryContext old_context = begin_row(modify);
	McdcDoc doc = mcdc_sink_update(
		modify->sink, mcdc_row_identity_get_document(plan_slot, modify->identity_attno),
		&row);

	end_row(info, slot, doc, old_context);
	return doc ? slot : NULL;
}

TupleTableSlot *
mcdc_exec_delete(EState *estate, ResultRelInfo *info, TupleTableSlot *slot,
				 TupleTableSlot *plan_slot)
{
	ModifyState *modify = info->ri_FdwState;
	MemoryContext old_context = begin_row(modify);
	McdcDoc old_doc = mcdc_row_identity_get_document(plan_slot, modify->identity_attno);
	bool deleted = mcdc_sink_delete(modify->sink, old_doc);

	end_row(info, slot, deleted ? old_doc : NULL, old_context);
	return deleted ? slot : NULL;
}

void
mcdc_end_modify(EState *estate, ResultRelInfo *info)
{
	ModifyState *modify = info->ri_FdwState;
	MemoryContext old_context;

	if (modify != NULL)
		unregister_modify(modify);
	if (modify == NULL || modify->sink == NULL)
		return;
	old_context = begin_row(modify);
	mcdc_cache_track_write(modify->spec.table);
	mcdc_sink_finish(modify->sink);
	MemoryContextSwitchTo(old_context);
}

void
mcdc_explain_modify(ModifyTableState *state, ResultRelInfo *info, List *fdw_private,
					int subplan_index, ExplainState *es)
{
	const McdcForeignTable *table = mcdc_load_foreign_table(info->ri_RelationDesc);

	ExplainPropertyText("MongoDB Collection",
						psprintf("%s.%s", table->selector.database.text,
								 table->selector.collection.text),
						es);
}

void
mcdc_exec_truncate(List *relations, DropBehavior behavior, bool restart_sequences)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB truncate", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	ListCell *cell;

	foreach(cell, relations)
		mcdc_require_writable(mcdc_load_foreign_table(lfirst(cell)));
	foreach(cell, relations)
	{
		McdcSinkSpec spec = make_sink_spec(lfirst(cell), GetUserId());
		McdcSink *sink;

		stop_buffering(spec.table, false, spec.command);
		sink = mcdc_sink_create(&spec);
		if (mcdc_strategy_applies_deletes(spec.table->options))
			mcdc_sink_truncate(sink);
		else
			ereport(
				NOTICE,
				errmsg("foreign table \"%s\" ignores deletes, and was not truncated",
					   RelationGetRelationName((Relation) lfirst(cell))));
		mcdc_cache_track_write(spec.table);
		mcdc_sink_finish(sink);
	}
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
}
