/*
 * validate_source.c
 *		Checks a target's filter and collections against what a sync needs from MongoDB.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "client/read/cursor.h"
#include "document/query_builder.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/validate_source.h"
#include "sync/spi/spi_util.h"

static bool
is_variable_reference(const char *text, const char *variable)
{
	size_t length = strlen(variable);

	return strncmp(text, variable, length) == 0 &&
		   (text[length] == '\0' || text[length] == '.');
}

/*
 * Returns whether "query" uses "name", an operator or a $$variable, at any depth.  A
 * string is a variable only inside $expr, which "in_expression" tracks.
 */
static bool
query_uses(McdcDoc query, const char *name, bool in_expression)
{
	bson_iter_t iter;

	check_stack_depth();
	mcdc_doc_iter_init(query, &iter);
	while (bson_iter_next(&iter))
	{
		const char *key = bson_iter_key(&iter);
		McdcDoc child = mcdc_iter_get_document(&iter);

		if (strcmp(key, "$literal") == 0)
			continue;
		if (strcmp(key, name) == 0 ||
			(in_expression && BSON_ITER_HOLDS_UTF8(&iter) &&
			 is_variable_reference(bson_iter_utf8(&iter, NULL), name)) ||
			(child != NULL &&
			 query_uses(child, name, in_expression || strcmp(key, "$expr") == 0)))
			return true;
	}
	return false;
}

static void
reject_operator(const McdcTarget *target, const char *name, const char *detail,
				const char *hint)
{
	if (query_uses(target->config.filter, name, false))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the sync of table %s cannot evaluate %s in option \"filter\"",
					   mcdc_get_qualified_name(target->relid), name),
				errdetail_internal("%s", detail), errhint("%s", hint));
}

void
mcdc_validate_filter(const McdcTarget *target)
{
	static const char *const volatile_names[] = {"$$NOW", "$$CLUSTER_TIME", "$rand",
												 "$sampleRate"};
	const char *index_detail =
		"The operator needs its own index, and a sync reads through the index on _id.";
	bool has_pipeline =
		mcdc_option_is_set(target->config.options, MCDC_OPT_SNAPSHOT_PIPELINE);

	if (target->config.filter == NULL)
		return;

	/* A snapshot pipeline begins with the filter and has no index hint. */
	if (target->config.reads_stream || !has_pipeline)
		reject_operator(
			target, "$text", index_detail,
			"Use $regex, or sync without the filter and search the table in PostgreSQL.");
	reject_operator(target, "$near", index_detail, "Use $geoWithin.");
	reject_operator(target, "$nearSphere", index_detail, "Use $geoWithin.");
	if (has_pipeline ||
		(target->config.mode->uses_images && target->config.reads_stream))
		reject_operator(
			target, "$where",
			"A changelog or a snapshot pipeline applies the filter in an aggregation, where MongoDB does not allow the operator.",
			"Use $expr.");
	if (target->config.reads_stream && !target->config.mode->append_only)
		for (int i = 0; i < lengthof(volatile_names); i++)
			reject_operator(
				target, volatile_names[i],
				"Documents would start or stop matching the filter without a change event.",
				"Use a condition that depends only on the document, and apply this one in a view on the table.");
}

void
mcdc_validate_capped_collection(const McdcCapturedCollection *captured,
								McdcConnection *connection,
								const McdcCollection *collection)
{
	McdcTarget *target = captured->target;
	int wire_version = mcdc_get_topology(connection)->wire_version;
	const char *exclusion_hint =
		mcdc_target_is_inferred(target) ?
			"Add the collection to option \"exclude_collections\"" :
			"Exclude the collection from the sync";

	if (!target->config.reads_stream ||
		!mcdc_doc_get_bool(collection->info, "options.capped"))
		return;

	/* A table that neither deletes rows nor marks them needs no delete events. */
	if (wire_version < MCDC_WIRE_5_0 &&
		(!target->config.mode->ignores_deletes ||
		 mcdc_get_column_mapping(target)->row_kind_column != NULL))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("syncing capped collection \"%s.%s\" needs MongoDB 5.0 or later",
				   captured->database, captured->collection),
			errdetail(
				"Earlier versions send no change event when they evict a document."),
			errhint(
				"%s, or keep evicted documents in a table without a row_kind column by setting option \"%s\" to true.",
				exclusion_hint, mcdc_get_option_name(MCDC_OPT_IGNORE_DELETE)));
	if (wire_version < MCDC_WIRE_8_0 &&
		target->config.mode->needs_point_in_time_snapshot &&
		mcdc_collection_snapshot_is_pending(captured))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"a changelog's snapshot of capped collection \"%s.%s\" needs MongoDB 8.0 or later",
				captured->database, captured->collection),
			errdetail(
				"Earlier versions cannot read a capped collection at one cluster time."),
			errhint("%s, or create the sync with scan_startup_mode 'latest-offset'.",
					exclusion_hint));
}

void
mcdc_validate_source_read(const McdcCapturedCollection *captured,
						  McdcConnection *connection)
{
	bson_t *find = MCDC_BSON("find", BCON_UTF8(captured->collection), "limit",
							 BCON_INT32(1), "singleBatch", BCON_BOOL(true));
	McdcCursor *cursor;

	mcdc_bson_append_doc(find, "filter",
						 mcdc_query_and(bson_get_data(MCDC_BSON("_id", BCON_MINKEY)),
										captured->target->config.filter));
	if (!mcdc_get_topology(connection)->standalone)
		BCON_APPEND(find, "readConcern", "{", "level", "majority", "}");
	cursor = mcdc_cursor_run_stale_ok(connection, captured->database, find);
	(void) mcdc_cursor_next(cursor);
	mcdc_cursor_close(cursor);
}
