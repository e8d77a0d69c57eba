/*
 * swap_generated_columns.c
 *		Recreates the generation expressions that depend on a swapped column.
 *
 * ALTER COLUMN SET EXPRESSION would rewrite the table.  Usually few stored values
 * change: those of the rows whose value the old column could not hold.  For a stored
 * column, a partial index of exactly these rows is built in advance as its McdcShadow,
 * so the swap can update them without a table scan.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/heap.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_class.h"
#include "parser/parser.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "inbound/ddl/column_swap_internal.h"

/* The number of rows that may be updated while readers wait for the swap. */
#define MAX_RECOMPUTED_ROWS 50000

void
mcdc_save_generated_column(McdcSwapPlan *plan, McdcDependent *dependent)
{
	Oid relid = dependent->relid;
	AttrNumber attnum = dependent->generated.attnum;

	/* record_image_ne() compares values of any type, and NULLs. */
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT attname, expression, format('record_image_ne(ROW(%I), ROW((%s)::%s))',"
		"  attname, expression, format_type(atttypid, atttypmod)),"
		"  EXISTS (SELECT FROM pg_constraint WHERE conrelid = $1 AND attnum = ANY (conkey))"
		" FROM pg_attribute JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum,"
		"  pg_get_expr(adbin, adrelid) expression WHERE attrelid = $1 AND attnum = $2",
		relid, (int32) attnum);

	dependent->kind = MCDC_DEPENDENT_GENERATED_COLUMN;
	dependent->owner = mcdc_get_relation_owner(relid);
	dependent->name = mcdc_spi_get_text(row, 0);
	dependent->definition = mcdc_spi_get_text(row, 1);
	if (get_attgenerated(relid, attnum) != ATTRIBUTE_GENERATED_STORED)
	{
		if (mcdc_spi_get_bool(row, 3))
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("the constraints of a virtual generated column cannot be "
						   "validated concurrently"));
	}
	else if (get_rel_relkind(relid) == RELKIND_RELATION)
	{
		dependent->generated.stale_condition = mcdc_spi_get_text(row, 2);
		mcdc_add_shadow(plan, dependent, true,
						psprintf("CREATE INDEX ON %s ((true)) WHERE %s",
								 mcdc_get_qualified_name(relid),
								 dependent->generated.stale_condition));
	}
}

void
mcdc_recreate_generation_expression(const McdcDependent *dependent)
{
	AttrNumber attnum = dependent->generated.attnum;
	McdcSavedRole saved = mcdc_switch_role(dependent->owner);
	Relation relation = table_open(dependent->relid, NoLock);
	const RawStmt *statement = linitial_node(
		RawStmt, raw_parser(dependent->definition, RAW_PARSE_PLPGSQL_EXPR));
	RawColumnDefault expression = {
		.attnum = attnum,
		.raw_default =
			linitial_node(ResTarget, castNode(SelectStmt, statement->stmt)->targetList)
				->val,
		.generated = get_attgenerated(dependent->relid, attnum)};

	/* The expression's internal dependency on its column would prevent its removal. */
	deleteDependencyRecordsFor(AttrDefaultRelationId, dependent->address.objectId,
							   false);
	CommandCounterIncrement();
	RemoveAttrDefault(dependent->relid, attnum, DROP_RESTRICT, true, true);
	CommandCounterIncrement();
	AddRelationNewConstraints(relation, list_make1(&expression), NIL, false, true, true,
							  NULL);
	CommandCounterIncrement();
	table_close(relation, NoLock);
	mcdc_restore_role(saved);
}

static void
check_stale_row_count(const Datum *values, const bool *nulls, void *arg)
{
	if (DatumGetInt64(values[0]) > MAX_RECOMPUTED_ROWS)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("the new type changes the generated value in more than %d rows",
					   MAX_RECOMPUTED_ROWS));
}

void
mcdc_recompute_generated_column(const McdcSwapPlan *plan,
								const McdcDependent *dependent)
{
	const char *column_name = quote_identifier(plan->swap->column_name);
	const char *condition = dependent->generated.stale_condition;
	const char *table_name = mcdc_get_qualified_name(dependent->relid);
	McdcSavedRole saved;

	if (condition == NULL)
		return;
	saved = mcdc_switch_role(dependent->owner);
	mcdc_set_local_guc("enable_seqscan", "off");
	mcdc_set_local_guc("jit", "off");
	mcdc_set_local_guc("row_security", "off");
	mcdc_set_local_guc("session_replication_role", "replica");

	PushActiveSnapshot(GetLatestSnapshot());
	mcdc_scan_query_rows(
		psprintf("SELECT count(*) FROM (SELECT FROM ONLY %s WHERE %s LIMIT %d) stale",
				 table_name, condition, MAX_RECOMPUTED_ROWS + 1),
		check_stale_row_count, NULL);
	PopActiveSnapshot();

	/* A generated column is recomputed if a column that it uses is assigned to. */
	mcdc_execute_sql("UPDATE ONLY %s SET %s = %s WHERE %s", table_name, column_name,
					 column_name, condition);
	mcdc_restore_role(saved);
}
