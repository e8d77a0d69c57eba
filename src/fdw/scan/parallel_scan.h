/*
 * parallel_scan.h
 *		A scan whose ranges of "_id" are shared among parallel processes.
 */
#ifndef MCDC_PARALLEL_SCAN_H
#define MCDC_PARALLEL_SCAN_H

#include "executor/executor.h"

#include "fdw/scan/scan_state.h"

/* Makes the statement whose executor is starting run without parallel mode. */
extern void mcdc_request_serial_execution(void);

/*
 * For ExecutorStart_hook. Calls "start" with "query_desc" and "flags", and then applies
 * any mcdc_request_serial_execution() that it made.
 */
extern void mcdc_start_executor(ExecutorStart_hook_type start, QueryDesc *query_desc,
								int flags);

/*
 * Begins an iteration of parallel "scan" that runs "request" on each range that this
 * process claims. Returns its fetch callback.
 */
extern McdcFetchDocumentFn mcdc_begin_parallel_scan(McdcScanState *scan,
													const McdcReadRequest *request);

/*
 * EstimateDSMForeignScan: splits the collection of "node" into ranges, and returns the
 * size of their bounds in bytes.
 */
extern Size mcdc_estimate_dsm(ForeignScanState *node, ParallelContext *context);

/* InitializeDSMForeignScan: copies the range bounds of "node" to "shared". */
extern void mcdc_initialize_dsm(ForeignScanState *node, ParallelContext *context,
								void *shared);

/* ReInitializeDSMForeignScan: marks every range in "shared" as unclaimed. */
extern void mcdc_reinitialize_dsm(ForeignScanState *node, ParallelContext *context,
								  void *shared);

/* InitializeWorkerForeignScan: attaches "node" to the ranges in "shared". */
extern void mcdc_initialize_worker(ForeignScanState *node, shm_toc *toc, void *shared);

#endif /* MCDC_PARALLEL_SCAN_H */
