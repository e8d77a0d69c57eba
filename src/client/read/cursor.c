/*
 * cursor.c
 *		Reads a cursor, one reply ahead of its consumer.
 *
 * Documents are returned without copying, as pointers into their reply.  Only the first
 * command is retried: after it, rows have been returned, and restarting could repeat or
 * skip some.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "utils/memutils.h"

#include "base/large_document.h"
#include "base/spool.h"
#include "client/read/cursor.h"

/* Large enough to hide a round trip, and small enough to keep two in memory. */
#define LOW_LATENCY_REPLY_BYTES (4 * 1024 * 1024)
#define HIGH_LATENCY_REPLY_BYTES (10 * 1024 * 1024)
#define MAX_REPLY_BYTES (12 * 1024 * 1024)

/*
 * If the consumer may stop early, each reply is at most this many times larger than the
 * last.  This applies only at low latency, where the target size is at most
 * MAX_GRADUAL_REPLY_BYTES.
 */
#define REPLY_GROWTH_FACTOR 8
#define MAX_GRADUAL_REPLY_BYTES (6 * 1024 * 1024)

struct McdcCursor
{
	MemoryContext context;
	McdcQuery query;
	McdcRemoteCursor remote;
	int64 txn_number; /* of the transaction that it joined */
	McdcAsyncCommand *current_command;
	McdcAsyncCommand *next_command;
	bool has_first_reply;
	bool reading_ahead;
	McdcClusterTime read_time;

	/* The current reply's array of documents, and its unread part; NULL if freed. */
	McdcDoc documents;
	const uint8 *position;
	const uint8 *end;

	/* Materialized documents, which are returned first. */
	McdcSpool *spool;
	int64 spool_offset;

	dlist_node node;
	MemoryContextCallback reset_callback;
};

static dlist_head open_cursors = DLIST_STATIC_INIT(open_cursors);

static void
unregister_cursor(void *arg)
{
	dlist_delete(&((McdcCursor *) arg)->node);
}

static void
kill_remote_cursor(void *arg)
{
	McdcRemoteCursor *remote = arg;

	mcdc_io_thread_kill_cursor(remote->connection->io_thread, remote->server,
							   remote->namespace, remote->id);
}

void
mcdc_remote_cursor_init(McdcRemoteCursor *remote, McdcConnection *connection)
{
	mcdc_retain_connection(connection);
	*remote = (McdcRemoteCursor){
		.connection = connection,
		.reset_callback = {.func = kill_remote_cursor, .arg = remote}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &remote->reset_callback);
}

McdcDoc
mcdc_remote_cursor_parse_reply(McdcRemoteCursor *remote,
							   McdcAsyncCommand *command_handle, McdcDoc reply)
{
	McdcDoc cursor = mcdc_doc_get_document(reply, "cursor");
	const char *namespace = mcdc_doc_get_string(cursor, "ns");
	McdcDoc documents =
		mcdc_doc_get_document(cursor, remote->namespace ? "nextBatch" : "firstBatch");

	if (documents == NULL || namespace == NULL || strchr(namespace, '.') == NULL)
		ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("MongoDB server \"%s\" sent a reply with no cursor",
					   NameStr(remote->connection->server_name)));
	if (remote->namespace == NULL)
		remote->namespace =
			MemoryContextStrdup(GetMemoryChunkContext(command_handle), namespace);
	remote->id = mcdc_doc_get_int64(cursor, "id");
	remote->server = mcdc_async_get_server(command_handle);
	return documents;
}

void
mcdc_remote_cursor_send_get_more(const McdcRemoteCursor *remote,
								 McdcAsyncCommand *command_handle,
								 McdcCommandRequest request, int batch_size,
								 int await_ms)
{
	const char *dot = strchr(remote->namespace, '.');
	char *database = pnstrdup(remote->namespace, dot - remote->namespace);
	bson_t *command = BCON_NEW("getMore", BCON_INT64(remote->id), "collection",
							   BCON_UTF8(dot + 1), "batchSize", BCON_INT32(batch_size));

	Assert(remote->id != 0);
	if (await_ms > 0)
		BSON_APPEND_INT32(command, "maxTimeMS", await_ms);
	request.database = database;
	request.command = bson_get_data(command);
	request.await_ms = Max(request.await_ms, await_ms);
	request.server = remote->server;
	mcdc_async_send(command_handle, &request);
	bson_destroy(command);
	pfree(database);
}

static void
send_first_command(McdcCursor *cursor)
{
	mcdc_async_send(
		cursor->next_command,
		&(McdcCommandRequest){.database = cursor->query.database,
							  .command = cursor->query.command,
							  .to_primary = cursor->query.to_primary,
							  .in_transaction = cursor->query.in_transaction});
	cursor->query.stats->round_trips++;
}

