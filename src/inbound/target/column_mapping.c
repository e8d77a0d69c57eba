/*
 * column_mapping.c
 *		Matches the declared or inferred columns of a sync with those of its table.
 *
 * Values are decoded directly to the types of the table's columns, so those types
 * determine what is a type mismatch.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_am_d.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/typcache.h"

#include "base/compat.h"
#include "convert/json/json.h"
#include "inbound/target/column_mapping.h"
#include "schema/foreign_table.h"
#include "schema/list_option.h"
#include "schema/sample.h"
#include "schema/transform_options.h"
#include "sync/catalog/sync_columns.h"
#include "sync/spi/spi_util.h"

/*
 * Prepends a column "name" of "type" for "metadata" to "columns", unless there is one
 * for that metadata already.  With "match_name", an existing column must also have that
 * name.
 */
static List *
add_metadata_column(List *columns, const char *name, Oid type, McdcMetadata metadata,
					bool match_name)
{
	McdcColumn *column;
	ListCell *cell;

	foreach(cell, columns)
	{
		column = lfirst(cell);
		if (column->metadata == metadata &&
			(!match_name || strcmp(column->name, name) == 0))
			return columns;
		if (strcmp(column->name, name) == 0)
			ereport(
				ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
				errmsg(
					"column name \"%s\" is reserved for a metadata column of the sync",
					name),
				errhint(
					"Rename the source's column, and give it the option \"field\"."));
	}
	column = palloc(sizeof(McdcColumn));
	*column =
		(McdcColumn){.name = name, .type = type, .typmod = -1, .metadata = metadata};
	return lcons(column, columns);
}

List *
mcdc_build_target_columns(const McdcSelector *selector, const McdcApplyMode *mode,
						  const McdcColumn *source_columns, int source_count)
{
	List *columns = NIL;

	for (int i = 0; i < source_count; i++)
		columns = lappend(columns, unconstify(McdcColumn *, &source_columns[i]));
	if (selector->collection.is_pattern)
		columns = add_metadata_column(columns, "_collection_name", TEXTOID,
									  MCDC_META_COLLECTION_NAME, false);
	if (selector->database.is_pattern)
		columns = add_metadata_column(columns, "_database_name", TEXTOID,
									  MCDC_META_DATABASE_NAME, false);
	if (mode->has_changelog_columns)
	{
		columns = add_metadata_column(columns, "_row_kind", TEXTOID, MCDC_META_ROW_KIND,
									  true);
		columns = add_metadata_column(columns, "_op_ts", TIMESTAMPTZOID,
									  MCDC_META_OP_TS, true);
	}
	return columns;
}

/* Converts "rows", a List of McdcSyncColumnRows, to columns without types. */
static McdcColumn *
build_columns_from_rows(List *rows, int *column_count)
{
	McdcColumn *columns = palloc(list_length(rows) * sizeof(McdcColumn));

	for (*column_count = 0; *column_count < list_length(rows); ++*column_count)
	{
		const McdcSyncColumnRow *row = list_nth(rows, *column_count);
		McdcOptions options = {.values[MCDC_OPT_METADATA] = row->metadata};

		columns[*column_count] = (McdcColumn){
			.name = row->name,
			.field = row->field,
			.bson_type = row->bson_type,
			.metadata = mcdc_get_option_keyword(&options, MCDC_OPT_METADATA)};
	}
	return columns;
}

static McdcColumn *
load_inferred_columns(const McdcTarget *target, int *column_count)
{
	return build_columns_from_rows(mcdc_catalog_list_columns(target->id), column_count);
}

McdcColumn *
mcdc_take_former_columns(Oid relid, int *column_count)
{
	return build_columns_from_rows(mcdc_catalog_take_former_columns(relid),
								   column_count);
}

static void
invalidate_mapping(McdcTarget *target)
{
	if (target->cache.mapping != NULL)
		target->cache.mapping->dependencies = (McdcDependencies){};
}

