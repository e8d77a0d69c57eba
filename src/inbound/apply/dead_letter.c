/*
 * dead_letter.c
 *		Finds the documents that make a batch fail, by bisection.
 *
 * A subtransaction for each row would overflow the subtransaction cache, and slow down
 * every other session.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/subtransaction.h"
#include "convert/json/json.h"
#include "document/raw_bson.h"
#include "inbound/apply/dead_letter.h"
#include "inbound/target/stored_id.h"
#include "sync/catalog/rejects.h"
#include "sync/shmem.h"

/* Returns true if the contents of a document can be the cause of "error". */
static bool
is_document_error(const ErrorData *error)
{
	switch (ERRCODE_TO_CATEGORY(error->sqlerrcode))
	{
		case ERRCODE_CARDINALITY_VIOLATION:
		case ERRCODE_DATA_EXCEPTION:
		case ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION:
		case ERRCODE_PROGRAM_LIMIT_EXCEEDED:
		case ERRCODE_PLPGSQL_ERROR:
			return true;
		default:
			return false;
	}
}

typedef struct ApplyArgs
{
	const McdcApplyRequest *request;
	List *changes;
	MemoryContext context;
} ApplyArgs;

static void
apply_in_subtransaction(void *arg)
{
	const ApplyArgs *args = arg;

	MemoryContextSwitchTo(args->context);
	mcdc_apply_changes(args->request, args->changes);
}

/*
 * Applies "changes" in a subtransaction.  Returns NULL on success, or the error if a
 * document can be its cause.  Other errors are rethrown.
 */
static ErrorData *
try_apply_changes(const McdcApplyRequest *request, List *changes)
{
	ApplyArgs args = {request, changes,
					  AllocSetContextCreate(CurrentMemoryContext,
											"MongoDB apply subtransaction",
											ALLOCSET_SMALL_SIZES)};
	ErrorData *error = mcdc_run_in_subtransaction(apply_in_subtransaction, &args);

	MemoryContextDelete(args.context);
	if (error != NULL && !is_document_error(error))
		ReThrowError(error);
	return error;
}

/* Stores "change" with its "error".  retry_rejects() applies "serialized". */
static void
insert_reject(McdcCapturedCollection *captured, const McdcChange *change,
			  McdcDoc serialized, const ErrorData *error)
{
	McdcTarget *target = captured->target;
	McdcDoc doc =
		change->doc ?
			mcdc_apply_field_mask(&mcdc_get_column_mapping(target)->mask, change->doc) :
			NULL;

	mcdc_catalog_insert_reject(&(McdcRejectRow){
		.sync_name = target->sync->name,
		.target = target->relid,
		.collection_id = captured->id,
		.database = captured->database,
		.collection = captured->collection,
		.document_id = mcdc_format_document_id(
			&change->id, mcdc_parse_bson_type(target->state.key_type)),
		.key_digest = DatumGetByteaP(mcdc_compute_id_digest(&change->id)),
		.document = doc ? mcdc_doc_to_jsonb(doc) : NULL,
		.change = serialized,
		.error = error});
	target->has_rejects = true;
	mcdc_add_to_counters(target->sync->id, (McdcSyncCounters){.errors = 1});
}

void
mcdc_reject_change(McdcCapturedCollection *captured, McdcChange *change,
				   const ErrorData *error)
{
	insert_reject(captured, change,
				  mcdc_serialize_changes(captured, list_make1(change)), error);
}

void
mcdc_reject_backfill(McdcTarget *target, Datum id, ErrorData *error)
{
	McdcChange change = {};

	if (!is_document_error(error))
		ReThrowError(error);

	/* Only a text key can fail to determine its _id. */
	if (mcdc_identify_document(target, &id, &change.id) == NULL)
	{
		McdcIdFormatter formatter;

		mcdc_init_id_formatter(&formatter, mcdc_get_column_mapping(target));
		change.id =
			mcdc_make_cstring_value(mcdc_format_stored_id(&formatter, id, false));
	}
	insert_reject(linitial(target->collections), &change, mcdc_empty_doc, error);
}

/*
 * Applies "changes", except those that also fail in a batch of one, which are rejected.
 */
static void
apply_with_bisection(const McdcApplyRequest *request, List *changes)
{
	ErrorData *error = try_apply_changes(request, changes);
	int half = list_length(changes) / 2;

	if (error == NULL)
		return;
	if (half == 0)
		mcdc_reject_change(request->captured, linitial(changes), error);
	FreeErrorData(error);
	if (half > 0)
	{
		List *second_half = list_copy_tail(changes, half);

		apply_with_bisection(request, list_truncate(list_copy(changes), half));
		apply_with_bisection(request, second_half);
	}
}

/* Deletes the rejected documents for which "changes" has a later version. */
static void
delete_superseded_rejects(const McdcCapturedCollection *captured, List *changes)
{
	Datum *digests = palloc(list_length(changes) * sizeof(Datum));
	int digest_count = 0;
	ListCell *cell;

	foreach(cell, changes)
		if (((McdcChange *) lfirst(cell))->kind != MCDC_CHANGE_REFETCH)
			digests[digest_count++] =
				mcdc_compute_id_digest(&((McdcChange *) lfirst(cell))->id);
	mcdc_catalog_delete_rejects_by_key(captured->id, digests, digest_count);
}

void
mcdc_apply_or_reject(const McdcApplyRequest *request, List *changes)
{
	const McdcTarget *target = request->captured->target;

	if (changes == NIL)
		return;

	/* In a changelog, a later version does not supersede an earlier one. */
	if (target->has_rejects && !target->config.mode->append_only)
		delete_superseded_rejects(request->captured, changes);
	if (target->config.dead_letter_enabled)
		apply_with_bisection(request, changes);
	else
		mcdc_apply_changes(request, changes);
}
