/*
 * command.c
 *		The backend's side of I/O requests: transaction fields, timeouts and retries.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "client/transport/command.h"

/* The timeout of a command whose reply is discarded. */
#define DISCARDED_REPLY_TIMEOUT_MS 3000

/*
 * A getMore is considered lost after its await time and this margin, which allows for
 * a loaded server.  Receiving any part of the reply restarts the timer.
 */
#define GET_MORE_MARGIN_MS 20000

/* The minimum retry delay after an overload error.  It doubles on each retry. */
#define OVERLOAD_DELAY_MS 200
#define MAX_OVERLOAD_DOUBLINGS 5

/* Determines which connection options apply to a command. */
typedef enum CommandClass
{
	COMMAND_OTHER, /* may read or write */
	COMMAND_READ,
	COMMAND_CURSOR_READ,
	COMMAND_WRITE,
	COMMAND_END_TRANSACTION
} CommandClass;

static const struct
{
	const char *name;
	CommandClass class;
} command_classes[] = {{"find", COMMAND_CURSOR_READ},
					   {"getMore", COMMAND_CURSOR_READ},
					   {"aggregate", COMMAND_CURSOR_READ},
					   {"listCollections", COMMAND_CURSOR_READ},
					   {"listIndexes", COMMAND_CURSOR_READ},
					   {"listDatabases", COMMAND_READ},
					   {"count", COMMAND_READ},
					   {"collStats", COMMAND_READ},
					   {"isMaster", COMMAND_READ},
					   {"ping", COMMAND_READ},
					   {"insert", COMMAND_WRITE},
					   {"update", COMMAND_WRITE},
					   {"delete", COMMAND_WRITE},
					   {"commitTransaction", COMMAND_END_TRANSACTION},
					   {"abortTransaction", COMMAND_END_TRANSACTION}};

struct McdcAsyncCommand
{
	McdcConnection *connection;
	McdcIoRequest *io_request;
	bool wait_started;	  /* mcdc_async_wait() has been called for "io_request" */
	bool wait_finished;	  /* mcdc_async_wait() has seen its result */
	bool is_retryable;	  /* according to retryReads and retryWrites */
	int64 retry_deadline; /* if not 0, when timeoutMS expires for the next send */
	MemoryContextCallback reset_callback;
};

void
mcdc_async_reset(McdcAsyncCommand *command)
{
	McdcIoRequest *io_request = command->io_request;

	if (io_request == NULL)
		return;
	if (command->wait_finished)
		mcdc_io_request_free(io_request);
	else
	{
		command->connection->session.transaction_failed |=
			command->wait_started && io_request->in_transaction;

		/* Interrupting a read-ahead request would abort the enclosing transaction. */
		mcdc_io_request_abandon(command->connection->io_thread, io_request,
								command->wait_started || !io_request->in_transaction);
	}
	command->io_request = NULL;
}

static void
reset_command_callback(void *command)
{
	mcdc_async_reset(command);
}

McdcAsyncCommand *
mcdc_async_create(McdcConnection *connection)
{
	McdcAsyncCommand *command = palloc0(sizeof(McdcAsyncCommand));

	/* Callbacks run in reverse order, so the connection outlives the command. */
	mcdc_retain_connection(connection);
	command->connection = connection;
	command->reset_callback =
		(MemoryContextCallback){.func = reset_command_callback, .arg = command};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &command->reset_callback);
	return command;
}

static CommandClass
classify_command(McdcDoc command)
{
	bson_iter_t iter;

	mcdc_doc_iter_init(command, &iter);
	if (!bson_iter_next(&iter))
		return COMMAND_OTHER;
	for (int i = 0; i < lengthof(command_classes); i++)
		if (strcmp(bson_iter_key(&iter), command_classes[i].name) == 0)
			return command_classes[i].class;
	return COMMAND_OTHER;
}

static bool
settings_allow_retry(const McdcClientSettings *settings, McdcDoc command)
{
	CommandClass class;

	if (settings->retry_reads && settings->retry_writes)
		return true;
	class = classify_command(command);
	if (class == COMMAND_READ || class == COMMAND_CURSOR_READ)
		return settings->retry_reads;
	if (class == COMMAND_WRITE)
		return settings->retry_writes;
	return class == COMMAND_END_TRANSACTION;
}

