"""A sync detects a restore of MongoDB's files, and does not take a restart for one."""

import os
import secrets
import signal

import pytest

from support import MongoDB, fail_point, raises, wait_until
from support.inbound import (
    ITEMS,
    assert_tables_equal,
    create_sync,
    get_status,
    start_snapshot_blocked_halfway,
    start_sync,
    sync_paused,
    wait_for_sync,
)

STOP = {"on_history_lost": "stop"}


@pytest.fixture(scope="module")
def deployment(workspace):
    """A replica set with access control, whose oplog of 1 MB is easy to roll over."""
    key_file = workspace.create_directory("key") / "key"
    key_file.write_text(secrets.token_hex(32))
    key_file.chmod(0o600)
    arguments = f"--keyFile={key_file}", "--syncdelay=1"
    replica_set = MongoDB.replica_set(workspace, *arguments, name="restorable", oplog_mb=1)
    replica_set.client.admin.command("createUser", "root", pwd="root", roles=["root"])
    replica_set.client = replica_set.connect(username="root", password="root")
    yield replica_set
    replica_set.nodes[0].kill()


@pytest.fixture(autouse=True)
def restrict_to_read_role(pg, mongo):
    roles = [{"role": "read", "db": mongo.name}]
    mongo.client.admin.command("createUser", mongo.name, pwd="secret", roles=roles)
    credentials = pg.format_options({"username": mongo.name, "password": "secret"})
    pg.execute_sql(f"ALTER USER MAPPING FOR CURRENT_USER SERVER mongo {credentials}")


def restart_mongodb(deployment):
    deployment.nodes[0].kill()
    deployment.start_stopped_nodes()


def roll_oplog_over(deployment):
    """Returns once every earlier entry has expired from the primary's oplog."""
    client = deployment.client
    oplog = client.local["oplog.rs"]
    newest_time = client.admin.command("ping")["operationTime"]

    def write_filler():
        client.filler.filler.replace_one({}, {"pad": "x" * 100_000, "n": newest_time}, upsert=True)
        client.filler.filler.delete_one({})
        return oplog.find_one()["ts"].time > newest_time.time + 2

    wait_until(write_filler, timeout=120)


LOST_WRITES = {
    "update": lambda items: items.update_one({"_id": 1}, {"$set": {"n": -1}}),
    "insert": lambda items: items.insert_one({"_id": -1}),
    "delete": lambda items: items.delete_one({"_id": 1}),
    "delete_all": lambda items: items.delete_many({}),
}


@pytest.mark.parametrize("write", LOST_WRITES)
def test_restore_undoes_last_write_before_snapshot(pg, mongo, deployment, write):
    mongo.items.insert_many({"_id": key, "n": key} for key in range(300))
    restore_backup = deployment.create_backup()
    LOST_WRITES[write](mongo.items)
    start_sync(pg, "items", ITEMS)
    restore_backup()
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == [(key, key) for key in range(300)]


def test_restore_during_pause_stops_sync_until_resync(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    restore_backup = deployment.create_backup()
    mongo.items.insert_many({"_id": key} for key in range(2, 500))
    start_sync(pg, "items", ITEMS, sync=STOP)
    with raises(match="was restored"), sync_paused(pg):
        restore_backup()
    assert get_status(pg, "state") == "error"
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, 1)]


@pytest.mark.parametrize("drop_phase", ["before_creation", "while_streaming"])
def test_restore_brings_back_dropped_collection(pg, mongo, deployment, drop_phase):
    mongo.items.insert_one({"_id": 1})
    restore_backup = deployment.create_backup()
    if drop_phase == "before_creation":
        mongo.items.drop()
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'copy', name => 'copy')", mongo.name
    )
    wait_for_sync(pg)
    mongo.items.drop()
    wait_for_sync(pg)
    restore_backup()
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy.items") == [1]


def test_restore_undoes_write_before_snapshot_of_added_table(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    mongo.added.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS)
    mongo.items.insert_one({"_id": 2, "n": 2})
    wait_for_sync(pg)
    restore_backup = deployment.create_backup()
    mongo.added.insert_one({"_id": 2, "n": 2})
    start_sync(pg, "added", ITEMS, target="added_copy", name="copy")
    restore_backup()
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE added_copy") == [(1, 1)]


