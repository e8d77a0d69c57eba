/*
 * deparse_pattern.c
 *		Deparses LIKE, ILIKE, starts_with() and regular expression matches.
 *
 * Each is reduced to a LIKE pattern. Its literal prefix becomes an index range, and
 * each segment between two "%" becomes a regular expression. These do not backtrack,
 * because MongoDB reports no match when an expression exceeds PCRE's limits. The user's
 * own regular expression is never sent, because PCRE has different syntax and
 * semantics.
 */
#include "postgres.h"

#include "common/string.h"
#include "mb/pg_wchar.h"
#include "regex/regex.h"
#include "utils/builtins.h"

#include "convert/decode/document_id.h"
#include "document/scalar_text.h"
#include "document/string_escape.h"
#include "fdw/deparse/deparse_internal.h"

#define MAX_SEGMENTS 8
#define MAX_REGEX_LENGTH (MCDC_MAX_ID_TEXT_LENGTH / 2)

/* In a pattern, these stand for "%" and "_". Any other element is a code point. */
#define ANY_STRING (-1)
#define ANY_CHARACTER (-2)

typedef struct Pattern
{
	int *elements;
	int count;
	bool ignores_case;
} Pattern;

/*
 * Appends the elements for "text", in which "%", "_" and "\" are special if "is_like".
 * The lower case of a non-ASCII character depends on the collation and can have another
 * length, so a pattern that ignores case has no such character and no "_".
 */
static void
append_elements(Pattern *pattern, const char *text, bool is_like)
{
	for (const char *c = text; *c != '\0'; c += pg_utf_mblen((const unsigned char *) c))
	{
		bool is_escaped = is_like && c[0] == '\\' && c[1] != '\0';
		int element;

		c += is_escaped;
		element = (int) utf8_to_unicode((const unsigned char *) c);
		if (is_like && !is_escaped && strchr("%_\\", *c))
			element = *c == '_' ? ANY_CHARACTER : ANY_STRING;
		if (pattern->ignores_case && (element == ANY_CHARACTER || element > 0x7F))
			element = ANY_STRING;
		if (element != ANY_STRING || pattern->count == 0 ||
			pattern->elements[pattern->count - 1] != ANY_STRING)
			pattern->elements[pattern->count++] = element;
	}
}

/* Returns a pattern that matches at least the strings that satisfy "comparison". */
static Pattern
parse_pattern(McdcColumnComparison *comparison)
{
	McdcQualOperator op = comparison->op;
	const char *text = mcdc_get_text_value(comparison, comparison->values[0]);
	bool is_like = op == MCDC_QUAL_LIKE || op == MCDC_QUAL_ILIKE;
	Pattern pattern = {.ignores_case = op == MCDC_QUAL_ILIKE || op == MCDC_QUAL_IREGEX};
	bool is_exact;

	/* A final backslash can raise an error. */
	comparison->lossy |= op > MCDC_QUAL_STARTS_WITH || pg_str_endswith(text, "\\");
	if (op == MCDC_QUAL_REGEX || op == MCDC_QUAL_IREGEX)
	{
		text = regexp_fixed_prefix(cstring_to_text(text), false, comparison->collation,
								   &is_exact);
		text = text ? text : "";
	}
	pattern.elements =
		palloc_extended(sizeof(int) * (strlen(text) + 1), MCXT_ALLOC_HUGE);
	append_elements(&pattern, text, is_like);
	if (!is_like)
		append_elements(&pattern, "%", true);
	return pattern;
}

static void
append_code_point(StringInfo out, int code_point)
{
	unsigned char bytes[MAX_MULTIBYTE_CHAR_LEN + 1] = {0};

	appendStringInfoString(out, (char *) unicode_to_utf8(code_point, bytes));
}

static bool
is_ascii_letter(int element)
{
	return (element >= 'a' && element <= 'z') || (element >= 'A' && element <= 'Z');
}

/*
 * Returns the bytes with which every matching BSON string starts, and sets "*count" to
 * their number of elements. A substitute character may stand for other bytes.
 */
static char *
extract_prefix(const Pattern *pattern, int *count)
{
	StringInfoData prefix = mcdc_make_small_buffer();

	for (*count = 0; *count < pattern->count; (*count)++)
	{
		int element = pattern->elements[*count];
		int length = prefix.len;

		if (element < 0 || (pattern->ignores_case && is_ascii_letter(element)) ||
			length >= MAX_REGEX_LENGTH)
			break;
		append_code_point(&prefix, element);
		if (mcdc_has_substitute_character(prefix.data + length))
		{
			prefix.data[length] = '\0';
			break;
		}
	}
	return prefix.data;
}

/* Appends the regular expression for "element", which is not ANY_STRING. */
static void
append_regex_element(StringInfo regex, int element, bool ignores_case)
{
	int lower = element | 0x20;

	if (element == ANY_CHARACTER)
		appendStringInfoString(regex, "[\\s\\S]");
	else if (ignores_case && (element == 'i' || element == 'I'))
	{
		/* Turkish and Lithuanian have other forms, some with a combining dot. */
		appendStringInfoString(regex, "[iI\\x{cc}-\\x{131}]\\x{307}?");
	}
	else if (ignores_case && is_ascii_letter(element))
	{
		/* The Kelvin sign and the long s are case variants of ASCII letters. */
		appendStringInfo(regex, "[%c%c%s]", lower, lower ^ 0x20,
						 lower == 'k' ? "\\x{212a}" :
						 lower == 's' ? "\\x{17f}" :
										"");
	}
	else
	{
		if (element <= 0x7F && strchr("\\^$.[]|()?*+{}", element))
			appendStringInfoChar(regex, '\\');
		append_code_point(regex, element);
	}
}

