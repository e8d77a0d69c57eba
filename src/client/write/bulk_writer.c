/*
 * bulk_writer.c
 *		Collects writes into batches and distributes them to batch executors.
 *
 * An executor has at most one batch in flight, so that a retry cannot reorder writes;
 * the next batch is filled meanwhile.  Updates of one key always use the same executor.
 * The order among inserts, or among deletes, has no effect, so their batches are
 * distributed round-robin.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "client/write/batch_executor.h"
#include "client/write/bulk_writer.h"

/* Includes the documents that the batch modifies, since it may run as a transaction. */
#define MAX_BATCH_BYTES (2 * 1024 * 1024)

/* Inserts do not, and each batch waits for a disk write in MongoDB. */
#define MAX_INSERT_BATCH_BYTES (6 * 1024 * 1024)

#define MAX_PENDING_BYTES (16 * 1024 * 1024)
#define MAX_CONCURRENT_WRITE_BYTES (4 * 1024 * 1024)
#define SHARD_KEY_NOT_FOUND 61

/* The unsent batches of one collection, one for each executor. */
typedef struct CollectionBuffer
{
	McdcWriteOp first_write;
	uint32 batches_sent;
	McdcWriteBatch *open_batches[FLEXIBLE_ARRAY_MEMBER];
} CollectionBuffer;

struct McdcBulkWriter
{
	MemoryContext context;
	List *buffers;
	CollectionBuffer *last_buffer;
	int64 pending_bytes;
	int64 written_rows;
	McdcWriteError error;
	int executor_count;
	McdcBatchExecutor executors[FLEXIBLE_ARRAY_MEMBER];
};

McdcBulkWriter *
mcdc_bulk_create(McdcConnection *connection, McdcBulkMode mode, int parallelism)
{
	McdcBulkWriter *writer = palloc0(offsetof(McdcBulkWriter, executors) +
									 sizeof(McdcBatchExecutor) * parallelism);

	writer->context = CurrentMemoryContext;
	writer->executor_count = parallelism;
	for (int i = 0; i < parallelism; i++)
		mcdc_batch_executor_init(&writer->executors[i], connection, i > 0, mode);
	return writer;
}

void
mcdc_bulk_set_undo_log(McdcBulkWriter *writer, McdcUndoLog *undo_log)
{
	for (int i = 0; i < writer->executor_count; i++)
		writer->executors[i].undo_log = undo_log;
}

static void
wait_for_executor(McdcBulkWriter *writer, McdcBatchExecutor *executor)
{
	McdcWriteBatch *batch = executor->in_flight_batch;
	McdcWriteError error;

	if (batch == NULL)
		return;
	error = mcdc_batch_executor_wait(executor, &writer->written_rows);
	if (error.cause == NULL)
		MemoryContextDelete(batch->context);
	else if (writer->error.cause == NULL)
		writer->error = error;
	else
		writer->error.unknown_rows += error.unknown_rows;
}

static void
wait_for_all_executors(McdcBulkWriter *writer)
{
	for (int i = 0; i < writer->executor_count; i++)
		wait_for_executor(writer, &writer->executors[i]);
}

static void
send_batch(McdcBulkWriter *writer, CollectionBuffer *buffer, int index)
{
	McdcWriteBatch *batch = buffer->open_batches[index];
	McdcBatchExecutor *executor = &writer->executors[index];

	if (batch == NULL)
		return;
	wait_for_executor(writer, executor);
	if (writer->error.cause != NULL)
		return;
	writer->pending_bytes -= batch->bodies->len;
	buffer->open_batches[index] = NULL;
	buffer->batches_sent++;
	mcdc_batch_executor_send(executor, batch);
}

static void
send_buffer(McdcBulkWriter *writer, CollectionBuffer *buffer)
{
	for (int i = 0; i < writer->executor_count; i++)
		send_batch(writer, buffer, i);
}

