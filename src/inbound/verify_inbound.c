/*
 * verify_inbound.c
 *		Compares a target with its collections while both are being written.
 *
 * The table and its checkpoint are read in one snapshot, and the collections
 * afterwards.  The change stream then reports every key that has changed in between.
 * Those keys are in flight and are skipped; all others must be equal.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "client/stream/change_stream.h"
#include "client/stream/cluster_time.h"
#include "inbound/apply/apply.h"
#include "inbound/ddl/primary_key.h"
#include "inbound/snapshot/collection_reader.h"
#include "inbound/stream/resume_position.h"
#include "inbound/target/distributed_table.h"
#include "inbound/verify_inbound.h"
#include "sync/catalog/checkpoints.h"
#include "sync/catalog/rejects.h"

#define EVENTS_PER_REPLY 4096

typedef struct VerifyState
{
	McdcTarget *target;
	const McdcColumnMapping *mapping;
	McdcRowDiff *diff;
	const McdcColumn
		*soft_delete_column;			 /* rows with "-D" in it are skipped; or NULL */
	const McdcColumn **compared_columns; /* the key columns come first */
	int compared_count;
	McdcRowHasher *hasher;
	FmgrInfo id_output_function;
	int max_attnum;

	/* The collection that is being read, and its documents in the dead-letter table. */
	McdcCapturedCollection *captured;
	McdcChangeMap *rejected_changes;
} VerifyState;

static void
choose_compared_columns(VerifyState *state)
{
	const McdcColumnMapping *mapping = state->mapping;
	Oid output_function;
	bool is_varlena;

	state->compared_columns =
		palloc((mapping->key_count + mapping->ncolumns) * sizeof(McdcColumn *));
	for (int i = 0; i < mapping->key_count; i++)
		state->compared_columns[state->compared_count++] = mapping->key_columns[i];
	for (int i = 0; i < mapping->ncolumns; i++)
	{
		state->max_attnum = Max(state->max_attnum, mapping->columns[i].attnum);
		if (!mcdc_column_is_event_metadata(&mapping->columns[i]))
			state->compared_columns[state->compared_count++] = &mapping->columns[i];
	}
	state->hasher =
		mcdc_row_hasher_create(state->compared_columns, state->compared_count);
	getTypeOutputInfo(mcdc_get_mapped_id_column(mapping)->type, &output_function,
					  &is_varlena);
	fmgr_info(output_function, &state->id_output_function);
}

/* "values" and "nulls" correspond to state->compared_columns. */
static void
add_row_to_diff(VerifyState *state, McdcDiffSide side, const Datum *values,
				const bool *nulls)
{
	int key_count = state->mapping->key_count;
	McdcKeyDigest digest = {};
	const char *label = "";

	if (memchr(nulls, true, key_count) == NULL)
	{
		label = OutputFunctionCall(&state->id_output_function, values[key_count - 1]);
		digest = mcdc_compute_key_digest(state->compared_columns, key_count, values);
	}
	mcdc_row_diff_add(state->diff, side, digest,
					  mcdc_hash_row(state->hasher, values, nulls), label,
					  (int) strlen(label));
}

/* Adds the document "id" of "captured" with a hash that matches no row. */
static void
add_key_to_diff(VerifyState *state, McdcDiffSide side,
				const McdcCapturedCollection *captured, const bson_value_t *id)
{
	const McdcColumnMapping *mapping = state->mapping;
	const char *label = mcdc_format_document_id(
		id, mcdc_parse_bson_type(state->target->state.key_type));
	Datum key[MCDC_MAX_KEY_COLUMNS];
	McdcKeyDigest digest;

	if (mcdc_build_row_key(captured, mapping, id, key))
		digest = mcdc_compute_key_digest(mapping->key_columns, mapping->key_count, key);
	else
	{
		const McdcColumn *bytea_column = &(McdcColumn){.type = BYTEAOID};

		key[0] = PointerGetDatum(mcdc_serialize_id(id));
		digest = mcdc_compute_key_digest(&bytea_column, 1, key);
	}
	mcdc_row_diff_add(state->diff, side, digest, 0, label, (int) strlen(label));
}

static bool
belongs_to_dropped_collection(const VerifyState *state, const Datum *values,
							  const bool *nulls)
{
	const char *database = state->target->config.selector.database.text;
	const char *collection = state->target->config.selector.collection.text;
	const McdcCapturedCollection *captured;

	for (int i = 0; i < state->mapping->key_count - 1; i++)
	{
		const char *name = nulls[i] ? "" : TextDatumGetCString(values[i]);

		if (state->compared_columns[i]->metadata == MCDC_META_COLLECTION_NAME)
			collection = name;
		else
			database = name;
	}
	captured = mcdc_find_captured_collection(state->target, database, collection);
	return captured != NULL && captured->state == MCDC_COLLECTION_DROPPED;
}

