/*
 * deparse_operator.h
 *		Translates one comparison of one column into a MongoDB query.
 *
 * The query matches every document whose row satisfies the comparison, and may match
 * more. It is "lossy" if the additional documents can include ones with conforming
 * values (see column_info.h).
 */
#ifndef MCDC_DEPARSE_OPERATOR_H
#define MCDC_DEPARSE_OPERATOR_H

#include "document/query_builder.h"
#include "fdw/source/column_info.h"
#include "fdw/source/table_reader.h"

typedef enum McdcQualOperator
{
	MCDC_QUAL_LT,
	MCDC_QUAL_LE,
	MCDC_QUAL_GE,
	MCDC_QUAL_GT,
	MCDC_QUAL_EQ, /* equal to any of the values */
	MCDC_QUAL_NE, /* different from all of the values */
	MCDC_QUAL_LIKE,
	MCDC_QUAL_STARTS_WITH,
	MCDC_QUAL_ILIKE,
	MCDC_QUAL_REGEX,
	MCDC_QUAL_IREGEX,
	MCDC_QUAL_IS_NULL,
	MCDC_QUAL_IS_NOT_NULL,

	/* Only in a McdcRemoteQual (see qual_analysis.h) */
	MCDC_QUAL_JSON_CONTAINS,
	MCDC_QUAL_JSON_HAS_KEY,
	MCDC_QUAL_AND,
	MCDC_QUAL_OR,
	MCDC_QUAL_PSEUDOCONSTANT /* a boolean that does not depend on the row */
} McdcQualOperator;

typedef struct McdcColumnComparison
{
	McdcTableReader *reader;
	const McdcColumnInfo *column_info;
	McdcQualOperator op;
	Oid type; /* of the values, none of which is NULL */
	Oid collation;
	const Datum *values;
	int count;
	const struct McdcMonotonicFunction *function; /* of the column, or NULL */

	/* The query may match too few documents, if that lets an index sort them. */
	bool allows_subset;

	/* Results */
	bool lossy;
	bool simple_collation; /* the query must run under the simple collation */
} McdcColumnComparison;

/*
 * Returns the query for "comparison" and sets its result fields. NULL is the query that
 * matches every document.
 */
extern McdcDoc mcdc_deparse_comparison(McdcColumnComparison *comparison);

/*
 * Returns a query for the values whose type the operand "column_info" cannot convert,
 * so that they raise an error. It omits the arrays that only a full scan would find.
 */
extern McdcDoc mcdc_deparse_type_mismatches(const McdcColumnInfo *column_info);

/* Matches the documents in which the path "field" passes through an array. */
extern McdcDoc mcdc_deparse_array_ancestors(const char *field);

/*
 * Returns true if "key" names an Extended JSON type wrapper whose content is the text
 * form of the value.
 */
extern bool mcdc_is_text_wrapper_key(const char *key);

/* Returns MongoDB's name for "op", which must not be greater than MCDC_QUAL_NE. */
extern const char *mcdc_get_query_operator_name(McdcQualOperator op);

#endif /* MCDC_DEPARSE_OPERATOR_H */
