/*
 * swap_shadows.c
 *		Builds the indexes and constraints of a replacement column before the swap.
 *
 * A shadow is a copy, on the replacement column, of an index or constraint of the old
 * column.  It is created from the original's deparsed definition, with the column's
 * name replaced in the raw parse tree.  Parse analysis then chooses the operators and
 * the operator classes for the new type.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "commands/tablespace.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_utilcmd.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "inbound/ddl/column_swap_internal.h"
#include "sync/worker_transaction.h"

/* A shadow index or constraint that exists in the system catalogs. */
typedef struct ExistingShadow
{
	ObjectAddress address;
	char *name;
	Oid relid;
	Oid referenced_relid;
	bool is_valid;
} ExistingShadow;

McdcShadow *
mcdc_add_shadow(McdcSwapPlan *plan, const McdcDependent *dependent, bool is_index,
				const char *definition)
{
	McdcShadow *shadow = palloc(sizeof(McdcShadow));
	const char *identity =
		psprintf("%s %s %s", quote_identifier(plan->swap->replacement_name),
				 quote_identifier(dependent->name), definition);
	uint64 hash =
		hash_bytes_extended((const uint8 *) identity, (int) strlen(identity), 0);

	*shadow = (McdcShadow){
		.name = psprintf(MCDC_SHADOW_PREFIX "%016llx", (unsigned long long) hash),
		.relid = dependent->relid,
		.is_index = is_index,
		.needs_validation = true,
		.definition = definition,
		.description = dependent->description,
	};

	/* A foreign key needs the unique index of the columns that it references. */
	plan->shadows =
		is_index ? lcons(shadow, plan->shadows) : lappend(plan->shadows, shadow);
	return shadow;
}

/* Returns the ExistingShadows that depend on "column_name" in plan->tables. */
static List *
list_existing_shadows(const McdcSwapPlan *plan, const char *column_name)
{
	List *shadows = NIL;
	const ListCell *table_cell;
	const ListCell *cell;

	foreach(table_cell, plan->tables)
	{
		List *rows = mcdc_spi_query(
			"SELECT DISTINCT classid, objid, coalesce(conname, relname),"
			"  coalesce(conrelid, indrelid), confrelid, coalesce(convalidated, indisvalid)"
			" FROM pg_attribute JOIN pg_depend ON refclassid = 'pg_class'::regclass"
			"  AND refobjid = attrelid AND refobjsubid = attnum"
			" LEFT JOIN pg_constraint k"
			"  ON classid = k.tableoid AND objid = k.oid AND conparentid = 0"
			" LEFT JOIN (pg_class c JOIN pg_index ON indexrelid = c.oid)"
			"  ON classid = c.tableoid AND objid = c.oid"
			" WHERE attrelid = $1 AND attname = $2"
			" AND starts_with(coalesce(conname, relname), $3)",
			lfirst_oid(table_cell), column_name, MCDC_SHADOW_PREFIX);

		foreach(cell, rows)
		{
			const McdcSpiRow *row = lfirst(cell);
			ExistingShadow *shadow = palloc(sizeof(ExistingShadow));

			*shadow = (ExistingShadow){
				.address = {mcdc_spi_get_oid(row, 0), mcdc_spi_get_oid(row, 1)},
				.name = mcdc_spi_get_text(row, 2),
				.relid = mcdc_spi_get_oid(row, 3),
				.referenced_relid = mcdc_spi_get_oid(row, 4),
				.is_valid = mcdc_spi_get_bool(row, 5),
			};
			shadows = lappend(shadows, shadow);
		}
	}
	return shadows;
}

/* Returns the element of "existing_shadows" that is "shadow", or NULL. */
static const ExistingShadow *
find_existing_shadow(const List *existing_shadows, const McdcShadow *shadow)
{
	const ListCell *cell;

	foreach(cell, existing_shadows)
	{
		const ExistingShadow *existing = lfirst(cell);

		if (existing->relid == shadow->relid &&
			strcmp(existing->name, shadow->name) == 0)
			return existing;
	}
	return NULL;
}

static bool
shadow_is_complete(const McdcShadow *shadow, const ExistingShadow *existing)
{
	return existing != NULL && (existing->is_valid || !shadow->needs_validation);
}

/*
 * Returns the elements of "existing_shadows" that "plan" does not need, or whose build
 * or validation was interrupted.
 */
