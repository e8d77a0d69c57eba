/*
 * error.c
 *		Assigns each remote error its SQLSTATE and hint, and decides if it is transient.
 */
#include "postgres.h"

#include <mongoc/mongoc.h>

#include "mb/pg_wchar.h"

#include "client/transport/error.h"

#define AUTHENTICATION_HINT                                                            \
	"Check username and password in the user mapping, and that authSource in the connection string names the user's database. It defaults to the database in that string, or else admin."

static const struct
{
	int code;
	int sqlstate;
	bool transient;
	const char *hint;
} server_codes[] = {
	{2, ERRCODE_INVALID_PARAMETER_VALUE},  /* BadValue */
	{6, ERRCODE_CONNECTION_FAILURE, true}, /* HostUnreachable */
	{7, ERRCODE_CONNECTION_FAILURE, true}, /* HostNotFound */
	{9, ERRCODE_SYNTAX_ERROR},			   /* FailedToParse */
	{MCDC_UNAUTHORIZED, ERRCODE_INSUFFICIENT_PRIVILEGE, false,
	 "Specify a MongoDB user in the user mapping, and grant it the role read, or readWrite to write: db.grantRolesToUser(user, [{role: 'read', db: database}]). A sync over several databases needs readAnyDatabase."},
	{14, ERRCODE_DATATYPE_MISMATCH},	  /* TypeMismatch */
	{15, ERRCODE_PROGRAM_LIMIT_EXCEEDED}, /* Overflow */
	{18, ERRCODE_INVALID_PASSWORD, false,
	 AUTHENTICATION_HINT},					/* AuthenticationFailed */
	{24, ERRCODE_LOCK_NOT_AVAILABLE, true}, /* LockTimeout */
	{MCDC_NAMESPACE_NOT_FOUND, ERRCODE_UNDEFINED_TABLE},
	{28, ERRCODE_DATATYPE_MISMATCH},		  /* PathNotViable */
	{43, ERRCODE_CONNECTION_FAILURE, true},	  /* CursorNotFound */
	{48, ERRCODE_DUPLICATE_TABLE},			  /* NamespaceExists */
	{50, ERRCODE_QUERY_CANCELED},			  /* MaxTimeMSExpired */
	{53, ERRCODE_INVALID_PARAMETER_VALUE},	  /* InvalidIdField */
	{59, ERRCODE_UNDEFINED_FUNCTION},		  /* CommandNotFound */
	{63, ERRCODE_CONNECTION_FAILURE, true},	  /* StaleShardVersion */
	{64, ERRCODE_CONNECTION_FAILURE, true},	  /* WriteConcernFailed */
	{66, ERRCODE_FEATURE_NOT_SUPPORTED},	  /* ImmutableField */
	{70, ERRCODE_CONNECTION_FAILURE, true},	  /* ShardNotFound */
	{73, ERRCODE_INVALID_NAME},				  /* InvalidNamespace */
	{89, ERRCODE_CONNECTION_FAILURE, true},	  /* NetworkTimeout */
	{91, ERRCODE_CONNECTION_FAILURE, true},	  /* ShutdownInProgress */
	{112, ERRCODE_T_R_SERIALIZATION_FAILURE}, /* WriteConflict */
	{121, ERRCODE_CHECK_VIOLATION},			  /* DocumentValidationFailure */
	{133, ERRCODE_CONNECTION_FAILURE, true},  /* FailedToSatisfyReadPreference */
	{134, ERRCODE_CONNECTION_FAILURE, true},  /* ReadConcernMajorityNotAvailableYet */
	{136, ERRCODE_CONNECTION_FAILURE, true},  /* CappedPositionLost */
	{148, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
	 false, /* ReadConcernMajorityNotEnabled */
	 "A sync reads with read concern \"majority\". Restart each mongod without enableMajorityReadConcern=false."},
	{150, ERRCODE_CONNECTION_FAILURE, true}, /* StaleEpoch */
	{MCDC_COMMAND_NOT_SUPPORTED_ON_VIEW, ERRCODE_WRONG_OBJECT_TYPE},
	{175, ERRCODE_CONNECTION_FAILURE, true},  /* QueryPlanKilled */
	{189, ERRCODE_CONNECTION_FAILURE, true},  /* PrimarySteppedDown */
	{211, ERRCODE_CONNECTION_FAILURE, true},  /* KeyNotFound, briefly after a restart */
	{225, ERRCODE_T_R_SERIALIZATION_FAILURE}, /* TransactionTooOld */
	{234, ERRCODE_CONNECTION_FAILURE, true},  /* RetryChangeStream */
	{237, ERRCODE_CONNECTION_FAILURE, true},  /* CursorKilled */
	{MCDC_SNAPSHOT_TOO_OLD, ERRCODE_T_R_SERIALIZATION_FAILURE},
	{MCDC_SNAPSHOT_UNAVAILABLE, ERRCODE_T_R_SERIALIZATION_FAILURE},
	{MCDC_STALE_CHUNK_HISTORY, ERRCODE_T_R_SERIALIZATION_FAILURE},
	{MCDC_NO_SUCH_TRANSACTION, ERRCODE_T_R_SERIALIZATION_FAILURE},
	{262, ERRCODE_CONNECTION_FAILURE, true}, /* ExceededTimeLimit */
	{MCDC_NOT_SUPPORTED_IN_TRANSACTION, ERRCODE_ACTIVE_SQL_TRANSACTION, false,
	 "After a write to its database, a view or pipeline is read inside the MongoDB transaction. COMMIT first."},
	{MCDC_MIGRATION_CONFLICT, ERRCODE_T_R_SERIALIZATION_FAILURE},
	{292, ERRCODE_OUT_OF_MEMORY},				 /* QueryExceededMemoryLimit... */
	{388, ERRCODE_PROGRAM_LIMIT_EXCEEDED},		 /* TransactionTooLargeForCache */
	{433, ERRCODE_INSUFFICIENT_RESOURCES, true}, /* AdmissionQueueOverflow */
	{449, ERRCODE_INSUFFICIENT_RESOURCES, true}, /* RateLimitExceeded */
	{450, ERRCODE_INSUFFICIENT_RESOURCES, true}, /* PooledConnectionAcquisition... */
	{462, ERRCODE_INSUFFICIENT_RESOURCES, true}, /* IngressRequestRateLimit... */
	{473, ERRCODE_INSUFFICIENT_RESOURCES, true}, /* InterruptedDueToOverload */
	{9001, ERRCODE_CONNECTION_FAILURE, true},	 /* SocketException */
	{10107, ERRCODE_CONNECTION_FAILURE, true},	 /* NotWritablePrimary */
	{MCDC_OBJECT_TOO_LARGE, ERRCODE_PROGRAM_LIMIT_EXCEEDED},
	{MCDC_DUPLICATE_KEY, ERRCODE_UNIQUE_VIOLATION},
	{11600, ERRCODE_CONNECTION_FAILURE, true}, /* InterruptedAtShutdown */
	{11601, ERRCODE_CONNECTION_FAILURE, true}, /* Interrupted */
	{11602, ERRCODE_CONNECTION_FAILURE, true}, /* InterruptedDueToReplStateChange */
	{13388, ERRCODE_CONNECTION_FAILURE, true}, /* StaleConfig */
	{13435, ERRCODE_CONNECTION_FAILURE, true}, /* NotPrimaryNoSecondaryOk */
	{13436, ERRCODE_CONNECTION_FAILURE, true}, /* NotPrimaryOrSecondary */
	{14031, ERRCODE_DISK_FULL},				   /* OutOfDiskSpace */
	{17419, ERRCODE_PROGRAM_LIMIT_EXCEEDED},   /* too large after an update */
	{40573, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, false,
	 "Change streams need a replica set. Start mongod with --replSet and run rs.initiate()."},
};