static void
join_transaction(McdcIoRequest *io_request, McdcSession *session)
{
	io_request->to_primary = io_request->in_transaction = true;
	BCON_APPEND(io_request->command, "txnNumber", BCON_INT64(session->txn_number),
				"autocommit", BCON_BOOL(false));
	if (!session->transaction_started)
	{
		BCON_APPEND(io_request->command, "startTransaction", BCON_BOOL(true),
					"readConcern", "{", "level", "snapshot", "}");
		io_request->starts_transaction = session->transaction_started = true;
	}
}

static McdcIoRequest *
create_io_request(McdcConnection *connection, const McdcCommandRequest *request)
{
	McdcIoRequest *io_request =
		mcdc_io_request_create(request->database, request->command);

	io_request->to_primary = request->to_primary;
	io_request->server = request->server;
	io_request->session = request->session;
	if (settings_allow_retry(&connection->settings, request->command))
		io_request->max_retries = connection->settings.max_overload_retries;
	if (request->await_ms > 0)
		io_request->inactivity_timeout_ms = request->await_ms + GET_MORE_MARGIN_MS;
	if (request->in_transaction && connection->session.in_transaction)
		join_transaction(io_request, &connection->session);
	return io_request;
}

/*
 * Applies timeoutMS.  A cursor gets it for each batch, since the time between batches
 * is spent in PostgreSQL; maxTimeMS would limit all of its batches together.
 */
static void
apply_operation_timeout(McdcAsyncCommand *command, const McdcCommandRequest *request)
{
	McdcIoRequest *io_request = command->io_request;
	int64 timeout_ms = command->connection->settings.operation_timeout_ms;

	if (command->retry_deadline != 0)
		timeout_ms =
			Max((command->retry_deadline - bson_get_monotonic_time()) / 1000, 1);
	command->retry_deadline = 0;
	io_request->timeout_ms = (int) timeout_ms + request->await_ms;
	if (classify_command(request->command) != COMMAND_CURSOR_READ &&
		!bson_has_field(io_request->command, "maxTimeMS"))
		BSON_APPEND_INT32(io_request->command, "maxTimeMS", io_request->timeout_ms);
}

void
mcdc_async_send(McdcAsyncCommand *command, const McdcCommandRequest *request)
{
	McdcConnection *connection = command->connection;

	mcdc_async_reset(command);
	command->wait_started = command->wait_finished = false;
	command->is_retryable =
		settings_allow_retry(&connection->settings, request->command);
	command->io_request = create_io_request(connection, request);
	if (connection->settings.operation_timeout_ms > 0)
		apply_operation_timeout(command, request);
	mcdc_io_request_submit(connection->io_thread, command->io_request);
}

void
mcdc_send_without_waiting(McdcConnection *connection, const McdcCommandRequest *request)
{
	McdcIoRequest *io_request = create_io_request(connection, request);

	io_request->timeout_ms = DISCARDED_REPLY_TIMEOUT_MS;
	mcdc_io_request_submit(connection->io_thread, io_request);
	mcdc_io_request_abandon(connection->io_thread, io_request, false);
}

bool
mcdc_async_is_done(const McdcAsyncCommand *command)
{
	return command->io_request->done;
}

/* Stores "error" in "*result", or raises it if "result" is NULL. */
static void
report_error(const McdcConnection *connection, McdcRemoteError *error,
			 McdcRemoteError **result)
{
	if (result == NULL)
		mcdc_raise_remote_error(error, NameStr(connection->server_name));
	*result = error;
}

static void
record_round_trip(McdcConnection *connection, double round_trip_ms)
{
	if (connection->round_trip_ms == 0 || round_trip_ms < connection->round_trip_ms)
		connection->round_trip_ms = round_trip_ms;
}

