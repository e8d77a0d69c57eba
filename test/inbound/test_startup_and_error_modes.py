"""Startup modes, soft deletes, metrics, and handling of documents that cannot be applied."""

import time

import pytest

from support import raises, wait_until
from support.inbound import (
    assert_tables_equal,
    create_collection_with_images,
    create_sync,
    get_status,
    record_commands,
    start_sync,
    sync_paused,
    wait_for_sync,
)

ITEMS = "_id integer, n integer"
METADATA_COLUMNS = (
    "kind text OPTIONS (metadata 'row_kind'), at timestamptz OPTIONS (metadata 'op_ts'),"
    " ms bigint OPTIONS (metadata 'ts_ms')"
)


def test_latest_offset_mode_starts_at_sync_creation(pg, mongo):
    mongo.items.insert_many([{"_id": 1, "n": 1}, {"_id": 2, "n": 2}])
    with pg.transaction():
        create_sync(pg, "items", ITEMS, sync={"scan.startup.mode": "latest-offset"})
        mongo.items.insert_one({"_id": 3, "n": 3})
    mongo.items.update_one({"_id": 2}, {"$set": {"other": 1}})
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == [(2, 2), (3, 3)]


def test_timestamp_mode_starts_at_past_time(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    start_seconds = mongo.command("ping")["operationTime"].time + 1
    wait_until(lambda: time.time() > start_seconds)
    mongo.items.insert_one({"_id": 2})
    options = {
        "scan_startup_mode": "timestamp",
        "scan_startup_timestamp_millis": start_seconds * 1000,
    }
    start_sync(pg, "items", ITEMS, sync=options)
    assert pg.fetch_column("SELECT _id FROM copy") == [2]

    with raises("invalid_parameter_value", "already passed"):
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'late', 'copy', %s)", options)
    options["scan_startup_timestamp_millis"] += 3_600_000
    with raises("invalid_parameter_value", "future"):
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'early', options => %s)", options)


@pytest.mark.on("replica_set", "standalone")
def test_snapshot_mode_copies_once(pg, mongo):
    mongo.items.insert_many({"_id": i, "n": i} for i in range(3))
    start_sync(pg, "items", ITEMS, sync={"scan_startup_mode": "snapshot"})
    assert assert_tables_equal(pg, "items")
    wait_until(lambda: get_status(pg, "state, pid, consistent"), equals=("done", None, False))

    mongo.items.delete_one({"_id": 0})
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT _id, problem FROM mongo_cdc.verify('copy')") == [("0", "extra")]
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")


@pytest.mark.on("standalone")
def test_standalone_source_is_rejected_with_hint(pg, mongo):
    mongo.create_collection("items")
    with raises("object_not_in_prerequisite_state", "not a replica set.*rs.initiate"):
        create_sync(pg, "items", ITEMS)


def test_metadata_columns_describe_last_change(pg, mongo):
    mongo.items.insert_many([{"_id": 1}, {"_id": 2}])
    start_sync(
        pg,
        "items",
        f"{ITEMS}, {METADATA_COLUMNS}, source text OPTIONS (metadata 'collection_name')",
    )
    mongo.items.update_one({"_id": 2}, {"$set": {"n": 1}})
    mongo.items.insert_one({"_id": 3})
    wait_for_sync(pg)
    query = (
        "SELECT kind, at > now() - interval '1 min', ms = extract(epoch FROM at) * 1000, source"
        " FROM copy ORDER BY _id"
    )
    expected = [(k, new, True, "items") for k, new in (("+I", False), ("+U", True), ("+I", True))]
    assert pg.execute_sql(query) == expected

    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert pg.execute_sql(query) == expected
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []


