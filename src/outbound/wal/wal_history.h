/*
 * wal_history.h
 *		Identifies positions in the WAL, and the cluster that has written it.
 */
#ifndef MCDC_WAL_HISTORY_H
#define MCDC_WAL_HISTORY_H

#include "access/xlogdefs.h"

/*
 * An LSN alone does not identify a history: a physical copy keeps the system identifier
 * and the timeline, and then writes other records at the same LSNs.
 */
typedef struct McdcWalPosition
{
	XLogRecPtr lsn;
	uint64 checksum; /* of the WAL that precedes "lsn"; 0 if that has been removed */
} McdcWalPosition;

/* Distinguishes a database from its copies.  It is the same after a restart. */
typedef struct McdcDatabaseIdentity
{
	uint64 system_identifier;
	TimeLineID timeline;
	Oid database_id;
	const char *address;  /* host name and port */
	uint64 location_hash; /* of "address" and the data directory */
} McdcDatabaseIdentity;

/* Returns the position of "lsn", which must be flushed, in this cluster's WAL. */
extern McdcWalPosition mcdc_get_wal_position(XLogRecPtr lsn);

/* Returns whether the WAL that this cluster retains contains "position". */
extern bool mcdc_wal_contains(McdcWalPosition position);

/* Returns whether this cluster has written WAL up to "lsn", and no longer retains it.
 */
extern bool mcdc_wal_was_removed(XLogRecPtr lsn);

/* Returns the identity of the current database. */
extern McdcDatabaseIdentity mcdc_get_database_identity(void);

/* Returns a hash of all fields of "identity". */
extern uint64 mcdc_hash_database_identity(const McdcDatabaseIdentity *identity);

#endif /* MCDC_WAL_HISTORY_H */
