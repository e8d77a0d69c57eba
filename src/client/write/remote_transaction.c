/*
 * remote_transaction.c
 *		Sends commitTransaction and abortTransaction.
 */
#include "postgres.h"

#include "client/write/remote_transaction.h"

void
mcdc_append_majority_write_concern(bson_t *command)
{
	BCON_APPEND(command, "writeConcern", "{", "w", "majority", "}");
}

/*
 * Returns a request for "command", which ends transaction "txn_number".  In a replica
 * set, any primary can end it.  In a sharded cluster, only the mongos that ran it can.
 */
static McdcCommandRequest
make_request(const McdcConnection *connection, int64 txn_number, bson_t *command)
{
	bool is_sharded = connection->topology.sharded;

	Assert(!is_sharded || connection->session.txn_number == txn_number);
	if (!is_sharded)
		BCON_APPEND(command, "txnNumber", BCON_INT64(txn_number), "autocommit",
					BCON_BOOL(false));
	return (McdcCommandRequest){.database = "admin",
								.command = bson_get_data(command),
								.to_primary = true,
								.in_transaction = is_sharded};
}

void
mcdc_send_remote_commit(McdcRemoteCommit *commit)
{
	bson_t *command = BCON_NEW("commitTransaction", BCON_INT32(1));
	McdcCommandRequest request;

	mcdc_append_majority_write_concern(command);
	request = make_request(commit->connection, commit->txn_number, command);
	mcdc_async_send(commit->command, &request);
	bson_destroy(command);
}

McdcRemoteError *
mcdc_wait_for_remote_commit(McdcRemoteCommit *commit, McdcRetryState *retry)
{
	for (;;)
	{
		McdcRemoteError *error = NULL;
		McdcDoc reply = mcdc_async_wait(commit->command, &error);
		McdcDoc concern_error =
			mcdc_doc_get_document(reply ? reply : error->reply, "writeConcernError");

		if (concern_error != NULL)
			error = mcdc_make_server_error(concern_error);
		else if (reply != NULL || error->code == MCDC_NO_SUCH_TRANSACTION ||
				 (!commit->in_doubt && !error->outcome_unknown &&
				  (error->unsent || !error->transient)))
		{
			commit->in_doubt = false;
			return error;
		}
		if (!commit->in_doubt)
			mcdc_pin_session(commit->connection);
		commit->in_doubt = true;
		if (!mcdc_async_prepare_retry(commit->command, error, retry))
			return error;
		mcdc_send_remote_commit(commit);
	}
}

void
mcdc_abort_remote_transaction(McdcConnection *connection, int64 txn_number)
{
	bson_t *command = BCON_NEW("abortTransaction", BCON_INT32(1));
	McdcCommandRequest request = make_request(connection, txn_number, command);

	mcdc_send_without_waiting(connection, &request);
	bson_destroy(command);
}
