/*
 * infer.c
 *		Decides which fields get columns, and in what order.
 *
 * The initial inference is implemented as the evolution of a table that has only the
 * "_id" column.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "nodes/makefuncs.h"

#include "document/scalar_text.h"
#include "schema/identifiers.h"
#include "schema/infer.h"
#include "schema/type_inference.h"

/*
 * A subdocument with more distinct field names than this is treated as a map if the
 * average name occurs in less than a quarter of its instances.
 */
#define MAX_RECORD_FIELDS 16

static const McdcColumn metadata_columns[] = {
	{"_database_name", .type = TEXTOID, .metadata = MCDC_META_DATABASE_NAME},
	{"_collection_name", .type = TEXTOID, .metadata = MCDC_META_COLLECTION_NAME},
	{"_op_ts", .type = TIMESTAMPTZOID, .metadata = MCDC_META_OP_TS},
	{"_ts_ms", .type = INT8OID, .metadata = MCDC_META_TS_MS},
	{"_row_kind", .type = TEXTOID, .metadata = MCDC_META_ROW_KIND},
	{"_document", .type = JSONBOID, .metadata = MCDC_META_DOCUMENT},
	{"_extra", .type = JSONBOID, .metadata = MCDC_META_EXTRA}};

typedef struct ColumnCandidate
{
	const McdcFieldStats *field;
	McdcColumn column;
} ColumnCandidate;

List *
mcdc_parse_metadata_list(const McdcOptions *options)
{
	List *kinds = NIL;
	ListCell *cell;

	foreach(cell, mcdc_get_option_list(options, MCDC_OPT_METADATA_LIST))
	{
		const char *keyword = mcdc_normalize_keyword(lfirst(cell));
		McdcOptions *column = mcdc_options_from_list(
			NULL,
			list_make1(makeDefElem(
				"metadata", (Node *) makeString(pstrdup(keyword + (keyword[0] == '_'))),
				-1)),
			MCDC_ON_COLUMN);

		if (mcdc_option_equals(column, MCDC_OPT_METADATA, "array_index"))
			ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
					errmsg("option \"metadata_list\" cannot include array_index"),
					errdetail(
						"Each child table has its index columns without this option."));
		kinds = list_append_unique_int(
			kinds, mcdc_get_option_keyword(column, MCDC_OPT_METADATA));
	}
	return kinds;
}

static inline const char *
get_field_name(const McdcFieldStats *field)
{
	return field->path.components[field->path.component_count - 1];
}

/* Numbers, dates, ObjectIds, UUIDs and email addresses are typical keys of a map. */
static bool
looks_like_map_key(const char *name)
{
	bson_value_t id;
	int length = strlen(name);

	return (length > 0 && strspn(name, "0123456789-+_:./ TZ") == length &&
			strpbrk(name, "0123456789") != NULL) ||
		   mcdc_parse_object_id(name, length, &id.value.v_oid) ||
		   mcdc_parse_uuid(name, length, &id) || (length > 0 && strchr(name + 1, '@'));
}

static bool
has_child(const McdcFieldStats *field, const char *name)
{
	for (const McdcFieldStats *child = field->first_child; child;
		 child = child->next_sibling)
	{
		if (strcmp(get_field_name(child), name) == 0)
			return true;
	}
	return false;
}

/* Returns whether the field names in the subdocuments of "field" appear to be data. */
static bool
looks_like_map(const McdcFieldStats *field)
{
	int64 subdocument_count = field->values.counts[MCDC_BSON_OBJECT];
	int64 occurrence_count = 0;

	for (const McdcFieldStats *child = field->first_child; child;
		 child = child->next_sibling)
	{
		if (looks_like_map_key(get_field_name(child)))
			return true;
		occurrence_count += child->document_count;
		subdocument_count = Max(subdocument_count, child->document_count);
	}
	return field->overflowed ||
		   (field->child_count > MAX_RECORD_FIELDS &&
			occurrence_count * 4 < subdocument_count * field->child_count);
}

/* A DBRef or a GeoJSON object is a single value, and is never flattened. */
static bool
is_atomic_subdocument(const McdcFieldStats *field)
{
	return has_child(field, "$ref") ||
		   (has_child(field, "type") &&
			(has_child(field, "coordinates") || has_child(field, "geometries")));
}

/* Returns true if "field" has subdocuments whose field names are part of the schema. */
static bool
is_record(const McdcSchemaStats *stats, const McdcFieldStats *field)
{
	return field->child_count > 0 && mcdc_field_is_subdocument(stats, field) &&
		   !looks_like_map(field) && !is_atomic_subdocument(field);
}

