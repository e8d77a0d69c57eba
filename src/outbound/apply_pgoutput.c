/*
 * apply_pgoutput.c
 *		Reads pgoutput messages, and decides which tables each change applies to.
 */
#include "postgres.h"

#include "catalog/partition.h"
#include "executor/spi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "outbound/apply_internal.h"

#define LARGE_MESSAGE_BYTES (1024 * 1024)

static bool
is_in_default_partition(Oid relid)
{
	ListCell *cell;

	foreach(cell, get_partition_ancestors(relid))
	{
		if (get_default_partition_oid(lfirst_oid(cell)) == relid)
			return true;
		relid = lfirst_oid(cell);
	}
	return false;
}

/* Replaces the RelationMaps of "relation". */
static void
apply_relation_message(McdcApplyContext *context, const LogicalRepRelation *relation)
{
	MemoryContext old_context = MemoryContextSwitchTo(context->memory_context);
	ListCell *cell;

	foreach(cell, context->relation_maps)
	{
		if (((RelationMap *) lfirst(cell))->relid == relation->remoteid)
			context->relation_maps =
				foreach_delete_current(context->relation_maps, cell);
	}
	foreach(cell, context->apply_states)
	{
		McdcTableApplyState *apply_state = lfirst(cell);
		List *columns = apply_state->mapping->attributes;
		RelationMap *map;

		if (!list_member_oid(apply_state->mapping->tree_relids, relation->remoteid))
			continue;
		map = palloc(sizeof(RelationMap));
		*map = (RelationMap){relation->remoteid, apply_state,
							 palloc(sizeof(int) * list_length(columns)),
							 is_in_default_partition(relation->remoteid)};
		for (int i = 0; i < list_length(columns); i++)
		{
			const McdcMappedAttribute *column = list_nth(columns, i);
			const char *name = column->target->name;
			int tuple_index = relation->natts - 1;

			while (tuple_index >= 0 &&
				   strcmp(relation->attnames[tuple_index], name) != 0)
				tuple_index--;
			map->tuple_indexes[i] = tuple_index;
			if (column->is_key &&
				(tuple_index < 0 || !bms_is_member(tuple_index, relation->attkeys)))
				map->lacks_key = true;
		}
		context->relation_maps = lappend(context->relation_maps, map);
	}
	MemoryContextSwitchTo(old_context);
}

/* Applying a transaction again would expose documents of two different times. */
static bool
is_already_applied(const McdcApplyContext *context,
				   const McdcTableApplyState *apply_state)
{
	return apply_state->lease != NULL &&
		   context->commit_lsn < apply_state->lease->progress.applied_lsn;
}

/* Returns whether the current transaction is invisible to the table's last copy. */
static bool
should_apply_transaction(const McdcApplyContext *context,
						 const McdcTableApplyState *apply_state)
{
	const McdcCopySnapshot *copy_snapshot = &apply_state->copy_snapshot;

	return !apply_state->needs_copy &&
		   context->commit_lsn >= copy_snapshot->start_lsn &&
		   (context->commit_lsn >= copy_snapshot->end_lsn ||
			XidInMVCCSnapshot(context->xid, copy_snapshot->snapshot));
}

static void
apply_change(McdcApplyContext *context, Oid relid, const LogicalRepTupleData *new_tuple,
			 const LogicalRepTupleData *old_tuple)
{
	ListCell *cell;

	Assert(TransactionIdIsValid(context->xid));
	Assert(new_tuple != NULL || old_tuple != NULL);
	context->current_tuples[0] = new_tuple;
	context->current_tuples[1] = old_tuple;
	foreach(cell, context->relation_maps)
	{
		const RelationMap *map = lfirst(cell);

		if (map->relid != relid || is_already_applied(context, map->apply_state))
			continue;
		context->current_map = map;
		if (!should_apply_transaction(context, map->apply_state))
		{
			if (!map->apply_state->replays_missing_rows ||
				map->apply_state->needs_copy || map->lacks_key || new_tuple == NULL)
				continue;
			mcdc_replay_if_row_missing(context, map, new_tuple, old_tuple);
		}
		else if (map->lacks_key)
			context->stats.needs_copy = map->apply_state->needs_copy = true;
		else if (map->apply_state->visit_key != NULL)
		{
			mcdc_visit_key(map, new_tuple, old_tuple);
			mcdc_visit_key(map, old_tuple, NULL);
		}
		else
			mcdc_write_change(context, map, new_tuple, old_tuple);
		context->stats.change_count++;
	}
	context->current_map = NULL;
	context->current_tuples[0] = context->current_tuples[1] = NULL;
}

