/*
 * replica_identity.h
 *		Keeps the replica identities of outbound sources valid across DDL.
 */
#ifndef MCDC_REPLICA_IDENTITY_H
#define MCDC_REPLICA_IDENTITY_H

#include "nodes/nodes.h"

/*
 * Validates each source of an active outbound sync that the DDL "statement" has locked
 * exclusively, and raises an error if it can no longer be synced.  Gives new partitions
 * a replica identity.  Must be called from an event trigger, after the statement.
 */
extern void mcdc_validate_locked_sources(const Node *statement);

#endif /* MCDC_REPLICA_IDENTITY_H */
