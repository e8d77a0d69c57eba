/*
 * column_swap.c
 *		Replaces a column by another column of its table, and recreates its dependents.
 *
 * As in ALTER COLUMN TYPE, each dependent object is deparsed, dropped, and parsed again
 * once the column's name refers to the column with the new type.  Indexes and
 * constraints would need a table scan, so they are replaced by shadows: equivalent
 * indexes and constraints that were built earlier on the replacement column.
 *
 * Parsing can run user-defined code, such as a domain's constraints, so a definition is
 * parsed as the owner of its object, in a security-restricted operation.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_namespace_d.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"

#include "base/retry.h"
#include "base/subtransaction.h"
#include "inbound/ddl/column_swap_internal.h"

#define LOCK_POLL_INTERVAL_MS 5

/* The name of the old column between its renaming and its removal. */
#define OLD_COLUMN_NAME MCDC_SHADOW_PREFIX "old"

typedef struct StepCall
{
	McdcSwapPlan *plan;
	McdcSwapStep step;
	void *arg;
	McdcSwapStatus status;
} StepCall;

McdcSavedRole
mcdc_switch_to_swap_role(Oid role)
{
	static const char *const settings[][2] = {
		{"DateStyle", "ISO"},
		{"IntervalStyle", "postgres"},
		{"TimeZone", "UTC"},
		{"extra_float_digits", "1"},
		{"array_nulls", "on"},
		{"standard_conforming_strings", "on"},
		{"transform_null_equals", "off"},
		{"quote_all_identifiers", "off"},
		{"default_tablespace", ""},
		{"client_min_messages", "warning"},
	};
	McdcSavedRole saved = mcdc_switch_role(role);

	for (int i = 0; i < lengthof(settings); i++)
		mcdc_set_local_guc(settings[i][0], settings[i][1]);
	return saved;
}

void
mcdc_execute_as_role(Oid role, const char *sql)
{
	McdcSavedRole saved = mcdc_switch_role(role);

	mcdc_execute_sql("%s", sql);
	mcdc_restore_role(saved);
}

McdcSwapResult
mcdc_convert_swap_error(const McdcSwapPlan *plan, ErrorData *error)
{
	int category = ERRCODE_TO_CATEGORY(error->sqlerrcode);

	if (error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
		error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED)
		return (McdcSwapResult){MCDC_SWAP_LOCK_TIMEOUT};
	if (plan->current_object == NULL || category == ERRCODE_OPERATOR_INTERVENTION ||
		category == ERRCODE_INSUFFICIENT_RESOURCES || category == ERRCODE_SYSTEM_ERROR)
		ReThrowError(error);

	/* The detail of any other error is omitted, because it can contain row values. */
	if (error->sqlerrcode == ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST && error->detail)
		error->message = psprintf("%s: %s", error->message, error->detail);
	return (McdcSwapResult){MCDC_SWAP_BLOCKED, pstrdup(plan->current_object),
							error->message};
}

static void
call_step(void *arg)
{
	StepCall *call = arg;
	McdcSavedRole saved = mcdc_switch_to_swap_role(GetUserId());

	call->status = call->step(call->plan, call->arg);
	mcdc_restore_role(saved);
}

McdcSwapResult
mcdc_run_swap_step(McdcSwapPlan *plan, McdcSwapStep step, void *arg)
{
	StepCall call = {plan, step, arg};
	ErrorData *error;

	plan->current_object = NULL;
	error = mcdc_run_in_subtransaction(call_step, &call);
	return error ? mcdc_convert_swap_error(plan, error) : (McdcSwapResult){call.status};
}

/* Locks all of "relids" and returns true, or locks none and returns false. */
static bool
try_lock_relations(const List *relids)
{
	int locked_count = 0;

	while (locked_count < list_length(relids) &&
		   ConditionalLockRelationOid(list_nth_oid(relids, locked_count),
									  AccessExclusiveLock))
		locked_count++;
	if (locked_count == list_length(relids))
		return true;
	while (locked_count > 0)
		UnlockRelationOid(list_nth_oid(relids, --locked_count), AccessExclusiveLock);
	return false;
}

