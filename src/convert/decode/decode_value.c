/*
 * decode_value.c
 *		Decoder setup, and conversion of BSON values to arrays, composites and
 *		domains.
 *
 * A type mismatch is a return value rather than an error, so that the caller can
 * continue with the rest of the row.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type_d.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "parser/parse_coerce.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/formatting.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "convert/binary_vector.h"
#include "convert/decode/decode_value_internal.h"
#include "document/raw_bson.h"

typedef struct DomainCheck
{
	Oid type;
	DomainConstraintRef constraints;
	ExprContext *econtext;
} DomainCheck;

/* The dimensions of an array, and the elements decoded so far. */
typedef struct ArrayElements
{
	int ndims;
	int dims[MAXDIM];
	int count;
	Datum *values;
	bool *nulls;
} ArrayElements;

static McdcDecoder *create_decoder(Oid type, int32 typmod, McdcBsonType declared_type,
								   McdcTransforms transforms,
								   McdcTypeMismatch *mismatch);

McdcDecodeResult
mcdc_record_mismatch(McdcDecoder *decoder, const bson_value_t *value,
					 const char *reason)
{
	*decoder->mismatch = (McdcTypeMismatch){
		.subpath = "",
		.actual_type = value ? mcdc_get_bson_type(value) : MCDC_BSON_NULL,
		.type = decoder->domain ? decoder->domain->type : decoder->type,
		.typmod = decoder->domain ? -1 : decoder->typmod,
		.reason = reason,
		.is_legacy_uuid = value && mcdc_value_is_legacy_uuid(value)};
	return MCDC_DECODE_MISMATCH;
}

/*
 * Returns the worse of the two results.  If the element or attribute "name" had a
 * mismatch, prepends "name" to the mismatch's subpath.
 */
static inline McdcDecodeResult
merge_results(McdcDecoder *decoder, McdcDecodeResult container_result,
			  McdcDecodeResult element_result, const char *name)
{
	if (unlikely(element_result >= MCDC_DECODE_SANITIZED))
		decoder->mismatch->subpath =
			psprintf(".%s%s", name, decoder->mismatch->subpath);
	return Max(container_result, element_result);
}

static bool
is_json_decoder(const McdcDecoder *decoder)
{
	return decoder->type == JSONOID || decoder->type == JSONBOID;
}

/* Returns true if "array" is rectangular, with the "ndims" dimensions in "dims". */
static bool
has_dimensions(McdcDoc array, const int *dims, int ndims)
{
	McdcBsonIter iter = mcdc_iterate_fields(array);
	McdcField field;
	int count = 0;

	for (; mcdc_next_field(&iter, &field); count++)
	{
		if ((field.value.value_type == BSON_TYPE_ARRAY) != (ndims > 1) ||
			(ndims > 1 &&
			 !has_dimensions(field.value.value.v_doc.data, dims + 1, ndims - 1)))
			return false;
	}
	return count == dims[0];
}

/*
 * Sets the dimensions of "elements", at most "max_dims", from "array".  A ragged array
 * has one dimension, whose elements may be arrays.
 */
static void
compute_dimensions(McdcDoc array, int max_dims, ArrayElements *elements)
{
	McdcDoc subarray = array;
	McdcField first_element;

	elements->ndims = 0;
	do
	{
		McdcBsonIter iter = mcdc_iterate_fields(subarray);

		if (!mcdc_next_field(&iter, &first_element))
			break;
		elements->dims[elements->ndims++] = mcdc_count_fields(subarray);
		subarray = mcdc_value_get_document(&first_element.value);
	} while (first_element.value.value_type == BSON_TYPE_ARRAY &&
			 elements->ndims < max_dims);

	if (elements->ndims > 1 && !has_dimensions(array, elements->dims, elements->ndims))
		elements->ndims = 1;
}

static McdcDecodeResult
decode_elements(McdcDecoder *decoder, McdcDoc array, int ndims, ArrayElements *elements)
{
	McdcDecodeResult result = MCDC_DECODE_EXACT;
	McdcBsonIter iter = mcdc_iterate_fields(array);
	McdcField field;

	while (result != MCDC_DECODE_MISMATCH && mcdc_next_field(&iter, &field))
	{
		McdcDecodeResult element_result;

		if (ndims > 1)
			element_result = decode_elements(decoder, field.value.value.v_doc.data,
											 ndims - 1, elements);
		else
		{
			element_result = mcdc_decode_value(decoder->array->element, &field.value,
											   &elements->values[elements->count],
											   &elements->nulls[elements->count]);
			elements->count++;
		}
		result = merge_results(decoder, result, element_result, field.name);
	}
	return result;
}

