/*
 * verify_outbound.c
 *		Compares an outbound table with its collection.
 *
 * Each row is encoded as the sync would write it, and both sides are then hashed as the
 * foreign table would decode them.  The two scans are not atomic and the sync may lag,
 * so a key is ignored if it changes between the position of the sync's slot and the end
 * of both scans.  Those keys are decoded from a temporary copy of the slot.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "convert/decode/decode_value.h"
#include "convert/encode/encode_value.h"
#include "document/number.h"
#include "document/raw_bson.h"
#include "document/value_compare.h"
#include "outbound/wal/publication.h"
#include "outbound/published_table.h"
#include "outbound/wal/replication_slot.h"
#include "outbound/verify_outbound.h"
#include "sync/spi/spi_util.h"

typedef struct VerifyState
{
	McdcAttributeMapping *mapping;
	McdcSink *sink;
	McdcRowDiff *diff;

	/* The compared columns, which exclude the key */
	int ncolumns;
	const McdcColumn **columns;
	McdcPath **paths;		/* NULL for a "document" or "extra" column */
	McdcDecoder **decoders; /* NULL for a JSON column */
	McdcEncoder **encoders; /* only for arrays and composites, which may contain JSON */
	McdcRowHasher *hasher;
} VerifyState;

static bool
is_json_or_json_array(Oid type)
{
	type = getBaseType(type);
	if (type_is_array(type))
		type = getBaseType(get_element_type(type));
	return type == JSONOID || type == JSONBOID;
}

static void
choose_compared_columns(VerifyState *state)
{
	int max_columns = list_length(state->mapping->attributes);
	ListCell *cell;

	state->columns = palloc(sizeof(McdcColumn *) * max_columns);
	state->paths = palloc(sizeof(McdcPath *) * max_columns);
	state->decoders = palloc(sizeof(McdcDecoder *) * max_columns);
	state->encoders = palloc0(sizeof(McdcEncoder *) * max_columns);
	foreach(cell, state->mapping->attributes)
	{
		const McdcMappedAttribute *column = lfirst(cell);
		const McdcColumn *target = column->target;

		/* Partial updates skip NULLs, so a correct document can differ from its row. */
		if (column->is_key || state->mapping->uses_partial_updates)
			continue;
		state->columns[state->ncolumns] = target;
		state->paths[state->ncolumns] = mcdc_get_column_path(target);
		if (type_is_rowtype(target->type) ||
			OidIsValid(get_base_element_type(target->type)))
			state->encoders[state->ncolumns] = mcdc_column_encoder_create(
				&(McdcColumn){.type = target->type,
							  .typmod = target->typmod,
							  .metadata = MCDC_META_NONE,
							  .transforms = mcdc_get_column_transforms(target)},
				false);
		state->decoders[state->ncolumns++] = is_json_or_json_array(target->type) ?
												 NULL :
												 mcdc_column_decoder_create(target);
	}
	state->hasher = mcdc_row_hasher_create(state->columns, state->ncolumns);
}

/*
 * Sets *value to the value that "doc" has for a compared column, and returns whether it
 * has one.  A whole document is compared without "_id", which may have been generated.
 */
static bool
find_compared_value(const VerifyState *state, int column_index, McdcDoc doc,
					bson_value_t *value)
{
	if (state->paths[column_index] != NULL)
		return mcdc_path_find(doc, state->paths[column_index], value);
	*value = mcdc_make_doc_value(
		mcdc_doc_remove_paths(doc, list_make1(mcdc_parse_path("_id"))));
	return true;
}

/*
 * Returns a hash of "value" that ignores the order of fields and the BSON types of
 * numbers, because a write preserves those of the stored document.
 */
static uint64
hash_json(const bson_value_t *value, uint64 seed)
{
	StringInfoData bytes;
	McdcField field;
	McdcNumber number;
	uint64 sum = value->value_type;

	check_stack_depth();
	if (mcdc_number_from_value(value, &number) && number.kind == MCDC_NUMBER_FINITE &&
		number.ndigits > 0)
	{
		/* MongoDB's equality would distinguish the double 0.1 from the decimal 0.1. */
		mcdc_number_strip_zeros(&number);
		return hash_bytes_extended(
			(uint8 *) number.digits, number.ndigits,
			hash_combine64(seed, (uint64) number.exponent * 2 + number.negative));
	}
	if (mcdc_value_get_document(value) == NULL)
	{
		bytes = mcdc_make_small_buffer();
		mcdc_append_equality_key(&bytes, value);
		return hash_bytes_extended((uint8 *) bytes.data, bytes.len, seed);
	}
	for (McdcBsonIter iter = mcdc_iterate_fields(mcdc_value_get_document(value));
		 mcdc_next_field(&iter, &field);)
		sum += hash_json(&field.value, hash_bytes_extended((const uint8 *) field.name,
														   field.name_length, 0));
	return hash_bytes_extended((uint8 *) &sum, sizeof(sum), seed);
}