static List *
list_obsolete_shadows(const McdcSwapPlan *plan, const List *existing_shadows)
{
	List *obsolete = list_copy(existing_shadows);
	const ListCell *shadow_cell;
	ListCell *cell;

	foreach(shadow_cell, plan->shadows)
	{
		const McdcShadow *shadow = lfirst(shadow_cell);

		if (!shadow_is_complete(shadow, find_existing_shadow(existing_shadows, shadow)))
			continue;

		/* Partitions have copies of a CHECK constraint, under the same name. */
		foreach(cell, obsolete)
		{
			if (strcmp(((ExistingShadow *) lfirst(cell))->name, shadow->name) == 0)
				obsolete = foreach_delete_current(obsolete, cell);
		}
	}
	return obsolete;
}

/* Returns the McdcShadows of "plan" that are not complete in "existing_shadows". */
static List *
list_missing_shadows(const McdcSwapPlan *plan, const List *existing_shadows)
{
	List *missing = NIL;
	const ListCell *cell;

	foreach(cell, plan->shadows)
	{
		McdcShadow *shadow = lfirst(cell);

		if (!shadow_is_complete(shadow, find_existing_shadow(existing_shadows, shadow)))
			missing = lappend(missing, shadow);
	}
	return missing;
}

bool
mcdc_shadows_are_ready(const McdcSwapPlan *plan)
{
	List *existing = list_existing_shadows(plan, plan->swap->replacement_name);

	return list_missing_shadows(plan, existing) == NIL &&
		   list_obsolete_shadows(plan, existing) == NIL;
}

/* Appends "relid" and its descendants to "relids", unless it is InvalidOid. */
static List *
append_table_tree(List *relids, Oid relid)
{
	if (!OidIsValid(relid))
		return relids;
	return list_concat_unique_oid(relids, find_all_inheritors(relid, NoLock, NULL));
}

static void
drop_existing_shadows(const McdcSwapPlan *plan, const List *existing_shadows)
{
	ObjectAddresses *addresses = new_object_addresses();
	List *relids = NIL;
	const ListCell *cell;

	foreach(cell, existing_shadows)
	{
		const ExistingShadow *existing = lfirst(cell);

		add_exact_object_address(&existing->address, addresses);
		relids = append_table_tree(relids, existing->relid);
		relids = append_table_tree(relids, existing->referenced_relid);
	}
	mcdc_lock_swap_relations(plan, relids);

	/* The shadow of a foreign key can depend on an obsolete index. */
	performMultipleDeletions(addresses, DROP_CASCADE,
							 PERFORM_DELETION_INTERNAL | PERFORM_DELETION_QUIETLY);
	CommandCounterIncrement();
}

void
mcdc_drop_shadows(const McdcSwapPlan *plan, const char *column_name)
{
	drop_existing_shadows(plan, list_existing_shadows(plan, column_name));
}

/* Replaces the column's name in "names", a List of Strings. */
static void
replace_column_name(List *names, const McdcColumnSwap *swap)
{
	ListCell *cell;

	foreach(cell, names)
	{
		if (strcmp(strVal(lfirst(cell)), swap->column_name) == 0)
			lfirst(cell) = makeString(pstrdup(swap->replacement_name));
	}
}

/*
 * Replaces the column's name in the raw expression "node".  "context" is the
 * McdcColumnSwap.
 */
static bool
replace_column_walker(Node *node, void *context)
{
	if (node == NULL)
		return false;
	if (!IsA(node, ColumnRef))
		return raw_expression_tree_walker(node, replace_column_walker, context);

	/* The deparser qualifies only a whole-row reference. */
	if (list_length(castNode(ColumnRef, node)->fields) == 1)
		replace_column_name(castNode(ColumnRef, node)->fields, context);
	return false;
}

static Node *
parse_statement(const char *sql)
{
	return linitial_node(RawStmt, pg_parse_query(sql))->stmt;
}

/* Returns the analyzed CREATE INDEX statement for "shadow". */
static IndexStmt *
build_index_statement(const McdcSwapPlan *plan, const McdcShadow *shadow)
{
	McdcColumnSwap swap = *plan->swap;
	McdcSavedRole saved =
		mcdc_switch_to_swap_role(mcdc_get_relation_owner(shadow->relid));
	IndexStmt *statement = castNode(IndexStmt, parse_statement(shadow->definition));
	ListCell *cell;

	statement->idxname = shadow->name;
	statement->tableSpace = get_tablespace_name(
		OidIsValid(shadow->tablespace) ? shadow->tablespace : MyDatabaseTableSpace);
	foreach(cell,
			list_concat_copy(statement->indexParams, statement->indexIncludingParams))
	{
		IndexElem *element = lfirst_node(IndexElem, cell);

		if (element->name != NULL && strcmp(element->name, swap.column_name) == 0)
		{
			element->indexcolname = element->name;
			element->name = pstrdup(swap.replacement_name);
		}
		replace_column_walker(element->expr, &swap);
	}
	replace_column_walker(statement->whereClause, &swap);
	statement = transformIndexStmt(shadow->relid, statement, shadow->definition);
	mcdc_restore_role(saved);
	return statement;
}

