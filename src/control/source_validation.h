/*
 * source_validation.h
 *		Checks that a collection can be the source of a change stream.
 */
#ifndef MCDC_SOURCE_VALIDATION_H
#define MCDC_SOURCE_VALIDATION_H

#include "client/read/namespace.h"

/*
 * Raises an error if "selector" names a view, a time series or an internal collection
 * on "connection".  A missing collection is reported at "missing_elevel".  Patterns are
 * not checked.
 */
extern void mcdc_check_collection_has_stream(McdcConnection *connection,
											 const McdcSelector *selector,
											 int missing_elevel);

#endif /* MCDC_SOURCE_VALIDATION_H */
