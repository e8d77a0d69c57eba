/*
 * wal_reader.c
 *		Decodes a logical replication slot into pgoutput messages, in this process.
 *
 * Decoding runs with a historic catalog snapshot, so its callbacks cannot run queries.
 * They write the messages to a spool, from which the caller applies them afterwards.
 * The decoding context is kept between calls, because a new one would have to start
 * again at the slot's restart_lsn.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogutils.h"
#include "catalog/pg_publication.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "replication/decode.h"
#include "replication/logical.h"
#include "replication/logicalproto.h"
#include "replication/slot.h"
#include "storage/standby.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/resowner.h"
#include "utils/syscache.h"

#include "base/spool.h"
#include "outbound/wal/wal_reader.h"

/* Limits for the messages of a range, and for the WAL that one call reads. */
#define MAX_MESSAGE_BYTES (2 * 1024 * 1024)
#define MAX_WAL_BYTES (64 * 1024 * 1024)

/* An invalidation of a pg_publication or pg_publication_rel row in a commit record. */
typedef struct PublicationChange
{
	XLogRecPtr commit_lsn;
	int cache_id;
	uint32 key_hash;
} PublicationChange;

struct McdcWalReader
{
	Oid publication_id;
	LogicalDecodingContext *decoder;
	MemoryContextCallback reset_callback;

	bool catalog_changed; /* in the last mcdc_wal_reader_decode() */

	/* The decoded range */
	List *publication_changes;
	McdcSpool *messages; /* each preceded by its length, as an int */
	List *relids;		 /* that have a relation message */
	int64 change_count;
	int64 last_begin_offset;
	int64 read_offset;
};

static void
prepare_message(LogicalDecodingContext *decoder, XLogRecPtr lsn, TransactionId xid,
				bool last_write)
{
	resetStringInfo(decoder->out);
}

static void
track_message(McdcWalReader *reader, StringInfoData message)
{
	MemoryContext old_context;

	switch (pq_getmsgbyte(&message))
	{
		case LOGICAL_REP_MSG_BEGIN:
			reader->last_begin_offset = mcdc_spool_size(reader->messages);
			break;
		case LOGICAL_REP_MSG_RELATION:
			old_context = MemoryContextSwitchTo(reader->decoder->context);
			reader->relids = list_append_unique_oid(
				reader->relids, pq_getmsgint(&message, sizeof(Oid)));
			MemoryContextSwitchTo(old_context);
			break;
		case LOGICAL_REP_MSG_INSERT:
		case LOGICAL_REP_MSG_UPDATE:
		case LOGICAL_REP_MSG_DELETE:
			reader->change_count++;
			break;
		default:
			break;
	}
}

static void
spool_message(LogicalDecodingContext *decoder, XLogRecPtr lsn, TransactionId xid,
			  bool last_write)
{
	McdcWalReader *reader = decoder->output_writer_private;

	track_message(reader, *decoder->out);
	mcdc_spool_append(reader->messages, &decoder->out->len, sizeof(int));
	mcdc_spool_append(reader->messages, decoder->out->data, decoder->out->len);

	/* The buffer would otherwise keep the size of the largest row. */
	if (decoder->out->len > MAX_MESSAGE_BYTES)
	{
		decoder->out->maxlen = BLCKSZ;
		decoder->out->data = repalloc(decoder->out->data, decoder->out->maxlen);
		resetStringInfo(decoder->out);
	}
}

/*
 * Shuts down the output plugin when the decoder's memory is freed.  Before the minor
 * releases of November 2025, pgoutput keeps static pointers into that memory until its
 * shutdown, and the next decoder would dereference them.
 */
static void
release_decoder(void *arg)
{
	LogicalDecodingContext *decoder = arg;

	decoder->callbacks.shutdown_cb(decoder);
	if (decoder->reader->seg.ws_file >= 0)
		wal_segment_close(decoder->reader);
}

static DefElem *
make_plugin_option(const char *name, const char *value)
{
	return makeDefElem(pstrdup(name), (Node *) makeString(pstrdup(value)), -1);
}

