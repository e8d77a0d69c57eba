/*
 * unwind.c
 *		Parses the option "unwind_paths", and builds unwound documents.
 *
 * At each depth, the field that leads to the element is written last.  The documents of
 * one array therefore share a prefix, and only the element is copied for each.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "parser/scansup.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/options.h"
#include "convert/unwind.h"

typedef struct UnwindLevel
{
	int depth; /* the number of components in the path of its array */
	McdcBsonIter elements;
	int prefix_length; /* of the part of the buffer that its elements share */
} UnwindLevel;

/* A document that encloses the innermost element.  Depth 0 is the root. */
typedef struct EnclosingDoc
{
	const McdcTrieNode *node; /* NULL if no column reads a part of it */
	bool keeps_all_fields;	  /* a column reads all of it */
	int offset;				  /* in the buffer */
} EnclosingDoc;

struct McdcUnwinder
{
	const McdcPath *path; /* of the innermost array */
	UnwindLevel levels[MCDC_MAX_UNWIND_DEPTH];
	int level_count;
	EnclosingDoc *enclosing; /* by depth */

	McdcDoc unstarted_doc; /* NULL after the first call of mcdc_unwinder_next() */
	int open_level_count;
	StringInfoData buffer;
	McdcUnwoundDoc result;
};

List *
mcdc_parse_unwind_paths(const char *text)
{
	List *paths = NIL;
	ListCell *cell;

	if (text == NULL)
		return NIL;
	foreach(cell, mcdc_split_list(text, ",", false))
	{
		McdcPath *path = mcdc_parse_path(lfirst(cell));
		const McdcPath *outer = paths ? llast(paths) : NULL;

		if (strcmp(path->components[0], "_id") == 0)
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("\"_id\" cannot be unwound"),
					errdetail("The \"_id\" field identifies the rows of a document."));
		if (outer != NULL && (path->component_count == outer->component_count ||
							  !mcdc_path_starts_with(path, outer)))
			ereport(
				ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("path \"%s\" in option \"unwind_paths\" is not inside \"%s\"",
					   mcdc_format_path(path), mcdc_format_path(outer)),
				errhint(
					"List nested arrays with the outermost first, as in 'items, items.discounts'. Create a separate table for a sibling array."));
		paths = lappend(paths, path);
	}
	if (paths == NIL || list_length(paths) > MCDC_MAX_UNWIND_DEPTH)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("option \"unwind_paths\" must have between 1 and %d paths",
					   MCDC_MAX_UNWIND_DEPTH));
	return paths;
}

char *
mcdc_append_unwind_path(const char *text, const McdcPath *path)
{
	StringInfoData list;

	initStringInfo(&list);
	if (text != NULL)
		appendStringInfo(&list, "%s, ", text);

	/* A list is split at commas, and its items are trimmed. */
	for (const char *c = mcdc_format_path(path); *c != '\0'; c++)
	{
		if (*c == ',' || *c == '\v' || scanner_isspace(*c))
			appendStringInfo(&list, "\\x%02x", *c);
		else
			appendStringInfoChar(&list, *c);
	}
	return list.data;
}

int
mcdc_get_index_level(List *unwind_paths, const McdcColumn *column)
{
	const McdcPath *path = column->field ? mcdc_parse_path(column->field) : NULL;
	Oid type = getBaseType(column->type);
	ListCell *cell;

	Assert(column->metadata == MCDC_META_ARRAY_INDEX);
	if (unwind_paths == NIL)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_COLUMN_DEFINITION),
			errmsg(
				"column \"%s\" has metadata 'array_index', but its table unwinds no array",
				column->name),
			errhint("Set the table option \"unwind_paths\"."));
	if (type != INT2OID && type != INT4OID && type != INT8OID)
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("column \"%s\" of type %s cannot hold metadata 'array_index'",
					   column->name, format_type_be(column->type)),
				errhint("Declare it as integer."));
	if (path == NULL && list_length(unwind_paths) == 1)
		return 0;
	foreach(cell, path ? unwind_paths : NIL)
		if (mcdc_path_starts_with(path, lfirst(cell)) &&
			mcdc_path_starts_with(lfirst(cell), path))
			return foreach_current_index(cell);
	ereport(
		ERROR, errcode(ERRCODE_INVALID_COLUMN_DEFINITION),
		errmsg("index column \"%s\" does not name an array of option \"unwind_paths\"",
			   column->name),
		errhint("Set its option \"field\" to the path of the array, such as %s.",
				quote_literal_cstr(mcdc_format_path(llast(unwind_paths)))));
}

