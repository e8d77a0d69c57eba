/*
 * encode_value.c
 *		Encoder setup, and conversion of arrays and composites to BSON.
 *
 * A column can omit information that its field has, such as the BSON type or the
 * fields that a composite type lacks.  Every unchanged part of a value therefore keeps
 * its original bytes.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "utils/array.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/typcache.h"

#include "base/large_document.h"
#include "convert/encode/encode_value_internal.h"
#include "document/raw_bson.h"

typedef struct CompositeEncoder
{
	TypeCacheEntry *type_entry;
	uint64 tupdesc_id; /* typcache identifier of "desc" */
	TupleDesc desc;
	McdcEncoder **encoders; /* NULL where an attribute was dropped */
} CompositeEncoder;

/* An element of the array that is being replaced. */
typedef struct OldElement
{
	bson_value_t value;
	Datum datum;
	bool reused;
	struct OldElement *next_in_bucket;
} OldElement;

/* The elements of the array that is being replaced, hashed by decoded Datum. */
typedef struct OldArray
{
	int count;
	OldElement *elements;
	OldElement **buckets;
	uint32 bucket_mask;
} OldArray;

static const bson_value_t null_value = {.value_type = BSON_TYPE_NULL};

static bson_value_t encode_datum(McdcEncoder *encoder, Datum datum,
								 const bson_value_t *type_template,
								 bool is_replacement);

static McdcEncoder *
create_encoder(Oid type, int32 typmod, McdcBsonType declared_type,
			   McdcTransforms transforms, bool is_key)
{
	McdcEncoder *encoder = palloc0(sizeof(McdcEncoder));
	bool preferred;
	Oid element_type;

	encoder->typmod = typmod;
	encoder->type = getBaseTypeAndTypmod(type, &encoder->typmod);
	encoder->declared_type = declared_type;
	encoder->transforms = mcdc_select_transforms(transforms, type, declared_type);
	encoder->extension_type = mcdc_identify_extension_type(encoder->type);
	if (encoder->type == UUIDOID && declared_type == MCDC_BSON_NONE)
		encoder->declared_type = encoder->transforms.legacy_uuid_type;
	encoder->is_key = is_key;
	encoder->context = CurrentMemoryContext;
	encoder->is_composite = type_is_rowtype(encoder->type);
	get_typlenbyvalalign(encoder->type, &encoder->typlen, &encoder->typbyval,
						 &encoder->typalign);
	get_type_category_preferred(encoder->type, &encoder->category, &preferred);

	element_type = get_element_type(encoder->type);
	if (OidIsValid(element_type) && get_array_type(element_type) == encoder->type)
		encoder->element = create_encoder(
			element_type, encoder->typmod,
			declared_type == MCDC_BSON_ARRAY ||
					(declared_type == MCDC_BSON_VECTOR && element_type == FLOAT4OID) ?
				MCDC_BSON_NONE :
				declared_type,
			encoder->transforms, is_key);
	return encoder;
}

McdcEncoder *
mcdc_encoder_create(Oid type, int32 typmod, McdcBsonType declared_type, bool is_key)
{
	return create_encoder(type, typmod, declared_type, (McdcTransforms){}, is_key);
}

McdcEncoder *
mcdc_column_encoder_create(const McdcColumn *column, bool is_key)
{
	return create_encoder(column->type, column->typmod,
						  column->metadata == MCDC_META_NONE ?
							  mcdc_parse_bson_type(column->bson_type) :
							  MCDC_BSON_OBJECT,
						  mcdc_get_column_transforms(column), is_key);
}

