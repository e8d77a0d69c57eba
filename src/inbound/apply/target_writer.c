/*
 * target_writer.c
 *		Routes the rows of a target to the writers of its partitions.
 *
 * All writes of one writer form one command, which runs as the table's owner.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_inherits.h"
#include "commands/trigger.h"
#include "executor/execPartition.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "rewrite/rewriteHandler.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "inbound/apply/target_writer.h"
#include "inbound/apply/write_error.h"
#include "inbound/target/validate_target.h"
#include "sync/spi/spi_util.h"

/* A small change can read and rewrite a large value. */
#define MAX_UNFLUSHED_BYTES ((Size) 4 * 1024 * 1024)

/*
 * Without inserts to buffer, the row context is reset as soon as it outgrows its first
 * block.  Reusing that block avoids cache misses and page faults.
 */
#define ROW_BLOCK_BYTES ((Size) 64 * 1024)

struct McdcTargetWriter
{
	MemoryContext caller_context;
	MemoryContext context;
	MemoryContext row_context; /* reset by each flush */
	McdcSavedRole saved_role;
	const McdcColumnMapping *mapping;
	BulkInsertState bulk_insert_state;
	TupleDesc descriptor;
	bool key_is_unique;
	bool defers_unique_checks;
	int unflushed_key_count;
	bool has_unflushed_inserts;
	ExprState **defaults; /* by column; NULL if no column has a default */

	McdcRelationWriter *root;
	List *relation_writers; /* all that are open, including "root" */
	List *partitions;		/* the leaf partitions' writers, opened on demand */
	ModifyTableState *modify_state;
	PartitionTupleRouting *routing;
};

static McdcRelationWriter *
add_relation_writer(McdcTargetWriter *writer, Relation relation, Relation root)
{
	McdcRelationWriter *relation_writer = mcdc_relation_writer_open(
		relation, root, writer->mapping, writer->bulk_insert_state,
		writer->defers_unique_checks);

	writer->relation_writers = lappend(writer->relation_writers, relation_writer);
	return relation_writer;
}

/* Returns the writer for "relid", the target or a partition; opens it if necessary. */
static McdcRelationWriter *
get_relation_writer(McdcTargetWriter *writer, Oid relid)
{
	MemoryContext old_context;
	Relation relation;
	ListCell *cell;
	McdcRelationWriter *relation_writer;

	foreach(cell, writer->relation_writers)
		if (RelationGetRelid(((McdcRelationWriter *) lfirst(cell))->relation) == relid)
			return lfirst(cell);
	old_context = MemoryContextSwitchTo(writer->context);
	relation = table_open(relid, RowExclusiveLock);
	mcdc_validate_target_relkind(relation);
	relation_writer = add_relation_writer(writer, relation, writer->root->relation);
	MemoryContextSwitchTo(old_context);
	return relation_writer;
}

/* Compiles the default expressions of the columns that are not in the mapping. */
static void
prepare_defaults(McdcTargetWriter *writer)
{
	int natts = writer->descriptor->natts;
	bool *is_mapped = palloc0(natts * sizeof(bool));

	for (int i = 0; i < writer->mapping->ncolumns; i++)
		is_mapped[writer->mapping->columns[i].attnum - 1] = true;
	for (int i = 0; i < natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(writer->descriptor, i);
		Node *expression;

		if (is_mapped[i] || attribute->attisdropped || attribute->attgenerated ||
			(expression = build_column_default(writer->root->relation, i + 1)) == NULL)
			continue;
		if (writer->defaults == NULL)
			writer->defaults = palloc0(natts * sizeof(ExprState *));
		writer->defaults[i] =
			ExecInitExpr(expression_planner((Expr *) expression), NULL);
	}
}

/*
 * Begins the command.  Switches the role, the active snapshot and the memory context,
 * which close_writer() restores.
 */