bool
mcdc_bulk_send(McdcBulkWriter *writer)
{
	ListCell *cell;

	foreach(cell, writer->buffers)
		send_buffer(writer, lfirst(cell));
	return writer->error.cause == NULL;
}

bool
mcdc_bulk_finish(McdcBulkWriter *writer)
{
	(void) mcdc_bulk_send(writer);
	wait_for_all_executors(writer);
	return writer->error.cause == NULL;
}

static CollectionBuffer *
get_collection_buffer(McdcBulkWriter *writer, const McdcWriteOp *write)
{
	CollectionBuffer *buffer = writer->last_buffer;
	MemoryContext old_context;
	ListCell *cell;

	if (buffer != NULL && buffer->first_write.target == write->target)
		return buffer;
	foreach(cell, writer->buffers)
	{
		buffer = lfirst(cell);
		if (mcdc_is_same_collection(buffer->first_write.target, write->target))
			return writer->last_buffer = buffer;
	}

	old_context = MemoryContextSwitchTo(writer->context);
	buffer = palloc0(offsetof(CollectionBuffer, open_batches) +
					 sizeof(McdcWriteBatch *) * writer->executor_count);
	buffer->first_write = *write;
	writer->buffers = lappend(writer->buffers, buffer);
	MemoryContextSwitchTo(old_context);
	return writer->last_buffer = buffer;
}