/* Returns the conjunction of the regular expressions for the first "max_segments". */
static McdcDoc
deparse_segments(const char *field, const Pattern *pattern, int max_segments)
{
	McdcDoc query = NULL;

	for (int i = 0; i < pattern->count && max_segments > 0; i++)
	{
		StringInfoData regex = mcdc_make_small_buffer();

		if (pattern->elements[i] == ANY_STRING)
			continue;
		if (i == 0)
			appendStringInfoChar(&regex, '^');
		for (; i < pattern->count && pattern->elements[i] != ANY_STRING; i++)
			if (regex.len < MAX_REGEX_LENGTH)
				append_regex_element(&regex, pattern->elements[i],
									 pattern->ignores_case);
		if (i == pattern->count && regex.len < MAX_REGEX_LENGTH)
			appendStringInfoString(&regex, "\\z");
		query = mcdc_query_and(
			query,
			mcdc_query_operator(field, "$regex", mcdc_make_cstring_value(regex.data)));
		max_segments--;
	}
	return query;
}

/* Matches the strings in "field" that start with "prefix". */
static McdcDoc
deparse_string_prefix(const char *field, const char *prefix)
{
	int length = (int) strlen(prefix);
	int last = pg_mbcliplen(prefix, length, length - 1);
	pg_wchar next = utf8_to_unicode((const unsigned char *) prefix + last) + 1;
	StringInfoData upper_bound = mcdc_make_small_buffer();

	if (!is_valid_unicode_codepoint(next) || is_utf16_surrogate_first(next))
		return NULL;
	appendBinaryStringInfo(&upper_bound, prefix, last);
	append_code_point(&upper_bound, (int) next);
	return mcdc_query_range(field, mcdc_make_cstring_value(prefix),
							mcdc_make_cstring_value(upper_bound.data));
}

/* Matches the ObjectIds in "field" whose hexadecimal form starts with "prefix". */
static McdcDoc
deparse_object_id_prefix(const char *field, const char *prefix)
{
	int padding = MCDC_OBJECT_ID_TEXT_LENGTH - (int) strlen(prefix);
	bson_value_t first = {0};
	bson_value_t last = {0};

	if (padding < 0 ||
		!mcdc_parse_object_id_text(
			psprintf("%s%.*s", prefix, padding, "000000000000000000000000"), &first) ||
		!mcdc_parse_object_id_text(
			psprintf("%s%.*s", prefix, padding, "ffffffffffffffffffffffff"), &last))
		return mcdc_query_match_none;
	return mcdc_query_field(field,
							mcdc_make_two_field_value("$gte", first, "$lte", last));
}

/*
 * Returns the query for the strings that match "pattern". "is_pure_prefix" means that
 * every string with "prefix" does.
 */
static McdcDoc
deparse_strings(McdcColumnComparison *comparison, const Pattern *pattern,
				const char *prefix, bool is_pure_prefix)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	const char *field = column_info->field;
	McdcDoc range = NULL;
	McdcDoc query;

	if (prefix[0] != '\0' && mcdc_request_simple_collation(comparison))
		range = deparse_string_prefix(field, prefix);
	if (range != NULL && is_pure_prefix)
		return range;

	/* With a range of its own, this branch is evaluated on index keys. */
	if (range == NULL)
		range = mcdc_query_operator(field, "$gte", mcdc_make_cstring_value(""));
	comparison->lossy = true;

	/* The end of a long key's text form is a hash. */
	query = deparse_segments(field, pattern, column_info->is_key ? 1 : MAX_SEGMENTS);
	query = mcdc_query_and(range, query);
	if (!mcdc_has_substituted_strings(column_info))
		return query;
	return mcdc_query_or(
		query, mcdc_query_and(range, mcdc_deparse_substituted_strings(field)));
}

/* Returns true if the element at "index" of "pattern" can match "character". */
static bool
can_match(const Pattern *pattern, int index, char character)
{
	return pattern->elements[index] < 0 || pattern->elements[index] == character;
}

McdcDoc
mcdc_deparse_pattern(McdcColumnComparison *comparison)
{
	const McdcColumnInfo *column_info = comparison->column_info;
	Pattern pattern = parse_pattern(comparison);
	int prefix_count;
	const char *prefix = extract_prefix(&pattern, &prefix_count);
	bool is_pure_prefix = prefix_count == pattern.count - 1 &&
						  pattern.elements[prefix_count] == ANY_STRING;
	McdcBsonTypeSet types = mcdc_get_types_with_prefix(comparison, prefix);

	/* The text form of a string key may be quoted. */
	if (pattern.count == 0 || (is_pure_prefix && prefix_count == 0) ||
		(column_info->is_key && can_match(&pattern, 0, '"')))
		return mcdc_mark_not_pushable(comparison);
	if (!can_match(&pattern, 0, '[') || !can_match(&pattern, pattern.count - 1, ']'))
		types &= ~MCDC_TYPE_BIT(MCDC_BSON_ARRAY);

	/*
	 * The range includes keys that are quoted, and strings that have invalid UTF-8
	 * instead of the prefix's last character.
	 */
	if ((column_info->is_key && !mcdc_column_expects_object_ids(column_info)) ||
		(column_info->has_extra_column &&
		 (!pg_is_ascii(prefix) || strchr(prefix, 0x7F))) ||
		(types & column_info->expected_types))
		comparison->lossy = true;
	return mcdc_query_combine(
		true,
		(McdcDoc[]){deparse_strings(comparison, &pattern, prefix, is_pure_prefix),
					deparse_object_id_prefix(column_info->field, prefix),
					mcdc_query_types(column_info->field, types)},
		3);
}
