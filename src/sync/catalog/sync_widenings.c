/*
 * sync_widenings.c
 *		Access to the catalog tables "sync_widenings" and "sync_deferred_changes".
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"

#include "sync/catalog/sync_widenings.h"
#include "sync/spi/spi_util.h"

#define SELECT_WIDENINGS                                                                        \
	"SELECT w.id, w.target, t.target, w.field, coalesce((SELECT min(c.name::text)"              \
	"  FROM mongo_cdc.sync_columns c WHERE c.target = w.target AND c.field = w.field),"         \
	"  w.field),"                                                                               \
	" old_type, new_type, bson_type, phase, blocker, hint, permanent, blocked_at,"              \
	" needs_resync, EXISTS (SELECT FROM mongo_cdc.sync_deferred_changes WHERE widening = w.id)" \
	" FROM mongo_cdc.sync_widenings w JOIN mongo_cdc.sync_tables t ON t.id = w.target"

/*
 * The condition that a page belongs to the table $1.  It is not an index condition,
 * because the statistics of the queue are usually those of an empty table.
 */
#define BELONGS_TO_TABLE                                                               \
	"(SELECT target FROM mongo_cdc.sync_widenings WHERE id = widening) = $1"

static const char *const phase_names[] = {[MCDC_WIDENING_REPLACING] = "replacing",
										  [MCDC_WIDENING_SEARCHING] = "searching",
										  [MCDC_WIDENING_FINISHING] = "finishing"};

static McdcWideningPhase
parse_phase(const char *name)
{
	for (int i = 0; i < lengthof(phase_names); i++)
		if (strcmp(phase_names[i], name) == 0)
			return (McdcWideningPhase) i;
	elog(ERROR, "unrecognized widening phase \"%s\"", name);
}

/* Converts rows of SELECT_WIDENINGS to McdcWideningRows, in place. */
static List *
read_widenings(List *rows)
{
	enum
	{
		COL_ID,
		COL_TABLE,
		COL_RELID,
		COL_FIELD,
		COL_COLUMN_NAME,
		COL_OLD_TYPE,
		COL_NEW_TYPE,
		COL_BSON_TYPE,
		COL_PHASE,
		COL_BLOCKER,
		COL_HINT,
		COL_PERMANENT,
		COL_BLOCKED_AT,
		COL_NEEDS_RESYNC,
		COL_HAS_DEFERRED_CHANGES
	};
	ListCell *cell;

	foreach(cell, rows)
	{
		const McdcSpiRow *row = lfirst(cell);
		McdcWideningRow *widening = palloc(sizeof(McdcWideningRow));

		*widening = (McdcWideningRow){
			.id = mcdc_spi_get_int32(row, COL_ID),
			.table_id = mcdc_spi_get_int32(row, COL_TABLE),
			.relid = mcdc_spi_get_oid(row, COL_RELID),
			.field = mcdc_spi_get_text(row, COL_FIELD),
			.column_name = mcdc_spi_get_text(row, COL_COLUMN_NAME),
			.old_type = mcdc_spi_get_oid(row, COL_OLD_TYPE),
			.new_type = mcdc_spi_get_oid(row, COL_NEW_TYPE),
			.bson_type = mcdc_spi_get_text(row, COL_BSON_TYPE),
			.needs_resync = mcdc_spi_get_bool(row, COL_NEEDS_RESYNC),
			.has_deferred_changes = mcdc_spi_get_bool(row, COL_HAS_DEFERRED_CHANGES),
			.phase = parse_phase(mcdc_spi_get_text(row, COL_PHASE)),
			.blocker = {.message = mcdc_spi_get_text(row, COL_BLOCKER),
						.hint = mcdc_spi_get_text(row, COL_HINT),
						.permanent = mcdc_spi_get_bool(row, COL_PERMANENT),
						.time = mcdc_spi_get_int64(row, COL_BLOCKED_AT)}};
		lfirst(cell) = widening;
	}
	return rows;
}

int32
mcdc_catalog_start_widening(const McdcWideningRow *widening)
{
	const McdcSpiRow *row =
		mcdc_spi_query_row("SELECT id FROM mongo_cdc.sync_widenings"
						   " WHERE target = $1 AND field = $2 AND phase = 'replacing'",
						   widening->table_id, widening->field);

	if (row == NULL)
		row = mcdc_spi_query_row(
			"INSERT INTO mongo_cdc.sync_widenings"
			" (target, field, old_type, new_type, bson_type, needs_resync)"
			" VALUES ($1, $2, $3, $4, $5, $6)"
			" ON CONFLICT (target, field) DO UPDATE"
			" SET old_type = $3, new_type = $4, bson_type = $5, needs_resync = $6, phase = DEFAULT"
			" RETURNING id",
			widening->table_id, widening->field, widening->old_type, widening->new_type,
			widening->bson_type, widening->needs_resync);
	return mcdc_spi_get_int32(row, 0);
}

List *
mcdc_catalog_list_table_widenings(int32 table_id)
{
	return read_widenings(
		mcdc_spi_query(SELECT_WIDENINGS " WHERE w.target = $1 ORDER BY 1", table_id));
}

