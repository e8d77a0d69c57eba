/*
 * rollback_writes.c
 *		The SQL interface to the undo logs of interrupted commits.
 */
#include "postgres.h"

#include "catalog/pg_authid_d.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "base/function_args.h"
#include "client/write/deferred_commit.h"
#include "fdw/source/lookup_cache.h"
#include "schema/transform_options.h"

PG_FUNCTION_INFO_V1(mcdc_abandoned_undo_logs);
PG_FUNCTION_INFO_V1(mcdc_rollback_writes);

/* A server that is dropped and created again takes over the logs with its name. */
static const char *
get_server_name(const McdcUndoLogInfo *info)
{
	ForeignServer *server = GetForeignServerExtended(info->server_id, FSV_MISSING_OK);

	return server ? server->servername : info->server_name;
}

/* Returns the server, role and creation time of each log that the user may see. */
Datum
mcdc_abandoned_undo_logs(PG_FUNCTION_ARGS)
{
	const ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	foreach(cell, mcdc_list_abandoned_undo_logs())
	{
		const McdcUndoLogInfo *info = lfirst(cell);

		if (has_privs_of_role(GetUserId(), info->user_id) ||
			has_privs_of_role(GetUserId(), ROLE_PG_MONITOR))
			tuplestore_putvalues(result->setResult, result->setDesc,
								 (Datum[]){CStringGetTextDatum(get_server_name(info)),
										   ObjectIdGetDatum(info->user_id),
										   TimestampTzGetDatum(info->created_at)},
								 (bool[3]){0});
	}
	return (Datum) 0;
}

/* Undoes the log "info" with the user mapping that made its writes. */
static void
recover_log(const McdcUndoLogInfo *info, const ForeignServer *server)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB undo",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcUndoLog *log = mcdc_undo_log_open(info);
	bool role_exists = SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(info->user_id));
	Oid user_id = role_exists ? info->user_id : GetUserId();
	const char *hash_key = mcdc_get_hash_key(server, user_id);

	mcdc_cache_invalidate(NULL, NULL);
	if (log != NULL && hash_key != NULL)
	{
		McdcEncryptionKey key = mcdc_derive_encryption_key(hash_key);

		mcdc_undo_log_set_key(log, &key);
	}
	if (log != NULL)
		mcdc_recover_undo_log(log, mcdc_open_connection(server->serverid, user_id));
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
}

/*
 * Takes a server name.  A role that could make the writes may undo them, even without
 * USAGE on the server.
 */
Datum
mcdc_rollback_writes(PG_FUNCTION_ARGS)
{
	const char *name =
		NameStr(*DatumGetName(mcdc_get_required_arg(fcinfo, 0, "server")));
	const ForeignServer *server = GetForeignServerByName(name, true);
	const McdcUndoLogInfo *forbidden_log = NULL;
	int recovered_count = 0;
	ListCell *cell;

	PreventCommandIfReadOnly("mongo_cdc.rollback_writes()");
	foreach(cell, mcdc_list_abandoned_undo_logs())
	{
		const McdcUndoLogInfo *info = lfirst(cell);

		if (server == NULL || !mcdc_server_uses_wrapper(server) ||
			strcmp(get_server_name(info), name) != 0)
			continue;
		if (!has_privs_of_role(GetUserId(), info->user_id))
		{
			forbidden_log = info;
			continue;
		}
		recover_log(info, server);
		recovered_count++;
	}
	if (recovered_count == 0)
		(void) mcdc_lookup_server(name);
	if (forbidden_log != NULL)
		ereport(recovered_count > 0 ? WARNING : ERROR,
				errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied to undo the writes of another role to "
					   "MongoDB server \"%s\"",
					   name),
				errhint("Call the procedure as that role or as a superuser."));
	PG_RETURN_VOID();
}
