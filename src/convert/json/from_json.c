/*
 * from_json.c
 *		Converts json and jsonb to BSON.
 *
 * Both input types use the same builder.  It writes every object as a document; when it
 * closes an object with a type wrapper key, it replaces the document with the wrapped
 * value.  libbson's JSON parser is not used because it silently overflows and rounds
 * numbers.
 */
#include "postgres.h"

#include <float.h>
#include <math.h>

#include "common/jsonapi.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"

#include "base/compat.h"
#include "convert/json/extended_json.h"
#include "convert/json/from_json.h"
#include "document/string_escape.h"

typedef struct OpenContainer
{
	int type_offset; /* offset of its field's type byte */
	int start;		 /* offset of its length word */
	bool is_array;
	uint32 element_count;
	const char *wrapper_key;  /* NULL unless it is a type wrapper */
	bool is_unordered_db_ref; /* it is from jsonb, and has the key "$ref" */
} OpenContainer;

/* The result is built as the only element of an enclosing array, stack[0]. */
typedef struct BsonBuilder
{
	StringInfoData out;
	const char *error_detail; /* the first error in the input, or NULL */
	int type_offset;		  /* offset of the current field's type byte */
	bool is_stored_value;	  /* no number may be rounded */
	int depth;
	OpenContainer stack[MCDC_MAX_DEPTH + 1];
} BsonBuilder;

static void
begin_build(BsonBuilder *builder, bool is_stored_value)
{
	builder->is_stored_value = is_stored_value;
	initStringInfo(&builder->out);
	builder->error_detail = NULL;
	builder->depth = 0;
	builder->stack[0] =
		(OpenContainer){.start = mcdc_begin_doc(&builder->out), .is_array = true};
}

static const char *
end_build(BsonBuilder *builder, bson_value_t *value)
{
	if (builder->error_detail == NULL)
	{
		Assert(builder->depth == 0);
		mcdc_end_doc(&builder->out, 0);
		mcdc_find_field((McdcDoc) builder->out.data, "0", value);
	}
	return builder->error_detail;
}

static void
add_field_name(BsonBuilder *builder, const char *name, int length)
{
	if (mcdc_is_type_wrapper_key(name, length))
		builder->stack[builder->depth].wrapper_key = pnstrdup(name, length);
	name = mcdc_unescape_string(name, &length);

	/* Truncate at the first NUL: the suffix only distinguishes duplicate names. */
	builder->type_offset = builder->out.len;
	appendStringInfoCharMacro(&builder->out, BSON_TYPE_NULL);
	appendBinaryStringInfo(&builder->out, name, strnlen(name, length));
	appendStringInfoCharMacro(&builder->out, '\0');
}

static void
begin_value(BsonBuilder *builder, bson_type_t type)
{
	OpenContainer *parent = &builder->stack[builder->depth];

	if (parent->is_array)
	{
		builder->type_offset = builder->out.len;
		mcdc_append_field_header(&builder->out, type,
								 mcdc_format_array_key(parent->element_count++));
	}
	builder->out.data[builder->type_offset] = (char) type;
}

static void
add_value(BsonBuilder *builder, bson_value_t value)
{
	begin_value(builder, value.value_type);
	mcdc_append_field_payload(&builder->out, &value);
}

static void
add_string(BsonBuilder *builder, const char *string, int length)
{
	string = mcdc_unescape_string(string, &length);
	add_value(builder, mcdc_make_string_value(string, length));
}

/*
 * Sets *result to the double nearest to "number".  Returns true if "number" is that
 * double's shortest form.  Other programs print its 17-digit form, so a query may have
 * that too, but a stored value would be read back with other digits.
 */
static bool
try_convert_to_double(const McdcNumber *number, bool is_stored_value, double *result)
{
	char text[MCDC_NUMBER_TEXT_SIZE];
	McdcNumber round_trip;

	if (mcdc_number_to_double(number, result))
		return true;
	if (is_stored_value)
		return false;
	snprintf(text, sizeof(text), "%.*e", DBL_DECIMAL_DIG - 1, *result);
	return mcdc_number_parse(text, &round_trip) &&
		   mcdc_number_compare(&round_trip, number) == 0;
}

static bson_value_t
make_narrowest_integer(int64 integer)
{
	return integer == (int32) integer ? mcdc_make_int32_value((int32) integer) :
										mcdc_make_int64_value(integer);
}

/*
 * Fast path for a number of at most DBL_DIG characters with no exponent; returns false
 * for others.  Both its digits and its power of ten are exact as doubles, so their
 * quotient is the nearest double and prints as "text" does.
 */
static bool
parse_short_number(const char *text, bson_value_t *value)
{
	int sign = text[0] == '-' ? -1 : 1;
	int64 digits = 0;
	int64 divisor = 0;

	if (strlen(text) > DBL_DIG)
		return false;
	for (const char *c = text + (sign < 0); *c != '\0'; c++)
	{
		if (*c == '.')
			divisor = 1;
		else if (*c < '0' || *c > '9')
			return false;
		else
		{
			digits = digits * 10 + (*c - '0');
			divisor *= 10;
		}
	}
	*value = divisor == 0 ?
				 make_narrowest_integer(sign * digits) :
				 mcdc_make_double_value(sign * ((double) digits / (double) divisor));
	return true;
}

