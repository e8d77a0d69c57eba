/*
 * qual_analysis_internal.h
 *		Declarations shared by qual_analysis.c and operand_analysis.c.
 */
#ifndef MCDC_QUAL_ANALYSIS_INTERNAL_H
#define MCDC_QUAL_ANALYSIS_INTERNAL_H

#include "fdw/deparse/qual_analysis.h"

/* Returns true if "expr" can be evaluated once before the scan. */
extern bool mcdc_is_row_independent(const McdcQualAnalysis *analysis, Expr *expr);

/* Appends "expr" to analysis->values, and returns its index. */
extern int mcdc_add_qual_value(McdcQualAnalysis *analysis, Expr *expr);

/*
 * If "expr" is a column, or a value extracted from a jsonb column and possibly cast,
 * sets the operand fields of "qual" and returns the operand's description. Otherwise
 * returns NULL.
 */
extern McdcColumnInfo *mcdc_analyze_operand(const McdcQualAnalysis *analysis,
											Expr *expr, McdcRemoteQual *qual);

/*
 * Like mcdc_analyze_operand(), for the left operand of a comparison with a value of
 * type qual->type. Also accepts exact casts, and monotonic functions of dates and
 * timestamps.
 */
extern McdcColumnInfo *mcdc_analyze_compared_operand(McdcQualAnalysis *analysis,
													 Expr *expr, McdcRemoteQual *qual);

/* Like mcdc_analyze_operand(), for the elements of the array column "expr". */
extern McdcColumnInfo *mcdc_analyze_element_operand(const McdcQualAnalysis *analysis,
													Expr *expr, McdcRemoteQual *qual);

/*
 * If "expr" is a jsonb column or a jsonb value within one, sets the operand fields of
 * "qual" and returns true.
 */
extern bool mcdc_analyze_json_operand(const McdcQualAnalysis *analysis, Expr *expr,
									  McdcRemoteQual *qual);

#endif /* MCDC_QUAL_ANALYSIS_INTERNAL_H */
