/*
 * deparse_quals.h
 *		Combines McdcRemoteQuals and their current values into one MongoDB query.
 */
#ifndef MCDC_DEPARSE_QUALS_H
#define MCDC_DEPARSE_QUALS_H

#include "nodes/execnodes.h"

#include "fdw/deparse/qual_analysis.h"

/* Plan data: the properties of a collection's indexes that affect a query's form. */
typedef struct McdcIndexSummary
{
	ExtensibleNode node;
	List *compound_indexes;	  /* Lists of Strings: the fields of each */
	List *exact_match_fields; /* Strings; see McdcCollectionStats */
} McdcIndexSummary;

extern McdcPlanNodeType mcdc_index_summary_type;

/* Provides the columns and the comparison values for a plan node's quals. */
typedef struct McdcDeparseContext
{
	McdcTableReader *reader;
	const McdcIndexSummary *indexes;
	PlanState *node;
	List *exprs;
	ExprState **expr_states; /* initialized on first use */
	bool for_explain;		 /* show "?" for values that only execution provides */
} McdcDeparseContext;

/* A filter under construction. A zeroed filter matches every document. */
typedef struct McdcRemoteFilter
{
	/* See deparse_operator.h. */
	McdcDoc query;
	bool allows_subset;
	bool lossy;
	bool simple_collation;

	List *element_fields; /* see query_normalizer.h */

	/*
	 * "query" matches the type mismatches of a compared column, so that they raise an
	 * error. Where that would prevent an index lookup, their queries are here instead.
	 */
	List *deferred_mismatches;
	bool defers_unindexed_mismatches;
} McdcRemoteFilter;

/*
 * Returns a context for plan node "node", which reads "reader" and has the fdw_exprs
 * "exprs". "indexes" is part of its plan data.
 */
extern McdcDeparseContext mcdc_make_deparse_context(McdcTableReader *reader,
													const McdcIndexSummary *indexes,
													PlanState *node, List *exprs);

/*
 * Returns false during EXPLAIN if expression "expr_index" has no value outside
 * execution.
 */
extern bool mcdc_can_evaluate_expr(const McdcDeparseContext *deparse_context,
								   int expr_index);

/*
 * Returns the value of expression "expr_index", allocated in the current memory
 * context, and sets "*isnull".
 */
extern Datum mcdc_evaluate_expr(McdcDeparseContext *deparse_context, int expr_index,
								bool *isnull);

/* ANDs "remote_quals" into "filter". Allocates in the current memory context. */
extern void mcdc_filter_add_quals(McdcRemoteFilter *filter,
								  McdcDeparseContext *deparse_context,
								  List *remote_quals);

/*
 * Returns the query for "qual" with the "count" non-NULL "values", which the caller
 * must add to "filter". Updates the other fields of "filter".
 */
extern McdcDoc mcdc_deparse_values(McdcRemoteFilter *filter,
								   McdcDeparseContext *deparse_context,
								   const McdcRemoteQual *qual, const Datum *values,
								   int count);

/* ANDs "query" into "filter", or marks "filter" as lossy if the result is too large. */
extern void mcdc_filter_add_query(McdcRemoteFilter *filter, McdcDoc query);

/* Returns a request for the documents that match "filter". */
extern McdcReadRequest mcdc_make_filter_request(
	const McdcRemoteFilter *filter, const McdcDeparseContext *deparse_context);

/* Returns the query that EXPLAIN shows for "qual" if its value is unknown. */
extern McdcDoc mcdc_deparse_placeholder(McdcDeparseContext *deparse_context,
										const McdcRemoteQual *qual);

#endif /* MCDC_DEPARSE_QUALS_H */