McdcDecodeResult
mcdc_decode_array(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	const McdcArrayInfo *info = decoder->array;
	int lower_bounds[MAXDIM] = {1, 1, 1, 1, 1, 1};
	ArrayElements elements = {0};
	Size element_count = 1;
	McdcDecodeResult result;

	if (value->value_type != BSON_TYPE_ARRAY)
		return decoder->type == FLOAT4ARRAYOID && mcdc_value_is_binary_vector(value) ?
				   mcdc_decode_binary_vector(decoder, value, datum) :
				   mcdc_record_mismatch(decoder, value, NULL);
	compute_dimensions(value->value.v_doc.data, info->max_dims, &elements);
	for (int i = 0; i < elements.ndims; i++)
		element_count *= elements.dims[i];
	elements.values = palloc((sizeof(Datum) + sizeof(bool)) * element_count);
	elements.nulls = (bool *) (elements.values + element_count);

	result =
		decode_elements(decoder, value->value.v_doc.data, elements.ndims, &elements);
	if (result != MCDC_DECODE_MISMATCH)
		*datum = PointerGetDatum(
			construct_md_array(elements.values, elements.nulls, elements.ndims,
							   elements.dims, lower_bounds, info->element_type,
							   info->typlen, info->typbyval, info->typalign));
	return result;
}

static void
init_array_decoder(McdcDecoder *decoder, Oid element_type)
{
	McdcArrayInfo *info = palloc(sizeof(McdcArrayInfo));

	info->element_type = element_type;
	get_typlenbyvalalign(element_type, &info->typlen, &info->typbyval, &info->typalign);
	info->element = create_decoder(element_type, decoder->typmod,
								   decoder->declared_type == MCDC_BSON_ARRAY ?
									   MCDC_BSON_NONE :
									   decoder->declared_type,
								   decoder->transforms, decoder->mismatch);
	info->max_dims =
		is_json_decoder(info->element) || info->element->array ? 1 : MAXDIM;
	decoder->array = info;
	decoder->decode = mcdc_decode_array;
}

McdcCompositeInfo *
mcdc_get_composite_info(McdcDecoder *decoder)
{
	McdcCompositeInfo *info = decoder->composite;
	MemoryContext old_context;

	if (likely(info && info->type_entry->tupDesc_identifier == info->tupdesc_id))
		return info;

	old_context = MemoryContextSwitchTo(decoder->context);
	info = palloc(sizeof(McdcCompositeInfo));
	info->type_entry = lookup_type_cache(decoder->type, TYPECACHE_TUPDESC);
	info->tupdesc_id = info->type_entry->tupDesc_identifier;
	info->desc = CreateTupleDescCopy(info->type_entry->tupDesc);
	info->attributes = palloc0(sizeof(McdcCompositeAttribute) * info->desc->natts);
	for (int i = 0; i < info->desc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(info->desc, i);

		info->attributes[i].name = NameStr(attribute->attname);
		if (!attribute->attisdropped)
			info->attributes[i].decoder =
				create_decoder(attribute->atttypid, attribute->atttypmod,
							   MCDC_BSON_NONE, decoder->transforms, decoder->mismatch);
	}
	MemoryContextSwitchTo(old_context);
	return decoder->composite = info;
}

char *
mcdc_case_fold_name(const char *name)
{
	return strpbrk(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") ?
			   asc_tolower(name, strlen(name)) :
			   NULL;
}

/*
 * Raises an error if a field of "doc" differs only in case from an attribute that no
 * document has had, which suggests an unquoted name in CREATE TYPE.
 */
static void
check_case_folded_attributes(const McdcDecoder *decoder, McdcDoc doc)
{
	const McdcCompositeInfo *info = decoder->composite;
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		char *folded = mcdc_case_fold_name(field.name);
		int index = folded ? mcdc_find_attribute(info, folded, 0) : -1;

		if (index >= 0 && !info->attributes[index].field_seen &&
			mcdc_find_attribute(info, field.name, 0) < 0)
			ereport(ERROR, errcode(ERRCODE_FDW_INVALID_COLUMN_NAME),
					errmsg("attribute \"%s\" of type %s does not match field \"%s\"",
						   folded, format_type_be(decoder->type), field.name),
					errdetail("PostgreSQL folds unquoted names to lower case."),
					errhint("ALTER TYPE %s RENAME ATTRIBUTE %s TO %s",
							format_type_be(decoder->type), quote_identifier(folded),
							quote_identifier(field.name)));
	}
}

