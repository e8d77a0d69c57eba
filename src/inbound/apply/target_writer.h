/*
 * target_writer.h
 *		Finds, inserts, updates and deletes the rows of a target.
 *
 * A writer is one command, so it does not see the rows that it has written itself.
 */
#ifndef MCDC_TARGET_WRITER_H
#define MCDC_TARGET_WRITER_H

#include "inbound/apply/relation_writer.h"

typedef struct McdcTargetWriter McdcTargetWriter;

typedef void (*McdcTargetWriterCallback)(McdcTargetWriter *writer, void *arg);

/*
 * Locks and validates "target", and calls "callback" with a writer for it and "arg".
 * Then writes the buffered rows and fires the AFTER triggers.
 *
 * The callback runs as the table's owner, with a new active snapshot, in a memory
 * context that is deleted afterwards.  The caller's role, snapshot and memory context
 * are restored on return, or after an error by the abort of the (sub)transaction.
 *
 * "bulk_insert_state" may be NULL.  It must not be used again after an error.
 */
extern void mcdc_run_with_target_writer(McdcTarget *target,
										BulkInsertState bulk_insert_state,
										McdcTargetWriterCallback callback, void *arg);

/* Returns the column mapping that "writer" uses. */
extern const McdcColumnMapping *mcdc_writer_get_mapping(const McdcTargetWriter *writer);

/*
 * Returns true if a unique index allows only one row per key in the target of "writer".
 */
extern bool mcdc_writer_key_is_unique(const McdcTargetWriter *writer);

/*
 * Returns true if an update of "stored" through "writer" fires a user-defined row
 * trigger that can read or modify NEW.
 */
extern bool mcdc_writer_has_new_row_triggers(McdcTargetWriter *writer,
											 const McdcStoredRow *stored);

/*
 * Must be called before the rows of each key are read or written.  Returns the memory
 * context that must be current for the functions below, and that holds the values
 * passed to them.  The next call may flush buffered rows and reset that context.
 */
[[nodiscard]] extern MemoryContext mcdc_writer_begin_key(McdcTargetWriter *writer);

/* Returns a row of the target of "writer" in which every column is NULL. */
extern McdcRowValues mcdc_writer_make_null_row(McdcTargetWriter *writer);

/* Returns a copy of "row", a row of the target of "writer", that shares its Datums. */
extern McdcRowValues mcdc_writer_copy_row(McdcTargetWriter *writer, McdcRowValues row);

/* Returns an array with false for each column of the target of "writer". */
extern bool *mcdc_writer_make_column_flags(McdcTargetWriter *writer);

/* Returns a List of the McdcStoredRows whose key columns have the values "key". */
extern List *mcdc_writer_find(McdcTargetWriter *writer, const Datum *key);

/* Inserts "row".  Columns that are not in the mapping get their defaults. */
extern void mcdc_writer_insert(McdcTargetWriter *writer, McdcRowValues row);

/*
 * Updates "stored" with the values in "row" of the columns that are flagged in
 * "changed".  stored->row is optional; if present it saves a row lock, and is
 * overwritten.
 */
extern void mcdc_writer_update(McdcTargetWriter *writer, const McdcStoredRow *stored,
							   McdcRowValues row, const bool *changed);

/* Deletes "stored".  stored->row is not used. */
extern void mcdc_writer_delete(McdcTargetWriter *writer, const McdcStoredRow *stored);

/* Returns true if column "attnum" has the same binary value in rows "a" and "b". */
extern bool mcdc_writer_values_equal(const McdcTargetWriter *writer, AttrNumber attnum,
									 McdcRowValues a, McdcRowValues b);

#endif /* MCDC_TARGET_WRITER_H */
