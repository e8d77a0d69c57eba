/*
 * deferred_unique.c
 *		Rechecks the index entries that conflicted when a sync inserted them.
 *
 * A sync writes only the last version of each document, in key order, so a value that
 * moves between documents can temporarily be in two rows.  As for a DEFERRABLE
 * constraint, the entry is inserted anyway and checked again before the commit.  No
 * other transaction sees the duplicate, and each row is updated in place.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "inbound/apply/deferred_unique.h"

/* The McdcDeferredChecks of this transaction, in TopTransactionContext. */
static List *queued_checks;

/* An index, and what is needed to search it for the conflicts of a row. */
typedef struct IndexChecker
{
	Relation relation;
	Relation index;
	IndexInfo *info;
	const Oid *operator_functions;
	const uint16 *strategies;
	EState *estate;
	TupleTableSlot *slots[2];	  /* the row, and one that may conflict with it */
	Datum values[INDEX_MAX_KEYS]; /* the index entry of slots[0] */
	bool nulls[INDEX_MAX_KEYS];
} IndexChecker;

/* Returns false if the index of "check" has been dropped in the meantime. */
static bool
open_checker(IndexChecker *checker, const McdcDeferredCheck *check)
{
	if (!OidIsValid(IndexGetRelation(check->index_oid, true)))
		return false;
	checker->relation = table_open(check->relid, RowExclusiveLock);
	checker->index = index_open(check->index_oid, RowExclusiveLock);
	checker->info = BuildIndexInfo(checker->index);
	checker->operator_functions = checker->info->ii_ExclusionProcs;
	checker->strategies = checker->info->ii_ExclusionStrats;
	if (checker->operator_functions == NULL)
	{
		BuildSpeculativeIndexInfo(checker->index, checker->info);
		checker->operator_functions = checker->info->ii_UniqueProcs;
		checker->strategies = checker->info->ii_UniqueStrats;
	}
	for (int i = 0; i < lengthof(checker->slots); i++)
		checker->slots[i] =
			table_slot_create(checker->relation, &checker->estate->es_tupleTable);
	return true;
}

static void
form_index_entry(IndexChecker *checker, TupleTableSlot *slot, Datum *values,
				 bool *nulls)
{
	GetPerTupleExprContext(checker->estate)->ecxt_scantuple = slot;
	FormIndexDatum(checker->info, slot, checker->estate, values, nulls);
}

/*
 * Fetches the live version of the row "tid" into slots[0], following HOT updates.
 * Returns false if there is none.  Any other update has queued a separate check.
 */
static bool
fetch_live_row(IndexChecker *checker, ItemPointerData tid)
{
	IndexFetchTableData *fetch;
	bool call_again = false;
	bool found;

	/* A table rewrite, which verifies the indexes itself, may have removed the page. */
	if (ItemPointerGetBlockNumber(&tid) >= RelationGetNumberOfBlocks(checker->relation))
		return false;
	fetch = table_index_fetch_begin(checker->relation);
	found = table_index_fetch_tuple(fetch, &tid, SnapshotSelf, checker->slots[0],
									&call_again, NULL);
	table_index_fetch_end(fetch);
	return found;
}

/* Returns true if slots[1], which a lossy index scan has returned, is a conflict. */
static bool
recheck_operators(IndexChecker *checker)
{
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];

	form_index_entry(checker, checker->slots[1], values, nulls);
	for (int i = 0; i < checker->info->ii_NumIndexKeyAttrs; i++)
		if (nulls[i] ||
			!DatumGetBool(OidFunctionCall2Coll(checker->operator_functions[i],
											   checker->index->rd_indcollation[i],
											   values[i], checker->values[i])))
			return false;
	return true;
}

/*
 * Returns true, with that row in slots[1], if a row conflicts with slots[0].  Waits for
 * a transaction that is inserting or deleting such a row.
 */
static bool
find_conflicting_row(IndexChecker *checker)
{
	int key_count = checker->info->ii_NumIndexKeyAttrs;
	ScanKeyData keys[INDEX_MAX_KEYS];

	form_index_entry(checker, checker->slots[0], checker->values, checker->nulls);
	for (int i = 0; i < key_count; i++)
	{
		if (checker->nulls[i] && !checker->info->ii_NullsNotDistinct)
			return false;
		ScanKeyEntryInitialize(&keys[i],
							   checker->nulls[i] ? SK_ISNULL | SK_SEARCHNULL : 0,
							   (AttrNumber) (i + 1), checker->strategies[i], InvalidOid,
							   checker->index->rd_indcollation[i],
							   checker->operator_functions[i], checker->values[i]);
	}
	for (;;)
	{
		SnapshotData snapshot = {};
		IndexScanDesc scan;
		TransactionId blocker;
		bool found = false;

		InitDirtySnapshot(snapshot);
		scan = index_beginscan(checker->relation, checker->index, &snapshot, NULL,
							   key_count, 0);
		index_rescan(scan, keys, key_count, NULL, 0);
		while (!found &&
			   index_getnext_slot(scan, ForwardScanDirection, checker->slots[1]))
			found = !ItemPointerEquals(&checker->slots[0]->tts_tid,
									   &checker->slots[1]->tts_tid) &&
					(!scan->xs_recheck || recheck_operators(checker));
		index_endscan(scan);

		blocker = TransactionIdIsValid(snapshot.xmin) ? snapshot.xmin : snapshot.xmax;
		if (!found || !TransactionIdIsValid(blocker))
			return found;
		XactLockTableWait(blocker, checker->relation, &checker->slots[1]->tts_tid,
						  XLTW_InsertIndexUnique);
	}
}

