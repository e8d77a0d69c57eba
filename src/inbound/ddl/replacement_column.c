/*
 * replacement_column.c
 *		Adds, fills and drops the replacement column of an online type change.
 *
 * A BEFORE ROW trigger computes the replacement from the original column in every new
 * row version.  That covers all writers, including users, and adds no overhead to a
 * table that is not being widened.  The existing rows are updated through the table
 * access method: their visible values do not change, so no trigger or constraint needs
 * to see the update.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type_d.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "base/subtransaction.h"
#include "inbound/ddl/replacement_column.h"
#include "inbound/ddl/transaction_wait.h"
#include "inbound/ddl/value_converter.h"
#include "sync/spi/spi_util.h"

/* The name of the trigger ends with this and the ID; see choose_trigger_name(). */
#define TRIGGER_TAG "~mongo_cdc_widening_"

#define BLOCKS_PER_SCAN 4
#define SWAP_LOCK_TIMEOUT_MS 20

/* The arguments of the trigger. */
enum
{
	ARG_COLUMN,
	ARG_REPLACEMENT,
	ARG_KEY_BSON_TYPE, /* for mcdc_get_value_converter(); empty unless for _id */
	ARG_COUNT
};

/* A column of one leaf table and its replacement. */
typedef struct ColumnPair
{
	int attnum;
	int replacement_attnum;
	const McdcValueConverter *converter;
} ColumnPair;

static char *
format_replacement_name(const McdcWideningRow *widening)
{
	return psprintf("_widening_%d", widening->id);
}

McdcColumnSwap
mcdc_make_column_swap(const McdcWideningRow *widening)
{
	return (McdcColumnSwap){.relid = widening->relid,
							.column_name = widening->column_name,
							.replacement_name = format_replacement_name(widening),
							.lock_timeout_ms = SWAP_LOCK_TIMEOUT_MS};
}

bool
mcdc_check_swap_result(const McdcColumnSwap *swap, McdcSwapResult result)
{
	if (result.status == MCDC_SWAP_LOCK_TIMEOUT)
		mcdc_raise_table_in_use(swap->relid);
	if (result.status == MCDC_SWAP_BLOCKED)
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("%s cannot be recreated: %s", result.blocker, result.reason),
			errhint("Drop or change %s, and call mongo_cdc.wait().", result.blocker));
	return result.status == MCDC_SWAP_OK;
}

/*
 * Fills "pair" from the arguments of "trigger" on a table with "descriptor".  Returns
 * false if they are not valid, as after a user has renamed or retyped a column.
 */
static bool
resolve_column_pair(const Trigger *trigger, TupleDesc descriptor, ColumnPair *pair)
{
	const char *key_bson_type;

	if (trigger->tgnargs != ARG_COUNT)
		return false;
	key_bson_type = trigger->tgargs[ARG_KEY_BSON_TYPE];
	pair->attnum = SPI_fnumber(descriptor, trigger->tgargs[ARG_COLUMN]);
	pair->replacement_attnum =
		SPI_fnumber(descriptor, trigger->tgargs[ARG_REPLACEMENT]);
	if (pair->attnum <= 0 || pair->replacement_attnum <= 0)
		return false;
	pair->converter = mcdc_get_value_converter(
		getBaseType(SPI_gettypeid(descriptor, pair->attnum)),
		SPI_gettypeid(descriptor, pair->replacement_attnum),
		mcdc_parse_bson_type(*key_bson_type ? key_bson_type : NULL));
	return pair->converter != NULL;
}

/*
 * Returns a copy of "tuple" in which the replacement column of "pair" is filled, or
 * "tuple" itself if that column already has the correct value.
 */
