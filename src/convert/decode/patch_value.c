/*
 * patch_value.c
 *		Patches jsonb values, arrays and composites.
 *
 * A decoder is recognized by its conversion function, so one that converts in any other
 * way is never patched.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "parser/parse_coerce.h"
#include "utils/array.h"

#include "base/compat.h"
#include "convert/decode/decode_value_internal.h"
#include "convert/decode/patch_value.h"
#include "convert/json/patch_jsonb.h"

/* Applies "entry" to an element or attribute that "decoder" has converted. */
static McdcDecodeResult
patch_member(McdcDecoder *decoder, const McdcPatchEntry *entry, Datum *datum,
			 bool *isnull)
{
	if (entry->action == MCDC_PATCH_DESCEND)
		return *isnull ? MCDC_DECODE_MISMATCH :
						 mcdc_patch_value(decoder, entry->child, datum);
	return mcdc_decode_value(
		decoder, entry->action == MCDC_PATCH_SET ? &entry->field.value : NULL, datum,
		isnull);
}

/* Returns true unless "element" cannot have converted a BSON array to "datum". */
static bool
may_represent_array(const McdcDecoder *element, int16 typlen, Datum datum)
{
	const text *string;

	if (TypeCategory(element->type) != TYPCATEGORY_STRING || typlen != -1)
		return OidIsValid(element->input.fn_oid) || element->type == NAMEOID ||
			   element->type == CHAROID;
	string = DatumGetTextPP(datum);
	return VARSIZE_ANY_EXHDR(string) > 0 && *VARDATA_ANY(string) == '[';
}

/*
 * Returns true if the result of "patch" is provably one-dimensional, which it is if any
 * element is not an array.  "first" is its first element, or NULL for none or a null.
 */
static bool
stays_one_dimensional(const McdcArrayInfo *info, const McdcPatch *patch,
					  const Datum *first)
{
	if (info->max_dims == 1)
		return true;
	for (int i = 0; i < patch->entry_count; i++)
		if (patch->entries[i].action == MCDC_PATCH_DESCEND ||
			patch->entries[i].field.value.value_type != BSON_TYPE_ARRAY)
			return true;
	return patch->entry_count == 0 &&
		   (first == NULL || !may_represent_array(info->element, info->typlen, *first));
}

static McdcDecodeResult
patch_array(const McdcArrayInfo *info, const McdcPatch *patch, Datum *datum)
{
	ArrayType *array = DatumGetArrayTypeP(*datum);
	McdcDecodeResult result = MCDC_DECODE_EXACT;
	Datum *values;
	bool *nulls;
	int length;

	if (ARR_NDIM(array) > 1)
		return MCDC_DECODE_MISMATCH;
	deconstruct_array(array, info->element_type, info->typlen, info->typbyval,
					  info->typalign, &values, &nulls, &length);
	length = mcdc_get_patched_length(patch, length);
	if (length < 0)
		return MCDC_DECODE_MISMATCH;
	values = repalloc(values, length * sizeof(Datum));
	nulls = repalloc(nulls, length * sizeof(bool));

	for (int i = 0; i < patch->entry_count && result != MCDC_DECODE_MISMATCH; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];
		McdcDecodeResult element_result = patch_member(
			info->element, entry, &values[entry->index], &nulls[entry->index]);

		result = Max(result, element_result);
	}
	if (result == MCDC_DECODE_MISMATCH ||
		!stays_one_dimensional(info, patch, length > 0 && !nulls[0] ? values : NULL))
		return MCDC_DECODE_MISMATCH;
	*datum = PointerGetDatum(construct_md_array(values, nulls, 1, &length, (int[]){1},
												info->element_type, info->typlen,
												info->typbyval, info->typalign));
	return result;
}

/* Returns the effect of "entry" on a composite that has no attribute with its name. */
static McdcDecodeResult
check_unmapped_entry(const McdcCompositeInfo *info, const McdcPatchEntry *entry)
{
	const char *folded_name;

	if (entry->action == MCDC_PATCH_REMOVE)
		return MCDC_DECODE_EXACT;

	/* Only the complete object shows whether an attribute was case-folded by mistake.
	 */
	folded_name = mcdc_case_fold_name(entry->field.name);
	return folded_name != NULL && mcdc_find_attribute(info, folded_name, 0) >= 0 ?
			   MCDC_DECODE_MISMATCH :
			   MCDC_DECODE_LOSSY;
}

static McdcDecodeResult
patch_composite(McdcCompositeInfo *info, const McdcPatch *patch, Datum *datum)
{
	HeapTupleHeader header = DatumGetHeapTupleHeader(*datum);
	HeapTupleData tuple = {.t_len = HeapTupleHeaderGetDatumLength(header),
						   .t_data = header};
	Datum *values = palloc(info->desc->natts * sizeof(Datum));
	bool *nulls = palloc(info->desc->natts * sizeof(bool));
	McdcDecodeResult result =
		patch->is_array ? MCDC_DECODE_MISMATCH : MCDC_DECODE_EXACT;

	heap_deform_tuple(&tuple, info->desc, values, nulls);
	for (int i = 0; i < patch->entry_count && result != MCDC_DECODE_MISMATCH; i++)
	{
		const McdcPatchEntry *entry = &patch->entries[i];
		int index = mcdc_find_attribute(info, entry->field.name, 0);
		McdcDecodeResult attribute_result =
			index < 0 ? check_unmapped_entry(info, entry) :
						patch_member(info->attributes[index].decoder, entry,
									 &values[index], &nulls[index]);

		if (index >= 0)
			info->attributes[index].field_seen = true;
		result = Max(result, attribute_result);
	}
	if (result != MCDC_DECODE_MISMATCH)
		*datum = HeapTupleGetDatum(heap_form_tuple(info->desc, values, nulls));
	return result;
}

McdcDecodeResult
mcdc_patch_value(McdcDecoder *decoder, const McdcPatch *patch, Datum *datum)
{
	if (mcdc_is_default_jsonb_decoder(decoder))
	{
		Jsonb *jsonb = mcdc_patch_jsonb(DatumGetJsonbP(*datum), patch);

		*datum = PointerGetDatum(jsonb);
		return jsonb ? MCDC_DECODE_EXACT : MCDC_DECODE_MISMATCH;
	}
	if (decoder->domain == NULL && decoder->decode == mcdc_decode_array)
		return patch_array(decoder->array, patch, datum);
	if (decoder->domain == NULL && decoder->decode == mcdc_decode_composite)
		return patch_composite(mcdc_get_composite_info(decoder), patch, datum);
	return MCDC_DECODE_MISMATCH;
}
