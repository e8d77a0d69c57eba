/*
 * target.c
 *		Loads and saves targets, and controls access to their tables.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/objectaddress.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rls.h"

#include "base/compat.h"
#include "base/retry.h"
#include "inbound/target/shared_options.h"
#include "inbound/target/target.h"
#include "schema/foreign_table.h"
#include "sync/catalog/captured_collections.h"
#include "sync/catalog/snapshot_state.h"
#include "sync/catalog/sync_columns.h"
#include "sync/catalog/sync_tables.h"
#include "sync/catalog/sync_widenings.h"
#include "sync/catalog/type_mismatches.h"

#define LOCK_POLL_MS 5

static void
copy_collection_state(McdcCapturedCollection *captured,
					  const McdcCapturedCollectionRow *row)
{
	captured->state = row->state;
	captured->start_time = row->start_time;
	captured->snapshot_end_time = row->snapshot_end_time;
	captured->replacing = row->replacing;
	captured->first_snapshot = row->first_snapshot;
	captured->uuid_hash = row->uuid_hash;
}

/* Appends an entry for the catalog row "row" to target->collections, and returns it. */
static McdcCapturedCollection *
attach_collection(McdcTarget *target, const McdcCapturedCollectionRow *row)
{
	MemoryContext old_context = MemoryContextSwitchTo(GetMemoryChunkContext(target));
	McdcCapturedCollection *captured = palloc(sizeof(McdcCapturedCollection));

	*captured = (McdcCapturedCollection){.target = target,
										 .id = row->id,
										 .database = pstrdup(row->database),
										 .collection = pstrdup(row->collection)};
	copy_collection_state(captured, row);
	target->collections = lappend(target->collections, captured);
	MemoryContextSwitchTo(old_context);
	return captured;
}

/*
 * Resolves the options in "row" against those of its foreign table or server.
 * "unwind_paths" is NULL unless the table is an inferred child table.
 */
static McdcTargetConfig
resolve_config(const McdcSync *sync, const McdcSyncTableRow *row,
			   const char *unwind_paths)
{
	McdcTargetConfig config = {};
	const McdcOptions *inherited;
	McdcStartupMode startup_mode;

	if (OidIsValid(row->source))
	{
		Relation relation = table_open(row->source, AccessShareLock);
		McdcForeignTable *source = mcdc_load_foreign_table(relation);

		table_close(relation, AccessShareLock);
		inherited = source->options;
		config.selector = source->selector;
	}
	else
	{
		inherited = mcdc_get_sync_server_options(sync);
		config.selector = (McdcSelector){.database = {row->database},
										 .collection = {row->collection}};
	}
	config.options = mcdc_options_from_jsonb(inherited, row->options, MCDC_ON_INBOUND);

	startup_mode = mcdc_get_option_keyword(config.options, MCDC_OPT_STARTUP_MODE);
	config.takes_snapshot =
		startup_mode == MCDC_START_INITIAL || startup_mode == MCDC_START_SNAPSHOT;
	config.reads_stream = startup_mode != MCDC_START_SNAPSHOT;
	config.filter = mcdc_parse_filter_option(config.options);
	if (unwind_paths != NULL)
		config.options->values[MCDC_OPT_UNWIND_PATHS] = unwind_paths;
	config.unwind_paths = mcdc_parse_unwind_paths(
		mcdc_get_option_text(config.options, MCDC_OPT_UNWIND_PATHS));
	config.mode = mcdc_get_apply_mode(config.options);
	config.full_changelog =
		mcdc_get_option_bool(config.options, MCDC_OPT_FULL_CHANGELOG);
	config.dead_letter_enabled =
		mcdc_option_equals(config.options, MCDC_OPT_ON_ERROR, "park");
	config.allows_local_writes =
		mcdc_option_equals(config.options, MCDC_OPT_TARGET_WRITES, "allow");
	return config;
}

