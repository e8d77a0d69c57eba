/*
 * event_router.c
 *		Maintains the captured collections of each namespace.
 *
 * On a replica set, the stream has all documents of a collection that first appears in
 * a write event, so such a collection needs no snapshot.  The destination of a rename,
 * as by $out, needs one.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "client/stream/cluster_time.h"
#include "inbound/ddl/child_targets.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/stream/collection_state.h"
#include "inbound/stream/drop_classifier.h"
#include "inbound/stream/event_router.h"
#include "inbound/target/validate_target.h"

/* MongoDB's limit is 255 bytes. */
#define MAX_NAMESPACE_BYTES 384

typedef struct Route
{
	char namespace[MAX_NAMESPACE_BYTES]; /* hash key */
	List *collections;					 /* McdcCapturedCollections */

	/* No pattern or rule adds to "collections" for an event up to this time. */
	McdcClusterTime valid_until;
} Route;

struct McdcEventRouter
{
	McdcCaptureContext *capture;
	McdcSnapshotScheduler *scheduler;
	HTAB *routes;

	/* The McdcCollections of the last discovery, and the cluster times around it. */
	MemoryContext discovery_context;
	List *discovered_collections;
	McdcClusterTime discovery_start_time;
	McdcClusterTime discovery_end_time;
};

static Route *
get_or_create_route(McdcEventRouter *router, const char *database,
					const char *collection)
{
	char namespace[MAX_NAMESPACE_BYTES];
	Route *route;
	bool found;

	strlcpy(namespace, database, sizeof(namespace));
	strlcat(namespace, ".", sizeof(namespace));
	strlcat(namespace, collection, sizeof(namespace));
	route = hash_search(router->routes, namespace, HASH_ENTER, &found);
	if (!found)
	{
		route->collections = NIL;
		route->valid_until = 0;
	}
	return route;
}

static void
add_to_route(McdcEventRouter *router, McdcCapturedCollection *captured)
{
	Route *route =
		get_or_create_route(router, captured->database, captured->collection);
	MemoryContext old_context = MemoryContextSwitchTo(router->capture->memory_context);

	route->collections = lappend(route->collections, captured);
	MemoryContextSwitchTo(old_context);
}

/* Creates the child tables that "parent" lacks, and returns their McdcTargets. */
static List *
add_child_targets(McdcCaptureContext *capture, McdcTarget *parent)
{
	List *children = mcdc_create_child_targets(parent, capture->connection, false,
											   capture->memory_context);
	MemoryContext old_context = MemoryContextSwitchTo(capture->memory_context);

	capture->targets = list_concat(capture->targets, children);
	MemoryContextSwitchTo(old_context);
	return children;
}

static McdcTarget *
add_inferred_target(McdcCaptureContext *capture, McdcDatabaseRule *rule,
					const McdcCollection *collection)
{
	McdcTarget *target = mcdc_create_inferred_target(
		rule, capture->connection, collection, false, capture->memory_context);
	MemoryContext old_context = MemoryContextSwitchTo(capture->memory_context);

	capture->targets = lappend(capture->targets, target);
	MemoryContextSwitchTo(old_context);
	return target;
}

/* Adds a target, with a snapshot, for each collection of "rule" that has none. */
static void
resync_rule(McdcCaptureContext *capture, McdcDatabaseRule *rule)
{
	McdcStreamOptions scope = mcdc_get_selector_stream_options(&rule->selector);
	ListCell *cell;

	rule->start_time = mcdc_fetch_cluster_time(
		capture->connection, mcdc_rule_reads_stream(rule) ? &scope : NULL);
	rule->resync_pending = false;
	mcdc_save_rule_state(rule);
	foreach(cell, mcdc_list_collections(capture->connection, &rule->selector))
	{
		McdcCollection *collection = lfirst(cell);

		if (strcmp(collection->type, "collection") == 0 &&
			mcdc_rule_needs_target(rule, collection->database, collection->name))
			(void) mcdc_add_captured_collection(
				add_inferred_target(capture, rule, collection), collection->database,
				collection->name, MCDC_COLLECTION_PENDING, rule->start_time, false);
	}
}

static void
start_pending_resyncs(McdcCaptureContext *capture, McdcSnapshotScheduler *scheduler)
{
	bool has_resynced_rule = false;
	ListCell *cell;

	foreach(cell, capture->targets)
	{
		McdcTarget *target = lfirst(cell);

		mcdc_validate_target_definition(target);
		if (target->state.resync_pending)
			mcdc_restart_target(capture, scheduler, target, true);
		else if (strcmp(mcdc_get_column_mapping(target)->signature,
						target->state.mapping_signature) != 0)
			mcdc_restart_target(capture, scheduler, target,
								mcdc_target_can_resync(target));
	}
	foreach(cell, capture->rules)
	{
		McdcDatabaseRule *rule = lfirst(cell);

		has_resynced_rule |= rule->resync_pending;
		if (rule->resync_pending)
			resync_rule(capture, rule);
	}
	foreach(cell, has_resynced_rule ? list_copy(capture->targets) : NIL)
		if (mcdc_target_is_inferred(lfirst(cell)))
			mcdc_schedule_child_snapshots(add_child_targets(capture, lfirst(cell)),
										  capture->connection);
}

