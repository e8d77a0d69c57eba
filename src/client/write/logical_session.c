/*
 * logical_session.c
 *		Stops the operations that other connections have left in their sessions.
 *
 * MongoDB completes a write even if its connection has closed, however long the write
 * is delayed.  A user may kill its own sessions, which stops the writes that have
 * reached the server.  A write that is still in transit is rejected if its session has
 * seen a higher txnNumber.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "client/transport/command.h"
#include "client/write/logical_session.h"
#include "client/write/remote_transaction.h"

#define POLL_INTERVAL_MS 20

/* A child's id differs from its parent's only in the last four bytes. */
static McdcSessionId
derive_child_id(McdcSessionId id, uint32 child_number)
{
	for (int i = 0; i < sizeof(child_number); i++)
		id.bytes[sizeof(id.bytes) - 1 - i] ^= (uint8) (child_number >> (8 * i));
	return id;
}

static McdcSessionId
generate_session_id(void)
{
	McdcSessionId id = {.is_set = true};

	if (!pg_strong_random(id.bytes, sizeof(id.bytes)))
		elog(ERROR, "could not generate a session id");

	/* Set the bits that mark a version 4 UUID. */
	id.bytes[6] = (id.bytes[6] & 0x0f) | 0x40;
	id.bytes[8] = (id.bytes[8] & 0x3f) | 0x80;
	return id;
}

void
mcdc_assign_session_id(McdcConnection *connection, McdcConnection *parent)
{
	connection->session.id =
		parent ? derive_child_id(parent->session.id, ++parent->session.child_count) :
				 generate_session_id();
	mcdc_io_thread_set_session_id(connection->io_thread, connection->session.id);
}

static void
append_session_id(bson_t *ids, McdcSessionId id)
{
	BCON_APPEND(ids, mcdc_format_array_key((int) bson_count_keys(ids)), "{", "id",
				BCON_BIN(BSON_SUBTYPE_UUID, id.bytes, sizeof(id.bytes)), "}");
}

McdcDoc
mcdc_list_session_ids(const McdcConnection *connection)
{
	bson_t *ids = mcdc_bson_new();

	append_session_id(ids, connection->session.id);
	for (uint32 child_number = 1; child_number <= connection->session.child_count;
		 child_number++)
		append_session_id(ids, derive_child_id(connection->session.id, child_number));
	return bson_get_data(ids);
}

/* Returns a command that lists which of the sessions in "uuids" have an operation. */
static bson_t *
build_active_sessions_command(const bson_t *uuids)
{
	return MCDC_BSON("aggregate", BCON_INT32(1), "cursor", "{", "}", "pipeline", "[",
					 "{", "$currentOp", "{", "localOps", BCON_BOOL(true),
					 "idleSessions", BCON_BOOL(false), "}", "}", "{", "$match", "{",
					 "lsid.id", "{", "$in", BCON_ARRAY(uuids), "}", "}", "}", "{",
					 "$group", "{", "_id", BCON_NULL, "uuids", "{", "$addToSet",
					 "$lsid.id", "}", "}", "}", "]");
}

/*
 * Returns whether "reply", to build_active_sessions_command(), lists a session other
 * than "own_id", in which the command ran.
 *
 * It must list "own_id".  If it does not, the driver no longer sends the ids that
 * io_thread.c sets, and the absence of the other sessions would prove nothing.
 */
static bool
has_other_active_session(const McdcConnection *connection, McdcDoc reply,
						 McdcSessionId own_id)
{
	McdcDoc uuids = mcdc_doc_get_document(reply, "cursor.firstBatch.0.uuids");
	bool has_own_id = false;
	int session_count = 0;
	bson_iter_t iter;

	if (uuids != NULL)
		for (mcdc_doc_iter_init(uuids, &iter); bson_iter_next(&iter); session_count++)
		{
			const bson_value_t *uuid = bson_iter_value(&iter);

			has_own_id |= uuid->value_type == BSON_TYPE_BINARY &&
						  uuid->value.v_binary.data_len == sizeof(own_id.bytes) &&
						  memcmp(uuid->value.v_binary.data, own_id.bytes,
								 sizeof(own_id.bytes)) == 0;
		}
	if (!has_own_id)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"could not verify that earlier writes to MongoDB server \"%s\" have ended",
				NameStr(connection->server_name)),
			errdetail(
				"The server does not report the session id that was passed to libmongoc %s, so an earlier write may still be applied.",
				mongoc_get_version()));
	return session_count > 1;
}

/* Returns whether "error" means that the server does not allow a command. */
static bool
is_rejection(const McdcRemoteError *error)
{
	return error->code != 0 && !error->outcome_unknown && !error->transient;
}

/*
 * Kills the sessions in the array "ids" and waits until they run no operation.  Returns
 * NULL or an error.  The commands run in a new session, which is not among those
 * killed.  Where killSessions is not allowed, the operations are only waited for.
 */
