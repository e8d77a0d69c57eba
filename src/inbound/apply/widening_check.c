/*
 * widening_check.c
 *		Tests keys and numbers against the types of their columns, before a write.
 */
#include "postgres.h"

#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "document/raw_bson.h"
#include "inbound/apply/widening_check.h"
#include "inbound/ddl/widening.h"
#include "schema/type_inference.h"

/* A column whose numbers may be unable to wait in the extra column. */
typedef struct CheckedColumn
{
	const char *field;
	const McdcPath *path;
	AttrNumber attnum;
	int mapping_index;
	Oid wider_type;
	bool rejects_null;
	McdcDecoder *decoder;
	McdcDecoder *wider_decoder;
	const McdcValueConverter *converter;
	McdcUnwinder *unwinder; /* NULL unless the target is a child table */
} CheckedColumn;

/* The cached CheckedColumns of a target. */
typedef struct McdcCheckedColumns
{
	MemoryContext context;
	McdcDependencies dependencies;
	const char *mapping_signature;
	List *columns;
} McdcCheckedColumns;

/* Returns the type that "type" can be widened to, or InvalidOid. */
static Oid
get_wider_type(Oid type)
{
	if (type == INT8OID || type == FLOAT8OID)
		return NUMERICOID;
	return type == INT8ARRAYOID || type == FLOAT8ARRAYOID ? NUMERICARRAYOID :
															InvalidOid;
}

/*
 * Returns the names, as Strings, of the columns of "relid" and its partitions in which
 * NULL can violate a constraint.  A generated column may have constraints of its own.
 */
static List *
list_constrained_columns(Oid relid)
{
	List *rows = mcdc_spi_query(
		"SELECT DISTINCT attname FROM pg_attribute"
		" JOIN (SELECT $1 UNION SELECT relid FROM pg_partition_tree($1)) t (id) ON attrelid = id"
		" WHERE attnum > 0 AND (attnotnull OR EXISTS (SELECT FROM pg_depend d"
		"  LEFT JOIN pg_constraint k ON classid = k.tableoid AND objid = k.oid"
		"  LEFT JOIN pg_index ON indexrelid ="
		"   CASE classid WHEN 'pg_class'::regclass THEN objid ELSE conindid END"
		"  WHERE refclassid = 'pg_class'::regclass AND refobjid = id AND refobjsubid = attnum"
		"  AND (contype = 'c' OR indnullsnotdistinct OR indisunique AND indexprs IS NOT NULL"
		"   OR classid = 'pg_attrdef'::regclass AND deptype = 'n')))",
		relid);
	ListCell *cell;

	foreach(cell, rows)
		lfirst(cell) = makeString(mcdc_spi_get_text(lfirst(cell), 0));
	return rows;
}

static List *
build_checked_columns(const McdcTarget *target, const McdcColumnMapping *mapping)
{
	List *constrained_names = list_constrained_columns(target->relid);
	List *columns = NIL;

	for (int i = 0; i < mapping->ncolumns; i++)
	{
		const McdcColumn *column = &mapping->columns[i];
		Oid wider_type = get_wider_type(column->type);
		bool rejects_null =
			list_member(constrained_names, makeString(pstrdup(column->name)));
		CheckedColumn *checked;

		if (!OidIsValid(wider_type) || column->metadata != MCDC_META_NONE ||
			mcdc_column_is_id(column) ||
			(!rejects_null && mcdc_target_can_resync(target)))
			continue;
		checked = palloc(sizeof(CheckedColumn));
		*checked = (CheckedColumn){
			.field = pstrdup(column->field),
			.path = mcdc_parse_path(pstrdup(column->field)),
			.attnum = column->attnum,
			.mapping_index = i,
			.wider_type = wider_type,
			.rejects_null = rejects_null,
			.decoder = mcdc_decoder_create(column->type, -1, MCDC_BSON_NONE),
			.wider_decoder = mcdc_decoder_create(wider_type, -1, MCDC_BSON_NONE),
			.converter =
				mcdc_get_value_converter(column->type, wider_type, MCDC_BSON_NONE)};

		if (target->config.unwind_paths != NIL)
			checked->unwinder = mcdc_unwinder_create(target->config.unwind_paths, NULL);

		/* find_column_for_document() can skip the columns at the end of the list. */
		columns = rejects_null ? lcons(checked, columns) : lappend(columns, checked);
	}
	return columns;
}

