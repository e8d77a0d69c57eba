/*
 * swap_dependents.c
 *		Finds the objects that depend on a swapped column, and saves their definitions.
 *
 * Each save_*() function fills in one McdcDependent, or raises an error that says why
 * the object cannot be recreated.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_publication_rel.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_statistic_ext.h"
#include "catalog/pg_trigger.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "inbound/ddl/column_swap_internal.h"

/* The keywords of ALTER TABLE for a value of tgenabled or ev_enabled. */
#define FIRING_MODE_SQL(column)                                                        \
	"CASE " column " WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'"           \
	" WHEN 'A' THEN 'ENABLE ALWAYS' END"

static void add_dependents(McdcSwapPlan *plan, List *addresses, bool depend_on_view);

[[noreturn]] static void
reject_dependent(const char *reason)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("%s", reason));
}

Oid
mcdc_get_relation_owner(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	Oid owner;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for relation %u", relid);
	owner = ((Form_pg_class) GETSTRUCT(tuple))->relowner;
	ReleaseSysCache(tuple);
	return owner;
}

List *
mcdc_list_direct_dependents(Oid relid, AttrNumber attnum)
{
	/* The rule "_RETURN" and the columns of a view are reported as the view itself. */
	List *rows = mcdc_spi_query(
		"SELECT DISTINCT coalesce(v.tableoid, classid), coalesce(v.oid, objid),"
		"  CASE WHEN v.oid IS NULL THEN objsubid ELSE 0 END"
		" FROM (SELECT * FROM pg_depend WHERE refclassid = 'pg_class'::regclass"
		"   AND refobjid = $1 AND (refobjsubid = $2 AND $2 <> 0 OR $2 = 0 AND deptype <> 'i')"
		"  UNION ALL SELECT d.* FROM pg_class c JOIN pg_type t ON t.oid = c.reltype"
		"   JOIN pg_depend d ON refclassid = t.tableoid AND refobjid IN (t.oid, typarray)"
		"   WHERE c.oid = $1 AND $2 = 0 AND deptype <> 'i') d"
		" LEFT JOIN pg_rewrite r"
		"  ON classid = r.tableoid AND objid = r.oid AND rulename = '_RETURN'"
		" LEFT JOIN pg_class v ON relkind IN ('v', 'm') AND v.oid ="
		"  CASE classid WHEN 'pg_class'::regclass THEN objid ELSE ev_class END"
		" ORDER BY 1, 2, 3",
		relid, (int32) attnum);
	List *addresses = NIL;
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		ObjectAddress *address = palloc(sizeof(ObjectAddress));

		ObjectAddressSubSet(*address, mcdc_spi_get_oid(row, 0),
							mcdc_spi_get_oid(row, 1), mcdc_spi_get_int32(row, 2));
		addresses = lappend(addresses, address);
	}
	return addresses;
}

/*
 * Sets the fields of "dependent" from the first of "rows", whose first three columns
 * are its relation, its name and its definition.  Returns that row.
 */
static const McdcSpiRow *
read_definition(McdcDependent *dependent, const List *rows)
{
	const McdcSpiRow *row = mcdc_spi_first_row(rows);

	/* The relations are not locked yet when the plan is first built. */
	if (row == NULL)
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("%s was dropped concurrently", dependent->description));
	dependent->relid = mcdc_spi_get_oid(row, 0);
	dependent->name = mcdc_spi_get_text(row, 1);
	dependent->definition = mcdc_spi_get_text(row, 2);
	if (OidIsValid(dependent->relid))
		dependent->owner = mcdc_get_relation_owner(dependent->relid);
	return row;
}

/*
 * If "dependent" is a shadow index or constraint of another column's swap, discards its
 * definition and returns true.  It is dropped, and that swap builds it again.
 */
static bool
discard_if_shadow(McdcDependent *dependent)
{
	if (strncmp(dependent->name, MCDC_SHADOW_PREFIX, strlen(MCDC_SHADOW_PREFIX)) != 0)
		return false;
	dependent->definition = NULL;
	return true;
}

