"""Each sync option takes effect in every context that accepts it, under its Flink name."""

import json
import random

import pytest
from bson import Timestamp

from support import MongoDB, raises, wait_until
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

COLUMNS = "_id integer, n integer"


@pytest.fixture(params=["call", "table", "server"])
def start_with_options(request, pg):
    """Syncs "items" into "copy", with the options set on the call, table or server."""

    def start(options, columns=COLUMNS):
        if request.param == "server":
            pg.execute_sql(f"ALTER SERVER mongo {pg.format_options(options)}")
        call_options = options if request.param == "call" else {}
        create_sync(
            pg, "items", columns, sync=call_options, **(options if request.param == "table" else {})
        )
        wait_for_sync(pg)

    return start


def insert_items(mongo, count, size=0):
    mongo.items.insert_many({"_id": i, "n": i, "pad": "x" * size} for i in range(count))


def get_chunk_reads(commands):
    return [
        command
        for command in commands
        if "find" in command and "hint" in command and "sort" in command
    ]


def get_batch_sizes(commands):
    return [command.get("cursor", command).get("batchSize") for command in commands]


def get_stream_reads(commands):
    return [command for command in commands if "getMore" in command and "maxTimeMS" in command]


def test_batch_size_and_no_timeout_apply_to_snapshot_cursor(pg, mongo, start_with_options):
    insert_items(mongo, 30)
    with record_commands(mongo, "items") as commands:
        start_with_options(
            {"batch.size": 7, "scan.cursor.no-timeout": "true", "scan.startup.mode": "snapshot"}
        )
    (find,) = get_chunk_reads(commands)
    assert find["noCursorTimeout"]
    assert get_batch_sizes([find, *(c for c in commands if "getMore" in c)]) == [7] * 5
    assert assert_tables_equal(pg, "items") and get_status(pg, "state") == "done"


def test_poll_options_apply_to_get_more_commands(pg, mongo, start_with_options):
    mongo.create_collection("items")
    start_with_options(
        {"poll.max.batch.size": 4, "poll.await.time.ms": 77, "capture_method": "change_stream"}
    )
    awaited = {"command.getMore": {"$exists": True}, "command.maxTimeMS": 77}
    with record_commands(mongo, "items") as commands:
        with sync_paused(pg):
            insert_items(mongo, 40)
        wait_until(lambda: mongo.system.profile.find_one(awaited))
    assert set(get_batch_sizes(get_stream_reads(commands))) == {4}
    assert assert_tables_equal(pg, "items")


@pytest.mark.parametrize(
    "options, samples",
    [
        ({"scan.incremental.snapshot.chunk.samples": 7}, [4 * 7]),
        ({"scan.incremental.snapshot.enabled": "false"}, []),
    ],
    ids=["chunks", "single_chunk"],
)
def test_chunk_options_control_snapshot_splitting(pg, mongo, start_with_options, options, samples):
    insert_items(mongo, 350, size=10_000)
    with record_commands(mongo, "items") as commands:
        start_with_options({"scan.incremental.snapshot.chunk.size.mb": 1} | options)
    stages = [stage for command in commands for stage in command.get("pipeline", [])]
    assert [stage["$sample"]["size"] for stage in stages if "$sample" in stage] == samples
    # 3.5 MB are split into four chunks, plus one chunk for the key MaxKey.
    assert len(get_chunk_reads(commands)) == (5 if samples else 1)
    assert assert_tables_equal(pg, "items")


@pytest.mark.parametrize("threads", [1, 3])
def test_max_threads_sets_snapshot_worker_count(pg, mongo, start_with_options, threads):
    insert_items(mongo, 50, size=100_000)
    pg.execute_sql(
        """CREATE FUNCTION wait_for_workers(worker_count integer) RETURNS integer
        LANGUAGE plpgsql AS $$
        BEGIN
            -- No worker finishes a chunk until every worker has started one.
            PERFORM pg_advisory_lock_shared(1);
            FOR i IN 1..500 LOOP
                EXIT WHEN (SELECT last_value FROM public.barrier) > 1;
                PERFORM setval('public.barrier', 2) FROM pg_locks
                    WHERE locktype = 'advisory' HAVING count(*) >= worker_count;
                PERFORM pg_sleep(0.02);
            END LOOP;
            RETURN pg_backend_pid();
        END $$;
        CREATE SEQUENCE barrier;
        CREATE TABLE copy (_id integer PRIMARY KEY, n integer,
            pid integer DEFAULT wait_for_workers(%s))""",
        threads,
    )
    start_with_options(
        {"initial.snapshotting.max.threads": threads, "scan.incremental.snapshot.chunk.size.mb": 1}
    )
    assert pg.execute_sql("SELECT count(*), count(DISTINCT pid) FROM copy") == [(50, threads)]


