/*
 * swap_properties.c
 *		Saves the properties that a recreated object's definition does not include.
 *
 * Each is saved as a statement that refers to the object by name.
 */
#include "postgres.h"

#include "inbound/ddl/column_swap_internal.h"

void
mcdc_add_swap_command(McdcDependent *dependent, Oid role, char *sql)
{
	McdcSwapCommand *command;

	if (sql == NULL)
		return;
	command = palloc(sizeof(McdcSwapCommand));
	*command = (McdcSwapCommand){role, sql};
	dependent->commands = lappend(dependent->commands, command);
}

void
mcdc_add_swap_commands(McdcDependent *dependent, Oid role, const List *rows)
{
	const ListCell *cell;

	foreach(cell, rows)
		mcdc_add_swap_command(dependent, role, mcdc_spi_get_text(lfirst(cell), 0));
}

void
mcdc_save_comments_and_labels(McdcDependent *dependent, const ObjectAddress *address)
{
	mcdc_add_swap_commands(
		dependent, MCDC_SWAP_ADMIN_ROLE,
		mcdc_spi_query(
			"SELECT format('%s ON %s %s IS %L', command, CASE WHEN objsubid <> 0 THEN 'COLUMN'"
			"  WHEN type = 'table constraint' THEN 'CONSTRAINT'"
			"  WHEN type = 'statistics object' THEN 'STATISTICS' ELSE type END, identity, value)"
			" FROM (SELECT objsubid, 'COMMENT', description FROM pg_description"
			"   WHERE classoid = $1 AND objoid = $2"
			"  UNION ALL SELECT objsubid, format('SECURITY LABEL FOR %I', provider), label"
			"   FROM pg_seclabel WHERE classoid = $1 AND objoid = $2"
			" ) a (objsubid, command, value), pg_identify_object($1, $2, objsubid)"
			" WHERE $3 IN (0, objsubid)",
			address->classId, address->objectId, address->objectSubId));
}

void
mcdc_save_grants(McdcDependent *dependent, AttrNumber attnum)
{
	/*
	 * Each privilege is granted by its original grantor, so that a later REVOKE ...
	 * CASCADE has the same effect.  "depth" orders it after the grantor's grant option.
	 * A superuser grants in the name of the owner.
	 */
	List *rows = mcdc_spi_query(
		"WITH RECURSIVE privileges AS ("
		"  SELECT e.*, relowner, quote_ident(attname) AS column_name FROM pg_class c"
		"  LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum = $2,"
		"  aclexplode(CASE $2 WHEN 0 THEN relacl ELSE attacl END) WITH ORDINALITY e"
		"  WHERE c.oid = $1),"
		" chains AS (SELECT *, 0 AS depth FROM privileges"
		"  UNION SELECT p.*, depth + 1 FROM chains c JOIN privileges p"
		"  ON p.grantor = c.grantee AND p.privilege_type = c.privilege_type"
		"  WHERE c.is_grantable AND p.grantor <> p.relowner"
		"  AND depth < (SELECT count(*) FROM privileges))"
		" SELECT format('GRANT %s%s ON %s TO %s%s', privilege_type,"
		"  ' (' || column_name || ')', $1::regclass,"
		"  CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,"
		"  CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END),"
		"  CASE grantor WHEN relowner THEN $3 ELSE grantor END"
		" FROM privileges p"
		" ORDER BY (SELECT max(depth) FROM chains WHERE ordinality = p.ordinality), ordinality",
		dependent->relid, (int32) attnum, (Oid) MCDC_SWAP_ADMIN_ROLE);
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);

		mcdc_add_swap_command(dependent, mcdc_spi_get_oid(row, 1),
							  mcdc_spi_get_text(row, 0));
	}
}

void
mcdc_save_column_properties(McdcDependent *dependent, AttrNumber attnum)
{
	mcdc_save_grants(dependent, attnum);

	/* Only the standard attoptions are copied; a PostgreSQL fork can add others. */
	mcdc_add_swap_commands(
		dependent, mcdc_get_relation_owner(dependent->relid),
		mcdc_spi_query(
			"SELECT format('ALTER TABLE ONLY %s ALTER %I SET ', $1::regclass, attname) || setting"
			" FROM pg_attribute JOIN pg_type t ON t.oid = atttypid"
			" LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum, unnest(ARRAY["
			"  'DEFAULT ' || pg_get_expr(adbin, adrelid),"
			"  'STATISTICS ' || nullif(attstattarget, -1),"
			"  'STORAGE ' || CASE nullif(attstorage, typstorage) WHEN 'p' THEN 'PLAIN'"
			"   WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END,"
			"  'COMPRESSION ' || CASE attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END,"
			"  (SELECT '(' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')'"
			"   FROM pg_options_to_table(attoptions)"
			"   WHERE option_name IN ('n_distinct', 'n_distinct_inherited'))]) setting"
			" WHERE attrelid = $1 AND attnum = $2 AND setting IS NOT NULL",
			dependent->relid, (int32) attnum));
}