static HeapTuple
set_replacement(const ColumnPair *pair, TupleDesc descriptor, HeapTuple tuple)
{
	int attnum = pair->replacement_attnum;
	const FormData_pg_attribute *attribute = TupleDescAttr(descriptor, attnum - 1);
	bool isnull;
	bool stored_isnull;
	Datum value = heap_getattr(tuple, pair->attnum, descriptor, &isnull);
	Datum stored = heap_getattr(tuple, attnum, descriptor, &stored_isnull);

	/* The resync after a change to a narrower type moves such a value to "_extra". */
	if (!isnull)
		isnull = !mcdc_try_convert_value(pair->converter, value, &value);
	if (isnull == stored_isnull &&
		(isnull ||
		 datum_image_eq(value, stored, attribute->attbyval, attribute->attlen)))
		return tuple;
	return heap_modify_tuple_by_cols(tuple, descriptor, 1, &attnum, &value, &isnull);
}

PG_FUNCTION_INFO_V1(mcdc_fill_replacement_column);

Datum
mcdc_fill_replacement_column(PG_FUNCTION_ARGS)
{
	const TriggerData *data = (TriggerData *) fcinfo->context;
	TupleDesc descriptor;
	HeapTuple tuple;
	ColumnPair pair;

	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_BEFORE(data->tg_event) ||
		!TRIGGER_FIRED_FOR_ROW(data->tg_event) ||
		TRIGGER_FIRED_BY_DELETE(data->tg_event))
		ereport(
			ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			errmsg(
				"fill_replacement_column() must be fired BEFORE INSERT OR UPDATE FOR EACH ROW"));
	descriptor = RelationGetDescr(data->tg_relation);
	tuple = TRIGGER_FIRED_BY_UPDATE(data->tg_event) ? data->tg_newtuple :
													  data->tg_trigtuple;
	if (resolve_column_pair(data->tg_trigger, descriptor, &pair))
		tuple = set_replacement(&pair, descriptor, tuple);
	return PointerGetDatum(tuple);
}

static bool
is_fill_trigger(const Trigger *trigger)
{
	return strstr(trigger->tgname, TRIGGER_TAG) != NULL &&
		   trigger->tgnargs == ARG_COUNT;
}

/* Returns the trigger of "widening" on "relation", or NULL. */
static const Trigger *
find_trigger(const McdcWideningRow *widening, Relation relation)
{
	const char *name = format_replacement_name(widening);

	for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &relation->trigdesc->triggers[i];

		if (is_fill_trigger(trigger) &&
			strcmp(trigger->tgargs[ARG_REPLACEMENT], name) == 0)
			return trigger;
	}
	return NULL;
}

/* Returns the name of the trigger of "widening" on its table, or NULL. */
static const char *
find_trigger_name(const McdcWideningRow *widening)
{
	Relation relation = table_open(widening->relid, AccessShareLock);
	const Trigger *trigger = find_trigger(widening, relation);
	const char *name = trigger ? pstrdup(trigger->tgname) : NULL;

	table_close(relation, NoLock);
	return name;
}

/* Returns the name of the last other trigger of "relation" that can change a row, or
 * "". */
static const char *
find_last_before_trigger(Relation relation)
{
	const char *name = "";

	for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &relation->trigdesc->triggers[i];

		if (TRIGGER_FOR_ROW(trigger->tgtype) && TRIGGER_FOR_BEFORE(trigger->tgtype) &&
			!is_fill_trigger(trigger))
			name = trigger->tgname;
	}
	return name;
}

/*
 * Returns a name with which the trigger of "widening" fires after all triggers that can
 * change a row.  Triggers fire in the byte order of their names.
 */
static char *
choose_trigger_name(const McdcWideningRow *widening)
{
	char *prefix = pstrdup("");
	char *end;
	ListCell *cell;

	foreach(cell, find_all_inheritors(widening->relid, AccessShareLock, NULL))
	{
		Relation relation = table_open(lfirst_oid(cell), NoLock);

		if (strcmp(find_last_before_trigger(relation), prefix) > 0)
			prefix = pstrdup(find_last_before_trigger(relation));
		table_close(relation, NoLock);
	}

	/* Keep the name up to a character that the tag exceeds, or increment one. */
	for (end = prefix; (unsigned char) *end >= TRIGGER_TAG[0];)
	{
		int length = pg_encoding_mblen(GetDatabaseEncoding(), end);
		char original[MAX_MULTIBYTE_CHAR_LEN];

		memcpy(original, end, length);
		end += length;
		if (pg_database_encoding_character_incrementer()((unsigned char *) end - length,
														 length) &&
			pg_verifymbstr(end - length, length, true))
			break;
		memcpy(end - length, original, length);
	}
	return psprintf("%.*s" TRIGGER_TAG "%d", (int) (end - prefix), prefix,
					widening->id);
}

