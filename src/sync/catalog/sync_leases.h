/*
 * sync_leases.h
 *		Access to the catalog table "sync_leases".
 */
#ifndef MCDC_CATALOG_SYNC_LEASES_H
#define MCDC_CATALOG_SYNC_LEASES_H

#include "document/document.h"

typedef struct McdcSyncLeaseRow
{
	uint64 checksum;		  /* of the last WAL position stored in the lease */
	uint64 takeover_identity; /* of the database that may ignore that position */
	bool was_in_use;		  /* another owner was seen to renew the lease */
	McdcDoc session_ids;	  /* of the last acquisition; NULL after a denial */
} McdcSyncLeaseRow;

/* Returns the row of table "table_id", which is all zeros if it does not exist. */
extern McdcSyncLeaseRow mcdc_catalog_get_lease(int32 table_id);

/* Resets the row of "table_id" to that of a lease that "session_ids" have acquired. */
extern void mcdc_catalog_set_lease_acquired(int32 table_id, uint64 checksum,
											McdcDoc session_ids);

/* Sets the checksum of the acquired lease of "table_id". */
extern void mcdc_catalog_set_lease_checksum(int32 table_id, uint64 checksum);

/* Deletes the session ids of "table_id", and sets was_in_use if "is_in_use" is true. */
extern void mcdc_catalog_set_lease_denied(int32 table_id, bool is_in_use);

/* Sets takeover_identity for "table_id", or for all tables of "sync_id" if it is 0. */
extern void mcdc_catalog_allow_lease_takeover(int32 sync_id, int32 table_id,
											  uint64 identity);

/* Deletes the row of "table_id", and returns its session ids or NULL. */
extern McdcDoc mcdc_catalog_delete_lease(int32 table_id);

#endif /* MCDC_CATALOG_SYNC_LEASES_H */
