/*
 * loop_detection.c
 *		Detects replication loops among the syncs of a database.
 *
 * Each synced table is an edge of a directed graph whose nodes are local tables and
 * collections.  A replication loop is a cycle in that graph.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"

#include "outbound/loop_detection.h"
#include "schema/foreign_table.h"
#include "sync/catalog/outbound_sources.h"
#include "sync/spi/spi_util.h"

/* An edge from a local table to a collection if "outbound", or else the reverse. */
typedef struct ReplicationEdge
{
	bool outbound;
	Oid local_root;				/* the local table, or the root of its partition tree */
	const char *server_address; /* foreign servers with equal hosts are the same */
	McdcSelector collections;
	bool visited;
} ReplicationEdge;

static McdcSelector
get_edge_collections(const McdcReplicationEdgeRow *row)
{
	Relation relation;
	McdcSelector selector = {{row->database}, {row->collection}};

	if (selector.database.text != NULL && selector.collection.text != NULL)
		return selector;
	relation = table_open(row->source, AccessShareLock);
	selector = mcdc_load_foreign_table(relation)->selector;
	table_close(relation, AccessShareLock);
	return selector;
}

/* Returns a ReplicationEdge for each table of each sync. */
static List *
load_edges(void)
{
	List *edges = NIL;
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_replication_edges())
	{
		const McdcReplicationEdgeRow *row = lfirst(cell);
		ReplicationEdge *edge = palloc(sizeof(ReplicationEdge));

		*edge = (ReplicationEdge){row->outbound, row->local_root, row->server_address,
								  get_edge_collections(row)};
		edges = lappend(edges, edge);
	}
	return edges;
}

/* Returns whether edge "second" reads what edge "first" writes. */
static bool
edges_are_connected(const ReplicationEdge *first, const ReplicationEdge *second)
{
	if (first->outbound == second->outbound)
		return false;
	if (second->outbound)
		return first->local_root == second->local_root;
	return strcmp(first->server_address, second->server_address) == 0 &&
		   mcdc_selector_matches(&second->collections, first->collections.database.text,
								 first->collections.collection.text);
}

/* Returns whether a path of unvisited "edges" leads from "start_edge" to "end_edge". */
static bool
is_reachable(List *edges, const ReplicationEdge *start_edge,
			 const ReplicationEdge *end_edge)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, edges)
	{
		ReplicationEdge *next = lfirst(cell);

		if (next->visited || !edges_are_connected(start_edge, next))
			continue;
		next->visited = true;
		if (next == end_edge || is_reachable(edges, next, end_edge))
			return true;
	}
	return false;
}

void
mcdc_check_replication_loop(void)
{
	List *edges = load_edges();
	ListCell *cell;

	foreach(cell, edges)
	{
		const ReplicationEdge *edge = lfirst(cell);

		for (int i = 0; edge->outbound && i < list_length(edges); i++)
			((ReplicationEdge *) list_nth(edges, i))->visited = false;
		if (edge->outbound && is_reachable(edges, edge, edge))
			ereport(
				ERROR, errcode(ERRCODE_INVALID_RECURSION),
				errmsg("sync would create a replication loop"),
				errdetail(
					"Changes to table %s would be replicated back to it through collection "
					"\"%s.%s\".",
					mcdc_get_qualified_name(edge->local_root),
					edge->collections.database.text, edge->collections.collection.text),
				errhint("Sync each table in one direction only."));
	}
}
