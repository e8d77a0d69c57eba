/*
 * field_path.c
 *		Parsing and formatting of field paths, and document access by path.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "document/field_path.h"
#include "document/raw_bson.h"
#include "document/string_escape.h"

/*
 * Appends the character denoted by the backslash sequence at "cursor" to "component".
 * Returns the position after the sequence.
 */
static const char *
parse_escape(const char *cursor, StringInfo component)
{
	char byte;

	if (cursor[1] == '.' || cursor[1] == ',' || cursor[1] == '\\')
	{
		appendStringInfoChar(component, cursor[1]);
		return cursor + 2;
	}
	if (cursor[1] == 'x' && isxdigit((uint8) cursor[2]) && isxdigit((uint8) cursor[3]))
	{
		hex_decode(cursor + 2, 2, &byte);
		if (byte != '\0')
		{
			appendStringInfoChar(component, byte);
			return cursor + 4;
		}
	}
	appendStringInfoChar(component, '\\');
	return cursor + 1;
}

McdcPath *
mcdc_parse_path(const char *text)
{
	McdcPath *path = palloc0(sizeof(McdcPath));
	const char *cursor = text;

	path->components =
		palloc(sizeof(char *) * Min(strlen(text) / 2 + 1, MCDC_MAX_DEPTH));
	do
	{
		StringInfoData component;

		if (*cursor == '.' || *cursor == '\0')
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("field path \"%s\" has an empty component", text),
					errhint("Write \\. for a dot that is part of a name."));
		if (path->component_count == MCDC_MAX_DEPTH)
			ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
					errmsg("field path has more than %d components", MCDC_MAX_DEPTH));

		initStringInfo(&component);
		if (cursor[0] == '\\' && cursor[1] == 'e' &&
			(cursor[2] == '.' || cursor[2] == '\0'))
			cursor += 2;
		while (*cursor != '.' && *cursor != '\0')
		{
			if (*cursor == '\\')
				cursor = parse_escape(cursor, &component);
			else
				appendStringInfoChar(&component, *cursor++);
		}
		path->components[path->component_count++] = pstrdup(component.data);
		pfree(component.data);
	} while (*cursor++ == '.');
	return path;
}

List *
mcdc_parse_excluded_paths(const char *text)
{
	List *paths = NIL;

	while (text != NULL && *text != '\0')
	{
		const char *start = text + strspn(text, " \t\r\n");
		const char *end = start;
		McdcPath *path;

		while (*end != ',' && *end != '\0')
			end += end[0] == '\\' && end[1] != '\0' ? 2 : 1;
		text = *end == ',' ? end + 1 : end;
		while (end > start && strchr(" \t\r\n", end[-1]) != NULL)
			end--;
		if (end == start)
			continue;

		path = mcdc_parse_path(pnstrdup(start, end - start));
		if (strcmp(path->components[0], "_id") == 0)
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("\"_id\" cannot be excluded or hashed"),
					errdetail("The \"_id\" field identifies the row of a document."));
		paths = lappend(paths, path);
	}
	return paths;
}

static void
append_escaped_component(StringInfo text, const char *component)
{
	const char *end = component + strlen(component);

	if (component == end)
		appendStringInfoString(text, "\\e");
	while (component < end)
	{
		const char *valid_end =
			component + mcdc_get_valid_utf8_length(component, end - component);

		for (; component < valid_end; component++)
		{
			if (*component == '.' || *component == '\\')
				appendStringInfoChar(text, '\\');
			appendStringInfoChar(text, *component);
		}
		if (component < end)
			appendStringInfo(text, "\\x%02x", (uint8) *component++);
	}
}

char *
mcdc_format_path(const McdcPath *path)
{
	StringInfoData text;

	initStringInfo(&text);
	for (int i = 0; i < path->component_count; i++)
	{
		if (i > 0)
			appendStringInfoChar(&text, '.');
		append_escaped_component(&text, path->components[i]);
	}
	return text.data;
}

bool
mcdc_is_addressable_name(const char *name)
{
	return name[0] != '\0' && name[0] != '$' && strchr(name, '.') == NULL &&
		   mcdc_is_valid_text(name, strlen(name));
}

