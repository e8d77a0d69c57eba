/*
 * three_way_merge.h
 *		Applies a change made to a partial view of a BSON value to the stored value.
 */
#ifndef MCDC_THREE_WAY_MERGE_H
#define MCDC_THREE_WAY_MERGE_H

#include "document/raw_bson.h"

/*
 * Returns "stored" with the change from "base" to "modified" applied.  "base" is the
 * part of "stored" that was visible to the writer: it may lack fields, or be NULL if
 * nothing was visible.  The result preserves the hidden fields, the field order, and
 * the numeric types that JSON does not distinguish.
 */
extern bson_value_t mcdc_merge_value(const bson_value_t *stored,
									 const bson_value_t *base,
									 const bson_value_t *modified);

/* Like mcdc_merge_value(), for the documents "stored", "base" and "modified". */
extern McdcDoc mcdc_merge_doc(McdcDoc stored, McdcDoc base, McdcDoc modified);

#endif /* MCDC_THREE_WAY_MERGE_H */
