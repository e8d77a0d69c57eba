/*
 * shared_options.h
 *		The options that all the tables of a sync share.
 */
#ifndef MCDC_SHARED_OPTIONS_H
#define MCDC_SHARED_OPTIONS_H

#include "client/transport/connection.h"
#include "sync/sync.h"

/* Returns whether "option" has one value for all tables of an inbound sync. */
extern bool mcdc_is_shared_option(McdcOption option);

/* Returns the options of the foreign server of "sync". */
extern McdcOptions *mcdc_get_sync_server_options(const McdcSync *sync);

/*
 * Returns the options that apply to "sync" as a whole.  The sync's options override
 * those of its tables, which override the server's.  Among the tables, the one that was
 * added last takes precedence.
 */
extern McdcOptions *mcdc_resolve_shared_options(const McdcSync *sync);

/*
 * Emits a NOTICE for each shared option that is set in "new_options" and on which the
 * tables of "sync" disagree.
 */
extern void mcdc_report_shared_option_conflicts(const McdcSync *sync,
												const McdcOptions *new_options);

/* Emits a NOTICE for each option of "sync" that is overridden or has no effect. */
extern void mcdc_report_sync_option_notices(const McdcSync *sync);

/* Returns the session's connection to the server of "sync", as the sync's owner. */
extern McdcConnection *mcdc_get_sync_owner_connection(const McdcSync *sync);

#endif /* MCDC_SHARED_OPTIONS_H */
