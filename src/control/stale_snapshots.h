/*
 * stale_snapshots.h
 *		Keeps a snapshot that DDL has not waited for from reading the altered table.
 */
#ifndef MCDC_STALE_SNAPSHOTS_H
#define MCDC_STALE_SNAPSHOTS_H

/*
 * Until the transaction ends, makes a query fail if one of its tables has had a column
 * replaced or an index built since its snapshot was taken.
 */
extern void mcdc_reject_stale_snapshots(void);

#endif /* MCDC_STALE_SNAPSHOTS_H */
