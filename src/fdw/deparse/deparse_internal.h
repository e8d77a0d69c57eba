/*
 * deparse_internal.h
 *		Declarations shared by deparse_operator.c and the files for each type category.
 */
#ifndef MCDC_DEPARSE_INTERNAL_H
#define MCDC_DEPARSE_INTERNAL_H

#include "fdw/deparse/deparse_operator.h"

/* MongoDB plans each branch of an $or on its own. */
#define MCDC_MAX_RANGE_BRANCHES 200

/* The BSON values that a column may decode to one of the comparison values. */
typedef struct McdcCandidateValues
{
	McdcValueArray values;

	/*
	 * The subset of "values" for which every equal BSON value either decodes to the
	 * comparison value or is a type mismatch.
	 */
	McdcValueArray exact;
	bool collects_exact;   /* if set, "values" stays empty; otherwise "exact" does */
	McdcBsonTypeSet types; /* any value of these types is a candidate */
	List *queries;		   /* McdcDocs; any value that one matches is a candidate */
	Bitmapset *binary_lengths; /* for which "queries" has a range of binary values */
} McdcCandidateValues;

/* Adds "value" to "candidates". "exact" is true if it belongs in candidates->exact. */
extern void mcdc_add_candidate(McdcCandidateValues *candidates, bson_value_t value,
							   bool exact);

/* Makes the values that "query" matches candidates. */
extern void mcdc_add_candidate_query(McdcCandidateValues *candidates, McdcDoc query);

/* Returns the query for the equality "comparison", without a function or a cast. */
extern McdcDoc mcdc_deparse_equal(McdcColumnComparison *comparison);

/* Marks "comparison" as lossy and returns NULL, which matches every document. */
extern McdcDoc mcdc_mark_not_pushable(McdcColumnComparison *comparison);

/*
 * Requests the simple collation for "comparison". Returns false if the table cannot use
 * it.
 */
extern bool mcdc_request_simple_collation(McdcColumnComparison *comparison);

/* Returns true if "op" is > or >=. */
static inline bool
mcdc_is_lower_bound(McdcQualOperator op)
{
	return op == MCDC_QUAL_GT || op == MCDC_QUAL_GE;
}

/* Adds the BSON values that may equal the number "value" to "candidates". */
extern void mcdc_add_number_candidates(McdcColumnComparison *comparison, Datum value,
									   McdcCandidateValues *candidates);

/* Returns the query for a <, <=, >= or > "comparison" of numbers. */
extern McdcDoc mcdc_deparse_number_range(McdcColumnComparison *comparison);

/* Returns the query for a "comparison" whose operand is a cast that rounds numbers. */
extern McdcDoc mcdc_deparse_rounded_number(McdcColumnComparison *comparison);

/* Adds the BSON values that may equal the date or timestamp "value" to "candidates". */
extern void mcdc_add_datetime_candidates(McdcColumnComparison *comparison, Datum value,
										 McdcCandidateValues *candidates);

/* Returns the query for a <, <=, >= or > "comparison" of dates or timestamps. */
extern McdcDoc mcdc_deparse_datetime_range(McdcColumnComparison *comparison);

/* Adds the BSON values that may equal the text or enum "value" to "candidates". */
extern void mcdc_add_text_candidates(McdcColumnComparison *comparison, Datum value,
									 McdcCandidateValues *candidates);

/* Adds the BSON values that may equal the UUID "value" to "candidates". */
extern void mcdc_add_uuid_candidates(McdcColumnComparison *comparison, Datum value,
									 McdcCandidateValues *candidates);

/* Returns the query for a <, <=, >= or > "comparison" of text. */
extern McdcDoc mcdc_deparse_text_range(McdcColumnComparison *comparison);

/* Returns the query for a "comparison" with a pattern or a prefix. */
extern McdcDoc mcdc_deparse_pattern(McdcColumnComparison *comparison);

/* Returns the text, name or enum "value" of "comparison" as a C string. */
extern char *mcdc_get_text_value(const McdcColumnComparison *comparison, Datum value);

/* Sets "*value" to the ObjectId whose text form is "text". Returns false if none is. */
extern bool mcdc_parse_object_id_text(const char *text, bson_value_t *value);

/* Returns the types, except string, whose text form can start with "text". */
extern McdcBsonTypeSet mcdc_get_types_with_prefix(McdcColumnComparison *comparison,
												  const char *text);

/*
 * Returns true if the operand substitutes other characters for NUL and invalid UTF-8,
 * instead of raising an error.
 */
static inline bool
mcdc_has_substituted_strings(const McdcColumnInfo *column_info)
{
	return !column_info->is_key &&
		   (column_info->has_extra_column || mcdc_has_json_source(column_info));
}

/* Returns true if "text" has a character that is used in such substitutions. */
extern bool mcdc_has_substitute_character(const char *text);

/* Matches, among the strings in "field", those that may have substitutions. */
extern McdcDoc mcdc_deparse_substituted_strings(const char *field);

#endif /* MCDC_DEPARSE_INTERNAL_H */
