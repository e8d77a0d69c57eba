/*
 * transaction_groups.c
 *		Applies decoded PostgreSQL transactions in groups, each of which is atomic.
 *
 * A MongoDB commit is slow, so one is shared by many transactions.  A group that fails
 * has written nothing, and is applied again in a way that suits the failure.  Only a
 * single transaction that is too large is applied in parts.
 */
#include "postgres.h"

#include "outbound/transaction_groups.h"

/* The factor by which a group shrinks, and the successes after which it grows again. */
#define SPLIT_FACTOR 4
#define GROUPS_BEFORE_GROWTH 4

/* MongoDB reports a conflict where PostgreSQL would wait for a row lock. */
static const McdcRetryState initial_conflict_retry = {
	.max_retries = 8, .interval_ms = 2, .max_interval_ms = 250};

typedef struct GroupApplier
{
	McdcTransactionWriter *writer;
	McdcWalReader *reader;
	McdcApplyContext *context;
	int max_rows;
	int64 max_transactions; /* reduced after a failure */
	int64 groups_since_failure;
} GroupApplier;

/* How the current group is applied.  This persists across its attempts. */
typedef struct TransactionGroup
{
	bool atomic;
	List *staged_tables; /* McdcTableApplyStates that have had a duplicate key */
	bool staging_failed;
	bool is_too_large; /* its first transaction is, so no other may join it */
	McdcRetryState conflict_retry;
	int transient_error_count;
	int64 transaction_count; /* begun in the last attempt */
} TransactionGroup;

/*
 * Passes transactions to the sinks until the group is complete.  Returns false if it
 * has failed, or if a table needs a copy.
 */
static bool
fill_group(const GroupApplier *applier, TransactionGroup *group, bool began_atomic)
{
	const McdcPgoutputStats *stats = mcdc_get_apply_stats(applier->context);
	int64 max_change_count = stats->change_count + applier->max_rows;

	for (;;)
	{
		/* A large transaction is a group of its own, since it may have to overflow. */
		int64 large_transaction_bytes =
			mcdc_wal_reader_get_large_transaction_size(applier->reader);

		if (!mcdc_wal_reader_has_next_message(applier->reader) ||
			(group->transaction_count > 0 &&
			 (large_transaction_bytes > 0 || group->is_too_large ||
			  stats->change_count >= max_change_count ||
			  group->transaction_count >= applier->max_transactions ||
			  began_atomic != mcdc_writer_is_atomic(applier->writer))))
			return true;
		mcdc_writer_allow_overflow(applier->writer, ++group->transaction_count == 1 &&
														group->staged_tables == NIL);
		for (bool in_transaction = true; in_transaction;)
		{
			in_transaction = mcdc_apply_next_message(applier->context, began_atomic);
			if (stats->needs_copy || stats->lacks_toast_value ||
				mcdc_writer_get_failure(applier->writer) != MCDC_GROUP_NOT_FAILED)
				return false;
		}
	}
}

/* Makes one attempt, and returns whether the group has committed. */
static bool
try_group(const GroupApplier *applier, TransactionGroup *group)
{
	const McdcPgoutputStats *stats = mcdc_get_apply_stats(applier->context);
	bool is_atomic = mcdc_writer_begin(applier->writer, group->atomic);
	ListCell *cell;

	group->transaction_count = 0;
	foreach(cell, group->staged_tables)
		(void) mcdc_writer_stage_table(applier->writer, lfirst(cell), false);

	/* Values that were read from a table can be from later, unflushed commits. */
	return fill_group(applier, group, is_atomic) &&
		   mcdc_writer_commit(applier->writer,
							  stats->has_read_table ? mcdc_flush_wal() : stats->end_lsn,
							  stats->end_lsn);
}

/* Makes the next attempt a smaller group.  Returns false if there is none. */
static bool
split_group(GroupApplier *applier, const TransactionGroup *group)
{
	if (group->transaction_count <= 1)
		return false;
	applier->max_transactions = Max(group->transaction_count / SPLIT_FACTOR, 1);
	applier->groups_since_failure = 0;
	return true;
}

