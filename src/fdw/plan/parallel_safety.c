/*
 * parallel_safety.c
 *		Keeps statements that need subtransactions out of parallel mode.
 *
 * To move a mismatched value to the "extra" column, the decoder may have to catch the
 * error of a type's input function in a subtransaction. Before PostgreSQL 17, parallel
 * mode forbids subtransactions even in the leader, so it is not enough that the foreign
 * scan is parallel restricted.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "fdw/plan/parallel_safety.h"
#include "fdw/source/column_info.h"

bool
mcdc_decoding_is_parallel_safe(const McdcForeignTable *table)
{
	for (int i = 0; i < table->ncolumns; i++)
	{
		Oid type = table->columns[i].type;

		if (table->columns[i].transforms.cast_from == MCDC_CAST_STRING)
			return false;
		if (OidIsValid(get_element_type(type)))
			type = get_element_type(type);
		if (mcdc_get_type_category(type) == MCDC_CATEGORY_NONE && type != JSONBOID &&
			type != JSONOID && type != BYTEAOID && type != BPCHAROID)
			return false;
	}
	return true;
}

bool
mcdc_table_forbids_parallel_mode(const McdcForeignTable *table)
{
	if (SUBTRANSACTIONS_IN_PARALLEL_MODE)
		return false;
	for (int i = 0; i < table->ncolumns; i++)
		if (table->columns[i].metadata == MCDC_META_EXTRA)
			return !mcdc_decoding_is_parallel_safe(table);
	return false;
}

void
mcdc_disable_parallel_planning(PlannerInfo *root)
{
	root->glob->parallelModeOK = false;

	/* A Gather in an existing subplan then runs without workers, as in a cursor. */
	root->glob->parallelModeNeeded = false;

	/* These relations were examined while parallel mode was still allowed. */
	for (PlannerInfo *level = root; level != NULL; level = level->parent_root)
	{
		for (int i = 1; i < level->simple_rel_array_size; i++)
		{
			RelOptInfo *rel = level->simple_rel_array[i];

			if (rel == NULL)
				continue;
			rel->consider_parallel = false;
			rel->partial_pathlist = NIL;
		}
	}
}
