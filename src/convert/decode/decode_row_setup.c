/*
 * decode_row_setup.c
 *		Creates row decoders, and builds their projections.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "utils/lsyscache.h"

#include "convert/decode/decode_row_internal.h"

static char *
copy_string(const char *string)
{
	return string ? pstrdup(string) : NULL;
}

static void
init_decoder_column(McdcDecoderColumn *column, const McdcColumn *source)
{
	bool by_value;
	bool preferred;
	char align;
	char category;

	column->column = *source;
	column->column.name = pstrdup(source->name);
	column->column.field = copy_string(source->field);
	column->column.bson_type = copy_string(source->bson_type);
	column->path = mcdc_get_column_path(source);
	if (!column->needed)
		return;

	get_type_category_preferred(source->type, &category, &preferred);
	get_typlenbyvalalign(source->type, &column->typlen, &by_value, &align);
	column->alignment = att_align_nominal(1, align);
	column->is_number = category == TYPCATEGORY_NUMERIC;
	column->is_domain = get_typtype(source->type) == TYPTYPE_DOMAIN;
	column->decoder = mcdc_column_decoder_create(source);
	if (mcdc_column_is_id(source))
		column->id_decoder = mcdc_id_decoder_create(source);
}

static bool
may_be_case_folded(const McdcDecoderColumn *column)
{
	return column->column.field == NULL && column->path->component_count == 1 &&
		   !mcdc_column_is_id(&column->column) &&
		   mcdc_case_fold_name(column->column.name) == NULL;
}

static void
register_column(McdcRowDecoder *decoder, McdcDecoderColumn *column)
{
	McdcTrieNode *node;

	if (column->path == NULL)
	{
		if (column->needed)
			decoder->metadata_columns = lappend(decoder->metadata_columns, column);
		if (column->needed && column->column.metadata == MCDC_META_ARRAY_INDEX)
		{
			column->index_level =
				mcdc_get_index_level(decoder->unwind_paths, &column->column);
			decoder->index_columns = lappend(decoder->index_columns, column);
		}
		return;
	}
	node = mcdc_trie_insert(&decoder->root, column->path, column->needed);
	if (may_be_case_folded(column))
		decoder->case_check_nodes = lappend(decoder->case_check_nodes, node);
	if (column->needed)
		node->columns = lappend(node->columns, column);
	if (column->is_domain)
		decoder->domain_columns = lappend(decoder->domain_columns, column);
}

static bool
is_requested(const McdcRowSpec *spec, const McdcColumn *column)
{
	return !spec->only_needed || bms_is_member(column->attnum, spec->needed);
}

McdcRowDecoder *
mcdc_row_decoder_create(const McdcRowSpec *spec)
{
	McdcRowDecoder *decoder = palloc0(sizeof(McdcRowDecoder));
	int max_row_size = 0;

	decoder->ncolumns = spec->ncolumns;
	decoder->unwind_paths = spec->unwind_paths;
	decoder->field_lookup = spec->field_lookup;
	decoder->columns = palloc0(sizeof(McdcDecoderColumn) * spec->ncolumns);
	decoder->mask = spec->mask;
	decoder->row_info.mismatched_columns = decoder->mismatched_columns =
		palloc(sizeof(int) * spec->ncolumns);
	initStringInfo(&decoder->extra);

	for (int i = 0; i < spec->ncolumns; i++)
	{
		McdcMetadata metadata = spec->columns[i].metadata;

		decoder->has_extra |= metadata == MCDC_META_EXTRA;
		if (is_requested(spec, &spec->columns[i]))
		{
			decoder->builds_extra |= metadata == MCDC_META_EXTRA;
			decoder->needs_whole_doc |=
				metadata == MCDC_META_EXTRA || metadata == MCDC_META_DOCUMENT;
		}
	}
	for (int i = 0; i < spec->ncolumns; i++)
	{
		McdcDecoderColumn *column = &decoder->columns[i];

		/* Building "extra" requires converting every field, to find the mismatches. */
		column->needed =
			is_requested(spec, &spec->columns[i]) ||
			(decoder->builds_extra && spec->columns[i].metadata == MCDC_META_NONE);
		init_decoder_column(column, &spec->columns[i]);
		register_column(decoder, column);
		max_row_size += column->alignment - 1 +
						(column->typlen > 0 ? column->typlen : MCDC_MAX_INLINE_SIZE);
	}
	decoder->may_overflow_page = spec->fit_heap_page && decoder->builds_extra &&
								 max_row_size > MCDC_MAX_ROW_DATA_SIZE;
	if (spec->unwind_paths != NIL)
		mcdc_init_unwinding(decoder);
	return decoder;
}

