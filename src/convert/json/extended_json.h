/*
 * extended_json.h
 *		Extended JSON type wrappers, such as {"$oid": "..."}, which represent the
 *		BSON types that JSON lacks.
 */
#ifndef MCDC_EXTENDED_JSON_H
#define MCDC_EXTENDED_JSON_H

#include "document/number.h"
#include "document/raw_bson.h"

/* A private pseudo-type for a long that must be written as {"$numberLong": "..."}. */
#define MCDC_TYPE_WRAPPED_LONG ((bson_type_t) 0x40)

/*
 * The fields of a type wrapper.  Their names need no escaping, and their values may
 * point into "text".
 */
typedef struct McdcTypeWrapper
{
	int field_count;
	McdcField fields[2];
	char text[MCDC_NUMBER_TEXT_SIZE];
} McdcTypeWrapper;

/* Fills *wrapper for "value", which must be a double or of a type that JSON lacks. */
extern void mcdc_to_extended_json(const bson_value_t *value, McdcTypeWrapper *wrapper);

/* Like mcdc_to_extended_json(), for the strict mode of Extended JSON v1. */
extern void mcdc_to_legacy_extended_json(const bson_value_t *value,
										 McdcTypeWrapper *wrapper);

/* Returns true if "name" ("length" bytes) makes its object a type wrapper. */
extern bool mcdc_is_type_wrapper_key(const char *name, int length);

/*
 * Escapes the name of the ordinary field "field" for JSON, including its "$" if the
 * name is a type wrapper key.
 */
extern void mcdc_escape_field_name(McdcField *field);

/*
 * Converts the type wrapper "doc", which has the type wrapper key "key", to *value,
 * which may point into "doc".  Returns NULL on success, else an error detail.
 */
extern const char *mcdc_from_extended_json(McdcDoc doc, const char *key,
										   bson_value_t *value);

#endif /* MCDC_EXTENDED_JSON_H */
