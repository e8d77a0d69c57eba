"""Transactional behavior of writes: rollback, concurrency, retries and unknown outcomes."""

from concurrent.futures import ThreadPoolExecutor

import psycopg2
import pytest

from support import fail_point, raises, wait_until
from support.writes import begin_deferred_transaction, on_replica_set_and_standalone

LARGE_INSERT = "INSERT INTO t SELECT i, 0, repeat('x', 360000) FROM generate_series(1, 120) i"
LARGE_DOCUMENTS = [{"_id": i, "n": 0, "other": "x" * 110_000} for i in range(400)]
SHUTDOWN_ERROR = {"code": 91, "errmsg": "shutting down"}


@pytest.fixture
def create_table(pg, mongo):
    mongo.create_collection("t")

    def create(**options):
        options.setdefault("sink_retry_interval", "10ms")
        pg.create_foreign_table("t", "_id integer, n integer, pad text", **options)

    return create


def get_ids(mongo):
    return sorted(mongo.t.distinct("_id"))


def fail_command(deployment, command, times=1, skip=None, **failure):
    mode = {"times": times} if skip is None else {"skip": skip}
    failure = failure or {"closeConnection": True}
    return fail_point(deployment, mode=mode, failCommands=[command], **failure)


def get_command_count(deployment, name):
    return deployment.client.admin.command("serverStatus")["metrics"]["commands"][name]["total"]


@on_replica_set_and_standalone
def test_rollback_and_failed_statement_discard_writes(pg, mongo, create_table):
    create_table(sink_buffer_flush_max_rows=1)
    pg.execute_sql("INSERT INTO t VALUES (1, 0), (2, 0)")
    for statement in ("INSERT INTO t VALUES (3)", "UPDATE t SET n = 1", "DELETE FROM t"):
        pg.execute_sql(f"BEGIN; {statement}; ROLLBACK")
    pg.execute_sql("BEGIN; TRUNCATE t; ROLLBACK")
    with raises("division_by_zero"):
        pg.execute_sql("INSERT INTO t SELECT i, 1 / (9 - i) FROM generate_series(5, 9) i")
    assert pg.execute_sql("SELECT _id, n FROM t") == [(1, 0), (2, 0)]


def test_transaction_reads_its_own_writes(pg, mongo, create_table):
    create_table()
    with pg.transaction():
        pg.execute_sql("INSERT INTO t VALUES (1, 0)")
        pg.execute_sql("UPDATE t SET n = n + 1")
        pg.execute_sql("UPDATE t SET n = n + 1")
        assert pg.fetch_value("SELECT n FROM t") == 2
        assert get_ids(mongo) == []
    assert mongo.t.find_one() == {"_id": 1, "n": 2}
    pg.execute_sql(
        "DO $$ BEGIN INSERT INTO t VALUES (2); ASSERT (SELECT count(*) FROM t) = 2; END $$"
    )


def test_open_cursor_is_unaffected_by_later_delete(pg, create_table):
    create_table(batch_size=2)
    with pg.transaction():
        pg.execute_sql("INSERT INTO t SELECT generate_series(1, 9)")
        assert pg.fetch_column("DECLARE c CURSOR FOR SELECT _id FROM t; FETCH c") == [1]
        pg.execute_sql("DELETE FROM t")
        assert pg.fetch_column("FETCH ALL c") == list(range(2, 10))


def test_insert_in_transaction_creates_missing_collection(pg, mongo):
    pg.create_foreign_table("t", "_id integer")
    with pg.transaction():
        pg.execute_sql("INSERT INTO t VALUES (1)")
        assert pg.fetch_column("TABLE t") == [1]
    assert get_ids(mongo) == [1]


@on_replica_set_and_standalone
def test_rollback_to_savepoint_discards_only_later_writes(pg, mongo, create_table):
    create_table()
    pg.execute_sql(
        "BEGIN; INSERT INTO t VALUES (1); SAVEPOINT a; SAVEPOINT b; INSERT INTO t VALUES (2);"
        "RELEASE b; INSERT INTO t VALUES (3); ROLLBACK TO a;"
        "SAVEPOINT c; INSERT INTO t VALUES (4); RELEASE c; RELEASE a;"
        f"SAVEPOINT d; {LARGE_INSERT}; ROLLBACK TO d; COMMIT"
    )
    assert get_ids(mongo) == [1, 4]