static McdcTarget *
build_target(McdcSync *sync, const McdcInboundTableRow *row)
{
	McdcTarget *target = palloc(sizeof(McdcTarget));
	ListCell *cell;

	*target =
		(McdcTarget){.sync = sync,
					 .id = row->table.id,
					 .relid = row->table.target,
					 .source_relid = row->table.source,
					 .created = row->table.created,
					 .state = row->state,
					 .has_rejects = row->has_rejects,
					 .has_mismatches = row->has_mismatches,
					 .recount_pending = row->has_mismatches && !row->has_row_counter,
					 .config = resolve_config(sync, &row->table, row->unwind_paths)};
	foreach(cell, mcdc_catalog_list_collections(target->id))
		(void) attach_collection(target, lfirst(cell));
	foreach(cell, mcdc_catalog_list_table_widenings(target->id))
	{
		const McdcWideningRow *widening = lfirst(cell);

		target->has_new_widenings = true;
		if (strcmp(widening->field, "_id") == 0)
			target->key_widening_id = widening->id;
		if (widening->has_deferred_changes)
			target->deferring_widening_id = widening->id;
	}
	return target;
}

List *
mcdc_load_targets(McdcSync *sync)
{
	List *targets = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_inbound_tables(sync->id))
		targets = lappend(targets, build_target(sync, lfirst(cell)));
	return targets;
}

McdcTarget *
mcdc_load_target(McdcSync *sync, int32 table_id)
{
	const McdcInboundTableRow *row = mcdc_catalog_get_inbound_table(table_id);

	if (row == NULL)
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("a table was removed from sync \"%s\" concurrently", sync->name));
	return build_target(sync, row);
}

void
mcdc_save_target_state(const McdcTarget *target)
{
	mcdc_catalog_update_inbound_table(target->id, &target->state);
}

static void
delete_collection_metadata(int32 collection_id)
{
	mcdc_catalog_delete_snapshot_state(collection_id);
	mcdc_catalog_delete_collection(collection_id);
}

void
mcdc_delete_target_metadata(int32 table_id)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_collections(table_id))
		delete_collection_metadata(((McdcCapturedCollectionRow *) lfirst(cell))->id);
	mcdc_catalog_delete_type_mismatches(table_id);
	mcdc_catalog_archive_columns(table_id);
}

McdcStreamOptions
mcdc_get_selector_stream_options(const McdcSelector *selector)
{
	return (McdcStreamOptions){
		.database = selector->database.is_pattern ? NULL : selector->database.text,
		.collection =
			mcdc_selector_is_pattern(selector) ? NULL : selector->collection.text};
}

McdcCapturedCollection *
mcdc_find_captured_collection(const McdcTarget *target, const char *database,
							  const char *collection)
{
	ListCell *cell;

	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (strcmp(captured->collection, collection) == 0 &&
			strcmp(captured->database, database) == 0)
			return captured;
	}
	return NULL;
}

McdcCapturedCollection *
mcdc_add_captured_collection(McdcTarget *target, const char *database,
							 const char *collection, McdcCollectionState state,
							 McdcClusterTime start_time, bool replacing)
{
	McdcCapturedCollectionRow row = {.table_id = target->id,
									 .database = database,
									 .collection = collection,
									 .state = state,
									 .start_time = start_time,
									 .replacing = replacing,
									 .first_snapshot =
										 state == MCDC_COLLECTION_PENDING};

	return attach_collection(target, mcdc_catalog_insert_collection(&row));
}

void
mcdc_save_captured_collection(const McdcCapturedCollection *captured)
{
	mcdc_catalog_update_collection(
		&(McdcCapturedCollectionRow){.id = captured->id,
									 .state = captured->state,
									 .start_time = captured->start_time,
									 .snapshot_end_time = captured->snapshot_end_time,
									 .replacing = captured->replacing,
									 .first_snapshot = captured->first_snapshot});
}

void
mcdc_reload_captured_collection(McdcCapturedCollection *captured)
{
	copy_collection_state(captured, mcdc_catalog_get_collection(captured->id));
}

void
mcdc_reload_has_rejects(McdcTarget *target)
{
	target->has_rejects = mcdc_catalog_get_inbound_table(target->id)->has_rejects;
}

