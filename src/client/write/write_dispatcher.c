/*
 * write_dispatcher.c
 *		Connects write dispatchers and write logs to the PostgreSQL transaction.
 *
 * MongoDB commits first, at pre-commit, where an error still aborts the PostgreSQL
 * transaction.  Several servers commit one after another.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/ilist.h"
#include "storage/predicate.h"
#include "utils/memutils.h"

#include "base/large_document.h"
#include "client/read/cursor.h"
#include "client/write/undo_log.h"
#include "client/write/write_dispatcher.h"
#include "client/write/write_log.h"

/*
 * Limits the bytes that all non-transactional dispatchers buffer together, since a
 * partitioned table has one for each partition.
 */
#define MAX_NONTRANSACTIONAL_BYTES (INT64CONST(16) * 1024 * 1024)

struct McdcWriteDispatcher
{
	const McdcWriteTarget *target;
	CommandId command_id;
	McdcWriteLog *write_log;   /* if it is transactional */
	McdcBulkWriter *writer;	   /* if it is not transactional */
	McdcWriteHandler *handler; /* if set, it has neither */
	dlist_node node;
	MemoryContextCallback reset_callback;
};

/* One for each connection, in TopTransactionContext. */
static List *write_logs;

static dlist_head nontransactional_dispatchers =
	DLIST_STATIC_INIT(nontransactional_dispatchers);

static void
commit_write_logs(void)
{
	List *logs = NIL;
	ListCell *cell;

	/* PostgreSQL would check this only after MongoDB has committed. */
	PreCommit_CheckForSerializationFailure();
	foreach(cell, write_logs)
	{
		if (mcdc_write_log_count_writes(lfirst(cell)) > 0)
			logs = lappend(logs, lfirst(cell));
	}
	mcdc_commit_write_logs(logs);
}

static void
xact_callback(XactEvent event, void *arg)
{
	ListCell *cell;

	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
	{
		if (!mcdc_transaction_has_writes())
			return;
		if (event == XACT_EVENT_PRE_PREPARE)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot PREPARE a transaction that has written to MongoDB"));
		commit_write_logs();
		return;
	}
	foreach(cell, write_logs)
		mcdc_write_log_roll_back(lfirst(cell), 1);
	write_logs = NIL;
}

static void
subxact_callback(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
				 void *arg)
{
	ListCell *cell;

	foreach(cell, write_logs)
	{
		if (event == SUBXACT_EVENT_COMMIT_SUB)
			mcdc_write_log_release_savepoint(lfirst(cell),
											 GetCurrentTransactionNestLevel());
		else if (event == SUBXACT_EVENT_ABORT_SUB)
			mcdc_write_log_roll_back(lfirst(cell), GetCurrentTransactionNestLevel());
	}
}

static McdcWriteLog *
get_write_log(McdcConnection *connection)
{
	static bool registered = false;
	MemoryContext old_context;
	ListCell *cell;

	foreach(cell, write_logs)
	{
		if (mcdc_write_log_get_connection(lfirst(cell)) == connection)
			return lfirst(cell);
	}
	if (!registered)
	{
		RegisterXactCallback(xact_callback, NULL);
		RegisterSubXactCallback(subxact_callback, NULL);
		registered = true;
	}
	old_context = MemoryContextSwitchTo(TopTransactionContext);
	write_logs = lappend(write_logs, mcdc_write_log_create(connection));
	MemoryContextSwitchTo(old_context);
	return llast(write_logs);
}

/*
 * Sends the buffered writes of commands before "command_id", for a nested command.  The
 * dispatcher that owns a failed write raises its error later.
 */
static void
finish_nontransactional_writes(const char *database, const char *collection,
							   CommandId command_id)
{
	dlist_iter iter;

	dlist_foreach(iter, &nontransactional_dispatchers)
	{
		McdcWriteDispatcher *dispatcher =
			dlist_container(McdcWriteDispatcher, node, iter.cur);

		if (dispatcher->command_id < command_id &&
			mcdc_write_target_matches(dispatcher->target, database, collection))
			(void) mcdc_bulk_finish(dispatcher->writer);
	}
}

static void
unregister_dispatcher(void *arg)
{
	dlist_delete(&((McdcWriteDispatcher *) arg)->node);
}

