/*
 * sink.h
 *		Converts rows to writes on one collection, for DML and for outbound syncs.
 */
#ifndef MCDC_SINK_H
#define MCDC_SINK_H

#include "client/write/write_dispatcher.h"
#include "convert/encode/encode_row.h"
#include "schema/foreign_table.h"
#include "sink/document_key.h"

/* Parameters of mcdc_sink_create(). */
typedef struct McdcSinkSpec
{
	McdcForeignTable *table;
	McdcConnection *connection;
	List *key; /* primary key McdcColumns, which turn inserts into upserts */

	/* Writes commit or roll back with the current transaction, as part of "command". */
	bool transactional;
	CommandId command;

	/* If set, it receives the writes of a non-transactional sink. */
	McdcWriteHandler *write_handler;

	/*
	 * The caller reads neither the collection nor a result before mcdc_sink_finish().
	 */
	bool may_buffer;

	/* Conflict checks see the writes of other plan nodes of the same command. */
	bool sees_own_command;

	/* UPDATE and DELETE: attnums that the statement reads; 0 means the whole row. */
	const Bitmapset *columns_read;

	/* UPDATE and DELETE: a join can return the same document more than once. */
	bool may_have_duplicates;

	/* UPDATE: the collection is not known to be an ordinary one. */
	bool may_be_time_series;
} McdcSinkSpec;

typedef struct McdcSink McdcSink;

/* Returns why "table" is read-only, as an error detail, or NULL if it is writable. */
extern const char *mcdc_get_read_only_reason(const McdcForeignTable *table);

/* Raises an error if "table" is read-only. */
extern void mcdc_require_writable(const McdcForeignTable *table);

/* Returns whether the sink_delete_strategy in "options" deletes documents. */
extern bool mcdc_strategy_applies_deletes(const McdcOptions *options);

/*
 * Returns whether the sink_delete_strategy in "options" uses partial updates: NULL
 * never overwrites a value, and a key change keeps the old key's document.
 */
extern bool mcdc_strategy_uses_partial_updates(const McdcOptions *options);

/*
 * Returns a sink for "spec", allocated in the current memory context.  Raises an error
 * if the table is read-only.
 *
 * The functions that take a sink allocate their results and temporary data in the
 * current memory context, which the caller is expected to reset.
 */
extern McdcSink *mcdc_sink_create(const McdcSinkSpec *spec);

/* Returns the collection and the write options of "sink". */
extern const McdcWriteTarget *mcdc_sink_get_write_target(const McdcSink *sink);

/* Inserts "row" and returns the document as it will be stored. */
extern McdcDoc mcdc_sink_insert(McdcSink *sink, const McdcTuple *row);

/*
 * Upserts "row" by the sink's primary key.  If "needs_result" is true, returns the
 * document as it will be stored; otherwise the row may be buffered, and the result may
 * be NULL.
 */
extern McdcDoc mcdc_sink_upsert(McdcSink *sink, const McdcTuple *row,
								bool needs_result);

/* Deletes the document that has the primary key of "row", if it exists. */
extern void mcdc_sink_delete_by_key(McdcSink *sink, const McdcTuple *row);

/*
 * Changes the primary key of a document from "old_key" to "new_key", which are results
 * of mcdc_sink_encode() that have the same "_id".  An upsert of the new key must
 * follow.
 */
extern void mcdc_sink_change_key(McdcSink *sink, McdcDoc old_key, McdcDoc new_key);

/* Returns whether "sink" is encoding the row of the current call, not a buffered one.
 */
extern bool mcdc_sink_is_encoding_argument(const McdcSink *sink);

/* Returns the key of the buffered upsert that "sink" is encoding, or NULL. */
extern McdcDoc mcdc_sink_get_current_key(const McdcSink *sink);

