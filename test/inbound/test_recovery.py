"""Recovery of snapshots and streams from interruptions, concurrent writes and oplog rollover."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from bson import Binary
from pymongo.errors import OperationFailure

from support import MongoDB, fail_point, raises, wait_until
from support.inbound import (
    ITEMS,
    SMALL_CHUNKS,
    assert_tables_equal,
    create_sync,
    get_status,
    insert_documents,
    record_commands,
    start_sync,
    sync_paused,
    wait_for_sync,
    write_to_target,
)

ADVISORY_LOCK_KEY = 42


def create_blocking_target(pg, key_type="integer", blocking_n=5000):
    """Creates a target whose insert of n = `blocking_n` waits during `block_target`."""
    pg.execute_sql(f"""CREATE TABLE copy (_id {key_type} PRIMARY KEY, n integer);
        CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
            $$ BEGIN PERFORM pg_advisory_xact_lock_shared({ADVISORY_LOCK_KEY}); RETURN NEW; END $$;
        CREATE TRIGGER wait_for_lock BEFORE INSERT ON copy FOR EACH ROW WHEN (NEW.n = {blocking_n})
            EXECUTE FUNCTION wait_for_lock();
        ALTER TABLE copy ENABLE ALWAYS TRIGGER wait_for_lock""")


@contextmanager
def block_target(pg):
    with pg.open_session() as holder:
        holder.execute_sql(f"SELECT pg_advisory_lock({ADVISORY_LOCK_KEY})")
        yield


def wait_until_blocked(pg):
    waiting = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    return wait_until(lambda: pg.fetch_column(waiting))[0]


def test_writes_during_snapshot_are_not_lost(pg, mongo):
    insert_documents(mongo.items)
    create_blocking_target(pg)
    with block_target(pg):
        create_sync(pg, "items", ITEMS, sync=SMALL_CHUNKS)
        wait_until_blocked(pg)
        wait_until(lambda: pg.fetch_value("SELECT percent > 50 FROM mongo_cdc.targets"))
        assert get_status(pg, "state, consistent") == ("snapshot", False)
        mongo.items.update_many({"_id": {"$in": [1, 5001]}}, {"$set": {"n": -1}})
        mongo.items.delete_many({"_id": {"$in": [2, 4999]}})
        mongo.items.insert_one({"_id": -1})
        # The stream is consumed during the snapshot, so the oplog window may be shorter than it.
        wait_until(lambda: pg.execute_sql("SELECT FROM mongo_cdc.sync_backlog"))
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")
    progress = "SELECT state, documents_expected, percent FROM mongo_cdc.targets"
    assert pg.execute_sql(progress) == [("streaming", 10_000, 100)]


def test_finished_chunks_are_not_read_again(pg, mongo):
    insert_documents(mongo.items, key=lambda i: Binary(i.to_bytes(4, "big")))
    create_blocking_target(pg, "bytea")
    with block_target(pg):
        create_sync(pg, "items", "_id bytea, n integer", sync=SMALL_CHUNKS)
        wait_until_blocked(pg)
        pending_chunks_query = "SELECT count(*) FROM mongo_cdc.sync_chunks WHERE copied IS NULL"
        wait_until(lambda: pg.fetch_value(pending_chunks_query), equals=1)
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    with record_commands(mongo, "items") as commands:
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
    assert sum("sort" in command for command in commands) == 1
    assert assert_tables_equal(pg, "items")


def test_collection_dropped_during_snapshot_is_resynced(pg, mongo):
    insert_documents(mongo.items)
    create_blocking_target(pg)
    with block_target(pg):
        create_sync(pg, "items", ITEMS, sync=SMALL_CHUNKS)
        wait_until_blocked(pg)
        mongo.items.drop()
        mongo.items.insert_one({"_id": 1, "n": 7})
        wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, 7)]


def test_snapshot_finishes_without_free_worker_slot(new_postgres, deployment, mongo):
    server = new_postgres(max_worker_processes="2", max_logical_replication_workers="0")
    pg = server.create_database("few_workers")
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    insert_documents(mongo.items)
    start_sync(pg, "items", ITEMS, sync=SMALL_CHUNKS)
    assert assert_tables_equal(pg, "items")

    pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'second')")
    no_worker_status = ("starting", "Raise max_worker_processes.")
    wait_until(lambda: get_status(pg, "state, error_hint", "second"), equals=no_worker_status)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    wait_for_sync(pg, "second")
    assert assert_tables_equal(pg, "items", "second")


@pytest.mark.parametrize("cache", ["4MB", "64MB"])
def test_snapshot_table_is_compact_and_survives_crash(new_postgres, deployment, mongo, cache):
    server = new_postgres(shared_buffers=cache)
    pg = server.create_database("large")
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    insert_documents(mongo.items, 20_000)
    start_sync(pg, "items", ITEMS + ", pad text")
    used = "count(DISTINCT (ctid::text::point)[0])"
    assert pg.fetch_value(f"SELECT pg_relation_size('copy') / 8192.0 / {used} FROM copy") < 1.07

    server.crash(get_status(pg, "pid"))
    pg.reconnect()
    insert_documents(mongo.items, 3000, key=lambda i: -1 - i)
    wait_for_sync(pg)
    pg.execute_sql("VACUUM copy")
    assert assert_tables_equal(pg, "items")


def test_resume_token_stays_valid_after_its_table_is_removed(pg, mongo):
    mongo.create_collection("b")
    mongo.create_collection("a")
    start_sync(pg, "a", ITEMS)
    start_sync(pg, "b", ITEMS, "b_copy", "copy")
    mongo.a.insert_one({"_id": 1})
    wait_until(lambda: pg.execute_sql("TABLE copy"))
    with record_commands(mongo, "b") as commands, sync_paused(pg):
        pg.execute_sql("SELECT mongo_cdc.remove_table('copy', 'copy')")
        mongo.b.insert_one({"_id": 2})
    assert pg.fetch_column("SELECT _id FROM b_copy") == [2]
    assert not any("find" in command for command in commands)


def test_checkpoint_position_is_monotonic(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS, sync={"poll_max_batch_size": 10})
    pg.execute_sql("""CREATE TABLE positions (id serial, position bigint, rows bigint);
        CREATE FUNCTION record_position() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.positions (position, rows)
            SELECT NEW.position, count(*) FROM public.copy; RETURN NEW; END $$;
        CREATE TRIGGER record_position AFTER UPDATE ON mongo_cdc.checkpoints FOR EACH ROW
            EXECUTE FUNCTION record_position();
        ALTER TABLE mongo_cdc.checkpoints ENABLE ALWAYS TRIGGER record_position""")
    with sync_paused(pg):
        w1_items = mongo.items.with_options(write_concern=type(mongo.write_concern)(w=1))
        for i in range(300):
            w1_items.insert_one({"_id": i})
    positions = pg.execute_sql("SELECT position, rows FROM positions ORDER BY id")
    assert positions == sorted(positions) and len(set(rows for _, rows in positions)) >= 25


@pytest.mark.on("large_cache_replica_set")
def test_event_larger_than_16_mb_is_applied(pg, mongo):
    mongo.items.insert_one({"_id": "k" * 500})
    start_sync(pg, "items", "_id text, s text")
    with sync_paused(pg):
        mongo.items.update_one({}, {"$set": {"s": "x" * (16 * 1024 * 1024 - 600)}})
        mongo.items.insert_one({"_id": "z" * 900, "s": "y" * (16 * 1024 * 1024 - 1000)})
    lengths = pg.fetch_column("SELECT 16 * 1024 * 1024 - length(s) FROM copy ORDER BY _id")
    assert lengths == [600, 1000]


def test_update_of_deleted_document_leaves_no_row(pg, mongo):
    mongo.items.insert_one({"_id": 1, "sub": {}})
    start_sync(pg, "items", ITEMS, sync={"poll_max_batch_size": 1})
    with sync_paused(pg):
        mongo.items.update_one({}, {"$set": {"sub.n": 1}})
        mongo.items.delete_one({})
    assert pg.execute_sql("TABLE copy") == []


def test_snapshot_too_old_error_marks_sync_inconsistent(pg, mongo, deployment):
    if deployment.version < (5, 0):
        pytest.skip("snapshot reads at a cluster time require MongoDB 5.0")
    mongo.items.insert_one({"_id": 1, "sub": {"n": 0}})
    create_blocking_target(pg, blocking_n=1)
    start_sync(pg, "items", ITEMS, sync={"poll_max_batch_size": 1})
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    mongo.items.update_one({}, {"$inc": {"sub.n": 1}})
    mongo.items.insert_one({"_id": 2, "n": 1})
    too_old = {"failCommands": ["find"], "errorCode": 239, "namespace": f"{mongo.name}.items"}
    with block_target(pg), fail_point(deployment, mode={"times": 1}, **too_old):
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_until_blocked(pg)
        assert get_status(pg, "consistent") is False
    wait_for_sync(pg)
    assert get_status(pg, "consistent") is True


def test_sync_recovers_from_killed_cursor_and_outage(extension_pg, mongo, deployment, proxy):
    pg = extension_pg
    pg.create_server("mongo", uri=proxy.uri, default_database=mongo.name)
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS)
    admin = deployment.client.admin
    get_more_filter = {"ns": f"{mongo.name}.items", "op": "getmore"}
    operation = wait_until(
        lambda: list(admin.aggregate([{"$currentOp": {}}, {"$match": get_more_filter}]))
    )
    mongo.command("killCursors", "items", cursors=[operation[0]["cursor"]["cursorId"]])
    mongo.items.insert_one({"_id": 1})
    wait_until(lambda: pg.fetch_column("SELECT _id FROM copy"), equals=[1])

    deployment.wait_for_primary().stop()
    wait_until(lambda: get_status(pg, "state"), equals="retrying")
    assert "MongoDB server" in get_status(pg, "last_error")
    deployment.start_stopped_nodes()
    deployment.connect()[mongo.name].items.insert_one({"_id": 2})
    wait_for_sync(pg)
    assert (
        get_status(pg, "state") == "streaming" and pg.fetch_value("SELECT count(*) FROM copy") == 2
    )


def test_verify_has_no_false_positives_under_concurrent_writes(pg, mongo):
    insert_documents(mongo.items, 3000)
    start_sync(pg, "items", ITEMS)
    write_to_target(pg, "UPDATE copy SET n = -n WHERE _id = 2999")
    finished = threading.Event()

    def write():
        rng = random.Random(5)
        while not finished.is_set():
            key = {"_id": rng.randrange(2000)}
            mongo.items.delete_one(key)
            mongo.items.update_one({"_id": rng.randrange(2000)}, {"$inc": {"n": 1}}, upsert=True)

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            for _ in range(15):
                problems = pg.execute_sql("SELECT _id, problem FROM mongo_cdc.verify('copy')")
                assert problems == [("2999", "different")]
        finally:
            finished.set()
        writer.result()


def force_oplog_rollover(deployment):
    """Writes until all current oplog entries have been truncated."""
    oplog = deployment.client.local["oplog.rs"]
    newest = deployment.client.admin.command("ping")["operationTime"]

    def write_and_check_rollover():
        deployment.client.noise.noise.insert_many({"pad": "x" * 100_000} for _ in range(20))
        deployment.client.admin.command("fsync")
        try:
            return oplog.find_one()["ts"] > newest
        except OperationFailure:
            return False

    wait_until(write_and_check_rollover, timeout=120)


def test_oplog_rollover_triggers_resync_or_stops_sync(extension_pg, workspace):
    pg = extension_pg
    deployment = MongoDB.replica_set(workspace, "--syncdelay=1", oplog_mb=1)
    mongo = deployment.client.shop
    pg.create_server("mongo", uri=deployment.uri, default_database="shop")
    insert_documents(mongo.items, 1000)
    start_sync(pg, "items", ITEMS)
    stopping_syncs = {
        "explicit_stop": {"on_history_lost": "stop"},
        "latest_offset": {"scan_startup_mode": "latest-offset"},
    }
    for name, options in stopping_syncs.items():
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', %s, options => %s)", name, options)
    pg.execute_sql("SELECT mongo_cdc.sync_database('mongo', 'shop')")
    pg.execute_sql("SELECT mongo_cdc.wait(name) FROM mongo_cdc.status")
    pg.execute_sql("SELECT mongo_cdc.pause(name) FROM mongo_cdc.status")
    xmin_query = "SELECT xmin::text FROM copy WHERE _id = 500"
    version = pg.fetch_value(xmin_query)

    mongo.items.delete_one({"_id": 1})
    mongo.items.update_one({"_id": 2}, {"$set": {"n": -2}})
    mongo.later.insert_one({"_id": 1})
    force_oplog_rollover(deployment)
    pg.execute_sql("SELECT mongo_cdc.resume(name) FROM mongo_cdc.status")

    counts = set()
    wait_until(lambda: counts.add(pg.fetch_value("SELECT count(*) FROM copy")) or 999 in counts)
    wait_for_sync(pg)
    assert (
        counts <= {1000, 999}
        and assert_tables_equal(pg, "items")
        and pg.fetch_value(xmin_query) == version
    )
    wait_for_sync(pg, "shop")
    assert pg.execute_sql("SELECT (SELECT count(*) FROM shop.items), _id FROM shop.later") == [
        (999, 1)
    ]

    for name in stopping_syncs:
        with raises("object_not_in_prerequisite_state", "no longer in MongoDB's oplog.*resync"):
            wait_for_sync(pg, name)
        assert get_status(pg, "state", name) == "error"
        pg.execute_sql("SELECT mongo_cdc.resync(%s)", name)
        wait_for_sync(pg, name)
        assert assert_tables_equal(pg, "items", name)
    pg.execute_sql("SELECT mongo_cdc.drop_sync(name) FROM mongo_cdc.status")
    deployment.nodes[0].kill()


def test_syncs_of_all_databases_start_after_server_restart(new_postgres, deployment, mongo):
    server = new_postgres()
    sessions = [server.create_database(name) for name in ("one", "two", "three")]
    mongo.items.insert_one({"_id": 1})
    for pg in sessions:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
        start_sync(pg, "items", "_id integer")
    server.stop()
    mongo.items.insert_one({"_id": 2})
    server.start()
    for pg in sessions:
        pg.reconnect()
        wait_until(lambda: pg.fetch_column("TABLE copy ORDER BY 1"), [1, 2])


def test_readers_see_every_row_during_resync(pg, mongo):
    mongo.items.insert_many({"_id": key, "pad": "x" * 500} for key in range(8000))
    start_sync(pg, "items", "_id integer", sync={"scan_incremental_snapshot_chunk_size_mb": 1})
    row_counts = set()

    def is_resync_finished():
        state, count = get_status(pg, "state, (SELECT count(*) FROM copy)")
        row_counts.add(count)
        return state == "streaming"

    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_until(is_resync_finished)
    assert row_counts == {8000}


def test_failing_snapshot_does_not_grow_backlog(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": "bad"})
    create_sync(pg, "items", ITEMS)
    # With this delay, each attempt starts with events already fetched.
    with fail_point(deployment, failCommands=["ping"], blockConnection=True, blockTimeMS=30):
        for _ in range(8):
            mongo.items.insert_one({"_id": 2})
            mongo.items.delete_one({"_id": 2})
            with raises(match="cannot read BSON string"):
                wait_for_sync(pg)
    assert pg.fetch_value("SELECT count(*) FROM mongo_cdc.sync_backlog") <= 2
    mongo.items.update_one({}, {"$set": {"n": 1}})
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")


def test_mongodb_time_limit_error_is_reported_and_retried(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1})
    start_sync(pg, "items", ITEMS)
    with fail_point(deployment, failCommands=["find"], errorCode=50):
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
        wait_until(
            lambda: get_status(pg, "state, last_error ~ 'error 50'"), equals=("retrying", True)
        )
    wait_for_sync(pg)