static bool
parse_number(const char *text, bool is_stored_value, bson_value_t *value)
{
	McdcNumber number;
	int64 integer;

	if (parse_short_number(text, value))
		return true;
	if (!mcdc_number_parse(text, &number))
		return false;
	if (strpbrk(text, ".eE") == NULL && mcdc_number_to_int64(&number, &integer))
	{
		*value = make_narrowest_integer(integer);
		return true;
	}
	value->value_type = BSON_TYPE_DOUBLE;
	return try_convert_to_double(&number, is_stored_value, &value->value.v_double) ||
		   mcdc_number_to_decimal(&number, value);
}

static void
add_number(BsonBuilder *builder, const char *text)
{
	bson_value_t value;

	if (parse_number(text, builder->is_stored_value, &value))
		add_value(builder, value);
	else
		builder->error_detail =
			psprintf("No BSON type can represent the number %.50s%s exactly.", text,
					 strlen(text) > 50 ? "..." : "");
}

static void
open_container(BsonBuilder *builder, bool is_array)
{
	if (builder->depth == MCDC_MAX_DEPTH)
	{
		builder->error_detail =
			psprintf("The value is nested more than %d levels deep.", MCDC_MAX_DEPTH);
		return;
	}
	begin_value(builder, is_array ? BSON_TYPE_ARRAY : BSON_TYPE_DOCUMENT);
	builder->stack[++builder->depth] =
		(OpenContainer){.type_offset = builder->type_offset,
						.start = mcdc_begin_doc(&builder->out),
						.is_array = is_array};
}

/*
 * Moves "$ref", "$id" and "$db" to the start of the last document of "out", at offset
 * "start".  MongoDB requires that order in a DBRef, and jsonb sorts the keys otherwise.
 */
static void
reorder_db_ref(StringInfo out, int start)
{
	static const char *const leading_names[] = {"$ref", "$id", "$db"};
	McdcDoc doc = mcdc_doc_copy((McdcDoc) out->data + start);

	out->len = start;
	(void) mcdc_begin_doc(out);
	for (int pass = 0; pass <= lengthof(leading_names); pass++)
	{
		McdcBsonIter iter = mcdc_iterate_fields(doc);
		McdcField field;

		while (mcdc_next_field(&iter, &field))
		{
			int rank = 0;

			while (rank < lengthof(leading_names) &&
				   strcmp(field.name, leading_names[rank]) != 0)
				rank++;
			if (rank == pass)
				mcdc_append_field(out, field.name, &field.value);
		}
	}
	mcdc_end_doc(out, start);
	pfree((void *) doc);
}

static void
close_container(BsonBuilder *builder)
{
	OpenContainer *container = &builder->stack[builder->depth--];
	StringInfo out = &builder->out;
	McdcDoc wrapper;
	bson_value_t value;

	Assert(builder->depth >= 0);
	mcdc_end_doc(out, container->start);
	if (container->is_unordered_db_ref)
		reorder_db_ref(out, container->start);
	if (container->wrapper_key == NULL)
		return;

	wrapper = mcdc_doc_copy((McdcDoc) out->data + container->start);
	builder->error_detail =
		mcdc_from_extended_json(wrapper, container->wrapper_key, &value);
	if (builder->error_detail == NULL)
	{
		out->len = container->start;
		out->data[container->type_offset] = (char) value.value_type;
		mcdc_append_field_payload(out, &value);
	}
	pfree((void *) wrapper);
}

static void
add_token(BsonBuilder *builder, JsonLexContext *lex, JsonTokenType previous_token)
{
	switch (lex->token_type)
	{
		case JSON_TOKEN_OBJECT_START:
		case JSON_TOKEN_ARRAY_START:
			open_container(builder, lex->token_type == JSON_TOKEN_ARRAY_START);
			break;
		case JSON_TOKEN_OBJECT_END:
		case JSON_TOKEN_ARRAY_END:
			close_container(builder);
			break;
		case JSON_TOKEN_STRING:
			if (builder->stack[builder->depth].is_array ||
				previous_token == JSON_TOKEN_COLON)
				add_string(builder, lex->strval->data, lex->strval->len);
			else
				add_field_name(builder, lex->strval->data, lex->strval->len);
			break;
		case JSON_TOKEN_NUMBER:
			add_number(builder, pnstrdup(lex->token_start,
										 lex->token_terminator - lex->token_start));
			break;
		case JSON_TOKEN_TRUE:
		case JSON_TOKEN_FALSE:
			add_value(builder,
					  mcdc_make_bool_value(lex->token_type == JSON_TOKEN_TRUE));
			break;
		case JSON_TOKEN_NULL:
			begin_value(builder, BSON_TYPE_NULL);
			break;
		default:
			break;
	}
}

