/*
 * field_stats.c
 *		Counts fields and their types.
 *
 * The "columns" list of each trie node has one element: the node's McdcFieldStats.
 */
#include "postgres.h"

#include "convert/decode/document_id.h"
#include "document/number.h"
#include "document/scalar_text.h"
#include "schema/field_stats.h"
#include "schema/transform_options.h"

/*
 * Field names that are data, such as the keys of a map, are unbounded in number.
 * Fields beyond these limits get no column and are stored in "_extra".
 */
#define MAX_FIELDS 10000
#define MAX_SUBDOCUMENT_FIELDS 1000

McdcBsonFamily
mcdc_get_bson_family(const McdcSchemaStats *stats, McdcBsonType type)
{
	McdcBsonFamily family;

	switch (type)
	{
		case MCDC_BSON_NONE:
		case MCDC_BSON_NULL:
		case MCDC_BSON_UNDEFINED:
			return MCDC_BSON_FAMILY_NONE;
		case MCDC_BSON_STRING:
		case MCDC_BSON_SYMBOL:
		case MCDC_BSON_JAVASCRIPT:
		case MCDC_BSON_REGEX:
		case MCDC_BSON_OBJECT_ID:
			return MCDC_BSON_FAMILY_TEXT;
		case MCDC_BSON_BOOL:
			family = MCDC_BSON_FAMILY_BOOLEAN;
			break;
		case MCDC_BSON_DATE:
		case MCDC_BSON_TIMESTAMP:
			family = MCDC_BSON_FAMILY_TIME;
			break;
		case MCDC_BSON_BINARY:
			family = MCDC_BSON_FAMILY_BINARY;
			break;
		case MCDC_BSON_UUID:
		case MCDC_BSON_JAVA_UUID:
		case MCDC_BSON_CSHARP_UUID:
		case MCDC_BSON_PYTHON_UUID:
			family = MCDC_BSON_FAMILY_UUID;
			break;
		default:
			if (!mcdc_bson_type_is_number(type))
				return MCDC_BSON_FAMILY_JSON;
			family = MCDC_BSON_FAMILY_NUMBER;
			break;
	}
	return stats->primitive_as_string ? MCDC_BSON_FAMILY_TEXT : family;
}

McdcBsonTypeSet
mcdc_get_id_types(const bson_value_t *id, McdcBsonType legacy_uuid_type)
{
	McdcBsonType type = mcdc_get_normalized_id_type(id);
	Timestamp timestamp;

	if (type == MCDC_BSON_BINARY)
		type = mcdc_classify_value(id, legacy_uuid_type);
	if (type == MCDC_BSON_DOUBLE && id->value_type == BSON_TYPE_DECIMAL128)
		type = MCDC_BSON_DECIMAL;

	/*
	 * A date outside the timestamp range needs a text column, so report a mix of types,
	 * which has that effect.
	 */
	if (type == MCDC_BSON_DATE &&
		!mcdc_millis_to_timestamp(id->value.v_datetime, &timestamp))
		return MCDC_TYPE_BIT(type) | MCDC_TYPE_BIT(MCDC_BSON_MAX_KEY);
	return MCDC_TYPE_BIT(type);
}

McdcSchemaStats *
mcdc_create_schema_stats(const McdcOptions *options)
{
	McdcSchemaStats *stats = palloc0(sizeof(McdcSchemaStats));

	stats->context = CurrentMemoryContext;
	stats->root = palloc0(sizeof(McdcFieldStats));
	stats->trie.columns = list_make1(stats->root);
	stats->flatten = mcdc_get_option_bool(options, MCDC_OPT_FLATTEN_NESTED_COLUMNS);
	stats->unwind_paths =
		mcdc_parse_unwind_paths(mcdc_get_option_text(options, MCDC_OPT_UNWIND_PATHS));
	if (stats->unwind_paths != NIL)
		stats->unwinder = mcdc_unwinder_create(stats->unwind_paths, NULL);
	stats->counts_subdocuments =
		stats->flatten || stats->unwinder != NULL ||
		mcdc_get_option_int(options, MCDC_OPT_MAX_UNWIND_DEPTH) > 0;
	stats->primitive_as_string =
		mcdc_get_option_bool(options, MCDC_OPT_PRIMITIVE_AS_STRING);
	if (!stats->primitive_as_string)
		stats->legacy_uuid_type = mcdc_get_legacy_uuid_type(options);
	return stats;
}

