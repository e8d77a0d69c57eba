/*
 * sync_rules.h
 *		Access to the catalog table "sync_rules": one row per call of sync_database().
 */
#ifndef MCDC_CATALOG_SYNC_RULES_H
#define MCDC_CATALOG_SYNC_RULES_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

#include "document/document.h"

typedef struct McdcSyncRuleRow
{
	int32 id;
	int32 sync_id;
	const char *database;	 /* a name or a pattern */
	const char *collections; /* a name or a pattern */
	const char *schema;		 /* NULL for one schema per database */
	Jsonb *options;
	McdcClusterTime start_time; /* collections that existed then have their tables */
	bool resync_pending;
} McdcSyncRuleRow;

/* Returns the McdcSyncRuleRows of sync "sync_id", ordered by ID. */
extern List *mcdc_catalog_list_rules(int32 sync_id);

/* Returns, in order, the sync ID of each rule that creates its tables in "schema". */
extern List *mcdc_catalog_list_sync_ids_of_schema(const char *schema);

/* Inserts "rule" with a new ID. */
extern void mcdc_catalog_insert_rule(const McdcSyncRuleRow *rule);

/* Deletes rule "rule_id", and the rows of the tables that were removed from it. */
extern void mcdc_catalog_delete_rule(int32 rule_id);

/* Stores "start_time" and "resync_pending" for rule "rule_id". */
extern void mcdc_catalog_set_rule_state(int32 rule_id, McdcClusterTime start_time,
										bool resync_pending);

/* Replaces the options of rule "rule_id" with "options". */
extern void mcdc_catalog_set_rule_options(int32 rule_id, Jsonb *options);

/* Sets resync_pending for all rules of sync "sync_id". */
extern void mcdc_catalog_request_rule_resync(int32 sync_id);

/* Replaces the schema name "old_name" with "new_name" in all rules. */
extern void mcdc_catalog_rename_rule_schema(const char *old_name, const char *new_name);

/*
 * Returns true if rule "rule_id" of sync "sync_id", whose schema is "schema", must not
 * create a table for "database"."collection". That is so if the rule has a row for the
 * collection, or another rule with the same schema has a table for it, or the user
 * removed that table from a newer rule.
 */
extern bool mcdc_catalog_rule_has_collection(int32 sync_id, int32 rule_id,
											 const char *schema, const char *database,
											 const char *collection);

#endif /* MCDC_CATALOG_SYNC_RULES_H */