void
mcdc_lock_swap_relations(const McdcSwapPlan *plan, const List *relids)
{
	McdcRetryState retry = {.max_retries =
								plan->swap->lock_timeout_ms / LOCK_POLL_INTERVAL_MS,
							.interval_ms = LOCK_POLL_INTERVAL_MS};

	while (!try_lock_relations(relids))
	{
		if (!mcdc_wait_before_retry(&retry))
			ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
					errmsg("could not lock table %s and its dependent relations",
						   mcdc_get_qualified_name(plan->swap->relid)));
	}
}

static McdcSwapStatus
check_swap(McdcSwapPlan *plan, void *arg)
{
	mcdc_build_swap_plan(plan);
	return mcdc_shadows_are_ready(plan) ? MCDC_SWAP_OK : MCDC_SWAP_NOT_PREPARED;
}

McdcSwapResult
mcdc_check_column_swap(const McdcColumnSwap *swap)
{
	return mcdc_run_swap_step(&(McdcSwapPlan){swap}, check_swap, NULL);
}

/* Drops the dependents of "plan", except those that are altered in place. */
static void
drop_dependents(McdcSwapPlan *plan)
{
	ObjectAddresses *addresses = new_object_addresses();
	ListCell *cell;

	foreach(cell, plan->dependents)
	{
		const McdcDependent *dependent = lfirst(cell);

		if (dependent->address.objectSubId == 0 &&
			dependent->kind != MCDC_DEPENDENT_GENERATED_COLUMN &&
			dependent->kind != MCDC_DEPENDENT_FUNCTION)
			add_exact_object_address(&dependent->address, addresses);
	}
	performMultipleDeletions(addresses, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

static void
rename_column(const McdcSwapPlan *plan, const char *old_name, const char *new_name)
{
	mcdc_execute_as_role(MCDC_SWAP_ADMIN_ROLE,
						 psprintf("ALTER TABLE %s RENAME COLUMN %s TO %s",
								  mcdc_get_qualified_name(plan->swap->relid),
								  quote_identifier(old_name),
								  quote_identifier(new_name)));
}

static void
recreate_dependent(const McdcSwapPlan *plan, const McdcDependent *dependent)
{
	if (dependent->kind == MCDC_DEPENDENT_INDEX)
		mcdc_recreate_index(dependent);
	else if (dependent->kind == MCDC_DEPENDENT_VIEW)
		mcdc_recreate_view(plan, dependent);
	else if (dependent->kind == MCDC_DEPENDENT_GENERATED_COLUMN)
		mcdc_recreate_generation_expression(dependent);
	else if (dependent->kind == MCDC_DEPENDENT_CONSTRAINT && dependent->shadow != NULL)
		mcdc_execute_as_role(MCDC_SWAP_ADMIN_ROLE,
							 psprintf("ALTER TABLE %s RENAME CONSTRAINT %s TO %s",
									  mcdc_get_qualified_name(dependent->relid),
									  dependent->shadow->name,
									  quote_identifier(dependent->name)));
	else
		mcdc_execute_as_role(dependent->owner, dependent->definition);
}

/*
 * Recreates the dependents of "kind".  Their properties are restored in a second pass,
 * because a partition's object can be created with, or be attached to, its parent's.
 */
static void
recreate_dependents(McdcSwapPlan *plan, McdcDependentKind kind)
{
	ListCell *cell;
	ListCell *command_cell;

	foreach(cell, plan->dependents)
	{
		const McdcDependent *dependent = lfirst(cell);

		plan->current_object = dependent->description;
		if (dependent->kind == kind && dependent->definition != NULL)
			recreate_dependent(plan, dependent);
	}
	foreach(cell, plan->dependents)
	{
		const McdcDependent *dependent = lfirst(cell);

		if (dependent->kind != kind)
			continue;
		plan->current_object = dependent->description;
		foreach(command_cell, dependent->commands)
		{
			const McdcSwapCommand *command = lfirst(command_cell);

			mcdc_execute_as_role(command->role, command->sql);
		}
	}
}

/*
 * Raises an error if a recreated object uses the old column of "relid".  A list of
 * column aliases does that, because it matches columns by position.  The old column is
 * dropped last so that such a list cannot silently match other columns.
 */
static void
check_old_column_is_unused(McdcSwapPlan *plan, Oid relid)
{
	AttrNumber attnum = get_attnum(relid, OLD_COLUMN_NAME);
	ListCell *cell;

	foreach(cell, mcdc_list_direct_dependents(relid, attnum))
	{
		const ObjectAddress *address = lfirst(cell);

		if (address->classId == AttrDefaultRelationId &&
			address->objectId == GetAttrDefaultOid(relid, attnum))
			continue;
		plan->current_object = getObjectDescription(address, false);
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("a list of column aliases refers to column \"%s\" by position",
					   plan->swap->column_name));
	}
}

/* Locks the relations of "plan" and calls "build", until no new dependent appears. */
static void
build_locked_plan(McdcSwapPlan *plan, void (*build)(McdcSwapPlan *plan))
{
	List *locked = NIL;

	while (list_difference_oid(plan->relations, locked) != NIL)
	{
		locked = plan->relations;
		mcdc_lock_swap_relations(plan, locked);
		build(plan);
	}
}

static McdcSwapStatus
swap_columns(McdcSwapPlan *plan, void *arg)
{
	const McdcColumnSwap *swap = plan->swap;
	const char *table_name = mcdc_get_qualified_name(swap->relid);
	const char *column_description =
		psprintf("column %s of table %s", swap->column_name, table_name);
	ListCell *cell;

	if (check_swap(plan, NULL) != MCDC_SWAP_OK)
		return MCDC_SWAP_NOT_PREPARED;
	build_locked_plan(plan, mcdc_build_swap_plan);
	if (!mcdc_shadows_are_ready(plan))
		return MCDC_SWAP_NOT_PREPARED;

	plan->current_object = column_description;
	drop_dependents(plan);
	rename_column(plan, swap->column_name, OLD_COLUMN_NAME);
	rename_column(plan, swap->replacement_name, swap->column_name);
	for (McdcDependentKind kind = 0; kind <= MCDC_DEPENDENT_OTHER; kind++)
		recreate_dependents(plan, kind);

	foreach(cell, plan->tables)
		check_old_column_is_unused(plan, lfirst_oid(cell));
	plan->current_object = column_description;
	mcdc_execute_as_role(
		MCDC_SWAP_ADMIN_ROLE,
		psprintf("ALTER TABLE %s DROP COLUMN " OLD_COLUMN_NAME, table_name));

	/* An UPDATE needs the replica identity and the publications to be complete. */
	foreach(cell, plan->dependents)
	{
		const McdcDependent *dependent = lfirst(cell);

		plan->current_object = dependent->description;
		if (dependent->kind == MCDC_DEPENDENT_GENERATED_COLUMN)
			mcdc_recompute_generated_column(plan, dependent);
	}

	/* The shadows of NOT NULL constraints and of generated columns remain. */
	plan->current_object = column_description;
	mcdc_drop_shadows(plan, swap->column_name);

	/*
	 * A PL/pgSQL plan for a record field, such as NEW.amount, does not depend on the
	 * table and would fail for the new type.  This makes all sessions discard their
	 * plans.
	 */
	CacheInvalidateCatalog(NamespaceRelationId);
	return MCDC_SWAP_OK;
}

McdcSwapResult
mcdc_swap_columns(const McdcColumnSwap *swap)
{
	return mcdc_run_swap_step(&(McdcSwapPlan){swap}, swap_columns, NULL);
}

static McdcSwapStatus
cancel_swap(McdcSwapPlan *plan, void *arg)
{
	plan->tables = find_all_inheritors(plan->swap->relid, AccessShareLock, NULL);
	mcdc_drop_shadows(plan, plan->swap->replacement_name);
	return MCDC_SWAP_OK;
}

/* Recreates the views that "SELECT *" has given the replacement column, without it. */
static McdcSwapStatus
remove_replacement_from_views(McdcSwapPlan *plan, void *arg)
{
	mcdc_build_cancellation_plan(plan);
	build_locked_plan(plan, mcdc_build_cancellation_plan);
	drop_dependents(plan);
	for (McdcDependentKind kind = 0; kind <= MCDC_DEPENDENT_OTHER; kind++)
		recreate_dependents(plan, kind);
	return MCDC_SWAP_OK;
}

bool
mcdc_cancel_column_swap(const McdcColumnSwap *swap)
{
	McdcSwapPlan plan = {swap};

	return mcdc_run_swap_step(&plan, cancel_swap, NULL).status == MCDC_SWAP_OK &&
		   mcdc_run_swap_step(&plan, remove_replacement_from_views, NULL).status !=
			   MCDC_SWAP_LOCK_TIMEOUT;
}
