/*
 * document_id.c
 *		Conversion between "_id" values and their key column.
 *
 * The text form is stored in users' tables, where it identifies rows.  Changing it
 * would orphan those rows.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "convert/decode/decode_value_internal.h"
#include "convert/decode/document_id.h"
#include "convert/json/json.h"
#include "document/number.h"
#include "document/raw_bson.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"
#include "document/value_compare.h"

#define SHA256_LENGTH 32

struct McdcIdDecoder
{
	McdcDecoder *decoder;
	McdcBsonType bson_type;
	bool is_text;
	bool is_plain_text; /* type text: no length limit or constraint */
};

static inline bool
object_ids_are_unwrapped(McdcBsonType bson_type)
{
	return bson_type != MCDC_BSON_STRING;
}

/*
 * Returns true if the number "id" is written without a type wrapper under
 * "bson_type", and sets *unwrapped to the value that is written.
 */
static bool
get_unwrapped_number(const bson_value_t *id, McdcBsonType bson_type,
					 bson_value_t *unwrapped)
{
	bson_value_t normalized = *unwrapped = mcdc_normalize_number(id);

	if (bson_type == MCDC_BSON_NONE)
		return true;
	if (bson_type == MCDC_BSON_DECIMAL)
		return normalized.value_type != BSON_TYPE_DOUBLE ||
			   mcdc_value_to_decimal(&normalized, unwrapped);
	return mcdc_bson_type_is_number(bson_type) &&
		   normalized.value_type != BSON_TYPE_DECIMAL128;
}

/* Returns the text form of any "id" except an unquoted string, and sets *length. */
static const char *
format_extended_id(const bson_value_t *id, McdcBsonType bson_type, int *length)
{
	McdcBsonType type = mcdc_get_bson_type(id);
	bson_value_t unwrapped = *id;
	char *json;

	if (type == MCDC_BSON_OBJECT_ID ? object_ids_are_unwrapped(bson_type) :
		type == MCDC_BSON_UUID ? bson_type == MCDC_BSON_UUID ||
									 bson_type == MCDC_BSON_NONE :
								 mcdc_bson_type_is_number(type) &&
									 get_unwrapped_number(id, bson_type, &unwrapped))
		return mcdc_value_to_text(&unwrapped, length);
	json = mcdc_id_to_json(id);
	*length = strlen(json);
	return json;
}

static bool
may_be_json(const char *text)
{
	return text[0] == '{' || text[0] == '[' || strcmp(text, "null") == 0 ||
		   strcmp(text, "true") == 0 || strcmp(text, "false") == 0;
}

/*
 * Appends "candidate" to "candidates" if it is a new non-string value whose text form
 * is "text".  Returns the new count.
 */
static int
add_candidate(const char *text, McdcBsonType bson_type, const bson_value_t *candidate,
			  bson_value_t *candidates, int count)
{
	int length;

	if (mcdc_value_is_string(candidate) ||
		strcmp(format_extended_id(candidate, bson_type, &length), text) != 0 ||
		(count > 0 && mcdc_compare_values(&candidates[count - 1], candidate) == 0))
		return count;
	candidates[count] = *candidate;
	return count + 1;
}

/*
 * Stores in "candidates" the non-string values whose text form is "text", and returns
 * their number: at most two, with any ObjectId first.  Each candidate is verified by
 * formatting it.
 */
