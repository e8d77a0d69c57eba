"""Local writes to the targets of inbound syncs."""

import io
import re

import pytest

from support import raises
from support.inbound import (
    ITEMS,
    assert_tables_equal,
    create_collection_with_images,
    create_sync,
    insert_documents,
    record_commands,
    start_sync,
    wait_for_sync,
    write_to_target,
)

REJECTED = "object_not_in_prerequisite_state"
TRIGGER_COUNT_QUERY = "SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'mongo_cdc_protection%'"


def assert_writes_rejected(pg, *statements):
    for statement in statements:
        with raises(REJECTED, "cannot .* table public.copy.*target_writes"):
            pg.execute_sql(statement)


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_local_writes_are_rejected_in_session_that_has_not_loaded_library(pg, mongo):
    insert_documents(mongo.items, 3)
    create_sync(pg, "items", ITEMS)
    pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    pg.execute_sql("""
        CREATE VIEW updatable AS TABLE copy;
        CREATE TABLE parent AS SELECT generate_series(0, 3) AS n;
        ALTER TABLE parent ADD PRIMARY KEY (n);
        ALTER TABLE copy ADD FOREIGN KEY (n) REFERENCES parent
            ON DELETE CASCADE ON UPDATE CASCADE""")
    with pg.open_session() as session:
        assert_writes_rejected(
            session,
            "INSERT INTO copy VALUES (9)",
            "UPDATE copy SET n = NULL",
            "DELETE FROM copy",
            "TRUNCATE copy",
            "MERGE INTO copy USING parent ON _id = parent.n WHEN MATCHED THEN DELETE",
            "MERGE INTO copy USING parent p ON _id = p.n WHEN NOT MATCHED THEN INSERT VALUES (9)",
            "UPDATE updatable SET _id = _id + 10",
            "DELETE FROM parent",
            "UPDATE parent SET n = n + 10",
            "TRUNCATE parent CASCADE",
        )
        with raises(REJECTED, "cannot insert into"):
            session.cursor().copy_expert("COPY copy FROM STDIN", io.StringIO("9\t0\n"))
        session.execute_sql("DELETE FROM parent WHERE n = 3")
    assert_tables_equal(pg, "items")


def test_partitions_are_protected_while_attached(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql(f"""
        CREATE TABLE copy ({ITEMS}, note text, PRIMARY KEY (_id)) PARTITION BY RANGE (_id);
        CREATE TABLE existing PARTITION OF copy FOR VALUES FROM (0) TO (10)""")
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("""
        CREATE TABLE created PARTITION OF copy FOR VALUES FROM (10) TO (20);
        SELECT mongo_cdc.pause('copy');
        CREATE TABLE attached (n integer, note text, _id integer NOT NULL) PARTITION BY RANGE (_id);
        CREATE TABLE nested PARTITION OF attached DEFAULT;
        ALTER TABLE copy ATTACH PARTITION attached FOR VALUES FROM (20) TO (30)""")
    write_to_target(pg, "INSERT INTO copy VALUES (10, 0), (20, 0)")
    for table in ("copy", "existing", "created", "attached", "nested"):
        assert_writes_rejected(pg, f"UPDATE {table} SET n = -1", f"TRUNCATE {table}")
        pg.execute_sql(f"UPDATE {table} SET note = '{table}'")
    pg.execute_sql("ALTER TABLE copy DETACH PARTITION attached; DELETE FROM nested")
    assert pg.fetch_value(f"{TRIGGER_COUNT_QUERY} AND tgrelid = 'nested'::regclass") == 0


def test_unprivileged_role_can_update_only_local_columns(pg, mongo, database_name):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql(f"""
        ALTER TABLE copy ADD note text;
        CREATE ROLE {database_name} LOGIN;
        GRANT ALL ON copy TO {database_name}""")
    with pg.open_session(database_name) as session:
        session.execute_sql("UPDATE copy SET note = 'local', n = n")
        with raises(REJECTED, 'cannot update column "n"'):
            session.execute_sql("UPDATE copy SET note = 'lost', n = n + 1")
    assert pg.fetch_column("SELECT DISTINCT note FROM copy") == ["local"]


@pytest.mark.parametrize(
    "options", [{"mode": "changelog"}, {"scan_ignore_delete_enabled": True}], ids=str
)
def test_target_that_keeps_history_can_be_pruned(pg, deployment, mongo, options):
    if "mode" in options:
        create_collection_with_images(deployment, mongo, "items")
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS, sync=options)
    assert_writes_rejected(pg, "INSERT INTO copy (_id) VALUES (9)", "UPDATE copy SET n = -1")
    assert pg.fetch_column("DELETE FROM copy WHERE _id = 1 RETURNING n") == [1]
    pg.execute_sql("TRUNCATE copy")


