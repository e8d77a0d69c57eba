"""Inbound streaming in the background worker: convergence, atomicity, wait() and pause()."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg2
import pytest
from bson import ObjectId

from support import raises, wait_until
from support.inbound import (
    assert_tables_equal,
    get_status,
    record_commands,
    start_sync,
    wait_for_sync,
)

BOOK_COLUMNS = (
    '_id text, title text, isbn text, "pageCount" integer, "publishedDate" timestamptz,'
    " status text, authors text[], categories text[], extra jsonb OPTIONS (metadata 'extra')"
)


def test_target_matches_real_collection_after_writes(pg, import_collection):
    books = import_collection("books")
    start_sync(pg, "books", BOOK_COLUMNS)
    assert pg.fetch_value("SELECT count(*) FROM copy") == 431
    assert assert_tables_equal(pg, "books")

    books.insert_many([{"title": "New"}, {"_id": 9000, "title": "Newer", "authors": ["A"]}])
    books.update_many({"status": "MEAP"}, {"$set": {"status": "PUBLISH"}})
    books.update_many({"pageCount": {"$gt": 600}}, {"$push": {"authors": "Editor"}})
    books.update_many({"pageCount": 0}, {"$unset": {"isbn": 1}, "$set": {"draft": True}})
    books.replace_one({"_id": 3}, {"title": "Replaced"})
    deleted = books.delete_many({"categories": "Java"}).deleted_count
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT count(*) FROM copy") == 433 - deleted
    assert assert_tables_equal(pg, "books")


def test_changes_are_applied_without_wait_call(pg, mongo, deployment):
    mongo.create_collection("items")
    start_sync(pg, "items", "_id text, n integer")
    key = mongo.items.insert_one({"n": 1}).inserted_id
    wait_until(lambda: pg.execute_sql("TABLE copy"), equals=[(str(key), 1)])
    assert get_status(pg, "state, consistent") == ("streaming", deployment.version >= (5, 0))
    pid = get_status(pg, "pid")
    activity = "SELECT backend_type, application_name FROM pg_stat_activity WHERE pid = %s"
    assert pg.execute_sql(activity, pid) == [("mongo_cdc worker", "copy")]


def test_updates_are_applied_from_event_or_refetched_in_one_query(pg, mongo):
    mongo.items.insert_many({"_id": i, "n": 0, "sub": {"n": 0}} for i in range(500))
    start_sync(pg, "items", "_id integer, n integer, sub json")

    for update, expected_find_count in ({"$inc": {"n": 1}}, 0), ({"$inc": {"sub.n": 1}}, 1):
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")
        mongo.items.update_many({}, update)
        with record_commands(mongo, "items") as commands:
            pg.execute_sql("SELECT mongo_cdc.resume('copy')")
            wait_for_sync(pg)
        assert sum("find" in command for command in commands) == expected_find_count
        assert assert_tables_equal(pg, "items")


def apply_random_write(rng, items):
    key = {"_id": rng.randrange(12)}
    value = rng.choice([1, 2, None, "mismatch", 2.5])
    field = rng.choice(["a", "b", "sub", "unknown"])
    operation = rng.randrange(8)
    if operation == 0:
        items.delete_one(key)
    elif operation == 1:
        items.replace_one(key, {field: value}, upsert=True)
    elif operation == 2:
        items.update_one(key, {"$unset": {field: 1}})
    elif operation == 3:
        items.update_one(key | {"sub": {"$type": "object"}}, {"$set": {"sub.x": value}})
    elif operation == 4:
        items.update_one(key, [{"$set": {"sub": {"x": "$a"}, "list": [value]}}])
    elif operation == 5:
        items.update_one(key, {"$rename": {"a": "b"}})
    else:
        items.update_one(key, {"$set": {field: value}}, upsert=True)


@pytest.mark.parametrize("options", [{}, {"filter": '{"a": {"$ne": 2}}'}])
def test_target_converges_after_random_writes(pg, mongo, options):
    rng = random.Random(7)
    mongo.create_collection("items")
    columns = '_id integer, a integer, b integer, "sub.x" integer, list jsonb'
    start_sync(pg, "items", f"{columns}, extra jsonb OPTIONS (metadata 'extra')", **options)
    for iteration in range(30):
        if iteration % 2:
            pg.execute_sql("SELECT mongo_cdc.pause('copy')")
        for _ in range(rng.randrange(1, 25)):
            apply_random_write(rng, mongo.items)
        if iteration % 2:
            pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
        assert assert_tables_equal(pg, "items"), iteration


def test_transactions_stay_atomic_across_worker_crashes(new_postgres, deployment, mongo):
    pg = new_postgres().create_database("bank")
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    count = 20_000
    for name in "checking", "savings":
        mongo[name].insert_many(
            {"_id": i, "balance": 100, "log": {"n": 0}, "pad": "x" * 300} for i in range(count)
        )
        pg.create_foreign_table(name, "_id integer, balance integer, log jsonb")
    options = {"scan_incremental_snapshot_chunk_size_mb": 1, "poll_max_batch_size": 3}
    with pg.transaction():
        for name in "checking", "savings":
            pg.execute_sql(
                "SELECT mongo_cdc.sync_table(%s, %s, 'bank', %s)", name, f"{name}_copy", options
            )
    finished = threading.Event()
    sums = []

    def run_transfers():
        rng = random.Random(1)
        with deployment.client.start_session() as session:
            while not finished.is_set():
                amount = rng.randrange(1, 9)
                with session.start_transaction():
                    for name, change in ("checking", -amount), ("savings", amount):
                        increments = {"balance": change, **rng.choice([{}, {"log.n": 1}])}
                        key = {"_id": rng.randrange(count)}
                        mongo[name].update_one(key, {"$inc": increments}, session=session)

    def record_sums():
        with pg.open_session() as reader:
            while not finished.is_set():
                with suppress(psycopg2.Error):
                    sums.extend(
                        reader.fetch_column(
                            "SELECT (SELECT sum(balance) FROM checking_copy)"
                            " + (SELECT sum(balance) FROM savings_copy)"
                            " FROM mongo_cdc.status WHERE consistent"
                        )
                    )
                finished.wait(0.005)

    rng = random.Random(2)
    phases = set()
    with ThreadPoolExecutor() as threads:
        tasks = [threads.submit(run_transfers), threads.submit(record_sums)]
        try:
            for fault_index in range(8):
                if fault_index == 4:
                    wait_for_sync(pg, "bank")
                pid = wait_until(lambda: get_status(pg, "pid", "bank"))
                finished.wait(rng.uniform(0, 0.02 if fault_index < 4 else 0.3))
                phases.add(get_status(pg, "state", "bank"))
                if fault_index % 2:
                    pg.server.crash(pid)
                else:
                    pg.execute_sql("SELECT pg_terminate_backend(%s, 5000)", pid)
            wait_for_sync(pg, "bank")
        finally:
            finished.set()
        for task in tasks:
            task.result()

    wait_for_sync(pg, "bank")
    assert {"snapshot", "streaming"} <= phases
    assert set(sums) == ({200 * count} if deployment.version >= (5, 0) else set())
    assert assert_tables_equal(pg, "checking", "checking_copy") and assert_tables_equal(
        pg, "savings", "savings_copy"
    )


def test_transaction_larger_than_batch_is_applied_atomically(pg, mongo, deployment):
    mongo.create_collection("items")
    start_sync(pg, "items", "_id integer, pad text")
    counts = set()
    with deployment.client.start_session() as session, session.start_transaction():
        documents = ({"_id": i, "pad": "x" * 1000} for i in range(12_000))
        mongo.items.insert_many(documents, session=session)
        mongo.items.update_one({"_id": 0}, {"$set": {"pad": "last"}}, session=session)
    wait_until(lambda: counts.add(pg.fetch_value("SELECT count(*) FROM copy")) or 12_000 in counts)
    assert counts <= {0, 12_000}
    assert pg.fetch_value("SELECT count(DISTINCT xmin::text) FROM copy") == 1
    assert assert_tables_equal(pg, "items")


def test_ids_with_similar_text_stay_distinct(pg, mongo):
    oid = ObjectId()
    keys = [1, 2, "1", oid, str(oid), None, {"a": 1, "b": 2}, {"b": 2, "a": 1}, "a\0x", "a\0y"]
    mongo.items.insert_many({"_id": key, "n": n} for n, key in enumerate(keys))
    start_sync(pg, "items", "_id text, n integer")
    assert pg.fetch_column("SELECT n FROM copy ORDER BY n") == list(range(len(keys)))

    for n, key in enumerate(keys):
        mongo.items.delete_one({"_id": float(key) if key == 1 else key})
        wait_for_sync(pg)
        assert pg.fetch_column("SELECT n FROM copy ORDER BY n") == list(range(n + 1, len(keys)))


def test_wait_raises_error_if_it_cannot_succeed(pg, mongo):
    mongo.create_collection("items")
    pg.create_foreign_table("items", "_id integer")
    with raises("object_not_in_prerequisite_state", "not committed"), pg.transaction():
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy')")
        wait_for_sync(pg)
    assert pg.execute_sql("TABLE mongo_cdc.status") == []

    pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy')")
    with raises(match="snapshot"), pg.transaction("ISOLATION LEVEL REPEATABLE READ"):
        wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    with raises("object_not_in_prerequisite_state", "paused.*resume"):
        wait_for_sync(pg)
    wait_until(lambda: get_status(pg, "state, pid"), equals=("paused", None))


def test_wait_reports_progress_and_times_out(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", "_id integer")
    with pg.open_session() as blocker, blocker.transaction():
        blocker.execute_sql("LOCK copy")
        mongo.items.insert_one({"_id": 1})
        with raises("query_canceled", "timed out.*retrying.*lock timeout"):
            pg.execute_sql("SELECT mongo_cdc.wait('copy', '5.5 s')")
    assert "waiting for sync" in pg.notices[-1]
    wait_for_sync(pg)
    assert get_status(pg, "state") == "streaming" and pg.fetch_column("TABLE copy") == [1]


def test_catch_up_runs_concurrently_with_worker(pg, mongo):
    mongo.items.insert_many({"_id": i} for i in range(100))
    pg.create_foreign_table("items", "_id integer")
    pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy')")
    for i in range(100, 105):
        mongo.items.insert_one({"_id": i})
        pg.execute_sql("CALL mongo_cdc.catch_up('copy')")
        assert pg.fetch_value("SELECT count(*) FROM copy") == i + 1
    pg.execute_sql("DO $$ BEGIN CALL mongo_cdc.catch_up('copy'); END $$")


def test_worker_blocked_by_uncommitted_change_is_a_lock_waiter(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", "_id integer")
    worker_pid = get_status(pg, "pid")
    with pg.open_session() as session, session.transaction():
        session.execute_sql("SELECT mongo_cdc.alter_sync('copy')")
        blocker_pid = session.fetch_value("SELECT pg_backend_pid()")
        mongo.items.insert_one({"_id": 1})

        # The wait outlasts the worker's lock_timeout, which is half of deadlock_timeout.
        blockers = f"""SELECT pg_blocking_pids(pid) FROM pg_locks
            WHERE pid = {worker_pid} AND NOT granted
            AND clock_timestamp() - waitstart > current_setting('deadlock_timeout')::interval"""
        assert wait_until(lambda: pg.fetch_column(blockers)) == [[blocker_pid]]
    wait_for_sync(pg)
    assert pg.fetch_column("TABLE copy") == [1] and get_status(pg, "last_error") is None


def test_sync_writes_nothing_after_pause_commits(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", "_id integer")
    for i in range(10):
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")
        mongo.items.insert_one({"_id": i})
        wait_until(lambda: get_status(pg, "pid") is None)
        assert pg.fetch_value("SELECT count(*) FROM copy") == i
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.drop_sync('copy')")
    workers = "SELECT FROM pg_stat_activity WHERE backend_type ~ 'mongo_cdc' AND datname = %s"
    wait_until(lambda: pg.execute_sql(workers, pg.database), equals=[])