/*
 * Returns the target or a descendant of it that has no working trigger to fill the
 * replacement column of "widening", or is not a heap table.  Returns InvalidOid if
 * none.
 */
static Oid
find_table_without_replacement(const McdcWideningRow *widening)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(widening->relid, AccessShareLock, NULL))
	{
		Relation relation = table_open(lfirst_oid(cell), NoLock);
		const Trigger *trigger = find_trigger(widening, relation);
		ColumnPair pair;
		bool is_maintained =
			trigger != NULL && trigger->tgenabled == TRIGGER_FIRES_ALWAYS &&
			strcmp(trigger->tgname, find_last_before_trigger(relation)) > 0 &&
			resolve_column_pair(trigger, RelationGetDescr(relation), &pair) &&
			strcmp(trigger->tgargs[ARG_COLUMN], widening->column_name) == 0 &&
			(relation->rd_rel->relkind == RELKIND_PARTITIONED_TABLE ||
			 relation->rd_tableam == GetHeapamTableAmRoutine());

		table_close(relation, NoLock);
		if (!is_maintained)
			return lfirst_oid(cell);
	}
	return InvalidOid;
}

bool
mcdc_has_replacement_column(const McdcWideningRow *widening)
{
	return !OidIsValid(find_table_without_replacement(widening));
}

void
mcdc_add_replacement_column(const McdcWideningRow *widening, const McdcColumn *column)
{
	const char *table_name = mcdc_get_qualified_name(widening->relid);
	const char *name = format_replacement_name(widening);
	const char *trigger_name = quote_identifier(choose_trigger_name(widening));
	const char *key_bson_type =
		column->type == TEXTOID ? column->bson_type : widening->bson_type;
	Oid unsupported_relid;

	mcdc_drop_replacement_trigger(widening);
	if (get_attnum(widening->relid, name) == InvalidAttrNumber)
		mcdc_execute_sql("ALTER TABLE %s ADD %s %s", table_name, name,
						 format_type_be(widening->new_type));
	mcdc_execute_sql("CREATE TRIGGER %s BEFORE INSERT OR UPDATE ON %s FOR EACH ROW"
					 " EXECUTE FUNCTION mongo_cdc.fill_replacement_column(%s, %s, %s);"
					 "ALTER TABLE %s ENABLE ALWAYS TRIGGER %s",
					 trigger_name, table_name, quote_literal_cstr(column->name),
					 quote_literal_cstr(name),
					 quote_literal_cstr(mcdc_column_is_id(column) ? key_bson_type : ""),
					 table_name, trigger_name);
	CommandCounterIncrement();

	if (OidIsValid(unsupported_relid = find_table_without_replacement(widening)))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the rows of %s cannot be converted online",
					   mcdc_get_qualified_name(unsupported_relid)),
				errhint("Change the type with ALTER TABLE %s ALTER %s TYPE %s.",
						table_name, quote_identifier(column->name),
						format_type_be(widening->new_type)));
}

void
mcdc_drop_replacement_trigger(const McdcWideningRow *widening)
{
	const char *name = find_trigger_name(widening);

	if (name != NULL)
		mcdc_execute_sql("DROP TRIGGER %s ON %s", quote_identifier(name),
						 mcdc_get_qualified_name(widening->relid));
}

static void
drop_column(void *arg)
{
	const McdcColumnSwap *swap = arg;

	mcdc_execute_sql("ALTER TABLE %s DROP %s", mcdc_get_qualified_name(swap->relid),
					 swap->replacement_name);
}

