/*
 * syncs.c
 *		Access to the catalog tables "syncs" and "sync_activations".
 */
#include "postgres.h"

#include "miscadmin.h"

#include "sync/catalog/syncs.h"
#include "sync/spi/spi_util.h"

/* Workers run this statement before the version check: use only columns of 1.0. */
#define SELECT_SYNC                                                                      \
	"SELECT id, name, owner, server, outbound, paused, version, options, in_catch_up,"   \
	" trouble, last_sqlstate, last_error, error_hint,"                                   \
	" EXISTS (SELECT FROM mongo_cdc.sync_activations WHERE sync = id AND database = $2)" \
	" FROM mongo_cdc.syncs"

enum
{
	COL_ID,
	COL_NAME,
	COL_OWNER,
	COL_SERVER,
	COL_OUTBOUND,
	COL_PAUSED,
	COL_VERSION,
	COL_OPTIONS,
	COL_IN_CATCH_UP,
	COL_ERROR_STATE,
	COL_SQLSTATE,
	COL_ERROR,
	COL_ERROR_HINT,
	COL_ACTIVE
};

static const char *const error_state_names[] = {
	[MCDC_SYNC_TRANSIENT_ERROR] = "retrying", [MCDC_SYNC_PERMANENT_ERROR] = "error"};

static McdcSyncErrorState
parse_error_state(const char *name)
{
	if (name == NULL)
		return MCDC_SYNC_NO_ERROR;
	return strcmp(name, error_state_names[MCDC_SYNC_PERMANENT_ERROR]) == 0 ?
			   MCDC_SYNC_PERMANENT_ERROR :
			   MCDC_SYNC_TRANSIENT_ERROR;
}

static int
parse_sqlstate(const char *code)
{
	if (code == NULL || strlen(code) != 5)
		return ERRCODE_INTERNAL_ERROR;
	return MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]);
}

static McdcSyncRow *
read_sync(const McdcSpiRow *row)
{
	McdcSyncRow *sync;

	if (row == NULL)
		return NULL;
	sync = palloc(sizeof(McdcSyncRow));
	*sync = (McdcSyncRow){
		.id = mcdc_spi_get_int32(row, COL_ID),
		.name = mcdc_spi_get_text(row, COL_NAME),
		.owner = mcdc_spi_get_oid(row, COL_OWNER),
		.server_name = mcdc_spi_get_text(row, COL_SERVER),
		.outbound = mcdc_spi_get_bool(row, COL_OUTBOUND),
		.paused = mcdc_spi_get_bool(row, COL_PAUSED),
		.active = mcdc_spi_get_bool(row, COL_ACTIVE),
		.version = mcdc_spi_get_int64(row, COL_VERSION),
		.options = mcdc_spi_get_jsonb(row, COL_OPTIONS),
		.in_catch_up = mcdc_spi_get_bool(row, COL_IN_CATCH_UP),
		.error_state = parse_error_state(mcdc_spi_get_text(row, COL_ERROR_STATE)),
		.last_sqlerrcode = parse_sqlstate(mcdc_spi_get_text(row, COL_SQLSTATE)),
		.last_error = mcdc_spi_get_text(row, COL_ERROR),
		.last_error_hint = mcdc_spi_get_text(row, COL_ERROR_HINT)};
	return sync;
}

McdcSyncRow *
mcdc_catalog_get_sync(int32 sync_id)
{
	return read_sync(
		mcdc_spi_query_row(SELECT_SYNC " WHERE id = $1", sync_id, MyDatabaseId));
}

McdcSyncRow *
mcdc_catalog_get_sync_by_name(const char *name)
{
	return read_sync(
		mcdc_spi_query_row(SELECT_SYNC " WHERE name = $1", name, MyDatabaseId));
}

List *
mcdc_catalog_list_syncs_of_role(Oid role)
{
	List *rows =
		mcdc_spi_query(SELECT_SYNC " WHERE pg_has_role($1, owner, 'USAGE') ORDER BY id",
					   role, MyDatabaseId);
	ListCell *cell;

	foreach(cell, rows)
		lfirst(cell) = read_sync(lfirst(cell));
	return rows;
}

List *
mcdc_catalog_list_active_sync_ids(void)
{
	return mcdc_spi_int32_list(mcdc_spi_query(
		"SELECT sync FROM mongo_cdc.sync_activations WHERE database = $1",
		MyDatabaseId));
}

List *
mcdc_catalog_list_sync_ids_of_server(const char *server_name)
{
	return mcdc_spi_int32_list(mcdc_spi_query(
		"SELECT id FROM mongo_cdc.syncs WHERE server = $1 ORDER BY id", server_name));
}

bool
mcdc_catalog_has_outbound_sync(void)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.syncs WHERE outbound LIMIT 1");
}

int32
mcdc_catalog_insert_sync(const char *name, Oid owner, const char *server_name,
						 bool outbound)
{
	int32 sync_id = mcdc_spi_get_int32(
		mcdc_spi_query_row("INSERT INTO mongo_cdc.syncs (name, owner, server, outbound)"
						   " VALUES ($1, $2, $3, $4) RETURNING id",
						   name, owner, server_name, outbound),
		0);

	mcdc_spi_query("INSERT INTO mongo_cdc.sync_activations VALUES ($1, $2)", sync_id,
				   MyDatabaseId);
	mcdc_spi_query("INSERT INTO mongo_cdc.checkpoints (name) VALUES ($1)", name);
	return sync_id;
}

