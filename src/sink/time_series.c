/*
 * time_series.c
 *		UPDATE of a time series collection.
 *
 * MongoDB updates only the metaField, and only for all measurements that match a filter
 * on that field.  A series is the set of measurements that have one value of it.  The
 * rows of a statement are grouped by series, and each series becomes one update.
 */
#include "postgres.h"

#include "client/write/undo_capture.h"
#include "document/value_compare.h"
#include "sink/sink_internal.h"

typedef struct Series
{
	McdcKeyDigest digest; /* of the old value */
	McdcKeyDigest new_digest;
	McdcDoc old_value; /* {metaField: value}, or empty if the field is missing */
	McdcDoc new_value;
	int row_count;
	bool is_visited;
	bool is_sorted;
} Series;

typedef struct SeriesState
{
	const char *meta_field;
	HTAB *series_table;
	List *series_list;
} SeriesState;

[[noreturn]] static void
reject_update(const McdcSink *sink, const char *detail)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot update time series collection \"%s.%s\" in this way",
				   NameStr(sink->target.database), sink->target.collection),
			errdetail_internal("%s", detail),
			errhint("DELETE the rows and INSERT them again."));
}

void
mcdc_prepare_series_updates(McdcSink *sink)
{
	McdcCollectionTraits traits = mcdc_fetch_collection_traits(&sink->target);

	if (!traits.is_time_series)
		return;
	if (mcdc_get_topology(sink->target.connection)->wire_version <= MCDC_WIRE_5_0)
		reject_update(sink, _("MongoDB 5.0 cannot update a time series."));
	if (traits.meta_field == NULL)
		reject_update(sink, _("MongoDB can update only the metaField, and the "
							  "collection has none."));
	sink->series_state = palloc(sizeof(SeriesState));
	*sink->series_state =
		(SeriesState){traits.meta_field, mcdc_create_key_hash_table(sizeof(Series))};
}

/* Returns a document with only the metaField of "doc". */
static McdcDoc
extract_meta_field(const SeriesState *state, McdcDoc doc)
{
	bson_value_t value;

	return mcdc_find_field(doc, state->meta_field, &value) ?
			   mcdc_query_field(state->meta_field, value) :
			   mcdc_empty_doc;
}

/* MongoDB sorts the fields of the metaField's value. */
static McdcKeyDigest
hash_meta_field(McdcDoc doc)
{
	bson_value_t value = mcdc_make_doc_value(doc);

	return (McdcKeyDigest){{mcdc_hash_unordered_value(&value)}};
}

/* Raises an error if "doc" has a field other than the metaField that "other" lacks. */
static void
check_fields_unchanged(const McdcSink *sink, McdcDoc doc, McdcDoc other)
{
	const char *meta_field = sink->series_state->meta_field;
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;
	bson_value_t value;

	while (mcdc_next_field(&iter, &field))
	{
		if (strcmp(field.name, meta_field) != 0 &&
			!(mcdc_find_field(other, field.name, &value) &&
			  mcdc_values_identical(&value, &field.value)))
			reject_update(sink, psprintf(_("MongoDB can update only the metaField "
										   "\"%s\", not the field \"%s\"."),
										 meta_field, field.name));
	}
}

void
mcdc_update_measurement(McdcSink *sink, McdcDoc old_doc, McdcDoc new_doc)
{
	SeriesState *state = sink->series_state;
	McdcDoc old_value = extract_meta_field(state, old_doc);
	McdcDoc new_value = extract_meta_field(state, new_doc);
	McdcKeyDigest digest = hash_meta_field(old_value);
	McdcKeyDigest new_digest = hash_meta_field(new_value);
	Series *series;
	bool found;

	check_fields_unchanged(sink, old_doc, new_doc);
	check_fields_unchanged(sink, new_doc, old_doc);
	if (mcdc_key_digests_equal(digest, new_digest))
		return;
	series = hash_search(state->series_table, &digest, HASH_ENTER, &found);
	if (!found)
	{
		MemoryContext old_context = MemoryContextSwitchTo(sink->context);

		*series = (Series){digest, new_digest, mcdc_doc_copy(old_value),
						   mcdc_doc_copy(new_value)};
		state->series_list = lappend(state->series_list, series);
		MemoryContextSwitchTo(old_context);
	}
	else if (!mcdc_key_digests_equal(series->new_digest, new_digest))
		reject_update(sink, psprintf(_("Measurements that have the same value of the "
									   "metaField \"%s\" must get the same new value."),
									 state->meta_field));
	series->row_count++;
}

