/*
 * compat.h
 *		Differences between the supported PostgreSQL versions.
 *
 * Code elsewhere is written for the newest version and never tests
 * PG_VERSION_NUM.
 */
#ifndef MCDC_COMPAT_H
#define MCDC_COMPAT_H

#include "catalog/pg_attribute_d.h"
#include "catalog/pg_namespace_d.h"

#if PG_VERSION_NUM < 150000
#error "mongo_cdc_fdw needs PostgreSQL 15 or later"
#endif

#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif

#if PG_VERSION_NUM < 160000
#define object_aclcheck(class_id, object_id, role_id, mode)                            \
	((class_id) == NamespaceRelationId ?                                               \
		 pg_namespace_aclcheck(object_id, role_id, mode) :                             \
		 pg_foreign_server_aclcheck(object_id, role_id, mode))
#define member_can_set_role is_member_of_role
#endif

/* PostgreSQL 15 declares a walker as "bool (*) ()", which in C23 takes no arguments. */
#if PG_VERSION_NUM < 160000
#include "nodes/nodeFuncs.h"

static inline bool
mcdc_walk_expression(Node *node, bool (*walker)(Node *, void *), void *context)
{
	return expression_tree_walker(node, (bool (*)())(pg_funcptr_t) walker, context);
}

static inline bool
mcdc_walk_raw_expression(Node *node, bool (*walker)(Node *, void *), void *context)
{
	return raw_expression_tree_walker(node, (bool (*)())(pg_funcptr_t) walker, context);
}

#define expression_tree_walker mcdc_walk_expression
#define raw_expression_tree_walker mcdc_walk_raw_expression
#endif

#if PG_VERSION_NUM < 160000
#include "commands/defrem.h"

#define DefineIndex(table, statement, index, parent_index, parent_constraint,          \
					total_parts, ...)                                                  \
	DefineIndex(table, statement, index, parent_index, parent_constraint, __VA_ARGS__)
#endif

#define SUBTRANSACTIONS_IN_PARALLEL_MODE (PG_VERSION_NUM >= 170000)

/*
 * Creates a JSON lexer that unescapes strings.  The caller must include
 * common/jsonapi.h and mb/pg_wchar.h.
 */
#if PG_VERSION_NUM >= 170000
#define mcdc_make_json_lexer(json)                                                     \
	makeJsonLexContextCstringLen(NULL, json, strlen(json), PG_UTF8, true)
#else
#define mcdc_make_json_lexer(json)                                                     \
	makeJsonLexContextCstringLen((char *) (json), strlen(json), PG_UTF8, true)
#endif

/* Returns the OID of the primary key's index, unless the key is deferrable. */
#if PG_VERSION_NUM >= 180000
#define get_primary_key_index(relation) RelationGetPrimaryKeyIndex(relation, false)
#else
#define get_primary_key_index(relation) RelationGetPrimaryKeyIndex(relation)
#endif

/* Returns the GROUP BY clause without the columns that the planner found redundant. */
#if PG_VERSION_NUM >= 160000
#define get_group_clause(root) ((root)->processed_groupClause)
#else
#define get_group_clause(root) ((root)->parse->groupClause)
#endif

/* Returns the role whose user mapping is used to write a result relation. */
#if PG_VERSION_NUM < 160000
#define ExecGetResultRelCheckAsUser(info, estate)                                      \
	(OidIsValid(result_rel_entry(info, estate)->checkAsUser) ?                         \
		 result_rel_entry(info, estate)->checkAsUser :                                 \
		 GetUserId())
#define result_rel_entry(info, estate)                                                 \
	exec_rt_fetch((info)->ri_RangeTableIndex ?                                         \
					  (info)->ri_RangeTableIndex :                                     \
					  (info)->ri_RootResultRelInfo->ri_RangeTableIndex,                \
				  estate)
#endif

#include "replication/slot.h"

#if PG_VERSION_NUM < 180000
#define ReplicationSlotAcquire(name, nowait, error_if_invalid)                         \
	ReplicationSlotAcquire(name, nowait)
#endif

#ifndef ATTRIBUTE_GENERATED_VIRTUAL
#define ATTRIBUTE_GENERATED_VIRTUAL 'v'
#endif

#include "commands/explain.h"
#include "optimizer/pathnode.h"
#include "utils/pg_locale.h"

#if PG_VERSION_NUM >= 180000
#include "commands/explain_format.h"
#include "commands/explain_state.h"
#define collation_is_c(collation) (pg_newlocale_from_collation(collation)->collate_is_c)
#define get_disabled_nodes(path) ((path)->disabled_nodes)
#define set_disabled_nodes(path, count) ((path)->disabled_nodes = (count))
#else
#define collation_is_c lc_collate_is_c
#define get_disabled_nodes(path) 0
#define set_disabled_nodes(path, count) ((void) (count))
#endif

#if PG_VERSION_NUM < 170000
#define create_foreignscan_path(root, rel, target, rows, disabled, startup_cost,       \
								total_cost, pathkeys, required_outer, subpath,         \
								clauses, private)                                      \
	create_foreignscan_path(root, rel, target, rows, startup_cost, total_cost,         \
							pathkeys, required_outer, subpath, private)
#define create_foreign_upper_path(root, rel, target, rows, disabled, startup_cost,     \
								  total_cost, pathkeys, subpath, clauses, private)     \
	create_foreign_upper_path(root, rel, target, rows, startup_cost, total_cost,       \
							  pathkeys, subpath, private)
