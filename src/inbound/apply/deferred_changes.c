/*
 * deferred_changes.c
 *		Queues the changes that wait for a widening, and discards superseded ones.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "document/raw_bson.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/apply/widening_check.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/ddl/widening.h"
#include "schema/field_stats.h"

void
mcdc_defer_changes(int32 widening_id, McdcCapturedCollection *captured, List *changes)
{
	List *page = NIL;
	ListCell *cell;

	foreach(cell, changes)
	{
		page = lappend(page, lfirst(cell));
		if (list_length(page) < MCDC_CHANGES_PER_PAGE && lnext(changes, cell) != NULL)
			continue;
		mcdc_catalog_append_deferred_page(widening_id,
										  mcdc_serialize_changes(captured, page));
		page = NIL;
	}
}

static bool
defers_all_changes(const McdcTarget *target)
{
	return target->config.mode->append_only && target->deferring_widening_id != 0;
}

bool
mcdc_defer_changelog_reset(const McdcTarget *target)
{
	StringInfoData page;

	if (!defers_all_changes(target))
		return false;
	page = mcdc_open_doc();
	mcdc_catalog_append_deferred_page(target->deferring_widening_id,
									  mcdc_close_doc(&page));
	return true;
}

/* Chooses the key_type of "target" if any of "changes" has a document. */
static void
set_initial_key_type(McdcTarget *target, List *changes)
{
	const McdcColumn *key = mcdc_get_mapped_id_column(mcdc_get_column_mapping(target));
	McdcBsonTypeSet id_types = 0;
	ListCell *cell;

	foreach(cell, changes)
		if (mcdc_change_has_complete_document(lfirst(cell)))
			id_types |= mcdc_get_id_types(&((McdcChange *) lfirst(cell))->id,
										  key->transforms.legacy_uuid_type);
	if (id_types != 0)
		mcdc_set_key_type(target, id_types);
}

static void
convert_to_refetch(McdcChange *change)
{
	change->kind = MCDC_CHANGE_REFETCH;
	change->doc = NULL;
}

/*
 * Deletes the deferred changes of the mirror "target" that "changes" supersede.  The
 * rows of a deferred key are outdated or missing, so a change that depends on them
 * becomes a refetch.
 */
static void
supersede_deferred_keys(const McdcTarget *target, List *changes)
{
	Datum *replaced = palloc(list_length(changes) * sizeof(Datum));
	Datum *dependent_digests = palloc(list_length(changes) * sizeof(Datum));
	List *dependents = NIL;
	int replaced_count = 0;
	ListCell *cell;

	foreach(cell, changes)
	{
		McdcChange *change = lfirst(cell);

		if (change->kind == MCDC_CHANGE_PARTIAL_UPDATE ||
			change->precondition != MCDC_EXPECT_ANY_ROWS)
		{
			dependent_digests[list_length(dependents)] =
				mcdc_compute_id_digest(&change->id);
			dependents = lappend(dependents, change);
		}
		else if (change->doc != NULL || !target->config.mode->ignores_deletes)
			replaced[replaced_count++] = mcdc_compute_id_digest(&change->id);
	}
	if (replaced_count > 0)
		mcdc_catalog_delete_deferred_keys(target->id, replaced, replaced_count);
	if (dependents == NIL)
		return;
	foreach(cell, mcdc_catalog_find_deferred_keys(target->id, dependent_digests,
												  list_length(dependents)))
		convert_to_refetch(list_nth(dependents, lfirst_int(cell)));
}

/*
 * Defers each of the "changes" of the mirror "target" whose element of "widening_ids"
 * is not 0, and returns the others.
 */
static List *
defer_keys(McdcTarget *target, List *changes, List *widening_ids)
{
	Datum *ids = palloc(list_length(changes) * sizeof(Datum));
	Datum *digests = palloc(list_length(changes) * sizeof(Datum));
	Datum *pages = palloc(list_length(changes) * sizeof(Datum));
	List *writable = NIL;
	int count = 0;
	ListCell *cell;
	ListCell *id_cell;

	forboth(cell, changes, id_cell, widening_ids)
	{
		McdcChange *change = lfirst(cell);
		McdcDoc page;

		if (lfirst_int(id_cell) == 0)
			writable = lappend(writable, change);
		else
		{
			target->deferring_widening_id = lfirst_int(id_cell);
			page = mcdc_serialize_change_with_document(target, change);
			ids[count] = Int32GetDatum(lfirst_int(id_cell));
			digests[count] = mcdc_compute_id_digest(&change->id);
			pages[count++] = PointerGetDatum(cstring_to_text_with_len(
				(const char *) page, (int) mcdc_doc_size(page)));
		}
	}
	if (count > 0)
		mcdc_catalog_append_deferred_keys(ids, digests, pages, count);
	return writable;
}

static List *
defer_mirror_changes(McdcTarget *target, List *changes)
{
	List *widening_ids;
	ListCell *cell;

	if (target->deferring_widening_id != 0)
		supersede_deferred_keys(target, changes);
	if ((widening_ids = mcdc_start_required_widenings(target, changes)) != NIL)
		changes = defer_keys(target, changes, widening_ids);
	foreach(cell, changes)
		if (((McdcChange *) lfirst(cell))->duplicates != NIL)
		{
			mcdc_drop_key_uniqueness(target);
			break;
		}
	return changes;
}

static List *
defer_changelog_changes(McdcCapturedCollection *captured, List *changes)
{
	McdcTarget *target = captured->target;
	ListCell *cell;

	if (!defers_all_changes(target))
		foreach(cell, mcdc_start_required_widenings(target, changes))
			if (lfirst_int(cell) != 0)
				target->deferring_widening_id = lfirst_int(cell);
	if (!defers_all_changes(target))
		return changes;
	mcdc_defer_changes(target->deferring_widening_id, captured, changes);
	return NIL;
}

List *
mcdc_defer_unwritable_changes(McdcCapturedCollection *captured, List *changes)
{
	McdcTarget *target = captured->target;

	if (target->state.key_type == NULL)
		set_initial_key_type(target, changes);
	if (!mcdc_target_is_inferred(target) || changes == NIL)
		return changes;
	return target->config.mode->append_only ?
			   defer_changelog_changes(captured, changes) :
			   defer_mirror_changes(target, changes);
}
