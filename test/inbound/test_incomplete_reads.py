"""An empty or incomplete result is no proof that the source has no more data."""

import pytest

from support import raises
from support.inbound import ITEMS, start_snapshot_blocked_halfway, start_sync
from support.inbound import assert_tables_equal, wait_for_sync

SNAPSHOT_ONLY = {"scan_startup_mode": "snapshot"}


def test_snapshot_without_stream_restarts_when_collection_is_replaced(pg, mongo):
    start_snapshot_blocked_halfway(pg, mongo, SNAPSHOT_ONLY)
    mongo.items.aggregate([{"$match": {"n": {"$gt": 9}}}, {"$set": {"n": -1}}, {"$out": "items"}])
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    wait_for_sync(pg)
    assert_tables_equal(pg, "items")


def test_snapshot_without_stream_fails_when_collection_is_dropped(pg, mongo):
    start_snapshot_blocked_halfway(pg, mongo, SNAPSHOT_ONLY)
    mongo.items.drop()
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    with raises(match="dropped before its snapshot was complete"):
        wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.resync('copy', 'public.copy')")
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT state FROM mongo_cdc.targets") == ["dropped"]


def test_resync_keeps_rows_of_collection_hidden_by_revoked_privilege(
    extension_pg, secured, database_name
):
    pg, mongo = extension_pg, secured.client[database_name]
    mongo.items.insert_one({"_id": 1, "n": 1})
    items_privilege, other_privilege = (
        {"resource": {"db": mongo.name, "collection": name}, "actions": ["find"]}
        for name in ("items", "other")
    )
    mongo.command("createRole", "reader", privileges=[items_privilege, other_privilege], roles=[])
    mongo.command("createUser", "reader", pwd="secret", roles=["reader"])
    credentials = {"username": "reader", "password": "secret"}
    pg.create_server(
        "mongo",
        credentials,
        uri=f"{secured.uri}&authSource={mongo.name}",
        default_database=mongo.name,
    )
    start_sync(pg, "items", ITEMS, sync=SNAPSHOT_ONLY | {"on_drop": "empty"})
    mongo.command("revokePrivilegesFromRole", "reader", privileges=[items_privilege])
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    with raises(match="not authorized"):
        wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, 1)]


@pytest.mark.parametrize("collection", ["items", "item.*"])
def test_verify_of_paused_sync_reads_collection_created_since(pg, mongo, collection):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS, collection=collection)
    mongo.items.drop()
    wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    mongo["items" if collection == "items" else "items_2"].insert_one({"_id": 2, "n": 2})
    assert pg.execute_sql("SELECT _id, problem FROM mongo_cdc.verify('copy')") == [("2", "missing")]
