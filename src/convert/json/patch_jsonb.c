/*
 * patch_jsonb.c
 *		Rewrites the changed containers of a jsonb value, and copies the others as
 * bytes.
 */
#include "postgres.h"

#include "convert/json/extended_json.h"
#include "convert/json/jsonb_writer.h"
#include "convert/json/patch_jsonb.h"
#include "convert/json/to_jsonb.h"
#include "document/string_escape.h"

/* A key, value or element in a container. */
typedef struct JsonbChild
{
	JEntry type;
	const char *data; /* after any alignment padding */
	int length;
} JsonbChild;

/* Reads consecutive children of a container. */
typedef struct ChildReader
{
	const JEntry *next_entry;
	const char *data;
	uint32 offset;
} ChildReader;

/* A field of a patched object. */
typedef struct ObjectField
{
	JsonbChild key;
	JsonbChild value;			 /* the original one, if any */
	const McdcPatchEntry *entry; /* NULL if the field is unchanged */
} ObjectField;

static bool write_patched_container(StringInfo out, const JsonbContainer *container,
									const McdcPatch *patch);

/* Returns a reader at the child "index" of "container". */
static inline ChildReader
open_child_reader(const JsonbContainer *container, int index)
{
	Size entry_count = (Size) JsonContainerSize(container) *
					   (JsonContainerIsObject(container) ? 2 : 1);

	return (ChildReader){container->children + index,
						 (const char *) (container->children + entry_count),
						 index > 0 ? getJsonbOffset(container, index) : 0};
}

static inline bool
requires_alignment(JEntry type)
{
	return type == JENTRY_ISNUMERIC || type == JENTRY_ISCONTAINER;
}

static inline JsonbChild
read_child(ChildReader *reader)
{
	JEntry entry = *reader->next_entry++;
	JEntry type = entry & JENTRY_TYPEMASK;
	uint32 start = requires_alignment(type) ? INTALIGN(reader->offset) : reader->offset;

	JBE_ADVANCE_OFFSET(reader->offset, entry);
	return (JsonbChild){type, reader->data + start, (int) (reader->offset - start)};
}

static inline void
write_child(StringInfo out, McdcJsonbWriter *writer, JsonbChild child)
{
	if (requires_alignment(child.type))
		mcdc_jsonb_pad_to_int(out);
	(void) mcdc_jsonb_write_bytes(out, child.data, child.length);
	mcdc_jsonb_add_entry(out, writer, child.type);
}

bool
mcdc_is_literal_jsonb_key(const char *key, int length)
{
	if (mcdc_is_plain_ascii(key, length))
		return length == 0 || key[0] != '$' || !mcdc_is_type_wrapper_key(key, length);
	return mcdc_is_valid_text(key, length) &&
		   memmem(key, length, MCDC_ESCAPE_CHARACTER, strlen(MCDC_ESCAPE_CHARACTER)) ==
			   NULL;
}

static JsonbChild
convert_to_child(const bson_value_t *value)
{
	const Jsonb *jsonb = mcdc_value_to_jsonb(value);
	ChildReader reader = open_child_reader(&jsonb->root, 0);

	if (JsonContainerIsScalar(&jsonb->root))
		return read_child(&reader);
	return (JsonbChild){JENTRY_ISCONTAINER, (const char *) &jsonb->root,
						(int) VARSIZE(jsonb) - VARHDRSZ};
}

/* Writes "child" as changed by "entry", which may be NULL.  Returns false on failure.
 */
static inline bool
write_patched_child(StringInfo out, McdcJsonbWriter *writer, JsonbChild child,
					const McdcPatchEntry *entry)
{
	if (entry == NULL)
		write_child(out, writer, child);
	else if (entry->action == MCDC_PATCH_SET)
		write_child(out, writer, convert_to_child(&entry->field.value));
	else if (child.type == JENTRY_ISCONTAINER &&
			 write_patched_container(out, (const JsonbContainer *) child.data,
									 entry->child))
		mcdc_jsonb_add_entry(out, writer, JENTRY_ISCONTAINER);
	else
		return false;
	return true;
}

