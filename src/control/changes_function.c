/*
 * changes_function.c
 *		mongo_cdc.changes(), which returns change events as rows.
 */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "base/function_args.h"
#include "client/stream/change_stream.h"
#include "client/stream/cluster_time.h"
#include "control/debezium_format.h"
#include "control/source_validation.h"
#include "convert/json/json.h"
#include "document/field_path.h"
#include "inbound/stream/resume_position.h"
#include "inbound/target/target.h"
#include "schema/list_check.h"
#include "schema/transform_options.h"

typedef struct ChangesState
{
	ReturnSetInfo *result;
	MemoryContext context;
	McdcSelector selector;
	const McdcOptions *options;
	McdcFieldMask mask;
	const char *server_name;
	bool debezium;
	bool plain_json;

	/*
	 * The most recent event is buffered, because the last row must have the resume
	 * token of the end of the stream.
	 */
	char *token;
	int64 millis;
	Jsonb *event;
} ChangesState;

/* Returns the part of "image" that the caller may see, or NULL if "image" is NULL. */
static McdcDoc
mask_image(McdcDoc image, const ChangesState *state)
{
	return image ? mcdc_apply_field_mask(&state->mask, image) : NULL;
}

static void
append_image(bson_t *out, const char *name, McdcDoc image, const ChangesState *state)
{
	if (image == NULL)
		BSON_APPEND_NULL(out, name);
	else
		mcdc_bson_append_doc(out, name, mask_image(image, state));
}

static McdcDoc
format_mongodb_event(const McdcEvent *event, const ChangesState *state)
{
	bson_t *out = mcdc_bson_new();
	bson_iter_t iter;

	/* An event that was split has an _id for each fragment.  Return only one. */
	if (event->fragment != NULL)
		mcdc_bson_append_doc(out, "_id", event->token);
	mcdc_doc_iter_init(event->document, &iter);
	while (bson_iter_next(&iter))
	{
		const char *name = bson_iter_key(&iter);

		/* updateDescription could reveal any part of a masked field. */
		if ((event->fragment != NULL && strcmp(name, "_id") == 0) ||
			strcmp(name, "splitEvent") == 0 ||
			(!mcdc_field_mask_is_empty(&state->mask) &&
			 strcmp(name, "updateDescription") == 0))
			continue;
		if (strncmp(name, "fullDocument", strlen("fullDocument")) == 0 ||
			strcmp(name, "documentKey") == 0)
			append_image(out, name, mcdc_iter_get_document(&iter), state);
		else
			bson_append_iter(out, NULL, 0, &iter);
	}
	return bson_get_data(out);
}

static McdcDoc
format_debezium_event(const McdcEvent *event, const ChangesState *state)
{
	McdcEvent visible = *event;

	visible.before = mask_image(event->before, state);
	visible.after = mask_image(event->after, state);
	if (!mcdc_field_mask_is_empty(&state->mask))
		visible.description = NULL;
	return mcdc_format_debezium_event(&visible, state->server_name);
}

/*
 * Stores the buffered event, or nulls if there is none, with the resume token "token".
 */
static void
store_result_row(ChangesState *state, const char *token)
{
	Datum values[] = {CStringGetTextDatum(token),
					  TimestampTzGetDatum(mcdc_unix_millis_to_timestamp(state->millis)),
					  PointerGetDatum(state->event)};
	bool nulls[] = {false, state->event == NULL, state->event == NULL};

	tuplestore_putvalues(state->result->setResult, state->result->setDesc, values,
						 nulls);
}

static bool
event_matches_selector(const McdcEvent *event, const McdcSelector *selector)
{
	if (event->kind == MCDC_EVENT_DROP_DATABASE)
		return mcdc_name_matches(selector->database, event->database);
	return event->collection != NULL &&
		   (mcdc_selector_matches(selector, event->database, event->collection) ||
			(event->new_collection != NULL &&
			 mcdc_selector_matches(selector, event->new_database,
								   event->new_collection)));
}

static void
handle_event(const McdcEvent *event, void *arg)
{
	ChangesState *state = arg;
	bson_value_t document;
	Jsonb *jsonb;

	if (!event_matches_selector(event, &state->selector) ||
		(state->debezium && !mcdc_event_is_write(event)))
		return;
	if (mcdc_event_is_write(event))
		mcdc_reject_hashed_shard_key(state->options, &state->selector, event->key);
	if (state->event != NULL)
	{
		store_result_row(state, state->token);
		pfree(state->token);
		pfree(state->event);
	}
	document =
		mcdc_make_doc_value(state->debezium ? format_debezium_event(event, state) :
											  format_mongodb_event(event, state));
	jsonb = state->plain_json ? mcdc_value_to_plain_jsonb(&document) :
								mcdc_value_to_jsonb(&document);
	state->event = memcpy(MemoryContextAlloc(state->context, VARSIZE(jsonb)), jsonb,
						  VARSIZE(jsonb));
	state->token = MemoryContextStrdup(state->context, mcdc_doc_to_json(event->token));
	state->millis = event->millis;
}