static const char *
convert_json(const char *json, bool is_stored_value, bson_value_t *value)
{
	JsonLexContext *lex = mcdc_make_json_lexer(json);
	JsonParseErrorType error = pg_parse_json(lex, (JsonSemAction *) &nullSemAction);
	JsonTokenType previous_token = JSON_TOKEN_INVALID;
	BsonBuilder builder;

	if (error != JSON_SUCCESS)
		return json_errdetail(error, lex);

	/* The syntax is valid, so the token stream alone determines the structure. */
	lex = mcdc_make_json_lexer(json);
	begin_build(&builder, is_stored_value);
	while (builder.error_detail == NULL && json_lex(lex) == JSON_SUCCESS &&
		   lex->token_type != JSON_TOKEN_END)
	{
		CHECK_FOR_INTERRUPTS();
		add_token(&builder, lex, previous_token);
		previous_token = lex->token_type;
	}
	return end_build(&builder, value);
}

static void
add_jsonb_key(BsonBuilder *builder, const JsonbValue *key)
{
	if (key->val.string.len == strlen("$ref") &&
		memcmp(key->val.string.val, "$ref", strlen("$ref")) == 0)
		builder->stack[builder->depth].is_unordered_db_ref = true;
	add_field_name(builder, key->val.string.val, key->val.string.len);
}

static void
add_jsonb_scalar(BsonBuilder *builder, const JsonbValue *scalar)
{
	if (scalar->type == jbvString)
		add_string(builder, scalar->val.string.val, scalar->val.string.len);
	else if (scalar->type == jbvNumeric)
		add_number(builder, DatumGetCString(DirectFunctionCall1(
								numeric_out, NumericGetDatum(scalar->val.numeric))));
	else if (scalar->type == jbvBool)
		add_value(builder, mcdc_make_bool_value(scalar->val.boolean));
	else
		begin_value(builder, BSON_TYPE_NULL);
}

static const char *
convert_jsonb(JsonbContainer *container, bool is_stored_value, bson_value_t *value)
{
	JsonbIterator *iterator = JsonbIteratorInit(container);
	JsonbIteratorToken token;
	JsonbValue item;
	BsonBuilder builder;

	begin_build(&builder, is_stored_value);
	while (builder.error_detail == NULL &&
		   (token = JsonbIteratorNext(&iterator, &item, false)) != WJB_DONE)
	{
		if (token == WJB_KEY)
			add_jsonb_key(&builder, &item);
		else if (token == WJB_VALUE || token == WJB_ELEM)
			add_jsonb_scalar(&builder, &item);
		else if (JsonContainerIsScalar(container))
			continue;
		else if (token == WJB_BEGIN_OBJECT || token == WJB_BEGIN_ARRAY)
			open_container(&builder, token == WJB_BEGIN_ARRAY);
		else
			close_container(&builder);
	}
	return end_build(&builder, value);
}

const char *
mcdc_try_json_to_value(const char *json, bson_value_t *value)
{
	return convert_json(json, false, value);
}

const char *
mcdc_try_jsonb_to_value(JsonbContainer *container, bson_value_t *value)
{
	return convert_jsonb(container, false, value);
}

static void
check_conversion_error(const char *error_detail, const char *input_name)
{
	if (error_detail != NULL)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
			errmsg("%s is not valid Extended JSON", input_name),
			errdetail("%s", error_detail),
			errhint("Put keys and strings in double quotes, and write other types like "
					"{\"$oid\": \"...\"} or {\"$date\": \"...\"}."));
}

static McdcDoc
require_container(const bson_value_t *value, bson_type_t type, const char *input_name)
{
	if (value->value_type != type)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				type == BSON_TYPE_ARRAY ?
					errmsg("%s must be a JSON array", input_name) :
					errmsg("%s must be a JSON object", input_name));
	return value->value.v_doc.data;
}

void
mcdc_json_to_value(const char *json, bson_value_t *value)
{
	check_conversion_error(convert_json(json, true, value), "value");
}

void
mcdc_jsonb_to_value(Jsonb *jsonb, bson_value_t *value)
{
	check_conversion_error(convert_jsonb(&jsonb->root, true, value), "value");
}

McdcDoc
mcdc_json_to_doc(const char *json, const char *input_name)
{
	bson_value_t value = {0};

	check_conversion_error(mcdc_try_json_to_value(json, &value), input_name);
	return require_container(&value, BSON_TYPE_DOCUMENT, input_name);
}

McdcDoc
mcdc_json_to_array(const char *json, const char *input_name)
{
	bson_value_t value = {0};

	check_conversion_error(mcdc_try_json_to_value(json, &value), input_name);
	return require_container(&value, BSON_TYPE_ARRAY, input_name);
}

McdcDoc
mcdc_jsonb_to_doc(Jsonb *jsonb, const char *input_name)
{
	bson_value_t value = {0};

	check_conversion_error(mcdc_try_jsonb_to_value(&jsonb->root, &value), input_name);
	return require_container(&value, BSON_TYPE_DOCUMENT, input_name);
}
