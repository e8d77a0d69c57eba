/*
 * error.h
 *		Errors of MongoDB and the driver, and their conversion to PostgreSQL errors.
 */
#ifndef MCDC_ERROR_H
#define MCDC_ERROR_H

#include "document/document.h"

/* MongoDB error codes that callers handle specially. */
typedef enum McdcServerCode
{
	MCDC_UNAUTHORIZED = 13,
	MCDC_NAMESPACE_NOT_FOUND = 26,
	MCDC_COMMAND_NOT_SUPPORTED_ON_VIEW = 166,
	MCDC_SNAPSHOT_TOO_OLD = 239,
	MCDC_SNAPSHOT_UNAVAILABLE = 246,
	MCDC_STALE_CHUNK_HISTORY = 250,
	MCDC_NO_SUCH_TRANSACTION = 251,
	MCDC_INVALID_RESUME_TOKEN = 260,
	MCDC_NOT_SUPPORTED_IN_TRANSACTION = 263,
	MCDC_MIGRATION_CONFLICT = 272,
	MCDC_CHANGE_STREAM_FATAL_ERROR = 280,
	MCDC_CHANGE_STREAM_HISTORY_LOST = 286,
	MCDC_OBJECT_TOO_LARGE = 10334,
	MCDC_DUPLICATE_KEY = 11000
} McdcServerCode;

/* Selects the primary message of mcdc_raise_remote_error(). */
typedef enum McdcRemoteErrorKind
{
	MCDC_REMOTE_COMMAND_FAILED,
	MCDC_REMOTE_COMMAND_INVALID,
	MCDC_REMOTE_AUTHENTICATION_FAILED,
	MCDC_REMOTE_CONNECT_FAILED,
	MCDC_REMOTE_CONNECTION_LOST,
	MCDC_REMOTE_TIMED_OUT
} McdcRemoteErrorKind;

typedef struct McdcRemoteError
{
	McdcRemoteErrorKind kind;
	int code; /* MongoDB's error code, or 0 */
	int sqlstate;
	bool transient;		  /* the same command may succeed later */
	bool unsent;		  /* the command did not reach a server */
	bool outcome_unknown; /* a write may have been applied despite the error */
	const char *message;  /* the text from MongoDB or the driver */
	const char *hint;
	McdcDoc reply; /* NULL if there was none */
} McdcRemoteError;

/* Returns the error in "reply": a command, write or write concern error. */
extern McdcRemoteError *mcdc_make_server_error(McdcDoc reply);

/*
 * Returns the error for "driver_error".  "socket_error" is the more precise reason, or
 * an empty string.  "unsent" is true if the command did not reach a server.
 */
extern McdcRemoteError *mcdc_make_driver_error(const bson_error_t *driver_error,
											   const char *socket_error, bool unsent);

/* Returns the error for a command that exceeded a timeoutMS of "timeout_ms" after
 * "cause". */
extern McdcRemoteError *mcdc_make_timeout_error(const McdcRemoteError *cause,
												int timeout_ms);

/* Returns whether "reply", which may be NULL, has "label".  Thread-safe. */
extern bool mcdc_reply_has_error_label(McdcDoc reply, const char *label);

/* Raises "error" as an ERROR of the foreign server "server_name". */
[[noreturn]] extern void mcdc_raise_remote_error(const McdcRemoteError *error,
												 const char *server_name);

/* An error context callback that keeps the statement out of the log. */
extern void mcdc_hide_statement(void *arg);

#endif /* MCDC_ERROR_H */
