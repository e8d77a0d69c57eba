/*
 * replication_slot.c
 *		The replication slot of an outbound sync.
 *
 * Creating or dropping a slot cannot be rolled back.  So the catalog table sync_slots
 * assigns each slot to its sync, transactionally: the row is committed before the slot
 * is created, and an unassigned slot is dropped just before commit.  The name contains
 * the OID of the publication, but cannot be derived from it, because pg_upgrade keeps
 * slots and gives publications new OIDs.
 *
 * Another process can advance or re-create the slot while the sync does not hold it,
 * which would silently skip changes.  To detect that, the row has the slot's position
 * while the sync is not advancing it.  It cannot be kept current during streaming: each
 * update would be more WAL to confirm, and pg_upgrade requires a slot with none left.
 */
#include "postgres.h"

#include <signal.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_extension_d.h"
#include "catalog/pg_publication.h"
#include "miscadmin.h"
#include "replication/logical.h"
#include "replication/slot.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/wait_event.h"

#include "base/compat.h"
#include "outbound/wal/publication.h"
#include "outbound/wal/replication_slot.h"
#include "sync/catalog/sync_slots.h"
#include "sync/spi/spi_util.h"
#include "sync/worker_transaction.h"

#define CANCEL_INTERVAL_MS 1000

typedef struct DroppedPublication
{
	Oid id;
	const char *name;
} DroppedPublication;

static object_access_hook_type next_object_access_hook;

/* Whether sync_slots.confirmed_lsn is valid for the acquired slot. */
static bool slot_lsn_is_recorded;

/* State of the current transaction, including its aborted subtransactions. */
static bool cleanup_pending;
static List *dropped_publications;

void
mcdc_check_replication_prerequisites(bool needs_free_slot)
{
	if (wal_level < WAL_LEVEL_LOGICAL)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("sync to MongoDB requires wal_level = logical"),
			errhint(
				"Run ALTER SYSTEM SET wal_level = logical, and restart the server."));
	if (!superuser() && !has_rolreplication(GetUserId()))
	{
		const char *role_name = GetUserNameFromId(GetUserId(), false);

		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("role \"%s\" must have the REPLICATION attribute to sync to MongoDB",
				   role_name),
			errhint("ALTER ROLE %s REPLICATION", quote_identifier(role_name)));
	}
	if (needs_free_slot &&
		mcdc_spi_get_int64(
			mcdc_spi_query_row("SELECT count(*) FROM pg_replication_slots"), 0) >=
			max_replication_slots)
		ereport(
			ERROR, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			errmsg("sync to MongoDB requires a free replication slot"),
			errdetail("All %d replication slots are in use.", max_replication_slots),
			errhint("Raise max_replication_slots, or add the table to an existing sync "
					"by passing its name."));
}

/*
 * Locks the publication of "sync", and returns whether it exists.  This waits for a
 * transaction that is dropping it, which must not find the slot acquired or created
 * after it has dropped the slot.
 */
static bool
lock_publication(const McdcSync *sync)
{
	Oid publication_id = get_publication_oid(mcdc_get_publication_name(sync), true);

	if (!OidIsValid(publication_id))
		return false;
	LockDatabaseObject(PublicationRelationId, publication_id, 0, AccessShareLock);
	return SearchSysCacheExists1(PUBLICATIONOID, ObjectIdGetDatum(publication_id));
}

static void
acquire_slot(const char *slot_name)
{
	ReplicationSlotAcquire(slot_name, true, true);
	slot_lsn_is_recorded = false;
}

bool
mcdc_acquire_replication_slot(const McdcSync *sync)
{
	const McdcSyncSlotRow *row =
		lock_publication(sync) ? mcdc_catalog_get_valid_slot(sync->id) : NULL;

	if (row == NULL)
		return false;
	acquire_slot(row->slot_name);
	if (XLogRecPtrIsInvalid(row->confirmed_lsn))
		mcdc_catalog_set_slot_lsn(sync->id, MyReplicationSlot->data.confirmed_flush);
	else if (MyReplicationSlot->data.confirmed_flush > row->confirmed_lsn)
	{
		ReplicationSlotRelease();
		return false;
	}
	slot_lsn_is_recorded = true;
	return true;
}