void
mcdc_save_inferred_columns(McdcTarget *target, const McdcColumn *columns,
						   int column_count)
{
	mcdc_catalog_delete_columns(target->id);
	for (int i = 0; i < column_count; i++)
		mcdc_catalog_insert_column(
			target->id, i,
			&(McdcSyncColumnRow){.name = columns[i].name,
								 .field = columns[i].field,
								 .bson_type = columns[i].bson_type,
								 .metadata = mcdc_get_keyword_name(
									 MCDC_OPT_METADATA, columns[i].metadata)});
	invalidate_mapping(target);
}

static McdcColumn *
load_declared_columns(const McdcTarget *target, int *column_count)
{
	Relation relation = table_open(target->source_relid, AccessShareLock);
	McdcForeignTable *source = mcdc_load_foreign_table(relation);
	bool has_id = false;

	table_close(relation, AccessShareLock);
	for (int i = 0; i < source->ncolumns; i++)
		has_id |= mcdc_column_is_id(&source->columns[i]);
	if (!has_id)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("foreign table %s has no column for _id",
					   mcdc_get_qualified_name(target->source_relid)),
				errdetail("A sync finds the row of a changed document by its _id."),
				errhint("ALTER FOREIGN TABLE %s ADD _id text.",
						mcdc_get_qualified_name(target->source_relid)));
	*column_count = source->ncolumns;
	return source->columns;
}

static List *
list_expected_columns(const McdcTarget *target)
{
	McdcColumn *source_columns;
	int column_count;

	if (mcdc_target_is_inferred(target))
		source_columns = load_inferred_columns(target, &column_count);
	else
		source_columns = load_declared_columns(target, &column_count);
	return mcdc_build_target_columns(&target->config.selector, target->config.mode,
									 source_columns, column_count);
}

/* Fills mapping->columns with the expected columns that "relation" has. */
static void
match_columns(McdcColumnMapping *mapping, const McdcTarget *target, Relation relation)
{
	List *expected = list_expected_columns(target);
	ListCell *cell;

	mapping->columns = palloc(list_length(expected) * sizeof(McdcColumn));
	foreach(cell, expected)
	{
		McdcColumn column = *(McdcColumn *) lfirst(cell);
		Form_pg_attribute attribute;

		column.attnum = get_attnum(target->relid, column.name);
		attribute = column.attnum > 0 ?
						TupleDescAttr(RelationGetDescr(relation), column.attnum - 1) :
						NULL;
		if (attribute == NULL || attribute->attgenerated)
		{
			mapping->unmatched_names =
				lappend(mapping->unmatched_names, pstrdup(column.name));
			continue;
		}
		column.type = attribute->atttypid;
		column.typmod = attribute->atttypmod;
		if (mcdc_column_is_id(&column) && column.bson_type == NULL)
			column.bson_type = target->state.key_type;
		mcdc_inherit_column_transforms(&column, target->config.options);
		mapping->columns[mapping->ncolumns++] = column;
	}
}

/*
 * Returns the first column for "metadata", or the _id column for MCDC_META_NONE.
 * Returns NULL if there is none.
 */
static const McdcColumn *
find_column(const McdcColumnMapping *mapping, McdcMetadata metadata)
{
	for (int i = 0; i < mapping->ncolumns; i++)
		if (mapping->columns[i].metadata == metadata &&
			(metadata != MCDC_META_NONE || mcdc_column_is_id(&mapping->columns[i])))
			return &mapping->columns[i];
	return NULL;
}

/* Like find_column(), but raises an error whose hint adds the column "definition". */
static const McdcColumn *
require_column(const McdcColumnMapping *mapping, const McdcTarget *target,
			   McdcMetadata metadata, const char *definition)
{
	const McdcColumn *column = find_column(mapping, metadata);

	if (column == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("table %s needs a column for %s",
					   mcdc_get_qualified_name(target->relid),
					   metadata == MCDC_META_NONE ?
						   "_id" :
						   mcdc_get_keyword_name(MCDC_OPT_METADATA, metadata)),
				errhint("ALTER TABLE %s ADD %s.",
						mcdc_get_qualified_name(target->relid), definition));
	return column;
}

