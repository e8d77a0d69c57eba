/*
 * event_search.h
 *		Locates change events and oplog entries with the privileges of a change stream.
 */
#ifndef MCDC_EVENT_SEARCH_H
#define MCDC_EVENT_SEARCH_H

#include "client/transport/connection.h"
#include "document/document.h"

/* Selects the events that a search considers.  They include DDL events. */
typedef struct McdcSearchScope
{
	McdcConnection *connection;
	const char *database;	/* NULL for the whole deployment */
	const char *collection; /* NULL for the whole database */
	const char *shard;		/* NULL for all; see McdcStreamOptions */
	McdcDoc match;			/* a query on events, or NULL */
	int max_batch_size;		/* the limit for the events in one reply */
} McdcSearchScope;

typedef enum McdcSearchOutcome
{
	MCDC_SEARCH_FOUND,
	MCDC_SEARCH_NOT_FOUND,
	MCDC_SEARCH_HISTORY_LOST, /* the searched time has expired from the oplog */
	MCDC_SEARCH_INCONCLUSIVE  /* the search timed out or is not supported */
} McdcSearchOutcome;

typedef struct McdcSearchResult
{
	McdcClusterTime event_time; /* of the latest event that was seen, or 0 */

	/*
	 * 0 if the search is complete.  Otherwise it timed out or reached the start of the
	 * oplog, and shows only that no event in its range is later than this time.
	 */
	McdcClusterTime unsearched_time;
} McdcSearchResult;

/* Returns whether an event in "scope" has the cluster time "time".  Never times out. */
extern McdcSearchOutcome mcdc_find_event_at(const McdcSearchScope *scope,
											McdcClusterTime time);

/*
 * Searches "scope", for at most "timeout_ms", for the last event later than "after" and
 * not later than "until", which must not be in the future.
 */
extern McdcSearchResult mcdc_find_last_event(const McdcSearchScope *scope,
											 McdcClusterTime after,
											 McdcClusterTime until, int timeout_ms);

/*
 * Returns whether the oplog has an entry of any namespace, or a no-op, with a time from
 * "from" through "until".  "scope" supplies only the shard and the privileges.  The
 * result can be MCDC_SEARCH_NOT_FOUND also if the range has fewer entries than MongoDB
 * writes while it scans the oplog from "until" to its end.
 */
extern McdcSearchOutcome mcdc_find_oplog_entry(const McdcSearchScope *scope,
											   McdcClusterTime from,
											   McdcClusterTime until);

#endif /* MCDC_EVENT_SEARCH_H */