static McdcUniqueConflict *
describe_conflict(IndexChecker *checker, const McdcDeferredCheck *check)
{
	McdcUniqueConflict *conflict = palloc(sizeof(McdcUniqueConflict));
	int key_count = check->key_count;

	Assert(key_count <= MCDC_MAX_KEY_COLUMNS);
	*conflict =
		(McdcUniqueConflict){.check = *check,
							 .is_exclusion = checker->index->rd_index->indisexclusion,
							 .value_text = BuildIndexValueDescription(
								 checker->index, checker->values, checker->nulls)};
	conflict->check.tid = checker->slots[0]->tts_tid;
	for (int row = 0; row < lengthof(checker->slots); row++)
	{
		for (int i = 0; i < key_count; i++)
		{
			Form_pg_attribute attribute = TupleDescAttr(
				RelationGetDescr(checker->relation), check->key_attnums[i] - 1);
			bool isnull;
			Datum value = slot_getattr(checker->slots[row], attribute->attnum, &isnull);
			Oid output_function;
			bool is_varlena;

			conflict->has_null_key |= isnull;
			if (!isnull)
				conflict->keys[row][i] =
					datumCopy(value, attribute->attbyval, attribute->attlen);
			if (i < key_count - 1)
				continue;
			getTypeOutputInfo(attribute->atttypid, &output_function, &is_varlena);
			conflict->id_texts[row] =
				isnull ? "NULL" : OidOutputFunctionCall(output_function, value);
		}
	}
	return conflict;
}

/* Returns the conflict of "check", or NULL if it passes. */
static McdcUniqueConflict *
run_check(const McdcDeferredCheck *check)
{
	IndexChecker checker = {.estate = CreateExecutorState()};
	MemoryContext old_context = MemoryContextSwitchTo(checker.estate->es_query_cxt);
	McdcUniqueConflict *conflict = NULL;

	if (open_checker(&checker, check))
	{
		bool has_conflict =
			fetch_live_row(&checker, check->tid) && find_conflicting_row(&checker);

		MemoryContextSwitchTo(old_context);
		if (has_conflict)
			conflict = describe_conflict(&checker, check);
		ExecResetTupleTable(checker.estate->es_tupleTable, false);
		index_close(checker.index, NoLock);
		table_close(checker.relation, NoLock);
	}
	MemoryContextSwitchTo(old_context);
	FreeExecutorState(checker.estate);
	return conflict;
}

static void
enqueue_check(McdcDeferredCheck *check)
{
	MemoryContext old_context = MemoryContextSwitchTo(TopTransactionContext);

	queued_checks = lappend(queued_checks, check);
	MemoryContextSwitchTo(old_context);
}

void
mcdc_run_deferred_unique_checks(Oid target_relid, McdcConflictCallback callback,
								void *arg)
{
	Relation target = table_open(target_relid, RowExclusiveLock);
	List *checks = queued_checks;
	McdcSavedRole saved_role;
	ListCell *cell;

	/* Index expressions must be evaluated as the table's owner. */
	saved_role = mcdc_switch_role(target->rd_rel->relowner);
	table_close(target, NoLock);
	queued_checks = NIL;
	foreach(cell, checks)
	{
		McdcDeferredCheck *check = lfirst(cell);
		const McdcUniqueConflict *conflict;

		CHECK_FOR_INTERRUPTS();
		if (check->target_relid != target_relid)
			enqueue_check(check);
		else if ((conflict = run_check(check)) != NULL)
		{
			enqueue_check(check);
			callback(conflict, arg);
		}
		else
			pfree(check);
	}
	list_free(checks);
	mcdc_restore_role(saved_role);
}

void
mcdc_report_unique_conflict(const McdcUniqueConflict *conflict)
{
	const char *index_name = get_rel_name(conflict->check.index_oid);

	ereport(
		ERROR,
		errcode(conflict->is_exclusion ? ERRCODE_EXCLUSION_VIOLATION :
										 ERRCODE_UNIQUE_VIOLATION),
		conflict->is_exclusion ?
			errmsg("conflicting key value violates exclusion constraint \"%s\"",
				   index_name) :
			errmsg("duplicate key value violates unique constraint \"%s\"", index_name),
		errdetail("In table %s, key %s of _id %s conflicts with that of _id %s.",
				  mcdc_get_qualified_name(conflict->check.target_relid),
				  conflict->value_text ? conflict->value_text : "value",
				  conflict->id_texts[0], conflict->id_texts[1]),
		errhint("Change one of the documents in MongoDB, or drop the index."));
}

static void
report_conflict_callback(const McdcUniqueConflict *conflict, void *arg)
{
	mcdc_report_unique_conflict(conflict);
}

/*
 * Runs the remaining checks before commit, so that no transaction commits a duplicate.
 */
static void
handle_transaction_event(XactEvent event, void *arg)
{
	while (event == XACT_EVENT_PRE_COMMIT && queued_checks != NIL)
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		mcdc_run_deferred_unique_checks(
			((McdcDeferredCheck *) linitial(queued_checks))->target_relid,
			report_conflict_callback, NULL);
		PopActiveSnapshot();
	}
	queued_checks = NIL;
}

void
mcdc_defer_unique_check(const McdcDeferredCheck *check)
{
	static bool callback_registered;
	McdcDeferredCheck *copy =
		MemoryContextAlloc(TopTransactionContext, sizeof(McdcDeferredCheck));

	if (!callback_registered)
		RegisterXactCallback(handle_transaction_event, NULL);
	callback_registered = true;
	*copy = *check;
	enqueue_check(copy);
}

bool
mcdc_has_deferred_unique_checks(Oid target_relid)
{
	ListCell *cell;

	foreach(cell, queued_checks)
		if (((McdcDeferredCheck *) lfirst(cell))->target_relid == target_relid)
			return true;
	return false;
}
