/*
 * patch_value.h
 *		Applies a patch to a Datum that was converted from a BSON object or array.
 */
#ifndef MCDC_PATCH_VALUE_H
#define MCDC_PATCH_VALUE_H

#include "convert/decode/decode_value.h"
#include "document/document_patch.h"

/*
 * Replaces *datum, a non-null result of "decoder", with the result for its source after
 * "patch".  Returns how exact the conversion of the changed parts was, or
 * MCDC_DECODE_MISMATCH if *datum and "patch" do not determine the result.
 *
 * Only jsonb in the default format, one-dimensional arrays and composites can be
 * patched.  The other types lose the structure of their source.
 */
extern McdcDecodeResult mcdc_patch_value(McdcDecoder *decoder, const McdcPatch *patch,
										 Datum *datum);

#endif /* MCDC_PATCH_VALUE_H */