/* Decodes "value" to *datum.  Returns false if the column would be NULL.  */
static bool
try_decode_value(McdcEncoder *encoder, const bson_value_t *value, Datum *datum)
{
	bool isnull;

	if (encoder->decoder == NULL)
	{
		MemoryContext old_context = MemoryContextSwitchTo(encoder->context);

		encoder->decoder = mcdc_column_decoder_create(
			&(McdcColumn){.type = encoder->type,
						  .typmod = encoder->typmod,
						  .metadata = MCDC_META_NONE,
						  .bson_type = mcdc_get_bson_type_name(encoder->declared_type),
						  .transforms = encoder->transforms});
		MemoryContextSwitchTo(old_context);
	}
	(void) mcdc_decode_value(encoder->decoder, value, datum, &isnull);
	return !isnull;
}

static bool
is_large_value(const bson_value_t *value)
{
	switch (value->value_type)
	{
		case BSON_TYPE_UTF8:
			return value->value.v_utf8.len > MCDC_LARGE_DOCUMENT_BYTES;
		case BSON_TYPE_BINARY:
			return value->value.v_binary.data_len > MCDC_LARGE_DOCUMENT_BYTES;
		case BSON_TYPE_DOCUMENT:
		case BSON_TYPE_ARRAY:
			return value->value.v_doc.data_len > MCDC_LARGE_DOCUMENT_BYTES;
		default:
			return false;
	}
}

static bool
decode_and_compare(McdcEncoder *encoder, const bson_value_t *value, Datum datum,
				   bool isnull)
{
	Datum decoded;

	if (value == NULL || !try_decode_value(encoder, value, &decoded))
		return isnull;
	return !isnull &&
		   datum_image_eq(decoded, datum, encoder->typbyval, encoder->typlen);
}

bool
mcdc_value_decodes_to(McdcEncoder *encoder, const bson_value_t *value, Datum datum,
					  bool isnull)
{
	MemoryContext old_context;
	bool is_equal;

	if (likely(value == NULL || !is_large_value(value)))
		return decode_and_compare(encoder, value, datum, isnull);
	old_context = MemoryContextSwitchTo(AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB large value", ALLOCSET_DEFAULT_SIZES));
	is_equal = decode_and_compare(encoder, value, datum, isnull);
	MemoryContextDelete(MemoryContextSwitchTo(old_context));
	return is_equal;
}

static OldElement **
get_bucket(const OldArray *old, const McdcEncoder *element, Datum datum)
{
	return &old->buckets[datum_image_hash(datum, element->typbyval, element->typlen) &
						 old->bucket_mask];
}

/* Counts the elements of "array", and stores them if old->elements is allocated. */
static void
collect_old_elements(OldArray *old, McdcDoc array, int ndims)
{
	McdcBsonIter iter = mcdc_iterate_fields(array);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		if (ndims > 1 && field.value.value_type == BSON_TYPE_ARRAY)
			collect_old_elements(old, field.value.value.v_doc.data, ndims - 1);
		else if (old->elements != NULL)
			old->elements[old->count++].value = field.value;
		else
			old->count++;
	}
}

static OldArray
index_old_array(McdcEncoder *element, McdcDoc array, int ndims)
{
	OldArray old = {0};

	collect_old_elements(&old, array, ndims);
	old.elements = palloc0(sizeof(OldElement) * old.count);
	old.bucket_mask = pg_nextpower2_32(old.count + 1) - 1;
	old.buckets = palloc0(sizeof(OldElement *) * (old.bucket_mask + 1));
	old.count = 0;
	collect_old_elements(&old, array, ndims);
	for (int i = old.count - 1; i >= 0; i--)
	{
		OldElement *item = &old.elements[i];

		if (try_decode_value(element, &item->value, &item->datum))
		{
			OldElement **bucket = get_bucket(&old, element, item->datum);

			item->next_in_bucket = *bucket;
			*bucket = item;
		}
	}
	return old;
}

/*
 * Removes from the hash table and returns an old element that decodes to "datum", at
 * any index.  Returns NULL if there is none.
 */