static void
apply_truncate(McdcApplyContext *context, List *relids)
{
	ListCell *cell;

	foreach(cell, context->apply_states)
	{
		McdcTableApplyState *apply_state = lfirst(cell);
		List *untruncated_relids =
			list_difference_oid(apply_state->mapping->tree_relids, relids);

		if (is_already_applied(context, apply_state) ||
			!should_apply_transaction(context, apply_state) ||
			!apply_state->mapping->applies_deletes ||
			list_length(untruncated_relids) ==
				list_length(apply_state->mapping->tree_relids))
			continue;
		context->stats.change_count++;

		/*
		 * The documents of a single partition cannot be identified, so truncating only
		 * some leaf partitions needs a new copy.
		 */
		while (untruncated_relids != NIL &&
			   get_rel_relkind(llast_oid(untruncated_relids)) ==
				   RELKIND_PARTITIONED_TABLE)
			untruncated_relids = list_delete_last(untruncated_relids);
		if (untruncated_relids == NIL && apply_state->visit_key == NULL)
			mcdc_sink_truncate(apply_state->sink);
		else
			context->stats.needs_copy = apply_state->needs_copy = true;
	}
}

/*
 * Sets the next insert of "context" after a delete from "relid".  The WAL has such a
 * pair for a row that moves to another partition.
 */
static void
peek_at_next_insert(McdcApplyContext *context, Oid relid)
{
	int64 offset = mcdc_wal_reader_tell(context->reader);
	StringInfoData message;
	int type;

	context->next_insert_relid = InvalidOid;
	if (!context->may_move_documents)
		return;
	do
	{
		mcdc_wal_reader_next_message(context->reader, &message);
		type = pq_getmsgbyte(&message);
		if (type == LOGICAL_REP_MSG_INSERT)
			context->next_insert_relid =
				logicalrep_read_insert(&message, &context->next_insert_tuple);
		else if (type == LOGICAL_REP_MSG_RELATION)
		{
			const LogicalRepRelation *relation = logicalrep_read_rel(&message);

			if (relation->remoteid == relid)
				break;
			apply_relation_message(context, relation);
		}
	} while (type == LOGICAL_REP_MSG_RELATION || type == LOGICAL_REP_MSG_TYPE);
	if (context->next_insert_relid == relid)
		context->next_insert_relid = InvalidOid;
	mcdc_wal_reader_seek(context->reader, offset);
}

static void
apply_message(McdcApplyContext *context, StringInfo message)
{
	LogicalRepBeginData begin;
	LogicalRepCommitData commit;
	LogicalRepTupleData new_tuple;
	LogicalRepTupleData old_tuple;
	bool has_old_tuple;
	bool cascade;
	bool restart;
	Oid relid;

	switch (pq_getmsgbyte(message))
	{
		case LOGICAL_REP_MSG_BEGIN:
			logicalrep_read_begin(message, &begin);
			context->xid = begin.xid;
			context->commit_lsn = begin.final_lsn;
			context->stats.last_commit_time = begin.committime;
			break;
		case LOGICAL_REP_MSG_COMMIT:
			logicalrep_read_commit(message, &commit);
			context->xid = InvalidTransactionId;
			context->stats.end_lsn = commit.end_lsn;
			break;
		case LOGICAL_REP_MSG_RELATION:
			apply_relation_message(context, logicalrep_read_rel(message));
			break;
		case LOGICAL_REP_MSG_INSERT:
			apply_change(context, logicalrep_read_insert(message, &new_tuple),
						 &new_tuple, NULL);
			break;
		case LOGICAL_REP_MSG_UPDATE:
			relid =
				logicalrep_read_update(message, &has_old_tuple, &old_tuple, &new_tuple);
			apply_change(context, relid, &new_tuple, has_old_tuple ? &old_tuple : NULL);
			break;
		case LOGICAL_REP_MSG_DELETE:
			relid = logicalrep_read_delete(message, &old_tuple);
			peek_at_next_insert(context, relid);
			apply_change(context, relid, NULL, &old_tuple);
			break;
		case LOGICAL_REP_MSG_TRUNCATE:
			apply_truncate(context,
						   logicalrep_read_truncate(message, &cascade, &restart));
			break;
		default:
			/* Origin and type messages need no action. */
			break;
	}
}