static int
parse_non_string_ids(const char *text, int length, McdcBsonType bson_type,
					 bson_value_t *candidates)
{
	bson_value_t candidate = {.value_type = BSON_TYPE_OID};
	McdcNumber number;
	int count = 0;

	if (may_be_json(text))
		return mcdc_try_json_to_value(text, &candidate) == NULL ?
				   add_candidate(text, bson_type, &candidate, candidates, 0) :
				   0;
	if (bson_type == MCDC_BSON_STRING)
		return 0;

	if (mcdc_parse_object_id(text, length, &candidate.value.v_oid) ||
		mcdc_parse_uuid(text, length, &candidate))
		count = add_candidate(text, bson_type, &candidate, candidates, count);
	if ((bson_type != MCDC_BSON_NONE && !mcdc_bson_type_is_number(bson_type)) ||
		!mcdc_number_parse(text, &number))
		return count;

	candidate.value_type = BSON_TYPE_INT64;
	if (mcdc_number_to_int64(&number, &candidate.value.v_int64))
		return add_candidate(text, bson_type, &candidate, candidates, count);
	candidate.value_type = BSON_TYPE_DOUBLE;
	if (mcdc_number_to_double(&number, &candidate.value.v_double))
		count = add_candidate(text, bson_type, &candidate, candidates, count);
	if (mcdc_number_to_decimal(&number, &candidate))
		count = add_candidate(text, bson_type, &candidate, candidates, count);
	return count;
}

/* Returns true if the text form of the string "_id" "string" is the string itself. */
static bool
can_omit_quotes(const char *string, int length, McdcBsonType bson_type)
{
	bson_value_t candidates[MCDC_MAX_ID_CANDIDATES];

	if (length == 0)
		return true;
	if (string[0] == '"' || !mcdc_is_valid_text(string, length))
		return false;
	string = pnstrdup(string, length);
	if (bson_type == MCDC_BSON_NONE && !may_be_json(string))
		return true;

	/* Do not parse a long string: its nesting could overflow the parser's stack. */
	if (length > MCDC_MAX_ID_TEXT_LENGTH)
		return !may_be_json(string);
	return parse_non_string_ids(string, length, bson_type, candidates) == 0;
}

/*
 * Returns a prefix of "id_text", "#" and the SHA-256 of all of it, and updates
 * *length.  The result is longer than any untruncated text form.
 */
static const char *
truncate_with_digest(const char *id_text, int *length)
{
	Datum full_text = PointerGetDatum(cstring_to_text_with_len(id_text, *length));
	bytea *digest = DatumGetByteaP(DirectFunctionCall1(sha256_bytea, full_text));
	int prefix_length = pg_mbcliplen(id_text, *length, MCDC_MAX_ID_TEXT_LENGTH);
	char *result = palloc(prefix_length + 1 + SHA256_LENGTH * 2);

	memcpy(result, id_text, prefix_length);
	result[prefix_length] = '#';
	*length = prefix_length + 1 +
			  hex_encode(VARDATA(digest), SHA256_LENGTH, result + prefix_length + 1);
	return result;
}

/* Returns the text form of "id", not always NUL-terminated, and sets *length. */
static const char *
format_id(const bson_value_t *id, McdcBsonType bson_type, int *length)
{
	const char *id_text;

	if (mcdc_value_is_string(id) &&
		can_omit_quotes(id->value.v_utf8.str, id->value.v_utf8.len, bson_type))
		id_text = mcdc_value_to_text(id, length);
	else
		id_text = format_extended_id(id, bson_type, length);

	if (*length > MCDC_MAX_ID_TEXT_LENGTH && bson_type != MCDC_BSON_NONE)
		return truncate_with_digest(id_text, length);
	return id_text;
}

char *
mcdc_format_document_id(const bson_value_t *id, McdcBsonType bson_type)
{
	int length;
	const char *id_text = format_id(id, bson_type, &length);

	return pnstrdup(id_text, length);
}

int
mcdc_parse_document_id(const char *id_text, McdcBsonType bson_type,
					   bson_value_t candidates[MCDC_MAX_ID_CANDIDATES])
{
	int length = strlen(id_text);
	bson_value_t string = mcdc_make_string_value(id_text, length);
	int count;
	int string_index;

	if (length > MCDC_MAX_ID_TEXT_LENGTH && bson_type != MCDC_BSON_NONE)
		return -1;
	count = parse_non_string_ids(id_text, length, bson_type, candidates);
	if ((id_text[0] == '"' && mcdc_try_json_to_value(id_text, &string) != NULL) ||
		strcmp(mcdc_format_document_id(&string, bson_type), id_text) != 0)
		return count;

	Assert(count < MCDC_MAX_ID_CANDIDATES);
	string_index = count > 0 && candidates[0].value_type == BSON_TYPE_OID ? 1 : 0;
	memmove(candidates + string_index + 1, candidates + string_index,
			sizeof(bson_value_t) * (count - string_index));
	candidates[string_index] = string;
	return count + 1;
}

