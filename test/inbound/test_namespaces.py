"""Creation, removal and replacement of collections; name patterns; database syncs."""

import pytest

from support import raises, wait_until
from support.inbound import (
    assert_tables_equal,
    create_collection_with_images,
    get_status,
    start_sync,
    sync_paused,
    wait_for_sync,
    write_to_target,
)

ITEMS = "_id integer, n integer"


def get_target_states(pg):
    return dict(pg.execute_sql("SELECT target::text, state FROM mongo_cdc.targets"))


def sync_database(pg, mongo, collections=".*", **options):
    query = "SELECT mongo_cdc.sync_database('mongo', %s, 'db', %s, 'db', %s)"
    wait_for_sync(pg, pg.fetch_value(query, mongo.name, collections, options))


@pytest.mark.parametrize("policy, expected_rows", [("keep", [(1, 2)]), ("empty", [])])
@pytest.mark.parametrize("drop", ["collection", "database", "rename"])
def test_dropped_collection_applies_on_drop_and_resumes_when_recreated(
    pg, mongo, deployment, policy, expected_rows, drop
):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS, sync={"on_drop": policy})
    with sync_paused(pg):
        mongo.items.update_one({}, {"$set": {"n": 2}})
        if drop == "collection":
            mongo.items.drop()
        elif drop == "database":
            deployment.client.drop_database(mongo.name)
        else:
            mongo.items.rename("renamed")
    assert pg.execute_sql("TABLE copy") == expected_rows and get_target_states(pg) == {
        "copy": "dropped"
    }

    mongo.items.insert_one({"_id": 2})
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(2, None)] and get_target_states(pg) == {
        "copy": "streaming"
    }

    mongo.items.drop()
    mongo.create_collection("items")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [] and get_target_states(pg) == {"copy": "streaming"}


@pytest.mark.parametrize("whole_database", [False, True])
def test_collection_replaced_by_rename_or_out_is_resynced(pg, mongo, whole_database):
    mongo.items.insert_many({"_id": i, "n": i} for i in range(5))
    if whole_database:
        sync_database(pg, mongo, "items")
    else:
        start_sync(pg, "items", ITEMS, "db")
    rows = f"SELECT _id, n FROM {'db.items' if whole_database else 'db'} ORDER BY 1"

    mongo.items.aggregate([{"$match": {"n": {"$gt": 2}}}, {"$set": {"n": 0}}, {"$out": "items"}])
    wait_for_sync(pg, "db")
    assert pg.execute_sql(rows) == [(3, 0), (4, 0)]

    mongo.staged.insert_one({"_id": 9, "n": 9})
    mongo.staged.rename("items", dropTarget=True)
    mongo.items.insert_one({"_id": 10})
    wait_for_sync(pg, "db")
    assert pg.execute_sql(rows) == [(9, 9), (10, None)] and len(get_target_states(pg)) == 1