/*
 * Appends to "candidates" the fields below "parent" that have no column.  "existing" is
 * the node for "parent" in the trie of existing columns, or NULL.
 */
static List *
find_candidates(List *candidates, const McdcSchemaStats *stats,
				const McdcFieldStats *parent, const McdcTrieNode *existing)
{
	for (const McdcFieldStats *field = parent->first_child; field;
		 field = field->next_sibling)
	{
		const char *name = get_field_name(field);
		const McdcTrieNode *node =
			existing ? mcdc_trie_find_child(existing, name, strlen(name)) : NULL;
		ColumnCandidate *candidate;

		if (node != NULL)
		{
			if (stats->flatten && node->columns == NIL && !looks_like_map(field))
				candidates = find_candidates(candidates, stats, field, node);
			continue;
		}
		if (stats->flatten && is_record(stats, field))
		{
			candidates = find_candidates(candidates, stats, field, NULL);
			continue;
		}

		candidate = palloc0(sizeof(ColumnCandidate));
		candidate->field = field;
		candidate->column.metadata = MCDC_META_NONE;
		candidate->column.field = mcdc_format_path(&field->path);
		if (mcdc_infer_column_type(stats, field, &candidate->column))
			candidates = lappend(candidates, candidate);
	}
	return candidates;
}

static int
compare_frequency(const ListCell *left, const ListCell *right)
{
	const ColumnCandidate *a = lfirst(left);
	const ColumnCandidate *b = lfirst(right);

	if (a->field->document_count != b->field->document_count)
		return a->field->document_count > b->field->document_count ? -1 : 1;
	return strcmp(a->column.field, b->column.field);
}

/* If two fields map to one column name, the field with exactly that name gets it. */
static int
compare_name_priority(const ListCell *left, const ListCell *right)
{
	const ColumnCandidate *a = lfirst(left);
	const ColumnCandidate *b = lfirst(right);
	bool a_is_exact = strcmp(get_field_name(a->field), a->column.name) == 0;
	bool b_is_exact = strcmp(get_field_name(b->field), b->column.name) == 0;

	return a_is_exact != b_is_exact ? b_is_exact - a_is_exact :
									  strcmp(a->column.field, b->column.field);
}

/*
 * Assigns column names to the "max_new_columns" most frequent candidates.  The name of
 * the others stays NULL.
 */
static void
assign_column_names(List *candidates, int max_new_columns, List *unwind_paths,
					const McdcOptions *options, List *used_names)
{
	bool snake_case = mcdc_option_equals(options, MCDC_OPT_COLUMN_NAMES, "snake_case");
	List *chosen = list_copy(candidates);
	ListCell *cell;

	list_sort(chosen, compare_frequency);
	chosen = list_truncate(chosen, max_new_columns);
	foreach(cell, chosen)
	{
		ColumnCandidate *candidate = lfirst(cell);

		candidate->column.name = mcdc_choose_field_column_name(
			unwind_paths, &candidate->field->path, snake_case, NIL);
	}

	list_sort(chosen, compare_name_priority);
	foreach(cell, chosen)
	{
		ColumnCandidate *candidate = lfirst(cell);

		candidate->column.name = mcdc_choose_field_column_name(
			unwind_paths, &candidate->field->path, snake_case, used_names);
		used_names = lappend(used_names, (char *) candidate->column.name);
	}
}

McdcSchema *
mcdc_evolve_schema(const McdcSchema *current, const McdcSchemaStats *stats,
				   const McdcOptions *options, List *used_names)
{
	int max_new_columns = mcdc_get_option_int(options, MCDC_OPT_MAX_COLUMNS);
	McdcSchema *schema = palloc(sizeof(McdcSchema));
	const McdcFieldStats *row_stats = mcdc_get_row_stats(stats);
	McdcTrieNode existing = {0};
	List *candidates;
	ListCell *cell;

	schema->columns = palloc(sizeof(McdcColumn) * (current->ncolumns + max_new_columns +
												   lengthof(metadata_columns)));
	schema->ncolumns = current->ncolumns;
	used_names = list_copy(used_names);
	for (int i = 0; i < current->ncolumns; i++)
	{
		McdcColumn *column = &schema->columns[i];
		McdcPath *path = mcdc_get_column_path(&current->columns[i]);
		const McdcFieldStats *field = path ? mcdc_find_field_stats(stats, path) : NULL;

		*column = current->columns[i];
		used_names = lappend(used_names, (char *) column->name);
		if (path == NULL)
			continue;
		mcdc_trie_insert(&existing, path, true)->columns = list_make1(column);
		max_new_columns--;
		if (field != NULL && !mcdc_column_is_id(column))
			mcdc_widen_column_type(field, column);
	}
	if (max_new_columns <= 0 || row_stats == NULL)
		return schema;
	candidates = find_candidates(NIL, stats, row_stats,
								 mcdc_trie_insert(&existing, &row_stats->path, true));
	assign_column_names(candidates, max_new_columns, stats->unwind_paths, options,
						used_names);
	foreach(cell, candidates)
	{
		const ColumnCandidate *candidate = lfirst(cell);

		if (candidate->column.name != NULL)
			schema->columns[schema->ncolumns++] = candidate->column;
	}
	return schema;
}

