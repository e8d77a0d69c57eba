/*
 * invalidation.h
 *		Detects when data derived from the system catalogs may be out of date.
 */
#ifndef MCDC_INVALIDATION_H
#define MCDC_INVALIDATION_H

#include "nodes/bitmapset.h"

/*
 * The catalog objects from which a cached value was built.  Besides the relations that
 * are added to it, it always includes all roles, functions, foreign servers and user
 * mappings, which seldom change.  A zeroed struct is out of date.
 */
typedef struct McdcDependencies
{
	uint64 valid_at; /* the invalidation count at which the value was last valid */
	Bitmapset *buckets;
} McdcDependencies;

/*
 * Returns a counter, never 0, that increases whenever any relation, type, function,
 * server or role may have changed.
 */
extern uint64 mcdc_get_invalidation_count(void);

/* Initializes "dependencies".  Call this before reading the catalogs. */
extern void mcdc_init_dependencies(McdcDependencies *dependencies);

/*
 * Adds the table "relid" and the types of its columns, including nested types, to
 * "dependencies".  Allocates in the current memory context.
 */
extern void mcdc_depend_on_relation(McdcDependencies *dependencies, Oid relid);

/*
 * Returns false if an object in "dependencies" may have changed since they were
 * initialized.  Does not access the catalogs.
 */
extern bool mcdc_dependencies_are_valid(McdcDependencies *dependencies);

#endif /* MCDC_INVALIDATION_H */
