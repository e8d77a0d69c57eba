/*
 * io_thread.c
 *		Runs the driver on a thread of its own.
 *
 * Every call into libmongoc blocks, and some calls (name lookups, the delay before a
 * topology rescan) cannot be interrupted at all.  The backend therefore makes no such
 * call: it queues a request and waits on its latch like other PostgreSQL code.  This
 * makes every wait respond to cancel and shutdown, and lets MongoDB prepare the next
 * reply while the backend converts the current one.
 *
 * The thread blocks all signals and calls no PostgreSQL function.  All memory that it
 * uses is malloc'd, so the backend can abandon a request when it raises an error.
 */
#include "postgres.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "base/compat.h"
#include "client/transport/error.h"
#include "client/transport/io_thread.h"

/*
 * Waiting this long for a reply that is no longer needed is cheaper than reconnecting.
 */
#define GRACE_PERIOD_US INT64CONST(200000)

/* Enough to open a new connection, which the driver does after a delay of 500 ms. */
#define RECONNECT_TIMEOUT_US INT64CONST(800000)

#define CLEANUP_TIMEOUT_MS 3000
#define EXIT_TIMEOUT_SECS 2

/* How long to wait for an election, unless serverSelectionTimeoutMS is set. */
#define ELECTION_TIMEOUT_MS 15000
#define RESCAN_DELAY_MS 250

/* The values of MongoDB's client backpressure specification. */
#define BASE_BACKOFF_MS 100
#define MAX_BACKOFF_MS 10000

struct McdcIoThread
{
	/* Protected by threads_lock */
	McdcIoThread *next;
	McdcIoRequest *queue;
	McdcIoRequest *running;
	int64 stop_deadline; /* MCDC_NO_DEADLINE until a stop is requested */
	pthread_cond_t wakeup;

	_Atomic bool keep_session;
	McdcSessionId session_id;
	McdcSocketContext sockets;
	McdcClientSettings settings; /* read-only */
	mongoc_uri_t *uri;			 /* read-only */

	/* Used only by the thread itself */
	mongoc_client_t *client;
	mongoc_client_session_t *session;
	uint32 client_generation;
	McdcServerHandle transaction_server;
	bool has_cursor;	  /* according to the last cursor or killCursors reply */
	bool has_transaction; /* started, and not yet committed or aborted */
	McdcSessionId transaction_session_id; /* set if its request had another session */
};

static pthread_mutex_t threads_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t thread_exited = PTHREAD_COND_INITIALIZER;
static McdcIoThread *threads;

/* Each exiting thread joins the previous one, so joining the last waits for all. */
static pthread_t last_exited;
static bool any_exited;
static int exit_code;

/* A thread writes one byte to this pipe whenever a request is done. */
static int done_pipe[2] = {-1, -1};

McdcIoRequest *
mcdc_io_request_create(const char *database, McdcDoc command)
{
	McdcIoRequest *request = bson_malloc0(sizeof(McdcIoRequest));

	request->database = bson_strdup(database);
	request->command = bson_new_from_data(command, mcdc_doc_size(command));
	return request;
}

static void
free_reply(McdcIoRequest *request)
{
	bson_destroy(request->reply);
	free(request->reply);
	request->reply = NULL;
}

void
mcdc_io_request_free(McdcIoRequest *request)
{
	bson_destroy(request->command);
	free_reply(request);
	bson_free(request->database);
	bson_free(request);
}

/* Callers of this function and the next three must hold threads_lock. */
static void
enqueue_request(McdcIoThread *thread, McdcIoRequest *request)
{
	McdcIoRequest **tail = &thread->queue;

	while (*tail != NULL)
		tail = &(*tail)->next;
	*tail = request;
}

