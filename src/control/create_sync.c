/*
 * create_sync.c
 *		mongo_cdc.sync_table() and mongo_cdc.sync_database().
 *
 * Both read the cluster time before they list the collections.  The change stream
 * starts at that time, so each collection is either in the list or is created in the
 * stream.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/namespace.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/varlena.h"

#include "base/function_args.h"
#include "base/option_notices.h"
#include "client/stream/change_event.h"
#include "client/stream/cluster_time.h"
#include "control/exclusions.h"
#include "control/source_validation.h"
#include "inbound/ddl/child_targets.h"
#include "inbound/ddl/create_target.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/stream/stream_scope.h"
#include "inbound/target/child_table.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/shared_options.h"
#include "outbound/loop_detection.h"
#include "outbound/published_table.h"
#include "schema/foreign_table.h"
#include "schema/identifiers.h"
#include "schema/list_check.h"
#include "schema/validator.h"
#include "sync/catalog/checkpoints.h"
#include "sync/catalog/sync_rules.h"
#include "sync/launcher.h"
#include "sync/shmem.h"

/* The cluster time advances only with writes, and may differ from the user's clock. */
#define CLOCK_TOLERANCE_MS 60000

#define CASE_CHECK_SAMPLE_SIZE 100

/* Parses and validates the jsonb argument "index" as options of "context". */
static McdcOptions *
get_options_argument(FunctionCallInfo fcinfo, int index, McdcOptionContext context)
{
	McdcOptions *user_options = mcdc_options_from_jsonb(
		NULL, DatumGetJsonbP(mcdc_get_required_arg(fcinfo, index, "options")), context);

	mcdc_validate_options(user_options, context);
	return user_options;
}

/*
 * Returns "value", the value of "argument", unless it looks like a JSON object.  That
 * happens when a user passes the options by position instead of by name.
 */
static const char *
reject_json_argument(const char *argument, const char *value)
{
	if (value != NULL && value[strspn(value, " \t\n")] == '{')
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("argument \"%s\" must not begin with \"{\"", argument),
				errhint("Pass options by name: options => '{...}'."));
	return value;
}

/* Raises an error if "option" is set in "user_options", naming its "requirement". */
static void
reject_option_if_set(const McdcOptions *user_options, McdcOption option,
					 const char *requirement)
{
	if (mcdc_option_is_set(user_options, option))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("option \"%s\" requires %s", mcdc_get_option_name(option),
					   requirement));
}

/*
 * Returns "user_options" merged over "inherited".  Also copies to "user_options" the
 * values that must not change when the foreign table or the server is altered.
 */
static McdcOptions *
resolve_options(const McdcOptions *inherited, McdcOptions *user_options)
{
	McdcOptions *options = mcdc_options_from_jsonb(
		inherited, mcdc_options_to_jsonb(user_options), MCDC_ON_INBOUND);
	McdcStartupMode startup = mcdc_get_option_keyword(options, MCDC_OPT_STARTUP_MODE);
	const McdcOptions *checked_options =
		mcdc_option_is_set(user_options, MCDC_OPT_STARTUP_MODE) ? user_options :
																  options;

	if (startup != MCDC_START_TIMESTAMP)
		reject_option_if_set(checked_options, MCDC_OPT_STARTUP_TIMESTAMP,
							 "scan_startup_mode 'timestamp'");
	else if (!mcdc_option_is_set(options, MCDC_OPT_STARTUP_TIMESTAMP))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg(
				"scan_startup_mode 'timestamp' requires option \"scan_startup_timestamp_millis\""));
	if (startup == MCDC_START_LATEST_OFFSET || startup == MCDC_START_TIMESTAMP)
		reject_option_if_set(checked_options, MCDC_OPT_SNAPSHOT_PIPELINE,
							 "scan_startup_mode 'initial' or 'snapshot'");
	mcdc_report_ineffective_sync_options(list_make1(options));

	user_options->values[MCDC_OPT_STARTUP_MODE] =
		mcdc_get_keyword_name(MCDC_OPT_STARTUP_MODE, startup);
	user_options->values[MCDC_OPT_MODE] = mcdc_get_option_text(options, MCDC_OPT_MODE);
	return options;
}

