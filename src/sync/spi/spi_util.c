/*
 * spi_util.c
 *		Runs SQL through SPI with a specified role and a secure search_path.
 *
 * Users cannot write the extension's tables, so catalog queries run as the extension's
 * owner.  Callers must already have checked the user's privileges on the sync.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "sync/spi/spi_util.h"

#define ROWS_PER_FETCH 256
#define SAFE_SEARCH_PATH "pg_catalog, pg_temp"

typedef struct CachedStatement
{
	const char *sql;
	SPIPlanPtr plan;
} CachedStatement;

static bool in_internal_sql;

void
mcdc_set_local_guc(const char *name, const char *value)
{
	(void) set_config_option(name, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE,
							 true, 0, false);
}

McdcSavedRole
mcdc_switch_role(Oid role)
{
	McdcSavedRole saved;

	GetUserIdAndSecContext(&saved.role, &saved.security_context);
	SetUserIdAndSecContext(role, saved.security_context | SECURITY_LOCAL_USERID_CHANGE |
									 SECURITY_RESTRICTED_OPERATION);
	saved.guc_level = NewGUCNestLevel();
	if (strcmp(namespace_search_path, SAFE_SEARCH_PATH) != 0)
		mcdc_set_local_guc("search_path", SAFE_SEARCH_PATH);
	return saved;
}

void
mcdc_restore_role(McdcSavedRole saved)
{
	AtEOXact_GUC(false, saved.guc_level);
	SetUserIdAndSecContext(saved.role, saved.security_context);
}

Oid
mcdc_get_syncs_relid(void)
{
	Oid relid = get_relname_relid("syncs", get_namespace_oid("mongo_cdc", true));

	/* If the extension is not installed, any user could have created such a table. */
	return OidIsValid(get_extension_oid("mongo_cdc_fdw", true)) ? relid : InvalidOid;
}

static Oid
get_catalog_owner(void)
{
	HeapTuple tuple =
		SearchSysCache1(RELOID, ObjectIdGetDatum(get_relname_relid(
									"syncs", get_namespace_oid("mongo_cdc", false))));
	Oid owner;

	if (!HeapTupleIsValid(tuple))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("catalog table \"mongo_cdc.syncs\" does not exist"));
	owner = ((Form_pg_class) GETSTRUCT(tuple))->relowner;
	ReleaseSysCache(tuple);
	return owner;
}

/* Returns the saved plan of "sql".  The cache key is the address of the string. */
static SPIPlanPtr
get_cached_plan(const char *sql, int param_count, Oid *types)
{
	static HTAB *statements;
	CachedStatement *statement;
	SPIPlanPtr plan;

	if (statements == NULL)
		statements = hash_create(
			"mongo_cdc_fdw statements", 64,
			&(HASHCTL){.keysize = sizeof(char *), .entrysize = sizeof(CachedStatement)},
			HASH_ELEM | HASH_BLOBS);
	statement = hash_search(statements, &sql, HASH_FIND, NULL);
	if (statement != NULL)
		return statement->plan;
	plan = SPI_prepare(sql, param_count, types);
	if (plan == NULL || SPI_keepplan(plan) != 0)
		elog(ERROR, "could not prepare \"%s\"", sql);
	statement = hash_search(statements, &sql, HASH_ENTER, NULL);
	return statement->plan = plan;
}

/* Copies and detoasts "tuple".  Values of type name are converted to text. */
static McdcSpiRow *
copy_row(HeapTuple tuple, TupleDesc descriptor)
{
	McdcSpiRow *row = palloc(sizeof(McdcSpiRow));

	row->column_count = descriptor->natts;
	row->values = palloc(descriptor->natts * sizeof(Datum));
	row->nulls = palloc(descriptor->natts * sizeof(bool));
	heap_deform_tuple(tuple, descriptor, row->values, row->nulls);
	for (int i = 0; i < descriptor->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(descriptor, i);

		if (row->nulls[i])
			row->values[i] = (Datum) 0;
		else if (attribute->atttypid == NAMEOID)
			row->values[i] =
				CStringGetTextDatum(NameStr(*DatumGetName(row->values[i])));
		else if (attribute->attlen == -1)
			row->values[i] = PointerGetDatum(PG_DETOAST_DATUM_COPY(row->values[i]));
		else
			row->values[i] =
				datumCopy(row->values[i], attribute->attbyval, attribute->attlen);
	}
	return row;
}

