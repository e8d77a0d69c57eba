/*
 * bson_type.h
 *		BSON types, as named by the "bson_type" option.
 */
#ifndef MCDC_BSON_TYPE_H
#define MCDC_BSON_TYPE_H

#include "document/document.h"

/* Up to MCDC_BSON_DECIMAL, these have the values of libbson's bson_type_t. */
typedef enum McdcBsonType
{
	MCDC_BSON_NONE, /* the option is not set */
	MCDC_BSON_DOUBLE,
	MCDC_BSON_STRING,
	MCDC_BSON_OBJECT,
	MCDC_BSON_ARRAY,
	MCDC_BSON_BINARY, /* any binary value except a UUID */
	MCDC_BSON_UNDEFINED,
	MCDC_BSON_OBJECT_ID,
	MCDC_BSON_BOOL,
	MCDC_BSON_DATE,
	MCDC_BSON_NULL,
	MCDC_BSON_REGEX,
	MCDC_BSON_DB_POINTER,
	MCDC_BSON_JAVASCRIPT,
	MCDC_BSON_SYMBOL,
	MCDC_BSON_JAVASCRIPT_WITH_SCOPE,
	MCDC_BSON_INT,
	MCDC_BSON_TIMESTAMP,
	MCDC_BSON_LONG,
	MCDC_BSON_DECIMAL,
	MCDC_BSON_MIN_KEY,
	MCDC_BSON_MAX_KEY,
	MCDC_BSON_UUID,	  /* 16 bytes of binary subtype 4 */
	MCDC_BSON_NUMBER, /* MongoDB's alias for all numeric types; no value has it */

	/* mcdc_get_bson_type() reports the remaining types as MCDC_BSON_BINARY. */
	MCDC_BSON_VECTOR, /* binary subtype 9 */

	/* 16 bytes of binary subtype 3, in the order of the uuid_representation keywords */
	MCDC_BSON_JAVA_UUID,
	MCDC_BSON_CSHARP_UUID,
	MCDC_BSON_PYTHON_UUID
} McdcBsonType;

#define MCDC_BSON_TYPE_COUNT (MCDC_BSON_PYTHON_UUID + 1)

/* A bitmask of MCDC_TYPE_BIT() values. */
typedef uint32 McdcBsonTypeSet;

#define MCDC_TYPE_BIT(type) ((McdcBsonTypeSet) 1 << (type))
#define MCDC_INTEGER_TYPES                                                             \
	(MCDC_TYPE_BIT(MCDC_BSON_INT) | MCDC_TYPE_BIT(MCDC_BSON_LONG))
#define MCDC_NUMBER_TYPES                                                              \
	(MCDC_INTEGER_TYPES | MCDC_TYPE_BIT(MCDC_BSON_DOUBLE) |                            \
	 MCDC_TYPE_BIT(MCDC_BSON_DECIMAL) | MCDC_TYPE_BIT(MCDC_BSON_NUMBER))
#define MCDC_STRING_TYPES                                                              \
	(MCDC_TYPE_BIT(MCDC_BSON_STRING) | MCDC_TYPE_BIT(MCDC_BSON_SYMBOL))

/* Every type that $type can name, except its alias "number". */
#define MCDC_ALL_TYPES (MCDC_TYPE_BIT(MCDC_BSON_UUID) - MCDC_TYPE_BIT(MCDC_BSON_DOUBLE))

/*
 * Returns the type called "name", ignoring case, blanks, "_", "-" and "$", or
 * MCDC_BSON_NONE if "name" is NULL.  Raises an error for an unknown name.
 */
extern McdcBsonType mcdc_parse_bson_type(const char *name);

/* Returns MongoDB's $type alias for "type", or "uuid"; NULL for MCDC_BSON_NONE. */
extern const char *mcdc_get_bson_type_name(McdcBsonType type);

/* Returns the type of "value", distinguishing UUIDs from other binary values. */
static inline McdcBsonType
mcdc_get_bson_type(const bson_value_t *value)
{
	if (value->value_type == BSON_TYPE_BINARY &&
		value->value.v_binary.subtype == BSON_SUBTYPE_UUID &&
		value->value.v_binary.data_len == 16)
		return MCDC_BSON_UUID;
	if (value->value_type == BSON_TYPE_MINKEY)
		return MCDC_BSON_MIN_KEY;
	if (value->value_type == BSON_TYPE_MAXKEY)
		return MCDC_BSON_MAX_KEY;
	return (McdcBsonType) value->value_type;
}

/* Returns true if "type" is int, long, double, decimal or the alias "number". */
static inline bool
mcdc_bson_type_is_number(McdcBsonType type)
{
	return (MCDC_TYPE_BIT(type) & MCDC_NUMBER_TYPES) != 0;
}

/* Returns true if "type" is one of the byte orders of binary subtype 3. */
static inline bool
mcdc_bson_type_is_legacy_uuid(McdcBsonType type)
{
	return type >= MCDC_BSON_JAVA_UUID && type <= MCDC_BSON_PYTHON_UUID;
}

/* Returns true if "value" is 16 bytes of binary subtype 3. */
static inline bool
mcdc_value_is_legacy_uuid(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_BINARY &&
		   value->value.v_binary.subtype == BSON_SUBTYPE_UUID_DEPRECATED &&
		   value->value.v_binary.data_len == 16;
}

/*
 * Like mcdc_get_bson_type(), but returns "legacy_uuid_type", unless that is
 * MCDC_BSON_NONE, for a legacy UUID.
 */
static inline McdcBsonType
mcdc_classify_value(const bson_value_t *value, McdcBsonType legacy_uuid_type)
{
	if (legacy_uuid_type != MCDC_BSON_NONE && mcdc_value_is_legacy_uuid(value))
		return legacy_uuid_type;
	return mcdc_get_bson_type(value);
}

#endif /* MCDC_BSON_TYPE_H */
