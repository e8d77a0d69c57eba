/*
 * sample.c
 *		Reads the documents from which a schema is inferred.
 *
 * A small collection is read completely.  For a large one, three quarters of the sample
 * are random documents.  The rest are those with the highest "_id", which are usually
 * the newest and so the first to have new fields.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "client/read/cursor.h"
#include "document/field_path.h"
#include "document/query_builder.h"
#include "document/string_escape.h"
#include "schema/foreign_table.h"
#include "schema/sample.h"
#include "schema/transform_options.h"

/* Maximum number of documents to search for a field, which may not exist at all. */
#define FIELD_SEARCH_LIMIT 10000

typedef struct Sampler
{
	McdcConnection *connection;
	const McdcCollection *collection;
	McdcDoc filter;
	McdcDoc pipeline;
	McdcSampleCallback callback;
	void *callback_arg;
} Sampler;

typedef struct StatsCollector
{
	McdcSchemaStats *stats;
	McdcFieldMask mask;
} StatsCollector;

/* The filter is applied before the pipeline, as in a scan. */
static bson_t *
build_aggregate_command(const Sampler *sampler, const bson_t *first_stage, int64 limit)
{
	bson_t *stages = mcdc_bson_new();

	if (first_stage != NULL)
		mcdc_append_stage(stages, first_stage);
	mcdc_append_named_stage(stages, "$match", sampler->filter);
	mcdc_append_stages(stages, sampler->pipeline);
	mcdc_append_stage(stages, MCDC_BSON("$limit", BCON_INT64(limit)));
	return MCDC_BSON("aggregate", BCON_UTF8(sampler->collection->name), "pipeline",
					 BCON_ARRAY(stages), "allowDiskUse", BCON_BOOL(true), "cursor", "{",
					 "batchSize", BCON_INT64(limit + 1), "}");
}

static bson_t *
build_find_command(const Sampler *sampler, int64 limit)
{
	bson_t *command = MCDC_BSON("find", BCON_UTF8(sampler->collection->name), "limit",
								BCON_INT64(limit), "batchSize", BCON_INT64(limit));

	mcdc_bson_append_doc(command, "filter", sampler->filter);
	return command;
}

/* Passes each result of "command" to the callback, and returns their number. */
static int64
run_sample_command(const Sampler *sampler, const bson_t *command)
{
	int64 count = 0;
	McdcCursor *cursor;
	McdcDoc doc;

	cursor = mcdc_cursor_run_stale_ok(sampler->connection,
									  sampler->collection->database, command);
	for (; (doc = mcdc_cursor_next(cursor)) != NULL; count++)
		sampler->callback(doc, sampler->callback_arg);
	mcdc_cursor_close(cursor);
	return count;
}

/*
 * Samples up to "limit" documents, and returns their number.  "first_stage", if not
 * NULL, precedes the filter.
 */
static int64
read_documents(const Sampler *sampler, const bson_t *first_stage, int64 limit)
{
	return run_sample_command(sampler,
							  build_aggregate_command(sampler, first_stage, limit));
}

/* MongoDB answers a count without a query from the collection's metadata. */
static int64
estimate_document_count(const Sampler *sampler)
{
	return mcdc_doc_get_int64(
		mcdc_run_command(sampler->connection, sampler->collection->database,
						 MCDC_BSON("count", BCON_UTF8(sampler->collection->name)),
						 NULL),
		"n");
}

static void
sampling_error_callback(void *sampler)
{
	const McdcCollection *collection = ((Sampler *) sampler)->collection;

	errcontext("sampling collection \"%s.%s\"", collection->database,
			   mcdc_sanitize_name(collection->name));
}

void
mcdc_sample_documents(McdcConnection *connection, const McdcCollection *collection,
					  const McdcOptions *options, McdcSampleCallback callback,
					  void *callback_arg)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "sample", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	int64 remaining_count = mcdc_get_option_int(options, MCDC_OPT_MAX_FETCH_RECORDS);
	Sampler sampler = {.connection = connection,
					   .collection = collection,
					   .filter = mcdc_parse_filter_option(options),
					   .pipeline =
						   mcdc_parse_pipeline_option(options, MCDC_OPT_PIPELINE),
					   .callback = callback,
					   .callback_arg = callback_arg};
	ErrorContextCallback error_callback = {error_context_stack, sampling_error_callback,
										   &sampler};

	error_context_stack = &error_callback;
	if (sampler.pipeline == NULL && !mcdc_is_valid_match_stage(sampler.filter, false))
		run_sample_command(&sampler, build_find_command(&sampler, remaining_count));

	/*
	 * For a random sample of a view or a pipeline, MongoDB would compute the whole
	 * result, so read only the first documents.
	 */
	else if (sampler.pipeline != NULL ||
			 (collection->type != NULL &&
			  strcmp(collection->type, "collection") != 0) ||
			 estimate_document_count(&sampler) <= remaining_count)
		read_documents(&sampler, NULL, remaining_count);
	else
	{
		int64 random_count = remaining_count * 3 / 4;

		if (random_count > 0)
		{
			/*
			 * "_id" values sort by type first, so the lowest and the highest reveal
			 * mixed types.
			 */
			remaining_count -= read_documents(
				&sampler, MCDC_BSON("$sort", "{", "_id", BCON_INT32(1), "}"), 1);
			random_count--;
		}
		if (random_count > 0)
			remaining_count -= read_documents(
				&sampler,
				MCDC_BSON("$sample", "{", "size", BCON_INT64(random_count), "}"),
				random_count);
		read_documents(&sampler, MCDC_BSON("$sort", "{", "_id", BCON_INT32(-1), "}"),
					   remaining_count);
	}
	error_context_stack = error_callback.previous;
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
}

static void
collect_document_stats(McdcDoc doc, void *arg)
{
	const StatsCollector *collector = arg;
	McdcDoc visible = mcdc_apply_field_mask(&collector->mask, doc);

	mcdc_add_source_document_stats(collector->stats, visible);
	if (visible != doc)
		pfree((void *) visible);
}

void
mcdc_sample_collection(McdcSchemaStats *stats, McdcConnection *connection,
					   const McdcCollection *collection, const McdcOptions *options)
{
	McdcSelector selector = {{collection->database}, {collection->name}};
	StatsCollector collector = {stats, mcdc_load_field_mask(options, &selector,
															connection->server_id,
															connection->user_id)};

	mcdc_sample_documents(connection, collection, options, collect_document_stats,
						  &collector);
}

static bool
collection_has_field(Oid server_id, Oid user_id, const McdcRowMetadata *metadata,
					 const char *field)
{
	const char *path = mcdc_path_to_dot_notation(&(McdcPath){1, &field});
	McdcCursor *cursor;
	bool found;

	if (path == NULL)
		return false;
	cursor = mcdc_cursor_run_stale_ok(
		mcdc_get_connection(server_id, user_id), metadata->database,
		MCDC_BSON("aggregate", BCON_UTF8(metadata->collection), "cursor", "{", "}",
				  "pipeline", "[", "{", "$limit", BCON_INT32(FIELD_SEARCH_LIMIT), "}",
				  "{", "$match", "{", path, "{", "$exists", BCON_BOOL(true), "}", "}",
				  "}", "{", "$limit", BCON_INT32(1), "}", "{", "$count", "n", "}",
				  "]"));
	found = mcdc_cursor_next(cursor) != NULL;
	mcdc_cursor_close(cursor);
	return found;
}

McdcFieldLookup
mcdc_make_field_lookup(Oid server_id, Oid user_id)
{
	return (McdcFieldLookup){collection_has_field, server_id, user_id};
}
