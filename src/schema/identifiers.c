/*
 * identifiers.c
 *		Derives identifiers from MongoDB names, and formats column definitions.
 *
 * Users' queries depend on these identifiers, so the hash must never change.
 */
#include "postgres.h"

#include "catalog/heap.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "port/pg_crc32c.h"
#include "utils/builtins.h"

#include "base/options.h"
#include "document/string_escape.h"
#include "schema/identifiers.h"

static bool
is_name_used(const char *name, List *used_names)
{
	ListCell *cell;

	foreach(cell, used_names)
	{
		if (strcmp(name, lfirst(cell)) == 0)
			return true;
	}
	return false;
}

/*
 * Returns "preferred" if it is a valid identifier that is not in "used_names".
 * Otherwise truncates it as necessary and appends a hash of "remote_name".
 */
static char *
make_unique_name(const char *preferred, const char *remote_name, List *used_names)
{
	int length = strlen(preferred);
	pg_crc32c hash;
	char *name;

	if (length > 0 && length < NAMEDATALEN && mcdc_is_valid_text(preferred, length) &&
		!is_name_used(preferred, used_names))
		return pstrdup(preferred);

	INIT_CRC32C(hash);
	COMP_CRC32C(hash, remote_name, strlen(remote_name));
	FIN_CRC32C(hash);
	preferred = mcdc_replace_invalid_utf8(preferred, &length);
	length = pg_mbcliplen(preferred, length, NAMEDATALEN - sizeof("_12345678"));
	do
		name = psprintf("%.*s_%08x", length, preferred, hash++);
	while (is_name_used(name, used_names));
	return name;
}

char *
mcdc_choose_table_name(const char *collection, List *used_names)
{
	return make_unique_name(collection, collection, used_names);
}

char *
mcdc_choose_schema_name(const char *database)
{
	bool reserved = strncmp(database, "pg_", 3) == 0 ||
					strcmp(database, "information_schema") == 0 ||
					strcmp(database, "mongo_cdc") == 0;

	return make_unique_name(reserved ? psprintf("_%s", database) : database, database,
							NIL);
}

static inline bool
is_upper(char c)
{
	return c >= 'A' && c <= 'Z';
}

static inline bool
is_lower(char c)
{
	return c >= 'a' && c <= 'z';
}

static inline bool
is_word_character(char c)
{
	return is_upper(c) || is_lower(c) || (c >= '0' && c <= '9') || IS_HIGHBIT_SET(c);
}

/*
 * Splits a name such as "createdAt", "HTTPStatus" or "address line 2" into words, and
 * joins them in lower case with "_".
 */
static char *
convert_to_snake_case(const char *name)
{
	StringInfoData out;
	bool at_word_boundary = false;

	initStringInfo(&out);
	for (; *name == '_'; name++)
		appendStringInfoChar(&out, '_');
	for (const char *c = name; *c != '\0'; c++)
	{
		if (!is_word_character(*c))
		{
			at_word_boundary = true;
			continue;
		}
		if (c > name && is_upper(*c) && (!is_upper(c[-1]) || is_lower(c[1])))
			at_word_boundary = true;
		if (at_word_boundary && out.len > 0 && out.data[out.len - 1] != '_')
			appendStringInfoChar(&out, '_');
		appendStringInfoChar(&out, (char) pg_ascii_tolower(*c));
		at_word_boundary = false;
	}
	return out.data;
}

static bool
is_reserved_column(const char *name)
{
	for (int i = 0; name[0] == '_' && i <= MCDC_META_EXTRA; i++)
	{
		if (strcmp(name + 1, mcdc_get_keyword_name(MCDC_OPT_METADATA, i)) == 0)
			return true;
	}
	return strcmp(name, "_seq") == 0 || SystemAttributeByName(name) != NULL;
}

char *
mcdc_choose_column_name(const McdcPath *path, bool snake_case, List *used_names)
{
	StringInfoData joined;
	const char *preferred;

	initStringInfo(&joined);
	for (int i = 0; i < path->component_count; i++)
		appendStringInfo(&joined, "%s%s", i > 0 ? "." : "", path->components[i]);
	preferred = snake_case ? convert_to_snake_case(joined.data) : joined.data;
	if (is_reserved_column(preferred))
		preferred = psprintf("%s_", preferred);
	return make_unique_name(preferred, mcdc_format_path(path), used_names);
}

char *
mcdc_format_array_name(List *unwind_paths, int level, bool snake_case)
{
	const McdcPath *path = list_nth(unwind_paths, level);
	int start = level > 0 ?
					((McdcPath *) list_nth(unwind_paths, level - 1))->component_count :
					0;
	char *name = pstrdup(path->components[start]);

	for (int i = start + 1; i < path->component_count; i++)
		name = psprintf("%s_%s", name, path->components[i]);
	return snake_case ? convert_to_snake_case(name) : name;
}

char *
mcdc_choose_field_column_name(List *unwind_paths, const McdcPath *path, bool snake_case,
							  List *used_names)
{
	const McdcPath *array = unwind_paths ? llast(unwind_paths) : NULL;
	McdcPath relative = *path;

	if (array == NULL || path->component_count <= array->component_count ||
		!mcdc_path_starts_with(path, array))
		return mcdc_choose_column_name(path, snake_case, used_names);
	relative.component_count -= array->component_count;
	relative.components += array->component_count;
	if (relative.component_count > 1 || strcmp(relative.components[0], "_id") != 0)
		return mcdc_choose_column_name(&relative, snake_case, used_names);
	return make_unique_name(
		psprintf("%s__id",
				 mcdc_format_array_name(unwind_paths, list_length(unwind_paths) - 1,
										snake_case)),
		mcdc_format_path(path), used_names);
}

static void
append_column_options(StringInfo sql, const McdcColumn *column)
{
	const char *separator = " OPTIONS (";
	const char *options[][2] = {
		{"field", column->field},
		{"bson_type", column->bson_type},
		{"metadata", mcdc_get_keyword_name(MCDC_OPT_METADATA, column->metadata)}};

	for (int i = 0; i < lengthof(options); i++)
	{
		if (options[i][1] == NULL)
			continue;
		appendStringInfo(sql, "%s%s %s", separator, options[i][0],
						 quote_literal_cstr(options[i][1]));
		separator = ", ";
	}
	if (separator[0] == ',')
		appendStringInfoChar(sql, ')');
}

char *
mcdc_format_column_definitions(const McdcColumn *columns, int ncolumns, bool is_foreign)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (int i = 0; i < ncolumns; i++)
	{
		appendStringInfo(&sql, "%s%s %s", i > 0 ? ", " : "",
						 quote_identifier(columns[i].name),
						 format_type_extended(columns[i].type, columns[i].typmod,
											  FORMAT_TYPE_TYPEMOD_GIVEN |
												  FORMAT_TYPE_FORCE_QUALIFY));
		if (is_foreign)
			append_column_options(&sql, &columns[i]);
	}
	return sql.data;
}
