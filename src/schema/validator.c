/*
 * validator.c
 *		Validates options with the parsers that will later read them.
 */
#include "postgres.h"

#include "access/reloptions.h"
#include "catalog/pg_attribute.h"
#include "catalog/pg_foreign_server.h"
#include "catalog/pg_foreign_table.h"
#include "catalog/pg_user_mapping.h"
#include "utils/memutils.h"

#include "base/option_notices.h"
#include "client/transport/error.h"
#include "client/transport/uri.h"
#include "convert/unwind.h"
#include "document/bson_type.h"
#include "document/field_path.h"
#include "schema/foreign_table.h"
#include "schema/infer.h"
#include "schema/list_check.h"
#include "schema/list_option.h"
#include "schema/validator.h"

/*
 * A foreign table is queried without any sample of its documents, so its user must be
 * told in advance that "*" does not stand for the keys of a subdocument.
 */
static void
report_wildcard_entries(const McdcOptions *options, McdcOption option)
{
	ListCell *cell;

	foreach(cell, mcdc_normalize_field_list(options->values[option], NULL))
	{
		const McdcFieldListEntry *entry = lfirst(cell);

		if (strstr(entry->wildcard_path ? entry->wildcard_path : entry->path, "*.") !=
			NULL)
			ereport(
				NOTICE,
				errmsg(
					"\"*\" in entry \"%s\" of option \"%s\" does not match the fields of a document",
					entry->text, mcdc_get_option_name(option)),
				errdetail("It stands only for the elements of an array."));
	}
}

void
mcdc_validate_options(const McdcOptions *options, McdcOptionContext context)
{
	const char *const *values = options->values;
	ListCell *cell;

	if (context == MCDC_ON_SERVER)
		mcdc_validate_server(options);
	if (context == MCDC_ON_USER_MAPPING)
		mcdc_validate_user_mapping(options);

	if (values[MCDC_OPT_DEFAULT_DATABASE])
		(void) mcdc_parse_database(values[MCDC_OPT_DEFAULT_DATABASE]);
	if (values[MCDC_OPT_DATABASE] && values[MCDC_OPT_COLLECTION])
		(void) mcdc_parse_selector(values[MCDC_OPT_DATABASE],
								   values[MCDC_OPT_COLLECTION]);
	else if (values[MCDC_OPT_DATABASE])
		(void) mcdc_parse_database(values[MCDC_OPT_DATABASE]);
	else if (values[MCDC_OPT_COLLECTION])
		(void) mcdc_parse_collection(values[MCDC_OPT_COLLECTION]);
	foreach(cell, mcdc_get_option_list(options, MCDC_OPT_EXCLUDE_COLLECTIONS))
		(void) mcdc_parse_collection(lfirst(cell));

	(void) mcdc_parse_filter_option(options);
	(void) mcdc_parse_pipeline_option(options, MCDC_OPT_PIPELINE);
	(void) mcdc_parse_pipeline_option(options, MCDC_OPT_SNAPSHOT_PIPELINE);
	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
	{
		if (!mcdc_is_field_list_option(option))
			continue;
		(void) mcdc_parse_excluded_paths(values[option]);
		if (context == MCDC_ON_SERVER || context == MCDC_ON_TABLE)
			report_wildcard_entries(options, option);
	}
	(void) mcdc_parse_unwind_paths(values[MCDC_OPT_UNWIND_PATHS]);
	(void) mcdc_parse_metadata_list(options);
	(void) mcdc_parse_bson_type(values[MCDC_OPT_BSON_TYPE]);
	if (values[MCDC_OPT_FIELD])
		(void) mcdc_parse_path(values[MCDC_OPT_FIELD]);
	if (values[MCDC_OPT_METADATA] &&
		((values[MCDC_OPT_FIELD] &&
		  !mcdc_option_equals(options, MCDC_OPT_METADATA, "array_index")) ||
		 values[MCDC_OPT_BSON_TYPE]))
		ereport(
			ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg(
				"option \"metadata\" cannot be combined with \"field\" or \"bson_type\""));
	mcdc_report_unneeded_options(options, context);
	if (context == MCDC_ON_SERVER || context == MCDC_ON_OUTBOUND)
		mcdc_report_ineffective_table_options(options, options);
}

static void
validate_catalog_options(List *defelems, Oid catalog)
{
	McdcOptionContext context;

	switch (catalog)
	{
		case ForeignServerRelationId:
			context = MCDC_ON_SERVER;
			break;
		case UserMappingRelationId:
			context = MCDC_ON_USER_MAPPING;
			break;
		case ForeignTableRelationId:
			context = MCDC_ON_TABLE;
			break;
		case AttributeRelationId:
			context = MCDC_ON_COLUMN;
			break;
		default:
			if (defelems != NIL)
				ereport(
					ERROR, errcode(ERRCODE_FDW_INVALID_OPTION_NAME),
					errmsg("the foreign-data wrapper accepts no options"),
					errhint(
						"Set options on a server, a user mapping or a foreign table."));
			return;
	}
	mcdc_validate_options(mcdc_options_from_list(NULL, defelems, context), context);
}

PG_FUNCTION_INFO_V1(mcdc_validator);

/*
 * The validator of the foreign-data wrapper.  IMPORT FOREIGN SCHEMA calls it for each
 * column of each table without resetting the memory context, so it uses its own.
 */
Datum
mcdc_validator(PG_FUNCTION_ARGS)
{
	MemoryContext temp_context = AllocSetContextCreate(
		CurrentMemoryContext, "validator", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(temp_context);
	ErrorContextCallback error_callback = {.previous = error_context_stack,
										   .callback = mcdc_hide_statement};

	error_context_stack = &error_callback;
	validate_catalog_options(untransformRelOptions(PG_GETARG_DATUM(0)),
							 PG_GETARG_OID(1));
	error_context_stack = error_callback.previous;
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(temp_context);
	PG_RETURN_VOID();
}