/* Drops the replacement column of "swap", or keeps it for an object that uses it. */
static void
drop_column_unless_used(McdcColumnSwap *swap)
{
	ErrorData *error = mcdc_run_in_subtransaction(drop_column, swap);

	if (error == NULL)
		return;
	if (error->sqlerrcode != ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST)
		ReThrowError(error);
	ereport(
		WARNING, errcode(error->sqlerrcode),
		errmsg(
			"temporary column \"%s\" of %s is kept because other objects depend on it",
			swap->replacement_name, mcdc_get_qualified_name(swap->relid)),
		error->detail ? errdetail_internal("%s", error->detail) : 0,
		errhint("The column is no longer updated. Drop it with those objects."));
}

void
mcdc_drop_replacement_column(const McdcWideningRow *widening)
{
	McdcColumnSwap swap = mcdc_make_column_swap(widening);
	bool has_column =
		get_attnum(swap.relid, swap.replacement_name) != InvalidAttrNumber;
	McdcSavedRole saved_role;
	Relation relation;

	if (!has_column && find_trigger_name(widening) == NULL)
		return;
	relation = table_open(swap.relid, AccessExclusiveLock);
	saved_role = mcdc_switch_role(relation->rd_rel->relowner);
	table_close(relation, NoLock);

	mcdc_drop_replacement_trigger(widening);
	if (has_column && !mcdc_cancel_column_swap(&swap))
		mcdc_raise_table_in_use(swap.relid);
	if (has_column)
		drop_column_unless_used(&swap);
	mcdc_restore_role(saved_role);
}

/* The state for updating the rows of one leaf table. */
typedef struct FillState
{
	Relation relation;
	List *pairs;
	EState *estate;
	ResultRelInfo *result_info;
	TupleTableSlot *old_slot;
	TupleTableSlot *new_slot;
} FillState;

/*
 * Returns the ColumnPairs of all widenings of "relation", so that one update of a row
 * fills all of its replacement columns.
 */
static List *
list_column_pairs(Relation relation)
{
	List *pairs = NIL;

	for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &relation->trigdesc->triggers[i];
		ColumnPair *pair = palloc(sizeof(ColumnPair));

		if (is_fill_trigger(trigger) &&
			resolve_column_pair(trigger, RelationGetDescr(relation), pair))
			pairs = lappend(pairs, pair);
	}
	return pairs;
}

static FillState
begin_fill(Oid relid)
{
	Relation relation = table_open(relid, RowExclusiveLock);
	RangeTblEntry *entry = makeNode(RangeTblEntry);
	FillState state = {.relation = relation,
					   .pairs = list_column_pairs(relation),
					   .estate = CreateExecutorState(),
					   .result_info = makeNode(ResultRelInfo)};

	CheckCmdReplicaIdentity(relation, CMD_UPDATE);
	entry->rtekind = RTE_RELATION;
	entry->relid = relid;
	entry->relkind = RELKIND_RELATION;
	entry->rellockmode = RowExclusiveLock;
	mcdc_init_range_table(state.estate, entry, NULL);
	state.estate->es_snapshot = RegisterSnapshot(GetLatestSnapshot());
	state.estate->es_output_cid = GetCurrentCommandId(true);
	InitResultRelInfo(state.result_info, relation, 1, NULL, 0);
	ExecOpenIndices(state.result_info, false);
	state.old_slot = table_slot_create(relation, &state.estate->es_tupleTable);
	state.new_slot = table_slot_create(relation, &state.estate->es_tupleTable);
	return state;
}

static void
end_fill(FillState *state)
{
	ExecCloseIndices(state->result_info);
	ExecResetTupleTable(state->estate->es_tupleTable, false);
	UnregisterSnapshot(state->estate->es_snapshot);
	FreeExecutorState(state->estate);
	table_close(state->relation, NoLock);
	CommandCounterIncrement();
}

