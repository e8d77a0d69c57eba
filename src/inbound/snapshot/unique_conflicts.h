/*
 * unique_conflicts.h
 *		Resolves the conflicts in a mirror's unique indexes before a commit.
 */
#ifndef MCDC_UNIQUE_CONFLICTS_H
#define MCDC_UNIQUE_CONFLICTS_H

#include "inbound/target/target.h"

/*
 * Runs the deferred unique checks of "target", and refetches the documents of
 * conflicting rows through "connection" until no conflict remains.  A duplicate that
 * also exists in MongoDB raises an error or, with on_error 'park', goes to the
 * dead-letter table.
 *
 * Returns a cluster time that no refetched document is newer than, or 0 if nothing was
 * refetched.
 */
extern McdcClusterTime mcdc_resolve_unique_conflicts(McdcTarget *target,
													 McdcConnection *connection);

#endif /* MCDC_UNIQUE_CONFLICTS_H */