static inline McdcFieldStats *
get_node_stats(const McdcTrieNode *node)
{
	return linitial(node->columns);
}

/* Adds a child named "name" after "previous", or as the first if that is NULL. */
static McdcTrieNode *
add_field(McdcSchemaStats *stats, McdcTrieNode *parent_node, McdcFieldStats *previous,
		  const char *name)
{
	MemoryContext old_context = MemoryContextSwitchTo(stats->context);
	McdcFieldStats *parent = get_node_stats(parent_node);
	McdcFieldStats *field = palloc0(sizeof(McdcFieldStats));
	McdcFieldStats **next_pointer =
		previous ? &previous->next_sibling : &parent->first_child;
	int depth = parent->path.component_count;
	McdcTrieNode *node;

	field->path = (McdcPath){depth + 1, palloc(sizeof(char *) * (depth + 1))};
	for (int i = 0; i < depth; i++)
		field->path.components[i] = parent->path.components[i];
	field->path.components[depth] = pstrdup(name);
	field->next_sibling = *next_pointer;
	*next_pointer = field;
	parent->child_count++;
	stats->field_count++;

	node = mcdc_trie_insert(parent_node, &(McdcPath){1, &field->path.components[depth]},
							true);
	node->columns = list_make1(field);
	MemoryContextSwitchTo(old_context);
	return node;
}

static inline bool
exceeds_double(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_INT64 &&
		   (value->value.v_int64 > MCDC_MAX_SAFE_INTEGER ||
			value->value.v_int64 < -MCDC_MAX_SAFE_INTEGER);
}

/* Returns the type that represents the different types "a" and "b" of "family". */
static McdcBsonType
get_common_type(McdcBsonFamily family, McdcBsonType a, McdcBsonType b)
{
	if (mcdc_bson_type_is_number(a) && mcdc_bson_type_is_number(b))
	{
		if (a == MCDC_BSON_DECIMAL || b == MCDC_BSON_DECIMAL)
			return MCDC_BSON_DECIMAL;
		return a == MCDC_BSON_DOUBLE || b == MCDC_BSON_DOUBLE ? MCDC_BSON_DOUBLE :
																MCDC_BSON_LONG;
	}
	if (family == MCDC_BSON_FAMILY_UUID)
		return MCDC_BSON_UUID;
	return family == MCDC_BSON_FAMILY_TIME ? MCDC_BSON_DATE : MCDC_BSON_STRING;
}

/*
 * Counts "array" in "arrays" and returns true if its elements are scalars of one
 * family.  Otherwise returns false.
 */
static bool
count_array(const McdcSchemaStats *stats, McdcTypeHistogram *arrays, McdcDoc array)
{
	McdcBsonType common = MCDC_BSON_NULL;
	McdcBsonIter iter = mcdc_iterate_fields(array);
	McdcField element;
	bool has_large_integer = false;

	while (mcdc_next_field(&iter, &element))
	{
		McdcBsonType type =
			mcdc_classify_value(&element.value, stats->legacy_uuid_type);
		McdcBsonFamily family = mcdc_get_bson_family(stats, type);

		has_large_integer |= exceeds_double(&element.value);
		if (family == MCDC_BSON_FAMILY_NONE || type == common)
			continue;
		if (family == MCDC_BSON_FAMILY_JSON ||
			(common != MCDC_BSON_NULL && family != mcdc_get_bson_family(stats, common)))
			return false;
		common =
			common == MCDC_BSON_NULL ? type : get_common_type(family, common, type);
	}
	arrays->counts[common]++;
	arrays->exceeds_double |= has_large_integer;
	return true;
}

