/*
 * transform_options.c
 *		Reads hash_fields, hash_key, cast_from, json_format and uuid_representation.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "base/temp_encryption.h"
#include "client/transport/connection.h"
#include "schema/list_option.h"
#include "schema/transform_options.h"

const char *
mcdc_get_hash_key(const ForeignServer *server, Oid user_id)
{
	const UserMapping *mapping = mcdc_get_user_mapping(server, user_id);

	return mcdc_get_option_text(
		mcdc_options_from_list(NULL, mapping->options, MCDC_ON_USER_MAPPING),
		MCDC_OPT_HASH_KEY);
}

static const char *
require_hash_key(Oid server_id, Oid user_id)
{
	const ForeignServer *server = GetForeignServer(server_id);
	const char *key = mcdc_get_hash_key(server, user_id);

	if (key == NULL || *key == '\0')
		ereport(
			ERROR, errcode(ERRCODE_FDW_OPTION_NAME_NOT_FOUND),
			errmsg(
				"option \"hash_fields\" requires the user mapping option \"hash_key\""),
			errdetail(
				"The user mapping that role \"%s\" uses for server \"%s\" has no key.",
				GetUserNameFromId(user_id, false), server->servername),
			errhint("Set hash_key to a long random secret with ALTER USER MAPPING."));
	return key;
}

List *
mcdc_get_hashed_paths(const McdcOptions *options, const McdcSelector *selector)
{
	return mcdc_parse_excluded_paths(
		mcdc_get_field_list(options, MCDC_OPT_HASH_FIELDS, selector));
}

McdcFieldMask
mcdc_load_field_mask(const McdcOptions *options, const McdcSelector *selector,
					 Oid server_id, Oid user_id)
{
	McdcFieldMask mask = {
		.excluded_paths = mcdc_parse_excluded_paths(
			mcdc_get_field_list(options, MCDC_OPT_EXCLUDE_FIELDS, selector)),
		.hashed_paths = mcdc_get_hashed_paths(options, selector)};

	if (mask.hashed_paths != NIL)
	{
		mask.hash_key = pstrdup(require_hash_key(server_id, user_id));
		mcdc_enable_temp_encryption();
	}
	return mask;
}

static void
reject_hashed_key_field(const char *dotted_name, List *hashed_paths)
{
	const McdcPath *path = mcdc_parse_path(dotted_name);
	ListCell *cell;

	foreach(cell, hashed_paths)
		if (mcdc_path_starts_with(path, lfirst(cell)) ||
			mcdc_path_starts_with(lfirst(cell), path))
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot hash field \"%s\", which is part of a shard key",
					   mcdc_format_path(lfirst(cell))),
				errdetail(
					"MongoDB includes the clear values of a shard key in resume tokens."),
				errhint(
					"Remove the field from option \"hash_fields\", or reshard the collection."));
}

void
mcdc_reject_hashed_shard_key(const McdcOptions *options, const McdcSelector *selector,
							 McdcDoc document_key)
{
	McdcField field;

	if (!mcdc_option_is_set(options, MCDC_OPT_HASH_FIELDS))
		return;
	for (McdcBsonIter iter = mcdc_iterate_fields(document_key);
		 mcdc_next_field(&iter, &field);)
		if (strcmp(field.name, "_id") != 0)
			reject_hashed_key_field(field.name,
									mcdc_get_hashed_paths(options, selector));
}

McdcBsonType
mcdc_get_legacy_uuid_type(const McdcOptions *options)
{
	static const McdcBsonType types[] = {MCDC_BSON_NONE, MCDC_BSON_JAVA_UUID,
										 MCDC_BSON_CSHARP_UUID, MCDC_BSON_PYTHON_UUID};

	if (!mcdc_option_is_set(options, MCDC_OPT_UUID_REPRESENTATION))
		return MCDC_BSON_NONE;
	return types[mcdc_get_option_keyword(options, MCDC_OPT_UUID_REPRESENTATION)];
}

[[noreturn]] static void
report_inapplicable_option(const McdcColumn *column, McdcOption option,
						   const char *detail)
{
	ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
			errmsg("option \"%s\" does not apply to column \"%s\"",
				   mcdc_get_option_name(option), column->name),
			errdetail_internal("%s", detail));
}

static const char *
get_cast_source_name(McdcCastSource source)
{
	return mcdc_get_keyword_name(MCDC_OPT_CAST_FROM, (int) source - MCDC_CAST_STRING);
}

/* Returns the reason why the cast of "column" does not apply to it, or NULL. */
static const char *
explain_invalid_cast(const McdcColumn *column)
{
	McdcCastSource source = column->transforms.cast_from;
	McdcBsonType bson_type = mcdc_parse_bson_type(column->bson_type);
	const char *name = get_cast_source_name(source);

	if (column->metadata != MCDC_META_NONE)
		return "It is a metadata column.";
	if (mcdc_column_is_id(column))
		return "Different \"_id\" values could be cast to the same key.";
	if (!mcdc_type_supports_cast(column->type, source))
		return psprintf("There is no cast from %s to type %s.", name,
						format_type_be(column->type));
	if (bson_type != MCDC_BSON_NONE &&
		(source == MCDC_CAST_STRING ? bson_type != MCDC_BSON_STRING :
									  !mcdc_bson_type_is_number(bson_type)))
		return psprintf("A cast from %s conflicts with bson_type '%s'.", name,
						column->bson_type);
	return NULL;
}