/*
 * No RelationMap is kept between ranges.  Each starts with a cache reset, after which
 * pgoutput sends its relation messages again.
 */
McdcApplyContext *
mcdc_begin_apply(McdcWalReader *reader, List *apply_states)
{
	McdcApplyContext *context;
	ListCell *cell;

	SPI_connect();
	context = palloc(sizeof(McdcApplyContext));
	*context = (McdcApplyContext){
		.apply_states = apply_states,
		.memory_context = CurrentMemoryContext,
		.row_context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB change",
											 ALLOCSET_DEFAULT_SIZES),
		.reader = reader};
	foreach(cell, apply_states)
	{
		McdcTableApplyState *apply_state = lfirst(cell);

		context->may_move_documents |=
			apply_state->mapping->key_extends_id &&
			list_length(apply_state->mapping->tree_relids) > 1;
		apply_state->fetch_plan = NULL;
		apply_state->needs_copy |= mcdc_wal_reader_publication_changed(
			reader, apply_state->mapping->source_relid,
			apply_state->copy_snapshot.start_lsn);
		context->stats.needs_copy |= apply_state->needs_copy;
	}
	return context;
}

static void
change_error_callback(void *arg)
{
	const McdcApplyContext *context = arg;
	const RelationMap *map = context->current_map;
	List *key_values = NIL;
	ListCell *cell;

	if (map == NULL || (map->apply_state->mapping->current_column == NULL &&
						!mcdc_sink_is_encoding_argument(map->apply_state->sink)))
		return;
	foreach(cell, map->apply_state->mapping->attributes)
	{
		int tuple_index = map->tuple_indexes[foreach_current_index(cell)];
		const LogicalRepTupleData *tuple =
			context->current_tuples
				[tuple_has_value(context->current_tuples[0], tuple_index) ? 0 : 1];

		if (((McdcMappedAttribute *) lfirst(cell))->is_key &&
			tuple_has_value(tuple, tuple_index))
			key_values = lappend(key_values, tuple->colvalues[tuple_index].data);
	}
	mcdc_add_row_error_context(map->apply_state->mapping, key_values);
}

static void
suspend_sink_flushes(const McdcApplyContext *context, bool suspend)
{
	ListCell *cell;

	foreach(cell, context->apply_states)
		mcdc_sink_suspend_flush(((McdcTableApplyState *) lfirst(cell))->sink, suspend);
}

bool
mcdc_apply_next_message(McdcApplyContext *context, bool is_atomic)
{
	ErrorContextCallback callback = {error_context_stack, change_error_callback,
									 context};
	StringInfoData message;

	CHECK_FOR_INTERRUPTS();
	mcdc_wal_reader_next_message(context->reader, &message);
	context->is_atomic = is_atomic;
	context->stats.message_bytes += message.len;

	/* The three copies of a large row are freed before a sink makes further ones. */
	if (message.len > LARGE_MESSAGE_BYTES)
		suspend_sink_flushes(context, true);
	error_context_stack = &callback;
	MemoryContextSwitchTo(context->row_context);
	apply_message(context, &message);
	MemoryContextSwitchTo(context->memory_context);
	MemoryContextReset(context->row_context);
	error_context_stack = callback.previous;
	if (message.len > LARGE_MESSAGE_BYTES)
	{
		mcdc_wal_reader_free_message(context->reader);
		suspend_sink_flushes(context, false);
	}
	return TransactionIdIsValid(context->xid);
}

const McdcPgoutputStats *
mcdc_get_apply_stats(const McdcApplyContext *context)
{
	return &context->stats;
}

void
mcdc_set_apply_savepoint(McdcApplyContext *context)
{
	context->stats.has_read_table = false;
	context->savepoint.offset = mcdc_wal_reader_tell(context->reader);
	context->savepoint.relation_maps = list_copy(context->relation_maps);
	context->savepoint.stats = context->stats;
}

void
mcdc_roll_back_to_apply_savepoint(McdcApplyContext *context)
{
	mcdc_wal_reader_seek(context->reader, context->savepoint.offset);
	context->relation_maps = list_copy(context->savepoint.relation_maps);
	context->stats = context->savepoint.stats;
}

McdcPgoutputStats
mcdc_end_apply(McdcApplyContext *context)
{
	McdcPgoutputStats stats = context->stats;

	SPI_finish();
	return stats;
}
