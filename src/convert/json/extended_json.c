/*
 * extended_json.c
 *		Conversion between BSON values and Extended JSON type wrappers.
 *
 * Both directions operate on BSON fields, so json and jsonb share this code.
 */
#include "postgres.h"

#include <math.h>

#include "common/base64.h"
#include "utils/builtins.h"

#include "convert/json/extended_json.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"

typedef struct WrapperSyntax
{
	const char *key;
	bson_type_t type;
	const char *secondary_key;	  /* the only other key allowed, or NULL */
	const char *expected_content; /* description for error messages */
} WrapperSyntax;

static const WrapperSyntax wrapper_syntaxes[] = {
	{"$oid", BSON_TYPE_OID, NULL, "a string of 24 hex digits"},
	{"$date", BSON_TYPE_DATE_TIME, NULL,
	 "milliseconds since 1970, or a string like \"2024-05-01T12:00:00.250Z\""},
	{"$numberInt", BSON_TYPE_INT32, NULL, "a string with a 32-bit integer"},
	{"$numberLong", BSON_TYPE_INT64, NULL, "a string with a 64-bit integer"},
	{"$numberDouble", BSON_TYPE_DOUBLE, NULL, "a string with a double"},
	{"$numberDecimal", BSON_TYPE_DECIMAL128, NULL,
	 "a string with a number of at most 34 digits"},
	{"$binary", BSON_TYPE_BINARY, "$type",
	 "{\"base64\": string, \"subType\": hex string}"},
	{"$uuid", BSON_TYPE_BINARY, NULL, "a string with a UUID"},
	{"$timestamp", BSON_TYPE_TIMESTAMP, NULL, "{\"t\": seconds, \"i\": increment}"},
	{"$regularExpression", BSON_TYPE_REGEX, NULL,
	 "{\"pattern\": string, \"options\": string}"},
	{"$code", BSON_TYPE_CODE, "$scope", "a string"},
	{"$symbol", BSON_TYPE_SYMBOL, NULL, "a string"},
	{"$dbPointer", BSON_TYPE_DBPOINTER, NULL, "{\"$ref\": string, \"$id\": ObjectId}"},
	{"$minKey", BSON_TYPE_MINKEY, NULL, "1"},
	{"$maxKey", BSON_TYPE_MAXKEY, NULL, "1"},
	{"$undefined", BSON_TYPE_UNDEFINED, NULL, "true"},
};

static const WrapperSyntax *
find_wrapper_syntax(const char *name, int length)
{
	for (int i = 0; i < lengthof(wrapper_syntaxes); i++)
	{
		if (strlen(wrapper_syntaxes[i].key) == length &&
			memcmp(wrapper_syntaxes[i].key, name, length) == 0)
			return &wrapper_syntaxes[i];
	}
	return NULL;
}

bool
mcdc_is_type_wrapper_key(const char *name, int length)
{
	return length > 0 && name[0] == '$' && find_wrapper_syntax(name, length) != NULL;
}

void
mcdc_escape_field_name(McdcField *field)
{
	if (mcdc_is_type_wrapper_key(field->name, field->name_length))
	{
		field->name = psprintf(MCDC_ESCAPE_CHARACTER "24%s", field->name + 1);
		field->name_length = strlen(field->name);
	}
	else
		field->name = mcdc_escape_string(field->name, &field->name_length);
}

static inline void
add_field(McdcTypeWrapper *wrapper, const char *key, bson_value_t value)
{
	Assert(wrapper->field_count < lengthof(wrapper->fields));
	wrapper->fields[wrapper->field_count++] = (McdcField){key, strlen(key), value};
}

static bson_value_t
encode_base64(const bson_value_t *value)
{
	int size = pg_b64_enc_len(value->value.v_binary.data_len);
	char *base64 = palloc(size);

	size = pg_b64_encode((const void *) value->value.v_binary.data,
						 value->value.v_binary.data_len, base64, size);
	return mcdc_make_string_value(base64, size);
}

static bson_value_t
make_binary_content(const bson_value_t *value)
{
	char subtype[8];

	snprintf(subtype, sizeof(subtype), "%02x", (uint8) value->value.v_binary.subtype);
	return mcdc_make_two_field_value("base64", encode_base64(value), "subType",
									 mcdc_make_cstring_value(subtype));
}

