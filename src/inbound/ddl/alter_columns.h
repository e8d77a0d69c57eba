/*
 * alter_columns.h
 *		Alters the columns of an inferred table, as schema_evolution.c decides.
 *
 * These functions run in the caller's transaction, after mcdc_switch_role(), and leak
 * memory in the current memory context.
 */
#ifndef MCDC_ALTER_COLUMNS_H
#define MCDC_ALTER_COLUMNS_H

#include "schema/infer.h"

/*
 * Adds the "column_count" entries of "columns" to "relid", in one ALTER TABLE.  If
 * there are any, the caller must hold AccessExclusiveLock.
 */
extern void mcdc_add_columns(Oid relid, const McdcColumn *columns, int column_count);

/*
 * Returns the description of a view or another object that prevents changing the type
 * of "column" of "relid", or NULL.
 */
extern char *mcdc_find_column_dependent(Oid relid, const McdcColumn *column);

#endif /* MCDC_ALTER_COLUMNS_H */
