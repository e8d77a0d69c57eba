"""DDL on the source of an outbound sync leaves it writable and the collection equal to it."""

import pytest

from support import raises
from support.outbound import (
    ID_COLUMN,
    assert_tables_equal,
    pause_sync,
    resume_sync,
    start_sync,
    wait_for_sync,
)

CREATE_PARTITIONED_SOURCE = (
    "CREATE TABLE src (id integer NOT NULL, n integer) PARTITION BY RANGE (id);"
    "CREATE TABLE low PARTITION OF src FOR VALUES FROM (0) TO (10);"
)


@pytest.fixture
def target_table(pg):
    pg.create_foreign_table("dst", f"{ID_COLUMN}, n integer", primary_key="id")


def write_and_assert_equal(pg, key):
    pg.execute_sql("INSERT INTO src VALUES (%s, 0), (%s, 0)", key, key + 1)
    pg.execute_sql("UPDATE src SET n = n + 1; DELETE FROM src WHERE id = %s", key)
    assert_tables_equal(pg, "id, n")


@pytest.mark.parametrize("strategy", ["changelog_standard", "ignore_delete"])
def test_rows_moved_out_of_default_partition_are_kept(pg, target_table, strategy):
    pg.execute_sql(f"{CREATE_PARTITIONED_SOURCE} ALTER TABLE src ADD PRIMARY KEY (id)")
    pg.execute_sql(
        "CREATE TABLE default_partition PARTITION OF src DEFAULT;"
        "INSERT INTO src VALUES (11, 0), (12, 0)"
    )
    start_sync(pg, sink_delete_strategy=strategy)
    pg.execute_sql(
        "CREATE TABLE high (LIKE src INCLUDING ALL); UPDATE src SET n = 1;"
        "WITH moved AS (DELETE FROM default_partition RETURNING *)"
        " INSERT INTO high SELECT id, 2 FROM moved;"
        "ALTER TABLE src ATTACH PARTITION high FOR VALUES FROM (10) TO (20)"
    )
    assert_tables_equal(pg)


@pytest.mark.parametrize("paused", [False, True])
def test_new_partition_gets_replica_identity(pg, target_table, paused):
    pg.execute_sql(
        f"{CREATE_PARTITIONED_SOURCE} ALTER TABLE src ADD UNIQUE (id);"
        "ALTER TABLE low REPLICA IDENTITY FULL"
    )
    start_sync(pg)
    if paused:
        pause_sync(pg)
    pg.execute_sql("CREATE TABLE high PARTITION OF src FOR VALUES FROM (10) TO (20)")
    if paused:
        resume_sync(pg)
    write_and_assert_equal(pg, 11)


@pytest.mark.parametrize(
    "statement, expected_hint",
    [
        ("ALTER TABLE low REPLICA IDENTITY NOTHING", "REPLICA IDENTITY FULL"),
        ("DROP INDEX identity", "REPLICA IDENTITY FULL"),
        ("ALTER TABLE low SET UNLOGGED", "SET LOGGED"),
        ("CREATE UNLOGGED TABLE high PARTITION OF src DEFAULT", "SET LOGGED"),
    ],
)
def test_ddl_that_invalidates_partition_is_rejected(pg, target_table, statement, expected_hint):
    pg.execute_sql(f"{CREATE_PARTITIONED_SOURCE} ALTER TABLE src ADD PRIMARY KEY (id)")
    pg.execute_sql("CREATE UNIQUE INDEX identity ON low (id)")
    pg.execute_sql("ALTER TABLE low REPLICA IDENTITY USING INDEX identity")
    start_sync(pg)
    with raises(match=expected_hint):
        pg.execute_sql(statement)
    write_and_assert_equal(pg, 1)


def test_partition_that_was_unlogged_during_pause_causes_copy(pg, target_table):
    pg.execute_sql(f"{CREATE_PARTITIONED_SOURCE} ALTER TABLE src ADD PRIMARY KEY (id)")
    start_sync(pg)
    pause_sync(pg)
    pg.execute_sql("ALTER TABLE low SET UNLOGGED")
    pg.execute_sql("INSERT INTO src VALUES (1, 1)")
    pg.execute_sql("ALTER TABLE low SET LOGGED")
    resume_sync(pg)
    assert_tables_equal(pg)


