/*
 * batched_lookup.h
 *		Looks up many keys of one scan with a single query.
 */
#ifndef MCDC_BATCHED_LOOKUP_H
#define MCDC_BATCHED_LOOKUP_H

#include "fdw/scan/scan_state.h"

typedef struct McdcLookupBatch McdcLookupBatch;

/* The index of a key that matches nothing, such as NULL. */
#define MCDC_NO_KEY_INDEX (-1)

/*
 * Returns a new batch of up to "capacity" keys for "scan" in the current memory
 * context. "key_decoder" decodes only the scan's key columns.
 */
extern McdcLookupBatch *mcdc_lookup_batch_create(McdcScanState *scan,
												 McdcRowDecoder *key_decoder,
												 int capacity);

/*
 * Adds the key "values", which has one non-NULL value for each key column, unless
 * "batch" already has it. Returns the key's index in "batch".
 */
extern int mcdc_lookup_batch_add_key(McdcLookupBatch *batch, const Datum *values);

/* Returns true if the keys of "batch" have reached the size limit in bytes. */
extern bool mcdc_lookup_batch_is_full(const McdcLookupBatch *batch);

/* Sends the query for the uncached keys of "batch", and does not wait for the reply. */
extern void mcdc_lookup_batch_send(McdcLookupBatch *batch);

/* Reads all results of "batch" and assigns them to its keys. */
extern void mcdc_lookup_batch_receive(McdcLookupBatch *batch);

/*
 * Begins an iteration over the documents of key scan->batch_key_index in scan->batch.
 * Returns its fetch callback.
 */
extern McdcFetchDocumentFn mcdc_begin_batched_lookup(McdcScanState *scan);

#endif /* MCDC_BATCHED_LOOKUP_H */
