/*
 * relation_writer.c
 *		Writes one relation through the executor, as logical replication does.
 *
 * Constraints, indexes, generated columns and row triggers work as they do for an
 * INSERT, UPDATE or DELETE, but no statement is planned or started for each row.
 */
#include "postgres.h"

#include "access/attmap.h"
#include "access/hio.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "commands/trigger.h"
#include "executor/nodeModifyTable.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "inbound/apply/deferred_unique.h"
#include "inbound/apply/relation_writer.h"
#include "inbound/target/target_triggers.h"
#include "inbound/target/validate_target.h"

/* Returns the number in the writer's relation of the root's attribute "attnum". */
static AttrNumber
map_attnum(const McdcRelationWriter *writer, AttrNumber attnum)
{
	return writer->attnums ? writer->attnums[attnum - 1] : attnum;
}

/*
 * Returns the mapped columns except _id.  An update recomputes the generated columns
 * that depend on them.
 */
static Bitmapset *
get_updated_columns(const McdcRelationWriter *writer)
{
	const McdcColumnMapping *mapping = writer->mapping;
	Bitmapset *updated = NULL;

	for (int i = 0; i < mapping->ncolumns; i++)
		if (&mapping->columns[i] != mcdc_get_mapped_id_column(mapping))
			updated =
				bms_add_member(updated, map_attnum(writer, mapping->columns[i].attnum) -
											FirstLowInvalidHeapAttributeNumber);
	return updated;
}

static bool
index_has_column(const McdcRelationWriter *writer, Form_pg_index form,
				 const McdcColumn *column)
{
	for (int i = 0; i < form->indnkeyatts; i++)
		if (form->indkey.values[i] == map_attnum(writer, column->attnum))
			return true;
	return false;
}

/* Returns true if "index" can reject a row because of another document or element. */
static bool
can_conflict_across_keys(const McdcRelationWriter *writer, Relation index)
{
	Form_pg_index form = index->rd_index;
	const McdcColumnMapping *mapping = writer->mapping;
	bool has_row_key =
		index_has_column(writer, form, mcdc_get_mapped_id_column(mapping));

	for (int i = 0; i < mapping->index_count; i++)
		has_row_key &= index_has_column(writer, form, mapping->index_columns[i]);
	return form->indisexclusion || (form->indisunique && !has_row_key);
}

static void
open_indexes(McdcRelationWriter *writer, bool defer_unique_checks)
{
	ResultRelInfo *info = writer->result_info;

	ExecOpenIndices(info, false);
	writer->defers_check = palloc(info->ri_NumIndices * sizeof(bool));
	for (int i = 0; i < info->ri_NumIndices; i++)
		writer->defers_check[i] =
			defer_unique_checks &&
			can_conflict_across_keys(writer, info->ri_IndexRelationDescs[i]);
}