def test_snapshot_pipeline_does_not_apply_to_stream(pg, mongo, start_with_options):
    insert_items(mongo, 6)
    stages = [{"$match": {"n": {"$gte": 3}}}, {"$addFields": {"n": -1}}]
    with record_commands(mongo, "items") as commands:
        start_with_options({"initial.snapshotting.pipeline": json.dumps(stages), "batch.size": 2})
    assert get_batch_sizes(c for c in commands if stages[0] in c.get("pipeline", [])) == [2]
    assert sorted(pg.execute_sql("TABLE copy")) == [(3, -1), (4, -1), (5, -1)]

    mongo.items.update_many({"_id": {"$in": [0, 3]}}, {"$set": {"pad": "changed"}})
    mongo.items.insert_one({"_id": 6, "n": 1})
    wait_for_sync(pg)
    assert sorted(pg.execute_sql("TABLE copy")) == [(0, 0), (3, 3), (4, -1), (5, -1), (6, 1)]


@pytest.mark.parametrize("mode, keys", [("latest-offset", [9]), ("timestamp", [0, 1, 9])])
def test_startup_mode_determines_start_position(pg, mongo, start_with_options, mode, keys):
    start_millis = mongo.command("ping")["operationTime"].time * 1000
    insert_items(mongo, 2)
    start_options = {"scan.startup.timestamp-millis": start_millis} if mode == "timestamp" else {}
    start_with_options({"scan.startup.mode": mode} | start_options)
    mongo.items.insert_one({"_id": 9})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == keys


def test_full_changelog_includes_before_images(pg, mongo, deployment, start_with_options):
    items = create_collection_with_images(deployment, mongo, "items")
    start_with_options({"mode": "changelog", "scan.full-changelog": "true"})
    items.insert_one({"_id": 1, "n": 1})
    items.update_one({}, {"$inc": {"n": 1}})
    items.delete_one({})
    wait_for_sync(pg)
    rows = pg.execute_sql("SELECT _row_kind, n FROM copy ORDER BY _seq")
    assert rows == [("+I", 1), ("-U", 1), ("+U", 2), ("-D", 2)]


def test_ignore_delete_and_on_error_options_take_effect(pg, mongo, start_with_options):
    insert_items(mongo, 2)
    start_with_options({"scan.ignore-delete.enabled": "true", "on_error": "park"})
    mongo.items.delete_one({"_id": 0})
    mongo.items.insert_one({"_id": 2, "n": "two"})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == [0, 1]
    assert pg.fetch_column("SELECT _id FROM mongo_cdc.rejects") == ["2"]


def test_existing_rows_and_on_drop_options_take_effect(pg, mongo, start_with_options):
    insert_items(mongo, 2)
    pg.execute_sql(
        "CREATE TABLE copy (_id integer PRIMARY KEY, n integer); INSERT INTO copy VALUES (7)"
    )
    start_with_options({"existing_rows": "overwrite", "on_drop": "empty"})
    assert assert_tables_equal(pg, "items")
    mongo.items.drop()
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == []


def test_excluded_fields_are_not_synced(pg, mongo, start_with_options):
    insert_items(mongo, 1)
    start_with_options(
        {"exclude_fields": "pad"}, "_id integer, extra jsonb OPTIONS (metadata 'extra')"
    )
    assert pg.execute_sql("TABLE copy") == [(0, {"n": 0})]


def test_short_heartbeat_interval_advances_checkpoint(pg, mongo, start_with_options):
    mongo.create_collection("items")
    start_with_options({"heartbeat.interval.ms": 20, "poll.await.time.ms": 20})

    def write_and_get_checkpoint():
        mongo.other.insert_one({})
        return pg.fetch_value("SELECT position FROM mongo_cdc.checkpoints")

    positions = set()
    wait_until(lambda: positions.add(write_and_get_checkpoint()) or len(positions) > 3, timeout=9)


