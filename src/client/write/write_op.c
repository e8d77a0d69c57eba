/*
 * write_op.c
 *		Builds the bodies of updates and deletes, and extracts their keys.
 */
#include "postgres.h"

#include "client/write/write_op.h"
#include "document/query_builder.h"

McdcDoc
mcdc_build_update_statement(McdcDoc filter, McdcDoc update, bool upsert)
{
	StringInfoData statement = mcdc_open_doc();
	bson_value_t value = mcdc_make_doc_value(filter);

	mcdc_append_field(&statement, "q", &value);
	value = mcdc_make_doc_value(update);
	mcdc_append_field(&statement, "u", &value);
	value = mcdc_make_bool_value(true);
	if (upsert)
		mcdc_append_field(&statement, "upsert", &value);
	return mcdc_close_doc(&statement);
}

McdcDoc
mcdc_build_delete_statement(McdcDoc filter, bool many)
{
	return mcdc_make_two_field_value("q", mcdc_make_doc_value(filter), "limit",
									 mcdc_make_int64_value(many ? 0 : 1))
		.value.v_doc.data;
}

/* This uses $in because MongoDB 4.2 fails to optimize $eq on $$ROOT. */
void
mcdc_append_document_precondition(StringInfo filter, McdcDoc doc)
{
	bson_value_t value = mcdc_make_string_value("$$ROOT", 6);
	int starts[4];

	mcdc_append_field_header(filter, BSON_TYPE_DOCUMENT, "$expr");
	starts[0] = mcdc_begin_doc(filter);
	mcdc_append_field_header(filter, BSON_TYPE_ARRAY, "$in");
	starts[1] = mcdc_begin_doc(filter);
	mcdc_append_field(filter, "0", &value);
	mcdc_append_field_header(filter, BSON_TYPE_DOCUMENT, "1");
	starts[2] = mcdc_begin_doc(filter);
	mcdc_append_field_header(filter, BSON_TYPE_ARRAY, "$literal");
	starts[3] = mcdc_begin_doc(filter);
	value = mcdc_make_doc_value(doc);
	mcdc_append_field(filter, "0", &value);
	for (int i = lengthof(starts) - 1; i >= 0; i--)
		mcdc_end_doc(filter, starts[i]);
}

McdcDoc
mcdc_get_statement_key(McdcDoc statement)
{
	McdcBsonIter iter = mcdc_iterate_fields(mcdc_doc_get_document(statement, "q"));
	StringInfoData key = mcdc_make_small_buffer();
	McdcField field;

	mcdc_begin_doc(&key);
	for (int i = 0; mcdc_next_field(&iter, &field); i++)
	{
		if (field.name[0] == '$' ||
			mcdc_doc_get_bool(mcdc_value_get_document(&field.value), "$exists"))
			break;
		mcdc_append_field(&key, field.name, &field.value);
		if (i == 0 && strcmp(field.name, "_id") == 0)
			break;
	}
	return mcdc_close_doc(&key);
}

bool
mcdc_get_equality_operand(const bson_value_t *condition, bson_value_t *operand)
{
	*operand = *condition;
	return condition->value_type != BSON_TYPE_DOCUMENT ||
		   mcdc_find_field(mcdc_value_get_document(condition), "$eq", operand);
}