bool
mcdc_id_type_is_text(Oid type)
{
	char category;
	bool preferred;

	get_type_category_preferred(getBaseType(type), &category, &preferred);
	return category == TYPCATEGORY_STRING;
}

bool
mcdc_id_type_is_injective(Oid type)
{
	switch (getBaseType(type))
	{
		case TEXTOID:
		case VARCHAROID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case NUMERICOID:
		case FLOAT8OID:
		case UUIDOID:
		case BYTEAOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
		case BOOLOID:
			return true;
		default:
			return false;
	}
}

McdcIdDecoder *
mcdc_id_decoder_create(const McdcColumn *column)
{
	McdcIdDecoder *id_decoder = palloc(sizeof(McdcIdDecoder));
	McdcColumn value_column = *column;

	id_decoder->bson_type = mcdc_parse_bson_type(column->bson_type);
	id_decoder->is_text = mcdc_id_type_is_text(column->type);
	id_decoder->is_plain_text = column->type == TEXTOID;

	/* Only for uuid does the bson_type affect which values are accepted. */
	if (getBaseType(column->type) != UUIDOID)
		value_column.bson_type = NULL;
	id_decoder->decoder = mcdc_column_decoder_create(&value_column);
	return id_decoder;
}

static McdcDecodeResult
decode_id_as_text(McdcIdDecoder *id_decoder, const bson_value_t *id, Datum *datum)
{
	McdcBsonType bson_type = id_decoder->bson_type;
	char hex[MCDC_SCALAR_TEXT_SIZE];
	const char *id_text = hex;
	int length = MCDC_OBJECT_ID_TEXT_LENGTH;
	bson_value_t string;
	bool isnull;

	if (id->value_type == BSON_TYPE_OID && object_ids_are_unwrapped(bson_type))
		mcdc_format_object_id(&id->value.v_oid, hex);
	else
		id_text = format_id(id, bson_type, &length);

	string = mcdc_make_string_value(id_text, length);
	if (id_decoder->is_plain_text)
		*datum = PointerGetDatum(cstring_to_text_with_len(id_text, length));
	else if (mcdc_decode_value(id_decoder->decoder, &string, datum, &isnull) ==
			 MCDC_DECODE_MISMATCH)
	{
		id_decoder->decoder->mismatch->actual_type = mcdc_get_bson_type(id);
		return MCDC_DECODE_MISMATCH;
	}
	return length > MCDC_MAX_ID_TEXT_LENGTH && bson_type != MCDC_BSON_NONE ?
			   MCDC_DECODE_LOSSY :
			   MCDC_DECODE_EXACT;
}

static bool
is_canonical_uuid_string(const bson_value_t *id)
{
	return mcdc_value_is_string(id) && id->value.v_utf8.len == MCDC_UUID_TEXT_LENGTH &&
		   strspn(id->value.v_utf8.str, "0123456789abcdef-") == MCDC_UUID_TEXT_LENGTH;
}

/*
 * Several "_id" values can convert to one Datum of "type".  Returns true if "id" is
 * the one that a column with "bson_type" accepts.
 */