/* Finds and validates the key, extra and row_kind columns of "mapping". */
static void
find_key_and_metadata_columns(McdcColumnMapping *mapping, const McdcTarget *target,
							  Relation relation)
{
	if (target->config.selector.database.is_pattern)
		mapping->key_columns[mapping->key_count++] = require_column(
			mapping, target, MCDC_META_DATABASE_NAME, "_database_name text");
	if (target->config.selector.collection.is_pattern)
		mapping->key_columns[mapping->key_count++] = require_column(
			mapping, target, MCDC_META_COLLECTION_NAME, "_collection_name text");
	mapping->key_columns[mapping->key_count++] =
		require_column(mapping, target, MCDC_META_NONE, "_id text");

	for (int i = 0; i < mapping->key_count; i++)
	{
		const McdcColumn *key = mapping->key_columns[i];
		Oid collation =
			TupleDescAttr(RelationGetDescr(relation), key->attnum - 1)->attcollation;

		if (!mcdc_id_type_is_injective(key->type) ||
			(key->metadata != MCDC_META_NONE && !mcdc_id_type_is_text(key->type)) ||
			(OidIsValid(collation) && !get_collation_isdeterministic(collation)))
			ereport(
				ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg(
					"column \"%s\" of %s cannot represent all keys as distinct values",
					key->name, mcdc_get_qualified_name(target->relid)),
				errhint("Declare it as text, with a deterministic collation."));
	}

	mapping->extra_column =
		mcdc_target_is_inferred(target) ?
			require_column(mapping, target, MCDC_META_EXTRA, "_extra jsonb") :
			find_column(mapping, MCDC_META_EXTRA);
	mapping->row_kind_column =
		target->config.mode->has_changelog_columns ?
			require_column(mapping, target, MCDC_META_ROW_KIND, "_row_kind text") :
			find_column(mapping, MCDC_META_ROW_KIND);
}

/* Finds the column of "mapping" for each array index of "target". */
static void
find_index_columns(McdcColumnMapping *mapping, const McdcTarget *target)
{
	List *paths = target->config.unwind_paths;

	mcdc_validate_unwound_columns(paths, mapping->columns, mapping->ncolumns);
	for (int i = mapping->ncolumns - 1; i >= 0; i--)
		if (mapping->columns[i].metadata == MCDC_META_ARRAY_INDEX)
			mapping->index_columns[mcdc_get_index_level(paths, &mapping->columns[i])] =
				&mapping->columns[i];
	mapping->index_count = list_length(paths);
	for (int level = 0; level < mapping->index_count; level++)
	{
		const char *path = mcdc_format_path(list_nth(paths, level));

		if (mapping->index_columns[level] == NULL)
			ereport(
				ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("table %s needs a column for the index of array \"%s\"",
					   mcdc_get_qualified_name(target->relid), path),
				mcdc_target_is_inferred(target) ?
					0 :
					errhint(
						"Give foreign table %s an integer column with OPTIONS (metadata 'array_index', field %s), and the target a column of that name.",
						mcdc_get_qualified_name(target->source_relid),
						quote_literal_cstr(path)));
		mapping->index_lengths[level] = get_typlen(mapping->index_columns[level]->type);
	}
}

/* Appends a description of "type", including its attributes, to "text". */
static void
append_type_signature(StringInfo text, Oid type, int32 typmod, bool has_extra)
{
	Oid base = getBaseType(type);
	Oid element = get_element_type(base);

	check_stack_depth();
	appendStringInfo(
		text, " %s",
		format_type_extended(type, typmod,
							 FORMAT_TYPE_TYPEMOD_GIVEN | FORMAT_TYPE_FORCE_QUALIFY));
	if (OidIsValid(element))
		base = getBaseType(element);
	/* A new enum label may match values that are in the extra column. */
	if (has_extra && type_is_enum(base))
		appendStringInfo(
			text, " %s",
			mcdc_spi_get_text(
				mcdc_spi_query_row(
					"SELECT ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = $1"
					" ORDER BY enumsortorder)::text",
					base),
				0));
	else if (type_is_rowtype(base))
	{
		TupleDesc descriptor = lookup_rowtype_tupdesc_copy(base, -1);

		for (int i = 0; i < descriptor->natts; i++)
		{
			Form_pg_attribute attribute = TupleDescAttr(descriptor, i);

			if (attribute->attisdropped)
				continue;
			appendStringInfo(text, " %s", NameStr(attribute->attname));
			append_type_signature(text, attribute->atttypid, attribute->atttypmod,
								  has_extra);
		}
	}
}

