/*
 * decode_value_internal.h
 *		Decoder state, shared by the files that convert and patch values.
 */
#ifndef MCDC_DECODE_VALUE_INTERNAL_H
#define MCDC_DECODE_VALUE_INTERNAL_H

#include "fmgr.h"
#include "utils/typcache.h"

#include "convert/decode/decode_value.h"

/* Converts "value", which is neither missing nor null, to *datum. */
typedef McdcDecodeResult (*McdcDecodeFn)(McdcDecoder *decoder,
										 const bson_value_t *value, Datum *datum);

typedef struct McdcArrayInfo
{
	Oid element_type;
	int16 typlen;
	bool typbyval;
	char typalign;
	int max_dims;
	McdcDecoder *element;
} McdcArrayInfo;

typedef struct McdcCompositeAttribute
{
	const char *name;
	McdcDecoder *decoder; /* NULL if the attribute was dropped */
	bool field_seen;	  /* some document had this field */
} McdcCompositeAttribute;

typedef struct McdcCompositeInfo
{
	TypeCacheEntry *type_entry;
	uint64 tupdesc_id; /* typcache identifier of "desc" */
	TupleDesc desc;
	McdcCompositeAttribute *attributes;
} McdcCompositeInfo;

struct McdcDecoder
{
	McdcDecodeFn decode;
	Oid type; /* the base type, for a domain */
	int32 typmod;
	McdcBsonType declared_type;
	McdcTransforms transforms;
	McdcDecodeFn decode_without_cast; /* for the values that cast_from does not cover */
	McdcExtensionType extension_type;
	McdcTypeMismatch *mismatch; /* shared by all decoders of one column */
	MemoryContext context;

	FmgrInfo input; /* for types with no direct conversion */
	Oid typioparam;
	FmgrInfo receive; /* for pgvector's type */

	struct DomainCheck *domain;
	McdcArrayInfo *array;
	McdcCompositeInfo *composite;
};

/* Sets decoder->decode for a type that is neither an array nor a composite. */
extern void mcdc_init_scalar_decoder(McdcDecoder *decoder);

/*
 * Records that "decoder" cannot convert "value", with "reason" (or NULL) as the error
 * detail.  Returns MCDC_DECODE_MISMATCH.
 */
extern McdcDecodeResult mcdc_record_mismatch(McdcDecoder *decoder,
											 const bson_value_t *value,
											 const char *reason);

/* The McdcDecodeFns of array types and composite types. */
extern McdcDecodeResult mcdc_decode_array(McdcDecoder *decoder,
										  const bson_value_t *value, Datum *datum);
extern McdcDecodeResult mcdc_decode_composite(McdcDecoder *decoder,
											  const bson_value_t *value, Datum *datum);

/* Returns true if "decoder" does nothing but call mcdc_value_to_jsonb(). */
extern bool mcdc_is_default_jsonb_decoder(const McdcDecoder *decoder);

/* Returns the attributes of the composite "decoder", rebuilt after an ALTER TYPE. */
extern McdcCompositeInfo *mcdc_get_composite_info(McdcDecoder *decoder);

/*
 * Returns the index of attribute "name", or -1.  Fields usually arrive in attribute
 * order, so the search begins at "start_index" and wraps around.
 */
static inline int
mcdc_find_attribute(const McdcCompositeInfo *info, const char *name, int start_index)
{
	int natts = info->desc->natts;

	for (int checked_count = 0, i = start_index; checked_count < natts;
		 checked_count++, i++)
	{
		if (i == natts)
			i = 0;
		if (info->attributes[i].decoder && strcmp(info->attributes[i].name, name) == 0)
			return i;
	}
	return -1;
}

/* Prepares decoder->input to call the input function of "type". */
extern void mcdc_init_input_function(McdcDecoder *decoder, Oid type);

/*
 * Converts "text" to *datum with decoder->input and "typmod".  Returns NULL on success,
 * else an error detail.
 */
extern const char *mcdc_try_input_function(McdcDecoder *decoder, char *text,
										   int32 typmod, Datum *datum);

/* The McdcDecodeFn of the types that accept only what their input function does. */
extern McdcDecodeResult mcdc_decode_by_input_function(McdcDecoder *decoder,
													  const bson_value_t *value,
													  Datum *datum);

/* Returns true if "value" is a number that type real holds without rounding. */
extern bool mcdc_value_fits_real(const bson_value_t *value);

/* Adds the cast in decoder->transforms to the initialized scalar "decoder". */
extern void mcdc_init_cast_decoder(McdcDecoder *decoder);

/* Sets decoder->decode, if the type of "decoder" is a known type of an extension. */
extern void mcdc_init_extension_decoder(McdcDecoder *decoder);

/* Converts the binary vector "value" to real[] or to pgvector's type. */
extern McdcDecodeResult mcdc_decode_binary_vector(McdcDecoder *decoder,
												  const bson_value_t *value,
												  Datum *datum);

#endif /* MCDC_DECODE_VALUE_INTERNAL_H */