def test_replaced_collection_logs_deletes_and_inserts(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items").insert_one({"_id": 1})
    start_sync(pg, "items", ITEMS, sync={"mode": "changelog"})
    create_collection_with_images(deployment, mongo, "staged").insert_one({"_id": 2})
    mongo.staged.rename("items", dropTarget=True)
    wait_for_sync(pg)
    rows = pg.execute_sql("SELECT _row_kind, _id FROM copy ORDER BY _seq")
    assert rows == [("+I", 1), ("-D", 1), ("+I", 2)]


def test_dots_and_dashes_in_names_are_literal(pg, mongo, deployment):
    database = deployment.client[f"{mongo.name}-db"]
    for key in 1, 2:
        database["log.v1"].insert_one({"_id": key, "n": 1})
        database["logXv1"].insert_one({"_id": key + 10})
        if key == 1:
            start_sync(pg, "log", ITEMS, database=database.name, collection="log.v1")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == [(1, 1), (2, 1)]
    deployment.client.drop_database(database)


def test_pattern_target_is_keyed_by_namespace(pg, mongo):
    for name in "log_a", "log_b", "other":
        mongo[name].insert_one({"_id": 1, "n": 1})
    start_sync(pg, "logs", ITEMS, collection="log_.*")
    mongo.log_a.update_one({}, {"$set": {"n": 2}})
    mongo.log_c.insert_one({"_id": 1, "n": 3})
    mongo.other.rename("log_d")
    mongo.log_b.drop()
    wait_for_sync(pg)
    rows = [("log_a", 1, 2), ("log_b", 1, 1), ("log_c", 1, 3), ("log_d", 1, 1)]
    assert pg.execute_sql("TABLE copy ORDER BY 1") == rows
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []

    write_to_target(pg, "INSERT INTO copy VALUES ('unknown', 1, 1)")
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == rows
    pg.execute_sql("ALTER FOREIGN TABLE logs OPTIONS (SET collection 'log_[ac]')")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == rows[::2]


def test_database_sync_discovers_new_collections(pg, mongo, deployment):
    mongo.first.insert_one({"_id": 1, "n": 1})
    mongo.secret_keys.insert_one({})
    mongo.command("create", "a_view", viewOn="first", pipeline=[])
    if deployment.version >= (5, 0):
        mongo.create_collection("series", timeseries={"timeField": "at"})
    sync_database(pg, mongo, exclude_collections="secret.*")
    assert any("a_view" in notice and "no change stream" in notice for notice in pg.notices)
    assert list(get_target_states(pg)) == ["db.first"]

    mongo.second.insert_one({"_id": "a", "s": "x"})
    mongo.secret_more.insert_one({})
    mongo.create_collection("empty")
    mongo.first.aggregate([{"$out": "made"}])
    wait_for_sync(pg, "db")
    assert sorted(get_target_states(pg)) == ["db.empty", "db.first", "db.made", "db.second"]
    assert pg.execute_sql("SELECT _id, s FROM db.second") == [("a", "x")]
    assert pg.execute_sql("SELECT _id, n FROM db.made") == [(1, 1)]
    assert pg.fetch_value("SELECT count(*) FROM mongo_cdc.checkpoints") == 1
    constraint_query = "SELECT count(*) FROM pg_constraint WHERE connamespace = 'db'::regnamespace"
    assert pg.fetch_value(f"{constraint_query} AND contype = 'p'") == 4

    pg.execute_sql(
        """SELECT mongo_cdc.alter_sync('db', '{"exclude_collections": "made, empty"}')"""
    )
    wait_for_sync(pg, "db")
    assert sorted(get_target_states(pg)) == [
        "db.first",
        "db.second",
        "db.secret_keys",
        "db.secret_more",
    ]
    assert pg.fetch_value("SELECT count(*) FROM db.secret_keys") == 1


def test_removed_or_dropped_target_is_not_recreated(pg, mongo):
    for name in "abc":
        mongo[name].insert_one({"_id": 1})
    sync_database(pg, mongo)
    pg.execute_sql("SELECT mongo_cdc.remove_table('db', 'db.a'); DROP TABLE db.b")
    for name in "abc":
        mongo[name].insert_one({"_id": 2})
    wait_for_sync(pg, "db")
    assert list(get_target_states(pg)) == ["db.c"] and pg.fetch_column("SELECT _id FROM db.a") == [
        1
    ]

    with raises(match="db.a already has rows"):
        sync_database(pg, mongo)
    sync_database(pg, mongo, existing_rows="overwrite")
    for name in "abc":
        assert pg.fetch_column(f"SELECT _id FROM db.{name} ORDER BY 1") == [1, 2]


def test_existing_user_table_is_never_reused_as_target(pg, mongo):
    mongo.first.insert_one({})
    pg.execute_sql(
        "CREATE SCHEMA db; CREATE TABLE db.first (local_value text);"
        " CREATE TABLE db.later (local_value text)"
    )
    with raises("duplicate_table", "not created by a sync"):
        sync_database(pg, mongo)
    sync_database(pg, mongo, exclude_collections="first")
    mongo.later.insert_one({"_id": 1})
    wait_for_sync(pg, "db")
    (table,) = get_target_states(pg)
    assert table.startswith("db.later_") and pg.fetch_column(f"SELECT _id FROM {table}") == [1]


def test_database_pattern_creates_one_schema_per_database(pg, mongo, deployment):
    east, west = (deployment.client[f"{mongo.name}_{side}"] for side in ("east", "west"))
    east.orders.insert_one({"_id": 1})
    name = pg.fetch_value("SELECT mongo_cdc.sync_database('mongo', %s)", f"{mongo.name}_.*")
    west.orders.insert_one({"_id": 2})
    wait_for_sync(pg, name)
    assert [pg.fetch_value(f"SELECT _id FROM {side.name}.orders") for side in (east, west)] == [
        1,
        2,
    ]
    for side in east, west:
        deployment.client.drop_database(side)


def test_existing_tables_stream_during_snapshot_of_added_table(pg, mongo):
    mongo.create_collection("items")
    mongo.big.insert_many({"_id": i, "pad": "x" * 500} for i in range(8000))
    start_sync(pg, "items", ITEMS)
    pg.create_foreign_table("big", ITEMS)
    pg.execute_sql(
        """CREATE FUNCTION wait_for_lock() RETURNS boolean LANGUAGE sql SET lock_timeout = 0
            AS 'SELECT pg_advisory_xact_lock_shared(1) IS NOT NULL';
        CREATE TABLE big_copy (_id integer PRIMARY KEY CHECK (_id > 0 OR wait_for_lock()),
            n integer);
        SELECT pg_advisory_lock(1), mongo_cdc.sync_table('big', 'big_copy', 'copy')"""
    )
    wait_until(
        lambda: pg.execute_sql("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
    )
    mongo.items.insert_one({"_id": 1})
    wait_until(lambda: pg.execute_sql("TABLE copy"))
    assert get_status(pg, "state") == "snapshot"
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "big", "big_copy")


@pytest.mark.parametrize(
    "pattern",
    [
        r"other.unmatched|{0}.orders|{0}\.people",
        r"({0}.orders)|({0}\.people)",
        r"^{0}\.(orders|people)$",
        r"(?:{0}\.(orders|people))",
        r"(?i){0}\.(ORDERS|PEOPLE)",
    ],
)
def test_each_pattern_alternative_may_include_database_name(pg, mongo, pattern):
    mongo.orders.insert_one({"_id": 1})
    sync_database(pg, mongo, pattern.format(mongo.name))
    mongo.people.insert_one({"_id": 1})
    mongo.unmatched.insert_one({"_id": 1})
    wait_for_sync(pg, "db")
    assert sorted(get_target_states(pg)) == ["db.orders", "db.people"]


def test_table_is_retained_if_collection_is_dropped_during_resync(pg, mongo):
    mongo.items.insert_many({"_id": i} for i in range(3))
    start_sync(pg, "items", ITEMS, sync={"poll_max_batch_size": 1})
    with pg.open_session() as lock_holder:
        lock_holder.execute_sql("BEGIN; LOCK copy IN SHARE MODE")
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
        wait_until(
            lambda: pg.fetch_column("SELECT state FROM mongo_cdc.sync_feeds"), equals=["copying"]
        )
        with sync_paused(pg):
            lock_holder.execute_sql("COMMIT")
            for n in range(5):
                mongo.items.update_one({"_id": 0}, {"$set": {"n": n}})
            mongo.items.drop()
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == [0, 1, 2]
    assert get_target_states(pg) == {"copy": "dropped"}


@pytest.mark.on("replica_set", "sharded")
@pytest.mark.parametrize("kind", [{"viewOn": "other"}, {"timeseries": {"timeField": "t"}}])
def test_collection_replaced_by_view_or_time_series_counts_as_dropped(pg, mongo, deployment, kind):
    if "timeseries" in kind and deployment.version < (5, 0):
        pytest.skip("time series need MongoDB 5.0")
    mongo.items.insert_one({"_id": 0, "a": {"b": 1}})
    start_sync(pg, "items", ITEMS)
    sync_database(pg, mongo, "items")
    mongo.items.insert_one({"_id": 1})
    wait_for_sync(pg, "db")
    with sync_paused(pg), sync_paused(pg, "db"):
        mongo.items.insert_one({"_id": 2})
        mongo.items.update_one({"_id": 0}, {"$set": {"a.b": 2}})
        mongo.items.drop()
        mongo.create_collection("items", **kind)
    assert get_target_states(pg) == {"copy": "dropped", "db.items": "dropped"}
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == [0, 1, 2]
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('db')") == []
    with raises("wrong_object_type", "no change stream"):
        pg.execute_sql("SELECT mongo_cdc.changes('mongo', %s, 'items')", mongo.name)

    mongo.items.drop()
    mongo.items.insert_one({"_id": 3})
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")
