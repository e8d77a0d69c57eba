/*
 * write_log.h
 *		One connection's writes in the current PostgreSQL transaction.
 *
 * Only write_dispatcher.c uses this.
 */
#ifndef MCDC_WRITE_LOG_H
#define MCDC_WRITE_LOG_H

#include "client/write/bulk_writer.h"

typedef struct McdcWriteLog McdcWriteLog;

/* Returns an empty log for "connection" in the current memory context. */
extern McdcWriteLog *mcdc_write_log_create(McdcConnection *connection);

/* Returns the connection of "log". */
extern McdcConnection *mcdc_write_log_get_connection(const McdcWriteLog *log);

/* Returns the number of writes in "log". */
extern int64 mcdc_write_log_count_writes(const McdcWriteLog *log);

/* Returns the copy of "target" that "log" owns, to which its writes must refer. */
extern const McdcWriteTarget *mcdc_write_log_register_target(
	McdcWriteLog *log, const McdcWriteTarget *target);

/* Copies "write", made by "command_id" in the current subtransaction, into "log". */
extern void mcdc_write_log_append(McdcWriteLog *log, const McdcWriteOp *write,
								  CommandId command_id);

/*
 * Returns whether a command before "command_id" has a write in "log" to "collection" in
 * "database", or to any collection there if that is NULL.
 */
extern bool mcdc_write_log_modifies_collection(const McdcWriteLog *log,
											   const char *database,
											   const char *collection,
											   CommandId command_id);

/* Returns the McdcWriteTargets for which "log" has writes. */
extern List *mcdc_write_log_list_targets(const McdcWriteLog *log);

/*
 * Removes the writes of "command_id" and of later commands from the MongoDB transaction
 * of "log", if any of them is to "collection" in "database".  This takes effect at the
 * next send.
 */
extern void mcdc_write_log_hide_later_writes(McdcWriteLog *log, const char *database,
											 const char *collection,
											 CommandId command_id);

/*
 * Sends the writes in "log" of commands before "command_id" in the MongoDB transaction.
 * Returns NULL, or the reason why they are deferred to COMMIT instead.  "for_read" is
 * true if a read will fail in that case.
 */
extern const char *mcdc_write_log_send(McdcWriteLog *log, CommandId command_id,
									   bool for_read);

/* Applies all writes in "logs", none of which is empty, or raises an error. */
extern void mcdc_commit_write_logs(List *logs);

/* Passes the writes in "log" of subtransaction nesting level "level" to its parent. */
extern void mcdc_write_log_release_savepoint(McdcWriteLog *log, int level);

/*
 * Discards the writes in "log" of nesting level "level" and deeper, where level 1 is
 * the whole transaction.  Safe during abort.
 */
extern void mcdc_write_log_roll_back(McdcWriteLog *log, int level);

#endif /* MCDC_WRITE_LOG_H */
