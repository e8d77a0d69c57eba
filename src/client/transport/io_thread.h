/*
 * io_thread.h
 *		A driver client on a thread of its own, and the requests that it executes.
 *
 * Code outside the client layer uses command.h instead.
 */
#ifndef MCDC_IO_THREAD_H
#define MCDC_IO_THREAD_H

#include "client/transport/socket.h"
#include "document/document.h"

typedef struct McdcIoThread McdcIoThread;

/* Wait for an election if members respond, and otherwise fail after one scan. */
#define MCDC_SELECTION_TIMEOUT_AUTO (-1)

/* The connection options that the extension implements instead of the driver. */
typedef struct McdcClientSettings
{
	bool allow_unix_sockets;
	bool retry_reads;
	bool retry_writes;
	int max_overload_retries; /* maxAdaptiveRetries */
	int operation_timeout_ms; /* timeoutMS; 0 for none */
	int selection_timeout_ms; /* 0 for one scan, or MCDC_SELECTION_TIMEOUT_AUTO */
} McdcClientSettings;

/* Identifies a mongod or mongos.  An "id" of 0 means any suitable server. */
typedef struct McdcServerHandle
{
	uint32 client_generation; /* "id" is valid only for this driver client */
	uint32 id;
} McdcServerHandle;

/* The UUID of a logical session.  Unless "is_set" is true, the driver chooses it. */
typedef struct McdcSessionId
{
	bool is_set;
	uint8 bytes[16];
} McdcSessionId;

/* One command.  The thread owns it from its submission until "done" is set. */
typedef struct McdcIoRequest
{
	/* Input */
	char *database;
	bson_t *command;
	bool to_primary;
	bool in_transaction;
	bool starts_transaction;
	int timeout_ms;			   /* for the whole request; 0 for none */
	int inactivity_timeout_ms; /* for each wait on a socket; 0 for none */
	int max_retries;		   /* after errors with the label RetryableError */
	McdcSessionId session;	   /* if set, replaces the thread's own session id */
	McdcServerHandle server;   /* where to run; afterwards, where it ran */

	/* Output */
	bool succeeded;
	bool unsent;		 /* it failed before it was sent */
	bool timed_out;		 /* it failed after "timeout_ms" had elapsed */
	int64 round_trip_us; /* of the last attempt */
	int64 elapsed_us;	 /* including server selection and all attempts */
	bson_t *reply;
	bson_error_t error;
	char socket_error[MCDC_SOCKET_ERROR_SIZE];
	_Atomic bool done;

	/* Private to io_thread.c */
	struct McdcIoRequest *next;
	bool abandoned;
} McdcIoRequest;

/* Initializes the driver, unless this process has already done so. */
extern void mcdc_init_driver(void);

/*
 * Starts and returns a thread that takes ownership of "uri" and copies "settings".  It
 * connects when it receives its first request.
 */
extern McdcIoThread *mcdc_io_thread_start(mongoc_uri_t *uri,
										  const McdcClientSettings *settings);

/* Starts and returns another thread with the URI and settings of "thread". */
extern McdcIoThread *mcdc_io_thread_clone(const McdcIoThread *thread);

/*
 * Waits until a request of any thread is done, the latch is set or "timeout_ms" has
 * elapsed (-1 for no limit), and then processes interrupts.
 */
extern void mcdc_wait_for_io(long timeout_ms);

/* The remaining functions neither wait nor raise an error. */

/* Gives "thread" a short time to finish its queue, after which it frees itself. */
extern void mcdc_io_thread_stop(McdcIoThread *thread);

/* While "keep" is true, the session of "thread" survives a failed server selection. */
extern void mcdc_io_thread_keep_session(McdcIoThread *thread, bool keep);

/* Makes "id" the session id of "thread", which must not have had a request yet. */
extern void mcdc_io_thread_set_session_id(McdcIoThread *thread, McdcSessionId id);

/* Queues a killCursors for "cursor_id" of "namespace" on "server", unless it is 0. */
extern void mcdc_io_thread_kill_cursor(McdcIoThread *thread, McdcServerHandle server,
									   const char *namespace, int64 cursor_id);

/* Returns a malloc'd request with copies of "database" and "command". */
extern McdcIoRequest *mcdc_io_request_create(const char *database, McdcDoc command);

/* Appends "request" to the queue of "thread". */
extern void mcdc_io_request_submit(McdcIoThread *thread, McdcIoRequest *request);

/* Frees "request", which must be done or not submitted. */
extern void mcdc_io_request_free(McdcIoRequest *request);

/*
 * Makes "thread" free the submitted "request", whose reply has not been read, and kill
 * any cursor that it opens.  With "interrupt", a queued request is not sent, and one in
 * flight is interrupted after a short grace period.
 */
extern void mcdc_io_request_abandon(McdcIoThread *thread, McdcIoRequest *request,
									bool interrupt);

#endif /* MCDC_IO_THREAD_H */
