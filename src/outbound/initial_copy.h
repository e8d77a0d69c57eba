/*
 * initial_copy.h
 *		Copies the rows of an outbound table to its collection.
 */
#ifndef MCDC_INITIAL_COPY_H
#define MCDC_INITIAL_COPY_H

#include "outbound/published_table.h"
#include "outbound/transaction_writer.h"

/*
 * Makes the collection equal to a new snapshot of "table", which belongs to "writer"
 * and "leases".  Waits for the transactions that are writing the table.
 */
extern void mcdc_copy_published_table(McdcTransactionWriter *writer,
									  McdcLeaseSet *leases, McdcPublishedTable *table);

/*
 * Copies only the partitions of "table" that were attached since its last copy, if any,
 * and stores its current signature.
 */
extern void mcdc_copy_new_partitions(McdcTransactionWriter *writer,
									 McdcLeaseSet *leases, McdcPublishedTable *table);

#endif /* MCDC_INITIAL_COPY_H */
