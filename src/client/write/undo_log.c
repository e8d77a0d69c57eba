/*
 * undo_log.c
 *		The format, files and locks of undo logs.
 *
 * A log is a sequence of frames, each with a checksum, a type and a BSON document.  A
 * batch is sent only after its record has been flushed, so a crash can damage only a
 * record that is not needed.  Once a log has a key, the documents of its records are
 * encrypted.  The checksum covers the ciphertext, so a wrong key is not taken for
 * damage.
 *
 * The logs are local files rather than a MongoDB collection.  They therefore need no
 * MongoDB privileges, and can be listed while MongoDB is unreachable.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "catalog/pg_foreign_server_d.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/pg_crc32c.h"
#include "storage/fd.h"
#include "storage/lock.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "client/write/undo_log.h"

/*
 * A base backup omits every directory with this prefix, and startup clears only those
 * of the tablespaces.  A copy of a log would outlive the commit that deletes the
 * original, and could then undo a committed transaction.
 */
#define UNDO_DIRECTORY "pgsql_tmp_mongo_cdc_undo"

#define UNAUTHORIZED_SUFFIX ".unauthorized"

/* The "objsubid" of the two locks on a log. */
typedef enum UndoLock
{
	UNDO_LOCK_WRITER = 1,  /* held by the transaction that creates the log */
	UNDO_LOCK_RECOVERY = 2 /* held by a transaction that undoes an abandoned log */
} UndoLock;

typedef enum FrameType
{
	FRAME_INFO,
	FRAME_RECORD,
	FRAME_DOCUMENT,
	FRAME_APPLIED_COUNT /* the first one for a record completes it */
} FrameType;

typedef struct FrameHeader
{
	pg_crc32c checksum;
	uint32 type;
	uint32 size;
	uint32 nonce; /* 0 if the document is not encrypted */
} FrameHeader;

struct McdcUndoLog
{
	McdcSpool *spool;
	const McdcUndoLogInfo *info;
	bool has_key;
	McdcEncryptionKey key;
	uint32 last_nonce;
	StringInfoData buffer; /* for the last encrypted or decrypted document */
};

static pg_crc32c
compute_checksum(const FrameHeader *header, McdcDoc doc)
{
	pg_crc32c checksum;

	INIT_CRC32C(checksum);
	COMP_CRC32C(checksum, &header->type, sizeof(header->type));
	COMP_CRC32C(checksum, &header->nonce, sizeof(header->nonce));
	COMP_CRC32C(checksum, doc, header->size);
	FIN_CRC32C(checksum);
	return checksum;
}

/* Returns an encrypted or decrypted copy of "doc", which is valid until the next call.
 */
static McdcDoc
apply_keystream(McdcUndoLog *log, const FrameHeader *header, McdcDoc doc)
{
	resetStringInfo(&log->buffer);
	appendBinaryStringInfo(&log->buffer, (const char *) doc, (int) header->size);
	mcdc_apply_keystream_with_key(&log->key, header->nonce, 0, log->buffer.data,
								  header->size);
	return (McdcDoc) log->buffer.data;
}

static void
append_frame(McdcUndoLog *log, FrameType type, McdcDoc doc)
{
	FrameHeader header = {.type = type, .size = mcdc_doc_size(doc)};

	if (log->has_key && type != FRAME_APPLIED_COUNT)
	{
		header.nonce = ++log->last_nonce;
		doc = apply_keystream(log, &header, doc);
	}
	header.checksum = compute_checksum(&header, doc);
	mcdc_spool_append(log->spool, &header, sizeof(header));
	mcdc_spool_append(log->spool, doc, (int) header.size);
}

/*
 * Returns the stored document of the frame at "*offset", sets "*header" and advances
 * "*offset".  Returns NULL if the frame is incomplete or damaged.
 */
