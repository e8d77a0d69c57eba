/*
 * insert_batch.c
 *		Sizes the executor's insert batches by the width of the rows.
 *
 * The executor keeps two copies of each row of a batch, and calls the wrapper only when
 * the batch is full. No fixed size suits all statements: each batch costs a round trip,
 * which calls for about 1000 rows, but a row can take 16 MB. So the first batch is
 * small, and each one determines the size of the next.
 *
 * The FDW interface has no way to do that, and this is the only file that uses the
 * batch fields of ResultRelInfo. It assumes that ExecInsert() reads ri_BatchSize for
 * every row, and allocates ri_Slots and ri_PlanSlots only if they are NULL.
 */
#include "postgres.h"

#include "fdw/modify/insert_batch.h"

#define FIRST_BATCH_SIZE 8
#define BATCH_GROWTH_FACTOR 16
#define MAX_BATCH_SIZE 1000
#define TARGET_BATCH_BYTES (INT64CONST(16) * 1024 * 1024)

int
mcdc_insert_batch_enable(McdcInsertBatch *batch, int max_size, MemoryContext context)
{
	Size array_bytes;

	batch->max_size = Min(max_size, MAX_BATCH_SIZE);

	/* The executor would allocate these for the size of the first batch only. */
	array_bytes = sizeof(TupleTableSlot *) * batch->max_size;
	batch->info->ri_Slots = batch->slots = MemoryContextAlloc(context, array_bytes);
	batch->info->ri_PlanSlots = MemoryContextAlloc(context, array_bytes);
	return Min(batch->max_size, FIRST_BATCH_SIZE);
}

void
mcdc_insert_batch_resize(McdcInsertBatch *batch, int row_count, int64 bytes)
{
	int max_size = Min(row_count * BATCH_GROWTH_FACTOR, batch->max_size);

	/* If an executor replaced the arrays, a larger batch would overrun them. */
	if (batch->info->ri_Slots != batch->slots)
		return;

	/* With a size of 1, the executor would insert rows outside any batch. */
	batch->info->ri_BatchSize =
		(int) Max(Min(TARGET_BATCH_BYTES * row_count / bytes, max_size), 2);
}

bool
mcdc_insert_batch_has_rows(const McdcInsertBatch *batch)
{
	return batch->info->ri_NumSlots > 0;
}

void
mcdc_insert_batch_disable(McdcInsertBatch *batch)
{
	Assert(!mcdc_insert_batch_has_rows(batch));
	batch->info->ri_BatchSize = 1;
}
