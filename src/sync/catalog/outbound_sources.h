/*
 * outbound_sources.h
 *		Joins of "sync_tables" with the system catalogs, for outbound syncs.
 */
#ifndef MCDC_CATALOG_OUTBOUND_SOURCES_H
#define MCDC_CATALOG_OUTBOUND_SOURCES_H

#include "nodes/pg_list.h"

/* A row of sync_tables as an edge between a local table and MongoDB collections. */
typedef struct McdcReplicationEdgeRow
{
	bool outbound;
	Oid local_root;				/* the local table, or the root of its partition tree */
	const char *server_address; /* the server's hosts in lowercase, or else its name */
	const char *database;		/* NULL if the foreign table "source" specifies it */
	const char *collection;		/* NULL if "database" is */
	Oid source;
} McdcReplicationEdgeRow;

/*
 * Returns a McdcReplicationEdgeRow for each table of each sync, or NIL if the database
 * has no outbound sync.
 */
extern List *mcdc_catalog_list_replication_edges(void);

/*
 * Returns the OIDs of the tables in "publication" that are not sources of sync
 * "sync_id", or that are published with a row filter or a column list.
 */
extern List *mcdc_catalog_list_wrongly_published_tables(int32 sync_id, Oid publication);

/*
 * Makes a resync pending for each table of sync "sync_id" whose source is not in
 * "publication", and returns the OIDs of those sources.
 */
extern List *mcdc_catalog_resync_unpublished_sources(int32 sync_id, Oid publication);

/*
 * Returns true if the publication "publication_name" has all rows and columns of every
 * source of sync "sync_id".
 */
extern bool mcdc_catalog_sources_are_published(int32 sync_id,
											   const char *publication_name);

/*
 * Returns the OID of the pg_publication_rel row that puts the source of table
 * "table_id" in the publication "publication_name". Returns InvalidOid if there is
 * none, or if another table of the sync has the same source.
 */
extern Oid mcdc_catalog_find_unshared_publication_rel(int32 table_id,
													  const char *publication_name);

/* Returns the OIDs of the publications of all outbound syncs. */
extern List *mcdc_catalog_list_sync_publications(void);

#endif /* MCDC_CATALOG_OUTBOUND_SOURCES_H */
