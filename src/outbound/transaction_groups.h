/*
 * transaction_groups.h
 *		Applies decoded PostgreSQL transactions in groups, each of which is atomic.
 */
#ifndef MCDC_TRANSACTION_GROUPS_H
#define MCDC_TRANSACTION_GROUPS_H

#include "outbound/transaction_writer.h"

/*
 * Applies the messages of "reader" to "apply_states" through "writer", waits until
 * MongoDB has acknowledged them, and returns statistics.  A group ends with the
 * transaction that brings it to "max_rows" changes.  Returns early if a table needs a
 * copy.
 */
extern McdcPgoutputStats mcdc_apply_transaction_groups(McdcTransactionWriter *writer,
													   McdcWalReader *reader,
													   List *apply_states,
													   int max_rows);

#endif /* MCDC_TRANSACTION_GROUPS_H */
