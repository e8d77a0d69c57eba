/*
 * column_swap_internal.h
 *		The plan of a column swap, which column_swap.c and the swap_*.c files share.
 */
#ifndef MCDC_COLUMN_SWAP_INTERNAL_H
#define MCDC_COLUMN_SWAP_INTERNAL_H

#include "catalog/dependency.h"
#include "catalog/pg_authid_d.h"
#include "nodes/parsenodes.h"

#include "inbound/ddl/column_swap.h"
#include "sync/spi/spi_util.h"

/* The role for commands that contain no expression and run no user-defined code. */
#define MCDC_SWAP_ADMIN_ROLE BOOTSTRAP_SUPERUSERID

/* The name prefix of shadow indexes and constraints; see McdcShadow. */
#define MCDC_SHADOW_PREFIX "mongo_cdc_swap_"

/* The kinds of dependent objects, in the order in which they are recreated. */
typedef enum McdcDependentKind
{
	MCDC_DEPENDENT_COLUMN, /* the properties of the column itself */
	MCDC_DEPENDENT_NOT_NULL,
	MCDC_DEPENDENT_INDEX,
	MCDC_DEPENDENT_CONSTRAINT, /* CHECK or foreign key */
	MCDC_DEPENDENT_GENERATED_COLUMN,
	MCDC_DEPENDENT_FUNCTION,
	MCDC_DEPENDENT_VIEW,
	MCDC_DEPENDENT_OTHER, /* nothing depends on these: rules, triggers and so on */
} McdcDependentKind;

typedef struct McdcSwapCommand
{
	Oid role;
	char *sql;
} McdcSwapCommand;

/*
 * An index or a constraint on the replacement column that corresponds to one on the old
 * column.  Its name is a hash of the original's definition, so a change of the original
 * makes it obsolete.
 */
typedef struct McdcShadow
{
	char *name;
	Oid relid;
	Oid referenced_relid; /* of a foreign key */
	bool is_index;
	Oid tablespace;
	bool needs_validation;	 /* false for a constraint that is NOT VALID */
	const char *definition;	 /* CREATE INDEX or ALTER TABLE, with the old column */
	const char *description; /* of the original */
} McdcShadow;

/* An object that depends on the old column, directly or through views. */
typedef struct McdcDependent
{
	McdcDependentKind kind;
	ObjectAddress address; /* a column, for a NOT NULL that pg_constraint lacks */
	char *description;
	char *name;
	Oid relid;			 /* its table or view, if any */
	Oid owner;			 /* the role that runs "definition" */
	char *definition;	 /* NULL if it is created with its parent, or is not needed */
	McdcShadow *shadow;	 /* NULL if recreating it needs no table scan */
	List *commands;		 /* McdcSwapCommands that restore its other properties */
	int partition_depth; /* of a foreign key's table */
	int discovery_order;

	union
	{
		struct
		{
			Oid tablespace;
			bool is_constraint;
			bool is_primary;
			bool deferrable;
			bool initially_deferred;
		} index;
		struct
		{
			RangeVar *name;
			List *options; /* DefElems */
		} view;
		struct
		{
			AttrNumber attnum;
			char *stale_condition; /* selects the rows to recompute; NULL if virtual */
		} generated;
	};
} McdcDependent;

typedef struct McdcSwapPlan
{
	const McdcColumnSwap *swap;
	List *tables;	  /* the OIDs of the table and its descendants, parents first */
	List *relations;  /* the OIDs of all relations that the swap alters */
	List *dependents; /* McdcDependents, each kind in creation order */
	List *shadows;	  /* McdcShadows, indexes first */
	ObjectAddresses *visited; /* the objects that the search has reached */

	/* The object that an error is attributed to, or NULL. */
	const char *current_object;
} McdcSwapPlan;

/* column_swap.c */

/*
 * Calls "step" with "plan" and "arg" in a subtransaction, and returns its status.  An
 * error is converted as by mcdc_convert_swap_error().  Any status but MCDC_SWAP_OK
 * must be returned before the step has changed anything.
 */
typedef McdcSwapStatus (*McdcSwapStep)(McdcSwapPlan *plan, void *arg);
extern McdcSwapResult mcdc_run_swap_step(McdcSwapPlan *plan, McdcSwapStep step,
										 void *arg);

/*
 * Returns the result for "error", with plan->current_object as the blocker.  Rethrows
 * an error that the object has not caused, such as a cancellation or a full disk.
 */
