/*
 * table_scan.c
 *		Keyset pagination over the rows of a target.
 *
 * The position is kept only in memory, so the scan restarts when the sync does.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/pg_am_d.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/typcache.h"

#include "inbound/target/table_scan.h"

#define ROWS_PER_BATCH 2000
#define ROWS_PER_FETCH 100

typedef struct McdcTableScan
{
	MemoryContext context; /* holds this struct */
	const char *mapping_signature;

	/* The sort key.  Without an index there is none, and the table is one batch. */
	int key_count;
	FormData_pg_attribute key_attributes[MCDC_MAX_KEY_COLUMNS];
	const char *key_list;

	bool has_position;
	Datum position[MCDC_MAX_KEY_COLUMNS]; /* the key of the last row read */
} McdcTableScan;

/* Returns a B-tree index of the changelog "relation" that starts with "_seq". */
static Oid
find_sequence_index(Relation relation)
{
	AttrNumber attnum = get_attnum(RelationGetRelid(relation), "_seq");
	Oid result = InvalidOid;
	ListCell *cell;

	foreach(cell, RelationGetIndexList(relation))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (index->rd_rel->relam == BTREE_AM_OID && index->rd_index->indisvalid &&
			index->rd_index->indkey.values[0] == attnum &&
			RelationGetIndexPredicate(index) == NIL)
			result = lfirst_oid(cell);
		index_close(index, AccessShareLock);
	}
	return result;
}

static void
choose_sort_key(McdcTableScan *scan, McdcTarget *target, Relation relation)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(target);
	bool is_changelog = target->config.mode->append_only;
	bool is_unique;
	Oid index_id = is_changelog ? find_sequence_index(relation) :
								  mcdc_find_key_index(relation, mapping, &is_unique);
	StringInfoData key_list;
	Relation index;

	if (!OidIsValid(index_id))
		return;
	index = index_open(index_id, AccessShareLock);
	scan->key_count = is_changelog ? 1 : mapping->key_count;
	initStringInfo(&key_list);
	for (int i = 0; i < scan->key_count; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(
			RelationGetDescr(relation), index->rd_index->indkey.values[i] - 1);

		memcpy(&scan->key_attributes[i], attribute, ATTRIBUTE_FIXED_PART_SIZE);
		appendStringInfo(&key_list, "%s%s", i > 0 ? ", " : "",
						 quote_identifier(NameStr(attribute->attname)));
	}
	scan->key_list = MemoryContextStrdup(scan->context, key_list.data);
	index_close(index, AccessShareLock);
}

bool
mcdc_table_scan_is_valid(const McdcTarget *target, const McdcColumnMapping *mapping)
{
	return target->cache.scan != NULL &&
		   strcmp(target->cache.scan->mapping_signature, mapping->signature) == 0;
}

void
mcdc_begin_table_scan(McdcTarget *target)
{
	Relation relation = table_open(target->relid, NoLock);
	MemoryContext context = AllocSetContextCreate(
		GetMemoryChunkContext(target), "MongoDB target scan", ALLOCSET_SMALL_SIZES);
	McdcTableScan *scan = MemoryContextAllocZero(context, sizeof(McdcTableScan));

	scan->context = context;
	scan->mapping_signature =
		MemoryContextStrdup(context, mcdc_get_column_mapping(target)->signature);
	choose_sort_key(scan, target, relation);
	table_close(relation, NoLock);
	mcdc_end_table_scan(target);
	target->cache.scan = scan;
}

void
mcdc_end_table_scan(McdcTarget *target)
{
	if (target->cache.scan != NULL)
		MemoryContextDelete(target->cache.scan->context);
	target->cache.scan = NULL;
}