def test_ignore_delete_retains_deleted_rows(pg, mongo):
    mongo.items.insert_many({"_id": i, "n": 0} for i in range(1, 6))
    start_sync(
        pg, "items", f"{ITEMS}, {METADATA_COLUMNS}", sync={"scan.ignore-delete.enabled": True}
    )
    rows = "SELECT _id, n, kind FROM copy ORDER BY 1"
    with sync_paused(pg):
        mongo.items.delete_one({"_id": 1})
        mongo.items.update_one({"_id": 2}, {"$set": {"n": 2}})
        mongo.items.delete_many({"_id": {"$in": [2, 3]}})
        mongo.items.insert_many([{"_id": 3, "n": 3}, {"_id": 6, "n": 6}])
        mongo.items.delete_one({"_id": 6})
    expected_rows = [
        (1, 0, "-D"),
        (2, 2, "-D"),
        (3, 3, "+I"),
        (4, 0, "+I"),
        (5, 0, "+I"),
        (6, 6, "-D"),
    ]
    assert pg.execute_sql(rows) == expected_rows
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []

    with sync_paused(pg):
        mongo.items.delete_one({"_id": 4})
        mongo.items.insert_one({"_id": 1, "n": 0})
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    expected_rows[0], expected_rows[3] = (1, 0, "+I"), (4, 0, "-D")
    assert pg.execute_sql(rows) == expected_rows

    mongo.items.drop()
    wait_for_sync(pg)
    assert pg.execute_sql(rows) == [(key, n, "-D") for key, n, _ in expected_rows]


def test_post_images_avoid_refetch(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items").insert_one(
        {"_id": 1, "sub": {"n": 0}}
    )
    start_sync(pg, "items", "_id integer, sub jsonb", sync={"scan.full-changelog": True})
    with record_commands(mongo, "items") as commands:
        mongo.items.update_one({}, {"$inc": {"sub.n": 1}})
        wait_for_sync(pg)
    assert not any("find" in command for command in commands)
    assert assert_tables_equal(pg, "items")


def test_type_mismatch_stops_sync_until_document_is_corrected(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS, sync={"poll_max_batch_size": 2})
    mongo.items.insert_one({"_id": 1, "n": "one"})
    for i in range(2, 9):
        mongo.items.insert_one({"_id": i, "n": i})
    with raises("data_exception", "stopped.*string as integer.*_id 1.*extra"):
        wait_for_sync(pg)
    state, error, hint, errors = get_status(
        pg, "state, last_error, error_hint, num_records_in_errors"
    )
    assert (state, '"n"' in error, "extra" in hint, errors > 0) == ("error", True, True, True)
    assert pg.execute_sql("TABLE copy") == []

    mongo.items.update_one({"_id": 1}, {"$set": {"n": 1}})
    wait_for_sync(pg)
    assert get_status(pg, "state") == "streaming" and assert_tables_equal(pg, "items")


def test_type_mismatch_in_snapshot_is_resolved_by_widening_column(pg, mongo):
    mongo.items.insert_many([{"_id": 1, "n": 1}, {"_id": 2, "n": 2**40}])
    create_sync(pg, "items", ITEMS)
    with raises("data_exception", "long as integer"):
        wait_for_sync(pg)
    pg.execute_sql("ALTER FOREIGN TABLE items ALTER n TYPE bigint")
    wait_until(lambda: get_status(pg, "state"), equals="streaming")
    assert assert_tables_equal(pg, "items")


def test_rejected_documents_stay_in_rejects_until_resolved(pg, mongo):
    mongo.items.insert_many({"_id": i, "n": "bad" if i == 7 else i, "pin": 1} for i in range(50))
    pg.execute_sql(
        "CREATE TABLE copy (_id integer PRIMARY KEY, n integer CONSTRAINT small CHECK (n < 99))"
    )
    start_sync(pg, "items", ITEMS, sync={"on_error": "park", "exclude_fields": "pin"})
    mongo.items.update_many({"_id": {"$in": [1, 2, 3]}}, {"$set": {"n": 100}})
    mongo.items.insert_one({"_id": "text"})
    wait_for_sync(pg)
    rejects = "SELECT _id, sqlstate FROM mongo_cdc.rejects ORDER BY 1"
    check_violations = [(key, "23514") for key in "123"]
    assert pg.execute_sql(rejects) == [*check_violations, ("7", "22000"), ("text", "22000")]
    assert pg.fetch_value("SELECT document FROM mongo_cdc.rejects WHERE _id = '7'") == {
        "_id": 7,
        "n": "bad",
    }
    assert get_status(pg, "state, parked_rows, consistent") == ("streaming", 5, False)
    problems = pg.execute_sql("SELECT _id, problem FROM mongo_cdc.verify('copy') ORDER BY 1")
    assert problems == [(k, "different") for k in "123"] + [("7", "missing"), ("text", "missing")]

    mongo.items.update_one({"_id": 7}, {"$set": {"n": 7}})
    mongo.items.update_one({"_id": 2}, {"$set": {"unrelated": 1}})
    mongo.items.delete_many({"_id": {"$in": [1, "text"]}})
    wait_for_sync(pg)
    assert pg.execute_sql(rejects) == check_violations[1:]

    assert pg.fetch_value("SELECT mongo_cdc.retry_rejects('copy')") == 2
    wait_for_sync(pg)
    assert pg.execute_sql(rejects) == check_violations[1:]
    pg.execute_sql("ALTER TABLE copy DROP CONSTRAINT small; SELECT mongo_cdc.retry_rejects('copy')")
    wait_for_sync(pg)
    assert pg.execute_sql(rejects) == [] and assert_tables_equal(pg, "items")