char *
mcdc_path_to_dot_notation(const McdcPath *path)
{
	StringInfoData text;

	initStringInfo(&text);
	for (int i = 0; i < path->component_count; i++)
	{
		const char *component = path->components[i];

		if (!mcdc_is_addressable_name(component))
			return NULL;
		appendStringInfo(&text, "%s%s", i > 0 ? "." : "", component);
	}
	return text.data;
}

bool
mcdc_path_starts_with(const McdcPath *path, const McdcPath *prefix)
{
	if (prefix->component_count > path->component_count)
		return false;
	for (int i = 0; i < prefix->component_count; i++)
	{
		if (strcmp(path->components[i], prefix->components[i]) != 0)
			return false;
	}
	return true;
}

bool
mcdc_is_array_index(const char *component)
{
	return component[0] != '\0' && component[strspn(component, "0123456789")] == '\0';
}

bool
mcdc_path_find(McdcDoc doc, const McdcPath *path, bson_value_t *value)
{
	for (int i = 0; i < path->component_count; i++)
	{
		if (doc == NULL || !mcdc_find_field(doc, path->components[i], value))
			return false;
		doc = mcdc_value_get_document(value);
	}
	return true;
}

/* Appends "doc" to "out", replacing the fields at "paths", which are relative to it. */
static void
copy_doc_replacing_paths(StringInfo out, McdcDoc doc, bool is_array, List *paths,
						 McdcReplaceFieldFn replace, void *arg)
{
	int start = mcdc_begin_doc(out);
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	check_stack_depth();
	while (mcdc_next_field(&iter, &field))
	{
		McdcDoc child = mcdc_value_get_document(&field.value);
		List *child_paths = is_array && child ? list_copy(paths) : NIL;
		bool matches = false;
		ListCell *cell;

		foreach(cell, paths)
		{
			McdcPath *path = lfirst(cell);
			McdcPath *suffix;

			if (strcmp(path->components[0], field.name) != 0)
				continue;
			matches |= path->component_count == 1;
			suffix = palloc(sizeof(McdcPath));
			*suffix = (McdcPath){path->component_count - 1, path->components + 1};
			child_paths = lappend(child_paths, suffix);
		}

		if (matches && replace != NULL)
			replace(out, &field, arg);
		else if (matches)
		{
			if (is_array)
				mcdc_append_field_header(out, BSON_TYPE_NULL, field.name);
		}
		else if (child != NULL && child_paths != NIL)
		{
			mcdc_append_field_header(out, field.value.value_type, field.name);
			copy_doc_replacing_paths(out, child,
									 field.value.value_type == BSON_TYPE_ARRAY,
									 child_paths, replace, arg);
		}
		else
			mcdc_append_field(out, field.name, &field.value);
		list_free(child_paths);
	}
	mcdc_end_doc(out, start);
}

McdcDoc
mcdc_doc_replace_paths(McdcDoc doc, List *paths, McdcReplaceFieldFn replace, void *arg)
{
	StringInfoData out;

	if (paths == NIL)
		return doc;
	initStringInfo(&out);
	copy_doc_replacing_paths(&out, doc, false, paths, replace, arg);
	return (McdcDoc) out.data;
}

McdcDoc
mcdc_doc_remove_paths(McdcDoc doc, List *paths)
{
	return mcdc_doc_replace_paths(doc, paths, NULL, NULL);
}

McdcDoc
mcdc_doc_insert_path(McdcDoc doc, const McdcPath *path, const bson_value_t *value)
{
	bson_value_t top_value = *value;
	McdcDoc subdocument = NULL;
	StringInfoData out;
	McdcField field;

	Assert(path->component_count > 0);
	if (path->component_count > 1)
	{
		if (doc != NULL && mcdc_find_field(doc, path->components[0], &top_value) &&
			top_value.value_type == BSON_TYPE_DOCUMENT)
			subdocument = mcdc_value_get_document(&top_value);
		top_value = mcdc_make_doc_value(mcdc_doc_insert_path(
			subdocument, &(McdcPath){path->component_count - 1, path->components + 1},
			value));
	}

	out = mcdc_open_doc();
	mcdc_append_field(&out, path->components[0], &top_value);
	for (McdcBsonIter iter = doc ? mcdc_iterate_fields(doc) : (McdcBsonIter){0};
		 mcdc_next_field(&iter, &field);)
	{
		if (subdocument == NULL || mcdc_value_get_document(&field.value) != subdocument)
			mcdc_append_field(&out, field.name, &field.value);
	}
	return mcdc_close_doc(&out);
}
