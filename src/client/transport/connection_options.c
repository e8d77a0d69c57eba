/*
 * connection_options.c
 *		Parses and validates the options of a connection string.
 *
 * The driver only logs an option that is unknown, repeated or empty, crashes on some
 * values, and knows different options in each version.  The table below therefore
 * decides how each option of MongoDB's URI specification is handled.
 */
#include "postgres.h"

#include <mongoc/mongoc.h>

#include "parser/scansup.h"
#include "utils/formatting.h"

#include "base/closest_match.h"
#include "client/transport/connection_options.h"

typedef enum OptionHandling
{
	PASS_TO_DRIVER,
	PASS_IF_TRUSTED, /* uses the files or identity of PostgreSQL's account */
	HANDLE_LOCALLY,	 /* uri.c implements it */
	IGNORE_WITH_NOTICE,
	REJECT
} OptionHandling;

typedef struct OptionDefinition
{
	const char *name;
	OptionHandling handling;
	const char *reason;		   /* why it is ignored or rejected */
	const char *implied_value; /* describes the actual behavior, so it is accepted */
} OptionDefinition;

#define NO_POOL "Connections are not pooled."
#define MAJORITY_WRITES "Writes always use the write concern {w: \"majority\"}."
#define NO_PROXY "The MongoDB C driver cannot connect through a SOCKS5 proxy."
#define REVOCATION_CHECKED "Certificate revocation checks cannot be disabled."

static const OptionDefinition definitions[] = {
	{"appName", PASS_TO_DRIVER},
	{"authMechanism", HANDLE_LOCALLY},
	{"authMechanismProperties", PASS_IF_TRUSTED},
	{"authSource", PASS_TO_DRIVER},
	{"canonicalizeHostname", PASS_IF_TRUSTED},
	{"compressors", PASS_TO_DRIVER},
	{"connectTimeoutMS", HANDLE_LOCALLY},
	{"directConnection", PASS_TO_DRIVER},
	{"enableOverloadRetargeting", IGNORE_WITH_NOTICE,
	 "A command that an overloaded server rejects is retried on the same server.",
	 "false"},
	{"gssapiServiceName", PASS_IF_TRUSTED},
	{"heartbeatFrequencyMS", PASS_TO_DRIVER},
	{"journal", IGNORE_WITH_NOTICE, MAJORITY_WRITES},
	{"loadBalanced", REJECT,
	 "After a reconnection, a load balancer can route a commit to a mongos that did not run the transaction, so its outcome could not be determined. List the mongos hosts instead.",
	 "false"},
	{"localThresholdMS", PASS_TO_DRIVER},
	{"maxAdaptiveRetries", HANDLE_LOCALLY},
	{"maxConnecting", IGNORE_WITH_NOTICE, NO_POOL},
	{"maxIdleTimeMS", IGNORE_WITH_NOTICE, NO_POOL},
	{"maxPoolSize", IGNORE_WITH_NOTICE, NO_POOL},
	{"maxStalenessSeconds", PASS_TO_DRIVER},
	{"minPoolSize", IGNORE_WITH_NOTICE, NO_POOL},
	{"proxyHost", REJECT, NO_PROXY},
	{"proxyPort", REJECT, NO_PROXY},
	{"proxyUsername", REJECT, NO_PROXY},
	{"readConcernLevel", IGNORE_WITH_NOTICE,
	 "Syncs and transactions choose their own read concern, and other reads use the server's default."},
	{"readPreference", PASS_TO_DRIVER},
	{"readPreferenceTags", PASS_TO_DRIVER},
	{"replicaSet", PASS_TO_DRIVER},
	{"retryReads", HANDLE_LOCALLY},
	{"retryWrites", HANDLE_LOCALLY},
	{"safe", IGNORE_WITH_NOTICE, MAJORITY_WRITES, "true"},
	{"serverMonitoringMode", IGNORE_WITH_NOTICE, "Servers are monitored by polling.",
	 "poll"},
	{"serverSelectionTimeoutMS", HANDLE_LOCALLY},
	{"serverSelectionTryOnce", HANDLE_LOCALLY},
	{"socketCheckIntervalMS", PASS_TO_DRIVER},
	{"socketTimeoutMS", HANDLE_LOCALLY},
#ifdef MONGOC_URI_SRVALLOWEDHOSTSSUFFIX
	{"srvAllowedHostsSuffix", PASS_TO_DRIVER},
#else
	{"srvAllowedHostsSuffix", IGNORE_WITH_NOTICE,
	 "This version of the MongoDB C driver accepts exactly the hosts in the parent domain of the SRV name."},
#endif
	{"srvMaxHosts", PASS_TO_DRIVER},
	{"srvServiceName", PASS_TO_DRIVER},
	{"ssl", PASS_TO_DRIVER},
	{"sslAllowInvalidCertificates", PASS_TO_DRIVER},
	{"sslAllowInvalidHostnames", PASS_TO_DRIVER},
	{"sslCertificateAuthorityFile", PASS_IF_TRUSTED},
	{"sslClientCertificateKeyFile", PASS_IF_TRUSTED},
	{"timeoutMS", HANDLE_LOCALLY},
	{"tls", PASS_TO_DRIVER},
	{"tlsAllowInvalidCertificates", PASS_TO_DRIVER},
	{"tlsAllowInvalidHostnames", PASS_TO_DRIVER},
	{"tlsCAFile", PASS_IF_TRUSTED},
	{"tlsCertificateKeyFile", PASS_IF_TRUSTED},
	{"tlsDisableCertificateRevocationCheck", IGNORE_WITH_NOTICE, REVOCATION_CHECKED,
	 "false"},
	{"tlsDisableOCSPEndpointCheck", IGNORE_WITH_NOTICE, REVOCATION_CHECKED, "false"},
	{"tlsInsecure", PASS_TO_DRIVER},
	{"uuidRepresentation", IGNORE_WITH_NOTICE,
	 "Use the server option uuid_representation instead.", "standard"},
	{"w", IGNORE_WITH_NOTICE, MAJORITY_WRITES, "majority"},
	{"waitQueueMultiple", IGNORE_WITH_NOTICE, NO_POOL},
	{"waitQueueTimeoutMS", IGNORE_WITH_NOTICE, NO_POOL},
	{"wTimeoutMS", IGNORE_WITH_NOTICE,
	 "Use timeoutMS to limit the wait for the write concern.", "0"},
	{"zlibCompressionLevel", PASS_TO_DRIVER},
};

