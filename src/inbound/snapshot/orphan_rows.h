/*
 * orphan_rows.h
 *		Deletes rows whose documents no longer exist, when there is no delete event.
 */
#ifndef MCDC_ORPHAN_ROWS_H
#define MCDC_ORPHAN_ROWS_H

#include "inbound/target/column_mapping.h"

/* Adds the keys of the McdcChanges "changes" to the snapshot key set of "captured". */
extern void mcdc_record_snapshot_keys(const McdcCapturedCollection *captured,
									  List *changes);

/*
 * Deletes the rows of "target" that belong to the McdcCapturedCollections "collections"
 * and are not in their snapshot key sets, and the rows that belong to no captured
 * collection.  A changelog instead gets a "-D" row for each document of "collections".
 */
extern void mcdc_delete_orphan_rows(McdcTarget *target, List *collections);

#endif /* MCDC_ORPHAN_ROWS_H */