McdcWalReader *
mcdc_wal_reader_open(const char *publication_name, XLogRecPtr start_lsn)
{
	McdcWalReader *reader = palloc0(sizeof(McdcWalReader));

	Assert(MyReplicationSlot != NULL);
	reader->publication_id = get_publication_oid(publication_name, false);
	reader->messages = mcdc_spool_create();
	reader->decoder = CreateDecodingContext(
		Max(start_lsn, MyReplicationSlot->data.confirmed_flush),
		list_make2(make_plugin_option("proto_version", "1"),
				   make_plugin_option("publication_names",
									  quote_identifier(publication_name))),
		false,
		XL_ROUTINE(.page_read = read_local_xlog_page, .segment_open = wal_segment_open,
				   .segment_close = wal_segment_close),
		prepare_message, spool_message, NULL);
	reader->decoder->output_writer_private = reader;
	reader->reset_callback =
		(MemoryContextCallback){.func = release_decoder, .arg = reader->decoder};
	MemoryContextRegisterResetCallback(reader->decoder->context,
									   &reader->reset_callback);
	XLogBeginRead(reader->decoder->reader, MyReplicationSlot->data.restart_lsn);
	return reader;
}

/* A user's cast function could have used another slot, which replaces ours. */
static void
check_slot_is_held(const McdcWalReader *reader)
{
	if (MyReplicationSlot != reader->decoder->slot)
		elog(ERROR, "replication slot \"%s\" was released during decoding",
			 NameStr(reader->decoder->slot->data.name));
}

/* If "record" is a commit, records the catalog changes that its invalidations show. */
static void
record_catalog_changes(McdcWalReader *reader, XLogReaderState *record)
{
	uint8 operation = XLogRecGetInfo(record) & XLOG_XACT_OPMASK;
	xl_xact_parsed_commit commit;

	if (XLogRecGetRmid(record) != RM_XACT_ID ||
		(operation != XLOG_XACT_COMMIT && operation != XLOG_XACT_COMMIT_PREPARED))
		return;
	ParseCommitRecord(XLogRecGetInfo(record), (xl_xact_commit *) XLogRecGetData(record),
					  &commit);
	reader->catalog_changed |= commit.nmsgs > 0;
	for (int i = 0; i < commit.nmsgs; i++)
	{
		const SharedInvalCatcacheMsg *message = &commit.msgs[i].cc;
		PublicationChange *change;

		if ((message->id != PUBLICATIONOID && message->id != PUBLICATIONRELMAP) ||
			message->dbId != MyDatabaseId)
			continue;
		change = palloc(sizeof(PublicationChange));
		*change =
			(PublicationChange){record->ReadRecPtr, message->id, message->hashValue};
		reader->publication_changes = lappend(reader->publication_changes, change);
	}
}

static void
decode_records(McdcWalReader *reader)
{
	XLogReaderState *xlog_reader = reader->decoder->reader;
	XLogRecPtr end_lsn =
		Min(GetFlushRecPtr(NULL), xlog_reader->EndRecPtr + MAX_WAL_BYTES);

	while (xlog_reader->EndRecPtr < end_lsn &&
		   mcdc_spool_size(reader->messages) < MAX_MESSAGE_BYTES)
	{
		char *error_message = NULL;

		/*
		 * XLogReadRecord() keeps its buffers, and decoding a commit changes the current
		 * memory context.
		 */
		MemoryContextSwitchTo(reader->decoder->context);
		if (XLogReadRecord(xlog_reader, &error_message) == NULL)
			ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("could not read WAL for replication slot \"%s\": %s",
						   NameStr(MyReplicationSlot->data.name),
						   error_message ? error_message : "no record"));
		record_catalog_changes(reader, xlog_reader);
		LogicalDecodingProcessRecord(reader->decoder, xlog_reader);
		CHECK_FOR_INTERRUPTS();
	}
}