/*
 * Creates an index on "relid".  DefineIndex() evaluates expressions as the table's
 * owner.  No privileges are checked, as when ALTER COLUMN TYPE rebuilds an index.
 */
static void
create_index(Oid relid, IndexStmt *statement)
{
	DefineIndex(relid, statement, InvalidOid, InvalidOid, InvalidOid, -1, false, false,
				true, false, true);
	CommandCounterIncrement();
}

void
mcdc_recreate_index(const McdcDependent *dependent)
{
	const char *name = quote_identifier(dependent->name);

	if (dependent->shadow == NULL)
	{
		/* A partitioned index has no storage, and its definition says ON ONLY. */
		McdcSavedRole saved = mcdc_switch_role(dependent->owner);
		IndexStmt *statement =
			castNode(IndexStmt, parse_statement(dependent->definition));

		if (OidIsValid(dependent->index.tablespace))
			statement->tableSpace = get_tablespace_name(dependent->index.tablespace);
		statement->isconstraint = dependent->index.is_constraint;
		statement->primary = dependent->index.is_primary;
		statement->deferrable = dependent->index.deferrable;
		statement->initdeferred = dependent->index.initially_deferred;
		create_index(dependent->relid, transformIndexStmt(dependent->relid, statement,
														  dependent->definition));
		mcdc_restore_role(saved);
	}
	else if (dependent->index.is_constraint)
		mcdc_execute_as_role(
			dependent->owner,
			psprintf("ALTER TABLE ONLY %s ADD CONSTRAINT %s %s USING INDEX %s%s%s",
					 mcdc_get_qualified_name(dependent->relid), name,
					 dependent->index.is_primary ? "PRIMARY KEY" : "UNIQUE",
					 dependent->shadow->name,
					 dependent->index.deferrable ? " DEFERRABLE" : "",
					 dependent->index.initially_deferred ? " INITIALLY DEFERRED" : ""));
	else
		mcdc_execute_as_role(
			MCDC_SWAP_ADMIN_ROLE,
			psprintf("ALTER INDEX %s RENAME TO %s",
					 quote_qualified_identifier(
						 get_namespace_name(get_rel_namespace(dependent->relid)),
						 dependent->shadow->name),
					 name));
}

/* Builds the index "arg", a McdcShadow, under a lock that blocks only writers. */
static McdcSwapStatus
build_index(McdcSwapPlan *plan, void *arg)
{
	const McdcShadow *shadow = arg;

	LockRelationOid(shadow->relid, ShareLock);
	plan->current_object = shadow->description;
	create_index(shadow->relid, build_index_statement(plan, shadow));
	return MCDC_SWAP_OK;
}

/*
 * Builds the index "shadow" concurrently.  That commits transactions, so it can run
 * neither in a subtransaction nor under mcdc_switch_role(), and it relies on the
 * worker's search_path.
 */
