"""Backup, restore and cloning of a database, and removal of objects that a sync depends on."""

from types import SimpleNamespace

import pytest

from support import raises, wait_until
from support.inbound import write_to_target

STATES_QUERY = "SELECT name, state FROM mongo_cdc.status"
WORKER_COUNT_QUERY = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'mongo_cdc worker'"
SLOT_COUNT_QUERY = "SELECT count(*) FROM pg_replication_slots"


def wait_for_all_syncs(pg):
    for name in ("copy", "inferred", "sink"):
        pg.execute_sql("SELECT mongo_cdc.wait(%s, '30s')", name)


@pytest.fixture
def origin(new_postgres, deployment, mongo):
    """A dedicated server with a declared, an inferred and an outbound sync, all caught up."""
    pg = new_postgres().create_database("app")
    mongo.items.insert_many({"_id": n, "v": n} for n in range(3))
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    pg.create_foreign_table("items", "_id integer, v integer")
    pg.create_foreign_table("sink", "_id integer, v integer", primary_key="_id")
    pg.execute_sql(
        "CREATE TABLE notes (_id integer PRIMARY KEY, v integer); INSERT INTO notes VALUES (1)"
    )
    pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'public.copy')")
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'inferred', 'items.*', 'inferred')", mongo.name
    )
    pg.execute_sql("SELECT mongo_cdc.sync_table('notes', 'public.sink')")
    wait_for_all_syncs(pg)
    # A second snapshot would repair these rows, so they prove that a sync resumed without one.
    write_to_target(
        pg, "UPDATE copy SET v = -1 WHERE _id = 0; UPDATE inferred.items SET v = -1 WHERE _id = 0"
    )
    return SimpleNamespace(pg=pg, server=pg.server, mongo=mongo)


def modify_source(mongo):
    mongo.items.delete_one({"_id": 1})
    mongo.items.insert_one({"_id": 3, "v": 3, "added": True})
    mongo.items_later.insert_one({"_id": 1})


def assert_syncs_continue(pg, mongo):
    pg.execute_sql("DELETE FROM notes; INSERT INTO notes VALUES (2, 2)")
    wait_for_all_syncs(pg)
    for table in ("copy", "inferred.items"):
        with raises(match="cannot delete from table"):
            pg.execute_sql(f"DELETE FROM {table}")
        assert pg.execute_sql(f"SELECT _id, v FROM {table} ORDER BY 1") == [(0, -1), (2, 2), (3, 3)]
    assert pg.fetch_column("SELECT _id FROM inferred.items WHERE added") == [3]
    assert pg.fetch_column("SELECT _id FROM inferred.items_later") == [1]
    assert list(mongo.sink.find()) == [{"_id": 2, "v": 2}]


def assert_syncs_paused_until_resumed(copy, origin):
    origin.pg.execute_sql("SELECT mongo_cdc.pause('sink')")
    modify_source(origin.mongo)
    copy.server.restart()
    assert set(dict(copy.execute_sql(STATES_QUERY)).values()) == {"paused"}
    with raises(match="paused.*resume"):
        wait_for_all_syncs(copy)
    assert copy.fetch_column("SELECT _id FROM copy ORDER BY 1") == [0, 1, 2]
    with raises(match="cannot delete from table"):
        copy.execute_sql("DELETE FROM copy")
    copy.execute_sql("SELECT mongo_cdc.resume(name) FROM mongo_cdc.status")
    assert_syncs_continue(copy, origin.mongo)


@pytest.mark.parametrize("restore_options", [["--single-transaction"], ["--jobs=2"]], ids=" ".join)
def test_restored_syncs_stay_paused_until_resumed(origin, restore_options):
    origin.server.run("pg_dump", "--format=custom", "--file=dump", "app")
    with origin.server.create_database("restored") as copy:
        origin.server.run(
            "pg_restore", "--exit-on-error", *restore_options, "--dbname=restored", "dump"
        )
        assert_syncs_paused_until_resumed(copy, origin)
        copy.execute_sql("SELECT mongo_cdc.sync_table('items', 'public.another')")


def test_restored_child_tables_continue_without_snapshot(origin):
    orders = origin.mongo.orders
    orders.insert_one({"_id": 1, "lines": [{"n": 1}, {"n": 2}], "notes": [{"n": 3}]})
    origin.pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'shop', 'orders', 'shop', %s)",
        origin.mongo.name,
        {"max_unwind_depth": 1},
    )
    origin.pg.execute_sql("SELECT mongo_cdc.wait('shop')")
    origin.pg.execute_sql("DROP TABLE shop.orders__notes")
    write_to_target(origin.pg, "UPDATE shop.orders__lines SET n = -1 WHERE lines_index = 0")
    origin.server.run("pg_dump", "--format=custom", "--file=dump", "app")
    orders.insert_one({"_id": 2, "lines": [{"n": 4}]})
    with origin.server.create_database("restored") as copy:
        origin.server.run("pg_restore", "--exit-on-error", "--dbname=restored", "dump")
        query = "SELECT n FROM shop.orders__lines ORDER BY _id, lines_index"
        for function, expected in ("resume", [-1, 2, 4]), ("resync", [1, 2, 4]):
            copy.execute_sql(f"SELECT mongo_cdc.{function}('shop')")
            copy.execute_sql("SELECT mongo_cdc.wait('shop')")
            assert copy.fetch_column(query) == expected
        assert copy.fetch_value("SELECT to_regclass('shop.orders__notes')") is None


def test_dump_of_target_restores_without_extension(origin):
    origin.server.run("pg_dump", "--format=custom", "--table=copy", "--file=dump", "app")
    with origin.server.create_database("restored") as copy:
        origin.server.run("pg_restore", "--exit-on-error", "--dbname=restored", "dump")
        assert copy.fetch_column("DELETE FROM copy WHERE _id = 1 RETURNING v") == [1]


