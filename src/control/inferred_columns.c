/*
 * inferred_columns.c
 *		Changes the mapping and the columns of inferred targets on a user's request.
 *
 * When inference options change, a new sample is compared with the table.  Only the
 * columns that a changed option affects are altered, so that the others keep their
 * indexes, and the names and types that a user has given them.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "control/inferred_columns.h"
#include "inbound/ddl/alter_columns.h"
#include "inbound/ddl/replacement_column.h"
#include "inbound/ddl/value_converter.h"
#include "inbound/ddl/widening.h"
#include "inbound/target/child_table.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/shared_options.h"
#include "schema/identifiers.h"
#include "schema/sample.h"
#include "schema/transform_options.h"
#include "schema/type_inference.h"
#include "sync/catalog/sync_columns.h"
#include "sync/catalog/sync_rules.h"

typedef struct OptionChange
{
	McdcTarget *target;
	const McdcColumnMapping *mapping; /* the old columns, with the new exclusions */
	const char *table_name;
	McdcSchemaStats *sample;
	McdcSchema *inferred; /* the schema that a new sync would infer from "sample" */

	/* The options that have changed. */
	bool flattening;
	bool primitive_as_string;
	bool column_names;
	bool max_columns;
	bool metadata_list;
	bool exclude_fields;
	bool hash_fields;
	bool uuid_representation;

	List *old_hashed_paths;
	bool exceeds_max_columns; /* max_columns has been lowered below the column count */
} OptionChange;

bool
mcdc_can_resync_all_rows(const McdcTarget *target)
{
	ListCell *cell;

	foreach(cell, target->collections)
		if (((McdcCapturedCollection *) lfirst(cell))->state == MCDC_COLLECTION_DROPPED)
			return false;
	return mcdc_target_can_resync(target) && !target->config.mode->ignores_deletes;
}

static const McdcSyncColumnRow *
find_column_row(const McdcTarget *target, const char *column_name)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_columns(target->id))
		if (strcmp(((McdcSyncColumnRow *) lfirst(cell))->name, column_name) == 0)
			return lfirst(cell);
	return NULL;
}

void
mcdc_handle_added_column(const McdcTarget *target, const char *column_name)
{
	AttrNumber attnum = get_attnum(target->relid, column_name);
	McdcSyncColumnRow *match = NULL;
	ListCell *cell;

	if (attnum == InvalidAttrNumber || get_attgenerated(target->relid, attnum) ||
		find_column_row(target, column_name) != NULL)
		return;

	/* The name of the field takes precedence over the name of a renamed column. */
	foreach(cell, mcdc_catalog_list_dropped_columns(target->id))
	{
		McdcSyncColumnRow *dropped = lfirst(cell);

		if (mcdc_column_name_matches(column_name, mcdc_parse_path(dropped->field),
									 target->config.options) ||
			(match == NULL && strcmp(dropped->name, column_name) == 0))
			match = dropped;
	}
	if (match == NULL)
		return;
	match->name = column_name;
	match->bson_type = mcdc_choose_bson_type_for_column(
		get_atttype(target->relid, attnum), match->bson_type);
	mcdc_catalog_restore_dropped_column(target->id, match);
}

void
mcdc_handle_retyped_column(const McdcTarget *target, const char *column_name)
{
	const McdcSyncColumnRow *column = find_column_row(target, column_name);
	AttrNumber attnum = get_attnum(target->relid, column_name);

	/* The bson_type of _id determines the text form of the existing keys. */
	if (column == NULL || column->field == NULL || strcmp(column->field, "_id") == 0 ||
		attnum == InvalidAttrNumber)
		return;
	mcdc_catalog_set_column_bson_type(
		target->id, column_name,
		mcdc_choose_bson_type_for_column(get_atttype(target->relid, attnum),
										 column->bson_type));
}

static void
add_sampled_document(McdcDoc doc, void *arg)
{
	const OptionChange *change = arg;

	mcdc_add_source_document_stats(change->sample,
								   mcdc_apply_field_mask(&change->mapping->mask, doc));
}

static void
sample_collections(OptionChange *change)
{
	const McdcTarget *target = change->target;
	ListCell *cell;

	foreach(cell, target->collections)
	{
		const McdcCapturedCollection *captured = lfirst(cell);

		mcdc_sample_documents(
			mcdc_get_sync_owner_connection(target->sync),
			&(McdcCollection){captured->database, captured->collection},
			target->config.options, add_sampled_document, change);
	}
}

/* Returns the column of "schema" for the field or metadata of "column", or NULL. */
static const McdcColumn *
find_equivalent_column(const McdcSchema *schema, const McdcColumn *column)
{
	for (int i = 0; i < schema->ncolumns; i++)
	{
		const McdcColumn *other = &schema->columns[i];

		if (other->metadata == column->metadata &&
			(column->metadata != MCDC_META_NONE ||
			 strcmp(other->field, column->field) == 0))
			return other;
	}
	return NULL;
}

