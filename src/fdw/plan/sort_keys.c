/*
 * sort_keys.c
 *		Matches ORDER BY with the columns and the indexes of a foreign table.
 *
 * MongoDB reads every matching document for an order that no index has. So the scan
 * sorts by as many keys as an index provides, and PostgreSQL sorts by the others.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "utils/lsyscache.h"

#include "client/read/index.h"
#include "fdw/plan/cost.h"
#include "fdw/plan/sort_keys.h"
#include "fdw/scan/sorted_scan.h"

/* The query for a bound grows with the square of the number of keys. */
#define MAX_SORT_KEYS 4

typedef struct SortColumn
{
	McdcSortKey *key;
	PathKey *pathkey;
	const char *field;
	bool descending;
} SortColumn;

/* Fills "column" for "clause". Returns false if MongoDB cannot sort by it. */
static bool
analyze_sort_clause(const McdcQualAnalysis *analysis, SortGroupClause *clause,
					SortColumn *column)
{
	Node *expr = get_sortgroupclause_expr(clause, analysis->root->processed_tlist);
	const McdcColumnInfo *column_info = mcdc_find_column_info(analysis, (Expr *) expr);
	McdcQualOperator op;
	Oid types[2];

	/*
	 * MongoDB can reject a sort on a path that contains an array index or a "$". The
	 * relids differ if an outer join can set the column to NULL.
	 */
	op_input_types(clause->sortop, &types[0], &types[1]);
	if (column_info == NULL || column_info->has_array_index ||
		column_info->has_dollar_name ||
		!bms_equal(pull_varnos(analysis->root, expr), analysis->rel->relids) ||
		!mcdc_classify_operator(clause->sortop, &op) ||
		mcdc_get_type_category(types[0]) != column_info->category ||
		!mcdc_sort_order_matches(column_info, exprCollation(expr)))
		return false;

	column->field = column_info->field;
	column->descending = op == MCDC_QUAL_GT;
	column->key = mcdc_make_plan_node(&mcdc_sort_key_type);
	column->key->attnum = column_info->column->attnum;
	column->key->sort_operator = clause->sortop;
	column->key->collation = exprCollation(expr);
	column->key->nulls_first = clause->nulls_first;
	return true;
}

/* Returns true if one of "count" "columns" has "field", or a path above or below it. */
static bool
has_overlapping_field(const SortColumn *columns, int count, const char *field)
{
	for (int i = 0; i < count; i++)
	{
		size_t length = Min(strlen(field), strlen(columns[i].field));

		if (strncmp(field, columns[i].field, length) == 0 &&
			strchr(".", field[length]) && strchr(".", columns[i].field[length]))
			return true;
	}
	return false;
}

/* Fills "columns" with the usable prefix of ORDER BY, and returns its length. */
static int
collect_sort_columns(const McdcQualAnalysis *analysis, SortColumn *columns)
{
	PlannerInfo *root = analysis->root;
	int count = 0;
	ListCell *cell;

	foreach(cell, root->parse->sortClause)
	{
		List *pathkeys = make_pathkeys_for_sortclauses(root, list_make1(lfirst(cell)),
													   root->processed_tlist);

		/* Skip a key that is constant, or equal to an earlier one. */
		if (count == Min(list_length(root->sort_pathkeys), MAX_SORT_KEYS))
			break;
		if (pathkeys == NIL ||
			linitial(pathkeys) != list_nth(root->sort_pathkeys, count))
			continue;
		if (!analyze_sort_clause(analysis, lfirst(cell), &columns[count]) ||
			has_overlapping_field(columns, count, columns[count].field))
			break;
		columns[count++].pathkey = linitial(pathkeys);
	}
	return count;
}

/* Returns the fields (Strings) that the restrictions of analysis->rel set to values. */
static List *
collect_equality_fields(McdcQualAnalysis *analysis)
{
	List *fields = NIL;
	ListCell *cell;

	foreach(cell, mcdc_analyze_clauses(analysis, analysis->rel->baserestrictinfo))
	{
		const McdcRemoteQual *qual = lfirst(cell);

		if (qual->op == MCDC_QUAL_EQ && !qual->has_function)
			fields = lappend(
				fields,
				makeString(unconstify(
					char *,
					mcdc_make_qual_operand_info(analysis->table, qual)->field)));
	}
	return fields;
}

/* Returns how many of the "count" "columns" a scan of "index" returns in order. */
static int
count_ordered_columns(const McdcIndex *index, List *equality_fields,
					  const SortColumn *columns, int count)
{
	int ordered_count = 0;
	bool is_backward = false;
	ListCell *cell;

	foreach(cell, index->ordered ? index->fields : NIL)
	{
		const SortColumn *column = &columns[ordered_count];
		bool is_descending =
			bms_is_member(foreach_current_index(cell), index->descending);

		if (strcmp(lfirst(cell), column->field) != 0)
		{
			if (!list_member(equality_fields, makeString(lfirst(cell))))
				break;
			continue;
		}
		if (ordered_count == 0)
			is_backward = is_descending != column->descending;
		if (is_backward != (is_descending != column->descending) ||
			++ordered_count == count)
			break;
	}
	return ordered_count;
}

/* Returns the maximum of count_ordered_columns() over "indexes". */
static int
count_indexed_columns(List *indexes, List *equality_fields, const SortColumn *columns,
					  int count)
{
	int max_count = 0;
	ListCell *cell;

	foreach(cell, indexes)
	{
		int index_count =
			count_ordered_columns(lfirst(cell), equality_fields, columns, count);

		max_count = Max(max_count, index_count);
	}
	return max_count;
}

/* Returns true if one of "indexes" has an equality field, then the "count" "columns".
 */
static bool
has_equality_prefix(List *indexes, List *equality_fields, const SortColumn *columns,
					int count)
{
	ListCell *cell;

	foreach(cell, indexes)
	{
		const McdcIndex *index = lfirst(cell);

		if (count_ordered_columns(index, equality_fields, columns, count) == count &&
			strcmp(linitial(index->fields), columns[0].field) != 0)
			return true;
	}
	return false;
}

McdcSortOrder
mcdc_choose_sort_order(PlannerInfo *root, RelOptInfo *rel)
{
	const McdcRelInfo *info = mcdc_get_rel_info(rel);
	McdcQualAnalysis analysis = mcdc_begin_qual_analysis(root, rel);
	SortColumn columns[MAX_SORT_KEYS] = {0};
	int count = collect_sort_columns(&analysis, columns);
	int indexed_count;
	McdcSortOrder order = {0};
	List *equality_fields;

	if (count == 0)
		return order;
	equality_fields = collect_equality_fields(&analysis);
	indexed_count =
		count_indexed_columns(info->indexes, equality_fields, columns, count);
	order.indexed = indexed_count > 0;
	order.follows_equality =
		indexed_count > 0 &&
		has_equality_prefix(info->indexes, equality_fields, columns, indexed_count);

	/* A partial index, or the index of a view's collection, may also be usable. */
	if (!order.indexed)
		indexed_count = !info->is_one_collection ?
							1 :
							count_indexed_columns(info->partial_indexes,
												  equality_fields, columns, count);
	if (indexed_count > 0)
		count = indexed_count;
	for (int i = 0; i < count; i++)
	{
		order.keys = lappend(order.keys, columns[i].key);
		order.pathkeys = lappend(order.pathkeys, columns[i].pathkey);
	}
	return order;
}