void
mcdc_validate_unwound_columns(List *unwind_paths, const McdcColumn *columns,
							  int column_count)
{
	for (int i = 0; i < column_count; i++)
	{
		if (columns[i].metadata == MCDC_META_ARRAY_INDEX)
			(void) mcdc_get_index_level(unwind_paths, &columns[i]);

		/* A copy of the document in each row would take quadratic space. */
		if (columns[i].metadata == MCDC_META_DOCUMENT && unwind_paths != NIL)
			ereport(
				ERROR, errcode(ERRCODE_INVALID_COLUMN_DEFINITION),
				errmsg(
					"column \"%s\" cannot have metadata 'document' in a table with option \"unwind_paths\"",
					columns[i].name),
				errhint(
					"A jsonb column with OPTIONS (field %s) returns the whole element.",
					quote_literal_cstr(mcdc_format_path(llast(unwind_paths)))));
	}
}

bool
mcdc_path_is_unwound(List *unwind_paths, const McdcPath *path)
{
	return unwind_paths != NIL &&
		   (mcdc_path_starts_with(path, linitial(unwind_paths)) ||
			mcdc_path_starts_with(linitial(unwind_paths), path));
}

McdcUnwinder *
mcdc_unwinder_create(List *unwind_paths, const McdcTrieNode *fields)
{
	McdcUnwinder *unwinder = palloc0(sizeof(McdcUnwinder));
	const McdcPath *path = unwinder->path = llast(unwind_paths);
	bool keeps_all_fields = false;
	ListCell *cell;

	foreach(cell, unwind_paths)
		unwinder->levels[unwinder->level_count++].depth =
			((McdcPath *) lfirst(cell))->component_count;
	unwinder->enclosing = palloc(path->component_count * sizeof(EnclosingDoc));
	for (int depth = 0; depth < path->component_count; depth++)
	{
		const char *name = path->components[depth];

		unwinder->enclosing[depth] = (EnclosingDoc){fields, keeps_all_fields};
		fields = fields ? mcdc_trie_find_child(fields, name, (int) strlen(name)) : NULL;
		keeps_all_fields |= fields != NULL && fields->columns != NIL;
	}
	initStringInfo(&unwinder->buffer);
	return unwinder;
}

void
mcdc_unwinder_start(McdcUnwinder *unwinder, McdcDoc doc)
{
	unwinder->unstarted_doc = doc;
	unwinder->open_level_count = 0;
}

/* Appends to "out" the part of "field" that the columns below "parent" read. */
static void
append_needed_field(StringInfo out, const McdcTrieNode *parent, const McdcField *field)
{
	const McdcTrieNode *node =
		parent ? mcdc_trie_find_child(parent, field->name, field->name_length) : NULL;
	int saved_length = out->len;
	McdcField subfield;
	int start;

	if (node == NULL || !node->needed)
		return;
	if (node->columns != NIL || node->children == NIL ||
		field->value.value_type != BSON_TYPE_DOCUMENT)
	{
		mcdc_append_field(out, field->name, &field->value);
		return;
	}
	mcdc_append_field_header(out, BSON_TYPE_DOCUMENT, field->name);
	start = mcdc_begin_doc(out);
	for (McdcBsonIter iter = mcdc_iterate_fields(field->value.value.v_doc.data);
		 mcdc_next_field(&iter, &subfield);)
		append_needed_field(out, node, &subfield);
	if (out->len == start + 4)
		out->len = saved_length;
	else
		mcdc_end_doc(out, start);
}

/* Starts the enclosing document at "depth", with its fields from "source". */
static void
open_enclosing_doc(McdcUnwinder *unwinder, int depth, McdcDoc source)
{
	EnclosingDoc *enclosing = &unwinder->enclosing[depth];
	StringInfo out = &unwinder->buffer;
	McdcField field;

	if (depth > 0)
		mcdc_append_field_header(out, BSON_TYPE_DOCUMENT,
								 unwinder->path->components[depth - 1]);
	enclosing->offset = mcdc_begin_doc(out);
	for (McdcBsonIter iter = mcdc_iterate_fields(source);
		 mcdc_next_field(&iter, &field);)
	{
		if (strcmp(field.name, unwinder->path->components[depth]) == 0)
			continue;
		if (enclosing->keeps_all_fields ||
			(depth == 0 && strcmp(field.name, "_id") == 0))
			mcdc_append_field(out, field.name, &field.value);
		else
			append_needed_field(out, enclosing->node, &field);
	}
}

