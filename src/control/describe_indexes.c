/*
 * describe_indexes.c
 *		mongo_cdc.describe_indexes(), which translates MongoDB's indexes to CREATE
 * INDEX.
 *
 * A sparse, partial, hashed or TTL index becomes an ordinary B-tree index, which serves
 * the same queries.  An index on the elements of an array becomes a GIN index.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "funcapi.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "base/function_args.h"
#include "client/read/index.h"
#include "inbound/target/child_table.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/shared_options.h"

/* This many values of a jsonb column decide whether an indexed path has an array. */
#define SAMPLE_SIZE 100

/* One field of a MongoDB index, in terms of a target's columns. */
typedef struct IndexKey
{
	const McdcColumn *column; /* NULL if no column has the field */
	const char *expression;
	bool is_whole_column;
	bool is_multikey;
} IndexKey;

/* Exactly one of the two fields is set. */
typedef struct IndexDescription
{
	const char *definition;
	const char *skip_reason;
} IndexDescription;

static void
set_flag(const Datum *values, const bool *nulls, void *arg)
{
	*(bool *) arg = true;
}

/* Returns whether "expression", which reads the jsonb "column", is an array in a
 * sample. */
static bool
sample_has_array(const McdcTarget *target, const char *column, const char *expression)
{
	bool has_array = false;

	mcdc_scan_query_rows(
		psprintf("SELECT FROM (SELECT %s FROM %s WHERE %s IS NOT NULL LIMIT %d) sample"
				 " WHERE jsonb_typeof(%s) = 'array' LIMIT 1",
				 column, mcdc_format_from_item(target->relid), column, SAMPLE_SIZE,
				 expression),
		set_flag, &has_array);
	return has_array;
}

/* Completes "key" for the components of "path" from "depth" on, inside its jsonb
 * column. */
static void
descend_into_jsonb(const McdcTarget *target, IndexKey *key, const McdcPath *path,
				   int depth)
{
	const char *column = key->expression;
	const char *value = column;

	key->is_multikey = sample_has_array(target, column, value);
	for (int i = depth; i < path->component_count && !key->is_multikey; i++)
	{
		const char *name = quote_literal_cstr(path->components[i]);

		key->expression = psprintf("(%s ->> %s)", value, name);
		value = psprintf("%s -> %s", value, name);
		key->is_multikey = sample_has_array(target, column, value);
	}
}

/* Finds the column whose path is the longest prefix of "field". */
static IndexKey
resolve_index_key(McdcTarget *target, const char *field)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	const McdcPath *path = mcdc_parse_path(field);
	IndexKey key = {};
	int depth = 0;

	for (int i = 0; i < mapping->ncolumns; i++)
	{
		const McdcColumn *column = &mapping->columns[i];
		const McdcPath *column_path = mcdc_get_column_path(column);

		if (column_path != NULL && column_path->component_count > depth &&
			mcdc_path_starts_with(path, column_path) &&
			(column_path->component_count == path->component_count ||
			 column->type == JSONBOID))
		{
			key.column = column;
			depth = column_path->component_count;
		}
	}
	if (key.column == NULL)
		return key;
	key.expression =
		quote_identifier(get_attname(target->relid, key.column->attnum, false));
	key.is_whole_column = depth == path->component_count;
	key.is_multikey = type_is_array(key.column->type);
	if (key.column->type == JSONBOID)
		descend_into_jsonb(target, &key, path, depth);
	return key;
}

/*
 * Returns whether the values of a unique MongoDB index are unique in "target" too. They
 * are not if it has several rows for one document, or rows of deleted documents or of
 * several collections.  A partitioned table accepts few unique indexes.
 */
static bool
preserves_uniqueness(McdcTarget *target)
{
	return target->config.mode->id == MCDC_MODE_MIRROR &&
		   !mcdc_target_is_child(target) &&
		   mcdc_get_column_mapping(target)->key_count == 1 &&
		   get_rel_relkind(target->relid) == RELKIND_RELATION;
}