def test_removed_table_is_unpublished_immediately(pg, target_table):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, n integer)")
    pg.execute_sql("CREATE TABLE second (LIKE src INCLUDING ALL); INSERT INTO second VALUES (1, 1)")
    pg.create_foreign_table("other", ID_COLUMN)
    start_sync(pg)
    start_sync(pg, "second", "other", "dst")
    pause_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.remove_table('dst', 'other')")
    pg.execute_sql("ALTER TABLE second DROP CONSTRAINT second_pkey; UPDATE second SET n = 2")
    resume_sync(pg)
    write_and_assert_equal(pg, 1)


def test_full_replica_identity_allows_only_stored_generated_columns(pg, target_table):
    pg.execute_sql(
        "CREATE TABLE src (id integer PRIMARY KEY, n integer,"
        " twice integer GENERATED ALWAYS AS (n * 2) STORED); ALTER TABLE src REPLICA IDENTITY FULL"
    )
    start_sync(pg)
    write_and_assert_equal(pg, 1)
    if pg.connection.server_version >= 180000:
        with raises(match="virtual"):
            pg.execute_sql("ALTER TABLE src ADD thrice integer GENERATED ALWAYS AS (n * 3) VIRTUAL")


@pytest.mark.parametrize(
    "source_type, target_type, exact_key, rounded_key",
    [
        ("bigint", "float8", str(2**60), str(2**60 + 1)),
        ("numeric", "numeric(5, 1)", "1.10", "1.12"),
        ("text", "varchar(2)", "a ", "a  "),
        ("text", "name", "a" * 63, "a" * 64),
    ],
    ids=["float8", "numeric", "varchar", "name"],
)
def test_lossy_key_cast_stops_sync(pg, mongo, source_type, target_type, exact_key, rounded_key):
    pg.execute_sql(f"CREATE TABLE src (id {source_type} PRIMARY KEY, n integer)")
    pg.create_foreign_table("dst", f"id {target_type} OPTIONS (field '_id'), n integer")
    pg.execute_sql("INSERT INTO src VALUES (%s, 1)", exact_key)
    start_sync(pg)
    pg.execute_sql("INSERT INTO src VALUES (%s, 2)", rounded_key)
    with raises("data_exception", "could map two keys to the same document"):
        wait_for_sync(pg)
    assert mongo.dst.distinct("n") == [1]
    pg.execute_sql("ALTER TABLE dst ALTER id TYPE text")
    wait_for_sync(pg)
    assert sorted(document["n"] for document in mongo.dst.find()) == [1, 2]


def test_alter_type_causes_copy_only_if_values_change(pg, mongo):
    pg.execute_sql(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE day AS (moods mood[], a integer);"
        "CREATE TABLE src (id integer PRIMARY KEY, d day); INSERT INTO src VALUES (1, '({sad},1)')"
    )
    pg.create_foreign_table("dst", f"{ID_COLUMN}, d day")
    start_sync(pg)
    mongo.dst.insert_one({"_id": "a copy would delete this"})
    pg.execute_sql("ALTER TYPE mood ADD VALUE 'glad'")
    wait_for_sync(pg)
    assert mongo.dst.count_documents({}) == 2

    pg.execute_sql("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    assert_tables_equal(pg)
    assert mongo.dst.find_one()["d"]["moods"] == ["blue"]
    pg.execute_sql("ALTER TYPE day RENAME ATTRIBUTE a TO b")
    assert_tables_equal(pg)
    assert mongo.dst.find_one()["d"]["b"] == 1


@pytest.mark.parametrize(
    "definition, source_type, kind",
    [
        ("CREATE DOMAIN checked AS text CHECK (VALUE <> '')", "checked[]", "domain"),
        (
            """CREATE TYPE mood AS ENUM ('ok');
            CREATE FUNCTION format_mood(mood) RETURNS text LANGUAGE sql AS 'SELECT current_user';
            CREATE CAST (mood AS text) WITH FUNCTION format_mood AS ASSIGNMENT""",
            "mood",
            "function",
        ),
    ],
    ids=["domain", "cast"],
)
def test_code_of_source_owner_never_runs_as_sync_owner(pg, definition, source_type, kind):
    owner = f"owner_{pg.database}"
    pg.execute_sql(
        f"CREATE ROLE {owner}; GRANT CREATE ON SCHEMA public TO {owner}; SET ROLE {owner}"
    )
    pg.execute_sql(
        f"{definition}; CREATE TABLE other_role_table (_id integer PRIMARY KEY, v {source_type})"
    )
    pg.execute_sql("RESET ROLE")
    pg.create_foreign_table("sink", "_id integer, v text")
    with raises("insufficient_privilege", f"would run a {kind} of role"):
        pg.execute_sql("SELECT mongo_cdc.sync_table('other_role_table', 'sink')")
    pg.execute_sql(f"REASSIGN OWNED BY {owner} TO CURRENT_USER")
    pg.execute_sql("SELECT mongo_cdc.sync_table('other_role_table', 'sink')")


def test_worker_creates_new_decoder_after_each_restart(pg, target_table):
    """Regression test for a crash in pgoutput of older minor releases, such as 17.2."""
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, n integer)")
    start_sync(pg)
    rewrites = ["VACUUM FULL src", "CLUSTER src USING src_pkey", "REINDEX TABLE CONCURRENTLY src"]
    for key, statement in enumerate(rewrites * 3):
        pg.execute_sql(statement)
        resume_sync(pg)
        write_and_assert_equal(pg, 2 * key)


