/*
 * bson_type.c
 *		Conversion between BSON types and their names.
 */
#include "postgres.h"

#include "lib/stringinfo.h"

#include "document/bson_type.h"

/* For each type, MongoDB's alias, then the synonyms of drivers and other tools. */
static const char *const type_names[MCDC_BSON_TYPE_COUNT][5] = {
	[MCDC_BSON_DOUBLE] = {"double", "numberDouble", "float", "float64"},
	[MCDC_BSON_STRING] = {"string", "str", "utf8", "text"},
	[MCDC_BSON_OBJECT] = {"object", "document"},
	[MCDC_BSON_ARRAY] = {"array"},
	[MCDC_BSON_BINARY] = {"binData", "binary", "bytes"},
	[MCDC_BSON_UNDEFINED] = {"undefined"},
	[MCDC_BSON_OBJECT_ID] = {"objectId", "oid"},
	[MCDC_BSON_BOOL] = {"bool", "boolean"},
	[MCDC_BSON_DATE] = {"date", "dateTime", "isoDate"},
	[MCDC_BSON_NULL] = {"null"},
	[MCDC_BSON_REGEX] = {"regex", "regexp", "regularExpression"},
	[MCDC_BSON_DB_POINTER] = {"dbPointer"},
	[MCDC_BSON_JAVASCRIPT] = {"javascript", "code"},
	[MCDC_BSON_SYMBOL] = {"symbol"},
	[MCDC_BSON_JAVASCRIPT_WITH_SCOPE] = {"javascriptWithScope", "codeWScope"},
	[MCDC_BSON_INT] = {"int", "int32", "integer", "numberInt"},
	[MCDC_BSON_TIMESTAMP] = {"timestamp"},
	[MCDC_BSON_LONG] = {"long", "int64", "bigint", "numberLong"},
	[MCDC_BSON_DECIMAL] = {"decimal", "decimal128", "numberDecimal"},
	[MCDC_BSON_MIN_KEY] = {"minKey"},
	[MCDC_BSON_MAX_KEY] = {"maxKey"},
	[MCDC_BSON_UUID] = {"uuid"},
	[MCDC_BSON_NUMBER] = {"number"},
	[MCDC_BSON_VECTOR] = {"vector"},
	[MCDC_BSON_JAVA_UUID] = {"javaLegacyUuid"},
	[MCDC_BSON_CSHARP_UUID] = {"csharpLegacyUuid"},
	[MCDC_BSON_PYTHON_UUID] = {"pythonLegacyUuid"},
};

McdcBsonType
mcdc_parse_bson_type(const char *name)
{
	StringInfoData text;

	if (name == NULL)
		return MCDC_BSON_NONE;

	initStringInfo(&text);
	for (const char *c = name; *c != '\0'; c++)
	{
		if (strchr(" \t_-$", *c) == NULL)
			appendStringInfoChar(&text, *c);
	}
	for (int type = MCDC_BSON_DOUBLE; type < MCDC_BSON_TYPE_COUNT; type++)
	{
		for (const char *const *alias = type_names[type]; *alias != NULL; alias++)
		{
			if (pg_strcasecmp(text.data, *alias) == 0)
			{
				pfree(text.data);
				return type;
			}
		}
	}

	resetStringInfo(&text);
	for (int type = MCDC_BSON_DOUBLE; type < MCDC_BSON_TYPE_COUNT; type++)
		appendStringInfo(&text, "%s%s", text.len > 0 ? ", " : "", type_names[type][0]);
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("unknown BSON type \"%s\"", name),
			errhint("Valid BSON types are: %s.", text.data));
}

const char *
mcdc_get_bson_type_name(McdcBsonType type)
{
	Assert(type < MCDC_BSON_TYPE_COUNT);
	return type_names[type][0];
}
