/*
 * deparse_text.c
 *		Deparses comparisons of text, enums and UUIDs.
 *
 * A text column accepts every BSON type, so a query must match every value with the
 * given text form. This file inverts mcdc_value_to_text() and the formatting of
 * document_id.h.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/string.h"
#include "utils/builtins.h"
#include "utils/formatting.h"
#include "utils/uuid.h"

#include "base/compat.h"
#include "convert/decode/document_id.h"
#include "convert/json/json.h"
#include "convert/uuid_encoding.h"
#include "document/number.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"
#include "fdw/deparse/deparse_internal.h"

#define TYPE(name) MCDC_TYPE_BIT(MCDC_BSON_##name)

/* U+FFFD replaces NUL and invalid UTF-8 in a table with an "extra" column. */
#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

#define HEX_DIGITS "0123456789abcdef"

#define MIXED_CASE_REGEX "[a-f].*[A-F]|[A-F].*[a-f]"

/* Limits on the regular expressions for the prefixes of UUID strings */
#define MAX_PREFIXED_UUIDS 16
#define MAX_PREFIX_LETTERS 4
#define FIRST_GROUP_LENGTH 8

bool
mcdc_is_text_wrapper_key(const char *key)
{
	return strcmp(key, "$oid") == 0 || strcmp(key, "$date") == 0 ||
		   strcmp(key, "$numberDecimal") == 0;
}

bool
mcdc_has_substitute_character(const char *text)
{
	return strstr(text, REPLACEMENT_CHARACTER) || strstr(text, MCDC_ESCAPE_CHARACTER);
}

McdcDoc
mcdc_deparse_substituted_strings(const char *field)
{
	/* No regular expression matches invalid UTF-8, so this must be a negation. */
	return mcdc_query_operator(
		field, "$not",
		mcdc_make_single_field_value(
			"$regex",
			mcdc_make_cstring_value("^[^\\x00" MCDC_ESCAPE_CHARACTER "]*+\\z")));
}

char *
mcdc_get_text_value(const McdcColumnComparison *comparison, Datum value)
{
	if (comparison->column_info->category == MCDC_CATEGORY_ENUM)
		return DatumGetCString(DirectFunctionCall1(enum_out, value));
	if (comparison->type == NAMEOID)
		return NameStr(*DatumGetName(value));
	return TextDatumGetCString(value);
}

bool
mcdc_parse_object_id_text(const char *text, bson_value_t *value)
{
	value->value_type = BSON_TYPE_OID;
	return strspn(text, HEX_DIGITS) == MCDC_OBJECT_ID_TEXT_LENGTH &&
		   mcdc_parse_object_id(text, (int) strlen(text), &value->value.v_oid);
}

/*
 * Returns the BSON types, except strings, that the column can decode to a non-NULL
 * value.
 */
static McdcBsonTypeSet
get_non_string_types(McdcColumnComparison *comparison)
{
	McdcBsonTypeSet types = MCDC_ALL_TYPES & ~MCDC_STRING_TYPES;

	if (mcdc_has_json_source(comparison->column_info))
		return (types | TYPE(SYMBOL)) & ~TYPE(NULL);

	/* A test for arrays scans the whole index, and a stored "_id" is never an array. */
	if (!comparison->column_info->is_key)
		return types & ~(TYPE(NULL) | TYPE(UNDEFINED));
	return mcdc_table_reader_is_derived(comparison->reader) ? types :
															  types & ~TYPE(ARRAY);
}

McdcBsonTypeSet
mcdc_get_types_with_prefix(McdcColumnComparison *comparison, const char *text)
{
	McdcBsonTypeSet types = comparison->column_info->is_key ? 0 : TYPE(JAVASCRIPT);

	if (text[0] == '\0')
		return get_non_string_types(comparison);
	if (text[0] == '{')
		types |= MCDC_ALL_TYPES & ~TYPE(ARRAY);
	if (text[0] == '[')
		types |= TYPE(ARRAY);
	if (text[0] == '/')
		types |= TYPE(REGEX);
	if (text[strspn(text, "0123456789-+.eE")] == '\0' ||
		strncmp(text, "NaN", strlen(text)) == 0 ||
		strncmp(text, "-Infinity" + (text[0] != '-'), strlen(text)) == 0)
		types |= MCDC_NUMBER_TYPES;
	if (text[strspn(text, "0123456789-:.TZ")] == '\0')
		types |= TYPE(DATE);
	if (text[strspn(text, HEX_DIGITS "-")] == '\0')
		types |= TYPE(BINARY);
	if (strchr("tfn", text[0]))
		types |= TYPE(BOOL) | TYPE(NULL);
	return types & get_non_string_types(comparison);
}

