/*
 * binary_vector.c
 *		Parses and builds BSON binary vectors.
 *
 * The first byte is the element type, and the second is the number of unused bits in
 * the last byte.  Floats are little-endian, and bits are packed from the most
 * significant.
 */
#include "postgres.h"

#include <math.h>

#include "convert/binary_vector.h"
#include "document/raw_bson.h"

/* Older versions of libbson have no name for this subtype. */
#define VECTOR_SUBTYPE ((bson_subtype_t) 0x09)

#define HEADER_SIZE 2

/* Returns the number of bits in one element of "type", or 0 for an unknown type. */
static int
get_element_bits(McdcVectorElementType type)
{
	switch (type)
	{
		case MCDC_VECTOR_INT8:
			return 8;
		case MCDC_VECTOR_PACKED_BIT:
			return 1;
		case MCDC_VECTOR_FLOAT32:
			return 32;
	}
	return 0;
}

bool
mcdc_value_is_binary_vector(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_BINARY &&
		   value->value.v_binary.subtype == VECTOR_SUBTYPE;
}

static float4
read_element(const uint8 *data, McdcVectorElementType type, Size index)
{
	uint32 bits;
	float4 element;

	if (type == MCDC_VECTOR_INT8)
		return (int8) data[index];
	if (type == MCDC_VECTOR_PACKED_BIT)
		return (data[index / 8] & 0x80 >> index % 8) != 0 ? 1 : 0;
	memcpy(&bits, data + index * sizeof(bits), sizeof(bits));
	bits = BSON_UINT32_FROM_LE(bits);
	memcpy(&element, &bits, sizeof(element));
	return element;
}

bool
mcdc_parse_binary_vector(const bson_value_t *value, McdcVector *vector)
{
	const uint8 *data = value->value.v_binary.data;
	int64 bit_count = ((int64) value->value.v_binary.data_len - HEADER_SIZE) * 8;
	int element_bits;

	if (bit_count < 0)
		return false;
	vector->element_type = data[0];
	element_bits = get_element_bits(vector->element_type);
	bit_count -= data[1];
	if (element_bits == 0 || data[1] > 7 || bit_count < 0 ||
		bit_count % element_bits != 0)
		return false;

	vector->count = (int) (bit_count / element_bits);
	vector->elements = palloc(sizeof(float4) * vector->count);
	for (int i = 0; i < vector->count; i++)
		vector->elements[i] = read_element(data + HEADER_SIZE, vector->element_type, i);
	return true;
}

static bool
can_represent_element(McdcVectorElementType type, float4 element)
{
	if (type == MCDC_VECTOR_INT8)
		return element >= PG_INT8_MIN && element <= PG_INT8_MAX &&
			   element == rintf(element);
	return type == MCDC_VECTOR_FLOAT32 || element == 0 || element == 1;
}

static void
write_element(uint8 *data, McdcVectorElementType type, Size index, float4 element)
{
	uint32 bits;

	if (type == MCDC_VECTOR_INT8)
		data[index] = (uint8) (int8) element;
	else if (type == MCDC_VECTOR_PACKED_BIT)
		data[index / 8] |= element != 0 ? 0x80 >> index % 8 : 0;
	else
	{
		memcpy(&bits, &element, sizeof(bits));
		bits = BSON_UINT32_TO_LE(bits);
		memcpy(data + index * sizeof(bits), &bits, sizeof(bits));
	}
}

bson_value_t
mcdc_make_binary_vector(const McdcVector *vector)
{
	McdcVectorElementType type = vector->element_type;
	int64 bit_count;
	int64 data_size;
	uint8 *data;

	for (int i = 0; i < vector->count; i++)
		if (!can_represent_element(type, vector->elements[i]))
			type = MCDC_VECTOR_FLOAT32;
	bit_count = (int64) vector->count * get_element_bits(type);
	data_size = (bit_count + 7) / 8;

	data = palloc0(HEADER_SIZE + data_size);
	data[0] = type;
	data[1] = (uint8) (data_size * 8 - bit_count);
	for (int i = 0; i < vector->count; i++)
		write_element(data + HEADER_SIZE, type, i, vector->elements[i]);
	return mcdc_make_binary_value(data, (int) (HEADER_SIZE + data_size),
								  VECTOR_SUBTYPE);
}
