/*
 * replication_slot.h
 *		The replication slot of an outbound sync.
 *
 * The end of a transaction does not release a slot.  After any call that acquires one,
 * the caller must call mcdc_release_replication_slot(), also on error.
 */
#ifndef MCDC_REPLICATION_SLOT_H
#define MCDC_REPLICATION_SLOT_H

#include "access/xlogdefs.h"

#include "sync/sync.h"

/*
 * Raises an error unless the server and the current user can use logical decoding, or
 * if "needs_free_slot" is true and all replication slots are in use.
 */
extern void mcdc_check_replication_prerequisites(bool needs_free_slot);

/*
 * Acquires the slot of "sync".  Returns false if the slot or the publication is
 * missing, or if the slot was invalidated, or advanced by another process.
 */
extern bool mcdc_acquire_replication_slot(const McdcSync *sync);

/*
 * Chooses and returns the name of a new slot for "sync", whose publication must exist.
 * The transaction must commit before the slot is created.
 */
extern char *mcdc_assign_replication_slot_name(const McdcSync *sync);

/*
 * Creates and acquires the slot "slot_name" for "sync", replacing any slot of that
 * name. Waits for all transactions that have an XID; the current one must have none.
 */
extern void mcdc_create_replication_slot(const McdcSync *sync, const char *slot_name);

/*
 * Creates and acquires a temporary copy, named "copy_name", of the slot of "sync".
 * Returns false if that slot is missing or invalidated.
 */
extern bool mcdc_copy_replication_slot(const McdcSync *sync, const char *copy_name);

/*
 * Advances the acquired slot of "sync" to "lsn", so that earlier WAL can be recycled.
 * Must be called between the sync's transactions.
 */
extern void mcdc_advance_replication_slot(const McdcSync *sync, XLogRecPtr lsn);

/*
 * Records the position of the slot of "sync", if it is acquired, for the next call of
 * mcdc_acquire_replication_slot().  Must be called between the sync's transactions.
 */
extern void mcdc_record_replication_slot_lsn(const McdcSync *sync);

/* Releases the acquired slot, if any. */
extern void mcdc_release_replication_slot(void);

/* Drops the slot "slot_name" if it exists, and cancels any process that holds it. */
extern void mcdc_drop_replication_slot(const char *slot_name);

/* Drops the slot of "sync" when the current transaction commits. */
extern void mcdc_drop_replication_slot_at_commit(const McdcSync *sync);

/* Installs the hooks that drop a slot with its publication or the extension. */
extern void mcdc_init_replication_slot_cleanup(void);

#endif /* MCDC_REPLICATION_SLOT_H */