static bool
has_expected_type(const McdcColumnInfo *column_info, const bson_value_t *value)
{
	return (column_info->expected_types & MCDC_TYPE_BIT(mcdc_get_bson_type(value))) !=
		   0;
}

static void
add_key_candidates(const McdcColumnInfo *column_info, const char *text,
				   McdcCandidateValues *candidates)
{
	bson_value_t keys[MCDC_MAX_ID_CANDIDATES];
	int count = mcdc_parse_document_id(text, column_info->bson_type, keys);

	if (count < 0)
		candidates->types |= MCDC_ALL_TYPES;
	for (int i = 0; i < count; i++)
	{
		if (!mcdc_is_valid_in_operand(&keys[i]))
			candidates->types |= MCDC_TYPE_BIT(mcdc_get_bson_type(&keys[i]));
		else
			mcdc_add_candidate(candidates, keys[i],
							   has_expected_type(column_info, &keys[i]));
	}
}

/* Adds "value" to "candidates" if its text form is "text". */
static void
add_if_text_matches(const char *text, bson_value_t value,
					McdcCandidateValues *candidates)
{
	int length;

	if (strcmp(mcdc_value_to_text(&value, &length), text) == 0)
		mcdc_add_candidate(candidates, value, false);
}

/* Adds the numbers, dates, binary values and booleans whose text form may be "text". */
static void
add_scalar_candidates(const McdcColumnInfo *column_info, const char *text, int length,
					  McdcCandidateValues *candidates)
{
	bson_value_t value = {.value_type = BSON_TYPE_DOUBLE};
	McdcNumber number;
	int64 millis;

	if (mcdc_number_parse(text, &number))
	{
		bool is_double = mcdc_number_to_double(&number, &value.value.v_double);

		/* jsonb prints a double without an exponent. */
		if (is_double && mcdc_has_json_source(column_info))
			mcdc_add_candidate(candidates, value, false);
		else if (is_double)
			add_if_text_matches(text, value, candidates);

		/* This candidate also matches an equal int or long. */
		if (mcdc_number_to_decimal(&number, &value))
			mcdc_add_candidate(candidates, mcdc_normalize_number(&value), false);
	}
	if (mcdc_parse_iso_date(text, &millis))
		add_if_text_matches(text, mcdc_make_date_value(millis), candidates);
	if (mcdc_parse_uuid(text, length, &value))
	{
		if (length != MCDC_UUID_TEXT_LENGTH)
			value.value.v_binary.subtype = BSON_SUBTYPE_MD5;
		add_if_text_matches(text, value, candidates);
	}
	if (strcmp(text, "true") == 0 || strcmp(text, "false") == 0)
		mcdc_add_candidate(candidates, mcdc_make_bool_value(text[0] == 't'), false);
}

void
mcdc_add_text_candidates(McdcColumnComparison *comparison, Datum value,
						 McdcCandidateValues *candidates)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	const char *text = mcdc_get_text_value(comparison, value);
	bson_value_t string = mcdc_make_cstring_value(text);
	bson_value_t object_id;

	if (column_info->category == MCDC_CATEGORY_ENUM)
	{
		mcdc_add_candidate(candidates, string, true);
		return;
	}
	if (column_info->is_key)
	{
		add_key_candidates(column_info, text, candidates);
		return;
	}

	mcdc_add_candidate(candidates, string, has_expected_type(column_info, &string));
	if (mcdc_parse_object_id_text(text, &object_id))
		mcdc_add_candidate(candidates, object_id, true);
	add_scalar_candidates(column_info, text, (int) string.value.v_utf8.len, candidates);
	string.value_type = BSON_TYPE_CODE;
	mcdc_add_candidate(candidates, string, false);

	if (text[0] == '{' || text[0] == '[' || text[0] == '/')
		candidates->types |= mcdc_get_types_with_prefix(comparison, text);
	if (mcdc_has_substituted_strings(column_info) &&
		mcdc_has_substitute_character(text))
		candidates->types |= MCDC_STRING_TYPES | TYPE(JAVASCRIPT);
}

static void
add_in_both_cases(const char *text, McdcCandidateValues *candidates)
{
	mcdc_add_candidate(candidates, mcdc_make_cstring_value(text), false);
	mcdc_add_candidate(candidates,
					   mcdc_make_cstring_value(asc_toupper(text, strlen(text))), false);
}

