/*
 * key_order.h
 *		Rejects jsonb option values whose meaning depends on the order of keys.
 */
#ifndef MCDC_KEY_ORDER_H
#define MCDC_KEY_ORDER_H

#include "utils/jsonb.h"

/*
 * jsonb sorts the keys of an object, but their order matters to MongoDB in a sort
 * specification and in a subdocument that a query compares as a whole.  Raises an error
 * if "value", the query or pipeline in the option named "option", has such an object
 * with several keys.
 */
extern void mcdc_check_key_order(const char *option, JsonbContainer *value);

#endif /* MCDC_KEY_ORDER_H */
