/*
 * capture_context.h
 *		The source, targets and change stream of one run of an inbound sync.
 */
#ifndef MCDC_CAPTURE_CONTEXT_H
#define MCDC_CAPTURE_CONTEXT_H

#include "client/stream/change_source.h"
#include "inbound/target/target.h"

typedef struct McdcCaptureContext
{
	McdcSync *sync;
	MemoryContext memory_context; /* lasts for the whole run */
	List *targets;				  /* McdcTargets */
	List *rules;				  /* McdcDatabaseRules */

	McdcConnection *connection; /* for everything except the change stream */
	bool is_sharded;
	bool may_report_orphans; /* a shard may send events for its stale copy of a document
							  */
	bool supports_point_in_time_reads; /* documents can be read with atClusterTime */

	/* Set by stream_consumer.c; "source" is NULL if no target or rule reads events. */
	McdcChangeSource *source;
	McdcStreamOptions stream_options;
	struct McdcShardTracker *shard_tracker; /* NULL on a replica set */
	int batch_size;							/* option poll_max_batch_size */
	McdcClusterTime checkpoint_time; /* the resume time of the last saved checkpoint */

	/*
	 * Documents with events up to this time are refetched in their current version,
	 * because the user may have resolved an error by correcting one of them.
	 */
	McdcClusterTime refetch_until;

	/*
	 * The latest cluster time at which a refetch has read documents.  The targets are
	 * not consistent until the stream has reached it.
	 */
	McdcClusterTime newest_read_time;
} McdcCaptureContext;

/* Returns true if "captured" is "database"."collection".  Either name may be NULL. */
static inline bool
mcdc_collection_has_name(const McdcCapturedCollection *captured, const char *database,
						 const char *collection)
{
	return database != NULL && collection != NULL &&
		   strcmp(captured->collection, collection) == 0 &&
		   strcmp(captured->database, database) == 0;
}

#endif /* MCDC_CAPTURE_CONTEXT_H */
