/*
 * column_info.c
 *		Derives each column's conforming values from its type. This must agree with the
 *		conversions of decode_value.h.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/value.h"
#include "utils/float.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/varlena.h"

#include "base/compat.h"
#include "document/raw_bson.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"
#include "fdw/source/column_info.h"
#include "schema/list_option.h"

/* MongoDB rejects a query with a longer path. */
#define MAX_PATH_LENGTH 180

McdcTypeCategory
mcdc_get_type_category(Oid type)
{
	switch (type)
	{
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case FLOAT4OID:
		case FLOAT8OID:
		case NUMERICOID:
			return MCDC_CATEGORY_NUMBER;
		case BOOLOID:
			return MCDC_CATEGORY_BOOLEAN;
		case TIMESTAMPTZOID:
		case TIMESTAMPOID:
		case DATEOID:
			return MCDC_CATEGORY_DATETIME;
		case TEXTOID:
		case VARCHAROID:
		case NAMEOID:
			return MCDC_CATEGORY_TEXT;
		case UUIDOID:
			return MCDC_CATEGORY_UUID;
		case BYTEAOID:
			return MCDC_CATEGORY_BINARY;
		default:
			return type == ANYENUMOID || type_is_enum(type) ? MCDC_CATEGORY_ENUM :
															  MCDC_CATEGORY_NONE;
	}
}

static void
set_conforming_values(McdcColumnInfo *column_info, McdcBsonTypeSet types,
					  bson_value_t min_value, bson_value_t max_value)
{
	column_info->expected_types = types;
	column_info->min_value = min_value;
	column_info->max_value = max_value;
	column_info->has_conforming_values = true;
}

static void
describe_conforming_values(McdcColumnInfo *column_info)
{
	const bson_value_t unbounded = {0};

	/* These bounds exclude NaN, which MongoDB sorts first and PostgreSQL last. */
	const bson_value_t negative_infinity =
		mcdc_make_double_value(-get_float8_infinity());
	const bson_value_t positive_infinity =
		mcdc_make_double_value(get_float8_infinity());

	switch (column_info->type)
	{
		case INT2OID:
			set_conforming_values(column_info, MCDC_INTEGER_TYPES,
								  mcdc_make_int64_value(PG_INT16_MIN),
								  mcdc_make_int64_value(PG_INT16_MAX));
			break;
		case INT4OID:
			set_conforming_values(column_info, MCDC_INTEGER_TYPES,
								  mcdc_make_int64_value(PG_INT32_MIN),
								  mcdc_make_int64_value(PG_INT32_MAX));
			break;
		case INT8OID:
			set_conforming_values(column_info, MCDC_INTEGER_TYPES, unbounded,
								  unbounded);
			break;
		case FLOAT4OID:
		case FLOAT8OID:
			set_conforming_values(column_info,
								  MCDC_TYPE_BIT(MCDC_BSON_DOUBLE) |
									  MCDC_TYPE_BIT(MCDC_BSON_INT),
								  negative_infinity, positive_infinity);
			column_info->has_conforming_values = column_info->type == FLOAT8OID;
			break;
		case NUMERICOID:
			set_conforming_values(column_info,
								  MCDC_INTEGER_TYPES | MCDC_TYPE_BIT(MCDC_BSON_DECIMAL),
								  negative_infinity, positive_infinity);
			break;
		case BOOLOID:
			set_conforming_values(column_info, MCDC_TYPE_BIT(MCDC_BSON_BOOL), unbounded,
								  unbounded);
			break;
		case TIMESTAMPTZOID:
		case TIMESTAMPOID:
		case DATEOID:
			set_conforming_values(
				column_info, MCDC_TYPE_BIT(MCDC_BSON_DATE),
				mcdc_make_date_value(MIN_TIMESTAMP / 1000 + MCDC_POSTGRES_EPOCH_MILLIS),
				mcdc_make_date_value(END_TIMESTAMP / 1000 + MCDC_POSTGRES_EPOCH_MILLIS -
									 1));
			break;
		case TEXTOID:
		case VARCHAROID:
		case NAMEOID:
			if (column_info->bson_type == MCDC_BSON_OBJECT_ID ||
				(column_info->is_key && column_info->bson_type != MCDC_BSON_STRING))
				column_info->expected_types = MCDC_TYPE_BIT(MCDC_BSON_OBJECT_ID);
			else
				column_info->expected_types = MCDC_TYPE_BIT(MCDC_BSON_STRING);
			column_info->has_conforming_values = column_info->accepts_any_value =
				column_info->type != NAMEOID;
			break;
		case JSONOID:
		case JSONBOID:
			column_info->accepts_any_value = true;
			break;
		default:
			break;
	}
}