McdcRelationWriter *
mcdc_relation_writer_open(Relation relation, Relation root,
						  const McdcColumnMapping *mapping,
						  BulkInsertState bulk_insert_state, bool defer_unique_checks)
{
	McdcRelationWriter *writer = palloc0(sizeof(McdcRelationWriter));
	RangeTblEntry *entry = makeNode(RangeTblEntry);

	writer->relation = relation;
	writer->context = CurrentMemoryContext;
	writer->mapping = mapping;
	writer->bulk_insert_state = bulk_insert_state;
	writer->root_relid = RelationGetRelid(root);
	writer->root_natts = RelationGetNumberOfAttributes(root);
	if (relation != root)
		writer->attnums = build_attrmap_by_name(RelationGetDescr(relation),
												RelationGetDescr(root), false)
							  ->attnums;

	entry->rtekind = RTE_RELATION;
	entry->relid = RelationGetRelid(relation);
	entry->relkind = relation->rd_rel->relkind;
	entry->rellockmode = RowExclusiveLock;

	writer->estate = CreateExecutorState();
	mcdc_init_range_table(writer->estate, entry, get_updated_columns(writer));
	writer->estate->es_snapshot = GetActiveSnapshot();
	writer->estate->es_output_cid = GetCurrentCommandId(true);

	/* write_error.c identifies the running trigger by its instrumentation timer. */
	writer->estate->es_instrument = INSTRUMENT_TIMER;
	writer->result_info = makeNode(ResultRelInfo);
	InitResultRelInfo(writer->result_info, relation, 1, NULL, INSTRUMENT_TIMER);

	/*
	 * Triggers that cannot fire, such as the write protection triggers, must add no
	 * per-row overhead.
	 */
	if (!mcdc_has_replica_row_trigger(relation))
		writer->result_info->ri_TrigDesc = NULL;
	writer->has_new_row_triggers = mcdc_has_user_new_row_trigger(relation);
	mcdc_init_generated_columns(writer->result_info, writer->estate);
	writer->estate->es_opened_result_relations = list_make1(writer->result_info);
	EvalPlanQualInit(&writer->epq_state, writer->estate, NULL, NIL, -1, NIL);
	writer->old_slot = table_slot_create(relation, &writer->estate->es_tupleTable);
	writer->new_slot = table_slot_create(relation, &writer->estate->es_tupleTable);
	if (entry->relkind == RELKIND_RELATION)
		open_indexes(writer, defer_unique_checks);
	return writer;
}

void
mcdc_relation_writer_close(McdcRelationWriter *writer)
{
	Assert(writer->buffered_count == 0);
	if (writer->scan != NULL)
	{
		index_endscan(writer->scan);
		index_close(writer->index, NoLock);
	}
	EvalPlanQualEnd(&writer->epq_state);
	ExecResetTupleTable(writer->estate->es_tupleTable, false);

	/* This also closes the indexes and the relations that triggers have opened. */
	ExecCloseResultRelations(writer->estate);
	FreeExecutorState(writer->estate);
	table_close(writer->relation, NoLock);
}

/* Stores "row" in "slot", in the attribute order of the writer's relation. */
static TupleTableSlot *
store_row(const McdcRelationWriter *writer, McdcRowValues row, TupleTableSlot *slot)
{
	ExecClearTuple(slot);
	if (writer->attnums == NULL)
	{
		memcpy(slot->tts_values, row.values, writer->root_natts * sizeof(Datum));
		memcpy(slot->tts_isnull, row.nulls, writer->root_natts * sizeof(bool));
		return ExecStoreVirtualTuple(slot);
	}
	memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts);
	for (int i = 0; i < writer->root_natts; i++)
	{
		if (writer->attnums[i] == InvalidAttrNumber)
			continue;
		slot->tts_values[writer->attnums[i] - 1] = row.values[i];
		slot->tts_isnull[writer->attnums[i] - 1] = row.nulls[i];
	}
	return ExecStoreVirtualTuple(slot);
}

TupleTableSlot *
mcdc_relation_writer_fill_slot(McdcRelationWriter *writer, McdcRowValues row)
{
	return store_row(writer, row, writer->new_slot);
}

/* Returns a copy of the row in old_slot, in the attribute order of the root. */
static McdcRowValues
copy_old_row(const McdcRelationWriter *writer)
{
	TupleDesc descriptor = RelationGetDescr(writer->relation);
	McdcRowValues row = mcdc_make_null_row(writer->root_natts);
	McdcRowValues local_row =
		writer->attnums ? mcdc_make_null_row(descriptor->natts) : row;

	heap_deform_tuple(ExecCopySlotHeapTuple(writer->old_slot), descriptor,
					  local_row.values, local_row.nulls);
	for (int i = 0; writer->attnums != NULL && i < writer->root_natts; i++)
	{
		if (writer->attnums[i] == InvalidAttrNumber)
			continue;
		row.values[i] = local_row.values[writer->attnums[i] - 1];
		row.nulls[i] = local_row.nulls[writer->attnums[i] - 1];
	}
	return row;
}

