/*
 * drop_classifier.c
 *		Distinguishes the drop of a collection from the drop of one shard's copy.
 *
 * On a sharded cluster, a drop event does not prove that the documents were removed:
 *
 * - Before MongoDB 8.0, movePrimary clones each unsharded collection under a new UUID,
 *   without insert events, and reports the removal of the original as a drop.
 * - Before MongoDB 7.0, each shard reports the drop or rename of a sharded collection,
 *   and the other shards' events can come in between.
 * - A rename that replaces a sharded collection is reported as a rename by one
 *   shard and as a drop by the others, in any order.
 *
 * From MongoDB 6.0, an expanded change stream reports each creation of a collection.
 * This module assumes that the collection was dropped, and replays the later DDL events
 * of the namespace.  The assumption is refuted if a collection exists that none of
 * those events created.
 */
#include "postgres.h"

#include "utils/uuid.h"

#include "inbound/stream/drop_classifier.h"
#include "inbound/stream/stream_scope.h"

static const char *const ddl_operation_types[] = {
	"create", "drop", "rename", "shardCollection", "invalidate", NULL};

typedef struct DdlReplay
{
	const McdcCapturedCollection *captured;
	McdcClusterTime drop_time;
	pg_uuid_t listed_uuid;	/* of the collection that exists now; zero if not listed */
	pg_uuid_t created_uuid; /* of the collection that was created last */
	bool exists;			/* according to the events replayed so far */
	bool was_recreated;
	bool matches_listed_uuid; /* an event refers to the collection that exists now */
	McdcDropOutcome outcome;  /* MCDC_DROP_CONFIRMED until refuted */
} DdlReplay;

/* Returns the UUID at "path" in "document", or zeros if there is none. */
static pg_uuid_t
get_uuid(McdcDoc document, const char *path)
{
	pg_uuid_t uuid = {};
	bson_iter_t iter;

	if (mcdc_doc_find(document, path, &iter) && BSON_ITER_HOLDS_BINARY(&iter))
	{
		const bson_value_t *value = bson_iter_value(&iter);

		if (value->value.v_binary.data_len == UUID_LEN)
			memcpy(uuid.data, value->value.v_binary.data, UUID_LEN);
	}
	return uuid;
}

static bool
uuids_are_equal(pg_uuid_t a, pg_uuid_t b)
{
	return memcmp(a.data, b.data, UUID_LEN) == 0;
}

static void
replay_ddl_event(const McdcEvent *event, void *arg)
{
	DdlReplay *replay = arg;
	bool is_source =
		mcdc_collection_has_name(replay->captured, event->database, event->collection);
	bool is_rename_target = mcdc_collection_has_name(
		replay->captured, event->new_database, event->new_collection);
	pg_uuid_t uuid = get_uuid(event->document, "collectionUUID");
	const char *operation = mcdc_doc_get_string(event->document, "operationType");

	if (replay->outcome != MCDC_DROP_CONFIRMED || (!is_source && !is_rename_target))
		return;
	if (is_rename_target || (operation != NULL && strcmp(operation, "create") == 0))
	{
		replay->exists = replay->was_recreated = true;
		replay->created_uuid = uuid;
		replay->matches_listed_uuid |=
			uuids_are_equal(uuid, replay->listed_uuid) ||
			uuids_are_equal(replay->listed_uuid, (pg_uuid_t){});
	}
	else if (event->kind == MCDC_EVENT_OTHER)
	{
		/* shardCollection: the collection existed, but its origin is unknown. */
		if (!replay->exists)
			replay->outcome = MCDC_DROP_AMBIGUOUS;
	}
	else if (event->time <= replay->drop_time)
	{
		/* mongos can still list a collection whose drop is in progress. */
		replay->matches_listed_uuid |= uuids_are_equal(uuid, replay->listed_uuid);
	}
	else if (!replay->was_recreated)
		replay->outcome = MCDC_DROP_SPURIOUS;
	else if (uuids_are_equal(uuid, replay->created_uuid))
		replay->exists = false;
	else
	{
		/* The create event may have been that of a second movePrimary. */
		replay->outcome = MCDC_DROP_AMBIGUOUS;
	}
}

McdcDropOutcome
mcdc_classify_drop(McdcCaptureContext *capture, const McdcCapturedCollection *captured,
				   McdcClusterTime drop_time)
{
	DdlReplay replay = {
		.captured = captured, .drop_time = drop_time, .outcome = MCDC_DROP_CONFIRMED};
	McdcStreamOptions options = {.database = captured->database,
								 .collection = captured->collection,
								 .show_expanded_events = true};
	const McdcCollection *listed;

	if (!capture->is_sharded)
		return MCDC_DROP_CONFIRMED;

	/* List first, so that the replay includes the creation of the listed collection. */
	listed = mcdc_find_collection(capture->connection, captured->database,
								  captured->collection);
	if (listed != NULL && strcmp(listed->type, "collection") != 0)
		listed = NULL;

	/*
	 * A mirror needs only the final state: mcdc_start_capture() deletes none of its
	 * rows while the collection is absent.  This saves dropDatabase one replay per
	 * collection.
	 */
	if (listed == NULL && !captured->target->config.mode->append_only)
		return MCDC_DROP_CONFIRMED;
	if (mcdc_get_topology(capture->connection)->wire_version < MCDC_WIRE_6_0)
		return MCDC_DROP_AMBIGUOUS;

	replay.listed_uuid = get_uuid(listed ? listed->info : NULL, "info.uuid");
	options.match = mcdc_query_operation_types(ddl_operation_types);
	if (!mcdc_read_events(capture->connection, &options,
						  &(McdcResumePosition){.time = drop_time}, 0,
						  capture->batch_size, replay_ddl_event, &replay))
		return MCDC_DROP_AMBIGUOUS;
	if (replay.outcome == MCDC_DROP_CONFIRMED && listed != NULL &&
		!replay.matches_listed_uuid)
		return replay.was_recreated ? MCDC_DROP_AMBIGUOUS : MCDC_DROP_SPURIOUS;
	return replay.outcome;
}
