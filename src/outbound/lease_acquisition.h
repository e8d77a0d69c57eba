/*
 * lease_acquisition.h
 *		Decides whether this cluster may take the leases of a sync, and takes them.
 */
#ifndef MCDC_LEASE_ACQUISITION_H
#define MCDC_LEASE_ACQUISITION_H

#include "outbound/lease.h"

typedef enum McdcLeaseAvailability
{
	MCDC_LEASE_AVAILABLE,
	MCDC_LEASE_UNEXPIRED, /* its owner may have stopped; check again */
	MCDC_LEASE_DENIED	  /* the caller must commit, and then report this */
} McdcLeaseAvailability;

/*
 * Reads the leases of "set", and returns whether all can be acquired.  "slot_is_lost"
 * tells whether the sync lacks a valid replication slot.
 */
extern McdcLeaseAvailability mcdc_check_leases(McdcLeaseSet *set, bool slot_is_lost);

/* Raises the error for "set", for which a check has returned MCDC_LEASE_DENIED. */
[[noreturn]] extern void mcdc_report_denied_lease(const McdcLeaseSet *set);

/*
 * Acquires the leases of "set", which the last check has found available, for writes in
 * the sessions "session_ids".  Invalidates the sessions of the previous owners.
 */
extern void mcdc_acquire_leases(McdcLeaseSet *set, McdcDoc session_ids,
								bool slot_is_lost);

/*
 * Lets this database take an expired lease of table "table_id" once, whatever its WAL
 * position.  If "table_id" is 0, this applies to all tables of "sync".
 */
extern void mcdc_allow_lease_takeover(const McdcSync *sync, int32 table_id);

/*
 * Deletes the catalog's record of the lease of table "table_id" of "sync".  Aborts any
 * MongoDB transaction that a killed worker has left open, without waiting.
 */
extern void mcdc_abandon_lease(const McdcSync *sync, int32 table_id);

#endif /* MCDC_LEASE_ACQUISITION_H */
