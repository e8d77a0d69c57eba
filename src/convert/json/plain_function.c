/*
 * plain_function.c
 *		mongo_cdc.plain(): replaces Extended JSON type wrappers with scalars that
 *		PostgreSQL's casts accept.
 */
#include "postgres.h"

#include "convert/json/extended_json.h"
#include "convert/json/json.h"
#include "convert/json/plain_scalar.h"

PG_FUNCTION_INFO_V1(mcdc_plain);

/* Sets *plain if "container" is a valid type wrapper with a scalar form. */
static bool
convert_type_wrapper(JsonbContainer *container, JsonbValue *plain)
{
	JsonbIterator *iterator;
	JsonbIteratorToken token;
	JsonbValue item;
	bson_value_t value;

	if (!JsonContainerIsObject(container) || JsonContainerSize(container) > 2)
		return false;
	iterator = JsonbIteratorInit(container);
	while ((token = JsonbIteratorNext(&iterator, &item, true)) != WJB_DONE)
	{
		if (token == WJB_KEY &&
			mcdc_is_type_wrapper_key(item.val.string.val, item.val.string.len))
			return mcdc_try_jsonb_to_value(container, &value) == NULL &&
				   mcdc_convert_to_plain(&value, plain);
	}
	return false;
}

static JsonbValue *
push_plain_container(JsonbParseState **state, JsonbContainer *container)
{
	JsonbIterator *iterator = JsonbIteratorInit(container);
	JsonbIteratorToken token;
	JsonbValue item;
	JsonbValue *result = NULL;

	check_stack_depth();
	while ((token = JsonbIteratorNext(&iterator, &item, true)) != WJB_DONE)
	{
		JsonbValue plain;

		CHECK_FOR_INTERRUPTS();
		if (token != WJB_KEY && token != WJB_VALUE && token != WJB_ELEM)
			result = pushJsonbValue(state, token, NULL);
		else if (item.type != jbvBinary)
			pushJsonbValue(state, token, &item);
		else if (convert_type_wrapper(item.val.binary.data, &plain))
			pushJsonbValue(state, token, &plain);
		else
			push_plain_container(state, item.val.binary.data);
	}
	return result;
}

/* mongo_cdc.plain(jsonb) returns jsonb */
Datum
mcdc_plain(PG_FUNCTION_ARGS)
{
	Jsonb *jsonb = PG_GETARG_JSONB_P(0);
	JsonbParseState *state = NULL;
	JsonbValue plain;

	if (JB_ROOT_IS_SCALAR(jsonb))
		PG_RETURN_JSONB_P(jsonb);
	if (convert_type_wrapper(&jsonb->root, &plain))
		PG_RETURN_JSONB_P(JsonbValueToJsonb(&plain));
	PG_RETURN_JSONB_P(JsonbValueToJsonb(push_plain_container(&state, &jsonb->root)));
}
