/*
 * projection_cost.h
 *		Decides whether to request a projection or whole documents from MongoDB.
 */
#ifndef MCDC_PROJECTION_COST_H
#define MCDC_PROJECTION_COST_H

#include "client/transport/connection.h"

/*
 * A projection costs MongoDB about 20% more time per document.  Returns whether
 * "projection", which may be NULL, saves more than that for "collection", whose
 * documents average "mean_size" bytes.  Also returns true if "options" excludes fields,
 * or if the collection cannot be read.
 */
extern bool mcdc_should_use_projection(McdcConnection *connection, const char *database,
									   const char *collection,
									   const McdcOptions *options, McdcDoc projection,
									   double mean_size);

#endif /* MCDC_PROJECTION_COST_H */
