/*
 * lease_acquisition.c
 *		Decides whether this cluster may take the leases of a sync, and takes them.
 *
 * A cluster may take a lease if it is its own or has expired, and if its history
 * contains the lease's WAL position.  The WAL itself proves that only until it is
 * recycled, so the catalog also gets the position's checksum, after each write.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/subtransaction.h"
#include "client/read/cursor.h"
#include "client/write/logical_session.h"
#include "outbound/lease_acquisition.h"
#include "outbound/wal/wal_reader.h"
#include "sync/catalog/sync_leases.h"

/* Returns the document of "lease", with two computed fields, or NULL. */
static McdcDoc
fetch_lease_document(const McdcLease *lease)
{
	const McdcWriteTarget *target = lease->lease_collection;
	McdcCursor *cursor = mcdc_cursor_run(
		target->connection, NameStr(target->database),
		MCDC_BSON("aggregate", BCON_UTF8(target->collection), "cursor", "{", "}",
				  "pipeline", "[", "{", "$match", "{", "_id",
				  BCON_UTF8(lease->collection.collection), "}", "}", "{", "$addFields",
				  "{", "expiry_ms", "{", "$toLong", "$expires_at", "}", "is_expired",
				  "{", "$lte", "[", "$expires_at", "$$NOW", "]", "}", "}", "}", "]"));
	McdcDoc doc = mcdc_cursor_next(cursor);

	if (doc != NULL)
		doc = memcpy(
			MemoryContextAlloc(GetMemoryChunkContext(unconstify(McdcLease *, lease)),
							   mcdc_doc_size(doc)),
			doc, mcdc_doc_size(doc));
	mcdc_cursor_close(cursor);
	return doc;
}

static uint64
get_previous_value(const McdcLease *lease, const char *path)
{
	return (uint64) mcdc_doc_get_int64(lease->previous_doc, path);
}

static McdcLeaseProgress
get_previous_progress(const McdcLease *lease)
{
	return (McdcLeaseProgress){{get_previous_value(lease, "wal_lsn"),
								get_previous_value(lease, "wal_checksum")},
							   get_previous_value(lease, "applied_lsn")};
}

/* Returns whether the owner is the same table, in this cluster or a physical copy. */
static bool
has_same_origin(const McdcLease *lease, const McdcDatabaseIdentity *identity)
{
	return get_previous_value(lease, "owner.system_identifier") ==
			   identity->system_identifier &&
		   get_previous_value(lease, "owner.database") == identity->database_id &&
		   get_previous_value(lease, "owner.table") == lease->table_id;
}

static bool
has_same_timeline(const McdcLease *lease, const McdcDatabaseIdentity *identity)
{
	return has_same_origin(lease, identity) &&
		   get_previous_value(lease, "owner.timeline") == identity->timeline;
}

static bool
is_own_lease(const McdcLease *lease, const McdcDatabaseIdentity *identity)
{
	return has_same_timeline(lease, identity) &&
		   get_previous_value(lease, "owner.location") == identity->location_hash;
}

static bool
history_contains_position(const McdcLease *lease, const McdcSyncLeaseRow *row)
{
	McdcWalPosition position = get_previous_progress(lease).position;

	return (row->checksum != 0 && row->checksum == position.checksum) ||
		   mcdc_wal_contains(position);
}

/*
 * Returns whether the last run of the sync in this database wrote the position of
 * "lease", whose WAL has since been removed.  The invalidation of a slot terminates the
 * worker, which may not have committed the checksum yet.
 */
static bool
is_own_removed_position(const McdcLease *lease, const McdcSyncLeaseRow *row,
						const McdcDatabaseIdentity *identity)
{
	McdcDoc session_ids = mcdc_doc_get_document(lease->previous_doc, "sessions");

	return is_own_lease(lease, identity) && session_ids != NULL &&
		   row->session_ids != NULL &&
		   mcdc_doc_size(session_ids) == mcdc_doc_size(row->session_ids) &&
		   memcmp(session_ids, row->session_ids, mcdc_doc_size(session_ids)) == 0 &&
		   mcdc_wal_was_removed(get_previous_progress(lease).position.lsn);
}

static const char *
get_owner_address(const McdcLease *lease)
{
	const char *address = mcdc_doc_get_string(lease->previous_doc, "owner.address");

	return address && pg_verifymbstr(address, (int) strlen(address), true) ? address :
																			 "unknown";
}

void
mcdc_report_denied_lease(const McdcLeaseSet *set)
{
	const McdcLease *lease = set->denied_lease;

	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg(
			"sync \"%s\" cannot take the lease on collection \"%s.%s\" from server %s",
			set->sync->name, NameStr(lease->collection.database),
			lease->collection.collection, get_owner_address(lease)),
		errdetail_internal("%s", set->denial_reason),
		errhint("If this database is a copy, drop or pause the sync here. To overwrite "
				"the collection with this database's rows, stop any other sync to it "
				"and run SELECT mongo_cdc.resync(%s).",
				quote_literal_cstr(set->sync->name)));
}

