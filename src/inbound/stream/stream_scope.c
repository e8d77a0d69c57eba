/*
 * stream_scope.c
 *		Chooses the namespace, filter and pre- and post-images of a change stream.
 */
#include "postgres.h"

#include "client/stream/cluster_time.h"
#include "document/query_builder.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/stream/stream_scope.h"
#include "sync/catalog/sync_tables.h"

static List *
append_subscriber(List *subscribers, const McdcSelector *selector,
				  const McdcOptions *options, McdcClusterTime start_time)
{
	McdcStreamSubscriber *subscriber = palloc(sizeof(McdcStreamSubscriber));

	*subscriber = (McdcStreamSubscriber){selector, options, start_time};
	return lappend(subscribers, subscriber);
}

List *
mcdc_list_stream_subscribers(List *targets, List *rules)
{
	List *subscribers = NIL;
	ListCell *cell;

	foreach(cell, targets)
	{
		const McdcTarget *target = lfirst(cell);

		if (target->config.reads_stream)
			subscribers =
				append_subscriber(subscribers, &target->config.selector,
								  target->config.options, target->state.start_time);
	}
	foreach(cell, rules)
	{
		const McdcDatabaseRule *rule = lfirst(cell);

		if (mcdc_rule_reads_stream(rule))
			subscribers = append_subscriber(subscribers, &rule->selector, rule->options,
											rule->start_time);
	}
	return subscribers;
}

McdcClusterTime
mcdc_get_earliest_start_time(List *subscribers)
{
	McdcClusterTime earliest_time = PG_UINT64_MAX;
	ListCell *cell;

	foreach(cell, subscribers)
	{
		const McdcStreamSubscriber *subscriber = lfirst(cell);

		earliest_time = Min(earliest_time, subscriber->start_time);
	}
	return earliest_time;
}

McdcDoc
mcdc_query_operation_types(const char *const *operation_types)
{
	McdcValueArray values = {};

	for (int i = 0; operation_types[i] != NULL; i++)
		mcdc_value_array_append(&values, mcdc_make_cstring_value(operation_types[i]));
	return mcdc_query_in("operationType", &values);
}

/* Returns the collection names of "subscribers", or NIL if one has a pattern. */
static List *
list_collection_names(List *subscribers)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, subscribers)
	{
		const McdcSelector *selector =
			((McdcStreamSubscriber *) lfirst(cell))->selector;

		if (mcdc_selector_is_pattern(selector))
			return NIL;
		names = lappend(names, pstrdup(selector->collection.text));
	}
	return names;
}

/*
 * Returns a query that omits the events of collections that are not in "names".  A
 * rename is kept because its destination may be named.
 */
static McdcDoc
build_collection_filter(List *names)
{
	static const char *const operation_types[] = {"rename", "invalidate", NULL};
	McdcValueArray values = {};
	ListCell *cell;

	foreach(cell, names)
		mcdc_value_array_append(&values, mcdc_make_cstring_value(lfirst(cell)));
	return mcdc_query_or(mcdc_query_in("ns.coll", &values),
						 mcdc_query_operation_types(operation_types));
}

/*
 * Returns the name if "a" and "b" are equal, and otherwise NULL, which means any name.
 */
static const char *
get_common_name(const char *a, const char *b)
{
	return a != NULL && b != NULL && strcmp(a, b) == 0 ? a : NULL;
}

McdcStreamOptions
mcdc_build_stream_options(List *subscribers)
{
	const McdcStreamSubscriber *first = linitial(subscribers);
	McdcStreamOptions result = mcdc_get_selector_stream_options(first->selector);
	ListCell *cell;

	foreach(cell, subscribers)
	{
		const McdcStreamSubscriber *subscriber = lfirst(cell);
		const McdcOptions *options = subscriber->options;
		McdcStreamOptions scope =
			mcdc_get_selector_stream_options(subscriber->selector);
		bool uses_images = mcdc_get_apply_mode(options)->uses_images;
		bool is_full_changelog = mcdc_get_option_bool(options, MCDC_OPT_FULL_CHANGELOG);

		result.database = get_common_name(result.database, scope.database);
		result.collection = result.database ?
								get_common_name(result.collection, scope.collection) :
								NULL;
		result.needs_diff |= !uses_images;
		if (uses_images || is_full_changelog)
			result.full_document = "whenAvailable";
		if (uses_images &&
			(is_full_changelog || mcdc_option_is_set(options, MCDC_OPT_FILTER)))
			result.pre_images = true;
	}
	result.collection_names = list_collection_names(subscribers);
	if (result.collection == NULL && result.collection_names != NIL)
		result.match = build_collection_filter(result.collection_names);
	return result;
}

static void
report_stream_scope(void *arg)
{
	const McdcStreamOptions *options = arg;

	if (options->collection == NULL)
		errcontext(
			"opening the sync's change stream on the whole %s; a sync with another name would open its own stream",
			options->database ? "database" : "deployment");
}

void
mcdc_validate_extended_stream(McdcSync *sync, McdcConnection *connection,
							  const McdcSelector *added_selector)
{
	/*
	 * The stream for all existing targets has been validated, so it is sufficient to
	 * combine one of them with "added_selector".
	 */
	int32 table_id = mcdc_catalog_find_streaming_table(sync->id);
	List *targets = table_id != 0 ? list_make1(mcdc_load_target(sync, table_id)) : NIL;
	List *subscribers = mcdc_list_stream_subscribers(targets, mcdc_load_rules(sync));
	McdcStreamOptions options;
	ErrorContextCallback error_context = {error_context_stack, report_stream_scope,
										  &options};

	if (subscribers == NIL)
		return;
	options = mcdc_build_stream_options(append_subscriber(
		subscribers, added_selector, palloc0(sizeof(McdcOptions)), 0));
	error_context_stack = &error_context;
	mcdc_validate_change_stream(connection, &options);
	error_context_stack = error_context.previous;
}
