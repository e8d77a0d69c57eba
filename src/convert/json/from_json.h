/*
 * from_json.h
 *		Converts json and jsonb to BSON, as described in json.h.
 */
#ifndef MCDC_FROM_JSON_H
#define MCDC_FROM_JSON_H

#include "utils/jsonb.h"

#include "document/document.h"

/*
 * Converts the JSON text "json", a value that is to be stored, to *value.  Raises an
 * error for invalid input.
 */
extern void mcdc_json_to_value(const char *json, bson_value_t *value);

/* Like mcdc_json_to_value(), for "jsonb". */
extern void mcdc_jsonb_to_value(Jsonb *jsonb, bson_value_t *value);

/* Converts "json" to *value.  Returns NULL on success, else an error detail.  */
extern const char *mcdc_try_json_to_value(const char *json, bson_value_t *value);

/* Converts "container" to *value.  Returns NULL on success, else an error detail.  */
extern const char *mcdc_try_jsonb_to_value(JsonbContainer *container,
										   bson_value_t *value);

/*
 * Returns "json" as a document, or raises an error unless it is a valid object.
 * "input_name" identifies the input in the message, as in "option \"filter\"".
 */
extern McdcDoc mcdc_json_to_doc(const char *json, const char *input_name);

/* Like mcdc_json_to_doc(), but "json" must be an array. */
extern McdcDoc mcdc_json_to_array(const char *json, const char *input_name);

/* Like mcdc_json_to_doc(), for the jsonb value "jsonb". */
extern McdcDoc mcdc_jsonb_to_doc(Jsonb *jsonb, const char *input_name);

#endif /* MCDC_FROM_JSON_H */
