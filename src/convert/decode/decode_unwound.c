/*
 * decode_unwound.c
 *		Converts one document to all of its rows, one for each element of an array.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "convert/decode/decode_row_internal.h"
#include "document/bson_type.h"
#include "document/string_escape.h"

void
mcdc_init_unwinding(McdcRowDecoder *decoder)
{
	/* An unwound document always has "_id", which must not count as an unmapped field.
	 */
	(void) mcdc_trie_insert(&decoder->root, mcdc_parse_path("_id"), false);
	decoder->unwinder = mcdc_unwinder_create(decoder->unwind_paths, &decoder->root);
	decoder->source_context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB unwound document", ALLOCSET_DEFAULT_SIZES);
}

void
mcdc_begin_document_rows(McdcRowDecoder *decoder, McdcDoc doc,
						 const McdcRowMetadata *row_metadata)
{
	MemoryContext old_context;
	McdcDoc visible;

	decoder->source_metadata = row_metadata;
	if (decoder->unwinder == NULL)
	{
		decoder->undecoded_doc = doc;
		return;
	}

	decoder->fixed_level_count = 0;

	/* A masked path can have an array index, so it applies before the unwinding. */
	MemoryContextReset(decoder->source_context);
	old_context = MemoryContextSwitchTo(decoder->source_context);
	visible = mcdc_apply_field_mask(&decoder->mask, doc);
	mcdc_unwinder_start(decoder->unwinder,
						visible == doc ? mcdc_doc_copy(doc) : visible);
	MemoryContextSwitchTo(old_context);
}

[[noreturn]] static void
report_non_array(McdcRowDecoder *decoder, const McdcUnwoundDoc *unwound)
{
	const char *path = mcdc_format_path(&unwound->non_array_path);
	const char *document;

	decoder->doc = unwound->doc;
	document = mcdc_describe_decoded_document(decoder);
	if (unwound->non_array_value.value_type == BSON_TYPE_ARRAY)
		ereport(
			ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg(
				"a path of option \"unwind_paths\" crosses the array in field \"%s\" of %s",
				path, document),
			errhint(
				"Unwind that array too, or add a jsonb column with OPTIONS (metadata 'extra') to receive it."));
	ereport(
		ERROR, errcode(ERRCODE_DATA_EXCEPTION),
		errmsg("cannot unwind field \"%s\" of %s because it is not an array", path,
			   document),
		decoder->row_metadata->confidential ?
			0 :
			errdetail(
				"Its BSON type is %s.",
				mcdc_get_bson_type_name(mcdc_get_bson_type(&unwound->non_array_value))),
		errhint(
			"Add a jsonb column with OPTIONS (metadata 'extra') to receive the values that do not fit."));
}

/* Records a type mismatch in each index column that is MCDC_NON_ARRAY_INDEX. */
static void
record_index_mismatches(McdcRowDecoder *decoder, McdcRowValues row)
{
	ListCell *cell;

	foreach(cell, decoder->index_columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);

		if (mcdc_get_array_index(&column->column, column->typlen, row) ==
			MCDC_NON_ARRAY_INDEX)
			decoder->mismatched_columns[decoder->row_info.mismatch_count++] =
				(int) (column - decoder->columns);
	}
}

const McdcDecodedRowInfo *
mcdc_decode_next_row(McdcRowDecoder *decoder, Datum *values, bool *nulls)
{
	McdcDoc doc = decoder->undecoded_doc;
	const McdcUnwoundDoc *unwound;
	ListCell *cell;

	if (decoder->unwinder == NULL)
	{
		decoder->undecoded_doc = NULL;
		return doc ? mcdc_decode_row(decoder, doc, decoder->source_metadata, values,
									 nulls) :
					 NULL;
	}
	if ((unwound = mcdc_unwinder_next(decoder->unwinder)) == NULL)
		return NULL;

	/* The caller may have used the decoder for a stored row since the last element. */
	decoder->row_metadata = decoder->source_metadata;
	if (unwound->non_array_path.component_count > 0 && !decoder->has_extra)
		report_non_array(decoder, unwound);
	for (int level = decoder->fixed_level_count; level < MCDC_MAX_UNWIND_DEPTH; level++)
		decoder->row_info.indexes[level] = unwound->indexes[level];
	mcdc_decode_visible_doc(decoder, unwound->doc, values, nulls);
	if (unwound->non_array_path.component_count == 0 || !decoder->builds_extra)
		return &decoder->row_info;

	decoder->row_info.extra = mcdc_doc_insert_path(
		decoder->row_info.extra, &unwound->non_array_path, &unwound->non_array_value);
	foreach(cell, decoder->metadata_columns)
		mcdc_fill_metadata_column(decoder, lfirst(cell));
	record_index_mismatches(decoder, (McdcRowValues){values, nulls});
	return &decoder->row_info;
}

int32
mcdc_get_array_index(const McdcColumn *column, int16 type_length, McdcRowValues row)
{
	Datum value = row.values[column->attnum - 1];
	int64 index;

	if (row.nulls[column->attnum - 1])
		return PG_INT32_MIN;
	index = type_length == sizeof(int64) ? DatumGetInt64(value) :
			type_length == sizeof(int32) ? DatumGetInt32(value) :
										   DatumGetInt16(value);
	return index == (int32) index ? (int32) index : PG_INT32_MIN;
}

int
mcdc_find_non_array_level(const McdcRowDecoder *decoder, McdcRowValues row)
{
	int level = -1;
	ListCell *cell;

	foreach(cell, decoder->index_columns)
	{
		const McdcDecoderColumn *column = lfirst(cell);

		if (mcdc_get_array_index(&column->column, column->typlen, row) ==
				MCDC_NON_ARRAY_INDEX &&
			(level < 0 || column->index_level < level))
			level = column->index_level;
	}
	return level;
}

const McdcDecodedRowInfo *
mcdc_find_stored_mismatches(McdcRowDecoder *decoder, McdcDoc extra, McdcRowValues row)
{
	int level = mcdc_find_non_array_level(decoder, row);

	/* The fields of a value that is not an array are not those of an element. */
	if (level >= 0 && extra != NULL)
		extra = mcdc_doc_remove_paths(
			extra, list_make1(list_nth(decoder->unwind_paths, level)));
	mcdc_find_field_mismatches(decoder, extra, row.nulls);
	if (level >= 0)
		record_index_mismatches(decoder, row);
	return &decoder->row_info;
}
