/*
 * wal_history.c
 *		Identifies positions in the WAL, and the cluster that has written it.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "postmaster/postmaster.h"
#include "storage/fd.h"

#include "outbound/wal/wal_history.h"

/* Enough for a few records, each of which has a CRC. */
#define CHECKSUM_BYTES 512

/* Returns the file of "segment".  It is on the last timeline that has a part of it. */
static char *
get_segment_path(XLogSegNo segment)
{
	char *path = palloc(MAXPGPATH);
	XLogRecPtr last_lsn;

	XLogSegNoOffsetToRecPtr(segment, wal_segment_size - 1, wal_segment_size, last_lsn);
	XLogFilePath(
		path,
		tliOfPointInHistory(last_lsn, readTimeLineHistory(GetWALInsertionTimeLine())),
		segment, wal_segment_size);
	return path;
}

McdcWalPosition
mcdc_get_wal_position(XLogRecPtr lsn)
{
	int end_offset = (int) XLogSegmentOffset(lsn - 1, wal_segment_size) + 1;
	int size = Min(end_offset, CHECKSUM_BYTES);
	uint8 bytes[CHECKSUM_BYTES];
	XLogSegNo segment;
	const char *path;
	int file;

	XLByteToPrevSeg(lsn, segment, wal_segment_size);
	path = get_segment_path(segment);
	file = OpenTransientFile(path, O_RDONLY | PG_BINARY);
	if (file < 0 && errno == ENOENT)
		return (McdcWalPosition){.lsn = lsn};
	if (file < 0 || pread(file, bytes, size, end_offset - size) != size)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not read file \"%s\": %m", path));
	CloseTransientFile(file);
	return (McdcWalPosition){lsn, hash_bytes_extended(bytes, size, lsn) | 1};
}

bool
mcdc_wal_contains(McdcWalPosition position)
{
	return position.checksum != 0 && !XLogRecPtrIsInvalid(position.lsn) &&
		   position.lsn <= GetFlushRecPtr(NULL) &&
		   mcdc_get_wal_position(position.lsn).checksum == position.checksum;
}

bool
mcdc_wal_was_removed(XLogRecPtr lsn)
{
	return !XLogRecPtrIsInvalid(lsn) && lsn <= GetFlushRecPtr(NULL) &&
		   mcdc_get_wal_position(lsn).checksum == 0;
}

static uint64
hash_text(const char *text)
{
	return hash_bytes_extended((const uint8 *) text, (int) strlen(text), 0);
}

McdcDatabaseIdentity
mcdc_get_database_identity(void)
{
	char host_name[256] = "";
	const char *address;

	(void) gethostname(host_name, sizeof(host_name) - 1);
	address = psprintf("%s:%d", host_name, PostPortNumber);
	return (McdcDatabaseIdentity){
		.system_identifier = GetSystemIdentifier(),
		.timeline = GetWALInsertionTimeLine(),
		.database_id = MyDatabaseId,
		.address = address,
		.location_hash = hash_combine64(hash_text(address), hash_text(DataDir))};
}

uint64
mcdc_hash_database_identity(const McdcDatabaseIdentity *identity)
{
	return hash_combine64(
		hash_combine64(identity->system_identifier, identity->location_hash),
		(uint64) identity->timeline << 32 | identity->database_id);
}