#elif PG_VERSION_NUM < 180000
#define create_foreignscan_path(root, rel, target, rows, disabled, ...)                \
	create_foreignscan_path(root, rel, target, rows, __VA_ARGS__)
#define create_foreign_upper_path(root, rel, target, rows, disabled, ...)              \
	create_foreign_upper_path(root, rel, target, rows, __VA_ARGS__)
#endif

/* Support for writing rows without a plan, as logical replication does. */
#include "access/attmap.h"
#include "access/genam.h"
#include "executor/executor.h"
#include "parser/parse_relation.h"
#include "storage/lock.h"
#include "utils/tuplesort.h"

/*
 * Makes "entry" the only range table entry of "estate".  "updated" is the set of its
 * updated columns.
 */
static inline void
mcdc_init_range_table(EState *estate, RangeTblEntry *entry, Bitmapset *updated)
{
#if PG_VERSION_NUM >= 160000
	List *permissions = NIL;

	addRTEPermissionInfo(&permissions, entry)->updatedCols = updated;
#if PG_VERSION_NUM >= 180000
	ExecInitRangeTable(estate, list_make1(entry), permissions, bms_make_singleton(1));
#else
	ExecInitRangeTable(estate, list_make1(entry), permissions);
#endif
#else
	entry->updatedCols = updated;
	ExecInitRangeTable(estate, list_make1(entry));
#endif
}

/*
 * Without this call, an insert in PostgreSQL 15 would compute only the generated
 * columns that an earlier update needed.
 */
#if PG_VERSION_NUM < 160000
#define mcdc_init_generated_columns(info, estate)                                      \
	ExecInitStoredGenerated(info, estate, CMD_INSERT)
#else
#define mcdc_init_generated_columns(info, estate) ((void) 0)
#endif

#if PG_VERSION_NUM < 160000
typedef bool TU_UpdateIndexes;
#define TU_None false
#define updates_only_summarizing(update_indexes) false
#define build_attrmap_by_name(input, output, missing_ok)                               \
	build_attrmap_by_name(input, output)
#define ExecInsertIndexTuples(relation, slot, estate, update, no_duplicate_error,      \
							  conflict, arbiters, summarizing)                         \
	ExecInsertIndexTuples(relation, slot, estate, update, no_duplicate_error,          \
						  conflict, arbiters)
#define EvalPlanQualInit(state, estate, plan, marks, parameter, relations)             \
	EvalPlanQualInit(state, estate, plan, marks, parameter)
#define tuplesort_getdatum(sort, forward, copy, value, isnull, abbreviated)            \
	tuplesort_getdatum(sort, forward, value, isnull, abbreviated)
#else
#define updates_only_summarizing(update_indexes) ((update_indexes) == TU_Summarizing)
#endif

/* Fires the BEFORE ROW triggers for replacing the locked tuple "tid" with "slot". */
#if PG_VERSION_NUM >= 180000
#define fire_before_update_triggers(estate, epq_state, info, tid, slot)                \
	ExecBRUpdateTriggers(estate, epq_state, info, tid, NULL, slot, NULL, NULL, false)
#elif PG_VERSION_NUM >= 160000
#define fire_before_update_triggers(estate, epq_state, info, tid, slot)                \
	ExecBRUpdateTriggers(estate, epq_state, info, tid, NULL, slot, NULL, NULL)
#else
#define fire_before_update_triggers(estate, epq_state, info, tid, slot)                \
	ExecBRUpdateTriggers(estate, epq_state, info, tid, NULL, slot, NULL)
#endif

/* Returns the ID of the wait event "name".  Older versions call them all "Extension".
 */
#include "utils/wait_event.h"
#if PG_VERSION_NUM >= 170000
#define mcdc_get_wait_event(name)                                                      \
	({                                                                                 \
		static uint32 event_id;                                                        \
		event_id ? event_id : (event_id = WaitEventExtensionNew(name));                \
	})
#else
#define mcdc_get_wait_event(name) PG_WAIT_EXTENSION
#endif

#define NOT_VALID_FOREIGN_KEYS_ON_PARTITIONED_TABLES (PG_VERSION_NUM >= 180000)

/* Creates a WaitEventSet that is not freed at the end of the transaction. */
#if PG_VERSION_NUM >= 170000
#define create_session_wait_event_set(size) CreateWaitEventSet(NULL, size)
#else
#define create_session_wait_event_set(size) CreateWaitEventSet(TopMemoryContext, size)
#endif

/* Returns the PGPROC of a virtual transaction, or NULL if it is a prepared one. */
#if PG_VERSION_NUM >= 170000
#define get_virtual_transaction_process(vxid) ProcNumberGetProc((vxid).procNumber)
#else
#include "storage/sinvaladt.h"
#define get_virtual_transaction_process(vxid) BackendIdGetProc((vxid).backendId)
#endif

#if PG_VERSION_NUM < 170000
#define LockHeldByMe(tag, mode, or_stronger) LockHeldByMe(tag, mode)
#endif

#if PG_VERSION_NUM < 180000
#define index_beginscan(table, index, snapshot, instrument, nkeys, norderbys)          \
	index_beginscan(table, index, snapshot, nkeys, norderbys)
#endif

/*
 * PostgreSQL 18 rejects an UPDATE unless every column of the replica identity is
 * published, including generated columns.
 */
#if PG_VERSION_NUM >= 180000
#define MCDC_PUBLICATION_OPTIONS "WITH (publish_generated_columns = stored)"
#else
#define MCDC_PUBLICATION_OPTIONS ""
#endif

#endif /* MCDC_COMPAT_H */
