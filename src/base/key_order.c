/*
 * key_order.c
 *		Finds the objects in a query or a pipeline whose key order is significant.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/key_order.h"

typedef enum SyntaxContext
{
	IN_STAGE, /* or anywhere else where key order is irrelevant */
	IN_SORT,
	IN_QUERY,
	IN_VALUE /* an object of operators, or a value to compare with */
} SyntaxContext;

/* "keys" has a space before and after each key. */
static bool
is_listed_key(const char *key, const char *keys)
{
	return strstr(keys, psprintf(" %s ", key)) != NULL;
}

/* Returns the context of the value of "key" in an object of context "parent". */
static SyntaxContext
get_child_context(const char *key, SyntaxContext parent)
{
	if (parent == IN_STAGE || parent == IN_SORT)
	{
		if (is_listed_key(key, " $sort sortBy "))
			return IN_SORT;
		return strcmp(key, "$match") == 0 ? IN_QUERY : IN_STAGE;
	}
	if (is_listed_key(key, " $and $or $nor $elemMatch "))
		return IN_QUERY;
	if (key[0] != '$' ||
		is_listed_key(key, " $eq $ne $gt $gte $lt $lte $in $nin $all $not "))
		return IN_VALUE;
	return IN_STAGE;
}

static void
check_container(const char *option, JsonbContainer *container, SyntaxContext context)
{
	JsonbIterator *iterator = JsonbIteratorInit(container);
	JsonbIteratorToken token;
	JsonbValue value;
	SyntaxContext child_context = context;

	check_stack_depth();
	while ((token = JsonbIteratorNext(&iterator, &value, true)) != WJB_DONE)
	{
		if (token == WJB_KEY)
		{
			const char *key = pnstrdup(value.val.string.val, value.val.string.len);

			if (JsonContainerSize(container) > 1 &&
				(context == IN_SORT || (context == IN_VALUE && key[0] != '$')))
				ereport(
					ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg(
						"option \"%s\" depends on the order of keys, which jsonb does not preserve",
						option),
					errdetail("The key \"%s\" is one of several in a %s.", key,
							  context == IN_SORT ?
								  "sort" :
								  "subdocument that is compared whole"),
					errhint(
						"Specify the value as a string: jsonb_build_object('%s', '...').",
						option));
			child_context = get_child_context(key, context);
		}
		else if ((token == WJB_VALUE || token == WJB_ELEM) && value.type == jbvBinary)
			check_container(option, value.val.binary.data, child_context);
	}
}

void
mcdc_check_key_order(const char *option, JsonbContainer *value)
{
	check_container(option, value, JsonContainerIsObject(value) ? IN_QUERY : IN_STAGE);
}
