/*
 * source_validation.c
 *		Checks that a collection can be the source of a change stream.
 */
#include "postgres.h"

#include "control/source_validation.h"

void
mcdc_check_collection_has_stream(McdcConnection *connection,
								 const McdcSelector *selector, int missing_elevel)
{
	const char *database = selector->database.text;
	const McdcCollection *collection;

	if (mcdc_selector_is_pattern(selector))
		return;
	collection = mcdc_find_collection(connection, database, selector->collection.text);
	if (collection == NULL)
		mcdc_report_missing_collection(missing_elevel, connection, database,
									   selector->collection.text);
	else if (strcmp(collection->type, "collection") != 0 ||
			 mcdc_is_internal_database(database) ||
			 mcdc_is_internal_collection(collection->name))
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("\"%s.%s\" has no change stream", database, collection->name),
			errdetail(
				"MongoDB does not support change streams on views, time series collections or internal collections."),
			errhint(
				"Query it through a foreign table, or copy it with CREATE TABLE AS."));
}
