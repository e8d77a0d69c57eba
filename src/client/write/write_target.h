/*
 * write_target.h
 *		A collection that receives writes: its sink options and its metadata.
 */
#ifndef MCDC_WRITE_TARGET_H
#define MCDC_WRITE_TARGET_H

#include "base/retry.h"
#include "base/temp_encryption.h"
#include "client/read/cursor.h"
#include "client/read/index.h"

/* The properties of a collection that determine how its writes are made and undone. */
typedef struct McdcCollectionTraits
{
	uint64 uuid_hash; /* see mcdc_hash_collection_uuid() */
	bool is_known;	  /* MongoDB has reported them, or that the collection is missing */
	bool is_capped;
	bool is_time_series;
	bool has_collation;
	bool is_irreversible;	/* this version of MongoDB cannot delete single documents */
	const char *meta_field; /* of a time series, or NULL */
} McdcCollectionTraits;

typedef struct McdcWriteTarget
{
	McdcConnection *connection;
	NameData database;
	char collection[256];
	Oid table_id; /* all writes through one table use the same key fields */

	int max_rows;
	int interval_ms;
	int parallelism;
	bool parallelism_is_set; /* by the user */
	McdcRetryState retry;
	McdcCollectionTraits traits; /* set only for writes with a durable undo log */

	/* The writes then have clear values that no file or message may contain. */
	bool has_hashed_fields;
	McdcEncryptionKey undo_log_key; /* set if "has_hashed_fields" is true */

	/* Formats a key for an error message. */
	char *(*format_key)(const bson_value_t *key);
} McdcWriteTarget;

/*
 * Returns a target for "collection" in "database" on "connection", with the sink
 * options in "options".  This does not contact MongoDB.  The result can be copied by
 * value.
 */
extern McdcWriteTarget mcdc_make_write_target(McdcConnection *connection,
											  const char *database,
											  const char *collection,
											  const McdcOptions *options);

/*
 * Returns whether "target" is "collection" in "database".  NULL matches any collection.
 */
extern bool mcdc_write_target_matches(const McdcWriteTarget *target,
									  const char *database, const char *collection);

/* Returns whether "a" and "b" have the same database and collection. */
extern bool mcdc_is_same_collection(const McdcWriteTarget *a, const McdcWriteTarget *b);

/*
 * Creates the collection of "target" unless it exists.  Returns true if it was missing.
 */
extern bool mcdc_create_collection_if_missing(const McdcWriteTarget *target);

/*
 * Returns the dotted paths of the shard key of "target", or NIL if it has none or the
 * user may not read it.
 */
extern List *mcdc_fetch_shard_key(const McdcWriteTarget *target);

/*
 * Returns the McdcIndexes of the unique indexes of "target".  The index on "_id" is
 * included only if it has a collation and "include_collated_id" is true.
 */
extern List *mcdc_fetch_unique_indexes(const McdcWriteTarget *target,
									   bool include_collated_id);

/* Returns the traits of the collection of "target".  A failure is not an error. */
extern McdcCollectionTraits mcdc_fetch_collection_traits(const McdcWriteTarget *target);

/*
 * Returns a cursor over the documents of "target" that match "filter", at most "limit"
 * unless that is 0.  It reads from the primary of "connection", in the session's
 * transaction if there is one.
 */
extern McdcCursor *mcdc_find_in_target(McdcConnection *connection,
									   const McdcWriteTarget *target, McdcDoc filter,
									   int limit);

/*
 * Returns whether reordering writes to different keys of "target" could change the
 * result.
 */
extern bool mcdc_write_order_matters(const McdcWriteTarget *target);

/* Returns whether the collection of "target" has no documents. */
extern bool mcdc_write_target_is_empty(const McdcWriteTarget *target);

/*
 * Checks that "target" has an index that starts with one of the dotted paths "fields".
 * If not, creates a unique index on them if the collection is empty, and otherwise
 * warns.
 */
extern void mcdc_ensure_key_index(const McdcWriteTarget *target, List *fields);

#endif /* MCDC_WRITE_TARGET_H */
