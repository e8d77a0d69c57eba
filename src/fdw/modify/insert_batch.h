/*
 * insert_batch.h
 *		Sizes the executor's batches for INSERT ... ON CONFLICT DO NOTHING.
 */
#ifndef MCDC_INSERT_BATCH_H
#define MCDC_INSERT_BATCH_H

#include "nodes/execnodes.h"

typedef struct McdcInsertBatch
{
	ResultRelInfo *info;
	TupleTableSlot **slots; /* the array given to the executor */
	int max_size;
} McdcInsertBatch;

/*
 * Enables batches of up to "max_size" rows for batch->info, with arrays allocated in
 * "context". Returns the size of the first batch.
 */
extern int mcdc_insert_batch_enable(McdcInsertBatch *batch, int max_size,
									MemoryContext context);

/*
 * Sets the size of the next "batch", given that the last one had "row_count" rows,
 * which took "bytes" to encode.
 */
extern void mcdc_insert_batch_resize(McdcInsertBatch *batch, int row_count,
									 int64 bytes);

/* Returns true if the executor holds rows for "batch" that it has not passed on. */
extern bool mcdc_insert_batch_has_rows(const McdcInsertBatch *batch);

/* Makes the executor insert the remaining rows singly. "batch" must be empty. */
extern void mcdc_insert_batch_disable(McdcInsertBatch *batch);

#endif /* MCDC_INSERT_BATCH_H */
