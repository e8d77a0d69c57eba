/*
 * initial_copy.c
 *		Copies the rows of an outbound table to its collection.
 *
 * A copy reads one MVCC snapshot, and records which transactions that snapshot
 * includes, so that their changes are skipped in the WAL.  The same code performs a
 * resync.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "outbound/initial_copy.h"
#include "sync/catalog/captured_collections.h"
#include "sync/row_diff.h"
#include "sync/shmem.h"
#include "sync/spi/spi_util.h"

#define ROWS_PER_COUNTER_UPDATE 1000

typedef struct TableCopyState
{
	McdcTransactionWriter *writer;
	McdcLeaseSet *leases;
	McdcAttributeMapping *mapping;
	McdcSink *sink;
	MemoryContext row_context;
	bool collection_was_empty;
	McdcRowDiff *diff; /* of the keys, during delete_orphan_documents() */
	int64 row_count;

	/* For error messages, during scan_source() */
	const Datum *current_values;
} TableCopyState;

static TableCopyState
begin_copy(McdcTransactionWriter *writer, McdcLeaseSet *leases,
		   const McdcPublishedTable *table)
{
	Assert(table->apply_state.sink != NULL);
	return (TableCopyState){
		.writer = writer,
		.leases = leases,
		.mapping = table->apply_state.mapping,
		.sink = table->apply_state.sink,
		.row_context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB copied row",
											 ALLOCSET_DEFAULT_SIZES)};
}

static void
row_error_callback(void *arg)
{
	const TableCopyState *state = arg;
	List *key_values = NIL;
	ListCell *cell;

	if (state->mapping->current_column == NULL &&
		!mcdc_sink_is_encoding_argument(state->sink))
		return;
	foreach(cell, state->mapping->attributes)
	{
		const McdcMappedAttribute *column = lfirst(cell);
		Oid output_function_id;

		if (!column->is_key)
			continue;
		getTypeOutputInfo(column->source_type, &output_function_id, &(bool){false});
		key_values = lappend(
			key_values,
			OidOutputFunctionCall(output_function_id,
								  state->current_values[foreach_current_index(cell)]));
	}
	mcdc_add_row_error_context(state->mapping, key_values);
}

/* Calls "callback" with each row of "relid", the source or one of its partitions. */
static void
scan_source(TableCopyState *state, Oid relid,
			void (*callback)(const Datum *values, const bool *nulls, void *arg))
{
	ErrorContextCallback error_callback = {error_context_stack, row_error_callback,
										   state};

	error_context_stack = &error_callback;
	mcdc_scan_query_rows(mcdc_build_source_query(state->mapping, relid), callback,
						 state);
	error_context_stack = error_callback.previous;
}

static void
store_row(TableCopyState *state, const Datum *values, const bool *nulls)
{
	state->current_values = values;
	mcdc_store_source_row(state->mapping, values, nulls);
}

/* The label of the entry is "doc" itself, by which delete_if_extra() deletes it. */
static void
add_document_key(McdcDoc doc, void *arg)
{
	const TableCopyState *state = arg;

	(void) mcdc_renew_leases(state->leases, false);
	mcdc_row_diff_add(state->diff, MCDC_SIDE_TARGET,
					  mcdc_sink_hash_key(state->sink, doc), 0, doc,
					  (int) mcdc_doc_size(doc));
}

static void
add_row_key(const Datum *values, const bool *nulls, void *arg)
{
	TableCopyState *state = arg;
	McdcDoc key;

	(void) mcdc_renew_leases(state->leases, false);
	store_row(state, values, nulls);
	key = mcdc_sink_encode(state->sink, &state->mapping->row, true);
	mcdc_row_diff_add(state->diff, MCDC_SIDE_SOURCE,
					  mcdc_sink_hash_key(state->sink, key), 0, NULL, 0);
}

