/*
 * uri.c
 *		Builds and validates connection strings.
 *
 * A server's options are validated when they are set and again when connecting.
 * Credentials never enter the connection string: they are set on the parsed URI, which
 * no message quotes.
 */
#include "postgres.h"

#include <sys/socket.h>

#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "parser/scansup.h"
#include "utils/builtins.h"

#include "client/transport/connection_options.h"
#include "client/transport/error.h"
#include "client/transport/uri.h"

/* One unresponsive member delays a whole scan of the replica set by this time. */
#define DEFAULT_CONNECT_TIMEOUT_MS 3000
#define DEFAULT_SOCKET_TIMEOUT_MS 300000
#define DEFAULT_OVERLOAD_RETRIES 5

/* The specification's default, which applies with serverSelectionTryOnce=false. */
#define DEFAULT_SELECTION_TIMEOUT_MS 30000

/*
 * Stands for "no timeout", since the driver reads 0 as its default and can abort at
 * INT_MAX.
 */
#define UNLIMITED_TIMEOUT_MS 2000000000

/* Enough for a hundred hosts with names of the maximum length. */
#define MAX_CONNECTION_STRING_LENGTH 32768

typedef struct AuthMechanism
{
	const char *name;
	bool uses_host_identity; /* of PostgreSQL's account, instead of a password */
} AuthMechanism;

static const AuthMechanism auth_mechanisms[] = {
	{"SCRAM-SHA-1"},		{"SCRAM-SHA-256"},	   {"PLAIN"},
	{"MONGODB-X509", true}, {"MONGODB-AWS", true}, {"MONGODB-OIDC", true},
	{"GSSAPI", true}};

typedef struct ConnectionString
{
	char *address; /* scheme, hosts and database */
	List *options; /* McdcConnectionOptions */
} ConnectionString;

static char *
remove_whitespace(const char *text)
{
	char *result = pstrdup(text);
	char *end = result;

	for (; *text; text++)
		if (!scanner_isspace(*text))
			*end++ = *text;
	*end = '\0';
	return result;
}

/*
 * Returns the "@" that ends the credentials in "authority", or NULL.  Users paste
 * passwords with unescaped "@", "/" and "?", so it is the last "@" that is not in the
 * value of an option.
 */
static const char *
find_credentials_end(const char *authority)
{
	const char *end = NULL;
	bool in_query = false;
	bool in_option = false;

	for (const char *c = authority; *c; c++)
	{
		in_query |= *c == '?';
		if (in_query && (*c == '?' || *c == '&'))
		{
			McdcConnectionOption option = {
				.name = remove_whitespace(pnstrdup(c + 1, strcspn(c + 1, "=@?&")))};

			in_option = mcdc_connection_option_takes_text(option.name) ||
						mcdc_connection_option_has_secret(&option);
		}
		else if (*c == '@' && !in_option)
			end = c;
	}
	return end;
}

/* Raises an error, with corrected statements as its hint, if "text" has credentials. */
static void
reject_credentials(const char *option_name, const char *text)
{
	const char *scheme_end = strstr(text, "://");
	const char *credentials = scheme_end ? scheme_end + strlen("://") : text;
	const char *credentials_end = find_credentials_end(credentials);
	size_t credentials_length;
	const char *hosts;
	char *username;
	StringInfoData redacted;
	ListCell *cell;
	char separator = '?';

	if (credentials_end == NULL)
		return;
	credentials_length = credentials_end - credentials;
	hosts = credentials_end + 1;
	username =
		pnstrdup(credentials, Min(strcspn(credentials, ":"), credentials_length));

	initStringInfo(&redacted);
	appendBinaryStringInfo(&redacted, text, (int) (credentials - text));
	appendBinaryStringInfo(&redacted, hosts, (int) strcspn(hosts, "?"));
	foreach(cell, mcdc_parse_connection_options(NIL, hosts + strcspn(hosts, "?")))
	{
		const McdcConnectionOption *option = lfirst(cell);

		if (option->value == NULL || mcdc_connection_option_has_secret(option))
			continue;
		appendStringInfo(&redacted, "%c%s=%s", separator, option->name, option->value);
		separator = '&';
	}
	ereport(
		ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
		errmsg("option \"%s\" must not contain a user name or password", option_name),
		errdetail(
			"Every role can read a server's options.%s",
			memchr(credentials, '%', credentials_length) ?
				" A user mapping takes no percent-encoding: write @ for %40, and so on." :
				""),
		errhint(
			"CREATE SERVER name FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (%s %s);\n"
			"CREATE USER MAPPING FOR CURRENT_USER SERVER name OPTIONS (username %s, password '********');",
			option_name, quote_literal_cstr(redacted.data),
			quote_literal_cstr(username)));
}

