/*
 * sync_commands.h
 *		Functions that the control functions share with the event triggers.
 */
#ifndef MCDC_SYNC_COMMANDS_H
#define MCDC_SYNC_COMMANDS_H

#include "sync/sync.h"

/* Removes "table_id" from "sync", which mcdc_begin_sync_change() must have locked. */
extern void mcdc_remove_table_from_sync(McdcSync *sync, int32 table_id);

/*
 * Deletes "sync", which mcdc_begin_sync_change() must have locked.  Its targets stay.
 */
extern void mcdc_delete_sync(McdcSync *sync);

/* Returns true if a sync keeps the value that "option" had at its creation. */
extern bool mcdc_option_is_immutable(McdcOption option);

/*
 * Returns the ID of the table of "sync" whose target is "target", or raises an error.
 */
extern int32 mcdc_get_sync_table_id(const McdcSync *sync, Oid target);

#endif /* MCDC_SYNC_COMMANDS_H */
