"""Database maintenance and DDL while syncs are running."""

import re

import pytest

from support import raises, wait_until
from support.inbound import (
    ITEMS,
    assert_tables_equal,
    create_sync,
    get_status,
    insert_documents,
    start_sync,
    sync_paused,
    wait_for_sync,
    write_to_target,
)

CREATE_PARTITIONED_TARGET = (
    "CREATE TABLE copy (_id integer PRIMARY KEY, n integer) PARTITION BY RANGE (_id);"
    "CREATE TABLE low PARTITION OF copy FOR VALUES FROM (0) TO (10);"
    "CREATE TABLE high PARTITION OF copy FOR VALUES FROM (10) TO (20)"
)
VERSION_QUERY = "SELECT version FROM mongo_cdc.syncs"


def test_insert_after_update_computes_all_generated_columns(pg, mongo):
    insert_documents(mongo.items, 1)
    pg.execute_sql(f"""CREATE TABLE copy ({ITEMS}, PRIMARY KEY (_id), own integer DEFAULT 5,
        of_key integer GENERATED ALWAYS AS (_id + 1) STORED,
        of_own integer GENERATED ALWAYS AS (own + 1) STORED,
        of_n integer GENERATED ALWAYS AS (n + 1) STORED)""")
    start_sync(pg, "items", ITEMS)
    with sync_paused(pg):
        mongo.items.update_one({"_id": 0}, {"$set": {"n": 7}})
        mongo.items.insert_one({"_id": 1, "n": 8})
    assert pg.execute_sql("SELECT of_key, of_own, of_n FROM copy ORDER BY _id") == [
        (1, 6, 8),
        (2, 6, 9),
    ]


def test_delete_succeeds_after_partition_is_dropped(pg, mongo):
    insert_documents(mongo.items, 20)
    pg.execute_sql(CREATE_PARTITIONED_TARGET)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("DROP TABLE low")
    mongo.items.delete_many({"_id": {"$lt": 15}})
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")

    mongo.items.insert_one({"_id": 99})
    with raises("check_violation", "no partition"):
        wait_for_sync(pg)
    mongo.items.delete_one({"_id": 99})
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")


def test_attaching_nonempty_partition_raises_warning(pg, mongo):
    insert_documents(mongo.items, 10)
    pg.execute_sql(CREATE_PARTITIONED_TARGET)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("ALTER TABLE copy DETACH PARTITION low; ALTER TABLE copy DETACH PARTITION high")
    mongo.items.delete_one({"_id": 1})
    wait_for_sync(pg)
    pg.notices.clear()
    pg.execute_sql("ALTER TABLE copy ATTACH PARTITION high DEFAULT")
    assert not pg.notices
    pg.execute_sql("ALTER TABLE copy ATTACH PARTITION low FOR VALUES FROM (0) TO (10)")
    assert "does not check the existing rows of public.low" in pg.notices[0]
    assert pg.execute_sql("SELECT _id, problem FROM mongo_cdc.verify('copy')") == [("1", "extra")]


