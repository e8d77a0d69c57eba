/*
 * closest_match.c
 *		Approximate comparison of names.
 */
#include "postgres.h"

#include <fnmatch.h>
#include <limits.h>

#include "mb/pg_wchar.h"
#include "utils/varlena.h"

#include "base/closest_match.h"

/* Bounds the cost of an edit distance, which is the product of the two lengths. */
#define MAX_COMPARED_LENGTH 255

/* Shorter names are too often similar by coincidence. */
#define MIN_APPROXIMATE_LENGTH 4

#define MAX_MISSPELLING_DISTANCE 4

static int
get_compared_length(const char *name)
{
	return pg_mbcliplen(name, (int) strlen(name), MAX_COMPARED_LENGTH);
}

static int
compute_distance(const char *name, const char *candidate)
{
	int distance;

	if (pg_strcasecmp(name, candidate) == 0)
		return 0;
	distance = varstr_levenshtein(name, get_compared_length(name), candidate,
								  get_compared_length(candidate), 1, 1, 1, true);

	/* Users abbreviate long names more often than they misspell them. */
	if (strlen(name) >= MIN_APPROXIMATE_LENGTH && strstr(candidate, name) != NULL)
		return Min(distance, 2);
	return distance;
}

const char *
mcdc_find_closest_match(const char *name, const List *candidates)
{
	const char *closest = NULL;
	int min_distance = INT_MAX;
	ListCell *cell;

	foreach(cell, candidates)
	{
		int distance = compute_distance(name, lfirst(cell));

		if (distance < min_distance)
		{
			closest = lfirst(cell);
			min_distance = distance;
		}
	}
	return closest;
}

const char *
mcdc_find_intended_name(const char *name, const List *candidates)
{
	const char *closest = mcdc_find_closest_match(name, candidates);
	int max_distance = Min(MAX_MISSPELLING_DISTANCE, ((int) strlen(name) + 2) / 3);

	return closest && compute_distance(name, closest) <= max_distance ? closest : NULL;
}

/*
 * Writes "name" to "folded" in lower case and without ASCII punctuation other than
 * "*".  Returns the length, which is at most MAX_COMPARED_LENGTH.
 */
static int
fold_name(const char *name, char folded[static MAX_COMPARED_LENGTH + 1])
{
	int length = 0;

	for (const char *c = name; *c != '\0' && length < MAX_COMPARED_LENGTH; c++)
		if (IS_HIGHBIT_SET(*c) || isalnum((uint8) *c) || *c == '*')
			folded[length++] = (char) pg_ascii_tolower(*c);
	folded[length] = '\0';
	return length;
}

/* Returns whether one insertion, deletion, substitution or transposition suffices. */
static bool
is_within_one_edit(const char *a, const char *b)
{
	while (*a != '\0' && *a == *b)
		a++, b++;
	if (*a == '\0' || *b == '\0')
		return strlen(a) + strlen(b) <= 1;
	return strcmp(a + 1, b + 1) == 0 || strcmp(a + 1, b) == 0 ||
		   strcmp(a, b + 1) == 0 ||
		   (a[0] == b[1] && a[1] == b[0] && strcmp(a + 2, b + 2) == 0);
}

bool
mcdc_is_equivalent_name(const char *a, const char *b)
{
	char folded_a[MAX_COMPARED_LENGTH + 1];
	char folded_b[MAX_COMPARED_LENGTH + 1];

	return fold_name(a, folded_a) > 0 && fold_name(b, folded_b) > 0 &&
		   strcmp(folded_a, folded_b) == 0;
}

bool
mcdc_is_similar_name(const char *name, const char *candidate)
{
	char folded_name[MAX_COMPARED_LENGTH + 1];
	char folded_candidate[MAX_COMPARED_LENGTH + 1];
	int name_length = fold_name(name, folded_name);
	int candidate_length = fold_name(candidate, folded_candidate);

	if (name_length == 0)
		return strcmp(name, candidate) == 0;
	return fnmatch(folded_name, folded_candidate, 0) == 0 ||
		   (Max(name_length, candidate_length) >= MIN_APPROXIMATE_LENGTH &&
			is_within_one_edit(folded_name, folded_candidate));
}