/* Hashes the compared columns of "doc", and adds it to the diff on "side". */
static void
add_document(const VerifyState *state, McdcDiffSide side, McdcDoc doc)
{
	Datum *values = palloc0(sizeof(Datum) * state->ncolumns);
	bool *nulls = palloc(sizeof(bool) * state->ncolumns);
	const char *label = mcdc_sink_format_key(state->sink, doc);

	/* No document equals a row whose value the foreign table's type cannot hold. */
	uint64 bson_hash =
		side == MCDC_SIDE_SOURCE && state->mapping->row_is_lossy ? PG_INT64_MAX : 0;

	for (int i = 0; i < state->ncolumns; i++)
	{
		bson_value_t value;

		nulls[i] = true;
		if (!find_compared_value(state, i, doc, &value) ||
			value.value_type == BSON_TYPE_NULL)
			continue;
		if (state->decoders[i] == NULL)
			bson_hash += hash_json(&value, i);
		else if (mcdc_decode_value(state->decoders[i], &value, &values[i], &nulls[i]) ==
				 MCDC_DECODE_MISMATCH)
			bson_hash++;
		else if (!nulls[i] && state->encoders[i] != NULL)
		{
			/* Encoding again removes the fields that the column does not map. */
			value = mcdc_encode_value(state->encoders[i], values[i], NULL);
			bson_hash += hash_json(&value, i);
			nulls[i] = true;
		}
		else if (!nulls[i] && state->columns[i]->type == NUMERICOID)
			values[i] = DirectFunctionCall1(numeric_trim_scale, values[i]);
	}
	mcdc_row_diff_add(state->diff, side, mcdc_sink_hash_key(state->sink, doc),
					  mcdc_hash_row(state->hasher, values, nulls) + bson_hash, label,
					  (int) strlen(label));
}

static void
add_stored_document(McdcDoc doc, void *arg)
{
	add_document(arg, MCDC_SIDE_TARGET, doc);
}

static void
add_source_row(const Datum *values, const bool *nulls, void *arg)
{
	const VerifyState *state = arg;

	state->mapping->row_is_lossy = false;
	mcdc_store_source_row(state->mapping, values, nulls);
	add_document(state, MCDC_SIDE_SOURCE,
				 mcdc_sink_encode(state->sink, &state->mapping->row, false));
}

static void
mark_key_in_flight(McdcTableApplyState *apply_state)
{
	const VerifyState *state = apply_state->visit_key_arg;
	McdcDoc key = mcdc_sink_encode(state->sink, &state->mapping->row, true);

	mcdc_row_diff_add(state->diff, MCDC_SIDE_IN_FLIGHT,
					  mcdc_sink_hash_key(state->sink, key), 0, NULL, 0);
}

/*
 * Decodes to the end of the WAL, and marks each changed key as in flight.  Returns
 * false if a change, such as TRUNCATE, does not identify its keys.
 */
static bool
mark_changed_keys(McdcWalReader *reader, McdcTableApplyState *apply_state)
{
	XLogRecPtr end_lsn = mcdc_flush_wal();

	while (mcdc_wal_reader_get_lsn(reader) < end_lsn)
	{
		McdcApplyContext *context;

		(void) mcdc_wal_reader_decode(reader);
		context = mcdc_begin_apply(reader, list_make1(apply_state));
		while (mcdc_wal_reader_has_next_message(reader))
			(void) mcdc_apply_next_message(context, false);
		(void) mcdc_end_apply(context);
		mcdc_wal_reader_clear(reader);
	}
	return !apply_state->needs_copy;
}

/*
 * Adds both sides to "diff", decoding the slot that is acquired.  Returns false if the
 * keys in flight cannot be determined.
 */
static bool
scan_both_sides(const McdcSync *sync, McdcTableApplyState *apply_state,
				McdcRowDiff *diff)
{
	VerifyState state = {
		.mapping = apply_state->mapping, .sink = apply_state->sink, .diff = diff};
	McdcWalReader *reader =
		mcdc_wal_reader_open(mcdc_get_publication_name(sync), InvalidXLogRecPtr);

	choose_compared_columns(&state);
	state.mapping->tolerates_loss = true;
	apply_state->visit_key = mark_key_in_flight;
	apply_state->visit_key_arg = &state;
	if (!mark_changed_keys(reader, apply_state))
		return false;

	PushActiveSnapshot(GetLatestSnapshot());
	mcdc_scan_query_rows(
		mcdc_build_source_query(state.mapping, state.mapping->source_relid),
		add_source_row, &state);
	PopActiveSnapshot();
	mcdc_sink_scan_documents(state.sink, false, add_stored_document, &state);
	return mark_changed_keys(reader, apply_state);
}

/*
 * Calls scan_both_sides() with a copy of the slot.  Returns false if the slot is lost.
 */
static bool
scan_with_temporary_slot(const McdcSync *sync, McdcTableApplyState *apply_state,
						 McdcRowDiff *diff)
{
	const char *slot_name = psprintf("mongo_cdc_verify_%d", MyProcPid);
	bool succeeded;

	PG_TRY();
	{
		succeeded = mcdc_copy_replication_slot(sync, slot_name) &&
					scan_both_sides(sync, apply_state, diff);
	}
	PG_FINALLY();
	{
		mcdc_release_replication_slot();
		mcdc_drop_replication_slot(slot_name);
	}
	PG_END_TRY();
	return succeeded;
}

bool
mcdc_verify_outbound_table(McdcSync *sync, int32 table_id, McdcRowDiff *diff)
{
	McdcPublishedTable *table = mcdc_load_published_table(table_id);
	const McdcAttributeMapping *mapping = table->apply_state.mapping;

	mcdc_check_replication_prerequisites(true);
	mcdc_check_mapping_privileges(mapping);
	mcdc_set_conversion_settings();
	table->apply_state.sink = mcdc_create_mapping_sink(
		mapping, mcdc_get_connection(sync->server_id, sync->owner), NULL);
	if (!mapping->applies_deletes || mapping->uses_partial_updates)
		mcdc_row_diff_ignore_extra_rows(diff);

	if (table->resync_pending || table->redefined || table->new_partitions != NIL ||
		!scan_with_temporary_slot(sync, &table->apply_state, diff))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s is being copied or truncated",
					   mcdc_get_qualified_name(mapping->source_relid)),
				errhint("Call mongo_cdc.wait(), and verify again."));
	return true;
}