/* Returns why only resync() can give "lease" to this database, or NULL. */
static const char *
get_denial_reason(const McdcLease *lease, const McdcSyncLeaseRow *row,
				  const McdcDatabaseIdentity *identity, bool slot_is_lost)
{
	if (row->takeover_identity == mcdc_hash_database_identity(identity))
		return NULL;
	if (row->was_in_use)
		return "Another sync has held the lease while this one was running.";
	if (lease->previous_doc == NULL)
		return NULL;
	if (!history_contains_position(lease, row) &&
		!(slot_is_lost && is_own_removed_position(lease, row, identity)))
		return psprintf(
			"The collection has changes up to WAL position %X/%X, which is not "
			"in the history of this database.",
			LSN_FORMAT_ARGS(get_previous_value(lease, "wal_lsn")));

	/* A promoted standby has a new timeline, and a server that moved has its slot. */
	if (slot_is_lost && has_same_timeline(lease, identity) &&
		!is_own_lease(lease, identity))
		return "This cluster was started from a base backup of that server.";
	return NULL;
}

/*
 * The session ids in the catalog of a copy are those of the original.  They are
 * deleted, so that they prove no ownership later, and drop_sync() does not kill them.
 */
static McdcLeaseAvailability
deny_lease(McdcLeaseSet *set, const McdcLease *lease, const char *reason,
		   bool is_in_use)
{
	mcdc_catalog_set_lease_denied(lease->table_id, is_in_use);
	set->denied_lease = lease;
	set->denial_reason = MemoryContextStrdup(GetMemoryChunkContext(set), reason);
	return MCDC_LEASE_DENIED;
}

static McdcLeaseAvailability
check_lease(McdcLeaseSet *set, McdcLease *lease, const McdcDatabaseIdentity *identity,
			bool slot_is_lost)
{
	McdcSyncLeaseRow row = mcdc_catalog_get_lease(lease->table_id);
	uint64 earlier_expiry_ms = get_previous_value(lease, "expiry_ms");
	uint64 earlier_token = get_previous_value(lease, "token");
	bool is_first_check = lease->previous_doc == NULL;
	const char *denial_reason;

	lease->previous_doc = fetch_lease_document(lease);
	denial_reason = get_denial_reason(lease, &row, identity, slot_is_lost);
	if (denial_reason != NULL)
		return deny_lease(set, lease, denial_reason, false);

	/* Without the slot, this can be a copy that has the address of the original. */
	if (lease->previous_doc == NULL ||
		mcdc_doc_get_bool(lease->previous_doc, "is_expired") ||
		(is_own_lease(lease, identity) && !slot_is_lost))
		return MCDC_LEASE_AVAILABLE;
	if (is_first_check ||
		(get_previous_value(lease, "expiry_ms") <= earlier_expiry_ms &&
		 get_previous_value(lease, "token") == earlier_token))
		return MCDC_LEASE_UNEXPIRED;

	/* Otherwise a copy would take over as soon as the original is stopped. */
	return deny_lease(set, lease, "Another sync is renewing the lease.", true);
}

McdcLeaseAvailability
mcdc_check_leases(McdcLeaseSet *set, bool slot_is_lost)
{
	McdcDatabaseIdentity identity = mcdc_get_database_identity();
	McdcLeaseAvailability result = MCDC_LEASE_AVAILABLE;
	ListCell *cell;

	foreach(cell, set->leases)
	{
		McdcLeaseAvailability availability =
			check_lease(set, lfirst(cell), &identity, slot_is_lost);

		result = Max(result, availability);
	}
	return result;
}

/* Returns the progress with which this cluster starts to hold "lease". */
static McdcLeaseProgress
choose_initial_progress(const McdcLease *lease, const McdcDatabaseIdentity *identity,
						bool slot_is_lost)
{
	McdcSyncLeaseRow row = mcdc_catalog_get_lease(lease->table_id);
	McdcLeaseProgress progress = get_previous_progress(lease);
	bool continues = !slot_is_lost && has_same_origin(lease, identity) &&
					 history_contains_position(lease, &row);

	/* A new position excludes the previous owner, even if nothing is written. */
	if (!continues || !is_own_lease(lease, identity))
		progress.position = mcdc_get_wal_position(mcdc_flush_wal());
	if (!continues)
		progress.applied_lsn = InvalidXLogRecPtr;
	return progress;
}

/* Returns a filter for the document of "lease", unless it was renewed since the check.
 */
