/*
 * field_mask.c
 *		Applies the options "exclude_fields" and "hash_fields" to documents.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "common/hmac.h"
#include "common/sha2.h"
#include "utils/builtins.h"

#include "convert/decode/document_id.h"
#include "convert/decode/field_mask.h"

#define DIGEST_SIZE PG_SHA256_DIGEST_LENGTH

/*
 * A marked hash is a binary value of a user-defined subtype with this prefix and the
 * digest.  The catalog stores such values, so the format must not change.  A document
 * that imitates it reveals nothing, and could as well contain the clear value.
 */
#define MARKER_PREFIX "mongo_cdc hmac:"
#define MARKER_PREFIX_SIZE (sizeof(MARKER_PREFIX) - 1)
#define MARKER_SIZE (MARKER_PREFIX_SIZE + DIGEST_SIZE)

typedef struct HashState
{
	const char *key;
	bool marks_hashes;
	pg_hmac_ctx *hmac; /* created on first use; an error frees it */
} HashState;

static void
compute_hmac(HashState *state, const char *bytes, Size length, uint8 *digest)
{
	if (state->hmac == NULL)
		state->hmac = pg_hmac_create(PG_SHA256);
	if (pg_hmac_init(state->hmac, (const uint8 *) state->key, strlen(state->key)) < 0 ||
		pg_hmac_update(state->hmac, (const uint8 *) bytes, length) < 0 ||
		pg_hmac_final(state->hmac, digest, DIGEST_SIZE) < 0)
		elog(ERROR, "could not compute HMAC: %s", pg_hmac_error(state->hmac));
}

static bool
is_marked_hash(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_BINARY &&
		   value->value.v_binary.subtype == BSON_SUBTYPE_USER &&
		   value->value.v_binary.data_len == MARKER_SIZE &&
		   memcmp(value->value.v_binary.data, MARKER_PREFIX, MARKER_PREFIX_SIZE) == 0;
}

static void
compute_digest(HashState *state, const bson_value_t *value, uint8 *digest)
{
	if (mcdc_value_is_string(value))
		compute_hmac(state, value->value.v_utf8.str, value->value.v_utf8.len, digest);
	else if (is_marked_hash(value))
		memcpy(digest, value->value.v_binary.data + MARKER_PREFIX_SIZE, DIGEST_SIZE);
	else
	{
		char *key_text = mcdc_format_document_id(value, MCDC_BSON_NONE);

		compute_hmac(state, key_text, strlen(key_text), digest);
		pfree(key_text);
	}
}

static bool
is_null_value(const bson_value_t *value)
{
	return value->value_type == BSON_TYPE_NULL ||
		   value->value_type == BSON_TYPE_UNDEFINED;
}

/* An McdcReplaceFieldFn whose argument is a HashState. */
static void
append_hashed_field(StringInfo out, const McdcField *field, void *arg)
{
	HashState *state = arg;
	uint8 marker[MARKER_SIZE] = MARKER_PREFIX;
	uint8 *digest = marker + MARKER_PREFIX_SIZE;
	char hex[DIGEST_SIZE * 2];
	bson_value_t value = field->value;

	CHECK_FOR_INTERRUPTS();
	if (value.value_type == BSON_TYPE_ARRAY)
	{
		McdcBsonIter iter = mcdc_iterate_fields(value.value.v_doc.data);
		McdcField element;
		int start;

		check_stack_depth();
		mcdc_append_field_header(out, BSON_TYPE_ARRAY, field->name);
		start = mcdc_begin_doc(out);
		while (mcdc_next_field(&iter, &element))
			append_hashed_field(out, &element, state);
		mcdc_end_doc(out, start);
		return;
	}
	if (!is_null_value(&value))
	{
		compute_digest(state, &value, digest);
		value = state->marks_hashes ?
					mcdc_make_binary_value(marker, sizeof(marker), BSON_SUBTYPE_USER) :
					mcdc_make_string_value(
						hex, (int) hex_encode((const char *) digest, DIGEST_SIZE, hex));
	}
	mcdc_append_field(out, field->name, &value);
}