/* Saves the index "index_oid", which is "dependent" or implements that constraint. */
static void
save_index(McdcSwapPlan *plan, McdcDependent *dependent, Oid index_oid)
{
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query(
			"SELECT indrelid, relname, pg_get_indexdef($1), reltablespace, indisexclusion,"
			"  indisvalid, k.oid IS NOT NULL, indisprimary, condeferrable, condeferred"
			" FROM pg_index JOIN pg_class c ON c.oid = indexrelid LEFT JOIN pg_constraint k"
			"  ON conrelid = indrelid AND conindid = $1 AND contype IN ('p', 'u')"
			" WHERE indexrelid = $1",
			index_oid));
	bool is_partitioned = get_rel_relkind(index_oid) == RELKIND_PARTITIONED_INDEX;

	dependent->kind = MCDC_DEPENDENT_INDEX;
	if (discard_if_shadow(dependent))
		return;
	if (mcdc_spi_get_bool(row, 4))
		reject_dependent("an exclusion constraint cannot be built concurrently");
	if (!mcdc_spi_get_bool(row, 5) && !is_partitioned)
		reject_dependent("the index is invalid");
	dependent->index.tablespace = mcdc_spi_get_oid(row, 3);
	dependent->index.is_constraint = mcdc_spi_get_bool(row, 6);
	dependent->index.is_primary = mcdc_spi_get_bool(row, 7);
	dependent->index.deferrable = mcdc_spi_get_bool(row, 8);
	dependent->index.initially_deferred = mcdc_spi_get_bool(row, 9);
	if (!is_partitioned)
	{
		dependent->shadow =
			mcdc_add_shadow(plan, dependent, true, dependent->definition);
		dependent->shadow->tablespace = dependent->index.tablespace;
	}
	if (dependent->index.is_constraint)
		mcdc_save_comments_and_labels(dependent,
									  &(ObjectAddress){RelationRelationId, index_oid});
	mcdc_add_swap_commands(
		dependent, MCDC_SWAP_ADMIN_ROLE,
		mcdc_spi_query(
			"SELECT format('ALTER INDEX %s ATTACH PARTITION %s', inhparent::regclass,"
			"  $1::regclass) FROM pg_inherits WHERE inhrelid = $1"
			" UNION ALL SELECT format('ALTER INDEX %s ALTER COLUMN %s SET STATISTICS %s',"
			"  $1::regclass, attnum, attstattarget)"
			" FROM pg_attribute WHERE attrelid = $1 AND attstattarget >= 0"
			" UNION ALL SELECT format('ALTER TABLE ONLY %s %s %I', indrelid::regclass,"
			"  action, $2)"
			" FROM pg_index, LATERAL (VALUES (indisclustered, 'CLUSTER ON'),"
			"  (indisreplident, 'REPLICA IDENTITY USING INDEX')) a (is_set, action)"
			" WHERE indexrelid = $1 AND is_set",
			index_oid, dependent->name));
}

/*
 * Adds the shadow of a CHECK constraint or a foreign key, whose pg_constraint row is
 * "form".  "clause" is its definition.
 */
static void
add_constraint_shadow(McdcSwapPlan *plan, McdcDependent *dependent,
					  const FormData_pg_constraint *form, const char *clause)
{
	dependent->shadow =
		mcdc_add_shadow(plan, dependent, false,
						psprintf("ALTER TABLE %s ADD %s",
								 mcdc_get_qualified_name(form->conrelid), clause));
	dependent->shadow->referenced_relid = form->confrelid;
	dependent->shadow->needs_validation = form->convalidated;
}

static void
save_foreign_key(McdcSwapPlan *plan, McdcDependent *dependent,
				 const FormData_pg_constraint *form, const char *clause)
{
	if (list_member_oid(plan->tables, form->confrelid) &&
		get_rel_relkind(form->confrelid) == RELKIND_PARTITIONED_TABLE)
		reject_dependent(
			"a foreign key to a partitioned table cannot be validated concurrently");

	/*
	 * A partitioned table's foreign key is added after those of its partitions, which
	 * it attaches without a scan.
	 */
	dependent->partition_depth = list_length(get_partition_ancestors(form->conrelid));
	if (get_rel_relkind(form->conrelid) != RELKIND_PARTITIONED_TABLE)
		add_constraint_shadow(plan, dependent, form, clause);
}

