/*
 * write_dispatcher.h
 *		Writes to MongoDB that commit or abort with the PostgreSQL transaction.
 */
#ifndef MCDC_WRITE_DISPATCHER_H
#define MCDC_WRITE_DISPATCHER_H

#include "client/read/namespace.h"
#include "client/write/bulk_writer.h"

/* Routes one statement's writes to one collection. */
typedef struct McdcWriteDispatcher McdcWriteDispatcher;

/*
 * Returns a dispatcher for "target" in the current memory context.  If "transactional"
 * is true, its writes belong to "command_id" in the current transaction; otherwise they
 * are sent as soon as a batch is full.
 */
extern McdcWriteDispatcher *mcdc_dispatcher_create(const McdcWriteTarget *target,
												   bool transactional,
												   CommandId command_id);

/* Receives the writes of a dispatcher whose caller manages MongoDB transactions. */
typedef struct McdcWriteHandler
{
	void (*add_write)(struct McdcWriteHandler *handler, const McdcWriteOp *write);

	/* Sends the partial batches.  If "wait" is true, also waits for their replies. */
	void (*flush)(struct McdcWriteHandler *handler, bool wait);

	/* Like mcdc_prepare_read(), for the collection of the dispatcher. */
	bool (*prepare_read)(struct McdcWriteHandler *handler);
} McdcWriteHandler;

/* Returns a dispatcher for "target" that passes all writes to "handler". */
extern McdcWriteDispatcher *mcdc_dispatcher_create_for_handler(
	const McdcWriteTarget *target, McdcWriteHandler *handler);

/*
 * Sets the target of "write" and passes it to "dispatcher".  This and the next two
 * functions raise any write error.
 */
extern void mcdc_dispatcher_add_write(McdcWriteDispatcher *dispatcher,
									  McdcWriteOp *write);

/* Sends the partial batches of "dispatcher", unless it is transactional. */
extern void mcdc_dispatcher_flush(McdcWriteDispatcher *dispatcher);

/* Ends the statement of "dispatcher".  A non-transactional one remains usable. */
extern void mcdc_dispatcher_finish(McdcWriteDispatcher *dispatcher);

/*
 * Sends the writes of the transactional "dispatcher" in the MongoDB transaction.
 * Returns NULL, or the reason why they are deferred to COMMIT instead.
 */
extern const char *mcdc_dispatcher_send_in_transaction(McdcWriteDispatcher *dispatcher);

/*
 * Must precede each read on "connection" of "collection" in "database", or of any
 * collection there if that is NULL.  Sends the writes of commands before "command_id",
 * or raises an error if they are deferred to COMMIT.  Returns true if the read must
 * join the session's transaction to see them.
 */
extern bool mcdc_prepare_read(McdcConnection *connection, const char *database,
							  const char *collection, CommandId command_id);

/*
 * Like mcdc_prepare_read(), for a query's scan, which must not see the writes of
 * "command_id" or of later commands.
 */
extern bool mcdc_prepare_scan(McdcConnection *connection, const char *database,
							  const char *collection, CommandId command_id);

/*
 * Like mcdc_prepare_read(), but deferred writes are ignored instead of being an error.
 */
extern bool mcdc_prepare_best_effort_read(McdcConnection *connection,
										  const char *database, const char *collection,
										  CommandId command_id);

/* Returns whether the current transaction has written to the collection of "target". */
extern bool mcdc_transaction_wrote_collection(const McdcWriteTarget *target);

/*
 * Returns the McdcCollections on "connection" that match "selector", followed by those
 * that exist only through the current transaction's writes.
 */
extern List *mcdc_list_visible_collections(McdcConnection *connection,
										   const McdcSelector *selector);

/* Returns whether the current transaction has writes that others cannot see yet. */
extern bool mcdc_transaction_has_writes(void);

#endif /* MCDC_WRITE_DISPATCHER_H */