/* Returns the start time for scan_startup_mode 'timestamp', at most "now". */
static McdcClusterTime
get_timestamp_start_time(const McdcSync *sync, const McdcOptions *options,
						 McdcClusterTime now)
{
	int64 millis = mcdc_get_option_int(options, MCDC_OPT_STARTUP_TIMESTAMP);
	McdcClusterTime start_time = Min(mcdc_time_from_millis(millis) - 1, now);
	const McdcInboundCheckpointRow *checkpoint =
		mcdc_catalog_get_inbound_checkpoint(sync->name);

	if (millis > mcdc_time_to_millis(now) + CLOCK_TOLERANCE_MS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("scan_startup_timestamp_millis is in the future: " INT64_FORMAT,
					   millis),
				errhint("MongoDB's time is " INT64_FORMAT " milliseconds since 1970.",
						mcdc_time_to_millis(now)));
	if (checkpoint != NULL && checkpoint->resume_time > start_time)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("sync \"%s\" has already passed scan_startup_timestamp_millis",
					   sync->name),
				errhint("Start a new sync, under another name."));
	return start_time;
}

/*
 * Returns the cluster time after which change events apply to the new table or rule.
 * The caller must hold the definition lock, so that the checkpoint cannot advance.
 */
static McdcClusterTime
choose_start_time(McdcSync *sync, McdcConnection *connection,
				  const McdcSelector *selector, const McdcOptions *options)
{
	McdcStartupMode startup = mcdc_get_option_keyword(options, MCDC_OPT_STARTUP_MODE);
	McdcStreamOptions stream_options = mcdc_get_selector_stream_options(selector);
	McdcClusterTime now;

	if (startup != MCDC_START_SNAPSHOT)
	{
		mcdc_validate_change_stream(connection, &stream_options);
		mcdc_validate_extended_stream(sync, connection, selector);
	}
	now = mcdc_fetch_cluster_time(
		connection, startup == MCDC_START_SNAPSHOT ? NULL : &stream_options);
	return startup == MCDC_START_TIMESTAMP ?
			   get_timestamp_start_time(sync, options, now) :
			   now;
}

/*
 * Returns the McdcCollections that match "selector" and have a change stream.  Reports
 * the others, unless "options", which may be NULL, excludes them.
 */
static List *
list_streamable_collections(McdcConnection *connection, const McdcSelector *selector,
							const McdcOptions *options)
{
	List *streamable = NIL;
	ListCell *cell;

	foreach(cell, mcdc_list_collections(connection, selector))
	{
		McdcCollection *collection = lfirst(cell);

		if (strcmp(collection->type, "collection") == 0)
			streamable = lappend(streamable, collection);
		else if (options == NULL ||
				 !mcdc_collection_is_excluded(options, collection->database,
											  collection->name))
			ereport(NOTICE, errmsg("skipping \"%s.%s\": a %s has no change stream",
								   collection->database, collection->name,
								   strcmp(collection->type, "view") == 0 ?
									   "view" :
									   "time-series collection"));
	}
	return streamable;
}

/*
 * Checks a sample of documents for fields whose names differ from those of columns only
 * in case.  The snapshot cannot do this, because its projection omits such fields.
 */
