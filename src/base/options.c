/*
 * options.c
 *		Looks up, validates and parses the options of option_definitions.h.
 *
 * A value is validated by parsing it with the function that later reads it.  Error
 * messages quote the value, so passwords have the type TEXT, for which every value is
 * valid.
 */
#include "postgres.h"

#include <math.h>

#include "commands/defrem.h"
#include "funcapi.h"
#include "mb/pg_wchar.h"
#include "nodes/makefuncs.h"
#include "parser/scansup.h"
#include "utils/builtins.h"

#include "base/closest_match.h"
#include "base/compat.h"
#include "base/key_order.h"
#include "base/options.h"

typedef enum OptionType
{
	OPTION_TEXT,
	OPTION_JSON,
	OPTION_LIST,
	OPTION_BOOLEAN,
	OPTION_INTEGER,
	OPTION_DURATION,
	OPTION_KEYWORD,
	OPTION_UNNEEDED
} OptionType;

/* Indexed by OptionType. */
static const char *const type_names[] = {
	"text", "json", "list", "boolean", "integer", "duration", "keyword", "not needed"};

typedef struct OptionDefinition
{
	const char *name;
	const char *scope;
	int contexts;
	const char *default_value;
	const char *description;
	OptionType type;
	int64 min;
	int64 max;
	const char *keywords;
} OptionDefinition;

#define TEXT .type = OPTION_TEXT
#define JSON .type = OPTION_JSON
#define LIST .type = OPTION_LIST
#define BOOLEAN .type = OPTION_BOOLEAN
#define INTEGER(min_value, max_value)                                                  \
	.type = OPTION_INTEGER, .min = (min_value), .max = (max_value)
#define DURATION(min_value) .type = OPTION_DURATION, .min = (min_value)
#define KEYWORD(list) .type = OPTION_KEYWORD, .keywords = (list)
#define UNNEEDED .type = OPTION_UNNEEDED

static const OptionDefinition definitions[] = {
#define MCDC_OPTION(id, name, scope, contexts, type, default_value, description)       \
	{name, scope, contexts, default_value, description, type},
#include "base/option_definitions.h"
#undef MCDC_OPTION
};

typedef struct OptionAlias
{
	const char *name;
	McdcOption option;
} OptionAlias;

/* Alternative names that are accepted. */
static const OptionAlias aliases[] = {
	{"scan_max_pre_fetch_records", MCDC_OPT_MAX_FETCH_RECORDS},
	{"scan_flatten_nested_columns_enable", MCDC_OPT_FLATTEN_NESTED_COLUMNS},
	{"scan_flatten_nested_documents_enabled", MCDC_OPT_FLATTEN_NESTED_COLUMNS},
	{"scan_all_primitives_as_string_enabled", MCDC_OPT_PRIMITIVE_AS_STRING},
	{"scan_fetch_size", MCDC_OPT_BATCH_SIZE},
	{"copy_existing_pipeline", MCDC_OPT_SNAPSHOT_PIPELINE},
	{"copy_existing_max_threads", MCDC_OPT_SNAPSHOT_MAX_THREADS},
	{"copy_existing_queue_size", MCDC_OPT_SNAPSHOT_QUEUE_SIZE},
	{"user", MCDC_OPT_USERNAME},
};

/*
 * Options of other products whose equivalents here have dissimilar names or take other
 * values.  They are not accepted, and serve only for hints.
 */