/* Characters that users write between options instead of "&". */
#define WRONG_SEPARATORS ";,?& \t\r\n"

static const OptionDefinition *
find_definition(const char *name)
{
	for (int i = 0; i < lengthof(definitions); i++)
		if (pg_strcasecmp(definitions[i].name, name) == 0)
			return &definitions[i];
	return NULL;
}

static bool
has_tls_prefix(const char *name)
{
	return pg_strncasecmp(name, "tls", 3) == 0 || pg_strncasecmp(name, "ssl", 3) == 0;
}

static const char *
skip_whitespace(const char *text)
{
	while (scanner_isspace(*text))
		text++;
	return text;
}

/* Also removes backslashes, since Flink's manual separates options with "\&". */
static char *
trim_end(char *text)
{
	size_t length = strlen(text);

	while (length > 0 &&
		   (scanner_isspace(text[length - 1]) || text[length - 1] == '\\'))
		text[--length] = '\0';
	return text;
}

List *
mcdc_parse_connection_options(List *options, const char *query)
{
	char *rest = pstrdup(query);
	char *item;

	while ((item = strsep(&rest, "&")) != NULL)
	{
		McdcConnectionOption *option;

		while (scanner_isspace(*item) || *item == '?')
			item++;
		if (*trim_end(item) == '\0')
			continue;
		option = palloc(sizeof(McdcConnectionOption));
		option->name = trim_end(strsep(&item, "="));
		option->value = item ? item + strspn(item, " ") : NULL;
		options = lappend(options, option);
	}
	return options;
}

const char *
mcdc_find_connection_option(List *options, const char *name)
{
	const char *value = NULL;
	ListCell *cell;

	foreach(cell, options)
	{
		const McdcConnectionOption *option = lfirst(cell);

		if (pg_strcasecmp(option->name, name) == 0)
			value = option->value;
	}
	return value;
}

/* Also finds other tools' options, such as "proxyPassword", and one after a ";". */
bool
mcdc_connection_option_has_secret(const McdcConnectionOption *option)
{
	char *text = psprintf("%s=%s", option->name, option->value ? option->value : "");
	char *folded = asc_tolower(text, strlen(text));

	return strstr(folded, "password=") || strstr(folded, "aws_session_token");
}

bool
mcdc_connection_option_takes_text(const char *name)
{
	const OptionDefinition *definition = find_definition(name);

	return definition != NULL && (definition->handling == PASS_TO_DRIVER ||
								  definition->handling == PASS_IF_TRUSTED);
}

/* Returns whether "text" starts with "=" or ":true", possibly percent-encoded. */
static bool
starts_with_assignment(const char *text)
{
	text = skip_whitespace(text);
	if (*text == '=' || pg_strncasecmp(text, "%3D", 3) == 0)
		return true;
	return pg_strncasecmp(skip_whitespace(text + (*text == ':')), "true", 4) == 0;
}

/* Returns whether "text" contains a TLS option that is assigned or stands alone. */
static bool
contains_tls_option(const char *text)
{
	for (const char *start = text; *start; start++)
	{
		if (!has_tls_prefix(start))
			continue;
		for (int i = 0; i < lengthof(definitions); i++)
		{
			size_t length = strlen(definitions[i].name);

			if (pg_strncasecmp(start, definitions[i].name, length) != 0)
				continue;
			if (starts_with_assignment(start + length) ||
				(start > text && strchr(WRONG_SEPARATORS, start[-1]) &&
				 (start[length] == '\0' || strchr(";,?", start[length]))))
				return true;
		}
	}
	return false;
}

