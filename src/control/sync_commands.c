/*
 * sync_commands.c
 *		The SQL functions that change an existing sync.
 *
 * They write only the catalog.  The worker applies the change after commit.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/function_args.h"
#include "client/read/namespace.h"
#include "control/exclusions.h"
#include "control/inferred_columns.h"
#include "control/sync_commands.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/target/child_table.h"
#include "inbound/target/shared_options.h"
#include "outbound/lease_acquisition.h"
#include "schema/list_check.h"
#include "schema/validator.h"
#include "sync/catalog/rejects.h"
#include "sync/catalog/sync_rules.h"
#include "sync/catalog/sync_tables.h"
#include "sync/catalog/syncs.h"
#include "sync/direction.h"
#include "sync/launcher.h"
#include "sync/spi/spi_util.h"

PG_FUNCTION_INFO_V1(mcdc_pause);
PG_FUNCTION_INFO_V1(mcdc_resume);
PG_FUNCTION_INFO_V1(mcdc_drop_sync);
PG_FUNCTION_INFO_V1(mcdc_remove_table);
PG_FUNCTION_INFO_V1(mcdc_resync);
PG_FUNCTION_INFO_V1(mcdc_retry_rejects);
PG_FUNCTION_INFO_V1(mcdc_alter_sync);

/* Checks ownership of the sync that argument 0 names, and locks it for a change. */
static McdcSync *
begin_owned_sync_change(FunctionCallInfo fcinfo)
{
	return mcdc_begin_sync_change(
		mcdc_load_owned_sync(mcdc_get_required_text_arg(fcinfo, 0, "name"))->id);
}

int32
mcdc_get_sync_table_id(const McdcSync *sync, Oid target)
{
	const McdcSyncTableRow *row = mcdc_catalog_get_table_by_target(target);

	if (row == NULL || row->sync_id != sync->id)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("%s is not a target of sync \"%s\"",
					   mcdc_get_qualified_name(target), sync->name),
				errhint("The view mongo_cdc.targets lists the targets of each sync."));
	return row->id;
}

static void
validate_tables(McdcSync *sync)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_tables(sync->id, false))
		mcdc_get_direction_routine(sync)->validate_table(
			sync, ((McdcSyncTableRow *) lfirst(cell))->id);
}

Datum
mcdc_pause(PG_FUNCTION_ARGS)
{
	mcdc_catalog_pause_sync(begin_owned_sync_change(fcinfo)->id);
	PG_RETURN_VOID();
}

Datum
mcdc_resume(PG_FUNCTION_ARGS)
{
	McdcSync *sync = begin_owned_sync_change(fcinfo);

	/* The event triggers do not validate DDL for a paused sync. */
	validate_tables(sync);
	mcdc_catalog_resume_sync(sync->id);
	mcdc_check_worker_capacity(sync->name);
	PG_RETURN_VOID();
}

void
mcdc_remove_table_from_sync(McdcSync *sync, int32 table_id)
{
	mcdc_get_direction_routine(sync)->remove_table(sync, table_id);
	mcdc_catalog_remove_table(table_id);
}

void
mcdc_delete_sync(McdcSync *sync)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_tables(sync->id, false))
		mcdc_remove_table_from_sync(sync, ((McdcSyncTableRow *) lfirst(cell))->id);
	mcdc_catalog_delete_sync(sync->id, sync->name);
}

Datum
mcdc_drop_sync(PG_FUNCTION_ARGS)
{
	mcdc_delete_sync(begin_owned_sync_change(fcinfo));
	PG_RETURN_VOID();
}

Datum
mcdc_remove_table(PG_FUNCTION_ARGS)
{
	Oid target = DatumGetObjectId(mcdc_get_required_arg(fcinfo, 1, "target"));
	McdcSync *sync = begin_owned_sync_change(fcinfo);

	mcdc_remove_table_from_sync(sync, mcdc_get_sync_table_id(sync, target));
	PG_RETURN_VOID();
}

Datum
mcdc_resync(PG_FUNCTION_ARGS)
{
	McdcSync *sync = begin_owned_sync_change(fcinfo);
	int32 table_id =
		PG_ARGISNULL(1) ? 0 : mcdc_get_sync_table_id(sync, PG_GETARG_OID(1));

	mcdc_catalog_request_resync(sync->id, table_id);
	if (sync->outbound)
		mcdc_allow_lease_takeover(sync, table_id);
	PG_RETURN_VOID();
}

Datum
mcdc_retry_rejects(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(
		mcdc_catalog_requeue_rejects(begin_owned_sync_change(fcinfo)->name));
}

