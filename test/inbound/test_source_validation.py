"""Capped collections, filters and server settings either work or are rejected with a hint."""

import json

import pytest

from support import MongoDB, raises
from support.inbound import (
    ITEMS,
    assert_tables_equal,
    create_sync,
    get_status,
    start_sync,
    sync_paused,
    wait_for_sync,
)

JOBS = "_id integer, job jsonb"
IGNORE_DELETES = {"scan_ignore_delete_enabled": True}


def create_capped_collection(mongo, **options):
    return mongo.create_collection("log", capped=True, size=100_000, max=3, **options)


def insert_jobs(collection, keys):
    for key in keys:
        collection.insert_one({"_id": key, "job": {"state": 1}})


def require_version(deployment, minimum=(0,), below=(99,)):
    if not minimum <= deployment.version < below:
        pytest.skip(f"applies to MongoDB from {minimum} and below {below}")


@pytest.mark.parametrize("table_options", [{}, {"filter": '{"job.state": {"$lt": 3}}'}])
def test_capped_collection_follows_nested_updates_and_evictions(
    pg, mongo, deployment, table_options
):
    require_version(deployment, minimum=(5, 0))
    log = create_capped_collection(mongo)
    insert_jobs(log, range(3))
    start_sync(pg, "log", JOBS, **table_options)
    with sync_paused(pg):
        log.update_one({"_id": 1}, {"$set": {"job.state": 2}})
        log.update_one({"_id": 2}, {"$set": {"job.state": 3}})
        insert_jobs(log, [3])
    assert_tables_equal(pg, "log")
    assert get_status(pg, "consistent, last_error") == (True, None)


def test_capped_collection_without_eviction_events_needs_ignored_deletes(pg, mongo, deployment):
    require_version(deployment, below=(5, 0))
    log = create_capped_collection(mongo)
    insert_jobs(log, range(3))
    with raises("feature_not_supported", "capped collection.*scan_ignore_delete_enabled"):
        create_sync(pg, "log", JOBS)
    pg.execute_sql("SELECT mongo_cdc.sync_table('log', 'copy', options => %s)", IGNORE_DELETES)
    wait_for_sync(pg)
    insert_jobs(log, [3])
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == [0, 1, 2, 3]


@pytest.mark.parametrize("origin", ["created", "converted"])
def test_later_capped_collection_without_eviction_events_stops_sync_until_excluded(
    pg, mongo, deployment, origin
):
    require_version(deployment, below=(5, 0))
    mongo.items.insert_one({"_id": 1})
    if origin == "converted":
        insert_jobs(mongo.log, [0])
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'copy', name => 'copy')", mongo.name
    )
    wait_for_sync(pg)
    if origin == "converted":
        mongo.command("convertToCapped", "log", size=100_000)
    else:
        insert_jobs(create_capped_collection(mongo), [0])
    mongo.items.insert_one({"_id": 2})
    with raises(match="capped collection.*exclude_collections"):
        wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"exclude_collections": "log"})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy.items ORDER BY 1") == [1, 2]


def test_changelog_of_capped_collection_without_snapshot_reads_needs_latest_offset(
    pg, mongo, deployment
):
    require_version(deployment, minimum=(6, 0), below=(8, 0))
    log = create_capped_collection(mongo, changeStreamPreAndPostImages={"enabled": True})
    with raises("feature_not_supported", "capped collection.*latest-offset"):
        create_sync(pg, "log", JOBS, sync={"mode": "changelog"})
    options = {"mode": "changelog", "scan_startup_mode": "latest-offset"}
    pg.execute_sql("SELECT mongo_cdc.sync_table('log', 'copy', options => %s)", options)
    insert_jobs(log, [1])
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT _row_kind, _id FROM copy") == [("+I", 1)]


def test_disabled_majority_read_concern_is_rejected_at_creation(
    extension_pg, deployment, workspace
):
    require_version(deployment, below=(5, 0))
    source = MongoDB.replica_set(workspace, "--enableMajorityReadConcern=false", name="local_reads")
    source.client.app.items.insert_one({"_id": 1, "n": 1})
    extension_pg.create_server("mongo", uri=source.uri, default_database="app")
    with raises("object_not_in_prerequisite_state", "HINT.*enableMajorityReadConcern=false"):
        create_sync(extension_pg, "items", ITEMS)

    (node,) = source.nodes
    node.stop()
    node.arguments.remove("--enableMajorityReadConcern=false")
    source.start_stopped_nodes()
    extension_pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy')")
    wait_for_sync(extension_pg)
    assert extension_pg.execute_sql("TABLE copy") == [(1, 1)]
    node.kill()


@pytest.mark.parametrize(
    "name, query",
    [
        ("$text", {"$and": [{"$text": {"$search": "word"}}]}),
        ("$near", {"position": {"$near": [0, 0]}}),
        ("$nearSphere", {"position": {"$nearSphere": [0, 0]}}),
        ("$$NOW", {"$expr": {"$lt": ["$expires", "$$NOW"]}}),
        ("$rand", {"$expr": {"$lt": [{"$rand": {}}, 0.5]}}),
        ("$sampleRate", {"$sampleRate": 0.5}),
    ],
)
def test_filter_that_sync_cannot_evaluate_is_rejected(pg, mongo, name, query):
    mongo.items.insert_one({"_id": 1, "n": 1})
    options = {"filter": json.dumps(query)}
    with raises("feature_not_supported") as error:
        create_sync(pg, "items", ITEMS, sync=options)
    assert f"cannot evaluate {name} " in error.text and error.diag.message_hint

    pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy')")
    with raises("feature_not_supported", "cannot evaluate"):
        pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", options)


def test_filter_with_unknown_operator_is_rejected_at_creation(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1})
    with raises("invalid_parameter_value", "unknown operator"):
        create_sync(pg, "items", ITEMS, sync={"filter": '{"n": {"$greater": 1}}'})


@pytest.mark.parametrize(
    "query",
    [
        {"$where": "this.n > 1"},
        {"n": {"$gt": 1, "$ne": "$$NOW"}},
        {"$expr": {"$and": [{"$gt": ["$n", 1]}, {"$literal": "$$NOW"}]}},
    ],
)
def test_filter_that_depends_only_on_document_is_followed(pg, mongo, query):
    mongo.items.insert_many([{"_id": 1, "n": 1}, {"_id": 2, "n": 2}])
    start_sync(pg, "items", ITEMS, sync={"filter": json.dumps(query)})
    mongo.items.update_many({}, [{"$set": {"n": {"$subtract": [3, "$n"]}}}])
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, 2)]


def test_changelog_filter_with_where_is_rejected(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1})
    with raises("feature_not_supported", r"cannot evaluate \$where"):
        create_sync(pg, "items", ITEMS, sync={"mode": "changelog", "filter": '{"$where": "true"}'})