static void
enqueue_kill_cursor(McdcIoThread *thread, McdcServerHandle server,
					const char *namespace, int64 cursor_id)
{
	const char *dot = namespace ? strchr(namespace, '.') : NULL;
	McdcIoRequest *request;

	if (dot == NULL || cursor_id == 0)
		return;
	request = bson_malloc0(sizeof(McdcIoRequest));
	request->database = bson_strndup(namespace, dot - namespace);
	request->command = BCON_NEW("killCursors", BCON_UTF8(dot + 1), "cursors", "[",
								BCON_INT64(cursor_id), "]");
	request->server = server;
	request->timeout_ms = CLEANUP_TIMEOUT_MS;
	request->max_retries = thread->settings.max_overload_retries;
	request->abandoned = true;
	enqueue_request(thread, request);
	pthread_cond_signal(&thread->wakeup);
}

static void
discard_request(McdcIoThread *thread, McdcIoRequest *request)
{
	if (request->succeeded)
	{
		McdcDoc reply = bson_get_data(request->reply);

		enqueue_kill_cursor(thread, request->server,
							mcdc_doc_get_string(reply, "cursor.ns"),
							mcdc_doc_get_int64(reply, "cursor.id"));
	}
	mcdc_io_request_free(request);
}

static void
start_grace_period(McdcIoThread *thread)
{
	int64 grace_deadline = bson_get_monotonic_time() + GRACE_PERIOD_US;

	if (grace_deadline < thread->sockets.deadline)
		thread->sockets.deadline = grace_deadline;
}

static void
destroy_client(McdcIoThread *thread)
{
	mongoc_client_session_destroy(thread->session);
	mongoc_client_destroy(thread->client);
	thread->session = NULL;
	thread->client = NULL;
}

static bool
create_client(McdcIoThread *thread, bson_error_t *error)
{
	thread->client = mongoc_client_new_from_uri_with_error(thread->uri, error);
	if (thread->client == NULL)
		return false;
	thread->client_generation++;
	mongoc_client_set_error_api(thread->client, MONGOC_ERROR_API_VERSION_2);
	mcdc_install_socket_context(thread->client, thread->uri, &thread->sockets);
	return true;
}

/* If members respond but none is suitable, they are probably electing a primary. */
static bool
replica_set_is_reachable(mongoc_client_t *client)
{
	size_t count;
	mongoc_server_description_t **servers =
		mongoc_client_get_server_descriptions(client, &count);
	bool is_reachable = false;

	for (size_t i = 0; i < count; i++)
		is_reachable |=
			strncmp(mongoc_server_description_type(servers[i]), "RS", 2) == 0;
	mongoc_server_descriptions_destroy_all(servers, count);
	return is_reachable;
}

/*
 * Sets request->server, or returns false.  The driver scans once per call, because its
 * own retry loop would ignore the socket deadline.  After a failed scan it skips a
 * server for five seconds, which is avoided by creating a new client.
 */
static bool
select_server(McdcIoThread *thread, McdcIoRequest *request,
			  const mongoc_read_prefs_t *read_preference)
{
	int64 start_time = bson_get_monotonic_time();

	for (;;)
	{
		mongoc_server_description_t *description;
		bool is_new_client = thread->client == NULL;
		int timeout_ms = thread->settings.selection_timeout_ms;

		thread->sockets.last_error[0] = '\0';
		if (thread->client == NULL && !create_client(thread, &request->error))
			return false;
		description = mongoc_client_select_server(thread->client, request->to_primary,
												  read_preference, &request->error);
		if (description != NULL)
		{
			request->server.client_generation = thread->client_generation;
			request->server.id = mongoc_server_description_id(description);
			mongoc_server_description_destroy(description);
			return true;
		}

		if (timeout_ms == MCDC_SELECTION_TIMEOUT_AUTO)
			timeout_ms =
				thread->keep_session || replica_set_is_reachable(thread->client) ?
					ELECTION_TIMEOUT_MS :
					0;
		if (!thread->keep_session)
			destroy_client(thread);

		/* An existing client may have failed without attempting to connect. */
		if (!is_new_client && thread->client == NULL &&
			thread->sockets.last_error[0] == '\0')
			continue;
		if (bson_get_monotonic_time() >= start_time + timeout_ms * INT64CONST(1000) ||
			mcdc_socket_deadline_passed(&thread->sockets))
			return false;
		mcdc_sleep_within_deadline(&thread->sockets, RESCAN_DELAY_MS);
	}
}

