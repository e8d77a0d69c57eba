/*
 * query_builder.h
 *		Builds MongoDB query filters and aggregation pipelines.
 *
 * A query is an McdcDoc.  NULL matches every document, and mcdc_query_match_none
 * matches none.  Results are allocated in the current memory context.
 */
#ifndef MCDC_QUERY_BUILDER_H
#define MCDC_QUERY_BUILDER_H

#include "document/bson_type.h"
#include "document/raw_bson.h"

/* The query that matches no document.  Compare with it by address.  */
extern const uint8 mcdc_query_match_none[];

/* A BSON array under construction.  Initialize it to zeros.  */
typedef struct McdcValueArray
{
	StringInfoData array;
	int count;
	bson_value_t first;
} McdcValueArray;

/* Appends "value" to "values". */
extern void mcdc_value_array_append(McdcValueArray *values, bson_value_t value);

/* Returns "values" as a BSON array.  Append nothing to "values" afterwards.  */
extern bson_value_t mcdc_value_array_finish(const McdcValueArray *values);

/* Returns a BSON array of the $type aliases of "types". */
extern bson_value_t mcdc_make_type_name_array(McdcBsonTypeSet types);

/* Returns {field: condition}. */
extern McdcDoc mcdc_query_field(const char *field, bson_value_t condition);

/* Returns {field: {operator_name: value}}. */
extern McdcDoc mcdc_query_operator(const char *field, const char *operator_name,
								   bson_value_t value);

/* Returns the query for low <= field < high. */
extern McdcDoc mcdc_query_range(const char *field, bson_value_t low, bson_value_t high);

/* Returns the query for "field" being equal to one of "values". */
extern McdcDoc mcdc_query_in(const char *field, const McdcValueArray *values);

/* Returns the query for "field" having one of "types". */
extern McdcDoc mcdc_query_types(const char *field, McdcBsonTypeSet types);

/*
 * Returns the disjunction (if "is_or") or conjunction of the "count" elements of
 * "queries".  Constant operands are folded and nested uses of the same operator
 * flattened, so the result may be one of the inputs.
 */
extern McdcDoc mcdc_query_combine(bool is_or, const McdcDoc *queries, int count);

/* Returns the query for documents that match "a" or "b". */
static inline McdcDoc
mcdc_query_or(McdcDoc a, McdcDoc b)
{
	return mcdc_query_combine(true, (McdcDoc[]) {a, b}, 2);
}

/* Returns the query for documents that match both "a" and "b". */
static inline McdcDoc
mcdc_query_and(McdcDoc a, McdcDoc b)
{
	return mcdc_query_combine(false, (McdcDoc[]) {a, b}, 2);
}

/*
 * Appends to the open document "filter" the condition that field "name" equals
 * "value".  "value" is never interpreted as an operator or a pattern.
 */
extern void mcdc_append_query_equality(StringInfo filter, const char *name,
									   const bson_value_t *value);

/* Appends name: {operator_name: operand} to the open document "filter". */
extern void mcdc_append_query_operator(StringInfo filter, const char *name,
									   const char *operator_name,
									   const bson_value_t *operand);

/*
 * Returns false if $in would reject "value" as an element, or interpret it as a
 * pattern or an operator.
 */
extern bool mcdc_is_valid_in_operand(const bson_value_t *value);

/* Appends "stage" to the array "pipeline". */
extern void mcdc_append_stage(bson_t *pipeline, const bson_t *stage);

/* Appends the stage {name: argument} to "pipeline", unless "argument" is NULL. */
extern void mcdc_append_named_stage(bson_t *pipeline, const char *name,
									McdcDoc argument);

/* Appends each element of the array "stages", which may be NULL, to "pipeline". */
extern void mcdc_append_stages(bson_t *pipeline, McdcDoc stages);

/*
 * Returns true if a $match stage accepts every operator in "query".  $text is accepted
 * only if "is_first_stage".
 */
extern bool mcdc_is_valid_match_stage(McdcDoc query, bool is_first_stage);

#endif /* MCDC_QUERY_BUILDER_H */