static void
delete_if_extra(McdcRowDifference difference, const char *label, int label_size,
				void *arg)
{
	TableCopyState *state = arg;
	MemoryContext old_context = MemoryContextSwitchTo(state->row_context);

	if (difference == MCDC_ROW_EXTRA)
		mcdc_sink_delete_document(state->sink, (McdcDoc) label);
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(state->row_context);
}

/*
 * Deletes the documents that have no source row, and all but one of those with the same
 * key.  This precedes the upserts, because such a document can hold a value of a unique
 * index that now belongs to another row.
 */
static void
delete_orphan_documents(TableCopyState *state)
{
	(void) mcdc_writer_begin(state->writer, false);
	state->diff = mcdc_row_diff_create();
	mcdc_sink_scan_documents(state->sink, true, add_document_key, state);
	scan_source(state, state->mapping->source_relid, add_row_key);
	mcdc_row_diff_report(state->diff, delete_if_extra, state);
	mcdc_row_diff_end(state->diff);

	/* Wait for the deletes, so that no upsert matches a duplicate that is deleted. */
	(void) mcdc_writer_commit(state->writer, InvalidXLogRecPtr, InvalidXLogRecPtr);
}

static void
stage_row(const Datum *values, const bool *nulls, void *arg)
{
	TableCopyState *state = arg;

	if (mcdc_writer_get_failure(state->writer) != MCDC_GROUP_NOT_FAILED)
		return;
	store_row(state, values, nulls);
	(void) mcdc_sink_upsert(state->sink, &state->mapping->row, false);
}

/*
 * Writes the rows whose documents have other values in a unique index, in one MongoDB
 * transaction, because they may have exchanged them.  If that fails, the rows are
 * written one by one like all others, which reports any violation.
 */
static void
copy_changed_unique_values(TableCopyState *state, const McdcPublishedTable *table)
{
	if (mcdc_writer_begin(state->writer, true) &&
		mcdc_writer_stage_table(state->writer, &table->apply_state, true))
		scan_source(state, state->mapping->source_relid, stage_row);
	if (mcdc_writer_commit(state->writer, table->apply_state.copy_snapshot.end_lsn,
						   InvalidXLogRecPtr))
		return;
	if (mcdc_writer_get_failure(state->writer) == MCDC_GROUP_TRANSIENT_ERROR)
		mcdc_writer_raise_failure(state->writer);
	mcdc_writer_roll_back(state->writer);
}

static void
copy_row(const Datum *values, const bool *nulls, void *arg)
{
	TableCopyState *state = arg;
	McdcAttributeMapping *mapping = state->mapping;
	MemoryContext old_context = MemoryContextSwitchTo(state->row_context);
	ListCell *cell;

	store_row(state, values, nulls);
	if (state->collection_was_empty)
		(void) mcdc_sink_insert(state->sink, &mapping->row);
	else
	{
		/*
		 * Write only the columns that differ.  This is safe because each key occurs
		 * once, so no pending write can make the fetched document stale.
		 */
		foreach(cell, mapping->attributes)
		{
			const McdcMappedAttribute *column = lfirst(cell);

			if (!column->is_key && !mapping->maps_whole_document)
				mapping->write_modes[column->target->attnum - 1] =
					MCDC_COLUMN_IF_CHANGED;
		}
		(void) mcdc_sink_upsert(state->sink, &mapping->row, false);
	}
	MemoryContextSwitchTo(old_context);
	MemoryContextReset(state->row_context);
	if (++state->row_count % ROWS_PER_COUNTER_UPDATE == 0)
		mcdc_add_to_counters(state->leases->sync->id,
							 (McdcSyncCounters){.records = ROWS_PER_COUNTER_UPDATE});
}

/*
 * Waits for the transactions that hold a write lock on the source.  One that began
 * before the table was published may be missing from the slot, and one whose commit
 * record is written may not yet be visible to a new snapshot.
 */
