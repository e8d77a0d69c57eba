/*
 * transaction_wait.h
 *		Waits for other transactions by polling, so that the sync keeps streaming.
 */
#ifndef MCDC_TRANSACTION_WAIT_H
#define MCDC_TRANSACTION_WAIT_H

#include "nodes/pg_list.h"
#include "storage/lock.h"

/* Transactions that were running at an earlier time.  A zeroed struct is empty. */
typedef struct McdcTransactionSet
{
	VirtualTransactionId *vxids;
	int count;
} McdcTransactionSet;

/* The state of mcdc_find_older_snapshot().  A zeroed struct is the start. */
typedef struct McdcSnapshotWait
{
	TransactionId limit_xmin;
	McdcTransactionSet holders;
	int listing_count;
	bool has_logged_conflict;
} McdcSnapshotWait;

/*
 * Returns the PID of a process with a snapshot that may not see all transactions that
 * had committed at the first call with "wait", or 0 if none remains.  For a standby
 * with hot_standby_feedback, that is its WAL sender.  On other standbys, such
 * snapshots get a recovery conflict.  wait->holders is allocated in
 * "context".
 */
extern int mcdc_find_older_snapshot(McdcSnapshotWait *wait, MemoryContext context);

/*
 * Returns the PID of a pg_dump that is connected to this database, or 0.  It reads the
 * table definitions with its snapshot but locks the tables later, so it would fail if a
 * column were renamed in between.
 */
extern int mcdc_find_running_dump(void);

/* Raises lock_not_available for the table "relid". */
[[noreturn]] extern void mcdc_raise_table_in_use(Oid relid);

/*
 * Acquires AccessExclusiveLock on "relid" and its partitions, or raises an error after
 * a short timeout.  Unlike polling, waiting in the lock queue succeeds even if short
 * queries continuously overlap, and cancels autovacuum.
 *
 * "holders", allocated in "context", stores the transactions that the last call waited
 * for.  While one of them holds its lock, this fails without waiting, so that a long
 * transaction delays other queries only once.
 */
extern void mcdc_lock_table_with_timeout(Oid relid, McdcTransactionSet *holders,
										 MemoryContext context);

/*
 * If "ignore" is true, exempts the snapshots of this backend from
 * mcdc_find_older_snapshot() and CREATE INDEX CONCURRENTLY, until the next call.
 * A backend that waits for an online type change would otherwise block it.  The caller
 * must keep those snapshots from reading the tables that are altered meanwhile.
 */
extern void mcdc_ignore_own_snapshots(bool ignore);

/*
 * Returns the PID of a process whose lock the process "pid" waits for, or 0.  Sets
 * *is_ignored if that process has called mcdc_ignore_own_snapshots().
 */
extern int mcdc_find_blocking_process(int pid, bool *is_ignored);

/* Returns true if a process waits for a table lock of the process "pid". */
extern bool mcdc_blocks_other_process(int pid);

#endif /* MCDC_TRANSACTION_WAIT_H */
