/*
 * debezium_format.c
 *		Change events in the format of Debezium's MongoDB connector.
 *
 * Debezium's records have a fixed schema.  Documents are therefore strings of JSON, and
 * a field that does not apply is null.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "control/debezium_format.h"
#include "convert/json/json.h"
#include "document/raw_bson.h"

static const bson_value_t null_value = {.value_type = BSON_TYPE_NULL};

/* Returns the field "name" of "doc", or null if it has none. */
static bson_value_t
get_field(McdcDoc doc, const char *name)
{
	bson_value_t value;

	return mcdc_find_field(doc, name, &value) ? value : null_value;
}

static bson_value_t
make_json_string(bson_value_t value)
{
	return mcdc_make_cstring_value(mcdc_value_to_legacy_json(value));
}

static void
append_value(StringInfo out, const char *name, bson_value_t value)
{
	mcdc_append_field(out, name, &value);
}

/* Appends "doc" as a string of JSON, or null if it is NULL. */
static void
append_json_string(StringInfo out, const char *name, McdcDoc doc)
{
	append_value(out, name,
				 doc ? make_json_string(mcdc_make_doc_value(doc)) : null_value);
}

/* Appends "array", or null if it is empty or not an array. */
static void
append_nonempty_array(StringInfo out, const char *name, bson_value_t array)
{
	bool is_empty = array.value_type != BSON_TYPE_ARRAY ||
					mcdc_count_fields(array.value.v_doc.data) == 0;

	append_value(out, name, is_empty ? null_value : array);
}

static bson_value_t
format_truncated_arrays(McdcDoc description)
{
	McdcDoc truncations = mcdc_doc_get_document(description, "truncatedArrays");
	McdcBsonIter iter = mcdc_iterate_fields(truncations ? truncations : mcdc_empty_doc);
	StringInfoData out = mcdc_open_doc();
	McdcField element;

	while (mcdc_next_field(&iter, &element))
	{
		McdcDoc truncation = mcdc_value_get_document(&element.value);

		if (truncation != NULL)
			append_value(
				&out, element.name,
				mcdc_make_two_field_value("field", get_field(truncation, "field"),
										  "size", get_field(truncation, "newSize")));
	}
	return mcdc_close_array(&out);
}

static bson_value_t
format_update_description(McdcDoc description)
{
	StringInfoData out = mcdc_open_doc();

	append_nonempty_array(&out, "removedFields",
						  get_field(description, "removedFields"));
	append_json_string(&out, "updatedFields",
					   mcdc_doc_get_document(description, "updatedFields"));
	append_nonempty_array(&out, "truncatedArrays",
						  format_truncated_arrays(description));
	return mcdc_make_doc_value(mcdc_close_doc(&out));
}

/* Appends the Unix time "microseconds" in each of three units. */
static void
append_time(StringInfo out, int64 microseconds)
{
	append_value(out, "ts_ms", mcdc_make_int64_value(microseconds / 1000));
	append_value(out, "ts_us", mcdc_make_int64_value(microseconds));
	append_value(out, "ts_ns", mcdc_make_int64_value(microseconds * 1000));
}

static bson_value_t
format_source(const McdcEvent *event, const char *source_name)
{
	bool has_wall_time =
		get_field(event->document, "wallTime").value_type != BSON_TYPE_NULL;
	StringInfoData out = mcdc_open_doc();

	append_value(&out, "version", mcdc_make_cstring_value(MCDC_VERSION));
	append_value(&out, "connector", mcdc_make_cstring_value("mongodb"));
	append_value(&out, "name", mcdc_make_cstring_value(source_name));
	append_time(&out, event->millis * 1000);
	append_value(&out, "snapshot", mcdc_make_cstring_value("false"));
	append_value(&out, "db", mcdc_make_cstring_value(event->database));
	append_value(&out, "sequence", null_value);
	append_value(&out, "collection", mcdc_make_cstring_value(event->collection));
	append_value(&out, "ord", mcdc_make_int64_value((uint32) event->time));
	append_json_string(&out, "lsid", mcdc_doc_get_document(event->document, "lsid"));
	append_value(&out, "txnNumber", get_field(event->document, "txnNumber"));
	append_value(&out, "wallTime",
				 has_wall_time ? mcdc_make_int64_value(event->millis) : null_value);
	return mcdc_make_doc_value(mcdc_close_doc(&out));
}

McdcDoc
mcdc_format_debezium_event(const McdcEvent *event, const char *source_name)
{
	static const char *const operations[] = {[MCDC_EVENT_INSERT] = "c",
											 [MCDC_EVENT_UPDATE] = "u",
											 [MCDC_EVENT_REPLACE] = "u",
											 [MCDC_EVENT_DELETE] = "d"};
	StringInfoData out = mcdc_open_doc();

	Assert(mcdc_event_is_write(event));
	append_value(&out, "key",
				 mcdc_make_single_field_value(
					 "id", make_json_string(get_field(event->key, "_id"))));
	append_json_string(&out, "before", event->before);
	append_json_string(&out, "after", event->after);
	append_value(&out, "updateDescription",
				 event->description ? format_update_description(event->description) :
									  null_value);
	append_value(&out, "source", format_source(event, source_name));
	append_value(&out, "op", mcdc_make_cstring_value(operations[event->kind]));
	append_time(&out, GetCurrentTimestamp() - MCDC_UNIX_EPOCH);
	append_value(&out, "transaction", null_value);
	return mcdc_close_doc(&out);
}
