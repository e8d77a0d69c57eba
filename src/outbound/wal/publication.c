/*
 * publication.c
 *		The publication of an outbound sync.
 *
 * The worker creates it.  It is owned by the bootstrap superuser, and has an automatic
 * dependency on the extension, so that DROP EXTENSION drops it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_authid_d.h"
#include "catalog/pg_extension_d.h"
#include "catalog/pg_publication.h"
#include "catalog/pg_publication_rel_d.h"
#include "commands/extension.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "outbound/wal/publication.h"
#include "sync/catalog/outbound_sources.h"
#include "sync/spi/spi_util.h"

char *
mcdc_get_publication_name(const McdcSync *sync)
{
	return psprintf("mongo_cdc_%d", sync->id);
}

static bool
has_expected_owner_and_options(const char *publication_name)
{
	return mcdc_spi_query_has_rows(
		"SELECT FROM pg_publication p JOIN pg_roles r ON r.oid = pubowner"
		" WHERE pubname = $1 AND rolsuper AND pubinsert AND pubupdate AND pubdelete"
		" AND pubtruncate AND NOT pubviaroot AND NOT puballtables",
		publication_name);
}

/* pg_restore and pg_upgrade create a publication without this dependency. */
static void
ensure_extension_dependency(Oid publication_id)
{
	ObjectAddress publication = {PublicationRelationId, publication_id};
	ObjectAddress extension = {ExtensionRelationId,
							   get_extension_oid("mongo_cdc_fdw", false)};

	if (list_member_oid(
			getAutoExtensionsOfObject(PublicationRelationId, publication_id),
			extension.objectId))
		return;
	recordDependencyOn(&publication, &extension, DEPENDENCY_AUTO_EXTENSION);
	CommandCounterIncrement();
}

/*
 * A publication created before PostgreSQL 18 omits generated columns, and version 18
 * rejects updates if such a column is in the replica identity.  Altering the
 * publication causes a resync, so it is done only if a source has a stored generated
 * column.
 */
static void
ensure_generated_columns_are_published(const char *name)
{
	if (MCDC_PUBLICATION_OPTIONS[0] != '\0' &&
		mcdc_spi_query_has_rows(
			"SELECT FROM pg_publication JOIN pg_publication_rel ON prpubid = pg_publication.oid"
			" JOIN pg_attribute ON attrelid = prrelid"
			" WHERE pubname = $1 AND pubgencols = 'n' AND attgenerated = 's'",
			name))
		mcdc_execute_sql(
			"ALTER PUBLICATION %s SET (publish_generated_columns = stored)", name);
}

/* Returns the OID of the publication "name", which is created if it does not exist. */
static Oid
ensure_publication(const char *name)
{
	Oid publication_id;

	if (!OidIsValid(get_publication_oid(name, true)))
		mcdc_execute_sql("CREATE PUBLICATION %s " MCDC_PUBLICATION_OPTIONS, name);
	if (!has_expected_owner_and_options(name))
		ereport(
			ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
			errmsg("publication \"%s\" has an unexpected owner or options", name),
			errhint("Run DROP PUBLICATION %s. The sync then creates it again.", name));
	publication_id = get_publication_oid(name, false);
	ensure_extension_dependency(publication_id);
	ensure_generated_columns_are_published(name);
	return publication_id;
}

void
mcdc_update_publication(const McdcSync *sync)
{
	/* This is no privilege escalation: a REPLICATION role can decode all WAL. */
	McdcSavedRole saved_role = mcdc_switch_role(BOOTSTRAP_SUPERUSERID);
	const char *name = mcdc_get_publication_name(sync);
	Oid publication_id = ensure_publication(name);
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_wrongly_published_tables(sync->id, publication_id))
		mcdc_execute_sql("ALTER PUBLICATION %s DROP TABLE ONLY %s", name,
						 mcdc_get_qualified_name(lfirst_oid(cell)));
	foreach(cell, mcdc_catalog_resync_unpublished_sources(sync->id, publication_id))
		mcdc_execute_sql("ALTER PUBLICATION %s ADD TABLE ONLY %s", name,
						 mcdc_get_qualified_name(lfirst_oid(cell)));
	mcdc_restore_role(saved_role);
}

bool
mcdc_publication_is_current(const McdcSync *sync)
{
	const char *name = mcdc_get_publication_name(sync);

	return has_expected_owner_and_options(name) &&
		   mcdc_catalog_sources_are_published(sync->id, name);
}

void
mcdc_drop_publication(const McdcSync *sync)
{
	ObjectAddress publication = {
		PublicationRelationId,
		get_publication_oid(mcdc_get_publication_name(sync), true)};

	if (OidIsValid(publication.objectId))
		performDeletion(&publication, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
}

void
mcdc_remove_from_publication(const McdcSync *sync, int32 table_id)
{
	Oid publication_rel_id = mcdc_catalog_find_unshared_publication_rel(
		table_id, mcdc_get_publication_name(sync));

	if (OidIsValid(publication_rel_id))
		performDeletion(&(ObjectAddress){PublicationRelRelationId, publication_rel_id},
						DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
}

void
mcdc_ensure_publication_dependencies(void)
{
	ListCell *cell;

	foreach(cell, mcdc_catalog_list_sync_publications())
		ensure_extension_dependency(lfirst_oid(cell));
}
