/*
 * field_stats.h
 *		Statistics on the fields of a set of documents and on their types.
 */
#ifndef MCDC_FIELD_STATS_H
#define MCDC_FIELD_STATS_H

#include "base/options.h"
#include "convert/column.h"
#include "convert/field_trie.h"
#include "convert/unwind.h"
#include "document/bson_type.h"

/* Fields whose paths have more components are not counted. */
#define MCDC_MAX_INFERRED_DEPTH 16

/* Groups of BSON types that one column can store without loss. */
typedef enum McdcBsonFamily
{
	MCDC_BSON_FAMILY_NONE, /* null and undefined */
	MCDC_BSON_FAMILY_NUMBER,
	MCDC_BSON_FAMILY_TEXT,
	MCDC_BSON_FAMILY_BOOLEAN,
	MCDC_BSON_FAMILY_TIME,
	MCDC_BSON_FAMILY_BINARY,
	MCDC_BSON_FAMILY_UUID,
	MCDC_BSON_FAMILY_JSON
} McdcBsonFamily;

/* Counts of values by their BSON type, or of arrays by the type of their elements. */
typedef struct McdcTypeHistogram
{
	int64 counts[MCDC_BSON_TYPE_COUNT];
	bool exceeds_double; /* an integer is too large for an exact double */
} McdcTypeHistogram;

typedef struct McdcFieldStats
{
	McdcPath path;
	int64 document_count;	  /* documents that have the field */
	McdcTypeHistogram values; /* all values except those counted in "arrays" */
	McdcTypeHistogram
		arrays; /* arrays of scalars; empty and all-null ones count as null */

	int64 subdocument_array_count; /* arrays with a subdocument, among "values" */

	/* The fields of its subdocuments, in document order, if flattening or unwinding is
	 * on. */
	struct McdcFieldStats *first_child;
	struct McdcFieldStats *next_sibling;
	int child_count;
	bool overflowed; /* some children were not counted, because of a limit */
} McdcFieldStats;

typedef struct McdcSchemaStats
{
	McdcFieldStats *root;	  /* its document_count is the total */
	McdcBsonTypeSet id_types; /* types of "_id" */

	List *unwind_paths; /* NIL unless the statistics are for a child table */
	bool flatten;

	/* Private to field_stats.c */
	MemoryContext context;
	McdcTrieNode trie;
	int field_count;
	bool counts_subdocuments;
	McdcUnwinder *unwinder; /* NULL if "unwind_paths" is NIL */
	bool primitive_as_string;
	McdcBsonType legacy_uuid_type;
} McdcSchemaStats;

/*
 * Creates empty statistics for the inference options in "options".  They are allocated
 * in the current memory context and never exceed a few MB.
 */
extern McdcSchemaStats *mcdc_create_schema_stats(const McdcOptions *options);

/* Counts the fields of "doc" in "stats". */
extern void mcdc_add_document_stats(McdcSchemaStats *stats, McdcDoc doc);

/*
 * Calls mcdc_add_document_stats() for each row that the collection's document "doc" has
 * in the table of "stats".
 */
extern void mcdc_add_source_document_stats(McdcSchemaStats *stats, McdcDoc doc);

/*
 * Returns the statistics of the value that a row of "stats" represents: the document,
 * or the element in a child table.  Returns NULL if no element has been counted.
 */
extern const McdcFieldStats *mcdc_get_row_stats(const McdcSchemaStats *stats);

/* Returns the statistics of the field at "path", or NULL if no document had it. */
extern const McdcFieldStats *mcdc_find_field_stats(const McdcSchemaStats *stats,
												   const McdcPath *path);

/*
 * Returns the family of "type".  If "stats" was created with scan_primitive_as_string,
 * all scalars belong to the text family.
 */
extern McdcBsonFamily mcdc_get_bson_family(const McdcSchemaStats *stats,
										   McdcBsonType type);

/*
 * Returns the types for which mcdc_choose_id_column_type() chooses a column type that
 * can store the "_id" value "id".  "legacy_uuid_type" is as for mcdc_classify_value().
 */
extern McdcBsonTypeSet mcdc_get_id_types(const bson_value_t *id,
										 McdcBsonType legacy_uuid_type);

#endif /* MCDC_FIELD_STATS_H */