/* Returns true if an entry of "option", a list of field paths, may overlap "path". */
static bool
is_partly_listed(const McdcForeignTable *table, McdcOption option, const McdcPath *path)
{
	ListCell *cell;

	/* A listed path also applies inside arrays, so compare only the first component. */
	foreach(cell, mcdc_parse_excluded_paths(
					  mcdc_get_field_list(table->options, option, &table->selector)))
		if (strcmp(((McdcPath *) lfirst(cell))->components[0], path->components[0]) ==
			0)
			return true;
	return false;
}

/* Returns true if no column of "table" maps to the top-level field "name" or into it.
 */
static bool
is_unmapped_field(const McdcForeignTable *table, const char *name)
{
	for (int i = 0; i < table->ncolumns; i++)
	{
		const McdcPath *path = mcdc_get_column_path(&table->columns[i]);

		if (path != NULL && strcmp(path->components[0], name) == 0)
			return false;
	}
	return true;
}

/*
 * Returns the path of the field at "json_path" within "column", or NULL if that value
 * is not simply a field of the document.
 */
static const McdcPath *
make_operand_path(const McdcForeignTable *table, const McdcColumn *column,
				  List *json_path)
{
	const McdcPath *column_path = mcdc_get_column_path(column);
	McdcPath *path;
	ListCell *cell;

	if (json_path == NIL)
		return column_path;

	/* The extra column of an unwound table omits the fields outside the element. */
	if (column_path != NULL ? mcdc_path_is_unwound(table->unwind_paths, column_path) :
							  table->unwind_paths != NIL)
		return NULL;
	if (column_path == NULL && column->metadata != MCDC_META_DOCUMENT &&
		(column->metadata != MCDC_META_EXTRA ||
		 !is_unmapped_field(table, strVal(linitial(json_path)))))
		return NULL;

	path = palloc(sizeof(McdcPath));
	path->component_count = column_path ? column_path->component_count : 0;
	path->components =
		palloc(sizeof(char *) * (path->component_count + list_length(json_path)));
	for (int i = 0; i < path->component_count; i++)
		path->components[i] = column_path->components[i];
	foreach(cell, json_path)
	{
		if (strstr(strVal(lfirst(cell)), MCDC_ESCAPE_CHARACTER))
			return NULL;
		path->components[path->component_count++] = strVal(lfirst(cell));
	}
	return path;
}

/* Sets the fields that depend on "path". Returns false if a query cannot name it. */
static bool
describe_path(McdcColumnInfo *column_info, const McdcPath *path)
{
	StringInfoData field = mcdc_make_small_buffer();

	for (int i = 0; i < path->component_count; i++)
	{
		const char *name = path->components[i];
		bool is_dbref_name =
			i > 0 && (strcmp(name, "$id") == 0 || strcmp(name, "$ref") == 0 ||
					  strcmp(name, "$db") == 0);

		if (!is_dbref_name && !mcdc_is_addressable_name(name))
			return false;
		appendStringInfo(&field, "%s%s", i > 0 ? "." : "", name);
		column_info->has_dollar_name |= is_dbref_name;
		column_info->has_array_index |= i > 0 && mcdc_is_array_index(name);
	}
	column_info->path = path;
	column_info->field = field.data;
	return path->component_count <= MAX_PATH_LENGTH;
}

