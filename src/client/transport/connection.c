/*
 * connection.c
 *		The backend's cache of connections, and lookups of servers and user mappings.
 *
 * Connections are reference-counted: the cache holds one reference, and each memory
 * context that uses the connection holds another.  An altered server therefore gets a
 * new connection immediately, while scans in progress finish on the old one.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_foreign_server.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "base/closest_match.h"
#include "base/compat.h"
#include "client/transport/connection.h"
#include "client/transport/uri.h"

#define CREATE_SERVER_HINT                                                             \
	"Create one with CREATE SERVER name FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri '...')."

static List *cached_connections;
static List *open_connections;

static void
mark_all_stale(Datum arg, int cache_id, uint32 hash_value)
{
	ListCell *cell;

	foreach(cell, open_connections)
		((McdcConnection *) lfirst(cell))->stale = true;
}

static void
release_connection(void *arg)
{
	McdcConnection *connection = arg;

	Assert(connection->reference_count > 0);
	if (--connection->reference_count > 0)
		return;
	open_connections = list_delete_ptr(open_connections, connection);
	mcdc_set_batch_connection(connection, NULL);
	if (connection->io_thread != NULL)
		mcdc_io_thread_stop(connection->io_thread);
	ReleaseExternalFD();
	pfree(connection);
}

void
mcdc_set_batch_connection(McdcConnection *connection, McdcConnection *batch_connection)
{
	if (batch_connection != NULL)
		batch_connection->reference_count++;
	if (connection->batch_connection != NULL)
		release_connection(connection->batch_connection);
	connection->batch_connection = batch_connection;
}

static void
register_reset_callback(MemoryContextCallbackFunction function,
						McdcConnection *connection)
{
	MemoryContextCallback *callback = palloc(sizeof(MemoryContextCallback));

	*callback = (MemoryContextCallback){.func = function, .arg = connection};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
}

void
mcdc_retain_connection(McdcConnection *connection)
{
	register_reset_callback(release_connection, connection);
	connection->reference_count++;
}

static void
unpin_session(void *arg)
{
	McdcConnection *connection = arg;

	mcdc_io_thread_keep_session(connection->io_thread,
								--connection->session_pin_count > 0);
}

void
mcdc_pin_session(McdcConnection *connection)
{
	mcdc_retain_connection(connection);
	register_reset_callback(unpin_session, connection);
	connection->session_pin_count++;
	mcdc_io_thread_keep_session(connection->io_thread, true);
}

double
mcdc_scale_by_latency(const McdcConnection *connection, double value_at_0_ms,
					  double value_at_20_ms, double max_value)
{
	double increase_per_ms = (value_at_20_ms - value_at_0_ms) / 20;

	return Min(value_at_0_ms + increase_per_ms * connection->round_trip_ms, max_value);
}

UserMapping *
mcdc_get_user_mapping(const ForeignServer *server, Oid user_id)
{
	Datum server_key = ObjectIdGetDatum(server->serverid);

	if (!SearchSysCacheExists2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(user_id),
							   server_key) &&
		!SearchSysCacheExists2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(InvalidOid),
							   server_key))
	{
		const char *role = GetUserNameFromId(user_id, false);

		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
			errmsg("user mapping not found for user \"%s\", server \"%s\"", role,
				   server->servername),
			errhint(
				"CREATE USER MAPPING FOR %s SERVER %s OPTIONS (username '...', password '...'); omit OPTIONS if MongoDB needs no credentials.",
				quote_identifier(role), quote_identifier(server->servername)));
	}
	return GetUserMapping(user_id, server->serverid);
}

/* The caller must set "settings" and "io_thread". */
static McdcConnection *
allocate_connection(const char *server_name, Oid server_id, Oid user_id, Oid mapping_id)
{
	McdcConnection *connection;
	MemoryContext old_context;

	if (!AcquireExternalFD())
		ereport(ERROR, errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
				errmsg("could not connect to MongoDB server \"%s\"", server_name),
				errdetail("There are too many open files on the local server."),
				errhint("Raise max_files_per_process."));

	old_context = MemoryContextSwitchTo(TopMemoryContext);
	connection = palloc0(sizeof(McdcConnection));
	open_connections = lappend(open_connections, connection);
	MemoryContextSwitchTo(old_context);
	mcdc_retain_connection(connection);

	namestrcpy(&connection->server_name, server_name);
	connection->server_id = server_id;
	connection->user_id = user_id;
	connection->mapping_id = mapping_id;
	return connection;
}