static ConnectionString
split_uri(const char *uri)
{
	size_t address_length = strcspn(uri, "?");
	char *address = pnstrdup(uri, address_length);

	reject_credentials("uri", uri);
	mcdc_reject_embedded_option(address, "the hosts or database of option \"uri\"",
								true);
	address = remove_whitespace(address);
	for (char *c = address; *c && *c != ':'; c++)
		*c = (char) pg_ascii_tolower(*c);
	return (ConnectionString){
		.address = address,
		.options = mcdc_parse_connection_options(NIL, uri + address_length)};
}

static char *
format_address(const char *scheme, const char *hosts)
{
	StringInfoData address;
	char *rest = remove_whitespace(hosts);
	char *host;
	const char *separator = "://";

	reject_credentials("hosts", hosts);
	if (strpbrk(hosts, "/?") != NULL)
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
				errmsg("option \"hosts\" must be a list of host[:port]"),
				errhint("Use option \"uri\" for a complete connection string."));
	mcdc_reject_embedded_option(hosts, "option \"hosts\"", true);

	initStringInfo(&address);
	appendStringInfoString(&address, mcdc_normalize_keyword(scheme));
	while ((host = strsep(&rest, ",")) != NULL)
	{
		if (*host == '\0')
			continue;
		appendStringInfo(&address, "%s%s", separator, host);
		separator = ",";
	}
	return address.data;
}

static ConnectionString
read_connection_string(const McdcOptions *server)
{
	const char *uri = mcdc_get_option_text(server, MCDC_OPT_URI);
	const char *hosts = mcdc_get_option_text(server, MCDC_OPT_HOSTS);
	const char *query = mcdc_get_option_text(server, MCDC_OPT_CONNECTION_OPTIONS);
	ConnectionString result = {};

	if ((uri == NULL) == (hosts == NULL) ||
		(uri != NULL && mcdc_option_is_set(server, MCDC_OPT_SCHEME)))
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg(
				"a server needs either option \"uri\", or \"hosts\" and optionally \"scheme\""),
			errhint("For example: OPTIONS (uri 'mongodb://localhost:27017')."));

	if (strlen(uri ? uri : hosts) + (query ? strlen(query) : 0) >
		MAX_CONNECTION_STRING_LENGTH)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("MongoDB connection string is longer than %d bytes",
					   MAX_CONNECTION_STRING_LENGTH));

	if (uri != NULL)
		result = split_uri(uri);
	else
		result.address =
			format_address(mcdc_get_option_text(server, MCDC_OPT_SCHEME), hosts);
	if (query != NULL)
		result.options = mcdc_parse_connection_options(result.options, query);
	return result;
}

static void
destroy_uri(void *uri)
{
	mongoc_uri_destroy(uri);
}

/* The result lives as long as the current memory context. */
static mongoc_uri_t *
create_driver_uri(const char *address, List *options)
{
	MemoryContextCallback *reset_callback = palloc(sizeof(MemoryContextCallback));
	const char *scheme_end = strstr(address, "://");
	StringInfoData text;
	bson_error_t error;
	mongoc_uri_t *uri;
	ListCell *cell;

	initStringInfo(&text);
	appendStringInfoString(&text, address);
	if (scheme_end != NULL && strchr(scheme_end + strlen("://"), '/') == NULL)
		appendStringInfoChar(&text, '/');
	foreach(cell, options)
	{
		const McdcConnectionOption *option = lfirst(cell);

		appendStringInfo(&text, "%c%s=", foreach_current_index(cell) == 0 ? '?' : '&',
						 option->name);

		/* libmongoc 2 would read an "@" as the end of credentials. */
		for (const char *c = option->value; *c; c++)
			if (*c == '@')
				appendStringInfoString(&text, "%40");
			else
				appendStringInfoChar(&text, *c);
	}

	mcdc_init_driver();
	uri = mongoc_uri_new_with_error(text.data, &error);
	if (uri == NULL)
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("invalid MongoDB connection string"),
			errdetail_internal("%s", mcdc_make_driver_error(&error, "", true)->message),
			errhint(
				"The form is mongodb://host[:port][,...][/database][?option=value&...], or mongodb+srv://host with no port."));
	*reset_callback = (MemoryContextCallback){.func = destroy_uri, .arg = uri};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, reset_callback);
	return uri;
}