static List *
get_checked_columns(McdcTarget *target, const McdcColumnMapping *mapping)
{
	McdcCheckedColumns *cache = target->cache.checked_columns;
	MemoryContext context;
	MemoryContext old_context;
	ListCell *cell;

	if (cache != NULL && mcdc_dependencies_are_valid(&cache->dependencies) &&
		strcmp(cache->mapping_signature, mapping->signature) == 0)
		return cache->columns;

	/* The context is reparented only on success, so that an error does not leak it. */
	context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB widening check",
									ALLOCSET_SMALL_SIZES);
	old_context = MemoryContextSwitchTo(context);
	cache = palloc(sizeof(McdcCheckedColumns));
	*cache = (McdcCheckedColumns){.context = context,
								  .mapping_signature = pstrdup(mapping->signature)};
	mcdc_init_dependencies(&cache->dependencies);
	foreach(cell, find_all_inheritors(target->relid, AccessShareLock, NULL))
		mcdc_depend_on_relation(&cache->dependencies, lfirst_oid(cell));
	cache->columns = build_checked_columns(target, mapping);
	MemoryContextSwitchTo(old_context);

	MemoryContextSetParent(context, GetMemoryChunkContext(target));
	if (target->cache.checked_columns != NULL)
		MemoryContextDelete(target->cache.checked_columns->context);
	target->cache.checked_columns = cache;
	return cache->columns;
}

McdcWideningCheck
mcdc_begin_widening_check(McdcTarget *target)
{
	McdcWideningCheck check = {.target = target};
	const McdcWideningRow *widening;
	const McdcColumn *key;

	if (!mcdc_target_is_inferred(target))
		return check;
	check.mapping = mcdc_get_column_mapping(target);
	key = mcdc_get_mapped_id_column(check.mapping);
	check.can_widen_key = !mcdc_id_type_is_text(key->type);
	if (!check.can_widen_key && target->key_widening_id != 0 &&
		(widening = mcdc_catalog_get_widening(target->key_widening_id)) != NULL &&
		widening->phase == MCDC_WIDENING_REPLACING && widening->old_type == key->type)
		check.key_converter = mcdc_get_value_converter(
			key->type, widening->new_type, mcdc_parse_bson_type(key->bson_type));
	if (!mcdc_option_equals(target->config.options, MCDC_OPT_SCHEMA_INFERENCE_STRATEGY,
							"static"))
		check.columns = get_checked_columns(target, check.mapping);
	return check;
}

/* Returns true if the _id column, or its replacement, cannot store the key of "change".
 */
static bool
has_incompatible_key(const McdcWideningCheck *check, const McdcChange *change)
{
	Datum key;

	if ((!check->can_widen_key && check->key_converter == NULL) ||
		!mcdc_change_has_complete_document(change))
		return false;
	return !mcdc_try_decode_id(check->mapping->id_decoder, &change->id, &key) ||
		   (check->key_converter != NULL &&
			!mcdc_try_convert_value(check->key_converter, key, &key));
}

/* Returns false if no value in "doc", at any depth, is a decimal. */
static bool
may_contain_decimal(McdcDoc doc)
{
	return memchr(doc, BSON_TYPE_DECIMAL128, mcdc_doc_size(doc)) != NULL;
}

/* Returns true if "value" is a decimal, or an array that has one as an element. */
static bool
has_decimal(const bson_value_t *value)
{
	McdcBsonIter iter;
	McdcField element;

	if (value->value_type != BSON_TYPE_ARRAY)
		return value->value_type == BSON_TYPE_DECIMAL128;
	iter = mcdc_iterate_fields(mcdc_value_get_document(value));
	while (mcdc_next_field(&iter, &element))
		if (element.value.value_type == BSON_TYPE_DECIMAL128)
			return true;
	return false;
}

/* Returns true if the value of "column" in "doc", stored in *value, must not be
 * written. */
static bool
row_needs_widening(const McdcWideningCheck *check, const CheckedColumn *column,
				   McdcDoc doc, bson_value_t *value)
{
	bool needs_exact_form;
	bool is_stored;
	bool isnull;
	Datum stored;
	Datum wider;

	if (!mcdc_path_find(doc, column->path, value))
		return false;
	needs_exact_form = !mcdc_target_can_resync(check->target) && has_decimal(value);
	if (!needs_exact_form && !column->rejects_null)
		return false;
	is_stored = mcdc_decode_value(column->decoder, value, &stored, &isnull) !=
				MCDC_DECODE_MISMATCH;
	if ((is_stored && !needs_exact_form) ||
		mcdc_decode_value(column->wider_decoder, value, &wider, &isnull) ==
			MCDC_DECODE_MISMATCH)
		return false;
	if (!is_stored)
		return column->rejects_null;
	return !mcdc_try_convert_value(column->converter, stored, &stored) ||
		   !datum_image_eq(stored, wider, false, -1);
}

/* Calls row_needs_widening() for each row of "doc", until it returns true. */
static bool
value_needs_widening(const McdcWideningCheck *check, const CheckedColumn *column,
					 McdcDoc doc, bson_value_t *value)
{
	const McdcUnwoundDoc *unwound;

	if (column->unwinder == NULL)
		return row_needs_widening(check, column, doc, value);
	mcdc_unwinder_start(column->unwinder, doc);
	while ((unwound = mcdc_unwinder_next(column->unwinder)) != NULL)
		if (row_needs_widening(check, column, unwound->doc, value))
			return true;
	return false;
}

