/*
 * verify_inbound.h
 *		mongo_cdc.verify() for a target of an inbound sync.
 */
#ifndef MCDC_VERIFY_INBOUND_H
#define MCDC_VERIFY_INBOUND_H

#include "sync/row_diff.h"
#include "sync/sync.h"

/*
 * Adds the rows of the table "table_id" of "sync" and its documents to "diff".  Returns
 * false, with a notice, if the table's apply mode does not allow a comparison.
 */
extern bool mcdc_verify_inbound_table(McdcSync *sync, int32 table_id,
									  McdcRowDiff *diff);

#endif /* MCDC_VERIFY_INBOUND_H */