static McdcRemoteError *
kill_sessions(McdcConnection *connection, McdcDoc ids)
{
	McdcAsyncCommand *command = mcdc_async_create(connection);
	McdcCommandRequest request = {
		.database = "admin", .to_primary = true, .session = generate_session_id()};
	bson_t *uuids = mcdc_bson_new();
	bson_t *kill_command = mcdc_bson_new();
	bson_t *list_command;
	bson_iter_t iter;
	bson_iter_t uuid;
	int uuid_count = 0;
	McdcRemoteError *error = NULL;

	for (mcdc_doc_iter_init(ids, &iter); bson_iter_next(&iter);)
		if (mcdc_doc_find(mcdc_iter_get_document(&iter), "id", &uuid))
			bson_append_iter(uuids, mcdc_format_array_key(uuid_count++), -1, &uuid);
	BSON_APPEND_BINARY(uuids, mcdc_format_array_key(uuid_count), BSON_SUBTYPE_UUID,
					   request.session.bytes, sizeof(request.session.bytes));
	mcdc_bson_append_array(kill_command, "killSessions", ids);
	list_command = build_active_sessions_command(uuids);

	/* A killed operation ends only at its next check for interrupts. */
	for (;;)
	{
		McdcDoc reply;

		request.command = bson_get_data(kill_command);
		mcdc_async_send(command, &request);
		if (mcdc_async_wait(command, &error) == NULL && !is_rejection(error))
			break;
		error = NULL;
		request.command = bson_get_data(list_command);
		mcdc_async_send(command, &request);
		reply = mcdc_async_wait(command, &error);
		if (reply == NULL ||
			!has_other_active_session(connection, reply, request.session))
			break;
		mcdc_sleep_ms(POLL_INTERVAL_MS);
	}
	mcdc_async_reset(command);
	return error;
}

McdcSessionId
mcdc_get_nonretryable_session(McdcConnection *connection)
{
	if (connection->session.id.is_set)
		return connection->session.id;
	if (!connection->nonretryable_session.is_set)
		connection->nonretryable_session = generate_session_id();
	return connection->nonretryable_session;
}

McdcRemoteError *
mcdc_kill_nonretryable_session(McdcConnection *connection)
{
	bson_t *ids = mcdc_bson_new();

	append_session_id(ids, mcdc_get_nonretryable_session(connection));
	return kill_sessions(connection, bson_get_data(ids));
}

/*
 * Starts and aborts a transaction with a high txnNumber in session "id".  Reading the
 * collection passes the number to every shard that has a part of it.  The current
 * timestamp exceeds any batch count, and the number of any earlier call.
 */
static void
advance_txn_number(const McdcWriteTarget *target, McdcSessionId id)
{
	McdcAsyncCommand *command = mcdc_async_create(target->connection);
	int64 txn_number = GetCurrentTimestamp();
	McdcCommandRequest request = {
		.database = NameStr(target->database),
		.command = bson_get_data(MCDC_BSON(
			"find", BCON_UTF8(target->collection), "limit", BCON_INT32(1),
			"singleBatch", BCON_BOOL(true), "projection", "{", "_id", BCON_INT32(1),
			"}", "txnNumber", BCON_INT64(txn_number), "startTransaction",
			BCON_BOOL(true), "autocommit", BCON_BOOL(false))),
		.to_primary = true,
		.session = id};

	mcdc_async_send(command, &request);
	(void) mcdc_async_wait(command, NULL);

	request.database = "admin";
	request.server = mcdc_async_get_server(command);
	request.command = bson_get_data(MCDC_BSON("abortTransaction", BCON_INT32(1),
											  "txnNumber", BCON_INT64(txn_number),
											  "autocommit", BCON_BOOL(false)));
	mcdc_async_send(command, &request);
	(void) mcdc_async_wait(command, &(McdcRemoteError *){NULL});
}

void
mcdc_invalidate_sessions(const McdcWriteTarget *target, McdcDoc ids)
{
	McdcConnection *connection = target->connection;
	McdcRemoteError *error = kill_sessions(connection, ids);
	bool is_standalone = mcdc_get_topology(connection)->standalone;
	bson_iter_t iter;
	bson_iter_t uuid;

	/* A new txnNumber also waits for the session's operation, and aborts its
	 * transaction. */
	if (error != NULL && (is_standalone || !is_rejection(error)))
		mcdc_raise_remote_error(error, NameStr(connection->server_name));
	if (is_standalone)
		return;
	for (mcdc_doc_iter_init(ids, &iter); bson_iter_next(&iter);)
	{
		McdcSessionId id = {.is_set = true};

		if (!mcdc_doc_find(mcdc_iter_get_document(&iter), "id", &uuid))
			continue;
		memcpy(id.bytes, bson_iter_value(&uuid)->value.v_binary.data, sizeof(id.bytes));
		advance_txn_number(target, id);
	}
}

void
mcdc_cancel_abandoned_write(const McdcWriteTarget *target)
{
	McdcConnection *connection = target->connection;
	McdcSession *session = &connection->session;
	McdcCommandRequest request = {.database = "admin", .to_primary = true};

	if (connection->nonretryable_session.is_set)
	{
		bson_t *ids = mcdc_bson_new();

		append_session_id(ids, connection->nonretryable_session);
		request.command = bson_get_data(MCDC_BSON("killSessions", BCON_ARRAY(ids)));
		mcdc_send_without_waiting(connection, &request);
		connection->nonretryable_session.is_set = false;
	}
	if (connection->topology.standalone)
		return;
	*session =
		(McdcSession){.txn_number = session->txn_number + 1, .in_transaction = true};
	request.database = NameStr(target->database);
	request.in_transaction = true;
	request.command =
		bson_get_data(MCDC_BSON("find", BCON_UTF8(target->collection), "batchSize",
								BCON_INT32(0), "singleBatch", BCON_BOOL(true)));
	mcdc_send_without_waiting(connection, &request);
	mcdc_abort_remote_transaction(connection, session->txn_number);
	session->in_transaction = false;
}
