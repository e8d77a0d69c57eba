/*
 * sync_columns.h
 *		Access to the catalog tables "sync_columns", "dropped_columns" and
 *		"former_columns".
 */
#ifndef MCDC_CATALOG_SYNC_COLUMNS_H
#define MCDC_CATALOG_SYNC_COLUMNS_H

#include "nodes/pg_list.h"

/* An inferred column, with the values of its column options; each may be NULL. */
typedef struct McdcSyncColumnRow
{
	const char *name;
	const char *field;
	const char *bson_type;
	const char *metadata;
} McdcSyncColumnRow;

/* Returns the McdcSyncColumnRows of table "table_id", ordered by position. */
extern List *mcdc_catalog_list_columns(int32 table_id);

/* Inserts "column" at the zero-based "position" of table "table_id". */
extern void mcdc_catalog_insert_column(int32 table_id, int32 position,
									   const McdcSyncColumnRow *column);

/* Deletes all columns of table "table_id". */
extern void mcdc_catalog_delete_columns(int32 table_id);

/* Renames the column "old_name" of table "table_id" to "new_name". */
extern void mcdc_catalog_rename_column(int32 table_id, const char *old_name,
									   const char *new_name);

/* Sets the bson_type of the column "name" of table "table_id". */
extern void mcdc_catalog_set_column_bson_type(int32 table_id, const char *name,
											  const char *bson_type);

/*
 * In an sql_drop trigger, moves to dropped_columns the columns of table "table_id" that
 * the command has dropped, except those for _id and for metadata.
 */
extern void mcdc_catalog_record_dropped_columns(int32 table_id);

/* Returns the McdcSyncColumnRows of the dropped columns of table "table_id". */
extern List *mcdc_catalog_list_dropped_columns(int32 table_id);

/* Appends "column" to table "table_id", in place of the dropped column of its field. */
extern void mcdc_catalog_restore_dropped_column(int32 table_id,
												const McdcSyncColumnRow *column);

/*
 * Deletes all columns of table "table_id", and saves those that its target still has in
 * former_columns, for a sync that adopts the target later.  Its dropped columns are
 * saved too.
 */
extern void mcdc_catalog_archive_columns(int32 table_id);

/*
 * Deletes the former columns of relation "relid", and returns their McdcSyncColumnRows.
 */
extern List *mcdc_catalog_take_former_columns(Oid relid);

/* Returns the McdcSyncColumnRows of the saved dropped columns of relation "relid". */
extern List *mcdc_catalog_list_former_dropped_columns(Oid relid);

/* Makes the saved dropped columns of relation "relid" those of table "table_id". */
extern void mcdc_catalog_adopt_dropped_columns(Oid relid, int32 table_id);

/*
 * In a ddl_command_end trigger, renames the former column "old_name" of the altered
 * relation to "new_name".
 */
extern void mcdc_catalog_rename_former_column(const char *old_name,
											  const char *new_name);

/*
 * In an sql_drop trigger, deletes the former columns that the command has dropped.  If
 * their table remains, they are saved as dropped columns.
 */
extern void mcdc_catalog_delete_dropped_former_columns(void);

#endif /* MCDC_CATALOG_SYNC_COLUMNS_H */