def test_hint_allows_writes_and_updates_then_write_whole_rows(pg, mongo):
    mongo.items.insert_one({"_id": 1, "a": 1, "b": 1})
    start_sync(pg, "items", "_id integer, a integer, b integer")
    with record_commands(mongo, "items") as commands:
        mongo.items.update_one({}, {"$set": {"b": 2}})
        wait_for_sync(pg)
    assert not [command for command in commands if "$in" in str(command.get("filter"))]

    with raises(REJECTED) as error:
        pg.execute_sql("UPDATE copy SET a = 99")
    pg.execute_sql(re.search(r"SELECT .*\)", error.diag.message_hint)[0])
    pg.execute_sql("UPDATE copy SET a = 99")
    mongo.items.update_one({}, {"$set": {"b": 3}})
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, 1, 3)]

    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"target_writes": None})
    assert_writes_rejected(pg, "UPDATE copy SET a = 99")


def test_sync_inserts_into_protected_target_in_bulk(pg, mongo):
    insert_documents(mongo.items, 100)
    start_lsn = pg.fetch_value("SELECT pg_current_wal_insert_lsn()")
    start_sync(pg, "items", ITEMS)
    end_lsn = pg.fetch_value("SELECT pg_switch_wal()")
    relation = pg.fetch_value("SELECT replace(pg_relation_filepath('copy'), 'base', '1663')")
    options = [f"--start={start_lsn}", f"--end={end_lsn}", f"--relation={relation}"]
    records = pg.server.run("pg_waldump", "--path", pg.server.data, *options)
    assert re.findall(r"desc: (\w*INSERT)", records) == ["MULTI_INSERT"]


def test_one_time_snapshot_is_writable(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS, sync={"scan_startup_mode": "snapshot"})
    pg.execute_sql("UPDATE copy SET n = -1; TRUNCATE copy; INSERT INTO copy VALUES (9)")
    assert pg.fetch_value(TRIGGER_COUNT_QUERY) == 0


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT mongo_cdc.remove_table('copy', 'copy')",
        "SELECT mongo_cdc.drop_sync('copy'); DROP FOREIGN TABLE items",
        "DROP EXTENSION mongo_cdc_fdw CASCADE",
    ],
)
def test_protection_ends_with_sync(pg, mongo, statement):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql(statement)
    assert len(pg.fetch_column("DELETE FROM copy RETURNING n")) == 3
    assert pg.fetch_value(TRIGGER_COUNT_QUERY) == 0


def test_reader_does_not_block_drop_sync_and_leftover_triggers_have_no_effect(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    with pg.open_session() as reader, reader.transaction():
        reader.execute_sql("TABLE copy")
        pg.execute_sql("SELECT mongo_cdc.drop_sync('copy')")
    assert pg.fetch_value(TRIGGER_COUNT_QUERY) > 0
    assert len(pg.fetch_column("DELETE FROM copy RETURNING n")) == 3
    pg.execute_sql("DROP SERVER mongo CASCADE; DROP EXTENSION mongo_cdc_fdw")
    assert pg.fetch_value(TRIGGER_COUNT_QUERY) == 0