McdcColumnInfo *
mcdc_make_operand_info(const McdcForeignTable *table, AttrNumber attnum,
					   McdcOperandSource source, List *json_path, Oid type)
{
	McdcColumnInfo *column_info = palloc0(sizeof(McdcColumnInfo));
	const McdcColumn *column = NULL;
	const McdcPath *path;

	for (int i = 0; i < table->ncolumns; i++)
	{
		if (table->columns[i].attnum == attnum)
			column = &table->columns[i];
		column_info->has_extra_column |= table->columns[i].metadata == MCDC_META_EXTRA;
	}
	if (column == NULL ||
		(path = make_operand_path(table, column, json_path)) == NULL ||
		!describe_path(column_info, path) ||
		mcdc_path_is_unwound(table->unwind_paths, path) ||
		is_partly_listed(table, MCDC_OPT_EXCLUDE_FIELDS, path) ||
		is_partly_listed(table, MCDC_OPT_HASH_FIELDS, path))
		return NULL;

	/* MongoDB compares the values before these transforms. */
	column_info->transforms = mcdc_get_column_transforms(column);
	if (column_info->transforms.cast_from != MCDC_CAST_NONE ||
		column_info->transforms.plain_json)
		return NULL;

	column_info->column = column;
	column_info->source = source;
	column_info->type = getBaseType(source == MCDC_SOURCE_COLUMN ? column->type : type);
	column_info->category = mcdc_get_type_category(column_info->type);
	if (!mcdc_has_json_source(column_info))
		column_info->bson_type = mcdc_parse_bson_type(column->bson_type);
	column_info->is_key = source == MCDC_SOURCE_COLUMN && mcdc_column_is_id(column);
	describe_conforming_values(column_info);

	/* A type modifier or a domain constraint can reject any value. */
	if (column->typmod >= 0 || column_info->type != column->type)
		column_info->has_conforming_values = column_info->accepts_any_value = false;
	if (mcdc_has_json_source(column_info))
		column_info->accepts_any_value = column->type == JSONBOID;
	column_info->has_conforming_values &=
		!column_info->has_array_index && !column_info->has_dollar_name;
	return column_info;
}

McdcColumnInfo *
mcdc_make_column_info(const McdcForeignTable *table, AttrNumber attnum)
{
	return mcdc_make_operand_info(table, attnum, MCDC_SOURCE_COLUMN, NIL, InvalidOid);
}

/*
 * Returns true if "collation" sorts hexadecimal strings in byte order. Most do, except
 * those that sort digits numerically or treat "aa" as one letter. Comparing all
 * two-digit strings detects both cases.
 */
static bool
orders_hex_as_bytes(Oid collation)
{
	static Oid verified_collation = InvalidOid;
	char previous[3] = "";
	char pair[3];

	for (int byte = 0; byte <= 0xFF && collation != verified_collation; byte++)
	{
		snprintf(pair, sizeof(pair), "%02x", byte);
		if (varstr_cmp(previous, (int) strlen(previous), pair, 2, collation) >= 0)
			return false;
		memcpy(previous, pair, sizeof(pair));
	}
	verified_collation = collation;
	return true;
}

bool
mcdc_sort_order_matches(const McdcColumnInfo *column_info, Oid collation)
{
	if (column_info->category != MCDC_CATEGORY_TEXT)
		return column_info->expected_types != 0;

	/* A sorted scan finds the ties of a key with a bytewise equality. */
	if (!OidIsValid(collation) || !get_collation_isdeterministic(collation))
		return false;
	if (mcdc_column_expects_object_ids(column_info))
		return orders_hex_as_bytes(collation);

	/* The text form of some string keys is quoted, which changes their order. */
	return !column_info->is_key && collation_is_c(collation);
}
