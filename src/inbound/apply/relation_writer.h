/*
 * relation_writer.h
 *		Finds and writes the rows of one relation: a target or one of its partitions.
 *
 * Every McdcRowValues has the attribute numbers of the target, the root relation.
 */
#ifndef MCDC_RELATION_WRITER_H
#define MCDC_RELATION_WRITER_H

#include "access/genam.h"
#include "access/heapam.h"
#include "nodes/execnodes.h"

#include "convert/row_values.h"
#include "inbound/target/column_mapping.h"

/* The maximum number of inserts that are buffered for one table_multi_insert(). */
#define MCDC_MAX_BUFFERED_ROWS 256

/* An existing row of a target. */
typedef struct McdcStoredRow
{
	Oid relid; /* the target, or the partition that has the row */
	ItemPointerData tid;
	McdcRowValues row;
} McdcStoredRow;

typedef struct McdcRelationWriter
{
	Relation relation;
	EState *estate;
	ResultRelInfo *result_info;
	int buffered_count;
	bool has_new_row_triggers; /* a user-defined trigger can access NEW */

	/* The operation in progress, for the error context. */
	TupleTableSlot *current_slot; /* the row of a BEFORE trigger, constraint or index */
	Relation current_index;		  /* NULL unless an index entry is being inserted */

	/* The remaining fields are private to relation_writer.c. */
	MemoryContext context;
	const McdcColumnMapping *mapping;
	BulkInsertState bulk_insert_state;
	Oid root_relid;
	int root_natts;
	bool *defers_check;	 /* by index; see deferred_unique.h */
	AttrNumber *attnums; /* indexed by the root's attnum - 1; NULL in the root */
	EPQState epq_state;
	TupleTableSlot *old_slot; /* the row that was last found or locked */
	TupleTableSlot *new_slot;

	Relation index;
	IndexScanDesc scan;
	ScanKeyData scan_keys[MCDC_MAX_KEY_COLUMNS];
	int key_order[MCDC_MAX_KEY_COLUMNS]; /* the key column of each index column */

	TupleDesc buffer_descriptor;
	TupleTableSlot *buffer[MCDC_MAX_BUFFERED_ROWS];
} McdcRelationWriter;

/*
 * Returns a writer for "relation", which is the target "root" or one of its partitions.
 * It is allocated in the current memory context, and uses the current command ID and
 * the active snapshot.  "mapping" is the target's, and "bulk_insert_state" may be NULL.
 * With "defer_unique_checks", unique indexes are checked before commit instead of for
 * each row, so that a value can move from one row to another.
 */
extern McdcRelationWriter *mcdc_relation_writer_open(Relation relation, Relation root,
													 const McdcColumnMapping *mapping,
													 BulkInsertState bulk_insert_state,
													 bool defer_unique_checks);

/* Closes "writer", which must have been flushed, and its relation.  Keeps the lock. */
extern void mcdc_relation_writer_close(McdcRelationWriter *writer);

/* Returns "row" in a slot of the relation, valid until "writer" is used again. */
extern TupleTableSlot *mcdc_relation_writer_fill_slot(McdcRelationWriter *writer,
													  McdcRowValues row);

/*
 * Appends the McdcStoredRows whose key columns have the values "key" to "rows", and
 * returns the list.  If "is_unique" is set, the search stops at the first row.
 */
extern List *mcdc_relation_writer_find(McdcRelationWriter *writer, const Datum *key,
									   bool is_unique, List *rows);

/* Inserts or buffers "row", whose values must remain valid until the next flush. */
extern void mcdc_relation_writer_insert(McdcRelationWriter *writer, McdcRowValues row);

/* Writes the rows that "writer" has buffered, and their index entries. */
extern void mcdc_relation_writer_flush(McdcRelationWriter *writer);

/*
 * Replaces the tuple "tid" with "row" without locking it first, which saves a WAL
 * record.  Returns false if it was modified concurrently or the relation has triggers.
 */
extern bool mcdc_relation_writer_try_update(McdcRelationWriter *writer,
											ItemPointerData tid, McdcRowValues row);

/* Like mcdc_relation_writer_try_update(), but deletes the tuple "tid". */
extern bool mcdc_relation_writer_try_delete(McdcRelationWriter *writer,
											ItemPointerData tid);

/*
 * Locks the latest version of the tuple "tid" in "mode", for the three functions below.
 * Raises an error if it was deleted concurrently.
 */
extern void mcdc_relation_writer_lock_row(McdcRelationWriter *writer,
										  ItemPointerData tid, LockTupleMode mode);

/* Returns a copy of the row that "writer" has locked. */
extern McdcRowValues mcdc_relation_writer_copy_locked(const McdcRelationWriter *writer);

/* Replaces the row that "writer" has locked with "row". */
extern void mcdc_relation_writer_update_locked(McdcRelationWriter *writer,
											   McdcRowValues row);

/* Deletes the row that "writer" has locked. */
extern void mcdc_relation_writer_delete_locked(McdcRelationWriter *writer);

#endif /* MCDC_RELATION_WRITER_H */
