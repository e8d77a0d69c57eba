"""Atomicity of deferred writes: the undo log, its recovery, and rewinds of a transaction."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest

from support import fail_point, raises, wait_until
from support.writes import begin_deferred_transaction, on_replica_set_and_standalone

SEED = int(os.environ.get("SEED") or 19)
ROW_COUNT = 50
COLLECTIONS = ("updated", "replaced", "upserted", "truncated")
FAULTS = ("validator", "duplicate key", "cancel", "lost connection", "kill")
ROLLBACK_WRITES = "CALL mongo_cdc.rollback_writes('mongo')"


def read_documents(mongo, names=("t",)):
    return {name: list(mongo[name].find().sort("_id")) for name in names}


def list_alerts(pg):
    return pg.execute_sql("SELECT problem, hint FROM mongo_cdc.alerts")


def get_undo_directory(pg):
    return Path(pg.fetch_value("SHOW data_directory")) / "pgsql_tmp_mongo_cdc_undo"


def create_table(pg, name="t", columns="_id integer, n integer", **options):
    defaults = {"sink_buffer_flush_max_rows": 7, "sink_retry_interval": "10ms"}
    pg.create_foreign_table(name, columns, **defaults | options)


@contextmanager
def suspend_commit(pg, proxy, marker):
    """Runs COMMIT until a message contains `marker`, and yields its future."""
    with ThreadPoolExecutor() as threads, proxy.delay_message(marker.encode()) as intercepted:
        commit = threads.submit(pg.execute_sql, "COMMIT")
        wait_until(lambda: intercepted.is_set() or commit.done())
        assert not commit.done(), commit.exception()
        yield commit


def terminate_backend(pg, pid):
    with pg.open_session() as other:
        assert other.fetch_value("SELECT pg_terminate_backend(%s, 60000)", pid)


def load_old_documents(mongo):
    for name in COLLECTIONS:
        mongo[name].delete_many({})
        mongo[name].insert_many(
            {"_id": i, "k": i, "n": i, "pad": f"old {name} {i}.", "a": {"c": [i]}}
            for i in range(1, ROW_COUNT + 1)
        )


def read_rows(pg):
    return [pg.execute_sql(f"TABLE {name} ORDER BY 1") for name in COLLECTIONS]


def run_mixed_writes(pg, deployment):
    begin_deferred_transaction(pg, deployment)
    rows = f"i, -i, 'new {{}} ' || i || '.' FROM generate_series({{}}, {ROW_COUNT + 20}) i"
    pg.execute_sql(
        "UPDATE updated SET n = -n, pad = 'new updated ' || _id || '.', nested = n,"
        " _id = CASE _id % 40 WHEN 0 THEN _id + 1000 ELSE _id END;"
        f"DELETE FROM replaced; INSERT INTO replaced SELECT {rows.format('replaced', 1)};"
        f"INSERT INTO upserted (k, n, pad) SELECT {rows.format('upserted', 1)};"
        "INSERT INTO upserted (k, n) SELECT i % 3 + 1, NULLIF(i, 4) FROM generate_series(1, 6) i;"
        f"TRUNCATE truncated; INSERT INTO truncated SELECT {rows.format('truncated', 1)}"
    )


@on_replica_set_and_standalone
def test_failed_mixed_transaction_is_wholly_old_or_new(new_postgres, mongo, deployment, proxy):
    generator = random.Random(SEED)
    pg = new_postgres().connect()
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    pg.create_server("mongo", uri=proxy.uri, default_database=mongo.name)
    is_standalone = "replicaSet" not in deployment.uri
    load_old_documents(mongo)
    for name in COLLECTIONS:
        columns = "n integer, pad text, nested integer OPTIONS (field 'a.b')"
        if name == "upserted":
            mongo[name].create_index("k", unique=True)
            create_table(pg, name, f"k integer, {columns}", primary_key="k", sink_max_retries=0)
        else:
            create_table(pg, name, f"_id integer, {columns}", sink_max_retries=0)
    mongo.create_collection("first")
    names = ("first", *COLLECTIONS)
    run_mixed_writes(pg, deployment)
    pg.execute_sql("COMMIT")
    new_rows = read_rows(pg)
    assert "old" not in str(new_rows)
    load_old_documents(mongo)

    for fault in FAULTS * max(int(os.environ.get("FAULTS") or 0) // 25, 2):
        name, key = generator.choice(COLLECTIONS), generator.randint(4, ROW_COUNT - 1)
        print(f"seed {SEED}: {fault} at row {key} of {name}")
        if fault == "validator":
            mongo.command("collMod", name, validator={"n": {"$ne": -key}})
        elif fault == "duplicate key":
            mongo[name].create_index("n", unique=True, partialFilterExpression={"n": -key})
        pid = pg.fetch_value("SELECT pg_backend_pid()")
        run_mixed_writes(pg, deployment)
        if fault == "duplicate key":
            pg.execute_sql(f"INSERT INTO {name} VALUES (5000, {-key}, 'duplicate')")
        old_documents = read_documents(mongo, names)

        if fault in ("validator", "duplicate key"):
            with raises("check_violation" if fault == "validator" else "unique_violation"):
                pg.execute_sql("COMMIT")
            mongo.command("collMod", name, validator={})
            if fault == "duplicate key":
                mongo[name].drop_index("n_1")
        else:
            # Only a replica set can reject a write that arrives after its undo.
            marker = f"{'old' if is_standalone else 'new'} {name} {key}."
            with suspend_commit(pg, proxy, marker) as commit:
                if fault == "cancel":
                    pg.connection.cancel()
                elif fault == "lost connection":
                    proxy.close_connections()
                else:
                    pg.server.crash(pid)
                if commit.exception() is None:
                    assert (fault, read_rows(pg)) == ("lost connection", new_rows)
                    load_old_documents(mongo)
                    continue
                if fault == "kill":
                    assert list_alerts(pg) == [("interrupted commit", f"{ROLLBACK_WRITES};")]
                    pg.execute_sql(ROLLBACK_WRITES)
        assert read_documents(mongo, names) == old_documents
        assert (list_alerts(pg), [n for n in pg.notices if "WARNING" in n]) == ([], [])


@pytest.mark.on("large_cache_replica_set")
def test_transaction_of_20_megabytes_reads_its_own_writes(pg, mongo):
    mongo.create_collection("t")
    pg.create_foreign_table("t", "_id integer, pad text")
    with pg.transaction():
        pg.execute_sql("INSERT INTO t SELECT generate_series(1, 2100), repeat('x', 10000)")
        assert pg.fetch_value("SELECT count(*) FROM t") == 2100
        assert mongo.t.count_documents({}) == 0
    assert mongo.t.count_documents({}) == 2100


@pytest.mark.on("replica_set", "standalone", "sharded")
def test_failed_reload_above_transaction_limit_restores_deleted_documents(pg, mongo):
    mongo.t.insert_many({"_id": i, "pad": "x" * 50_000} for i in range(100))
    old_documents = read_documents(mongo)
    pg.create_foreign_table("t", "_id integer, pad text")
    with raises("unique_violation"):
        pg.execute_sql(
            "BEGIN; DELETE FROM t;"
            "INSERT INTO t SELECT i % 900, repeat('y', 50000) FROM generate_series(0, 900) i;"
            "COMMIT"
        )
    assert read_documents(mongo) == old_documents


@on_replica_set_and_standalone
@pytest.mark.parametrize("key", ["i", "'key ' || i"])
def test_undo_keeps_existing_documents_that_equal_inserted_ones(pg, mongo, deployment, key):
    create_table(pg, columns="_id text" if key != "i" else "_id integer")
    pg.execute_sql(f"INSERT INTO t SELECT {key} FROM generate_series(10, 30) i")
    old_documents = read_documents(mongo)
    begin_deferred_transaction(pg, deployment)
    with raises("unique_violation"):
        pg.execute_sql(f"INSERT INTO t SELECT {key} FROM generate_series(1, 30) i; COMMIT")
    assert read_documents(mongo) == old_documents


@on_replica_set_and_standalone
@pytest.mark.parametrize("statement", ["UPDATE t SET n = n + 1", "DELETE FROM t WHERE n = 0"])
def test_undo_keeps_changes_made_between_statement_and_commit(pg, mongo, deployment, statement):
    create_table(pg)
    mongo.t.insert_many({"_id": i, "n": 0} for i in range(20))
    begin_deferred_transaction(pg, deployment)
    pg.execute_sql(statement)
    mongo.t.update_one({"_id": 1}, {"$set": {"other": 1}})
    mongo.t.update_one({"_id": 10}, {"$inc": {"n": 1}})
    expected = read_documents(mongo)
    with raises("serialization_failure"):
        pg.execute_sql("COMMIT")
    assert read_documents(mongo) == expected


@on_replica_set_and_standalone
def test_undo_reverses_exchange_of_unique_values(pg, mongo, deployment):
    mongo.t.insert_many({"_id": i, "n": i} for i in range(1, 6))
    mongo.t.create_index("n", unique=True)
    create_table(pg, primary_key="_id")
    old_documents = read_documents(mongo)
    begin_deferred_transaction(pg, deployment)
    for rows in ("(1, 0)", "(2, 1)", "(1, 2)", "(5, 6), (4, 5), (3, 4)", "(9, 1)"):
        pg.execute_sql(f"INSERT INTO t VALUES {rows}")
    with raises("unique_violation"):
        pg.execute_sql("COMMIT")
    assert read_documents(mongo) == old_documents


@pytest.fixture
def pending_commit(pg, mongo, deployment, proxy):
    """A session of role "writer" whose transaction updates, deletes and inserts in `t`."""
    role = f"writer_{mongo.name}"
    mongo.t.insert_many({"_id": i, "n": 0} for i in range(1, 7))
    mongo.last.insert_one({"_id": 1, "pad": "last document"})
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    create_table(pg)
    create_table(pg, "last")
    pg.execute_sql(
        f"CREATE ROLE {role} LOGIN; GRANT ALL ON t, last TO {role};"
        f"CREATE USER MAPPING FOR {role} SERVER mongo OPTIONS (password_required 'false')"
    )
    with pg.open_session(role) as session:
        session.pid = session.fetch_value("SELECT pg_backend_pid()")
        session.execute_sql(
            "BEGIN; WITH d AS (DELETE FROM t WHERE _id > 4) UPDATE t SET n = 1 WHERE _id < 3;"
            "INSERT INTO t VALUES (7, 1), (8, 1); DELETE FROM last"
        )
        yield session


@pytest.mark.on("standalone")
def test_rollback_writes_keeps_documents_that_others_changed(pg, mongo, proxy, pending_commit):
    with suspend_commit(pending_commit, proxy, "last document"):
        # The log of a running transaction is neither reported nor undone.
        partial_documents = read_documents(mongo)
        pg.execute_sql(ROLLBACK_WRITES)
        assert (list_alerts(pg), read_documents(mongo)) == ([], partial_documents)
        terminate_backend(pg, pending_commit.pid)
    mongo.t.update_many({"_id": {"$in": [1, 7]}}, {"$set": {"other": 1}})
    mongo.t.replace_one({"_id": 5}, {"n": 5}, upsert=True)
    changed = {d["_id"]: d for d in mongo.t.find({"_id": {"$in": [1, 5, 7]}})}
    pg.execute_sql(ROLLBACK_WRITES)
    assert "were not undone" in pg.notices[-1]
    expected = {i: {"_id": i, "n": 0} for i in range(1, 7)} | changed
    assert {d["_id"]: d for d in mongo.t.find()} == expected
    assert list_alerts(pg) == []


@pytest.mark.on("standalone")
def test_only_writing_role_sees_and_recovers_undo_log(pg, mongo, proxy, pending_commit):
    with suspend_commit(pending_commit, proxy, "last document"):
        terminate_backend(pg, pending_commit.pid)
    role = f"other_{mongo.name}"
    pg.execute_sql(f"CREATE ROLE {role} LOGIN; GRANT USAGE ON FOREIGN SERVER mongo TO {role}")
    with pg.open_session(role) as other:
        assert list_alerts(other) == []
        with raises("insufficient_privilege", "another role"):
            other.execute_sql(ROLLBACK_WRITES)
    with raises("undefined_object"):
        pg.execute_sql("CALL mongo_cdc.rollback_writes('missing')")
    with pg.open_session(pending_commit.user) as writer:
        writer.execute_sql(list_alerts(writer)[0][1])
    assert list(mongo.t.find().sort("_id")) == [{"_id": i, "n": 0} for i in range(1, 7)]


@pytest.mark.on("standalone")
def test_interrupted_commit_blocks_writes_to_its_collections(pg, mongo, proxy, pending_commit):
    with suspend_commit(pending_commit, proxy, "last document"):
        terminate_backend(pg, pending_commit.pid)
    create_table(pg, "unrelated")
    pg.execute_sql("INSERT INTO unrelated VALUES (1, 1)")
    with raises("object_not_in_prerequisite_state", "rollback_writes"):
        pg.execute_sql("UPDATE t SET n = 1 WHERE _id < 3")
    pg.execute_sql(ROLLBACK_WRITES)
    pg.execute_sql("UPDATE t SET n = 1 WHERE _id < 3")
    assert mongo.t.distinct("_id", {"n": 1}) == [1, 2]


@pytest.mark.on("standalone")
def test_copy_of_undo_log_does_not_undo_commit(pg, mongo, proxy, pending_commit):
    directory = get_undo_directory(pg)
    with suspend_commit(pending_commit, proxy, "last document") as commit:
        (path,) = directory.glob(f"*_{pending_commit.pid}")
        copy = shutil.copy2(path, directory / "copy")
        os.chown(copy, path.stat().st_uid, path.stat().st_gid)
    assert commit.exception() is None
    copy.rename(path)
    committed_documents = read_documents(mongo)
    assert list_alerts(pg) == []
    pg.execute_sql(ROLLBACK_WRITES)
    assert read_documents(mongo) == committed_documents
    path.unlink()


@pytest.mark.on("standalone")
def test_undo_keeps_change_that_equals_unapplied_update(pg, mongo, deployment):
    create_table(pg)
    mongo.t.insert_many({"_id": i, "n": 0} for i in range(1, 6))
    mongo.command("collMod", "t", validator={"$nor": [{"_id": 3, "n": 1}]})
    with fail_point(deployment, mode={"skip": 1}, failCommands=["update"], errorCode=13):
        with raises("check_violation", "rollback_writes"):
            pg.execute_sql("UPDATE t SET n = 1")
    mongo.t.update_one({"_id": 5}, {"$set": {"n": 1}})
    pg.execute_sql(ROLLBACK_WRITES)
    assert mongo.t.distinct("_id", {"n": 1}) == [5]


@on_replica_set_and_standalone
def test_undo_restores_documents_that_predate_validator(pg, mongo, deployment):
    create_table(pg)
    mongo.t.insert_many({"_id": i, "n": -i} for i in range(5))
    mongo.command("collMod", "t", validator={"n": {"$gte": 0}})
    old_documents = read_documents(mongo)
    begin_deferred_transaction(pg, deployment)
    with raises("check_violation"):
        pg.execute_sql("DELETE FROM t; INSERT INTO t VALUES (1, 1), (2, -2); COMMIT")
    assert (read_documents(mongo), list_alerts(pg)) == (old_documents, [])


@pytest.mark.on("standalone")
def test_undo_log_is_encrypted_with_hash_key(pg, mongo, deployment):
    alter_mapping = "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS"
    pg.execute_sql("CREATE USER MAPPING IF NOT EXISTS FOR CURRENT_USER SERVER mongo")
    pg.execute_sql(f"{alter_mapping} (hash_key 'first')")
    create_table(pg, hash_fields="secret")
    mongo.t.insert_many({"_id": i, "n": 0, "secret": "clear value"} for i in range(1, 20))
    mongo.command("collMod", "t", validator={"$nor": [{"_id": 10, "n": 1}]})
    old_documents = read_documents(mongo)
    with fail_point(deployment, mode={"skip": 2}, failCommands=["update"], errorCode=13):
        with raises("check_violation", "rollback_writes"):
            pg.execute_sql("UPDATE t SET n = 1")
    database_id = pg.fetch_value("SELECT oid FROM pg_database WHERE datname = current_database()")
    (path,) = get_undo_directory(pg).glob(f"{database_id}_*")
    assert b"clear value" not in path.read_bytes()
    pg.execute_sql(f"{alter_mapping} (SET hash_key 'second')")
    with raises("object_not_in_prerequisite_state", "could not decrypt"):
        pg.execute_sql(ROLLBACK_WRITES)
    pg.execute_sql(f"{alter_mapping} (SET hash_key 'first')")
    pg.execute_sql(ROLLBACK_WRITES)
    assert read_documents(mongo) == old_documents


@pytest.mark.on("standalone")
def test_undo_log_survives_failed_undo(pg, mongo, deployment):
    create_table(pg, sink_max_retries=0)
    mongo.t.insert_one({"_id": 10})
    with fail_point(deployment, failCommands=["delete"], errorCode=13):
        with raises("unique_violation", "rollback_writes"):
            pg.execute_sql("INSERT INTO t SELECT generate_series(1, 10)")
        with raises("insufficient_privilege"):
            pg.execute_sql(ROLLBACK_WRITES)
    assert (len(list_alerts(pg)), mongo.t.count_documents({})) == (1, 10)
    pg.execute_sql("INSERT INTO t VALUES (11)")
    pg.execute_sql(ROLLBACK_WRITES)
    assert (list_alerts(pg), mongo.t.distinct("_id")) == ([], [10, 11])


@on_replica_set_and_standalone
@pytest.mark.parametrize("rows", ["(1)", "(1), (2)"])
def test_statement_timeout_bounds_autocommit_write(pg, mongo, deployment, rows):
    def count_blocked_commands():
        blocked = {"$or": [{"command.insert": "t"}, {"command.commitTransaction": 1}]}
        pipeline = [{"$currentOp": {}}, {"$match": {"active": True} | blocked}]
        return len(list(deployment.client.admin.aggregate(pipeline)))

    mongo.create_collection("t")
    create_table(pg)
    pg.execute_sql("TABLE t; SET statement_timeout = 500")
    uses_transaction = "replicaSet" in deployment.uri and rows != "(1)"
    commands = ["commitTransaction" if uses_transaction else "insert"]
    options = {"failCommands": commands, "blockConnection": True, "blockTimeMS": 1500}
    with fail_point(deployment, mode={"times": 1}, **options):
        with raises("query_canceled", "statement timeout"):
            pg.execute_sql(f"INSERT INTO t VALUES {rows}")
        wait_until(count_blocked_commands, equals=0)


LOOP_BODIES = {
    "rollback": """BEGIN INSERT INTO t VALUES (i, i); UPDATE t SET n = n + 1 WHERE _id = 0;
        DELETE FROM t WHERE _id = i - 1 AND i % 2 = 0;
        IF i % 2 = 0 THEN RAISE no_data_found; END IF;
        EXCEPTION WHEN no_data_found THEN END""",
    "duplicate key": """BEGIN INSERT INTO t VALUES (i - (i + 1) % 2, i);
        EXCEPTION WHEN unique_violation THEN UPDATE t SET n = n + 1 WHERE _id = 0; END""",
    "cursor": """OPEN portal FOR SELECT n FROM t WHERE _id = 0;
        IF i % 2 = 1 THEN INSERT INTO t VALUES (i, i); UPDATE t SET n = n + 1 WHERE _id = 0; END IF;
        FETCH portal INTO value; CLOSE portal; ASSERT value = i / 2""",
}


@pytest.mark.parametrize("body", LOOP_BODIES)
def test_loop_sends_linear_number_of_writes(pg, mongo, deployment, body):
    def count_inserts():
        return deployment.client.admin.command("serverStatus")["opcounters"]["insert"]

    mongo.t.insert_one({"_id": 0, "n": 0})
    pg.create_foreign_table("t", "_id integer, n integer")
    initial_count = count_inserts()
    with mongo.t.watch() as stream:
        pg.execute_sql(
            "DO $$ DECLARE value integer; portal refcursor; BEGIN"
            f" FOR i IN 1..160 LOOP {LOOP_BODIES[body]}; END LOOP; END $$"
        )
        assert count_inserts() - initial_count < 160 * 6
        assert "delete" not in {stream.next()["operationType"] for _ in range(160)}
    expected = [{"_id": 0, "n": 80}] + [{"_id": i, "n": i} for i in range(1, 160, 2)]
    assert read_documents(mongo)["t"] == expected


@pytest.fixture
def time_series(pg, mongo, deployment):
    if deployment.version < (7, 0):
        pytest.skip("MongoDB deletes single measurements from version 7.0")
    mongo.create_collection("t", timeseries={"timeField": "at", "metaField": "meta"})
    mongo.t.insert_many(
        {"at": datetime(2027, 1, 1, 0, i), "meta": {"sensor": i % 3, "a": 0}, "n": i}
        for i in range(9)
    )
    create_table(
        pg, columns="at timestamp, sensor integer OPTIONS (field 'meta.sensor'), n integer"
    )
    return lambda: pg.execute_sql("SELECT n, sensor FROM t ORDER BY n")


@on_replica_set_and_standalone
def test_update_of_time_series_changes_meta_field(pg, time_series):
    pg.execute_sql("UPDATE t SET sensor = sensor + 1")
    assert time_series() == [(i, i % 3 + 1) for i in range(9)]
    for change, message in {
        "n = n + 1": 'only the metaField "meta", not the field "n"',
        "sensor = 9 WHERE n = 0": "only all measurements",
        "sensor = n + 10": "the same new value",
        "sensor = 4 - sensor": "cannot exchange",
    }.items():
        with raises("feature_not_supported", message):
            pg.execute_sql(f"UPDATE t SET {change}")
    assert time_series() == [(i, i % 3 + 1) for i in range(9)]


@on_replica_set_and_standalone
@pytest.mark.parametrize(
    "statement", ["UPDATE t SET sensor = 0", "DELETE FROM t WHERE n > 3", "TRUNCATE t"]
)
def test_failed_writes_to_time_series_are_undone(pg, time_series, statement):
    old_rows = time_series()
    rows = "SELECT CASE WHEN i < 20 THEN now() END, 1, i FROM generate_series(1, 20) i"
    with raises(match="'at' must be present"):
        pg.execute_sql(f"{statement}; INSERT INTO t {rows}")
    assert (time_series(), list_alerts(pg), pg.notices) == (old_rows, [], [])


def test_failed_insert_into_capped_collection_is_undone(pg, mongo, deployment):
    mongo.create_collection("t", capped=True, size=4096)
    create_table(pg)
    with raises("unique_violation"):
        pg.execute_sql("INSERT INTO t SELECT i % 10 FROM generate_series(0, 10) i")
    if deployment.version < (6, 0):
        assert "cannot be undone" in pg.notices[-1]
    else:
        assert mongo.t.count_documents({}) == 0
