/*
 * decode_row.c
 *		Converts one document to one row in a single pass.
 *
 * The decoder traverses the document and the field trie together.  Fields that belong
 * in "extra" are copied as BSON during the traversal and converted at its end.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "utils/builtins.h"

#include "base/compat.h"
#include "convert/decode/decode_row_internal.h"
#include "convert/json/json.h"
#include "document/string_escape.h"

static void decode_fields(McdcRowDecoder *decoder, McdcTrieNode *node, McdcDoc doc,
						  bool parent_has_column);

static const McdcRowMetadata empty_metadata = {"", ""};

char *
mcdc_describe_decoded_document(const McdcRowDecoder *decoder)
{
	const char *database = mcdc_sanitize_name(decoder->row_metadata->database);
	const char *collection = mcdc_sanitize_name(decoder->row_metadata->collection);
	bson_value_t id;

	if (decoder->row_metadata->confidential ||
		!mcdc_find_field(decoder->doc, "_id", &id))
		return psprintf("a document of %s.%s", database, collection);
	return psprintf("the document of %s.%s with _id %s", database, collection,
					mcdc_format_value_for_message(&id));
}

static void
add_error_context(void *arg)
{
	McdcRowDecoder *decoder = arg;

	/* Avoid recursion: describing a malformed document raises another error. */
	if (decoder->doc == NULL || decoder->in_error_context)
		return;
	decoder->in_error_context = true;
	errcontext("reading %s", mcdc_describe_decoded_document(decoder));
	decoder->in_error_context = false;
}

static const char *
get_mismatch_hint(const McdcRowDecoder *decoder, const McdcDecoderColumn *column,
				  const McdcTypeMismatch *mismatch, McdcDecodeResult result)
{
	const char *option_hint = mcdc_suggest_column_option(&column->column, mismatch);

	if (option_hint != NULL &&
		!mcdc_path_is_hashed(column->path, decoder->mask.hashed_paths))
		return option_hint;
	if (column->id_decoder != NULL)
		return "Declare the column as text, which can store any \"_id\".";
	if (column->path == NULL)
		return "Declare the column with a type that holds this metadata.";
	if (decoder->has_extra)
		return "Give the column a type that allows NULL.";
	return psprintf("Declare the column as %s, or add a jsonb column with OPTIONS "
					"(metadata 'extra') to receive the values that do not fit.",
					result == MCDC_DECODE_SANITIZED ? "jsonb" :
													  "a wider type, text or jsonb");
}

static void
report_mismatch(McdcRowDecoder *decoder, const McdcDecoderColumn *column,
				const bson_value_t *value, const McdcTypeMismatch *mismatch,
				McdcDecodeResult result)
{
	const char *document = mcdc_describe_decoded_document(decoder);

	decoder->doc = NULL;
	if (decoder->row_metadata->confidential)
		ereport(
			ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg("%s has a value that does not fit column \"%s\"", document,
				   column->column.name),
			errhint(
				"Run the query as a role with SELECT privilege on the entire foreign table to see the value."));
	ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg("cannot read BSON %s as %s in field \"%s%s\" of %s",
				   mcdc_get_bson_type_name(mismatch->actual_type),
				   format_type_with_typemod(mismatch->type, mismatch->typmod),
				   column->path ? mcdc_format_path(column->path) : column->column.name,
				   mcdc_sanitize_name(mismatch->subpath), document),
			errdetail("%s%sThe value for column \"%s\" is %s.",
					  mismatch->reason ? mismatch->reason : "",
					  mismatch->reason ? " " : "", column->column.name,
					  value ? mcdc_format_value_for_message(value) : "missing"),
			errhint("%s", get_mismatch_hint(decoder, column, mismatch, result)));
}

/* Records a type mismatch in "column", or raises an error if there is no "extra". */
static void
handle_mismatch(McdcRowDecoder *decoder, const McdcDecoderColumn *column,
				const bson_value_t *value, const McdcTypeMismatch *mismatch,
				McdcDecodeResult result)
{
	if (!decoder->has_extra)
		report_mismatch(decoder, column, value, mismatch, result);
	Assert(decoder->row_info.mismatch_count < decoder->ncolumns);
	decoder->mismatched_columns[decoder->row_info.mismatch_count++] =
		column - decoder->columns;
}

