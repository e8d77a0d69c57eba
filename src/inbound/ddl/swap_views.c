/*
 * swap_views.c
 *		Saves and recreates the views that depend on a swapped column.
 *
 * CREATE VIEW is not used, because it would require the view's owner, as whom the query
 * must be parsed, to have the CREATE privilege on the schema.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/reloptions.h"
#include "access/xact.h"
#include "commands/tablecmds.h"
#include "commands/view.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/analyze.h"
#include "tcop/tcopprot.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "base/compat.h"
#include "inbound/ddl/column_swap_internal.h"

void
mcdc_save_view(McdcDependent *dependent)
{
	Oid relid = dependent->address.objectId;
	Relation view = relation_open(relid, AccessShareLock);
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT pg_get_viewdef(oid), reloptions, CASE WHEN relacl IS NOT NULL THEN"
		"  format('REVOKE ALL ON %s FROM %s', oid::regclass, relowner::regrole) END"
		" FROM pg_class WHERE oid = $1",
		relid);
	List *attnums = mcdc_spi_int32_list(
		mcdc_spi_query("SELECT attnum::integer FROM pg_attribute"
					   " WHERE attrelid = $1 AND (atthasdef OR attacl IS NOT NULL)",
					   relid));
	ListCell *cell;

	dependent->kind = MCDC_DEPENDENT_VIEW;
	dependent->relid = relid;
	dependent->owner = view->rd_rel->relowner;
	dependent->definition = mcdc_spi_get_text(row, 0);
	dependent->view.name = makeRangeVar(get_namespace_name(RelationGetNamespace(view)),
										get_rel_name(relid), -1);
	dependent->view.options = untransformRelOptions(row->values[1]);
	relation_close(view, NoLock);

	mcdc_add_swap_command(dependent, MCDC_SWAP_ADMIN_ROLE, mcdc_spi_get_text(row, 2));
	mcdc_save_grants(dependent, 0);
	foreach(cell, attnums)
		mcdc_save_column_properties(dependent, (AttrNumber) lfirst_int(cell));
}

/* Reverts the effect of ALTER DEFAULT PRIVILEGES on the new view "relid". */
static void
reset_privileges(Oid relid)
{
	List *rows = mcdc_spi_query(
		"SELECT DISTINCT format('REVOKE ALL ON %1$s FROM %2$s; GRANT ALL ON %1$s TO %3$s',"
		"  oid::regclass, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,"
		"  relowner::regrole)"
		" FROM pg_class, aclexplode(relacl) WHERE oid = $1",
		relid);
	ListCell *cell;

	foreach(cell, rows)
		mcdc_execute_as_role(MCDC_SWAP_ADMIN_ROLE, mcdc_spi_get_text(lfirst(cell), 0));
}

/* Returns true if "target" is the column "name" under its own name. */
static bool
selects_column(const ResTarget *target, const char *name)
{
	Node *field = IsA(target->val, ColumnRef) ?
					  llast(castNode(ColumnRef, target->val)->fields) :
					  NULL;

	return field != NULL && IsA(field, String) && strcmp(strVal(field), name) == 0 &&
		   (target->name == NULL || strcmp(target->name, name) == 0);
}

/* Removes the column named "context" from all select lists in the raw tree "node". */
static bool
remove_column_walker(Node *node, void *context)
{
	ListCell *cell;

	if (node == NULL)
		return false;
	if (IsA(node, SelectStmt))
	{
		SelectStmt *select = (SelectStmt *) node;

		foreach(cell, select->targetList)
			if (selects_column(lfirst(cell), context))
				select->targetList = foreach_delete_current(select->targetList, cell);
	}
	return raw_expression_tree_walker(node, remove_column_walker, context);
}

static Query *
parse_view_query(const McdcSwapPlan *plan, const McdcDependent *dependent)
{
	McdcSavedRole saved = mcdc_switch_role(dependent->owner);
	RawStmt *statement = linitial_node(RawStmt, pg_parse_query(dependent->definition));
	Query *query;

	(void) remove_column_walker(statement->stmt, pstrdup(plan->swap->replacement_name));
	query = parse_analyze_fixedparams(statement, dependent->definition, NULL, 0, NULL);
	mcdc_restore_role(saved);
	return query;
}

void
mcdc_recreate_view(const McdcSwapPlan *plan, const McdcDependent *dependent)
{
	Query *query = parse_view_query(plan, dependent);
	McdcSavedRole saved;
	CreateStmt *statement = makeNode(CreateStmt);
	Oid relid;
	ListCell *cell;

	statement->relation = dependent->view.name;
	statement->options = dependent->view.options;
	foreach(cell, query->targetList)
	{
		const TargetEntry *entry = lfirst_node(TargetEntry, cell);
		const Node *expression = (Node *) entry->expr;

		if (!entry->resjunk)
			statement->tableElts = lappend(
				statement->tableElts,
				makeColumnDef(entry->resname, exprType(expression),
							  exprTypmod(expression), exprCollation(expression)));
	}

	saved = mcdc_switch_role(MCDC_SWAP_ADMIN_ROLE);
	relid =
		DefineRelation(statement, RELKIND_VIEW, dependent->owner, NULL, NULL).objectId;
	CommandCounterIncrement();
	StoreViewQuery(relid, query, false);
	CommandCounterIncrement();
	mcdc_restore_role(saved);
	reset_privileges(relid);
}
