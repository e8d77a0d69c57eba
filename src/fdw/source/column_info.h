/*
 * column_info.h
 *		The properties of a column that determine what can be pushed down.
 *
 * A column accepts several BSON types, and MongoDB compares only some of them in the
 * way that PostgreSQL compares the decoded values. A value is "conforming" if it has
 * one of the column's expected types and lies within its bounds, or if it is null or
 * missing and the column is not the key. Any other value is "nonconforming", and so is
 * a value whose path passes through an array.
 */
#ifndef MCDC_COLUMN_INFO_H
#define MCDC_COLUMN_INFO_H

#include "document/bson_type.h"
#include "document/field_path.h"
#include "schema/foreign_table.h"

/* The types of one category have cross-type comparison operators. */
typedef enum McdcTypeCategory
{
	MCDC_CATEGORY_NONE,
	MCDC_CATEGORY_NUMBER,
	MCDC_CATEGORY_BOOLEAN,
	MCDC_CATEGORY_DATETIME,
	MCDC_CATEGORY_TEXT,
	MCDC_CATEGORY_UUID,
	MCDC_CATEGORY_BINARY,
	MCDC_CATEGORY_ENUM
} McdcTypeCategory;

/* How an operand of a condition is derived from a column. */
typedef enum McdcOperandSource
{
	MCDC_SOURCE_COLUMN,
	MCDC_SOURCE_ELEMENT, /* any element of an array column */

	/* Each of these may also be cast to the operand's type. */
	MCDC_SOURCE_JSON,		 /* a value within a jsonb column */
	MCDC_SOURCE_JSON_TEXT,	 /* its text form */
	MCDC_SOURCE_JSON_WRAPPER /* the content of its type wrapper, such as "$oid" */
} McdcOperandSource;

typedef struct McdcColumnInfo
{
	const McdcColumn *column;
	McdcOperandSource source;
	const McdcPath *path;
	const char *field; /* the path in dot notation */
	Oid type;		   /* the base type, for a domain */
	McdcTypeCategory category;
	McdcBsonType bson_type;
	McdcTransforms transforms; /* only legacy_uuid_type can be set */
	bool is_key;
	bool has_array_index;	/* a path component is a number */
	bool has_dollar_name;	/* an aggregation cannot refer to the path */
	bool has_extra_column;	/* a type mismatch gives NULL, not an error */
	bool accepts_any_value; /* no BSON value is a type mismatch */

	McdcBsonTypeSet expected_types;
	bson_value_t min_value; /* both BSON_TYPE_EOD if there are no bounds */
	bson_value_t max_value;
	bool has_conforming_values; /* if false, every value counts as nonconforming */
} McdcColumnInfo;

/* Returns the category of "type", or MCDC_CATEGORY_NONE if it has none. */
extern McdcTypeCategory mcdc_get_type_category(Oid type);

/*
 * Describes column "attnum" of "table". Returns NULL if a MongoDB query cannot name the
 * column's field, if its values are masked or cast, or if they depend on the element of
 * an unwound array.
 */
extern McdcColumnInfo *mcdc_make_column_info(const McdcForeignTable *table,
											 AttrNumber attnum);

/*
 * Like mcdc_make_column_info(), for an operand of "type" that is derived from the
 * column. "json_path" (Strings) is the path of a JSON source within the column.
 */
extern McdcColumnInfo *mcdc_make_operand_info(const McdcForeignTable *table,
											  AttrNumber attnum,
											  McdcOperandSource source, List *json_path,
											  Oid type);

/*
 * Returns true if a condition on the field of "column_info" also applies to its
 * elements. MongoDB does not descend into an array that the path selects by its index.
 */
static inline bool
mcdc_query_matches_elements(const McdcColumnInfo *column_info)
{
	return !column_info->has_array_index;
}

/* Returns true if "column_info" describes a value within a jsonb column. */
static inline bool
mcdc_has_json_source(const McdcColumnInfo *column_info)
{
	return column_info->source >= MCDC_SOURCE_JSON;
}

/* Returns true if "column_info" is a text column whose expected type is ObjectId. */
static inline bool
mcdc_column_expects_object_ids(const McdcColumnInfo *column_info)
{
	return column_info->expected_types == MCDC_TYPE_BIT(MCDC_BSON_OBJECT_ID);
}

/* Returns true if "column_info" is a text column whose expected type is string. */
static inline bool
mcdc_column_expects_strings(const McdcColumnInfo *column_info)
{
	return column_info->expected_types == MCDC_TYPE_BIT(MCDC_BSON_STRING);
}

/*
 * Returns true if MongoDB can sort the conforming values of "column_info" in the order
 * that PostgreSQL uses under "collation".
 */
extern bool mcdc_sort_order_matches(const McdcColumnInfo *column_info, Oid collation);

#endif /* MCDC_COLUMN_INFO_H */
