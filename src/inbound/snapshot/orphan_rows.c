/*
 * orphan_rows.c
 *		Finds and deletes the rows whose keys a snapshot did not return.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "inbound/apply/apply.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/snapshot/orphan_rows.h"
#include "inbound/target/mismatch_counts.h"
#include "sync/catalog/snapshot_state.h"
#include "sync/row_diff.h"

typedef struct OrphanScan
{
	McdcTarget *target;
	List *collections;
	McdcTargetWriter *writer;
	const McdcColumnMapping *mapping;
	const McdcColumn
		*soft_delete_column;   /* rows with "-D" in it are skipped; or NULL */
	HTAB *excluded_namespaces; /* digests of the target's other collections */
	McdcRowDiff *diff;
} OrphanScan;

void
mcdc_record_snapshot_keys(const McdcCapturedCollection *captured, List *changes)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(captured->target);
	StringInfoData digests;
	ListCell *cell;

	initStringInfo(&digests);
	digests.len = VARHDRSZ;
	foreach(cell, changes)
	{
		const McdcChange *change = lfirst(cell);
		Datum key[MCDC_MAX_KEY_COLUMNS];
		McdcKeyDigest digest;

		if (!mcdc_build_row_key(captured, mapping, &change->id, key))
			continue;
		digest = mcdc_compute_key_digest(mapping->key_columns, mapping->key_count, key);
		appendBinaryStringInfo(&digests, (const char *) &digest, sizeof(digest));
	}
	SET_VARSIZE(digests.data, digests.len);
	mcdc_catalog_append_snapshot_keys(captured->id, (bytea *) digests.data);
}

/* Moves the snapshot key set of "captured" to the diff, as keys not to be reported. */
static void
consume_snapshot_keys(OrphanScan *scan, const McdcCapturedCollection *captured)
{
	int64 position = 0;
	bytea *digests;

	while ((digests = mcdc_catalog_read_snapshot_keys(captured->id, &position)) != NULL)
	{
		for (size_t offset = VARHDRSZ; offset < VARSIZE(digests);
			 offset += sizeof(McdcKeyDigest))
		{
			McdcKeyDigest digest;

			memcpy(&digest, (char *) digests + offset, sizeof(digest));
			mcdc_row_diff_add(scan->diff, MCDC_SIDE_IN_FLIGHT, digest, 0, NULL, 0);
		}
		pfree(digests);
	}
	mcdc_catalog_delete_snapshot_keys(captured->id);
}

/* "values" and "nulls" hold the key columns, tableoid, ctid and the row kind. */
static void
add_target_row(const Datum *values, const bool *nulls, void *arg)
{
	OrphanScan *scan = arg;
	const McdcColumnMapping *mapping = scan->mapping;
	int key_count = mapping->key_count;
	McdcStoredRow stored = {DatumGetObjectId(values[key_count]),
							*(ItemPointer) DatumGetPointer(values[key_count + 1])};
	McdcKeyDigest digest = {};

	if (scan->soft_delete_column != NULL &&
		mcdc_row_kind_is_delete(scan->soft_delete_column, values[key_count + 2],
								nulls[key_count + 2]))
		return;
	if (memchr(nulls, true, key_count) == NULL)
	{
		digest = mcdc_compute_key_digest(mapping->key_columns, key_count - 1, values);
		if (hash_search(scan->excluded_namespaces, &digest, HASH_FIND, NULL) != NULL)
			return;
		digest = mcdc_compute_key_digest(mapping->key_columns, key_count, values);
	}
	mcdc_row_diff_add(scan->diff, MCDC_SIDE_TARGET, digest, 0, &stored,
					  offsetof(McdcStoredRow, row));
}

/* "label" is the row's location, as add_target_row() stored it. */
static void
delete_orphan_row(McdcRowDifference difference, const char *label, int label_size,
				  void *arg)
{
	OrphanScan *scan = arg;
	MemoryContext old_context =
		MemoryContextSwitchTo(mcdc_writer_begin_key(scan->writer));
	McdcStoredRow stored = {};

	memcpy(&stored, label, label_size);
	mcdc_apply_row_delete(scan->target, scan->writer, &stored, 0);
	MemoryContextSwitchTo(old_context);
}

