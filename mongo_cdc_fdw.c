/*
 * mongo_cdc_fdw.c
 *		The module initializer, which calls the initializer of each subsystem.
 */
#include "postgres.h"

#include "fmgr.h"
#include "utils/guc.h"

#include "fdw/handler.h"
#include "outbound/wal/replication_slot.h"
#include "sync/launcher.h"
#include "sync/version.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	mcdc_init_version();
	mcdc_init_fdw();
	mcdc_init_launcher();
	mcdc_init_replication_slot_cleanup();
	MarkGUCPrefixReserved("mongo_cdc");
}
