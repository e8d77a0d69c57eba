/*
 * lease.c
 *		Renews and releases the leases of an outbound sync.
 *
 * A lease is a document in the database of the collection, whose name is its "_id".
 * MongoDB's clock decides when it expires.  The expiry only tells other clusters when
 * they may try to take over.  A former owner is fenced in two other ways: each of its
 * transactions also updates the lease, if that still has its token, and the new owner
 * invalidates its sessions.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "client/write/bulk_writer.h"
#include "convert/json/json.h"
#include "outbound/lease.h"
#include "sync/catalog/sync_leases.h"
#include "sync/catalog/sync_tables.h"

#define LEASE_COLLECTION "_mongo_cdc_leases"
#define LEASE_DURATION_MS 10000
#define RENEWAL_INTERVAL_MS 3000

static McdcWriteTarget
make_target(const McdcLeaseSet *set, const char *database, const char *collection)
{
	McdcWriteTarget target = mcdc_make_write_target(
		set->connection, database, collection,
		mcdc_options_from_jsonb(NULL, set->sync->options, MCDC_ON_OUTBOUND));

	target.format_key = mcdc_format_value_for_message;
	return target;
}

static const McdcWriteTarget *
get_lease_collection(McdcLeaseSet *set, const char *database)
{
	McdcWriteTarget *target;
	ListCell *cell;

	foreach(cell, set->lease_collections)
	{
		if (mcdc_write_target_matches(lfirst(cell), database, NULL))
			return lfirst(cell);
	}
	target = palloc(sizeof(McdcWriteTarget));
	*target = make_target(set, database, LEASE_COLLECTION);
	set->lease_collections = lappend(set->lease_collections, target);
	return target;
}

McdcLeaseSet *
mcdc_create_lease_set(const McdcSync *sync)
{
	McdcLeaseSet *set = palloc0(sizeof(McdcLeaseSet));
	ListCell *cell;

	/* On a connection of its own, a renewal does not queue behind a large batch. */
	set->sync = sync;
	set->connection = mcdc_open_connection(sync->server_id, sync->owner);
	if (!pg_strong_random(&set->token, sizeof(set->token)))
		elog(ERROR, "could not generate a lease token");
	foreach(cell, mcdc_catalog_list_tables(sync->id, true))
	{
		const McdcSyncTableRow *row = lfirst(cell);
		McdcLease *lease = palloc(sizeof(McdcLease));

		*lease =
			(McdcLease){.table_id = row->id,
						.collection = make_target(set, row->database, row->collection),
						.lease_collection = get_lease_collection(set, row->database)};
		set->leases = lappend(set->leases, lease);
	}
	return set;
}

McdcLease *
mcdc_get_lease(const McdcLeaseSet *set, int32 table_id)
{
	ListCell *cell;

	foreach(cell, set->leases)
	{
		if (((McdcLease *) lfirst(cell))->table_id == table_id)
			return lfirst(cell);
	}
	elog(ERROR, "could not find the lease of table %d", table_id);
}

McdcWriteOp
mcdc_build_lease_update(const McdcLeaseSet *set, const McdcLease *lease,
						const bson_t *filter, bson_t *fields,
						const McdcLeaseProgress *progress)
{
	bool creates_lease = filter != NULL && lease->previous_doc == NULL;

	if (filter == NULL)
		filter = MCDC_BSON("_id", BCON_UTF8(lease->collection.collection), "token",
						   BCON_INT64(set->token));
	if (fields == NULL)
		fields = mcdc_bson_new();
	BCON_APPEND(fields, "expires_at", "{", "$add", "[", "$$NOW",
				BCON_INT32(LEASE_DURATION_MS), "]", "}");
	if (progress != NULL)
		BCON_APPEND(fields, "wal_lsn", BCON_INT64((int64) progress->position.lsn),
					"wal_checksum", BCON_INT64((int64) progress->position.checksum),
					"applied_lsn", BCON_INT64((int64) progress->applied_lsn));
	return (McdcWriteOp){
		.target = lease->lease_collection,
		.kind = MCDC_WRITE_UPDATE,
		.flags = MCDC_WRITE_HAS_PRECONDITION,
		.row_count = 1,
		.body = bson_get_data(MCDC_BSON("q", BCON_DOCUMENT(filter), "u", "[", "{",
										"$set", BCON_DOCUMENT(fields), "}", "]",
										"upsert", BCON_BOOL(creates_lease)))};
}

void
mcdc_report_lost_lease(const McdcLeaseSet *set)
{
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("sync \"%s\" has lost a lease", set->sync->name),
			errdetail("Its document in collection \"%s\" was changed or deleted.",
					  LEASE_COLLECTION));
}

void
mcdc_apply_lease_updates(McdcLeaseSet *set, const McdcWriteOp *updates, int count)
{
	const McdcWriteError *error;

	if (set->writer == NULL)
	{
		MemoryContext old_context = MemoryContextSwitchTo(GetMemoryChunkContext(set));

		set->writer = mcdc_bulk_create(set->connection, MCDC_BULK_STREAMING, 1);
		set->renewal_time = GetCurrentTimestamp();
		MemoryContextSwitchTo(old_context);
	}
	for (int i = 0; i < count; i++)
		(void) mcdc_bulk_add(set->writer, &updates[i]);
	if (mcdc_bulk_finish(set->writer))
		return;
	error = mcdc_bulk_get_error(set->writer);
	if (error->precondition_failed || error->cause->code == MCDC_DUPLICATE_KEY)
		mcdc_report_lost_lease(set);
	mcdc_raise_write_error(error);
}

void
mcdc_confirm_lease_progress(McdcLease *lease, McdcLeaseProgress progress)
{
	lease->progress = progress;
	mcdc_catalog_set_lease_checksum(lease->table_id, progress.position.checksum);
}

bool
mcdc_renew_leases(McdcLeaseSet *set, bool force)
{
	TimestampTz now = GetCurrentTimestamp();
	MemoryContext context;
	MemoryContext old_context;
	McdcWriteOp *updates;

	if (!force &&
		!TimestampDifferenceExceeds(set->renewal_time, now, RENEWAL_INTERVAL_MS))
		return false;
	context = AllocSetContextCreate(CurrentMemoryContext, "MongoDB lease renewal",
									ALLOCSET_DEFAULT_SIZES);
	old_context = MemoryContextSwitchTo(context);
	updates = palloc(sizeof(McdcWriteOp) * list_length(set->leases));
	for (int i = 0; i < list_length(set->leases); i++)
		updates[i] =
			mcdc_build_lease_update(set, list_nth(set->leases, i), NULL, NULL, NULL);
	mcdc_apply_lease_updates(set, updates, list_length(set->leases));
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
	set->renewal_time = GetCurrentTimestamp();
	return true;
}

void
mcdc_release_leases(McdcLeaseSet *set)
{
	ListCell *cell;

	if (set->renewal_time == 0)
		return;
	foreach(cell, set->lease_collections)
	{
		const McdcWriteTarget *target = lfirst(cell);
		bson_t *command =
			BCON_NEW("update", LEASE_COLLECTION, "updates", "[", "{", "q", "{", "token",
					 BCON_INT64(set->token), "}", "u", "{", "$set", "{", "expires_at",
					 BCON_DATE_TIME(0), "}", "}", "multi", BCON_BOOL(true), "}", "]");

		mcdc_send_without_waiting(
			set->connection,
			&(McdcCommandRequest){.database = NameStr(target->database),
								  .command = bson_get_data(command),
								  .to_primary = true});
		bson_destroy(command);
	}
}
