/*
 * deparse_aggregate.h
 *		Builds the $group stage for an aggregation, and decodes its result documents.
 */
#ifndef MCDC_DEPARSE_AGGREGATE_H
#define MCDC_DEPARSE_AGGREGATE_H

#include "fdw/source/plan_node.h"
#include "fdw/source/scan_descriptor.h"

typedef enum McdcOutputKind
{
	MCDC_OUTPUT_GROUP, /* a GROUP BY column */
	MCDC_OUTPUT_COUNT,
	MCDC_OUTPUT_SUM,
	MCDC_OUTPUT_AVG,
	MCDC_OUTPUT_MIN,
	MCDC_OUTPUT_MAX
} McdcOutputKind;

/* Plan data for one output column of an aggregation. */
typedef struct McdcAggregateOutput
{
	ExtensibleNode node;
	McdcOutputKind kind;
	AttrNumber attnum; /* of the argument; 0 for count(*) */
} McdcAggregateOutput;

extern McdcPlanNodeType mcdc_aggregate_output_type;

typedef struct McdcGroupStage
{
	McdcDoc stages;
	bool has_grouping_keys;
	bool needs_simple_collation; /* a checked column expects strings */

	/* Private to deparse_aggregate.c */
	struct McdcOutputDecoder *outputs;
	int output_count;
} McdcGroupStage;

/* Returns true if an output of "kind" is computed from a sum. */
static inline bool
mcdc_output_is_sum(McdcOutputKind kind)
{
	return kind == MCDC_OUTPUT_SUM || kind == MCDC_OUTPUT_AVG;
}

/*
 * Returns a stage that computes "outputs" (McdcAggregateOutputs) over the table of
 * "descriptor". It also checks that the attnums in "columns" have only conforming
 * values (see column_info.h).
 */
extern McdcGroupStage *mcdc_deparse_group_stage(McdcScanDescriptor *descriptor,
												List *columns, List *outputs);

/*
 * Decodes "group", a result document of "group_stage", into "values" and "nulls". A
 * NULL "group" gives the aggregates of zero rows. Returns false if the group had a
 * nonconforming value, or if PostgreSQL could compute a different result.
 */
extern bool mcdc_decode_group(const McdcGroupStage *group_stage, McdcDoc group,
							  Datum *values, bool *nulls);

#endif /* MCDC_DEPARSE_AGGREGATE_H */
