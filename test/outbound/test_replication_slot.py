"""The replication slot and the publication of an outbound sync."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import fail_point, raises, wait_until
from support.outbound import (
    assert_tables_equal,
    connect_and_create_tables,
    create_tables,
    get_slots,
    pause_sync,
    resume_sync,
    start_sync,
    wait_for_sync,
)

BAD_VALUE = 2


@pytest.fixture
def tables(pg):
    create_tables(pg)


def test_spilled_transaction_is_applied(new_postgres, deployment, mongo):
    pg = connect_and_create_tables(
        new_postgres(logical_decoding_work_mem="64kB"), deployment, mongo
    )
    start_sync(pg)
    pg.execute_sql(
        "INSERT INTO src SELECT i, repeat(md5(i::text), 50) FROM generate_series(1, 6000) i"
    )
    assert_tables_equal(pg)
    pg.execute_sql("UPDATE src SET s = 'crashed' WHERE id < 500")
    pg.server.crash(pg.fetch_value("SELECT pid FROM mongo_cdc.status"))
    assert_tables_equal(pg)


def test_peek_cannot_discard_spilled_changes(new_postgres, deployment, mongo):
    server = new_postgres(logical_decoding_work_mem="64kB")
    pg = connect_and_create_tables(server, deployment, mongo)
    start_sync(pg)
    with pg.open_session() as writer, writer.transaction():
        writer.execute_sql("INSERT INTO src SELECT i, md5(i::text) FROM generate_series(1, 2000) i")
        wait_for_sync(pg)
        assert list(server.data.glob("pg_replslot/*/*.spill"))
        with raises("object_in_use"):
            get_slots(pg, "pg_logical_slot_peek_binary_changes(slot_name, NULL, 1)")
    assert_tables_equal(pg)


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_backend_releases_slot_after_success_and_error(pg, mongo, tables, deployment):
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    assert get_slots(pg, "active") == [False]
    pg.execute_sql("INSERT INTO src VALUES (1)")
    with fail_point(deployment, failCommands=["update"], errorCode=BAD_VALUE), raises():
        pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    assert get_slots(pg, "active") == [False]

    # Unlike a top-level error, one that is caught does not make the backend release a slot.
    with fail_point(deployment, failCommands=["find"], errorCode=BAD_VALUE):
        pg.execute_sql(
            "DO $$ BEGIN PERFORM mongo_cdc.verify('dst');"
            " EXCEPTION WHEN OTHERS THEN RAISE NOTICE 'verify failed'; END $$"
        )
    assert "verify failed" in pg.notices[-1] and get_slots(pg, "active") == [False]
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    assert pg.fetch_column("SELECT id FROM dst") == [1]


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_drop_sync_cancels_catch_up_that_holds_slot(pg, tables):
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    with pg.open_session() as runner, pg.open_session() as blocker, ThreadPoolExecutor() as threads:
        runner.execute_sql("CALL mongo_cdc.catch_up('dst')")
        blocker.execute_sql("BEGIN; LOCK TABLE src")
        catch_up = threads.submit(runner.execute_sql, "CALL mongo_cdc.catch_up('dst')")
        wait_until(lambda: pg.execute_sql("SELECT FROM pg_locks WHERE NOT granted"))
        assert get_slots(pg, "active") == [True]

        # drop_sync() queues behind the blocked transaction, and so precedes the next one.
        drop_sync = threads.submit(pg.execute_sql, "SELECT mongo_cdc.drop_sync('dst')")
        waiter_count = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        wait_until(lambda: blocker.fetch_value(waiter_count), equals=2)
        blocker.execute_sql("COMMIT")
        drop_sync.result()
        with raises("query_canceled"):
            catch_up.result()
    assert get_slots(pg) == []


def test_slot_does_not_advance_past_unacknowledged_writes(pg, mongo, tables, deployment):
    start_sync(pg, sink_max_retries=0)
    with fail_point(deployment, failCommands=["update"], closeConnection=True):
        pg.execute_sql("INSERT INTO src VALUES (1)")
        written_lsn = pg.fetch_value("SELECT pg_current_wal_lsn()")
        wait_until(lambda: pg.fetch_value("SELECT state FROM mongo_cdc.status"), equals="retrying")
        assert get_slots(pg, f"confirmed_flush_lsn < '{written_lsn}'") == [True]
    assert_tables_equal(pg)


@pytest.mark.parametrize("policy", ["resync", "stop"])
@pytest.mark.parametrize(
    "expression",
    [
        "pg_drop_replication_slot(slot_name)",
        "pg_replication_slot_advance(slot_name, pg_current_wal_lsn())",
        "(pg_drop_replication_slot(slot_name),"
        " pg_create_logical_replication_slot(slot_name, 'pgoutput'))",
    ],
    ids=["dropped", "advanced", "recreated"],
)
def test_lost_slot_is_handled_by_on_history_lost(pg, tables, policy, expression):
    pg.execute_sql("INSERT INTO src VALUES (1), (2)")
    start_sync(pg, on_history_lost=policy)
    pause_sync(pg)
    pg.execute_sql("DELETE FROM src WHERE id = 1")
    get_slots(pg, expression)
    resume_sync(pg)
    if policy == "stop":
        with raises("object_not_in_prerequisite_state", "lost its replication slot.*resync"):
            wait_for_sync(pg)
        pg.execute_sql("SELECT mongo_cdc.resync('dst')")
    assert_tables_equal(pg)


def test_invalidated_slot_is_recreated(new_postgres, deployment, mongo):
    pg = connect_and_create_tables(new_postgres(max_slot_wal_keep_size="1MB"), deployment, mongo)
    start_sync(pg)
    pause_sync(pg)
    for key in range(3):
        pg.execute_sql("INSERT INTO src VALUES (%s); SELECT pg_switch_wal()", key)
    pg.execute_sql("CHECKPOINT")
    assert get_slots(pg, "wal_status") == ["lost"]
    resume_sync(pg)
    assert_tables_equal(pg)


def test_altered_publication_is_repaired(pg, tables):
    start_sync(pg)
    name = pg.fetch_value("SELECT pubname FROM pg_publication")
    for key, statement in enumerate(
        [f"ALTER PUBLICATION {name} DROP TABLE src", f"DROP PUBLICATION {name}"]
    ):
        pg.execute_sql(f"{statement}; INSERT INTO src VALUES ({key})")
        assert_tables_equal(pg)
    assert len(get_slots(pg)) == 1


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize(
    "change, revert",
    [
        ("DROP TABLE src", "ADD TABLE src"),
        ("SET TABLE src WHERE (id < 0)", "SET TABLE src"),
        ("SET (publish = 'update')", "SET (publish = 'insert, update, delete, truncate')"),
    ],
    ids=["table", "row_filter", "actions"],
)
def test_reverted_publication_change_causes_copy(pg, tables, paused, change, revert):
    start_sync(pg)
    alter = "ALTER PUBLICATION " + pg.fetch_value("SELECT pubname FROM pg_publication")
    if paused:
        pause_sync(pg)
    pg.execute_sql(f"{alter} {change}; INSERT INTO src VALUES (1); {alter} {revert}")
    if paused:
        resume_sync(pg)
    assert_tables_equal(pg)


def test_publication_that_omits_deletes_stops_sync(pg, tables):
    pg.execute_sql("INSERT INTO src VALUES (1)")
    start_sync(pg)
    name = pg.fetch_value("SELECT pubname FROM pg_publication")
    pg.execute_sql(f"ALTER PUBLICATION {name} SET (publish = 'insert'); DELETE FROM src")
    with raises("duplicate_object", f"DROP PUBLICATION {name}"):
        wait_for_sync(pg)
    pg.execute_sql(f"DROP PUBLICATION {name}")
    assert_tables_equal(pg)


def test_idle_table_retains_no_wal(pg, tables):
    start_sync(pg)
    pg.execute_sql("CREATE TABLE busy AS SELECT generate_series(1, 10000)")
    written_lsn = pg.fetch_value("SELECT pg_current_wal_lsn()")
    wait_until(
        lambda: pg.execute_sql("CHECKPOINT") or get_slots(pg, f"restart_lsn >= '{written_lsn}'"),
        [True],
    )


@pytest.mark.parametrize("pg_server", ["postgres", "postgres_without_preload"], indirect=True)
@pytest.mark.parametrize(
    "statement",
    [
        "SELECT mongo_cdc.drop_sync('dst')",
        "SELECT mongo_cdc.remove_table('dst', 'dst')",
        "DROP TABLE src CASCADE",
        "DROP EXTENSION mongo_cdc_fdw CASCADE",
    ],
)
def test_slot_is_dropped_only_when_sync_removal_commits(pg, tables, statement):
    pg.execute_sql("BEGIN; SELECT mongo_cdc.sync_table('src', 'dst'); ROLLBACK")
    assert get_slots(pg) == []
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    (slot,) = get_slots(pg)
    with pg.open_session() as session:
        session.execute_sql(f"BEGIN; SAVEPOINT s; {statement}; ROLLBACK TO s; COMMIT")
    pg.execute_sql("INSERT INTO src VALUES (1)")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    assert (get_slots(pg), pg.fetch_column("SELECT id FROM dst")) == ([slot], [1])
    with pg.open_session() as session:
        session.execute_sql(statement)
    assert get_slots(pg) == pg.execute_sql("TABLE pg_publication") == []


def simulate_pg_upgrade(pg):
    """Gives the publication a new OID and no dependency on the extension, as pg_upgrade does."""
    pg.execute_sql(
        "DELETE FROM pg_depend WHERE classid = 'pg_publication'::regclass;"
        "UPDATE pg_depend SET refobjid = 4000000000 WHERE refclassid = 'pg_publication'::regclass;"
        "UPDATE pg_shdepend SET objid = 4000000000 WHERE classid = 'pg_publication'::regclass"
        " AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database());"
        "UPDATE pg_publication_rel SET prpubid = 4000000000;"
        "UPDATE pg_publication SET oid = 4000000000"
    )


@pytest.mark.parametrize(
    "statement", ["SELECT mongo_cdc.drop_sync('dst')", "DROP EXTENSION mongo_cdc_fdw CASCADE"]
)
def test_slot_is_found_after_publication_oid_changes(pg, tables, statement):
    start_sync(pg)
    pause_sync(pg)
    simulate_pg_upgrade(pg)
    assert pg.fetch_value("SELECT wal_held > 0 FROM mongo_cdc.status")
    pg.execute_sql(statement)
    assert get_slots(pg) == pg.execute_sql("TABLE pg_publication") == []


def test_extension_update_drops_only_slots_that_version_1_0_leaked(extension_pg):
    pg = extension_pg
    pg.execute_sql("DROP EXTENSION mongo_cdc_fdw; CREATE EXTENSION mongo_cdc_fdw VERSION '1.0'")
    database_oid = pg.fetch_value("SELECT oid FROM pg_database WHERE datname = current_database()")
    leaked_slot, user_slot = f"mongo_cdc_{database_oid}_16400", f"mongo_cdc_{database_oid}_audit"
    for slot_name in (leaked_slot, user_slot):
        pg.execute_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", slot_name)
    pg.execute_sql("ALTER EXTENSION mongo_cdc_fdw UPDATE")
    assert get_slots(pg) == [user_slot]
    pg.execute_sql("DROP EXTENSION mongo_cdc_fdw")
    assert get_slots(pg) == [user_slot]


def test_sync_continues_from_slot_that_pg_upgrade_keeps(new_postgres, deployment, mongo):
    old_server = new_postgres(autovacuum="off")
    pg = connect_and_create_tables(old_server, deployment, mongo)
    if pg.connection.server_version < 170000:
        pytest.skip("pg_upgrade keeps replication slots from PostgreSQL 17 on")
    pg.execute_sql("INSERT INTO src VALUES (1, 'a')")
    start_sync(pg, on_history_lost="stop")
    slot_names = get_slots(pg)
    mongo.dst.insert_one({"_id": 99})  # A new copy would delete this.

    # pg_upgrade rejects a slot that has not consumed all commits, the sync's own included.
    wait_for_sync(pg)
    new_server = new_postgres()
    old_server.stop()
    new_server.stop()
    new_server.upgrade_from(old_server)
    pg = new_server.connect()
    pg.execute_sql("INSERT INTO src VALUES (2, 'b')")
    wait_for_sync(pg)
    assert sorted(mongo.dst.distinct("_id")) == [1, 2, 99]
    assert get_slots(pg) == slot_names
    assert pg.fetch_value("SELECT wal_held IS NOT NULL FROM mongo_cdc.status")
    pg.execute_sql("DROP EXTENSION mongo_cdc_fdw CASCADE")
    assert get_slots(pg) == []