static inline McdcDecodeResult
decode_column_value(McdcRowDecoder *decoder, const McdcDecoderColumn *column,
					const bson_value_t *value)
{
	int index = column->column.attnum - 1;

	return mcdc_decode_value(column->decoder, value, &decoder->values[index],
							 &decoder->nulls[index]);
}

/* Fills "column" from "value", raising an error on a mismatch even with "extra". */
static void
fill_column_or_error(McdcRowDecoder *decoder, const McdcDecoderColumn *column,
					 const bson_value_t *value)
{
	McdcDecodeResult result = decode_column_value(decoder, column, value);

	if (result >= MCDC_DECODE_SANITIZED)
		report_mismatch(decoder, column, value,
						mcdc_decoder_get_mismatch(column->decoder), result);
}

/* Fills "column" from "value".  Returns true if the conversion was exact.  */
static inline bool
fill_column(McdcRowDecoder *decoder, const McdcDecoderColumn *column,
			const bson_value_t *value)
{
	int index = column->column.attnum - 1;
	McdcDecodeResult result;

	if (unlikely(column->skipped_row == decoder->row_number))
		return false;
	if (column->id_decoder != NULL)
	{
		result = mcdc_decode_id(column->id_decoder, value, &decoder->values[index]);
		decoder->nulls[index] = false;
		if (result == MCDC_DECODE_MISMATCH)
			report_mismatch(decoder, column, value,
							mcdc_id_decoder_get_mismatch(column->id_decoder), result);
		return result == MCDC_DECODE_EXACT;
	}

	result = decode_column_value(decoder, column, value);
	if (unlikely(result >= MCDC_DECODE_SANITIZED))
		handle_mismatch(decoder, column, value,
						mcdc_decoder_get_mismatch(column->decoder), result);
	return result == MCDC_DECODE_EXACT;
}

static void
append_to_extra(McdcRowDecoder *decoder, const McdcField *field)
{
	if (decoder->builds_extra)
		mcdc_append_field(&decoder->extra, field->name, &field->value);
}

/* Reports a mismatch for each column under "node", whose path traverses "array". */
static void
mark_subtree_mismatched(McdcRowDecoder *decoder, const McdcTrieNode *node,
						const bson_value_t *array)
{
	ListCell *cell;

	foreach(cell, node->columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);
		McdcTypeMismatch mismatch = {
			"", MCDC_BSON_ARRAY, column->column.type, column->column.typmod,
			"The path crosses an array, so it needs an element's index, "
			"as in \"items.0.name\"."};

		handle_mismatch(decoder, column, array, &mismatch, MCDC_DECODE_MISMATCH);
	}
	foreach(cell, node->children)
		mark_subtree_mismatched(decoder, lfirst(cell), array);
}

/* Reports the columns under "node" that name a field of the elements of "array". */
static void
check_paths_through_array(McdcRowDecoder *decoder, const McdcTrieNode *node,
						  const bson_value_t *array)
{
	ListCell *cell;

	foreach(cell, node->children)
	{
		const McdcTrieNode *child = lfirst(cell);
		McdcBsonIter iter = mcdc_iterate_fields(array->value.v_doc.data);
		McdcField element;
		bson_value_t found;

		/*
		 * MongoDB does not validate array keys, so the array itself may have had this
		 * field.  Its columns are then already filled or reported.
		 */
		if (mcdc_is_array_index(child->name) ||
			child->last_seen_row == decoder->row_number)
			continue;
		while (mcdc_next_field(&iter, &element))
		{
			if (element.value.value_type == BSON_TYPE_DOCUMENT &&
				mcdc_find_field(element.value.value.v_doc.data, child->name, &found))
			{
				mark_subtree_mismatched(decoder, child, array);
				break;
			}
		}
	}
}

/*
 * Fills the columns below "node" from "field", and appends its remaining subfields to
 * "extra".  Returns false if the entire field must be stored in "extra" instead.
 */
