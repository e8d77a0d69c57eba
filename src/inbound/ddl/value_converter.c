/*
 * value_converter.c
 *		Converts a value through BSON, so that the result equals the decoded field.
 *
 * A cast is not equivalent: it keeps only 15 digits of a double, and the text form of a
 * key depends on the column's bson_type.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/string.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "convert/decode/document_id.h"
#include "convert/encode/encode_value.h"
#include "convert/json/json.h"
#include "document/raw_bson.h"
#include "inbound/ddl/value_converter.h"

struct McdcValueConverter
{
	Oid old_type;
	Oid new_type;
	McdcBsonType key_bson_type;
	Oid parsed_type; /* the scalar type that text is parsed as, or InvalidOid */
	McdcEncoder *encoder;
	McdcDecoder *value_decoder; /* NULL for a key */
	McdcIdDecoder *id_decoder;	/* NULL except for a key */
};

/* Returns the element type of "type" if that is an array, and otherwise "type". */
static Oid
get_scalar_type(Oid type)
{
	return type_is_array(type) ? get_element_type(type) : type;
}

static bool
is_inferable_type(Oid type)
{
	switch (get_scalar_type(type))
	{
		case INT8OID:
		case FLOAT8OID:
		case NUMERICOID:
		case TEXTOID:
		case BOOLOID:
		case TIMESTAMPTZOID:
		case UUIDOID:
		case BYTEAOID:
		case JSONBOID:
			return true;
		default:
			return false;
	}
}

static bool
is_supported(Oid old_type, Oid new_type, bool is_key)
{
	if (!is_key)
		return is_inferable_type(old_type) && is_inferable_type(new_type);
	if (old_type == TEXTOID)
		return is_inferable_type(new_type) && mcdc_id_type_is_injective(new_type);
	return mcdc_id_type_is_injective(old_type) &&
		   (new_type == NUMERICOID || new_type == TEXTOID);
}

/* Returns the bson_type under which a Datum of "type" encodes without loss. */
static McdcBsonType
choose_encoding(Oid type, McdcBsonType key_bson_type)
{
	if (key_bson_type == MCDC_BSON_NONE)
		return MCDC_BSON_NONE;
	if (type == NUMERICOID)
		return key_bson_type == MCDC_BSON_DECIMAL ? key_bson_type : MCDC_BSON_NUMBER;
	return mcdc_bson_type_is_number(key_bson_type) ? MCDC_BSON_NONE : key_bson_type;
}

/*
 * There are few converters, so all are cached.  A trigger could not cache one in
 * fn_extra, because the target writer fires triggers in a short-lived memory context.
 */
const McdcValueConverter *
mcdc_get_value_converter(Oid old_type, Oid new_type, McdcBsonType key_bson_type)
{
	static List *converters = NIL;
	bool is_key = key_bson_type != MCDC_BSON_NONE;
	MemoryContext old_context;
	McdcValueConverter *converter;
	ListCell *cell;

	foreach(cell, converters)
	{
		converter = lfirst(cell);
		if (converter->old_type == old_type && converter->new_type == new_type &&
			converter->key_bson_type == key_bson_type)
			return converter;
	}
	if (!is_supported(old_type, new_type, is_key))
		return NULL;

	/* Until the converter is complete, an error frees it with the caller's memory. */
	old_context = MemoryContextSwitchTo(AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB value converter", ALLOCSET_SMALL_SIZES));
	converter = palloc(sizeof(McdcValueConverter));
	*converter = (McdcValueConverter){old_type, new_type, key_bson_type};
	if (get_scalar_type(old_type) == TEXTOID)
		converter->parsed_type = get_scalar_type(new_type);
	converter->encoder = mcdc_encoder_create(
		old_type, -1, choose_encoding(old_type, key_bson_type), false);
	if (is_key && old_type == TEXTOID)
		key_bson_type =
			mcdc_choose_id_bson_type(MCDC_TYPE_BIT(key_bson_type), new_type);
	if (is_key)
		converter->id_decoder = mcdc_id_decoder_create(
			&(McdcColumn){.type = new_type,
						  .typmod = -1,
						  .bson_type = mcdc_get_bson_type_name(key_bson_type)});
	else
		converter->value_decoder = mcdc_decoder_create(new_type, -1, MCDC_BSON_NONE);
	MemoryContextSetParent(CurrentMemoryContext, TopMemoryContext);
	converters = lappend(converters, converter);
	MemoryContextSwitchTo(old_context);
	return converter;
}

/* Returns the Extended JSON of the value of "type" whose text form is "text", or NULL.
 */
static const char *
format_extended_json(const char *text, Oid type)
{
	StringInfoData quoted = mcdc_make_small_buffer();

	escape_json(&quoted, text);
	switch (type)
	{
		case INT8OID:
		case NUMERICOID:
			return psprintf("{\"$numberDecimal\": %s}", quoted.data);
		case FLOAT8OID:
			return psprintf("{\"$numberDouble\": %s}", quoted.data);
		case TIMESTAMPTZOID:
			return psprintf("{\"$date\": %s}", quoted.data);
		case BYTEAOID:
		case BOOLOID:
			return text;
		default:
			return NULL;
	}
}

/* Returns "value" with each string replaced by the value of "type" that it denotes. */
static bson_value_t
parse_strings(bson_value_t value, Oid type)
{
	const char *json;
	bson_value_t parsed;

	if (value.value_type == BSON_TYPE_ARRAY)
	{
		McdcBsonIter iter = mcdc_iterate_fields(mcdc_value_get_document(&value));
		StringInfoData array = mcdc_open_doc();
		McdcField element;

		while (mcdc_next_field(&iter, &element))
		{
			parsed = parse_strings(element.value, type);
			mcdc_append_field(&array, element.name, &parsed);
		}
		return mcdc_close_array(&array);
	}
	if (value.value_type != BSON_TYPE_UTF8)
		return value;
	json = format_extended_json(
		pnstrdup(value.value.v_utf8.str, value.value.v_utf8.len), type);
	return json != NULL && pg_is_ascii(json) &&
				   mcdc_try_json_to_value(json, &parsed) == NULL ?
			   parsed :
			   value;
}

static bool
try_convert_key(const McdcValueConverter *converter, Datum datum, Datum *result)
{
	bson_value_t ids[MCDC_MAX_ID_CANDIDATES];

	if (converter->old_type != TEXTOID)
		ids[0] = mcdc_encode_value(converter->encoder, datum, NULL);
	else if (mcdc_parse_document_id(TextDatumGetCString(datum),
									converter->key_bson_type, ids) != 1)
		return false;
	return mcdc_try_decode_id(converter->id_decoder, &ids[0], result);
}

bool
mcdc_try_convert_value(const McdcValueConverter *converter, Datum datum, Datum *result)
{
	bson_value_t value;
	bool isnull;

	if (converter->id_decoder != NULL)
		return try_convert_key(converter, datum, result);
	value = mcdc_encode_value(converter->encoder, datum, NULL);
	if (OidIsValid(converter->parsed_type))
		value = parse_strings(value, converter->parsed_type);
	return mcdc_decode_value(converter->value_decoder, &value, result, &isnull) !=
			   MCDC_DECODE_MISMATCH &&
		   !isnull;
}

/* The script of release 1.0 needs this symbol.  The upgrade drops its function. */
PG_FUNCTION_INFO_V1(mcdc_key_as_text);

Datum
mcdc_key_as_text(PG_FUNCTION_ARGS)
{
	PG_RETURN_NULL();
}