McdcCursor *
mcdc_cursor_open(McdcConnection *connection, const McdcQuery *query)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB cursor", ALLOCSET_SMALL_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcCursor *cursor = palloc0(sizeof(McdcCursor));

	cursor->context = context;
	cursor->query = *query;
	cursor->query.database = pstrdup(query->database);
	cursor->query.command = mcdc_doc_copy(query->command);
	cursor->query.in_transaction &= connection->session.in_transaction;
	if (query->stats == NULL)
		cursor->query.stats = palloc0(sizeof(McdcCursorStats));
	cursor->txn_number = connection->session.txn_number;
	mcdc_remote_cursor_init(&cursor->remote, connection);
	cursor->current_command = mcdc_async_create(connection);
	cursor->next_command = mcdc_async_create(connection);
	cursor->reset_callback =
		(MemoryContextCallback){.func = unregister_cursor, .arg = cursor};
	MemoryContextRegisterResetCallback(context, &cursor->reset_callback);
	dlist_push_head(&open_cursors, &cursor->node);
	MemoryContextSwitchTo(old_context);

	send_first_command(cursor);
	return cursor;
}

McdcCursor *
mcdc_cursor_run(McdcConnection *connection, const char *database, const bson_t *command)
{
	return mcdc_cursor_open(connection, &(McdcQuery){.database = database,
													 .command = bson_get_data(command),
													 .to_primary = true,
													 .retry = {.max_retries = 1}});
}

McdcCursor *
mcdc_cursor_run_stale_ok(McdcConnection *connection, const char *database,
						 const bson_t *command)
{
	return mcdc_cursor_open(connection, &(McdcQuery){.database = database,
													 .command = bson_get_data(command),
													 .retry = {.max_retries = 1}});
}

static int
choose_batch_size(const McdcCursor *cursor)
{
	int64 target_bytes = (int64) mcdc_scale_by_latency(
		cursor->remote.connection, LOW_LATENCY_REPLY_BYTES, HIGH_LATENCY_REPLY_BYTES,
		MAX_REPLY_BYTES);
	int64 document_count;
	int64 cost_bytes;
	bson_t last_batch;

	if (cursor->query.batch_size > 0)
		return cursor->query.batch_size;
	if (cursor->documents == NULL)
		return 1;
	bson_init_static(&last_batch, cursor->documents, mcdc_doc_size(cursor->documents));
	document_count = Max(bson_count_keys(&last_batch), 1);
	cost_bytes = Max(last_batch.len, document_count * MCDC_MIN_DOCUMENT_COST_BYTES);
	if (cursor->query.may_stop_early && target_bytes <= MAX_GRADUAL_REPLY_BYTES)
		target_bytes = Min(target_bytes, cost_bytes * REPLY_GROWTH_FACTOR);
	return (int) Max(1, document_count * target_bytes / cost_bytes);
}

static bool
transaction_has_ended(const McdcCursor *cursor)
{
	const McdcSession *session = &cursor->remote.connection->session;

	return cursor->query.in_transaction &&
		   (!session->in_transaction || session->txn_number != cursor->txn_number);
}

static void
send_get_more(McdcCursor *cursor)
{
	if (transaction_has_ended(cursor))
		ereport(ERROR, errcode(ERRCODE_INVALID_CURSOR_STATE),
				errmsg("the MongoDB transaction that this scan began in has ended"));
	mcdc_remote_cursor_send_get_more(
		&cursor->remote, cursor->next_command,
		(McdcCommandRequest){.to_primary = cursor->query.to_primary,
							 .in_transaction = cursor->query.in_transaction},
		choose_batch_size(cursor), 0);
	cursor->query.stats->round_trips++;
	cursor->reading_ahead = true;
}

static bool
starts_with_large_document(McdcDoc documents)
{
	McdcDoc first;

	if (likely(mcdc_doc_size(documents) <= MCDC_LARGE_DOCUMENT_BYTES))
		return false;
	first = mcdc_doc_get_document(documents, "0");
	return first != NULL && mcdc_doc_size(first) > MCDC_LARGE_DOCUMENT_BYTES;
}

/*
 * Makes "reply" the current one, and requests the next.  Large documents are not read
 * ahead: the driver holds a reply twice while it receives it, and the consumer has its
 * own copies of the current document at that time.
 */
static void
consume_reply(McdcCursor *cursor, McdcDoc reply)
{
	McdcAsyncCommand *command_handle = cursor->next_command;
	McdcDoc documents =
		mcdc_remote_cursor_parse_reply(&cursor->remote, command_handle, reply);

	cursor->next_command = cursor->current_command;
	cursor->current_command = command_handle;
	cursor->documents = documents;
	cursor->position = documents + sizeof(int32);
	cursor->end = documents + mcdc_doc_size(documents) - 1;
	cursor->query.stats->bytes += mcdc_doc_size(documents);
	if (starts_with_large_document(documents))
	{
		mcdc_set_malloc_thresholds();
		mcdc_async_reset(cursor->next_command);
		cursor->reading_ahead = false;
	}
	else if (cursor->remote.id == 0)
		mcdc_async_reset(cursor->next_command);
	else if (cursor->reading_ahead || !cursor->query.may_stop_early)
		send_get_more(cursor);
}

