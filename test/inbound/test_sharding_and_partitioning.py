"""Sharded sources; partitioned, filtered and published targets."""

import random
from contextlib import nullcontext

import pytest

from support import raises, wait_until
from support.inbound import (
    assert_tables_equal,
    create_sync,
    get_status,
    start_sync,
    sync_paused,
    wait_for_sync,
    write_to_target,
)
from support.widening import hold_snapshot

REGION_COLUMNS = "_id integer, r text, n integer"


@pytest.fixture
def regions(deployment, mongo):
    """Sharded on r: values below "m" are on shard0, the others on shard1."""
    admin, namespace = deployment.client.admin, f"{mongo.name}.regions"
    admin.command("enableSharding", mongo.name, primaryShard="shard0")
    admin.command("shardCollection", namespace, key={"r": 1})
    admin.command("split", namespace, middle={"r": "m"})
    admin.command("moveChunk", namespace, find={"r": "z"}, to="shard1", _waitForDelete=True)
    return mongo.regions


@pytest.mark.on("sharded")
def test_sync_handles_shard_key_updates_and_chunk_migrations(pg, deployment, regions):
    regions.insert_many({"_id": i, "r": "az"[i % 2], "pad": "x" * 500} for i in range(6000))
    start_sync(pg, "regions", REGION_COLUMNS, sync={"scan_incremental_snapshot_chunk_size_mb": 1})
    assert assert_tables_equal(pg, "regions") and get_status(pg, "state, consistent") == (
        "streaming",
        False,
    )

    with sync_paused(pg), deployment.client.start_session() as session:
        regions.update_one({"_id": 0, "r": "a"}, {"$set": {"n": 1}})
        regions.update_one({"_id": 0, "r": "a"}, {"$set": {"r": "b"}})
        for key in range(2, 12, 2):
            with session.start_transaction():
                for change in {"n": 1}, {"r": "y"}:
                    regions.update_one({"_id": key, "r": "a"}, {"$set": change}, session=session)
        regions.delete_one({"_id": 1, "r": "z"})
    assert pg.execute_sql("TABLE copy ORDER BY 1 LIMIT 2") == [(0, "b", 1), (2, "y", 1)]

    # The donor shard keeps the moved documents as orphans, which a new snapshot must not read.
    deployment.client.admin.command("moveChunk", regions.full_name, find={"r": "z"}, to="shard0")
    regions.update_many({"r": "z"}, {"$set": {"n": 2}})
    pg.execute_sql("SELECT mongo_cdc.sync_table('regions', 'second', 'copy')")
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "regions") and assert_tables_equal(pg, "regions", "second")
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []


@pytest.mark.on("sharded")
def test_broadcast_update_of_orphaned_document_is_not_applied(pg, deployment, regions):
    regions.insert_one({"_id": 1, "r": "z", "n": 0})
    start_sync(pg, "regions", REGION_COLUMNS)

    # The donor keeps a chunk, so mongos still sends it updates. Orphans remain for 15 minutes.
    admin, donor = deployment.client.admin, deployment.shards[1]
    admin.command("split", regions.full_name, middle={"r": "t"})
    admin.command("moveChunk", regions.full_name, find={"r": "z"}, to="shard0")
    regions.update_one({"_id": 1, "r": "z"}, {"$set": {"n": 10}})
    assert donor.client[regions.database.name].regions.count_documents({"n": 0}) == 1
    regions.update_many({"n": 0}, {"$set": {"n": -1}})
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, "z", 10)]


