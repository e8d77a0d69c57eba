/*
 * widening.h
 *		Starts, describes and cancels the online widening of a column.
 *
 * A widening is a change of a column to a type that can store more values, and is
 * recorded as a row of the catalog table "sync_widenings".  While that row exists,
 * status.consistent is false and wait() does not return.  widening_steps.c executes its
 * phases.  A change of scan_primitive_as_string uses the same mechanism.  The blocker
 * of a widening is the error or wait that currently prevents its progress.
 */
#ifndef MCDC_WIDENING_H
#define MCDC_WIDENING_H

#include "inbound/target/column_mapping.h"
#include "sync/catalog/sync_widenings.h"

/*
 * Records that the column of the inferred "target" for widened->field must get the type
 * and the bson_type of "widened", unless it is already being widened.  Returns the ID
 * of the widening.
 *
 * Only the process that runs the sync may call this, in the transaction that stores a
 * value in "_extra" because it needs that type, so that no snapshot shows the value
 * there together with status.consistent. It takes no lock on the target, and may be
 * called while a writer is open.
 *
 * When the column has its new type, the widening sets "evolution_pending", which moves
 * the values out of "_extra".  It ends when that flag has been cleared.
 */
extern int32 mcdc_start_widening(McdcTarget *target, const McdcColumn *widened);

/* Returns the column of "target" for "widening", or NULL if it was dropped. */
extern const McdcColumn *mcdc_find_widening_column(McdcTarget *target,
												   const McdcWideningRow *widening);

/*
 * Stores "error", from an attempt to advance "widening" at "time", as its blocker, and
 * returns true if that is permanent.  A cancel request is raised again.
 */
extern bool mcdc_record_widening_error(const McdcWideningRow *widening,
									   ErrorData *error, TimestampTz time);

/*
 * Stores the transient blocker "message" with "hint" in "widening".  If "message" is
 * NULL, clears its blocker.
 */
extern void mcdc_record_widening_wait(const McdcWideningRow *widening,
									  const char *message, const char *hint);

/*
 * Raises an error if a widening of the sync "sync_id" has found a permanent blocker at
 * or after "start_time".  The user may have removed one that was found earlier.
 */
extern void mcdc_check_widening_blockers(int32 sync_id, TimestampTz start_time);

/* Returns a phrase that names the column of "widening", its types and any blocker. */
extern char *mcdc_describe_widening(const McdcWideningRow *widening);

/*
 * Deletes the widenings of the target "table_id", and drops their replacement columns
 * unless the table has been dropped.
 */
extern void mcdc_cancel_widenings(int32 table_id);

/*
 * Adds to "relid" the replacement columns of "parent_relid", so that it can be attached
 * as a partition.  This runs with the current user's privileges.
 */
extern void mcdc_add_replacements_to_partition(Oid parent_relid, Oid relid);

/*
 * Drops the replacement columns from "relid", which has been detached from
 * "parent_relid".  Returns true if a column of that table is being replaced.
 */
extern bool mcdc_drop_replacements_from_partition(Oid parent_relid, Oid relid);

#endif /* MCDC_WIDENING_H */
