/*
 * cost.c
 *		Estimates sizes and costs from a collection's size and indexes, without ANALYZE.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_statistic.h"
#include "foreign/fdwapi.h"
#include "miscadmin.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/float.h"
#include "utils/selfuncs.h"
#include "utils/syscache.h"

#include "fdw/plan/cost.h"
#include "fdw/plan/parallel_safety.h"
#include "fdw/source/collection_stats.h"

/* Assumed for a non-unique index, unless ANALYZE has provided statistics. */
#define DOCUMENTS_PER_KEY 10.0

/* The bytes that a connection is assumed to transfer per round-trip time. */
#define WINDOW_BYTES 1000000.0
#define COST_OF_20_MS 2500.0

/* The size of a document's "_id", field names and length prefixes. */
#define DOCUMENT_OVERHEAD_BYTES 40

bool mcdc_pushdown_enabled = true;

McdcRelInfo *
mcdc_get_rel_info(const RelOptInfo *rel)
{
	if (!IS_SIMPLE_REL(rel) || rel->fdwroutine == NULL ||
		rel->fdwroutine->GetForeignRelSize != mcdc_estimate_rel_size)
		return NULL;
	return rel->fdw_private;
}

McdcQualAnalysis
mcdc_begin_qual_analysis(PlannerInfo *root, RelOptInfo *rel)
{
	return (McdcQualAnalysis){
		.root = root, .rel = rel, .table = mcdc_get_rel_info(rel)->table};
}

bool
mcdc_is_cached_lookup(PlannerInfo *root, RelOptInfo *rel)
{
	McdcQualAnalysis analysis = mcdc_begin_qual_analysis(root, rel);
	ListCell *cell;

	if (!mcdc_table_has_lookup_cache(analysis.table))
		return false;
	foreach(cell, mcdc_analyze_clauses(&analysis, rel->baserestrictinfo))
		if (mcdc_is_lookup_key(lfirst(cell)))
			return true;
	return false;
}

/*
 * Returns a deep copy of "indexes". The cached statistics may be replaced during
 * planning.
 */
static List *
copy_indexes(List *indexes)
{
	List *copies = NIL;
	ListCell *cell;
	ListCell *field;

	foreach(cell, indexes)
	{
		McdcIndex *copy = palloc(sizeof(McdcIndex));

		*copy = *(McdcIndex *) lfirst(cell);
		copy->descending = bms_copy(copy->descending);
		copy->fields = list_copy(copy->fields);
		foreach(field, copy->fields)
			lfirst(field) = pstrdup(lfirst(field));
		copies = lappend(copies, copy);
	}
	return copies;
}

/* Returns the C strings "names" as a List of Strings. */
static List *
make_string_nodes(List *names)
{
	List *nodes = NIL;
	ListCell *cell;

	foreach(cell, names)
		nodes = lappend(nodes, makeString(pstrdup(lfirst(cell))));
	return nodes;
}

static McdcIndexSummary *
summarize_indexes(const McdcCollectionStats *stats)
{
	McdcIndexSummary *summary = mcdc_make_plan_node(&mcdc_index_summary_type);
	ListCell *cell;

	summary->exact_match_fields = make_string_nodes(stats->exact_match_fields);
	foreach(cell, list_concat_copy(stats->indexes, stats->partial_indexes))
	{
		const McdcIndex *index = lfirst(cell);

		if (list_length(index->fields) > 1)
			summary->compound_indexes =
				lappend(summary->compound_indexes, make_string_nodes(index->fields));
	}
	return summary;
}

