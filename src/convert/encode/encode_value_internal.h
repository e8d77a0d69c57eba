/*
 * encode_value_internal.h
 *		Encoder state, shared by the files that convert single values.
 */
#ifndef MCDC_ENCODE_VALUE_INTERNAL_H
#define MCDC_ENCODE_VALUE_INTERNAL_H

#include "fmgr.h"

#include "convert/encode/encode_value.h"

struct McdcEncoder
{
	Oid type; /* the base type, for a domain */
	int32 typmod;
	int16 typlen;
	bool typbyval;
	char typalign;
	char category;
	McdcBsonType declared_type;
	McdcTransforms transforms;
	McdcExtensionType extension_type;
	bool is_key;
	MemoryContext context;

	McdcDecoder *decoder; /* initialized on first use, like "output" */
	FmgrInfo output;
	FmgrInfo send;

	McdcEncoder *element; /* element encoder, for an array type */
	bool is_composite;
	struct CompositeEncoder *composite;
};

/*
 * Returns "datum", which is neither an array nor a composite, as a BSON value.  The
 * result has the type of "type_template", which may be NULL, if that is exact.
 */
extern bson_value_t mcdc_encode_scalar(McdcEncoder *encoder, Datum datum,
									   const bson_value_t *type_template);

/* Returns the text output of "datum", in a format that any session can parse. */
extern bson_value_t mcdc_encode_by_output_function(McdcEncoder *encoder, Datum datum);

/* Returns the double with the same digits as "real": 0.1, not 0.10000000149011612. */
extern bson_value_t mcdc_encode_real(float4 real);

/* Returns true if "value" is of the kind that the cast of "encoder" converts. */
extern bool mcdc_is_cast_source(const McdcEncoder *encoder, const bson_value_t *value);

/* Returns "datum" as the string or the number that the cast of "encoder" reads. */
extern bson_value_t mcdc_encode_cast(McdcEncoder *encoder, Datum datum);

/*
 * Sets *value to "datum" as a binary vector, an array of a pgvector value's elements,
 * or GeoJSON.  Returns false if the column's type, its bson_type and "type_template",
 * which may be NULL, call for none of these.  "is_replacement" means that
 * "type_template" is the old value.
 */
extern bool mcdc_try_encode_extension_value(McdcEncoder *encoder, Datum datum,
											const bson_value_t *type_template,
											bool is_replacement, bson_value_t *value);

#endif /* MCDC_ENCODE_VALUE_INTERNAL_H */
