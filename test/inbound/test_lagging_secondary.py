"""A sync that reads from a lagging secondary takes no stale result as the source's state."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import raises, wait_until
from support.inbound import ITEMS, create_sync, start_sync, wait_for_sync
from support.lagging_secondary import lagging_replica_set, replication_paused


@pytest.fixture(scope="module")
def deployment(workspace):
    with lagging_replica_set(workspace) as replica_set:
        yield replica_set


def wait_for_blocked_read(deployment, mongo):
    """Returns once the secondary holds back a find on `mongo` until it has caught up."""
    admin = deployment.nodes[1].client.admin
    query = {"command.$db": mongo.name, "command.readConcern.afterClusterTime": {"$exists": True}}
    wait_until(lambda: list(admin.aggregate([{"$currentOp": {}}, {"$match": query}])))


@pytest.mark.parametrize("database_pattern", ["{}", "({})"])
def test_collection_missing_on_secondary_gets_snapshot(pg, mongo, deployment, database_pattern):
    with replication_paused(deployment):
        mongo.orders.insert_many({"_id": key} for key in range(20))
        pg.execute_sql(
            "SELECT mongo_cdc.sync_database('mongo', %s, name => 'copy')",
            database_pattern.format(mongo.name),
        )
    mongo.orders.insert_one({"_id": 20})
    wait_for_sync(pg)
    assert pg.fetch_value(f"SELECT count(*) FROM {mongo.name}.orders") == 21


def test_collection_missing_on_secondary_is_accepted_by_sync_table(pg, mongo, deployment):
    with replication_paused(deployment):
        mongo.items.insert_one({"_id": 1, "n": 1})
        create_sync(pg, "items", ITEMS)
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, 1)]


def test_resync_copies_collection_missing_on_secondary(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS, sync={"on_drop": "empty"})
    mongo.items.drop()
    wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    with replication_paused(deployment):
        mongo.items.insert_one({"_id": 2, "n": 2})
        pg.execute_sql("SELECT mongo_cdc.resync('copy'), mongo_cdc.resume('copy')")
        wait_for_blocked_read(deployment, mongo)
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(2, 2)]


def test_verify_reports_document_missing_on_secondary(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    with ThreadPoolExecutor() as executor:
        with replication_paused(deployment):
            mongo.items.insert_one({"_id": 2, "n": 2})
            query = "SELECT _id, problem FROM mongo_cdc.verify('copy')"
            differences = executor.submit(pg.execute_sql, query)
            wait_for_blocked_read(deployment, mongo)
        assert differences.result() == [("2", "missing")]


def test_wait_through_direct_connection_covers_primary(pg, mongo, deployment):
    uri = f"mongodb://{deployment.nodes[1].address}/?directConnection=true"
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", uri)
    mongo.items.insert_one({"_id": 1, "n": 1})
    wait_until(lambda: deployment.nodes[1].client[mongo.name].items.find_one())
    start_sync(pg, "items", ITEMS)
    with replication_paused(deployment):
        mongo.items.insert_one({"_id": 2, "n": 2})
        with raises(match="timed out waiting"):
            pg.execute_sql("SELECT mongo_cdc.wait('copy', '1 s')")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == [(1, 1), (2, 2)]


def test_query_needs_no_primary(pg, mongo, deployment):
    mongo.items.insert_one({"_id": 1, "n": 1})
    wait_until(lambda: deployment.nodes[1].client[mongo.name].items.find_one())
    pg.create_foreign_table("matching", ITEMS, collection="item.*")
    deployment.nodes[0].kill()
    assert pg.execute_sql("SELECT _id, n FROM matching") == [(1, 1)]
