/*
 * target_protection.h
 *		Updates the write protection and the foreign keys of targets after DDL.
 */
#ifndef MCDC_TARGET_PROTECTION_H
#define MCDC_TARGET_PROTECTION_H

#include "nodes/nodes.h"

/*
 * In the ddl_command_end trigger of "statement", adds write protection to the new
 * partitions of targets, and removes it from the detached ones.  Also marks the foreign
 * keys that an active sync can violate as NOT VALID.
 */
extern void mcdc_protect_targets_after_ddl(const Node *statement);

/* Creates the missing write protection of all targets, which pg_upgrade omits. */
extern void mcdc_protect_all_targets(void);

#endif /* MCDC_TARGET_PROTECTION_H */