void
mcdc_estimate_rel_size(PlannerInfo *root, RelOptInfo *rel, Oid relid)
{
	McdcRelInfo *info = palloc0(sizeof(McdcRelInfo));
	Relation relation = table_open(relid, NoLock);
	McdcForeignTable *table = mcdc_load_foreign_table(relation);
	McdcConnection *connection = mcdc_get_connection(
		table->server_id, OidIsValid(rel->userid) ? rel->userid : GetUserId());
	const McdcCollectionStats *stats = mcdc_get_collection_stats(table, connection);
	bool is_view_or_pipeline = table->pipeline != NULL || stats->has_view;

	table_close(relation, NoLock);
	info->table = table;
	info->is_one_collection = stats->exists && !is_view_or_pipeline &&
							  !mcdc_selector_is_pattern(&table->selector);
	info->collection_count = Max(stats->collection_count, 1);
	info->latency_cost = mcdc_scale_by_latency(connection, 0, COST_OF_20_MS, DBL_MAX);
	info->indexes = is_view_or_pipeline ? NIL : copy_indexes(stats->indexes);
	info->partial_indexes = copy_indexes(stats->partial_indexes);
	info->index_summary = summarize_indexes(stats);
	info->distinct_estimates = palloc(sizeof(double) * (rel->max_attr + 1));
	for (int attnum = 0; attnum <= rel->max_attr; attnum++)
		info->distinct_estimates[attnum] = get_float8_nan();
	info->batch_param_id = -1;
	rel->fdw_private = info;
	if (mcdc_table_forbids_parallel_mode(table))
		mcdc_disable_parallel_planning(root);

	/*
	 * Prefer ANALYZE's row count only if the rows are not simply the collection's
	 * documents.
	 */
	if (rel->tuples < 0 || (stats->known && !is_view_or_pipeline &&
							table->filter == NULL && table->unwind_paths == NIL))
		rel->tuples = Max(stats->document_count, DOCUMENTS_PER_KEY);
	rel->pages = (BlockNumber) Min(stats->bytes / BLCKSZ, MaxBlockNumber);
	set_baserel_size_estimates(root, rel);
}

/* Returns the zero-based position of "field" in "index", or -1. */
static int
find_index_position(const McdcIndex *index, const char *field)
{
	ListCell *cell;

	foreach(cell, index->fields)
		if (strcmp(lfirst(cell), field) == 0)
			return foreach_current_index(cell);
	return -1;
}

/*
 * Returns true if "qual" can be an index condition on a field at or before
 * "last_position" in some index.
 */
static bool
is_indexed(const McdcRelInfo *info, const McdcRemoteQual *qual, int last_position)
{
	McdcQualOperator op = qual->op;
	const McdcColumnInfo *column_info;
	ListCell *cell;

	foreach(cell, qual->args)
		if (is_indexed(info, lfirst(cell), last_position) == (op == MCDC_QUAL_AND))
			return op == MCDC_QUAL_AND;
	if (qual->attnum == 0 || op == MCDC_QUAL_NE || op == MCDC_QUAL_IS_NOT_NULL)
		return op == MCDC_QUAL_OR;

	/* The fields that these operators test depend on the comparison value. */
	if (op == MCDC_QUAL_JSON_CONTAINS || op == MCDC_QUAL_JSON_HAS_KEY)
		return false;

	column_info = mcdc_make_qual_operand_info(info->table, qual);
	foreach(cell, info->indexes)
	{
		const McdcIndex *index = lfirst(cell);
		int position = find_index_position(index, column_info->field);

		if (position >= 0 && position <= last_position &&
			(index->ordered || op == MCDC_QUAL_EQ))
			return true;
	}
	return false;
}

static double
estimate_matching_documents(PlannerInfo *root, RelOptInfo *rel, List *clauses)
{
	return clamp_row_est(rel->tuples * clauselist_selectivity(root, clauses,
															  (int) rel->relid,
															  JOIN_INNER, NULL));
}

Cost
mcdc_estimate_transfer_cost(const RelOptInfo *rel, int width)
{
	double round_trips = (width + DOCUMENT_OVERHEAD_BYTES) / WINDOW_BYTES;

	return MCDC_TRANSFER_COST + round_trips * mcdc_get_rel_info(rel)->latency_cost;
}