McdcConnection *
mcdc_open_connection(Oid server_id, Oid user_id)
{
	static bool callbacks_registered = false;
	ForeignServer *server = GetForeignServer(server_id);
	UserMapping *mapping = mcdc_get_user_mapping(server, user_id);
	McdcOptions *options = mcdc_options_from_list(
		mcdc_get_server_options(server), mapping->options, MCDC_ON_USER_MAPPING);
	bool trusted_server = superuser_arg(server->owner);
	bool trusted_user = superuser_arg(user_id) ||
						!mcdc_get_option_bool(options, MCDC_OPT_PASSWORD_REQUIRED);
	McdcConnection *connection;
	mongoc_uri_t *uri;

	if (GetDatabaseEncoding() != PG_UTF8)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("mongo_cdc_fdw needs a UTF8 database, and this one is %s",
				   GetDatabaseEncodingName()),
			errdetail("MongoDB's strings can hold any Unicode character."),
			errhint(
				"Use a database made with CREATE DATABASE name TEMPLATE template0 ENCODING 'UTF8'."));
	if (!callbacks_registered)
	{
		CacheRegisterSyscacheCallback(FOREIGNSERVEROID, mark_all_stale, (Datum) 0);
		CacheRegisterSyscacheCallback(USERMAPPINGOID, mark_all_stale, (Datum) 0);
		CacheRegisterSyscacheCallback(AUTHOID, mark_all_stale, (Datum) 0);
		callbacks_registered = true;
	}
	connection =
		allocate_connection(server->servername, server_id, user_id, mapping->umid);
	uri = mcdc_build_uri(options, trusted_server, trusted_user, &connection->settings);
	connection->io_thread = mcdc_io_thread_start(uri, &connection->settings);
	return connection;
}

McdcConnection *
mcdc_clone_connection(const McdcConnection *original)
{
	McdcConnection *connection =
		allocate_connection(NameStr(original->server_name), original->server_id,
							original->user_id, original->mapping_id);

	connection->settings = original->settings;
	connection->io_thread = mcdc_io_thread_clone(original->io_thread);
	return connection;
}

McdcConnection *
mcdc_get_connection(Oid server_id, Oid user_id)
{
	McdcConnection *connection;
	MemoryContext old_context;
	ListCell *cell;

	foreach(cell, cached_connections)
	{
		connection = lfirst(cell);
		if (connection->stale && connection->session_pin_count == 0 &&
			!connection->has_writes)
		{
			cached_connections = foreach_delete_current(cached_connections, cell);
			release_connection(connection);
		}
		else if (connection->server_id == server_id && connection->user_id == user_id)
		{
			mcdc_retain_connection(connection);
			return connection;
		}
	}

	connection = mcdc_open_connection(server_id, user_id);
	old_context = MemoryContextSwitchTo(TopMemoryContext);
	cached_connections = lappend(cached_connections, connection);
	connection->reference_count++;
	MemoryContextSwitchTo(old_context);
	return connection;
}

bool
mcdc_server_uses_wrapper(const ForeignServer *server)
{
	Oid handler = GetForeignDataWrapper(server->fdwid)->fdwhandler;

	return OidIsValid(handler) && strcmp(get_func_name(handler), "handler") == 0 &&
		   strcmp(get_namespace_name(get_func_namespace(handler)), "mongo_cdc") == 0;
}

static List *
list_server_names(void)
{
	Relation catalog = table_open(ForeignServerRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	List *names = NIL;
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_foreign_server row = (Form_pg_foreign_server) GETSTRUCT(tuple);

		if (mcdc_server_uses_wrapper(&(ForeignServer){.fdwid = row->srvfdw}))
			names = lappend(names, pstrdup(NameStr(row->srvname)));
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return names;
}

static ForeignServer *
get_server_by_name(const char *name)
{
	ForeignServer *server = GetForeignServerByName(name, true);
	const char *closest_name;

	if (server != NULL)
		return server;

	/* Do not quote or log the name, which may contain a password. */
	if (strstr(name, "://") != NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("a server is given by its name, not by a connection string"),
				errhint(CREATE_SERVER_HINT), errhidestmt(true));
	closest_name = mcdc_find_closest_match(name, list_server_names());
	ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
			errmsg("server \"%s\" does not exist", name),
			closest_name ? errhint("Perhaps you meant \"%s\".", closest_name) :
						   errhint(CREATE_SERVER_HINT));
}

ForeignServer *
mcdc_lookup_server(const char *name)
{
	ForeignServer *server = get_server_by_name(name);
	AclResult acl_result = object_aclcheck(ForeignServerRelationId, server->serverid,
										   GetUserId(), ACL_USAGE);

	if (acl_result != ACLCHECK_OK)
		aclcheck_error(acl_result, OBJECT_FOREIGN_SERVER, name);
	if (!mcdc_server_uses_wrapper(server))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("server \"%s\" does not use mongo_cdc_fdw", name));
	return server;
}

McdcOptions *
mcdc_get_server_options(const ForeignServer *server)
{
	return mcdc_options_from_list(NULL, server->options, MCDC_ON_SERVER);
}
