/*
 * scan_state.h
 *		The plan data and the executor state of a foreign table scan.
 */
#ifndef MCDC_SCAN_STATE_H
#define MCDC_SCAN_STATE_H

#include "foreign/fdwapi.h"

#include "fdw/deparse/deparse_quals.h"

/* How a scan uses the query's LIMIT and OFFSET. */
typedef enum McdcLimitMode
{
	MCDC_LIMIT_NONE,
	MCDC_LIMIT_HINT,		/* rows may still be filtered or joined locally */
	MCDC_LIMIT_UPPER_BOUND, /* at most LIMIT + OFFSET rows are needed */
	MCDC_LIMIT_PUSHED_DOWN	/* there is no Limit node: the scan applies both */
} McdcLimitMode;

/* Plan data for one sort key of a scan. */
typedef struct McdcSortKey
{
	ExtensibleNode node;
	AttrNumber attnum;
	Oid sort_operator;
	Oid collation;
	bool nulls_first;
} McdcSortKey;

/* The only member of the ForeignScan's fdw_private. */
typedef struct McdcScanPlan
{
	ExtensibleNode node;
	Oid user_id; /* selects the user mapping; invalid for the current user */
	bool forbids_parallel_mode; /* see parallel_safety.c */
	List *needed_columns;		/* attnums; 0 means all */
	List *remote_quals;			/* McdcRemoteQuals */
	McdcIndexSummary *indexes;
	List *keys; /* the equality McdcRemoteQuals of a cached or batched lookup */

	/*
	 * In a batched lookup, the executor parameter in which lookup_batch_node.c finds
	 * the McdcScanState; otherwise -1.
	 */
	int batch_param_id;

	McdcLimitMode limit_mode;
	int limit_index;  /* of LIMIT in fdw_exprs, or -1 */
	int offset_index; /* of OFFSET in fdw_exprs, or -1 */

	List *sort_keys;	  /* McdcSortKeys, if the scan returns sorted rows */
	bool ends_after_ties; /* after LIMIT + OFFSET rows, only their ties are needed */
	bool ends_at_limit;	  /* not even those */
} McdcScanPlan;

typedef struct McdcScanState McdcScanState;

/* Returns the next document of "scan", or NULL. Runs in the per-tuple context. */
typedef McdcDoc (*McdcFetchDocumentFn)(McdcScanState *scan);

struct McdcScanState
{
	ForeignScanState *node;
	const McdcScanPlan *plan;
	McdcTableReader *reader;
	McdcDeparseContext deparse_context;
	bool has_row_identity;
	struct McdcRowLocker *row_locker; /* NULL unless the scan locks its rows */
	McdcDoc projection;

	/* An iteration lasts from the first row until the next rescan. */
	MemoryContext iteration_context;
	McdcFetchDocumentFn fetch_document; /* NULL between iterations */
	void *fetch_state;
	bool is_unwinding;			 /* the last document may have more rows */
	struct Tuplesortstate *sort; /* of a sorted scan, or NULL */

	/* Set by lookup_batch_node.c for each outer row */
	struct McdcLookupBatch *batch;
	int batch_key_index;

	struct McdcSharedRanges *ranges; /* of a parallel scan */
	int64 cache_hits;
	int64 cache_misses;
};

/* Returns a request for the documents that match "filter", projected for "scan". */
static inline McdcReadRequest
mcdc_make_read_request(const McdcScanState *scan, const McdcRemoteFilter *filter)
{
	McdcReadRequest request = mcdc_make_filter_request(filter, &scan->deparse_context);

	request.projection = scan->projection;
	return request;
}

/* The McdcFetchDocumentFn that returns the results of scan->reader unchanged. */
static inline McdcDoc
mcdc_fetch_from_reader(McdcScanState *scan)
{
	return mcdc_table_reader_next(scan->reader);
}

#endif /* MCDC_SCAN_STATE_H */
