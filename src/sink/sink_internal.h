/*
 * sink_internal.h
 *		Sink state and functions that are private to this directory.
 */
#ifndef MCDC_SINK_INTERNAL_H
#define MCDC_SINK_INTERNAL_H

#include "datatype/timestamp.h"

#include "client/read/cursor.h"
#include "client/write/write_dispatcher.h"
#include "sink/document_key.h"
#include "sink/sink.h"

struct McdcSink
{
	McdcSinkSpec spec;
	MemoryContext context;
	McdcWriteTarget target;
	McdcWriteDispatcher *dispatcher;
	McdcRowEncoder *encoder;
	TimestampTz last_flush_time;
	int64 buffered_bytes; /* as of the last mcdc_sink_buffer_is_full() */
	MemoryContextCallback reset_callback;

	/* Lists of McdcKeyFields */
	List *id_key;
	List *key; /* primary key, used for upserts */
	List *shard_key;
	List *document_key; /* "_id" and shard key; "_id" is unique only per shard */

	/* Created on first use by upsert.c, update_delete.c and on_conflict.c */
	struct UpsertState *upsert_state;
	struct ModifyState *modify_state;
	struct ConflictState *conflict_state;
	struct SeriesState *series_state; /* NULL unless a time series is updated */

	struct StagingState *staging_state; /* see mcdc_sink_begin_staging() */
	bool flush_is_suspended;			/* see mcdc_sink_suspend_flush() */
	bool is_encoding_argument;			/* see mcdc_sink_is_encoding_argument() */
	McdcDoc current_key;				/* see mcdc_sink_get_current_key() */
};

/*
 * Records the size of "buffer_context", which holds the buffered rows of "sink", and
 * returns whether it exceeds the memory limit.
 */
extern bool mcdc_sink_buffer_is_full(McdcSink *sink, MemoryContext buffer_context);

/* Dispatches the upserts and the deletes by key that "sink" has buffered. */
extern void mcdc_flush_upserts(McdcSink *sink);

/* Dispatches the deletes that DELETE or UPDATE has buffered in "sink". */
extern void mcdc_flush_pending_deletes(McdcSink *sink);

/*
 * Sends the pending writes of a non-transactional "sink" if sink_buffer_flush_interval
 * has elapsed.  Called after each row.
 */
extern void mcdc_sink_check_flush_interval(McdcSink *sink);

/*
 * These four functions require that "sink" is staging.  "hash" is that of a primary
 * key. This one returns the staged document, or "stored_doc" if the key is not staged.
 */
extern McdcDoc mcdc_get_staged_document(const McdcSink *sink, McdcKeyDigest hash,
										McdcDoc stored_doc);

/* Sets the staged document of "hash" to a copy of "doc", or to deleted if it is NULL.
 */
extern void mcdc_set_staged_document(McdcSink *sink, McdcKeyDigest hash, McdcDoc doc);

/*
 * Stages the upsert that turns "old_doc", which may be NULL, into "new_doc".  Returns
 * false if the caller must dispatch it instead.
 */
extern bool mcdc_stage_document(McdcSink *sink, McdcKeyDigest hash, McdcDoc old_doc,
								McdcDoc new_doc);

/* Marks all staged documents of "sink" as deleted. */
extern void mcdc_delete_staged_documents(McdcSink *sink);

/*
 * Prepares "sink" for an UPDATE.  If its collection is a time series, sets its
 * "series_state", or raises an error if MongoDB cannot update that.
 */
extern void mcdc_prepare_series_updates(McdcSink *sink);

/* Buffers the update of the measurement "old_doc" to "new_doc", or raises an error. */
extern void mcdc_update_measurement(McdcSink *sink, McdcDoc old_doc, McdcDoc new_doc);

/* Dispatches the updates of measurements that "sink" has buffered, if any. */
extern void mcdc_flush_series_updates(McdcSink *sink);

/* Returns whether the primary key of "sink" is exactly "_id". */
extern bool mcdc_sink_key_is_id(const McdcSink *sink);

/*
 * Returns an update document with the $set and $unset of "diff".  Adds the "_id" of
 * "new_doc" as $setOnInsert if "with_id" is true, or if "diff" is empty, because an
 * empty update document would be a replacement.
 */
extern McdcDoc mcdc_build_update_operators(const McdcDocumentDiff *diff,
										   McdcDoc new_doc, bool with_id);

/*
 * Like mcdc_build_update_operators(), but may reuse the memory of diff->set, which is
 * invalid afterwards.
 */
extern McdcDoc mcdc_move_into_update_operators(const McdcDocumentDiff *diff,
											   McdcDoc new_doc, bool with_id);

/*
 * Like mcdc_build_update_statement(), but may reuse the memory of "filter" and
 * "update". Each must be a palloc'd chunk, and is invalid afterwards.
 */
extern McdcDoc mcdc_move_into_update_statement(McdcDoc filter, McdcDoc update,
											   bool upsert);

/* Passes an insert of "doc", with the MCDC_WRITE_* "flags", to the dispatcher. */
extern void mcdc_dispatch_insert(McdcSink *sink, McdcDoc doc, int flags);

/*
 * Returns a cursor over the documents that match "filter", including the writes of
 * earlier commands.  It reads from the primary, because writes depend on the result.
 * "projection" may be NULL; "expected_count" sizes the first batch.  Writes that are
 * deferred to commit cannot be read: they raise an error if "needs_own_writes" is true,
 * and are ignored otherwise.
 */
extern McdcCursor *mcdc_sink_find(McdcSink *sink, McdcDoc filter, McdcDoc projection,
								  int expected_count, bool needs_own_writes);

#endif /* MCDC_SINK_INTERNAL_H */
