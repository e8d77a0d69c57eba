/*
 * option_notices.c
 *		Determines which options have no effect, given the values of the others.
 */
#include "postgres.h"

#include "base/option_notices.h"

#define NO_STREAM_DETAIL                                                               \
	"With scan_startup_mode 'snapshot', the change stream is not read."
#define NO_SNAPSHOT_DETAIL                                                             \
	"The sync has no initial snapshot, so only a resync uses this option."
#define PIPELINE_SNAPSHOT_DETAIL                                                       \
	"With initial_snapshotting_pipeline, the initial snapshot is a single aggregation, so only a resync uses this option."

void
mcdc_report_unneeded_options(const McdcOptions *options, McdcOptionContext context)
{
	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
	{
		const char *scope = mcdc_get_option_scope(option);
		const char *reason = NULL;

		if (strcmp(scope, "flink") == 0)
			reason = mcdc_get_option_description(option);
		else if (context == MCDC_ON_TABLE && strcmp(scope, "inference") == 0)
			reason =
				"This table's columns are declared: a dotted column name is a path, and a text column reads any value.";
		if (reason != NULL && mcdc_option_is_set(options, option))
			ereport(NOTICE,
					errmsg("option \"%s\" is not needed", mcdc_get_option_name(option)),
					errdetail_internal("%s", reason));
	}
}

/* Returns why "option" has no effect on a foreign table with "options", or NULL. */
static const char *
explain_ineffective_table_option(const McdcOptions *options, McdcOption option)
{
	if (strncmp(mcdc_get_option_name(option), "sink_", strlen("sink_")) == 0 &&
		(mcdc_option_is_set(options, MCDC_OPT_PIPELINE) ||
		 !mcdc_get_option_bool(options, MCDC_OPT_UPDATABLE)))
		return "A table with a pipeline, or with updatable 'false', is read-only.";

	switch (option)
	{
		case MCDC_OPT_CACHE_EXPIRE_AFTER_ACCESS:
		case MCDC_OPT_CACHE_EXPIRE_AFTER_WRITE:
		case MCDC_OPT_CACHE_MAX_ROWS:
		case MCDC_OPT_CACHE_MISSING_KEY:
			if (!mcdc_option_equals(options, MCDC_OPT_LOOKUP_CACHE, "partial"))
				return "Only a table with lookup_cache 'partial' uses this option.";
			return NULL;
		case MCDC_OPT_LOOKUP_RETRY_INTERVAL:
			if (mcdc_get_option_int(options, MCDC_OPT_LOOKUP_MAX_RETRIES) == 0)
				return "With lookup_max_retries '0', reads are not retried.";
			return NULL;
		case MCDC_OPT_SINK_RETRY_INTERVAL:
			if (mcdc_get_option_int(options, MCDC_OPT_SINK_MAX_RETRIES) == 0)
				return "With sink_max_retries '0', writes are not retried.";
			return NULL;
		default:
			return NULL;
	}
}

/* Returns why "option" has no effect on a synced table with "options", or NULL. */
static const char *
explain_ineffective_sync_option(const McdcOptions *options, McdcOption option)
{
	McdcStartupMode startup_mode =
		mcdc_get_option_keyword(options, MCDC_OPT_STARTUP_MODE);
	bool has_snapshot =
		startup_mode == MCDC_START_INITIAL || startup_mode == MCDC_START_SNAPSHOT;
	bool has_stream = startup_mode != MCDC_START_SNAPSHOT;
	bool is_changelog = mcdc_option_equals(options, MCDC_OPT_MODE, "changelog");
	bool has_pipeline = mcdc_option_is_set(options, MCDC_OPT_SNAPSHOT_PIPELINE);

	switch (option)
	{
		case MCDC_OPT_STARTUP_TIMESTAMP:
			if (startup_mode != MCDC_START_TIMESTAMP)
				return "Only scan_startup_mode 'timestamp' uses this option.";
			return NULL;
		case MCDC_OPT_ON_HISTORY_LOST:
			if (is_changelog || !has_snapshot)
				return "A changelog, or a sync without an initial snapshot, always stops when its position is no longer in the oplog.";
			return has_stream ? NULL : NO_STREAM_DETAIL;
		case MCDC_OPT_ON_DROP:
			if (mcdc_get_option_bool(options, MCDC_OPT_IGNORE_DELETE))
				return "With scan_ignore_delete_enabled, the rows of a dropped collection are always kept.";
			return has_stream ? NULL : NO_STREAM_DETAIL;
		case MCDC_OPT_FULL_CHANGELOG:
		case MCDC_OPT_POLL_MAX_BATCH_SIZE:
		case MCDC_OPT_POLL_AWAIT_TIME:
		case MCDC_OPT_HEARTBEAT_INTERVAL:
		case MCDC_OPT_READING_PARALLELISM:
			return has_stream ? NULL : NO_STREAM_DETAIL;
		case MCDC_OPT_EXISTING_ROWS:
			return has_snapshot ?
					   NULL :
					   "Without an initial snapshot, existing rows are always kept.";
		case MCDC_OPT_SNAPSHOT_PIPELINE:
			return has_snapshot ? NULL : "The sync has no initial snapshot.";
		case MCDC_OPT_SNAPSHOT_MAX_THREADS:
			if (is_changelog)
				return "A changelog is written by a single process, which assigns its sequence numbers.";
			return has_snapshot ? NULL : NO_SNAPSHOT_DETAIL;
		case MCDC_OPT_INCREMENTAL_SNAPSHOT:
			return !has_snapshot ? NO_SNAPSHOT_DETAIL :
				   has_pipeline	 ? PIPELINE_SNAPSHOT_DETAIL :
								   NULL;
		case MCDC_OPT_CHUNK_SIZE_MB:
		case MCDC_OPT_CHUNK_SAMPLES:
			if (!mcdc_get_option_bool(options, MCDC_OPT_INCREMENTAL_SNAPSHOT))
				return "With scan_incremental_snapshot_enabled 'false', a snapshot has a single chunk.";
			return explain_ineffective_sync_option(options,
												   MCDC_OPT_INCREMENTAL_SNAPSHOT);
		case MCDC_OPT_CURSOR_NO_TIMEOUT:
			return has_pipeline ? PIPELINE_SNAPSHOT_DETAIL : NULL;
		default:
			return NULL;
	}
}

/* Sends a notice unless "reason" is NULL, and returns whether it sent one. */
static bool
report_ineffective_option(McdcOption option, const char *reason)
{
	if (reason != NULL)
		ereport(
			NOTICE,
			errmsg("option \"%s\" has no effect here", mcdc_get_option_name(option)),
			errdetail_internal("%s", reason));
	return reason != NULL;
}

void
mcdc_report_ineffective_table_options(const McdcOptions *specified,
									  const McdcOptions *effective)
{
	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
		if (mcdc_option_is_set(specified, option))
			(void) report_ineffective_option(
				option, explain_ineffective_table_option(effective, option));
}

void
mcdc_report_ineffective_sync_options(List *table_options)
{
	ListCell *cell;

	for (McdcOption option = 0; option < MCDC_NUM_OPTIONS; option++)
		foreach(cell, table_options)
			if (mcdc_option_is_set(lfirst(cell), option) &&
				report_ineffective_option(
					option, explain_ineffective_sync_option(lfirst(cell), option)))
				break;
}