static void
report_unchanged_column(const OptionChange *change, const McdcColumn *column,
						const char *detail)
{
	ereport(
		NOTICE,
		errmsg("column \"%s\" of %s is not changed", column->name, change->table_name),
		errdetail_internal("%s", detail));
}

/* Returns true if dropping or retyping "column" loses no values.  Otherwise emits a
 * NOTICE. */
static bool
can_replace_column(const OptionChange *change, const McdcColumn *column)
{
	if (mcdc_can_resync_all_rows(change->target))
		return true;
	report_unchanged_column(change, column,
							"The table has rows that a resync could not restore.");
	return false;
}

static void
drop_column(const OptionChange *change, const McdcColumn *column)
{
	const char *dependent = mcdc_find_column_dependent(change->target->relid, column);

	if (dependent != NULL)
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg(
				"cannot apply the new options to column \"%s\" of %s because %s depends on it",
				column->name, change->table_name, dependent),
			errhint("Drop %s, change the options, and create it again.", dependent));
	mcdc_execute_sql("ALTER TABLE %s DROP %s", change->table_name,
					 quote_identifier(column->name));
}

/*
 * Returns true if "column", which the inferred schema lacks, must be dropped.  If its
 * field exists but is not in the sample, schema evolution adds it again under the new
 * options.
 */
static bool
must_drop_column(const OptionChange *change, const McdcColumn *column)
{
	bool is_affected;

	if (column->metadata != MCDC_META_NONE)
		is_affected = change->metadata_list &&
					  !(change->target->config.mode->has_changelog_columns &&
						(column->metadata == MCDC_META_OP_TS ||
						 column->metadata == MCDC_META_ROW_KIND));
	else
		is_affected =
			change->exceeds_max_columns ||
			(change->primitive_as_string && column->type != JSONBOID) ||
			(change->flattening && (column->type == JSONBOID ||
									mcdc_get_column_path(column)->component_count > 1));
	return is_affected && can_replace_column(change, column);
}

/* The argument of check_stored_key(). */
typedef struct KeyCheck
{
	const McdcValueConverter *converter;
	bool all_are_convertible;
} KeyCheck;

static void
check_stored_key(const Datum *values, const bool *nulls, void *arg)
{
	KeyCheck *check = arg;
	Datum unused;

	if (check->all_are_convertible && !nulls[0])
		check->all_are_convertible =
			mcdc_try_convert_value(check->converter, values[0], &unused);
}

/* Returns true if "converter" accepts all values of the _id column "key". */
static bool
can_convert_stored_keys(const OptionChange *change, const McdcColumn *key,
						const McdcValueConverter *converter)
{
	KeyCheck check = {converter, true};

	PushActiveSnapshot(GetLatestSnapshot());
	mcdc_scan_query_rows(psprintf("SELECT %s FROM %s", quote_identifier(key->name),
								  mcdc_format_from_item(change->target->relid)),
						 check_stored_key, &check);
	PopActiveSnapshot();
	return check.all_are_convertible;
}

/* Stops any replacement of "column".  Its deferred changes remain to be applied. */
static void
cancel_replacement(McdcTarget *target, const McdcColumn *column)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_table_widenings(target->id))
	{
		const McdcWideningRow *widening = lfirst(cell);

		if (widening->phase != MCDC_WIDENING_REPLACING ||
			strcmp(widening->field, column->field) != 0)
			continue;
		mcdc_drop_replacement_column(widening);
		mcdc_catalog_set_widening_phase(widening->id, MCDC_WIDENING_FINISHING);
		mcdc_record_widening_wait(widening, NULL, NULL);

		/* Columns that have already been swapped were waiting for this one. */
		target->state.resync_pending |= widening->needs_resync;
	}
}

/* Returns true if a changed option may give "column" the type of "inferred". */
static bool
must_retype_column(const OptionChange *change, const McdcColumn *column,
				   const McdcColumn *inferred)
{
	const McdcPath *path = mcdc_get_column_path(column);

	if (change->primitive_as_string)
		return true;
	if (mcdc_column_is_id(column))
		return false;
	return (change->uuid_representation && mcdc_type_contains(column->type, BYTEAOID) &&
			mcdc_type_contains(inferred->type, UUIDOID)) ||
		   mcdc_path_is_hashed(path, change->old_hashed_paths) !=
			   mcdc_path_is_hashed(path, change->mapping->mask.hashed_paths);
}