void
mcdc_release_replication_slot(void)
{
	if (MyReplicationSlot != NULL)
		ReplicationSlotRelease();
}

/* Sets sync_slots.confirmed_lsn to "lsn" in a transaction of its own, durably. */
static void
store_slot_lsn(const McdcSync *sync, XLogRecPtr lsn)
{
	mcdc_begin_transaction();
	mcdc_catalog_set_slot_lsn(sync->id, lsn);
	mcdc_commit_transaction();
	XLogFlush(XactLastCommitEnd);
	slot_lsn_is_recorded = !XLogRecPtrIsInvalid(lsn);
}

void
mcdc_advance_replication_slot(const McdcSync *sync, XLogRecPtr lsn)
{
	/* A user's cast function could have used another slot, which replaces ours. */
	if (MyReplicationSlot == NULL)
		elog(ERROR, "replication slot of sync \"%s\" is not acquired", sync->name);
	if (lsn <= MyReplicationSlot->data.confirmed_flush)
		return;
	if (slot_lsn_is_recorded)
		store_slot_lsn(sync, InvalidXLogRecPtr);
	LogicalConfirmReceivedLocation(lsn);
	ReplicationSlotMarkDirty();
}

void
mcdc_record_replication_slot_lsn(const McdcSync *sync)
{
	if (MyReplicationSlot != NULL && !slot_lsn_is_recorded)
		store_slot_lsn(sync, MyReplicationSlot->data.confirmed_flush);
}

/*
 * The process that holds the slot may be waiting for one of our locks, and the deadlock
 * detector does not see a wait for a slot.  So it is canceled, not just waited for.
 */
void
mcdc_drop_replication_slot(const char *slot_name)
{
	ReplicationSlot *slot;

	while ((slot = SearchNamedReplicationSlot(slot_name, true)) != NULL)
	{
		pid_t active_pid;

		ConditionVariablePrepareToSleep(&slot->active_cv);
		SpinLockAcquire(&slot->mutex);
		active_pid = slot->active_pid;
		SpinLockRelease(&slot->mutex);
		if (active_pid == 0 || active_pid == MyProcPid)
			break;
		(void) kill(active_pid, SIGINT);
		(void) ConditionVariableTimedSleep(&slot->active_cv, CANCEL_INTERVAL_MS,
										   WAIT_EVENT_REPLICATION_SLOT_DROP);
	}
	ConditionVariableCancelSleep();
	if (slot != NULL)
		ReplicationSlotDrop(slot_name, false);
}

static char *
get_slot_name_prefix(void)
{
	return psprintf("mongo_cdc_%u_", MyDatabaseId);
}

/* Returns the names of this database's slots that have the form of a sync's slot. */
static List *
list_slot_names(void)
{
	const char *prefix = get_slot_name_prefix();
	size_t prefix_length = strlen(prefix);
	List *slot_names = NIL;

	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
	{
		const ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];
		const char *name = NameStr(slot->data.name);

		if (slot->in_use && slot->data.database == MyDatabaseId &&
			strncmp(name, prefix, prefix_length) == 0 &&
			name[prefix_length + strspn(name + prefix_length, "0123456789")] == '\0')
			slot_names = lappend(slot_names, pstrdup(name));
	}
	LWLockRelease(ReplicationSlotControlLock);
	return slot_names;
}