static void
scan_for_orphans(McdcTargetWriter *writer, void *arg)
{
	OrphanScan *scan = arg;
	McdcTarget *target = scan->target;
	const McdcColumnMapping *mapping = mcdc_writer_get_mapping(writer);
	ListCell *cell;

	scan->writer = writer;
	scan->mapping = mapping;
	scan->diff = mcdc_row_diff_create();
	scan->excluded_namespaces =
		hash_create("excluded namespaces", 16,
					&(HASHCTL){.keysize = sizeof(McdcKeyDigest),
							   .entrysize = sizeof(McdcKeyDigest),
							   .hcxt = CurrentMemoryContext},
					HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);

	/*
	 * The leader may be adding collections concurrently.  Reload them after the
	 * writer's snapshot was taken, so that every visible row has its collection.
	 */
	foreach(cell, mcdc_load_target(target->sync, target->id)->collections)
	{
		const McdcCapturedCollection *captured = lfirst(cell);
		Datum key[MCDC_MAX_KEY_COLUMNS];
		McdcKeyDigest digest;

		(void) mcdc_build_row_key(captured, mapping, NULL, key);
		digest =
			mcdc_compute_key_digest(mapping->key_columns, mapping->key_count - 1, key);
		if (list_member_ptr(scan->collections,
							mcdc_find_captured_collection(target, captured->database,
														  captured->collection)))
			consume_snapshot_keys(scan, captured);
		else
			(void) hash_search(scan->excluded_namespaces, &digest, HASH_ENTER, NULL);
	}
	mcdc_scan_query_rows(psprintf("SELECT %s, tableoid, ctid, %s FROM %s",
								  mcdc_format_key_columns(mapping),
								  scan->soft_delete_column ?
									  quote_identifier(scan->soft_delete_column->name) :
									  "0",
								  mcdc_format_from_item(target->relid)),
						 add_target_row, scan);
	mcdc_row_diff_report(scan->diff, delete_orphan_row, scan);
	mcdc_row_diff_end(scan->diff);
}

/* Without a row_kind column, a soft delete would not change any row. */
static void
scan_for_orphans_to_soft_delete(McdcTargetWriter *writer, void *arg)
{
	OrphanScan *scan = arg;

	scan->soft_delete_column = mcdc_writer_get_mapping(writer)->row_kind_column;
	if (scan->soft_delete_column != NULL)
		scan_for_orphans(writer, scan);
}

static void
delete_mirror_orphans(McdcTarget *target, List *collections)
{
	mcdc_run_with_target_writer(
		target, NULL, scan_for_orphans,
		&(OrphanScan){.target = target, .collections = collections});
}

static void
soft_delete_mirror_orphans(McdcTarget *target, List *collections)
{
	mcdc_run_with_target_writer(
		target, NULL, scan_for_orphans_to_soft_delete,
		&(OrphanScan){.target = target, .collections = collections});
}

/* Appends a "-D" row for each key of "captured" whose latest row is not one. */
static void
append_delete_rows(McdcTarget *target, const McdcCapturedCollection *captured)
{
	McdcSavedRole saved_role = mcdc_switch_to_table_owner(target);
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	const char *keys = mcdc_format_key_columns(mapping);
	const char *condition = "true";

	for (int i = 0; i < mapping->key_count - 1; i++)
	{
		const McdcColumn *column = mapping->key_columns[i];
		const char *value = column->metadata == MCDC_META_DATABASE_NAME ?
								captured->database :
								captured->collection;

		condition = psprintf("%s AND %s = %s", condition,
							 quote_identifier(column->name), quote_literal_cstr(value));
	}
	mcdc_execute_sql(
		"INSERT INTO %s (%s, _op_ts, _row_kind) SELECT %s, now(), '-D' FROM ("
		" SELECT DISTINCT ON (%s) %s, _row_kind FROM %s WHERE %s ORDER BY %s, _seq DESC"
		") latest WHERE _row_kind <> '-D'",
		mcdc_get_qualified_name(target->relid), keys, keys, keys, keys,
		mcdc_format_from_item(target->relid), condition, keys);
	mcdc_restore_role(saved_role);
}

static void
log_changelog_orphans(McdcTarget *target, List *collections)
{
	ListCell *cell;

	if (mcdc_defer_changelog_reset(target))
		return;
	foreach(cell, collections)
		append_delete_rows(target, lfirst(cell));
}

typedef void (*DeleteOrphansFunction)(McdcTarget *target, List *collections);

static const DeleteOrphansFunction delete_orphans_functions[MCDC_APPLY_MODE_COUNT] = {
	[MCDC_MODE_MIRROR] = delete_mirror_orphans,
	[MCDC_MODE_MIRROR_IGNORE_DELETES] = soft_delete_mirror_orphans,
	[MCDC_MODE_CHANGELOG] = log_changelog_orphans,
	[MCDC_MODE_CHANGELOG_IGNORE_DELETES] = NULL,
};

void
mcdc_delete_orphan_rows(McdcTarget *target, List *collections)
{
	DeleteOrphansFunction delete_orphans =
		delete_orphans_functions[target->config.mode->id];

	if (delete_orphans != NULL)
		delete_orphans(target, collections);
	mcdc_invalidate_mismatch_counts(target);
}