static McdcDoc
read_frame(McdcSpool *spool, int64 *offset, FrameHeader *header)
{
	int64 available = mcdc_spool_size(spool) - *offset - (int64) sizeof(FrameHeader);
	int64 position = *offset;
	McdcDoc doc;

	if (available <= 0)
		return NULL;
	memcpy(header, mcdc_spool_read(spool, &position, sizeof(*header)), sizeof(*header));
	if (header->size < sizeof(mcdc_empty_doc) ||
		header->size > Min(available, 4 * MCDC_MAX_DOCUMENT_SIZE))
		return NULL;
	doc = mcdc_spool_read(spool, &position, (int) header->size);
	if (!EQ_CRC32C(header->checksum, compute_checksum(header, doc)))
		return NULL;
	*offset = position;
	return doc;
}

/* Returns the clear form of "doc", which read_frame() has returned with "header". */
static McdcDoc
decrypt_frame(McdcUndoLog *log, const FrameHeader *header, McdcDoc doc)
{
	if (header->nonce == 0)
		return doc;
	doc = log->has_key ? apply_keystream(log, header, doc) : NULL;

	/* A document starts with its size, which verifies the key. */
	if (doc == NULL || mcdc_doc_size(doc) != header->size)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("could not decrypt undo log \"%s\"", log->info->path),
			errhint(
				"Set the user mapping option \"hash_key\" to the value that it had during the writes."));
	return doc;
}

/* Ignores UNAUTHORIZED_SUFFIX, so that renaming a log preserves its key. */
static uint32
hash_path(const char *path)
{
	return hash_bytes((const uint8 *) path, (int) strcspn(path, "."));
}

static LOCKTAG
make_lock_tag(const char *path, UndoLock lock)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, ForeignServerRelationId, hash_path(path),
					   lock);
	return tag;
}

static void
lock_log(const char *path, UndoLock lock)
{
	LOCKTAG tag = make_lock_tag(path, lock);

	(void) LockAcquire(&tag, ExclusiveLock, false, false);
}

static bool
writer_is_running(const char *path)
{
	LOCKTAG tag = make_lock_tag(path, UNDO_LOCK_WRITER);

	if (LockAcquire(&tag, RowShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&tag, RowShareLock, false);
	return false;
}

static McdcUndoLog *
make_log(McdcSpool *spool, const McdcUndoLogInfo *info)
{
	McdcUndoLog *log = palloc(sizeof(McdcUndoLog));

	*log = (McdcUndoLog){.spool = spool, .info = info};
	initStringInfo(&log->buffer);
	return log;
}

void
mcdc_undo_log_set_key(McdcUndoLog *log, const McdcEncryptionKey *key)
{
	/* The spool of a temporary log encrypts its own file. */
	if (log->info == NULL || log->has_key)
		return;

	/* Every log counts its nonces from 1, so each needs a key of its own. */
	log->key = *key;
	mcdc_apply_keystream_with_key(key, log->info->created_at,
								  hash_path(log->info->path), (char *) &log->key,
								  sizeof(log->key));
	log->has_key = true;
}

McdcUndoLog *
mcdc_undo_log_create_temporary(void)
{
	return make_log(mcdc_spool_create(), NULL);
}

/*
 * Returns a number that differs between file "path" and a copy of it, or 0 if the file
 * is missing.  Inode numbers are reused, so it includes the creation time if possible.
 */
static int64
get_file_identity(const char *path)
{
	struct stat status;

#ifdef STATX_BTIME
	struct statx extended;

	if (statx(AT_FDCWD, path, 0, STATX_INO | STATX_BTIME, &extended) == 0 &&
		(extended.stx_mask & STATX_BTIME))
		return (int64) (extended.stx_ino ^ ((uint64) extended.stx_btime.tv_sec << 32));
#endif
	if (stat(path, &status) == 0)
		return (int64) status.st_ino;
	if (errno != ENOENT)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not stat file \"%s\": %m", path));
	return 0;
}

static char *
format_namespace(const McdcWriteTarget *target)
{
	return psprintf("%s.%s", NameStr(target->database), target->collection);
}

