"""Syncs from local tables to MongoDB."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import raises, wait_until
from support.outbound import (
    ID_COLUMN,
    assert_tables_equal,
    connect_and_create_tables,
    create_tables,
    get_differences,
    get_slots,
    resume_sync,
    start_sync,
    wait_for_sync,
)
from support.writes import each_delete_strategy

TOASTED_TEXT = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 500) i)"


@pytest.fixture
def tables(pg):
    create_tables(pg)


@pytest.mark.on("replica_set", "standalone")
def test_initial_copy_is_followed_by_every_change_type(pg, mongo, tables):
    pg.execute_sql("INSERT INTO src VALUES (1, 1, 'a'), (2, 2, NULL)")
    start_sync(pg)
    assert list(mongo.dst.find()) == [{"_id": 1, "n": 1, "s": "a"}, {"_id": 2, "n": 2}]
    mongo.dst.update_one({"_id": 1}, {"$set": {"other": True}})
    pg.execute_sql("SET synchronous_commit = off")
    pg.execute_sql("INSERT INTO src VALUES (3, 3, 'c'); UPDATE src SET s = NULL WHERE id = 1")
    pg.execute_sql("DELETE FROM src WHERE id = 2; UPDATE src SET id = 4 WHERE id = 3")
    pg.execute_sql("BEGIN; DELETE FROM src; ROLLBACK")
    assert_tables_equal(pg)
    assert mongo.dst.find_one({"_id": 1}) == {"_id": 1, "n": 1, "s": None, "other": True}
    pg.execute_sql("INSERT INTO src VALUES (5); TRUNCATE src; INSERT INTO src VALUES (6)")
    assert_tables_equal(pg)
    status_query = "SELECT state, num_records_in > 0, wal_held IS NOT NULL FROM mongo_cdc.status"
    assert pg.execute_sql(status_query) == [("streaming", True, True)]
    assert pg.execute_sql("SELECT target::text, state FROM mongo_cdc.targets") == [
        ("dst", "streaming")
    ]


def test_changes_concurrent_with_initial_copy_are_applied_once(pg, mongo, tables):
    pg.execute_sql("CREATE TABLE first (id integer PRIMARY KEY)")
    pg.create_foreign_table("other", ID_COLUMN)
    start_sync(pg, "first", "other", "dst")
    with pg.open_session() as open_writer:
        open_writer.execute_sql("BEGIN; INSERT INTO src VALUES (1, 1)")
        pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst', 'dst')")
        wait_until(lambda: pg.execute_sql("SELECT FROM pg_locks WHERE NOT granted"))
        pg.execute_sql("INSERT INTO src VALUES (2, 1); UPDATE src SET n = 2")
        with mongo.dst.watch() as stream:
            open_writer.execute_sql("COMMIT")
            assert_tables_equal(pg)
            pg.execute_sql("DELETE FROM src WHERE id = 1")
            operation_types = [stream.next()["operationType"] for _ in range(3)]
    assert operation_types == ["insert", "insert", "delete"]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_unchanged_toast_values_survive_updates(pg, tables, identity):
    pg.execute_sql(f"ALTER TABLE src REPLICA IDENTITY {identity}, ALTER s SET STORAGE EXTERNAL")
    pg.execute_sql(f"INSERT INTO src SELECT i, 0, i || {TOASTED_TEXT} FROM generate_series(1, 2) i")
    start_sync(pg)
    pg.execute_sql("UPDATE src SET n = 1")
    assert_tables_equal(pg)
    pg.execute_sql("UPDATE src SET id = id + 10; UPDATE src SET id = id % 2 + 1")
    assert_tables_equal(pg)


def test_composite_key_casts_and_generated_columns_are_synced(pg, mongo):
    pg.execute_sql(
        "CREATE TYPE item AS (sku text, at timestamptz);"
        "CREATE TABLE src (k text, day date, m money, items item[], x float8, skipped integer,"
        " twice float8 GENERATED ALWAYS AS (x * 2) STORED, PRIMARY KEY (k, day))"
    )
    columns = "k text, day date, m numeric, items item[], x float8, twice float8"
    pg.create_foreign_table("dst", f"{columns}, _id text")
    row = "('$k', '2024-05-0%d', 1.5, '{\"(é,2024-05-01 12:00Z)\"}', 0.1::float8 + 0.2)"
    pg.execute_sql(f"INSERT INTO src VALUES {row % 1}")
    start_sync(pg)
    assert "foreign table public.dst are not synced: skipped" in "".join(pg.notices)
    pg.execute_sql(f"INSERT INTO src VALUES {row % 2}, {row % 3}; UPDATE src SET x = x + 1")
    pg.execute_sql("DELETE FROM src WHERE day = '2024-05-03'; UPDATE src SET day = day + 10")
    assert_tables_equal(pg, "day, k, m::numeric, items::text, x, twice")
    assert mongo.dst.index_information()["primary_key"]["unique"]
    assert get_differences(pg) == []


def test_extra_column_replaces_whole_document(pg, mongo):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, rest jsonb)")
    pg.create_foreign_table("dst", f"{ID_COLUMN}, rest jsonb OPTIONS (metadata 'extra')")
    pg.execute_sql("""INSERT INTO src VALUES (1, '{"a": 1, "b": 2}')""")
    start_sync(pg)
    pg.execute_sql("UPDATE src SET rest = rest - 'a'")
    assert_tables_equal(pg)
    assert (list(mongo.dst.find()), get_differences(pg)) == ([{"_id": 1, "b": 2}], [])


def test_partitioned_source_stays_equal_after_partition_ddl(pg):
    pg.execute_sql(
        "CREATE TABLE src (id integer PRIMARY KEY, n integer) PARTITION BY RANGE (id);"
        "CREATE TABLE low PARTITION OF src FOR VALUES FROM (0) TO (10);"
        "CREATE TABLE high PARTITION OF src FOR VALUES FROM (10) TO (20);"
        "CREATE TABLE late (n integer, id integer PRIMARY KEY); INSERT INTO late VALUES (5, 25);"
        "INSERT INTO src VALUES (1, 1), (11, 1)"
    )
    pg.create_foreign_table("dst", f"{ID_COLUMN}, n integer")
    start_sync(pg)
    for statement in (
        "INSERT INTO low VALUES (2, 2), (3, 3); UPDATE src SET id = 12 WHERE id = 1",
        "ALTER TABLE src ATTACH PARTITION late FOR VALUES FROM (20) TO (30)",
        "UPDATE src SET n = n + 1",
        "TRUNCATE high",
        "ALTER TABLE src DETACH PARTITION low",
        "INSERT INTO low VALUES (4, 4); TRUNCATE src; INSERT INTO src VALUES (13, 0)",
    ):
        pg.execute_sql(statement)
        assert_tables_equal(pg)


def test_column_ddl_is_applied_or_rejected(pg, tables):
    pg.execute_sql("INSERT INTO src VALUES (1, 1, 'a')")
    start_sync(pg)
    pg.execute_sql(
        "ALTER TABLE src ADD added integer DEFAULT 7; INSERT INTO src VALUES (2, 2, 'b', 8)"
    )
    assert_tables_equal(pg, "id, n, s")
    for statement in (
        "ALTER TABLE dst ADD added integer",
        "UPDATE src SET added = 9 WHERE id = 2",
        "ALTER TABLE src ALTER n TYPE integer USING n * 10",
        "ALTER TABLE dst DROP s; ALTER TABLE src DROP s; UPDATE src SET n = 0",
    ):
        pg.execute_sql(statement)
        assert_tables_equal(pg)
    for statement, expected_hint in (
        ("ALTER TABLE src RENAME n TO m", "rename the column in both"),
        ("ALTER TABLE src DROP n", "in foreign table public.dst first"),
        ("ALTER TABLE src DROP CONSTRAINT src_pkey", "ADD PRIMARY KEY"),
        ("ALTER TABLE dst OPTIONS (collection 'other')", "remove_table"),
    ):
        with raises(match=expected_hint):
            pg.execute_sql(statement)


@each_delete_strategy
def test_delete_strategy_determines_remaining_documents(pg, tables, strategy, expected_rows):
    start_sync(pg, sink_delete_strategy=strategy)
    pg.execute_sql(
        "INSERT INTO src (id, s) VALUES (1, 'a'), (2, 'b'), (3, 'c'); DELETE FROM src WHERE id = 1;"
        "UPDATE src SET s = NULL WHERE id = 2; UPDATE src SET id = 30 WHERE id = 3"
    )
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT id, s FROM dst ORDER BY 1") == expected_rows
    assert get_differences(pg) == []
    pg.execute_sql("TRUNCATE src")
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT count(*) FROM dst") == (
        len(expected_rows) if "IGNORE" in strategy else 0
    )


def test_rows_are_buffered_until_max_rows_or_flush_interval(pg, mongo, tables):
    start_sync(pg, sink_buffer_flush_max_rows=3, sink_buffer_flush_interval="1h")
    pg.execute_sql("INSERT INTO src VALUES (0)")
    wait_for_sync(pg)
    pg.execute_sql("INSERT INTO src SELECT generate_series(1, 3)")
    wait_until(lambda: mongo.dst.count_documents({}), equals=4)
    pg.execute_sql("INSERT INTO src VALUES (4)")
    pg.execute_sql(
        """SELECT mongo_cdc.alter_sync('dst', '{"sink_buffer_flush_interval": "10ms"}')"""
    )
    wait_until(lambda: mongo.dst.count_documents({}), equals=5)


@pytest.mark.parametrize("parallelism", [1, 3])
def test_random_writes_converge_despite_restarts(pg, tables, deployment, parallelism):
    generator, finished = random.Random(parallelism), threading.Event()
    statements = [
        "INSERT INTO src SELECT i, 0 FROM generate_series({a}, {a} + 80) i ON CONFLICT DO NOTHING",
        "UPDATE src SET n = n + 1, s = nullif(n % 2, 0) WHERE id BETWEEN {a} AND {a} + 80",
        "UPDATE src SET s = {a} || " + TOASTED_TEXT + " WHERE id = {b}",
        "UPDATE src SET id = {b} WHERE id = {a} AND NOT EXISTS (SELECT FROM src WHERE id = {b})",
        "DELETE FROM src WHERE id BETWEEN {a} AND {a} + 20",
    ]

    def write_randomly():
        with pg.open_session() as session:
            while not finished.wait(0.004):
                keys = {name: generator.randrange(200) for name in "ab"}
                session.execute_sql(generator.choice(statements).format(**keys))

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write_randomly)
        try:
            start_sync(pg, sink_parallelism=parallelism, sink_buffer_flush_interval="50ms")
            for fault in ("kill", "restart", "kill"):
                if fault == "kill":
                    pg.execute_sql("SELECT pg_terminate_backend(pid, 5000) FROM mongo_cdc.status")
                else:
                    deployment.wait_for_primary().stop()
                    deployment.start_stopped_nodes()
                wait_for_sync(pg)
                assert get_differences(pg) == []
        finally:
            finished.set()
        writer.result()
    assert_tables_equal(pg)


def test_invalid_row_stops_sync_until_corrected(pg, mongo, tables):
    mongo.create_collection("dst", validator={"n": {"$gte": 0}})
    start_sync(pg)
    pg.execute_sql("INSERT INTO src VALUES (1, 1), (2, -1), (3, 3)")
    with raises("check_violation", "_id 2"):
        wait_for_sync(pg)
    pg.execute_sql("UPDATE src SET n = 2 WHERE id = 2")
    wait_until(lambda: pg.fetch_value("SELECT state FROM mongo_cdc.status"), equals="streaming")
    assert_tables_equal(pg)


def test_verify_reports_differences_and_resync_repairs_them(pg, mongo, tables):
    pg.execute_sql("INSERT INTO src SELECT i, i FROM generate_series(1, 4) i")
    mongo.dst.insert_many([{"_id": 1, "n": 0}, {"_id": 9}])
    with raises("object_not_in_prerequisite_state", "existing_rows"):
        start_sync(pg)
    start_sync(pg, existing_rows="overwrite")
    assert_tables_equal(pg)

    mongo.dst.delete_one({"_id": 1})
    mongo.dst.update_one({"_id": 2}, {"$set": {"n": "two"}})
    mongo.dst.insert_one({"_id": "unknown"})
    assert get_differences(pg) == [("1", "missing"), ("2", "different"), ("unknown", "extra")]
    with mongo.dst.watch() as stream:
        pg.execute_sql("SELECT mongo_cdc.resync('dst')")
        assert_tables_equal(pg)
        mongo.dst.delete_one({"_id": 4})
        assert [stream.next()["documentKey"]["_id"] for _ in range(4)] == ["unknown", 1, 2, 4]
    assert len(get_slots(pg)) == 1


@pytest.mark.parametrize(
    "change, expected_hint",
    [
        ("ALTER TABLE src DROP CONSTRAINT src_pkey", "ADD PRIMARY KEY"),
        ("ALTER TABLE src REPLICA IDENTITY NOTHING", "REPLICA IDENTITY FULL"),
        ("ALTER TABLE src SET UNLOGGED", "SET LOGGED"),
        ("ALTER TABLE dst OPTIONS (primary_key 'n')", "ADD UNIQUE"),
        ("ALTER TABLE dst DROP id", "field '_id'"),
        ("ALTER TABLE dst ALTER n TYPE date", "source's type, or text"),
        ("ALTER TABLE dst OPTIONS (filter '{}')", "without the option"),
        ("ALTER TABLE dst OPTIONS (updatable 'false')", "updatable"),
        ("DROP TABLE src; CREATE VIEW src AS SELECT 1 AS id", "underlying tables"),
    ],
)
def test_invalid_table_is_rejected_with_hint(pg, tables, change, expected_hint):
    pg.execute_sql(change)
    with raises(match=expected_hint):
        start_sync(pg)


@pytest.mark.parametrize(
    "settings, expected_hint",
    [({"wal_level": "replica"}, "wal_level = logical"), ({"max_replication_slots": "0"}, "Raise")],
)
def test_invalid_server_setting_is_rejected_with_hint(
    new_postgres, deployment, mongo, settings, expected_hint
):
    pg = connect_and_create_tables(new_postgres(**settings), deployment, mongo)
    with raises(match=expected_hint):
        start_sync(pg)


def test_sync_has_only_privileges_of_its_owner(pg, mongo, tables):
    role = f"sync_owner_{pg.database}"
    pg.execute_sql(
        f"CREATE ROLE {role} LOGIN; GRANT USAGE ON FOREIGN SERVER mongo TO {role};"
        f"GRANT USAGE ON SCHEMA mongo_cdc TO {role};"
        f"GRANT EXECUTE ON ALL ROUTINES IN SCHEMA mongo_cdc TO {role};"
        f"CREATE USER MAPPING FOR {role} SERVER mongo OPTIONS (password_required 'false');"
        "ALTER TABLE src ENABLE ROW LEVEL SECURITY"
    )
    with pg.open_session(role) as owner_session:
        for expected_hint, fix_statement in (
            (f"ALTER ROLE {role} REPLICATION", None),
            (f"GRANT SELECT ON public.src TO {role}", None),
            ("BYPASSRLS", "ALTER TABLE src DISABLE ROW LEVEL SECURITY"),
            (f"GRANT INSERT, UPDATE, DELETE ON public.dst TO {role}", None),
        ):
            with raises("insufficient_privilege", expected_hint):
                start_sync(owner_session)
            pg.execute_sql(fix_statement or expected_hint)
        start_sync(owner_session)
        pg.execute_sql("ALTER TABLE src ENABLE ROW LEVEL SECURITY; INSERT INTO src VALUES (1)")
        with raises("insufficient_privilege", "BYPASSRLS"):
            wait_for_sync(owner_session)
    assert mongo.dst.count_documents({}) == 0


def test_replication_loop_is_rejected(pg, mongo, tables, deployment):
    mongo.create_collection("dst")
    mongo.create_collection("relay")
    pg.create_server("alias", uri=deployment.uri, default_database=mongo.name)
    pg.create_foreign_table("back", f"{ID_COLUMN}, n integer, s text", "alias", collection="dst")
    pg.create_foreign_table("relay", f"{ID_COLUMN}, n integer, s text")
    start_sync(pg)
    with raises("invalid_recursion", "replication loop"):
        start_sync(pg, "back", "src", "loop")
    with raises("duplicate_object", "already the target"):
        start_sync(pg, "src", "dst", "twice")

    pg.execute_sql("CREATE TABLE middle (LIKE src INCLUDING ALL)")
    start_sync(pg, "back", "middle")
    start_sync(pg, "relay", "src", "return_path")
    with raises("invalid_recursion", "replication loop"):
        pg.execute_sql("ALTER FOREIGN TABLE relay OPTIONS (collection 'dst')")
    with raises("invalid_recursion", "replication loop"):
        start_sync(pg, "middle", "relay")


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_catch_up_resumes_after_row_is_corrected(pg, mongo, tables):
    mongo.create_collection("dst", validator={"n": {"$gte": 0}})
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    pg.execute_sql("INSERT INTO src VALUES (1, -1)")
    with raises("check_violation"):
        pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    pg.execute_sql("UPDATE src SET n = 1")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    assert pg.execute_sql("TABLE dst") == [(1, 1, None)]


def test_copy_removes_documents_with_duplicate_keys(pg, mongo):
    pg.execute_sql(
        "CREATE TABLE src (id integer PRIMARY KEY, n integer); INSERT INTO src VALUES (1, 7)"
    )
    pg.create_foreign_table("dst", "id integer, n integer")
    mongo.dst.insert_many({"id": 1, "n": n} for n in range(3))
    start_sync(pg, existing_rows="overwrite")
    assert pg.execute_sql("TABLE dst") == [(1, 7)]
    mongo.dst.insert_one({"id": 1})
    assert get_differences(pg) == [("1", "extra")]


def test_wait_fails_in_transaction_that_blocks_copy(pg, tables):
    start_sync(pg)
    pg.execute_sql("BEGIN; INSERT INTO src VALUES (1)")
    with pg.open_session() as other:
        other.execute_sql("SELECT mongo_cdc.resync('dst')")
    with raises("object_not_in_prerequisite_state", "waiting for this transaction"):
        wait_for_sync(pg)
    pg.execute_sql("ROLLBACK")
    assert_tables_equal(pg)


def test_removing_last_table_clears_error_state(pg, mongo, tables):
    mongo.create_collection("dst", validator={"n": {"$gte": 0}})
    pg.execute_sql("INSERT INTO src VALUES (1, -1)")
    with raises("check_violation"):
        start_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.remove_table('dst', 'dst')")
    wait_until(lambda: pg.fetch_value("SELECT state FROM mongo_cdc.status"), equals="done")


@pytest.fixture
def sync_with_unique_index(pg, mongo, tables):
    mongo.dst.create_index("n", unique=True)
    pg.execute_sql("INSERT INTO src VALUES (1, 1), (2, 2)")
    start_sync(pg)


def test_recovery_from_configuration_error_preserves_change_order(pg, sync_with_unique_index):
    pg.execute_sql("DROP USER MAPPING FOR CURRENT_USER SERVER mongo")
    wait_until(lambda: pg.fetch_value("SELECT state FROM mongo_cdc.status"), equals="error")
    for key, n in ((1, 0), (2, 1), (1, 2)):
        pg.execute_sql("UPDATE src SET n = %s WHERE id = %s", n, key)
    pg.execute_sql("CREATE USER MAPPING FOR CURRENT_USER SERVER mongo")
    assert_tables_equal(pg)


@pytest.mark.parametrize("has_documents", [False, True])
def test_changed_server_uri_causes_copy_or_error(pg, mongo, tables, standalone, has_documents):
    other_collection = standalone.client[mongo.name].dst
    if has_documents:
        other_collection.insert_one({"_id": 9})
    start_sync(pg)
    pg.execute_sql("INSERT INTO src VALUES (1, 1)")
    wait_for_sync(pg)
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", standalone.uri)
    if has_documents:
        with raises("object_not_in_prerequisite_state", "is not the one.*resync"):
            wait_for_sync(pg)
        assert list(other_collection.find()) == [{"_id": 9}]
        pg.execute_sql("SELECT mongo_cdc.resync('dst')")
    wait_for_sync(pg)
    assert list(other_collection.find()) == [{"_id": 1, "n": 1}]


def test_document_with_ignored_delete_keeps_toast_values(pg, mongo):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, n integer, rest jsonb)")
    pg.execute_sql("ALTER TABLE src ALTER rest SET STORAGE EXTERNAL")
    pg.create_foreign_table("dst", f"{ID_COLUMN}, n integer, rest jsonb OPTIONS (metadata 'extra')")
    pg.execute_sql(f"INSERT INTO src VALUES (1, 1, jsonb_build_object('body', {TOASTED_TEXT}))")
    start_sync(pg, sink_delete_strategy="ignore_delete")
    original_document = mongo.dst.find_one()
    pg.execute_sql("UPDATE src SET n = 2; DELETE FROM src")
    wait_for_sync(pg)
    assert mongo.dst.find_one() == {**original_document, "n": 2}


@pytest.mark.parametrize("strategy", ["ignore_delete", "ignore_all"])
def test_toast_value_survives_update_of_document_column(pg, mongo, strategy):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, s text, doc jsonb)")
    pg.create_foreign_table("dst", f"{ID_COLUMN}, s text, doc jsonb OPTIONS (metadata 'document')")
    pg.execute_sql(f"""INSERT INTO src VALUES (1, {TOASTED_TEXT}, '{{"a": 1, "b": 1}}')""")
    start_sync(pg, sink_delete_strategy=strategy)
    toasted_value = pg.fetch_value("SELECT s FROM src")
    for statement, a in (
        ("""UPDATE src SET doc = '{"a": 2}'""", 2),
        ("SELECT mongo_cdc.resync('dst')", 2),
        ("""UPDATE src SET doc = '{"a": 3, "s": "overridden"}'; DELETE FROM src""", 3),
    ):
        pg.execute_sql(statement)
        wait_for_sync(pg)
        assert mongo.dst.find_one() == {"_id": 1, "a": a, "s": toasted_value}


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_toast_value_is_not_lost_after_key_update_and_delete(pg, tables, identity):
    pg.execute_sql(f"ALTER TABLE src REPLICA IDENTITY {identity}")
    start_sync(pg, sink_delete_strategy="ignore_delete")
    toasted_value = pg.fetch_value(f"SELECT {TOASTED_TEXT}")
    pg.execute_sql(
        "INSERT INTO src VALUES (1, 1, %s); UPDATE src SET id = 2; DELETE FROM src", toasted_value
    )
    if identity == "DEFAULT":
        with raises(match="unchanged TOAST value"):
            wait_for_sync(pg)
        assert pg.execute_sql("SELECT id, s FROM dst") == [(1, toasted_value)]
        pg.execute_sql("INSERT INTO src SELECT 2, n, s FROM dst")
        resume_sync(pg)
    wait_until(lambda: pg.execute_sql("SELECT id, s FROM dst"), equals=[(2, toasted_value)])


@pytest.mark.parametrize(
    "column_type, stored_value, source_value, different_value",
    [
        ("jsonb", {"a": [0.5]}, '{"a": [2]}', {"a": [-2]}),
        ("jsonb[]", [0.5, 1], "{2, 1}", [1, 2]),
        ("json", {"b": 1}, '{"a": 2, "b": 1}', {"a": 1, "b": 2}),
        ("numeric", 0.5, "1.50", -1.5),
        ("numeric[]", [0.5, 1e300], "{1.50, 1e300}", [1.5, 1e299]),
        ("pair", {"j": 0.5, "other": 1, "n": 1}, "(2,)", {"j": 2, "n": 1}),
        ("pair[]", [{"j": [0.5], "n": 0.5}], '{"([2],1.50)"}', [{"j": [3], "n": 1.5}]),
    ],
)
def test_verify_ignores_differences_that_writes_preserve(
    pg, mongo, column_type, stored_value, source_value, different_value
):
    pg.execute_sql("CREATE TYPE pair AS (j jsonb, n numeric)")
    pg.execute_sql(f"CREATE TABLE src (id integer PRIMARY KEY, v {column_type})")
    pg.execute_sql("INSERT INTO src VALUES (1, %s)", source_value)
    pg.create_foreign_table("dst", f"{ID_COLUMN}, v {column_type}")
    mongo.dst.insert_one({"_id": 1, "v": stored_value})
    start_sync(pg, existing_rows="overwrite")
    assert get_differences(pg) == []
    mongo.dst.update_one({}, {"$set": {"v": different_value}})
    assert get_differences(pg) == [("1", "different")]


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_catch_up_copies_and_streams_in_serializable_session(pg, mongo, tables):
    pg.execute_sql("INSERT INTO src VALUES (1, 1)")
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    pg.execute_sql("SET default_transaction_isolation = serializable")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    pg.execute_sql("INSERT INTO src VALUES (2, 2)")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    assert pg.fetch_column("SELECT n FROM dst ORDER BY n") == [1, 2]