static bool
has_subdocument(McdcDoc array)
{
	McdcField element;

	for (McdcBsonIter iter = mcdc_iterate_fields(array);
		 mcdc_next_field(&iter, &element);)
		if (element.value.value_type == BSON_TYPE_DOCUMENT)
			return true;
	return false;
}

static void
count_fields(McdcSchemaStats *stats, McdcTrieNode *parent_node, McdcDoc doc)
{
	McdcFieldStats *parent = get_node_stats(parent_node);
	McdcFieldStats *previous = NULL;
	McdcTrieNode **predicted = &parent_node->predicted_first_child;
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField item;

	while (mcdc_next_field(&iter, &item))
	{
		McdcTrieNode *node = mcdc_trie_find_next_child(parent_node, &item, &predicted);
		McdcBsonType type = mcdc_classify_value(&item.value, stats->legacy_uuid_type);
		McdcFieldStats *field;

		if (node == NULL)
		{
			if (stats->field_count >= MAX_FIELDS ||
				(parent != stats->root &&
				 parent->child_count >= MAX_SUBDOCUMENT_FIELDS))
			{
				parent->overflowed = true;
				continue;
			}
			node = add_field(stats, parent_node, previous, item.name);
		}

		/* Of duplicate field names, a column reads only the first. */
		if (node->last_seen_row == (uint64) stats->root->document_count)
			continue;
		node->last_seen_row = stats->root->document_count;
		previous = field = get_node_stats(node);
		field->document_count++;

		if (item.value.value_type == BSON_TYPE_ARRAY &&
			count_array(stats, &field->arrays, item.value.value.v_doc.data))
			continue;
		field->values.counts[type]++;
		field->values.exceeds_double |= exceeds_double(&item.value);
		if (item.value.value_type == BSON_TYPE_ARRAY)
			field->subdocument_array_count +=
				has_subdocument(item.value.value.v_doc.data);
		if (item.value.value_type == BSON_TYPE_DOCUMENT && stats->counts_subdocuments &&
			field->path.component_count < MCDC_MAX_INFERRED_DEPTH)
			count_fields(stats, node, item.value.value.v_doc.data);
	}
}

void
mcdc_add_document_stats(McdcSchemaStats *stats, McdcDoc doc)
{
	bson_value_t id;

	if (mcdc_find_field(doc, "_id", &id))
		stats->id_types |= mcdc_get_id_types(&id, stats->legacy_uuid_type);
	stats->root->document_count++;
	count_fields(stats, &stats->trie, doc);
}

const McdcFieldStats *
mcdc_find_field_stats(const McdcSchemaStats *stats, const McdcPath *path)
{
	const McdcTrieNode *node = &stats->trie;

	for (int i = 0; node != NULL && i < path->component_count; i++)
		node = mcdc_trie_find_child(node, path->components[i],
									strlen(path->components[i]));
	return node ? get_node_stats(node) : NULL;
}

void
mcdc_add_source_document_stats(McdcSchemaStats *stats, McdcDoc doc)
{
	const McdcUnwoundDoc *unwound;
	bson_value_t id;

	if (stats->unwinder == NULL)
	{
		mcdc_add_document_stats(stats, doc);
		return;
	}

	/* The type of the key must not depend on which documents have elements. */
	if (mcdc_find_field(doc, "_id", &id))
		stats->id_types |= mcdc_get_id_types(&id, stats->legacy_uuid_type);
	mcdc_unwinder_start(stats->unwinder, doc);
	while ((unwound = mcdc_unwinder_next(stats->unwinder)) != NULL)
		mcdc_add_document_stats(stats, unwound->doc);
}

const McdcFieldStats *
mcdc_get_row_stats(const McdcSchemaStats *stats)
{
	return stats->unwind_paths ?
			   mcdc_find_field_stats(stats, llast(stats->unwind_paths)) :
			   stats->root;
}
