/*
 * transforms.c
 *		Determines which transforms apply to a type.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/dependency.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "parser/parse_coerce.h"
#include "parser/parse_type.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "convert/transforms.h"

McdcExtensionType
mcdc_identify_extension_type(Oid type)
{
	static const struct
	{
		const char *type_name;
		const char *extension_name;
	} known_types[] = {[MCDC_EXTENSION_TYPE_GEOMETRY] = {"geometry", "postgis"},
					   [MCDC_EXTENSION_TYPE_GEOGRAPHY] = {"geography", "postgis"},
					   [MCDC_EXTENSION_TYPE_VECTOR] = {"vector", "vector"}};
	HeapTuple tuple;
	const char *type_name;

	if (type < FirstNormalObjectId)
		return MCDC_EXTENSION_TYPE_NONE;
	tuple = typeidType(type);
	type_name = typeTypeName(tuple);
	ReleaseSysCache(tuple);
	for (int kind = MCDC_EXTENSION_TYPE_GEOMETRY; kind < lengthof(known_types); kind++)
	{
		Oid extension;

		if (strcmp(type_name, known_types[kind].type_name) != 0)
			continue;
		extension = get_extension_oid(known_types[kind].extension_name, true);
		if (OidIsValid(extension) &&
			getExtensionOfObject(TypeRelationId, type) == extension)
			return kind;
	}
	return MCDC_EXTENSION_TYPE_NONE;
}

bool
mcdc_type_supports_cast(Oid type, McdcCastSource source)
{
	char category;

	type = getBaseType(type);
	if (type_is_array(type))
		return mcdc_type_supports_cast(get_element_type(type), source);
	if (source != MCDC_CAST_STRING)
		return type == TIMESTAMPTZOID || type == TIMESTAMPOID || type == DATEOID;

	category = TypeCategory(type);
	if (category == TYPCATEGORY_NUMERIC)
		return type == INT2OID || type == INT4OID || type == INT8OID ||
			   type == FLOAT4OID || type == FLOAT8OID || type == NUMERICOID;
	return category != TYPCATEGORY_STRING && category != TYPCATEGORY_COMPOSITE &&
		   type != CHAROID;
}

bool
mcdc_type_contains(Oid type, Oid member_type)
{
	TupleDesc descriptor;
	bool found = false;

	check_stack_depth();
	type = getBaseType(type);
	if (type_is_array(type))
		return mcdc_type_contains(get_element_type(type), member_type);
	if (!type_is_rowtype(type))
		return type == member_type;

	descriptor = lookup_rowtype_tupdesc(type, -1);
	for (int i = 0; i < descriptor->natts && !found; i++)
		found = !TupleDescAttr(descriptor, i)->attisdropped &&
				mcdc_type_contains(TupleDescAttr(descriptor, i)->atttypid, member_type);
	ReleaseTupleDesc(descriptor);
	return found;
}

McdcTransforms
mcdc_select_transforms(McdcTransforms transforms, Oid type, McdcBsonType declared_type)
{
	if (transforms.legacy_uuid_type == MCDC_BSON_NONE &&
		mcdc_bson_type_is_legacy_uuid(declared_type))
		transforms.legacy_uuid_type = declared_type;
	if (transforms.legacy_uuid_type != MCDC_BSON_NONE &&
		!mcdc_type_contains(type, UUIDOID))
		transforms.legacy_uuid_type = MCDC_BSON_NONE;
	if (transforms.cast_from != MCDC_CAST_NONE &&
		!mcdc_type_supports_cast(type, transforms.cast_from))
		transforms.cast_from = MCDC_CAST_NONE;
	transforms.plain_json = transforms.plain_json && mcdc_type_contains(type, JSONBOID);
	return transforms;
}

int
mcdc_set_portable_formats(void)
{
	static const char *const settings[][2] = {{"datestyle", "ISO, YMD"},
											  {"intervalstyle", "postgres"},
											  {"extra_float_digits", "1"},
											  {"timezone", "UTC"},
											  {"timezone_abbreviations", "Default"}};
	int nest_level = NewGUCNestLevel();

	for (int i = 0; i < lengthof(settings); i++)
		if (strcmp(GetConfigOption(settings[i][0], false, false), settings[i][1]) != 0)
			(void) set_config_option(settings[i][0], settings[i][1], PGC_USERSET,
									 PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	return nest_level;
}
