/*
 * index.c
 *		Runs listIndexes and parses its result.
 */
#include "postgres.h"

#include "client/read/cursor.h"
#include "client/read/index.h"

static void
parse_key_pattern(McdcDoc pattern, McdcIndex *index)
{
	bson_iter_t iter;

	mcdc_doc_iter_init(pattern, &iter);
	while (bson_iter_next(&iter))
	{
		/* A number is a sort direction, and a string is an index type. */
		if (BSON_ITER_HOLDS_UTF8(&iter))
		{
			index->ordered = false;
			index->special |= strcmp(bson_iter_utf8(&iter, NULL), "hashed") != 0;
		}
		else if (bson_iter_as_double(&iter) < 0)
			index->descending =
				bms_add_member(index->descending, list_length(index->fields));
		index->fields = lappend(index->fields, pstrdup(bson_iter_key(&iter)));
	}
}

/* Adds the fields of "filter", a query or an array of queries, to "index". */
static void
parse_filter_fields(McdcDoc filter, bool is_array, McdcIndex *index)
{
	bson_iter_t iter;

	mcdc_doc_iter_init(filter ? filter : mcdc_empty_doc, &iter);
	while (bson_iter_next(&iter))
	{
		if (is_array || bson_iter_key(&iter)[0] == '$')
			parse_filter_fields(mcdc_iter_get_document(&iter), !is_array, index);
		else
			index->filter_fields =
				lappend(index->filter_fields, pstrdup(bson_iter_key(&iter)));
	}
}

static McdcIndex *
parse_index(McdcDoc specification)
{
	McdcIndex *index = palloc(sizeof(McdcIndex));
	const char *name = mcdc_doc_get_string(specification, "name");
	McdcDoc pattern = mcdc_doc_get_document(specification, "key");
	McdcDoc filter = mcdc_doc_get_document(specification, "partialFilterExpression");
	bool is_id = mcdc_doc_get_bool(specification, "clustered") ||
				 (name != NULL && strcmp(name, "_id_") == 0);

	*index = (McdcIndex){.name = pstrdup(name ? name : ""),
						 .is_id = is_id,
						 .unique = is_id || mcdc_doc_get_bool(specification, "unique"),
						 .ordered = true,
						 .sparse = mcdc_doc_get_bool(specification, "sparse"),
						 .partial = filter != NULL,
						 .collated =
							 mcdc_doc_get_document(specification, "collation") != NULL,
						 .hidden = mcdc_doc_get_bool(specification, "hidden")};
	if (pattern != NULL)
		parse_key_pattern(pattern, index);
	parse_filter_fields(filter, false, index);
	return index;
}

List *
mcdc_list_indexes(McdcConnection *connection, const char *database,
				  const char *collection, bool stale_ok, McdcRemoteError **error)
{
	McdcRunCursorFn run_cursor = stale_ok ? mcdc_cursor_run_stale_ok : mcdc_cursor_run;
	McdcCursor *cursor = run_cursor(connection, database,
									MCDC_BSON("listIndexes", BCON_UTF8(collection)));
	List *indexes = NIL;
	McdcDoc specification;

	*error = mcdc_cursor_wait_for_first_reply(cursor);
	while (*error == NULL && (specification = mcdc_cursor_next(cursor)) != NULL)
		indexes = lappend(indexes, parse_index(specification));
	mcdc_cursor_close(cursor);
	return indexes;
}