McdcDoc
mcdc_async_wait(McdcAsyncCommand *command, McdcRemoteError **error)
{
	McdcConnection *connection = command->connection;
	McdcIoRequest *io_request = command->io_request;
	McdcRemoteError *cause;
	McdcDoc reply;

	Assert(io_request != NULL);
	command->wait_started = true;
	while (!io_request->done)
		mcdc_wait_for_io(-1);
	command->wait_finished = true;

	reply = io_request->reply ? bson_get_data(io_request->reply) : NULL;
	if (io_request->succeeded)
	{
		Assert(reply != NULL);
		record_round_trip(connection, (double) io_request->round_trip_us / 1000);
		return reply;
	}
	connection->session.transaction_failed |= io_request->in_transaction;
	cause = mcdc_doc_get_string(reply, "errmsg") ?
				mcdc_make_server_error(reply) :
				mcdc_make_driver_error(&io_request->error, io_request->socket_error,
									   io_request->unsent);
	if (io_request->timed_out)
		cause =
			mcdc_make_timeout_error(cause, connection->settings.operation_timeout_ms);
	report_error(connection, cause, error);
	return NULL;
}

bool
mcdc_async_prepare_retry(McdcAsyncCommand *command, const McdcRemoteError *error,
						 McdcRetryState *retry)
{
	const McdcIoRequest *io_request = command->io_request;
	McdcRetryState next = *retry;
	int delay_ms = mcdc_schedule_retry(&next);
	int64 deadline = command->retry_deadline;

	Assert(command->wait_finished);
	command->retry_deadline = 0;
	if (delay_ms < 0 || !error->transient || !(error->unsent || command->is_retryable))
		return false;
	if (error->sqlstate == ERRCODE_INSUFFICIENT_RESOURCES)
		delay_ms = Max(delay_ms, OVERLOAD_DELAY_MS
									 << Min(retry->retries, MAX_OVERLOAD_DOUBLINGS));
	if (io_request->timeout_ms > 0)
	{
		int64 now = bson_get_monotonic_time();

		if (deadline == 0)
			deadline = now + io_request->timeout_ms * INT64CONST(1000) -
					   io_request->elapsed_us;
		if (now + delay_ms * INT64CONST(1000) >= deadline)
			return false;
	}
	*retry = next;
	mcdc_sleep_ms(delay_ms);
	command->retry_deadline = deadline;
	return true;
}

McdcServerHandle
mcdc_async_get_server(const McdcAsyncCommand *command)
{
	Assert(command->io_request->done);
	return command->io_request->server;
}

static McdcDoc
run_request(McdcConnection *connection, const McdcCommandRequest *request,
			McdcRemoteError **error)
{
	McdcAsyncCommand *command = mcdc_async_create(connection);
	McdcRetryState retry = {.max_retries = 1};
	McdcRemoteError *cause = NULL;
	McdcDoc reply;

	/* The first attempt may only discover that an idle connection was closed. */
	do
	{
		mcdc_async_send(command, request);
		reply = mcdc_async_wait(command, &cause);
	} while (reply == NULL && !cause->unsent &&
			 mcdc_async_prepare_retry(command, cause, &retry));

	if (reply != NULL)
		reply = mcdc_doc_copy(reply);
	else
		report_error(connection, cause, error);
	mcdc_async_reset(command);
	return reply;
}

McdcDoc
mcdc_run_command(McdcConnection *connection, const char *database,
				 const bson_t *command, McdcRemoteError **error)
{
	McdcCommandRequest request = {.database = database,
								  .command = bson_get_data(command)};

	return run_request(connection, &request, error);
}

McdcDoc
mcdc_run_command_on_primary(McdcConnection *connection, const char *database,
							const bson_t *command, McdcRemoteError **error)
{
	McdcCommandRequest request = {
		.database = database, .command = bson_get_data(command), .to_primary = true};

	return run_request(connection, &request, error);
}

const McdcTopology *
mcdc_get_topology(McdcConnection *connection)
{
	McdcTopology *topology = &connection->topology;

	if (topology->wire_version == 0)
	{
		/* Early 4.2 releases have no "hello" command. */
		McdcDoc reply = mcdc_run_command(connection, "admin",
										 MCDC_BSON("isMaster", BCON_INT32(1)), NULL);
		const char *server_type = mcdc_doc_get_string(reply, "msg");

		if (mcdc_doc_get_int64(reply, "maxWireVersion") < MCDC_WIRE_4_2)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("MongoDB server \"%s\" is older than version 4.2",
						   NameStr(connection->server_name)));
		topology->wire_version = (int) mcdc_doc_get_int64(reply, "maxWireVersion");
		topology->sharded = server_type != NULL && strcmp(server_type, "isdbgrid") == 0;
		topology->standalone =
			!topology->sharded && !mcdc_doc_get_string(reply, "setName");
	}
	return topology;
}