/* Adds a pattern for each combination of cases of the first letters of UUID "text". */
static void
add_prefix_patterns(const char *text, McdcCandidateValues *candidates)
{
	int letter_offsets[MAX_PREFIX_LETTERS];
	int letter_count = 0;
	int length = 0;

	for (; length < FIRST_GROUP_LENGTH; length++)
	{
		if (text[length] >= 'a' && letter_count == MAX_PREFIX_LETTERS)
			break;
		if (text[length] >= 'a')
			letter_offsets[letter_count++] = length;
	}
	for (int uppercase_mask = 0; uppercase_mask < 1 << letter_count; uppercase_mask++)
	{
		char *regex = psprintf("^%.*s", length, text);

		for (int i = 0; i < letter_count; i++)
			if (uppercase_mask & 1 << i)
				regex[1 + letter_offsets[i]] += 'A' - 'a';
		mcdc_add_candidate(
			candidates,
			(bson_value_t){.value_type = BSON_TYPE_REGEX,
						   .value.v_regex = {.regex = regex, .options = ""}},
			false);
	}
}

void
mcdc_add_uuid_candidates(McdcColumnComparison *comparison, Datum value,
						 McdcCandidateValues *candidates)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	uint8 *bytes = DatumGetUUIDP(value)->data;
	char *text = palloc(MCDC_SCALAR_TEXT_SIZE);
	char *unhyphenated = palloc0(MCDC_SCALAR_TEXT_SIZE);
	bson_value_t encoded;

	if (mcdc_encode_uuid_as(DatumGetUUIDP(value),
							column_info->transforms.legacy_uuid_type, &encoded))
		mcdc_add_candidate(candidates, encoded, true);
	if (column_info->bson_type == MCDC_BSON_OBJECT_ID &&
		mcdc_encode_uuid_as(DatumGetUUIDP(value), MCDC_BSON_OBJECT_ID, &encoded))
		mcdc_add_candidate(candidates, encoded, true);
	mcdc_add_candidate(candidates,
					   (bson_value_t){.value_type = BSON_TYPE_BINARY,
									  .value.v_binary = {.data = bytes,
														 .data_len = UUID_LEN,
														 .subtype = BSON_SUBTYPE_UUID}},
					   true);
	mcdc_format_uuid(bytes, text);
	if (column_info->is_key && column_info->bson_type != MCDC_BSON_NONE)
	{
		if (column_info->bson_type == MCDC_BSON_STRING)
			mcdc_add_candidate(candidates, mcdc_make_cstring_value(text), false);
		return;
	}

	/* A UUID string may omit the hyphens, and be in lower, upper or mixed case. */
	hex_encode((const char *) bytes, UUID_LEN, unhyphenated);
	add_in_both_cases(text, candidates);
	add_in_both_cases(unhyphenated, candidates);
	if (comparison->allows_subset)
		return;
	if (comparison->count <= MAX_PREFIXED_UUIDS)
		add_prefix_patterns(text, candidates);
	else if (candidates->queries == NIL)
		mcdc_add_candidate_query(
			candidates, mcdc_query_operator(column_info->field, "$regex",
											mcdc_make_cstring_value(MIXED_CASE_REGEX)));
}

McdcDoc
mcdc_deparse_text_range(McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	const char *text = mcdc_get_text_value(comparison, comparison->values[0]);
	McdcBsonTypeSet other_types = get_non_string_types(comparison);
	bson_value_t bound = mcdc_make_cstring_value(text);
	bool is_lower_bound = mcdc_is_lower_bound(comparison->op);
	McdcDoc nul_query = mcdc_query_match_none;

	if (mcdc_column_expects_object_ids(column_info))
	{
		if (!mcdc_parse_object_id_text(text, &bound))
			return mcdc_mark_not_pushable(comparison);
		other_types = (other_types | MCDC_STRING_TYPES) & ~TYPE(OBJECT_ID);
	}
	else if ((mcdc_has_substituted_strings(column_info) && !pg_is_ascii(text)) ||
			 !mcdc_request_simple_collation(comparison))
		return mcdc_mark_not_pushable(comparison);
	else if (mcdc_has_substituted_strings(column_info))
	{
		/* With an ASCII bound, only the replacement of a NUL can change the result. */
		comparison->lossy = true;
		if (is_lower_bound)
			nul_query =
				mcdc_query_and(mcdc_query_operator(column_info->field, "$lte", bound),
							   mcdc_deparse_substituted_strings(column_info->field));
	}

	/* The text form of an array starts with "[". */
	if (collation_is_c(comparison->collation) &&
		(is_lower_bound ? (uint8) text[0] > '[' : (uint8) text[0] < '['))
		other_types &= ~TYPE(ARRAY);
	return mcdc_query_combine(
		true,
		(McdcDoc[]){mcdc_query_operator(column_info->field,
										mcdc_get_query_operator_name(comparison->op),
										bound),
					mcdc_query_types(column_info->field, other_types), nul_query},
		3);
}
