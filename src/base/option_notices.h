/*
 * option_notices.h
 *		Notices for options that are valid but have no effect.
 */
#ifndef MCDC_OPTION_NOTICES_H
#define MCDC_OPTION_NOTICES_H

#include "base/options.h"

/* Reports each of "options" that never has an effect in "context". */
extern void mcdc_report_unneeded_options(const McdcOptions *options,
										 McdcOptionContext context);

/*
 * Reports each option in "specified" that has no effect on a foreign table whose
 * options, including the inherited ones, are "effective".
 */
extern void mcdc_report_ineffective_table_options(const McdcOptions *specified,
												  const McdcOptions *effective);

/*
 * Reports, once each, the options that have no effect on a table of a sync.
 * "table_options" is a List with the McdcOptions of each table.
 */
extern void mcdc_report_ineffective_sync_options(List *table_options);

#endif /* MCDC_OPTION_NOTICES_H */
