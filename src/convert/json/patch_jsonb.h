/*
 * patch_jsonb.h
 *		Applies a patch to a jsonb value that was converted from BSON.
 */
#ifndef MCDC_PATCH_JSONB_H
#define MCDC_PATCH_JSONB_H

#include "utils/jsonb.h"

#include "document/document_patch.h"

/*
 * Returns what mcdc_value_to_jsonb() would return for the source of "jsonb" with
 * "patch" applied, byte for byte.  Returns NULL if "patch" cannot be applied, or if an
 * object that it changes has or gains a field name that jsonb stores escaped.
 */
extern Jsonb *mcdc_patch_jsonb(const Jsonb *jsonb, const McdcPatch *patch);

/*
 * Returns true if the field name "key" ("length" bytes) is the same in BSON and jsonb.
 * Otherwise it belongs to a type wrapper, or may be escaped, as a duplicate name is.
 */
extern bool mcdc_is_literal_jsonb_key(const char *key, int length);

#endif /* MCDC_PATCH_JSONB_H */
