/*
 * validate_target.h
 *		Rejects the tables that a sync could not keep equal to their source.
 */
#ifndef MCDC_VALIDATE_TARGET_H
#define MCDC_VALIDATE_TARGET_H

#include "inbound/target/column_mapping.h"

/*
 * Raises an error unless "relation" is a permanent user table whose rows are stored
 * locally.  Every writer checks this for the target and for each partition it opens.
 */
extern void mcdc_validate_target_relkind(Relation relation);

/*
 * Raises an error if the options, relation kind, columns, indexes or partitions of
 * "target" are unsuitable.  Does not check privileges.
 */
extern void mcdc_validate_target_definition(McdcTarget *target);

/*
 * Raises an error if the options of "target" need pre- and post-images, and
 * "collection" or the server of "connection" does not record them.
 */
extern void mcdc_validate_collection_images(const McdcTarget *target,
											McdcConnection *connection,
											const McdcCollection *collection);

/* Raises the error that "relation" has no index on the key columns of "mapping". */
extern void mcdc_report_missing_key_index(Relation relation,
										  const McdcColumnMapping *mapping);

/*
 * For use in ereport(): adds a hint with the command that enables pre- and post-images
 * for "database"."collection".
 */
extern int mcdc_errhint_enable_images(const char *database, const char *collection);

#endif /* MCDC_VALIDATE_TARGET_H */