/* Returns "changes" merged over "old_options".  A JSON null removes an option. */
static Jsonb *
merge_options(Jsonb *old_options, Jsonb *changes, const McdcOptions *resolved,
			  McdcOptionContext context)
{
	McdcOptions *merged = mcdc_options_from_jsonb(
		mcdc_options_from_jsonb(NULL, old_options, context), changes, context);

	/* The values in "resolved" are those of "changes" after normalization. */
	return mcdc_options_to_jsonb(
		mcdc_options_from_jsonb(merged, mcdc_options_to_jsonb(resolved), context));
}

/* Returns true if "changes" sets or resets "option", under any of its names. */
static bool
has_option_key(Jsonb *changes, McdcOption option, McdcOptionContext context)
{
	static const char sentinel[] = "";
	McdcOptions defaults = {0};

	defaults.values[option] = sentinel;
	return mcdc_options_from_jsonb(&defaults, changes, context)->values[option] !=
		   sentinel;
}

bool
mcdc_option_is_immutable(McdcOption option)
{
	return option == MCDC_OPT_STARTUP_MODE || option == MCDC_OPT_STARTUP_TIMESTAMP ||
		   option == MCDC_OPT_MODE || option == MCDC_OPT_EXISTING_ROWS ||
		   option == MCDC_OPT_PRIMARY_KEY || option == MCDC_OPT_SNAPSHOT_PIPELINE;
}

static void
reject_immutable_options(Jsonb *changes, McdcOptionContext context)
{
	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
		if (mcdc_option_is_immutable(option) &&
			has_option_key(changes, option, context))
			ereport(ERROR, errcode(ERRCODE_CANT_CHANGE_RUNTIME_PARAM),
					errmsg("option \"%s\" cannot be changed once a sync exists",
						   mcdc_get_option_name(option)),
					errhint("Drop the sync and create it again."));
}

/*
 * Removes the inferred tables that "options" excludes, and makes the rules look for
 * collections that are no longer excluded.
 */
static void
apply_exclusions(McdcSync *sync, const McdcOptions *options)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_tables(sync->id, true))
	{
		const McdcSyncTableRow *table = lfirst(cell);

		if (table->rule_id == 0 ||
			!mcdc_collection_is_excluded(options, table->database, table->collection))
			continue;
		mcdc_get_direction_routine(sync)->remove_table(sync, table->id);
		mcdc_catalog_delete_table(table->id);
	}
	mcdc_catalog_request_rule_resync(sync->id);
}

Datum
mcdc_alter_sync(PG_FUNCTION_ARGS)
{
	Jsonb *changes = DatumGetJsonbP(mcdc_get_required_arg(fcinfo, 1, "options"));
	McdcSync *sync = begin_owned_sync_change(fcinfo);
	List *rules = mcdc_catalog_list_rules(sync->id);
	McdcOptionContext stored_context =
		sync->outbound ? MCDC_ON_OUTBOUND : MCDC_ON_INBOUND;
	McdcOptionContext context =
		sync->outbound || rules != NIL ? stored_context : MCDC_ON_SYNC_TABLE;
	McdcOptions *options = mcdc_options_from_jsonb(NULL, changes, context);
	ListCell *cell;

	mcdc_validate_options(options, context);
	reject_immutable_options(changes, context);

	if (has_option_key(changes, MCDC_OPT_EXCLUDE_COLLECTIONS, context))
		options->values[MCDC_OPT_EXCLUDE_COLLECTIONS] =
			mcdc_resolve_sync_excluded_collections(
				sync, options->values[MCDC_OPT_EXCLUDE_COLLECTIONS]);
	sync->options = merge_options(sync->options, changes, options, stored_context);
	mcdc_catalog_set_sync_options(sync->id, sync->options);
	foreach(cell, rules)
	{
		const McdcSyncRuleRow *rule = lfirst(cell);

		Jsonb *merged = merge_options(rule->options, changes, options, stored_context);

		mcdc_validate_unwind_depth(mcdc_options_from_jsonb(
			mcdc_get_sync_server_options(sync), merged, stored_context));
		mcdc_catalog_set_rule_options(rule->id, merged);
	}
	foreach(cell, mcdc_catalog_list_tables(sync->id, true))
	{
		const McdcSyncTableRow *table = lfirst(cell);

		mcdc_catalog_set_table_options(
			table->id, merge_options(table->options, changes, options, stored_context));
		if (OidIsValid(table->target) && !OidIsValid(table->source))
			(void) mcdc_apply_inference_options(
				mcdc_load_target(sync, table->id),
				mcdc_options_from_jsonb(mcdc_get_sync_server_options(sync),
										table->options, stored_context));
	}
	if (has_option_key(changes, MCDC_OPT_EXCLUDE_COLLECTIONS, context))
		apply_exclusions(sync, options);
	validate_tables(sync);
	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
		if (mcdc_is_field_list_option(option) &&
			has_option_key(changes, option, context))
			mcdc_check_changed_field_list(sync, 0, option, options->values[option]);
	if (!sync->outbound)
		mcdc_report_sync_option_notices(sync);
	PG_RETURN_VOID();
}
