/*
 * verify.c
 *		mongo_cdc.verify(), which lists the differences between sources and targets.
 */
#include "postgres.h"

#include "funcapi.h"
#include "utils/memutils.h"

#include "base/function_args.h"
#include "client/transport/connection.h"
#include "control/sync_commands.h"
#include "sync/catalog/sync_tables.h"
#include "sync/direction.h"
#include "sync/spi/spi_util.h"

typedef struct VerifyResult
{
	ReturnSetInfo *result;
	Oid target;
} VerifyResult;

/* The callback of mcdc_row_diff_report().  "label" is the text form of the key. */
static void
store_difference(McdcRowDifference difference, const char *label, int label_size,
				 void *arg)
{
	static const char *const names[] = {"missing", "extra", "different"};
	const VerifyResult *verify = arg;
	text *texts[] = {cstring_to_text_with_len(label, label_size),
					 cstring_to_text(names[difference])};
	Datum values[] = {ObjectIdGetDatum(verify->target), PointerGetDatum(texts[0]),
					  PointerGetDatum(texts[1])};
	bool nulls[lengthof(values)] = {0};

	tuplestore_putvalues(verify->result->setResult, verify->result->setDesc, values,
						 nulls);
	pfree(texts[0]);
	pfree(texts[1]);
}

PG_FUNCTION_INFO_V1(mcdc_verify);

Datum
mcdc_verify(PG_FUNCTION_ARGS)
{
	McdcSync *sync =
		mcdc_load_owned_sync(mcdc_get_required_text_arg(fcinfo, 0, "name"));
	int32 selected_table_id =
		PG_ARGISNULL(1) ? 0 : mcdc_get_sync_table_id(sync, PG_GETARG_OID(1));
	List *tables = mcdc_catalog_list_tables(sync->id, false);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "verify", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context;
	McdcSavedRole saved;
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	saved = mcdc_switch_role(sync->owner);
	sync->server_id = mcdc_lookup_server(sync->server_name)->serverid;
	old_context = MemoryContextSwitchTo(context);
	foreach(cell, tables)
	{
		const McdcSyncTableRow *table = lfirst(cell);
		McdcRowDiff *diff;

		if (selected_table_id != 0 && selected_table_id != table->id)
			continue;
		diff = mcdc_row_diff_create();
		if (mcdc_get_direction_routine(sync)->verify_table(sync, table->id, diff))
			mcdc_row_diff_report(
				diff, store_difference,
				&(VerifyResult){(ReturnSetInfo *) fcinfo->resultinfo, table->target});
		mcdc_row_diff_end(diff);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(old_context);
	mcdc_restore_role(saved);
	return (Datum) 0;
}