static void
wait_for_writers(const McdcAttributeMapping *mapping)
{
	List *lock_tags = NIL;
	ListCell *cell;

	foreach(cell, mapping->tree_relids)
	{
		LOCKTAG *tag = palloc(sizeof(LOCKTAG));

		LockRelationOid(lfirst_oid(cell), AccessShareLock);
		SET_LOCKTAG_RELATION(*tag, MyDatabaseId, lfirst_oid(cell));
		lock_tags = lappend(lock_tags, tag);
	}
	WaitForLockersMultiple(lock_tags, ShareLock, false);
}

/*
 * Returns a copy of "snapshot" in "context" that suffices for XidInMVCCSnapshot() on
 * top-level XIDs.  It is not registered, and so does not hold back vacuum.
 */
static Snapshot
copy_snapshot_xids(MemoryContext context, Snapshot snapshot)
{
	Size size = sizeof(TransactionId) * snapshot->xcnt;
	Snapshot copy = MemoryContextAlloc(context, sizeof(SnapshotData) + size);

	*copy = (SnapshotData){.xmin = snapshot->xmin,
						   .xmax = snapshot->xmax,
						   .xcnt = snapshot->xcnt,
						   .xip = (TransactionId *) (copy + 1)};
	if (size > 0)
		memcpy(copy->xip, snapshot->xip, size);
	return copy;
}

/* Pops the snapshot of the copy, waits for its writes, and updates the catalog. */
static void
finish_copy(TableCopyState *state, McdcPublishedTable *table)
{
	PopActiveSnapshot();
	(void) mcdc_writer_commit(state->writer, InvalidXLogRecPtr, InvalidXLogRecPtr);
	mcdc_add_to_counters(
		state->leases->sync->id,
		(McdcSyncCounters){.records = state->row_count % ROWS_PER_COUNTER_UPDATE});
	if (table->resync_pending)
		mcdc_catalog_set_outbound_copy_count(table->id, state->row_count);
	mcdc_record_completed_copy(table);
}

void
mcdc_copy_published_table(McdcTransactionWriter *writer, McdcLeaseSet *leases,
						  McdcPublishedTable *table)
{
	TableCopyState state = begin_copy(writer, leases, table);
	McdcCopySnapshot *copy_snapshot = &table->apply_state.copy_snapshot;

	copy_snapshot->start_lsn = GetXLogInsertRecPtr();
	wait_for_writers(state.mapping);
	PushActiveSnapshot(GetLatestSnapshot());
	copy_snapshot->snapshot =
		copy_snapshot_xids(GetMemoryChunkContext(table), GetActiveSnapshot());

	/*
	 * Flush asynchronous commits: MongoDB must not get a row that a crash could undo.
	 */
	copy_snapshot->end_lsn = mcdc_flush_wal();

	mcdc_sink_ensure_key_index(state.sink);
	state.collection_was_empty =
		mcdc_write_target_is_empty(mcdc_sink_get_write_target(state.sink));
	if (!state.collection_was_empty && state.mapping->applies_deletes)
		delete_orphan_documents(&state);
	if (!state.collection_was_empty)
		copy_changed_unique_values(&state, table);
	(void) mcdc_writer_begin(writer, false);
	scan_source(&state, state.mapping->source_relid, copy_row);
	finish_copy(&state, table);
}

/* Their changes in the WAL are applied again afterwards, which is idempotent. */
void
mcdc_copy_new_partitions(McdcTransactionWriter *writer, McdcLeaseSet *leases,
						 McdcPublishedTable *table)
{
	TableCopyState state = begin_copy(writer, leases, table);
	ListCell *cell;

	PushActiveSnapshot(GetLatestSnapshot());
	(void) mcdc_flush_wal();
	(void) mcdc_writer_begin(writer, false);
	foreach(cell, table->new_partitions)
		scan_source(&state, lfirst_oid(cell), copy_row);
	finish_copy(&state, table);
}