/*
 * Overwrites the UUID of "session" with "id", if that is set, and returns the old one.
 *
 * The driver has no function for this, but sends whatever its session id document
 * contains.  logical_session.c verifies that the server sees the UUID before it relies
 * on it.
 */
static McdcSessionId
swap_session_id(mongoc_client_session_t *session, McdcSessionId id)
{
	McdcSessionId old_id = {0};
	bson_iter_t iter;

	if (id.is_set &&
		bson_iter_init_find(&iter, mongoc_client_session_get_lsid(session), "id"))
	{
		uint8 *bytes = bson_iter_value(&iter)->value.v_binary.data;

		old_id.is_set = true;
		memcpy(old_id.bytes, bytes, sizeof(old_id.bytes));
		memcpy(bytes, id.bytes, sizeof(id.bytes));
	}
	return old_id;
}

static bool
send_command(McdcIoThread *thread, McdcIoRequest *request)
{
	const mongoc_read_prefs_t *read_preference =
		request->to_primary ? NULL : mongoc_uri_get_read_prefs_t(thread->uri);
	bson_t options = BSON_INITIALIZER;
	bool succeeded = false;

	request->unsent = true;
	if (request->in_transaction && !request->starts_transaction)
		request->server = thread->transaction_server;
	if (request->server.id == 0 && !select_server(thread, request, read_preference))
		return false;
	if (thread->client == NULL ||
		request->server.client_generation != thread->client_generation)
	{
		bson_set_error(&request->error, MONGOC_ERROR_STREAM, MONGOC_ERROR_STREAM_SOCKET,
					   "the connection was reset since this operation began");
		return false;
	}
	if (request->starts_transaction)
		thread->transaction_server = request->server;

	/* Cursors and transactions belong to a session, so all requests share one. */
	thread->sockets.last_error[0] = '\0';
	if (thread->session == NULL)
		thread->session =
			mongoc_client_start_session(thread->client, NULL, &request->error);
	if (thread->session &&
		mongoc_client_session_append(thread->session, &options, &request->error))
	{
		McdcSessionId thread_session_id;

		(void) swap_session_id(thread->session, thread->session_id);
		thread_session_id = swap_session_id(thread->session, request->session);
		BSON_APPEND_INT32(&options, "serverId", (int32) request->server.id);
		request->unsent = false;
		request->reply = aligned_alloc(_Alignof(bson_t), sizeof(bson_t));
		request->round_trip_us = -bson_get_monotonic_time();
		succeeded = request->reply != NULL &&
					mongoc_client_command_with_opts(
						thread->client, request->database, request->command,
						read_preference, &options, request->reply, &request->error);
		request->round_trip_us += bson_get_monotonic_time();
		(void) swap_session_id(thread->session, thread_session_id);
	}
	bson_destroy(&options);
	return succeeded;
}

/*
 * Returns whether the failed "request" can be sent again unchanged, as after a
 * rejection by a rate limiter.  An aborted transaction must be restarted instead.
 */
static bool
can_resend(const McdcIoRequest *request)
{
	McdcDoc reply = request->reply ? bson_get_data(request->reply) : NULL;

	return mcdc_doc_get_string(reply, "errmsg") != NULL &&
		   mcdc_reply_has_error_label(reply, "RetryableError") &&
		   !mcdc_reply_has_error_label(reply, "TransientTransactionError");
}

/* Returns the randomized delay before retry number "retry_number", counted from 1. */
static int
compute_backoff_ms(McdcDoc reply, int retry_number)
{
	int64 server_base_ms = mcdc_doc_get_int64(reply, "baseBackoffMS");
	int64 base_ms =
		server_base_ms > 0 ? Min(server_base_ms, MAX_BACKOFF_MS) : BASE_BACKOFF_MS;
	int64 limit_ms = Min(base_ms << Min(retry_number, 20), MAX_BACKOFF_MS);

	/* The clock's microseconds are random enough to spread out different clients. */
	return (int) (limit_ms * (bson_get_monotonic_time() % 1000) / 1000);
}

