/*
 * database_rule.h
 *		A rule is a call of sync_database(); each matching collection gets a target.
 */
#ifndef MCDC_DATABASE_RULE_H
#define MCDC_DATABASE_RULE_H

#include "inbound/ddl/create_target.h"
#include "inbound/target/target.h"
#include "schema/infer.h"

typedef struct McdcDatabaseRule
{
	McdcSync *sync;
	int32 id;
	McdcSelector selector;
	const char *schema_name;	/* NULL for one schema per database */
	Jsonb *user_options;		/* inherited by its targets */
	McdcOptions *options;		/* "user_options" merged with the server's */
	McdcClusterTime start_time; /* collections that existed at this time have targets */
	bool resync_pending;
} McdcDatabaseRule;

/* Returns the McdcDatabaseRules of "sync", in the current memory context. */
extern List *mcdc_load_rules(McdcSync *sync);

/* Writes the start_time and resync_pending of "rule" to the catalog. */
extern void mcdc_save_rule_state(const McdcDatabaseRule *rule);

/* Returns true if the targets of "rule" read the change stream. */
static inline bool
mcdc_rule_reads_stream(const McdcDatabaseRule *rule)
{
	return mcdc_get_option_keyword(rule->options, MCDC_OPT_STARTUP_MODE) !=
		   MCDC_START_SNAPSHOT;
}

/* Returns true if "rule" matches "database"."collection" and has not yet added it. */
extern bool mcdc_rule_needs_target(const McdcDatabaseRule *rule, const char *database,
								   const char *collection);

/*
 * Samples "collection" through "connection", and creates its table for "rule".  Returns
 * the target, allocated in "context", without captured collections.
 *
 * If a table of that name exists and "may_adopt" is set, it becomes the target, or an
 * error is raised if no sync created it.  Without "may_adopt", another name is chosen.
 */
extern McdcTarget *mcdc_create_inferred_target(McdcDatabaseRule *rule,
											   McdcConnection *connection,
											   const McdcCollection *collection,
											   bool may_adopt, MemoryContext context);

/* A table whose columns have been inferred. */
typedef struct McdcInferredTable
{
	McdcTargetDefinition definition; /* without "relid" and "created" */
	Oid namespace_id;
	const char *preferred_name;
	const McdcOptions *options;
	McdcSchema *schema;
	McdcBsonTypeSet id_types; /* of the sampled documents */
	bool has_key_type; /* the bson_type of its _id column is based on documents */
} McdcInferredTable;

/* Like mcdc_create_inferred_target(), for a "table" of "sync" that needs no sample. */
extern McdcTarget *mcdc_create_inferred_table(McdcSync *sync, McdcInferredTable table,
											  bool may_adopt, MemoryContext context);

/*
 * Returns the name of the schema in which "rule" creates the tables of "database", and
 * creates that schema if it does not exist.
 */
extern const char *mcdc_ensure_rule_schema(const McdcDatabaseRule *rule,
										   const char *database);

#endif /* MCDC_DATABASE_RULE_H */