def test_option_precedence_is_call_then_table_then_server(pg, mongo):
    def measure_batch_size():
        with record_commands(mongo, "items") as commands, sync_paused(pg):
            mongo.items.insert_many({"n": i} for i in range(20))
        return max(get_batch_sizes(c for c in commands if "getMore" in c))

    mongo.create_collection("items")
    pg.execute_sql(
        "ALTER SERVER mongo OPTIONS (poll_max_batch_size '3', capture_method 'change_stream')"
    )
    create_sync(pg, "items", "_id text", poll_max_batch_size=4, sync={"poll_max_batch_size": 5})
    assert measure_batch_size() == 5
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"poll.max.batch.size": None})
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (SET poll_max_batch_size '6')")
    assert measure_batch_size() == 6
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (DROP poll_max_batch_size)")
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET poll_max_batch_size '7')")
    assert measure_batch_size() == 7


@pytest.mark.parametrize("on_server", [False, True], ids=["call", "server"])
def test_sync_database_applies_its_options(pg, mongo, on_server):
    mongo.items.insert_one({"_id": 1, "unitCount": 1, "box": {"open": True}, "secret": "s"})
    mongo.logs.insert_one({})
    options = {
        "schema.inference.strategy": "static",
        "scan.flatten.nested-documents.enabled": "true",
        "scan.all.primitives.as-string.enabled": "true",
        "metadata.list": "ts_ms",
        "column_names": "snake_case",
        "exclude_collections": "logs",
        "exclude_fields": "secret",
        "scan.ignore-delete.enabled": "true",
    }
    if on_server:
        pg.execute_sql(f"ALTER SERVER mongo {pg.format_options(options)}")
    call = "SELECT mongo_cdc.sync_database('mongo', %s, 'public', name => 'copy', options => %s)"
    pg.execute_sql(call, mongo.name, {} if on_server else options)
    wait_for_sync(pg)
    mongo.items.insert_one({"_id": 2, "late": 1})
    mongo.items.delete_one({"_id": 1})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT target::text FROM mongo_cdc.targets") == ["items"]
    first, second = pg.fetch_column("SELECT to_jsonb(t) FROM items t ORDER BY _id")
    assert (first["unit_count"], first["box_open"]) == ("1", "true") and "secret" not in str(first)
    assert second["_extra"] == {"late": 1} and second["_ts_ms"] > 0


def test_sync_inherits_options_of_imported_table(pg, mongo):
    insert_items(mongo, 4)
    options = {"scan.startup.mode": "snapshot", "filter": '{"n": {"$lt": 2}}'}
    pg.execute_sql(
        f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO public"
        f" {pg.format_options(options)}"
    )
    wait_for_sync(pg, pg.fetch_value("SELECT mongo_cdc.sync_table('items', 'copy')"))
    assert get_status(pg, "state") == "done" and pg.fetch_column(
        "SELECT n FROM copy ORDER BY 1"
    ) == [0, 1]


@pytest.mark.parametrize("inferred", [False, True], ids=["sync_table", "sync_database"])
def test_altered_options_apply_to_existing_rows(pg, mongo, inferred):
    def alter_and_fetch_rows(options):
        pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", options)
        wait_for_sync(pg)
        return pg.execute_sql("SELECT _id, pad FROM copy ORDER BY 1")

    mongo.copy.insert_many({"_id": i, "pad": "x"} for i in range(3))
    first = {"filter": {"_id": {"$lt": 2}}}
    if inferred:
        call = "SELECT mongo_cdc.sync_database('mongo', %s, 'public', 'copy', 'copy', %s)"
        pg.execute_sql(call, mongo.name, first)
    else:
        create_sync(pg, "items", "_id integer, pad text", sync=first, collection="copy")
    assert alter_and_fetch_rows({}) == [(0, "x"), (1, "x")]
    assert alter_and_fetch_rows({"filter": {"_id": {"$gt": 0}}}) == [(1, "x"), (2, "x")]
    assert alter_and_fetch_rows({"exclude_fields": "pad"}) == [(1, None), (2, None)]


@pytest.mark.parametrize("on_server", [False, True], ids=["call", "server"])
def test_changes_applies_its_options(pg, mongo, deployment, on_server):
    options = {"poll.max.batch.size": 3, "exclude_fields": "pad"}
    if on_server:
        pg.execute_sql(f"ALTER SERVER mongo {pg.format_options(options)}")
    mongo.create_collection("items")
    call = "mongo_cdc.changes('mongo', %s, 'items', %s, options => %s)"
    token = pg.fetch_value(f"SELECT resume_token FROM {call}", mongo.name, None, {})
    # Wait for that call's prefetch to end, so that the profiler does not record it.
    wait_until(lambda: deployment.count_open_cursors(mongo.name), equals=0)
    insert_items(mongo, 10)
    with record_commands(mongo, "items") as commands:
        query = f"SELECT event->'fullDocument' FROM {call}"
        documents = pg.fetch_column(query, mongo.name, token, {} if on_server else options)
    assert documents == [{"_id": i, "n": i} for i in range(10)]
    assert max(get_batch_sizes(get_stream_reads(commands))) == 3