/*
 * Sends "request" and sets its output fields.  Retrying here keeps the order of queued
 * requests, and covers commands that callers cannot repeat, such as getMore.
 */
static void
execute_request(McdcIoThread *thread, McdcIoRequest *request, int64 start_time)
{
	int retry_count = 0;

	thread->sockets.inactivity_timeout_ms = request->inactivity_timeout_ms;
	while (!(request->succeeded = send_command(thread, request)) &&
		   retry_count < request->max_retries && can_resend(request))
	{
		mcdc_sleep_within_deadline(
			&thread->sockets,
			compute_backoff_ms(bson_get_data(request->reply), ++retry_count));
		if (mcdc_socket_deadline_passed(&thread->sockets))
			break;
		free_reply(request);
	}
	request->elapsed_us = bson_get_monotonic_time() - start_time;
	if (request->succeeded)
		return;
	request->timed_out =
		request->timeout_ms > 0 && request->elapsed_us / 1000 >= request->timeout_ms;
	memcpy(request->socket_error, thread->sockets.last_error, MCDC_SOCKET_ERROR_SIZE);
}

static void
track_cursor(McdcIoThread *thread, const McdcIoRequest *request)
{
	McdcDoc reply = request->succeeded ? bson_get_data(request->reply) : NULL;

	if (mcdc_doc_get_document(reply, "cursor") ||
		mcdc_doc_get_document(reply, "cursorsKilled"))
		thread->has_cursor = mcdc_doc_get_int64(reply, "cursor.id") != 0;
}

static void
track_transaction(McdcIoThread *thread, const McdcIoRequest *request)
{
	if (bson_has_field(request->command, "startTransaction"))
	{
		thread->has_transaction |= !request->unsent;
		thread->transaction_session_id = request->session;
	}
	else if (request->succeeded &&
			 (bson_has_field(request->command, "commitTransaction") ||
			  bson_has_field(request->command, "abortTransaction")))
		thread->has_transaction = false;
}

/*
 * MongoDB would keep the cursor or transaction of an exited process for a minute or
 * more.
 */
static void
kill_session(McdcIoThread *thread)
{
	McdcSessionId own_id = {0};
	bson_t *command;

	if (thread->has_transaction)
		own_id = swap_session_id(thread->session, thread->transaction_session_id);
	command =
		BCON_NEW("killSessions", "[",
				 BCON_DOCUMENT(mongoc_client_session_get_lsid(thread->session)), "]");
	(void) swap_session_id(thread->session, own_id);
	thread->sockets.deadline = bson_get_monotonic_time() + RECONNECT_TIMEOUT_US;
	(void) mongoc_client_command_simple(thread->client, "admin", command,
										mongoc_uri_get_read_prefs_t(thread->uri), NULL,
										NULL);
	bson_destroy(command);
}