static McdcDoc
build_series_filter(const SeriesState *state, const Series *series)
{
	StringInfoData filter = mcdc_open_doc();
	bson_value_t value;

	if (!mcdc_find_field(series->old_value, state->meta_field, &value))
		return mcdc_query_operator(state->meta_field, "$exists",
								   mcdc_make_bool_value(false));
	mcdc_append_query_equality(&filter, state->meta_field, &value);
	return mcdc_close_doc(&filter);
}

/* Raises an error if the update of "series" would also change other rows. */
static void
check_series_is_complete(const McdcSink *sink, const Series *series)
{
	const McdcWriteTarget *target = &sink->target;
	bson_t *command = MCDC_BSON("count", BCON_UTF8(target->collection));

	mcdc_bson_append_doc(command, "query",
						 build_series_filter(sink->series_state, series));
	if (mcdc_doc_get_int64(mcdc_run_command_on_primary(target->connection,
													   NameStr(target->database),
													   command, NULL),
						   "n") > series->row_count)
		reject_update(sink, psprintf(_("MongoDB can update only all measurements that "
									   "have one value of the metaField \"%s\"."),
									 sink->series_state->meta_field));
}

static void
dispatch_series(McdcSink *sink, const Series *series)
{
	const SeriesState *state = sink->series_state;
	StringInfoData statement = mcdc_open_doc();
	bson_value_t value = mcdc_make_doc_value(build_series_filter(state, series));

	mcdc_append_field(&statement, "q", &value);
	value = mcdc_count_fields(series->new_value) > 0 ?
				mcdc_make_single_field_value("$set",
											 mcdc_make_doc_value(series->new_value)) :
				mcdc_make_single_field_value("$unset",
											 mcdc_make_doc_value(series->old_value));
	mcdc_append_field(&statement, "u", &value);
	value = mcdc_make_bool_value(true);
	mcdc_append_field(&statement, "multi", &value);
	mcdc_dispatcher_add_write(
		sink->dispatcher,
		&(McdcWriteOp){.kind = MCDC_WRITE_UPDATE,
					   .flags = MCDC_WRITE_MANY | MCDC_WRITE_SEPARATE_COMMAND,
					   .row_count = series->row_count,
					   .body = mcdc_close_doc(&statement)});
}

/*
 * Returns the series in the order of their updates.  One that takes the old value of
 * another comes after that, or it would be updated twice.
 */
static List *
sort_series(const McdcSink *sink)
{
	const SeriesState *state = sink->series_state;
	List *sorted = NIL;
	ListCell *cell;

	foreach(cell, state->series_list)
	{
		List *chain = NIL;
		Series *series = lfirst(cell);

		for (; series != NULL && !series->is_visited;
			 series =
				 hash_search(state->series_table, &series->new_digest, HASH_FIND, NULL))
		{
			series->is_visited = true;
			chain = lappend(chain, series);
		}
		if (series != NULL && !series->is_sorted)
			reject_update(sink, _("MongoDB cannot exchange values of the metaField."));
		for (int i = list_length(chain) - 1; i >= 0; i--)
		{
			series = list_nth(chain, i);
			series->is_sorted = true;
			sorted = lappend(sorted, series);
		}
	}
	return sorted;
}

void
mcdc_flush_series_updates(McdcSink *sink)
{
	List *sorted = sink->series_state ? sort_series(sink) : NIL;
	ListCell *cell;

	foreach(cell, sorted)
		check_series_is_complete(sink, lfirst(cell));
	foreach(cell, sorted)
		dispatch_series(sink, lfirst(cell));
}