static bson_value_t
make_date_content(int64 millis, char *text)
{
	int length = millis >= 0 ? mcdc_format_iso_date(millis, text) : 0;

	if (length > 0)
		return mcdc_make_string_value(text, length);
	return (bson_value_t){.value_type = MCDC_TYPE_WRAPPED_LONG,
						  .value.v_int64 = millis};
}

void
mcdc_to_extended_json(const bson_value_t *value, McdcTypeWrapper *wrapper)
{
	char *text = wrapper->text;

	wrapper->field_count = 0;
	switch ((int) value->value_type)
	{
		case BSON_TYPE_OID:
			mcdc_format_object_id(&value->value.v_oid, text);
			add_field(wrapper, "$oid",
					  mcdc_make_string_value(text, MCDC_OBJECT_ID_TEXT_LENGTH));
			break;
		case BSON_TYPE_DATE_TIME:
			add_field(wrapper, "$date",
					  make_date_content(value->value.v_datetime, text));
			break;
		case MCDC_TYPE_WRAPPED_LONG:
			add_field(
				wrapper, "$numberLong",
				mcdc_make_string_value(text, pg_lltoa(value->value.v_int64, text)));
			break;
		case BSON_TYPE_DOUBLE:
			add_field(wrapper, "$numberDouble",
					  mcdc_make_string_value(text, mcdc_format_number(value, text)));
			break;
		case BSON_TYPE_DECIMAL128:
			add_field(wrapper, "$numberDecimal",
					  mcdc_make_string_value(text, mcdc_format_number(value, text)));
			break;
		case BSON_TYPE_BINARY:
			add_field(wrapper, "$binary", make_binary_content(value));
			break;
		case BSON_TYPE_TIMESTAMP:
			add_field(
				wrapper, "$timestamp",
				mcdc_make_two_field_value(
					"t", mcdc_make_int64_value(value->value.v_timestamp.timestamp), "i",
					mcdc_make_int64_value(value->value.v_timestamp.increment)));
			break;
		case BSON_TYPE_REGEX:
			add_field(
				wrapper, "$regularExpression",
				mcdc_make_two_field_value(
					"pattern", mcdc_make_cstring_value(value->value.v_regex.regex),
					"options", mcdc_make_cstring_value(value->value.v_regex.options)));
			break;
		case BSON_TYPE_CODE:
		case BSON_TYPE_SYMBOL:
			add_field(wrapper,
					  value->value_type == BSON_TYPE_CODE ? "$code" : "$symbol",
					  mcdc_make_string_value(value->value.v_utf8.str,
											 value->value.v_utf8.len));
			break;
		case BSON_TYPE_CODEWSCOPE:
			add_field(wrapper, "$code",
					  mcdc_make_string_value(value->value.v_codewscope.code,
											 value->value.v_codewscope.code_len));
			add_field(wrapper, "$scope",
					  mcdc_make_doc_value(value->value.v_codewscope.scope_data));
			break;
		case BSON_TYPE_DBPOINTER:
			add_field(wrapper, "$dbPointer",
					  mcdc_make_doc_value(mcdc_db_pointer_to_doc(value)));
			break;
		case BSON_TYPE_MINKEY:
			add_field(wrapper, "$minKey", mcdc_make_int64_value(1));
			break;
		case BSON_TYPE_MAXKEY:
			add_field(wrapper, "$maxKey", mcdc_make_int64_value(1));
			break;
		case BSON_TYPE_UNDEFINED:
			add_field(wrapper, "$undefined", mcdc_make_bool_value(true));
			break;
		default:
			elog(ERROR, "BSON type %d has no Extended JSON type wrapper",
				 (int) value->value_type);
	}
}

