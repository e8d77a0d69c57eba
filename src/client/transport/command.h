/*
 * command.h
 *		Sends a command and waits, interruptibly, for its reply.
 */
#ifndef MCDC_COMMAND_H
#define MCDC_COMMAND_H

#include "base/retry.h"
#include "client/transport/connection.h"
#include "client/transport/error.h"

typedef struct McdcCommandRequest
{
	const char *database;
	McdcDoc command;		 /* copied when it is sent */
	bool to_primary;		 /* otherwise the URI's readPreference applies */
	bool in_transaction;	 /* join the session's transaction, if it has one */
	McdcServerHandle server; /* if not zero, run on exactly this server */
	int await_ms;			 /* of a getMore: how long the server waits for data */
	McdcSessionId session;	 /* if set, replaces the connection's session id */
} McdcCommandRequest;

/* A reusable handle for one command at a time. */
typedef struct McdcAsyncCommand McdcAsyncCommand;

/*
 * Returns a handle for commands on "connection".  When the current memory context is
 * reset, the handle is freed and a command that is in flight is canceled.
 */
extern McdcAsyncCommand *mcdc_async_create(McdcConnection *connection);

/* Resets "command" and sends "request" through it, without waiting. */
extern void mcdc_async_send(McdcAsyncCommand *command,
							const McdcCommandRequest *request);

/* Frees the reply of "command", or cancels the command if it is in flight. */
extern void mcdc_async_reset(McdcAsyncCommand *command);

/* Returns whether mcdc_async_wait() would return immediately for "command". */
extern bool mcdc_async_is_done(const McdcAsyncCommand *command);

/*
 * Waits for the reply to "command" and returns it.  It is valid until the handle is
 * reset.  On failure, stores the error in "*error" and returns NULL, or raises it if
 * "error" is NULL.  A reply with writeErrors or a writeConcernError is a success here.
 */
extern McdcDoc mcdc_async_wait(McdcAsyncCommand *command, McdcRemoteError **error);

/*
 * Returns whether the caller should resend "command", which failed with "error", and if
 * so sleeps first.  The error must be transient, and "retry", retryReads, retryWrites
 * and timeoutMS must allow it.  The next send gets only the remainder of timeoutMS.
 */
extern bool mcdc_async_prepare_retry(McdcAsyncCommand *command,
									 const McdcRemoteError *error,
									 McdcRetryState *retry);

/* Returns the server on which the finished "command" ran. */
extern McdcServerHandle mcdc_async_get_server(const McdcAsyncCommand *command);

/* Sends "request" on "connection" and discards the reply.  Safe during abort. */
extern void mcdc_send_without_waiting(McdcConnection *connection,
									  const McdcCommandRequest *request);

/*
 * Runs the idempotent "command" in "database", outside any transaction, and returns its
 * palloc'd reply.  Retries once if "connection" was broken.  "error" is as for
 * mcdc_async_wait().
 */
extern McdcDoc mcdc_run_command(McdcConnection *connection, const char *database,
								const bson_t *command, McdcRemoteError **error);

/* Like mcdc_run_command(), but on the primary regardless of readPreference. */
extern McdcDoc mcdc_run_command_on_primary(McdcConnection *connection,
										   const char *database, const bson_t *command,
										   McdcRemoteError **error);

/*
 * Returns the topology of "connection", which the first call fetches.  Raises an error
 * if MongoDB is older than 4.2.
 */
extern const McdcTopology *mcdc_get_topology(McdcConnection *connection);

#endif /* MCDC_COMMAND_H */