static OldElement *
take_equal_element(OldArray *old, const McdcEncoder *element, Datum datum)
{
	for (OldElement **link = get_bucket(old, element, datum); *link != NULL;
		 link = &(*link)->next_in_bucket)
	{
		OldElement *item = *link;

		if (datum_image_eq(item->datum, datum, element->typbyval, element->typlen))
		{
			*link = item->next_in_bucket;
			item->reused = true;
			return item;
		}
	}
	return NULL;
}

/* Returns an array with dimensions "dims", consuming elements from *next. */
static bson_value_t
build_nested_array(const bson_value_t **next, const int *dims, int ndims)
{
	StringInfoData out = mcdc_make_small_buffer();

	mcdc_begin_doc(&out);
	for (int i = 0; ndims > 0 && i < dims[0]; i++)
	{
		bson_value_t item =
			ndims > 1 ? build_nested_array(next, dims + 1, ndims - 1) : *(*next)++;

		mcdc_append_field(&out, mcdc_format_array_key(i), &item);
	}
	return mcdc_close_array(&out);
}

static bson_value_t
encode_array(McdcEncoder *encoder, Datum datum, const bson_value_t *type_template,
			 bool is_replacement)
{
	McdcEncoder *element = encoder->element;
	ArrayType *array = DatumGetArrayTypeP(datum);
	OldArray old = {0};
	bson_value_t *values;
	Datum *datums;
	bool *nulls;
	int count;

	deconstruct_array(array, ARR_ELEMTYPE(array), element->typlen, element->typbyval,
					  element->typalign, &datums, &nulls, &count);
	if (count > MCDC_MAX_DOCUMENT_SIZE / 4)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("an array of %d elements is too large for MongoDB", count));
	values = palloc0(sizeof(bson_value_t) * count);
	if (type_template != NULL && type_template->value_type == BSON_TYPE_ARRAY)
		old =
			index_old_array(element, type_template->value.v_doc.data, ARR_NDIM(array));

	for (int i = 0; i < count; i++)
	{
		OldElement *equal_element;

		if (nulls[i])
			values[i] = null_value;
		else if (is_replacement && old.count > 0 &&
				 (equal_element = take_equal_element(&old, element, datums[i])) != NULL)
			values[i] = equal_element->value;
	}
	for (int i = 0; i < count; i++)
	{
		const OldElement *old_element =
			old.count > 0 ? &old.elements[Min(i, old.count - 1)] : NULL;

		/*
		 * An element replaces the old one only if it was modified in place.
		 * Otherwise it inherits just the BSON types.
		 */
		if (values[i].value_type == BSON_TYPE_EOD)
			values[i] = encode_datum(element, datums[i],
									 old_element ? &old_element->value : NULL,
									 is_replacement && old_element &&
										 count == old.count && !old_element->reused);
	}
	return build_nested_array(&(const bson_value_t *){values}, ARR_DIMS(array),
							  ARR_NDIM(array));
}

/* Returns the attribute encoders, rebuilding them after an ALTER TYPE. */
static CompositeEncoder *
get_composite_encoder(McdcEncoder *encoder)
{
	CompositeEncoder *composite = encoder->composite;
	MemoryContext old_context;

	if (likely(composite &&
			   composite->type_entry->tupDesc_identifier == composite->tupdesc_id))
		return composite;

	old_context = MemoryContextSwitchTo(encoder->context);
	composite = palloc(sizeof(CompositeEncoder));
	composite->type_entry = lookup_type_cache(encoder->type, TYPECACHE_TUPDESC);
	composite->tupdesc_id = composite->type_entry->tupDesc_identifier;
	composite->desc = CreateTupleDescCopy(composite->type_entry->tupDesc);
	composite->encoders = palloc0(sizeof(McdcEncoder *) * composite->desc->natts);
	for (int i = 0; i < composite->desc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(composite->desc, i);

		if (!attribute->attisdropped)
			composite->encoders[i] =
				create_encoder(attribute->atttypid, attribute->atttypmod,
							   MCDC_BSON_NONE, encoder->transforms, encoder->is_key);
	}
	MemoryContextSwitchTo(old_context);
	return encoder->composite = composite;
}

