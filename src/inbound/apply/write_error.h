/*
 * write_error.h
 *		The error context of a target writer.
 */
#ifndef MCDC_WRITE_ERROR_H
#define MCDC_WRITE_ERROR_H

#include "inbound/apply/relation_writer.h"
#include "inbound/target/stored_id.h"

typedef struct McdcWriteErrorContext
{
	ErrorContextCallback callback;

	/* Private to write_error.c */
	const char *table_name;
	const char *id_column_name;
	McdcIdFormatter id_formatter;
	List *const *relation_writers;
} McdcWriteErrorContext;

/*
 * Pushes "context" on error_context_stack, from which the caller pops it.  Messages
 * then name the target "relid", the index, constraint or trigger that is being
 * evaluated, and the row's _id.  "mapping" is the target's, and "*relation_writers" are
 * its open McdcRelationWriters, beginning with the root's.
 */
extern void mcdc_push_write_error_context(McdcWriteErrorContext *context, Oid relid,
										  const McdcColumnMapping *mapping,
										  List *const *relation_writers);

#endif /* MCDC_WRITE_ERROR_H */