McdcReadCost
mcdc_estimate_read_cost(PlannerInfo *root, RelOptInfo *rel, List *join_clauses)
{
	const McdcRelInfo *info = mcdc_get_rel_info(rel);
	McdcQualAnalysis analysis = mcdc_begin_qual_analysis(root, rel);
	List *clauses = list_concat_copy(rel->baserestrictinfo, join_clauses);
	McdcReadCost cost = {0};
	List *pushed_clauses = NIL;
	List *indexed = NIL;
	QualCost local_cost;
	ListCell *cell;

	foreach(cell, mcdc_pushdown_enabled ? clauses : NIL)
	{
		McdcRemoteQual *qual = mcdc_analyze_clause(&analysis, lfirst(cell));

		if (qual == NULL)
			continue;
		pushed_clauses = lappend(pushed_clauses, lfirst(cell));
		cost.indexed |= is_indexed(info, qual, 0);
		if (is_indexed(info, qual, INT_MAX))
			indexed = lappend(indexed, lfirst(cell));
	}
	cost.fetched_count = estimate_matching_documents(root, rel, pushed_clauses);
	cost.search = rel->tuples * MCDC_SEQUENTIAL_COST;
	if (cost.indexed)
		cost.search = Min(cost.search, estimate_matching_documents(root, rel, indexed) *
										   MCDC_INDEXED_COST);

	cost_qual_eval(&local_cost, clauses, root);
	cost.startup = MCDC_ROUND_TRIP_COST * info->collection_count + local_cost.startup +
				   rel->reltarget->cost.startup;
	cost.transfer =
		cost.fetched_count * (mcdc_estimate_transfer_cost(rel, rel->reltarget->width) +
							  local_cost.per_tuple + rel->reltarget->cost.per_tuple);
	return cost;
}

/* Returns the pg_statistic.stadistinct that the indexes imply for "attnum", or 0. */
static double
estimate_distinct(const RelOptInfo *rel, const McdcRelInfo *info, AttrNumber attnum)
{
	const McdcColumnInfo *column_info = mcdc_make_column_info(info->table, attnum);
	double max_distinct = 0;
	ListCell *cell;

	foreach(cell, column_info ? info->indexes : NIL)
	{
		const McdcIndex *index = lfirst(cell);
		double keys = rel->tuples / (index->unique ? 1 : DOCUMENTS_PER_KEY);

		if (find_index_position(index, column_info->field) >= 0)
			max_distinct =
				Max(max_distinct, pow(keys, 1.0 / list_length(index->fields)));
	}
	return max_distinct > 1 ? -max_distinct / rel->tuples : 0;
}

static HeapTuple
make_statistics_tuple(Oid relid, AttrNumber attnum, double distinct)
{
	Relation catalog = table_open(StatisticRelationId, AccessShareLock);
	Datum values[Natts_pg_statistic] = {
		[Anum_pg_statistic_starelid - 1] = ObjectIdGetDatum(relid),
		[Anum_pg_statistic_staattnum - 1] = Int16GetDatum(attnum),
		[Anum_pg_statistic_stadistinct - 1] = Float4GetDatum((float4) distinct)};
	bool nulls[Natts_pg_statistic];
	HeapTuple tuple;

	for (int i = 0; i < Natts_pg_statistic; i++)
		nulls[i] = i >= Anum_pg_statistic_stanumbers1 - 1;
	tuple = heap_form_tuple(RelationGetDescr(catalog), values, nulls);
	table_close(catalog, AccessShareLock);
	return tuple;
}

/* Without statistics, the planner would assume 200 distinct values even for "_id". */
bool
mcdc_estimate_column_statistics(RangeTblEntry *entry, AttrNumber attnum,
								VariableStatData *variable)
{
	const McdcRelInfo *info;
	double *distinct;

	/* For a column of a BRIN index, "variable" is not initialized. */
	if (entry->relkind != RELKIND_FOREIGN_TABLE || variable->rel == NULL)
		return false;
	info = mcdc_get_rel_info(variable->rel);
	if (info == NULL || entry->relid != info->table->relid || attnum <= 0 ||
		SearchSysCacheExists3(STATRELATTINH, ObjectIdGetDatum(entry->relid),
							  Int16GetDatum(attnum), BoolGetDatum(false)))
		return false;

	/* The planner calls this for each element of an IN list. */
	distinct = &info->distinct_estimates[attnum];
	if (isnan(*distinct))
		*distinct = estimate_distinct(variable->rel, info, attnum);
	if (*distinct == 0)
		return false;
	variable->statsTuple = make_statistics_tuple(entry->relid, attnum, *distinct);
	variable->freefunc = heap_freetuple;
	return true;
}
