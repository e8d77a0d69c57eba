/*
 * version.c
 *		Compares the version of the library with that of the extension's catalog.
 *
 * The library is replaced before ALTER EXTENSION UPDATE can run, and each database is
 * updated separately.  Until then, nothing may interpret the rows of a sync.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_extension.h"
#include "commands/dbcommands.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "sync/version.h"

static char *library_version;

void
mcdc_init_version(void)
{
	DefineCustomStringVariable(
		"mongo_cdc.library_version", "Shows the version of the loaded library.",
		nullptr, &library_version, MCDC_VERSION, PGC_INTERNAL,
		GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, nullptr, nullptr, nullptr);
}

/* Returns pg_extension.extversion, or NULL if the extension does not exist. */
static char *
get_catalog_version(void)
{
	Relation relation = table_open(ExtensionRelationId, AccessShareLock);
	char *version = nullptr;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	bool is_null;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum("mongo_cdc_fdw"));
	scan = systable_beginscan(relation, ExtensionNameIndexId, true, nullptr, 1, &key);
	tuple = systable_getnext(scan);
	if (HeapTupleIsValid(tuple))
		version = TextDatumGetCString(heap_getattr(
			tuple, Anum_pg_extension_extversion, RelationGetDescr(relation), &is_null));
	systable_endscan(scan);
	table_close(relation, AccessShareLock);
	return version;
}

void
mcdc_check_catalog_version(void)
{
	const char *version = get_catalog_version();

	if (version != nullptr && strcmp(version, MCDC_VERSION) != 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"extension \"mongo_cdc_fdw\" has version %s in database \"%s\", but its library has version %s",
				version, get_database_name(MyDatabaseId), MCDC_VERSION),
			errhint("Run ALTER EXTENSION mongo_cdc_fdw UPDATE in this database."));
}

/*
 * CREATE EXTENSION runs the script of version 1.0, which looks up these symbols, before
 * the update script drops their functions.
 */
PG_FUNCTION_INFO_V1(mcdc_retyped_value);
PG_FUNCTION_INFO_V1(mcdc_retyped_extra);

Datum
mcdc_retyped_value(PG_FUNCTION_ARGS)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("function %s() was removed in version 1.1 of \"mongo_cdc_fdw\"",
				   get_func_name(fcinfo->flinfo->fn_oid)));
}

Datum
mcdc_retyped_extra(PG_FUNCTION_ARGS)
{
	return mcdc_retyped_value(fcinfo);
}
