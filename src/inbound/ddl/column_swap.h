/*
 * column_swap.h
 *		Replaces a column by another column of its table, and recreates its dependents.
 *
 * This is the last part of an online ALTER COLUMN TYPE.  The caller adds the
 * replacement column, fills it, and from then on writes both columns.  It then calls
 * mcdc_prepare_column_swap(), which does everything that needs a table scan, and
 * mcdc_swap_columns(), which changes only the catalog.
 *
 * All state is in the system catalogs and is identified by name, so either function can
 * be repeated after a crash or a restore.  Both switch to the owner of each object
 * themselves: the caller must have checked that the table may be altered.
 */
#ifndef MCDC_COLUMN_SWAP_H
#define MCDC_COLUMN_SWAP_H

typedef struct McdcColumnSwap
{
	Oid relid;					  /* a plain or partitioned table */
	const char *column_name;	  /* the column to drop, whose name remains in use */
	const char *replacement_name; /* the column that takes that name */
	int lock_timeout_ms;		  /* how long to poll for the exclusive locks */
} McdcColumnSwap;

typedef enum McdcSwapStatus
{
	MCDC_SWAP_OK,
	MCDC_SWAP_LOCK_TIMEOUT, /* a relation is in use; try again later */
	MCDC_SWAP_NOT_PREPARED, /* call mcdc_prepare_column_swap() (again) */
	MCDC_SWAP_BLOCKED,		/* an object cannot be recreated */
} McdcSwapStatus;

/* The strings are set for MCDC_SWAP_BLOCKED, in the caller's memory context. */
typedef struct McdcSwapResult
{
	McdcSwapStatus status;
	char *blocker; /* the object, such as "materialized view public.totals" */
	char *reason;  /* why it cannot be recreated, in the style of an error message */
} McdcSwapResult;

/*
 * Tests "swap" without an exclusive lock or a table scan, in the caller's transaction.
 * Returns MCDC_SWAP_BLOCKED if a dependent object is of a kind that is never recreated,
 * MCDC_SWAP_NOT_PREPARED if mcdc_prepare_column_swap() has work to do, and otherwise
 * MCDC_SWAP_OK.  Only the swap itself finds a definition that rejects the new type.
 */
extern McdcSwapResult mcdc_check_column_swap(const McdcColumnSwap *swap);

/*
 * Builds the indexes and validates the constraints of the replacement column of "swap",
 * which must be filled.  Must be called with no transaction open, because it runs
 * several, with mcdc_begin_transaction().  Never returns MCDC_SWAP_NOT_PREPARED.
 *
 * Readers wait only for catalog changes.  With "concurrently", which is possible only
 * in a background worker, writers too wait only for catalog changes, and the function
 * waits for older transactions as CREATE INDEX CONCURRENTLY does.  Otherwise writers
 * wait for each index build.
 */
extern McdcSwapResult mcdc_prepare_column_swap(const McdcColumnSwap *swap,
											   bool concurrently);

/*
 * Performs "swap" in the caller's transaction.  The replacement takes the name and the
 * properties of the column, dependent objects are recreated, and the column is dropped.
 * Unless the result is MCDC_SWAP_OK, nothing has changed.
 *
 * The function takes AccessExclusiveLock on the table and all dependent relations at
 * once, and never joins a lock queue.  The caller should not lock the table first, as a
 * reader of a view could then wait for it, and must not have the table open.
 */
extern McdcSwapResult mcdc_swap_columns(const McdcColumnSwap *swap);

/*
 * Drops the indexes and constraints that mcdc_prepare_column_swap() has created for
 * "swap", in the caller's transaction.  Also removes the replacement column from the
 * views that can be recreated.  Returns false on a lock timeout.  The caller can then
 * drop the replacement column.
 */
extern bool mcdc_cancel_column_swap(const McdcColumnSwap *swap);

#endif /* MCDC_COLUMN_SWAP_H */
