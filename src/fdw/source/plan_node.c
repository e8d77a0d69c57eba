/*
 * plan_node.c
 *		The copy, equal, output and read methods of every McdcPlanNodeType.
 */
#include "postgres.h"

#include "nodes/readfuncs.h"

#include "fdw/source/plan_node.h"

#define FIELD_ADDRESS(node, field) ((char *) (node) + (field)->offset)
#define NODE_VALUE(node, field) (*(Node **) FIELD_ADDRESS(node, field))

static const McdcPlanField *
get_fields(const ExtensibleNode *node)
{
	return ((const McdcPlanNodeType *) GetExtensibleNodeMethods(node->extnodename,
																false))
		->fields;
}

/*
 * Returns the bytes of the scalar "field" of "node" as an integer. The byte order does
 * not matter, because only a process of the same server reads it back.
 */
static uint32
get_scalar_bits(const ExtensibleNode *node, const McdcPlanField *field)
{
	uint32 bits = 0;

	memcpy(&bits, FIELD_ADDRESS(node, field), field->scalar_size);
	return bits;
}

static void
copy_plan_node(ExtensibleNode *copy, const ExtensibleNode *node)
{
	for (const McdcPlanField *field = get_fields(node); field->name != NULL; field++)
	{
		if (field->scalar_size > 0)
			memcpy(FIELD_ADDRESS(copy, field), FIELD_ADDRESS(node, field),
				   field->scalar_size);
		else
			NODE_VALUE(copy, field) = copyObjectImpl(NODE_VALUE(node, field));
	}
}

static bool
plan_nodes_equal(const ExtensibleNode *a, const ExtensibleNode *b)
{
	for (const McdcPlanField *field = get_fields(a); field->name != NULL; field++)
	{
		if (field->scalar_size > 0 ?
				get_scalar_bits(a, field) != get_scalar_bits(b, field) :
				!equal(NODE_VALUE(a, field), NODE_VALUE(b, field)))
			return false;
	}
	return true;
}

static void
write_plan_node(StringInfo out, const ExtensibleNode *node)
{
	for (const McdcPlanField *field = get_fields(node); field->name != NULL; field++)
	{
		appendStringInfo(out, " :%s ", field->name);
		if (field->scalar_size > 0)
			appendStringInfo(out, "%u", get_scalar_bits(node, field));
		else
			outNode(out, NODE_VALUE(node, field));
	}
}

static void
read_plan_node(ExtensibleNode *node)
{
	for (const McdcPlanField *field = get_fields(node); field->name != NULL; field++)
	{
		int length;

		(void) pg_strtok(&length); /* skip the field name */
		if (field->scalar_size > 0)
		{
			uint32 bits = (uint32) strtoul(pg_strtok(&length), NULL, 10);

			memcpy(FIELD_ADDRESS(node, field), &bits, field->scalar_size);
		}
		else
			NODE_VALUE(node, field) = nodeRead(NULL, 0);
	}
}

void
mcdc_register_plan_node_type(McdcPlanNodeType *type)
{
	for (const McdcPlanField *field = type->fields; field->name != NULL; field++)
		Assert(field->scalar_size <= sizeof(uint32));
	type->methods.nodeCopy = copy_plan_node;
	type->methods.nodeEqual = plan_nodes_equal;
	type->methods.nodeOut = write_plan_node;
	type->methods.nodeRead = read_plan_node;
	RegisterExtensibleNodeMethods(&type->methods);
}

void *
mcdc_make_plan_node(const McdcPlanNodeType *type)
{
	ExtensibleNode *node =
		(ExtensibleNode *) newNode(type->methods.node_size, T_ExtensibleNode);

	node->extnodename = type->methods.extnodename;
	return node;
}
