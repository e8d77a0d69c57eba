/*
 * row_lock.h
 *		FOR UPDATE and FOR SHARE on a writable foreign table.
 */
#ifndef MCDC_ROW_LOCK_H
#define MCDC_ROW_LOCK_H

#include "nodes/execnodes.h"

#include "fdw/source/table_reader.h"

typedef struct McdcRowLocker McdcRowLocker;

/*
 * Returns a locker for the scan "node", which reads through "reader", or NULL if it
 * locks no rows.  The locker takes over the local quals of "node".
 */
extern McdcRowLocker *mcdc_row_locker_create(ForeignScanState *node,
											 McdcTableReader *reader);

/*
 * Stores the whole document "doc" in the scan slot of "locker".  If the row satisfies
 * the local quals, locks it and returns true.
 */
extern bool mcdc_store_and_lock_row(McdcRowLocker *locker, McdcDoc doc);

#endif /* MCDC_ROW_LOCK_H */