/* Returns the position of the argument "resume_token" or "since"; zero for neither. */
static McdcResumePosition
get_start_position(FunctionCallInfo fcinfo)
{
	McdcResumePosition start = {0};

	if (!PG_ARGISNULL(3))
	{
		start.token = mcdc_parse_resume_token(mcdc_get_optional_text_arg(fcinfo, 3));
		start.time = mcdc_get_token_time(start.token) - 1;
	}
	else if (!PG_ARGISNULL(4))
		start.time = mcdc_time_from_millis(PG_GETARG_TIMESTAMPTZ(4) / 1000 -
										   MCDC_UNIX_EPOCH / 1000);
	return start;
}

/* A consumer polls, so sample only at a session's first call with these arguments. */
static void
check_field_lists_once(McdcConnection *connection, const ForeignServer *server,
					   const McdcSelector *selector, const McdcOptions *options)
{
	static List *checked_arguments = NIL;
	const char *excluded = mcdc_get_option_text(options, MCDC_OPT_EXCLUDE_FIELDS);
	const char *hashed = mcdc_get_option_text(options, MCDC_OPT_HASH_FIELDS);
	String *arguments = makeString(psprintf(
		"%u %s\n%s\n%s\n%s", server->serverid, selector->database.text,
		selector->collection.text, excluded ? excluded : "", hashed ? hashed : ""));
	MemoryContext old_context;

	if (list_member(checked_arguments, arguments))
		return;
	mcdc_check_selector_field_lists(connection, selector, options);
	old_context = MemoryContextSwitchTo(TopMemoryContext);
	checked_arguments =
		lappend(checked_arguments, makeString(pstrdup(strVal(arguments))));
	MemoryContextSwitchTo(old_context);
}

PG_FUNCTION_INFO_V1(mcdc_changes);

Datum
mcdc_changes(PG_FUNCTION_ARGS)
{
	ForeignServer *server = mcdc_lookup_server(
		NameStr(*DatumGetName(mcdc_get_required_arg(fcinfo, 0, "server"))));
	Jsonb *user_options = DatumGetJsonbP(mcdc_get_required_arg(fcinfo, 5, "options"));
	McdcOptions *options = mcdc_options_from_jsonb(mcdc_get_server_options(server),
												   user_options, MCDC_ON_CHANGES);
	ChangesState state = {
		.result = (ReturnSetInfo *) fcinfo->resultinfo,
		.context = CurrentMemoryContext,
		.selector =
			mcdc_parse_selector(mcdc_get_required_text_arg(fcinfo, 1, "database"),
								mcdc_get_required_text_arg(fcinfo, 2, "collection")),
		.options = options,
		.server_name = server->servername,
		.debezium = mcdc_option_equals(options, MCDC_OPT_FORMAT, "debezium")};
	McdcStreamOptions stream_options =
		mcdc_get_selector_stream_options(&state.selector);
	McdcConnection *connection = mcdc_get_connection(server->serverid, GetUserId());
	McdcResumePosition position = get_start_position(fcinfo);

	if (state.debezium &&
		mcdc_option_equals(mcdc_options_from_jsonb(NULL, user_options, MCDC_ON_CHANGES),
						   MCDC_OPT_JSON_FORMAT, "plain"))
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("json_format 'plain' cannot be combined with format 'debezium'"));
	state.plain_json =
		!state.debezium && mcdc_option_equals(options, MCDC_OPT_JSON_FORMAT, "plain");
	state.mask =
		mcdc_load_field_mask(options, &state.selector, server->serverid, GetUserId());
	if (!mcdc_field_mask_is_empty(&state.mask))
		check_field_lists_once(connection, server, &state.selector, options);
	InitMaterializedSRF(fcinfo, 0);
	if (mcdc_get_topology(connection)->standalone)
		mcdc_validate_change_stream(connection, &stream_options);

	/*
	 * A caller that resumes may be reading the events before a drop of the collection.
	 */
	if (position.token == NULL)
		mcdc_check_collection_has_stream(connection, &state.selector,
										 position.time == 0 ? WARNING : DEBUG1);
	stream_options.pre_images = mcdc_get_option_bool(options, MCDC_OPT_FULL_CHANGELOG);
	stream_options.full_document =
		stream_options.pre_images ? "whenAvailable" : "updateLookup";
	if (!mcdc_read_events(
			connection, &stream_options, &position, 0,
			(int) mcdc_get_option_int(options, MCDC_OPT_POLL_MAX_BATCH_SIZE),
			handle_event, &state))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("the requested position is no longer in MongoDB's oplog"),
			errhint(
				"Read the collection again, after taking a new token: call changes() with neither resume_token nor since."));
	store_result_row(&state, mcdc_doc_to_json(position.token));
	return (Datum) 0;
}