/* Starts the scan of the key index that all searches of "writer" reuse. */
static void
begin_index_scan(McdcRelationWriter *writer)
{
	const McdcColumnMapping *mapping = writer->mapping;
	bool is_unique;
	Oid index = mcdc_find_key_index(writer->relation, mapping, &is_unique);

	if (!OidIsValid(index))
		mcdc_report_missing_key_index(writer->relation, mapping);
	writer->index = index_open(index, RowExclusiveLock);
	for (int i = 0; i < mapping->key_count; i++)
	{
		Oid type = writer->index->rd_opcintype[i];
		Oid equality_operator = get_opfamily_member(writer->index->rd_opfamily[i], type,
													type, BTEqualStrategyNumber);

		ScanKeyEntryInitialize(&writer->scan_keys[i], 0, (AttrNumber) (i + 1),
							   BTEqualStrategyNumber, InvalidOid,
							   writer->index->rd_indcollation[i],
							   get_opcode(equality_operator), (Datum) 0);
		for (int j = 0; j < mapping->key_count; j++)
			if (map_attnum(writer, mapping->key_columns[j]->attnum) ==
				writer->index->rd_index->indkey.values[i])
				writer->key_order[i] = j;
	}
	writer->scan =
		index_beginscan(writer->relation, writer->index, writer->estate->es_snapshot,
						NULL, mapping->key_count, 0);
}

List *
mcdc_relation_writer_find(McdcRelationWriter *writer, const Datum *key, bool is_unique,
						  List *rows)
{
	/* Memory that the scan allocates must outlive the caller's per-key context. */
	MemoryContext old_context = MemoryContextSwitchTo(writer->context);
	int nkeys = writer->mapping->key_count;

	if (writer->scan == NULL)
		begin_index_scan(writer);
	for (int i = 0; i < nkeys; i++)
		writer->scan_keys[i].sk_argument = key[writer->key_order[i]];
	index_rescan(writer->scan, writer->scan_keys, nkeys, NULL, 0);
	while (index_getnext_slot(writer->scan, ForwardScanDirection, writer->old_slot))
	{
		McdcStoredRow *stored;

		MemoryContextSwitchTo(old_context);
		stored = palloc(sizeof(McdcStoredRow));
		*stored = (McdcStoredRow){RelationGetRelid(writer->relation),
								  writer->old_slot->tts_tid, copy_old_row(writer)};
		rows = lappend(rows, stored);
		if (is_unique)
			break;
		MemoryContextSwitchTo(writer->context);
	}
	MemoryContextSwitchTo(old_context);
	return rows;
}

/*
 * Computes the generated columns of "slot" and checks its constraints, as the executor
 * does for "command" after the BEFORE triggers.
 */
static void
prepare_new_tuple(McdcRelationWriter *writer, TupleTableSlot *slot, CmdType command)
{
	TupleConstr *constraints = RelationGetDescr(writer->relation)->constr;

	if (constraints != NULL && constraints->has_generated_stored)
		ExecComputeStoredGenerated(writer->result_info, writer->estate, slot, command);
	writer->current_slot = slot;
	if (constraints != NULL)
		ExecConstraints(writer->result_info, slot, writer->estate);
	writer->current_slot = NULL;

	/* A routed row satisfies the partition constraint, unless a trigger changed it. */
	if (writer->relation->rd_rel->relispartition &&
		(writer->attnums == NULL || writer->has_new_row_triggers))
		(void) ExecPartitionCheck(writer->result_info, slot, writer->estate, true);
}

static void
defer_unique_check(const McdcRelationWriter *writer)
{
	McdcDeferredCheck check = {.target_relid = writer->root_relid,
							   .relid = RelationGetRelid(writer->relation),
							   .index_oid = RelationGetRelid(writer->current_index),
							   .tid = writer->current_slot->tts_tid,
							   .key_count = writer->mapping->key_count};

	for (int i = 0; i < check.key_count; i++)
		check.key_attnums[i] =
			map_attnum(writer, writer->mapping->key_columns[i]->attnum);
	mcdc_defer_unique_check(&check);
}