def test_exception_handler_catches_unique_violation(pg, mongo, create_table):
    create_table()
    pg.execute_sql("""DO $$ BEGIN FOR i IN 1..6 LOOP
            BEGIN INSERT INTO t VALUES (i / 2, 1);
            EXCEPTION WHEN unique_violation THEN UPDATE t SET n = n + 1 WHERE _id = i / 2; END;
        END LOOP; END $$""")
    assert pg.fetch_column("SELECT n FROM t ORDER BY _id") == [1, 2, 2, 1]


def test_conflict_after_savepoint_rollback_raises_serialization_failure(pg, mongo, create_table):
    create_table()
    mongo.t.insert_one({"_id": 1, "n": 0})
    pg.execute_sql("BEGIN; INSERT INTO t VALUES (2); UPDATE t SET n = n + 1 WHERE _id = 1")
    pg.execute_sql("SAVEPOINT s; INSERT INTO t VALUES (3); ROLLBACK TO s")
    mongo.t.update_one({}, {"$set": {"n": 10}})
    with raises("serialization_failure"):
        pg.execute_sql("COMMIT")
    assert list(mongo.t.find()) == [{"_id": 1, "n": 10}]


@on_replica_set_and_standalone
@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
def test_concurrent_increments_are_not_lost(pg, mongo, create_table, guarantee):
    create_table(sink_delivery_guarantee=guarantee)
    mongo.t.insert_one({"_id": 1, "n": 0})

    def run_increments(statement):
        success_count = 0
        with pg.open_session() as session:
            for _ in range(25):
                try:
                    session.execute_sql(statement)
                    success_count += 1
                except psycopg2.errors.SerializationFailure:
                    session.execute_sql("ROLLBACK")
        return success_count

    update = "UPDATE t SET n = n + 1"
    with ThreadPoolExecutor() as threads:
        success_count = sum(
            threads.map(run_increments, [update, update, f"BEGIN; {update}; COMMIT"])
        )
    assert mongo.t.find_one()["n"] == success_count >= 25


@pytest.mark.on("standalone")
@pytest.mark.parametrize(
    "statement, conflicts",
    [
        ("UPDATE t SET pad = 'updated' WHERE n = 0", True),
        ("DELETE FROM t WHERE n = 0", True),
        ("DELETE FROM t RETURNING n", True),
        ("UPDATE t SET _id = 2", True),
        ("UPDATE t SET pad = 'updated'", False),
    ],
)
def test_write_conflicts_only_if_fields_it_read_changed(
    pg, mongo, create_table, statement, conflicts
):
    create_table()
    mongo.t.insert_one({"_id": 1, "n": 0})
    pg.execute_sql(f"BEGIN; {statement}")
    mongo.t.update_one({}, {"$set": {"n": 1}})
    if conflicts:
        with raises("serialization_failure"):
            pg.execute_sql("COMMIT")
    else:
        pg.execute_sql("COMMIT")
    assert mongo.t.find_one({"_id": 1}) == {"_id": 1, "n": 1} | (
        {} if conflicts else {"pad": "updated"}
    )


def test_later_statement_sees_concurrent_commits(pg, mongo, create_table):
    create_table()
    pg.create_foreign_table("first", "_id integer")
    mongo.create_collection("first")
    with pg.transaction():
        pg.execute_sql("INSERT INTO first VALUES (1)")
        mongo.t.insert_one({"_id": 1, "n": 5})
        pg.execute_sql("UPDATE t SET n = n + 1")
    assert mongo.t.find_one()["n"] == 6


