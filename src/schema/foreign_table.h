/*
 * foreign_table.h
 *		The parsed definition of a foreign table.
 */
#ifndef MCDC_FOREIGN_TABLE_H
#define MCDC_FOREIGN_TABLE_H

#include "utils/rel.h"

#include "base/options.h"
#include "client/read/namespace.h"
#include "convert/decode/decode_row.h"

typedef struct McdcForeignTable
{
	Oid relid;
	Oid server_id;
	McdcOptions *options; /* including those inherited from the server */
	McdcSelector selector;
	McdcDoc filter;		/* or NULL */
	McdcDoc pipeline;	/* an array of stages, or NULL */
	List *unwind_paths; /* see unwind.h; NIL if a row is a document */
	McdcColumn *columns;
	int ncolumns; /* excluding dropped columns */
} McdcForeignTable;

/*
 * Returns the definition of "relation", allocated in the current memory context.  Does
 * not contact MongoDB.
 */
extern McdcForeignTable *mcdc_load_foreign_table(Relation relation);

/*
 * Like mcdc_load_foreign_table(), but omits the columns, and raises no error if the
 * database name is missing or is inconsistent with the collection name.
 */
extern McdcForeignTable *mcdc_load_foreign_table_options(Relation relation);

/* Raises an error if a column of "relation" conflicts with an option. */
extern void mcdc_validate_foreign_table_columns(Relation relation);

/*
 * Returns the specification for a decoder or an encoder of all columns of "table", with
 * the hash key of the role "user_id".  It is allocated in the current memory context.
 */
extern McdcRowSpec mcdc_make_table_row_spec(const McdcForeignTable *table, Oid user_id);

/* Returns whether "relid" is a foreign table of this foreign-data wrapper. */
extern bool mcdc_is_mongo_foreign_table(Oid relid);

/* Returns the option "filter" of "options" as BSON, or NULL if it is not set. */
extern McdcDoc mcdc_parse_filter_option(const McdcOptions *options);

/*
 * Returns "option", which is pipeline or initial_snapshotting_pipeline, as a BSON
 * array, or NULL if it is not set.  Raises an error unless every stage is read-only.
 */
extern McdcDoc mcdc_parse_pipeline_option(const McdcOptions *options,
										  McdcOption option);

/*
 * Returns pointers to the elements of "columns" that the option "primary_key" names, in
 * the option's order.  Raises an error for an unknown name.
 */
extern List *mcdc_get_primary_key_columns(const McdcOptions *options,
										  McdcColumn *columns, int ncolumns);

#endif /* MCDC_FOREIGN_TABLE_H */
