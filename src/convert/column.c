/*
 * column.c
 *		The field path of a column.
 */
#include "postgres.h"

#include "convert/column.h"

McdcPath *
mcdc_get_column_path(const McdcColumn *column)
{
	if (column->metadata != MCDC_META_NONE)
		return NULL;
	return mcdc_parse_path(column->field ? column->field : column->name);
}

bool
mcdc_column_is_id(const McdcColumn *column)
{
	return column->metadata == MCDC_META_NONE &&
		   strcmp(column->field ? column->field : column->name, "_id") == 0;
}

McdcTransforms
mcdc_get_column_transforms(const McdcColumn *column)
{
	/* The extra column must preserve every value exactly. */
	if (column->metadata == MCDC_META_EXTRA)
		return (McdcTransforms){};
	return mcdc_select_transforms(column->transforms, column->type,
								  mcdc_parse_bson_type(column->bson_type));
}