static void *
io_thread_main(void *arg)
{
	McdcIoThread *thread = arg;
	McdcIoThread **entry = &threads;

	pthread_mutex_lock(&threads_lock);
	while (thread->queue != NULL || thread->stop_deadline == MCDC_NO_DEADLINE)
	{
		McdcIoRequest *request = thread->queue;
		int64 start_time;

		if (request == NULL)
		{
			pthread_cond_wait(&thread->wakeup, &threads_lock);
			continue;
		}
		start_time = bson_get_monotonic_time();
		thread->queue = request->next;
		thread->running = request;
		thread->sockets.deadline = thread->stop_deadline;

		/* The request may be a commit or abort that needs a new connection. */
		if (thread->has_transaction && thread->stop_deadline != MCDC_NO_DEADLINE)
			thread->sockets.deadline += RECONNECT_TIMEOUT_US;
		if (request->timeout_ms > 0)
			thread->sockets.deadline =
				Min(thread->sockets.deadline,
					start_time + request->timeout_ms * INT64CONST(1000));
		pthread_mutex_unlock(&threads_lock);

		execute_request(thread, request, start_time);
		track_cursor(thread, request);
		track_transaction(thread, request);
		bson_destroy(request->command);
		request->command = NULL;

		pthread_mutex_lock(&threads_lock);
		thread->running = NULL;
		if (request->abandoned)
			discard_request(thread, request);
		else
		{
			[[maybe_unused]] ssize_t ignored;

			/* If the pipe is full, the backend will wake up anyway. */
			request->done = true;
			pthread_mutex_unlock(&threads_lock);
			ignored = write(done_pipe[1], "", 1);
			pthread_mutex_lock(&threads_lock);
		}
	}
	thread->sockets.deadline = thread->stop_deadline;
	pthread_mutex_unlock(&threads_lock);

	if ((thread->has_cursor || thread->has_transaction) && thread->session != NULL)
		kill_session(thread);
	destroy_client(thread);
	mongoc_uri_destroy(thread->uri);

	pthread_mutex_lock(&threads_lock);
	while (*entry != thread)
		entry = &(*entry)->next;
	*entry = thread->next;
	pthread_cond_destroy(&thread->wakeup);
	bson_free(thread);
	if (any_exited)
		pthread_join(last_exited, NULL);
	last_exited = pthread_self();
	any_exited = true;
	pthread_cond_signal(&thread_exited);
	pthread_mutex_unlock(&threads_lock);
	return NULL;
}

/* The rest of this file runs in the backend. */

static void
request_stop(McdcIoThread *thread)
{
	thread->stop_deadline =
		Min(thread->stop_deadline, bson_get_monotonic_time() + GRACE_PERIOD_US);
	start_grace_period(thread);
	pthread_cond_signal(&thread->wakeup);
}

static void
skip_destructors(void)
{
	_exit(exit_code);
}

/*
 * Runs at process exit.  exit() must not unload OpenSSL while a thread is using it, so
 * if a thread is blocked in a name lookup, the process exits without running
 * destructors.
 */
static void
stop_all_threads(int code, Datum arg)
{
	struct timespec deadline = {.tv_sec = time(NULL) + EXIT_TIMEOUT_SECS};

	pthread_mutex_lock(&threads_lock);
	for (McdcIoThread *thread = threads; thread != NULL; thread = thread->next)
		request_stop(thread);
	while (threads != NULL)
	{
		if (pthread_cond_timedwait(&thread_exited, &threads_lock, &deadline) != 0)
		{
			exit_code = code;
			(void) atexit(skip_destructors);
			break;
		}
	}
	if (any_exited)
		pthread_join(last_exited, NULL);
	any_exited = false;
	pthread_mutex_unlock(&threads_lock);
}

/* Failures are reported as errors; other messages would go to stderr unformatted. */
static void
ignore_driver_log(mongoc_log_level_t level, const char *domain, const char *message,
				  void *arg)
{
}

void
mcdc_init_driver(void)
{
	if (done_pipe[0] >= 0)
		return;
	if (pipe(done_pipe) != 0)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not create pipe for MongoDB I/O threads: %m"));
	for (int i = 0; i < lengthof(done_pipe); i++)
	{
		ReserveExternalFD();
		(void) fcntl(done_pipe[i], F_SETFL, O_NONBLOCK);
		(void) fcntl(done_pipe[i], F_SETFD, FD_CLOEXEC);
	}

	/* Otherwise each process leaves a file of counters in /dev/shm. */
	setenv("MONGOC_DISABLE_SHM", "1", false);
	mongoc_init();
	mongoc_log_set_handler(ignore_driver_log, NULL);
	on_proc_exit(stop_all_threads, (Datum) 0);
}

