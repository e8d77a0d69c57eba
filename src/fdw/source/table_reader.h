/*
 * table_reader.h
 *		Reads the documents of a foreign table from one or more collections.
 */
#ifndef MCDC_TABLE_READER_H
#define MCDC_TABLE_READER_H

#include "executor/tuptable.h"

#include "base/compat.h"
#include "fdw/source/scan_descriptor.h"

/*
 * A query that is applied after the table's "filter" and "pipeline" options. Every
 * field is optional.
 */
typedef struct McdcReadRequest
{
	McdcDoc filter;
	McdcDoc projection;
	McdcDoc sort; /* "sort", "skip" and "limit" apply to each collection */
	int64 skip;
	int64 limit;
	int64 expected_count;  /* requested size of the first batch */
	bool simple_collation; /* override the collection's default collation */
	McdcDoc stages;		   /* array of final stages, instead of a projection */
	McdcDoc from;		   /* bounds of an "_id" range (see chunk_splitter.h) */
	McdcDoc to;
	const McdcCollection *collection; /* read only this collection */

	/* Is sent next if this request returns no document, at most once per reader. */
	const struct McdcReadRequest *if_empty;
} McdcReadRequest;

typedef struct McdcTableReader
{
	McdcScanDescriptor *descriptor;
	McdcForeignTable *table;
	McdcConnection *connection;
	McdcRowMetadata row_metadata; /* of the last document returned */
	McdcCursorStats stats;
	bool to_primary; /* ignore readPreference, because writes depend on the result */

	/* Private to table_reader.c */
	struct McdcTableReader *root; /* the reader that this is a clone of, or itself */
	MemoryContext context;
	MemoryContext read_context;
	CommandId command_id;
	bool prepared;
	bool warned_missing;
	bool sent_if_empty;
	bool collation_confirmed;
	List *collections;
	McdcReadRequest request;
	List *request_collections;
	int next_collection;
	const McdcCollection *collection;
	McdcCursor *cursor;
	bool found_any;
} McdcTableReader;

/*
 * Returns a new reader for table "relid" in the current memory context, and sends no
 * command. "needed_columns" is as for mcdc_acquire_scan_descriptor(). An invalid
 * "user_id" means the current user. Reads see the writes that this transaction made
 * before "command_id".
 */
extern McdcTableReader *mcdc_table_reader_create(Oid relid, Oid user_id,
												 List *needed_columns,
												 CommandId command_id);

/* Stops "reader" and releases its scan descriptor. */
extern void mcdc_table_reader_end(McdcTableReader *reader);

/*
 * Raises an error if a column name of "table" is the case-folded form of a field name.
 * The first read of a table makes the same check.
 */
extern void mcdc_check_column_names(const McdcForeignTable *table,
									McdcConnection *connection);

/*
 * Returns a copy of "reader" that can run a concurrent request. It is freed with the
 * current memory context.
 */
extern McdcTableReader *mcdc_table_reader_clone(McdcTableReader *reader);

/* Returns the McdcCollections that "reader" reads. */
extern List *mcdc_table_reader_get_collections(McdcTableReader *reader);

/*
 * Returns true if a request of "reader" can set "simple_collation" without changing the
 * table's rows or preventing the use of its indexes.
 */
extern bool mcdc_can_use_simple_collation(McdcTableReader *reader);

/* Returns true if the documents of "reader" may be computed by a pipeline or a view. */
extern bool mcdc_table_reader_is_derived(const McdcTableReader *reader);

/*
 * Cancels any request in progress and sends "request". The documents that "request"
 * points to must remain valid until the read ends.
 */
extern void mcdc_table_reader_start(McdcTableReader *reader,
									const McdcReadRequest *request);

/*
 * Returns the next document of "reader", valid until the next call, or NULL at the end.
 */
extern McdcDoc mcdc_table_reader_next(McdcTableReader *reader);

/* Cancels the request that "reader" has in progress, if any. */
extern void mcdc_table_reader_stop(McdcTableReader *reader);

/*
 * Decodes "doc" into "slot" as a virtual tuple of the table's row type. The values are
 * allocated in the current memory context.
 */
extern void mcdc_table_reader_store_row(McdcTableReader *reader, McdcDoc doc,
										TupleTableSlot *slot);

/*
 * Like mcdc_table_reader_store_row(), for the next row of the document that was passed
 * to mcdc_begin_document_rows().  Returns false, with "slot" empty, if there is none.
 */
extern bool mcdc_table_reader_store_next_row(McdcTableReader *reader,
											 TupleTableSlot *slot);

/* Appends "doc", the last document returned, and its namespace to "out". */
extern void mcdc_table_reader_serialize(const McdcTableReader *reader, McdcDoc doc,
										StringInfo out);

/*
 * Returns the serialized document at "*position", restores its namespace in
 * reader->row_metadata, and advances "*position".
 */
extern McdcDoc mcdc_table_reader_deserialize(McdcTableReader *reader,
											 const char **position);

/*
 * Adds the command for "request" to "es" as property "label". A collection pattern is
 * shown unexpanded.
 */
extern void mcdc_explain_command(const char *label, const McdcTableReader *reader,
								 const McdcReadRequest *request, ExplainState *es);

/*
 * Adds the database and the command for "request" to "es", and with ANALYZE the
 * counters of "reader".
 */
extern void mcdc_explain_read_request(const McdcTableReader *reader,
									  const McdcReadRequest *request, ExplainState *es);

#endif /* MCDC_TABLE_READER_H */