static McdcUndoLogInfo *
parse_info(const char *path, McdcDoc doc)
{
	McdcUndoLogInfo *info = palloc(sizeof(McdcUndoLogInfo));

	*info = (McdcUndoLogInfo){.path = path,
							  .server_id = (Oid) mcdc_doc_get_int64(doc, "server_id"),
							  .server_name = mcdc_doc_get_string(doc, "server_name"),
							  .user_id = (Oid) mcdc_doc_get_int64(doc, "user_id"),
							  .created_at = mcdc_doc_get_int64(doc, "created_at"),
							  .session_ids = mcdc_doc_get_document(doc, "session_ids"),
							  .namespaces = mcdc_doc_get_document(doc, "namespaces")};
	return info;
}

McdcUndoLog *
mcdc_undo_log_create_durable(const McdcConnection *connection, McdcDoc session_ids,
							 List *targets)
{
	TimestampTz now = GetCurrentTimestamp();
	char *path = psprintf(UNDO_DIRECTORY "/%u_%lld_%d", MyDatabaseId, (long long) now,
						  MyProcPid);
	bson_t *info =
		MCDC_BSON("server_id", BCON_INT64(connection->server_id), "server_name",
				  BCON_UTF8(NameStr(connection->server_name)), "user_id",
				  BCON_INT64(connection->user_id), "created_at", BCON_INT64(now));
	bson_t *namespaces = mcdc_bson_new();
	McdcSpool *spool;
	McdcUndoLog *log;

	for (int i = 0; i < list_length(targets); i++)
		BSON_APPEND_UTF8(namespaces, mcdc_format_array_key(i),
						 format_namespace(list_nth(targets, i)));
	BSON_APPEND_ARRAY(info, "namespaces", namespaces);
	mcdc_bson_append_array(info, "session_ids", session_ids);
	if (MakePGDirectory(UNDO_DIRECTORY) == 0)
		fsync_fname(".", true);
	else if (errno != EEXIST)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not create directory \"%s\": %m", UNDO_DIRECTORY));
	lock_log(path, UNDO_LOCK_WRITER);
	spool = mcdc_spool_open(path, true);
	BSON_APPEND_INT64(info, "file_identity", get_file_identity(path));
	log = make_log(spool, parse_info(path, bson_get_data(info)));
	append_frame(log, FRAME_INFO, bson_get_data(info));
	fsync_fname(UNDO_DIRECTORY, true);
	return log;
}

/*
 * Returns the description of the abandoned log "path", or NULL if it is missing.  A log
 * that lacks a description has no record either, and is deleted.
 *
 * Also returns NULL for a copy, such as one in a file-level backup of the data
 * directory.  Its transaction may have committed after the copy was made.
 */
static McdcUndoLogInfo *
read_info(const char *path)
{
	McdcSpool *spool = mcdc_spool_open(path, false);
	FrameHeader header;
	McdcDoc doc = spool ? read_frame(spool, &(int64){0}, &header) : NULL;

	if (doc != NULL)
		return mcdc_doc_get_int64(doc, "file_identity") == get_file_identity(path) ?
				   parse_info(path, mcdc_doc_copy(doc)) :
				   NULL;
	if (spool != NULL && mcdc_spool_size(spool) == 0)
		(void) unlink(path);
	else if (spool != NULL)
		ereport(WARNING, errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("undo log \"%s\" has an invalid header", path));
	return NULL;
}

static int
compare_newest_first(const ListCell *a, const ListCell *b)
{
	return timestamp_cmp_internal(((McdcUndoLogInfo *) lfirst(b))->created_at,
								  ((McdcUndoLogInfo *) lfirst(a))->created_at);
}

static List *
list_abandoned_logs(bool include_unauthorized)
{
	const char *prefix = psprintf("%u_", MyDatabaseId);
	DIR *directory = AllocateDir(UNDO_DIRECTORY);
	const struct dirent *entry;
	List *infos = NIL;

	if (directory == NULL && errno == ENOENT)
		return NIL;
	while ((entry = ReadDir(directory, UNDO_DIRECTORY)) != NULL)
	{
		const char *path = psprintf(UNDO_DIRECTORY "/%s", entry->d_name);
		McdcUndoLogInfo *info;

		/* In this order, a log that is deleted by a concurrent commit is missing. */
		if (strncmp(entry->d_name, prefix, strlen(prefix)) == 0 &&
			(include_unauthorized || strstr(path, UNAUTHORIZED_SUFFIX) == NULL) &&
			!writer_is_running(path) && (info = read_info(path)) != NULL)
			infos = lappend(infos, info);
	}
	FreeDir(directory);
	list_sort(infos, compare_newest_first);
	return infos;
}