extern McdcSwapResult mcdc_convert_swap_error(const McdcSwapPlan *plan,
											  ErrorData *error);

/*
 * Switches to "role", and sets the GUCs under which a deparsed definition is parsed to
 * the same constants.  Returns the state to pass to mcdc_restore_role().
 */
extern McdcSavedRole mcdc_switch_to_swap_role(Oid role);

/*
 * Takes AccessExclusiveLock on all of "relids" at once, and holds none while it polls.
 * Raises ERRCODE_LOCK_NOT_AVAILABLE after the lock timeout of "plan".
 */
extern void mcdc_lock_swap_relations(const McdcSwapPlan *plan, const List *relids);

/* Runs the statement "sql" as "role". */
extern void mcdc_execute_as_role(Oid role, const char *sql);

/* swap_dependents.c */

/* Fills "plan", whose "swap" is set.  Raises an error for an unsupported dependent. */
extern void mcdc_build_swap_plan(McdcSwapPlan *plan);

/*
 * Like mcdc_build_swap_plan(), but fills "plan" with only the views on the replacement
 * column, and their dependents.
 */
extern void mcdc_build_cancellation_plan(McdcSwapPlan *plan);

/*
 * Returns the ObjectAddresses of the objects that depend on column "attnum" of "relid",
 * or, if "attnum" is 0, on any part of the relation or on its row type.
 */
extern List *mcdc_list_direct_dependents(Oid relid, AttrNumber attnum);

/* Returns the owner of "relid". */
extern Oid mcdc_get_relation_owner(Oid relid);

/* swap_properties.c: each function appends to dependent->commands. */

/* Appends the statement "sql", to be run as "role", unless it is NULL. */
extern void mcdc_add_swap_command(McdcDependent *dependent, Oid role, char *sql);

/*
 * Calls mcdc_add_swap_command() with "dependent", "role" and the first column of each
 * of "rows".
 */
extern void mcdc_add_swap_commands(McdcDependent *dependent, Oid role,
								   const List *rows);

/* Saves the comments and security labels of "address" and of its columns. */
extern void mcdc_save_comments_and_labels(McdcDependent *dependent,
										  const ObjectAddress *address);

/* Saves the grants, default and settings of column "attnum" of dependent->relid. */
extern void mcdc_save_column_properties(McdcDependent *dependent, AttrNumber attnum);

/* Saves the grants on dependent->relid, or on its column "attnum" unless that is 0. */
extern void mcdc_save_grants(McdcDependent *dependent, AttrNumber attnum);

/* swap_shadows.c */

/*
 * Adds a shadow of "dependent" with "definition" to "plan", and returns it.  "is_index"
 * says whether that is a CREATE INDEX or an ALTER TABLE ... ADD statement.
 */
extern McdcShadow *mcdc_add_shadow(McdcSwapPlan *plan, const McdcDependent *dependent,
								   bool is_index, const char *definition);

/* Returns true if the shadows of "plan" are complete, and no others exist. */
extern bool mcdc_shadows_are_ready(const McdcSwapPlan *plan);

/* Drops all shadows that depend on the column "column_name" of plan->tables. */
extern void mcdc_drop_shadows(const McdcSwapPlan *plan, const char *column_name);

/* Recreates the index "dependent", and the constraint that it implements. */
extern void mcdc_recreate_index(const McdcDependent *dependent);

/* swap_views.c */

/* Saves the definition and the properties of the view "dependent". */
extern void mcdc_save_view(McdcDependent *dependent);

/*
 * Creates the view "dependent" of "plan", with no privileges but its owner's, and
 * without the replacement column if "*" had been expanded to include that.
 */
extern void mcdc_recreate_view(const McdcSwapPlan *plan,
							   const McdcDependent *dependent);

/* swap_generated_columns.c */

/* Saves the generation expression "dependent", and adds its shadow to "plan". */
extern void mcdc_save_generated_column(McdcSwapPlan *plan, McdcDependent *dependent);

/* Parses the expression of "dependent" again and stores it, with no table rewrite. */
extern void mcdc_recreate_generation_expression(const McdcDependent *dependent);

/* Recomputes the values of the generated column "dependent" that have changed. */
extern void mcdc_recompute_generated_column(const McdcSwapPlan *plan,
											const McdcDependent *dependent);

#endif /* MCDC_COLUMN_SWAP_INTERNAL_H */
