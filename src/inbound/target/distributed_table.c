/*
 * distributed_table.c
 *		Looks a table up in the catalogs of Citus and TimescaleDB.
 *
 * Both extensions route rows to shards or chunks in the planner and the executor.  A
 * sync writes through the table access method, so its rows would stay in the parent's
 * own storage, which queries do not read.  A table is converted by a function call such
 * as create_hypertable(), which no event trigger reliably reports.
 *
 * The catalogs are scanned directly, since the sync's role needs no privilege on them.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "inbound/target/distributed_table.h"
#include "sync/spi/spi_util.h"

/*
 * Opens an extension's catalog table, or returns NULL if it does not exist.  A relation
 * that an ordinary role created under the same name is ignored.
 */
static Relation
open_extension_catalog(Oid namespace_id, const char *name)
{
	Oid relid =
		OidIsValid(namespace_id) ? get_relname_relid(name, namespace_id) : InvalidOid;
	Relation catalog =
		OidIsValid(relid) ? try_relation_open(relid, AccessShareLock) : NULL;

	if (catalog == NULL || (catalog->rd_rel->relkind == RELKIND_RELATION &&
							superuser_arg(catalog->rd_rel->relowner)))
		return catalog;
	relation_close(catalog, AccessShareLock);
	return NULL;
}

/* Returns the number of the column "name", which must have the type "type_id". */
static AttrNumber
get_catalog_column(Relation catalog, const char *name, Oid type_id)
{
	AttrNumber attnum = get_attnum(RelationGetRelid(catalog), name);

	if (attnum <= 0 || get_atttype(RelationGetRelid(catalog), attnum) != type_id)
		elog(ERROR, "catalog \"%s\" has no column \"%s\" of type %s",
			 RelationGetRelationName(catalog), name, format_type_be(type_id));
	return attnum;
}

static bool
has_matching_row(Relation catalog, Oid index_id, int key_count, ScanKey keys)
{
	SysScanDesc scan = systable_beginscan(catalog, index_id, OidIsValid(index_id), NULL,
										  key_count, keys);
	bool found = HeapTupleIsValid(systable_getnext(scan));

	systable_endscan(scan);
	return found;
}

/* Distributed, reference and Citus-managed local tables are in pg_dist_partition. */
static bool
is_citus_table(Oid relid)
{
	Relation catalog =
		open_extension_catalog(PG_CATALOG_NAMESPACE, "pg_dist_partition");
	ScanKeyData key;
	bool found;

	if (catalog == NULL)
		return false;
	ScanKeyInit(&key, get_catalog_column(catalog, "logicalrelid", REGCLASSOID),
				BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(relid));
	found = has_matching_row(catalog,
							 get_relname_relid("pg_dist_partition_logical_relid_index",
											   PG_CATALOG_NAMESPACE),
							 1, &key);
	table_close(catalog, AccessShareLock);
	return found;
}

/* "catalog" is TimescaleDB's list of hypertables. */
static bool
is_hypertable(Relation catalog, Oid relid)
{
	const char *schema_name = get_namespace_name(get_rel_namespace(relid));
	const char *table_name = get_rel_name(relid);
	NameData names[2];
	ScanKeyData keys[2];

	if (schema_name == NULL || table_name == NULL)
		return false;
	namestrcpy(&names[0], schema_name);
	namestrcpy(&names[1], table_name);
	ScanKeyInit(&keys[0], get_catalog_column(catalog, "schema_name", NAMEOID),
				BTEqualStrategyNumber, F_NAMEEQ, NameGetDatum(&names[0]));
	ScanKeyInit(&keys[1], get_catalog_column(catalog, "table_name", NAMEOID),
				BTEqualStrategyNumber, F_NAMEEQ, NameGetDatum(&names[1]));
	return has_matching_row(catalog, InvalidOid, lengthof(keys), keys);
}

/* Returns the kind of TimescaleDB table that "relid" is, or NULL. */
static const char *
get_timescaledb_kind(Oid relid)
{
	Relation catalog = open_extension_catalog(
		get_namespace_oid("_timescaledb_catalog", true), "hypertable");
	const char *kind = NULL;

	if (catalog == NULL)
		return NULL;
	if (is_hypertable(catalog, relid))
		kind = "TimescaleDB hypertable";

	/* A chunk inherits from its hypertable alone. */
	else if (has_superclass(relid) &&
			 is_hypertable(catalog, get_partition_parent(relid, true)))
		kind = "TimescaleDB chunk";
	table_close(catalog, AccessShareLock);
	return kind;
}

void
mcdc_reject_distributed_table(Oid relid)
{
	const char *kind =
		is_citus_table(relid) ? "Citus table" : get_timescaledb_kind(relid);

	if (kind != NULL)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("%s %s cannot be the target of a sync", kind,
				   mcdc_get_qualified_name(relid)),
			errdetail(
				"A sync writes a table's own storage, and bypasses the extension that distributes its rows."),
			errhint(
				"Sync into an ordinary or partitioned table. If a sync already has this table, call mongo_cdc.remove_table() first."));
}
