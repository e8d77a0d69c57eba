/*
 * foreign_keys.h
 *		Marks the foreign keys that a sync can violate as NOT VALID.
 */
#ifndef MCDC_FOREIGN_KEYS_H
#define MCDC_FOREIGN_KEYS_H

#include "inbound/target/target.h"

/*
 * Marks the foreign keys from and to "target" as NOT VALID, with a notice, unless the
 * sync has finished writing it.  Raises an error for a key that PostgreSQL cannot mark.
 */
extern void mcdc_invalidate_foreign_keys(const McdcTarget *target);

#endif /* MCDC_FOREIGN_KEYS_H */
