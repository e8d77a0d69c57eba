/*
 * decode_extension.c
 *		Converts binary vectors to real[] and to pgvector's type, and GeoJSON to the
 *		types of PostGIS.
 *
 * The types of those extensions are reached only through their I/O functions, so
 * neither is a build dependency.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type_d.h"
#include "libpq/pqformat.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "convert/binary_vector.h"
#include "convert/decode/decode_value_internal.h"
#include "convert/geojson.h"
#include "document/raw_bson.h"

#define PGVECTOR_MAX_DIMENSIONS 16000

static Datum
make_real_array(const McdcVector *vector)
{
	Datum *elements = palloc(sizeof(Datum) * vector->count);

	for (int i = 0; i < vector->count; i++)
		elements[i] = Float4GetDatum(vector->elements[i]);
	return PointerGetDatum(construct_array(elements, vector->count, FLOAT4OID,
										   sizeof(float4), true, TYPALIGN_INT));
}

/*
 * Converts "vector" to *datum through pgvector's binary format.  Returns NULL on
 * success, else an error detail.  Checking for errors in advance avoids a
 * subtransaction.
 */
static const char *
try_make_pgvector(McdcDecoder *decoder, const McdcVector *vector, Datum *datum)
{
	StringInfoData message;

	if (vector->count < 1 || vector->count > PGVECTOR_MAX_DIMENSIONS ||
		(decoder->typmod >= 0 && vector->count != decoder->typmod))
		return psprintf("The vector has %d dimensions.", vector->count);
	initStringInfo(&message);
	pq_sendint16(&message, vector->count);
	pq_sendint16(&message, 0); /* reserved */
	for (int i = 0; i < vector->count; i++)
	{
		if (!isfinite(vector->elements[i]))
			return "An element of the vector is not finite.";
		pq_sendfloat4(&message, vector->elements[i]);
	}
	*datum = ReceiveFunctionCall(&decoder->receive, &message, decoder->typioparam,
								 decoder->typmod);
	return NULL;
}

McdcDecodeResult
mcdc_decode_binary_vector(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	const char *error_detail = NULL;
	McdcVector vector;

	if (!mcdc_parse_binary_vector(value, &vector))
		return mcdc_record_mismatch(decoder, value, "The binary vector is malformed.");
	if (decoder->type == FLOAT4ARRAYOID)
		*datum = make_real_array(&vector);
	else
		error_detail = try_make_pgvector(decoder, &vector, datum);

	if (error_detail != NULL)
		return mcdc_record_mismatch(decoder, value, error_detail);
	return vector.element_type == MCDC_VECTOR_FLOAT32 ? MCDC_DECODE_EXACT :
														MCDC_DECODE_LOSSY;
}

/* Embeddings are often stored as doubles, so rounding is lossy but not a mismatch. */
static McdcDecodeResult
decode_pgvector(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	McdcDecodeResult result;
	McdcField element;

	if (mcdc_value_is_binary_vector(value))
		return mcdc_decode_binary_vector(decoder, value, datum);
	result = mcdc_decode_by_input_function(decoder, value, datum);
	if (result != MCDC_DECODE_EXACT || value->value_type != BSON_TYPE_ARRAY)
		return result;
	for (McdcBsonIter iter = mcdc_iterate_fields(value->value.v_doc.data);
		 mcdc_next_field(&iter, &element);)
		if (!mcdc_value_fits_real(&element.value))
			return MCDC_DECODE_LOSSY;
	return MCDC_DECODE_EXACT;
}

static McdcDecodeResult
decode_postgis(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	const char *error_detail;
	StringInfoData ewkb;
	bool is_lossy;

	if (value->value_type == BSON_TYPE_ARRAY)
		return mcdc_record_mismatch(decoder, value, NULL);
	if (value->value_type != BSON_TYPE_DOCUMENT)
		return mcdc_decode_by_input_function(decoder, value, datum);

	initStringInfo(&ewkb);
	error_detail = mcdc_geojson_to_ewkb(
		value->value.v_doc.data,
		decoder->extension_type == MCDC_EXTENSION_TYPE_GEOGRAPHY, &ewkb, &is_lossy);
	if (error_detail == NULL)
	{
		char *hex = palloc((Size) ewkb.len * 2 + 1);

		hex[hex_encode(ewkb.data, ewkb.len, hex)] = '\0';
		error_detail = mcdc_try_input_function(decoder, hex, decoder->typmod, datum);
	}
	if (error_detail != NULL)
		return mcdc_record_mismatch(decoder, value, error_detail);
	return is_lossy ? MCDC_DECODE_LOSSY : MCDC_DECODE_EXACT;
}

void
mcdc_init_extension_decoder(McdcDecoder *decoder)
{
	decoder->extension_type = mcdc_identify_extension_type(decoder->type);
	if (decoder->extension_type == MCDC_EXTENSION_TYPE_VECTOR)
	{
		Oid receive_function;

		getTypeBinaryInputInfo(decoder->type, &receive_function, &decoder->typioparam);
		fmgr_info(receive_function, &decoder->receive);
		decoder->decode = decode_pgvector;
	}
	else if (decoder->extension_type != MCDC_EXTENSION_TYPE_NONE)
		decoder->decode = decode_postgis;
}
