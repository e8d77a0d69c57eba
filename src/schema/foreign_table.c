/*
 * foreign_table.c
 *		Reads the definitions of foreign tables.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "client/transport/uri.h"
#include "convert/json/json.h"
#include "schema/foreign_table.h"
#include "schema/transform_options.h"

/* Unless its options say otherwise, this column returns the whole document. */
#define MONGO_FDW_DOCUMENT_COLUMN "__doc"

static char *
format_option_label(McdcOption option)
{
	return psprintf("option \"%s\"", mcdc_get_option_name(option));
}

McdcDoc
mcdc_parse_filter_option(const McdcOptions *options)
{
	const char *json = mcdc_get_option_text(options, MCDC_OPT_FILTER);

	return json ? mcdc_json_to_doc(json, format_option_label(MCDC_OPT_FILTER)) : NULL;
}

McdcDoc
mcdc_parse_pipeline_option(const McdcOptions *options, McdcOption option)
{
	const char *json = mcdc_get_option_text(options, option);
	McdcDoc pipeline;
	bson_iter_t iter;

	if (json == NULL)
		return NULL;
	pipeline = mcdc_json_to_array(json, format_option_label(option));
	mcdc_doc_iter_init(pipeline, &iter);
	while (bson_iter_next(&iter))
	{
		McdcDoc stage =
			BSON_ITER_HOLDS_DOCUMENT(&iter) ? mcdc_iter_get_document(&iter) : NULL;
		bson_iter_t found;

		if (stage == NULL || mcdc_doc_find(stage, "$out", &found) ||
			mcdc_doc_find(stage, "$merge", &found) ||
			mcdc_doc_find(stage, "$changeStream", &found))
			ereport(
				ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
				errmsg("%s must be an array of read-only stages",
					   format_option_label(option)),
				errhint(
					"Run $out and $merge with mongo_cdc.command(), and read change events with mongo_cdc.changes()."));
	}
	return pipeline;
}

/*
 * Returns the column named "name", which may be quoted, or NULL.  An exact match takes
 * precedence over one that differs in letter case.
 */
static McdcColumn *
find_column(const char *name, McdcColumn *columns, int ncolumns)
{
	size_t length = strlen(name);
	McdcColumn *found = NULL;

	if (length > 2 && strchr("\"`", name[0]) && name[length - 1] == name[0])
		name = pnstrdup(name + 1, length - 2);
	for (int i = 0; i < ncolumns; i++)
	{
		if (strcmp(name, columns[i].name) == 0)
			return &columns[i];
		if (found == NULL && pg_strcasecmp(name, columns[i].name) == 0)
			found = &columns[i];
	}
	return found;
}

List *
mcdc_get_primary_key_columns(const McdcOptions *options, McdcColumn *columns,
							 int ncolumns)
{
	List *key = NIL;
	ListCell *cell;

	foreach(cell, mcdc_get_option_list(options, MCDC_OPT_PRIMARY_KEY))
	{
		McdcColumn *column = find_column(lfirst(cell), columns, ncolumns);

		if (column == NULL)
			ereport(
				ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("column \"%s\" named in option \"primary_key\" does not exist",
					   (char *) lfirst(cell)),
				errhint("List the table's key columns, separated by commas."));
		key = list_append_unique_ptr(key, column);
	}
	return key;
}

