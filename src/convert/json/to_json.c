/*
 * to_json.c
 *		Converts BSON to JSON text, preserving field order, and to plain text.
 */
#include "postgres.h"

#include <math.h>

#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/json.h"

#include "convert/json/extended_json.h"
#include "convert/json/to_json.h"
#include "document/bson_type.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"

#define MAX_MESSAGE_VALUE_LENGTH 200

typedef enum JsonStyle
{
	STYLE_RELAXED,
	STYLE_NORMALIZED, /* equal values are written identically */
	STYLE_LEGACY	  /* Extended JSON v1, with no space after a comma */
} JsonStyle;

typedef struct JsonWriter
{
	StringInfoData out;
	JsonStyle style;
	bool in_timestamp; /* its parts are held as longs, but are plain numbers */
} JsonWriter;

static void write_value(JsonWriter *writer, const bson_value_t *value, int depth);

static void
write_string(JsonWriter *writer, const bson_value_t *value)
{
	int length = value->value.v_utf8.len;
	const char *escaped = mcdc_escape_string(value->value.v_utf8.str, &length);
	char *terminated = pnstrdup(escaped, length);

	escape_json(&writer->out, terminated);
	pfree(terminated);
}

static void
write_separator(JsonWriter *writer)
{
	appendStringInfoString(&writer->out, writer->style == STYLE_LEGACY ? "," : ", ");
}

static void
write_member(JsonWriter *writer, const McdcField *field, int depth)
{
	escape_json(&writer->out, field->name);
	appendStringInfoString(&writer->out, ": ");
	write_value(writer, &field->value, depth);
}

static void
wrap_long(bson_value_t *value)
{
	if (value->value_type == BSON_TYPE_INT64)
		value->value_type = MCDC_TYPE_WRAPPED_LONG;
}

static void
write_container(JsonWriter *writer, const bson_value_t *value, int depth)
{
	bool is_array = value->value_type == BSON_TYPE_ARRAY;
	McdcBsonIter iter = mcdc_iterate_fields(value->value.v_doc.data);
	McdcField field;

	mcdc_check_depth(depth);
	appendStringInfoChar(&writer->out, is_array ? '[' : '{');
	for (int i = 0; mcdc_next_field(&iter, &field); i++)
	{
		if (i > 0)
			write_separator(writer);
		if (writer->style == STYLE_LEGACY && !writer->in_timestamp)
			wrap_long(&field.value);
		if (is_array)
			write_value(writer, &field.value, depth);
		else
		{
			mcdc_escape_field_name(&field);
			write_member(writer, &field, depth);
		}
	}
	appendStringInfoChar(&writer->out, is_array ? ']' : '}');
}

static void
write_type_wrapper(JsonWriter *writer, const bson_value_t *value, int depth)
{
	McdcTypeWrapper wrapper;

	if (writer->style == STYLE_LEGACY)
		mcdc_to_legacy_extended_json(value, &wrapper);
	else
		mcdc_to_extended_json(value, &wrapper);
	writer->in_timestamp = value->value_type == BSON_TYPE_TIMESTAMP;
	appendStringInfoChar(&writer->out, '{');
	for (int i = 0; i < wrapper.field_count; i++)
	{
		if (i > 0)
			write_separator(writer);
		write_member(writer, &wrapper.fields[i], depth);
	}
	appendStringInfoChar(&writer->out, '}');
	writer->in_timestamp = false;
}

static void
write_number(JsonWriter *writer, const bson_value_t *value, int depth)
{
	bson_value_t number =
		writer->style == STYLE_NORMALIZED ? mcdc_normalize_number(value) : *value;
	char text[MCDC_NUMBER_TEXT_SIZE];

	if (number.value_type == BSON_TYPE_DECIMAL128 ||
		(number.value_type == BSON_TYPE_DOUBLE && !isfinite(number.value.v_double)))
		write_type_wrapper(writer, &number, depth);
	else
		appendBinaryStringInfo(&writer->out, text, mcdc_format_number(&number, text));
}

