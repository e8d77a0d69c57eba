/*
 * stored_id.c
 *		Converts the key of a stored row to an _id, or to text for a message.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "convert/encode/encode_value.h"
#include "inbound/target/stored_id.h"
#include "sync/row_diff.h"

/*
 * Stores the values of _id that the key "value" of "column" may have been decoded from
 * in "candidates", and returns their number.
 */
static int
list_id_candidates(const McdcColumn *column, Datum value, bson_value_t *candidates)
{
	McdcBsonType bson_type = mcdc_parse_bson_type(column->bson_type);
	Oid type = getBaseType(column->type);
	int count = 0;

	if (mcdc_id_type_is_text(type))
		return mcdc_parse_document_id(TextDatumGetCString(value), bson_type,
									  candidates);

	/* A numeric bson_type does not restrict _id to that type. */
	if (type != UUIDOID && type != BYTEAOID)
		bson_type = MCDC_BSON_NONE;
	candidates[count++] =
		mcdc_encode_value(mcdc_encoder_create(type, -1, bson_type, true), value, NULL);
	if (type == NUMERICOID)
		candidates[count++] =
			(bson_value_t){.value_type = BSON_TYPE_DOUBLE,
						   .value.v_double = DatumGetFloat8(
							   DirectFunctionCall1(numeric_float8_no_overflow, value))};
	return count;
}

McdcCapturedCollection *
mcdc_identify_document(McdcTarget *target, const Datum *key, bson_value_t *id)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	McdcKeyDigest expected =
		mcdc_compute_key_digest(mapping->key_columns, mapping->key_count, key);
	bson_value_t candidates[MCDC_MAX_ID_CANDIDATES];
	int candidate_count = list_id_candidates(mcdc_get_mapped_id_column(mapping),
											 key[mapping->key_count - 1], candidates);
	ListCell *cell;

	foreach(cell, target->collections)
	{
		for (int i = 0; i < candidate_count; i++)
		{
			Datum candidate_key[MCDC_MAX_KEY_COLUMNS];
			McdcKeyDigest actual;

			if (!mcdc_build_row_key(lfirst(cell), mapping, &candidates[i],
									candidate_key))
				continue;
			actual = mcdc_compute_key_digest(mapping->key_columns, mapping->key_count,
											 candidate_key);
			if (memcmp(&actual, &expected, sizeof(McdcKeyDigest)) != 0)
				continue;
			*id = candidates[i];
			return lfirst(cell);
		}
	}
	return NULL;
}

void
mcdc_init_id_formatter(McdcIdFormatter *formatter, const McdcColumnMapping *mapping)
{
	Oid function;

	getTypeOutputInfo(mcdc_get_mapped_id_column(mapping)->type, &function,
					  &formatter->is_varlena);
	fmgr_info(function, &formatter->output_function);
}

const char *
mcdc_format_stored_id(McdcIdFormatter *formatter, Datum id, bool isnull)
{
	if (isnull || (formatter->is_varlena && VARATT_IS_EXTERNAL(DatumGetPointer(id))))
		return "unknown";
	return OutputFunctionCall(&formatter->output_function, id);
}