McdcIoThread *
mcdc_io_thread_start(mongoc_uri_t *uri, const McdcClientSettings *settings)
{
	McdcIoThread *thread = bson_malloc0(sizeof(McdcIoThread));
	sigset_t all_signals;
	sigset_t saved_signals;
	pthread_t handle;
	int status;

	thread->uri = uri;
	thread->settings = *settings;
	thread->stop_deadline = MCDC_NO_DEADLINE;
	thread->sockets.deadline = MCDC_NO_DEADLINE;
	thread->sockets.allow_unix_sockets = settings->allow_unix_sockets;
	pthread_cond_init(&thread->wakeup, NULL);

	sigfillset(&all_signals);
	pthread_sigmask(SIG_SETMASK, &all_signals, &saved_signals);
	status = pthread_create(&handle, NULL, io_thread_main, thread);
	pthread_sigmask(SIG_SETMASK, &saved_signals, NULL);
	if (status != 0)
	{
		mongoc_uri_destroy(uri);
		bson_free(thread);
		errno = status;
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				errmsg("could not start MongoDB I/O thread: %m"));
	}

	pthread_mutex_lock(&threads_lock);
	thread->next = threads;
	threads = thread;
	pthread_mutex_unlock(&threads_lock);
	return thread;
}

McdcIoThread *
mcdc_io_thread_clone(const McdcIoThread *thread)
{
	return mcdc_io_thread_start(mongoc_uri_copy(thread->uri), &thread->settings);
}

void
mcdc_io_thread_stop(McdcIoThread *thread)
{
	pthread_mutex_lock(&threads_lock);
	request_stop(thread);
	pthread_mutex_unlock(&threads_lock);
}

void
mcdc_io_thread_keep_session(McdcIoThread *thread, bool keep)
{
	thread->keep_session = keep;
}

void
mcdc_io_thread_set_session_id(McdcIoThread *thread, McdcSessionId id)
{
	Assert(thread->client_generation == 0);
	thread->session_id = id;
}

void
mcdc_io_request_submit(McdcIoThread *thread, McdcIoRequest *request)
{
	pthread_mutex_lock(&threads_lock);
	enqueue_request(thread, request);
	pthread_mutex_unlock(&threads_lock);

	/* Signal after unlocking, or the thread would wake up only to block on the lock. */
	pthread_cond_signal(&thread->wakeup);
}

void
mcdc_io_request_abandon(McdcIoThread *thread, McdcIoRequest *request, bool interrupt)
{
	pthread_mutex_lock(&threads_lock);
	request->abandoned = true;
	if (request->done)
		discard_request(thread, request);
	else if (interrupt && request == thread->running)
		start_grace_period(thread);
	else if (interrupt)
	{
		McdcIoRequest **entry = &thread->queue;

		while (*entry != request)
			entry = &(*entry)->next;
		*entry = request->next;
		mcdc_io_request_free(request);
	}
	pthread_mutex_unlock(&threads_lock);
}

void
mcdc_io_thread_kill_cursor(McdcIoThread *thread, McdcServerHandle server,
						   const char *namespace, int64 cursor_id)
{
	pthread_mutex_lock(&threads_lock);
	enqueue_kill_cursor(thread, server, namespace, cursor_id);
	pthread_mutex_unlock(&threads_lock);
}

/* The set is cached, since creating it takes more system calls than a wait does. */
static WaitEventSet *
get_wait_event_set(void)
{
	static WaitEventSet *cached_set;

	if (cached_set == NULL)
	{
		WaitEventSet *set = create_session_wait_event_set(3);

		AddWaitEventToSet(set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
		AddWaitEventToSet(set, WL_SOCKET_READABLE, done_pipe[0], NULL, NULL);
		if (IsUnderPostmaster)
			AddWaitEventToSet(set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
		cached_set = set;
	}
	return cached_set;
}

void
mcdc_wait_for_io(long timeout_ms)
{
	char bytes[64];
	[[maybe_unused]] ssize_t ignored;
	WaitEvent event = {0};

	(void) WaitEventSetWait(get_wait_event_set(), timeout_ms, &event, 1,
							mcdc_get_wait_event("MongoCdcReply"));
	if (event.events & WL_SOCKET_READABLE)
		ignored = read(done_pipe[0], bytes, sizeof(bytes));
	if (event.events & WL_LATCH_SET)
		ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}