/* Returns NULL for the default mechanism, which Compass writes as "DEFAULT". */
static const AuthMechanism *
find_auth_mechanism(const char *name)
{
	StringInfoData names;

	if (name == NULL || pg_strcasecmp(name, "DEFAULT") == 0)
		return NULL;
	initStringInfo(&names);
	for (int i = 0; i < lengthof(auth_mechanisms); i++)
	{
		if (pg_strcasecmp(name, auth_mechanisms[i].name) == 0)
			return &auth_mechanisms[i];
		appendStringInfo(&names, "%s%s", i > 0 ? ", " : "", auth_mechanisms[i].name);
	}
	ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("authMechanism \"%s\" is not supported", name),
			errhint("The supported mechanisms are %s.", names.data));
}

/*
 * Sets mechanism "name" on the parsed "uri", because the parser rejects a mechanism
 * without a user name.
 */
static void
set_auth_mechanism(mongoc_uri_t *uri, const char *name, bool trusted_server)
{
	const AuthMechanism *mechanism = find_auth_mechanism(name);

	if (mechanism == NULL)
		return;
	if (mechanism->uses_host_identity)
		mcdc_require_trusted_server(trusted_server, psprintf("authMechanism %s", name));
	mongoc_uri_set_auth_mechanism(uri, mechanism->name);
	if (strcmp(mechanism->name, "MONGODB-X509") == 0)
		mongoc_uri_set_option_as_bool(uri, MONGOC_URI_TLS, true);
}

static bool
get_bool_option(List *options, const char *name, bool default_value)
{
	const char *text = mcdc_find_connection_option(options, name);
	bool value = default_value;

	if (text != NULL && *text != '\0' && !parse_bool(text, &value))
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("invalid value for connection option \"%s\": \"%s\"", name, text),
			errhint("The value must be \"true\" or \"false\"."));
	return value;
}

/* An empty or negative value selects the default, as it does in the driver. */
static int
get_int_option(List *options, const char *name, int default_value)
{
	const char *text = mcdc_find_connection_option(options, name);
	char *end;
	long long value;

	if (text == NULL || *text == '\0')
		return default_value;
	value = strtoll(text, &end, 10);
	if (*end != '\0')
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("invalid value for connection option \"%s\": \"%s\"", name, text),
			errhint("The value must be an integer."));
	return value < 0 ? default_value : (int) Min(value, UNLIMITED_TIMEOUT_MS);
}

static void
set_driver_timeout(mongoc_uri_t *uri, const char *name, int timeout_ms)
{
	mongoc_uri_set_option_as_int32(uri, name,
								   timeout_ms > 0 ? timeout_ms : UNLIMITED_TIMEOUT_MS);
}

static void
apply_timeout_options(List *options, mongoc_uri_t *uri, McdcClientSettings *settings)
{
	int operation_timeout_ms = get_int_option(options, "timeoutMS", -1);
	int socket_timeout_ms =
		get_int_option(options, "socketTimeoutMS", DEFAULT_SOCKET_TIMEOUT_MS);
	int selection_timeout_ms = get_int_option(options, "serverSelectionTimeoutMS", 0);
	int connect_timeout_ms =
		get_int_option(options, "connectTimeoutMS", DEFAULT_CONNECT_TIMEOUT_MS);

	/* Any timeoutMS, even 0, supersedes socketTimeoutMS. */
	if (operation_timeout_ms >= 0)
		socket_timeout_ms = 0;
	settings->operation_timeout_ms = Max(operation_timeout_ms, 0);
	set_driver_timeout(uri, MONGOC_URI_SOCKETTIMEOUTMS, socket_timeout_ms);
	set_driver_timeout(uri, MONGOC_URI_CONNECTTIMEOUTMS, connect_timeout_ms);

	if (get_bool_option(options, "serverSelectionTryOnce", false))
		settings->selection_timeout_ms = 0;
	else if (selection_timeout_ms > 0)
		settings->selection_timeout_ms = selection_timeout_ms;
	else if (mcdc_find_connection_option(options, "serverSelectionTryOnce") != NULL)
		settings->selection_timeout_ms = DEFAULT_SELECTION_TIMEOUT_MS;
	else
		settings->selection_timeout_ms = MCDC_SELECTION_TIMEOUT_AUTO;

	elog(DEBUG1,
		 "MongoDB timeouts: connectTimeoutMS=%d, socketTimeoutMS=%d, timeoutMS=%d",
		 connect_timeout_ms, socket_timeout_ms, settings->operation_timeout_ms);
}