static const OptionAlias other_product_names[] = {
	{"address", MCDC_OPT_HOSTS},
	{"port", MCDC_OPT_HOSTS},
	{"authentication_database", MCDC_OPT_CONNECTION_OPTIONS},
	{"replica_set", MCDC_OPT_CONNECTION_OPTIONS},
	{"read_preference", MCDC_OPT_CONNECTION_OPTIONS},
	{"ssl", MCDC_OPT_CONNECTION_OPTIONS},
	{"tls", MCDC_OPT_CONNECTION_OPTIONS},
	{"ca_file", MCDC_OPT_CONNECTION_OPTIONS},
	{"pem_file", MCDC_OPT_CONNECTION_OPTIONS},
	{"database", MCDC_OPT_DEFAULT_DATABASE},
	{"dbname", MCDC_OPT_DEFAULT_DATABASE},
	{"table_name", MCDC_OPT_COLLECTION},
	{"column_name", MCDC_OPT_FIELD},
	{"fetch_size", MCDC_OPT_BATCH_SIZE},
	{"copy_existing", MCDC_OPT_STARTUP_MODE},
	{"errors_tolerance", MCDC_OPT_ON_ERROR},
	{"scan_read_changelog_as_append_only_enabled", MCDC_OPT_MODE},
	{"scan_incremental_snapshot_chunk_size", MCDC_OPT_CHUNK_SIZE_MB},
	{"scan_snapshot_fetch_size", MCDC_OPT_BATCH_SIZE},
};

/* Indexed by the bit number in McdcOptionContext. */
static const char *const context_names[] = {
	"a server",		"a user mapping",		 "a foreign table",
	"a column",		"IMPORT FOREIGN SCHEMA", "describe()",
	"sync_table()", "sync_database()",		 "a sync to MongoDB",
	"changes()"};

char *
mcdc_trim_whitespace(const char *start, size_t length)
{
	while (length > 0 && scanner_isspace(*start))
		start++, length--;
	while (length > 0 && scanner_isspace(start[length - 1]))
		length--;
	return pnstrdup(start, length);
}

char *
mcdc_normalize_keyword(const char *keyword)
{
	char *result = mcdc_trim_whitespace(keyword, strlen(keyword));

	for (char *c = result; *c; c++)
		*c = strchr(".- ", *c) ? '_' : (char) pg_ascii_tolower(*c);
	return result;
}

List *
mcdc_split_list(const char *text, const char *separators, bool skip_brackets)
{
	List *items = NIL;
	const char *start = text;
	int depth = 0;

	for (const char *c = text;; c++)
	{
		if (*c == '\\' && c[1] != '\0')
			c++;
		else if (*c == '\0' || (strchr(separators, *c) != NULL && depth == 0))
		{
			char *item = mcdc_trim_whitespace(start, c - start);

			if (*item != '\0')
				items = lappend(items, item);
			if (*c == '\0')
				return items;
			start = c + 1;
		}
		else if (skip_brackets && (*c == '{' || *c == '['))
			depth++;
		else if ((*c == '}' || *c == ']') && depth > 0)
			depth--;
	}
}

static char *
format_contexts(int contexts)
{
	StringInfoData text;

	initStringInfo(&text);
	for (int i = 0; i < lengthof(context_names); i++)
		if (contexts & (1 << i))
			appendStringInfo(&text, "%s%s", text.len ? ", " : "", context_names[i]);
	return text.data;
}

static const char *
find_equivalent_option(const char *name, McdcOptionContext context)
{
	for (int i = 0; i < lengthof(other_product_names); i++)
		if (strcmp(name, other_product_names[i].name) == 0 &&
			(definitions[other_product_names[i].option].contexts & context))
			return definitions[other_product_names[i].option].name;
	return NULL;
}

static const char *
suggest_option_name(const char *name, McdcOptionContext context)
{
	List *candidates = NIL;

	if (find_equivalent_option(name, context) != NULL)
		return find_equivalent_option(name, context);
	for (int i = 0; i < MCDC_NUM_OPTIONS; i++)
		if (definitions[i].contexts & context)
			candidates = lappend(candidates, unconstify(char *, definitions[i].name));
	return mcdc_find_intended_name(name, candidates);
}

