/*
 * parallel_scan.c
 *		The leader splits the collection, and each process claims the next range.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "port/atomics.h"

#include "client/read/chunk_splitter.h"
#include "client/write/write_dispatcher.h"
#include "fdw/scan/parallel_scan.h"

#define RANGES_PER_PROCESS 8
#define SAMPLES_PER_RANGE 10

typedef struct McdcSharedRanges
{
	pg_atomic_uint32 next_range;
	uint32 bound_count;
	uint8 bounds[FLEXIBLE_ARRAY_MEMBER]; /* concatenated BSON documents */
} McdcSharedRanges;

/* Unlike a flag, a counter needs no reset after an error or around a nested query. */
static uint64 serial_request_count;

void
mcdc_request_serial_execution(void)
{
	serial_request_count++;
}

/*
 * A plan can need parallel mode despite mcdc_disable_parallel_planning(), if the paths
 * of another subquery were made first. A planner hook could not correct that in the
 * statement that loads this library. The plan may be cached, so this execution gets a
 * shallow copy, whose Gather nodes run without workers.
 */
void
mcdc_start_executor(ExecutorStart_hook_type start, QueryDesc *query_desc, int flags)
{
	uint64 initial_count = serial_request_count;
	PlannedStmt *copy;

	start(query_desc, flags);
	if (serial_request_count == initial_count ||
		!query_desc->plannedstmt->parallelModeNeeded)
		return;
	copy = palloc(sizeof(PlannedStmt));
	*copy = *query_desc->plannedstmt;
	copy->parallelModeNeeded = false;
	query_desc->plannedstmt = copy;
}

/* Until the shared memory exists, scan->fetch_state holds the List of bounds. */
Size
mcdc_estimate_dsm(ForeignScanState *node, ParallelContext *context)
{
	McdcScanState *scan = node->fdw_state;
	McdcTableReader *reader = scan->reader;
	const McdcSelector *selector = &reader->table->selector;
	Size size = offsetof(McdcSharedRanges, bounds);
	List *bounds = NIL;
	ListCell *cell;

	if (!mcdc_transaction_has_writes() && !mcdc_table_reader_is_derived(reader))
		bounds = mcdc_split_collection(
			reader->connection, selector->database.text, selector->collection.text,
			(context->nworkers + 1) * RANGES_PER_PROCESS, SAMPLES_PER_RANGE);
	foreach(cell, bounds)
		size += mcdc_doc_size(lfirst(cell));
	scan->fetch_state = bounds;
	return size;
}

void
mcdc_reinitialize_dsm(ForeignScanState *node, ParallelContext *context, void *shared)
{
	pg_atomic_init_u32(&((McdcSharedRanges *) shared)->next_range, 0);

	/* Only the leader can see its transaction's writes to MongoDB. */
	if (mcdc_transaction_has_writes())
		ReinitializeParallelWorkers(context, 0);
}

void
mcdc_initialize_dsm(ForeignScanState *node, ParallelContext *context, void *shared)
{
	McdcScanState *scan = node->fdw_state;
	List *bounds = scan->fetch_state;
	uint8 *end;
	ListCell *cell;

	scan->ranges = shared;
	scan->ranges->bound_count = list_length(bounds);
	end = scan->ranges->bounds;
	foreach(cell, bounds)
	{
		memcpy(end, lfirst(cell), mcdc_doc_size(lfirst(cell)));
		end += mcdc_doc_size(end);
	}
	mcdc_reinitialize_dsm(node, context, shared);
}

void
mcdc_initialize_worker(ForeignScanState *node, shm_toc *toc, void *shared)
{
	((McdcScanState *) node->fdw_state)->ranges = shared;
}

/* Starts reading the next unclaimed range. Returns false if there is none. */
static bool
claim_range(McdcScanState *scan)
{
	McdcSharedRanges *ranges = scan->ranges;
	McdcReadRequest *request = scan->fetch_state;
	uint32 range = pg_atomic_fetch_add_u32(&ranges->next_range, 1);
	McdcDoc bound = ranges->bounds;

	if (range > ranges->bound_count)
		return false;
	request->from = NULL;
	for (uint32 i = 0; i < range; i++)
	{
		request->from = bound;
		bound += mcdc_doc_size(bound);
	}
	request->to = range < ranges->bound_count ? bound : NULL;
	mcdc_table_reader_start(scan->reader, request);
	return true;
}

static McdcDoc
fetch_from_ranges(McdcScanState *scan)
{
	McdcDoc doc;

	while ((doc = mcdc_table_reader_next(scan->reader)) == NULL && claim_range(scan))
		continue;
	return doc;
}

McdcFetchDocumentFn
mcdc_begin_parallel_scan(McdcScanState *scan, const McdcReadRequest *request)
{
	scan->fetch_state =
		memcpy(palloc(sizeof(McdcReadRequest)), request, sizeof(McdcReadRequest));
	return fetch_from_ranges;
}