McdcWriteDispatcher *
mcdc_dispatcher_create(const McdcWriteTarget *target, bool transactional,
					   CommandId command_id)
{
	McdcWriteDispatcher *dispatcher = palloc0(sizeof(McdcWriteDispatcher));

	finish_nontransactional_writes(NameStr(target->database), target->collection,
								   command_id);
	dispatcher->command_id = command_id;
	if (transactional)
	{
		mcdc_check_no_abandoned_undo_log(target);
		dispatcher->write_log = get_write_log(target->connection);
		dispatcher->target =
			mcdc_write_log_register_target(dispatcher->write_log, target);
		return dispatcher;
	}
	dispatcher->target = target;
	dispatcher->writer =
		mcdc_bulk_create(target->connection, MCDC_BULK_STREAMING, target->parallelism);
	dispatcher->reset_callback =
		(MemoryContextCallback){.func = unregister_dispatcher, .arg = dispatcher};
	MemoryContextRegisterResetCallback(CurrentMemoryContext,
									   &dispatcher->reset_callback);
	dlist_push_head(&nontransactional_dispatchers, &dispatcher->node);
	return dispatcher;
}

McdcWriteDispatcher *
mcdc_dispatcher_create_for_handler(const McdcWriteTarget *target,
								   McdcWriteHandler *handler)
{
	McdcWriteDispatcher *dispatcher = palloc(sizeof(McdcWriteDispatcher));

	*dispatcher = (McdcWriteDispatcher){.target = target, .handler = handler};
	return dispatcher;
}

static void
raise_if_failed(const McdcWriteDispatcher *dispatcher, bool succeeded)
{
	if (!succeeded)
		mcdc_raise_write_error(mcdc_bulk_get_error(dispatcher->writer));
}

/* As in finish_nontransactional_writes(), the dispatcher of a failed write raises its
 * error. */
static void
limit_buffered_bytes(const McdcWriteOp *write)
{
	static int64 buffered_bytes;
	dlist_iter iter;

	if (!dlist_has_next(&nontransactional_dispatchers,
						dlist_head_node(&nontransactional_dispatchers)))
		return;
	buffered_bytes += mcdc_doc_size(write->body);
	if (buffered_bytes < MAX_NONTRANSACTIONAL_BYTES)
		return;
	buffered_bytes = 0;
	dlist_foreach(iter, &nontransactional_dispatchers)
		(void) mcdc_bulk_finish(
			dlist_container(McdcWriteDispatcher, node, iter.cur)->writer);
}

void
mcdc_dispatcher_add_write(McdcWriteDispatcher *dispatcher, McdcWriteOp *write)
{
	const McdcWriteTarget *target = dispatcher->target;

	write->target = target;
	if (unlikely(mcdc_doc_size(write->body) > MCDC_LARGE_DOCUMENT_BYTES))
		mcdc_set_malloc_thresholds();
	if (dispatcher->handler != NULL)
	{
		dispatcher->handler->add_write(dispatcher->handler, write);
		return;
	}
	if (dispatcher->write_log != NULL)
	{
		mcdc_write_log_append(dispatcher->write_log, write, dispatcher->command_id);
		return;
	}
	if (write->flags & MCDC_WRITE_NEEDS_TRANSACTION)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("changing a key in a collection with a unique index needs a "
					   "MongoDB transaction"),
				errhint("Set sink_delivery_guarantee to 'at-least-once'."));
	mcdc_materialize_cursors(NameStr(target->database), target->collection);
	limit_buffered_bytes(write);
	raise_if_failed(dispatcher, mcdc_bulk_add(dispatcher->writer, write));
}

void
mcdc_dispatcher_flush(McdcWriteDispatcher *dispatcher)
{
	if (dispatcher->handler != NULL)
		dispatcher->handler->flush(dispatcher->handler, false);
	else if (dispatcher->writer != NULL)
		raise_if_failed(dispatcher, mcdc_bulk_send(dispatcher->writer));
}

void
mcdc_dispatcher_finish(McdcWriteDispatcher *dispatcher)
{
	if (dispatcher->handler != NULL)
		dispatcher->handler->flush(dispatcher->handler, true);
	else if (dispatcher->writer != NULL)
		raise_if_failed(dispatcher, mcdc_bulk_finish(dispatcher->writer));

	/*
	 * A single write in autocommit mode can wait for COMMIT: nothing can catch its
	 * error.
	 */
	else if (IsTransactionBlock() || IsSubTransaction() ||
			 mcdc_write_log_count_writes(dispatcher->write_log) > 1)
		(void) mcdc_write_log_send(dispatcher->write_log, InvalidCommandId, false);
}

