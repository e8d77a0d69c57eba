/*
 * worker_transaction.h
 *		The transactions of a sync, in a background worker or in catch_up().
 *
 * A run of a sync is a loop of transactions that ends on an error, or when
 * mcdc_begin_sync_transaction() returns false.  It allocates all its state in the
 * memory context in which it was called.  No function here changes the current context.
 */
#ifndef MCDC_WORKER_TRANSACTION_H
#define MCDC_WORKER_TRANSACTION_H

#include "sync/sync.h"

/*
 * Sets the configuration parameters of a background worker.  In a process that has not
 * called this, transactions are committed through SPI.
 */
extern void mcdc_init_worker_session(void);

/* Begins a READ COMMITTED transaction with an active snapshot, for catalog access. */
extern void mcdc_begin_transaction(void);

/*
 * Commits the transaction of mcdc_begin_transaction() or
 * mcdc_begin_locked_transaction().
 */
extern void mcdc_commit_transaction(void);

/*
 * Like mcdc_begin_transaction(), with the definition lock of "sync_id" in share mode.
 */
extern void mcdc_begin_locked_transaction(int32 sync_id);

/* Acquires the session-level lock "tag" in "mode", ignoring lock_timeout. */
extern void mcdc_acquire_session_lock(const LOCKTAG *tag, LOCKMODE mode);

/*
 * Begins a transaction as the owner of "sync", during which its definition cannot
 * change.  Returns false, with no transaction open, if the definition has changed since
 * "sync" was loaded or a restart has been requested.
 */
extern bool mcdc_begin_sync_transaction(McdcSync *sync);

/* Restores the role, and commits the transaction of mcdc_begin_sync_transaction(). */
extern void mcdc_commit_sync_transaction(void);

/*
 * Clears the error state of "sync".  Call it in a transaction that proves that the last
 * error has been resolved.
 */
extern void mcdc_clear_error_state(McdcSync *sync);

/*
 * Returns the ID of the newest pending request of wait() or catch_up() for "sync", or 0
 * if there is none.
 */
extern uint64 mcdc_get_pending_wait_request(const McdcSync *sync);

/*
 * Completes the requests for "sync" up to "request_id".  The caller must have committed
 * all changes that the source had when mcdc_get_pending_wait_request() returned that
 * ID.
 */
extern void mcdc_complete_wait_request(McdcSync *sync, uint64 request_id);

/* Posts the wait request of catch_up(), which only this process sees. */
extern void mcdc_post_local_wait_request(void);

/* Returns true if the request of mcdc_post_local_wait_request() is still pending. */
extern bool mcdc_has_local_wait_request(void);

#endif /* MCDC_WORKER_TRANSACTION_H */