/* Terminates the "open_count" enclosing documents, and returns the result. */
static const McdcUnwoundDoc *
finish_doc(McdcUnwinder *unwinder, int open_count)
{
	while (open_count > 0)
		mcdc_end_doc(&unwinder->buffer, unwinder->enclosing[--open_count].offset);
	unwinder->result.doc = (McdcDoc) unwinder->buffer.data;
	return &unwinder->result;
}

/* Returns the result for "value", at "depth", from which the next level gets no array.
 */
static const McdcUnwoundDoc *
finish_non_array(McdcUnwinder *unwinder, int depth, const bson_value_t *value)
{
	for (int i = unwinder->open_level_count; i < unwinder->level_count; i++)
		unwinder->result.indexes[i] = MCDC_NON_ARRAY_INDEX;
	unwinder->result.non_array_path = (McdcPath){depth, unwinder->path->components};
	unwinder->result.non_array_value = *value;
	return finish_doc(unwinder, depth);
}

/* Returns true if "value" is an array with a subdocument that has the field "name". */
static bool
has_element_with_field(const bson_value_t *value, const char *name)
{
	McdcField element;
	bson_value_t unused;

	if (value->value_type != BSON_TYPE_ARRAY)
		return false;
	for (McdcBsonIter iter = mcdc_iterate_fields(value->value.v_doc.data);
		 mcdc_next_field(&iter, &element);)
		if (element.value.value_type == BSON_TYPE_DOCUMENT &&
			mcdc_find_field(element.value.value.v_doc.data, name, &unused))
			return true;
	return false;
}

/*
 * Opens the next level if "value", which is at "depth", has its array.  Returns a
 * result only for a type mismatch.
 */
static const McdcUnwoundDoc *
open_level(McdcUnwinder *unwinder, int depth, bson_value_t value)
{
	UnwindLevel *level = &unwinder->levels[unwinder->open_level_count];

	for (; depth < level->depth; depth++)
	{
		const char *name = unwinder->path->components[depth];
		McdcDoc doc = mcdc_value_get_document(&value);
		bson_value_t child;

		if (doc == NULL)
			return NULL;
		if (!mcdc_find_field(doc, name, &child))
			return has_element_with_field(&value, name) ?
					   finish_non_array(unwinder, depth, &value) :
					   NULL;
		open_enclosing_doc(unwinder, depth, doc);
		value = child;
	}
	if (value.value_type == BSON_TYPE_NULL || value.value_type == BSON_TYPE_UNDEFINED)
		return NULL;
	if (value.value_type != BSON_TYPE_ARRAY)
		return finish_non_array(unwinder, depth, &value);

	level->elements = mcdc_iterate_fields(value.value.v_doc.data);
	level->prefix_length = unwinder->buffer.len;
	unwinder->result.indexes[unwinder->open_level_count++] = -1;
	return NULL;
}

const McdcUnwoundDoc *
mcdc_unwinder_next(McdcUnwinder *unwinder)
{
	const McdcUnwoundDoc *result = NULL;

	unwinder->result.non_array_path.component_count = 0;
	if (unwinder->unstarted_doc != NULL)
	{
		resetStringInfo(&unwinder->buffer);
		result = open_level(unwinder, 0, mcdc_make_doc_value(unwinder->unstarted_doc));
		unwinder->unstarted_doc = NULL;
	}
	while (result == NULL && unwinder->open_level_count > 0)
	{
		UnwindLevel *level = &unwinder->levels[unwinder->open_level_count - 1];
		McdcField element;

		CHECK_FOR_INTERRUPTS();
		if (!mcdc_next_field(&level->elements, &element))
		{
			unwinder->open_level_count--;
			continue;
		}
		unwinder->result.indexes[unwinder->open_level_count - 1]++;
		unwinder->buffer.len = level->prefix_length;
		if (unwinder->open_level_count < unwinder->level_count)
			result = open_level(unwinder, level->depth, element.value);
		else
		{
			mcdc_append_field(&unwinder->buffer,
							  unwinder->path->components[level->depth - 1],
							  &element.value);
			result = finish_doc(unwinder, level->depth);
		}
	}
	return result;
}