List *
mcdc_list_abandoned_undo_logs(void)
{
	return list_abandoned_logs(true);
}

static bool
log_covers_target(const McdcUndoLogInfo *info, const McdcWriteTarget *target)
{
	const char *namespace = format_namespace(target);
	bson_iter_t iter;

	if (info->server_id != target->connection->server_id)
		return false;
	for (mcdc_doc_iter_init(info->namespaces, &iter); bson_iter_next(&iter);)
	{
		if (strcmp(bson_iter_utf8(&iter, NULL), namespace) == 0)
			return true;
	}
	return false;
}

void
mcdc_check_no_abandoned_undo_log(const McdcWriteTarget *target)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "MongoDB undo logs", ALLOCSET_SMALL_SIZES);
	MemoryContext old_context = MemoryContextSwitchTo(context);
	List *infos = list_abandoned_logs(false);
	ListCell *cell;

	foreach(cell, infos)
	{
		const McdcUndoLogInfo *info = lfirst(cell);

		if (log_covers_target(info, target))
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg(
					"cannot write to collection \"%s\" until an interrupted commit is undone",
					format_namespace(target)),
				errdetail("Its undo log is the file \"%s\".", info->path),
				errhint("Run CALL mongo_cdc.rollback_writes(%s).",
						quote_literal_cstr(NameStr(target->connection->server_name))));
	}
	MemoryContextSwitchTo(old_context);
	MemoryContextDelete(context);
}

void
mcdc_undo_log_mark_unauthorized(McdcUndoLog *log)
{
	(void) durable_rename(log->info->path,
						  psprintf("%s" UNAUTHORIZED_SUFFIX, log->info->path), WARNING);
}

McdcUndoLog *
mcdc_undo_log_open(const McdcUndoLogInfo *info)
{
	McdcSpool *spool;

	lock_log(info->path, UNDO_LOCK_RECOVERY);
	spool = mcdc_spool_open(info->path, false);
	return spool ? make_log(spool, info) : NULL;
}

const McdcUndoLogInfo *
mcdc_undo_log_get_info(const McdcUndoLog *log)
{
	return log->info;
}

void
mcdc_undo_log_delete(McdcUndoLog *log)
{
	(void) durable_unlink(log->info->path, ERROR);
}

int64
mcdc_undo_log_get_size(const McdcUndoLog *log)
{
	return mcdc_spool_size(log->spool);
}

void
mcdc_undo_log_truncate(McdcUndoLog *log, int64 offset)
{
	mcdc_spool_truncate(log->spool, offset);
}

void
mcdc_undo_log_begin_record(McdcUndoLog *log, const McdcUndoRecord *record)
{
	bson_t *doc = MCDC_BSON("database", BCON_UTF8(record->database), "collection",
							BCON_UTF8(record->collection), "uuid_hash",
							BCON_INT64((int64) record->traits.uuid_hash),
							"is_time_series", BCON_BOOL(record->traits.is_time_series),
							"is_capped", BCON_BOOL(record->traits.is_capped),
							"has_collation", BCON_BOOL(record->traits.has_collation),
							"kind", BCON_INT32(record->kind), "matches_many",
							BCON_BOOL(record->matches_many), "has_hashed_fields",
							BCON_BOOL(record->has_hashed_fields));

	mcdc_bson_append_array(doc, "writes", record->writes);
	append_frame(log, FRAME_RECORD, bson_get_data(doc));
}

