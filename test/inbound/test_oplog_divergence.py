"""A sync detects that the oplog has diverged from the one that its rows were read from."""

import shutil

import pytest
from pymongo import MongoClient

from support import MongoDB, raises, wait_until
from support.inbound import (
    assert_tables_equal,
    create_collection_with_images,
    get_status,
    start_sync,
    sync_paused,
    wait_for_sync,
)


@pytest.fixture(scope="module")
def other_deployment(workspace):
    deployment = MongoDB.replica_set(workspace, name="other")
    yield deployment
    deployment.nodes[0].kill()


def set_server_deployment(pg, deployment):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", deployment.uri)


def test_switch_to_another_deployment_triggers_resync(pg, mongo, other_deployment):
    other_deployment.client[mongo.name].items.insert_many(
        [{"_id": 2, "v": 20}, {"_id": 3, "v": 30}]
    )
    other_deployment.client[mongo.name].more.insert_one({"_id": 4})
    mongo.items.insert_many([{"_id": 1, "v": 1}, {"_id": 2, "v": 2}])
    start_sync(pg, "items", "_id integer, v integer")
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'inferred', name => 'inferred')", mongo.name
    )
    wait_for_sync(pg, "inferred")
    set_server_deployment(pg, other_deployment)
    wait_for_sync(pg)
    wait_for_sync(pg, "inferred")
    for table in ("copy", "inferred.items"):
        assert pg.execute_sql(f"SELECT _id, v FROM {table} ORDER BY 1") == [(2, 20), (3, 30)]
    assert pg.fetch_column("SELECT _id FROM inferred.more") == [4]


def test_switch_to_another_deployment_stops_changelog(pg, mongo, deployment, other_deployment):
    create_collection_with_images(
        other_deployment, other_deployment.client[mongo.name], "items"
    ).insert_one({"_id": 2})
    create_collection_with_images(deployment, mongo, "items").insert_one({"_id": 1})
    start_sync(pg, "items", "_id integer", sync={"mode": "changelog"})
    set_server_deployment(pg, other_deployment)
    with raises(match="history"):
        wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT _row_kind, _id FROM copy ORDER BY _seq") == [
        ("+I", 1),
        ("-D", 1),
        ("+I", 2),
    ]


def test_restore_from_file_backup_triggers_resync(pg, mongo, other_deployment, tmp_path):
    items, node = other_deployment.client[mongo.name].items, other_deployment.nodes[0]
    items.insert_one({"_id": 1})
    set_server_deployment(pg, other_deployment)
    start_sync(pg, "items", "_id integer")
    node.client.admin.command("fsync", lock=True)
    shutil.copytree(node.directory, tmp_path / "backup")
    node.client.admin.command("fsyncUnlock")
    items.insert_one({"_id": 2})
    wait_for_sync(pg)
    node.kill()
    shutil.rmtree(node.directory)
    shutil.move(tmp_path / "backup", node.directory)
    other_deployment.start_stopped_nodes()
    wait_until(lambda: pg.fetch_column("TABLE copy"), [1], timeout=60)


@pytest.mark.on("replica_set", "sharded")
def test_drops_and_renames_are_not_reported_as_divergence(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1})
    start_sync(pg, "items", "_id integer", sync={"on_history_lost": "stop"})
    mongo.items.insert_one({"_id": 2})
    wait_for_sync(pg)
    with sync_paused(pg):
        mongo.items.drop()
        mongo.items.insert_one({"_id": 3})
    with sync_paused(pg):
        mongo.fresh.insert_one({"_id": 4})
        mongo.fresh.rename("items", dropTarget=True)
    with sync_paused(pg):
        mongo.client.drop_database(mongo.name)
    with sync_paused(pg):
        mongo.items.insert_one({"_id": 5})
    assert assert_tables_equal(pg, "items") and get_status(pg, "last_error") is None


@pytest.mark.on("sharded")
def test_moving_idle_collection_is_not_reported_as_divergence(pg, mongo, deployment):
    if deployment.version < (7, 0):
        pytest.skip("before MongoDB 7.0, moving a collection can end its stream")
    admin = deployment.client.admin
    config = admin.command("getShardMap")["map"]["config"].split("/")[1]
    with MongoClient(config, directConnection=True) as coordinator:
        for delay in "MinimumOperationDuration", "DelayBeforeRemainingOperationTimeQuery":
            coordinator.admin.command(
                "setParameter", check=False, **{f"resharding{delay}Millis": 0}
            )
    admin.command("enableSharding", mongo.name, primaryShard="shard0")
    mongo.items.insert_one({"_id": 1, "r": 1})
    start_sync(pg, "items", "_id integer", sync={"on_history_lost": "stop"})

    admin.command("movePrimary", mongo.name, to="shard1")
    wait_for_sync(pg)
    with sync_paused(pg):
        admin.command("shardCollection", mongo.items.full_name, key={"_id": 1})
    with sync_paused(pg):
        admin.command("reshardCollection", mongo.items.full_name, key={"r": 1}, numInitialChunks=1)
    assert assert_tables_equal(pg, "items") and get_status(pg, "last_error") is None


@pytest.mark.on("three_node_replica_set")
def test_election_before_first_change_causes_no_resync(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1})
    start_sync(pg, "items", "_id integer", sync={"on_history_lost": "stop"})
    with sync_paused(pg):
        deployment.wait_for_primary().kill()
        deployment.wait_for_primary()
    assert pg.fetch_column("TABLE copy") == [1]
