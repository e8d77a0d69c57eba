/*
 * string_escape.c
 *		Escaping of BSON strings that PostgreSQL's text type cannot store.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "document/raw_bson.h"
#include "document/string_escape.h"

#define ESCAPE_CHARACTER_LENGTH 3
#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

static const char hex_digits[] = "0123456789ABCDEF";

int
mcdc_get_valid_utf8_length(const char *string, int length)
{
	return pg_encoding_verifymbstr(PG_UTF8, string, length);
}

/* Returns the byte denoted by the escape sequence at "cursor", or -1 if none. */
static int
parse_escape(const char *cursor, const char *end)
{
	const char *high;
	const char *low;

	if (end - cursor < ESCAPE_CHARACTER_LENGTH + 2 ||
		memcmp(cursor, MCDC_ESCAPE_CHARACTER, ESCAPE_CHARACTER_LENGTH) != 0)
		return -1;
	high = cursor[ESCAPE_CHARACTER_LENGTH] ?
			   strchr(hex_digits, cursor[ESCAPE_CHARACTER_LENGTH]) :
			   NULL;
	low = cursor[ESCAPE_CHARACTER_LENGTH + 1] ?
			  strchr(hex_digits, cursor[ESCAPE_CHARACTER_LENGTH + 1]) :
			  NULL;
	return high && low ? (high - hex_digits) << 4 | (low - hex_digits) : -1;
}

/* Returns the first escape sequence at or after "cursor", or "end" if none. */
static const char *
find_escape(const char *cursor, const char *end)
{
	while ((cursor = memchr(cursor, MCDC_ESCAPE_CHARACTER[0], end - cursor)) != NULL)
	{
		if (parse_escape(cursor, end) >= 0)
			return cursor;
		cursor++;
	}
	return end;
}

const char *
mcdc_replace_invalid_utf8(const char *string, int *length)
{
	const char *end = string + *length;
	StringInfoData out;

	if (mcdc_is_valid_text(string, *length))
		return string;
	out = mcdc_make_small_buffer();
	while (string < end)
	{
		int valid_length = mcdc_get_valid_utf8_length(string, end - string);

		appendBinaryStringInfo(&out, string, valid_length);
		string += valid_length;
		if (string < end)
		{
			appendStringInfoString(&out, REPLACEMENT_CHARACTER);
			string++;
		}
	}
	*length = out.len;
	return out.data;
}

const char *
mcdc_escape_string(const char *string, int *length)
{
	const char *end = string + *length;
	const char *valid_end = string + mcdc_get_valid_utf8_length(string, *length);
	const char *next_escape = find_escape(string, end);
	StringInfoData out;

	if (valid_end == end && next_escape == end)
		return string;
	out = mcdc_make_small_buffer();
	for (;;)
	{
		const char *run_end = Min(valid_end, next_escape);
		int escaped_byte_count = run_end == next_escape ? ESCAPE_CHARACTER_LENGTH : 1;

		appendBinaryStringInfo(&out, string, run_end - string);
		if (run_end == end)
			break;
		for (string = run_end; string < run_end + escaped_byte_count; string++)
		{
			appendStringInfoString(&out, MCDC_ESCAPE_CHARACTER);
			appendStringInfoChar(&out, hex_digits[(uint8) *string >> 4]);
			appendStringInfoChar(&out, hex_digits[(uint8) *string & 15]);
		}
		if (valid_end < string)
			valid_end = string + mcdc_get_valid_utf8_length(string, end - string);
		if (next_escape < string)
			next_escape = find_escape(string, end);
	}
	*length = out.len;
	return out.data;
}

const char *
mcdc_unescape_string(const char *string, int *length)
{
	const char *end = string + *length;
	const char *next_escape = find_escape(string, end);
	StringInfoData out;

	if (next_escape == end)
		return string;
	out = mcdc_make_small_buffer();
	while (next_escape < end)
	{
		appendBinaryStringInfo(&out, string, next_escape - string);
		appendStringInfoChar(&out, (char) parse_escape(next_escape, end));
		string = next_escape + ESCAPE_CHARACTER_LENGTH + 2;
		next_escape = find_escape(string, end);
	}
	appendBinaryStringInfo(&out, string, end - string);
	*length = out.len;
	return out.data;
}

const char *
mcdc_sanitize_name(const char *name)
{
	int length = strlen(name);

	return mcdc_is_valid_text(name, length) ? name : mcdc_escape_string(name, &length);
}