/* Returns false if the constraint is an internal part of another one. */
static bool
save_constraint(McdcSwapPlan *plan, McdcDependent *dependent)
{
	Oid constraint_oid = dependent->address.objectId;
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query(
			"SELECT conrelid, conname, format('ALTER TABLE %s ADD CONSTRAINT %I %s',"
			"  conrelid::regclass, conname, clause), clause,"
			"  conrelid = (SELECT conrelid FROM pg_constraint WHERE oid = c.conparentid)"
			" FROM pg_constraint c, pg_get_constraintdef(oid) clause WHERE oid = $1",
			constraint_oid));
	const char *clause = mcdc_spi_get_text(row, 3);
	HeapTuple tuple = SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(constraint_oid));
	const FormData_pg_constraint *form;

	/*
	 * A foreign key has an internal constraint for each partition of the referenced
	 * table.
	 */
	if (!HeapTupleIsValid(tuple) || mcdc_spi_get_bool(row, 4))
		return false;
	form = (Form_pg_constraint) GETSTRUCT(tuple);
	dependent->kind = MCDC_DEPENDENT_CONSTRAINT;
	if (OidIsValid(form->confrelid))
		plan->relations = list_concat_unique_oid(
			plan->relations, find_all_inheritors(form->confrelid, NoLock, NULL));
	if (discard_if_shadow(dependent))
		return true;

	if (form->contype == CONSTRAINT_FOREIGN)
		save_foreign_key(plan, dependent, form, clause);
	else if (OidIsValid(form->conindid))
		save_index(plan, dependent, form->conindid);
	else if (form->coninhcount > 0)
		dependent->definition = NULL;
	else if (form->contype == CONSTRAINT_CHECK)
		add_constraint_shadow(plan, dependent, form, clause);
	else
		dependent->kind = MCDC_DEPENDENT_NOT_NULL;
	return true;
}

static void
save_rule(McdcDependent *dependent)
{
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query("SELECT ev_class, rulename, pg_get_ruledef(oid),"
					   "  format('ALTER TABLE %s ', ev_class::regclass) || " //
					   FIRING_MODE_SQL("ev_enabled") " || format(' RULE %I', rulename)"
													 " FROM pg_rewrite WHERE oid = $1",
					   dependent->address.objectId));

	mcdc_add_swap_command(dependent, MCDC_SWAP_ADMIN_ROLE, mcdc_spi_get_text(row, 3));
}

/* Returns false if the trigger is a partition's copy of its parent's. */
static bool
save_trigger(McdcDependent *dependent)
{
	Oid trigger_oid = dependent->address.objectId;
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query("SELECT tgrelid, tgname, pg_get_triggerdef(oid), tgparentid"
					   " FROM pg_trigger WHERE oid = $1",
					   trigger_oid));
	List *copies;
	ListCell *cell;

	if (OidIsValid(mcdc_spi_get_oid(row, 3)))
		return false;

	/*
	 * The partitions' triggers have separate properties, and need not depend on the
	 * column.
	 */
	copies = mcdc_spi_query(
		"WITH RECURSIVE tree (oid) AS (SELECT $1"
		"  UNION SELECT t.oid FROM pg_trigger t JOIN tree ON tgparentid = tree.oid)"
		" SELECT oid, format('ALTER TABLE ONLY %s ', tgrelid::regclass) ||"
		"  " FIRING_MODE_SQL("tgenabled") " || format(' TRIGGER %I', tgname)"
										  " FROM tree JOIN pg_trigger USING (oid)",
		trigger_oid);
	foreach(cell, copies)
	{
		ObjectAddress copy = {TriggerRelationId,
							  mcdc_spi_get_oid((McdcSpiRow *) lfirst(cell), 0)};

		mcdc_add_swap_command(dependent, MCDC_SWAP_ADMIN_ROLE,
							  mcdc_spi_get_text(lfirst(cell), 1));
		if (copy.objectId != trigger_oid)
			mcdc_save_comments_and_labels(dependent, &copy);
	}
	return true;
}

static void
save_policy(McdcDependent *dependent)
{
	read_definition(
		dependent,
		mcdc_spi_query(
			"SELECT polrelid, polname, format('CREATE POLICY %I ON %s AS %s FOR %s TO %s%s%s',"
			"  polname, polrelid::regclass,"
			"  CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,"
			"  CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT'"
			"   WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' WHEN '*' THEN 'ALL' END,"
			"  (SELECT string_agg(CASE r WHEN 0 THEN 'PUBLIC' ELSE r::regrole::text END, ', ')"
			"   FROM unnest(polroles) r),"
			"  ' USING (' || pg_get_expr(polqual, polrelid) || ')',"
			"  ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')"
			" FROM pg_policy WHERE oid = $1",
			dependent->address.objectId));
}