/* Remote text can be truncated inside a character, or quote an invalid string. */
static char *
copy_valid_prefix(const char *text)
{
	return pnstrdup(text, pg_encoding_verifymbstr(PG_UTF8, text, (int) strlen(text)));
}

McdcRemoteError *
mcdc_make_server_error(McdcDoc reply)
{
	McdcRemoteError *error = palloc0(sizeof(McdcRemoteError));
	const char *message = mcdc_doc_get_string(reply, "errmsg");
	bool is_safe_to_resend = mcdc_reply_has_error_label(reply, "RetryableError");

	error->kind = MCDC_REMOTE_COMMAND_FAILED;
	error->code = (int) mcdc_doc_get_int64(reply, "code");
	error->sqlstate = ERRCODE_FDW_ERROR;
	error->message = psprintf("%s (MongoDB error %d)",
							  copy_valid_prefix(message ? message : ""), error->code);
	error->reply = mcdc_doc_copy(reply);
	for (int i = 0; i < lengthof(server_codes); i++)
	{
		if (server_codes[i].code != error->code)
			continue;
		error->sqlstate = server_codes[i].sqlstate;
		error->transient = server_codes[i].transient;
		error->hint = server_codes[i].hint;
	}
	if (!error->transient && (is_safe_to_resend || mcdc_reply_has_error_label(
													   reply, "SystemOverloadedError")))
	{
		error->sqlstate = ERRCODE_INSUFFICIENT_RESOURCES;
		error->transient = true;
	}

	/* The label RetryableError means that the command has had no effect. */
	error->outcome_unknown =
		!is_safe_to_resend &&
		(error->transient || error->sqlstate == ERRCODE_QUERY_CANCELED);
	return error;
}

