"""Online widening: snapshots, dumps and other tables are unaffected while a column is replaced."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal

import psycopg2
import pytest
from bson import Decimal128, Int64

from support import raises, wait_until
from support.inbound import (
    create_collection_with_images,
    get_status,
    wait_for_sync,
    write_to_target,
)
from support.widening import (
    ALERT_QUERY,
    WIDENING_COUNT_QUERY,
    assert_no_widening_remains,
    assert_sync_is_exact,
    create_sync,
    get_column_types,
    hold_snapshot,
    insert_items,
    start_sync,
    take_snapshot,
    wait_for_blocker,
)


def test_older_snapshot_delays_swap_and_keeps_its_values(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    with pg.open_session() as reader, pg.open_session() as later_reader:
        take_snapshot(reader)
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        blocker = f"snapshot of process {reader.fetch_value('SELECT pg_backend_pid()')}"
        wait_for_blocker(pg, blocker)
        assert get_status(pg, "consistent") is False
        with raises(
            "query_canceled", match=f'"v" of public.items from bigint to numeric.*{blocker}'
        ):
            pg.execute_sql("SELECT mongo_cdc.wait('copy', '0.2 s')")
        take_snapshot(later_reader)
        assert reader.execute_sql("SELECT count(*), sum(v) FROM items") == [(100, 4950)]
        reader.execute_sql("COMMIT")

        # This snapshot is newer than the fill, so it may first read the table after the swap.
        wait_until(lambda: get_column_types(pg)["v"], "numeric")
        assert later_reader.execute_sql("SELECT count(*), sum(v) FROM items") == [(101, 4950)]
        assert get_status(later_reader, "consistent") is False
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT sum(v) FROM items") == Decimal("4950.5")
    assert_sync_is_exact(pg)


def test_widening_succeeds_among_overlapping_readers(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    stop = threading.Event()

    def read_continuously():
        with pg.open_session() as reader:
            while not stop.is_set():
                reader.execute_sql("SELECT pg_sleep(0.03) FROM items LIMIT 1")

    readers = [threading.Thread(target=read_continuously) for _ in range(3)]
    for reader in readers:
        reader.start()
    try:
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        wait_for_sync(pg)
    finally:
        stop.set()
        for reader in readers:
            reader.join()
    assert get_column_types(pg)["v"] == "numeric"


@pytest.mark.parametrize("field", ["v", "dotted.name"])
def test_widened_values_equal_fresh_conversion(pg, mongo, deployment, field):
    if "." in field and deployment.version < (5, 0):
        pytest.skip("field names with dots require MongoDB 5.0")
    integers = [Int64(2**63 - 1), Decimal128("3.00"), float(2**62), None]
    doubles = [0.1 + 0.2, Decimal128("1.50"), Int64(10**18), float("-inf")]
    mongo.items.insert_one({"_id": -1, field: 1, "d": 0.5, "list": [1], "doubles": [0.5]})
    start_sync(pg, mongo)
    mongo.items.insert_many(
        {"_id": n, field: integer, "d": double, "list": [integer, 1], "doubles": [double]}
        for n, (integer, double) in enumerate(zip(integers, doubles))
    )
    wait_for_sync(pg)
    assert "numeric" not in str(get_column_types(pg))
    large = Int64(2**53 + 1)
    mongo.items.insert_one({"_id": 9, field: 0.5, "d": large, "list": [0.5], "doubles": [large]})
    wait_for_sync(pg)
    assert pg.execute_sql(
        f'SELECT "{field}"::text, d::text, list::text, doubles::text FROM items'
        " WHERE _id >= 0 AND _extra IS NULL ORDER BY _id"
    ) == [
        (integer, double, f"{{{integer or 'NULL'},1}}", f"{{{double}}}")
        for integer, double in [
            ("9223372036854775807", "0.30000000000000004"),
            ("3.00", "1.50"),
            ("4611686018427388000", "1000000000000000000"),
            (None, "-Infinity"),
        ]
    ] + [
        ("0.5", str(large), "{0.5}", f"{{{large}}}")
    ]
    assert_sync_is_exact(pg)


def test_incompatible_key_delays_neither_other_keys_nor_other_tables(pg, mongo):
    insert_items(mongo, 2)
    mongo.other.insert_one({"_id": 0})
    start_sync(pg, mongo)
    with pg.open_session() as reader, reader.transaction():
        reader.execute_sql("TABLE items")
        mongo.items.insert_many({"_id": key, "v": 1} for key in (0.5, "kept", "deleted"))
        mongo.items.update_many({}, {"$inc": {"v": 10}})
        mongo.items.delete_one({"_id": "deleted"})
        mongo.other.insert_one({"_id": 1})
        wait_until(lambda: pg.fetch_value("SELECT count(*) FROM other"), 2)
        assert pg.execute_sql("SELECT _id, v FROM items ORDER BY 1") == [(0, 10), (1, 11)]
        assert get_status(pg, "state, consistent") == ("streaming", False)
        ((severity, detail),) = wait_until(lambda: pg.execute_sql(ALERT_QUERY))
        assert severity == "warning" and "lock on table public.items" in detail
    wait_for_sync(pg)
    assert dict(pg.execute_sql("SELECT _id, v FROM items")) == {
        "0": 10,
        "0.5": 11,
        "1": 11,
        "kept": 11,
    }
    assert pg.execute_sql(ALERT_QUERY) == []
    assert_sync_is_exact(pg)


def test_changelog_keeps_order_across_key_widenings_and_drop(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items")
    mongo.items.insert_one({"_id": 1, "v": 1})
    mongo.other.insert_one({"_id": 0})
    mongo.command("collMod", "other", changeStreamPreAndPostImages={"enabled": True})
    start_sync(pg, mongo, mode="changelog", on_drop="empty")
    with pg.open_session() as reader:
        take_snapshot(reader)
        mongo.items.insert_one({"_id": 0.5, "v": 2})
        wait_for_blocker(pg, "waiting")
        mongo.items.update_one({"_id": 1}, {"$set": {"v": 2.5}})
        mongo.items.insert_one({"_id": "k", "v": 4})
        mongo.items.drop()
        mongo.other.insert_one({"_id": 1})
        wait_until(lambda: pg.fetch_value("SELECT count(*) FROM other"), 2)
        assert pg.fetch_value("SELECT count(*) FROM items") == 1
    wait_for_sync(pg)
    rows = pg.execute_sql("SELECT _row_kind, _id, v FROM items ORDER BY _seq")
    assert rows[:4] == [("+I", "1", 1), ("+I", "0.5", 2), ("+U", "1", 2.5), ("+I", "k", 4)]
    assert sorted(rows[4:]) == [("-D", key, None) for key in ("0.5", "1", "k")]
    assert_no_widening_remains(pg)


def test_partition_key_blocks_only_its_own_widening(pg, mongo):
    pg.execute_sql("""
        CREATE TABLE items (_id bigint PRIMARY KEY, v bigint, _extra jsonb)
            PARTITION BY RANGE (_id);
        CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (50);
        CREATE TABLE high (_extra jsonb, v bigint, _id bigint NOT NULL);
        ALTER TABLE items ATTACH PARTITION high DEFAULT;
        CREATE INDEX ON items (v)""")
    insert_items(mongo)
    start_sync(pg, mongo)
    mongo.items.insert_many([{"_id": "k", "v": 1}, {"_id": 100, "v": 0.5}])
    with raises("object_not_in_prerequisite_state", match='cannot widen column "_id".*partition'):
        wait_for_sync(pg)
    wait_until(lambda: pg.fetch_value("SELECT sum(v) FROM items"), Decimal("4950.5"))
    assert get_column_types(pg) == {"_id": "bigint", "v": "numeric", "_extra": "jsonb"}
    assert [severity for severity, _ in pg.execute_sql(ALERT_QUERY)] == ["error"]
    assert get_status(pg, "state, consistent") == ("streaming", False)


@pytest.mark.parametrize(
    "statement, expected_types",
    [
        ("ALTER TABLE items RENAME v TO w", {"w": "numeric"}),
        ("ALTER TABLE items ALTER v TYPE real", {"v": "real"}),
        ("ALTER TABLE items DROP v", {}),
        ("VACUUM FULL items", {"v": "numeric"}),
        (
            "ALTER TABLE items DISABLE TRIGGER ALL; UPDATE items SET v = 1 WHERE _id = 0;"
            "ALTER TABLE items ENABLE TRIGGER ALL",
            {"v": "numeric"},
        ),
    ],
    ids=["rename", "retype", "drop", "rewrite", "disable trigger"],
)
def test_user_ddl_during_widening_loses_no_value(pg, mongo, statement, expected_types):
    insert_items(mongo)
    start_sync(pg, mongo)
    with pg.open_session() as reader:
        take_snapshot(reader)
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        wait_for_blocker(pg, "snapshot")
        pg.execute_sql(statement)
        mongo.items.update_one({"_id": 0}, {"$set": {"v": 1}})
    wait_for_sync(pg)
    assert get_column_types(pg) == {"_id": "bigint", "_extra": "jsonb"} | expected_types
    for name in expected_types:
        assert pg.fetch_value(f"SELECT sum({name}) FROM items") == 4951.5
    assert_sync_is_exact(pg)


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT mongo_cdc.drop_sync('copy')",
        "DROP TABLE items",
        "DROP EXTENSION mongo_cdc_fdw CASCADE; CREATE EXTENSION mongo_cdc_fdw",
    ],
    ids=["drop sync", "drop table", "drop extension"],
)
def test_removing_target_cancels_its_widening(pg, mongo, statement):
    insert_items(mongo)
    start_sync(pg, mongo)
    with pg.open_session() as reader:
        take_snapshot(reader)
        mongo.items.insert_one({"_id": "k"})
        wait_for_blocker(pg, "waiting for the")
        pg.execute_sql(statement)
    pg.execute_sql("CREATE TABLE IF NOT EXISTS items ()")
    assert_no_widening_remains(pg)


@pytest.mark.parametrize("worker_count, startup_mode", [(0, "initial"), (2, "snapshot")])
def test_catch_up_widens_columns(new_postgres, deployment, mongo, worker_count, startup_mode):
    server = new_postgres(shared_preload_libraries="", max_worker_processes=worker_count)
    with server.create_database("app") as pg:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri)
        insert_items(mongo)
        create_sync(pg, mongo, scan_startup_mode=startup_mode)
        mongo.items.insert_many([{"_id": 50.5, "v": 1}, {"_id": 100, "v": 0.5}])
        pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
        assert pg.execute_sql("SELECT sum(_id), sum(v) FROM items") == [(5100.5, 4951.5)]
        assert_sync_is_exact(pg)


def test_static_strategy_cancels_blocked_widening(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    pg.execute_sql("CREATE VIEW parity AS SELECT v & 1 AS is_odd FROM items")
    mongo.items.insert_one({"_id": 100, "v": 0.5})
    with raises("object_not_in_prerequisite_state", match='cannot widen column "v".*parity'):
        wait_for_sync(pg)
    pg.execute_sql(
        "SELECT mongo_cdc.alter_sync('copy', %s)", {"schema_inference_strategy": "static"}
    )
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT v, _extra FROM items WHERE _id = 100") == [(None, {"v": 0.5})]
    assert_sync_is_exact(pg)


def test_table_scan_continues_when_widening_is_canceled(pg, mongo):
    mongo.items.insert_many({"_id": n, "v": None, "w": 1} for n in range(4000))
    mongo.items.insert_one({"_id": 4000, "v": 1})
    start_sync(pg, mongo)
    with pg.open_session() as reader:
        take_snapshot(reader)
        mongo.items.insert_one({"_id": 4001, "v": 0.5})
        wait_for_blocker(pg, "snapshot")

        # The first batch of the scan uses up its time slice, and finds no value in "v".
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")
        pg.execute_sql("""
            CREATE FUNCTION delay_update() RETURNS trigger LANGUAGE plpgsql AS
                'BEGIN PERFORM pg_sleep(0.1); RETURN NEW; END';
            CREATE TRIGGER delay_update AFTER UPDATE ON items
                FOR EACH ROW EXECUTE FUNCTION delay_update();
            ALTER TABLE items ENABLE ALWAYS TRIGGER delay_update""")
        write_to_target(pg, """UPDATE items SET w = NULL, _extra = '{"w": 1}' WHERE _id = 0""")
        pg.execute_sql(
            "SELECT mongo_cdc.alter_sync('copy', %s)", {"schema_inference_strategy": "static"}
        )
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
    assert_sync_is_exact(pg)


def test_wait_retries_task_after_blocker_is_removed(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    pg.execute_sql("CREATE INDEX truncates ON items ((1 / (v / 2 * 2 - 99)))")
    mongo.items.insert_one({"_id": 100, "v": 0.5})
    with raises("object_not_in_prerequisite_state", match='cannot widen column "v".*truncates'):
        wait_for_sync(pg)
    pg.execute_sql("DROP INDEX truncates")

    # Without a wait request, a blocked widening is retried only after 10 s.
    pg.execute_sql("SELECT mongo_cdc.wait('copy', '9 s')")
    assert_sync_is_exact(pg)


def test_violation_in_backfill_names_row_and_ends_with_its_correction(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    pg.execute_sql("CREATE UNIQUE INDEX unique_v ON items (v)")
    mongo.items.insert_many({"_id": key, "v": 0.5} for key in (100, 101))
    with raises("unique_violation", match="(?s)unique_v.*public.items, for the row with _id 101"):
        wait_for_sync(pg)
    mongo.items.update_one({"_id": 101}, {"$set": {"v": 1.5}})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT v FROM items WHERE _id >= 100 ORDER BY _id") == [0.5, 1.5]


@pytest.mark.parametrize("mode", ["mirror", "changelog"])
def test_violation_in_backfill_is_parked(pg, mongo, deployment, mode):
    if mode == "changelog":
        create_collection_with_images(deployment, mongo, "items")
    insert_items(mongo)
    start_sync(pg, mongo, on_error="park", **({"mode": mode} if mode == "changelog" else {}))
    pg.execute_sql("CREATE UNIQUE INDEX unique_v ON items (v)")
    mongo.items.insert_many({"_id": 100 + n, "v": v} for n, v in enumerate([0.5, 0.5, 0.5, 1.5]))
    wait_for_sync(pg)
    rejects_query = "SELECT _id, sqlstate FROM mongo_cdc.rejects ORDER BY 1"
    values_query = "SELECT v FROM items WHERE _id >= 100 ORDER BY _id"
    expected_rejects = [("101", "23505"), ("102", "23505")]
    assert pg.execute_sql(rejects_query) == expected_rejects
    assert pg.fetch_column(values_query) == [0.5, None, None, 1.5]
    assert get_status(pg, "consistent, last_error") == (False, None)

    # Another scan does not repeat the rejects.
    mongo.items.insert_one({"_id": -1, "new": 1})
    wait_for_sync(pg)
    assert pg.execute_sql(rejects_query) == expected_rejects
    if mode == "mirror":
        mongo.items.update_one({"_id": 101}, {"$set": {"v": 2.5}})
        wait_for_sync(pg)
        assert pg.execute_sql(rejects_query) == expected_rejects[1:]
    pg.execute_sql("DROP INDEX unique_v; SELECT mongo_cdc.retry_rejects('copy')")
    wait_for_sync(pg)
    assert pg.execute_sql(rejects_query) == []
    assert pg.fetch_column(values_query) == [0.5, 2.5 if mode == "mirror" else 0.5, 0.5, 1.5]


@pytest.mark.parametrize("is_manual", [False, True], ids=["widening", "alter table"])
def test_trigger_with_cached_plan_accepts_new_type(pg, mongo, is_manual):
    insert_items(mongo, 1)
    start_sync(pg, mongo)
    pg.execute_sql("""
        CREATE TABLE audit (v numeric);
        CREATE FUNCTION record_value() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO public.audit VALUES (NEW.v); RETURN NEW; END';
        CREATE TRIGGER record_value AFTER INSERT OR UPDATE ON items
            FOR EACH ROW EXECUTE FUNCTION record_value();
        ALTER TABLE items ENABLE ALWAYS TRIGGER record_value;
        UPDATE items SET v = v""")
    mongo.items.insert_one({"_id": 1, "v": 1})
    wait_for_sync(pg)
    if is_manual:
        pg.execute_sql("ALTER TABLE items ALTER v TYPE numeric; DISCARD PLANS")
    mongo.items.insert_one({"_id": 2, "v": 0.5})
    wait_for_sync(pg)
    pg.execute_sql("UPDATE items SET v = v WHERE _id = 2")
    assert pg.fetch_value("SELECT count(*) FROM audit WHERE v = 0.5") == 2
    assert_sync_is_exact(pg)


def test_snapshot_on_standby_with_feedback_delays_swap(new_postgres, deployment, mongo):
    settings = {"hot_standby_feedback": "on", "wal_receiver_status_interval": "1s"}
    primary, standby = new_postgres(**settings), new_postgres(**settings)
    with primary.create_database("app") as pg:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri)
        insert_items(mongo)
        start_sync(pg, mongo)
        standby.become_standby_of(primary)
        with standby.connect("app") as reader:
            take_snapshot(reader)
            sender_pid = wait_until(
                lambda: pg.fetch_column(
                    "SELECT pid FROM pg_stat_replication WHERE backend_xmin IS NOT NULL"
                )
            )[0]
            mongo.items.insert_one({"_id": 100, "v": 0.5})
            wait_for_blocker(pg, f"snapshot of process {sender_pid}")
            assert reader.fetch_value("SELECT sum(v) FROM items") == 4950
            reader.execute_sql("COMMIT")
        wait_for_sync(pg)
        assert get_column_types(pg)["v"] == "numeric"


def test_snapshot_on_standby_without_feedback_gets_conflict(new_postgres, deployment, mongo):
    primary = new_postgres(autovacuum="off")
    standby = new_postgres(max_standby_streaming_delay=0)
    with primary.create_database("app") as pg:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri)
        insert_items(mongo)
        start_sync(pg, mongo)
        standby.become_standby_of(primary)
        with standby.connect("app") as reader, standby.connect("app") as observer:
            take_snapshot(reader)
            mongo.items.insert_one({"_id": 100, "v": 0.5})
            wait_for_sync(pg)
            lsn = pg.fetch_value("SELECT pg_current_wal_insert_lsn()::text")
            pg.execute_sql("CREATE TABLE flush_wal ()")
            wait_until(
                lambda: observer.fetch_value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", lsn)
            )
            with pytest.raises(psycopg2.OperationalError):
                reader.execute_sql("SELECT sum(v) FROM items")
            assert observer.fetch_value("SELECT sum(v) FROM items") == Decimal("4950.5")


def test_snapshot_of_waiting_statement_cannot_read_widened_table(pg, mongo):
    insert_items(mongo)
    mongo.other.insert_one({"_id": 0})
    start_sync(pg, mongo)
    pg.execute_sql("""
        CREATE FUNCTION sum_stable(query text) RETURNS numeric STABLE LANGUAGE plpgsql AS $$
            DECLARE total numeric;
            BEGIN EXECUTE query INTO total; RETURN total; END $$;
        CREATE FUNCTION sum_volatile() RETURNS numeric LANGUAGE plpgsql AS
            'BEGIN RETURN (SELECT sum(v) FROM items); END'""")
    query = """
        SELECT mongo_cdc.wait('copy'), sum_volatile(), sum_stable('SELECT count(*) FROM other'),
            sum_stable(%s)"""
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    mongo.items.insert_one({"_id": 100, "v": 0.5})
    with pg.open_session() as waiter, ThreadPoolExecutor(1) as executor:
        pid = waiter.fetch_value("SELECT pg_backend_pid()")
        with hold_snapshot(pg):
            pg.execute_sql("SELECT mongo_cdc.resume('copy')")
            result = executor.submit(waiter.execute_sql, query, "SELECT sum(v) FROM items")
            wait_until(
                lambda: pg.execute_sql(
                    "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event_type = 'Extension'",
                    pid,
                )
            )
        with raises("serialization_failure", match='cannot read table "items"'):
            result.result()
        assert waiter.execute_sql(query, "SELECT sum(v) FROM items")[0][1:] == (4950.5, 1, 4950.5)


def test_dump_with_any_application_name_delays_swap(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    with pg.open_session() as dump:
        pid = dump.fetch_value("SELECT pg_backend_pid()")
        with hold_snapshot(pg):
            mongo.items.insert_one({"_id": 100, "v": 0.5})
            wait_for_blocker(pg, "snapshot")
            dump.execute_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE pg_extension")
        wait_for_blocker(pg, f"snapshot of process {pid}")
    wait_for_sync(pg)
    assert_sync_is_exact(pg)


def test_partitions_can_be_detached_and_attached_during_widening(pg, mongo):
    pg.execute_sql("""
        CREATE TABLE items (_id bigint PRIMARY KEY, v bigint, _extra jsonb)
            PARTITION BY RANGE (_id);
        CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (50);
        CREATE TABLE high PARTITION OF items DEFAULT""")
    insert_items(mongo)
    start_sync(pg, mongo)
    with hold_snapshot(pg):
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        wait_for_blocker(pg, "snapshot")
        pg.execute_sql("ALTER TABLE items DETACH PARTITION low")
        assert pg.execute_sql("SELECT * FROM low WHERE _id = 7") == [(7, 7, None)]
        pg.execute_sql("ALTER TABLE items ATTACH PARTITION low FOR VALUES FROM (0) TO (50)")
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT sum(v) FROM items") == Decimal("4950.5")
    assert_sync_is_exact(pg)


@pytest.mark.parametrize("name, is_late", [("été", False), ("~~", True), ("я" * 31, True)])
def test_value_set_by_last_before_trigger_survives_widening(pg, mongo, name, is_late):
    insert_items(mongo, 1)
    start_sync(pg, mongo)
    definition = f"""
        CREATE FUNCTION negate() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN NEW.v := -NEW.v; RETURN NEW; END';
        CREATE TRIGGER "{name}" BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION negate();
        ALTER TABLE items ENABLE ALWAYS TRIGGER "{name}" """
    if not is_late:
        pg.execute_sql(definition)
    with hold_snapshot(pg):
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        wait_for_blocker(pg, "snapshot")
        if is_late:
            pg.execute_sql(definition)
        mongo.items.insert_one({"_id": 1, "v": 7})
        wait_until(lambda: pg.fetch_column("SELECT v FROM items WHERE _id = 1"), [-7])
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT v FROM items ORDER BY _id") == [0, -7, 0.5]
    assert_no_widening_remains(pg)


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT mongo_cdc.wait('copy')",
        "SELECT mongo_cdc.drop_sync('copy')",
        "DROP EXTENSION mongo_cdc_fdw CASCADE; CREATE EXTENSION mongo_cdc_fdw",
    ],
    ids=["swap", "drop sync", "drop extension"],
)
def test_select_star_views_lose_replacement_column(pg, mongo, statement):
    insert_items(mongo)
    start_sync(pg, mongo)
    with hold_snapshot(pg):
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        wait_for_blocker(pg, "snapshot")
        pg.execute_sql("""
            CREATE VIEW everything AS TABLE items;
            CREATE VIEW nested AS WITH w AS (TABLE everything)
                SELECT * FROM (SELECT * FROM w) s UNION SELECT * FROM items;
            GRANT SELECT ON nested TO PUBLIC""")
        if "wait" not in statement:
            pg.execute_sql(statement)
    if "wait" in statement:
        pg.execute_sql(statement)
    for view in ("everything", "nested"):
        assert pg.execute_sql(f"SELECT * FROM {view} WHERE _id = 7") == [(7, 7, None)]
    assert pg.fetch_value("SELECT has_table_privilege('public', 'nested', 'SELECT')")
    assert_no_widening_remains(pg)


def test_materialized_view_of_replacement_column_does_not_block_drop_sync(pg, mongo):
    insert_items(mongo)
    start_sync(pg, mongo)
    with hold_snapshot(pg):
        mongo.items.insert_one({"_id": 100, "v": 0.5})
        wait_for_blocker(pg, "snapshot")
        pg.execute_sql("CREATE MATERIALIZED VIEW everything AS TABLE items")
        pg.execute_sql("SELECT mongo_cdc.drop_sync('copy')")
    assert "is kept because other objects depend on it" in "".join(pg.notices)
    assert pg.fetch_value("SELECT count(*) FROM everything") == 101


def test_large_table_waits_for_free_worker_while_stream_continues(new_postgres, deployment, mongo):
    # The launcher and two syncs use all workers.
    server = new_postgres(max_worker_processes=3, max_logical_replication_workers=0)
    with server.create_database("app") as pg:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri)
        mongo.items.insert_many({"_id": n, "text": "x" * 1500} for n in range(2000))
        start_sync(pg, mongo)
        pg.execute_sql("SELECT mongo_cdc.sync_database('mongo', %s, 'o', 'o.*', 'o')", mongo.name)
        pg.execute_sql("SELECT mongo_cdc.wait('o')")
        mongo.items.insert_one({"_id": "k"})
        wait_for_blocker(pg, "free background worker")
        mongo.items.insert_one({"_id": -1})
        wait_until(lambda: pg.fetch_value("SELECT count(*) FROM items"), 2001)
        pg.execute_sql("SELECT mongo_cdc.drop_sync('o')")
        wait_for_sync(pg)
        assert_sync_is_exact(pg)


def test_primitive_as_string_retypes_columns_without_rewrite(pg, mongo):
    values = {"v": 1, "d": 0.1 + 0.2, "b": True, "t": datetime(2024, 5, 1), "y": b"a", "a": [1, 2]}
    mongo.items.insert_many({"_id": n} | values for n in range(3))
    start_sync(pg, mongo)
    pg.execute_sql("CREATE VIEW report AS SELECT max(v) FROM items")
    file_query = "SELECT pg_relation_filenode('items')"
    rows_query = f"SELECT _id, {', '.join(values)} FROM items ORDER BY 1"
    filenode, types, rows = (
        pg.fetch_value(file_query),
        get_column_types(pg),
        pg.execute_sql(rows_query),
    )

    def set_option(value):
        pg.execute_sql(
            "SELECT mongo_cdc.alter_sync('copy', %s)", {"scan_primitive_as_string": value}
        )

    with hold_snapshot(pg) as reader:
        set_option(True)
        wait_for_blocker(pg, "snapshot")
        assert get_status(pg, "consistent") is False
        set_option(False)
        set_option(True)
        assert reader.execute_sql(rows_query) == rows
    wait_for_sync(pg)
    assert set(get_column_types(pg).values()) == {"text", "text[]", "jsonb"}
    assert pg.fetch_value("TABLE report") == "1"
    assert_sync_is_exact(pg)

    # The converted values, which a snapshot can see before the resync, are complete.
    with hold_snapshot(pg):
        set_option(False)
        wait_until(lambda: pg.fetch_value(WIDENING_COUNT_QUERY + " WHERE blocker ~ 'snapshot'"), 7)
        names = dict(
            pg.execute_sql("SELECT field, '_widening_' || id FROM mongo_cdc.sync_widenings")
        )
        select_list = ", ".join(names[field] for field in ("_id", *values))
        assert pg.execute_sql(f"SELECT {select_list} FROM items ORDER BY 1") == rows
    wait_for_sync(pg)
    assert (pg.fetch_value(file_query), get_column_types(pg)) == (filenode, types)
    assert pg.execute_sql(rows_query) == rows
    assert_sync_is_exact(pg)


def test_string_key_that_arrives_while_key_is_narrowed_is_kept(pg, mongo):
    insert_items(mongo, 2)
    start_sync(pg, mongo, scan_primitive_as_string=True)
    with hold_snapshot(pg):
        pg.execute_sql(
            "SELECT mongo_cdc.alter_sync('copy', %s)", {"scan_primitive_as_string": False}
        )
        wait_for_blocker(pg, "snapshot")
        mongo.items.insert_one({"_id": "k", "v": "text"})
        wait_until(lambda: pg.execute_sql("SELECT FROM mongo_cdc.sync_deferred_changes"))
    wait_for_sync(pg)
    assert dict(pg.execute_sql("SELECT _id, v FROM items")) == {"0": 0, "1": 1, "k": None}
    assert_sync_is_exact(pg)


def test_fill_trigger_rejects_other_uses(extension_pg):
    extension_pg.execute_sql("""
        CREATE TABLE t (a point, b numeric);
        CREATE TRIGGER wrong_types BEFORE INSERT ON t
            FOR EACH ROW EXECUTE FUNCTION mongo_cdc.fill_replacement_column('a', 'b', '');
        CREATE TRIGGER wrong_event AFTER UPDATE ON t
            FOR EACH ROW EXECUTE FUNCTION mongo_cdc.fill_replacement_column();
        INSERT INTO t VALUES ('(1,2)', 3)""")
    assert extension_pg.fetch_value("SELECT b FROM t") == 3
    with raises("39P01"):
        extension_pg.execute_sql("UPDATE t SET b = 4")


FIELDS = ["a", "b", "c"]
ROWS_QUERY = f"SELECT _id::text, version, {', '.join(FIELDS)} FROM items"


class Model:
    """Writes numbered versions of documents, so that the highest version identifies a state."""

    def __init__(self, collection, seed):
        self.collection, self.rng = collection, random.Random(seed)
        self.history = [{"_id": n, "version": 0} | dict.fromkeys(FIELDS, n) for n in range(2000)]
        collection.insert_many(self.history)
        self.fractional_fields = []

    def write_document(self, key=None):
        document = {
            "_id": self.rng.randrange(2100) if key is None else key,
            "version": self.history[-1]["version"] + 1,
        } | {
            field: self.rng.randrange(1000) + (0.5 if field in self.fractional_fields else 0)
            for field in FIELDS
        }
        self.history.append(document)
        if self.rng.random() < 0.5:
            self.collection.replace_one({"_id": document["_id"]}, document, upsert=True)
        else:
            fields = {name: value for name, value in document.items() if name != "_id"}
            self.collection.update_one({"_id": document["_id"]}, {"$set": fields}, upsert=True)

    def assert_is_state(self, rows, version=None):
        if version is None:
            version = max(row[1] for row in rows)
        expected_rows = {
            str(document["_id"]): (str(document["_id"]), *list(document.values())[1:])
            for document in self.history
            if document["version"] <= version
        }
        assert sorted(rows) == sorted(expected_rows.values())


def check_snapshot(session, model):
    """Checks the snapshot of `session`, ends it, and returns whether it was consistent."""
    rows = session.execute_sql(ROWS_QUERY)
    is_consistent = get_status(session, "consistent")
    session.execute_sql("COMMIT")
    if is_consistent:
        model.assert_is_state(rows)

    # A row may lack a fraction that is still in _extra, but never an integer.
    versions = {(str(document["_id"]), document["version"]): document for document in model.history}
    assert len(rows) >= 2000
    for key, version, *values in rows:
        for field, value in zip(FIELDS, values):
            expected_value = versions[key, version][field]
            assert value == expected_value or (value is None and expected_value % 1)
    return is_consistent


def test_widening_survives_writes_kills_readers_and_dumps(pg, mongo, deployment):
    seed = int(os.environ.get("SEED", 1))
    rng = random.Random(seed)
    model = Model(mongo.items, seed)
    start_sync(pg, mongo)
    pg.execute_sql("CREATE INDEX ON items (a); CREATE VIEW total AS SELECT sum(b) FROM items")
    readers, dumps, consistent_count = [], [], 0
    executor = ThreadPoolExecutor(1)

    def dump_database():
        dumps.append(f"{pg.database}_{len(dumps)}")
        pg.server.run("pg_dump", "--format=custom", f"--file={dumps[-1]}", pg.database)

    def perform_random_action():
        nonlocal consistent_count
        for _ in range(rng.randrange(1, 8)):
            model.write_document()
        choice = rng.random()
        if choice < 0.4 and len(readers) < 3:
            readers.append(pg.open_session())
            take_snapshot(readers[-1])
        elif choice < 0.9 and readers:
            with readers.pop(rng.randrange(len(readers))) as reader:
                consistent_count += check_snapshot(reader, model)
        time.sleep(0.01)

    for change in rng.sample([*FIELDS, 0.25, "key"], 5):
        if change in FIELDS:
            model.fractional_fields.append(change)
        model.write_document(None if change in FIELDS else change)
        kill_index, dump_index = rng.randrange(12), rng.randrange(12)
        for index in range(12):
            perform_random_action()
            if index == kill_index:
                pg.execute_sql(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                    " WHERE backend_type LIKE 'mongo_cdc %%' AND datname = %s",
                    pg.database,
                )
            if index == dump_index:
                dump = executor.submit(dump_database)
        dump.result()

        # Readers keep overlapping the widening, and the first snapshots after it.
        deadline = time.monotonic() + 60
        while pg.fetch_value(WIDENING_COUNT_QUERY) or get_status(pg, "pid") is None:
            assert time.monotonic() < deadline
            perform_random_action()
    for reader in readers:
        with reader:
            consistent_count += check_snapshot(reader, model)

    last_version = model.history[-1]["version"]
    wait_for_sync(pg)
    take_snapshot(pg)
    consistent_count += check_snapshot(pg, model)
    assert consistent_count > 0 or deployment.version < (5, 0)
    model.assert_is_state(pg.execute_sql(ROWS_QUERY), last_version)
    assert_sync_is_exact(pg)

    for name in dumps:
        with pg.server.create_database(name) as restored:
            pg.server.run("pg_restore", "--exit-on-error", f"--dbname={name}", name)
            take_snapshot(restored)
            check_snapshot(restored, model)
            restored.execute_sql("SELECT mongo_cdc.resume('copy')")
            wait_for_sync(restored)
            model.assert_is_state(restored.execute_sql(ROWS_QUERY), last_version)
            assert_no_widening_remains(restored)
        pg.server.drop_database(name)