/*
 * Returns a hash that changes whenever a document would map to a different row, or to
 * none.  It contains no OID, so a dump and restore preserves it.
 *
 * The hash is stored in the catalog: any change to the text that is hashed makes every
 * existing target resync.
 */
static char *
compute_signature(const McdcColumnMapping *mapping, const McdcTarget *target,
				  List *dropped_paths)
{
	const char *excluded = mcdc_get_field_list(
		target->config.options, MCDC_OPT_EXCLUDE_FIELDS, &target->config.selector);
	StringInfoData text;
	ListCell *cell;

	initStringInfo(&text);
	appendStringInfo(
		&text, "%d %s\n%s\n%s\n%s", target->config.mode->ignores_deletes,
		target->config.selector.database.text, target->config.selector.collection.text,
		target->config.filter ? mcdc_doc_to_json(target->config.filter) : "",
		excluded ? excluded : "");
	foreach(cell, dropped_paths)
		appendStringInfo(&text, "\n-%s", mcdc_format_path(lfirst(cell)));
	for (int level = 0; level < mapping->index_count; level++)
		appendStringInfo(
			&text, "\n[%d]%s", (int) (mapping->index_columns[level] - mapping->columns),
			mcdc_format_path(list_nth(target->config.unwind_paths, level)));
	foreach(cell, mapping->mask.hashed_paths)
		appendStringInfo(&text, "\n#%s", mcdc_format_path(lfirst(cell)));
	if (mapping->mask.hashed_paths != NIL)
		appendStringInfo(&text, "\n#%s",
						 mcdc_compute_hash_key_fingerprint(&mapping->mask));
	for (int i = 0; i < mapping->ncolumns; i++)
	{
		const McdcColumn *column = &mapping->columns[i];
		const McdcPath *path = mcdc_get_column_path(column);

		appendStringInfo(&text, "\n%s",
						 path ?
							 mcdc_format_path(path) :
							 psprintf("$%s", mcdc_get_keyword_name(MCDC_OPT_METADATA,
																   column->metadata)));
		append_type_signature(&text, column->type, column->typmod,
							  mapping->extra_column != NULL);
		if (column->bson_type != NULL)
			appendStringInfo(
				&text, " %s",
				mcdc_get_bson_type_name(mcdc_parse_bson_type(column->bson_type)));
		appendStringInfoString(&text, mcdc_describe_column_transforms(column));
	}
	return psprintf(UINT64_FORMAT,
					hash_bytes_extended((const uint8 *) text.data, text.len, 0));
}

/* Returns the McdcPaths of the fields whose inferred columns a user has dropped. */
static List *
list_dropped_paths(const McdcTarget *target)
{
	List *paths = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_dropped_columns(target->id))
		paths = lappend(paths,
						mcdc_parse_path(((McdcSyncColumnRow *) lfirst(cell))->field));
	return paths;
}