@pytest.mark.on("standalone")
def test_reading_deferred_writes_raises_error(pg, mongo, create_table):
    create_table()
    pg.create_foreign_table("other", "_id integer")
    mongo.other.insert_one({"_id": 1})
    with pg.transaction():
        pg.execute_sql(LARGE_INSERT)
        assert pg.fetch_column("TABLE other") == [1]
        assert get_ids(mongo) == []
        with raises("active_sql_transaction", "deferred until COMMIT"):
            pg.execute_sql("SAVEPOINT s; SELECT FROM t")
        pg.execute_sql("ROLLBACK TO s")
    assert len(get_ids(mongo)) == 120


def test_transaction_too_large_for_mongodb_is_deferred_to_commit(
    pg, mongo, create_table, deployment
):
    create_table()
    with fail_command(deployment, "insert", errorCode=257):
        pg.execute_sql("INSERT INTO t VALUES (1), (2)")
    assert get_ids(mongo) == [1, 2]


def test_capped_collection_writes_are_deferred_to_commit(pg, mongo):
    mongo.create_collection("t", capped=True, size=4096)
    pg.create_foreign_table("t", "_id integer")
    pg.execute_sql("BEGIN; INSERT INTO t VALUES (1); ROLLBACK; INSERT INTO t VALUES (2), (3)")
    assert get_ids(mongo) == [2, 3]


def test_update_of_huge_value_succeeds_with_precondition(pg, mongo, create_table):
    create_table()
    mongo.t.insert_one({"_id": 1, "pad": "x" * 9_000_000})
    pg.execute_sql("UPDATE t SET pad = pad || 'y'")
    assert pg.fetch_value("SELECT length(pad) FROM t") == 9_000_001


@pytest.mark.on("three_node_replica_set")
def test_commit_waits_for_majority(pg, mongo, create_table, deployment):
    create_table()
    first, second = (node for node in deployment.nodes if not node.is_primary())
    for rows in ("(1)", "(2), (3)"):
        with ThreadPoolExecutor() as threads:
            with fail_point(first, "rsSyncApplyStop"), fail_point(second, "rsSyncApplyStop"):
                with fail_point(first, "stopReplProducer"), fail_point(second, "stopReplProducer"):
                    commit = threads.submit(pg.execute_sql, f"INSERT INTO t VALUES {rows}")
                    wait_until(lambda: int(rows[1]) in get_ids(mongo))
                    with pytest.raises(TimeoutError):
                        commit.result(timeout=0.3)
            commit.result()


@on_replica_set_and_standalone
@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
@pytest.mark.parametrize("rows", [1, 5])
def test_lost_connections_are_retried(pg, mongo, create_table, deployment, guarantee, rows):
    create_table(
        sink_delivery_guarantee=guarantee, sink_max_retries=2, sink_buffer_flush_max_rows=2
    )
    for command, statement, total in (
        ("insert", f"INSERT INTO t SELECT generate_series(1, {rows}), 0", 0),
        ("update", "UPDATE t SET n = n + 1", rows),
        ("delete", "DELETE FROM t", None),
    ):
        with fail_command(deployment, command, times=2):
            pg.execute_sql(statement)
        assert pg.fetch_value("SELECT sum(n) FROM t") == total


def test_retries_respect_max_retries_and_interval(pg, mongo, create_table, deployment):
    create_table(sink_max_retries=1, sink_retry_interval="1h")
    with fail_command(deployment, "insert"), raises("query_canceled"):
        pg.execute_sql("SET LOCAL statement_timeout = 300; INSERT INTO t VALUES (1), (2)")
    pg.execute_sql("ALTER TABLE t OPTIONS (SET sink_retry_interval '1ms')")
    with fail_command(deployment, "insert", times=2), raises("connection_failure"):
        pg.execute_sql("INSERT INTO t VALUES (1), (2)")
    assert get_ids(mongo) == []


