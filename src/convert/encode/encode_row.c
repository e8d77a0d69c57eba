/*
 * encode_row.c
 *		Writes the columns of a row over a document.
 */
#include "postgres.h"

#include "utils/datum.h"
#include "utils/lsyscache.h"

#include "convert/encode/encode_row_internal.h"
#include "convert/encode/three_way_merge.h"
#include "convert/json/json.h"
#include "document/string_escape.h"
#include "document/value_compare.h"

/* MongoDB's limits on nesting depth and on padding an array with nulls. */
#define MAX_STORED_DEPTH 180
#define MAX_ARRAY_INDEX 1500000

/* A type byte, a name terminator, a length word and a document terminator. */
#define MIN_BYTES_PER_LEVEL 7

static bool encode_node(McdcRowEncoder *encoder, McdcTrieNode *node,
						bson_value_t *value, bool parent_written);

static int
compare_array_indexes(const ListCell *left, const ListCell *right)
{
	const McdcTrieNode *a = lfirst(left);
	const McdcTrieNode *b = lfirst(right);

	return a->name_length != b->name_length ? a->name_length - b->name_length :
											  strcmp(a->name, b->name);
}

static bool
has_only_index_children(const McdcTrieNode *node)
{
	ListCell *cell;

	foreach(cell, node->children)
	{
		if (!mcdc_is_array_index(((McdcTrieNode *) lfirst(cell))->name))
			return false;
	}
	return true;
}

/* Sorts array indexes under "node", since elements must be written in order. */
static void
sort_index_children(McdcTrieNode *node)
{
	ListCell *cell;

	if (has_only_index_children(node))
		list_sort(node->children, compare_array_indexes);
	foreach(cell, node->children)
		sort_index_children(lfirst(cell));
}

const char *
mcdc_get_column_read_only_reason(const McdcColumn *column, List *hashed_paths)
{
	if (hashed_paths != NIL && column->metadata == MCDC_META_NONE &&
		mcdc_path_is_hashed(mcdc_get_column_path(column), hashed_paths))
		return "Its field is listed in option \"hash_fields\".";
	if (column->transforms.plain_json && mcdc_get_column_transforms(column).plain_json)
		return "With json_format 'plain', its values have no BSON types.";
	return NULL;
}

static void
add_column(McdcRowEncoder *encoder, const McdcColumn *source, bool is_key)
{
	McdcEncoderColumn *column = palloc0(sizeof(McdcEncoderColumn));

	column->name = pstrdup(source->name);
	column->index = source->attnum - 1;
	column->path = mcdc_get_column_path(source);
	column->is_id = mcdc_column_is_id(source);
	column->read_only_reason =
		mcdc_get_column_read_only_reason(source, encoder->mask.hashed_paths);
	column->encoder = mcdc_column_encoder_create(
		source,
		is_key || (column->path && strcmp(column->path->components[0], "_id") == 0));
	if (column->is_id && get_typlen(source->type) == -1)
		column->id_decoder = mcdc_id_decoder_create(source);
	encoder->columns = lappend(encoder->columns, column);
	encoder->natts = Max(encoder->natts, source->attnum);

	if (column->path != NULL)
	{
		McdcTrieNode *node = mcdc_trie_insert(&encoder->root, column->path, true);

		node->columns = lappend(node->columns, column);
	}
	if (column->is_id)
		encoder->id = column;
	else if (source->metadata == MCDC_META_DOCUMENT)
		encoder->document = column;
	else if (source->metadata == MCDC_META_EXTRA)
		encoder->extra = column;
}

McdcRowEncoder *
mcdc_row_encoder_create(const McdcRowSpec *spec, List *key_columns, bool skip_nulls)
{
	McdcRowEncoder *encoder = palloc0(sizeof(McdcRowEncoder));

	encoder->mask = spec->mask;

	/* MongoDB stores "_id" first. */
	(void) mcdc_trie_insert(&encoder->root, mcdc_parse_path("_id"), true);
	for (int i = 0; i < spec->ncolumns; i++)
		add_column(encoder, &spec->columns[i],
				   list_member_ptr(key_columns, &spec->columns[i]));
	sort_index_children(&encoder->root);
	encoder->skip_nulls = skip_nulls;
	if (encoder->extra != NULL)
	{
		McdcRowSpec unmasked_spec = *spec;

		/* Its input is masked already. */
		unmasked_spec.mask = (McdcFieldMask){};
		encoder->row_decoder = mcdc_row_decoder_create(&unmasked_spec);
	}
	return encoder;
}