static void
check_case_folded_columns(McdcTarget *target, McdcConnection *connection,
						  const McdcCapturedCollection *captured)
{
	McdcRowDecoder *decoder = mcdc_get_column_mapping(target)->row_decoder;
	List *docs = NIL;
	McdcCursor *cursor;
	int64 bytes = 0;
	McdcDoc doc;

	if (!mcdc_may_have_case_folded_names(decoder))
		return;
	cursor = mcdc_cursor_run(connection, captured->database,
							 MCDC_BSON("find", BCON_UTF8(captured->collection), "limit",
									   BCON_INT32(CASE_CHECK_SAMPLE_SIZE),
									   "singleBatch", BCON_BOOL(true)));
	while (bytes < MCDC_MAX_DOCUMENT_SIZE && (doc = mcdc_cursor_next(cursor)) != NULL)
	{
		docs = lappend(docs, unconstify(uint8 *, mcdc_doc_copy(doc)));
		bytes += mcdc_doc_size(doc);
	}
	mcdc_cursor_close(cursor);
	mcdc_check_case_folded_names(
		decoder, docs, &(McdcRowMetadata){captured->database, captured->collection});
}

static McdcForeignTable *
load_source(Oid relid)
{
	Relation relation = table_open(relid, AccessShareLock);
	McdcForeignTable *source = mcdc_load_foreign_table(relation);

	/*
	 * The sync's options can override the table's filter, so require USAGE on the
	 * server.
	 */
	(void) mcdc_lookup_server(GetForeignServer(source->server_id)->servername);
	table_close(relation, NoLock);
	return source;
}

/*
 * Rejects a primary_key option of the call that lacks the column of _id.  The same
 * option on the foreign table is accepted, because it may be meant for writes.
 */
static void
check_primary_key(const McdcForeignTable *source, const McdcOptions *options,
				  const McdcOptions *user_options)
{
	bool has_id = false;
	ListCell *cell;

	foreach(cell,
			mcdc_get_primary_key_columns(options, source->columns, source->ncolumns))
		has_id |= mcdc_column_is_id(lfirst(cell));
	if (!has_id)
		reject_option_if_set(user_options, MCDC_OPT_PRIMARY_KEY,
							 "the column of _id, by which a sync finds rows");
}

/*
 * Adds the foreign table "source_relid" with the target "table" to sync "name",
 * creating the target and the sync if necessary.  Returns the name of the sync.
 */
static const char *
add_inbound_table(Oid source_relid, RangeVar *table, const char *name,
				  McdcOptions *user_options)
{
	McdcForeignTable *source = load_source(source_relid);
	McdcOptions *options = resolve_options(source->options, user_options);
	Jsonb *sync_options =
		mcdc_inherit_exclusions(name, user_options, options, MCDC_ON_SYNC_TABLE);
	McdcTargetDefinition definition = {
		.relid = RangeVarGetRelid(table, AccessShareLock, true),
		.source_relid = source_relid,
		.user_options = mcdc_options_to_jsonb(user_options)};
	McdcSync *sync = mcdc_create_or_extend_sync(name, table->relname, source->server_id,
												false, sync_options);
	McdcConnection *connection = mcdc_get_connection(source->server_id, GetUserId());
	McdcTarget *target;

	mcdc_check_collection_has_stream(connection, &source->selector, ERROR);
	check_primary_key(source, options, user_options);
	definition.start_time =
		choose_start_time(sync, connection, &source->selector, options);
	definition.created = !OidIsValid(definition.relid);
	if (definition.created)
		definition.relid = mcdc_create_target_table(
			RangeVarGetCreationNamespace(table), table->relname, &source->selector,
			options, source->columns, source->ncolumns);

	target = mcdc_register_target(sync, &definition, CurrentMemoryContext);
	mcdc_check_replication_loop();
	mcdc_validate_new_target(target);
	mcdc_check_selector_field_lists(connection, &source->selector, options);
	mcdc_report_unmatched_columns(target);
	mcdc_report_shared_option_conflicts(sync, options);
	mcdc_add_initial_collections(
		target, connection,
		list_streamable_collections(connection, &source->selector, NULL));
	if (target->collections != NIL)
		check_case_folded_columns(target, connection, linitial(target->collections));
	else if (!mcdc_selector_is_pattern(&source->selector))
		(void) mcdc_add_captured_collection(
			target, source->selector.database.text, source->selector.collection.text,
			MCDC_COLLECTION_DROPPED, target->state.start_time, false);
	return sync->name;
}

