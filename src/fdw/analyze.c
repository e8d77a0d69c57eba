/*
 * analyze.c
 *		Samples a foreign table with $sample, from each collection in proportion to its
 *		row count.
 */
#include "postgres.h"

#include <math.h>

#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "client/read/chunk_splitter.h"
#include "document/query_builder.h"
#include "fdw/analyze.h"
#include "fdw/source/collection_stats.h"
#include "fdw/source/table_reader.h"

/* The sample is kept in memory, so it has fewer rows if they are larger than this. */
#define SAMPLE_BYTES_PER_ROW 1024

/* The same limit for whole documents, which MongoDB may have to sort for $sample. */
#define SAMPLE_BYTES_PER_DOCUMENT (16 * 1024)

/* Uses the user mapping of the table's owner, as postgres_fdw does. */
static McdcTableReader *
create_reader(Relation relation)
{
	return mcdc_table_reader_create(RelationGetRelid(relation),
									relation->rd_rel->relowner, list_make1_int(0),
									GetCurrentCommandId(false));
}

/*
 * Starts reading "collection" through the stage {name: argument}, followed by
 * "projection" unless that is NULL.
 */
static void
start_pipeline_stage(McdcTableReader *reader, const McdcCollection *collection,
					 const char *name, bson_value_t argument, McdcDoc projection)
{
	McdcValueArray stages = {0};

	mcdc_value_array_append(&stages, mcdc_make_single_field_value(name, argument));
	if (projection != NULL)
		mcdc_value_array_append(
			&stages,
			mcdc_make_single_field_value("$project", mcdc_make_doc_value(projection)));
	mcdc_table_reader_start(
		reader,
		&(McdcReadRequest){.stages = mcdc_value_array_finish(&stages).value.v_doc.data,
						   .collection = collection});
}

/* Returns the number of rows in "collection", from its metadata if possible. */
static double
count_rows(McdcTableReader *reader, const McdcCollection *collection)
{
	McdcCollectionSize size = {0};

	if (reader->table->filter == NULL && !mcdc_table_reader_is_derived(reader))
		size = mcdc_fetch_collection_size_stale_ok(
			reader->connection, collection->database, collection->name);
	if (size.documents > 0)
		return (double) size.documents;
	start_pipeline_stage(reader, collection, "$count", mcdc_make_cstring_value("n"),
						 NULL);
	return (double) mcdc_doc_get_int64(mcdc_table_reader_next(reader), "n");
}

/*
 * Stores up to "target_rows" random rows of "collection" in "rows", and returns their
 * number.  Multiplies *row_estimate, a count of documents, by their mean number of
 * rows.
 */
static int
sample_collection(McdcTableReader *reader, const McdcCollection *collection,
				  TupleTableSlot *slot, HeapTuple *rows, int target_rows,
				  double *row_estimate)
{
	const McdcCollectionStats *stats =
		mcdc_get_collection_stats(reader->table, reader->connection);
	double mean_size =
		Max(stats->bytes / Max(stats->document_count, 1), SAMPLE_BYTES_PER_DOCUMENT);
	int64 sample_size =
		(int64) ceil((double) target_rows * SAMPLE_BYTES_PER_DOCUMENT / mean_size);
	int64 remaining_bytes = (int64) target_rows * SAMPLE_BYTES_PER_ROW;
	MemoryContext old_context = CurrentMemoryContext;
	MemoryContext row_context = AllocSetContextCreate(old_context, "MongoDB sample row",
													  ALLOCSET_DEFAULT_SIZES);
	int row_count = 0;
	int64 document_count = 0;
	int64 decoded_count = 0;
	McdcDoc doc;

	start_pipeline_stage(
		reader, collection, "$sample",
		mcdc_make_single_field_value("size", mcdc_make_int64_value(sample_size)),
		reader->descriptor->projection);
	while (row_count < target_rows && remaining_bytes > 0 &&
		   (doc = mcdc_table_reader_next(reader)) != NULL)
	{
		CHECK_FOR_INTERRUPTS();
		document_count++;
		mcdc_begin_document_rows(reader->descriptor->row_decoder, doc,
								 &reader->row_metadata);
		MemoryContextSwitchTo(row_context);
		for (; mcdc_table_reader_store_next_row(reader, slot); decoded_count++)
		{
			if (row_count < target_rows && remaining_bytes > 0)
			{
				MemoryContextSwitchTo(old_context);
				rows[row_count] = ExecCopySlotHeapTuple(slot);
				remaining_bytes -= rows[row_count++]->t_len;
				MemoryContextSwitchTo(row_context);
			}
			MemoryContextReset(row_context);
		}
		MemoryContextSwitchTo(old_context);
	}
	if (document_count > 0)
		*row_estimate *= (double) decoded_count / (double) document_count;
	MemoryContextDelete(row_context);
	return row_count;
}

/* The table's AcquireSampleRowsFunc. */
static int
acquire_sample_rows(Relation relation, int elevel, HeapTuple *rows, int target_rows,
					double *total_rows, double *dead_rows)
{
	McdcTableReader *reader = create_reader(relation);
	List *collections = mcdc_table_reader_get_collections(reader);
	double *row_counts = palloc(sizeof(double) * list_length(collections));
	TupleTableSlot *slot =
		MakeSingleTupleTableSlot(RelationGetDescr(relation), &TTSOpsVirtual);
	double preceding_rows = 0;
	double estimated_rows = 0;
	int sampled_rows = 0;

	*total_rows = *dead_rows = 0;
	for (int i = 0; i < list_length(collections); i++)
		*total_rows += row_counts[i] = count_rows(reader, list_nth(collections, i));
	for (int i = 0; i < list_length(collections) && *total_rows > 0; i++)
	{
		int collection_target_rows =
			(int) (rint((preceding_rows + row_counts[i]) / *total_rows * target_rows) -
				   rint(preceding_rows / *total_rows * target_rows));

		preceding_rows += row_counts[i];
		if (collection_target_rows > 0)
			sampled_rows += sample_collection(reader, list_nth(collections, i), slot,
											  rows + sampled_rows,
											  collection_target_rows, &row_counts[i]);
		estimated_rows += row_counts[i];
	}
	*total_rows = Max(estimated_rows, sampled_rows);
	ExecDropSingleTupleTableSlot(slot);
	mcdc_table_reader_end(reader);
	ereport(elevel,
			errmsg("\"%s\": table contains %.0f rows, %d rows in sample",
				   RelationGetRelationName(relation), *total_rows, sampled_rows));
	return sampled_rows;
}

bool
mcdc_analyze_table(Relation relation, AcquireSampleRowsFunc *sampler,
				   BlockNumber *pages)
{
	McdcTableReader *reader = create_reader(relation);
	bool can_sample = mcdc_is_valid_match_stage(reader->table->filter, true);
	double bytes;

	mcdc_invalidate_collection_stats();
	bytes = mcdc_get_collection_stats(reader->table, reader->connection)->bytes;
	mcdc_table_reader_end(reader);
	*pages = (BlockNumber) Min(bytes / BLCKSZ + 1, MaxBlockNumber);
	*sampler = acquire_sample_rows;
	return can_sample;
}
