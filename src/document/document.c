/*
 * document.c
 *		Accessors over libbson, and builders owned by memory contexts.
 */
#include "postgres.h"

#include "document/document.h"

const uint8 mcdc_empty_doc[5] = {5, 0, 0, 0, 0};

void
mcdc_report_malformed_bson(void)
{
	ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("malformed BSON document"));
}

void
mcdc_report_too_deep(void)
{
	ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			errmsg("document is nested more than %d levels deep", MCDC_MAX_DEPTH));
}

static void
init_static_bson(McdcDoc doc, bson_t *view)
{
	if (!bson_init_static(view, doc, mcdc_doc_size(doc)))
		mcdc_report_malformed_bson();
}

McdcDoc
mcdc_doc_copy(McdcDoc doc)
{
	uint32 size = mcdc_doc_size(doc);

	return memcpy(palloc(size), doc, size);
}

void
mcdc_doc_iter_init(McdcDoc doc, bson_iter_t *iter)
{
	if (!bson_iter_init_from_data(iter, doc, mcdc_doc_size(doc)))
		mcdc_report_malformed_bson();
}

McdcDoc
mcdc_iter_get_document(const bson_iter_t *iter)
{
	McdcDoc doc = NULL;
	uint32 size;

	if (BSON_ITER_HOLDS_DOCUMENT(iter))
		bson_iter_document(iter, &size, &doc);
	else if (BSON_ITER_HOLDS_ARRAY(iter))
		bson_iter_array(iter, &size, &doc);
	return doc;
}

bool
mcdc_doc_find(McdcDoc doc, const char *path, bson_iter_t *iter)
{
	bson_iter_t root_iter;

	return doc != NULL &&
		   bson_iter_init_from_data(&root_iter, doc, mcdc_doc_size(doc)) &&
		   bson_iter_find_descendant(&root_iter, path, iter);
}

McdcDoc
mcdc_doc_get_document(McdcDoc doc, const char *path)
{
	bson_iter_t iter;

	return mcdc_doc_find(doc, path, &iter) ? mcdc_iter_get_document(&iter) : NULL;
}

const char *
mcdc_doc_get_string(McdcDoc doc, const char *path)
{
	bson_iter_t iter;

	if (mcdc_doc_find(doc, path, &iter) && BSON_ITER_HOLDS_UTF8(&iter))
		return bson_iter_utf8(&iter, NULL);
	return NULL;
}

int64
mcdc_doc_get_int64(McdcDoc doc, const char *path)
{
	bson_iter_t iter;

	return mcdc_doc_find(doc, path, &iter) ? bson_iter_as_int64(&iter) : 0;
}

bool
mcdc_doc_get_bool(McdcDoc doc, const char *path)
{
	bson_iter_t iter;

	return mcdc_doc_find(doc, path, &iter) && bson_iter_as_bool(&iter);
}

static void
destroy_builder(void *bson)
{
	bson_destroy(bson);
}

bson_t *
mcdc_bson_adopt(bson_t *bson)
{
	MemoryContextCallback *callback = palloc(sizeof(MemoryContextCallback));

	callback->func = destroy_builder;
	callback->arg = bson;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	return bson;
}

bson_t *
mcdc_bson_new(void)
{
	return mcdc_bson_adopt(bson_new());
}

static void
check_append_result(bool appended)
{
	if (!appended)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("BSON document is too large"));
}

void
mcdc_bson_append_doc(bson_t *parent, const char *key, McdcDoc doc)
{
	bson_t view;

	init_static_bson(doc, &view);
	check_append_result(BSON_APPEND_DOCUMENT(parent, key, &view));
}

void
mcdc_bson_append_array(bson_t *parent, const char *key, McdcDoc array)
{
	bson_t view;

	init_static_bson(array, &view);
	check_append_result(BSON_APPEND_ARRAY(parent, key, &view));
}

const char *
mcdc_format_array_key(uint32 index)
{
	static char digits[16];
	const char *key;

	bson_uint32_to_string(index, &key, digits, sizeof(digits));
	return key;
}

McdcClusterTime
mcdc_doc_get_cluster_time(McdcDoc doc, const char *path)
{
	uint32 seconds = 0;
	uint32 increment = 0;
	bson_iter_t iter;

	if (mcdc_doc_find(doc, path, &iter))
		bson_iter_timestamp(&iter, &seconds, &increment);
	return (McdcClusterTime) seconds << 32 | increment;
}

void
mcdc_bson_append_cluster_time(bson_t *parent, const char *key,
							  McdcClusterTime cluster_time)
{
	BSON_APPEND_TIMESTAMP(parent, key, (uint32) (cluster_time >> 32),
						  (uint32) cluster_time);
}

McdcDoc
mcdc_spool_read_doc(McdcSpool *spool, int64 *offset)
{
	int64 start = *offset;
	uint32 size = mcdc_doc_size(mcdc_spool_read(spool, &start, sizeof(uint32)));

	return mcdc_spool_read(spool, offset, (int) size);
}
