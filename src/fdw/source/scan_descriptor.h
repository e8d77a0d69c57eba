/*
 * scan_descriptor.h
 *		The state that a scan derives from a table's definition, cached for later scans.
 */
#ifndef MCDC_SCAN_DESCRIPTOR_H
#define MCDC_SCAN_DESCRIPTOR_H

#include "base/invalidation.h"
#include "client/read/cursor.h"
#include "convert/decode/decode_row.h"
#include "fdw/source/column_info.h"

typedef struct McdcScanDescriptor
{
	McdcForeignTable *table;
	McdcRowDecoder *row_decoder;
	McdcDoc projection; /* the fields that row_decoder needs */
	McdcQuery query;	/* the table's batch size and retry policy */
	bool needs_all_columns;
	bool no_timeout;
	bool has_cache;

	/* Private to scan_descriptor.c */
	MemoryContext context;
	Oid user_id;
	List *needed_columns;
	int natts;
	McdcColumnInfo **column_infos;
	McdcDependencies dependencies;
} McdcScanDescriptor;

/*
 * Returns a descriptor with which "user_id" can read the attnums in "needed_columns" (0
 * means all) of table "relid". The caller must hold a lock on the table. Unless it is
 * released, the descriptor is freed with the current memory context.
 */
extern McdcScanDescriptor *mcdc_acquire_scan_descriptor(Oid relid, Oid user_id,
														List *needed_columns);

/* Returns "descriptor" to the pool. The caller must not use it afterwards. */
extern void mcdc_release_scan_descriptor(McdcScanDescriptor *descriptor);

/* Returns the McdcColumnInfo of "attnum", for which the planner must have found one. */
extern const McdcColumnInfo *mcdc_get_column_info(McdcScanDescriptor *descriptor,
												  AttrNumber attnum);

/* Returns true if the lookup_cache option of "table" is "partial". */
extern bool mcdc_table_has_lookup_cache(const McdcForeignTable *table);

#endif /* MCDC_SCAN_DESCRIPTOR_H */