@pytest.mark.parametrize(
    "change", ["UPDATE src SET n = 3", "UPDATE src SET id = 3", "DELETE FROM src"]
)
def test_changes_under_different_replica_identity_cause_copy(pg, target_table, change):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, n integer NOT NULL UNIQUE)")
    pg.execute_sql("INSERT INTO src VALUES (1, 1)")
    start_sync(pg)
    pause_sync(pg)
    pg.execute_sql(f"ALTER TABLE src REPLICA IDENTITY USING INDEX src_n_key; {change}")
    pg.execute_sql("ALTER TABLE src REPLICA IDENTITY DEFAULT")
    resume_sync(pg)
    assert_tables_equal(pg)


@pytest.mark.parametrize("partitioned", [False, True])
def test_only_ddl_that_can_change_values_causes_copy(pg, mongo, target_table, partitioned):
    pg.execute_sql(
        CREATE_PARTITIONED_SOURCE if partitioned else "CREATE TABLE src (id integer, n integer)"
    )
    pg.execute_sql(
        "ALTER TABLE src ADD PRIMARY KEY (id), ADD m integer; INSERT INTO src VALUES (1, 1, 5)"
    )
    start_sync(pg)
    mongo.dst.insert_one({"_id": 99})
    for statement in (
        "ALTER TABLE src ALTER n SET DEFAULT 1, ALTER n SET NOT NULL, ALTER n SET STATISTICS 5",
        "GRANT SELECT (n) ON src TO PUBLIC",
        "VACUUM FULL src",
    ):
        pg.execute_sql(statement)
        wait_for_sync(pg)
        assert mongo.dst.count_documents({}) == 2

    swap_columns = "ALTER TABLE src RENAME n TO t; ALTER TABLE src RENAME m TO n;"
    swap_columns += "ALTER TABLE src RENAME t TO m;"
    for statement in (
        "ALTER TABLE src ALTER n TYPE integer USING n + 1",
        f"{swap_columns} UPDATE src SET n = 7; {swap_columns}",
        "ALTER TABLE src DROP n, ADD n integer DEFAULT 9",
    ):
        pause_sync(pg)
        pg.execute_sql(statement)
        resume_sync(pg)
        assert_tables_equal(pg, "id, n")


@pytest.mark.parametrize("resync_requested", [False, True])
def test_copy_keeps_deleted_rows_when_deletes_are_ignored(pg, target_table, resync_requested):
    pg.execute_sql(
        "CREATE TABLE src (id integer PRIMARY KEY, n integer); INSERT INTO src VALUES (1, 1)"
    )
    start_sync(pg, sink_delete_strategy="ignore_delete")
    pause_sync(pg)
    pg.execute_sql(
        "INSERT INTO src SELECT i, i FROM generate_series(2, 5) i; UPDATE src SET n = n + 10"
    )
    pg.execute_sql("UPDATE src SET id = id * 10 WHERE id > 3; INSERT INTO src VALUES (5, 0)")
    pg.execute_sql("DELETE FROM src WHERE id IN (1, 2, 50)")
    pg.execute_sql("ALTER TABLE src ALTER n TYPE integer USING -n")
    if resync_requested:
        pg.execute_sql("SELECT mongo_cdc.resync('dst')")
    resume_sync(pg)
    wait_for_sync(pg)
    deleted_rows = [(1, 1)] if resync_requested else [(1, 11), (2, 12), (50, 15)]
    assert pg.execute_sql("SELECT id, n FROM dst ORDER BY 1") == sorted(
        deleted_rows + [(3, -13), (5, 0), (40, -14)]
    )