static bool
write_patched_array(StringInfo out, const JsonbContainer *array, const McdcPatch *patch)
{
	int original_length = JsonContainerSize(array);
	int length = mcdc_get_patched_length(patch, original_length);
	ChildReader reader = open_child_reader(array, 0);
	McdcJsonbWriter writer;
	int entry_index = 0;

	if (length < 0)
		return false;
	writer = mcdc_jsonb_begin_container(out, JB_FARRAY | length, length);
	for (int i = 0; i < length; i++)
	{
		JsonbChild element = i < original_length ? read_child(&reader) : (JsonbChild){};
		const McdcPatchEntry *entry = NULL;

		if (entry_index < patch->entry_count && patch->entries[entry_index].index == i)
			entry = &patch->entries[entry_index++];
		if (!write_patched_child(out, &writer, element, entry))
			return false;
	}
	return true;
}

/*
 * Stores the fields of "object" after "patch" in "fields", in key order.  Returns their
 * number, or -1 if "patch" cannot be applied.
 */
static int
merge_fields(const JsonbContainer *object, const McdcPatch *patch, ObjectField *fields)
{
	int unread_count = JsonContainerSize(object);
	ChildReader keys = open_child_reader(object, 0);
	ChildReader values = open_child_reader(object, unread_count);
	int entry_index = 0;
	int field_count = 0;

	while (unread_count > 0 || entry_index < patch->entry_count)
	{
		const McdcPatchEntry *entry = &patch->entries[entry_index];
		ChildReader next_keys = keys;
		ObjectField field = {};
		int order = 1;

		if (unread_count > 0)
		{
			field.key = read_child(&next_keys);
			order =
				entry_index == patch->entry_count ?
					-1 :
					mcdc_compare_field_names(
						&(McdcField){field.key.data, field.key.length}, &entry->field);
		}
		if (order <= 0)
		{
			keys = next_keys;
			field.value = read_child(&values);
			unread_count--;
		}
		if (order >= 0)
		{
			field.key = (JsonbChild){JENTRY_ISSTRING, entry->field.name,
									 entry->field.name_length};
			field.entry = entry;
			entry_index++;
		}
		if (!mcdc_is_literal_jsonb_key(field.key.data, field.key.length))
			return -1;
		if (order < 0 || entry->action != MCDC_PATCH_REMOVE)
			fields[field_count++] = field;
	}
	return field_count;
}

static bool
write_patched_object(StringInfo out, const JsonbContainer *object,
					 const McdcPatch *patch)
{
	ObjectField *fields = palloc(
		((Size) JsonContainerSize(object) + patch->entry_count) * sizeof(ObjectField));
	int count = patch->is_array ? -1 : merge_fields(object, patch, fields);
	McdcJsonbWriter writer;

	if (count < 0)
		return false;
	writer = mcdc_jsonb_begin_container(out, JB_FOBJECT | count, count * 2);
	for (int i = 0; i < count; i++)
		write_child(out, &writer, fields[i].key);
	for (int i = 0; i < count; i++)
		if (!write_patched_child(out, &writer, fields[i].value, fields[i].entry))
			return false;
	pfree(fields);
	return true;
}

static bool
write_patched_container(StringInfo out, const JsonbContainer *container,
						const McdcPatch *patch)
{
	if (JsonContainerIsObject(container))
		return write_patched_object(out, container, patch);
	return !JsonContainerIsScalar(container) &&
		   write_patched_array(out, container, patch);
}

Jsonb *
mcdc_patch_jsonb(const Jsonb *jsonb, const McdcPatch *patch)
{
	StringInfoData out = {.len = VARHDRSZ, .maxlen = (int) VARSIZE(jsonb) + 256};

	out.data = palloc(out.maxlen);
	if (!write_patched_container(&out, &jsonb->root, patch) ||
		out.len > JENTRY_OFFLENMASK)
		return NULL;
	SET_VARSIZE(out.data, out.len);
	return (Jsonb *) out.data;
}
