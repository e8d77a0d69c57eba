/*
 * deferred_unique.h
 *		Defers the checks of a mirror's unique indexes to the end of the transaction.
 *
 * Exclusion constraints are deferred in the same way.
 */
#ifndef MCDC_DEFERRED_UNIQUE_H
#define MCDC_DEFERRED_UNIQUE_H

#include "storage/itemptr.h"

#include "inbound/target/column_mapping.h"

/* A row whose index entry may conflict with that of another row. */
typedef struct McdcDeferredCheck
{
	Oid target_relid;
	Oid relid; /* the target, or the partition that has the row */
	Oid index_oid;
	ItemPointerData tid;
	int key_count;
	AttrNumber key_attnums[MCDC_MAX_KEY_COLUMNS]; /* in "relid"; _id is the last */
} McdcDeferredCheck;

/* Two live rows that violate an index. */
typedef struct McdcUniqueConflict
{
	McdcDeferredCheck check; /* "tid" is the current version of the first row */
	Datum keys[2][MCDC_MAX_KEY_COLUMNS];
	bool has_null_key;
	bool is_exclusion;
	const char *id_texts[2];
	const char *value_text; /* "(columns)=(values)"; NULL without privileges */
} McdcUniqueConflict;

typedef void (*McdcConflictCallback)(const McdcUniqueConflict *conflict, void *arg);

/* Queues a copy of "check".  The commit fails if its row then has a conflict. */
extern void mcdc_defer_unique_check(const McdcDeferredCheck *check);

/* Returns true if a check is queued for the target "target_relid". */
extern bool mcdc_has_deferred_unique_checks(Oid target_relid);

/*
 * Runs the queued checks of the target "target_relid", and dequeues those that pass.
 * Calls "callback" with "arg" for each of the others, whose conflict is allocated in
 * the current memory context.  A row that the callback deletes has no later conflict.
 */
extern void mcdc_run_deferred_unique_checks(Oid target_relid,
											McdcConflictCallback callback, void *arg);

/* Raises the error for "conflict", which names the index, the table and both _ids. */
[[noreturn]] extern void mcdc_report_unique_conflict(
	const McdcUniqueConflict *conflict);

#endif /* MCDC_DEFERRED_UNIQUE_H */
