"""Syncs with mode 'changelog', and the function changes()."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from bson import Binary, Decimal128, Int64, Regex, Timestamp, json_util

from support import ROOT, raises, wait_until
from support.inbound import (
    create_collection_with_images,
    create_sync,
    get_status,
    start_sync,
    sync_paused,
    wait_for_sync,
)

ITEMS = "_id integer, n integer"
CHANGELOG = {"mode": "changelog"}
FULL_CHANGELOG = CHANGELOG | {"scan_full_changelog": True}


@pytest.fixture
def items(deployment, mongo):
    return create_collection_with_images(deployment, mongo, "items")


def fetch_changelog(pg):
    return pg.execute_sql("SELECT _row_kind, _id, n FROM copy ORDER BY _seq")


def write_history(items):
    for n in 1, 2, 3:
        items.update_one({"_id": 1}, {"$set": {"n": n}})
    items.delete_one({"_id": 1})
    items.insert_one({"_id": 1, "n": 4})


@pytest.mark.parametrize(
    "options, rows",
    [
        (CHANGELOG, "+I0 +U1 +U2 +U3 -D +I4"),
        (FULL_CHANGELOG, "+I0 -U0 +U1 -U1 +U2 -U2 +U3 -D3 +I4"),
        (CHANGELOG | {"scan_ignore_delete_enabled": True}, "+I0 +U1 +U2 +U3 +I4"),
        (CHANGELOG | {"filter": {"n": {"$in": [1, 2, 4]}}}, "+I1 +U2 -D +I4"),
        (FULL_CHANGELOG | {"filter": {"n": {"$gte": 2}}}, "+I2 -U2 +U3 -D3 +I4"),
    ],
)
def test_changelog_records_every_change(pg, items, options, rows):
    items.insert_one({"_id": 1, "n": 0})
    start_sync(pg, "items", ITEMS, sync=options)
    with sync_paused(pg):
        write_history(items)
    assert fetch_changelog(pg) == [
        (row[:2], 1, int(row[2]) if row[2:] else None) for row in rows.split()
    ]
    assert pg.fetch_value("SELECT max(_op_ts) > now() - interval '1 min' FROM copy")


def test_missing_image_setting_raises_error_with_hint(pg, mongo, deployment):
    mongo.create_collection("items")
    hint = 'collMod: "items"' if deployment.version >= (6, 0) else "6.0 or later"
    with raises(match=hint):
        create_sync(pg, "items", ITEMS, sync=CHANGELOG)


def test_missing_image_stops_changelog_until_resync(pg, mongo, items):
    items.insert_many([{"_id": 1, "n": 0}, {"_id": 2, "n": 0}])
    start_sync(pg, "items", ITEMS, sync=CHANGELOG)
    mongo.command("collMod", "items", changeStreamPreAndPostImages={"enabled": False})
    items.update_one({"_id": 1}, {"$set": {"n": 1}})
    items.delete_one({"_id": 2})
    with raises("object_not_in_prerequisite_state", "no image.*resync.*collMod"):
        wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert fetch_changelog(pg)[2:] == [("-D", 1, None), ("-D", 2, None), ("+I", 1, 1)]


def test_event_larger_than_16_mb_is_split(pg, items):
    items.insert_one({"_id": 1, "s": "a" * 9_000_000})
    start_sync(pg, "items", "_id integer, s text", sync=FULL_CHANGELOG)
    items.update_one({}, {"$set": {"s": "b" * 9_000_000}})
    wait_for_sync(pg)
    with sync_paused(pg):
        items.delete_one({})
    rows = pg.execute_sql("SELECT _row_kind || left(s, 1), length(s) FROM copy ORDER BY _seq")
    assert rows == [(kind, 9_000_000) for kind in ("+Ia", "-Ua", "+Ub", "-Db")]


def test_changelog_is_exact_after_concurrent_writes_and_worker_restarts(pg, items):
    document_count = 12_000
    items.insert_many({"_id": i, "n": 0, "pad": "x" * 400} for i in range(document_count))
    finished = threading.Event()

    def write():
        rng = random.Random(3)
        while not finished.is_set():
            key = {"_id": rng.randrange(0, document_count, 97)}
            if rng.random() < 0.1:
                items.delete_one(key)
            else:
                items.update_one(key, {"$inc": {"n": 1}}, upsert=True)

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            create_sync(
                pg,
                "items",
                ITEMS,
                sync=FULL_CHANGELOG | {"scan_incremental_snapshot_chunk_size_mb": 1},
            )
            for rows in 1, document_count // 2, document_count + 100:
                wait_until(lambda: pg.fetch_value("SELECT count(*) FROM copy") >= rows)
                pg.execute_sql("SELECT pg_terminate_backend(pid, 5000) FROM mongo_cdc.status")
            wait_for_sync(pg)
        finally:
            finished.set()
        writer.result()
    wait_for_sync(pg)

    # Each row must be consistent with the preceding rows, so none is missing or duplicated.
    replayed = {}
    for kind, key, n in fetch_changelog(pg):
        if kind.startswith("-"):
            assert replayed.pop(key) == n
        else:
            assert key not in replayed
            replayed[key] = n
    assert replayed == {document["_id"]: document["n"] for document in items.find()}
    assert get_status(pg, "state") == "streaming"


def fetch_changes(pg, mongo, token=None, collection="items", start_time=None, **options):
    query = "SELECT resume_token, event FROM mongo_cdc.changes('mongo', %s, %s, %s, %s, %s)"
    rows = pg.execute_sql(query, mongo.name, collection, token, start_time, options)
    return rows[-1][0], [event for _, event in rows if event]


@pytest.mark.on("replica_set", "sharded")
def test_changes_resumes_from_token(pg, mongo):
    mongo.items.insert_one({"_id": 0})
    token, events = fetch_changes(pg, mongo)
    assert events == []

    mongo.items.insert_one({"_id": 1, "n": 0, "pin": 7})
    mongo.others.insert_one({})
    mongo.items.update_one({"_id": 1}, {"$set": {"n": 1, "pin": 8}})
    token_data = json_util.loads(token)["_data"].lower()
    next_token, events = fetch_changes(pg, mongo, f" {token_data} ", exclude_fields="pin")
    assert [(event["operationType"], event["fullDocument"]) for event in events] == [
        ("insert", {"_id": 1, "n": 0}),
        ("update", {"_id": 1, "n": 1}),
    ]
    assert "pin" not in str(events)
    assert len(fetch_changes(pg, mongo, token, "items|others")[1]) == 3
    assert fetch_changes(pg, mongo, next_token)[1] == []

    mongo.items.drop()
    mongo.items.insert_one({"_id": 2})
    assert [event["operationType"] for event in fetch_changes(pg, mongo, next_token)[1]] == [
        "drop",
        "insert",
    ]
    with raises("invalid_parameter_value", "invalid resume token"):
        fetch_changes(pg, mongo, "yesterday")


def test_driver_resumes_from_token_with_decimal_key(pg, mongo):
    mongo.create_collection("items")
    options = {"poll_max_batch_size": 1, "capture_method": "change_stream"}
    start_sync(pg, "items", "_id numeric", sync=options)
    pg.execute_sql(
        "CREATE TABLE tokens (token text);"
        "CREATE FUNCTION record_token() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN INSERT INTO public.tokens VALUES (NEW.resume_token); RETURN NEW; END';"
        "CREATE TRIGGER record_token AFTER UPDATE ON mongo_cdc.checkpoints"
        " FOR EACH ROW EXECUTE FUNCTION record_token();"
        "ALTER TABLE mongo_cdc.checkpoints ENABLE ALWAYS TRIGGER record_token"
    )
    first, _ = fetch_changes(pg, mongo)
    keys = [Decimal128("0.10"), Decimal128("0.20")]
    with sync_paused(pg):
        for key in keys:
            mongo.items.insert_one({"_id": key})
    token = pg.fetch_column(
        "SELECT resume_token FROM mongo_cdc.changes('mongo', %s, 'items', %s)", mongo.name, first
    )[0]
    assert token in pg.fetch_column("TABLE tokens")
    with mongo.items.watch(start_after=json_util.loads(token)) as stream:
        assert next(stream)["documentKey"] == {"_id": keys[1]}
    for token_text in token, json_util.loads(token)["_data"]:
        assert len(fetch_changes(pg, mongo, token_text)[1]) == 1


def test_changes_returns_debezium_format(pg, mongo, items):
    """The expected values have the form that Debezium 3.5 emits for the same writes."""
    start_time = pg.fetch_value("SELECT now()")
    items.insert_one({"_id": "k", "x": 1, "a": [1, 2, 3], "pad": "x" * 200})
    items.update_one({}, {"$set": {"o.p": 2}, "$unset": {"x": 1}})
    items.update_one({}, [{"$set": {"a": [1, 2]}}])
    items.replace_one({}, {"n": 5})
    with mongo.client.start_session() as session:
        session.with_transaction(lambda _: items.delete_one({}, session=session))
    _, events = fetch_changes(
        pg, mongo, start_time=start_time, format="debezium", scan_full_changelog=True
    )
    assert [(event["op"], event["key"]) for event in events] == [
        (operation, {"id": '"k"'}) for operation in "cuuud"
    ]
    assert [event["updateDescription"] for event in events] == [
        None,
        {"removedFields": ["x"], "updatedFields": '{"o": {"p": 2}}', "truncatedArrays": None},
        {
            "removedFields": None,
            "updatedFields": "{}",
            "truncatedArrays": [{"field": "a", "size": 2}],
        },
        None,
        None,
    ]
    insert, *_, delete = events
    assert (insert["before"], insert["transaction"], delete["after"]) == (None, None, None)
    assert delete["before"] == '{"_id": "k","n": 5}'
    assert (insert["source"]["lsid"], insert["source"]["txnNumber"]) == (None, None)

    source = delete["source"]
    millis = source.pop("wallTime")
    assert json_util.loads(source.pop("lsid")).keys() == {"id", "uid"}
    assert source.pop("txnNumber") > 0 and source.pop("ord") > 0 and source.pop("version")
    assert source == {
        "connector": "mongodb",
        "name": "mongo",
        "ts_ms": millis,
        "ts_us": millis * 1000,
        "ts_ns": millis * 1000_000,
        "snapshot": "false",
        "db": mongo.name,
        "sequence": None,
        "collection": "items",
    }


def test_debezium_format_has_extended_json_v1_without_excluded_fields(pg, mongo, items):
    start_time = pg.fetch_value("SELECT now()")
    items.insert_one(
        {
            "_id": Int64(7),
            "d": datetime(1970, 1, 1, 0, 0, 1),
            "b": Binary(b"a", 0x8A),
            "r": Regex("^a", "i"),
            "t": Timestamp(3, 4),
            "a": [Int64(1), 1.0],
            "secret": 1,
        }
    )
    items.update_one({}, {"$set": {"secret": 2}})
    _, (insert, update) = fetch_changes(
        pg, mongo, start_time=start_time, format="debezium", exclude_fields="secret"
    )
    assert insert["key"] == {"id": '{"$numberLong": "7"}'}
    assert insert["after"] == (
        '{"_id": {"$numberLong": "7"},"d": {"$date": 1000},"b": {"$binary": "YQ==","$type": "8A"},'
        '"r": {"$regex": "^a","$options": "i"},"t": {"$timestamp": {"t": 3,"i": 4}},'
        '"a": [{"$numberLong": "1"},1.0]}'
    )
    assert "secret" not in str(update)


def test_changelog_starts_streaming_under_continuous_writes(pg, mongo, deployment):
    items = create_collection_with_images(deployment, mongo, "items")
    items.insert_many({"_id": n} for n in range(50))
    finished = threading.Event()

    def write():
        while not finished.is_set():
            items.update_many({}, {"$inc": {"n": 1}})

    with ThreadPoolExecutor() as pool:
        pool.submit(write)
        try:
            create_sync(pg, "items", ITEMS, sync=CHANGELOG | {"poll_max_batch_size": 1})
            pg.execute_sql("SELECT mongo_cdc.wait('copy', '20 s')")
            assert get_status(pg, "state") == "streaming"
        finally:
            finished.set()


def test_filter_uses_collection_collation(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items")
    start_sync(pg, "items", "_id integer", filter='{"s": "open"}', sync=CHANGELOG)
    mongo.items.insert_many([{"_id": 1, "s": "open"}, {"_id": 2, "s": "OPEN"}])
    wait_for_sync(pg)
    mongo.items.drop()
    mongo.create_collection("items", collation={"locale": "en", "strength": 2})
    mongo.items.insert_one({"_id": 3, "s": "OPEN"})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy WHERE _row_kind = '+I' ORDER BY _seq") == [1, 3]


def test_history_view_of_manual_has_validity_periods(pg, mongo, deployment):
    products = create_collection_with_images(deployment, mongo, "products")
    products.insert_one({"_id": 1, "name": "first"})
    options = CHANGELOG | {"scan_full_changelog": True}
    start_sync(pg, "products", "_id integer, name text", target="products_log", sync=options)
    products.update_one({}, {"$set": {"name": "second"}})
    products.delete_one({})
    products.insert_one({"_id": 1, "name": "third"})
    wait_for_sync(pg, "products_log")
    manual = (ROOT / "docs/syncing.md").read_text()
    pg.execute_sql(re.search(r"CREATE VIEW product_history[^;]*", manual)[0])
    times = pg.fetch_column("SELECT _op_ts FROM products_log WHERE _row_kind <> '-U' ORDER BY _seq")
    snapshot, update, delete, insert = times
    assert snapshot.year == 1970
    assert pg.execute_sql("SELECT name, valid_from, valid_to FROM product_history ORDER BY 1") == [
        ("first", snapshot, update),
        ("second", update, delete),
        ("third", insert, None),
    ]
