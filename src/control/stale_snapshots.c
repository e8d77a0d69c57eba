/*
 * stale_snapshots.c
 *		Checks the snapshot of each query that starts after a call of wait().
 *
 * Neither a widening nor CREATE INDEX CONCURRENTLY waits for the snapshots of a backend
 * in wait().  The row versions that those snapshots see can be NULL in the new column,
 * and be missing from the new index.  A STABLE function in the calling statement, or in
 * an open cursor, can still start a query with such a snapshot.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "control/stale_snapshots.h"

static ExecutorStart_hook_type next_executor_start;
static bool is_checking;

/* Returns true if the catalog row "tuple" is too new for "snapshot".  Releases "tuple".
 */
static bool
is_newer_than_snapshot(HeapTuple tuple, Snapshot snapshot)
{
	TransactionId xmin;

	if (!HeapTupleIsValid(tuple))
		return false;
	xmin = HeapTupleHeaderGetXmin(tuple->t_data);
	ReleaseSysCache(tuple);
	return !TransactionIdIsCurrentTransactionId(xmin) &&
		   XidInMVCCSnapshot(xmin, snapshot);
}

static bool
is_altered_after_snapshot(Relation relation, Snapshot snapshot)
{
	ListCell *cell;

	for (int i = 0; i < RelationGetNumberOfAttributes(relation); i++)
		if (TupleDescAttr(RelationGetDescr(relation), i)->attisdropped &&
			is_newer_than_snapshot(
				SearchSysCache2(ATTNUM, ObjectIdGetDatum(RelationGetRelid(relation)),
								Int16GetDatum((int16) (i + 1))),
				snapshot))
			return true;
	foreach(cell, RelationGetIndexList(relation))
		if (is_newer_than_snapshot(
				SearchSysCache1(INDEXRELID, ObjectIdGetDatum(lfirst_oid(cell))),
				snapshot))
			return true;
	return false;
}

static void
check_query_snapshot(const QueryDesc *query)
{
	ListCell *cell;

	foreach(cell, query->plannedstmt->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);
		Relation relation;

		if (entry->rtekind != RTE_RELATION || entry->relkind != RELKIND_RELATION)
			continue;
		relation = table_open(entry->relid, AccessShareLock);
		if (is_altered_after_snapshot(relation, query->snapshot))
			ereport(
				ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg(
					"cannot read table \"%s\" with a snapshot that was taken before wait() returned",
					RelationGetRelationName(relation)),
				errdetail("A column or an index of the table has been replaced since."),
				errhint("Call wait() in a statement of its own."));
		table_close(relation, NoLock);
	}
}

static void
start_executor(QueryDesc *query, int flags)
{
	if (is_checking && query->snapshot != NULL &&
		query->snapshot->snapshot_type == SNAPSHOT_MVCC)
		check_query_snapshot(query);
	next_executor_start(query, flags);
}

static void
stop_checking(void *arg)
{
	is_checking = false;
}

void
mcdc_reject_stale_snapshots(void)
{
	static MemoryContextCallback callback = {.func = stop_checking};

	/* A session that never waits has no hook. */
	if (next_executor_start == NULL)
	{
		next_executor_start =
			ExecutorStart_hook ? ExecutorStart_hook : standard_ExecutorStart;
		ExecutorStart_hook = start_executor;
	}
	if (!is_checking)
		MemoryContextRegisterResetCallback(TopTransactionContext, &callback);
	is_checking = true;
}
