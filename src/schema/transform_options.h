/*
 * transform_options.h
 *		Resolves the options that mask fields or transform the values of columns.
 */
#ifndef MCDC_TRANSFORM_OPTIONS_H
#define MCDC_TRANSFORM_OPTIONS_H

#include "base/options.h"
#include "client/read/namespace.h"
#include "convert/column.h"
#include "convert/decode/field_mask.h"

/*
 * Returns the mask for exclude_fields and hash_fields in "options".  "selector" is as
 * for mcdc_get_field_list().  The key is that of the user mapping of "user_id" for
 * "server_id"; raises an error if it is needed and missing.
 */
extern McdcFieldMask mcdc_load_field_mask(const McdcOptions *options,
										  const McdcSelector *selector, Oid server_id,
										  Oid user_id);

/* Returns hash_key of the user mapping of "user_id" for "server", or NULL. */
extern const char *mcdc_get_hash_key(const ForeignServer *server, Oid user_id);

/* Returns the McdcPaths of hash_fields in "options", for "selector". */
extern List *mcdc_get_hashed_paths(const McdcOptions *options,
								   const McdcSelector *selector);

/*
 * Raises an error if hash_fields in "options", for "selector", overlaps a field of
 * "document_key", which has the dotted paths of a shard key as its field names.
 */
extern void mcdc_reject_hashed_shard_key(const McdcOptions *options,
										 const McdcSelector *selector,
										 McdcDoc document_key);

/* Returns the type for uuid_representation in "options"; MCDC_BSON_NONE for standard.
 */
extern McdcBsonType mcdc_get_legacy_uuid_type(const McdcOptions *options);

/*
 * Sets the transforms of "column" from "options", the column's own.  Raises an error if
 * one does not apply to the column.
 */
extern void mcdc_set_column_transforms(McdcColumn *column, const McdcOptions *options);

/* Sets the transforms that "column" inherits from "options", those of its table or
 * sync. */
extern void mcdc_inherit_column_transforms(McdcColumn *column,
										   const McdcOptions *options);

/*
 * Returns a description of the transforms that apply to "column", or "" if there are
 * none.  The signatures of synced tables include it, so it must not change.
 */
extern char *mcdc_describe_column_transforms(const McdcColumn *column);

#endif /* MCDC_TRANSFORM_OPTIONS_H */
