/*
 * import.c
 *		IMPORT FOREIGN SCHEMA: a foreign table for each collection of a database.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/option_notices.h"
#include "schema/foreign_table.h"
#include "schema/identifiers.h"
#include "schema/import.h"
#include "schema/list_check.h"
#include "schema/sample.h"
#include "schema/validator.h"

typedef struct ImportCandidate
{
	const McdcCollection *collection;
	const char *table_name;
	bool is_listed; /* in LIMIT TO or EXCEPT */
} ImportCandidate;

/*
 * Chooses a table name for every collection, so that no name depends on which
 * collections are imported.
 */
static List *
assign_table_names(List *collections)
{
	List *candidates = NIL;
	List *used_names = NIL;
	ListCell *cell;

	foreach(cell, collections)
	{
		ImportCandidate *candidate = palloc0(sizeof(ImportCandidate));
		char *table_name;

		candidate->collection = lfirst(cell);
		candidate->table_name = table_name =
			mcdc_choose_table_name(candidate->collection->name, used_names);
		used_names = lappend(used_names, table_name);
		candidates = lappend(candidates, candidate);
	}
	return candidates;
}

/*
 * Returns whether the SQL parser could have produced "identifier" from "name" by case
 * folding or truncation.
 */
static bool
is_parsed_form(const char *identifier, const char *name)
{
	int length = pg_mbcliplen(name, strlen(name), NAMEDATALEN - 1);

	return strlen(identifier) == length &&
		   pg_strncasecmp(identifier, name, length) == 0;
}

/* Returns the candidate that "identifier" in LIMIT TO or EXCEPT refers to, or NULL. */
static ImportCandidate *
find_listed_candidate(List *candidates, const char *identifier)
{
	List *matches = NIL;
	ListCell *cell;

	foreach(cell, candidates)
	{
		ImportCandidate *candidate = lfirst(cell);

		if (strcmp(identifier, candidate->table_name) == 0)
			return candidate;
		if (is_parsed_form(identifier, candidate->collection->name))
			matches = lappend(matches, candidate);
	}
	if (list_length(matches) > 1)
		ereport(
			ERROR, errcode(ERRCODE_AMBIGUOUS_ALIAS),
			errmsg("\"%s\" could refer to more than one collection", identifier),
			errhint(
				"Write %s or %s.",
				quote_identifier(((ImportCandidate *) linitial(matches))->table_name),
				quote_identifier(((ImportCandidate *) lsecond(matches))->table_name)));
	return matches ? linitial(matches) : NULL;
}

/*
 * Returns whether "option" is copied to the imported tables.  Inference options have
 * been applied already, and the Flink-only options have no effect.
 */
static bool
is_table_option(McdcOption option)
{
	const char *scope = mcdc_get_option_scope(option);

	return strcmp(scope, "table") == 0 || strcmp(scope, "sync") == 0;
}

static char *
build_create_statement(const ImportForeignSchemaStmt *statement, const char *table_name,
					   const McdcCollection *collection, const McdcSchema *schema,
					   const McdcOptions *specified)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(
		&sql,
		"CREATE FOREIGN TABLE %s (%s) SERVER %s OPTIONS (database %s, collection %s",
		quote_identifier(table_name),
		mcdc_format_column_definitions(schema->columns, schema->ncolumns, true),
		quote_identifier(statement->server_name),
		quote_literal_cstr(mcdc_escape_name(collection->database)),
		quote_literal_cstr(mcdc_escape_name(collection->name)));
	for (int option = 0; option < MCDC_NUM_OPTIONS; option++)
	{
		if (mcdc_option_is_set(specified, option) && is_table_option(option))
			appendStringInfo(&sql, ", %s %s",
							 quote_identifier(mcdc_get_option_name(option)),
							 quote_literal_cstr(specified->values[option]));
	}
	appendStringInfoChar(&sql, ')');
	return sql.data;
}

/* The state of importing the child tables of one collection. */
typedef struct ChildImport
{
	const ImportForeignSchemaStmt *statement;
	McdcConnection *connection;
	const McdcCollection *collection;
	McdcOptions specified; /* the options that each table gets */
	List *used_names;
	List *statements;
} ChildImport;

/* Adds the descendants of the table "name", which has "schema", "stats" and "options".
 */
static void
import_child_tables(ChildImport *import, const char *name, const McdcSchema *schema,
					const McdcSchemaStats *stats, const McdcOptions *options)
{
	ListCell *cell;

	foreach(cell, mcdc_infer_child_options(schema, stats, options))
	{
		const McdcOptions *child_options = lfirst(cell);
		McdcSchemaStats *child_stats;
		McdcSchema *child_schema;
		char *child_name;

		if (list_length(import->statements) == MCDC_MAX_CHILD_TABLES)
			return;
		child_stats = mcdc_create_schema_stats(child_options);
		mcdc_sample_collection(child_stats, import->connection, import->collection,
							   child_options);
		child_schema = mcdc_infer_schema(child_stats, child_options);

		/* A join needs the same text form of "_id" in both tables. */
		child_schema->columns[0] = schema->columns[0];
		child_name = mcdc_choose_table_name(
			mcdc_format_child_table_name(name, child_options), import->used_names);
		import->used_names = lappend(import->used_names, child_name);
		import->specified.values[MCDC_OPT_UNWIND_PATHS] =
			child_options->values[MCDC_OPT_UNWIND_PATHS];
		import->specified.values[MCDC_OPT_PRIMARY_KEY] = NULL;
		import->statements = lappend(
			import->statements,
			build_create_statement(import->statement, child_name, import->collection,
								   child_schema, &import->specified));
		import_child_tables(import, child_name, child_schema, child_stats,
							child_options);
	}
}

