/*
 * document_diff.c
 *		Computes the $set and $unset that turn one document into another.
 *
 * The diff descends as deep as the table's column paths, so that sibling fields in a
 * subdocument are not overwritten.
 */
#include "postgres.h"

#include "convert/encode/encode_row_internal.h"
#include "document/value_compare.h"

typedef struct DiffState
{
	const McdcRowEncoder *encoder;
	bool include_unchanged;
	StringInfoData set;
	StringInfoData unset;
	StringInfoData path;
	List *fields;
} DiffState;

static bool diff_fields(DiffState *state, const McdcTrieNode *node, McdcDoc old,
						McdcDoc new);

static bool
was_node_written(const DiffState *state, const McdcTrieNode *node)
{
	ListCell *cell;

	foreach(cell, node->columns)
	{
		if (((McdcEncoderColumn *) lfirst(cell))->last_written_row ==
			state->encoder->row_number)
			return true;
	}
	return false;
}

static bool
was_descendant_written(const DiffState *state, const McdcTrieNode *node)
{
	ListCell *cell;

	foreach(cell, node->children)
	{
		if (was_node_written(state, lfirst(cell)) ||
			was_descendant_written(state, lfirst(cell)))
			return true;
	}
	return false;
}

/* Returns true if field "name" belongs in $set even if its value is unchanged. */
static bool
must_set_unchanged(const DiffState *state, const McdcTrieNode *node, const char *name)
{
	bson_value_t extra_field;

	if (!state->include_unchanged)
		return false;
	if (node != NULL &&
		(was_node_written(state, node) || was_descendant_written(state, node)))
		return true;
	return state->path.len == 0 && state->encoder->extra_value != NULL &&
		   mcdc_find_field(state->encoder->extra_value, name, &extra_field);
}

/* A $set of individual elements cannot shorten an array. */
static bool
is_shorter_array(const bson_value_t *value, const bson_value_t *other)
{
	return value->value_type == BSON_TYPE_ARRAY &&
		   mcdc_count_fields(mcdc_value_get_document(value)) <
			   mcdc_count_fields(mcdc_value_get_document(other));
}

/*
 * Adds the differences between the subfields of "old" and "new".  Returns false,
 * having added nothing, if the caller must set the entire field instead.
 */
static bool
diff_nested_fields(DiffState *state, const McdcTrieNode *node, const bson_value_t *old,
				   const bson_value_t *new)
{
	int set_length = state->set.len;
	int unset_length = state->unset.len;

	if (node == NULL || node->children == NIL || was_node_written(state, node) ||
		mcdc_value_get_document(new) == NULL ||
		new->value_type != (old ? old->value_type : BSON_TYPE_DOCUMENT) ||
		is_shorter_array(new, old))
		return false;
	if (diff_fields(state, node, old ? mcdc_value_get_document(old) : mcdc_empty_doc,
					mcdc_value_get_document(new)) &&
		(state->set.len > set_length || state->unset.len > unset_length))
		return true;
	state->set.len = set_length;
	state->unset.len = unset_length;
	return false;
}

/*
 * Adds the difference in field "name"; "old" or "new" is NULL if the field is missing
 * there.  Returns false if dot notation cannot address the field.
 */
static bool
diff_field(DiffState *state, const McdcTrieNode *parent, const char *name,
		   const bson_value_t *old, const bson_value_t *new)
{
	const McdcTrieNode *node = mcdc_trie_find_child(parent, name, (int) strlen(name));
	StringInfo path = &state->path;
	int parent_length = path->len;

	if ((parent_length == 0 && strcmp(name, "_id") == 0) ||
		(old && new && !must_set_unchanged(state, node, name) &&
		 mcdc_values_identical(old, new)))
		return true;
	if (!mcdc_is_addressable_name(name))
		return false;

	if (parent_length == 0)
		state->fields = lappend(state->fields, unconstify(char *, name));
	else
		appendStringInfoChar(path, '.');
	appendStringInfoString(path, name);
	if (new == NULL)
		mcdc_append_field_header(&state->unset, BSON_TYPE_NULL, path->data);
	else if (!diff_nested_fields(state, node, old, new))
		mcdc_append_field(&state->set, path->data, new);
	path->len = parent_length;
	path->data[parent_length] = '\0';
	return true;
}

/*
 * Adds the differences between "old" and "new", which must have the retained fields in
 * their old order, followed by the added fields.  Returns false if dot notation cannot
 * address a changed field.
 */
static bool
diff_fields(DiffState *state, const McdcTrieNode *node, McdcDoc old, McdcDoc new)
{
	McdcBsonIter old_iter = mcdc_iterate_fields(old);
	McdcBsonIter new_iter = mcdc_iterate_fields(new);
	McdcField old_field;
	McdcField new_field;
	bool has_new_field = mcdc_next_field(&new_iter, &new_field);
	bool addressable = true;

	while (addressable && mcdc_next_field(&old_iter, &old_field))
	{
		bson_value_t moved_value;

		if (has_new_field && strcmp(old_field.name, new_field.name) == 0)
		{
			addressable = diff_field(state, node, new_field.name, &old_field.value,
									 &new_field.value);
			has_new_field = mcdc_next_field(&new_iter, &new_field);
		}
		else if (mcdc_trie_find_child(node, old_field.name, old_field.name_length) ==
					 NULL ||
				 !mcdc_find_field(new, old_field.name, &moved_value))
			addressable =
				diff_field(state, node, old_field.name, &old_field.value, NULL);
	}
	for (; addressable && has_new_field;
		 has_new_field = mcdc_next_field(&new_iter, &new_field))
		addressable = diff_field(state, node, new_field.name, NULL, &new_field.value);
	return addressable;
}

/* Terminates "doc" and returns it, or NULL if it has no fields. */
static McdcDoc
finish_operator_argument(StringInfo doc)
{
	mcdc_end_doc(doc, 0);
	return doc->len > sizeof(mcdc_empty_doc) ? (McdcDoc) doc->data : NULL;
}

bool
mcdc_diff_documents(const McdcRowEncoder *encoder, McdcDoc old, McdcDoc new,
					bool include_unchanged, McdcDocumentDiff *diff)
{
	DiffState state = {.encoder = encoder,
					   .include_unchanged = include_unchanged,
					   .set = mcdc_open_doc(),
					   .unset = mcdc_make_small_buffer(),
					   .path = mcdc_make_small_buffer()};

	mcdc_begin_doc(&state.unset);
	if (!diff_fields(&state, &encoder->root, old, new))
		return false;
	*diff = (McdcDocumentDiff){.set = finish_operator_argument(&state.set),
							   .unset = finish_operator_argument(&state.unset),
							   .fields = state.fields};
	return true;
}
