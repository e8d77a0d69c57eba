/*
 * describe.c
 *		mongo_cdc.describe() and mongo_cdc.collections().
 */
#include "postgres.h"

#include <math.h>

#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "convert/json/json.h"
#include "document/string_escape.h"
#include "schema/list_check.h"
#include "schema/sample.h"
#include "schema/validator.h"

PG_FUNCTION_INFO_V1(mcdc_describe);
PG_FUNCTION_INFO_V1(mcdc_collections);

/* Rounds to four decimal places, but never to zero, so that a rare type is visible. */
static double
compute_fraction(int64 count, int64 total)
{
	return Max(rint(10000.0 * (double) count / (double) total), 1) / 10000;
}

static void
append_type_fraction(bson_t *fractions, const char *type, int64 count, int64 total)
{
	if (count > 0)
		BSON_APPEND_DOUBLE(fractions, type, compute_fraction(count, total));
}

/* Returns an object with the fraction of the values of "field" for each BSON type. */
static Jsonb *
build_type_fractions(const McdcFieldStats *field)
{
	bson_t *fractions = mcdc_bson_new();

	for (int type = MCDC_BSON_DOUBLE; type < MCDC_BSON_TYPE_COUNT; type++)
	{
		const char *name = mcdc_get_bson_type_name(type);

		append_type_fraction(fractions, name, field->values.counts[type],
							 field->document_count);
		append_type_fraction(fractions,
							 type == MCDC_BSON_NULL ? "[]" : psprintf("%s[]", name),
							 field->arrays.counts[type], field->document_count);
	}
	return mcdc_doc_to_jsonb(bson_get_data(fractions));
}

/*
 * Adds a result row.  Its first "text_count" columns come from "texts", where NULL is
 * the SQL null, and the others from "values" and "nulls".
 */
static void
emit_row(FunctionCallInfo fcinfo, const char **texts, int text_count, Datum *values,
		 bool *nulls)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	for (int i = 0; i < text_count; i++)
	{
		nulls[i] = texts[i] == NULL;
		if (texts[i] != NULL)
			values[i] = CStringGetTextDatum(mcdc_sanitize_name(texts[i]));
	}
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

static void
emit_column_row(FunctionCallInfo fcinfo, const McdcSchemaStats *stats,
				const McdcColumn *column)
{
	const McdcPath *path = mcdc_get_column_path(column);
	const McdcFieldStats *field = path ? mcdc_find_field_stats(stats, path) : NULL;
	const char *texts[] = {column->name, format_type_be(column->type), column->field,
						   column->bson_type};
	Datum values[6] = {0};
	bool nulls[6] = {[4] = field == NULL, [5] = field == NULL};

	if (field != NULL)
	{
		values[4] = Float8GetDatum(
			compute_fraction(field->document_count, stats->root->document_count));
		values[5] = JsonbPGetDatum(build_type_fractions(field));
	}
	emit_row(fcinfo, texts, lengthof(texts), values, nulls);
}

/* describe(server, database, collection, options): one row per inferred column. */
Datum
mcdc_describe(PG_FUNCTION_ARGS)
{
	ForeignServer *server = mcdc_lookup_server(NameStr(*PG_GETARG_NAME(0)));
	McdcSelector selector = mcdc_parse_selector(text_to_cstring(PG_GETARG_TEXT_PP(1)),
												text_to_cstring(PG_GETARG_TEXT_PP(2)));
	McdcOptions *specified =
		mcdc_options_from_jsonb(NULL, PG_GETARG_JSONB_P(3), MCDC_ON_DESCRIBE);
	McdcOptions *options = mcdc_options_from_jsonb(
		mcdc_get_server_options(server), PG_GETARG_JSONB_P(3), MCDC_ON_DESCRIBE);
	McdcSchemaStats *stats = mcdc_create_schema_stats(options);
	McdcConnection *connection;
	McdcSchema *schema;
	McdcFieldListCheck *check;
	List *collections;
	ListCell *cell;

	mcdc_validate_options(specified, MCDC_ON_DESCRIBE);
	connection = mcdc_get_connection(server->serverid, GetUserId());
	collections = mcdc_list_collections_stale_ok(connection, &selector);
	if (collections == NIL && !mcdc_selector_is_pattern(&selector))
		mcdc_report_missing_collection(ERROR, connection, selector.database.text,
									   selector.collection.text);
	if (collections == NIL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("no collection matches \"%s\" in database \"%s\"",
					   selector.collection.text, selector.database.text),
				errhint("List the collections with mongo_cdc.collections()."));
	if (mcdc_selector_is_pattern(&selector))
		options->values[MCDC_OPT_EXCLUDE_COLLECTIONS] =
			mcdc_resolve_excluded_collections(connection, list_make1(&selector),
											  options);
	check = mcdc_begin_field_list_check(options);
	foreach(cell, collections)
	{
		const McdcCollection *collection = lfirst(cell);

		if (mcdc_selector_is_pattern(&selector) &&
			mcdc_collection_is_excluded(options, collection->database,
										collection->name))
			continue;
		mcdc_check_field_lists(check, connection, collection, &selector, options);
		mcdc_sample_collection(stats, connection, collection, options);
	}
	mcdc_end_field_list_check(check);

	schema = mcdc_infer_schema(stats, options);
	InitMaterializedSRF(fcinfo, 0);
	for (int i = 0; i < schema->ncolumns; i++)
		emit_column_row(fcinfo, stats, &schema->columns[i]);
	return (Datum) 0;
}

/* collections(server, database): one row per collection or view. */
Datum
mcdc_collections(PG_FUNCTION_ARGS)
{
	ForeignServer *server;
	McdcSelector selector;
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	if (PG_ARGISNULL(0))
		return (Datum) 0;
	server = mcdc_lookup_server(NameStr(*PG_GETARG_NAME(0)));
	selector = mcdc_parse_selector(
		PG_ARGISNULL(1) ? ".*" : text_to_cstring(PG_GETARG_TEXT_PP(1)), ".*");
	foreach(cell, mcdc_list_collections_stale_ok(
					  mcdc_get_connection(server->serverid, GetUserId()), &selector))
	{
		const McdcCollection *collection = lfirst(cell);
		const char *texts[] = {collection->database, collection->name,
							   collection->type};
		Datum values[lengthof(texts)];
		bool nulls[lengthof(texts)];

		emit_row(fcinfo, texts, lengthof(texts), values, nulls);
	}
	return (Datum) 0;
}
