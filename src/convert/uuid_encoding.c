/*
 * uuid_encoding.c
 *		Converts between uuid and legacy UUIDs or ObjectIds.
 */
#include "postgres.h"

#include "convert/uuid_encoding.h"
#include "document/raw_bson.h"

/* Returns "bytes" permuted for "type".  Each permutation is its own inverse. */
static pg_uuid_t *
permute_bytes(const uint8 *bytes, McdcBsonType type)
{
	/* Java, C# and Python, as in McdcBsonType. */
	static const uint8 permutations[][UUID_LEN] = {
		{7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8},
		{3, 2, 1, 0, 5, 4, 7, 6, 8, 9, 10, 11, 12, 13, 14, 15},
		{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
	pg_uuid_t *result = palloc(sizeof(pg_uuid_t));

	Assert(mcdc_bson_type_is_legacy_uuid(type));
	for (int i = 0; i < UUID_LEN; i++)
		result->data[i] = bytes[permutations[type - MCDC_BSON_JAVA_UUID][i]];
	return result;
}

pg_uuid_t *
mcdc_decode_uuid_as(const bson_value_t *value, McdcBsonType type)
{
	if (type == MCDC_BSON_OBJECT_ID)
		return memcpy(palloc0(UUID_LEN), value->value.v_oid.bytes, sizeof(bson_oid_t));
	return permute_bytes(value->value.v_binary.data, type);
}

bool
mcdc_encode_uuid_as(const pg_uuid_t *uuid, McdcBsonType type, bson_value_t *value)
{
	static const uint8 padding[UUID_LEN - sizeof(bson_oid_t)] = {};

	if (mcdc_bson_type_is_legacy_uuid(type))
	{
		*value = mcdc_make_binary_value(permute_bytes(uuid->data, type), UUID_LEN,
										BSON_SUBTYPE_UUID_DEPRECATED);
		return true;
	}
	*value = (bson_value_t){.value_type = BSON_TYPE_OID};
	bson_oid_init_from_data(&value->value.v_oid, uuid->data);
	return type == MCDC_BSON_OBJECT_ID &&
		   memcmp(uuid->data + sizeof(bson_oid_t), padding, sizeof(padding)) == 0;
}
