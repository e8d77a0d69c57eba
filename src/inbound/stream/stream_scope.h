/*
 * stream_scope.h
 *		Derives the options of a sync's change stream from its targets and rules.
 */
#ifndef MCDC_STREAM_SCOPE_H
#define MCDC_STREAM_SCOPE_H

#include "client/stream/change_stream.h"
#include "inbound/target/target.h"

/* A target or a rule that reads the change stream. */
typedef struct McdcStreamSubscriber
{
	const McdcSelector *selector;
	const McdcOptions *options;
	McdcClusterTime start_time; /* events up to this time are skipped */
} McdcStreamSubscriber;

/*
 * Returns an McdcStreamSubscriber for each of "targets" and "rules" that reads the
 * change stream.
 */
extern List *mcdc_list_stream_subscribers(List *targets, List *rules);

/* Returns the minimum start_time of "subscribers", or PG_UINT64_MAX if it is empty. */
extern McdcClusterTime mcdc_get_earliest_start_time(List *subscribers);

/*
 * Returns the options of the narrowest stream that serves the nonempty "subscribers".
 */
extern McdcStreamOptions mcdc_build_stream_options(List *subscribers);

/*
 * Raises the error, if any, that "connection" would get for the stream of "sync" after
 * it has been extended to "added_selector".
 */
extern void mcdc_validate_extended_stream(McdcSync *sync, McdcConnection *connection,
										  const McdcSelector *added_selector);

/* Returns a query for events with one of the NULL-terminated "operation_types". */
extern McdcDoc mcdc_query_operation_types(const char *const *operation_types);

#endif /* MCDC_STREAM_SCOPE_H */
