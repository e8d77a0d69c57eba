/*
 * json.h
 *		Conversion between BSON and json or jsonb, as Extended JSON v2.
 *
 * Output uses the relaxed format, and a double always has a fraction or an exponent.
 * Input may be relaxed or canonical.  An integer literal becomes an int or a long.
 * Any other number becomes a double if that preserves its digits, else a decimal;
 * otherwise it is an error.  An object with a type wrapper key ("$oid", "$date", ...)
 * must be a valid type wrapper.  Query operators, including "$regex" and "$type", are
 * ordinary keys.
 *
 * One escape sequence represents everything that PostgreSQL's JSON types cannot store:
 * U+241B (SYMBOL FOR ESCAPE) followed by two upper-case hex digits denotes one byte.
 * It is used for NUL, for invalid UTF-8, for the "$" of an ordinary field named like a
 * type wrapper key, and for a literal U+241B that precedes two such digits.  In jsonb,
 * the second field with a duplicate name gets the suffix of an escaped NUL and "2",
 * and so on.  Input reverses all of this.
 *
 * Results are allocated in the current memory context.
 */
#ifndef MCDC_JSON_H
#define MCDC_JSON_H

#include "convert/json/from_json.h"
#include "convert/json/to_json.h"
#include "convert/json/to_jsonb.h"

#endif /* MCDC_JSON_H */
