/*
 * lease.h
 *		The leases that allow only one PostgreSQL cluster to write to a collection.
 */
#ifndef MCDC_LEASE_H
#define MCDC_LEASE_H

#include "client/write/write_op.h"
#include "outbound/wal/wal_history.h"
#include "sync/sync.h"

typedef struct McdcLeaseProgress
{
	McdcWalPosition position; /* the collection has no data from later WAL */
	XLogRecPtr applied_lsn;	  /* it has all transactions that committed before this */
} McdcLeaseProgress;

/* The lease on the collection of one table. */
typedef struct McdcLease
{
	int32 table_id;
	McdcWriteTarget collection;
	const McdcWriteTarget *lease_collection; /* shared within a database */
	McdcLeaseProgress progress;				 /* as MongoDB has acknowledged it */

	/* Private to lease.c and lease_acquisition.c */
	McdcDoc previous_doc; /* as last read; NULL if there was none */
} McdcLease;

/* The leases of one run of a sync. */
typedef struct McdcLeaseSet
{
	const McdcSync *sync;
	List *leases; /* McdcLeases */
	int64 token;  /* random; a lease that has another token is lost */

	/* Private to lease.c and lease_acquisition.c */
	const McdcLease *denied_lease;
	const char *denial_reason;
	McdcConnection *connection;
	List *lease_collections;
	struct McdcBulkWriter *writer;
	TimestampTz renewal_time; /* 0 until the first write */
} McdcLeaseSet;

/*
 * Returns the leases for the tables of "sync", not yet acquired, in the current memory
 * context.  This does not contact MongoDB.
 */
extern McdcLeaseSet *mcdc_create_lease_set(const McdcSync *sync);

/* Returns the lease in "set" of table "table_id". */
extern McdcLease *mcdc_get_lease(const McdcLeaseSet *set, int32 table_id);

/*
 * Returns a write that sets "fields" in the document of "lease", and extends its
 * expiry. It fails unless that document matches "filter", or if that is NULL, unless
 * "set" holds the lease.  "fields" are aggregation expressions, to which those of
 * "progress" are added.  Both may be NULL.
 */
extern McdcWriteOp mcdc_build_lease_update(const McdcLeaseSet *set,
										   const McdcLease *lease, const bson_t *filter,
										   bson_t *fields,
										   const McdcLeaseProgress *progress);

/*
 * Applies the "count" "updates", from mcdc_build_lease_update(), outside a transaction.
 * Raises an error if one fails.
 */
extern void mcdc_apply_lease_updates(McdcLeaseSet *set, const McdcWriteOp *updates,
									 int count);

/* Records in "lease" and in the catalog that MongoDB has acknowledged "progress". */
extern void mcdc_confirm_lease_progress(McdcLease *lease, McdcLeaseProgress progress);

/*
 * Extends the leases of "set" if that is due, or if "force" is true.  Returns whether
 * it did.  Raises an error if one is lost.
 */
extern bool mcdc_renew_leases(McdcLeaseSet *set, bool force);

/* Raises the transient error for a lease that "set" no longer holds. */
[[noreturn]] extern void mcdc_report_lost_lease(const McdcLeaseSet *set);

/* Makes the leases that "set" holds expire, without waiting.  Safe during abort. */
extern void mcdc_release_leases(McdcLeaseSet *set);

#endif /* MCDC_LEASE_H */
