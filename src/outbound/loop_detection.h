/*
 * loop_detection.h
 *		Detects replication loops among the syncs of a database.
 */
#ifndef MCDC_LOOP_DETECTION_H
#define MCDC_LOOP_DETECTION_H

/*
 * Raises an error if the changes of a local table would be replicated back to it,
 * through any chain of outbound and inbound syncs in the current database.
 */
extern void mcdc_check_replication_loop(void);

#endif /* MCDC_LOOP_DETECTION_H */
