/*
 * logical_session.h
 *		Prevents abandoned writes from being applied after later writes.
 */
#ifndef MCDC_LOGICAL_SESSION_H
#define MCDC_LOGICAL_SESSION_H

#include "client/transport/error.h"
#include "client/write/write_target.h"

/*
 * Gives the session of the new "connection" an explicit id, which survives
 * reconnections.  If "parent" is not NULL, the id is derived from that of "parent" and
 * becomes one of its children.
 */
extern void mcdc_assign_session_id(McdcConnection *connection, McdcConnection *parent);

/* Returns a BSON array of the explicit session ids of "connection" and its children. */
extern McdcDoc mcdc_list_session_ids(const McdcConnection *connection);

/*
 * Returns the session id for writes on "connection" that have no txnNumber.  This is
 * the connection's explicit id if it has one, and otherwise a separate id, which can be
 * killed without killing the statement's cursors.
 */
extern McdcSessionId mcdc_get_nonretryable_session(McdcConnection *connection);

/*
 * Kills the non-retryable session of "connection" and waits until MongoDB runs no
 * operation in it. Returns NULL, or the error that prevented this.
 */
extern McdcRemoteError *mcdc_kill_nonretryable_session(McdcConnection *connection);

/*
 * Kills the sessions in the array "ids", which will not be used again, and waits until
 * MongoDB runs no operation in them.  From then on MongoDB also rejects their retryable
 * writes to "target" that are still in transit.
 */
extern void mcdc_invalidate_sessions(const McdcWriteTarget *target, McdcDoc ids);

/*
 * Tries to prevent a write to "target" that is outside a transaction, and whose reply
 * will not be read, from being applied later.  This does not wait.
 */
extern void mcdc_cancel_abandoned_write(const McdcWriteTarget *target);

#endif /* MCDC_LOGICAL_SESSION_H */
