/*
 * write_protection.h
 *		Rejects local writes that would make a target differ from its source.
 */
#ifndef MCDC_WRITE_PROTECTION_H
#define MCDC_WRITE_PROTECTION_H

/* Returns false if the catalog is that of release 1.0, which has no trigger function.
 */
extern bool mcdc_write_protection_is_available(void);

/*
 * Creates the missing protection triggers on the target "relid" and its partitions,
 * unless it is the target of a one-time snapshot.  Without "wait", a relation that
 * cannot be locked immediately is skipped.
 */
extern void mcdc_add_write_protection(Oid relid, bool wait);

/*
 * Drops the protection triggers of "relid" and its partitions, which may have been
 * dropped.  A relation that is in use keeps its triggers, which have no effect outside
 * a sync.
 */
extern void mcdc_remove_write_protection(Oid relid);

/*
 * Must be called by a DDL command before it looks for targets to protect.  During a
 * parallel restore, either the command then sees the rows of "sync_tables", or their
 * restore waits until the command has released its table locks.
 */
extern void mcdc_serialize_with_catalog_restore(void);

#endif /* MCDC_WRITE_PROTECTION_H */