McdcOption
mcdc_find_option(const char *name, McdcOptionContext context)
{
	char *normalized = mcdc_normalize_keyword(name);
	int found = -1;

	for (int i = 0; i < MCDC_NUM_OPTIONS && found < 0; i++)
		if (strcmp(normalized, definitions[i].name) == 0)
			found = i;
	for (int i = 0; i < lengthof(aliases) && found < 0; i++)
		if (strcmp(normalized, aliases[i].name) == 0)
			found = (int) aliases[i].option;

	if (found < 0)
	{
		const char *suggestion = suggest_option_name(normalized, context);

		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_OPTION_NAME),
			errmsg("invalid option \"%s\"", name),
			suggestion ?
				errhint(
					"Perhaps you meant \"%s\". The view mongo_cdc.options lists all options.",
					suggestion) :
				errhint("The view mongo_cdc.options lists all options."));
	}
	if (!(definitions[found].contexts & context))
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_OPTION_NAME),
				errmsg("option \"%s\" does not apply to %s", name,
					   format_contexts(context)),
				find_equivalent_option(normalized, context) ?
					errhint("Perhaps you meant \"%s\".",
							find_equivalent_option(normalized, context)) :
					errhint("It is accepted by: %s.",
							format_contexts(definitions[found].contexts)));
	return found;
}

[[noreturn]] static void
report_invalid_value(McdcOption option, const char *value, const char *expected)
{
	ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("invalid value for option \"%s\": \"%s\"", definitions[option].name,
				   value),
			errhint("Expected %s.", expected));
}

const char *
mcdc_get_option_name(McdcOption option)
{
	return definitions[option].name;
}

const char *
mcdc_get_option_scope(McdcOption option)
{
	return definitions[option].scope;
}

const char *
mcdc_get_option_description(McdcOption option)
{
	return definitions[option].description;
}

bool
mcdc_option_applies(McdcOption option, McdcOptionContext context)
{
	return (definitions[option].contexts & context) != 0;
}

const char *
mcdc_get_option_text(const McdcOptions *options, McdcOption option)
{
	return options->values[option] ? options->values[option] :
									 definitions[option].default_value;
}

bool
mcdc_get_option_bool(const McdcOptions *options, McdcOption option)
{
	const char *value = mcdc_get_option_text(options, option);
	bool result = false;

	if (!parse_bool(mcdc_trim_whitespace(value, strlen(value)), &result))
		report_invalid_value(option, value, "true or false");
	return result;
}

int64
mcdc_get_option_int(const McdcOptions *options, McdcOption option)
{
	const OptionDefinition *definition = &definitions[option];
	const char *value = mcdc_get_option_text(options, option);
	char *digits;
	char *end;
	int64 result;

	if (value == NULL)
		return 0;
	digits = mcdc_trim_whitespace(value, strlen(value));
	errno = 0;
	result = strtoi64(digits, &end, 10);
	if (errno != 0 || end == digits || *end != '\0' || result < definition->min ||
		result > definition->max)
		report_invalid_value(option, value,
							 psprintf("an integer from " INT64_FORMAT
									  " to " INT64_FORMAT,
									  definition->min, definition->max));
	return result;
}

int
mcdc_get_option_millis(const McdcOptions *options, McdcOption option)
{
	static const struct
	{
		const char *names;
		double millis;
	} units[] = {{"  ms milli millis millisecond milliseconds ", 1},
				 {" s sec secs second seconds ", 1e3},
				 {" m min mins minute minutes ", 6e4},
				 {" h hour hours ", 36e5},
				 {" d day days ", 864e5}};
	const char *value = mcdc_get_option_text(options, option);
	char *unit;
	double amount;

	if (value == NULL)
		return 0;
	amount = strtod(value, &unit);
	for (int i = 0; i < lengthof(units) && unit != value; i++)
	{
		double millis = rint(amount * units[i].millis);

		if (strstr(units[i].names, psprintf(" %s ", mcdc_normalize_keyword(unit))) &&
			millis >= (double) definitions[option].min && millis <= 24 * 864e5)
			return (int) millis;
	}
	report_invalid_value(option, value,
						 psprintf("a duration from " INT64_FORMAT
								  "ms to 24d, in ms, s, min, h or d",
								  definitions[option].min));
}

int64
mcdc_get_option_number(const McdcOptions *options, McdcOption option)
{
	if (definitions[option].type == OPTION_KEYWORD)
		return mcdc_get_option_keyword(options, option);
	return definitions[option].type == OPTION_DURATION ?
			   mcdc_get_option_millis(options, option) :
			   mcdc_get_option_int(options, option);
}

