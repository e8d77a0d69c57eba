/*
 * sort_keys.h
 *		Chooses the sort keys of a sorted scan (see sorted_scan.h).
 */
#ifndef MCDC_SORT_KEYS_H
#define MCDC_SORT_KEYS_H

#include "nodes/pathnodes.h"

typedef struct McdcSortOrder
{
	List *keys; /* McdcSortKeys; NIL if the scan cannot be sorted */
	List *pathkeys;
	bool indexed;		   /* a MongoDB index has this order */
	bool follows_equality; /* in that index, equality conditions precede the keys */
} McdcSortOrder;

/* Returns the prefix of the query's ORDER BY by which MongoDB should sort "rel". */
extern McdcSortOrder mcdc_choose_sort_order(PlannerInfo *root, RelOptInfo *rel);

#endif /* MCDC_SORT_KEYS_H */
