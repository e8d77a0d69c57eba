/*
 * projection_cost.c
 *		Estimates the benefit of a projection from a small sample.
 */
#include "postgres.h"

#include "client/read/cursor.h"
#include "document/raw_bson.h"
#include "schema/projection_cost.h"

#define SAMPLE_SIZE 8
#define MAX_PROJECTED_FRACTION 0.75

static int64
get_projected_size(McdcDoc doc, McdcDoc projection)
{
	McdcBsonIter iter = mcdc_iterate_fields(doc);
	McdcField field;
	bson_value_t unused;
	int64 size = 0;

	for (const uint8 *start = iter.next; mcdc_next_field(&iter, &field);
		 start = iter.next)
		if (mcdc_find_field(projection, field.name, &unused))
			size += iter.next - start;
	return size;
}

bool
mcdc_should_use_projection(McdcConnection *connection, const char *database,
						   const char *collection, const McdcOptions *options,
						   McdcDoc projection, double mean_size)
{
	double projected_bytes = 0;
	double total_bytes = 0;
	McdcCursor *cursor;
	McdcDoc doc;

	if (projection == NULL || mcdc_option_is_set(options, MCDC_OPT_EXCLUDE_FIELDS))
		return true;
	cursor = mcdc_cursor_run_stale_ok(connection, database,
									  MCDC_BSON("find", BCON_UTF8(collection), "limit",
												BCON_INT32(SAMPLE_SIZE), "singleBatch",
												BCON_BOOL(true)));

	/* "mean_size" accounts for large documents that such a small sample misses. */
	while (mcdc_cursor_wait_for_first_reply(cursor) == NULL &&
		   (doc = mcdc_cursor_next(cursor)) != NULL)
	{
		projected_bytes += (double) get_projected_size(doc, projection);
		total_bytes += Max(mcdc_doc_size(doc), mean_size);
	}
	mcdc_cursor_close(cursor);
	return projected_bytes <= total_bytes * MAX_PROJECTED_FRACTION;
}