/*
 * Inserts the index entries of the stored tuple in "slot".  The executor is given one
 * index at a time, so that an error can name it.
 */
static void
insert_index_entries(McdcRelationWriter *writer, TupleTableSlot *slot, bool is_update,
					 bool only_summarizing)
{
	ResultRelInfo *info = writer->result_info;
	Relation *indexes = info->ri_IndexRelationDescs;
	IndexInfo **index_infos = info->ri_IndexRelationInfo;
	int index_count = info->ri_NumIndices;

	writer->current_slot = slot;
	info->ri_NumIndices = 1;
	for (int i = 0; i < index_count; i++)
	{
		writer->current_index = indexes[i];
		info->ri_IndexRelationDescs = &indexes[i];
		info->ri_IndexRelationInfo = &index_infos[i];
		if (ExecInsertIndexTuples(info, slot, writer->estate, is_update,
								  writer->defers_check[i], NULL, NIL,
								  only_summarizing) != NIL)
			defer_unique_check(writer);
	}
	info->ri_NumIndices = index_count;
	info->ri_IndexRelationDescs = indexes;
	info->ri_IndexRelationInfo = index_infos;
	writer->current_index = NULL;
	writer->current_slot = NULL;
}

void
mcdc_relation_writer_flush(McdcRelationWriter *writer)
{
	BulkInsertState bulk_insert_state = writer->bulk_insert_state;

	if (writer->buffered_count == 0)
		return;
	table_multi_insert(writer->relation, writer->buffer, writer->buffered_count,
					   writer->estate->es_output_cid, 0, bulk_insert_state);
	for (int i = 0; i < writer->buffered_count; i++)
	{
		insert_index_entries(writer, writer->buffer[i], false, false);
		ExecClearTuple(writer->buffer[i]);
	}
	writer->buffered_count = 0;
	if (bulk_insert_state != NULL)
		ReleaseBulkInsertStatePin(bulk_insert_state);
}

static TupleTableSlot *
get_next_buffer_slot(McdcRelationWriter *writer)
{
	if (writer->buffered_count == MCDC_MAX_BUFFERED_ROWS)
		mcdc_relation_writer_flush(writer);
	if (writer->buffer[writer->buffered_count] == NULL)
	{
		MemoryContext old_context = MemoryContextSwitchTo(writer->context);

		/* A copied descriptor is not reference counted, so slots need not pin it. */
		if (writer->buffer_descriptor == NULL)
			writer->buffer_descriptor =
				CreateTupleDescCopyConstr(RelationGetDescr(writer->relation));
		writer->buffer[writer->buffered_count] = ExecAllocTableSlot(
			&writer->estate->es_tupleTable, writer->buffer_descriptor,
			table_slot_callbacks(writer->relation));
		MemoryContextSwitchTo(old_context);
	}
	return writer->buffer[writer->buffered_count++];
}

static void
insert_with_triggers(McdcRelationWriter *writer, TupleTableSlot *slot)
{
	ResultRelInfo *info = writer->result_info;
	bool is_skipped;

	writer->current_slot = slot;
	is_skipped = info->ri_TrigDesc->trig_insert_before_row &&
				 !ExecBRInsertTriggers(writer->estate, info, slot);
	writer->current_slot = NULL;
	if (is_skipped)
		return;
	prepare_new_tuple(writer, slot, CMD_INSERT);
	simple_table_tuple_insert(writer->relation, slot);
	insert_index_entries(writer, slot, false, false);
	ExecARInsertTriggers(writer->estate, info, slot, NIL, NULL);
}

void
mcdc_relation_writer_insert(McdcRelationWriter *writer, McdcRowValues row)
{
	if (writer->result_info->ri_TrigDesc != NULL)
		insert_with_triggers(writer, mcdc_relation_writer_fill_slot(writer, row));
	else
		prepare_new_tuple(writer, store_row(writer, row, get_next_buffer_slot(writer)),
						  CMD_INSERT);
}

