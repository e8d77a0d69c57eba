/*
 * type_inference.c
 *		Derives a column's type from the BSON types of its field's values.
 *
 * If one type family accounts for at least 90% of the values, it determines the column
 * type.  Otherwise the type is text if all the values are scalars, and jsonb if they
 * are not.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "parser/parse_coerce.h"
#include "utils/lsyscache.h"

#include "convert/decode/document_id.h"
#include "schema/type_inference.h"

/* A scalar type family, or an array of one. */
typedef struct TypeClass
{
	McdcBsonFamily family;
	bool is_array;
} TypeClass;

static inline bool
is_dominant(int64 count, int64 total)
{
	return count * 10 >= total * 9;
}

static int64
count_family(const McdcSchemaStats *stats, const McdcTypeHistogram *histogram,
			 McdcBsonFamily family)
{
	int64 count = 0;

	for (int type = 0; type < MCDC_BSON_TYPE_COUNT; type++)
	{
		if (mcdc_get_bson_family(stats, type) == family)
			count += histogram->counts[type];
	}
	return count;
}

static int64
count_non_null(const McdcSchemaStats *stats, const McdcTypeHistogram *histogram)
{
	int64 count = 0;

	for (int type = 0; type < MCDC_BSON_TYPE_COUNT; type++)
	{
		if (mcdc_get_bson_family(stats, type) != MCDC_BSON_FAMILY_NONE)
			count += histogram->counts[type];
	}
	return count;
}

bool
mcdc_field_is_subdocument(const McdcSchemaStats *stats, const McdcFieldStats *field)
{
	return field->values.counts[MCDC_BSON_OBJECT] > 0 &&
		   is_dominant(field->values.counts[MCDC_BSON_OBJECT],
					   count_non_null(stats, &field->values) +
						   count_non_null(stats, &field->arrays));
}

/* Returns the class that can store every value of "field". */
static TypeClass
get_widest_class(const McdcSchemaStats *stats, const McdcFieldStats *field)
{
	bool all_scalars = count_non_null(stats, &field->arrays) == 0 &&
					   count_family(stats, &field->values, MCDC_BSON_FAMILY_JSON) == 0;

	return (TypeClass){all_scalars ? MCDC_BSON_FAMILY_TEXT : MCDC_BSON_FAMILY_JSON,
					   false};
}

static TypeClass
choose_type_class(const McdcSchemaStats *stats, const McdcFieldStats *field)
{
	int64 total =
		count_non_null(stats, &field->values) + count_non_null(stats, &field->arrays);

	if (total == 0)
		return (TypeClass){MCDC_BSON_FAMILY_NONE, false};
	for (int family = MCDC_BSON_FAMILY_NUMBER; family <= MCDC_BSON_FAMILY_JSON;
		 family++)
	{
		if (is_dominant(count_family(stats, &field->values, family), total))
			return (TypeClass){family, false};
		if (is_dominant(count_family(stats, &field->arrays, family), total))
			return (TypeClass){family, true};
	}
	return get_widest_class(stats, field);
}

/* Returns the column type for the numbers in "histogram", and sets "bson_type". */
static Oid
choose_number_type(const McdcTypeHistogram *histogram, McdcBsonType *bson_type)
{
	const int64 *counts = histogram->counts;

	if (counts[MCDC_BSON_DECIMAL] > 0)
		*bson_type = MCDC_BSON_DECIMAL;
	else if (counts[MCDC_BSON_NUMBER] > 0 ||
			 (counts[MCDC_BSON_DOUBLE] > 0 && histogram->exceeds_double))
		*bson_type = MCDC_BSON_NUMBER;
	else if (counts[MCDC_BSON_DOUBLE] > 0)
	{
		*bson_type = MCDC_BSON_DOUBLE;
		return FLOAT8OID;
	}
	else
	{
		*bson_type = counts[MCDC_BSON_LONG] > 0 ? MCDC_BSON_LONG : MCDC_BSON_INT;
		return INT8OID;
	}
	return NUMERICOID;
}

/*
 * Returns how many values a text column whose bson_type is "expected" stores exactly,
 * without an entry in "_extra".
 */
static int64
count_expected(const McdcTypeHistogram *histogram, McdcBsonType expected)
{
	int64 count = 0;

	for (int type = 0; type < MCDC_BSON_TYPE_COUNT; type++)
	{
		if (type == expected ||
			(mcdc_bson_type_is_number(type) && mcdc_bson_type_is_number(expected)))
			count += histogram->counts[type];
	}
	return count;
}

static McdcBsonType
choose_text_bson_type(const McdcSchemaStats *stats, const McdcTypeHistogram *histogram)
{
	int64 total = count_non_null(stats, histogram);

	for (int type = 0; type < MCDC_BSON_TYPE_COUNT; type++)
	{
		McdcBsonFamily family = mcdc_get_bson_family(stats, type);

		if (family != MCDC_BSON_FAMILY_NONE && family != MCDC_BSON_FAMILY_JSON &&
			is_dominant(count_expected(histogram, type), total))
			return mcdc_bson_type_is_number(type) ? MCDC_BSON_NUMBER : type;
	}
	return MCDC_BSON_STRING;
}

