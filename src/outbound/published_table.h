/*
 * published_table.h
 *		One table of an outbound sync.
 */
#ifndef MCDC_PUBLISHED_TABLE_H
#define MCDC_PUBLISHED_TABLE_H

#include "outbound/apply_pgoutput.h"
#include "sync/sync.h"

typedef struct McdcPublishedTable
{
	int32 id; /* of its row in sync_tables */
	McdcTableApplyState apply_state;
	uint64 uuid_hash; /* of its collection, at the start of the run */
	bool resync_pending;

	/*
	 * JSON that describes the current key, columns, types and partitions: everything
	 * that can change the documents without a row change in the WAL.
	 */
	const char *signature;

	/* The result of comparing it with the signature stored by the last copy */
	bool signature_is_stored;
	bool redefined;		  /* the whole table must be copied */
	List *new_partitions; /* OIDs of the partitions attached since the last copy */
} McdcPublishedTable;

/*
 * Implements sync_table() from local table "source_relid" to foreign table
 * "target_relid" with the user-specified "options".  "sync_name" is NULL for the
 * default. Returns the new or extended sync.
 */
extern McdcSync *mcdc_add_outbound_table(Oid source_relid, Oid target_relid,
										 const char *sync_name,
										 const McdcOptions *options);

/*
 * Returns the table with the ID "table_id", without a sink, and locks its source and
 * target.  Raises an error if their current definitions cannot be synced.
 */
extern McdcPublishedTable *mcdc_load_published_table(int32 table_id);

/*
 * Returns whether "a" and "b" have equal options and signatures.  File numbers are
 * ignored, since TRUNCATE and VACUUM FULL change them too.
 */
extern bool mcdc_table_definitions_equal(const McdcPublishedTable *a,
										 const McdcPublishedTable *b);

/* Stores the signature and the copy LSN of "table", and clears its pending resync. */
extern void mcdc_record_completed_copy(McdcPublishedTable *table);

/*
 * Sets the GUCs that affect text output, input and casts to fixed values, so that all
 * processes convert a value identically.  They last until mcdc_restore_role().
 */
extern void mcdc_set_conversion_settings(void);

#endif /* MCDC_PUBLISHED_TABLE_H */