McdcEventRouter *
mcdc_event_router_create(McdcCaptureContext *capture, McdcSnapshotScheduler *scheduler)
{
	McdcEventRouter *router =
		MemoryContextAlloc(capture->memory_context, sizeof(McdcEventRouter));
	HASHCTL hash_options = {.keysize = MAX_NAMESPACE_BYTES,
							.entrysize = sizeof(Route),
							.hcxt = capture->memory_context};
	ListCell *target_cell;
	ListCell *cell;

	start_pending_resyncs(capture, scheduler);

	*router = (McdcEventRouter){.capture = capture, .scheduler = scheduler};
	router->routes = hash_create("MongoDB routes", 64, &hash_options,
								 HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	router->discovery_context = AllocSetContextCreate(
		capture->memory_context, "MongoDB collections", ALLOCSET_DEFAULT_SIZES);
	foreach(target_cell, capture->targets)
	{
		const McdcTarget *target = lfirst(target_cell);

		if (target->config.reads_stream)
			foreach(cell, target->collections)
				add_to_route(router, lfirst(cell));
	}
	return router;
}

static bool
route_has_target(const Route *route, const McdcTarget *target)
{
	ListCell *cell;

	foreach(cell, route->collections)
		if (((McdcCapturedCollection *) lfirst(cell))->target == target)
			return true;
	return false;
}

/*
 * Returns true if "time" is after "start_time".  Otherwise limits route->valid_until to
 * "start_time".
 */
static bool
check_start_time(Route *route, McdcClusterTime start_time, McdcClusterTime time)
{
	if (time <= start_time)
		route->valid_until = Min(route->valid_until, start_time);
	return time > start_time;
}

/*
 * Adds the captured collections that patterns and rules require at "time" to "route",
 * the entry for "database"."collection".  Returns the added ones.
 */
static List *
refresh_route(McdcEventRouter *router, Route *route, const char *database,
			  const char *collection, McdcClusterTime time)
{
	McdcCaptureContext *capture = router->capture;
	List *targets = NIL;
	List *added = NIL;
	ListCell *cell;

	if (time <= route->valid_until)
		return NIL;
	route->valid_until = PG_UINT64_MAX;
	foreach(cell, capture->targets)
	{
		McdcTarget *target = lfirst(cell);
		const McdcSelector *selector = &target->config.selector;

		if (target->config.reads_stream && mcdc_selector_is_pattern(selector) &&
			!route_has_target(route, target) &&
			mcdc_selector_matches(selector, database, collection) &&
			check_start_time(route, target->state.start_time, time))
			targets = lappend(targets, target);
	}
	foreach(cell, capture->rules)
	{
		McdcDatabaseRule *rule = lfirst(cell);

		if (mcdc_rule_reads_stream(rule) &&
			mcdc_rule_needs_target(rule, database, collection) &&
			check_start_time(route, rule->start_time, time))
		{
			targets = lappend(
				targets, add_inferred_target(capture, rule,
											 &(McdcCollection){database, collection}));
			targets = list_concat(targets, add_child_targets(capture, llast(targets)));
		}
	}
	foreach(cell, targets)
	{
		McdcTarget *target = lfirst(cell);
		McdcCapturedCollection *captured = mcdc_add_captured_collection(
			target, database, collection, MCDC_COLLECTION_STREAMING,
			target->state.start_time, false);

		add_to_route(router, captured);
		added = lappend(added, captured);
	}
	return added;
}

List *
mcdc_route_namespace(McdcEventRouter *router, const char *database,
					 const char *collection, McdcClusterTime time)
{
	Route *route = get_or_create_route(router, database, collection);
	ListCell *cell;

	foreach(cell, refresh_route(router, route, database, collection, time))
		mcdc_start_capture(router->capture, router->scheduler, lfirst(cell));
	foreach(cell, route->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (captured->state == MCDC_COLLECTION_DROPPED && time > captured->start_time)
			mcdc_start_capture(router->capture, router->scheduler, captured);
	}
	return route->collections;
}

static void
handle_drop(McdcEventRouter *router, const char *database, const char *collection,
			McdcClusterTime time)
{
	Route *route = get_or_create_route(router, database, collection);
	ListCell *cell;

	foreach(cell, route->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (time <= captured->start_time || captured->state == MCDC_COLLECTION_DROPPED)
			continue;
		switch (mcdc_classify_drop(router->capture, captured, time))
		{
			case MCDC_DROP_CONFIRMED:
				captured->start_time = time;
				mcdc_mark_collection_dropped(router->capture, router->scheduler,
											 captured);
				break;
			case MCDC_DROP_AMBIGUOUS:
				mcdc_schedule_snapshot(router->capture, router->scheduler, captured,
									   time);
				break;
			case MCDC_DROP_SPURIOUS:
				/* After movePrimary, the collection's new UUID must be recorded. */
				mcdc_set_captured_collection_uuid(captured, 0);
				break;
		}
	}

	/* Otherwise the routes of temporary collections would accumulate. */
	if (route->collections == NIL)
		(void) hash_search(router->routes, route->namespace, HASH_REMOVE, NULL);

	foreach(cell, router->discovered_collections)
	{
		const McdcCollection *discovered = lfirst(cell);

		if (time > router->discovery_start_time &&
			strcmp(discovered->name, collection) == 0 &&
			strcmp(discovered->database, database) == 0)
			router->discovered_collections =
				foreach_delete_current(router->discovered_collections, cell);
	}
}

static void
handle_rename_destination(McdcEventRouter *router, const char *database,
						  const char *collection, McdcClusterTime time)
{
	Route *route = get_or_create_route(router, database, collection);
	List *added = refresh_route(router, route, database, collection, time);
	ListCell *cell;

	foreach(cell, route->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		/* Another shard can report the replaced collection's drop at this time. */
		if (time < captured->start_time || (time == captured->start_time &&
											captured->state != MCDC_COLLECTION_DROPPED))
			continue;
		mcdc_schedule_snapshot(router->capture, router->scheduler, captured, time);
		captured->replacing = !list_member_ptr(added, captured);
	}
}

void
mcdc_handle_ddl_event(McdcEventRouter *router, const McdcEvent *event)
{
	/* A dropDatabase event is ignored, since each collection has had a drop event. */
	if (event->kind == MCDC_EVENT_DROP || event->kind == MCDC_EVENT_RENAME)
		handle_drop(router, event->database, event->collection, event->time);
	if (event->kind == MCDC_EVENT_RENAME && event->new_collection != NULL)
		handle_rename_destination(router, event->new_database, event->new_collection,
								  event->time);
}

/* Returns the McdcSelectors that a newly created collection could match. */
static List *
list_discovery_selectors(const McdcCaptureContext *capture)
{
	List *selectors = NIL;
	ListCell *cell;

	foreach(cell, capture->rules)
	{
		McdcDatabaseRule *rule = lfirst(cell);

		if (mcdc_rule_reads_stream(rule))
			selectors = lappend(selectors, &rule->selector);
	}
	foreach(cell, capture->targets)
	{
		McdcTarget *target = lfirst(cell);

		if (target->config.reads_stream && !mcdc_target_is_inferred(target) &&
			(mcdc_selector_is_pattern(&target->config.selector) ||
			 ((McdcCapturedCollection *) linitial(target->collections))->state ==
				 MCDC_COLLECTION_DROPPED))
			selectors = lappend(selectors, &target->config.selector);
	}
	return selectors;
}

McdcClusterTime
mcdc_discover_collections(McdcEventRouter *router)
{
	McdcCaptureContext *capture = router->capture;
	List *selectors = list_discovery_selectors(capture);
	MemoryContext old_context;
	ListCell *cell;

	MemoryContextReset(router->discovery_context);
	router->discovered_collections = NIL;

	old_context = MemoryContextSwitchTo(router->discovery_context);
	router->discovery_start_time = router->discovery_end_time =
		mcdc_fetch_cluster_time(capture->connection, &capture->stream_options);
	foreach(cell, selectors)
		router->discovered_collections =
			list_concat(router->discovered_collections,
						mcdc_list_collections(capture->connection, lfirst(cell)));
	if (selectors != NIL)
		router->discovery_end_time =
			mcdc_fetch_cluster_time(capture->connection, &capture->stream_options);
	MemoryContextSwitchTo(old_context);
	return router->discovery_end_time;
}

void
mcdc_capture_discovered_collections(McdcEventRouter *router)
{
	ListCell *cell;

	if (mcdc_source_get_position(router->capture->source)->high_water_mark <
		router->discovery_end_time)
		return;
	foreach(cell, router->discovered_collections)
	{
		const McdcCollection *collection = lfirst(cell);

		if (strcmp(collection->type, "collection") == 0)
			(void) mcdc_route_namespace(router, collection->database, collection->name,
										router->discovery_end_time);
	}
	router->discovered_collections = NIL;
}

bool
mcdc_has_discovered_collections(const McdcEventRouter *router)
{
	return router->discovered_collections != NIL;
}
