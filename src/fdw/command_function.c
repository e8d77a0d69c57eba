/*
 * command_function.c
 *		mongo_cdc.command(), which runs a user-specified MongoDB command.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "client/read/namespace.h"
#include "client/transport/command.h"
#include "convert/json/json.h"
#include "fdw/source/collection_stats.h"
#include "fdw/source/lookup_cache.h"

PG_FUNCTION_INFO_V1(mcdc_command);

/*
 * Takes a server name, a database name and a command as Extended JSON. Returns the
 * reply as jsonb.
 */
Datum
mcdc_command(PG_FUNCTION_ARGS)
{
	ForeignServer *server = mcdc_lookup_server(NameStr(*PG_GETARG_NAME(0)));
	char *database = text_to_cstring(PG_GETARG_TEXT_PP(1));
	ErrorContextCallback error_callback = {.previous = error_context_stack,
										   .callback = mcdc_hide_statement};
	McdcCommandRequest request = {.database = database, .to_primary = true};
	McdcAsyncCommand *call;
	McdcDoc reply;
	McdcDoc write_error;
	Jsonb *result;

	if (strcmp(database, "$external") != 0)
		request.database = mcdc_parse_database(mcdc_escape_name(database)).text;

	error_context_stack = &error_callback;
	request.command =
		mcdc_json_to_doc(text_to_cstring(PG_GETARG_TEXT_PP(2)), "command");
	call = mcdc_async_create(mcdc_get_connection(server->serverid, GetUserId()));

	/* The command can modify any collection. */
	mcdc_cache_invalidate(NULL, NULL);
	mcdc_invalidate_collection_stats();
	mcdc_async_send(call, &request);
	reply = mcdc_async_wait(call, NULL);

	/*
	 * MongoDB reports these errors in a reply with "ok": 1, where a script would not
	 * notice them.
	 */
	write_error = mcdc_doc_get_document(reply, "writeErrors.0");
	if (write_error == NULL)
		write_error = mcdc_doc_get_document(reply, "writeConcernError");
	if (write_error != NULL)
		mcdc_raise_remote_error(mcdc_make_server_error(write_error),
								server->servername);
	error_context_stack = error_callback.previous;

	result = mcdc_doc_to_jsonb(reply);
	mcdc_async_reset(call);
	PG_RETURN_JSONB_P(result);
}
