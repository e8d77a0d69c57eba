"""Recovery from overload errors and from a getMore that gets no reply."""

from contextlib import contextmanager

import pytest

from support import fail_point, outbound, raises, wait_until
from support.inbound import assert_tables_equal, start_sync, wait_for_sync

RATE_LIMITED = ["SystemOverloadedError", "RetryableError"]
LABEL_SETS = [RATE_LIMITED, ["RetryableError"], ["SystemOverloadedError"]]
# The extension does not know this code, so only the labels make it retry.
UNKNOWN_CODE = 8000


@contextmanager
def reject_commands(deployment, command, labels=RATE_LIMITED, times=2):
    """Makes the server reject `command` with `labels`, and asserts that it did."""
    if deployment.version < (4, 4):
        pytest.skip("failCommand cannot set error labels before MongoDB 4.4")
    admin = deployment.client.admin
    data = {"failCommands": [command], "errorCode": UNKNOWN_CODE, "errorLabels": labels}
    data["appName"] = "mongo_cdc_fdw"
    start = admin.command("configureFailPoint", "failCommand", mode={"times": times}, data=data)
    try:
        yield
    finally:
        end = admin.command("configureFailPoint", "failCommand", mode="off")
    assert end["count"] > start["count"]


@pytest.fixture
def items(pg, mongo):
    mongo.items.insert_many({"_id": n, "n": 0} for n in range(100))
    pg.create_foreign_table("items", "_id integer, n integer", batch_size=10)
    return mongo.items


@pytest.mark.parametrize("labels", LABEL_SETS, ids="+".join)
@pytest.mark.on("replica_set", "standalone")
def test_labeled_error_is_retried_for_reads_and_writes(pg, deployment, items, labels):
    with reject_commands(deployment, "find", labels):
        assert len(pg.execute_sql("TABLE items")) == 100
    with reject_commands(deployment, "insert", labels):
        pg.execute_sql("INSERT INTO items VALUES (100, 0)")
    with reject_commands(deployment, "update", labels):
        pg.execute_sql("UPDATE items SET n = n + 1")
    assert [document["n"] for document in items.find()] == [1] * 101


@pytest.mark.parametrize("labels", LABEL_SETS, ids="+".join)
@pytest.mark.parametrize("command", ["insert", "update", "commitTransaction"])
@pytest.mark.on("replica_set", "sharded")
def test_labeled_error_in_transaction_is_retried(pg, deployment, items, command, labels):
    with reject_commands(deployment, command, labels), pg.transaction():
        pg.execute_sql("INSERT INTO items VALUES (100, 0), (101, 0)")
        pg.execute_sql("UPDATE items SET n = n + 1")
    assert [document["n"] for document in items.find()] == [1] * 102


@pytest.mark.on("replica_set", "sharded")
def test_rejected_get_more_continues_scan(pg, deployment, items):
    with reject_commands(deployment, "getMore"):
        assert sorted(pg.fetch_column("SELECT _id FROM items")) == list(range(100))


@pytest.mark.parametrize("command", ["find", "insert"])
def test_overload_code_without_labels_is_retried(pg, deployment, items, command):
    with fail_point(deployment, mode={"times": 2}, failCommands=[command], errorCode=462):
        pg.execute_sql("INSERT INTO items VALUES (100, 0)")
        assert len(pg.execute_sql("TABLE items")) == 101


def test_inbound_sync_continues_after_overload_errors(pg, deployment, mongo):
    mongo.events.insert_one({"_id": 0})
    with reject_commands(deployment, "aggregate"):
        start_sync(pg, "events", "_id integer")
    with reject_commands(deployment, "getMore"):
        for key in (1, 2):
            mongo.events.insert_one({"_id": key})
            wait_for_sync(pg)
    assert_tables_equal(pg, "events")
    assert f"error {UNKNOWN_CODE}" not in pg.read_log()


@pytest.mark.parametrize("command", ["update", "commitTransaction"])
def test_outbound_sync_continues_after_overload_errors(pg, deployment, mongo, command):
    pg.execute_sql("CREATE TABLE src (_id integer PRIMARY KEY, n integer)")
    pg.execute_sql("INSERT INTO src SELECT generate_series(1, 5000), 0")
    pg.create_foreign_table("dst", "_id integer, n integer")
    outbound.start_sync(pg)
    with reject_commands(deployment, command):
        pg.execute_sql("UPDATE src SET n = 1")
        outbound.assert_tables_equal(pg)
    assert f"error {UNKNOWN_CODE}" not in pg.read_log()


def test_persistent_overload_fails_without_writing(pg, deployment, items):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (connection_options 'maxAdaptiveRetries=1')")
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (sink_max_retries '0')")
    with reject_commands(deployment, "insert", times=2), raises("insufficient_resources"):
        pg.execute_sql("INSERT INTO items VALUES (100, 0)")
    assert items.count_documents({}) == 100


def test_retry_writes_false_disables_overload_retry(pg, deployment, items):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (connection_options 'retryWrites=false')")
    with reject_commands(deployment, "insert", times=1), raises("insufficient_resources"):
        pg.execute_sql("INSERT INTO items VALUES (100, 0)")


def test_sync_reconnects_when_get_more_gets_no_reply(extension_pg, proxy, mongo):
    """Without a limit of its own, the getMore would wait for socketTimeoutMS, five minutes."""
    mongo.events.insert_one({"_id": 0})
    extension_pg.create_server("mongo", uri=proxy.uri, default_database=mongo.name)
    start_sync(extension_pg, "events", "_id integer")
    with proxy.delay_message(b"getMore") as is_held:
        assert is_held.wait(30)
        mongo.events.insert_one({"_id": 1})
        wait_until(
            lambda: extension_pg.fetch_value("SELECT count(*) FROM copy"), equals=2, timeout=90
        )