/*
 * Lets the upserts of "sink", which must have no buffered rows, exchange the values of
 * unique indexes until mcdc_sink_end_staging().  All of its reads and writes until then
 * must run in one MongoDB transaction.  With "skips_other_rows", only the upserts that
 * change an indexed value of a stored document are written.  Returns false, and does
 * nothing, if no unique index has a field outside the primary key, or if the collection
 * is capped.
 */
extern bool mcdc_sink_begin_staging(McdcSink *sink, bool skips_other_rows);

/* Dispatches the documents that "sink" has staged, if any, and ends staging. */
extern void mcdc_sink_end_staging(McdcSink *sink);

/*
 * Creates a unique index on the primary key of "sink" if the collection is empty, or
 * emits a warning if it has documents but no such index.
 */
extern void mcdc_sink_ensure_key_index(McdcSink *sink);

/*
 * Inserts those of the "count" "rows" that violate no unique key.  Sets results[i] to
 * the inserted document, or to NULL if rows[i] was skipped.
 */
extern void mcdc_sink_insert_if_absent(McdcSink *sink, const McdcTuple *rows, int count,
									   McdcDoc *results);

/*
 * Writes "row" over "old_doc", the whole document as the scan read it.  Returns the new
 * document, or NULL if the statement has already updated this one.
 */
extern McdcDoc mcdc_sink_update(McdcSink *sink, McdcDoc old_doc, const McdcTuple *row);

/*
 * Deletes "old_doc", the whole document as the scan read it.  Returns false if deletes
 * are ignored or the statement has already deleted it.
 */
extern bool mcdc_sink_delete(McdcSink *sink, McdcDoc old_doc);

/*
 * Locks "doc", the whole document as a scan read it, until the transaction ends. Raises
 * an error if it has changed since, or if there is no MongoDB transaction.
 */
extern void mcdc_sink_lock(McdcSink *sink, McdcDoc doc);

/* Deletes all documents that match the filter of the foreign table of "sink". */
extern void mcdc_sink_truncate(McdcSink *sink);

/*
 * Returns the document that inserting "row" would write, without a generated "_id".  If
 * "key_only" is true it has only the primary key, and is NULL if that key is an "_id"
 * that would be generated.
 */
extern McdcDoc mcdc_sink_encode(McdcSink *sink, const McdcTuple *row, bool key_only);

/* Returns the hash of the primary key of "doc". */
extern McdcKeyDigest mcdc_sink_hash_key(const McdcSink *sink, McdcDoc doc);

/* Returns the text form of the primary key of "doc". */
extern char *mcdc_sink_format_key(const McdcSink *sink, McdcDoc doc);

/*
 * Calls "callback" with each document of the collection and "arg", in a memory context
 * that is reset after each call.  If "keys_only" is true, the documents have only
 * "_id", the shard key and the primary key.
 */
extern void mcdc_sink_scan_documents(McdcSink *sink, bool keys_only,
									 void (*callback)(McdcDoc doc, void *arg),
									 void *arg);

/* Deletes "doc", from mcdc_sink_scan_documents(), by its "_id" and shard key. */
extern void mcdc_sink_delete_document(McdcSink *sink, McdcDoc doc);

/* Orders all writes of "sink" so far before any later write of another sink. */
extern void mcdc_sink_flush(McdcSink *sink);

/*
 * While "suspend" is true, upserts and deletes by key are only buffered.  Setting it to
 * false dispatches them if the buffer is full.
 */
extern void mcdc_sink_suspend_flush(McdcSink *sink, bool suspend);

/* Returns whether "sink" may have rows that it has not yet dispatched. */
extern bool mcdc_sink_has_buffered_rows(const McdcSink *sink);

/* Dispatches the buffered rows of "sink", and disables buffering. */
extern void mcdc_sink_stop_buffering(McdcSink *sink);

/*
 * Dispatches the buffered rows of "sink" and calls mcdc_dispatcher_finish().  A
 * non-transactional sink remains usable.
 */
extern void mcdc_sink_finish(McdcSink *sink);

#endif /* MCDC_SINK_H */