@pytest.mark.on("sharded")
def test_deferred_document_survives_insert_of_its_id_on_other_shard(pg, mongo, regions):
    regions.insert_one({"_id": 0, "r": "a", "n": 0})
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'public', name => 'copy')", mongo.name
    )
    wait_for_sync(pg)
    pg.execute_sql("ALTER TABLE regions ALTER n SET NOT NULL")

    def insert_and_wait(documents, marker_id):
        regions.insert_many(documents)
        regions.insert_one({"_id": marker_id, "r": "a", "n": 0})
        wait_until(lambda: pg.execute_sql("SELECT FROM regions WHERE _id = %s", marker_id))

    # A refetch can return the two documents of an _id in either order.
    with hold_snapshot(pg):
        insert_and_wait([{"_id": 1, "r": "a", "n": 0.5}, {"_id": 2, "r": "z", "n": 0.5}], -1)
        insert_and_wait([{"_id": 1, "r": "z", "n": 1}, {"_id": 2, "r": "a", "n": 1}], -2)
        assert get_status(pg, "last_error") is None
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT _id, r, n FROM regions WHERE _id > 0 ORDER BY 1, 2") == [
        (1, "a", 0.5),
        (1, "z", 1),
        (2, "a", 1),
        (2, "z", 0.5),
    ]
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []


@pytest.mark.on("sharded")
def test_duplicate_id_across_shards_requires_shard_key_in_primary_key(pg, mongo, regions):
    regions.insert_many([{"_id": 1, "r": "a", "n": 1}, {"_id": 1, "r": "z", "n": 2}])
    create_sync(pg, "regions", REGION_COLUMNS, "id_only")
    with raises("cardinality_violation", "several shards.*shard key"):
        wait_for_sync(pg, "id_only")
    pg.execute_sql("SELECT mongo_cdc.drop_sync('id_only')")

    pg.execute_sql(
        """SELECT mongo_cdc.sync_table('regions', 'copy', NULL, '{"primary_key": "_id, r"}')"""
    )
    pg.execute_sql("SELECT mongo_cdc.sync_database('mongo', %s, 'db', name => 'copy')", mongo.name)
    pg.execute_sql("CREATE VIEW inferred AS SELECT _id, r, n FROM db.regions")
    for write in (
        lambda: None,
        lambda: regions.update_one({"_id": 1, "r": "z"}, {"$inc": {"n": 1}}),
        lambda: regions.insert_many([{"_id": 2, "r": "a"}, {"_id": 2, "r": "z"}]),
        lambda: regions.delete_one({"_id": 1, "r": "a"}),
        lambda: pg.execute_sql("SELECT mongo_cdc.resync('copy')"),
    ):
        write()
        wait_for_sync(pg)
        assert assert_tables_equal(pg, "regions") and assert_tables_equal(pg, "regions", "inferred")
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []


@pytest.mark.on("sharded")
def test_updates_of_duplicated_and_moving_documents_reach_their_rows(pg, deployment, regions):
    rng = random.Random(20)
    shard_keys = {key: {f"a{key}"} for key in range(8)}
    regions.insert_many({"_id": key, "r": f"a{key}", "a": {"x": []}} for key in shard_keys)
    start_sync(pg, "regions", "_id integer, r text, a jsonb", sync={"primary_key": "_id, r"})

    def apply_random_write(number):
        key = rng.randrange(8)
        values = shard_keys[key]
        old_value = rng.choice(sorted(values)) if values else None
        new_value = f"{rng.choice('az')}-{number}"
        has_free_shard = all(value[0] != new_value[0] for value in values)
        selector = {"_id": key, "r": old_value}
        operation = rng.choice(["insert", "delete", "move", "replace", "update", "update"])
        if not values or operation == "insert" and has_free_shard:
            regions.insert_one({"_id": key, "r": new_value, "a": {"x": []}})
            values.add(new_value)
        elif operation == "delete":
            regions.delete_one(selector)
            values.remove(old_value)
        elif operation == "move" and has_free_shard:
            with deployment.client.start_session() as session:

                def move_document(session):
                    for update in {"$push": {"a.x": number}}, {"$set": {"r": new_value}}:
                        regions.update_one(selector, update, session=session)

                session.with_transaction(move_document)
            values ^= {old_value, new_value}
        elif operation == "replace":
            regions.replace_one(selector, selector | {"a": {"x": [number]}})
        else:
            regions.update_one(selector, {"$push": {"a.x": number}})

    for iteration in range(2):
        with sync_paused(pg) if iteration % 2 else nullcontext():
            for number in range(30):
                apply_random_write(iteration * 30 + number)
        wait_for_sync(pg)
        assert assert_tables_equal(pg, "regions")