McdcDecodeResult
mcdc_decode_composite(McdcDecoder *decoder, const bson_value_t *value, Datum *datum)
{
	McdcCompositeInfo *info = mcdc_get_composite_info(decoder);
	int natts = info->desc->natts;
	Datum *values = palloc0((sizeof(Datum) + 2 * sizeof(bool)) * natts);
	bool *nulls = (bool *) (values + natts);
	bool *filled = nulls + natts;
	bool has_unmapped_fields = false;
	McdcDecodeResult result = MCDC_DECODE_EXACT;
	McdcBsonIter iter;
	McdcField field;
	int i = -1;

	if (value->value_type == BSON_TYPE_DOCUMENT)
		iter = mcdc_iterate_fields(value->value.v_doc.data);
	else if (value->value_type == BSON_TYPE_DBPOINTER)
		iter = mcdc_iterate_fields(mcdc_db_pointer_to_doc(value));
	else
		return mcdc_record_mismatch(decoder, value, NULL);

	while (result != MCDC_DECODE_MISMATCH && mcdc_next_field(&iter, &field))
	{
		i = mcdc_find_attribute(info, field.name, i + 1);
		if (i < 0 || filled[i])
		{
			has_unmapped_fields = true;
			continue;
		}
		filled[i] = info->attributes[i].field_seen = true;
		result = merge_results(decoder, result,
							   mcdc_decode_value(info->attributes[i].decoder,
												 &field.value, &values[i], &nulls[i]),
							   field.name);
	}
	for (i = 0; result != MCDC_DECODE_MISMATCH && i < natts; i++)
	{
		const McdcCompositeAttribute *attribute = &info->attributes[i];

		if (attribute->decoder == NULL)
			nulls[i] = true;
		else if (!filled[i])
		{
			if (has_unmapped_fields && !attribute->field_seen)
				check_case_folded_attributes(decoder, iter.doc);
			result = merge_results(
				decoder, result,
				mcdc_decode_value(attribute->decoder, NULL, &values[i], &nulls[i]),
				attribute->name);
		}
	}
	if (result == MCDC_DECODE_MISMATCH)
		return result;
	*datum = HeapTupleGetDatum(heap_form_tuple(info->desc, values, nulls));
	return has_unmapped_fields ? Max(result, MCDC_DECODE_LOSSY) : result;
}

/* Like domain_check(), but returns the violated constraint's name, or NULL. */
static const char *
find_violated_constraint(DomainCheck *domain, Datum datum, bool isnull)
{
	const char *violated_name = NULL;
	ListCell *cell;

	UpdateDomainConstraintRef(&domain->constraints);
	domain->econtext->domainValue_datum = datum;
	domain->econtext->domainValue_isNull = isnull;
	foreach(cell, domain->constraints.constraints)
	{
		DomainConstraintState *constraint = lfirst(cell);

		if (constraint->constrainttype == DOM_CONSTRAINT_NOTNULL ?
				isnull :
				!ExecCheck(constraint->check_exprstate, domain->econtext))
		{
			violated_name = constraint->name;
			break;
		}
	}
	ReScanExprContext(domain->econtext);
	return violated_name;
}

static void
init_domain_check(McdcDecoder *decoder, Oid type)
{
	DomainCheck *domain = palloc(sizeof(DomainCheck));

	domain->type = type;
	domain->econtext = CreateStandaloneExprContext();
	InitDomainConstraintRef(type, &domain->constraints, CurrentMemoryContext, true);
	decoder->domain = domain;
}