static McdcDoc
apply_mask(const McdcFieldMask *mask, McdcDoc doc, bool marks_hashes)
{
	HashState state = {.key = mask->hash_key, .marks_hashes = marks_hashes};
	McdcDoc visible = mcdc_doc_remove_paths(doc, mask->excluded_paths);
	McdcDoc hashed;

	if (mask->hashed_paths == NIL)
		return visible;
	hashed = mcdc_doc_replace_paths(visible, mask->hashed_paths, append_hashed_field,
									&state);
	pg_hmac_free(state.hmac);
	if (visible != doc)
		pfree((void *) visible);
	return hashed;
}

McdcDoc
mcdc_apply_field_mask(const McdcFieldMask *mask, McdcDoc doc)
{
	return mcdc_field_mask_is_empty(mask) ? doc : apply_mask(mask, doc, false);
}

McdcDoc
mcdc_mask_for_storage(const McdcFieldMask *mask, McdcDoc doc)
{
	return apply_mask(mask, doc, true);
}

bool
mcdc_path_is_hashed(const McdcPath *path, List *hashed_paths)
{
	ListCell *cell;

	foreach(cell, hashed_paths)
	{
		const McdcPath *hashed = lfirst(cell);
		int matched_count = 0;

		for (int i = 0;
			 i < path->component_count && matched_count < hashed->component_count; i++)
		{
			if (strcmp(path->components[i], hashed->components[matched_count]) == 0)
				matched_count++;
			else if (i == 0 || !mcdc_is_array_index(path->components[i]))
				break;
		}
		if (matched_count == hashed->component_count)
			return true;
	}
	return false;
}

/* An McdcReplaceFieldFn that adds the values of "field" to the checksum "arg". */
static void
add_to_checksum(StringInfo out, const McdcField *field, void *arg)
{
	uint64 *checksum = arg;
	const bson_value_t *value = &field->value;
	McdcField element;

	check_stack_depth();
	if (value->value_type == BSON_TYPE_ARRAY)
	{
		for (McdcBsonIter iter = mcdc_iterate_fields(value->value.v_doc.data);
			 mcdc_next_field(&iter, &element);)
			add_to_checksum(out, &element, checksum);
	}
	else if (value->value_type == BSON_TYPE_UTF8)
		*checksum += hash_bytes_extended((const uint8 *) value->value.v_utf8.str,
										 (int) value->value.v_utf8.len, 0);
	else if (!is_null_value(value))
		(*checksum)++;
}

/* Returns a checksum of the hashed fields of "doc" that ignores their order. */
static uint64
compute_checksum(const McdcFieldMask *mask, McdcDoc doc)
{
	uint64 checksum = 0;

	(void) mcdc_doc_replace_paths(doc, mask->hashed_paths, add_to_checksum, &checksum);
	return checksum;
}

void
mcdc_check_hashes_unchanged(const McdcFieldMask *mask, McdcDoc masked, McdcDoc clear)
{
	if (compute_checksum(mask, mcdc_doc_remove_paths(masked, mask->excluded_paths)) !=
		compute_checksum(mask, mcdc_apply_field_mask(mask, clear)))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot write a field that is listed in option \"hash_fields\""),
				errhint("Write it through a table without that option."));
}

char *
mcdc_compute_hash_key_fingerprint(const McdcFieldMask *mask)
{
	HashState state = {.key = mask->hash_key};
	uint8 digest[DIGEST_SIZE];
	char *hex = palloc0(sizeof(digest) * 2 + 1);

	compute_hmac(&state, MARKER_PREFIX, MARKER_PREFIX_SIZE, digest);
	pg_hmac_free(state.hmac);
	(void) hex_encode((const char *) digest, sizeof(digest), hex);
	return hex;
}
