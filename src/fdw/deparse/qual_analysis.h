/*
 * qual_analysis.h
 *		Finds the parts of a WHERE clause that can be pushed down.
 *
 * The planner reduces each clause to a McdcRemoteQual. The executor turns that into a
 * MongoDB query when the comparison values are known (deparse_quals.h).
 */
#ifndef MCDC_QUAL_ANALYSIS_H
#define MCDC_QUAL_ANALYSIS_H

#include "nodes/pathnodes.h"

#include "fdw/deparse/deparse_operator.h"
#include "fdw/source/plan_node.h"

/* In zone_indexes, the session's time zone. */
#define MCDC_SESSION_ZONE (-1)

typedef struct McdcRemoteQual
{
	ExtensibleNode node;
	McdcQualOperator op;
	List *args; /* McdcRemoteQuals, for AND and OR */

	/* The left operand; see mcdc_make_operand_info() */
	AttrNumber attnum;
	McdcOperandSource source;
	List *json_path;
	Oid operand_type;

	/* A McdcMonotonicFunction of that operand, as indexes in McdcQualAnalysis.values */
	bool has_function;
	int function_index;
	List *zone_indexes;

	int value_index;   /* of the comparison value in McdcQualAnalysis.values */
	Oid type;		   /* of the value, or of its elements */
	bool is_array;	   /* the value is an array of comparison values */
	bool requires_all; /* each of them must match, as for the operator @> */
	Oid collation;

	/* Set only for an equality that can be a lookup key. */
	Oid column_cast; /* function applied before column_hash, if valid */
	Oid column_hash;
	Oid value_hash;
} McdcRemoteQual;

extern McdcPlanNodeType mcdc_remote_qual_type;

typedef struct McdcQualAnalysis
{
	PlannerInfo *root;
	RelOptInfo *rel;
	const McdcForeignTable *table;

	/* Results, accumulated over all analyzed clauses */
	List *values;		/* expressions that do not depend on the row */
	bool incomplete;	/* some clause is not pushed down, or only as a superset */
	List *column_infos; /* McdcColumnInfos, possibly with duplicates */
} McdcQualAnalysis;

/* Returns the pushable part of "clause", or NULL, and updates "analysis". */
extern McdcRemoteQual *mcdc_analyze_clause(McdcQualAnalysis *analysis,
										   RestrictInfo *clause);

/* Returns the McdcRemoteQuals of those RestrictInfos in "clauses" that have one. */
extern List *mcdc_analyze_clauses(McdcQualAnalysis *analysis, List *clauses);

/*
 * Returns the column of analysis->rel that "expr" refers to. Returns NULL if "expr" is
 * not a plain column reference, or if a query cannot name the column's field.
 */
extern McdcColumnInfo *mcdc_find_column_info(const McdcQualAnalysis *analysis,
											 Expr *expr);

/* Returns the description of the left operand of "qual" in "table", or NULL. */
extern McdcColumnInfo *mcdc_make_qual_operand_info(const McdcForeignTable *table,
												   const McdcRemoteQual *qual);

/* Returns true if one of "quals" cannot be true where column "attnum" is NULL. */
extern bool mcdc_quals_reject_null(List *quals, AttrNumber attnum);

/* Sets "*op" for built-in operator "opno". Returns false if it is not supported. */
extern bool mcdc_classify_operator(Oid opno, McdcQualOperator *op);

/* Returns true if "qual", which may be NULL, is a hashable equality. */
static inline bool
mcdc_is_lookup_key(const McdcRemoteQual *qual)
{
	return qual != NULL && OidIsValid(qual->value_hash);
}

#endif /* MCDC_QUAL_ANALYSIS_H */
