/*
 * scan_descriptor.c
 *		A pool of scan descriptors. Building one takes longer than a cached lookup.
 *
 * An acquired descriptor is a child of the query's memory context. So an error, which
 * may leave its row decoder in any state, also frees it.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/memutils.h"

#include "fdw/source/scan_descriptor.h"
#include "schema/sample.h"

#define POOL_SIZE 16

/*
 * A row decoder's buffers grow with the documents; larger descriptors are not pooled.
 */
#define MAX_POOLED_BYTES (512 * 1024)

static McdcScanDescriptor *pool[POOL_SIZE];
static int next_victim;

bool
mcdc_table_has_lookup_cache(const McdcForeignTable *table)
{
	return mcdc_option_equals(table->options, MCDC_OPT_LOOKUP_CACHE, "partial");
}

static void
init_scan_descriptor(McdcScanDescriptor *descriptor, Relation relation)
{
	McdcForeignTable *table = mcdc_load_foreign_table(relation);
	const McdcOptions *options = table->options;
	McdcRowSpec spec = mcdc_make_table_row_spec(table, descriptor->user_id);
	Bitmapset *needed_columns = NULL;
	ListCell *cell;

	foreach(cell, descriptor->needed_columns)
		needed_columns = bms_add_member(needed_columns, lfirst_int(cell));
	spec.needed = needed_columns;
	spec.only_needed = !bms_is_member(0, needed_columns);
	if (table->pipeline == NULL)
		spec.field_lookup =
			mcdc_make_field_lookup(table->server_id, descriptor->user_id);
	descriptor->table = table;
	descriptor->row_decoder = mcdc_row_decoder_create(&spec);
	descriptor->needs_all_columns =
		!spec.only_needed || bms_num_members(needed_columns) == table->ncolumns;
	descriptor->projection = mcdc_build_row_projection(descriptor->row_decoder);
	descriptor->query = (McdcQuery){
		.batch_size = (int) mcdc_get_option_int(options, MCDC_OPT_BATCH_SIZE),
		.may_stop_early = true,
		.retry = {.max_retries =
					  (int) mcdc_get_option_int(options, MCDC_OPT_LOOKUP_MAX_RETRIES),
				  .interval_ms =
					  mcdc_get_option_millis(options, MCDC_OPT_LOOKUP_RETRY_INTERVAL)}};
	descriptor->no_timeout = mcdc_get_option_bool(options, MCDC_OPT_CURSOR_NO_TIMEOUT);
	descriptor->has_cache = mcdc_table_has_lookup_cache(table);
	descriptor->natts = RelationGetNumberOfAttributes(relation);
	descriptor->column_infos = palloc0(sizeof(McdcColumnInfo *) * descriptor->natts);
}

static McdcScanDescriptor *
make_scan_descriptor(Oid relid, Oid user_id, List *needed_columns)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB scan descriptor", ALLOCSET_START_SMALL_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcScanDescriptor *descriptor = palloc(sizeof(McdcScanDescriptor));
	Relation relation = table_open(relid, NoLock);

	*descriptor = (McdcScanDescriptor){.context = context,
									   .user_id = user_id,
									   .needed_columns = list_copy(needed_columns)};
	mcdc_init_dependencies(&descriptor->dependencies);
	mcdc_depend_on_relation(&descriptor->dependencies, relid);
	init_scan_descriptor(descriptor, relation);
	table_close(relation, NoLock);
	MemoryContextSwitchTo(old_context);
	return descriptor;
}

McdcScanDescriptor *
mcdc_acquire_scan_descriptor(Oid relid, Oid user_id, List *needed_columns)
{
	for (int i = 0; i < POOL_SIZE; i++)
	{
		McdcScanDescriptor *descriptor = pool[i];

		if (descriptor != NULL && descriptor->table->relid == relid &&
			descriptor->user_id == user_id &&
			equal(descriptor->needed_columns, needed_columns) &&
			mcdc_dependencies_are_valid(&descriptor->dependencies))
		{
			pool[i] = NULL;
			MemoryContextSetParent(descriptor->context, CurrentMemoryContext);
			return descriptor;
		}
	}
	return make_scan_descriptor(relid, user_id, needed_columns);
}

void
mcdc_release_scan_descriptor(McdcScanDescriptor *descriptor)
{
	int index = 0;

	if (MemoryContextMemAllocated(descriptor->context, true) > MAX_POOLED_BYTES)
	{
		MemoryContextDelete(descriptor->context);
		return;
	}
	while (index < POOL_SIZE && pool[index] &&
		   mcdc_dependencies_are_valid(&pool[index]->dependencies))
		index++;
	if (index == POOL_SIZE)
		index = next_victim = (next_victim + 1) % POOL_SIZE;
	if (pool[index] != NULL)
		MemoryContextDelete(pool[index]->context);
	MemoryContextSetParent(descriptor->context, CacheMemoryContext);
	pool[index] = descriptor;
}

const McdcColumnInfo *
mcdc_get_column_info(McdcScanDescriptor *descriptor, AttrNumber attnum)
{
	McdcColumnInfo **column_info = &descriptor->column_infos[attnum - 1];

	if (*column_info == NULL)
	{
		MemoryContext old_context = MemoryContextSwitchTo(descriptor->context);

		*column_info = mcdc_make_column_info(descriptor->table, attnum);
		MemoryContextSwitchTo(old_context);
		if (*column_info == NULL)
			elog(ERROR, "column %d can no longer be queried in MongoDB", attnum);
	}
	return *column_info;
}
