/*
 * child_targets.c
 *		Infers and creates child tables.
 *
 * An inferred child table belongs to the rule of its parent.  Its catalog row outlives
 * the table, so that one that a user has dropped is not created again.
 */
#include "postgres.h"

#include "utils/lsyscache.h"

#include "client/stream/cluster_time.h"
#include "inbound/ddl/child_targets.h"
#include "inbound/ddl/database_rule.h"
#include "inbound/target/column_mapping.h"
#include "inbound/target/shared_options.h"
#include "schema/sample.h"
#include "sync/spi/spi_util.h"

typedef struct ChildCreation
{
	McdcConnection *connection;
	bool may_adopt;
	MemoryContext context; /* for the targets */
	List *children;		   /* the new McdcTargets */
} ChildCreation;

/* Returns statistics on a sample of the collection of "target", under "options". */
static McdcSchemaStats *
sample_source(const McdcTarget *target, McdcConnection *connection,
			  const McdcOptions *options)
{
	const McdcSelector *selector = &target->config.selector;
	McdcSchemaStats *stats = mcdc_create_schema_stats(options);

	mcdc_sample_collection(
		stats, connection,
		&(McdcCollection){selector->database.text, selector->collection.text}, options);
	return stats;
}

/* Returns true if "parent" may get the child table with "options", and never had it. */
static bool
needs_child(const McdcTarget *parent, const McdcOptions *options)
{
	const char *unwind_paths = mcdc_get_option_text(options, MCDC_OPT_UNWIND_PATHS);
	List *existing = mcdc_catalog_list_child_paths(parent->id);
	ListCell *cell;

	foreach(cell, existing)
		if (strcmp(lfirst(cell), unwind_paths) == 0)
			return false;
	if (list_length(existing) < MCDC_MAX_CHILD_TABLES)
		return true;
	ereport(NOTICE,
			errmsg("array \"%s\" of %s gets no child table",
				   (char *) llast(mcdc_get_option_list(options, MCDC_OPT_UNWIND_PATHS)),
				   mcdc_get_qualified_name(parent->relid)),
			errdetail("At most %d child tables are inferred for one collection.",
					  MCDC_MAX_CHILD_TABLES),
			errhint("Declare it as a foreign table with option \"unwind_paths\"."));
	return false;
}

static McdcTarget *
create_child(const ChildCreation *creation, McdcTarget *parent,
			 const McdcOptions *options, const McdcSchemaStats *stats)
{
	const McdcSyncTableRow *row = &mcdc_catalog_get_inbound_table(parent->id)->table;
	const McdcColumn *parent_key =
		mcdc_get_mapped_id_column(mcdc_get_column_mapping(parent));
	McdcSchema *schema = mcdc_infer_schema(stats, options);

	/* A join needs the same type and the same text form of "_id" in both tables. */
	schema->columns[0].type = parent_key->type;
	schema->columns[0].typmod = parent_key->typmod;
	if (parent->state.key_type != NULL)
		schema->columns[0].bson_type = parent->state.key_type;
	return mcdc_create_inferred_table(
		parent->sync,
		(McdcInferredTable){.definition = {.rule_id = row->rule_id,
										   .database = row->database,
										   .collection = row->collection,
										   .unwind_paths = mcdc_get_option_text(
											   options, MCDC_OPT_UNWIND_PATHS),
										   .user_options = row->options,
										   .start_time = parent->state.start_time},
							.namespace_id = get_rel_namespace(parent->relid),
							.preferred_name = mcdc_format_child_table_name(
								get_rel_name(parent->relid), options),
							.options = options,
							.schema = schema,
							.id_types = stats->id_types,
							.has_key_type = parent->state.key_type != NULL},
		creation->may_adopt, creation->context);
}

/* Creates the tables for the arrays in "stats" of "parent", and their descendants. */
static void
create_descendants(ChildCreation *creation, McdcTarget *parent,
				   const McdcSchemaStats *stats)
{
	const McdcColumnMapping *mapping = mcdc_get_column_mapping(parent);
	List *candidates =
		mcdc_infer_child_options(&(McdcSchema){mapping->columns, mapping->ncolumns},
								 stats, parent->config.options);
	ListCell *cell;

	foreach(cell, candidates)
	{
		const McdcOptions *options = lfirst(cell);
		const McdcSchemaStats *child_stats;
		McdcTarget *child;

		if (!needs_child(parent, options))
			continue;
		child_stats = sample_source(parent, creation->connection, options);
		child = create_child(creation, parent, options, child_stats);
		creation->children = lappend(creation->children, child);
		create_descendants(creation, child, child_stats);
	}
}

List *
mcdc_create_child_targets(McdcTarget *parent, McdcConnection *connection,
						  bool may_adopt, MemoryContext context)
{
	ChildCreation creation = {connection, may_adopt, context};

	Assert(mcdc_target_is_inferred(parent));
	if (mcdc_may_have_child_tables(parent->config.options))
		create_descendants(&creation, parent,
						   sample_source(parent, connection, parent->config.options));
	return creation.children;
}

void
mcdc_schedule_child_snapshots(List *children, McdcConnection *connection)
{
	ListCell *cell;

	foreach(cell, children)
	{
		McdcTarget *child = lfirst(cell);
		McdcStreamOptions scope =
			mcdc_get_selector_stream_options(&child->config.selector);

		child->state.start_time = mcdc_fetch_cluster_time(
			connection, child->config.reads_stream ? &scope : NULL);
		mcdc_save_target_state(child);
		(void) mcdc_add_captured_collection(child, scope.database, scope.collection,
											MCDC_COLLECTION_PENDING,
											child->state.start_time, false);
	}
}

void
mcdc_add_children_for_new_fields(McdcTarget *parent, const McdcSchemaStats *stats)
{
	ChildCreation creation = {.context = CurrentMemoryContext};

	if (!mcdc_may_have_child_tables(parent->config.options))
		return;
	creation.connection = mcdc_get_sync_owner_connection(parent->sync);
	create_descendants(&creation, parent, stats);
	mcdc_schedule_child_snapshots(creation.children, creation.connection);
	parent->sync->restart_requested |= creation.children != NIL;
}
