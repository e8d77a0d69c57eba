/*
 * options.h
 *		Sets of option values, validated against option_definitions.h.
 */
#ifndef MCDC_OPTIONS_H
#define MCDC_OPTIONS_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

/* The objects, commands and functions that accept options.  Used as a bit mask. */
typedef enum McdcOptionContext
{
	MCDC_ON_SERVER = 1 << 0,
	MCDC_ON_USER_MAPPING = 1 << 1,
	MCDC_ON_TABLE = 1 << 2,
	MCDC_ON_COLUMN = 1 << 3,
	MCDC_ON_IMPORT = 1 << 4,
	MCDC_ON_DESCRIBE = 1 << 5,
	MCDC_ON_SYNC_TABLE = 1 << 6,
	MCDC_ON_SYNC_DATABASE = 1 << 7,
	MCDC_ON_OUTBOUND = 1 << 8,
	MCDC_ON_CHANGES = 1 << 9,

	/* Combinations, mostly for option_definitions.h */
	MCDC_ON_INBOUND = MCDC_ON_SYNC_TABLE | MCDC_ON_SYNC_DATABASE,
	MCDC_ON_FOREIGN = MCDC_ON_SERVER | MCDC_ON_TABLE | MCDC_ON_IMPORT,
	MCDC_ON_SOURCE = MCDC_ON_TABLE | MCDC_ON_IMPORT | MCDC_ON_INBOUND,
	MCDC_ON_SINK = MCDC_ON_FOREIGN | MCDC_ON_OUTBOUND,
	MCDC_ON_SYNC = MCDC_ON_FOREIGN | MCDC_ON_INBOUND,
	MCDC_ON_FLINK = MCDC_ON_SYNC | MCDC_ON_OUTBOUND,
	MCDC_ON_INFERENCE = MCDC_ON_FOREIGN | MCDC_ON_DESCRIBE | MCDC_ON_SYNC_DATABASE
} McdcOptionContext;

typedef enum McdcOption
{
#define MCDC_OPTION(id, name, scope, contexts, type, default_value, description)       \
	MCDC_OPT_##id,
#include "base/option_definitions.h"
#undef MCDC_OPTION
	MCDC_NUM_OPTIONS
} McdcOption;

typedef struct McdcOptions
{
	const char *values[MCDC_NUM_OPTIONS]; /* as specified, or NULL if not set */
} McdcOptions;

/*
 * Returns a new set with the values of "inherited", which may be NULL, overridden by
 * the DefElems in "defelems".  Raises an error for an option that "context" does not
 * accept, and for an invalid value.  The syntax of JSON, paths, patterns and URIs is
 * checked by mcdc_validate_options(), since their parsers are in higher layers.
 */
extern McdcOptions *mcdc_options_from_list(const McdcOptions *inherited, List *defelems,
										   McdcOptionContext context);

/*
 * Like mcdc_options_from_list(), but takes the options from the JSON "object".  A JSON
 * null unsets an inherited option.
 */
extern McdcOptions *mcdc_options_from_jsonb(const McdcOptions *inherited, Jsonb *object,
											McdcOptionContext context);

/* Returns a JSON object of the options that are set, under their canonical names. */
extern Jsonb *mcdc_options_to_jsonb(const McdcOptions *options);

/*
 * Returns the option with the name or alias "name", compared as by
 * mcdc_normalize_keyword().  Raises an error if there is none, or if "context" does not
 * accept it.
 */
extern McdcOption mcdc_find_option(const char *name, McdcOptionContext context);

/* Return the canonical name, the scope and the description of "option". */
extern const char *mcdc_get_option_name(McdcOption option);
extern const char *mcdc_get_option_scope(McdcOption option);
extern const char *mcdc_get_option_description(McdcOption option);

/* Returns whether "context" accepts "option". */
extern bool mcdc_option_applies(McdcOption option, McdcOptionContext context);

/* Returns whether "option" has a value in "options", other than by default. */
static inline bool
mcdc_option_is_set(const McdcOptions *options, McdcOption option)
{
	return options->values[option] != NULL;
}

/*
 * Return the value of "option" in "options", or else its default.  If it has neither,
 * the result is NULL for text, 0 for a number, -1 for a keyword and NIL for a list.  A
 * keyword is returned as its index in the option's definition, and a list as C strings.
 * These functions parse the text on every call, so do not call them for each row.
 */
extern const char *mcdc_get_option_text(const McdcOptions *options, McdcOption option);
extern bool mcdc_get_option_bool(const McdcOptions *options, McdcOption option);
extern int64 mcdc_get_option_int(const McdcOptions *options, McdcOption option);
extern int mcdc_get_option_millis(const McdcOptions *options, McdcOption option);
extern int mcdc_get_option_keyword(const McdcOptions *options, McdcOption option);
extern List *mcdc_get_option_list(const McdcOptions *options, McdcOption option);

/* Returns an integer, a duration in milliseconds, or the index of a keyword. */
extern int64 mcdc_get_option_number(const McdcOptions *options, McdcOption option);

/* Returns the keyword at "index" in the definition of "option", or NULL for -1. */
extern const char *mcdc_get_keyword_name(McdcOption option, int index);

/* Returns whether the value or the default of a keyword option is "keyword". */
extern bool mcdc_option_equals(const McdcOptions *options, McdcOption option,
							   const char *keyword);

/* The values of scan_startup_mode, in the order of its keywords. */
typedef enum McdcStartupMode
{
	MCDC_START_INITIAL,
	MCDC_START_LATEST_OFFSET,
	MCDC_START_TIMESTAMP,
	MCDC_START_SNAPSHOT
} McdcStartupMode;

/* Returns "keyword" trimmed, in lower case, and with "_" for ".", "-" and " ". */
extern char *mcdc_normalize_keyword(const char *keyword);

/* Returns the "length" bytes at "start" without leading and trailing whitespace. */
extern char *mcdc_trim_whitespace(const char *start, size_t length);

/*
 * Splits "text" at the characters of "separators", and returns the non-empty items as
 * trimmed C strings.  A separator has no effect after a backslash, which is kept, or,
 * if "skip_brackets" is true, inside "[]" or "{}".
 */
extern List *mcdc_split_list(const char *text, const char *separators,
							 bool skip_brackets);

#endif /* MCDC_OPTIONS_H */
