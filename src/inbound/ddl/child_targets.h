/*
 * child_targets.h
 *		Creates the child tables that the option "max_unwind_depth" asks for.
 */
#ifndef MCDC_CHILD_TARGETS_H
#define MCDC_CHILD_TARGETS_H

#include "inbound/target/target.h"
#include "schema/field_stats.h"

/*
 * Samples the collection of the inferred "parent" through "connection", and creates the
 * descendants that it lacks.  Returns their McdcTargets, allocated in "context",
 * without captured collections.  "may_adopt" is as for mcdc_create_inferred_target().
 */
extern List *mcdc_create_child_targets(McdcTarget *parent, McdcConnection *connection,
									   bool may_adopt, MemoryContext context);

/* Schedules the first snapshot of each of the new McdcTargets "children". */
extern void mcdc_schedule_child_snapshots(List *children, McdcConnection *connection);

/*
 * Creates child tables for the arrays in "stats", which describes the extra column of
 * "parent".  If there are any, the sync must restart, which this function requests.
 */
extern void mcdc_add_children_for_new_fields(McdcTarget *parent,
											 const McdcSchemaStats *stats);

#endif /* MCDC_CHILD_TARGETS_H */
