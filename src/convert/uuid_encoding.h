/*
 * uuid_encoding.h
 *		The BSON values other than binary subtype 4 and strings that hold a uuid.
 *
 * Binary subtype 3 has the byte order of the driver that wrote it.  An ObjectId
 * corresponds to the uuid that has its 12 bytes followed by four zero bytes.
 */
#ifndef MCDC_UUID_ENCODING_H
#define MCDC_UUID_ENCODING_H

#include "utils/uuid.h"

#include "document/bson_type.h"

/* Returns the uuid of "value", which is an ObjectId or has the legacy UUID "type". */
extern pg_uuid_t *mcdc_decode_uuid_as(const bson_value_t *value, McdcBsonType type);

/*
 * Sets *value to "uuid" as "type".  Returns false unless "type" is a legacy UUID type,
 * or is objectId and can represent "uuid".
 */
extern bool mcdc_encode_uuid_as(const pg_uuid_t *uuid, McdcBsonType type,
								bson_value_t *value);

#endif /* MCDC_UUID_ENCODING_H */