const char *
mcdc_dispatcher_send_in_transaction(McdcWriteDispatcher *dispatcher)
{
	return mcdc_write_log_send(dispatcher->write_log, InvalidCommandId, true);
}

/* "deferral_reason" is NULL if the read can do without deferred writes. */
static bool
prepare_read(McdcConnection *connection, const char *database, const char *collection,
			 CommandId command_id, const char **deferral_reason)
{
	bool must_join_transaction = false;
	ListCell *cell;

	finish_nontransactional_writes(database, collection, command_id);
	foreach(cell, write_logs)
	{
		const McdcConnection *write_connection =
			mcdc_write_log_get_connection(lfirst(cell));
		const char *reason = "They were made as another role, which has a MongoDB "
							 "session of its own.";

		if (write_connection->server_id != connection->server_id ||
			!mcdc_write_log_modifies_collection(lfirst(cell), database, collection,
												command_id))
			continue;
		if (write_connection == connection)
			reason =
				mcdc_write_log_send(lfirst(cell), command_id, deferral_reason != NULL);
		if (reason != NULL && deferral_reason != NULL)
			*deferral_reason = reason;
		must_join_transaction |= reason == NULL;
	}
	return must_join_transaction;
}

bool
mcdc_prepare_read(McdcConnection *connection, const char *database,
				  const char *collection, CommandId command_id)
{
	const char *deferral_reason = NULL;
	bool must_join_transaction =
		prepare_read(connection, database, collection, command_id, &deferral_reason);

	if (deferral_reason != NULL)
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("cannot read \"%s.%s\" while this transaction's writes to it "
					   "are deferred until COMMIT",
					   database, collection ? collection : "*"),
				errdetail_internal("%s", deferral_reason),
				errhint("COMMIT first, or set sink_delivery_guarantee to 'none'."));
	return must_join_transaction;
}

bool
mcdc_prepare_scan(McdcConnection *connection, const char *database,
				  const char *collection, CommandId command_id)
{
	ListCell *cell;

	foreach(cell, write_logs)
	{
		if (mcdc_write_log_get_connection(lfirst(cell)) == connection &&
			mcdc_write_log_modifies_collection(lfirst(cell), database, collection,
											   command_id))
			mcdc_write_log_hide_later_writes(lfirst(cell), database, collection,
											 command_id);
	}
	return mcdc_prepare_read(connection, database, collection, command_id);
}

bool
mcdc_prepare_best_effort_read(McdcConnection *connection, const char *database,
							  const char *collection, CommandId command_id)
{
	return prepare_read(connection, database, collection, command_id, NULL);
}

bool
mcdc_transaction_wrote_collection(const McdcWriteTarget *target)
{
	ListCell *cell;

	foreach(cell, write_logs)
	{
		if (mcdc_write_log_modifies_collection(lfirst(cell), NameStr(target->database),
											   target->collection, InvalidCommandId))
			return true;
	}
	return false;
}

static List *
append_if_missing(List *collections, const McdcWriteTarget *target)
{
	McdcCollection *collection;
	ListCell *cell;

	foreach(cell, collections)
	{
		collection = lfirst(cell);
		if (mcdc_write_target_matches(target, collection->database, collection->name))
			return collections;
	}
	collection = palloc(sizeof(McdcCollection));
	*collection = (McdcCollection){.database = pstrdup(NameStr(target->database)),
								   .name = pstrdup(target->collection),
								   .type = "collection"};
	return lappend(collections, collection);
}

List *
mcdc_list_visible_collections(McdcConnection *connection, const McdcSelector *selector)
{
	List *collections = mcdc_list_collections_stale_ok(connection, selector);
	List *targets = NIL;
	ListCell *cell;

	foreach(cell, write_logs)
	{
		if (mcdc_write_log_get_connection(lfirst(cell))->server_id ==
			connection->server_id)
			targets = list_concat(targets, mcdc_write_log_list_targets(lfirst(cell)));
	}
	foreach(cell, targets)
	{
		const McdcWriteTarget *target = lfirst(cell);

		if (mcdc_selector_matches(selector, NameStr(target->database),
								  target->collection))
			collections = append_if_missing(collections, target);
	}
	return collections;
}

bool
mcdc_transaction_has_writes(void)
{
	ListCell *cell;

	foreach(cell, write_logs)
	{
		if (mcdc_write_log_count_writes(lfirst(cell)) > 0)
			return true;
	}
	return false;
}
