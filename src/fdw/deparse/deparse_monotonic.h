/*
 * deparse_monotonic.h
 *		Translates a comparison of a monotonic function of a date or a timestamp, such
 * as a cast or date_trunc(), into ranges of its argument.
 */
#ifndef MCDC_DEPARSE_MONOTONIC_H
#define MCDC_DEPARSE_MONOTONIC_H

#include "nodes/execnodes.h"

#include "fdw/deparse/deparse_operator.h"

/*
 * A function that never decreases, except where the UTC offset of one of its time zones
 * changes.
 */
typedef struct McdcMonotonicFunction
{
	ExprState *expr; /* its argument is a CaseTestExpr */
	ExprContext *context;
	List *zones; /* of each conversion: a text, or NULL for the session's time zone */
} McdcMonotonicFunction;

/* Returns the query for "comparison", whose left operand is comparison->function. */
extern McdcDoc mcdc_deparse_monotonic(McdcColumnComparison *comparison);

#endif /* MCDC_DEPARSE_MONOTONIC_H */
