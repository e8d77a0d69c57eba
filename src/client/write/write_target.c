/*
 * write_target.c
 *		Fetches the metadata of a collection that receives writes.
 */
#include "postgres.h"

#include "lib/stringinfo.h"

#include "client/read/cursor.h"
#include "client/read/namespace.h"
#include "client/write/remote_transaction.h"
#include "client/write/write_target.h"

/* More than the documents of a batch of the default size. */
#define FIRST_REPLY_DOCUMENTS 8192

McdcWriteTarget
mcdc_make_write_target(McdcConnection *connection, const char *database,
					   const char *collection, const McdcOptions *options)
{
	McdcWriteTarget target = {
		.connection = connection,
		.max_rows = (int) mcdc_get_option_int(options, MCDC_OPT_SINK_FLUSH_MAX_ROWS),
		.interval_ms = mcdc_get_option_millis(options, MCDC_OPT_SINK_FLUSH_INTERVAL),
		.parallelism =
			(int) Max(mcdc_get_option_int(options, MCDC_OPT_SINK_PARALLELISM), 1),
		.parallelism_is_set = mcdc_option_is_set(options, MCDC_OPT_SINK_PARALLELISM),
		.retry = {.max_retries =
					  (int) mcdc_get_option_int(options, MCDC_OPT_SINK_MAX_RETRIES),
				  .interval_ms =
					  mcdc_get_option_millis(options, MCDC_OPT_SINK_RETRY_INTERVAL)}};

	if (strlen(database) >= NAMEDATALEN)
		ereport(ERROR, errcode(ERRCODE_INVALID_NAME),
				errmsg("invalid MongoDB database name \"%s\"", database),
				errhint("A database name can have at most %d bytes.", NAMEDATALEN - 1));
	strlcpy(NameStr(target.database), database, NAMEDATALEN);
	strlcpy(target.collection, collection, sizeof(target.collection));
	return target;
}

bool
mcdc_write_target_matches(const McdcWriteTarget *target, const char *database,
						  const char *collection)
{
	return strcmp(NameStr(target->database), database) == 0 &&
		   (collection == NULL || strcmp(target->collection, collection) == 0);
}

bool
mcdc_is_same_collection(const McdcWriteTarget *a, const McdcWriteTarget *b)
{
	return mcdc_write_target_matches(a, NameStr(b->database), b->collection);
}

/* Runs "command" on the primary, and returns its error or NULL. */
static McdcRemoteError *
run_ddl(const McdcWriteTarget *target, bson_t *command)
{
	McdcAsyncCommand *command_handle = mcdc_async_create(target->connection);
	McdcRemoteError *error = NULL;

	mcdc_append_majority_write_concern(command);
	mcdc_async_send(command_handle,
					&(McdcCommandRequest){.database = NameStr(target->database),
										  .command = bson_get_data(command),
										  .to_primary = true});
	(void) mcdc_async_wait(command_handle, &error);
	return error;
}

bool
mcdc_create_collection_if_missing(const McdcWriteTarget *target)
{
	McdcRemoteError *error;

	if (mcdc_find_collection(target->connection, NameStr(target->database),
							 target->collection))
		return false;
	error = run_ddl(target, MCDC_BSON("create", BCON_UTF8(target->collection)));
	if (error != NULL && error->sqlstate != ERRCODE_DUPLICATE_TABLE)
		mcdc_raise_remote_error(error, NameStr(target->connection->server_name));
	return true;
}

/* Returns the first document that "command" returns, or NULL.  Sets "*error". */
static McdcDoc
fetch_first_document(const McdcWriteTarget *target, const char *database,
					 const bson_t *command, McdcRemoteError **error)
{
	McdcCursor *cursor = mcdc_cursor_open(
		target->connection, &(McdcQuery){.database = database,
										 .command = bson_get_data(command),
										 .to_primary = true,
										 .retry = target->retry});
	McdcDoc doc = NULL;

	*error = mcdc_cursor_wait_for_first_reply(cursor);
	if (*error == NULL && (doc = mcdc_cursor_next(cursor)) != NULL)
		doc = mcdc_doc_copy(doc);
	mcdc_cursor_close(cursor);
	return doc;
}

/* Raises "error", if any, unless it is Unauthorized or NamespaceNotFound. */
static void
check_metadata_error(const McdcWriteTarget *target, const McdcRemoteError *error)
{
	if (error != NULL && error->code != MCDC_UNAUTHORIZED &&
		error->code != MCDC_NAMESPACE_NOT_FOUND)
		mcdc_raise_remote_error(error, NameStr(target->connection->server_name));
}

List *
mcdc_fetch_shard_key(const McdcWriteTarget *target)
{
	const char *namespace;
	McdcRemoteError *error;
	McdcDoc entry;
	McdcDoc pattern;
	List *fields = NIL;
	bson_iter_t iter;

	if (!mcdc_get_topology(target->connection)->sharded)
		return NIL;
	namespace = psprintf("%s.%s", NameStr(target->database), target->collection);
	entry = fetch_first_document(target, "config",
								 MCDC_BSON("find", "collections", "filter", "{", "_id",
										   BCON_UTF8(namespace), "}"),
								 &error);
	check_metadata_error(target, error);
	pattern = mcdc_doc_get_document(entry, "key");
	if (pattern == NULL)
		return NIL;
	for (mcdc_doc_iter_init(pattern, &iter); bson_iter_next(&iter);)
		fields = lappend(fields, pstrdup(bson_iter_key(&iter)));
	return fields;
}