/* "values" and "nulls" hold the compared columns, followed by the row kind. */
static void
add_target_row(const Datum *values, const bool *nulls, void *arg)
{
	VerifyState *state = arg;
	int row_kind_index = state->compared_count;

	if (belongs_to_dropped_collection(state, values, nulls) ||
		(state->soft_delete_column != NULL &&
		 mcdc_row_kind_is_delete(state->soft_delete_column, values[row_kind_index],
								 nulls[row_kind_index])))
		return;
	add_row_to_diff(state, MCDC_SIDE_TARGET, values, nulls);
}

static void
scan_target(VerifyState *state)
{
	StringInfoData query;

	initStringInfo(&query);
	appendStringInfoString(&query, "SELECT ");
	for (int i = 0; i < state->compared_count; i++)
		appendStringInfo(&query, "%s, ",
						 quote_identifier(state->compared_columns[i]->name));
	appendStringInfo(&query, "%s FROM %s",
					 state->soft_delete_column ?
						 quote_identifier(state->soft_delete_column->name) :
						 "0",
					 mcdc_format_from_item(state->target->relid));
	mcdc_scan_query_rows(query.data, add_target_row, state);
}

static void
add_source_documents(List *changes, int64 size_bytes, void *arg)
{
	VerifyState *state = arg;
	const McdcCapturedCollection *captured = state->captured;
	McdcRowDecoder *decoder = state->mapping->row_decoder;
	McdcRowMetadata row_metadata = {captured->database, captured->collection};
	MemoryContext old_context = CurrentMemoryContext;
	MemoryContext row_context = AllocSetContextCreate(
		old_context, "MongoDB verified row", ALLOCSET_DEFAULT_SIZES);
	McdcRowValues row = {palloc(state->max_attnum * sizeof(Datum)),
						 palloc(state->max_attnum)};
	McdcRowValues compared = {palloc(state->compared_count * sizeof(Datum)),
							  palloc(state->compared_count)};
	ListCell *cell;

	foreach(cell, changes)
	{
		const McdcChange *change = lfirst(cell);
		Datum unused;

		/* Decoding a rejected document, or one with an invalid key, could fail. */
		if ((state->rejected_changes != NULL &&
			 mcdc_change_map_find(state->rejected_changes, captured, &change->id)) ||
			!mcdc_try_decode_id(state->mapping->id_decoder, &change->id, &unused))
		{
			add_key_to_diff(state, MCDC_SIDE_SOURCE, captured, &change->id);
			continue;
		}
		mcdc_begin_document_rows(decoder, change->doc, &row_metadata);
		MemoryContextSwitchTo(row_context);
		while (mcdc_decode_next_row(decoder, row.values, row.nulls) != NULL)
		{
			for (int i = 0; i < state->compared_count; i++)
			{
				compared.values[i] = row.values[state->compared_columns[i]->attnum - 1];
				compared.nulls[i] = row.nulls[state->compared_columns[i]->attnum - 1];
			}
			add_row_to_diff(state, MCDC_SIDE_SOURCE, compared.values, compared.nulls);
			MemoryContextReset(row_context);
		}
		MemoryContextSwitchTo(old_context);
	}
	MemoryContextDelete(row_context);
}

static McdcChangeMap *
load_rejected_changes(const McdcCapturedCollection *captured)
{
	McdcChangeMap *map = mcdc_change_map_create(16);
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_rejected_changes(captured->id))
	{
		McdcChange *change = linitial(mcdc_deserialize_changes(lfirst(cell), NIL));

		*mcdc_change_map_enter(map, captured, &change->id) = change;
	}
	return map;
}

static void
scan_collection(VerifyState *state, McdcCapturedCollection *captured,
				McdcConnection *connection, McdcClusterTime read_time)
{
	const McdcTarget *target = state->target;
	bson_t *find = MCDC_BSON("find", BCON_UTF8(captured->collection));
	McdcCursor *cursor;

	state->captured = captured;
	state->rejected_changes =
		target->has_rejects ? load_rejected_changes(captured) : NULL;
	if (target->config.filter != NULL)
		mcdc_bson_append_doc(find, "filter", target->config.filter);
	cursor = mcdc_open_collection_cursor(captured, connection, find,
										 (McdcReadConcern){.time = read_time});
	(void) mcdc_read_document_batches(cursor, false, add_source_documents, state);
	mcdc_cursor_close(cursor);
}

/* Scans the matching collections that were created after the sync last ran. */
static void
scan_uncaptured_collections(VerifyState *state, McdcConnection *connection,
							McdcClusterTime read_time)
{
	McdcTarget *target = state->target;
	ListCell *cell;

	foreach(cell, mcdc_list_collections(connection, &target->config.selector))
	{
		const McdcCollection *collection = lfirst(cell);
		const McdcCapturedCollection *captured = mcdc_find_captured_collection(
			target, collection->database, collection->name);
		McdcCapturedCollection uncaptured = {.target = target,
											 .database = collection->database,
											 .collection = collection->name};

		if (strcmp(collection->type, "collection") == 0 &&
			(captured == NULL || captured->state == MCDC_COLLECTION_DROPPED))
			scan_collection(state, &uncaptured, connection, read_time);
	}
}