/* Opens a cursor on "select_list" and the sort key of the next batch of "relid". */
static Portal
open_batch_cursor(McdcTableScan *scan, Oid relid, const char *select_list)
{
	const char *table = mcdc_format_from_item(relid);
	int parameter_count = scan->has_position ? scan->key_count : 0;
	Oid types[MCDC_MAX_KEY_COLUMNS];
	StringInfoData sql;

	Assert(scan->key_count >= 0 && scan->key_count <= MCDC_MAX_KEY_COLUMNS);
	initStringInfo(&sql);
	if (scan->key_count == 0)
		appendStringInfo(&sql, "SELECT %s FROM %s", select_list, table);
	else
	{
		appendStringInfo(&sql, "SELECT %s, %s FROM %s WHERE (%s) IS NOT NULL",
						 select_list, scan->key_list, table, scan->key_list);
		if (scan->has_position)
			appendStringInfo(&sql, " AND (%s) > (", scan->key_list);
		for (int i = 0; i < parameter_count; i++)
		{
			types[i] = scan->key_attributes[i].atttypid;
			appendStringInfo(&sql, "$%d%s", i + 1,
							 i + 1 < parameter_count ? ", " : ")");
		}

		/* Documents of different shards can have the same key. */
		appendStringInfo(&sql, " ORDER BY %s FETCH FIRST %d ROWS WITH TIES",
						 scan->key_list, ROWS_PER_BATCH);
	}
	return SPI_cursor_open_with_args(NULL, sql.data, parameter_count, types,
									 scan->position, NULL, false,
									 CURSOR_OPT_NO_SCROLL | CURSOR_OPT_FAST_PLAN);
}

static void
set_position(McdcTableScan *scan, const Datum *key)
{
	MemoryContext old_context = MemoryContextSwitchTo(scan->context);

	for (int i = 0; i < scan->key_count; i++)
	{
		const FormData_pg_attribute *attribute = &scan->key_attributes[i];

		if (scan->has_position && !attribute->attbyval)
			pfree(DatumGetPointer(scan->position[i]));
		scan->position[i] =
			attribute->attlen == -1 ?
				PointerGetDatum(PG_DETOAST_DATUM_COPY(key[i])) :
				datumCopy(key[i], attribute->attbyval, attribute->attlen);
	}
	scan->has_position = true;
	MemoryContextSwitchTo(old_context);
}

bool
mcdc_scan_next_batch(McdcTarget *target, const char *select_list,
					 McdcScanRowCallback callback, void *arg)
{
	McdcTableScan *scan = target->cache.scan;
	MemoryContext old_context = CurrentMemoryContext;
	MemoryContext row_context = AllocSetContextCreate(
		old_context, "MongoDB scanned row", ALLOCSET_DEFAULT_SIZES);
	Portal cursor = open_batch_cursor(scan, target->relid, select_list);
	int column_count = cursor->tupDesc->natts;
	McdcRowValues row = mcdc_make_null_row(column_count);
	uint64 row_count = 0;
	uint64 fetched_count;

	do
	{
		SPITupleTable *rows;

		SPI_cursor_fetch(cursor, true, ROWS_PER_FETCH);
		rows = SPI_tuptable;
		fetched_count = SPI_processed;
		for (uint64 i = 0; i < fetched_count; i++)
		{
			CHECK_FOR_INTERRUPTS();
			heap_deform_tuple(rows->vals[i], rows->tupdesc, row.values, row.nulls);
			if (i + 1 == fetched_count)
				set_position(scan, &row.values[column_count - scan->key_count]);
			MemoryContextSwitchTo(row_context);
			callback(row, arg);
			MemoryContextSwitchTo(old_context);
			MemoryContextReset(row_context);
		}
		SPI_freetuptable(rows);
		row_count += fetched_count;
	} while (fetched_count == ROWS_PER_FETCH);
	SPI_cursor_close(cursor);
	MemoryContextDelete(row_context);
	return scan->key_count > 0 && row_count >= ROWS_PER_BATCH;
}

bool
mcdc_table_scan_has_read(const McdcTarget *target, McdcRowValues row)
{
	const McdcTableScan *scan = target->cache.scan;

	/* New rows of a changelog sort after all rows that have been read. */
	if (!scan->has_position || target->config.mode->append_only)
		return false;
	for (int i = 0; i < scan->key_count; i++)
	{
		const FormData_pg_attribute *attribute = &scan->key_attributes[i];
		TypeCacheEntry *type =
			lookup_type_cache(attribute->atttypid, TYPECACHE_CMP_PROC_FINFO);
		int32 order = DatumGetInt32(
			FunctionCall2Coll(&type->cmp_proc_finfo, attribute->attcollation,
							  row.values[attribute->attnum - 1], scan->position[i]));

		if (order != 0)
			return order < 0;
	}
	return true;
}