def test_status_reports_metrics(pg, mongo, deployment):
    mongo.items.insert_many({"_id": i} for i in range(10))
    start_sync(pg, "items", ITEMS)
    mongo.items.insert_one({"_id": 10})
    wait_for_sync(pg)
    assert get_status(pg, "num_records_in, num_records_in_errors") == (11, 0)
    assert all(
        get_status(
            pg,
            "num_bytes_in > 100, num_bytes_in_per_second > 0, num_records_in_per_second > 0,"
            " current_fetch_event_time_lag <= current_emit_event_time_lag,"
            " current_emit_event_time_lag <= watermark_lag, source_idle_time < '30 s',"
            " lag < '30 s', oplog_headroom >= '0', applied_through <= clock_timestamp()",
        )
    )
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    wait_until(lambda: get_status(pg, "pid") is None)
    assert get_status(pg, "lag") < get_status(pg, "lag")


@pytest.mark.parametrize("interval", ["100ms", 0])
def test_heartbeats_advance_idle_checkpoint(pg, mongo, interval):
    mongo.create_collection("items")
    start_sync(
        pg, "items", ITEMS, sync={"heartbeat_interval_ms": interval, "poll_await_time_ms": 50}
    )
    checkpoint = "SELECT resume_token FROM mongo_cdc.checkpoints"
    token, applied_through = pg.fetch_value(checkpoint), get_status(pg, "applied_through")
    mongo.others.insert_one({})
    if interval:
        wait_until(lambda: pg.fetch_value(checkpoint) > token)
    else:
        wait_until(
            lambda: (get_status(pg, "applied_through") - applied_through).total_seconds() > 0.5
        )
        assert pg.fetch_value(checkpoint) == token


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_catch_up_continues_after_document_is_corrected(pg, mongo):
    mongo.create_collection("items")
    create_sync(pg, "items", ITEMS, sync={"poll_max_batch_size": 1})
    pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    mongo.items.insert_one({"_id": 1, "n": "bad"})
    with raises(match="cannot read BSON string"):
        pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    mongo.items.update_one({}, {"$set": {"n": 1}})
    pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    assert assert_tables_equal(pg, "items")

    mongo.items.insert_one({"_id": 2})
    with record_commands(mongo, "items") as commands:
        pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    assert assert_tables_equal(pg, "items") and not any("find" in command for command in commands)


def test_update_fills_new_column_in_latest_offset_mode(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS, sync={"scan_startup_mode": "latest-offset"})
    mongo.items.insert_one({"_id": 1, "n": 1, "m": 5})
    wait_for_sync(pg)
    pg.execute_sql("ALTER FOREIGN TABLE items ADD m integer")
    wait_for_sync(pg)
    with sync_paused(pg):
        mongo.items.update_one({}, {"$set": {"n": 2}})
    assert pg.execute_sql("TABLE copy") == [(1, 2, 5)]


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_catch_up_uses_read_committed_in_serializable_session(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    pg.execute_sql("""CREATE TABLE copy (_id integer PRIMARY KEY,
        isolation text DEFAULT current_setting('transaction_isolation'))""")
    create_sync(pg, "items", "_id integer")
    pg.execute_sql("SET default_transaction_isolation = serializable")
    pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    mongo.items.insert_one({"_id": 2})
    pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
    assert pg.fetch_column("SELECT isolation FROM copy") == ["read committed"] * 2
    assert pg.fetch_value("SHOW transaction_isolation") == "serializable"
