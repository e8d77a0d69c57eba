/*
 * raw_bson.h
 *		Reads and writes the fields of serialized BSON.
 *
 * Every replicated byte passes through mcdc_next_field(), so it decodes the common
 * types inline instead of using libbson's iterator.  Output goes to a StringInfo,
 * which cannot leak on error and can be truncated.
 */
#ifndef MCDC_RAW_BSON_H
#define MCDC_RAW_BSON_H

#include "lib/stringinfo.h"

#include "document/document.h"

/*
 * Returns the eight bytes at "bytes", which may be unaligned.
 *
 * Most field names and strings are so short that a call to memcpy() or memcmp() costs
 * more than the work itself.  The next three functions use overlapping loads instead,
 * and never read past the end of their input.
 */
static inline uint64
mcdc_load_word(const char *bytes)
{
	uint64 word;

	memcpy(&word, bytes, sizeof(word));
	return word;
}

/*
 * Returns a word that contains each of the "length" (1 to 8) bytes at "bytes", some
 * of them repeated, and no other byte.
 */
static inline uint64
mcdc_load_partial_word(const char *bytes, int length)
{
	uint32 head;
	uint32 tail;

	Assert(length >= 1 && length <= 8);

	if (length >= 4)
	{
		memcpy(&head, bytes, sizeof(head));
		memcpy(&tail, bytes + length - 4, sizeof(tail));
	}
	else
		head = tail = (uint32) (uint8) bytes[0] * 0x01000001 |
					  (uint8) bytes[length / 2] << 8 | (uint8) bytes[length - 1] << 16;
	return (uint64) head << 32 | tail;
}

/* Returns true if the first "length" bytes of "a" and "b" are equal. */
static inline bool
mcdc_bytes_equal(const char *a, const char *b, int length)
{
	if (length > 8 || length == 0)
		return memcmp(a, b, length) == 0;
	return mcdc_load_partial_word(a, length) == mcdc_load_partial_word(b, length);
}

/* Copies "length" bytes from "source" to "destination", like memcpy(). */
static inline void
mcdc_copy_bytes(char *destination, const char *source, int length)
{
	if (length > 16)
		memcpy(destination, source, length);
	else if (length >= 8)
	{
		memcpy(destination, source, 8);
		memcpy(destination + length - 8, source + length - 8, 8);
	}
	else if (length >= 4)
	{
		memcpy(destination, source, 4);
		memcpy(destination + length - 4, source + length - 4, 4);
	}
	else if (length > 0)
	{
		destination[0] = source[0];
		destination[length / 2] = source[length / 2];
		destination[length - 1] = source[length - 1];
	}
}

typedef struct McdcField
{
	const char *name; /* NUL-terminated, but may be invalid UTF-8 */
	int name_length;
	bson_value_t value; /* points into the document */
} McdcField;

/*
 * Compares the names of "a" and "b" by length, then bytewise.  This is both the key
 * order of jsonb and the numeric order of array indexes.  The names need no terminator.
 */
static inline int
mcdc_compare_field_names(const McdcField *a, const McdcField *b)
{
	if (a->name_length != b->name_length)
		return a->name_length - b->name_length;
	if (a->name_length > 0 && a->name[0] != b->name[0])
		return (uint8) a->name[0] - (uint8) b->name[0];
	return memcmp(a->name, b->name, a->name_length);
}

/* An iterator over the fields of one document or array. */
typedef struct McdcBsonIter
{
	McdcDoc doc;
	const uint8 *next;
	const uint8 *end; /* the document's terminating NUL */
} McdcBsonIter;

/*
 * Slow path of mcdc_next_field(): reads the value of "field" through libbson and
 * advances "iter".  Raises an error for malformed BSON.
 */
extern void mcdc_read_uncommon_value(McdcBsonIter *iter, McdcField *field);