/* Appends the index column of each level of "unwind_paths" to "schema". */
static void
add_index_columns(McdcSchema *schema, List *unwind_paths, const McdcOptions *options)
{
	bool snake_case = mcdc_option_equals(options, MCDC_OPT_COLUMN_NAMES, "snake_case");
	List *used_names = NIL;

	for (int level = 0; level < list_length(unwind_paths); level++)
	{
		const char *preferred = psprintf(
			"%s_index", mcdc_format_array_name(unwind_paths, level, snake_case));
		char *name =
			mcdc_choose_column_name(&(McdcPath){1, &preferred}, false, used_names);

		used_names = lappend(used_names, name);
		schema->columns[schema->ncolumns++] =
			(McdcColumn){.name = name,
						 .type = INT4OID,
						 .metadata = MCDC_META_ARRAY_INDEX,
						 .field = mcdc_format_path(list_nth(unwind_paths, level))};
	}
}

McdcSchema *
mcdc_infer_schema(const McdcSchemaStats *stats, const McdcOptions *options)
{
	McdcColumn keys[1 + MCDC_MAX_UNWIND_DEPTH] = {
		{.name = "_id", .metadata = MCDC_META_NONE, .field = "_id"}};
	McdcSchema key_schema = {keys, 1};
	List *metadata =
		list_delete_int(mcdc_parse_metadata_list(options), MCDC_META_EXTRA);
	McdcSchema *schema;
	ListCell *cell;

	if (stats->unwind_paths != NIL)
		metadata = list_delete_int(metadata, MCDC_META_DOCUMENT);
	mcdc_infer_key_type(stats->id_types, options, &keys[0]);
	add_index_columns(&key_schema, stats->unwind_paths, options);
	schema = mcdc_evolve_schema(&key_schema, stats, options, NIL);
	foreach(cell, lappend_int(metadata, MCDC_META_EXTRA))
		schema->columns[schema->ncolumns++] = metadata_columns[lfirst_int(cell)];
	for (int i = 0; i < schema->ncolumns; i++)
	{
		schema->columns[i].attnum = (AttrNumber) (i + 1);
		schema->columns[i].typmod = -1;
	}
	return schema;
}

bool
mcdc_column_name_matches(const char *column_name, const McdcPath *path,
						 const McdcOptions *options)
{
	List *unwind_paths =
		mcdc_parse_unwind_paths(mcdc_get_option_text(options, MCDC_OPT_UNWIND_PATHS));

	return strcmp(column_name,
				  mcdc_choose_field_column_name(unwind_paths, path, false, NIL)) == 0 ||
		   (mcdc_option_equals(options, MCDC_OPT_COLUMN_NAMES, "snake_case") &&
			strcmp(column_name,
				   mcdc_choose_field_column_name(unwind_paths, path, true, NIL)) == 0);
}

/* Returns true if a column of "schema" stores "path", a part of it or an ancestor. */
static bool
overlaps_column(const McdcSchema *schema, const McdcPath *path)
{
	for (int i = 0; i < schema->ncolumns; i++)
	{
		const McdcPath *other = mcdc_get_column_path(&schema->columns[i]);

		if (other != NULL &&
			(mcdc_path_starts_with(path, other) || mcdc_path_starts_with(other, path)))
			return true;
	}
	return false;
}

static const McdcFieldStats *
find_unmapped_descendant(const McdcSchema *current, const McdcFieldStats *parent,
						 const McdcOptions *options, const char *column_name)
{
	const McdcFieldStats *found = NULL;

	for (const McdcFieldStats *field = parent->first_child;
		 field != NULL && found == NULL; field = field->next_sibling)
	{
		if (mcdc_column_name_matches(column_name, &field->path, options) &&
			!overlaps_column(current, &field->path))
			return field;
		found = find_unmapped_descendant(current, field, options, column_name);
	}
	return found;
}