/* In this file, type BSON_TYPE_EOD denotes a missing field. */
static inline bool
value_exists(const bson_value_t *value)
{
	return value->value_type != BSON_TYPE_EOD;
}

static void
add_error_context(void *arg)
{
	const McdcRowEncoder *encoder = arg;

	if (encoder->current_column != NULL && value_exists(&encoder->row_id))
		errcontext("writing column \"%s\" of the row with _id %s",
				   encoder->current_column->name,
				   mcdc_format_value_for_message(&encoder->row_id));
	else if (encoder->current_column != NULL)
		errcontext("writing column \"%s\"", encoder->current_column->name);
}

static inline McdcColumnWriteMode
get_write_mode(const McdcRowEncoder *encoder, const McdcEncoderColumn *column)
{
	const McdcTuple *row = encoder->row;

	if (column == NULL || (encoder->skip_nulls && row->data.nulls[column->index]))
		return MCDC_COLUMN_SKIPPED;
	return row->write_modes ? row->write_modes[column->index] : MCDC_COLUMN_ASSIGNED;
}

/* Returns true if the old field of "column" decodes to the row's value. */
static bool
is_unchanged(const McdcRowEncoder *encoder, const McdcEncoderColumn *column)
{
	bson_value_t old = mcdc_make_doc_value(encoder->visible_doc);
	bool found = column->path == NULL ||
				 mcdc_path_find(encoder->visible_doc, column->path, &old);
	Datum datum = encoder->row->data.values[column->index];
	bool isnull = encoder->row->data.nulls[column->index];

	if (column->id_decoder != NULL && found && !isnull)
	{
		Datum decoded;

		return mcdc_try_decode_id(column->id_decoder, &old, &decoded) &&
			   datum_image_eq(decoded, datum, false, -1);
	}
	return mcdc_value_decodes_to(column->encoder, found ? &old : NULL, datum, isnull);
}

/*
 * Raises an error if the row changes the read-only "column".  In an INSERT, NULL means
 * that the column was not listed.
 */
static void
check_read_only_column(const McdcRowEncoder *encoder, const McdcEncoderColumn *column)
{
	if ((encoder->mode == MCDC_ENCODE_INSERT &&
		 encoder->row->data.nulls[column->index]) ||
		(encoder->visible_doc != NULL && is_unchanged(encoder, column)))
		return;
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("column \"%s\" is read-only", column->name),
			errdetail_internal("%s", column->read_only_reason),
			errhint("Write it through a table without that option."));
}

/*
 * Sets *value to null for the NULL column "column", and returns true if it did.  A
 * null is added only to an existing document, and never creates a subdocument.
 */
static bool
write_null(McdcRowEncoder *encoder, const McdcEncoderColumn *column,
		   bson_value_t *value, bool parent_written)
{
	bson_value_t extra_field;

	if (column->is_id && encoder->mode == MCDC_ENCODE_UPDATE)
		ereport(ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
				errmsg("\"_id\" cannot be set to NULL"));
	if (encoder->mode == MCDC_ENCODE_INSERT &&
		(parent_written || strcmp(column->path->components[0], "_id") == 0 ||
		 mcdc_path_find(encoder->extra_value, column->path, &extra_field)))
		return false;
	if (!value_exists(value) &&
		(encoder->visible_doc == NULL || column->path->component_count > 1))
	{
		encoder->omitted_null_paths =
			lappend(encoder->omitted_null_paths, column->path);
		return false;
	}
	value->value_type = BSON_TYPE_NULL;
	return true;
}

/*
 * Writes to *value the columns of "node" that are NULL (if "write_nulls") or not NULL.
 * Returns true if any was written.
 */
