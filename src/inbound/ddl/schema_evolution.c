/*
 * schema_evolution.c
 *		Decides when an inferred table is scanned and altered.
 *
 * A table scan backfills the columns, counts the type mismatches and collects
 * statistics on the fields that remain in the extra column.  It proceeds in batches,
 * which alternate with batches of change events.  The extra fields of the rows written
 * for change events are added to the statistics.
 *
 * When the statistics require a new column, a scan first recomputes them, so that the
 * type suits the whole table.  ALTER TABLE follows, and then a second scan.  Only
 * evolution_pending is stored, so a restarted sync begins with a scan.
 */
#include "postgres.h"

#include "access/table.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "inbound/ddl/alter_columns.h"
#include "inbound/ddl/backfill.h"
#include "inbound/ddl/child_targets.h"
#include "inbound/ddl/replacement_column.h"
#include "inbound/ddl/schema_evolution.h"
#include "inbound/ddl/widening.h"
#include "inbound/target/mismatch_counts.h"
#include "inbound/target/table_scan.h"
#include "schema/type_inference.h"
#include "sync/catalog/rejects.h"
#include "sync/catalog/type_mismatches.h"
#include "sync/spi/spi_util.h"

/* No events are applied during a lock attempt, so attempts are short and infrequent. */
#define LOCK_TIMEOUT_MS 20
#define LOCK_RETRY_DELAY_MS 250

typedef struct McdcEvolutionState
{
	MemoryContext context; /* holds "stats" and "empty_columns" */
	McdcSchemaStats *stats;
	bool stats_changed;

	/* Names of unmapped columns in which no scan has found a value. */
	List *empty_columns;

	bool alter_pending;			 /* the last scan found that columns must change */
	TimestampTz lock_retry_time; /* 0 unless the last lock attempt failed */
} McdcEvolutionState;

static bool
is_continuous(const McdcTarget *target)
{
	return !mcdc_option_equals(target->config.options,
							   MCDC_OPT_SCHEMA_INFERENCE_STRATEGY, "static");
}

/*
 * Returns the names of the columns of "target" that are not in "mapping".  A column
 * with a default, a generation expression or NOT NULL has values of its own, and is
 * omitted. The replacement column of a widening is also omitted, because it can be
 * dropped during a scan.
 */
static List *
list_unmapped_columns(const McdcTarget *target, const McdcColumnMapping *mapping)
{
	Relation relation = table_open(target->relid, NoLock);
	Bitmapset *omitted = NULL;
	List *names = NIL;
	ListCell *cell;

	for (int i = 0; i < mapping->ncolumns; i++)
		omitted = bms_add_member(omitted, mapping->columns[i].attnum);
	foreach(cell, mcdc_catalog_list_table_widenings(target->id))
		omitted = bms_add_member(
			omitted, get_attnum(target->relid,
								mcdc_make_column_swap(lfirst(cell)).replacement_name));
	for (int i = 0; i < RelationGetNumberOfAttributes(relation); i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(relation), i);

		if (!attribute->attisdropped && !attribute->atthasdef &&
			!attribute->attnotnull && !bms_is_member(attribute->attnum, omitted))
			names = lappend(names, pstrdup(NameStr(attribute->attname)));
	}
	table_close(relation, NoLock);
	return names;
}

static void
reset_stats(McdcTarget *target, const McdcColumnMapping *mapping)
{
	McdcEvolutionState *evolution = target->cache.evolution;
	MemoryContext old_context = MemoryContextSwitchTo(evolution->context);

	MemoryContextReset(evolution->context);
	evolution->stats = mcdc_create_schema_stats(target->config.options);
	evolution->empty_columns =
		mcdc_target_is_inferred(target) ? list_unmapped_columns(target, mapping) : NIL;
	MemoryContextSwitchTo(old_context);
}

static McdcEvolutionState *
get_evolution_state(McdcTarget *target, const McdcColumnMapping *mapping)
{
	MemoryContext target_context = GetMemoryChunkContext(target);

	if (target->cache.evolution == NULL)
	{
		target->cache.evolution =
			MemoryContextAllocZero(target_context, sizeof(McdcEvolutionState));
		target->cache.evolution->context = AllocSetContextCreate(
			target_context, "MongoDB target statistics", ALLOCSET_SMALL_SIZES);
		reset_stats(target, mapping);
	}
	return target->cache.evolution;
}

/*
 * Returns the columns of the mapping of "target", followed by the user-added columns
 * that have the name of a field in the extra column.
 */
static McdcSchema
adopt_user_columns(const McdcTarget *target, const McdcColumnMapping *mapping)
{
	const McdcEvolutionState *evolution = target->cache.evolution;
	McdcSchema schema = {
		palloc(sizeof(McdcColumn) *
			   (mapping->ncolumns + list_length(evolution->empty_columns))),
		mapping->ncolumns};
	ListCell *cell;

	memcpy(schema.columns, mapping->columns, sizeof(McdcColumn) * mapping->ncolumns);
	foreach(cell, evolution->empty_columns)
	{
		McdcColumn column = {.name = lfirst(cell), .metadata = MCDC_META_NONE};
		const McdcFieldStats *field = mcdc_find_unmapped_field(
			&schema, evolution->stats, target->config.options, column.name);

		if (field == NULL)
			continue;
		(void) mcdc_infer_column_type(evolution->stats, field, &column);
		column.field = mcdc_format_path(&field->path);
		column.attnum = get_attnum(target->relid, column.name);
		column.type = get_atttype(target->relid, column.attnum);
		column.bson_type =
			mcdc_choose_bson_type_for_column(column.type, column.bson_type);
		schema.columns[schema.ncolumns++] = column;
	}
	return schema;
}

