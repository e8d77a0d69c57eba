/*
 * list_option.c
 *		Normalizes options that list field paths or collections.
 *
 * Running syncs read their stored options through this file, so nothing here raises
 * an error, whatever the value.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "parser/scansup.h"

#include "document/document.h"
#include "schema/list_option.h"

#define ENTRY_SEPARATORS ",;\n"

/* In a list of collections, parentheses are a group of a regular expression. */
#define FIELD_LIST_BRACKETS "[]{}()"
#define COLLECTION_LIST_BRACKETS "[]{}"

typedef struct Delimiters
{
	const char *open;
	const char *close;
} Delimiters;

/* The last two are the typographic quotes that word processors substitute. */
static const Delimiters quotes[] = {{"\"", "\""},
									{"'", "'"},
									{"`", "`"},
									{"\xE2\x80\x9C", "\xE2\x80\x9D"},
									{"\xE2\x80\x98", "\xE2\x80\x99"}};

static bool
starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

/*
 * If a quoted string starts at "text", appends its contents to "out" and returns the
 * position after it.  Otherwise returns NULL.
 */
static const char *
read_quoted_string(const char *text, StringInfo out)
{
	for (int i = 0; i < lengthof(quotes); i++)
	{
		const char *start;
		const char *end;

		if (!starts_with(text, quotes[i].open))
			continue;
		start = text + strlen(quotes[i].open);
		end = strstr(start, quotes[i].close);
		if (end == NULL)
			return NULL;
		appendBinaryStringInfo(out, start, (int) (end - start));
		return end + strlen(quotes[i].close);
	}
	return NULL;
}

/* Removes paired quotes that open at the start of an entry or of a path component. */
static char *
remove_quotes(const char *text)
{
	StringInfoData out;
	bool at_start = true;

	initStringInfo(&out);
	while (*text != '\0')
	{
		const char *after_quote = at_start ? read_quoted_string(text, &out) : NULL;

		if (after_quote != NULL)
		{
			text = after_quote;
			continue;
		}
		at_start = strchr(ENTRY_SEPARATORS ".[{(", *text) != NULL ||
				   (at_start && scanner_isspace(*text));
		appendStringInfoChar(&out, *text++);
	}
	return out.data;
}

/*
 * Returns "text" without the brackets that enclose all of it, if there are any.
 * "brackets" has the opening and the closing character of each accepted pair.
 */
static const char *
remove_enclosing_brackets(const char *text, const char *brackets)
{
	const char *start = mcdc_trim_whitespace(text, strlen(text));
	int depth = 0;

	/* "array[]" and "array[0]" are subscripts of a field named "array". */
	if (pg_strncasecmp(start, "ARRAY[", strlen("ARRAY[")) == 0 &&
		strchr("]*0123456789", start[strlen("ARRAY[")]) == NULL)
		start += strlen("ARRAY");
	while (*brackets != '\0' && *brackets != *start)
		brackets += 2;

	/* "[^" opens a negated character class of a regular expression. */
	if (*brackets == '\0' || starts_with(start, "[^"))
		return text;
	for (const char *c = start; *c != '\0'; c++)
	{
		depth += (*c == brackets[0]) - (*c == brackets[1]);
		if (depth == 0)
			return c[1] == '\0' ? pnstrdup(start + 1, c - start - 1) : text;
	}
	return text;
}

/* Rewrites the subscripts of "path": "a[0]" as "a.0", and "a[]" or "a[*]" as "a". */
static char *
rewrite_subscripts(const char *path)
{
	StringInfoData out;

	initStringInfo(&out);
	for (const char *c = path; *c != '\0'; c++)
	{
		int digit_count = *c == '[' ? (int) strspn(c + 1, "0123456789") : 0;
		const char *end = c + 1 + (starts_with(c, "[*") ? 1 : digit_count);

		if (c == path || *c != '[' || *end != ']' || !strchr(".[", end[1]))
		{
			appendStringInfoChar(&out, *c);
			continue;
		}
		if (out.len > 0 && out.data[out.len - 1] == '.')
			out.data[--out.len] = '\0';
		if (digit_count > 0)
			appendStringInfo(&out, ".%.*s", digit_count, c + 1);
		c = end;
	}
	return out.data;
}

/* Removes the components of "path", other than the first, that are just "name". */
static char *
remove_components(const char *path, char name)
{
	StringInfoData out;

	initStringInfo(&out);
	for (const char *c = path; *c != '\0'; c++)
	{
		if (c[0] == '.' && c[1] == name && (c[2] == '.' || c[2] == '\0'))
		{
			c++;
			continue;
		}
		if (c[0] == '\\' && c[1] != '\0')
			appendStringInfoChar(&out, *c++);
		appendStringInfoChar(&out, *c);
	}
	return out.data;
}