static IndexDescription
describe_index(McdcTarget *target, const McdcIndex *index)
{
	const char *table_name = mcdc_get_qualified_name(target->relid);
	bool is_unique = index->unique && !index->partial && preserves_uniqueness(target);
	StringInfoData keys;
	ListCell *cell;

	if (index->hidden)
		return (IndexDescription){.skip_reason = "The index is hidden."};
	if (index->special)
		return (IndexDescription){
			.skip_reason =
				"A text or geospatial index has no equivalent with the same query syntax."};
	if (index->collated)
		return (IndexDescription){
			.skip_reason =
				"The index has a collation. Index lower(), or use an ICU collation."};

	initStringInfo(&keys);
	foreach(cell, index->fields)
	{
		const char *field = lfirst(cell);
		IndexKey key;

		if (strstr(field, "$**") != NULL)
			return (IndexDescription){.skip_reason =
										  "A wildcard index names no column."};
		key = resolve_index_key(target, field);
		if (key.column == NULL)
			return (IndexDescription){
				.skip_reason = psprintf("No column has the field \"%s\".", field)};
		if (key.is_multikey && list_length(index->fields) > 1)
			return (IndexDescription){
				.skip_reason = psprintf(
					"A B-tree index cannot contain the elements of the array \"%s\".",
					field)};
		if (key.is_multikey)
			return (IndexDescription){psprintf(
				"CREATE INDEX ON %s USING gin (%s%s)", table_name,
				quote_identifier(get_attname(target->relid, key.column->attnum, false)),
				key.column->type == JSONBOID ? " jsonb_path_ops" : "")};
		is_unique &= key.is_whole_column;
		appendStringInfo(&keys, "%s%s%s", keys.len > 0 ? ", " : "", key.expression,
						 bms_is_member(foreach_current_index(cell), index->descending) ?
							 " DESC" :
							 "");
	}
	return (IndexDescription){psprintf("CREATE %sINDEX ON %s (%s)",
									   is_unique ? "UNIQUE " : "", table_name,
									   keys.data)};
}

static void
store_description(ReturnSetInfo *result, const McdcTarget *target,
				  const McdcIndex *index, IndexDescription description)
{
	const char *text =
		description.definition ? description.definition : description.skip_reason;
	Datum values[] = {ObjectIdGetDatum(target->relid), CStringGetTextDatum(index->name),
					  CStringGetTextDatum(text), CStringGetTextDatum(text)};
	bool nulls[] = {false, false, description.definition == NULL,
					description.skip_reason == NULL};

	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

static void
describe_target_indexes(ReturnSetInfo *result, McdcTarget *target,
						McdcConnection *connection)
{
	List *definitions = NIL;
	ListCell *collection_cell;
	ListCell *cell;

	LockRelationOid(target->relid, AccessShareLock);
	foreach(collection_cell, target->collections)
	{
		const McdcCapturedCollection *captured = lfirst(collection_cell);
		McdcRemoteError *error;
		List *indexes = mcdc_list_indexes(connection, captured->database,
										  captured->collection, false, &error);

		if (error != NULL && error->code != MCDC_NAMESPACE_NOT_FOUND &&
			error->code != MCDC_COMMAND_NOT_SUPPORTED_ON_VIEW)
			mcdc_raise_remote_error(error, NameStr(connection->server_name));
		foreach(cell, indexes)
		{
			const McdcIndex *index = lfirst(cell);
			IndexDescription description;
			String *definition;

			if (index->is_id)
				continue;
			description = describe_index(target, index);
			definition = makeString(
				pstrdup(description.definition ? description.definition : ""));
			if (list_member(definitions, definition))
				description = (IndexDescription){
					.skip_reason = "Another index has the same definition."};
			else if (description.definition != NULL)
				definitions = lappend(definitions, definition);
			store_description(result, target, index, description);
		}
	}
}

PG_FUNCTION_INFO_V1(mcdc_describe_indexes);

Datum
mcdc_describe_indexes(PG_FUNCTION_ARGS)
{
	McdcSync *sync =
		mcdc_load_owned_sync(mcdc_get_required_text_arg(fcinfo, 0, "name"));
	McdcSavedRole saved_role;
	ListCell *cell;

	if (sync->outbound)
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("sync \"%s\" writes to MongoDB", sync->name),
			errhint(
				"Create the indexes of a collection with mongo_cdc.command() and createIndexes."));
	InitMaterializedSRF(fcinfo, 0);
	saved_role = mcdc_switch_role(sync->owner);
	(void) mcdc_lookup_server(sync->server_name);
	foreach(cell, mcdc_load_targets(sync))
		describe_target_indexes((ReturnSetInfo *) fcinfo->resultinfo, lfirst(cell),
								mcdc_get_sync_owner_connection(sync));
	mcdc_restore_role(saved_role);
	return (Datum) 0;
}
