/*
 * closest_match.h
 *		Approximate comparison of names, for errors and hints about typing mistakes.
 */
#ifndef MCDC_CLOSEST_MATCH_H
#define MCDC_CLOSEST_MATCH_H

#include "nodes/pg_list.h"

/*
 * Returns the C string in "candidates" with the smallest edit distance from "name",
 * or NULL if "candidates" is empty.
 */
extern const char *mcdc_find_closest_match(const char *name, const List *candidates);

/*
 * Like mcdc_find_closest_match(), but returns NULL unless "name" is plausibly a
 * misspelling or an abbreviation of the result.
 */
extern const char *mcdc_find_intended_name(const char *name, const List *candidates);

/* Returns whether "a" and "b" differ at most in ASCII letter case and punctuation. */
extern bool mcdc_is_equivalent_name(const char *a, const char *b);

/*
 * Returns whether "name" is a plausible mistake for "candidate".  Apart from letter
 * case and punctuation, it must be equal, have one typing error, or match as a glob
 * pattern.  Neither string need be valid in the database encoding.
 */
extern bool mcdc_is_similar_name(const char *name, const char *candidate);

#endif /* MCDC_CLOSEST_MATCH_H */