def test_restore_over_paused_syncs_keeps_them_resumable(origin):
    origin.server.run("pg_dump", "--format=custom", "--file=dump", "app")
    origin.pg.execute_sql("SELECT mongo_cdc.pause(name) FROM mongo_cdc.status")
    origin.server.run("pg_restore", "--exit-on-error", "--clean", "--dbname=app", "dump")
    assert_syncs_paused_until_resumed(origin.pg, origin)
    assert origin.pg.fetch_value(SLOT_COUNT_QUERY) == 1


def test_syncs_in_template_copy_stay_paused_until_resumed(origin):
    origin.pg.close()
    with origin.server.connect() as admin:
        admin.execute_sql("CREATE DATABASE copied TEMPLATE app")
    wait_for_all_syncs(origin.pg)
    assert_syncs_paused_until_resumed(origin.server.connect("copied"), origin)


def test_dropping_sync_in_database_copy_does_not_affect_original(origin):
    origin.pg.close()
    with origin.server.connect() as admin:
        admin.execute_sql("CREATE DATABASE copied TEMPLATE app")
    with origin.server.connect("copied") as copy:
        copy.execute_sql("SELECT mongo_cdc.drop_sync(name) FROM mongo_cdc.status")
    assert origin.pg.fetch_value(SLOT_COUNT_QUERY) == 1
    modify_source(origin.mongo)
    assert_syncs_continue(origin.pg, origin.mongo)


def test_syncs_continue_after_pg_upgrade(origin, new_postgres):
    old, new = origin.server, new_postgres()
    origin.pg.execute_sql("SELECT mongo_cdc.pause('copy'), mongo_cdc.pause('sink')")

    # pg_upgrade rejects a slot with unread commits, which the running sync keeps making.
    wait_until(lambda: origin.pg.fetch_value(WORKER_COUNT_QUERY), equals=1)
    origin.pg.execute_sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    old.stop()
    new.stop()
    modify_source(origin.mongo)
    new.upgrade_from(old)
    pg = new.connect("app")
    wait_until(lambda: pg.execute_sql("SELECT FROM pg_trigger WHERE tgrelid = 'copy'::regclass"))
    with raises(match="cannot delete from table"):
        pg.execute_sql("DELETE FROM copy")
    pg.execute_sql("SELECT mongo_cdc.resume('copy'), mongo_cdc.resume('sink')")
    assert_syncs_continue(pg, origin.mongo)


def test_syncs_continue_on_promoted_standby(origin, new_postgres):
    standby = new_postgres()
    standby.become_standby_of(origin.server)
    pg = standby.connect("app")
    assert pg.fetch_column("SELECT _id FROM items ORDER BY 1") == [0, 1, 2]
    assert len(pg.execute_sql(STATES_QUERY)) == 3 and pg.fetch_value(WORKER_COUNT_QUERY) == 0
    with raises(match="(?i)standby|recovery"):
        wait_for_all_syncs(pg)
    modify_source(origin.mongo)
    origin.server.kill()
    pg.execute_sql("SELECT pg_promote()")
    assert_syncs_continue(pg, origin.mongo)


@pytest.mark.parametrize(
    "statement", ["DROP DATABASE app", "DROP DATABASE app WITH (FORCE)"], ids=["plain", "force"]
)
def test_drop_database_releases_workers_slots_and_cursors(origin, deployment, statement):
    origin.pg.close()
    with origin.server.connect() as admin:
        admin.execute_sql(statement)
        wait_until(
            lambda: (admin.fetch_value(WORKER_COUNT_QUERY), admin.fetch_value(SLOT_COUNT_QUERY)),
            equals=(0, 0),
        )
    wait_until(lambda: deployment.count_open_cursors(origin.mongo.name), equals=0)


def test_syncs_continue_after_database_rename(origin):
    origin.pg.close()
    origin.server.connect().execute_sql("ALTER DATABASE app RENAME TO renamed")
    modify_source(origin.mongo)
    assert_syncs_continue(origin.server.connect("renamed"), origin.mongo)


def test_drop_extension_removes_syncs_and_keeps_tables(origin):
    pg = origin.pg
    pg.execute_sql("BEGIN; DROP EXTENSION mongo_cdc_fdw CASCADE; ROLLBACK")
    modify_source(origin.mongo)
    assert_syncs_continue(pg, origin.mongo)
    pg.execute_sql("DROP EXTENSION mongo_cdc_fdw CASCADE")
    wait_until(
        lambda: (pg.fetch_value(WORKER_COUNT_QUERY), pg.fetch_value(SLOT_COUNT_QUERY)),
        equals=(0, 0),
    )
    assert len(pg.execute_sql("TABLE copy")) == len(pg.execute_sql("TABLE inferred.items")) == 3
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    assert pg.execute_sql(STATES_QUERY) == []


def test_syncs_continue_after_server_rename_and_are_dropped_with_server(origin):
    pg = origin.pg
    with raises("dependent_objects_still_exist"):
        pg.execute_sql("DROP SERVER mongo")
    pg.execute_sql("ALTER SERVER mongo RENAME TO renamed")
    modify_source(origin.mongo)
    assert_syncs_continue(pg, origin.mongo)
    pg.execute_sql("DROP SERVER renamed CASCADE")
    assert pg.execute_sql(STATES_QUERY) == [] and len(pg.execute_sql("TABLE copy")) == 3
    wait_until(
        lambda: (pg.fetch_value(WORKER_COUNT_QUERY), pg.fetch_value(SLOT_COUNT_QUERY)),
        equals=(0, 0),
    )
