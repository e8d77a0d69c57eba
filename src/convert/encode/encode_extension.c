/*
 * encode_extension.c
 *		Converts real[] and pgvector's type to binary vectors, and the types of PostGIS
 *		to GeoJSON.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "libpq/pqformat.h"
#include "utils/array.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "convert/binary_vector.h"
#include "convert/encode/encode_value_internal.h"
#include "convert/geojson.h"
#include "document/raw_bson.h"

static bytea *
call_send_function(McdcEncoder *encoder, Datum datum)
{
	if (!OidIsValid(encoder->send.fn_oid))
	{
		Oid function;
		bool is_varlena;

		getTypeBinaryOutputInfo(encoder->type, &function, &is_varlena);
		fmgr_info_cxt(function, &encoder->send, encoder->context);
	}
	return SendFunctionCall(&encoder->send, datum);
}

/*
 * Returns the BSON type in which to write a value: that of "type_template" if it is
 * one of "types", else the column's bson_type, else "default_type".
 */
static McdcBsonType
choose_bson_type(const McdcEncoder *encoder, const bson_value_t *type_template,
				 McdcBsonTypeSet types, McdcBsonType default_type)
{
	McdcBsonType type = MCDC_BSON_NONE;

	if (type_template != NULL)
		type = mcdc_value_is_binary_vector(type_template) ?
				   MCDC_BSON_VECTOR :
				   mcdc_get_bson_type(type_template);
	if (MCDC_TYPE_BIT(type) & types)
		return type;
	if (encoder->declared_type != MCDC_BSON_NONE)
		return encoder->declared_type;
	return encoder->transforms.cast_from == MCDC_CAST_STRING ? MCDC_BSON_STRING :
															   default_type;
}

/* Returns "vector" as a binary vector, if possible with the element type of "old". */
static bson_value_t
encode_binary_vector(McdcVector vector, const bson_value_t *old)
{
	McdcVector old_vector;

	if (old != NULL && mcdc_value_is_binary_vector(old) &&
		mcdc_parse_binary_vector(old, &old_vector))
		vector.element_type = old_vector.element_type;
	return mcdc_make_binary_vector(&vector);
}

static bool
try_encode_real_array(const McdcEncoder *encoder, Datum datum,
					  const bson_value_t *type_template, bson_value_t *value)
{
	ArrayType *array;

	if (choose_bson_type(encoder, type_template,
						 MCDC_TYPE_BIT(MCDC_BSON_VECTOR) |
							 MCDC_TYPE_BIT(MCDC_BSON_ARRAY),
						 MCDC_BSON_ARRAY) != MCDC_BSON_VECTOR)
		return false;
	array = DatumGetArrayTypeP(datum);
	if (ARR_NDIM(array) > 1 || array_contains_nulls(array))
	{
		if (encoder->declared_type != MCDC_BSON_VECTOR)
			return false;
		ereport(
			ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg("cannot write real[] value as BSON vector"),
			errdetail("A binary vector has one dimension and no NULL elements."),
			errhint("Correct the value, or drop the column's option \"bson_type\"."));
	}
	*value = encode_binary_vector(
		(McdcVector){.element_type = MCDC_VECTOR_FLOAT32,
					 .count = ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)),
					 .elements = (float4 *) ARR_DATA_PTR(array)},
		type_template);
	return true;
}

/* Parses "bytes", the binary format of pgvector's type. */
static McdcVector
parse_pgvector(bytea *bytes)
{
	StringInfoData message = {.data = VARDATA(bytes),
							  .len = (int) VARSIZE(bytes) - VARHDRSZ};
	McdcVector vector = {.element_type = MCDC_VECTOR_FLOAT32,
						 .count = (int) pq_getmsgint(&message, sizeof(int16))};

	(void) pq_getmsgint(&message, sizeof(int16)); /* reserved */
	vector.elements = palloc(sizeof(float4) * vector.count);
	for (int i = 0; i < vector.count; i++)
		vector.elements[i] = pq_getmsgfloat4(&message);
	return vector;
}

static bool
try_encode_pgvector(McdcEncoder *encoder, Datum datum,
					const bson_value_t *type_template, bson_value_t *value)
{
	McdcBsonType type = choose_bson_type(encoder, type_template,
										 MCDC_TYPE_BIT(MCDC_BSON_VECTOR) |
											 MCDC_TYPE_BIT(MCDC_BSON_ARRAY) |
											 MCDC_TYPE_BIT(MCDC_BSON_STRING),
										 MCDC_BSON_ARRAY);
	StringInfoData array;
	McdcVector vector;

	if (type != MCDC_BSON_VECTOR && type != MCDC_BSON_ARRAY)
		return false;
	vector = parse_pgvector(call_send_function(encoder, datum));
	if (type == MCDC_BSON_VECTOR)
	{
		*value = encode_binary_vector(vector, type_template);
		return true;
	}

	array = mcdc_open_doc();
	for (int i = 0; i < vector.count; i++)
	{
		bson_value_t element = mcdc_encode_real(vector.elements[i]);

		mcdc_append_field(&array, mcdc_format_array_key(i), &element);
	}
	*value = mcdc_close_array(&array);
	return true;
}

bool
mcdc_try_encode_extension_value(McdcEncoder *encoder, Datum datum,
								const bson_value_t *type_template, bool is_replacement,
								bson_value_t *value)
{
	McdcDoc old = NULL;

	if (encoder->type == FLOAT4ARRAYOID)
		return try_encode_real_array(encoder, datum, type_template, value);
	if (encoder->extension_type == MCDC_EXTENSION_TYPE_VECTOR)
		return try_encode_pgvector(encoder, datum, type_template, value);

	if (choose_bson_type(encoder, type_template,
						 MCDC_TYPE_BIT(MCDC_BSON_OBJECT) |
							 MCDC_TYPE_BIT(MCDC_BSON_STRING),
						 MCDC_BSON_OBJECT) != MCDC_BSON_OBJECT)
		return false;
	if (is_replacement && type_template != NULL &&
		type_template->value_type == BSON_TYPE_DOCUMENT)
		old = type_template->value.v_doc.data;
	*value = mcdc_make_doc_value(
		mcdc_ewkb_to_geojson(call_send_function(encoder, datum), old));
	return true;
}