/* Returns the delay before the next attempt after a transient error, or -1. */
static int
choose_transient_error_delay(const GroupApplier *applier, TransactionGroup *group)
{
	const McdcTableApplyState *table = mcdc_writer_get_failed_table(applier->writer);
	const McdcRetryState *retry;

	if (table == NULL)
		return group->transient_error_count++ == 0 ? 0 : -1;
	retry = &mcdc_sink_get_write_target(table->sink)->retry;
	return group->transient_error_count++ < retry->max_retries ? retry->interval_ms :
																 -1;
}

/*
 * Adapts "group" to its failure.  Returns the delay before the next attempt, or -1 if
 * that cannot succeed.
 */
static int
plan_next_attempt(GroupApplier *applier, TransactionGroup *group)
{
	McdcTableApplyState *table = mcdc_writer_get_failed_table(applier->writer);

	switch (mcdc_writer_get_failure(applier->writer))
	{
		case MCDC_GROUP_TOO_LARGE:
			if (split_group(applier, group))
				return 0;
			group->is_too_large = true;
			group->atomic = group->staging_failed = group->staged_tables != NIL;
			group->staged_tables = NIL;
			return 0;
		case MCDC_GROUP_UNSUPPORTED:
			group->atomic = false;
			group->staged_tables = NIL;
			return 0;
		case MCDC_GROUP_CONFLICT:
			return split_group(applier, group) ?
					   0 :
					   mcdc_schedule_retry(&group->conflict_retry);
		case MCDC_GROUP_TRANSIENT_ERROR:
			return choose_transient_error_delay(applier, group);
		case MCDC_GROUP_DUPLICATE_KEY:
			if (table == NULL || group->staging_failed ||
				list_member_ptr(group->staged_tables, table))
				break;
			group->staged_tables = lappend(group->staged_tables, table);
			return 0;
		case MCDC_GROUP_NOT_FAILED:
			Assert(mcdc_get_apply_stats(applier->context)->lacks_toast_value);
			group->atomic = split_group(applier, group);
			group->staged_tables = NIL;
			return 0;
		case MCDC_GROUP_REJECTED:
			break;
	}

	/* Apply the transactions before the one that is rejected. */
	return split_group(applier, group) ? 0 : -1;
}

/* Applies the next group.  Returns false if a table needs a copy. */
static bool
apply_group(GroupApplier *applier)
{
	TransactionGroup group = {.atomic = mcdc_wal_reader_get_large_transaction_size(
											applier->reader) <= MCDC_MAX_ATOMIC_BYTES,
							  .conflict_retry = initial_conflict_retry};

	mcdc_set_apply_savepoint(applier->context);
	while (!try_group(applier, &group))
	{
		int delay_ms;

		if (mcdc_get_apply_stats(applier->context)->needs_copy)
		{
			mcdc_writer_roll_back(applier->writer);
			mcdc_roll_back_to_apply_savepoint(applier->context);
			return false;
		}
		delay_ms = plan_next_attempt(applier, &group);
		if (delay_ms < 0)
			mcdc_writer_raise_failure(applier->writer);
		mcdc_writer_roll_back(applier->writer);
		mcdc_roll_back_to_apply_savepoint(applier->context);
		mcdc_sleep_ms(delay_ms);
	}
	if (++applier->groups_since_failure % GROUPS_BEFORE_GROWTH == 0)
		applier->max_transactions = Min(applier->max_transactions * 2, PG_INT32_MAX);
	return true;
}

McdcPgoutputStats
mcdc_apply_transaction_groups(McdcTransactionWriter *writer, McdcWalReader *reader,
							  List *apply_states, int max_rows)
{
	GroupApplier applier = {.writer = writer,
							.reader = reader,
							.context = mcdc_begin_apply(reader, apply_states),
							.max_rows = max_rows,
							.max_transactions = PG_INT32_MAX};
	bool may_continue = !mcdc_get_apply_stats(applier.context)->needs_copy;

	while (may_continue && mcdc_wal_reader_has_next_message(reader))
		may_continue = apply_group(&applier);
	return mcdc_end_apply(applier.context);
}
