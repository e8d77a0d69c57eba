/*
 * spi_util.h
 *		Runs SQL on the extension's catalog and on user tables.
 */
#ifndef MCDC_SPI_UTIL_H
#define MCDC_SPI_UTIL_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

#include "sync/spi/spi_params.h"

/* One row of a query result, allocated in the caller's memory context. */
typedef struct McdcSpiRow
{
	int column_count;
	Datum *values; /* 0 for an SQL NULL */
	bool *nulls;
} McdcSpiRow;

/*
 * Runs "sql", which must be a string constant, as the extension's owner and returns a
 * List of McdcSpiRows.  Like the system catalogs, the extension's catalog is read with
 * the latest snapshot at any isolation level.
 *
 * The other arguments, at most 16, are the values of $1, $2 and so on.  Their C types
 * determine their SQL types as MCDC_SPI_PARAM() lists, and any other C type is a
 * compile error.  A null pointer or InvalidOid is passed as an SQL NULL.
 */
#define mcdc_spi_query(sql, ...)                                                       \
	mcdc_spi_run_query("" sql, false, MCDC_SPI_PARAMS(__VA_ARGS__))

/* Like mcdc_spi_query(), but read-only and with the active snapshot. */
#define mcdc_spi_query_in_active_snapshot(sql, ...)                                    \
	mcdc_spi_run_query("" sql, true, MCDC_SPI_PARAMS(__VA_ARGS__))

/* Like mcdc_spi_query(), but returns the first row, or NULL if there is none. */
#define mcdc_spi_query_row(...)                                                        \
	((McdcSpiRow *) mcdc_spi_first_row(mcdc_spi_query(__VA_ARGS__)))

/* Like mcdc_spi_query(), but returns true if the result has a row. */
#define mcdc_spi_query_has_rows(...) (mcdc_spi_query(__VA_ARGS__) != NIL)

/*
 * Runs "sql" for the macros above, and returns a List of McdcSpiRows.  "read_only"
 * selects the active snapshot.  "params" ends with an element of type InvalidOid.
 */
extern List *mcdc_spi_run_query(const char *sql, bool read_only,
								const McdcSpiParam *params);

/* Returns the first element of "rows", or NULL if the list is empty. */
static inline void *
mcdc_spi_first_row(const List *rows)
{
	return rows ? linitial(rows) : NULL;
}

/* Return the first column of "rows" as a List of integers or of OIDs. */
extern List *mcdc_spi_int32_list(const List *rows);
extern List *mcdc_spi_oid_list(const List *rows);

/* Return the zero-based "column" of "row".  An SQL NULL is zero or a null pointer. */
#define mcdc_spi_get_bool(row, column) DatumGetBool((row)->values[column])
#define mcdc_spi_get_int32(row, column) DatumGetInt32((row)->values[column])
#define mcdc_spi_get_int64(row, column) DatumGetInt64((row)->values[column])
#define mcdc_spi_get_uint64(row, column) DatumGetUInt64((row)->values[column])
#define mcdc_spi_get_oid(row, column) DatumGetObjectId((row)->values[column])
#define mcdc_spi_get_jsonb(row, column)                                                \
	((Jsonb *) DatumGetPointer((row)->values[column]))
#define mcdc_spi_get_bytea(row, column)                                                \
	((bytea *) DatumGetPointer((row)->values[column]))
extern char *mcdc_spi_get_text(const McdcSpiRow *row, int column);
extern McdcDoc mcdc_spi_get_document(const McdcSpiRow *row, int column);

/*
 * Returns the OID of the catalog table "syncs", or InvalidOid if the extension is not
 * installed in this database.
 */
extern Oid mcdc_get_syncs_relid(void);

/*
 * Runs the statement that the printf-style "format" produces, as the current user.  The
 * extension's event triggers ignore it.
 */
extern void mcdc_execute_sql(const char *format, ...) pg_attribute_printf(1, 2);

/* Returns true during a call of mcdc_execute_sql(). */
extern bool mcdc_in_internal_sql(void);

/* Returns the quoted, schema-qualified name of "relid", or raises an error. */
extern char *mcdc_get_qualified_name(Oid relid);

/*
 * Runs "query" as the current user with the active snapshot, and calls "callback" with
 * "arg" for each row, in a memory context that is reset after each call.
 */
extern void mcdc_scan_query_rows(const char *query,
								 void (*callback)(const Datum *values,
												  const bool *nulls, void *arg),
								 void *arg);

/*
 * Returns a FROM item for "relid" that includes its partitions, but not its inheritance
 * children.
 */
extern char *mcdc_format_from_item(Oid relid);

/* The state that mcdc_restore_role() restores. */
typedef struct McdcSavedRole
{
	Oid role;
	int security_context;
	int guc_level;
} McdcSavedRole;

/*
 * Switches to "role" and a secure search_path until mcdc_restore_role() or the abort of
 * the (sub)transaction.  This is a security-restricted operation: code that runs
 * meanwhile cannot change the role, and its changes of settings are undone.  Returns
 * the previous state.
 */
extern McdcSavedRole mcdc_switch_role(Oid role);

/* Restores "saved", the result of the innermost mcdc_switch_role(). */
extern void mcdc_restore_role(McdcSavedRole saved);

/*
 * Sets the configuration parameter "name" to "value" until the innermost GUC nest level
 * ends, usually in mcdc_restore_role().
 */
extern void mcdc_set_local_guc(const char *name, const char *value);

#endif /* MCDC_SPI_UTIL_H */