void
mcdc_to_legacy_extended_json(const bson_value_t *value, McdcTypeWrapper *wrapper)
{
	wrapper->field_count = 0;
	switch (value->value_type)
	{
		case BSON_TYPE_DATE_TIME:
			add_field(wrapper, "$date", mcdc_make_int64_value(value->value.v_datetime));
			break;
		case BSON_TYPE_BINARY:
			snprintf(wrapper->text, sizeof(wrapper->text), "%02X",
					 (uint8) value->value.v_binary.subtype);
			add_field(wrapper, "$binary", encode_base64(value));
			add_field(wrapper, "$type", mcdc_make_cstring_value(wrapper->text));
			break;
		case BSON_TYPE_REGEX:
			add_field(wrapper, "$regex",
					  mcdc_make_cstring_value(value->value.v_regex.regex));
			add_field(wrapper, "$options",
					  mcdc_make_cstring_value(value->value.v_regex.options));
			break;
		default:
			mcdc_to_extended_json(value, wrapper);
	}
}

/* Returns the string in "value", or NULL if it has another type or contains NUL. */
static char *
get_cstring(const bson_value_t *value)
{
	if (value->value_type == BSON_TYPE_UTF8 &&
		strlen(value->value.v_utf8.str) == value->value.v_utf8.len)
		return value->value.v_utf8.str;
	return NULL;
}

/* Returns false unless "content" is a document of exactly "name1" and "name2". */
static bool
get_two_fields(const bson_value_t *content, const char *name1, bson_value_t *value1,
			   const char *name2, bson_value_t *value2)
{
	return content->value_type == BSON_TYPE_DOCUMENT &&
		   mcdc_count_fields(content->value.v_doc.data) == 2 &&
		   mcdc_find_field(content->value.v_doc.data, name1, value1) &&
		   mcdc_find_field(content->value.v_doc.data, name2, value2);
}

/*
 * Converts "content" to the numeric type already set in value->value_type.  The
 * specification requires a string, but an unquoted number is accepted too.
 */
static bool
parse_number(const bson_value_t *content, bson_value_t *value)
{
	const char *text = get_cstring(content);
	McdcNumber number;
	int64 integer;

	if (text ? !mcdc_number_parse(text, &number) :
			   !mcdc_number_from_value(content, &number))
		return false;
	switch (value->value_type)
	{
		case BSON_TYPE_INT32:
			if (!mcdc_number_to_int64(&number, &integer) || integer != (int32) integer)
				return false;
			value->value.v_int32 = (int32) integer;
			return true;
		case BSON_TYPE_INT64:
			return mcdc_number_to_int64(&number, &value->value.v_int64);
		case BSON_TYPE_DOUBLE:
			/* $numberDouble allows rounding, but not overflow or underflow. */
			return mcdc_number_to_double(&number, &value->value.v_double) ||
				   (isfinite(value->value.v_double) && value->value.v_double != 0);
		default:
			return mcdc_number_to_decimal(&number, value);
	}
}

static bool
parse_binary(const bson_value_t *content, const bson_value_t *legacy_subtype,
			 bson_value_t *value)
{
	bson_value_t base64 = *content;
	bson_value_t subtype;
	const char *hex;
	int size;

	if (legacy_subtype != NULL)
		subtype = *legacy_subtype;
	else if (!get_two_fields(content, "base64", &base64, "subType", &subtype))
		return false;
	hex = get_cstring(&subtype);
	if (get_cstring(&base64) == NULL || hex == NULL || strlen(hex) < 1 ||
		strlen(hex) > 2 || hex[strspn(hex, "0123456789abcdefABCDEF")] != '\0')
		return false;

	size = pg_b64_dec_len(base64.value.v_utf8.len);
	value->value.v_binary.subtype = strtol(hex, NULL, 16);
	value->value.v_binary.data = palloc(size);
	size = pg_b64_decode(base64.value.v_utf8.str, base64.value.v_utf8.len,
						 (void *) value->value.v_binary.data, size);
	value->value.v_binary.data_len = size;
	return size >= 0;
}

static bool
parse_timestamp(const bson_value_t *content, bson_value_t *value)
{
	bson_value_t seconds_value;
	bson_value_t increment_value;
	int64 seconds;
	int64 increment;

	if (!get_two_fields(content, "t", &seconds_value, "i", &increment_value) ||
		!mcdc_value_to_int64(&seconds_value, &seconds) ||
		!mcdc_value_to_int64(&increment_value, &increment))
		return false;
	value->value.v_timestamp.timestamp = seconds;
	value->value.v_timestamp.increment = increment;
	return seconds == (uint32) seconds && increment == (uint32) increment;
}