void
mcdc_catalog_delete_sync(int32 sync_id, const char *name)
{
	mcdc_spi_query(
		"WITH tables AS (DELETE FROM mongo_cdc.sync_tables WHERE sync = $1),"
		" rules AS (DELETE FROM mongo_cdc.sync_rules WHERE sync = $1),"
		" active AS (DELETE FROM mongo_cdc.sync_activations WHERE sync = $1),"
		" checkpoint AS (DELETE FROM mongo_cdc.checkpoints WHERE name = $2)"
		" DELETE FROM mongo_cdc.syncs WHERE id = $1",
		sync_id, name);
}

void
mcdc_catalog_increment_sync_version(int32 sync_id)
{
	mcdc_spi_query("UPDATE mongo_cdc.syncs SET version = version + 1 WHERE id = $1",
				   sync_id);
}

void
mcdc_catalog_set_sync_options(int32 sync_id, Jsonb *options)
{
	mcdc_spi_query("UPDATE mongo_cdc.syncs SET options = $2 WHERE id = $1", sync_id,
				   options);
}

Jsonb *
mcdc_catalog_merge_sync_options(int32 sync_id, Jsonb *options)
{
	return mcdc_spi_get_jsonb(
		mcdc_spi_query_row("UPDATE mongo_cdc.syncs SET options = options || $2"
						   " WHERE id = $1 RETURNING options",
						   sync_id, options),
		0);
}

void
mcdc_catalog_pause_sync(int32 sync_id)
{
	mcdc_spi_query(
		"WITH deleted AS (DELETE FROM mongo_cdc.sync_activations WHERE sync = $1)"
		" UPDATE mongo_cdc.syncs SET paused = true WHERE id = $1",
		sync_id);
}

void
mcdc_catalog_resume_sync(int32 sync_id)
{
	mcdc_spi_query(
		"WITH active AS (INSERT INTO mongo_cdc.sync_activations VALUES ($1, $2)"
		"  ON CONFLICT (sync) DO UPDATE SET database = $2)"
		" UPDATE mongo_cdc.syncs SET paused = false WHERE id = $1",
		sync_id, MyDatabaseId);
}

void
mcdc_catalog_rename_server(const char *old_name, const char *new_name)
{
	mcdc_spi_query("UPDATE mongo_cdc.syncs SET server = $2 WHERE server = $1", old_name,
				   new_name);
}

bool
mcdc_catalog_set_in_catch_up(int32 sync_id, bool in_catch_up)
{
	return mcdc_spi_query_has_rows(
		"UPDATE mongo_cdc.syncs SET in_catch_up = $2"
		" WHERE id = $1 AND in_catch_up <> $2 RETURNING true",
		sync_id, in_catch_up);
}

void
mcdc_catalog_set_sync_error(int32 sync_id, McdcSyncErrorState state,
							const ErrorData *error)
{
	mcdc_spi_query(
		"UPDATE mongo_cdc.syncs SET trouble = $2, last_sqlstate = $3, error_hint = $4,"
		" last_error = concat_ws(E'\\n', $5, $6, $7), last_error_at = now()"
		" WHERE id = $1",
		sync_id, error_state_names[state], unpack_sql_state(error->sqlerrcode),
		error->hint, error->message, error->detail, error->context);
}

void
mcdc_catalog_clear_sync_error(int32 sync_id)
{
	mcdc_spi_query("UPDATE mongo_cdc.syncs SET trouble = NULL WHERE id = $1", sync_id);
}

bool
mcdc_catalog_sync_is_empty(int32 sync_id)
{
	return !mcdc_spi_query_has_rows(
		"SELECT FROM mongo_cdc.sync_rules WHERE sync = $1 UNION ALL"
		" SELECT FROM mongo_cdc.sync_tables WHERE sync = $1",
		sync_id);
}

bool
mcdc_catalog_sync_is_done(int32 sync_id)
{
	return mcdc_spi_get_bool(
		mcdc_spi_query_row("SELECT done FROM mongo_cdc.sync_phases WHERE sync = $1",
						   sync_id),
		0);
}

int
mcdc_catalog_count_running_syncs(void)
{
	return mcdc_spi_get_int32(
		mcdc_spi_query_row(
			"SELECT count(*)::integer FROM mongo_cdc.sync_activations"
			" JOIN mongo_cdc.sync_phases USING (sync) WHERE database = $1 AND NOT done",
			MyDatabaseId),
		0);
}

char *
mcdc_catalog_describe_sync_progress(const char *name)
{
	return mcdc_spi_get_text(
		mcdc_spi_query_row(
			"SELECT state || coalesce(', ' || CASE"
			" WHEN state IN ('retrying', 'error')"
			"   OR state = 'starting' AND error_hint IS NOT NULL"
			"  THEN split_part(last_error, E'\\n', 1)"
			" WHEN state = 'snapshot' THEN ("
			"  SELECT format('%s of about %s documents copied', sum(documents_copied),"
			"   coalesce(sum(documents_expected), 0))"
			"  FROM mongo_cdc.targets WHERE sync = $1)"
			" ELSE date_trunc('second', lag) || ' behind' END, '')"
			" FROM mongo_cdc.status WHERE name = $1",
			name),
		0);
}