static void
write_value(JsonWriter *writer, const bson_value_t *value, int depth)
{
	switch (value->value_type)
	{
		case BSON_TYPE_SYMBOL:
			if (writer->style == STYLE_NORMALIZED)
				write_string(writer, value);
			else
				write_type_wrapper(writer, value, depth);
			break;
		case BSON_TYPE_UTF8:
			write_string(writer, value);
			break;
		case BSON_TYPE_INT32:
		case BSON_TYPE_INT64:
		case BSON_TYPE_DOUBLE:
		case BSON_TYPE_DECIMAL128:
			write_number(writer, value, depth);
			break;
		case BSON_TYPE_BOOL:
			appendStringInfoString(&writer->out,
								   value->value.v_bool ? "true" : "false");
			break;
		case BSON_TYPE_NULL:
			appendStringInfoString(&writer->out, "null");
			break;
		case BSON_TYPE_DOCUMENT:
		case BSON_TYPE_ARRAY:
			write_container(writer, value, depth + 1);
			break;
		default:
			write_type_wrapper(writer, value, depth);
			break;
	}
}

static char *
serialize_json(const bson_value_t *value, JsonStyle style,
			   void (*write_fn)(JsonWriter *, const bson_value_t *, int))
{
	JsonWriter writer = {mcdc_make_small_buffer(), style};

	write_fn(&writer, value, 0);
	return writer.out.data;
}

char *
mcdc_value_to_json(const bson_value_t *value)
{
	return serialize_json(value, STYLE_RELAXED, write_value);
}

char *
mcdc_doc_to_json(McdcDoc doc)
{
	bson_value_t value = mcdc_make_doc_value(doc);

	return mcdc_value_to_json(&value);
}

char *
mcdc_value_to_legacy_json(bson_value_t value)
{
	wrap_long(&value);
	return serialize_json(&value, STYLE_LEGACY, write_value);
}

char *
mcdc_id_to_json(const bson_value_t *id)
{
	bson_value_t number;

	if (!mcdc_bson_type_is_number(mcdc_get_bson_type(id)))
		return serialize_json(id, STYLE_NORMALIZED, write_value);
	number = mcdc_normalize_number(id);
	wrap_long(&number);
	return serialize_json(&number, STYLE_NORMALIZED, write_type_wrapper);
}

char *
mcdc_format_value_for_message(const bson_value_t *value)
{
	char *json = mcdc_value_to_json(value);
	int length = strlen(json);

	if (length <= MAX_MESSAGE_VALUE_LENGTH)
		return json;
	return psprintf("%.*s...", pg_mbcliplen(json, length, MAX_MESSAGE_VALUE_LENGTH),
					json);
}

/*
 * Writes "value" to "text" and returns the length, if it is a number, date, ObjectId,
 * UUID or MD5 digest with a non-JSON text form.  Otherwise returns 0.
 */
static int
format_scalar(const bson_value_t *value, char text[MCDC_NUMBER_TEXT_SIZE])
{
	McdcBsonType type = mcdc_get_bson_type(value);

	text[0] = '\0';
	if (mcdc_bson_type_is_number(type))
		return mcdc_format_number(value, text);
	if (type == MCDC_BSON_DATE)
		return mcdc_format_iso_date(value->value.v_datetime, text);

	if (type == MCDC_BSON_OBJECT_ID)
		mcdc_format_object_id(&value->value.v_oid, text);
	else if (type == MCDC_BSON_UUID)
		mcdc_format_uuid(value->value.v_binary.data, text);
	else if (type == MCDC_BSON_BINARY && value->value.v_binary.data_len == 16 &&
			 value->value.v_binary.subtype == BSON_SUBTYPE_MD5)
		text[hex_encode((const char *) value->value.v_binary.data, 16, text)] = '\0';
	return strlen(text);
}

const char *
mcdc_value_to_text(const bson_value_t *value, int *length)
{
	char *text;

	if (mcdc_value_is_string(value) || value->value_type == BSON_TYPE_CODE)
	{
		*length = value->value.v_utf8.len;
		return value->value.v_utf8.str;
	}

	text = palloc(MCDC_NUMBER_TEXT_SIZE);
	*length = format_scalar(value, text);
	if (*length > 0)
		return text;

	if (value->value_type == BSON_TYPE_REGEX)
		text = psprintf("/%s/%s", value->value.v_regex.regex,
						value->value.v_regex.options);
	else
		text = mcdc_value_to_json(value);
	*length = strlen(text);
	return text;
}