static bool
decode_nested_fields(McdcRowDecoder *decoder, McdcTrieNode *node,
					 const McdcField *field, bool parent_has_column)
{
	McdcDoc doc = mcdc_value_get_document(&field->value);
	StringInfo extra = &decoder->extra;
	int saved_length = extra->len;
	int start;

	if (doc == NULL || mcdc_doc_size(doc) == 5)
		return parent_has_column || field->value.value_type == BSON_TYPE_NULL;

	mcdc_append_field_header(extra, BSON_TYPE_DOCUMENT, field->name);
	start = mcdc_begin_doc(extra);
	decode_fields(decoder, node, doc, parent_has_column);
	if (field->value.value_type == BSON_TYPE_ARRAY)
		check_paths_through_array(decoder, node, &field->value);

	if (extra->len == start + 4)
	{
		extra->len = saved_length;
		return true;
	}
	mcdc_end_doc(extra, start);
	return field->value.value_type != BSON_TYPE_ARRAY;
}

/*
 * Fills the columns below "node" from "doc".  "parent_has_column" means that a column
 * already stores all of "doc", so its unmapped fields are not added to "extra".
 */
static void
decode_fields(McdcRowDecoder *decoder, McdcTrieNode *node, McdcDoc doc,
			  bool parent_has_column)
{
	McdcTrieNode **prediction = &node->predicted_first_child;
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		McdcTrieNode *child = mcdc_trie_find_next_child(node, &field, &prediction);
		int saved_length = decoder->extra.len;
		bool is_lossless = true;
		ListCell *cell;

		/* If a field name is duplicated, the column gets the first value. */
		if (child == NULL || child->last_seen_row == decoder->row_number)
		{
			decoder->saw_unmapped_field = true;
			if (!parent_has_column)
				append_to_extra(decoder, &field);
			continue;
		}
		child->last_seen_row = decoder->row_number;
		if (!child->needed)
			continue;

		foreach(cell, child->columns)
			is_lossless &= fill_column(decoder, lfirst(cell), &field.value);
		if (child->children != NIL)
			is_lossless &= decode_nested_fields(
				decoder, child, &field, parent_has_column || child->columns != NIL);
		if (unlikely(!is_lossless))
		{
			decoder->extra.len = saved_length;
			append_to_extra(decoder, &field);
		}
	}
}

static bson_value_t
make_name_value(const char *name)
{
	name = mcdc_sanitize_name(name);
	return mcdc_make_string_value(name, strlen(name));
}

void
mcdc_fill_metadata_column(McdcRowDecoder *decoder, const McdcDecoderColumn *column)
{
	const McdcRowMetadata *row_metadata = decoder->row_metadata;
	bson_value_t value = {.value_type = BSON_TYPE_NULL};

	switch (column->column.metadata)
	{
		case MCDC_META_DATABASE_NAME:
			value = make_name_value(row_metadata->database);
			break;
		case MCDC_META_COLLECTION_NAME:
			value = make_name_value(row_metadata->collection);
			break;
		case MCDC_META_OP_TS:
		case MCDC_META_TS_MS:
			value = mcdc_make_int64_value(row_metadata->op_millis);
			if (!column->is_number)
				value.value_type = BSON_TYPE_DATE_TIME;
			break;
		case MCDC_META_ROW_KIND:
			value =
				make_name_value(row_metadata->row_kind ? row_metadata->row_kind : "+I");
			break;
		case MCDC_META_ARRAY_INDEX:
			value =
				mcdc_make_int32_value(decoder->row_info.indexes[column->index_level]);
			break;
		case MCDC_META_DOCUMENT:
			value = mcdc_make_doc_value(decoder->doc);
			break;
		default:
			if (decoder->row_info.extra != NULL)
				value = mcdc_make_doc_value(decoder->row_info.extra);
			break;
	}
	fill_column_or_error(decoder, column, &value);
}

void
mcdc_decode_subdocument(McdcRowDecoder *decoder, McdcTrieNode *node, McdcDoc doc,
						bool parent_has_column)
{
	decoder->row_number++;
	decoder->saw_unmapped_field = false;
	decoder->row_info.mismatch_count = 0;
	decoder->row_info.extra = NULL;
	decoder->extra.len = 4;

	decode_fields(decoder, node, doc, parent_has_column);
	if (decoder->builds_extra && decoder->extra.len > 4)
	{
		mcdc_end_doc(&decoder->extra, 0);
		decoder->row_info.extra = (McdcDoc) decoder->extra.data;
	}
}

static inline void
decode_document(McdcRowDecoder *decoder)
{
	mcdc_decode_subdocument(decoder, &decoder->root, decoder->doc, false);
}