@pytest.mark.parametrize(
    "option, overriding_option",
    [
        ({"on_history_lost": "resync"}, {"scan_startup_mode": "latest-offset"}),
        ({"existing_rows": "overwrite"}, {"scan_startup_mode": "latest-offset"}),
        ({"poll_await_time_ms": 5}, {"scan_startup_mode": "snapshot"}),
        ({"initial_snapshotting_max_threads": 3}, {"mode": "changelog"}),
        ({"scan_cursor_no_timeout": True}, {"initial_snapshotting_pipeline": [{"$limit": 1}]}),
        ({"on_drop": "empty"}, {"scan_ignore_delete_enabled": True}),
        ({"scan_incremental_snapshot_chunk_samples": 5}, {"scan_incremental_snapshot_enabled": 0}),
    ],
    ids=lambda options: min(options),
)
def test_option_overridden_by_another_raises_notice(
    pg, mongo, deployment, option, overriding_option
):
    if "mode" in overriding_option:
        create_collection_with_images(deployment, mongo, "items")
    insert_items(mongo, 1)
    create_sync(pg, "items", COLUMNS, sync=option)
    assert pg.notices == []
    pg.execute_sql(
        "SELECT mongo_cdc.sync_table('items', 'other', options => %s)", option | overriding_option
    )
    (notice,) = pg.notices
    assert f'"{min(option)}" has no effect here\nDETAIL' in notice


def pop_notice_options(pg):
    """Returns the option names in the notices raised since the last call."""
    names = [notice.split('"')[1] for notice in pg.notices]
    pg.notices.clear()
    return names


def test_ineffective_option_raises_notice_in_every_context(pg, mongo, start_with_options):
    insert_items(mongo, 1)
    start_with_options({"poll_await_time_ms": 5, "scan_startup_mode": "snapshot"})
    assert pop_notice_options(pg) == ["poll_await_time_ms"]
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (heartbeat_interval_ms '5')")
    assert pop_notice_options(pg) == ["poll_await_time_ms", "heartbeat_interval_ms"]
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"on_drop": "empty"})
    assert "on_drop" in pop_notice_options(pg)


def test_cache_options_without_cache_raise_notice(pg, mongo):
    insert_items(mongo, 1)
    rows = "lookup_partial_cache_max_rows"
    pg.create_foreign_table("plain", COLUMNS, **{rows: 5})
    pg.execute_sql(
        f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO public OPTIONS ({rows} '5')"
    )
    pg.execute_sql(f"ALTER SERVER mongo OPTIONS ({rows} '5')")
    assert pop_notice_options(pg) == [rows] * 3
    pg.execute_sql("ALTER SERVER mongo OPTIONS (lookup_cache 'partial')")
    pg.create_foreign_table("cached", COLUMNS, **{rows: 5})
    assert pop_notice_options(pg) == []
    pg.execute_sql("ALTER FOREIGN TABLE cached OPTIONS (lookup_cache 'none', sink_parallelism '2')")
    assert pop_notice_options(pg) == [rows]
    pg.execute_sql("ALTER FOREIGN TABLE cached OPTIONS (DROP lookup_cache, updatable 'false')")
    assert pop_notice_options(pg) == ["sink_parallelism"]


def test_conflicting_values_of_shared_option_raise_notice(pg, mongo):
    insert_items(mongo, 1)
    for name, value in ("a", "1s"), ("b", "1000"):
        create_sync(
            pg, name, COLUMNS, f"{name}2", "copy", collection="items", poll_await_time_ms=value
        )
    assert pop_notice_options(pg) == []
    pg.execute_sql("ALTER FOREIGN TABLE a OPTIONS (SET poll_await_time_ms '2s')")
    assert "use '1000', although one specifies '2s'" in pg.notices[-1]
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, name => 'copy', options => %s)",
        mongo.name,
        {"poll_await_time_ms": "3s"},
    )
    assert "use '3s'" in pg.notices[-1] and pop_notice_options(pg) == ["poll_await_time_ms"] * 2
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"poll_await_time_ms": "4s"})
    assert pop_notice_options(pg) == []


