/*
 * import.h
 *		IMPORT FOREIGN SCHEMA.
 */
#ifndef MCDC_IMPORT_H
#define MCDC_IMPORT_H

#include "nodes/parsenodes.h"

/*
 * The ImportForeignSchema callback.  Returns a CREATE FOREIGN TABLE command, as a C
 * string, for each collection of server "server_id" that "statement" selects.
 */
extern List *mcdc_import_foreign_schema(ImportForeignSchemaStmt *statement,
										Oid server_id);

#endif /* MCDC_IMPORT_H */
