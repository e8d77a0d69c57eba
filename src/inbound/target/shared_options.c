/*
 * shared_options.c
 *		Resolves the options that have one value for a whole sync.
 *
 * A sync has one change stream and one pool of snapshot workers, even if its tables
 * specify different values for these options.
 */
#include "postgres.h"

#include "base/option_notices.h"
#include "client/transport/connection.h"
#include "inbound/target/shared_options.h"
#include "sync/catalog/sync_rules.h"
#include "sync/catalog/sync_tables.h"

static const McdcOption shared_options[] = {
	MCDC_OPT_SNAPSHOT_MAX_THREADS, MCDC_OPT_POLL_MAX_BATCH_SIZE,
	MCDC_OPT_POLL_AWAIT_TIME,	   MCDC_OPT_HEARTBEAT_INTERVAL,
	MCDC_OPT_READING_PARALLELISM,  MCDC_OPT_CAPTURE_METHOD};

bool
mcdc_is_shared_option(McdcOption option)
{
	for (int i = 0; i < lengthof(shared_options); i++)
		if (shared_options[i] == option)
			return true;
	return false;
}

McdcOptions *
mcdc_get_sync_server_options(const McdcSync *sync)
{
	return mcdc_get_server_options(GetForeignServerByName(sync->server_name, false));
}

static int
compare_table_ids(const ListCell *a, const ListCell *b)
{
	return ((McdcSyncTableRow *) lfirst(a))->id - ((McdcSyncTableRow *) lfirst(b))->id;
}

/*
 * Returns the McdcOptions of each declared table and each rule of "sync", in order of
 * creation.  They inherit from "inherited", which may be NULL.
 */
static List *
list_member_options(const McdcSync *sync, const McdcOptions *inherited)
{
	List *members = NIL;
	List *rows = mcdc_catalog_list_declared_tables(sync->id);
	ListCell *cell;

	/* A rule counts as a table without a source.  Both take IDs from one sequence. */
	foreach(cell, mcdc_catalog_list_rules(sync->id))
	{
		const McdcSyncRuleRow *rule = lfirst(cell);
		McdcSyncTableRow *row = palloc(sizeof(McdcSyncTableRow));

		*row = (McdcSyncTableRow){.id = rule->id, .options = rule->options};
		rows = lappend(rows, row);
	}
	list_sort(rows, compare_table_ids);
	foreach(cell, rows)
	{
		const McdcSyncTableRow *row = lfirst(cell);
		Oid source = row->source;
		McdcOptions *table_options = mcdc_options_from_list(
			inherited, OidIsValid(source) ? GetForeignTable(source)->options : NIL,
			MCDC_ON_TABLE);

		members = lappend(members, mcdc_options_from_jsonb(table_options, row->options,
														   MCDC_ON_INBOUND));
	}
	return members;
}

McdcOptions *
mcdc_resolve_shared_options(const McdcSync *sync)
{
	McdcOptions *options = mcdc_get_sync_server_options(sync);
	ListCell *cell;

	foreach(cell, list_member_options(sync, NULL))
	{
		const McdcOptions *member = lfirst(cell);

		for (int i = 0; i < lengthof(shared_options); i++)
			if (mcdc_option_is_set(member, shared_options[i]))
				options->values[shared_options[i]] = member->values[shared_options[i]];
	}
	return mcdc_options_from_jsonb(options, sync->options, MCDC_ON_INBOUND);
}

/* Emits a NOTICE if the value of "option" for a table or rule is overridden. */
static void
report_option_conflict(const McdcSync *sync, McdcOption option)
{
	const McdcOptions *shared = mcdc_resolve_shared_options(sync);
	ListCell *cell;

	foreach(cell, list_member_options(sync, NULL))
	{
		const McdcOptions *member = lfirst(cell);

		if (!mcdc_option_is_set(member, option) ||
			mcdc_get_option_number(member, option) ==
				mcdc_get_option_number(shared, option))
			continue;
		ereport(
			NOTICE,
			errmsg("option \"%s\" has one value for all the tables of sync \"%s\"",
				   mcdc_get_option_name(option), sync->name),
			errdetail("They use '%s', although one specifies '%s'.",
					  mcdc_get_option_text(shared, option),
					  mcdc_get_option_text(member, option)),
			errhint(
				"Choose one with mongo_cdc.alter_sync(), or give that table a sync of its own."));
		return;
	}
}

void
mcdc_report_shared_option_conflicts(const McdcSync *sync,
									const McdcOptions *new_options)
{
	for (int i = 0; i < lengthof(shared_options); i++)
		if (mcdc_option_is_set(new_options, shared_options[i]))
			report_option_conflict(sync, shared_options[i]);
}

void
mcdc_report_sync_option_notices(const McdcSync *sync)
{
	mcdc_report_ineffective_sync_options(
		list_member_options(sync, mcdc_get_sync_server_options(sync)));
	mcdc_report_shared_option_conflicts(sync, mcdc_resolve_shared_options(sync));
}

McdcConnection *
mcdc_get_sync_owner_connection(const McdcSync *sync)
{
	return mcdc_get_connection(
		GetForeignServerByName(sync->server_name, false)->serverid, sync->owner);
}
