"""A write that an outbound sync has abandoned must not be applied after its later writes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import fail_point, wait_until
from support.outbound import pause_sync, resume_sync, wait_for_sync

ATLAS_ERROR = 8000


def block_next_update(deployment, database_name):
    """Delays one update of "dst" in MongoDB, but no renewal of a lease."""
    delay = {"blockConnection": True, "blockTimeMS": 2000}
    command = {"failCommands": ["update"], "namespace": f"{database_name}.dst"}
    return fail_point(deployment, mode={"times": 1}, **command, **delay)


@pytest.fixture
def start_proxied_sync(pg, mongo, proxy):
    """Returns a function that starts a sync that reaches MongoDB through the proxy."""

    def start(**options):
        pg.create_server("proxied", uri=proxy.uri, default_database=mongo.name)
        pg.execute_sql("CREATE TABLE src (_id integer PRIMARY KEY, n integer)")
        pg.create_foreign_table(
            "dst", "_id integer, n integer", "proxied", sink_retry_interval="20ms"
        )
        options.setdefault("sink_buffer_flush_interval", "10ms")
        pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst', NULL, %s)", options)
        pg.execute_sql("INSERT INTO src VALUES (0, 0)")
        wait_for_sync(pg)

    return start


def terminate_worker(pg):
    pg.execute_sql("SELECT pg_terminate_backend(pid, 5000) FROM mongo_cdc.status")


def get_running_updates(deployment):
    pipeline = [
        {"$currentOp": {"localOps": True, "allUsers": True}},
        {"$match": {"command.update": "dst"}},
    ]
    return list(deployment.client.admin.aggregate(pipeline))


@pytest.mark.on("replica_set", "standalone", "sharded")
@pytest.mark.parametrize("fault", ["terminate", "disconnect", "recreate"])
def test_write_delayed_in_mongodb_is_not_applied_after_later_writes(
    pg, mongo, deployment, proxy, start_proxied_sync, fault
):
    start_proxied_sync(sink_parallelism=1 if fault == "disconnect" else 3)
    with block_next_update(deployment, mongo.name):
        pg.execute_sql("INSERT INTO src VALUES (1, 1)")
        wait_until(lambda: get_running_updates(deployment))
        if fault == "disconnect":
            proxy.close_connections()
        elif fault == "terminate":
            terminate_worker(pg)
        else:
            pg.execute_sql("SELECT mongo_cdc.drop_sync('dst')")
        pg.execute_sql("DELETE FROM src WHERE _id = 1")
        if fault == "recreate":
            options = {"existing_rows": "overwrite"}
            pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst', NULL, %s)", options)
        wait_for_sync(pg)
        wait_until(lambda: get_running_updates(deployment), equals=[])
    assert list(mongo.dst.find()) == [{"_id": 0, "n": 0}]


def get_open_transactions(deployment):
    pipeline = [{"$currentOp": {}}, {"$match": {"transaction": {"$exists": True}}}]
    return list(deployment.client.admin.aggregate(pipeline))


@pytest.mark.parametrize("fault", ["crash", "drop_sync", "stop_workers"])
def test_transaction_is_aborted_when_worker_exits(
    pg, mongo, deployment, proxy, start_proxied_sync, fault
):
    start_proxied_sync()
    with proxy.delay_message(b"commitTransaction") as intercepted:
        pg.execute_sql("INSERT INTO src VALUES (1, 1)")
        assert intercepted.wait(30) and get_open_transactions(deployment)
        if fault == "crash":
            pg.server.crash(pg.fetch_value("SELECT pid FROM mongo_cdc.status"))
            pg.execute_sql("DELETE FROM src WHERE _id > 0")
            pg.execute_sql("SELECT mongo_cdc.wait('dst', '20 s')")
        elif fault == "drop_sync":
            pg.execute_sql("SELECT mongo_cdc.drop_sync('dst')")
        else:
            pg.server.stop()
        wait_until(lambda: get_open_transactions(deployment), equals=[], timeout=30)
    time.sleep(0.3)
    assert mongo.dst.find_one({"_id": 1}) is None


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_drop_sync_aborts_transaction_of_killed_process(pg, mongo, deployment, proxy):
    pg.create_server("proxied", uri=proxy.uri, default_database=mongo.name)
    pg.execute_sql("CREATE TABLE src (_id integer PRIMARY KEY)")
    pg.create_foreign_table("dst", "_id integer", "proxied")
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    pg.execute_sql("CALL mongo_cdc.catch_up('dst')")
    pg.execute_sql("INSERT INTO src VALUES (1)")
    runner = pg.open_session()
    pid = runner.fetch_value("SELECT pg_backend_pid()")
    with proxy.delay_message(b"commitTransaction") as intercepted, ThreadPoolExecutor() as threads:
        threads.submit(runner.execute_sql, "CALL mongo_cdc.catch_up('dst')")
        assert intercepted.wait(30)
        pg.server.crash(pid)
        assert get_open_transactions(deployment)
        pg.execute_sql("SELECT mongo_cdc.drop_sync('dst')")
        wait_until(lambda: get_open_transactions(deployment), equals=[], timeout=30)


def test_invalidation_of_sessions_leaves_no_transaction_open(pg, deployment, start_proxied_sync):
    start_proxied_sync()
    pause_sync(pg)
    with fail_point(deployment, failCommands=["abortTransaction"], errorCode=ATLAS_ERROR):
        resume_sync(pg)
        wait_for_sync(pg)
    assert get_open_transactions(deployment)
    pause_sync(pg)
    wait_until(lambda: get_open_transactions(deployment), equals=[], timeout=30)


def test_sync_restarts_where_kill_sessions_is_not_allowed(
    pg, mongo, deployment, proxy, start_proxied_sync
):
    start_proxied_sync()
    with fail_point(deployment, failCommands=["killSessions"], errorCode=ATLAS_ERROR):
        with proxy.delay_message(b"commitTransaction") as intercepted:
            pg.execute_sql("INSERT INTO src VALUES (1, 1)")
            assert intercepted.wait(30)
            pg.server.crash(pg.fetch_value("SELECT pid FROM mongo_cdc.status"))
            pg.execute_sql("UPDATE src SET n = 2")
            pg.execute_sql("SELECT mongo_cdc.wait('dst', '30 s')")
    assert mongo.dst.count_documents({"n": 2}) == 2


@pytest.mark.parametrize(
    "command, failure",
    [
        ("update", {"closeConnection": True}),
        ("update", {"errorCode": 112}),
        ("commitTransaction", {"closeConnection": True}),
        ("commitTransaction", {"errorCode": 251}),
        ("commitTransaction", {"writeConcernError": {"code": 91, "errmsg": "shutting down"}}),
    ],
)
def test_transactional_batches_of_two_tables_are_retried(
    pg, mongo, deployment, start_proxied_sync, command, failure
):
    start_proxied_sync(sink_buffer_flush_max_rows=60)
    pg.execute_sql("CREATE TABLE second (LIKE src INCLUDING ALL); INSERT INTO second TABLE src")
    pg.create_foreign_table(
        "other", "_id integer, n integer", "proxied", sink_retry_interval="20ms"
    )
    pg.execute_sql("SELECT mongo_cdc.sync_table('second', 'other', 'dst')")
    wait_for_sync(pg)
    change = "INSERT INTO {0} SELECT generate_series(1, 200), 0; UPDATE {0} SET n = 1;"
    with fail_point(deployment, mode={"times": 2}, failCommands=[command], **failure):
        pg.execute_sql(change.format("src") + change.format("second"))
        wait_for_sync(pg)
    assert mongo.dst.count_documents({"n": 1}) == mongo.other.count_documents({"n": 1}) == 201


def test_read_write_role_can_invalidate_sessions(extension_pg, secured, database_name):
    pg, roles = extension_pg, [{"role": "readWrite", "db": database_name}]
    secured.client.admin.command("createUser", database_name, pwd="secret", roles=roles)
    credentials = {"username": database_name, "password": "secret"}
    pg.create_server("s", credentials, uri=secured.uri, default_database=database_name)
    pg.execute_sql("CREATE TABLE src (_id integer PRIMARY KEY)")
    pg.create_foreign_table("dst", "_id integer", "s")
    pg.execute_sql("SELECT mongo_cdc.sync_table('src', 'dst')")
    wait_for_sync(pg)
    with block_next_update(secured, database_name):
        pg.execute_sql("INSERT INTO src VALUES (1)")
        wait_until(lambda: get_running_updates(secured))
        terminate_worker(pg)
        pg.execute_sql("DELETE FROM src")
        wait_for_sync(pg)
        wait_until(lambda: get_running_updates(secured), equals=[])
    assert pg.execute_sql("TABLE dst") == []


@pytest.mark.on("replica_set", "sharded")
def test_write_delayed_in_network_is_rejected(pg, mongo, deployment, proxy, start_proxied_sync):
    if deployment.shards:
        deployment.client.admin.command("enableSharding", mongo.name)
        deployment.client.admin.command(
            "shardCollection", mongo.dst.full_name, key={"_id": "hashed"}
        )
    start_proxied_sync()
    with proxy.delay_message(b"upsert\0\1") as intercepted:
        pg.execute_sql("INSERT INTO src SELECT generate_series(1, 9)")
        assert intercepted.wait(30)
        terminate_worker(pg)
        pg.execute_sql("DELETE FROM src WHERE _id > 0")
        wait_for_sync(pg)
    time.sleep(0.5)
    assert list(mongo.dst.find()) == [{"_id": 0, "n": 0}]