static int
find_attribute(const CompositeEncoder *composite, const char *name)
{
	for (int i = 0; i < composite->desc->natts; i++)
	{
		if (composite->encoders[i] != NULL &&
			strcmp(NameStr(TupleDescAttr(composite->desc, i)->attname), name) == 0)
			return i;
	}
	return -1;
}

/*
 * Appends the fields of "old" to "out" in their original order, with new values from
 * "datums".  Sets nulls[i] for each attribute written, so that the caller skips it.
 */
static void
append_old_fields(StringInfo out, const CompositeEncoder *composite, McdcDoc old,
				  bool is_replacement, const Datum *datums, bool *nulls)
{
	McdcBsonIter iter = mcdc_iterate_fields(old);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		int i = find_attribute(composite, field.name);
		bson_value_t value = field.value;

		if (!is_replacement && (i < 0 || nulls[i]))
			continue;
		if (i >= 0 &&
			!mcdc_value_decodes_to(composite->encoders[i], &value, datums[i], nulls[i]))
			value = nulls[i] ? null_value :
							   encode_datum(composite->encoders[i], datums[i],
											&field.value, is_replacement);
		if (i >= 0)
			nulls[i] = true;
		mcdc_append_field(out, field.name, &value);
	}
}

static bson_value_t
encode_composite(McdcEncoder *encoder, Datum datum, const bson_value_t *type_template,
				 bool is_replacement)
{
	const CompositeEncoder *composite = get_composite_encoder(encoder);
	int natts = composite->desc->natts;
	HeapTupleData tuple = {.t_data = DatumGetHeapTupleHeader(datum)};
	Datum *datums = palloc((sizeof(Datum) + sizeof(bool)) * natts);
	bool *nulls = (bool *) (datums + natts);
	StringInfoData out = mcdc_make_small_buffer();

	tuple.t_len = HeapTupleHeaderGetDatumLength(tuple.t_data);
	heap_deform_tuple(&tuple, composite->desc, datums, nulls);
	mcdc_begin_doc(&out);
	if (type_template != NULL && type_template->value_type == BSON_TYPE_DOCUMENT)
		append_old_fields(&out, composite, type_template->value.v_doc.data,
						  is_replacement, datums, nulls);
	for (int i = 0; i < natts; i++)
	{
		if (composite->encoders[i] != NULL && !nulls[i])
		{
			bson_value_t value =
				encode_datum(composite->encoders[i], datums[i], NULL, false);

			mcdc_append_field(&out, NameStr(TupleDescAttr(composite->desc, i)->attname),
							  &value);
		}
	}
	return mcdc_make_doc_value(mcdc_close_doc(&out));
}

/*
 * Returns "datum" as BSON with the types of "type_template", which may be NULL.  If
 * "is_replacement", the unchanged and unmapped parts of "type_template" are kept too.
 */
static bson_value_t
encode_datum(McdcEncoder *encoder, Datum datum, const bson_value_t *type_template,
			 bool is_replacement)
{
	bson_value_t value;

	if ((encoder->extension_type != MCDC_EXTENSION_TYPE_NONE ||
		 encoder->type == FLOAT4ARRAYOID) &&
		mcdc_try_encode_extension_value(encoder, datum, type_template, is_replacement,
										&value))
		return value;
	if (encoder->element == NULL && !encoder->is_composite)
		return mcdc_encode_scalar(encoder, datum, type_template);
	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	return encoder->element ?
			   encode_array(encoder, datum, type_template, is_replacement) :
			   encode_composite(encoder, datum, type_template, is_replacement);
}

bson_value_t
mcdc_encode_value(McdcEncoder *encoder, Datum datum, const bson_value_t *old)
{
	if (old != NULL && mcdc_value_decodes_to(encoder, old, datum, false))
		return *old;
	return encode_datum(encoder, datum, old, true);
}