/* Drops the slots that no sync uses, or all of them if the extension was dropped. */
static void
drop_unassigned_slots(void)
{
	bool has_extension = OidIsValid(mcdc_get_syncs_relid());
	ListCell *cell;

	/* The script that updates a version 1.0 catalog drops them instead. */
	if (has_extension && !mcdc_catalog_has_sync_slots())
		return;

	/* Two processes that drop the same slot would cancel each other. */
	LockDatabaseObject(PublicationRelationId, InvalidOid, 0, ExclusiveLock);
	foreach(cell, list_slot_names())
	{
		if (!has_extension || !mcdc_catalog_slot_is_assigned(lfirst(cell)))
			mcdc_drop_replication_slot(lfirst(cell));
	}
	UnlockDatabaseObject(PublicationRelationId, InvalidOid, 0, ExclusiveLock);
}

char *
mcdc_assign_replication_slot_name(const McdcSync *sync)
{
	Oid suffix = get_publication_oid(mcdc_get_publication_name(sync), false);
	char *slot_name;

	/* After pg_upgrade, another sync's slot can have this publication's OID. */
	do
		slot_name = psprintf("%s%u", get_slot_name_prefix(), suffix++);
	while (!mcdc_catalog_assign_slot(sync->id, slot_name));
	return slot_name;
}

void
mcdc_create_replication_slot(const McdcSync *sync, const char *slot_name)
{
	/* The error is transient: the next attempt creates a new publication. */
	if (!lock_publication(sync))
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("publication \"%s\" was dropped concurrently",
					   mcdc_get_publication_name(sync)));
	drop_unassigned_slots();
	mcdc_drop_replication_slot(slot_name);
	mcdc_spi_query("SELECT pg_create_logical_replication_slot($1, 'pgoutput')",
				   slot_name);
	acquire_slot(slot_name);
}

bool
mcdc_copy_replication_slot(const McdcSync *sync, const char *copy_name)
{
	const McdcSyncSlotRow *row = mcdc_catalog_get_valid_slot(sync->id);

	if (row == NULL)
		return false;
	mcdc_spi_query("SELECT pg_copy_logical_replication_slot($1, $2, true)",
				   row->slot_name, copy_name);
	acquire_slot(copy_name);
	return true;
}

void
mcdc_drop_replication_slot_at_commit(const McdcSync *sync)
{
	mcdc_catalog_unassign_slot(mcdc_get_publication_name(sync));
	cleanup_pending = true;
}

/* If the commit fails after this, the sync finds its slot missing and copies again. */
static void
drop_slots_before_commit(XactEvent event, void *arg)
{
	List *publications = dropped_publications;
	bool must_drop = cleanup_pending && (event == XACT_EVENT_PRE_COMMIT ||
										 event == XACT_EVENT_PRE_PREPARE);
	ListCell *cell;

	cleanup_pending = false;
	dropped_publications = NIL;
	if (!must_drop)
		return;

	PushActiveSnapshot(GetTransactionSnapshot());
	foreach(cell, publications)
	{
		const DroppedPublication *publication = lfirst(cell);

		if (mcdc_catalog_has_sync_slots() &&
			!SearchSysCacheExists1(PUBLICATIONOID, ObjectIdGetDatum(publication->id)))
			mcdc_catalog_unassign_slot(publication->name);
	}
	drop_unassigned_slots();
	PopActiveSnapshot();
}

static void
track_dropped_object(ObjectAccessType access, Oid class_id, Oid object_id, int sub_id,
					 void *arg)
{
	if (access == OAT_DROP && class_id == PublicationRelationId)
	{
		MemoryContext old_context = MemoryContextSwitchTo(TopTransactionContext);
		DroppedPublication *publication = palloc(sizeof(DroppedPublication));

		*publication =
			(DroppedPublication){object_id, get_publication_name(object_id, false)};
		dropped_publications = lappend(dropped_publications, publication);
		MemoryContextSwitchTo(old_context);
	}
	cleanup_pending |= access == OAT_DROP && (class_id == PublicationRelationId ||
											  class_id == ExtensionRelationId);
	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class_id, object_id, sub_id, arg);
}

void
mcdc_init_replication_slot_cleanup(void)
{
	next_object_access_hook = object_access_hook;
	object_access_hook = track_dropped_object;
	RegisterXactCallback(drop_slots_before_commit, NULL);
}