List *
mcdc_catalog_list_sync_widenings(int32 sync_id)
{
	return read_widenings(
		mcdc_spi_query(SELECT_WIDENINGS " WHERE t.sync = $1 ORDER BY 1", sync_id));
}

List *
mcdc_catalog_list_widening_sync_ids(void)
{
	if (!mcdc_spi_query_has_rows(
			"SELECT WHERE to_regclass('mongo_cdc.sync_widenings') IS NOT NULL"))
		return NIL;
	return mcdc_spi_int32_list(
		mcdc_spi_query("SELECT DISTINCT t.sync FROM mongo_cdc.sync_widenings w"
					   " JOIN mongo_cdc.sync_tables t ON t.id = w.target ORDER BY 1"));
}

McdcWideningRow *
mcdc_catalog_get_widening(int32 widening_id)
{
	return mcdc_spi_first_row(read_widenings(
		mcdc_spi_query(SELECT_WIDENINGS " WHERE w.id = $1", widening_id)));
}

void
mcdc_catalog_set_widening_phase(int32 widening_id, McdcWideningPhase phase)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_widenings SET phase = $2 WHERE id = $1",
				   widening_id, phase_names[phase]);
}

void
mcdc_catalog_set_widening_blocker(int32 widening_id, const McdcWideningBlocker *blocker)
{
	mcdc_spi_query("UPDATE mongo_cdc.sync_widenings SET blocker = $2, hint = $3,"
				   " permanent = $4, blocked_at = CASE WHEN $2 IS NOT NULL THEN $5 END"
				   " WHERE id = $1",
				   widening_id, blocker->message, blocker->hint, blocker->permanent,
				   mcdc_spi_timestamptz_param(blocker->time));
}

void
mcdc_catalog_delete_widening(int32 widening_id)
{
	mcdc_spi_query(
		"WITH pages AS (DELETE FROM mongo_cdc.sync_deferred_changes WHERE widening = $1)"
		" DELETE FROM mongo_cdc.sync_widenings WHERE id = $1",
		widening_id);
}

void
mcdc_catalog_append_deferred_page(int32 widening_id, McdcDoc changes)
{
	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_deferred_changes (widening, changes) VALUES ($1, $2)",
		widening_id, changes);
}

/* Returns the "count" "values" as a bytea[] parameter. */
static McdcSpiParam
make_bytea_array_param(Datum *values, int count)
{
	return mcdc_spi_pointer_param(
		BYTEAARRAYOID,
		construct_array(values, count, BYTEAOID, -1, false, TYPALIGN_INT));
}

void
mcdc_catalog_append_deferred_keys(Datum *widening_ids, Datum *key_digests,
								  Datum *changes, int count)
{
	ArrayType *id_array = construct_array(widening_ids, count, INT4OID, sizeof(int32),
										  true, TYPALIGN_INT);

	mcdc_spi_query(
		"INSERT INTO mongo_cdc.sync_deferred_changes (widening, key, changes)"
		" SELECT * FROM unnest($1, $2, $3)",
		mcdc_spi_pointer_param(INT4ARRAYOID, id_array),
		make_bytea_array_param(key_digests, count),
		make_bytea_array_param(changes, count));
}

void
mcdc_catalog_delete_deferred_keys(int32 table_id, Datum *key_digests, int count)
{
	if (key_digests == NULL)
		mcdc_spi_query("DELETE FROM mongo_cdc.sync_deferred_changes"
					   " WHERE key IS NOT NULL AND " BELONGS_TO_TABLE,
					   table_id);
	else
		mcdc_spi_query("DELETE FROM mongo_cdc.sync_deferred_changes"
					   " WHERE key = ANY ($2) AND " BELONGS_TO_TABLE,
					   table_id, make_bytea_array_param(key_digests, count));
}

List *
mcdc_catalog_find_deferred_keys(int32 table_id, Datum *key_digests, int count)
{
	return mcdc_spi_int32_list(mcdc_spi_query(
		"SELECT position::integer - 1 FROM unnest($2) WITH ORDINALITY k (key, position)"
		" JOIN mongo_cdc.sync_deferred_changes USING (key) WHERE " BELONGS_TO_TABLE,
		table_id, make_bytea_array_param(key_digests, count)));
}

McdcDoc
mcdc_catalog_read_deferred_page(int32 widening_id, int64 *page_number)
{
	enum
	{
		COL_NUMBER,
		COL_CHANGES
	};
	const McdcSpiRow *row = mcdc_spi_query_row(
		"SELECT number, changes FROM mongo_cdc.sync_deferred_changes"
		" WHERE widening = $1 AND number > $2 ORDER BY number LIMIT 1",
		widening_id, *page_number);

	if (row == NULL)
		return NULL;
	*page_number = mcdc_spi_get_int64(row, COL_NUMBER);
	return mcdc_spi_get_document(row, COL_CHANGES);
}

void
mcdc_catalog_delete_deferred_pages(int32 widening_id, int64 first_number,
								   int64 last_number)
{
	mcdc_spi_query("DELETE FROM mongo_cdc.sync_deferred_changes"
				   " WHERE widening = $1 AND number BETWEEN $2 AND $3",
				   widening_id, first_number, last_number);
}