@on_replica_set_and_standalone
def test_write_with_lost_reply_is_not_applied_twice(pg, mongo, create_table, deployment):
    create_table(sink_delivery_guarantee="none")
    pg.create_foreign_table(
        "keyless", "n integer", sink_delivery_guarantee="none", sink_retry_interval=1
    )
    with fail_command(deployment, "insert", writeConcernError=SHUTDOWN_ERROR):
        pg.execute_sql("INSERT INTO keyless VALUES (1), (1)")
    assert mongo.keyless.count_documents({}) == 2

    mongo.t.insert_one({"_id": 2, "n": 0})
    with (
        fail_command(deployment, "insert", writeConcernError=SHUTDOWN_ERROR),
        raises("unique_violation"),
    ):
        pg.execute_sql("INSERT INTO t VALUES (1, 0), (2, 9)")
    with fail_command(deployment, "update", writeConcernError=SHUTDOWN_ERROR):
        if "replicaSet" in deployment.uri:
            pg.execute_sql("UPDATE t SET n = n + 1")
        else:
            with raises("transaction_resolution_unknown"):
                pg.execute_sql("UPDATE t SET n = n + 1")
    assert mongo.t.distinct("n") == [1]


@pytest.mark.parametrize(
    "failure",
    [{"closeConnection": True}, {"writeConcernError": SHUTDOWN_ERROR}, {"errorCode": 251}],
)
def test_commit_is_retried_after_transient_error(pg, mongo, create_table, deployment, failure):
    create_table()
    mongo.t.insert_many([{"_id": 1, "n": 0}, {"_id": 2, "n": 0}])
    with fail_command(deployment, "commitTransaction", **failure):
        pg.execute_sql("UPDATE t SET n = n + 1")
    assert mongo.t.distinct("n") == [1]


def test_unknown_commit_outcome_is_reported(pg, mongo, create_table, deployment):
    create_table(sink_max_retries=1)
    pg.execute_sql("CREATE TABLE local (n integer)")
    with fail_command(deployment, "commitTransaction", times=2, writeConcernError=SHUTDOWN_ERROR):
        with raises("transaction_resolution_unknown", "outcome of 2 more is unknown"):
            pg.execute_sql("INSERT INTO t VALUES (1), (2); INSERT INTO local VALUES (1)")
    assert pg.execute_sql("TABLE local") == []


@pytest.mark.on("standalone")
def test_batch_with_unknown_outcome_is_undone(pg, mongo, create_table, deployment):
    create_table(sink_max_retries=1, sink_buffer_flush_max_rows=2)
    with fail_command(deployment, "insert", skip=1, writeConcernError=SHUTDOWN_ERROR):
        with raises("connection_failure"):
            pg.execute_sql("INSERT INTO t SELECT generate_series(1, 5)")
    assert get_ids(mongo) == []


def test_transaction_is_replayed_after_mongodb_aborts_it(pg, mongo, create_table, deployment):
    create_table()
    with pg.transaction():
        pg.execute_sql("INSERT INTO t VALUES (1)")
        deployment.client.admin.command("killAllSessions", [])
        pg.execute_sql("INSERT INTO t VALUES (2)")
        deployment.client.admin.command("killAllSessions", [])
    assert get_ids(mongo) == [1, 2]


@on_replica_set_and_standalone
def test_guarantee_none_flushes_early_and_does_not_roll_back(pg, mongo, create_table):
    create_table(sink_delivery_guarantee="none", sink_buffer_flush_max_rows=2)
    pg.execute_sql("BEGIN; INSERT INTO t VALUES (0); ROLLBACK")
    with raises("division_by_zero"):
        pg.execute_sql("INSERT INTO t SELECT i, 1 / (6 - i) FROM generate_series(1, 6) i")
    assert {0, 1, 2} <= set(get_ids(mongo)) <= {0, 1, 2, 3, 4}


@pytest.mark.parametrize("options", [{}, {"primary_key": "_id"}])
def test_guarantee_none_flushes_after_interval(pg, mongo, create_table, options):
    create_table(sink_delivery_guarantee="none", sink_buffer_flush_interval="50ms", **options)
    slow_query = (
        "SELECT i, 0, pg_sleep(CASE i WHEN 1 THEN 0.1 ELSE 60 END) FROM generate_series(1, 2) i"
    )
    with pg.open_session() as writer, ThreadPoolExecutor() as threads:
        threads.submit(writer.execute_sql, f"INSERT INTO t {slow_query}")
        wait_until(lambda: get_ids(mongo), equals=[1])
        writer.connection.cancel()


