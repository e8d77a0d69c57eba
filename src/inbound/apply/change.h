/*
 * change.h
 *		A change to the row of one document, and maps and backlogs of such changes.
 */
#ifndef MCDC_CHANGE_H
#define MCDC_CHANGE_H

#include "client/stream/change_event.h"
#include "inbound/target/target.h"

typedef enum McdcChangeKind
{
	MCDC_CHANGE_UPSERT,			/* "doc" is the complete document */
	MCDC_CHANGE_PARTIAL_UPDATE, /* "doc" has _id, and "diffs" has the changes */
	MCDC_CHANGE_DELETE,			/* "doc" is the document's last version, or NULL */
	MCDC_CHANGE_REFETCH /* the document must be read; "doc" is a fallback, or NULL */
} McdcChangeKind;

/* The rows that a key must have.  A change that finds others becomes a refetch. */
typedef enum McdcRowPrecondition
{
	MCDC_EXPECT_ANY_ROWS,
	MCDC_EXPECT_NO_ROW,
	MCDC_EXPECT_ONE_ROW
} McdcRowPrecondition;

/* Serialized changes store these numbers. */
typedef enum McdcRowKind
{
	MCDC_ROW_INSERTED,
	MCDC_ROW_UPDATED,
	MCDC_ROW_BEFORE_UPDATE,
	MCDC_ROW_DELETED
} McdcRowKind;

/* The value of a row_kind column for each McdcRowKind. */
extern const char *const mcdc_row_kind_names[];

/* Returns the row kind of "event", which is an insert, update, replace or delete. */
static inline McdcRowKind
mcdc_get_event_row_kind(const McdcEvent *event)
{
	if (event->kind == MCDC_EVENT_INSERT)
		return MCDC_ROW_INSERTED;
	return event->kind == MCDC_EVENT_DELETE ? MCDC_ROW_DELETED : MCDC_ROW_UPDATED;
}

typedef struct McdcChange
{
	McdcChangeKind kind;
	McdcRowKind row_kind;
	bson_value_t id; /* may point into "doc" */
	McdcDoc doc;
	List *duplicates;	 /* McdcDocs with the same _id on other shards */
	bool may_be_deleted; /* if a refetch finds no document, the row is deleted */

	/* The diffs (update_diff.h) of a partial update, from oldest to newest. */
	List *diffs;
	McdcRowPrecondition precondition; /* of an upsert */

	/* The times of the change event; both are 0 for a document of a snapshot. */
	McdcClusterTime cluster_time;
	int64 event_millis;

	McdcDoc pre_image; /* private to changelog.c */
} McdcChange;

/* Returns true if "change" can insert a row. */
static inline bool
mcdc_change_has_complete_document(const McdcChange *change)
{
	return change->doc != NULL && change->kind != MCDC_CHANGE_PARTIAL_UPDATE;
}

/* Returns the _id of "doc".  Raises an error if "doc" is NULL or has no _id. */
extern bson_value_t mcdc_require_document_id(McdcDoc doc);

/*
 * Returns a byte string for "id", allocated in the current memory context.  Values that
 * MongoDB considers equal have equal strings.
 */
extern bytea *mcdc_serialize_id(const bson_value_t *id);

/* Returns the SHA-256 hash of "id" as bytea.  An _id can be too long for an index. */
extern Datum mcdc_compute_id_digest(const bson_value_t *id);

/* A hash table from a captured collection and an _id to an McdcChange. */
typedef struct change_map_hash McdcChangeMap;

/* Returns an empty map for "expected_count" entries, in the current memory context. */
extern McdcChangeMap *mcdc_change_map_create(int expected_count);

/* Returns the change in "map" for the document "id" of "captured", or NULL. */
extern McdcChange *mcdc_change_map_find(McdcChangeMap *map,
										const McdcCapturedCollection *captured,
										const bson_value_t *id);

/*
 * Finds or adds the entry in "map" for the document "id" of "captured".  Returns the
 * address of its change, which is NULL in a new entry.  The address is valid until the
 * next call.
 */
extern McdcChange **mcdc_change_map_enter(McdcChangeMap *map,
										  const McdcCapturedCollection *captured,
										  const bson_value_t *id);

/*
 * Returns the McdcChanges "changes" of "captured" as one document, for the backlog or
 * the dead-letter table.  In a mirror each becomes an MCDC_CHANGE_REFETCH, because the
 * document may have changed again by the time that it is applied.
 */
extern McdcDoc mcdc_serialize_changes(McdcCapturedCollection *captured, List *changes);

/* Like mcdc_serialize_changes(), but keeps the document of "change" in any "target". */
extern McdcDoc mcdc_serialize_change_with_document(McdcTarget *target,
												   McdcChange *change);

/* Appends the McdcChanges in "serialized" to "changes", and returns the list. */
extern List *mcdc_deserialize_changes(McdcDoc serialized, List *changes);

/* Stores "changes" in the backlog of "captured", until its snapshot is complete. */
extern void mcdc_add_to_backlog(McdcCapturedCollection *captured, List *changes);

/*
 * Removes about one batch of the oldest changes from the backlog of "captured", and
 * returns them.  Returns NIL if the backlog is empty.
 */
extern List *mcdc_take_from_backlog(const McdcCapturedCollection *captured);

#endif /* MCDC_CHANGE_H */