static void
mark_key_in_flight(const McdcEvent *event, void *arg)
{
	VerifyState *state = arg;
	const McdcCapturedCollection *captured = NULL;
	bson_value_t id;

	if (event->collection != NULL)
		captured = mcdc_find_captured_collection(state->target, event->database,
												 event->collection);
	if (captured == NULL && event->new_collection != NULL)
		captured = mcdc_find_captured_collection(state->target, event->new_database,
												 event->new_collection);
	if (captured == NULL || event->time <= captured->start_time ||
		event->kind == MCDC_EVENT_OTHER)
		return;
	if (!mcdc_event_is_write(event))
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg(
				"collection \"%s.%s\" was dropped or replaced since the sync's checkpoint",
				captured->database, captured->collection),
			errhint("Call mongo_cdc.wait(), and verify again."));
	id = mcdc_require_document_id(event->key);
	add_key_to_diff(state, MCDC_SIDE_IN_FLIGHT, captured, &id);
}

/* Returns the stream position that the rows of "target" have in the active snapshot. */
static McdcResumePosition
get_visible_position(const McdcTarget *target)
{
	const McdcInboundCheckpointRow *checkpoint =
		mcdc_catalog_get_visible_checkpoint(target->sync->name, target->id);

	if (checkpoint == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("the snapshot of table %s is not complete",
					   mcdc_get_qualified_name(target->relid)),
				errhint("Call mongo_cdc.wait(), and verify again."));
	if (checkpoint->resume_time < target->state.start_time)
		return (McdcResumePosition){.time = target->state.start_time};
	return mcdc_get_checkpoint_position(checkpoint);
}

/* With "skip_soft_deleted", rows whose row_kind column is "-D" are not compared. */
static void
compare_rows_with_documents(McdcTarget *target, McdcRowDiff *diff,
							bool skip_soft_deleted)
{
	McdcSync *sync = target->sync;
	McdcStreamOptions scope =
		mcdc_get_selector_stream_options(&target->config.selector);
	McdcConnection *connection = mcdc_get_connection(sync->server_id, sync->owner);
	McdcSavedRole saved_role = mcdc_switch_to_table_owner(target);
	VerifyState state = {.diff = diff};
	McdcResumePosition position;
	McdcClusterTime read_time;
	ListCell *cell;

	/* The table is now locked, so the columns of the reloaded target cannot change. */
	mcdc_set_local_guc("extra_float_digits", "1");
	target = state.target = mcdc_load_target(sync, target->id);
	state.mapping = mcdc_detach_column_mapping(target);
	if (skip_soft_deleted)
		state.soft_delete_column = state.mapping->row_kind_column;
	choose_compared_columns(&state);

	PushActiveSnapshot(GetTransactionSnapshot());
	position = get_visible_position(target);
	scan_target(&state);
	PopActiveSnapshot();

	/* A secondary that has only reached the checkpoint would omit later changes. */
	read_time = mcdc_fetch_cluster_time(connection,
										target->config.reads_stream ? &scope : NULL);
	foreach(cell, target->collections)
	{
		McdcCapturedCollection *captured = lfirst(cell);

		if (captured->state != MCDC_COLLECTION_DROPPED)
			scan_collection(&state, captured, connection, read_time);
	}

	/* If the sync is not going to apply the later changes, they are differences. */
	if (target->config.reads_stream && sync->active &&
		sync->error_state != MCDC_SYNC_PERMANENT_ERROR)
		(void) mcdc_read_events(connection, &scope, &position, 0, EVENTS_PER_REPLY,
								mark_key_in_flight, &state);
	else
		scan_uncaptured_collections(&state, connection, read_time);
	mcdc_restore_role(saved_role);
}

static bool
verify_mirror(McdcTarget *target, McdcRowDiff *diff)
{
	compare_rows_with_documents(target, diff, false);
	return true;
}

static bool
verify_soft_delete_mirror(McdcTarget *target, McdcRowDiff *diff)
{
	mcdc_row_diff_ignore_extra_rows(diff);
	compare_rows_with_documents(target, diff, true);
	return true;
}

static bool
skip_changelog(McdcTarget *target, McdcRowDiff *diff)
{
	ereport(NOTICE,
			errmsg("skipping %s: a changelog does not have one row per document",
				   mcdc_get_qualified_name(target->relid)));
	return false;
}

typedef bool (*VerifyFunction)(McdcTarget *target, McdcRowDiff *diff);

static const VerifyFunction verify_functions[MCDC_APPLY_MODE_COUNT] = {
	[MCDC_MODE_MIRROR] = verify_mirror,
	[MCDC_MODE_MIRROR_IGNORE_DELETES] = verify_soft_delete_mirror,
	[MCDC_MODE_CHANGELOG] = skip_changelog,
	[MCDC_MODE_CHANGELOG_IGNORE_DELETES] = skip_changelog,
};

bool
mcdc_verify_inbound_table(McdcSync *sync, int32 table_id, McdcRowDiff *diff)
{
	McdcTarget *target = mcdc_load_target(sync, table_id);

	mcdc_reject_distributed_table(target->relid);
	return verify_functions[target->config.mode->id](target, diff);
}
