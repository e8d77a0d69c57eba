/*
 * to_jsonb.h
 *		Converts BSON to jsonb, as described in json.h.
 */
#ifndef MCDC_TO_JSONB_H
#define MCDC_TO_JSONB_H

#include "utils/jsonb.h"

#include "document/document.h"

/* Returns "doc" as jsonb. */
extern Jsonb *mcdc_doc_to_jsonb(McdcDoc doc);

/* Returns "value", which may have any type, as jsonb. */
extern Jsonb *mcdc_value_to_jsonb(const bson_value_t *value);

/* Returns the result of mongo_cdc.plain() for mcdc_value_to_jsonb() of "value". */
extern Jsonb *mcdc_value_to_plain_jsonb(const bson_value_t *value);

#endif /* MCDC_TO_JSONB_H */