static void
build_mapping(McdcColumnMapping *mapping, const McdcTarget *target)
{
	List *dropped_paths =
		mcdc_target_is_inferred(target) ? list_dropped_paths(target) : NIL;
	Relation relation = table_open(target->relid, AccessShareLock);
	McdcColumn key;

	match_columns(mapping, target, relation);
	find_key_and_metadata_columns(mapping, target, relation);
	find_index_columns(mapping, target);
	table_close(relation, AccessShareLock);

	mapping->mask = mcdc_load_field_mask(
		target->config.options, &target->config.selector,
		GetForeignServerByName(target->sync->server_name, false)->serverid,
		target->sync->owner);
	mapping->mask.excluded_paths =
		list_concat(mapping->mask.excluded_paths, dropped_paths);
	mapping->row_decoder = mcdc_row_decoder_create(
		&(McdcRowSpec){.columns = mapping->columns,
					   .ncolumns = mapping->ncolumns,
					   .mask = mapping->mask,
					   .unwind_paths = target->config.unwind_paths,
					   .fit_heap_page = true,
					   .field_lookup = mcdc_make_field_lookup(target->sync->server_id,
															  target->sync->owner)});

	/*
	 * Decode keys to the base type.  A domain's constraints must be evaluated as the
	 * table's owner, and keys are also decoded under other roles.
	 */
	key = *mcdc_get_mapped_id_column(mapping);
	key.type = getBaseTypeAndTypmod(key.type, &key.typmod);
	mapping->id_decoder = mcdc_id_decoder_create(&key);
	mapping->signature = compute_signature(mapping, target, dropped_paths);
}

const McdcColumnMapping *
mcdc_get_column_mapping(McdcTarget *target)
{
	MemoryContext context;
	MemoryContext old_context;
	McdcColumnMapping *mapping;

	if (target->cache.mapping != NULL &&
		mcdc_dependencies_are_valid(&target->cache.mapping->dependencies))
		return target->cache.mapping;

	/* The context is reparented only on success, so that an error does not leak it. */
	context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB column mapping",
									ALLOCSET_SMALL_SIZES);
	old_context = MemoryContextSwitchTo(context);
	mapping = palloc(sizeof(McdcColumnMapping));
	*mapping = (McdcColumnMapping){.context = context};
	mcdc_init_dependencies(&mapping->dependencies);
	build_mapping(mapping, target);
	mcdc_depend_on_relation(&mapping->dependencies, target->relid);
	if (!mcdc_target_is_inferred(target))
		mcdc_depend_on_relation(&mapping->dependencies, target->source_relid);
	MemoryContextSwitchTo(old_context);

	MemoryContextSetParent(context, GetMemoryChunkContext(target));
	if (target->cache.mapping != NULL)
		MemoryContextDelete(target->cache.mapping->context);
	return target->cache.mapping = mapping;
}

const McdcColumnMapping *
mcdc_detach_column_mapping(McdcTarget *target)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);

	target->cache.mapping = NULL;
	return mapping;
}

void
mcdc_save_mapping_signature(McdcTarget *target)
{
	invalidate_mapping(target);
	target->state.mapping_signature = MemoryContextStrdup(
		GetMemoryChunkContext(target), mcdc_get_column_mapping(target)->signature);
	mcdc_save_target_state(target);
}

void
mcdc_save_column_bson_type(McdcTarget *target, AttrNumber attnum,
						   McdcBsonType bson_type)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	const char *name = mcdc_get_bson_type_name(bson_type);
	size_t size = mapping->ncolumns * sizeof(McdcColumn);
	McdcColumn *columns = memcpy(palloc(size), mapping->columns, size);

	for (int i = 0; i < mapping->ncolumns; i++)
		if (columns[i].attnum == attnum)
			columns[i].bson_type = name;
	if (mcdc_get_mapped_id_column(mapping)->attnum == attnum)
		target->state.key_type = name;
	mcdc_save_inferred_columns(target, columns, mapping->ncolumns);
	mcdc_save_mapping_signature(target);
}

bool
mcdc_build_row_key(const McdcCapturedCollection *captured,
				   const McdcColumnMapping *mapping, const bson_value_t *id, Datum *key)
{
	int id_index = mapping->key_count - 1;

	for (int i = 0; i < id_index; i++)
		key[i] = CStringGetTextDatum(mapping->key_columns[i]->metadata ==
											 MCDC_META_DATABASE_NAME ?
										 captured->database :
										 captured->collection);
	return id == NULL || mcdc_try_decode_id(mapping->id_decoder, id, &key[id_index]);
}

/*
 * Returns true if "index" of "relation" supports equality searches on the key columns
 * of "mapping", which may be its leading columns in any order.
 */
