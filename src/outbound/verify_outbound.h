/*
 * verify_outbound.h
 *		Compares an outbound table with its collection.
 */
#ifndef MCDC_VERIFY_OUTBOUND_H
#define MCDC_VERIFY_OUTBOUND_H

#include "sync/row_diff.h"
#include "sync/sync.h"

/*
 * Adds the rows and the documents of table "table_id" of "sync" to "diff", and returns
 * true.  Raises an error if a copy of the table is pending.
 */
extern bool mcdc_verify_outbound_table(McdcSync *sync, int32 table_id,
									   McdcRowDiff *diff);

#endif /* MCDC_VERIFY_OUTBOUND_H */
