/*
 * spool.c
 *		An append-only byte buffer that spills to a temporary file.
 *
 * BufFile is unsuitable here: its file belongs to the subtransaction that created
 * it, and closing it can raise an error.
 */
#include "postgres.h"

#include <fcntl.h>

#include "lib/stringinfo.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "base/spool.h"
#include "base/temp_encryption.h"

/* Slightly below a power of two, so that the buffer rarely doubles past it. */
#define WRITE_BUFFER_SIZE (4000 * 1024)
#define MAX_READ_AHEAD_SIZE (256 * 1024)

/* Larger data is written to the file without being copied to the buffer. */
#define MAX_BUFFERED_APPEND_SIZE (256 * 1024)

struct McdcSpool
{
	File file; /* 0 until the first flush */
	int64 file_size;
	StringInfoData write_buffer; /* the bytes from offset file_size on */
	StringInfoData read_buffer;	 /* cached range of the file */
	int64 read_buffer_offset;
	bool may_encrypt; /* no other process reads the file, which would lack the key */
	uint64 nonce;	  /* 0 if no part of the file is encrypted */
	int64 encrypted_offset; /* the file is encrypted from here on */
	MemoryContextCallback reset_callback;
};

static void
close_file(void *arg)
{
	McdcSpool *spool = arg;

	if (spool->file > 0)
		FileClose(spool->file);
}

McdcSpool *
mcdc_spool_create(void)
{
	McdcSpool *spool = palloc0(sizeof(McdcSpool));

	initStringInfo(&spool->write_buffer);
	initStringInfo(&spool->read_buffer);
	spool->reset_callback = (MemoryContextCallback){.func = close_file, .arg = spool};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &spool->reset_callback);
	return spool;
}

McdcSpool *
mcdc_spool_open(const char *path, bool create)
{
	McdcSpool *spool = mcdc_spool_create();

	spool->file =
		PathNameOpenFile(path, O_RDWR | PG_BINARY | (create ? O_CREAT | O_EXCL : 0));
	if (spool->file < 0 && errno == ENOENT && !create)
		return NULL;
	if (spool->file < 0 || (spool->file_size = FileSize(spool->file)) < 0)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not open file \"%s\": %m", path));
	return spool;
}

int64
mcdc_spool_size(const McdcSpool *spool)
{
	return spool->file_size + spool->write_buffer.len;
}

static void
append_to_file(McdcSpool *spool, const void *bytes, int size)
{
	char *data = unconstify(void *, bytes);

	if (size == 0)
		return;
	if (spool->file <= 0)
	{
		spool->file = OpenTemporaryFile(true);
		spool->may_encrypt = true;
	}
	if (spool->may_encrypt && spool->nonce == 0)
	{
		spool->nonce = mcdc_generate_temp_nonce();
		spool->encrypted_offset = spool->file_size;
	}
	if (spool->nonce != 0)
	{
		/* Encrypt a copy, because the buffer must survive a failed write. */
		data = memcpy(palloc(size), bytes, size);
		mcdc_apply_keystream(spool->nonce, spool->file_size, data, size);
	}
	if (FileWrite(spool->file, data, size, spool->file_size,
				  WAIT_EVENT_BUFFILE_WRITE) != size)
		ereport(
			ERROR, errcode_for_file_access(),
			errmsg("could not write to file \"%s\": %m", FilePathName(spool->file)));
	if (data != bytes)
		pfree(data);
	spool->file_size += size;
}

static void
flush_write_buffer(McdcSpool *spool)
{
	append_to_file(spool, spool->write_buffer.data, spool->write_buffer.len);
	resetStringInfo(&spool->write_buffer);
}

static void
append_unbuffered(McdcSpool *spool, const void *bytes, int size)
{
	PG_TRY();
	{
		flush_write_buffer(spool);
		append_to_file(spool, bytes, size);
	}
	PG_CATCH();
	{
		appendBinaryStringInfo(&spool->write_buffer, bytes, size);
		PG_RE_THROW();
	}
	PG_END_TRY();
}

/* No data is lost if a write fails (disk full) and the caller catches the error. */
void
mcdc_spool_append(McdcSpool *spool, const void *bytes, int size)
{
	if (unlikely(size > MAX_BUFFERED_APPEND_SIZE) &&
		mcdc_spool_size(spool) + size >= WRITE_BUFFER_SIZE)
	{
		append_unbuffered(spool, bytes, size);
		return;
	}
	appendBinaryStringInfo(&spool->write_buffer, bytes, size);
	if (spool->write_buffer.len >= WRITE_BUFFER_SIZE)
		flush_write_buffer(spool);
}

void
mcdc_spool_sync(McdcSpool *spool)
{
	flush_write_buffer(spool);
	if ((FileSize(spool->file) > spool->file_size &&
		 FileTruncate(spool->file, spool->file_size, WAIT_EVENT_BUFFILE_TRUNCATE) !=
			 0) ||
		FileSync(spool->file, WAIT_EVENT_DATA_FILE_SYNC) != 0)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not fsync file \"%s\": %m", FilePathName(spool->file)));
}

void
mcdc_spool_truncate(McdcSpool *spool, int64 size)
{
	Assert(size >= 0 && size <= mcdc_spool_size(spool));
	spool->file_size = Min(spool->file_size, size);
	spool->encrypted_offset = Min(spool->encrypted_offset, size);
	spool->write_buffer.len = (int) (size - spool->file_size);
	spool->read_buffer.len = 0;
}

/* Loads at least "size" bytes at file offset "offset" into the read buffer. */
static void
fill_read_buffer(McdcSpool *spool, int64 offset, int size)
{
	StringInfo buffer = &spool->read_buffer;

	/* Double the read-ahead while access is sequential. */
	if (offset >= spool->read_buffer_offset &&
		offset <= spool->read_buffer_offset + buffer->len)
		size = Max(size, Min(buffer->len * 2, MAX_READ_AHEAD_SIZE));
	size = (int) Min(size, spool->file_size - offset);
	resetStringInfo(buffer);
	enlargeStringInfo(buffer, size);
	if (FileRead(spool->file, buffer->data, size, offset, WAIT_EVENT_BUFFILE_READ) !=
		size)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not read file \"%s\": %m", FilePathName(spool->file)));
	if (spool->nonce != 0 && offset + size > spool->encrypted_offset)
	{
		int64 start = Max(offset, spool->encrypted_offset);

		mcdc_apply_keystream(spool->nonce, start, buffer->data + (start - offset),
							 offset + size - start);
	}
	buffer->len = size;
	spool->read_buffer_offset = offset;
}

const void *
mcdc_spool_read(McdcSpool *spool, int64 *offset, int size)
{
	int64 start = *offset;

	Assert(start >= 0 && size >= 0 && start + size <= mcdc_spool_size(spool));
	Assert(start >= spool->file_size || start + size <= spool->file_size);
	*offset += size;
	if (start >= spool->file_size)
		return spool->write_buffer.data + (start - spool->file_size);
	if (start < spool->read_buffer_offset ||
		*offset > spool->read_buffer_offset + spool->read_buffer.len)
		fill_read_buffer(spool, start, size);
	return spool->read_buffer.data + (start - spool->read_buffer_offset);
}

void
mcdc_spool_free_read_buffer(McdcSpool *spool)
{
	MemoryContext old_context = MemoryContextSwitchTo(GetMemoryChunkContext(spool));

	pfree(spool->read_buffer.data);
	initStringInfo(&spool->read_buffer);
	MemoryContextSwitchTo(old_context);
}
