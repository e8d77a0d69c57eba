/*
 * row_identity.h
 *		The junk column that passes a row's document from the scan to UPDATE or DELETE.
 */
#ifndef MCDC_ROW_IDENTITY_H
#define MCDC_ROW_IDENTITY_H

#include "nodes/execnodes.h"
#include "nodes/pathnodes.h"

#include "document/document.h"

/* The name of the column: a bytea that holds the whole document as it was read. */
#define MCDC_ROW_IDENTITY_NAME "mongodb_document"

/* AddForeignUpdateTargets: adds the column for result relation "rtindex". */
extern void mcdc_add_row_identity(PlannerInfo *root, Index rtindex,
								  RangeTblEntry *entry, Relation relation);

/*
 * If the target list of scan "node" has the column, makes "node" emit it and returns
 * true.
 */
extern bool mcdc_row_identity_begin_scan(ForeignScanState *node);

/* Sets the column to "doc" for the row that "node" is about to return. */
extern void mcdc_row_identity_store(ForeignScanState *node, McdcDoc doc);

/* Returns the attribute number of the column in the subplan of "state". */
extern AttrNumber mcdc_row_identity_find(ModifyTableState *state);

/*
 * Returns the document in column "attno" of "plan_slot". It points into the slot, or
 * into a copy in the current memory context.
 */
extern McdcDoc mcdc_row_identity_get_document(TupleTableSlot *plan_slot,
											  AttrNumber attno);

#endif /* MCDC_ROW_IDENTITY_H */
