/*
 * column.h
 *		The mapping of one table column to a document field or to metadata.
 */
#ifndef MCDC_COLUMN_H
#define MCDC_COLUMN_H

#include "access/attnum.h"

#include "convert/transforms.h"
#include "document/field_path.h"

/* Values of the "metadata" column option, in the order of its definition. */
typedef enum McdcMetadata
{
	MCDC_META_NONE = -1, /* an ordinary column, filled from a field */
	MCDC_META_DATABASE_NAME,
	MCDC_META_COLLECTION_NAME,
	MCDC_META_OP_TS,
	MCDC_META_TS_MS,
	MCDC_META_ROW_KIND,
	MCDC_META_DOCUMENT,
	MCDC_META_EXTRA,
	MCDC_META_ARRAY_INDEX /* "field" is the path of the array, or NULL */
} McdcMetadata;

typedef struct McdcColumn
{
	const char *name;
	AttrNumber attnum; /* its value is values[attnum - 1] */
	Oid type;
	int32 typmod;
	McdcMetadata metadata;
	const char *field;	   /* option text; NULL means the column name */
	const char *bson_type; /* option text, or NULL */
	McdcTransforms transforms;
	bool has_own_uuid_representation; /* the option is set on the column itself */
} McdcColumn;

/* Returns the field path of "column", or NULL if it is a metadata column. */
extern McdcPath *mcdc_get_column_path(const McdcColumn *column);

/* Returns true if "column" maps to the entire "_id" field. */
extern bool mcdc_column_is_id(const McdcColumn *column);

/* Returns the transforms of "column" that apply to its type. */
extern McdcTransforms mcdc_get_column_transforms(const McdcColumn *column);

#endif /* MCDC_COLUMN_H */