/* Updates the row in state->old_slot, unless its replacement columns are filled. */
static void
fill_row(FillState *state)
{
	EState *estate = state->estate;
	MemoryContext old_context = MemoryContextSwitchTo(GetPerTupleMemoryContext(estate));
	HeapTuple old_tuple = ExecFetchSlotHeapTuple(state->old_slot, false, NULL);
	HeapTuple tuple = old_tuple;
	TU_UpdateIndexes indexes;
	TM_FailureData failure;
	LockTupleMode mode;
	ListCell *cell;

	foreach(cell, state->pairs)
		tuple = set_replacement(lfirst(cell), RelationGetDescr(state->relation), tuple);
	MemoryContextSwitchTo(old_context);
	if (tuple != old_tuple)
	{
		ExecForceStoreHeapTuple(tuple, state->new_slot, false);

		/* After a concurrent update, the trigger has filled the new row version. */
		if (table_tuple_update(state->relation, &state->old_slot->tts_tid,
							   state->new_slot, estate->es_output_cid,
							   estate->es_snapshot, InvalidSnapshot, true, &failure,
							   &mode, &indexes) == TM_Ok &&
			indexes != TU_None)
			(void) ExecInsertIndexTuples(state->result_info, state->new_slot, estate,
										 true, false, NULL, NIL,
										 indexes == TU_Summarizing);
	}
	ResetPerTupleExprContext(estate);
}

/* Fills the rows in the blocks from "first_block" up to, but excluding, "end_block". */
static void
fill_blocks(FillState *state, BlockNumber first_block, BlockNumber end_block)
{
	ItemPointerData min_tid;
	ItemPointerData max_tid;
	TableScanDesc scan;

	ItemPointerSet(&min_tid, first_block, FirstOffsetNumber);
	ItemPointerSet(&max_tid, end_block - 1, MaxOffsetNumber);
	scan = table_beginscan_tidrange(state->relation, state->estate->es_snapshot,
									&min_tid, &max_tid);
	while (table_scan_getnextslot_tidrange(scan, ForwardScanDirection, state->old_slot))
		fill_row(state);
	table_endscan(scan);
}

/*
 * Returns the first leaf table of "relid" that "cursor" has not finished, or
 * InvalidOid.
 */
static Oid
find_unfilled_table(Oid relid, const McdcFillCursor *cursor)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(relid, AccessShareLock, NULL))
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_RELATION &&
			!list_member_oid(cursor->filled_relids, lfirst_oid(cell)))
			return lfirst_oid(cell);
	return InvalidOid;
}

bool
mcdc_fill_replacement_columns(Oid relid, McdcFillCursor *cursor,
							  MemoryContext cursor_context, int duration_ms)
{
	TimestampTz deadline =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), duration_ms);
	Oid leaf_relid = find_unfilled_table(relid, cursor);
	McdcFillCursor position = *cursor;
	FillState state;

	if (!OidIsValid(leaf_relid))
		return false;
	state = begin_fill(leaf_relid);

	/*
	 * Blocks that are added later hold only filled rows.  A rewrite such as VACUUM FULL
	 * moves the rows, and changes the relfilenode.
	 */
	if (position.relfilenode != state.relation->rd_rel->relfilenode)
	{
		position.relfilenode = state.relation->rd_rel->relfilenode;
		position.next_block = 0;
		position.end_block = RelationGetNumberOfBlocks(state.relation);
	}
	while (position.next_block < position.end_block)
	{
		BlockNumber end_block =
			position.next_block +
			Min(BLOCKS_PER_SCAN, position.end_block - position.next_block);

		CHECK_FOR_INTERRUPTS();
		fill_blocks(&state, position.next_block, end_block);
		position.next_block = end_block;
		if (GetCurrentTimestamp() >= deadline)
			break;
	}
	end_fill(&state);

	if (position.next_block == position.end_block)
	{
		MemoryContext old_context = MemoryContextSwitchTo(cursor_context);

		position = (McdcFillCursor){lappend_oid(position.filled_relids, leaf_relid)};
		MemoryContextSwitchTo(old_context);
	}
	*cursor = position;
	return true;
}
