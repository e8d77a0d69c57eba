/*
 * sync_widenings.h
 *		Access to the catalog tables "sync_widenings" and "sync_deferred_changes".
 */
#ifndef MCDC_CATALOG_SYNC_WIDENINGS_H
#define MCDC_CATALOG_SYNC_WIDENINGS_H

#include "datatype/timestamp.h"
#include "nodes/pg_list.h"

#include "document/document.h"

/* widening_steps.c describes the phases. */
typedef enum McdcWideningPhase
{
	MCDC_WIDENING_REPLACING,
	MCDC_WIDENING_SEARCHING,
	MCDC_WIDENING_FINISHING
} McdcWideningPhase;

/* The error or wait that prevents the progress of a widening (see widening.h). */
typedef struct McdcWideningBlocker
{
	const char *message; /* NULL if there is no blocker */
	const char *hint;	 /* may be NULL */
	bool permanent;		 /* the user must remove it */
	TimestampTz time;	 /* the start of the attempt that found it */
} McdcWideningBlocker;

typedef struct McdcWideningRow
{
	int32 id;
	int32 table_id;
	Oid relid;
	const char *field;
	const char *column_name; /* the field, if it no longer has a column */
	Oid old_type;
	Oid new_type;
	const char *bson_type; /* of the widened column */
	bool needs_resync; /* an option has changed the type, so conversion is inexact */
	bool has_deferred_changes;
	McdcWideningPhase phase;
	McdcWideningBlocker blocker;
} McdcWideningRow;

/*
 * Records a widening with the table_id, field, types, bson_type and needs_resync of
 * "widening", and returns its ID.  An existing row for that field is kept if its column
 * is still being replaced, and otherwise starts again with its ID and its deferred
 * changes.
 */
extern int32 mcdc_catalog_start_widening(const McdcWideningRow *widening);

/* Return the McdcWideningRows of table "table_id" or sync "sync_id", ordered by ID. */
extern List *mcdc_catalog_list_table_widenings(int32 table_id);
extern List *mcdc_catalog_list_sync_widenings(int32 sync_id);

/* Returns the IDs of the syncs that have a widening.  Works on the catalog of 1.0. */
extern List *mcdc_catalog_list_widening_sync_ids(void);

/* Returns the widening "widening_id", or NULL. */
extern McdcWideningRow *mcdc_catalog_get_widening(int32 widening_id);

/* Sets the phase of the widening "widening_id" to "phase". */
extern void mcdc_catalog_set_widening_phase(int32 widening_id, McdcWideningPhase phase);

/* Replaces the blocker of the widening "widening_id" with "blocker". */
extern void mcdc_catalog_set_widening_blocker(int32 widening_id,
											  const McdcWideningBlocker *blocker);

/* Deletes the widening "widening_id" and its deferred changes. */
extern void mcdc_catalog_delete_widening(int32 widening_id);

/* Appends a page of serialized "changes" to the queue of the widening "widening_id". */
extern void mcdc_catalog_append_deferred_page(int32 widening_id, McdcDoc changes);

/*
 * Appends "count" pages with one change each.  The arrays hold the integer ID of each
 * page's widening, and as bytea its key digest and its serialized change.
 */
extern void mcdc_catalog_append_deferred_keys(Datum *widening_ids, Datum *key_digests,
											  Datum *changes, int count);

/*
 * Deletes the pages of the table "table_id" that have one of the "count" "key_digests",
 * or any key if that is NULL.
 */
extern void mcdc_catalog_delete_deferred_keys(int32 table_id, Datum *key_digests,
											  int count);

/*
 * Returns the zero-based indexes of those of the "count" "key_digests" for which the
 * table "table_id" has a page.
 */
extern List *mcdc_catalog_find_deferred_keys(int32 table_id, Datum *key_digests,
											 int count);

/*
 * Returns the first page of the widening "widening_id" after *page_number, and advances
 * that number.  Returns NULL if there is none.
 */
extern McdcDoc mcdc_catalog_read_deferred_page(int32 widening_id, int64 *page_number);

/* Deletes the pages "first_number" to "last_number" of the widening "widening_id". */
extern void mcdc_catalog_delete_deferred_pages(int32 widening_id, int64 first_number,
											   int64 last_number);

#endif /* MCDC_CATALOG_SYNC_WIDENINGS_H */