/* Has the sync give "column" the type of "inferred" online. */
static void
retype_column(const OptionChange *change, McdcColumn *column,
			  const McdcColumn *inferred)
{
	bool is_key = mcdc_column_is_id(column);
	const McdcValueConverter *converter;

	cancel_replacement(change->target, column);
	if (column->type == inferred->type)
	{
		/* The bson_type of _id determines the text form of the existing keys. */
		if (!is_key)
			column->bson_type = inferred->bson_type;
		return;
	}
	if ((is_key && column->type != TEXTOID && inferred->type != TEXTOID) ||
		!can_replace_column(change, column))
		return;
	converter = mcdc_get_value_converter(
		column->type, inferred->type,
		is_key ? mcdc_parse_bson_type(column->bson_type) : MCDC_BSON_NONE);
	if (converter == NULL)
		report_unchanged_column(change, column, "Its type was not inferred.");
	else if (column->type != TEXTOID || !is_key ||
			 can_convert_stored_keys(change, column, converter))
		(void) mcdc_catalog_start_widening(&(McdcWideningRow){
			.table_id = change->target->id,
			.field = column->field,
			.old_type = column->type,
			.new_type = inferred->type,
			.bson_type = is_key && inferred->type == TEXTOID ? column->bson_type :
															   inferred->bson_type,
			.needs_resync = true});
}

static bool
uses_snake_case(const McdcOptions *options)
{
	return mcdc_option_equals(options, MCDC_OPT_COLUMN_NAMES, "snake_case");
}

/* Renames "column" after a change of column_names, unless a user has named it. */
static void
rename_column(const OptionChange *change, McdcColumn *column)
{
	const McdcPath *path = mcdc_get_column_path(column);
	List *unwind_paths = change->target->config.unwind_paths;
	bool snake_case = uses_snake_case(change->target->config.options);
	const char *name;

	if (strcmp(column->name, mcdc_choose_field_column_name(unwind_paths, path,
														   !snake_case, NIL)) != 0 ||
		strcmp(column->name,
			   mcdc_choose_field_column_name(unwind_paths, path, snake_case, NIL)) == 0)
		return;
	name = mcdc_choose_field_column_name(unwind_paths, path, snake_case,
										 mcdc_list_column_names(change->target->relid));
	mcdc_execute_sql("ALTER TABLE %s RENAME %s TO %s", change->table_name,
					 quote_identifier(column->name), quote_identifier(name));
	column->name = name;
}

/* Drops, retypes and renames the existing columns, and returns those that remain. */
static McdcSchema
alter_existing_columns(OptionChange *change)
{
	const McdcColumnMapping *mapping = change->mapping;
	McdcSchema kept = {palloc(sizeof(McdcColumn) * mapping->ncolumns)};

	for (int i = 0; i < mapping->ncolumns; i++)
	{
		McdcColumn column = mapping->columns[i];
		const McdcColumn *inferred = find_equivalent_column(change->inferred, &column);
		bool is_field = column.metadata == MCDC_META_NONE;

		if (inferred == NULL && must_drop_column(change, &column))
		{
			drop_column(change, &column);
			continue;
		}
		if (is_field && inferred != NULL &&
			must_retype_column(change, &column, inferred))
			retype_column(change, &column, inferred);
		if (is_field && change->column_names && !mcdc_column_is_id(&column))
			rename_column(change, &column);
		kept.columns[kept.ncolumns++] = column;
	}
	return kept;
}

static void
add_column(const OptionChange *change, McdcSchema *schema, const McdcColumn *column)
{
	if (get_attnum(change->target->relid, column->name) == InvalidAttrNumber)
		mcdc_execute_sql("ALTER TABLE %s ADD %s", change->table_name,
						 mcdc_format_column_definitions(column, 1, false));
	schema->columns[schema->ncolumns++] = *column;
}

/* Adds the sampled fields and the metadata that "kept" lacks.  Returns all columns. */
static McdcSchema
add_missing_columns(const OptionChange *change, const McdcSchema *kept)
{
	const McdcTarget *target = change->target;
	const McdcSchema *evolved =
		mcdc_evolve_schema(kept, change->sample, target->config.options,
						   mcdc_list_column_names(target->relid));
	McdcSchema schema = {
		palloc(sizeof(McdcColumn) * (evolved->ncolumns + change->inferred->ncolumns)),
		kept->ncolumns};

	memcpy(schema.columns, kept->columns, sizeof(McdcColumn) * kept->ncolumns);
	for (int i = kept->ncolumns; i < evolved->ncolumns; i++)
		add_column(change, &schema, &evolved->columns[i]);
	for (int i = 0; change->metadata_list && i < change->inferred->ncolumns; i++)
	{
		const McdcColumn *column = &change->inferred->columns[i];

		if (column->metadata != MCDC_META_NONE &&
			find_equivalent_column(kept, column) == NULL)
			add_column(change, &schema, column);
	}
	return schema;
}