static bool
write_columns(McdcRowEncoder *encoder, const McdcTrieNode *node, bool write_nulls,
			  bson_value_t *value, bool parent_written)
{
	bool wrote = false;
	ListCell *cell;

	foreach(cell, node->columns)
	{
		McdcEncoderColumn *column = lfirst(cell);
		McdcColumnWriteMode write_mode = get_write_mode(encoder, column);
		Datum datum = encoder->row->data.values[column->index];

		encoder->current_column = column;
		if (unlikely(column->read_only_reason != NULL) &&
			write_mode != MCDC_COLUMN_SKIPPED)
		{
			check_read_only_column(encoder, column);
			continue;
		}
		if (write_mode == MCDC_COLUMN_SKIPPED ||
			encoder->row->data.nulls[column->index] != write_nulls ||
			((write_mode == MCDC_COLUMN_IF_CHANGED || column->is_id) &&
			 encoder->visible_doc && is_unchanged(encoder, column)))
			continue;
		if (write_nulls && !write_null(encoder, column, value, parent_written))
			continue;
		if (!write_nulls && column->is_id)
			encoder->row_id = *value = mcdc_encode_id(column->encoder, datum);
		else if (!write_nulls)
			*value = mcdc_encode_value(column->encoder, datum,
									   value_exists(value) ? value : NULL);
		column->last_written_row = encoder->row_number;
		wrote = true;
	}
	return wrote;
}

/* Appends nulls to "out" up to the index "component", and updates *count. */
static void
pad_array(StringInfo out, int *count, const char *component)
{
	long index = strtol(component, NULL, 10);

	if (index > MAX_ARRAY_INDEX || (component[0] == '0' && component[1] != '\0'))
		ereport(ERROR, errcode(ERRCODE_ARRAY_SUBSCRIPT_ERROR),
				errmsg("cannot write element %s of an array", component));
	for (; *count < index; (*count)++)
		mcdc_append_field_header(out, BSON_TYPE_NULL, mcdc_format_array_key(*count));
	(*count)++;
}

/*
 * Writes the columns below "node" into *value, creating a document or array if
 * necessary.  Returns true if any was written.
 */
static bool
encode_children(McdcRowEncoder *encoder, McdcTrieNode *node, bson_value_t *value,
				bool parent_written)
{
	McdcDoc doc = mcdc_value_get_document(value);
	bool is_array =
		doc ? value->value_type == BSON_TYPE_ARRAY : has_only_index_children(node);
	bool can_add_fields =
		doc || !value_exists(value) || value->value_type == BSON_TYPE_NULL;
	McdcBsonIter iter = mcdc_iterate_fields(doc ? doc : mcdc_empty_doc);
	McdcTrieNode **prediction = &node->predicted_first_child;
	bool wrote = false;
	int count = 0;
	StringInfoData out = mcdc_open_doc();
	McdcField field;
	ListCell *cell;

	for (; mcdc_next_field(&iter, &field); count++)
	{
		McdcTrieNode *child = mcdc_trie_find_next_child(node, &field, &prediction);

		if (child != NULL && child->last_seen_row != encoder->row_number)
			wrote |= encode_node(encoder, child, &field.value, parent_written);
		mcdc_append_field(&out, field.name, &field.value);
	}
	foreach(cell, node->children)
	{
		McdcTrieNode *child = lfirst(cell);
		bson_value_t new_value = {0};

		if (child->last_seen_row == encoder->row_number ||
			!encode_node(encoder, child, &new_value, parent_written))
			continue;
		if (!can_add_fields || (is_array && !mcdc_is_array_index(child->name)))
			ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
					errmsg("cannot add field \"%s\" to \"%s\", which is a BSON %s",
						   mcdc_sanitize_name(child->name),
						   mcdc_sanitize_name(node->name),
						   mcdc_get_bson_type_name(mcdc_get_bson_type(value))),
					errhint("Set the whole field through a jsonb column."));
		if (is_array)
			pad_array(&out, &count, child->name);
		mcdc_append_field(&out, child->name, &new_value);
		wrote = true;
	}
	if (!wrote)
		return false;
	*value =
		is_array ? mcdc_close_array(&out) : mcdc_make_doc_value(mcdc_close_doc(&out));
	return true;
}

