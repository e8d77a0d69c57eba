/*
 * infer.h
 *		Infers the columns of a table from field statistics.
 */
#ifndef MCDC_INFER_H
#define MCDC_INFER_H

#include "schema/field_stats.h"

/* The columns of an inferred table.  Every non-metadata column has "field" set. */
typedef struct McdcSchema
{
	McdcColumn *columns;
	int ncolumns;
} McdcSchema;

/*
 * Returns the columns for "stats" under the inference options in "options": "_id", the
 * array indexes of a child table, the fields, the columns of metadata_list, and
 * "_extra". Attribute numbers start at 1. If there were no documents, "_id" is text,
 * which can store any value.
 */
extern McdcSchema *mcdc_infer_schema(const McdcSchemaStats *stats,
									 const McdcOptions *options);

/*
 * Returns the columns of "current", widened where "stats" requires it, followed by
 * columns for new fields.  New columns have no attribute number, and avoid the C
 * strings in "used_names".
 */
extern McdcSchema *mcdc_evolve_schema(const McdcSchema *current,
									  const McdcSchemaStats *stats,
									  const McdcOptions *options, List *used_names);

/*
 * Returns the field of "stats" that has no column in "current", and whose name is
 * "column_name" either exactly or under "options".  Returns NULL if there is none.
 */
extern const McdcFieldStats *mcdc_find_unmapped_field(const McdcSchema *current,
													  const McdcSchemaStats *stats,
													  const McdcOptions *options,
													  const char *column_name);

/* Returns true if "column_name" names "path", exactly or under "options". */
extern bool mcdc_column_name_matches(const char *column_name, const McdcPath *path,
									 const McdcOptions *options);

/*
 * Returns the McdcMetadata values of metadata_list in "options" as an integer List.
 * Raises an error for an unknown name.
 */
extern List *mcdc_parse_metadata_list(const McdcOptions *options);

/* The maximum number of inferred child tables of one collection, at all levels. */
#define MCDC_MAX_CHILD_TABLES 32

/* Returns true if max_unwind_depth allows child tables below the table with "options".
 */
extern bool mcdc_may_have_child_tables(const McdcOptions *options);

/*
 * Returns the McdcOptions of a child table for each array of subdocuments in "stats",
 * the most frequent first.  "schema" and "options" are those of the parent.
 */
extern List *mcdc_infer_child_options(const McdcSchema *schema,
									  const McdcSchemaStats *stats,
									  const McdcOptions *options);

/* Returns the preferred name for the child table of "parent_name" with "child_options".
 */
extern char *mcdc_format_child_table_name(const char *parent_name,
										  const McdcOptions *child_options);

#endif /* MCDC_INFER_H */
