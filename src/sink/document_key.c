/*
 * document_key.c
 *		Hashes document keys, and builds the filters that match them.
 */
#include "postgres.h"

#include "nodes/value.h"

#include "convert/decode/document_id.h"
#include "document/value_compare.h"
#include "sink/document_key.h"

/* Returns whether "path" maps to one of "columns" that is text with no bson_type. */
static bool
maps_to_untyped_text_column(const McdcPath *path, const McdcColumn *columns,
							int ncolumns)
{
	for (int i = 0; i < ncolumns; i++)
	{
		const McdcPath *column_path = mcdc_get_column_path(&columns[i]);

		if (column_path != NULL &&
			column_path->component_count == path->component_count &&
			mcdc_path_starts_with(column_path, path))
			return columns[i].bson_type == NULL &&
				   mcdc_id_type_is_text(columns[i].type);
	}
	return false;
}

List *
mcdc_make_key_fields(List *dotted_names, const McdcColumn *columns, int ncolumns)
{
	List *key = NIL;
	ListCell *cell;

	foreach(cell, dotted_names)
	{
		McdcKeyField *field = palloc(sizeof(McdcKeyField));
		StringInfoData escaped;

		initStringInfo(&escaped);
		for (const char *c = lfirst(cell); *c != '\0'; c++)
			appendStringInfo(&escaped, *c == '\\' ? "\\%c" : "%c", *c);
		field->dotted_name = lfirst(cell);
		field->path = mcdc_parse_path(escaped.data);
		field->compares_as_text =
			maps_to_untyped_text_column(field->path, columns, ncolumns);
		key = lappend(key, field);
	}
	return key;
}

bool
mcdc_key_has_field(List *key, const char *dotted_name)
{
	ListCell *cell;

	foreach(cell, key)
	{
		if (strcmp(((McdcKeyField *) lfirst(cell))->dotted_name, dotted_name) == 0)
			return true;
	}
	return false;
}

bson_value_t
mcdc_get_key_field_value(const McdcKeyField *field, McdcDoc doc)
{
	bson_value_t value;

	return mcdc_path_find(doc, field->path, &value) ?
			   value :
			   (bson_value_t){.value_type = BSON_TYPE_NULL};
}

McdcKeyDigest
mcdc_hash_key(List *key, McdcDoc doc)
{
	StringInfoData bytes = mcdc_make_small_buffer();
	ListCell *cell;

	foreach(cell, key)
	{
		const McdcKeyField *field = lfirst(cell);
		bson_value_t value = mcdc_get_key_field_value(field, doc);

		if (field->compares_as_text)
		{
			const char *text_form = mcdc_format_document_id(&value, MCDC_BSON_NONE);

			value = mcdc_make_string_value(text_form, (int) strlen(text_form));
		}
		mcdc_append_equality_key(&bytes, &value);
	}
	return mcdc_extend_key_digest(MCDC_INITIAL_KEY_DIGEST, bytes.data, bytes.len);
}

bool
mcdc_document_keys_equal(List *key, McdcDoc a, McdcDoc b)
{
	return mcdc_key_digests_equal(mcdc_hash_key(key, a), mcdc_hash_key(key, b));
}

void
mcdc_append_key_filter(StringInfo filter, List *key, McdcDoc doc)
{
	ListCell *cell;

	foreach(cell, key)
	{
		const McdcKeyField *field = lfirst(cell);
		bson_value_t value = mcdc_get_key_field_value(field, doc);

		mcdc_append_query_equality(filter, field->dotted_name, &value);
	}
}

/*
 * Appends to "array", the operand of $in, each BSON value that is the same key as
 * "value" for "field", and increments *count for each.  Returns false if $in cannot
 * match "value".
 */
static bool
append_equivalent_values(StringInfo array, uint32 *count, const McdcKeyField *field,
						 const bson_value_t *value)
{
	bson_value_t candidates[MCDC_MAX_ID_CANDIDATES];
	int candidate_count = 0;

	if (!mcdc_is_valid_in_operand(value))
		return false;
	if (field->compares_as_text)
		candidate_count = mcdc_parse_document_id(
			mcdc_format_document_id(value, MCDC_BSON_NONE), MCDC_BSON_NONE, candidates);
	if (candidate_count <= 1)
		mcdc_append_field(array, mcdc_format_array_key((*count)++), value);
	for (int i = 0; candidate_count > 1 && i < candidate_count; i++)
		mcdc_append_field(array, mcdc_format_array_key((*count)++), &candidates[i]);
	return true;
}

void
mcdc_append_equivalent_key_filter(StringInfo filter, List *key, McdcDoc doc)
{
	ListCell *cell;

	foreach(cell, key)
	{
		const McdcKeyField *field = lfirst(cell);
		bson_value_t value = mcdc_get_key_field_value(field, doc);
		StringInfoData array = mcdc_make_small_buffer();
		uint32 count = 0;

		mcdc_begin_doc(&array);
		if (field->compares_as_text &&
			append_equivalent_values(&array, &count, field, &value) && count > 1)
		{
			value = mcdc_close_array(&array);
			mcdc_append_query_operator(filter, field->dotted_name, "$in", &value);
		}
		else
			mcdc_append_query_equality(filter, field->dotted_name, &value);
	}
}

McdcDoc
mcdc_build_key_list_filter(List *key, const McdcDoc *docs, int count)
{
	const McdcKeyField *first_field = linitial(key);
	StringInfoData filter = mcdc_open_doc();
	StringInfoData array = mcdc_open_doc();
	bool can_use_in = list_length(key) == 1;
	uint32 value_count = 0;
	bson_value_t value;

	for (int i = 0; can_use_in && i < count; i++)
	{
		value = mcdc_get_key_field_value(first_field, docs[i]);
		can_use_in =
			append_equivalent_values(&array, &value_count, first_field, &value);
	}
	if (can_use_in)
	{
		value = mcdc_close_array(&array);
		mcdc_append_query_operator(&filter, first_field->dotted_name, "$in", &value);
		return mcdc_close_doc(&filter);
	}

	array = mcdc_open_doc();
	for (int i = 0; i < count; i++)
	{
		int start;

		mcdc_append_field_header(&array, BSON_TYPE_DOCUMENT, mcdc_format_array_key(i));
		start = mcdc_begin_doc(&array);
		mcdc_append_equivalent_key_filter(&array, key, docs[i]);
		mcdc_end_doc(&array, start);
	}
	value = mcdc_close_array(&array);
	mcdc_append_field(&filter, "$or", &value);
	return mcdc_close_doc(&filter);
}

McdcDoc
mcdc_build_key_projection(List *key)
{
	StringInfoData projection = mcdc_open_doc();
	bson_value_t true_value = mcdc_make_bool_value(true);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, key)
		names = list_append_unique(
			names,
			makeString(pstrdup(((McdcKeyField *) lfirst(cell))->path->components[0])));
	foreach(cell, names)
		mcdc_append_field(&projection, strVal(lfirst(cell)), &true_value);
	return mcdc_close_doc(&projection);
}
