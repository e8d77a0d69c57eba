/*
 * binary_vector.h
 *		BSON binary vectors (subtype 9), as arrays of float4.
 */
#ifndef MCDC_BINARY_VECTOR_H
#define MCDC_BINARY_VECTOR_H

#include "document/document.h"

/* The first byte of a binary vector. */
typedef enum McdcVectorElementType
{
	MCDC_VECTOR_INT8 = 0x03,
	MCDC_VECTOR_PACKED_BIT = 0x10,
	MCDC_VECTOR_FLOAT32 = 0x27
} McdcVectorElementType;

typedef struct McdcVector
{
	McdcVectorElementType element_type;
	int count;
	float4 *elements;
} McdcVector;

/* Returns true if "value" has binary subtype 9. */
extern bool mcdc_value_is_binary_vector(const bson_value_t *value);

/* Sets *vector from "value", a binary vector.  Returns false if it is malformed. */
extern bool mcdc_parse_binary_vector(const bson_value_t *value, McdcVector *vector);

/*
 * Returns "vector" as a binary vector.  It has the element type of "vector" if that can
 * represent every element, and float32 otherwise.
 */
extern bson_value_t mcdc_make_binary_vector(const McdcVector *vector);

#endif /* MCDC_BINARY_VECTOR_H */