def test_keys_are_found_under_every_partitioning_strategy(pg, mongo):
    insert_documents(mongo.items, 20)
    pg.execute_sql(
        """CREATE TABLE copy (_id integer PRIMARY KEY, n integer) PARTITION BY LIST (_id);
        CREATE TABLE few PARTITION OF copy FOR VALUES IN (3, 7);
        CREATE TABLE rest (n integer, _id integer NOT NULL) PARTITION BY RANGE (_id);
        ALTER TABLE copy ATTACH PARTITION rest DEFAULT;
        CREATE TABLE low PARTITION OF rest FOR VALUES FROM (MINVALUE) TO (10);
        CREATE TABLE high PARTITION OF rest FOR VALUES FROM (10) TO (20) PARTITION BY HASH (_id);
        CREATE TABLE even PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE odd PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""
    )
    start_sync(pg, "items", ITEMS)
    mongo.items.update_many({}, {"$inc": {"n": 1}})
    mongo.items.delete_many({"_id": {"$mod": [3, 0]}})
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")


def test_publication_for_all_tables_does_not_stop_sync(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql("CREATE PUBLICATION all_tables FOR ALL TABLES")
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    pg.execute_sql("DROP TABLE copy; SELECT mongo_cdc.drop_sync('copy')")
    assert not pg.fetch_column(
        "SELECT relname FROM pg_class c WHERE relnamespace = 'mongo_cdc'::regnamespace"
        " AND relkind = 'r' AND pg_get_replica_identity_index(oid) IS NULL AND relreplident <> 'f'"
    )


def test_published_table_can_resync_before_first_snapshot_ends(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql("CREATE PUBLICATION downstream FOR TABLES IN SCHEMA public")
    with pg.transaction():
        create_sync(pg, "items", ITEMS)
        write_to_target(
            pg, "INSERT INTO copy VALUES (1, -1), (9, 9); SELECT mongo_cdc.resync('copy')"
        )
    wait_until(lambda: get_status(pg, "state"), equals="streaming", timeout=10)
    assert assert_tables_equal(pg, "items")


@pytest.mark.parametrize(
    "statement",
    [
        "DROP INDEX by_id",
        "ALTER TABLE low SET UNLOGGED",
        "CREATE UNLOGGED TABLE more PARTITION OF copy DEFAULT",
        "ALTER TABLE low ADD UNIQUE (n) DEFERRABLE",
    ],
)
def test_indirect_ddl_that_invalidates_target_is_rejected(pg, mongo, statement):
    insert_documents(mongo.items, 20)
    pg.execute_sql(
        CREATE_PARTITIONED_TARGET.replace("PRIMARY KEY", "") + "; CREATE INDEX by_id ON copy (_id)"
    )
    start_sync(pg, "items", ITEMS)
    with raises(match="no index on its key columns|not a permanent table|deferrable constraint"):
        pg.execute_sql(statement)
    with sync_paused(pg):
        mongo.items.update_many({}, {"$set": {"n": 0}})
    assert assert_tables_equal(pg, "items")


def test_alter_type_restarts_only_syncs_that_use_type(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql("CREATE TYPE used AS ENUM ('a'); CREATE TYPE other AS ENUM ('a')")
    pg.execute_sql(
        "CREATE DOMAIN used_array AS used[]; CREATE TYPE composite AS (inside used_array)"
    )
    start_sync(pg, "items", f"{ITEMS}, composites composite[]")
    version = pg.fetch_value(VERSION_QUERY)
    pg.execute_sql("ALTER TYPE other ADD VALUE 'b'")
    assert pg.fetch_value(VERSION_QUERY) == version
    pg.execute_sql("ALTER TYPE used ADD VALUE 'b'")
    pg.execute_sql("ALTER TYPE composite ADD ATTRIBUTE more text")
    assert pg.fetch_value(VERSION_QUERY) == version + 2


def test_sync_restarts_when_database_allows_connections_again(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    with pg.server.connect() as admin:
        admin.execute_sql(f"ALTER DATABASE {pg.database} ALLOW_CONNECTIONS false")
        admin.execute_sql(
            "SELECT pg_terminate_backend(%s, 5000), pg_sleep(1.5)", get_status(pg, "pid")
        )
        admin.execute_sql(f"ALTER DATABASE {pg.database} ALLOW_CONNECTIONS true")
    mongo.items.delete_one({"_id": 1})
    wait_until(lambda: pg.fetch_value("SELECT count(*) FROM copy"), equals=2, timeout=10)


def test_sync_continues_after_database_changes_tablespace(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    pg.close()
    with pg.server.connect() as admin:
        admin.execute_sql("SET allow_in_place_tablespaces = on")
        admin.execute_sql("CREATE TABLESPACE other_tablespace LOCATION ''")
        admin.execute_sql(f"ALTER DATABASE {pg.database} SET TABLESPACE other_tablespace")
        admin.execute_sql(f"ALTER DATABASE {pg.database} SET TABLESPACE pg_default")
        admin.execute_sql("DROP TABLESPACE other_tablespace")
    mongo.items.delete_one({"_id": 1})
    wait_until(lambda: pg.fetch_value("SELECT count(*) FROM copy"), equals=2)


def get_memory_usage(pg, pid, context):
    offset = pg.server.log_file.stat().st_size
    pg.execute_sql("SELECT pg_log_backend_memory_contexts(%s)", pid)
    wait_until(lambda: "Grand total" in pg.server.read_log(offset))
    return int(re.search(rf"{context}: .*; (\d+) used", pg.server.read_log(offset))[1])


def test_errors_do_not_leak_worker_memory(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": "x"})
    create_sync(pg, "items", ITEMS)
    used = []
    for _ in range(2):
        for _ in range(20):
            with raises(match="has stopped"):
                wait_for_sync(pg)
        used.append(get_memory_usage(pg, get_status(pg, "pid"), "TopMemoryContext"))
    assert used[1] - used[0] < 1000


def test_commits_do_not_leak_worker_memory(pg):
    pg.execute_sql(
        "CREATE TABLE src (_id integer PRIMARY KEY, n integer); INSERT INTO src VALUES (1, 0)"
    )
    pg.create_foreign_table("copy", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'copy')")
    used = []
    for _ in range(2):
        for _ in range(30):
            pg.execute_sql("UPDATE src SET n = n + 1")
            wait_for_sync(pg)
        used.append(get_memory_usage(pg, get_status(pg, "pid"), "MongoDB sync"))
    assert used[1] - used[0] < 300


def test_temporary_foreign_table_is_rejected(pg, mongo):
    insert_documents(mongo.items, 1)
    pg.execute_sql("CREATE TABLE src (_id integer PRIMARY KEY, n integer)")
    pg.create_foreign_table("pg_temp.items", ITEMS)
    for tables in ("items", "public.copy"), ("src", "items"):
        with raises("wrong_object_type", "temporary"):
            pg.execute_sql("SELECT mongo_cdc.sync_table(%s, %s)", *tables)


def test_ddl_on_parent_table_is_handled_for_target_partition(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 2, "m": 3})
    pg.execute_sql(CREATE_PARTITIONED_TARGET)
    start_sync(pg, "items", f"{ITEMS}, m integer", target="low")
    for change in ("ADD m integer", "ALTER n TYPE integer USING 0"):
        pg.execute_sql(f"ALTER TABLE copy {change}")
        wait_for_sync(pg, "low")
        assert assert_tables_equal(pg, "items", "low")
    with raises(match="matched by name"):
        pg.execute_sql("ALTER TABLE copy RENAME n TO other")
    with raises(match="no index"):
        pg.execute_sql("ALTER TABLE copy DROP CONSTRAINT copy_pkey")


def test_ddl_and_control_functions_see_sync_under_old_snapshot(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    with pg.open_session() as old, old.transaction("ISOLATION LEVEL REPEATABLE READ"):
        old.execute_sql("SELECT")
        start_sync(pg, "items", ITEMS)
        start_sync(pg, "more", ITEMS, target="second", collection="items")
        old.execute_sql("DROP TABLE copy; SELECT mongo_cdc.drop_sync('second')")
    assert pg.execute_sql("TABLE mongo_cdc.targets") == []


def test_table_and_its_partition_cannot_both_be_targets(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql(CREATE_PARTITIONED_TARGET)
    pg.create_foreign_table("items", ITEMS)
    sync = "SELECT mongo_cdc.sync_table('items', '%s');"
    for statements in (
        sync % "copy" + sync % "low",
        sync % "low" + sync % "copy",
        sync % "copy" + sync % "more" + "ALTER TABLE copy ATTACH PARTITION more DEFAULT",
    ):
        with raises("duplicate_object", "share rows"):
            pg.execute_sql(statements)
    pg.execute_sql(sync % "low" + sync % "high")