def test_guarantee_none_writes_outside_open_transaction(pg, mongo, create_table):
    create_table()
    pg.create_foreign_table("audit", "n integer", sink_delivery_guarantee="none")
    pg.execute_sql("BEGIN; INSERT INTO t VALUES (1); INSERT INTO audit VALUES (1)")
    assert pg.fetch_column("SELECT _id FROM t") == [1]
    pg.execute_sql("ROLLBACK")
    assert (get_ids(mongo), mongo.audit.count_documents({})) == ([], 1)


@on_replica_set_and_standalone
def test_flush_size_and_parallelism_determine_commands_and_connections(
    pg, mongo, create_table, deployment, proxy
):
    pg.create_server("proxied", uri=proxy.uri, default_database=mongo.name)
    create_table(
        server="proxied",
        primary_key="_id",
        sink_delivery_guarantee="none",
        sink_buffer_flush_max_rows=10,
        sink_buffer_flush_interval="1h",
    )
    before = get_command_count(deployment, "update")
    pg.execute_sql("INSERT INTO t SELECT i, 0, '' FROM generate_series(1, 95) i")
    assert (get_command_count(deployment, "update") - before, proxy.connection_count) == (10, 1)
    pg.execute_sql("ALTER TABLE t OPTIONS (sink_parallelism '3')")
    pg.execute_sql("INSERT INTO t SELECT i % 100, i, '' FROM generate_series(1, 999) i")
    assert proxy.connection_count == 3
    assert pg.fetch_column("SELECT n FROM t ORDER BY 1") == list(range(900, 1000))


def test_writes_to_two_servers_commit_or_abort_together(pg, mongo, create_table, standalone):
    create_table()
    other = standalone.client[mongo.name].u
    other.insert_one({"_id": 1})
    pg.create_server("second", uri=standalone.uri, default_database=mongo.name)
    pg.create_foreign_table("u", "_id integer", "second")
    with raises("unique_violation"):
        pg.execute_sql("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)")
    assert get_ids(mongo) == []
    pg.execute_sql("INSERT INTO t VALUES (2); INSERT INTO u VALUES (2)")
    assert (get_ids(mongo), other.count_documents({})) == ([2], 2)