static bool
parse_regex(const bson_value_t *content, bson_value_t *value)
{
	bson_value_t pattern;
	bson_value_t options;

	if (!get_two_fields(content, "pattern", &pattern, "options", &options))
		return false;
	value->value.v_regex.regex = get_cstring(&pattern);
	value->value.v_regex.options = get_cstring(&options);
	return value->value.v_regex.regex != NULL && value->value.v_regex.options != NULL;
}

static bool
parse_code(const bson_value_t *content, const bson_value_t *scope, bson_value_t *value)
{
	if (content->value_type != BSON_TYPE_UTF8)
		return false;
	if (scope == NULL)
	{
		value->value = content->value;
		return true;
	}
	value->value_type = BSON_TYPE_CODEWSCOPE;
	value->value.v_codewscope.code = content->value.v_utf8.str;
	value->value.v_codewscope.code_len = content->value.v_utf8.len;
	value->value.v_codewscope.scope_data = scope->value.v_doc.data;
	value->value.v_codewscope.scope_len = scope->value.v_doc.data_len;
	return scope->value_type == BSON_TYPE_DOCUMENT;
}

static bool
parse_db_pointer(const bson_value_t *content, bson_value_t *value)
{
	bson_value_t ref;
	bson_value_t id;

	if (!get_two_fields(content, "$ref", &ref, "$id", &id) ||
		ref.value_type != BSON_TYPE_UTF8 || id.value_type != BSON_TYPE_OID)
		return false;
	value->value.v_dbpointer.collection = ref.value.v_utf8.str;
	value->value.v_dbpointer.collection_len = ref.value.v_utf8.len;
	value->value.v_dbpointer.oid = id.value.v_oid;
	return true;
}

static bool
parse_wrapper_content(const WrapperSyntax *syntax, const bson_value_t *content,
					  const bson_value_t *secondary_value, bson_value_t *value)
{
	const char *text = get_cstring(content);
	int64 integer;

	value->value_type = syntax->type;
	switch (syntax->type)
	{
		case BSON_TYPE_OID:
			return text &&
				   mcdc_parse_object_id(text, strlen(text), &value->value.v_oid);
		case BSON_TYPE_DATE_TIME:
			return text ? mcdc_parse_iso_date(text, &value->value.v_datetime) :
						  mcdc_value_to_int64(content, &value->value.v_datetime);
		case BSON_TYPE_BINARY:
			if (strcmp(syntax->key, "$uuid") == 0)
				return text && mcdc_parse_uuid(text, strlen(text), value);
			return parse_binary(content, secondary_value, value);
		case BSON_TYPE_TIMESTAMP:
			return parse_timestamp(content, value);
		case BSON_TYPE_REGEX:
			return parse_regex(content, value);
		case BSON_TYPE_CODE:
		case BSON_TYPE_SYMBOL:
			return parse_code(content, secondary_value, value);
		case BSON_TYPE_DBPOINTER:
			return parse_db_pointer(content, value);
		case BSON_TYPE_MINKEY:
		case BSON_TYPE_MAXKEY:
			return mcdc_value_to_int64(content, &integer) && integer == 1;
		case BSON_TYPE_UNDEFINED:
			return content->value_type == BSON_TYPE_BOOL && content->value.v_bool;
		default:
			return parse_number(content, value);
	}
}

const char *
mcdc_from_extended_json(McdcDoc doc, const char *key, bson_value_t *value)
{
	const WrapperSyntax *syntax = find_wrapper_syntax(key, strlen(key));
	bson_value_t content;
	bson_value_t secondary_value;
	bool has_secondary_key =
		syntax->secondary_key &&
		mcdc_find_field(doc, syntax->secondary_key, &secondary_value);

	if (mcdc_count_fields(doc) != (has_secondary_key ? 2 : 1))
		return psprintf("An object with the key \"%s\" must not have other keys.", key);
	if (!mcdc_find_field(doc, key, &content) ||
		!parse_wrapper_content(syntax, &content,
							   has_secondary_key ? &secondary_value : NULL, value))
		return psprintf("The value of \"%s\" must be %s.", key,
						syntax->expected_content);
	return NULL;
}