static bool
index_starts_with_key(Relation index, Relation relation,
					  const McdcColumnMapping *mapping)
{
	Form_pg_index form = index->rd_index;
	int matched_keys = 0;

	if (index->rd_rel->relam != BTREE_AM_OID || !form->indisvalid ||
		form->indnkeyatts < mapping->key_count ||
		RelationGetIndexPredicate(index) != NIL)
		return false;
	for (int i = 0; i < mapping->key_count; i++)
	{
		Oid collation = index->rd_indcollation[i];

		if (form->indkey.values[i] <= 0 ||
			(OidIsValid(collation) && !get_collation_isdeterministic(collation)))
			return false;
		for (int j = 0; j < mapping->key_count; j++)
			if (strcmp(NameStr(*attnumAttName(relation, form->indkey.values[i])),
					   mapping->key_columns[j]->name) == 0)
				matched_keys |= 1 << j;
	}
	return matched_keys == (1 << mapping->key_count) - 1;
}

/* Returns true if the columns of "index" after the key are the array indexes. */
static bool
index_ends_with_array_indexes(Relation index, Relation relation,
							  const McdcColumnMapping *mapping)
{
	Form_pg_index form = index->rd_index;

	if (form->indnkeyatts != mapping->key_count + mapping->index_count)
		return false;
	for (int level = 0; level < mapping->index_count; level++)
		if (form->indkey.values[mapping->key_count + level] !=
			attnameAttNum(relation, mapping->index_columns[level]->name, false))
			return false;
	return true;
}

Oid
mcdc_find_key_index(Relation relation, const McdcColumnMapping *mapping,
					bool *is_unique)
{
	Oid key_index = InvalidOid;
	ListCell *cell;

	*is_unique = false;
	foreach(cell, RelationGetIndexList(relation))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (!*is_unique && index_starts_with_key(index, relation, mapping))
		{
			key_index = lfirst_oid(cell);
			*is_unique = index->rd_index->indisunique &&
						 index_ends_with_array_indexes(index, relation, mapping);
		}
		index_close(index, AccessShareLock);
	}
	return key_index;
}

char *
mcdc_format_key_columns(const McdcColumnMapping *mapping)
{
	StringInfoData list;

	initStringInfo(&list);
	for (int i = 0; i < mapping->key_count; i++)
		appendStringInfo(&list, "%s%s", i ? ", " : "",
						 quote_identifier(mapping->key_columns[i]->name));
	return list.data;
}

char *
mcdc_format_row_key_columns(const McdcColumnMapping *mapping)
{
	char *list = mcdc_format_key_columns(mapping);

	for (int level = 0; level < mapping->index_count; level++)
		list = psprintf("%s, %s", list,
						quote_identifier(mapping->index_columns[level]->name));
	return list;
}

static char *
format_datum(Datum value, Oid type)
{
	Oid output_function;
	bool is_varlena;

	getTypeOutputInfo(type, &output_function, &is_varlena);
	return OidOutputFunctionCall(output_function, value);
}

McdcDoc
mcdc_get_row_extra(const McdcColumnMapping *mapping, McdcRowValues row)
{
	const McdcColumn *column = mapping->extra_column;
	Datum value;

	if (column == NULL || row.nulls[column->attnum - 1])
		return NULL;
	value = row.values[column->attnum - 1];
	if (column->type != JSONBOID && getBaseType(column->type) != JSONBOID)
	{
		/* A user has chosen json or a string type.  No other type holds every field. */
		if (getBaseType(column->type) != JSONOID &&
			TypeCategory(column->type) != TYPCATEGORY_STRING)
			return NULL;
		value = DirectFunctionCall1(jsonb_in,
									CStringGetDatum(format_datum(value, column->type)));
	}
	return mcdc_jsonb_to_doc(DatumGetJsonbP(value), "the extra column");
}

List *
mcdc_list_column_names(Oid relid)
{
	Relation relation = table_open(relid, NoLock);
	TupleDesc descriptor = RelationGetDescr(relation);
	List *names = NIL;

	for (int i = 0; i < descriptor->natts; i++)
		names = lappend(names, pstrdup(NameStr(TupleDescAttr(descriptor, i)->attname)));
	table_close(relation, NoLock);
	return names;
}