/* Returns an iterator positioned before the first field of "doc". */
static inline McdcBsonIter
mcdc_iterate_fields(McdcDoc doc)
{
	uint32 size = mcdc_doc_size(doc);

	if (unlikely(size < 5 || doc[size - 1] != 0))
		mcdc_report_malformed_bson();
	return (McdcBsonIter) {doc, doc + 4, doc + size - 1};
}

/* Returns the little-endian integer at "bytes", which may be unaligned. */
static inline uint64
mcdc_load_uint64(const uint8 *bytes)
{
	return BSON_UINT64_FROM_LE(mcdc_load_word((const char *) bytes));
}

/* Reads the next field of "iter" into *field.  Returns false at the end.  */
static pg_attribute_always_inline bool
mcdc_next_field(McdcBsonIter *iter, McdcField *field)
{
	bson_value_t *value = &field->value;
	const uint8 *data = iter->next;
	int64 remaining;
	int64 size;

	if (data >= iter->end)
		return false;
	value->value_type = *data++;
	field->name = (const char *) data;
	while (*data != 0)
		data++;
	field->name_length = (const char *) data++ - field->name;
	remaining = iter->end - data;

	if (value->value_type == BSON_TYPE_UTF8 && remaining >= 5 &&
		(size = (int64) mcdc_doc_size(data) + 4) <= remaining && size >= 5)
	{
		value->value.v_utf8.str = (char *) data + 4;
		value->value.v_utf8.len = size - 5;
	}
	else if (value->value_type == BSON_TYPE_INT32 && remaining >= (size = 4))
		value->value.v_int32 = (int32) mcdc_doc_size(data);
	else if ((value->value_type == BSON_TYPE_DOUBLE ||
			  value->value_type == BSON_TYPE_INT64 ||
			  value->value_type == BSON_TYPE_DATE_TIME) &&
			 remaining >= (size = 8))
		value->value.v_int64 = (int64) mcdc_load_uint64(data);
	else if ((value->value_type == BSON_TYPE_DOCUMENT ||
			  value->value_type == BSON_TYPE_ARRAY) &&
			 remaining >= 5 && (size = mcdc_doc_size(data)) <= remaining && size >= 5)
	{
		value->value.v_doc.data = (uint8 *) data;
		value->value.v_doc.data_len = size;
	}
	else if (value->value_type == BSON_TYPE_OID && remaining >= (size = 12))
		memcpy(value->value.v_oid.bytes, data, 12);
	else if (value->value_type == BSON_TYPE_BOOL && remaining >= (size = 1))
		value->value.v_bool = *data != 0;
	else if (value->value_type == BSON_TYPE_DECIMAL128 && remaining >= (size = 16))
	{
		value->value.v_decimal128.low = mcdc_load_uint64(data);
		value->value.v_decimal128.high = mcdc_load_uint64(data + 8);
	}
	else if (value->value_type == BSON_TYPE_NULL && remaining >= 0)
		size = 0;
	else
	{
		mcdc_read_uncommon_value(iter, field);
		return true;
	}
	iter->next = data + size;
	return true;
}

/* Returns the number of top-level fields in "doc". */
extern int mcdc_count_fields(McdcDoc doc);

/*
 * Sets *value to the first top-level field of "doc" called "name", in which dots are
 * literal.  Returns false if there is none.
 */
extern bool mcdc_find_field(McdcDoc doc, const char *name, bson_value_t *value);

/* Returns the document or array in "value", or NULL for any other type. */
static inline McdcDoc
mcdc_value_get_document(const bson_value_t *value)
{
	if (value->value_type == BSON_TYPE_DOCUMENT || value->value_type == BSON_TYPE_ARRAY)
		return value->value.v_doc.data;
	return NULL;
}

/* Returns true if "value" is a string or a symbol. */
static inline bool
mcdc_value_is_string(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_UTF8 || value->value_type == BSON_TYPE_SYMBOL;
}

/*
 * Each constructor below returns its argument as a BSON value.  Documents and strings
 * are referenced, not copied.
 */