static void
save_statistics(McdcDependent *dependent)
{
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query(
			"SELECT stxrelid, stxname, pg_get_statisticsobjdef(oid),"
			"  prefix || ' OWNER TO ' || stxowner::regrole,"
			"  prefix || ' SET STATISTICS ' || nullif(stxstattarget, -1)"
			" FROM pg_statistic_ext,"
			"  format('ALTER STATISTICS %s.%I', stxnamespace::regnamespace, stxname) prefix"
			" WHERE oid = $1",
			dependent->address.objectId));

	mcdc_add_swap_command(dependent, MCDC_SWAP_ADMIN_ROLE, mcdc_spi_get_text(row, 3));
	mcdc_add_swap_command(dependent, MCDC_SWAP_ADMIN_ROLE, mcdc_spi_get_text(row, 4));
}

/* Saves a publication's entry for a table with a column list or a row filter. */
static void
save_published_table(McdcDependent *dependent)
{
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query(
			"SELECT prrelid, pubname, format('ALTER PUBLICATION %I ADD TABLE ONLY %s%s%s',"
			"  pubname, prrelid::regclass,"
			"  (SELECT ' (' || string_agg(quote_ident(attname), ', ') || ')'"
			"   FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs)),"
			"  ' WHERE (' || pg_get_expr(prqual, prrelid) || ')'), pubowner"
			" FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid"
			" WHERE r.oid = $1",
			dependent->address.objectId));

	dependent->owner = mcdc_spi_get_oid(row, 3);
}

/* Saves a function with a SQL-standard body, which CREATE OR REPLACE parses again. */
static void
save_function(const McdcSwapPlan *plan, McdcDependent *dependent)
{
	Oid relid = plan->swap->relid;
	const McdcSpiRow *row = read_definition(
		dependent,
		mcdc_spi_query(
			"SELECT 0::oid, proname, pg_get_functiondef(oid), proowner, prorettype = $2"
			"  OR EXISTS (SELECT FROM unnest(proallargtypes, proargmodes) a (type, mode)"
			"   WHERE type = $2 AND mode IN ('o', 'b', 't'))"
			" FROM pg_proc WHERE oid = $1",
			dependent->address.objectId,
			get_atttype(relid, get_attnum(relid, plan->swap->column_name))));

	if (mcdc_spi_get_bool(row, 4))
		reject_dependent(
			"the function returns the old type of the column, which could round values");
	dependent->kind = MCDC_DEPENDENT_FUNCTION;
	dependent->owner = mcdc_spi_get_oid(row, 3);
}

static void
save_relation(McdcSwapPlan *plan, McdcDependent *dependent)
{
	Oid relid = dependent->address.objectId;

	switch (get_rel_relkind(relid))
	{
		case RELKIND_INDEX:
		case RELKIND_PARTITIONED_INDEX:
			save_index(plan, dependent, relid);
			break;
		case RELKIND_VIEW:
			if (get_rel_persistence(relid) == RELPERSISTENCE_TEMP)
				reject_dependent("a temporary view belongs to its session");
			mcdc_save_view(dependent);
			add_dependents(plan, mcdc_list_direct_dependents(relid, 0), true);
			break;
		case RELKIND_MATVIEW:
			reject_dependent("a materialized view cannot be recreated with its rows");
		default:
			reject_dependent("objects of this kind cannot be recreated");
	}
}