static bool
is_canonical_for_datum(const bson_value_t *id, Oid type, McdcBsonType bson_type)
{
	McdcBsonType actual_type = mcdc_get_bson_type(id);
	bson_value_t unwrapped;

	switch (type)
	{
		case FLOAT8OID:
			return actual_type != MCDC_BSON_DECIMAL ||
				   get_unwrapped_number(id, MCDC_BSON_DOUBLE, &unwrapped);
		case NUMERICOID:
			return get_unwrapped_number(
				id, bson_type == MCDC_BSON_DECIMAL ? bson_type : MCDC_BSON_DOUBLE,
				&unwrapped);
		case UUIDOID:
			if (mcdc_bson_type_is_legacy_uuid(bson_type))
				return mcdc_value_is_legacy_uuid(id);
			if (bson_type == MCDC_BSON_OBJECT_ID)
				return actual_type == bson_type;
			return bson_type == MCDC_BSON_STRING ? is_canonical_uuid_string(id) :
												   actual_type == MCDC_BSON_UUID;
		case BYTEAOID:
			if (bson_type == MCDC_BSON_OBJECT_ID || bson_type == MCDC_BSON_UUID)
				return actual_type == bson_type;
			return actual_type == MCDC_BSON_BINARY &&
				   id->value.v_binary.subtype == BSON_SUBTYPE_BINARY &&
				   id->value.v_binary.data_len <= MCDC_MAX_ID_TEXT_LENGTH;
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return actual_type == MCDC_BSON_DATE;
		default:
			return true;
	}
}

McdcDecodeResult
mcdc_decode_id(McdcIdDecoder *id_decoder, const bson_value_t *id, Datum *datum)
{
	McdcDecoder *decoder = id_decoder->decoder;
	McdcBsonType bson_type = id_decoder->bson_type;
	bson_value_t value = *id;
	bool isnull;
	McdcDecodeResult result;

	if (id_decoder->is_text)
		return decode_id_as_text(id_decoder, id, datum);
	if (decoder->type == JSONOID || decoder->type == JSONBOID)
		return decoder->decode(decoder, id, datum);

	/* A double can print differently from the long or decimal that equals it. */
	if (decoder->type == NUMERICOID && bson_type != MCDC_BSON_NONE &&
		mcdc_bson_type_is_number(mcdc_get_bson_type(id)) &&
		!get_unwrapped_number(id, bson_type, &value))
		value = mcdc_normalize_number(id);

	result = mcdc_decode_value(decoder, &value, datum, &isnull);
	if (result >= MCDC_DECODE_SANITIZED)
		return MCDC_DECODE_MISMATCH;
	if (isnull)
		return mcdc_record_mismatch(decoder, id, NULL);
	if (bson_type == MCDC_BSON_NONE)
		return result;
	if (!is_canonical_for_datum(id, decoder->type, bson_type))
		return mcdc_record_mismatch(
			decoder, id, "Another \"_id\" could convert to the same column value.");
	return decoder->type == BYTEAOID || decoder->type == UUIDOID ? MCDC_DECODE_EXACT :
																   result;
}

bool
mcdc_try_decode_id(McdcIdDecoder *decoder, const bson_value_t *id, Datum *datum)
{
	return mcdc_decode_id(decoder, id, datum) != MCDC_DECODE_MISMATCH;
}

const McdcTypeMismatch *
mcdc_id_decoder_get_mismatch(const McdcIdDecoder *decoder)
{
	return mcdc_decoder_get_mismatch(decoder->decoder);
}

McdcBsonType
mcdc_get_normalized_id_type(const bson_value_t *id)
{
	bson_value_t normalized = *id;

	if (mcdc_value_is_string(id))
		return MCDC_BSON_STRING;
	if (mcdc_bson_type_is_number(mcdc_get_bson_type(id)))
		normalized = mcdc_normalize_number(id);
	return mcdc_get_bson_type(&normalized);
}

static bool
has_only_types(McdcBsonTypeSet observed_types, McdcBsonTypeSet types)
{
	return observed_types != 0 && (observed_types & ~types) == 0;
}

