"""A table kept after a drop has the collection's last state, or targets.incomplete is true."""

import pytest

from support import wait_until
from support.inbound import create_sync, start_sync, sync_paused, wait_for_sync

COLUMNS = "_id integer, n integer, a json"


def get_target_state(pg):
    (row,) = pg.execute_sql("SELECT state, incomplete FROM mongo_cdc.targets")
    return row


def can_read_dropped_collection(deployment):
    return deployment.version >= (7, 0) and not deployment.shards


@pytest.mark.on("replica_set", "sharded")
def test_patchable_updates_before_drop_are_applied(pg, mongo):
    mongo.items.insert_many({"_id": key, "n": 0} for key in range(3))
    start_sync(pg, "items", '_id integer, n integer, "a.m" integer')
    with sync_paused(pg):
        mongo.items.update_one({"_id": 0}, {"$set": {"n": 1}})
        mongo.items.update_one({"_id": 0}, {"$set": {"a.m": 2}})
        mongo.items.update_one({"_id": 1}, {"$unset": {"n": True}})
        mongo.items.delete_one({"_id": 2})
        mongo.items.insert_one({"_id": 3, "n": 0, "a": {"m": 4}})
        mongo.items.update_one({"_id": 3}, {"$inc": {"n": 3}})
        mongo.items.drop()
    assert pg.execute_sql("TABLE copy ORDER BY 1") == [(0, 1, 2), (1, None, None), (3, 3, 4)]
    assert get_target_state(pg) == ("dropped", False)


@pytest.mark.on("replica_set", "sharded")
@pytest.mark.parametrize("on_drop", ["keep", "empty"])
def test_refetched_update_before_drop_is_applied_or_reported(pg, mongo, deployment, on_drop):
    mongo.items.insert_one({"_id": 0, "n": 0, "a": {"b": 0}})
    start_sync(pg, "items", COLUMNS, sync={"on_drop": on_drop})
    with sync_paused(pg):
        mongo.items.update_one({"_id": 0}, {"$set": {"a.b": 1}})
        mongo.items.drop()
    if on_drop == "empty":
        expected_rows, is_incomplete = [], False
    elif can_read_dropped_collection(deployment):
        expected_rows, is_incomplete = [(0, 0, {"b": 1})], False
    else:
        expected_rows, is_incomplete = [(0, 0, {"b": 0})], True
    assert pg.execute_sql("TABLE copy") == expected_rows
    assert get_target_state(pg) == ("dropped", is_incomplete)

    mongo.items.insert_one({"_id": 1})
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, None, None)]
    assert get_target_state(pg) == ("streaming", False)


@pytest.mark.on("replica_set", "sharded")
def test_filtered_insert_before_drop_is_applied_or_reported(pg, mongo, deployment):
    mongo.create_collection("items")
    start_sync(pg, "items", COLUMNS, filter='{"n": 1}')
    with sync_paused(pg):
        mongo.items.insert_one({"_id": 0, "n": 1})
        mongo.items.drop()
    is_readable = can_read_dropped_collection(deployment)
    assert pg.fetch_column("SELECT _id FROM copy") == ([0] if is_readable else [])
    assert get_target_state(pg) == ("dropped", not is_readable)


def test_drop_during_snapshot_is_reported(pg, mongo):
    mongo.items.insert_many({"_id": key} for key in range(3))
    start_sync(pg, "items", COLUMNS)
    with pg.open_session() as lock_holder:
        lock_holder.execute_sql("BEGIN; LOCK copy IN SHARE MODE")
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
        wait_until(lambda: pg.fetch_column("SELECT state FROM mongo_cdc.sync_feeds"), ["copying"])
        with sync_paused(pg):
            lock_holder.execute_sql("COMMIT")
            mongo.items.drop()
    assert get_target_state(pg) == ("dropped", True)


def test_drop_skipped_by_resync_is_reported(pg, mongo):
    mongo.items.insert_one({"_id": 0})
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS))
    with sync_paused(pg):
        mongo.items.insert_one({"_id": 1})
        mongo.items.drop()
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    assert pg.fetch_column("SELECT _id FROM copy") == [0]
    assert get_target_state(pg) == ("dropped", True)
