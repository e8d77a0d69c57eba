/*
 * child_table.h
 *		Targets that have one row for each element of an array.
 *
 * A child table is a target in its own right, with its own snapshot state.  The key of
 * its mapping identifies a document, so all rows of a document are found, compared and
 * deleted together.  It changes in the commit of its parent because they have the same
 * events.  Sharing a read with the parent saves work, and is never needed for that.
 */
#ifndef MCDC_CHILD_TABLE_H
#define MCDC_CHILD_TABLE_H

#include "client/stream/change_event.h"
#include "inbound/target/column_mapping.h"

/* Returns true if "target" has one row for each element of an array. */
static inline bool
mcdc_target_is_child(const McdcTarget *target)
{
	return target->config.unwind_paths != NIL;
}

/* Raises an error if "relation", the table of the child "target", does not suit it. */
extern void mcdc_validate_child_table(McdcTarget *target, Relation relation);

/* Raises an error if "options" has a max_unwind_depth that its other options rule out.
 */
extern void mcdc_validate_unwind_depth(const McdcOptions *options);

/* Returns true if "event" cannot change a row of the child "target". */
extern bool mcdc_child_can_skip_event(McdcTarget *target, const McdcEvent *event);

/*
 * Returns true if one of "a" and "b" belongs to a child table, and the documents that
 * are read for either can also be written to the other.
 */
extern bool mcdc_collections_share_reads(const McdcCapturedCollection *a,
										 const McdcCapturedCollection *b);

/*
 * Loads the other McdcCapturedCollections that share reads with "captured" and have
 * chunks to copy.
 */
extern List *mcdc_load_copying_relatives(const McdcCapturedCollection *captured);

/*
 * Appends to the command "find" a projection with the fields that "captured" and the
 * McdcCapturedCollections "relatives" need.  Does nothing if "relatives" is NIL.
 */
extern void mcdc_append_shared_projection(bson_t *find,
										  McdcCapturedCollection *captured,
										  List *relatives);

#endif /* MCDC_CHILD_TABLE_H */