static McdcTargetWriter *
open_writer(McdcTarget *target, BulkInsertState bulk_insert_state)
{
	Relation relation = table_open(target->relid, RowExclusiveLock);
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB target writer", ALLOCSET_DEFAULT_SIZES);
	McdcTargetWriter *writer =
		MemoryContextAllocZero(context, sizeof(McdcTargetWriter));

	mcdc_validate_target_relkind(relation);
	mcdc_validate_target_privileges(target, relation);
	writer->saved_role = mcdc_switch_role(relation->rd_rel->relowner);
	writer->mapping = mcdc_get_column_mapping(target);

	writer->caller_context = MemoryContextSwitchTo(context);
	writer->context = context;
	writer->row_context = AllocSetContextCreate(
		context, "MongoDB target rows", 0, ROW_BLOCK_BYTES, ALLOCSET_DEFAULT_MAXSIZE);
	writer->bulk_insert_state = bulk_insert_state;
	writer->defers_unique_checks = !target->config.mode->append_only;
	writer->descriptor = RelationGetDescr(relation);
	(void) mcdc_find_key_index(relation, writer->mapping, &writer->key_is_unique);
	writer->key_is_unique &= writer->mapping->index_count == 0;

	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	AfterTriggerBeginQuery();
	writer->root = add_relation_writer(writer, relation, relation);
	prepare_defaults(writer);
	if (relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
	{
		writer->modify_state = makeNode(ModifyTableState);
		writer->modify_state->ps.state = writer->root->estate;
		writer->modify_state->operation = CMD_INSERT;
		writer->modify_state->resultRelInfo = writer->modify_state->rootResultRelInfo =
			writer->root->result_info;
		writer->routing =
			ExecSetupPartitionTupleRouting(writer->root->estate, relation);
	}
	return writer;
}

const McdcColumnMapping *
mcdc_writer_get_mapping(const McdcTargetWriter *writer)
{
	return writer->mapping;
}

bool
mcdc_writer_key_is_unique(const McdcTargetWriter *writer)
{
	return writer->key_is_unique;
}

bool
mcdc_writer_has_new_row_triggers(McdcTargetWriter *writer, const McdcStoredRow *stored)
{
	return get_relation_writer(writer, stored->relid)->has_new_row_triggers;
}

/* Writes all buffered rows, and frees the memory that holds their values. */
static void
flush_writer(McdcTargetWriter *writer)
{
	ListCell *cell;

	foreach(cell, writer->relation_writers)
	{
		McdcRelationWriter *relation_writer = lfirst(cell);

		mcdc_relation_writer_flush(relation_writer);
		ResetPerTupleExprContext(relation_writer->estate);
	}
	MemoryContextReset(writer->row_context);
	writer->unflushed_key_count = 0;
	writer->has_unflushed_inserts = false;
}

MemoryContext
mcdc_writer_begin_key(McdcTargetWriter *writer)
{
	CHECK_FOR_INTERRUPTS();
	if (writer->unflushed_key_count == MCDC_MAX_BUFFERED_ROWS ||
		MemoryContextMemAllocated(writer->row_context, false) >
			(writer->has_unflushed_inserts ? MAX_UNFLUSHED_BYTES : ROW_BLOCK_BYTES))
	{
		MemoryContext old_context = MemoryContextSwitchTo(writer->row_context);

		flush_writer(writer);
		MemoryContextSwitchTo(old_context);
	}
	writer->unflushed_key_count++;
	return writer->row_context;
}

static void
close_writer(McdcTargetWriter *writer)
{
	ListCell *cell;

	if (writer->routing != NULL)
		ExecCleanupTupleRouting(writer->modify_state, writer->routing);
	foreach(cell, writer->relation_writers)
		mcdc_relation_writer_close(lfirst(cell));
	PopActiveSnapshot();
	mcdc_restore_role(writer->saved_role);
	MemoryContextSwitchTo(writer->caller_context);
	MemoryContextDelete(writer->context);
}

void
mcdc_run_with_target_writer(McdcTarget *target, BulkInsertState bulk_insert_state,
							McdcTargetWriterCallback callback, void *arg)
{
	McdcTargetWriter *writer = open_writer(target, bulk_insert_state);
	McdcWriteErrorContext error_context;

	mcdc_push_write_error_context(&error_context, target->relid, writer->mapping,
								  &writer->relation_writers);
	callback(writer, arg);
	MemoryContextSwitchTo(writer->row_context);
	flush_writer(writer);
	AfterTriggerEndQuery(writer->root->estate);
	error_context_stack = error_context.callback.previous;
	close_writer(writer);
}

McdcRowValues
mcdc_writer_make_null_row(McdcTargetWriter *writer)
{
	return mcdc_make_null_row(writer->descriptor->natts);
}

McdcRowValues
mcdc_writer_copy_row(McdcTargetWriter *writer, McdcRowValues row)
{
	int natts = writer->descriptor->natts;
	Datum *values = palloc(natts * (sizeof(Datum) + sizeof(bool)));

	return (McdcRowValues){memcpy(values, row.values, natts * sizeof(Datum)),
						   memcpy(values + natts, row.nulls, natts * sizeof(bool))};
}

bool *
mcdc_writer_make_column_flags(McdcTargetWriter *writer)
{
	return palloc0(writer->descriptor->natts * sizeof(bool));
}

/* Returns the writer of the partition for "row".  Raises an error if there is none. */
static McdcRelationWriter *
route_row(McdcTargetWriter *writer, McdcRowValues row)
{
	McdcRelationWriter *root = writer->root;
	ResultRelInfo *partition;

	if (writer->routing == NULL)
		return root;
	partition =
		ExecFindPartition(writer->modify_state, root->result_info, writer->routing,
						  mcdc_relation_writer_fill_slot(root, row), root->estate);
	return get_relation_writer(writer, RelationGetRelid(partition->ri_RelationDesc));
}

/*
 * Returns the child of "parent" that accepts the row in the virtual "slot", or
 * InvalidOid.  The partition key must consist of plain columns that are not NULL.
 */
static Oid
find_child_partition(PartitionDirectory directory, Relation parent,
					 TupleTableSlot *slot)
{
	PartitionKey partition_key = RelationGetPartitionKey(parent);
	PartitionDesc children = PartitionDirectoryLookup(directory, parent);
	PartitionBoundInfo bounds = children->boundinfo;
	Datum values[PARTITION_MAX_KEYS] = {0};
	bool nulls[PARTITION_MAX_KEYS] = {0};
	bool is_equal = false;
	int bound_index;
	int child;

	if (children->nparts == 0)
		return InvalidOid;
	for (int i = 0; i < partition_key->partnatts; i++)
		values[i] = slot->tts_values[partition_key->partattrs[i] - 1];
	if (partition_key->strategy == PARTITION_STRATEGY_HASH)
		bound_index = (int) (compute_partition_hash_value(
								 partition_key->partnatts, partition_key->partsupfunc,
								 partition_key->partcollation, values, nulls) %
							 bounds->nindexes);
	else if (partition_key->strategy == PARTITION_STRATEGY_RANGE)
		bound_index = partition_range_datum_bsearch(
						  partition_key->partsupfunc, partition_key->partcollation,
						  bounds, partition_key->partnatts, values, &is_equal) +
					  1;
	else
		bound_index = partition_list_bsearch(partition_key->partsupfunc,
											 partition_key->partcollation, bounds,
											 values[0], &is_equal);

	child = partition_key->strategy != PARTITION_STRATEGY_LIST || is_equal ?
				bounds->indexes[bound_index] :
				-1;
	if (child < 0)
		child = bounds->default_index;
	return child < 0 ? InvalidOid : children->oids[child];
}

/*
 * Returns the writer of the partition for "key", or NULL.  The key must have a unique
 * index, which implies that it includes every partition key column.
 *
 * ExecFindPartition() is not usable, because it raises an error if no partition
 * matches, and a document can be deleted after its partition has been dropped.
 */
static McdcRelationWriter *
find_partition_for_key(McdcTargetWriter *writer, const Datum *key)
{
	McdcRowValues row = mcdc_writer_make_null_row(writer);
	McdcRelationWriter *relation_writer = writer->root;

	for (int i = 0; i < writer->mapping->key_count; i++)
	{
		row.values[writer->mapping->key_columns[i]->attnum - 1] = key[i];
		row.nulls[writer->mapping->key_columns[i]->attnum - 1] = false;
	}
	while (relation_writer != NULL &&
		   relation_writer->relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
	{
		Oid child = find_child_partition(
			writer->root->estate->es_partition_directory, relation_writer->relation,
			mcdc_relation_writer_fill_slot(relation_writer, row));

		relation_writer = OidIsValid(child) ? get_relation_writer(writer, child) : NULL;
	}
	return relation_writer;
}

static void
open_all_partitions(McdcTargetWriter *writer)
{
	MemoryContext old_context = MemoryContextSwitchTo(writer->context);
	ListCell *cell;

	foreach(cell, find_all_inheritors(RelationGetRelid(writer->root->relation),
									  RowExclusiveLock, NULL))
		if (get_rel_relkind(lfirst_oid(cell)) != RELKIND_PARTITIONED_TABLE)
			writer->partitions = lappend(writer->partitions,
										 get_relation_writer(writer, lfirst_oid(cell)));
	MemoryContextSwitchTo(old_context);
}

List *
mcdc_writer_find(McdcTargetWriter *writer, const Datum *key)
{
	List *rows = NIL;
	ListCell *cell;

	if (writer->routing == NULL)
		return mcdc_relation_writer_find(writer->root, key, writer->key_is_unique, NIL);
	if (writer->key_is_unique)
	{
		McdcRelationWriter *relation_writer = find_partition_for_key(writer, key);

		return relation_writer ?
				   mcdc_relation_writer_find(relation_writer, key, true, NIL) :
				   NIL;
	}
	if (writer->partitions == NIL)
		open_all_partitions(writer);
	foreach(cell, writer->partitions)
		rows = mcdc_relation_writer_find(lfirst(cell), key, false, rows);
	return rows;
}

void
mcdc_writer_insert(McdcTargetWriter *writer, McdcRowValues row)
{
	Assert(writer->unflushed_key_count > 0);
	for (int i = 0; writer->defaults != NULL && i < writer->descriptor->natts; i++)
		if (writer->defaults[i] != NULL)
			row.values[i] = ExecEvalExpr(writer->defaults[i],
										 GetPerTupleExprContext(writer->root->estate),
										 &row.nulls[i]);
	writer->has_unflushed_inserts = true;
	mcdc_relation_writer_insert(route_row(writer, row), row);
}

/* Copies the columns flagged in "changed" from "row" to "old_row", and returns it. */
static McdcRowValues
merge_changed_columns(const McdcTargetWriter *writer, McdcRowValues old_row,
					  McdcRowValues row, const bool *changed)
{
	for (int i = 0; i < writer->descriptor->natts; i++)
	{
		if (!changed[i])
			continue;
		old_row.values[i] = row.values[i];
		old_row.nulls[i] = row.nulls[i];
	}
	return old_row;
}

void
mcdc_writer_update(McdcTargetWriter *writer, const McdcStoredRow *stored,
				   McdcRowValues row, const bool *changed)
{
	McdcRelationWriter *relation_writer = get_relation_writer(writer, stored->relid);
	McdcRowValues merged;
	McdcRelationWriter *destination;

	/*
	 * Free the values that expressions have detoasted, unless the same context holds
	 * the defaults of buffered rows.
	 */
	if (writer->defaults == NULL || relation_writer->buffered_count == 0)
		ResetPerTupleExprContext(relation_writer->estate);
	if (stored->row.values != NULL)
	{
		merged = merge_changed_columns(writer, stored->row, row, changed);
		if (route_row(writer, merged) == relation_writer &&
			mcdc_relation_writer_try_update(relation_writer, stored->tid, merged))
			return;
	}
	mcdc_relation_writer_lock_row(relation_writer, stored->tid,
								  LockTupleNoKeyExclusive);
	merged = merge_changed_columns(
		writer, mcdc_relation_writer_copy_locked(relation_writer), row, changed);
	destination = route_row(writer, merged);
	if (destination == relation_writer)
		mcdc_relation_writer_update_locked(relation_writer, merged);
	else
	{
		mcdc_relation_writer_delete_locked(relation_writer);
		writer->has_unflushed_inserts = true;
		mcdc_relation_writer_insert(destination, merged);
	}
}

void
mcdc_writer_delete(McdcTargetWriter *writer, const McdcStoredRow *stored)
{
	McdcRelationWriter *relation_writer = get_relation_writer(writer, stored->relid);

	if (mcdc_relation_writer_try_delete(relation_writer, stored->tid))
		return;
	mcdc_relation_writer_lock_row(relation_writer, stored->tid, LockTupleExclusive);
	mcdc_relation_writer_delete_locked(relation_writer);
}

bool
mcdc_writer_values_equal(const McdcTargetWriter *writer, AttrNumber attnum,
						 McdcRowValues a, McdcRowValues b)
{
	Form_pg_attribute attribute = TupleDescAttr(writer->descriptor, attnum - 1);

	if (a.nulls[attnum - 1] || b.nulls[attnum - 1])
		return a.nulls[attnum - 1] == b.nulls[attnum - 1];
	return datum_image_eq(a.values[attnum - 1], b.values[attnum - 1],
						  attribute->attbyval, attribute->attlen);
}
