/*
 * stored_id.h
 *		Derives the _id of a document from its stored row.
 */
#ifndef MCDC_STORED_ID_H
#define MCDC_STORED_ID_H

#include "fmgr.h"

#include "inbound/target/column_mapping.h"

/*
 * Returns the collection of the row of "target" with "key", and sets *id to its _id.
 * Returns NULL if the key does not determine them, as for a long _id that is stored as
 * a hash.
 */
extern McdcCapturedCollection *mcdc_identify_document(McdcTarget *target,
													  const Datum *key,
													  bson_value_t *id);

/* The catalog data that is needed to format the values of an _id column. */
typedef struct McdcIdFormatter
{
	FmgrInfo output_function;
	bool is_varlena;
} McdcIdFormatter;

/* Initializes "formatter" for the _id column of "mapping". */
extern void mcdc_init_id_formatter(McdcIdFormatter *formatter,
								   const McdcColumnMapping *mapping);

/*
 * Returns the text that "formatter" gives for the column value "id" with "isnull".
 * Reads no table, so that an error context callback can call it.
 */
extern const char *mcdc_format_stored_id(McdcIdFormatter *formatter, Datum id,
										 bool isnull);

#endif /* MCDC_STORED_ID_H */
