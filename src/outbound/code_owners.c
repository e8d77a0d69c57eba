/*
 * code_owners.c
 *		Checks who owns the code that converts the values of a column.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "base/compat.h"
#include "outbound/code_owners.h"

/*
 * Values from the WAL pass through input functions, which check domain constraints, and
 * through casts.  Both run as the owner of the sync.  Raises an error if "owner", who
 * controls a domain or function used for "column_name", could gain privileges that way.
 */
static void
check_code_owner(const char *column_name, const char *object_kind, Oid owner)
{
	if (!member_can_set_role(owner, GetUserId()))
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("converting column \"%s\" would run a %s of role \"%s\"",
				   column_name, object_kind, GetUserNameFromId(owner, false)),
			errdetail("It would run with the privileges of the sync's owner."),
			errhint(
				"Create the sync as that role, or transfer the %s to the sync's owner.",
				object_kind));
}

void
mcdc_check_input_owners(const char *column_name, Oid type)
{
	char typtype = get_typtype(type);
	Oid inner_type = get_element_type(type);

	check_stack_depth();
	if (typtype == TYPTYPE_DOMAIN)
	{
		check_code_owner(
			column_name, "domain",
			GetSysCacheOid1(TYPEOID, Anum_pg_type_typowner, ObjectIdGetDatum(type)));
		inner_type = getBaseType(type);
	}
	else if (typtype == TYPTYPE_RANGE)
		inner_type = get_range_subtype(type);
	else if (typtype == TYPTYPE_MULTIRANGE)
		inner_type = get_multirange_range(type);
	else if (typtype == TYPTYPE_COMPOSITE)
	{
		TupleDesc attributes = lookup_rowtype_tupdesc_copy(type, -1);

		for (int i = 0; i < attributes->natts; i++)
			if (!TupleDescAttr(attributes, i)->attisdropped)
				mcdc_check_input_owners(column_name,
										TupleDescAttr(attributes, i)->atttypid);
	}
	if (OidIsValid(inner_type))
		mcdc_check_input_owners(column_name, inner_type);
}

static bool
check_function_owner(Oid function_id, void *column_name)
{
	check_code_owner(
		column_name, "function",
		GetSysCacheOid1(PROCOID, Anum_pg_proc_proowner, ObjectIdGetDatum(function_id)));
	return false;
}

/* Checks the owner of each function and domain in the cast expression "node". */
static bool
check_cast_owners_walker(Node *node, void *column_name)
{
	if (node == NULL)
		return false;
	if (IsA(node, CoerceToDomain) || IsA(node, CoerceViaIO))
		mcdc_check_input_owners(column_name, exprType(node));
	(void) check_functions_in_node(node, check_function_owner, column_name);
	return expression_tree_walker(node, check_cast_owners_walker, column_name);
}

void
mcdc_check_cast_owners(const char *column_name, Node *cast)
{
	(void) check_cast_owners_walker(cast, unconstify(char *, column_name));
}
