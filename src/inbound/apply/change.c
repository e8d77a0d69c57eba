/*
 * change.c
 *		Indexes changes by key, and serializes them as BSON.
 *
 * Serialized changes are stored in "sync_backlog" and "rejects" and survive an upgrade,
 * so their field names must not change.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "base/compat.h"
#include "document/raw_bson.h"
#include "document/value_compare.h"
#include "inbound/apply/change.h"
#include "inbound/target/column_mapping.h"
#include "sync/catalog/snapshot_state.h"

#define BACKLOG_BATCH_CHANGES 16384
#define BACKLOG_BATCH_BYTES (8 * 1024 * 1024)

const char *const mcdc_row_kind_names[] = {"+I", "+U", "-U", "-D"};

typedef struct MapKey
{
	int32 collection_id;
	bytea *id;
} MapKey;

typedef struct MapEntry
{
	MapKey key;
	McdcChange *change;
	uint32 hash;
	char status;
} MapEntry;

#define SH_PREFIX change_map
#define SH_ELEMENT_TYPE MapEntry
#define SH_KEY_TYPE MapKey
#define SH_KEY key
#define SH_HASH_KEY(map, key)                                                          \
	(hash_bytes((const uint8 *) (key).id, (int) VARSIZE((key).id)) ^                   \
	 murmurhash32((key).collection_id))
#define SH_EQUAL(map, a, b)                                                            \
	((a).collection_id == (b).collection_id && VARSIZE((a).id) == VARSIZE((b).id) &&   \
	 memcmp((a).id, (b).id, VARSIZE((a).id)) == 0)
#define SH_STORE_HASH
#define SH_GET_HASH(map, entry) (entry)->hash
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"
#include "utils/fmgrprotos.h"

McdcChangeMap *
mcdc_change_map_create(int expected_count)
{
	return change_map_create(CurrentMemoryContext, expected_count, NULL);
}

McdcChange *
mcdc_change_map_find(McdcChangeMap *map, const McdcCapturedCollection *captured,
					 const bson_value_t *id)
{
	MapEntry *entry =
		change_map_lookup(map, (MapKey){captured->id, mcdc_serialize_id(id)});

	return entry ? entry->change : NULL;
}

McdcChange **
mcdc_change_map_enter(McdcChangeMap *map, const McdcCapturedCollection *captured,
					  const bson_value_t *id)
{
	bool found;
	MapEntry *entry =
		change_map_insert(map, (MapKey){captured->id, mcdc_serialize_id(id)}, &found);

	if (!found)
		entry->change = NULL;
	return &entry->change;
}

bson_value_t
mcdc_require_document_id(McdcDoc doc)
{
	bson_value_t id;

	if (doc == NULL || !mcdc_find_field(doc, "_id", &id))
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("cannot sync a document that has no _id"),
				errhint("An initial_snapshotting_pipeline must keep that field."));
	return id;
}

bytea *
mcdc_serialize_id(const bson_value_t *id)
{
	StringInfoData buffer = mcdc_make_small_buffer();

	buffer.len = VARHDRSZ;
	mcdc_append_equality_key(&buffer, id);
	SET_VARSIZE(buffer.data, buffer.len);
	return (bytea *) buffer.data;
}

Datum
mcdc_compute_id_digest(const bson_value_t *id)
{
	return DirectFunctionCall1(sha256_bytea, PointerGetDatum(mcdc_serialize_id(id)));
}

static void
append_int64_field(StringInfo out, const char *name, int64 number)
{
	bson_value_t value = mcdc_make_int64_value(number);

	mcdc_append_field(out, name, &value);
}

static McdcDoc
serialize_changes(McdcTarget *target, List *changes, bool includes_documents)
{
	const McdcColumnMapping *mapping =
		includes_documents ? mcdc_get_column_mapping(target) : NULL;
	StringInfoData out;
	ListCell *cell;

	out = mcdc_open_doc();
	foreach(cell, changes)
	{
		const McdcChange *change = lfirst(cell);
		int start;

		mcdc_append_field_header(&out, BSON_TYPE_DOCUMENT,
								 target->config.mode->append_only ? "put" : "stale");
		start = mcdc_begin_doc(&out);
		mcdc_append_field(&out, "_id", &change->id);
		append_int64_field(&out, "kind", change->row_kind);
		append_int64_field(&out, "time", (int64) change->cluster_time);
		append_int64_field(&out, "millis", change->event_millis);
		if (mapping != NULL && change->doc != NULL &&
			change->kind != MCDC_CHANGE_PARTIAL_UPDATE)
		{
			bson_value_t doc =
				mcdc_make_doc_value(mcdc_mask_for_storage(&mapping->mask, change->doc));

			mcdc_append_field(&out, "doc", &doc);
		}
		mcdc_end_doc(&out, start);
	}
	return mcdc_close_doc(&out);
}

McdcDoc
mcdc_serialize_changes(McdcCapturedCollection *captured, List *changes)
{
	return serialize_changes(captured->target, changes,
							 captured->target->config.mode->serializes_documents);
}

McdcDoc
mcdc_serialize_change_with_document(McdcTarget *target, McdcChange *change)
{
	return serialize_changes(target, list_make1(change), true);
}

List *
mcdc_deserialize_changes(McdcDoc serialized, List *changes)
{
	McdcBsonIter iter = mcdc_iterate_fields(serialized);
	McdcField field;

	while (mcdc_next_field(&iter, &field))
	{
		McdcDoc entry = mcdc_value_get_document(&field.value);
		McdcChange *change = palloc(sizeof(McdcChange));

		*change = (McdcChange){
			.kind = strcmp(field.name, "put") == 0 ? MCDC_CHANGE_UPSERT :
													 MCDC_CHANGE_REFETCH,
			.row_kind = (McdcRowKind) mcdc_doc_get_int64(entry, "kind"),
			.id = mcdc_require_document_id(entry),
			.doc = mcdc_doc_get_document(entry, "doc"),
			.cluster_time = (McdcClusterTime) mcdc_doc_get_int64(entry, "time"),
			.event_millis = mcdc_doc_get_int64(entry, "millis")};

		/*
		 * A document that a snapshot has deferred (cluster_time 0) may enter the
		 * backlog after its own delete event.
		 */
		change->may_be_deleted =
			change->row_kind == MCDC_ROW_DELETED || change->cluster_time == 0;
		changes = lappend(changes, change);
	}
	return changes;
}

void
mcdc_add_to_backlog(McdcCapturedCollection *captured, List *changes)
{
	if (changes != NIL)
		mcdc_catalog_append_backlog_page(captured->id,
										 mcdc_serialize_changes(captured, changes));
}

List *
mcdc_take_from_backlog(const McdcCapturedCollection *captured)
{
	List *changes = NIL;
	int64 last_page_id = 0;
	int64 size = 0;
	McdcDoc page;

	while (list_length(changes) < BACKLOG_BATCH_CHANGES && size < BACKLOG_BATCH_BYTES &&
		   (page = mcdc_catalog_take_backlog_page(captured->id, &last_page_id)) != NULL)
	{
		size += mcdc_doc_size(page);
		changes = mcdc_deserialize_changes(page, changes);
	}
	return changes;
}
