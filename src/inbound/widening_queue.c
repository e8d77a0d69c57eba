/*
 * widening_queue.c
 *		Writes the deferred changes of a widening to a changelog or a mirror.
 */
#include "postgres.h"

#include "inbound/apply/dead_letter.h"
#include "inbound/apply/deferred_changes.h"
#include "inbound/apply/widening_check.h"
#include "inbound/snapshot/orphan_rows.h"
#include "inbound/stream/mirror.h"
#include "inbound/widening_queue.h"
#include "sync/catalog/sync_widenings.h"

/* The size at which a batch of a mirror's pages ends. */
#define MAX_BATCH_BYTES (8 * 1024 * 1024)

/* Writes "changes", a page of the queue of the changelog "captured". */
static void
write_changelog_page(McdcCapturedCollection *captured, List *changes)
{
	McdcTarget *target = captured->target;
	int32 widening_id = target->deferring_widening_id;

	if (changes != NIL)
	{
		mcdc_apply_or_reject(
			&(McdcApplyRequest){.captured = captured, .insert_only = true}, changes);
		return;
	}

	/* The page is from mcdc_defer_changelog_reset(), which must not queue it again. */
	target->deferring_widening_id = 0;
	mcdc_delete_orphan_rows(target, list_make1(captured));
	target->deferring_widening_id = widening_id;
}

/*
 * Writes the documents that "changes" contain to the mirror "captured".  Each change is
 * then left as a refetch that only determines whether its document has been deleted.
 */
static void
write_stored_documents(McdcCapturedCollection *captured, List *changes)
{
	List *upserts = NIL;
	ListCell *cell;

	foreach(cell, changes)
	{
		McdcChange *change = lfirst(cell);
		McdcChange *upsert;

		if (change->doc == NULL)
			continue;
		upsert = palloc(sizeof(McdcChange));
		*upsert = *change;
		upsert->kind = MCDC_CHANGE_UPSERT;
		upserts = lappend(upserts, upsert);
		change->doc = NULL;
		change->may_be_deleted = true;
	}
	mcdc_apply_or_reject(&(McdcApplyRequest){.captured = captured},
						 mcdc_defer_unwritable_changes(captured, upserts));
}

static void
write_mirror_changes(McdcCaptureContext *capture, McdcCapturedCollection *captured,
					 List *changes)
{
	bool ignores_deletes = captured->target->config.mode->ignores_deletes;
	bool is_dropped = captured->state == MCDC_COLLECTION_DROPPED;
	ListCell *cell;

	/* If a document is missing, a later event determines whether its row is deleted. */
	foreach(cell, changes)
		((McdcChange *) lfirst(cell))->may_be_deleted = false;

	/* In these cases, a row is kept although its document may no longer exist. */
	if (ignores_deletes || is_dropped)
		write_stored_documents(captured, changes);
	if (ignores_deletes || !is_dropped)
		mcdc_apply_mirror_backlog(capture, captured, changes);
}

bool
mcdc_apply_deferred_pages(McdcCaptureContext *capture, McdcTarget *target,
						  int32 widening_id, int64 *page_number)
{
	McdcCapturedCollection *captured = linitial(target->collections);
	const McdcWideningRow *widening = mcdc_catalog_get_widening(widening_id);
	int64 first_page_number;
	McdcDoc page;
	List *changes;

	/* A deferred key can require a second widening, from numeric to text. */
	if (widening == NULL || widening->phase != MCDC_WIDENING_FINISHING ||
		(page = mcdc_catalog_read_deferred_page(widening_id, page_number)) == NULL)
		return false;
	first_page_number = *page_number;
	changes = mcdc_deserialize_changes(page, NIL);
	if (target->config.mode->append_only)
	{
		if (mcdc_start_required_widenings(target, changes) != NIL)
			return false;
		mcdc_catalog_delete_deferred_pages(widening_id, first_page_number,
										   *page_number);
		write_changelog_page(captured, changes);
		return true;
	}

	for (int64 size = mcdc_doc_size(page);
		 size < MAX_BATCH_BYTES && list_length(changes) < MCDC_CHANGES_PER_PAGE &&
		 (page = mcdc_catalog_read_deferred_page(widening_id, page_number)) != NULL;
		 size += mcdc_doc_size(page))
		changes = mcdc_deserialize_changes(page, changes);
	mcdc_catalog_delete_deferred_pages(widening_id, first_page_number, *page_number);
	write_mirror_changes(capture, captured, changes);
	return true;
}
