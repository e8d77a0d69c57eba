/*
 * key_set.h
 *		An exact set of key hashes that spills to a temporary file.
 */
#ifndef MCDC_KEY_SET_H
#define MCDC_KEY_SET_H

#include "sink/document_key.h"

typedef struct McdcKeySet McdcKeySet;

/*
 * Returns an empty set.  The set and its temporary file are released with the current
 * memory context.
 */
extern McdcKeySet *mcdc_key_set_create(void);

/* Adds "key" to "set". */
extern void mcdc_key_set_add(McdcKeySet *set, McdcKeyDigest key);

/* Returns whether "set" contains "key". */
extern bool mcdc_key_set_contains(const McdcKeySet *set, McdcKeyDigest key);

#endif /* MCDC_KEY_SET_H */
