/*
 * apply_internal.h
 *		What apply_pgoutput.c and apply_row.c share.
 *
 * In both, "new_tuple" is NULL for a delete, and "old_tuple" is NULL for an insert and
 * for an update that logs no old values.
 */
#ifndef MCDC_APPLY_INTERNAL_H
#define MCDC_APPLY_INTERNAL_H

#include "replication/logicalproto.h"

#include "outbound/apply_pgoutput.h"

/* Maps the tuples of one relation in the messages to one McdcTableApplyState. */
typedef struct RelationMap
{
	Oid relid;
	McdcTableApplyState *apply_state;

	/* For each mapped attribute, its index in the tuples, or -1 if unpublished. */
	int *tuple_indexes;

	bool in_default_partition; /* it is a default partition, or a descendant of one */
	bool lacks_key;			   /* its replica identity did not include the key */
} RelationMap;

struct McdcApplyContext
{
	List *apply_states;
	List *relation_maps;
	MemoryContext memory_context;
	MemoryContext row_context;
	McdcWalReader *reader;
	bool may_move_documents; /* a partitioned table has key_extends_id */

	/* The transaction being applied */
	TransactionId xid;
	XLogRecPtr commit_lsn;
	bool is_atomic;

	/* The change being applied, for error messages */
	const RelationMap *current_map;
	const LogicalRepTupleData *current_tuples[2]; /* new and old */

	/* For a delete, an insert into another table that directly follows it */
	Oid next_insert_relid;
	LogicalRepTupleData next_insert_tuple;

	McdcPgoutputStats stats;

	struct
	{
		int64 offset;
		List *relation_maps;
		McdcPgoutputStats stats;
	} savepoint;
};

/* Returns false for an unpublished column and for an unchanged TOAST value. */
static inline bool
tuple_has_value(const LogicalRepTupleData *tuple, int tuple_index)
{
	return tuple != NULL && tuple_index >= 0 &&
		   tuple->colstatus[tuple_index] != LOGICALREP_COLUMN_UNCHANGED;
}

/* Writes an insert, an update or a delete to the sink. */
extern void mcdc_write_change(McdcApplyContext *context, const RelationMap *map,
							  const LogicalRepTupleData *new_tuple,
							  const LogicalRepTupleData *old_tuple);

/*
 * Applies a change that committed before the copy, if its row no longer exists.  The
 * copy has not written such a row, but it must be kept when deletes are ignored.
 */
extern void mcdc_replay_if_row_missing(McdcApplyContext *context,
									   const RelationMap *map,
									   const LogicalRepTupleData *new_tuple,
									   const LogicalRepTupleData *old_tuple);

/*
 * Calls the table's visit_key with the key of "tuple", unless that is NULL. "key_tuple"
 * has the key values that "tuple" lacks.
 */
extern void mcdc_visit_key(const RelationMap *map, const LogicalRepTupleData *tuple,
						   const LogicalRepTupleData *key_tuple);

#endif /* MCDC_APPLY_INTERNAL_H */
