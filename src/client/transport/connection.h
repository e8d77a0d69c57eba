/*
 * connection.h
 *		Connections to a foreign server on behalf of one role.
 */
#ifndef MCDC_CONNECTION_H
#define MCDC_CONNECTION_H

#include <float.h>

#include "foreign/foreign.h"

#include "base/options.h"
#include "client/transport/io_thread.h"

/* The type and version of the deployment; see mcdc_get_topology(). */
typedef struct McdcTopology
{
	int wire_version; /* 0 until it has been fetched */
	bool sharded;
	bool standalone;
} McdcTopology;

#define MCDC_WIRE_4_2 8
#define MCDC_WIRE_5_0 13
#define MCDC_WIRE_6_0 17
#define MCDC_WIRE_7_0 21
#define MCDC_WIRE_8_0 25
#define MCDC_WIRE_8_3 28

/*
 * The state of the connection's logical session.  While "in_transaction" is true,
 * requests that are flagged as transactional run in MongoDB transaction "txn_number",
 * and the first of them starts that transaction.
 */
typedef struct McdcSession
{
	int64 txn_number;
	bool in_transaction;
	bool transaction_started;
	bool transaction_failed; /* a request failed or was canceled, which may abort it */

	/* Set by mcdc_assign_session_id(). */
	McdcSessionId id;
	uint32 child_count; /* sessions whose ids derive from "id" */
} McdcSession;

/* The commands of one connection run one at a time, in the order they were sent. */
typedef struct McdcConnection
{
	NameData server_name;
	Oid server_id;
	Oid user_id;
	Oid mapping_id;
	McdcClientSettings settings;
	McdcSession session;
	McdcSessionId nonretryable_session; /* see mcdc_get_nonretryable_session() */
	McdcTopology topology;
	double round_trip_ms; /* the minimum observed; 0 before the first command */
	bool stale;			  /* a server, user mapping or role has been altered */

	/* Private to the client layer */
	McdcIoThread *io_thread;
	int reference_count;
	bool has_writes; /* in a write log, so later writes need this connection */
	int session_pin_count;
	struct McdcConnection *batch_connection; /* see mcdc_set_batch_connection() */
} McdcConnection;

/*
 * Returns the backend's cached connection to server "server_id" for role "user_id".  It
 * stays usable until the current memory context is reset.  This neither uses the
 * network nor checks USAGE, since the privileges on a foreign table suffice.
 */
extern McdcConnection *mcdc_get_connection(Oid server_id, Oid user_id);

/* Like mcdc_get_connection(), but returns a new connection that is not shared. */
extern McdcConnection *mcdc_open_connection(Oid server_id, Oid user_id);

/*
 * Returns a new connection with the address and credentials of "original", even if its
 * server has since been altered or dropped.
 */
extern McdcConnection *mcdc_clone_connection(const McdcConnection *original);

/* Keeps "connection" usable until the current memory context is reset. */
extern void mcdc_retain_connection(McdcConnection *connection);

/*
 * Keeps "batch_connection", which may be NULL, open for as long as "connection".
 * Releases the previous one.
 */
extern void mcdc_set_batch_connection(McdcConnection *connection,
									  McdcConnection *batch_connection);

/*
 * Makes the session of "connection" survive network failures and ALTER SERVER until the
 * current memory context is reset, as a transaction or a retryable write requires.
 */
extern void mcdc_pin_session(McdcConnection *connection);

/*
 * Returns a size or cost that suits the measured latency of "connection".  The result
 * grows linearly through "value_at_0_ms" and "value_at_20_ms", up to "max_value",
 * which is DBL_MAX for no limit.
 */
extern double mcdc_scale_by_latency(const McdcConnection *connection,
									double value_at_0_ms, double value_at_20_ms,
									double max_value);

/*
 * Returns the foreign server called "name".  Raises an error unless it uses this
 * wrapper and the current user has USAGE on it.
 */
extern ForeignServer *mcdc_lookup_server(const char *name);

/* Returns whether "server" uses this extension's foreign-data wrapper. */
extern bool mcdc_server_uses_wrapper(const ForeignServer *server);

/*
 * Returns the user mapping of "user_id" for "server", or raises an error with a hint.
 */
extern UserMapping *mcdc_get_user_mapping(const ForeignServer *server, Oid user_id);

/* Returns the parsed options of "server". */
extern McdcOptions *mcdc_get_server_options(const ForeignServer *server);

#endif /* MCDC_CONNECTION_H */