/*
 * Writes the columns at and below "node" into *value, and returns true if any was
 * written.  "parent_written" means that a column supplied an entire ancestor field.
 */
static bool
encode_node(McdcRowEncoder *encoder, McdcTrieNode *node, bson_value_t *value,
			bool parent_written)
{
	bool wrote_non_null = write_columns(encoder, node, false, value, parent_written);
	bool wrote =
		wrote_non_null || write_columns(encoder, node, true, value, parent_written);

	node->last_seen_row = encoder->row_number;
	if (node->children != NIL)
		wrote |=
			encode_children(encoder, node, value, parent_written || wrote_non_null);
	return wrote;
}

/* Returns the value of the "document" or "extra" column, or NULL if it has none. */
static McdcDoc
encode_metadata_column(McdcRowEncoder *encoder, const McdcEncoderColumn *column)
{
	bson_value_t value;

	if (get_write_mode(encoder, column) == MCDC_COLUMN_SKIPPED ||
		encoder->row->data.nulls[column->index])
		return NULL;
	encoder->current_column = column;
	if (column->read_only_reason != NULL)
	{
		check_read_only_column(encoder, column);
		return NULL;
	}
	value = mcdc_encode_value(column->encoder, encoder->row->data.values[column->index],
							  NULL);
	if (value.value_type != BSON_TYPE_DOCUMENT)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("column \"%s\" must be a JSON object, not %s", column->name,
					   mcdc_format_value_for_message(&value)));
	return mcdc_value_get_document(&value);
}

/* Returns the "extra" value of the old document, or NULL if it is empty. */
static McdcDoc
decode_old_extra(McdcRowEncoder *encoder)
{
	return mcdc_decode_row(encoder->row_decoder, encoder->visible_doc,
						   &(McdcRowMetadata){.database = "", .collection = ""},
						   palloc(sizeof(Datum) * encoder->natts),
						   palloc(sizeof(bool) * encoder->natts))
		->extra;
}

static McdcDoc
remove_unknown_fields(const McdcRowEncoder *encoder, McdcDoc doc)
{
	List *paths = NIL;
	ListCell *cell;

	foreach(cell, encoder->columns)
	{
		const McdcEncoderColumn *column = lfirst(cell);

		if (column->path &&
			list_member_int(encoder->row->unknown_attnums, column->index + 1))
			paths = lappend(paths, column->path);
	}
	return mcdc_doc_remove_paths(doc, paths);
}

/*
 * Returns the old document merged with the "document" and "extra" columns.  The
 * ordinary columns are then written over it.
 */
static McdcDoc
build_base_document(McdcRowEncoder *encoder)
{
	McdcDoc old = encoder->visible_doc;
	McdcDoc doc = encode_metadata_column(encoder, encoder->document);
	McdcDoc extra = encode_metadata_column(encoder, encoder->extra);

	/* A row with unknown columns can only add fields, so treat all as "extra". */
	if (encoder->row->unknown_attnums != NIL)
	{
		if (doc != NULL)
			extra = extra ? mcdc_merge_doc(doc, NULL, extra) : doc;
		extra = extra ? remove_unknown_fields(encoder, extra) : NULL;
		doc = NULL;
	}
	else if (doc == NULL && encoder->row->replaces_document)
		doc = mcdc_empty_doc;
	encoder->has_document_value = doc != NULL;
	encoder->extra_value = extra;
	if (old != NULL)
		doc = doc ? mcdc_merge_doc(old, old, doc) : old;
	if (encoder->mode == MCDC_ENCODE_UPDATE &&
		get_write_mode(encoder, encoder->extra) != MCDC_COLUMN_SKIPPED)
		return mcdc_merge_doc(doc, decode_old_extra(encoder),
							  extra ? extra : mcdc_empty_doc);
	if (extra != NULL)
		return doc ? mcdc_merge_doc(doc, NULL, extra) : extra;
	return doc ? doc : mcdc_empty_doc;
}

