/*
 * identifiers.h
 *		PostgreSQL identifiers and column definitions for inferred tables.
 */
#ifndef MCDC_IDENTIFIERS_H
#define MCDC_IDENTIFIERS_H

#include "convert/column.h"
#include "document/field_path.h"

/*
 * Returns a table name for "collection" that is not among the C strings in
 * "used_names".  This is the collection's name if that is a valid, unused identifier.
 * Otherwise it ends in a hash of that name, so that it does not depend on the order in
 * which collections appear.
 */
extern char *mcdc_choose_table_name(const char *collection, List *used_names);

/*
 * Returns a schema name for "database", by the rules of mcdc_choose_table_name().  It
 * is never that of a system schema or of the extension's schema.
 */
extern char *mcdc_choose_schema_name(const char *database);

/*
 * Like mcdc_choose_table_name(), but returns a column name for the field at "path",
 * converted to snake case if "snake_case" is true.  It is never that of a system column
 * or a metadata column.
 */
extern char *mcdc_choose_column_name(const McdcPath *path, bool snake_case,
									 List *used_names);

/*
 * Returns the SQL column list, without parentheses or constraints, that creates
 * "columns".  If "is_foreign" is true, it includes the OPTIONS clause of each column.
 */
extern char *mcdc_format_column_definitions(const McdcColumn *columns, int ncolumns,
											bool is_foreign);

/*
 * Like mcdc_choose_column_name(), for a table with "unwind_paths", which may be NIL.  A
 * field of an element has its own name, and the element's "_id" is "ARRAY__id".
 */
extern char *mcdc_choose_field_column_name(List *unwind_paths, const McdcPath *path,
										   bool snake_case, List *used_names);

/*
 * Returns the name of the array at "level" of "unwind_paths", for use in identifiers:
 * its path within the enclosing element, joined with "_", in "snake_case" if so.
 */
extern char *mcdc_format_array_name(List *unwind_paths, int level, bool snake_case);

#endif /* MCDC_IDENTIFIERS_H */