/* Returns the only one of "observed_types" if it is a legacy UUID, else "fallback". */
static McdcBsonType
find_legacy_uuid_type(McdcBsonTypeSet observed_types, McdcBsonType fallback)
{
	for (McdcBsonType type = MCDC_BSON_JAVA_UUID; mcdc_bson_type_is_legacy_uuid(type);
		 type++)
		if (observed_types == MCDC_TYPE_BIT(type))
			return type;
	return fallback;
}

static McdcBsonType
choose_number_bson_type(McdcBsonTypeSet observed_types)
{
	if (observed_types & MCDC_TYPE_BIT(MCDC_BSON_DECIMAL))
		return MCDC_BSON_DECIMAL;
	return observed_types & MCDC_TYPE_BIT(MCDC_BSON_DOUBLE) ? MCDC_BSON_DOUBLE :
															  MCDC_BSON_LONG;
}

/* Returns the bson_type under which the most values need no type wrapper. */
static McdcBsonType
choose_text_bson_type(McdcBsonTypeSet observed_types)
{
	if (observed_types & MCDC_NUMBER_TYPES)
		return choose_number_bson_type(observed_types);
	if (observed_types & MCDC_TYPE_BIT(MCDC_BSON_UUID))
		return MCDC_BSON_UUID;
	if (observed_types == 0 || (observed_types & MCDC_TYPE_BIT(MCDC_BSON_OBJECT_ID)))
		return MCDC_BSON_OBJECT_ID;
	return MCDC_BSON_STRING;
}

McdcBsonType
mcdc_choose_id_bson_type(McdcBsonTypeSet observed_types, Oid type)
{
	switch (getBaseType(type))
	{
		case INT2OID:
		case INT4OID:
			return MCDC_BSON_INT;
		case INT8OID:
			return MCDC_BSON_LONG;
		case FLOAT8OID:
			return MCDC_BSON_DOUBLE;
		case NUMERICOID:
			return observed_types & MCDC_TYPE_BIT(MCDC_BSON_DOUBLE) ?
					   choose_number_bson_type(observed_types) :
					   MCDC_BSON_DECIMAL;
		case UUIDOID:
			return has_only_types(observed_types, MCDC_TYPE_BIT(MCDC_BSON_STRING)) ?
					   MCDC_BSON_STRING :
					   find_legacy_uuid_type(observed_types, MCDC_BSON_UUID);
		case BYTEAOID:
			return has_only_types(observed_types, MCDC_TYPE_BIT(MCDC_BSON_OBJECT_ID)) ||
						   has_only_types(observed_types,
										  MCDC_TYPE_BIT(MCDC_BSON_UUID)) ?
					   choose_text_bson_type(observed_types) :
					   MCDC_BSON_BINARY;
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return MCDC_BSON_DATE;
		case BOOLOID:
			return MCDC_BSON_BOOL;
		default:
			return choose_text_bson_type(observed_types);
	}
}

void
mcdc_choose_id_column_type(McdcBsonTypeSet observed_types, Oid *type,
						   McdcBsonType *bson_type)
{
	if (has_only_types(observed_types, MCDC_INTEGER_TYPES))
		*type = INT8OID;
	else if (has_only_types(observed_types,
							MCDC_INTEGER_TYPES | MCDC_TYPE_BIT(MCDC_BSON_DOUBLE)) ||
			 has_only_types(observed_types,
							MCDC_INTEGER_TYPES | MCDC_TYPE_BIT(MCDC_BSON_DECIMAL)))
		*type = NUMERICOID;
	else if (has_only_types(observed_types, MCDC_TYPE_BIT(MCDC_BSON_UUID)) ||
			 find_legacy_uuid_type(observed_types, MCDC_BSON_NONE) != MCDC_BSON_NONE)
		*type = UUIDOID;
	else if (has_only_types(observed_types, MCDC_TYPE_BIT(MCDC_BSON_DATE)))
		*type = TIMESTAMPTZOID;
	else
		*type = TEXTOID;
	*bson_type = mcdc_choose_id_bson_type(observed_types, *type);
}
