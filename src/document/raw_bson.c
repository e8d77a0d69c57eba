/*
 * raw_bson.c
 *		Reads and writes the fields of serialized BSON.
 */
#include "postgres.h"

#include "document/raw_bson.h"

void
mcdc_read_uncommon_value(McdcBsonIter *iter, McdcField *field)
{
	bson_iter_t libbson_iter;

	if (!bson_iter_init_from_data_at_offset(&libbson_iter, iter->doc,
											mcdc_doc_size(iter->doc),
											iter->next - iter->doc, field->name_length))
		mcdc_report_malformed_bson();
	field->value = *bson_iter_value(&libbson_iter);
	iter->next = iter->doc + libbson_iter.next_off;
}

int
mcdc_count_fields(McdcDoc doc)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;
	int count = 0;

	while (mcdc_next_field(&iter, &field))
		count++;
	return count;
}

bool
mcdc_find_field(McdcDoc doc, const char *name, bson_value_t *value)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		if (strcmp(field.name, name) == 0)
		{
			*value = field.value;
			return true;
		}
	}
	return false;
}

/* An inline appendBinaryStringInfo(), since most appends are at most eight bytes. */
static inline void
append_bytes(StringInfo out, const void *bytes, size_t length)
{
	if (unlikely(length >= out->maxlen - out->len))
		enlargeStringInfo(out, (int) length);
	if (length > 0)
		memcpy(out->data + out->len, bytes, length);
	out->len += (int) length;
	out->data[out->len] = '\0';
}

static void
append_uint32(StringInfo out, uint32 word)
{
	word = BSON_UINT32_TO_LE(word);
	append_bytes(out, &word, sizeof(word));
}

static void
append_uint64(StringInfo out, uint64 word)
{
	word = BSON_UINT64_TO_LE(word);
	append_bytes(out, &word, sizeof(word));
}

static void
append_cstring(StringInfo out, const char *string)
{
	append_bytes(out, string, strlen(string) + 1);
}

static void
append_string(StringInfo out, const char *string, uint32 length)
{
	append_uint32(out, length + 1);
	append_bytes(out, string, length);
	appendStringInfoCharMacro(out, '\0');
}

static void
append_binary(StringInfo out, const bson_value_t *value)
{
	uint32 length = value->value.v_binary.data_len;
	bool repeats_length =
		value->value.v_binary.subtype == BSON_SUBTYPE_BINARY_DEPRECATED;

	append_uint32(out, length + (repeats_length ? 4 : 0));
	appendStringInfoCharMacro(out, (char) value->value.v_binary.subtype);
	if (repeats_length)
		append_uint32(out, length);
	append_bytes(out, value->value.v_binary.data, length);
}

int
mcdc_begin_doc(StringInfo out)
{
	append_uint32(out, 0);
	return out->len - 4;
}

void
mcdc_end_doc(StringInfo out, int start)
{
	uint32 size;

	Assert(start >= 0 && start + 4 <= out->len);
	appendStringInfoCharMacro(out, '\0');
	size = BSON_UINT32_TO_LE(out->len - start);
	memcpy(out->data + start, &size, sizeof(size));
}

void
mcdc_append_field_header(StringInfo out, bson_type_t type, const char *name)
{
	appendStringInfoCharMacro(out, (char) type);
	append_cstring(out, name);
}