/* Returns "name" as text, with a message if no background worker can run the sync. */
static Datum
return_sync_name(const char *name)
{
	if (!mcdc_has_shared_memory())
		ereport(
			NOTICE, errmsg("sync \"%s\" will not run in the background", name),
			errhint(
				"Add mongo_cdc_fdw to shared_preload_libraries and restart, or run it with CALL mongo_cdc.catch_up(%s).",
				quote_literal_cstr(name)));
	mcdc_check_worker_capacity(name);
	return CStringGetTextDatum(name);
}

/* A temporary table is dropped at session end without firing any event trigger. */
static void
reject_temporary_table(Oid relid)
{
	if (mcdc_is_mongo_foreign_table(relid) &&
		get_rel_persistence(relid) == RELPERSISTENCE_TEMP)
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("cannot sync temporary foreign table \"%s\"", get_rel_name(relid)),
			errhint("Create it in a schema other than pg_temp."));
}

PG_FUNCTION_INFO_V1(mcdc_sync_table);

Datum
mcdc_sync_table(PG_FUNCTION_ARGS)
{
	Oid source = DatumGetObjectId(mcdc_get_required_arg(fcinfo, 0, "source"));
	RangeVar *target = makeRangeVarFromNameList(textToQualifiedNameList(
		DatumGetTextPP(mcdc_get_required_arg(fcinfo, 1, "target"))));
	const char *name =
		reject_json_argument("name", mcdc_get_optional_text_arg(fcinfo, 2));
	Oid target_relid = RangeVarGetRelid(target, AccessShareLock, true);

	reject_temporary_table(source);
	reject_temporary_table(target_relid);
	if (!mcdc_is_mongo_foreign_table(source) &&
		mcdc_is_mongo_foreign_table(target_relid))
		return return_sync_name(
			mcdc_add_outbound_table(source, target_relid, name,
									get_options_argument(fcinfo, 3, MCDC_ON_OUTBOUND))
				->name);
	if (!mcdc_is_mongo_foreign_table(source))
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg(
				"neither the source nor the target is a foreign table of mongo_cdc_fdw"),
			errhint(
				"Declare the collection with CREATE FOREIGN TABLE, or use mongo_cdc.sync_database()."));
	return return_sync_name(add_inbound_table(
		source, target, name, get_options_argument(fcinfo, 3, MCDC_ON_SYNC_TABLE)));
}

static void
report_no_matching_collection(McdcConnection *connection, McdcNameFilter database)
{
	const char *closest_name =
		database.is_pattern ? NULL :
							  mcdc_find_closest_database(connection, database.text);

	ereport(
		NOTICE, errmsg("no collection of \"%s\" matches yet", database.text),
		closest_name && strcmp(closest_name, database.text) != 0 ?
			errdetail("MongoDB has no such database. The nearest name is \"%s\".",
					  closest_name) :
			0,
		errhint(
			"Collections that appear later will be synced. Names are case-sensitive; mongo_cdc.collections() lists them. mongo_cdc.drop_sync() removes a sync that was made by mistake."));
}

static void
create_child_targets(McdcTarget *parent, McdcConnection *connection)
{
	const McdcSelector *selector = &parent->config.selector;
	ListCell *cell;

	foreach(cell,
			mcdc_create_child_targets(parent, connection, true, CurrentMemoryContext))
		mcdc_add_initial_collections(lfirst(cell), connection,
									 mcdc_list_collections(connection, selector));
}