@pytest.mark.parametrize(
    "definition",
    [
        """CREATE TABLE copy (_id integer PRIMARY KEY, r text, n integer) PARTITION BY HASH (_id);
        CREATE TABLE one PARTITION OF copy FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE two (n integer, dropped text, r text, _id integer NOT NULL);
        ALTER TABLE two DROP dropped;
        ALTER TABLE copy ATTACH PARTITION two FOR VALUES WITH (MODULUS 2, REMAINDER 1)""",
        """CREATE TABLE copy (_id integer, r text, n integer, PRIMARY KEY (_id, r))
            PARTITION BY LIST (r);
        CREATE TABLE one PARTITION OF copy FOR VALUES IN ('a');
        CREATE TABLE two PARTITION OF copy DEFAULT""",
    ],
    ids=["by_key", "by_field"],
)
def test_partitioned_target_matches_source(pg, mongo, definition):
    mongo.regions.insert_many({"_id": i, "r": "az"[i % 2], "n": 0} for i in range(600))
    pg.execute_sql(definition)
    start_sync(pg, "regions", REGION_COLUMNS)
    mongo.regions.update_many({"_id": {"$lt": 100}}, {"$set": {"r": "z", "n": 1}})
    mongo.regions.delete_many({"_id": {"$gt": 500}})
    mongo.regions.insert_one({"_id": -1, "r": "a"})
    wait_for_sync(pg)
    assert (
        assert_tables_equal(pg, "regions")
        and pg.execute_sql("TABLE one")
        and pg.execute_sql("TABLE two")
    )

    write_to_target(
        pg, "INSERT INTO copy VALUES (999, 'a'), (998, 'z'); DELETE FROM copy WHERE _id = 7"
    )
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "regions")


def test_two_servers_sync_disjoint_filters(pg, new_postgres, deployment, mongo):
    other = new_postgres().create_database("other")
    other.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    other.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    mongo.regions.insert_many([{"_id": 1, "r": "a"}, {"_id": 2, "r": "z"}])
    for session, region in (pg, "a"), (other, "z"):
        start_sync(session, "regions", REGION_COLUMNS, filter=f'{{"r": "{region}"}}')
    mongo.regions.update_one({"_id": 1}, {"$set": {"r": "z"}})
    mongo.regions.insert_one({"_id": 3, "r": "a"})
    for session, keys in (pg, [3]), (other, [1, 2]):
        wait_for_sync(session)
        assert session.fetch_column("SELECT _id FROM copy ORDER BY 1") == keys


def test_target_can_be_published_for_logical_replication(pg, new_postgres, mongo):
    mongo.regions.insert_many({"_id": i} for i in range(3))
    pg.execute_sql("CREATE PUBLICATION all_tables FOR TABLES IN SCHEMA public")
    start_sync(pg, "regions", REGION_COLUMNS)
    subscriber = new_postgres().connect()
    subscriber.execute_sql(f"CREATE TABLE copy ({REGION_COLUMNS}, PRIMARY KEY (_id))")
    source = f"host={pg.server.directory} port={pg.server.port} dbname={pg.database} user=postgres"
    subscriber.execute_sql(
        "CREATE SUBSCRIPTION downstream CONNECTION %s PUBLICATION all_tables", source
    )
    wait_until(lambda: subscriber.fetch_value("SELECT count(*) FROM copy"), equals=3)

    mongo.regions.update_one({"_id": 0}, {"$set": {"n": 1}})
    mongo.regions.delete_one({"_id": 1})
    mongo.regions.insert_one({"_id": 3})
    rows = [(0, None, 1), (2, None, None), (3, None, None)]
    wait_until(lambda: subscriber.execute_sql("TABLE copy ORDER BY 1"), equals=rows)
    subscriber.execute_sql("DROP SUBSCRIPTION downstream")
