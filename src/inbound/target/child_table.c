/*
 * child_table.c
 *		Validates child tables, and decides which events and reads they need.
 */
#include "postgres.h"

#include "access/genam.h"
#include "utils/rel.h"

#include "inbound/target/child_table.h"
#include "sync/catalog/captured_collections.h"
#include "sync/spi/spi_util.h"

/* Returns true if "index" allows only one row for each document. */
static bool
is_unique_by_document(Relation index, const McdcColumnMapping *mapping)
{
	int matched_count = 0;

	for (int i = 0; i < index->rd_index->indnkeyatts; i++)
		for (int j = 0; j < mapping->key_count; j++)
			matched_count +=
				index->rd_index->indkey.values[i] == mapping->key_columns[j]->attnum;
	return index->rd_index->indisunique && RelationGetIndexPredicate(index) == NIL &&
		   matched_count == index->rd_index->indnkeyatts;
}

void
mcdc_validate_child_table(McdcTarget *target, Relation relation)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	ListCell *cell;

	if (target->config.mode->append_only)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("mode 'changelog' cannot be combined with option \"unwind_paths\""),
			errhint(
				"Keep a changelog of the documents, and unnest their arrays in a view."));
	foreach(cell, RelationGetIndexList(relation))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (is_unique_by_document(index, mapping))
			ereport(
				ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg(
					"unique index \"%s\" allows only one row of %s for each document",
					RelationGetRelationName(index),
					mcdc_get_qualified_name(target->relid)),
				errhint("Replace it with a primary key on (%s).",
						mcdc_format_row_key_columns(mapping)));
		index_close(index, AccessShareLock);
	}
}

void
mcdc_validate_unwind_depth(const McdcOptions *options)
{
	McdcStartupMode startup = mcdc_get_option_keyword(options, MCDC_OPT_STARTUP_MODE);

	if (mcdc_get_option_int(options, MCDC_OPT_MAX_UNWIND_DEPTH) == 0)
		return;
	if (mcdc_get_apply_mode(options)->append_only)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"mode 'changelog' cannot be combined with option \"max_unwind_depth\""),
			errhint("Set max_unwind_depth to 0 for this sync."));
	if (startup != MCDC_START_INITIAL && startup != MCDC_START_SNAPSHOT)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"option \"max_unwind_depth\" requires scan_startup_mode 'initial' or 'snapshot'"),
			errdetail("A child table that is added later is filled by a snapshot."),
			errhint(
				"Set max_unwind_depth to 0, and declare the child tables with option \"unwind_paths\"."));
}

bool
mcdc_child_can_skip_event(McdcTarget *target, const McdcEvent *event)
{
	const McdcTargetConfig *config = &target->config;

	/* In these cases, any update must also correct rows that are missing or outdated.
	 */
	if (event->diff == NULL || config->filter != NULL || !config->takes_snapshot ||
		config->allows_local_writes || target->has_rejects || target->state.redefined ||
		mcdc_option_is_set(config->options, MCDC_OPT_SNAPSHOT_PIPELINE))
		return false;
	return !mcdc_diff_affects_rows(mcdc_get_column_mapping(target)->row_decoder,
								   event->diff);
}

static bool
can_share_reads(const McdcTargetConfig *config)
{
	return !config->mode->append_only &&
		   !mcdc_option_is_set(config->options, MCDC_OPT_SNAPSHOT_PIPELINE);
}

static bool
filters_equal(McdcDoc a, McdcDoc b)
{
	if (a == NULL || b == NULL)
		return a == b;
	return mcdc_doc_size(a) == mcdc_doc_size(b) && memcmp(a, b, mcdc_doc_size(a)) == 0;
}

bool
mcdc_collections_share_reads(const McdcCapturedCollection *a,
							 const McdcCapturedCollection *b)
{
	return (mcdc_target_is_child(a->target) || mcdc_target_is_child(b->target)) &&
		   strcmp(a->collection, b->collection) == 0 &&
		   strcmp(a->database, b->database) == 0 &&
		   can_share_reads(&a->target->config) && can_share_reads(&b->target->config) &&
		   filters_equal(a->target->config.filter, b->target->config.filter);
}

List *
mcdc_load_copying_relatives(const McdcCapturedCollection *captured)
{
	const McdcTarget *target = captured->target;
	List *relatives = NIL;
	ListCell *cell;

	foreach(cell,
			mcdc_catalog_list_other_copying_table_ids(
				target->sync->id, target->id, captured->database, captured->collection))
	{
		McdcCapturedCollection *other = mcdc_find_captured_collection(
			mcdc_load_target(target->sync, lfirst_int(cell)), captured->database,
			captured->collection);

		if (other != NULL && mcdc_collections_share_reads(captured, other))
			relatives = lappend(relatives, other);
	}
	return relatives;
}

/*
 * Adds the fields that the target of "captured" needs to "projection".  Returns false
 * if it needs entire documents.
 */
static bool
add_needed_fields(bson_t *projection, const McdcCapturedCollection *captured)
{
	McdcDoc needed = mcdc_build_row_projection(
		mcdc_get_column_mapping(captured->target)->row_decoder);
	bson_value_t unused;
	McdcField field;

	/* A projection without "_id" lists exclusions. */
	if (needed == NULL || !mcdc_find_field(needed, "_id", &unused))
		return false;
	for (McdcBsonIter iter = mcdc_iterate_fields(needed);
		 mcdc_next_field(&iter, &field);)
		if (!bson_has_field(projection, field.name))
			BSON_APPEND_INT32(projection, field.name, 1);
	return true;
}

void
mcdc_append_shared_projection(bson_t *find, McdcCapturedCollection *captured,
							  List *relatives)
{
	bson_t *projection;
	bool is_useful;
	ListCell *cell;

	if (relatives == NIL)
		return;
	projection = mcdc_bson_new();

	/* A sync that revalidates needs the fields whose names differ in case. */
	is_useful = !captured->skip_projection &&
				captured->target->sync->recovery_mode < MCDC_RECOVERY_REVALIDATE &&
				add_needed_fields(projection, captured);
	foreach(cell, relatives)
		is_useful = is_useful && add_needed_fields(projection, lfirst(cell));
	mcdc_bson_append_doc(find, "projection",
						 is_useful ? bson_get_data(projection) : mcdc_empty_doc);
}
