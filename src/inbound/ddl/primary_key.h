/*
 * primary_key.h
 *		The key of a target: its BSON type, its index and its constraint.
 */
#ifndef MCDC_PRIMARY_KEY_H
#define MCDC_PRIMARY_KEY_H

#include "inbound/target/column_mapping.h"

/*
 * Chooses and saves the key_type of "target", which must be NULL, from "id_types",
 * the types of its first _id values.  It determines the text form of every key.
 */
extern void mcdc_set_key_type(McdcTarget *target, McdcBsonTypeSet id_types);

/*
 * Replaces the unique key index of "target", if it has one, with a non-unique index.
 * This is necessary when several shards have a document with the same _id.
 */
extern void mcdc_drop_key_uniqueness(McdcTarget *target);

/*
 * Builds the key index of "target" if its primary key is pending and it has no such
 * index.  Does not block readers.
 */
extern void mcdc_build_key_index(McdcTarget *target);

/*
 * Calls mcdc_build_key_index() for "target".  If the table can then be locked without
 * waiting, makes that index the primary key and clears primary_key_pending.
 */
extern void mcdc_try_add_primary_key(McdcTarget *target);

/*
 * Returns true if the primary key of "target" is pending, and a publication makes
 * updates and deletes fail until it exists.
 */
extern bool mcdc_publication_needs_key(const McdcTarget *target);

#endif /* MCDC_PRIMARY_KEY_H */