def test_altered_metadata_list_applies_to_existing_and_later_tables(pg, mongo):
    insert_items(mongo, 1)
    pg.execute_sql("SELECT mongo_cdc.sync_database('mongo', %s, name => 'copy')", mongo.name)
    with raises("cant_change_runtime_param"):
        pg.execute_sql(
            "SELECT mongo_cdc.alter_sync('copy', %s)", {"initial.snapshotting.pipeline": None}
        )
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"metadata.list": "op_ts"})
    mongo.later.insert_one({})
    wait_for_sync(pg)
    for table in ("items", "later"):
        assert pg.fetch_value(f"SELECT count(_op_ts) FROM {mongo.name}.{table}") == 1


def test_altering_creation_only_option_on_table_raises_notice(pg, mongo):
    insert_items(mongo, 1)
    start_sync(pg, "items", COLUMNS)
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (\"Mode\" 'changelog', on_error 'park')")
    assert pop_notice_options(pg) == ["mode"]


def test_json_list_item_may_contain_comma(pg, mongo):
    for name in "a", "a,b", "xx":
        mongo[name].insert_one({"_id": 1, "a": 1, "a,b": 2})
    options = {"exclude_fields": ["a,b"], "exclude_collections": ["a,b", "x{1,2}"]}
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'db', '.*', 'copy', %s)", mongo.name, options
    )
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT target::text FROM mongo_cdc.targets") == ["db.a"]
    assert pg.execute_sql("TABLE db.a") == [(1, 1, None)]


def test_primary_key_without_id_is_rejected(pg, mongo):
    insert_items(mongo, 1)
    with raises("invalid_parameter_value", "primary_key.*_id"):
        create_sync(pg, "items", COLUMNS, sync={"primary_key": "n"})


@pytest.fixture(scope="module")
def isolated_replica_set(workspace):
    """A separate replica set, because advancing its cluster time would affect other tests."""
    deployment = MongoDB.replica_set(workspace)
    yield deployment
    deployment.wait_for_primary().kill()


def write_one_minute_backlog(items):
    """Performs 40 writes per second for 60 seconds of cluster time."""
    rng = random.Random(5)
    with items.database.client.start_session() as session:
        items.insert_many(({"_id": key, "n": -1} for key in range(8)), session=session)
        for n in range(0, 2400, 40):
            now = session.cluster_time
            session.advance_cluster_time(
                now | {"clusterTime": Timestamp(now["clusterTime"].time + 1, 1)}
            )
            updates = [
                {"q": {"_id": rng.randrange(8)}, "u": {"$set": {"n": n + i}}} for i in range(40)
            ]
            items.database.command("update", items.name, updates=updates, session=session)


@pytest.mark.on("isolated_replica_set")
@pytest.mark.parametrize("mode", ["mirror", "changelog"])
def test_backlog_read_by_parallel_cursors_stays_ordered(
    pg, mongo, deployment, start_with_options, mode
):
    if mode == "changelog":
        create_collection_with_images(deployment, mongo, "items")
    else:
        mongo.create_collection("items")
    options = {"scan.change-stream.reading.parallelism": 3, "poll.max.batch.size": 64}
    start_with_options(options | {"mode": mode, "capture_method": "change_stream"})
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    write_one_minute_backlog(mongo.items)
    with record_commands(mongo, "items") as commands:
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
    # Whether the reads of these cursors interleave depends on the scheduler.
    assert len({command["getMore"] for command in get_stream_reads(commands)}) > 3
    if mode == "changelog":
        assert pg.fetch_column("SELECT n FROM copy ORDER BY _seq") == [-1] * 8 + list(range(2400))
    else:
        assert assert_tables_equal(pg, "items")


@pytest.mark.parametrize("columns, projected", [("n integer", True), ("pad text", False)])
def test_chunk_uses_projection_only_if_it_saves_enough_data(pg, mongo, columns, projected):
    insert_items(mongo, 250, size=10_000)
    with record_commands(mongo, "items") as commands:
        options = {"scan_incremental_snapshot_chunk_size_mb": 1}
        start_sync(pg, "items", f"_id integer, {columns}", sync=options)
    bounded = [command for command in get_chunk_reads(commands) if "max" in command]
    assert {"projection" in command for command in bounded} == {projected}
    assert assert_tables_equal(pg, "items")