McdcRemoteError *
mcdc_cursor_wait_for_first_reply(McdcCursor *cursor)
{
	McdcRemoteError *error = NULL;
	McdcDoc reply;

	if (cursor->has_first_reply)
		return NULL;
	while ((reply = mcdc_async_wait(cursor->next_command, &error)) == NULL)
	{
		if (cursor->query.in_transaction ||
			!mcdc_async_prepare_retry(cursor->next_command, error,
									  &cursor->query.retry))
		{
			if (cursor->query.retry.retries > 0)
				error->message =
					psprintf("%s; gave up after %d attempts", error->message,
							 cursor->query.retry.retries + 1);
			return error;
		}
		cursor->query.stats->retries++;
		send_first_command(cursor);
	}
	cursor->has_first_reply = true;
	cursor->read_time = mcdc_doc_get_cluster_time(reply, "cursor.atClusterTime");
	if (cursor->read_time == 0)
		cursor->read_time = mcdc_doc_get_cluster_time(reply, "operationTime");
	consume_reply(cursor, reply);
	return NULL;
}

/* Waits for a document or the end.  Returns any error, also on later calls. */
static McdcRemoteError *
wait_for_document(McdcCursor *cursor)
{
	McdcRemoteError *error = mcdc_cursor_wait_for_first_reply(cursor);
	McdcDoc reply;

	while (error == NULL && cursor->position == cursor->end && cursor->remote.id != 0)
	{
		if (!cursor->reading_ahead)
			send_get_more(cursor);
		if ((reply = mcdc_async_wait(cursor->next_command, &error)) != NULL)
			consume_reply(cursor, reply);
	}
	return error;
}

static void
raise_if_failed(const McdcCursor *cursor, const McdcRemoteError *error)
{
	if (error != NULL)
		mcdc_raise_remote_error(error, NameStr(cursor->remote.connection->server_name));
}

static inline McdcDoc
read_next_document(McdcCursor *cursor)
{
	const uint8 *key_end;
	McdcDoc document;

	if (unlikely(cursor->position == cursor->end))
	{
		raise_if_failed(cursor, wait_for_document(cursor));
		if (cursor->position == cursor->end)
			return NULL;
	}

	/*
	 * An element is a type, a key and a document.  A bson_iter_t cannot be stored in
	 * the cursor, because it needs more alignment than palloc provides.
	 */
	key_end = memchr(cursor->position, '\0', cursor->end - cursor->position);
	document = key_end ? key_end + 1 : cursor->end;
	if (*cursor->position != BSON_TYPE_DOCUMENT || cursor->end - document < 5 ||
		mcdc_doc_size(document) < 5 || mcdc_doc_size(document) > cursor->end - document)
		mcdc_report_malformed_bson();
	cursor->position = document + mcdc_doc_size(document);
	return document;
}

McdcDoc
mcdc_cursor_next(McdcCursor *cursor)
{
	if (unlikely(cursor->spool) &&
		cursor->spool_offset < mcdc_spool_size(cursor->spool))
		return mcdc_spool_read_doc(cursor->spool, &cursor->spool_offset);
	return read_next_document(cursor);
}

void
mcdc_cursor_free_consumed_reply(McdcCursor *cursor)
{
	if (cursor->position != cursor->end)
		return;
	mcdc_async_reset(cursor->current_command);
	cursor->documents = cursor->position = cursor->end = NULL;
}

void
mcdc_cursor_materialize(McdcCursor *cursor)
{
	MemoryContext old_context;
	McdcDoc document;

	if ((cursor->has_first_reply && cursor->remote.id == 0) ||
		transaction_has_ended(cursor))
		return;
	old_context = MemoryContextSwitchTo(cursor->context);
	if (cursor->spool == NULL)
		cursor->spool = mcdc_spool_create();
	MemoryContextSwitchTo(old_context);
	while (wait_for_document(cursor) == NULL &&
		   (document = read_next_document(cursor)) != NULL)
		mcdc_spool_append(cursor->spool, document, (int) mcdc_doc_size(document));
}

static bool
may_read_collection(const McdcCursor *cursor, const char *database,
					const char *collection)
{
	const char *name = mcdc_doc_get_string(cursor->query.command, "find");

	/* A pipeline or a view can read any collection of its database. */
	return strcmp(cursor->query.database, database) == 0 &&
		   (name == NULL || cursor->query.may_be_view || strcmp(name, collection) == 0);
}

void
mcdc_materialize_cursors(const char *database, const char *collection)
{
	dlist_iter iter;

	dlist_foreach(iter, &open_cursors)
	{
		McdcCursor *cursor = dlist_container(McdcCursor, node, iter.cur);

		if (database ? may_read_collection(cursor, database, collection) :
					   cursor->query.in_transaction)
			mcdc_cursor_materialize(cursor);
	}
}

McdcClusterTime
mcdc_cursor_get_read_time(McdcCursor *cursor)
{
	raise_if_failed(cursor, mcdc_cursor_wait_for_first_reply(cursor));
	return cursor->read_time;
}

void
mcdc_cursor_close(McdcCursor *cursor)
{
	MemoryContextDelete(cursor->context);
}