/* Returns false if "dependent" is saved as a part of another object. */
static bool
save_dependent(McdcSwapPlan *plan, McdcDependent *dependent, bool depends_on_view)
{
	ObjectAddress column;

	switch (dependent->address.classId)
	{
		case RelationRelationId:
			save_relation(plan, dependent);
			return true;
		case ConstraintRelationId:
			return save_constraint(plan, dependent);
		case AttrDefaultRelationId:
			column = GetAttrDefaultColumnAddress(dependent->address.objectId);
			if (!get_attgenerated(column.objectId, (AttrNumber) column.objectSubId))
				return false;
			dependent->description = getObjectDescription(&column, false);
			plan->current_object = dependent->description;
			dependent->relid = column.objectId;
			dependent->generated.attnum = (AttrNumber) column.objectSubId;
			mcdc_save_generated_column(plan, dependent);
			return true;
		case ProcedureRelationId:
			if (depends_on_view)
				reject_dependent("the function depends on a view that must be dropped");
			save_function(plan, dependent);
			return true;
		case RewriteRelationId:
			save_rule(dependent);
			return true;
		case TriggerRelationId:
			return save_trigger(dependent);
		case PolicyRelationId:
			save_policy(dependent);
			return true;
		case StatisticExtRelationId:
			save_statistics(dependent);
			return true;
		case PublicationRelRelationId:
			save_published_table(dependent);
			return true;
		default:
			reject_dependent("objects of this kind cannot be recreated");
	}
}

static McdcDependent *
create_dependent(McdcSwapPlan *plan, const ObjectAddress *address,
				 McdcDependentKind kind)
{
	McdcDependent *dependent = palloc0(sizeof(McdcDependent));

	dependent->kind = kind;
	dependent->address = *address;
	dependent->description = getObjectDescription(address, false);
	plan->current_object = dependent->description;
	return dependent;
}

static void
append_dependent(McdcSwapPlan *plan, McdcDependent *dependent)
{
	dependent->discovery_order = list_length(plan->dependents);
	plan->dependents = lappend(plan->dependents, dependent);
	if (OidIsValid(dependent->relid))
		plan->relations = list_append_unique_oid(plan->relations, dependent->relid);
}

/*
 * Adds the objects at "addresses", which depend on a column or, with "depend_on_view",
 * on a view. A view is appended after all the objects that depend on it.
 */
static void
add_dependents(McdcSwapPlan *plan, List *addresses, bool depend_on_view)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, addresses)
	{
		const ObjectAddress *address = lfirst(cell);
		McdcDependent *dependent;

		/*
		 * A function that depends on a view is rejected, even if it was already visited
		 * as a dependent of the column.
		 */
		if (object_address_present(address, plan->visited) &&
			!(depend_on_view && address->classId == ProcedureRelationId))
			continue;
		add_exact_object_address(address, plan->visited);
		dependent = create_dependent(plan, address, MCDC_DEPENDENT_OTHER);
		if (OidIsValid(getExtensionOfObject(address->classId, address->objectId)))
			reject_dependent("the object is a member of an extension");
		if (!save_dependent(plan, dependent, depend_on_view))
			continue;
		mcdc_save_comments_and_labels(dependent, address);
		append_dependent(plan, dependent);
	}
}

/*
 * Adds to "plan" a validated CHECK constraint, with which NOT NULL can be set on the
 * replacement of "column" without a table scan.  Since PostgreSQL 18, NOT NULL is in
 * pg_constraint, and save_constraint() has its definition.
 */
static void
add_not_null(McdcSwapPlan *plan, const ObjectAddress *column)
{
	const char *name = quote_identifier(plan->swap->column_name);
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT k.oid IS NULL FROM pg_attribute LEFT JOIN pg_constraint k"
		"  ON conrelid = attrelid AND contype = 'n' AND conkey[1] = attnum"
		" WHERE attrelid = $1 AND attnum = $2 AND attnotnull AND convalidated IS NOT FALSE",
		column->objectId, column->objectSubId);
	McdcDependent *dependent;
	const char *table_name;

	if (row == NULL)
		return;
	dependent = create_dependent(plan, column, MCDC_DEPENDENT_NOT_NULL);
	dependent->description = psprintf("NOT NULL on %s", dependent->description);
	dependent->name = "";
	dependent->relid = column->objectId;
	dependent->owner = mcdc_get_relation_owner(dependent->relid);
	table_name = mcdc_get_qualified_name(dependent->relid);
	if (mcdc_spi_get_bool(row, 0))
		dependent->definition =
			psprintf("ALTER TABLE %s ALTER %s SET NOT NULL", table_name, name);
	if (get_rel_relkind(dependent->relid) == RELKIND_RELATION)
		mcdc_add_shadow(plan, dependent, false,
						psprintf("ALTER TABLE %s ADD CHECK (%s IS NOT NULL) NO INHERIT",
								 table_name, name));
	append_dependent(plan, dependent);
}