def test_local_commit_failure_prevents_mongodb_commit(pg, mongo, create_table):
    create_table()
    pg.execute_sql("CREATE TABLE local (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with raises("unique_violation"):
        pg.execute_sql("INSERT INTO t VALUES (1); INSERT INTO local VALUES (1), (1)")
    with raises("feature_not_supported", "PREPARE"):
        pg.execute_sql("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'x'")

    write_skew_sql = (
        "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO local SELECT count(*) + %s FROM local"
    )
    with pg.open_session() as other:
        other.execute_sql(write_skew_sql, 10)
        pg.execute_sql(write_skew_sql, 20)
        pg.execute_sql("INSERT INTO t VALUES (1)")
        other.execute_sql("COMMIT")
    with raises("serialization_failure"):
        pg.execute_sql("COMMIT")
    assert get_ids(mongo) == []


@pytest.mark.parametrize("upserts", [False, True])
@pytest.mark.parametrize(
    "command, failure",
    [
        ("update", {"closeConnection": True}),
        ("update", {"errorCode": 112}),
        ("commitTransaction", {"closeConnection": True}),
        ("commitTransaction", {"writeConcernError": SHUTDOWN_ERROR}),
        ("commitTransaction", {"errorCode": 251}),
    ],
)
def test_large_batches_are_applied_once_after_transient_errors(
    pg, mongo, create_table, deployment, upserts, command, failure
):
    create_table(primary_key="_id", sink_buffer_flush_max_rows=60)
    mongo.t.insert_many({"_id": i, "n": 0} for i in range(400))
    begin_deferred_transaction(pg, deployment)
    upsert = "INSERT INTO t SELECT _id, n + 1, '' FROM t"
    with fail_command(deployment, command, **failure):
        pg.execute_sql((upsert if upserts else "UPDATE t SET n = n + 1") + "; COMMIT")
    assert mongo.t.distinct("n") == [1]


@on_replica_set_and_standalone
@pytest.mark.parametrize("statement", [LARGE_INSERT, "UPDATE t SET n = n + 1"])
def test_failed_commit_undoes_writes_of_both_connections(pg, mongo, create_table, statement):
    create_table(sink_buffer_flush_max_rows=7)
    if statement != LARGE_INSERT:
        mongo.t.insert_many(LARGE_DOCUMENTS)
    pg.execute_sql(f"BEGIN; {statement}")
    mongo.t.replace_one({"_id": 30}, {"n": 5}, upsert=True)
    with raises("unique_violation" if statement == LARGE_INSERT else "serialization_failure"):
        pg.execute_sql("COMMIT")
    assert mongo.t.count_documents({"n": 0 if statement == LARGE_INSERT else 1}) == 0


@on_replica_set_and_standalone
@pytest.mark.parametrize(
    "kind, connections",
    [("missing", 2), ("plain", 2), ("indexed", 2), ("unique", 1), ("capped", 1), ("serial", 1)],
)
def test_large_commit_uses_two_connections_unless_order_matters(
    pg, mongo, proxy, kind, connections
):
    if kind != "missing":
        mongo.create_collection("t", **{"capped": True, "size": 2**26} if kind == "capped" else {})
    if kind in ("indexed", "unique"):
        mongo.t.create_index("other", unique=kind == "unique", sparse=True)
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    options = {"sink_parallelism": 1} if kind == "serial" else {}
    pg.create_foreign_table("t", "_id integer, n integer, pad text", **options)
    pg.execute_sql(LARGE_INSERT)
    assert (len(get_ids(mongo)), proxy.connection_count) == (120, 1 + connections)


def test_large_commit_preserves_order_of_keys_equal_under_collation(pg, mongo):
    mongo.create_collection("t", collation={"locale": "en", "strength": 2}).create_index("k")
    pg.create_foreign_table("t", "k text, n integer, pad text", primary_key="k")
    pg.execute_sql(
        "INSERT INTO t SELECT (ARRAY['k', 'K'])[i % 2 + 1] || i / 2, i, repeat('x', 220000)"
        " FROM generate_series(0, 199) i"
    )
    assert sorted(mongo.t.distinct("n")) == list(range(1, 200, 2))


@pytest.mark.parametrize("command", ["listCollections", "listIndexes"])
def test_large_commit_succeeds_after_metadata_command_fails(
    pg, mongo, create_table, deployment, command
):
    create_table()
    pg.execute_sql(f"BEGIN; {LARGE_INSERT}")
    with fail_command(deployment, command, times=2):
        pg.execute_sql("COMMIT")
    assert len(get_ids(mongo)) == 120


@pytest.mark.parametrize(
    "change", ["DROP SERVER mongo CASCADE", "ALTER SERVER mongo OPTIONS (SET uri '{}')"]
)
def test_large_commit_uses_original_server_after_ddl(pg, mongo, create_table, standalone, change):
    create_table()
    with pg.transaction():
        pg.execute_sql(LARGE_INSERT)
        pg.execute_sql(change.format(standalone.uri))
    assert len(get_ids(mongo)) == 120


def test_role_ddl_does_not_reorder_deferred_and_later_writes(pg, mongo, create_table, deployment):
    def count_open_transactions():
        return deployment.client.admin.command("serverStatus")["transactions"]["currentOpen"]

    create_table(primary_key="_id")
    before = count_open_transactions()
    with pg.transaction(), pg.open_session() as other:
        pg.execute_sql(LARGE_INSERT)
        other.execute_sql("CREATE ROLE temporary_role; DROP ROLE temporary_role")
        pg.execute_sql("INSERT INTO t VALUES (1, -1), (2, -2)")

        # If this session had a MongoDB transaction open, COMMIT would block on it for a minute.
        assert count_open_transactions() <= before
    assert mongo.t.find_one({"_id": 1})["n"] == -1


def test_large_commit_preserves_order_of_updates_to_one_key(pg, mongo, create_table):
    create_table(primary_key="_id", sink_buffer_flush_max_rows=7)
    pg.execute_sql(
        "INSERT INTO t SELECT i % 5, i, repeat('x', 150000) FROM generate_series(0, 299) i"
    )
    assert sorted(mongo.t.distinct("n")) == list(range(295, 300))


@on_replica_set_and_standalone
def test_first_attempt_of_retried_truncate_does_not_delete_later_rows(pg, mongo, deployment, proxy):
    def list_running_deletes():
        pipeline = [{"$currentOp": {}}, {"$match": {"command.delete": "refilled"}}]
        return list(deployment.client.admin.aggregate(pipeline))

    mongo.refilled.insert_one({"_id": 1})
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    options = {"sink_delivery_guarantee": "none", "sink_retry_interval": "10ms"}
    pg.create_foreign_table("refilled", "_id integer", **options)
    block_options = {"failCommands": ["delete"], "blockConnection": True, "blockTimeMS": 2000}
    with fail_point(deployment, mode={"times": 1}, **block_options), ThreadPoolExecutor() as pool:
        refill_future = pool.submit(
            pg.execute_sql, "TRUNCATE refilled; INSERT INTO refilled VALUES (2)"
        )
        wait_until(list_running_deletes)
        proxy.close_connections()
        refill_future.result()
        wait_until(list_running_deletes, equals=[])
    assert list(mongo.refilled.find()) == [{"_id": 2}]


@pytest.mark.parametrize("first_statement", ["FETCH ALL c", "INSERT INTO t VALUES (-1)"])
def test_cursor_failure_does_not_affect_other_statements(
    pg, deployment, mongo, create_table, first_statement
):
    create_table(batch_size=2)
    pg.execute_sql("INSERT INTO t SELECT generate_series(1, 9)")
    with pg.transaction():
        pg.execute_sql("DECLARE c CURSOR FOR TABLE t; FETCH c; SAVEPOINT s")
        with fail_point(deployment, mode={"times": 1}, failCommands=["getMore"], errorCode=43):
            if first_statement != "FETCH ALL c":
                pg.execute_sql(first_statement)
            with raises("connection_failure"):
                pg.execute_sql("FETCH ALL c")
        pg.execute_sql("ROLLBACK TO s; INSERT INTO t VALUES (0)")
    assert get_ids(mongo) == list(range(10))


@pytest.mark.parametrize(
    "options, error",
    [
        ({"pipeline": '[{"$addFields": {"n": {"$divide": [1, "$_id"]}}}]'}, "divide"),
        ({"pipeline": '[{"$indexStats": {}}]'}, "COMMIT first"),
        ({"filter": '{"$where": "sleep(1000) || true"}'}, "statement timeout"),
    ],
)
def test_transaction_continues_after_failed_read(pg, mongo, create_table, options, error):
    create_table()
    pg.create_foreign_table("failing", "n integer", collection="t", **options)
    with pg.transaction():
        pg.execute_sql("INSERT INTO t VALUES (0); SAVEPOINT s")
        pg.execute_sql(f"SET statement_timeout = {200 if 'filter' in options else 0}")
        with raises(match=error):
            pg.execute_sql("TABLE failing")
        assert pg.fetch_column("ROLLBACK TO s; SELECT _id FROM t") == [0]
    assert get_ids(mongo) == [0]


@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
def test_open_scan_of_view_is_unaffected_by_later_writes(pg, mongo, create_table, guarantee):
    create_table(sink_delivery_guarantee=guarantee)
    mongo.command("create", "v", viewOn="t", pipeline=[])
    pg.create_foreign_table("v", "_id integer", batch_size=2)
    with pg.transaction():
        pg.execute_sql(
            "INSERT INTO t SELECT generate_series(1, 9); DECLARE c CURSOR FOR TABLE v; FETCH c"
        )
        pg.execute_sql(
            "INSERT INTO t VALUES (10); SAVEPOINT s; INSERT INTO t VALUES (11); ROLLBACK TO s"
        )
        assert pg.fetch_column("FETCH ALL c") == list(range(2, 10))


@pytest.mark.parametrize("write", ["UPDATE t SET pad = 'taken'", "DELETE FROM t"])
@pytest.mark.parametrize(
    "query",
    ['{"$or": [{"n": 5}, {"job.state": "new"}]}', '{"$expr": {"$eq": ["$job.state", "new"]}}'],
)
def test_write_conflicts_if_document_leaves_table_filter(pg, mongo, create_table, write, query):
    create_table(filter=query)
    mongo.t.insert_one({"_id": 1, "job": {"state": "new"}})
    change = '{"update": "t", "updates": [{"q": {}, "u": {"$set": {"job.state": "done"}}}]}'
    with raises("serialization_failure"):
        pg.execute_sql(
            f"{write} WHERE mongo_cdc.command('mongo', %s, %s) ? 'ok'", mongo.name, change
        )
    assert list(mongo.t.find()) == [{"_id": 1, "job": {"state": "done"}}]


def test_delayed_scan_sees_only_writes_before_its_statement(pg, mongo, create_table):
    create_table()
    pg.execute_sql("""CREATE FUNCTION add(key integer) RETURNS integer LANGUAGE plpgsql AS
            $$ BEGIN INSERT INTO t VALUES (key); RETURN key; END $$""")
    with pg.transaction():
        pg.execute_sql("INSERT INTO t VALUES (1); DECLARE c CURSOR FOR SELECT _id FROM t")
        pg.execute_sql("INSERT INTO t VALUES (2)")
        assert pg.fetch_column("FETCH ALL c") == [1]
        counts = (
            "SELECT add(i), (SELECT count(*) FROM t WHERE _id <= i) FROM generate_series(3, 5) i"
        )
        assert pg.execute_sql(counts) == [(3, 2), (4, 2), (5, 2)]
        pg.execute_sql("""WITH a AS (INSERT INTO t VALUES (6) RETURNING _id)
            INSERT INTO t SELECT _id + 10 FROM a UNION ALL SELECT _id + 20 FROM t WHERE _id > 4
            ON CONFLICT DO NOTHING""")
    assert get_ids(mongo) == [1, 2, 3, 4, 5, 6, 16, 25]


def test_for_update_locks_only_returned_rows_until_commit(pg, mongo, create_table):
    create_table()
    documents = [{"_id": i, "n": 0, "other": i} for i in range(4)]
    mongo.t.insert_many(documents)
    with pg.open_session() as other, pg.transaction():
        assert pg.fetch_column("SELECT _id FROM t WHERE sqrt(_id) = 1 FOR UPDATE") == [1]
        assert other.fetch_column("SELECT _id FROM t WHERE _id = 2 FOR UPDATE") == [2]
        with raises("serialization_failure"):
            other.execute_sql("SELECT FROM t WHERE _id = 1 FOR UPDATE")
        pg.execute_sql("UPDATE t SET n = 1 WHERE _id = 1")
    documents[1]["n"] = 1
    assert list(mongo.t.find()) == documents


@pytest.mark.on("standalone")
def test_for_update_is_rejected_where_it_cannot_lock(pg, mongo, create_table):
    create_table()
    mongo.t.insert_one({"_id": 1})
    with raises("feature_not_supported", "without a MongoDB transaction"):
        pg.execute_sql("SELECT FROM t FOR UPDATE")
    with raises("feature_not_supported", "SKIP LOCKED"):
        pg.execute_sql("SELECT FROM t FOR UPDATE SKIP LOCKED")
    pg.execute_sql("ALTER TABLE t OPTIONS (sink_delivery_guarantee 'none')")
    with raises("feature_not_supported", "sink_delivery_guarantee"):
        pg.execute_sql("SELECT FROM t FOR UPDATE")
    assert list(mongo.t.find()) == [{"_id": 1}]