void
mcdc_confirm_collection_missing(const McdcCapturedCollection *captured,
								McdcConnection *connection)
{
	McdcRemoteError *remote_error = NULL;

	(void) mcdc_run_command_on_primary(
		connection, captured->database,
		MCDC_BSON("find", BCON_UTF8(captured->collection), "batchSize", BCON_INT32(0),
				  "singleBatch", BCON_BOOL(true)),
		&remote_error);
	if (remote_error != NULL &&
		(remote_error->transient || remote_error->code == MCDC_UNAUTHORIZED))
		mcdc_raise_remote_error(remote_error, NameStr(connection->server_name));
}

bool
mcdc_source_collection_is_missing(const McdcCapturedCollection *captured,
								  McdcConnection *connection)
{
	const McdcCollection *listed =
		mcdc_find_collection(connection, captured->database, captured->collection);

	if (listed == NULL)
		mcdc_confirm_collection_missing(captured, connection);
	return listed == NULL || strcmp(listed->type, "collection") != 0;
}

void
mcdc_set_captured_collection_uuid(McdcCapturedCollection *captured, uint64 uuid_hash)
{
	captured->uuid_hash = uuid_hash;
	mcdc_catalog_set_collection_uuid(captured->id, uuid_hash);
}

void
mcdc_remove_captured_collection(McdcCapturedCollection *captured)
{
	delete_collection_metadata(captured->id);
	captured->target->collections =
		list_delete_ptr(captured->target->collections, captured);
}

static void
require_privileges(Oid relid, Oid role, AclMode privileges)
{
	if (pg_class_aclmask(relid, role, privileges, ACLMASK_ALL) != privileges)
		aclcheck_error(ACLCHECK_NO_PRIV, get_relkind_objtype(get_rel_relkind(relid)),
					   get_rel_name(relid));
}

void
mcdc_validate_target_privileges(const McdcTarget *target, Relation relation)
{
	Oid sync_owner = target->sync->owner;
	Oid owner = relation->rd_rel->relowner;

	if (!member_can_set_role(sync_owner, owner))
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("role \"%s\" cannot act as the owner of table %s",
				   GetUserNameFromId(sync_owner, false),
				   mcdc_get_qualified_name(target->relid)),
			errdetail(
				"A sync writes as the table's owner, whose triggers and defaults it runs."),
			errhint("Run GRANT %s TO %s, or sync into a table of your own.",
					quote_identifier(GetUserNameFromId(owner, false)),
					quote_identifier(GetUserNameFromId(sync_owner, false))));
	require_privileges(target->relid, owner, target->config.mode->required_privileges);
	if (check_enable_rls(target->relid, owner, true) == RLS_ENABLED)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("row security applies to the owner of table %s",
				   mcdc_get_qualified_name(target->relid)),
			errhint(
				"Run ALTER TABLE %s NO FORCE ROW LEVEL SECURITY; policies still apply to other roles.",
				mcdc_get_qualified_name(target->relid)));
	if (!mcdc_target_is_inferred(target))
		require_privileges(target->source_relid, sync_owner, ACL_SELECT);
}

bool
mcdc_try_exclusive_lock(Oid relid, int timeout_ms, bool error_on_timeout)
{
	McdcRetryState retry = {.max_retries = timeout_ms / LOCK_POLL_MS,
							.interval_ms = LOCK_POLL_MS};

	while (!ConditionalLockRelationOid(relid, AccessExclusiveLock))
	{
		if (mcdc_wait_before_retry(&retry))
			continue;
		if (error_on_timeout)
			ereport(
				ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("could not lock table %s to alter it",
					   mcdc_get_qualified_name(relid)),
				errhint("The sync continues when no transaction is using the table."));
		return false;
	}
	return true;
}

McdcSavedRole
mcdc_switch_to_table_owner(const McdcTarget *target)
{
	Relation relation = table_open(target->relid, AccessShareLock);
	Oid owner = relation->rd_rel->relowner;

	mcdc_validate_target_privileges(target, relation);
	table_close(relation, NoLock);
	return mcdc_switch_role(owner);
}