bool
mcdc_wal_reader_decode(McdcWalReader *reader)
{
	MemoryContext old_context = CurrentMemoryContext;
	ResourceOwner old_owner = CurrentResourceOwner;

	check_slot_is_held(reader);
	reader->catalog_changed = false;
	if (mcdc_wal_reader_get_lsn(reader) >= GetFlushRecPtr(NULL))
		return false;

	/* The caches must not mix historic and current catalog rows. */
	InvalidateSystemCaches();
	PG_TRY();
	{
		decode_records(reader);
	}
	PG_FINALLY();
	{
		InvalidateSystemCaches();
	}
	PG_END_TRY();
	CurrentResourceOwner = old_owner;
	MemoryContextSwitchTo(old_context);
	return reader->catalog_changed;
}

XLogRecPtr
mcdc_wal_reader_get_lsn(const McdcWalReader *reader)
{
	return reader->decoder->reader->EndRecPtr;
}

void
mcdc_wal_reader_clear(McdcWalReader *reader)
{
	mcdc_spool_truncate(reader->messages, 0);
	list_free_deep(reader->publication_changes);
	list_free(reader->relids);
	reader->publication_changes = reader->relids = NIL;
	reader->read_offset = reader->change_count = reader->last_begin_offset = 0;
}

bool
mcdc_wal_reader_is_empty(const McdcWalReader *reader)
{
	return mcdc_spool_size(reader->messages) == 0 && reader->publication_changes == NIL;
}

bool
mcdc_wal_reader_is_full(const McdcWalReader *reader, int max_rows)
{
	return mcdc_spool_size(reader->messages) >= MAX_MESSAGE_BYTES ||
		   reader->change_count >= max_rows;
}

bool
mcdc_wal_reader_has_changes_of(const McdcWalReader *reader, List *relids)
{
	ListCell *cell;

	foreach(cell, reader->relids)
	{
		if (list_member_oid(relids, lfirst_oid(cell)))
			return true;
	}
	return false;
}

int64
mcdc_wal_reader_tell(const McdcWalReader *reader)
{
	return reader->read_offset;
}

void
mcdc_wal_reader_seek(McdcWalReader *reader, int64 offset)
{
	reader->read_offset = offset;
}

/* Decoding stops after such a transaction, so it is the last one. */
int64
mcdc_wal_reader_get_large_transaction_size(const McdcWalReader *reader)
{
	int64 size = mcdc_spool_size(reader->messages) - reader->last_begin_offset;

	return reader->read_offset == reader->last_begin_offset &&
				   size > MAX_MESSAGE_BYTES ?
			   size :
			   0;
}

bool
mcdc_wal_reader_has_next_message(const McdcWalReader *reader)
{
	return reader->read_offset < mcdc_spool_size(reader->messages);
}

void
mcdc_wal_reader_next_message(McdcWalReader *reader, StringInfo message)
{
	int length;

	memcpy(&length,
		   mcdc_spool_read(reader->messages, &reader->read_offset, sizeof(int)),
		   sizeof(int));
	*message = (StringInfoData){.data = (char *) mcdc_spool_read(
									reader->messages, &reader->read_offset, length),
								.len = length};
}

void
mcdc_wal_reader_free_message(McdcWalReader *reader)
{
	mcdc_spool_free_read_buffer(reader->messages);
}

bool
mcdc_wal_reader_publication_changed(const McdcWalReader *reader, Oid relid,
									XLogRecPtr start_lsn)
{
	Datum publication_id = ObjectIdGetDatum(reader->publication_id);
	ListCell *cell;

	foreach(cell, reader->publication_changes)
	{
		const PublicationChange *change = lfirst(cell);
		uint32 expected_hash =
			change->cache_id == PUBLICATIONOID ?
				GetSysCacheHashValue1(PUBLICATIONOID, publication_id) :
				GetSysCacheHashValue2(PUBLICATIONRELMAP, ObjectIdGetDatum(relid),
									  publication_id);

		if (change->commit_lsn >= start_lsn && change->key_hash == expected_hash)
			return true;
	}
	return false;
}

XLogRecPtr
mcdc_flush_wal(void)
{
	XLogRecPtr end_lsn = GetFlushRecPtr(NULL);

	/* The insert position is not always the end of a record, so insert one. */
	if (end_lsn < GetXLogInsertRecPtr())
	{
		end_lsn = LogStandbySnapshot();
		XLogFlush(end_lsn);
	}
	return end_lsn;
}
