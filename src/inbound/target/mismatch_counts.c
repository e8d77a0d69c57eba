/*
 * mismatch_counts.c
 *		Maintains the mismatch counters as rows are written and scanned.
 *
 * A scan accumulates its result in separate counters.  A change event for a row that
 * the scan has already read also adjusts the scan's counters, so that they are exact
 * when the scan ends.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "inbound/target/mismatch_counts.h"
#include "inbound/target/table_scan.h"
#include "sync/catalog/type_mismatches.h"

/* After a recount, the next check waits this many times as long as the recount took. */
#define DELETE_CHECK_DELAY_FACTOR 20
#define DELETE_CHECK_INTERVAL_MS 1000

typedef struct McdcDeleteMonitor
{
	int64 fingerprint; /* 0 until the first check, which therefore causes a recount */
	TimestampTz recount_start_time; /* 0 if there was none since the last check */
	TimestampTz next_check_time;
} McdcDeleteMonitor;

McdcMismatchCounter
mcdc_begin_mismatch_count(McdcTarget *target, const McdcColumnMapping *mapping,
						  McdcCountSource source)
{
	Size size = (mapping->ncolumns + 1) * sizeof(int64);
	bool adjusts_scan =
		source == MCDC_COUNT_STREAM && mcdc_table_scan_is_valid(target, mapping);

	return (McdcMismatchCounter){
		.counts_all_rows =
			mapping->extra_column != NULL &&
			(target->has_mismatches || adjusts_scan || source == MCDC_COUNT_SCAN),
		.target = target,
		.mapping = mapping,
		.source = source,
		.deltas = palloc0(size),
		.scan_deltas = adjusts_scan ? palloc0(size) : NULL};
}

static void
add_to_deltas(int64 *deltas, int column_count, const McdcDecodedRowInfo *row_info,
			  int increment)
{
	deltas[column_count] += increment;
	for (int i = 0; i < row_info->mismatch_count; i++)
		deltas[row_info->mismatched_columns[i]] += increment;
}

static void
count_row(McdcMismatchCounter *counter, McdcRowValues row,
		  const McdcDecodedRowInfo *row_info, int increment)
{
	int column_count = counter->mapping->ncolumns;

	add_to_deltas(counter->deltas, column_count, row_info, increment);
	if (counter->scan_deltas != NULL && mcdc_table_scan_has_read(counter->target, row))
		add_to_deltas(counter->scan_deltas, column_count, row_info, increment);
}

void
mcdc_count_added_row(McdcMismatchCounter *counter, McdcRowValues row,
					 const McdcDecodedRowInfo *row_info)
{
	counter->has_extra_fields |= row_info->extra != NULL;
	count_row(counter, row, row_info, 1);
}

void
mcdc_count_removed_row(McdcMismatchCounter *counter, McdcRowValues row)
{
	const McdcColumnMapping *mapping = counter->mapping;

	count_row(counter, row,
			  mcdc_find_stored_mismatches(mapping->row_decoder,
										  mcdc_get_row_extra(mapping, row), row),
			  -1);
}

/*
 * Adds "deltas" to the catalog rows with the writer ID "writer".  Returns true if a
 * column gained mismatches.
 */
static bool
save_deltas(const McdcMismatchCounter *counter, const int64 *deltas, int32 writer,
			bool includes_row_count)
{
	const McdcColumnMapping *mapping = counter->mapping;
	bool gained_mismatches = false;

	for (int i = 0; i < mapping->ncolumns; i++)
	{
		if (deltas[i] != 0)
			mcdc_catalog_add_type_mismatches(
				counter->target->id, mapping->columns[i].name, writer, deltas[i]);
		gained_mismatches |= deltas[i] > 0;
	}
	if (includes_row_count && deltas[mapping->ncolumns] != 0)
		mcdc_catalog_add_type_mismatches(counter->target->id, MCDC_ROW_COUNTER_NAME,
										 writer, deltas[mapping->ncolumns]);
	return gained_mismatches;
}

