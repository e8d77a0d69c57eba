/*
 * string_escape.h
 *		Escaping of BSON strings that PostgreSQL's text type cannot store.
 *
 * convert/json/json.h describes the escape sequence.  A function that takes "string"
 * and *length returns a new string and updates *length, or returns "string" itself if
 * no change is needed.
 */
#ifndef MCDC_STRING_ESCAPE_H
#define MCDC_STRING_ESCAPE_H

#include "document/raw_bson.h"

/* U+241B SYMBOL FOR ESCAPE, in UTF-8. */
#define MCDC_ESCAPE_CHARACTER "\xE2\x90\x9B"

/*
 * Returns true if the "length" bytes of "string" are all ASCII and not NUL.  Such a
 * string needs neither validation nor escaping.
 */
static inline bool
mcdc_is_plain_ascii(const char *string, int length)
{
	const uint64 ones = UINT64CONST(0x0101010101010101);
	uint64 high_bits;
	uint64 word;

	if (length == 0)
		return true;
	word = length < 8 ? mcdc_load_partial_word(string, length) :
						mcdc_load_word(string + length - 8);
	high_bits = word | (word - ones);
	for (int i = 0; i + 8 < length; i += 8)
	{
		word = mcdc_load_word(string + i);
		high_bits |= word | (word - ones);
	}
	return (high_bits & (ones << 7)) == 0;
}

/*
 * Returns the length of the longest prefix of "string", which has "length" bytes,
 * that is valid UTF-8 without NUL.
 */
extern int mcdc_get_valid_utf8_length(const char *string, int length);

/* Returns true if the "length" bytes of "string" are valid UTF-8 without NUL. */
static inline bool
mcdc_is_valid_text(const char *string, int length)
{
	return mcdc_is_plain_ascii(string, length) ||
		   mcdc_get_valid_utf8_length(string, length) == length;
}

/* Returns "string" with U+FFFD for each NUL and each byte of invalid UTF-8. */
extern const char *mcdc_replace_invalid_utf8(const char *string, int *length);

/* Returns "string" with NUL, invalid UTF-8 and literal escape sequences escaped. */
extern const char *mcdc_escape_string(const char *string, int *length);

/* Returns "string" with each escape sequence replaced by its byte. */
extern const char *mcdc_unescape_string(const char *string, int *length);

/* Returns the field or collection "name" as valid text, escaped if necessary. */
extern const char *mcdc_sanitize_name(const char *name);

#endif /* MCDC_STRING_ESCAPE_H */
