/*
 * uri.h
 *		Converts server and user mapping options to the driver's URI.
 */
#ifndef MCDC_URI_H
#define MCDC_URI_H

#include "base/options.h"
#include "client/transport/io_thread.h"

/* Raises an error unless the current user may give a server these "options". */
extern void mcdc_validate_server(const McdcOptions *options);

/* Raises an error unless the current user may give a user mapping these "options". */
extern void mcdc_validate_user_mapping(const McdcOptions *options);

/*
 * Returns the URI for "options", which combine those of a server and a user mapping,
 * and fills "settings".  The caller must destroy the URI.  Local files and Unix sockets
 * require "trusted_server".  Connecting without a password requires "trusted_user".
 */
extern mongoc_uri_t *mcdc_build_uri(const McdcOptions *options, bool trusted_server,
									bool trusted_user, McdcClientSettings *settings);

/* Returns default_database of "server_options", else the URI's database, else NULL. */
extern const char *mcdc_get_default_database(const McdcOptions *server_options);

#endif /* MCDC_URI_H */
