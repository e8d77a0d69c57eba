/*
 * publication.h
 *		The publication of an outbound sync.
 */
#ifndef MCDC_PUBLICATION_H
#define MCDC_PUBLICATION_H

#include "sync/sync.h"

/* Returns the name of the publication of "sync", whether or not it exists. */
extern char *mcdc_get_publication_name(const McdcSync *sync);

/*
 * Creates the publication of "sync" if necessary, and makes it contain exactly the
 * sync's source tables.  Schedules a resync of each table that it adds.
 */
extern void mcdc_update_publication(const McdcSync *sync);

/* Returns whether the publication of "sync" publishes every change of every source. */
extern bool mcdc_publication_is_current(const McdcSync *sync);

/* Drops the publication of "sync", if it exists. */
extern void mcdc_drop_publication(const McdcSync *sync);

/*
 * Removes the source of table "table_id" from the publication of "sync", unless another
 * table of the sync has the same source.
 */
extern void mcdc_remove_from_publication(const McdcSync *sync, int32 table_id);

/*
 * Makes the publication of each sync depend on the extension.  That dependency is
 * missing if the sync has not run since a restore.
 */
extern void mcdc_ensure_publication_dependencies(void);

#endif /* MCDC_PUBLICATION_H */