static bool
is_view(const ObjectAddress *address)
{
	return address->classId == RelationRelationId &&
		   get_rel_relkind(address->objectId) == RELKIND_VIEW;
}

/*
 * Raises an error if a dependent of the swapped column of "relid", other than a view,
 * also uses the replacement.  Its definition would name a column that no longer exists.
 */
static void
check_replacement_is_unused(McdcSwapPlan *plan, Oid relid)
{
	const char *name = plan->swap->replacement_name;
	ListCell *cell;

	foreach(cell, mcdc_list_direct_dependents(relid, get_attnum(relid, name)))
	{
		if (is_view(lfirst(cell)) ||
			!object_address_present(lfirst(cell), plan->visited))
			continue;
		plan->current_object = getObjectDescription(lfirst(cell), false);
		reject_dependent(psprintf("it uses the temporary column \"%s\"", name));
	}
}

/* Adds the swapped column of the table "relid", and its dependents to "plan". */
static void
add_column(McdcSwapPlan *plan, Oid relid)
{
	AttrNumber attnum = get_attnum(relid, plan->swap->column_name);
	ObjectAddress address = {RelationRelationId, relid, attnum};
	McdcDependent *dependent;
	Relation relation;

	plan->current_object = NULL;
	if (attnum == InvalidAttrNumber ||
		get_attnum(relid, plan->swap->replacement_name) == InvalidAttrNumber)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("column \"%s\" or \"%s\" of table %s does not exist",
					   plan->swap->column_name, plan->swap->replacement_name,
					   mcdc_get_qualified_name(relid)));
	dependent = create_dependent(plan, &address, MCDC_DEPENDENT_COLUMN);
	dependent->relid = relid;

	relation = table_open(relid, NoLock);
	if (has_partition_attrs(
			relation, bms_make_singleton(attnum - FirstLowInvalidHeapAttributeNumber),
			NULL))
		reject_dependent("the column is part of the partition key");

	/* Values of the row type that other tables store would lose the column's value. */
	find_composite_type_dependencies(relation->rd_rel->reltype, relation, NULL);
	table_close(relation, NoLock);

	mcdc_save_column_properties(dependent, attnum);
	mcdc_save_comments_and_labels(dependent, &address);
	append_dependent(plan, dependent);
	add_not_null(plan, &address);
	add_dependents(plan, mcdc_list_direct_dependents(relid, attnum), false);
	check_replacement_is_unused(plan, relid);
}

/* Orders partitions before their parents, and views before the views that use them. */
static int
compare_creation_order(const ListCell *left_cell, const ListCell *right_cell)
{
	const McdcDependent *left = lfirst(left_cell);
	const McdcDependent *right = lfirst(right_cell);

	if (left->partition_depth != right->partition_depth)
		return right->partition_depth - left->partition_depth;
	return right->discovery_order - left->discovery_order;
}

/* Adds the views on the replacement column of "relid", and their dependents to "plan".
 */
static void
add_replacement_views(McdcSwapPlan *plan, Oid relid)
{
	ListCell *cell;

	foreach(cell, mcdc_list_direct_dependents(
					  relid, get_attnum(relid, plan->swap->replacement_name)))
		if (is_view(lfirst(cell)))
			add_dependents(plan, list_make1(lfirst(cell)), false);
}

/* Fills "plan" by calling "add_objects" for each of its tables. */
static void
build_plan(McdcSwapPlan *plan, void (*add_objects)(McdcSwapPlan *plan, Oid relid))
{
	const McdcColumnSwap *swap = plan->swap;
	ListCell *cell;

	*plan = (McdcSwapPlan){swap, .visited = new_object_addresses()};
	LockRelationOid(swap->relid, AccessShareLock);
	plan->tables = find_all_inheritors(swap->relid, AccessShareLock, NULL);
	foreach(cell, plan->tables)
		add_objects(plan, lfirst_oid(cell));
	list_sort(plan->dependents, compare_creation_order);
	plan->current_object = NULL;
}

void
mcdc_build_swap_plan(McdcSwapPlan *plan)
{
	build_plan(plan, add_column);
}

void
mcdc_build_cancellation_plan(McdcSwapPlan *plan)
{
	build_plan(plan, add_replacement_views);
}
