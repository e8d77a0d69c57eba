/*
 * update_diff.h
 *		The format in which MongoDB 5.0 and later log an update.
 *
 * The diff of an object has these fields, each of which is optional:
 *
 *		"d": {name: false}	removed fields
 *		"u": {name: value}	replaced fields
 *		"i": {name: value}	fields that are added, or moved to the end
 *		"s" + name: diff	changes inside the object or array in a field
 *
 * The diff of an array starts with "a": true.  Its other fields are:
 *
 *		"l": length			the new length
 *		"u" + index: value	a replaced or added element; nulls fill a gap before it
 *		"s" + index: diff	changes inside the object or array in an element
 *
 * Field names are literal, even if they contain a dot.  A diff that was converted from
 * an updateDescription may repeat "d", "u" and "s" + name.  It has "v" instead of "u"
 * if the fields may also have moved.
 */
#ifndef MCDC_UPDATE_DIFF_H
#define MCDC_UPDATE_DIFF_H

#include "lib/stringinfo.h"

#include "document/document.h"

/* Returns the diff in "update", the field "o" of an oplog entry, or NULL if none. */
extern McdcDoc mcdc_get_oplog_update_diff(McdcDoc update);

/*
 * Converts "description", the updateDescription of a change event, to a diff, which
 * replaces the contents of "buffer".  "is_from_diff" says that the server derived it
 * from a diff, whose names can contain dots and whose fields can move.  Returns NULL if
 * one of its paths is ambiguous.
 */
extern McdcDoc mcdc_convert_update_description(McdcDoc description, bool is_from_diff,
											   StringInfo buffer);

#endif /* MCDC_UPDATE_DIFF_H */