static const char *
remove_path_prefix(const char *path, const McdcSelector *selector)
{
	const char *prefix;

	if (starts_with(path, "$."))
		return path + strlen("$.");
	if (selector == NULL || selector->database.text == NULL ||
		mcdc_selector_is_pattern(selector))
		return path;
	prefix = psprintf("%s.%s.", selector->database.text, selector->collection.text);
	return starts_with(path, prefix) ? path + strlen(prefix) : path;
}

List *
mcdc_normalize_field_list(const char *value, const McdcSelector *selector)
{
	List *entries = NIL;
	ListCell *cell;

	if (value == NULL)
		return NIL;
	value = remove_enclosing_brackets(remove_quotes(value), FIELD_LIST_BRACKETS);
	foreach(cell, mcdc_split_list(value, ENTRY_SEPARATORS, false))
	{
		McdcFieldListEntry *entry = palloc(sizeof(McdcFieldListEntry));
		const char *path = remove_path_prefix(lfirst(cell), selector);

		path = remove_components(rewrite_subscripts(path), '$');
		entry->text = lfirst(cell);
		entry->path = remove_components(path, '*');
		entry->wildcard_path = strcmp(path, entry->path) != 0 ? path : NULL;
		entries = lappend(entries, entry);
	}
	return entries;
}

/* Returns whether mcdc_parse_excluded_paths() accepts "path" without an error. */
static bool
is_valid_list_path(const char *path)
{
	int component_count = 1;

	if (*path == '\0' || *path == '.' || strcmp(path, "_id") == 0 ||
		starts_with(path, "_id."))
		return false;
	for (const char *c = path; *c != '\0'; c++)
	{
		if (c[0] == '\\' && c[1] != '\0')
			c++;
		else if (c[0] == '.' &&
				 (c[1] == '.' || c[1] == '\0' || ++component_count > MCDC_MAX_DEPTH))
			return false;
	}
	return true;
}

static List *
split_literal_entries(McdcOption option, const char *value)
{
	return mcdc_split_list(value, ",", option == MCDC_OPT_EXCLUDE_COLLECTIONS);
}

static bool
contains_string(const List *strings, const char *string)
{
	ListCell *cell;

	foreach(cell, strings)
		if (strcmp(lfirst(cell), string) == 0)
			return true;
	return false;
}

const char *
mcdc_append_list_entries(McdcOption option, const char *value, List *entries)
{
	List *present = split_literal_entries(option, value);
	StringInfoData out;
	ListCell *cell;

	initStringInfo(&out);
	appendStringInfoString(&out, value);
	foreach(cell, entries)
	{
		if (contains_string(present, lfirst(cell)))
			continue;

		/* A trailing backslash would escape the comma. */
		if (out.len > 0 && out.data[out.len - 1] == '\\')
			appendStringInfoChar(&out, ' ');
		appendStringInfo(&out, "%s%s", out.len > 0 ? ", " : "", (char *) lfirst(cell));
		present = lappend(present, lfirst(cell));
	}
	return out.data;
}

/* Returns "value", a list of field paths, followed by its normalized paths. */
static const char *
expand_field_list(McdcOption option, const char *value, const McdcSelector *selector)
{
	List *paths = NIL;
	ListCell *cell;

	foreach(cell, mcdc_normalize_field_list(value, selector))
	{
		const McdcFieldListEntry *entry = lfirst(cell);

		if (is_valid_list_path(entry->path))
			paths = lappend(paths, unconstify(char *, entry->path));
	}
	return mcdc_append_list_entries(option, value, paths);
}

const char *
mcdc_get_field_list(const McdcOptions *options, McdcOption option,
					const McdcSelector *selector)
{
	const char *value = mcdc_get_option_text(options, option);

	return value ? expand_field_list(option, value, selector) : NULL;
}

List *
mcdc_normalize_collection_list(const char *value)
{
	return mcdc_split_list(
		remove_enclosing_brackets(remove_quotes(value), COLLECTION_LIST_BRACKETS),
		ENTRY_SEPARATORS, true);
}

/*
 * Like expand_field_list(), but first removes any enclosing brackets, which would not
 * be recognized once other entries follow them.
 */
static const char *
make_appendable_field_list(McdcOption option, const char *value)
{
	const char *unquoted = remove_quotes(value);
	const char *unwrapped = remove_enclosing_brackets(unquoted, FIELD_LIST_BRACKETS);

	return expand_field_list(option, unwrapped != unquoted ? unwrapped : value, NULL);
}

const char *
mcdc_merge_list_values(McdcOption option, const char *first, const char *second)
{
	const char *expanded = first;
	const char *merged;

	if (first == NULL || second == NULL)
		return first ? first : second;

	if (option != MCDC_OPT_EXCLUDE_COLLECTIONS)
	{
		expanded = make_appendable_field_list(option, first);
		second = make_appendable_field_list(option, second);
	}
	merged = mcdc_append_list_entries(option, expanded,
									  split_literal_entries(option, second));
	return strcmp(merged, expanded) == 0 ? first : merged;
}