McdcUndoRecord
mcdc_undo_log_read_record(McdcUndoLog *log, int64 *offset)
{
	FrameHeader header;
	McdcDoc doc = read_frame(log->spool, offset, &header);

	if (doc == NULL || header.type != FRAME_RECORD)
		elog(ERROR, "invalid undo record at offset %lld", (long long) *offset);
	doc = mcdc_doc_copy(decrypt_frame(log, &header, doc));
	return (McdcUndoRecord){
		.database = mcdc_doc_get_string(doc, "database"),
		.collection = mcdc_doc_get_string(doc, "collection"),
		.traits = {.uuid_hash = (uint64) mcdc_doc_get_int64(doc, "uuid_hash"),
				   .is_time_series = mcdc_doc_get_bool(doc, "is_time_series"),
				   .is_capped = mcdc_doc_get_bool(doc, "is_capped"),
				   .has_collation = mcdc_doc_get_bool(doc, "has_collation")},
		.kind = (McdcWriteKind) mcdc_doc_get_int64(doc, "kind"),
		.matches_many = mcdc_doc_get_bool(doc, "matches_many"),
		.has_hashed_fields = mcdc_doc_get_bool(doc, "has_hashed_fields"),
		.writes = mcdc_doc_get_document(doc, "writes")};
}

void
mcdc_undo_log_add_document(McdcUndoLog *log, McdcDoc doc)
{
	append_frame(log, FRAME_DOCUMENT, doc);
}

McdcDoc
mcdc_undo_log_read_document(McdcUndoLog *log, int64 *offset)
{
	int64 position = *offset;
	FrameHeader header;
	McdcDoc doc = read_frame(log->spool, &position, &header);

	if (doc == NULL)
		elog(ERROR, "invalid undo record at offset %lld", (long long) *offset);
	if (header.type != FRAME_DOCUMENT)
		return NULL;
	*offset = position;
	return decrypt_frame(log, &header, doc);
}

void
mcdc_undo_log_end_record(McdcUndoLog *log, int64 offset)
{
	mcdc_undo_log_set_applied_count(log, offset, PG_INT32_MAX);
}

void
mcdc_undo_log_set_applied_count(McdcUndoLog *log, int64 offset, int applied_count)
{
	append_frame(log, FRAME_APPLIED_COUNT,
				 bson_get_data(MCDC_BSON("offset", BCON_INT64(offset), "applied_count",
										 BCON_INT32(applied_count))));
	if (log->info != NULL)
		mcdc_spool_sync(log->spool);
}

/* Applies the FRAME_APPLIED_COUNT "doc" to "entries", whose offsets ascend. */
static void
update_applied_count(List *entries, McdcDoc doc)
{
	int64 offset = mcdc_doc_get_int64(doc, "offset");
	int low = 0;
	int high = list_length(entries);

	while (low < high)
	{
		int middle = (low + high) / 2;
		McdcUndoEntry *entry = list_nth(entries, middle);

		if (entry->offset == offset)
			entry->applied_count = (int) mcdc_doc_get_int64(doc, "applied_count");
		if (entry->offset < offset)
			low = middle + 1;
		else
			high = middle;
	}
}

List *
mcdc_undo_log_list_entries(McdcUndoLog *log, int64 offset)
{
	List *entries = NIL;
	List *applied_entries = NIL;
	int64 frame_offset = offset;
	FrameHeader header;
	McdcDoc doc;
	ListCell *cell;

	while ((doc = read_frame(log->spool, &offset, &header)) != NULL)
	{
		CHECK_FOR_INTERRUPTS();
		if (header.type == FRAME_RECORD)
		{
			McdcUndoEntry *entry = palloc(sizeof(McdcUndoEntry));

			*entry = (McdcUndoEntry){.offset = frame_offset};
			entries = lappend(entries, entry);
		}
		else if (header.type == FRAME_APPLIED_COUNT)
			update_applied_count(entries, doc);
		frame_offset = offset;
	}
	mcdc_spool_truncate(log->spool, offset);
	foreach(cell, entries)
	{
		if (((McdcUndoEntry *) lfirst(cell))->applied_count > 0)
			applied_entries = lappend(applied_entries, lfirst(cell));
	}
	return applied_entries;
}