void
mcdc_append_field_payload(StringInfo out, const bson_value_t *value)
{
	switch (value->value_type)
	{
		case BSON_TYPE_DOUBLE:
		case BSON_TYPE_INT64:
		case BSON_TYPE_DATE_TIME:
			append_uint64(out, value->value.v_int64);
			break;
		case BSON_TYPE_UTF8:
		case BSON_TYPE_SYMBOL:
		case BSON_TYPE_CODE:
			append_string(out, value->value.v_utf8.str, value->value.v_utf8.len);
			break;
		case BSON_TYPE_DOCUMENT:
		case BSON_TYPE_ARRAY:
			append_bytes(out, value->value.v_doc.data, value->value.v_doc.data_len);
			break;
		case BSON_TYPE_BINARY:
			append_binary(out, value);
			break;
		case BSON_TYPE_OID:
			append_bytes(out, value->value.v_oid.bytes, 12);
			break;
		case BSON_TYPE_BOOL:
			appendStringInfoCharMacro(out, value->value.v_bool ? 1 : 0);
			break;
		case BSON_TYPE_REGEX:
			append_cstring(out, value->value.v_regex.regex);
			append_cstring(out, value->value.v_regex.options);
			break;
		case BSON_TYPE_DBPOINTER:
			append_string(out, value->value.v_dbpointer.collection,
						  value->value.v_dbpointer.collection_len);
			append_bytes(out, value->value.v_dbpointer.oid.bytes, 12);
			break;
		case BSON_TYPE_CODEWSCOPE:
			append_uint32(out, 9 + value->value.v_codewscope.code_len +
								   value->value.v_codewscope.scope_len);
			append_string(out, value->value.v_codewscope.code,
						  value->value.v_codewscope.code_len);
			append_bytes(out, value->value.v_codewscope.scope_data,
						 value->value.v_codewscope.scope_len);
			break;
		case BSON_TYPE_INT32:
			append_uint32(out, value->value.v_int32);
			break;
		case BSON_TYPE_TIMESTAMP:
			append_uint32(out, value->value.v_timestamp.increment);
			append_uint32(out, value->value.v_timestamp.timestamp);
			break;
		case BSON_TYPE_DECIMAL128:
			append_uint64(out, value->value.v_decimal128.low);
			append_uint64(out, value->value.v_decimal128.high);
			break;
		default:
			/* null, undefined, minKey and maxKey have no payload. */
			break;
	}
}

void
mcdc_append_field(StringInfo out, const char *name, const bson_value_t *value)
{
	mcdc_append_field_header(out, value->value_type, name);
	mcdc_append_field_payload(out, value);
}

bson_value_t
mcdc_make_single_field_value(const char *name, bson_value_t value)
{
	StringInfoData doc = mcdc_make_small_buffer();

	mcdc_begin_doc(&doc);
	mcdc_append_field(&doc, name, &value);
	return mcdc_make_doc_value(mcdc_close_doc(&doc));
}

bson_value_t
mcdc_make_two_field_value(const char *name1, bson_value_t value1, const char *name2,
						  bson_value_t value2)
{
	StringInfoData doc = mcdc_make_small_buffer();

	mcdc_begin_doc(&doc);
	mcdc_append_field(&doc, name1, &value1);
	mcdc_append_field(&doc, name2, &value2);
	return mcdc_make_doc_value(mcdc_close_doc(&doc));
}

McdcDoc
mcdc_db_pointer_to_doc(const bson_value_t *pointer)
{
	bson_value_t ref =
		mcdc_make_string_value(pointer->value.v_dbpointer.collection,
							   pointer->value.v_dbpointer.collection_len);
	bson_value_t id = {.value_type = BSON_TYPE_OID,
					   .value.v_oid = pointer->value.v_dbpointer.oid};

	return mcdc_make_two_field_value("$ref", ref, "$id", id).value.v_doc.data;
}

StringInfoData
mcdc_open_doc(void)
{
	StringInfoData doc;

	initStringInfo(&doc);
	mcdc_begin_doc(&doc);
	return doc;
}

McdcDoc
mcdc_close_doc(StringInfo doc)
{
	mcdc_end_doc(doc, 0);
	return (McdcDoc) doc->data;
}

bson_value_t
mcdc_close_array(StringInfo array)
{
	bson_value_t value = mcdc_make_doc_value(mcdc_close_doc(array));

	value.value_type = BSON_TYPE_ARRAY;
	return value;
}
