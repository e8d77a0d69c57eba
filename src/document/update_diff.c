/*
 * update_diff.c
 *		Extracts the diff of an update from an oplog entry or a change event.
 */
#include "postgres.h"

#include "document/raw_bson.h"
#include "document/update_diff.h"

McdcDoc
mcdc_get_oplog_update_diff(McdcDoc update)
{
	McdcBsonIter iter = mcdc_iterate_fields(update);
	McdcField field;
	McdcDoc diff = NULL;
	bool is_version_2 = false;

	while (mcdc_next_field(&iter, &field))
	{
		if (strcmp(field.name, "$v") == 0 && field.value.value_type == BSON_TYPE_INT32)
			is_version_2 = field.value.value.v_int32 == 2;
		else if (strcmp(field.name, "diff") == 0 &&
				 field.value.value_type == BSON_TYPE_DOCUMENT)
			diff = field.value.value.v_doc.data;
		else
			return NULL;
	}
	return is_version_2 ? diff : NULL;
}

/*
 * Appends the diff fields that put "value" in "section" for the dotted
 * "path".  Returns false if a component could be an array index.
 */
static bool
append_path_diff(StringInfo out, const char *path, const char *section,
				 const bson_value_t *value, int depth)
{
	size_t length = strcspn(path, ".");
	int start;

	mcdc_check_depth(depth);
	if (depth > 0 && strspn(path, "0123456789") == length)
		return false;
	if (path[length] == '\0')
	{
		mcdc_append_field_header(out, BSON_TYPE_DOCUMENT, section);
		start = mcdc_begin_doc(out);
		mcdc_append_field(out, path, value);
	}
	else
	{
		appendStringInfoChar(out, BSON_TYPE_DOCUMENT);
		appendStringInfoChar(out, 's');
		appendBinaryStringInfo(out, path, (int) length);
		appendStringInfoChar(out, '\0');
		start = mcdc_begin_doc(out);
		if (!append_path_diff(out, path + length + 1, section, value, depth + 1))
			return false;
	}
	mcdc_end_doc(out, start);
	return true;
}

McdcDoc
mcdc_convert_update_description(McdcDoc description, bool is_from_diff,
								StringInfo buffer)
{
	const bson_value_t removed = mcdc_make_bool_value(false);
	const char *set_section = is_from_diff ? "v" : "u";
	McdcBsonIter sections = mcdc_iterate_fields(description);
	McdcField section;

	resetStringInfo(buffer);
	(void) mcdc_begin_doc(buffer);
	while (mcdc_next_field(&sections, &section))
	{
		McdcDoc fields = mcdc_value_get_document(&section.value);
		bool is_removal = strcmp(section.name, "removedFields") == 0;
		McdcField field;

		if (fields == NULL)
			return NULL;
		for (McdcBsonIter iter = mcdc_iterate_fields(fields);
			 mcdc_next_field(&iter, &field);)
		{
			const char *path = field.name;

			if (is_removal && field.value.value_type == BSON_TYPE_UTF8)
				path = field.value.value.v_utf8.str;
			else if (strcmp(section.name, "updatedFields") != 0)
				return NULL;
			if ((is_from_diff && strchr(path, '.') != NULL) ||
				!append_path_diff(buffer, path, is_removal ? "d" : set_section,
								  is_removal ? &removed : &field.value, 0))
				return NULL;
		}
	}
	return mcdc_close_doc(buffer);
}
