/*
 * event_router.h
 *		Maps the namespace of a change event to the captured collections that receive
 * it.
 */
#ifndef MCDC_EVENT_ROUTER_H
#define MCDC_EVENT_ROUTER_H

#include "inbound/snapshot/snapshot_workers.h"
#include "inbound/stream/capture_context.h"

typedef struct McdcEventRouter McdcEventRouter;

/*
 * Validates the targets of "capture", starts their pending resyncs, and returns a
 * router for them in capture->memory_context.  The router stops the workers of
 * "scheduler" when it cancels a snapshot.  Call it in the first transaction after the
 * sync starts.
 */
extern McdcEventRouter *mcdc_event_router_create(McdcCaptureContext *capture,
												 McdcSnapshotScheduler *scheduler);

/*
 * Returns the McdcCapturedCollections that "router" has for "database"."collection",
 * which exists at cluster time "time".  Resumes the capture of collections that were
 * dropped before that time, and adds the captured collections and tables that patterns
 * and sync_database() rules require.
 */
extern List *mcdc_route_namespace(McdcEventRouter *router, const char *database,
								  const char *collection, McdcClusterTime time);

/*
 * Applies "event" to the collections of "router" if it is a drop or a rename.  All
 * earlier changes must have been written.
 */
extern void mcdc_handle_ddl_event(McdcEventRouter *router, const McdcEvent *event);

/*
 * Lists the collections that "router" may have to start capturing, because the creation
 * of an empty collection has no event.  Returns a cluster time that is not before this
 * call.
 */
extern McdcClusterTime mcdc_discover_collections(McdcEventRouter *router);

/*
 * Starts capturing the collections that "router" has discovered, if the stream has
 * reached the time that mcdc_discover_collections() returned.  Must be called in a
 * transaction.
 */
extern void mcdc_capture_discovered_collections(McdcEventRouter *router);

/* Returns true if "router" has discovered collections and not yet processed them. */
extern bool mcdc_has_discovered_collections(const McdcEventRouter *router);

#endif /* MCDC_EVENT_ROUTER_H */