/* Returns whether "value" contains something like ";name=" or "=true". */
static bool
contains_assignment(const char *value)
{
	for (const char *sign = value; (sign = strchr(sign, '=')) != NULL; sign++)
	{
		const char *name = sign;

		while (name > value && isalpha((unsigned char) name[-1]))
			name--;
		if ((name > value && strchr(WRONG_SEPARATORS, name[-1])) ||
			pg_strncasecmp(sign + 1, "true", 4) == 0)
			return true;
	}
	return false;
}

/* The message does not quote "text", which may contain a misplaced secret. */
void
mcdc_reject_embedded_option(const char *text, const char *location, bool is_address)
{
	if (contains_tls_option(text) ||
		(is_address ? strpbrk(text, "=&;") != NULL : contains_assignment(text)))
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("found a misplaced connection option in %s", location),
			errdetail("The option would have no effect there."),
			errhint(
				"Put \"?\" before the first option and \"&\" between options, as in mongodb://host/database?replicaSet=rs0&tls=true. Percent-encode characters that belong to a value, such as %%3D for \"=\"."));
}

void
mcdc_require_trusted_server(bool trusted_server, const char *feature)
{
	if (!trusted_server)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("only a server owned by a superuser may use %s", feature),
			errdetail(
				"It uses the files or the identity of the operating system account that runs PostgreSQL."),
			errhint("Have a superuser create the server and grant USAGE on it."));
}

[[noreturn]] static void
report_unknown_option(const char *name)
{
	List *names = NIL;
	const char *intended;

	for (int i = 0; i < lengthof(definitions); i++)
		names = lappend(names, unconstify(char *, definitions[i].name));
	intended = mcdc_find_intended_name(name, names);
	ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("connection option \"%s\" is not supported", name),
			strpbrk(name, WRONG_SEPARATORS ":") ?
				errhint("Write options as name=value, with only \"&\" between them.") :
			intended ? errhint("Perhaps you meant \"%s\".", intended) :
					   errhint("Remove it from the connection string."));
}

static bool
is_implied_value(const OptionDefinition *definition, const char *value)
{
	if (definition->implied_value == NULL)
		return false;

	/* A single-threaded client resolves serverMonitoringMode=auto to "poll". */
	return pg_strcasecmp(value, definition->implied_value) == 0 ||
		   (strcmp(definition->implied_value, "poll") == 0 &&
			pg_strcasecmp(value, "auto") == 0);
}

/* Returns whether the driver must parse "option". */
static bool
check_option(const McdcConnectionOption *option, bool trusted_server, int notice_level)
{
	const char *name = option->name;
	const OptionDefinition *definition = find_definition(name);

	if (mcdc_connection_option_has_secret(option))
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("connection option \"%s\" must not contain a secret", name),
			errdetail("Every role can read a server's options."),
			errhint(
				"Set password or tls_certificate_key_file_password in the user mapping."));
	if (definition == NULL)
		report_unknown_option(name);
	if (option->value == NULL || (*option->value == '\0' && has_tls_prefix(name)))
		ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
				errmsg("connection option \"%s\" has no value", name),
				errhint("Write options as name=value, as in tls=true."));

	/* A member's tag can be "ssl:true". */
	if (strcmp(definition->name, "readPreferenceTags") != 0 ||
		strchr(option->value, '='))
		mcdc_reject_embedded_option(
			option->value, psprintf("the value of connection option \"%s\"", name),
			false);
	if (is_implied_value(definition, option->value))
		return false;

	switch (definition->handling)
	{
		case PASS_IF_TRUSTED:
			mcdc_require_trusted_server(trusted_server,
										psprintf("connection option \"%s\"", name));
			return true;
		case PASS_TO_DRIVER:
			return true;
		case HANDLE_LOCALLY:
			return false;
		case IGNORE_WITH_NOTICE:
			ereport(notice_level, errmsg("connection option \"%s\" is ignored", name),
					errdetail_internal("%s", definition->reason));
			return false;
		case REJECT:
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("connection option \"%s\" is not supported", name),
					errdetail_internal("%s", definition->reason));
	}
	pg_unreachable();
}

List *
mcdc_check_connection_options(List *options, bool trusted_server, int notice_level)
{
	List *driver_options = NIL;
	const char *tls_value = NULL;
	bool has_tls_setting = false;
	ListCell *cell;

	foreach(cell, options)
	{
		McdcConnectionOption *option = lfirst(cell);

		if (check_option(option, trusted_server, notice_level))
			driver_options = lappend(driver_options, option);
		if (!has_tls_prefix(option->name))
			continue;
		if (strlen(option->name) > strlen("tls"))
			has_tls_setting = true;
		else if (tls_value == NULL)
			tls_value = option->value;
		else if (pg_strcasecmp(tls_value, option->value) != 0)
			ereport(
				ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
				errmsg("connection option \"%s\" has conflicting values", option->name),
				errhint("Specify tls or ssl only once."));
	}

	/* Which settings imply TLS would otherwise depend on the driver's version. */
	if (has_tls_setting && tls_value == NULL)
		driver_options = mcdc_parse_connection_options(driver_options, "tls=true");
	return driver_options;
}
