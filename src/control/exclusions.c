/*
 * exclusions.c
 *		Applies the checks of list_check.h to syncs, and passes exclusions on to the
 *		tables that are added later.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "control/exclusions.h"
#include "inbound/target/shared_options.h"
#include "schema/list_check.h"
#include "schema/list_option.h"
#include "sync/spi/spi_util.h"

static bool
is_inherited_option(McdcOption option, McdcOptionContext context)
{
	return mcdc_is_field_list_option(option) ||
		   (option == MCDC_OPT_EXCLUDE_COLLECTIONS && context == MCDC_ON_SYNC_DATABASE);
}

Jsonb *
mcdc_inherit_exclusions(const char *sync_name, McdcOptions *specified,
						McdcOptions *effective, McdcOptionContext context)
{
	McdcSync *sync = sync_name ? mcdc_load_sync_by_name(sync_name) : NULL;
	McdcOptions sync_options = *specified;
	const McdcOptions *inherited;

	/* Adding to another role's sync, or to an outbound one, fails later. */
	if (sync == NULL || sync->owner != GetUserId() || sync->outbound)
		return mcdc_options_to_jsonb(specified);
	inherited = mcdc_options_from_jsonb(NULL, mcdc_begin_sync_change(sync->id)->options,
										MCDC_ON_INBOUND);
	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
	{
		const char *value = inherited->values[option];
		const char *own_value = effective->values[option];

		if (!is_inherited_option(option, context) || value == NULL || *value == '\0')
			continue;

		/* Entries of the foreign table or the server do not become the sync's. */
		sync_options.values[option] =
			mcdc_merge_list_values(option, value, specified->values[option]);
		specified->values[option] = effective->values[option] =
			mcdc_merge_list_values(option, value, own_value);
		if (own_value == NULL || strcmp(own_value, value) != 0)
			ereport(NOTICE,
					errmsg("inheriting option \"%s\" from sync \"%s\"",
						   mcdc_get_option_name(option), sync->name),
					errdetail("The value for the added tables is '%s'.",
							  effective->values[option]));
	}
	return mcdc_options_to_jsonb(&sync_options);
}

void
mcdc_check_rule_field_lists(const McdcDatabaseRule *rule, McdcConnection *connection,
							List *collections)
{
	McdcFieldListCheck *check = mcdc_begin_field_list_check(rule->options);
	ListCell *cell;

	foreach(cell, collections)
	{
		const McdcCollection *collection = lfirst(cell);

		if (!mcdc_collection_is_excluded(rule->options, collection->database,
										 collection->name))
			mcdc_check_field_lists(check, connection, collection, NULL, rule->options);
	}
	mcdc_end_field_list_check(check);
}

static void
check_target_field_lists(McdcFieldListCheck *check, const McdcTarget *target)
{
	ListCell *cell;

	foreach(cell, target->collections)
	{
		const McdcCapturedCollection *captured = lfirst(cell);

		mcdc_check_field_lists(
			check, mcdc_get_sync_owner_connection(target->sync),
			&(McdcCollection){captured->database, captured->collection},
			&target->config.selector, target->config.options);
	}
}

void
mcdc_check_changed_field_list(McdcSync *sync, int32 table_id, McdcOption option,
							  const char *value)
{
	McdcOptions changed = {};
	const McdcTarget *overriding = NULL;
	List *affected = NIL;
	McdcFieldListCheck *check;
	ListCell *cell;

	foreach(cell, table_id != 0 ? list_make1(mcdc_load_target(sync, table_id)) :
								  mcdc_load_targets(sync))
	{
		McdcTarget *target = lfirst(cell);
		const char *effective = target->config.options->values[option];

		if (value != NULL && strcmp(value, effective) != 0)
			overriding = target;
		else if (effective != NULL)
			affected = lappend(affected, target);
	}
	if (overriding != NULL)
		ereport(NOTICE,
				errmsg("option \"%s\" has no effect on table %s of sync \"%s\"",
					   mcdc_get_option_name(option),
					   mcdc_get_qualified_name(overriding->relid), sync->name),
				errdetail("It is overridden by the value '%s'.",
						  overriding->config.options->values[option]),
				errhint("Change that value with mongo_cdc.alter_sync()."));
	else
		changed.values[option] = value;

	check = mcdc_begin_field_list_check(&changed);
	foreach(cell, affected)
		check_target_field_lists(check, lfirst(cell));
	mcdc_end_field_list_check(check);
}

const char *
mcdc_resolve_sync_excluded_collections(McdcSync *sync, const char *value)
{
	McdcOptions *options = mcdc_get_sync_server_options(sync);
	List *selectors = NIL;
	ListCell *cell;

	if (value != NULL)
		options->values[MCDC_OPT_EXCLUDE_COLLECTIONS] = value;
	if (!mcdc_option_is_set(options, MCDC_OPT_EXCLUDE_COLLECTIONS))
		return NULL;
	foreach(cell, mcdc_load_rules(sync))
		selectors = lappend(selectors, &((McdcDatabaseRule *) lfirst(cell))->selector);
	return mcdc_resolve_excluded_collections(mcdc_get_sync_owner_connection(sync),
											 selectors, options);
}