static int
find_keyword_index(McdcOption option, const char *value)
{
	char *normalized = mcdc_normalize_keyword(value);
	ListCell *cell;

	Assert(definitions[option].type == OPTION_KEYWORD);
	foreach(cell, mcdc_split_list(definitions[option].keywords, ",", false))
		if (strcmp(normalized, mcdc_normalize_keyword(lfirst(cell))) == 0)
			return foreach_current_index(cell);
	report_invalid_value(option, value,
						 psprintf("one of: %s", definitions[option].keywords));
}

int
mcdc_get_option_keyword(const McdcOptions *options, McdcOption option)
{
	const char *value = mcdc_get_option_text(options, option);

	return value ? find_keyword_index(option, value) : -1;
}

const char *
mcdc_get_keyword_name(McdcOption option, int index)
{
	return index < 0 ?
			   NULL :
			   list_nth(mcdc_split_list(definitions[option].keywords, ",", false),
						index);
}

bool
mcdc_option_equals(const McdcOptions *options, McdcOption option, const char *keyword)
{
	return mcdc_get_option_keyword(options, option) ==
		   find_keyword_index(option, keyword);
}

/* Returns a JSON value as the text that an OPTIONS clause would have. */
static char *
format_json_value(JsonbValue *value)
{
	Jsonb *jsonb;

	if (value->type == jbvString)
		return pnstrdup(value->val.string.val, value->val.string.len);
	jsonb = JsonbValueToJsonb(value);
	return JsonbToCString(NULL, &jsonb->root, (int) VARSIZE(jsonb));
}

/*
 * Appends "item" to a comma-separated list, escaping its commas.  If it has brackets,
 * it is taken as a regular expression, inside whose brackets a comma is not a separator
 * and must not be escaped.
 */
static void
append_list_item(StringInfo items, const char *item)
{
	bool has_brackets = strpbrk(item, "{[") != NULL;

	appendStringInfoString(items, items->len > 0 ? ", " : "");
	for (const char *c = item; *c != '\0'; c++)
	{
		if (*c == '\\' && c[1] != '\0')
			appendStringInfoChar(items, *c++);
		else if (*c == ',' && !has_brackets)
			appendStringInfoChar(items, '\\');
		appendStringInfoChar(items, *c);
	}
}

/*
 * Converts "value" to a comma-separated list if it is a JSON array of strings.  No
 * plausible path or pattern starts like such an array.
 */
static const char *
convert_json_array(const char *value)
{
	const char *start = mcdc_trim_whitespace(value, strlen(value));
	const char *first = start + strspn(start, "[ \t\r\n");
	StringInfoData items;
	Jsonb *array;

	if (*start != '[' || (*first != '"' && *first != ']'))
		return value;
	array = DatumGetJsonbP(DirectFunctionCall1(jsonb_in, CStringGetDatum(start)));
	initStringInfo(&items);
	for (uint32 i = 0; i < JB_ROOT_COUNT(array); i++)
		append_list_item(
			&items, format_json_value(getIthJsonbValueFromContainer(&array->root, i)));
	return items.data;
}

List *
mcdc_get_option_list(const McdcOptions *options, McdcOption option)
{
	const char *value = mcdc_get_option_text(options, option);

	Assert(definitions[option].type == OPTION_LIST);
	return value ? mcdc_split_list(value, ",", true) : NIL;
}

static void
validate_value(const McdcOptions *options, McdcOption option)
{
	switch (definitions[option].type)
	{
		case OPTION_BOOLEAN:
			(void) mcdc_get_option_bool(options, option);
			break;
		case OPTION_INTEGER:
			(void) mcdc_get_option_int(options, option);
			break;
		case OPTION_DURATION:
			(void) mcdc_get_option_millis(options, option);
			break;
		case OPTION_KEYWORD:
			(void) mcdc_get_option_keyword(options, option);
			break;
		default:
			break;
	}
}

