/*
 * attribute_mapping.h
 *		Maps the columns and the key of a local table to those of a foreign table.
 */
#ifndef MCDC_ATTRIBUTE_MAPPING_H
#define MCDC_ATTRIBUTE_MAPPING_H

#include "nodes/execnodes.h"

#include "sink/sink.h"

/* A column of the foreign table, and the source column with the same name. */
typedef struct McdcMappedAttribute
{
	const McdcColumn *target;
	bool is_key;
	Oid source_type; /* the base type, if the source column is a domain */
	int32 source_typmod;
	FmgrInfo input_function;
	Oid input_io_param;
	ExprState *cast; /* from source_type to the target's type; NULL if not needed */

	/* To check that the cast loses nothing; NULL if not needed or not possible. */
	ExprState *inverse_cast;
	FmgrInfo *equality_function; /* of source_type */
} McdcMappedAttribute;

typedef struct McdcAttributeMapping
{
	Oid source_relid;
	const char *source_name; /* qualified */
	List *tree_relids;		 /* OIDs of the source and of all its partitions */
	McdcForeignTable *target;
	List *key;		  /* McdcColumns of the foreign table */
	List *attributes; /* McdcMappedAttributes */

	/* From sink_delete_strategy; see sink.h */
	bool applies_deletes;
	bool uses_partial_updates;

	/* A "document" or "extra" column makes each row a whole document. */
	bool maps_whole_document;

	/* The key has "_id" and other fields, which can change within one document. */
	bool key_extends_id;

	/* If set, a lossy cast sets row_is_lossy instead of raising an error. */
	bool tolerates_loss;
	bool row_is_lossy;

	/* The column whose cast is being evaluated, for error messages */
	const McdcMappedAttribute *current_column;

	/* The current row of the foreign table.  Unmapped columns are always skipped. */
	McdcTuple row;
	uint8 *write_modes; /* row.write_modes, but writable */
	ExprContext *econtext;
} McdcAttributeMapping;

/*
 * Returns the mapping from table "source_relid" to foreign table "target_relid" under
 * the sync's "options", allocated in the current memory context.  Locks both tables.
 * Raises an error if they cannot be synced, for example if the WAL lacks the key.
 */
extern McdcAttributeMapping *mcdc_build_attribute_mapping(Oid source_relid,
														  Oid target_relid,
														  Jsonb *options);

/*
 * Raises an error unless the current user can read all source rows of "mapping" and
 * write its foreign table.  Logical decoding itself checks no privileges.
 */
extern void mcdc_check_mapping_privileges(const McdcAttributeMapping *mapping);

/*
 * Returns a non-transactional sink for the foreign table of "mapping" on "connection".
 * "handler" receives its writes, and may be NULL if there are none.  This queries
 * MongoDB only for the topology and the shard key.
 */
extern McdcSink *mcdc_create_mapping_sink(const McdcAttributeMapping *mapping,
										  McdcConnection *connection,
										  McdcWriteHandler *handler);

/*
 * Casts "value", of the source type of "column", and stores it in mapping->row.  The
 * result of the cast is allocated in the current memory context.  Raises an error if
 * the cast is lossy.
 */
extern void mcdc_store_source_value(McdcAttributeMapping *mapping,
									const McdcMappedAttribute *column, Datum value,
									bool isnull);

/* Stores "values" and "nulls", a row of the source query, in mapping->row. */
extern void mcdc_store_source_row(McdcAttributeMapping *mapping, const Datum *values,
								  const bool *nulls);

/*
 * Adds the source table, the key and any mapping->current_column to the context of an
 * error. "key_values" lists the texts of the key columns, in the order of
 * mapping->attributes.
 */
extern void mcdc_add_row_error_context(const McdcAttributeMapping *mapping,
									   List *key_values);

/*
 * Returns a SELECT of the mapped columns, in the order of mapping->attributes.  "relid"
 * is the source or one of its partitions.  The query ends with a WHERE clause.
 */
extern char *mcdc_build_source_query(const McdcAttributeMapping *mapping, Oid relid);

#endif /* MCDC_ATTRIBUTE_MAPPING_H */