static void
alter_table(OptionChange *change)
{
	McdcTarget *target = change->target;
	const McdcOptions *options = target->config.options;
	int field_count = 0;
	McdcSavedRole saved_role;
	McdcSchema schema;

	LockRelationOid(target->relid, AccessShareLock);
	change->mapping = mcdc_detach_column_mapping(target);
	change->table_name = mcdc_get_qualified_name(target->relid);
	for (int i = 0; i < change->mapping->ncolumns; i++)
		field_count += change->mapping->columns[i].metadata == MCDC_META_NONE;
	change->exceeds_max_columns =
		change->max_columns &&
		field_count > mcdc_get_option_int(options, MCDC_OPT_MAX_COLUMNS);

	/*
	 * Without a sample, schema evolution adds the missing fields from the stored rows.
	 */
	change->sample = mcdc_create_schema_stats(options);
	if (change->flattening || change->primitive_as_string || change->hash_fields ||
		change->uuid_representation || change->exceeds_max_columns ||
		((change->max_columns || change->exclude_fields) &&
		 mcdc_option_equals(options, MCDC_OPT_SCHEMA_INFERENCE_STRATEGY, "static")))
		sample_collections(change);
	change->inferred = mcdc_infer_schema(change->sample, options);

	saved_role = mcdc_switch_to_table_owner(target);
	schema = alter_existing_columns(change);
	schema = add_missing_columns(change, &schema);
	mcdc_restore_role(saved_role);
	mcdc_save_inferred_columns(target, schema.columns, schema.ncolumns);
}

static bool
differs_as_bool(const McdcOptions *a, const McdcOptions *b, McdcOption option)
{
	return mcdc_get_option_bool(a, option) != mcdc_get_option_bool(b, option);
}

static bool
differs_as_text(const McdcOptions *a, const McdcOptions *b, McdcOption option)
{
	const char *a_text = mcdc_get_option_text(a, option);
	const char *b_text = mcdc_get_option_text(b, option);

	return strcmp(a_text ? a_text : "", b_text ? b_text : "") != 0;
}

/* The worker looks for new arrays when it resyncs the rules. */
static void
handle_unwind_depth_change(const McdcTarget *target, int64 depth)
{
	int level = list_length(target->config.unwind_paths);

	mcdc_validate_unwind_depth(target->config.options);
	if (level < depth)
		mcdc_catalog_request_rule_resync(target->sync->id);
	else if (level > depth)
		ereport(
			NOTICE,
			errmsg(
				"child table %s is deeper than max_unwind_depth, but is still synced",
				mcdc_get_qualified_name(target->relid)),
			errhint("Drop the table, or remove it with mongo_cdc.remove_table()."));
}

bool
mcdc_apply_inference_options(McdcTarget *target, const McdcOptions *old_options)
{
	const McdcOptions *options = target->config.options;
	OptionChange change = {
		.target = target,
		.flattening =
			differs_as_bool(options, old_options, MCDC_OPT_FLATTEN_NESTED_COLUMNS),
		.primitive_as_string =
			differs_as_bool(options, old_options, MCDC_OPT_PRIMITIVE_AS_STRING),
		.column_names = uses_snake_case(options) != uses_snake_case(old_options),
		.max_columns = differs_as_text(options, old_options, MCDC_OPT_MAX_COLUMNS),
		.metadata_list = differs_as_text(options, old_options, MCDC_OPT_METADATA_LIST),
		.exclude_fields =
			differs_as_text(options, old_options, MCDC_OPT_EXCLUDE_FIELDS),
		.hash_fields = differs_as_text(options, old_options, MCDC_OPT_HASH_FIELDS),
		.uuid_representation = mcdc_get_legacy_uuid_type(options) !=
							   mcdc_get_legacy_uuid_type(old_options),
		.old_hashed_paths =
			mcdc_get_hashed_paths(old_options, &target->config.selector)};
	int64 depth = mcdc_get_option_int(options, MCDC_OPT_MAX_UNWIND_DEPTH);
	int64 old_depth = mcdc_get_option_int(old_options, MCDC_OPT_MAX_UNWIND_DEPTH);

	if (depth != old_depth)
		handle_unwind_depth_change(target, depth);
	if (change.flattening || change.primitive_as_string || change.column_names ||
		change.max_columns || change.metadata_list || change.exclude_fields ||
		change.hash_fields || change.uuid_representation)
		alter_table(&change);
	else if (!differs_as_text(options, old_options, MCDC_OPT_SCHEMA_INFERENCE_STRATEGY))
		return false;
	target->state.evolution_pending = true;
	mcdc_save_target_state(target);
	return true;
}