bool
mcdc_relation_writer_try_update(McdcRelationWriter *writer, ItemPointerData tid,
								McdcRowValues row)
{
	TupleTableSlot *slot;
	TU_UpdateIndexes update_indexes;
	TM_FailureData failure;
	LockTupleMode mode;

	if (writer->result_info->ri_TrigDesc != NULL)
		return false;
	CheckCmdReplicaIdentity(writer->relation, CMD_UPDATE);
	slot = mcdc_relation_writer_fill_slot(writer, row);
	prepare_new_tuple(writer, slot, CMD_UPDATE);
	if (table_tuple_update(writer->relation, &tid, slot, writer->estate->es_output_cid,
						   writer->estate->es_snapshot, InvalidSnapshot, true, &failure,
						   &mode, &update_indexes) != TM_Ok)
		return false;
	if (update_indexes != TU_None)
		insert_index_entries(writer, slot, true,
							 updates_only_summarizing(update_indexes));
	return true;
}

bool
mcdc_relation_writer_try_delete(McdcRelationWriter *writer, ItemPointerData tid)
{
	TM_FailureData failure;

	if (writer->result_info->ri_TrigDesc != NULL)
		return false;
	CheckCmdReplicaIdentity(writer->relation, CMD_DELETE);
	return table_tuple_delete(writer->relation, &tid, writer->estate->es_output_cid,
							  writer->estate->es_snapshot, InvalidSnapshot, true,
							  &failure, false) == TM_Ok;
}

/* Users may update unmapped columns concurrently, so follow the update chain. */
void
mcdc_relation_writer_lock_row(McdcRelationWriter *writer, ItemPointerData tid,
							  LockTupleMode mode)
{
	TM_FailureData failure;

	if (table_tuple_lock(writer->relation, &tid, writer->estate->es_snapshot,
						 writer->old_slot, writer->estate->es_output_cid, mode,
						 LockWaitBlock, TUPLE_LOCK_FLAG_FIND_LAST_VERSION,
						 &failure) != TM_Ok)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("a row of table \"%s\" was deleted concurrently",
					   RelationGetRelationName(writer->relation)));
}

McdcRowValues
mcdc_relation_writer_copy_locked(const McdcRelationWriter *writer)
{
	return copy_old_row(writer);
}

void
mcdc_relation_writer_update_locked(McdcRelationWriter *writer, McdcRowValues row)
{
	ResultRelInfo *info = writer->result_info;
	TupleTableSlot *slot = mcdc_relation_writer_fill_slot(writer, row);
	ItemPointer tid = &writer->old_slot->tts_tid;
	TU_UpdateIndexes update_indexes;
	bool is_skipped;

	CheckCmdReplicaIdentity(writer->relation, CMD_UPDATE);
	writer->current_slot = slot;
	is_skipped = info->ri_TrigDesc != NULL &&
				 info->ri_TrigDesc->trig_update_before_row &&
				 !fire_before_update_triggers(writer->estate, &writer->epq_state, info,
											  tid, slot);
	writer->current_slot = NULL;
	if (is_skipped)
		return;
	prepare_new_tuple(writer, slot, CMD_UPDATE);
	simple_table_tuple_update(writer->relation, tid, slot, writer->estate->es_snapshot,
							  &update_indexes);
	if (update_indexes != TU_None)
		insert_index_entries(writer, slot, true,
							 updates_only_summarizing(update_indexes));
	ExecARUpdateTriggers(writer->estate, info, NULL, NULL, tid, NULL, slot, NIL, NULL,
						 false);
}

void
mcdc_relation_writer_delete_locked(McdcRelationWriter *writer)
{
	writer->current_slot = writer->result_info->ri_TrigDesc ? writer->old_slot : NULL;
	ExecSimpleRelationDelete(writer->result_info, writer->estate, &writer->epq_state,
							 writer->old_slot);
	writer->current_slot = NULL;
}