static void
create_targets(McdcDatabaseRule *rule, McdcConnection *connection)
{
	List *collections =
		list_streamable_collections(connection, &rule->selector, rule->options);
	MemoryContext temp_context = AllocSetContextCreate(
		CurrentMemoryContext, "inference", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context;
	ListCell *cell;

	if (collections == NIL)
		report_no_matching_collection(connection, rule->selector.database);
	mcdc_check_rule_field_lists(rule, connection, collections);
	old_context = MemoryContextSwitchTo(temp_context);
	foreach(cell, collections)
	{
		McdcCollection *collection = lfirst(cell);

		if (mcdc_rule_needs_target(rule, collection->database, collection->name))
			mcdc_add_initial_collections(mcdc_create_inferred_target(rule, connection,
																	 collection, true,
																	 temp_context),
										 connection, list_make1(collection));
		MemoryContextReset(temp_context);
	}
	MemoryContextSwitchTo(old_context);

	/* Child tables come last, so that none takes the name of a collection. */
	foreach(cell, mcdc_may_have_child_tables(rule->options) ?
					  mcdc_catalog_list_tables(rule->sync->id, false) :
					  NIL)
	{
		const McdcSyncTableRow *table = lfirst(cell);

		MemoryContextSwitchTo(temp_context);
		if (table->rule_id == rule->id)
			create_child_targets(mcdc_load_target(rule->sync, table->id), connection);
		MemoryContextSwitchTo(old_context);
		MemoryContextReset(temp_context);
	}
}

PG_FUNCTION_INFO_V1(mcdc_sync_database);

Datum
mcdc_sync_database(PG_FUNCTION_ARGS)
{
	ForeignServer *server = mcdc_lookup_server(
		NameStr(*DatumGetName(mcdc_get_required_arg(fcinfo, 0, "server"))));
	const char *database = mcdc_get_required_text_arg(fcinfo, 1, "database");
	const char *schema =
		PG_ARGISNULL(2) ?
			NULL :
			reject_json_argument("target_schema", NameStr(*PG_GETARG_NAME(2)));
	const char *collections =
		PG_ARGISNULL(3) ? ".*" : mcdc_get_optional_text_arg(fcinfo, 3);
	const char *name =
		reject_json_argument("name", mcdc_get_optional_text_arg(fcinfo, 4));
	McdcSelector selector =
		mcdc_parse_selector(database, reject_json_argument("collections", collections));
	McdcOptions *user_options = get_options_argument(fcinfo, 5, MCDC_ON_SYNC_DATABASE);
	McdcOptions *options =
		resolve_options(mcdc_get_server_options(server), user_options);
	McdcConnection *connection = mcdc_get_connection(server->serverid, GetUserId());
	McdcSync *sync;
	McdcDatabaseRule *rule;

	reject_option_if_set(user_options, MCDC_OPT_PRIMARY_KEY,
						 "declared columns: use sync_table()");
	mcdc_validate_unwind_depth(options);
	if (selector.database.is_pattern && schema != NULL)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("cannot specify target_schema with database pattern \"%s\"",
					   database),
				errdetail("Each database gets a schema with the same name."));
	if (!selector.database.is_pattern && schema == NULL)
		schema = mcdc_choose_schema_name(selector.database.text);

	/*
	 * Store the inherited exclusions.  Otherwise, a collection that the server ceased
	 * to exclude would be treated as newly created, and not be copied.
	 */
	user_options->values[MCDC_OPT_EXCLUDE_COLLECTIONS] =
		options->values[MCDC_OPT_EXCLUDE_COLLECTIONS] =
			mcdc_resolve_excluded_collections(connection, list_make1(&selector),
											  options);

	sync = mcdc_create_or_extend_sync(
		name, selector.database.text, server->serverid, false,
		mcdc_inherit_exclusions(name, user_options, options, MCDC_ON_SYNC_DATABASE));
	mcdc_check_collection_has_stream(connection, &selector, ERROR);
	mcdc_catalog_insert_rule(&(McdcSyncRuleRow){
		.sync_id = sync->id,
		.database = database,
		.collections = collections,
		.schema = schema,
		.options = mcdc_options_to_jsonb(user_options),
		.start_time = choose_start_time(sync, connection, &selector, options)});
	rule = llast(mcdc_load_rules(sync));
	if (schema != NULL)
		(void) mcdc_ensure_rule_schema(rule, NULL);
	create_targets(rule, connection);
	mcdc_report_shared_option_conflicts(sync, options);
	return return_sync_name(sync->name);
}
