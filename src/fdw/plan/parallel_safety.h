/*
 * parallel_safety.h
 *		Decides at planning time whether a table can be read in parallel mode.
 */
#ifndef MCDC_PARALLEL_SAFETY_H
#define MCDC_PARALLEL_SAFETY_H

#include "nodes/pathnodes.h"

#include "schema/foreign_table.h"

/*
 * Returns true if parallel workers can decode every column type of "table". Other types
 * can run user-defined code, or need a subtransaction to detect a type mismatch.
 */
extern bool mcdc_decoding_is_parallel_safe(const McdcForeignTable *table);

/*
 * Returns true if decoding "table" needs subtransactions and the server does not allow
 * them in parallel mode.
 */
extern bool mcdc_table_forbids_parallel_mode(const McdcForeignTable *table);

/* Stops the planner from adding parallel paths to the statement of "root". */
extern void mcdc_disable_parallel_planning(PlannerInfo *root);

#endif /* MCDC_PARALLEL_SAFETY_H */
