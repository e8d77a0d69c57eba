/*
 * transforms.h
 *		The options that change how a column's values are converted, and the types to
 *		which they apply.
 */
#ifndef MCDC_TRANSFORMS_H
#define MCDC_TRANSFORMS_H

#include "document/bson_type.h"

/* Values of the "cast_from" column option, in the order of its definition. */
typedef enum McdcCastSource
{
	MCDC_CAST_NONE,
	MCDC_CAST_STRING,
	MCDC_CAST_EPOCH_MILLIS,
	MCDC_CAST_EPOCH_SECONDS
} McdcCastSource;

/* A zeroed struct selects the default conversions. */
typedef struct McdcTransforms
{
	McdcCastSource cast_from;
	McdcBsonType legacy_uuid_type; /* of binary subtype 3, or MCDC_BSON_NONE */
	bool plain_json;			   /* jsonb has no Extended JSON type wrappers */
} McdcTransforms;

/* Types of other extensions.  They are recognized by name, at run time. */
typedef enum McdcExtensionType
{
	MCDC_EXTENSION_TYPE_NONE,
	MCDC_EXTENSION_TYPE_GEOMETRY,
	MCDC_EXTENSION_TYPE_GEOGRAPHY,
	MCDC_EXTENSION_TYPE_VECTOR
} McdcExtensionType;

/* Returns the base-10 logarithm of the number of microseconds in "unit". */
static inline int
mcdc_get_epoch_unit_scale(McdcCastSource unit)
{
	Assert(unit == MCDC_CAST_EPOCH_MILLIS || unit == MCDC_CAST_EPOCH_SECONDS);
	return unit == MCDC_CAST_EPOCH_MILLIS ? 3 : 6;
}

/* Returns the kind of the base type "type". */
extern McdcExtensionType mcdc_identify_extension_type(Oid type);

/* Returns true if "source" can be cast to "type" or, for an array, to its elements. */
extern bool mcdc_type_supports_cast(Oid type, McdcCastSource source);

/* Returns true if "type" is "member_type", or has it as a part at any depth. */
extern bool mcdc_type_contains(Oid type, Oid member_type);

/*
 * Returns those of "transforms" that apply to a value of "type" whose bson_type is
 * "declared_type".  A legacy UUID "declared_type" is the default for legacy_uuid_type.
 */
extern McdcTransforms mcdc_select_transforms(McdcTransforms transforms, Oid type,
											 McdcBsonType declared_type);

/*
 * Selects text formats that do not depend on the session's settings: ISO dates in UTC,
 * and exact floats.  Returns the nesting level to pass to AtEOXact_GUC().
 */
extern int mcdc_set_portable_formats(void);

#endif /* MCDC_TRANSFORMS_H */
