/*
 * validate_source.h
 *		Rejects the collections and filters that a sync could not replicate correctly.
 */
#ifndef MCDC_VALIDATE_SOURCE_H
#define MCDC_VALIDATE_SOURCE_H

#include "inbound/target/target.h"

/* Raises an error if a sync cannot evaluate an operator in the filter of "target". */
extern void mcdc_validate_filter(const McdcTarget *target);

/*
 * Raises an error if "collection", the listCollections entry of "captured", is capped
 * and the server of "connection" cannot replicate it as the target's options require.
 */
extern void mcdc_validate_capped_collection(const McdcCapturedCollection *captured,
											McdcConnection *connection,
											const McdcCollection *collection);

/*
 * Runs a trivial read of "captured" through "connection", with the target's filter and
 * the sync's read concern, to raise any error that the worker would get later.
 */
extern void mcdc_validate_source_read(const McdcCapturedCollection *captured,
									  McdcConnection *connection);

#endif /* MCDC_VALIDATE_SOURCE_H */
