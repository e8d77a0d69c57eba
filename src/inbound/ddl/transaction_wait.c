/*
 * transaction_wait.c
 *		Finds the transactions that delay an online schema change.
 */
#include "postgres.h"

#include "access/nbtxlog.h"
#include "access/transam.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/pg_extension_d.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/procarray.h"

#include "base/compat.h"
#include "inbound/ddl/transaction_wait.h"
#include "sync/spi/spi_util.h"

/*
 * The longest time that queries and the change stream are blocked by a queued lock
 * request.
 */
#define QUEUED_LOCK_TIMEOUT_MS "100"

/* A lock request cancels autovacuum after this time. */
#define DEADLOCK_TIMEOUT_MS "10"

/*
 * The transactions with older snapshots are listed twice, because a transaction can
 * import a snapshot from a listed transaction.  Repeating that until the list is empty
 * might never end: while a long transaction has an XID, even new snapshots have an old
 * xmin.
 */
#define SNAPSHOT_LISTINGS 2

/* The statusFlags of the processes whose snapshots read no user table. */
#define IGNORED_PROCESS_FLAGS (PROC_IS_AUTOVACUUM | PROC_IN_VACUUM | PROC_IN_SAFE_IC)

static void
copy_transaction_set(McdcTransactionSet *to, McdcTransactionSet from,
					 MemoryContext context)
{
	size_t size = from.count * sizeof(VirtualTransactionId);

	if (to->vxids != NULL)
		pfree(to->vxids);
	*to = (McdcTransactionSet){
		memcpy(MemoryContextAlloc(context, size), from.vxids, size), from.count};
}

/*
 * Returns the PID of a transaction that is in both "a" and "b", or -1 if that
 * transaction has no process.  Returns 0 if there is no such transaction.
 */
static int
find_common_transaction(McdcTransactionSet a, McdcTransactionSet b)
{
	for (int i = 0; i < a.count; i++)
		for (int j = 0; j < b.count; j++)
			if (VirtualTransactionIdEquals(a.vxids[i], b.vxids[j]))
			{
				const PGPROC *process = get_virtual_transaction_process(a.vxids[i]);

				return process != NULL && process->pid != 0 ? process->pid : -1;
			}
	return 0;
}

static int
get_first_pid(const McdcSpiRow *row)
{
	return row ? mcdc_spi_get_int32(row, 0) : 0;
}

/*
 * Makes standbys cancel the snapshots in this database whose xmin is at most "xid", as
 * they do when VACUUM has removed rows.  The replay of this record type has no other
 * effect, and uses only the database of its relation.
 */
static void
log_snapshot_conflict(TransactionId xid)
{
	uint64 next_xid = U64FromFullTransactionId(ReadNextFullTransactionId());
	xl_btree_reuse_page record = {
		{MyDatabaseTableSpace, MyDatabaseId, InvalidOid},
		InvalidBlockNumber,
		FullTransactionIdFromU64(next_xid - (uint32) (next_xid - xid))};

	if (!XLogStandbyInfoActive())
		return;
	XLogBeginInsert();
	XLogRegisterData((char *) &record, SizeOfBtreeReusePage);
	(void) XLogInsert(RM_BTREE_ID, XLOG_BTREE_REUSE_PAGE);
}

int
mcdc_find_older_snapshot(McdcSnapshotWait *wait, MemoryContext context)
{
	McdcTransactionSet current;
	int pid;

	if (wait->listing_count == 0)
	{
		wait->limit_xmin = ReadNextTransactionId();
		TransactionIdRetreat(wait->limit_xmin);
	}
	current.vxids = GetCurrentVirtualXIDs(wait->limit_xmin, true, false,
										  IGNORED_PROCESS_FLAGS, &current.count);
	while ((pid = find_common_transaction(wait->holders, current)) == 0 &&
		   wait->listing_count < SNAPSHOT_LISTINGS)
	{
		copy_transaction_set(&wait->holders, current, context);
		wait->listing_count++;
	}
	if (pid != 0)
		return pid;
	pid = get_first_pid(mcdc_spi_query_row(
		"SELECT r.pid FROM pg_stat_replication r"
		" LEFT JOIN pg_replication_slots s ON s.active_pid = r.pid"
		" WHERE s.slot_type IS DISTINCT FROM 'logical'"
		" AND age(coalesce(r.backend_xmin, s.xmin)) >= age($1::text::xid)",
		(int64) wait->limit_xmin));
	if (pid == 0 && !wait->has_logged_conflict)
	{
		log_snapshot_conflict(wait->limit_xmin);
		wait->has_logged_conflict = true;
	}
	return pid;
}