/* Terminates "projection" and returns it, or NULL if it has no fields. */
static McdcDoc
finish_projection(StringInfo projection)
{
	mcdc_end_doc(projection, 0);
	return mcdc_count_fields((McdcDoc) projection->data) > 0 ?
			   (McdcDoc) projection->data :
			   NULL;
}

/*
 * Returns true if "paths" has an ancestor of "path", or a duplicate before
 * "path_index".  MongoDB rejects a projection with overlapping paths.
 */
static bool
is_redundant_path(const McdcPath *path, int path_index, List *paths)
{
	ListCell *cell;

	foreach(cell, paths)
	{
		McdcPath *other = lfirst(cell);

		if (mcdc_path_starts_with(path, other) &&
			(other->component_count < path->component_count ||
			 foreach_current_index(cell) < path_index))
			return true;
	}
	return false;
}

/* Only reduces network traffic: the decoder removes excluded fields regardless. */
static McdcDoc
build_exclusion_projection(const McdcRowDecoder *decoder)
{
	const bson_value_t exclude = {.value_type = BSON_TYPE_INT32, .value.v_int32 = 0};
	StringInfoData projection;
	ListCell *cell;

	projection = mcdc_open_doc();
	foreach(cell, decoder->mask.excluded_paths)
	{
		const char *dotted = mcdc_path_to_dot_notation(lfirst(cell));

		if (dotted && !is_redundant_path(lfirst(cell), foreach_current_index(cell),
										 decoder->mask.excluded_paths))
			mcdc_append_field(&projection, dotted, &exclude);
	}
	return finish_projection(&projection);
}

McdcDoc
mcdc_build_row_projection(const McdcRowDecoder *decoder)
{
	const bson_value_t include = {.value_type = BSON_TYPE_INT32, .value.v_int32 = 1};
	StringInfoData projection;
	ListCell *cell;

	if (decoder->needs_whole_doc && decoder->unwind_paths == NIL)
		return build_exclusion_projection(decoder);

	projection = mcdc_open_doc();
	mcdc_append_field(&projection, "_id", &include);
	foreach(cell, decoder->root.children)
	{
		McdcTrieNode *node = lfirst(cell);

		if (!node->needed || strcmp(node->name, "_id") == 0)
			continue;
		if (mcdc_path_to_dot_notation(&(McdcPath){1, &node->name}) == NULL)
			return build_exclusion_projection(decoder);
		mcdc_append_field(&projection, node->name, &include);
	}
	if (decoder->unwind_paths != NIL)
	{
		const char *name =
			((McdcPath *) linitial(decoder->unwind_paths))->components[0];
		const McdcTrieNode *node =
			mcdc_trie_find_child(&decoder->root, name, (int) strlen(name));

		if (!mcdc_is_addressable_name(name))
			return build_exclusion_projection(decoder);
		if (node == NULL || !node->needed)
			mcdc_append_field(&projection, name, &include);
	}
	return finish_projection(&projection);
}

bool
mcdc_may_have_case_folded_names(const McdcRowDecoder *decoder)
{
	return decoder->case_check_nodes != NIL;
}