static void
set_column_type(const McdcSchemaStats *stats, const McdcFieldStats *field,
				TypeClass type_class, McdcColumn *column)
{
	const McdcTypeHistogram *histogram =
		type_class.is_array ? &field->arrays : &field->values;
	McdcBsonType bson_type = MCDC_BSON_NONE;
	Oid type = JSONBOID;

	switch (type_class.family)
	{
		case MCDC_BSON_FAMILY_NUMBER:
			type = choose_number_type(histogram, &bson_type);
			break;
		case MCDC_BSON_FAMILY_TEXT:
			type = TEXTOID;
			bson_type = choose_text_bson_type(stats, histogram);
			break;
		case MCDC_BSON_FAMILY_BOOLEAN:
			type = BOOLOID;
			bson_type = MCDC_BSON_BOOL;
			break;
		case MCDC_BSON_FAMILY_TIME:
			type = TIMESTAMPTZOID;
			bson_type = histogram->counts[MCDC_BSON_DATE] > 0 ? MCDC_BSON_DATE :
																MCDC_BSON_TIMESTAMP;
			break;
		case MCDC_BSON_FAMILY_BINARY:
			type = BYTEAOID;
			bson_type = MCDC_BSON_BINARY;
			break;
		case MCDC_BSON_FAMILY_UUID:
			type = UUIDOID;
			bson_type = histogram->counts[stats->legacy_uuid_type] >
								histogram->counts[MCDC_BSON_UUID] ?
							stats->legacy_uuid_type :
							MCDC_BSON_UUID;
			break;
		default:
			break;
	}
	column->type = type_class.is_array ? get_array_type(type) : type;
	column->typmod = -1;
	column->bson_type = mcdc_get_bson_type_name(bson_type);
}

bool
mcdc_infer_column_type(const McdcSchemaStats *stats, const McdcFieldStats *field,
					   McdcColumn *column)
{
	TypeClass type_class = choose_type_class(stats, field);

	set_column_type(stats, field, type_class, column);
	return type_class.family != MCDC_BSON_FAMILY_NONE;
}

void
mcdc_widen_column_type(const McdcFieldStats *field, McdcColumn *column)
{
	bool is_array = type_is_array(column->type);
	Oid type = is_array ? get_element_type(column->type) : column->type;
	const McdcTypeHistogram *histogram = is_array ? &field->arrays : &field->values;
	bool has_decimals = histogram->counts[MCDC_BSON_DECIMAL] > 0;

	if ((type == INT8OID &&
		 (has_decimals || histogram->counts[MCDC_BSON_DOUBLE] > 0)) ||
		(type == FLOAT8OID && (has_decimals || histogram->exceeds_double)))
	{
		column->type = is_array ? NUMERICARRAYOID : NUMERICOID;
		column->bson_type = mcdc_get_bson_type_name(has_decimals ? MCDC_BSON_DECIMAL :
																   MCDC_BSON_NUMBER);
	}
}

const char *
mcdc_choose_bson_type_for_column(Oid type, const char *inferred_bson_type)
{
	Oid element_type = get_base_element_type(type);
	McdcBsonType inferred = mcdc_parse_bson_type(inferred_bson_type);

	if (TypeCategory(OidIsValid(element_type) ? element_type : type) !=
		TYPCATEGORY_STRING)
		return NULL;
	return mcdc_get_bson_type_name(inferred == MCDC_BSON_OBJECT_ID ? inferred :
																	 MCDC_BSON_STRING);
}

void
mcdc_infer_key_type(McdcBsonTypeSet id_types, const McdcOptions *options,
					McdcColumn *column)
{
	McdcBsonType unused;

	mcdc_choose_id_column_type(id_types, &column->type, &unused);
	if (mcdc_get_option_bool(options, MCDC_OPT_PRIMITIVE_AS_STRING))
		column->type = TEXTOID;
	column->typmod = -1;
	column->bson_type =
		mcdc_get_bson_type_name(mcdc_choose_id_bson_type(id_types, column->type));
}

void
mcdc_widen_key_type(McdcBsonTypeSet id_types, McdcColumn *column)
{
	McdcBsonType current = mcdc_parse_bson_type(column->bson_type);
	McdcBsonType bson_type;
	Oid type;

	mcdc_choose_id_column_type(MCDC_TYPE_BIT(current) | id_types, &type, &bson_type);
	column->typmod = -1;
	if (column->type == INT8OID && type == NUMERICOID)
	{
		column->type = type;
		column->bson_type = mcdc_get_bson_type_name(bson_type);
	}
	else
		column->type = TEXTOID; /* keeping bson_type keeps the text form of each key */
}
