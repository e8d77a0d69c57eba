/*
 * deparse_json.h
 *		Translates the containment and existence operators of jsonb into MongoDB
 * queries.
 */
#ifndef MCDC_DEPARSE_JSON_H
#define MCDC_DEPARSE_JSON_H

#include "utils/jsonb.h"

#include "fdw/deparse/deparse_operator.h"

/* A jsonb column, or a value within it. */
typedef struct McdcJsonOperand
{
	McdcTableReader *reader;
	AttrNumber attnum;
	List *path; /* Strings */

	/* Result: the fields (Strings) whose conditions also apply to array elements */
	List *element_fields;
} McdcJsonOperand;

/* Returns a lossy query for "operand @> value". */
extern McdcDoc mcdc_deparse_json_contains(McdcJsonOperand *operand, Jsonb *value);

/* Returns a lossy query for "operand ? key". */
extern McdcDoc mcdc_deparse_json_has_key(McdcJsonOperand *operand, char *key);

#endif /* MCDC_DEPARSE_JSON_H */