static void
request_recount(McdcTarget *target)
{
	target->recount_pending = true;
	mcdc_catalog_delete_row_counter(target->id);
}

static void
save_stream_deltas(const McdcMismatchCounter *counter)
{
	McdcTarget *target = counter->target;

	if (counter->scan_deltas != NULL)
		(void) save_deltas(counter, counter->scan_deltas, MCDC_SCAN_WRITER, true);
	if (save_deltas(counter, counter->deltas, MCDC_STREAM_WRITER,
					target->has_mismatches && !target->recount_pending) &&
		!target->has_mismatches)
	{
		target->has_mismatches = true;
		request_recount(target);
	}
}

void
mcdc_save_mismatch_count(McdcMismatchCounter *counter)
{
	switch (counter->source)
	{
		case MCDC_COUNT_STREAM:
			save_stream_deltas(counter);
			break;
		case MCDC_COUNT_SNAPSHOT:
			(void) save_deltas(counter, counter->deltas, MyProcPid, false);

			/* Any counter causes a scan after the snapshot, which finds new fields. */
			if (counter->has_extra_fields && mcdc_target_is_inferred(counter->target))
				mcdc_catalog_add_type_mismatches(counter->target->id,
												 MCDC_ROW_COUNTER_NAME, MyProcPid, 0);
			break;
		case MCDC_COUNT_SCAN:
			(void) save_deltas(counter, counter->deltas, MCDC_SCAN_WRITER, true);
			break;
	}
}

void
mcdc_invalidate_mismatch_counts(McdcTarget *target)
{
	mcdc_end_table_scan(target);
	if (target->has_mismatches)
		request_recount(target);
}

/* Returns a number that DELETE, TRUNCATE and dropping a partition of "relid" change. */
static int64
get_deletion_fingerprint(Oid relid)
{
	return mcdc_spi_get_int64(
		mcdc_spi_query_row(
			"SELECT sum(pg_stat_get_tuples_deleted(oid) + relfilenode::bigint)::bigint"
			" FROM pg_class WHERE oid = ANY ("
			"  ARRAY(SELECT relid::oid FROM pg_partition_tree($1)) || $1)",
			relid),
		0);
}

void
mcdc_detect_local_deletes(McdcTarget *target)
{
	const McdcApplyMode *mode = target->config.mode;
	McdcDeleteMonitor *monitor = target->cache.delete_monitor;
	TimestampTz now;
	int64 fingerprint;
	ListCell *cell;

	if (!target->has_mismatches || !(mode->append_only || mode->ignores_deletes) ||
		target->state.evolution_pending)
		return;

	/* A snapshot ends with a recount, and would inflate the measured duration. */
	foreach(cell, target->collections)
		if (mcdc_collection_snapshot_is_pending(lfirst(cell)))
			return;
	now = GetCurrentTimestamp();
	if (monitor == NULL)
		monitor = target->cache.delete_monitor = MemoryContextAllocZero(
			GetMemoryChunkContext(target), sizeof(McdcDeleteMonitor));
	if (now < monitor->next_check_time && !target->recount_pending)
		return;
	if (target->recount_pending && monitor->fingerprint != 0)
	{
		if (monitor->recount_start_time == 0)
			monitor->recount_start_time = now;
		monitor->next_check_time =
			now + (now - monitor->recount_start_time) * DELETE_CHECK_DELAY_FACTOR;
		return;
	}

	fingerprint = get_deletion_fingerprint(target->relid);
	if (fingerprint != monitor->fingerprint)
		mcdc_invalidate_mismatch_counts(target);
	*monitor = (McdcDeleteMonitor){
		.fingerprint = fingerprint,
		.next_check_time = TimestampTzPlusMilliseconds(now, DELETE_CHECK_INTERVAL_MS)};
}