/* Returns the other transactions that hold any lock on "relid" or its partitions. */
static McdcTransactionSet
list_lock_holders(Oid relid)
{
	McdcTransactionSet holders = {palloc(0)};
	ListCell *cell;

	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
	{
		VirtualTransactionId *vxids;
		LOCKTAG tag;
		int count;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, lfirst_oid(cell));
		vxids = GetLockConflicts(&tag, AccessExclusiveLock, &count);
		holders.vxids =
			repalloc(holders.vxids, (holders.count + count) * sizeof(*vxids));
		memcpy(holders.vxids + holders.count, vxids, count * sizeof(*vxids));
		holders.count += count;
		pfree(vxids);
	}
	return holders;
}

int
mcdc_find_running_dump(void)
{
	McdcTransactionSet snapshot_holders;
	int pid;

	/* A dump reads pg_extension before any table definition, and keeps that lock. */
	snapshot_holders.vxids =
		GetCurrentVirtualXIDs(InvalidTransactionId, true, false, IGNORED_PROCESS_FLAGS,
							  &snapshot_holders.count);
	pid = find_common_transaction(list_lock_holders(ExtensionRelationId),
								  snapshot_holders);
	if (pid != 0)
		return pid;

	/* Only its name reveals a dump that has not reached that query yet. */
	pgstat_clear_snapshot();
	return get_first_pid(
		mcdc_spi_query_row("SELECT pid FROM pg_stat_activity"
						   " WHERE datid = $1 AND application_name = 'pg_dump'",
						   MyDatabaseId));
}

void
mcdc_raise_table_in_use(Oid relid)
{
	ereport(
		ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
		errmsg("could not obtain lock on table %s", mcdc_get_qualified_name(relid)));
}

void
mcdc_lock_table_with_timeout(Oid relid, McdcTransactionSet *holders,
							 MemoryContext context)
{
	McdcTransactionSet current = list_lock_holders(relid);

	if (find_common_transaction(*holders, current) != 0)
		mcdc_raise_table_in_use(relid);
	copy_transaction_set(holders, current, context);
	mcdc_set_local_guc("lock_timeout", QUEUED_LOCK_TIMEOUT_MS);
	mcdc_set_local_guc("deadlock_timeout", DEADLOCK_TIMEOUT_MS);
	LockRelationOid(relid, AccessExclusiveLock);
	(void) find_all_inheritors(relid, AccessExclusiveLock, NULL);
}

/*
 * PROC_IN_SAFE_IC means that the snapshots of a backend are not used to read other
 * tables.  It has no effect on VACUUM.
 */
void
mcdc_ignore_own_snapshots(bool ignore)
{
	LWLockAcquire(ProcArrayLock, LW_EXCLUSIVE);
	if (ignore)
		MyProc->statusFlags |= PROC_IN_SAFE_IC;
	else
		MyProc->statusFlags &= ~PROC_IN_SAFE_IC;
	ProcGlobal->statusFlags[MyProc->pgxactoff] = MyProc->statusFlags;
	LWLockRelease(ProcArrayLock);
}

int
mcdc_find_blocking_process(int pid, bool *is_ignored)
{
	int blocking_pid =
		get_first_pid(mcdc_spi_query_row("SELECT unnest(pg_blocking_pids($1))", pid));
	const PGPROC *process = BackendPidGetProc(blocking_pid);

	*is_ignored = process != NULL && (process->statusFlags & PROC_IN_SAFE_IC) != 0;
	return blocking_pid;
}

bool
mcdc_blocks_other_process(int pid)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM pg_locks WHERE NOT granted AND locktype = 'relation'"
		" AND $1 = ANY (pg_blocking_pids(pid))",
		pid);
}