static void
fill_row(McdcRowDecoder *decoder)
{
	ListCell *cell;

	for (int i = 0; i < decoder->ncolumns; i++)
	{
		decoder->values[decoder->columns[i].column.attnum - 1] = (Datum) 0;
		decoder->nulls[decoder->columns[i].column.attnum - 1] = true;
	}
	decode_document(decoder);
	foreach(cell, decoder->domain_columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);

		if (decoder->nulls[column->column.attnum - 1])
			fill_column_or_error(decoder, column, NULL);
	}
	foreach(cell, decoder->metadata_columns)
		mcdc_fill_metadata_column(decoder, lfirst(cell));
}

/*
 * Finds the columns that make the row exceed a heap page even after TOAST, and marks
 * them so that the next pass stores their values in "extra".  Returns true if any.
 */
static bool
skip_overflowing_columns(McdcRowDecoder *decoder)
{
	int size = 0;
	int current_alignment = MAXIMUM_ALIGNOF;
	bool overflowed = false;

	for (int i = 0; i < decoder->ncolumns; i++)
	{
		McdcDecoderColumn *column = &decoder->columns[i];
		int index = column->column.attnum - 1;

		if (decoder->nulls[index])
			continue;
		if (column->typlen > 0)
		{
			size += column->typlen + Max(column->alignment - current_alignment, 0);
			current_alignment =
				column->typlen % column->alignment == 0 ? column->alignment : 1;
		}
		else
		{
			size += Min(VARSIZE_ANY(DatumGetPointer(decoder->values[index])),
						MCDC_MAX_INLINE_SIZE + column->alignment - 1);
			current_alignment = 1;
		}
		if (size > MCDC_MAX_ROW_DATA_SIZE && column->path != NULL &&
			column->id_decoder == NULL)
		{
			column->skipped_row = decoder->row_number + 1;
			overflowed = true;
		}
	}
	return overflowed;
}

/*
 * Raises an error if a field of the current document differs only in case from a
 * column whose own field has not been seen and is not found by "field_lookup".
 */
static void
check_current_doc_field_case(McdcRowDecoder *decoder, McdcFieldLookup field_lookup)
{
	McdcBsonIter iter = mcdc_iterate_fields(decoder->doc);
	McdcField field;
	ListCell *cell;

	foreach(cell, decoder->case_check_nodes)
	{
		if (((McdcTrieNode *) lfirst(cell))->last_seen_row != 0)
			decoder->case_check_nodes =
				foreach_delete_current(decoder->case_check_nodes, cell);
	}
	while (decoder->case_check_nodes != NIL && mcdc_next_field(&iter, &field))
	{
		const char *folded = mcdc_case_fold_name(field.name);
		McdcTrieNode *node =
			folded ? mcdc_trie_find_child(&decoder->root, folded, field.name_length) :
					 NULL;

		if (node == NULL || !list_member_ptr(decoder->case_check_nodes, node) ||
			mcdc_trie_find_child(&decoder->root, field.name, field.name_length) != NULL)
			continue;
		if (field_lookup.find != NULL &&
			field_lookup.find(field_lookup.server_id, field_lookup.user_id,
							  decoder->row_metadata, folded))
		{
			decoder->case_check_nodes =
				list_delete_ptr(decoder->case_check_nodes, node);
			continue;
		}
		decoder->doc = NULL;
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_COLUMN_NAME),
				errmsg("column \"%s\" does not match field \"%s\" of %s.%s", folded,
					   field.name, mcdc_sanitize_name(decoder->row_metadata->database),
					   mcdc_sanitize_name(decoder->row_metadata->collection)),
				errdetail("PostgreSQL folds unquoted names to lower case."),
				errhint("Name the column %s, or give it OPTIONS (field %s).",
						quote_identifier(field.name), quote_literal_cstr(field.name)));
	}
}

void
mcdc_check_case_folded_names(McdcRowDecoder *decoder, List *docs,
							 const McdcRowMetadata *row_metadata)
{
	ListCell *cell;

	decoder->row_metadata = row_metadata;
	decoder->row_number++;
	foreach(cell, docs)
	{
		McdcBsonIter iter = mcdc_iterate_fields(lfirst(cell));
		McdcField field;

		while (mcdc_next_field(&iter, &field))
		{
			McdcTrieNode *node =
				mcdc_trie_find_child(&decoder->root, field.name, field.name_length);

			if (node != NULL)
				node->last_seen_row = decoder->row_number;
		}
	}
	foreach(cell, docs)
	{
		decoder->doc =
			mcdc_doc_remove_paths(lfirst(cell), decoder->mask.excluded_paths);
		check_current_doc_field_case(decoder, (McdcFieldLookup){0});
	}
}

