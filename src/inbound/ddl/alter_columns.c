/*
 * alter_columns.c
 *		Adds columns to an inferred table, and finds objects that block a type change.
 */
#include "postgres.h"

#include "lib/stringinfo.h"

#include "inbound/ddl/alter_columns.h"
#include "schema/identifiers.h"
#include "sync/spi/spi_util.h"

char *
mcdc_find_column_dependent(Oid relid, const McdcColumn *column)
{
	List *rows = mcdc_spi_query(
		"SELECT coalesce(pg_describe_object('pg_class'::regclass, ev_class, 0),"
		"  pg_describe_object(classid, objid, objsubid))"
		" FROM pg_depend LEFT JOIN pg_rewrite r"
		"  ON classid = r.tableoid AND objid = r.oid AND rulename = '_RETURN'"
		" WHERE refclassid = 'pg_class'::regclass AND refobjid = $1 AND refobjsubid = $2"
		" AND (classid = ANY ('{pg_rewrite, pg_trigger, pg_policy, pg_proc,"
		"  pg_publication_rel}'::regclass[])"
		"  OR classid = 'pg_attrdef'::regclass AND deptype = 'n') ORDER BY 1 LIMIT 1",
		relid, (int32) column->attnum);

	return rows ? mcdc_spi_get_text(linitial(rows), 0) : NULL;
}

void
mcdc_add_columns(Oid relid, const McdcColumn *columns, int column_count)
{
	StringInfoData actions;

	initStringInfo(&actions);
	for (int i = 0; i < column_count; i++)
		appendStringInfo(&actions, "%s ADD %s", i > 0 ? "," : "",
						 mcdc_format_column_definitions(&columns[i], 1, false));
	if (column_count > 0)
		mcdc_execute_sql("ALTER TABLE %s%s", mcdc_get_qualified_name(relid),
						 actions.data);
}