static McdcWriteBatch *
create_batch(McdcBulkWriter *writer, const McdcWriteOp *write)
{
	MemoryContext context =
		AllocSetContextCreate(writer->context, "MongoDB batch", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	McdcWriteBatch *batch = palloc(sizeof(McdcWriteBatch));

	*batch = (McdcWriteBatch){
		.context = context, .first_write = *write, .bodies = mcdc_bson_new()};
	writer->pending_bytes += batch->bodies->len;
	MemoryContextSwitchTo(old_context);
	return batch;
}

static void
append_write(McdcBulkWriter *writer, McdcWriteBatch *batch, const McdcWriteOp *write)
{
	MemoryContext old_context = MemoryContextSwitchTo(batch->context);

	writer->pending_bytes -= batch->bodies->len;
	mcdc_bson_append_doc(batch->bodies,
						 mcdc_format_array_key(list_length(batch->row_offsets)),
						 write->body);
	writer->pending_bytes += batch->bodies->len;
	batch->row_offsets = lappend_int(batch->row_offsets, batch->row_count);
	batch->row_count += write->row_count;
	batch->modified_bytes += write->modified_bytes;
	batch->first_write.has_generated_id &= write->has_generated_id;
	MemoryContextSwitchTo(old_context);
}

static int
choose_executor(const McdcBulkWriter *writer, const CollectionBuffer *buffer,
				const McdcWriteOp *write)
{
	uint32 selector =
		write->kind == MCDC_WRITE_UPDATE ? write->key_hash : buffer->batches_sent;

	return (int) (selector % Min(writer->executor_count, write->target->parallelism));
}

static uint32
get_max_batch_bytes(const McdcWriteOp *write)
{
	return write->kind == MCDC_WRITE_INSERT ? MAX_INSERT_BATCH_BYTES : MAX_BATCH_BYTES;
}

static bool
batch_has_space(const McdcWriteBatch *batch, const McdcWriteOp *write)
{
	return batch == NULL || batch->bodies->len + batch->modified_bytes +
									mcdc_doc_size(write->body) +
									write->modified_bytes <=
								get_max_batch_bytes(write);
}

bool
mcdc_bulk_add(McdcBulkWriter *writer, const McdcWriteOp *write)
{
	CollectionBuffer *buffer = get_collection_buffer(writer, write);
	McdcWriteBatch *batch;
	int index;

	if (buffer->first_write.target != write->target ||
		buffer->first_write.kind != write->kind ||
		buffer->first_write.flags != write->flags)
	{
		send_buffer(writer, buffer);
		if (writer->executor_count > 1)
			wait_for_all_executors(writer);
		buffer->first_write = *write;
	}
	index = choose_executor(writer, buffer, write);
	if (!batch_has_space(buffer->open_batches[index], write))
		send_batch(writer, buffer, index);

	/* A batch is copied several times on its way, so only one large one may exist. */
	if (mcdc_doc_size(write->body) > MAX_CONCURRENT_WRITE_BYTES)
		wait_for_all_executors(writer);
	if (writer->error.cause != NULL)
		return false;

	index = choose_executor(writer, buffer, write);
	if (buffer->open_batches[index] == NULL)
		buffer->open_batches[index] = create_batch(writer, write);
	batch = buffer->open_batches[index];
	append_write(writer, batch, write);
	if (Max(batch->row_count, list_length(batch->row_offsets)) >=
			write->target->max_rows ||
		batch->bodies->len >= get_max_batch_bytes(write) ||
		(write->flags & MCDC_WRITE_SEPARATE_COMMAND))
		send_batch(writer, buffer, index);
	if (writer->pending_bytes > MAX_PENDING_BYTES)
		(void) mcdc_bulk_send(writer);
	return writer->error.cause == NULL;
}

const McdcWriteError *
mcdc_bulk_get_error(const McdcBulkWriter *writer)
{
	return writer->error.cause ? &writer->error : NULL;
}

int64
mcdc_bulk_count_written_rows(const McdcBulkWriter *writer)
{
	return writer->written_rows;
}

int64
mcdc_bulk_count_unacknowledged_rows(const McdcBulkWriter *writer)
{
	int64 row_count = writer->error.unknown_rows;

	for (int i = 0; i < writer->executor_count; i++)
	{
		if (writer->executors[i].in_flight_batch != NULL)
			row_count += writer->executors[i].in_flight_batch->row_count;
	}
	return row_count;
}

/*
 * Returns the message of "cause" without any values that MongoDB may have quoted from
 * a document.
 */
static const char *
redact_message(const McdcRemoteError *cause)
{
	const char *values = strstr(cause->message, " dup key:");
	int length = cause->code == MCDC_DUPLICATE_KEY && values ?
					 (int) (values - cause->message) :
					 0;

	if (cause->code == 0 || cause->transient || cause->code == MCDC_UNAUTHORIZED)
		return cause->message;
	return psprintf(
		_("%.*s%sMongoDB error %d. Its details are hidden, because the table has the option \"hash_fields\"."),
		length, cause->message, length > 0 ? ". " : "", cause->code);
}

void
mcdc_raise_write_error(const McdcWriteError *error)
{
	const McdcWriteTarget *target = error->target;
	const McdcRemoteError *cause = error->cause;
	const char *name = psprintf("%s.%s", NameStr(target->database), target->collection);
	const char *detail =
		target->has_hashed_fields ? redact_message(cause) : cause->message;
	const char *hint = cause->hint;

	if (error->unknown_rows > 0)
		ereport(ERROR, errcode(ERRCODE_TRANSACTION_RESOLUTION_UNKNOWN),
				errmsg("the outcome of a write to collection \"%s\" is unknown", name),
				errdetail_internal("%s", detail),
				errhint("Check the collection before you retry the write."));
	if (cause->code == 0 && !error->precondition_failed)
		mcdc_raise_remote_error(cause, NameStr(target->connection->server_name));

	if (cause->sqlstate == ERRCODE_T_R_SERIALIZATION_FAILURE)
		hint = "The transaction might succeed if retried.";
	else if (cause->code == SHARD_KEY_NOT_FOUND)
		hint =
			"Declare the shard key columns, and list them in the option \"primary_key\".";
	ereport(ERROR, errcode(cause->sqlstate),
			error->key ? errmsg("could not write the row with %s to collection \"%s\"",
								error->key, name) :
						 errmsg("could not write to collection \"%s\"", name),
			errdetail_internal("%s", detail), hint ? errhint("%s", hint) : 0);
}