static inline bson_value_t
mcdc_make_doc_value(McdcDoc doc)
{
	return (bson_value_t) {
		.value_type = BSON_TYPE_DOCUMENT,
		.value.v_doc = {.data = (uint8 *) doc, .data_len = mcdc_doc_size(doc)}};
}

static inline bson_value_t
mcdc_make_string_value(const char *string, int length)
{
	return (bson_value_t) {.value_type = BSON_TYPE_UTF8,
						   .value.v_utf8 = {.str = (char *) string, .len = length}};
}

static inline bson_value_t
mcdc_make_cstring_value(const char *text)
{
	return mcdc_make_string_value(text, (int) strlen(text));
}

static inline bson_value_t
mcdc_make_binary_value(const void *bytes, int length, bson_subtype_t subtype)
{
	return (bson_value_t) {.value_type = BSON_TYPE_BINARY,
						   .value.v_binary = {.data = (uint8 *) bytes,
											  .data_len = length,
											  .subtype = subtype}};
}

#define MCDC_NULL_VALUE ((bson_value_t) {.value_type = BSON_TYPE_NULL})

static inline bson_value_t
mcdc_make_int32_value(int32 number)
{
	return (bson_value_t) {.value_type = BSON_TYPE_INT32, .value.v_int32 = number};
}

static inline bson_value_t
mcdc_make_int64_value(int64 number)
{
	return (bson_value_t) {.value_type = BSON_TYPE_INT64, .value.v_int64 = number};
}

static inline bson_value_t
mcdc_make_bool_value(bool boolean)
{
	return (bson_value_t) {.value_type = BSON_TYPE_BOOL, .value.v_bool = boolean};
}

static inline bson_value_t
mcdc_make_double_value(double number)
{
	return (bson_value_t) {.value_type = BSON_TYPE_DOUBLE, .value.v_double = number};
}

static inline bson_value_t
mcdc_make_date_value(int64 millis)
{
	return (bson_value_t) {.value_type = BSON_TYPE_DATE_TIME,
						   .value.v_datetime = millis};
}

/*
 * Returns an empty buffer.  It starts at 32 bytes instead of initStringInfo()'s 1 kB,
 * because converting one array can allocate a million buffers.
 */
static inline StringInfoData
mcdc_make_small_buffer(void)
{
	return (StringInfoData) {.data = palloc0(32), .maxlen = 32};
}

/* Starts a document in "out", and returns its offset for mcdc_end_doc(). */
extern int mcdc_begin_doc(StringInfo out);

/* Terminates the document at offset "start" of "out", and stores its size. */
extern void mcdc_end_doc(StringInfo out, int start);

/* Returns a new buffer with a document started at offset 0. */
extern StringInfoData mcdc_open_doc(void);

/* Terminates the document at offset 0 of "doc", and returns it. */
extern McdcDoc mcdc_close_doc(StringInfo doc);

/* Terminates the document at offset 0 of "array", and returns it as an array. */
extern bson_value_t mcdc_close_array(StringInfo array);

/* Appends the "type" byte and "name" of a field to "out".  The payload must follow.  */
extern void mcdc_append_field_header(StringInfo out, bson_type_t type,
									 const char *name);

/* Appends the payload of "value" to "out". */
extern void mcdc_append_field_payload(StringInfo out, const bson_value_t *value);

/* Appends the field name: value to "out". */
extern void mcdc_append_field(StringInfo out, const char *name,
							  const bson_value_t *value);

/* Returns the new document {name: value}. */
extern bson_value_t mcdc_make_single_field_value(const char *name, bson_value_t value);

/* Returns the new document {name1: value1, name2: value2}. */
extern bson_value_t mcdc_make_two_field_value(const char *name1, bson_value_t value1,
											  const char *name2, bson_value_t value2);

/* Returns the dbPointer "pointer" as {"$ref": collection, "$id": ObjectId}. */
extern McdcDoc mcdc_db_pointer_to_doc(const bson_value_t *pointer);

#endif /* MCDC_RAW_BSON_H */
