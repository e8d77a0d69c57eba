/*
 * plan_node.h
 *		Plan data as ExtensibleNodes with named fields.
 *
 * PostgreSQL copies a plan to cache it, and serializes it for parallel workers, so
 * fdw_private and custom_private can hold only Nodes. A McdcPlanNodeType turns a struct
 * into one. The struct begins with an ExtensibleNode, and its other fields are scalars
 * of at most 32 bits or pointers to Nodes.
 */
#ifndef MCDC_PLAN_NODE_H
#define MCDC_PLAN_NODE_H

#include "nodes/extensible.h"

typedef struct McdcPlanField
{
	const char *name; /* NULL terminates an array of fields */
	size_t offset;
	size_t scalar_size; /* 0 for a pointer to a Node */
} McdcPlanField;

#define MCDC_SCALAR_FIELD(type, field)                                                 \
	{#field, offsetof(type, field), sizeof(((type *) NULL)->field)}
#define MCDC_NODE_FIELD(type, field) {#field, offsetof(type, field), 0}
#define MCDC_FIELD_ARRAY(...) ((const McdcPlanField[]) {__VA_ARGS__})

typedef struct McdcPlanNodeType
{
	ExtensibleNodeMethods methods; /* must be first */
	const McdcPlanField *fields;
} McdcPlanNodeType;

/*
 * Initializer for the McdcPlanNodeType of struct "type". The other arguments must list
 * every field of the struct.
 */
#define MCDC_PLAN_NODE_TYPE(type, ...)                                                 \
	{.methods = {.extnodename = #type, .node_size = sizeof(type)},                     \
	 .fields = MCDC_FIELD_ARRAY(__VA_ARGS__, {})}

/*
 * Registers "type" when the library is loaded. A parallel worker loads the leader's
 * libraries before it reads the plan.
 */
extern void mcdc_register_plan_node_type(McdcPlanNodeType *type);

/* Returns a node of "type" with all fields zero, in the current memory context. */
extern void *mcdc_make_plan_node(const McdcPlanNodeType *type);

#endif /* MCDC_PLAN_NODE_H */