def test_restore_undoes_write_that_had_expired_before_snapshot(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    restore_backup = deployment.create_backup()
    mongo.items.insert_one({"_id": 2, "n": 2})
    roll_oplog_over(deployment)
    start_sync(pg, "items", ITEMS, sync=STOP)
    restart_mongodb(deployment)
    wait_for_sync(pg)
    restore_backup()
    with raises(match="was restored"):
        wait_for_sync(pg)


@pytest.mark.parametrize("is_restored", [True, False])
def test_write_read_by_chunk_ahead_of_checkpoint(pg, mongo, deployment, is_restored):
    options = {"initial_snapshotting_max_threads": 1} | ({} if is_restored else STOP)
    start_snapshot_blocked_halfway(pg, mongo, options)
    restore_backup = deployment.create_backup()

    # A snapshot worker reads the update while the stopped sync worker cannot apply it.
    worker_pid = get_status(pg, "pid")
    os.kill(worker_pid, signal.SIGSTOP)
    try:
        mongo.items.update_one({"_id": 9999}, {"$set": {"n": -1}})
        pg.execute_sql("SELECT pg_advisory_unlock(1)")
        wait_until(lambda: pg.fetch_column("SELECT n FROM copy WHERE _id = 9999"), [-1])
        if is_restored:
            restore_backup()
        else:
            restart_mongodb(deployment)
        pg.execute_sql("SELECT pg_terminate_backend(%s)", worker_pid)
    finally:
        os.kill(worker_pid, signal.SIGCONT)
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT n FROM copy WHERE _id = 9999") == (9999 if is_restored else -1)


def test_checkpoint_without_anchor_gets_one_without_snapshot(pg, mongo, deployment):
    """Release 1.0 wrote such checkpoints."""
    mongo.items.insert_one({"_id": 1, "n": 1})
    restore_backup = deployment.create_backup()
    mongo.items.insert_one({"_id": 2, "n": 2})
    start_sync(pg, "items", ITEMS, sync=STOP)
    with sync_paused(pg):
        pg.execute_sql("UPDATE mongo_cdc.checkpoints SET anchors = DEFAULT")
    restore_backup()
    with raises(match="was restored"):
        wait_for_sync(pg)


def test_restarts_and_complete_backups_cause_no_resync(pg, mongo, deployment):
    mongo.items.insert_many({"_id": key, "n": key} for key in range(300))
    mongo.items.delete_one({"_id": 0})
    mongo.create_collection("empty")
    start_sync(pg, "items", ITEMS, sync=STOP)
    start_sync(pg, "empty", ITEMS, target="empty_copy", sync=STOP)
    restore_backup = deployment.create_backup()
    for interrupt in restore_backup, lambda: restart_mongodb(deployment):
        interrupt()
        wait_for_sync(pg)
        wait_for_sync(pg, "empty_copy")
    assert_tables_equal(pg, "items")


def test_restore_undoes_write_that_search_did_not_reach(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    restore_backup = deployment.create_backup()
    mongo.items.insert_one({"_id": 2, "n": 2})
    with pg.transaction():
        create_sync(pg, "items", ITEMS, sync=STOP)
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")

    # The sync's own stream and the search's first probe are delayed beyond its timeout.
    delay = {"failCommands": ["aggregate"], "blockConnection": True, "blockTimeMS": 2000}
    with fail_point(deployment, mode={"times": 2}, **delay):
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
    restart_mongodb(deployment)
    wait_for_sync(pg)
    restore_backup()
    with raises(match="was restored"):
        wait_for_sync(pg)


def test_election_of_member_with_longer_oplog_causes_no_resync(pg, mongo, workspace):
    replica_set = MongoDB.replica_set(workspace, "--syncdelay=1", name="uneven", oplog_mb=1)
    try:
        long_oplog_node = replica_set.add_member("--oplogSize=100")
        replica_set.client[mongo.name].items.insert_one({"_id": 1, "n": 1})
        roll_oplog_over(replica_set)
        pg.create_server("uneven", uri=replica_set.uri, default_database=mongo.name)
        pg.execute_sql(f"CREATE FOREIGN TABLE items ({ITEMS}) SERVER uneven")
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy', NULL, %s)", STOP)
        wait_for_sync(pg)
        with sync_paused(pg):
            long_oplog_node.client.admin.command("replSetStepUp")
            wait_until(long_oplog_node.is_primary)
        assert pg.execute_sql("TABLE copy") == [(1, 1)]
    finally:
        replica_set.kill()