McdcOptions *
mcdc_options_from_list(const McdcOptions *inherited, List *defelems,
					   McdcOptionContext context)
{
	McdcOptions *options = palloc0(sizeof(McdcOptions));
	bool is_specified[MCDC_NUM_OPTIONS] = {0};
	ListCell *cell;

	if (inherited != NULL)
		*options = *inherited;
	foreach(cell, defelems)
	{
		DefElem *element = lfirst_node(DefElem, cell);
		McdcOption option = mcdc_find_option(element->defname, context);

		if (is_specified[option])
			ereport(ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
					errmsg("option \"%s\" is specified more than once",
						   definitions[option].name));
		is_specified[option] = true;
		options->values[option] = element->arg ? defGetString(element) : NULL;
		if (definitions[option].type == OPTION_LIST && options->values[option] != NULL)
			options->values[option] = convert_json_array(options->values[option]);
		validate_value(options, option);
	}
	return options;
}

/* Converts a JSON object to DefElems.  The DefElem of a JSON null has no argument. */
static List *
jsonb_to_defelems(Jsonb *object)
{
	JsonbIterator *iterator = JsonbIteratorInit(&object->root);
	List *defelems = NIL;
	JsonbIteratorToken token;
	JsonbValue value;
	char *name = NULL;

	if (!JB_ROOT_IS_OBJECT(object))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("options must be a JSON object"),
				errhint("For example: '{\"batch_size\": 500}'."));
	while ((token = JsonbIteratorNext(&iterator, &value, true)) != WJB_DONE)
	{
		if (token == WJB_KEY)
			name = format_json_value(&value);
		else if (token == WJB_VALUE)
		{
			String *text =
				value.type == jbvNull ? NULL : makeString(format_json_value(&value));

			if (value.type == jbvBinary)
				mcdc_check_key_order(name, value.val.binary.data);
			defelems = lappend(defelems, makeDefElem(name, (Node *) text, -1));
		}
	}
	return defelems;
}

McdcOptions *
mcdc_options_from_jsonb(const McdcOptions *inherited, Jsonb *object,
						McdcOptionContext context)
{
	return mcdc_options_from_list(inherited, jsonb_to_defelems(object), context);
}

static void
push_json_string(JsonbParseState **state, JsonbIteratorToken token, const char *string)
{
	JsonbValue value = {.type = jbvString};

	value.val.string.val = unconstify(char *, string);
	value.val.string.len = (int) strlen(string);
	pushJsonbValue(state, token, &value);
}

Jsonb *
mcdc_options_to_jsonb(const McdcOptions *options)
{
	JsonbParseState *state = NULL;

	pushJsonbValue(&state, WJB_BEGIN_OBJECT, NULL);
	for (int i = 0; i < MCDC_NUM_OPTIONS; i++)
	{
		if (options->values[i] == NULL)
			continue;
		push_json_string(&state, WJB_KEY, definitions[i].name);
		push_json_string(&state, WJB_VALUE, options->values[i]);
	}
	return JsonbValueToJsonb(pushJsonbValue(&state, WJB_END_OBJECT, NULL));
}

PG_FUNCTION_INFO_V1(mcdc_list_options);

/* Returns the rows of the view mongo_cdc.options. */
Datum
mcdc_list_options(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	InitMaterializedSRF(fcinfo, 0);
	for (int i = 0; i < MCDC_NUM_OPTIONS; i++)
	{
		const OptionDefinition *definition = &definitions[i];
		const char *texts[] = {definition->name,
							   definition->scope,
							   definition->keywords ? definition->keywords :
													  type_names[definition->type],
							   definition->default_value,
							   definition->description,
							   format_contexts(definition->contexts)};
		Datum values[lengthof(texts)];
		bool nulls[lengthof(texts)];

		for (int j = 0; j < lengthof(texts); j++)
		{
			nulls[j] = texts[j] == NULL;
			values[j] = nulls[j] ? (Datum) 0 : CStringGetTextDatum(texts[j]);
		}
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}