void
mcdc_decode_visible_doc(McdcRowDecoder *decoder, McdcDoc doc, Datum *values,
						bool *nulls)
{
	ErrorContextCallback context = {error_context_stack, add_error_context, decoder};

	decoder->doc = doc;
	decoder->values = values;
	decoder->nulls = nulls;
	decoder->in_error_context = false;

	error_context_stack = &context;
	fill_row(decoder);
	if (decoder->may_overflow_page && skip_overflowing_columns(decoder))
		fill_row(decoder);
	if (decoder->case_check_nodes != NIL && decoder->saw_unmapped_field)
		check_current_doc_field_case(decoder, decoder->field_lookup);
	error_context_stack = context.previous;
}

const McdcDecodedRowInfo *
mcdc_decode_row(McdcRowDecoder *decoder, McdcDoc doc,
				const McdcRowMetadata *row_metadata, Datum *values, bool *nulls)
{
	decoder->row_metadata = row_metadata;
	mcdc_decode_visible_doc(decoder, mcdc_apply_field_mask(&decoder->mask, doc), values,
							nulls);
	return &decoder->row_info;
}

bool
mcdc_backfill_row_from_extra(McdcRowDecoder *decoder, McdcDoc *extra, Datum *values,
							 bool *nulls)
{
	McdcDoc remaining_extra;
	bool moved;
	ListCell *cell;

	if (mcdc_find_non_array_level(decoder, (McdcRowValues){values, nulls}) >= 0)
		return false;
	decoder->doc = *extra;
	decoder->row_metadata = &empty_metadata;
	decoder->values = values;
	decoder->nulls = nulls;

	for (int i = 0; i < decoder->ncolumns; i++)
	{
		if (!nulls[decoder->columns[i].column.attnum - 1])
			decoder->columns[i].skipped_row = decoder->row_number + 1;
	}
	decode_document(decoder);
	remaining_extra = decoder->row_info.extra;
	moved = remaining_extra == NULL ||
			mcdc_doc_size(remaining_extra) != mcdc_doc_size(*extra);
	for (int i = 0; i < decoder->ncolumns; i++)
		moved |= !nulls[decoder->columns[i].column.attnum - 1] &&
				 decoder->columns[i].skipped_row != decoder->row_number;
	if (!moved)
		return false;

	foreach(cell, decoder->metadata_columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);

		if (column->column.metadata == MCDC_META_EXTRA)
			mcdc_fill_metadata_column(decoder, column);
	}
	if (decoder->may_overflow_page && skip_overflowing_columns(decoder))
	{
		/* No second pass follows, so cancel the skipped_row marks. */
		decoder->row_number++;
		return false;
	}
	*extra = remaining_extra;
	return true;
}

void
mcdc_find_field_mismatches(McdcRowDecoder *decoder, McdcDoc extra, const bool *nulls)
{
	int attribute_count = 0;
	int mismatch_count = 0;

	decoder->row_info.extra = NULL;
	decoder->row_info.mismatch_count = 0;
	if (extra == NULL)
		return;

	for (int i = 0; i < decoder->ncolumns; i++)
	{
		attribute_count = Max(attribute_count, decoder->columns[i].column.attnum);
		if (decoder->columns[i].id_decoder != NULL)
			decoder->columns[i].skipped_row = decoder->row_number + 1;
	}
	decoder->doc = extra;
	decoder->row_metadata = &empty_metadata;
	decoder->values = palloc(attribute_count * sizeof(Datum));
	decoder->nulls = memset(palloc(attribute_count), true, attribute_count);
	decode_document(decoder);

	/* If the stored column has another value, "extra" has a duplicate of its field. */
	for (int i = 0; i < decoder->row_info.mismatch_count; i++)
	{
		int column = decoder->mismatched_columns[i];
		int index = decoder->columns[column].column.attnum - 1;

		if (nulls[index] || !decoder->nulls[index])
			decoder->mismatched_columns[mismatch_count++] = column;
	}
	decoder->row_info.mismatch_count = mismatch_count;
}
