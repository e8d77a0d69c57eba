/*
 * chunk_splitter.c
 *		Computes ranges of _id from a sample, which needs only the "read" role.
 *
 * Ranges are bounded with min and max, which follow the index across BSON types; $gte
 * and $lt would silently skip keys of another type.
 */
#include "postgres.h"

#include "client/read/chunk_splitter.h"
#include "client/read/cursor.h"
#include "document/query_builder.h"

#define MAX_SAMPLES 200000

static McdcCollectionSize
fetch_collection_size(McdcConnection *connection, const char *database,
					  const char *collection, bool stale_ok)
{
	McdcCollectionSize size = {0};
	McdcRunCursorFn run_cursor = stale_ok ? mcdc_cursor_run_stale_ok : mcdc_cursor_run;
	McdcCursor *cursor =
		run_cursor(connection, database,
				   MCDC_BSON("aggregate", BCON_UTF8(collection), "pipeline", "[", "{",
							 "$collStats", "{", "storageStats", "{", "}", "}", "}", "{",
							 "$project", "{", "count", "$storageStats.count", "size",
							 "$storageStats.size", "}", "}", "]", "cursor", "{", "}"));
	McdcRemoteError *error = mcdc_cursor_wait_for_first_reply(cursor);
	McdcDoc shard_stats;

	if (error != NULL && error->transient)
		mcdc_raise_remote_error(error, NameStr(connection->server_name));
	if (error != NULL && error->code == MCDC_UNAUTHORIZED)
	{
		/* The count command needs only the find privilege; the size is then assumed. */
		size.documents = mcdc_doc_get_int64(
			(stale_ok ? mcdc_run_command : mcdc_run_command_on_primary)(
				connection, database, MCDC_BSON("count", BCON_UTF8(collection)), NULL),
			"n");
		size.bytes = size.documents * 1024;
	}
	while (error == NULL && (shard_stats = mcdc_cursor_next(cursor)) != NULL)
	{
		size.documents += mcdc_doc_get_int64(shard_stats, "count");
		size.bytes += mcdc_doc_get_int64(shard_stats, "size");
	}
	mcdc_cursor_close(cursor);
	return size;
}

McdcCollectionSize
mcdc_fetch_collection_size(McdcConnection *connection, const char *database,
						   const char *collection)
{
	return fetch_collection_size(connection, database, collection, false);
}

McdcCollectionSize
mcdc_fetch_collection_size_stale_ok(McdcConnection *connection, const char *database,
									const char *collection)
{
	return fetch_collection_size(connection, database, collection, true);
}

static bool
bound_has_type(McdcDoc bound, bson_type_t type)
{
	bson_iter_t iter;

	return mcdc_doc_find(bound, "_id", &iter) && bson_iter_type(&iter) == type;
}

List *
mcdc_split_collection(McdcConnection *connection, const char *database,
					  const char *collection, int range_count, int samples_per_range)
{
	int sample_size = (int) Min((int64) range_count * samples_per_range, MAX_SAMPLES);
	List *sampled_keys = NIL;
	List *bounds = NIL;
	McdcCursor *cursor;
	McdcDoc key;

	if (range_count <= 1)
		return NIL;

	/* Only the server can compare and sort keys under a collation. */
	cursor = mcdc_cursor_run_stale_ok(
		connection, database,
		MCDC_BSON("aggregate", BCON_UTF8(collection), "pipeline", "[", "{", "$sample",
				  "{", "size", BCON_INT32(sample_size), "}", "}", "{", "$group", "{",
				  "_id", "$_id", "}", "}", "{", "$sort", "{", "_id", BCON_INT32(1), "}",
				  "}", "]", "allowDiskUse", BCON_BOOL(true), "cursor", "{", "}"));
	while ((key = mcdc_cursor_next(cursor)) != NULL)
		if (!bound_has_type(key, BSON_TYPE_MINKEY) &&
			!bound_has_type(key, BSON_TYPE_MAXKEY))
			sampled_keys =
				lappend(sampled_keys, unconstify(uint8 *, mcdc_doc_copy(key)));
	mcdc_cursor_close(cursor);

	range_count = Min(range_count, list_length(sampled_keys));
	for (int64 i = 1; i < range_count; i++)
		bounds = lappend(bounds,
						 list_nth(sampled_keys,
								  (int) (i * list_length(sampled_keys) / range_count)));

	/*
	 * A range without an upper bound omits the key MaxKey, so that gets its own range.
	 */
	if (bounds != NIL)
		bounds =
			lappend(bounds, unconstify(uint8 *, mcdc_doc_copy(bson_get_data(
													MCDC_BSON("_id", BCON_MAXKEY)))));
	return bounds;
}

void
mcdc_append_id_range(bson_t *find_command, McdcDoc filter, McdcDoc lower_bound,
					 McdcDoc upper_bound)
{
	if (bound_has_type(lower_bound, BSON_TYPE_MAXKEY))
	{
		mcdc_bson_append_doc(find_command, "filter",
							 mcdc_query_and(filter, lower_bound));
		return;
	}
	if (filter != NULL)
		mcdc_bson_append_doc(find_command, "filter", filter);
	if (lower_bound != NULL)
		mcdc_bson_append_doc(find_command, "min", lower_bound);
	if (upper_bound != NULL)
		mcdc_bson_append_doc(find_command, "max", upper_bound);
	if (lower_bound != NULL || upper_bound != NULL)
		BCON_APPEND(find_command, "hint", "{", "_id", BCON_INT32(1), "}");
}
