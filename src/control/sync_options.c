/*
 * sync_options.c
 *		The view "sync_options": each option in effect, and where it was set.
 */
#include "postgres.h"

#include "foreign/foreign.h"
#include "funcapi.h"
#include "utils/builtins.h"

#include "base/compat.h"
#include "base/function_args.h"
#include "inbound/target/shared_options.h"
#include "sync/catalog/sync_tables.h"

/* The levels at which an option can be set, in order of increasing precedence. */
typedef enum OptionLevel
{
	LEVEL_DEFAULT,
	LEVEL_SERVER,
	LEVEL_FOREIGN_TABLE,
	LEVEL_SYNC,
	LEVEL_COUNT
} OptionLevel;

static const char *const level_names[LEVEL_COUNT] = {"default", "server",
													 "foreign table", "sync"};

/*
 * Stores the row of "option" for "target", which may be InvalidOid, unless the option
 * has no value.  An element of "levels" is NULL if that level does not apply.
 */
static void
store_option(ReturnSetInfo *result, Oid target, McdcOption option,
			 const McdcOptions *const levels[static LEVEL_COUNT])
{
	OptionLevel level = LEVEL_SYNC;
	const char *value;
	Datum values[4];
	bool nulls[lengthof(values)] = {!OidIsValid(target)};

	while (level > LEVEL_DEFAULT &&
		   (levels[level] == NULL || !mcdc_option_is_set(levels[level], option)))
		level--;
	value = mcdc_get_option_text(levels[level], option);
	if (value == NULL || strcmp(mcdc_get_option_scope(option), "flink") == 0)
		return;
	values[0] = ObjectIdGetDatum(target);
	values[1] = CStringGetTextDatum(mcdc_get_option_name(option));
	values[2] = CStringGetTextDatum(value);
	values[3] = CStringGetTextDatum(level_names[level]);
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

static void
store_table_options(ReturnSetInfo *result, const McdcSync *sync,
					const McdcSyncTableRow *table, const McdcOptions *server_options)
{
	Oid foreign_table = sync->outbound ? table->target : table->source;
	McdcOptionContext context = sync->outbound			  ? MCDC_ON_OUTBOUND :
								OidIsValid(foreign_table) ? MCDC_ON_SYNC_TABLE :
															MCDC_ON_SYNC_DATABASE;
	const McdcOptions *levels[LEVEL_COUNT] = {
		&(McdcOptions){}, server_options,
		OidIsValid(foreign_table) ?
			mcdc_options_from_list(NULL, GetForeignTable(foreign_table)->options,
								   MCDC_ON_TABLE) :
			NULL,
		mcdc_options_from_jsonb(NULL, table->options,
								MCDC_ON_INBOUND | MCDC_ON_OUTBOUND)};

	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
		if (mcdc_option_applies(option, context) && !mcdc_is_shared_option(option))
			store_option(result, table->target, option, levels);
}

/* A value that neither the sync nor the server has came from one of the foreign tables.
 */
static void
store_shared_options(ReturnSetInfo *result, const McdcSync *sync,
					 const McdcOptions *server_options)
{
	McdcOptions *shared = mcdc_resolve_shared_options(sync);
	const McdcOptions *levels[LEVEL_COUNT] = {
		&(McdcOptions){}, server_options, shared,
		mcdc_options_from_jsonb(NULL, sync->options, MCDC_ON_INBOUND)};

	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
	{
		if (!mcdc_is_shared_option(option))
			continue;
		if (mcdc_option_is_set(shared, option) &&
			strcmp(shared->values[option],
				   mcdc_get_option_text(server_options, option)) == 0)
			shared->values[option] = NULL;
		store_option(result, InvalidOid, option, levels);
	}
}

PG_FUNCTION_INFO_V1(mcdc_list_sync_options);

Datum
mcdc_list_sync_options(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	const McdcSync *sync =
		mcdc_load_owned_sync(mcdc_get_required_text_arg(fcinfo, 0, "sync"));
	const McdcOptions *server_options = mcdc_get_sync_server_options(sync);
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	if (!sync->outbound)
		store_shared_options(result, sync, server_options);
	foreach(cell, mcdc_catalog_list_tables(sync->id, false))
		store_table_options(result, sync, lfirst(cell), server_options);
	return (Datum) 0;
}