static const char *
choose_connection_hint(const bson_error_t *driver_error, const char *socket_error)
{
	/* The driver lists each server that did not respond in brackets. */
	bool is_reachable = !*socket_error && strchr(driver_error->message, '[') == NULL;

	if (is_reachable && (driver_error->code == MONGOC_ERROR_SERVER_SELECTION_FAILURE ||
						 driver_error->code == MONGOC_ERROR_CLIENT_SESSION_FAILURE))
		return "MongoDB responds, but no member is suitable. Check that replicaSet is the set's name, or omit it, and that the set has a primary. A new set needs rs.initiate().";
	return "Check that MongoDB is running, that a firewall or Atlas's IP access list admits this machine, and that the server's hosts and TLS options are correct. If its members advertise names that cannot be reached from here, add directConnection=true.";
}

McdcRemoteError *
mcdc_make_driver_error(const bson_error_t *driver_error, const char *socket_error,
					   bool unsent)
{
	McdcRemoteError *error = palloc0(sizeof(McdcRemoteError));

	error->unsent = unsent;
	error->message =
		copy_valid_prefix(*socket_error ? socket_error : driver_error->message);

	if (driver_error->domain == MONGOC_ERROR_CLIENT &&
		driver_error->code == MONGOC_ERROR_CLIENT_AUTHENTICATE && !*socket_error)
	{
		error->kind = MCDC_REMOTE_AUTHENTICATION_FAILED;
		error->sqlstate = ERRCODE_INVALID_PASSWORD;
		error->hint = AUTHENTICATION_HINT;
	}
	else if (driver_error->domain == MONGOC_ERROR_COMMAND && !*socket_error &&
			 strstr(driver_error->message, "invalidated server") == NULL)
	{
		error->kind = MCDC_REMOTE_COMMAND_INVALID;
		error->sqlstate = ERRCODE_INVALID_PARAMETER_VALUE;
	}
	else if (unsent)
	{
		error->kind = MCDC_REMOTE_CONNECT_FAILED;
		error->sqlstate = ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION;
		error->transient = true;
		error->hint = choose_connection_hint(driver_error, socket_error);
	}
	else
	{
		error->kind = MCDC_REMOTE_CONNECTION_LOST;
		error->sqlstate = ERRCODE_CONNECTION_FAILURE;
		error->transient = error->outcome_unknown = true;
	}
	return error;
}

McdcRemoteError *
mcdc_make_timeout_error(const McdcRemoteError *cause, int timeout_ms)
{
	McdcRemoteError *error = palloc(sizeof(McdcRemoteError));

	*error =
		(McdcRemoteError){.kind = MCDC_REMOTE_TIMED_OUT,
						  .sqlstate = ERRCODE_QUERY_CANCELED,
						  .unsent = cause->unsent,
						  .outcome_unknown = cause->outcome_unknown,
						  .message = psprintf("The command exceeded timeoutMS=%d: %s",
											  timeout_ms, cause->message),
						  .hint = "Increase the connection option timeoutMS."};
	return error;
}

bool
mcdc_reply_has_error_label(McdcDoc reply, const char *label)
{
	McdcDoc labels = mcdc_doc_get_document(reply, "errorLabels");
	bson_iter_t iter;

	if (labels == NULL ||
		!bson_iter_init_from_data(&iter, labels, mcdc_doc_size(labels)))
		return false;
	while (bson_iter_next(&iter))
		if (BSON_ITER_HOLDS_UTF8(&iter) &&
			strcmp(bson_iter_utf8(&iter, NULL), label) == 0)
			return true;
	return false;
}

static int
errmsg_for_kind(McdcRemoteErrorKind kind, const char *server_name)
{
	switch (kind)
	{
		case MCDC_REMOTE_COMMAND_FAILED:
			return errmsg("command failed on MongoDB server \"%s\"", server_name);
		case MCDC_REMOTE_COMMAND_INVALID:
			return errmsg("could not send a command to MongoDB server \"%s\"",
						  server_name);
		case MCDC_REMOTE_AUTHENTICATION_FAILED:
			return errmsg("could not log in to MongoDB server \"%s\"", server_name);
		case MCDC_REMOTE_CONNECT_FAILED:
			return errmsg("could not connect to MongoDB server \"%s\"", server_name);
		case MCDC_REMOTE_CONNECTION_LOST:
			return errmsg("lost the connection to MongoDB server \"%s\"", server_name);
		case MCDC_REMOTE_TIMED_OUT:
			return errmsg("command timed out on MongoDB server \"%s\"", server_name);
	}
	pg_unreachable();
}

void
mcdc_raise_remote_error(const McdcRemoteError *error, const char *server_name)
{
	ereport(ERROR, errcode(error->sqlstate), errmsg_for_kind(error->kind, server_name),
			errdetail_internal("%s", error->message),
			error->hint ? errhint("%s", error->hint) : 0);
}

void
mcdc_hide_statement(void *arg)
{
	errhidestmt(true);
}