static McdcSwapResult
build_index_concurrently(McdcSwapPlan *plan, const McdcShadow *shadow)
{
	MemoryContext old_context = CurrentMemoryContext;
	const char *lock_timeout = pstrdup(GetConfigOption("lock_timeout", false, false));
	ErrorData *volatile error = NULL;

	Assert(!IsTransactionState());
	plan->current_object = shadow->description;

	/* CREATE INDEX CONCURRENTLY waits for older transactions through their locks. */
	SetConfigOption("lock_timeout", "0", PGC_SUSET, PGC_S_OVERRIDE);
	PG_TRY();
	{
		IndexStmt *statement;

		mcdc_begin_transaction();
		LockRelationOid(shadow->relid, ShareUpdateExclusiveLock);
		statement = build_index_statement(plan, shadow);
		statement->concurrent = true;
		create_index(shadow->relid, statement);

		/* DefineIndex() has popped the snapshot of mcdc_begin_transaction(). */
		MemoryContextSwitchTo(old_context);
		PushActiveSnapshot(GetTransactionSnapshot());
		mcdc_commit_transaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(old_context);
		error = CopyErrorData();
		FlushErrorState();
		AbortOutOfAnyTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(old_context);
	SetConfigOption("lock_timeout", lock_timeout, PGC_SUSET, PGC_S_OVERRIDE);
	return error ? mcdc_convert_swap_error(plan, error) :
				   (McdcSwapResult){MCDC_SWAP_OK};
}

/* Adds the constraint "arg", a McdcShadow, as NOT VALID. */
static McdcSwapStatus
add_constraint(McdcSwapPlan *plan, void *arg)
{
	const McdcShadow *shadow = arg;
	McdcColumnSwap swap = *plan->swap;
	AlterTableStmt *statement =
		castNode(AlterTableStmt, parse_statement(shadow->definition));
	Constraint *constraint =
		castNode(Constraint, linitial_node(AlterTableCmd, statement->cmds)->def);
	PlannedStmt *wrapper = makeNode(PlannedStmt);
	McdcSavedRole saved;

	mcdc_lock_swap_relations(plan,
							 append_table_tree(append_table_tree(NIL, shadow->relid),
											   shadow->referenced_relid));
	plan->current_object = shadow->description;
	constraint->conname = shadow->name;
	constraint->skip_validation = true;
	constraint->initially_valid = false;
	replace_column_walker(constraint->raw_expr, &swap);
	if (list_member_oid(plan->tables, shadow->relid))
	{
		replace_column_name(constraint->fk_attrs, &swap);
		replace_column_name(constraint->fk_del_set_cols, &swap);
	}
	if (list_member_oid(plan->tables, shadow->referenced_relid))
		replace_column_name(constraint->pk_attrs, &swap);
	wrapper->commandType = CMD_UTILITY;
	wrapper->utilityStmt = (Node *) statement;

	/* A foreign key's owner may have REFERENCES on only the old column. */
	saved = mcdc_switch_role(constraint->contype == CONSTR_FOREIGN ?
								 MCDC_SWAP_ADMIN_ROLE :
								 mcdc_get_relation_owner(shadow->relid));
	ProcessUtility(wrapper, shadow->definition, false, PROCESS_UTILITY_SUBCOMMAND, NULL,
				   NULL, None_Receiver, NULL);
	mcdc_restore_role(saved);
	return MCDC_SWAP_OK;
}

/* Validates the constraint "arg", a McdcShadow, which blocks no reader or writer. */
static McdcSwapStatus
validate_constraint(McdcSwapPlan *plan, void *arg)
{
	const McdcShadow *shadow = arg;

	/* Autovacuum is canceled only after a lock wait of deadlock_timeout. */
	mcdc_set_local_guc("lock_timeout", "0");
	plan->current_object = shadow->description;
	mcdc_execute_as_role(mcdc_get_relation_owner(shadow->relid),
						 psprintf("ALTER TABLE %s VALIDATE CONSTRAINT %s",
								  mcdc_get_qualified_name(shadow->relid),
								  shadow->name));
	return MCDC_SWAP_OK;
}

/*
 * Builds "plan" and drops its obsolete shadows.  Stores the missing McdcShadows in the
 * List that "arg" points to.
 */
static McdcSwapStatus
drop_obsolete_shadows(McdcSwapPlan *plan, void *arg)
{
	const char *column_name = plan->swap->replacement_name;

	mcdc_build_swap_plan(plan);
	drop_existing_shadows(
		plan, list_obsolete_shadows(plan, list_existing_shadows(plan, column_name)));
	*(List **) arg =
		list_missing_shadows(plan, list_existing_shadows(plan, column_name));
	return MCDC_SWAP_OK;
}

static McdcSwapResult
run_step_in_transaction(McdcSwapPlan *plan, McdcSwapStep step, void *arg)
{
	McdcSwapResult result;

	mcdc_begin_transaction();
	result = mcdc_run_swap_step(plan, step, arg);
	mcdc_commit_transaction();
	return result;
}

static McdcSwapResult
create_shadow(McdcSwapPlan *plan, McdcShadow *shadow, bool concurrently)
{
	McdcSwapResult result;

	if (shadow->is_index)
		return concurrently ? build_index_concurrently(plan, shadow) :
							  run_step_in_transaction(plan, build_index, shadow);
	result = run_step_in_transaction(plan, add_constraint, shadow);
	if (result.status != MCDC_SWAP_OK || !shadow->needs_validation)
		return result;
	return run_step_in_transaction(plan, validate_constraint, shadow);
}

McdcSwapResult
mcdc_prepare_column_swap(const McdcColumnSwap *swap, bool concurrently)
{
	McdcSwapPlan plan = {swap};
	List *missing = NIL;
	McdcSwapResult result =
		run_step_in_transaction(&plan, drop_obsolete_shadows, &missing);

	for (int i = 0; result.status == MCDC_SWAP_OK && i < list_length(missing); i++)
		result = create_shadow(&plan, list_nth(missing, i), concurrently);

	/* An invalid index or constraint would still be enforced for new rows. */
	if (result.status == MCDC_SWAP_BLOCKED && missing != NIL)
		(void) run_step_in_transaction(&plan, drop_obsolete_shadows, &missing);
	return result;
}
