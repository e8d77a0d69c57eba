/*
 * value_compare.h
 *		Equality and ordering of BSON values.
 */
#ifndef MCDC_VALUE_COMPARE_H
#define MCDC_VALUE_COMPARE_H

#include "document/raw_bson.h"

/*
 * Returns a negative, zero or positive value as "a" sorts before, with or after "b"
 * in MongoDB under the simple collation.
 */
extern int mcdc_compare_values(const bson_value_t *a, const bson_value_t *b);

/*
 * Appends to "out" a byte string for "value" that is identical for two values if and
 * only if MongoDB considers them equal.  Suitable for hashing.
 */
extern void mcdc_append_equality_key(StringInfo out, const bson_value_t *value);

/* Returns true if "a" and "b" have the same BSON type and the same bytes. */
extern bool mcdc_values_identical(const bson_value_t *a, const bson_value_t *b);

#endif /* MCDC_VALUE_COMPARE_H */
