/*
 * row_lock.c
 *		Locks the rows of a scan, by writing them in the MongoDB transaction.
 *
 * As in postgres_fdw, a row is locked when the scan returns it, before any join or
 * sort.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "utils/lsyscache.h"

#include "fdw/modify/row_lock.h"
#include "sink/sink.h"

struct McdcRowLocker
{
	ForeignScanState *node;
	McdcTableReader *reader;
	ExprState *qual;
	McdcSink *sink; /* created for the first row */
};

McdcRowLocker *
mcdc_row_locker_create(ForeignScanState *node, McdcTableReader *reader)
{
	EState *estate = node->ss.ps.state;
	const ExecRowMark *mark =
		ExecFindRowMark(estate, ((Scan *) node->ss.ps.plan)->scanrelid, true);
	McdcRowLocker *locker;

	/* An EvalPlanQual recheck uses rows that are already locked. */
	if (mark == NULL || mark->strength == LCS_NONE || estate->es_epq_active != NULL ||
		mcdc_get_read_only_reason(reader->table) != NULL)
		return NULL;
	if (mark->waitPolicy == LockWaitSkip)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("SKIP LOCKED is not supported for foreign table \"%s\"",
					   get_rel_name(reader->table->relid)));
	if (mcdc_option_equals(reader->table->options, MCDC_OPT_SINK_DELIVERY_GUARANTEE,
						   "none"))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot lock rows in foreign table \"%s\"",
					   get_rel_name(reader->table->relid)),
				errhint("Set sink_delivery_guarantee to 'at-least-once'."));
	locker = palloc(sizeof(McdcRowLocker));
	*locker = (McdcRowLocker){node, reader, node->ss.ps.qual};
	node->ss.ps.qual = NULL;
	return locker;
}

bool
mcdc_store_and_lock_row(McdcRowLocker *locker, McdcDoc doc)
{
	ScanState *scan = &locker->node->ss;
	ExprContext *context = scan->ps.ps_ExprContext;

	/* A write materializes the cursor, which invalidates its last document. */
	doc = mcdc_doc_copy(doc);
	mcdc_table_reader_store_row(locker->reader, doc, scan->ss_ScanTupleSlot);
	scan->ss_ScanTupleSlot->tts_tableOid = locker->reader->table->relid;
	context->ecxt_scantuple = scan->ss_ScanTupleSlot;
	if (!ExecQual(locker->qual, context))
	{
		InstrCountFiltered1(scan, 1);
		ExecClearTuple(scan->ss_ScanTupleSlot);
		ResetExprContext(context);
		return false;
	}
	if (locker->sink == NULL)
	{
		MemoryContext old_context = MemoryContextSwitchTo(scan->ps.state->es_query_cxt);

		/* A lock changes no row, so it need not be hidden from any command's scans. */
		locker->sink =
			mcdc_sink_create(&(McdcSinkSpec){.table = locker->reader->table,
											 .connection = locker->reader->connection,
											 .transactional = true,
											 .command = FirstCommandId});
		MemoryContextSwitchTo(old_context);
	}
	mcdc_sink_lock(locker->sink, doc);
	return true;
}