void
mcdc_set_column_transforms(McdcColumn *column, const McdcOptions *options)
{
	const char *reason;

	if (mcdc_option_is_set(options, MCDC_OPT_CAST_FROM))
	{
		column->transforms.cast_from =
			MCDC_CAST_STRING + mcdc_get_option_keyword(options, MCDC_OPT_CAST_FROM);
		if ((reason = explain_invalid_cast(column)) != NULL)
			report_inapplicable_option(column, MCDC_OPT_CAST_FROM, reason);
	}
	if (mcdc_option_is_set(options, MCDC_OPT_UUID_REPRESENTATION))
	{
		if (!mcdc_type_contains(column->type, UUIDOID))
			report_inapplicable_option(
				column, MCDC_OPT_UUID_REPRESENTATION,
				psprintf("Its type is %s, not uuid.", format_type_be(column->type)));
		column->transforms.legacy_uuid_type = mcdc_get_legacy_uuid_type(options);
		column->has_own_uuid_representation = true;
	}
}

void
mcdc_inherit_column_transforms(McdcColumn *column, const McdcOptions *options)
{
	McdcTransforms *transforms = &column->transforms;

	transforms->plain_json = mcdc_option_is_set(options, MCDC_OPT_JSON_FORMAT) &&
							 mcdc_option_equals(options, MCDC_OPT_JSON_FORMAT, "plain");
	if (!column->has_own_uuid_representation)
		transforms->legacy_uuid_type = mcdc_get_legacy_uuid_type(options);

	/* The option overrides the byte order that inference has stored in bson_type. */
	if (transforms->legacy_uuid_type != MCDC_BSON_NONE &&
		mcdc_bson_type_is_legacy_uuid(mcdc_parse_bson_type(column->bson_type)))
		column->bson_type = mcdc_get_bson_type_name(transforms->legacy_uuid_type);
}

char *
mcdc_describe_column_transforms(const McdcColumn *column)
{
	McdcTransforms transforms = mcdc_get_column_transforms(column);
	StringInfoData text = mcdc_make_small_buffer();

	if (transforms.cast_from != MCDC_CAST_NONE)
		appendStringInfo(&text, " from %s", get_cast_source_name(transforms.cast_from));
	if (transforms.legacy_uuid_type != MCDC_BSON_NONE)
		appendStringInfo(&text, " as %s",
						 mcdc_get_bson_type_name(transforms.legacy_uuid_type));
	if (transforms.plain_json)
		appendStringInfoString(&text, " plain");
	return text.data;
}
