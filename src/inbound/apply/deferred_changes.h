/*
 * deferred_changes.h
 *		Queues the changes that cannot be written until a column has a wider type.
 *
 * widening_check.h decides which those are.  A mirror defers single keys, and keeps
 * only the last version of each document.  A changelog must keep its order, so it
 * defers all changes from the first such one until the widening has ended.
 */
#ifndef MCDC_DEFERRED_CHANGES_H
#define MCDC_DEFERRED_CHANGES_H

#include "inbound/apply/change.h"

/*
 * A page is one catalog row of deferred changes.  The sync applies no change events
 * while it applies this many changes, so the number is small.
 */
#define MCDC_CHANGES_PER_PAGE 1024

/*
 * Prepares the target of "captured" for the McdcChanges "changes": chooses the type of
 * its key, makes the key non-unique, and starts widenings, as necessary.  Defers the
 * changes that must wait, and returns the others.  A partial update that must wait
 * becomes an MCDC_CHANGE_REFETCH instead.  No writer may be open.
 */
[[nodiscard]] extern List *mcdc_defer_unwritable_changes(
	McdcCapturedCollection *captured, List *changes);

/*
 * Appends the McdcChanges "changes" of "captured" to the queue of deferred changes of
 * the row "widening_id" of "sync_widenings".
 */
extern void mcdc_defer_changes(int32 widening_id, McdcCapturedCollection *captured,
							   List *changes);

/*
 * If the changelog "target" is deferring its changes, queues the deletion of all its
 * keys as a page without changes, and returns true.
 */
extern bool mcdc_defer_changelog_reset(const McdcTarget *target);

#endif /* MCDC_DEFERRED_CHANGES_H */
