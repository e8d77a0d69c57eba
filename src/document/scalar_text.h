/*
 * scalar_text.h
 *		Formatting and parsing of dates, ObjectIds and UUIDs.
 */
#ifndef MCDC_SCALAR_TEXT_H
#define MCDC_SCALAR_TEXT_H

#include "datatype/timestamp.h"

#include "document/document.h"

#define MCDC_OBJECT_ID_TEXT_LENGTH 24
#define MCDC_UUID_TEXT_LENGTH 36

/* Buffer size for the output of any function here, including the terminator. */
#define MCDC_SCALAR_TEXT_SIZE 40

#define MCDC_POSTGRES_EPOCH_MILLIS                                                     \
	((POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * (USECS_PER_DAY / 1000))

/* Returns dividend / divisor, rounded down.  "divisor" must be positive.  */
static inline int64
mcdc_floor_divide(int64 dividend, int64 divisor)
{
	Assert(divisor > 0);
	return dividend / divisor - (dividend % divisor < 0);
}

/*
 * Converts "millis" since the Unix epoch to *timestamp.  Returns false if it is
 * outside PostgreSQL's range.
 */
extern bool mcdc_millis_to_timestamp(int64 millis, Timestamp *timestamp);

/*
 * Writes "millis" since the Unix epoch to "text" as ISO 8601 in UTC.  Returns the
 * length, or 0 if the year is outside 0 to 9999.
 */
extern int mcdc_format_iso_date(int64 millis, char *text);

/*
 * Parses the ISO 8601 "text", whose time and time zone are optional, into *millis.
 * Returns false if it is invalid or has more than millisecond precision.
 */
extern bool mcdc_parse_iso_date(const char *text, int64 *millis);

/* Writes "oid" to "text" as 24 lower-case hex digits. */
extern void mcdc_format_object_id(const bson_oid_t *oid, char *text);

/*
 * Parses the "length" bytes at "text" into *oid.  Returns false unless they are 24 hex
 * digits.
 */
extern bool mcdc_parse_object_id(const char *text, int length, bson_oid_t *oid);

/* Writes the 16 "bytes" to "text" as a lower-case, hyphenated UUID. */
extern void mcdc_format_uuid(const uint8 *bytes, char *text);

/*
 * Parses the "length" bytes at "text" into *uuid, a binary of subtype 4.  Returns
 * false unless they are 32 hex digits with no hyphens or the standard four.
 */
extern bool mcdc_parse_uuid(const char *text, int length, bson_value_t *uuid);

#endif /* MCDC_SCALAR_TEXT_H */
