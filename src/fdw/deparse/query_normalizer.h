/*
 * query_normalizer.h
 *		Rewrites a query so that MongoDB derives index bounds from all of its
 * conditions.
 *
 * The query for one comparison is an $or with a branch for each BSON type bracket. Of
 * several such $ors under an $and, MongoDB uses only one for index bounds.
 */
#ifndef MCDC_QUERY_NORMALIZER_H
#define MCDC_QUERY_NORMALIZER_H

#include "nodes/pg_list.h"

#include "document/query_builder.h"

/* Leaves space for the rest of the command. A larger query is not pushed down. */
#define MCDC_MAX_QUERY_SIZE (MCDC_MAX_DOCUMENT_SIZE / 2)

/*
 * Returns "query" with its conditions on one field, or on the fields of one of
 * "compound_indexes" (Lists of Strings), in disjunctive normal form.
 *
 * A branch that requires two type brackets of one field is omitted, unless the field is
 * one of "element_fields" (Strings), whose conditions may apply to different elements
 * of an array. Therefore every other value that must match needs a branch for its own
 * type. Each document in "query" must have a single field.
 */
extern McdcDoc mcdc_normalize_query(McdcDoc query, List *compound_indexes,
									List *element_fields);

#endif /* MCDC_QUERY_NORMALIZER_H */