McdcDoc
mcdc_encode_row(McdcRowEncoder *encoder, const McdcTuple *row, McdcDoc old,
				McdcEncodeMode mode)
{
	ErrorContextCallback context = {error_context_stack, add_error_context, encoder};
	bson_value_t doc;
	McdcDoc result;

	encoder->row_number++;
	encoder->row = row;
	encoder->mode = mode;
	encoder->visible_doc = old ? mcdc_apply_field_mask(&encoder->mask, old) : NULL;
	encoder->omitted_null_paths = NIL;
	encoder->current_column = NULL;
	if (old == NULL || !mcdc_find_field(old, "_id", &encoder->row_id))
		encoder->row_id.value_type = BSON_TYPE_EOD;

	error_context_stack = &context;
	doc = mcdc_make_doc_value(build_base_document(encoder));
	(void) encode_children(encoder, &encoder->root, &doc, encoder->has_document_value);
	error_context_stack = context.previous;

	result = mcdc_value_get_document(&doc);
	if (old != encoder->visible_doc)
		result = mcdc_merge_doc(old, encoder->visible_doc, result);
	if (encoder->mask.hashed_paths != NIL)
		mcdc_check_hashes_unchanged(&encoder->mask, mcdc_value_get_document(&doc),
									result);
	return result;
}

static bool
is_deeper_than(McdcDoc doc, int levels)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	if (levels == 0)
		return true;
	if (mcdc_doc_size(doc) < levels * MIN_BYTES_PER_LEVEL)
		return false;
	while (mcdc_next_field(&iter, &field))
	{
		if (mcdc_value_get_document(&field.value) != NULL &&
			is_deeper_than(mcdc_value_get_document(&field.value), levels - 1))
			return true;
	}
	return false;
}

bson_value_t
mcdc_generate_row_id(const McdcRowEncoder *encoder)
{
	bson_value_t id;

	if (encoder->id == NULL)
		return mcdc_generate_object_id();
	if (!mcdc_try_generate_id(encoder->id->encoder, &id))
		ereport(
			ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
			errmsg("column \"%s\" requires a value", encoder->id->name),
			errdetail("The column's type cannot represent the ObjectId that is "
					  "generated for a document with no \"_id\"."),
			errhint("Give the column a value or a default, or declare it as text."));
	return id;
}

static McdcDoc
prepend_id(McdcDoc doc, const bson_value_t *id)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	StringInfoData out = mcdc_open_doc();
	McdcField field;

	mcdc_append_field(&out, "_id", id);
	while (mcdc_next_field(&iter, &field))
	{
		if (strcmp(field.name, "_id") != 0)
			mcdc_append_field(&out, field.name, &field.value);
	}
	return mcdc_close_doc(&out);
}

McdcDoc
mcdc_finish_document(const McdcRowEncoder *encoder, McdcDoc doc, const bson_value_t *id)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField first;
	bson_value_t doc_id;

	if (id == NULL)
	{
		if (!mcdc_find_field(doc, "_id", &doc_id))
			doc_id = mcdc_generate_row_id(encoder);
		id = &doc_id;
	}
	if (!mcdc_next_field(&iter, &first) || strcmp(first.name, "_id") != 0 ||
		!mcdc_values_identical(&first.value, id))
		doc = prepend_id(doc, id);

	if (mcdc_doc_size(doc) > MCDC_MAX_DOCUMENT_SIZE)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("the document with _id %s is too large for MongoDB",
					   mcdc_format_value_for_message(id)),
				errdetail("The document has %u bytes, and the limit is %d.",
						  mcdc_doc_size(doc), MCDC_MAX_DOCUMENT_SIZE));
	if (is_deeper_than(doc, MAX_STORED_DEPTH))
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("the document with _id %s is too deep for MongoDB",
					   mcdc_format_value_for_message(id)),
				errdetail("The limit is %d levels.", MAX_STORED_DEPTH));
	return doc;
}

bool
mcdc_row_had_document_value(const McdcRowEncoder *encoder)
{
	return encoder->has_document_value;
}

List *
mcdc_get_omitted_null_paths(const McdcRowEncoder *encoder)
{
	return encoder->omitted_null_paths;
}
