/*
 * widening.c
 *		Starts, describes and cancels the online widening of a column.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

#include "base/retry.h"
#include "inbound/ddl/replacement_column.h"
#include "inbound/ddl/widening.h"
#include "sync/catalog/ddl_dependencies.h"

static const McdcColumn *
find_column_of_field(McdcTarget *target, const char *field)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);

	for (int i = 0; i < mapping->ncolumns; i++)
		if (mapping->columns[i].field != NULL &&
			strcmp(mapping->columns[i].field, field) == 0)
			return &mapping->columns[i];
	return NULL;
}

int32
mcdc_start_widening(McdcTarget *target, const McdcColumn *widened)
{
	const McdcColumn *column = find_column_of_field(target, widened->field);
	int32 id;

	Assert(mcdc_target_is_inferred(target));
	Assert(column != NULL && column->type != widened->type);
	id = mcdc_catalog_start_widening(
		&(McdcWideningRow){.table_id = target->id,
						   .field = column->field,
						   .old_type = column->type,
						   .new_type = widened->type,
						   .bson_type = widened->bson_type});
	if (mcdc_column_is_id(column))
		target->key_widening_id = id;
	target->has_new_widenings = true;
	return id;
}

const McdcColumn *
mcdc_find_widening_column(McdcTarget *target, const McdcWideningRow *widening)
{
	return find_column_of_field(target, widening->field);
}

static char *
format_type_change(const McdcWideningRow *widening)
{
	return psprintf(
		"column \"%s\" of %s from %s to %s", widening->column_name,
		mcdc_get_qualified_name(widening->relid),
		format_type_extended(widening->old_type, -1, FORMAT_TYPE_ALLOW_INVALID),
		format_type_be(widening->new_type));
}

void
mcdc_record_widening_wait(const McdcWideningRow *widening, const char *message,
						  const char *hint)
{
	const McdcWideningBlocker *old = &widening->blocker;

	if (message == NULL ? old->message == NULL :
						  old->message != NULL && strcmp(message, old->message) == 0)
		return;
	mcdc_catalog_set_widening_blocker(
		widening->id, &(McdcWideningBlocker){
						  .message = message,
						  .hint = hint,
						  .time = old->message ? old->time : GetCurrentTimestamp()});
}

bool
mcdc_record_widening_error(const McdcWideningRow *widening, ErrorData *error,
						   TimestampTz time)
{
	if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	if (!mcdc_is_transient_error(error))
	{
		mcdc_catalog_set_widening_blocker(
			widening->id,
			&(McdcWideningBlocker){error->message, error->hint, true, time});
		return true;
	}
	if (error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
		error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED)
		mcdc_record_widening_wait(
			widening,
			psprintf("waiting for a lock on table %s",
					 mcdc_get_qualified_name(widening->relid)),
			"End the transactions that use the table, which pg_locks shows.");
	else
		mcdc_record_widening_wait(widening, error->message, error->hint);
	return false;
}

void
mcdc_check_widening_blockers(int32 sync_id, TimestampTz start_time)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_sync_widenings(sync_id))
	{
		const McdcWideningRow *widening = lfirst(cell);
		const McdcWideningBlocker *blocker = &widening->blocker;

		if (blocker->permanent && blocker->time >= start_time)
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot widen %s: %s", format_type_change(widening),
						   blocker->message),
					blocker->hint ? errhint("%s", blocker->hint) : 0);
	}
}

char *
mcdc_describe_widening(const McdcWideningRow *widening)
{
	const char *blocker = widening->blocker.message;

	return psprintf("widening %s%s%s", format_type_change(widening),
					blocker ? ": " : "", blocker ? blocker : "");
}

void
mcdc_cancel_widenings(int32 table_id)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_table_widenings(table_id))
	{
		const McdcWideningRow *widening = lfirst(cell);

		if (widening->phase == MCDC_WIDENING_REPLACING &&
			get_rel_name(widening->relid) != NULL)
			mcdc_drop_replacement_column(widening);
		mcdc_catalog_delete_widening(widening->id);
	}
}

/* Returns the widenings in the phase "replacing" of the targets that contain "relid".
 */
static List *
list_replacing_widenings(Oid relid)
{
	List *widenings = NIL;
	ListCell *table_cell;
	ListCell *cell;

	foreach(table_cell, mcdc_catalog_list_tables_containing(relid))
	{
		const McdcDependentRow *table = lfirst(table_cell);

		foreach(cell, mcdc_catalog_list_table_widenings(table->id))
			if (((McdcWideningRow *) lfirst(cell))->phase == MCDC_WIDENING_REPLACING)
				widenings = lappend(widenings, lfirst(cell));
	}
	return widenings;
}

void
mcdc_add_replacements_to_partition(Oid parent_relid, Oid relid)
{
	ListCell *cell;

	foreach(cell, list_replacing_widenings(parent_relid))
	{
		const McdcWideningRow *widening = lfirst(cell);
		const char *name = mcdc_make_column_swap(widening).replacement_name;

		if (get_attnum(parent_relid, name) != InvalidAttrNumber &&
			get_attnum(relid, name) == InvalidAttrNumber)
			mcdc_execute_sql("ALTER TABLE %s ADD %s %s", mcdc_get_qualified_name(relid),
							 name, format_type_be(widening->new_type));
	}
}

bool
mcdc_drop_replacements_from_partition(Oid parent_relid, Oid relid)
{
	List *widenings = list_replacing_widenings(parent_relid);
	ListCell *cell;

	foreach(cell, widenings)
	{
		McdcWideningRow *widening = lfirst(cell);

		widening->relid = relid;
		mcdc_drop_replacement_column(widening);
	}
	return widenings != NIL;
}
