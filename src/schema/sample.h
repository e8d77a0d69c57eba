/*
 * sample.h
 *		Samples the documents of a collection.
 */
#ifndef MCDC_SAMPLE_H
#define MCDC_SAMPLE_H

#include "client/read/namespace.h"
#include "convert/decode/decode_row.h"
#include "schema/infer.h"

/* Receives each sampled document, which is valid only during the call. */
typedef void (*McdcSampleCallback)(McdcDoc doc, void *arg);

/*
 * Calls "callback" with "callback_arg" for each document in a sample of "collection",
 * which need not exist.  Its "type" and "info" may be NULL for an ordinary collection.
 * Applies filter, pipeline and max_fetch_records from "options".  The callback runs in
 * a temporary memory context.
 */
extern void mcdc_sample_documents(McdcConnection *connection,
								  const McdcCollection *collection,
								  const McdcOptions *options,
								  McdcSampleCallback callback, void *callback_arg);

/*
 * Adds a sample from mcdc_sample_documents() to "stats", without the fields in
 * exclude_fields.
 */
extern void mcdc_sample_collection(McdcSchemaStats *stats, McdcConnection *connection,
								   const McdcCollection *collection,
								   const McdcOptions *options);

/*
 * Returns a callback that asks server "server_id", as role "user_id", whether a
 * collection has a top-level field of a given name.
 */
extern McdcFieldLookup mcdc_make_field_lookup(Oid server_id, Oid user_id);

#endif /* MCDC_SAMPLE_H */
