/*
 * connection_options.h
 *		The name=value options of a MongoDB connection string.
 *
 * Only uri.c uses this.
 */
#ifndef MCDC_CONNECTION_OPTIONS_H
#define MCDC_CONNECTION_OPTIONS_H

#include "nodes/pg_list.h"

typedef struct McdcConnectionOption
{
	char *name;	 /* as the user wrote it */
	char *value; /* still percent-encoded; NULL if there is no "=" */
} McdcConnectionOption;

/* Splits "query" at each "&", and returns "options" with the result appended. */
extern List *mcdc_parse_connection_options(List *options, const char *query);

/* Returns the value of the last of "options" that is called "name", or NULL. */
extern const char *mcdc_find_connection_option(List *options, const char *name);

/* Returns whether "option" contains a password or a token. */
extern bool mcdc_connection_option_has_secret(const McdcConnectionOption *option);

/* Returns whether "name" is an option whose value can legitimately contain "@". */
extern bool mcdc_connection_option_takes_text(const char *name);

/*
 * Raises an error for any of "options" that is unknown, unsupported or malformed, or
 * that is privileged while "trusted_server" is false.  Reports ignored options at
 * "notice_level".  Returns the options that the driver must parse.
 */
extern List *mcdc_check_connection_options(List *options, bool trusted_server,
										   int notice_level);

/*
 * Raises an error if "text" contains a connection option, which would have no effect
 * there.  "location" describes the text in the message, and "is_address" is true for
 * hosts and a database name.
 */
extern void mcdc_reject_embedded_option(const char *text, const char *location,
										bool is_address);

/* Raises an error that names "feature" unless "trusted_server" is true. */
extern void mcdc_require_trusted_server(bool trusted_server, const char *feature);

#endif /* MCDC_CONNECTION_OPTIONS_H */
