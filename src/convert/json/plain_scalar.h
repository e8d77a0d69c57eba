/*
 * plain_scalar.h
 *		The plain JSON form of a BSON scalar, which PostgreSQL's casts accept.
 */
#ifndef MCDC_PLAIN_SCALAR_H
#define MCDC_PLAIN_SCALAR_H

#include "utils/jsonb.h"

#include "document/document.h"

/*
 * Sets *plain to the null, number or string that replaces the Extended JSON type
 * wrapper of "value".  Returns false if "value" has no such form.
 */
extern bool mcdc_convert_to_plain(const bson_value_t *value, JsonbValue *plain);

#endif /* MCDC_PLAIN_SCALAR_H */
