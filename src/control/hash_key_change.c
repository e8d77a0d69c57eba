/*
 * hash_key_change.c
 *		Propagates DDL on user mappings to the syncs that hash fields.
 *
 * The key is part of a target's mapping signature.  The definition lock ensures that no
 * transaction of the sync uses the new key before the signatures have been compared.
 */
#include "postgres.h"

#include "nodes/parsenodes.h"
#include "utils/acl.h"

#include "client/transport/error.h"
#include "control/hash_key_change.h"
#include "inbound/target/target.h"
#include "schema/transform_options.h"
#include "sync/catalog/syncs.h"
#include "sync/direction.h"

/* Returns the IDs of the targets of the inbound "sync" that have hashed fields. */
static List *
list_hashing_table_ids(McdcSync *sync)
{
	List *table_ids = NIL;
	ListCell *cell;

	foreach(cell, mcdc_load_targets(sync))
	{
		const McdcTarget *target = lfirst(cell);

		if (mcdc_get_hashed_paths(target->config.options, NULL) != NIL)
			table_ids = lappend_int(table_ids, target->id);
	}
	return table_ids;
}

/* With "validate", a pending resync is recorded now, and a missing key is an error. */
static void
restart_hashing_syncs(const char *server_name, const RoleSpec *user, bool validate)
{
	ListCell *sync_cell;
	ListCell *cell;

	foreach(sync_cell, mcdc_catalog_list_sync_ids_of_server(server_name))
	{
		McdcSync *sync = mcdc_load_sync(lfirst_int(sync_cell));

		if (sync == NULL || sync->outbound ||
			(user->roletype != ROLESPEC_PUBLIC &&
			 get_rolespec_oid(user, true) != sync->owner) ||
			list_hashing_table_ids(sync) == NIL)
			continue;
		sync = mcdc_begin_sync_change(sync->id);
		foreach(cell, validate && sync->active ? list_hashing_table_ids(sync) : NIL)
			mcdc_get_direction_routine(sync)->validate_table(sync, lfirst_int(cell));
	}
}

bool
mcdc_handle_user_mapping_change(const Node *statement)
{
	/* The text of the statement contains secrets. */
	ErrorContextCallback context = {error_context_stack, mcdc_hide_statement};
	bool is_user_mapping = true;

	error_context_stack = &context;
	if (IsA(statement, CreateUserMappingStmt))
		restart_hashing_syncs(((CreateUserMappingStmt *) statement)->servername,
							  ((CreateUserMappingStmt *) statement)->user, true);
	else if (IsA(statement, AlterUserMappingStmt))
		restart_hashing_syncs(((AlterUserMappingStmt *) statement)->servername,
							  ((AlterUserMappingStmt *) statement)->user, true);
	else if (IsA(statement, DropUserMappingStmt))
		restart_hashing_syncs(((DropUserMappingStmt *) statement)->servername,
							  ((DropUserMappingStmt *) statement)->user, false);
	else
		is_user_mapping = false;
	error_context_stack = context.previous;
	return is_user_mapping;
}
