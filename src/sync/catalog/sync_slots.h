/*
 * sync_slots.h
 *		Access to the catalog table "sync_slots".
 */
#ifndef MCDC_CATALOG_SYNC_SLOTS_H
#define MCDC_CATALOG_SYNC_SLOTS_H

#include "access/xlogdefs.h"

typedef struct McdcSyncSlotRow
{
	const char *slot_name;

	/* The sync has not advanced the slot past this LSN; invalid if it may have. */
	XLogRecPtr confirmed_lsn;
} McdcSyncSlotRow;

/*
 * Returns the row of sync "sync_id".  Returns NULL if there is none, or if its
 * replication slot is missing, invalidated or in another database.
 */
extern McdcSyncSlotRow *mcdc_catalog_get_valid_slot(int32 sync_id);

/*
 * Assigns "slot_name" to sync "sync_id", with an invalid confirmed_lsn.  Returns false
 * if another sync has that name.
 */
extern bool mcdc_catalog_assign_slot(int32 sync_id, const char *slot_name);

/* Sets the confirmed_lsn of sync "sync_id" to "lsn", which may be invalid. */
extern void mcdc_catalog_set_slot_lsn(int32 sync_id, XLogRecPtr lsn);

/*
 * Deletes the row of the sync whose publication is called "publication_name", if any.
 */
extern void mcdc_catalog_unassign_slot(const char *publication_name);

/* Returns true if "slot_name" is assigned to a sync. */
extern bool mcdc_catalog_slot_is_assigned(const char *slot_name);

/* Returns true if the table exists.  The catalog of version 1.0 lacks it. */
extern bool mcdc_catalog_has_sync_slots(void);

#endif /* MCDC_CATALOG_SYNC_SLOTS_H */