static McdcDecoder *
create_decoder(Oid type, int32 typmod, McdcBsonType declared_type,
			   McdcTransforms transforms, McdcTypeMismatch *mismatch)
{
	McdcDecoder *decoder = palloc0(sizeof(McdcDecoder));
	Oid element_type;

	decoder->typmod = typmod;
	decoder->type = getBaseTypeAndTypmod(type, &decoder->typmod);
	decoder->declared_type = declared_type;
	decoder->transforms = mcdc_select_transforms(transforms, type, declared_type);
	decoder->mismatch = mismatch;
	decoder->context = CurrentMemoryContext;
	if (decoder->type != type)
		init_domain_check(decoder, type);

	element_type = get_element_type(decoder->type);
	if (OidIsValid(element_type) && get_array_type(element_type) == decoder->type)
		init_array_decoder(decoder, element_type);
	else if (type_is_rowtype(decoder->type))
		decoder->decode = mcdc_decode_composite;
	else
		mcdc_init_scalar_decoder(decoder);
	return decoder;
}

McdcDecoder *
mcdc_decoder_create(Oid type, int32 typmod, McdcBsonType declared_type)
{
	return create_decoder(type, typmod, declared_type, (McdcTransforms){},
						  palloc0(sizeof(McdcTypeMismatch)));
}

McdcDecoder *
mcdc_column_decoder_create(const McdcColumn *column)
{
	return create_decoder(
		column->type, column->typmod, mcdc_parse_bson_type(column->bson_type),
		mcdc_get_column_transforms(column), palloc0(sizeof(McdcTypeMismatch)));
}

McdcDecodeResult
mcdc_decode_value(McdcDecoder *decoder, const bson_value_t *value, Datum *datum,
				  bool *isnull)
{
	McdcDecodeResult result = MCDC_DECODE_EXACT;
	const char *constraint;

	*datum = (Datum) 0;
	*isnull = true;
	if (value != NULL && value->value_type == BSON_TYPE_UNDEFINED &&
		!is_json_decoder(decoder))
		result = MCDC_DECODE_LOSSY;
	else if (value != NULL && value->value_type != BSON_TYPE_NULL)
	{
		result = decoder->decode(decoder, value, datum);
		*isnull = result == MCDC_DECODE_MISMATCH;
	}

	if (likely(decoder->domain == NULL) || result == MCDC_DECODE_MISMATCH ||
		(constraint = find_violated_constraint(decoder->domain, *datum, *isnull)) ==
			NULL)
		return result;
	*isnull = true;
	return mcdc_record_mismatch(
		decoder, value,
		psprintf("The value violates the domain's constraint \"%s\".", constraint));
}

const McdcTypeMismatch *
mcdc_decoder_get_mismatch(const McdcDecoder *decoder)
{
	return decoder->mismatch;
}

const char *
mcdc_suggest_column_option(const McdcColumn *column, const McdcTypeMismatch *mismatch)
{
	McdcBsonType actual_type = mismatch->actual_type;
	Oid type = getBaseType(mismatch->type);
	char category = TypeCategory(type);

	if (column->metadata != MCDC_META_NONE)
		return NULL;
	if (type == UUIDOID && mismatch->is_legacy_uuid &&
		column->transforms.legacy_uuid_type == MCDC_BSON_NONE)
		return "Set the option \"uuid_representation\" to java_legacy, csharp_legacy or python_legacy, according to the driver that wrote the value.";
	if (getBaseType(column->type) == UUIDOID && actual_type == MCDC_BSON_OBJECT_ID &&
		column->bson_type == NULL)
		return "To read ObjectIds as uuid, give the column OPTIONS (bson_type 'objectId').";

	if (column->transforms.cast_from != MCDC_CAST_NONE || mcdc_column_is_id(column))
		return NULL;
	if (actual_type == MCDC_BSON_STRING &&
		mcdc_type_supports_cast(column->type, MCDC_CAST_STRING) &&
		(category == TYPCATEGORY_NUMERIC || category == TYPCATEGORY_DATETIME ||
		 category == TYPCATEGORY_BOOLEAN))
		return "To convert strings, give the column OPTIONS (cast_from 'string'). To keep the values that do not fit, add a jsonb column with OPTIONS (metadata 'extra').";
	if (mcdc_bson_type_is_number(actual_type) && category == TYPCATEGORY_DATETIME &&
		mcdc_type_supports_cast(column->type, MCDC_CAST_EPOCH_MILLIS))
		return "To convert numbers, give the column OPTIONS (cast_from 'epoch_millis') or OPTIONS (cast_from 'epoch_seconds').";
	return NULL;
}
