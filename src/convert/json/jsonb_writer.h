/*
 * jsonb_writer.h
 *		Writes the containers of jsonb's on-disk format; see utils/jsonb.h.
 */
#ifndef MCDC_JSONB_WRITER_H
#define MCDC_JSONB_WRITER_H

#include "utils/jsonb.h"

#include "document/raw_bson.h"

/* Extends "out" by "size" bytes, and returns their offset. */
static inline int
mcdc_jsonb_reserve_bytes(StringInfo out, int size)
{
	if (unlikely(out->maxlen - out->len <= size))
		enlargeStringInfo(out, size);
	out->len += size;
	return out->len - size;
}

/* Pads "out" with zeros to the alignment of a number or container. */
static inline void
mcdc_jsonb_pad_to_int(StringInfo out)
{
	int start = mcdc_jsonb_reserve_bytes(out, sizeof(int32));

	memset(out->data + start, 0, sizeof(int32));
	out->len = INTALIGN(start);
}

/* Appends "length" "bytes" to "out", and returns the JEntry type of a string. */
static inline JEntry
mcdc_jsonb_write_bytes(StringInfo out, const char *bytes, int length)
{
	int start = mcdc_jsonb_reserve_bytes(out, length);

	mcdc_copy_bytes(out->data + start, bytes, length);
	return JENTRY_ISSTRING;
}

/* A jsonb object or array that is being written. */
typedef struct McdcJsonbWriter
{
	int entries_offset; /* of its JEntries */
	int data_offset;	/* of its first child */
	int last_child_end; /* offset of the end of its last child */
	int count;
} McdcJsonbWriter;

/* Starts a container in "out", with "header" and space for "entry_count" JEntries. */
static inline McdcJsonbWriter
mcdc_jsonb_begin_container(StringInfo out, uint32 header, int entry_count)
{
	int start;

	mcdc_jsonb_pad_to_int(out);
	start =
		mcdc_jsonb_reserve_bytes(out, sizeof(uint32) + sizeof(JEntry) * entry_count);
	*(uint32 *) (out->data + start) = header;
	return (McdcJsonbWriter) {start + sizeof(uint32), out->len, out->len, 0};
}

/* Sets the JEntry of the child of "container" that was just written to "out". */
static inline void
mcdc_jsonb_add_entry(StringInfo out, McdcJsonbWriter *container, JEntry type)
{
	JEntry *entries = (JEntry *) (out->data + container->entries_offset);

	if (container->count % JB_OFFSET_STRIDE == 0)
		entries[container->count] =
			type | JENTRY_HAS_OFF | (out->len - container->data_offset);
	else
		entries[container->count] = type | (out->len - container->last_child_end);
	container->last_child_end = out->len;
	container->count++;
}

#endif /* MCDC_JSONB_WRITER_H */
