/*
 * column_mapping.h
 *		The mapping from the fields of a document to the columns of a target.
 */
#ifndef MCDC_COLUMN_MAPPING_H
#define MCDC_COLUMN_MAPPING_H

#include "utils/rel.h"

#include "base/invalidation.h"
#include "convert/decode/decode_row.h"
#include "convert/decode/document_id.h"
#include "convert/row_values.h"
#include "document/field_path.h"
#include "inbound/target/target.h"

/* A key is the database name and the collection name, if they are patterns, and _id. */
#define MCDC_MAX_KEY_COLUMNS 3

typedef struct McdcColumnMapping
{
	/* The columns that the sync writes, with the types and attnums of the target. */
	McdcColumn *columns;
	int ncolumns;
	List *unmatched_names; /* source columns that have no writable target column */

	/* Pointers into "columns". */
	const McdcColumn *key_columns[MCDC_MAX_KEY_COLUMNS]; /* _id is the last */
	int key_count;
	const McdcColumn *index_columns[MCDC_MAX_UNWIND_DEPTH]; /* by level */
	int16 index_lengths[MCDC_MAX_UNWIND_DEPTH];				/* their typlen */
	int index_count;				   /* 0 unless the target is a child table */
	const McdcColumn *extra_column;	   /* NULL if there is none */
	const McdcColumn *row_kind_column; /* NULL if there is none */

	McdcFieldMask
		mask; /* the row decoder applies it; it excludes dropped columns too */
	McdcRowDecoder *row_decoder;
	McdcIdDecoder *id_decoder;
	const char *signature; /* a hash of everything that determines a row */

	/* Private to column_mapping.c */
	MemoryContext context;
	McdcDependencies dependencies;
} McdcColumnMapping;

/* Returns the column of "mapping" that holds _id. */
static inline const McdcColumn *
mcdc_get_mapped_id_column(const McdcColumnMapping *mapping)
{
	Assert(mapping->key_count > 0);
	return mapping->key_columns[mapping->key_count - 1];
}

/*
 * Returns the mapping for the current definition of "target", which the caller must
 * have locked.  The result is valid until the next call for the same target.  Raises an
 * error if a required column is missing or has an unsuitable type.
 */
extern const McdcColumnMapping *mcdc_get_column_mapping(McdcTarget *target);

/*
 * Like mcdc_get_column_mapping(), but removes the result from the cache, so that it is
 * valid for as long as "target" is.
 */
extern const McdcColumnMapping *mcdc_detach_column_mapping(McdcTarget *target);

/*
 * Records that the rows of "target" conform to its current definition: rebuilds the
 * mapping, copies its signature to target->state, and saves all of that state.
 */
extern void mcdc_save_mapping_signature(McdcTarget *target);

/*
 * Returns a List of the McdcColumns of a new target: the "source_count" entries of
 * "source_columns", preceded by the metadata columns that "selector" and "mode" need.
 */
extern List *mcdc_build_target_columns(const McdcSelector *selector,
									   const McdcApplyMode *mode,
									   const McdcColumn *source_columns,
									   int source_count);

/*
 * Returns the inferred columns, without types, that the table "relid" had when it was
 * removed from a sync, and deletes them from the catalog.  Sets *column_count.
 */
extern McdcColumn *mcdc_take_former_columns(Oid relid, int *column_count);

/*
 * Replaces the catalog's columns of the inferred "target" with the "column_count"
 * entries of "columns".
 */
extern void mcdc_save_inferred_columns(McdcTarget *target, const McdcColumn *columns,
									   int column_count);

/*
 * Sets the bson_type of the column "attnum" of the inferred "target", and its key_type
 * if that is _id, to "bson_type".  Then calls mcdc_save_mapping_signature().
 */
extern void mcdc_save_column_bson_type(McdcTarget *target, AttrNumber attnum,
									   McdcBsonType bson_type);

/*
 * Fills "key" with the values of the key columns of "mapping" for the document "id" of
 * "captured".  If "id" is NULL, only the namespace columns are filled.  Returns false
 * if the _id column cannot represent "id".
 */
extern bool mcdc_build_row_key(const McdcCapturedCollection *captured,
							   const McdcColumnMapping *mapping, const bson_value_t *id,
							   Datum *key);

/*
 * Returns a B-tree index of "relation", the target or one of its partitions, whose
 * leading columns are the key columns of "mapping", or InvalidOid.  Sets *is_unique if
 * the index is unique on those columns and the array indexes of a child table alone;
 * such an index is preferred.
 */
extern Oid mcdc_find_key_index(Relation relation, const McdcColumnMapping *mapping,
							   bool *is_unique);

/*
 * Returns the contents of the extra column of the stored "row", or NULL if that column
 * is NULL or "mapping" has none.
 */
extern McdcDoc mcdc_get_row_extra(const McdcColumnMapping *mapping, McdcRowValues row);

/* Returns the names of all columns of the locked table "relid", mapped or not. */
extern List *mcdc_list_column_names(Oid relid);

/* Returns the quoted names of the key columns of "mapping", separated by commas. */
extern char *mcdc_format_key_columns(const McdcColumnMapping *mapping);

/* Like mcdc_format_key_columns(), but includes the array indexes of a child table. */
extern char *mcdc_format_row_key_columns(const McdcColumnMapping *mapping);

#endif /* MCDC_COLUMN_MAPPING_H */
