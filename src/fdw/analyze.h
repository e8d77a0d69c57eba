/*
 * analyze.h
 *		ANALYZE for foreign tables.
 */
#ifndef MCDC_ANALYZE_H
#define MCDC_ANALYZE_H

#include "foreign/fdwapi.h"

/*
 * AnalyzeForeignTable: sets "*sampler" and the size in "*pages" for "relation". Returns
 * false if the table's filter option cannot be used in a $sample pipeline.
 */
extern bool mcdc_analyze_table(Relation relation, AcquireSampleRowsFunc *sampler,
							   BlockNumber *pages);

#endif /* MCDC_ANALYZE_H */
