/*
 * to_json.h
 *		Converts BSON to JSON text, as described in json.h, and to plain text.
 */
#ifndef MCDC_TO_JSON_H
#define MCDC_TO_JSON_H

#include "document/document.h"

/* Returns "doc" as JSON text in field order: {"a": 1, "b": [true, null]} */
extern char *mcdc_doc_to_json(McdcDoc doc);

/* Like mcdc_doc_to_json(), for "value" of any type. */
extern char *mcdc_value_to_json(const bson_value_t *value);

/* Returns "value" in the strict mode of Extended JSON v1, as Debezium writes it. */
extern char *mcdc_value_to_legacy_json(bson_value_t value);

/*
 * Returns "id" as JSON text that is identical for all values that MongoDB considers
 * equal.  A top-level number is always written as a type wrapper.  The result is
 * stored in key columns, so its format must not change.
 */
extern char *mcdc_id_to_json(const bson_value_t *id);

/* Returns "value" as JSON text for a message, truncated with "..." if long. */
extern char *mcdc_format_value_for_message(const bson_value_t *value);

/*
 * Returns the text form of "value", as in a text column, and sets *length:
 *
 *	string, symbol, javascript	unchanged
 *	objectId					24 lower-case hex digits
 *	int, long, decimal			5, 1.50, 1E+30, NaN
 *	double						1.0, 0.1, 1e+30, NaN, -Infinity
 *	bool						true, false
 *	date in the years 0 to 9999	2024-05-01T12:00:00Z, 2024-05-01T12:00:00.250Z
 *	regex						/pattern/flags
 *	uuid						lower-case hex with hyphens
 *	MD5 binData					lower-case hex without hyphens
 *	other types					mcdc_value_to_json(), which starts with { or [
 *
 * Strings are not validated and may contain NUL. The result may point into "value".
 */
extern const char *mcdc_value_to_text(const bson_value_t *value, int *length);

#endif /* MCDC_TO_JSON_H */
