/*
 * replacement_column.h
 *		The column that holds the widened values until it replaces the original.
 *
 * These functions run in the caller's transaction.  Except where noted, the caller has
 * locked the table and switched to its owner.
 */
#ifndef MCDC_REPLACEMENT_COLUMN_H
#define MCDC_REPLACEMENT_COLUMN_H

#include "storage/block.h"

#include "convert/column.h"
#include "inbound/ddl/column_swap.h"
#include "sync/catalog/sync_widenings.h"

/* The position of a scan over the rows of a table.  A zeroed struct is the start. */
typedef struct McdcFillCursor
{
	List *filled_relids; /* the finished leaf tables */
	Oid relfilenode;	 /* of the leaf table in progress, or InvalidOid */
	BlockNumber next_block;
	BlockNumber end_block;
} McdcFillCursor;

/* Returns the argument for the functions of column_swap.h that complete "widening". */
extern McdcColumnSwap mcdc_make_column_swap(const McdcWideningRow *widening);

/*
 * Raises an error if "result", from "swap", is MCDC_SWAP_BLOCKED or, with the SQLSTATE
 * lock_not_available, MCDC_SWAP_LOCK_TIMEOUT.  Otherwise returns true for MCDC_SWAP_OK.
 */
extern bool mcdc_check_swap_result(const McdcColumnSwap *swap, McdcSwapResult result);

/*
 * Returns true if "widening" has its replacement column, and every write of a row
 * maintains it.
 */
extern bool mcdc_has_replacement_column(const McdcWideningRow *widening);

/*
 * Adds the replacement for "column" that "widening" describes, unless it exists, and
 * creates the trigger that fills it.  The caller holds AccessExclusiveLock, and must
 * afterwards fill the column from the start.
 */
extern void mcdc_add_replacement_column(const McdcWideningRow *widening,
										const McdcColumn *column);

/*
 * Fills all replacement columns of "relid" in the existing rows at "cursor", for about
 * "duration_ms", and advances "cursor" unless it raises an error.
 * cursor->filled_relids is allocated in "cursor_context".  Returns false if the scan
 * was already complete.
 */
extern bool mcdc_fill_replacement_columns(Oid relid, McdcFillCursor *cursor,
										  MemoryContext cursor_context,
										  int duration_ms);

/* Drops the trigger that fills the replacement column of "widening", if it exists. */
extern void mcdc_drop_replacement_trigger(const McdcWideningRow *widening);

/*
 * Drops the replacement column, its trigger, and the indexes and constraints built on
 * it for "widening".  If the column or the trigger exists, this function locks the
 * table and switches to its owner.
 */
extern void mcdc_drop_replacement_column(const McdcWideningRow *widening);

#endif /* MCDC_REPLACEMENT_COLUMN_H */