/* Returns a column that must be widened for "doc", or NULL.  Sets *value to its
 * value. */
static const CheckedColumn *
find_column_for_document(const McdcWideningCheck *check, McdcDoc doc,
						 bson_value_t *value)
{
	bool may_have_decimal = may_contain_decimal(doc);
	ListCell *cell;

	foreach(cell, check->columns)
	{
		const CheckedColumn *column = lfirst(cell);

		if (!column->rejects_null && !may_have_decimal)
			break;

		/* Applying the mask copies the document, so it is done last. */
		if (value_needs_widening(check, column, doc, value) &&
			value_needs_widening(check, column,
								 mcdc_apply_field_mask(&check->mapping->mask, doc),
								 value))
			return column;
	}
	return NULL;
}

/* Calls find_column_for_document() for each document of "change", until one has a
 * column. */
static const CheckedColumn *
find_checked_column(const McdcWideningCheck *check, const McdcChange *change,
					bson_value_t *value)
{
	const CheckedColumn *column;

	if (check->columns == NIL || change->doc == NULL)
		return NULL;
	column = find_column_for_document(check, change->doc, value);
	for (int i = 0; column == NULL && i < list_length(change->duplicates); i++)
		column =
			find_column_for_document(check, list_nth(change->duplicates, i), value);
	return column;
}

bool
mcdc_change_needs_widening(const McdcWideningCheck *check, const McdcChange *change)
{
	bson_value_t unused;

	return has_incompatible_key(check, change) ||
		   find_checked_column(check, change, &unused) != NULL;
}

bool
mcdc_patch_may_need_widening(const McdcWideningCheck *check, const McdcChange *change,
							 const McdcPatchedRow *patched)
{
	ListCell *cell;
	ListCell *diff_cell;

	foreach(cell, check->columns)
	{
		const CheckedColumn *column = lfirst(cell);

		if (column->rejects_null && patched->extra_is_affected &&
			patched->row.nulls[column->attnum - 1])
			return true;
		if (!patched->affected[column->mapping_index] ||
			mcdc_target_can_resync(check->target))
			continue;
		foreach(diff_cell, change->diffs)
			if (may_contain_decimal(lfirst(diff_cell)))
				return true;
	}
	return false;
}

/* Starts to widen _id for all of "changes" at once.  Returns the widening's ID. */
static int32
start_key_widening(const McdcWideningCheck *check, List *changes)
{
	McdcColumn key = *mcdc_get_mapped_id_column(check->mapping);
	McdcBsonTypeSet id_types = 0;
	ListCell *cell;

	/* The key is widened again after its current type change. */
	if (check->key_converter != NULL)
		return check->target->key_widening_id;
	foreach(cell, changes)
		if (has_incompatible_key(check, lfirst(cell)))
			id_types |= mcdc_get_id_types(&((McdcChange *) lfirst(cell))->id,
										  key.transforms.legacy_uuid_type);
	mcdc_widen_key_type(id_types, &key);
	return mcdc_start_widening(check->target, &key);
}

static int32
start_column_widening(McdcTarget *target, const CheckedColumn *column,
					  const bson_value_t *value)
{
	return mcdc_start_widening(
		target,
		&(McdcColumn){.field = column->field,
					  .type = column->wider_type,
					  .bson_type = mcdc_get_bson_type_name(
						  has_decimal(value) ? MCDC_BSON_DECIMAL : MCDC_BSON_NUMBER)});
}

List *
mcdc_start_required_widenings(McdcTarget *target, List *changes)
{
	McdcWideningCheck check = mcdc_begin_widening_check(target);
	const CheckedColumn *last_column = NULL;
	int32 column_widening_id = 0;
	int32 key_widening_id = 0;
	List *widening_ids = NIL;
	ListCell *cell;

	foreach(cell, changes)
		if (mcdc_change_needs_widening(&check, lfirst(cell)))
			break;
	if (cell == NULL)
		return NIL;

	foreach(cell, changes)
	{
		const CheckedColumn *column;
		bson_value_t value;
		int32 widening_id = 0;

		/* Starting a widening can accept invalidations, which free the mapping. */
		check.mapping = mcdc_get_column_mapping(target);
		if (has_incompatible_key(&check, lfirst(cell)))
		{
			if (key_widening_id == 0)
				key_widening_id = start_key_widening(&check, changes);
			widening_id = key_widening_id;
		}
		else if ((column = find_checked_column(&check, lfirst(cell), &value)) != NULL)
		{
			if (column != last_column)
				column_widening_id = start_column_widening(target, column, &value);
			last_column = column;
			widening_id = column_widening_id;
		}
		widening_ids = lappend_int(widening_ids, widening_id);
	}
	return widening_ids;
}
