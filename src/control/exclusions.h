/*
 * exclusions.h
 *		Inheritance and checking of exclude_fields and exclude_collections in syncs.
 */
#ifndef MCDC_EXCLUSIONS_H
#define MCDC_EXCLUSIONS_H

#include "inbound/ddl/database_rule.h"

/*
 * Adds the exclusions of the existing sync "sync_name", if there is one, to a table or
 * rule that is being added to it.  "specified" has the options to store for that table
 * or rule, and "effective" also has those of its table and server; both are updated.
 * "context" identifies the SQL function.  Returns the options to merge into the sync's.
 */
extern Jsonb *mcdc_inherit_exclusions(const char *sync_name, McdcOptions *specified,
									  McdcOptions *effective,
									  McdcOptionContext context);

/*
 * Checks the field lists of the new "rule" against those of "collections", a List of
 * McdcCollections, for which it will create tables.
 */
extern void mcdc_check_rule_field_lists(const McdcDatabaseRule *rule,
										McdcConnection *connection, List *collections);

/*
 * Checks the field list "option" after it was set to "value", or reset if that is NULL,
 * on "sync", its server or a foreign table.  Covers the table "table_id" of the sync,
 * or all its tables if that is 0.
 */
extern void mcdc_check_changed_field_list(McdcSync *sync, int32 table_id,
										  McdcOption option, const char *value);

/*
 * Checks "value", the new exclude_collections of "sync", or that of its server if
 * "value" is NULL.  Returns the value to store, or NULL if there is none.
 */
extern const char *mcdc_resolve_sync_excluded_collections(McdcSync *sync,
														  const char *value);

#endif /* MCDC_EXCLUSIONS_H */