/*
 * Starts the widenings that the statistics of "target" require.  Sets *current to the
 * columns that exist and must be mapped, and *desired to those followed by the columns
 * to add.  Returns true if *desired differs from the column mapping.
 */
static bool
plan_columns(McdcTarget *target, McdcSchema *current, McdcSchema *desired)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	McdcEvolutionState *evolution = target->cache.evolution;
	int mapped_count = mapping->ncolumns;

	evolution->stats_changed = false;
	*desired = *current = adopt_user_columns(target, mapping);
	if (is_continuous(target))
		*desired =
			*mcdc_evolve_schema(current, evolution->stats, target->config.options,
								mcdc_list_column_names(target->relid));
	for (int i = 0; i < current->ncolumns; i++)
	{
		if (i < mapped_count && desired->columns[i].type != current->columns[i].type)
			(void) mcdc_start_widening(target, &desired->columns[i]);
		desired->columns[i] = current->columns[i];
	}
	return desired->ncolumns > mapped_count;
}

static bool
stats_require_new_columns(McdcTarget *target)
{
	McdcSchema current;
	McdcSchema desired;

	return mcdc_target_is_inferred(target) && plan_columns(target, &current, &desired);
}

static void
set_evolution_pending(McdcTarget *target, bool is_pending)
{
	if (target->state.evolution_pending == is_pending)
		return;
	target->state.evolution_pending = is_pending;
	mcdc_save_target_state(target);
}

bool
mcdc_target_tracks_extra_fields(McdcTarget *target, const McdcColumnMapping *mapping)
{
	return mcdc_target_is_inferred(target) &&
		   (get_evolution_state(target, mapping)->empty_columns != NIL ||
			is_continuous(target));
}

void
mcdc_record_extra_fields(McdcTarget *target, const McdcDecodedRowInfo *row_info)
{
	mcdc_add_document_stats(target->cache.evolution->stats, row_info->extra);
	target->cache.evolution->stats_changed = true;
}

void
mcdc_schedule_schema_evolution(McdcTarget *target)
{
	if (target->cache.evolution->stats_changed && stats_require_new_columns(target))
		set_evolution_pending(target, true);
}

void
mcdc_schedule_scan_of_resumed_snapshot(McdcTarget *target)
{
	ListCell *cell;

	foreach(cell, mcdc_target_is_inferred(target) ? target->collections : NIL)
	{
		McdcCollectionState state = ((McdcCapturedCollection *) lfirst(cell))->state;

		if (state == MCDC_COLLECTION_COPYING || state == MCDC_COLLECTION_CATCHING_UP)
			set_evolution_pending(target, true);
	}
}

void
mcdc_schedule_scan_after_snapshot(McdcTarget *target)
{
	mcdc_invalidate_mismatch_counts(target);
	if (mcdc_catalog_has_mismatch_counters(target->id) || target->recount_pending)
		set_evolution_pending(target, true);
}

static void
change_columns(McdcTarget *target, const McdcSchema *current, const McdcSchema *desired)
{
	McdcSavedRole saved_role = mcdc_switch_to_table_owner(target);

	mcdc_add_columns(target->relid, desired->columns + current->ncolumns,
					 desired->ncolumns - current->ncolumns);
	mcdc_restore_role(saved_role);
	mcdc_save_inferred_columns(target, desired->columns, desired->ncolumns);
	mcdc_save_mapping_signature(target);
}

/*
 * Alters the columns of "target" as its statistics require.  Returns false if the table
 * lock is not available.
 */
static bool
try_alter_table(McdcTarget *target, McdcEvolutionState *evolution)
{
	McdcSchema current;
	McdcSchema desired;

	if (GetCurrentTimestamp() < evolution->lock_retry_time)
		return false;
	if (plan_columns(target, &current, &desired))
	{
		if (desired.ncolumns > current.ncolumns &&
			!mcdc_try_exclusive_lock(target->relid, LOCK_TIMEOUT_MS, false))
		{
			evolution->lock_retry_time =
				TimestampTzPlusMilliseconds(GetCurrentTimestamp(), LOCK_RETRY_DELAY_MS);
			return false;
		}
		change_columns(target, &current, &desired);
		mcdc_add_children_for_new_fields(target, evolution->stats);
	}

	/* The next scan fills the new columns, after the lock has been released. */
	evolution->alter_pending = false;
	evolution->lock_retry_time = 0;
	return true;
}

bool
mcdc_advance_schema_evolution(McdcTarget *target, McdcBackfillErrorCallback on_error)
{
	const McdcColumnMapping *mapping;
	McdcEvolutionState *evolution;

	LockRelationOid(target->relid, RowExclusiveLock);
	mapping = mcdc_get_column_mapping(target);
	evolution = get_evolution_state(target, mapping);
	if (evolution->alter_pending)
		return try_alter_table(target, evolution);

	if (!mcdc_table_scan_is_valid(target, mapping))
	{
		reset_stats(target, mapping);
		mcdc_catalog_delete_scan_counters(target->id);
		if (target->has_rejects)
			mcdc_catalog_delete_backfill_rejects(target->id);
		mcdc_begin_table_scan(target);
	}
	if (mcdc_backfill_next_batch(target, evolution->stats, &evolution->empty_columns,
								 on_error))
		return true;

	mcdc_end_table_scan(target);
	target->has_mismatches = mcdc_catalog_publish_scan_counters(target->id);
	target->recount_pending = false;
	evolution->alter_pending = stats_require_new_columns(target);
	set_evolution_pending(target, evolution->alter_pending);
	return evolution->alter_pending;
}

bool
mcdc_schema_evolution_is_blocked(const McdcTarget *target)
{
	return target->cache.evolution != NULL &&
		   target->cache.evolution->lock_retry_time != 0;
}