static bson_t *
build_unchanged_filter(const McdcLease *lease)
{
	bson_t *filter = MCDC_BSON("_id", BCON_UTF8(lease->collection.collection));

	if (lease->previous_doc == NULL)
	{
		BCON_APPEND(filter, "token", "{", "$exists", BCON_BOOL(false), "}");
		return filter;
	}
	BCON_APPEND(filter, "token", BCON_INT64((int64) get_previous_value(lease, "token")),
				"wal_lsn", BCON_INT64((int64) get_previous_value(lease, "wal_lsn")),
				"applied_lsn",
				BCON_INT64((int64) get_previous_value(lease, "applied_lsn")),
				"expires_at", "{", "$lte",
				BCON_DATE_TIME((int64) get_previous_value(lease, "expiry_ms")), "}");
	return filter;
}

static bson_t *
build_owner_fields(const McdcLeaseSet *set, const McdcLease *lease,
				   const McdcDatabaseIdentity *identity, McdcDoc session_ids)
{
	bson_t *sessions = mcdc_bson_new();

	mcdc_bson_append_array(sessions, "$literal", session_ids);
	return MCDC_BSON(
		"owner", "{", "$literal", "{", "address", BCON_UTF8(identity->address), "sync",
		BCON_UTF8(set->sync->name), "system_identifier",
		BCON_INT64((int64) identity->system_identifier), "timeline",
		BCON_INT64(identity->timeline), "database", BCON_INT64(identity->database_id),
		"table", BCON_INT64(lease->table_id), "location",
		BCON_INT64((int64) identity->location_hash), "}", "}", "token",
		BCON_INT64(set->token), "sessions", BCON_DOCUMENT(sessions));
}

/*
 * The writes of previous owners may still be in flight, and their open transactions
 * would block ours.  A sharded cluster has the state of a session on each shard, which
 * is reached through the collection.
 */
static void
invalidate_previous_sessions(const McdcLeaseSet *set)
{
	const McdcLease *last_lease = NULL;
	ListCell *cell;

	foreach(cell, set->leases)
	{
		const McdcLease *lease = lfirst(cell);
		McdcDoc session_ids = mcdc_doc_get_document(lease->previous_doc, "sessions");

		if (session_ids == NULL ||
			(last_lease != NULL && !mcdc_get_topology(set->connection)->sharded &&
			 get_previous_value(lease, "token") ==
				 get_previous_value(last_lease, "token")))
			continue;
		mcdc_invalidate_sessions(&lease->collection, session_ids);
		last_lease = lease;
	}
}

void
mcdc_acquire_leases(McdcLeaseSet *set, McdcDoc session_ids, bool slot_is_lost)
{
	McdcDatabaseIdentity identity = mcdc_get_database_identity();
	McdcWriteOp *updates = palloc(sizeof(McdcWriteOp) * list_length(set->leases));
	ListCell *cell;

	invalidate_previous_sessions(set);
	foreach(cell, set->leases)
	{
		McdcLease *lease = lfirst(cell);

		lease->progress = choose_initial_progress(lease, &identity, slot_is_lost);
		updates[foreach_current_index(cell)] = mcdc_build_lease_update(
			set, lease, build_unchanged_filter(lease),
			build_owner_fields(set, lease, &identity, session_ids), &lease->progress);
		mcdc_catalog_set_lease_acquired(lease->table_id,
										lease->progress.position.checksum, session_ids);
	}
	mcdc_apply_lease_updates(set, updates, list_length(set->leases));
}

/* The identity is stored so that a backup does not inherit the permission. */
void
mcdc_allow_lease_takeover(const McdcSync *sync, int32 table_id)
{
	McdcDatabaseIdentity identity = mcdc_get_database_identity();

	mcdc_catalog_allow_lease_takeover(sync->id, table_id,
									  mcdc_hash_database_identity(&identity));
}

typedef struct KillSessionsArgs
{
	const McdcSync *sync;
	McdcDoc session_ids;
} KillSessionsArgs;

static void
send_kill_sessions(void *arg)
{
	const KillSessionsArgs *args = arg;
	const ForeignServer *server =
		GetForeignServerByName(args->sync->server_name, false);
	bson_t *command = mcdc_bson_new();

	mcdc_bson_append_array(command, "killSessions", args->session_ids);
	mcdc_send_without_waiting(mcdc_get_connection(server->serverid, args->sync->owner),
							  &(McdcCommandRequest){.database = "admin",
													.command = bson_get_data(command),
													.to_primary = true});
}

void
mcdc_abandon_lease(const McdcSync *sync, int32 table_id)
{
	KillSessionsArgs args = {sync, mcdc_catalog_delete_lease(table_id)};

	/* The server or the user mapping may be gone, which must not prevent a removal. */
	if (args.session_ids != NULL && sync->active)
		(void) mcdc_run_in_subtransaction(send_kill_sessions, &args);
}