const McdcFieldStats *
mcdc_find_unmapped_field(const McdcSchema *current, const McdcSchemaStats *stats,
						 const McdcOptions *options, const char *column_name)
{
	const McdcFieldStats *row_stats = mcdc_get_row_stats(stats);

	return row_stats ?
			   find_unmapped_descendant(current, row_stats, options, column_name) :
			   NULL;
}

/* Returns true if most values of "field" are arrays, and most of those have
 * subdocuments. */
static bool
is_subdocument_array(const McdcFieldStats *field)
{
	int64 uninformative_count =
		field->values.counts[MCDC_BSON_NULL] + field->arrays.counts[MCDC_BSON_NULL];

	return field->subdocument_array_count * 2 >
		   field->document_count - uninformative_count;
}

/* Returns true if "path" is read by a column of "schema" that cannot hold subdocuments.
 */
static bool
has_scalar_column(const McdcSchema *schema, const McdcPath *path)
{
	for (int i = 0; i < schema->ncolumns; i++)
	{
		const McdcPath *other = mcdc_get_column_path(&schema->columns[i]);

		if (other != NULL && schema->columns[i].type != JSONBOID &&
			mcdc_path_starts_with(path, other))
			return true;
	}
	return false;
}

/* Appends to "arrays" the McdcFieldStats below "parent" that deserve a child table. */
static List *
find_arrays(List *arrays, const McdcSchema *schema, const McdcSchemaStats *stats,
			const McdcFieldStats *parent)
{
	for (const McdcFieldStats *field = parent->first_child; field;
		 field = field->next_sibling)
	{
		if (looks_like_map_key(get_field_name(field)) ||
			strcmp(field->path.components[0], "_id") == 0 ||
			field->path.component_count == MCDC_MAX_INFERRED_DEPTH)
			continue;
		if (is_record(stats, field))
			arrays = find_arrays(arrays, schema, stats, field);
		else if (is_subdocument_array(field) &&
				 !has_scalar_column(schema, &field->path))
			arrays = lappend(arrays, unconstify(McdcFieldStats *, field));
	}
	return arrays;
}

static int
compare_array_frequency(const ListCell *left, const ListCell *right)
{
	const McdcFieldStats *a = lfirst(left);
	const McdcFieldStats *b = lfirst(right);

	if (a->subdocument_array_count != b->subdocument_array_count)
		return a->subdocument_array_count > b->subdocument_array_count ? -1 : 1;
	return strcmp(mcdc_format_path(&a->path), mcdc_format_path(&b->path));
}

bool
mcdc_may_have_child_tables(const McdcOptions *options)
{
	return list_length(mcdc_get_option_list(options, MCDC_OPT_UNWIND_PATHS)) <
		   mcdc_get_option_int(options, MCDC_OPT_MAX_UNWIND_DEPTH);
}

List *
mcdc_infer_child_options(const McdcSchema *schema, const McdcSchemaStats *stats,
						 const McdcOptions *options)
{
	const McdcFieldStats *row_stats = mcdc_get_row_stats(stats);
	List *children;
	ListCell *cell;

	if (row_stats == NULL || !mcdc_may_have_child_tables(options))
		return NIL;
	children = find_arrays(NIL, schema, stats, row_stats);
	list_sort(children, compare_array_frequency);
	foreach(cell, children)
	{
		const McdcFieldStats *array = lfirst(cell);
		McdcOptions *child_options = palloc(sizeof(McdcOptions));

		*child_options = *options;
		child_options->values[MCDC_OPT_UNWIND_PATHS] = mcdc_append_unwind_path(
			options->values[MCDC_OPT_UNWIND_PATHS], &array->path);
		lfirst(cell) = child_options;
	}
	return children;
}

char *
mcdc_format_child_table_name(const char *parent_name, const McdcOptions *child_options)
{
	List *paths = mcdc_parse_unwind_paths(
		mcdc_get_option_text(child_options, MCDC_OPT_UNWIND_PATHS));

	return psprintf(
		"%s__%s", parent_name,
		mcdc_format_array_name(
			paths, list_length(paths) - 1,
			mcdc_option_equals(child_options, MCDC_OPT_COLUMN_NAMES, "snake_case")));
}
