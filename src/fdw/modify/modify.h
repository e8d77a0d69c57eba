/*
 * modify.h
 *		Executes INSERT, COPY, UPDATE, DELETE and TRUNCATE on foreign tables.
 *
 * In the FdwRoutine callbacks, "info" is the result relation, "slot" holds the new row,
 * and "plan_slot" holds the subplan's row with its junk columns.
 */
#ifndef MCDC_MODIFY_H
#define MCDC_MODIFY_H

#include "foreign/fdwapi.h"

#include "fdw/source/plan_node.h"
#include "fdw/source/table_reader.h"

/* The only member of the fdw_private of an UPDATE or DELETE. An INSERT has none. */
typedef struct McdcModifyPlan
{
	ExtensibleNode node;
	List *assigned_columns; /* attnums that an UPDATE sets */
	List *read_columns;		/* attnums that the statement reads; 0 means all */
	bool has_join;			/* the subplan may return a document more than once */
} McdcModifyPlan;

extern McdcPlanNodeType mcdc_modify_plan_type;

/*
 * Flushes the rows that enclosing statements have buffered for the collections of
 * "reader". A query in a function must see the rows of the statement that calls it.
 */
extern void mcdc_flush_outer_writes(const McdcTableReader *reader);

/* BeginForeignModify: creates the state of "info" from "fdw_private". */
extern void mcdc_begin_modify(ModifyTableState *state, ResultRelInfo *info,
							  List *fdw_private, int subplan_index, int flags);

/* BeginForeignInsert: creates the state of "info" for COPY or tuple routing. */
extern void mcdc_begin_insert(ModifyTableState *state, ResultRelInfo *info);

/* ExecForeignInsert: returns "slot", or NULL if ON CONFLICT skips the row. */
extern TupleTableSlot *mcdc_exec_insert(EState *estate, ResultRelInfo *info,
										TupleTableSlot *slot,
										TupleTableSlot *plan_slot);

/* GetForeignModifyBatchSize: returns the size of the first batch for "info". */
extern int mcdc_get_insert_batch_size(ResultRelInfo *info);

/*
 * ExecForeignBatchInsert: inserts those of the "*count" rows in "slots" that have no
 * conflict. Returns their slots, and sets "*count" to their number.
 */
extern TupleTableSlot **mcdc_exec_batch_insert(EState *estate, ResultRelInfo *info,
											   TupleTableSlot **slots,
											   TupleTableSlot **plan_slots, int *count);

/* ExecForeignUpdate: returns "slot", or NULL if the row is skipped. */
extern TupleTableSlot *mcdc_exec_update(EState *estate, ResultRelInfo *info,
										TupleTableSlot *slot,
										TupleTableSlot *plan_slot);

/* ExecForeignDelete: returns "slot", or NULL if the row is skipped. */
extern TupleTableSlot *mcdc_exec_delete(EState *estate, ResultRelInfo *info,
										TupleTableSlot *slot,
										TupleTableSlot *plan_slot);

/* EndForeignModify and EndForeignInsert: flushes the rows buffered for "info". */
extern void mcdc_end_modify(EState *estate, ResultRelInfo *info);

/* ExplainForeignModify: adds the collection of "info" to "es". */
extern void mcdc_explain_modify(ModifyTableState *state, ResultRelInfo *info,
								List *fdw_private, int subplan_index, ExplainState *es);

/* ExecForeignTruncate: deletes the documents that are rows of "relations". */
extern void mcdc_exec_truncate(List *relations, DropBehavior behavior,
							   bool restart_sequences);

#endif /* MCDC_MODIFY_H */
