/*
 * scalar_text.c
 *		Formatting and parsing of dates, ObjectIds and UUIDs.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/datetime.h"
#include "utils/uuid.h"

#include "document/scalar_text.h"

#define MILLIS_PER_DAY INT64CONST(86400000)
#define MILLIS_AT_YEAR_0 INT64CONST(-62167219200000)
#define MILLIS_AT_YEAR_10000 INT64CONST(253402300800000)

/* The number of bytes in each hyphen-separated group of a UUID. */
static const int uuid_group_sizes[] = {4, 2, 2, 2, 6};

bool
mcdc_millis_to_timestamp(int64 millis, Timestamp *timestamp)
{
	if (millis < MIN_TIMESTAMP / 1000 + MCDC_POSTGRES_EPOCH_MILLIS ||
		millis >= END_TIMESTAMP / 1000 + MCDC_POSTGRES_EPOCH_MILLIS)
		return false;
	*timestamp = (millis - MCDC_POSTGRES_EPOCH_MILLIS) * 1000;
	return true;
}

static char *
append_digits(char *cursor, int value, int width, char separator)
{
	cursor = pg_ultostr_zeropad(cursor, value, width);
	*cursor = separator;
	return cursor + 1;
}

int
mcdc_format_iso_date(int64 millis, char *text)
{
	int64 millis_since_year_0 = millis - MILLIS_AT_YEAR_0;
	int millis_of_day = millis_since_year_0 % MILLIS_PER_DAY;
	int year;
	int month;
	int day;
	char *cursor = text;

	if (millis < MILLIS_AT_YEAR_0 || millis >= MILLIS_AT_YEAR_10000)
		return 0;
	j2date(UNIX_EPOCH_JDATE + MILLIS_AT_YEAR_0 / MILLIS_PER_DAY +
			   millis_since_year_0 / MILLIS_PER_DAY,
		   &year, &month, &day);
	cursor = append_digits(cursor, year, 4, '-');
	cursor = append_digits(cursor, month, 2, '-');
	cursor = append_digits(cursor, day, 2, 'T');
	cursor = append_digits(cursor, millis_of_day / 3600000, 2, ':');
	cursor = append_digits(cursor, millis_of_day / 60000 % 60, 2, ':');
	cursor = append_digits(cursor, millis_of_day / 1000 % 60, 2,
						   millis_of_day % 1000 != 0 ? '.' : 'Z');
	if (millis_of_day % 1000 != 0)
		cursor = append_digits(cursor, millis_of_day % 1000, 3, 'Z');
	*cursor = '\0';
	return cursor - text;
}

/* Advances *cursor and returns true if it points to one of "choices". */
static bool
accept_char(const char **cursor, const char *choices)
{
	if (**cursor == '\0' || strchr(choices, **cursor) == NULL)
		return false;
	(*cursor)++;
	return true;
}

static bool
parse_digits(const char **cursor, int width, int max_value, int *value)
{
	*value = 0;
	for (int i = 0; i < width; i++)
	{
		if (!accept_char(cursor, "0123456789"))
			return false;
		*value = *value * 10 + ((*cursor)[-1] - '0');
	}
	return *value <= max_value;
}

/* Parses a time of day and optional zone into *millis after midnight UTC. */
static bool
parse_time(const char **cursor, int *millis)
{
	int hour;
	int minute;
	int second = 0;

	if (!parse_digits(cursor, 2, 23, &hour) || !accept_char(cursor, ":") ||
		!parse_digits(cursor, 2, 59, &minute) ||
		(accept_char(cursor, ":") && !parse_digits(cursor, 2, 59, &second)))
		return false;
	*millis = ((hour * 60 + minute) * 60 + second) * 1000;
	if (accept_char(cursor, "."))
	{
		for (int unit = 100; accept_char(cursor, unit > 0 ? "0123456789" : "0");
			 unit /= 10)
			*millis += ((*cursor)[-1] - '0') * unit;
	}

	if (!accept_char(cursor, "Zz") && accept_char(cursor, "+-"))
	{
		int sign = (*cursor)[-1] == '-' ? -1 : 1;

		minute = 0;
		if (!parse_digits(cursor, 2, 23, &hour) ||
			((accept_char(cursor, ":") || **cursor != '\0') &&
			 !parse_digits(cursor, 2, 59, &minute)))
			return false;
		*millis -= sign * (hour * 60 + minute) * 60000;
	}
	return true;
}

/* timestamptz_in() depends on session settings and rejects the year 0. */
bool
mcdc_parse_iso_date(const char *text, int64 *millis)
{
	int year;
	int month;
	int day;
	int millis_of_day = 0;

	if (!parse_digits(&text, 4, 9999, &year) || !accept_char(&text, "-") ||
		!parse_digits(&text, 2, 12, &month) || month == 0 || !accept_char(&text, "-") ||
		!parse_digits(&text, 2, day_tab[isleap(year)][month - 1], &day) || day == 0 ||
		(accept_char(&text, "Tt ") && !parse_time(&text, &millis_of_day)))
		return false;
	*millis =
		(date2j(year, month, day) - UNIX_EPOCH_JDATE) * MILLIS_PER_DAY + millis_of_day;
	return *text == '\0';
}

static bool
parse_hex(const char *text, int byte_count, uint8 *bytes)
{
	for (int i = 0; i < byte_count * 2; i++)
	{
		if (!isxdigit((uint8) text[i]))
			return false;
	}
	hex_decode(text, byte_count * 2, (char *) bytes);
	return true;
}

void
mcdc_format_object_id(const bson_oid_t *oid, char *text)
{
	text[hex_encode((const char *) oid->bytes, sizeof(oid->bytes), text)] = '\0';
}

bool
mcdc_parse_object_id(const char *text, int length, bson_oid_t *oid)
{
	return length == MCDC_OBJECT_ID_TEXT_LENGTH &&
		   parse_hex(text, sizeof(oid->bytes), oid->bytes);
}

void
mcdc_format_uuid(const uint8 *bytes, char *text)
{
	for (int i = 0; i < lengthof(uuid_group_sizes); i++)
	{
		text += hex_encode((const char *) bytes, uuid_group_sizes[i], text);
		bytes += uuid_group_sizes[i];
		*text++ = '-';
	}
	text[-1] = '\0';
}

bool
mcdc_parse_uuid(const char *text, int length, bson_value_t *uuid)
{
	uint8 *bytes;

	if (length != MCDC_UUID_TEXT_LENGTH && length != UUID_LEN * 2)
		return false;
	bytes = palloc(UUID_LEN);
	uuid->value_type = BSON_TYPE_BINARY;
	uuid->value.v_binary.subtype = BSON_SUBTYPE_UUID;
	uuid->value.v_binary.data = bytes;
	uuid->value.v_binary.data_len = UUID_LEN;
	for (int i = 0; i < lengthof(uuid_group_sizes); i++)
	{
		if ((i > 0 && length == MCDC_UUID_TEXT_LENGTH && *text++ != '-') ||
			!parse_hex(text, uuid_group_sizes[i], bytes))
			return false;
		text += (ptrdiff_t) uuid_group_sizes[i] * 2;
		bytes += uuid_group_sizes[i];
	}
	return true;
}