static List *
list_indexes_if_authorized(const McdcWriteTarget *target)
{
	McdcRemoteError *error;
	List *indexes = mcdc_list_indexes(target->connection, NameStr(target->database),
									  target->collection, false, &error);

	check_metadata_error(target, error);
	return indexes;
}

static List *
filter_unique_indexes(List *indexes, bool include_collated_id)
{
	List *unique_indexes = NIL;
	ListCell *cell;

	foreach(cell, indexes)
	{
		McdcIndex *index = lfirst(cell);

		if (index->is_id ? include_collated_id && index->collated : index->unique)
			unique_indexes = lappend(unique_indexes, index);
	}
	return unique_indexes;
}

List *
mcdc_fetch_unique_indexes(const McdcWriteTarget *target, bool include_collated_id)
{
	return filter_unique_indexes(list_indexes_if_authorized(target),
								 include_collated_id);
}

McdcCollectionTraits
mcdc_fetch_collection_traits(const McdcWriteTarget *target)
{
	int wire_version = mcdc_get_topology(target->connection)->wire_version;
	McdcRemoteError *error;
	McdcDoc entry =
		fetch_first_document(target, NameStr(target->database),
							 MCDC_BSON("listCollections", BCON_INT32(1), "filter", "{",
									   "name", BCON_UTF8(target->collection), "}"),
							 &error);
	McdcDoc options = mcdc_doc_get_document(entry, "options");
	McdcCollectionTraits traits = {
		.uuid_hash = mcdc_hash_collection_uuid(&(McdcCollection){.info = entry}),
		.is_known = error == NULL,
		.is_capped = mcdc_doc_get_bool(options, "capped"),
		.is_time_series = mcdc_doc_get_document(options, "timeseries") != NULL,
		.has_collation = mcdc_doc_get_document(options, "collation") != NULL,
		.meta_field = mcdc_doc_get_string(options, "timeseries.metaField")};

	traits.is_irreversible = (traits.is_capped && wire_version < MCDC_WIRE_6_0) ||
							 (traits.is_time_series && wire_version < MCDC_WIRE_7_0);
	return traits;
}

/*
 * If the metadata cannot be read, assumes that the order matters instead of raising an
 * error.
 */
bool
mcdc_write_order_matters(const McdcWriteTarget *target)
{
	McdcCollectionTraits traits =
		target->traits.is_known ? target->traits : mcdc_fetch_collection_traits(target);
	McdcRemoteError *error;
	List *indexes;

	/* Under a collation, keys with different bytes can identify the same document. */
	if (!traits.is_known || traits.is_capped || traits.is_time_series ||
		traits.has_collation)
		return true;
	indexes = mcdc_list_indexes(target->connection, NameStr(target->database),
								target->collection, false, &error);
	return error ? error->code != MCDC_NAMESPACE_NOT_FOUND :
				   filter_unique_indexes(indexes, false) != NIL;
}

McdcCursor *
mcdc_find_in_target(McdcConnection *connection, const McdcWriteTarget *target,
					McdcDoc filter, int limit)
{
	bson_t *command =
		MCDC_BSON("find", BCON_UTF8(target->collection), "limit", BCON_INT32(limit),
				  "batchSize", BCON_INT32(FIRST_REPLY_DOCUMENTS));

	mcdc_bson_append_doc(command, "filter", filter);
	return mcdc_cursor_open(connection,
							&(McdcQuery){.database = NameStr(target->database),
										 .command = bson_get_data(command),
										 .to_primary = true,
										 .in_transaction = true,
										 .retry = target->retry});
}

bool
mcdc_write_target_is_empty(const McdcWriteTarget *target)
{
	McdcCursor *cursor = mcdc_cursor_run(
		target->connection, NameStr(target->database),
		MCDC_BSON("find", BCON_UTF8(target->collection), "projection", "{", "_id",
				  BCON_INT32(1), "}", "limit", BCON_INT32(1)));
	bool is_empty = mcdc_cursor_next(cursor) == NULL;

	mcdc_cursor_close(cursor);
	return is_empty;
}

static bool
has_usable_index(const McdcWriteTarget *target, const bson_t *pattern)
{
	ListCell *cell;

	foreach(cell, list_indexes_if_authorized(target))
	{
		List *fields = ((McdcIndex *) lfirst(cell))->fields;
		bson_iter_t iter;

		if (fields != NIL && bson_iter_init_find(&iter, pattern, linitial(fields)))
			return true;
	}
	return false;
}

void
mcdc_ensure_key_index(const McdcWriteTarget *target, List *fields)
{
	bson_t *pattern = mcdc_bson_new();
	StringInfoData names;
	ListCell *cell;

	initStringInfo(&names);
	foreach(cell, fields)
	{
		BSON_APPEND_INT32(pattern, lfirst(cell), 1);
		appendStringInfo(&names, "%s%s", names.len > 0 ? ", " : "",
						 (char *) lfirst(cell));
	}
	if (has_usable_index(target, pattern))
		return;

	if (mcdc_write_target_is_empty(target) &&
		run_ddl(target,
				MCDC_BSON("createIndexes", BCON_UTF8(target->collection), "indexes",
						  "[", "{", "key", BCON_DOCUMENT(pattern), "name",
						  "primary_key", "unique", BCON_BOOL(true), "}", "]")) == NULL)
		ereport(NOTICE,
				errmsg("created a unique index on (%s) in collection \"%s.%s\"",
					   names.data, NameStr(target->database), target->collection));
	else
		ereport(WARNING,
				errmsg("collection \"%s.%s\" has no index on its primary key (%s)",
					   NameStr(target->database), target->collection, names.data),
				errdetail("Each upsert reads the whole collection."),
				errhint("Create a unique index on those fields."));
}