static List *
list_candidates(McdcConnection *connection, const McdcSelector *selector,
				const ImportForeignSchemaStmt *statement)
{
	List *candidates =
		assign_table_names(mcdc_list_collections_stale_ok(connection, selector));
	ListCell *cell;

	if (candidates == NIL)
		ereport(ERROR, errcode(ERRCODE_FDW_SCHEMA_NOT_FOUND),
				errmsg("database \"%s\" has no collections on MongoDB server \"%s\"",
					   statement->remote_schema, statement->server_name),
				errhint("List the databases with mongo_cdc.collections(), and quote a "
						"name that has capital letters."));
	foreach(cell, statement->table_list)
	{
		const char *identifier = lfirst_node(RangeVar, cell)->relname;
		ImportCandidate *candidate = find_listed_candidate(candidates, identifier);

		if (candidate != NULL)
			candidate->is_listed = true;
		else
			mcdc_report_missing_collection(
				statement->list_type == FDW_IMPORT_SCHEMA_LIMIT_TO ? ERROR : WARNING,
				connection, selector->database.text, identifier);
	}
	return candidates;
}

/* Appends copies of the C strings in "strings", from "start_index" on, to "list". */
static List *
append_copies(List *list, List *strings, int start_index)
{
	ListCell *cell;

	for_each_from(cell, strings, start_index)
		list = lappend(list, pstrdup(lfirst(cell)));
	return list;
}

List *
mcdc_import_foreign_schema(ImportForeignSchemaStmt *statement, Oid server_id)
{
	McdcOptions *specified =
		mcdc_options_from_list(NULL, statement->options, MCDC_ON_IMPORT);
	McdcOptions *options =
		mcdc_options_from_list(mcdc_get_server_options(GetForeignServer(server_id)),
							   statement->options, MCDC_ON_IMPORT);
	bool is_limit_to = statement->list_type == FDW_IMPORT_SCHEMA_LIMIT_TO;
	McdcSelector selector =
		mcdc_parse_selector(mcdc_escape_name(statement->remote_schema), ".*");
	McdcConnection *connection;
	McdcFieldListCheck *check;
	List *candidates;
	MemoryContext old_context = CurrentMemoryContext;
	MemoryContext temp_context =
		AllocSetContextCreate(old_context, "inference", ALLOCSET_DEFAULT_SIZES);
	List *used_names = NIL;
	List *statements = NIL;
	ListCell *cell;

	mcdc_validate_options(specified, MCDC_ON_IMPORT);
	mcdc_report_ineffective_table_options(specified, options);
	connection = mcdc_get_connection(server_id, GetUserId());
	candidates = list_candidates(connection, &selector, statement);
	options->values[MCDC_OPT_EXCLUDE_COLLECTIONS] =
		mcdc_resolve_excluded_collections(connection, list_make1(&selector), options);
	foreach(cell, candidates)
		used_names =
			lappend(used_names,
					unconstify(char *, ((ImportCandidate *) lfirst(cell))->table_name));
	check = mcdc_begin_field_list_check(options);
	foreach(cell, candidates)
	{
		const ImportCandidate *candidate = lfirst(cell);
		const McdcCollection *collection = candidate->collection;
		ChildImport children = {statement, connection, collection, *specified};
		McdcSchemaStats *stats;
		McdcSchema *schema;

		if (candidate->is_listed != is_limit_to ||
			mcdc_collection_is_excluded(options, collection->database,
										collection->name))
			continue;
		mcdc_check_field_lists(check, connection, collection, NULL, options);
		MemoryContextSwitchTo(temp_context);
		stats = mcdc_create_schema_stats(options);
		mcdc_sample_collection(stats, connection, collection, options);
		schema = mcdc_infer_schema(stats, options);
		(void) mcdc_get_primary_key_columns(options, schema->columns, schema->ncolumns);
		children.used_names = list_copy(used_names);
		import_child_tables(&children, candidate->table_name, schema, stats, options);

		MemoryContextSwitchTo(old_context);
		statements =
			lappend(statements, build_create_statement(statement, candidate->table_name,
													   collection, schema, specified));
		statements = append_copies(statements, children.statements, 0);
		used_names =
			append_copies(used_names, children.used_names, list_length(used_names));
		MemoryContextReset(temp_context);
	}
	mcdc_end_field_list_check(check);

	/*
	 * PostgreSQL would filter by the list again, and would not recognize table names
	 * that differ from the listed ones.
	 */
	statement->list_type = FDW_IMPORT_SCHEMA_ALL;
	return statements;
}