static void
load_columns(McdcForeignTable *table, TupleDesc descriptor)
{
	table->columns = palloc0(descriptor->natts * sizeof(McdcColumn));
	for (int i = 0; i < descriptor->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(descriptor, i);
		McdcColumn *column = &table->columns[table->ncolumns];
		McdcOptions *options;

		if (attribute->attisdropped)
			continue;
		options = mcdc_options_from_list(
			NULL, GetForeignColumnOptions(table->relid, attribute->attnum),
			MCDC_ON_COLUMN);
		if (strcmp(NameStr(attribute->attname), MONGO_FDW_DOCUMENT_COLUMN) == 0 &&
			!mcdc_option_is_set(options, MCDC_OPT_FIELD) &&
			!mcdc_option_is_set(options, MCDC_OPT_METADATA))
			options->values[MCDC_OPT_METADATA] = "document";
		*column = (McdcColumn){
			.name = pstrdup(NameStr(attribute->attname)),
			.attnum = attribute->attnum,
			.type = attribute->atttypid,
			.typmod = attribute->atttypmod,
			.metadata = mcdc_get_option_keyword(options, MCDC_OPT_METADATA),
			.field = mcdc_get_option_text(options, MCDC_OPT_FIELD),
			.bson_type = mcdc_get_option_text(options, MCDC_OPT_BSON_TYPE)};
		mcdc_set_column_transforms(column, options);
		mcdc_inherit_column_transforms(column, table->options);
		table->ncolumns++;
		pfree(options);
	}
	mcdc_validate_unwound_columns(table->unwind_paths, table->columns, table->ncolumns);
}

/*
 * Loads everything except the selector and the columns.  Sets "database" and
 * "collection" to the unparsed names; the database is NULL if none is specified.
 */
static McdcForeignTable *
load_options(Relation relation, const char **database, const char **collection)
{
	McdcForeignTable *table = palloc0(sizeof(McdcForeignTable));
	ForeignTable *definition = GetForeignTable(RelationGetRelid(relation));

	table->relid = RelationGetRelid(relation);
	table->server_id = definition->serverid;
	table->options = mcdc_options_from_list(
		mcdc_get_server_options(GetForeignServer(table->server_id)),
		definition->options, MCDC_ON_TABLE);
	table->filter = mcdc_parse_filter_option(table->options);
	table->pipeline = mcdc_parse_pipeline_option(table->options, MCDC_OPT_PIPELINE);

	table->unwind_paths = mcdc_parse_unwind_paths(
		mcdc_get_option_text(table->options, MCDC_OPT_UNWIND_PATHS));
	*database = mcdc_get_option_text(table->options, MCDC_OPT_DATABASE);
	if (*database == NULL)
		*database = mcdc_get_default_database(table->options);
	*collection = mcdc_get_option_text(table->options, MCDC_OPT_COLLECTION);
	if (*collection == NULL)
		*collection = mcdc_escape_name(RelationGetRelationName(relation));
	return table;
}

McdcForeignTable *
mcdc_load_foreign_table_options(Relation relation)
{
	const char *database;
	const char *collection;
	McdcForeignTable *table = load_options(relation, &database, &collection);

	if (database != NULL)
		table->selector.database = mcdc_parse_database(database);
	table->selector.collection = mcdc_parse_collection(collection);
	return table;
}

McdcForeignTable *
mcdc_load_foreign_table(Relation relation)
{
	const char *database;
	const char *collection;
	McdcForeignTable *table = load_options(relation, &database, &collection);

	if (database == NULL)
		ereport(
			ERROR, errcode(ERRCODE_FDW_OPTION_NAME_NOT_FOUND),
			errmsg("foreign table \"%s\" specifies no MongoDB database",
				   RelationGetRelationName(relation)),
			errhint(
				"Set the table option \"database\" ('.*' for all databases) or the server option \"default_database\"."));
	table->selector = mcdc_parse_selector(database, collection);
	load_columns(table, RelationGetDescr(relation));
	return table;
}

void
mcdc_validate_foreign_table_columns(Relation relation)
{
	load_columns(mcdc_load_foreign_table_options(relation), RelationGetDescr(relation));
}

McdcRowSpec
mcdc_make_table_row_spec(const McdcForeignTable *table, Oid user_id)
{
	return (McdcRowSpec){.columns = table->columns,
						 .ncolumns = table->ncolumns,
						 .unwind_paths = table->unwind_paths,
						 .mask = mcdc_load_field_mask(table->options, &table->selector,
													  table->server_id, user_id)};
}

bool
mcdc_is_mongo_foreign_table(Oid relid)
{
	return get_rel_relkind(relid) == RELKIND_FOREIGN_TABLE &&
		   mcdc_server_uses_wrapper(GetForeignServer(GetForeignTable(relid)->serverid));
}
