/*
 * socket.h
 *		Sockets for the driver whose waits can be canceled.
 */
#ifndef MCDC_SOCKET_H
#define MCDC_SOCKET_H

#include <stdatomic.h>

#include <mongoc/mongoc.h>

#define MCDC_NO_DEADLINE PG_INT64_MAX
#define MCDC_SOCKET_ERROR_SIZE 320

/* State that all sockets of one driver client share. */
typedef struct McdcSocketContext
{
	bool allow_unix_sockets;
	mongoc_ssl_opt_t tls;

	/* Waits fail from this bson_get_monotonic_time() on.  Any thread may set it. */
	_Atomic int64 deadline;

	/* If not 0, a read or write fails after this long without progress. */
	int inactivity_timeout_ms;

	/* The reason for the last failure, which the driver does not retain. */
	char last_error[MCDC_SOCKET_ERROR_SIZE];
} McdcSocketContext;

/* Makes "client" use these sockets.  "uri" and "context" must outlive the client. */
extern void mcdc_install_socket_context(mongoc_client_t *client,
										const mongoc_uri_t *uri,
										McdcSocketContext *context);

/* Returns whether the deadline of "context" has passed. */
extern bool mcdc_socket_deadline_passed(McdcSocketContext *context);

/* Sleeps for "duration_ms", or until the deadline of "context" if that is earlier. */
extern void mcdc_sleep_within_deadline(McdcSocketContext *context, int duration_ms);

#endif /* MCDC_SOCKET_H */