List *
mcdc_spi_run_query(const char *sql, bool read_only, const McdcSpiParam *params)
{
	MemoryContext old_context = CurrentMemoryContext;
	McdcSavedRole saved = mcdc_switch_role(get_catalog_owner());
	int param_count;
	Oid types[MCDC_SPI_MAX_PARAMS];
	Datum values[MCDC_SPI_MAX_PARAMS];
	char nulls[MCDC_SPI_MAX_PARAMS];
	List *rows = NIL;

	SPI_connect();
	for (param_count = 0; OidIsValid(params[param_count].type); param_count++)
	{
		const McdcSpiParam *param = &params[param_count];

		types[param_count] = param->type;
		nulls[param_count] = param->is_null ? 'n' : ' ';
		values[param_count] = param->bytes ?
								  PointerGetDatum(cstring_to_text_with_len(
									  param->bytes, (int) param->byte_count)) :
								  param->value;
	}
	if (SPI_execute_snapshot(get_cached_plan(sql, param_count, types), values, nulls,
							 IsolationUsesXactSnapshot() && !read_only ?
								 GetLatestSnapshot() :
								 InvalidSnapshot,
							 InvalidSnapshot, read_only, true, 0) < 0)
		elog(ERROR, "could not execute \"%s\"", sql);

	MemoryContextSwitchTo(old_context);
	for (uint64 i = 0; SPI_tuptable != NULL && i < SPI_processed; i++)
		rows = lappend(rows, copy_row(SPI_tuptable->vals[i], SPI_tuptable->tupdesc));
	SPI_finish();
	mcdc_restore_role(saved);
	return rows;
}

List *
mcdc_spi_int32_list(const List *rows)
{
	List *values = NIL;
	const ListCell *cell;

	foreach(cell, rows)
		values =
			lappend_int(values, mcdc_spi_get_int32((McdcSpiRow *) lfirst(cell), 0));
	return values;
}

List *
mcdc_spi_oid_list(const List *rows)
{
	List *values = NIL;
	const ListCell *cell;

	foreach(cell, rows)
		values = lappend_oid(values, mcdc_spi_get_oid((McdcSpiRow *) lfirst(cell), 0));
	return values;
}

char *
mcdc_spi_get_text(const McdcSpiRow *row, int column)
{
	return row->nulls[column] ? NULL : TextDatumGetCString(row->values[column]);
}

McdcDoc
mcdc_spi_get_document(const McdcSpiRow *row, int column)
{
	return row->nulls[column] ? NULL :
								(McdcDoc) VARDATA(mcdc_spi_get_bytea(row, column));
}

void
mcdc_execute_sql(const char *format, ...)
{
	bool was_in_internal_sql = in_internal_sql;
	StringInfoData sql;
	int needed;

	initStringInfo(&sql);
	do
	{
		va_list arguments;

		va_start(arguments, format);
		needed = appendStringInfoVA(&sql, format, arguments);
		va_end(arguments);
		enlargeStringInfo(&sql, needed);
	} while (needed > 0);

	SPI_connect();
	in_internal_sql = true;
	PG_TRY();
	{
		if (SPI_execute(sql.data, false, 0) < 0)
			elog(ERROR, "could not execute \"%s\"", sql.data);
	}
	PG_FINALLY();
	{
		in_internal_sql = was_in_internal_sql;
	}
	PG_END_TRY();
	SPI_finish();
}

bool
mcdc_in_internal_sql(void)
{
	return in_internal_sql;
}

char *
mcdc_get_qualified_name(Oid relid)
{
	char *name = get_rel_name(relid);

	if (name == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("table with OID %u no longer exists", relid));
	return quote_qualified_identifier(get_namespace_name(get_rel_namespace(relid)),
									  name);
}

void
mcdc_scan_query_rows(const char *query,
					 void (*callback)(const Datum *values, const bool *nulls,
									  void *arg),
					 void *arg)
{
	MemoryContext temp_context;
	Portal cursor;

	SPI_connect();
	temp_context =
		AllocSetContextCreate(CurrentMemoryContext, "rows", ALLOCSET_DEFAULT_SIZES);
	cursor = SPI_cursor_open_with_args(NULL, query, 0, NULL, NULL, NULL, true,
									   CURSOR_OPT_NO_SCROLL);
	for (SPI_cursor_fetch(cursor, true, ROWS_PER_FETCH); SPI_processed > 0;
		 SPI_cursor_fetch(cursor, true, ROWS_PER_FETCH))
	{
		SPITupleTable *rows = SPI_tuptable;

		for (uint64 i = 0; i < rows->numvals; i++)
		{
			MemoryContext old_context = MemoryContextSwitchTo(temp_context);
			Datum *values = palloc(rows->tupdesc->natts * sizeof(Datum));
			bool *nulls = palloc(rows->tupdesc->natts * sizeof(bool));

			heap_deform_tuple(rows->vals[i], rows->tupdesc, values, nulls);
			callback(values, nulls, arg);
			MemoryContextSwitchTo(old_context);
			MemoryContextReset(temp_context);
		}
		SPI_freetuptable(rows);
	}
	SPI_cursor_close(cursor);
	SPI_finish();
}

char *
mcdc_format_from_item(Oid relid)
{
	return psprintf("%s%s", get_rel_relkind(relid) == RELKIND_RELATION ? "ONLY " : "",
					mcdc_get_qualified_name(relid));
}
