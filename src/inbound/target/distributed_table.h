/*
 * distributed_table.h
 *		Recognizes the tables whose rows Citus or TimescaleDB stores elsewhere.
 */
#ifndef MCDC_DISTRIBUTED_TABLE_H
#define MCDC_DISTRIBUTED_TABLE_H

/*
 * Raises an error if "relid" is a Citus table, a TimescaleDB hypertable or a chunk of
 * one.  Without those extensions this costs two catalog cache lookups.
 */
extern void mcdc_reject_distributed_table(Oid relid);

#endif /* MCDC_DISTRIBUTED_TABLE_H */