/* The result has no credentials, and lives as long as the current memory context. */
static mongoc_uri_t *
parse_server_options(const McdcOptions *server, bool trusted_server, int notice_level,
					 McdcClientSettings *settings)
{
	ConnectionString string = read_connection_string(server);
	List *options = string.options;
	const char *database = mcdc_get_option_text(server, MCDC_OPT_DEFAULT_DATABASE);
	mongoc_uri_t *uri = create_driver_uri(
		string.address,
		mcdc_check_connection_options(options, trusted_server, notice_level));

	if (database != NULL)
		mcdc_reject_embedded_option(database, "option \"default_database\"", false);
	for (const mongoc_host_list_t *host = mongoc_uri_get_hosts(uri); host;
		 host = host->next)
		if (host->family == AF_UNIX)
			mcdc_require_trusted_server(trusted_server, "a Unix socket");
	set_auth_mechanism(uri, mcdc_find_connection_option(options, "authMechanism"),
					   trusted_server);
	if (mongoc_uri_get_appname(uri) == NULL)
		mongoc_uri_set_appname(uri, "mongo_cdc_fdw");

	*settings = (McdcClientSettings){
		.allow_unix_sockets = trusted_server,
		.retry_reads = get_bool_option(options, "retryReads", true),
		.retry_writes = get_bool_option(options, "retryWrites", true),
		.max_overload_retries =
			get_int_option(options, "maxAdaptiveRetries", DEFAULT_OVERLOAD_RETRIES)};
	apply_timeout_options(options, uri, settings);

	/*
	 * From libmongoc 2.3 on, the driver retries a command after an overload error,
	 * possibly on another mongos than the one that has its cursor or transaction.
	 */
	mongoc_uri_set_option_as_bool(uri, MONGOC_URI_RETRYREADS, false);
	mongoc_uri_set_option_as_bool(uri, MONGOC_URI_RETRYWRITES, false);
	return uri;
}

void
mcdc_validate_server(const McdcOptions *options)
{
	(void) parse_server_options(options, superuser(), NOTICE, &(McdcClientSettings){});
}

void
mcdc_validate_user_mapping(const McdcOptions *options)
{
	if (!mcdc_get_option_bool(options, MCDC_OPT_PASSWORD_REQUIRED) && !superuser())
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("password_required=false is superuser-only"),
			errhint(
				"User mappings with the password_required option set to false may only be created or modified by the superuser."));
}

static const char *
get_nonempty_option(const McdcOptions *options, McdcOption option)
{
	const char *value = mcdc_get_option_text(options, option);

	return value && *value ? value : NULL;
}

mongoc_uri_t *
mcdc_build_uri(const McdcOptions *options, bool trusted_server, bool trusted_user,
			   McdcClientSettings *settings)
{
	mongoc_uri_t *uri = parse_server_options(options, trusted_server, DEBUG1, settings);
	const AuthMechanism *mechanism =
		find_auth_mechanism(mongoc_uri_get_auth_mechanism(uri));
	const char *username = get_nonempty_option(options, MCDC_OPT_USERNAME);
	const char *password = get_nonempty_option(options, MCDC_OPT_PASSWORD);
	const char *key_password = get_nonempty_option(options, MCDC_OPT_KEY_FILE_PASSWORD);
	bool uses_host_identity = mechanism != NULL && mechanism->uses_host_identity;

	if (!trusted_user && (uses_host_identity || password == NULL))
		ereport(
			ERROR, errcode(ERRCODE_S_R_E_PROHIBITED_SQL_STATEMENT_ATTEMPTED),
			errmsg("password is required"),
			errdetail("Non-superusers must authenticate to MongoDB with a password."),
			errhint(
				"Give the user mapping a username and a password, or have a superuser set password_required 'false' on it."));
	if (uses_host_identity ?
			strcmp(mechanism->name, "GSSAPI") == 0 && username == NULL :
			(mechanism || username || password) && !(username && password))
		ereport(ERROR, errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
				errmsg("user mapping has no %s", username ? "password" : "username"),
				errhint("Add it with ALTER USER MAPPING ... OPTIONS (ADD %s '...').",
						username ? "password" : "username"));

	if (username != NULL)
		mongoc_uri_set_username(uri, username);
	if (password != NULL)
		mongoc_uri_set_password(uri, password);

	/* Without a password for an encrypted key, OpenSSL would prompt for one. */
	if (mongoc_uri_get_option_as_utf8(uri, MONGOC_URI_TLSCERTIFICATEKEYFILE, NULL))
		mongoc_uri_set_option_as_utf8(uri, MONGOC_URI_TLSCERTIFICATEKEYFILEPASSWORD,
									  key_password ? key_password : "none");
	return mongoc_uri_copy(uri);
}

const char *
mcdc_get_default_database(const McdcOptions *server_options)
{
	const char *database =
		mcdc_get_option_text(server_options, MCDC_OPT_DEFAULT_DATABASE);

	if (database == NULL)
		database = mongoc_uri_get_database(parse_server_options(
			server_options, true, DEBUG1, &(McdcClientSettings){}));
	return database && *database ? pstrdup(database) : NULL;
}
