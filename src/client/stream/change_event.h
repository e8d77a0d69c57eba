/*
 * change_event.h
 *		Change events, resume tokens and cluster times.
 */
#ifndef MCDC_CHANGE_EVENT_H
#define MCDC_CHANGE_EVENT_H

#include "datatype/timestamp.h"

#include "document/document.h"

/* A cluster time is the seconds since 1970 followed by a 32-bit increment. */
#define MCDC_CLUSTER_TIME_SECOND (UINT64CONST(1) << 32)

typedef enum McdcEventKind
{
	MCDC_EVENT_INSERT,
	MCDC_EVENT_UPDATE,
	MCDC_EVENT_REPLACE,
	MCDC_EVENT_DELETE,
	MCDC_EVENT_DROP,
	MCDC_EVENT_RENAME,
	MCDC_EVENT_DROP_DATABASE,
	MCDC_EVENT_INVALIDATE,
	MCDC_EVENT_OTHER
} McdcEventKind;

/* A parsed change event.  Its pointers are NULL for the parts that are absent. */
typedef struct McdcEvent
{
	McdcDoc document;
	McdcEventKind kind;
	McdcDoc token;
	McdcClusterTime time;
	int64 millis; /* since 1970; only whole seconds before MongoDB 6.0 */
	bool in_transaction;
	const char *database;
	const char *collection;
	const char *new_database; /* of a rename; both or neither are set */
	const char *new_collection;
	McdcDoc key;		 /* "_id" and the shard key */
	McdcDoc before;		 /* the pre-image */
	McdcDoc after;		 /* the post-image, or the inserted or replacing document */
	McdcDoc description; /* the updateDescription */
	McdcDoc fragment;	 /* {fragment, of}, if the server has split the event */

	/*
	 * The changes of an update, as in "o.diff" of an oplog entry with "$v": 2; see
	 * document/update_diff.h.  If it is NULL, the changes are unknown.
	 */
	McdcDoc diff;
} McdcEvent;

/* Parses the change event "doc" into "event".  Raises an error if it is malformed. */
extern void mcdc_parse_event(McdcDoc doc, McdcEvent *event);

/* Returns whether "event" is an insert, update, replace or delete. */
static inline bool
mcdc_event_is_write(const McdcEvent *event)
{
	return event->kind <= MCDC_EVENT_DELETE;
}

/*
 * Returns the cluster time in the resume token "token", or 0 if that is NULL or
 * malformed.  A token is a document with the hex string "_data" and, for some key
 * types, "_typeBits".
 */
extern McdcClusterTime mcdc_get_token_time(McdcDoc token);

/* Returns "_data" of the valid "token".  These strings sort in the order of events. */
extern const char *mcdc_get_token_data(McdcDoc token);

/* Returns the first cluster time in the second that contains the Unix time "millis". */
extern McdcClusterTime mcdc_time_from_millis(int64 millis);

/* Returns the cluster time "time" as milliseconds since 1970. */
static inline int64
mcdc_time_to_millis(McdcClusterTime time)
{
	return (int64) (time >> 32) * 1000;
}

#define MCDC_UNIX_EPOCH ((UNIX_EPOCH_JDATE - POSTGRES_EPOCH_JDATE) * USECS_PER_DAY)

/* Returns the timestamp for "millis", which counts milliseconds since 1970. */
static inline TimestampTz
mcdc_unix_millis_to_timestamp(int64 millis)
{
	return millis * 1000 + MCDC_UNIX_EPOCH;
}

#endif /* MCDC_CHANGE_EVENT_H */
